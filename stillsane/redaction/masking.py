"""Replaces spans of a text with a marker. Embedded JSON is searched decoded, and stays valid."""

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter

REDACTION_MARKER = "[redacted]"

type Span = tuple[int, int]
type SpanFinder = Callable[[str], Iterable[Span]]

_STRING = r'"(?:[^"\\\n]++|\\.)*+"'
_NUMBER = r"-?[0-9]++(?:\.[0-9]++)?(?:[eE][-+]?[0-9]++)?"
# A sequence of JSON tokens. It may be incomplete, since answers can be truncated.
_JSON = re.compile(
    rf"[{{\[](?:[\s,:]*+(?:{_STRING}|{_NUMBER}|true|false|null|[{{}}\[\]]))++|\A\s*+{_STRING}\s*+\Z"
)
_TRUNCATED_STRING = re.compile(rf"[\s,:]*+{_STRING[:-1]}\Z")
_SCALAR = re.compile(rf"({_STRING}|{_NUMBER})(\s*+:)?")
_ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{4}|.)")
_UNICODE_ESCAPES = re.compile(r"(?:\\u[0-9a-fA-F]{4})+")
_MARKER = re.compile(re.escape(REDACTION_MARKER))
_QUOTED_MARKER = json.dumps(REDACTION_MARKER)


def mask_spans(text: str, find_spans: SpanFinder) -> str:
    """Replace each span that `find_spans` returns with the marker. Idempotent."""
    regions = list(_find_json_regions(text))
    if not regions:
        return _mask_prose(text, find_spans)
    if _TRUNCATED_STRING.match(text, regions[-1][1]):
        return mask_spans(f'{text}"', find_spans).removesuffix('"')
    # Mask each string separately first, so that a greedy pattern cannot extend into the next field.
    text = _replace_spans(
        text, (edit for region in regions for edit in _mask_json_strings(text, region, find_spans))
    )
    return _mask_in_context(text, find_spans)


def _find_json_regions(text: str) -> Iterator[Span]:
    for match in _JSON.finditer(text) if "{" in text or "[" in text or '"' in text else ():
        start, end = match.span()
        # An inline match without a string may be a citation such as [1].
        on_own_lines = text[start - 1 : start] in "\n" and text[end : end + 1] in "\r\n"
        if '"' in match[0] or on_own_lines:
            yield start, end


def _mask_json_strings(text: str, region: Span, find_spans: SpanFinder) -> Iterator[tuple[Span, str]]:
    for token in _SCALAR.finditer(text, *region):
        if token[1].startswith('"'):
            try:
                value = json.loads(token[1], strict=False) if "\\" in token[1] else token[1][1:-1]
            except ValueError:
                continue
            if (masked := mask_spans(value, find_spans)) != value:
                yield token.span(1), json.dumps(masked, ensure_ascii=token[1].isascii())


def _mask_in_context(text: str, find_spans: SpanFinder) -> str:
    """Mask matches outside JSON strings, or that need their key. A JSON value is replaced whole."""
    regions = list(_find_json_regions(text))
    # Blank the escapes, so that a pattern cannot match the digits of `\u0041`.
    search_text = _replace_spans(
        text,
        (
            (escape.span(), "_" * len(escape[0]))
            for region in regions
            for escape in _ESCAPE.finditer(text, *region)
        ),
    )
    if not (spans := _find_unmasked_spans(search_text, find_spans)):
        return text
    values = [
        token.span(1) for region in regions for token in _SCALAR.finditer(text, *region) if not token[2]
    ]
    edits: dict[Span, str] = {}
    for start, end in spans:
        if not _is_within_region(regions, start, end):
            edits[start, end] = REDACTION_MARKER
        elif not text.startswith(REDACTION_MARKER, start):
            edits |= dict.fromkeys(_find_overlapping_values(text, values, start, end), _QUOTED_MARKER)
    return _replace_spans(text, sorted(edits.items()))


def _find_overlapping_values(text: str, values: list[Span], start: int, end: int) -> Iterator[Span]:
    for index in range(bisect_right(values, start, key=itemgetter(1)), len(values)):
        first, last = values[index]
        if first >= end:
            return
        # The digits after a decimal point are not a number of their own.
        if text[first] == '"' or text.find(".", first, start) < 0:
            yield first, last


def _mask_prose(text: str, find_spans: SpanFinder) -> str:
    if "\\u" in text:
        # An escape can also stand outside JSON, as in a quoted fragment of it.
        decoded = _UNICODE_ESCAPES.sub(lambda escapes: json.loads(f'"{escapes[0]}"'), text)
        if _find_unmasked_spans(decoded, find_spans):
            text = decoded.encode(errors="backslashreplace").decode()
    return _replace_spans(text, ((span, REDACTION_MARKER) for span in _find_unmasked_spans(text, find_spans)))


def _find_unmasked_spans(text: str, find_spans: SpanFinder) -> list[Span]:
    """Return sorted, disjoint spans. A span that overlaps an existing marker is extended over it."""
    spans = [(start, end) for start, end in find_spans(text) if start < end]
    if not spans:
        return []
    merged: list[Span] = []
    for start, end in sorted([*spans, *(marker.span() for marker in _MARKER.finditer(text))]):
        if merged and start < merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return [(start, end) for start, end in merged if text[start:end] != REDACTION_MARKER]


def _is_within_region(regions: list[Span], start: int, end: int) -> bool:
    index = bisect_right(regions, start, key=itemgetter(0)) - 1
    return index >= 0 and end <= regions[index][1]


def _replace_spans(text: str, edits: Iterable[tuple[Span, str]]) -> str:
    parts, offset = [], 0
    for (start, end), replacement in edits:
        parts += [text[offset:start], replacement]
        offset = end
    return "".join([*parts, text[offset:]])
