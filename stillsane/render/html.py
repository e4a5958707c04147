"""Renders a report as one HTML page with no scripts or external resources."""

import re
from itertools import groupby
from typing import NamedTuple

from markupsafe import Markup

from stillsane.core.report import Measurement, Report
from stillsane.render.content import build_document
from stillsane.render.svg import render_svg, render_template
from stillsane.render.timeline import Timeline

_EXCERPT_CHARS = 4_000
_CODE_SPAN = re.compile(r"`([^`\n]+)`")


class _BarPositions(NamedTuple):
    """Percentages along a bar that spans both the band and the observed value."""

    low: float
    high: float
    observed: float
    is_outside: bool


def render_html(report: Report, timeline: Timeline | None = None) -> str:
    return render_template(
        "report.html",
        document=build_document(report, verbose=True),
        command=report.command,
        timeline=timeline and Markup(render_svg(timeline)),
        group_blocks=lambda blocks: groupby(blocks, lambda block: type(block).__name__),
        split_code=_CODE_SPAN.split,
        excerpt_chars=_EXCERPT_CHARS,
        locate_on_bar=_locate_on_bar,
    )


def _locate_on_bar(measurement: Measurement) -> _BarPositions:
    low, high, observed = measurement.band.low, measurement.band.high, measurement.observed
    margin = (high - low) / 2 or 1
    start, end = min(low - margin, observed), max(high + margin, observed)
    low_percent, high_percent, observed_percent = (
        round(100 * (value - start) / (end - start), 1) for value in (low, high, observed)
    )
    return _BarPositions(low_percent, high_percent, observed_percent, not low <= observed <= high)
