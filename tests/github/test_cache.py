import gzip
import os
import subprocess

import pytest

from stillsane.core.cache import TABLE_CACHE, get_cache_path
from tests.fakes.github_cache import FakeCache
from tests.github.openapi import ORACLES, require_package


def count_recorded_runs(job):
    return len(job.report["probes"][0]["recent_levels"])


@pytest.mark.parametrize("server", ["https://github.com", "https://git.example.com"])
def test_fake_cache_works_with_official_toolkit(tmp_path, server):
    require_package("@actions/cache")
    with FakeCache() as cache:
        environ = {
            "PATH": os.environ["PATH"],
            "ACTIONS_CACHE_SERVICE_V2": "true",
            "ACTIONS_RESULTS_URL": f"{cache.url}/",
            "ACTIONS_CACHE_URL": f"{cache.url}/",
            "GITHUB_SERVER_URL": server,
            "ACTIONS_RUNTIME_TOKEN": cache.create_token("refs/heads/main"),
            "RUNNER_TEMP": str(tmp_path),
        }

        def run_toolkit(operation, key):
            command = ["node", ORACLES / "cache.js", operation, "note.txt", key]
            return subprocess.check_output(command, cwd=tmp_path, env=environ, text=True).split("result=")[1]

        for day in ("monday", "tuesday"):
            (tmp_path / "note.txt").write_text(day)
            assert int(run_toolkit("save", f"note-{day}")) > 0
        (tmp_path / "note.txt").unlink()
        assert run_toolkit("restore", "note-") == "note-tuesday\n"
        assert (tmp_path / "note.txt").read_text() == "tuesday"


def test_history_after_failed_step_is_saved_without_text(shop):
    shop.run()
    shop.set_drift("refunds")
    assert shop.run().exit_code == 1
    assert count_recorded_runs(shop.run()) == 3
    history = gzip.decompress(shop.cache.entries[-1].content)
    assert not any(word in history for word in (b"sales", b"final", b"question", b"within"))


def test_history_is_separate_for_each_label(shop):
    shop.run(label="eu")
    assert count_recorded_runs(shop.run(label="eu-west")) == 1
    assert count_recorded_runs(shop.run(label="eu", config="./stillsane.yaml")) == 2


def test_history_on_pull_request_is_read_only(shop):
    shop.run()
    job = shop.run("pull_request", pull=shop.open_pull_request(), against_stale="false")
    assert count_recorded_runs(job) == 2
    assert len(shop.cache.entries) == 1


@pytest.mark.parametrize(
    ("request_line", "status", "body", "message"),
    [
        ("DownloadURL", 503, None, "not restored"),
        ("DownloadURL", 403, {"msg": "cache read denied: no"}, "cache read denied"),
        ("DownloadURL", 200, b"<html>", "not JSON"),
        ("GET /account", 404, None, "not restored"),
        ("CreateCacheEntry", 200, {"ok": False, "message": "cache write denied: no"}, "cache write denied"),
        ("CreateCacheEntry", 429, None, "429"),
        ("PUT /account", 500, None, "not saved"),
    ],
)
def test_cache_error_warns_and_keeps_earlier_history(shop, request_line, status, body, message):
    shop.run()
    shop.cache.fail(request_line, status, body)
    job = shop.run()
    assert (job.exit_code, job.outputs["level"]) == (0, "pass")
    [warning] = job.list_commands("warning")
    assert message in warning
    assert "signed-secret" not in job.log + job.summary
    shop.cache.failures.clear()
    assert count_recorded_runs(shop.run()) == 2


def test_transient_cache_error_is_retried(shop):
    shop.run()
    shop.cache.fail("DownloadURL", 502, times=2)
    assert shop.run().list_commands("warning") == []


@pytest.mark.parametrize(
    "damaged", [b"not gzip", gzip.compress(b"not a database" * 100)], ids=["gzip", "sqlite"]
)
def test_corrupt_history_is_replaced_and_alert_is_sent(shop, damaged):
    shop.run()
    shop.cache.entries[-1].content = damaged
    shop.set_drift("invoice")
    job = shop.run()
    assert (job.exit_code, shop.events, len(shop.github.issues)) == (1, ["drift.detected"], 1)
    assert "history" in job.summary.lower()
    assert count_recorded_runs(shop.run()) == 2


@pytest.mark.parametrize(
    "env", [{"GITHUB_SERVER_URL": "https://git.example.com"}, {"ACTIONS_CACHE_MODE": "none"}]
)
def test_unavailable_cache_is_not_called(shop, env):
    job = shop.run(env=env)
    assert (job.exit_code, len(job.list_commands("warning")), shop.cache.requests) == (0, 1, [])


def test_history_on_enterprise_server_uses_protocol_v1(shop, monkeypatch):
    monkeypatch.setattr("stillsane.github.cache.CHUNK_BYTES", 1_000)
    env = {"GITHUB_SERVER_URL": "https://git.example.com", "ACTIONS_CACHE_URL": f"{shop.cache.url}/"}
    assert [count_recorded_runs(shop.run(env=env)) for _ in range(2)] == [1, 2]
    assert not any("twirp" in request.path for request in shop.cache.requests)


def test_tables_above_minimum_size_are_saved_once(shop, monkeypatch):
    monkeypatch.setattr("stillsane.github.cache.MIN_TABLE_CACHE_BYTES", 0)
    for _ in range(2):
        assert shop.run().outputs["level"] == "pass"
        get_cache_path(TABLE_CACHE).unlink()
    assert sum("-tables-" in entry.key for entry in shop.cache.entries) == 1
