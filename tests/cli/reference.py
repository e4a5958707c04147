"""Writes the command reference in docs/cli.md from the command line itself: python -m tests.cli.reference"""

import re
from collections import Counter
from pathlib import Path

import typer

from stillsane.cli.app import build_app

PAGE = Path(__file__).parents[2] / "docs/cli.md"
SECTION = re.compile(r"^## Shared options\n.*?(?=^## Exit codes)", re.MULTILINE | re.DOTALL)
MIN_SHARING_COMMANDS = 4


def format_row(parameter):
    is_option = parameter.param_type_name == "option"
    names = ", ".join(sorted(parameter.opts, key=len)) if is_option else ""
    spelling = f"{names} {parameter.metavar or ('' if is_option else parameter.name.upper())}".strip()
    default = f" Default: `{parameter.default}`." if parameter.default else ""
    return f"| `{spelling}` | {parameter.help}{default} |"


def format_table(rows):
    return "\n".join(["| Argument | Meaning |", "|---|---|", *rows])


def render_reference():
    commands = typer.main.get_command(build_app()).commands
    visible = {
        name: [argument for argument in command.params if not argument.hidden]
        for name, command in commands.items()
    }
    row_counts = Counter(format_row(parameter) for parameters in visible.values() for parameter in parameters)
    shared_rows = [line for line, count in row_counts.items() if count >= MIN_SHARING_COMMANDS]
    parts = ["## Shared options", format_table(shared_rows), "## Commands"]
    for name, parameters in visible.items():
        command_rows = [
            format_row(argument) for argument in parameters if format_row(argument) not in shared_rows
        ]
        common = ", ".join(
            f"`{max(argument.opts, key=len)}`"
            for argument in parameters
            if format_row(argument) in shared_rows
        )
        parts += [
            f"### `{name}`",
            commands[name].help,
            command_rows and format_table(command_rows),
            common and f"Shared: {common}.",
        ]
    return "".join(f"{part}\n\n" for part in parts if part)


def render_page():
    return SECTION.sub(lambda _: render_reference(), PAGE.read_text(encoding="utf-8"))


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
