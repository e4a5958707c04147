"""The inputs and results of detection. Findings hold data, and `render.findings` writes their sentences."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from stillsane.config.schema.probe import Probe
from stillsane.config.schema.target import Target
from stillsane.core.report import Level, Measurement, SerializedState, select_worst_level
from stillsane.core.sample import Sample
from stillsane.signals.signal import Evidence, Signal
from stillsane.stats.proportions import Proportion

type Note = Literal["too_few_samples", "inconclusive", "uncorroborated_wording"]


@dataclass(frozen=True)
class DetectionInput:
    """One probe on one target."""

    probe: Probe
    target: Target
    baseline: Sequence[Sample]
    # What the previous run against this baseline returned.
    state: SerializedState = field(default_factory=dict)
    # Sample to the final stage, whatever the first answers show.
    force_final_stage: bool = False
    # An incident is open, so sample until its finding is confirmed or shown to be gone.
    has_open_incident: bool = False
    is_muted: bool = False
    # The target's model is known to have changed, which corroborates a change of wording.
    has_model_changed: bool = False
    # Each answer is to a different prompt, as in a log.
    has_many_prompts: bool = False


class RateEvidence(NamedTuple):
    """How often a defect occurred or a check failed."""

    reference: Proportion
    current: Proportion
    # The preceding runs that are counted together with this one.
    recent: Proportion
    # Whether `reference` includes clean runs since the baseline.
    includes_history: bool
    quote: str
    # The label, if it is a declared check.
    check: str | None


class ExpectationEvidence(NamedTuple):
    evidence: Evidence
    recent: Proportion
    # It has been replaced by another value on each of several dates.
    is_volatile: bool


class MetricEvidence(NamedTuple):
    reading: Measurement
    # The cost rose only because the prompt cache no longer hits.
    is_cache_miss: bool = False


class IdentityEvidence(NamedTuple):
    # How many answers reported each value.
    baseline: dict[str, int]
    current: dict[str, int]


class WordingEvidence(NamedTuple):
    separation: float
    # The fraction of their phrasing that two answers share, in the baseline and now.
    overlaps: tuple[float, float] | None = None


class PooledEvidence(NamedTuple):
    # The probes with more novel answers than chance gives.
    probes: Proportion


class ReplayEvidence(NamedTuple):
    # The requests whose logged answer is the outlier of three.
    outliers: Proportion
    expected_count: float


class PassRateEvidence(NamedTuple):
    passing: Proportion
    min_pass_rate: float


class Finding(NamedTuple):
    signal: Signal
    level: Level
    evidence: (
        RateEvidence
        | ExpectationEvidence
        | MetricEvidence
        | IdentityEvidence
        | WordingEvidence
        | PooledEvidence
        | ReplayEvidence
        | PassRateEvidence
    )


@dataclass(frozen=True)
class ProbeVerdict:
    subject: DetectionInput
    sample_count: int = 0
    findings: Sequence[Finding] = ()
    # A baseline sample and a current one that show the change.
    examples: tuple[Sample, Sample] | None = None
    p_value: float | None = None
    alpha: float | None = None
    effect: float | None = None
    is_confirmed_unchanged: bool = False
    readings: Sequence[Measurement] = ()
    notes: Sequence[Note] = ()
    state: SerializedState = field(default_factory=dict)

    @property
    def level(self) -> Level:
        return (
            select_worst_level(finding.level for finding in self.findings) if self.sample_count else "error"
        )


@dataclass(frozen=True)
class TargetVerdict:
    """A change across a target's probes that no single probe accounts for."""

    target: str
    level: Level
    findings: Sequence[Finding]
    # Those that changed most come first.
    probe_ids: Sequence[str]
    p_value: float
    examples: tuple[Sample, Sample]


@dataclass(frozen=True)
class DetectionResult:
    probes: Sequence[ProbeVerdict]
    targets: Sequence[TargetVerdict] = ()
    # The names of targets that report no model id, route or fingerprint.
    anonymous_targets: Sequence[str] = ()
