"""Renders a timeline as SVG. X coordinates are percentages, so that text keeps its size at any width."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from stillsane.core.formatting import format_timestamp
from stillsane.core.report import SEVERITY, Level
from stillsane.render.escaping import to_printable, to_single_line
from stillsane.render.timeline import LevelInterval, Timeline, TimelineEvent, TimelineRow

# Time is quantised to this many columns, which bounds the file size.
_COLUMN_COUNT = 400
# The latest run would otherwise have zero width.
_LAST_RUN_COLUMNS = 12
_LEFT_PERCENT, _WIDTH_PERCENT = 3, 94
# Height encodes the level too, for colour-blind readers.
_HEIGHTS: dict[Level, int] = {"pass": 0, "error": 0, "warn": 8, "drift": 16}
_MAX_NAME_LENGTH = 44
_MAX_TOOLTIP_LENGTH = 200


class _Segment(NamedTuple):
    start: str
    end: str
    level: Level
    height: int
    previous_height: int
    tooltip: str


class _Marker(NamedTuple):
    x: str
    kind: str
    tooltip: str


class _Row(NamedTuple):
    name: str
    level: Level
    segments: list[_Segment]
    markers: list[_Marker]


@dataclass(frozen=True)
class _Axis:
    start: datetime
    span: timedelta

    def to_column(self, at: datetime) -> int:
        return round(min((at - self.start) / self.span, 1) * _COLUMN_COUNT) if self.span else _COLUMN_COUNT

    def to_x(self, column: int) -> str:
        return f"{_LEFT_PERCENT + _WIDTH_PERCENT * column / (_COLUMN_COUNT + _LAST_RUN_COLUMNS):.2f}%"

    def list_ticks(self) -> list[tuple[str, str, str]]:
        """Return each tick's x coordinate, text anchor and label."""
        pattern = "%Y-%m-%d" if self.span > timedelta(days=3) else "%m-%d %H:%M"
        anchors = {0: "start", _COLUMN_COUNT // 2: "middle"} if self.span else {}
        return [
            (self.to_x(column), anchor, (self.start + self.span * column / _COLUMN_COUNT).strftime(pattern))
            for column, anchor in (anchors | {_COLUMN_COUNT: "end"}).items()
        ]


def render_svg(timeline: Timeline) -> str:
    axis = _Axis(timeline.first.astimezone(UTC), timeline.last - timeline.first)
    has_several_targets = len({row.target for row in timeline.rows}) > 1
    return render_template(
        "timeline.svg",
        title=to_single_line(timeline.title, _MAX_NAME_LENGTH),
        ticks=axis.list_ticks(),
        commits=_build_markers(timeline.commits, axis),
        rows=[_build_row(row, axis, with_target=has_several_targets) for row in timeline.rows],
    )


def _build_row(row: TimelineRow, axis: _Axis, *, with_target: bool) -> _Row:
    name = to_single_line(row.format_name(with_target=with_target), _MAX_NAME_LENGTH)
    segments = list(_iter_segments(row.intervals, axis))
    return _Row(name, row.intervals[-1].level, segments, _build_markers(row.events, axis))


def _iter_segments(intervals: Sequence[LevelInterval], axis: _Axis) -> Iterator[_Segment]:
    """Extend each interval to the next. Of those that start in one column, draw the worst and the last."""
    by_column: dict[int, list[LevelInterval]] = {}
    for interval in intervals:
        by_column.setdefault(axis.to_column(interval.first), []).append(interval)
    ends = [*list(by_column)[1:], axis.to_column(intervals[-1].last) + _LAST_RUN_COLUMNS]
    previous_height = _HEIGHTS[intervals[0].level]
    for (start, group), end in zip(by_column.items(), ends, strict=True):
        worst, last = max(group, key=lambda interval: SEVERITY[interval.level]), group[-1]
        split = min(start + 1, end)
        parts = [(worst, start, end)] if worst is last else [(worst, start, split), (last, split, end)]
        for interval, left, right in parts:
            height = _HEIGHTS[interval.level]
            tooltip = f"{interval.summary} from {format_timestamp(interval.first)}"
            yield _Segment(
                axis.to_x(left), axis.to_x(right), interval.level, height, previous_height, tooltip
            )
            previous_height = height


def _build_markers(events: Iterable[TimelineEvent], axis: _Axis) -> list[_Marker]:
    latest = {(axis.to_column(event.at), event.kind): event for event in events}
    return [
        _Marker(
            axis.to_x(column),
            kind,
            f"{format_timestamp(event.at)}: {to_single_line(event.detail, _MAX_TOOLTIP_LENGTH)}",
        )
        for (column, kind), event in latest.items()
    ]


def render_template(template: str, **values: Any) -> str:
    return _get_environment().get_template(template).render(values)


@cache
def _get_environment() -> Environment:
    return Environment(
        loader=PackageLoader("stillsane.render"),
        autoescape=True,
        finalize=_escape_value,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def _escape_value(value: object) -> object:
    return to_printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
