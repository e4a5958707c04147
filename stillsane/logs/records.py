"""Reads the fields and messages of log records, whose formats vary by exporter and provider."""

import re
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from stillsane.config.schema.target import HttpTarget
from stillsane.core.json_values import parse_json_or_text, parse_path, read_path, to_text
from stillsane.targets.app.paths import format_shape

type Record = dict[str, Any]

# As seconds, this is about the year 5000. A larger timestamp is in milli-, micro- or nanoseconds.
_MAX_EPOCH_S = 1e11
_OPENS_JSON = re.compile(r"\s*[{\[]")
_SNAKE_CASE_SEPARATOR = re.compile(r"(?<=[a-z])_([a-z])")
# The keys nested under these are user data, and are not converted.
_USER_DATA_KEY = re.compile(r"args|response|.*[sS]chema|parameters")

_ROLES = {"developer": "system", "model": "assistant", "ai": "assistant", "human": "user", "function": "tool"}
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_CALL_TYPES = (
    *("tool_use", "tool_call", "tool-call", "function_call", "function"),
    *("functionCall", "toolUse", "toolCallId"),
)
_RESULT_TYPES = (
    *("tool_result", "tool_call_response", "tool-result", "function_call_output"),
    *("functionResponse", "function_response", "toolResult"),
)
_IGNORED_TYPES = (
    "thinking",
    "redacted_thinking",
    "reasoning",
    "reasoningContent",
    "cachePoint",
    "step-start",
)
_CALL_ID_KEYS = ("tool_use_id", "toolUseId", "toolCallId", "tool_call_id", "call_id", "id")


def is_json_text(value: Any) -> bool:
    return isinstance(value, str) and bool(_OPENS_JSON.match(value))


def decode_json_text(value: Any) -> Any:
    """Exporters often store an object or a list as JSON text."""
    return parse_json_or_text(value) if is_json_text(value) else value


def as_dict(value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        value = decode_json_text(value)
    return value if isinstance(value, dict) else {}


def as_dicts(value: Any) -> list[dict[str, Any]]:
    if isinstance(value, str):
        value = decode_json_text(value)
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def get_first(record: dict[str, Any], *keys: str) -> Any:
    for key in keys:
        if (value := record.get(key)) is not None:
            return value
    return None


def find_values(record: dict[str, Any], path: str) -> list[Any]:
    """Evaluate a user-supplied `path`, which may descend into a field that holds JSON text."""
    values = read_path(record, path) or read_path(
        {key: decode_json_text(value) for key, value in record.items()}, path
    )
    return [value for value in values if value is not None]


def to_camel_case(node: Any) -> Any:
    """Google's Python SDK writes `function_call` where its API has `functionCall`."""
    if isinstance(node, list):
        return [to_camel_case(child) for child in node]
    if not isinstance(node, dict):
        return node
    return {
        _SNAKE_CASE_SEPARATOR.sub(lambda match: match[1].upper(), key): (
            child if _USER_DATA_KEY.fullmatch(key) else to_camel_case(child)
        )
        for key, child in node.items()
        if child is not None
    }


def parse_timestamp(text: str) -> datetime | None:
    """Parse an ISO 8601 time or a Unix timestamp."""
    try:
        if text.replace(".", "", 1).isdecimal() and len(text) < 30:
            seconds = float(text)
            while seconds > _MAX_EPOCH_S:
                seconds /= 1000
            return datetime.fromtimestamp(seconds, UTC)
        timestamp = datetime.fromisoformat(text)
        return timestamp.astimezone(UTC) if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)
    except ValueError, OverflowError:
        return None


@dataclass(frozen=True)
class RecordPaths:
    """User-supplied JSON paths to the request and the response in each record."""

    request: str | None = None
    response: str | None = None
    # The replay target, if it is an app. Its paths also apply to the logged responses.
    app: HttpTarget | None = None

    def __post_init__(self) -> None:
        for path in (self.request, self.response):
            if path is not None:
                parse_path(path)


NO_PATHS = RecordPaths()


class RecordSkippedError(Exception):
    """`reason` completes "3 records ...". Skips are counted by `reason`, so it must not vary by record."""

    def __init__(self, reason: str, fix: str, *, is_routine: bool = False, unit: str = "record") -> None:
        super().__init__(reason)
        # Routine skips occur in every log, so their fix is shown only if no record is usable.
        self.reason, self.fix, self.is_routine, self.unit = reason, fix, is_routine, unit


def build_malformed_error() -> RecordSkippedError:
    fix = "A log is UTF-8 text that holds JSON objects, one on each line or all in one array."
    return RecordSkippedError("truncated or not JSON", fix, is_routine=True, unit="line")


def build_no_request_error() -> RecordSkippedError:
    return RecordSkippedError(
        "with no request",
        "Each record needs `messages` or `prompt`, at the top or under `request`, `body` or `payload`. If "
        "the request is elsewhere, give `--request-path`. LiteLLM and Langfuse must be set to keep message "
        "text.",
        is_routine=True,
    )


def build_no_answer_error() -> RecordSkippedError:
    return RecordSkippedError(
        "that failed, came from a cache or had no answer logged",
        "Each record needs the provider's response, or its text, under `response`. If it is elsewhere, give "
        "`--response-path`.",
        is_routine=True,
    )


def build_empty_path_error(option: str, record: Record) -> RecordSkippedError:
    # Exclude the marker keys that `spans` adds.
    logged = {key: value for key, value in record.items() if not key.startswith("stillsane.")}
    return RecordSkippedError(
        f"with nothing at `{option}`", f"Check the path. The first has the shape {format_shape(logged)}."
    )


class SkipCounts:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, tuple[RecordSkippedError, str]] = {}

    def __bool__(self) -> bool:
        return bool(self._counts)

    def add(self, skipped: RecordSkippedError, location: str) -> None:
        self._counts[skipped.reason] += 1
        self._first.setdefault(skipped.reason, (skipped, location))

    def format_summary(self) -> str:
        clauses = [
            f"{count:,} {skipped.unit}{'s' * (count > 1)} {reason} ({'first ' * (count > 1)}at {location})"
            for reason, (skipped, location) in self._first.items()
            for count in [self._counts[reason]]
        ]
        return f"skipped {', and '.join(clauses)}."

    def list_fixes(self) -> list[str]:
        return [skipped.fix for skipped, _ in self._first.values() if not skipped.is_routine]

    def select_fix(self) -> str:
        return " ".join(self.list_fixes()) or self._first[self._counts.most_common(1)[0][0]][0].fix


@dataclass
class Message:
    role: str
    texts: list[str] = field(default_factory=list)
    # Each with `name`, `arguments` and `id`.
    calls: list[Record] = field(default_factory=list)
    # Each with `content` and `tool_call_id`.
    results: list[Record] = field(default_factory=list)
    # Langfuse's LangChain handler lists each offered tool as a message.
    tools: list[Record] = field(default_factory=list)
    # The types of non-text parts: images, files and server-side tool calls.
    other_parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "\n\n".join(self.texts)


def is_message(logged: Record) -> bool:
    return "role" in logged or "parts" in logged or logged.get("type") in ("human", "function_call_output")


def read_message(logged: Record) -> Message:
    if "role" not in logged and "content" not in logged and "parts" not in logged:
        # The Responses API lists tool calls and results as top-level items.
        return read_content("assistant", [logged])
    role = to_text(get_first(logged, "role", "type")).lower()
    role = _ROLES.get(role, role)
    if role in _IGNORED_TYPES:
        return Message("assistant")
    if role not in ("system", "assistant", "tool"):
        role = "user"
    content = get_first(logged, "content", "parts", "refusal")
    call_id = get_first(logged, "tool_call_id", "id")
    if role == "tool" and isinstance(content, dict):
        if call_id is None and content.keys() & {"function", "name", "type", "function_declarations"}:
            return Message(role, tools=[content])
        content = to_text(content)
    message = read_content(role, content)
    if role == "assistant":
        _add_calls(message, logged)
    elif role == "tool" and not message.results:
        message.results.append({"content": message.text, "tool_call_id": call_id})
    elif logged.get("images"):
        message.other_parts.append("image")
    return message


def read_content(role: str, content: Any) -> Message:
    """Content is a string, a part, or a list of either."""
    message = Message(role)
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, dict):
            _add_part(message, part)
        elif isinstance(part, list):
            message.other_parts.append("list")
        elif text := to_text(part):
            message.texts.append(text)
    return message


def read_call(logged: Record) -> Record:
    function = as_dict(get_first(logged, "function", "custom")) or logged
    return {
        "name": to_text(get_first(function, "name", "toolName")),
        "arguments": get_first(function, "arguments", "input", "args"),
        "id": get_first(logged, *_CALL_ID_KEYS),
    }


def _add_calls(message: Message, logged: Record) -> None:
    """LangChain may store a call three times: as a content part, in its own format and the provider's."""
    for holder in (logged, as_dict(logged.get("additional_kwargs"))):
        calls = as_dicts(get_first(holder, "tool_calls", "toolCalls")) + as_dicts(
            holder.get("invalid_tool_calls")
        )
        if legacy_call := as_dict(holder.get("function_call")):
            calls.append(legacy_call)
        if calls:
            message.calls = [read_call(call) for call in calls]
            return


def _add_part(message: Message, part: Record) -> None:
    # Gemini and Bedrock parts have no `type`, and are identified by their key.
    kind = to_text(part.get("type")) or next(
        (key for key in ("text", *_CALL_TYPES, *_RESULT_TYPES, *_IGNORED_TYPES) if part.get(key) is not None),
        "",
    )
    if kind in _IGNORED_TYPES or part.get("thought"):
        return
    if kind in _TEXT_TYPES:
        message.texts.append(to_text(get_first(part, "text", "content", "refusal")))
    elif kind in _CALL_TYPES:
        message.calls.append(read_call(as_dict(part.get(kind)) or part))
    elif kind in _RESULT_TYPES:
        message.results.append(_read_result(message, as_dict(part.get(kind)) or part))
    else:
        message.other_parts.append(kind)


def _read_result(message: Message, logged: Record) -> Record:
    match content := get_first(logged, "content", "output", "response", "result"):
        case {"type": "text" | "json", "value": value} | [{"json": value}] | [{"text": value}]:
            content = value
        case list() if any(part.get("type") in (*_TEXT_TYPES, "image") for part in as_dicts(content)):
            parts = read_content("tool", content)
            message.other_parts += parts.other_parts
            content = parts.text
    return {"content": to_text(content), "tool_call_id": get_first(logged, *_CALL_ID_KEYS)}
