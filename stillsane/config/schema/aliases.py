"""Normalises the alternative forms that a config accepts, mostly those of providers' own APIs."""

import json
from typing import Any

from stillsane.config.document import ConfigValueError, is_null
from stillsane.config.schema.fields import to_json_value
from stillsane.core.names import suggest_name
from stillsane.redaction.patterns import format_key

# These belong under `extra_body`, and are often written as target keys by mistake.
MODEL_PARAMETERS = (
    "frequency_penalty",
    "presence_penalty",
    "reasoning_effort",
    "seed",
    "stop",
    "thinking",
    "tool_choice",
    "top_k",
    "top_p",
)
_ROLES = ("user", "assistant", "tool")
_FORMATS = ("json_object", "json_schema", "text")


def to_upper_case(raw_value: Any) -> Any:
    return raw_value.upper() if isinstance(raw_value, str) else raw_value


def convert_off_to_none(raw_value: Any) -> Any:
    return None if str(raw_value).lower() in ("false", "no", "off") else raw_value


def _rename_keys(raw_value: Any, **names: str) -> Any:
    if not isinstance(raw_value, dict):
        return raw_value
    for alias, canonical in names.items():
        if alias in raw_value and canonical in raw_value:
            raise ConfigValueError(
                f"`{alias}` is another name for `{canonical}`.", "Keep one of them.", alias
            )
    return {names.get(key, key): value for key, value in raw_value.items()}


def normalize_tool(raw_value: Any) -> Any:
    """Accept OpenAI's nested and flat formats, and Anthropic's."""
    return _rename_keys(_flatten_function(raw_value, "function", "custom"), input_schema="parameters")


def normalize_tool_call(raw_value: Any) -> Any:
    call = _rename_keys(_flatten_function(raw_value, "function", "tool_use"), input="arguments")
    if isinstance(call, dict) and isinstance(text := call.get("arguments"), str) and not is_null(text):
        try:
            return {**call, "arguments": json.loads(text)}
        except ValueError, RecursionError:
            raise ConfigValueError(
                "`arguments` is not valid JSON.", "Write it as a mapping.", "arguments"
            ) from None
    return call


def _flatten_function(raw_value: Any, *types: str) -> Any:
    if isinstance(raw_value, str):
        return {"name": raw_value}
    if not isinstance(raw_value, dict):
        return raw_value
    if raw_value.get("type", types[0]) not in types:
        tool_type = format_key(str(raw_value["type"]))
        problem = f"Only function tools are supported, and this tool's `type` is `{tool_type}`."
        raise ConfigValueError(problem, "Put this one under the target's `extra_body`.", "type")
    flat = {key: value for key, value in raw_value.items() if key != "type"}
    if isinstance(flat.get("function"), dict):
        flat.update(flat.pop("function"))
    return flat


def normalize_turn(raw_value: Any) -> Any:
    """Expand `user: Hello` to `role` and `content`, and serialise a tool result that is a mapping."""
    if not isinstance(raw_value, dict):
        return raw_value
    if "role" not in raw_value and (role := next((key for key in raw_value if key in _ROLES), None)):
        raw_value = {"role": role, **_rename_keys(raw_value, **{role: "content"})}
    if raw_value.get("role") in ("system", "developer"):
        raise ConfigValueError(
            "A turn cannot have the role `system` or `developer`.", "Move it to the probe's `system`.", "role"
        )
    if raw_value.get("role") == "tool" and isinstance(result := raw_value.get("content"), dict | list):
        return {**raw_value, "content": json.dumps(to_json_value(result), ensure_ascii=False)}
    return raw_value


def normalize_response_format(raw_value: Any) -> Any:
    """Convert a type name, or the Responses API's flat format, to the Chat Completions format."""
    if isinstance(raw_value, str):
        raw_value = {"type": raw_value}
    if not isinstance(raw_value, dict):
        return raw_value
    if (kind := str(raw_value.get("type", ""))) not in _FORMATS:
        raise ConfigValueError(
            f"`response_format` has an unknown `type`: `{format_key(kind)}`.",
            suggest_name(kind, _FORMATS),
            "type",
        )
    if kind != "json_schema":
        return raw_value
    details = raw_value.get("json_schema", {key: value for key, value in raw_value.items() if key != "type"})
    if not isinstance(details, dict) or not isinstance(details.get("schema"), dict):
        raise ConfigValueError(
            "`response_format` has `type: json_schema` and no `schema` mapping.",
            "Write `json_schema: {name: ..., schema: ...}`.",
        )
    return {"type": kind, "json_schema": {"name": "answer", **details}}


def normalize_tool_choice(raw_value: Any) -> Any:
    """Convert OpenAI's and Anthropic's formats to a mode or a tool name."""
    if isinstance(raw_value, dict):
        function = raw_value.get("function", raw_value)
        if isinstance(function, dict) and "name" in function:
            return function["name"]
        raw_value = raw_value.get("type", raw_value)
    return "required" if raw_value == "any" else raw_value
