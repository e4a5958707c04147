"""Parses JSON within size and depth limits, and reads or removes values by path."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from stillsane.core.errors import CallError, Cause, StillsaneError, build_size_error

_STEP = re.compile(
    r"""
      (?:\.|^) (?P<key>[^.\[\]]+)
    | \.?\[ (?: "(?P<double_quoted>[^"]*)" | '(?P<single_quoted>[^']*)'
              | (?P<index>-?[0-9]+|\*|)
              | (?P<field>[^\[\]=]+) ==? (?P<value>[^\[\]]*) ) \]
    """,
    re.VERBOSE,
)
_INDEX = re.compile(r"-?[0-9]{1,9}")

# After decompression: for a whole response, one event of a stream, or the answer that a stream accumulates.
MAX_RESPONSE_BYTES = 4_000_000
# Streams wrap each token in a few hundred bytes, which are discarded.
MAX_STREAM_BYTES = 40_000_000
MAX_STREAM_LINES = 500_000
MAX_DEPTH = 100
_MAX_AMOUNT = 1e12

# Hand-written servers leave control characters unescaped.
_decode = json.JSONDecoder(strict=False).decode


class JsonPathError(StillsaneError, ValueError):
    """Also a ValueError, so that pydantic reports it as a validation error."""


@dataclass(frozen=True)
class Key:
    """A key of an object, or an index into a list."""

    name: str


@dataclass(frozen=True)
class Wildcard:
    """Each item of a list, or each value of an object."""


@dataclass(frozen=True)
class Filter:
    """The items of a list whose field has this value. An object counts as a list of one."""

    field: str
    value: str

    def matches_item(self, item: Any) -> bool:
        if not isinstance(item, dict) or self.field not in item:
            return False
        value = item[self.field]
        return self.value == (value if isinstance(value, str) else json.dumps(value))


Step = Key | Wildcard | Filter
type Location = tuple[str | int, ...]


@lru_cache(maxsize=1024)
def parse_path(text: str) -> tuple[Step, ...]:
    """`$` alone is the whole document."""
    rest = re.sub(r"^\$(?=[.\[]|$)", "", text.strip())
    steps: list[Step] = []
    position = 0
    while match := _STEP.match(rest, position):
        steps.append(_parse_step(match))
        position = match.end()
    if position < len(rest) or not text.strip():
        raise JsonPathError(
            f"{text!r} is not a path.",
            "Write it like `choices.0.message.content`, `items.*.id` or `content[type=text].text`.",
        )
    return tuple(steps)


def read_path(document: Any, text: str) -> list[Any]:
    """Return all values that the path matches, in document order."""
    steps = parse_path(text)
    # Fast path for plain keys, which are read for every event of a stream and every line of a log.
    for step_index, step in enumerate(steps):
        if isinstance(document, dict) and isinstance(step, Key):
            if step.name not in document:
                return []
            document = document[step.name]
        elif isinstance(document, dict | list):
            return [value for _, value in _find_matches(document, steps[step_index:])]
        else:
            return []
    return [document]


def remove_path(document: Any, text: str) -> Any:
    """Return a copy of `document` without the values that the path matches."""
    return _remove_locations(
        document, [location for location, _ in _find_matches(document, parse_path(text)) if location]
    )


def _parse_step(match: re.Match[str]) -> Step:
    if match["field"] is not None:
        return Filter(match["field"].strip(), match["value"].strip().strip("\"'"))
    if match["key"] == "*" or match["index"] in ("*", ""):
        return Wildcard()
    return Key(next(name for name in match.groups() if name is not None))


def _find_matches(document: Any, steps: Sequence[Step]) -> list[tuple[Location, Any]]:
    matches: list[tuple[Location, Any]] = [((), document)]
    for step in steps:
        matches = [(start + end, child) for start, node in matches for end, child in _apply_step(node, step)]
    return matches


def _apply_step(node: Any, step: Step) -> list[tuple[Location, Any]]:
    match node, step:
        case dict(), Key(name):
            return [((name,), node[name])] if name in node else []
        case dict(), Wildcard():
            return [((key,), value) for key, value in node.items()]
        case dict(), Filter() as condition:
            return [((), node)] if condition.matches_item(node) else []
        case list(), Key(name) if _INDEX.fullmatch(name):
            index = int(name)
            return [((index % len(node),), node[index])] if -len(node) <= index < len(node) else []
        case list(), Wildcard():
            return [((index,), item) for index, item in enumerate(node)]
        case list(), _:
            return [
                ((index, *end), child)
                for index, item in enumerate(node)
                for end, child in _apply_step(item, step)
            ]
    return []


def _remove_locations(node: Any, locations: list[Location]) -> Any:
    if not locations:
        return node
    locations_by_key: dict[str | int, list[Location]] = {}
    for location in locations:
        locations_by_key.setdefault(location[0], []).append(location[1:])
    retained = {
        key: _remove_locations(child, locations_by_key.get(key, []))
        for key, child in (node.items() if isinstance(node, dict) else enumerate(node))
        if () not in locations_by_key.get(key, [])
    }
    return retained if isinstance(node, dict) else list(retained.values())


def check_size(size: int, limit: int = MAX_RESPONSE_BYTES) -> None:
    if size > limit:
        raise build_size_error(f"{limit // 1_000_000} MB")


def parse_json(text: str) -> Any:
    """Raise ValueError if `text` is not JSON, and CallError if its depth exceeds `MAX_DEPTH`."""
    try:
        document = _decode(text)
    except RecursionError:
        raise _build_depth_error() from None
    if text.count("{") + text.count("[") > MAX_DEPTH and exceeds_depth(document, MAX_DEPTH):
        raise _build_depth_error()
    return document


def parse_json_or_text(text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError:
        return text


def to_text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def get_value(document: Any, *paths: str | None) -> Any:
    """Return the first value other than null at any of the paths."""
    for path in paths:
        for value in read_path(document, path) if path else ():
            if value is not None:
                return value
    return None


def get_text(document: Any, *paths: str | None) -> str:
    return to_text(get_value(document, *paths))


def get_amount(document: Any, *paths: str | None) -> float | None:
    if (value := get_value(document, *paths)) is None or isinstance(value, bool):
        return None
    try:
        amount = float(value)
    except ValueError, TypeError, OverflowError:
        return None
    return amount if 0 <= amount < _MAX_AMOUNT else None


def get_count(document: Any, *paths: str | None) -> int | None:
    """Return the sum of the counts at `paths`, or None if there is no count."""
    counts = [round(amount) for path in paths if (amount := get_amount(document, path)) is not None]
    return sum(counts) if counts else None


def get_first_count(document: Any, *paths: str) -> int | None:
    """Return the count at the first of `paths` that has one."""
    return next((count for path in paths if (count := get_count(document, path)) is not None), None)


def get_objects(document: Any, path: str) -> list[dict[str, Any]]:
    return [item for item in read_path(document, path) if isinstance(item, dict)]


def _build_depth_error() -> CallError:
    return CallError(
        Cause.REJECTED,
        f"The response's JSON is nested deeper than the limit of {MAX_DEPTH} levels.",
        "Check the target's `base_url` and `path`.",
    )


def exceeds_depth(value: object, limit: int) -> bool:
    """Return True if containers are nested more than `limit` deep. The depth of `[[1]]` is 2."""
    level = [value]
    for _ in range(limit + 1):
        containers = [node for node in level if isinstance(node, dict | list)]
        if not containers:
            return False
        level = [
            child for node in containers for child in (node.values() if isinstance(node, dict) else node)
        ]
    return True
