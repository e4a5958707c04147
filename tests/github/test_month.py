"""Weeks of daily runs. Every run has a fresh checkout, so the fakes hold the only state."""

import pytest

from stillsane.core.hashing import compute_digest
from stillsane.github.issues import parse_incident
from tests.fakes.github_git import run_git
from tests.fakes.github_runner import run_as_subprocess
from tests.github.openapi import check_against_description
from tests.github.shop import MAIN_WORKFLOW


def test_action_over_one_month_creates_expected_issues_comments_and_alerts(on_day, new_shop):
    shop, github = new_shop, new_shop.github
    shop.config["alerts"] |= {"realert_every": "7d", "max_alerts": 2}
    shop.push_config()
    shop.install(MAIN_WORKFLOW)
    jobs, gates = {}, []

    def enqueue_merge():
        pull = shop.open_pull_request()
        gates.append(shop.run("merge_group", pull=pull, block_on_open_drift="true", fail_on="none").exit_code)

    def assert_rerun_is_outdated(day):
        assert "outdated commit" in shop.rerun_job(jobs[day]).summary

    def accept_but_be_refused():
        github.uncreatable = github.protected = {"*"}
        assert shop.run_gh_command(github.issues[0]["body"]).exit_code == 3
        github.uncreatable = github.protected = set()

    def accept_again():
        calls = len(shop.provider.requests)
        assert shop.run_gh_command(github.issues[0]["body"]).exit_code == 0
        assert len(shop.provider.requests) == calls

    events_by_day = {
        1: lambda: (shop.dispatch(command="baseline"), github.merge(github.pulls[-1])),
        2: enqueue_merge,
        3: lambda: shop.set_drift("invoice"),
        4: enqueue_merge,
        8: lambda: shop.rename("invoice", "bill"),
        9: lambda: assert_rerun_is_outdated(3),
        11: accept_but_be_refused,
        12: accept_again,
        13: lambda: shop.set_drift("invoice", "refunds"),
        14: lambda: github.merge(github.pulls[-1]),
        15: lambda: (assert_rerun_is_outdated(2), shop.set_drift("invoice")),
        17: lambda: assert_rerun_is_outdated(13),
    }
    outages = {5, 6, 18, 20, 22, 24, 26}
    outcomes_by_day = {}
    for day in range(1, 31):
        on_day(day)
        alerts, comments = len(shop.events), len(github.comments)
        if day >= 10:
            shop.cache.entries[:] = [entry for entry in shop.cache.entries if "history" not in entry.key]
        events_by_day.get(day, lambda: None)()
        shop.reply["status"] = 503 if day in outages else 200
        jobs[day] = shop.run()
        shop.reply.clear()
        states = [issue["state"] for issue in github.issues]
        if len(shop.events) > alerts or len(github.comments) > comments:
            outcomes_by_day[day] = (shop.events[alerts:], len(github.comments) - comments, states)

    for day, job in jobs.items():
        expected = ("error", 3) if day in outages else ("drift", 1) if 3 <= day <= 14 else ("pass", 0)
        assert (job.outputs["level"], job.exit_code) == expected, day
    assert outcomes_by_day == {
        3: (["drift.detected"], 0, ["open"]),
        6: (["blind.detected"], 0, ["open", "open"]),
        7: (["blind.resolved"], 1, ["open", "closed"]),
        10: (["drift.reminder"], 1, ["open", "closed"]),
        13: (["drift.detected"], 1, ["open", "closed"]),
        16: (["drift.resolved"], 1, ["closed", "closed"]),
        22: (["blind.detected"], 0, ["closed", "closed", "open"]),
        30: (["blind.resolved"], 1, ["closed", "closed", "closed"]),
    }
    drift, outage, flaky = github.issues
    assert [comment.split(" [See the run]")[0] for comment in github.list_comments(drift)] == [
        "Reminder: drift is still open in bill on prod. Open since 2027-03-03 06:17 UTC.",
        "New drift in refunds on prod.",
        "Resolved: 1 probe got a new baseline, 1 probe recovered.",
    ]
    assert drift["body"].startswith("**Resolved")
    assert "503" in outage["body"]
    assert "503" in flaky["body"]
    assert "in 3 of the last" in shop.hooks.list_payloads("webhook")[-2]["summary"]
    assert gates == [0, 1]
    assert shop.list_versions() == {"prod/invoice/v1", "prod/refunds/v1", "prod/bill/v2"}
    assert len(shop.hooks.list_payloads("slack")) == len(shop.events) == 8


def test_api_requests_of_every_kind_match_openapi_description(new_shop):
    shop = new_shop
    for _ in range(2):
        shop.dispatch(command="baseline")
    shop.github.merge(shop.github.pulls[0])
    pull = shop.open_pull_request()
    shop.set_drift("invoice")
    for _ in range(2):
        shop.run()
        shop.run("pull_request", pull=pull)
    shop.dispatch(command="baseline", deliver="commit")
    job = shop.prepare()
    shop.repository.push({"README.md": "Hello"})
    shop.finish(job)
    shop.reply["status"] = 503
    shop.run()

    operations = check_against_description(shop.github.requests)
    assert check_against_description(shop.github.requests, "ghes-3.17") == operations
    assert {"repos/compare-commits-with-basehead", "actions/list-workflow-runs"} < operations
    assert {"issues/create", "issues/update", "issues/update-comment", "issues/create-label"} < operations
    assert {
        "git/create-tree",
        "git/create-ref",
        "git/update-ref",
        "pulls/create",
        "pulls/update",
    } < operations


def test_entrypoint_on_drift_fails_and_leaves_checkout_clean(shop):
    shop.set_drift("invoice")
    job = shop.run(start=run_as_subprocess)
    assert job.exit_code == 1
    assert job.summary.startswith("## 🔴 DRIFT")
    assert job.outputs["issue-number"] == "1"
    assert run_git(job.workspace, "status", "--porcelain") == ""


def run_second_week(shop, on_day, events_by_day):
    for day in range(7, 15):
        on_day(day)
        events_by_day.get(day, lambda: None)()
        shop.run()
    [issue] = shop.github.issues
    return issue["body"]


@pytest.mark.parametrize("cache_is_lost", [False, True])
def test_issue_after_provider_swap_and_later_commit_names_the_provider(on_day, shop, cache_is_lost):
    def evict_cache():
        if cache_is_lost:
            shop.cache.entries.clear()

    def swap_model():
        shop.set_drift("invoice")
        shop.reply["model"] = "cheaper-model"

    body = run_second_week(
        shop,
        on_day,
        {10: swap_model, 12: lambda: shop.repository.push({"README.md": "Hello"}), 13: evict_cache},
    )
    assert "**Since:** 2027-03-10" in body
    assert parse_incident(body).findings[compute_digest(("invoice", "prod"))].origin.cause == "provider"
    assert "cheaper-model" in body
    assert "/compare/" not in body
    assert "cheaper-model" in shop.hooks.list_payloads("slack")[0]["text"]


def test_issue_after_prompt_assembly_change_links_the_commits(on_day, shop):
    last_clean, commits = shop.repository.get_head("main"), []

    def push_change():
        commits.append(shop.repository.push({"app/prompt.py": "PREAMBLE = 'Be friendly.'"}))
        shop.set_drift("invoice")
        shop.reply["prompt_tokens"] = 500

    body = run_second_week(
        shop, on_day, {10: push_change, 12: lambda: shop.repository.push({"README.md": "Hello"})}
    )
    assert "**Since:** 2027-03-10" in body
    assert parse_incident(body).findings[compute_digest(("invoice", "prod"))].origin.since.day == 10
    assert f"https://github.com/acme/shop/compare/{last_clean}...{commits[0]}" in body
