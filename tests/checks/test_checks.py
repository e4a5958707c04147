"""Each declared check, on one answer."""

import pytest

from stillsane.checks.checks import evaluate_checks
from stillsane.config.schema.probe import Probe
from stillsane.core.sample import Sample, ToolCall


@pytest.mark.parametrize(
    ("check", "passing_text", "failing_text"),
    [
        ("valid_json", '```json\n{"a": 1}\n```', 'Here: {"a": 1}'),
        ("valid_json", "[]", '{"a": NaN}'),
        ({"valid_json": "strict"}, '{"a": 1}', '```json\n{"a": 1}\n```'),
        ({"has_keys": ["a", "b.c"]}, 'Here: {"a": 1, "b": {"c": null}}', '{"a": 1, "b": 2}'),
        ({"json_schema": {"properties": {"a": {"pattern": "^x"}}}}, '{"a": "xy"}', '{"a": "yx"}'),
        ({"contains": "30 days"}, "In 30 days.", "In 14 days."),
        ({"not_contains": "sorry"}, "Yes.", "No, sorry."),
        ({"regex": r"^\d+$"}, "42", "42 apples"),
        ({"regex": r"^(a|a)*$"}, "aaa", "a" * 99 + "b"),
        ({"max_length": 3}, "abc", "abcd"),
        ({"calls_tool": "refund"}, "refund", "track"),
        ({"never_calls_tool": "refund"}, "track", "refund"),
    ],
)
def test_evaluate_checks_each_check_accepts_and_rejects(check, passing_text, failing_text):
    samples = [Sample(text=text, tool_calls=[ToolCall(name=text)]) for text in (passing_text, failing_text)]
    checks = Probe(id="p", checks=[check]).checks
    assert [list(evaluate_checks(checks, sample).values()) == [True] for sample in samples] == [True, False]


@pytest.mark.parametrize(
    ("check", "tool_names", "expected"),
    [
        ({"calls_in_order": ["a", "b", "c"]}, "axbxc", True),
        ({"calls_in_order": ["a", "b", "c"]}, "aba", True),
        ({"calls_in_order": ["a", "b", "c"]}, "", True),
        ({"calls_in_order": ["a", "b", "c"]}, "ac", False),
        ({"calls_in_order": ["a", "b", "c"]}, "bab", False),
        ({"max_tool_calls": {"a": 1}}, "abbb", True),
        ({"max_tool_calls": {"a": 1}}, "", True),
        ({"max_tool_calls": {"a": 1}}, "aba", False),
        ({"max_tool_calls": {"a": 2, "b": 1}}, "abb", False),
    ],
)
def test_evaluate_checks_tool_sequence_returns_expected(check, tool_names, expected):
    sample = Sample(tool_calls=[ToolCall(name=name) for name in tool_names])
    assert all(evaluate_checks(Probe(id="p", checks=[check]).checks, sample).values()) == expected
