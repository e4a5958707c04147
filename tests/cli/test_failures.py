"""Every failure exits 3 with its cause and fix, without a traceback and without losing state."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from stillsane import __version__
from tests.cli.support import build_probe_configs, capture_baselines, get_probe_levels
from tests.fakes.provider import Reply


def test_check_invalid_config_key_or_endpoint_exits_3_and_keeps_baselines(workspace):
    capture_baselines(workspace, "a")
    baselines = workspace.read_state_files("baselines")

    (workspace.path / "stillsane.yaml").write_text("targets: [\n")
    bad_config = workspace.run("check")
    workspace.write_config(
        {"probes": build_probe_configs("a"), "targets": [workspace.build_target(api_key_env="MY_KEY")]}
    )
    unset_key = workspace.run("check")
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused_socket.getsockname()[1]}/v1"
        unreachable = workspace.run("check", env={"MY_KEY": "x", "PROVIDER_URL": url})

    for process, cause in (
        (bad_config, "stillsane.yaml, line"),
        (unset_key, "MY_KEY"),
        (unreachable, "connect"),
    ):
        assert process.returncode == 3
        assert cause in process.stdout + process.stderr
        assert "Fix" in process.stdout + process.stderr
    assert workspace.provider.requests == []
    assert workspace.read_state_files("baselines") == baselines


def test_check_missing_baseline_exits_3_and_checks_other_probes(cli):
    capture_baselines(cli, "a")
    cli.write_config({"probes": build_probe_configs("a", "new")})

    report = cli.run_json("check")

    assert (report["exit_code"], get_probe_levels(report)) == (3, {"a": "pass", "new": "error"})
    assert "stillsane baseline" in report["probes"][1]["error"]["fix"]
    assert {request.prompt for request in cli.provider.requests} == {"a"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("chek", "check"),
        ("check --nope", "--nope"),
        ("check --probe invoce", "`invoice`"),
        ("check --target prd", "`prod`"),
        ("check --fail-on contrat", "`contract`"),
        ("check --fail-on none,drift", "`none`"),
        ("check --max-calls 0", "--max-calls"),
        ("check --max-cost nan", "--max-cost"),
        ("check --markdown", "--markdown"),
        ("check --html .", "--html"),
        ("check -c nowhere.yaml", "nowhere.yaml"),
        ("watch --interval soon", "soon"),
        ("watch --interval 0", "--interval"),
        ("compare prod", "which two targets"),
        ("compare prod prd", "`prod`"),
    ],
)
def test_cli_invalid_argument_exits_3_before_any_call(cli, arguments, cause):
    cli.write_config({"probes": build_probe_configs("invoice")})

    report = cli.run_json(*arguments.split())

    assert (report["exit_code"], report["level"]) == (3, "error")
    assert cause in report["error"]["problem"] + report["error"]["fix"]
    assert cli.provider.requests == []


def test_cli_no_command_shows_help_and_exits_3(cli):
    no_arguments, with_help, version = cli.run(), cli.run("--help"), cli.run("--version")

    assert (no_arguments.returncode, with_help.returncode, version.returncode) == (3, 0, 0)
    assert no_arguments.stdout == with_help.stdout
    assert version.stdout == f"stillsane {__version__}\n"


def test_help_imports_no_heavy_library():
    script = "import sys, stillsane.cli; stillsane.cli.main(['--help']); print(*sys.modules, file=sys.stderr)"
    imported_modules = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True
    ).stderr.split()

    assert "typer" in imported_modules
    assert not {"pydantic", "numpy", "httpx", "rich", "yaml", "jinja2"}.intersection(imported_modules)


def test_cli_internal_error_redacts_key_and_shows_traceback_on_request(cli, monkeypatch):
    def raise_key_error(*_):
        raise KeyError("sk-very-secret-123")

    monkeypatch.setattr("stillsane.commands.check.look_up_baselines", raise_key_error)
    cli.write_config({"probes": build_probe_configs("a"), "targets": [cli.build_target(api_key_env="KEY")]})
    env = {"KEY": "sk-very-secret-123"}

    without_traceback = cli.run("check", env=env)
    with_traceback = cli.run("check", "--json", env=env | {"STILLSANE_TRACEBACK": "1"})

    assert (without_traceback.returncode, json.loads(with_traceback.stdout)["exit_code"]) == (3, 3)
    assert "STILLSANE_TRACEBACK" in without_traceback.stderr
    assert "Traceback" not in without_traceback.stderr
    assert "Traceback" in with_traceback.stderr
    assert "very-secret" not in without_traceback.stderr + with_traceback.stderr + with_traceback.stdout


def test_check_closed_pipe_keeps_exit_code(workspace):
    capture_baselines(workspace, "a")
    reader, writer = os.pipe()
    os.close(reader)

    process = workspace.run("check", stdout=writer)

    os.close(writer)
    assert (process.returncode, process.stderr) == (0, "")


def test_baseline_interrupt_exits_130_and_writes_nothing(workspace):
    request_received = threading.Event()
    workspace.provider.answer = lambda prompt: request_received.set() or Reply("OK", delay_s=30)
    workspace.write_config({"probes": build_probe_configs("a")})

    # A test run in the background inherits an ignored SIGINT.
    with workspace.start(
        "baseline", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        assert request_received.wait(60)
        process.send_signal(signal.SIGINT)
        _, stderr = process.communicate()

    assert (process.returncode, stderr) == (130, "Interrupted.\n")
    assert workspace.read_state_files("baselines") == {}


def test_progress_on_terminal_stays_out_of_json(workspace):
    workspace.write_config({"probes": build_probe_configs("a")})
    master_fd, slave_fd = os.openpty()

    report = workspace.run_json("baseline", stderr=slave_fd, env={"TERM": "xterm"})

    terminal_output = os.read(master_fd, 65536).decode(errors="replace")
    os.close(master_fd)
    os.close(slave_fd)
    assert report["calls"] == 20
    assert "Capturing" in terminal_output
    assert "20/20" in terminal_output


def test_entrypoint_returns_cli_exit_code(workspace):
    command = [sys.executable, "-I", Path(__file__).parents[2] / "entrypoint.py", "check"]
    assert subprocess.run(command, cwd=workspace.path, env=workspace.env, capture_output=True).returncode == 3
