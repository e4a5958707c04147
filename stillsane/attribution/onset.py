"""Finds the run in which a finding began, from one probe's recorded runs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain, pairwise, takewhile
from operator import attrgetter

from stillsane.core.report import SEVERITY, Kind, Level, Origin, select_worst_level
from stillsane.store.history import ProbeRecord

# One change in behaviour can be detected as any of these kinds from one run to the next.
BEHAVIOUR_KINDS: set[Kind] = {"content", "contract", "tools"}
# Signals that identify a cause of changed answers.
CAUSAL_SIGNALS = {"model_id", "gateway", "prompt_tokens", "sources", "failed_tool"}

type LevelGetter = Callable[[ProbeRecord], Level]


@dataclass(frozen=True)
class Onset:
    # The runs that showed the finding at any level, oldest first. The last is the current run.
    alarms: list[ProbeRecord]
    # The first of `alarms` at the current run's level.
    since: ProbeRecord
    last_clean: ProbeRecord | None

    @property
    def has_new_commits(self) -> bool | None:
        """Whether `last_clean` and `since` ran on different commits. None if either commit is unknown."""
        clean_commit = self.last_clean and self.last_clean.commit
        return clean_commit != self.since.commit if clean_commit and self.since.commit else None

    def to_origin(self, repository_url: str | None) -> Origin:
        """Return an origin with dates and commits, and no cause."""
        first_bad, clean = self.since, self.last_clean
        origin = Origin(since=first_bad.at, since_run_id=first_bad.run_id, first_bad_commit=first_bad.commit)
        if clean:
            origin.last_clean, origin.last_clean_commit = clean.at, clean.commit
        if self.has_new_commits and repository_url:
            origin.compare_url = f"{repository_url}/compare/{origin.last_clean_commit}...{first_bad.commit}"
        return origin


def find_onset(series: Iterable[ProbeRecord], *, is_suite_finding: bool) -> Onset:
    """`series` is newest first, starting with the current run. It is read only as far as needed."""
    records = iter(series)
    current = next(records)
    measured = (record for record in records if record.level != "error")
    same_baseline = takewhile(lambda record: record.baseline_digest == current.baseline_digest, measured)
    get_level: LevelGetter = attrgetter("suite_level") if is_suite_finding else _build_level_getter(current)
    # An alarm with a causal signal that the current run lacks was another finding, so it is skipped.
    absent_signals = CAUSAL_SIGNALS - current.alarming_signals
    related = (
        record
        for record in same_baseline
        if get_level(record) == "pass" or not absent_signals & record.alarming_signals
    )

    alarms, last_clean = [current], None
    for record, previous in pairwise(chain(related, [None])):
        assert record
        if get_level(record) != "pass":
            alarms.append(record)
        # A single pass between two alarms is treated as a false negative, unless `record.settled` is True.
        elif record.settled or previous is None or get_level(previous) == "pass":
            last_clean = record
            break
    alarms.reverse()
    since = next(record for record in alarms if SEVERITY[get_level(record)] >= SEVERITY[get_level(current)])
    return Onset(alarms, since, last_clean)


def _build_level_getter(current: ProbeRecord) -> LevelGetter:
    """Count only the kinds of change that `current` has, so that old latency alarms cannot set its onset."""
    level = select_worst_level(change.level for change in current.moved)
    kinds = {change.kind for change in current.moved if change.level == level}
    if kinds & BEHAVIOUR_KINDS:
        kinds |= BEHAVIOUR_KINDS

    def get_level(record: ProbeRecord) -> Level:
        probe_level = select_worst_level(change.level for change in record.moved if change.kind in kinds)
        # A run with a suite finding is not evidence that this probe was clean.
        is_inconclusive = record.suite_level != "pass" and kinds >= BEHAVIOUR_KINDS
        return select_worst_level([probe_level, "warn"]) if is_inconclusive else probe_level

    return get_level
