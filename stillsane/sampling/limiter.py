"""Decides when a target's next call may start: an adaptive concurrency limit, and pacing by rate limits."""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from stillsane.core.sample import Sample
from stillsane.sampling.retry_policy import QUOTA_WINDOW_S, CircuitBreaker
from stillsane.targets.client import Stopwatch
from stillsane.targets.headers import parse_rate_limits

# Server-side queueing is assumed when calls under load exceed the minimum latency by both margins.
_QUEUEING_RATIO = 2.5
_QUEUEING_DELAY_S = 0.2
# After queueing was detected, the limit grows only while the slowdown is below this ratio.
_MAX_GROWTH_SLOWDOWN = 1.5

# The longest wait that a server's headers can impose. A longer one is treated as an exhausted quota.
MAX_WAIT_S = 120
_MIN_REPORTED_PAUSE_S = 3


@dataclass(eq=False)
class InFlightCall:
    deadline: asyncio.Timeout
    # Calls in flight when it started, itself included.
    concurrency: int
    # The limiter's epoch when it started. Each adjustment of the limit starts a new epoch.
    epoch: int
    stopwatch: Stopwatch = field(default_factory=Stopwatch)


class ConcurrencyLimiter:
    """The limit doubles each epoch until the first reduction, and then grows by one."""

    def __init__(
        self, initial_concurrency: int, max_concurrency: int, timeout_s: float, *, detects_queueing: bool
    ) -> None:
        self.limit = initial_concurrency
        self.max_concurrency = max_concurrency
        self._timeout_s = timeout_s
        self._detects_queueing = detects_queueing
        self._admitted_count = 0
        self._waiters: deque[asyncio.Future[None]] = deque()
        self._in_flight: list[InFlightCall] = []
        self._reduction_count = 0
        self._has_detected_queueing = False
        self._min_latency_s = math.inf
        self._epoch = 0
        self._last_reduction_epoch = 0
        self._observed_parallelism: int
        self._min_loaded_latency_s: float
        self._start_epoch(initial_concurrency)

    @asynccontextmanager
    async def admit_call(self) -> AsyncIterator[None]:
        """Admit callers in FIFO order."""
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        self._admit_waiters()
        try:
            await waiter
            yield
        finally:
            if not waiter.cancelled():
                self._admitted_count -= 1
            self._admit_waiters()

    @asynccontextmanager
    async def time_call(self) -> AsyncIterator[InFlightCall]:
        async with asyncio.timeout(self._timeout_s) as deadline:
            call = InFlightCall(deadline, len(self._in_flight) + 1, self._epoch)
            self._in_flight.append(call)
            try:
                yield call
                self._record_success(call)
            finally:
                self._in_flight.remove(call)

    def back_off(self, failed_call: InFlightCall, limit: int) -> None:
        """Reduce to `limit`, unless the limit was already reduced after `failed_call` started."""
        if failed_call.epoch >= self._last_reduction_epoch:
            self._reduce_limit(limit)

    @property
    def is_busy(self) -> bool:
        return bool(self._in_flight)

    def _admit_waiters(self) -> None:
        while self._waiters and self._admitted_count < self.limit:
            waiter = self._waiters.popleft()
            if not waiter.cancelled():
                self._admitted_count += 1
                waiter.set_result(None)

    def _record_success(self, call: InFlightCall) -> None:
        latency_s = call.stopwatch.elapsed_s
        self._extend_queued_deadlines(call)
        # An isolated call has no queueing delay, so its latency replaces the minimum.
        is_isolated = self.limit == call.concurrency == 1
        self._min_latency_s = latency_s if is_isolated else min(self._min_latency_s, latency_s)
        if call.epoch != self._epoch:
            return
        self._success_count += 1
        # A call that finishes before earlier ones was processed in parallel with them.
        self._observed_parallelism = max(self._observed_parallelism, self._in_flight.index(call) + 1)
        if call.concurrency > self.limit / 2:
            self._min_loaded_latency_s = min(self._min_loaded_latency_s, latency_s)
        # Each reduction lengthens later epochs.
        epoch_size = self.limit * (1 + self._reduction_count)
        if self._success_count >= epoch_size and self._min_loaded_latency_s < math.inf:
            self._finish_epoch()

    def _finish_epoch(self) -> None:
        """Compare minimum latencies: queueing raises the minimum, and a few slow probes do not."""
        slowdown = self._min_loaded_latency_s / max(self._min_latency_s, 1e-6)
        may_be_queueing = (
            self._detects_queueing
            and self._min_loaded_latency_s - self._min_latency_s > _QUEUEING_DELAY_S
            and self._observed_parallelism <= self.limit / 2
        )
        if may_be_queueing and slowdown > _QUEUEING_RATIO:
            self._has_detected_queueing = True
            self._reduce_limit(max(self._observed_parallelism, int(self.limit / slowdown)))
        elif may_be_queueing and self._has_detected_queueing and slowdown > _MAX_GROWTH_SLOWDOWN:
            self._start_epoch(self.limit)
        else:
            self._start_epoch(self.limit + 1 if self._reduction_count else self.limit * 2)

    def _extend_queued_deadlines(self, finished_call: InFlightCall) -> None:
        """Restart the timeout of calls that may have been queued behind `finished_call` on the server."""
        # Calls sent at about the same time may reach the server in any order.
        min_start_time = finished_call.stopwatch.start_time - self._timeout_s / 20
        new_deadline = asyncio.get_running_loop().time() + self._timeout_s
        # Rescheduling costs a tenth of a fast call's CPU time, so skip extensions under 1% of the timeout.
        max_old_deadline = new_deadline - self._timeout_s / 100
        for call in self._in_flight:
            may_be_queued = call.stopwatch.start_time > min_start_time and not call.stopwatch.has_bytes
            deadline = call.deadline
            if may_be_queued and (deadline.when() or 0) < max_old_deadline and not deadline.expired():
                deadline.reschedule(new_deadline)

    def _reduce_limit(self, limit: int) -> None:
        self._reduction_count += 1
        self._start_epoch(min(limit, self.limit))
        self._last_reduction_epoch = self._epoch

    def _start_epoch(self, limit: int) -> None:
        self.limit = max(1, min(limit, self.max_concurrency))
        self._epoch += 1
        self._success_count = 0
        self._observed_parallelism = 1
        self._min_loaded_latency_s = math.inf


class CallSkippedError(Exception):
    """The call was no longer needed when it was dequeued."""


class _Allowance(NamedTuple):
    """How many more calls the server's rate limits allow, before counting the calls in flight."""

    remaining_calls: float
    reset_time: float


_UNLIMITED = _Allowance(math.inf, -math.inf)


class Pacer:
    def __init__(
        self, requests_per_minute: float | None, breaker: CircuitBreaker, on_pause: Callable[[float], None]
    ) -> None:
        self.call_count = 0
        self._interval_s = QUOTA_WINDOW_S / requests_per_minute if requests_per_minute else 0
        self._breaker = breaker
        self._on_pause = on_pause
        self._in_flight_count = 0
        self._next_start_time = self._paused_until = self._reported_until = -math.inf
        self._allowance = _UNLIMITED
        # `call_count` when `_allowance` was received. Only a later call's headers are known to be newer.
        self._allowance_call_count = 0
        self._call_ended = asyncio.Event()

    @asynccontextmanager
    async def start_call(self, is_skipped: Callable[[], bool]) -> AsyncIterator[int]:
        """Wait until a call may start, and yield its number, counted from 1."""
        try:
            await self._wait_until_ready(is_skipped)
            self._next_start_time = time.monotonic() + self._interval_s
            self.call_count += 1
            self._in_flight_count += 1
            try:
                yield self.call_count
            finally:
                self._in_flight_count -= 1
        finally:
            self._call_ended.set()

    def pause_calls(self, duration_s: float) -> None:
        self._paused_until = max(self._paused_until, time.monotonic() + duration_s)

    def record_rate_limits(self, call_number: int, headers: Mapping[str, str], sample: Sample) -> None:
        """Assume that later calls use as many tokens as `sample`."""
        token_count = max((sample.prompt_tokens or 0) + (sample.completion_tokens or 0), 1)
        allowances = [
            _Allowance(
                limit.remaining // (token_count if limit.counts_tokens else 1),
                time.monotonic() + limit.reset_s,
            )
            for limit in parse_rate_limits(headers)
            if limit.reset_s <= MAX_WAIT_S
        ]
        # Concurrent calls reach the server in any order, so the lowest of their allowances applies.
        if call_number <= self._allowance_call_count:
            allowances.append(self._allowance)
        lowest = min(
            allowances, key=lambda item: (item.remaining_calls, -item.reset_time), default=_UNLIMITED
        )
        if lowest is not self._allowance:
            self._allowance, self._allowance_call_count = lowest, self.call_count

    async def _wait_until_ready(self, is_skipped: Callable[[], bool]) -> None:
        while not is_skipped():
            now = time.monotonic()
            remaining_calls, reset_time = self._allowance
            paused_until = max(self._paused_until, -math.inf if remaining_calls else reset_time)
            if paused_until - max(now, self._reported_until) >= _MIN_REPORTED_PAUSE_S:
                self._reported_until = paused_until
                self._on_pause(paused_until - now)
            delay_s = max(paused_until, self._next_start_time) - now
            # The tolerance covers a timer that fires within the clock's resolution.
            is_due = delay_s < 1e-6
            # After a pause or a reset, one trial call reads the rate limits before the others start.
            max_in_flight = 1 if self._breaker.is_open else max(remaining_calls, 1)
            if is_due and self._in_flight_count < max_in_flight:
                return
            self._call_ended.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._call_ended.wait(), None if is_due else delay_s)
        raise CallSkippedError
