"""What a probe's baseline expects, and which changes it can and cannot detect."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

from stillsane.config.schema.config import Thresholds
from stillsane.config.schema.probe import Probe
from stillsane.core.report import Expectation, Measurement, Problem
from stillsane.core.sample import Sample
from stillsane.detection.features import FeatureTable, audit_baseline, count_bits
from stillsane.detection.metrics import build_metric_tests
from stillsane.detection.rate_tests import MIN_EFFECTS
from stillsane.detection.stages import AlphaAllocation, plan_stage_sizes
from stillsane.detection.wording import WordingTest
from stillsane.signals.registry import SIGNALS
from stillsane.signals.signal import MIN_SUPPORT, CategoricalSignal, FeatureClass
from stillsane.stats.distances import Embed
from stillsane.stats.proportions import Proportion, compute_point_probability


@dataclass(frozen=True)
class MinDetectableEffect:
    baseline_samples: int
    last_look: int
    # The smallest fraction of the final stage that must show something new. None if even all is too few.
    smallest_change: float | None


class Sensitivity(NamedTuple):
    expectations: list[Expectation]
    readings: list[Measurement]
    min_effect: MinDetectableEffect
    min_effect_if_doubled: MinDetectableEffect
    # Reasons that the probe cannot reach DRIFT, or will misreport.
    problems: list[Problem]
    coverage_gaps: list[str]


def list_expectations(table: FeatureTable) -> list[Expectation]:
    """Return what held in nearly all of the baseline's answers, in the order of `SIGNALS`."""
    known_mask = table.content_mask & table.baseline_mask
    features = sorted(
        feature for feature, mask in table.masks.items() if count_bits(mask, known_mask).rate >= MIN_SUPPORT
    )
    expectations = []
    for cls, extractor in table.extractors.items():
        own_features = [
            feature
            for feature in features
            if isinstance(signal := SIGNALS[feature.signal], CategoricalSignal) and signal.extractor is cls
        ]
        expectations += [
            Expectation(signal=name, subject=label)
            for name, label in dict.fromkeys(extractor.describe_expectations(own_features))
            if name not in table.options.ignored_signals
        ]
    order = list(SIGNALS)
    return sorted(expectations, key=lambda expectation: order.index(expectation.signal))


def select_typical_sample(table: FeatureTable) -> Sample:
    """Return the baseline sample with the smallest total distance to the others."""
    return table.answers[int(WordingTest(table, 0).distances.sum(axis=1).argmin())].sample


def assess_sensitivity(
    probe: Probe, baseline: Sequence[Sample], suite_size: int, thresholds: Thresholds, embed: Embed | None
) -> Sensitivity:
    table = FeatureTable(probe, baseline, embed)
    expectations = list_expectations(table)
    # Bands depend only on the baseline, so any sample can stand in for the current ones.
    table.add_samples(baseline[:1])
    metrics = build_metric_tests(baseline, baseline[:1], table.options.ignored_signals, thresholds.warn_k)
    readings = [*WordingTest(table, 1).list_readings(thresholds.warn_k), *(test.reading for test in metrics)]
    size, final_size = len(baseline), plan_stage_sizes(probe, len(baseline), suite_size, thresholds)[-1]
    alpha = AlphaAllocation(thresholds, suite_size).per_probe
    min_effect, doubled = (
        _find_min_effect(table, factor * size, factor * final_size, alpha) for factor in (1, 2)
    )
    problems = list(_find_problems(table, baseline, readings))
    if min_effect.smallest_change is None:
        problem = (
            f"{size} baseline answers and {final_size} new ones cannot reach DRIFT "
            f"in a suite of {suite_size}."
        )
        problems.append(Problem(problem=problem, fix="Raise `baseline_samples` or `max_check_samples`."))
    return Sensitivity(
        expectations, readings, min_effect, doubled, problems, list(_find_coverage_gaps(probe, baseline))
    )


def _find_min_effect(
    table: FeatureTable, baseline_size: int, final_size: int, alpha: float
) -> MinDetectableEffect:
    """Return the effect for the probe's structured values if it has any, and otherwise for its prose."""
    has_values = any(answer.json or answer.sample.tool_calls for answer in table.answers) or any(
        feature[:2] == ("answer_distribution", "value") for feature in table.masks
    )
    feature_class: FeatureClass = "value" if has_values else "fact"
    families = {feature.signal: feature for feature in table.masks if feature.feature_class == feature_class}
    for count in range(ceil(MIN_EFFECTS[feature_class].in_one_run * final_size), final_size + 1):
        pooled_rate = count / (baseline_size + final_size)
        factors = (
            table.count_comparisons(feature, pooled_rate, is_gain=True)[0] for feature in families.values()
        )
        p_value = compute_point_probability(Proportion(0, baseline_size), Proportion(count, final_size))
        if p_value * max(factors, default=1) <= alpha:
            return MinDetectableEffect(baseline_size, final_size, count / final_size)
    return MinDetectableEffect(baseline_size, final_size, None)


def _find_problems(
    table: FeatureTable, baseline: Sequence[Sample], readings: Sequence[Measurement]
) -> Iterator[Problem]:
    probe = table.probe
    for violation in audit_baseline(table):
        if violation.hard:
            problem = f"The baseline itself breaks {violation.check}, so unchanged answers will be DRIFT."
            yield Problem(problem=problem, fix="Loosen the rule, or fix the app and recapture.")
        elif violation.failed == violation.total:
            problem = f"Every baseline answer fails {violation.check}, so it cannot fail more often."
            yield Problem(problem=problem, fix="Correct the check, or fix the app and recapture.")
    bands = (
        reading.band for reading in readings if reading.signal == "length_chars" and not reading.band.floored
    )
    if band := next(bands, None):
        for limit in (check.max_length for check in probe.checks if check.max_length is not None):
            if max(len(sample.text) for sample in baseline) <= limit < band.high:
                problem = (
                    f"max_length {limit} is inside the normal range, so an ordinary answer will break it."
                )
                yield Problem(problem=problem, fix=f"Raise it above {band.high:.0f}.")
    counts = [
        (mask & table.baseline_mask).bit_count()
        for feature, mask in table.masks.items()
        if feature.signal == "answer_distribution"
    ]
    if probe.strategy and counts.count(1) > 0.7 * len(baseline):
        problem = f"Under `strategy: {probe.strategy}` nearly every answer differs, so none stands out."
        yield Problem(problem=problem, fix="Remove `strategy`, or choose a looser one.")


def _find_coverage_gaps(probe: Probe, baseline: Sequence[Sample]) -> Iterator[str]:
    if probe.strategy:
        yield f"whatever `strategy: {probe.strategy}` counts as the same answer"
    if ignored := [*probe.ignore, *probe.ignore_patterns]:
        yield f"what it ignores: {', '.join(ignored)}"
    if not any(sample.model_id or sample.gateway for sample in baseline):
        yield "a model swap that leaves the answers alike, as no model id is reported"
    if len({sample.fingerprint for sample in baseline}) > 2:
        yield "a new fingerprint, as they rotate"
    sources = [source for sample in baseline for source in set(sample.sources or ())]
    if sources and len(set(sources)) == len(sources):
        yield "which sources are retrieved, as none repeats. Point `sources_path` at a title or a URL"
    if all(sample.cost_usd is None for sample in baseline):
        yield "a rise in price, as no cost is known"
    if 2 * sum(sample.finish == "truncated" for sample in baseline) > len(baseline):
        yield "how answers end, as most hit the token limit"
