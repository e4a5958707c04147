"""Fetches samples from live targets. The interface is synchronous, and the calls are concurrent."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

from stillsane.config.project import ProbeTarget
from stillsane.config.schema.target import ClaudeCodeTarget, CommandTarget, Target
from stillsane.config.secrets import Secrets
from stillsane.core.errors import CallError, Cause
from stillsane.core.formatting import escape_surrogates, truncate_text
from stillsane.core.report import Problem
from stillsane.core.sample import Sample
from stillsane.sampling.budget import CallBudget, CostEstimator
from stillsane.sampling.queue import TargetQueue
from stillsane.sampling.sample_request import SampleRequest
from stillsane.targets.client import TargetClient
from stillsane.targets.redaction import BASELINE_REDACTION_NOTE, match_baseline_redaction, redact_sample

_MAX_QUOTE_CHARS = 300
_MAX_PROBLEM_CHARS = 800

type SampleListener = Callable[[ProbeTarget, Sample], None]


@dataclass
class Batch:
    # In scheduling order. Short answers arrive first, so arrival order would bias a test.
    samples: list[Sample]
    # The number of requested samples that are missing.
    failed: int = 0
    error: Problem | None = None
    notes: list[str] = field(default_factory=list)
    cause: Cause | None = None

    @property
    def over_budget(self) -> bool:
        return self.cause is Cause.BUDGET


class Sampler:
    """A context manager. Connections and each target's limits persist between calls to `collect`."""

    def __init__(
        self,
        secrets: Secrets,
        *,
        max_calls: int | None = None,
        max_cost_usd: float | None = None,
        on_sample: SampleListener | None = None,
    ) -> None:
        self._secrets = secrets
        self._budget = CallBudget(max_calls, max_cost_usd)
        self._queues: dict[str, TargetQueue] = {}
        self._baselines: dict[tuple[str, str], Sequence[Sample]] = {}
        self._notes: dict[tuple[str, str], list[str]] = {}
        self._runner = asyncio.Runner()
        # Each is called with every sample as it arrives, after redaction.
        self.listeners = [on_sample] if on_sample else []
        self.usage = self._budget.usage

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._runner:
            for queue in self._queues.values():
                self._runner.run(queue.close())

    def collect(self, sample_counts: Sequence[tuple[ProbeTarget, int]]) -> list[Batch]:
        """Return one batch for each pair. An endpoint's errors are returned in the batch, never raised."""
        requests = [SampleRequest(pair, sample_count) for pair, sample_count in sample_counts]
        requests_by_queue: dict[TargetQueue, list[SampleRequest]] = {}
        for request in requests:
            requests_by_queue.setdefault(self._get_queue(request.pair.target), []).append(request)
        interleave = not self._budget.can_exceed_limit(sum(request.requested_count for request in requests))

        async def fill_queues() -> None:
            await asyncio.gather(
                *(
                    queue.fill_requests(queue_requests, interleave=interleave)
                    for queue, queue_requests in requests_by_queue.items()
                )
            )

        self._runner.run(fill_queues())
        return [self._build_batch(request) for request in requests]

    def match_baseline_timing(self, pair: ProbeTarget, baseline: Sequence[Sample]) -> None:
        """Call before `collect`, so that the probe is timed and redacted as it was in `baseline`."""
        self._baselines[pair.key] = baseline
        self._get_queue(pair.target).latency_isolation.match_baseline(pair, baseline)

    def get_cost_estimator(self, target: Target) -> CostEstimator:
        """Return the estimator that prices this run's samples of `target`."""
        return self._get_queue(target).cost_estimator

    def _get_queue(self, target: Target) -> TargetQueue:
        if target.name not in self._queues:
            queue = TargetQueue(target, self._create_client, self._budget, self._process_sample)
            self._queues[target.name] = queue
        return self._queues[target.name]

    def _create_client(self, target: Target) -> TargetClient:
        if isinstance(target, ClaudeCodeTarget | CommandTarget):
            from stillsane.targets.process import ProcessClient

            return ProcessClient(target)
        from stillsane.targets.web_client import WebClient

        return WebClient(target, self._secrets)

    def _process_sample(self, pair: ProbeTarget, sample: Sample) -> Sample:
        sample = redact_sample(sample, self._secrets.redact_text, pair.probe)
        matched = match_baseline_redaction(sample, self._baselines.get(pair.key, ()), pair.probe)
        if matched is not sample:
            sample, self._notes[pair.key] = matched, [BASELINE_REDACTION_NOTE]
        for listener in self.listeners:
            listener(pair, sample)
        return sample

    def _build_batch(self, request: SampleRequest) -> Batch:
        samples = self._get_queue(request.pair.target).latency_isolation.get_comparable_samples(request)
        problem = self._build_problem(request.error) if request.error else None
        cause = request.error.cause if request.error else None
        notes = _build_notes(request) + self._notes.get(request.pair.key, [])
        return Batch(samples, request.requested_count - len(samples), problem, notes, cause)

    def _build_problem(self, error: CallError) -> Problem:
        def sanitize_text(text: str, max_length: int) -> str:
            line = " ".join(self._secrets.redact_text(text).split())
            return truncate_text(escape_surrogates(line), max_length)

        return Problem(
            problem=sanitize_text(error.problem, _MAX_PROBLEM_CHARS),
            fix=sanitize_text(error.fix, _MAX_PROBLEM_CHARS),
            quote=sanitize_text(error.quote or "", _MAX_QUOTE_CHARS) or None,
        )


def _build_notes(request: SampleRequest) -> list[str]:
    notes = list(dict.fromkeys(request.notes))
    if cached_count := request.failure_counts[Cause.CACHED]:
        notes.append(f"Replies from a gateway's cache are not fresh samples: {cached_count} left out.")
    if throttled_count := request.failure_counts[Cause.THROTTLED]:
        notes.append(f"The server was rate limited or overloaded on {throttled_count} of the attempts.")
    return notes


def fetch_sample(pair: ProbeTarget, secrets: Secrets) -> Sample:
    """Raise CallError, with secrets redacted, if the target gives no answer."""
    with Sampler(secrets) as sampler:
        [batch] = sampler.collect([(pair, 1)])
    if batch.samples:
        return batch.samples[0]
    assert batch.error
    raise CallError(
        batch.cause or Cause.REJECTED, batch.error.problem, batch.error.fix, quote=batch.error.quote
    )
