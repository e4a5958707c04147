"""Configs, workflows and state that release 0.1 wrote or documented go on working."""

import json
import random
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from stillsane.config.loader import load_project
from stillsane.config.request import build_request_snapshot, diff_requests
from stillsane.redaction.secrets import redact_request
from tests.cli.support import get_probe_levels
from tests.fakes.github_api import BOT
from tests.fakes.github_cache import Entry
from tests.fakes.github_runner import ACTION
from tests.github.shop import MAIN_WORKFLOW, Shop

RELEASE = Path(__file__).parent / "fixtures/release-0.1"
CACHE_VERSION = "976d562095b720a84eff52da969c8c042f4001b35cb223019fb8336842cac58e"
CONFIGS = [json.loads(line) for line in (RELEASE / "documented-configs.jsonl").read_bytes().splitlines()]


@pytest.mark.parametrize("documented", CONFIGS, ids=lambda config: config["page"])
def test_documented_config_loads_with_no_stale_baseline(tmp_path, documented):
    (tmp_path / "prompts").mkdir()
    (tmp_path / "prompts/support.txt").write_text("Be brief.")
    (tmp_path / "probes.jsonl").write_text('{"id": "from_file", "prompt": "Say hello"}\n')
    (tmp_path / "stillsane.yaml").write_text(documented["config"], encoding="utf-8")
    pairs = load_project(tmp_path / "stillsane.yaml").select_pairs()
    for pair, stored in zip(pairs, documented["requests"], strict=True):
        assert diff_requests(redact_request(stored), build_request_snapshot(pair)) == []


@pytest.mark.parametrize(
    ("name", "mock"), [("agent-refund", "mock_agent.py"), ("rag-support", "mock_app.py")]
)
def test_example_on_old_baselines_passes_and_detects_its_change(workspace, name, mock):
    shutil.copytree(RELEASE / "examples" / name, workspace.path, dirs_exist_ok=True)
    (workspace.path / "state").rename(workspace.state)
    for exit_code, flags in enumerate(([], ["--changed"])):
        command = [sys.executable, mock, *flags, sys.executable, "-m", "stillsane", "check"]
        done = subprocess.run(command, cwd=workspace.path, env=workspace.env, capture_output=True, text=True)
        assert done.returncode == exit_code, done.stdout + done.stderr


def test_old_baseline_with_credentials_causes_no_drift_or_leak(cli):
    shutil.copytree(RELEASE / "leaky", cli.path, dirs_exist_ok=True)
    answer, rng = runpy.run_path(RELEASE / "leaky_app.py")["answer"], random.Random(2)
    cli.provider.answer = lambda prompt: answer(prompt, rng)

    report = cli.run_json("check")

    # The old masking broke this probe's JSON. That is named, and is not called drift.
    assert get_probe_levels(report) == {"login": "pass", "link": "pass", "contact": "pass", "record": "error"}
    assert "`redact`" in report["probes"][3]["error"]["problem"]
    assert cli.run("baseline", "--probe", "record").returncode == 0
    assert cli.run_json("check")["level"] == "pass"
    assert cli.run_json("diff", "baseline", "last")["level"] == "pass"
    assert [run["level"] for run in cli.run_json("history")["runs"]] == ["pass", "error", "pass"]

    cli.provider.answer = lambda prompt: "Try again later."
    drifted = cli.run("check", "--json")
    assert drifted.returncode == 1
    assert [secret for secret in ("eyJ", "f5b16522", "7Hq2Lm9X") if secret in drifted.stdout] == []


def test_old_workflows_run_with_current_action(tmp_path):
    def read_inputs(name):
        (job,) = yaml.safe_load((RELEASE / "workflows" / name).read_text())["jobs"].values()
        (step,) = (step for step in job["steps"] if "stillsane@" in step.get("uses", ""))
        assert step["with"].keys() <= ACTION["inputs"].keys()
        return {key: str(value).lower() for key, value in step["with"].items()}

    with Shop(tmp_path) as shop:
        button = dict.fromkeys(read_inputs("stillsane.yml"), "")
        assert shop.dispatch(**button | {"command": "baseline"}).exit_code == 0
        shop.github.merge(shop.github.pulls[0])
        assert shop.run("schedule", **button).outputs["level"] == "pass"
        assert shop.run("schedule", **read_inputs("watchdog.yml")).exit_code == 0
        assert read_inputs("matrix.yml").keys() == {"config"}

        pull = shop.open_pull_request()
        gate = shop.run("pull_request", pull=pull, **read_inputs("pull-request-gate.yml"))
        assert (gate.exit_code, bool(gate.outputs["state-path"])) == (0, True), gate.log
        shop.set_drift("refunds")
        assert shop.run("pull_request", pull=pull, **read_inputs("pull-request-gate.yml")).exit_code == 1


@pytest.mark.parametrize("cache_is_kept", [True, False])
def test_incident_open_at_upgrade_continues(tmp_path, time_machine, cache_is_kept):
    left = RELEASE / "action"
    files = {f".stillsane/{path.relative_to(left)}": path.read_text() for path in left.rglob("v1/*")}
    time_machine.move_to("2027-01-07")
    with Shop(tmp_path) as shop:
        shop.env["PROVIDER_URL"] = shop.provider.url
        shop.install(MAIN_WORKFLOW)
        shop.repository.push(files | {"stillsane.yaml": (left / "stillsane.yaml").read_text()})
        issue = shop.github.add_issue("Drift", (left / "issue.md").read_text(), BOT, ["stillsane"])
        for path in (left / "cache").iterdir() if cache_is_kept else ():
            shop.cache.entries.append(
                Entry(path.name, CACHE_VERSION, "refs/heads/main", path.read_bytes(), True)
            )
        shop.set_drift("invoice")

        job = shop.run()

        assert (job.exit_code, shop.github.issues, shop.github.comments, shop.events) == (1, [issue], [], [])
        assert ("starts afresh" not in job.summary) == cache_is_kept
        assert "**Since:** 2027-01-06" in issue["body"]
        shop.run_gh_command(issue["body"], deliver="commit")
        assert (shop.run().exit_code, issue["state"], shop.events) == (0, "closed", ["drift.resolved"])
