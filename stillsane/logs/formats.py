"""Detects which tool wrote a record, unpacks nested records, and joins the fragments of each call."""

import pickle
import sqlite3
from collections.abc import Iterator
from enum import IntEnum
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from stillsane.core.json_values import to_text
from stillsane.logs import spans
from stillsane.logs.records import Record, RecordSkippedError, as_dict, as_dicts, decode_json_text, get_first
from stillsane.logs.requests import has_request

# OTLP JSON nests spans and log records in these lists. `data` is a page of Langfuse's API, and
# `observations` one of its traces.
_NESTED_LIST_KEYS = (
    *("resourceSpans", "scopeSpans", "spans"),
    *("resourceLogs", "scopeLogs", "logRecords"),
    *("data", "observations"),
)
_NOT_GENERATIONS = (
    *("SPAN", "EVENT", "AGENT", "TOOL", "CHAIN"),
    *("RETRIEVER", "EVALUATOR", "EMBEDDING", "GUARDRAIL"),
)
_AGENT_OPERATIONS = ("invoke_agent", "invoke_workflow")
_NOT_MODEL_OPERATIONS = ("create_agent", "execute_tool", "embeddings", "retrieval")
_BATCH_OUTPUT_KEYS = {"id", "custom_id", "response", "result", "error"}

# For each unsupported tool: its name, the keys that identify it, and how to get a supported log.
_UNSUPPORTED_FORMATS = (
    (
        "LangSmith",
        {"run_type", "langsmith.span.kind"},
        "Trace the app with `openinference-instrumentation-langchain`",
    ),
    (
        "MLflow",
        {"mlflow.spanType", "mlflow.spanInputs", "mlflow.traceRequestId"},
        "Set `MLFLOW_ENABLE_OTEL_GENAI_SEMCONV=true`",
    ),
    (
        "Vercel's AI SDK 6 or older",
        {"ai.operationId", "ai.prompt.messages"},
        "Use `@ai-sdk/otel` with version 7",
    ),
    (
        "OpenLLMetry's `gen_ai.prompt`",
        {"gen_ai.prompt", "gen_ai.prompt.0.role", "gen_ai.prompt.0.content"},
        "Use an instrumentation that writes `gen_ai.input.messages` or OpenInference",
    ),
    ("W&B Weave", {"op_name"}, "Trace the app with OpenInference's instrumentation for its SDK"),
)
_SELECT_BY_CALL = """
    SELECT head.rowid, fragment.data FROM fragments AS head CROSS JOIN fragments AS fragment USING (call_id)
    WHERE head.rowid = (SELECT min(rowid) FROM fragments WHERE call_id = head.call_id)
    ORDER BY head.rowid, fragment.rowid
"""


class RecordKind(IntEnum):
    CALL = 0
    # An agent run or a trace. It duplicates its child calls, so it is read only if the log has no calls.
    PARENT = 1
    OTHER = 2


class Entry(NamedTuple):
    """A call or a fragment of one, with its fields normalised to the generic log format."""

    record: Record
    # Shared by the fragments and duplicates of one call.
    call_id: str | None = None
    kind: RecordKind = RecordKind.CALL


def unpack_record(record: Record) -> Iterator[Record]:
    children = [child for key in _NESTED_LIST_KEYS if key in record for child in as_dicts(record[key])]
    if "info" in record:
        # An MLflow trace.
        children += as_dicts(as_dict(record.get("data")).get("spans"))
    if children and get_first(record, "messages", "prompt", "request") is None:
        for child in children:
            yield from unpack_record(child)
    else:
        yield record


def parse_entry(record: Record) -> Entry:
    """Raise `RecordSkippedError` for a recognised but unsupported format."""
    attributes = spans.read_attributes(record)
    if entry := _parse_span(record, attributes):
        return entry
    if not has_request(record):
        for tool, keys, workaround in _UNSUPPORTED_FORMATS:
            if not keys.isdisjoint(attributes):
                fix = f"{workaround}, and save the spans as OTLP JSON."
                raise RecordSkippedError(f"in the format of {tool}, which is not read", fix)
        if attributes is not record and spans.read_span_id(record):
            is_model_call = "gen_ai.request.model" in attributes or "gen_ai.response.model" in attributes
            return (
                _parse_gen_ai_span(record, attributes)
                if is_model_call
                else Entry(record, kind=RecordKind.OTHER)
            )
    if "custom_id" in record:
        return _parse_batch_line(record)
    if record.get("schemaType") == "ModelInvocationLog":
        request, response = as_dict(record.get("input")), as_dict(record.get("output"))
        bodies = {"request": request.get("inputBodyJson"), "response": response.get("outputBodyJson")}
        return Entry(bodies | {"model": record.get("modelId"), "timestamp": record.get("timestamp")})
    return _parse_observation(record)


def _parse_span(record: Record, attributes: Record) -> Entry | None:
    call_id = spans.read_span_id(record)
    if (fragment := spans.parse_message_event(record, attributes)) is not None:
        if not call_id:
            fix = "Give the instrumentation a tracer provider: a span's id is what joins a call's events."
            raise RecordSkippedError("of OpenTelemetry events with no span id", fix)
        return Entry(fragment, call_id, RecordKind.CALL if fragment else RecordKind.OTHER)
    if "gen_ai.input.messages" in attributes or "gen_ai.output.messages" in attributes:
        return _parse_gen_ai_span(record, attributes)
    kind = to_text(get_first(attributes, "openinference.span.kind", "langfuse.observation.type")).upper()
    if kind == "GENERATION":
        return Entry(spans.read_timing_and_status(record) | spans.convert_langfuse(attributes), call_id)
    if kind == "LLM" or (
        not kind and get_first(attributes, "llm.input_messages", "llm.input_messages.0.message.role")
    ):
        return Entry(
            spans.read_timing_and_status(record) | spans.convert_open_inference(record, attributes), call_id
        )
    return None


def _parse_gen_ai_span(span: Record, attributes: Record) -> Entry:
    operation = attributes.get("gen_ai.operation.name")
    kind = RecordKind.PARENT if operation in _AGENT_OPERATIONS else RecordKind.CALL
    kind = RecordKind.OTHER if operation in _NOT_MODEL_OPERATIONS else kind
    return Entry(
        spans.read_timing_and_status(span) | spans.convert_gen_ai(span, attributes),
        spans.read_span_id(span),
        kind,
    )


def _parse_batch_line(record: Record) -> Entry:
    """OpenAI and Anthropic store a batch's requests and responses in separate files."""
    call_id = f"batch {to_text(record['custom_id'])}"
    if record.keys() <= _BATCH_OUTPUT_KEYS:
        response = record.get("response") or as_dict(record.get("result")).get("message")
        return Entry({"custom_id": call_id, "response": response, "error": record.get("error")}, call_id)
    if record.keys() <= {"custom_id", "method", "url", "body", "params"}:
        return Entry({"custom_id": call_id, "request": get_first(record, "body", "params")}, call_id)
    return Entry(record)


def _parse_observation(record: Record) -> Entry:
    """Parse a Langfuse observation or trace. Any other record is in the generic format."""
    kind = record.get("type")
    if kind == "GENERATION":
        return Entry(record | {spans.LOSSY: True}, to_text(record.get("id")) or None)
    if kind in _NOT_GENERATIONS:
        return Entry(record, kind=RecordKind.OTHER)
    is_trace = (
        "input" in record and "id" in record and get_first(record, "project_id", "projectId", "htmlPath")
    )
    return Entry(record, kind=RecordKind.PARENT if is_trace and "model" not in record else RecordKind.CALL)


class FragmentBuffer:
    """Buffers fragments on disk, because those of one call may be millions of lines apart.

    SQLite deletes the anonymous temporary database when it is closed.
    """

    def __init__(self) -> None:
        self._is_empty = True

    @cached_property
    def _database(self) -> sqlite3.Connection:
        database = sqlite3.connect("")
        database.executescript("PRAGMA journal_mode = OFF; CREATE TABLE fragments (call_id BLOB, data BLOB)")
        return database

    def add(self, call_id: str, location: str, fragment: Record) -> None:
        self._is_empty = False
        row = call_id.encode("utf-8", "surrogatepass"), pickle.dumps((location, fragment))
        self._database.execute("INSERT INTO fragments VALUES (?, ?)", row)

    def iter_by_call(self) -> Iterator[list[tuple[str, Record]]]:
        if self._is_empty:
            return
        self._database.execute("CREATE INDEX by_call ON fragments (call_id)")
        for _, rows in groupby(self._database.execute(_SELECT_BY_CALL), itemgetter(0)):
            yield [pickle.loads(fragment) for _, fragment in rows]

    def close(self) -> None:
        if not self._is_empty:
            self._database.close()


def join_fragments(fragments: list[tuple[str, Record]]) -> list[tuple[str, Record]]:
    """Merge fragments with one call id into (location, record) pairs. Usually there is one pair."""
    if "custom_id" in fragments[0][1]:
        return _join_batch_calls(fragments)
    metadata: Record = {}
    calls: dict[str, tuple[str, Record]] = {}
    for location, fragment in _merge_events(fragments):
        if (messages := get_first(fragment, "messages", "request", "input")) is None:
            metadata |= fragment
            continue
        # A span and its event have identical messages. Different messages are separate calls in one span.
        content_key = (
            repr([decode_json_text(messages), decode_json_text(fragment.get("output"))])
            if len(fragments) > 1
            else ""
        )
        location, duplicate = calls.get(content_key, (location, {}))
        # Only the span has `end_time`, so its `start_time` takes precedence.
        calls[content_key] = (
            location,
            duplicate | fragment if "end_time" in fragment else fragment | duplicate,
        )
    if not calls:
        raise _build_no_text_error()
    return [(location, metadata | call) for location, call in calls.values()]


def _merge_events(fragments: list[tuple[str, Record]]) -> list[tuple[str, Record]]:
    merged: list[tuple[str, Record]] = []
    call: Record | None = None
    for location, fragment in fragments:
        if "input_event" not in fragment and "output_event" not in fragment:
            merged.append((location, fragment))
            continue
        if call is None or ("output" in call and "input_event" in fragment):
            call = {"messages": []}
            merged.append((location, call))
        if "input_event" in fragment:
            call["messages"].append(fragment["input_event"])
        else:
            call |= {"output": fragment["output_event"], "time": fragment["time"]}
    if call and not any(len(message) > 1 for message in call["messages"]):
        raise _build_no_text_error()
    return merged


def _build_no_text_error() -> RecordSkippedError:
    return RecordSkippedError(
        "traced without the text of the messages",
        "For OpenTelemetry, set `OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=true`. The text then "
        "goes into log events, so export those too, and pass the directory that holds both files.",
    )


def _join_batch_calls(fragments: list[tuple[str, Record]]) -> list[tuple[str, Record]]:
    requests = {
        repr(fragment): (location, fragment) for location, fragment in fragments if "request" in fragment
    }
    responses = {repr(fragment): fragment for _, fragment in fragments if "request" not in fragment}
    if not requests:
        raise RecordSkippedError(
            "of a batch's output with no request",
            "The prompts are in the batch's input file. Pass a directory that holds both files.",
        )
    if not responses:
        return list(requests.values())
    if len(requests) > 1:
        raise RecordSkippedError(
            "whose `custom_id` several batches use", "Put each batch in a separate directory."
        )
    [(location, request)] = requests.values()
    return [(location, request | response) for response in responses.values()]
