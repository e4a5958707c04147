"""Reads an application's response with the target's paths, from a whole body or from events."""

import re
from typing import Any

from stillsane.config.schema.target import CommandTarget, ReplyPaths
from stillsane.core.errors import CallError, Cause, build_truncation_error
from stillsane.core.json_values import (
    get_amount,
    get_count,
    get_text,
    parse_json,
    parse_json_or_text,
    read_path,
    to_text,
)
from stillsane.targets.app import job_status
from stillsane.targets.app.paths import (
    Likelihood,
    build_missing_answer_error,
    drop_repeated_chunks,
    find_candidates,
    find_stable_sources_path,
    format_shapes,
    get_event_kind,
)
from stillsane.targets.app.trajectories import extract_sources, find_tool_error, read_trajectory
from stillsane.targets.base import Reader
from stillsane.targets.http_errors import raise_if_error
from stillsane.targets.response_builder import SampleBuilder
from stillsane.targets.streaming import StreamEvent, detect_body_format

# Fields in which applications forward a provider's finish reason, so that truncation needs no path.
_FINISH_PATHS = ("finish_reason", "finishReason", "stop_reason", "done_reason", "choices.0.finish_reason")
_TEXT_EVENTS = ("", "message", "token", "text", "delta", "chunk", "content", "answer", "data")
_END_EVENTS = {"end", "done", "message_end"}
# Dify sends these when moderation replaces the answer so far.
_REPLACE_EVENTS = {"replace", "message_replace", "text_replace"}
_EVENT_FILTER = re.compile(r"^\$?\[(event|type)=[^\]]*\]\.")
_MAX_EXAMPLE_COUNT = 200
_MAX_EXAMPLE_CHARS = 10_000


class AppReader(Reader):
    # False for a protocol whose text events are known to be deltas.
    may_repeat_answer = True

    def __init__(self, target: ReplyPaths, builder: SampleBuilder) -> None:
        super().__init__(builder)
        self.target = target
        self._has_match = False
        self._has_end_event = False
        # True from an event that implies a finish event until that event arrives.
        self._expects_finish = False
        self._example_events: list[Any] = []
        # The kind of event that each of `builder.chunks` came from.
        self._chunk_kinds: list[str] = []
        self._unmatched_paths = {
            key: path for key in ReplyPaths.model_fields if (path := getattr(target, key))
        }
        self._unmatched_paths.pop("response_path", None)
        if target.sources_path:
            builder.sources = []

    def read_body(self, text: str) -> None:
        document, path = parse_json_or_text(text), self.target.response_path
        if document is text and path:
            raise self._build_non_json_error(text)
        raise_if_error(document)
        self._read_paths(document, path)
        job_status.raise_if_job_acknowledgement(document, path, has_answer=self.builder.has_output)
        if not path:
            self.builder.add_text(document if isinstance(document, str) else text)
        elif not self._has_answer():
            raise build_missing_answer_error(path, [document])
        self._record_unmatched_paths([document])

    def read_event(self, event: StreamEvent) -> None:
        document, builder, path = parse_event(event), self.builder, self.target.response_path
        raise_if_error(document)
        names = {to_text(document["event"]), to_text(document.get("type"))}
        if isinstance(data := document.get("data"), str) and data.strip() == "[DONE]":
            self._has_end_event = True
            builder.set_finish("abort" if "abort" in names else "stop")
            return
        self._has_end_event |= bool(names & _END_EVENTS)
        if len(self._example_events) < _MAX_EXAMPLE_COUNT and len(event.data) < _MAX_EXAMPLE_CHARS:
            self._example_events.append(document)
        if (
            names & _REPLACE_EVENTS
            and path
            and read_path(document, unfiltered := _EVENT_FILTER.sub("", path))
        ):
            path, builder.chunks, self._chunk_kinds = unfiltered, [], []
        self._read_paths(document, path)
        self._read_protocol_event(event, document)
        if new_chunk_count := len(builder.chunks) - len(self._chunk_kinds):
            self._chunk_kinds += [get_event_kind(document)] * new_chunk_count

        if end_flags := read_path(document, "done") + read_path(document, "choices.0.finish_reason"):
            self._expects_finish = not any(end_flags)

    def finish_stream(self) -> None:
        builder, events = self.builder, self._example_events
        if (self._expects_finish and builder.finish is None) or not (events or self._has_answer()):
            raise build_truncation_error("".join(builder.chunks))
        if not self._has_answer():
            has_other_text = any(
                candidate.likelihood is Likelihood.ANSWER
                for candidate in find_candidates(events, is_stream=True)
            )
            if has_other_text or not self._has_end_event:
                raise build_missing_answer_error(self.target.response_path, events, is_stream=True)
            # The answer is empty. `baseline` refuses a path that matches in none of the responses.
            self._unmatched_paths["response_path"] = ""
        if self.may_repeat_answer:
            builder.chunks = drop_repeated_chunks(list(zip(self._chunk_kinds, builder.chunks, strict=True)))
        self._record_unmatched_paths(events)

    def _build_non_json_error(self, text: str) -> CallError:
        if isinstance(self.target, CommandTarget):
            fix = "If it prints plain text, remove `response_path`. Print its logs to standard error."
        elif detect_body_format(text) == "ndjson":
            problem = "The response has one JSON object on each line, and `stream` is not `ndjson`."
            return CallError(Cause.REJECTED, problem, "Set `stream: ndjson`.", quote=text)
        else:
            fix = "If the app answers in plain text, remove `response_path`. If it streams, set `stream`."
        if text.lstrip().startswith(("{", "[")):
            return build_truncation_error(text)
        problem = f"The response is not JSON, so `response_path: {self.target.response_path}` cannot be read."
        return CallError(Cause.REJECTED, problem, fix, quote=text)

    def _record_unmatched_paths(self, documents: list[Any]) -> None:
        if self._unmatched_paths:
            self.builder.set_fields(
                unfound_paths=tuple(self._unmatched_paths), reply_shape=format_shapes(documents)
            )

    def _has_answer(self) -> bool:
        return self._has_match or self.builder.has_output or self.builder.finish not in (None, "complete")

    def _read_protocol_event(self, event: StreamEvent, document: dict[str, Any]) -> None:
        """Without `response_path`, the events that contain plain text are the answer."""
        is_text = document["event"] in _TEXT_EVENTS and document.keys() == {"event", "data"}
        if is_text and not self.target.response_path:
            self._has_match = True
            self.builder.add_text(document["data"] if isinstance(document["data"], str) else event.data)

    def _read_paths(self, document: Any, response_path: str | None) -> None:
        target, builder = self.target, self.builder
        for answer in _find_matches(document, response_path):
            self._has_match = True
            builder.add_content(answer if _is_content_parts(answer) else to_text(answer))
        self._unmatched_paths = {
            key: path for key, path in self._unmatched_paths.items() if not _has_path(document, path)
        }
        read_trajectory(_find_matches(document, target.tool_calls_path), builder)
        sources = list(extract_sources(_find_matches(document, target.sources_path)))
        for source in sources:
            builder.add_source(source)
        if sources and target.sources_path:
            builder.set_fields(
                stable_sources_path=find_stable_sources_path(document, target.sources_path, sources)
            )
        builder.set_finish(get_text(document, *_FINISH_PATHS))
        builder.set_fields(
            model_id=get_text(document, target.model_path),
            prompt_tokens=get_count(document, target.prompt_tokens_path),
            completion_tokens=get_count(document, target.completion_tokens_path),
            cost_usd=get_amount(document, target.cost_path),
        )


class VercelReader(AppReader):
    """The UI message stream of Vercel's AI SDK, which needs no paths for text, tool calls or sources."""

    may_repeat_answer = False
    # The numbers of chunks and calls at the start of the current step.
    _step_start = (0, 0)

    def _read_protocol_event(self, event: StreamEvent, document: dict[str, Any]) -> None:
        target, builder = self.target, self.builder
        self._has_match = self._expects_finish = True
        call_id = get_text(document, "toolCallId")
        match document.get("type"):
            case "text-delta" if not target.response_path:
                builder.add_text(get_text(document, "delta"))
            case "tool-input-available" if not target.tool_calls_path:
                builder.add_call(get_text(document, "toolName"), get_text(document, "input"), call_id=call_id)
            case "tool-input-error" if not target.tool_calls_path:
                builder.add_call(
                    get_text(document, "toolName"), get_text(document, "input")
                ).error = find_tool_error(document)
            case "tool-output-available" | "tool-output-error" if error := find_tool_error(document):
                builder.fail_call(call_id, error)
            case "source-url" | "source-document" if not target.sources_path:
                builder.add_source(get_text(document, "url", "filename", "title", "sourceId"))
            case "start-step":
                self._step_start = (len(builder.chunks), len(builder.calls))
            case "reset-step":
                chunk_count, call_count = self._step_start
                del builder.chunks[chunk_count:]
                while len(builder.calls) > call_count:
                    builder.calls.popitem()
            case "abort":
                builder.set_finish("abort")
            case "finish":
                builder.set_fields(
                    prompt_tokens=get_count(document, "usage.promptTokens"),
                    completion_tokens=get_count(document, "usage.completionTokens"),
                )
                builder.set_finish("stop")


def _find_matches(document: Any, path: str | None) -> list[Any]:
    return read_path(document, path) if path else []


def _has_path(document: Any, path: str) -> bool:
    """Return True if `path` matches, or if its wildcard is applied to an empty list."""
    return bool(read_path(document, path)) or [] in read_path(
        document, re.split(r"\.?(?:\*|\[\*?\])", path)[0] or "$"
    )


def _is_content_parts(answer: Any) -> bool:
    """Return True for a list of typed content parts, and False for a list that is itself the answer."""
    return (
        isinstance(answer, list)
        and all(isinstance(part, dict) and "type" in part for part in answer)
        and any(part["type"] in ("text", "output_text", "tool_use", "thinking", "refusal") for part in answer)
    )


def parse_event(event: StreamEvent) -> dict[str, Any]:
    """Return the payload's fields and the event's name as `event`. A payload of another type is `data`."""
    data: Any = event.data
    if event.data.lstrip().startswith(("{", "[", '"')):
        try:
            data = parse_json(event.data)
        except ValueError:
            if event.is_unterminated:
                raise build_truncation_error(event.data) from None
    return {"event": event.name, **(data if isinstance(data, dict) and data else {"data": data})}
