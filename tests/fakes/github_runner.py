"""Runs the Action as a runner would: a fresh checkout each time, with the fakes holding all the state."""

import io
import json
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

import yaml

from tests.fakes.github_api import REPOSITORY, TOKEN, FakeGitHub
from tests.fakes.github_cache import FakeCache
from tests.fakes.github_git import run_git

ROOT = Path(__file__).parents[2]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())


@dataclass
class Job:
    """`directory` holds what the runner mounts: workspace, home, workflow and file_commands."""

    directory: Path
    environ: dict
    # As the API lists it.
    run: dict
    exit_code: int | None = None
    log: str = ""

    @property
    def workspace(self):
        return self.directory / "workspace"

    @property
    def summary(self):
        return (self.directory / "file_commands/summary").read_text()

    @property
    def outputs(self):
        text = (self.directory / "file_commands/output").read_text()
        return {
            name: value for name, _, value in re.findall(r"([\w-]+)<<(\w+)\n(.*?)\n\2\n", text, re.DOTALL)
        }

    @property
    def report(self):
        return json.loads((self.workspace / self.outputs["report-json"]).read_text())

    def list_commands(self, name):
        return re.findall(rf"(?m)^\s*::{name}\b.*", self.log)


def run_in_process(job):
    """Faster than a subprocess, and uses the test's mocked clock."""
    from stillsane.github.action import run_action

    with redirect_stdout(io.StringIO()) as log:
        return run_action(job.environ), log.getvalue()


def run_as_subprocess(job):
    command = [sys.executable, "-P", ROOT / "entrypoint.py"]
    done = subprocess.run(
        command,
        env=job.environ | {"PYTHONPATH": str(ROOT)},
        cwd=job.workspace,
        capture_output=True,
        text=True,
    )
    return done.returncode, done.stdout + done.stderr


class FakeRunner(ExitStack):
    def __init__(self, directory, start=run_in_process):
        super().__init__()
        self.directory, self.start = Path(directory), start
        self.github = self.enter_context(FakeGitHub(self.directory / "origin.git"))
        self.cache = self.enter_context(FakeCache())
        self.repository = self.github.repository
        # The workflow's `env`.
        self.env = {}
        # A crash in publishing is only a warning, which a test would otherwise overlook.
        self.may_crash = False
        self._job_numbers = count(1)

    def run(self, *arguments, start=None, **options):
        return self.finish(self.prepare(*arguments, **options), start)

    def dispatch(self, **options):
        return self.run("workflow_dispatch", **options)

    def finish(self, job, start=None):
        job.exit_code, job.log = (start or self.start)(job)
        job.run["conclusion"] = "failure" if job.exit_code else "success"
        assert self.may_crash or "Internal error" not in job.log, job.log
        return job

    def rerun_job(self, job):
        """Re-run `job` as GitHub does: with its original event, inputs and commit."""
        directory = self._create_job_directory()
        shutil.copy(job.directory / "workflow/event.json", directory / "workflow")
        run_git(directory, "clone", "--quiet", self.repository.directory, "workspace")
        run_git(directory / "workspace", "checkout", "--quiet", job.environ["GITHUB_SHA"])
        environ = {
            name: value.replace(str(job.directory), str(directory)) for name, value in job.environ.items()
        }
        return self.finish(Job(directory, environ | {"GITHUB_RUN_ATTEMPT": "2"} | self.env, job.run))

    def _create_job_directory(self):
        directory = self.directory / f"job-{next(self._job_numbers)}"
        for name in ("home", "workflow", "file_commands"):
            (directory / name).mkdir(parents=True)
        for name in ("output", "summary"):
            (directory / "file_commands" / name).touch()
        return directory

    def prepare(
        self,
        event="schedule",
        *,
        branch="main",
        pull=None,
        head=REPOSITORY,
        workflow="stillsane.yml",
        env=(),
        **inputs,
    ):
        directory, run_id = self._create_job_directory(), len(self.github.runs) + 1
        path, now = f".github/workflows/{workflow}", f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        self.github.runs.append(
            {"id": run_id, "path": path, "event": event, "created_at": now, "conclusion": None}
        )
        ref = f"refs/heads/{branch}"
        # The Action must not rely on `repository` in a scheduled run's payload.
        payload = {"repository": {"private": self.github.private, "default_branch": "main"}}
        payload = {"schedule": "17 6 * * *"} if event == "schedule" else payload
        if event == "merge_group":
            branch, ref = pull["head"]["ref"], f"refs/heads/gh-readonly-queue/main/pr-{pull['number']}-0"
            payload["merge_group"] = {"head_ref": ref, "base_ref": "refs/heads/main"}
        elif pull:
            branch, ref = pull["head"]["ref"], f"refs/pull/{pull['number']}/merge"
            payload["pull_request"] = {**pull, "head": {"ref": branch, "repo": {"full_name": head}}}
        (directory / "workflow/event.json").write_text(json.dumps(payload))
        run_git(directory, "clone", "--quiet", "--branch", branch, self.repository.directory, "workspace")

        input_values = {name: details.get("default", "") for name, details in ACTION["inputs"].items()}
        input_values |= {"github-token": TOKEN} | {
            name.replace("_", "-"): value for name, value in inputs.items()
        }
        environ = {
            "HOME": str(directory / "home"),
            "GITHUB_ACTIONS": "true",
            "GITHUB_ACTOR": "author",
            "GITHUB_API_URL": self.github.url,
            "GITHUB_EVENT_NAME": event,
            "GITHUB_EVENT_PATH": str(directory / "workflow/event.json"),
            "GITHUB_OUTPUT": str(directory / "file_commands/output"),
            "GITHUB_REF": ref,
            "GITHUB_REPOSITORY": REPOSITORY,
            "GITHUB_RUN_ATTEMPT": "1",
            "GITHUB_RUN_ID": str(run_id),
            "GITHUB_SERVER_URL": "https://github.com",
            "GITHUB_SHA": self.repository.get_head(branch),
            "GITHUB_STEP_SUMMARY": str(directory / "file_commands/summary"),
            "GITHUB_WORKFLOW_REF": f"{REPOSITORY}/{path}@{ref}",
            "GITHUB_WORKSPACE": str(directory / "workspace"),
            "ACTIONS_RESULTS_URL": f"{self.cache.url}/",
            "ACTIONS_RUNTIME_TOKEN": self.cache.create_token(ref),
            **{f"INPUT_{name.upper()}": str(value) for name, value in input_values.items()},
        }
        return Job(directory, environ | self.env | dict(env), self.github.runs[-1])
