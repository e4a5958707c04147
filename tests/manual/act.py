"""Runs the README's workflow under `act`, against the fake GitHub: `make act-test`.

Needs root, act, node and iproute2. act opens a socket to a public address as it starts, so all of this runs
in a network namespace that has nothing but loopback. No container is started: a small Node action stands in
for the image, and starts the same entry point.
"""

import json
import os
import re
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from tests.fakes.github_api import TOKEN
from tests.fakes.github_runner import ACTION, ROOT, FakeRunner
from tests.fakes.provider import FakeProvider

KEY = "a-test-key"
WORKFLOW = ".github/workflows/stillsane.yml"
# Variables that GitHub's runner sets and act does not.
FORWARDED_VARIABLES = (
    "ACTIONS_RESULTS_URL",
    "ACTIONS_RUNTIME_TOKEN",
    "GITHUB_API_URL",
    "GITHUB_REPOSITORY",
    "GITHUB_RUN_ID",
)
MAIN_JS = """\
const [program, ...rest] = %s;
const env = { ...process.env, PYTHONPATH: %s };
process.exit(require("child_process").spawnSync(program, rest, { stdio: "inherit", env }).status ?? 1);
"""


def create_node_action(directory):
    directory.mkdir()
    (directory / "action.yml").write_text(
        yaml.safe_dump(ACTION | {"runs": {"using": "node24", "main": "main.js"}})
    )
    command = [sys.executable, "-P", str(ROOT / "entrypoint.py")]
    (directory / "main.js").write_text(MAIN_JS % (json.dumps(command), json.dumps(str(ROOT))))
    return directory


def run_under_act(action, job, fields=()):
    event = job.directory / "workflow/event.json"
    payload = json.loads(event.read_text()) | {"inputs": dict(fields)}
    event.write_text(json.dumps(payload | {"number": payload.get("pull_request", {}).get("number")}))
    command = [
        *("act", job.environ["GITHUB_EVENT_NAME"], "-P", "ubuntu-latest=-self-hosted", "-e", event),
        *("--no-cache-server", "--container-daemon-socket", "-", "--defaultbranch", "main"),
        *("--local-repository", f"OWNER/stillsane@v0={action}"),
        *("-s", f"GITHUB_TOKEN={TOKEN}", "-s", f"PROVIDER_API_KEY={KEY}"),
        *(f"--env={name}={job.environ[name]}" for name in FORWARDED_VARIABLES),
    ]
    environ = {
        "PATH": os.environ["PATH"],
        "HOME": job.environ["HOME"],
        "ACT_DISABLE_VERSION_CHECK": "1",
        "DOCKER_HOST": f"unix://{job.directory}/none.sock",
    }
    done = subprocess.run(command, cwd=job.workspace, env=environ, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def run_scenario(directory):
    config, workflow = re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "README.md").read_text())[:2]
    start = partial(run_under_act, create_node_action(directory / "action"))
    with FakeRunner(directory) as runner, FakeProvider(lambda _: '{"total": 1240.5}') as provider:
        github, repository = runner.github, runner.repository

        def run(name, event, level, *, fails=False, fields=(), **options):
            job = runner.run(event, start=partial(start, fields=fields), **options)
            assert (bool(job.exit_code), re.findall(r"set-output:: level=(\w+)", job.log)) == (
                fails,
                [level],
            ), job.log
            assert KEY not in job.log
            print(f"ok: {name}", flush=True)

        config = config.replace("https://api.openai.com/v1", provider.url) + "embedder: hashing\n"
        repository.push({"stillsane.yaml": config, WORKFLOW: workflow})
        run("the first baseline", "workflow_dispatch", "pass", fields={"command": "baseline"})
        github.merge(github.pulls[0])
        run("a quiet schedule", "schedule", "pass")
        assert runner.cache.entries
        assert not github.issues

        repository.push({"stillsane.yaml": config.replace("Reply with", "Answer with")}, "reword")
        pull = github.add_pull("reword")
        run("a pull request", "pull_request", "pass", pull=pull)
        [comment] = github.list_comments(pull)
        assert "Answer" in comment

        provider.answer = lambda _: 'Sure! {"total": 124050}'
        run("a schedule that drifts", "schedule", "drift", fails=True)
        [issue] = github.issues
        dispatch_fields = re.findall(r" -f ([\w-]+)=([^\s`]+)", issue["body"])
        run("the recapture that the issue gives", "workflow_dispatch", "drift", fields=dispatch_fields)
        github.merge(github.pulls[-1])
        run("the schedule after its merge", "schedule", "pass")
        assert issue["state"] == "closed"


def main():
    if sys.argv[1:] == ["--inside"]:
        interfaces = [name for _, name in socket.if_nameindex()]
        if interfaces != ["lo"]:
            sys.exit(f"act must see nothing but loopback, and here there is: {', '.join(interfaces)}")
        with TemporaryDirectory() as directory:
            run_scenario(Path(directory))
        return
    namespace = f"stillsane-act-{os.getpid()}"
    subprocess.run(["ip", "netns", "add", namespace], check=True)
    try:
        subprocess.run(["ip", "-n", namespace, "link", "set", "lo", "up"], check=True)
        inside = ["ip", "netns", "exec", namespace, sys.executable, "-m", "tests.manual.act", "--inside"]
        sys.exit(subprocess.run(inside, cwd=ROOT).returncode)
    finally:
        subprocess.run(["ip", "netns", "delete", namespace], check=True)


if __name__ == "__main__":
    main()
