"""The text of an alert."""

from datetime import date

from stillsane.alerts.incidents import AlertEvent, Incident
from stillsane.alerts.messages import Alert
from stillsane.core.findings import remove_excerpts
from stillsane.core.hashing import compute_digest
from stillsane.core.report import Problem
from tests.render.examples import build_change, build_drifted_result, build_report, build_result

NUMBER_CHANGE = build_change(
    "number",
    "A number in the answers changed: 30 became 14 in 20 of 20 answers",
    unquoted_detail="A number in the answers changed: in 20 of 20 answers",
)


def build_details(run, *new_probes):
    new_ids = frozenset(compute_digest((probe, "prod")) for probe in new_probes)
    return Alert(AlertEvent("drift", "detected", "id", new_ids), Incident(), [], run).details


def test_alert_with_excerpts_gives_question_kind_evidence_and_origin():
    run = build_report(build_drifted_result("refunds", moved=[NUMBER_CHANGE], question="Can I return it?"))

    assert build_details(run)[1:5] == [
        "• refunds on prod",
        "Question: Can I return it?",
        "DRIFT (content): A number in the answers changed. 30 became 14 in 20 of 20 answers.",
        "Since: 2026-06-02 06:17 UTC (last clean run 2026-06-01 06:17 UTC)",
    ]


def test_alert_without_excerpts_gives_kind_and_counts_only():
    run = build_report(build_drifted_result("refunds", moved=[NUMBER_CHANGE], question="Can I return it?"))

    assert build_details(remove_excerpts(run))[1:3] == [
        "• refunds on prod",
        "DRIFT (content): A number in the answers changed: in 20 of 20 answers.",
    ]


def test_alert_with_identical_errors_groups_them_and_omits_muted_probes():
    error = Problem(problem="The key was rejected.", fix="Replace it.")
    run = build_report(
        *(build_result(name, "error", error=error) for name in "ab"),
        build_drifted_result(muted_until=date(2030, 1, 1)),
    )

    assert build_details(run)[1:] == ["• a, b on prod", "Problem: The key was rejected.", "Fix: Replace it."]


def test_alert_with_many_open_findings_lists_the_new_one_first():
    run = build_report(
        *(build_drifted_result(name, moved=[build_change(detail=f"change {name}")]) for name in "abcdefg")
    )

    details = build_details(run, "g")

    assert [line for line in details if line.startswith("•")] == [f"• {name} on prod" for name in "gabcd"]
    assert (sum(line.startswith("Why:") for line in details), details[-1]) == (1, "… and 2 more.")
