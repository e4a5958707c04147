"""Computes a word-level diff in near-linear time, and truncates it to the changes and their context."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from stillsane.core.formatting import ELLIPSIS
from stillsane.render.escaping import to_printable, to_single_line

# Thai, Lao, Burmese, Khmer, Chinese and Japanese have no spaces, so each character is a token.
_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\u9fff\uf900-\ufaff\uff00-\uffef"
_PUNCTUATION = r"!-/:-@\[-^`{-~"
_TOKEN = re.compile(rf"(?:\d{{1,12}}\.\d{{1,12}}|[^\s{_PUNCTUATION}{_UNSPACED}]{{1,32}}|.)[ \t]*", re.DOTALL)
# Anchor lengths in tokens, longest first, so that a common word such as "the" cannot misalign the texts.
_ANCHOR_TOKENS = (8, 3, 1)
# An unchanged run between two changes is marked as changed if it has fewer UTF-8 bytes than this.
_MIN_SHARED_BYTES = 5
# So is a run of up to this many characters, if both adjacent changes are at least twice as long.
_MAX_MERGED_CHARS = 30
_CONTEXT_CHARS = 60
# The number of characters that a newline counts as, so that `limit` also bounds the line count.
_LINE_CHARS = 25
_MAX_ITEM_CHARS = 200
_PARTIAL_FIRST_WORD, _PARTIAL_LAST_WORD = re.compile(r"\A\S{1,15}(?=\s)"), re.compile(r"(?<=\s)\S{1,15}\Z")


class Span(NamedTuple):
    text: str
    changed: bool


class _Hunk(NamedTuple):
    before: str
    now: str
    changed: bool

    @property
    def size(self) -> int:
        return max(len(self.before), len(self.now))


class _Match(NamedTuple):
    before: int
    now: int
    size: int


def mark_difference(before: str, now: str, limit: int) -> tuple[list[Span], list[Span]]:
    """Return the printable spans of `before` and `now`, truncated to about `limit` characters."""
    hunks = list(
        _truncate_hunks(_merge_hunks(_compute_hunks(to_printable(before), to_printable(now))), limit)
    )
    return (
        [span for hunk in hunks for span in _split_spans(hunk.before, hunk.changed)],
        [span for hunk in hunks for span in _split_spans(hunk.now, hunk.changed)],
    )


def mark_items(before: str, now: str, limit: int) -> tuple[list[Span], list[Span]]:
    """Diff two unordered lists with one item per line. Items absent from the other list are sorted first."""
    return _mark_missing_items(before, now, limit), _mark_missing_items(now, before, limit)


def mark_sentences(text: str, sentences: Sequence[str], limit: int) -> list[Span]:
    """Return `text` with `sentences` marked, truncated to about `limit` characters around them."""
    pattern = "|".join(re.escape(sentence) for sentence in sentences if sentence)
    parts = enumerate(map(to_printable, re.split(f"({pattern})", text) if pattern else [text]))
    hunks = [_Hunk(part, part, changed=index % 2 == 1) for index, part in parts if part]
    return [span for hunk in _truncate_hunks(hunks, limit) for span in _split_spans(hunk.now, hunk.changed)]


def _mark_missing_items(text: str, other: str, limit: int) -> list[Span]:
    shared = set(other.split("\n"))
    spans: list[Span] = []
    for item in sorted(filter(None, text.split("\n")), key=shared.__contains__):
        if limit <= 0:
            return [*spans, Span(ELLIPSIS, changed=False)]
        spans += [
            Span(to_single_line(item, _MAX_ITEM_CHARS), item not in shared),
            Span("\n", changed=False),
        ]
        limit -= max(len(spans[-2].text), _LINE_CHARS)
    return spans[:-1]


def _split_spans(text: str, changed: bool) -> list[Span]:
    """Exclude leading and trailing whitespace from the changed span, unless `text` is only whitespace."""
    if not text:
        return []
    lead, words, trail = text.partition(text.strip() or text)
    return [span for span in (Span(lead, False), Span(words, changed), Span(trail, False)) if span.text]


def _compute_hunks(before: str, now: str) -> list[_Hunk]:
    if before == now:
        return [_Hunk(before, now, changed=False)]
    before_tokens, before_offsets = _tokenize(before)
    now_tokens, now_offsets = _tokenize(now)
    hunks = []
    before_index = now_index = 0
    for match in _find_matches(before_tokens, now_tokens, _ANCHOR_TOKENS):
        before_start, before_end = before_offsets[match.before], before_offsets[match.before + match.size]
        now_start, now_end = now_offsets[match.now], now_offsets[match.now + match.size]
        is_at_edge = before_start == now_start == 0 or (before_end, now_end) == (len(before), len(now))
        is_whole_text = match.size in (len(before_tokens), len(now_tokens))
        if is_at_edge or is_whole_text or len(before[before_start:before_end].encode()) >= _MIN_SHARED_BYTES:
            hunks.append(_Hunk(before[before_index:before_start], now[now_index:now_start], changed=True))
            hunks.append(_Hunk(before[before_start:before_end], now[now_start:now_end], changed=False))
            before_index, now_index = before_end, now_end
    hunks.append(_Hunk(before[before_index:], now[now_index:], changed=True))
    return [hunk for hunk in hunks if hunk.before or hunk.now]


def _merge_hunks(hunks: list[_Hunk]) -> list[_Hunk]:
    """Merge two changed hunks that are separated by a short unchanged hunk."""
    merged: list[_Hunk] = []
    for hunk in hunks:
        merged.append(hunk)
        while len(merged) >= 3 and _should_merge(*merged[-3:]):
            befores, nows, _ = zip(*merged[-3:], strict=True)
            merged[-3:] = [_Hunk("".join(befores), "".join(nows), changed=True)]
    return merged


def _should_merge(left: _Hunk, shared: _Hunk, right: _Hunk) -> bool:
    # Two insertions or two deletions are not merged, so that added or removed wrapper text stays visible.
    is_rewrite = (left.before or right.before) and (left.now or right.now)
    is_short = shared.size <= min(left.size / 2, right.size / 2, _MAX_MERGED_CHARS)
    return bool(left.changed and right.changed and is_rewrite and is_short)


def _tokenize(text: str) -> tuple[list[str], list[int]]:
    """Return the tokens without trailing spaces, and their start offsets followed by `len(text)`."""
    tokens = _TOKEN.findall(text)
    return [token.rstrip(" \t") for token in tokens], list(accumulate(map(len, tokens), initial=0))


def _find_matches(
    before_tokens: list[str], now_tokens: list[str], anchors: Sequence[int]
) -> Iterator[_Match]:
    """Yield the common runs in order. Match on `anchors[0]`, then recurse into the unmatched ranges."""
    if not (before_tokens and now_tokens and anchors):
        return
    before_index = now_index = 0
    for run in (
        *_find_anchored_runs(before_tokens, now_tokens, anchors[0]),
        _Match(len(before_tokens), len(now_tokens), 0),
    ):
        for inner in _find_matches(
            before_tokens[before_index : run.before], now_tokens[now_index : run.now], anchors[1:]
        ):
            yield _Match(before_index + inner.before, now_index + inner.now, inner.size)
        if run.size:
            yield run
        before_index, now_index = run.before + run.size, run.now + run.size


def _find_anchored_runs(before_tokens: list[str], now_tokens: list[str], anchor: int) -> Iterator[_Match]:
    """Yield common runs, resuming after each mismatch at the nearest common n-gram of `anchor` tokens.

    Each search scans no more tokens than it then skips, so the total time is near-linear.
    """
    indexes_by_ngram: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for index in range(len(now_tokens) - anchor + 1):
        indexes_by_ngram[tuple(now_tokens[index : index + anchor])].append(index)
    before_index = now_index = 0
    while True:
        nearest, min_skipped = None, len(before_tokens) + len(now_tokens)
        for start in range(before_index, len(before_tokens) - anchor + 1):
            if start - before_index >= min_skipped:
                break
            indexes = indexes_by_ngram.get(tuple(before_tokens[start : start + anchor]))
            if indexes and indexes[-1] >= now_index:
                index = indexes[bisect_left(indexes, now_index)]
                if (skipped := start - before_index + index - now_index) < min_skipped:
                    nearest, min_skipped = (start, index), skipped
        if nearest is None:
            return
        before_index, now_index = nearest
        while (
            before_index < len(before_tokens)
            and now_index < len(now_tokens)
            and before_tokens[before_index] == now_tokens[now_index]
        ):
            before_index, now_index = before_index + 1, now_index + 1
        yield _Match(*nearest, size=before_index - nearest[0])


def _truncate_hunks(hunks: list[_Hunk], limit: int) -> Iterator[_Hunk]:
    if sum(map(_measure_hunk, hunks)) <= limit:
        yield from hunks
        return
    remaining_chars = limit
    for index, hunk in enumerate(hunks):
        if remaining_chars <= 0:
            yield _Hunk(ELLIPSIS, ELLIPSIS, changed=False)
            return
        if hunk.changed or len(hunks) == 1:
            head, tail = limit // 2, _CONTEXT_CHARS
        else:
            head = _CONTEXT_CHARS if index > 0 else 0
            tail = _CONTEXT_CHARS if index < len(hunks) - 1 else 0
        truncated = _Hunk(
            _truncate_middle(hunk.before, head, tail), _truncate_middle(hunk.now, head, tail), hunk.changed
        )
        remaining_chars -= _measure_hunk(truncated)
        yield truncated


def _measure_hunk(hunk: _Hunk) -> int:
    return max(len(text) + _LINE_CHARS * text.count("\n") for text in (hunk.before, hunk.now))


def _truncate_middle(text: str, head: int, tail: int) -> str:
    start = "\n".join(text[:head].split("\n")[: 1 + head // _LINE_CHARS])
    end = "\n".join(text[max(len(text) - tail, 0) :].split("\n")[-1 - tail // _LINE_CHARS :])
    if len(start) + len(end) >= len(text):
        return text
    return _PARTIAL_LAST_WORD.sub("", start) + ELLIPSIS + _PARTIAL_FIRST_WORD.sub("", end)
