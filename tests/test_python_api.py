"""`stillsane.check()` and `stillsane.baseline()`."""

import asyncio
import subprocess
import sys

import pytest

import stillsane
from tests.cli.support import build_probe_configs, reply_to_probe


@pytest.fixture
def config(workspace, monkeypatch):
    monkeypatch.setenv("PROVIDER_URL", workspace.provider.url)
    workspace.write_config({"probes": [*build_probe_configs("a", tags=["fast"]), *build_probe_configs("b")]})
    return workspace.path / "stillsane.yaml"


def test_api_returns_the_report_and_prints_nothing(config, provider, capfd):
    assert stillsane.baseline(config).exit_code == 0
    provider.answer = reply_to_probe("b", "No")

    report = stillsane.check(str(config))

    assert isinstance(report, stillsane.Report)
    assert {result.probe: result.level for result in report.probes} == {"a": "pass", "b": "drift"}
    assert stillsane.check(config, tags="fast").level == "pass"
    assert capfd.readouterr() == ("", "")


def test_api_inside_running_event_loop_works(config):
    async def run_both():
        return stillsane.baseline(config).level, stillsane.check(config).level

    assert asyncio.run(run_both()) == ("pass", "pass")


def test_check_without_record_writes_no_history(config, workspace):
    stillsane.baseline(config)
    assert stillsane.check(config, record=False).level == "pass"
    assert "history.sqlite" not in workspace.read_state_files()


@pytest.mark.parametrize("arguments", [{"path": "missing.yaml"}, {"probes": "z"}, {"max_calls": 0}])
def test_check_that_cannot_start_raises(config, arguments):
    with pytest.raises(stillsane.StillsaneError) as raised:
        stillsane.check(**{"path": config, **arguments})
    assert raised.value.fix


def test_api_import_and_run_leave_process_settings_unchanged(config, workspace):
    script = """
import gc, logging, os, signal, sys
def settings():
    interrupt = signal.getsignal(signal.SIGINT)
    return dict(os.environ), gc.get_threshold(), logging.root.handlers[:], interrupt, os.getcwd()
before = settings()
import stillsane
assert settings() == before and "pydantic" not in sys.modules
stillsane.baseline()
assert stillsane.check().level == "pass" and settings() == before
assert None not in sys.modules.values()
"""
    subprocess.run([sys.executable, "-c", script], cwd=workspace.path, env=workspace.env, check=True)
