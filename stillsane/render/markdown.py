"""Renders a document as GitHub Markdown, for a job summary, an issue or a comment."""

import html
import math
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from urllib.parse import quote

from stillsane.core.formatting import format_count
from stillsane.core.report import Level, Report
from stillsane.render.content import build_document
from stillsane.render.difference import Span
from stillsane.render.document import Bands, Block, Bullet, Document, Fact, Section, Table, TextPair
from stillsane.render.escaping import Styled, to_single_line, wrap_segments

_ICONS: dict[Level, str] = {"pass": "🟢", "warn": "🟡", "drift": "🔴", "error": "⚫"}
_EXCERPT_CHARS = 800
# GitHub does not wrap `<pre>`, and a long line would scroll a difference out of view.
_PRE_COLUMNS = 90

_SYNTAX = re.compile(
    r"[\\`*\[\]~|$#]|(?<![^\W_])_|_(?![^\W_])"  # inline syntax, except an underscore inside a word
    r"|^[-+=]"  # list markers and underlines
    r"|:(?=//)|(?<=www)\.",  # bare links
    re.IGNORECASE,
)
_NUMBERED_ITEM = re.compile(r"^\d+(?=[.)](?: |$))")
# GitHub finds mentions, issue references and emoji after parsing, so escaping does not stop them.
_REFERENCE = re.compile(r"@(?=\S)|#(?=\d)|\bGH-(?=\d)|(?<!\w):(?=[\w+-]+:)", re.IGNORECASE)
_ZERO_WIDTH_SPACE = "\u200b"
# Entities do not work in a code span, and a table would split it, so those with `<` or `|` stay plain.
_CODE_SPAN = re.compile(r"(?<!`)(`[^`<|]+`)(?!`)")


def escape(text: str) -> str:
    """Return `text` as one literal line of Markdown, with no links or mentions."""
    return _escape_line(to_single_line(text))


def render_markdown(
    report: Report,
    *,
    max_bytes: int | None = None,
    next_steps: Sequence[str] | None = None,
    verbose: bool = False,
) -> str:
    """`next_steps` replace the document's own. They are Markdown, and are not escaped."""
    return render_document(
        build_document(report, verbose=verbose), max_bytes=max_bytes, next_steps=next_steps
    )


def render_document(
    document: Document, *, max_bytes: int | None = None, next_steps: Sequence[str] | None = None
) -> str:
    steps = [_escape_prose(step) for step in document.next_steps] if next_steps is None else next_steps
    head = f"## {_format_badge(document.level, ': ')}{escape(document.title)}\n"
    tail = [
        *(["\n**Next**\n\n" + "".join(f"- {step}\n" for step in steps)] if steps else []),
        *([f"\n{_escape_prose(document.footer)}\n"] if document.footer else []),
    ]
    notes = [f"\n> {_escape_prose(note)}\n" for note in document.notes]

    # `max_bytes` is allocated in this order: headline, next steps, notes, overview, sections.
    remaining_bytes = math.inf if max_bytes is None else max_bytes - _count_bytes(head)
    if remaining_bytes < 0:
        return ""
    tail = _take_fitting(tail, remaining_bytes / 4)
    notes = _take_fitting(notes, remaining_bytes / 4)
    overview = (
        _take_fitting(["\n" + "".join(map(_render_summary, document.overview))], remaining_bytes / 8)
        if document.overview
        else []
    )
    body = _render_sections(
        document.sections, remaining_bytes - sum(map(_count_bytes, (*overview, *tail, *notes)))
    )
    return "".join([head, *overview, *body, *notes, *tail])


def _render_sections(sections: Sequence[Section], remaining_bytes: float) -> list[str]:
    """If not all sections fit, the first ones fill half of `remaining_bytes` and the rest get one line."""
    full: list[str] = []
    used_bytes = 0
    for section in sections:
        full.append(_render_section(section))
        if (used_bytes := used_bytes + _count_bytes(full[-1])) > remaining_bytes:
            break
    else:
        return full
    remaining_bytes -= _count_bytes(_format_omitted_count(len(sections)))
    full = _take_fitting(full, remaining_bytes / 2) or _take_fitting(full[:1], remaining_bytes)
    remaining_bytes -= sum(map(_count_bytes, full)) + 1
    summaries = _take_fitting(
        [_render_summary(section) for section in sections[len(full) :]], remaining_bytes
    )
    omitted_count = len(sections) - len(full) - len(summaries)
    return (
        [*full, "\n", *summaries, _format_omitted_count(omitted_count) if omitted_count else ""]
        if remaining_bytes >= 0
        else full
    )


def _take_fitting(blocks: list[str], remaining_bytes: float) -> list[str]:
    return blocks[: sum(total <= remaining_bytes for total in accumulate(map(_count_bytes, blocks)))]


def _count_bytes(text: str) -> int:
    return len(text.encode())


def _format_omitted_count(count: int) -> str:
    return f"\n{format_count(count, 'more result')} did not fit here. The JSON report has them all.\n"


def _format_badge(level: Level | None, separator: str = " ") -> str:
    return f"{_ICONS[level]} {level.upper()}{separator}" if level else ""


def _render_summary(section: Section) -> str:
    summary = f": {_escape_prose(section.summary)}" if section.summary else ""
    return f"- {_format_badge(section.level)}{escape(section.title)}{summary}\n"


def _render_section(section: Section) -> str:
    heading = f"{_format_badge(section.level)}{escape(section.heading)}"
    if not section.blocks:
        return f"\n{heading}\n"
    # Consecutive bullets form one list, as do consecutive facts.
    groups = [
        ("" if kind in (Bullet, Fact) else "\n").join(map(_render_block, blocks))
        for kind, blocks in groupby(section.blocks, type)
    ]
    return "\n" + "\n".join([f"### {heading}\n", *groups] if heading else groups)


def _render_block(block: Block) -> str:
    match block:
        case Bullet():
            figures = block.figures and f"<sub>{escape(block.figures)}</sub>"
            quotes = [
                f"**{quote.label.capitalize()}:** {escape(quote.text)}" if quote.label else escape(quote.text)
                for quote in block.quotes
            ]
            lines = [
                *map(_escape_prose, (block.sentence, block.evidence)),
                *quotes,
                _escape_prose(block.advice),
                figures,
            ]
            return f"- {'<br>'.join(filter(None, lines))}\n"
        case Fact():
            text = _format_link(block.text) if block.is_link else _escape_prose(block.text)
            return f"* **{escape(block.label)}:** {text}\n"
        case TextPair():
            before, now = block.mark_changes(_EXCERPT_CHARS)
            return "\n".join(
                [
                    _render_preformatted(f"{block.label}, before", before, "del"),
                    _render_preformatted("Now", now, "ins"),
                ]
            )
        case Table():
            return "".join(_iter_table_rows(block))
        case Bands():
            return _render_block(block.table)


def _render_preformatted(label: str, spans: Sequence[Span], tag: str) -> str:
    """Unlike a code fence, `<pre>` supports word markup, and escaping keeps out forged HTML comments."""
    lines = wrap_segments([Styled(text, tag if changed else "") for text, changed in spans], _PRE_COLUMNS)
    marked = "\n".join("".join(map(_render_segment, line)) for line in lines)
    # A colon that starts a line could start a workflow command.
    body = re.sub(r"(?m)^([^\S\n]*):", r"\1&#58;", marked) or "<i>(none)</i>"
    return f"**{escape(label)}**\n\n<pre>{body}</pre>\n"


def _render_segment(segment: Styled) -> str:
    escaped = re.sub(r"[@#`]", lambda match: f"&#{ord(match[0])};", html.escape(segment.text, quote=False))
    return f"<{segment.style}>{escaped}</{segment.style}>" if segment.style else escaped


def _iter_table_rows(table: Table) -> Iterator[str]:
    for row in (
        map(escape, table.header),
        ["---"] * len(table.header),
        *(map(escape, cells) for cells in table.rows),
    ):
        yield f"| {' | '.join(row)} |\n"


def _format_link(url: str) -> str:
    return f"<{quote(url, safe=':/%', errors='replace')}>"


def _escape_prose(text: str) -> str:
    """Like `escape`, but preserve code spans."""
    segments = _CODE_SPAN.split(to_single_line(text))
    return "".join(segment if index % 2 else _escape_line(segment) for index, segment in enumerate(segments))


def _escape_line(line: str) -> str:
    unreferenced = _REFERENCE.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", line)
    escaped = _SYNTAX.sub(r"\\\g<0>", unreferenced)
    return html.escape(_NUMBERED_ITEM.sub(r"\g<0>\\", escaped), quote=False)
