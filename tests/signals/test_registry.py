"""What is generated from the declarations and from Babel is up to date."""

from scripts.calendar_names import TABLE, build_table
from tests.signals.table import PAGE, render_page


def test_signals_page_matches_registry():
    assert PAGE.read_text(encoding="utf-8") == render_page(), "run python -m tests.signals.table"


def test_calendar_names_match_babel():
    assert TABLE.read_text(encoding="utf-8") == build_table()
