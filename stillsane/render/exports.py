"""The export formats. Each key is an option of `check` and an output of the Action."""

from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from stillsane.core.report import Report


class Export(NamedTuple):
    # A module of this package that defines `render(report)`. Imported on use, to keep `--help` fast.
    module: str
    suffix: str
    help: str

    def render(self, report: Report) -> str:
        return str(import_module(f"stillsane.render.{self.module}").render(report))


EXPORTS = {
    "junit": Export("junit", ".xml", "Also write JUnit XML."),
    "metrics": Export("prometheus", ".prom", "Also write Prometheus metrics."),
}
