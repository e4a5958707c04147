"""`init --from-curl`: converts the command, sends the converted request, and completes the target."""

import asyncio
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from stillsane.config.document import ConfigError
from stillsane.config.probe_sources import read_attachment
from stillsane.config.project import ProbeTarget
from stillsane.config.schema.base import validate_document
from stillsane.config.schema.config import Config
from stillsane.config.schema.probe import Probe
from stillsane.config.schema.target import HttpTarget
from stillsane.config.secrets import Secrets, list_variables
from stillsane.core.errors import CallError, StillsaneError
from stillsane.core.formatting import format_list
from stillsane.core.sample import Sample
from stillsane.http.client import BufferedResponse
from stillsane.importers.curl.conversion import ORIGIN_HEADERS, Conversion, convert_request
from stillsane.importers.curl.parser import MAX_COMMAND_BYTES, CurlRequest, Notify, parse_curl
from stillsane.importers.starter import ConfigText, format_section, generate_probe_id
from stillsane.render.escaping import to_single_line
from stillsane.sampling.sampler import fetch_sample
from stillsane.targets.discovery import Discovery, discover_response
from stillsane.targets.web_client import WebClient

_MAX_PREVIEW_CHARS = 400
_STDIN_PATH = Path("-")


def import_curl(
    path: Path,
    *,
    prompt: str | None,
    config_directory: Path,
    redact_patterns: Sequence[str],
    environ: Mapping[str, str],
    notify: Notify,
    send: bool,
) -> ConfigText:
    if path == _STDIN_PATH and sys.stdin.isatty():
        notify("Paste the curl command, and end it with Ctrl-D on a new line.")
    request = parse_curl(_read_command(path), notify)
    conversion = convert_request(request, prompt, environ)
    preview: list[str] = []
    if send:
        try:
            preview = _send_request(conversion, redact_patterns, environ)
        except CallError as error:
            conversion, preview = _retry_with_origin(error, request, prompt, redact_patterns, environ)
    config = _validate_config(conversion, redact_patterns)

    target, probe = conversion.target, _add_probe_id(conversion.probe)
    for key in request.tls_files:
        target[key] = _make_config_relative(target[key], config_directory)
    if "attachments" in probe:
        probe["attachments"] = [
            _make_config_relative(name, config_directory) for name in probe["attachments"]
        ]
    if conversion.id_labels:
        conversion.notes.append(f"Each sample sends a new id in {_format_labels(conversion)}.")
    if send and any(name == "cookie" or "session" in name for name in request.headers):
        conversion.notes.append(
            "All samples share the browser's session, which will expire. Prefer a key, or a login in `setup`."
        )
    return ConfigText(
        format_section("probes", [probe]),
        conversion.notes,
        format_section("targets", [target]),
        preview,
        {name: conversion.variables.describe(name) for name in list_variables(config)},
    )


def _read_command(path: Path) -> str:
    is_stdin = path == _STDIN_PATH
    name = "Standard input" if is_stdin else str(path)
    with open(sys.stdin.fileno() if is_stdin else path, "rb", closefd=not is_stdin) as file:
        data = file.read(MAX_COMMAND_BYTES + 1)
    if len(data) > MAX_COMMAND_BYTES:
        raise StillsaneError(
            f"{name} is larger than the limit of {MAX_COMMAND_BYTES // 1000} kB for a curl command.",
            "Copy one request, and the first message of a new conversation.",
        )
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError:
        raise StillsaneError(f"{name} is not UTF-8 text.", "Save it as UTF-8.") from None


def _add_probe_id(probe: dict[str, Any]) -> dict[str, Any]:
    return {"id": generate_probe_id(probe.get("prompt", ""), ()), **probe}


def _make_config_relative(name: str, config_directory: Path) -> str:
    """A path in the command is relative to the working directory, and one in a config to its directory."""
    return (
        name
        if "${" in name or Path(name).is_absolute()
        else Path(os.path.relpath(name, config_directory)).as_posix()
    )


def _validate_config(conversion: Conversion, redact_patterns: Sequence[str]) -> Config:
    document = {
        "targets": [conversion.target],
        "probes": [_add_probe_id(conversion.probe)],
        "redact": [*redact_patterns],
    }
    try:
        return validate_document(Config, document, Path())
    except ConfigError as error:
        problem = (
            f"The curl command cannot be written as a config. {conversion.variables.redact(error.cause)}"
        )
        raise StillsaneError(problem, error.fix) from None


def _send_request(
    conversion: Conversion, redact_patterns: Sequence[str], environ: Mapping[str, str]
) -> list[str]:
    """Add the discovered settings to `conversion.target`, and return the lines that show the answer."""
    config = _validate_config(conversion, redact_patterns)
    values = {name: conversion.variables.resolve(name, environ) for name in list_variables(config)}
    secrets = Secrets(config, {**environ, **values})
    for value in values.values():
        secrets.add_secret(value)
    target = config.targets[0].model_copy(update={"retries": 0})
    files = tuple(read_attachment(Path(name)) for name in config.probes[0].attachments)
    probe = config.probes[0].model_copy(update={"files": files})
    secrets.require_variables([target])

    def format_text(text: str) -> str:
        return to_single_line(conversion.variables.redact(secrets.redact_text(text)), _MAX_PREVIEW_CHARS)

    sample = None
    try:
        if isinstance(target, HttpTarget):
            discovery = _discover_settings(probe, target, secrets)
            sample = _apply_discovery(discovery, conversion, format_text)
            target = (
                _validate_config(conversion, redact_patterns).targets[0].model_copy(update={"retries": 0})
            )
        sample = sample or fetch_sample(ProbeTarget(probe, target), secrets)
    except CallError as error:
        raise _rewrite_call_error(error, conversion, format_text) from None
    if not (sample.text.strip() or sample.tool_calls):
        raise StillsaneError(
            "The answer was empty, so nothing was written.", "Check the command with curl itself."
        )
    return [f"{label:<11} {format_text(text)}" for label, text in _iter_preview(probe.prompt, sample) if text]


def _discover_settings(probe: Probe, target: HttpTarget, secrets: Secrets) -> Discovery:
    async def fetch_response() -> BufferedResponse:
        client = WebClient(target, secrets)
        try:
            return await client.fetch_response(probe)
        finally:
            await client.close()

    response = asyncio.run(fetch_response())
    if response.status == 202 and "location" in response.headers:
        # The sampler polls such a job without any setting.
        sample = fetch_sample(ProbeTarget(probe, target.model_copy(update={"store_raw": True})), secrets)
        return discover_response(200, {}, (sample.raw or "").encode(), probe.prompt)
    return discover_response(response.status, response.headers, response.content, probe.prompt, target.path)


def _apply_discovery(
    discovery: Discovery, conversion: Conversion, format_text: Callable[[str], str]
) -> Sample | None:
    """Return the sample, or None if the response is a job that must be polled."""
    candidates = [
        f"  {format_text(candidate.path)}: {format_text(candidate.text)[:80]}"
        for candidate in discovery.candidates
    ]
    if not (discovery.sample or discovery.needs_poll):
        raise StillsaneError(
            "\n".join(["No answer was found in the response, so nothing was written.", *candidates]),
            "Run `stillsane init`, and write the target with its `response_path` by hand.",
        )
    conversion.target |= discovery.settings
    if discovery.is_ambiguous and candidates:
        path = discovery.settings.get("response_path")
        choice = f"`{format_text(path)}`" if path else "the whole response"
        heading = f"The answer is taken to be {choice}. If that is wrong, set `response_path` to one of:"
        conversion.notes += [heading, *candidates]
    return discovery.sample


def _retry_with_origin(
    error: CallError,
    request: CurlRequest,
    prompt: str | None,
    redact_patterns: Sequence[str],
    environ: Mapping[str, str],
) -> tuple[Conversion, list[str]]:
    """A CSRF or allowed-origin check answers 403 to a request without the browser's ORIGIN_HEADERS."""
    if error.status != 403 or not request.headers.keys() & ORIGIN_HEADERS:
        raise error
    conversion = convert_request(request, prompt, environ, keep_origin=True)
    conversion.notes.append(
        "The request got HTTP 403 without `Origin` and `Referer`, and was sent again with them."
    )
    return conversion, _send_request(conversion, redact_patterns, environ)


def _rewrite_call_error(
    error: CallError, conversion: Conversion, format_text: Callable[[str], str]
) -> CallError:
    """The error's own fix names config keys, and there is no config yet."""
    fix = "Check that the command works with curl itself, and that it is the request that returns the answer."
    if error.status in (401, 403):
        fix = "Check the command's credentials. A browser's login may have expired: copy the request again."
    elif error.status in (400, 404, 409, 422) and conversion.id_labels:
        fix = (
            f"A new id was sent in {_format_labels(conversion)}. If the app must create that id, "
            "copy the first message of a new conversation, or empty the field."
        )
    elif not error.status:
        fix = format_text(error.fix)
    problem = f"{format_text(error.problem)} Nothing was written."
    quote = f"\nThe response: {format_text(error.quote)}" if error.quote else ""
    return CallError(error.cause, problem + quote, fix, status=error.status)


def _format_labels(conversion: Conversion) -> str:
    return format_list([f"`{label}`" for label in conversion.id_labels])


def _iter_preview(prompt: str, sample: Sample) -> Iterator[tuple[str, str]]:
    yield "Prompt:", prompt
    yield "Answer:", sample.text
    yield "Tool calls:", ", ".join(f"{call.name}({call.arguments})" for call in sample.tool_calls)
    yield "Sources:", ", ".join(sample.sources or ())
