"""Redacts secrets in what a server returns, and in the requests that a baseline stores."""

import json
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from stillsane.core.regex import PATTERN_TIMEOUT_S, compile_pattern
from stillsane.redaction.masking import REDACTION_MARKER, Span, mask_spans
from stillsane.redaction.patterns import (
    VARIABLE,
    find_credentials,
    has_credential,
    has_credential_label,
    is_secret_field,
    is_secret_header,
    match_secret_name,
)

TIMEOUT_MARKER = "[withheld: a `redact` pattern took too long on this text]"
# Config keys whose value is free-form data for the target.
BODY_KEYS = ("body", "extra_body", "command")

_MIN_SECRET_LENGTH = 4
_MAX_CACHED_LENGTH = 2000
_HTML_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;", "'": "&#x27;"})
_USER_INFO = r"(?<=://)[^/?#]+(?=@)"
_QUERY_PARAMETER = r"(?<=[?&])([^?=&#]+)=([^&#]+)"
# A field of a body that is written as text: `name=value`, `<name>value</name>` or `name: "value"`.
_TEXT_FIELD = (
    r"(?<![\w.-])(?P<name>[\w.-]{1,80}+)(?:(?:\]?=|\"?: ?)(?P<quote>[\"'])|(?P<tag>>)|\]?=)"
    r"(?P<value>(?(quote)(?:(?!(?P=quote)).)+|(?(tag)[^<]{1,2000}+(?=</)|[^&\s]+)))"
)


class Redactor:
    """Redacts registered secrets, anything in the format of a credential, and matches of `patterns`."""

    def __init__(self, patterns: Collection[str] = ()) -> None:
        self.patterns = patterns
        # Both lists are append-only, so that threads can share them.
        self._secrets: list[str] = []
        self._short_secrets: list[str] = []
        # Short answers and model ids repeat.
        self._redact_cached = lru_cache(maxsize=1024)(self._redact)

    def add_secret(self, secret: str) -> None:
        if len(secret := secret.strip()) >= _MIN_SECRET_LENGTH:
            secrets = self._secrets if is_distinctive(secret) else self._short_secrets
            secrets += [encoded for encoded in _list_encodings(secret) if encoded not in secrets]
            self._redact_cached.cache_clear()

    def redact_secrets(self, text: str) -> str:
        """Redact only registered secrets, since a pattern could match the fixed text of a report."""
        has_secret = any(secret in text for secret in self._secrets)
        return mask_spans(text, self._find_secrets) if has_secret else text

    def redact_text(self, text: str, patterns: Collection[str] | None = None) -> str:
        """Redact text from a model or a server. `patterns` replaces `self.patterns`."""
        redact = self._redact_cached if len(text) <= _MAX_CACHED_LENGTH else self._redact
        return redact(text, tuple(self.patterns if patterns is None else patterns))

    def _redact(self, text: str, patterns: Collection[str]) -> str:
        has_secret = any(secret in text for secret in (*self._secrets, *self._short_secrets))
        if not (patterns or has_secret or has_credential(text)):
            return text
        compiled = [compile_pattern(pattern) for pattern in patterns]
        remaining_s = PATTERN_TIMEOUT_S * len(compiled)

        def find_spans(part: str) -> list[Span]:
            nonlocal remaining_s
            spans = [*self._find_secrets(part), *self._find_short_secrets(part), *find_credentials(part)]
            start_time = time.thread_time()
            for pattern in compiled:
                spans += (match.span() for match in pattern.finditer(part, timeout=max(remaining_s, 0)))
            remaining_s -= time.thread_time() - start_time
            return spans

        try:
            return mask_spans(text, find_spans)
        except TimeoutError:
            return TIMEOUT_MARKER

    def _find_secrets(self, text: str) -> Iterator[Span]:
        for secret in self._secrets:
            end = 0
            while (start := text.find(secret, end)) >= 0:
                yield start, (end := start + len(secret))

    def _find_short_secrets(self, text: str) -> Iterator[Span]:
        for secret in filter(text.__contains__, self._short_secrets):
            for match in re.finditer(rf"(?<!\w){re.escape(secret)}(?!\w)", text):
                if has_credential_label(text, match.start()):
                    yield match.span()


def build_redactor(values: Iterable[str]) -> Callable[[str], str]:
    """Return a function that redacts only `values`, such as those of one sample's session."""
    redactor = Redactor()
    for value in values:
        redactor.add_secret(value)
    return redactor.redact_secrets


def is_distinctive(secret: str) -> bool:
    """Return False for a value such as `none` or `1234`, which also occurs in answers by coincidence."""
    return len(secret) >= 8 or (len(secret) >= 6 and not secret.isalpha() and not secret.isdigit())


def _list_encodings(secret: str) -> set[str]:
    """Return `secret` as a server may echo it: in JSON, a URL, a form, HTML or a Python traceback."""
    in_json = json.dumps(secret)[1:-1]
    return {
        *(secret, unquote(secret), secret.translate(_HTML_ESCAPES), repr(secret)[1:-1]),
        *(in_json, in_json.replace("/", r"\/"), json.dumps(secret, ensure_ascii=False)[1:-1]),
        # Go's JSON encoder also escapes HTML characters.
        re.sub("[&<>]", lambda match: f"\\u{ord(match[0]):04x}", in_json),
        *(encode(secret, safe="", errors="surrogateescape") for encode in (quote, quote_plus)),
    }


def is_url_field(name: str) -> bool:
    return name == "path" or name.endswith("_url")


def find_url_logins(url: str) -> list[str]:
    """Return each `user:password` of `url`."""
    return re.findall(_USER_INFO, url)


def find_url_secrets(url: str) -> Iterator[str]:
    yield from (login.split(":", 1)[-1] for login in find_url_logins(url))
    yield from (value for name, value in re.findall(_QUERY_PARAMETER, url) if match_secret_name(name))


def find_body_secrets(name: str, text: str) -> list[Span]:
    """Return the spans of the secrets in `text`, the value of the body field `name`."""
    if is_secret_field(name, text):
        return [(0, len(text))]
    return find_credentials(text) + [
        match.span("value")
        for match in re.finditer(_TEXT_FIELD, text)
        if is_secret_field(match["name"], match["value"]) and not re.match(r"\$\{|\{\{", match["value"])
    ]


def iter_named_items(items: Iterable[Any], name: str) -> Iterator[tuple[str, Any]]:
    """Yield each item with the name of its list, or with the `--option` that precedes it."""
    option: str | None = None
    for item in items:
        is_option = isinstance(item, str) and item.startswith("-")
        yield (option if option and not is_option else name), item
        option = item.lstrip("-") if is_option and "=" not in item else None


def redact_request(request: Mapping[str, Any]) -> dict[str, Any]:
    """Also applied to a stored request, in which an earlier release may have recognised fewer secrets."""
    redacted = {key: _redact_value(value, key, in_body=False) for key, value in request.items()}
    for step in (redacted, *redacted.get("setup", ()), redacted.get("poll", {})):
        headers = step.pop("headers", {})
        if retained := {name: value for name, value in headers.items() if not is_secret_header(name, "")}:
            step["headers"] = retained
    return redacted


def redact_body(body: Any) -> Any:
    return _redact_value(body, "", in_body=True)


def redact_url(url: str) -> str:
    def redact_literal(value: str) -> str:
        return value if VARIABLE.fullmatch(value) else REDACTION_MARKER

    url = re.sub(_USER_INFO, lambda match: ":".join(map(redact_literal, match[0].split(":", 1))), url)
    return re.sub(
        _QUERY_PARAMETER,
        lambda match: f"{match[1]}={redact_literal(match[2])}" if match_secret_name(match[1]) else match[0],
        url,
    )


def _redact_value(value: Any, name: str, *, in_body: bool) -> Any:
    in_body = in_body or name in BODY_KEYS
    if isinstance(value, dict):
        return {key: _redact_value(item, key, in_body=in_body) for key, item in value.items()}
    if isinstance(value, list):
        return [_redact_value(item, key, in_body=in_body) for key, item in iter_named_items(value, name)]
    if in_body and type(value) in (str, int) and is_secret_field(name, str(value)):
        return REDACTION_MARKER
    if not isinstance(value, str):
        return value
    return _redact_string(redact_url(value) if not in_body and is_url_field(name) else value, in_body)


@lru_cache(maxsize=256)
def _redact_string(text: str, in_body: bool) -> str:
    if in_body:
        return mask_spans(text, lambda part: find_body_secrets("", part))
    return mask_spans(text, find_credentials) if has_credential(text) else text
