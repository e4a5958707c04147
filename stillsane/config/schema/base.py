"""The base class of the config models, and the translation of pydantic's errors."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from stillsane.config.document import ConfigError, ConfigValueError, find_line, is_null
from stillsane.core.names import suggest_name
from stillsane.redaction.patterns import format_key


class ConfigModel(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        defer_build=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _read(cls, raw_value: Any) -> Any:
        raw_value = cls.expand_shorthand(raw_value)
        if not isinstance(raw_value, dict):
            return raw_value
        for key in raw_value:
            if key not in list_keys(cls):
                raise cls.build_unknown_key_error(key)
        return {key: value for key, value in raw_value.items() if not cls.is_unset(key, value)}

    @classmethod
    def expand_shorthand(cls, raw_value: Any) -> Any:
        return raw_value

    @classmethod
    def is_unset(cls, key: str, value: Any) -> bool:
        return is_null(value)

    @classmethod
    def build_unknown_key_error(cls, key: str) -> ConfigValueError:
        return build_unknown_name_error("key", key, list_keys(cls))


@cache
def list_keys(section: type[ConfigModel]) -> tuple[str, ...]:
    """Return the keys that a file may use, including aliases."""
    return tuple(
        str(key)
        for name, field in section.model_fields.items()
        for key in getattr(field.validation_alias, "choices", [name])
        if not field.exclude
    )


def build_unknown_name_error(kind: str, key: str, known: Iterable[str]) -> ConfigValueError:
    if not key.isprintable():
        fix = "Retype the line: it contains a no-break space or an invisible character."
    else:
        fix = "Put a space after the colon." if ":" in key else suggest_name(key, known)
    return ConfigValueError(f"Unknown {kind} `{format_key(key)}`.", fix, key)


_MAPPING = ("a mapping", "Write it as `key: value` lines, with a space after each colon.")
# Maps a prefix of pydantic's error type to the expected type and the fix.
_EXPECTED_TYPES = {
    "string_type": ("text", "Put it in quotes if it starts with a bracket or a brace, or holds `: `."),
    "string_unicode": ("valid Unicode", "Write the character itself, not half of a `\\u` surrogate pair."),
    "int_": ("a whole number", "Write digits only."),
    "float_": ("a number", "Write it like 0.5, with no unit or separator."),
    "finite_": ("a number", "Write it like 0.5."),
    "bool_": ("true or false", "Write one of them."),
    "list_": ("a list", "Start each item with `- `."),
    "dict_": _MAPPING,
    "model_": _MAPPING,
    "union_tag": _MAPPING,
}
_UNION_FIXES = {
    "valid_json": "Write true, false or strict.",
    "semantic_similarity": "Write auto, or a number from 0.5 to 1.",
}


def validate_document[S: ConfigModel](section: type[S], document: Any, path: Path, first_line: int = 1) -> S:
    try:
        return section.model_validate(document)
    except ValidationError as validation_error:
        error = validation_error.errors(include_url=False)[0]
    value_error = _translate_error(error)
    line = find_line(document, (*error["loc"], *value_error.at), first_line)
    raise ConfigError(path, line, value_error.problem, value_error.fix)


def _translate_error(error: ErrorDetails) -> ConfigValueError:
    """Values are quoted through `format_key`, and only for choices and ranges: one may be an API key."""
    segments = error["loc"]
    # pydantic puts a target's type after its index.
    keys = [
        segment
        for segment in (segments[:2] + segments[3:] if segments[:1] == ("targets",) else segments)
        if isinstance(segment, str)
    ]
    context, kind = error.get("ctx", {}), error["type"]
    name = f"`{format_key(keys[-1])}`" if keys else "The top level"
    if error["loc"] and isinstance(error["loc"][-1], int) and keys:
        name = f"Each item of {name}"

    is_scalar = isinstance(error["input"], str | int | float)
    value = f"`{format_key(str(error['input']))}`" if is_scalar else "a list or a mapping"
    if isinstance(value_error := context.get("error"), ConfigValueError):
        is_about_value = not value_error.at and not isinstance(error["input"], dict) and "[key]" not in keys
        if is_about_value and keys:
            return ConfigValueError(f"`{format_key(keys[-1])}`: {value_error.problem}", value_error.fix)
        return value_error
    if union_key := next((key for key in keys if key in _UNION_FIXES), None):
        return ConfigValueError(f"`{union_key}` cannot be {value}.", _UNION_FIXES[union_key])
    if kind == "missing":
        return ConfigValueError(
            f"{name} is missing.", "Add it, and check the indentation of the lines below."
        )
    if kind == "extra_forbidden":
        return ConfigValueError(f"{name} is another name for a key that is already set.", "Keep one of them.")
    if kind == "literal_error":
        choices = re.findall(r"'([\w-]+)'", context["expected"])
        return ConfigValueError(f"{name} cannot be {value}.", suggest_name(str(error["input"]), choices))
    if kind in ("too_short", "string_too_short"):
        return ConfigValueError(f"{name} must not be empty.", "Fill it in, or remove it.")
    for start, (expected, fix) in _EXPECTED_TYPES.items():
        if kind.startswith(start):
            return ConfigValueError(f"{name} must be {expected}.", fix)
    return ConfigValueError(
        f"{name} is out of range: {value}.", re.sub(r"^\w+ should", "It must", error["msg"]) + "."
    )
