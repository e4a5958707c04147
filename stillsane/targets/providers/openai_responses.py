"""OpenAI's Responses API."""

import json
from dataclasses import replace

from stillsane.config.document import Attachment
from stillsane.config.schema.probe import Probe, Tool, Turn
from stillsane.core.json_values import get_objects, get_text
from stillsane.core.sample import Sample
from stillsane.http.request import Request
from stillsane.targets.base import (
    TOP_LOGPROB_COUNT,
    Json,
    ModelApi,
    VerificationOptions,
    build_conversation,
    build_data_url,
    get_tool_parameters,
    is_pdf,
    omit_empty,
    require_keys,
)
from stillsane.targets.http_errors import raise_if_error
from stillsane.targets.providers.openai_common import (
    OPENAI_URL,
    build_tool_choice,
    read_citations,
    read_logprobs,
    read_usage,
)
from stillsane.targets.response_builder import SampleBuilder

_ARGUMENT_FIELDS = ("input", "code", "queries", "operation", "actions", "revised_prompt")
_TERMINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_ANSWER_EVENTS = (
    "response.output_text.delta",
    "response.refusal.delta",
    "response.function_call_arguments.delta",
    "response.custom_tool_call_input.delta",
)


class OpenAiResponses(ModelApi):
    default_base_url = OPENAI_URL
    verification = VerificationOptions(
        logprobs_fields={"include": ["message.output_text.logprobs"], "top_logprobs": TOP_LOGPROB_COUNT},
        minimal_reasoning=tuple({"reasoning": {"effort": effort}} for effort in ("none", "minimal", "low")),
    )

    def translate_probe(self, probe: Probe) -> Request:
        items = [item for turn in build_conversation(probe) for item in _build_items(turn)]
        if probe.files:
            text = [{"type": "input_text", "text": probe.prompt}] if probe.prompt else []
            items[-1]["content"] = [*map(_build_file_part, probe.files), *text]
        body = omit_empty(
            model=self.target.model,
            instructions=probe.system,
            input=items,
            temperature=self.target.temperature,
            max_output_tokens=self.target.max_tokens,
            tools=[_build_tool(tool) for tool in probe.tools],
            tool_choice=build_tool_choice(probe, {"name": probe.tool_choice}),
            text=omit_empty(format=_flatten_response_format(probe.response_format or {})),
            stream=self.target.stream or None,
            # By default, the API stores every response.
            store=False,
        )
        return self.build_post("/responses", body)

    def amend_sample(self, sample: Sample) -> Sample:
        """llama.cpp reports `completed` even when the answer reached `max_tokens`."""
        is_at_limit = (
            self.target.max_tokens is not None and sample.completion_tokens == self.target.max_tokens
        )
        return replace(sample, finish="truncated") if is_at_limit and sample.finish == "complete" else sample

    @classmethod
    def read_response(cls, document: Json, builder: SampleBuilder) -> None:
        raise_if_error(document)
        require_keys(document, "output", "incomplete_details", "usage")
        for item in get_objects(document, "output.*"):
            if (kind := get_text(item, "type")) == "message" and item.get("phase") != "commentary":
                _read_message(item, builder)
            elif kind.endswith("_call") or kind == "mcp_approval_request":
                _read_call(item, builder)
        builder.set_finish(get_text(document, "incomplete_details.reason"))
        builder.set_finish(get_text(document, "status") or "completed")
        builder.set_fields(model_id=get_text(document, "model"), reply_id=get_text(document, "id"))
        read_usage(document.get("usage"), builder)

    @classmethod
    def read_chunk(cls, chunk: Json, builder: SampleBuilder) -> None:
        """The last event repeats the whole response, so the deltas only mark the first token."""
        if chunk.get("type") in _ANSWER_EVENTS:
            builder.has_output = True
        elif chunk.get("type") == "response.output_item.done":
            builder.stream_state.setdefault("output", []).append(chunk.get("item"))
        elif chunk.get("type") in _TERMINAL_EVENTS:
            response = next(iter(get_objects(chunk, "response")), chunk)
            # Some gateways leave the output out of the last event.
            cls.read_response(
                {**response, "output": response.get("output") or builder.stream_state.get("output")}, builder
            )


def _read_message(item: Json, builder: SampleBuilder) -> None:
    builder.add_content(item.get("content"))
    for part in get_objects(item, "content.*"):
        read_citations(part, builder)
        read_logprobs(get_objects(part, "logprobs.*"), builder)


def _read_call(item: Json, builder: SampleBuilder) -> None:
    """A built-in tool's name is derived from its type: `web_search_call` is a call of `web_search`."""
    name = get_text(item, "name") or get_text(item, "type").removesuffix("_call")
    call = builder.add_call(name, get_text(item, "arguments"), server_side=item["type"] != "function_call")
    call.fields = {field: item[field] for field in _ARGUMENT_FIELDS if item.get(field)}
    for action in get_objects(item, "action"):
        # A search's `action` also lists its results.
        call.fields |= {field: value for field, value in action.items() if field != "sources"}
    if item.get("error") or item.get("status") == "failed":
        call.error = get_text(item, "error.message", "error", "status")


def _build_items(turn: Turn) -> list[Json]:
    if turn.role == "tool":
        return [{"type": "function_call_output", "call_id": turn.tool_call_id, "output": turn.content}]
    calls = [
        {
            "type": "function_call",
            "call_id": call.id,
            "name": call.name,
            "arguments": json.dumps(call.arguments),
        }
        for call in turn.tool_calls
    ]
    message = {"type": "message", "role": turn.role, "content": turn.content}
    return [message, *calls] if turn.content or not calls else calls


def _build_file_part(file: Attachment) -> Json:
    if is_pdf(file):
        return {"type": "input_file", "filename": file.name, "file_data": build_data_url(file)}
    return {"type": "input_image", "image_url": build_data_url(file), "detail": "auto"}


def _build_tool(tool: Tool) -> Json:
    return {"type": "function", **tool.model_dump(exclude_none=True), "parameters": get_tool_parameters(tool)}


def _flatten_response_format(response_format: Json) -> Json:
    outer = dict(response_format)
    inner = outer.pop("json_schema", {})
    return {**outer, **inner}
