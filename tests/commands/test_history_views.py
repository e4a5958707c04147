"""status, history and timeline, on histories written through the store."""

import re
from datetime import UTC, datetime, timedelta
from xml.etree import ElementTree

import pytest

from stillsane.commands.status import read_status
from stillsane.commands.timeline import build_timeline
from stillsane.core.report import Measurement, Problem, SuiteFinding
from stillsane.core.sample import Sample
from stillsane.render.svg import render_svg
from stillsane.store.history import History, ProbeRecord
from tests.cli.support import build_probe_configs, capture_baselines
from tests.github.shop import Shop
from tests.render.examples import BAND, build_report, build_result

TODAY = datetime.now(UTC).replace(microsecond=0) - timedelta(hours=2)
LEVELS = {".": "pass", "w": "warn", "D": "drift", "x": "error"}


def get_day(number):
    """Day 0 is today, and day -1 yesterday."""
    return TODAY + timedelta(days=number)


def record_run(state, number, *probes, fingerprint="fp_a", **fields):
    run = build_report(
        *probes, run_id=f"{fields.get('label', 'day')}{number}", started_at=get_day(number), **fields
    )
    answers = [Sample(model_id="m", fingerprint=fingerprint)]
    records = {
        (probe.probe, probe.target): ProbeRecord.from_result(
            run, probe, answers, f"digest{probe.baseline_version}"
        )
        for probe in probes
    }
    History(state).insert_run(run, records)


def record_days(state, **levels_by_probe):
    """One letter of LEVELS for each day up to today."""
    days = list(zip(*levels_by_probe.values(), strict=True))
    for number, letters in enumerate(days, start=1 - len(days)):
        probes = [
            build_result(name, LEVELS[letter]) for name, letter in zip(levels_by_probe, letters, strict=True)
        ]
        record_run(state, number, *probes)


@pytest.fixture
def two_weeks(workspace):
    """A recapture on day -9, a new fingerprint with drift on day -3, and a commit on day -1."""
    for number in range(-13, 1):
        swapped = number >= -3
        length = Measurement(
            signal="length_chars", observed=96 if swapped else 43, baseline=43, band=BAND, z=0
        )
        record_run(
            workspace.state,
            number,
            build_result("greet", baseline_version=1 + (number >= -9)),
            build_result("invoice", "drift" if swapped else "pass", readings=[length]),
            fingerprint="fp_b" if swapped else "fp_a",
            commit=("b" if number >= -1 else "a") * 40,
        )
    record_run(workspace.state, 0, build_result("other", "error"), label="staging")
    return workspace


def test_status_with_drift_is_healthy(two_weeks):
    process = two_weeks.run("status", "--strict", "--expect-every", "24h")
    assert process.returncode == 0
    assert process.stdout.startswith("The canary is alive")
    assert re.search(r"Last run +DRIFT, 2 hours ago.*\n +Last clean +4 days ago", process.stdout)
    assert re.search(r"invoice +prod +DRIFT +▁{10}█{4}", process.stdout)


def test_status_when_overdue_or_in_outage_fails_only_with_strict(two_weeks):
    assert two_weeks.run_json("status", "--expect-every", "1h")["overdue"]
    assert two_weeks.run("status", "--expect-every", "1h").returncode == 0
    assert two_weeks.run("status", "--expect-every", "1h", "--strict").returncode == 2
    outage = two_weeks.run("status", "--label", "staging", "--strict")
    assert outage.returncode == 2
    assert "could not measure 1 probe: other" in outage.stdout


def test_status_with_no_run_or_a_failed_start_is_unhealthy(tmp_path):
    assert not read_status(tmp_path).healthy
    assert not list(tmp_path.iterdir())
    record_run(tmp_path, 0, level="error", error=Problem(problem="No key.", fix="Set it."))
    assert [item.problem for item in read_status(tmp_path).problems] == ["The last attempt could not start."]


def test_status_with_drift_and_an_error_is_unhealthy(tmp_path):
    record_days(tmp_path, a=".D", b=".x")
    assert not read_status(tmp_path).healthy


def test_status_after_two_recoveries_lists_the_probe_as_flaky(tmp_path):
    record_days(tmp_path, once="..xxx...", twice=".w...x..", steady="........", broken="...DDDDD")
    assert [item.probe for item in read_status(tmp_path).flaky] == ["twice"]


def test_history_with_each_filter_lists_runs_probes_or_signals(two_weeks):
    runs = two_weeks.run_json("history", "--limit", 5)["runs"]
    assert [run["run_id"] for run in runs] == ["day-4", "day-3", "day-2", "day-1", "day0"]
    assert [[item["probe"] for item in run["probes"]] for run in runs[:2]] == [[], ["invoice"]]
    assert "cost_usd" not in runs[0]

    assert re.search(
        r"day-10 +PASS +v1 .*\n +day-9 +PASS +v2", two_weeks.run("history", "--probe", "greet").stdout
    )
    assert re.search(r"invoice +prod +length_chars +14", two_weeks.run("history", "--signals").stdout)
    series = two_weeks.run("history", "--probe", "invoice", "--target", "prod", "--signal", "length_chars")
    assert re.search(r"day-4 +43 .*\n +day-3 +96 +43 +39 to 47 \(floor\)", series.stdout)


def test_history_with_label_excludes_other_labels(two_weeks):
    assert [run["run_id"] for run in two_weeks.run_json("history", "--label", "staging")["runs"]] == [
        "staging0"
    ]
    assert [row.probe for row in build_timeline(two_weeks.state, "staging").rows] == ["other"]
    assert read_status(two_weeks.state).last_run.run_id == "day0"


@pytest.mark.parametrize(
    ("command", "fix"),
    [
        ("history --label stagin", "Did you mean `staging`?"),
        ("history --signal length", "Did you mean `length_chars`?"),
        ("history --run last", "never in the Actions cache"),
        ("timeline --probe invoic", "Did you mean `invoice`?"),
        ("status --expect-every daily", "24h"),
        ("status --state-dir nowhere", "history.sqlite"),
    ],
)
def test_command_with_invalid_argument_exits_3_with_a_fix(two_weeks, command, fix):
    process = two_weeks.run(*command.split())
    assert process.returncode == 3
    assert fix in process.stderr


def test_status_with_corrupt_history_names_it_and_leaves_it(workspace):
    workspace.state.mkdir()
    (workspace.state / "history.sqlite").write_bytes(b"not a database" * 100)
    process = workspace.run("status")
    assert (process.returncode, "history.sqlite is corrupt" in process.stderr) == (3, True)
    assert (workspace.state / "history.sqlite").read_bytes() == b"not a database" * 100


def test_timeline_marks_identity_baseline_and_commit_changes(two_weeks):
    timeline = two_weeks.run_json("timeline", "--svg", "out/timeline.svg")
    invoice, greet = timeline["lanes"]

    def list_events(events):
        return [(datetime.fromisoformat(event["at"]), event["detail"]) for event in events]

    assert [(interval["level"], interval["runs"]) for interval in invoice["spells"]] == [
        ("pass", 10),
        ("drift", 4),
    ]
    assert list_events(invoice["marks"]) == [(get_day(-3), "fingerprint changed from fp_a to fp_b")]
    assert (get_day(-9), "baseline v2") in list_events(greet["marks"])
    assert list_events(timeline["commits"]) == [(get_day(-1), "commit bbbbbbb")]

    svg = ElementTree.parse(two_weeks.path / "out/timeline.svg")
    [drift] = [line for line in svg.iterfind("{*}line") if line.get("class") == "interval drift"]
    markers = {
        marker.find("{*}path").get("class"): marker.get("x") for marker in svg.iterfind("{*}svg[{*}path]")
    }
    assert drift.get("x1") == markers["identity"] < markers["commit"] < drift.get("x2")
    assert "DRIFT for 4 runs" in two_weeks.run("timeline").stdout


def test_timeline_with_rotating_fingerprints_marks_none(tmp_path):
    for number in range(-9, 1):
        record_run(tmp_path, number, build_result(), fingerprint=f"fp{number % 4}")
    assert build_timeline(tmp_path, None).rows[0].events == []


def test_timeline_with_suite_finding_adds_a_row(tmp_path):
    record_run(tmp_path, -1, build_result())
    record_run(
        tmp_path, 0, build_result(), suite=[SuiteFinding(target="prod", level="drift", moved=[], probes=[])]
    )
    row = build_timeline(tmp_path, None).rows[0]
    assert (row.format_name(with_target=False), row.intervals[-1].level) == ("all probes together", "drift")


def test_svg_of_long_history_shows_a_single_drift_run(tmp_path):
    record_run(tmp_path, -5000, build_result())
    record_days(tmp_path, extract_invoice=".D..")
    assert "DRIFT for 1 run" in render_svg(build_timeline(tmp_path, None))


@pytest.mark.parametrize(
    ("letters", "expected"),
    [
        ("..w..x..", 0),
        (".DDD.D..", 1),
        (".D..D...", 2),
        (".Dx.xD..", 1),
        (".xx.....", 1),
        (".xxDxx..", 2),
        ("x.x.x.x.x...", 1),
        ("xx.xx.D", 3),
    ],
)
def test_month_summary_for_each_run_sequence_counts_incidents(tmp_path, letters, expected):
    record_days(tmp_path, a=letters)
    assert read_status(tmp_path).last_30_days.incidents == expected


def test_month_summary_with_older_and_labelled_runs_totals_only_its_own_period(cli):
    priced = {"calls": 10, "cost_usd": 0.25, "cost_known_calls": 10}
    record_run(cli.state, -31, build_result(level="drift"), **priced)
    record_run(cli.state, -29, build_result(), **priced)
    record_run(cli.state, -1, build_result(level="drift"), **priced, cost_estimated=True)
    record_run(cli.state, 0, build_result(level="drift"), calls=4)
    record_run(cli.state, 0, build_result(), label="staging", **priced)

    assert cli.run_json("status")["last_30_days"] == {
        "runs": 3,
        "incidents": 1,
        "calls": 24,
        "cost_usd": 0.5,
        "cost_known_calls": 20,
        "cost_estimated": True,
    }
    text = " ".join(cli.run("status").stdout.split())
    assert "Last 30 days 3 runs, 1 incident, 24 calls, $0.50 (estimate) for the 20 with a known cost" in text
    assert f"history begins on {TODAY:%Y-%m-%d}" in " ".join(
        cli.run("status", "--label", "staging").stdout.split()
    )


def test_timeline_with_muted_probe_marks_the_start_and_end_of_the_mute(cli, time_machine):
    time_machine.move_to("2030-03-01T06:00:00+00:00", tick=False)
    capture_baselines(cli, "a", "b")
    cli.run("check")
    cli.write_config(
        {"probes": [*build_probe_configs("a", mute_until="2030-03-04"), *build_probe_configs("b")]}
    )
    for day in (2, 3, 6):
        time_machine.move_to(f"2030-03-0{day}T06:00:00+00:00", tick=False)
        cli.run("check")

    muted, other = cli.run_json("timeline", "--svg", "timeline.svg")["lanes"]

    assert [(event["kind"], event["at"][:10], event["detail"]) for event in muted["marks"]] == [
        ("mute", "2030-03-02", "muted until 2030-03-04"),
        ("mute", "2030-03-06", "mute ended"),
    ]
    assert other["marks"] == []
    assert len(ElementTree.parse(cli.path / "timeline.svg").findall("{*}svg/{*}path[@class='mute']")) == 2
    assert "muted until 2030-03-04" in cli.run("timeline").stdout


def test_job_summary_of_scheduled_check_gives_the_last_30_days(tmp_path):
    with Shop(tmp_path) as shop:
        shop.dispatch(command="baseline", deliver="commit")
        clean_job = shop.run()
        shop.set_drift("invoice")
        drift_job = shop.run()
        pull_request_job = shop.run("pull_request", pull=shop.open_pull_request())

    call_count = clean_job.report["calls"] + drift_job.report["calls"]
    assert f"**Last 30 days:** 2 runs, 1 incident, {call_count} calls, cost unknown" in drift_job.summary
    assert "Last 30 days" not in pull_request_job.summary
