"""What each maker's SDK reads from a reply, with none of stillsane's code."""

import json
from dataclasses import dataclass, field
from typing import Any

import anthropic
import botocore.config
import botocore.exceptions
import botocore.session
import openai
from google import genai
from google.genai import errors as genai_errors
from openai.lib.streaming.chat import ChatCompletionStreamState

MESSAGES: Any = [{"role": "user", "content": "Hi"}]
ERRORS = (openai.APIError, anthropic.APIError, genai_errors.APIError, botocore.exceptions.ClientError)


@dataclass
class Reading:
    text: str = ""
    # Pairs of name and arguments. A provider's own tools have no arguments in common, so theirs are None.
    calls: list[tuple[str, Any]] = field(default_factory=list)
    reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    # What the reply shows beside the SDK's usual fields.
    commentary: str = ""
    total_tokens: int | None = None
    tokens_apart: tuple[int, int] = (0, 0)
    implied_calls: list[str] = field(default_factory=list)


def parse_arguments(arguments: Any) -> Any:
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str | None) else arguments
    except ValueError:
        return arguments


class Sdks:
    """Every client calls `origin`, with a made-up key."""

    def __init__(self, origin: str) -> None:
        self._openai = openai.OpenAI(base_url=origin, api_key="none", max_retries=0)
        self._anthropic = anthropic.Anthropic(base_url=origin, api_key="none", max_retries=0)
        self._google = genai.Client(api_key="none", vertexai=False, http_options={"base_url": origin})
        self._bedrock = botocore.session.Session().create_client(
            "bedrock-runtime",
            "us-east-1",
            endpoint_url=origin,
            aws_access_key_id="none",
            aws_secret_access_key="none",
            config=botocore.config.Config(retries={"max_attempts": 0}, defaults_mode="legacy", proxies={}),
        )

    def read_openai_compatible(self, stream: bool) -> Reading:
        reply: Any = self._openai.chat.completions.create(model="m", messages=MESSAGES, stream=stream)
        if stream:
            reply = _accumulate_chat_chunks(list(reply))
        choice = reply.choices[0]
        message, usage = choice.message, reply.usage
        reading = Reading(_get_text(message.content) + (message.refusal or ""), reason=choice.finish_reason)
        reading.calls = [
            (call.function.name, parse_arguments(call.function.arguments))
            for call in message.tool_calls or []
        ]
        executed = {tool["index"]: tool for tool in getattr(message, "executed_tools", None) or []}
        reading.implied_calls = [tool.get("name") or tool["type"] for tool in executed.values()]
        if usage:
            reading.prompt_tokens, reading.completion_tokens = usage.prompt_tokens, usage.completion_tokens
            reading.total_tokens = usage.total_tokens
            searches = (getattr(usage, "server_tool_use_details", None) or {}).get("web_search_requests")
            reading.implied_calls += ["web_search"] * (searches or 0)
        return reading

    def read_openai_responses(self, stream: bool) -> Reading:
        reply: Any = self._openai.responses.create(model="m", input="Hi", stream=stream)
        if stream:
            reply = [event.response for event in reply if getattr(event, "response", None)][-1]
        details = reply.incomplete_details
        reading = Reading(reply.output_text, reason=details.reason if details else reply.status)
        for item in reply.output:
            if item.type == "function_call":
                reading.calls.append((item.name, parse_arguments(item.arguments)))
            elif item.type.endswith("_call") or item.type == "mcp_approval_request":
                reading.calls.append((getattr(item, "name", None) or item.type.removesuffix("_call"), None))
            elif item.type == "message" and item.phase == "commentary":
                reading.commentary += "".join(part.text for part in item.content)
        if reply.usage:
            reading.prompt_tokens, reading.completion_tokens = (
                reply.usage.input_tokens,
                reply.usage.output_tokens,
            )
        return reading

    def read_anthropic(self, stream: bool) -> Reading:
        request: Any = {"model": "m", "messages": MESSAGES, "max_tokens": 9}
        if stream:
            with self._anthropic.beta.messages.stream(**request) as events:
                reply: Any = events.get_final_message()
        else:
            reply = self._anthropic.beta.messages.create(**request)
        apart = [step for step in reply.usage.iterations or [] if step.type != "message"]
        return Reading(
            "".join(block.text for block in reply.content if block.type == "text"),
            [(block.name, block.input) for block in reply.content if block.type.endswith("tool_use")],
            reply.stop_reason,
            _count_input_tokens(reply.usage),
            reply.usage.output_tokens,
            tokens_apart=(sum(map(_count_input_tokens, apart)), sum(step.output_tokens for step in apart)),
        )

    def read_gemini(self, stream: bool) -> Reading:
        models = self._google.models
        generate: Any = models.generate_content_stream if stream else models.generate_content
        replies = generate(model="m", contents="Hi", config={"automatic_function_calling": {"disable": True}})
        reading = Reading()
        for chunk in replies if stream else [replies]:
            reading.text += chunk.text or ""
            for part in chunk.parts or []:
                if part.function_call:
                    reading.calls.append((part.function_call.name, part.function_call.args or {}))
                elif part.executable_code:
                    reading.calls.append(("code_execution", None))
                elif part.tool_call:
                    reading.calls.append((part.tool_call.tool_type.value.lower().removesuffix("_web"), None))
            for candidate in chunk.candidates or []:
                reading.reason = candidate.finish_reason.value if candidate.finish_reason else reading.reason
                reading.implied_calls += _list_grounding_tools(candidate)
            if chunk.prompt_feedback and chunk.prompt_feedback.block_reason:
                reading.reason = chunk.prompt_feedback.block_reason.value
            if (usage := chunk.usage_metadata) and usage.total_token_count:
                reading.prompt_tokens = usage.prompt_token_count + (usage.tool_use_prompt_token_count or 0)
                reading.completion_tokens = usage.total_token_count - reading.prompt_tokens
        named = {name for name, _ in reading.calls}
        reading.implied_calls = [name for name in dict.fromkeys(reading.implied_calls) if name not in named]
        return reading

    def read_bedrock(self, stream: bool) -> Reading:
        request = {"modelId": "m", "messages": [{"role": "user", "content": [{"text": "Hi"}]}]}
        if stream:
            reply, blocks = _accumulate_converse_events(self._bedrock.converse_stream(**request)["stream"])
        else:
            reply = self._bedrock.converse(**request)
            blocks = reply["output"]["message"]["content"]
        calls = [block["toolUse"] for block in blocks if "toolUse" in block]
        usage = reply["usage"]
        return Reading(
            "".join(block.get("text", "") for block in blocks),
            [(call["name"], parse_arguments(call.get("input"))) for call in calls],
            reply["stopReason"],
            usage["totalTokens"] - usage["outputTokens"],
            usage["outputTokens"],
        )


def _get_text(content: Any) -> str:
    """Mistral sends typed parts where OpenAI sends a string."""
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part["type"] == "text")
    return content or ""


def _accumulate_chat_chunks(chunks: list[Any]) -> Any:
    """Use the SDK's accumulator, passing it only the fields that it can merge."""
    state: Any = ChatCompletionStreamState()
    reason, usage, executed = None, None, []
    for chunk in chunks:
        groq_usage = (getattr(chunk, "x_groq", None) or {}).get("usage")
        usage = chunk.usage or (groq_usage and openai.types.CompletionUsage(**groq_usage)) or usage
        for choice in chunk.choices:
            # It raises an error for an answer that was truncated.
            reason, choice.finish_reason = choice.finish_reason or reason, None
            executed += getattr(choice.delta, "executed_tools", None) or []
            delta = choice.delta
            choice.delta = type(delta)(
                content=_get_text(delta.content), refusal=delta.refusal or None, tool_calls=delta.tool_calls
            )
        state.handle_chunk(chunk)
    reply = state.current_completion_snapshot
    reply.usage, reply.choices[0].finish_reason = usage, reason
    reply.choices[0].message.executed_tools = executed
    return reply


def _count_input_tokens(usage: Any) -> int:
    return int(
        usage.input_tokens + (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
    )


def _list_grounding_tools(candidate: Any) -> list[str]:
    grounding = candidate.grounding_metadata
    chunks = (grounding and grounding.grounding_chunks) or []
    evidence_by_tool = {
        "google_search": grounding and grounding.web_search_queries,
        "url_context": candidate.url_context_metadata and candidate.url_context_metadata.url_metadata,
        "file_search": any(chunk.retrieved_context for chunk in chunks),
    }
    return [name for name, evidence in evidence_by_tool.items() if evidence]


def _accumulate_converse_events(events: Any) -> tuple[dict[str, Any], list[Any]]:
    """botocore decodes the events, and its caller must accumulate them."""
    reply: dict[str, Any] = {}
    blocks: dict[int, Any] = {}
    for event in events:
        reply |= event.get("messageStop", {}) | event.get("metadata", {})
        if start := event.get("contentBlockStart"):
            blocks[start["contentBlockIndex"]] = start["start"]
        if more := event.get("contentBlockDelta"):
            block, delta = blocks.setdefault(more["contentBlockIndex"], {}), more["delta"]
            block["text"] = block.get("text", "") + delta.get("text", "")
            if "toolUse" in delta:
                block["toolUse"]["input"] = block["toolUse"].get("input", "") + delta["toolUse"]["input"]
    return reply, list(blocks.values())
