"""The request snapshot that a baseline stores. The baseline is stale when the snapshot differs."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from stillsane.config.project import ProbeTarget
from stillsane.config.schema.target import ModelTarget, WebTarget
from stillsane.core.hashing import hash_text
from stillsane.core.report import Edit
from stillsane.redaction.patterns import VARIABLE, is_secret_header
from stillsane.redaction.secrets import redact_request

_PROBE_PARTS = {"prompt", "system", "turns", "tools", "tool_choice", "response_format"}
# Keys that do not affect answers. Any other target key is in the snapshot, which is the safe default.
_IGNORED_TARGET_KEYS = {*WebTarget.model_fields, "verify_model", "teardown"} - {
    "model",
    "base_url",
    "headers",
}
_UNSET = object()


def build_request_snapshot(pair: ProbeTarget) -> dict[str, Any]:
    """Defaults are omitted, so that keys added in a later version make no baseline stale."""
    ignored_keys = _IGNORED_TARGET_KEYS | ({"stream"} if isinstance(pair.target, ModelTarget) else set())
    target = pair.target.model_dump(exclude=ignored_keys, exclude_defaults=True)
    if "poll" in target:
        target["poll"].pop("every", None)
    for step in (target, *target.get("setup", ()), target.get("poll", {})):
        if headers := _hash_headers(step.pop("headers", {})):
            step["headers"] = headers
    probe = pair.probe.model_dump(include=_PROBE_PARTS, exclude_defaults=True)
    if pair.probe.files:
        probe["attachments"] = [f"sha256:{file.sha256}" for file in pair.probe.files]
    return redact_request({**probe, **target, "type": pair.target.type})


def _hash_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Omit credentials, which do not affect answers. Hash other literals, which may still be secret."""
    return {
        name.lower(): value if VARIABLE.fullmatch(value) else f"sha256:{hash_text(value)}"
        for name, value in headers.items()
        if not is_secret_header(name, value)
    }


def diff_requests(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[Edit]:
    return list(_iter_edits("", stored, current))


def _iter_edits(prefix: str, stored: Mapping[str, Any], current: Mapping[str, Any]) -> Iterator[Edit]:
    for key in sorted(stored.keys() | current.keys()):
        before, now = stored.get(key, _UNSET), current.get(key, _UNSET)
        if isinstance(before, dict) and isinstance(now, dict):
            yield from _iter_edits(f"{prefix}{key}.", before, now)
        elif _to_json(before) != _to_json(now):
            yield Edit(field=prefix + key, before=_format_value(before, now), now=_format_value(now, before))


def _to_json(value: Any) -> str:
    """Compared as JSON because in Python `True == 1`."""
    return "" if value is _UNSET else json.dumps(value, sort_keys=True, ensure_ascii=False)


def _format_value(value: Any, other: Any) -> str:
    """Format a string without quotes, unless `other` has another type."""
    return (
        value if isinstance(value, str) and (isinstance(other, str) or other is _UNSET) else _to_json(value)
    )
