"""A drift canary for deployed LLM apps and agents."""

from typing import TYPE_CHECKING

from stillsane.api import baseline, check
from stillsane.core.errors import StillsaneError

if TYPE_CHECKING:
    from stillsane.core.report import Report
else:

    def __getattr__(name):
        # Report needs pydantic, which `--help` should not wait for.
        if name != "Report":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from stillsane.core.report import Report

        return Report


__all__ = ["Report", "StillsaneError", "baseline", "check"]
__version__ = "0.3.0"
