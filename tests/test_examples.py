"""The examples of apps, run as their READMEs say against their committed baselines."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("name", "evidence"),
    [
        ("agent-refund", ["{+search_orders(", "passed: track"]),
        ("rag-support", ["archive/returns-2023.md", "retrieved sources changed", "passed: shipping"]),
        ("support-jobs", ["14", "passed: shipping"]),
    ],
)
def test_example_passes_then_detects_its_change(workspace, name, evidence):
    shutil.copytree(EXAMPLES / name, workspace.path, dirs_exist_ok=True)
    readme = (workspace.path / "README.md").read_text(encoding="utf-8")
    steps = re.findall(r"^\$ python (.*) stillsane check\n(\w+)", readme, re.MULTILINE)
    assert [verdict for _, verdict in steps] == ["PASS", "DRIFT"]

    for exit_code, (mock, verdict) in enumerate(steps):
        command = [sys.executable, *mock.split(), sys.executable, "-m", "stillsane", "check"]
        done = subprocess.run(
            command, cwd=workspace.path, env=workspace.env, capture_output=True, encoding="utf-8"
        )
        assert (done.returncode, done.stdout.partition(":")[0]) == (exit_code, verdict), done.stderr
    report = " ".join(done.stdout.split())
    assert [words for words in evidence if words not in report] == []
