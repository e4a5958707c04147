"""A provider on loopback, and a directory in which to run the real command line against it."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import yaml
from hypothesis import HealthCheck, settings

from stillsane.cli import main, output
from stillsane.config.schema.base import list_keys
from stillsane.config.schema.target import TARGET_TYPES
from tests.fakes.provider import FakeProvider

# As in `tune_process`, and before NumPy is imported: busy-waiting BLAS threads slow detection fourfold.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# Nothing else of the developer's or the CI's environment may reach a run: no key, proxy or commit.
INHERITED = ("PATH", "SYSTEMROOT", "TMPDIR", "PYTHONPATH")

# Property tests are quick and seeded, unless this asks for a long search.
FUZZ_EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 0))
settings.register_profile(
    "stillsane",
    max_examples=FUZZ_EXAMPLES or 150,
    derandomize=not FUZZ_EXAMPLES,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("stillsane")


class Workspace:
    def __init__(self, path, provider):
        self.path, self.provider = path, provider
        self.state = path / ".stillsane"
        self.env = {name: os.environ[name] for name in INHERITED if name in os.environ}
        self.env |= {"HOME": str(path.parent / "home"), "PROVIDER_URL": provider.url}
        path.mkdir()

    def build_target(self, name="prod", **settings):
        """`verify_model` defaults to False, so that tests can count calls and files."""
        defaults = {"name": name, "base_url": "${PROVIDER_URL}", "model": "m", "retry_backoff_s": 0}
        if "verify_model" in list_keys(TARGET_TYPES[settings.get("type", "openai_compatible")]):
            defaults["verify_model"] = False
        return defaults | settings

    def write_config(self, config):
        """Unless `config` says otherwise: one target `prod` on the provider, and the offline embedder."""
        full_config = {"embedder": "hashing", "targets": [self.build_target()], **config}
        text = yaml.safe_dump(full_config, sort_keys=False, allow_unicode=True)
        (self.path / "stillsane.yaml").write_text(text, encoding="utf-8")

    def start(self, *arguments, env=None, **options):
        return subprocess.Popen(
            [sys.executable, "-m", "stillsane", *map(str, arguments)],
            env=self.env | (env or {}),
            encoding="utf-8",
            **{"cwd": self.path, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options},
        )

    def run(self, *arguments, env=None, **options):
        with self.start(*arguments, env=env, **options) as process:
            stdout, stderr = process.communicate()
        assert "Traceback" not in (stderr or ""), stderr
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def run_json(self, *arguments, **options):
        """Run with `--json`, and return the parsed output."""
        process = self.run(*arguments, "--json", **options)
        document = json.loads(process.stdout)
        assert document.get("exit_code", process.returncode) == process.returncode
        return document

    def read_state_files(self, subdirectory="."):
        """Return the bytes of every file under `subdirectory` of the state directory, by path."""
        paths = (self.state / subdirectory).rglob("*")
        return {
            path.relative_to(self.state).as_posix(): path.read_bytes() for path in paths if path.is_file()
        }

    def run_git(self, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        command = ["git", *identity, *arguments]
        return subprocess.run(
            command, cwd=self.path, env=self.env, check=True, capture_output=True, text=True
        ).stdout.strip()


@pytest.fixture(autouse=True)
def isolate_user_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def provider():
    with FakeProvider() as server:
        yield server


@pytest.fixture
def workspace(tmp_path, provider):
    return Workspace(tmp_path / "project", provider)


@pytest.fixture
def cli(workspace, monkeypatch, capsys):
    """The workspace, with `run` and `run_json` calling the command line in this process, which is faster."""

    def run(*arguments, env=None):
        with (
            monkeypatch.context() as patch,
            mock.patch.dict(os.environ, workspace.env | (env or {}), clear=True),
        ):
            patch.chdir(workspace.path)
            patch.setattr(output, "_redact", str)
            exit_code = main([*map(str, arguments)])
        return subprocess.CompletedProcess(arguments, exit_code, *capsys.readouterr())

    workspace.run = run
    return workspace
