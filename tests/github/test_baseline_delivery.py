import re

import pytest

from stillsane.github import baseline_delivery
from tests.github.shop import MAIN_WORKFLOW


def list_versions(shop, branch):
    matches = (
        re.search(r"(invoice|refunds).*/(v\d+)/samples", name) for name in shop.repository.list_files(branch)
    )
    return sorted(" ".join(match.groups()) for match in matches if match)


def test_baseline_step_first_run_needs_no_local_install(new_shop, monkeypatch):
    monkeypatch.setattr(baseline_delivery, "FILES_PER_TREE", 3)
    shop = new_shop
    shop.install(MAIN_WORKFLOW)
    job = shop.run()
    assert job.exit_code == 3
    assert "Run workflow" in job.summary

    job = shop.dispatch(command="baseline")
    [pull] = shop.github.pulls
    assert (job.exit_code, job.outputs["pull-request-url"]) == (0, pull["html_url"])
    assert list_versions(shop, "main") == []
    shop.github.merge(pull)
    assert list_versions(shop, "main") == ["invoice v1", "refunds v1"]
    assert shop.run().exit_code == 0


def test_baseline_pull_request_shows_diff_and_targets_dispatched_branch(shop):
    shop.push_config("release/2")
    shop.set_drift("refunds")
    assert shop.dispatch(command="baseline", branch="release/2", probes="refunds").exit_code == 0
    [pull] = shop.github.pulls
    assert pull["base"]["ref"] == "release/2"
    assert all(words in pull["body"] for words in ("30 days", "sales are final"))
    assert list_versions(shop, pull["head"]["ref"]) == ["invoice v1", "refunds v1", "refunds v2"]


def test_second_capture_joins_open_pull_request_but_not_closed_one(shop):
    for probe in ("invoice", "refunds"):
        shop.dispatch(command="baseline", probes=probe)
    [pull] = shop.github.pulls
    assert {"invoice v2", "refunds v2"} < set(list_versions(shop, pull["head"]["ref"]))
    pull["state"] = "closed"
    shop.dispatch(command="baseline", probes="refunds")
    assert "invoice v2" not in list_versions(shop, shop.github.pulls[1]["head"]["ref"])


def test_delivery_with_pull_requests_forbidden_prints_compare_link(shop):
    shop.github.allows_pull_requests = False
    job = shop.dispatch(command="baseline")
    branch = re.search(r"https://github.com/acme/shop/compare/main\.\.\.([\w/-]+)", job.log)[1]
    assert job.exit_code == 0
    assert branch in job.summary
    assert "invoice v2" in list_versions(shop, branch)
    assert "earlier captures" not in job.summary
    assert "earlier captures" in shop.dispatch(command="baseline", probes="refunds").summary


def test_delivery_with_lost_responses_creates_no_duplicate_branch_or_pull_request(shop):
    for path in ("trees", "commits", "refs", "pulls"):
        shop.github.fail(f"POST .*/{path}$", 502, times=1, is_applied=True)
    job = shop.dispatch(command="baseline")
    assert (job.exit_code, job.list_commands("warning"), len(shop.github.pulls)) == (0, [], 1)


def test_commit_after_concurrent_push_retains_both(shop, monkeypatch):
    write_commit = shop.repository.write_commit

    def push_then_write_commit(**fields):
        monkeypatch.setattr(shop.repository, "write_commit", write_commit)
        shop.repository.push({"later.txt": "x"})
        return write_commit(**fields)

    monkeypatch.setattr(shop.repository, "write_commit", push_then_write_commit)
    shop.dispatch(command="baseline", deliver="commit")
    assert [request.status for request in shop.github.requests if request.method == "PATCH"] == [422, 200]
    assert "later.txt" in shop.repository.list_files("main")
    assert "invoice v2" in list_versions(shop, "main")


def test_delivery_to_protected_branch_opens_pull_request(shop):
    shop.github.protected.add("main")
    assert shop.dispatch(command="baseline", deliver="commit").exit_code == 0
    assert len(shop.github.pulls) == 1


@pytest.mark.parametrize(
    ("status", "message"),
    [(422, "Reference update failed"), (409, "Changes must be made through a pull request.")],
)
def test_delivery_rejected_without_naming_a_rule_gives_the_ruleset_fix(shop, status, message):
    shop.github.fail("POST .*/git/refs", status, {"message": message})
    job = shop.dispatch(command="baseline")
    assert (job.exit_code, shop.waits) == (3, [])
    assert all(words in job.summary for words in (message, "`stillsane/*`", "App on the bypass list"))


def test_delivery_from_subdirectory_checkout_commits_correct_paths(shop):
    job = shop.prepare("workflow_dispatch", command="baseline", config="workspace/stillsane.yaml")
    job.environ["GITHUB_WORKSPACE"] = str(job.directory)
    shop.finish(job)
    files = shop.repository.list_files(shop.github.pulls[0]["head"]["ref"])
    assert not any(name.startswith("workspace/") for name in files)


def test_undelivered_baseline_is_downloadable(shop):
    shop.github.writable.clear()
    job = shop.dispatch(command="baseline", deliver="none")
    assert job.exit_code == 0
    assert len(list((job.workspace / job.outputs["state-path"]).rglob("v2/samples.jsonl"))) == 2


@pytest.mark.parametrize("deliver", ["pull-request", "commit"])
def test_baseline_step_missing_permission_fails_before_any_call(shop, deliver):
    shop.github.writable.remove("contents")
    job = shop.dispatch(command="baseline", deliver=deliver)
    assert (job.exit_code, shop.provider.requests) == (3, [])
    assert "contents: write" in job.summary


@pytest.mark.parametrize(
    ("status", "message", "headers", "waits"),
    [
        (502, "Server Error", {}, [1, 2, 4]),
        (403, "You have exceeded a secondary rate limit.", {}, [60] * 3),
        (403, "Slow down", {"Retry-After": "7"}, [7] * 3),
        (
            429,
            "API rate limit exceeded",
            {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "1300"},
            [301] * 3,
        ),
    ],
)
def test_delivery_when_rate_limited_waits_for_requested_delay(
    shop, time_machine, status, message, headers, waits
):
    time_machine.move_to(1_000, tick=False)
    shop.github.fail("POST .*/commits", status, {"message": message}, times=3, headers=headers)
    assert shop.dispatch(command="baseline").exit_code == 0
    assert (shop.waits, len(shop.github.pulls)) == (waits, 1)


@pytest.mark.parametrize(
    ("max_tree_files", "max_bytes", "sizes"), [(1, 10**6, [4, 2, 1, 1, 1, 1]), (9, 1, [1] * 4)]
)
def test_delivery_batches_are_bounded_and_halved_on_timeout(
    shop, monkeypatch, max_tree_files, max_bytes, sizes
):
    monkeypatch.setattr(baseline_delivery, "BYTES_PER_TREE", max_bytes)
    shop.github.max_tree_files = max_tree_files
    shop.dispatch(command="baseline", deliver="commit")
    assert [len(request.json["tree"]) for request in shop.github.requests if request.path.endswith("/trees")][
        1:
    ] == sizes
    assert {"invoice v2", "refunds v2"} < set(list_versions(shop, "main"))


def test_rejected_baseline_is_delivered_once_by_next_run(shop):
    shop.github.uncreatable.add("*")
    rejected = shop.dispatch(command="baseline")
    assert rejected.exit_code == 3
    assert all(words in rejected.summary for words in ("creations being restricted", "without calling"))
    shop.github.uncreatable.clear()
    shop.provider.requests.clear()
    assert (shop.rerun_job(rejected).exit_code, shop.provider.requests) == (0, [])
    [pull] = shop.github.pulls
    path = ".stillsane/baselines/prod/invoice/v2/samples.jsonl"
    assert (
        shop.repository.run_git("show", f"{pull['head']['ref']}:{path}")
        == (rejected.workspace / path).read_text().strip()
    )
    shop.dispatch(command="baseline")
    assert len(shop.provider.requests) == 20


@pytest.mark.parametrize("obstacle", ["no forced pushes", "a conflict"])
def test_delivery_with_earlier_branch_succeeds(shop, obstacle):
    shop.dispatch(command="baseline", probes="invoice")
    if obstacle == "a conflict":
        shop.github.pulls[0]["mergeable"] = False
    else:
        shop.github.pulls[0]["state"] = "closed"
        shop.github.unforceable.add("*")
    assert shop.dispatch(command="baseline", probes="refunds").exit_code == 0
    [pull] = [pull for pull in shop.github.pulls if pull["state"] == "open"]
    assert list_versions(shop, pull["head"]["ref"]) == ["invoice v1", "refunds v1", "refunds v2"]


def test_rerun_does_not_overwrite_newer_baseline(shop):
    job = shop.dispatch(command="baseline", deliver="commit")
    head, calls = shop.repository.get_head("main"), len(shop.provider.requests)
    assert shop.rerun_job(job).exit_code == 3
    assert (shop.repository.get_head("main"), len(shop.provider.requests)) == (head, calls)


def test_baseline_step_during_outage_delivers_nothing(shop):
    shop.reply["status"] = 503
    assert shop.dispatch(command="baseline").exit_code == 3
    assert shop.github.pulls == []


def test_baseline_step_without_branch_is_rejected_before_any_call(shop):
    job = shop.run("push", command="baseline", env={"GITHUB_REF": "refs/tags/v1"})
    assert (job.exit_code, shop.provider.requests) == (3, [])
