"""Every signal, in the order of reports. The config, detection and the docs all read this list."""

from collections.abc import Collection, Sequence

from stillsane.signals.defects import DEFECT_SIGNALS
from stillsane.signals.metadata import IDENTITY_SIGNALS, NUMERIC_SIGNALS
from stillsane.signals.parsing import ParseOptions
from stillsane.signals.signal import Signal
from stillsane.signals.statements import STATEMENT_SIGNALS
from stillsane.signals.structure import STRUCTURE_SIGNALS
from stillsane.signals.text import FORMAT, LENGTH, OPENING, SEMANTIC_DISTANCE, TEXT_SIGNALS, VARIETY, WORDING

SIGNALS: dict[str, Signal] = {
    signal.name: signal
    for signal in (
        *DEFECT_SIGNALS,
        *STRUCTURE_SIGNALS,
        *TEXT_SIGNALS,
        *STATEMENT_SIGNALS,
        LENGTH,
        SEMANTIC_DISTANCE,
        *IDENTITY_SIGNALS,
        WORDING,
        OPENING,
        VARIETY,
        FORMAT,
        *NUMERIC_SIGNALS,
    )
}


def build_parse_options(
    strategy: str | None,
    ignore: Collection[str],
    ignore_patterns: Sequence[str],
    *,
    has_many_prompts: bool = False,
) -> ParseOptions:
    """Split a probe's `ignore` into signal names and JSON paths."""
    signals = frozenset(name for name, signal in SIGNALS.items() if signal.is_ignored(ignore))
    # A config may have named a field, such as `prompt_tokens`, before a signal took that name.
    paths = tuple(entry for entry in ignore if entry not in SIGNALS or SIGNALS[entry].requires_format_2)
    return ParseOptions(strategy, signals, paths, tuple(ignore_patterns), has_many_prompts)
