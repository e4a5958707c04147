"""The options that several commands share. A dataclass is a group, which a command takes as one parameter."""

import math
from dataclasses import dataclass, field, make_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stillsane.config import DEFAULT_CONFIG_NAME
from stillsane.core.errors import StillsaneError
from stillsane.render.exports import EXPORTS

DEFAULT_CONFIG = Path(DEFAULT_CONFIG_NAME)


def _validate_cost(amount: float | None) -> float | None:
    if amount is not None and not (math.isfinite(amount) and amount > 0):
        raise typer.BadParameter(f"{amount:g} is not a finite amount above 0, such as 0.50.")
    return amount


def build_output_option(name: str, description: str) -> object:
    return typer.Option(f"--{name}", metavar="PATH", dir_okay=False, help=description)


ConfigPath = Annotated[Path, typer.Option("--config", "-c", metavar="PATH", help="The config file.")]
StateDir = Annotated[
    Path | None,
    typer.Option("--state-dir", metavar="PATH", help="Read this state directory, such as a downloaded copy."),
]
Probes = Annotated[
    list[str] | None,
    typer.Option("--probe", metavar="ID", help="Only this probe, or those that match a glob. Repeats."),
]
Tags = Annotated[
    list[str] | None, typer.Option("--tag", metavar="TAG", help="Only the probes with this tag. Repeats.")
]
Targets = Annotated[
    list[str] | None, typer.Option("--target", metavar="NAME", help="Only this target. Repeats.")
]
Label = Annotated[str | None, typer.Option("--label", metavar="NAME", help="A separate series in history.")]
FailOn = Annotated[
    list[str] | None,
    typer.Option(
        "--fail-on",
        metavar="KINDS",
        help="What exits 1, separated by commas: content, contract, tools, identity, cost, latency; "
        "drift, warn, error; stale; or none.",
    ),
]
RequestPath = Annotated[
    str | None,
    typer.Option(
        "--request-path", metavar="PATH", help="Where a log's records keep the request, if it is not found."
    ),
]
ResponsePath = Annotated[
    str | None,
    typer.Option(
        "--response-path", metavar="PATH", help="Where a log's records keep the answer, if it is not found."
    ),
]
MaxCalls = Annotated[
    int | None, typer.Option("--max-calls", metavar="N", min=1, help="Stop after this many calls.")
]
MaxCost = Annotated[
    float | None,
    typer.Option(
        "--max-cost", metavar="USD", callback=_validate_cost, help="Stop at this cost in US dollars."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, errors too.")]
Markdown = Annotated[bool, typer.Option("--markdown", help="Print Markdown.")]
Html = Annotated[Path | None, build_output_option("html", "Also write an HTML report.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show every probe and every band.")]


@dataclass(frozen=True)
class Scope:
    config: ConfigPath = DEFAULT_CONFIG
    probes: Probes = None
    tags: Tags = None
    targets: Targets = None


@dataclass(frozen=True)
class StoredScope(Scope):
    """The selection options of the commands that read history."""

    state_dir: StateDir = None
    label: Label = None


@dataclass(frozen=True)
class Limits:
    max_calls: MaxCalls = None
    max_cost: MaxCost = None


@dataclass(frozen=True)
class Format:
    json: Json = False
    markdown: Markdown = False
    html: Html = None
    verbose: Verbose = False

    def __post_init__(self) -> None:
        if self.json and self.markdown:
            raise StillsaneError("`--json` and `--markdown` both print the report.", "Choose one.")

    @property
    def paths(self) -> list[Path]:
        return [self.html] if self.html else []


if TYPE_CHECKING:

    class Exports: ...

else:
    # A path for each format in `render.exports`.
    Exports = make_dataclass(
        "Exports",
        [
            (name, Annotated[Path | None, build_output_option(name, export.help)], field(default=None))
            for name, export in EXPORTS.items()
        ],
        frozen=True,
    )
