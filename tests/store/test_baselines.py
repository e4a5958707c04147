"""Baseline files under git, editors and case-insensitive file systems."""

import json
import unicodedata
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stillsane.core.sample import Sample, ToolCall
from stillsane.store.baselines import BaselineStore, Capture
from stillsane.store.layout import to_directory_name
from tests.cli.support import build_probe_configs, capture_baselines, cycle_replies, get_probe_levels

CORRUPTIONS = {
    "conflict in meta": (
        "meta.json",
        lambda text: f"<<<<<<< HEAD\n{text}=======\n{text}>>>>>>> b\n",
        "conflict",
    ),
    "conflict in samples": ("samples.jsonl", lambda text: f"{text}<<<<<<< HEAD\n", "marker on line 21"),
    "torn line": ("samples.jsonl", lambda text: text[:-9], "line 20"),
    "lost line": ("samples.jsonl", lambda text: text.partition("\n")[2], "19 answers"),
    "not an object": ("meta.json", lambda text: "[]", "not a baseline"),
    "newer format": ("meta.json", lambda text: '{"format_version": 3}', "format 3"),
}


@pytest.mark.parametrize(("name", "corrupt", "cause"), CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_check_with_corrupt_baseline_exits_3_before_any_call(cli, name, corrupt, cause):
    capture_baselines(cli, "a", "b")
    path = cli.state / "baselines/prod/b/v1" / name
    path.write_text(corrupt(path.read_text()))
    corrupt_files = cli.read_state_files("baselines")

    report = cli.run_json("check")

    problem = report["probes"][1]["error"]["problem"]
    assert (report["exit_code"], list(get_probe_levels(report))) == (3, ["a", "b"])
    assert f"b/v1/{name}" in problem
    assert cause in problem
    assert cli.run("check", "--against-stale").returncode == 3
    assert cli.provider.requests == []
    # A recapture replaces a corrupt baseline, but must not supersede one in a newer format.
    assert cli.run("baseline").returncode == (3 if cause == "format 3" else 0)
    assert corrupt_files.items() <= cli.read_state_files("baselines").items()


def test_baseline_with_crlf_and_bom_keeps_its_result_and_digest(cli):
    (cli.path / "system.txt").write_text("Line one.\nLine two.\n")
    cli.provider.answer = cycle_replies("One\r\nTwo\u2028Three\x00")
    capture_baselines(cli, "a", system_file="system.txt")
    digest = BaselineStore(cli.state).load_latest("a", "prod").digest

    for path in (cli.path / "system.txt", cli.path / "stillsane.yaml", *cli.state.glob("baselines/*/*/*/*")):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))

    assert cli.run_json("check")["level"] == "pass"
    assert BaselineStore(cli.state).load_latest("a", "prod").digest == digest


def test_gitignore_after_check_tracks_only_baselines(cli):
    cli.run_git("init")
    (cli.path / ".gitignore").write_text("build/\n*.jsonl\n")
    capture_baselines(cli, "build")
    cli.run_git("add", "-A")
    cli.run_git("commit", "-m", "baseline")
    cli.run_git("clean", "-fdx")

    assert cli.run("check").returncode == 0
    assert cli.run_git("status", "--porcelain") == ""
    assert cli.run_git("ls-files", ".stillsane").split() == [
        ".stillsane/baselines/prod/build/v1/meta.json",
        ".stillsane/baselines/prod/build/v1/samples.jsonl",
    ]


def test_baseline_with_unsafe_ids_gets_distinct_directories(cli):
    ids = ["a/b", "a-b", "..", "../../up", "退款", "发票", "Case", "case", "con", ".git", "x" * 100]
    cli.provider.answer = lambda prompt: f"About {prompt}"
    cli.write_config(
        {"probes": build_probe_configs(*ids, samples=3), "targets": [cli.build_target("../Prod")]}
    )

    assert cli.run("baseline").returncode == 0

    assert sorted(path.name for path in cli.path.iterdir()) == [".stillsane", "stillsane.yaml"]
    assert len({str(path).casefold() for path in cli.state.glob("baselines/*/*/v1")}) == len(ids)
    assert get_probe_levels(cli.run_json("check")) == dict.fromkeys(ids, "pass")
    assert BaselineStore(cli.state).list_keys() == sorted((name, "../Prod") for name in ids)


@given(st.text())
def test_directory_names_under_case_and_accent_folding_stay_distinct(name):
    variants = {name, name.upper(), name.lower(), f"{name}.", unicodedata.normalize("NFD", name)}
    directories = {to_directory_name(variant) for variant in variants}

    assert len({directory.casefold().rstrip(". ") for directory in directories}) == len(variants)
    assert all(
        directory.isascii() and len(directory) <= 64 and not set(directory) & set('/\\:*?"')
        for directory in directories
    )


@given(st.lists(st.text(st.characters(exclude_categories=())), min_size=1, max_size=3))
def test_baseline_store_with_any_text_round_trips_one_sorted_line_per_sample(tmp_path_factory, texts):
    store = BaselineStore(tmp_path_factory.mktemp("state"))
    samples = [Sample(text=text, sources=(), tool_calls=[ToolCall(name=text)]) for text in texts]

    store.save([Capture("p", "t", {"prompt": "\n<<<<<<< "}, samples, datetime(2030, 1, 1, tzinfo=UTC))])

    assert store.load_latest("p", "t").samples == samples
    lines = (store.get_directory("p", "t", 1) / "samples.jsonl").read_bytes().splitlines()
    assert [list(json.loads(line)) for line in lines] == [sorted(json.loads(line)) for line in lines]
    assert len(lines) == len(texts)
