"""What one probe's run stores for the next: counts and hashes, never text."""

import zlib
from datetime import date

from pydantic import BaseModel, ConfigDict, Field

from stillsane.signals.signal import Feature


class _StoredModel(BaseModel):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True, defer_build=True)


class ViolationCounts(_StoredModel):
    """The violations of one expectation in the runs since the baseline."""

    # In runs that turned out to be ordinary.
    background_count: int = Field(default=0, alias="usual")
    # The window: the latest runs, which are inconclusive or part of an open finding.
    window_count: int = Field(default=0, alias="recent")
    window_size: int = Field(default=0, alias="recent_answers")
    window_dates: int = Field(default=0, alias="recent_runs")
    # The dates in the window on which it was violated often, and the last of them.
    violation_dates: int = 0
    last_violation_date: date | None = None
    # The window's evidence is strong enough for the next run to draw more samples.
    is_suspected: bool = False
    is_open: bool = Field(default=False, alias="alarmed")
    # The answers during past findings, which say nothing about the background rate.
    excluded_size: int = Field(default=0, alias="incident_answers")


class DetectorState(_StoredModel):
    last_date: date | None = None
    # By `hash_expectation`, with the number of answers that each was evaluated on.
    defects: dict[str, ViolationCounts] = {}
    defect_sample_count: int = Field(default=0, alias="answers")
    expectations: dict[str, ViolationCounts] = {}
    expectation_sample_count: int = 0
    # Exponentially decayed sum of stage-0 novelty scores, and its variance.
    novelty_sum: float = Field(default=0, alias="excess")
    novelty_variance: float = Field(default=0, alias="variance")
    # The cumulative sum of the test across the target's probes.
    cusum: float = Field(default=0, alias="strangeness")
    was_slow: bool = Field(default=False, alias="slow")
    needs_final_stage: bool = Field(default=False, alias="look_again")
    # The consecutive dates on which nearly every answer was reworded.
    reworded_dates: list[date] = Field(default=[], alias="reworded_on")
    # The hashes of the first fingerprints that replaced another since the baseline.
    fingerprint_changes: list[str] = []


def hash_expectation(feature: Feature, *, is_gain: bool = True) -> str:
    if feature.feature_class == "defect":
        name = feature.subject or feature.signal
    else:
        name = "\0".join([feature.signal, feature.subject, feature.value, "+-"[not is_gain]])
    return hash_text(name)


def hash_text(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"
