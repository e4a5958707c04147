"""action.yml, every workflow and the release, checked by third-party linters where available."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from stillsane.github.context import Inputs, read_inputs
from stillsane.render.exports import EXPORTS
from tests.fakes.github_git import BareRepository, run_git
from tests.fakes.github_runner import ACTION, ROOT

WORKFLOWS = sorted(
    path
    for directory in (".github/workflows", "examples", "stillsane/importers/templates")
    for path in (ROOT / directory).rglob("*.yml")
    if "\njobs:" in path.read_text()
)
GUIDE = (ROOT / "docs/action.md").read_text()


def run_linter(*command):
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


def get_tool_path(name):
    return Path(sys.executable).with_name(name)


def test_actionlint_passes():
    if not shutil.which("actionlint"):
        pytest.skip("needs actionlint")
    run_linter("actionlint", *WORKFLOWS)


def test_zizmor_passes():
    run_linter(
        get_tool_path("zizmor"),
        "--offline",
        "--strict-collection",
        "-c",
        ".github/zizmor.yml",
        "action.yml",
        *WORKFLOWS,
    )


@pytest.mark.parametrize(
    ("schema", "files"),
    [
        ("github-actions", ["action.yml"]),
        ("github-workflows", WORKFLOWS),
        ("gitlab-ci", ["examples/workflows/gitlab-ci.yml"]),
    ],
)
def test_check_jsonschema_passes(schema, files):
    run_linter(get_tool_path("check-jsonschema"), "--builtin-schema", f"vendor.{schema}", *files)


def test_workflows_use_only_inputs_and_outputs_that_exist():
    for path in WORKFLOWS:
        steps = [step for job in yaml.safe_load(path.read_text())["jobs"].values() for step in job["steps"]]
        for step in steps:
            if step.get("uses") in ("OWNER/stillsane@v0", "./"):
                assert step.get("with", {}).keys() <= ACTION["inputs"].keys(), path
        assert (
            set(re.findall(r"steps\.canary\.outputs\.([\w-]+)", path.read_text())) <= ACTION["outputs"].keys()
        )


def test_action_yml_and_the_code_have_the_same_inputs_and_defaults():
    assert [name.replace("-", "_") for name in ACTION["inputs"]] == list(Inputs.model_fields)
    defaults = {
        f"INPUT_{name.upper()}": definition.get("default", "")
        for name, definition in ACTION["inputs"].items()
    }
    assert read_inputs(defaults | {"INPUT_GITHUB-TOKEN": ""}) == Inputs()


def test_action_yml_and_the_code_have_the_same_outputs():
    source = "".join(path.read_text() for path in (ROOT / "stillsane/github").glob("*.py"))
    assert set(re.findall(r'set_output\(\s*"([\w-]+)"', source)) | EXPORTS.keys() == ACTION["outputs"].keys()


def parse_table(heading):
    section = GUIDE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return [
        [cell.strip(" `") for cell in row.split("|")[1:-1]] for row in re.findall(r"(?m)^\| `.*", section)
    ]


def test_action_page_lists_every_input_and_output():
    documented = {name: default for name, default, _ in parse_table("Inputs")}
    assert documented == {
        name: definition.get("default", "") for name, definition in ACTION["inputs"].items()
    }
    assert [name for name, _ in parse_table("Outputs")] == list(ACTION["outputs"])


def test_release_tags_action_that_pulls_image_and_does_not_change_main(tmp_path):
    origin = BareRepository(tmp_path / "origin.git")
    main = origin.push({"action.yml": (ROOT / "action.yml").read_text()})
    for tag in ("v0.1.0", "v0.2.0"):
        image = f"ghcr.io/owner/stillsane@sha256:{tag[3] * 64}"
        run_git(tmp_path, "clone", origin.directory, tag)
        script = ROOT / ".github/scripts/tag-release.sh"
        attempts = [
            subprocess.run([script, tag, item], cwd=tmp_path / tag) for item in (image, image, "other")
        ]
        assert [attempt.returncode for attempt in attempts] == [0, 0, 1]
        for ref in (tag, "v0"):
            released = yaml.safe_load(origin.run_git("show", f"{ref}:action.yml"))
            assert released == ACTION | {"runs": {"using": "docker", "image": f"docker://{image}"}}
    assert origin.get_head("main") == main
