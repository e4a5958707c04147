"""Each probe's levels over time, with the events that might explain them."""

from datetime import datetime
from operator import itemgetter
from typing import Literal

from pydantic import BaseModel, Field

from stillsane.core.formatting import format_count, format_timestamp
from stillsane.core.report import MODEL_PROBE, SCHEMA_VERSION, Level
from stillsane.render.document import Document, Section, Table

_MAX_TEXT_EVENTS = 8
_SPECIAL_ROW_NAMES = {None: "all probes together", MODEL_PROBE: "the model"}


class LevelInterval(BaseModel):
    """Consecutive runs in which a probe had the same level."""

    level: Level
    first: datetime
    last: datetime
    runs: int

    @property
    def summary(self) -> str:
        return f"{self.level.upper()} for {format_count(self.runs, 'run')}"


class TimelineEvent(BaseModel):
    kind: Literal["identity", "commit", "baseline", "mute"]
    at: datetime
    detail: str


class TimelineRow(BaseModel, serialize_by_alias=True):
    # None for the test across all the probes of the target.
    probe: str | None
    target: str
    intervals: list[LevelInterval] = Field(serialization_alias="spells")
    # Changes of this probe's baseline or mute, and of its target's identity.
    events: list[TimelineEvent] = Field(default=[], serialization_alias="marks")

    def format_name(self, *, with_target: bool) -> str:
        probe = _SPECIAL_ROW_NAMES.get(self.probe, self.probe or "")
        return f"{probe} on {self.target}" if with_target else probe


class Timeline(BaseModel, serialize_by_alias=True):
    schema_version: int = SCHEMA_VERSION
    label: str | None = None
    runs: int
    first: datetime
    last: datetime
    # In descending severity.
    rows: list[TimelineRow] = Field(serialization_alias="lanes")
    commits: list[TimelineEvent] = []

    @property
    def title(self) -> str:
        probe_count = sum(row.probe not in _SPECIAL_ROW_NAMES for row in self.rows)
        has_only_models = self.rows and not probe_count
        subject = (
            format_count(len(self.rows), "model") if has_only_models else format_count(probe_count, "probe")
        )
        return f"{subject}, {format_count(self.runs, 'run')}" + (
            f", label {self.label}" if self.label else ""
        )


def describe_timeline(timeline: Timeline) -> Document:
    """List the latest events of each probe that has any."""
    sections = []
    for row in timeline.rows:
        if (
            row.events
            or row.probe == MODEL_PROBE
            or any(interval.level != "pass" for interval in row.intervals)
        ):
            entries = [(event.at, event.detail) for event in row.events]
            entries += [(interval.first, interval.summary) for interval in row.intervals]
            entries.sort(key=itemgetter(0))
            cells = [[format_timestamp(at), text] for at, text in entries[-_MAX_TEXT_EVENTS:]]
            name = row.format_name(with_target=True)
            sections.append(Section(row.intervals[-1].level, name, [Table(["from", "event"], cells)]))
    if passing_count := len(timeline.rows) - len(sections):
        sections.append(Section("pass", f"{format_count(passing_count, 'probe')} passed every run"))
    title = f"{timeline.title}: {format_timestamp(timeline.first)} to {format_timestamp(timeline.last)}"
    return Document(None, title, sections, next_steps=["Draw all of it, with commits: add `--svg PATH`."])
