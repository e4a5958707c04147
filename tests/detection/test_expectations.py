"""Expectations of structured answers: JSON values, lists, links, tool calls and `ignore_patterns`."""

import json

import pytest

from tests.cli.support import build_probe_configs, capture_baselines, cycle_replies, get_probe_levels
from tests.detection.simulation import (
    Canary,
    get_level,
    join_details,
    make_agent,
    make_constant,
    make_cycle,
    make_json,
    make_mixture,
)

AUTHORIZE, CHARGE = ("authorize_card", {"card": "visa"}), ("charge_card", {"amount": 80})
SEARCH, NOTIFY = ("search_notes", {}), ("notify_owner", {})


def make_varied_agent(*calls):
    """Insert optional calls at random indexes, so that few answers have the same sequence."""

    def generate_answer(context):
        sequence = list(calls)
        for call in context.sample([SEARCH, NOTIFY], context.randrange(3)):
            sequence.insert(context.randrange(len(sequence) + 1), call)
        return make_agent(*sequence)(context)

    return generate_answer


def test_check_swapped_tool_pair_among_optional_calls_names_the_pair():
    canary = Canary([make_varied_agent(AUTHORIZE, CHARGE)], 0)
    assert {get_level(canary.check()) for _ in range(4)} == {"pass"}
    [result] = canary.check(make_varied_agent(CHARGE, AUTHORIZE)).probes
    assert result.level == "drift"
    assert result.moved[0].headline.startswith("authorize_card no longer comes before charge_card: 20 of 20")


@pytest.mark.parametrize(
    ("check", "calls", "expected_level"),
    [
        ({"calls_in_order": ["authorize_card", "charge_card"]}, [CHARGE, AUTHORIZE], "drift"),
        ({"calls_in_order": ["authorize_card", "charge_card"]}, [CHARGE], "drift"),
        ({"calls_in_order": ["authorize_card", "charge_card"]}, [AUTHORIZE, SEARCH, CHARGE], "pass"),
        ({"max_tool_calls": {"charge_card": 1}}, [AUTHORIZE, CHARGE, CHARGE], "drift"),
        ({"max_tool_calls": {"charge_card": 1}}, [AUTHORIZE, AUTHORIZE, CHARGE], "pass"),
    ],
)
def test_check_hard_tool_rule_in_one_answer_decides_level(check, calls, expected_level):
    baseline_endpoint, endpoints = make_agent(AUTHORIZE, CHARGE), iter([make_agent(*calls)])
    canary = Canary([baseline_endpoint], 0, checks=[check])
    [result] = canary.check(lambda context: next(endpoints, baseline_endpoint)(context)).probes
    assert result.level == expected_level
    assert len(result.broken_checks) == (expected_level == "drift")


@pytest.mark.parametrize(
    ("template", "pattern"),
    [
        ("Your locker was last opened {count} days ago. It is on the {floor} floor.", r"\d+ days ago"),
        ('{{"opened": "{count} days ago", "floor": "{floor}"}}', r"\d+ days ago"),
        ('{{"log": [{{"opened": {count}}}], "floor": "{floor}"}}', r"^\d+$"),
        ('```json\n{{"opened": "{count} days ago", "floor": "{floor}"}}\n```', r"\d+ days.*"),
    ],
    ids=["prose", "JSON string", "nested JSON number", "greedy pattern in fenced JSON"],
)
def test_check_ignore_patterns_hides_only_the_match(template, pattern):
    baseline, counted, moved = (
        make_constant(template.format(count=count, floor=floor))
        for count, floor in [(3, "upper"), (12, "upper"), (12, "ground")]
    )
    assert get_level(Canary([baseline], 0).check(counted)) == "drift"
    canary = Canary([baseline], 0, ignore_patterns=[pattern])
    assert [get_level(canary.check(endpoint)) for endpoint in (counted, moved)] == ["pass", "drift"]


def test_check_added_ignore_pattern_uses_existing_baseline(cli):
    cli.provider.answer = cycle_replies("Your locker was last opened 3 days ago.")
    capture_baselines(cli, "locker")
    cli.provider.answer = cycle_replies("Your locker was last opened 12 days ago.")
    cli.write_config({"probes": build_probe_configs("locker", ignore_patterns=[r"\d+ days ago"])})
    report = cli.run_json("check")
    assert (report["exit_code"], get_probe_levels(report)) == (0, {"locker": "pass"})


@pytest.mark.parametrize(
    ("field", "before", "after", "expected_levels"),
    [
        ("delivery_time", 5, 150, {"drift"}),
        ("latitude", 48.1372, 49.4521, {"warn", "drift"}),
        ("apr", 0.0415, 0.0432, {"warn", "drift"}),
        ("probability", 0.002, 0.047, {"warn", "drift"}),
        ("apr", 0.5, 0.50, {"pass"}),
    ],
)
def test_check_changed_constant_is_reported_whatever_its_name(field, before, after, expected_levels):
    results = Canary([make_json(**{field: before})], 0).check(make_json(**{field: after}))
    assert get_level(results) in expected_levels
    assert (field in join_details(results)) == (before != after)


@pytest.mark.parametrize(
    ("before", "after", "expected_level"),
    [
        ("policy=warranty", "policy=cookies", "drift"),
        ("token=9f8a7c6e5d4b3a21f0e9", "token=undefined", "drift"),
        ("token=9f8a7c6e5d4b3a21f0e9", "token=0b1c2d3e4f5a6b7c8d9e", "pass"),
    ],
)
@pytest.mark.parametrize(
    "template", ["Read it at https://example.com/doc?{} today.", '{{"url": "https://example.com/doc?{}"}}']
)
def test_check_link_parameter_is_compared_unless_a_signature(template, before, after, expected_level):
    results = Canary([make_constant(template.format(before))], 0).check(make_constant(template.format(after)))
    assert get_level(results) == expected_level


def test_check_shorter_list_reports_that_it_shrank():
    def make_list(min_size, max_size):
        return make_json(rows=lambda context: [{"ok": True}] * context.randint(min_size, max_size))

    canary = Canary([make_list(17, 30)], 0)
    assert get_level(canary.check(make_list(18, 31))) == "pass"
    [result] = canary.check(make_list(4, 4)).probes
    assert (result.level, result.moved[0].summary) == ("drift", "A list shrank")


@pytest.mark.parametrize(
    ("names", "expected_level", "expected_text"),
    [
        (["read", "write", "list", "purge"], "drift", 'the item "purge" in tools in 0 of 20'),
        (["read", "list"], "drift", 'the item "write" in tools in 20 of 20'),
        (["list", "write", "read"], "warn", "the same items in another order"),
    ],
    ids=["new", "lost", "reordered"],
)
def test_check_named_list_items_reports_item_or_order(names, expected_level, expected_text):
    def make_tool_list(names):
        return make_json(tools=[{"name": name, "schema": {f"{name}_path": "string"}} for name in names])

    [result] = Canary([make_tool_list(["read", "write", "list"])], 0).check(make_tool_list(names)).probes
    assert result.level == expected_level
    assert expected_text in result.moved[0].detail


def test_check_two_json_schema_checks_are_counted_separately():
    checks = [{"json_schema": {"required": [key]}} for key in ("city", "zip")]
    valid, invalid = make_json(city="Graz", zip="8010"), make_json()
    canary = Canary([make_cycle(*[valid] * 4, invalid)], 0, checks=checks)
    assert {get_level(canary.check(make_mixture(valid, invalid, 0.2))) for _ in range(10)} == {"pass"}
    [result] = canary.check(make_json()).probes
    assert [change.observed for change in result.moved if change.signal == "json_schema"] == [1, 1]
    assert len(result.broken_checks) == 2


def test_detector_state_after_findings_holds_no_answer_text():
    def generate_answer(context):
        return json.dumps(
            {"zebrafield": "quokka", "balance": 987654, "note": "Walruses guard the vault here."}
        )

    baselines = [make_json(yakfield="narwhal"), make_agent(AUTHORIZE), make_constant("Otters run the desk.")]
    canary = Canary(baselines, 0, checks=[{"not_contains": "quokka"}])
    for _ in range(2):
        results = canary.check(generate_answer, make_agent(CHARGE), make_constant("Gibbons ate it. [/INST]"))
    assert {result.level for result in results.probes} == {"drift"}
    assert all(state["expectations"] for state in canary.states)
    words = "zebra quokka 987654 walrus yakfield narwhal _card visa otter gibbon inst]"
    assert [word for word in words.split() if word in json.dumps(canary.states).lower()] == []
