"""Tool calls and retrieved sources, in the shapes that agent and RAG frameworks give them."""

import re
from collections.abc import Iterator
from typing import Any

from stillsane.core.errors import CallError, Cause
from stillsane.core.json_values import (
    get_objects,
    get_text,
    get_value,
    parse_json_or_text,
    read_path,
    to_text,
)
from stillsane.targets.app.paths import format_shape
from stillsane.targets.response_builder import SampleBuilder

_NAME_PATHS = [
    "function.name",
    "name",
    "tool.name",
    "tool",
    "tool_name",
    "toolName",
    "function_name",
    "functionName",
    "action.tool",
    "action",
]
_ARGUMENT_PATHS = [
    "function.arguments",
    "arguments",
    "args",
    "input",
    "tool_input",
    "toolInput",
    "tool_args",
    "tool_kwargs",
    "action.tool_input",
    "action_input",
    "parameters",
    "params",
]
_ID_PATHS = ("tool_call_id", "toolCallId", "tool_use_id", "toolUseId", "call_id", "id")
_KIND_PATHS = ("part_kind", "type", "kind")
_CALLS_KEY = re.compile(r"(tool|function)_?(calls?|uses?|invocations?)", re.IGNORECASE)
_RESULTS_KEY = re.compile(r"(tool|function)_?(results?|responses?)", re.IGNORECASE)
_RESULT_KIND = re.compile(r"(tool|function).*(result|return|output|error)|retry-prompt")
_MESSAGE_ROLES = {"user", "human", "system", "developer", "assistant", "ai", "model", "request", "response"}
_CALL_KIND = re.compile(r"call|tool.?use|^function$|^(dynamic-)?tool$")
# A step of one of these kinds, or with no keys but these, is text and contains no call.
_TEXT_KINDS = {
    "text",
    "message",
    "content",
    "reasoning",
    "thinking",
    "thought",
    "observation",
    "answer",
    "output",
}
_METADATA_KEYS = {"type", "kind", "id", "step", "timestamp"}
# LangChain repeats a message's calls in these, as the provider sent them. `tools` lists definitions.
_SKIPPED_KEYS = {
    "additional_kwargs",
    "response_metadata",
    "tool_call_chunks",
    "metadata",
    "provider_details",
    "tools",
}
_ERROR_TEXT = re.compile(
    r"\s*(error|exception|traceback|(?-i:\w+(Error|Exception)))\b\s*(:|\(|executing|calling)", re.I
)
_FAILED_STATUSES = ("error", "failed", "retried", "output-error")
# Document names precede chunk ids, which change on re-indexing. Scores are never used.
_SOURCE_PATHS = (
    "source",
    "metadata.source",
    "url",
    "uri",
    "path",
    "filename",
    "id",
    "doc_id",
    "title",
    "name",
)
_PASSAGE_PATHS = ("text", "content", "page_content", "$")


def read_trajectory(steps: list[Any], builder: SampleBuilder) -> None:
    """Add the calls and tool errors from a list of names, calls or messages to `builder`."""
    for step in steps:
        if isinstance(step, list):
            # LangChain pairs each action with what the tool returned.
            is_pair = [isinstance(item, dict) and "tool_input" in item for item in step] == [True, False]
            read_trajectory([step[0] | {"result": step[1]}] if is_pair else step, builder)
        elif isinstance(step, str) and isinstance(parsed := parse_json_or_text(step), dict | list):
            read_trajectory([parsed], builder)
        elif isinstance(step, str) and step:
            builder.add_call(step, "")
        elif step and not (isinstance(step, dict) and _read_step(step, builder, is_listed=True)):
            raise CallError(
                Cause.REJECTED,
                "`tool_calls_path` matches a value that is not a tool call.",
                "Point it at the calls, each with a `name`, or at the names alone, as in `steps.*.skill`.",
                quote=f"The value's shape is {format_shape(step)}.",
            )


def find_tool_error(result: dict[str, Any]) -> str | None:
    """Return the error text if `result` is flagged as a failure or its content reads as one."""
    content = get_value(result, "content.text", "content", "output", "result", "response", "observation")
    parsed_content = parse_json_or_text(content) if isinstance(content, str) else content
    error = get_value(result, "errorText", "error.message", "error")
    if isinstance(parsed_content, dict):
        error = error or get_value(parsed_content, "error.message", "error")
    is_marked = (
        get_value(result, "is_error", "isError") is True
        or get_text(result, "outcome", "status", "state") in _FAILED_STATUSES
        or result.get("part_kind") == "retry-prompt"
    )
    if error or is_marked or (isinstance(content, str) and _ERROR_TEXT.match(content)):
        return to_text(error if error and error is not True else content) or "error"
    return None


def extract_sources(items: list[Any]) -> Iterator[str]:
    for item in items:
        if isinstance(item, list):
            yield from extract_sources(item)
        elif source := get_text(item, *_SOURCE_PATHS, *_PASSAGE_PATHS):
            yield source


def _read_step(
    step: dict[str, Any], builder: SampleBuilder, *, is_listed: bool = False, is_result: bool = False
) -> bool:
    """Return True if `step` was recognized. With `is_listed`, a name alone identifies a call."""
    kind, name, call_id = (get_text(step, *paths) for paths in (_KIND_PATHS, _NAME_PATHS, _ID_PATHS))
    if is_result or _is_result(step, kind):
        if name and not _find_latest_call_key(builder, name):
            # The trajectory contains only the result of this call.
            builder.add_call(name, "", call_id=call_id)
        if error := find_tool_error(step):
            builder.fail_call(call_id or _find_latest_call_key(builder, name), error)
        # In the AI SDK, one `tool` message holds several results.
        for part in get_objects(step, "content[type=tool-result]"):
            _read_step(part, builder)
        return True
    if kind.startswith("tool-") and "state" in step and "toolInvocation" not in step:
        # The AI SDK's UI messages put the tool's name in the part's type.
        name, is_listed = kind.removeprefix("tool-"), True
    is_message = bool(_MESSAGE_ROLES & {get_text(step, "role"), kind})
    if name and not is_message and (is_listed or _CALL_KIND.search(kind)):
        builder.add_call(name, get_text(step, *_ARGUMENT_PATHS), call_id=call_id).error = find_tool_error(
            step
        )
        return True
    is_text_step = is_listed and (
        kind in _TEXT_KINDS or bool(step.keys() & _TEXT_KINDS and step.keys() <= _TEXT_KINDS | _METADATA_KEYS)
    )
    return _read_nested_steps(step, builder) or is_message or is_text_step


def _is_result(step: dict[str, Any], kind: str) -> bool:
    """A result often carries its tool's name too."""
    if _RESULT_KIND.search(kind):
        return "state" not in step
    is_from_tool = step.get("role") in ("tool", "function") or "tool_call_id" in step
    return is_from_tool and not any(read_path(step, path) for path in _ARGUMENT_PATHS)


def _read_nested_steps(step: dict[str, Any], builder: SampleBuilder) -> bool:
    nested = {key: value for key, value in step.items() if isinstance(value, dict | list | None)}
    lists = {key: value for key, value in nested.items() if _CALLS_KEY.fullmatch(key)}
    # If a message lists its calls, its content may duplicate them.
    skipped = _SKIPPED_KEYS | ({"content", "parts"} if any(lists.values()) else set())
    is_recognized = bool(lists)
    for key, value in nested.items():
        items = value if isinstance(value, list) else [value]
        if key in lists:
            read_trajectory(items, builder)
        elif key not in skipped:
            is_result = bool(_RESULTS_KEY.fullmatch(key))
            for item in (child for child in items if isinstance(child, dict)):
                is_recognized |= _read_step(item, builder, is_result=is_result)
    return is_recognized


def _find_latest_call_key(builder: SampleBuilder, name: str) -> str:
    return next((key for key, call in reversed(builder.calls.items()) if name in ("", call.name)), "")
