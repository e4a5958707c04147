"""Decides whether a failed call is retried, and after what delay."""

import random
import time

from stillsane.config.schema.target import Target
from stillsane.core.errors import CallError, Cause

_MAX_BACKOFF_S = 30
_EXTRA_THROTTLED_RETRIES = 8
# One second more than the window of a per-minute quota.
QUOTA_WINDOW_S = 61
# Short pauses come first, since a 429 may also mean a concurrency limit or a brief overload.
_SHORT_PAUSE_COUNT = 2
# What a gateway returns while the server behind it starts.
_COLD_START_STATUSES = (502, 503, 504)
# The circuit breaker's durations, as multiples of `retry_backoff_s`.
_MAX_PAUSE_FACTOR = 10
_MAX_OPEN_FACTOR = 60


class SampleRetries:
    """The retry allowance of one sample."""

    def __init__(self, target: Target) -> None:
        self._remaining_count = target.retries
        self._extra_count = _EXTRA_THROTTLED_RETRIES if target.retries else 0
        self._backoff_s = target.retry_backoff_s

    def consume_retry(self, error: CallError, *, has_other_answers: bool) -> float | None:
        """Return the delay in seconds, or None if no retry is left.

        While other calls are answered, our own load causes the throttling, so it uses an extra retry.
        """
        backoff_s = min(self._backoff_s, _MAX_BACKOFF_S) * random.uniform(0.75, 1.25)
        if error.cause is Cause.THROTTLED and has_other_answers and self._extra_count:
            self._extra_count -= 1
        elif error.cause.retryable and self._remaining_count:
            self._remaining_count -= 1
            self._backoff_s *= 2
        else:
            return None
        return backoff_s if error.wait_s is None else error.wait_s


class CircuitBreaker:
    """Waits out a rate limit or a cold start for the whole target, without using any sample's retries.

    While it is open, the target gets one trial call after each pause. An answer closes it. It expires
    when a trial fails after 60 times `retry_backoff_s`.
    """

    def __init__(self, target: Target) -> None:
        self._backoff_s = min(target.retry_backoff_s, 10) if target.retries else 0
        self._opened_at: float | None = None
        self._failed_trial_count = 0
        self._has_answer = False
        # Probes that still failed after the maximum wait, such as a prompt larger than a token quota.
        self._exempt_probe_ids: set[str] = set()
        self.is_expired = False

    @property
    def is_open(self) -> bool:
        return self._opened_at is not None and not self.is_expired

    def record_answer(self, probe_id: str) -> None:
        self._opened_at, self._failed_trial_count = None, 0
        self._has_answer, self.is_expired = True, False
        self._exempt_probe_ids.discard(probe_id)

    def can_handle_error(self, error: CallError) -> bool:
        is_cold_start = not self._has_answer and error.status in _COLD_START_STATUSES
        return error.cause is Cause.THROTTLED or (is_cold_start and error.cause.retryable)

    def record_error(self, error: CallError, probe_id: str, *, is_trial: bool) -> float | None:
        """Return the target's pause in seconds, or None if `error` is not to be waited out."""
        is_inactive = not self._backoff_s or self.is_expired or probe_id in self._exempt_probe_ids
        if is_inactive or not self.can_handle_error(error):
            return None
        if self._opened_at is None:
            self._opened_at = time.monotonic()
        elif is_trial:
            self._failed_trial_count += 1
            if time.monotonic() - self._opened_at >= _MAX_OPEN_FACTOR * self._backoff_s:
                self.is_expired = True
                self._exempt_probe_ids.add(probe_id)
                return None
        pause_s = self._backoff_s * min(2.0**self._failed_trial_count, _MAX_PAUSE_FACTOR)
        if error.wait_s is not None:
            return max(error.wait_s, pause_s) if is_trial else error.wait_s
        if error.status == 429 and self._failed_trial_count >= _SHORT_PAUSE_COUNT:
            # Rejected calls may count against the quota, so send none until its window has passed.
            return QUOTA_WINDOW_S * min(self._backoff_s, 1)
        return pause_s
