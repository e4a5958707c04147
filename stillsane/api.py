"""The Python API: `check` and `baseline` as functions. They print nothing."""

import os
import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from stillsane.core.errors import StillsaneError

if TYPE_CHECKING:
    from stillsane.config.project import Project
    from stillsane.config.secrets import Secrets
    from stillsane.core.report import Report

Names = str | Iterable[str]


def check(
    path: str | os.PathLike[str] = "stillsane.yaml",
    *,
    probes: Names = (),
    tags: Names = (),
    targets: Names = (),
    label: str | None = None,
    against_stale: bool = False,
    fail_on: Names = (),
    max_calls: int | None = None,
    max_cost: float | None = None,
    record: bool = True,
) -> Report:
    """Compare today's answers with the baseline, as `stillsane check` does.

    A finding, or a probe that could not be measured, is in the report. StillsaneError means that
    the run could not start. With `record=False`, it stays out of history and nobody is alerted.
    """
    from stillsane.commands.check import CheckOptions, check_and_alert
    from stillsane.core.policy import parse_fail_on

    def run_command(project: Project, secrets: Secrets) -> Report:
        options = CheckOptions(
            probes=project.select_probe_ids(_to_list(probes), _to_list(tags)),
            targets=_to_list(targets),
            label=label,
            against_stale=against_stale,
            fail_on=parse_fail_on(_to_list(fail_on)),
            max_calls=max_calls,
            max_cost_usd=max_cost,
            record=record,
        )
        return check_and_alert(project, secrets, options, warnings.warn)

    return _run_on_project(path, run_command, max_calls=max_calls, max_cost=max_cost)


def baseline(
    path: str | os.PathLike[str] = "stillsane.yaml",
    *,
    probes: Names = (),
    tags: Names = (),
    targets: Names = (),
    extend: bool = False,
    accept_failing_checks: bool = False,
    restart: bool = False,
    max_calls: int | None = None,
    max_cost: float | None = None,
) -> Report:
    """Capture the next version of the baseline, as `stillsane baseline` does.

    A probe whose baseline was not written is in the report at level `error`. StillsaneError means
    that the run could not start.
    """
    from stillsane.commands.baseline import BaselineOptions, run_baseline

    def run_command(project: Project, secrets: Secrets) -> Report:
        options = BaselineOptions(
            probes=project.select_probe_ids(_to_list(probes), _to_list(tags)),
            targets=_to_list(targets),
            extend=extend,
            accept_failing_checks=accept_failing_checks,
            restart=restart,
            max_calls=max_calls,
            max_cost_usd=max_cost,
        )
        return run_baseline(project, secrets, options).report

    return _run_on_project(path, run_command, max_calls=max_calls, max_cost=max_cost)


def _to_list(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _run_on_project(
    path: str | os.PathLike[str], command: Callable[[Project, Secrets], Report], **limits: float | None
) -> Report:
    from stillsane.config.loader import load_project
    from stillsane.config.secrets import Secrets
    from stillsane.core.errors import to_stillsane_error

    for name, limit in limits.items():
        if limit is not None and not limit > 0:
            raise StillsaneError(f"`{name}` is {limit}.", "Give an amount above 0, or leave it out.")
    project = load_project(Path(path))
    secrets = Secrets(project.config, os.environ)
    try:
        with _limit_blas_threads():
            return _run_outside_event_loop(lambda: command(project, secrets))
    except StillsaneError:
        raise
    except Exception as error:
        failure = to_stillsane_error(error)
        raise StillsaneError(secrets.redact_secrets(failure.problem), failure.fix) from error


def _limit_blas_threads() -> AbstractContextManager[object]:
    """The matrices are small, so more BLAS threads only busy-wait, which doubles the CPU time."""
    # Importing threadpoolctl sets this variable, and the caller's environment must not change.
    was_set = "KMP_DUPLICATE_LIB_OK" in os.environ
    from threadpoolctl import threadpool_limits

    if not was_set:
        os.environ.pop("KMP_DUPLICATE_LIB_OK", None)
    limits: AbstractContextManager[object] = threadpool_limits(1, user_api="blas")
    return limits


def _run_outside_event_loop(function: Callable[[], Report]) -> Report:
    """The sampler runs an event loop of its own, and a thread can run only one."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function).result()
    return function()
