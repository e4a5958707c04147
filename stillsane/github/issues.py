"""An incident's issue: an alert channel, and a copy of the incident state that survives cache eviction."""

import base64
import re
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING

from stillsane.alerts import messages
from stillsane.alerts.identities import ProbeIdentityMap
from stillsane.alerts.incidents import (
    INCIDENT_KINDS,
    RUNS_TO_RECOVER,
    AlertEvent,
    Finding,
    Incident,
    IncidentKind,
)
from stillsane.core.findings import list_finding_keys
from stillsane.core.formatting import format_list
from stillsane.core.hashing import compute_digest
from stillsane.core.report import Report
from stillsane.github.client import MAX_BODY_BYTES, GitHubApiError
from stillsane.github.context import ActionContext, Series
from stillsane.render.escaping import to_single_line
from stillsane.render.markdown import escape, render_markdown
from stillsane.render.sentences import format_headline
from stillsane.store.history import ProbeTargetKey

if TYPE_CHECKING:
    from github.Issue import Issue
    from github.Repository import Repository

LABEL = "stillsane"
# Issues are listed newest first. This bounds the requests in a repository with many bot issues.
MAX_LISTED_ISSUES = 1_000
DRIFT_TITLE = "Drift in "
OUTAGE_TITLE = "The drift canary is blind: its checks keep failing"
MAX_DETAILS_BYTES = 25_000
MAX_TABLE_ROWS = 15
# Limits the state marker, so that the body still has space for the table and the details.
MAX_MARKER_FINDINGS = 2_200

_DETAILS = re.compile(r"<!-- stillsane:details -->\s*(.*?)\s*<!-- /stillsane:details -->", re.DOTALL)
_STATE = re.compile(r"^<!-- stillsane:state ([\w+/=]+) -->", re.MULTILINE)


class Issues:
    """`by_kind` holds each incident kind's newest open issue or, if none is open, its newest issue."""

    def __init__(
        self, action: ActionContext, identities: ProbeIdentityMap | None, permission: str = "issues: write"
    ) -> None:
        self._action, self._api, self._series = action, action.api, action.series
        self._identities, self._permission = identities, permission
        self.by_kind: dict[IncidentKind, Issue] = {}

    def look_up(self, *, by_author: bool) -> None:
        """List by label. With `by_author`, also find an open issue whose label was removed."""
        task = "look for the drift issue"
        self._api.call(task, self._permission, lambda repository: self._look_up(repository, by_author))

    def get_open_issue(self, kind: IncidentKind) -> Issue | None:
        issue = self.by_kind.get(kind)
        return issue if issue and issue.state == "open" else None

    def publish_event(
        self,
        event: AlertEvent,
        sentence: str,
        keys: Sequence[ProbeTargetKey],
        build_body: Callable[[str], str],
        *,
        has_issue: bool,
    ) -> None:
        """`build_body` maps the old body to the new. `has_issue` is true if this incident already has one."""
        title = _format_title(event.kind, keys) + self._series.suffix
        # A new finding reopens an issue that a user closed. A resolved issue is never reopened.
        issue = self.by_kind.get(event.kind) if has_issue else self.get_open_issue(event.kind)
        if issue is None:
            if not event.is_resolution:
                self._create(event.kind, title, build_body(""))
            return
        body, marker = build_body(issue.body), self._series.format_marker(f"alert-{event.id}")
        comment = f"{escape(sentence)} [See the run]({self._action.event.run_url}).\n\n{marker}"

        def write(_: Repository) -> None:
            if event.is_resolution and issue.state != "open":
                issue.edit(body=body)
                return
            if not self._api.find_own_post(issue.get_comments(), marker):
                issue.create_comment(comment)
            # One request, so that the state marker and the issue's state cannot diverge.
            if event.is_resolution:
                reason = "completed" if event.event_type == "resolved" else "not_planned"
                issue.edit(body=body, state="closed", state_reason=reason)
            else:
                # Preserve a title that a user has edited.
                is_generated = issue.title.startswith(DRIFT_TITLE)
                issue.edit(title=title if is_generated else issue.title, body=body, state="open")

        self._api.call(f"write the {event.kind} issue", self._permission, write)

    def rewrite(self, issue: Issue, body: str) -> None:
        if body != issue.body:
            self._api.call(f"update issue {issue.number}", self._permission, lambda _: issue.edit(body=body))

    def _look_up(self, repository: Repository, by_author: bool) -> None:
        listings = [repository.get_issues(state="all", labels=[LABEL])]
        if by_author:
            listings.append(repository.get_issues(state="open", creator=self._api.login))
        issues = [issue for listing in listings for issue in islice(listing, MAX_LISTED_ISSUES)]
        issues.sort(key=lambda issue: (issue.state == "open", issue.number), reverse=True)
        own_issues = {
            kind: self._api.find_own_post(issues, self._series.format_marker(kind))
            or self._find_moved_issue(issues, kind)
            for kind in INCIDENT_KINDS
        }
        self.by_kind = {kind: issue for kind, issue in own_issues.items() if issue}

    def _find_moved_issue(self, issues: Sequence[Issue], kind: IncidentKind) -> Issue | None:
        """Find an open issue for the same probes whose config file has since moved."""
        for issue in issues if self._identities else ():
            config = parse_config_path(issue.body or "") if issue.state == "open" else None
            if not config or (self._action.workspace / config).exists():
                continue
            identities = {finding.identity for finding in parse_incident(issue.body).findings.values()}
            is_own = self._api.find_own_post([issue], Series(config, self._series.label).format_marker(kind))
            if is_own and self._identities and not identities.isdisjoint(self._identities.values()):
                return issue
        return None

    def _create(self, kind: IncidentKind, title: str, body: str) -> None:
        # The label usually exists. If it cannot be created, the issue is found by its author.
        with suppress(GitHubApiError):
            description = "Opened by the stillsane drift canary"
            self._api.call(
                "create the label",
                self._permission,
                lambda repository: repository.create_label(LABEL, "d93f0b", description),
            )

        def create(repository: Repository) -> Issue:
            self._look_up(repository, by_author=True)
            issue = self.get_open_issue(kind) or repository.create_issue(title, body, labels=[LABEL])
            # Accepting an invalid response would later look as if a user had deleted the issue.
            if not (issue.number and issue.body):
                raise ValueError("The response has no issue `number` or `body`.")
            return issue

        self.by_kind[kind] = self._api.call(f"open the {kind} issue", self._permission, create)


def _format_title(kind: IncidentKind, keys: Sequence[ProbeTargetKey]) -> str:
    """The title is the subject of GitHub's emails. With the series' suffix, its limit is 256 characters."""
    if kind == "blind":
        return OUTAGE_TITLE
    return DRIFT_TITLE + to_single_line(
        format_list([f"{probe} on {target}" for probe, target in keys], limit=2), 90
    )


class _StateMarker(Incident):
    # Identifies the issue after its config file has moved.
    config: str | None = None


def build_issue_body(
    kind: IncidentKind,
    incident: Incident,
    keys: Sequence[ProbeTargetKey],
    report: Report,
    *,
    series: Series,
    run_url: str | None,
    steps: Sequence[str] = (),
    previous: str = "",
) -> str:
    """If `report` does not show the incident, update the status and retain the details in `previous`."""
    state = (
        messages.format_open_since(incident)
        if incident.findings
        else messages.format_conclusion(kind, incident)
    )
    status = f"**{state}** [Latest run]({run_url})"
    verdict = escape(to_single_line(format_headline(report), 300))
    above = [
        _format_findings_table(incident, keys, report) if kind == "drift" and keys else "",
        f"Ended so far: {messages.format_resolutions(incident)}."
        if incident.findings and incident.resolutions
        else "",
    ]
    below = [
        "\n".join(["### What to do\n", *(f"- {step}" for step in steps)]) if steps else "",
        f"{series.format_marker(kind)}\n<!-- stillsane:state {_encode_marker(incident, series)} -->",
    ]
    remaining_bytes = min(
        MAX_DETAILS_BYTES, MAX_BODY_BYTES - sum(map(len, [status, verdict, *above, *below]))
    )
    previous_details = _DETAILS.search(previous)
    if (
        previous_details
        and len(previous_details[1]) <= remaining_bytes
        and not _is_incident_shown(kind, incident, report)
    ):
        status, details = f"{status}: {verdict}", previous_details[1]
    else:
        details = render_markdown(report, max_bytes=remaining_bytes, next_steps=()).strip()
    details = f"<!-- stillsane:details -->\n\n{details}\n\n<!-- /stillsane:details -->"
    return "\n\n".join(filter(None, [status, *above, details, *below]))


def parse_incident(body: str) -> Incident:
    """Decode the incident in the body's state marker. Return an empty one if the marker is corrupt."""
    return Incident(**dict(_decode_marker(body)))


def parse_config_path(body: str) -> str | None:
    return _decode_marker(body).config


def _encode_marker(incident: Incident, series: Series) -> str:
    findings = dict(islice(incident.findings.items(), MAX_MARKER_FINDINGS))
    marker = _StateMarker(**dict(incident) | {"findings": findings, "config": series.config})
    return base64.b64encode(zlib.compress(marker.model_dump_json(exclude_defaults=True).encode(), 9)).decode()


def _decode_marker(body: str) -> _StateMarker:
    match = _STATE.search(body)
    try:
        return _StateMarker.model_validate_json(zlib.decompress(base64.b64decode(match[1] if match else "")))
    except ValueError, zlib.error:
        return _StateMarker()


def _is_incident_shown(kind: IncidentKind, incident: Incident, report: Report) -> bool:
    levels = {
        result.level
        for result in report.probes
        if compute_digest((result.probe, result.target)) in incident.findings
    }
    if kind == "blind":
        return bool(report.error) or "error" in levels
    return bool(levels & {"drift", "warn"} or (levels and report.suite))


def _format_findings_table(incident: Incident, keys: Sequence[ProbeTargetKey], report: Report) -> str:
    latest: dict[ProbeTargetKey, str] = {
        (result.probe, result.target): result.level for result in report.probes
    }
    for pooled in report.suite:
        latest |= {key: pooled.level for key in list_finding_keys(pooled, report) if pooled.level == "drift"}
    latest |= {
        (result.probe, result.target): f"muted until {result.muted_until}"
        for result in report.probes
        if result.muted_until
    }
    rows = ["| Probe | Target | Baseline | Latest run |", "|---|---|---|---|"]
    for key in sorted(keys, key=lambda key: latest.get(key) != "drift")[:MAX_TABLE_ROWS]:
        finding = incident.findings[compute_digest(key)]
        names = " | ".join(escape(to_single_line(name, 60)) for name in key)
        rows.append(
            f"| {names} | v{finding.baseline_version} | {_format_progress(finding, latest.get(key))} |"
        )
    if len(keys) > MAX_TABLE_ROWS:
        rows.append(f"| and {len(keys) - MAX_TABLE_ROWS:,} more | | | |")
    return "\n".join(rows)


def _format_progress(finding: Finding, level: str | None) -> str:
    if level is None or level == "error":
        return "not measured"
    if level.startswith("muted"):
        return level
    if finding.settled_runs:
        return f"back to normal, {finding.settled_runs} of {RUNS_TO_RECOVER} runs"
    return "DRIFT" if level == "drift" else "no alarm, but not yet back to normal"
