"""Escapes untrusted text, so that neither a terminal nor a workflow runner interprets it, and wraps it."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stillsane.core.formatting import truncate_text

_HIDDEN = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f"  # control characters, except tab and newline
    r"\xad\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u206f\ufeff"  # direction and zero width
    r"\ud800-\udfff\ufff9-\ufffb\ufffe\uffff\U000e0000-\U000e007f]"  # not characters, or invisible tags
    r"|(?<![^\x00-\x7f])[\u200c\u200d]"  # joiners, except in the scripts and emoji that need them
)
# The runner interprets `::name::` at the start of a line, and `##[name]` anywhere in one.
# Wrapping can start a line at any space.
_COMMAND = re.compile(r"(?<!\S):(?=:)|##(?=\[)")
# A command in backticks stays on one line, so that it can be copied.
_WORD = re.compile(r"\n|[^\S\n]+|`(?:stillsane [^`\n]*|[^`\n]{1,30})`\S*|\S+")
_UNBREAKABLE = ("`stillsane ", "https://", "http://")


class Styled(NamedTuple):
    text: str
    style: str = ""


def to_printable(text: str) -> str:
    """Escape invisible characters and insert a space into workflow commands. Newlines are preserved."""
    escaped = _HIDDEN.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))
    return escape_workflow_commands(escaped)


def escape_workflow_commands(text: str) -> str:
    return _COMMAND.sub(r"\g<0> ", text)


def to_single_line(text: str, limit: int | None = None) -> str:
    line = " ".join(to_printable(text).split())
    return line if limit is None else truncate_text(line, limit)


def wrap_segments(segments: Sequence[Styled], width: int) -> Iterator[list[Styled]]:
    line: list[Styled] = []
    line_width = 0
    for text, style in segments:
        for word in _split_words(text.expandtabs(4), width):
            word_width = measure_width(word)
            if word == "\n" or (line_width and line_width + word_width > width):
                yield line
                line, line_width = [], 0
                if word.isspace():
                    continue
            if line and line[-1].style == style:
                line[-1] = Styled(line[-1].text + word, style)
            else:
                line.append(Styled(word, style))
            line_width += word_width
    yield line


def _split_words(text: str, width: int) -> Iterator[str]:
    """Yield words. A word wider than `width` is yielded one character at a time."""
    for word in _WORD.findall(text):
        if measure_width(word) <= width or word.startswith(_UNBREAKABLE):
            yield word
        else:
            yield from word


def measure_width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
