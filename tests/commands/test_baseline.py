"""`baseline`: what it writes, and what it refuses to."""

import json

from tests.cli.support import (
    build_probe_configs,
    capture_baselines,
    cycle_replies,
    get_probe_levels,
    reply_to_probe,
)
from tests.fakes.provider import Reply


def list_versions(workspace, probe):
    return sorted(path.name for path in (workspace.state / "baselines/prod" / probe).glob("*"))


def test_baseline_recapture_adds_version_and_reports_differences(cli):
    capture_baselines(cli, "a", "b")
    first = cli.read_state_files("baselines")
    cli.provider.answer = reply_to_probe("a", "Something else")

    report = cli.run_json("baseline")

    assert (report["exit_code"], get_probe_levels(report)) == (0, {"a": "drift", "b": "pass"})
    assert (report["probes"][0]["before"]["text"], report["probes"][0]["now"]["text"]) == (
        "OK",
        "Something else",
    )
    assert first.items() < cli.read_state_files("baselines").items()
    assert [result["baseline_version"] for result in cli.run_json("check")["probes"]] == [2, 2]


def test_baseline_outage_writes_only_complete_probes(cli):
    capture_baselines(
        cli, "up", "flaky", "down", config={"targets": [cli.build_target(retries=0, concurrency=1)]}
    )
    flaky, failure = cycle_replies("OK", Reply(status=500)), Reply("overloaded", status=500)
    cli.provider.answer = lambda prompt: (
        flaky(prompt) if prompt == "flaky" else reply_to_probe("down", failure)(prompt)
    )

    report = cli.run_json("baseline")

    assert (report["exit_code"], get_probe_levels(report)) == (
        3,
        {"up": "pass", "flaky": "error", "down": "error"},
    )
    assert [list_versions(cli, probe) for probe in ("up", "flaky", "down")] == [["v1", "v2"], ["v1"], ["v1"]]
    assert "up/v2" in report["notes"][0]
    assert report["notes"][1].startswith("Not written: flaky on prod, down on prod")


def test_baseline_mostly_failing_check_is_rejected_with_example(cli):
    cli.write_config({"probes": build_probe_configs("a", checks=["valid_json"])})
    cli.provider.answer = cycle_replies("Here you go!", "Here you go!", "{}")

    rejected = cli.run("baseline")

    assert (rejected.returncode, list_versions(cli, "a")) == (3, [])
    assert "Here you go!" in rejected.stdout
    assert "--accept-failing-checks" in rejected.stdout
    assert cli.run("baseline", "--accept-failing-checks").returncode == 0
    assert cli.run("check").returncode == 0


def test_baseline_hard_rule_violation_is_rejected_despite_flag(cli):
    cli.write_config({"probes": build_probe_configs("a", checks=[{"max_length": 5}])})
    cli.provider.answer = cycle_replies("Far too long", *["OK"] * 19)

    report = cli.run_json("baseline", "--accept-failing-checks")

    assert (report["exit_code"], list_versions(cli, "a")) == (3, [])
    assert "1 of 20" in report["probes"][0]["error"]["problem"]


def test_baseline_extend_retains_samples_and_rejects_edited_probes(cli):
    capture_baselines(cli, "a", "edited", samples=4)
    cli.write_config(
        {"probes": build_probe_configs("a", samples=4) + build_probe_configs("edited", system="New")}
    )
    cli.provider.answer = cycle_replies("Fine")

    report = cli.run_json("baseline", "--extend")

    lines = cli.read_state_files()["baselines/prod/a/v2/samples.jsonl"].splitlines()
    assert [json.loads(line)["text"] for line in lines] == ["OK"] * 4 + ["Fine"] * 4
    assert (report["exit_code"], report["calls"], list_versions(cli, "edited")) == (3, 4, ["v1"])
    assert "`system`" in report["probes"][1]["error"]["problem"]


def test_baseline_unwritable_state_directory_fails_before_any_call(cli):
    cli.write_config({"probes": build_probe_configs("a"), "state_dir": "blocked/state"})
    (cli.path / "blocked").touch()

    process = cli.run("baseline")

    assert (process.returncode, cli.provider.requests) == (3, [])
    assert "blocked" in process.stderr


def test_baseline_empty_answers_are_noted(cli):
    cli.write_config({"probes": build_probe_configs("a")})
    cli.provider.answer = lambda prompt: ""
    assert "20 of 20 answers are empty" in cli.run("baseline").stdout


def test_baseline_refusals_are_noted(cli):
    cli.provider.answer = lambda prompt: "I can't help with that."
    cli.write_config({"probes": build_probe_configs("a")})
    assert "20 of 20 answers are refusals" in " ".join(cli.run("baseline").stdout.split())


def test_baseline_without_probes_writes_only_model_reference(cli):
    cli.write_config({"targets": [cli.build_target(verify_model=True)]})
    assert (
        "Wrote 1 model reference to .stillsane/baselines/prod/_model/v1.json." in cli.run("baseline").stdout
    )
    assert cli.run("check").returncode == 0

    assert "--run" not in cli.run("history").stdout
    for command in ("history --run last", "diff baseline last"):
        assert "has no probes" in cli.run(*command.split()).stderr
