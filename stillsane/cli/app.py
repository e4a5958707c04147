"""The list of commands, and the one handler that turns any failure into a message and an exit code."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from functools import cache, wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer

from stillsane import __version__
from stillsane.cli import output, run, setup, views
from stillsane.core.errors import EXIT_ERROR, EXIT_PASS, StillsaneError, to_stillsane_error
from stillsane.core.process import tune_process

EXIT_INTERRUPTED = 130
COMMANDS: dict[str, Callable[..., object]] = {
    "demo": setup.run_demo,
    "init": setup.create_config,
    "probes": setup.show_probes,
    "baseline": run.capture_baseline,
    "check": run.check_targets,
    "watch": run.watch_targets,
    "compare": run.compare_targets,
    "bands": views.show_bands,
    "calibrate": views.show_calibration,
    "status": views.show_status,
    "history": views.show_history,
    "timeline": views.show_timeline,
    "diff": views.show_diff,
    "replay": run.replay_log,
    "traffic": run.compare_traffic,
    "schema": setup.show_schema,
}


def build_app(command_name: str | None = None) -> typer.Typer:
    """Register only `command_name` if it is a command, which shortens start-up."""
    app = typer.Typer(
        add_completion=False,
        # Rich would double the time that `--help` takes.
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
        epilog="Exit codes: 0 pass, 1 drift, 2 warning only, 3 could not measure. "
        "Start with `stillsane demo`.",
    )
    app.callback(invoke_without_command=True)(_handle_root_options)
    for name in [command_name] if command_name in COMMANDS else COMMANDS:
        app.command(name)(_expand_option_groups(COMMANDS[name]))
    return app


def _handle_root_options(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """A drift canary: does your LLM endpoint still behave as it did when you approved its baseline?"""
    if version:
        output.write(f"stillsane {__version__}\n")
        raise typer.Exit(EXIT_PASS)
    if context.invoked_subcommand is None:
        output.write(f"{context.get_help()}\n")
        raise typer.Exit(EXIT_ERROR)


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:
        tune_process()
        arguments = sys.argv[1:]
    output.use_utf8()
    try:
        return _dispatch_command(arguments)
    except typer.Exit as exit_request:
        return exit_request.exit_code
    except KeyboardInterrupt:
        output.warn("Interrupted.")
        return EXIT_INTERRUPTED
    except typer.TyperException as usage_error:
        context = getattr(usage_error, "ctx", None)
        fix = f"See `{context.command_path if context else 'stillsane'} --help`."
        failure = StillsaneError(usage_error.format_message(), fix)
    except Exception as error:
        if os.environ.get("STILLSANE_TRACEBACK"):
            output.warn(traceback.format_exc())
        failure = to_stillsane_error(error)
    output.show_error(failure, as_json="--json" in arguments)
    return EXIT_ERROR


def _dispatch_command(arguments: Sequence[str]) -> int:
    # Typer's own entry point exits 1 or 2 on several failures, which here would mean drift or a warning.
    group = typer.main.get_command(build_app(next(iter(arguments), None)))
    with group.make_context("stillsane", list(arguments)) as context:
        return group.invoke(context) or EXIT_PASS


def _expand_option_groups(command: Callable[..., Any]) -> Callable[..., Any]:
    """Show Typer the fields of each dataclass parameter as options, and pass `command` the dataclass."""

    @wraps(command)
    def run_command(**values: Any) -> Any:
        return _call_with_groups(command, values)

    parameters = [leaf.replace(kind=Parameter.KEYWORD_ONLY) for leaf in _iter_leaf_parameters(command)]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run_command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return run_command


@cache
def _list_parameters(function: Callable[..., Any]) -> list[Parameter]:
    return list(signature(function, eval_str=True).parameters.values())


def _is_group(parameter: Parameter) -> bool:
    return is_dataclass(parameter.annotation)


def _iter_leaf_parameters(function: Callable[..., Any]) -> Iterator[Parameter]:
    for parameter in _list_parameters(function):
        yield from _iter_leaf_parameters(parameter.annotation) if _is_group(parameter) else [parameter]


def _call_with_groups(function: Callable[..., Any], values: Mapping[str, Any]) -> Any:
    arguments = (
        _call_with_groups(parameter.annotation, values) if _is_group(parameter) else values[parameter.name]
        for parameter in _list_parameters(function)
    )
    return function(*arguments)
