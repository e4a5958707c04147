"""Reads and writes YAML.

Documents are built from parser events, because `yaml.load` infers types (`no`, `1.10`), drops duplicate
keys and line numbers, and has no limit on nesting or aliases.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, override

import yaml

from stillsane.config.document import (
    ConfigError,
    LinedDict,
    LinedList,
    Unquoted,
    detect_paste_error,
    read_text,
)
from stillsane.core.json_values import MAX_DEPTH
from stillsane.redaction.patterns import format_key

# Both limits apply after aliases are expanded.
MAX_VALUES = 2_000_000
MAX_CHARACTERS = 100_000_000

_FIX_QUOTE = "Put the value in single quotes."
_SYNTAX_FIXES = {
    "mapping values are not allowed": "Check the indentation, and quote a value that holds `: `.",
    "escape": "Use single quotes, in which a backslash is just a backslash.",
    "tab character": "Indent with spaces, not tabs.",
    "cannot start any token": "Indent with spaces, not tabs, and quote a value that starts with @, % or `.",
    "quoted scalar": "Close the quote.",
    "nesting depth": f"Keep values nested no more than {MAX_DEPTH} deep.",
    "flow": "Close the bracket, and quote a value that holds a bracket, a brace or a comma.",
}
# JSON encoders escape an emoji as a surrogate pair, which libyaml rejects and the Python parser accepts.
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89abAB]")
_IN_CURLY_QUOTES = re.compile(r"\u201c[^\u201d]*\u201d|\u2018.*\u2019")
_PROSE_KEYS = ("prompt", "system", "content")
_HASH_IN_PROSE = re.compile(r" #[^\s#]")


class _Anchor(NamedTuple):
    value: Any
    values: int
    characters: int


def read_yaml(path: Path) -> Any:
    return parse_yaml(read_text(path), path)


def parse_yaml(text: str, path: Path) -> Any:
    try:
        # A `|` block at the end of the file must not depend on whether the editor adds a trailing newline.
        return _DocumentBuilder(path, text.removesuffix("\n") + "\n").build_document()
    except yaml.MarkedYAMLError as error:
        syntax_error = _build_syntax_error(path, error)
        raise detect_paste_error(path, text, syntax_error.line) or syntax_error from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, text.find(chr(error.character))) + 1
        problem = f"The file contains the control character U+{error.character:04X}."
        raise ConfigError(path, line, problem, "Remove it, and save the file as UTF-8.") from None


def _build_syntax_error(path: Path, error: yaml.MarkedYAMLError) -> ConfigError:
    """The error never quotes the line, which may contain an API key."""
    cause = f"{error.problem} {error.context or ''}".strip()
    # An unclosed quote or bracket, or a missing colon, is detected several lines after its context mark.
    starts_at_context = any(word in cause for word in ("quoted scalar", "flow", "simple key"))
    mark = error.context_mark if starts_at_context else error.problem_mark
    fix = next(
        (fix for phrase, fix in _SYNTAX_FIXES.items() if phrase in cause),
        "Check the indentation, the quotes, and that a space follows each key's colon.",
    )
    return ConfigError(path, mark.line + 1 if mark else 1, f"Invalid YAML: {cause}.", fix)


def _get_line(event: yaml.Event) -> int:
    return event.start_mark.line + 1 if event.start_mark else 1


class _DocumentBuilder:
    def __init__(self, path: Path, text: str) -> None:
        self._path = path
        self._text = text
        self._has_surrogates = _ESCAPED_SURROGATE.search(text) is not None
        loader = yaml.SafeLoader if self._has_surrogates else yaml.CSafeLoader
        self._events: Iterator[yaml.Event] = yaml.parse(text, loader)
        self._anchors: dict[str, _Anchor] = {}
        self._value_count = 0
        self._character_count = 0

    def build_document(self) -> Any:
        document = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent) and (value := self._build_value(event, 0)) != "":
                if document is not None:
                    raise self._build_error(
                        event, "A second YAML document starts here.", "Remove the `---` line."
                    )
                document = value
        return document

    def _build_value(self, event: yaml.Event, depth: int) -> Any:
        assert isinstance(event, yaml.NodeEvent)
        if isinstance(event, yaml.AliasEvent):
            return self._resolve_alias(event)
        if depth > MAX_DEPTH:
            raise self._build_error(event, f"Values are nested more than {MAX_DEPTH} deep.", "Flatten them.")
        if getattr(event, "tag", None) not in (None, "tag:yaml.org,2002:str"):
            raise self._build_error(
                event, "YAML reads a leading `!` as a tag, and tags are not used.", _FIX_QUOTE
            )
        values, characters = self._value_count, self._character_count
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = self._build_scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._build_sequence(depth + 1)
        else:
            value = self._build_mapping(depth + 1)
        self._count_size(event, 1, len(value))
        if event.anchor:
            self._anchors[event.anchor] = _Anchor(
                value, self._value_count - values, self._character_count - characters
            )
        return value

    def _resolve_alias(self, event: yaml.AliasEvent) -> Any:
        anchor = self._anchors.get(event.anchor or "")
        if anchor is None:
            raise self._build_error(
                event,
                f"`*{event.anchor}` names no anchor that ends above it.",
                f"Define `&{event.anchor}` first, or quote the value if it is text.",
            )
        self._count_size(event, anchor.values, anchor.characters)
        return anchor.value

    def _build_scalar(self, event: yaml.ScalarEvent) -> str:
        if not event.style and not event.tag:
            if _IN_CURLY_QUOTES.fullmatch(event.value):
                fix = "Use straight quotes, in their place or around them."
                raise self._build_error(
                    event, "YAML would keep these curly quotes as part of the value.", fix
                )
            return Unquoted(event.value)
        if self._has_surrogates:
            try:
                return event.value.encode("utf-16", "surrogatepass").decode("utf-16")
            except UnicodeDecodeError:
                problem = "The text contains an unpaired `\\u` surrogate."
                raise self._build_error(event, problem, "Write the character itself.") from None
        return event.value

    def _build_sequence(self, depth: int) -> LinedList:
        items = LinedList()
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            items.lines[len(items)] = _get_line(event)
            items.append(self._build_value(event, depth))
        return items

    def _build_mapping(self, depth: int) -> LinedDict:
        mapping = LinedDict()
        merged: list[LinedDict] = []
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key = self._build_value(event, depth)
            if not isinstance(key, str):
                raise self._build_error(
                    event, "YAML reads `{{...}}` without quotes as a mapping.", _FIX_QUOTE
                )
            value = self._build_value(value_event := next(self._events), depth)
            if key == "<<" and isinstance(key, Unquoted):
                merged += self._get_merge_sources(event, value)
                continue
            if key in mapping:
                problem = f"`{format_key(key)}` is already set on line {mapping.lines[key]}."
                raise self._build_error(event, problem, "Remove one, or add the `- ` that starts a new item.")
            if key in _PROSE_KEYS and isinstance(value, Unquoted):
                self._reject_comment_in_prose(key, value_event)
            mapping[str(key)], mapping.lines[key] = value, _get_line(event)
        for source in merged:
            for key in source:
                mapping.setdefault(key, source[key])
                mapping.lines.setdefault(key, source.lines[key])
        return mapping

    def _get_merge_sources(self, event: yaml.Event, value: Any) -> list[LinedDict]:
        sources = value if isinstance(value, list) else [value]
        if not all(isinstance(source, LinedDict) for source in sources):
            raise self._build_error(
                event, "`<<` merges only mappings.", "Give it an alias, such as `*defaults`."
            )
        return sources

    def _reject_comment_in_prose(self, key: str, event: yaml.Event) -> None:
        if event.end_mark and _HASH_IN_PROSE.match(self._text, event.end_mark.index):
            raise self._build_error(
                event,
                f"YAML would cut `{key}` at the `#` and read the rest as a comment.",
                "Put the text in quotes, or a space after the `#` if it is a comment.",
            )

    def _count_size(self, event: yaml.Event, values: int, characters: int) -> None:
        self._value_count += values
        self._character_count += characters
        if self._value_count > MAX_VALUES or self._character_count > MAX_CHARACTERS:
            raise self._build_error(
                event,
                f"With its aliases expanded, the file exceeds the limit of {MAX_VALUES:,} values "
                f"or {MAX_CHARACTERS:,} characters.",
                "Use fewer aliases inside anchors, or split the suite into several configs.",
            )

    def _build_error(self, event: yaml.Event, problem: str, fix: str) -> ConfigError:
        paste_error = detect_paste_error(self._path, self._text, _get_line(event))
        return paste_error or ConfigError(self._path, _get_line(event), problem, fix)


class _Dumper(yaml.SafeDumper):
    def build_string_node(self, data: str) -> yaml.ScalarNode:
        style = "|" if "\n" in data else None
        if (
            # YAML takes these for line breaks unless they are escaped, which needs double quotes.
            re.search("[\x85\u2028\u2029]", data)
            # A `|+` block would also absorb the blank lines that follow it.
            or data == "\n"
            or data.endswith("\n\n")
            # Unquoted, these would be rejected as curly quotes, or parsed as a number.
            or (not style and (data.startswith(("\u201c", "\u2018")) or Unquoted(data).as_json() != data))
        ):
            style = '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)

    @override
    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.build_string_node)


def dump_yaml(value: Any, *, flow: bool | None = False) -> str:
    """The output round-trips through `parse_yaml`. With `flow=None`, innermost collections are inline."""
    return yaml.dump(
        value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1e9, default_flow_style=flow
    )
