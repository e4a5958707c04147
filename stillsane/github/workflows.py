"""The repository's workflow files, their earlier runs, and whether this run's commit is outdated."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from posixpath import normpath
from typing import TYPE_CHECKING, Any, NamedTuple

import yaml

from stillsane.alerts import outages
from stillsane.alerts.incidents import IncidentState
from stillsane.config import DEFAULT_CONFIG_NAME
from stillsane.config.project import Project
from stillsane.github.client import GitHubApiError
from stillsane.github.context import ActionContext, Series
from stillsane.store.layout import BASELINES

if TYPE_CHECKING:
    from github.Repository import Repository

_INPUT_REFERENCE = re.compile(r"\binputs\.([\w-]+)")
READ_ACTIONS = "actions: read"
MAX_RUNS = 30
_OUTCOME_BY_CONCLUSION = {"success": outages.MEASURED} | dict.fromkeys(
    ("failure", "timed_out", "startup_failure"), outages.FAILED
)
# The compare API lists at most this many files.
MAX_COMPARED_FILES = 300
NO_EFFECT = "So this run changes no issue, alert or history. Start a new run with Run workflow."


@dataclass(frozen=True)
class Workflow:
    file: str
    checks_on_schedule: bool
    captures_on_request: bool
    # Maps each Action input that "Run workflow" can set to its `workflow_dispatch` input.
    fields: Mapping[str, str]
    # Other steps or matrix jobs receive the same inputs.
    is_shared: bool = False


def find_workflows(action: ActionContext) -> list[Workflow]:
    """Return the checkout's workflow steps that run this series."""
    workflows: list[Workflow] = []
    action_repository = action.environ.get("GITHUB_ACTION_REPOSITORY", "")
    for path in sorted((action.find_checkout(action.config_path) / ".github/workflows").glob("*.y*ml")):
        # GitHub does not run a malformed workflow either.
        with suppress(yaml.YAMLError, OSError, AttributeError, KeyError, TypeError):
            document = yaml.load(path.read_bytes(), yaml.BaseLoader)
            workflows += _parse_workflow(path.name, document, action.series, action_repository)
    return workflows


def _parse_workflow(file: str, document: Any, series: Series, action_repository: str) -> Iterator[Workflow]:
    triggers = document["on"]
    action_pattern = re.compile(rf"(?i)(.*/stillsane|{re.escape(action_repository)})@.+")
    steps = [
        (job, step.get("with") or {})
        for job in document["jobs"].values()
        for step in job.get("steps", ())
        if action_pattern.fullmatch(step.get("uses", ""))
        and (step.get("with") or {}).get("command") != "status"
    ]
    for job, inputs in steps:
        config, label = normpath(inputs.get("config") or DEFAULT_CONFIG_NAME), inputs.get("label", "")
        if not (_can_equal(config, series.config) and _can_equal(label, series.label or "")):
            continue
        fields = {
            name: match[1] for name, value in inputs.items() if (match := _INPUT_REFERENCE.search(value))
        }
        command = inputs.get("command") or "check"
        yield Workflow(
            file,
            checks_on_schedule="schedule" in triggers and _can_equal(command, "check"),
            captures_on_request="workflow_dispatch" in triggers and _can_equal(command, "baseline"),
            fields=fields,
            is_shared=len(steps) > 1 or "strategy" in job,
        )


def _can_equal(template: str, value: str) -> bool:
    """Whether `template` can evaluate to `value`. A `${{ }}` expression matches any text."""
    return bool(re.fullmatch(".*".join(map(re.escape, re.split(r"\$\{\{.*?\}\}", template))), value))


class WorkflowRun(NamedTuple):
    id: str
    started_at: datetime
    # Empty for a run that is in progress, cancelled or skipped.
    outcome: str


def list_workflow_runs(action: ActionContext, file: str, event: str) -> list[WorkflowRun]:
    """Return the latest `MAX_RUNS` runs, oldest first. Unlike the cache, this list is never evicted."""

    def read(repository: Repository) -> list[WorkflowRun]:
        runs = islice(repository.get_workflow(file).get_runs(event=event), MAX_RUNS)
        return [
            WorkflowRun(str(run.id), run.created_at, _OUTCOME_BY_CONCLUSION.get(run.conclusion, ""))
            for run in runs
        ][::-1]

    return action.api.call(f"list the runs of {file}", READ_ACTIONS, read)


def list_unrecorded_outcomes(action: ActionContext, state: IncidentState) -> str:
    """Return the outcomes of the workflow runs after the last one recorded in `state`."""
    unknown = "" if state.observed_at else outages.UNKNOWN
    # A failed conclusion implies an error only if `fail-on` has `error` and no drift is open.
    if state.incidents["drift"].findings or "error" not in action.fail_on:
        return unknown
    try:
        outcomes = _list_outcomes_since(action, state)
    except GitHubApiError as error:
        if unknown:
            action.runner.warn(f"Without history, one failed run counts as an outage. {error}")
        return unknown
    return unknown if outcomes is None else outcomes


def has_unrecorded_failure(action: ActionContext, state: IncidentState) -> bool:
    """A failed run may have found drift and failed to write both the cache and the issue."""
    try:
        return outages.FAILED in (_list_outcomes_since(action, state) or "")
    except GitHubApiError:
        return False


def _list_outcomes_since(action: ActionContext, state: IncidentState) -> str | None:
    runs = list_workflow_runs(action, action.event.workflow_file, action.event.name)
    # A run list without the current run is stale.
    if not any(run.id == action.event.run_id for run in runs):
        return None
    since = max(filter(None, [state.observed_at, state.incidents["drift"].changed_at]), default=None)
    return "".join(run.outcome for run in runs if since is None or run.started_at > since)


def check_outdated_commit(action: ActionContext, project: Project | None) -> str | None:
    """Return a warning if the branch has a newer head. A first attempt also needs `_has_relevant_changes`."""
    try:
        head = _get_head_sha(action)
    except GitHubApiError as error:
        return (
            f"{error.problem} This re-run may be on an old commit. {NO_EFFECT}"
            if action.event.is_rerun
            else None
        )
    if head == action.event.commit or not (
        action.event.is_rerun or _has_relevant_changes(action, project, head)
    ):
        return None
    return f"This run is on an outdated commit: {action.event.branch} has moved on to {head[:7]}. {NO_EFFECT}"


def has_stale_checkout(action: ActionContext, project: Project) -> bool:
    head = _get_head_sha(action)
    return head != action.event.commit and _has_relevant_changes(action, project, head)


def _get_head_sha(action: ActionContext) -> str:
    def read_head(repository: Repository) -> str:
        return repository.get_git_ref(f"heads/{action.event.branch}").object.sha

    return action.api.call("read the branch's latest commit", "contents: read", read_head)


def _has_relevant_changes(action: ActionContext, project: Project | None, head: str) -> bool:
    """Whether the config, a file that it references, or a baseline differs at `head`."""
    paths = [action.config_path, *([*project.named_files, project.state_dir / BASELINES] if project else [])]
    prefixes = tuple(f"{action.to_repository_path(path)}/" for path in paths)

    def compare_files(repository: Repository) -> bool:
        files = repository.compare(action.event.commit or head, head, comparison_commits_per_page=1).files
        names = [name for file in files for name in (file.filename, file.previous_filename) if name]
        return len(files) >= MAX_COMPARED_FILES or any(f"{name}/".startswith(prefixes) for name in names)

    try:
        return action.api.call("compare two commits", "contents: read", compare_files)
    except GitHubApiError:
        return True
