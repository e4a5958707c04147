"""OpenAI's Chat Completions, and compatible servers."""

import json
import re
from itertools import zip_longest
from urllib.parse import urlsplit

from stillsane.config.document import Attachment
from stillsane.config.schema.probe import Probe, Turn
from stillsane.core.errors import CallError, Cause
from stillsane.core.json_values import get_count, get_objects, get_text, get_value, read_path, to_text
from stillsane.http.request import Request
from stillsane.targets.base import (
    TOP_LOGPROB_COUNT,
    Json,
    ModelApi,
    VerificationOptions,
    build_conversation,
    build_data_url,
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

# Reasoning models reject `max_tokens` at these hosts. Some other hosts accept only that name.
_MAX_COMPLETION_TOKENS_HOSTS = ("openai.com", ".azure.com", "groq.com")
_MAX_TOKENS_REJECTION = re.compile(
    r"\bmax_tokens\W+(is )?(not supported|unsupported)|use\W+max_completion_tokens", re.I
)
_DEEPSEEK_MODEL = re.compile(r"deepseek-(chat|reasoner|v\d)")
_NO_STREAM_OPTIONS_HOSTS = ("mistral.ai", "cohere.ai", "cohere.com")


class OpenAiChat(ModelApi):
    default_base_url = OPENAI_URL
    verification = VerificationOptions(
        logprobs_fields={"logprobs": True, "top_logprobs": TOP_LOGPROB_COUNT},
        accepts_seed=True,
        minimal_reasoning=(
            {"reasoning_effort": "none"},
            # vLLM and llama.cpp.
            {"chat_template_kwargs": {"enable_thinking": False}},
            # DeepSeek and Z.ai.
            {"thinking": {"type": "disabled"}},
            {"reasoning_effort": "minimal"},
            {"reasoning_effort": "low"},
        ),
    )
    # Some compatible servers never give a finish reason.
    end_marker = "[DONE]"

    _requires_completion_tokens = False

    def adapt_to_error(self, error: CallError) -> bool:
        """A gateway's host does not reveal that its model rejects `max_tokens`."""
        if self.target.max_tokens_field or not _is_max_tokens_rejection(error):
            return False
        self._requires_completion_tokens = True
        self._requests.clear()
        self._file_request_keys.clear()
        return True

    def suggest_fix(self, error: CallError) -> str | None:
        if _is_max_tokens_rejection(error):
            return "Set `max_tokens_field: max_completion_tokens`, and keep `max_tokens` out of `extra_body`."
        if error.cause is Cause.REJECTED and "/responses" in (error.quote or ""):
            return (
                "Set `type: openai_responses`. If your app must use Chat Completions with `tools`, set "
                "`extra_body: {reasoning_effort: none}`."
            )
        return None

    def translate_probe(self, probe: Probe) -> Request:
        target, host = self.target, urlsplit(self.base_url).hostname or ""
        is_renamed = self._requires_completion_tokens or host.endswith(_MAX_COMPLETION_TOKENS_HOSTS)
        max_tokens_field = target.max_tokens_field or (
            "max_completion_tokens" if is_renamed else "max_tokens"
        )
        include_usage = target.stream and not host.endswith(_NO_STREAM_OPTIONS_HOSTS)
        messages = build_messages(probe)
        if probe.files:
            text = [{"type": "text", "text": probe.prompt}] if probe.prompt else []
            messages[-1]["content"] = [*(_build_file_part(file, host) for file in probe.files), *text]
        if host.endswith("deepseek.com") or _DEEPSEEK_MODEL.match(target.model or ""):
            # DeepSeek's thinking mode rejects an assistant message without this field.
            messages = [
                message | {"reasoning_content": ""} if message["role"] == "assistant" else message
                for message in messages
            ]
        body = omit_empty(
            model=target.model,
            messages=messages,
            temperature=target.temperature,
            tools=[
                {"type": "function", "function": tool.model_dump(exclude_none=True)} for tool in probe.tools
            ],
            tool_choice=build_tool_choice(probe, {"function": {"name": probe.tool_choice}}),
            response_format=probe.response_format,
            stream=target.stream or None,
            stream_options={"include_usage": True} if include_usage else None,
            **{max_tokens_field: target.max_tokens},
        )
        return self.build_post("/chat/completions", body)

    @classmethod
    def read_response(cls, document: Json, builder: SampleBuilder) -> None:
        choice = _get_first_choice(document)
        require_keys(document, "choices")
        require_keys(choice, "message", "finish_reason")
        message = choice.get("message")
        for call in get_objects(message, "tool_calls.*") or get_objects(message, "function_call"):
            _read_call(call, builder)
        _read_choice(choice, message, builder)
        _read_envelope(document, builder)

    @classmethod
    def read_chunk(cls, chunk: Json, builder: SampleBuilder) -> None:
        raise_if_error(chunk.get("x_groq"))
        choice = _get_first_choice(chunk)
        delta = choice.get("delta")
        for fragment in get_objects(delta, "tool_calls.*"):
            _read_call(fragment, builder, _get_call_key(fragment, builder))
        for fragment in get_objects(delta, "function_call"):
            _read_call(fragment, builder, "function_call")
        _read_choice(choice, delta, builder)
        _read_envelope(chunk, builder)


def _is_max_tokens_rejection(error: CallError) -> bool:
    return error.status in (400, 422) and bool(_MAX_TOKENS_REJECTION.search(error.quote or ""))


def build_messages(probe: Probe) -> list[Json]:
    system: list[Json] = [{"role": "system", "content": probe.system}] if probe.system else []
    return system + [build_message(turn) for turn in build_conversation(probe)]


def build_message(turn: Turn) -> Json:
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
        }
        for call in turn.tool_calls
    ]
    content = None if calls and not turn.content else turn.content
    return omit_empty(role=turn.role, content=content, tool_calls=calls, tool_call_id=turn.tool_call_id)


def _build_file_part(file: Attachment, host: str) -> Json:
    if not is_pdf(file):
        return {"type": "image_url", "image_url": {"url": build_data_url(file)}}
    if host.endswith("mistral.ai"):
        return {"type": "document_url", "document_url": build_data_url(file)}
    return {"type": "file", "file": {"filename": file.name, "file_data": build_data_url(file)}}


def _get_first_choice(document: Json) -> Json:
    return next((choice for choice in get_objects(document, "choices.*") if not choice.get("index")), {})


def _read_choice(choice: Json, message: object, builder: SampleBuilder) -> None:
    raise_if_error(choice)
    if isinstance(message, dict):
        builder.add_content(message.get("content") or get_value(message, "audio.transcript"))
        builder.add_refusal(to_text(message.get("refusal")))
        read_citations(message, builder)
        # Groq's server-side tools. A stream reports each twice: at its start, and with its output.
        for tool in get_objects(message, "executed_tools.*"):
            if (key := f"executed {get_text(tool, 'index') or len(builder.calls)}") not in builder.calls:
                builder.add_call(
                    get_text(tool, "name", "type"), get_text(tool, "arguments"), key, server_side=True
                )
    if logprobs := choice.get("logprobs"):
        read_logprobs(get_objects(logprobs, "content.*") or _transpose_logprobs(logprobs), builder)
    builder.set_finish(to_text(choice.get("finish_reason")))


def _transpose_logprobs(columns: object) -> list[Json]:
    """Together uses the legacy layout of logprobs, with one list for each field."""
    fields = (read_path(columns, f"{name}.*") for name in ("tokens", "token_logprobs", "top_logprobs"))
    return [
        {
            "token": token,
            "logprob": logprob,
            "top_logprobs": [
                {"token": alternative, "logprob": value} for alternative, value in top_logprobs.items()
            ]
            if isinstance(top_logprobs, dict)
            else top_logprobs,
        }
        for token, logprob, top_logprobs in zip_longest(*fields)
    ]


def _read_call(call: Json, builder: SampleBuilder, key: str | None = None) -> None:
    name = get_text(call, "function.name", "custom.name", "name")
    arguments, free_text = get_text(call, "function.arguments", "arguments"), get_text(call, "custom.input")
    # Snowflake sends a blank call with every answer, and a blank `custom` in every call.
    if name or arguments or free_text:
        is_custom = bool(free_text or get_text(call, "custom.name"))
        partial_call = builder.add_call(name, arguments, key, server_side=is_custom)
        # A custom tool's input is free text, which must not count as malformed JSON.
        if free_text:
            builder.add_argument("$.input", free_text, partial_call)


def _get_call_key(fragment: Json, builder: SampleBuilder) -> str:
    """Some servers omit `index` or always send 0, and distinguish calls only by `id`."""
    index, call_id = get_text(fragment, "index"), get_text(fragment, "id")
    is_new = call_id and get_text(fragment, "function.name", "custom.name")
    latest = next((key for key in reversed(builder.calls) if key.startswith(f"{index}:")), None)
    return latest if latest and not is_new else f"{index}:{call_id}"


def _read_envelope(document: Json, builder: SampleBuilder) -> None:
    builder.set_fields(
        model_id=to_text(document.get("model")),
        fingerprint=to_text(document.get("system_fingerprint")),
        reply_id=to_text(document.get("id")),
    )
    # OpenRouter names the host that it routed to.
    builder.add_route("provider", to_text(document.get("provider")))
    # Perplexity and xAI list their sources beside the choices.
    for citation in read_path(document, "citations.*") if "citations" in document else ():
        builder.add_citation(get_text(citation, "url", "$"))
    if usage := document.get("usage") or get_value(document, "x_groq.usage"):
        read_usage(usage, builder)
        # OpenRouter reports its server-side searches only as this count.
        for number in range(get_count(usage, "server_tool_use_details.web_search_requests") or 0):
            builder.add_call("web_search", "", f"search {number}", server_side=True)
