"""Every later release must read all the data that an earlier release stored."""

import json
import shutil
from pathlib import Path

import pytest

from stillsane.core.sample import serialize_sample
from stillsane.store.baselines import BaselineStore
from tests.fakes.provider import Reply

FORMAT_1, FORMAT_2 = (Path(__file__).parents[1] / f"fixtures/format-{number}" for number in (1, 2))


@pytest.fixture
def released(cli):
    shutil.copy(FORMAT_1 / "stillsane.yaml", cli.path)
    shutil.copytree(FORMAT_1 / "state", cli.state)
    return cli


@pytest.mark.parametrize(
    ("fixture", "added"), [(FORMAT_1, {"from_format_1": True}), (FORMAT_2, {})], ids=["1", "2"]
)
def test_baseline_store_for_each_format_reads_every_field(fixture, added):
    store, directories = BaselineStore(fixture / "state"), sorted(fixture.glob("state/baselines/*/*/v*/"))
    assert len(directories) == 3
    for directory in directories:
        meta = json.loads((directory / "meta.json").read_bytes())
        baseline = store.load(meta["probe"], meta["target"], int(directory.name[1:]))
        assert baseline.request == meta["request"]
        assert [serialize_sample(sample) for sample in baseline.samples] == [
            json.loads(line) | added for line in (directory / "samples.jsonl").read_bytes().splitlines()
        ]


def test_history_in_format_1_lists_runs_labels_and_readings(released):
    runs = released.run_json("history", "--probe", "refund")["runs"]
    assert [(run["run_id"], run["level"], run["calls"], run["probes"][0]["moved"]) for run in runs] == [
        ("20270104-132059-2f43f6", "pass", 4, []),
        ("20270104-132101-1003d7", "drift", 40, ["tool_arguments"]),
    ]
    assert [run["level"] for run in released.run_json("history", "--label", "staging")["runs"]] == ["pass"]
    (series,) = released.run_json("history", "--probe", "refund", "--signal", "length_chars")["series"]
    assert [(point["observed"], point["band"]["high"]) for point in series["points"]] == [(5, 8)] * 2


def test_check_on_format_1_state_continues_the_open_incident(released):
    answers = {
        "refund": Reply("Done.", [("refund", {"amount": 2000})], fingerprint="fp_1", prompt_tokens=12),
        "greet": Reply("你好\u2028Grüße", finish_reason="length"),
    }
    released.provider.answer = lambda prompt: answers.get(prompt, "")

    refund, greeting = released.run_json("check")["probes"]

    assert (refund["level"], refund["baseline_version"], greeting["level"]) == ("drift", 2, "pass")
    assert refund["origin"]["since_run_id"] == "20270104-132101-1003d7"
    assert [request for request in released.provider.requests if request.path.endswith("/hook")] == []


def test_check_on_format_2_state_keeps_both_captures_and_the_open_incident(cli):
    shutil.copy(FORMAT_2 / "stillsane.yaml", cli.path)
    shutil.copytree(FORMAT_2 / "state", cli.state)
    assert [
        sample.capture_index for sample in BaselineStore(cli.state).load_latest("refund", "prod").samples
    ] == [0] * 10 + [1] * 10
    drifted = cli.run_json("history", "--run", "last")
    text = "Done. Write to help@example.com with any question."
    cli.provider.answer = lambda _: Reply(
        text, [("refund", {"amount": 2000})], fingerprint="fp_1", prompt_tokens=12
    )

    (refund,) = cli.run_json("check", "--probe", "refund")["probes"]

    assert (drifted["level"], refund["level"], refund["baseline_version"]) == ("drift", "drift", 2)
    assert refund["origin"]["since_run_id"] == drifted["run_id"]
    assert [request for request in cli.provider.requests if "event" in request] == []


def test_history_with_stored_mute_changes_marks_them_on_the_timeline(cli):
    shutil.copytree(FORMAT_1.with_name("mutes-1"), cli.state)
    events = cli.run_json("timeline", "--probe", "a")["lanes"][0]["marks"]
    assert [(event["at"], event["detail"]) for event in events] == [
        ("2030-03-02T06:00:00Z", "muted until 2030-03-04"),
        ("2030-03-06T06:00:00Z", "mute ended"),
    ]
