"""State through renames, merges, wrong clocks and read-only deployments."""

import re
import shlex
import shutil
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
import time_machine

from tests.cli.support import build_probe_configs, capture_baselines, get_probe_levels, reply_to_probe
from tests.fakes.provider import Reply


def test_renamed_probe_keeps_baseline_history_and_version_numbers(cli):
    capture_baselines(cli, "a", "b")
    cli.provider.answer = reply_to_probe("a", "Something else entirely.")
    first = cli.run_json("check")
    renamed = [{"id": "new", "prompt": "a"}, {"id": "b", "prompt": "b"}]
    cli.write_config({"probes": renamed, "targets": [cli.build_target("live")]})

    report = cli.run_json("check")

    assert get_probe_levels(report) == {"new": "drift", "b": "pass"}
    assert report["probes"][0]["origin"]["since_run_id"] == first["run_id"]
    assert cli.run("baseline", "--probe", "new").returncode == 0
    assert (cli.state / "baselines/live/new/v2").is_dir()
    assert cli.run_json("check")["level"] == "pass"


def test_copied_or_edited_probe_is_not_matched_as_a_rename(cli):
    capture_baselines(cli, "a", "b")
    cli.write_config({"probes": [*build_probe_configs("a", "edited"), {"id": "copy", "prompt": "a"}]})
    assert get_probe_levels(cli.run_json("check")) == {"a": "pass", "edited": "error", "copy": "error"}


def test_baseline_after_git_merge_rejects_an_older_highest_version(cli):
    def commit_baseline(answer, days_ago):
        cli.provider.answer = lambda _: answer
        with time_machine.travel(datetime.now(UTC) - timedelta(days=days_ago)):
            capture_baselines(cli, "a")
        cli.run_git("add", ".")
        cli.run_git("commit", "--message", answer)

    cli.run_git("init", "--initial-branch", "main")
    commit_baseline("First.", 9)
    cli.run_git("switch", "--create", "other")
    commit_baseline("Second.", 8)
    commit_baseline("Third.", 7)
    cli.run_git("switch", "main")
    commit_baseline("Latest.", 1)
    with pytest.raises(subprocess.CalledProcessError):
        cli.run_git("merge", "other")

    assert re.search(
        r"v2/meta.json holds a merge conflict", cli.run_json("check")["probes"][0]["error"]["problem"]
    )
    cli.run_git("checkout", "--ours", ".")
    assert "v2 was captured after v3" in cli.run_json("check")["probes"][0]["error"]["problem"]
    assert cli.provider.requests == []
    assert cli.run("baseline").returncode == 0
    assert cli.run_json("check")["level"] == "pass"


def test_future_clock_does_not_change_the_order_of_runs_or_baselines(cli):
    with time_machine.travel(datetime.now(UTC) + timedelta(days=400)):
        capture_baselines(cli, "a")
        future = cli.run_json("check")["run_id"]
    assert "in the future" in cli.run("status", "--expect-every", "1d").stdout
    capture_baselines(cli, "a")
    today = cli.run_json("check")

    assert today["level"] == "pass"
    assert cli.run_json("history", "--run", "last")["run_id"] == today["run_id"]
    assert cli.run_json("history", "--run", "previous")["run_id"] == future


def test_status_after_partial_run_evaluates_each_probe(cli):
    capture_baselines(cli, "a", "b")
    cli.provider.answer = reply_to_probe("a", Reply("No.", status=401))
    with time_machine.travel(datetime.now(UTC) - timedelta(days=3)):
        cli.run("check")
    cli.provider.answer = lambda _: "OK"
    assert cli.run("check", "--probe", "b").returncode == 0

    status = cli.run_json("status", "--expect-every", "1d")
    assert [item["problem"][:37] for item in status["problems"]] == [
        "No recent run included 1 probe: a. On",
        "The last attempt could not measure 1 ",
    ]
    assert cli.run("status", "--strict").returncode == 2
    cli.write_config({"probes": build_probe_configs("b")})
    assert cli.run("status", "--strict", "--expect-every", "1d").returncode == 0


@pytest.mark.parametrize(
    "command",
    [
        "check --html stillsane.yaml",
        "baseline --html ./link.html",
        "check --junit prompt.txt",
        "diff v1 v1 --html .stillsane/baselines/prod/a/v1/meta.json",
        "timeline --svg .stillsane/history.sqlite",
    ],
)
def test_output_path_that_is_an_input_is_rejected(cli, command):
    (cli.path / "prompt.txt").write_text("Hello")
    (cli.path / "link.html").symlink_to("stillsane.yaml")
    capture_baselines(cli, config={"probes": [{"id": "a", "prompt_file": "prompt.txt"}]})
    cli.run("check")
    cli.provider.requests.clear()
    before = cli.read_state_files("..")

    process = cli.run(*command.split())

    assert (process.returncode, "would overwrite" in process.stderr, cli.provider.requests) == (3, True, [])
    assert cli.read_state_files("..") == before


def test_suggested_commands_when_run_affect_only_the_named_probes(cli):
    def run_suggested_command(text, subcommand):
        command = re.search(rf"`stillsane ({subcommand}[^`]*)`", text)[1]
        assert cli.run(*shlex.split(command)).returncode == 0

    targets = [cli.build_target("prod"), cli.build_target("eu west", model="n")]
    cli.write_config({"probes": build_probe_configs("it's", "b"), "targets": targets})
    (cli.path / "my canary").mkdir()
    config = shutil.move(cli.path / "stillsane.yaml", cli.path / "my canary/shop.yaml")
    assert cli.run("baseline", "-c", config, "--target", "prod").returncode == 0
    run_suggested_command(cli.run("check", "-c", config).stdout, "baseline")
    cli.provider.answer = reply_to_probe("it's", "Something else entirely.")

    stdout = cli.run("check", "-c", config, "--target", "eu west").stdout
    run_suggested_command(stdout, "history")
    run_suggested_command(stdout, "baseline")

    report = cli.run_json("check", "-c", config)
    assert [(item["probe"], item["target"]) for item in report["probes"] if item["level"] != "pass"] == [
        ("it's", "prod")
    ]
    assert sum(item["baseline_version"] for item in report["probes"]) == 5


def test_check_with_unwritable_history_warns_and_suggests_no_stored_run(cli):
    (cli.path / "file").touch()
    alerts = {"webhook": "${PROVIDER_URL}/chat/completions"}
    capture_baselines(cli, "a", config={"history_dir": "file/history", "alerts": alerts})
    cli.provider.answer = lambda _: "Something else entirely."

    process = cli.run("check")

    assert (process.returncode, "history --run" in process.stdout, "`history_dir`" in process.stdout) == (
        1,
        False,
        True,
    )
    assert "this alert will repeat" in cli.provider.requests[-1]["summary"]
