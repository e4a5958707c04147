import pytest

from tests.fakes.github_api import build_user


def update_refunds_prompt(shop):
    shop.config["probes"][1]["prompt"] = "refunds question, answered sternly"
    shop.set_drift("refunds")
    return shop.open_pull_request()


def test_comment_shows_edit_with_its_effect_and_is_updated_in_place(shop):
    pull = update_refunds_prompt(shop)
    job = shop.run("pull_request", pull=pull)
    [comment] = shop.github.list_comments(pull)
    assert (job.exit_code, job.outputs["level"]) == (0, "warn")
    assert all(
        words in comment for words in ("answered sternly", "sales are final", "Capture a new baseline")
    )
    line = (job.workspace / "stillsane.yaml").read_text().splitlines().index("- id: refunds") + 1
    assert any(f"file=stillsane.yaml,line={line}," in warning for warning in job.list_commands("warning"))

    shop.github.add_comment(pull, comment, build_user("passer-by"))
    shop.dispatch(command="baseline", branch="feature", deliver="commit", probes="refunds")
    shop.run("pull_request", pull=pull)
    own_comment, other_comment = shop.github.list_comments(pull)
    assert "PASS" in own_comment
    assert other_comment == comment


@pytest.mark.parametrize(
    ("change", "passing", "failing"),
    [
        ("edit", ["drift,error", "content", "warn"], ["stale"]),
        ("new probe", ["drift,error"], ["drift, stale"]),
        ("drift", ["none", "stale", "error", "tools"], ["drift,error", "contract", "warn"]),
        ("outage", ["drift", "stale"], ["drift,error"]),
    ],
)
def test_fail_on_for_unedited_probes_uses_uncapped_level(shop, change, passing, failing):
    if change == "new probe":
        shop.config["probes"].append({"id": "new", "prompt": "refunds again"})
    if change == "drift":
        shop.set_drift("invoice")
    if change == "outage":
        shop.reply["status"] = 503
    pull = update_refunds_prompt(shop) if change == "edit" else shop.open_pull_request()
    failed = [
        rule for rule in passing + failing if shop.run("pull_request", pull=pull, fail_on=rule).exit_code
    ]
    assert failed == failing


def test_gate_with_open_drift_blocks_unless_baselines_are_recaptured(shop):
    def run_gate(pull):
        return shop.run(
            "pull_request", pull=pull, block_on_open_drift="true", fail_on="none", probes="refunds"
        )

    pull = shop.open_pull_request()
    assert run_gate(pull).exit_code == 0
    shop.set_drift("invoice")
    shop.run()
    job = run_gate(pull)
    assert job.exit_code == 1
    assert shop.github.issues[0]["html_url"] in job.summary
    shop.dispatch(command="baseline", probes="invoice")
    assert run_gate(shop.github.pulls[-1]).exit_code == 0
    shop.github.issues[0]["state"] = "closed"
    assert run_gate(pull).exit_code == 0


@pytest.mark.parametrize("breakage", ["model", "valid_json", "max_length"])
def test_pull_request_with_breaking_edit_fails_by_default(shop, breakage):
    shop.config["probes"][0] |= {"prompt": "invoice question, politely"}
    if breakage == "model":
        shop.config["targets"][0]["model"] = "mm"
        shop.reply["status"] = 404
    else:
        shop.config["probes"][0]["checks"] = [
            "valid_json" if breakage == "valid_json" else {"max_length": 20}
        ]
        shop.set_drift("invoice")
    pull = shop.open_pull_request()
    job = shop.run("pull_request", pull=pull)
    assert job.exit_code == 1
    assert "invoice on prod" in job.list_commands("error")[0]
    assert shop.run("pull_request", pull=pull, fail_on="none").exit_code == 0


@pytest.mark.parametrize(
    "scenario",
    ["fork", "dependabot", "merge queue", "renamed target", "removed probe", "broken config", "no api"],
)
def test_gate_with_open_drift_blocks(shop, scenario):
    shop.set_drift("invoice")
    shop.run()
    if scenario == "renamed target":
        shop.config["targets"][0]["name"] = "live"
    if scenario == "removed probe":
        del shop.config["probes"][0]
    if scenario == "broken config":
        shop.config["probes"] = 3
    if scenario == "no api":
        shop.github.fail("", 503)
        shop.cache.entries.clear()
    options = {
        "fork": {"head": "someone/shop", "env": {"SHOP_KEY": ""}},
        "dependabot": {"env": {"SHOP_KEY": "", "GITHUB_ACTOR": "dependabot[bot]"}},
        "merge queue": {"event": "merge_group"},
    }
    run_gate = {"event": "pull_request", "block_on_open_drift": "true", "fail_on": "none"} | options.get(
        scenario, {}
    )
    job = shop.run(pull=shop.open_pull_request(), **run_gate)
    assert job.exit_code == (3 if scenario == "no api" else 1)
    assert "Blocked" in job.summary


@pytest.mark.parametrize("issue", ["true", "false"])
def test_gate_with_drift_but_no_issue_blocks(shop, issue):
    shop.github.writable.remove("issues")
    del shop.config["alerts"]
    shop.push_config()
    pull, gates = shop.open_pull_request(), []
    for probes in (["invoice"], [], []):
        shop.set_drift(*probes)
        shop.run(issue=issue)
        gates.append(
            shop.run("pull_request", pull=pull, block_on_open_drift="true", fail_on="none").exit_code
        )
    assert (shop.github.issues, gates) == ([], [1, 1, 0])


@pytest.mark.parametrize("scenario", ["mute", "rename and recapture"])
def test_gate_without_blocking_drift_passes(shop, scenario):
    shop.set_drift("invoice")
    shop.run()
    shop.config["probes"][0] |= {"mute_until": "2999-01-01"} if scenario == "mute" else {"id": "bill"}
    pull = shop.open_pull_request()
    if scenario != "mute":
        shop.dispatch(command="baseline", branch="feature", deliver="commit", probes="bill")
    assert shop.run("pull_request", pull=pull, block_on_open_drift="true").exit_code == 0


def test_merge_queue_event_is_handled_as_pull_request(shop):
    job = shop.run("merge_group", pull=update_refunds_prompt(shop))
    assert (job.exit_code, job.outputs["level"], shop.cache.entries) == (0, "warn", [])


def test_fork_pull_request_cannot_hide_stale_edit(shop):
    fork = {"pull": update_refunds_prompt(shop), "head": "someone/shop", "env": {"SHOP_KEY": ""}}
    assert [shop.run("pull_request", fail_on=rule, **fork).exit_code for rule in ("drift", "stale")] == [0, 1]


def test_check_step_outside_pull_request_is_never_skipped(shop):
    job = shop.run(env={"SHOP_KEY": "", "GITHUB_ACTOR": "dependabot[bot]"})
    assert (job.exit_code, job.outputs["level"]) == (3, "error")


def test_pull_request_with_read_only_token_reports_in_summary(shop):
    shop.github.writable.clear()
    job = shop.run("pull_request", pull=update_refunds_prompt(shop))
    assert (job.exit_code, shop.github.comments) == (0, [])
    assert "sales are final" in job.summary
    assert len(job.list_commands("notice")) == 1


def test_comment_when_disabled_is_not_posted(shop):
    shop.run("pull_request", pull=update_refunds_prompt(shop), comment="false")
    assert shop.github.requests == []


@pytest.mark.parametrize(("head", "actor"), [("someone/shop", "someone"), ("acme/shop", "dependabot[bot]")])
def test_check_step_with_withheld_secrets_is_skipped(shop, head, actor):
    env = {"SHOP_KEY": "", "GITHUB_ACTOR": actor}
    job = shop.run("pull_request", pull=shop.open_pull_request(), head=head, env=env)
    assert (job.exit_code, job.outputs["level"], shop.provider.requests) == (0, "skipped", [])
    assert "Skipped" in job.list_commands("notice")[0]


def test_same_repository_pull_request_with_missing_key_is_error(shop):
    job = shop.run("pull_request", pull=shop.open_pull_request(), env={"SHOP_KEY": ""})
    assert job.exit_code == 3
    assert "SHOP_KEY" in job.list_commands("error")[0]
