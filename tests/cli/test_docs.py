"""The CLI reference and the documented fields and tables match the code."""

import re

from stillsane.core import report
from stillsane.core.policy import FAIL_ON_CHOICES
from stillsane.store.history import History
from tests.cli.reference import PAGE, render_reference


def find_code_spans(page):
    return set(re.findall(r"`([\w.]+)`", PAGE.with_name(page).read_text(encoding="utf-8")))


def test_cli_page_command_reference_is_current():
    assert render_reference() in PAGE.read_text(encoding="utf-8"), "Run: python -m tests.cli.reference"


def test_pages_document_report_fields_and_fail_on_choices():
    schema = report.Report.model_json_schema(mode="serialization")
    fields = {name for part in (schema, *schema["$defs"].values()) for name in part["properties"]}

    assert fields - find_code_spans("reports.md") == set()
    assert set(FAIL_ON_CHOICES) - find_code_spans("cli.md") == set()


def test_security_page_documents_history_tables(tmp_path):
    with History(tmp_path).open_snapshot() as database:
        tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}

    assert tables - find_code_spans("security.md") == set()
