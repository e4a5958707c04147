"""Renders a document for a terminal or a log. No information depends on colour."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stillsane.core.report import Level, Report
from stillsane.render.content import build_document
from stillsane.render.difference import Span
from stillsane.render.document import Bands, Block, Bullet, Document, Fact, Section, Table, TextPair
from stillsane.render.escaping import (
    Styled,
    escape_workflow_commands,
    measure_width,
    to_printable,
    to_single_line,
    wrap_segments,
)

_BOLD, _DIM = "1", "2"
_LEVEL_STYLES: dict[Level, str] = {"pass": "1;32", "warn": "1;33", "drift": "1;31", "error": "1;35"}
# An ANSI style, and the brackets that `git diff --word-diff` uses.
_REMOVED, _ADDED = ("31", "[-", "-]"), ("32", "{+", "+}")
_LABEL_COLUMNS = 15
_MIN_WIDTH = 40
_MAX_FULL_SECTIONS = 10
_SCREEN_LINES = 40
_EXCERPT_CHARS, _VERBOSE_EXCERPT_CHARS = 600, 4_000


def render_terminal(report: Report, *, verbose: bool = False, colour: bool = False, width: int = 100) -> str:
    return render_document(
        build_document(report, verbose=verbose), verbose=verbose, colour=colour, width=width
    )


def render_document(
    document: Document, *, verbose: bool = False, colour: bool = False, width: int = 100
) -> str:
    lines = _Renderer(verbose, colour, max(width, _MIN_WIDTH)).render_document(document)
    return "".join(f"{line}\n" for line in lines)


@dataclass(frozen=True)
class _Renderer:
    verbose: bool
    colour: bool
    width: int

    def render_document(self, document: Document) -> list[str]:
        headline = list(self.render_heading(document.level, document.title, separator=": "))
        lines = [*headline, *self.render_sections(document.sections)]
        if document.notes:
            lines += [
                "",
                *(line for note in document.notes for line in self.render_prose(Styled("Note: "), note)),
            ]
        if document.next_steps:
            lines += ["", *self.render_heading(None, "Next")]
            lines += [
                line for step in document.next_steps for line in self.render_prose(Styled("  • "), step)
            ]
        if document.footer:
            lines += [""] * (len(lines) > len(headline))
            lines += self.render_prose(Styled(""), document.footer, _DIM)
        if document.level and len(lines) > _SCREEN_LINES:
            # Repeat the headline, which has scrolled off the screen.
            lines += [
                "",
                *headline,
                *(self.render_summary(section, indent="  ") for section in document.overview),
            ]
        return lines

    def render_sections(self, sections: Sequence[Section]) -> Iterator[str]:
        is_abridged = False
        for index, section in enumerate(sections):
            if self.verbose or index < _MAX_FULL_SECTIONS or not section.summary:
                yield ""
                if section.title:
                    yield from self.render_heading(section.level, section.heading)
                for block in section.blocks:
                    yield from self.render_block(block)
                continue
            if not is_abridged:
                yield from (
                    "",
                    *self.render_prose(Styled(""), "The rest in brief; -v shows them in full.", _DIM),
                )
                is_abridged = True
            yield self.render_summary(section)

    def render_summary(self, section: Section, indent: str = "") -> str:
        badge = _build_badge(section.level, "  ")
        available_width = max(self.width - len(indent + badge.text), len(section.title) + _MIN_WIDTH)
        return self.join_styled(
            [
                Styled(indent),
                badge,
                Styled(to_single_line(f"{section.title}: {section.summary}", available_width)),
            ]
        )

    def render_heading(self, level: Level | None, title: str, separator: str = "  ") -> Iterator[str]:
        return self.wrap_with_prefix(_build_badge(level, separator), [Styled(to_single_line(title), _BOLD)])

    def render_block(self, block: Block) -> Iterator[str]:
        match block:
            case Bullet():
                yield from self.render_prose(Styled("  • "), block.sentence)
                yield from self.render_indented(block.evidence)
                for quote in block.quotes:
                    yield from self.render_prose(_build_label(f"  {quote.label}"), quote.text)
                yield from self.render_indented(block.advice)
                yield from self.render_indented(block.figures, _DIM)
            case Fact():
                yield from self.render_prose(_build_label(block.label), block.text)
            case TextPair():
                limit = _VERBOSE_EXCERPT_CHARS if self.verbose else _EXCERPT_CHARS
                before, now = block.mark_changes(limit)
                yield from self.render_prose(Styled("  "), block.label, _DIM)
                yield from self.wrap_with_prefix(_build_label("  before"), _format_spans(before, *_REMOVED))
                yield from self.wrap_with_prefix(_build_label("  now"), _format_spans(now, *_ADDED))
            case Table():
                yield from self.render_table(block)
            case Bands():
                yield from self.render_table(block.table)

    def render_indented(self, text: str, style: str = "") -> Iterator[str]:
        return self.render_prose(Styled("    "), text, style) if text else iter(())

    def render_table(self, table: Table) -> Iterator[str]:
        rows = [[to_single_line(cell) for cell in row] for row in (table.header, *table.rows)]
        widths = [max(map(measure_width, column)) for column in zip(*rows, strict=True)]
        for index, row in enumerate(rows):
            cells = (
                cell + " " * (width - measure_width(cell)) for cell, width in zip(row, widths, strict=True)
            )
            yield self.join_styled([Styled("  " + "  ".join(cells), "" if index else _DIM)])

    def render_prose(self, prefix: Styled, text: str, style: str = "") -> Iterator[str]:
        return self.wrap_with_prefix(prefix, [Styled(to_printable(text), style)])

    def wrap_with_prefix(self, prefix: Styled, segments: Sequence[Styled]) -> Iterator[str]:
        indent = measure_width(prefix.text)
        for index, line in enumerate(wrap_segments(segments, self.width - indent)):
            yield self.join_styled([Styled(" " * indent) if index else prefix, *line])

    def join_styled(self, segments: Sequence[Styled]) -> str:
        line = "".join(
            f"\x1b[{style}m{text}\x1b[0m" if self.colour and style else text for text, style in segments
        )
        # Wrapping and diff markers can form a workflow command that the input did not contain.
        return escape_workflow_commands(line.rstrip())


def _build_badge(level: Level | None, separator: str) -> Styled:
    return Styled(level.upper() + separator, _LEVEL_STYLES[level]) if level else Styled("")


def _build_label(text: str) -> Styled:
    return Styled(f"  {text} ".ljust(_LABEL_COLUMNS), _DIM)


def _format_spans(spans: Sequence[Span], style: str, opening: str, closing: str) -> list[Styled]:
    segments = [
        Styled(opening + text + closing, style) if changed else Styled(text) for text, changed in spans
    ]
    return segments or [Styled("(none)", _DIM)]
