"""`command: status`: a watchdog that fails if the scheduled check has stopped running."""

from contextlib import suppress
from datetime import datetime, timedelta

from stillsane.alerts import outages
from stillsane.commands.status import describe_status, read_status
from stillsane.config.schema.fields import parse_duration
from stillsane.core.errors import EXIT_PASS, EXIT_WARN
from stillsane.core.formatting import format_timestamp
from stillsane.github.cache import use_cached_history
from stillsane.github.client import GitHubApiError
from stillsane.github.context import DEFAULT_WORKFLOW_FILE, ActionContext
from stillsane.github.issues import Issues, parse_incident
from stillsane.github.runner import MAX_SUMMARY_BYTES
from stillsane.github.workflows import find_workflows, list_workflow_runs
from stillsane.render import markdown, terminal
from stillsane.render.document import Document


def run_status_step(action: ActionContext) -> int:
    expect_every_s = parse_duration(action.inputs.expect_every)
    project, _ = action.load()
    history_dir = action.register_history_dir(project)
    with use_cached_history(action, history_dir, should_save=False):
        status = read_status(history_dir, action.series.label, expect_every_s, project)

    # The cache may have evicted the latest runs, so fall back to the API.
    due_since = status.checked_at - timedelta(seconds=expect_every_s)
    if status.last_run is None or status.last_run.started_at < due_since:
        try:
            run_at = _find_last_run_time(action)
        except GitHubApiError as error:
            if status.last_run is None:
                action.runner.warn(f"Without history, only GitHub knows whether the check runs. {error}")
                _publish(action, Document("warn", "cannot tell whether the canary runs"), EXIT_WARN)
                return EXIT_PASS
        else:
            if run_at and run_at >= due_since:
                note = f"The cache has lost its latest run, which GitHub dates at {format_timestamp(run_at)}."
                _publish(action, Document(None, "The canary is alive", notes=[note]), EXIT_PASS)
                return EXIT_PASS

    exit_code = EXIT_PASS if status.healthy else EXIT_WARN
    _publish(action, describe_status(status), exit_code)
    for problem in status.problems:
        action.runner.annotate("error", f"{problem.problem} {problem.fix}")
    return EXIT_PASS if "none" in action.fail_on else exit_code


def _find_last_run_time(action: ActionContext) -> datetime | None:
    """The latest successful scheduled run or, since drift fails a workflow, the drift issue's last change."""
    workflows = find_workflows(action)
    files = {workflow.file for workflow in workflows if workflow.checks_on_schedule}
    times = [
        run.started_at
        for file in (files if workflows else [DEFAULT_WORKFLOW_FILE])
        for run in list_workflow_runs(action, file, "schedule")
        if run.outcome == outages.MEASURED
    ]
    issues = Issues(action, None)
    with suppress(GitHubApiError):
        issues.look_up(by_author=True)
    if (issue := issues.by_kind.get("drift")) and (changed_at := parse_incident(issue.body).changed_at):
        times.append(changed_at)
    return max(times, default=None)


def _publish(action: ActionContext, document: Document, exit_code: int) -> None:
    action.runner.log(terminal.render_document(document))
    action.runner.append_summary(markdown.render_document(document, max_bytes=MAX_SUMMARY_BYTES))
    action.runner.set_output("level", document.level or "pass")
    action.runner.set_output("exit-code", exit_code)
