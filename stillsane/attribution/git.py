"""Reads the project's commit and repository URL from git."""

import os
import re
import subprocess
from pathlib import Path

GIT_TIMEOUT_S = 10

_REMOTE = re.compile(
    r"(?:\w+://)?(?:[^/]*@)?"  # the scheme and any credentials, which are discarded
    r"(?P<host>[\w.-]*(?:github|gitlab)[\w.-]+)"  # both serve /compare/A...B
    r"(?::\d+(?=/.+/))?"  # an SSH port
    r"[:/](?P<path>[\w./-]+?)(?:\.git)?/?"
)


def get_head_commit(directory: Path) -> str | None:
    # A CI image may have the checkout without git.
    commit = _run_git(directory, "rev-parse", "--verify", "HEAD")
    return commit or os.environ.get("GITHUB_SHA") or os.environ.get("CI_COMMIT_SHA") or None


def get_repository_url(directory: Path) -> str | None:
    remote = _run_git(directory, "config", "remote.origin.url") or os.environ.get("CI_PROJECT_URL", "")
    match = _REMOTE.fullmatch(remote)
    return f"https://{match['host']}/{match['path']}" if match else None


def _run_git(directory: Path, *arguments: str) -> str | None:
    try:
        process = subprocess.run(
            ["git", *arguments], cwd=directory, capture_output=True, check=True, timeout=GIT_TIMEOUT_S
        )
    except OSError, subprocess.SubprocessError:
        return None
    return process.stdout.decode(errors="replace").strip()
