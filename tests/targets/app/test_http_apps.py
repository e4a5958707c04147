"""`http` targets: the request template, the paths, and the stream formats."""

import json
from contextlib import suppress
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stillsane.config.document import ConfigError
from stillsane.config.schema.probe import Probe
from stillsane.config.schema.target import HttpTarget, Poll
from stillsane.core.errors import CallError
from stillsane.targets.app.adapter import HttpApp
from stillsane.targets.app.ag_ui import AgUiReader
from stillsane.targets.app.job_status import are_job_acknowledgements, is_job_done
from stillsane.targets.app.readers import AppReader, VercelReader
from stillsane.targets.response_builder import SampleBuilder
from stillsane.targets.streaming import StreamEvent
from tests.fakes.provider import Reply
from tests.fakes.provider_formats import encode_sse

TURNS = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


@pytest.fixture
def app(read):
    return partial(read, type="http")


def build_stream(*chunks, content_type="text/event-stream", **options):
    return Reply(body=tuple(chunks), headers={"content-type": content_type}, **options)


def test_body_placeholders_are_filled_and_turns_spliced(app, provider):
    body = {"all": "{{turns}}", "flat": ["x", "{{turns}}", {"q": "Q: {{prompt}}"}], "s": "{{ system }}"}
    app(Reply(body="OK"), {"prompt": 'a "b"\n\\1 {{turns}}', "system": "S", "turns": TURNS}, body=body)
    expected = {"all": TURNS, "flat": ["x", *TURNS, {"q": 'Q: a "b"\n\\1 {{turns}}'}], "s": "S"}
    assert provider.requests[0].body == expected


def test_prompt_in_query_path_form_or_text_is_encoded(app, provider):
    ask = partial(app, Reply(body="OK"), {"prompt": "a&b/é"})
    ask(method="GET", path="/ask?v=1", body={"q": "{{prompt}}"})
    ask(method="GET", path="/ask/{{prompt}}")
    ask(body={"q": "{{prompt}}"}, headers={"Content-Type": "application/x-www-form-urlencoded"})
    ask(body="{{prompt}}")
    query, path, form, text = provider.requests
    assert query.path == "/v1/ask?v=1&q=a%26b%2F%C3%A9"
    assert path.path == "/v1/ask/a%26b%2F%C3%A9"
    assert form.content == b"q=a%26b%2F%C3%A9"
    assert text.content.decode() == "a&b/é"


def test_variables_and_uuid_inside_prompt_are_not_expanded(collect, provider):
    provider.answer = lambda prompt: Reply(body="OK")
    body = {"q": "{{prompt}}", "id": "{{uuid}}", "shop": "${SHOP}"}
    settings = {"type": "http", "body": body, "headers": {"X-Id": "{{uuid}}"}}
    collect([{"id": "p", "prompt": "${SHOP} {{uuid}}"}], 2, env={"SHOP": 'a"{{prompt}}'}, **settings)
    first, second = provider.requests
    assert (first["q"], first["shop"]) == ("${SHOP} {{uuid}}", 'a"{{prompt}}')
    assert first["id"] == first.headers["x-id"] != second["id"]


@given(st.text(min_size=1))
def test_json_text_body_with_any_prompt_is_valid_json(prompt):
    text = '{"q": "Q: {{prompt}}", "bare": {{ prompt }}, "turns": {{turns}}, "n": {"m": 1}}'
    target = HttpTarget(name="app", base_url="http://127.0.0.1", body=text)
    probe = Probe(id="p", prompt=prompt)
    sent = json.loads(HttpApp(target, probe, str).build_request(probe).body)
    assert sent == {"q": f"Q: {prompt}", "bare": prompt, "turns": [], "n": {"m": 1}}


def test_attachments_in_json_or_as_body_are_sent(app, provider, workspace):
    (workspace.path / "a.pdf").write_bytes(b"%PDF-1.4")
    body = {"all": "{{attachments}}", "one": "{{attachment}}", "url": "{{attachment.data_url}}"}
    app(Reply(body="OK"), {"prompt": "", "attachments": "a.pdf"}, body=body)
    app(Reply(body="OK"), {"prompt": "", "attachments": "a.pdf"}, body="{{attachment}}")
    listed, raw = provider.requests
    assert listed.body == {
        "all": [{"name": "a.pdf", "media_type": "application/pdf", "data": "JVBERi0xLjQ="}],
        "one": "JVBERi0xLjQ=",
        "url": "data:application/pdf;base64,JVBERi0xLjQ=",
    }
    assert (raw.content, raw.headers["content-type"]) == (b"%PDF-1.4", "application/pdf")
    with pytest.raises(ConfigError, match="never be sent this probe's `attachments`"):
        app(Reply(body="OK"), {"attachments": "a.pdf"})


@pytest.mark.parametrize(
    ("status", "is_hit"),
    [
        ("MISS from whitehall-proxy", False),
        ("MISS from hit.example", False),
        ("MISS, HIT", True),
        ("TCP_HIT", True),
    ],
)
def test_cache_header_host_name_is_not_a_hit(attempt, status, is_hit):
    assert bool(attempt(Reply("OK", headers={"x-cache": status})).error) == is_hit


def test_cookies_across_samples_are_not_shared(collect, provider):
    provider.answer = lambda prompt: Reply(body="OK", headers={"set-cookie": "session=1"})
    collect([{"id": "p", "prompt": "Hi"}], 3, type="http", concurrency=1)
    assert [request.headers.get("cookie") for request in provider.requests] == [None] * 3


def test_response_paths_all_set_are_read(app):
    body = {
        "content": [{"type": "thinking", "text": "hmm"}, {"type": "text", "text": "Yes."}],
        "docs": [{"metadata": {"source": "faq.md"}, "score": 0.9}, "terms.md"],
        "meta": {"model": "m2", "in": 5, "out": "7", "usd": 0.25},
        "finish_reason": "length",
    }
    sample = app(
        Reply(body=body),
        response_path="content[type=text].text",
        sources_path="docs",
        model_path="meta.model",
        prompt_tokens_path="meta.in",
        completion_tokens_path="meta.out",
        cost_path="meta.usd",
    )
    assert (sample.text, sample.sources, sample.finish) == ("Yes.", ("faq.md", "terms.md"), "truncated")
    assert (sample.model_id, sample.prompt_tokens, sample.completion_tokens) == ("m2", 5, 7)
    assert (sample.cost_usd, sample.cost_estimated) == (0.25, False)


def test_sources_path_without_match_returns_empty_list(app):
    assert app(Reply(body={"a": "Yes."}), response_path="a", sources_path="docs").sources == ()
    assert app(Reply(body={"a": "Yes."}), response_path="a").sources is None


def test_json_answer_is_returned_as_json(app):
    assert json.loads(app(Reply(body={"r": {"total": 12.5}}), response_path="r").text) == {"total": 12.5}
    assert json.loads(app(Reply(body={"label": "spam"})).text) == {"label": "spam"}


def test_plain_text_declared_charset_is_used(app):
    latin = Reply(body="café".encode("latin-1"), headers={"content-type": "text/html; charset=latin-1"})
    assert app(latin).text == app(Reply(body="\ufeffcafé")).text == "café"


ARGUMENTS = {"id": 7}
TRAJECTORIES = {
    "calls": [{"name": "find", "args": ARGUMENTS}, {"tool": "reply"}],
    "openai messages": [
        {"role": "user", "name": "ann", "content": "Hi"},
        {"role": "assistant", "tool_calls": [{"function": {"name": "find", "arguments": '{"id": 7}'}}]},
        {"role": "tool", "name": "find", "tool_call_id": "1", "content": "Oslo"},
        {"role": "assistant", "name": "agent", "tool_calls": [{"function": {"name": "reply"}}]},
    ],
    "anthropic messages": [
        {"role": "assistant", "content": [{"type": "tool_use", "name": "find", "input": ARGUMENTS}]},
        {"role": "user", "content": [{"type": "tool_result", "content": "Oslo"}]},
        {
            "role": "assistant",
            "content": [{"type": "text", "text": "So."}, {"type": "tool_use", "name": "reply"}],
        },
    ],
    "langgraph messages": [
        {"type": "human", "content": "Hi"},
        {"type": "ai", "content": "", "tool_calls": [{"name": "find", "args": ARGUMENTS}]},
        {"type": "tool", "name": "find", "tool_call_id": "1", "content": "Oslo"},
        {"type": "ai", "content": ["Thinking aloud"], "tool_calls": []},
        {"type": "ai", "content": "", "tool_calls": [{"name": "reply", "args": {}}]},
    ],
    "gemini contents": [
        {"role": "model", "parts": [{"functionCall": {"name": "find", "args": ARGUMENTS}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "find", "response": {"name": "Oslo"}}}]},
        {"author": "agent", "content": {"role": "model", "parts": [{"function_call": {"name": "reply"}}]}},
    ],
    "bedrock messages": [
        {
            "role": "assistant",
            "content": [{"toolUse": {"toolUseId": "1", "name": "find", "input": ARGUMENTS}}],
        },
        {"role": "user", "content": [{"toolResult": {"toolUseId": "1", "content": [{"text": "Oslo"}]}}]},
        {"role": "assistant", "content": [{"text": "So."}, {"toolUse": {"name": "reply"}}]},
    ],
    "responses items": [
        {"type": "reasoning", "summary": []},
        {"type": "function_call", "call_id": "1", "name": "find", "arguments": '{"id": 7}'},
        {"type": "function_call_output", "call_id": "1", "output": "Oslo"},
        {"type": "function_call", "call_id": "2", "name": "reply"},
    ],
    "calls with ids and results": [
        {"tool_call_id": "1", "tool_name": "find", "args": ARGUMENTS, "result": {"name": "Oslo"}},
        {"tool_call_id": "2", "tool_name": "reply", "args": None},
    ],
    "steps of mixed kinds": [
        {"type": "thought", "text": "Hm", "seconds": 1},
        {"type": "tool", "name": "find", "args": ARGUMENTS},
        {"observation": "Oslo"},
        {"role": "assistant", "content": "So.", "usage": {"tool_calls": 1}},
        {"role": "tool", "name": "reply", "tool_call_id": "2", "content": "Sent"},
    ],
    "ai sdk parts": [
        {
            "role": "assistant",
            "parts": [{"type": "tool-find", "state": "output-available", "input": ARGUMENTS}],
        },
        {"role": "assistant", "content": [{"type": "tool-call", "toolName": "reply"}]},
    ],
    "langchain steps": [
        [{"tool": "find", "tool_input": ARGUMENTS}, "Oslo"],
        [{"tool": "reply", "tool_input": {}}, {"name": "Ann"}],
    ],
}


@pytest.mark.parametrize("shape", TRAJECTORIES)
def test_trajectory_framework_shapes_return_calls(app, shape):
    reply = Reply(body={"answer": "Oslo", "steps": TRAJECTORIES[shape]})
    calls = app(reply, response_path="answer", tool_calls_path="steps").tool_calls
    assert [(call.name, call.arguments) for call in calls] == [("find", '{"id": 7}'), ("reply", "{}")]
    assert not any(call.error for call in calls)


@pytest.mark.parametrize(
    "result",
    [
        {"role": "tool", "tool_call_id": "1", "content": '{"error": "db down"}'},
        {"role": "tool", "tool_call_id": "1", "content": "ConnectionError: db down"},
        {"type": "tool", "name": "find", "tool_call_id": "1", "content": "db down", "status": "error"},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1", "is_error": True, "content": "db down"}],
        },
        {
            "parts": [
                {"part_kind": "retry-prompt", "tool_name": "find", "tool_call_id": "1", "content": "db down"}
            ]
        },
        {"parts": [{"functionResponse": {"name": "find", "response": {"error": "db down"}}}]},
        {
            "content": [
                {"toolResult": {"toolUseId": "1", "status": "error", "content": [{"text": "db down"}]}}
            ]
        },
    ],
)
def test_trajectory_failed_tool_sets_error(app, result):
    steps = [{"id": "1", "name": "find"}, {"id": "2", "name": "other"}, result]
    find, other = app(Reply(body={"steps": steps}), tool_calls_path="steps").tool_calls
    assert "db down" in find.error
    assert other.error is None


VOCABULARY = (
    "type role name tool content parts tool_calls tool_call_id tool_input args error state status job_id "
    "steps tool-result delta messages RUN_FINISHED MESSAGES_SNAPSHOT TOOL_CALL_RESULT TEXT_MESSAGE_CHUNK"
)
WORDS = st.sampled_from(VOCABULARY.split())
DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
)


@given(st.lists(DOCUMENTS, max_size=4), st.sampled_from([AppReader, VercelReader, AgUiReader]))
def test_readers_any_document_return_or_raise_call_error(documents, kind):
    target = HttpTarget(name="app", base_url="http://127.0.0.1", tool_calls_path="$", sources_path="steps.*")
    with suppress(CallError):
        AppReader(target, SampleBuilder()).read_body(json.dumps(documents))
    with suppress(CallError):
        reader = kind(target.model_copy(update={"tool_calls_path": None}), SampleBuilder())
        for document in documents:
            reader.read_event(StreamEvent(json.dumps(document)))
        reader.finish_stream()
    with suppress(CallError):
        are_job_acknowledgements([json.dumps(document) for document in documents])
        is_job_done(Poll(), 200, documents[0] if documents else "")


def test_trajectory_unknown_step_quotes_shape(attempt):
    reply = Reply(body={"steps": [{"skill": "refund", "with": {"amount": 20}}]})
    error = attempt(reply, type="http", tool_calls_path="steps").error
    assert "{skill: text, with: {amount: number}}" in error.quote


def test_response_path_without_match_quotes_shape_and_suggestion(attempt, app):
    body = {"id": "x1", "data": {"answer": "Secret.", "sources": [{"text": "A longer passage."}]}, "ms": 3}
    error = attempt(Reply(body=body), type="http", response_path="answer").error
    assert "{id: text, data: {answer: text, sources: [{text: text}]}, ms: number}" in error.quote
    assert "Secret" not in error.model_dump_json()
    assert error.quote.startswith("Try `response_path: data.answer`.")
    assert "data" not in error.problem + error.fix
    assert app(Reply(body=body), response_path="data.answer").text == "Secret."


def test_shape_free_text_key_is_omitted(attempt):
    error = attempt(Reply(body={"out": {"Ann owes 40": "x"}}), type="http", response_path="answer").error
    assert "Ann" not in error.model_dump_json()


def test_stream_objects_without_path_suggest_path(attempt):
    reply = build_stream(
        encode_sse({"type": "start", "id": "1234567890"}), encode_sse({"type": "token", "delta": "Hi"})
    )
    assert attempt(reply, type="http").error.quote.startswith("Try `response_path: [type=token].delta`.")


def test_stream_event_filter_selects_named_events(app):
    reply = build_stream(
        b": ping\r\n\r\n",
        encode_sse([{"url": "a.md"}], "sources"),
        encode_sse({"text": "hmm"}, "thinking"),
        encode_sse({"text": "one\u2028"}, "token"),
        b'event: token\r\ndata: {"text": "two"}\r\n',
    )
    sample = app(reply, stream="sse", response_path="[event=token].text", sources_path="[event=sources].data")
    assert (sample.text, sample.sources) == ("one\u2028two", ("a.md",))
    assert sample.first_token_s is not None


def test_stream_plain_text_events_need_no_settings(app):
    reply = build_stream(
        encode_sse("See"),
        encode_sse(" "),
        encode_sse("[1]"),
        encode_sse("42"),
        b"data\ndata: x\n\n",
        encode_sse("bye", "end"),
        encode_sse("[DONE]"),
    )
    assert app(reply).text == "See [1]42\nx"


def test_stream_split_surrogate_pair_is_joined(app):
    assert app(build_stream(b'data: "\\ud83d"\n\n', b'data: "\\ude00"\n\n')).text == "😀"


@pytest.mark.parametrize("content_type", ["text/plain", "text/event-stream"])
def test_stream_unframed_text_is_one_answer(app, content_type):
    assert app(build_stream(b"caf\xc3", b"\xa9 au lait", content_type=content_type)).text == "café au lait"


def test_ndjson_chunks_are_joined(app):
    reply = build_stream(
        b'{"response": "a", "done": false}\n{"resp', b'onse": "b", "done": true, "eval_count": 2}'
    )
    sample = app(reply, stream="ndjson", response_path="response", completion_tokens_path="eval_count")
    assert (sample.text, sample.completion_tokens) == ("ab", 2)


VERCEL = [
    {"type": "start"},
    {"type": "start-step"},
    {"type": "reasoning-delta", "delta": "hmm"},
    {"type": "tool-input-available", "toolCallId": "1", "toolName": "find", "input": ARGUMENTS},
    {"type": "tool-output-error", "toolCallId": "1", "errorText": "db down"},
    {"type": "start-step"},
    {"type": "text-delta", "delta": "Wrong"},
    {"type": "tool-input-available", "toolName": "wrong", "input": {}},
    {"type": "reset-step"},
    {"type": "source-url", "sourceId": "1", "url": "https://example.com/a"},
    {"type": "text-delta", "delta": "Oslo"},
    {"type": "finish"},
]


def test_vercel_stream_needs_no_paths(app):
    sample = app(build_stream(*map(encode_sse, VERCEL), encode_sse("[DONE]")), stream="vercel")
    assert (sample.text, sample.sources) == ("Oslo", ("https://example.com/a",))
    assert [(call.name, call.error) for call in sample.tool_calls] == [("find", "db down")]


AG_UI = [
    {"type": "RUN_STARTED"},
    {"type": "TEXT_MESSAGE_CHUNK", "messageId": "0", "role": "user", "delta": "Hi"},
    {"type": "REASONING_MESSAGE_CONTENT", "messageId": "1", "delta": "hmm"},
    {"type": "TEXT_MESSAGE_CHUNK", "messageId": "2", "delta": "One "},
    {"type": "TEXT_MESSAGE_CHUNK", "delta": "moment."},
    {"type": "TOOL_CALL_CHUNK", "toolCallId": "a", "toolCallName": "find", "delta": '{"id"'},
    {"type": "TOOL_CALL_CHUNK", "delta": ": 7}"},
    {"type": "TOOL_CALL_RESULT", "messageId": "3", "toolCallId": "a", "content": "Error: db down"},
    {"type": "TEXT_MESSAGE_START", "messageId": "4", "role": "assistant"},
    {"type": "TEXT_MESSAGE_CONTENT", "messageId": "4", "delta": "Sorry."},
    {"type": "RUN_FINISHED", "usage": [{"model": "m2", "inputTokens": 5}, {"inputTokens": 6}]},
]


def test_ag_ui_stream_needs_no_paths_and_merges_body(app, provider):
    sample = app(build_stream(*map(encode_sse, AG_UI)), stream="ag-ui", body={"state": {"shop": 1}})
    assert (sample.text, sample.model_id, sample.prompt_tokens) == ("One moment.\n\nSorry.", "m2", 11)
    assert [(call.name, call.arguments, call.error) for call in sample.tool_calls] == [
        ("find", '{"id": 7}', "Error: db down")
    ]
    assert (provider.requests[0].prompt, provider.requests[0]["state"]) == ("Hi", {"shop": 1})


def test_ag_ui_snapshot_only_returns_answer(app):
    messages = [
        *TURNS,
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Oslo", "toolCalls": [{"id": "1", "function": {"name": "find"}}]},
    ]
    sample = app(
        build_stream(encode_sse({"type": "MESSAGES_SNAPSHOT", "messages": messages}), encode_sse(AG_UI[-1])),
        stream="ag-ui",
    )
    assert (sample.text, [call.name for call in sample.tool_calls]) == ("Oslo", ["find"])


def test_ag_ui_events_without_stream_name_setting(attempt):
    assert "`stream: ag-ui`" in attempt(build_stream(*map(encode_sse, AG_UI)), type="http").error.fix


@pytest.mark.parametrize(
    ("stream", "reply", "cause"),
    [
        ("vercel", build_stream(*map(encode_sse, VERCEL[:-1])), "truncated"),
        ("vercel", build_stream(encode_sse({"type": "error", "errorText": "No index"})), "No index"),
        ("vercel", build_stream(encode_sse({"type": "abort"}), encode_sse("[DONE]")), "abort"),
        ("ag-ui", build_stream(*map(encode_sse, AG_UI[:-1])), "truncated"),
        (
            "ag-ui",
            build_stream(encode_sse(AG_UI[0]), encode_sse({"type": "RUN_ERROR", "message": "No index"})),
            "No index",
        ),
        (
            "sse",
            build_stream(encode_sse(AG_UI[0]), encode_sse({"type": "RUN_ERROR", "message": "No index"})),
            "No index",
        ),
        ("ag-ui", Reply(body={"t": "a"}), "not a stream of AG-UI events"),
        ("ndjson", build_stream(b'{"t": "a", "done": false}\n'), "truncated"),
        ("ndjson", build_stream(b'{"t": "a"}\n{"t": "b'), "truncated"),
        ("ndjson", build_stream(b'{"t": "a"}\n{"error": "No index"}\n'), "No index"),
        ("sse", build_stream(encode_sse({"t": "a"}), hang_up=True), "truncated"),
        ("sse", build_stream(encode_sse({"t": "a"}), encode_sse("No index", "error")), "No index"),
        ("sse", build_stream(b": ping\n\n"), "truncated"),
        (None, Reply(body={"t": "Sorry.", "error": "No index"}), "No index"),
    ],
)
def test_response_incomplete_or_failed_is_no_sample(attempt, stream, reply, cause):
    batch = attempt(
        reply, type="http", stream=stream, response_path=None if stream in ("vercel", "ag-ui") else "t"
    )
    assert batch.samples == []
    assert cause in f"{batch.error.problem} {batch.error.quote}"
