"""Tests the rate of each defect and failed check over all of a target's probes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

from stillsane.checks.checks import is_hard_rule
from stillsane.core.report import SEVERITY, Level, select_worst_level
from stillsane.detection.features import TIMEOUT_SUFFIX, get_signal, is_check, list_indexes
from stillsane.detection.probe_run import ProbeRun
from stillsane.detection.rate_tests import NO_HISTORY, SUSPECT_P_VALUE, RateTest, Stratum
from stillsane.detection.results import Finding, RateEvidence
from stillsane.detection.stages import EXPECTATION_ALPHA_FRACTION, AlphaAllocation
from stillsane.detection.state import ViolationCounts, hash_expectation
from stillsane.signals.defects import CANNED_RESPONSE, DEFECT_SIGNALS, build_defect_feature
from stillsane.signals.signal import MIN_SUPPORT, Feature

# A defect that the target has in at most this fraction of its answers is rare.
MAX_RARE_RATE = 0.02
# Sampling continues for a rare defect while p is at most this, and for any other at `SUSPECT_P_VALUE`.
RARE_DEFECT_CONTINUE_P_VALUE = 0.12
# The same for a declared check that one probe nearly always passes.
CHECK_CONTINUE_P_VALUE = 0.25
# A defect that the target always had is tested on every run, so it gets this fraction of alpha.
KNOWN_DEFECT_ALPHA_FRACTION = 0.15


class DefectTest:
    def __init__(
        self, feature: Feature | None, key: str, runs: Sequence[ProbeRun], alphas: AlphaAllocation
    ) -> None:
        """`feature` is None for a canned response that only earlier runs saw."""
        self.feature = feature or build_defect_feature(CANNED_RESPONSE, key)
        self.signal, self.key, self.runs = get_signal(self.feature), key, runs
        self._strata = {run: _build_stratum(self.feature, key, run) for run in runs}
        self.test = RateTest(list(self._strata.values()), "defect", runs[0].today)
        self.affected_runs = sorted(
            (run for run in runs if self._strata[run].current.hits),
            key=lambda run: -self._strata[run].current.hits,
        )
        fraction = KNOWN_DEFECT_ALPHA_FRACTION if self.test.reference.hits else EXPECTATION_ALPHA_FRACTION
        self._alpha = alphas.allocate(fraction, len(runs))

    @cached_property
    def probe_tests(self) -> dict[ProbeRun, RateTest]:
        """Each affected probe is also tested alone, so that a decrease on another cannot hide it."""
        return {run: RateTest([self._strata[run]], "defect", run.today) for run in self.affected_runs}

    @cached_property
    def is_countable(self) -> bool:
        """A response is canned only if it answers two probes whose baselines have no answer in common."""
        if self.signal is not CANNED_RESPONSE:
            return True
        carriers = [run for run, stratum in self._strata.items() if stratum.window.hits]
        baselines = [{sample.text for sample in run.subject.baseline} for run in carriers]
        return not self.test.baseline.hits and any(baselines[0].isdisjoint(other) for other in baselines[1:])

    @cached_property
    def level(self) -> Level:
        if not self.is_countable:
            return "pass"
        level = select_worst_level(
            [
                self.test.decide_level(self._alpha, is_final=True),
                *map(self._decide_probe_level, self.affected_runs),
            ]
        )
        return min(level, self.signal.max_level, key=SEVERITY.__getitem__)

    @property
    def is_on_one_probe(self) -> bool:
        return self.test.window.hits > 1 and any(map(self._has_most_defects, self.runs))

    def is_attributable_to(self, run: ProbeRun) -> bool:
        """Return True if `run` has 75% of the defects, or is significant alone at a rate of 50% or more."""
        return self._has_most_defects(run) or (
            self._strata[run].current.rate >= 0.5 and self._decide_probe_level(run) == "drift"
        )

    def select_runs_to_resample(self) -> Sequence[ProbeRun]:
        test = self.test
        # More calls do not help a server that is failing.
        if self.signal.max_level != "drift" or not self.is_countable:
            return ()
        carriers = [run for run, stratum in self._strata.items() if stratum.window.hits]
        is_rare = test.background.rate <= MAX_RARE_RATE
        continue_p_value = RARE_DEFECT_CONTINUE_P_VALUE if is_rare and test.current.hits else SUSPECT_P_VALUE
        is_suspected = test.is_window_elevated and test.screening_p_value <= continue_p_value
        if test.is_open:
            is_confirmed = test.is_continuing and test.current.hits >= 5
            return () if is_confirmed else carriers if self.is_on_one_probe else self.runs
        # A check that never failed is the user's own rule, so its first failure is sampled in full.
        if not is_suspected and not (
            is_check(self.feature) and test.current.hits and not test.background.hits
        ):
            return [run for run, alone in self.probe_tests.items() if self._is_suspected_alone(alone)]
        # One more occurrence on a probe that always had it is no reason to sample the others.
        new_carrier_count = sum(not self._strata[run].background.hits for run in carriers)
        is_spreading = is_suspected and is_rare and new_carrier_count > bool(test.background.hits)
        return self.runs if is_spreading and not self.is_on_one_probe else carriers

    def build_finding(self, level: Level, run: ProbeRun | None = None) -> Finding:
        """For `run`, or for the whole target."""
        return build_defect_finding(
            self.feature, level, self.probe_tests[run] if run else self.test, run or self.affected_runs[0]
        )

    def update_counts(self) -> Iterator[tuple[ProbeRun, ViolationCounts]]:
        # An open finding ends only after a run that sampled beyond stage 0 to look for it.
        is_final = any(run.stage > 0 or run.is_complete for run in self.runs)
        histories = self.test.update_counts(
            self.level, is_new_date=self.runs[0].is_new_date, is_final=is_final
        )
        return zip(self.runs, histories, strict=True)

    def _is_suspected_alone(self, test: RateTest) -> bool:
        if is_check(self.feature) and test.background.invert().rate >= MIN_SUPPORT:
            return test.screening_p_value <= CHECK_CONTINUE_P_VALUE
        return (
            test.increase >= 0.5 and test.screening_p_value * len(self.runs) <= RARE_DEFECT_CONTINUE_P_VALUE
        )

    def _decide_probe_level(self, run: ProbeRun) -> Level:
        return self.probe_tests[run].decide_level(self._alpha / len(self.runs), is_final=True)

    def _has_most_defects(self, run: ProbeRun) -> bool:
        return 4 * self._strata[run].window.hits >= 3 * self.test.window.hits


def build_defect_tests(runs: Sequence[ProbeRun], alphas: AlphaAllocation) -> list[DefectTest]:
    """Return a test for each defect that one target's probes have today, or have in an open window."""
    runs = [run for run in runs if run.samples]
    features: dict[str, Feature | None] = {
        key: None for run in runs for key, counts in run.state.defects.items() if counts.window_size
    }
    if features:
        declared = [
            Feature(name, "defect", label, "check")
            for run in runs
            for label, name in run.table.checks.items()
        ]
        for feature in (*map(build_defect_feature, DEFECT_SIGNALS), *declared):
            if (key := hash_expectation(feature)) in features:
                features[key] = feature
    features |= {hash_expectation(feature): feature for run in runs for feature in run.list_current_defects()}
    runs_by_check: dict[str, list[ProbeRun]] = {}
    for run in runs if features else ():
        for label in run.table.checks:
            runs_by_check.setdefault(label, []).append(run)
    carriers_by_key: dict[str, list[ProbeRun]] = defaultdict(list)
    for run in runs:
        keys = {key for key, counts in run.state.defects.items() if counts.window_count}
        for key in keys.union(map(hash_expectation, run.list_current_defects())):
            carriers_by_key[key].append(run)
    tests = []
    for key, defect in features.items():
        if defect and is_check(defect):
            members = [
                run
                for run in runs_by_check[defect.subject.removesuffix(TIMEOUT_SUFFIX)]
                if is_rate_tested(defect, run)
            ]
        elif (not defect or defect.signal == CANNED_RESPONSE.name) and len(carriers_by_key[key]) == 1:
            # It is not countable yet. Tracking every such text on every probe would be quadratic.
            members = carriers_by_key[key]
        else:
            members = [
                run for run in runs if not defect or defect.signal not in run.table.options.ignored_signals
            ]
        tests += [DefectTest(defect, key, members, alphas)] if members else []
    return tests


def is_rate_tested(feature: Feature, run: ProbeRun) -> bool:
    """Return False for a check that a hard rule or `min_pass_rate` governs."""
    return not is_check(feature) or not (is_hard_rule(feature.signal) or run.subject.probe.min_pass_rate)


def build_defect_finding(feature: Feature, level: Level, test: RateTest | None, run: ProbeRun) -> Finding:
    """Quote `run`'s first answer with the defect. Without `test`, count only that run."""
    test = test or RateTest([Stratum(*run.table.count_defect(feature))], "defect", run.today)
    signal, answer = get_signal(feature), run.table.answers[find_defect_index(feature, run)]
    quote = next(
        (
            quote
            for other, quote in run.table.extraction.defect_extractor.find_defects(answer, None)
            if other is signal
        ),
        "",
    )
    check = feature.subject if is_check(feature) else None
    return Finding(
        signal,
        level,
        RateEvidence(test.reference, test.current, test.recent, test.includes_history, quote, check),
    )


def find_defect_index(feature: Feature, run: ProbeRun) -> int:
    return list_indexes(run.table.defect_masks[feature] & run.table.current_mask)[0]


def _build_stratum(feature: Feature, key: str, run: ProbeRun) -> Stratum:
    history = run.state.defects.get(key, NO_HISTORY)
    return Stratum(*run.table.count_defect(feature), history, run.state.defect_sample_count)
