"""Annotated types for config values, with their coercions and validators, including `{{name}}` templates."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from datetime import date, datetime
from typing import Annotated, Any
from unicodedata import normalize
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints, WithJsonSchema

from stillsane.config.document import ConfigValueError, PathSegment, Unquoted
from stillsane.core.errors import StillsaneError
from stillsane.core.json_values import MAX_DEPTH, parse_path
from stillsane.core.names import find_closest_name, suggest_name
from stillsane.core.regex import compile_pattern
from stillsane.redaction.patterns import VARIABLE, VARIABLE_NAME, format_key, is_key_like

_DATE_FORMATS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y"),
    *("%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%d-%b-%Y", "%d-%b-%y"),
)
_MIDNIGHT = re.compile(r"[ T]0?0:00(:00)?Z?$")

PLACEHOLDER = re.compile(r"\{\{\s*+([^{}]*)\}\}")
_FIRST_ATTACHMENT_PLACEHOLDERS = (
    "attachment",
    "attachment.name",
    "attachment.media_type",
    "attachment.data_url",
)
BUILT_IN_PLACEHOLDERS = ("prompt", "system", "turns", "uuid", "attachments", *_FIRST_ATTACHMENT_PLACEHOLDERS)

_FOREIGN_VARIABLE_SYNTAX = re.compile(r"(?:\$?(?:process\.)?env|secrets|vars)[.: ]\s*(\w+)")
_STRING_OR_PLACEHOLDER = re.compile(rf'"(?:[^"\\]|\\.)*+"?|{PLACEHOLDER.pattern}')
_IN_SINGLE_BRACES = re.compile(r"(?<![{$])\{([\w-]+)\}")
_JSON_START = re.compile(r'\s*(\[\s*)*(\{\s*"|\[\s*["{])')

Scalar = str | float | bool

# The runner's own credentials and the Action's inputs, which include the GitHub token.
_RESERVED_PREFIXES = ("ACTIONS_", "INPUT_")
_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_BUILT_IN_EMBEDDERS = ("minilm", "hashing")
_SIGNAL_TYPO_CUTOFF = 0.85


def parse_date(raw_value: Any) -> date:
    """Accept any locale's field order, provided that the date is unambiguous."""
    text = _MIDNIGHT.sub("", str(raw_value).strip())
    candidates = set()
    for date_format in _DATE_FORMATS:
        with suppress(ValueError):
            candidates.add(datetime.strptime(text, date_format).date())
            if date_format.startswith("%Y"):
                break
    if len(candidates) > 1:
        either = " or ".join(map(str, sorted(candidates)))
        raise ConfigValueError(
            f"{text} could be {either}.", "Write the one that you mean, with the year first."
        )
    if not candidates:
        spreadsheet_fix = " In a spreadsheet, format the cell as a date." * text.isdecimal()
        raise ConfigValueError(
            f"`{format_key(text)}` is not a date.", f"Write it like 2027-03-31.{spreadsheet_fix}"
        )
    return candidates.pop()


def parse_count(raw_value: Any) -> Any:
    """Remove thousands separators. A count has no decimals, so `1.500` and `1,500` are both 1500."""
    if isinstance(raw_value, str) and re.fullmatch(r"[1-9]\d{0,2}([.,'’\s]\d{3})+", raw_value):
        return re.sub(r"\D", "", raw_value)
    return raw_value


def parse_fraction(raw_value: Any) -> Any:
    if not isinstance(raw_value, str) or not (
        parts := re.fullmatch(r"(\d*[.,]?\d+)\s*(%?)", raw_value.strip())
    ):
        return raw_value
    fraction = float(parts[1].replace(",", ".")) / (100 if parts[2] else 1)
    if fraction > 1:
        raise ConfigValueError(f"{raw_value} is more than 100%.", "Write it like 0.9 or 90%.")
    return fraction


_UNITS = {
    0.001: "ms msec millisecond milliseconds",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3_600: "h hr hrs hour hours",
    86_400: "d day days",
    604_800: "w week weeks",
}
_SECONDS = {unit: seconds for seconds, units in _UNITS.items() for unit in units.split()}
_NUMBER = r"[0-9]{1,9}(?:\.[0-9]+)?"
_PART = rf"({_NUMBER}) *([a-z]+) *"


def parse_duration(text: str) -> float:
    """Return the seconds in `90s`, `24h`, `1h 30m` or `7 days`. A bare number is seconds."""
    normalized = text.strip().lower()
    if re.fullmatch(_NUMBER, normalized):
        return float(normalized)
    parts = re.findall(_PART, normalized) if re.fullmatch(f"(?:{_PART})+", normalized) else []
    if not parts or any(unit not in _SECONDS for _, unit in parts):
        raise StillsaneError(f"`{text}` is not a duration.", "Write it like 90s, 30m, 24h or 7d.")
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def iter_strings(template: Any) -> Iterator[str]:
    if isinstance(template, dict):
        template = [*template, *template.values()]
    if isinstance(template, list):
        for item in template:
            yield from iter_strings(item)
    elif isinstance(template, str):
        yield template


def find_placeholders(template: Any) -> list[str]:
    return [name.strip() for text in iter_strings(template) for name in PLACEHOLDER.findall(text)]


def parse_placeholder(template: Any) -> str | None:
    """Return the name if `template` is exactly one placeholder."""
    match = PLACEHOLDER.fullmatch(template) if isinstance(template, str) else None
    return match[1].strip() if match else None


def check_placeholders(template: Any, known: Collection[str], *at: PathSegment) -> None:
    for name in find_placeholders(template):
        if name in known:
            continue
        if variable := _FOREIGN_VARIABLE_SYNTAX.fullmatch(name):
            fix = f"For an environment variable, write `${{{format_key(variable[1])}}}`."
        elif name in BUILT_IN_PLACEHOLDERS:
            fix = "It belongs in the `body` or `path` of an `http` target."
        else:
            fix = (
                f"{suggest_name(name, known)} Any other name must come from the `save` of an earlier "
                "request. To send it as text, put it in the probe's `system` or in a variable."
            )
        raise ConfigValueError(f"Nothing fills `{{{{{format_key(name)}}}}}` here.", fix, *at)


def check_braces(path: str, known: Collection[str], *at: PathSegment) -> None:
    """Reject `/jobs/{job}`, as API docs write it, which would be sent literally."""
    for name in _IN_SINGLE_BRACES.findall(path):
        if name in known:
            raise ConfigValueError(f"`{{{name}}}` would be sent as text.", f"Write `{{{{{name}}}}}`.", *at)


def parse_json_body(raw_step: Any) -> Any:
    """Parse a `body` that is a JSON string, so that substituted values are escaped exactly once."""
    if not isinstance(raw_step, dict) or not isinstance(body := raw_step.get("body"), str):
        return raw_step
    headers = raw_step.get("headers")
    declared = get_content_type(headers) if isinstance(headers, dict) else ""
    if not _JSON_START.match(body) or (declared and not re.search(r"[/+]json", declared)):
        return raw_step
    quoted = _STRING_OR_PLACEHOLDER.sub(
        lambda match: match[0] if match[1] is None else json.dumps(match[0]), body
    )
    try:
        return {**raw_step, "body": json.loads(quoted, strict=False)}
    except (ValueError, RecursionError) as error:
        raise ConfigValueError(
            f"`body` starts like JSON, and is not valid JSON: {getattr(error, 'msg', 'it is too large')}.",
            "Correct it, or write it as YAML. To send it as text, add the header `Content-Type: text/plain`.",
            "body",
        ) from None


def get_content_type(headers: dict[str, Any]) -> str:
    return next((str(value).lower() for name, value in headers.items() if name.lower() == "content-type"), "")


def _parse_or_raise[T](parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except StillsaneError as error:
        raise ConfigValueError(error.problem, error.fix) from None


def validate_with(parse: Callable[[str], object]) -> AfterValidator:
    def validate(text: str) -> str:
        _parse_or_raise(parse, text)
        return text

    return AfterValidator(validate)


def _to_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def accept_single_item(item: Any) -> BeforeValidator:
    return BeforeValidator(_to_list, json_schema_input_type=list[item] | item)


def _split_names(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) else value


def to_json_value(value: Any, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise ConfigValueError(f"Values are nested more than {MAX_DEPTH} deep.", "Flatten them.")
    if isinstance(value, dict):
        return {to_json_value(key): to_json_value(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [to_json_value(item, depth + 1) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        raise ConfigValueError(f"{value} is not a valid JSON number.", "Write a number.")
    if isinstance(value, Unquoted):
        return value.as_json()
    return _check_encodable(value) if isinstance(value, str) else value


def _check_encodable(text: str) -> str:
    if re.search(r"[\ud800-\udfff]", text):
        raise ConfigValueError(
            "The text contains an unpaired `\\u` surrogate.", "Write the character itself."
        )
    return text


def _normalize_name(name: str) -> str:
    if re.search(r"[\x00-\x1f\x7f-\x9f]", name):
        raise ConfigValueError(
            "A name cannot contain a line break or a control character.", "Write it on one line."
        )
    return normalize("NFC", name)


def check_embedder(name: str) -> str:
    if name not in _BUILT_IN_EMBEDDERS and "/" not in name:
        fix = f"{suggest_name(name, _BUILT_IN_EMBEDDERS)} A fastembed model is written `owner/name`."
        raise ConfigValueError(f"Unknown embedder `{name}`.", fix)
    return name


def _reject_variables(text: str) -> str:
    if VARIABLE.search(text):
        raise ConfigValueError(
            "`${...}` is expanded in URLs, headers and `body` only.", "Write the value itself."
        )
    return text


def check_variable_name(name: str) -> None:
    if not VARIABLE_NAME.fullmatch(name) or is_key_like(name):
        raise StillsaneError(
            "Expected the name of an environment variable, but the value looks like a key.",
            "Put the key in a variable, and write its name here, such as PROVIDER_API_KEY. "
            "If the key was committed, replace it.",
        )
    if name.upper().startswith(_RESERVED_PREFIXES):
        raise StillsaneError(
            f"{name} belongs to the GitHub Actions runner, and a config may not read it.",
            f"Use a variable whose name does not start with {' or '.join(_RESERVED_PREFIXES)}.",
        )


def _strip_variable_syntax(name: str) -> str:
    return name.strip().removeprefix("$").removeprefix("{").removesuffix("}")


def _validate_template(text: str) -> str:
    for name in VARIABLE.findall(text):
        _parse_or_raise(check_variable_name, name)
    literal = VARIABLE.sub("", text)
    if "${" in literal or re.search(r"(^|[\s/=])\$[A-Z][A-Z_0-9]+($|[\s/&])", literal):
        raise ConfigValueError("Unsupported variable syntax.", "Write `${NAME}`, with nothing more.")
    if re.search(r"[\x00-\x1f\x7f]", text.strip()):
        raise ConfigValueError(
            "A URL or header cannot contain a line break or a control character.", "Remove it."
        )
    return text.strip()


def _validate_body(body: Any) -> Any:
    for text in iter_strings(body):
        for name in VARIABLE.findall(text):
            _parse_or_raise(check_variable_name, name)
        if re.fullmatch(r"\$[A-Z][A-Z_0-9]+", text) or re.search(r"\$\{\w+:?[-?=]|\$\{env[.:]", text):
            raise ConfigValueError("Unsupported variable syntax.", "Write `${NAME}`, with nothing more.")
    return body


def _validate_url(url: str) -> str:
    """The error never quotes the URL, since a webhook's path is a secret."""
    if not VARIABLE.match(url) and not is_http_url(VARIABLE.sub("1", url)):
        raise ConfigValueError(
            "The value is not a valid HTTP URL.", "Write it in full, starting with https:// or http://."
        )
    return url


def is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _validate_header_name(name: str) -> str:
    if not _HEADER_NAME.fullmatch(name) or is_key_like(name):
        raise ConfigValueError(
            f"`{format_key(name)}` is not a header name.", "Write each header as `Name: value`."
        )
    return name


def _require_ascii(value: str) -> str:
    if not value.isascii():
        raise ConfigValueError(
            "A header value must be ASCII.", "Look for a curly quote or an accented letter."
        )
    return value


def _validate_key_prefix(prefix: str) -> str:
    if is_key_like(prefix) or VARIABLE.search(prefix) or not prefix.isprintable():
        raise ConfigValueError(
            "Expected only the text before the key, such as `Bearer `.", "Name the key in `api_key_env`."
        )
    return _require_ascii(prefix)


def _validate_ignore_entry(entry: str) -> str:
    # Imported late, because it loads NumPy.
    from stillsane.signals.registry import SIGNALS

    if entry in SIGNALS:
        return entry
    same_kind = [name for name, signal in SIGNALS.items() if signal.kind == entry]
    if suggestion := ", ".join(same_kind) or find_closest_name(entry, SIGNALS, cutoff=_SIGNAL_TYPO_CUTOFF):
        raise ConfigValueError(
            f"`{entry}` is not a signal.",
            f"Did you mean `{suggestion}`? For a JSON field of that name, write `$.{entry}`.",
        )
    _parse_or_raise(parse_path, entry)
    return entry


def _parse_seconds(value: Any) -> Any:
    return _parse_or_raise(parse_duration, value) if isinstance(value, str) else value


_ANY_SCALAR = WithJsonSchema({"type": ["string", "number", "boolean"]})

Text = Annotated[str, AfterValidator(_check_encodable), _ANY_SCALAR]
Name = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1, max_length=500),
    AfterValidator(_normalize_name),
    _ANY_SCALAR,
]
Setting = Annotated[Name, AfterValidator(_reject_variables)]
Embedder = Annotated[Setting, AfterValidator(check_embedder)]
split_at_commas = BeforeValidator(_split_names, json_schema_input_type=list[Scalar] | Scalar)
Names = Annotated[list[Name], split_at_commas]
Phrases = Annotated[list[Annotated[str, Field(min_length=1)]], accept_single_item(Scalar)]
Json = Annotated[Any, BeforeValidator(to_json_value)]
Body = Annotated[Json, AfterValidator(_validate_body)]
JsonObject = Annotated[dict[str, Any], BeforeValidator(to_json_value)]
JsonPath = Annotated[str, validate_with(parse_path)]
Ignored = Annotated[Name, AfterValidator(_validate_ignore_entry)]
Pattern = Annotated[str, Field(min_length=1), validate_with(compile_pattern)]
Seconds = Annotated[
    float, Field(ge=0), BeforeValidator(_parse_seconds), WithJsonSchema({"type": ["number", "string"]})
]
VariableName = Annotated[str, AfterValidator(_strip_variable_syntax), validate_with(check_variable_name)]
Template = Annotated[str, AfterValidator(_validate_template)]
Url = Annotated[Template, AfterValidator(_validate_url)]
HeaderName = Annotated[str, AfterValidator(_validate_header_name)]
HeaderValue = Annotated[Text, AfterValidator(_validate_template), AfterValidator(_require_ascii)]
KeyPrefix = Annotated[str, AfterValidator(_validate_key_prefix)]
