"""Encodes one fake response in the format of each API. The official SDKs check these shapes."""

import json
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from uuid import uuid4


@dataclass
class Reply:
    text: str | None = ""
    # Pairs of name and arguments.
    tool_calls: Sequence = ()
    reasoning: str | None = None
    # One of OpenAI's values.
    finish_reason: str | None = None
    model: str = "fake-model"
    fingerprint: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    # Included in the two counts above.
    cached_prompt_tokens: int | None = None
    reasoning_tokens: int | None = None
    cost_usd: float | None = None
    # Pairs of a token and its top logprobs, as in a Sample. Whole replies only.
    logprobs: Sequence | None = None
    # Unset, each reply gets a new one.
    reply_id: str | None = None

    status: int = 200
    headers: dict = field(default_factory=dict)
    delay_s: float = 0
    # Sent in place of the API's shape: JSON, text, bytes, or a generator or tuple of chunks.
    body: object = None
    # End a stream after this many events.
    cut_after: int | None = None
    hang_up: bool = False

    @property
    def id(self):
        return self.reply_id or uuid4().hex

    @property
    def finish(self):
        return self.finish_reason or ("tool_calls" if self.tool_calls else "stop")

    @property
    def calls(self):
        return [
            (f"call_{index}", name, arguments if isinstance(arguments, str) else json.dumps(arguments))
            for index, (name, arguments) in enumerate(self.tool_calls)
        ]


def get_encoders(path):
    if path.endswith(("/converse", "/converse-stream")):
        return build_converse, build_converse_events
    if path.partition("?")[0].endswith("/embeddings"):
        return build_embeddings, None
    if ":generateContent" in path or ":streamGenerateContent" in path:
        return build_gemini, build_gemini_events
    if path.endswith(("/messages", ":rawPredict", ":streamRawPredict")):
        return build_anthropic, build_anthropic_events
    if path.endswith("/responses"):
        return build_responses, build_responses_events
    return build_chat, build_chat_events


def encode_sse(data, event=None):
    payload = data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
    name = f"event: {event}\n" if event else ""
    return f"{name}data: {payload}\n\n".encode("utf-8", "backslashreplace")


def encode_typed_event(kind, **fields):
    return encode_sse({"type": kind, **fields}, kind)


def split_chunks(text):
    return [text[start : start + 5] for start in range(0, len(text or ""), 5)]


def omit_none(**fields):
    return {name: value for name, value in fields.items() if value is not None}


def build_chat_envelope(reply, kind, choices, **more):
    identity = omit_none(model=reply.model, system_fingerprint=reply.fingerprint)
    return {
        "id": reply.id,
        "object": kind,
        "created": 1,
        **identity,
        "choices": choices,
        **omit_none(**more),
    }


def build_chat_usage(reply):
    tokens = omit_none(prompt_tokens=reply.prompt_tokens, completion_tokens=reply.completion_tokens)
    total = sum(tokens.values()) if tokens else None
    details = omit_none(
        prompt_tokens_details=omit_none(cached_tokens=reply.cached_prompt_tokens) or None,
        completion_tokens_details=omit_none(reasoning_tokens=reply.reasoning_tokens) or None,
    )
    return omit_none(**tokens, **details, total_tokens=total, cost=reply.cost_usd) or None


def build_openai_logprobs(reply):
    def build_entry(token, logprob):
        return {"token": token, "logprob": logprob, "bytes": list(token.encode())}

    return [
        build_entry(token, top[token])
        | {"top_logprobs": [build_entry(*alternative) for alternative in top.items()]}
        for token, top in reply.logprobs
    ]


def build_chat(reply):
    calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for call_id, name, arguments in reply.calls
    ]
    extras = omit_none(tool_calls=calls or None, reasoning_content=reply.reasoning)
    message = {"role": "assistant", "content": reply.text, **extras}
    choice = {"index": 0, "message": message, "finish_reason": reply.finish}
    if reply.logprobs:
        choice["logprobs"] = {"content": build_openai_logprobs(reply)}
    return build_chat_envelope(reply, "chat.completion", [choice], usage=build_chat_usage(reply))


def build_chat_events(reply):
    def chunk(finish_reason=None, **delta):
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return encode_sse(build_chat_envelope(reply, "chat.completion.chunk", [choice]))

    yield chunk(role="assistant", content="")
    yield from (chunk(reasoning_content=chunk_text) for chunk_text in split_chunks(reply.reasoning))
    yield from (chunk(content=chunk_text) for chunk_text in split_chunks(reply.text))
    for index, (call_id, name, arguments) in enumerate(reply.calls):
        opening = {"index": index, "id": call_id, "type": "function"}
        yield chunk(tool_calls=[{**opening, "function": {"name": name, "arguments": ""}}])
        for chunk_text in split_chunks(arguments):
            yield chunk(tool_calls=[{"index": index, "function": {"arguments": chunk_text}}])
    yield chunk(reply.finish)
    yield encode_sse(build_chat_envelope(reply, "chat.completion.chunk", [], usage=build_chat_usage(reply)))
    yield encode_sse("[DONE]")


def build_responses(reply):
    output = []
    if reply.reasoning:
        summary = [{"type": "summary_text", "text": reply.reasoning}]
        output.append({"type": "reasoning", "id": "rs_1", "summary": summary})
    if reply.text:
        content = [{"type": "output_text", "text": reply.text, "annotations": []}]
        if reply.logprobs:
            content[0]["logprobs"] = build_openai_logprobs(reply)
        message = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
        output.append({**message, "content": content})
    for call_id, name, arguments in reply.calls:
        output.append({"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments})
    reason = {"length": "max_output_tokens", "content_filter": "content_filter"}.get(reply.finish)
    input_tokens, output_tokens = reply.prompt_tokens or 0, reply.completion_tokens or 0
    return {
        "id": reply.id,
        "object": "response",
        "created_at": 1,
        "model": reply.model,
        "status": "incomplete" if reason else "completed",
        "incomplete_details": reason and {"reason": reason},
        "error": None,
        "output": output,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": input_tokens,
            "input_tokens_details": {
                "cached_tokens": reply.cached_prompt_tokens or 0,
                "cache_write_tokens": 0,
            },
            "output_tokens": output_tokens,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens or 0},
            "total_tokens": input_tokens + output_tokens,
        },
    }


def build_responses_events(reply):
    document = build_responses(reply)

    def generate_events():
        yield "created", {"response": {**document, "status": "in_progress", "output": [], "usage": None}}
        for index, item in enumerate(document["output"]):
            position = {"output_index": index, "item_id": item.get("id", "fc_1")}
            empty_fields = {"message": {"content": []}, "function_call": {"arguments": ""}}.get(
                item["type"], {}
            )
            yield "output_item.added", {"output_index": index, "item": {**item, **empty_fields}}
            for part in item.get("content", []):
                position["content_index"] = 0
                yield "content_part.added", {**position, "part": {**part, "text": ""}}
                for chunk_text in split_chunks(part["text"]):
                    yield "output_text.delta", {**position, "delta": chunk_text, "logprobs": []}
            for chunk_text in split_chunks(item.get("arguments")):
                yield "function_call_arguments.delta", {**position, "delta": chunk_text}
            yield "output_item.done", {"output_index": index, "item": item}
        yield document["status"], {"response": document}

    for number, (kind, fields) in enumerate(generate_events()):
        yield encode_typed_event(f"response.{kind}", sequence_number=number, **fields)


def build_anthropic(reply):
    content = [{"type": "thinking", "thinking": reply.reasoning, "signature": "s"}] if reply.reasoning else []
    content += [{"type": "text", "text": reply.text}] if reply.text else []
    for call_id, name, arguments in reply.calls:
        content.append({"type": "tool_use", "id": call_id, "name": name, "input": json.loads(arguments)})
    stops = {
        "stop": "end_turn",
        "length": "max_tokens",
        "tool_calls": "tool_use",
        "content_filter": "refusal",
    }
    input_tokens = reply.prompt_tokens or 0
    cached = input_tokens // 2 if reply.cached_prompt_tokens is None else reply.cached_prompt_tokens
    thinking = omit_none(thinking_tokens=reply.reasoning_tokens) or None
    return {
        "id": reply.id,
        "type": "message",
        "role": "assistant",
        "model": reply.model,
        "content": content,
        "stop_reason": stops.get(reply.finish, reply.finish),
        "stop_sequence": None,
        "usage": {
            "input_tokens": input_tokens - cached,
            "cache_read_input_tokens": cached,
            "output_tokens": reply.completion_tokens or 0,
            **omit_none(output_tokens_details=thinking),
        },
    }


def build_anthropic_events(reply):
    document = build_anthropic(reply)
    opening = {"content": [], "stop_reason": None, "usage": {**document["usage"], "output_tokens": 1}}
    yield encode_typed_event("message_start", message={**document, **opening})
    yield encode_typed_event("ping")
    for index, block in enumerate(document["content"]):
        if block["type"] == "tool_use":
            empty_fields = {"input": {}}
            arguments = json.dumps(block["input"]) if block["input"] else ""
            deltas = [
                {"type": "input_json_delta", "partial_json": chunk_text}
                for chunk_text in split_chunks(arguments)
            ]
        else:
            kind = block["type"]
            empty_fields = {kind: ""}
            deltas = [{"type": f"{kind}_delta", kind: chunk_text} for chunk_text in split_chunks(block[kind])]
        yield encode_typed_event("content_block_start", index=index, content_block={**block, **empty_fields})
        yield from (encode_typed_event("content_block_delta", index=index, delta=delta) for delta in deltas)
        yield encode_typed_event("content_block_stop", index=index)
    delta = {"stop_reason": document["stop_reason"], "stop_sequence": None}
    yield encode_typed_event(
        "message_delta", delta=delta, usage={"output_tokens": document["usage"]["output_tokens"]}
    )
    yield encode_typed_event("message_stop")


def build_gemini_parts(reply, split):
    parts = [{"text": chunk_text, "thought": True} for chunk_text in split(reply.reasoning)]
    parts += [{"text": chunk_text} for chunk_text in split(reply.text)]
    return parts + [
        {"functionCall": {"name": name, "args": json.loads(args)}} for _, name, args in reply.calls
    ]


def build_gemini_logprobs(reply):
    def build_entry(token, logprob):
        return {"token": token, "logProbability": logprob}

    return {
        "chosenCandidates": [build_entry(token, top[token]) for token, top in reply.logprobs],
        "topCandidates": [
            {"candidates": [build_entry(*alternative) for alternative in top.items()]}
            for _, top in reply.logprobs
        ],
    }


def build_gemini_envelope(reply, parts, *, last):
    candidate = {"index": 0, "content": omit_none(role="model", parts=parts or None)}
    if not last:
        return {"candidates": [candidate], "modelVersion": reply.model}
    stops = {"stop": "STOP", "tool_calls": "STOP", "length": "MAX_TOKENS", "content_filter": "SAFETY"}
    output_tokens = reply.completion_tokens or 0
    thoughts = reply.reasoning_tokens or (output_tokens // 2 if reply.reasoning else 0)
    if reply.logprobs:
        candidate["logprobsResult"] = build_gemini_logprobs(reply)
    return {
        "candidates": [{**candidate, "finishReason": stops.get(reply.finish, reply.finish)}],
        "modelVersion": reply.model,
        "responseId": reply.id,
        "usageMetadata": omit_none(
            cachedContentTokenCount=reply.cached_prompt_tokens,
            promptTokenCount=reply.prompt_tokens,
            candidatesTokenCount=output_tokens - thoughts,
            thoughtsTokenCount=thoughts or None,
        ),
    }


def build_gemini(reply):
    return build_gemini_envelope(
        reply, build_gemini_parts(reply, lambda text: [text] if text else []), last=True
    )


def build_gemini_events(reply):
    yield from (
        encode_sse(build_gemini_envelope(reply, [part], last=False))
        for part in build_gemini_parts(reply, split_chunks)
    )
    yield encode_sse(build_gemini_envelope(reply, [], last=True))


def build_converse(reply):
    thought = {"reasoningContent": {"reasoningText": {"text": reply.reasoning}}}
    content = [thought] if reply.reasoning else []
    content += [{"text": reply.text}] if reply.text else []
    for call_id, name, arguments in reply.calls:
        content.append({"toolUse": {"toolUseId": call_id, "name": name, "input": json.loads(arguments)}})
    stops = {
        "stop": "end_turn",
        "length": "max_tokens",
        "tool_calls": "tool_use",
        "content_filter": "content_filtered",
    }
    input_tokens, output_tokens = reply.prompt_tokens or 0, reply.completion_tokens or 0
    cached = reply.cached_prompt_tokens or 0
    usage = {
        "inputTokens": input_tokens - cached,
        "cacheReadInputTokens": cached,
        "outputTokens": output_tokens,
    }
    return {
        "output": {"message": {"role": "assistant", "content": content}},
        "stopReason": stops.get(reply.finish, reply.finish),
        "usage": {**usage, "totalTokens": input_tokens + output_tokens},
        "metrics": {"latencyMs": 1},
    }


def encode_aws_frame(name, payload, kind="event"):
    fields = {f":{kind}-type": name, ":content-type": "application/json", ":message-type": kind}
    headers = b"".join(
        struct.pack(f">B{len(key)}sBH", len(key), key.encode(), 7, len(value)) + value.encode()
        for key, value in fields.items()
    )
    body = json.dumps(payload).encode()
    frame = struct.pack(">II", len(headers) + len(body) + 16, len(headers))
    frame += zlib.crc32(frame).to_bytes(4) + headers + body
    return frame + zlib.crc32(frame).to_bytes(4)


def build_converse_events(reply):
    document = build_converse(reply)
    yield encode_aws_frame("messageStart", {"role": "assistant"})
    for index, block in enumerate(document["output"]["message"]["content"]):
        position = {"contentBlockIndex": index}
        if call := block.get("toolUse"):
            arguments = json.dumps(call.pop("input"))
            yield encode_aws_frame("contentBlockStart", {**position, "start": block})
            deltas = [{"toolUse": {"input": chunk_text}} for chunk_text in split_chunks(arguments)]
        elif "text" in block:
            deltas = [{"text": chunk_text} for chunk_text in split_chunks(reply.text)]
        else:
            deltas = [
                {"reasoningContent": {"text": chunk_text}} for chunk_text in split_chunks(reply.reasoning)
            ]
        yield from (encode_aws_frame("contentBlockDelta", {**position, "delta": delta}) for delta in deltas)
        yield encode_aws_frame("contentBlockStop", position)
    yield encode_aws_frame("messageStop", {"stopReason": document["stopReason"]})
    yield encode_aws_frame("metadata", {"usage": document["usage"], "metrics": document["metrics"]})


def build_embeddings(reply):
    """The reply's text is the vector, as JSON."""
    input_tokens = reply.prompt_tokens or 0
    return {
        "object": "list",
        "data": [{"object": "embedding", "index": 0, "embedding": json.loads(reply.text)}],
        "model": reply.model,
        "usage": {"prompt_tokens": input_tokens, "total_tokens": input_tokens},
    }


def get_stream_content_type(path, body):
    """The content type of the stream that a request asks for, if it asks for one."""
    if path.endswith("/converse-stream"):
        return "application/vnd.amazon.eventstream"
    return "text/event-stream" if body.get("stream") or "alt=sse" in path else None
