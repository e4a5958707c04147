"""Builds a target and a probe, as config keys, from a parsed curl command."""

import re
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, unquote_plus

from stillsane.config.schema.fields import is_http_url
from stillsane.core.errors import StillsaneError
from stillsane.core.json_values import parse_json_or_text
from stillsane.importers.curl.fields import (
    CONVERSATION_ID,
    REQUEST_ID,
    Field,
    Location,
    VariableTable,
    find_prompt,
    iter_fields,
    to_snake_case,
)
from stillsane.importers.curl.parser import CurlRequest
from stillsane.logs.requests import read_request
from stillsane.redaction.patterns import VARIABLE, format_key, is_key_like, is_random, is_secret_header
from stillsane.redaction.secrets import redact_url
from stillsane.targets.base import omit_empty

# A server's CSRF or allowed-origin check may require these.
ORIGIN_HEADERS = ("origin", "referer")

_BROWSER_HEADER = re.compile(
    r"sec-.*|accept-(language|encoding|charset)|origin|referer|host|authority|connection|keep-alive|te|dnt"
    r"|content-length|cache-control|pragma|priority|upgrade-insecure-requests|alt-used|if-.*|postman-token"
    r"|sentry-trace|baggage|trace(parent|state)|newrelic|x-(datadog|stainless|b3)-.*|x-client-data"
)
_BROWSER_AGENT = re.compile(r"Mozilla/|PostmanRuntime/|curl/|insomnia/")
_URL = re.compile(r"(\w+://)?(?:([^/?]*)@)?([^/?]*)([^?]*)\??(.*)", re.DOTALL)
_AUTH_SCHEME = re.compile(r"(?i:(bearer|basic|token|key|api-?key) +)?(.*)", re.DOTALL)
# Text that the config loader would read as a placeholder or a variable. It has no escape for them.
_TEMPLATE_SYNTAX = re.compile(r"\{\{|\$\{|\A\$[A-Z][A-Z_0-9]+\Z")
_TEMPLATE_TOKEN = re.compile(r"(\{\{\w+\}\}|\$\{\w+\})")
_CONVERSATION_IN_PATH = re.compile(r"/(threads?|conversations?|sessions?|chats)/[^/]*\d")
_KEY_HEADERS = {"anthropic": "x-api-key", "gemini": "x-goog-api-key"}

# The target type, the suffix that its adapter appends to `base_url`, and the body key for the conversation.
_ENDPOINTS = (
    ("openai_compatible", r"/chat/completions", "messages"),
    ("openai_responses", r"/responses", "input"),
    ("openai_embeddings", r"/embeddings", "input"),
    ("anthropic", r"(?<=/v1)/messages", "messages"),
    ("anthropic", r"/models/(?P<model>[^/:]+):(rawPredict|streamRawPredict)", "messages"),
    ("gemini", r"/models/(?P<model>[^/:]+):(generateContent|(?P<stream>streamGenerateContent))", "contents"),
    ("bedrock", r"/model/(?P<model>[^/]+)/converse(?P<stream>-stream)?", "messages"),
)
_PROBE_KEYS = (
    *("system", "instructions", "systemInstruction", "system_instruction"),
    *("tools", "tool_choice", "toolConfig", "tool_config", "response_format"),
)
_PARAMETER_GROUPS = ("generationConfig", "generation_config", "inferenceConfig")
MAX_TOKENS_KEYS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens", "maxTokens")


@dataclass
class Conversion:
    target: dict[str, Any]
    probe: dict[str, Any]
    variables: VariableTable
    # Labels of the fields that became `{{uuid}}`.
    id_labels: list[str]
    notes: list[str]


def convert_request(
    request: CurlRequest, prompt: str | None, environ: Mapping[str, str], *, keep_origin: bool = False
) -> Conversion:
    """`environ` is read only for a variable in a model's name, which a config cannot expand."""
    converter = _Converter(request, keep_origin=keep_origin)
    call = parse_model_call(converter.path, request.body) if request.method == "POST" else None
    if call and converter.is_model_compatible(call, prompt):
        return converter.build_model_target(call, environ)
    return converter.build_http_target(prompt)


class _Converter:
    def __init__(self, request: CurlRequest, *, keep_origin: bool) -> None:
        url = _URL.fullmatch(request.url)
        assert url
        self._scheme, login, self._host, self.path, query = url.groups("")
        if "{{" in self._host or not (
            VARIABLE.match(request.url) or is_http_url(VARIABLE.sub("1", self._scheme + self._host))
        ):
            raise StillsaneError(
                "The URL in the curl command has no valid scheme and host.",
                "Write it in full, as https://host/path, with any `{{name}}` replaced by its value.",
            )
        if self.path.endswith("/queue/join"):
            raise StillsaneError(
                "This is a request of Gradio's own page, which depends on that page's earlier requests.",
                'Copy the cURL command under "Use via API" at the bottom of the page.',
            )
        self._request = request
        self._keep_origin = keep_origin
        self._login = request.login or unquote(login)
        self._parameters = [parameter.partition("=") for parameter in query.split("&") if parameter]
        self._document: dict[str, Any] = {
            "path": [unquote(segment) for segment in self.path.split("/")],
            "query": [{unquote_plus(name): unquote_plus(value)} for name, _, value in self._parameters],
            "body": deepcopy(request.body),
        }
        self._variables = VariableTable(request, "APP")
        self._id_labels: list[str] = []
        self._headers = self._convert_headers(token_name="token")
        self._system_prompt: str | None = None

    def is_model_compatible(self, call: ModelCall, prompt: str | None) -> bool:
        """A model target fills no placeholder or variable in its body."""
        fields = iter_fields({"body": call.settings["extra_body"]})
        return prompt in (None, call.probe.get("prompt")) and not any(
            field.is_fresh_id or field.is_credential or self._needs_variable(str(field.value))
            for field in fields
        )

    def build_model_target(self, call: ModelCall, environ: Mapping[str, str]) -> Conversion:
        variables = self._variables = VariableTable(self._request, "PROVIDER")
        self._id_labels = []
        target_type, headers = call.settings["type"], self._convert_headers(token_name="api_key")
        headers.pop("content-type", None)
        if target_type == "gemini":
            # The adapter adds `alt=sse`, and sends the key in a header.
            for index, (name, _, value) in reversed(list(enumerate(self._parameters))):
                if name == "key":
                    headers["x-goog-api-key"] = variables.extract("api_key", value, "the `key` parameter")
                if name in ("key", "alt"):
                    del self._parameters[index], self._document["query"][index]
        self._document["path"] = self._document["path"][: call.base_path.count("/") + 1]
        self._document["body"] = None
        self._convert_fields(list(iter_fields(self._document)))
        version = headers.pop("anthropic-version", None) if target_type == "anthropic" else None
        target = {
            "name": "prod",
            "type": target_type,
            "base_url": self._build_origin() + self._build_path(),
            **call.settings,
            "model": variables.expand_references(call.settings["model"], environ),
            "anthropic_version": call.settings["anthropic_version"] or version,
            **_pop_api_key(headers, "authorization" if "/projects/" in self.path else target_type),
            "headers": headers,
        }
        return self._build_conversion(target, call.probe)

    def build_http_target(self, prompt: str | None) -> Conversion:
        headers = self._headers
        origin, fields = self._build_origin(), list(iter_fields(self._document))
        self._convert_fields([field for field in fields if field.is_credential])
        prompt_fields = find_prompt(fields, prompt, self._variables.redact)
        probe: dict[str, Any] = {"prompt": prompt or prompt_fields[0].value}
        prompt_locations = {field.location for field in prompt_fields}
        self._convert_fields(
            [field for field in fields if not (field.is_credential or field.location in prompt_locations)]
        )
        for prompt_field in prompt_fields:
            parts = (
                self._escape_text(prompt_field, part) for part in prompt_field.value.split(probe["prompt"])
            )
            self._set_value(prompt_field, "{{prompt}}".join(parts))
        if uploads := [field for field in fields if isinstance(field.value, Path)]:
            if len(uploads) > 1:
                raise StillsaneError(
                    f"The curl command uploads files in {len(uploads)} fields.", "Keep only one file field."
                )
            self._set_value(uploads[0], "{{attachments}}")
            probe["attachments"] = [str(uploads[0].value)]
        turns = self._move_history_to_turns(prompt_fields[0])
        if headers.get("content-type") == "application/json" and not isinstance(self._request.body, str):
            del headers["content-type"]
        target = {
            "name": "app",
            "type": "http",
            "base_url": origin,
            "method": self._request.method if self._request.method != "POST" else None,
            "path": self._build_path(),
            "headers": headers,
            "body": self._document["body"],
        }
        context = omit_empty(system=self._system_prompt, turns=turns)
        conversion = self._build_conversion(target, context | probe)
        if any(f'"{probe["prompt"]}"' in field.value for field in prompt_fields):
            conversion.notes.append(
                "`{{prompt}}` is inside quoted text, so escape the quotes in each prompt."
            )
        if not turns and any(field.is_history and field.value in ("assistant", "ai") for field in fields):
            conversion.notes.append("`body` has earlier messages, which every probe will send. Remove them.")
        if _CONVERSATION_IN_PATH.search(self.path):
            conversion.notes.append(
                "`path` names a conversation that all samples would share. Create one for each in `setup`."
            )
        return conversion

    def _build_conversion(self, target: dict[str, Any], probe: dict[str, Any]) -> Conversion:
        notes = []
        for probe_field in list(iter_fields({"probe": probe})):
            if isinstance(text := probe_field.value, str):
                if self._variables.remove_references(text) != text:
                    raise StillsaneError(
                        "The prompt in the curl command has a shell variable or a `$(...)`.",
                        "Write the text itself there. Inside double quotes, write a dollar sign as `\\$`.",
                    )
                if (redacted := self._variables.redact_secrets(text)) != text:
                    _get_parent(probe, probe_field.location[1:])[probe_field.location[-1]] = redacted
                    notes.append(f"A credential in `{probe_field.label}` was redacted.")
        settings = {
            key: value for key, value in target.items() if value not in (None, "", {}) and value is not False
        }
        return Conversion(settings | self._request.tls_files, probe, self._variables, self._id_labels, notes)

    def _convert_headers(self, token_name: str) -> dict[str, str]:
        headers = {}
        for name, value in self._request.headers.items():
            if self._is_browser_header(name, value):
                continue
            source, snake_name = f"the `{format_key(name)}` header", to_snake_case(name)
            literal = self._variables.remove_references(value)
            if REQUEST_ID.fullmatch(snake_name) or (
                CONVERSATION_ID.fullmatch(snake_name) and "session" not in name
            ):
                headers[name] = "{{uuid}}"
                self._id_labels.append(name)
            elif is_secret_header(name, value) or re.search(r"session|csrf|xsrf|pass|pwd", name):
                scheme, secret = _AUTH_SCHEME.findall(value)[0]
                source += f", after `{scheme}`" if scheme else ""
                reference = self._variables.extract(
                    {"authorization": token_name, "x-goog-api-key": "api_key"}.get(name, name), secret, source
                )
                headers[name] = f"{scheme} {reference}".lstrip()
            elif name != "content-type" and (is_random(literal) or self._needs_variable(literal)):
                is_credential = not _TEMPLATE_SYNTAX.search(literal)
                headers[name] = self._variables.extract(name, value, source, is_credential=is_credential)
            else:
                headers[name] = value
        return headers

    def _is_browser_header(self, name: str, value: str) -> bool:
        if name in ORIGIN_HEADERS:
            return not self._keep_origin
        return bool(
            _BROWSER_HEADER.fullmatch(name)
            or (name == "accept" and "*/*" in value)
            or (name == "user-agent" and _BROWSER_AGENT.match(value))
        )

    def _build_origin(self) -> str:
        if not self._login or "authorization" in self._request.headers:
            return self._scheme + self._host
        user, separator, password = self._login.partition(":")
        if not self._scheme or not separator:
            raise StillsaneError(
                "A login needs both `USER:PASSWORD` and a URL that starts with its scheme.",
                "Write `-u 'USER:PASSWORD'`, and the URL as https://host/path.",
            )
        references = []
        for name, value in (("user", user), ("password", password)):
            encoded = _encode_template(value, safe="!$&'()*+,;=")
            source = f"the login's {name}" + ", percent-encoded" * (encoded != value)
            references.append(self._variables.extract(name, encoded, source))
        return f"{self._scheme}{':'.join(references)}@{self._host}"

    def _convert_fields(self, fields: list[Field]) -> None:
        for field in fields:
            if field.is_fresh_id:
                self._set_value(field, "{{uuid}}")
                self._id_labels.append(field.label)
            elif field.is_credential:
                self._set_value(field, self._extract_field(field, str(field.value)))
            elif isinstance(field.value, str):
                self._set_value(field, self._escape_text(field, field.value))

    def _escape_text(self, field: Field, text: str) -> str:
        if not self._needs_variable(self._variables.remove_references(text)):
            return text
        # A variable holds one line. A probe's `system` holds any text, and is not read as a template.
        if "\n" in text and self._system_prompt is None and not self._has_credential(text):
            self._system_prompt = text
            return "{{system}}"
        return self._extract_field(field, text)

    def _needs_variable(self, literal: str) -> bool:
        return bool(_TEMPLATE_SYNTAX.search(literal)) or self._has_credential(literal)

    def _has_credential(self, literal: str) -> bool:
        """Also searches a URL or JSON text inside `literal`."""
        nested = parse_json_or_text(literal) if literal.startswith(("{", "[")) else None
        return (
            self._variables.redact_secrets(literal) != literal
            or redact_url(literal) != literal
            or any(field.is_credential for field in iter_fields({"body": nested}) if nested is not literal)
        )

    def _extract_field(self, field: Field, value: str) -> str:
        # A variable is inserted into a URL unescaped, so it holds the value in its original encoding.
        if field.location[0] != "body":
            value = self._encode_url_value(field.location, value)
        is_credential = field.is_credential or self._has_credential(field.value)
        is_path = field.location[0] == "path"
        source = f"segment {field.location[1]} of the URL's path" if is_path else f"`{field.label}`"
        return self._variables.extract(
            field.name or str(field.location[0]), value, source, is_credential=is_credential
        )

    def _encode_url_value(self, location: tuple[Any, ...], value: str) -> str:
        """Keep the original encoding of an unchanged value, since a signature may cover it."""
        if location[0] == "path":
            original = self.path.split("/")[location[1]]
            return original if unquote(original) == value else _encode_template(value)
        original = self._parameters[location[1]][2]
        return original if unquote_plus(original) == value else _encode_template(value)

    def _set_value(self, field: Field, value: str) -> None:
        _get_parent(self._document, field.location)[field.location[-1]] = value

    def _build_path(self) -> str:
        path = "/".join(
            self._encode_url_value(("path", index), segment)
            for index, segment in enumerate(self._document["path"])
        )
        parameters = []
        for index, ((name, separator, _), parameter) in enumerate(
            zip(self._parameters, self._document["query"], strict=True)
        ):
            if is_key_like(name):
                name = self._variables.extract("query", name, "a name in the query")
            parameters.append(
                name + separator + self._encode_url_value(("query", index), *parameter.values())
            )
        return f"{path}?{'&'.join(parameters)}" if parameters else path

    def _move_history_to_turns(self, prompt_field: Field) -> list[dict[str, str]]:
        """Where the prompt ends a list of plain messages, replace the earlier ones with `{{turns}}`."""
        location = prompt_field.message_location
        if not location or not isinstance(location[-1], int) or prompt_field.is_history:
            return []
        messages = _get_parent(self._document, location)
        if not all(map(_is_plain_message, messages)):
            return []
        turns = [message for message in messages[:-1] if message["role"] != "system"]
        if any(_TEMPLATE_SYNTAX.search(turn["content"]) for turn in turns):
            return []
        messages[:-1] = [*(message for message in messages[:-1] if message not in turns), "{{turns}}"]
        return turns


def _get_parent(node: Any, location: Location) -> Any:
    for key in location[:-1]:
        node = node[key]
    return node


def _is_plain_message(message: Any) -> bool:
    match message:
        case {"role": "system" | "user" | "assistant", "content": str(), **other_keys}:
            return not other_keys
    return False


def _encode_template(text: str, safe: str = "") -> str:
    """Percent-encode `text`, except for its placeholders and variables."""
    parts = _TEMPLATE_TOKEN.split(text)
    return "".join(part if index % 2 else quote(part, safe=safe) for index, part in enumerate(parts))


def _pop_api_key(headers: dict[str, str], target_type: str) -> dict[str, str | None]:
    """Move the header that carries the key into the `api_key_*` settings."""
    default_header = _KEY_HEADERS.get(target_type, "authorization")
    for name in (default_header, "authorization", "api-key", *_KEY_HEADERS.values()):
        prefix = "Bearer " if name == "authorization" else ""
        if match := re.fullmatch(prefix + VARIABLE.pattern, headers.get(name, "")):
            del headers[name]
            return {"api_key_env": match[1], "api_key_header": name if name != default_header else None}
    return {}


class ModelCall(NamedTuple):
    # The part of the URL's path that belongs to `base_url`.
    base_path: str
    settings: dict[str, Any]
    probe: dict[str, Any]


def parse_model_call(path: str, body: Any) -> ModelCall | None:
    """Return None unless a model target can send the same request."""
    for target_type, suffix, conversation_key in _ENDPOINTS if isinstance(body, dict) else ():
        if (match := re.search(rf"{suffix}/?$", path)) and conversation_key in body:
            return _build_model_call(target_type, match, conversation_key, deepcopy(body))
    return None


def _build_model_call(
    target_type: str, match: re.Match[str], conversation_key: str, body: dict[str, Any]
) -> ModelCall | None:
    if target_type == "openai_embeddings" and not isinstance(body["input"], str):
        return None
    request = read_request({key: body.pop(key) for key in (conversation_key, *_PROBE_KEYS) if key in body})
    if not request or request.trailing_message or request.other_parts or request.has_provider_tools:
        return None
    model = body.pop("model", None) or unquote(match.groupdict().get("model") or "")
    if not isinstance(model, str) or not (model or target_type == "openai_compatible"):
        return None
    settings = {
        "type": target_type,
        "model": model,
        "stream": bool(body.pop("stream", None) or match.groupdict().get("stream")),
        "anthropic_version": body.pop("anthropic_version", None),
    }
    body.pop("stream_options", None)
    for parameters in (body, *(body[key] for key in _PARAMETER_GROUPS if isinstance(body.get(key), dict))):
        if "temperature" in parameters:
            settings["temperature"] = parameters.pop("temperature")
        for key in parameters.keys() & MAX_TOKENS_KEYS:
            settings["max_tokens"] = parameters.pop(key)
            if target_type == "openai_compatible" and key in MAX_TOKENS_KEYS[:2]:
                settings["max_tokens_field"] = key
    settings["extra_body"] = {key: value for key, value in body.items() if value not in (None, {})}
    return ModelCall(match.string[: match.start()], settings, request.to_probe_fields())
