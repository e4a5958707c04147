"""Anthropic's Messages API."""

from stillsane.config.document import Attachment
from stillsane.config.schema.probe import Probe, Tool, Turn
from stillsane.core.json_values import get_count, get_objects, get_text, get_value, to_text
from stillsane.http.request import Request
from stillsane.targets.base import (
    Json,
    VerificationOptions,
    VertexModelApi,
    encode_base64,
    get_tool_parameters,
    group_by_role,
    is_pdf,
    omit_empty,
    require_keys,
    require_response_schema,
)
from stillsane.targets.response_builder import SampleBuilder

# Version 2026-10-21 rejects any `temperature`, and compatible servers accept these versions.
DEFAULT_VERSION = "2023-06-01"
VERTEX_VERSION = "vertex-2023-10-16"
# The API requires `max_tokens`.
DEFAULT_MAX_TOKENS = 4096
_SEPARATELY_BILLED_STEPS = ("compaction", "advisor_message")


class Anthropic(VertexModelApi):
    default_base_url = "https://api.anthropic.com"
    key_header = "x-api-key"
    publisher = "anthropic"
    verification = VerificationOptions(
        excluded_fields=("thinking",),
        minimal_reasoning=({"thinking": {"type": "disabled"}}, {"output_config": {"effort": "low"}}),
    )

    def translate_probe(self, probe: Probe) -> Request:
        turns = group_by_role(probe, _build_blocks, _build_file_block)
        schema = require_response_schema(probe, "Anthropic's")
        body = omit_empty(
            system=probe.system,
            messages=[
                {"role": "assistant" if is_model else "user", "content": blocks} for is_model, blocks in turns
            ],
            max_tokens=self.target.max_tokens or DEFAULT_MAX_TOKENS,
            temperature=self.target.temperature,
            tools=[_build_tool(tool) for tool in probe.tools],
            tool_choice=_build_tool_choice(probe),
            output_config=schema and {"format": {"type": "json_schema", "schema": schema}},
            stream=self.target.stream or None,
        )
        if self.on_vertex:
            path = self.build_model_path("streamRawPredict" if self.target.stream else "rawPredict")
            return self.build_post(
                path, {"anthropic_version": self.target.anthropic_version or VERTEX_VERSION, **body}
            )
        version = {"anthropic-version": self.target.anthropic_version or DEFAULT_VERSION}
        return self.build_post(
            self.add_version("/v1", "/messages"), {"model": self.target.model, **body}, version
        )

    @classmethod
    def read_response(cls, document: Json, builder: SampleBuilder) -> None:
        require_keys(document, "content", "stop_reason")
        _read_message(document, builder)

    @classmethod
    def read_chunk(cls, chunk: Json, builder: SampleBuilder) -> None:
        index = to_text(chunk.get("index"))
        match chunk.get("type"):
            case "message_start":
                _read_message(chunk.get("message"), builder)
            case "content_block_start":
                _read_block(chunk.get("content_block"), builder, index)
            case "content_block_delta" if index in builder.calls:
                builder.add_call("", get_text(chunk, "delta.partial_json"), index)
            case "content_block_delta":
                builder.add_text(get_text(chunk, "delta.text"))
                _read_citation(get_value(chunk, "delta.citation"), builder)
            case "message_delta":
                builder.set_finish(get_text(chunk, "delta.stop_reason"))
                read_usage(chunk, builder)


def read_usage(message: object, builder: SampleBuilder) -> None:
    """`input_tokens` excludes cache reads and cache writes."""
    usage = builder.stream_state.setdefault("usage", {})
    for latest in get_objects(message, "usage"):
        # A stream's last event may repeat only some of the counts, or give zero for the rest.
        usage |= {name: value for name, value in latest.items() if value or not usage.get(name)}
    # Compaction and advisors are billed too, but are excluded from the totals.
    steps = get_objects(usage, "iterations.*")
    billed = [usage, *(step for step in steps if step.get("type") in _SEPARATELY_BILLED_STEPS)]
    builder.set_fields(
        model_id=get_text(message, "model"),
        prompt_tokens=_sum_counts(
            billed, "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"
        )
        or None,
        cached_prompt_tokens=_sum_counts(billed, "cache_read_input_tokens"),
        completion_tokens=_sum_counts(billed, "output_tokens"),
        reasoning_tokens=get_count(usage, "output_tokens_details.thinking_tokens"),
    )


def _sum_counts(usages: list[Json], *names: str) -> int | None:
    counts = [count for usage in usages if (count := get_count(usage, *names)) is not None]
    return sum(counts) if counts else None


def _read_message(message: object, builder: SampleBuilder) -> None:
    content = get_value(message, "content")
    for block in content if isinstance(content, list) else [content]:
        _read_block(block, builder)
    builder.set_finish(get_text(message, "stop_reason"))
    builder.set_fields(reply_id=get_text(message, "id"))
    read_usage(message, builder)


def _read_block(block: object, builder: SampleBuilder, index: str | None = None) -> None:
    kind = get_text(block, "type")
    if kind.endswith("tool_use"):
        call = builder.add_call(
            get_text(block, "name"), "", index, call_id=get_text(block, "id"), server_side=kind != "tool_use"
        )
        if isinstance(arguments := get_value(block, "input"), dict):
            call.fields = arguments
        elif arguments:
            call.fragments.append(to_text(arguments))
    elif kind.endswith("tool_result"):
        if get_value(block, "is_error", "content.error_code"):
            error = get_text(block, "content.error_message", "content.error_code", "content.text", "content")
            builder.fail_call(get_text(block, "tool_use_id"), error)
    else:
        builder.add_content([block])
        for citation in get_objects(block, "citations.*"):
            _read_citation(citation, builder)


def _read_citation(citation: object, builder: SampleBuilder) -> None:
    if citation:
        name = get_text(citation, "url", "source", "document_title", "file_id")
        builder.add_citation(name or f"document {get_text(citation, 'document_index')}")


def _build_blocks(turn: Turn) -> list[Json]:
    if turn.role == "tool":
        return [{"type": "tool_result", "tool_use_id": turn.tool_call_id, "content": turn.content}]
    text = [{"type": "text", "text": turn.content}] if turn.content else []
    calls = [
        {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
        for call in turn.tool_calls
    ]
    return [*text, *calls]


def _build_file_block(file: Attachment) -> Json:
    source = {"type": "base64", "media_type": file.media_type, "data": encode_base64(file)}
    return {"type": "document" if is_pdf(file) else "image", "source": source}


def _build_tool(tool: Tool) -> Json:
    schema = get_tool_parameters(tool)
    return omit_empty(name=tool.name, description=tool.description, input_schema=schema, strict=tool.strict)


def _build_tool_choice(probe: Probe) -> Json | None:
    if not (probe.tools and probe.tool_choice):
        return None
    mode = {"auto": "auto", "none": "none", "required": "any"}.get(probe.tool_choice)
    return {"type": mode} if mode else {"type": "tool", "name": probe.tool_choice}
