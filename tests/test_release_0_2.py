"""Every value that release 0.2 stored is still read and written, and its JSON reports keep their keys.

The release's own code wrote the fixtures. `state/`, `issues/` and `reports/` come from nine daily runs of
the Action. `all-fields/` holds each serialised model with a non-default value in every field.

Models are dumped with their default settings, as the product dumps them. To rename a field, give it
`Field(alias="old_name")` and set `validate_by_name` and `serialize_by_alias` on the model.
"""

import base64
import json
import re
import shutil
import sqlite3
import zlib
from contextlib import closing
from datetime import datetime
from pathlib import Path

import pytest

from stillsane.alerts.dispatch import load_incident_state, save_incident_state
from stillsane.alerts.incidents import IncidentState
from stillsane.core.report import Report
from stillsane.core.sample import SAMPLE_JSON, serialize_sample
from stillsane.detection.state import DetectorState
from stillsane.github.context import Series
from stillsane.github.issues import parse_config_path, parse_incident
from stillsane.store.baselines import BaselineStore
from stillsane.store.history import History, iter_records
from stillsane.store.recorder import RunStore
from stillsane.verification.reference import Reference, ReferenceStore
from stillsane.verification.verify import ModelCheckState
from tests.fakes.provider import Reply
from tests.verification.models import Model

RELEASE = Path(__file__).parent / "fixtures/release-0.2"
STATE = RELEASE / "state"
LEDGER_KEY = "incidents/stillsane.yaml/"
# The answers of the release's last run. Other probes are not checked again.
LAST_ANSWERS = {
    "invoice": 'Certainly! Here it is: {"total": 1250}',
    "refunds": "You can return it within 30 days.",
    "muted": "Shipping takes 9 days.",
    "stock": "We have 550 items in stock.",
    "orders": "There are 200 open orders.",
    "rare": "Your order has shipped.",
}


def read_json(path):
    return json.loads(path.read_bytes())


def read_json_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def query_history(sql, *parameters, state_dir=STATE):
    with closing(sqlite3.connect(f"file:{state_dir}/history.sqlite?mode=ro", uri=True)) as database:
        database.row_factory = sqlite3.Row
        return database.execute(sql, parameters).fetchall()


def read_state_value(key, state_dir=STATE):
    [row] = query_history("SELECT value FROM state WHERE key = ?", key, state_dir=state_dir)
    return row["value"]


def flatten_json(value, path=()):
    """Yield the path and value of every scalar."""
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flatten_json(child, (*path, key))
    else:
        yield path, value


def assert_contains(actual, stored):
    """Assert that `actual`, a model or JSON data, has every scalar of `stored` at the same path."""
    if hasattr(actual, "model_dump_json"):
        actual = json.loads(actual.model_dump_json())
    actual_values, stored_values = dict(flatten_json(actual)), dict(flatten_json(stored))
    assert stored_values
    assert {path: actual_values.get(path, "<missing>") for path in stored_values} == stored_values


def collect_key_paths(document):
    return {
        ".".join("*" if isinstance(key, int) else key for key in path) for path, _ in flatten_json(document)
    }


def build_reply(prompt):
    name = prompt.split()[0]
    if name == "flaky":
        return Reply("Down", status=503)
    return Reply(
        LAST_ANSWERS.get(name, "Done."),
        [("refund", {"amount": 20})] if name == "agent" else (),
        fingerprint="fp_2" if name == "invoice" else "fp_1",
        prompt_tokens=40,
        completion_tokens=12,
        cached_prompt_tokens=8,
        reasoning_tokens=2,
        cost_usd=0.0002,
    )


@pytest.fixture
def upgraded_cli(cli, time_machine):
    """The command line on the release's config and state, an hour after its last run."""
    time_machine.move_to("2026-12-10T07:17:00+00:00")
    shutil.copytree(STATE, cli.state)
    for name in ("stillsane.yaml", "compare.yaml"):
        shutil.copy(RELEASE / name, cli.path)
    hook_url = f"{cli.provider.origin}/hook"
    cli.env |= {"SHOP_URL": cli.provider.url, "SHOP_KEY": "key-0123456789", "WEBHOOK": hook_url}
    cli.env["SLACK"] = hook_url
    cli.provider.answer = lambda prompt: build_reply(prompt) if prompt else ""
    cli.provider.verify = Model(daily=(9, 0.1))
    return cli


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("incidents", IncidentState),
        ("model-check", ModelCheckState),
        ("reference", Reference),
        ("report", Report),
    ],
)
def test_stored_model_with_every_field_set_round_trips(name, model):
    stored = read_json(RELEASE / f"all-fields/{name}.json")
    assert_contains(model.model_validate(stored), stored)


def test_sample_with_every_field_set_round_trips():
    stored = read_json(RELEASE / "all-fields/sample.json")
    assert_contains(serialize_sample(SAMPLE_JSON.validate_python(stored)), stored)


def test_detector_state_from_release_round_trips():
    states = [json.loads(row["memory"]) for row in query_history("SELECT memory FROM memories")]
    assert len(states) == 8
    for stored in (*states, read_json(RELEASE / "all-fields/detector.json")):
        # Values are no longer learnt as volatile, and canned responses are counted under `defects`.
        retained = {
            key: value for key, value in stored.items() if key not in ("moves", "moving", "odd_replies")
        }
        assert_contains(DetectorState.model_validate(stored), retained)


def test_baseline_store_from_release_loads_every_value():
    directories = sorted(STATE.glob("baselines/prod/*/v1/"))
    assert len(directories) == 8
    for directory in directories:
        meta = read_json(directory / "meta.json")
        baseline = BaselineStore(STATE).load(meta["probe"], "prod", 1)
        assert (baseline.request, baseline.redacted_with) == (meta["request"], meta["redacted_with"])
        assert baseline.captured_at == datetime.fromisoformat(meta["captured_at"])
        assert_contains(
            list(map(serialize_sample, baseline.samples)), read_json_lines(directory / "samples.jsonl")
        )


def test_reference_store_from_release_loads_and_saves_every_value(tmp_path):
    reference = ReferenceStore(STATE).load("prod", 1)
    saved_path = ReferenceStore(tmp_path).save("prod", reference)
    stored = read_json(STATE / "baselines/prod/_model/v1.json")
    del stored["format_version"]
    assert_contains(read_json(saved_path), stored)


def test_run_store_from_release_loads_every_value():
    [directory] = STATE.glob("runs/*")
    run = RunStore(STATE).load(directory.name)
    assert_contains(run.report, read_json(directory / "report.json"))
    samples = [
        {"probe": probe, "target": target, **serialize_sample(sample)}
        for (probe, target), probe_samples in run.samples.items()
        for sample in probe_samples
    ]
    assert_contains(samples, read_json_lines(directory / "samples.jsonl"))


def test_history_from_release_loads_every_result(upgraded_cli):
    sql = """SELECT * FROM results JOIN runs ON number = run JOIN series ON series.id = series
        WHERE probe = 'invoice' ORDER BY run DESC"""
    with History(upgraded_cli.state).open_snapshot() as database:
        records = list(iter_records(database, None, ("invoice", "prod")))
    assert len(records) == 9
    for record, row in zip(records, query_history(sql), strict=True):
        assert (record.run_id, record.commit, record.level) == (row["id"], row["git_commit"], row["level"])
        assert (record.suite_level, record.baseline_digest) == (row["suite_level"], row["baseline_digest"])
        assert list(map(list, record.moved)) == json.loads(row["moved"])
        metadata = record.metadata._asdict()
        assert metadata == {column: row[column] for column in metadata}


def test_model_check_state_from_release_round_trips():
    stored = read_state_value("model:prod:")
    assert_contains(ModelCheckState.from_json(stored), json.loads(stored))


def test_incident_state_from_release_loads_and_saves_every_value(upgraded_cli, tmp_path):
    config_path = upgraded_cli.path / "stillsane.yaml"
    state = load_incident_state(upgraded_cli.state, config_path, None)
    assert save_incident_state(state, tmp_path, config_path, None) == []
    saved = read_state_value(LEDGER_KEY, tmp_path)
    assert_contains(json.loads(saved), json.loads(read_state_value(LEDGER_KEY)))


@pytest.mark.parametrize("kind", ["drift", "blind"])
def test_issue_markers_from_release_load_every_value(kind):
    body = (RELEASE / f"issues/{kind}.md").read_text(encoding="utf-8")
    stored = json.loads(zlib.decompress(base64.b64decode(re.search(r"stillsane:state (\S+)", body)[1])))
    assert parse_config_path(body) == stored.pop("config") == "stillsane.yaml"
    assert Series("stillsane.yaml", None).format_marker(kind) in body
    assert_contains(parse_incident(body), stored)


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("history", "history"),
        ("history-probe", "history --probe invoice"),
        ("history-signals", "history --signals"),
        ("history-signal", "history --probe invoice --signal length_chars"),
        ("history-run", "history --run last --probe agent"),
        ("timeline", "timeline"),
    ],
)
def test_history_command_on_release_state_reports_every_value(upgraded_cli, name, command):
    assert_contains(upgraded_cli.run_json(*command.split()), read_json(RELEASE / f"reports/{name}.json"))


@pytest.mark.parametrize("command", ["status --expect-every 26h", "bands"])
def test_offline_command_on_release_state_keeps_every_json_key(upgraded_cli, command):
    expected = read_json(RELEASE / f"reports/{command.split()[0]}.json")
    assert collect_key_paths(expected) - collect_key_paths(upgraded_cli.run_json(*command.split())) == set()


def test_compare_on_release_config_keeps_every_json_key(upgraded_cli):
    def build_model_reply(_):
        is_candidate = upgraded_cli.provider.requests[-1]["model"] == "m2"
        text = LAST_ANSWERS["invoice"] if is_candidate else '{"total": 12.5}'
        return Reply(text, prompt_tokens=40, completion_tokens=12, cost_usd=0.0002)

    upgraded_cli.provider.answer = build_model_reply
    report = upgraded_cli.run_json(
        "compare", "prod", "next", "--config", "compare.yaml", "--probe", "invoice"
    )
    assert collect_key_paths(read_json(RELEASE / "reports/compare.json")) - collect_key_paths(report) == set()


def test_check_on_release_state_keeps_every_json_key_and_continues_the_incident(upgraded_cli):
    expected = read_json(RELEASE / "reports/check.json")
    report = upgraded_cli.run_json("check")

    # The release's run was in a git repository. It also learnt the value of `stock`, with a note, and gave
    # a band for a number in prose, which is now quoted in its statement.
    missing_paths = collect_key_paths(expected) - collect_key_paths(report)
    band_paths = {f"probes.*.moved.*.band.{key}" for key in ("low", "high", "floored")}
    assert missing_paths == {"commit", "probes.*.notes.*", *band_paths}
    assert report["probes"][0]["origin"]["since_run_id"] == expected["probes"][0]["origin"]["since_run_id"]
    assert report["suite"][0]["origin"]["since_run_id"] == expected["suite"][0]["origin"]["since_run_id"]
    # Only the probe whose changing value the release had learnt is announced.
    [alert] = [request for request in upgraded_cli.provider.requests if "event" in request]
    assert (alert["event"], alert["summary"]) == ("drift.detected", "New drift in stock on prod.")
