from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from stillsane.http.retry import RetryableError, call_with_retries, parse_retry_after


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr("stillsane.http.retry.sleep", (recorded_waits := []).append)
    return recorded_waits


def build_failing_function(*errors):
    remaining = list(errors)

    def call():
        if remaining:
            raise remaining.pop(0)
        return "done"

    return call


def test_retry_delay_is_at_least_requested_wait(waits):
    attempt = build_failing_function(RetryableError(OSError(), wait_s=5), RetryableError(OSError(), wait_s=1))
    assert call_with_retries(attempt, [2, 4, 8]) == "done"
    assert waits == [5, 4]


@pytest.mark.parametrize(
    ("last", "expected_waits"),
    [
        ([RetryableError(OSError("second")), RetryableError(OSError("last"))], [1, 2]),
        ([RetryableError(OSError("last"), wait_s=61)], [1]),
        ([OSError("last")], [1]),
    ],
    ids=["the pauses run out", "the wait is too long", "a refusal"],
)
def test_retries_when_abandoned_raise_last_error_without_waiting(waits, last, expected_waits):
    with pytest.raises(OSError, match="last"):
        call_with_retries(
            build_failing_function(RetryableError(OSError("first")), *last), [1, 2], max_wait_s=60
        )
    assert waits == expected_waits


def test_parse_retry_after_reads_milliseconds_seconds_and_dates():
    in_an_hour = format_datetime(datetime.now(UTC) + timedelta(hours=1), usegmt=True)
    assert parse_retry_after({"retry-after-ms": "1500", "retry-after": "2"}) == 1.5
    assert parse_retry_after({"retry-after": "2"}) == 2
    assert parse_retry_after({"retry-after": in_an_hour}) == pytest.approx(3600, abs=60)
    assert [parse_retry_after({"retry-after": value}) for value in ("soon", "nan", "-1")] == [None] * 3
