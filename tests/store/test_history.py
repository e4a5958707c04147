"""What history and the run store keep, and what they omit."""

import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from stillsane.core.errors import StillsaneError
from stillsane.core.report import ProbeResult, Report
from stillsane.core.sample import Sample
from stillsane.store.history import History, ProbeRecord
from stillsane.store.recorder import MAX_STORED_RUNS, RunStore, generate_run_id
from tests.cli.support import capture_baselines, cycle_replies
from tests.fakes.provider import Reply

KEY = ("p", "t")


def build_report(day, **fields):
    at = datetime(2030, 1, 1, tzinfo=UTC) + timedelta(days=day)
    result = ProbeResult(probe="p", target="t", level="pass", memory={"day": day})
    return Report(
        run_id=generate_run_id(at), started_at=at, level="pass", exit_code=0, probes=[result], **fields
    )


def insert_run(history, report, digest="one"):
    history.insert_run(report, {KEY: ProbeRecord.from_result(report, report.probes[0], [], digest)})


def test_detector_state_keeps_only_the_latest_for_each_label_and_baseline(tmp_path):
    history = History(tmp_path)
    for report in map(build_report, range(20)):
        insert_run(history, report)
        insert_run(history, report)
    insert_run(history, build_report(20, label="staging"))

    assert history.load_detector_states(None, {KEY: "one"}) == {KEY: {"day": 19}}
    assert history.load_detector_states(None, {KEY: "another"}) == {}
    assert history.load_detector_states("staging", {KEY: "one"}) == {KEY: {"day": 20}}


def test_history_when_missing_is_not_created_by_a_read(tmp_path):
    assert History(tmp_path / "state").get_state("incidents") is None
    assert list(tmp_path.iterdir()) == []


def test_detector_state_with_replaced_baseline_is_reset(cli):
    capture_baselines(cli, "a")
    cli.provider.answer = cycle_replies("Something else")
    assert cli.run("check").returncode == 1
    shutil.rmtree(cli.state / "baselines")
    capture_baselines(cli, "a")

    report = cli.run_json("check")

    # The run after an alarm would sample to the final stage.
    assert (report["probes"][0]["baseline_version"], report["calls"]) == (1, 2)


def test_history_after_any_run_contains_no_prompt_answer_or_error_text(cli):
    def build_reply(word):
        return Reply(f'{{"{word}_key": 1, "v": "{word}"}}', tool_calls=[(f"{word}_tool", {f"{word}_arg": 2})])

    suite = [{"id": "a", "prompt": "zebra", "checks": [{"not_contains": "yakety"}]}]
    cli.write_config({"probes": suite, "alerts": {"webhook": f"{cli.provider.origin}/hook"}})
    exit_codes = []
    for command, reply in (
        ("baseline", build_reply("walrus")),
        ("check", build_reply("walrus")),
        ("check", build_reply("yakety")),
        ("check", Reply("yakety zebra", status=400)),
    ):
        cli.provider.answer = cycle_replies(reply)
        exit_codes.append(cli.run(command).returncode)

    stored = (cli.state / "history.sqlite").read_bytes()
    assert exit_codes == [0, 0, 1, 3]
    assert [word for word in (b"zebra", b"walrus", b"yakety") if word in stored] == []


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"not a database at all" * 100,
        lambda content: content[: len(content) // 2],
        lambda content: content[:-4096] + b"\xff" * 4096,
    ],
    ids=["overwritten", "truncated", "last page"],
)
def test_check_with_corrupt_history_moves_it_and_still_alerts(cli, damage):
    capture_baselines(cli, "a", config={"alerts": {"webhook": f"{cli.provider.origin}/hook"}})
    cli.run("check")
    path = cli.state / "history.sqlite"
    damaged = damage(path.read_bytes())
    path.write_bytes(damaged)
    cli.provider.answer = cycle_replies("Something else")

    report = cli.run_json("check")

    assert report["exit_code"] == 1
    assert "set aside" in report["notes"][0]
    assert [backup.read_bytes() for backup in cli.state.glob("history.sqlite.*")] == [damaged]
    assert [call["event"] for call in cli.provider.requests if call.path == "/hook"] == ["drift.detected"]
    assert cli.run_json("check")["probes"][0]["recent_levels"] == ["drift", "drift"]


def test_history_in_newer_format_is_left_unchanged(cli):
    capture_baselines(cli, "a")
    with closing(sqlite3.connect(cli.state / "history.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")
    newer = cli.read_state_files()["history.sqlite"]

    report = cli.run_json("check", "--html", "report.html")

    assert report["exit_code"] == 0
    assert ["format 2" in note for note in report["notes"]] == [True]
    assert cli.read_state_files()["history.sqlite"] == newer


def test_check_that_cannot_start_is_recorded(cli):
    cli.write_config(
        {"probes": [{"id": "a", "prompt": "a"}], "targets": [cli.build_target(api_key_env="UNSET")]}
    )

    cli.run("check")

    with History(cli.state).open_snapshot() as database:
        assert [tuple(row) for row in database.execute("SELECT level, exit_code FROM runs")] == [("error", 3)]


def test_run_store_over_its_limit_deletes_only_the_oldest_runs(tmp_path):
    runs, reports = RunStore(tmp_path), [build_report(day) for day in range(MAX_STORED_RUNS + 2)]
    (tmp_path / "runs/0-mine").mkdir(parents=True)
    answers = {KEY: [Sample(text="One\u2028Two\r\n\ud800")]}
    for report in reports:
        runs.save(report, answers)

    assert runs.list_ids() == [report.run_id for report in reports[2:]]
    assert runs.load(reports[-1].run_id).samples == answers
    assert (tmp_path / "runs/0-mine").is_dir()
    with pytest.raises(StillsaneError, match="last 50 runs"):
        runs.load(reports[0].run_id)
