"""`timeline`: builds a timeline from history."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import groupby, pairwise
from operator import attrgetter, itemgetter
from pathlib import Path

from stillsane.core.errors import StillsaneError
from stillsane.core.report import MODEL_PROBE, SEVERITY, Level
from stillsane.render.timeline import LevelInterval, Timeline, TimelineEvent, TimelineRow
from stillsane.store.history import MUTES_KEY, ProbeTargetKey, parse_mute_changes
from stillsane.store.queries import HistoryView, Result, Run, build_no_runs_error, open_history
from stillsane.verification.verify import ModelCheckState, ModelTransition, build_state_key

# Providers rotate fingerprints and routers mix models, so a change is an event only if its old or
# new value held for this many runs.
MIN_STABLE_RUNS = 3

_IDENTITY_LABELS = {"model_id": "model", "gateway": "route", "fingerprint": "fingerprint"}

# By run number.
type RunTimes = Mapping[int, datetime]


def read_timeline(history_dir: Path, label: str | None = None) -> Timeline | None:
    """Return None if history is empty or unreadable, so that a report can be written without it."""
    try:
        return build_timeline(history_dir, label)
    except StillsaneError:
        return None


def build_timeline(
    history_dir: Path, label: str | None, probes: Sequence[str] = (), targets: Sequence[str] = ()
) -> Timeline:
    probe_rows = []
    suite_levels: dict[str, dict[int, Level]] = defaultdict(dict)
    with open_history(history_dir, label) as history:
        if not (runs := history.list_runs()):
            raise build_no_runs_error(history)
        # Clamped, so that one run with a future timestamp does not stretch the axis.
        times = {run.number: min(run.started_at, runs[-1].started_at) for run in runs}
        mute_events = _load_mute_events(history)
        for series in history.list_series(probes, targets):
            results = history.list_results(series)
            intervals = _build_intervals(((result.run, result.level) for result in results), times)
            events = [
                *_iter_identity_events(results, times),
                *_build_baseline_events(results, times),
                *mute_events[series.key],
            ]
            probe_rows.append(
                TimelineRow(probe=series.probe, target=series.target, intervals=intervals, events=events)
            )
            suite_levels[series.target].update((result.run, result.suite_level) for result in results)
        transitions = {
            target: ModelCheckState.from_json(history.load_state(build_state_key(target))).transitions
            for target in suite_levels
        }
    for row in probe_rows:
        if row.probe == MODEL_PROBE:
            row.events += _build_model_events(transitions.pop(row.target))
    model_rows = [
        _build_model_row(target, transitions[target], sorted(suite_levels[target]), times)
        for target in transitions
        if transitions[target]
    ]
    suite_rows = [
        TimelineRow(probe=None, target=target, intervals=_build_intervals(sorted(levels.items()), times))
        for target, levels in suite_levels.items()
        if set(levels.values()) != {"pass"}
    ]
    return Timeline(
        label=label,
        runs=len(runs),
        first=min(times.values()),
        last=max(times.values()),
        rows=sorted(
            [*suite_rows, *model_rows, *probe_rows], key=lambda row: _rank_row(row, runs[-1]), reverse=True
        ),
        commits=_build_commit_events(runs),
    )


def _rank_row(row: TimelineRow, last_run: Run) -> tuple[int, bool]:
    """A probe that was not in `last_run` ranks as passing."""
    latest = row.intervals[-1]
    return SEVERITY[latest.level] if latest.last == last_run.started_at else 0, len(row.intervals) > 1


def _build_intervals(run_levels: Iterable[tuple[int, Level]], times: RunTimes) -> list[LevelInterval]:
    groups = ((level, [run for run, _ in group]) for level, group in groupby(run_levels, itemgetter(1)))
    return [
        LevelInterval(level=level, first=times[runs[0]], last=times[runs[-1]], runs=len(runs))
        for level, runs in groups
    ]


def _iter_identity_events(results: Sequence[Result], times: RunTimes) -> Iterator[TimelineEvent]:
    for field, label in _IDENTITY_LABELS.items():
        run_values = ((result.run, value) for result in results if (value := getattr(result, field)))
        groups = [list(group) for _, group in groupby(run_values, itemgetter(1))]
        for previous, current in pairwise(groups):
            if max(len(previous), len(current)) >= MIN_STABLE_RUNS or len(groups) <= MIN_STABLE_RUNS:
                (_, old_value), (run, new_value) = previous[0], current[0]
                detail = f"{label} changed from {old_value} to {new_value}"
                yield TimelineEvent(kind="identity", at=times[run], detail=detail)


def _build_model_row(
    target: str, transitions: Sequence[ModelTransition], runs: Sequence[int], times: RunTimes
) -> TimelineRow:
    """For a target with probes, whose model check has no series in history."""

    def get_level(run: int) -> Level:
        index = bisect(transitions, times[run], key=attrgetter("at"))
        return "warn" if index and transitions[index - 1].changed else "pass"

    intervals = _build_intervals(((run, get_level(run)) for run in runs), times)
    return TimelineRow(
        probe=MODEL_PROBE, target=target, intervals=intervals, events=_build_model_events(transitions)
    )


def _build_model_events(transitions: Sequence[ModelTransition]) -> list[TimelineEvent]:
    details = {True: "the model changed", False: "the model matches its reference again"}
    return [
        TimelineEvent(kind="identity", at=transition.at, detail=details[transition.changed])
        for transition in transitions
    ]


def _build_baseline_events(results: Sequence[Result], times: RunTimes) -> list[TimelineEvent]:
    return [
        TimelineEvent(kind="baseline", at=times[current.run], detail=f"baseline v{current.baseline_version}")
        for previous, current in pairwise(result for result in results if result.baseline_digest)
        if (previous.baseline_version, previous.baseline_digest)
        != (current.baseline_version, current.baseline_digest)
    ]


def _build_commit_events(runs: Sequence[Run]) -> list[TimelineEvent]:
    return [
        TimelineEvent(kind="commit", at=current.started_at, detail=f"commit {current.commit:.7}")
        for previous, current in pairwise(run for run in runs if run.commit)
        if previous.commit != current.commit
    ]


def _load_mute_events(history: HistoryView) -> dict[ProbeTargetKey, list[TimelineEvent]]:
    events = defaultdict(list)
    for change in parse_mute_changes(history.load_state(MUTES_KEY)):
        detail = f"muted until {change.until}" if change.until else "mute ended"
        event = TimelineEvent(kind="mute", at=datetime.fromisoformat(change.at), detail=detail)
        events[change.probe, change.target].append(event)
    return events
