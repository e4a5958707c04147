"""Finds the paths of the answer, tool calls, sources and usage in JSON documents or stream events.

Keys can be model output, so a path or shape from this module belongs only in an error's `quote`.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import islice, pairwise
from typing import Any

from stillsane.core.errors import CallError, Cause
from stillsane.core.json_values import read_path, to_text

# These patterns match a key after conversion to snake_case.
_ANSWER_KEY = re.compile(
    r"(^|_)(answer|reply|response|output|result|content|text|message|completion|delta|token|chunk|data)s?$"
)
_CONTEXT_KEY = re.compile(
    r"source|document|(^|_)docs?$|context|citation|reference|retriev|chunks|prompt|question|query|input"
    r"|reason|think|thought|tool|step|history|metadata|usage|debug|trace|flow|node|suggest|follow"
    r"|generating|encrypted|signature|moderation|filter"
)
_METADATA_KEY = re.compile(
    r"(^|_)(id|uuid|at|time|timestamp|created|status|state|event|type|kind|role|object|model|version|mode"
    r"|jsonrpc|fingerprint|session|url|code|start|end|done|ping|(access|refresh|resume|session)_token)$"
)
# An empty string under one of these keys is an empty answer, not a field of a structured one.
_EMPTY_ANSWER_KEYS = [("answer",), ("reply",), ("response",), ("output",), ("completion",)]
# Keys that identify a document after it is indexed again, the most stable first.
_STABLE_SOURCE_KEYS = ("title", "document_name", "file_name", "filename", "name", "source", "path", "url")
_PATH_KEY = re.compile(r"[\w$.*-]{1,40}", re.ASCII)
_MAX_SHAPE_KEYS = 12
_MAX_SHAPE_DEPTH = 5
_MAX_SHAPES = 4
_MAX_NODES = 2000
_MAX_LIST_INDEX = 4
# Two equal tokens in a row are common. Equal chunks of this length are a repeated answer.
_MIN_REPEAT_CHARS = 12


class Likelihood(IntEnum):
    """How likely a value is to be the answer, judged by its keys."""

    METADATA = 0
    CONTEXT = 1
    UNKNOWN = 2
    ANSWER = 3


@dataclass(frozen=True)
class Candidate:
    path: str
    text: str
    likelihood: Likelihood
    # False for an object, for an empty string, and for `message`, which often holds only a status.
    is_specific: bool

    @property
    def rank(self) -> tuple[Likelihood, bool]:
        return self.likelihood, self.is_specific


@dataclass(frozen=True)
class Node:
    path: str
    # The object keys on the path, in snake_case, after the event's name if the path filters on one.
    keys: tuple[str, ...]
    value: Any
    event_kind: str


def find_candidates(
    documents: Sequence[Any], prompt: str = "", *, is_stream: bool = False
) -> list[Candidate]:
    """Return the possible values of `response_path`, the most likely first."""
    nodes_by_path: defaultdict[str, list[Node]] = defaultdict(list)
    for node in walk_documents(documents, is_stream=is_stream):
        if (isinstance(node.value, str) and node.value != "[DONE]") or (
            not is_stream and _is_structured_answer(node)
        ):
            nodes_by_path[node.path].append(node)
    candidates = []
    # Reversed, so that among equal candidates the last event wins: it holds the final answer.
    for path, nodes in reversed(nodes_by_path.items()):
        first = nodes[0]
        text = "".join(drop_repeated_chunks([(node.event_kind, to_text(node.value)) for node in nodes]))
        is_echo = bool(prompt) and text.strip() == prompt.strip()
        is_specific = bool(text) and isinstance(first.value, str) and first.keys[-1:] != ("message",)
        if text or (not is_stream and first.keys[-1:] in _EMPTY_ANSWER_KEYS):
            likelihood = Likelihood.CONTEXT if is_echo else _score_keys(first.keys)
            candidates.append(Candidate(path, text, likelihood, is_specific))
    return sorted(candidates, key=lambda candidate: (candidate.rank, len(candidate.text)), reverse=True)


def find_answer_path(documents: Sequence[Any]) -> str | None:
    return next((candidate.path for candidate in find_candidates(documents)), None)


def find_stable_sources_path(document: Any, sources_path: str, sources: Sequence[str]) -> str | None:
    """Return the path of a title, file name or URL in the objects that `sources_path` selects, or is in.

    A value that contains one of `sources`, the ids that are read now, is no more stable than they are.
    """
    path = sources_path
    while isinstance(item := next(iter(read_path(document, path)), None), list):
        path += ".*"
    # The path may select the id itself, inside the source's object.
    while item is not None and not isinstance(item, dict) and (path := path.rpartition(".")[0]):
        item = next(iter(read_path(document, path)), None)
    ranked_paths = (
        (_STABLE_SOURCE_KEYS.index(keys[-1]), len(keys), candidate)
        for candidate, keys, value in islice(_walk(item, path, ()), 1, _MAX_NODES)
        if keys
        and keys[-1] in _STABLE_SOURCE_KEYS
        and isinstance(value, str)
        and not any(source in value for source in sources)
    )
    return min(ranked_paths, default=(0, 0, None))[2]


def drop_repeated_chunks(chunks: Sequence[tuple[str, str]]) -> list[str]:
    """Return the texts of `(event kind, text)` chunks, less those that repeat the answer.

    Some streams send the whole answer so far in each event. Others send deltas and then the whole answer.
    """
    texts = [text for _, text in chunks if text]
    if len(texts) < 2:
        return texts
    kinds = [kind for kind, text in chunks if text]
    is_growing = len(set(texts)) > 2 or len(texts[-1]) > len(texts[0]) >= _MIN_REPEAT_CHARS
    if is_growing and all(later.startswith(earlier) for earlier, later in pairwise(texts)):
        return texts[-1:]
    deltas, last = "".join(texts[:-1]).strip(), texts[-1].strip()
    is_long = len(last) >= _MIN_REPEAT_CHARS
    if kinds[-1] in kinds[:-1]:
        is_repeat = is_long and len(texts) > 2 and deltas == last
    else:
        # An agent's final event may repeat only its last message.
        is_repeat = deltas == last or (is_long and deltas.endswith(last))
    return texts[:-1] if is_repeat else texts


def get_event_kind(document: dict[str, Any]) -> str:
    return "/".join(to_text(document.get(key)) for key in ("event", "type"))


def build_missing_answer_error(
    path: str | None, documents: Sequence[Any], *, is_stream: bool = False
) -> CallError:
    problem = f"`response_path: {path}` finds nothing in the response."
    if not path:
        problem = "`response_path` is not set, and the stream has no plain-text events."
    fix = "Set `response_path` to the path of the answer."
    if stream_format := detect_event_protocol(documents):
        fix = f"Set `stream: {stream_format}`, which needs no paths."
    candidates = find_candidates(documents, is_stream=is_stream)
    suggestion = f"Try `response_path: {candidates[0].path}`. " if candidates else ""
    return CallError(
        Cause.REJECTED, problem, fix, quote=f"{suggestion}Its shape is {format_shapes(documents)}."
    )


def detect_event_protocol(documents: Sequence[Any]) -> str | None:
    """Return the value of `stream` whose reader knows these events, if there is one."""
    types = {to_text(document.get("type")) for document in documents if isinstance(document, dict)}
    if "RUN_STARTED" in types:
        return "ag-ui"
    return "vercel" if types & {"text-start", "start-step", "tool-input-available"} else None


def format_shapes(documents: Sequence[Any]) -> str:
    return " ".join(islice(dict.fromkeys(format_shape(document) for document in documents), _MAX_SHAPES))


def format_shape(value: Any, depth: int = 0) -> str:
    """Return the keys and types of a JSON value, without its values."""
    if isinstance(value, dict | list) and depth == _MAX_SHAPE_DEPTH:
        return "…"
    if isinstance(value, dict):
        fields = [
            f"{key if _PATH_KEY.fullmatch(key) else '…'}: {format_shape(child, depth + 1)}"
            for key, child in islice(value.items(), _MAX_SHAPE_KEYS)
        ]
        return "{" + ", ".join(fields + ["…"] * (len(value) > _MAX_SHAPE_KEYS)) + "}"
    if isinstance(value, list):
        return f"[{format_shape(value[0], depth + 1)}]" if value else "[]"
    return {str: "text", bool: "boolean", type(None): "null"}.get(type(value), "number")


def walk_documents(documents: Sequence[Any], *, is_stream: bool) -> Iterator[Node]:
    """Yield each value with its path. In a stream of several kinds of event, the path filters on the kind."""
    has_kinds = is_stream and len({get_event_kind(document) for document in documents}) > 1
    for document in documents:
        kind, event_filter, filter_keys = get_event_kind(document) if is_stream else "", "", []
        for key in ("type", "event") if has_kinds else ():
            if not event_filter and _PATH_KEY.fullmatch(name := to_text(document.get(key))):
                event_filter, filter_keys = f"[{key}={name}]", [_to_snake_case(name)]
        for path, keys, value in islice(_walk(document, "", ()), _MAX_NODES):
            # Dify sends `answer` in several kinds of event, and all of them count.
            prefix, prefix_keys = ("", []) if path == ".answer" else (event_filter, filter_keys)
            yield Node((prefix + path).removeprefix(".") or "$", (*prefix_keys, *keys), value, kind)


def _walk(value: Any, path: str, keys: tuple[str, ...]) -> Iterator[tuple[str, tuple[str, ...], Any]]:
    yield path, keys, value
    if isinstance(value, dict):
        for key in filter(_PATH_KEY.fullmatch, value):
            step = f".{key}" if re.fullmatch(r"[\w-]+", key) else f"[{json.dumps(key)}]"
            yield from _walk(value[key], path + step, (*keys, _to_snake_case(key)))
    elif isinstance(value, list) and value:
        last = value[-1]
        if parts := [part for part in value if isinstance(part, dict) and part.get("type") == "text"]:
            yield from _walk(parts[-1], f"{path}[type=text]", keys)
        elif isinstance(last, dict) and "text" not in last and (texts := read_path(value, "*.text")):
            yield from _walk({"text": texts[-1]}, f"{path}.*", keys)
        elif isinstance(last, dict):
            # In a conversation, the answer is the last message.
            yield from _walk(last, f"{path}.{-1 if len(value) > 1 or 'role' in last else 0}", keys)
        else:
            for index, item in enumerate(value[:_MAX_LIST_INDEX]):
                yield from _walk(item, f"{path}.{index}", keys)


def _is_structured_answer(node: Node) -> bool:
    """Return True for an object such as `result: {total: 12}`, which has no answer text inside it."""
    if not (node.value and isinstance(node.value, dict | list)) or _score_keys(node.keys) < Likelihood.ANSWER:
        return False
    descendants = islice(_walk(node.value, "", node.keys), 1, _MAX_NODES)
    return not any(
        _score_keys(keys) is Likelihood.ANSWER for _, keys, _ in descendants if keys != node.keys
    ) and (isinstance(node.value, dict) or not isinstance(node.value[0], str))


def _score_keys(keys: tuple[str, ...]) -> Likelihood:
    if not keys:
        return Likelihood.UNKNOWN
    # A stream event's payload is under `data`, which gives no evidence of its content.
    name = keys[0] if keys[1:] == ("data",) and _METADATA_KEY.search(keys[0]) else keys[-1]
    if _METADATA_KEY.search(name):
        return Likelihood.METADATA
    if any(map(_CONTEXT_KEY.search, keys)):
        return Likelihood.CONTEXT
    return Likelihood.ANSWER if _ANSWER_KEY.search(name) else Likelihood.UNKNOWN


def _to_snake_case(key: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[-.]", "_", key).lower()
