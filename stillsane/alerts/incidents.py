"""The incident state machine. Pure: no clock, disk or network.

`apply_report` folds a run into the state. `get_pending_event` compares an incident with the last
delivery to a recipient, so an alert whose delivery failed is still pending on the next run.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from stillsane.alerts import outages
from stillsane.config.schema.config import Alerts
from stillsane.core.findings import exclude_muted, list_finding_keys
from stillsane.core.hashing import compute_digest
from stillsane.core.report import Level, Origin, ProbeResult, Report
from stillsane.store.history import ProbeTargetKey

# `blind` is the external name of an outage.
IncidentKind = Literal["drift", "blind"]
EventType = Literal["detected", "reminder", "resolved", "unwatched"]
Resolution = Literal["recaptured", "recovered", "removed"]

INCIDENT_KINDS: tuple[IncidentKind, ...] = ("drift", "blind")
RUNS_TO_RECOVER = 2
# The finding id for runs that could not start.
WHOLE_RUN_ID = "run"
# A daily schedule can start a few minutes early, and must not skip a `24h` reminder.
REMINDER_INTERVAL_FACTOR = 0.95
# Limits the total size of the origins in an issue's hidden marker.
MAX_ORIGIN_BYTES = 8_000


class _StoredModel(BaseModel):
    """Stored in history and in issue bodies, by alias. Unknown keys are ignored."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)


class Finding(_StoredModel):
    baseline_version: int | None = None
    # The probe's value in `ProbeIdentityMap`.
    identity: str | None = None
    # The incident revision that added this finding.
    revision: int = 0
    # True if the test across the target's probes raised it.
    pooled: bool = False
    settled_runs: int = 0
    origin: Origin | None = None
    # True from the first muted run until the probe alarms while unmuted.
    muted: bool = False
    # For an outage: the probe's recent outcomes, and whether they were ever flaky.
    outcomes: str = Field(default="", alias="runs")
    flaky: bool = False


class DeliveryRecord(_StoredModel):
    """The last alert delivered to a recipient."""

    revision: int
    # The number of alerts delivered for `revision`.
    alerts: int
    at: datetime


class Incident(_StoredModel):
    # By finding id, the digest of the probe's key, so that thousands fit in an issue's hidden marker.
    findings: dict[str, Finding] = {}
    revision: int = 0
    opened_at: datetime | None = None
    changed_at: datetime | None = None
    resolutions: dict[Resolution, int] = Field(default={}, alias="endings")
    # True if the last findings were closed because their probes left the config.
    unwatched: bool = False
    # By recipient id, which must be stable and contain no secret.
    deliveries: dict[str, DeliveryRecord] = Field(default={}, alias="told")
    # True if a user closed the issue. Suppresses all reminders until there is a new finding.
    dismissed: bool = False

    @property
    def needs_attention(self) -> bool:
        return bool(self.findings or self.deliveries)

    @property
    def is_recovering(self) -> bool:
        return any(finding.settled_runs for finding in self.findings.values())

    @property
    def unmuted(self) -> dict[str, Finding]:
        return {finding_id: finding for finding_id, finding in self.findings.items() if not finding.muted}


class IncidentState(_StoredModel):
    incidents: dict[IncidentKind, Incident] = {kind: Incident() for kind in INCIDENT_KINDS}
    # By finding id, for each probe with a recent failure.
    recent_outcomes: dict[str, str] = Field(default={}, alias="lapses")
    observed_at: datetime | None = None
    # When the incidents were last merged with their issues.
    reconciled_at: datetime | None = None


@dataclass(frozen=True)
class AlertEvent:
    kind: IncidentKind
    event_type: EventType
    # Identical on every delivery attempt, so that a recipient can deduplicate.
    id: str
    # The findings that no earlier alert to this recipient covered.
    new_finding_ids: frozenset[str] = frozenset()

    @property
    def name(self) -> str:
        return f"{self.kind}.{self.event_type}"

    @property
    def is_resolution(self) -> bool:
        return self.event_type in ("resolved", "unwatched")


def list_open_keys(incident: Incident, configured: Collection[ProbeTargetKey]) -> list[ProbeTargetKey]:
    return [key for key in configured if compute_digest(key) in incident.findings]


def apply_report(
    state: IncidentState,
    report: Report,
    identities: Mapping[ProbeTargetKey, str] | None,
    policy: Alerts,
    now: datetime,
    *,
    unrecorded: str = "",
) -> IncidentState:
    """Return a copy of `state` with `report` applied.

    `identities` is None if the config could not be loaded. `unrecorded` holds the outcomes of any runs
    between the last one in `state` and this one.
    """
    state = state.model_copy(deep=True)
    state.observed_at = now
    keys_by_id = {compute_digest(key): key for key in identities or ()}
    muted_ids = {_compute_finding_id(result) for result in report.probes if result.muted_until}
    removed_ids = {}
    for kind, incident in state.incidents.items():
        if identities is not None:
            apply_renames(incident, identities)
            removed_ids[kind] = incident.findings.keys() - keys_by_id.keys() - {WHOLE_RUN_ID}
            _close_findings(incident, removed_ids[kind], "removed", now)
        for finding_id in muted_ids & incident.unmuted.keys():
            incident.findings[finding_id].muted, incident.changed_at = True, now

    alarm_levels: set[Level] = {"drift", "warn"} if policy.fail_on_warn else {"drift"}
    _apply_drift(state.incidents["drift"], exclude_muted(report), alarm_levels, now)
    _store_origins(state.incidents["drift"], report)
    _apply_outages(state, exclude_muted(report), unrecorded, now)

    for kind, incident in state.incidents.items():
        incident.unwatched |= bool(removed_ids.get(kind)) and not incident.findings
    if identities is not None:
        for finding_id in state.recent_outcomes.keys() - keys_by_id.keys() - {WHOLE_RUN_ID}:
            del state.recent_outcomes[finding_id]
        for incident in state.incidents.values():
            for finding_id in incident.findings.keys() & keys_by_id.keys():
                incident.findings[finding_id].identity = identities[keys_by_id[finding_id]]
    return state


def apply_renames(incident: Incident, identities: Mapping[ProbeTargetKey, str]) -> None:
    """Move the finding of each renamed probe to the id of its current key."""
    keys_by_id = {compute_digest(key): key for key in identities} if incident.findings else {}
    orphan_ids = incident.findings.keys() - keys_by_id.keys()
    old_ids = {incident.findings[finding_id].identity: finding_id for finding_id in orphan_ids}
    for finding_id, key in keys_by_id.items() if old_ids else ():
        if finding_id not in incident.findings and (old_id := old_ids.pop(identities[key], None)):
            incident.findings[finding_id] = incident.findings.pop(old_id)


def reset_recovery(incident: Incident, now: datetime) -> None:
    for finding in incident.findings.values():
        finding.settled_runs = 0
    incident.changed_at = now


def get_pending_event(
    recipient_id: str, kind: IncidentKind, incident: Incident, report: Report, policy: Alerts, now: datetime
) -> AlertEvent | None:
    """Return the pending event, or None. An event for open findings requires a `report` that covers them."""
    delivery = incident.deliveries.get(recipient_id)

    def build_event(event_type: EventType, alert_count: int = 0, new_ids: Collection[str] = ()) -> AlertEvent:
        event_id = compute_digest((kind, str(incident.opened_at), incident.revision, event_type, alert_count))
        return AlertEvent(kind, event_type, event_id, frozenset(new_ids))

    if not incident.findings:
        return build_event("unwatched" if incident.unwatched else "resolved") if delivery else None
    if not _is_covered_by_report(kind, incident, report):
        return None
    revision = delivery.revision if delivery else 0
    new_ids = [finding_id for finding_id, finding in incident.unmuted.items() if finding.revision > revision]
    if delivery is None or new_ids:
        return build_event("detected", new_ids=new_ids)
    if not incident.dismissed and _is_reminder_due(delivery, policy, now):
        return build_event("reminder", delivery.alerts)
    return None


def mark_delivered(incident: Incident, recipient_id: str, event: AlertEvent, now: datetime) -> None:
    if event.is_resolution:
        del incident.deliveries[recipient_id]
    else:
        count = incident.deliveries[recipient_id].alerts if event.event_type == "reminder" else 0
        incident.deliveries[recipient_id] = DeliveryRecord(
            revision=incident.revision, alerts=count + 1, at=now
        )
    incident.changed_at = now


def merge_incidents(
    cached: Incident, from_issue: Incident, reconciled_at: datetime | None, now: datetime
) -> Incident:
    """Either copy can lack runs: `cached` after a cache loss, `from_issue` after a failed API call."""
    if from_issue.changed_at is None:
        return cached
    if cached.changed_at is None:
        return from_issue
    if from_issue.changed_at > now or (reconciled_at and from_issue.changed_at <= reconciled_at):
        return cached
    if cached.changed_at > (issue_changed_at := from_issue.changed_at):
        # Each copy has a run that the other lacks.
        issue_identities = {finding.identity for finding in from_issue.findings.values()} - {None}
        missing_findings = {
            finding_id: finding
            for finding_id, finding in cached.unmuted.items()
            if finding.identity not in issue_identities and not finding.settled_runs
        }
        _open_findings(from_issue, missing_findings, now)
        for recipient_id, delivery in cached.deliveries.items():
            if delivery.at > issue_changed_at and delivery.revision == cached.revision:
                from_issue.deliveries[recipient_id] = delivery.model_copy(
                    update={"revision": from_issue.revision}
                )
    return from_issue


def _compute_finding_id(result: ProbeResult) -> str:
    return compute_digest((result.probe, result.target))


def _is_covered_by_report(kind: IncidentKind, incident: Incident, report: Report) -> bool:
    """Return True if `report` has a result of this `kind` for any unmuted finding."""
    findings = incident.unmuted
    if kind == "blind" and report.error:
        return bool(findings)
    return any(
        _compute_finding_id(result) in findings and (kind == "blind") == (result.level == "error")
        for result in report.probes
    )


def _is_reminder_due(delivery: DeliveryRecord, policy: Alerts, now: datetime) -> bool:
    if policy.realert_every is None or (policy.max_alerts and delivery.alerts >= policy.max_alerts):
        return False
    # `abs`, so that a future timestamp from a wrong clock does not suppress reminders.
    return abs(now - delivery.at).total_seconds() >= policy.realert_every * REMINDER_INTERVAL_FACTOR


def _apply_drift(incident: Incident, report: Report, alarm_levels: Collection[Level], now: datetime) -> None:
    results = {_compute_finding_id(result): result for result in report.probes if result.level != "error"}
    suite_alarms = [finding for finding in report.suite if finding.level in alarm_levels]
    alarmed_targets = {finding.target for finding in suite_alarms}

    recaptured_ids, recovered_ids, pooled_targets = [], [], set()
    for finding_id in incident.findings.keys() & results.keys():
        finding, result = incident.findings[finding_id], results[finding_id]
        if result.baseline_version != finding.baseline_version:
            recaptured_ids.append(finding_id)
            continue
        if finding.pooled and not finding.muted:
            pooled_targets.add(result.target)
        is_clean = (
            result.settled and result.level not in alarm_levels and result.target not in alarmed_targets
        )
        finding.settled_runs = finding.settled_runs + 1 if is_clean else 0
        incident.changed_at = now
        if finding.settled_runs >= RUNS_TO_RECOVER:
            recovered_ids.append(finding_id)

    # A suite finding names different probes in each run. Only those of the first run become findings.
    pooled_ids = {
        compute_digest(key)
        for alarm in suite_alarms
        if alarm.target not in pooled_targets
        for key in list_finding_keys(alarm, report)
    }
    alarms = {
        finding_id: Finding(baseline_version=result.baseline_version, pooled=finding_id in pooled_ids)
        for finding_id, result in results.items()
        if result.level in alarm_levels or finding_id in pooled_ids
    }

    was_open = bool(incident.findings)
    _close_findings(incident, recaptured_ids, "recaptured", now)
    _close_findings(incident, recovered_ids, "recovered", now)
    _open_findings(incident, alarms, now, was_open=was_open)


def _store_origins(incident: Incident, report: Report) -> None:
    origins = {_compute_finding_id(result): result.origin for result in report.probes}
    remaining_bytes = MAX_ORIGIN_BYTES
    for finding_id, finding in incident.findings.items():
        origin = finding.origin or origins.get(finding_id)
        remaining_bytes -= len(origin.model_dump_json().encode()) if origin else 0
        finding.origin = origin if remaining_bytes >= 0 else None


def _apply_outages(state: IncidentState, report: Report, unrecorded: str, now: datetime) -> None:
    incident = state.incidents["blind"]
    previous = {finding_id: outcomes + unrecorded for finding_id, outcomes in state.recent_outcomes.items()}
    previous |= {
        finding_id: finding.outcomes for finding_id, finding in incident.findings.items() if finding.outcomes
    }
    # A run that could not start failed for every probe, including those with no outcomes of their own.
    default_outcomes = previous.get(WHOLE_RUN_ID, unrecorded)
    is_error = {_compute_finding_id(result): result.level == "error" for result in report.probes}
    is_error[WHOLE_RUN_ID] = bool(report.error)
    if report.error:
        follows_failure = any(outcomes.endswith(outages.FAILED) for outcomes in previous.values())
        previous[WHOLE_RUN_ID] = (
            default_outcomes[:-1] + outages.FAILED if follows_failure else default_outcomes
        )
    is_failed = dict.fromkeys(previous, True) if report.error else is_error
    current = previous | {
        finding_id: outages.append_outcome(previous.get(finding_id, default_outcomes), failed=failed)
        for finding_id, failed in is_failed.items()
    }
    state.recent_outcomes = {
        finding_id: outcomes for finding_id, outcomes in current.items() if outages.FAILED in outcomes
    }

    recovered_ids = []
    for finding_id in incident.findings.keys() & is_failed.keys():
        finding, incident.changed_at = incident.findings[finding_id], now
        finding.outcomes = current[finding_id]
        finding.flaky |= outages.is_flaky(finding.outcomes)
        if outages.is_outage_resolved(finding.outcomes, was_flaky=finding.flaky):
            recovered_ids.append(finding_id)
    alarms = {
        finding_id: Finding(outcomes=current[finding_id], flaky=outages.is_flaky(current[finding_id]))
        for finding_id in is_error
        if outages.is_outage_started(current[finding_id])
    }
    _open_findings(incident, alarms, now)
    _close_findings(incident, recovered_ids, "recovered", now)


def _open_findings(
    incident: Incident, alarms: Mapping[str, Finding], now: datetime, *, was_open: bool = False
) -> None:
    """Add the `alarms` that are not open and unmuted, in a new revision."""
    unmuted = incident.unmuted
    new_findings = {
        finding_id: finding for finding_id, finding in alarms.items() if finding_id not in unmuted
    }
    if not new_findings:
        return
    if not incident.findings and not was_open:
        incident.opened_at, incident.resolutions = now, {}
    incident.revision += 1
    incident.dismissed = incident.unwatched = False
    incident.changed_at = now
    for finding_id, finding in new_findings.items():
        incident.findings[finding_id] = finding.model_copy(update={"revision": incident.revision})


def _close_findings(
    incident: Incident, finding_ids: Collection[str], resolution: Resolution, now: datetime
) -> None:
    for finding_id in finding_ids:
        del incident.findings[finding_id]
        incident.resolutions[resolution] = incident.resolutions.get(resolution, 0) + 1
        incident.changed_at = now
