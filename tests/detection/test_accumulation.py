"""Findings over several dates: partial faults, recovery, volatile values, and the calls they cost."""

import re
from itertools import cycle

import pytest
import yaml

from stillsane.core.sample import Sample
from tests.detection.simulation import (
    Canary,
    add_fields,
    get_level,
    join_details,
    make_agent,
    make_constant,
    make_cycle,
    make_json,
    make_mixture,
    make_policy,
    make_topic_endpoints,
)
from tests.detection.test_expectations import AUTHORIZE, CHARGE, make_varied_agent
from tests.detection.test_statements import ENGLISH, make_endpoint

# The baseline's endpoint, the faulty one, and a text that the finding must have.
FAULTS = {
    "lost statement": (make_endpoint(ENGLISH), make_endpoint(ENGLISH, helmet=[]), "helmet"),
    "reversed statement": (make_endpoint(ENGLISH), make_endpoint(ENGLISH, ENGLISH.reversal), "ferry"),
    "JSON field": (make_json(total=40, currency="CHF"), make_json(total=40), "currency"),
    "tool step": (make_varied_agent(AUTHORIZE, CHARGE), make_varied_agent(CHARGE), "authorize_card"),
}


def run_checks(canary, day_count, *endpoints, **options):
    return [canary.check(*endpoints, **options) for _ in range(day_count)]


def run_until_drift(canary, *endpoints):
    """Return the results of the first DRIFT, which must come within a week."""
    runs = (canary.check(*endpoints) for _ in range(7))
    results = next((results for results in runs if get_level(results) == "drift"), None)
    assert results, "no DRIFT in 7 checks"
    return results


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("endpoint", "faulty_endpoint", "expected_text"), FAULTS.values(), ids=FAULTS)
def test_check_fault_in_30_percent_is_drift_until_repaired(endpoint, faulty_endpoint, expected_text, seed):
    canary = Canary([endpoint, make_constant("OK")], seed)
    assert set(map(get_level, run_checks(canary, 7))) == {"pass"}
    # Exactly 3 in 10, since a random mixture can stay far below that rate for a week of small samples.
    partial_endpoint = make_cycle(
        *(faulty_endpoint if index in (2, 5, 9) else endpoint for index in range(10))
    )
    assert expected_text in join_details(run_until_drift(canary, partial_endpoint))
    assert list(map(get_level, run_checks(canary, 5, partial_endpoint))) == ["drift"] * 5
    recovered, *later = run_checks(canary, 5)
    assert (get_level(recovered), recovered.probes[0].settled) == ("pass", True)
    assert set(map(get_level, later)) == {"pass"}
    assert min(results.probes[0].samples for results in later) == 2


@pytest.mark.parametrize(("endpoint", "faulty_endpoint", "_"), FAULTS.values(), ids=FAULTS)
def test_check_fault_in_one_answer_passes(endpoint, faulty_endpoint, _):
    endpoints = iter([faulty_endpoint])
    runs = run_checks(Canary([endpoint], 0), 4, lambda context: next(endpoints, endpoint)(context))
    assert set(map(get_level, runs)) == {"pass"}


@pytest.mark.parametrize(
    ("make_answer", "values"),
    [
        (lambda value: make_json(price=value, plan="solo"), [59.99, 52.99, 47.99, 41.99, 0]),
        (lambda value: make_json(total=value), [200, 188, 182, 176, 1]),
        (lambda value: make_json(decision=value), ["approve", "deny", "defer", "escalate", "void"]),
        (lambda value: make_constant(f"The pass costs {value} euros a month."), [60, 52, 47, 41, 1]),
    ],
    ids=["price", "small steps", "label", "prose"],
)
def test_check_sliding_value_stays_drift_and_gets_working_advice(make_answer, values):
    first, *later = map(make_answer, values)
    canary = Canary([first], 0)
    results = [canary.check(endpoint).probes[0] for endpoint in later]
    assert [result.level for result in results] == ["drift"] * 4
    advice = [result.moved[0].advice for result in results]
    assert list(map(bool, advice)) == [False, False, True, True]
    setting = yaml.safe_load(re.search("`(.+)`", advice[2])[1])
    assert get_level(Canary([first], 0, **setting).check(later[-1])) == "pass"


def test_check_lasting_change_gets_no_ignore_advice():
    runs = run_checks(Canary([make_json(price=59.99)], 0), 4, make_json(price=41.99))
    assert {(get_level(results), results.probes[0].moved[0].advice) for results in runs} == {("drift", None)}


def test_check_new_source_ids_every_date_advises_sources_path():
    endpoint = add_fields(
        make_constant("OK"),
        sources=lambda context: [f"doc-{context.now:%j}"],
        stable_sources_path="docs.*.title",
    )
    assert "`sources_path: 'docs.*.title'`" in join_details(run_checks(Canary([endpoint], 0), 3)[-1])


def test_check_creeping_empty_rate_becomes_drift():
    def make_suite(rate):
        return [make_mixture(endpoint, make_constant(""), rate) for endpoint in make_topic_endpoints(4)]

    canary = Canary(make_suite(0.05), 0)
    runs = [canary.check(*make_suite(0.05 + 0.3 * day / 39)) for day in range(40)]
    levels = list(map(get_level, runs))
    assert "drift" not in levels[:5]
    assert levels[-5:] == ["drift"] * 5
    assert "are empty" in join_details(runs[-1])


def test_check_leaked_tool_markup_in_5_percent_is_drift_and_quoted():
    markup = make_constant('<tool_call>{"name": "charge_card", "arguments": {"amount": 80}}</tool_call>')
    canary = Canary([make_agent(CHARGE)] * 5, 0)
    results = run_until_drift(canary, *[make_mixture(make_agent(CHARGE), markup, 0.05)] * 5)
    assert re.search("markup in the text.*<tool_call>.*charge_card", join_details(results))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("pass_rate", "is_finding_expected"), [(0.6, True), (0.95, False)])
def test_check_falling_pass_rate_is_finding_within_a_week(pass_rate, is_finding_expected, seed):
    passing, failing = "Ticket closed, see the log.", "Ticket closed, see the Log."
    baseline_texts = cycle([failing, *[passing] * 19])
    canary = Canary(
        [lambda _: next(baseline_texts), *[make_constant(passing)] * 3], seed, checks=[{"contains": "log"}]
    )
    runs = run_checks(canary, 7, make_mixture(make_constant(failing), make_constant(passing), pass_rate))
    findings = [join_details(results) for results in runs if get_level(results) != "pass"]
    assert any("fail the check contains" in text for text in findings) == is_finding_expected


def test_check_open_min_pass_rate_finding_without_alerts_is_sampled_in_full():
    canary = Canary([make_json(ok=True)], 0, checks=["valid_json"], min_pass_rate=1)
    assert get_level(canary.check(make_constant("Busy."))) == "drift"
    for _ in range(3):
        texts = cycle(['{"ok": true}'] * 3 + ["Busy."])
        [result] = canary.check(lambda _, texts=texts: next(texts)).probes
        assert (result.level, result.samples) == ("drift", 20)
    assert [results.probes[0].samples for results in run_checks(canary, 2)] == [20, 2]


@pytest.mark.parametrize(
    "faulty_endpoint",
    [make_json(price=5), make_constant(""), lambda _: Sample(text='{"price": 9}', finish="truncated")],
    ids=["value", "empty", "truncated"],
)
@pytest.mark.parametrize(("is_muted", "expected_count"), [(False, 5), (True, 2)])
def test_check_open_finding_costs_few_calls_on_its_own_probe(faulty_endpoint, is_muted, expected_count):
    canary = Canary([make_json(price=9), *[make_json(ok=True)] * 3], 0)
    assert get_level(canary.check(faulty_endpoint)) == "drift"
    for results in run_checks(canary, 3, faulty_endpoint, is_muted=is_muted):
        assert results.probes[0].level == "drift"
        assert [result.samples for result in results.probes] == [expected_count, 2, 2, 2]


@pytest.mark.parametrize("seed", range(3))
def test_check_added_statement_is_not_credited_with_counts_of_another(seed):
    def add_statement(*wordings):
        return lambda context: f"{make_policy()(context)} {context.choice(wordings)}"

    canary = Canary([make_policy()], seed)
    partial_change = make_cycle(add_statement("Gift cards expire in spring."), make_policy(), make_policy())
    canary.check(partial_change, force_final_stage=True)
    results = canary.check(
        add_statement("Restocking incurs a surcharge.", "A deduction applies for handling.")
    )
    assert get_level(results) == "drift"
    assert join_details(results).endswith("; this or another new statement in 7 of 20 in the last runs")
