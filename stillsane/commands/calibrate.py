"""`calibrate`: the rate of transient alarms against its budget, and each probe's cost, noise and findings."""

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby, pairwise
from statistics import median
from typing import Literal

from pydantic import BaseModel
from scipy.special import bdtrc

from stillsane.commands.history import Selection
from stillsane.config.schema.config import Thresholds
from stillsane.core.formatting import format_count, format_dollars, format_list, format_number
from stillsane.core.report import SCHEMA_VERSION, Level, select_worst_level
from stillsane.render.document import Document, Fact, Section, Table
from stillsane.store.queries import (
    HistoryView,
    ProbeSeries,
    Result,
    Run,
    build_no_runs_error,
    get_probe_usage,
    open_history,
)

RECENT_RUN_COUNT = 90
# The rate is over budget if the binomial p-value of the transient alarms is below this.
OVER_BUDGET_P_VALUE = 0.05
# A probe is noisy with this many transient findings, in this fraction of its runs.
MIN_NOISY_COUNT, MIN_NOISY_FRACTION = 2, 0.05
# It is costly at this multiple of the median probe's cost, if it has found nothing in this many runs.
MIN_COSTLY_RATIO, MIN_COSTLY_RUNS = 3, 10

_ADVICE_BY_VERDICT = {
    "noisy": "If the answers were fine, let normal span more days with `stillsane baseline --extend`, "
    "`ignore` what varies, or set `mute_until`.",
    "costly": "Shorten the request, or give the others a tag and check these less often.",
}


class SignalHeadroom(BaseModel):
    signal: str
    runs: int
    outside_band: int
    largest_z: float


class ProbeStats(BaseModel):
    probe: str
    target: str
    runs: int
    calls_per_run: float
    cost_per_run_usd: float | None = None
    # Transient findings: those that were gone by the next run, under the same baseline.
    blips: int
    # The other findings, by their worst level. Consecutive runs count once.
    lasting_warnings: int
    lasting_drifts: int
    verdict: Literal["noisy", "costly"] | None = None
    alarms: int
    # The smallest p-value of any run, divided by the one that means DRIFT.
    headroom: float
    signals: list[SignalHeadroom]


class Calibration(BaseModel):
    schema_version: int = SCHEMA_VERSION
    runs: int
    drift_runs: int
    warn_runs: int
    alarms: int
    # The alarms that were gone by the next run, with no new baseline. Only these count in `alarm_rate`.
    transient_alarms: int
    alarm_rate: float
    false_alarm_rate: float
    over_budget: bool
    probes: list[ProbeStats]


def compute_calibration(selection: Selection, thresholds: Thresholds) -> Calibration:
    with open_history(selection.history_dir, selection.label) as history:
        all_runs = history.list_runs(RECENT_RUN_COUNT)
        if not all_runs:
            raise build_no_runs_error(history)
        since = all_runs[0].number
        results = {
            series: [
                result for result in history.list_results(series, since=since) if result.level != "error"
            ]
            for series in history.list_series((), ())
        }
        probes = [
            stats
            for series in history.list_series(selection.probes, selection.targets)
            if (stats := _compute_probe_stats(history, series, results[series], since))
        ]
    runs = [run for run in all_runs if run.level != "error"]
    levels = [run.level for run in runs]
    accepted_runs = {
        result.run
        for series_results in results.values()
        for result, following in pairwise(series_results)
        if "drift" in (result.level, result.suite_level)
        and result.baseline_digest != following.baseline_digest
    }
    alarm_count, transient_count = _count_alarms(levels), _count_transient_alarms(runs, accepted_runs)
    # While a drift lasts, a run cannot raise a new alarm.
    trial_count = max(len(levels) - levels.count("drift") + alarm_count, 1)
    p_value = bdtrc(transient_count - 1, trial_count, thresholds.false_alarm_rate)
    return Calibration(
        runs=len(levels),
        drift_runs=levels.count("drift"),
        warn_runs=levels.count("warn"),
        alarms=alarm_count,
        transient_alarms=transient_count,
        alarm_rate=transient_count / trial_count,
        false_alarm_rate=thresholds.false_alarm_rate,
        over_budget=bool(p_value < OVER_BUDGET_P_VALUE),
        probes=_rank_probes(probes),
    )


def describe_calibration(result: Calibration, *, verbose: bool = False) -> Document:
    facts = [
        Fact("Runs", f"{result.runs} measured: {result.drift_runs} DRIFT, {result.warn_runs} WARN"),
        Fact("Alarms", f"{result.alarms}, of which {result.transient_alarms} transient"),
        Fact("Alarm rate", f"{result.alarm_rate:.1%}, against a budget of {result.false_alarm_rate:.1%}"),
    ]
    sections = [Section(None, "", facts)]
    notes = [
        "The rate counts alarms that were gone by the next run. One that lasted or was accepted is not noise."
    ]
    if result.probes:
        sections.append(Section(None, "Probes", [_build_probe_table(result.probes)]))
        notes.append("`noise` counts the findings that were gone by the next run, and `findings` the others.")
    if verbose:
        sections.append(Section(None, "Signals", [_build_signal_table(result.probes)]))
        notes.append(
            "Headroom is a probe's least p-value over the one that means DRIFT. A band decides nothing."
        )
    steps = ["Read the runs that alarmed. `stillsane history` lists them, and `--run ID` shows answers."]
    steps *= result.over_budget
    for verdict, advice in _ADVICE_BY_VERDICT.items():
        if names := list(dict.fromkeys(stats.probe for stats in result.probes if stats.verdict == verdict)):
            steps.append(f"{verdict.title()}: {format_list(names)}. {advice}")
    conclusion = "more than the budget explains" if result.over_budget else "within the budget"
    counts = (
        f"{format_count(result.transient_alarms, 'transient alarm')} in {format_count(result.runs, 'run')}"
    )
    return Document(
        "warn" if result.over_budget else None, f"{counts}, {conclusion}", sections, notes, "", steps
    )


def _count_alarms(levels: Sequence[Level]) -> int:
    """DRIFT on consecutive runs is one alarm."""
    return sum(previous != "drift" == level for previous, level in pairwise(["pass", *levels]))


def _count_transient_alarms(runs: Sequence[Run], accepted_runs: Collection[int]) -> int:
    """An alarm in the last run may still last, so it is not counted."""
    groups = [list(group) for _, group in groupby(runs, lambda run: run.level == "drift")]
    return sum(
        first.level == "drift" and not others and first.number not in accepted_runs
        for first, *others in groups[:-1]
    )


def _compute_probe_stats(
    history: HistoryView, series: ProbeSeries, results: Sequence[Result], since: int
) -> ProbeStats | None:
    if (headroom := history.get_min_headroom(series, since)) is None:
        return None
    findings = list(_iter_findings(results))
    return ProbeStats(
        probe=series.probe,
        target=series.target,
        runs=len(results),
        **get_probe_usage(history, series, since)._asdict(),
        blips=sum(is_transient for _, is_transient in findings),
        lasting_warnings=findings.count(("warn", False)),
        lasting_drifts=findings.count(("drift", False)),
        alarms=_count_alarms([result.level for result in results]),
        headroom=headroom,
        signals=[SignalHeadroom(**row) for row in history.list_band_stats(series, since)],
    )


def _iter_findings(results: Sequence[Result]) -> Iterator[tuple[Level, bool]]:
    """Yield the worst level of each sequence of runs that did not pass, and whether it was transient."""
    for _, baseline_results in groupby(results, key=lambda result: result.baseline_digest):
        levels = (result.level for result in baseline_results)
        groups = [list(group) for _, group in groupby(levels, key="pass".__eq__)]
        for number, group in enumerate(groups, start=1):
            if group[0] != "pass":
                yield select_worst_level(group), len(group) == 1 and number < len(groups)


def _rank_probes(probes: list[ProbeStats]) -> list[ProbeStats]:
    """Set each `verdict`, and sort by alarms, then by noise, then by cost."""
    is_priced = all(stats.cost_per_run_usd is not None for stats in probes)

    def get_cost(stats: ProbeStats) -> float:
        return (stats.cost_per_run_usd or 0) if is_priced else stats.calls_per_run

    median_cost = median(list(map(get_cost, probes)) or [0])
    for stats in probes:
        is_idle = stats.runs >= MIN_COSTLY_RUNS and not stats.lasting_warnings + stats.lasting_drifts
        if stats.blips >= max(MIN_NOISY_COUNT, MIN_NOISY_FRACTION * stats.runs):
            stats.verdict = "noisy"
        elif get_cost(stats) >= MIN_COSTLY_RATIO * median_cost > 0 and is_idle:
            stats.verdict = "costly"
    return sorted(
        probes, key=lambda item: (-item.alarms, -item.blips, -item.lasting_warnings, -get_cost(item))
    )


def _build_probe_table(probes: Sequence[ProbeStats]) -> Table:
    has_one_target = len({stats.target for stats in probes}) == 1
    rows = []
    for stats in probes:
        lasting_counts = {"DRIFT": stats.lasting_drifts, "WARN": stats.lasting_warnings}
        rows.append(
            [
                stats.probe if has_one_target else f"{stats.probe} on {stats.target}",
                format_number(stats.calls_per_run, 2),
                "unknown" if stats.cost_per_run_usd is None else format_dollars(stats.cost_per_run_usd),
                f"{stats.blips} in {format_count(stats.runs, 'run')}",
                ", ".join(f"{count} {level}" for level, count in lasting_counts.items() if count) or "none",
                stats.verdict or "",
            ]
        )
    return Table(["probe", "calls a run", "cost a run", "noise", "findings", ""], rows)


def _build_signal_table(probes: Sequence[ProbeStats]) -> Table:
    rows = [
        [
            *(stats.probe, stats.target, f"{format_number(stats.headroom, 2)}×"),
            *(item.signal, f"{item.outside_band} of {item.runs}", f"{item.largest_z:.1f}"),
        ]
        for stats in probes
        for item in stats.signals
    ]
    return Table(["probe", "target", "headroom", "signal", "outside band", "largest z"], rows)
