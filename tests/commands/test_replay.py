import random
from functools import cache

import pytest

from stillsane.logs.replayability import CREDENTIAL_REASON, ReplayBlocker
from tests.fakes.provider import Reply
from tests.logs.shapes import write_log

PROMPTS = [f"Where is parcel {number}?" for number in range(40)]


def create_generators(seed):
    """Return one random generator per prompt, so that its answers do not depend on the order of calls."""
    return cache(lambda prompt: random.Random(f"{seed} {prompt}"))


def build_responder(seed, ending="It arrives tomorrow."):
    rng = create_generators(seed)
    return lambda prompt: f"{rng(prompt).choice(['Sure.', 'Right.', 'Thanks.'])} You asked: {prompt} {ending}"


@pytest.fixture(autouse=True)
def log(workspace):
    logged = build_responder(1)
    records = [{"system": "Be kind.", "prompt": prompt, "response": logged(prompt)} for prompt in PROMPTS * 2]
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    write_log(workspace.path / "log.jsonl", [*records, {"messages": [image], "response": "A cat."}])
    workspace.write_config({"probes": [{"id": "p", "prompt": "Hi"}]})


def test_replay_target_as_noisy_as_log_passes_and_writes_no_state(workspace, provider):
    provider.answer = build_responder(2)
    report = workspace.run_json("replay", "log.jsonl")
    assert (report["level"], report["calls"]) == ("pass", 80)
    assert sorted(request.prompt for request in provider.requests) == sorted(PROMPTS * 2)
    assert provider.requests[0]["messages"][0] == {"role": "system", "content": "Be kind."}
    assert "Passed over 1 request: An image or a file cannot be replayed." in report["notes"]
    assert not workspace.state.exists()


def test_replay_different_answers_are_drift(workspace, provider):
    provider.answer = build_responder(2, "We have lost it, and cannot refund you.")
    report = workspace.run_json("replay", "log.jsonl", "--limit", 20)
    assert (report["level"], report["exit_code"], report["calls"]) == ("drift", 1, 40)
    assert "lost" in report["suite"][0]["now"]["text"]


@pytest.mark.parametrize("limit_option", [("--max-calls", 31), ("--max-cost", 0.31)])
def test_replay_with_budget_reduces_sample(cli, provider, limit_option):
    answer = build_responder(2)
    provider.answer = lambda prompt: Reply(answer(prompt), cost_usd=0.01)
    report = cli.run_json("replay", "log.jsonl", *limit_option)
    assert report["level"] == "pass"
    assert 20 <= report["calls"] == len(provider.requests) <= 31


@pytest.mark.parametrize(
    ("failing", "level"), [(PROMPTS[:2], "warn"), (PROMPTS[:25], "error"), (PROMPTS, "error")]
)
def test_replay_unanswered_requests_never_pass(cli, provider, failing, level):
    answer = build_responder(2)
    provider.answer = lambda prompt: Reply("Too long", status=400) if prompt in failing else answer(prompt)
    assert cli.run_json("replay", "log.jsonl")["level"] == level


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Add `--target`: prod, next."),
        (["--target", "nxt"], "`next`"),
        (["--target", "next", "--max-calls", 5], "--max-calls 20"),
    ],
)
def test_replay_with_no_possible_verdict_sends_nothing(cli, provider, arguments, cause):
    targets = [cli.build_target(), cli.build_target("next")]
    cli.write_config({"probes": [{"id": "p", "prompt": "Hi"}], "targets": targets})
    process = cli.run("replay", "log.jsonl", *arguments)
    assert (process.returncode, provider.requests) == (3, [])
    assert cause in process.stderr


def test_replay_one_changed_cluster_among_noisy_ones_is_detected(cli, provider):
    def build_app(seed, label):
        rng = create_generators(seed)
        words = [f"{a}{b}" for a in "abcdefgh" for b in "ijklmnop"]
        return lambda prompt: label if prompt in PROMPTS[:7] else " ".join(rng(prompt).choices(words, k=30))

    logged = build_app(1, "billing")
    write_log(cli.path / "log.jsonl", [{"prompt": item, "response": logged(item)} for item in PROMPTS])
    levels = []
    for label in ("billing", "spam"):
        provider.answer = build_app(2, label)
        levels.append(cli.run_json("replay", "log.jsonl")["level"])
    assert levels == ["pass", "drift"]


def test_replay_incomplete_requests_are_counted_and_not_sent(cli, provider):
    tool_call_message = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "track", "arguments": "{}"}}],
    }
    records = [{"prompt": prompt, "response": "Friday."} for prompt in PROMPTS[:10]]
    records += [{"prompt": f"Track {number}", "response": tool_call_message} for number in range(300)]
    records += [{"input": "And that?", "previous_response_id": "r1", "response": "Monday."}]
    write_log(cli.path / "log.jsonl", records)
    provider.answer = lambda prompt: "Friday."
    report = cli.run_json("replay", "log.jsonl", "--limit", 10)
    assert (report["level"], {request.prompt for request in provider.requests}) == ("pass", set(PROMPTS[:10]))
    assert report["notes"][1:3] == [
        f"Passed over 300 requests: {ReplayBlocker.TOOLS}",
        f"Passed over 1 request: {ReplayBlocker.HISTORY}",
    ]


@pytest.mark.parametrize(("incomplete_count", "exit_code"), [(20, 0), (40, 3)])
def test_replay_token_counts_reveal_content_omitted_by_tracer(cli, provider, incomplete_count, exit_code):
    def build_generation(number, prompt):
        text, tokens = ("I can look that up.", 90) if number < incomplete_count else ("Friday.", 10)
        return {
            "type": "GENERATION",
            "input": prompt,
            "output": text,
            "model": "m-1",
            "usage": {"input": tokens},
        }

    write_log(cli.path / "log.jsonl", [build_generation(*item) for item in enumerate(PROMPTS)])
    provider.answer = lambda prompt: Reply("Friday.", model="m-1", prompt_tokens=10)
    process = cli.run("replay", "log.jsonl", "--json")
    assert process.returncode == exit_code
    assert (
        f"Passed over {incomplete_count} requests: The request is incomplete: the same model counted fewer"
        in process.stdout
    )


def test_replay_unrecorded_finish_reason_is_no_change(cli, provider):
    write_log(cli.path / "log.jsonl", [{"prompt": prompt, "response": "It comes on"} for prompt in PROMPTS])
    provider.answer = lambda prompt: Reply("It comes on", finish_reason="length")
    assert cli.run_json("replay", "log.jsonl")["level"] == "pass"


def test_replay_forced_tool_choice_is_sent(cli, provider):
    request = {
        "tools": [{"name": "track", "input_schema": {"type": "object"}}],
        "tool_choice": {"type": "any"},
    }
    write_log(
        cli.path / "log.jsonl", [request | {"prompt": prompt, "response": "OK"} for prompt in PROMPTS[:10]]
    )
    cli.run("replay", "log.jsonl")
    assert [request["tool_choice"] for request in provider.requests] == ["required"] * 20


@pytest.mark.parametrize(
    ("record_type", "call_count", "level"),
    [("GENERATION", 20, "warn"), ("GENERATION", 15, "drift"), (None, 20, "drift")],
)
def test_replay_missing_tool_call_is_drift_unless_it_may_have_been_forced(
    cli, provider, record_type, call_count, level
):
    tools = [{"name": "track", "parameters": {"type": "object"}}]
    tool_call_message = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "track", "arguments": "{}"}}],
    }
    records = [
        {
            "type": record_type,
            "input": {"messages": [{"role": "user", "content": prompt}], "tools": tools},
            "output": tool_call_message if index < call_count else "Friday.",
        }
        for index, prompt in enumerate(PROMPTS[:20])
    ]
    write_log(cli.path / "log.jsonl", records)
    provider.answer = lambda prompt: "Friday."
    report = cli.run_json("replay", "log.jsonl")
    assert (report["level"], "`tool_choice`" in str(report)) == (level, level == "warn")


def test_replay_request_with_credential_is_not_sent(cli, provider):
    token = "ghp_" + "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7cF0iL3oR6"
    prompts = [*PROMPTS[:10], f"Why is {token} rejected?"]
    write_log(cli.path / "log.jsonl", [{"prompt": prompt, "response": "Friday."} for prompt in prompts])
    provider.answer = lambda prompt: "Friday."
    report = cli.run_json("replay", "log.jsonl")
    assert (report["level"], {request.prompt for request in provider.requests}) == ("pass", set(PROMPTS[:10]))
    assert f"Passed over 1 request: {CREDENTIAL_REASON}" in report["notes"]


def test_replay_app_responses_are_read_by_target_paths(cli, provider):
    reply = {"data": {"text": "Friday.", "steps": [{"name": "track", "arguments": {}}]}}
    paths = {"response_path": "data.text", "tool_calls_path": "data.steps"}
    app = {"name": "app", "type": "http", "base_url": "${PROVIDER_URL}", **paths}
    cli.write_config({"targets": [app], "probes": [{"id": "p", "prompt": "Hi"}]})
    write_log(cli.path / "log.jsonl", [{"prompt": prompt, "response": reply} for prompt in PROMPTS[:10]])
    provider.answer = lambda prompt: Reply(body=reply)
    assert cli.run_json("replay", "log.jsonl")["level"] == "pass"


def test_replay_config_without_probes_is_accepted(cli, provider):
    provider.answer = lambda prompt: Reply(body={"text": build_responder(2)(prompt)})
    body = {"prompt": "{{prompt}}", "system": "{{system}}"}
    cli.write_config({"targets": [cli.build_target(type="http", body=body, response_path="text")]})
    assert cli.run_json("replay", "log.jsonl")["calls"] == 80
    assert cli.run_json("traffic", "log.jsonl", "log.jsonl")["level"] == "pass"


@pytest.mark.parametrize("option", ["--request-path", "--response-path"])
def test_replay_unmatched_path_shows_record_shape(cli, option):
    write_log(cli.path / "log.jsonl", [{"type": "GENERATION", "input": "Hi", "output": "Hello"}])
    error = cli.run_json("replay", "log.jsonl", option, "typo")["error"]
    assert f"nothing at `{option}`" in error["problem"]
    assert error["fix"].endswith("{type: text, input: text, output: text}.")
