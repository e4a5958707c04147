"""Selects a report's findings: their probes, those that are unmuted, and their form without excerpts."""

from stillsane.core.report import Expectation, ProbeResult, Problem, Report, SignalChange, SuiteFinding


def list_findings(report: Report) -> list[ProbeResult | SuiteFinding]:
    return [*report.probes, *report.suite]


def list_finding_keys(finding: ProbeResult | SuiteFinding, report: Report) -> list[tuple[str, str]]:
    """Return the finding's (probe, target) keys. A suite finding with no `probes` covers its whole target."""
    if isinstance(finding, ProbeResult):
        return [(finding.probe, finding.target)]
    probes = finding.probes or [result.probe for result in report.probes if result.target == finding.target]
    return [(probe, finding.target) for probe in probes]


def exclude_muted(report: Report) -> Report:
    """Return a shallow copy of `report` with only the findings that can fail a run or raise an alert."""
    muted = {(result.probe, result.target) for result in report.probes if result.muted_until}
    if not muted:
        return report
    probes = [result for result in report.probes if not result.muted_until]
    suite = [
        finding
        for finding in report.suite
        if not (keys := list_finding_keys(finding, report)) or set(keys) - muted
    ]
    return report.model_copy(update={"probes": probes, "suite": suite})


def remove_excerpts(report: Report) -> Report:
    """Return a copy of `report` with nothing from a response, for outputs that may be public."""
    probes = [
        _remove_answers(probe).model_copy(
            update={
                "question": None,
                "judge": None,
                "quoted_notes": [],
                "expectations": [
                    Expectation(signal=item.signal, subject=None) for item in probe.expectations
                ],
                "typical_answer": None,
                "error": _remove_error_quote(probe.error),
            }
        )
        for probe in report.probes
    ]
    suite = [_remove_answers(finding) for finding in report.suite]
    return report.model_copy(
        update={
            "probes": probes,
            "suite": suite,
            "error": _remove_error_quote(report.error),
            "excerpts": False,
        }
    )


def _remove_answers[Finding: (ProbeResult, SuiteFinding)](finding: Finding) -> Finding:
    moved = [_remove_quotes(change) for change in finding.moved]
    return finding.model_copy(update={"before": None, "now": None, "moved": moved})


def _remove_quotes(change: SignalChange) -> SignalChange:
    return change.model_copy(
        update={
            "detail": change.unquoted_detail or change.summary or f"{change.signal} moved",
            **dict.fromkeys(["before", "now", "headline", "evidence", "advice"]),
            **dict.fromkeys(["observed", "baseline"] if change.quotes_numbers else []),
        }
    )


def _remove_error_quote(problem: Problem | None) -> Problem | None:
    return problem and problem.model_copy(update={"quote": None})
