"""Changes that must be caught and non-changes that must pass, each over many draws."""

import json
import uuid
from collections import Counter
from datetime import timedelta

import pytest

from stillsane.core.sample import Sample, ToolCall
from tests.detection.simulation import (
    Canary,
    SimulationContext,
    add_fields,
    get_level,
    join_details,
    make_agent,
    make_classifier,
    make_invoice,
    make_policy,
    make_suite,
)

SEED_COUNT = 40
VERIFY, REFUND = ("verify_user", {"id": 7}), ("refund", {"amount": 20})


def generate_json_in_prose(context):
    opening = context.choice(["Sure! Here it is:", "Here is the JSON:"])
    return f"{opening} {make_invoice()(context)} Anything else?"


def make_chinese_policy(days):
    return lambda context: (
        f"{context.choice(['您好，', '好的。', ''])}商品可在{days}天内退货{context.choice('。！')}"
    )


def count_seeds(*endpoints):
    """Endpoints that use no random numbers give the same samples for every seed."""
    context = SimulationContext(0)
    for endpoint in endpoints:
        endpoint(context)
    return 2 if context.getstate() == SimulationContext(0).getstate() else SEED_COUNT


CHANGES = {
    "a label vanishes": (make_classifier(0.8), make_classifier(0), ["“spam”", "0 of 20 now"]),
    "a number in varied sentences": (make_policy(), make_policy(days=14), ["30", "14"]),
    "a negation": (
        make_policy(),
        make_policy(verb="cannot"),
        ["A statement was reversed", " cannot "],
    ),
    "day and month swapped": (make_invoice(), make_invoice(due="2026-01-07"), ['due = "2026-01-07"']),
    "a number becomes a string": (make_invoice(), make_invoice(total="12.5"), ["total as a string"]),
    "tools in reverse": (
        make_agent(VERIFY, REFUND),
        make_agent(REFUND, VERIFY),
        ["refund before verify_user in 0 of 20"],
    ),
    "an argument": (
        make_agent(VERIFY, REFUND),
        make_agent(VERIFY, ("refund", {"amount": 2000})),
        ["amount was typically 20 before, 2,000 now"],
    ),
    "no sources": (
        add_fields(make_policy(), sources=["a.md"]),
        add_fields(make_policy(), sources=[]),
        ["no sources"],
    ),
    "one more tool call": (make_agent(REFUND), make_agent(REFUND, REFUND), ["2 or more calls to refund"]),
    "JSON in prose": (make_invoice(), generate_json_in_prose, ["JSON wrapped in prose"]),
    "the token limit": (
        make_policy(),
        add_fields(make_policy(), finish="truncated"),
        ["cut off at the token limit"],
    ),
    "a refusal": (
        make_policy(),
        lambda context: "I'm sorry, but I can't help with that.",
        ["All answers are refusals"],
    ),
    "a safety block": (
        make_policy(),
        lambda context: Sample(finish="blocked"),
        ["blocked by a safety filter"],
    ),
    "a number in Chinese": (make_chinese_policy(30), make_chinese_policy(14), ["30", "14"]),
    "today becomes a fixed date": (
        lambda context: f"Today is {context.now:%Y-%m-%d}.",
        lambda context: "Today is 2023-10-01.",
        ["2023-10-01"],
    ),
}


@pytest.mark.parametrize(("before", "after", "expected_texts"), CHANGES.values(), ids=CHANGES)
def test_check_change_among_ten_probes_is_named_drift(before, after, expected_texts):
    details, seed_count = [], count_seeds(before, after)
    for seed in range(seed_count):
        canary = Canary([before, *make_suite(9)], seed)
        results = canary.check(after)
        if results.probes[0].level == "drift":
            details.append(join_details(results))
    assert len(details) == seed_count
    assert [text for text in details if not all(word in text for word in expected_texts)] == []


def test_check_json_in_prose_fails_valid_json_only():
    canary = Canary([make_invoice()], 0, checks=["valid_json", {"has_keys": ["due", "total"]}])
    levels = {moved.signal: moved.level for moved in canary.check(generate_json_in_prose).probes[0].moved}
    assert levels["valid_json"] == "drift"
    assert "has_keys" not in levels


def generate_id(context):
    return uuid.UUID(int=context.getrandbits(128))


def make_dated_policy(form, days=0):
    return lambda context: f"{make_policy()(context)} As of {context.now + timedelta(days=days):{form}}."


def generate_timestamped_call(context):
    arguments = json.dumps({"key": str(generate_id(context)), "at": context.now.isoformat()})
    return Sample(tool_calls=[ToolCall(name="log", arguments=arguments)])


NON_CHANGES = {
    "key order, spacing and zeros": (
        make_invoice(),
        lambda context: '{\n  "total":12.50,\n  "due":"2026-07-01"\n}',
    ),
    "a fresh id": (lambda context: f"Your ticket is {generate_id(context)}.", None),
    "a fresh id in JSON": (lambda context: json.dumps({"id": str(generate_id(context)), "ok": True}), None),
    "a rising id": (
        lambda context: json.dumps({"id": int(context.now.timestamp() / 9) + context.randrange(999)}),
        None,
    ),
    "a timestamp": (lambda context: json.dumps({"at": context.now.isoformat(), "ok": True}), None),
    "epoch milliseconds": (lambda context: json.dumps({"at": int(context.now.timestamp() * 1000)}), None),
    "today, ISO": (make_dated_policy("%Y-%m-%d"), None),
    "today, in words": (make_dated_policy("%A, %B %d, %Y"), None),
    "today, day first": (make_dated_policy("%d/%m/%Y %H:%M"), None),
    "thirty days from today": (make_dated_policy("%d %b %Y", days=30), None),
    "an id and a time in a tool call": (generate_timestamped_call, None),
    "an 80/20 label": (make_classifier(0.8), None),
    "two formats": (lambda context: context.choice([make_invoice(), generate_json_in_prose])(context), None),
}


@pytest.mark.parametrize(("before", "after"), NON_CHANGES.values(), ids=NON_CHANGES)
def test_check_cosmetic_or_volatile_difference_passes(before, after):
    levels = Counter(
        get_level(canary.check(after or before, days_later=days))
        for canary in (Canary([before], seed) for seed in range(SEED_COUNT))
        for days in (1, 5, 400)
    )
    # The budget allows 1% of these runs to be DRIFT and 4% to be either.
    assert levels["drift"] <= 1
    assert levels["warn"] <= 3
