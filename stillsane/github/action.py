"""The Action's entry point, its top-level error handler, and file ownership in the container."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from stillsane.core.errors import EXIT_ERROR
from stillsane.github.runner import Runner

EXIT_CANCELLED = 130
CANCELLED = "The run was cancelled before it finished."


def run_action(environ: Mapping[str, str]) -> int:
    """Run the step, and return its exit code."""
    runner = Runner(environ)
    try:
        return _run_command(environ, runner)
    except KeyboardInterrupt:
        runner.annotate("notice", CANCELLED)
        runner.append_summary(CANCELLED)
        return EXIT_CANCELLED


def _run_command(environ: Mapping[str, str], runner: Runner) -> int:
    # Imported late, so that a cancellation during these slow imports is handled.
    from stillsane.core.policy import build_error_report
    from stillsane.core.progress import forward_log_messages
    from stillsane.github.baseline import run_baseline_step
    from stillsane.github.check import run_check_step
    from stillsane.github.compare import run_compare_step
    from stillsane.github.context import ActionContext
    from stillsane.github.publishing import annotate_failure, publish_report, publish_warnings
    from stillsane.github.status import run_status_step

    commands = {
        "check": run_check_step,
        "baseline": run_baseline_step,
        "compare": run_compare_step,
        "status": run_status_step,
    }
    action = None
    try:
        action = ActionContext(environ, runner)
        with forward_log_messages(runner.log):
            return commands[action.inputs.command](action)
    except Exception as error:
        annotate_failure(runner, error, action.workspace if action else None)
        publish_report(runner, build_error_report(error))
        return EXIT_ERROR
    finally:
        if action:
            with runner.warn_on_failure():
                restore_ownership(action.written_dirs, action.workspace)
        publish_warnings(runner)


def restore_ownership(directories: Iterable[Path], workspace: Path) -> None:
    """The container runs as root. Chown `directories`, their contents and parents to the workspace owner."""
    owner = workspace.stat()
    if not _is_root_and_not_owner(owner):
        return
    for directory in filter(Path.is_dir, directories):
        for path in (*directory.parents, directory, *directory.rglob("*")):
            if path.is_relative_to(workspace) and path.lstat().st_uid == 0:
                os.lchown(path, owner.st_uid, owner.st_gid)


def drop_root_privileges() -> None:
    """Drop root before running the CLI, which can write to any path."""
    owner = Path.cwd().stat()
    if _is_root_and_not_owner(owner):
        os.setgroups([])
        os.setgid(owner.st_gid)
        os.setuid(owner.st_uid)
        os.environ["HOME"] = tempfile.mkdtemp()


def _is_root_and_not_owner(directory: os.stat_result) -> bool:
    return directory.st_uid != 0 and os.geteuid() == 0
