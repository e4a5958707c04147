"""Finds the JSON in an answer, and flattens it into fields."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, Literal, NamedTuple, NoReturn

from stillsane.core.json_values import MAX_DEPTH, exceeds_depth

# A failed attempt can read the whole answer, so attempts are limited to keep the search linear.
MAX_ATTEMPTS = 20
# The minimum length of an embedding whose components are within ±1, and of any other.
MIN_VECTOR_LENGTH, MIN_UNSCALED_VECTOR_LENGTH = 8, 64
MAX_ITEM_NAME_LENGTH = 60

_FENCED = re.compile(r"(`{3,9}|~{3,9})[\w-]{0,20}(.*)\1", re.DOTALL)
_NAME_KEY = re.compile(r"(?i:name|title|label|key|sku|code)$")
_SCALAR_START = re.compile(r'[-\d"`~]|true|false|null')
# Not `[1]` or `{}`: in prose those are citations and code.
_CONTAINER_START = re.compile(r'\{\s*"|\[\s*["{]')


class JsonMatch(NamedTuple):
    value: Any
    wrapping: Literal["bare", "fenced", "prose"]
    prefix: str = ""
    suffix: str = ""


class Vector(tuple[float, ...]):
    """An embedding, which is compared as a whole by its angle."""


class Field(NamedTuple):
    """A node of a JSON document, other than a non-empty object."""

    # `items.*.price`, which is the same for every item of a list.
    path: str
    # `items["laptop"].price` if the items have names, and otherwise `items.0.price`.
    location: str
    value: Any


def _parse_float(text: str) -> int | float:
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 1e15 else number


def _reject_constant(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_DECODER = json.JSONDecoder(parse_float=_parse_float, parse_constant=_reject_constant)
_ENCODER = json.JSONEncoder(sort_keys=True, ensure_ascii=False)


def find_json(text: str) -> JsonMatch | None:
    text = text.strip()
    if not ("{" in text or "[" in text or _SCALAR_START.match(text)):
        return None
    fence = _FENCED.fullmatch(text)
    body = fence[2].strip() if fence else text
    try:
        match: JsonMatch | None = JsonMatch(_DECODER.decode(body), "fenced" if fence else "bare")
    except ValueError, RecursionError:
        match = _search_prose(text)
    # Deeper JSON is compared as plain text, so that nothing has to recurse into it.
    return match if match and not exceeds_depth(match.value, MAX_DEPTH) else None


def _search_prose(text: str) -> JsonMatch | None:
    resume_index = 0
    for start in islice(_CONTAINER_START.finditer(text), MAX_ATTEMPTS):
        if start.start() < resume_index:
            continue
        try:
            value, end = _DECODER.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            # A valid object inside invalid JSON is not the answer's JSON.
            resume_index = error.pos
        except ValueError, RecursionError:
            return None
        else:
            return JsonMatch(value, "prose", text[: start.start()], text[end:])
    return None


def to_canonical_json(value: Any) -> str:
    """Serialise `value` so that spacing and key order have no effect."""
    return _ENCODER.encode(value).encode("utf-8", "backslashreplace").decode()


def flatten_json(value: Any, path: str = "", location: str = "") -> Iterator[Field]:
    if isinstance(value, dict) and value:
        for key, child in value.items():
            step = key if key.isidentifier() else to_canonical_json(key)[1:-1]
            yield from flatten_json(child, _join_path(path, step), _join_path(location, step))
    elif isinstance(value, list) and _is_vector(value):
        yield Field(path, location, Vector(value))
    else:
        yield Field(path, location, value)
        if isinstance(value, list):
            names = list_item_names(value)
            for index, child in enumerate(value):
                child_location = f"{location}[{names[index]}]" if names else _join_path(location, str(index))
                yield from flatten_json(child, _join_path(path, "*"), child_location)


def list_item_names(items: list[Any]) -> list[str]:
    """Return the JSON text of the field that identifies each item, or [] if the items have none."""
    if not items or not all(isinstance(item, dict) for item in items):
        return []
    # Without a conventional name, the first field usually identifies an item.
    for key in ("name", "title", "id", *sorted(filter(_NAME_KEY.search, items[0])), *list(items[0])[:1]):
        names = [item.get(key) for item in items]
        is_name = all(
            (isinstance(name, str) and len(name) <= MAX_ITEM_NAME_LENGTH)
            or (key == "id" and type(name) is int)
            for name in names
        )
        if is_name and len(set(names)) == len(names):
            return list(map(to_canonical_json, names))
    return []


def _join_path(path: str, step: str) -> str:
    return f"{path}.{step}" if path else step


def _is_vector(items: list[Any]) -> bool:
    """Prices and counts have one sign, and an embedding has both."""
    if len(items) < MIN_VECTOR_LENGTH or not set(map(type, items)) <= {int, float}:
        return False
    bound = 1e15 if len(items) >= MIN_UNSCALED_VECTOR_LENGTH else 1
    return bool(-bound <= min(items) < 0 < max(items) <= bound)
