"""The commands that only read stored state: they send no request and need no key."""

from pathlib import Path
from typing import Annotated

import typer

from stillsane.cli import options, output
from stillsane.cli.project import open_scope, open_state, open_stored
from stillsane.core.errors import EXIT_PASS, EXIT_WARN, StillsaneError

_STORED_SIDE_HELP = "A run's id, `last`, `previous`, a baseline version such as `v2`, or `baseline`."


def show_status(
    config: options.ConfigPath = options.DEFAULT_CONFIG,
    state_dir: options.StateDir = None,
    label: options.Label = None,
    expect_every: Annotated[
        str | None,
        typer.Option("--expect-every", metavar="TIME", help="Overdue after this long without a run, as 24h."),
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 2 when unhealthy or overdue.")] = False,
    as_json: options.Json = False,
) -> int:
    """Show whether the canary is alive."""
    from stillsane.commands.status import describe_status, read_status
    from stillsane.config.schema.fields import parse_duration

    expect_every_s = None if expect_every is None else parse_duration(expect_every)
    history_dir, project = open_state(config, state_dir)
    result = read_status(history_dir, label, expect_every_s, project)
    if as_json:
        output.show_json(result)
    else:
        output.show_document(describe_status(result))
    return EXIT_WARN if strict and not result.healthy else EXIT_PASS


def show_history(
    stored: options.StoredScope,
    signals: Annotated[bool, typer.Option("--signals", help="List the signals that have readings.")] = False,
    signal: Annotated[
        str | None, typer.Option("--signal", metavar="NAME", help="Follow this signal from run to run.")
    ] = None,
    run: Annotated[
        str | None,
        typer.Option("--run", metavar="ID", help="Show what the model said in this run, or `last`."),
    ] = None,
    limit: Annotated[
        int, typer.Option("--limit", metavar="N", min=1, max=1_000_000, help="How many runs to go back.")
    ] = 20,
    as_json: options.Json = False,
) -> int:
    """List past runs, a signal over time, or one run's answers."""
    from stillsane.commands.history import (
        HistoryPage,
        list_runs,
        list_signals,
        read_answers,
        read_signal_history,
    )

    if signals + (signal is not None) + (run is not None) > 1:
        raise StillsaneError("`--signals`, `--signal` and `--run` are different views.", "Choose one.")
    selection, _ = open_stored(stored)
    view: HistoryPage
    if run is not None:
        view = read_answers(selection, run)
    elif signal is not None:
        view = read_signal_history(selection, signal, limit)
    else:
        view = list_signals(selection) if signals else list_runs(selection, limit)
    if as_json:
        output.show_json(view)
    else:
        output.show_document(view.describe())
    return EXIT_PASS


def show_timeline(
    stored: options.StoredScope,
    svg: Annotated[Path | None, options.build_output_option("svg", "Draw it in this file.")] = None,
    as_json: options.Json = False,
) -> int:
    """Show each probe over time, with changes of identity, commit and baseline."""
    from stillsane.commands.timeline import build_timeline
    from stillsane.render.timeline import describe_timeline

    selection, _ = open_stored(stored, [svg] if svg else [])
    result = build_timeline(selection.history_dir, selection.label, selection.probes, selection.targets)
    if svg:
        from stillsane.render.svg import render_svg

        output.write_file(svg, render_svg(result))
        output.warn(f"Wrote {svg}.")
    if as_json:
        output.show_json(result)
    elif not svg:
        output.show_document(describe_timeline(result))
    return EXIT_PASS


def show_diff(
    before: Annotated[str, typer.Argument(metavar="A", help=_STORED_SIDE_HELP)],
    now: Annotated[str, typer.Argument(metavar="B", help="The same, for the later side.")],
    stored: options.StoredScope,
    output_format: options.Format,
    fail_on: options.FailOn = None,
) -> int:
    """Compare two stored runs or baseline versions, offline."""
    from stillsane.commands.diff import run_diff
    from stillsane.core.policy import parse_fail_on

    fail_on_kinds = parse_fail_on(fail_on)
    selection, project = open_stored(stored, output_format.paths)
    return output.show_report(run_diff(selection, before, now, project, fail_on_kinds), output_format)


def show_bands(
    scope: options.Scope,
    verbose: options.Verbose = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit 2 when a probe will miss or misreport.")
    ] = False,
    as_json: options.Json = False,
) -> int:
    """Show what each probe can and cannot catch, offline."""
    from stillsane.commands.bands import describe_bands, read_bands

    result = read_bands(*open_scope(scope))
    if as_json:
        output.show_json(result)
    else:
        output.show_document(describe_bands(result, verbose=verbose))
    return EXIT_WARN if strict and result.level != "pass" else EXIT_PASS


def show_calibration(
    stored: options.StoredScope,
    verbose: options.Verbose = False,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 2 when alarms exceed the budget.")] = False,
    as_json: options.Json = False,
) -> int:
    """Show the alarm rate, and each probe's cost, noise and findings."""
    from stillsane.commands.calibrate import compute_calibration, describe_calibration
    from stillsane.config.schema.config import Thresholds

    selection, project = open_stored(stored)
    result = compute_calibration(selection, project.config.thresholds if project else Thresholds())
    if as_json:
        output.show_json(result)
    else:
        output.show_document(describe_calibration(result, verbose=verbose))
    return EXIT_WARN if strict and result.over_budget else EXIT_PASS
