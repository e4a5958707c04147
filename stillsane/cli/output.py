"""The CLI's output. Results go to stdout, and everything else to stderr."""

import io
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from stillsane.core.errors import EXIT_ERROR, StillsaneError, to_stillsane_error
from stillsane.render.escaping import to_printable
from stillsane.render.exports import EXPORTS

if TYPE_CHECKING:
    from pydantic import BaseModel

    from stillsane.cli.options import Format
    from stillsane.core.progress import Progress
    from stillsane.core.report import Report
    from stillsane.render.document import Document
    from stillsane.render.timeline import Timeline

MAX_WIDTH = 120

_redact: Callable[[str], str] = str


def show_report(
    report: Report,
    output_format: Format,
    timeline: Timeline | None = None,
    export_paths: Mapping[str, Path] = {},
) -> int:
    """Print and export `report`, and return the exit code."""
    if output_format.json:
        show_json(report)
    elif output_format.markdown:
        from stillsane.render.markdown import render_markdown

        write(render_markdown(report, verbose=output_format.verbose))
    else:
        from stillsane.render.terminal import render_terminal

        write(
            render_terminal(report, verbose=output_format.verbose, colour=_has_colour(), width=_get_width())
        )
    files = {path: EXPORTS[name].render(report) for name, path in export_paths.items()}
    if output_format.html:
        from stillsane.render.html import render_html

        files[output_format.html] = render_html(report, timeline)
    return report.exit_code if write_files(files) else report.exit_code or EXIT_ERROR


def show_document(document: Document, *, verbose: bool = False) -> None:
    from stillsane.render.terminal import render_document

    write(render_document(document, verbose=verbose, colour=_has_colour(), width=_get_width()))


def show_json(result: BaseModel) -> None:
    from stillsane.render.json import render_json

    write(render_json(result))


def show_error(error: StillsaneError, *, as_json: bool) -> None:
    if as_json:
        from stillsane.core.policy import build_error_report

        show_json(build_error_report(error))
    else:
        warn(f"Error: {error.problem}\nFix: {error.fix}")


def write(text: str) -> None:
    _write_stream(sys.stdout, _redact(text))


def warn(text: str) -> None:
    _write_stream(sys.stderr, f"{to_printable(_redact(text))}\n")


def write_file(path: Path, text: str) -> None:
    """Write atomically where possible, since a metrics collector may read `path` at any time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    data = _redact(text).encode(errors="backslashreplace")
    temporary_path = path.with_name(f".{os.getpid()}.tmp")
    # A link, a device or a mounted file cannot be replaced, only written to.
    is_regular_file = (
        not path.is_symlink() and (path.is_file() or not path.exists()) and not os.path.ismount(path)
    )
    if not (is_regular_file and os.access(path.parent, os.W_OK)):
        path.write_bytes(data)
        return
    try:
        temporary_path.write_bytes(data)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_files(files: Mapping[Path, str]) -> bool:
    """Return True if all were written. A failure is reported, and the other files are still written."""
    failure_count = 0
    for path, text in files.items():
        try:
            write_file(path, text)
        except OSError as error:
            warn(f"{path} was not written. {to_stillsane_error(error)}")
            failure_count += 1
    return not failure_count


def set_redactor(redact: Callable[[str], str]) -> None:
    """Redact all later output. Samples are already redacted; this covers tracebacks and error messages."""
    global _redact
    _redact = redact


def use_utf8() -> None:
    """Make the output's encoding and newlines independent of the locale."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")


@contextmanager
def show_progress(description: str) -> Iterator[Progress | None]:
    """Yield None unless stderr is a terminal. Pauses are reported in either case."""
    from stillsane.core.progress import forward_log_messages

    with forward_log_messages(warn):
        if not sys.stderr.isatty():
            yield None
            return
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

        columns = (description, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(description, total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)


def _write_stream(stream: TextIO, text: str) -> None:
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        # Python flushes again at exit, and would fail again with an exit code of its own.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        # A reader that closes the pipe early, such as `head`, must not change the exit code.
        if stream is sys.stdout and not isinstance(error, BrokenPipeError):
            raise


def _has_colour() -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    return bool(os.environ.get("FORCE_COLOR")) or (sys.stdout.isatty() and os.environ.get("TERM") != "dumb")


def _get_width() -> int:
    return min(shutil.get_terminal_size().columns, MAX_WIDTH) if sys.stdout.isatty() else 100
