"""`--junit` and `--metrics`, read by third-party parsers."""

import pytest
from junitparser import JUnitXml
from prometheus_client.parser import text_string_to_metric_families

from stillsane.render.prometheus import METRIC_HELP
from tests.cli.reference import PAGE
from tests.cli.support import build_probe_configs, capture_baselines
from tests.fakes.provider import Reply

EXPORT_FLAGS = ("--junit", "out/j.xml", "--metrics", "out/m.prom")
HOSTILE = (
    'No ]]></failure><testcase name="x"/> \x1b[31m \x00 [[ATTACHMENT|/etc/passwd]]\nstillsane_run_level 0'
)
SPECIAL_CHARACTER_ID = 'a "b" \\n <c> & {d}'


def read_test_cases(cli):
    suites = JUnitXml.fromfile(str(cli.path / "out/j.xml"))
    return {case.name: case for suite in suites for case in suite}


def read_outcomes(cli):
    return {
        name: [type(item).__name__ for item in case.result] for name, case in read_test_cases(cli).items()
    }


def read_metric(cli, name):
    families = text_string_to_metric_families((cli.path / "out/m.prom").read_text(encoding="utf-8"))
    [family] = [item for item in families if item.name == f"stillsane_{name}"]
    return {tuple(sample.labels.values()): sample.value for sample in family.samples}


def test_exports_list_each_probe_and_escape_model_text(cli):
    capture_baselines(cli, "fine", SPECIAL_CHARACTER_ID, "down", "muted")
    muted = build_probe_configs("muted", mute_until="2999-01-01")
    cli.write_config({"probes": [*build_probe_configs("fine", SPECIAL_CHARACTER_ID, "down"), *muted]})
    cli.provider.answer = lambda prompt: {"fine": "OK", "down": Reply("bad", status=400)}.get(prompt, HOSTILE)

    assert cli.run("check", "--label", "eu", *EXPORT_FLAGS).returncode == 1

    outcomes = read_outcomes(cli)
    outcomes.pop("(across probes)", None)
    assert outcomes == {
        "fine": [],
        SPECIAL_CHARACTER_ID: ["Failure"],
        "down": ["Error"],
        "muted": ["Skipped"],
    }
    details = read_test_cases(cli)[SPECIAL_CHARACTER_ID].result[0].text
    assert "</failure>" in details and "[[ATTACHMENT|" not in details
    assert read_metric(cli, "probe_level") == {
        ("fine", "prod", "eu"): 0,
        (SPECIAL_CHARACTER_ID, "prod", "eu"): 3,
        ("down", "prod", "eu"): 2,
        ("muted", "prod", "eu"): 3,
    }
    assert read_metric(cli, "probe_muted")["muted", "prod", "eu"] == 1
    assert (read_metric(cli, "run_level"), read_metric(cli, "target_level")) == (
        {("eu",): 3},
        {("prod", "eu"): 3},
    )
    assert "passwd" not in (cli.path / "out/m.prom").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "config", [{"probes": "not a list"}, {"probes": build_probe_configs("a"), "embeder": "x"}]
)
def test_exports_startup_error_replaces_earlier_pass(cli, config):
    capture_baselines(cli, "a")
    cli.run("check", *EXPORT_FLAGS)
    assert (read_outcomes(cli), read_metric(cli, "run_level")) == ({"a": []}, {(): 0})
    cli.write_config(config)

    assert cli.run("check", *EXPORT_FLAGS).returncode == 3
    assert (read_outcomes(cli), read_metric(cli, "run_level")) == ({"(run)": ["Error"]}, {(): 2})


@pytest.mark.parametrize("option", ["--html", "--junit", "--metrics"])
@pytest.mark.parametrize("path", ["stillsane.yaml", "link", "p.csv", ".stillsane/history.sqlite"])
def test_exports_path_of_an_input_file_is_rejected(cli, option, path):
    cli.write_config({"probes_file": "p.csv"})
    (cli.path / "p.csv").write_text("id,prompt\na,Hi")
    (cli.path / "link").symlink_to("stillsane.yaml")
    before = {file: file.read_bytes() for file in cli.path.iterdir()}

    process = cli.run("check", option, path)

    assert process.returncode == 3 and "overwrite" in process.stderr
    assert {file: file.read_bytes() for file in cli.path.iterdir()} == before


def test_integrations_page_documents_every_metric():
    page = PAGE.with_name("integrations.md").read_text(encoding="utf-8")
    assert [name for name in METRIC_HELP if f"`stillsane_{name}`" not in page] == []
