"""Decodes streamed bytes into events, and detects the format of a stream."""

import json
import re
import struct
from codecs import BOM_UTF8
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from stillsane.core.errors import CallError, Cause, build_size_error, build_truncation_error
from stillsane.core.json_values import MAX_STREAM_LINES, check_size, get_text, parse_json_or_text

_SSE_FIELD = re.compile(r"(data|event|id|retry|message)?(:|$)")
_DATA_STREAM_PART = re.compile(r'[0-9a-k]:["{\[]')
_DETECTION_LINE_COUNT = 20


@dataclass(frozen=True)
class StreamEvent:
    data: str
    name: str = ""
    # The stream ended before the event's line did, so `data` may be incomplete.
    is_unterminated: bool = False


class StreamDecoder(Protocol):
    def consume(self, chunk: bytes) -> list[StreamEvent]: ...

    def close(self) -> list[StreamEvent]: ...


class LineDecoder:
    """Splits bytes, not text: `str.splitlines` also splits at U+2028, which JSON leaves unescaped."""

    def __init__(self) -> None:
        self._pending = bytearray()
        self._after_cr = False
        self._count = 0

    def consume(self, chunk: bytes) -> list[str]:
        if not chunk:
            return []
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        lines = []
        for segment in chunk.splitlines(keepends=True):
            self._pending += segment
            check_size(len(self._pending))
            if segment.endswith((b"\n", b"\r")):
                lines.append(self.flush())
        self._count += len(lines)
        if self._count > MAX_STREAM_LINES:
            raise build_size_error(f"{MAX_STREAM_LINES:,} lines")
        return lines

    def flush(self) -> str:
        line = self._pending.rstrip(b"\r\n").removeprefix(BOM_UTF8).decode(errors="replace")
        self._pending.clear()
        return line


class JsonLines:
    def __init__(self) -> None:
        self._lines = LineDecoder()

    def consume(self, chunk: bytes) -> list[StreamEvent]:
        return [StreamEvent(line) for line in self._lines.consume(chunk) if line.strip()]

    def close(self) -> list[StreamEvent]:
        last_line = self._lines.flush()
        return [StreamEvent(last_line, is_unterminated=True)] if last_line.strip() else []


class ServerSentEvents:
    def __init__(self) -> None:
        self._lines = LineDecoder()
        self._name = ""
        self._data: list[str] = []
        self._size = 0

    def consume(self, chunk: bytes) -> list[StreamEvent]:
        events = []
        for line in self._lines.consume(chunk):
            if line:
                self._read_field(line)
            else:
                events += self._dispatch_event()
        return events

    def close(self) -> list[StreamEvent]:
        """Hand-written servers often leave out the last blank line."""
        last_line = self._lines.flush()
        self._read_field(last_line)
        return self._dispatch_event(is_unterminated=bool(last_line))

    def _read_field(self, line: str) -> None:
        field, _, value = line.partition(":")
        if field == "event":
            self._name = value.strip()
        elif field == "data":
            self._data.append(value.removeprefix(" "))
            self._size += len(line)
            check_size(self._size)

    def _dispatch_event(self, *, is_unterminated: bool = False) -> list[StreamEvent]:
        events = [StreamEvent("\n".join(self._data), self._name, is_unterminated)] if self._data else []
        self._name, self._data, self._size = "", [], 0
        return events


class DataStreamParts:
    """Translates the `CODE:JSON` lines of AI SDK 4 into the UI message events of later versions."""

    def __init__(self) -> None:
        self._lines = JsonLines()
        self._codes: set[str] = set()

    def consume(self, chunk: bytes) -> list[StreamEvent]:
        return [self._translate_line(line) for line in self._lines.consume(chunk)]

    def close(self) -> list[StreamEvent]:
        events = [self._translate_line(line) for line in self._lines.close()]
        # The SDK's LangChain and LlamaIndex adapters send text parts only, and no finish part.
        is_complete = "0" in self._codes and "f" not in self._codes
        return [*events, StreamEvent(json.dumps({"type": "finish" if is_complete else "close"}))]

    def _translate_line(self, line: StreamEvent) -> StreamEvent:
        code, _, payload = line.data.partition(":")
        value = parse_json_or_text(payload)
        if value is payload:
            raise build_truncation_error(line.data)
        fields = value if isinstance(value, dict) else {}
        self._codes.add(code)
        event = {
            "0": {"type": "text-delta", "delta": value},
            "3": {"type": "error", "errorText": value},
            "9": fields | {"type": "tool-input-available", "input": fields.get("args")},
            "a": fields | {"type": "tool-output-available"},
            "d": fields | {"type": "finish"},
            "h": {"type": "source-url", "url": get_text(fields, "url", "title", "id")},
        }.get(code, {"type": "data", "data": value})
        return StreamEvent(json.dumps(event))


class AwsEvents:
    def __init__(self) -> None:
        from botocore.eventstream import EventStreamBuffer

        self._frames = EventStreamBuffer()
        self._pending_bytes = 0
        self._count = 0

    def consume(self, chunk: bytes) -> list[StreamEvent]:
        from botocore.eventstream import ParserError

        self._frames.add_data(chunk)
        try:
            frames = list(self._frames)
        except ParserError, struct.error, KeyError, ValueError:
            raise CallError(
                Cause.TRANSIENT,
                "The response's AWS event stream is corrupt.",
                "Look for a proxy that rewrites responses, or remove `stream`.",
            ) from None
        self._pending_bytes += len(chunk) - sum(frame.prelude.total_length for frame in frames)
        check_size(self._pending_bytes)
        self._count += len(frames)
        if self._count > MAX_STREAM_LINES:
            raise build_size_error(f"{MAX_STREAM_LINES:,} events")
        return [_build_aws_event(frame.headers, frame.payload) for frame in frames]

    def close(self) -> list[StreamEvent]:
        return []


def _build_aws_event(headers: dict[str, object], payload: bytes) -> StreamEvent:
    name = headers.get(":event-type") or headers.get(":exception-type") or "error"
    return StreamEvent(
        payload.decode(errors="replace") or str(headers.get(":error-message", "{}")), str(name)
    )


STREAM_DECODERS: dict[str, type[StreamDecoder]] = {
    "sse": ServerSentEvents,
    "ndjson": JsonLines,
    "data-stream": DataStreamParts,
    "aws": AwsEvents,
}


def get_declared_format(headers: Mapping[str, str], configured_format: str | None = None) -> str | None:
    """Return the key in `STREAM_DECODERS` that the response's headers or the config declare."""
    content_type = headers.get("content-type", "").lower()
    if "amazon.eventstream" in content_type:
        return "aws"
    if "x-vercel-ai-data-stream" in headers:
        return "data-stream"
    if configured_format:
        return configured_format
    if re.search("ndjson|jsonl", content_type):
        return "ndjson"
    return "sse" if "event-stream" in content_type else None


def detect_body_format(text: str) -> str | None:
    """Return the key in `STREAM_DECODERS` for a stream that was served under another content type."""
    head = text.split("\n", _DETECTION_LINE_COUNT)[:_DETECTION_LINE_COUNT]
    if not (lines := [line.strip() for line in head if line.strip()]):
        return None
    if all(map(_DATA_STREAM_PART.match, lines)):
        return "data-stream"
    has_event = any(line.startswith("data:") for line in lines) and re.search(r"\n\r?\n", text)
    if has_event and all(map(_SSE_FIELD.match, lines)):
        return "sse"
    is_objects = len(lines) > 1 and all(line.startswith("{") for line in lines)
    return "ndjson" if is_objects and isinstance(parse_json_or_text(lines[0]), dict) else None
