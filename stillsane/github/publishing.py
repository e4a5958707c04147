"""Turns a result into the step's log, summary, annotations, files and outputs."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from stillsane.commands.timeline import read_timeline
from stillsane.config.document import ConfigError
from stillsane.config.project import Project
from stillsane.core.errors import EXIT_PASS, StillsaneError, to_stillsane_error
from stillsane.core.findings import remove_excerpts
from stillsane.core.policy import ProbeOrSuite
from stillsane.core.report import SEVERITY, ProbeResult, Report
from stillsane.github.context import ActionContext
from stillsane.github.runner import MAX_SUMMARY_BYTES, Runner, Severity
from stillsane.render.exports import EXPORTS
from stillsane.render.html import render_html
from stillsane.render.json import render_json
from stillsane.render.markdown import escape, render_markdown
from stillsane.render.terminal import render_terminal
from stillsane.store.layout import BASELINES, HISTORY_FILE, RUNS

# GitHub shows at most 10 annotations of each severity.
MAX_ANNOTATIONS = 10


def apply_excerpt_policy(action: ActionContext, report: Report) -> Report:
    return report if action.shows_excerpts else remove_excerpts(report)


def publish_report(runner: Runner, report: Report, next_steps: Sequence[str] | None = None) -> None:
    runner.set_output("level", report.level)
    runner.set_output("exit-code", report.exit_code)
    if report.run_id:
        runner.set_output("run-id", report.run_id)
    with runner.warn_on_failure():
        runner.log(render_terminal(report))
    with runner.warn_on_failure():
        runner.append_summary(render_markdown(report, max_bytes=MAX_SUMMARY_BYTES, next_steps=next_steps))


def publish_skip(runner: Runner, reason: str, next_steps: Sequence[str] = ()) -> int:
    runner.annotate("notice", f"Skipped: {reason}")
    runner.append_summary("\n\n".join([escape(f"Skipped: {reason}"), *next_steps]))
    runner.set_output("level", "skipped")
    runner.set_output("exit-code", EXIT_PASS)
    return EXIT_PASS


def publish_warnings(runner: Runner) -> None:
    for warning in list(runner.warnings):
        runner.append_summary(f"> **Warning:** {escape(warning)}")


def annotate_failure(runner: Runner, error: Exception, workspace: Path | None) -> None:
    runner.log_traceback(error)
    if isinstance(error, ConfigError) and workspace and error.path.is_relative_to(workspace):
        runner.annotate(
            "error", str(error), file=error.path.relative_to(workspace).as_posix(), line=error.line
        )
    else:
        runner.annotate("error", str(to_stillsane_error(error)))


def annotate_probes(action: ActionContext, project: Project, report: Report, *, is_failing: bool) -> None:
    """Annotate each probe's line in the config, by descending severity. Suite findings go on line 1."""
    flagged: list[ProbeOrSuite] = [
        *report.suite,
        *(result for result in report.probes if result.level != "pass" or result.edits),
    ]
    flagged.sort(key=lambda finding: SEVERITY[finding.uncapped_level or finding.level], reverse=True)
    with action.runner.warn_on_failure():
        for finding in flagged[:MAX_ANNOTATIONS]:
            level = finding.uncapped_level or finding.level
            lines, name = [change.detail for change in finding.moved], finding.target
            severity: Severity = "error" if is_failing and level in ("drift", "error") else "warning"
            path, line = project.path, 1
            if isinstance(finding, ProbeResult):
                lines, name = _describe_result(finding), f"{finding.probe} on {finding.target}"
                severity = "notice" if finding.muted_until else severity
                path, line = project.get_location(finding.probe)
            message = "\n".join(lines) or "See the job summary."
            title = f"{level.upper()}: {name}"
            action.runner.annotate(
                severity, message, file=action.to_repository_path(path), line=line, title=title
            )


def _describe_result(result: ProbeResult) -> list[str]:
    if result.error:
        return [result.error.problem, result.error.fix]
    lines = [change.detail for change in result.moved] or result.notes
    return ["Edited since its baseline was captured.", *lines] if result.edits else lines


def write_files(
    action: ActionContext, report: Report, state_dir: Path | None, history_dir: Path | None = None
) -> None:
    """`report` must come from `apply_excerpt_policy`: anyone with read access can download an artifact."""
    directory, runner = action.output_dir, action.runner
    with runner.warn_on_failure():
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        (directory / ".gitignore").write_text("*\n")
        runner.set_output("report-json", _write_output(action, "report.json", render_json(report)))
        for name, export in EXPORTS.items():
            runner.set_output(name, _write_output(action, f"report{export.suffix}", export.render(report)))
    with runner.warn_on_failure():
        _copy_files(state_dir, [BASELINES], directory)
        _copy_files(history_dir, [HISTORY_FILE, *([RUNS] if report.excerpts else [])], directory)
        runner.set_output("state-path", action.to_workspace_path(directory))
    with runner.warn_on_failure():
        runner.set_output(
            "report-html",
            _write_output(action, "report.html", _render_html_report(action, report, history_dir)),
        )


def _write_output(action: ActionContext, name: str, text: str) -> str:
    path = action.output_dir / name
    path.write_text(action.runner.redact(text), encoding="utf-8")
    return action.to_workspace_path(path)


def _render_html_report(action: ActionContext, report: Report, history_dir: Path | None) -> str:
    timeline = None
    # The report already has a note if history is unreadable.
    with suppress(StillsaneError):
        timeline = read_timeline(history_dir, action.series.label) if history_dir else None
    return render_html(report, timeline)


def _copy_files(source: Path | None, names: Sequence[str], directory: Path) -> None:
    if source is None:
        return
    root = source.resolve()
    for name in names:
        for path in (source / name, *(source / name).rglob("*")):
            # A symlink in the checkout could point to any file on the runner.
            if path.is_file() and path.resolve().is_relative_to(root):
                destination = directory / path.relative_to(source)
                destination.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, destination)
