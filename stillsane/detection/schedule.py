"""Decides which probes are sampled again. Every reason for a further call is here."""

from collections.abc import Sequence

from stillsane.detection.defect_rates import DefectTest, build_defect_tests
from stillsane.detection.identity import IdentityChange, find_identity_changes
from stillsane.detection.pooled import PooledTest, find_pooled_stage
from stillsane.detection.probe_run import ProbeRun
from stillsane.detection.stages import METADATA_ALPHA_FRACTION, AlphaAllocation, compute_continue_p_value
from stillsane.stats.proportions import compute_min_p_value

# Latency can only warn, so a few samples confirm it.
LATENCY_SAMPLE_COUNT = 4
# Content matters more than wording, so it continues at a p-value this many times as large.
EXPECTATION_LEEWAY = 1.4
# An expectation that earlier runs made suspect gets at least this stage.
SUSPECT_STAGE = 2


class TargetRun:
    """One target's probes in one run, with the tests that span them."""

    def __init__(self, runs: Sequence[ProbeRun], alphas: AlphaAllocation, *, is_same_model: bool) -> None:
        """Without `is_same_model`, another identity and other token counts are expected."""
        self.runs, self.alphas, self.is_same_model = runs, alphas, is_same_model
        self.name = runs[0].subject.target.name
        # A probe with a finding of its own would make its neighbours look like a rollout on every run.
        self.pooled = PooledTest(
            [
                run
                for run in runs
                if not run.has_open_finding or run.state.cusum or run.subject.force_final_stage
            ]
        )
        self.defect_tests: list[DefectTest] = []
        self.identity_changes: list[IdentityChange] = []
        for run in runs:
            if run.subject.force_final_stage or run.subject.has_model_changed or run.state.needs_final_stage:
                run.advance_to_stage(len(run.stage_sizes))
            elif not run.has_open_finding and any(
                counts.is_suspected for counts in run.state.expectations.values()
            ):
                run.advance_to_stage(SUSPECT_STAGE)

    def plan_next_stage(self) -> None:
        self.defect_tests = build_defect_tests(self.runs, self.alphas)
        if self.is_same_model:
            alpha = self.alphas.allocate(METADATA_ALPHA_FRACTION, len(self.runs))
            self.identity_changes = list(find_identity_changes(self.runs, alpha))
        self.pooled.advance()

        continuing = {
            run for test in self.defect_tests if test.test.is_continuing for run in test.affected_runs
        }
        selected = {
            run
            for run in self.runs
            if run.samples and run.can_advance and self._needs_more_samples(run, run in continuing)
        }
        for change in self.identity_changes:
            if change.is_inconclusive:
                pooled_stage = find_pooled_stage(self.runs)
                selected.update(change.runs, (run for run in self.runs if run.stage < pooled_stage))
        for test in self.defect_tests:
            pooled_stage, affected_runs = find_pooled_stage(test.runs), set(test.affected_runs)
            selected.update(
                run
                for run in test.select_runs_to_resample()
                if run.stage < pooled_stage or run in affected_runs
            )
        for run in self.pooled.runs:
            run.advance_to_stage(self.pooled.stage)
        for run in selected:
            # If stage 2 is as extreme as it can be, the stages before the final one would change nothing.
            is_extreme = (
                run.stage >= 2
                and not run.has_open_finding
                and min(run.wording.p_value, run.expectations.screening_p_value) <= 1 / 400
            )
            run.advance_to_stage(len(run.stage_sizes) if is_extreme else run.stage + 1)

    def _needs_more_samples(self, run: ProbeRun, has_continuing_defect: bool) -> bool:
        # With a small baseline, the smallest possible p-value may be above the usual threshold.
        continue_p_value = max(
            compute_continue_p_value(run.stage_sizes, run.stage),
            1.5 * compute_min_p_value(len(run.subject.baseline), len(run.samples)),
        )
        changed_kinds = {test.signal.kind for test in run.metrics if test.is_significant()}
        if (
            run.is_below_min_pass_rate
            or "cost" in changed_kinds
            or ("identity" in changed_kinds and self.is_same_model)
            or ("latency" in changed_kinds and run.state.was_slow and len(run.samples) < LATENCY_SAMPLE_COUNT)
        ):
            return True
        if run.has_open_finding:
            is_confirmed = run.expectations.is_open_finding_confirmed or (
                has_continuing_defect and run.stage >= 2
            )
            return not is_confirmed or run.expectations.has_unanimous_violation
        return (
            run.expectations.has_unanimous_violation
            or run.wording.p_value <= continue_p_value
            or run.expectations.screening_p_value <= continue_p_value * EXPECTATION_LEEWAY
        )
