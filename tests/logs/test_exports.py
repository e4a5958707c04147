"""Tracers' and batches' files: each call is read once, from however many pieces."""

import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stillsane.core.errors import StillsaneError
from stillsane.logs.reader import Log
from tests.logs.shapes import (
    ANSWER,
    CHAT_REPLY,
    GEN_AI,
    LANGFUSE,
    MESSAGES,
    PROMPT,
    SYSTEM,
    build_otlp_event,
    build_otlp_span,
    write_log,
)


def read_exchanges(log):
    return [(call.request.question, answer.text) for call, answer in log.iter_answered_calls()]


def build_events(span_id, prompt=PROMPT, answer=ANSWER):
    choice = {"index": 0, "finish_reason": "length", "message": {"content": answer}}
    return [
        build_otlp_event(span_id, "gen_ai.system.message", {"content": SYSTEM}),
        build_otlp_event(span_id, "gen_ai.user.message", {"content": prompt}),
        build_otlp_event(span_id, "gen_ai.choice", choice),
    ]


def test_span_with_its_event_is_one_call_and_repeated_prompt_is_another(log_of):
    event = build_otlp_event("a1", "gen_ai.client.inference.operation.details", None, GEN_AI)
    log = log_of(event, build_otlp_span(GEN_AI, "a1"), build_otlp_span(GEN_AI, "a2"))
    assert [answer.latency_s for _, answer in log.iter_answered_calls()] == [1.5, 1.5]
    assert log.list_notes() == []


def test_events_with_span_in_another_file_get_its_model_and_tokens(tmp_path):
    write_log(tmp_path / "logs.jsonl", build_events("a1"))
    facts = {"gen_ai.response.model": "m-1", "gen_ai.usage.input_tokens": 11}
    write_log(
        tmp_path / "traces.jsonl",
        [build_otlp_span({"http.method": "GET"}, "b1"), build_otlp_span(facts, "a1")],
    )
    [(call, answer)] = Log(tmp_path).iter_answered_calls()
    assert call.request.to_probe_fields() == {"system": SYSTEM, "prompt": PROMPT}
    assert (answer.text, answer.finish, answer.model_id, answer.prompt_tokens) == (
        ANSWER,
        "truncated",
        "m-1",
        11,
    )


@given(st.permutations(list(range(4)) * 3))
def test_events_of_overlapping_calls_in_any_order_stay_with_their_call(order):
    waiting = [iter(build_events(f"a{number}", f"Q{number}", f"A{number}")) for number in range(4)]
    with tempfile.TemporaryDirectory() as directory:
        log = Log(write_log(Path(directory, "log.jsonl"), [next(waiting[number]) for number in order]))
        assert read_exchanges(log) == [(f"Q{number}", f"A{number}") for number in dict.fromkeys(order)]


def test_calls_under_one_span_are_not_merged(log_of):
    assert read_exchanges(log_of(*build_events("a1", "Q1", "A1"), *build_events("a1", "Q2", "A2"))) == [
        ("Q1", "A1"),
        ("Q2", "A2"),
    ]


def test_truncated_span_is_replaced_by_its_event(log_of):
    cut = GEN_AI | {"gen_ai.input.messages": json.dumps(GEN_AI["gen_ai.input.messages"])[:-9]}
    event = build_otlp_event("a1", "gen_ai.client.inference.operation.details", None, GEN_AI)
    assert read_exchanges(log_of(build_otlp_span(cut, "a1"), event, build_otlp_span(cut, "a2"))) == [
        (PROMPT, ANSWER)
    ]


TRACE = {"id": "t1", "project_id": "p", "input": "The app's question", "output": "The app's answer"}
AGENT = build_otlp_span(GEN_AI | {"gen_ai.operation.name": "invoke_agent"}, "b1")


@pytest.mark.parametrize(("outer", "inner"), [(TRACE, LANGFUSE), (AGENT, build_otlp_span(GEN_AI, "a1"))])
def test_trace_is_read_only_if_log_has_none_of_its_calls(log_of, outer, inner):
    assert read_exchanges(log_of(outer, inner)) == [(PROMPT, ANSWER)]
    assert len(read_exchanges(log_of(outer))) == 1


def test_overlapping_exports_count_each_generation_once(log_of):
    assert len(read_exchanges(log_of(*(LANGFUSE | {"id": name} for name in "aba")))) == 2


def test_open_inference_long_conversation_retains_order_and_tools(read):
    turns = [{"role": ("user", "assistant")[number % 2], "content": f"Turn {number}"} for number in range(13)]
    tool = {
        "name": "refund",
        "parameters": {"type": "object", "properties": {"order.id": {"type": "string"}}},
    }
    attributes = {
        f"llm.input_messages.{number}.message.{key}": value
        for number, turn in enumerate(turns)
        for key, value in turn.items()
    } | {
        "openinference.span.kind": "LLM",
        "llm.tools.0.tool.json_schema": json.dumps({"type": "function", "function": tool}),
        "llm.invocation_parameters": '{"tool_choice": "required"}',
        "llm.output_messages.0.message.role": "assistant",
        "llm.output_messages.0.message.tool_calls.0.tool_call.function.name": "refund",
    }
    chain = build_otlp_span(
        {"openinference.span.kind": "CHAIN", "input.value": "Hi", "output.value": "Bye"}, "b1"
    )
    call = read(chain, build_otlp_span(dict(sorted(attributes.items())), "a1"))
    fields = {"turns": turns[:-1], "prompt": "Turn 12", "tools": [tool], "tool_choice": "required"}
    assert call.request.to_probe_fields() == fields
    assert [item.name for item in call.get_answer().tool_calls] == ["refund"]


def build_batch_input(name, prompt):
    return {"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": {"prompt": prompt}}


def build_batch_output(name, text):
    body = {"choices": [{"message": {"content": text}}]}
    return {"id": "r", "custom_id": name, "response": {"status_code": 200, "body": body}, "error": None}


def test_batch_files_are_joined_by_custom_id(log_of):
    expired = {"custom_id": "c", "response": None, "error": {"code": "batch_expired", "message": "Late."}}
    anthropic = {
        "type": "succeeded",
        "message": {"content": [{"type": "text", "text": "D"}], "stop_reason": None},
    }
    log = log_of(
        *(
            build_batch_output("b", "B"),
            expired,
            build_batch_output("a", "A"),
            {"custom_id": "d", "result": anthropic},
        ),
        *(build_batch_input(name, f"{name}?") for name in "abc"),
        {"custom_id": "d", "params": {"prompt": "d?"}},
    )
    assert read_exchanges(log) == [("b?", "B"), ("a?", "A"), ("d?", "D")]
    assert "1 record that failed" in log.list_notes()[0]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([build_batch_output("a", "A")], "batch's input file"),
        (
            [build_batch_input("a", "One?"), build_batch_input("a", "Two?"), build_batch_output("a", "A")],
            "a separate directory",
        ),
        (
            [{"run_type": "llm", "inputs": {"messages": MESSAGES}, "outputs": CHAT_REPLY}],
            "LangSmith.*openinference",
        ),
        (
            [{"info": {}, "data": {"spans": [{"attributes": {"mlflow.spanType": "LLM"}}]}}],
            "MLflow.*GENAI_SEMCONV",
        ),
        (
            [build_otlp_span({"ai.prompt.messages": "[]", "gen_ai.request.model": "m"}, "a1")],
            "AI SDK.*@ai-sdk/otel",
        ),
        ([build_otlp_span({"gen_ai.prompt.0.content": "Hi"}, "a1")], "OpenLLMetry.*gen_ai.input.messages"),
        ([build_otlp_span({"gen_ai.request.model": "m"}, "a1")], "CAPTURE_MESSAGE_CONTENT"),
        ([build_otlp_event("a1", "gen_ai.user.message", None)], "CAPTURE_MESSAGE_CONTENT"),
        (build_events("0000"), "tracer provider"),
        ([build_otlp_span({"http.method": "GET"}, "a1")], "no model call"),
    ],
)
def test_unreadable_export_is_rejected_with_name_and_fix(log_of, records, message):
    with pytest.raises(StillsaneError, match=message):
        read_exchanges(log_of(*records))
