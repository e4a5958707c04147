"""The content of a report, independent of output format. Every string is untrusted plain text."""

from collections.abc import Sequence
from dataclasses import dataclass

from stillsane.core.formatting import format_number, format_sentence
from stillsane.core.report import Level, Measurement, SignalChange
from stillsane.render.difference import Span, mark_difference, mark_items, mark_sentences
from stillsane.render.escaping import to_single_line
from stillsane.render.sentences import format_band, format_measurement

MAX_SENTENCE_CHARS = 600
_MIN_OVERVIEW_SECTIONS = 2
_MAX_OVERVIEW_SECTIONS = 10


@dataclass(frozen=True)
class Fact:
    label: str
    text: str
    is_link: bool = False


@dataclass(frozen=True)
class Bullet:
    """One signal change: a sentence, its evidence and, in verbose output, the signal's statistics."""

    sentence: str
    evidence: str = ""
    figures: str = ""
    # Labelled lines below the evidence, such as a statement before and now.
    quotes: Sequence[Fact] = ()
    advice: str = ""


@dataclass(frozen=True)
class TextPair:
    """Two versions of a text, to be shown with their difference marked."""

    label: str
    before: str
    now: str
    # The texts are unordered lists with one item per line.
    is_list: bool = False
    # If set, only these sentences of `before` and of `now` are marked.
    marked: tuple[Sequence[str], Sequence[str]] | None = None

    def mark_changes(self, limit: int) -> tuple[list[Span], list[Span]]:
        if self.marked:
            return mark_sentences(self.before, self.marked[0], limit), mark_sentences(
                self.now, self.marked[1], limit
            )
        return (mark_items if self.is_list else mark_difference)(self.before, self.now, limit)


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Bands:
    readings: Sequence[Measurement]

    @property
    def table(self) -> Table:
        rows = [
            [
                measurement.signal,
                format_number(measurement.observed),
                format_number(measurement.baseline),
                format_band(measurement.band),
                f"{measurement.z:+.1f}",
            ]
            for measurement in self.readings
        ]
        return Table(["signal", "now", "baseline", "band", "z"], rows)


Block = Bullet | Fact | TextPair | Table | Bands


@dataclass(frozen=True)
class Section:
    level: Level | None
    title: str
    blocks: Sequence[Block] = ()
    # One line that replaces `blocks` in abridged output.
    summary: str = ""
    # Collapsed by default in formats that support it.
    collapsed: bool = False
    # The probe's question, which only the section's own heading shows.
    question: str | None = None

    @property
    def heading(self) -> str:
        return f'{self.title}: "{self.question}"' if self.question else self.title


@dataclass(frozen=True)
class Document:
    level: Level | None
    title: str
    # In descending severity, so that a renderer can truncate from the end.
    sections: Sequence[Section] = ()
    notes: Sequence[str] = ()
    footer: str = ""
    next_steps: Sequence[str] = ()

    @property
    def overview(self) -> Sequence[Section]:
        """The most severe sections, to list one per line. Empty if there are too few to need it."""
        sections = [section for section in self.sections if section.summary and section.level != "pass"]
        return sections[:_MAX_OVERVIEW_SECTIONS] if len(sections) >= _MIN_OVERVIEW_SECTIONS else []


def build_change_bullet(change: SignalChange, *, verbose: bool = False) -> Bullet:
    """Fall back to `change.detail`: `headline` is None with excerpts off, and in older stored reports."""
    quotes = {"before": change.before, "now": change.now}
    evidence = f"{change.evidence or ''} {'That is too little to fail the run.' * (change.level == 'pass')}"
    return Bullet(
        to_single_line(change.headline or format_sentence(change.detail), MAX_SENTENCE_CHARS),
        to_single_line(evidence, MAX_SENTENCE_CHARS),
        format_measurement(change) if verbose else "",
        [Fact(label, to_single_line(text)) for label, text in quotes.items() if text],
        to_single_line(format_sentence(change.advice)) if change.advice else "",
    )
