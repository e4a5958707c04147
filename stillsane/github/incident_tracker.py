"""Runs the incident logic for a check on the default branch, with the issue as one more channel."""

from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from stillsane.alerts.dispatch import load_incident_state, save_incident_state, send_pending_alerts
from stillsane.alerts.identities import ProbeIdentityMap
from stillsane.alerts.incidents import (
    Incident,
    IncidentKind,
    IncidentState,
    apply_renames,
    apply_report,
    get_pending_event,
    list_open_keys,
    mark_delivered,
    merge_incidents,
    reset_recovery,
)
from stillsane.alerts.messages import format_event
from stillsane.attribution.causes import KnownOrigins
from stillsane.config.project import Project
from stillsane.config.schema.config import Alerts
from stillsane.config.secrets import Secrets
from stillsane.core.hashing import compute_digest
from stillsane.core.report import Report
from stillsane.github.context import ActionContext
from stillsane.github.instructions import build_action_steps, build_drift_steps
from stillsane.github.issues import Issues, build_issue_body, parse_incident
from stillsane.github.workflows import has_unrecorded_failure, list_unrecorded_outcomes
from stillsane.store.history import ProbeTargetKey


class IncidentTracker:
    """`project` is None if the config failed to load. The issue is then the only available channel."""

    def __init__(self, action: ActionContext, project: Project | None, history_dir: Path) -> None:
        self._action, self._project = action, project
        self._warn_on_failure = action.runner.warn_on_failure
        self._state_location = (history_dir, action.config_path, action.series.label)
        self._policy = project.config.alerts if project else Alerts()
        self._identities = ProbeIdentityMap(project) if project else None
        self._issues = Issues(action, self._identities)
        cached = load_incident_state(*self._state_location)
        self._state = cached or IncidentState()
        self._reconciled_before = self._state.reconciled_at
        self._sync_from_issues(datetime.now(UTC), by_author=cached is None)

    @property
    def open_findings(self) -> list[ProbeTargetKey]:
        return self._list_keys(self._get_drift_incident())

    @property
    def known_origins(self) -> KnownOrigins:
        drift = self._get_drift_incident()
        findings = {key: drift.findings[compute_digest(key)] for key in self._list_keys(drift)}
        return {
            (key, finding.baseline_version): finding.origin
            for key, finding in findings.items()
            if finding.origin
        }

    def record(self, report: Report, published: Report, secrets: Secrets | None) -> None:
        """`published` is `report` after `apply_excerpt_policy`."""
        now = datetime.now(UTC)
        # Reload the issues, because a user may have closed one during the check.
        needs_sync = report.level != "pass" or any(
            incident.needs_attention for incident in self._state.incidents.values()
        )
        is_synced = needs_sync and self._sync_from_issues(now, by_author=True)
        failed = report.error or any(result.level == "error" for result in report.probes)
        unrecorded = list_unrecorded_outcomes(self._action, self._state) if failed else ""
        drift = self._state.incidents["drift"]
        if drift.is_recovering and has_unrecorded_failure(self._action, self._state):
            reset_recovery(drift, now)
        self._state = apply_report(
            self._state, report, self._identities, self._policy, now, unrecorded=unrecorded
        )
        incidents = self._state.incidents if is_synced else {}

        for kind, incident in incidents.items():
            with self._warn_on_failure():
                self._publish_event(kind, incident, published, now)
        if self._project and secrets:
            with self._warn_on_failure():
                self._send_to_other_channels(self._project, secrets, report, now)
        self._action.runner.warn(*save_incident_state(self._state, *self._state_location))
        # Updated last, so that the state marker includes every channel's delivery record.
        for kind, incident in incidents.items():
            with self._warn_on_failure():
                self._refresh_issue(kind, incident, published)
        if issue := self._issues.get_open_issue("drift") or self._issues.get_open_issue("blind"):
            self._action.runner.set_output("issue-number", issue.number)

    def _sync_from_issues(self, now: datetime, *, by_author: bool) -> bool:
        """Merge the issues' state markers into the incident state. Return False if they could not be read."""
        if not self._action.inputs.issue:
            return False
        with self._warn_on_failure():
            self._issues.look_up(by_author=by_author)
            for kind, cached in self._state.incidents.items():
                issue = self._issues.by_kind.get(kind)
                from_issue = parse_incident(issue.body) if issue else Incident()
                incident = merge_incidents(cached, from_issue, self._reconciled_before, now)
                incident.dismissed = "issue" in incident.deliveries and not self._issues.get_open_issue(kind)
                self._state.incidents[kind] = incident
            self._state.reconciled_at = now
            return True
        return False

    def _get_drift_incident(self) -> Incident:
        drift = self._state.incidents["drift"]
        if self._identities:
            apply_renames(drift, self._identities)
        return drift

    def _publish_event(
        self, kind: IncidentKind, incident: Incident, published: Report, now: datetime
    ) -> None:
        if event := get_pending_event("issue", kind, incident, published, self._policy, now):
            delivered = incident.model_copy(deep=True)
            mark_delivered(delivered, "issue", event, now)
            keys = self._list_keys(incident)
            sentence = format_event(event, incident, keys)
            build_body = partial(self._build_body, kind, delivered, published)
            self._issues.publish_event(
                event, sentence, keys, build_body, has_issue="issue" in incident.deliveries
            )
            mark_delivered(incident, "issue", event, now)

    def _send_to_other_channels(
        self, project: Project, secrets: Secrets, report: Report, now: datetime
    ) -> None:
        urls = {kind: issue.html_url for kind, issue in self._issues.by_kind.items()}
        run_url = self._action.event.run_url
        self._action.runner.warn(
            *send_pending_alerts(project, secrets, report, self._state, now, issue_urls=urls, run_url=run_url)
        )

    def _refresh_issue(self, kind: IncidentKind, incident: Incident, published: Report) -> None:
        issue = self._issues.by_kind.get(kind)
        # A resolved issue is not rewritten, unless its marker still lists undelivered resolution alerts.
        if issue and (
            "issue" in incident.deliveries
            or (not incident.findings and parse_incident(issue.body).deliveries)
        ):
            self._issues.rewrite(issue, self._build_body(kind, incident, published, issue.body))

    def _build_body(self, kind: IncidentKind, incident: Incident, published: Report, previous: str) -> str:
        action, steps = self._action, []
        if incident.findings and kind == "blind":
            steps = build_action_steps(action, self._project, published) if published.level == "error" else []
        elif incident.findings and self._project and self._identities:
            steps = build_drift_steps(action, self._project, self._identities, incident, published)
        keys = self._list_keys(incident)
        return build_issue_body(
            kind,
            incident,
            keys,
            published,
            series=action.series,
            run_url=action.event.run_url,
            steps=steps,
            previous=previous,
        )

    def _list_keys(self, incident: Incident) -> list[ProbeTargetKey]:
        return list_open_keys(incident, self._identities or ())
