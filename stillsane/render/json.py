"""Serialises a result model as JSON."""

import json

from pydantic import BaseModel
from pydantic_core import to_json

from stillsane.core.report import Report

# Null in every `moved` item that has no number, so that scripts can index without checking.
_MOVED_DEFAULTS = {"z": None, "observed": None, "baseline": None}


def render_json(result: BaseModel) -> str:
    """Fields that are None, such as an unreported cost, are omitted."""
    # Round-trip through JSON text, in which pydantic serialises infinity as null.
    document = json.loads(result.model_dump_json(exclude_none=True))
    if isinstance(result, Report):
        document.setdefault("run_id", None)
        for finding in (*document["probes"], *document["suite"]):
            for change in finding["moved"]:
                change.update(_MOVED_DEFAULTS | change)
    text = to_json(document, indent=2, ensure_ascii=True).decode()
    # Escape workflow commands and DEL. The parsed value is unchanged.
    return text.replace("##[", r"##\u005b").replace("\x7f", r"\u007f") + "\n"
