import pytest

from stillsane.core.errors import StillsaneError
from tests.logs.shapes import ANSWER, ASK, BARE, CHAT_REPLY, FULL, MESSAGES, PROMPT, SCHEMA, SYSTEM


@pytest.mark.parametrize("source", FULL | BARE)
def test_log_from_any_source_gives_same_request_and_answer(read, source):
    call = read((FULL | BARE)[source])
    answer = call.get_answer()
    assert call.request.to_probe_fields() == {"system": SYSTEM, "prompt": PROMPT}
    assert answer.text == ANSWER
    if source in FULL:
        facts = answer.model_id, answer.prompt_tokens, answer.completion_tokens, answer.finish
        assert facts == ("m-1", 11, 7, "truncated")
        assert answer.latency_s == pytest.approx(1.5)
        assert answer.cost_usd is None


@pytest.mark.parametrize(
    "record",
    [FULL["otlp"], FULL["langfuse"], {"prompt": "Go", "response": CHAT_REPLY | {"created": 1772359200}}],
)
def test_logged_answer_retains_timestamp_for_date_normalization(read, record):
    assert read(record).get_answer().at.isoformat() == "2026-03-01T10:00:00+00:00"


AGENT_STEPS = {
    "openai": {
        "tools": [{"type": "function", "function": {"name": "refund", "parameters": SCHEMA}}],
        "messages": [
            ASK,
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [{"id": "c1", "function": {"name": "refund", "arguments": '{"order": 7}'}}],
            },
            {"role": "tool", "tool_call_id": "c1", "content": "done"},
        ],
    },
    "anthropic": {
        "tools": [{"name": "refund", "input_schema": SCHEMA}, {"type": "web_search_1", "name": "web_search"}],
        "messages": [
            ASK,
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "c1", "name": "refund", "input": {"order": 7}}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "done"}]},
        ],
    },
    "responses": {
        "tools": [{"type": "function", "name": "refund", "parameters": SCHEMA}],
        "input": [
            ASK,
            {"type": "reasoning", "summary": []},
            {"type": "function_call", "call_id": "c1", "name": "refund", "arguments": '{"order": 7}'},
            {"type": "function_call_output", "call_id": "c1", "output": "done"},
        ],
    },
}


@pytest.mark.parametrize("api", AGENT_STEPS)
def test_logged_tools_and_results_are_retained(read, api):
    assert read(AGENT_STEPS[api]).request.to_probe_fields() == {
        "turns": [
            ASK,
            {
                "role": "assistant",
                "content": "",
                "tool_calls": [{"name": "refund", "arguments": {"order": 7}, "id": "c1"}],
            },
            {"role": "tool", "content": "done", "tool_call_id": "c1"},
        ],
        "tools": [{"name": "refund", "parameters": SCHEMA}],
    }


@pytest.mark.parametrize(
    "answer",
    [
        '{"error": "no such order"}',
        '{"choices": ["tea", "coffee"]}',
        '{"candidates": [{"name": "Ann"}]}',
        '{"content": "A poem"}',
        '{"status": "ok", "body": "Dear Ann"}',
        '{"output": [{"type": "chart"}]}',
        "[1]",
        "{}",
        "",
    ],
)
def test_json_answer_is_not_parsed_as_envelope(read, answer):
    assert read({"prompt": "Go", "response": answer}).get_answer().text == answer


@pytest.mark.parametrize(
    "outcome",
    [
        {},
        {"response": {"error": {"message": "Overloaded", "type": "server_error"}}},
        {"response": "Bad gateway", "status_code": 502},
        {"response": {"status_code": 502, "body": "Bad gateway"}},
        {"response": {"status": "502", "body": "Bad gateway"}},
        {"response": {}, "status": "failure"},
        {"response": "{}", "spend": 0.1},
        {"response": "Hello", "cache_hit": True},
        {"response": {"choices": [{"message": {"content": "redacted-by-litellm"}}]}},
        {"output": "Timeout", "level": "ERROR"},
    ],
)
def test_logged_failures_and_cache_hits_are_not_answers(read, outcome):
    assert read({"messages": MESSAGES, **outcome}).get_answer() is None


def test_blocked_prompt_is_an_answer(read):
    rejected = {"status_code": 400, "body": {"error": {"code": "content_filter", "message": "Filtered"}}}
    assert read({"messages": MESSAGES, "response": rejected}).get_answer().finish == "blocked"


@pytest.mark.parametrize("content", ["redacted-by-litellm", "__REDACTED__", None, [{"type": "text"}]])
def test_log_without_message_text_names_the_fix(read, content):
    with pytest.raises(StillsaneError, match=r"1 record with no request.*keep message text"):
        read({"messages": [{"role": "user", "content": content}]})
