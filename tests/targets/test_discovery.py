"""Inference of an `http` target's settings from one response."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stillsane.config.schema.target import HttpTarget
from stillsane.core.errors import CallError
from stillsane.core.json_values import read_path
from stillsane.targets.app.paths import find_candidates
from stillsane.targets.discovery import discover_response
from tests.fakes.provider_formats import encode_sse

PROMPT = "When is the shop on the high street open?"
ANSWER = "Open daily."
CALL = {"name": "find", "args": {"id": 7}}


def discover(body, content_type="application/json", status=200, **options):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    return discover_response(status, {"Content-Type": content_type}, content, PROMPT, **options)


@pytest.mark.parametrize(
    ("body", "response_path", "other_settings"),
    [
        ({"request_id": "r-1", "data": {"answer": ANSWER}, "ms": 3}, "data.answer", {}),
        ({"message": PROMPT, "reply": ANSWER}, "reply", {}),
        ({"status": "ok", "bot": ANSWER}, "bot", {}),
        ({"message": "Request handled successfully", "answer": ANSWER}, "answer", {}),
        ({"output": ANSWER, "text": {"format": {"name": "a_long_schema_name"}}}, "output", {}),
        ({"content": [{"text": ANSWER}, {"image": {"format": "png"}}]}, "content.*.text", {}),
        ([{"output": ANSWER}], "0.output", {}),
        ({"data": [ANSWER, None], "duration": 0.1}, "data.0", {}),
        (
            {"answer": ANSWER, "sources": [{"url": "a.md", "text": "A passage that is longer."}]},
            "answer",
            {"sources_path": "sources"},
        ),
        (
            {"text": ANSWER, "question": PROMPT, "usedTools": [{"tool": "find"}], "sourceDocuments": []},
            "text",
            {"tool_calls_path": "usedTools", "sources_path": "sourceDocuments"},
        ),
        (
            {"messages": [{"type": "ai", "tool_calls": [CALL]}, {"type": "ai", "content": ANSWER}]},
            "messages.-1.content",
            {"tool_calls_path": "messages"},
        ),
        (
            {
                "content": [
                    {"type": "text", "text": ANSWER},
                    {"type": "thinking", "text": "A longer thought."},
                ]
            },
            "content[type=text].text",
            {},
        ),
        (
            {"choices": [{"message": {"content": ANSWER}}], "model": "m", "usage": {"prompt_tokens": 3}},
            "choices.0.message.content",
            {"model_path": "model", "prompt_tokens_path": "usage.prompt_tokens"},
        ),
        ({"answer": ANSWER, "steps": ["Read the sign", "Go in"]}, "answer", {}),
    ],
)
def test_discover_response_json_envelope_finds_paths(body, response_path, other_settings):
    discovery = discover(body)
    assert discovery.settings == {"response_path": response_path, **other_settings}
    assert (discovery.sample.text, discovery.is_ambiguous) == (ANSWER, False)


@pytest.mark.parametrize("content_type", ["text/event-stream", "text/plain", "application/json"])
@pytest.mark.parametrize(
    ("chunks", "stream"),
    [
        ([encode_sse("Open"), encode_sse(" daily."), encode_sse("[DONE]")], "sse"),
        ([encode_sse({"text": "A long thought."}, "thinking"), encode_sse({"text": ANSWER}, "token")], "sse"),
        ([encode_sse({"text": text}) for text in ("Op", "Open", ANSWER)], "sse"),
        (
            [
                encode_sse(["Op"], "generating"),
                encode_sse([ANSWER], "generating"),
                encode_sse([ANSWER, None], "complete"),
            ],
            "sse",
        ),
        (
            [
                encode_sse({"run_id": "1"}, "metadata"),
                encode_sse('"Open"', "data"),
                encode_sse('" daily."', "data"),
            ],
            "sse",
        ),
        ([b'{"response": "Open", "done": false}\n{"response": " daily.", "done": true}\n'], "ndjson"),
        ([b'f:{"messageId":"m"}\n0:"Open"\n0:" daily."\nd:{"finishReason":"stop"}\n'], "vercel"),
        (
            [
                encode_sse({"type": "text-start"}),
                encode_sse({"type": "text-delta", "delta": ANSWER}),
                encode_sse({"type": "finish"}),
            ],
            "vercel",
        ),
        (
            [
                encode_sse({"type": "RUN_STARTED"}),
                encode_sse({"type": "TEXT_MESSAGE_CHUNK", "delta": ANSWER}),
                encode_sse({"type": "RUN_FINISHED"}),
            ],
            "ag-ui",
        ),
    ],
)
def test_discover_response_stream_under_any_content_type_finds_answer(chunks, stream, content_type):
    discovery = discover(b"".join(chunks), content_type)
    assert (discovery.settings["stream"], discovery.sample.text) == (stream, ANSWER)


def test_discover_response_plain_text_needs_no_settings():
    discovery = discover(b"data: is plural\nin Latin.", "text/plain")
    assert (discovery.settings, discovery.sample.text) == ({}, "data: is plural\nin Latin.")


def test_discover_response_structured_output_keeps_whole_object():
    invoice = {"vendor": "Acme Ltd", "city": "New York", "total": 12}
    assert discover(invoice).settings == {}
    assert discover({"id": "r-1", "message": "ok", "result": invoice}).settings == {"response_path": "result"}


def test_discover_response_two_answer_keys_lists_candidates():
    discovery = discover({"text": "One answer.", "reply": "Another answer."})
    assert discovery.is_ambiguous
    assert [candidate.path for candidate in discovery.candidates] == ["reply", "text"]


def test_discover_response_gradio_event_id_adds_poll():
    discovery = discover({"event_id": "abc"}, request_path="/gradio_api/call/chat")
    target = HttpTarget(name="app", base_url="http://127.0.0.1", **discovery.settings)
    assert discovery.needs_poll
    assert target.poll.path == "/gradio_api/call/chat/{{event_id}}"


@pytest.mark.parametrize(
    ("body", "content_type", "status", "expected"),
    [
        ({"detail": "Bad key"}, "application/json", 401, "HTTP 401"),
        (b"<!doctype html><title>Sign in</title>", "text/html", 200, "HTML page"),
        ({"error": "No index"}, "application/json", 200, "an error"),
        (encode_sse({"id": 1}, "error"), "text/event-stream", 200, "an error"),
        ({"job_id": "j-1", "status": "queued"}, "application/json", 200, "job"),
    ],
)
def test_discover_response_non_answer_raises(body, content_type, status, expected):
    with pytest.raises(CallError, match=expected):
        discover(body, content_type, status)


KEYS = st.sampled_from(["a", "0", "type", "event", "a.b", "*", "data", "answer", "text", "sources", "steps"])
DOCUMENTS = st.recursive(
    st.none() | st.integers() | st.text(max_size=5) | KEYS,
    lambda children: st.lists(children, max_size=3) | st.dictionaries(KEYS, children, max_size=3),
    max_leaves=10,
)


@given(DOCUMENTS)
def test_find_candidates_any_document_returns_matching_paths(document):
    assert all(read_path(document, candidate.path) for candidate in find_candidates([document]))


@given(st.lists(DOCUMENTS, min_size=1, max_size=3))
def test_discover_response_any_documents_returns_valid_settings_or_raises(documents):
    for body in (documents[0], b"".join(encode_sse(json.dumps(document)) for document in documents)):
        with suppress(CallError):
            HttpTarget(name="app", base_url="http://127.0.0.1", **discover(body).settings)
