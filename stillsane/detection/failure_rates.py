"""For `compare`: which defects and failed checks became more frequent, and which less."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from stillsane.checks.checks import is_hard_rule
from stillsane.core.report import FailureRateComparison
from stillsane.detection.features import FeatureTable, count_bits, get_signal, is_check
from stillsane.signals.defects import CANNED_RESPONSE
from stillsane.signals.signal import Feature
from stillsane.stats.proportions import Proportion, compute_fisher_p_value, sum_proportions

# A person reads the result once, so this can be larger than for a daily alarm.
ALPHA = 0.05

type Direction = Literal["worse", "better", "unsure"]


class _ProbeCounts(NamedTuple):
    probe: str
    baseline: Proportion
    current: Proportion

    @property
    def has_failure(self) -> bool:
        return self.baseline.hits + self.current.hits > 0


def compare_failure_rates(tables: Sequence[FeatureTable]) -> list[FailureRateComparison]:
    """Return the largest increase first. What neither side showed is left out."""
    features = dict.fromkeys(
        feature
        for table in tables
        for feature in table.defect_masks
        if feature.signal != CANNED_RESPONSE.name
    )
    comparisons: list[FailureRateComparison] = []
    for feature in features:
        members = (
            table
            for table in tables
            if not is_check(feature) or feature.subject in table.checks or feature in table.defect_masks
        )
        counts = [_ProbeCounts(table.probe.id, *table.count_defect(feature)) for table in members]
        comparisons += _compare_feature(feature, [item for item in counts if item.baseline.size])
    # A small increase on each of many checks shows only in their sum.
    if sum(map(is_check, features)) > 1:
        counts = [
            _ProbeCounts(
                table.probe.id,
                count_bits(table.failure_mask, table.baseline_mask),
                count_bits(table.failure_mask, table.current_mask),
            )
            for table in tables
            if table.checks
        ]
        comparisons.append(
            _build_comparison("fail at least one check", counts, _decide_direction(counts, ALPHA))
        )
    return sorted(comparisons, key=lambda item: item.before / item.before_total - item.now / item.now_total)


def _compare_feature(feature: Feature, counts: Sequence[_ProbeCounts]) -> Iterator[FailureRateComparison]:
    """Group probes that are significant alone by direction, so that a decrease hides no increase."""
    alpha = ALPHA / max(sum(item.has_failure for item in counts), 1)
    groups: dict[Direction, list[_ProbeCounts]] = defaultdict(list)
    for item in counts:
        breaks_hard_rule = is_hard_rule(feature.signal) and item.current.hits
        groups["worse" if breaks_hard_rule else _decide_direction([item], alpha)].append(item)
    remaining = groups.pop("unsure", [])
    if any(item.has_failure for item in remaining):
        groups[_decide_direction(remaining, ALPHA)] += remaining
    for direction, group in groups.items():
        yield _build_comparison(get_signal(feature).summary_template, group, direction)


def _decide_direction(counts: Sequence[_ProbeCounts], alpha: float) -> Direction:
    if compute_fisher_p_value((item.baseline, item.current) for item in counts) <= alpha:
        return "worse"
    return (
        "better"
        if compute_fisher_p_value((item.current, item.baseline) for item in counts) <= alpha
        else "unsure"
    )


def _build_comparison(
    description: str, counts: Iterable[_ProbeCounts], direction: Direction
) -> FailureRateComparison:
    ranked = sorted(counts, key=lambda item: -abs(item.current.rate - item.baseline.rate))
    baseline, current = (
        sum_proportions(item.baseline for item in ranked),
        sum_proportions(item.current for item in ranked),
    )
    return FailureRateComparison(
        what=description,
        direction=direction,
        probes=[item.probe for item in ranked if item.has_failure],
        before=baseline.hits,
        before_total=baseline.size,
        now=current.hits,
        now_total=current.size,
    )
