"""The configs in the docs, against each provider's documented quirks."""

import json
import re
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml

from stillsane.config.loader import load_project
from stillsane.config.schema.probe import Probe
from stillsane.config.schema.target import ModelTarget
from stillsane.core.errors import StillsaneError
from stillsane.sampling.budget import estimate_cost_usd
from stillsane.targets.providers.bedrock import Bedrock
from stillsane.targets.providers.openai_chat import OpenAiChat
from tests.fakes.provider import Reply
from tests.fakes.provider_formats import encode_sse

DOCS = Path(__file__).parents[3] / "docs"
PAGE = "".join((DOCS / name).read_text(encoding="utf-8") for name in ("targets.md", "apps.md", "agents.md"))
CONFIGS = [yaml.safe_load(block) for block in re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)]
RECIPES = {target["name"]: target for config in CONFIGS for target in config.get("targets", [])}


@pytest.fixture
def run_target(attempt, provider):
    """Follows a recipe, with the fake provider in place of its host."""

    def run(name, reply, **settings):
        target = RECIPES[name]
        address = urlsplit(target["base_url"])._replace(scheme="http", netloc=urlsplit(provider.url).netloc)
        env = {target.get("api_key_env", "UNUSED"): "key-12345678"}
        return attempt(reply, env=env, **{**target, "base_url": address.geturl(), **settings})

    return run


def build_completion(message, finish_reason="stop", **more):
    return Reply(body={"choices": [{"message": message, "finish_reason": finish_reason}], **more})


def build_stream(*chunks):
    return Reply(
        body=(*map(encode_sse, chunks), encode_sse("[DONE]")), headers={"content-type": "text/event-stream"}
    )


def build_delta(text, finish_reason=None, **more):
    return {"choices": [{"delta": {"content": text}, "finish_reason": finish_reason}], **more}


@pytest.mark.parametrize("config", CONFIGS)
def test_documented_config_loads(workspace, config):
    workspace.write_config({"probes": [{"id": "p", "prompt": "Hi"}], **config})
    assert load_project(workspace.path / "stillsane.yaml").select_pairs()


@pytest.mark.parametrize(
    ("name", "cap", "asks_for_usage"),
    [
        ("openai-chat", "max_completion_tokens", True),
        ("azure", "max_completion_tokens", True),
        ("groq", "max_completion_tokens", True),
        ("openrouter", "max_tokens", True),
        ("litellm", "max_tokens", True),
        ("vllm", "max_tokens", True),
        ("ollama", "max_tokens", True),
        ("bedrock", "max_tokens", True),
        ("mistral", "max_tokens", False),
        ("cohere", "max_tokens", False),
    ],
)
def test_recipe_request_has_fields_that_host_accepts(name, cap, asks_for_usage):
    target = ModelTarget(**RECIPES[name], max_tokens=9, stream=True)
    request = OpenAiChat(target, target.base_url).build_request(Probe(id="p", prompt="Hi"))
    body = json.loads(request.body)
    assert request.url == f"{target.base_url}/chat/completions"
    assert [key for key in body if key.startswith("max_")] == [cap]
    assert ("stream_options" in body) == asks_for_usage


def test_azure_recipe_handles_filter_and_annotations(run_target, provider):
    blocked = Reply(status=400, body={"error": {"code": "content_filter", "message": "Filtered."}})
    assert run_target("azure-dated", blocked).samples[0].finish == "blocked"
    request = provider.requests[0]
    assert request.path == "/openai/deployments/my-deployment/chat/completions?api-version=2024-10-21"
    assert (request.headers["api-key"], request.headers.get("authorization")) == ("key-12345678", None)

    annotation = {"model": "", "choices": [{"finish_reason": None, "content_filter_results": {}}]}
    reply = build_stream({"model": "", "choices": []}, build_delta("Hi", "stop", model="gpt-4o"), annotation)
    (sample,) = run_target("azure", reply, stream=True).samples
    assert (sample.text, sample.model_id) == ("Hi", "gpt-4o")


def test_openrouter_recipe_reads_route_cost_and_errors(run_target, provider):
    reply = build_completion({"content": "Hi", "reasoning": "Hm"}, provider="Groq", usage={"cost": 0.002})
    (sample,) = run_target("openrouter", reply).samples
    assert (sample.text, sample.gateway, sample.cost_usd) == ("Hi", "provider=Groq", 0.002)
    assert provider.requests[0]["provider"]["allow_fallbacks"] is False

    moderated = {"error": {"code": 403, "message": "No.", "metadata": {"reasons": ["violence"]}}}
    assert run_target("openrouter", Reply(status=403, body=moderated)).samples[0].finish == "blocked"
    assert run_target("openrouter", build_completion({"content": "Half"}, "error")).samples == []
    assert "credit" in run_target("openrouter", Reply("Pay", status=402)).error.problem


def test_litellm_recipe_reads_headers_and_budget_error(run_target):
    route = {"model-name": "gpt-4o", "model-id": "d1", "attempted-fallbacks": 1, "response-cost": "1.5e-05"}
    reply = Reply(
        "Hi", model="my-alias", headers={f"x-litellm-{name}": value for name, value in route.items()}
    )
    (sample,) = run_target("litellm", reply).samples
    assert (sample.gateway, sample.cost_usd) == ("model=gpt-4o, deployment=d1, fallbacks=1", 1.5e-05)
    spent = Reply(status=422, body={"error": {"type": "budget_exceeded", "message": "Over."}})
    assert "credit" in run_target("litellm", spent).error.problem


MAX_TOKENS_ERROR = (
    "Unsupported parameter: 'max_tokens' is not supported with this model. "
    "Use 'max_completion_tokens' instead."
)


@pytest.fixture
def strict_gateway(provider):
    provider.answer = lambda prompt: (
        Reply(MAX_TOKENS_ERROR, status=400) if "max_tokens" in provider.requests[-1] else "Hi"
    )


@pytest.mark.usefixtures("strict_gateway")
def test_gateway_rejecting_max_tokens_gets_max_completion_tokens(collect, provider):
    (batch,) = collect([{"id": "p", "prompt": "Hi"}], 3, max_tokens=9, retries=0, concurrency=1)
    assert [(sample.text, sample.attempts) for sample in batch.samples] == [("Hi", 1)] * 3
    assert [request.get("max_completion_tokens") for request in provider.requests] == [None, 9, 9, 9]


@pytest.mark.usefixtures("strict_gateway")
@pytest.mark.parametrize(
    "settings", [{"max_tokens": 9, "max_tokens_field": "max_tokens"}, {"extra_body": {"max_tokens": 9}}]
)
def test_gateway_rejecting_explicit_max_tokens_names_other_field(collect, settings):
    (batch,) = collect([{"id": "p", "prompt": "Hi"}], **settings)
    assert "`max_tokens_field: max_completion_tokens`" in batch.error.fix
    assert batch.error.quote == MAX_TOKENS_ERROR


def test_openai_chat_tools_while_reasoning_names_openai_responses(run_target):
    message = (
        "Function tools with reasoning_effort are not supported for gpt-6-luna in /v1/chat/completions. "
        "To use function tools, use /v1/responses or set reasoning_effort to 'none'."
    )
    error = run_target("openai-chat", Reply(message, status=400), extra_body={}).error
    assert ("`type: openai_responses`" in error.fix, error.quote) == (True, message)


def test_vllm_recipe_maps_extra_finish_reasons(run_target):
    reply = build_stream(build_delta("Hi", "repetition"), {"choices": [], "system_fingerprint": "vllm-1"})
    (sample,) = run_target("vllm", reply, stream=True).samples
    assert (sample.finish, sample.fingerprint) == ("truncated", "vllm-1")
    assert run_target("vllm", build_completion({"content": "Half"}, "abort")).samples == []


def test_ollama_recipe_detects_incomplete_stream(run_target):
    assert (
        run_target("ollama", build_completion({"content": "Hi", "reasoning": "Hm"})).samples[0].text == "Hi"
    )
    # When it fails in mid-answer, it sends an empty chunk and no `[DONE]`.
    failed = Reply(body=(encode_sse(build_delta("Half")), encode_sse(build_delta(""))))
    assert "truncated" in run_target("ollama", failed, stream=True).error.problem


def test_groq_recipe_reads_extension_field(run_target):
    reply = build_stream(
        build_delta("Hi", "stop", x_groq={"usage": {"prompt_tokens": 3, "completion_tokens": 1}})
    )
    assert run_target("groq", reply, stream=True).samples[0].prompt_tokens == 3
    failed = build_stream(build_delta("Half", "stop", x_groq={"error": "over_capacity"}))
    assert run_target("groq", failed, stream=True).error.quote == "over_capacity"


def test_mistral_recipe_reads_content_parts_and_errors(run_target):
    content = [
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]},
        {"type": "text", "text": "Hi"},
    ]
    message = {"content": content, "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]}
    (sample,) = run_target("mistral", build_completion(message, "model_length")).samples
    assert (sample.text, sample.tool_calls[0].arguments, sample.finish) == ("Hi", '{"a": 1}', "truncated")
    rejected = Reply(status=422, body={"object": "error", "message": "Extra inputs are not permitted"})
    assert run_target("mistral", rejected).error.quote == "Extra inputs are not permitted"


def test_cohere_recipe_uses_compatibility_path(run_target, provider):
    assert run_target("cohere", "Hi").samples[0].text == "Hi"
    assert provider.requests[0].path == "/compatibility/v1/chat/completions"


def test_bedrock_recipe_strips_inline_reasoning(run_target):
    assert run_target("bedrock", "<reasoning>Hm</reasoning>Hi").samples[0].text == "Hi"


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("vertex-gemini", "global/publishers/google/models/gemini-3.8-flash:generateContent"),
        ("vertex-claude", "eu/publishers/anthropic/models/claude-sonnet-5-6:rawPredict"),
    ],
)
def test_vertex_recipe_uses_publisher_path(run_target, provider, name, path):
    assert run_target(name, "Hi").samples[0].text == "Hi"
    (request,) = provider.requests
    assert request.path == f"/v1/projects/my-project/locations/{path}"
    assert request.headers["authorization"] == "Bearer key-12345678"


def test_bedrock_url_and_region_are_derived_from_each_other():
    target = ModelTarget(**RECIPES["bedrock-converse"])
    request = Bedrock(target, None).build_request(Probe(id="p", prompt="Hi"))
    assert request.url == f"https://bedrock-runtime.us-east-1.amazonaws.com/model/{target.model}/converse"
    private = "https://vpce-1.bedrock-runtime.eu-west-3.vpce.amazonaws.com"
    assert Bedrock(target.model_copy(update={"region": None}), private).region == "eu-west-3"
    with pytest.raises(StillsaneError, match="region"):
        Bedrock(target.model_copy(update={"region": "US East (Ohio)"}), None)


def test_cost_is_reported_estimated_or_unknown(read):
    tokens = {"prompt_tokens": 1000, "completion_tokens": 100}
    reported = read(Reply(model="gpt-4o", cost_usd=0.5, **tokens))
    estimated = read(Reply(model="gpt-4o", **tokens))
    assert (reported.cost_usd, reported.cost_estimated) == (0.5, False)
    assert (estimated.cost_usd, estimated.cost_estimated) == (pytest.approx(0.0035), True)
    assert read(Reply(model="gpt-4o")).cost_usd is None
    assert read(Reply(model="gpt-oss-120b", **tokens)).cost_usd is None


def test_cost_open_model_is_priced_by_host():
    assert estimate_cost_usd("llama-3.3-70b-versatile", 1000, 100, RECIPES["groq"]["base_url"]) > 0
    assert estimate_cost_usd("no-such-model", 1000, 100, RECIPES["groq"]["base_url"]) is None
    assert estimate_cost_usd("mistral-small-latest", 1000, 100, "http://vllm.internal:8000/v1") is None
