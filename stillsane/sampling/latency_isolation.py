"""Keeps latencies comparable on a server whose latency depends on our own concurrency.

A baseline sends many calls at once and a check sends few. On a load-sensitive server, only isolated calls
(sent with no other call in flight) are timed, on at most two probes. All other latencies are set to None.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median

from stillsane.config.project import ProbeTarget
from stillsane.core.sample import Sample
from stillsane.sampling.sample_request import Call, SampleRequest

_MAX_ISOLATED_PROBES = 2
_ISOLATED_CALLS_PER_PROBE = 5
# A smaller request has too few concurrent calls to compare an isolated call with.
_MIN_REQUESTED_COUNT = 2 * _ISOLATED_CALLS_PER_PROBE
# Consecutive isolated calls that must be faster by both margins for a server to count as load-sensitive.
_MIN_FASTER_CALLS = 3
_MIN_SLOWDOWN_RATIO = 1.5
_MIN_SLOWDOWN_S = 0.25


class LatencyIsolation:
    def __init__(self) -> None:
        # By probe id. A probe is absent until its sensitivity is known.
        self._is_load_sensitive: dict[str, bool] = {}
        self._isolated_probe_ids: set[str] = set()

    def match_baseline(self, pair: ProbeTarget, baseline: Sequence[Sample]) -> None:
        """Time the probe's calls in the way that `baseline` was timed."""
        has_latency = [sample.latency_s is not None for sample in baseline]
        self._is_load_sensitive[pair.probe.id] = not all(has_latency)
        if any(has_latency) and not all(has_latency):
            self._isolated_probe_ids.add(pair.probe.id)

    def select_candidates(self, requests: Sequence[SampleRequest]) -> list[Call]:
        """Return the calls that may need isolation: the last ones, which a budget would drop first."""
        eligible_requests = [
            request
            for request in requests
            if request.pair.probe.id in self._isolated_probe_ids or self._is_untested(request)
        ]
        return [
            (request, index)
            for request in eligible_requests[-_MAX_ISOLATED_PROBES:]
            for index in range(request.requested_count)[-_ISOLATED_CALLS_PER_PROBE:]
        ]

    def iter_isolated_calls(
        self, candidates: Sequence[Call], requests: Sequence[SampleRequest]
    ) -> Iterator[Call]:
        """The caller runs each call before advancing. Stops once a call shows no load sensitivity."""
        for call_count, (request, index) in enumerate(candidates, 1):
            is_untested = self._is_untested(request)
            if is_untested and not _is_slower_under_load(request, isolated_latency_s=0):
                return
            yield request, index
            if is_untested:
                sample = request.samples.get(index)
                if sample is None or not _is_slower_under_load(request, sample.latency_s or 0):
                    return
                if call_count == _MIN_FASTER_CALLS:
                    for other_request in requests:
                        self._is_load_sensitive.setdefault(other_request.pair.probe.id, True)

    def get_comparable_samples(self, request: SampleRequest) -> list[Sample]:
        """Return the samples in index order, without latencies that our own load inflated."""
        is_load_sensitive = self._is_load_sensitive.get(request.pair.probe.id)
        return [
            drop_latency(sample) if is_load_sensitive and index not in request.isolated_indexes else sample
            for index, sample in sorted(request.samples.items())
        ]

    def _is_untested(self, request: SampleRequest) -> bool:
        is_known = request.pair.probe.id in self._is_load_sensitive
        return not is_known and request.requested_count >= _MIN_REQUESTED_COUNT


def drop_latency(sample: Sample) -> Sample:
    return replace(sample, latency_s=None, first_token_s=None)


def _is_slower_under_load(request: SampleRequest, isolated_latency_s: float) -> bool:
    latencies_s = [
        sample.latency_s or 0
        for index, sample in request.samples.items()
        if index not in request.isolated_indexes
    ]
    threshold_s = max(isolated_latency_s * _MIN_SLOWDOWN_RATIO, isolated_latency_s + _MIN_SLOWDOWN_S)
    return bool(latencies_s) and median(latencies_s) > threshold_s
