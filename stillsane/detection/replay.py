"""For `replay`, where each prompt has one logged answer and two fresh ones.

If nothing changed, each of the three is equally likely to be the outlier.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from stillsane.config.schema.config import Thresholds
from stillsane.config.schema.probe import Probe
from stillsane.core.report import Level
from stillsane.core.sample import Sample
from stillsane.detection.engine import compare_samples
from stillsane.detection.features import FeatureTable
from stillsane.detection.pooled import MAX_NAMED_PROBES
from stillsane.detection.rate_tests import MIN_EFFECTS
from stillsane.detection.results import (
    DetectionInput,
    DetectionResult,
    Finding,
    ProbeVerdict,
    ReplayEvidence,
    TargetVerdict,
)
from stillsane.detection.stages import WARN_ALPHA_RATIO
from stillsane.detection.wording import WordingTest
from stillsane.signals.text import WORDING
from stillsane.stats.distances import Embed, Floats
from stillsane.stats.permutation import (
    TIE_TOLERANCE,
    compute_negative_log_p,
    compute_pooled_p_value,
    create_generator,
)
from stillsane.stats.proportions import Proportion

# An answer is a clear outlier if its total distance exceeds the median of the three by this much.
CLEAR_OUTLIER_MARGIN = 0.15


def compare_across_prompts(
    inputs: Sequence[DetectionInput],
    current: Sequence[Sequence[Sample]],
    thresholds: Thresholds,
    embed: Embed | None,
) -> DetectionResult:
    alpha = thresholds.false_alarm_rate
    verdicts = [ProbeVerdict(item, len(samples)) for item, samples in zip(inputs, current, strict=True)]
    # For each prompt: the distance from the logged answer, and then from each fresh one, to the other two.
    totals = np.array(list(map(_sum_distances, inputs, current, strict=True)))
    logged, first_fresh = [item.baseline[0] for item in inputs], [samples[0] for samples in current]
    margins = (totals - np.median(totals, axis=1, keepdims=True)).clip(0)
    # Ranks add up many small changes. Margins let a few clear ones stand out from noisy prompts.
    tests = [
        (list(map(compute_negative_log_p, totals)), TIE_TOLERANCE),
        (list(margins), CLEAR_OUTLIER_MARGIN),
    ]
    p_value, evidence = min(
        _test_outliers(scores, margins > min_margin, alpha / len(tests), logged)
        for scores, min_margin in tests
    )
    p_value *= len(tests)
    if p_value > alpha * WARN_ALPHA_RATIO:
        return DetectionResult(verdicts)

    level: Level = "drift" if p_value <= alpha else "warn"
    # What the changed answers have in common shows when they are compared as one probe.
    combined = DetectionInput(Probe(id="log", prompt="log"), inputs[0].target, logged, has_many_prompts=True)
    [common] = compare_samples([combined], [first_fresh], thresholds, embed, is_same_model=False).probes
    findings = [
        finding._replace(level=level)
        for finding in common.findings
        if finding.level != "pass" and finding.signal.category != "spend"
    ]
    indexes = np.argsort(totals[:, 1:].max(axis=1) - totals[:, 0], kind="stable")[
        : min(evidence.outliers.hits, MAX_NAMED_PROBES)
    ]
    verdict = TargetVerdict(
        inputs[0].target.name,
        level,
        [*findings, Finding(WORDING, level, evidence)],
        [inputs[index].probe.id for index in indexes],
        p_value,
        (logged[indexes[0]], first_fresh[indexes[0]]),
    )
    return DetectionResult(verdicts, [verdict])


def _sum_distances(item: DetectionInput, samples: Sequence[Sample]) -> Floats:
    # As one baseline, so that all three answers are read in the same way.
    table = FeatureTable(item.probe, [*item.baseline, *samples], None, has_many_prompts=True)
    return np.asarray(WordingTest(table, 0).distances.sum(axis=1))


def _test_outliers(
    scores: Sequence[Floats], is_outlier: NDArray[np.bool_], alpha: float, logged: Sequence[Sample]
) -> tuple[float, ReplayEvidence]:
    """The p-value is 1 if the logged answer is the outlier too rarely to matter."""
    evidence = ReplayEvidence(
        Proportion(int(is_outlier[:, 0].sum()), len(is_outlier)), float(is_outlier[:, 1:].sum() / 2)
    )
    if evidence.outliers.hits - evidence.expected_count < MIN_EFFECTS["value"].in_one_run * len(is_outlier):
        return 1, evidence
    return compute_pooled_p_value(scores, alpha, create_generator(sample.text for sample in logged)), evidence
