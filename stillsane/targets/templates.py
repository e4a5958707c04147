"""Fills a request's placeholders and variables, for one sample, and encodes it."""

import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote, urlencode
from uuid import uuid4

from stillsane.config.document import Attachment
from stillsane.config.schema.fields import (
    BUILT_IN_PLACEHOLDERS,
    PLACEHOLDER,
    find_placeholders,
    parse_placeholder,
)
from stillsane.config.schema.probe import Probe
from stillsane.core.json_values import to_text
from stillsane.http.request import Request
from stillsane.redaction.patterns import VARIABLE
from stillsane.targets.base import Json, build_data_url, build_history, encode_base64, encode_json, join_url
from stillsane.targets.providers.openai_chat import build_message

_VARIABLE_OR_PLACEHOLDER = re.compile(f"{VARIABLE.pattern}|{PLACEHOLDER.pattern}")
_LIST_PLACEHOLDERS = ("turns", "attachments")
_FIRST_ATTACHMENT_GETTERS: dict[str, Callable[[Attachment], str]] = {
    "attachment": encode_base64,
    "attachment.name": lambda file: file.name,
    "attachment.media_type": lambda file: file.media_type,
    "attachment.data_url": build_data_url,
}


class Placeholders:
    """Expands the template in one pass, so placeholders inside a prompt or a response stay literal."""

    def __init__(self, probe: Probe, get_variable: Callable[[str], str]) -> None:
        self.probe = probe
        self.saved: dict[str, Any] = {}
        self._get_variable = get_variable

    @property
    def uuid(self) -> str:
        """Stored in `saved`, so that it is redacted if an answer repeats it."""
        if "uuid" not in self.saved:
            self.saved["uuid"] = str(uuid4())
        return str(self.saved["uuid"])

    def get_value(self, name: str) -> Any:
        if name in _FIRST_ATTACHMENT_GETTERS:
            return _FIRST_ATTACHMENT_GETTERS[name](self.probe.files[0]) if self.probe.files else None
        match name:
            case "prompt":
                return self.probe.prompt
            case "system":
                return self.probe.system or ""
            case "turns":
                return self.build_turns()
            case "attachments":
                return [serialize_attachment(file) for file in self.probe.files]
            case "uuid":
                return self.uuid
        return self.saved.get(name)

    def build_turns(self) -> list[Json]:
        return [build_message(turn) for turn in build_history(self.probe)]

    def can_fill(self, template: Any) -> bool:
        """Return False if `template` uses a value that has not been saved yet."""
        return all(
            name in self.saved or name in BUILT_IN_PLACEHOLDERS for name in find_placeholders(template)
        )

    def fill(self, template: Any) -> Any:
        if isinstance(template, dict):
            # A request may use its own `save`, which has no value until the first turn has been answered.
            return {
                self.fill_text(key): self.fill(value)
                for key, value in template.items()
                if not parse_placeholder(value) or self.can_fill(value)
            }
        if isinstance(template, list):
            parts = (
                self.fill(child) if parse_placeholder(child) in _LIST_PLACEHOLDERS else [self.fill(child)]
                for child in template
            )
            return [item for part in parts for item in part]
        if name := parse_placeholder(template):
            return self.get_value(name)
        return self.fill_text(template) if isinstance(template, str) else template

    def fill_text(self, template: str, escape: Callable[[str], str] = str) -> str:
        """A variable is not escaped, since it may hold a whole URL."""
        return _VARIABLE_OR_PLACEHOLDER.sub(
            lambda match: (
                self._get_variable(match[1])
                if match[1]
                else escape(to_text(self.get_value(match[2].strip())))
            ),
            template,
        )

    def fill_url(self, template: str) -> str:
        return self.fill_text(template, _percent_encode)

    def fill_headers(self, templates: Mapping[str, str]) -> dict[str, str]:
        """Omit any header that uses a value that has not been saved yet."""
        return {
            name.lower(): self.fill_text(value).strip()
            for name, value in templates.items()
            if self.can_fill(value)
        }

    def build_request(self, method: str, url: str, template: Any, content_type: str) -> Request:
        if "multipart/form-data" in content_type and isinstance(template, dict):
            return Request(url, *self._encode_multipart(template, method))
        if parse_placeholder(template) == "attachment" and self.probe.files:
            file = self.probe.files[0]
            return Request(url, file.data, method, {"content-type": content_type or file.media_type})
        if (body := self.fill(template)) is None:
            return Request(url, None, method)
        if method == "GET":
            return Request(join_url(url, f"?{_encode_form(body)}"), None, method)
        if "x-www-form-urlencoded" in content_type:
            content = _encode_form(body).encode()
        elif isinstance(body, str) and "json" not in content_type:
            content, content_type = body.encode(errors="replace"), content_type or "text/plain; charset=utf-8"
        else:
            content = encode_json(body)
        return Request(url, content, method, {"content-type": content_type} if content_type else {})

    def _encode_multipart(self, template: Json, method: str) -> tuple[bytes, str, dict[str, str]]:
        import httpx

        parts: list[tuple[str, Any]] = []
        for name, value in template.items():
            if parse_placeholder(value) in ("attachment", "attachments"):
                parts += [(name, (file.name, file.data, file.media_type)) for file in self.probe.files]
            else:
                parts.append((name, (None, to_text(self.fill(value)).encode(errors="replace"))))
        encoded = httpx.Request(method, "/", files=parts)
        return encoded.read(), method, {"content-type": encoded.headers.get("content-type", "")}


def serialize_attachment(file: Attachment) -> Json:
    return {"name": file.name, "media_type": file.media_type, "data": encode_base64(file)}


def _percent_encode(text: str) -> str:
    return quote(text, safe="", errors="replace")


def _encode_form(body: Any) -> str:
    if not isinstance(body, dict):
        return _percent_encode(to_text(body))
    return urlencode({name: to_text(value) for name, value in body.items()}, errors="replace")
