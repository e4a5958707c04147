"""`check` and `watch`: verdicts, flags and exit codes."""

import json
from itertools import count

import pytest

from tests.cli.support import (
    build_probe_configs,
    capture_baselines,
    cycle_replies,
    get_probe_levels,
    get_signal_levels,
    reply_to_probe,
)
from tests.fakes.provider import Reply


def test_check_unchanged_endpoint_passes_at_first_stage(cli):
    capture_baselines(cli, "a", "b")

    report = cli.run_json("check")

    assert (report["level"], report["exit_code"], report["calls"]) == ("pass", 0, 4)
    assert "cost_usd" not in report
    assert cli.run("check", "--markdown").stdout.startswith("## ")


def test_check_with_drift_and_error_exits_1_and_reports_both(cli):
    capture_baselines(cli, "changed", "broken", "same")
    replies = {"changed": "Something else", "broken": Reply("no such tool", status=400), "same": "OK"}
    cli.provider.answer = replies.get

    report = cli.run_json("check", "--html", "out/report.html")

    assert report["exit_code"] == 1
    assert get_probe_levels(report) == {"changed": "drift", "broken": "error", "same": "pass"}
    assert "no such tool" in report["probes"][1]["error"]["quote"]
    assert "Something" in (cli.path / "out/report.html").read_text()
    assert get_probe_levels(cli.run_json("check", "--probe", "same", "--target", "prod")) == {"same": "pass"}


def test_check_unwritable_html_path_retains_verdict(cli):
    capture_baselines(cli, "a")
    cli.provider.answer = cycle_replies("Something else")

    (cli.path / "a-file").touch()

    process = cli.run("check", "--html", "a-file/report.html")

    assert (process.returncode, process.stdout[:5]) == (1, "DRIFT")
    assert "not written" in process.stderr


def test_check_fail_on_selects_exit_code(cli):
    capture_baselines(cli, "a")
    cli.provider.answer = cycle_replies("Something else")

    choices = ("content", "tools,contract", "none")
    assert [cli.run("check", "--fail-on", choice).returncode for choice in choices] == [1, 2, 0]


def test_check_request_edit_is_stale_and_scoring_edit_is_not(cli):
    capture_baselines(cli, "edited", "rescored")
    rescored = build_probe_configs("rescored", checks=[{"contains": "OK"}], baseline_samples=30)
    cli.write_config({"probes": build_probe_configs("edited", system="Be brief.") + rescored})

    report = cli.run_json("check")

    assert (report["exit_code"], get_probe_levels(report)) == (3, {"edited": "error", "rescored": "pass"})
    assert "`system`" in report["probes"][0]["error"]["problem"]
    assert {request.prompt for request in cli.provider.requests} == {"rescored"}


def test_check_against_stale_caps_verdicts_and_writes_no_history_or_alert(cli):
    capture_baselines(cli, "edited", "failing", "same")
    cli.run("check")
    history = (cli.state / "history.sqlite").read_bytes()
    config = {
        "probes": [{"id": "edited", "prompt": "reworded"}, *build_probe_configs("failing", "same", "new")],
        "alerts": {"webhook": f"{cli.provider.origin}/hook"},
    }
    cli.write_config(config)
    cli.provider.answer = {"reworded": "Different", "failing": Reply(status=400), "same": "OK"}.get

    report = cli.run_json("check", "--against-stale")

    assert (report["exit_code"], report["level"], report["indicative"]) == (2, "warn", True)
    assert [(result["level"], result["uncapped_level"]) for result in report["probes"]] == [
        ("warn", "drift"),
        ("warn", "error"),
        ("pass", "pass"),
        ("warn", "error"),
    ]
    assert report["probes"][0]["edits"] == [{"field": "prompt", "before": "edited", "now": "reworded"}]
    assert {level for _, level in get_signal_levels(report["probes"][0])} == {"warn"}
    assert cli.run("check", "--against-stale", "--fail-on", "content").returncode == 1
    assert cli.run("check", "--against-stale", "--probe", "same").returncode == 0
    assert (cli.state / "history.sqlite").read_bytes() == history
    assert cli.run_json("history", "--run", "last")["run_id"] == cli.run_json("history")["runs"][-1]["run_id"]
    assert not [request for request in cli.provider.requests if request.path == "/hook"]


def test_check_failed_calls_are_replaced_unless_most_fail(cli):
    capture_baselines(
        cli, "a", check_samples=8, config={"targets": [cli.build_target(retries=0, concurrency=1)]}
    )

    cli.provider.answer = cycle_replies(*["OK"] * 7, Reply(status=500))
    one_failure = cli.run_json("check")
    cli.provider.answer = cycle_replies("OK", *[Reply(status=500)] * 7)
    mostly_failed = cli.run_json("check")

    assert (one_failure["exit_code"], mostly_failed["exit_code"]) == (0, 3)
    assert one_failure["probes"][0]["samples"] == 8
    assert "after a failed call: 1 of 8 now" in one_failure["probes"][0]["moved"][0]["detail"]


def test_check_exhausted_budget_reports_unmeasured_probes(cli):
    cli.provider.answer = cycle_replies(Reply("OK", cost_usd=0.01))
    capture_baselines(cli, "a", "b", "c")

    by_calls, by_cost = cli.run_json("check", "--max-calls", 4), cli.run_json("check", "--max-cost", 0.025)

    assert (by_calls["calls"], get_probe_levels(by_calls)) == (4, {"a": "pass", "b": "pass", "c": "error"})
    assert "--max-calls" in json.dumps(by_calls["probes"][2]["error"])
    assert (by_cost["exit_code"], get_probe_levels(by_cost)["c"]) == (3, "error")


def test_check_with_label_uses_separate_history(cli):
    capture_baselines(cli, "a")
    cli.provider.answer = cycle_replies("Something else")
    cli.run("check", "--label", "staging")
    cli.provider.answer = cycle_replies("OK")

    unlabelled, staging = cli.run_json("check"), cli.run_json("check", "--label", "staging")

    assert (unlabelled["probes"][0]["recent_levels"], unlabelled["calls"]) == (["pass"], 2)
    assert staging["probes"][0]["recent_levels"] == ["drift", "pass"]
    assert staging["calls"] > 2


def test_check_redact_pattern_added_after_capture_passes(cli):
    cli.provider.answer = cycle_replies("Call 555-0100 about accounts")
    capture_baselines(cli, "a")
    cli.write_config({"probes": build_probe_configs("a"), "redact": [r"\d{3}-\d{4}"]})

    report = cli.run_json("check")

    assert report["level"] == "pass"
    assert "555-0100" not in json.dumps(report)


def test_check_with_judge_reports_explanation_and_counts_its_call(cli):
    capture_baselines(cli, "a", config={"judge": {"base_url": "${PROVIDER_URL}", "model": "judge"}})
    cli.provider.answer = lambda prompt: "No" if prompt == "a" else '{"explanation": "It now declines."}'

    report = cli.run_json("check")

    assert (report["level"], report["probes"][0]["judge"]) == ("drift", "It now declines.")
    assert report["calls"] == report["probes"][0]["samples"] + 1


def test_watch_after_drift_or_invalid_config_continues(cli, monkeypatch):
    capture_baselines(cli, "a")
    sleep_durations = []

    def simulate_sleep(seconds):
        sleep_durations.append(seconds)
        cli.provider.answer = reply_to_probe("a", "Something else")
        if len(sleep_durations) == 2:
            cli.write_config({"probes": []})
        if len(sleep_durations) == 3:
            raise KeyboardInterrupt

    assert cli.run("watch", "--once").returncode == 0
    monkeypatch.setattr("stillsane.cli.run.sleep", simulate_sleep)
    process = cli.run("watch", "--interval", "1h")

    assert process.returncode == 130
    assert [line.split(":")[0] for line in process.stdout.splitlines() if "probe" in line][:2] == [
        "PASS",
        "DRIFT",
    ]
    assert "no probes" in process.stderr
    assert all(0 < duration <= 3600 for duration in sleep_durations)


def test_check_rotating_fingerprints_pass(cli):
    call_counter = count()
    cli.provider.answer = lambda prompt: Reply("OK", fingerprint=f"fp_{next(call_counter) % 53}")
    capture_baselines(cli, "a", "b", config={"targets": [cli.build_target(concurrency=1)]})

    assert cli.run_json("check")["level"] == "pass"


@pytest.mark.parametrize(
    ("target", "alerts", "level", "exit_code"),
    [
        ({}, {}, "warn", 2),
        ({}, {"fail_on_warn": True}, "warn", 1),
        ({"escalate_fingerprint": True}, {}, "drift", 1),
    ],
)
def test_check_replaced_constant_fingerprint_is_reported(cli, target, alerts, level, exit_code):
    cli.provider.answer = cycle_replies(Reply("OK", fingerprint="fp_old"))
    capture_baselines(cli, "a", config={"targets": [cli.build_target(**target)], "alerts": alerts})
    cli.provider.answer = cycle_replies(Reply("OK", fingerprint="fp_new"))

    report = cli.run_json("check")

    assert (report["exit_code"], get_signal_levels(report["probes"][0])) == (
        exit_code,
        {("fingerprint", level)},
    )
    assert "from fp_old to fp_new" in report["probes"][0]["moved"][0]["detail"]


def test_check_known_model_mix_passes_and_new_model_is_provider_drift(cli):
    cli.provider.answer = cycle_replies(
        Reply("OK", model="big"), Reply("OK", model="small"), Reply("OK", model="big")
    )
    capture_baselines(cli, "a", "b")
    unchanged = cli.run_json("check")
    cli.provider.answer = cycle_replies(Reply("OK", model="tiny"))

    swapped = cli.run_json("check")

    assert (unchanged["level"], swapped["level"]) == ("pass", "drift")
    assert swapped["probes"][0]["origin"]["cause"] == "provider"


def test_check_latency_warns_only_after_two_consecutive_large_increases(cli, simulated_time):
    capture_baselines(cli, "a", config={"targets": [cli.build_target(concurrency=8)]})
    cli.provider.answer = cycle_replies(Reply("OK", delay_s=0.02))
    small_delay_levels = [cli.run_json("check")["level"] for _ in range(2)]
    cli.provider.answer = cycle_replies(Reply("OK", delay_s=1.2))

    first_slow_run, second_slow_run = cli.run_json("check"), cli.run_json("check")

    assert (small_delay_levels, first_slow_run["level"], second_slow_run["exit_code"]) == (
        ["pass", "pass"],
        "pass",
        2,
    )
    assert get_signal_levels(second_slow_run["probes"][0]) == {("latency", "warn")}


def test_status_muted_probe_with_error_passes_until_mute_expires(cli):
    capture_baselines(cli, "a")
    for until, exit_code in (("2999-01-01", 0), ("2020-01-01", 2)):
        cli.write_config(
            {"probes": [*build_probe_configs("a"), *build_probe_configs("new", mute_until=until)]}
        )
        cli.run("check")
        process = cli.run("status", "--strict")
        assert (process.returncode, f"ERROR, muted until {until}" in process.stdout) == (
            exit_code,
            exit_code == 0,
        )
