"""The one test of an expectation: is it violated more often than its reference rate, today or over dates?

The reference is the baseline, enlarged by ordinary runs since. Runs that are inconclusive form a window,
which is counted together with today's run until it is significant or has faded.
"""

from collections.abc import Sequence
from datetime import date
from functools import cached_property
from typing import NamedTuple

from stillsane.core.report import Level
from stillsane.detection.stages import WARN_ALPHA_RATIO
from stillsane.detection.state import ViolationCounts
from stillsane.signals.signal import MIN_SUPPORT, FeatureClass
from stillsane.stats.proportions import (
    Proportion,
    compute_fisher_p_value,
    compute_min_increase,
    compute_point_probability,
    sum_proportions,
)


class MinEffect(NamedTuple):
    """The increase in the rate of violations that is DRIFT."""

    in_one_run: float
    # Over `MIN_VIOLATION_DATES` dates, for a feature that appears and for one that disappears.
    gain_over_dates: float | None
    loss_over_dates: float | None

    @property
    def for_sampling(self) -> float:
        """The increase in a few samples that more samples may turn into `in_one_run`."""
        return max(self.in_one_run, MIN_RATE_INCREASE)

    def get_over_dates(self, *, is_gain: bool) -> float | None:
        return self.gain_over_dates if is_gain else self.loss_over_dates


MIN_EFFECTS: dict[FeatureClass, MinEffect] = {
    "defect": MinEffect(0, 0, None),
    # Code reads these, so a few answers matter.
    "value": MinEffect(0.1, 0.15, 0.15),
    # Prose shifts from day to day: on real days, a quarter of the answers sometimes lack a statement.
    "fact": MinEffect(0.6, 0.15, 0.15),
    "term": MinEffect(0.7, None, 0.15),
    "style": MinEffect(0.85, None, None),
}
# A rate that was not 0 must also grow by this ratio. Otherwise the lower end of its confidence interval
# must be up by this much, since a live endpoint's rates vary by about 0.15 from day to day.
MIN_RATE_RATIO, MIN_RATE_INCREASE = 2.5, 0.2
MIN_VIOLATION_COUNT = 3
MIN_VIOLATION_DATES = 3
# With a smaller reference, some phrase of a long answer is absent from all of it by chance, and then recurs.
MIN_PROSE_REFERENCE_SIZE = 20
# Over dates, only a change of fact counts in prose, and few of its many terms could pass for one.
MAX_PROSE_COMPARISONS = 4
# A window that is not significant after this many dates becomes part of the background.
MAX_WINDOW_DATES = 7
# A window with a p-value this small makes the next run draw more samples.
SUSPECT_P_VALUE = 0.045
# An open finding stays open while its rate is at least this fraction of its window's.
MIN_REMAINING_FRACTION = 0.2

NO_HISTORY = ViolationCounts()


class Stratum(NamedTuple):
    """One probe's violations of an expectation."""

    baseline: Proportion
    current: Proportion
    history: ViolationCounts = NO_HISTORY
    # The number of answers in earlier runs.
    history_size: int = 0

    @property
    def background(self) -> Proportion:
        history = self.history
        size = self.history_size - history.window_size - history.excluded_size
        return self.baseline.add(history.background_count, max(size, history.background_count))

    @property
    def recent(self) -> Proportion:
        return Proportion(self.history.window_count, self.history.window_size)

    @property
    def window(self) -> Proportion:
        return self.current.add(*self.recent)


class RateTest:
    def __init__(
        self,
        strata: Sequence[Stratum],
        feature_class: FeatureClass,
        today: date | None,
        *,
        is_gain: bool = True,
        comparison_counts: tuple[int, int] = (1, 1),
    ) -> None:
        """`comparison_counts` are the Bonferroni factors for a verdict and for screening."""
        self.strata, self.feature_class, self._today = strata, feature_class, today
        self._comparison_count, self._screening_count = comparison_counts
        self.baseline = sum_proportions(stratum.baseline for stratum in strata)
        self.background = sum_proportions(stratum.background for stratum in strata)
        self.current = sum_proportions(stratum.current for stratum in strata)
        self.recent = sum_proportions(stratum.recent for stratum in strata)
        self.window = self.current.add(*self.recent)
        self.is_open = self.recent.hits > 1 and any(stratum.history.is_open for stratum in strata)
        # History may lower the reference rate and never raise it, or a slow decline would become normal.
        self.includes_history = self.background.size > self.baseline.size and (
            (self.background.hits + 1) * self.baseline.size <= (self.baseline.hits + 1) * self.background.size
            or not self.baseline.size
        )
        self.reference = self.background if self.includes_history else self.baseline
        self._references = [item.background if self.includes_history else item.baseline for item in strata]

        self.min_effect = MIN_EFFECTS[feature_class]
        # A value that varied at all in the baseline has a frequency, which a live endpoint shifts daily.
        max_baseline_rate = {"defect": 1, "value": 0}.get(feature_class, 1 - MIN_SUPPORT + 1e-9)
        is_expectation = self.baseline.rate <= max_baseline_rate
        self.min_effect_over_dates = (
            self.min_effect.get_over_dates(is_gain=is_gain) if is_expectation else None
        )

    @cached_property
    def increase(self) -> float:
        return self.current.rate - self._expected_rate

    @cached_property
    def screening_p_value(self) -> float:
        """A cheap approximation of `p_value` against all ordinary runs, which only guides sampling."""
        return min(self._point_probability * max(self._comparison_count, self._screening_count), 1)

    @cached_property
    def _point_probability(self) -> float:
        sides = (side for side in (self.current, self.window) if side.rate > self.background.rate)
        return min((compute_point_probability(self.background, side) for side in sides), default=1)

    @cached_property
    def p_value(self) -> float:
        return min(self._compute_p_value(is_window=False), self._compute_p_value(is_window=True))

    @cached_property
    def is_elevated(self) -> bool:
        return self._exceeds_min_effect(self.current, self.min_effect_over_dates or 0)

    @cached_property
    def is_window_elevated(self) -> bool:
        return self.min_effect_over_dates is not None and self._exceeds_min_effect(
            self.window, self.min_effect_over_dates
        )

    @property
    def is_large(self) -> bool:
        """Whether today's increase is enough for DRIFT in one run."""
        return self._exceeds_min_effect(self.current, self.min_effect.in_one_run)

    @property
    def can_reach_min_effect(self) -> bool:
        return self.is_window_elevated or self.increase >= self.min_effect.for_sampling

    @property
    def is_continuing(self) -> bool:
        """Whether an open finding still shows today."""
        min_increase = MIN_REMAINING_FRACTION * (self.recent.rate - self.reference.rate)
        is_above_noise = self.current.rate >= min(
            MIN_RATE_RATIO * self._expected_rate, self._expected_rate + MIN_RATE_INCREASE
        )
        return (
            self.is_open and self.current.hits > 0 and is_above_noise and self.increase >= min_increase - 1e-9
        )

    @cached_property
    def violation_dates(self) -> int:
        history = max((stratum.history for stratum in self.strata), key=lambda counts: counts.violation_dates)
        return history.violation_dates + (self.is_elevated and history.last_violation_date != self._today)

    def decide_level(self, alpha: float, *, is_final: bool) -> Level:
        """Before the final stage, only an open finding or a defect can have a level above PASS."""
        if self.is_continuing:
            return "drift"
        if self.is_open and not self.is_large:
            return "pass"
        is_defect, warn_alpha = self.feature_class == "defect", alpha * WARN_ALPHA_RATIO
        if not (is_final or is_defect) or self.window.hits < min(MIN_VIOLATION_COUNT, self.current.size):
            return "pass"
        if self.is_large and self._is_significant(alpha, is_window=False):
            return "drift"
        if self.is_elevated and self.is_window_elevated and self._is_significant(warn_alpha, is_window=True):
            if is_defect:
                return "drift" if self._is_significant(alpha, is_window=True) else "warn"
            if self.feature_class == "value" or self.reference.size >= MIN_PROSE_REFERENCE_SIZE:
                return "drift" if self.violation_dates >= MIN_VIOLATION_DATES else "warn"
        return "warn" if self.is_large and self._is_significant(warn_alpha, is_window=False) else "pass"

    def update_counts(
        self, level: Level, *, is_new_date: bool, is_final: bool, is_dismissed: bool = False
    ) -> list[ViolationCounts]:
        """Return each stratum's history after this run. With `is_dismissed`, today is no violation date."""
        is_open = level == "drift" or (self.is_open and not is_final)
        window_dates = max(stratum.history.window_dates for stratum in self.strata) + is_new_date
        is_inconclusive = not self.is_open and self.is_window_elevated and window_dates <= MAX_WINDOW_DATES
        histories = []
        for stratum in self.strata:
            history, window = stratum.history, stratum.window
            counts = ViolationCounts(
                background_count=history.background_count, excluded_size=history.excluded_size
            )
            if is_open or is_inconclusive or level == "warn":
                counts.window_count, counts.window_size = window
                counts.window_dates, counts.violation_dates, counts.is_open = (
                    window_dates,
                    self.violation_dates,
                    is_open,
                )
                counts.last_violation_date = self._today if self.is_elevated else history.last_violation_date
                counts.is_suspected = (
                    self._point_probability * self._comparison_count <= SUSPECT_P_VALUE / 2
                    and window.hits > 0
                )
                if is_dismissed:
                    counts.violation_dates, counts.is_suspected = history.violation_dates, False
            elif self.is_open:
                counts.excluded_size += window.size
            else:
                counts.background_count += window.hits
            histories.append(counts)
        return histories

    @cached_property
    def _expected_rate(self) -> float:
        """The reference rates, weighted by how many answers each probe gave today."""
        pairs = zip(self._references, self.strata, strict=True)
        return sum(reference.rate * stratum.current.size for reference, stratum in pairs) / max(
            self.current.size, 1
        )

    def _exceeds_min_effect(self, observed: Proportion, min_increase: float) -> bool:
        if not observed.hits or observed.rate - self._expected_rate < min_increase - 1e-9:
            return False
        if self.min_effect_over_dates is not None or self.feature_class != "value":
            return observed.rate >= min(
                MIN_RATE_RATIO * self._expected_rate, self._expected_rate + MIN_RATE_INCREASE
            )
        return compute_min_increase(self.reference, observed) >= MIN_RATE_INCREASE

    def _is_significant(self, alpha: float, *, is_window: bool) -> bool:
        """Most cases are decided by bounds on the tail probability, which need no SciPy."""
        observed = self.window if is_window else self.current
        point = compute_point_probability(self.reference, observed) * self._get_comparison_count(is_window)
        # With several strata, the pooled table is only an approximation.
        if point > alpha * (1 if len(self.strata) == 1 else 10):
            return False
        # Beyond the mode, the tail has at most this many terms, each no larger than the first.
        is_tail_small = len(self.strata) == 1 and point * (self.reference.hits + 1) <= alpha
        return is_tail_small or self._compute_p_value(is_window=is_window) <= alpha

    def _get_comparison_count(self, is_window: bool) -> int:
        is_capped = is_window and self.feature_class != "value"
        return min(self._comparison_count, MAX_PROSE_COMPARISONS) if is_capped else self._comparison_count

    def _compute_p_value(self, *, is_window: bool) -> float:
        sides = (stratum.window if is_window else stratum.current for stratum in self.strata)
        count = self._get_comparison_count(is_window)
        return min(compute_fisher_p_value(zip(self._references, sides, strict=True)) * count, 1)
