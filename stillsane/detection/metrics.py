"""Tests token counts, cost and latency. Load and caches move them daily, so each needs a large change."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from stillsane.config.schema.config import Thresholds
from stillsane.core.report import Band, Level, Measurement
from stillsane.core.sample import Sample
from stillsane.detection.results import Finding, MetricEvidence
from stillsane.signals.metadata import NUMERIC_SIGNALS
from stillsane.signals.signal import NumericSignal
from stillsane.stats.proportions import compute_min_p_value
from stillsane.stats.two_sample import compute_median, compute_rank_sum_p_value, estimate_spread

# A cost that rose by this ratio, and by `drift_k` spreads, is DRIFT.
MIN_DRIFT_RATIO = 1.5
# Sampling continues while p is at most this.
METRIC_CONTINUE_P_VALUE = 0.02
# Costs are comparable if the cached fractions of their prompts differ by less than this.
MAX_CACHE_DIFFERENCE = 0.2
# The spread of a constant baseline, as a fraction of its value.
MIN_RELATIVE_SPREAD = 0.02


@dataclass
class MetricTest:
    signal: NumericSignal
    reading: Measurement
    baseline: Sequence[float]
    current: Sequence[float]
    is_cache_miss: bool = False

    @cached_property
    def direction(self) -> int:
        """1 for an increase, -1 for a decrease, and 0 inside the band or under the minimum effect."""
        reading, signal = self.reading, self.signal
        low, high = sorted([reading.baseline, reading.observed])
        is_inside = not reading.band.floored and reading.band.low <= reading.observed <= reading.band.high
        # A band that reaches down to 0 must not hide a count that has dropped to 0.
        has_stopped = not any(self.current) and all(self.baseline)
        is_small = high - low < signal.min_difference or high / signal.min_ratio < low
        if is_small or signal.max_level == "pass" or (is_inside and not has_stopped):
            return 0
        return 1 if reading.observed > reading.baseline else -1

    def is_significant(self, alpha: float = METRIC_CONTINUE_P_VALUE) -> bool:
        """A band alone misleads for a bimodal distribution, so the ranks must differ too."""
        if not self.direction or (self.direction < 0 and self.signal.category == "spend"):
            return False
        lower, higher = (self.baseline, self.current)[:: self.direction]
        if min(higher) > max(lower):
            return (
                len(self.current) > 1
                or compute_min_p_value(len(self.baseline), 1) <= 3 * METRIC_CONTINUE_P_VALUE
            )
        return compute_rank_sum_p_value(lower, higher) <= alpha

    def decide_level(self, alpha: float, thresholds: Thresholds) -> Level:
        if not self.is_significant(alpha):
            return "pass"
        is_large = (
            self.reading.observed >= MIN_DRIFT_RATIO * self.reading.baseline
            and self.reading.z >= thresholds.drift_k
        )
        return self.signal.max_level if is_large and not self.is_cache_miss else "warn"

    def build_finding(self, level: Level) -> Finding:
        return Finding(self.signal, level, MetricEvidence(self.reading, self.is_cache_miss))


def build_metric_tests(
    baseline: Sequence[Sample], current: Sequence[Sample], ignored_signals: Collection[str], warn_k: float
) -> Iterator[MetricTest]:
    for signal in NUMERIC_SIGNALS:
        if signal.name not in ignored_signals:
            build_test = _build_cost_test if signal.kind == "cost" else _build_test
            if test := build_test(signal, baseline, current, warn_k):
                yield test


def summarize_values(
    name: str, baseline: Sequence[float], current: Sequence[float], warn_k: float, min_spread: float = 0.01
) -> Measurement:
    """Return both medians, and the baseline's band of `warn_k` spreads."""
    centre, observed, spread = compute_median(baseline), compute_median(current), estimate_spread(baseline)
    is_constant = spread < 1e-12
    if is_constant:
        spread = max(min_spread, MIN_RELATIVE_SPREAD * abs(centre))
    band = Band(low=max(centre - warn_k * spread, 0), high=centre + warn_k * spread, floored=is_constant)
    return Measurement(
        signal=name, observed=observed, baseline=centre, band=band, z=(observed - centre) / spread
    )


def _build_test(
    signal: NumericSignal, baseline: Sequence[Sample], current: Sequence[Sample], warn_k: float
) -> MetricTest | None:
    """Compare with the capture whose median is nearest to the current one."""
    if not (values := [value for value in map(signal.read_value, current) if value is not None]):
        return None
    captures: dict[int, list[float]] = defaultdict(list)
    for sample in filter(signal.is_recorded, baseline):
        if (value := signal.read_value(sample)) is not None:
            captures[sample.capture_index].append(value)
    if not (candidates := [capture for capture in captures.values() if len(capture) > 1]):
        return None
    nearest = min(candidates, key=lambda capture: abs(compute_median(capture) - compute_median(values)))
    return MetricTest(
        signal,
        summarize_values(signal.name, nearest, values, warn_k, signal.min_difference / warn_k),
        nearest,
        values,
    )


def _build_cost_test(
    signal: NumericSignal, baseline: Sequence[Sample], current: Sequence[Sample], warn_k: float
) -> MetricTest | None:
    """Compare prices at equal caching. If those agree, compare with the cache hits that the baseline had."""
    if not (current := [sample for sample in current if sample.cost_usd is not None]):
        return None
    # An estimate is not a reported cost, and format 1 left out the bill for a provider's own tools.
    has_server_calls = any(call.server_side for sample in current for call in sample.tool_calls)
    baseline = [
        sample
        for sample in baseline
        if sample.cost_usd is not None
        and sample.cost_estimated == current[0].cost_estimated
        and not (sample.from_format_1 and has_server_calls)
    ]
    # A run's first calls are often cold, so the best-cached call stands for the run.
    cached_fraction = max(map(_get_cached_fraction, current))
    sides = (
        [
            sample
            for sample in side
            if abs(_get_cached_fraction(sample) - cached_fraction) < MAX_CACHE_DIFFERENCE
        ]
        for side in (baseline, current)
    )
    test = _build_test(signal, next(sides), next(sides), warn_k)
    if test and test.direction > 0:
        return test
    overall = _build_test(signal, baseline, current, warn_k)
    if (
        overall
        and overall.direction > 0
        and compute_median(map(_get_cached_fraction, baseline)) - cached_fraction >= MAX_CACHE_DIFFERENCE
    ):
        overall.is_cache_miss = True
        return overall
    return test or overall


def _get_cached_fraction(sample: Sample) -> float:
    return (sample.cached_prompt_tokens or 0) / (sample.prompt_tokens or 1)
