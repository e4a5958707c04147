"""The context of one run of the Action: its inputs, event, series, paths and API client."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SecretStr, ValidationError

from stillsane.config import DEFAULT_CONFIG_NAME
from stillsane.config.loader import load_project
from stillsane.config.project import Project
from stillsane.config.schema.target import Target
from stillsane.config.secrets import Secrets
from stillsane.core.errors import StillsaneError
from stillsane.core.hashing import compute_digest
from stillsane.core.policy import parse_fail_on
from stillsane.github.client import GitHubApiError, GitHubClient
from stillsane.github.runner import Runner
from stillsane.render.escaping import to_single_line

DEFAULT_WORKFLOW_FILE = "stillsane.yml"
# No leading dot, because upload-artifact excludes hidden directories.
OUTPUT_DIRECTORY = "stillsane-output"


@dataclass(frozen=True)
class Series:
    """A config and a label. Each series has its own history, issues, comment and branch."""

    # Relative to the workspace and normalised, so that `./a.yaml` and `a.yaml` are one series.
    config: str
    label: str | None

    @property
    def id(self) -> str:
        return compute_digest((self.config, self.label))

    @property
    def suffix(self) -> str:
        """The label and config path for titles, or an empty string for the default series."""
        parts = filter(None, [self.label, None if self.config == DEFAULT_CONFIG_NAME else self.config])
        names = to_single_line(", ".join(parts), 150)
        return f" ({names})" if names else ""

    def format_marker(self, role: str) -> str:
        return f"<!-- stillsane:{role} {self.id} -->"


def _split_names(text: str) -> list[str]:
    return [name.strip() for name in re.split(r"[,\n]", text) if name.strip()]


def _parse_auto(text: str) -> str | None:
    return None if text.lower() == "auto" else text


Names = Annotated[tuple[str, ...], BeforeValidator(_split_names)]
# None stands for `auto`.
AutoBool = Annotated[bool | None, BeforeValidator(_parse_auto)]


class Inputs(BaseModel):
    model_config = ConfigDict(frozen=True)

    command: Literal["check", "baseline", "compare", "status"] = "check"
    config: str = DEFAULT_CONFIG_NAME
    probes: Names = ()
    tags: Names = ()
    targets: Names = ()
    label: str | None = None
    against_stale: AutoBool = None
    fail_on: str = "drift,error"
    block_on_open_drift: bool = False
    issue: bool = True
    comment: bool = True
    excerpts: AutoBool = None
    max_calls: int | None = Field(default=None, ge=1)
    max_cost: float | None = Field(default=None, gt=0)
    deliver: Literal["pull-request", "commit", "none"] = "pull-request"
    extend: bool = False
    restart: bool = False
    accept_failing_checks: bool = False
    model_only: bool = False
    expect_every: str = "36h"
    github_token: SecretStr = SecretStr("")


def read_inputs(environ: Mapping[str, str]) -> Inputs:
    """The runner preserves hyphens in variable names, and passes an unset input as an empty string."""
    raw_inputs = {
        name.removeprefix("INPUT_").lower().replace("-", "_"): value.strip()
        for name, value in environ.items()
        if name.startswith("INPUT_") and value.strip()
    }
    try:
        return Inputs.model_validate(raw_inputs)
    except ValidationError as error:
        detail = error.errors()[0]
        name = str(detail["loc"][0]).replace("_", "-")
        fix = "Write `true` or `false`." if detail["type"] == "bool_parsing" else f"{detail['msg']}."
        raise StillsaneError(f"The input `{name}` cannot be `{detail['input']}`.", fix) from None


@dataclass(frozen=True)
class Event:
    name: str
    ref: str
    commit: str | None
    actor: str
    repository: str
    repository_url: str
    run_id: str
    is_rerun: bool
    workflow_file: str
    payload: Mapping[str, Any]

    @property
    def run_url(self) -> str:
        return f"{self.repository_url}/actions/runs/{self.run_id}"

    @property
    def branch(self) -> str | None:
        """None for a tag, a pull request, or a merge queue's temporary branch."""
        is_branch = self.ref.startswith("refs/heads/") and not self.is_pull_request
        return self.ref.removeprefix("refs/heads/") if is_branch else None

    @property
    def is_pull_request(self) -> bool:
        """A merge queue also pushes to its branch, which starts the workflows that run on `push`."""
        is_pull_ref = self.ref.startswith(("refs/pull/", "refs/heads/gh-readonly-queue/"))
        return is_pull_ref or self.name in ("pull_request", "merge_group")

    @property
    def pull_request_number(self) -> int | None:
        number: int | None = self.payload.get("pull_request", {}).get("number")
        return number

    @property
    def head_branch(self) -> str | None:
        """The pull request's branch, if it is in this repository."""
        head = self.payload.get("pull_request", {}).get("head", {})
        # `repo` is null if the fork has been deleted.
        return head.get("ref") if (head.get("repo") or {}).get("full_name") == self.repository else None

    @property
    def are_secrets_withheld(self) -> bool:
        """GitHub withholds repository secrets from forks and from Dependabot."""
        pull_request = self.payload.get("pull_request", {})
        if "dependabot[bot]" in (self.actor, pull_request.get("user", {}).get("login")):
            return True
        return "head" in pull_request and self.head_branch is None


def read_event(environ: Mapping[str, str]) -> Event:
    name = environ.get("GITHUB_EVENT_NAME", "")
    if name == "pull_request_target":
        raise StillsaneError(
            "stillsane does not run on `pull_request_target`: there, a fork's config could send your API "
            "keys to any server.",
            "Use `on: pull_request`.",
        )
    path = Path(environ.get("GITHUB_EVENT_PATH", ""))
    repository = environ.get("GITHUB_REPOSITORY", "")
    repository_url = f"{environ.get('GITHUB_SERVER_URL') or 'https://github.com'}/{repository}"
    return Event(
        name=name,
        ref=environ.get("GITHUB_REF", ""),
        commit=environ.get("GITHUB_SHA") or None,
        actor=environ.get("GITHUB_ACTOR", ""),
        repository=repository,
        repository_url=repository_url,
        run_id=environ.get("GITHUB_RUN_ID", ""),
        is_rerun=(environ.get("GITHUB_RUN_ATTEMPT") or "1") != "1",
        workflow_file=Path(environ.get("GITHUB_WORKFLOW_REF", "").partition("@")[0]).name
        or DEFAULT_WORKFLOW_FILE,
        payload=json.loads(path.read_bytes()) if path.is_file() else {},
    )


class ActionContext:
    def __init__(self, environ: Mapping[str, str], runner: Runner) -> None:
        self.environ, self.runner = environ, runner
        self.event = read_event(environ)
        self.inputs = read_inputs(environ)
        self.fail_on = parse_fail_on([self.inputs.fail_on])
        self.workspace = Path(environ.get("GITHUB_WORKSPACE", "")).resolve()
        self.config_path = self._resolve_in_workspace(self.inputs.config)
        self.series = Series(self.to_workspace_path(self.config_path), self.inputs.label)
        self.output_dir = self._resolve_in_workspace(f"{OUTPUT_DIRECTORY}/{self.series.id}")
        # Directories whose ownership is restored when the run ends.
        self.written_dirs = [self.output_dir.parent]
        self.api = GitHubClient(
            environ.get("GITHUB_API_URL", ""),
            self.event.repository,
            self.inputs.github_token.get_secret_value(),
        )

    def load(self) -> tuple[Project, Secrets]:
        project = load_project(self.config_path, confine_to=self.workspace)
        self.written_dirs.append(project.state_dir)
        secrets = Secrets(project.config, self.environ)
        # Secrets only. The `redact` patterns are for answers, and could match numbers in a JSON report.
        self.runner.redact = secrets.redact_secrets
        return project, secrets

    def register_history_dir(self, project: Project) -> Path:
        self.written_dirs.append(project.history_dir)
        return project.history_dir

    def select_probe_ids(self, project: Project) -> tuple[str, ...]:
        return project.select_probe_ids(self.inputs.probes, self.inputs.tags)

    @staticmethod
    def reject_process_targets(targets: Iterable[Target]) -> None:
        for target in targets:
            if target.type in ("claude_code", "command"):
                raise StillsaneError(
                    f"Target `{target.name}` runs a program, which the Action's image does not have.",
                    "Name the other targets in `targets`, or run the command line in a `run:` step.",
                )

    def to_workspace_path(self, path: Path) -> str:
        return path.resolve().relative_to(self.workspace).as_posix()

    def to_repository_path(self, path: Path) -> str:
        """Differs from `to_workspace_path` when the checkout step was given a `path`."""
        return path.relative_to(self.find_checkout(path)).as_posix()

    @property
    def against_stale(self) -> bool:
        return self.event.is_pull_request if self.inputs.against_stale is None else self.inputs.against_stale

    @cached_property
    def is_default_branch(self) -> bool:
        if self.event.name == "schedule":
            return True
        return self.event.branch is not None and self.event.branch == self._get_repository_field(
            "default_branch"
        )

    @cached_property
    def shows_excerpts(self) -> bool:
        if self.inputs.excerpts is not None:
            return self.inputs.excerpts
        return self._get_repository_field("private") is True

    def _get_repository_field(self, field: str) -> Any:
        """Read `field` from the event payload, or else from the API. None if both fail."""
        if (value := self.event.payload.get("repository", {}).get(field)) is not None:
            return value
        with suppress(GitHubApiError):
            return self.api.call("read the repository", "contents: read", attrgetter(field))
        return None

    def find_checkout(self, path: Path) -> Path:
        checkouts = (
            parent
            for parent in path.parents
            if parent.is_relative_to(self.workspace) and (parent / ".git").exists()
        )
        return next(checkouts, self.workspace)

    def _resolve_in_workspace(self, name: str) -> Path:
        path = (self.workspace / name).resolve()
        if not path.is_relative_to(self.workspace):
            raise StillsaneError(
                f"`{name}` leads outside the workspace.", "Give a path relative to the repository's root."
            )
        return path
