"""Properties of the parsers."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stillsane.config.schema.target import HttpTarget, ModelTarget
from stillsane.core.errors import CallError
from stillsane.core.json_values import JsonPathError, parse_path, read_path, remove_path
from stillsane.core.sample import SAMPLE_JSON, serialize_sample
from stillsane.core.target_types import MODEL_TYPES
from stillsane.targets.app.adapter import HttpApp
from stillsane.targets.base import get_adapter_class
from stillsane.targets.session import ResponseParser
from stillsane.targets.streaming import AwsEvents, JsonLines, ServerSentEvents
from tests.fakes import provider_formats as formats

scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.just("\ud800")
keys = st.sampled_from(["a", "b", "0", "type", "a.b", "*", "error", "name", "content", "text"])
documents = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=10,
)
path_texts = st.lists(st.sampled_from([*"ab01.*[]$=-\"' ", "type", "[]", "[type=a]"]), max_size=8).map(
    "".join
)
stream_bytes = st.lists(
    st.sampled_from([b"data:", b"event:", b" ", b"\r", b"\n", b":", b"{", b"\xe2\x80\xa8", b"\xff", b"x"])
).map(b"".join)

REPLY = formats.Reply("Hello", [("f", {"a": 1})], "Hm", prompt_tokens=1, completion_tokens=2)
PATHS = dict.fromkeys(["tool_calls_path", "sources_path", "model_path", "cost_path"], "$")
APP = {"name": "t", "base_url": "http://localhost", **PATHS}
ADAPTERS = {
    name: get_adapter_class(name)(
        ModelTarget(name="t", model="m", base_url="http://localhost"), "http://localhost"
    )
    for name in MODEL_TYPES
} | {
    "http": HttpApp(HttpTarget(**APP, response_path="choices.*.*.content"), "", ""),
    "vercel": HttpApp(HttpTarget(**APP, stream="vercel"), "", ""),
}
FORMAT_PATHS = {
    "openai_responses": "/responses",
    "anthropic": "/messages",
    "gemini": ":generateContent",
    "bedrock": "/converse",
}


@pytest.mark.parametrize(
    ("path", "matches"),
    [
        ("items.0.id", [1]),
        ("$.items[-1].id", [2]),
        ("items.*.id", [1, 2]),
        ("items[].id", [1, 2]),
        ("items.id", [1, 2]),
        ("items[type=b].id", [2]),
        ("items[id=1].type", ["a"]),
        ('["a.b"]', [None]),
        ("items.2", []),
        ("items.0.id.deeper", []),
    ],
)
def test_read_path_documented_syntax_matches(path, matches):
    document = {"items": [{"id": 1, "type": "a"}, {"id": 2, "type": "b"}], "a.b": None}
    assert read_path(document, path) == matches


@pytest.mark.parametrize("path", ["", "a..b", "a.", "a[", "a[b]", "a[0]b"])
def test_parse_path_malformed_text_raises(path):
    with pytest.raises(JsonPathError):
        parse_path(path)


def test_without_path_does_not_mutate_document():
    document = {"items": [{"id": 1, "n": 1}, {"id": 2, "n": 2}]}
    assert remove_path(document, "items.id") == {"items": [{"n": 1}, {"n": 2}]}
    assert remove_path(document, "items[n=1]") == {"items": [{"id": 2, "n": 2}]}
    assert document == {"items": [{"id": 1, "n": 1}, {"id": 2, "n": 2}]}


@given(documents, path_texts)
def test_without_path_any_path_removes_exactly_its_matches(document, path):
    with suppress(JsonPathError):
        matches_a_part = any(match is not document for match in read_path(document, path))
        assert (json.dumps(remove_path(document, path)) != json.dumps(document)) == matches_a_part


@given(st.sampled_from([ServerSentEvents, JsonLines]), stream_bytes, st.integers(1, 9))
def test_stream_decoder_any_chunking_returns_same_events(framing, content, size):
    whole, chunked = framing(), framing()
    pieces = [content[start : start + size] for start in range(0, len(content), size)]
    events = [event for piece in pieces for event in chunked.consume(piece)] + chunked.close()
    assert events == whole.consume(content) + whole.close()


@given(st.integers(1, 40))
def test_aws_decoder_any_chunking_returns_same_events(size):
    content, framer = b"".join(formats.build_converse_events(REPLY)), AwsEvents()
    pieces = [content[start : start + size] for start in range(0, len(content), size)]
    assert [event for piece in pieces for event in framer.consume(piece)] == AwsEvents().consume(content)


@given(st.data())
def test_aws_decoder_corrupt_byte_raises(data):
    content = bytearray(b"".join(formats.build_converse_events(REPLY)))
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    with pytest.raises(CallError, match="corrupt"):
        parse("bedrock", [bytes(content)])


def parse(adapter, chunks, content_type=None, status=200):
    content_type = content_type or formats.get_stream_content_type(
        f"{FORMAT_PATHS.get(adapter)}-stream", {"stream": True}
    )
    parser = ResponseParser(ADAPTERS[adapter], status, {"content-type": content_type}, keep_raw=True)
    for chunk in chunks:
        parser.consume(chunk)
    return parser.build_sample("utf-8")


@given(
    st.sampled_from(["openai_compatible", *FORMAT_PATHS]),
    st.text(st.characters(codec="utf-8", exclude_characters="<")),
)
def test_stream_any_text_round_trips(api, text):
    _, events = formats.get_encoders(FORMAT_PATHS.get(api, ""))
    assert parse(api, events(formats.Reply(text))).text == text


def build_corrupt_document(node, data):
    """The document, with one value somewhere inside it replaced."""
    if not node or not isinstance(node, dict | list) or data.draw(st.integers(0, 5)) == 0:
        return data.draw(documents)
    key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
    copy = node.copy()
    copy[key] = build_corrupt_document(node[key], data)
    return copy


@given(st.sampled_from(list(ADAPTERS)), st.sampled_from([200, 200, 429]), st.booleans(), st.data())
def test_parser_corrupt_response_raises_or_returns_storable_sample(adapter, status, streamed, data):
    whole, events = formats.get_encoders(FORMAT_PATHS.get(adapter, ""))
    if streamed and adapter == "bedrock":
        frames = AwsEvents().consume(b"".join(events(REPLY)))
        parts = build_corrupt_document([[frame.name, json.loads(frame.data)] for frame in frames], data)
        whole_parts = [part for part in read_path(parts, "*") if isinstance(part, list) and len(part) == 2]
        reply = (
            [formats.encode_aws_frame(ascii(name).strip("'"), payload) for name, payload in whole_parts],
            None,
        )
    elif streamed:
        parts = [json.loads(event.partition(b"data: ")[2]) for event in events(REPLY) if b"{" in event]
        index = data.draw(st.integers(0, len(parts) - 1))
        parts[index] = build_corrupt_document(parts[index], data)
        reply = [formats.encode_sse(json.dumps(part)) for part in parts], "text/event-stream"
    else:
        reply = [json.dumps(build_corrupt_document(whole(REPLY), data)).encode()], "application/json"
    with suppress(CallError):
        sample = parse(adapter, *reply, status)
        assert serialize_sample(SAMPLE_JSON.validate_json(SAMPLE_JSON.dump_json(sample))) == serialize_sample(
            sample
        )
