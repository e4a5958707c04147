"""Against a real llama.cpp server. Opt in: LLAMA_SERVER_URL=http://127.0.0.1:8080/v1 pytest THIS_FILE"""

import os

import pytest

from stillsane.core.sample import SAMPLE_JSON

URL = os.environ.get("LLAMA_SERVER_URL", "")
pytestmark = pytest.mark.skipif(not URL, reason="LLAMA_SERVER_URL is not set")

PROBES = [
    {"id": "short", "prompt": "What is the capital of France?", "system": "Answer in one word."},
    {"id": "long", "prompt": "Write a long story."},
]
# The server's prompt cache changes the arithmetic a little, and with it a greedy answer now and then.
GREEDY = {"temperature": 0, "max_tokens": 16, "extra_body": {"cache_prompt": False}, "concurrency": 1}
CALL_FACTS = {"latency_s", "first_token_s", "at"}


@pytest.mark.parametrize("api", ["openai_compatible", "openai_responses", "anthropic"])
def test_llama_server_streamed_and_whole_samples_are_equal(collect, api):
    whole, streamed = (
        [batch.samples[0] for batch in collect(PROBES, type=api, base_url=URL, stream=stream, **GREEDY)]
        for stream in (False, True)
    )
    for whole_sample, streamed_sample in zip(whole, streamed, strict=True):
        assert whole_sample.text and whole_sample.completion_tokens and streamed_sample.first_token_s
        assert SAMPLE_JSON.dump_python(whole_sample, exclude=CALL_FACTS) == SAMPLE_JSON.dump_python(
            streamed_sample, exclude=CALL_FACTS
        )
    assert [sample.finish for sample in whole] == ["complete", "truncated"]


def test_llama_server_native_api_as_http_target_is_equal(collect):
    def sample(stream):
        body = {
            "prompt": "{{prompt}}",
            "temperature": 0,
            "n_predict": 16,
            "cache_prompt": False,
            "stream": stream,
        }
        paths = {"response_path": "content", "completion_tokens_path": "tokens_predicted"}
        target = {"type": "http", "base_url": URL.removesuffix("/v1"), "path": "/completion", **paths}
        return collect([{"id": "p", "prompt": "Once upon a time"}], body=body, **target)[0].samples[0]

    whole, streamed = sample(False), sample(True)
    assert whole.text
    assert whole.model_dump(exclude=CALL_FACTS) == streamed.model_dump(exclude=CALL_FACTS)


def test_llama_server_single_slot_causes_no_timeout(collect):
    """Start the server with `--parallel 1`. Eight calls in its queue take longer than this timeout."""
    (alone,) = collect(PROBES[1:], base_url=URL, **GREEDY)[0].samples
    settings = {**GREEDY, "concurrency": None, "timeout_s": 4 * alone.latency_s, "retries": 0}
    assert collect(PROBES[1:], 24, base_url=URL, **settings)[0].error is None
