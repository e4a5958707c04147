import re

import pytest

from stillsane.alerts.incidents import Finding, Incident
from stillsane.core.hashing import compute_digest
from stillsane.core.report import Answer, ProbeResult, Report, SignalChange
from stillsane.github.context import Series
from stillsane.github.issues import MAX_MARKER_FINDINGS, build_issue_body, parse_incident
from tests.fakes.github_api import build_user


@pytest.fixture
def drifted(shop):
    shop.set_drift("invoice")
    shop.run()
    return shop


def test_check_step_without_findings_makes_three_requests_and_writes_nothing(shop):
    shop.run()
    shop.github.requests.clear()
    job = shop.run()
    assert [request.method for request in shop.github.requests] == ["GET"] * 3
    assert (job.exit_code, job.list_commands("warning"), shop.events) == (0, [], [])
    assert "issue-number" not in job.outputs


def test_issue_body_during_outage_follows_state_and_retains_evidence(drifted):
    [issue] = drifted.github.issues
    assert "| invoice | prod | v1 | DRIFT |" in issue["body"]
    drifted.reply["status"] = 503
    drifted.run()
    assert "| invoice | prod | v1 | not measured |" in issue["body"]
    assert "Certainly" in issue["body"]
    drifted.reply.clear()
    drifted.set_drift()
    drifted.run()
    assert "back to normal, 1 of 2 runs" in issue["body"]
    assert drifted.github.comments == []


@pytest.mark.parametrize(
    ("edited", "title"),
    [({}, "Drift in invoice on prod, refunds on prod"), ({"title": "Ask billing"}, "Ask billing")],
)
def test_issue_title_unless_edited_names_the_probes(drifted, edited, title):
    [issue] = drifted.github.issues
    assert issue["title"] == "Drift in invoice on prod"
    issue.update(edited)
    drifted.set_drift("invoice", "refunds")
    drifted.run()
    assert issue["title"] == title


@pytest.mark.parametrize("is_applied", [True, False])
def test_issue_request_after_failure_is_retried_without_duplicate(shop, is_applied):
    shop.github.fail("POST .*/issues$", 502, times=1, is_applied=is_applied)
    shop.github.fail("POST .*/comments$", 502, times=1, is_applied=is_applied)
    for probes in (["invoice"], ["invoice", "refunds"]):
        shop.set_drift(*probes)
        shop.run()
    assert (len(shop.github.issues), len(shop.github.comments)) == (1, 1)


def test_issue_comment_posted_but_unrecorded_is_not_repeated(drifted):
    drifted.set_drift("invoice", "refunds")
    drifted.cache.denies_writes = True
    drifted.github.fail("PATCH", 500)
    drifted.run()
    drifted.github.failures.clear()
    drifted.run()
    assert len(drifted.github.comments) == 1


def test_check_step_during_api_outage_retains_verdict_and_opens_issue_later(shop):
    shop.set_drift("invoice")
    shop.github.fail("", 503)
    job = shop.run()
    assert (job.exit_code, shop.events) == (1, ["drift.detected"])
    assert "Could not look for the drift issue" in job.summary
    shop.github.failures.clear()
    shop.run()
    assert (len(shop.github.issues), shop.events) == (1, ["drift.detected"])


@pytest.mark.parametrize(("status", "fix"), [(403, "issues: write"), (410, "issue: false")])
def test_issue_creation_when_rejected_names_the_fix(shop, status, fix):
    shop.set_drift("invoice")
    shop.github.fail("POST .*/issues$", status)
    job = shop.run()
    assert job.exit_code == 1
    assert any(fix in warning for warning in job.list_commands("warning"))


@pytest.mark.parametrize(
    "author", [None, build_user("maintainer"), {"login": "shop-app[bot]", "type": "Bot"}]
)
def test_issue_lookup_without_cache_or_label_finds_edited_issue(shop, author):
    shop.github.author = author or shop.github.author
    shop.set_drift("invoice")
    shop.run()
    [issue] = shop.github.issues
    issue.update(labels=[], body=f"Looking into it.\n{issue['body']}".replace("\n", "\r\n"))
    for _ in range(120):
        shop.github.add_issue("Other", None, shop.github.author)
    shop.cache.entries.clear()
    assert shop.run().outputs["issue-number"] == "1"
    assert (len(shop.github.issues), shop.github.comments, shop.events) == (121, [], ["drift.detected"])


def test_issue_lookup_with_marker_by_another_author_ignores_it(drifted):
    [own_issue] = drifted.github.issues
    copy = drifted.github.add_issue("Copy", own_issue["body"], build_user("passer-by"), labels=["stillsane"])
    before = dict(copy)
    assert drifted.run().outputs["issue-number"] == "1"
    assert copy == before


def test_alert_with_outdated_cache_is_not_repeated(shop):
    shop.run()
    shop.cache.denies_writes = True
    shop.set_drift("invoice")
    for _ in range(2):
        shop.run()
    assert (len(shop.github.issues), shop.github.comments, shop.events) == (1, [], ["drift.detected"])


def test_issue_closed_by_user_stays_closed_until_new_finding(drifted, time_machine):
    drifted.config["alerts"]["realert_every"] = "1h"
    drifted.push_config()
    [issue] = drifted.github.issues
    issue["state"] = "closed"
    for _ in range(2):
        time_machine.move_to("2040-01-01")
        drifted.run()
        drifted.cache.entries.clear()
    assert (drifted.github.issues, issue["state"], drifted.events) == ([issue], "closed", ["drift.detected"])
    drifted.set_drift("invoice", "refunds")
    drifted.run()
    assert (drifted.github.issues, issue["state"], len(drifted.github.comments)) == ([issue], "open", 1)


def test_drift_after_resolution_opens_new_issue(drifted):
    drifted.set_drift()
    for _ in range(2):
        drifted.run()
    drifted.set_drift("invoice")
    drifted.run()
    assert [issue["state"] for issue in drifted.github.issues] == ["closed", "open"]


def test_check_step_off_default_branch_changes_no_incident(shop):
    shop.set_drift("invoice")
    pull = shop.open_pull_request()
    assert shop.dispatch(branch="feature").exit_code == 1
    assert shop.run("pull_request", pull=pull, against_stale="false").exit_code == 1
    assert shop.dispatch(against_stale="true").exit_code == 1
    assert (shop.github.issues, shop.events) == ([], [])


def test_check_step_with_labels_opens_one_issue_per_label(shop):
    shop.set_drift("invoice")
    assert [shop.run(label=label).outputs["issue-number"] for label in ("eu", "us", "eu")] == ["1", "2", "1"]
    assert shop.github.issues[1]["title"].endswith("(us)")


def test_webhook_without_issue_follows_the_incident(shop):
    for probes in (["invoice"], ["invoice"], [], []):
        shop.set_drift(*probes)
        shop.run(issue="false")
    assert (shop.github.issues, shop.events) == ([], ["drift.detected", "drift.resolved"])


def test_config_error_when_repeated_is_an_outage(shop):
    shop.repository.push({"stillsane.yaml": "targets: [\n"})
    assert [shop.run().outputs.get("issue-number") for _ in range(2)] == [None, "1"]
    shop.push_config()
    shop.run()
    [issue] = shop.github.issues
    assert ("blind" in issue["title"], issue["state"]) == (True, "closed")


def test_incident_with_drifted_probe_removed_is_not_resolved(drifted):
    del drifted.config["probes"][0]
    drifted.push_config()
    drifted.run()
    [issue] = drifted.github.issues
    assert drifted.events == ["drift.detected", "drift.unwatched"]
    assert (issue["state"], issue["state_reason"]) == ("closed", "not_planned")
    assert drifted.github.list_comments(issue)[0].startswith("No longer watched")
    assert "Resolved" not in issue["body"] + drifted.hooks.list_payloads("slack")[-1]["text"]


def test_probe_removal_with_identical_twin_is_not_a_rename(shop):
    shop.config["probes"].append({**shop.config["probes"][0], "id": "twin"})
    shop.push_config()
    shop.dispatch(command="baseline", deliver="commit", probes="twin")
    shop.set_drift("invoice")
    shop.run(probes="invoice")
    del shop.config["probes"][0]
    shop.push_config()
    shop.run(probes="refunds")
    assert shop.events == ["drift.detected", "drift.unwatched"]


def test_issue_after_target_rename_and_config_move_is_continued(drifted):
    drifted.config["targets"][0]["name"] = "live"
    drifted.push_config(path="canary.yaml")
    job = drifted.prepare(config="canary.yaml")
    (job.workspace / "stillsane.yaml").unlink()
    assert drifted.finish(job).outputs["level"] == "drift"
    [issue] = drifted.github.issues
    assert "| invoice | live | v1 | DRIFT |" in issue["body"]
    assert drifted.events == ["drift.detected"]


def test_muted_probe_alerts_only_after_the_mute_ends(on_day, drifted):
    drifted.config["probes"][0]["mute_until"] = "2027-03-05"
    drifted.push_config()
    [issue] = drifted.github.issues
    for day, probes in enumerate([["invoice"], [], []], start=2):
        on_day(day)
        drifted.set_drift(*probes)
        assert drifted.run().exit_code == 0
    assert (drifted.events, issue["state"]) == (["drift.detected"], "open")
    assert "muted until 2027-03-05" in issue["body"]
    on_day(5)
    drifted.set_drift("invoice")
    assert drifted.run().exit_code == 1
    assert (drifted.events, len(drifted.github.comments)) == (["drift.detected"] * 2, 1)


@pytest.mark.parametrize(
    ("pushed", "attempt", "api_is_down", "counts"),
    [
        ({}, "2", False, True),
        ({"README.md": "Hello"}, "1", False, True),
        ({"README.md": "Hello"}, "2", False, False),
        ({".stillsane/baselines/prod/new/v1/note": ""}, "1", False, False),
        ({}, "2", True, False),
        ({}, "1", True, True),
    ],
)
def test_check_step_on_outdated_commit_changes_nothing_and_reports_it(
    shop, pushed, attempt, api_is_down, counts
):
    shop.set_drift("invoice")
    job = shop.prepare(env={"GITHUB_RUN_ATTEMPT": attempt})
    if pushed:
        shop.repository.push(pushed)
    if api_is_down:
        shop.github.fail("git/ref", 503)
    assert shop.finish(job).exit_code == 1
    changed = [shop.github.issues, shop.events, shop.cache.entries, "changes no issue" not in job.summary]
    assert list(map(bool, changed)) == [counts] * 4


@pytest.mark.parametrize(
    ("memory", "days", "opens", "closes"),
    [
        ("evicted", "..x.xxx.", 5, 7),
        ("evicted, and no actions: read", ".x.x.x....", 1, 9),
        ("read-only", ".xx.", 2, 3),
    ],
)
def test_outage_without_cache_is_detected(on_day, shop, memory, days, opens, closes):
    shop.github.readable -= {"actions"} if "no actions" in memory else set()
    states = []
    for day, outcome in enumerate(days):
        on_day(day + 2)
        shop.reply["status"] = 401 if outcome == "x" else 200
        shop.run()
        shop.cache.denies_writes = memory == "read-only"
        if not shop.cache.denies_writes:
            shop.cache.entries.clear()
        states.append([issue["state"] for issue in shop.github.issues])
    assert states == [[]] * opens + [["open"]] * (closes - opens) + [["closed"]]
    assert shop.events == ["blind.detected", "blind.resolved"]


def test_check_step_without_cache_or_api_loses_no_finding(drifted):
    drifted.cache.entries.clear()
    drifted.github.fail("", 503)
    drifted.set_drift("refunds")
    drifted.run()
    drifted.github.failures.clear()
    drifted.run(probes="refunds")
    [issue] = drifted.github.issues
    assert len(parse_incident(issue["body"]).findings) == 2
    assert drifted.events == ["drift.detected"] * 2


def test_drift_on_unrecorded_run_interrupts_recovery(on_day, shop):
    states = []
    for day, drifts in enumerate([True, False, True, False, False], start=1):
        on_day(day)
        shop.set_drift(*["invoice"] * drifts)
        if day == 3:
            shop.github.fail("", 503)
            shop.cache.fail("", 503)
        shop.run()
        shop.github.failures.clear()
        shop.cache.failures.clear()
        states.append(shop.github.issues[0]["state"])
    assert states == ["open"] * 4 + ["closed"]


def test_issue_marker_for_largest_suite_holds_every_finding():
    keys = [(f"probe-{n}-" + "_*界" * 60, "target-" + "<" * 60) for n in range(MAX_MARKER_FINDINGS)]
    findings = {
        compute_digest(key): Finding(
            baseline_version=n % 17,
            identity=compute_digest(n)[:8],
            revision=n % 7,
            settled_runs=n % 2,
            pooled=n % 3 == 0,
        )
        for n, key in enumerate(keys)
    }
    result = {"level": "drift", "before": Answer(text="old " * 500), "now": Answer(text="界<" * 500)}
    moved = [SignalChange(signal="wording", kind="content", level="drift", detail="The wording changed.")]
    probes = [
        ProbeResult(probe=probe, target=target, moved=moved, effect=n / len(keys), **result)
        for n, (probe, target) in enumerate(keys)
    ]
    report = Report(level="drift", exit_code=1, probes=probes)
    series, steps = Series("stillsane.yaml", None), ["Accept it. " * 200]
    body = build_issue_body(
        "drift", Incident(findings=findings), keys, report, series=series, run_url="u", steps=steps
    )
    assert len(body) <= 65_536
    assert parse_incident(body).findings == findings
    assert re.search(r"### .*probe-(\d+)", body)[1] == str(len(keys) - 1)
