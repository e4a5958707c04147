"""Defects are counted over probes and runs, resampled, named and quoted."""

from itertools import chain, repeat

import pytest

from stillsane.core.sample import Sample, ToolCall
from stillsane.signals.defects import find_defects
from stillsane.signals.parsing import AnswerParser
from tests.detection.simulation import (
    Canary,
    add_fields,
    get_level,
    join_details,
    make_constant,
    make_mixture,
    make_policy,
    make_topic_endpoints,
)

DEFECTS = {
    "empty": (make_constant(" "), "are empty"),
    "a loop": (make_constant("Let me check. " + "I will look that up for you now. " * 12), "loop"),
    "a loop without spaces": (make_constant("请稍等，" + "我正在查询" * 20), "loop"),
    "a stray script": (lambda context: f"{make_policy()(context)} Спасибо", "Спасибо (Cyrillic)"),
    "a template token": (lambda context: f"{make_policy()(context)}[/INST]", "[/INST]"),
    "mojibake": (make_constant("Caf\u00c3\u00a9 orders ship today."), "garbled"),
    "an error sentence": (make_constant("Upstream timed out, request 4711 failed."), "Upstream timed out"),
    "a French refusal": (make_constant("Désolé, je ne peux pas répondre à cette demande."), "Désolé"),
    "cut off": (add_fields(make_policy(), finish="truncated"), "cut off"),
    "blocked": (lambda context: Sample(finish="blocked"), "safety filter"),
    "half a tool call": (
        lambda context: Sample(tool_calls=[ToolCall(name="f", arguments='{"a": ')]),
        "not JSON",
    ),
}


def run_unchanged_week(endpoints, seed=0, **probe):
    canary = Canary(endpoints, seed, **probe)
    assert {get_level(canary.check()) for _ in range(7)} == {"pass"}
    return canary


def find_first_drift(canary, endpoints, days):
    runs = (canary.check(*endpoints) for _ in range(days))
    return next((join_details(run) for run in runs if get_level(run) == "drift"), "")


@pytest.mark.parametrize(("faulty_endpoint", "expected_text"), DEFECTS.values(), ids=DEFECTS)
def test_check_rare_defect_on_every_probe_is_named_drift(faulty_endpoint, expected_text):
    canary = Canary(make_topic_endpoints(8), 0)
    assert expected_text in find_first_drift(
        canary, [make_mixture(item, faulty_endpoint, 0.08) for item in canary.endpoints], 4
    )


def test_check_partial_noise_on_one_probe_names_that_probe():
    canary = run_unchanged_week(make_topic_endpoints(8))
    noisy = make_mixture(canary.endpoints[0], lambda context: "".join(context.choices("bv$!&3 ~", k=70)), 0.3)
    results = next(run for _ in range(7) if get_level(run := canary.check(noisy)) == "drift")
    assert ([item.probe for item in results.probes if item.level == "drift"], results.suite) == (["p0"], [])


def test_check_single_defect_is_resampled_and_passes():
    canary = Canary(make_topic_endpoints(8), 0)
    answers = chain([make_constant("")], repeat(canary.endpoints[0]))
    results = canary.check(lambda context: next(answers)(context))
    assert get_level(results) == "pass"
    assert "Some answers are empty: 1 of" in join_details(results)
    assert min(probe.samples for probe in results.probes) > 2


def test_check_baseline_defect_rate_passes_with_few_calls():
    canary = Canary([make_mixture(item, make_constant(""), 0.1) for item in make_topic_endpoints(8)], 0)
    runs = [canary.check() for _ in range(20)]
    assert {get_level(run) for run in runs} == {"pass"}
    assert sum(probe.samples for run in runs for probe in run.probes) <= 2.8 * 8 * 20


def test_check_retried_failures_warns():
    canary = run_unchanged_week(make_topic_endpoints(8))
    flaky = [
        make_mixture(item, add_fields(item, failed_attempts=["HTTP 502"]), 0.5) for item in canary.endpoints
    ]
    results = canary.check(*flaky)
    assert get_level(results) == "warn"
    assert "HTTP 502" in join_details(results)


def test_check_opposite_changes_on_two_probes_reports_the_failure():
    yes, no = make_constant("Item 1 is in stock."), make_constant("That is in stock.")
    results = Canary([yes, no], 0, checks=[{"contains": "1"}]).check(no, yes)
    assert results.probes[0].broken_checks == ["contains “1”"]


@pytest.mark.parametrize(
    "text",
    [
        "| a | b |\n" + "|---|---|\n" + "".join(f"| row | {number} |\n" for number in range(40)),
        "The angle θ is 30°, so sin θ is 0.5.",
        "Returns are free. " * 3,
        "Here is the plan in full. " * 2 + "Details follow, point by point. " * 4 + "One caveat: " * 3,
    ],
)
def test_find_defects_tables_formulas_and_repetition_returns_none(text):
    assert list(find_defects(AnswerParser().parse(Sample(text=text)))) == []


def test_check_answer_with_two_defects_reports_both():
    damaged = add_fields(lambda context: f"{make_policy()(context)}<|im_end|>", finish="truncated")
    [result] = Canary([make_policy()], 0).check(damaged).probes
    rates = {change.signal: change.observed for change in result.moved if change.level == "drift"}
    assert rates == {"response_complete": 1, "template_token": 1}


@pytest.mark.parametrize(
    ("text", "expected_signals"),
    [
        ("Trains run hourly, says [上海地铁时刻表](https://example.com/a).", []),
        ("Trains run hourly, says the page “上海地铁时刻表”.", []),
        ("Trains run 每小时 from the airport.", ["stray_script"]),
        ("I can't help but recommend the trains, which run hourly.", []),
        ("I can't help with trains that run hourly.", ["refusal"]),
    ],
)
def test_find_defects_citation_or_idiom_is_no_defect(text, expected_signals):
    answer, other = (AnswerParser().parse(Sample(text=item)) for item in (text, "Trains run hourly."))
    assert [signal.name for signal, _ in find_defects(answer, [other])] == expected_signals
