"""Streams the calls in a log file or directory (JSON Lines or a JSON array), and counts skipped records."""

import gzip
import io
import json
import re
import sqlite3
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TextIO

from stillsane.core.errors import CallError, StillsaneError
from stillsane.core.sample import Sample
from stillsane.logs.formats import (
    Entry,
    FragmentBuffer,
    RecordKind,
    join_fragments,
    parse_entry,
    unpack_record,
)
from stillsane.logs.records import (
    NO_PATHS,
    Record,
    RecordPaths,
    RecordSkippedError,
    SkipCounts,
    build_empty_path_error,
    build_malformed_error,
    build_no_answer_error,
    build_no_request_error,
    find_values,
)
from stillsane.logs.requests import LoggedRequest, read_request
from stillsane.logs.responses import find_response_key, read_answer, read_start_time

MAX_RECORD_CHARS = 32_000_000
_WINDOW_CHARS = 1 << 15
_GZIP_MAGIC = b"\x1f\x8b"
_LOG_NAME = re.compile(r"\.(jsonl?|ndjson|log|txt|gz)\b", re.IGNORECASE)
# Concatenated files contain byte order marks, and a crashed writer leaves NULs.
_BETWEEN_RECORDS = re.compile(r"[\s,\]\[\ufeff\0\x1a]*")
_REST_OF_LINE = re.compile(r"[^\n]*")
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
# If the window truncates a value, decoding fails within this many characters of the window's end.
_MAX_TOKEN_CHARS = 16
_DECODER = json.JSONDecoder()

PROGRESS_INTERVAL = 1000


def list_log_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.exists():
        raise StillsaneError(f"There is no log at {path}.", "Check the path.")
    if not path.is_dir():
        raise StillsaneError(f"{path} is not a file or a directory.", "Save the log to a file first.")
    files = [
        file
        for file in sorted(path.rglob("*"))
        if file.is_file()
        and _LOG_NAME.search(file.name)
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]
    if not files:
        raise StillsaneError(
            f"The directory {path} contains no log file.",
            "Logs are .jsonl, .json, .ndjson, .log, .txt or .gz files.",
        )
    return files


def read_records(path: Path) -> Iterator[tuple[int, Record | None]]:
    """Yield (line number, object) for each record, and (line number, None) for each unparsable line."""
    try:
        with path.open("rb") as file:
            data = _TruncatedGzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
            # A line can be truncated mid-character, so invalid UTF-8 is an error only in a complete record.
            with io.TextIOWrapper(data, "utf-8-sig", "surrogateescape") as text:
                yield from _Scanner(path, text).iter_records()
    except (gzip.BadGzipFile, zlib.error) as error:
        raise StillsaneError(f"{path} is a corrupt gzip file: {error}.", "Copy or export it again.") from None
    except OSError as error:
        raise StillsaneError(f"Cannot read {path}: {error.strerror}.", "Check its permissions.") from None


class _TruncatedGzipFile(gzip.GzipFile):
    """Tolerates a missing gzip trailer, as in a log that is still being written."""

    def read1(self, size: int = -1) -> bytes:
        try:
            return super().read1(size)
        except EOFError:
            return b""


class _Scanner:
    def __init__(self, path: Path, file: TextIO) -> None:
        self._path, self._file = path, file
        self._text, self._position, self._line = "", 0, 1

    def iter_records(self) -> Iterator[tuple[int, Record | None]]:
        while self._skip(_BETWEEN_RECORDS):
            line = self._line
            record = self._decode() if self._peek(1) == "{" else None
            yield line, record
            if record is None:
                self._skip(_REST_OF_LINE)

    def _decode(self) -> Record | None:
        size = _WINDOW_CHARS
        while True:
            window = self._peek(size)
            try:
                record, end = _DECODER.raw_decode(window)
            except json.JSONDecodeError as error:
                is_truncated = error.pos >= len(window) - _MAX_TOKEN_CHARS or error.msg.startswith(
                    "Unterminated"
                )
                if not is_truncated or len(window) < size:
                    return None
            except ValueError, RecursionError:
                return None
            else:
                if not window.isascii() and _UNDECODED_BYTE.search(window, 0, end):
                    raise self._build_error("The file is not UTF-8 text.", "Save it as UTF-8.")
                self._advance(self._position + end)
                return dict(record)
            if size == MAX_RECORD_CHARS:
                raise self._build_error(
                    f"One record is longer than the limit of {MAX_RECORD_CHARS:,} characters.",
                    "Export one request on each line, without attachments.",
                )
            size = min(size * 4, MAX_RECORD_CHARS)

    def _skip(self, pattern: re.Pattern[str]) -> bool:
        """Advance past `pattern`. Return False at end of file."""
        while self._peek(1):
            match = pattern.match(self._text, self._position)
            self._advance(match.end() if match else self._position)
            if self._position < len(self._text):
                return True
        return False

    def _peek(self, size: int) -> str:
        if self._position + size > len(self._text) and (chunk := self._file.read(max(size, _WINDOW_CHARS))):
            self._text, self._position = self._text[self._position :] + chunk, 0
        return self._text[self._position : self._position + size]

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _build_error(self, problem: str, fix: str) -> StillsaneError:
        return StillsaneError(f"{self._path}:{self._line}: {problem}", fix)


@dataclass(frozen=True)
class LoggedCall:
    # FILE:LINE of the record.
    location: str
    request: LoggedRequest
    record: Record
    paths: RecordPaths

    def get_answer(self) -> Sample | None:
        return None if isinstance(self.outcome, RecordSkippedError) else self.outcome[0]

    @property
    def has_finish_reason(self) -> bool:
        """Whether the log records a finish reason."""
        return not isinstance(self.outcome, RecordSkippedError) and self.outcome[1]

    @property
    def is_transcript(self) -> bool:
        return not self.paths.response and not find_response_key(self.record)

    @cached_property
    def outcome(self) -> tuple[Sample, bool] | RecordSkippedError:
        try:
            builder = read_answer(self.record, self.request, self.paths)
            answer = replace(builder.build_sample(), at=read_start_time(self.record))
            return answer, builder.finish is not None
        except RecordSkippedError as skipped:
            return skipped
        except CallError, RecursionError:
            return build_no_answer_error()


class Log:
    """Streamed from disk on each iteration. `on_read` gets the number of records read so far."""

    def __init__(
        self, path: Path, paths: RecordPaths = NO_PATHS, on_read: Callable[[int], None] | None = None
    ) -> None:
        self.path = path
        self._files = list_log_files(path)
        self._paths = paths
        self._on_read = on_read
        self._skipped = SkipCounts()
        self._excluded_kinds: set[RecordKind] = set()

    def iter_calls(self) -> Iterator[LoggedCall]:
        is_empty = True
        for record_kind in (RecordKind.CALL, RecordKind.PARENT):
            self._skipped, self._excluded_kinds = SkipCounts(), set()
            for location, record in self._iter_call_records(record_kind):
                with self._count_skips(location):
                    request = self._parse_request(record)
                    is_empty = False
                    yield LoggedCall(location, request, record, self._paths)
            if not is_empty:
                return
            if RecordKind.PARENT not in self._excluded_kinds:
                break
        if self._skipped:
            raise self._build_error("holds no request", self._skipped.select_fix())
        if self._excluded_kinds:
            fix = "Export the spans or generations of the model's calls."
            raise StillsaneError(f"{self.path} contains traces, but no model call.", fix)
        raise StillsaneError(f"{self.path} is empty.", "Give a log that holds requests.")

    def iter_answered_calls(self) -> Iterator[tuple[LoggedCall, Sample]]:
        answered_count = unreadable_count = 0
        for call in self.iter_calls():
            if isinstance(call.outcome, RecordSkippedError):
                self._skipped.add(call.outcome, call.location)
                unreadable_count += not call.outcome.is_routine
            else:
                answered_count += 1
                yield call, call.outcome[0]
        if not answered_count:
            raise self._build_error(
                "holds no answer", " ".join(self._skipped.list_fixes()) or build_no_answer_error().fix
            )
        # A verdict on a readable minority would be mistaken for a verdict on the whole log.
        if unreadable_count > answered_count:
            raise self._build_error("contains mostly unparsable answers", self._skipped.select_fix())

    def list_notes(self) -> list[str]:
        """Describe the records skipped in the most recent iteration."""
        parts = [f"{self.path}: {self._skipped.format_summary()}", *self._skipped.list_fixes()]
        return [" ".join(parts)] if self._skipped else []

    def _iter_call_records(self, record_kind: RecordKind) -> Iterator[tuple[str, Record]]:
        """Yield one (location, record) pair per call."""
        try:
            with closing(FragmentBuffer()) as buffer:
                for location, record in self._iter_records():
                    with self._count_skips(location):
                        entry = Entry(record) if self._paths.request else parse_entry(record)
                        if entry.kind != record_kind:
                            self._excluded_kinds.add(entry.kind)
                        elif entry.call_id:
                            buffer.add(entry.call_id, location, entry.record)
                        else:
                            yield location, entry.record
                for fragments in buffer.iter_by_call():
                    with self._count_skips(fragments[0][0]):
                        yield from join_fragments(fragments)
        except sqlite3.OperationalError as error:
            raise StillsaneError(
                f"Reading {self.path} needs a temporary file of about its size: {error}.",
                "Set TMPDIR to a writable directory with that much free space.",
            ) from None

    def _iter_records(self) -> Iterator[tuple[str, Record]]:
        count = 0
        for file in self._files:
            name = file.relative_to(self.path).as_posix() if file != self.path else file.name
            for line, record in read_records(file):
                count += 1
                if self._on_read and count % PROGRESS_INTERVAL == 0:
                    self._on_read(count)
                with self._count_skips(location := f"{name}:{line}"):
                    if record is None:
                        raise build_malformed_error()
                    yield from ((location, child) for child in unpack_record(record))

    def _parse_request(self, record: Record) -> LoggedRequest:
        if path := self._paths.request:
            request = read_request({"input": next(iter(find_values(record, path)), None)}, record)
        else:
            request = read_request(record)
        if request:
            return request
        raise build_empty_path_error("--request-path", record) if path else build_no_request_error()

    @contextmanager
    def _count_skips(self, location: str) -> Iterator[None]:
        try:
            yield
        except RecordSkippedError as skipped:
            self._skipped.add(skipped, location)
        except CallError, RecursionError:  # Nested too deeply to parse.
            self._skipped.add(build_malformed_error(), location)

    def _build_error(self, problem: str, fix: str) -> StillsaneError:
        return StillsaneError(f"{self.path} {problem}: {self._skipped.format_summary()}", fix)
