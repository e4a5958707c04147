"""Writes the table in docs/signals.md from the signals' declarations: python -m tests.signals.table"""

import re
from pathlib import Path
from typing import get_args

from stillsane.core.report import SignalCategory
from stillsane.signals.registry import SIGNALS

PAGE = Path(__file__).parents[2] / "docs/signals.md"
TEMPLATE_VALUES = {"ratio": "3 times", "longer": "longer", "more": "more", "grew": "stopped"}


def format_row(signal):
    summary = signal.summary_template.format(**TEMPLATE_VALUES).partition(". ")[0]
    if signal.category == "broken":
        summary = f"Some answers {summary}"
    parent = f"`{signal.part_of}`" if signal.part_of else ""
    cells = [
        f"`{signal.name}`",
        signal.category,
        summary,
        signal.max_level.upper(),
        f"`{signal.kind}`",
        parent,
    ]
    return f"| {' | '.join(cells)} |"


def render_page():
    signals = sorted(
        SIGNALS.values(), key=lambda signal: (get_args(SignalCategory).index(signal.category), signal.name)
    )
    rows = "".join(f"{format_row(signal)}\n" for signal in signals)
    return re.sub(r"(?m)(^\| `.*\n)+", lambda _: rows, PAGE.read_text(encoding="utf-8"))


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
