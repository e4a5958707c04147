"""Parses the request in a log record into a probe's messages, tools and response format."""

import hashlib
import re
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any

from stillsane.config.schema import aliases
from stillsane.config.schema.probe import Probe
from stillsane.core.json_values import get_value, to_text
from stillsane.logs.records import (
    Message,
    Record,
    as_dict,
    as_dicts,
    decode_json_text,
    get_first,
    is_json_text,
    is_message,
    read_content,
    read_message,
    to_camel_case,
)
from stillsane.signals.dates import find_dates
from stillsane.signals.text import mask_values
from stillsane.targets.base import omit_empty

# Paths of a request body, the most complete first. LiteLLM uses the second, and Langfuse the last.
_WRAPPER_KEYS = ("request", "proxy_server_request", "request_body", "body", "params", "payload", "input")
_CONVERSATION_KEYS = ("messages", "contents", "prompt", "input")
_REQUEST_KEYS = (*_WRAPPER_KEYS, *_CONVERSATION_KEYS)
# The placeholders that LiteLLM and OpenInference log when content capture is off.
REDACTED_PLACEHOLDERS = ("redacted-by-litellm", "__REDACTED__")
# Length of the system prompt prefix that identifies an app. Per-user and retrieved text comes later.
APP_CHARS = 80
_SETTINGS_KEYS = ("model_parameters", "modelParameters", "config", "generationConfig", "generation_config")
_SYSTEM_KEYS = ("system", "instructions", "system_prompt", "systemInstruction", "system_instruction")
_TRUNCATED_MESSAGES = re.compile(r'\s*(\[\s*)?\{(?=\s*").{0,2000}?"(role|messages)"\s*:', re.DOTALL)
_TOOL_SCHEMA_KEYS = (
    *("parameters", "input_schema", "inputSchema"),
    *("parametersJsonSchema", "parameters_json_schema"),
)
_RESPONSE_SCHEMA_KEYS = (
    *("responseJsonSchema", "response_json_schema"),
    *("responseSchema", "response_schema", "schema_json"),
)
# Characters retained at each end of a prompt. Templates rarely put the question in the middle.
END_CHARS = 400


@dataclass(frozen=True)
class LoggedRequest:
    system: str
    # The conversation up to and including the message to be answered.
    turns: list[Record]
    # A trailing assistant message: the answer in a transcript, or a prefill in a request.
    trailing_message: Message | None
    messages: list[Message]
    # Every field of the body and of the record around it.
    settings: Record

    @property
    def question(self) -> str:
        """The last user message, even if tool results follow it."""
        return next((turn["content"] for turn in reversed(self.turns) if turn["role"] == "user"), "")

    @property
    def app(self) -> str:
        """A key that is equal for requests from one call site in an app."""
        return build_prompt_key(self.system[: 2 * APP_CHARS])[:APP_CHARS]

    @property
    def digest(self) -> bytes:
        """A hash of the message texts. Tool call ids are unique per request, so they are excluded."""
        text = "\0".join([self.system, *(turn["content"] for turn in self.turns)])
        return hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest()

    @property
    def other_parts(self) -> list[str]:
        return [kind for message in self.messages for kind in message.other_parts]

    @property
    def tools(self) -> list[Record]:
        return self._parsed_tools[0]

    @property
    def has_provider_tools(self) -> bool:
        return self._parsed_tools[1]

    @cached_property
    def response_format(self) -> Record:
        return read_response_format(self.settings)

    @property
    def is_schema_missing(self) -> bool:
        details = as_dict(self.response_format.get("json_schema")) or self.response_format
        return self.response_format.get("type") == "json_schema" and not details.get("schema")

    def to_probe_fields(self) -> Record:
        """Return the request as probe config keys."""
        *history, last = self.turns
        ends_with_user = last["role"] == "user"
        return omit_empty(
            system=self.system or None,
            turns=history if ends_with_user else self.turns,
            prompt=last["content"] if ends_with_user else None,
            tools=self.tools,
            tool_choice=read_tool_choice(self.settings) if self.tools else None,
            response_format=None if self.is_schema_missing else self.response_format,
        )

    def as_probe(self, probe_id: str) -> Probe:
        return Probe.model_validate({"id": probe_id, **self.to_probe_fields()})

    @cached_property
    def _parsed_tools(self) -> tuple[list[Record], bool]:
        return read_tools(self.settings, [tool for message in self.messages for tool in message.tools])


def read_request(record: Record, outer_settings: Record | None = None) -> LoggedRequest | None:
    """`outer_settings` holds the settings that were logged outside the request body."""
    outer_settings = (outer_settings or {}) | _read_outer_settings(record)
    # A gateway may log the conversation next to a wrapper that holds only the URL or headers.
    for key in _WRAPPER_KEYS:
        if key in record and (body := as_dict(record[key])):
            if request := read_request(body, outer_settings):
                return request
            outer_settings = body | outer_settings
    settings = (
        outer_settings | {key: value for key, value in record.items() if value is not None}
        if outer_settings
        else record
    )

    messages = next(
        (
            conversation
            for key in _CONVERSATION_KEYS
            if (conversation := _parse_conversation(record.get(key)))
        ),
        [],
    )
    if record.get("attachments") or record.get("images"):
        messages.insert(0, Message("system", other_parts=["image"]))
    dialogue = [message for message in messages if message.role != "system" and not message.tools]
    is_answered = dialogue and dialogue[-1].role == "assistant" and not dialogue[-1].results
    trailing_message = dialogue.pop() if is_answered else None
    turns = _build_turns(dialogue)
    system = get_first(settings, *_SYSTEM_KEYS)
    system_texts = read_content(
        "system", system.get("parts", system) if isinstance(system, dict) else system
    ).texts
    # Some tools record the system prompt both by itself and as a message.
    system_messages = [
        text
        for message in messages
        if message.role == "system"
        for text in message.texts
        if text not in system_texts
    ]
    has_content = (
        system_texts
        or system_messages
        or any(any(message.texts) or message.results or message.other_parts for message in dialogue)
    )
    if (
        not has_content
        or all(turn["role"] == "assistant" for turn in turns)
        or turns[-1]["content"] in REDACTED_PLACEHOLDERS
    ):
        return None
    return LoggedRequest(
        "\n\n".join(system_texts + system_messages), turns, trailing_message, messages, settings
    )


def has_request(record: Record) -> bool:
    """Whether `record` has a field that may hold a request."""
    return any(map(record.get, _REQUEST_KEYS))


def has_request_as_json_text(record: Record) -> bool:
    return any(is_json_text(record.get(key)) for key in _REQUEST_KEYS if key != "prompt")


def _read_outer_settings(record: Record) -> Record:
    settings: Record = {}
    for key in _SETTINGS_KEYS:
        if key in record:
            settings |= as_dict(record[key])
    if "metadata" in record or "tool_definitions" in record:
        # Langfuse stores these outside the request body.
        settings |= omit_empty(
            response_format=get_first(as_dict(record.get("metadata")), "response_format", "text_format"),
            tool_definitions=record.get("tool_definitions"),
        )
    return settings


def _parse_conversation(logged: object) -> list[Message]:
    match document := decode_json_text(logged):
        case {"role": "user", "content": _} | {"role": "user", "parts": _}:
            return [read_message(document)]
        case list() if any(map(is_message, items := as_dicts(document))):
            return [read_message(item) for item in items]
        case [_, *_] if document is logged:
            return [read_content("user", logged)]
        # Tracers truncate long values.
        case str() if _TRUNCATED_MESSAGES.match(document):
            return []
    # LiteLLM logs an empty object when it is configured not to store prompts.
    is_text = isinstance(logged, str) and logged.strip() and document not in ({}, [])
    return [Message("user", [str(logged)])] if is_text else []


def _build_turns(messages: list[Message]) -> list[Record]:
    turns: list[Record] = []
    for message in messages:
        turns += [omit_empty(role="tool", **result) for result in message.results]
        calls = [omit_empty(**call | {"arguments": as_dict(call["arguments"])}) for call in message.calls]
        is_user_turn = message.role == "user" and not message.results
        if calls and turns and turns[-1]["role"] == "assistant" and not message.texts:
            turns[-1]["tool_calls"] = turns[-1].get("tool_calls", []) + calls
        elif calls or (message.texts and message.role != "tool") or is_user_turn:
            turns.append(omit_empty(role=message.role, content=message.text, tool_calls=calls))
    return turns


def read_tools(settings: Record, message_tools: list[Record]) -> tuple[list[Record], bool]:
    """Return the function tools, and whether the request also has server-side tools."""
    raw_tools = decode_json_text(
        get_first(settings, "tools", "functions") or _get_tool_config(settings).get("tools")
    )
    offered = [tool for item in raw_tools if (tool := as_dict(item))] if isinstance(raw_tools, list) else []
    tools, has_server_tools = [], False
    for logged in offered or message_tools or _read_langfuse_tools(settings):
        declared = as_dicts(get_first(logged, "functionDeclarations", "function_declarations"))
        for tool in declared or [as_dict(get_first(logged, "function", "toolSpec")) or logged]:
            # Anthropic's `custom` tool is a function. OpenAI's takes free text, which a probe cannot offer.
            if tool.get("name") and (tool.get("type") in (None, "function") or "input_schema" in tool):
                tools.append(_parse_tool(tool))
            elif "cachePoint" not in tool:
                has_server_tools = True
    return tools, has_server_tools


def read_tool_choice(settings: Record) -> str | None:
    """None for `auto`, which is every API's default."""
    config = _get_tool_config(settings)
    match decode_json_text(
        get_first(settings, "tool_choice", "toolChoice", "function_call") or config.get("toolChoice")
    ):
        case {"tool": {"name": choice}} | {"toolName": choice}:
            pass
        case {"any": _}:
            choice = "required"
        case None:
            calling = as_dict(to_camel_case(config).get("functionCallingConfig"))
            choice = {"ANY": "required", "NONE": "none"}.get(to_text(calling.get("mode")).upper())
            match calling.get("allowedFunctionNames"):
                case [name] if choice == "required":
                    choice = name
        case raw_value:
            choice = aliases.normalize_tool_choice(raw_value)
    return choice if isinstance(choice, str) and choice != "auto" else None


def read_response_format(settings: Record) -> Record:
    """Return the format in OpenAI's shape. A bare `json_schema` type means that no schema was logged."""
    holder = as_dict(get_first(settings, "output_config", "text"))
    logged = decode_json_text(get_first(settings, "response_format", "output_format") or holder.get("format"))
    match logged:
        case {"type": "json_object" | "json_schema"}:
            return dict(logged)
        case None | "" | "text" | {"type": "text"}:
            schema = get_first(settings, *_RESPONSE_SCHEMA_KEYS) or as_dict(settings.get("format"))
            schema = schema or get_value(settings, "outputConfig.textFormat.structure.jsonSchema.schema")
        case _:
            # An SDK was given a class. The log has its schema, or only its name.
            schema = logged
    if parsed_schema := as_dict(schema):
        return {
            "type": "json_schema",
            "json_schema": {"name": "answer", "schema": _normalize_schema(parsed_schema)},
        }
    if schema:
        return {"type": "json_schema"}
    mime_type = get_first(settings, "responseMimeType", "response_mime_type", "format")
    return {"type": "json_object"} if mime_type in ("application/json", "json") else {}


def _get_tool_config(settings: Record) -> Record:
    return as_dict(get_first(settings, "toolConfig", "tool_config"))


def _read_langfuse_tools(settings: Record) -> list[Record]:
    defined = as_dict(settings.get("tool_definitions"))
    return [{"name": name, **as_dict(details)} for name, details in defined.items()]


def _parse_tool(logged: Record) -> Record:
    schema = as_dict(get_first(logged, *_TOOL_SCHEMA_KEYS))
    return omit_empty(
        name=logged["name"],
        description=to_text(logged.get("description")) or None,
        # Bedrock nests the schema under `json`.
        parameters=_normalize_schema(as_dict(schema.get("json")) or schema),
        strict=logged.get("strict"),
    )


def _normalize_schema(schema: Record) -> Record:
    """Convert Google's legacy schema dialect, with upper-case types and `nullable`, to JSON Schema."""
    kind = schema.get("type")
    if not (isinstance(kind, str) and kind.isupper()):
        return schema
    standard: dict[str, Any] = to_camel_case(
        {key: value for key, value in schema.items() if key != "properties"}
    )
    standard["type"] = [kind.lower(), "null"] if standard.pop("nullable", False) else kind.lower()
    return standard | omit_empty(
        properties={
            name: _normalize_schema(as_dict(value))
            for name, value in as_dict(schema.get("properties")).items()
        },
        items=_normalize_schema(as_dict(schema.get("items"))),
        anyOf=[_normalize_schema(value) for value in as_dicts(get_first(schema, "anyOf", "any_of"))],
    )


def build_prompt_key(prompt: str) -> str:
    """Return the start and end of `prompt`, with case, whitespace, numbers, ids and dates normalised."""
    if len(prompt) > 2 * END_CHARS:
        prompt = f"{prompt[:END_CHARS]} {prompt[-END_CHARS:]}"
    for date_match in reversed(find_dates(prompt, date.today())):
        end = date_match.start + len(date_match.text.rstrip("."))
        prompt = f"{prompt[: date_match.start]}0{prompt[end:]}"
    return " ".join(mask_values(prompt).casefold().split())
