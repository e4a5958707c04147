"""How many samples each stage has, and how a run's false-alarm rate is divided among its tests."""

from dataclasses import dataclass
from itertools import pairwise
from math import ceil

from stillsane.config.schema.config import Thresholds
from stillsane.config.schema.probe import Probe
from stillsane.stats.proportions import compute_min_p_value

FINAL_STAGE_SIZE, MAX_STAGE_SIZE = 20, 64
# The final stage must be able to reach a p-value this many times smaller than alpha.
ALPHA_MARGIN = 4
# Many small stages cost fewer calls than a few large ones, for the same power.
STAGE_GROWTH = 1.5
# Sampling continues past stage 0 while p is at most this. Later stages require stronger evidence.
CONTINUE_P_VALUE = 0.15

# WARN is the same test with an alpha this many times as large.
WARN_ALPHA_RATIO = 4
# Fractions of `false_alarm_rate`. The last is for each of identity, token counts and cost.
EXPECTATION_ALPHA_FRACTION, POOLED_ALPHA_FRACTION, METADATA_ALPHA_FRACTION = 0.5, 0.3, 0.015


@dataclass(frozen=True)
class AlphaAllocation:
    thresholds: Thresholds
    suite_size: int

    @property
    def per_probe(self) -> float:
        # A single probe has no pooled test, so it takes that fraction too.
        return self.allocate(EXPECTATION_ALPHA_FRACTION + POOLED_ALPHA_FRACTION * (self.suite_size == 1))

    def allocate(self, fraction: float, probe_count: int = 1) -> float:
        return self.thresholds.false_alarm_rate * fraction * probe_count / self.suite_size


def plan_stage_sizes(
    probe: Probe, baseline_size: int, suite_size: int, thresholds: Thresholds
) -> tuple[int, ...]:
    """Return the cumulative number of samples at each stage."""
    alpha = AlphaAllocation(thresholds, suite_size).per_probe
    sufficient_sizes = (
        size
        for size in range(FINAL_STAGE_SIZE, MAX_STAGE_SIZE)
        if compute_min_p_value(baseline_size, size) * ALPHA_MARGIN <= alpha
    )
    final_size = max(probe.max_check_samples or next(sufficient_sizes, MAX_STAGE_SIZE), probe.check_samples)
    sizes = [probe.check_samples]
    while sizes[-1] * STAGE_GROWTH**2 <= final_size:
        sizes.append(ceil(sizes[-1] * STAGE_GROWTH))
    return tuple(sorted({*sizes, final_size}))


def compute_continue_p_value(stage_sizes: tuple[int, ...], stage: int) -> float:
    """Stopping early only lowers the false-alarm rate, so this uses none of alpha."""
    return CONTINUE_P_VALUE * stage_sizes[0] / stage_sizes[stage]


def estimate_call_count(stage_sizes: tuple[int, ...]) -> float:
    """Return the expected number of calls in a run where nothing changed."""
    return stage_sizes[0] + sum(
        compute_continue_p_value(stage_sizes, stage) * (next_size - size)
        for stage, (size, next_size) in enumerate(pairwise(stage_sizes))
    )
