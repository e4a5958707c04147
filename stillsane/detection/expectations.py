"""Tests what one probe's answers say and do against what its baseline established."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import date
from functools import cached_property
from typing import NamedTuple

from stillsane.core.report import SEVERITY, Level, select_worst_level
from stillsane.detection.features import FeatureTable, count_bits
from stillsane.detection.rate_tests import (
    MIN_EFFECTS,
    MIN_RATE_INCREASE,
    MIN_VIOLATION_DATES,
    NO_HISTORY,
    RateTest,
    Stratum,
)
from stillsane.detection.results import ExpectationEvidence, Finding
from stillsane.detection.state import DetectorState, ViolationCounts, hash_expectation
from stillsane.signals.registry import SIGNALS
from stillsane.signals.signal import (
    MAX_EVIDENCE_PER_SIGNAL,
    MIN_SUPPORT,
    CategoricalSignal,
    Evidence,
    Feature,
    FeatureChange,
)
from stillsane.signals.values import RANGE_VALUES
from stillsane.stats.proportions import Proportion

# A change with a p-value this small is shown even if it fails nothing.
NOTABLE_P_VALUE = 0.01
# An open finding is confirmed by this many samples, of which at least two show it.
MIN_CONFIRMING_SAMPLES = 5
# Bounds the stored state. The expectations with the most violations are retained.
MAX_TRACKED_EXPECTATIONS = 200

_SIGNAL_ORDER = {name: index for index, name in enumerate(SIGNALS)}


class Candidate(NamedTuple):
    """A feature that is more frequent or less frequent today than in the baseline."""

    feature: Feature
    is_gain: bool
    test: RateTest


class ExpectationResult(NamedTuple):
    findings: list[Finding]
    # The history for the next run, by `hash_expectation`.
    counts: dict[str, ViolationCounts]


class ExpectationTests:
    def __init__(self, table: FeatureTable, state: DetectorState, today: date | None) -> None:
        self._table, self._state, self._today = table, state, today
        self._known_mask = table.content_mask
        baseline_failures = count_bits(table.failure_mask, table.baseline_mask)
        improvement = baseline_failures.rate - count_bits(table.failure_mask, table.current_mask).rate
        # If more answers pass their checks, only those are compared, so that a repair is no finding.
        self.is_repair = improvement >= MIN_RATE_INCREASE and baseline_failures.invert().hits > 1
        if self.is_repair:
            self._known_mask &= ~table.failure_mask
        self.sample_count = (self._known_mask & table.current_mask).bit_count()
        self.candidates = dict(self._find_candidates())

    @cached_property
    def screening_p_value(self) -> float:
        tests = (test for *_, test in self.candidates.values() if not test.is_open)
        return min((test.screening_p_value for test in tests if test.can_reach_min_effect), default=1)

    @cached_property
    def has_unanimous_violation(self) -> bool:
        """Whether every answer so far has a new violation that no earlier answer had."""
        return any(
            test.current.rate == 1 and not test.background.hits and not test.is_open
            for *_, test in self.candidates.values()
        )

    @property
    def is_open_finding_confirmed(self) -> bool:
        return self.sample_count >= MIN_CONFIRMING_SAMPLES and any(
            test.is_continuing and test.current.hits >= 2 for *_, test in self.candidates.values()
        )

    def decide(self, alpha: float, *, is_final: bool, reports_exact_splits: bool) -> ExpectationResult:
        levels: dict[str, Level] = {}
        for key, (*_, test) in self.candidates.items():
            level = test.decide_level(alpha, is_final=is_final)
            if level != "pass" or (is_final and test.screening_p_value <= NOTABLE_P_VALUE and test.is_large):
                levels[key] = level
        if reports_exact_splits and select_worst_level(levels.values()) == "pass":
            levels |= dict.fromkeys(self._find_exact_splits(), "warn")
        findings, upheld_keys = [], set[str]()
        for evidence in self._explain_changes(levels):
            keys = [hash_expectation(change.feature, is_gain=change.is_gain) for change in evidence.changes]
            findings.append(self._build_finding(evidence, [self.candidates[key].test for key in keys]))
            upheld_keys.update(keys if evidence.max_level != "pass" else ())
        findings = _select_findings(findings)
        # A shift in frequency that another finding accounts for must not remain open after that one ends.
        reported_signals = {finding.signal.name for finding in findings}
        dismissed_keys = {
            key
            for key, (feature, _, test) in self.candidates.items()
            if levels.get(key, "pass") != "pass"
            and (
                key not in upheld_keys
                or (
                    test.min_effect_over_dates is None
                    and test.baseline.hits
                    and _is_superseded(feature, reported_signals)
                )
            )
        }
        return ExpectationResult(findings, self._update_counts(levels, dismissed_keys, is_final=is_final))

    def _find_candidates(self) -> Iterator[tuple[str, Candidate]]:
        table = self._table
        baseline_mask, current_mask = (
            self._known_mask & table.baseline_mask,
            self._known_mask & table.current_mask,
        )
        baseline_size, current_size = baseline_mask.bit_count(), current_mask.bit_count()
        if not baseline_size or not current_size:
            return
        for feature, mask in table.masks.items():
            hits = (mask & current_mask).bit_count()
            # A shortcut for most terms, which are absent today and too rare to be expected.
            if not hits and 2 * mask.bit_count() < baseline_size and feature.feature_class != "value":
                continue
            baseline_rate = (mask & baseline_mask).bit_count() / baseline_size
            difference = hits / current_size - baseline_rate
            is_gain, min_effect = difference > 0, MIN_EFFECTS[feature.feature_class]
            is_expectation = abs(is_gain - baseline_rate) >= MIN_SUPPORT - 1e-9
            is_counted = is_expectation and bool(min_effect.get_over_dates(is_gain=is_gain))
            # Only a value has a test of its frequency. In prose, an expectation must break.
            is_tested = is_expectation or feature.feature_class == "value"
            if not difference or not (
                is_counted or (is_tested and abs(difference) >= min_effect.for_sampling - 1e-9)
            ):
                continue
            violations = mask if is_gain else ~mask
            baseline, current = (
                table.count_baseline(violations, baseline_mask),
                count_bits(violations, current_mask),
            )
            if current.rate > baseline.rate:
                key = hash_expectation(feature, is_gain=is_gain)
                # A value that varied in the baseline shifts daily, so its violations are not stored.
                has_history = is_counted and not (feature.feature_class == "value" and baseline.hits)
                history_size = self._state.expectation_sample_count if has_history else 0
                stratum = Stratum(
                    baseline, current, self._state.expectations.get(key, NO_HISTORY), history_size
                )
                pooled_rate = stratum.background.add(*stratum.window).rate
                comparison_counts = table.count_comparisons(
                    feature, pooled_rate, is_gain=is_gain, is_expectation=is_expectation
                )
                test = RateTest(
                    [stratum],
                    feature.feature_class,
                    self._today,
                    is_gain=is_gain,
                    comparison_counts=comparison_counts,
                )
                yield key, Candidate(feature, is_gain, test)

    def _find_exact_splits(self) -> Iterator[str]:
        texts = [answer.text for answer in self._table.answers]
        size = self._table.baseline_size
        is_constant = len(set(texts[:size])) == len(set(texts[size:])) == 1
        for key, (feature, _, test) in self.candidates.items():
            # Between texts that vary, some term always separates the sides.
            if test.increase == 1 and (is_constant or feature.feature_class == "value"):
                yield key

    def _explain_changes(self, levels: dict[str, Level]) -> Iterator[Evidence]:
        def rank_key(key: str) -> tuple[object, ...]:
            feature, is_gain, test = self.candidates[key]
            return (
                _SIGNAL_ORDER[feature.signal],
                -SEVERITY[levels[key]],
                -test.increase,
                not is_gain,
                len(feature.subject),
                feature,
            )

        changes_by_extractor: dict[type, list[FeatureChange]] = defaultdict(list)
        has_alarm = select_worst_level(levels.values()) != "pass"
        # Beside a significant change, one that chance could explain is left out.
        for key in sorted((key for key in levels if levels[key] != "pass" or not has_alarm), key=rank_key):
            feature, is_gain, test = self.candidates[key]
            signal = SIGNALS[feature.signal]
            assert isinstance(signal, CategoricalSignal)
            baseline, current = (side if is_gain else side.invert() for side in (test.baseline, test.current))
            changes_by_extractor[signal.extractor].append(
                FeatureChange(
                    feature, is_gain, levels[key], baseline, current, self._table.masks[feature], test.is_open
                )
            )
        for extractor, changes in changes_by_extractor.items():
            yield from self._table.extractors[extractor].explain(changes, self._table.current_answers)

    def _build_finding(self, evidence: Evidence, tests: Sequence[RateTest]) -> Finding:
        signal = SIGNALS[evidence.changes[0].feature.signal]
        level = min(
            select_worst_level(change.level for change in evidence.changes),
            evidence.max_level,
            signal.max_level,
            key=SEVERITY.__getitem__,
        )
        # What was lost has stayed lost, and what replaces it is new again.
        is_volatile = any(test.violation_dates >= MIN_VIOLATION_DATES for test in tests) and any(
            (change.is_gain and not test.recent.size) or change.feature.value in RANGE_VALUES
            for change, test in zip(evidence.changes, tests, strict=True)
        )
        return Finding(signal, level, ExpectationEvidence(evidence, tests[0].recent, is_volatile))

    def _update_counts(
        self, levels: dict[str, Level], dismissed_keys: set[str], *, is_final: bool
    ) -> dict[str, ViolationCounts]:
        """`dismissed_keys` are significant, but their extractor found them to be incidental."""
        state, counts = self._state, dict(self._state.expectations)
        tests = {
            key: test
            for key, (*_, test) in self.candidates.items()
            if test.min_effect_over_dates is not None or test.is_open or levels.get(key) == "drift"
        }
        for key, history in state.expectations.items():
            if history.window_size and key not in tests:
                # It was not violated today, and its window was opened against a baseline rate near 0.
                baseline, current = Proportion(0, self._table.baseline_size), Proportion(0, self.sample_count)
                tests[key] = RateTest(
                    [Stratum(baseline, current, history, state.expectation_sample_count)], "fact", self._today
                )
        for key, test in tests.items():
            is_dismissed = key in dismissed_keys
            [counts[key]] = test.update_counts(
                "pass" if is_dismissed else levels.get(key, "pass"),
                is_new_date=self._today != state.last_date,
                is_final=is_final,
                is_dismissed=is_dismissed,
            )
            counts[key].is_suspected &= key in self.candidates or state.expectations[key].is_suspected

        def rank_key(key: str) -> tuple[bool, int, str]:
            return not counts[key].is_open, -counts[key].window_count - counts[key].background_count, key

        return {key: counts[key] for key in sorted(counts, key=rank_key)[:MAX_TRACKED_EXPECTATIONS]}


def _is_superseded(feature: Feature, reported_signals: set[str]) -> bool:
    return feature.signal not in reported_signals and not reported_signals.isdisjoint(
        SIGNALS[feature.signal].superseded_by
    )


def _select_findings(findings: Sequence[Finding]) -> list[Finding]:
    """Return the gravest few of each signal that no other signal supersedes, in the order of `SIGNALS`."""
    by_signal: dict[str, list[Finding]] = defaultdict(list)
    for finding in sorted(
        findings, key=lambda finding: (_SIGNAL_ORDER[finding.signal.name], -SEVERITY[finding.level])
    ):
        by_signal[finding.signal.name].append(finding)
    has_alarm = any(finding.level != "pass" for finding in findings)
    return [
        finding
        for group in by_signal.values()
        for finding in group[:MAX_EVIDENCE_PER_SIGNAL]
        if (finding.level != "pass" or not has_alarm)
        and all(
            SEVERITY[by_signal[name][0].level] < SEVERITY[finding.level]
            for name in by_signal.keys() & finding.signal.superseded_by
        )
    ]
