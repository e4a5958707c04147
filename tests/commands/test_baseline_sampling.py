"""`baseline` after a quota, an outage or an interrupt."""

import json
import shutil
import signal
import threading
from datetime import UTC, datetime, timedelta
from itertools import cycle
from pathlib import Path

import pytest

from stillsane.store import partial_baselines
from stillsane.store.partial_baselines import PARTIAL_BASELINES
from tests.cli.support import build_probe_configs, get_probe_levels, reply_to_probe
from tests.fakes.provider import Reply
from tests.fakes.quotas import DailyQuota, MeteredEndpoint

FIXTURE = Path(__file__).parents[1] / "fixtures/partial-baselines-1"


def count_samples(workspace):
    """Return the number of samples in each written baseline, by `probe/version`."""
    files = workspace.read_state_files("baselines").items()
    return {"/".join(path.split("/")[2:4]): data.count(b"\n") for path, data in files if "samples" in path}


@pytest.fixture
def quota(cli):
    """A daily quota, after a first day that left 20 of 40 answers missing."""
    quota = cli.provider.answer = DailyQuota(20)
    cli.write_config({"probes": build_probe_configs("a", "b")})
    assert cli.run("baseline").returncode == 3
    quota.remaining_count = 100
    return quota


def test_baseline_daily_quota_completes_on_the_second_day(cli, simulated_time):
    quota = cli.provider.answer = DailyQuota(20, delay_s=2)
    cli.write_config(
        {"targets": [cli.build_target(retry_backoff_s=1)], "probes": build_probe_configs("a", "b")}
    )
    cli.run_git("init")

    first_day = cli.run_json("baseline")

    assert (get_probe_levels(first_day), count_samples(cli)) == ({"a": "error", "b": "error"}, {})
    assert "`baseline_samples` (now 20)" in first_day["probes"][0]["error"]["fix"]
    assert "Kept 20 answers" in first_day["notes"][-1]
    assert cli.run_git("status", "--porcelain") == "?? stillsane.yaml"

    quota.start_next_day()
    second_day = cli.run_json("baseline")

    assert (second_day["exit_code"], count_samples(cli)) == (0, {"a/v1": 20, "b/v1": 20})
    assert quota.answer_counts == {"a": 20, "b": 20}
    assert "Reused 20 answers" in second_day["notes"][-1]
    assert not (cli.state / PARTIAL_BASELINES).exists()
    quota.start_next_day()
    assert cli.run("check").returncode == 0


@pytest.mark.parametrize("flags", [(), ("--extend",)])
def test_baseline_resumed_run_does_not_repeat_written_probes(cli, flags):
    quota = cli.provider.answer = DailyQuota(10)
    cli.write_config(
        {"probes": build_probe_configs("short", samples=3) + build_probe_configs("long", samples=25)}
    )
    exit_codes = []
    for _ in range(3):
        exit_codes.append(cli.run("baseline", *flags).returncode)
        quota.start_next_day()
    assert (exit_codes, quota.answer_counts) == ([3, 3, 0], {"short": 3, "long": 25})
    assert count_samples(cli) == {"short/v1": 3, "long/v1": 25}


def test_baseline_of_only_a_written_probe_recaptures_it(cli):
    endpoint = cli.provider.answer = MeteredEndpoint()
    cli.write_config({"probes": build_probe_configs("a", "b", samples=4)})
    cli.run("baseline", "--max-calls", 6)
    assert (
        cli.run("baseline", "--probe", "a").returncode == cli.run("baseline", "--probe", "b").returncode == 0
    )
    assert (endpoint.answer_counts, count_samples(cli)) == (
        {"a": 8, "b": 4},
        {"a/v1": 4, "a/v2": 4, "b/v1": 4},
    )


def test_baseline_one_answer_missing_is_not_approved(cli):
    cli.provider.answer = DailyQuota(19)
    cli.write_config({"probes": build_probe_configs("a")})
    assert (cli.run("baseline").returncode, count_samples(cli)) == (3, {})


def test_baseline_outage_is_resumed(cli):
    endpoint = MeteredEndpoint()
    cli.provider.answer = lambda prompt: (
        Reply(status=500) if len(endpoint.answer_times) >= 15 else endpoint(prompt)
    )
    cli.write_config({"probes": build_probe_configs("a", "b")})
    assert cli.run("baseline").returncode == 3
    cli.provider.answer = endpoint
    assert (cli.run("baseline").returncode, endpoint.answer_counts) == (0, {"a": 20, "b": 20})


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_baseline_interrupted_process_is_resumed(workspace, provider, signal_number):
    endpoint, is_stalled = MeteredEndpoint(), threading.Event()

    def build_reply(prompt):
        if len(endpoint.answer_times) < 7:
            return endpoint(prompt)
        is_stalled.set()
        return Reply(delay_s=60)

    provider.answer = build_reply
    workspace.write_config(
        {"targets": [workspace.build_target(concurrency=1)], "probes": build_probe_configs("a")}
    )
    # A test run in the background inherits an ignored SIGINT.
    with workspace.start(
        "baseline", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        assert is_stalled.wait(60)
        process.send_signal(signal_number)
        _, stderr = process.communicate()
    assert ("Kept 7 new answers" in stderr) == (signal_number == signal.SIGINT)
    provider.answer = endpoint
    assert (workspace.run("baseline").returncode, endpoint.answer_counts) == (0, {"a": 20})


def test_baseline_probe_that_always_fails_does_not_freeze_the_others(cli):
    cli.provider.answer = reply_to_probe("broken", Reply(status=500))
    cli.write_config({"probes": build_probe_configs("a", "broken", samples=4)})
    assert [cli.run("baseline").returncode for _ in range(2)] == [3, 3]
    assert count_samples(cli) == {"a/v1": 4, "a/v2": 4}


def test_baseline_rejected_answers_are_not_reused(cli):
    cli.write_config({"probes": build_probe_configs("a", checks=["valid_json"])})
    assert cli.run("baseline").returncode == 3
    cli.provider.answer = lambda prompt: "{}"
    assert cli.run("baseline").returncode == 0


@pytest.mark.parametrize("change", ["prompt", "model", "url", "redact", "restart", "expiry"])
def test_baseline_different_request_reuses_nothing(cli, quota, monkeypatch, change):
    changed_configs = {
        "prompt": {"probes": build_probe_configs("a", "b", system="Be brief")},
        "model": {"targets": [cli.build_target(model="other")]},
        "redact": {"redact": ["secret"]},
    }
    cli.write_config({"probes": build_probe_configs("a", "b"), **changed_configs.get(change, {})})
    if change == "url":
        cli.env["PROVIDER_URL"] = f"{cli.provider.origin}/staging/v1"
    if change == "expiry":
        monkeypatch.setattr(partial_baselines, "MAX_AGE", timedelta())
    report = cli.run_json("baseline", *["--restart"] * (change == "restart"))
    assert (report["exit_code"], report["calls"]) == (0, 40)


def test_baseline_new_retry_settings_reuse_the_answers(cli, quota):
    cli.write_config(
        {"targets": [cli.build_target(requests_per_minute=1e6)], "probes": build_probe_configs("a", "b")}
    )
    assert cli.run_json("baseline")["calls"] == 20


def test_baseline_answers_of_another_model_are_dropped(cli, quota):
    cli.provider.answer = lambda prompt: Reply("OK", model="new-model")
    assert cli.run_json("baseline")["calls"] == 40
    assert cli.read_state_files()["baselines/prod/a/v1/samples.jsonl"].count(b"new-model") == 20


@pytest.mark.parametrize("stored_count", [3, 10, 17])
def test_baseline_answers_from_before_a_change_are_discarded(cli, stored_count):
    cli.write_config({"probes": build_probe_configs("a")})
    cli.provider.answer = DailyQuota(stored_count, text="You can return it within 30 days.")
    assert cli.run("baseline").returncode == 3
    cli.provider.answer = lambda prompt: "You can return it within 14 days."
    assert cli.run_json("baseline")["calls"] == 20
    assert cli.read_state_files()["baselines/prod/a/v1/samples.jsonl"].count(b"14 days") == 20


def test_baseline_change_between_two_earlier_runs_is_not_approved(cli, time_machine):
    cli.write_config({"probes": build_probe_configs("a")})
    for day, (count, text) in enumerate([(9, "It takes 30 days."), (1, "It takes 14 days.")], 1):
        time_machine.move_to(datetime(2027, 1, day, tzinfo=UTC))
        cli.provider.answer = DailyQuota(count, text=text)
        assert cli.run("baseline").returncode == 3
    cli.provider.answer = lambda prompt: "It takes 14 days."
    assert cli.run("baseline").returncode == 0
    assert cli.read_state_files()["baselines/prod/a/v1/samples.jsonl"].count(b"14 days") == 20


def test_baseline_varied_answers_without_a_change_are_reused(cli):
    cli.write_config({"probes": build_probe_configs("a")})
    texts = cycle(["Returns take 30 days.", "You have 30 days to return it.", "Send it back within 30 days."])
    cli.provider.answer = lambda prompt: next(texts)
    assert cli.run("baseline", "--max-calls", 12).returncode == 3
    assert cli.run_json("baseline")["calls"] == 8


def test_baseline_truncated_journal_loses_only_its_last_answer(cli, quota):
    path = cli.state / PARTIAL_BASELINES
    path.write_bytes(path.read_bytes()[:-9])
    assert cli.run_json("baseline")["calls"] == 21


def test_partial_baseline_store_holds_no_secret(cli):
    cli.env["KEY"] = "sk-test-0123456789abcdef"
    cli.provider.answer = DailyQuota(5, text=f"Use {cli.env['KEY']} for order 4711")
    target = cli.build_target(api_key_env="KEY", store_raw=True)
    cli.write_config({"targets": [target], "probes": build_probe_configs("a"), "redact": [r"order \d+"]})
    cli.run("baseline")
    journal = (cli.state / PARTIAL_BASELINES).read_text(encoding="utf-8")
    assert (journal.count("\n"), "sk-test" in journal, "order 4711" in journal) == (5, False, False)


def test_partial_baseline_format_1_fixture_is_resumed(cli, monkeypatch):
    monkeypatch.setattr(partial_baselines, "MAX_AGE", timedelta(days=36_500))
    (cli.state / PARTIAL_BASELINES).parent.mkdir(parents=True)
    shutil.copy(FIXTURE / "stillsane.yaml", cli.path)
    shutil.copy(FIXTURE / PARTIAL_BASELINES.name, cli.state / PARTIAL_BASELINES)
    stored_lines = (FIXTURE / PARTIAL_BASELINES.name).read_text(encoding="utf-8").splitlines()

    report = cli.run_json("baseline")

    assert (report["exit_code"], report["calls"]) == (0, 1)
    written_lines = cli.read_state_files()["baselines/prod/returns/v1/samples.jsonl"].splitlines()[:2]
    assert list(map(json.loads, written_lines)) == [json.loads(line)["sample"] for line in stored_lines]
