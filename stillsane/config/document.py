"""Reads files, and defines parsed values that keep their line number and source text."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stillsane.core.errors import StillsaneError

MAX_FILE_BYTES = 20_000_000

PathSegment = str | int

_NULLS = ("", "~", "null", "Null", "NULL")
_BOOLEANS = {"true": True, "True": True, "TRUE": True, "false": False, "False": False, "FALSE": False}
_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,99})")
_DECIMAL = re.compile(r"-?((0|[1-9][0-9]{0,99})(\.[0-9]+)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


class ConfigError(StillsaneError):
    def __init__(self, path: Path, line: int, problem: str, fix: str, *, where: str = "") -> None:
        super().__init__(f"{where or f'{path}, line {line}'}: {problem}", fix)
        self.cause = problem
        self.path = path
        self.line = line


class Unquoted(str):
    """A plain YAML scalar. The type of its field determines whether `404` or `no` is a string."""

    def as_json(self) -> Any:
        """Convert JSON literals only, so `no`, `007` and dates remain strings."""
        if self in _NULLS:
            return None
        if _INTEGER.fullmatch(self):
            return int(self)
        if _DECIMAL.fullmatch(self) and math.isfinite(float(self)):
            return float(self)
        return _BOOLEANS.get(self, str(self))


class LinedDict(dict[str, Any]):
    def __init__(self) -> None:
        self.lines: dict[PathSegment, int] = {}


class LinedList(list[Any]):
    def __init__(self) -> None:
        self.lines: dict[PathSegment, int] = {}


def is_null(value: object) -> bool:
    return value is None or (isinstance(value, Unquoted) and value in _NULLS)


def find_line(document: Any, segments: Iterable[PathSegment], line: int = 1) -> int:
    """Return the line of the deepest value on the path. Segments absent from `document` are skipped."""
    for segment in segments:
        if isinstance(document, LinedDict | LinedList) and segment in document.lines:
            line, document = document.lines[segment], document[segment]  # type: ignore[index]
    return line


def detect_paste_error(path: Path, text: str, line: int) -> ConfigError | None:
    """Return an error for a Markdown fence or a no-break space on `line` or the line before it."""
    preceding_lines = list(enumerate(text.split("\n", line)[:line], start=1))[-2:]
    for number, content in reversed(preceding_lines):
        if content.startswith("```"):
            return ConfigError(path, number, "This is a Markdown fence.", "Remove the lines with backticks.")
        if re.match(r"[ -]*([\w<-]+:)?\u00a0", content):
            return ConfigError(path, number, "This line contains a no-break space.", "Retype its spaces.")
    return None


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise StillsaneError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from None
    if len(data) > MAX_FILE_BYTES:
        raise StillsaneError(
            f"{path} is larger than the limit of {MAX_FILE_BYTES // 1_000_000} MB.",
            "Check that it is the right file, or make it smaller.",
        )
    return data


def read_text(path: Path, *, save_as: str = "UTF-8") -> str:
    data = read_bytes(path)
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(path, line, "The file is not UTF-8 text.", f"Save it as {save_as}.") from None


class ConfigValueError(StillsaneError, ValueError):
    """`at` is the path from the validated value to the invalid part, used to find its line."""

    def __init__(self, problem: str, fix: str, *at: PathSegment) -> None:
        super().__init__(problem, fix)
        self.at = at


# The magic bytes of the media types that all model APIs accept.
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF.{4}WEBP",
    "application/pdf": rb"(\xef\xbb\xbf)?\s*%PDF-",
}


@dataclass(frozen=True)
class Attachment:
    name: str
    media_type: str
    data: bytes = field(repr=False)
    sha256: str


def detect_media_type(data: bytes) -> str | None:
    return next((name for name, start in _SIGNATURES.items() if re.match(start, data, re.DOTALL)), None)
