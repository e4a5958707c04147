"""The false-alarm budget over whole suites and whole months, and what only they can show."""

import random
from collections import Counter
from statistics import mean

import pytest

from stillsane.config.schema.config import Thresholds
from stillsane.config.schema.probe import Probe
from stillsane.core.sample import Sample
from stillsane.detection.features import FeatureTable
from stillsane.detection.stages import estimate_call_count, plan_stage_sizes
from stillsane.detection.wording import WordingTest
from tests.detection.simulation import (
    Canary,
    get_level,
    join_details,
    make_classifier,
    make_cycle,
    make_invoice,
    make_mixture,
    make_policy,
    make_suite,
    make_topic_endpoints,
)


@pytest.mark.parametrize(("size", "baseline_samples"), [(1, 20), (10, 20), (10, 5)])
def test_check_unchanged_suite_stays_within_alarm_and_call_budgets(size, baseline_samples):
    canaries = (Canary(make_suite(size), seed, baseline_samples=baseline_samples) for seed in range(120))
    runs = [canary.check() for canary in canaries for _ in range(5)]
    levels = Counter(map(get_level, runs))
    assert levels["drift"] <= 0.01 * len(runs)
    assert levels["drift"] + levels["warn"] <= 0.05 * len(runs)
    expected = estimate_call_count(plan_stage_sizes(Probe(id="p"), baseline_samples, size, Thresholds()))
    assert mean(probe.samples for run in runs for probe in run.probes) <= 1.15 * expected


@pytest.mark.parametrize("together", [False, True], ids=["each by itself", "all one way"])
def test_check_daily_rate_shifts_stay_within_alarm_budget(together):
    levels = Counter()
    for seed in range(6):
        rng = random.Random(seed)
        rates = [rng.uniform(0.15, 0.85) for _ in range(25)]
        canary = Canary([make_classifier(rate) for rate in rates], seed)
        for _ in range(30):
            today = rng.uniform(-0.15, 0.15)
            shifted_rates = (rate + (today if together else rng.uniform(-0.15, 0.15)) for rate in rates)
            levels[get_level(canary.check(*map(make_classifier, shifted_rates)))] += 1
    assert levels["drift"] <= 0.01 * levels.total()
    assert levels["drift"] + levels["warn"] <= 0.05 * levels.total()


@pytest.mark.parametrize("size", [100, 2000])
def test_check_one_changed_probe_in_large_suite_is_named(size):
    results = Canary([make_policy(), *make_suite(size - 1)], 0).check(make_policy(days=14))
    assert [probe.probe for probe in results.probes if probe.level == "drift"] == ["p0"]


def test_check_five_baseline_samples_detects_changed_constant():
    canaries = [Canary([make_invoice(), *make_suite(9)], seed, baseline_samples=5) for seed in range(10)]
    assert {canary.check(make_invoice(total=99)).probes[0].level for canary in canaries} == {"drift"}


def test_check_unreachable_alpha_adds_note():
    canary = Canary([make_invoice()], 0, baseline_samples=3, max_check_samples=3)
    (result,) = canary.check(make_invoice(total=99)).probes
    assert result.level != "drift"
    assert "too few" in result.notes[0]


def find_first_drift_day(canary, get_endpoints, days):
    return next(
        (day for day in range(1, days + 1) if get_level(canary.check(*get_endpoints(day))) == "drift"), None
    )


@pytest.mark.parametrize(("rate", "min_detection_rate"), [(0.3, 1), (0.15, 0.8)])
def test_check_partial_rollout_is_drift_within_a_week(rate, min_detection_rate):
    rollout = [make_mixture(make_policy(), make_policy(days=14), rate)] * 10
    days = [
        find_first_drift_day(Canary([make_policy()] * 10, seed), lambda day: rollout, 7) for seed in range(15)
    ]
    assert mean(day is not None for day in days) >= min_detection_rate


def test_check_change_spread_over_probes_is_suite_finding():
    canary = Canary([make_policy()] * 30, 1)
    results = canary.check(*[make_mixture(make_policy(), make_policy(days=14), 0.2)] * 30)
    assert [finding.level for finding in results.suite] == ["drift"]
    assert "unlike any in the baseline" in join_details(results)


def test_check_new_phrasing_on_one_probe_is_never_drift():
    def generate_baseline_answer(context):
        return "You can return any item within 30 days of delivery, and the refund follows soon."

    def generate_rare_phrasing(context):
        return "Our shop gladly takes each item back for 30 days; a refund then reaches your card."

    today = [make_mixture(generate_baseline_answer, generate_rare_phrasing, 0.3), *[make_classifier(1)] * 3]
    days = [
        find_first_drift_day(Canary([generate_baseline_answer, *today[1:]], seed), lambda day: today, 14)
        for seed in range(5)
    ]
    assert days == [None] * 5


def test_wording_test_empty_answers_have_no_novelty():
    def compute_novelty(outlier_text):
        baseline = [Sample(text="You can return it within a month.")] * 20
        table = FeatureTable(Probe(id="p"), baseline, None).add_samples(
            [*baseline[3:], *[Sample(text=outlier_text)] * 3]
        )
        return WordingTest(table, 20).run().novelty_scores[0]

    assert compute_novelty("") == 0
    assert compute_novelty("Sorry, all sales are final.") > 1


def test_check_slow_decline_becomes_and_stays_drift():
    for seed in range(10):
        canary = Canary([make_classifier(0.95), make_policy()], seed)
        # One percentage point a day. Until day 8, the rate is within 0.15 of any baseline's.
        levels = [canary.check(make_classifier(0.95 - day / 100)).probes[0].level for day in range(96)]
        assert "drift" not in levels[:8]
        assert "drift" in levels[:85]
        assert levels[-10:].count("drift") >= 9


def test_check_constant_rare_label_is_never_drift():
    for seed in range(5):
        canary = Canary([make_classifier(0.95)], seed)
        assert "drift" not in {get_level(canary.check()) for _ in range(30)}


def test_check_same_samples_returns_same_results():
    first, second = (
        Canary(make_suite(5), 3).check(make_classifier(0.3), make_policy(days=14)) for _ in range(2)
    )
    assert first == second


def test_check_recovery_is_settled_only_after_final_stage():
    canary = Canary([make_policy()], 0)
    assert not canary.check().probes[0].settled
    assert canary.check(make_policy(days=14)).probes[0].level == "drift"
    recovered = canary.check().probes[0]
    assert (recovered.samples, recovered.settled) == (20, True)


def test_check_partial_recovery_reports_remaining_rate():
    canary = Canary([make_policy(), *make_suite(9)], 0)
    assert get_level(canary.check(make_policy(days=14))) == "drift"
    for _ in range(3):
        results = canary.check(make_cycle(*[make_policy()] * 3, *[make_policy(days=14)] * 2))
        assert (get_level(results), results.probes[0].samples) == ("drift", 5)
        assert "in 2 of 5 answers" in join_details(results)
        assert "14 days" in results.probes[0].moved[0].now
    assert canary.check().probes[0].settled
    assert canary.check().probes[0].samples < 20


def test_state_unrelated_answer_on_one_probe_is_tracked_only_there():
    canary = Canary(make_topic_endpoints(4), 0)
    answers = iter(["Purple giraffes juggle quietly."])
    canary.check(lambda context: next(answers, None) or canary.endpoints[0](context))
    counts = [len(state.get("defects", {})) for state in canary.states]
    assert counts[1:] == [counts[0] - 1] * 3
