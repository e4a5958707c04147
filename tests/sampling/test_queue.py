"""How many calls are made, how many at once, and in what order."""

import socket
import time

import pytest

from stillsane.config.loader import load_project
from stillsane.config.secrets import Secrets
from stillsane.core.sample import Sample
from stillsane.sampling.sampler import Sampler
from tests.fakes.provider import Reply

pytestmark = pytest.mark.usefixtures("simulated_time")


def build_probes(count):
    return [{"id": f"p{number}", "prompt": f"prompt {number}"} for number in range(count)]


def build_queueing_server(slot_count, service_time_s):
    """Return an answer function that serves `slot_count` calls at a time, in FIFO order."""
    free_at = [0.0] * slot_count

    def build_reply(prompt):
        now = time.monotonic()
        free_at.sort()
        free_at[0] = max(free_at[0], now) + service_time_s
        return Reply("OK", delay_s=free_at[0] - now)

    return build_reply


def test_collect_out_of_order_responses_returns_scheduling_order(collect, provider):
    delays = iter([0.3, 0.2, 0.1, 0])
    provider.answer = lambda prompt: Reply("OK", delay_s=next(delays))
    (batch,) = collect(build_probes(1), 4)
    assert [sample.latency_s for sample in batch.samples] == [0.3, 0.2, 0.1, 0]


def test_collect_several_probes_are_scheduled_round_robin(collect, provider):
    collect(build_probes(5), 2, concurrency=1)
    assert len({request.prompt for request in provider.requests[:5]}) == 5


@pytest.mark.parametrize(
    ("target", "max_concurrency"),
    [
        ({}, 64),
        (
            {
                "type": "http",
                "path": "/chat/completions",
                "body": {"messages": [{"role": "user", "content": "{{prompt}}"}]},
            },
            32,
        ),
    ],
    ids=["model", "app"],
)
def test_limiter_fast_server_grows_to_max_concurrency(collect, provider, target, max_concurrency):
    provider.answer = lambda prompt: Reply("OK", delay_s=0.6)
    collect(build_probes(90), 2, **target)
    assert provider.most_in_flight == max_concurrency


def test_limiter_configured_concurrency_is_not_exceeded(collect, provider):
    provider.answer = lambda prompt: Reply("OK", delay_s=0.02)
    collect(build_probes(10), 2, concurrency=3)
    assert provider.most_in_flight == 3


def test_limiter_single_slot_server_reduces_concurrency_without_timeouts(collect, provider):
    loads, answer = [], build_queueing_server(1, 0.15)
    provider.answer = lambda prompt: loads.append(provider.in_flight) or answer(prompt)
    batches = collect(build_probes(3), 8, timeout_s=0.9, retries=0)
    assert [batch.failed for batch in batches] == [0, 0, 0]
    assert max(loads[-4:]) < 4


@pytest.mark.parametrize("concurrency", [None, 8])
def test_latency_isolation_load_sensitive_server_times_only_isolated_calls(collect, provider, concurrency):
    provider.answer = lambda prompt: (
        Reply("concurrent", delay_s=1.5) if provider.in_flight else Reply(delay_s=0.1)
    )
    (batch,) = collect(build_probes(1), 13, concurrency=concurrency)
    assert [sample.latency_s is not None for sample in batch.samples] == [False] * 8 + [True] * 5
    assert "concurrent" not in [sample.text for sample in batch.samples[8:]]


def test_latency_isolation_check_matches_baseline_timing(workspace, provider):
    workspace.write_config({"probes": build_probes(2)})
    project = load_project(workspace.path / "stillsane.yaml")
    timed, untimed = pairs = project.select_pairs()
    provider.answer = lambda prompt: Reply("concurrent" if provider.in_flight else "isolated", delay_s=0.05)
    with Sampler(Secrets(project.config, workspace.env)) as sampler:
        sampler.match_baseline_timing(timed, [Sample(), Sample(latency_s=0.1)])
        sampler.match_baseline_timing(untimed, [Sample(), Sample()])
        first, second = sampler.collect([(pair, 3) for pair in pairs])
    assert [(sample.text, sample.latency_s > 0) for sample in first.samples] == [("isolated", True)] * 3
    assert [sample.latency_s for sample in second.samples] == [None] * 3


def test_latency_isolation_uniformly_slow_server_times_every_call(collect, provider):
    provider.answer = lambda prompt: Reply(delay_s=0.5)
    (batch,) = collect(build_probes(1), 13)
    assert all(sample.latency_s for sample in batch.samples)


def test_collect_failed_sample_is_fetched_again(collect, provider):
    replies = iter(["OK", Reply("No", status=400), "OK"])
    provider.answer = lambda prompt: next(replies)
    (batch,) = collect(build_probes(1), 2, concurrency=1)
    assert (batch.failed, batch.error) == (0, None)
    assert [sample.failed_attempts for sample in batch.samples] == [(), ("HTTP 400",)]


def test_collect_mostly_failing_probe_is_not_fetched_again(collect, provider):
    provider.answer = lambda prompt: Reply("No", status=400) if len(provider.requests) % 3 != 1 else "OK"
    (batch,) = collect(build_probes(1), 12, concurrency=1)
    assert (batch.failed, len(provider.requests)) == (8, 12)


def test_collect_server_concurrency_limit_returns_all_samples(collect, provider):
    def build_reply(prompt):
        is_overloaded = provider.in_flight >= 2
        return (
            Reply("Slow down", status=429, headers={"retry-after-ms": 50})
            if is_overloaded
            else Reply(delay_s=0.03)
        )

    provider.answer = build_reply
    batches = collect(build_probes(10), 4)
    assert sum(len(batch.samples) for batch in batches) == 40
    assert len(provider.requests) < 70


@pytest.mark.parametrize("status", [400, 401, 404, 429, 500])
def test_collect_target_always_failing_stops_after_few_calls(collect, provider, status):
    provider.answer = lambda prompt: Reply("No", status=status)
    batches = collect(build_probes(500), 2)
    assert all(str(status) in batch.error.problem and batch.failed == 2 for batch in batches)
    assert len(provider.requests) < 150


def test_collect_refused_connection_fails_every_probe(collect):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        batches = collect(build_probes(500), 2, base_url=f"http://127.0.0.1:{unused.getsockname()[1]}")
    assert all("Could not connect" in batch.error.problem for batch in batches)


def test_collect_unresponsive_server_stops_after_few_calls(collect, provider):
    provider.answer = lambda prompt: Reply(delay_s=5)
    batches = collect(build_probes(500), 2, timeout_s=0.1)
    assert all("timed out" in batch.error.problem for batch in batches)
    assert len(provider.requests) < 20


def test_collect_closed_keep_alive_connection_uses_no_retry(collect, provider):
    provider.answer = lambda prompt: Reply("OK", hang_up=True)
    (batch,) = collect(build_probes(1), 30, concurrency=1, retries=0)
    assert len(batch.samples) == len(provider.requests) == 30


def test_collect_failing_probes_do_not_stop_others(collect, provider):
    provider.answer = lambda prompt: "OK" if prompt.endswith(("0", "1")) else Reply("No", status=500)
    batches = collect(build_probes(10), 20)
    assert [len(batch.samples) for batch in batches] == [20, 20] + [0] * 8


def test_budget_max_calls_completes_whole_probes(collect, provider):
    batches = collect(build_probes(4), 2, limits={"max_calls": 4})
    assert [len(batch.samples) for batch in batches] == [2, 2, 0, 0]
    assert "--max-calls" in batches[-1].error.fix
    assert len(provider.requests) == 4


def test_budget_max_cost_is_not_exceeded_by_calls_in_flight(collect, provider):
    provider.answer = lambda prompt: Reply("OK", cost_usd=0.1, delay_s=0.02)
    batches = collect(build_probes(10), 2, limits={"max_cost_usd": 0.6})
    assert [len(batch.samples) for batch in batches] == [2, 2, 2] + [0] * 7
    assert len(provider.requests) == 6


def test_budget_unknown_cost_stops_target(collect, provider):
    batches = collect(build_probes(10), 2, limits={"max_cost_usd": 1})
    assert "reports no cost" in batches[-1].error.problem
    assert len(provider.requests) == 1
