"""The test across a target's probes, for a partial rollout that gives each of them a few novel answers."""

import sys
from collections.abc import Collection, Sequence
from math import ceil, sqrt
from typing import NamedTuple

from stillsane.core.report import Level
from stillsane.detection.probe_run import ProbeRun
from stillsane.detection.results import Finding, PooledEvidence, TargetVerdict
from stillsane.detection.stages import WARN_ALPHA_RATIO
from stillsane.signals.text import WORDING
from stillsane.stats.permutation import compute_pooled_p_value, create_generator
from stillsane.stats.proportions import Proportion

# A test across probes takes place at the first stage that gives it this many samples in total.
POOLED_SAMPLE_COUNT = 300
# Each step advances all probes to its stage if the pooled z-score is at least its threshold.
ESCALATION_STEPS = ((1, 2.4), (3, 1.5), (sys.maxsize, 1.8))
# The weight of the previous runs' stage-0 novelty in the next.
EWMA_DECAY = 0.9
# The part of a z-score above the first accumulates over runs, and is DRIFT once it reaches the second.
CUSUM_SLACK, CUSUM_THRESHOLD = 0.8, 1.3
# That z-score omits this fraction of the probes, the most novel. A rollout affects every probe, while a
# baseline from an unusual day makes the same one or two novel on every run.
TRIMMED_FRACTION = 0.1
MAX_NAMED_PROBES = 10


class PooledResult(NamedTuple):
    verdict: TargetVerdict | None = None
    cusum: float = 0
    # A later stage did not confirm the novelty of stage 0.
    is_refuted: bool = False


def find_pooled_stage(runs: Sequence[ProbeRun]) -> int:
    """Return the stage at which `runs` have enough samples in total. In a large suite, that is the first."""
    sizes = min((run.stage_sizes for run in runs), key=len)
    stages = (stage for stage, size in enumerate(sizes) if size * len(runs) >= POOLED_SAMPLE_COUNT)
    return next(stages, len(sizes) - 1)


def accumulate_novelty(run: ProbeRun) -> tuple[float, float]:
    """Return the decayed sum of stage-0 scores and its variance. They decide only where to sample."""
    score, variance = _summarize_novelty(run, 0)
    return EWMA_DECAY * run.state.novelty_sum + score, EWMA_DECAY**2 * run.state.novelty_variance + variance


def _summarize_novelty(run: ProbeRun, stage: int) -> tuple[float, float]:
    """Return the observed score, and the variance over all splits, which `ndarray.var` is slower at."""
    scores = run.get_novelty_scores(stage)
    return float(scores[0]), float(scores @ scores - scores.sum() ** 2 / len(scores)) / len(scores)


class PooledTest:
    """Advances all its probes to one stage or none. Sizes that are fixed in advance keep the test exact."""

    def __init__(self, runs: Sequence[ProbeRun]) -> None:
        self.runs, self._final_stage = runs, find_pooled_stage(runs) if runs else 0
        if runs and all(len(run.stage_sizes) > 1 for run in runs):
            # Stage 0 only decides whether to test, however many probes there are.
            self._final_stage = max(self._final_stage, 1)
        self.stage = self._step = 0
        self._is_refuted = False

    def advance(self) -> None:
        """Raise `stage` as far as the samples in hand justify."""
        while self.stage < self._final_stage and not any(
            run.stage < self.stage and run.can_advance for run in self.runs
        ):
            runs = self._list_arrived_runs()
            if len(runs) < 2:
                return
            if all(run.stage >= self._final_stage for run in runs):
                self.stage = self._final_stage
                return
            stage, min_z_score = ESCALATION_STEPS[self._step]
            z_score = _combine_scores([_summarize_novelty(run, self.stage) for run in runs])
            if not self._step:
                z_score = max(z_score, _combine_scores(list(map(accumulate_novelty, runs))))
            self._is_refuted = self._step > 0 and z_score < min_z_score - 1
            if z_score < min_z_score:
                return
            self.stage, self._step = min(stage, self._final_stage), self._step + 1

    def decide(self, alpha: float, excluded_runs: Collection[ProbeRun]) -> PooledResult:
        arrived_runs = self._list_arrived_runs()
        runs = [run for run in arrived_runs if run not in excluded_runs]
        # If many probes were cut short, those that remain were selected for being novel.
        is_representative = len(arrived_runs) >= 0.8 * sum(bool(run.samples) for run in self.runs)
        if self.stage < self._final_stage or not is_representative or len(runs) < 2:
            return PooledResult(is_refuted=self._is_refuted)
        scores = {run: float(run.get_novelty_scores(self.stage)[0]) for run in runs}
        z_score = sum(sorted(scores.values())[: -ceil(TRIMMED_FRACTION * len(runs))]) / sqrt(len(runs))
        previous_cusum = max(run.state.cusum for run in runs)
        cusum = min(max(previous_cusum + z_score - CUSUM_SLACK, 0), CUSUM_THRESHOLD)
        rng = create_generator(run.samples[0].text for run in runs)
        p_value = compute_pooled_p_value([run.get_novelty_scores(self.stage) for run in runs], alpha, rng)
        if z_score <= CUSUM_SLACK or p_value > alpha * WARN_ALPHA_RATIO:
            return PooledResult(None, cusum, not cusum)

        level: Level = (
            "drift" if cusum >= CUSUM_THRESHOLD and (previous_cusum or p_value <= alpha) else "warn"
        )
        ranked = sorted(runs, key=lambda run: -scores[run])
        novel_runs = [run for run in ranked if scores[run] >= 1] or ranked[:1]
        finding = Finding(WORDING, level, PooledEvidence(Proportion(len(novel_runs), len(runs))))
        probe_ids = [run.subject.probe.id for run in novel_runs[:MAX_NAMED_PROBES]]
        verdict = TargetVerdict(
            runs[0].subject.target.name, level, [finding], probe_ids, p_value, ranked[0].select_examples()
        )
        return PooledResult(verdict, cusum)

    def _list_arrived_runs(self) -> list[ProbeRun]:
        return [run for run in self.runs if run.stage >= self.stage]


def _combine_scores(scores: Sequence[tuple[float, float]]) -> float:
    return sum(score for score, _ in scores) / sqrt(max(sum(variance for _, variance in scores), 1e-6))
