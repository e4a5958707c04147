"""Writes to the runner: the log, workflow commands, outputs and the job summary."""

import traceback
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from stillsane.core.errors import to_stillsane_error
from stillsane.render.escaping import to_printable

Severity = Literal["notice", "warning", "error"]

# GitHub discards a summary above 1 MiB. The remainder is reserved for warnings.
MAX_SUMMARY_BYTES = 1_000_000
MAX_MESSAGE_CHARS = 1_000


class Runner:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        # Replaced after the config is loaded and its secrets are known.
        self.redact: Callable[[str], str] = str
        self.warnings: list[str] = []

    def log(self, text: str) -> None:
        """`text` must come from a renderer, which escapes workflow commands."""
        print(self.redact(text), flush=True)

    def log_traceback(self, error: Exception) -> None:
        if self._environ.get("STILLSANE_TRACEBACK"):
            self.log(to_printable("".join(traceback.format_exception(error))))

    def annotate(self, severity: Severity, message: str, **properties: str | int) -> None:
        formatted = ",".join(f"{name}={_escape_property(str(value))}" for name, value in properties.items())
        command = f"{severity} {formatted}".rstrip()
        print(f"::{command}::{_escape(self.redact(message)[:MAX_MESSAGE_CHARS])}", flush=True)

    def warn(self, *messages: str) -> None:
        """Emit each distinct message once, as an annotation and below the summary."""
        for message in (self.redact(message)[:MAX_MESSAGE_CHARS] for message in messages):
            if message not in self.warnings:
                self.warnings.append(message)
                self.annotate("warning", message)

    @contextmanager
    def warn_on_failure(self) -> Iterator[None]:
        """Turn an exception into a warning, so that a publishing failure cannot change the verdict."""
        try:
            yield
        except Exception as error:
            self.log_traceback(error)
            self.warn(str(to_stillsane_error(error)))

    def set_output(self, name: str, value: object) -> None:
        delimiter = uuid.uuid4().hex
        self._append("GITHUB_OUTPUT", f"{name}<<{delimiter}\n{value}\n{delimiter}\n")

    def append_summary(self, markdown: str) -> None:
        self._append("GITHUB_STEP_SUMMARY", self.redact(markdown).rstrip("\n") + "\n\n")

    def _append(self, variable: str, text: str) -> None:
        if path := self._environ.get(variable):
            with self.warn_on_failure(), Path(path).open("a", encoding="utf-8") as file:
                file.write(text)


def _escape(text: str) -> str:
    return to_printable(text).replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _escape_property(text: str) -> str:
    return _escape(text).replace(":", "%3A").replace(",", "%2C")
