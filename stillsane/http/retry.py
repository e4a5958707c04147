"""Retry-After parsing, and the retry loop for blocking calls. The sampler retries calls to a target."""

import math
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from time import sleep

from stillsane.core.json_values import get_amount


class RetryableError(Exception):
    """Wraps a transient `error`. `wait_s` is the minimum delay that the server requested."""

    def __init__(self, error: Exception, wait_s: float = 0) -> None:
        self.error, self.wait_s = error, wait_s


def parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the requested delay in seconds, or None. The names in `headers` must be lower case."""
    if (milliseconds := get_amount(headers.get("retry-after-ms"), "$")) is not None:
        return milliseconds / 1000
    value = headers.get("retry-after", "")
    try:
        return max(0.0, (parsedate_to_datetime(value) - datetime.now(UTC)).total_seconds())
    except ValueError, TypeError, OverflowError:
        return get_amount(value, "$")


def call_with_retries[Result](
    function: Callable[[], Result], delays_s: Sequence[float], *, max_wait_s: float = math.inf
) -> Result:
    """Retry `function` once for each of `delays_s` while it raises RetryableError.

    Raises the wrapped error after the last attempt, or at once if its `wait_s` exceeds `max_wait_s`.
    """
    import tenacity

    def compute_delay(state: tenacity.RetryCallState) -> float:
        error = state.outcome and state.outcome.exception()
        assert isinstance(error, RetryableError)
        # tenacity also computes a delay after the last attempt.
        return max([error.wait_s, *delays_s[state.attempt_number - 1 : state.attempt_number]])

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(
            lambda error: isinstance(error, RetryableError) and error.wait_s <= max_wait_s
        ),
        stop=tenacity.stop_after_attempt(len(delays_s) + 1),
        wait=compute_delay,
        sleep=sleep,
        reraise=True,
    )
    try:
        return retrying(function)
    except RetryableError as retryable:
        raise retryable.error from None
