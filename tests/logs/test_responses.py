"""An envelope is read as it is live, or refused. It is never the answer's text."""

import json

import pytest

from stillsane.core.errors import StillsaneError
from tests.fakes import provider_formats as formats
from tests.fakes.provider import Reply
from tests.logs.shapes import MESSAGES

REPLY = Reply(
    "One moment.", [("refund", {"order_id": 7})], model="m-1", prompt_tokens=11, completion_tokens=7
)
ARGUMENTS = {"order_id": 7}


def extract_content(answer):
    return answer.text, [(call.name, json.loads(call.arguments)) for call in answer.tool_calls]


@pytest.mark.parametrize("path", ["/chat/completions", "/responses", "/messages", "/m:generateContent"])
@pytest.mark.parametrize("form", ["object", "text", "events", "chunks"])
def test_response_of_each_api_is_read_complete_and_streamed(read, path, form):
    whole, stream = formats.get_encoders(path)
    events = b"".join(stream(REPLY)).decode()
    chunks = [json.loads(line[5:]) for line in events.splitlines() if line.startswith("data: {")]
    logged = {"object": whole(REPLY), "text": json.dumps(whole(REPLY)), "events": events, "chunks": chunks}
    answer = read({"messages": MESSAGES, "response": logged[form]}).get_answer()
    assert extract_content(answer) == ("One moment.", [("refund", ARGUMENTS)])
    assert (answer.model_id, answer.prompt_tokens, answer.completion_tokens) == ("m-1", 11, 7)


def test_truncated_stream_is_no_answer(read):
    events = b"".join(list(formats.build_chat_events(REPLY))[:3]).decode()
    assert read({"messages": MESSAGES, "response": events}).get_answer() is None


CALL = {"id": "c1", "type": "function", "function": {"name": "refund", "arguments": json.dumps(ARGUMENTS)}}
GOOGLE = {
    "role": "model",
    "parts": [{"text": "Yes."}, {"function_call": {"name": "refund", "args": ARGUMENTS}}],
}
ENVELOPES = {
    "converse": {
        "output": {
            "message": {
                "role": "assistant",
                "content": [
                    {"text": "Yes."},
                    {"toolUse": {"toolUseId": "1", "name": "refund", "input": ARGUMENTS}},
                ],
            }
        },
        "stopReason": "tool_use",
    },
    "ollama": {
        "message": {
            "role": "assistant",
            "content": "Yes.",
            "tool_calls": [{"function": {"name": "refund", "arguments": ARGUMENTS}}],
        },
        "done": True,
    },
    "adk": {"content": GOOGLE, "usage_metadata": {"prompt_token_count": 3}},
    "google's sdk": {"candidates": [{"content": GOOGLE, "finish_reason": "STOP"}], "prompt_feedback": None},
    "langchain": {"role": "assistant", "content": "Yes.", "additional_kwargs": {"tool_calls": [CALL]}},
    "langchain, every copy": {
        "type": "ai",
        "content": [
            {"type": "text", "text": "Yes."},
            {"type": "tool_use", "name": "refund", "input": ARGUMENTS},
        ],
        "tool_calls": [{"name": "refund", "args": ARGUMENTS, "id": "c1", "type": "tool_call"}],
        "additional_kwargs": {"tool_calls": [CALL]},
    },
    "ai sdk": [
        {"type": "text", "text": "Yes."},
        {"type": "tool-call", "toolName": "refund", "input": ARGUMENTS},
    ],
}


@pytest.mark.parametrize("source", ENVELOPES)
def test_other_envelopes_give_text_and_tool_calls(read, source):
    assert extract_content(read({"prompt": "Go", "output": ENVELOPES[source]}).get_answer()) == (
        "Yes.",
        [("refund", ARGUMENTS)],
    )


@pytest.mark.parametrize(
    "output",
    [
        [{"toolCallId": "c1", "toolName": "refund", "input": json.dumps(ARGUMENTS)}],
        {"type": "function_call", "call_id": "c1", "name": "refund", "arguments": json.dumps(ARGUMENTS)},
        [CALL],
    ],
)
def test_bare_tool_calls_are_parsed_as_calls(read, output):
    assert extract_content(read({"prompt": "Go", "output": output}).get_answer()) == (
        "",
        [("refund", ARGUMENTS)],
    )


@pytest.mark.parametrize(
    "facts",
    [
        {"provided_model_name": "m-1", "usage_details": {"input": 1, "input_cache_read": 4, "output": 2}},
        {"model": "alias", "input_tokens": 5, "output_tokens": 2, "response_json": {"model": "m-1"}},
        {"model": "m-1", "usageDetails": '{"prompt_tokens": 5, "completion_tokens": 2}'},
    ],
)
def test_bare_answer_gets_model_and_tokens_from_sibling_fields(read, facts):
    answer = read({"prompt": "Go", "response": "Yes.", **facts}).get_answer()
    assert (answer.model_id, answer.prompt_tokens, answer.completion_tokens) == ("m-1", 5, 2)


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Go", "response": {"result": {"utterance": "Yes."}}},
        {"prompt": "Go", "response": ["Yes."]},
        {"prompt": "Answer in JSON", "response": {"text": "Yes.", "finish_reason": "COMPLETE"}},
        {"prompt": "Answer in JSON", "response": {"result": '{"total": 1}'}},
        {"prompt": "Go", "response": '{"text": "Yes.", "meta": {"output_tokens": 2}}'},
        {"request": json.dumps({"prompt": "Go"}), "response": '{"result": "Yes."}'},
        {"prompt": "Go", "response": {"choices": [{"delta": {}, "finish_reason": "stop"}]}},
        {"prompt": "Go", "response": "ChatCompletion(id='1', choices=[Choice(finish_reason='stop')])"},
        {"prompt": "Go", "output": '[{"role": "assistant", "parts": [{"content": "Cut sh'},
    ],
)
def test_unknown_envelope_is_counted_and_is_no_answer(log_of, record):
    log = log_of({"prompt": "Hi", "response": "Hello."}, record)
    assert [answer.text for _, answer in log.iter_answered_calls()] == ["Hello."]
    assert "skipped 1 record whose response is " in log.list_notes()[0]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Go", "output": {"total": 12.5}},
        {"prompt": "Answer in JSON", "output": [{"type": "invoice"}]},
        {"prompt": "Go", "response_format": {"type": "json_object"}, "output": {"choices": ["tea"]}},
    ],
)
def test_answer_parsed_by_logger_is_serialized_as_json(read, record):
    assert json.loads(read(record).get_answer().text) == record["output"]


UNKNOWN = {"prompt": "Go", "response": {"id": "a", "result": {"text": "Ann's parcel is late."}}}


def test_unknown_envelope_is_described_without_text_and_suggested_path_reads_it(log_of, read):
    with pytest.raises(StillsaneError, match=r"mostly unparsable answers.*2 records") as refusal:
        list(log_of(UNKNOWN, UNKNOWN, {"prompt": "Hi", "response": "Hello."}).iter_answered_calls())
    assert "{id: text, result: {text: text}}" in refusal.value.fix and "Ann" not in str(refusal.value)
    assert "`--response-path response.result.text`" in refusal.value.fix
    as_text = UNKNOWN | {"response": json.dumps(UNKNOWN["response"])}
    for record in (UNKNOWN, as_text):
        for path in ("response.result.text", "result.text"):
            assert read(record, response=path).get_answer().text == "Ann's parcel is late."
    assert json.loads(read(UNKNOWN, response="response").get_answer().text) == UNKNOWN["response"]


def test_record_path_options_are_applied_by_cli(cli, log_of):
    path = log_of(*[{"in": {"q": f"Parcel {number}?"}, "out": {"a": "Late."}} for number in range(10)]).path
    command = ["traffic", path, path, "--embedder", "hashing", "--request-path", "in.q", "--response-path"]
    assert cli.run_json(*command, "out.a")["level"] == "pass"
    mistyped = cli.run(*command, "out.b")
    assert mistyped.returncode == 3 and "nothing at `--response-path`" in mistyped.stderr
