"""`type: command`, with real programs."""

import json
import sys

import pytest

PROBE = {"id": "p", "prompt": "Grüße"}


@pytest.fixture
def run(collect, workspace):
    def run(source, probe=PROBE, **target):
        (workspace.path / "app.py").write_text(f"import json, sys, time\n{source}")
        return collect([probe], **{"type": "command", "command": [sys.executable, "-S", "app.py"]} | target)[
            0
        ]

    return run


def test_command_probe_on_stdin_returns_stdout(run):
    probe = PROBE | {"system": "Be brief", "turns": [{"user": "a"}, {"assistant": "b"}]}
    given = json.loads(
        run("print(json.dumps(json.load(sys.stdin), ensure_ascii=False))", probe).samples[0].text
    )
    assert (given["prompt"], given["system"], len(given["turns"])) == ("Grüße", "Be brief", 2)
    assert [message["content"] for message in given["messages"]] == ["Be brief", "a", "b", "Grüße"]


def test_command_json_output_is_read_by_paths(run):
    source = "print('x' * 5_000_000, file=sys.stderr); print(json.dumps({'a': 'Yes.', 'used': ['find']}))"
    (sample,) = run(source, response_path="a", tool_calls_path="used").samples
    assert (sample.text, sample.tool_calls[0].name) == ("Yes.", "find")


@pytest.mark.parametrize(
    ("source", "target", "words"),
    [
        ("print('Half'); print('log\\n' * 900, file=sys.stderr); {}['index']", {}, "KeyError: 'index'"),
        ("pass", {}, "printed nothing"),
        ("print('Loading'); print('{}')", {"response_path": "a"}, "logs to standard error"),
        ("time.sleep(60)", {"timeout_s": 0.3}, "timed out"),
        ("while True: print('x' * 100_000)", {}, "limit of 4 MB"),
        ("", {"command": "no-such-program --flag"}, "Could not run `no-such-program`"),
    ],
)
def test_command_failure_is_no_sample(run, source, target, words):
    batch = run(source, retries=0, **target)
    assert batch.samples == []
    assert words in f"{batch.error.problem} {batch.error.quote} {batch.error.fix}"
