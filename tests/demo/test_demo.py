"""The demo, and the example that uses its mock provider."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from stillsane.config.loader import load_project
from stillsane.core.errors import StillsaneError
from stillsane.demo import story
from stillsane.demo.provider import MockProvider
from stillsane.importers.starter import render_workflow

EXAMPLE = Path(__file__).parents[2] / "examples/invoice-extract"


def test_demo_catches_the_reversed_statement_and_leaves_no_files(workspace, provider):
    (scratch := workspace.path / "tmp").mkdir()
    done = workspace.run("demo", env={"TMPDIR": str(scratch), "HTTP_PROXY": provider.url})
    assert done.returncode == 0, done.stderr
    assert re.search(
        r"PASS.*DRIFT.*A statement was reversed.*cannot be undone.*can be undone", done.stdout, re.S
    )
    assert list(workspace.path.rglob("*")) == [scratch]
    assert provider.requests == []


def test_demo_without_a_change_fails(monkeypatch):
    monkeypatch.setattr(MockProvider, "build_answer", lambda self, prompt: "It cannot be undone.")
    with pytest.raises(StillsaneError, match="expected the reversed statement to be caught"):
        story.run_story(print, print)


def test_example_readme_commands_give_their_verdicts(workspace):
    shutil.copytree(EXAMPLE, workspace.path, dirs_exist_ok=True)
    session = re.findall(r"^\$ python (.*)\n(\w+)", (EXAMPLE / "README.md").read_text(), re.M)
    assert [verdict for _, verdict in session] == ["PASS", "DRIFT"]
    for exit_code, (command, verdict) in enumerate(session):
        script, arguments = command.split(" stillsane ")
        words = [sys.executable, *script.split(), sys.executable, "-m", "stillsane", *arguments.split()]
        done = subprocess.run(
            words, cwd=workspace.path, env=workspace.env, capture_output=True, encoding="utf-8"
        )
        assert (done.returncode, done.stdout.split(":")[0]) == (exit_code, verdict), done.stderr


def test_example_workflow_matches_the_template():
    project = load_project(EXAMPLE / "stillsane.yaml")
    assert (EXAMPLE / ".github/workflows/stillsane.yml").read_text() == render_workflow(project, EXAMPLE)
