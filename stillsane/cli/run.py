"""The commands that produce a report from a live target or from request logs."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from time import monotonic, sleep
from typing import Annotated

import typer

from stillsane.cli import options, output
from stillsane.cli.project import open_project, open_scope
from stillsane.core.errors import StillsaneError, to_stillsane_error
from stillsane.render.exports import EXPORTS
from stillsane.store.layout import validate_output_paths

# Length of the prefix that identifies a file as an earlier export.
_HEADER_BYTES = 64
# The tests hold a distance matrix, so memory is quadratic in the number of answers.
_MAX_LOG_SAMPLES = 2000


@dataclass(frozen=True)
class _CheckArguments:
    """The options of `check` and `watch`."""

    scope: options.Scope
    limits: options.Limits
    form: options.Format
    exported: options.Exports
    label: options.Label = None
    fail_on: options.FailOn = None


def capture_baseline(
    scope: options.Scope,
    limits: options.Limits,
    output_format: options.Format,
    extend: Annotated[
        bool, typer.Option("--extend", help="Keep the present answers and add today's.")
    ] = False,
    accept_failing_checks: Annotated[
        bool, typer.Option("--accept-failing-checks", help="Write it even if most answers fail a check.")
    ] = False,
    model_only: Annotated[
        bool,
        typer.Option(
            "--model-only", help="Capture only the reference that verifies the model. Approves no answers."
        ),
    ] = False,
    restart: Annotated[
        bool, typer.Option("--restart", help="Discard the answers kept from an unfinished run.")
    ] = False,
) -> int:
    """Capture the next version of the baseline."""
    from stillsane.commands.baseline import BaselineOptions, run_baseline

    project, secrets, probes, targets = open_scope(scope, output_format.paths)
    command_options = BaselineOptions(
        probes,
        targets,
        extend,
        accept_failing_checks,
        limits.max_calls,
        limits.max_cost,
        model_only=model_only,
        restart=restart,
    )
    with output.show_progress("Capturing") as progress:
        captured = run_baseline(project, secrets, command_options, progress)
    return output.show_report(captured.report, output_format)


def check_targets(
    arguments: _CheckArguments,
    against_stale: Annotated[
        bool, typer.Option("--against-stale", help="Compare edited probes too. Verdicts are capped at WARN.")
    ] = False,
) -> int:
    """Compare today's answers with the baseline."""
    from stillsane.commands.check import CheckOptions, check_and_alert
    from stillsane.core.policy import parse_fail_on

    output_format, limits, label = arguments.form, arguments.limits, arguments.label
    export_paths = {name: path for name, path in vars(arguments.exported).items() if path}
    are_paths_validated = False
    try:
        project, secrets, probes, targets = open_scope(
            arguments.scope, [*output_format.paths, *export_paths.values()]
        )
        are_paths_validated = True
        fail_on = parse_fail_on(arguments.fail_on)
        command_options = CheckOptions(
            probes, targets, label, against_stale, fail_on, limits.max_calls, limits.max_cost
        )
        with output.show_progress("Checking") as progress:
            report = check_and_alert(project, secrets, command_options, output.warn, progress)
    except Exception as error:
        _export_failure(error, export_paths, label, are_paths_validated=are_paths_validated)
        raise
    timeline = None
    if output_format.html:
        from stillsane.commands.timeline import read_timeline

        timeline = read_timeline(project.history_dir, label)
    return output.show_report(report, output_format, timeline, export_paths)


def _export_failure(
    error: Exception, paths: dict[str, Path], label: str | None, *, are_paths_validated: bool
) -> None:
    """Replace the exports, which would still say PASS. If `paths` are unvalidated, replace only exports."""
    from stillsane.core.policy import build_error_report

    report = build_error_report(error, label=label, started_at=datetime.now(UTC))
    files = {path: EXPORTS[name].render(report) for name, path in paths.items()}
    output.write_files(
        {path: text for path, text in files.items() if are_paths_validated or _has_same_header(path, text)}
    )


def _has_same_header(path: Path, text: str) -> bool:
    with suppress(OSError):
        return path.is_file() and path.read_bytes().startswith(text.encode()[:_HEADER_BYTES])
    return False


def watch_targets(
    arguments: _CheckArguments,
    interval: Annotated[
        str, typer.Option("--interval", metavar="TIME", help="From one check to the next, such as 30m.")
    ] = "1h",
    once: Annotated[bool, typer.Option("--once", help="Check once, and exit as `check` does.")] = False,
) -> int:
    """Check in a loop, until interrupted."""
    from stillsane.config.schema.fields import parse_duration

    interval_s = parse_duration(interval)
    if not interval_s:
        raise StillsaneError(
            f"`--interval` is {interval}, and must be above zero.", "Write it like 90s, 30m or 24h."
        )

    start_time = monotonic()
    # An error in the first check indicates a configuration error, so it ends the command.
    exit_code = check_targets(arguments)
    while not once:
        sleep(max(start_time + interval_s - monotonic(), 0))
        start_time = monotonic()
        try:
            check_targets(arguments)
        except Exception as error:
            output.show_error(to_stillsane_error(error), as_json=arguments.form.json)
    return exit_code


def compare_targets(
    limits: options.Limits,
    output_format: options.Format,
    current: Annotated[
        str | None,
        typer.Argument(
            metavar="A", help="The target whose baseline to compare with, if several are watched."
        ),
    ] = None,
    candidate: Annotated[
        str | None,
        typer.Argument(metavar="B", help="The target to try, unless exactly one is a `candidate`."),
    ] = None,
    config: options.ConfigPath = options.DEFAULT_CONFIG,
    probes: options.Probes = None,
    tags: options.Tags = None,
    fail_on: options.FailOn = None,
) -> int:
    """Say whether target B can replace target A. Changes no state."""
    from stillsane.commands.compare import CompareOptions, run_compare
    from stillsane.core.policy import parse_fail_on

    project, secrets, ids, _ = open_scope(options.Scope(config, probes, tags), output_format.paths)
    command_options = CompareOptions(
        current, candidate, ids, parse_fail_on(fail_on), limits.max_calls, limits.max_cost
    )
    with output.show_progress("Comparing") as progress:
        report = run_compare(project, secrets, command_options, progress)
    return output.show_report(report, output_format)


def compare_traffic(
    before: Annotated[Path, typer.Argument(metavar="BEFORE", help="The earlier log: a file or a directory.")],
    after: Annotated[Path, typer.Argument(metavar="AFTER", help="The later log.")],
    output_format: options.Format,
    config: options.ConfigPath = options.DEFAULT_CONFIG,
    limit: Annotated[
        int,
        typer.Option(
            "--limit", metavar="N", min=10, max=_MAX_LOG_SAMPLES, help="Answers to take from each log."
        ),
    ] = 500,
    embedder: Annotated[
        str | None,
        typer.Option("--embedder", metavar="NAME", help="minilm, hashing or a fastembed model name."),
    ] = None,
    fail_on: options.FailOn = None,
    request_path: options.RequestPath = None,
    response_path: options.ResponsePath = None,
) -> int:
    """Compare two windows of logged traffic. Needs no config."""
    from stillsane.commands.traffic import TrafficOptions, run_traffic
    from stillsane.config.schema.config import Config
    from stillsane.config.secrets import Secrets
    from stillsane.core.policy import parse_fail_on
    from stillsane.embedding.embedder import open_embedder
    from stillsane.logs.records import RecordPaths

    validate_output_paths(output_format.paths, [before, after])
    paths = RecordPaths(request_path, response_path)
    settings = Config.model_construct(targets=[])
    redact = Secrets().redact_text
    if config != options.DEFAULT_CONFIG or config.exists():
        project, secrets = open_project(config, output_format.paths, needs_probes=False)
        settings, redact = project.config, secrets.redact_text
    command_options = TrafficOptions(
        before,
        after,
        limit,
        settings.thresholds,
        redact,
        parse_fail_on(fail_on),
        settings.alerts.fail_on_warn,
        paths,
    )
    with open_embedder(embedder or settings.embedder) as embed, output.show_progress("Reading") as progress:
        report = run_traffic(command_options, embed, progress)
    return output.show_report(report, output_format)


def replay_log(
    log: Annotated[
        Path, typer.Argument(metavar="LOG", help="Requests with their answers: a file or a directory.")
    ],
    limits: options.Limits,
    output_format: options.Format,
    config: options.ConfigPath = options.DEFAULT_CONFIG,
    target: Annotated[
        str | None,
        typer.Option(
            "--target", metavar="NAME", help="Where to send them, if the config has several targets."
        ),
    ] = None,
    limit: Annotated[
        int,
        typer.Option(
            "--limit", metavar="N", min=10, max=_MAX_LOG_SAMPLES, help="Requests to send, each twice."
        ),
    ] = 50,
    fail_on: options.FailOn = None,
    request_path: options.RequestPath = None,
    response_path: options.ResponsePath = None,
) -> int:
    """Send logged requests to a target, and compare with the logged answers. Changes no state."""
    from stillsane.commands.replay import ReplayOptions, run_replay
    from stillsane.core.policy import parse_fail_on
    from stillsane.logs.records import RecordPaths

    validate_output_paths(output_format.paths, [log])
    paths = RecordPaths(request_path, response_path)
    command_options = ReplayOptions(
        log, target, limit, parse_fail_on(fail_on), limits.max_calls, limits.max_cost, paths
    )
    project, secrets = open_project(config, output_format.paths, needs_probes=False)
    with output.show_progress("Replaying") as progress:
        report = run_replay(project, secrets, command_options, progress)
    return output.show_report(report, output_format)
