"""Parses samples into the normalised form that signals read."""

import unicodedata
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

from stillsane.core.errors import StillsaneError
from stillsane.core.json_values import remove_path
from stillsane.core.regex import PATTERN_TIMEOUT_S, compile_pattern
from stillsane.core.sample import Sample
from stillsane.signals.json_text import Field, JsonMatch, find_json, flatten_json, to_canonical_json
from stillsane.signals.normalization import DateNormalizer
from stillsane.signals.tokenizer import TokenizedText, tokenize_text

# A JSON string with more spaces or characters is free text, and is compared as prose.
MAX_VALUE_SPACES, MAX_VALUE_LENGTH = 3, 80


class ParseOptions(NamedTuple):
    strategy: str | None = None
    ignored_signals: frozenset[str] = frozenset()
    ignored_paths: tuple[str, ...] = ()
    ignore_patterns: tuple[str, ...] = ()
    # The answers are to different prompts, as in a log, so they are not expected to resemble each other.
    has_many_prompts: bool = False


class ParsedAnswer(NamedTuple):
    sample: Sample
    text: str
    json: JsonMatch | None
    json_fields: tuple[Field, ...]
    call_fields: tuple[Field, ...]
    # The text or, for JSON and tool calls, the free text in and around them.
    prose: TokenizedText


class AnswerParser:
    """Parses one probe's samples, oldest first. Equal answers are parsed once."""

    def __init__(self, options: ParseOptions = ParseOptions()) -> None:  # noqa: B008
        self._options, self._dates = options, DateNormalizer()
        self._cache: dict[object, ParsedAnswer] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cache": {}}

    def parse(self, sample: Sample) -> ParsedAnswer:
        text = self._normalize(sample.text, sample)
        calls = tuple([(call.name, self._normalize(call.arguments, sample)) for call in sample.tool_calls])
        if (text, calls) not in self._cache:
            self._cache[text, calls] = self._parse_normalized(sample, text, calls)
        return ParsedAnswer(sample, *self._cache[text, calls][1:])

    def _normalize(self, text: str, sample: Sample) -> str:
        if patterns := self._options.ignore_patterns:
            # Masking the raw text could break the JSON in it.
            match = find_json(text)
            text = (
                mask_ignored(match.prefix, patterns)
                + ("```\n{}\n```" if match.wrapping == "fenced" else "{}").format(
                    to_canonical_json(mask_ignored(match.value, patterns))
                )
                + mask_ignored(match.suffix, patterns)
                if match and isinstance(match.value, dict | list)
                else mask_ignored(text, patterns)
            )
        return self._dates.normalize(text, sample.at)

    def _parse_normalized(self, sample: Sample, text: str, calls: Sequence[tuple[str, str]]) -> ParsedAnswer:
        text, match = self._parse_json(text)
        if not match and not calls:
            return ParsedAnswer(sample, text, None, (), (), tokenize_text(text))
        json_fields = tuple(flatten_json(match.value)) if match else ()
        call_fields = tuple(self._flatten_calls(calls))
        parts = [_normalize_spaces(match.prefix), _normalize_spaces(match.suffix)] if match else [text]
        fields = (
            json_fields if "tool_arguments" in self._options.ignored_signals else json_fields + call_fields
        )
        parts += [field.value for field in fields if is_free_text(field.value)]
        prose = tokenize_text("\n".join(filter(None, parts)))
        return ParsedAnswer(sample, text, match, json_fields, call_fields, prose)

    def _flatten_calls(self, calls: Sequence[tuple[str, str]]) -> Iterator[Field]:
        """A tool's second and later calls are located by their number, as in `refund#2.amount`."""
        call_counts: dict[str, int] = {}
        for name, arguments in calls:
            text, match = self._parse_json(arguments)
            call_counts[name] = number = call_counts.get(name, 0) + 1
            location = f"{name}#{number}" if number > 1 else name
            yield from flatten_json(match.value if match else text, name, location)

    def _parse_json(self, text: str) -> tuple[str, JsonMatch | None]:
        text = unicodedata.normalize("NFC", text)
        match = find_json(text)
        # A bare number or word is prose, unless the probe's strategy says that answers are JSON.
        if not match or not (
            isinstance(match.value, dict | list) or self._options.strategy in ("json", "shape")
        ):
            return _normalize_spaces(text), None
        match = match._replace(value=reduce(remove_path, self._options.ignored_paths, match.value))
        return _normalize_spaces(match.prefix + to_canonical_json(match.value) + match.suffix), match


def mask_ignored(value: Any, patterns: Sequence[str]) -> Any:
    """Replace each match of `patterns` in a text, or in the leaves of a JSON value."""
    if isinstance(value, dict):
        return {key: mask_ignored(child, patterns) for key, child in value.items()}
    if isinstance(value, list):
        return [mask_ignored(child, patterns) for child in value]
    text = masked = value if isinstance(value, str) else to_canonical_json(value)
    for pattern in patterns:
        try:
            masked = compile_pattern(pattern).sub("", masked, timeout=PATTERN_TIMEOUT_S)
        except TimeoutError:
            raise StillsaneError(
                f"The `ignore_patterns` entry `{pattern}` ran for over {PATTERN_TIMEOUT_S:g} s.",
                "Simplify it. Nested repetition such as `(a+)+` is the usual cause.",
            ) from None
    return value if masked == text else masked


def is_free_text(value: object) -> bool:
    return isinstance(value, str) and (len(value) > MAX_VALUE_LENGTH or value.count(" ") > MAX_VALUE_SPACES)


def _normalize_spaces(text: str) -> str:
    normalized = "\n".join([" ".join(line.split()) for line in text.strip().split("\n")])
    # Returning the same object avoids a second copy of most answers.
    return text if normalized == text else normalized
