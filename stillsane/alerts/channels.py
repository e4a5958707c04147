"""Delivers an alert to a webhook, Slack or Apprise. A URL is a credential, so no error repeats it."""

import html
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from stillsane.alerts.messages import Alert
from stillsane.config.schema.config import Alerts
from stillsane.core.errors import CallError, StillsaneError
from stillsane.core.hashing import compute_digest
from stillsane.http.client import post_json
from stillsane.http.retry import RetryableError, call_with_retries, parse_retry_after
from stillsane.render.json import render_json

if TYPE_CHECKING:
    from apprise import Apprise

WEBHOOK_TIMEOUT_S = 10
APPRISE_TIMEOUT_S = 30
# These mean that the request was not processed, so a retry cannot deliver a duplicate.
RETRYABLE_STATUSES = {429, 503}
RETRY_DELAYS_S = (0.5, 2.0)

_WEBHOOK_FIX = "Check the URL under `alerts`."
_APPRISE_TYPES = {"detected": "failure", "reminder": "warning", "resolved": "success"}


class Channel(NamedTuple):
    # The key under `alerts` that holds one URL or a list of them.
    config_key: str
    # Raises `StillsaneError` unless the alert was delivered.
    send: Callable[[str, Alert], None]
    # Raises `StillsaneError` for an invalid URL, without sending anything.
    validate_url: Callable[[str], object] | None = None


class Recipient(NamedTuple):
    # Stored in `Incident.deliveries`. Independent of the position in a list.
    id: str
    # Used in messages in place of the URL.
    display_name: str
    # With `${VAR}` unexpanded.
    url: str
    channel: Channel


def list_recipients(policy: Alerts) -> list[Recipient]:
    recipients = {}
    for name, channel in CHANNELS.items():
        urls = getattr(policy, channel.config_key)
        if isinstance(urls, str):
            recipients[name] = Recipient(name, name, urls, channel)
            continue
        for number, url in enumerate(urls or (), start=1):
            recipient_id = f"{name}-{compute_digest(url)[:6]}"
            display_name = f"`{channel.config_key}` number {number}"
            recipients[recipient_id] = Recipient(recipient_id, display_name, url, channel)
    return list(recipients.values())


def _send_webhook(url: str, alert: Alert) -> None:
    opened_at = alert.incident.opened_at
    payload = {
        "event": alert.event.name,
        "id": alert.event.id,
        "summary": alert.summary,
        "label": alert.report.label,
        "opened_at": opened_at and opened_at.isoformat(),
        "findings": [
            {
                "probe": probe,
                "target": target,
                "baseline_version": alert.incident.findings[compute_digest((probe, target))].baseline_version,
                "new": compute_digest((probe, target)) in alert.event.new_finding_ids,
            }
            for probe, target in alert.keys
        ],
        "issue_url": alert.issue_url,
        "run_url": alert.run_url,
        "report": json.loads(render_json(alert.report)),
    }
    _post_with_retries(url, payload, alert.event.id)


def _send_slack(url: str, alert: Alert) -> None:
    # Slack parses `<…>` as a mention or a link.
    lines = [html.escape(line, quote=False) for line in (alert.title, *alert.details)]
    text = "\n".join([*lines, *filter(None, [alert.link])])
    payload = {"text": text, "mrkdwn": False, "unfurl_links": False, "unfurl_media": False}
    _post_with_retries(url, payload, alert.event.id)


def _post_with_retries(url: str, payload: dict[str, Any], idempotency_key: str) -> None:
    def post_payload() -> None:
        headers = {"Idempotency-Key": idempotency_key}
        try:
            response = post_json(url, payload, timeout_s=WEBHOOK_TIMEOUT_S, headers=headers)
        except CallError as call_error:
            raise StillsaneError(call_error.problem, _WEBHOOK_FIX) from None
        error = StillsaneError(f"The server returned HTTP {response.status}.", _WEBHOOK_FIX)
        if response.status in RETRYABLE_STATUSES:
            raise RetryableError(error, min(parse_retry_after(response.headers) or 0, WEBHOOK_TIMEOUT_S))
        if not response.is_success:
            raise error

    call_with_retries(post_payload, RETRY_DELAYS_S)


def _send_apprise(url: str, alert: Alert) -> None:
    # Some services show only the body, and some reject an empty one.
    body = "\n".join([*(alert.details or [alert.title]), *filter(None, [alert.link])])
    notify_type = _APPRISE_TYPES.get(alert.event.event_type, "info")
    result = _create_apprise(_add_pagerduty_options(url, alert)).notify(
        body, alert.title, notify_type, body_format="text", timeout=APPRISE_TIMEOUT_S
    )
    if not result:
        message = " ".join(dict.fromkeys(entry.message for entry in result.logs()))
        raise StillsaneError(
            message or "The service rejected the alert.", "Check the URL under `alerts.notify`."
        )


def _create_apprise(url: str) -> Apprise:
    # Imported lazily: it takes 0.25 s, and most runs send nothing.
    from apprise import Apprise, AppriseAsset

    apprise = Apprise(asset=AppriseAsset(app_id="stillsane", app_desc="stillsane", async_mode=False))
    if not apprise.add(url):
        raise StillsaneError(
            "Apprise cannot use this URL.",
            "Write it as Apprise's docs show for the service. A plain webhook goes under `alerts.webhook`.",
        )
    return apprise


def _add_pagerduty_options(url: str, alert: Alert) -> str:
    """Without `action=map` and a `dedup` key, PagerDuty pages for every alert, even a resolution."""
    if not url.lower().startswith("pagerduty://"):
        return url
    incident_id = compute_digest((alert.event.kind, alert.report.label, str(alert.incident.opened_at)))
    for name, value in (("action", "map"), ("dedup", f"stillsane-{incident_id}")):
        if f"{name}=" not in url:
            url += f"{'&' if '?' in url else '?'}{name}={value}"
    return url


# The names are stored in `Incident.deliveries`.
CHANNELS = {
    "apprise": Channel("notify", _send_apprise, _create_apprise),
    "slack": Channel("slack_webhook", _send_slack),
    "webhook": Channel("webhook", _send_webhook),
}
