"""The platform recipes in docs/agents.md, against mocks of each platform and the official MCP server."""

import json
import re
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml

from tests.fakes.provider import Reply
from tests.fakes.provider_formats import encode_sse

PAGE = (Path(__file__).parents[3] / "docs/agents.md").read_text(encoding="utf-8").partition("## Platforms")[2]
RECIPES = {
    target["name"]: target
    for block in re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
    for target in yaml.safe_load(block)["targets"]
}
ANSWER = "Open daily."
FLOWISE_STREAMING = {
    "response_path": "[event=token].data",
    "tool_calls_path": "[event=usedTools].data",
    "sources_path": "[event=sourceDocuments].data",
}
USED_TOOLS = [{"tool": "find", "toolInput": {"id": 7}, "toolOutput": "Oslo"}]
SOURCE_DOCUMENTS = [{"pageContent": "We open daily.", "metadata": {"source": "faq.md"}}]
N8N_LINES = (
    b'{"type":"begin"}\n{"type":"item","content":"Open"}\n'
    b'{"type":"item","content":" daily."}\n{"type":"end"}\n'
)


def build_target(name, origin):
    url = urlsplit(RECIPES[name]["base_url"])._replace(scheme="http", netloc=urlsplit(origin).netloc)
    return RECIPES[name] | {"base_url": url.geturl()}


def build_stream(*chunks, content_type="text/event-stream", **headers):
    return Reply(body=chunks, headers={"content-type": content_type, **headers})


def build_flowise_stream(*events):
    events = [*events, ("metadata", {"chatId": "c-1", "question": "Hi"}), ("end", "[DONE]")]
    return build_stream(*(b"message:\n" + encode_sse({"event": name, "data": data}) for name, data in events))


@pytest.fixture
def run_target(collect, provider):
    def run(name, *replies, **settings):
        remaining_replies = list(replies)
        provider.answer = lambda prompt: remaining_replies.pop(0)
        target = build_target(name, provider.url) | settings
        env = {target.get("api_key_env", "UNUSED"): "key-12345678"}
        (batch,) = collect([{"id": "p", "prompt": "Hi"}], env=env, **target)
        assert batch.error is None
        return batch.samples[0]

    return run


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([("message", "Open"), ("message", " daily.")], ANSWER),
        ([("agent_message", "Open"), ("agent_message", " daily."), ("message", ANSWER)], ANSWER),
        ([("message", "Open"), ("message_replace", "Withheld by policy.")], "Withheld by policy."),
        ([], ""),
    ],
)
def test_dify_recipe_stream_returns_answer_once(run_target, provider, events, expected):
    metadata = {"usage": {"prompt_tokens": 40}, "retriever_resources": [{"document_name": "faq.md"}]}
    reply = build_stream(
        b"event: ping\n\n",
        *(encode_sse({"event": name, "answer": text}) for name, text in events),
        encode_sse({"event": "message_end", "metadata": metadata}),
    )
    sample = run_target("dify", reply)
    assert (sample.text, sample.sources, sample.prompt_tokens) == (expected, ("faq.md",), 40)
    (request,) = provider.requests
    assert (request.path, request["query"], request["inputs"]) == ("/v1/chat-messages", "Hi", {})
    assert request.headers["authorization"] == "Bearer key-12345678"


def test_dify_replace_event_with_filtered_path_replaces_answer(run_target):
    reply = build_stream(
        encode_sse({"event": "message", "answer": "A"}),
        encode_sse({"event": "message_replace", "answer": "B"}),
    )
    assert run_target("dify", reply, response_path="[event=message].answer").text == "B"


@pytest.mark.parametrize("is_streaming", [False, True])
def test_flowise_recipe_returns_answer_calls_and_sources(run_target, provider, is_streaming):
    parts = {"usedTools": USED_TOOLS, "sourceDocuments": SOURCE_DOCUMENTS}
    if is_streaming:
        reply = build_flowise_stream(
            ("start", "Open"), ("token", "Open"), ("token", " daily."), *parts.items()
        )
        sample = run_target("flowise", reply, **FLOWISE_STREAMING)
    else:
        sample = run_target("flowise", Reply(body={"text": ANSWER, "question": "Hi", **parts}))
    assert (sample.text, sample.sources) == (ANSWER, ("faq.md",))
    assert [(call.name, call.arguments) for call in sample.tool_calls] == [("find", '{"id": 7}')]
    assert (provider.requests[0].path, provider.requests[0]["question"]) == (
        "/api/v1/prediction/FLOW_ID",
        "Hi",
    )


def test_flowise_stream_without_tokens_returns_empty_answer(run_target):
    assert run_target("flowise", build_flowise_stream(), **FLOWISE_STREAMING).text == ""


def test_flowise_stream_without_response_path_returns_only_tokens(read):
    reply = build_flowise_stream(("start", "Open"), ("token", "Open"), ("token", " daily."))
    assert read(reply, type="http").text == ANSWER


def test_flowise_stream_with_wrong_path_suggests_token_path(attempt):
    error = attempt(build_flowise_stream(("token", ANSWER)), type="http", response_path="text").error
    assert error.quote.startswith("Try `response_path: [event=token].data`.")


def test_n8n_recipe_returns_output(run_target, provider):
    assert run_target("n8n", Reply(body={"output": ANSWER})).text == ANSWER
    assert (provider.requests[0]["action"], provider.requests[0]["chatInput"]) == ("sendMessage", "Hi")


@pytest.mark.parametrize("stream", [None, "ndjson"])
def test_n8n_lines_served_as_json_return_answer(run_target, stream):
    assert (
        run_target("n8n", Reply(body=N8N_LINES), stream=stream, response_path="[type=item].content").text
        == ANSWER
    )


@pytest.mark.parametrize(
    ("content_type", "expected"),
    [("application/json", "[type=item].content"), ("text/plain", "stream: ndjson")],
)
def test_n8n_lines_with_wrong_settings_fail_after_one_call(attempt, provider, content_type, expected):
    error = attempt(
        build_stream(N8N_LINES, content_type=content_type), type="http", response_path="output"
    ).error
    assert expected in error.fix + error.quote
    assert len(provider.requests) == 1


def test_langserve_recipe_returns_output(run_target, provider):
    assert run_target("langserve", Reply(body={"output": ANSWER, "metadata": {"run_id": "1"}})).text == ANSWER
    assert provider.requests[0].body == {"input": {"question": "Hi"}}


def test_gradio_recipe_polls_and_returns_final_output(run_target, provider):
    outputs = build_stream(
        encode_sse("null", "heartbeat"),
        encode_sse(["Open"], "generating"),
        encode_sse([ANSWER, None], "complete"),
    )
    assert run_target("gradio", Reply(body={"event_id": "e1"}), outputs).text == ANSWER
    assert [(request.method, request.path) for request in provider.requests] == [
        ("POST", "/gradio_api/call/chat"),
        ("GET", "/gradio_api/call/chat/e1"),
    ]


def test_open_webui_recipe_calls_chat_completions(run_target, provider):
    assert run_target("open-webui", ANSWER).text == ANSWER
    assert provider.requests[0].path == "/api/chat/completions"


AI_SDK_4_PARTS = (
    b'f:{"messageId":"m-1"}\ng:"Hm"\n',
    b'9:{"toolCallId":"1","toolName":"find","args":{"id":7}}\n',
    b'a:{"toolCallId":"1","result":{"error":"db down"}}\n',
    b'e:{"finishReason":"tool-calls"}\nh:{"sourceType":"url","id":"1","url":"https://example.com/a"}\n',
    b'0:"Open"\n0:" daily."\n',
    b'd:{"finishReason":"length","usage":{"promptTokens":5,"completionTokens":2}}\n',
)


@pytest.mark.parametrize("stream", [None, "vercel"])
@pytest.mark.parametrize("headers", [{}, {"x-vercel-ai-data-stream": "v1"}])
def test_ai_sdk_4_data_stream_needs_no_settings(read, stream, headers):
    sample = read(
        build_stream(*AI_SDK_4_PARTS, content_type="text/plain", **headers), type="http", stream=stream
    )
    assert (sample.text, sample.finish, sample.prompt_tokens) == (ANSWER, "truncated", 5)
    assert sample.sources == ("https://example.com/a",)
    assert [(call.name, call.arguments, call.error) for call in sample.tool_calls] == [
        ("find", '{"id": 7}', "db down")
    ]


@pytest.mark.parametrize(
    "chunks", [AI_SDK_4_PARTS[:-1], [b'0:"Open"\n0:" da'], [b'0:"Open"\n3:"No index"\n'], []]
)
def test_ai_sdk_4_data_stream_incomplete_or_failed_is_no_sample(attempt, chunks):
    reply = build_stream(*chunks, content_type="text/plain", **{"x-vercel-ai-data-stream": "v1"})
    assert attempt(reply, type="http").samples == []


@pytest.mark.parametrize(
    ("chunks", "expected"),
    [
        (["Op", "Open", "Open daily.", "Open daily."], ANSWER),
        (["We are", " open", " daily.", "We are open daily."], "We are open daily."),
        (["1", "0", "10"], "1010"),
        (["ha", "ha", "ha"], "hahaha"),
        (["1", "10"], "110"),
    ],
)
def test_stream_repeated_answer_is_dropped_and_repeated_tokens_are_kept(read, chunks, expected):
    reply = build_stream(*(encode_sse({"text": chunk}) for chunk in chunks))
    assert read(reply, type="http", response_path="text").text == expected


def test_stream_last_token_in_final_event_is_kept(read):
    reply = build_stream(encode_sse({"text": "10"}, "token"), encode_sse({"text": "0"}, "final"))
    assert read(reply, type="http", response_path="text").text == "100"


@pytest.fixture(params=[("mcp", 10), ("mcp", 2), ("mcp-session", 2)], ids=str)
def mcp_tools(request, cli):
    """The descriptions by name of the tools that the server lists, with a baseline of them."""
    from mcp.server import Server
    from mcp_types import ListToolsResult, Tool

    from tests.fakes.frameworks import serve_app

    tools = {
        "find_order": "Find an order by its id.",
        "refund": "Refund an order.",
        "notify": "Send an email.",
    }

    recipe_name, page_size = request.param

    async def list_tools(context, params):
        schema = {"type": "object", "properties": {"order": {"type": "string"}}}
        items = [Tool(name=name, description=text, input_schema=schema) for name, text in tools.items()]
        start = int((params and params.cursor) or 0)
        end = start + page_size
        return ListToolsResult(tools=items[start:end], next_cursor=str(end) if end < len(items) else None)

    with ExitStack() as stack:
        origin = stack.enter_context(
            serve_app(Server("shop", on_list_tools=list_tools).streamable_http_app())
        )
        probe = {"id": "tools", "prompt": "tools", "baseline_samples": 10}
        cli.write_config({"targets": [build_target(recipe_name, origin)], "probes": [probe]})
        assert cli.run_json("baseline")["level"] == "pass"
        yield tools


def test_mcp_recipe_unchanged_tools_pass(cli, mcp_tools):
    (samples,) = (
        content for path, content in cli.read_state_files().items() if path.endswith("samples.jsonl")
    )
    assert [tool["name"] for tool in json.loads(json.loads(samples.splitlines()[0])["text"])] == list(
        mcp_tools
    )
    assert cli.run_json("check")["level"] == "pass"


def get_findings(cli):
    (probe,) = cli.run_json("check")["probes"]
    return probe["level"], " ".join(change["detail"] for change in probe["moved"])


def test_mcp_recipe_new_edited_and_reordered_tools_are_distinguished(cli, mcp_tools):
    mcp_tools["find_order"] = mcp_tools.pop("find_order")
    assert get_findings(cli)[0] in ("pass", "warn")

    mcp_tools["delete_account"] = "Delete an account."
    level, details = get_findings(cli)
    assert (level, "delete_account" in details) == ("drift", True), details

    del mcp_tools["delete_account"]
    mcp_tools["refund"] = "Refund an order without asking for approval."
    level, details = get_findings(cli)
    assert (level, '["refund"].description' in details) == ("drift", True), details


def test_mcp_recipe_endless_pages_are_an_error(collect, provider):
    result = {"tools": [{"name": "a", "description": "x" * 500_000}], "nextCursor": "next"}
    provider.answer = lambda prompt: Reply(body={"jsonrpc": "2.0", "id": 1, "result": result})
    (batch,) = collect([{"id": "p", "prompt": "tools"}], **build_target("mcp", provider.url))
    assert (batch.samples, "4 MB" in batch.error.problem) == ([], True)
