"""A request keeps what shaped its answer, or is known not to be whole."""

import json

import pytest

from stillsane.logs.replayability import ReplayBlocker, find_replay_blocker
from tests.logs.shapes import ASK, SCHEMA, build_otlp_span

TOOL = {"name": "refund", "parameters": SCHEMA}
CAPITALS = {"type": "OBJECT", "properties": {"order": {"type": "INTEGER"}}}
CONTENTS = [{"role": "user", "parts": [{"text": ASK["content"]}]}]
FORCED = {
    "openai": {
        "messages": [ASK],
        "tools": [{"type": "function", "function": TOOL}],
        "tool_choice": {"type": "function", "function": {"name": "refund"}},
        "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}},
    },
    "responses": {
        "input": [ASK],
        "tools": [{"type": "function", **TOOL}],
        "tool_choice": {"type": "function", "name": "refund"},
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
    },
    "anthropic": {
        "messages": [ASK],
        "tools": [{"name": "refund", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "refund"},
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
    },
    "gemini": {
        "contents": CONTENTS,
        "tools": [{"functionDeclarations": [{"name": "refund", "parameters_json_schema": SCHEMA}]}],
        "toolConfig": {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["refund"]}},
        "generationConfig": {"responseMimeType": "application/json", "responseJsonSchema": SCHEMA},
    },
    "google's sdk": {
        "contents": CONTENTS,
        "config": {
            "tools": [{"function_declarations": [{"name": "refund", "parameters": CAPITALS}]}],
            "tool_config": {"function_calling_config": {"mode": "ANY", "allowed_function_names": ["refund"]}},
            "response_schema": CAPITALS,
        },
    },
    "converse": {
        "messages": [{"role": "user", "content": [{"text": ASK["content"]}, {"cachePoint": {}}]}],
        "toolConfig": {
            "tools": [{"toolSpec": {"name": "refund", "inputSchema": {"json": SCHEMA}}}],
            "toolChoice": {"tool": {"name": "refund"}},
        },
        "outputConfig": {"textFormat": {"structure": {"jsonSchema": {"schema": json.dumps(SCHEMA)}}}},
    },
    "langfuse with langchain": {
        "type": "GENERATION",
        "input": [ASK, {"role": "tool", "content": {"type": "function", "function": TOOL}}],
        "modelParameters": {"tool_choice": "refund"},
        "metadata": {"response_format": {"type": "json_schema", "schema": SCHEMA}},
    },
}


@pytest.mark.parametrize("source", FORCED)
def test_request_retains_tool_schemas_tool_choice_and_json_format(read, source):
    call = read(FORCED[source])
    probe = call.request.as_probe("p")
    assert (probe.prompt, probe.turns, probe.tool_choice) == (ASK["content"], [], "refund")
    assert [tool.model_dump(exclude_none=True) for tool in probe.tools] == [TOOL]
    assert probe.response_format == {
        "type": "json_schema",
        "json_schema": {"name": "answer", "schema": SCHEMA},
    }
    assert find_replay_blocker(call, None) is None


@pytest.mark.parametrize(
    ("logged", "choice"),
    [("required", "required"), ({"type": "any"}, "required"), ("none", "none"), ({"type": "auto"}, None)],
)
def test_request_tool_choice_in_each_mode_is_parsed(read, logged, choice):
    assert (
        read({"messages": [ASK], "tools": [TOOL], "tool_choice": logged}).request.as_probe("p").tool_choice
        == choice
    )


CALLING = {"role": "assistant", "tool_calls": [{"function": {"name": "refund", "arguments": '{"order": 7}'}}]}
RESULT = {"type": "function_call_output", "call_id": "c1", "output": "done"}


@pytest.mark.parametrize(
    ("record", "gap"),
    [
        ({"messages": [ASK], "response": CALLING, "tools": [TOOL]}, None),
        ({"prompt": "Go", "format": "markdown", "conversation": "c-1", "response_format": "text"}, None),
        ({"messages": [ASK], "response": CALLING}, ReplayBlocker.TOOLS),
        ({"messages": [ASK, CALLING, {"role": "tool", "content": "done"}]}, ReplayBlocker.TOOLS),
        ({"messages": [ASK], "response": CALLING, "tools": [{"name": "refund"}]}, ReplayBlocker.TOOLS),
        ({"request": {"input": "And that?", "previous_response_id": "r1"}}, ReplayBlocker.HISTORY),
        ({"input": "And that?", "conversation": "conv_1"}, ReplayBlocker.HISTORY),
        ({"input": "Go", "prompt": {"id": "pmpt_1"}}, ReplayBlocker.HISTORY),
        ({"input": [RESULT]}, ReplayBlocker.HISTORY),
        ({"contents": CONTENTS, "cachedContent": "cachedContents/1"}, ReplayBlocker.HISTORY),
        ({"messages": [ASK], "model_parameters": {"previous_response_id": "r1"}}, ReplayBlocker.HISTORY),
        ({"input": "Go", "tools": [{"type": "web_search"}]}, ReplayBlocker.PROVIDER_TOOLS),
        ({"input": "Go", "tools": [{"type": "custom", "name": "sql"}]}, ReplayBlocker.PROVIDER_TOOLS),
        ({"contents": CONTENTS, "tools": [{"googleSearch": {}}]}, ReplayBlocker.PROVIDER_TOOLS),
        ({"messages": [ASK, {"role": "user", "parts": []}]}, ReplayBlocker.CONTENT),
        ({"messages": [ASK | {"images": ["AAAA"]}]}, ReplayBlocker.ATTACHMENT),
        ({"messages": [ASK, {"role": "assistant", "content": "{"}]}, ReplayBlocker.PREFILL),
        (
            {
                "input": [ASK],
                "output": {"role": "assistant", "content": "{}", "additional_kwargs": {"parsed": {}}},
                "response": None,
            },
            ReplayBlocker.SCHEMA,
        ),
        (
            build_otlp_span({"gen_ai.input.messages": [ASK], "gen_ai.output.type": "json"}, "a1"),
            ReplayBlocker.SCHEMA,
        ),
    ],
)
def test_incomplete_request_is_flagged(read, record, gap):
    call = read({"response": "Yes."} | record)
    assert find_replay_blocker(call, call.get_answer()) is gap


def test_request_body_excludes_logger_fields(read):
    record = {"system": "billing-service", "format": "json", "request": {"messages": [ASK]}}
    assert read(record).request.to_probe_fields() == {"prompt": ASK["content"]}
