"""The adapter interface: its base classes, the conversation that they translate, and the lookup by type.

An adapter builds requests and reads responses, but does no I/O.
"""

import json
import re
from abc import ABC, abstractmethod
from base64 import b64encode
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from itertools import count, groupby
from operator import itemgetter
from pkgutil import resolve_name
from typing import Any, Literal, Self
from urllib.parse import quote, urlsplit

from stillsane.config.document import Attachment
from stillsane.config.schema.probe import Probe, Tool, Turn
from stillsane.config.schema.target import ModelTarget
from stillsane.config.secrets import Secrets
from stillsane.core.errors import CallError, Cause, build_format_error, build_truncation_error
from stillsane.core.json_values import parse_json, to_text
from stillsane.core.sample import Sample
from stillsane.core.target_types import MODEL_TYPES
from stillsane.http.request import Request
from stillsane.targets.http_errors import raise_if_error
from stillsane.targets.response_builder import SampleBuilder
from stillsane.targets.streaming import StreamEvent

type Part = dict[str, Any]


type Json = dict[str, Any]
Framing = Literal["sse", "ndjson"]

TOP_LOGPROB_COUNT = 5
_MAX_CACHED_FILE_REQUESTS = 8
_VERTEX_PATH = re.compile(r"/projects/[^/]+/locations/[^/]+(?P<publisher>/publishers/[^/]+)?/?$")


def build_history(probe: Probe) -> list[Turn]:
    """Return the scripted turns, with an id on every tool call and on its result."""
    # Nine letters and digits is the only form that Mistral accepts.
    generated_ids = (f"call{number:05}" for number in count(1))
    pending_call_ids: list[str | None] = []
    turns = []
    for turn in probe.turns:
        calls = [call.model_copy(update={"id": call.id or next(generated_ids)}) for call in turn.tool_calls]
        pending_call_ids += [call.id for call in calls]
        result_call_id = turn.tool_call_id
        if turn.role == "tool":
            result_call_id = result_call_id or next(iter(pending_call_ids), None)
            pending_call_ids = [call_id for call_id in pending_call_ids if call_id != result_call_id]
        turns.append(turn.model_copy(update={"tool_calls": calls, "tool_call_id": result_call_id}))
    return turns


def build_conversation(probe: Probe) -> list[Turn]:
    """Without a prompt or files, the model continues from the last scripted turn, such as a tool's result."""
    has_final_turn = probe.prompt or probe.files or not probe.turns
    return build_history(probe) + ([Turn(role="user", content=probe.prompt)] if has_final_turn else [])


def group_by_role(
    probe: Probe, build_parts: Callable[[Turn], list[Part]], build_file_part: Callable[[Attachment], Part]
) -> list[tuple[bool, list[Part]]]:
    """Return `(is_assistant, parts)` for each run of turns, for APIs whose roles must alternate."""
    turns = [(turn.role == "assistant", build_parts(turn)) for turn in build_conversation(probe)]
    # Files go ahead of the prompt, as Anthropic and Google advise.
    turns[-1][1][:0] = map(build_file_part, probe.files)
    runs = groupby(turns, key=itemgetter(0))
    return [(is_model, [part for _, parts in run for part in parts]) for is_model, run in runs]


def is_pdf(file: Attachment) -> bool:
    return file.media_type == "application/pdf"


def encode_base64(file: Attachment) -> str:
    return b64encode(file.data).decode()


def build_data_url(file: Attachment) -> str:
    return f"data:{file.media_type};base64,{encode_base64(file)}"


def get_tool_parameters(tool: Tool) -> dict[str, Any]:
    return tool.parameters or {"type": "object", "properties": {}}


def require_response_schema(probe: Probe, api: str) -> dict[str, Any] | None:
    """Return the schema. Raises CallError if `response_format` requests JSON without one."""
    if is_json_requested(probe) and get_response_schema(probe) is None:
        raise CallError(
            Cause.REJECTED,
            f"{api} API has no JSON mode without a schema.",
            "Give the probe's `response_format` the type `json_schema`, or ask for JSON in the prompt.",
        )
    return get_response_schema(probe)


def get_response_schema(probe: Probe) -> dict[str, Any] | None:
    schema: dict[str, Any] | None = (probe.response_format or {}).get("json_schema", {}).get("schema")
    return schema


def is_json_requested(probe: Probe) -> bool:
    return (probe.response_format or {}).get("type") in ("json_object", "json_schema")


@dataclass(frozen=True)
class VerificationOptions:
    """The request fields with which `verify_model` can collect evidence from an API."""

    # Fields that request logprobs. Empty if the API has none.
    logprobs_fields: Json = field(default_factory=dict)
    accepts_seed: bool = False
    # The body key that holds the sampling options, if they are not at the top level.
    options_key: str | None = None
    # Keys of `extra_body` that conflict with a low `max_tokens`.
    excluded_fields: tuple[str, ...] = ()
    # Alternative fields that reduce reasoning, the least reasoning first.
    minimal_reasoning: tuple[Json, ...] = ()


class Reader(ABC):
    """Reads one response into a builder, by `read_body`, or by `read_event` and then `finish_stream`."""

    def __init__(self, builder: SampleBuilder) -> None:
        self.builder = builder

    @abstractmethod
    def read_body(self, text: str) -> None: ...

    @abstractmethod
    def read_event(self, event: StreamEvent) -> None: ...

    @abstractmethod
    def finish_stream(self) -> None: ...


class Adapter(ABC):
    key_header = "authorization"
    # The configured stream format, which overrides the content type.
    framing: Framing | None = None

    @abstractmethod
    def build_request(self, probe: Probe) -> Request: ...

    @abstractmethod
    def create_reader(self, builder: SampleBuilder, stream_format: str | None) -> Reader: ...

    def amend_sample(self, sample: Sample) -> Sample:
        """Override to set fields that depend on the request as well as the response."""
        return sample

    def adapt_to_error(self, error: CallError) -> bool:
        """Return True if later requests now avoid `error`, so that the call can be repeated at once."""
        return False

    def suggest_fix(self, error: CallError) -> str | None:
        """Return advice that is more specific than `error.fix`, if the API has any."""
        return None


class ModelApi(Adapter):
    """A provider's JSON API, whose streams are server-sent events that end with a finish reason."""

    default_base_url: str
    verification = VerificationOptions()
    # The cloud login to use if the target configures no credentials.
    auth_scheme: Literal["aws", "google"] | None = None
    # Read if the target has no `api_key_env`.
    default_key_variable: str | None = None
    # The region that `aws` requests are signed for.
    region: str | None = None
    # The data of an event that ends the stream even without a finish reason.
    end_marker: str | None = None

    def __init__(self, target: ModelTarget, base_url: str | None) -> None:
        self.target = target
        self.base_url = base_url or self.default_base_url
        self.framing = "sse" if target.stream else None
        # Keyed by `id(probe)`. The reference to the probe prevents reuse of that id.
        self._requests: dict[int, tuple[Probe, Request]] = {}
        self._file_request_keys: deque[int] = deque()

    @classmethod
    def from_environment(cls, target: ModelTarget, base_url: str, secrets: Secrets) -> Self:
        """Override to read settings from environment variables."""
        return cls(target, base_url)

    def build_request(self, probe: Probe) -> Request:
        """Cached for each probe. Requests with attachments can be large, so few of those are cached."""
        if (key := id(probe)) not in self._requests:
            self._requests[key] = probe, self.translate_probe(probe)
            if probe.files:
                self._file_request_keys.append(key)
            if len(self._file_request_keys) > _MAX_CACHED_FILE_REQUESTS:
                del self._requests[self._file_request_keys.popleft()]
        return self._requests[key][1]

    @abstractmethod
    def translate_probe(self, probe: Probe) -> Request: ...

    @classmethod
    @abstractmethod
    def read_response(cls, document: Json, builder: SampleBuilder) -> None: ...

    @classmethod
    @abstractmethod
    def read_chunk(cls, chunk: Json, builder: SampleBuilder) -> None: ...

    def create_reader(self, builder: SampleBuilder, stream_format: str | None) -> Reader:
        return ModelReader(self, builder)

    def build_post(self, path: str, body: Json, headers: dict[str, str] | None = None) -> Request:
        content = encode_json(_merge_body(body, self.target.extra_body))
        return Request(join_url(self.base_url, path), content, headers=headers or {})

    def add_version(self, version: str, path: str) -> str:
        """Prefix `path` with `version`, unless `base_url` already contains a version."""
        return path if re.search(r"/v\d\w*(/|$)", urlsplit(self.base_url).path) else version + path


class VertexModelApi(ModelApi):
    """An API that Google's Vertex AI also serves, under a project's URL and with a bearer token."""

    publisher: str

    def __init__(self, target: ModelTarget, base_url: str | None) -> None:
        super().__init__(target, base_url)
        self._vertex = _VERTEX_PATH.search(urlsplit(self.base_url).path)
        self.on_vertex = self._vertex is not None
        if self.on_vertex:
            self.key_header, self.auth_scheme = "authorization", "google"

    def build_model_path(self, action: str) -> str:
        model = quote((self.target.model or "").removeprefix("models/"), safe="/@")
        publisher = f"/publishers/{self.publisher}" if self._vertex and not self._vertex["publisher"] else ""
        return f"{publisher}/models/{model}:{action}"


class ModelReader(Reader):
    def __init__(self, api: ModelApi, builder: SampleBuilder) -> None:
        super().__init__(builder)
        self.api = api

    def read_body(self, text: str) -> None:
        self.api.read_response(parse_object(text), self.builder)

    def read_event(self, event: StreamEvent) -> None:
        if event.name == "error" or event.data.lstrip().startswith("{"):
            self.api.read_chunk(parse_object(event.data), self.builder)
        elif event.data.strip() == self.api.end_marker and self.builder.has_output:
            self.builder.set_finish("stop")

    def finish_stream(self) -> None:
        if self.builder.finish is None:
            raise build_truncation_error("".join(self.builder.chunks))


def parse_object(text: str) -> Json:
    try:
        document = parse_json(text)
    except ValueError:
        if text.lstrip().startswith("{"):
            raise build_truncation_error(text) from None
        raise build_format_error("is not JSON" if text.strip() else "is empty", text) from None
    if not isinstance(document, dict):
        raise build_format_error("is not a JSON object", text)
    raise_if_error(document)
    return document


def require_keys(document: Json, *keys: str) -> None:
    """Raise unless one of `keys` is set. Otherwise another API's response would be an empty answer."""
    if not any(document.get(key) for key in keys):
        raise build_format_error(f"has no `{keys[0]}`", to_text(document))


def omit_empty(**fields: Any) -> Json:
    """Return the fields that are set. Some APIs reject a null, or even a default value."""
    return {name: value for name, value in fields.items() if value not in (None, [], {})}


def encode_json(body: Any) -> bytes:
    return json.dumps(body).encode()


def join_url(base_url: str, path: str) -> str:
    """Keep the queries of both parts. If `base_url` already ends with `path`, do not repeat it."""
    base = urlsplit(base_url)
    route, _, query = path.partition("?")
    route = "/" + route.lstrip("/") if route else ""
    joined = base.path if base.path.endswith(route) else base.path.rstrip("/") + route
    return base._replace(path=joined, query="&".join(filter(None, [base.query, query]))).geturl()


def _merge_body(body: Json, extra: Json) -> Json:
    """Merge `extra` into `body` recursively. A null in `extra` removes the field."""
    merged = dict(body)
    for name, value in extra.items():
        if value is None:
            merged.pop(name, None)
        elif isinstance(value, dict) and isinstance(merged.get(name), dict):
            merged[name] = _merge_body(merged[name], value)
        else:
            merged[name] = value
    return merged


@cache
def get_adapter_class(target_type: str) -> type[ModelApi]:
    adapter: type[ModelApi] = resolve_name(f"stillsane.targets.providers.{MODEL_TYPES[target_type].adapter}")
    return adapter


def create_model_api(target: ModelTarget, base_url: str, secrets: Secrets) -> ModelApi:
    """`base_url` has its variables expanded, and is empty for the API's default."""
    return get_adapter_class(target.type).from_environment(target, base_url, secrets)
