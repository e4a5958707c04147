"""The text of an alert, for every channel. All of it is untrusted plain text."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stillsane.alerts import outages
from stillsane.alerts.incidents import AlertEvent, Incident, IncidentKind, Resolution
from stillsane.core.findings import exclude_muted, list_findings
from stillsane.core.formatting import format_count, format_list, format_timestamp
from stillsane.core.hashing import compute_digest
from stillsane.core.report import SEVERITY, Origin, ProbeResult, Problem, Report, SuiteFinding
from stillsane.render.document import build_change_bullet
from stillsane.render.escaping import to_single_line
from stillsane.render.sentences import format_cause, format_headline, format_onset, is_model_finding
from stillsane.store.history import ProbeTargetKey

MAX_FINDINGS = 5
MAX_CHANGES_PER_FINDING = 3
MAX_LINE_LENGTH = 400
_NO_HISTORY_NOTE = (
    "This run could keep no history, so this alert will repeat. Set `history_dir` to a writable directory."
)
_RESOLUTION_PHRASES: dict[Resolution, str] = {
    "recaptured": "got a new baseline",
    "recovered": "recovered",
    "removed": "left the config",
}

type ReportFinding = ProbeResult | SuiteFinding


@dataclass(frozen=True)
class Alert:
    event: AlertEvent
    incident: Incident
    # The keys of the incident's open findings.
    keys: Sequence[ProbeTargetKey]
    report: Report
    issue_url: str | None = None
    run_url: str | None = None
    # True if the delivery cannot be recorded.
    will_repeat: bool = False

    @property
    def summary(self) -> str:
        summary = format_event(self.event, self.incident, self.keys)
        return f"{summary} {_NO_HISTORY_NOTE}" if self.will_repeat else summary

    @property
    def title(self) -> str:
        label = f" ({self.report.label})" if self.report.label else ""
        return _escape_for_chat(f"stillsane{label}: {self.summary}")

    @property
    def details(self) -> list[str]:
        if self.event.is_resolution:
            return []
        return list(map(_escape_for_chat, _describe_report(self.report, self.event)))

    @property
    def link(self) -> str | None:
        return self.issue_url or self.run_url


def format_event(event: AlertEvent, incident: Incident, keys: Sequence[ProbeTargetKey]) -> str:
    """Summarise `event` in one sentence. `keys` are those of the incident's open findings."""
    if event.is_resolution:
        return format_conclusion(event.kind, incident)
    is_reminder = event.event_type == "reminder"
    finding_ids = incident.unmuted.keys() if is_reminder else event.new_finding_ids
    names = format_keys([key for key in keys if compute_digest(key) in finding_ids]) or "any probe"
    if is_reminder:
        state = "drift is still open in" if event.kind == "drift" else "still cannot measure"
        return f"Reminder: {state} {names}. {format_open_since(incident)}"
    if event.kind == "drift":
        return f"New drift in {names}."
    outcomes = max(
        (incident.findings[finding_id].outcomes for finding_id in finding_ids), key=len, default=""
    )
    if outages.is_flaky(outcomes):
        return (
            f"Could not measure {names} in {outcomes.count(outages.FAILED)} of the last {len(outcomes)} runs."
        )
    if outages.is_inconclusive(outcomes):
        return f"Cannot measure {names}, and there is no record of how earlier runs went."
    return f"Cannot measure {names}, run after run."


def format_keys(keys: Sequence[ProbeTargetKey]) -> str:
    return format_list([to_single_line(f"{probe} on {target}", 100) for probe, target in keys])


def format_open_since(incident: Incident) -> str:
    return f"Open since {format_timestamp(incident.opened_at)}." if incident.opened_at else ""


def format_resolutions(incident: Incident) -> str:
    return ", ".join(
        f"{format_count(count, 'probe')} {_RESOLUTION_PHRASES[resolution]}"
        for resolution, count in incident.resolutions.items()
    )


def format_conclusion(kind: IncidentKind, incident: Incident) -> str:
    if incident.unwatched:
        return f"No longer watched, and not known to be fixed: {format_resolutions(incident)}."
    if kind == "blind":
        return "Resolved: every probe can be measured again."
    return f"Resolved: {format_resolutions(incident)}."


def _describe_report(report: Report, event: AlertEvent) -> Iterator[str]:
    """Yield the headline, then the findings: those that `event` announces first, then the worst."""

    def rank_finding(finding: ReportFinding) -> tuple[bool, int]:
        is_new = isinstance(finding, SuiteFinding) or (
            compute_digest((finding.probe, finding.target)) in event.new_finding_ids
        )
        return is_new and finding.level != "warn", SEVERITY[finding.level]

    yield format_headline(report)
    if report.error:
        yield from ("• The run stopped", *_describe_problem(report.error))
    # Probes of one target with identical descriptions share an entry.
    groups = defaultdict(list)
    for finding in sorted(list_findings(exclude_muted(report)), key=rank_finding, reverse=True):
        if finding.level != "pass":
            groups[type(finding), finding.target, tuple(_describe_finding(finding))].append(finding)
    previous_origin = None
    for (_, _, lines), findings in list(groups.items())[:MAX_FINDINGS]:
        first = findings[0]
        yield f"• {_format_subject(findings)}"
        if report.excerpts and len(findings) == 1 and isinstance(first, ProbeResult) and first.question:
            yield f"Question: {first.question}"
        yield from lines
        if first.origin:
            is_repeated = first.origin == previous_origin
            yield from ["Since, why: as above"] if is_repeated else _describe_origin(first.origin)
        previous_origin = first.origin
    if len(groups) > MAX_FINDINGS:
        yield f"… and {len(groups) - MAX_FINDINGS:,} more."


def _format_subject(findings: Sequence[ReportFinding]) -> str:
    first = findings[0]
    if is_model_finding(first) if isinstance(first, SuiteFinding) else first.is_model_check:
        return f"The model behind {first.target}"
    probes = [finding.probe for finding in findings if isinstance(finding, ProbeResult)]
    return f"{format_list(probes)} on {first.target}" if probes else f"{first.target}, across its probes"


def _describe_finding(finding: ReportFinding) -> Iterator[str]:
    changes = [change for change in finding.moved if change.level != "pass"]
    changes.sort(key=lambda change: SEVERITY[change.level], reverse=True)
    for change in changes[:MAX_CHANGES_PER_FINDING]:
        bullet = build_change_bullet(change)
        yield f"{change.level.upper()} ({change.kind}): {bullet.sentence} {bullet.evidence}"
        yield from (f"{quote.label.capitalize()}: {quote.text}" for quote in bullet.quotes)
        yield from filter(None, [bullet.advice])
    if isinstance(finding, ProbeResult) and finding.error:
        yield from _describe_problem(finding.error)
    elif isinstance(finding, ProbeResult) and not changes:
        yield from (f"Note: {note}" for note in finding.notes[:1])


def _describe_problem(problem: Problem) -> list[str]:
    return [f"Problem: {problem.problem}", f"Fix: {problem.fix}"]


def _describe_origin(origin: Origin) -> list[str]:
    commits = [f"Commits: {origin.compare_url}"] if origin.compare_url else []
    return [f"Since: {format_onset(origin)}", f"Why: {format_cause(origin)}", *commits]


def _escape_for_chat(line: str) -> str:
    """Insert a zero-width space after `@`, which chat services parse as a mention."""
    return to_single_line(line, MAX_LINE_LENGTH).replace("@", "@\u200b")
