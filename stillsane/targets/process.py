"""Calls a target that is a program: a `command`, or Claude Code."""

import asyncio
import os
import shlex
import shutil
import signal
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from stillsane.config.schema.probe import Probe
from stillsane.config.schema.target import ClaudeCodeTarget, CommandTarget
from stillsane.core.errors import CallError, Cause
from stillsane.core.json_values import MAX_RESPONSE_BYTES, check_size
from stillsane.core.process import get_user_environment
from stillsane.core.sample import Sample
from stillsane.targets.app.readers import AppReader
from stillsane.targets.base import build_history, encode_json
from stillsane.targets.client import FetchSample
from stillsane.targets.http_errors import ContentBlockedError
from stillsane.targets.providers import claude_code
from stillsane.targets.providers.openai_chat import build_message, build_messages
from stillsane.targets.response_builder import SampleBuilder
from stillsane.targets.templates import serialize_attachment

_QUOTED_CHARS = 250


class ProcessClient:
    # Low, because each call starts a process.
    concurrency = (2, 4)
    base_url: str | None = None

    def __init__(self, target: ClaudeCodeTarget | CommandTarget) -> None:
        self._target = target

    @asynccontextmanager
    async def open_session(self, probe: Probe, notes: list[str]) -> AsyncIterator[FetchSample]:
        target = self._target
        yield (
            lambda _: (
                _run_command(target, probe)
                if isinstance(target, CommandTarget)
                else _run_claude(target, probe)
            )
        )

    async def close(self) -> None:
        """No process outlives its call."""


async def _run_command(target: CommandTarget, probe: Probe) -> Sample:
    fix = "Correct the target's `command`. It runs in the config's directory, with no shell."
    # Python would otherwise print in the encoding of the locale.
    environment = {"PYTHONIOENCODING": "utf-8", **get_user_environment()}
    process = await _start_process(target.command, target.config_directory, environment, fix)
    return _read_command_result(target, *await _collect_output(process, _build_stdin(target, probe)))


def _build_stdin(target: CommandTarget, probe: Probe) -> bytes:
    parts = {"id", "prompt", "system", "tools", "tool_choice", "response_format"}
    document = probe.model_dump(include=parts) | {
        "model": target.model,
        "turns": [build_message(turn) for turn in build_history(probe)],
        "messages": build_messages(probe),
        "attachments": [serialize_attachment(file) for file in probe.files],
    }
    return encode_json(document) + b"\n"


def _read_command_result(target: CommandTarget, exit_code: int, output: str, errors: str) -> Sample:
    if exit_code or not output.strip():
        raise CallError(
            Cause.TRANSIENT,
            f"The command ended with exit code {exit_code}." if exit_code else "The command printed nothing.",
            """Try it in the config's directory, with `echo '{"prompt": "Hello"}' |` before it.""",
            quote=_get_last_lines(errors.strip() or output.strip()),
        )
    builder = SampleBuilder()
    try:
        AppReader(target, builder).read_body(output.rstrip("\r\n"))
    except ContentBlockedError as blocked:
        blocked.apply_to(builder)
    builder.set_fields(raw=output if target.store_raw else None)
    return builder.build_sample()


def _get_last_lines(text: str) -> str:
    """A traceback ends with its cause. Lines stay whole, since part of a secret would not be redacted."""
    start = text.find("\n", len(text) - _QUOTED_CHARS) if len(text) > _QUOTED_CHARS else 0
    return text[start if start >= 0 else text.rfind("\n") + 1 :]


async def _run_claude(target: ClaudeCodeTarget, probe: Probe) -> Sample:
    fix = "Install Claude Code, or set `claude_command` to its path."
    # With this variable set, `claude` assumes that it is nested in another session.
    environment = {name: value for name, value in get_user_environment().items() if name != "CLAUDECODE"}
    program, *options = _split_command(target.claude_command)
    if resolved_path := shutil.which(os.path.expanduser(program)):  # noqa: PTH111 (never raises)
        program = str(Path(resolved_path).absolute())
    # An empty directory, so that no project's files or instructions affect the answer.
    with TemporaryDirectory(prefix="stillsane-", ignore_cleanup_errors=True) as directory:
        arguments = [program, *options, *claude_code.build_arguments(target, probe)]
        process = await _start_process(arguments, Path(directory), environment, fix)
        _, stdout, stderr = await _collect_output(process, probe.prompt.encode(errors="replace"))
    return claude_code.read_result(stdout, stderr, keep_raw=target.store_raw)


def _split_command(line: str) -> list[str]:
    with suppress(ValueError):
        return [line] if shutil.which(line) else shlex.split(line)
    return [line]


async def _start_process(
    arguments: list[str], directory: Path, environment: dict[str, str], fix: str
) -> Process:
    try:
        return await asyncio.create_subprocess_exec(
            *arguments,
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            cwd=directory,
            env=environment,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        raise CallError(
            Cause.DENIED if isinstance(error, FileNotFoundError | PermissionError) else Cause.REJECTED,
            f"Could not run `{arguments[0]}`: {getattr(error, 'strerror', error)}.",
            fix,
        ) from None


async def _collect_output(process: Process, stdin: bytes) -> tuple[int, str, str]:
    """Return the exit code, stdout and stderr."""
    try:
        stdout, stderr, _ = await asyncio.gather(
            _read_stdout(process.stdout), _read_stderr(process.stderr), _write_stdin(process.stdin, stdin)
        )
        return await process.wait(), stdout, stderr
    finally:
        await _kill_process_group(process)


async def _read_stdout(stream: asyncio.StreamReader | None) -> str:
    content = bytearray()
    while stream and (chunk := await stream.read(65_536)):
        content += chunk
        check_size(len(content))
    return content.decode("utf-8-sig", "replace")


async def _read_stderr(stream: asyncio.StreamReader | None) -> str:
    """Keep only the tail, so that verbose logging does not fail the call."""
    content = bytearray()
    while stream and (chunk := await stream.read(65_536)):
        content += chunk
        del content[:-MAX_RESPONSE_BYTES]
    return content.decode(errors="replace")


async def _write_stdin(stream: asyncio.StreamWriter | None, stdin: bytes) -> None:
    if stream:
        with suppress(ConnectionError):
            stream.write(stdin)
            await stream.drain()
        stream.close()


async def _kill_process_group(process: Process) -> None:
    with suppress(ProcessLookupError, PermissionError):
        if os.name == "posix":
            os.killpg(process.pid, signal.SIGKILL)
        else:
            process.kill()
    # Unread output keeps the pipes open, which would block `wait`.
    with suppress(TimeoutError):
        await asyncio.wait_for(process.wait(), 1)
