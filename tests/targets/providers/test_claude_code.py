"""`claude_code`, against a stand-in that fails unless it is run in isolation."""

import json
import sys
from pathlib import Path

import pytest

STAND_IN = """
import json, os, pathlib, sys, time

here = pathlib.Path(__file__).parent
for flag in ("-p", "--output-format=json", "--strict-mcp-config", "--setting-sources=",
             "--no-session-persistence", "--disable-slash-commands"):
    assert flag in sys.argv, f"missing {flag}"
assert all(argument.startswith("-") for argument in sys.argv[1:]), "a value could be swallowed"
assert "CLAUDECODE" not in os.environ and os.listdir() == []
(here / "seen.json").write_text(json.dumps({"flags": sys.argv[1:], "prompt": sys.stdin.read()}))
result = json.loads((here / "result.json").read_text())
time.sleep(result.pop("sleep_s", 0))
print(json.dumps(result))
"""
SUCCESS = {
    "type": "result",
    "subtype": "success",
    "is_error": False,
    "result": "Paris.",
    "stop_reason": "end_turn",
    "total_cost_usd": 0.02,
    "usage": {"input_tokens": 3, "cache_read_input_tokens": 100, "output_tokens": 4},
    "modelUsage": {"claude-haiku": {"costUSD": 0.001}, "claude-sonnet": {"costUSD": 0.019}},
}


@pytest.fixture
def claude(collect, tmp_path, monkeypatch):
    monkeypatch.setenv("CLAUDECODE", "1")
    (tmp_path / "stand in.py").write_text(STAND_IN)

    def run_claude(result, probe=None, **target):
        (tmp_path / "result.json").write_text(json.dumps(SUCCESS | result))
        settings = {
            "claude_command": f'"{Path(sys.executable).as_posix()}" "{tmp_path}/stand in.py"',
            **target,
        }
        probes = [{"id": "p", "prompt": "--help me", **(probe or {})}]
        return collect(probes, type="claude_code", **settings)[0]

    run_claude.seen = lambda: json.loads((tmp_path / "seen.json").read_text())
    return run_claude


def test_claude_code_default_config_runs_without_tools(claude):
    (sample,) = claude({}, {"system": "Be brief."}).samples
    assert (sample.text, sample.model_id, sample.cost_usd) == ("Paris.", "claude-sonnet", 0.02)
    assert (sample.prompt_tokens, sample.completion_tokens) == (103, 4)
    assert claude.seen()["prompt"] == "--help me"
    assert {"--tools=", "--model=m", "--system-prompt=Be brief."} <= set(claude.seen()["flags"])


def test_claude_code_allowed_tools_restricts_available_tools(claude):
    claude({}, allowed_tools=["Read", "Bash(git log:*)"])
    expected = {"--tools=Read,Bash", "--allowedTools=Read,Bash(git log:*)", "--permission-mode=dontAsk"}
    assert expected <= set(claude.seen()["flags"])


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        ({"is_error": True, "result": "Invalid API key · Please run /login"}, "Invalid API key"),
        ({"subtype": "error_during_execution", "result": None, "errors": ["Crashed"]}, "Crashed"),
        ({"result": '<function_calls>\n<invoke name="Bash">'}, "tool call out as text"),
        ({"type": "other"}, "without a result"),
    ],
)
def test_claude_code_error_or_leaked_tool_call_is_no_sample(claude, result, cause):
    batch = claude(result, retries=0)
    assert batch.samples == []
    assert cause in f"{batch.error.problem} {batch.error.quote}"


def test_claude_code_hanging_process_is_killed(claude):
    assert "timed out" in claude({"sleep_s": 600}, timeout_s=0.5, retries=0).error.problem


def test_claude_code_missing_program_names_setting(claude):
    assert "claude_command" in claude({}, claude_command="no-such-claude").error.fix
