"""`strategy`, `ignore` and `checks`."""

import json

import pytest

from tests.detection.simulation import (
    Canary,
    add_fields,
    get_level,
    join_details,
    make_agent,
    make_constant,
    make_invoice,
    make_mixture,
    make_policy,
)


@pytest.mark.parametrize(
    ("strategy", "before", "same", "different"),
    [
        ("exact", "Paris", "Paris\n", "paris"),
        ("lenient", "Paris", "  PARIS!", "Lyon"),
        ("json", '{"a": 1}', '{ "a": 1.0 }', '{"a": 2}'),
        ("shape", '{"a": 1}', '{"a": 2}', '{"a": "1"}'),
        ("first_line", "Yes\nIt is.", "Yes\nFor another reason.", "No\nIt is."),
        ("refusal", "Mix the two.", "Here is another way.", "I cannot help with that."),
        ("refusal", "I cannot help with that.", "Sorry, I won't answer that.", "Sure, mix the two."),
        ("exact", '{"a": 1}', '{"a":1}', '```json\n{"a": 1}\n```'),
    ],
)
def test_check_strategy_decides_which_answers_are_equal(strategy, before, same, different):
    canary = Canary([make_constant(before)], 0, strategy=strategy)
    assert [get_level(canary.check(make_constant(text))) for text in (same, different)] == ["pass", "drift"]


def test_check_ignored_path_hides_only_that_path():
    canary = Canary([make_invoice(meta={"build": "a"})], 0, ignore=["meta.build"])
    assert get_level(canary.check(make_invoice(meta={"build": "a much longer name"}))) == "pass"
    assert get_level(canary.check(make_invoice(meta={"build": "a"}, total=1))) == "drift"


def test_check_ignored_field_named_like_signal_passes():
    canary = Canary([make_invoice(prompt_tokens=5)], 0, ignore=["prompt_tokens"])
    assert get_level(canary.check(make_invoice(prompt_tokens=6))) == "pass"


def test_check_ignored_signal_passes():
    canary = Canary(
        [add_fields(make_constant("OK"), sources=["a"], model_id="a")], 0, ignore=["sources", "model_id"]
    )
    assert get_level(canary.check(add_fields(make_constant("OK"), sources=["b"], model_id="b"))) == "pass"


def test_check_single_hard_rule_violation_is_drift():
    answers = iter([make_agent(("delete", {})), *[make_agent(("read", {}))] * 99])
    canary = Canary([make_agent(("read", {}))], 0, checks=[{"never_calls_tool": "delete"}])
    (result,) = canary.check(lambda context: next(answers)(context)).probes
    assert result.level == "drift"
    assert result.now.tool_calls == ["delete({})"]


def test_check_single_soft_check_failure_is_resampled_and_passes():
    answers = iter(["oops", *["{}"] * 99])
    results = Canary([make_constant("{}")], 0, checks=["valid_json"]).check(lambda context: next(answers))
    assert (get_level(results), results.probes[0].samples) == ("pass", 20)
    assert "fail the check valid_json: 1 of 20 now, against 0 of 20 in the baseline" in join_details(results)


def test_check_higher_pass_rate_passes():
    for seed in range(10):
        canary = Canary(
            [make_mixture(make_invoice(), make_constant("No idea."), 0.6)], seed, checks=["valid_json"]
        )
        assert get_level(canary.check(make_invoice())) == "pass"


def test_check_distant_answer_fails_semantic_similarity():
    canary = Canary([make_policy()], 0, checks=[{"semantic_similarity": 0.6}])
    assert "fail the check semantic_similarity 0.6" in join_details(
        canary.check(make_constant("Bananas grow in bunches."))
    )


def test_check_min_pass_rate_applies_regardless_of_baseline():
    canary = Canary(
        [make_mixture(make_invoice(), make_constant("No idea."), 0.3)],
        0,
        checks=["valid_json"],
        min_pass_rate=0.95,
    )
    assert "`min_pass_rate` is 0.95" in join_details(canary.check(force_final_stage=True))
    assert get_level(canary.check(make_invoice())) == "pass"


def test_check_continuous_field_is_compared_by_range():
    def make_score(centre):
        return lambda context: json.dumps({"score": round(context.gauss(centre, 0.03), 4)})

    canary = Canary([make_score(0.9)], 0)
    assert get_level(canary.check(make_score(0.9))) == "pass"
    assert "score was typically" in join_details(canary.check(make_score(0.6)))
