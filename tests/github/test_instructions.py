"""Each test follows the Action's printed instructions, in the workflows that the project ships."""

import re

import pytest
import yaml

from tests.fakes.github_runner import ROOT
from tests.github.shop import MAIN_WORKFLOW
from tests.verification.models import Model

GATE, MATRIX = "examples/workflows/pull-request-gate.yml", "examples/workflows/matrix.yml"
CLOUDS = [f"examples/workflows/{cloud}.yml" for cloud in ("azure", "bedrock", "vertex")]


def execute_instructions(shop, instructions, **extra_options):
    """Run the instructions' command, and return the baseline versions that it adds."""
    before = shop.list_versions()
    job = shop.run_gh_command(instructions, **extra_options)
    assert job.exit_code == 0, job.log
    return shop.list_versions(shop.github.pulls[-1]["head"]["ref"]) - before


@pytest.mark.parametrize("secret_is_set", [False, True])
def test_setup_pull_request_passes_and_its_instructions_work_after_merge(new_shop, secret_is_set):
    shop = new_shop
    shop.repository.push({".github/workflows/stillsane.yml": (ROOT / MAIN_WORKFLOW).read_text()}, "set-up")
    pull = shop.open_pull_request("set-up")
    job = shop.run("pull_request", pull=pull, env={} if secret_is_set else {"SHOP_KEY": ""})
    assert (job.exit_code, job.list_commands("error")) == (0, [])
    assert "After the merge" in job.summary
    shop.github.merge(pull)
    assert execute_instructions(shop, job.summary) == {"prod/invoice/v1", "prod/refunds/v1"}


def test_issue_instructions_recapture_only_the_drifted_probe(shop):
    shop.install(MAIN_WORKFLOW)
    shop.set_drift("invoice")
    shop.run()
    assert "`probes` to `invoice`" in shop.github.issues[0]["body"]
    assert execute_instructions(shop, shop.github.issues[0]["body"]) == {"prod/invoice/v2"}


def test_issue_instructions_with_two_targets_recapture_only_the_drifted_one(new_shop):
    shop = new_shop
    shop.install(MAIN_WORKFLOW)
    shop.config["targets"].append({**shop.config["targets"][0], "name": "eu", "model": "eu"})
    shop.push_config()
    shop.dispatch(command="baseline", deliver="commit")
    for probe, target in (("invoice", "prod"), ("refunds", "eu")):
        shop.set_drift(probe)
        shop.run(targets=target)
    assert execute_instructions(shop, shop.github.issues[0]["body"]) == {"prod/invoice/v2", "eu/refunds/v2"}


def test_issue_instructions_with_failing_check_recapture_in_one_step(shop):
    shop.install(MAIN_WORKFLOW)
    shop.config["probes"][0]["checks"] = ["valid_json"]
    shop.push_config()
    shop.set_drift("invoice")
    shop.run()
    assert execute_instructions(shop, shop.github.issues[0]["body"]) == {"prod/invoice/v2"}
    shop.github.merge(shop.github.pulls[-1])
    assert (shop.run().exit_code, shop.github.issues[0]["state"]) == (0, "closed")


@pytest.mark.parametrize("has_probes", [True, False])
def test_recapture_of_whole_target_accepts_its_new_model(new_shop, has_probes):
    shop = new_shop
    del shop.config["targets"][0]["verify_model"]
    shop.config["alerts"]["fail_on_warn"] = True
    shop.config["probes"] *= has_probes
    shop.push_config()
    shop.install(MAIN_WORKFLOW)
    shop.provider.verify = Model()
    shop.run_gh_command(shop.run().summary, deliver="commit")
    shop.provider.verify = Model(shift=0.5)
    assert shop.run().exit_code == 1
    shop.run_gh_command(shop.github.issues[0]["body"], deliver="commit")
    assert (shop.run().outputs["level"], shop.github.issues[0]["state"]) == ("pass", "closed")


@pytest.mark.parametrize("workflow", [MAIN_WORKFLOW, MATRIX])
@pytest.mark.parametrize("drifting", [[], ["invoice"]])
def test_issue_instructions_with_new_model_recapture_only_changed_probes(new_shop, workflow, drifting):
    shop, config = new_shop, "canary/search/stillsane.yaml" if workflow == MATRIX else "stillsane.yaml"
    del shop.config["targets"][0]["verify_model"]
    shop.push_config(path=config)
    shop.install(workflow)
    shop.provider.verify = Model()
    shop.dispatch(command="baseline", deliver="commit", config=config)
    shop.provider.verify = Model(shift=0.5)
    shop.set_drift(*drifting)

    summary = shop.run(config=config).summary
    instructions = shop.github.issues[0]["body"] if drifting else summary

    assert "the new model behind prod" in instructions
    if workflow == MATRIX:
        assert shop.run_gh_command(instructions).outputs["level"] == "skipped"
    assert execute_instructions(shop, instructions, config=config) == {
        f"prod/{probe}/v2" for probe in drifting
    }
    shop.github.merge(shop.github.pulls[-1])
    assert shop.run(config=config).outputs["level"] == "pass"


def test_instructions_without_model_reference_capture_it_in_one_step(shop):
    del shop.config["targets"][0]["verify_model"]
    shop.push_config()
    shop.install(MAIN_WORKFLOW)
    shop.provider.verify = Model()
    assert execute_instructions(shop, shop.run().summary) == set()
    shop.github.merge(shop.github.pulls[-1])
    job = shop.run()
    assert [model["changed"] for model in job.report["models"]] == [False]
    assert "Run workflow" not in job.summary


def test_gate_instructions_name_the_dispatch_workflow(shop):
    shop.install(MAIN_WORKFLOW, GATE)
    shop.config["probes"][1]["prompt"] += ", again"
    pull = shop.open_pull_request()
    job = shop.run("pull_request", pull=pull, workflow="pull-request-gate.yml", fail_on="stale")
    assert "actions/workflows/stillsane.yml" in job.summary
    assert execute_instructions(shop, job.summary) == {"prod/refunds/v2"}
    assert shop.github.pulls[-1]["base"]["ref"] == "feature"


@pytest.mark.parametrize("workflows", [[], [GATE]])
def test_instructions_without_a_dispatch_workflow_give_a_cli_command(shop, workflows):
    shop.install(*workflows)
    shop.config["probes"][1]["prompt"] += ", again"
    job = shop.run("pull_request", pull=shop.open_pull_request(), workflow="pull-request-gate.yml")
    assert "Run workflow" not in job.summary
    assert "`stillsane baseline --target prod --probe refunds`" in job.summary


def test_baseline_step_in_matrix_captures_only_the_requested_shard(new_shop):
    shop, configs = new_shop, [f"canary/{suite}/stillsane.yaml" for suite in ("billing", "search")]
    shop.install(MATRIX)
    for config in configs:
        shop.push_config(path=config)
    instructions = shop.run(config=configs[0], workflow="matrix.yml").summary
    assert [shop.run_gh_command(instructions, config=config).outputs["level"] for config in configs] == [
        "pass",
        "skipped",
    ]
    assert len(shop.github.pulls) == 1


@pytest.mark.parametrize("path", [MAIN_WORKFLOW, MATRIX, *CLOUDS])
def test_dispatch_workflow_forwards_its_inputs_and_has_delivery_permissions(path):
    workflow = yaml.load((ROOT / path).read_text(), yaml.BaseLoader)
    [job] = workflow["jobs"].values()
    passed_on = re.findall(r"inputs\.([\w-]+)", str(job["steps"][-1]["with"]))
    assert passed_on == list(workflow["on"]["workflow_dispatch"]["inputs"])
    assert {"command", "probes", "accept-failing-checks"} <= set(passed_on)
    assert {job["permissions"][name] for name in ("contents", "issues", "pull-requests")} == {"write"}
