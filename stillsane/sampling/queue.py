"""Schedules and retries all calls to one target, and decides when to stop calling it."""

import asyncio
import logging
import random
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from datetime import UTC, datetime
from itertools import count

from stillsane.config.project import ProbeTarget
from stillsane.config.schema.target import Target
from stillsane.core.errors import CallError, Cause
from stillsane.core.sample import Sample
from stillsane.sampling.budget import CallBudget, CostEstimator, estimate_cost_usd
from stillsane.sampling.latency_isolation import LatencyIsolation
from stillsane.sampling.limiter import MAX_WAIT_S, CallSkippedError, ConcurrencyLimiter, InFlightCall, Pacer
from stillsane.sampling.retry_policy import CircuitBreaker, SampleRetries
from stillsane.sampling.sample_request import Call, SampleRequest
from stillsane.targets.client import TargetClient

_logger = logging.getLogger(__name__)

# A request without any sample is abandoned after this many failed samples.
_MAX_FAILURES_WITHOUT_SAMPLE = 4
# A target is stopped when this many different probes fail with one cause and no answer in between.
_MAX_CONSECUTIVE_FAILURES = {Cause.UNREACHABLE: 2, Cause.TIMEOUT: 3}
_DEFAULT_MAX_CONSECUTIVE_FAILURES = 16
_MAX_CONSECUTIVE_FAILURES_AFTER_WAIT = 3
# Stops a probe that is always throttled from reopening the circuit breaker after each other answer.
_MAX_BREAKER_ATTEMPTS = 20
# Stored in `Sample.failed_attempts`.
_FAILURE_LABELS = {
    Cause.UNREACHABLE: "no connection",
    Cause.TIMEOUT: "a timeout",
    Cause.THROTTLED: "a rate limit",
    Cause.INCOMPLETE: "a reply cut short",
    Cause.CACHED: "a cached reply",
}


class _TargetPausedError(Exception):
    """The attempt failed, and is to be repeated after the circuit breaker's pause."""


class TargetQueue:
    def __init__(
        self,
        target: Target,
        create_client: Callable[[Target], TargetClient],
        budget: CallBudget,
        process_sample: Callable[[ProbeTarget, Sample], Sample],
    ) -> None:
        self._target = target
        self._create_client = create_client
        self._budget = budget
        self._process_sample = process_sample
        self._clients: list[tuple[Target, TargetClient]] = []
        client = self._get_client(target)
        initial, maximum = (target.concurrency,) * 2 if target.concurrency else client.concurrency
        self._limiter = ConcurrencyLimiter(
            initial, maximum, target.timeout_s, detects_queueing=target.concurrency is None
        )
        self._breaker = CircuitBreaker(target)
        self._pacer = Pacer(target.requests_per_minute, self._breaker, self._log_pause)
        self.latency_isolation = LatencyIsolation()
        self.cost_estimator = CostEstimator(target.model, client.base_url)
        self._answer_count = 0
        self._first_answered_call_number = 0
        self._answered_probe_ids: set[str] = set()
        self._stop_error: CallError | None = None
        self._is_starting = False
        self._consecutive_failures: list[tuple[SampleRequest, Cause]] = []
        self._requests: Sequence[SampleRequest] = ()
        self._workers: list[asyncio.Task[None]] = []
        if client.base_url:
            # Load the price table now, so that it does not add to the latency of the first calls.
            estimate_cost_usd(target.model, 1, 1, client.base_url)

    async def fill_requests(self, requests: Sequence[SampleRequest], *, interleave: bool) -> None:
        if self._stop_error and self._stop_error.cause not in (Cause.DENIED, Cause.QUOTA):
            self._stop_error = None
        self._requests, self._consecutive_failures = requests, []
        for request in requests:
            # Raises a configuration error here, and not from a worker as an ExceptionGroup.
            self._get_client(request.pair.target)
            if load_error := request.pair.probe.load_error:
                request.is_abandoned = True
                request.error = CallError(Cause.REJECTED, load_error.problem, load_error.fix)
        calls = _schedule_calls(requests, interleave=interleave)
        candidates = self.latency_isolation.select_candidates(requests)
        await self._run_calls([call for call in calls if call not in candidates])
        isolated_count = 0
        for request, index in self.latency_isolation.iter_isolated_calls(candidates, requests):
            request.isolated_indexes.add(index)
            await self._run_calls([(request, index)])
            isolated_count += 1
        await self._run_calls(candidates[isolated_count:])
        while missing_calls := [call for call in calls if self._should_retry_missing(*call)]:
            for request, index in missing_calls:
                request.isolated_indexes.discard(index)
            await self._run_calls(missing_calls)
        for request in requests:
            is_complete = len(request.samples) == request.requested_count
            request.error = None if is_complete else self._stop_error or request.error

    async def close(self) -> None:
        for _, client in self._clients:
            await client.close()

    def _get_client(self, target: Target) -> TargetClient:
        """Copies of a target with other settings share this queue, since they load the same server."""
        for known_target, client in self._clients:
            if known_target is target or known_target == target:
                return client
        self._clients.append((target, self._create_client(target)))
        return self._clients[-1][1]

    def _should_retry_missing(self, request: SampleRequest, index: int) -> bool:
        """Return True if the sample is missing, and its probe has an answer and few failures."""
        return (
            index not in request.samples
            and not (self._stop_error or request.is_abandoned)
            and request.pair.probe.id in self._answered_probe_ids
            and request.failed_count <= max(2, request.requested_count // 2)
        )

    async def _run_calls(self, calls: Sequence[Call]) -> None:
        pending_calls = deque(calls)
        worker_count = min(len(calls), self._limiter.max_concurrency)
        async with asyncio.TaskGroup() as group:
            self._workers = [group.create_task(self._run_worker(pending_calls)) for _ in range(worker_count)]

    async def _run_worker(self, pending_calls: deque[Call]) -> None:
        while pending_calls and not self._stop_error:
            request, index = pending_calls.popleft()
            try:
                request.samples[index] = await self._fetch_sample(request, index)
            except CallSkippedError:
                pass
            except CallError as error:
                request.failed_count += 1
                if not request.samples and request.failed_count >= _MAX_FAILURES_WITHOUT_SAMPLE:
                    request.is_abandoned = True
                # A copy without the traceback, which would keep the whole response in memory.
                request.error = CallError(error.cause, error.problem, error.fix, quote=error.quote)
                self._record_target_failure(request, request.error)

    async def _fetch_sample(self, request: SampleRequest, index: int) -> Sample:
        retries, attempt_numbers = SampleRetries(self._target), count(1)
        previous_answer_count = self._answer_count
        while True:
            try:
                return await self._make_attempt(request, index, next(attempt_numbers))
            except _TargetPausedError:
                continue
            except CallError as error:
                request.failure_counts[error.cause] += 1
                has_other_answers = self._answer_count > previous_answer_count
                if error.cause is not Cause.THROTTLED or not (has_other_answers or self._limiter.is_busy):
                    failure = self._pacer.call_count, _get_failure_label(error)
                    request.failed_attempts.setdefault(index, []).append(failure)
                delay_s = retries.consume_retry(error, has_other_answers=has_other_answers)
                if delay_s is None or (self._breaker.is_expired and self._breaker.can_handle_error(error)):
                    raise
            previous_answer_count = self._answer_count
            await asyncio.sleep(delay_s)

    async def _make_attempt(self, request: SampleRequest, index: int, attempt_number: int) -> Sample:
        client, probe = self._get_client(request.pair.target), request.pair.probe
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self._limiter.admit_call())
            call_number = await stack.enter_async_context(
                self._pacer.start_call(lambda: request.is_abandoned or self._stop_error is not None)
            )
            is_trial = self._breaker.is_open
            await stack.enter_async_context(self._budget.reserve_call(self._target.name))
            send_request = await stack.enter_async_context(client.open_session(probe, request.notes))
            sent_at = datetime.now(UTC)
            try:
                async with self._limiter.time_call() as call:
                    sample = await send_request(call.stopwatch)
            except TimeoutError:
                raise self._handle_timeout(request, call) from None
            except CallError as error:
                may_pause = attempt_number <= _MAX_BREAKER_ATTEMPTS
                raise self._handle_error(error, request, call, is_trial, may_pause) from None
            self._record_answer(request, call_number)
            self._pacer.record_rate_limits(call_number, call.stopwatch.response_headers, sample)
            sample = replace(
                sample,
                at=sent_at,
                latency_s=call.stopwatch.elapsed_s,
                first_token_s=call.stopwatch.first_token_s,
                attempts=attempt_number,
                # A failure from before the first answered call was sent is start-up, not a defect.
                failed_attempts=tuple(
                    label
                    for call_count, label in request.failed_attempts.get(index, ())
                    if call_count >= self._first_answered_call_number
                ),
            )
            sample = self.cost_estimator.fill_cost(sample)
            self._budget.record_cost(self._target.name, sample)
            # Before the teardown, so that an interrupt during it does not lose the sample.
            return self._process_sample(request.pair, sample)

    def _record_answer(self, request: SampleRequest, call_number: int) -> None:
        self._answer_count += 1
        self._first_answered_call_number = self._first_answered_call_number or call_number
        self._answered_probe_ids.add(request.pair.probe.id)
        self._consecutive_failures, self._is_starting = [], False
        self._breaker.record_answer(request.pair.probe.id)
        request.is_abandoned = False

    def _handle_timeout(self, request: SampleRequest, call: InFlightCall) -> CallError:
        if call.stopwatch.build_timeout_error:
            # Its deadline was extended for each of our earlier jobs, so the job is not merely queued.
            request.is_abandoned = not request.samples
            return call.stopwatch.build_timeout_error()
        # A server that time-slices between all calls may finish none of them, so send fewer.
        self._limiter.back_off(call, self._limiter.limit // 2 if self._answer_count else 1)
        response = f"reply to {call.stopwatch.pending_request}" if call.stopwatch.pending_request else "reply"
        error = CallError(
            Cause.TIMEOUT,
            f"The call timed out: no complete {response} within {self._target.timeout_s:g} s.",
            "Raise the target's `timeout_s`, or find out why the server is slow.",
        )
        if call.concurrency == 1:
            self._record_target_failure(request, error)
        return error

    def _handle_error(
        self, error: CallError, request: SampleRequest, call: InFlightCall, is_trial: bool, may_pause: bool
    ) -> Exception:
        """Slow the target down as `error` requires, and return the exception to raise."""
        if error.cause.retryable and (error.wait_s or 0) > MAX_WAIT_S:
            problem = f"{error.problem} It asks for a wait of {error.wait_s:.0f} s, over {MAX_WAIT_S} s."
            return CallError(Cause.QUOTA, problem, "Run again later.", quote=error.quote)
        if error.cause is Cause.THROTTLED:
            self._pacer.pause_calls(error.wait_s or 0)
            if not is_trial:
                self._limiter.back_off(call, self._limiter.limit // 2)
        probe_id = request.pair.probe.id
        pause_s = self._breaker.record_error(error, probe_id, is_trial=is_trial) if may_pause else None
        if pause_s is None:
            return error
        self._is_starting = not self._answer_count and error.status not in (402, 429, 529)
        request.failure_counts[error.cause] += 1
        self._pacer.pause_calls(pause_s)
        return _TargetPausedError()

    def _record_target_failure(self, request: SampleRequest, error: CallError) -> None:
        if error.cause in (Cause.BUDGET, Cause.QUOTA):
            # Calls in flight are paid for, so they are not cancelled.
            self._stop_error = self._stop_error or error
            return
        self._consecutive_failures.append((request, error.cause))
        threshold = _MAX_CONSECUTIVE_FAILURES.get(error.cause, _DEFAULT_MAX_CONSECUTIVE_FAILURES)
        if self._breaker.is_expired:
            threshold = min(threshold, _MAX_CONSECUTIVE_FAILURES_AFTER_WAIT)
        # Counted by cause, so that one timeout among other errors does not stop the target.
        failed_requests = [failed for failed, cause in self._consecutive_failures if cause is error.cause]
        min_probe_count = min(threshold, len(self._requests))
        is_down = len(failed_requests) >= threshold and len(set(failed_requests)) >= min_probe_count
        if error.cause is Cause.DENIED or is_down:
            self._stop_error = error
            for worker in self._workers:
                worker.cancel()

    def _log_pause(self, duration_s: float) -> None:
        _logger.info(
            "Target %s %s. Waiting %.0f s, with %d of %d answers received.",
            self._target.name,
            "is unavailable, and may be starting" if self._is_starting else "is rate limited",
            duration_s,
            sum(len(request.samples) for request in self._requests),
            sum(request.requested_count for request in self._requests),
        )


def _get_failure_label(error: CallError) -> str:
    if error.status:
        return f"HTTP {error.status}"
    return _FAILURE_LABELS.get(error.cause, "a reply without an answer")


def _schedule_calls(requests: Sequence[SampleRequest], *, interleave: bool) -> list[Call]:
    """Return the calls round-robin if `interleave` is set, and otherwise probe by probe.

    Round-robin spreads a brief outage over all probes. The probes are shuffled, so that consecutive
    failures represent the whole suite. Probe by probe, a limited budget is spent on complete probes.
    """
    if interleave:
        requests = random.Random(0).sample(requests, len(requests))
    calls = [(request, index) for request in requests for index in range(request.requested_count)]
    return sorted(calls, key=lambda call: call[1]) if interleave else calls
