"""`command: check`, on a schedule or on a pull request."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from stillsane.alerts.dispatch import redact_report_error
from stillsane.commands.check import CheckOptions, run_check
from stillsane.commands.status import describe_month, summarize_month
from stillsane.config.project import Project
from stillsane.config.secrets import MissingVariableError, Secrets
from stillsane.core.errors import EXIT_DRIFT, StillsaneError
from stillsane.core.policy import build_error_report, select_exit_code
from stillsane.core.report import Report
from stillsane.github.cache import use_cached_history, use_cached_tables, use_cached_vectors
from stillsane.github.context import ActionContext
from stillsane.github.incident_tracker import IncidentTracker
from stillsane.github.instructions import build_action_steps, format_stale_step, list_stale_keys
from stillsane.github.publishing import (
    annotate_failure,
    annotate_probes,
    apply_excerpt_policy,
    publish_report,
    publish_skip,
    write_files,
)
from stillsane.github.pull_request import MergeBlock, find_merge_block, update_comment
from stillsane.github.workflows import check_outdated_commit
from stillsane.render.markdown import escape
from stillsane.store.layout import BASELINES
from stillsane.store.queries import open_history


@dataclass
class _LoadResult:
    """The result of loading the config. A load error counts towards an outage, so the run continues."""

    history_dir: Path
    project: Project | None = None
    secrets: Secrets | None = None
    error: StillsaneError | None = None


def run_check_step(action: ActionContext) -> int:
    with TemporaryDirectory() as fallback_dir:
        loaded = _LoadResult(Path(fallback_dir))
        try:
            loaded.project, loaded.secrets = action.load()
            loaded.history_dir = action.register_history_dir(loaded.project)
        except StillsaneError as error:
            loaded.error = error
        is_tracked = action.is_default_branch and not action.against_stale
        outdated = check_outdated_commit(action, loaded.project) if is_tracked else None
        action.runner.warn(*filter(None, [outdated]))
        with use_cached_history(action, loaded.history_dir, should_save=not outdated):
            tracker = (
                IncidentTracker(action, loaded.project, loaded.history_dir)
                if is_tracked and not outdated
                else None
            )
            try:
                report = _measure(action, loaded, tracker, record=not outdated)
            except Exception as error:
                if (
                    isinstance(error, MissingVariableError)
                    and (exit_code := _skip_without_secrets(action, loaded, error)) is not None
                ):
                    return exit_code
                report = _report_error(action, error)
            return _publish_result(action, report, loaded, tracker)


def _measure(
    action: ActionContext, loaded: _LoadResult, tracker: IncidentTracker | None, *, record: bool
) -> Report:
    if loaded.error:
        raise loaded.error
    assert loaded.project and loaded.secrets
    project, inputs = loaded.project, action.inputs
    options = CheckOptions(
        probes=action.select_probe_ids(project),
        targets=inputs.targets,
        label=inputs.label,
        against_stale=action.against_stale,
        max_calls=inputs.max_calls,
        max_cost_usd=inputs.max_cost,
        commit=action.event.commit,
        repository_url=action.event.repository_url,
        record=record,
        open_incident_keys=set(tracker.open_findings if tracker else ()),
        known_origins=tracker.known_origins if tracker else {},
    )
    action.reject_process_targets(
        pair.target for pair in project.select_pairs(options.probes, options.targets)
    )
    with use_cached_vectors(action, project.config.embedder), use_cached_tables(action):
        return run_check(project, loaded.secrets, options)


def _report_error(action: ActionContext, error: Exception) -> Report:
    annotate_failure(action.runner, error, action.workspace)
    report = build_error_report(error, label=action.inputs.label, indicative=action.against_stale)
    return redact_report_error(report, action.runner.redact)


def _skip_without_secrets(
    action: ActionContext, loaded: _LoadResult, missing: MissingVariableError
) -> int | None:
    """Return the exit code if this pull request may skip its probes, else None. Static gates still apply."""
    project, secrets = loaded.project, loaded.secrets
    if not (action.event.is_pull_request and project and secrets):
        return None
    if action.event.are_secrets_withheld:
        reason = "GitHub gives no secrets to runs from forks or Dependabot."
    elif not (project.state_dir / BASELINES).exists():
        reason = "There is no baseline to check against yet."
    else:
        return None
    stale = list_stale_keys(action, project, secrets, action.select_probe_ids(project))
    steps = [format_stale_step(action, project, stale)] if stale else []
    exit_code = publish_skip(action.runner, f"{reason} {missing.problem}", steps)
    if stale and "stale" in action.fail_on:
        action.runner.annotate("error", "A probe is new or was edited, and `fail-on` has `stale`.")
        exit_code = EXIT_DRIFT
    if block := _check_merge_block(action, loaded):
        action.runner.append_summary(block.markdown)
    return exit_code or (block.exit_code if block else exit_code)


def _publish_result(
    action: ActionContext, report: Report, loaded: _LoadResult, tracker: IncidentTracker | None
) -> int:
    """Select the exit code, then publish. A failure in one output does not affect the others."""
    project, runner = loaded.project, action.runner
    fail_on_warn = bool(project and project.config.alerts.fail_on_warn)
    exit_code = select_exit_code(report, action.fail_on, fail_on_warn=fail_on_warn, is_action_step=True)
    published = apply_excerpt_policy(action, report)
    write_files(action, published, project.state_dir if project else None, loaded.history_dir)

    block = _check_merge_block(action, loaded)
    steps = [block.markdown] if block else []
    with runner.warn_on_failure():
        steps += build_action_steps(action, project, published)
    if project:
        annotate_probes(action, project, published, is_failing=bool(exit_code))
    publish_report(runner, published, steps)
    if tracker and project:
        # The report already has a note if history is unreadable.
        with suppress(StillsaneError), open_history(loaded.history_dir, action.series.label) as history:
            month = describe_month(summarize_month(history, project))
            runner.append_summary(f"**{month.label}:** {escape(month.text)}")
    if tracker:
        with runner.warn_on_failure():
            tracker.record(report, published, loaded.secrets)
    if action.inputs.comment and (number := action.event.pull_request_number):
        with runner.warn_on_failure():
            update_comment(action, number, published, steps)
    return exit_code or (block.exit_code if block else 0)


def _check_merge_block(action: ActionContext, loaded: _LoadResult) -> MergeBlock | None:
    if block := find_merge_block(action, loaded.project, loaded.history_dir):
        action.runner.annotate("error", block.text)
    return block
