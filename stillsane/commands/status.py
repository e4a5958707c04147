"""`status`: whether checks still run and can still measure, and the totals of the last 30 days."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, date, datetime, timedelta
from itertools import pairwise
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from stillsane.alerts import outages
from stillsane.alerts.identities import ProbeIdentityMap
from stillsane.alerts.incidents import RUNS_TO_RECOVER
from stillsane.config.project import Project, format_command
from stillsane.core.formatting import format_count, format_duration, format_list, format_timestamp
from stillsane.core.policy import build_problem
from stillsane.core.report import SCHEMA_VERSION, SEVERITY, Level, Problem
from stillsane.render import sentences
from stillsane.render.document import Block, Document, Fact, Section, Table
from stillsane.store.queries import HistoryView, Run, build_no_runs_error, open_history

RECENT_RUN_COUNT = 30
SUMMARY_DAYS = 30
MIN_FLAKY_RECOVERIES = 2
_MAX_TABLE_ROWS = 20


class ProbeHealth(BaseModel):
    probe: str
    target: str
    recent_levels: list[Level]
    last_run_at: datetime
    muted_until: date | None


class MonthSummary(BaseModel):
    """Totals over the checks of the last `SUMMARY_DAYS` days."""

    # Set if history begins within the period, as after the loss of a cache.
    history_begins_at: datetime | None
    runs: int
    incidents: int
    calls: int
    cost_usd: float | None
    cost_known_calls: int
    cost_estimated: bool


class Status(BaseModel):
    schema_version: int = SCHEMA_VERSION
    label: str | None
    checked_at: datetime
    level: Literal["pass", "warn"]
    # Drift does not affect this.
    healthy: bool
    overdue: bool
    problems: list[Problem]
    last_run: Run | None
    last_clean_run: Run | None
    recent_levels: list[Level]
    last_30_days: MonthSummary
    # By each probe's own last run.
    not_passing: list[ProbeHealth]
    flaky: list[ProbeHealth]


def read_status(
    history_dir: Path,
    label: str | None = None,
    expect_every_s: float | None = None,
    project: Project | None = None,
) -> Status:
    """Evaluate each probe by its own last run. With `project`, only the probes in its config count."""
    now = datetime.now(UTC).replace(microsecond=0)
    with open_history(history_dir, label) as history:
        runs = history.list_runs(RECENT_RUN_COUNT)
        clean_runs = history.list_runs(1, level="pass")
        probes = list(_iter_probe_health(history, runs, project)) if runs else []
        problems = [] if runs else [build_problem(build_no_runs_error(history))]
        month = summarize_month(history, project)

    if runs and expect_every_s is not None:
        problems += filter(None, [_check_overdue(runs[-1], probes, now, expect_every_s)])
    is_overdue = expect_every_s is not None and bool(problems)
    failed_ids = {
        probe.probe for probe in probes if probe.recent_levels[-1] == "error" and not probe.muted_until
    }
    if failed_ids or (runs and runs[-1].level == "error"):
        problems.append(_build_outage_problem(sorted(failed_ids), project))

    probes.sort(key=lambda probe: SEVERITY[probe.recent_levels[-1]], reverse=True)
    return Status(
        label=label,
        checked_at=now,
        level="warn" if problems else "pass",
        healthy=not problems,
        overdue=is_overdue,
        problems=problems,
        last_run=runs[-1] if runs else None,
        last_clean_run=clean_runs[0] if clean_runs else None,
        recent_levels=[run.level for run in runs],
        last_30_days=month,
        not_passing=[probe for probe in probes if probe.recent_levels[-1] != "pass"],
        flaky=list(filter(_is_flaky, probes)),
    )


def summarize_month(history: HistoryView, project: Project | None) -> MonthSummary:
    start = datetime.now(UTC) - timedelta(days=SUMMARY_DAYS)
    runs = history.list_runs(since=start)
    costs = [run.cost_usd for run in runs if run.cost_usd is not None]
    fail_on_warn = bool(project and project.config.alerts.fail_on_warn)
    return MonthSummary(
        history_begins_at=runs[0].started_at if runs and len(runs) == history.count_runs() else None,
        runs=len(runs),
        incidents=count_incidents([run.level for run in runs], fail_on_warn=fail_on_warn),
        calls=sum(run.calls for run in runs),
        cost_usd=round(sum(costs), 10) if costs else None,
        cost_known_calls=sum(run.cost_known_calls for run in runs),
        cost_estimated=any(run.cost_estimated for run in runs),
    )


def count_incidents(levels: Iterable[Level], *, fail_on_warn: bool) -> int:
    """Count the drift incidents and outages in consecutive runs, from the level of each whole run."""
    count, clean_run_count, outcomes = 0, RUNS_TO_RECOVER, ""
    is_outage = was_flaky = False
    for level in levels:
        if level == "drift" or (level == "warn" and fail_on_warn):
            count += clean_run_count >= RUNS_TO_RECOVER
            clean_run_count = 0
        elif level != "error":
            clean_run_count += 1
        # DRIFT outranks ERROR, so it does not show that an outage has ended.
        if is_outage and level == "drift":
            continue
        outcomes = outages.append_outcome(outcomes, failed=level == "error")
        was_flaky = (is_outage and was_flaky) or outages.is_flaky(outcomes)
        if is_outage:
            is_outage = not outages.is_outage_resolved(outcomes, was_flaky=was_flaky)
        else:
            is_outage = outages.is_outage_started(outcomes)
            count += is_outage
    return count


def _iter_probe_health(
    history: HistoryView, runs: Sequence[Run], project: Project | None
) -> Iterator[ProbeHealth]:
    """Without `project`, a probe that is in none of `runs` counts as removed."""
    all_series, first_run, mute_ends = history.list_series(), runs[0].number, {}
    if project:
        identities = ProbeIdentityMap(project)
        keys = (key for key in identities if not project.get_target(key[1]).candidate)
        mute_ends = {key: identities.get_mute_end(key) for key in keys}
        all_series, first_run = [series for series in all_series if series.key in mute_ends], 0
    for series in all_series:
        if results := history.list_results(series, since=first_run, limit=RECENT_RUN_COUNT):
            yield ProbeHealth(
                probe=series.probe,
                target=series.target,
                recent_levels=[result.level for result in results],
                last_run_at=history.get_start_time(results[-1].run),
                muted_until=mute_ends.get(series.key),
            )


def _is_flaky(probe: ProbeHealth) -> bool:
    recovery_count = sum(before != "pass" == after for before, after in pairwise(probe.recent_levels))
    return recovery_count >= MIN_FLAKY_RECOVERIES


def _check_overdue(
    last_run: Run, probes: Sequence[ProbeHealth], now: datetime, interval_s: float
) -> Problem | None:
    age_s = (now - last_run.started_at).total_seconds()
    expected = f"One is expected every {format_duration(interval_s)}."
    if age_s < -interval_s:
        timestamp = format_timestamp(last_run.started_at)
        return Problem(
            problem=f"The last run is dated {timestamp}, in the future, so its age is unknown.",
            fix="Set the clock of the machine that runs the checks.",
        )
    if age_s > interval_s:
        return Problem(
            problem=f"The last run was {format_duration(age_s)} ago. {expected}",
            fix="See whether the schedule is still enabled, and whether its runs fail before they measure.",
        )
    if overdue_ids := {
        probe.probe for probe in probes if (now - probe.last_run_at).total_seconds() > interval_s
    }:
        return Problem(
            problem=f"No recent run included {_format_probes(sorted(overdue_ids))}. {expected}",
            fix="See whether the schedule leaves them out. A schedule for a few probes needs its own label.",
        )
    return None


def _build_outage_problem(probe_ids: Sequence[str], project: Project | None) -> Problem:
    failed_step = f"measure {_format_probes(probe_ids)}" if probe_ids else "start"
    return Problem(
        problem=f"The last attempt could not {failed_step}.",
        fix=f"Run {format_command('check', project.path if project else None)} to see the cause.",
    )


def describe_status(status: Status) -> Document:
    facts: list[Block] = [Fact("Problem", problem.problem) for problem in status.problems]
    if status.label:
        facts.append(Fact("Label", status.label))
    if last_run := status.last_run:
        clean_run = status.last_clean_run
        facts += [
            Fact("Last run", f"{last_run.level.upper()}, {_format_age(last_run, status.checked_at)}"),
            Fact("Last clean", _format_age(clean_run, status.checked_at) if clean_run else "never"),
            Fact("Recent runs", sentences.format_recent_runs(status.recent_levels)),
            describe_month(status.last_30_days),
        ]
    tables = {
        "Not passing when last run": status.not_passing,
        "Flaky: failed, passed, and again": status.flaky,
    }
    return Document(
        None if status.healthy else "warn",
        _format_title(status),
        [
            Section(None, "", facts),
            *(Section(None, title, _build_table(probes)) for title, probes in tables.items() if probes),
        ],
        next_steps=[problem.fix for problem in status.problems],
    )


def describe_month(month: MonthSummary) -> Fact:
    text = "no runs"
    if month.runs:
        counts = f"{format_count(month.runs, 'run')}, {format_count(month.incidents, 'incident')}"
        text = f"{counts}, {sentences.format_usage(month)}"
    if month.history_begins_at:
        text += f"; history begins on {month.history_begins_at:%Y-%m-%d}"
    return Fact(f"Last {SUMMARY_DAYS} days", text)


def _format_title(status: Status) -> str:
    if status.healthy:
        return "The canary is alive"
    if status.last_run is None:
        return "the canary has not run"
    return "the canary is overdue" if status.overdue else "the canary could not measure"


def _format_probes(probe_ids: Sequence[str]) -> str:
    return f"{format_count(len(probe_ids), 'probe')}: {format_list(probe_ids)}"


def _format_age(run: Run, now: datetime) -> str:
    age = format_duration((now - run.started_at).total_seconds())
    return f"{age} ago ({format_timestamp(run.started_at)}, run {run.run_id})"


def _format_level(probe: ProbeHealth) -> str:
    level = probe.recent_levels[-1].upper()
    return f"{level}, muted until {probe.muted_until}" if probe.muted_until else level


def _build_table(probes: Sequence[ProbeHealth]) -> list[Block]:
    rows = [
        [probe.probe, probe.target, _format_level(probe), sentences.format_sparkline(probe.recent_levels)]
        for probe in probes[:_MAX_TABLE_ROWS]
    ]
    table = Table(["probe", "target", "now", "recent runs"], rows)
    omitted_count = len(probes) - len(rows)
    return [table, Fact("And", f"{omitted_count:,} more, which `--json` lists")] if omitted_count else [table]
