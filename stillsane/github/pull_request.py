"""The pull request's comment, and the `block-on-open-drift` gate."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from stillsane.alerts.dispatch import load_incident_state
from stillsane.alerts.identities import ProbeIdentityMap
from stillsane.alerts.incidents import Incident, apply_renames, list_open_keys
from stillsane.alerts.messages import format_keys
from stillsane.config.project import Project
from stillsane.core.errors import EXIT_DRIFT, EXIT_ERROR
from stillsane.core.formatting import format_count
from stillsane.core.hashing import compute_digest
from stillsane.core.report import Report
from stillsane.github.client import MAX_BODY_BYTES, GitHubApiError
from stillsane.github.context import ActionContext
from stillsane.github.issues import Issues, parse_incident
from stillsane.render.markdown import escape, render_markdown
from stillsane.store.baselines import open_baseline_store

if TYPE_CHECKING:
    from github.Repository import Repository


def update_comment(action: ActionContext, number: int, report: Report, next_steps: Sequence[str]) -> None:
    marker = action.series.format_marker("comment")
    text = render_markdown(report, max_bytes=MAX_BODY_BYTES, next_steps=next_steps)
    body = f"{text}\n[See the run]({action.event.run_url})\n\n{marker}"

    def write(repository: Repository) -> None:
        pull = repository.get_pull(number)
        if comment := action.api.find_own_post(pull.get_issue_comments(), marker):
            comment.edit(body)
        else:
            pull.create_issue_comment(body)

    try:
        action.api.call("comment on the pull request", "pull-requests: write", write)
    except GitHubApiError as error:
        if error.status != 403:
            raise
        action.runner.annotate("notice", f"{error.problem} The job summary is the report.")


class MergeBlock:
    def __init__(self, reason: str, url: str, exit_code: int = EXIT_DRIFT) -> None:
        self.text, self.markdown = f"Blocked: {reason} See {url}", f"**Blocked:** {escape(reason)} See {url}"
        self.exit_code = exit_code


def find_merge_block(action: ActionContext, project: Project | None, history_dir: Path) -> MergeBlock | None:
    """Apply `block-on-open-drift`, without secrets or model calls. `project` is None if it failed to load."""
    if not (action.inputs.block_on_open_drift and action.event.is_pull_request):
        return None
    identities = ProbeIdentityMap(project) if project else None
    issues, url = (
        Issues(action, identities, permission="issues: read"),
        f"{action.event.repository_url}/issues",
    )
    state = load_incident_state(history_dir, action.config_path, action.series.label)
    incident = state.incidents["drift"] if state else Incident()
    try:
        issues.look_up(by_author=True)
    except GitHubApiError as error:
        # Fail closed when neither the API nor the cache gives the incident state.
        if not state:
            return MergeBlock(f"it is not known whether drift is open. {error}", url, EXIT_ERROR)
        action.runner.warn(f"`block-on-open-drift` uses the cached history instead. {error}")
        if incident.dismissed:
            return None
    else:
        if issue := issues.get_open_issue("drift"):
            incident, url = parse_incident(issue.body), issue.html_url
            if not incident.revision:
                return MergeBlock("a drift issue is open, and its state marker is corrupt. Close it.", url)
        elif _has_issue_record(incident, issues):
            return None
    reason = _find_block_reason(incident, project, identities)
    return MergeBlock(reason, url) if reason else None


def _has_issue_record(cached: Incident, issues: Issues) -> bool:
    """False if the incident never got an issue, because of `issue: false` or an API error."""
    closed = parse_incident(issue.body) if (issue := issues.by_kind.get("drift")) else Incident()
    return "issue" in cached.deliveries or closed.opened_at == cached.opened_at


def _find_block_reason(
    incident: Incident, project: Project | None, identities: ProbeIdentityMap | None
) -> str | None:
    if project is None or identities is None:
        return "drift is open." if incident.findings else None
    apply_renames(incident, identities)
    store, keys = open_baseline_store(project), list_open_keys(incident, identities)
    drifting = [
        key
        for key in keys
        if max(store.list_versions(*key), default=0)
        <= (incident.findings[compute_digest(key)].baseline_version or 0)
        and not identities.get_mute_end(key)
    ]
    if drifting:
        return f"drift is open in {format_keys(drifting)}. Resolve it, or recapture in this pull request."
    if removed_count := len(incident.unmuted.keys() - set(map(compute_digest, keys))):
        return (
            f"drift is open in {format_count(removed_count, 'probe')} that this pull request removes, "
            "or renames and edits. If that is meant, first mute it or close the issue."
        )
    return None
