"""Amazon Bedrock's Converse API."""

import json
import re
from typing import Self
from urllib.parse import quote, urlsplit

from stillsane.config.document import Attachment
from stillsane.config.schema.probe import Probe, Tool, Turn
from stillsane.config.schema.target import ModelTarget
from stillsane.config.secrets import Secrets
from stillsane.core.errors import StillsaneError
from stillsane.core.json_values import get_count, get_objects, get_text, get_value, to_text
from stillsane.http.request import Request
from stillsane.targets.base import (
    Json,
    ModelApi,
    ModelReader,
    Reader,
    VerificationOptions,
    encode_base64,
    get_tool_parameters,
    group_by_role,
    is_pdf,
    omit_empty,
    parse_object,
    require_keys,
    require_response_schema,
)
from stillsane.targets.http_errors import raise_if_error
from stillsane.targets.response_builder import SampleBuilder
from stillsane.targets.streaming import StreamEvent

_REGION = re.compile(r"[a-z]{2,4}(-[a-z]+)+-\d+")
_STATUS_BY_EXCEPTION = {"throttlingException": 429, "validationException": 400}


class Bedrock(ModelApi):
    verification = VerificationOptions(
        minimal_reasoning=tuple(
            {"additionalModelRequestFields": fields}
            for fields in ({"thinking": {"type": "disabled"}}, {"reasoning_effort": "low"})
        )
    )
    auth_scheme = "aws"
    default_key_variable = "AWS_BEARER_TOKEN_BEDROCK"

    def __init__(self, target: ModelTarget, base_url: str | None) -> None:
        labels = (urlsplit(base_url or "").hostname or "").split(".")
        self.region = target.region or next(filter(_REGION.fullmatch, labels), None)
        if (self.region or not base_url) and not _REGION.fullmatch(self.region or ""):
            raise StillsaneError(
                f"Target `{target.name}` needs an AWS region.", "Set its `region` to one such as us-east-1."
            )
        super().__init__(target, base_url or f"https://bedrock-runtime.{self.region}.amazonaws.com")
        # Bedrock's streams are binary, and are identified by their content type.
        self.framing = None

    @classmethod
    def from_environment(cls, target: ModelTarget, base_url: str, secrets: Secrets) -> Self:
        region = secrets.expand_variables(target.region or "")
        if not region and ".amazonaws." not in base_url:
            region = secrets.get_optional("AWS_REGION") or secrets.get_optional("AWS_DEFAULT_REGION")
        target = target.model_copy(update={"region": region or None})
        return cls(target, base_url)

    def translate_probe(self, probe: Probe) -> Request:
        body = omit_empty(
            messages=[
                {"role": "assistant" if is_model else "user", "content": blocks}
                for is_model, blocks in group_by_role(probe, _build_blocks, _build_file_block)
            ],
            system=[{"text": probe.system}] if probe.system else None,
            inferenceConfig=omit_empty(maxTokens=self.target.max_tokens, temperature=self.target.temperature),
            toolConfig=_build_tool_config(probe),
            outputConfig=_build_output_config(probe),
        )
        action = "converse-stream" if self.target.stream else "converse"
        return self.build_post(f"/model/{quote(self.target.model or '', safe='')}/{action}", body)

    def create_reader(self, builder: SampleBuilder, stream_format: str | None) -> Reader:
        return _ConverseReader(self, builder)

    @classmethod
    def read_response(cls, document: Json, builder: SampleBuilder) -> None:
        require_keys(document, "stopReason")
        for block in get_objects(document, "output.message.content.*"):
            _read_block(block, builder)
        builder.set_finish(get_text(document, "stopReason"))
        _read_metadata(document, builder)

    @classmethod
    def read_chunk(cls, chunk: Json, builder: SampleBuilder) -> None:
        """`chunk` maps the event's name to its payload, as in AWS's SDKs."""
        for name, event in chunk.items():
            if name.endswith("Exception") or name == "error":
                message = get_text(event, "message", "Message") or name
                raise_if_error({"error": {"code": _STATUS_BY_EXCEPTION.get(name), "message": message}})
            for block in get_objects(event, "start") + get_objects(event, "delta"):
                _read_block(block, builder, get_text(event, "contentBlockIndex"))
            if name == "messageStop":
                builder.set_finish(get_text(event, "stopReason"))
            elif name == "metadata":
                _read_metadata(event, builder)


class _ConverseReader(ModelReader):
    def read_event(self, event: StreamEvent) -> None:
        payload = {"message": event.data} if event.name == "error" else parse_object(event.data)
        self.api.read_chunk({event.name: payload}, self.builder)


def _read_block(block: Json, builder: SampleBuilder, index: str | None = None) -> None:
    if call := block.get("toolUse"):
        builder.add_call(
            get_text(call, "name"),
            get_text(call, "input"),
            index,
            call_id=get_text(call, "toolUseId"),
            server_side=get_text(call, "type") == "server_tool_use",
        )
    elif result := block.get("toolResult"):
        if get_text(result, "status") == "error":
            builder.fail_call(get_text(result, "toolUseId"), get_text(result, "content.text", "content.json"))
    elif citations_content := block.get("citationsContent"):
        builder.add_content(get_value(citations_content, "content"))
        _read_citations(get_objects(citations_content, "citations.*"), builder)
    else:
        builder.add_text(to_text(block.get("text")))
        _read_citations(get_objects(block, "citation"), builder)


def _read_citations(citations: list[Json], builder: SampleBuilder) -> None:
    for citation in citations:
        builder.add_citation(get_text(citation, "location.web.url", "source", "title"))


def _read_metadata(document: object, builder: SampleBuilder) -> None:
    """`inputTokens` excludes cache reads and cache writes. Only a prompt router names a model."""
    usage = get_value(document, "usage")
    builder.set_fields(
        model_id=get_text(document, "trace.promptRouter.invokedModelId"),
        prompt_tokens=get_count(usage, "inputTokens", "cacheReadInputTokens", "cacheWriteInputTokens"),
        cached_prompt_tokens=get_count(usage, "cacheReadInputTokens"),
        completion_tokens=get_count(usage, "outputTokens"),
    )


def _build_blocks(turn: Turn) -> list[Json]:
    if turn.role == "tool":
        return [{"toolResult": {"toolUseId": turn.tool_call_id, "content": [{"text": turn.content}]}}]
    text = [{"text": turn.content}] if turn.content else []
    calls = [
        {"toolUse": {"toolUseId": call.id, "name": call.name, "input": call.arguments}}
        for call in turn.tool_calls
    ]
    return [*text, *calls]


def _build_file_block(file: Attachment) -> Json:
    content = {"format": file.media_type.partition("/")[2], "source": {"bytes": encode_base64(file)}}
    # Each document needs a unique alphanumeric name.
    return (
        {"document": {"name": f"document {file.sha256[:8]}", **content}}
        if is_pdf(file)
        else {"image": content}
    )


def _build_tool_config(probe: Probe) -> Json | None:
    """Converse has no `tool_choice: none`, so that value omits the tools."""
    if not probe.tools or probe.tool_choice == "none":
        return None
    modes: dict[str | None, Json | None] = {None: None, "auto": {"auto": {}}, "required": {"any": {}}}
    return omit_empty(
        tools=[{"toolSpec": _build_tool_spec(tool)} for tool in probe.tools],
        toolChoice=modes.get(probe.tool_choice, {"tool": {"name": probe.tool_choice}}),
    )


def _build_tool_spec(tool: Tool) -> Json:
    schema = {"json": get_tool_parameters(tool)}
    return omit_empty(
        name=tool.name, description=tool.description or None, inputSchema=schema, strict=tool.strict
    )


def _build_output_config(probe: Probe) -> Json | None:
    if (schema := require_response_schema(probe, "Bedrock's Converse")) is None:
        return None
    name = get_text(probe.response_format, "json_schema.name") or None
    structure = {"jsonSchema": omit_empty(name=name, schema=json.dumps(schema))}
    return {"textFormat": {"type": "json_schema", "structure": structure}}
