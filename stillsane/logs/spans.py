"""Converts OpenTelemetry spans and events (GenAI conventions, OpenInference, Langfuse) to records."""

import re
from typing import Any

from stillsane.core.json_values import to_text
from stillsane.logs.records import Record, as_dict, as_dicts, decode_json_text, get_first
from stillsane.logs.responses import select_reader
from stillsane.targets.base import omit_empty

# Marker keys. LOSSY: the format may silently omit parts of a request. TRUNCATED: attributes were dropped.
LOSSY, TRUNCATED = "stillsane.lossy", "stillsane.cut"

_GEN_AI_FIELDS = {
    "gen_ai.input.messages": "messages",
    "gen_ai.output.messages": "output",
    "gen_ai.system_instructions": "system",
    "gen_ai.tool.definitions": "tools",
    "gen_ai.request.previous_response.id": "previous_response_id",
    "gen_ai.response.model": "model",
    "gen_ai.usage.input_tokens": "prompt_tokens",
    "gen_ai.usage.output_tokens": "completion_tokens",
    "error.type": "error",
}
_LANGFUSE_FIELDS = {
    "langfuse.observation.input": "input",
    "langfuse.observation.output": "output",
    "langfuse.observation.level": "level",
    "langfuse.observation.model.name": "model",
    "langfuse.observation.model.parameters": "model_parameters",
    "langfuse.observation.usage_details": "usage_details",
    "langfuse.observation.cost_details": "cost_details",
    "langfuse.observation.metadata.response_format": "response_format",
    "langfuse.observation.metadata.text_format": "response_format",
}
_OPEN_INFERENCE_FIELDS = {
    "llm.model_name": "model",
    "llm.invocation_parameters": "model_parameters",
    "llm.finish_reason": "finish_reason",
    "llm.token_count.prompt": "prompt_tokens",
    "llm.token_count.completion": "completion_tokens",
    "llm.cost.total": "cost_usd",
}
_START_TIME_KEYS = (
    *("startTimeUnixNano", "start_time", "timeUnixNano", "timestamp"),
    *("observedTimeUnixNano", "observed_timestamp"),
)
_MESSAGE_EVENT = re.compile(r"gen_ai\.(?:(system|developer|user|assistant|tool)\.message|choice)")
# OpenInference puts each item of a list under a name for its type.
_ITEM_NAMES = {"message", "message_content", "tool_call", "tool"}


def read_attributes(record: Record) -> Record:
    attributes = record.get("attributes")
    if isinstance(attributes, list):
        return _unwrap_otlp_value({"kvlistValue": {"values": attributes}}) or {}
    if attributes is None and ("attributes.openinference.span.kind" in record or "context.span_id" in record):
        # A row of a Phoenix export.
        return {key.removeprefix("attributes."): value for key, value in record.items()}
    return as_dict(attributes) or record


def read_span_id(record: Record) -> str | None:
    raw_id = get_first(record, "spanId", "span_id", "context.span_id") or as_dict(record.get("context")).get(
        "span_id"
    )
    return to_text(raw_id).removeprefix("0x").lstrip("0") or None


def read_timing_and_status(span: Record) -> Record:
    status = span.get("status")
    code = get_first(status, "code", "status_code") if isinstance(status, dict) else span.get("status_code")
    return omit_empty(
        start_time=get_first(span, *_START_TIME_KEYS),
        end_time=get_first(span, "endTimeUnixNano", "end_time"),
        level="ERROR" if code in (2, "ERROR", "STATUS_CODE_ERROR") else None,
    )


def parse_message_event(event: Record, attributes: Record) -> Record | None:
    """The older GenAI conventions, still the default, have one event per message and one for the answer."""
    name = get_first(event, "eventName", "event_name") or attributes.get("event.name")
    if not isinstance(name, str) or not (match := _MESSAGE_EVENT.fullmatch(name)):
        return None
    body = event.get("body")
    body = as_dict(
        _unwrap_otlp_value(body) if as_dict(body).keys() & {"kvlistValue", "stringValue"} else body
    )
    if match[1]:
        return {"input_event": {"role": match[1], **body}}
    if body.get("index"):
        return {}
    message = {"role": "assistant", "content": None, **as_dict(body.get("message"))}
    return {
        "output_event": message | {"finish_reason": body.get("finish_reason")},
        "time": get_first(event, *_START_TIME_KEYS),
    }


def convert_gen_ai(span: Record, attributes: Record) -> Record:
    for event in as_dicts(span.get("events")):
        if event.get("name") == "gen_ai.client.inference.operation.details":
            attributes = read_attributes(event) | attributes
    record = _rename_keys(attributes, _GEN_AI_FIELDS)
    for key in record.keys() & {"messages", "output", "system"}:
        record[key] = decode_json_text(record[key]) or None
    match decode_json_text(attributes.get("gen_ai.response.finish_reasons")):
        case [reason, *_]:
            record["finish_reason"] = reason
    match decode_json_text(
        get_first(attributes, "gen_ai.openai.request.response_format", "gen_ai.output.type")
    ):
        case "json" | "json_schema":
            record["response_format"] = {"type": "json_schema"}
        case "json_object":
            record["response_format"] = {"type": "json_object"}
    return record | {LOSSY: True}


def convert_langfuse(attributes: Record) -> Record:
    reason = to_text(attributes.get("langfuse.observation.metadata.finish_reason")).strip('"')
    return _rename_keys(attributes, _LANGFUSE_FIELDS) | {"finish_reason": reason, LOSSY: True}


def convert_open_inference(span: Record, attributes: Record) -> Record:
    """Prefer the raw request and response, because the flattened attributes omit fields."""
    record = _rename_keys(attributes, _OPEN_INFERENCE_FIELDS)
    body, response = as_dict(attributes.get("input.value")), attributes.get("output.value")
    if "model" in body and body.keys() & {"messages", "input", "contents", "prompt"}:
        record["request"] = body
    else:
        tools = [tool.get("json_schema") for tool in _read_flattened_list(attributes, "llm.tools")]
        record |= omit_empty(messages=_read_flattened_list(attributes, "llm.input_messages"), tools=tools) | {
            LOSSY: True
        }
        # An SDK keeps 128 attributes by default, and a long conversation needs more.
        if get_first(span, "droppedAttributesCount", "dropped_attributes_count"):
            record[TRUNCATED] = True
    if not isinstance(document := decode_json_text(response), dict) or not select_reader(document):
        document = _read_flattened_list(attributes, "llm.output_messages") or response
    return record | omit_empty(output=document)


def _rename_keys(attributes: Record, names: dict[str, str]) -> Record:
    return {name: value for key, name in names.items() if (value := attributes.get(key)) is not None}


def _read_flattened_list(attributes: Record, name: str) -> list[Record]:
    """Rebuild a list that was flattened into keys such as `llm.input_messages.0.message.role`."""
    flat = {key.removeprefix("llm."): value for key, value in attributes.items() if key.startswith(name)}
    return as_dicts(as_dict(_unflatten(flat)).get(name.removeprefix("llm.")))


def _unflatten(node: Any) -> Any:
    if isinstance(node, list):
        return [_unflatten(child) for child in node]
    if not isinstance(node, dict):
        return node
    groups: dict[str, Any] = {}
    for key, value in node.items():
        head, dot, rest = key.partition(".")
        head = "parts" if head == "contents" else head
        groups[head] = as_dict(groups.get(head)) | {rest: value} if dot else value
    if groups and all(key.isdecimal() for key in groups):
        return [_unflatten(groups[key]) for key in sorted(groups, key=lambda key: (len(key), key))]
    if len(groups) == 1 and groups.keys() <= _ITEM_NAMES:
        return _unflatten(*groups.values())
    return {
        key: value if key in ("json_schema", "arguments") else _unflatten(value)
        for key, value in groups.items()
    }


def _unwrap_otlp_value(typed: Any) -> Any:
    """OTLP wraps every value in an object that names its type."""
    if not isinstance(typed, dict) or not typed:
        return None
    kind, value = next(iter(typed.items()))
    if kind == "arrayValue":
        return [_unwrap_otlp_value(item) for item in as_dicts(as_dict(value).get("values"))]
    if kind == "kvlistValue":
        return {
            str(pair.get("key")): _unwrap_otlp_value(pair.get("value"))
            for pair in as_dicts(as_dict(value).get("values"))
        }
    is_digits = kind == "intValue" and isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,19}", value)
    return int(value) if is_digits else value
