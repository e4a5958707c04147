"""The providers' own clients read the fake provider, and we must read the same."""

import json
from contextlib import closing

import anthropic
import botocore.session
import openai
import pytest
from google import genai

from stillsane.core.json_values import read_path
from tests.fakes.provider import Reply
from tests.targets.providers.test_model_apis import AGENT, KEY

CALLS = [("verify_user", {"id": "é7"}), ("refund", {"amount": 20, "items": [1, 2]})]
REPLY = Reply("Done: 退款 ✓\nBye", CALLS, reasoning="Let me think.", prompt_tokens=31, completion_tokens=17)
MESSAGES = [{"role": "user", "content": "Hi"}]


def read_with_openai_chat(provider, stream):
    with openai.OpenAI(base_url=provider.url, api_key="none", _strict_response_validation=True) as client:
        if stream:
            with client.chat.completions.stream(model="m", messages=MESSAGES) as events:
                reply = events.get_final_completion()
        else:
            reply = client.chat.completions.create(model="m", messages=MESSAGES)
    message = reply.choices[0].message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
    return message.content, calls, reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.model


def read_with_openai_responses(provider, stream):
    with openai.OpenAI(base_url=provider.url, api_key="none", _strict_response_validation=True) as client:
        if stream:
            with client.responses.stream(model="m", input=MESSAGES) as events:
                reply = events.get_final_response()
        else:
            reply = client.responses.create(model="m", input=MESSAGES)
    calls = [(item.name, json.loads(item.arguments)) for item in reply.output if item.type == "function_call"]
    return reply.output_text, calls, reply.usage.input_tokens, reply.usage.output_tokens, reply.model


def read_with_anthropic(provider, stream):
    request = {"model": "m", "messages": MESSAGES, "max_tokens": 100}
    with anthropic.Anthropic(
        base_url=provider.origin, api_key="none", _strict_response_validation=True
    ) as client:
        if stream:
            with client.messages.stream(**request) as events:
                reply = events.get_final_message()
        else:
            reply = client.messages.create(**request)
    text = "".join(block.text for block in reply.content if block.type == "text")
    calls = [(block.name, block.input) for block in reply.content if block.type == "tool_use"]
    usage = reply.usage
    return text, calls, usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens, reply.model


def read_with_gemini(provider, stream):
    options = {"base_url": provider.origin, "api_version": "v1beta"}
    with genai.Client(api_key="none", vertexai=False, http_options=options) as client:
        if stream:
            chunks = list(client.models.generate_content_stream(model="m", contents="Hi"))
        else:
            chunks = [client.models.generate_content(model="m", contents="Hi")]
    calls = [(call.name, call.args) for chunk in chunks for call in chunk.function_calls or []]
    usage = chunks[-1].usage_metadata
    output_tokens = usage.candidates_token_count + usage.thoughts_token_count
    text = "".join(chunk.text or "" for chunk in chunks)
    return text, calls, usage.prompt_token_count, output_tokens, chunks[-1].model_version


def create_bedrock_client(provider):
    keys = {"aws_access_key_id": "none", "aws_secret_access_key": "none"}
    session = botocore.session.Session()
    return closing(
        session.create_client("bedrock-runtime", "us-east-1", endpoint_url=provider.origin, **keys)
    )


SDKS = {
    "openai_compatible": read_with_openai_chat,
    "openai_responses": read_with_openai_responses,
    "anthropic": read_with_anthropic,
    "gemini": read_with_gemini,
}


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("api", SDKS)
def test_official_sdk_same_response_agrees_on_url_text_calls_and_usage(read, provider, api, stream):
    base_url = provider.origin if api in ("anthropic", "gemini") else provider.url
    sample = read(REPLY, type=api, stream=stream, base_url=base_url)
    calls = [(call.name, json.loads(call.arguments)) for call in sample.tool_calls]
    ours = sample.text, calls, sample.prompt_tokens, sample.completion_tokens, sample.model_id

    assert SDKS[api](provider, stream) == ours == (REPLY.text, CALLS, 31, 17, "fake-model")
    our_request, their_request = provider.requests
    assert our_request.path == their_request.path


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_botocore_converse_request_and_response_agree(read, provider, stream):
    model = "arn:aws:bedrock:us-east-1:1:application-inference-profile/a"
    sample = read(REPLY, AGENT, type="bedrock", model=model, stream=stream, base_url=provider.origin, **KEY)
    with create_bedrock_client(provider) as client:
        if stream:
            events = list(client.converse_stream(modelId=model, **provider.requests[0])["stream"])
            text = "".join(read_path(events, "contentBlockDelta.delta.text"))
            usage = events[-1]["metadata"]["usage"]
        else:
            reply = client.converse(modelId=model, **provider.requests[0])
            text, usage = "".join(read_path(reply, "output.message.content.text")), reply["usage"]

    ours, theirs = provider.requests
    assert (ours.path, ours.body) == (theirs.path, theirs.body)
    assert (sample.text, sample.prompt_tokens) == (text, usage["inputTokens"]) == (REPLY.text, 31)
    assert [(call.name, json.loads(call.arguments)) for call in sample.tool_calls] == CALLS


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_anthropic_vertex_request_matches_sdk(read, provider, stream):
    model, base_url = "claude-opus-4-5@20251101", f"{provider.url}/projects/p/locations/global"
    sample = read(REPLY, type="anthropic", model=model, stream=stream, base_url=base_url, max_tokens=9, **KEY)
    assert provider.requests[0].body.pop("anthropic_version") == "vertex-2023-10-16"
    index = {"project_id": "p", "region": "global", "base_url": provider.url}
    with anthropic.AnthropicVertex(access_token="key-12345678", **index) as client:
        messages, extra = provider.requests[0]["messages"], {"stream": True} if stream else {}
        client.messages.with_raw_response.create(model=model, messages=messages, max_tokens=9, **extra).read()

    del provider.requests[1].body["anthropic_version"]
    ours, theirs = ((item.path, item.body, item.headers["authorization"]) for item in provider.requests)
    assert (sample.text, ours) == (REPLY.text, theirs)


def test_embedding_request_and_response_match_sdk(read, provider):
    sample = read(Reply("[0.25, -1e-05, 1]", prompt_tokens=3), type="openai_embeddings")
    with openai.OpenAI(base_url=provider.url, api_key="none", _strict_response_validation=True) as client:
        reply = client.embeddings.create(**provider.requests[0], encoding_format="float")
    assert provider.requests[0].path == provider.requests[1].path
    assert (json.loads(sample.text), sample.prompt_tokens) == (reply.data[0].embedding, 3)
