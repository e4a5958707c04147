"""One exchange, as each supported source logs it."""

import json

SYSTEM, PROMPT, ANSWER = "Be brief.", "Où est mon colis ?", "Il arrive demain."
MESSAGES = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": PROMPT}]
SCHEMA = {"type": "object", "properties": {"order": {"type": "integer"}}}
ASK = {"role": "user", "content": "Refund order 7"}
CHAT_REPLY = {
    "model": "m-1",
    "choices": [{"message": {"role": "assistant", "content": ANSWER}, "finish_reason": "length"}],
    "usage": {"prompt_tokens": 11, "completion_tokens": 7},
}
GEN_AI = {
    "gen_ai.system_instructions": [{"type": "text", "content": SYSTEM}],
    "gen_ai.input.messages": [{"role": "user", "parts": [{"type": "text", "content": PROMPT}]}],
    "gen_ai.output.messages": [
        {"role": "assistant", "parts": [{"type": "text", "content": ANSWER}], "finish_reason": "length"}
    ],
    "gen_ai.response.model": "m-1",
    "gen_ai.usage.input_tokens": 11,
    "gen_ai.usage.output_tokens": 7,
}
TIMES = {"startTime": "2026-03-01T10:00:00.000Z", "endTime": "2026-03-01T10:00:01.500Z"}


def build_otlp_value(value, *, stringify):
    if isinstance(value, int):
        return {"intValue": str(value)}
    if isinstance(value, str) or stringify:
        return {"stringValue": value if isinstance(value, str) else json.dumps(value)}
    if isinstance(value, list):
        return {"arrayValue": {"values": [build_otlp_value(item, stringify=False) for item in value]}}
    return {"kvlistValue": {"values": build_otlp_attributes(value, stringify=False)}}


def build_otlp_attributes(attributes, *, stringify):
    return [
        {"key": key, "value": build_otlp_value(value, stringify=stringify)}
        for key, value in attributes.items()
    ]


def build_otlp_span(attributes, span_id, *, stringify=True):
    span = {
        "spanId": span_id,
        "startTimeUnixNano": "1772359200000000000",
        "endTimeUnixNano": "1772359201500000000",
        "attributes": build_otlp_attributes(attributes, stringify=stringify),
    }
    return {"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}


def build_otlp_event(span_id, name, body, attributes=None):
    event = {
        "spanId": span_id,
        "eventName": name,
        "observedTimeUnixNano": "1772359201400000000",
        "body": build_otlp_value(body, stringify=False) if body else {},
        "attributes": build_otlp_attributes(attributes or {}, stringify=False),
    }
    return {"resourceLogs": [{"scopeLogs": [{"logRecords": [event]}]}]}


OPEN_INFERENCE = {
    "openinference.span.kind": "LLM",
    "input.value": json.dumps({"model": "m", "messages": MESSAGES}),
    "output.value": json.dumps(CHAT_REPLY),
}
LANGFUSE = {
    "type": "GENERATION",
    "input": json.dumps(MESSAGES),
    "output": json.dumps({"role": "assistant", "content": ANSWER, "finish_reason": "length"}),
    "model": "m-1",
    "usageDetails": {"input": 11, "output": 7},
    **TIMES,
}

# Each says that model m-1 took 11 tokens, and was cut off after 7 tokens and 1.5 seconds.
FULL = {
    "openai": {"request": {"messages": MESSAGES}, "response": CHAT_REPLY, "latency_ms": 1500},
    "openai as JSON text": {
        "body": json.dumps({"messages": MESSAGES}),
        "response": json.dumps(CHAT_REPLY),
        "duration_ms": "1500",
    },
    "http exchange": {
        "request": {"url": "/v1/chat/completions", "body": {"messages": MESSAGES}},
        "response": {"status_code": 200, "body": CHAT_REPLY},
        **TIMES,
    },
    "anthropic": {
        "payload": {
            "system": [{"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}}],
            "messages": [{"role": "user", "content": [{"type": "text", "text": PROMPT}]}],
        },
        "response": {
            "model": "m-1",
            "content": [{"type": "thinking", "thinking": "Hmm."}, {"type": "text", "text": ANSWER}],
            "stop_reason": "max_tokens",
            "usage": {"input_tokens": 1, "cache_read_input_tokens": 10, "output_tokens": 7},
        },
        "latency_s": 1.5,
    },
    "responses": {
        "request": {"instructions": SYSTEM, "input": PROMPT},
        "response": {
            "model": "m-1",
            "status": "incomplete",
            "output": [{"type": "message", "content": [{"type": "output_text", "text": ANSWER}]}],
            "usage": {"input_tokens": 11, "output_tokens": 7},
        },
        "latency_ms": 1500,
    },
    "gemini": {
        "request": {
            "systemInstruction": {"parts": [{"text": SYSTEM}]},
            "contents": [{"role": "user", "parts": [{"text": PROMPT}]}],
        },
        "response": {
            "modelVersion": "m-1",
            "candidates": [{"content": {"parts": [{"text": ANSWER}]}, "finishReason": "MAX_TOKENS"}],
            "usageMetadata": {"promptTokenCount": 11, "candidatesTokenCount": 7},
        },
        "latency_ms": 1500,
    },
    "litellm callback": {
        "messages": MESSAGES,
        "response": CHAT_REPLY,
        "model": "alias",
        "error_str": None,
        "startTime": 1772359200.0,
        "endTime": 1772359201.5,
    },
    "litellm spend log": {
        "messages": "{}",
        "proxy_server_request": {"messages": MESSAGES},
        "response": CHAT_REPLY,
        "cache_hit": "False",
        "spend": 0.0,
        **TIMES,
    },
    "langfuse": LANGFUSE,
    "langfuse page": {"data": [{**LANGFUSE, "type": "SPAN"}, LANGFUSE], "meta": {"page": 1}},
    "otlp": build_otlp_span(GEN_AI, "a1", stringify=False),
    "otlp with JSON text": build_otlp_span(GEN_AI, "a1"),
    "openinference": build_otlp_span(OPEN_INFERENCE, "a1"),
    "phoenix": {
        "context.span_id": "a1",
        "span_kind": "LLM",
        "attributes.llm.input_messages": [
            {f"message.{key}": message[key] for key in message} for message in MESSAGES
        ],
        "attributes.output.value": json.dumps(CHAT_REPLY),
        "start_time": TIMES["startTime"],
        "end_time": TIMES["endTime"],
    },
    "langfuse span": build_otlp_span(
        {
            "langfuse.observation.type": "generation",
            "langfuse.observation.input": MESSAGES,
            "langfuse.observation.output": ANSWER,
            "langfuse.observation.model.name": "m-1",
            "langfuse.observation.usage_details": {"prompt_tokens": 11, "completion_tokens": 7},
            "langfuse.observation.metadata.finish_reason": '"length"',
        },
        "a1",
    ),
    "otel console": {"attributes": GEN_AI, "start_time": TIMES["startTime"], "end_time": TIMES["endTime"]},
}
BARE = {
    "prompt": {"system": SYSTEM, "prompt": PROMPT, "response": ANSWER},
    "wrapped prompt": {"payload": {"system": SYSTEM, "prompt": PROMPT, "completion": ANSWER}},
    "transcript": {"messages": [*MESSAGES, {"role": "assistant", "content": ANSWER}]},
    "langfuse text": {"type": "GENERATION", "input": {"messages": MESSAGES}, "output": ANSWER},
}


def write_log(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path
