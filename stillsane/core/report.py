"""The result of any comparison. Renderers, history and alerts all read this and nothing else."""

from collections.abc import Iterable
from datetime import date, datetime
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from stillsane.core.errors import StillsaneError

SCHEMA_VERSION = 1
# The probe id of the result for a target that has no probes.
MODEL_PROBE = "(model)"

Level = Literal["pass", "warn", "drift", "error"]
Kind = Literal["content", "contract", "tools", "identity", "cost", "latency"]
# A signal's category, the most severe first.
SignalCategory = Literal["broken", "substance", "model", "wording", "spend"]
# The component that caused a change. More specific than `Origin.cause`.
CauseComponent = Literal["endpoint", "config", "code", "data", "app", "unknown"]
# Detection's state after a run: numbers and hashes, never text.
SerializedState = dict[str, Any]

# Drift on one probe outranks an error on another.
SEVERITY: dict[Level, int] = {"pass": 0, "warn": 1, "error": 2, "drift": 3}


def select_worst_level(levels: Iterable[Level]) -> Level:
    return max(levels, key=SEVERITY.__getitem__, default="pass")


class _ReportModel(BaseModel):
    # Most runs use few of these, and building each takes a millisecond.
    model_config = ConfigDict(defer_build=True)


class Band(_ReportModel):
    """Where the baseline's own answers fall. `floored` when they had no spread to measure."""

    low: float
    high: float
    floored: bool = False


class SignalChange(_ReportModel):
    """A change in one signal. At level `pass` it is informational and fails nothing."""

    model_config = ConfigDict(frozen=True)

    signal: str
    kind: Kind
    level: Level
    question: SignalCategory | None = None
    # What happened, in plain words that never quote the model.
    summary: str | None = None
    # The summary, and after a colon the evidence.
    detail: str
    z: float | None = None
    observed: float | None = None
    baseline: float | None = None
    band: Band | None = None
    # For layouts: the finding's first line, and a sentence below it. Without `headline`, they show `detail`.
    headline: str | None = None
    evidence: str | None = None
    # The statement that changed, in the baseline and now. `detail` quotes both too.
    before: str | None = None
    now: str | None = None
    # The config line that would leave a volatile value out. `detail` ends with it.
    advice: str | None = None
    # `detail` without the model's words. Unless this is set, all of `detail` is withheld with them.
    unquoted_detail: str | None = Field(default=None, exclude=True)
    # True if `observed` and `baseline` are numbers from the answers, and so are withheld too.
    quotes_numbers: bool = Field(default=False, exclude=True)


class Expectation(_ReportModel):
    """Something that held in nearly all of a baseline's answers."""

    signal: str
    # A noun phrase or a quotation. It holds text from the answers, so it is None with excerpts off.
    subject: str | None


class Answer(_ReportModel):
    """An answer as shown to a person. Tool calls read `name(arguments)`."""

    text: str
    tool_calls: list[str] = []
    sources: list[str] | None = None
    # The sentences of `text` that the findings are about. None if they are not about statements.
    marked: list[str] | None = None


class Edit(_ReportModel):
    """A part of the request that differs from the one the baseline was captured with."""

    field: str
    before: str
    now: str


class Problem(_ReportModel):
    problem: str
    fix: str
    # The server's message. It is separate because it may contain model output.
    quote: str | None = None

    @classmethod
    def from_error(cls, error: StillsaneError) -> Self:
        return cls(problem=error.problem, fix=error.fix)


class Origin(_ReportModel):
    """When a finding began, and its likely cause."""

    since: datetime
    since_run_id: str
    last_clean: datetime | None = None
    cause: Literal["provider", "your_side", "unknown"] = "unknown"
    side: CauseComponent = "unknown"
    evidence: list[str] = []
    # A sentence on what would settle a cause that is unknown or uncertain.
    would_settle: str | None = None
    last_clean_commit: str | None = None
    first_bad_commit: str | None = None
    compare_url: str | None = None


class Measurement(_ReportModel):
    """A numeric signal's median in this run and in the baseline, whether or not it moved."""

    signal: str
    observed: float
    baseline: float
    band: Band
    z: float


class ProbeResult(_ReportModel):
    """Frozen: after detection, only `core.policy` derives one with another level."""

    model_config = ConfigDict(frozen=True)

    probe: str
    target: str
    # The probe's last user message, truncated. None with excerpts off.
    question: str | None = None
    level: Level
    moved: list[SignalChange] = []
    # The declared checks that it drifts for.
    broken_checks: list[str] = []
    error: Problem | None = None
    notes: list[str] = []
    # Notes that contain text from a response. Empty with excerpts off.
    quoted_notes: list[str] = []
    # Set while the probe is muted: it is measured and shown, and fails nothing.
    muted_until: date | None = None

    baseline_version: int | None = None
    # After a rename: the probe and target that its baseline is stored under.
    renamed_from: tuple[str, str] | None = None
    baseline_samples: int = 0
    samples: int = 0
    p_value: float | None = None
    # The p-value at or below which this probe's final stage was significant.
    drift_p_value: float | None = None
    # Estimated fraction of answers that changed, beyond sampling noise: 0 to 1.
    effect: float | None = None
    # Sampled to the final stage with no finding, which an incident's recovery requires.
    settled: bool = False
    readings: list[Measurement] = []
    before: Answer | None = None
    now: Answer | None = None
    # From `baseline`: what the new baseline expects, and its most typical answer.
    expectations: list[Expectation] = []
    typical_answer: Answer | None = None

    # With --against-stale: the level before the cap, and what was edited.
    uncapped_level: Level | None = None
    edits: list[Edit] = []

    origin: Origin | None = None
    recent_levels: list[Level] = []
    judge: str | None = None
    memory: SerializedState = Field(default={}, exclude=True)

    @property
    def is_model_check(self) -> bool:
        """True for the result of a target that has no probes."""
        return self.probe == MODEL_PROBE


class SuiteFinding(_ReportModel):
    """A change across a target's probes that no single probe accounts for."""

    model_config = ConfigDict(frozen=True)

    target: str
    level: Level
    moved: list[SignalChange]
    # Those that moved most, first.
    probes: list[str]
    p_value: float | None = None
    before: Answer | None = None
    now: Answer | None = None
    uncapped_level: Level | None = None
    origin: Origin | None = None


class ModelCheck(_ReportModel):
    """What the calls that verify a target's model found."""

    target: str
    # None when it could not be verified in this run.
    changed: bool | None = None
    evidence: list[str] = []
    calls: int = 0
    tokens: int | None = None
    # A variable in `base_url` now leads to another host than at the baseline.
    new_host: bool = False
    # False if only the fields that the endpoint reports about itself were compared.
    compares_answers: bool = Field(default=False, exclude=True)


class CostColumn(_ReportModel):
    """One column of a side-by-side table of cost and speed."""

    name: str
    samples: int
    model_ids: list[str] = []
    latency_s: float | None = None
    completion_tokens: float | None = None
    cost_per_call_usd: float | None = None
    cost_estimated: bool = False


class FailureRateComparison(_ReportModel):
    """How many answers fail a check, or have a defect, on each side of a comparison."""

    # Completes "answers ...", and holds no model text.
    what: str
    direction: Literal["worse", "better", "unsure"]
    probes: list[str]
    before: int
    before_total: int
    now: int
    now_total: int


class Upgrade(_ReportModel):
    """Whether a candidate can replace the current target."""

    current: str
    candidate: str
    answer: Literal["safe", "review", "unsafe", "unknown"]
    # The answer in a sentence.
    headline: str
    tallies: list[FailureRateComparison] = []


class Report(_ReportModel):
    schema_version: int = SCHEMA_VERSION
    command: Literal["check", "baseline", "compare", "diff", "replay", "traffic"] = "check"
    # Offline commands have no run and no time, so that the same input gives the same bytes.
    run_id: str | None = None
    started_at: datetime | None = None
    label: str | None = None
    commit: str | None = None

    level: Level
    exit_code: int
    # With --against-stale: verdicts are capped at WARN.
    indicative: bool = False
    probes: list[ProbeResult] = []
    suite: list[SuiteFinding] = []
    models: list[ModelCheck] = []
    sides: list[CostColumn] = []
    upgrade: Upgrade | None = None
    notes: list[str] = []
    error: Problem | None = None

    calls: int = 0
    cost_usd: float | None = None
    cost_known_calls: int = 0
    cost_estimated: bool = False
    excerpts: bool = True

    # For advice that can be pasted as it is.
    config: Path | None = Field(default=None, exclude=True)
    partial: bool = Field(default=False, exclude=True)
    answers_kept: bool = Field(default=False, exclude=True)
