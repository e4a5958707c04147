"""Parses the answer and usage in a log record. A provider's response is read by that provider's adapter."""

import re
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any

from stillsane.config.schema.target import HttpTarget
from stillsane.core.json_values import get_amount, get_count, get_text, read_path, to_text
from stillsane.logs.records import (
    Message,
    Record,
    RecordPaths,
    RecordSkippedError,
    as_dict,
    as_dicts,
    build_empty_path_error,
    build_no_answer_error,
    decode_json_text,
    find_values,
    get_first,
    parse_timestamp,
    read_call,
    read_content,
    read_message,
    to_camel_case,
)
from stillsane.logs.requests import REDACTED_PLACEHOLDERS, LoggedRequest, has_request_as_json_text
from stillsane.targets.app.paths import find_answer_path, format_shape
from stillsane.targets.app.readers import AppReader
from stillsane.targets.base import get_adapter_class
from stillsane.targets.http_errors import ContentBlockedError, classify_http_error, raise_if_error
from stillsane.targets.providers.openai_common import read_usage
from stillsane.targets.response_builder import SampleBuilder
from stillsane.targets.streaming import ServerSentEvents

_RESPONSE_KEYS = ("response", "output", "completion", "answer", "reply", "response_body")
_SECONDS_PER_UNIT = {"latency_ms": 1e-3, "duration_ms": 1e-3, "latency_s": 1, "response_time": 1}
_START_TIME_KEYS = ("startTime", "start_time", "timestamp", "created_at", "time", "datetime_utc")
_MODEL_KEYS = ("resolved_model", "model", "providedModelName", "provided_model_name")
_COST_KEYS = ("response_cost", "spend", "cost_usd", "cost", "total_cost", "calculatedTotalCost", "totalCost")
# Keys that occur only in a response envelope: as JSON, truncated JSON or the `repr` of an SDK object.
_ENVELOPE_FIELD = re.compile(
    r"""\b((finish|stop|done|completion)_?reason|(prompt|input|output|completion|total)_?token(s|_?count)"""
    r"""|additional_kwargs)['"]?\s*[:=]|['"]role['"]: ?['"]assistant|['"]chat\.completion""",
    re.IGNORECASE,
)
_OPENS_OBJECT = re.compile(r"""\s*(\{|\[\s*[{'"]|\w+\(\w+=|content=['"]|(data|event): )""")
type Reader = Callable[[SampleBuilder], None]

_OPENS_EVENTS = re.compile(r"(event:[^\n]*\n|:[^\n]*\n\s*)*data: ?\{")
_MESSAGE_FIELDS = {"content", "parts", "tool_calls", "toolCalls", "function_call", "refusal"}
_OUTPUT_ITEM_TYPE = re.compile(r"message|reasoning|\w+_call|mcp_\w+")
_CONTENT_BLOCK_TYPE = re.compile(r"text|thinking|redacted_thinking|\w*tool_use")


def read_answer(record: Record, request: LoggedRequest, paths: RecordPaths) -> SampleBuilder:
    """Raise if the call failed, or if its answer is missing or unreadable."""
    for wrapper in ("payload", "body"):
        if wrapper in record and get_first(record, *_RESPONSE_KEYS) is None:
            record = record | as_dict(record[wrapper])
    builder = SampleBuilder()
    _read_metadata(record, builder)
    try:
        _raise_if_no_fresh_answer(record)
        if paths.response:
            _read_at_path(record, paths.response, builder)
        elif key := find_response_key(record):
            _read_response(record, key, request, paths.app, builder)
        elif request.trailing_message:
            add_message(request.trailing_message, builder)
        elif not record.get("tool_calls"):
            raise build_no_answer_error()
        # A live app response has tool calls only if the target sets `tool_calls_path`.
        if not builder.calls and (not paths.app or paths.app.tool_calls_path):
            for call in map(read_call, as_dicts(record.get("tool_calls"))):
                builder.add_call(call["name"], to_text(call["arguments"]))
        builder.set_finish(
            to_text(
                get_first(record, "finish_reason") or as_dict(record.get("metadata")).get("finish_reason")
            )
        )
    except ContentBlockedError as blocked:
        blocked.apply_to(builder)
    if builder.chunks and builder.chunks[0] in REDACTED_PLACEHOLDERS:
        raise build_no_answer_error()
    return builder


def find_response_key(record: Record) -> str | None:
    key = next((key for key in _RESPONSE_KEYS if record.get(key) is not None), None)
    # LiteLLM logs an empty object when it is configured not to store responses.
    is_empty = key and (record[key] == {} or (record[key] == "{}" and "spend" in record))
    return None if is_empty else key


def read_start_time(record: Record) -> datetime | None:
    return _read_time(record, *_START_TIME_KEYS) or _read_time(
        as_dict(record.get("response")), "created", "created_at"
    )


def _read_time(record: Record, *keys: str) -> datetime | None:
    return parse_timestamp(to_text(time)) if (time := get_first(record, *keys)) else None


def _raise_if_no_fresh_answer(record: Record) -> None:
    if error := get_first(record, "error", "error_str"):
        raise_if_error({"error": error})
    status = get_first(record, "status_code", "status")
    _raise_if_rejected(status, get_first(record, *_RESPONSE_KEYS))
    failed = status in ("failure", "error") or record.get("level") == "ERROR"
    if failed or record.get("cache_hit") in (True, "True", "true"):
        raise build_no_answer_error()


def _read_at_path(record: Record, path: str, builder: SampleBuilder) -> None:
    """`path` is relative to the record or, like a target's `response_path`, to the response."""
    values = find_values(record, path) or find_values(as_dict(get_first(record, *_RESPONSE_KEYS)), path)
    if not values:
        raise build_empty_path_error("--response-path", record)
    for value in values:
        if reader := select_reader(value):
            reader(builder)
        else:
            builder.add_text(to_text(value))


def _raise_if_rejected(status: Any, body: Any) -> None:
    if status and (code := get_count(status, "$") or 0) >= 400:
        raise classify_http_error(code, {}, decode_json_text(body))


def _read_response(
    record: Record, key: str, request: LoggedRequest, app: HttpTarget | None, builder: SampleBuilder
) -> None:
    response, path = record[key], key
    match document := decode_json_text(response):
        case {"status_code": status, "body": body} | {"status": status, "body": body} if get_count(
            status, "$"
        ):
            _raise_if_rejected(status, body)
            response, document, path = body, decode_json_text(body), f"{key}.body"
    if app and app.response_path and read_path(document, app.response_path):
        AppReader(app, builder).read_body(to_text(response))
    elif reader := select_reader(document):
        reader(builder)
    elif _is_bare_answer(response, document, record, request):
        builder.add_text(to_text(response))
    else:
        raise _build_unknown_format_error(document, path)


def _is_bare_answer(response: Any, document: Any, record: Record, request: LoggedRequest) -> bool:
    """Unrecognised JSON may be the answer or an envelope. Return False if that is ambiguous."""
    text = to_text(response)
    if _OPENS_OBJECT.match(text) and _ENVELOPE_FIELD.search(text):
        return False
    if not isinstance(document, dict | list):
        return True
    # A logger that stores the request as an object would also store an envelope as an object.
    if isinstance(response, str) and not has_request_as_json_text(record):
        return True
    if not _contains_text(document):
        return True
    asks_for_json = request.response_format or "json" in f"{request.system} {request.question}".lower()
    # Nested JSON text would be the requested answer, which makes the outer object an envelope.
    return bool(asks_for_json) and '"{\\"' not in text


def _contains_text(node: Any) -> bool:
    children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return isinstance(node, str) or any(map(_contains_text, children))


def _build_unknown_format_error(document: Any, path: str) -> RecordSkippedError:
    if isinstance(document, str):
        return RecordSkippedError(
            "whose response is a printed object, or is truncated",
            "Log each response as JSON: `response.model_dump()`, not `str(response)`.",
        )
    inner_path = find_answer_path([document])
    example = f", such as `--response-path {path}.{inner_path}`" if inner_path else ""
    return RecordSkippedError(
        "whose response is in no known format",
        f"The first is {format_shape(document)}. Give the answer's path{example}. "
        f"If all of it is the model's answer, give `--response-path {path}`.",
    )


def _read_metadata(record: Record, builder: SampleBuilder) -> None:
    """Values in the provider's response, which is read later, override these."""
    if get_first(record, "prompt_tokens", "input_tokens", "completion_tokens", "output_tokens") is not None:
        read_usage(record, builder)
    for key in ("usage", "usageDetails", "usage_details"):
        if usage := as_dict(record.get(key)):
            read_usage(_convert_langfuse_usage(usage) if "input" in usage else usage, builder)
    cost = get_first(record, *_COST_KEYS) or as_dict(get_first(record, "costDetails", "cost_details")).get(
        "total"
    )
    # The `llm` CLI stores the response text separately from the response JSON.
    served_model = get_text(as_dict(record["response_json"]), "model") if "response_json" in record else None
    builder.set_fields(
        model_id=served_model or to_text(get_first(record, *_MODEL_KEYS)),
        # Loggers write 0 for a model whose price they do not know.
        cost_usd=(get_amount(cost, "$") or None) if cost else None,
        latency_s=_read_latency_s(record),
    )


def _convert_langfuse_usage(usage: Record) -> Record:
    """Langfuse's `input` and `output` exclude cached and reasoning tokens, so add them back."""
    return {
        f"{direction}_tokens": sum(
            get_amount(count, "$") or 0 for key, count in usage.items() if key.startswith(direction)
        )
        for direction in ("input", "output")
        if get_amount(usage, direction) is not None
    }


def _read_latency_s(record: Record) -> float | None:
    for key, seconds in _SECONDS_PER_UNIT.items():
        if key in record and (latency := get_amount(record, key)) is not None:
            return latency * seconds
    start, end = _read_time(record, *_START_TIME_KEYS), _read_time(record, "endTime", "end_time")
    return (end - start).total_seconds() if start and end and end >= start else None


def select_reader(response: Any) -> Reader | None:
    """An answer can itself be JSON with `choices` or `error`, so an envelope must match the full schema."""
    match document := decode_json_text(response):
        case str():
            return _select_stream_reader(_parse_events(document)) if _OPENS_EVENTS.match(document) else None
        case {"error": {"message": _, "type": _} | {"message": _, "code": _}}:
            return lambda builder: raise_if_error(document)
        case {"choices": [{"message": dict()}, *_]}:
            return _build_adapter_reader("openai_compatible", document)
        case {"choices": [{"text": str(text), "finish_reason": _} as choice, *_]}:
            return _build_adapter_reader(
                "openai_compatible", document | {"choices": [choice | {"message": {"content": text}}]}
            )
        case {"content": list(), "stop_reason": _}:
            return _build_adapter_reader("anthropic", document)
        case {"output": {"message": {"role": "assistant", "content": list()}}}:
            return _build_adapter_reader("bedrock", document)
        case (
            {"candidates": [{"content": dict()} | {"finishReason": _} | {"finish_reason": _}, *_]}
            | {"promptFeedback": dict()}
            | {"prompt_feedback": dict()}
        ):
            return _build_adapter_reader("gemini", to_camel_case(document))
        case {"content": {"role": "model", "parts": list()}}:
            # Google's ADK puts the candidate's fields at the top level of the response.
            return select_reader(document | {"candidates": [document]})
        case {"object": "response"}:
            return _build_adapter_reader("openai_responses", document)
        case {"output": list(items)} if _is_responses_output(items):
            return _build_adapter_reader("openai_responses", document)
        case dict() if _is_responses_output([document]):
            return _select_list_reader([document])
        case dict():
            return _select_message_reader(document)
        case [dict(), *_]:
            return _select_list_reader(as_dicts(document))
    return None


def add_message(message: Message, builder: SampleBuilder) -> None:
    builder.add_text("".join(message.texts))
    for call in message.calls:
        builder.add_call(call["name"], to_text(call["arguments"]))


def _build_adapter_reader(target_type: str, document: Record) -> Reader:
    return partial(get_adapter_class(target_type).read_response, document)


def _is_responses_output(items: list[Any]) -> bool:
    """Return True if the list is the `output` of the Responses API."""
    match items:
        case [{"type": "message", "content": [{"type": "output_text" | "refusal"}, *_]}, *_]:
            return True
        case [{"type": str(kind)} as item, *_] if kind not in ("message", "tool_call"):
            return bool(
                _OUTPUT_ITEM_TYPE.fullmatch(kind) and item.keys() & {"id", "call_id", "summary", "arguments"}
            )
    return False


def _select_list_reader(items: list[Record]) -> Reader | None:
    if _is_responses_output(items):
        is_truncated = items[-1].get("status") == "incomplete"
        return _build_adapter_reader(
            "openai_responses", {"output": items, "status": "incomplete" if is_truncated else None}
        )
    if reader := _select_stream_reader(items) or _select_message_reader(items[0]):
        return reader
    message = read_content("assistant", items)
    kinds = [to_text(item.get("type")) for item in items]
    has_blocks = _CONTENT_BLOCK_TYPE.fullmatch(kinds[0]) and items[0].keys() & {
        "text",
        "thinking",
        "data",
        "input",
    }
    if has_blocks and (not message.calls or "tool_use" in kinds):
        return _build_adapter_reader("anthropic", {"content": items})
    return partial(add_message, message) if message.calls and not message.other_parts else None


def _select_message_reader(document: Record) -> Reader | None:
    """Handle a bare message, as tracers store it, and native Ollama and Cohere responses."""
    match document:
        case {"message": {"role": "assistant"} as logged}:
            pass
        case {"response": str(text), "done": bool(), "model": _}:
            logged = {"role": "assistant", "content": text}
        case {"role": "assistant" | "model"} | {"type": "ai", "content": _}:
            logged = document
        case _:
            return None
    message = read_message(logged)
    if message.other_parts or document.get("done") is False or not logged.keys() & _MESSAGE_FIELDS:
        return None

    def read(builder: SampleBuilder) -> None:
        extras = as_dict(logged.get("additional_kwargs"))
        if refusal := to_text(logged.get("refusal") or extras.get("refusal")):
            builder.add_refusal(refusal)
        else:
            add_message(message, builder)
        metadata = as_dict(logged.get("response_metadata")) or document
        builder.set_finish(to_text(get_first(metadata, "finish_reason", "done_reason", "stop_reason")))
        builder.set_fields(
            model_id=get_text(metadata, "model_name", "model"),
            prompt_tokens=get_count(metadata, "prompt_eval_count"),
            completion_tokens=get_count(metadata, "eval_count"),
        )

    return read


def _parse_events(text: str) -> list[Record]:
    framer = ServerSentEvents()
    events = framer.consume(text.encode("utf-8", "replace")) + framer.close()
    return [chunk for event in events if (chunk := as_dict(event.data))]


def _select_stream_reader(chunks: list[Record]) -> Reader | None:
    match chunks:
        case [{"choices": [] | [{"delta": _}, *_]}, *_]:
            api = get_adapter_class("openai_compatible")
        case [{"type": "message_start"}, *_]:
            api = get_adapter_class("anthropic")
        case [{"type": str(kind)}, *_] if kind.startswith("response."):
            api = get_adapter_class("openai_responses")
        case [{"candidates": [{"content": dict()}, *_]}, *_]:
            api, chunks = get_adapter_class("gemini"), to_camel_case(chunks)
        case _:
            return None

    def read(builder: SampleBuilder) -> None:
        for chunk in chunks:
            raise_if_error(chunk)
            api.read_chunk(chunk, builder)
        if builder.finish is None:
            raise build_no_answer_error()

    return read
