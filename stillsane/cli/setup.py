"""The commands that come before a first baseline: demo, init, probes and schema."""

import json
import os
import shlex
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from stillsane.cli import options, output
from stillsane.cli.project import open_scope

if TYPE_CHECKING:
    from stillsane.commands.init import InitOptions, InitResult

# Accepted and ignored, so that a script can pass `--config` to every command.
UnusedConfig = Annotated[Path | None, typer.Option("--config", "-c", hidden=True)]


def run_demo(config: UnusedConfig = None) -> None:
    """Watch a silent model change get caught. Needs no key and no network."""
    from stillsane.demo.story import run_story

    run_story(lambda line: output.write(f"{line}\n"), output.show_document)


def create_config(
    config: options.ConfigPath = options.DEFAULT_CONFIG,
    github: Annotated[bool, typer.Option("--github", help="Add the GitHub workflow.")] = False,
    pack: Annotated[bool, typer.Option("--pack", help="Start with five general probes.")] = False,
    model_only: Annotated[
        bool,
        typer.Option("--model-only", help="Start with no probes: only verify that the model is the same."),
    ] = False,
    from_curl: Annotated[
        Path | None,
        typer.Option(
            "--from-curl",
            metavar="FILE",
            help="Make a target and a probe from a curl command, which is sent once. `-` is standard input.",
        ),
    ] = None,
    prompt: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT", help="The text in the curl command that is the prompt, if it is unclear."
        ),
    ] = None,
    from_prompt: Annotated[
        Path | None,
        typer.Option(
            "--from-prompt",
            metavar="FILE",
            help="Print probes for a system prompt or a list of tools. The config's model writes them.",
        ),
    ] = None,
    from_promptfoo: Annotated[
        Path | None,
        typer.Option(
            "--from-promptfoo", metavar="PATH", help="Make targets and probes from a promptfoo config."
        ),
    ] = None,
    from_logs: Annotated[
        Path | None, typer.Option("--from-logs", metavar="PATH", help="Make probes from a request log.")
    ] = None,
    limit: Annotated[
        int, typer.Option(metavar="N", min=1, help="Most probes to make from logs or a prompt.")
    ] = 20,
    merge_distance: Annotated[
        float, typer.Option(metavar="D", min=0, max=1, help="Logged prompts this close become one probe.")
    ] = 0.12,
    embedder: Annotated[
        str | None, typer.Option(metavar="NAME", help="For logs: minilm, hashing or a fastembed model.")
    ] = None,
    redact: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Blank this out of logged prompts. Repeats.")
    ] = None,
    request_path: options.RequestPath = None,
    response_path: options.ResponsePath = None,
    probes_only: Annotated[
        bool, typer.Option("--probes-only", help="Print the probes; write nothing.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace files that exist.")] = False,
) -> None:
    """Write a config: a starter, or one made from a curl command, a promptfoo config or a log."""
    from stillsane.commands.init import InitOptions, generate_sections, run_init

    init_options = InitOptions(
        config=config,
        github=github,
        force=force,
        probes_only=probes_only,
        pack=pack,
        model_only=model_only,
        from_curl=from_curl,
        prompt=prompt,
        from_prompt=from_prompt,
        from_logs=from_logs,
        from_promptfoo=from_promptfoo,
        limit=limit,
        merge_distance=merge_distance,
        embedder=embedder,
        redact=redact or (),
        request_path=request_path,
        response_path=response_path,
    )
    with output.show_progress("Reading") if from_logs else nullcontext() as progress:
        if init_options.is_print_only:
            sections = generate_sections(init_options, os.environ, progress, output.warn)
            text = sections.probes
        else:
            result = run_init(init_options, os.environ, progress, output.warn)
            sections, text = result.sections, _format_init_result(result, init_options)
    for note in sections.notes:
        output.warn(note)
    output.write(text)


def _format_init_result(result: InitResult, init_options: InitOptions) -> str:
    config, sections = init_options.config, result.sections
    flag = "" if config == options.DEFAULT_CONFIG else f" -c {shlex.quote(str(config))}"
    steps = []
    if init_options.from_promptfoo:
        steps.append(f"Read {config}, and keep the probes that are worth a call every day.")
    elif config in result.written_paths and not init_options.from_curl:
        parts = "endpoint and model" if init_options.model_only else "endpoint, model and probes"
        steps.append(f"Put your {parts} in {config}.")
    for name in result.variables:
        source = sections.variable_sources.get(name)
        if init_options.github:
            steps.append(f"Add the repository secret {name}" + (f": {source}." if source else "."))
        else:
            steps.append(f"export {name}=..." + (f"   # {source}" if source else ""))
    if init_options.github and result.has_baseline:
        steps.append("Push the workflow, the config and the baselines to the default branch.")
    elif init_options.github:
        steps.append("Push, run the stillsane workflow with `baseline`, and merge its pull request.")
    else:
        if not init_options.from_curl:
            steps.append(f"stillsane probes{flag}     # checks the setup and shows the cost; sends nothing")
        steps += [
            f"stillsane baseline{flag}   # then commit it",
            f"stillsane check{flag}      # daily; `stillsane init --github{flag}` adds a workflow for that",
        ]
    lines = [f"Wrote {path}" for path in result.written_paths]
    lines += ["", *sections.preview] if sections.preview else []
    lines += ["", "Next", *(f"  {number}. {step}" for number, step in enumerate(steps, start=1))]
    if config in result.written_paths and not init_options.source_flags:
        lines += [
            "",
            f"Your own app? `stillsane init --from-curl FILE --force{flag}` writes a target and a probe.",
            f"No prompts at hand? `stillsane init --model-only --force{flag}` watches only whether the model "
            "is the same.",
        ]
    return "\n".join(lines) + "\n"


def show_probes(scope: options.Scope, as_json: options.Json = False) -> None:
    """Validate the config and keys, and show calls and cost. Sends nothing."""
    from stillsane.commands.probes import describe_plan, plan_suite

    plan = plan_suite(*open_scope(scope))
    if as_json:
        output.show_json(plan)
    else:
        output.show_document(describe_plan(plan))


def show_schema(
    which: Annotated[
        Literal["config", "report"] | None, typer.Argument(help="Only this one, as a schema by itself.")
    ] = None,
    config: UnusedConfig = None,
    as_json: Annotated[bool, typer.Option("--json", hidden=True)] = True,
) -> None:
    """Print the JSON Schema of the config and of the report."""
    from stillsane.config.schema.config import build_editor_schema
    from stillsane.core.report import Report

    schemas = {"config": build_editor_schema(), "report": Report.model_json_schema(mode="serialization")}
    output.write(json.dumps(schemas[which] if which else schemas, indent=2) + "\n")
