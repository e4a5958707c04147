"""Per-minute quotas and cold starts, on simulated time and with the default retry settings."""

import math
import socket
from itertools import pairwise

import pytest

from tests.cli.support import build_probe_configs, capture_baselines, get_probe_levels
from tests.fakes.provider import Reply
from tests.fakes.quotas import ColdStart, PerMinuteQuota

pytestmark = pytest.mark.usefixtures("simulated_time")

DEFAULT_RETRIES = {"retry_backoff_s": 1}
MANY_PROBES = build_probe_configs(*(f"p{index}" for index in range(100)))


@pytest.mark.parametrize("counts_rejections", [False, True])
@pytest.mark.parametrize(("limit", "delay_s"), [(10, 0.5), (10, 8), (2, 0.5)])
def test_baseline_per_minute_quota_completes_without_repeating_answers(
    cli, limit, delay_s, counts_rejections
):
    quota = cli.provider.answer = PerMinuteQuota(limit, delay_s=delay_s, counts_rejections=counts_rejections)
    cli.write_config(
        {"targets": [cli.build_target(**DEFAULT_RETRIES)], "probes": build_probe_configs("a", "b")}
    )

    process = cli.run("baseline")

    assert (process.returncode, quota.answer_counts) == (0, {"a": 20, "b": 20})
    assert "Target prod is rate limited. Waiting 61 s, with " in process.stderr
    samples = cli.read_state_files()["baselines/prod/a/v1/samples.jsonl"]
    assert (samples.count(b"\n"), b"failed_attempts" in samples) == (20, False)


def test_check_per_minute_quota_gives_the_right_verdicts(cli):
    capture_baselines(cli, *"abcdefgh", config={"targets": [cli.build_target(**DEFAULT_RETRIES)]})
    quota = cli.provider.answer = PerMinuteQuota(10, delay_s=0)
    assert cli.run_json("check")["level"] == "pass"
    assert quota.rejected_count > 0
    quota.text = "Something else"
    assert set(get_probe_levels(cli.run_json("check")).values()) == {"drift"}


def test_requests_per_minute_at_the_quota_causes_no_rejection(collect, provider):
    quota = provider.answer = PerMinuteQuota(10)
    batches = collect(build_probe_configs("a", "b"), 20, requests_per_minute=10, **DEFAULT_RETRIES)
    assert ([batch.failed for batch in batches], quota.rejected_count) == ([0, 0], 0)
    assert all(6 <= end - start < 6.2 for start, end in pairwise(quota.answer_times))
    assert {sample.latency_s for batch in batches for sample in batch.samples} == {0.5}


def test_pacer_request_headers_cause_no_rejection(collect, provider):
    quota = provider.answer = PerMinuteQuota(10, sends_headers=True)
    batches = collect(build_probe_configs("a", "b"), 20, **DEFAULT_RETRIES)
    assert ([batch.failed for batch in batches], quota.rejected_count) == ([0, 0], 0)
    assert quota.answer_times[-1] - quota.answer_times[0] < 4 * 60


@pytest.mark.parametrize(("remaining", "reset", "delay_s"), [(99, "30s", 30), (100, "30s", 0), (0, "5h", 0)])
def test_pacer_token_headers_delay_only_a_call_that_would_not_fit(
    collect, provider, remaining, reset, delay_s
):
    headers = {"x-ratelimit-remaining-tokens": remaining, "x-ratelimit-reset-tokens": reset}
    provider.answer = lambda prompt: Reply("OK", prompt_tokens=90, completion_tokens=10, headers=headers)
    collect(build_probe_configs("a"), 2, concurrency=1)
    assert provider.requests[1].at - provider.requests[0].at == pytest.approx(delay_s)


@pytest.mark.parametrize(
    "settings", [{}, {"status": 502}, {"headers": {"retry-after": 5}}, {"headers": {"retry-after": 0}}]
)
def test_check_cold_start_passes_every_morning(cli, settings):
    capture_baselines(cli, "a", "b", config={"targets": [cli.build_target(**DEFAULT_RETRIES)]})
    for _ in range(3):
        endpoint = cli.provider.answer = ColdStart(30, **settings)
        process = cli.run("check")
        assert (process.returncode, endpoint.answer_counts) == (0, {"a": 2, "b": 2})
        assert "may be starting" in process.stderr
        assert endpoint.rejected_count < 12


def test_baseline_cold_start_records_no_failed_attempts(cli):
    endpoint = cli.provider.answer = ColdStart(30)
    capture_baselines(cli, "a", config={"targets": [cli.build_target(**DEFAULT_RETRIES)]})
    assert endpoint.answer_counts == {"a": 20}
    assert b"failed_attempts" not in cli.read_state_files()["baselines/prod/a/v1/samples.jsonl"]


def test_failed_attempts_beside_the_first_answered_call_are_recorded(collect, provider):
    provider.answer = lambda prompt: Reply(status=500) if len(provider.requests) == 1 else Reply(delay_s=1)
    (batch,) = collect(build_probe_configs("a"), 2)
    assert sorted(sample.failed_attempts for sample in batch.samples) == [(), ("HTTP 500",)]


def test_failed_attempts_before_the_first_answered_call_are_not_recorded(collect, provider):
    provider.answer = ColdStart(2, status=500)
    (batch,) = collect(build_probe_configs("a"), 2, **DEFAULT_RETRIES)
    assert [(sample.attempts, sample.failed_attempts) for sample in batch.samples] == [(3, ())] * 2


@pytest.mark.parametrize(
    ("status", "settings", "max_duration_s"),
    [
        (503, DEFAULT_RETRIES, 70),
        (429, DEFAULT_RETRIES, 70),
        (500, DEFAULT_RETRIES, 10),
        (503, {"retry_backoff_s": 0.01}, 1),
        (429, {"retry_backoff_s": 0.01}, 1),
        (503, {"retry_backoff_s": 0}, 0),
        (429, {"retry_backoff_s": 1, "retries": 0}, 0),
    ],
)
def test_collect_permanent_error_fails_in_bounded_time(
    collect, provider, simulated_time, status, settings, max_duration_s
):
    provider.answer, start_time = ColdStart(math.inf, status), simulated_time.now
    batches = collect(MANY_PROBES, 2, **settings)
    assert all(str(status) in batch.error.problem for batch in batches)
    assert simulated_time.now - start_time <= max_duration_s


def test_collect_refused_connection_is_not_waited_out(collect, simulated_time):
    start_time = simulated_time.now
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        base_url = f"http://127.0.0.1:{unused_socket.getsockname()[1]}"
        batches = collect(MANY_PROBES, 2, base_url=base_url, **DEFAULT_RETRIES)
    assert all("Could not connect" in batch.error.problem for batch in batches)
    assert simulated_time.now - start_time < 10


@pytest.mark.parametrize("status", [429, 503])
def test_collect_one_probe_always_rejected_completes_the_others(collect, provider, simulated_time, status):
    provider.answer = lambda prompt: Reply(status=status) if prompt == "a" else Reply(delay_s=0.5)
    start_time = simulated_time.now
    batches = collect(build_probe_configs(*"abcd"), 20, **DEFAULT_RETRIES)
    assert [len(batch.samples) for batch in batches] == [0, 20, 20, 20]
    assert simulated_time.now - start_time < 10 * 60
