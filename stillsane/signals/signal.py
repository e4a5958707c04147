"""The kinds of signal, and the features and evidence that they produce."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from itertools import groupby
from typing import Literal, NamedTuple

from stillsane.core.report import Kind, Level, SignalCategory
from stillsane.core.sample import Sample
from stillsane.signals.parsing import ParsedAnswer, ParseOptions
from stillsane.stats.distances import Embed, Floats
from stillsane.stats.proportions import Proportion

# An expectation held, or failed, in at least this fraction of the baseline's answers.
MIN_SUPPORT = 0.9
MAX_EVIDENCE_PER_SIGNAL = 3

# Selects a row of `detection.effects.MIN_EFFECTS`.
type FeatureClass = Literal["defect", "value", "fact", "term", "style"]


class Feature(NamedTuple):
    """Something that an answer has or lacks."""

    signal: str
    feature_class: FeatureClass
    # What it is about: a JSON path, a tool, a statement of the baseline.
    subject: str
    value: str = ""


class FeatureChange(NamedTuple):
    """A feature that became significantly more or less frequent."""

    feature: Feature
    is_gain: bool
    level: Level
    # The answers that have the feature.
    baseline: Proportion
    current: Proportion
    # A bit for each answer that has it, starting with the baseline's.
    mask: int
    # An earlier run already reported it.
    is_open: bool = False

    @property
    def effect(self) -> float:
        return abs(self.current.rate - self.baseline.rate)


@dataclass(frozen=True)
class Evidence:
    """What one finding shows. `render` turns it into sentences."""

    form: Literal["presence", "range", "lost", "added", "reversed", "altered", "swapped"]
    # The clearest first.
    changes: Sequence[FeatureChange]
    # One for each of `changes`, as a noun phrase.
    labels: Sequence[str] = ()
    # A statement of the baseline, and its counterpart in the current answers.
    quotes: tuple[str | None, str | None] = (None, None)
    # A number's median in the baseline, and in the current answers that left its range.
    medians: tuple[float, float] | None = None
    max_level: Level = "drift"
    # Whether a rewording of the whole answer would explain it.
    may_be_rewording: bool = False
    # The probe key and value that would exclude it from the comparison.
    ignore_hint: tuple[str, str] | None = None


class Extractor:
    """Learns from a probe's baseline which features to look for in an answer."""

    def __init__(self, baseline: Sequence[ParsedAnswer], options: ParseOptions, embed: Embed | None) -> None:
        self.baseline, self.options, self.embed = baseline, options, embed
        self.learn()

    def __getstate__(self) -> dict[str, object]:
        """Omit the embedder, and each `cached_property`, which is recomputed if a finding needs it."""
        return {
            name: value
            for name, value in vars(self).items()
            if name != "embed" and not isinstance(getattr(type(self), name, None), cached_property)
        }

    def learn(self) -> None:
        """Override to derive state from `self.baseline`. It is cached, so it must be plain data."""

    def extract(self, answer: ParsedAnswer, index: int | None) -> Iterable[Feature]:
        """`index` is set for an answer of the baseline, which must not be compared with itself."""
        raise NotImplementedError

    def explain(
        self, changes: Sequence[FeatureChange], current: Sequence[ParsedAnswer]
    ) -> Iterator[Evidence]:
        """Group `changes`, which are ordered by signal and then by significance, into findings."""
        for _, group in groupby(changes, lambda change: change.feature.signal):
            members = list(group)
            yield Evidence("presence", members, [self.format_label(change.feature) for change in members])

    def format_label(self, feature: Feature) -> str:
        return feature.subject

    def describe_expectations(self, features: Sequence[Feature]) -> Iterator[tuple[str, str]]:
        """Yield a signal and a label for those of `features` that are worth showing to a reviewer."""
        return ((feature.signal, self.format_label(feature)) for feature in features)

    def list_others(self, index: int | None) -> Sequence[ParsedAnswer]:
        return self.baseline if index is None else [*self.baseline[:index], *self.baseline[index + 1 :]]


@dataclass(frozen=True)
class Signal:
    name: str
    category: SignalCategory
    # Its name in `--fail-on`.
    kind: Kind
    # What a finding's summary says. A defect's follows "5% of answers".
    summary_template: str
    _: KW_ONLY
    max_level: Level = "drift"
    # Whether its evidence holds anything from a response, which is withheld with excerpts off.
    includes_model_output: bool = True
    # Signals that state the same fact more directly. This one is not reported beside them.
    superseded_by: tuple[str, ...] = ()
    # Ignoring that signal also ignores this one.
    part_of: str | None = None
    # Format 1 did not record it.
    requires_format_2: bool = False

    def is_ignored(self, ignored_signals: Collection[str]) -> bool:
        return self.name in ignored_signals or self.part_of in ignored_signals

    def is_recorded(self, sample: Sample) -> bool:
        return not (self.requires_format_2 and sample.from_format_1)


@dataclass(frozen=True)
class DefectSignal(Signal):
    """A fault that is visible in one answer. Its rate is tested over all of a target's probes."""

    # Takes the answer and the baseline's other answers. Returns the text that shows the defect, or None.
    find_defect: Callable[[ParsedAnswer, Sequence[ParsedAnswer]], str | None]


@dataclass(frozen=True)
class CategoricalSignal(Signal):
    """Features that an answer has or lacks. Several signals may share an extractor."""

    extractor: type[Extractor]
    # Its weight in the distance between two answers.
    distance_weight: float = 0


@dataclass(frozen=True)
class NumericSignal(Signal):
    """A number that the target reports. Its median must leave its band by both minimums."""

    read_value: Callable[[Sample], float | None]
    unit_format: str
    min_difference: float
    min_ratio: float


@dataclass(frozen=True)
class DistanceSignal(Signal):
    """A distance between answers, which adds a statistic to the permutation test of wording."""

    compute_distances: Callable[[Sequence[ParsedAnswer], Embed | None], Floats | None]
