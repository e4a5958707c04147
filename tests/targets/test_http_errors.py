"""Which HTTP errors are retried or stop the target, and how rate-limit headers are read."""

from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stillsane.core.errors import Cause
from stillsane.targets.headers import parse_rate_limits
from stillsane.targets.http_errors import classify_http_error
from tests.fakes.provider import Reply


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (429, {"type": "insufficient_quota"}),
        (429, {"code": "project_spend_limit_exceeded"}),
        (429, {"details": {"error_code": "enforced_spend_limit_reached"}}),
        (429, {"details": [{"violations": [{"quotaId": "RequestsPerDayPerProject"}]}, {"retryDelay": "1s"}]}),
        (429, {"details": [{"retryDelay": "3600s"}]}),
        (429, {"message": "Too many tokens per day, please wait before trying again."}),
        (429, {"message": "Rate limit exceeded: free-models-per-day"}),
        (400, {"details": [{"reason": "API_KEY_INVALID"}]}),
        (400, {"message": "Your credit balance is too low"}),
        (403, {"message": "This key lacks permission"}),
        (200, {"code": 402, "message": "No credit"}),
    ],
)
def test_collect_auth_error_or_exhausted_quota_stops_target_after_one_call(collect, provider, status, error):
    provider.answer = lambda prompt: Reply(status=status, body={"error": error})
    batches = collect([{"id": name, "prompt": name} for name in "abc"], 2, concurrency=1)
    assert all(batch.error for batch in batches)
    assert len(provider.requests) == 1


@pytest.mark.parametrize(
    ("status", "headers", "calls"),
    [
        (408, {}, 3),
        (500, {}, 3),
        (422, {}, 1),
        (500, {"x-should-retry": "false"}, 1),
        (400, {"x-should-retry": "true"}, 3),
    ],
)
def test_collect_only_transient_errors_are_retried(attempt, provider, status, headers, calls):
    assert attempt(Reply("No", status=status, headers=headers)).error.quote == "No"
    assert len(provider.requests) == calls


@pytest.mark.parametrize(
    ("template", "reset", "expected_s"),
    [
        ("x-ratelimit-{}-requests", "1m26.4s", 86.4),
        ("x-ratelimit-{}-tokens", "12ms", 0.012),
        ("anthropic-ratelimit-requests-{}", "2030-01-01T00:00:45Z", 45),
        ("anthropic-ratelimit-tokens-{}", "2029-12-31T23:59:00Z", 0),
        ("x-ratelimit-{}", "1893456030", 30),
        ("x-ratelimit-{}", "1893456030000", 30),
        ("ratelimit-{}", "7", 7),
    ],
)
def test_classify_http_error_429_waits_for_the_exhausted_limit(time_machine, template, reset, expected_s):
    time_machine.move_to(datetime(2030, 1, 1, tzinfo=UTC), tick=False)
    headers = {template.format("remaining"): "0", template.format("reset"): reset}
    error = classify_http_error(429, headers, "Slow down")
    assert (error.cause, error.wait_s) == (Cause.THROTTLED, pytest.approx(expected_s))


HEADER_VALUES = st.text("0123456789.-+:TZhmse ", max_size=30) | st.sampled_from(["nan", "inf", "-1", "1e999"])


@given(remaining=HEADER_VALUES, reset=HEADER_VALUES)
def test_parse_rate_limits_arbitrary_values_give_only_finite_limits(remaining, reset):
    limits = parse_rate_limits({"x-ratelimit-remaining": remaining, "x-ratelimit-reset": reset})
    assert all(0 <= limit.remaining < 1e13 and 0 <= limit.reset_s < 1e15 for limit in limits)
