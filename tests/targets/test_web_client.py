"""Endpoint faults, through the command line. Each probe's prompt names its fault."""

import itertools
import json
import sys
import time
import zlib

import pytest

from tests.fakes.provider import FakeProvider, Reply
from tests.fakes.provider_formats import encode_sse

KEY = "sk-test-0123456789abcdef"


@pytest.fixture
def check_faults(cli, workspace, provider):
    """Captures a healthy baseline for each fault, then serves the faults and returns each probe's result."""

    def check_faults(faults, *flags, healthy=None, run=workspace.run_json, **target):
        probes = [{"id": name, "prompt": name, "samples": 10} for name in faults]
        workspace.write_config({"targets": [workspace.build_target(**target)], "probes": probes})
        provider.answer = lambda prompt: (healthy or {}).get(prompt, "Fine.")
        assert workspace.run("baseline").returncode == 0
        provider.requests.clear()
        provider.answer = lambda prompt: faults[prompt]() if callable(faults[prompt]) else faults[prompt]
        report = run("check", *flags)
        return report, {result["probe"]: result for result in report["probes"]}

    return check_faults


def build_sequence(*replies):
    return itertools.chain(replies[:-1], itertools.repeat(replies[-1])).__next__


def build_message(finish_reason="stop", **fields):
    return Reply(
        body={"model": "fake-model", "choices": [{"message": fields, "finish_reason": finish_reason}]}
    )


def read_state_files(workspace):
    return b"".join(path.read_bytes() for path in workspace.state.rglob("*") if path.is_file())


def filter_requests(provider, prompt):
    return [request for request in provider.requests if request.prompt == prompt]


def get_error_text(result):
    assert result["level"] == "error"
    return f"{result['error']['problem']} {result['error'].get('quote', '')}"


@pytest.mark.parametrize("status", [429, 529])
def test_retry_after_is_honoured_and_attempts_are_recorded(check_faults, workspace, provider, status):
    limited = build_sequence(Reply("Slow down", status=status, headers={"retry-after": "0.4"}), "Fine.")
    report, results = check_faults({"limited": limited}, concurrency=1)
    assert (report["exit_code"], report["calls"]) == (0, 3)
    assert provider.requests[1].at - provider.requests[0].at >= 0.4
    assert "rate limited" in results["limited"]["notes"][0]
    assert b'"attempts":2' in read_state_files(workspace).replace(b" ", b"")


@pytest.mark.parametrize(
    "reply",
    [
        Reply("The server's reason", status=401),
        Reply(status=429, body={"error": {"type": "insufficient_quota", "message": "The server's reason"}}),
    ],
    ids=["key", "quota"],
)
def test_bad_key_or_exhausted_quota_stops_target(check_faults, reply):
    report, results = check_faults({"one": reply, "two": reply}, concurrency=1)
    assert (report["exit_code"], report["calls"]) == (3, 1)
    assert all("The server's reason" in get_error_text(result) for result in results.values())


def test_endless_slow_response_times_out(attempt):
    def iter_slow_chunks():
        while True:
            time.sleep(0.05)
            yield b" "

    assert "within 0.3 s" in attempt(Reply(body=iter_slow_chunks()), timeout_s=0.3, retries=0).error.problem


def test_malformed_responses_are_errors_and_other_probes_pass(check_faults, provider):
    page = "<!DOCTYPE html><style>p {}</style><h1>Please sign in</h1>"
    report, results = check_faults(
        {
            "healthy": "Fine.",
            "bad request": Reply("Unknown parameter", status=400),
            "error in a 200": Reply(body={"error": {"message": "Upstream is down"}}),
            "page": Reply(body=page, headers={"content-type": "text/html"}),
            "stream cut": Reply("Fine, or so it seemed", cut_after=3),
            "hung up": Reply("Fine.", hang_up=True, cut_after=2),
            "half a body": Reply(body=b'{"choices": [{"mess'),
        },
        stream=True,
        retries=0,
    )
    assert (report["exit_code"], results["healthy"]["level"]) == (3, "pass")
    assert "Unknown parameter" in get_error_text(results["bad request"])
    assert "Upstream is down" in get_error_text(results["error in a 200"])
    assert get_error_text(results["page"]).endswith("HTML page, not an answer. Please sign in")
    assert all(
        "truncated" in get_error_text(results[name]) for name in ("stream cut", "hung up", "half a body")
    )


def test_failed_samples_are_replaced_or_counted_never_compared(check_faults, provider):
    crash, rejected = Reply("Crash", status=500), Reply("No", status=400)
    faults = {
        "replaced": build_sequence(crash, crash, "Fine."),
        "topped up": build_sequence(rejected, "Fine."),
        "short": build_sequence("Fine.", rejected),
        "none": crash,
    }
    _, results = check_faults(faults)
    assert (results["replaced"]["level"], results["replaced"]["samples"]) == ("pass", 2)
    assert results["topped up"]["samples"] >= 2
    assert (results["short"]["level"], results["short"]["moved"]) == ("warn", [])
    assert any("1 of 2" in note for note in results["short"]["notes"])
    assert "Crash" in get_error_text(results["none"])
    assert (len(filter_requests(provider, "short")), len(filter_requests(provider, "none"))) == (4, 6)


def test_unusual_answers_are_stored_and_compared(check_faults, workspace):
    call = {"function": {"name": "find", "arguments": "{}"}}
    unusual_text = "lone \ud83d, nul \x00, separator \u2028."
    faults = {
        "parts": build_message(content=[{"type": "text", "text": "Fi"}, {"type": "text", "text": "ne."}]),
        "null content": build_message("tool_calls", content=None, tool_calls=[call]),
        "odd characters": unusual_text,
        "now odd": unusual_text,
        "refusal": build_message(content=None, refusal="I cannot help with that."),
        "block": Reply(status=400, body={"error": {"code": "content_filter"}}),
        "empty": "",
    }
    report, results = check_faults(
        faults, healthy={"null content": Reply("", [("find", {})]), "odd characters": unusual_text}
    )
    assert [result["level"] for result in results.values()] == ["pass"] * 3 + ["drift"] * 4
    assert not any("error" in result for result in report["probes"])
    assert results["now odd"]["now"]["text"] == "lone \\ud83d, nul \x00, separator \u2028."


def compress_spaces(megabytes):
    compressor = zlib.compressobj(wbits=31)
    first, rest = (
        compressor.compress(b" " * 1_000_000) + compressor.flush(zlib.Z_FULL_FLUSH) for _ in range(2)
    )
    return first + rest * (megabytes - 1)


@pytest.mark.skipif(sys.platform != "linux", reason="caps a running process")
def test_oversized_responses_are_refused_within_memory_and_cpu_limits(check_faults, workspace):
    import resource

    def run_with_limits(*arguments):
        with workspace.start(*arguments, "--json") as process:
            resource.prlimit(process.pid, resource.RLIMIT_DATA, (400_000_000,) * 2)
            resource.prlimit(process.pid, resource.RLIMIT_CPU, (30, 30))
            return json.loads(process.communicate()[0])

    def build_endless_reply(chunk, content_type="text/event-stream"):
        return lambda: Reply(body=itertools.repeat(chunk), headers={"content-type": content_type})

    def build_event(**delta):
        return encode_sse({"choices": [{"delta": delta}]})

    limits = {
        "plain": (build_endless_reply(b" " * 100_000, "application/json"), "4 MB"),
        "compressed": (Reply(body=compress_spaces(1000), headers={"content-encoding": "gzip"}), "4 MB"),
        "long answer": (build_endless_reply(build_event(content="x" * 100_000)), "4 MB"),
        "long stream": (build_endless_reply(build_event(reasoning="x" * 100_000)), "40 MB"),
        "many lines": (build_endless_reply(build_event() + b"\n" * 100_000), "500,000 lines"),
        "many calls": (Reply(tool_calls=[("f", {})] * 10_001), "10,000 tool calls"),
        "deep": (Reply(body=b"[" * 100_000 + b"]" * 100_000), "100 levels"),
        "a little too deep": (Reply(body=b"[" * 101 + b"]" * 101), "100 levels"),
    }
    _, results = check_faults(
        {"healthy": "Fine."} | {name: reply for name, (reply, _) in limits.items()}, run=run_with_limits
    )
    assert results["healthy"]["level"] == "pass"
    for name, (_, limit) in limits.items():
        assert f"limit of {limit}" in get_error_text(results[name])


def test_gateway_cache_is_bypassed_and_hits_are_discarded(check_faults, provider):
    hit = Reply("Fine.", headers={"cf-aig-cache-status": "HIT"})
    faults = {
        "once": build_sequence(hit, "Fine."),
        "always": Reply("Fine.", headers={"x-litellm-cache-key": "k"}),
        "miss": Reply("Fine.", headers={"x-openrouter-cache-status": "MISS"}),
    }
    _, results = check_faults(faults, headers={"Helicone-Cache-Enabled": "true"})
    headers = provider.requests[0].headers
    assert (headers["cache-control"], headers["cf-aig-skip-cache"]) == ("no-cache, no-store", "true")
    assert "helicone-cache-enabled" not in headers
    assert (results["once"]["level"], len(filter_requests(provider, "once"))) == ("pass", 3)
    assert "cache" in results["once"]["notes"][0]
    assert "cache" in get_error_text(results["always"])
    assert (results["miss"]["level"], results["miss"]["notes"]) == ("pass", [])


def test_model_change_behind_gateway_alias_is_drift(check_faults):
    def build_routed_reply(model):
        return Reply("Fine.", headers={"x-litellm-model-name": model})

    report, results = check_faults(
        {"p": build_routed_reply("small")}, healthy={"p": build_routed_reply("large")}
    )
    assert report["level"] == "drift"
    assert [moved["kind"] for moved in results["p"]["moved"]] == ["identity"]


def test_redirect_to_other_origin_is_not_followed(check_faults, workspace):
    workspace.env["KEY"] = KEY
    with FakeProvider() as elsewhere:
        moved = Reply(status=307, headers={"location": f"{elsewhere.url}/chat/completions"})
        _, results = check_faults({"moved": moved}, api_key_env="KEY")
    assert elsewhere.origin in get_error_text(results["moved"])
    assert elsewhere.requests == []


def test_api_key_is_trimmed_and_never_shown_or_stored(check_faults, workspace, provider):
    workspace.env |= {"KEY": f"{KEY}\n", "TOKEN": "header-secret-42"}
    faults = {
        "in an answer": Reply(
            f"Your key is {KEY}", [("log", {"token": "header-secret-42"})], fingerprint=KEY
        ),
        "in an error": Reply(f"Bad key {KEY}", status=400),
        "where a quote is cut": Reply("x" * 280 + KEY, status=400),
    }
    settings = {"api_key_env": "KEY", "headers": {"X-Token": "${TOKEN}"}, "store_raw": True}
    report, _ = check_faults(faults, healthy={"in an answer": f"I was sent {KEY}"}, **settings)
    assert provider.requests[0].headers["authorization"] == f"Bearer {KEY}"
    everything = json.dumps(report).encode() + read_state_files(workspace)
    assert b"Your key is" in everything
    assert b"sk-test" not in everything
    assert b"header-secret" not in everything


def test_placeholder_in_prompt_is_sent_literally(workspace, provider):
    target = workspace.build_target(type="http", body={"prompt": "{{prompt}}", "system": "{{system}}"})
    probe = {"id": "p", "prompt": "Explain {{system}}", "system": "Say {{prompt}}", "samples": 2}
    workspace.write_config({"targets": [target], "probes": [probe]})
    provider.answer = lambda prompt: Reply(body="Fine.")
    assert workspace.run("baseline").returncode == 0
    assert provider.requests[0].body == {"prompt": "Explain {{system}}", "system": "Say {{prompt}}"}


@pytest.mark.parametrize("limit", [("--max-calls", 2), ("--max-cost", 0.25)])
def test_exhausted_budget_stops_run_and_names_unmeasured_probes(check_faults, limit):
    replies = dict.fromkeys(["first", "second"], Reply("Fine.", cost_usd=0.1))
    report, results = check_faults(replies, *limit, healthy=replies)
    assert (report["exit_code"], report["calls"], report["cost_usd"]) == (3, 2, pytest.approx(0.2))
    assert results["first"]["level"] == "pass"
    assert limit[0] in results["second"]["error"]["fix"]
