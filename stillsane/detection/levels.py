"""Assigns every level. Nothing else in detection decides between PASS, WARN and DRIFT for a probe."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from stillsane.checks.checks import is_hard_rule
from stillsane.core.report import SEVERITY, Level
from stillsane.detection.defect_rates import DefectTest, build_defect_finding, is_rate_tested
from stillsane.detection.features import is_check
from stillsane.detection.identity import has_identity, list_fingerprint_changes
from stillsane.detection.pooled import MAX_NAMED_PROBES, PooledResult, accumulate_novelty
from stillsane.detection.probe_run import ProbeRun
from stillsane.detection.rate_tests import MIN_VIOLATION_DATES, NO_HISTORY
from stillsane.detection.results import (
    DetectionResult,
    ExpectationEvidence,
    Finding,
    Note,
    PassRateEvidence,
    ProbeVerdict,
    RateEvidence,
    TargetVerdict,
)
from stillsane.detection.schedule import TargetRun
from stillsane.detection.stages import METADATA_ALPHA_FRACTION, POOLED_ALPHA_FRACTION, AlphaAllocation
from stillsane.detection.state import DetectorState
from stillsane.detection.wording import MIN_SEPARATION
from stillsane.signals.defects import CANNED_RESPONSE
from stillsane.signals.signal import Signal
from stillsane.stats.permutation import apply_benjamini_hochberg
from stillsane.stats.proportions import compute_min_p_value

# Changes of wording corroborate each other on this many of a target's probes, and this fraction of them.
CORROBORATION_PROBE_COUNT, CORROBORATION_FRACTION = 3, 0.1
# A defect in this fraction of a probe's answers explains why their content differs.
MIN_EXPLAINING_RATE = 0.25
LATENCY_ALPHA = 0.001

_PASS_RATE = Signal(
    "min_pass_rate", "broken", "contract", "Too few answers pass their checks", includes_model_output=False
)


@dataclass
class _ProbeFindings:
    defects: list[Finding] = field(default_factory=list)
    content: list[Finding] = field(default_factory=list)
    model: list[Finding] = field(default_factory=list)
    wording: list[Finding] = field(default_factory=list)
    spend: list[Finding] = field(default_factory=list)
    # Terms changed throughout the answers, which is reported as wording.
    has_new_vocabulary: bool = False
    # The answers that show the first defect.
    defect_mask: int = 0
    state: DetectorState = field(default_factory=DetectorState)

    def has_explaining_defect(self, *, includes_checks: bool) -> bool:
        return any(
            level == "drift"
            and isinstance(evidence, RateEvidence)
            and evidence.current.rate >= MIN_EXPLAINING_RATE
            and (includes_checks or not evidence.check)
            for _, level, evidence in self.defects
        )


class LevelAssigner:
    def __init__(
        self, targets: Sequence[TargetRun], alphas: AlphaAllocation, *, reports_exact_splits: bool
    ) -> None:
        """With `reports_exact_splits`, a feature that separates the sides exactly is at least WARN."""
        self._targets, self._alphas, self._reports_exact_splits = targets, alphas, reports_exact_splits
        self._findings: dict[ProbeRun, _ProbeFindings] = defaultdict(_ProbeFindings)
        self._target_verdicts: list[TargetVerdict] = []

    def assign_levels(self, runs: Sequence[ProbeRun]) -> DetectionResult:
        measured_runs = [run for run in runs if run.samples]
        for run in measured_runs:
            self._assign_content_levels(run)
        for target in self._targets:
            self._assign_defect_levels(target)
            self._assign_metadata_levels(target)
        reworded_runs = self._find_reworded_runs(measured_runs)
        pooled_results = {
            target.name: self._assign_wording_levels(target, reworded_runs) for target in self._targets
        }
        anonymous_targets = [
            target.name
            for target in self._targets
            if target.is_same_model
            and any(run.samples for run in target.runs)
            and not any(has_identity(run.samples) for run in target.runs)
        ]
        verdicts = [self._build_verdict(run, pooled_results[run.subject.target.name]) for run in runs]
        return DetectionResult(verdicts, self._target_verdicts, anonymous_targets)

    def _assign_content_levels(self, run: ProbeRun) -> None:
        findings, tests = self._findings[run], run.expectations
        result = tests.decide(
            self._alphas.per_probe, is_final=run.is_complete, reports_exact_splits=self._reports_exact_splits
        )
        for finding in result.findings:
            assert isinstance(finding.evidence, ExpectationEvidence)
            if finding.evidence.evidence.may_be_rewording:
                findings.has_new_vocabulary |= finding.level == "drift"
            else:
                findings.content.append(finding)
        findings.state.expectations = result.counts
        findings.state.expectation_sample_count = run.state.expectation_sample_count + tests.sample_count

    def _assign_defect_levels(self, target: TargetRun) -> None:
        drifted_signals = {test.signal.name for test in target.defect_tests if test.level == "drift"}
        for test in target.defect_tests:
            for run, counts in test.update_counts():
                self._findings[run].state.defects[test.key] = counts
            if test.level != "pass" and drifted_signals.isdisjoint(test.signal.superseded_by):
                self._report_defect(test)
        alarmed_features = {test.feature for test in target.defect_tests if test.level != "pass"}
        for run in (run for run in target.runs if run.samples):
            findings, is_below_min_pass_rate = (
                self._findings[run],
                run.is_below_min_pass_rate and run.is_complete,
            )
            features = run.list_current_defects()
            for feature in features:
                is_violation = is_check(feature) and (is_hard_rule(feature.signal) or is_below_min_pass_rate)
                finding = build_defect_finding(feature, "drift" if is_violation else "pass", None, run)
                is_redundant = finding.signal is CANNED_RESPONSE or any(
                    other.signal in finding.signal.superseded_by for other in features
                )
                if not is_redundant and (feature not in alarmed_features or not is_rate_tested(feature, run)):
                    findings.defects.append(finding)
                    if is_violation or not findings.defect_mask:
                        findings.defect_mask = run.table.defect_masks[feature]
            if is_below_min_pass_rate:
                evidence = PassRateEvidence(run.passing, run.subject.probe.min_pass_rate or 0)
                findings.defects.insert(0, Finding(_PASS_RATE, "drift", evidence))

    def _report_defect(self, test: DefectTest) -> None:
        named_runs = [run for run in test.affected_runs if test.is_attributable_to(run)]
        for run in named_runs:
            self._findings[run].defects.append(test.build_finding(test.level, run))
            self._findings[run].defect_mask = run.table.defect_masks[test.feature]
        if len(named_runs) < len(test.affected_runs) and not (named_runs and test.is_on_one_probe):
            first = test.affected_runs[0]
            self._target_verdicts.append(
                TargetVerdict(
                    first.subject.target.name,
                    test.level,
                    [test.build_finding(test.level)],
                    [run.subject.probe.id for run in test.affected_runs[:MAX_NAMED_PROBES]],
                    test.test.p_value,
                    first.select_examples(first.table.defect_masks[test.feature]),
                )
            )

    def _assign_metadata_levels(self, target: TargetRun) -> None:
        for change in target.identity_changes:
            for run in change.runs:
                self._findings[run].model.append(change.finding)
        thresholds = self._alphas.thresholds
        for run in target.runs:
            findings = self._findings[run]
            for test in (test for test in run.metrics if test.direction):
                level: Level = "pass"
                if test.signal.kind == "latency":
                    findings.state.was_slow |= test.is_significant()
                    level = test.decide_level(LATENCY_ALPHA, thresholds) if run.state.was_slow else "pass"
                elif run.is_complete:
                    level = test.decide_level(self._alphas.allocate(METADATA_ALPHA_FRACTION), thresholds)
                if test.signal.kind != "identity":
                    findings.spend += [test.build_finding(level)] * (
                        test.direction < 0 or test.is_significant()
                    )
                elif level != "pass" and target.is_same_model:
                    findings.model.append(test.build_finding(level))

    def _find_reworded_runs(self, runs: Sequence[ProbeRun]) -> set[ProbeRun]:
        runs_by_test = {
            run.wording.permutation_test: run
            for run in runs
            if run.is_complete
            and run.wording.permutation_test
            and not run.expectations.is_repair
            and (
                run.wording.is_clear
                or (run.wording.separation >= MIN_SEPARATION and self._is_corroborated(run))
            )
        }
        # Wording by itself only warns, so it may use the whole of alpha.
        tests = apply_benjamini_hochberg(list(runs_by_test), self._alphas.allocate(1))
        return {runs_by_test[test] for test in tests}.union(
            run for run in runs if self._findings[run].has_new_vocabulary
        )

    def _assign_wording_levels(self, target: TargetRun, reworded_runs: set[ProbeRun]) -> PooledResult:
        runs = target.runs
        changed_runs = [
            run for run in runs if run in reworded_runs or _has_alarm(self._findings[run].content)
        ]
        is_widespread = len(changed_runs) >= max(
            min(CORROBORATION_PROBE_COUNT, len(runs)), 2, CORROBORATION_FRACTION * len(runs)
        )
        # A change that is already reported must not count again in the test across probes.
        explained_runs = {run for run in runs if self._is_explained(run)}
        excluded_runs = explained_runs.union(changed_runs if is_widespread or len(changed_runs) == 1 else ())
        pooled = PooledResult()
        if not any(test.level == "drift" and not test.is_on_one_probe for test in target.defect_tests):
            pooled = target.pooled.decide(
                self._alphas.allocate(POOLED_ALPHA_FRACTION, len(runs)), excluded_runs
            )
        if pooled.verdict and not is_widespread:
            self._target_verdicts.append(pooled.verdict)
        for run in reworded_runs.intersection(runs) - explained_runs:
            findings = self._findings[run]
            if findings.has_new_vocabulary and run.today:
                findings.state.reworded_dates = sorted({*run.state.reworded_dates, run.today})[
                    -MIN_VIOLATION_DATES:
                ]
            is_drift = (
                is_widespread
                or self._is_corroborated(run)
                or (pooled.verdict and pooled.verdict.level == "drift")
                or len(findings.state.reworded_dates) >= MIN_VIOLATION_DATES
            )
            if is_drift or not _has_alarm(findings.content):
                findings.wording.append(
                    run.wording.build_finding("drift" if is_drift else "warn", self._alphas.thresholds.warn_k)
                )
        return pooled

    def _is_corroborated(self, run: ProbeRun) -> bool:
        return (
            run.subject.has_model_changed
            or run.subject.has_many_prompts
            or _has_alarm(self._findings[run].model)
        )

    def _is_explained(self, run: ProbeRun) -> bool:
        findings = self._findings[run]
        return any(
            finding.level == "drift" for finding in findings.content
        ) or findings.has_explaining_defect(includes_checks=True)

    def _build_verdict(self, run: ProbeRun, pooled: PooledResult) -> ProbeVerdict:
        if not run.samples:
            return ProbeVerdict(run.subject)
        findings = self._findings[run]
        # What the text of a broken answer says is no further finding.
        is_broken = findings.has_explaining_defect(includes_checks=False)
        content = [
            finding for finding in findings.content if finding.signal.kind != "content" or not is_broken
        ]
        reported = [*findings.defects, *content, *findings.model, *findings.wording, *findings.spend]
        reported.sort(key=lambda finding: -SEVERITY[finding.level])
        evidence = [
            finding.evidence.evidence
            for finding in content
            if isinstance(finding.evidence, ExpectationEvidence)
        ]
        changes = [item.changes[0] for item in evidence]
        if changes and reported[0].signal.category != "broken":
            violation_mask = changes[0].mask if changes[0].is_gain else ~changes[0].mask
            examples = run.select_examples(violation_mask, evidence[0].quotes)
        else:
            examples = run.select_examples(findings.defect_mask)
        is_confirmed_unchanged = (
            run.is_complete
            and not run.is_cut_short
            and not _has_alarm(reported)
            and not findings.content
            and not any(verdict.target == run.subject.target.name for verdict in self._target_verdicts)
        )
        return ProbeVerdict(
            run.subject,
            len(run.samples),
            reported,
            examples,
            p_value=max(min(run.wording.p_value, run.expectations.screening_p_value), 1e-300),
            alpha=self._alphas.per_probe,
            effect=max([run.wording.separation * run.is_complete, *(change.effect for change in changes)]),
            is_confirmed_unchanged=is_confirmed_unchanged,
            readings=[
                *run.wording.list_readings(self._alphas.thresholds.warn_k),
                *(test.reading for test in run.metrics),
            ],
            notes=list(self._list_notes(run, reported)),
            state=self._build_state(run, pooled, is_confirmed_unchanged).model_dump(
                mode="json", exclude_defaults=True
            ),
        )

    def _build_state(
        self, run: ProbeRun, pooled: PooledResult, is_confirmed_unchanged: bool
    ) -> DetectorState:
        findings, previous = self._findings[run], run.state
        state = findings.state
        state.last_date, state.defect_sample_count = (
            run.today,
            previous.defect_sample_count + len(run.samples),
        )
        state.defects = {
            key: counts for key, counts in (previous.defects | state.defects).items() if counts != NO_HISTORY
        }
        state.fingerprint_changes = list_fingerprint_changes(run)
        state.cusum = round(pooled.cusum, 2)
        state.needs_final_stage = bool(pooled.cusum or findings.wording) or (
            previous.needs_final_stage and not run.is_complete
        )
        if (
            not (
                pooled.is_refuted
                or is_confirmed_unchanged
                or state.needs_final_stage
                or run.has_open_finding
                or _has_alarm(findings.content)
            )
            and run.stage >= 0
        ):
            state.novelty_sum, state.novelty_variance = (round(part, 3) for part in accumulate_novelty(run))
        return state

    def _list_notes(self, run: ProbeRun, reported: Sequence[Finding]) -> Iterator[Note]:
        findings = self._findings[run]
        if any(finding.level == "warn" for finding in findings.wording):
            yield "uncorroborated_wording"
        if compute_min_p_value(len(run.subject.baseline), run.stage_sizes[-1]) > self._alphas.per_probe:
            yield "too_few_samples"
        elif findings.content and not _has_alarm(reported):
            yield "inconclusive"


def _has_alarm(findings: Sequence[Finding]) -> bool:
    return any(finding.level != "pass" for finding in findings)
