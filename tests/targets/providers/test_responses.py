"""Tool calls, sources, endings and token counts, in the shapes that providers really send."""

import json
import struct
from base64 import b64encode

import pytest

from stillsane.core.errors import CallError, Cause
from tests.fakes import provider_formats as formats
from tests.fakes.provider_formats import Reply, encode_aws_frame, encode_sse, encode_typed_event
from tests.targets.test_parsers import FORMAT_PATHS, parse

CHAT, RESPONSES = "openai_compatible", "openai_responses"
URL = "https://example.com/a"


def parse_response(api, document, status=200):
    return parse(api, [json.dumps(document).encode()], "application/json", status)


def list_calls(sample):
    return [(call.name, json.loads(call.arguments)) for call in sample.tool_calls]


def build_chat(usage=None, **message):
    return {"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}


def build_responses(*output):
    return {"status": "completed", "output": output}


def build_anthropic(*content, **more):
    return {"content": content, "stop_reason": "end_turn", **more}


def build_gemini(*parts, **more):
    return {"candidates": [{"content": {"parts": parts}, "finishReason": "STOP", **more}]}


def build_converse(*content):
    return {"output": {"message": {"content": content}}, "stopReason": "end_turn"}


@pytest.mark.parametrize(
    ("api", "document", "call"),
    [
        (
            CHAT,
            build_chat(tool_calls=[{"custom": {"name": "sql", "input": "drop t"}}]),
            ("sql", {"input": "drop t"}),
        ),
        (
            CHAT,
            build_chat(executed_tools=[{"type": "search", "arguments": '{"q": 1}'}]),
            ("search", {"q": 1}),
        ),
        (CHAT, build_chat({"server_tool_use_details": {"web_search_requests": 1}}), ("web_search", {})),
        (
            RESPONSES,
            build_responses({"type": "custom_tool_call", "name": "sql", "input": "x"}),
            ("sql", {"input": "x"}),
        ),
        (
            RESPONSES,
            build_responses({"type": "shell_call", "action": {"commands": []}}),
            ("shell", {"commands": []}),
        ),
        (
            RESPONSES,
            build_responses({"type": "mcp_approval_request", "name": "pay", "arguments": "{}"}),
            ("pay", {}),
        ),
        (
            RESPONSES,
            build_responses({"type": "web_search_call", "action": {"sources": [URL]}}),
            ("web_search", {}),
        ),
        (
            "anthropic",
            build_anthropic({"type": "mcp_tool_use", "name": "pay", "input": {"a": 1}}),
            ("pay", {"a": 1}),
        ),
        ("gemini", build_gemini({"executableCode": {"code": "1"}}), ("code_execution", {"code": "1"})),
        (
            "gemini",
            build_gemini(groundingMetadata={"webSearchQueries": ["a"]}),
            ("google_search", {"queries": ["a"]}),
        ),
        (
            "gemini",
            build_gemini(
                {"toolCall": {"toolType": "GOOGLE_SEARCH_WEB"}}, groundingMetadata={"webSearchQueries": ["a"]}
            ),
            ("google_search", {}),
        ),
        ("bedrock", build_converse({"toolUse": {"name": "run", "type": "server_tool_use"}}), ("run", {})),
    ],
)
def test_tool_call_of_each_kind_is_read(api, document, call):
    sample = parse_response(api, document)
    assert (list_calls(sample), sample.tool_calls[0].server_side) == ([call], True)


def test_tool_call_blank_custom_field_is_function_call():
    call = {"function": {"name": "pay", "arguments": "{}"}, "custom": {"name": "", "input": ""}}
    [read] = parse_response(CHAT, build_chat(tool_calls=[call])).tool_calls
    assert (read.name, read.server_side) == ("pay", False)


def test_tool_call_blank_is_ignored():
    assert (
        parse_response(CHAT, build_chat(content="Hi", function_call={"name": "", "arguments": ""})).tool_calls
        == ()
    )


@pytest.mark.parametrize(
    ("api", "document"),
    [
        (RESPONSES, build_responses({"type": "mcp_call", "name": "pay", "error": {"message": "down"}})),
        (
            "anthropic",
            build_anthropic(
                {"type": "server_tool_use", "id": "s", "name": "web_search"},
                {"type": "web_search_tool_result", "tool_use_id": "s", "content": {"error_code": "down"}},
            ),
        ),
        (
            "gemini",
            build_gemini(
                {"executableCode": {"code": "1"}}, {"codeExecutionResult": {"outcome": "X", "output": "down"}}
            ),
        ),
        (
            "bedrock",
            build_converse(
                {"toolUse": {"name": "run", "toolUseId": "s"}},
                {"toolResult": {"toolUseId": "s", "status": "error", "content": [{"text": "down"}]}},
            ),
        ),
    ],
)
def test_server_side_tool_failure_sets_error(api, document):
    assert [call.error for call in parse_response(api, document).tool_calls] == ["down"]


def test_gemini_partial_arguments_are_merged():
    pieces = [
        {"jsonPath": "$.id", "stringValue": "A", "willContinue": True},
        {"jsonPath": "$.id", "stringValue": "7"},
        {"jsonPath": "$.stops[0].km", "numberValue": 0},
        {"jsonPath": "$.stops[1]['is last']", "boolValue": False},
        {"jsonPath": "$.note", "nullValue": "NULL_VALUE"},
    ]
    parts = [{"name": "track"}, *({"partialArgs": [piece]} for piece in pieces), {}, {"name": "wait"}]
    sample = parse("gemini", [encode_sse(build_gemini({"functionCall": part})) for part in parts])
    arguments = {"id": "A7", "stops": [{"km": 0}, {"is last": False}], "note": None}
    assert list_calls(sample) == [("track", arguments), ("wait", {})]


def test_anthropic_whole_call_in_stream_keeps_arguments():
    block = {"type": "tool_use", "id": "t", "name": "track", "input": {"id": "7"}}
    events = [
        encode_typed_event("message_start", message={"content": [block]}),
        encode_typed_event("content_block_start", index=1, content_block=block),
        encode_typed_event("message_delta", delta={"stop_reason": "tool_use"}),
    ]
    assert list_calls(parse("anthropic", events)) == [("track", {"id": "7"})] * 2


@pytest.mark.parametrize(
    ("api", "document"),
    [
        (CHAT, build_chat(content="Hi", annotations=[{"url_citation": {"url": URL}}] * 2)),
        (CHAT, build_chat(content="Hi") | {"citations": [URL]}),
        (
            RESPONSES,
            build_responses({"type": "message", "content": [{"text": "Hi", "annotations": [{"url": URL}]}]}),
        ),
        ("anthropic", build_anthropic({"type": "text", "text": "Hi", "citations": [{"url": URL}]})),
        ("gemini", build_gemini({"text": "Hi"}, citationMetadata={"citationSources": [{"uri": URL}]})),
        (
            "gemini",
            build_gemini(
                {"text": "Hi"},
                groundingMetadata={
                    "groundingChunks": [{"web": {"uri": "x/grounding-api-redirect/1", "title": URL}}]
                },
            ),
        ),
        (
            "bedrock",
            build_converse(
                {"citationsContent": {"content": [{"text": "Hi"}], "citations": [{"source": URL}]}}
            ),
        ),
    ],
)
def test_citations_are_read_as_sources(api, document):
    sample = parse_response(api, document)
    assert (sample.text, sample.sources) == ("Hi", (URL,))


@pytest.mark.parametrize("api", [CHAT, "anthropic", "gemini", "bedrock"])
@pytest.mark.parametrize(
    ("reason", "finish"),
    [("pause_turn", "other"), ("Brand_New", "other"), ("MALFORMED_FUNCTION_CALL", "invalid_call")],
)
def test_finish_reason_abnormal_is_mapped_and_kept(api, reason, finish):
    as_document, as_events = formats.get_encoders(FORMAT_PATHS.get(api, ""))
    reply = Reply("Let me look.", finish_reason=reason)
    for sample in (parse_response(api, as_document(reply)), parse(api, as_events(reply))):
        assert (sample.finish, sample.finish_reason) == (finish, reason)


def test_chat_stream_done_without_finish_reason_is_complete():
    sample = parse(CHAT, [encode_sse({"choices": [{"delta": {"content": "Friday."}}]}), encode_sse("[DONE]")])
    assert (sample.text, sample.finish) == ("Friday.", "complete")


@pytest.mark.parametrize(
    ("api", "events"),
    [(CHAT, []), (RESPONSES, [encode_typed_event("response.output_text.delta", delta="Fri")])],
)
def test_stream_done_without_output_is_error(api, events):
    with pytest.raises(CallError, match="truncated"):
        parse(api, [*events, encode_sse("[DONE]")])


def test_responses_terminal_event_without_output_uses_items():
    item = {"type": "message", "content": [{"type": "output_text", "text": "Hi"}]}
    events = [
        encode_typed_event("response.output_item.done", item=item),
        encode_typed_event("response.completed", response=build_responses()),
    ]
    assert parse(RESPONSES, events).text == "Hi"


def test_output_rejected_by_provider_is_defective_sample():
    attempt = '{"name": "track", "arguments": {"idd": 7}}'
    call = parse_response(CHAT, {"error": {"code": "tool_use_failed", "failed_generation": attempt}}, 400)
    assert (call.finish, list_calls(call)) == ("invalid_call", [("track", {"idd": 7})])
    text = parse_response(
        CHAT, {"error": {"code": "json_validate_failed", "failed_generation": "{oops"}}, 400
    )
    assert (text.text, text.finish, text.finish_reason) == ("{oops", "other", "json_validate_failed")


def test_rejected_call_under_cost_limit_does_not_stop_run(collect, provider):
    rejected = Reply(status=400, body={"error": {"code": "tool_use_failed"}})
    replies = iter([rejected, Reply("OK", cost_usd=0.01)])
    provider.answer = lambda prompt: next(replies)
    (batch,) = collect([{"id": "p", "prompt": "Hi"}], 2, limits={"max_cost_usd": 1})
    assert [sample.finish for sample in batch.samples] == ["invalid_call", "complete"]


def test_router_upstream_error_is_quoted():
    with pytest.raises(CallError) as caught:
        parse_response(CHAT, {"error": {"message": "Upstream failed", "metadata": {"raw": "No tools."}}}, 400)
    assert (caught.value.quote, caught.value.status) == ("Upstream failed: No tools.", 400)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("throttlingException", Cause.THROTTLED), ("modelStreamErrorException", Cause.TRANSIENT)],
)
def test_bedrock_stream_exception_is_quoted(name, cause):
    with pytest.raises(CallError) as caught:
        parse("bedrock", [encode_aws_frame(name, {"message": "Not now."}, "exception")])
    assert (caught.value.cause, caught.value.quote) == (cause, "Not now.")


@pytest.mark.parametrize("api", [CHAT, *FORMAT_PATHS])
def test_usage_cached_and_reasoning_tokens_are_included_in_counts(api):
    as_document, as_events = formats.get_encoders(FORMAT_PATHS.get(api, ""))
    reply = Reply("Hi", prompt_tokens=30, cached_prompt_tokens=20, completion_tokens=9, reasoning_tokens=7)
    for sample in (parse_response(api, as_document(reply)), parse(api, as_events(reply))):
        assert (sample.prompt_tokens, sample.cached_prompt_tokens, sample.completion_tokens) == (30, 20, 9)
        assert sample.reasoning_tokens == (None if api == "bedrock" else 7)


@pytest.mark.parametrize(
    ("api", "document", "billed"),
    [
        (CHAT, build_chat({"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 312}), (10, 302)),
        (CHAT, build_chat({"prompt_tokens": 10, "completion_tokens": 2, "reasoning_tokens": 300}), (10, 302)),
        (
            CHAT,
            build_chat({"prompt_tokens": 1, "completion_tokens": 2, "total_tokens": 9, "cached_tokens": 6}),
            (7, 2),
        ),
        (CHAT, build_chat({"total_tokens": 12}), (None, None)),
        (
            "gemini",
            build_gemini() | {"usageMetadata": {"promptTokenCount": 1, "toolUsePromptTokenCount": 30}},
            (31, None),
        ),
        (
            "anthropic",
            build_anthropic(
                usage={"input_tokens": 1, "iterations": [{"type": "compaction", "input_tokens": 50}]}
            ),
            (51, None),
        ),
    ],
)
def test_usage_all_billed_tokens_are_counted(api, document, billed):
    sample = parse_response(api, document)
    assert (sample.prompt_tokens, sample.completion_tokens) == billed


@pytest.mark.parametrize(
    "usage",
    [
        {"cost_in_usd_ticks": 5e9},
        {"cost": 0.1, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.4}},
    ],
)
def test_usage_reported_cost_is_read(usage):
    assert parse_response(CHAT, build_chat(usage)).cost_usd == 0.5


@pytest.mark.parametrize("api", [CHAT, RESPONSES, "gemini"])
def test_logprobs_and_id_of_truncated_answer_are_read(api):
    logprobs = (("H", {"H": -0.1, "Y": -2.5}), ("i", {"i": 0.0}))
    as_document, _ = formats.get_encoders(FORMAT_PATHS.get(api, ""))
    sample = parse_response(
        api, as_document(Reply("Hi", finish_reason="length", logprobs=logprobs, reply_id="r1"))
    )
    assert (sample.logprobs, sample.reply_id) == (logprobs, "r1")


def test_embedding_base64_is_decoded():
    encoded = b64encode(struct.pack("<2f", 0.5, -2)).decode()
    assert json.loads(parse_response("openai_embeddings", {"data": [{"embedding": encoded}]}).text) == [
        0.5,
        -2,
    ]


@pytest.mark.parametrize("vector", [[], None, [None, 1], [float("nan")], [[1, 2]], "x"])
def test_embedding_missing_vector_is_error(vector):
    with pytest.raises(CallError, match="finite numbers"):
        parse_response("openai_embeddings", {"data": [{"embedding": vector}]})
