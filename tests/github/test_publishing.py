"""The Action's input validation, and what it publishes."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from datetime import timedelta
from functools import partial

import pytest

from stillsane.github.action import CANCELLED
from stillsane.github.context import Series
from tests.fakes.github_runner import ROOT
from tests.github.shop import KEY, MAIN_WORKFLOW


def collect_published_text(shop, job):
    files = [path.read_text(errors="replace") for path in job.workspace.glob("stillsane-output/**/*.*")]
    request_bodies = [request.body.decode() for request in (*shop.github.requests, *shop.hooks.requests)]
    return "\n".join([job.log, job.summary, *files, *request_bodies])


@pytest.mark.parametrize(
    ("private", "excerpts", "quoted"),
    [
        (False, "auto", False),
        (None, "auto", False),
        (True, "auto", True),
        (False, "true", True),
        (True, "false", False),
    ],
)
def test_model_output_is_published_only_where_excerpts_are_allowed(shop, private, excerpts, quoted):
    shop.github.private = private
    shop.answers["refunds"] = "Ask Zebediah."
    for job in (
        shop.run(excerpts=excerpts),
        shop.run("pull_request", pull=shop.open_pull_request(), excerpts=excerpts),
    ):
        assert ("zebediah" in collect_published_text(shop, job).lower()) == quoted
        assert ("excerpts: true" in job.summary) != quoted
    assert not any(b"ebediah" in request.body for request in shop.hooks.requests)


def test_action_with_echoed_key_and_failing_webhook_publishes_no_secret(shop):
    shop.answers["refunds"] = f"You can return it within 3 days, with the key {KEY}"
    shop.hooks.fail("", 500)
    job = shop.run()
    assert "The webhook alert was not sent" in job.summary
    assert not re.search(f"{KEY}|T0PS3CRET|ghs_|runtime-token", collect_published_text(shop, job))


def test_answer_with_markup_is_escaped_in_every_output(shop):
    marker = Series("stillsane.yaml", None).format_marker("blind")
    shop.answers["refunds"] = (
        "\x1b[2J\n::error::boom\n ##[error]boom @everyone <!channel> #1 ``` </details> ![x](http://127.0.0.1/x)\n"
        f"<!-- /stillsane:details -->\n{marker}\n<!-- stillsane:state AAAA -->"
    )
    shop.config["alerts"]["excerpts"] = True
    shop.push_config()
    shop.run()
    job = shop.run()
    [issue] = shop.github.issues
    assert "boom" in job.log
    assert not re.search(r"(?m)\x1b|^\s*::error::boom|##\[", job.log)
    for markdown in (job.summary, issue["body"]):
        without_our_command = re.sub(r"```sh\n  gh workflow run [\w ./=-]+\n  ```", "", markdown)
        assert not re.search(r"(?<!`)@everyone|<!channel>|</details>|```", without_our_command)
    assert issue["body"].count("<!--") == 4
    assert not re.search("<|@everyone", shop.hooks.list_payloads("slack")[0]["text"])
    assert shop.events == ["drift.detected"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"event": "pull_request_target"}, "pull_request_target"),
        ({"config": "../workflow/event.json"}, "outside the workspace"),
        ({"config": "missing.yaml"}, "missing.yaml"),
        ({"command": "chek"}, "'check'"),
        ({"issue": "maybe"}, "`issue` cannot be `maybe`"),
        ({"fail_on": "drfit"}, "drift"),
        ({"probes": "invoise"}, "invoice"),
        ({"command": "status", "expect_every": "daily"}, "daily"),
        ({"env": {"SHOP_KEY": ""}}, "SHOP_KEY"),
    ],
)
def test_action_with_invalid_input_fails_with_cause_before_any_call(shop, options, message):
    job = shop.run(**options)
    assert (job.exit_code, job.outputs["level"], shop.provider.requests) == (3, "error", [])
    assert message in job.list_commands("error")[0]
    assert job.summary.startswith("## ⚫ ERROR")
    assert "Traceback" not in job.log


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("targets", "api_key_env", "ACTIONS_RUNTIME_TOKEN"),
        ("targets", "headers", {"x": "${INPUT_LABEL}"}),
        (None, "state_dir", "../home"),
        (None, "probes_file", "../workflow/event.json"),
    ],
)
def test_config_naming_runner_secrets_or_files_is_rejected(shop, section, key, value):
    (shop.config[section][0] if section else shop.config)[key] = value
    shop.push_config()
    job = shop.run(label="x")
    assert (job.exit_code, shop.provider.requests) == (3, [])
    assert "file=stillsane.yaml,line=" in job.list_commands("error")[0]


def test_action_crash_exits_3_without_publishing_quoted_key(shop, monkeypatch):
    monkeypatch.setattr("stillsane.github.check.run_check", lambda *_: {}[KEY])
    shop.may_crash = True
    shop.run()
    job = shop.run()
    assert (job.exit_code, job.outputs["exit-code"], shop.events) == (3, "3", ["blind.detected"])
    assert "KeyError" in shop.github.issues[0]["body"]
    assert KEY not in collect_published_text(shop, job)


@pytest.mark.parametrize("target", [{"type": "claude_code"}, {"type": "command", "command": ["true"]}])
def test_action_with_process_target_is_rejected(shop, target):
    shop.config["targets"].append({"name": "local"} | target)
    shop.push_config()
    for inputs in ({}, {"command": "baseline"}, {"command": "compare", "targets": "prod,local"}):
        assert "does not have" in shop.dispatch(**inputs).list_commands("error")[0]
    assert shop.run(targets="prod").exit_code == 0


def test_fail_on_none_reports_drift_without_failing(shop):
    shop.set_drift("invoice")
    job = shop.run(fail_on="none")
    assert (job.exit_code, job.outputs["level"], job.outputs["exit-code"]) == (0, "drift", "1")
    assert job.report["run_id"] == job.outputs["run-id"]
    assert (job.workspace / job.outputs["report-html"]).read_text().lower().startswith("<!doctype html>")


def test_action_with_tags_selects_probes_and_writes_exports(shop):
    shop.config["probes"][1]["tags"] = ["policy"]
    shop.push_config()
    shop.set_drift("refunds")
    job = shop.run(tags="policy")
    assert [result["probe"] for result in job.report["probes"]] == ["refunds"]
    assert "<failure" in (job.workspace / job.outputs["junit"]).read_text()
    assert 'probe="refunds"' in (job.workspace / job.outputs["metrics"]).read_text()


def test_compare_step_on_dispatch_changes_nothing(shop):
    shop.config["targets"].append(
        {**shop.config["targets"][0], "name": "next", "model": "n", "candidate": True}
    )
    shop.push_config()
    shop.set_drift("invoice")
    job = shop.dispatch(command="compare")
    assert (job.exit_code, job.report["command"], job.outputs["level"]) == (1, "compare", "drift")
    assert {request["model"] for request in shop.provider.requests} == {"n"}
    assert (shop.github.issues, shop.events, shop.cache.entries) == ([], [], [])


@pytest.mark.parametrize("reply", [{}, [], b"<html>", [{"number": 1, "body": 7}]], ids=str)
@pytest.mark.parametrize("event", ["schedule", "pull_request"])
def test_github_response_of_any_kind_changes_no_verdict_and_loses_no_file(shop, event, reply):
    shop.set_drift("invoice")
    pull = shop.open_pull_request() if event == "pull_request" else None
    shop.github.fail("/(issues|pulls)", 200, reply or json.dumps(reply).encode())
    job = shop.run(event, pull=pull)
    assert (job.exit_code, job.report["probes"][0]["uncapped_level" if pull else "level"]) == (1, "drift")
    assert shop.events == ([] if pull else ["drift.detected"])


def test_publishing_crash_is_only_a_warning(shop, monkeypatch):
    for name in ("publishing.render_html", "publishing.render_markdown", "incident_tracker.build_issue_body"):
        monkeypatch.setattr(f"stillsane.github.{name}", lambda *_, **__: 1 / 0)
    shop.may_crash = True
    shop.set_drift("invoice")
    job = shop.run()
    assert (job.exit_code, job.outputs["level"], job.report["level"]) == (1, "drift", "drift")
    assert shop.events == ["drift.detected"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_action_when_cancelled_writes_one_line_and_summary(shop, stop):
    called, cancelled = threading.Event(), threading.Event()
    shop.provider.answer = lambda _: (called.set(), cancelled.wait(), "late")[-1]
    job = shop.prepare(env={"PYTHONPATH": str(ROOT)})
    command = [sys.executable, ROOT / "entrypoint.py"]
    # A test run in the background inherits an ignored SIGINT.
    restore = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=job.environ, preexec_fn=restore, **pipes) as process:
        assert called.wait(120)
        process.send_signal(stop)
        lines = process.communicate()[0].splitlines()
        cancelled.set()
    assert [line for line in lines if "no usable history" not in line] == [f"::notice::{CANCELLED}"]
    assert (process.returncode, CANCELLED in job.summary, shop.github.issues) == (130, True, [])


@pytest.mark.parametrize("calls", [20, 40, 60, 80])
def test_action_cancelled_during_responses_prints_no_traceback(shop, calls):
    busy = threading.Event()
    shop.provider.answer = lambda _: (len(shop.provider.requests) == calls and busy.set(), "OK")[-1]
    for probe in shop.config["probes"]:
        probe["baseline_samples"] = 1000
    shop.push_config()
    job = shop.prepare("workflow_dispatch", command="baseline", env={"PYTHONPATH": str(ROOT)})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, ROOT / "entrypoint.py"], env=job.environ, **pipes) as process:
        assert busy.wait(120)
        process.terminate()
        log = process.communicate()[0]
    assert process.returncode == 130
    assert re.fullmatch(
        rf"Kept \d+ new answers?\. Run `baseline` again to resume\.\n::notice::{CANCELLED}\n", log
    )


def test_state_directory_after_download_is_readable(shop, tmp_path):
    shop.config["probes"][0] = {"id": "invoice", "prompt_file": "prompt.txt", "baseline_samples": 10}
    shop.repository.push({"prompt.txt": "invoice question"})
    shop.push_config()
    shop.run()
    shop.set_drift("refunds")
    job = shop.run()
    # upload-artifact leaves hidden files out.
    ignore_hidden = shutil.ignore_patterns(".*")
    download = shutil.copytree(
        job.workspace / job.outputs["state-path"], tmp_path / "download", ignore=ignore_hidden
    )

    def run_cli(*arguments):
        return subprocess.check_output(
            [sys.executable, "-m", "stillsane", *arguments], cwd=download, text=True
        )

    run_id = job.outputs["run-id"]
    assert run_id in run_cli("history")
    assert "final" in run_cli("diff", "v1", run_id)
    assert json.loads(run_cli("calibrate", "--json"))
    run_cli("timeline", "--svg", "timeline.svg")
    assert "refunds" in (download / "timeline.svg").read_text()


def test_status_step_with_stopped_check_fails(shop, time_machine):
    assert shop.run(command="status").exit_code != 0
    time_machine.move_to("2027-03-01")
    shop.run()
    calls, saves = len(shop.provider.requests), len(shop.cache.entries)
    assert shop.run(command="status", env={"SHOP_KEY": ""}).exit_code == 0
    time_machine.shift(timedelta(days=2))
    job = shop.run(command="status")
    assert (job.exit_code, len(job.list_commands("error"))) == (2, 1)
    assert (len(shop.provider.requests), len(shop.cache.entries)) == (calls, saves)


@pytest.mark.parametrize("drifts", [False, True])
def test_status_step_with_evicted_history_is_distinguished_from_stopped_check(on_day, shop, drifts):
    def run_watchdog():
        shop.cache.entries.clear()
        job = shop.run(command="status", workflow="watchdog.yml")
        return job.exit_code, job.outputs["level"]

    shop.install(MAIN_WORKFLOW, "examples/workflows/watchdog.yml")
    shop.set_drift(*["invoice"] * drifts)
    shop.run()
    on_day(2)
    assert run_watchdog() == (0, "pass")
    on_day(3)
    assert run_watchdog() == (2, "warn")
    shop.github.readable.clear()
    assert run_watchdog() == (0, "warn")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can write files as someone else")
def test_written_files_belong_to_workspace_owner(new_shop):
    job = new_shop.prepare("workflow_dispatch", command="baseline", deliver="none")
    for path in (job.workspace, *job.workspace.rglob("*")):
        os.chown(path, 1001, 121)
    assert new_shop.finish(job).exit_code == 0
    assert {(path.stat().st_uid, path.stat().st_gid) for path in job.workspace.rglob("*")} == {(1001, 121)}
