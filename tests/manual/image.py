"""Builds the Dockerfile, and runs the Action and the command line in it as a runner would."""

import argparse
import json
import os
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.fakes.github_runner import ROOT
from tests.fakes.github_server import FakeWebhook, LoopbackServer
from tests.fakes.provider import FakeProvider
from tests.github.shop import Shop

IMAGE = "localhost/stillsane-test"
MOUNTS = ("workspace", "home", "workflow", "file_commands")
RUNNER_UID = 1001
POD_UID = 65532
# image/slim.sh removes parts of packages. This runs every import statement of the source, including those
# inside functions, and fails if the loader writes bytecode, which it does when that is missing or stale.
IMPORT_CHECK_SCRIPT = """
from importlib.machinery import SourceFileLoader
paths_without_bytecode = []
SourceFileLoader.set_data = lambda _, path, *args, **kwargs: paths_without_bytecode.append(path)
import ast, pathlib
for path in pathlib.Path("/app/stillsane").rglob("*.py"):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            exec(ast.unparse(node))
assert not paths_without_bytecode, paths_without_bytecode
"""


def run_command(*command):
    return subprocess.check_output(command, text=True).strip()


class Docker:
    def __init__(self):
        subprocess.run(["docker", "build", "--tag", IMAGE, ROOT], check=True)
        unpacked = int(run_command("docker", "image", "inspect", "--format={{.Size}}", IMAGE))
        self.size = f"{unpacked / 1e6:.0f} MB unpacked"

    def build_python_command(self, script):
        return ["docker", "run", "--rm", "--network=none", "--entrypoint=python", IMAGE, "-c", script]

    def build_run_command(self, options, arguments):
        # Unlike the runner, on the host's network: the fakes listen on loopback.
        return [
            "docker",
            "run",
            "--rm",
            "--network=host",
            "--workdir=/github/workspace",
            *options,
            IMAGE,
            *arguments,
        ]

    def close(self):
        run_command("docker", "image", "rm", IMAGE)


class Buildah:
    def __init__(self, base):
        subprocess.run(["buildah", "bud", "--from", base, "--pull-never", "--tag", IMAGE, ROOT], check=True)
        with TemporaryDirectory() as directory:
            run_command("buildah", "push", "--quiet", IMAGE, f"oci:{directory}")
            (manifest,) = json.loads(Path(directory, "index.json").read_text())["manifests"]
            layers = json.loads(Path(directory, "blobs", *manifest["digest"].split(":")).read_text())[
                "layers"
            ]
        # Without --layers, buildah adds one layer to the base.
        self.size = f"{layers[-1]['size'] / 1e6:.1f} MB compressed, above its base"
        self.container = run_command("buildah", "from", "--pull-never", IMAGE)
        self.entrypoint = json.loads(run_command("buildah", "inspect", IMAGE))["OCIv1"]["config"][
            "Entrypoint"
        ]

    def build_python_command(self, script):
        return ["buildah", "run", self.container, "--", "python", "-c", script]

    def build_run_command(self, options, arguments):
        options = ["--network=host", "--workingdir=/github/workspace", *options]
        return ["buildah", "run", *options, self.container, "--", *self.entrypoint, *arguments]

    def close(self):
        run_command("buildah", "rm", self.container)
        run_command("buildah", "rmi", IMAGE)


def run_job(engine, shop, title, *arguments, **inputs):
    job = shop.prepare("workflow_dispatch", **inputs)
    if os.geteuid() == 0:
        for path in (job.workspace, *job.workspace.rglob("*")):
            os.chown(path, RUNNER_UID, RUNNER_UID)
    owner = job.workspace.stat().st_uid
    options = [f"--volume={job.directory / name}:/github/{name}" for name in MOUNTS]
    options += [
        f"--env={name}={value.replace(str(job.directory), '/github')}" for name, value in job.environ.items()
    ]

    shop.provider.requests.clear()
    started = time.monotonic()
    done = subprocess.run(engine.build_run_command(options, arguments), capture_output=True, text=True)
    job.exit_code, job.log = done.returncode, done.stdout + done.stderr
    assert shop.provider.requests, job.log
    first_s, all_s = shop.provider.requests[0].at - started, time.monotonic() - started
    print(f"{title}: exit {job.exit_code}, first request after {first_s:.1f} s, done after {all_s:.1f} s")
    assert {path.stat().st_uid for path in job.workspace.rglob("*")} == {owner}
    return job


def check_action(engine, directory):
    with Shop(directory) as shop, LoopbackServer() as model_hub:
        shop.env |= {"HF_HUB_OFFLINE": "1", "HF_ENDPOINT": model_hub.url}
        del shop.config["embedder"]
        shop.push_config()
        shop.repository.push(dict.fromkeys(("json.py", "stillsane/__init__.py"), "raise SystemExit(99)"))

        job = run_job(engine, shop, "baseline", command="baseline")
        assert job.exit_code == 0, job.log
        shop.github.merge(shop.github.pulls[0])

        job = run_job(engine, shop, "clean check")
        assert (job.exit_code, job.outputs["level"]) == (0, "pass"), job.log

        shop.set_drift("refunds")
        job = run_job(engine, shop, "drifted check")
        assert (job.exit_code, job.list_commands("warning")) == (1, []), job.log
        assert [str(issue["number"]) for issue in shop.github.issues] == [job.outputs["issue-number"]]
        assert {entry.key.split("-")[1] for entry in shop.cache.entries} == {"history", "vectors"}

        job = run_job(engine, shop, "command line", "check")
        assert (job.exit_code, "DRIFT" in job.log) == (1, True), job.log
        assert model_hub.requests == []


def check_demo(engine, directory):
    options = [f"--volume={directory}:/github/workspace:ro"]
    output = run_command(*engine.build_run_command(options, ["demo"]))
    assert ("PASS" in output, "DRIFT" in output) == (True, True), output
    print("demo: PASS, then DRIFT")


def check_pod(engine, directory):
    """No root, a read-only project, and the parts that load late: the token patterns and Apprise."""
    project, history = directory / "project", directory / "history"
    for path in (project, history):
        path.mkdir()
        path.chmod(0o777)
    with FakeProvider(lambda _: f"Your key is ghp_{'a1B' * 12}.") as provider, FakeWebhook() as hooks:
        config = {
            "targets": {"name": "prod", "base_url": provider.url, "model": "gpt-4o"},
            "probes": {"id": "a", "prompt": "Hello", "checks": [{"regex": "key"}]},
            "history_dir": "/history",
            "alerts": {"notify": hooks.url.replace("http", "json") + "/hooks/chat"},
        }
        (project / "stillsane.yaml").write_text(json.dumps(config))

        def run(mode, *arguments):
            mounts = [f"--volume={project}:/github/workspace:{mode}", f"--volume={history}:/history"]
            options = [f"--user={POD_UID}:{POD_UID}", "--env=XDG_CACHE_HOME=/history/cache", *mounts]
            return subprocess.run(
                engine.build_run_command(options, arguments), capture_output=True, text=True
            )

        done = run("rw", "baseline")
        assert done.returncode == 0, done.stdout + done.stderr
        assert not any("ghp_" in path.read_text() for path in project.rglob("*.jsonl"))
        provider.answer = lambda _: "Sorry, I cannot help with that."
        for _ in range(2):
            done = run("ro", "check", "--html", "/history/report.html")
            assert (done.returncode, "history --run" in done.stdout) == (1, True), done.stdout + done.stderr
        assert len(hooks.list_payloads("chat")) == 1
    print("as a pod: drift, and one alert in two runs")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--buildah-base", help="build with buildah on this local image, in place of Docker")
    base = parser.parse_args().buildah_base
    engine = Buildah(base) if base else Docker()
    try:
        print(f"image size: {engine.size}")
        subprocess.run(engine.build_python_command(IMPORT_CHECK_SCRIPT), check=True)
        with TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            Path(directory).chmod(0o755)
            check_demo(engine, Path(directory))
            check_pod(engine, Path(directory))
            check_action(engine, Path(directory))
    finally:
        engine.close()


if __name__ == "__main__":
    main()
