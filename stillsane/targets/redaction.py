"""Redacts a sample before it is stored or shown."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from stillsane.checks.checks import evaluate_checks
from stillsane.config.schema.fields import find_placeholders
from stillsane.config.schema.probe import Probe
from stillsane.config.schema.target import WebTarget
from stillsane.core.errors import CallError, Cause
from stillsane.core.regex import PATTERN_TIMEOUT_S
from stillsane.core.sample import Sample, ToolCall
from stillsane.redaction.masking import REDACTION_MARKER
from stillsane.redaction.patterns import is_secret_header, is_session_token
from stillsane.redaction.secrets import TIMEOUT_MARKER, build_redactor, is_distinctive

_SAMPLE_FIELDS = ("text", "finish_reason", "model_id", "fingerprint", "gateway", "raw")
_TOOL_CALL_FIELDS = ("name", "arguments", "error")

BASELINE_REDACTION_NOTE = (
    "The baseline has a cookie or saved value masked, so a change in that value is not compared. "
    "Recapture the baseline to compare it."
)


def redact_sample(sample: Sample, redact: Callable[[str], str], probe: Probe | None = None) -> Sample:
    """The checks of `probe` are evaluated first, since they apply to the original answer."""
    changes = _redact_fields(sample, _SAMPLE_FIELDS, redact)
    if any(call_changes := [_redact_fields(call, _TOOL_CALL_FIELDS, redact) for call in sample.tool_calls]):
        pairs = zip(sample.tool_calls, call_changes, strict=True)
        changes["tool_calls"] = tuple(call.model_copy(update=update) for call, update in pairs)
    if sample.sources and (sources := tuple(map(redact, sample.sources))) != sample.sources:
        changes["sources"] = sources
    if probe and TIMEOUT_MARKER in (changes.get("text"), *(call.get("arguments") for call in call_changes)):
        # Substituting the marker would make all timed-out answers equal, so they would pass.
        raise CallError(
            Cause.REJECTED,
            f"A `redact` pattern took over {PATTERN_TIMEOUT_S:g} s on an answer, which was discarded.",
            "Simplify the pattern. A nested quantifier, such as `(a+)+`, is the usual cause.",
        )
    if changes.keys() & {"text", "tool_calls", "sources"}:
        if probe:
            # Results from before an earlier redaction take precedence.
            changes["passed_checks"] = evaluate_checks(probe.checks, sample) | sample.passed_checks
        if sample.raw and sample.first_token_s is not None:
            # A stream splits the secret between events, where no pattern matches it.
            changes["raw"] = "[withheld: the stream held a secret]"
    return replace(sample, **changes) if changes else sample


def redact_session_tokens(
    sample: Sample, values: Sequence[tuple[str, str]], target: WebTarget, probe: Probe
) -> Sample:
    """Redact the tokens and ids among `values`, the names and values of cookies and `save`.

    Any other value, such as a plan's name, stays: redacted, it would equal every other plan.
    """
    credential_names = _find_credential_placeholders(target.headers)
    tokens = [value for name, value in values if name in credential_names or is_session_token(name, value)]
    sample = redact_sample(sample, build_redactor(tokens), probe)
    texts = list(_iter_answer_texts(sample))
    echoed = [value for _, value in values if is_distinctive(value) and any(value in text for text in texts)]
    return replace(sample, session_values=tuple(echoed)) if echoed else sample


def match_baseline_redaction(sample: Sample, baseline: Sequence[Sample], probe: Probe) -> Sample:
    """Redact the session values that `baseline` has redacted, as release 0.2 did with all of them."""
    if not sample.session_values:
        return sample
    if max(map(_count_markers, baseline), default=0) <= _count_markers(sample):
        return sample
    texts = [text for stored in baseline for text in _iter_answer_texts(stored)]
    absent = [value for value in sample.session_values if not any(value in text for text in texts)]
    return redact_sample(sample, build_redactor(absent), probe)


def _find_credential_placeholders(headers: Mapping[str, str]) -> list[str]:
    return find_placeholders([value for name, value in headers.items() if is_secret_header(name, value)])


def _iter_answer_texts(sample: Sample) -> Iterator[str]:
    yield sample.text
    yield from (call.arguments for call in sample.tool_calls)
    yield from sample.sources or ()


def _count_markers(sample: Sample) -> int:
    return sum(text.count(REDACTION_MARKER) for text in _iter_answer_texts(sample))


def _redact_fields(
    record: Sample | ToolCall, fields: tuple[str, ...], redact: Callable[[str], str]
) -> dict[str, Any]:
    texts = ((name, getattr(record, name)) for name in fields)
    return {name: redacted for name, text in texts if text and (redacted := redact(text)) != text}
