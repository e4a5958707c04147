"""Loads and saves the incident state, and sends each recipient its pending alerts."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from pydantic import ValidationError

from stillsane.alerts.channels import list_recipients
from stillsane.alerts.identities import ProbeIdentityMap
from stillsane.alerts.incidents import (
    IncidentKind,
    IncidentState,
    apply_report,
    get_pending_event,
    list_open_keys,
    mark_delivered,
)
from stillsane.alerts.messages import Alert
from stillsane.config.project import Project
from stillsane.config.schema.config import Alerts
from stillsane.config.secrets import Secrets
from stillsane.core.errors import StillsaneError
from stillsane.core.findings import remove_excerpts
from stillsane.core.report import Report
from stillsane.store.history import History, ProbeTargetKey


def load_open_keys(project: Project, label: str | None) -> set[ProbeTargetKey]:
    """Return the probes with open drift findings. Recovery needs them sampled to the final stage."""
    if not list_recipients(project.config.alerts):
        return set()
    state = load_incident_state(project.history_dir, project.path, label)
    return set(list_open_keys(state.incidents["drift"], ProbeIdentityMap(project))) if state else set()


def dispatch_alerts(project: Project, secrets: Secrets, report: Report) -> list[str]:
    """Apply `report` to the stored incidents, and send the pending alerts. Return warnings."""
    policy = project.config.alerts
    if report.indicative or not list_recipients(policy):
        return []
    now, location = datetime.now(UTC), (project.history_dir, project.path, report.label)
    stored_state = load_incident_state(*location) or IncidentState()
    state = apply_report(stored_state, report, ProbeIdentityMap(project), policy, now)
    save_warnings, saved_state = save_incident_state(state, *location), state.model_copy(deep=True)
    warnings = send_pending_alerts(project, secrets, report, state, now, will_repeat=bool(save_warnings))
    if not save_warnings and state != saved_state:
        save_warnings = save_incident_state(state, *location)
    return warnings + save_warnings


def validate_recipient_urls(policy: Alerts, secrets: Secrets) -> None:
    """Raise for an unset variable or an invalid URL, without sending anything."""
    for recipient in list_recipients(policy):
        try:
            url = secrets.expand_variables(recipient.url)
            if recipient.channel.validate_url:
                recipient.channel.validate_url(url)
        except StillsaneError as error:
            problem = f"Alerts to {recipient.display_name} cannot be sent. {error.problem}"
            raise StillsaneError(problem, error.fix) from None


def send_pending_alerts(
    project: Project,
    secrets: Secrets,
    report: Report,
    state: IncidentState,
    now: datetime,
    *,
    issue_urls: Mapping[IncidentKind, str] = {},
    run_url: str | None = None,
    will_repeat: bool = False,
) -> list[str]:
    """Send each recipient its pending events, and record the deliveries in `state`. Return warnings."""
    policy, warnings = project.config.alerts, []
    recipients = list_recipients(policy)
    for kind, incident in state.incidents.items():
        for removed_id in incident.deliveries.keys() - {"issue", *(recipient.id for recipient in recipients)}:
            del incident.deliveries[removed_id]
        pending = [
            (recipient, event)
            for recipient in recipients
            if (event := get_pending_event(recipient.id, kind, incident, report, policy, now))
        ]
        if not pending:
            continue
        alert_report = report if policy.excerpts else _remove_prompts_and_answers(report)
        alert_report = redact_report_error(alert_report, secrets.redact_text)
        keys = list_open_keys(incident, ProbeIdentityMap(project))
        for recipient, event in pending:
            alert = Alert(event, incident, keys, alert_report, issue_urls.get(kind), run_url, will_repeat)
            try:
                recipient.channel.send(secrets.expand_variables(recipient.url), alert)
            except StillsaneError as error:
                warning = (
                    f"The {recipient.display_name} alert was not sent, and is due again next run. {error}"
                )
                warnings.append(secrets.redact_text(warning, patterns=()))
            else:
                mark_delivered(incident, recipient.id, event, now)
    return warnings


def _remove_prompts_and_answers(report: Report) -> Report:
    """Prompts are removed too, because a recipient may have no access to the repository."""
    report = remove_excerpts(report)
    probes = [result.model_copy(update={"edits": [], "question": None}) for result in report.probes]
    return report.model_copy(update={"probes": probes})


def redact_report_error(report: Report, redact: Callable[[str], str]) -> Report:
    """Answers are redacted on arrival, but an exception's message can contain anything."""
    if report.error is None:
        return report
    error = report.error.model_copy(update={"problem": redact(report.error.problem)})
    return report.model_copy(update={"error": error})


def load_incident_state(history_dir: Path, config_path: Path, label: str | None) -> IncidentState | None:
    # The check reports an unreadable history. Alerts must be sent regardless.
    with suppress(ValidationError, StillsaneError, OSError):
        if json_text := History(history_dir).get_state(_build_state_key(config_path, label)):
            return IncidentState.model_validate_json(json_text)
    return None


def save_incident_state(
    state: IncidentState, history_dir: Path, config_path: Path, label: str | None
) -> list[str]:
    """Write `state` to history. Return a warning instead of raising if that fails."""
    try:
        History(history_dir).put_state(_build_state_key(config_path, label), state.model_dump_json())
    except (StillsaneError, OSError) as error:
        return [f"The state of the alerts was not saved, so the next run may repeat one. {error}"]
    return []


def _build_state_key(config_path: Path, label: str | None) -> str:
    # Configs in one directory share a history file.
    return f"incidents/{config_path.name}/{label or ''}"
