"""What each model API is sent, and how its replies are read."""

import json

import pytest

from stillsane.core.json_values import read_path
from tests.fakes.provider import Reply
from tests.fakes.provider_formats import encode_sse, encode_typed_event

APIS = ["openai_compatible", "openai_responses", "anthropic", "gemini", "bedrock"]
SCHEMA = {"type": "object", "properties": {"id": {"type": "integer"}}}
AGENT = {
    "system": "Be brief.",
    "turns": [
        {"role": "user", "content": "Where is 7?"},
        {"role": "assistant", "tool_calls": [{"name": "find", "arguments": {"id": 7}}]},
        {"role": "tool", "content": '{"at": "Oslo"}'},
    ],
    "tools": [{"name": "find", "description": "Finds.", "parameters": SCHEMA}],
    "response_format": {"type": "json_schema", "json_schema": {"name": "order", "schema": SCHEMA}},
}
CALL, RESULT = {"name": "find", "arguments": '{"id": 7}'}, '{"at": "Oslo"}'
AGENT_REQUESTS = {
    "openai_compatible": {
        "model": "m",
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Where is 7?"},
            {"role": "assistant", "tool_calls": [{"id": "call00001", "type": "function", "function": CALL}]},
            {"role": "tool", "content": RESULT, "tool_call_id": "call00001"},
            {"role": "user", "content": "Hi"},
        ],
        "tools": [{"type": "function", "function": AGENT["tools"][0]}],
        "response_format": AGENT["response_format"],
        "temperature": 0,
        "max_tokens": 50,
    },
    "openai_responses": {
        "model": "m",
        "instructions": "Be brief.",
        "input": [
            {"type": "message", "role": "user", "content": "Where is 7?"},
            {"type": "function_call", "call_id": "call00001", **CALL},
            {"type": "function_call_output", "call_id": "call00001", "output": RESULT},
            {"type": "message", "role": "user", "content": "Hi"},
        ],
        "tools": [{"type": "function", **AGENT["tools"][0]}],
        "text": {"format": {"type": "json_schema", "name": "order", "schema": SCHEMA}},
        "temperature": 0,
        "max_output_tokens": 50,
        "store": False,
    },
    "anthropic": {
        "model": "m",
        "system": "Be brief.",
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Where is 7?"}]},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "call00001", "name": "find", "input": {"id": 7}}],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "call00001", "content": RESULT},
                    {"type": "text", "text": "Hi"},
                ],
            },
        ],
        "tools": [{"name": "find", "description": "Finds.", "input_schema": SCHEMA}],
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "temperature": 0,
        "max_tokens": 50,
    },
    "gemini": {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "contents": [
            {"role": "user", "parts": [{"text": "Where is 7?"}]},
            {
                "role": "model",
                "parts": [
                    {
                        "functionCall": {"name": "find", "args": {"id": 7}},
                        "thoughtSignature": "c2tpcF90aG91Z2h0X3NpZ25hdHVyZV92YWxpZGF0b3I=",
                    }
                ],
            },
            {
                "role": "user",
                "parts": [{"functionResponse": {"name": "find", "response": {"at": "Oslo"}}}, {"text": "Hi"}],
            },
        ],
        "tools": [
            {
                "functionDeclarations": [
                    {"name": "find", "description": "Finds.", "parametersJsonSchema": SCHEMA}
                ]
            }
        ],
        "generationConfig": {
            "temperature": 0,
            "maxOutputTokens": 50,
            "responseMimeType": "application/json",
            "responseJsonSchema": SCHEMA,
        },
    },
    "bedrock": {
        "system": [{"text": "Be brief."}],
        "messages": [
            {"role": "user", "content": [{"text": "Where is 7?"}]},
            {
                "role": "assistant",
                "content": [{"toolUse": {"toolUseId": "call00001", "name": "find", "input": {"id": 7}}}],
            },
            {
                "role": "user",
                "content": [
                    {"toolResult": {"toolUseId": "call00001", "content": [{"text": RESULT}]}},
                    {"text": "Hi"},
                ],
            },
        ],
        "toolConfig": {
            "tools": [
                {"toolSpec": {"name": "find", "description": "Finds.", "inputSchema": {"json": SCHEMA}}}
            ]
        },
        "outputConfig": {
            "textFormat": {
                "type": "json_schema",
                "structure": {"jsonSchema": {"name": "order", "schema": json.dumps(SCHEMA)}},
            }
        },
        "inferenceConfig": {"temperature": 0, "maxTokens": 50},
    },
}
KEY = {"api_key_env": "KEY", "env": {"KEY": "key-12345678"}}


@pytest.mark.parametrize("api", APIS)
def test_request_agent_probe_is_translated(read, provider, api):
    read("OK", AGENT, type=api, temperature=0, max_tokens=50, **KEY)
    assert provider.requests[0].body == AGENT_REQUESTS[api]


@pytest.mark.parametrize(
    ("api", "fields", "key_header"),
    [
        ("openai_compatible", {"model", "messages"}, ("authorization", "Bearer key-12345678")),
        ("openai_responses", {"model", "input", "store"}, ("authorization", "Bearer key-12345678")),
        ("anthropic", {"model", "messages", "max_tokens"}, ("x-api-key", "key-12345678")),
        ("bedrock", {"messages"}, ("authorization", "Bearer key-12345678")),
        ("gemini", {"contents"}, ("x-goog-api-key", "key-12345678")),
    ],
)
def test_request_unset_fields_are_omitted_and_key_header_is_set(read, provider, api, fields, key_header):
    read("OK", type=api, **KEY)
    assert provider.requests[0].keys() == fields
    assert key_header in provider.requests[0].headers.items()


@pytest.mark.parametrize(
    ("api", "path", "required", "named"),
    [
        ("openai_compatible", "tool_choice", "required", {"type": "function", "function": {"name": "find"}}),
        ("openai_responses", "tool_choice", "required", {"type": "function", "name": "find"}),
        ("anthropic", "tool_choice", {"type": "any"}, {"type": "tool", "name": "find"}),
        ("gemini", "toolConfig.*", {"mode": "ANY"}, {"mode": "ANY", "allowedFunctionNames": ["find"]}),
        ("bedrock", "toolConfig.toolChoice", {"any": {}}, {"tool": {"name": "find"}}),
    ],
)
def test_request_tool_choice_is_translated(read, provider, api, path, required, named):
    for choice in ("required", "find"):
        read("OK", {"tools": AGENT["tools"], "tool_choice": choice}, type=api, **KEY)
    assert [read_path(request.body, path) for request in provider.requests] == [[required], [named]]


@pytest.mark.parametrize(("model", "sent"), [("deepseek-v4-pro", [""]), ("gpt-5.5", [])])
def test_request_reasoning_content_is_sent_to_deepseek_only(read, provider, model, sent):
    read("OK", AGENT, model=model)
    assert read_path(provider.requests[0].body, "messages.reasoning_content") == sent


def test_request_without_prompt_ends_with_tool_result(collect, provider):
    collect([{"id": "p", **AGENT}])
    assert provider.requests[0]["messages"][-1]["role"] == "tool"


def test_extra_body_merges_recursively_and_null_removes_field(read, provider):
    read("OK", type="gemini", temperature=1, extra_body={"generationConfig": {"topK": 3}})
    read("OK", stream=True, extra_body={"stream_options": None})
    assert provider.requests[0]["generationConfig"] == {"temperature": 1, "topK": 3}
    assert "stream_options" not in provider.requests[1]


@pytest.mark.parametrize("api", APIS)
def test_response_truncated_or_blocked_is_sample(read, api):
    for stream in (False, True):
        truncated = read(Reply("", reasoning="Hmm", finish_reason="length"), type=api, stream=stream, **KEY)
        stopped = read(Reply("", finish_reason="content_filter"), type=api, stream=stream, **KEY)
        empty = read(Reply(""), type=api, stream=stream, **KEY)
        assert (truncated.text, truncated.finish) == ("", "truncated")
        assert stopped.finish == ("refused" if api == "anthropic" else "blocked")
        assert (empty.text, empty.finish) == ("", "complete")


@pytest.mark.parametrize("api", APIS)
def test_stream_without_finish_reason_is_no_sample(attempt, api):
    batch = attempt(
        Reply("A long enough answer to be cut in the middle", cut_after=5), type=api, stream=True, **KEY
    )
    assert batch.samples == []
    assert "truncated" in batch.error.problem


@pytest.mark.parametrize(
    ("api", "event"),
    [
        ("openai_compatible", encode_sse({"error": {"message": "GPU fell over"}})),
        ("openai_responses", encode_typed_event("error", code="server_error", message="GPU fell over")),
        (
            "openai_responses",
            encode_typed_event("response.failed", response={"error": {"message": "GPU fell over"}}),
        ),
        (
            "anthropic",
            encode_typed_event("error", error={"type": "overloaded_error", "message": "GPU fell over"}),
        ),
        ("gemini", encode_sse({"error": {"code": 500, "message": "GPU fell over"}})),
    ],
)
def test_stream_error_event_is_quoted(attempt, api, event):
    assert attempt(Reply(body=(event,)), type=api, stream=True).error.quote == "GPU fell over"


@pytest.mark.parametrize("api", APIS)
def test_response_of_other_api_is_error(attempt, api):
    assert "`type`" in attempt(Reply(body={"status": "ok"}), type=api, **KEY).error.fix


@pytest.mark.parametrize(
    ("api", "body"),
    [
        ("gemini", {"promptFeedback": {"blockReason": "OTHER"}}),
        ("openai_responses", {"status": "failed", "error": {"code": "invalid_prompt", "message": "No."}}),
    ],
)
def test_response_blocked_prompt_is_sample(read, api, body):
    assert read(Reply(body=body), type=api).finish == "blocked"


def test_responses_commentary_is_omitted_and_refusal_is_kept(read):
    output = [
        {"type": "message", "phase": "commentary", "content": [{"type": "output_text", "text": "Looking."}]},
        {"type": "message", "content": [{"type": "refusal", "refusal": "I cannot."}]},
    ]
    sample = read(Reply(body={"status": "completed", "output": output}), type="openai_responses")
    assert (sample.text, sample.finish) == ("I cannot.", "refused")


@pytest.mark.parametrize(("sent", "leaked"), [("<think>Hm</think>4", True), ("<think>\n</think>4", False)])
def test_leaked_reasoning_empty_tags_is_false(read, sent, leaked):
    assert read(Reply(sent)).leaked_reasoning is leaked


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        ("<think>\n2+2\n</think>\n\n4", "4"),
        ("<reasoning>a</reasoning><reasoning>b</reasoning>4", "4"),
        ("The template opened it.\n</think>\n4", "4"),
        ("<think>never closed", ""),
        ("Models write <think>this</think> first.", "Models write <think>this</think> first."),
    ],
)
def test_inline_reasoning_is_removed_from_answer(read, sent, answer):
    assert read(Reply(sent)).text == read(Reply(sent), stream=True).text == answer


def test_first_token_time_without_stream_is_unset(read):
    streamed = read(Reply("Hello", delay_s=0.05), stream=True)
    assert 0.05 <= streamed.first_token_s <= streamed.latency_s
    assert read(Reply("Hello")).first_token_s is None


def test_responses_at_max_tokens_is_truncated(read):
    assert (
        read(Reply("Once", completion_tokens=4), type="openai_responses", max_tokens=4).finish == "truncated"
    )


def test_stream_answered_with_whole_body_is_read(read):
    assert read(Reply(body={"choices": [{"message": {"content": "Hello"}}]}), stream=True).text == "Hello"


def test_stream_calls_with_same_index_are_separate(read):
    calls = [{"index": 0, "id": name, "function": {"name": name, "arguments": "{}"}} for name in "ab"]
    chunks = [encode_sse({"choices": [{"delta": {"tool_calls": [call]}}]}) for call in calls]
    chunks.append(encode_sse({"choices": [{"finish_reason": "tool_calls"}]}))
    assert [call.name for call in read(Reply(body=tuple(chunks)), stream=True).tool_calls] == ["a", "b"]


def test_raw_response_without_store_raw_is_dropped(read):
    assert read("Hello").raw is None
    assert '"chat.completion"' in read("Hello", store_raw=True).raw


def test_key_split_across_chunks_is_redacted(read):
    sample = read(
        "It is key-12345678", stream=True, store_raw=True, api_key_env="K", env={"K": "key-12345678"}
    )
    assert "2345" not in sample.text + sample.raw


@pytest.mark.parametrize("reason", ["MISSING_THOUGHT_SIGNATURE", "MALFORMED_RESPONSE"])
def test_gemini_aborted_generation_is_no_sample(attempt, reason):
    batch = attempt(Reply(body={"candidates": [{"finishReason": reason}]}), type="gemini")
    assert (batch.samples, reason.lower() in batch.error.problem) == ([], True)
