"""Alert delivery from the command line, where only history stores the incident."""

import re

import pytest

from tests.cli.support import capture_baselines
from tests.fakes.github_server import FakeWebhook
from tests.fakes.provider import Reply


@pytest.fixture
def hooks():
    with FakeWebhook() as server:
        yield server


@pytest.fixture
def check(cli, hooks):
    env = {name: f"{hooks.url}/hooks/{name.lower()}-T0PS3CRET" for name in ("WEBHOOK", "SLACK")}
    cli.write_config(
        {
            "probes": [{"id": "refunds <!here>", "prompt": "Can I return it?", "baseline_samples": 10}],
            "alerts": {"webhook": "${WEBHOOK}", "slack_webhook": "${SLACK}"},
        }
    )
    cli.provider.answer = lambda _: "Within 30 days."
    assert cli.run("baseline").returncode == 0

    def run(answer, *arguments, **variables):
        cli.provider.answer = lambda _: answer
        return cli.run("check", *arguments, env=env | variables)

    return run


def test_alert_for_drift_is_sent_once_without_model_text_then_resolved(check, hooks):
    check("Ask Zebediah.", "--against-stale")
    assert hooks.requests == []
    for answer in ("Ask Zebediah.", "Ask Zebediah.", "Within 30 days.", "Within 30 days."):
        check(answer)
    detected, resolved = hooks.list_payloads("webhook")
    assert (detected["event"], resolved["event"]) == ("drift.detected", "drift.resolved")
    assert detected["findings"] == [
        {"probe": "refunds <!here>", "target": "prod", "baseline_version": 1, "new": True}
    ]
    assert detected["report"]["probes"][0]["origin"]["cause"] == "provider"
    assert not any(b"ebediah" in request.body for request in hooks.requests)
    assert "New drift in refunds &lt;!here&gt; on prod." in hooks.list_payloads("slack")[0]["text"]


def test_alert_after_failed_delivery_is_resent_to_that_channel_without_leaking_its_url(check, hooks):
    hooks.fail("slack", 500, times=1)
    hooks.fail("webhook", 429, times=1)
    failed = check("Within 14 days.")
    assert (failed.returncode, "slack alert was not sent" in failed.stderr) == (1, True)
    assert "T0PS3CRET" not in failed.stdout + failed.stderr
    check("Within 14 days.")
    assert (len(hooks.list_payloads("webhook")), len(hooks.list_payloads("slack"))) == (1, 1)


def test_alert_with_corrupt_history_and_unset_channel_is_sent(check, hooks, workspace):
    (workspace.path / ".stillsane/history.sqlite").write_bytes(b"not a database" * 100)
    process = check("Within 14 days.", SLACK="")
    assert (process.returncode, "SLACK is empty" in process.stderr) == (1, True)
    assert [payload["event"] for payload in hooks.list_payloads("webhook")] == ["drift.detected"]


def test_alert_for_stale_baseline_omits_the_edited_prompt(check, workspace, hooks):
    config = workspace.path / "stillsane.yaml"
    config.write_text(config.read_text().replace("Can I return it?", "A zebra?"))
    assert [check("No.").returncode for _ in range(2)] == [3, 3]
    (alert,) = hooks.list_payloads("webhook")
    assert "zebra" not in str(alert)


@pytest.fixture
def notify(cli, hooks):
    """Checks with two Apprise URLs: one in a variable, and one literal."""
    host = hooks.url.removeprefix("http://")
    urls = ["${CHAT}", f"json://{host}/hooks/mail-T0PS3CRET?format=html"]
    capture_baselines(cli, "refunds", config={"alerts": {"notify": urls, "excerpts": True}})

    def run(answer, chat=f"json://me:hunter2x@{host}/hooks/chat-T0PS3CRET?format=markdown"):
        cli.provider.answer = lambda _: answer
        return cli.run("check", env={"CHAT": chat})

    return run


def test_apprise_after_failed_delivery_retries_only_that_recipient(notify, hooks, cli):
    hooks.fail("chat", 500, times=1)
    failed = notify("All sales are final, hunter2x.")
    assert (failed.returncode, "`notify` number 1 alert was not sent" in failed.stderr) == (1, True)
    for answer in ("All sales are final, hunter2x.", "OK", "OK", "OK"):
        notify(answer)
    for name in ("chat", "mail"):
        assert [alert["type"] for alert in hooks.list_payloads(name)] == ["failure", "success"]
    all_output = (failed.stdout + failed.stderr).encode() + b"".join(cli.read_state_files().values())
    assert b"T0PS3CRET" not in all_output
    assert b"hunter2x" not in all_output


def test_apprise_with_markup_in_response_escapes_it(notify, hooks):
    notify(Reply("All sales are final.", model="<img src=x> [click](http://a.example) @everyone"))
    chat, mail = (hooks.list_payloads(name)[0]["message"] for name in ("chat", "mail"))
    assert r"\[click\]" in chat
    assert "&lt;img" in mail
    assert "@everyone" not in chat + mail


def test_apprise_with_invalid_url_fails_without_printing_it(notify, cli):
    url = "nosuchservice://T0PS3CRET1234"
    for process in (cli.run("probes", env={"CHAT": url}), notify("All sales are final.", url)):
        assert "Apprise cannot use this URL" in " ".join((process.stdout + process.stderr).split())
        assert "T0PS3CRET" not in process.stdout + process.stderr


def test_pagerduty_over_one_incident_triggers_once_and_resolves(notify, hooks, monkeypatch):
    from apprise.plugins.pagerduty import PAGERDUTY_API_LOOKUP

    monkeypatch.setitem(PAGERDUTY_API_LOOKUP, "us", f"{hooks.url}/hooks/pager")
    for answer in ("All sales are final.", "OK", "OK"):
        notify(answer, "pagerduty://integration-key@api-key-1")
    triggered, resolved = hooks.list_payloads("pager")
    assert (triggered["event_action"], resolved["event_action"]) == ("trigger", "resolve")
    assert triggered["dedup_key"] == resolved["dedup_key"]


def test_check_with_no_pending_alert_does_not_import_apprise(workspace):
    capture_baselines(workspace, "a", config={"alerts": {"notify": "json://127.0.0.1:9/hook"}})
    process = workspace.run("check", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert (process.returncode, "stillsane.alerts" in process.stderr) == (0, True)
    assert not re.search(r"\| +apprise$", process.stderr, re.MULTILINE)
