"""Has real tools log an app's calls to the fake provider, and reads and replays what each of them wrote."""

import argparse
import json
import subprocess
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from stillsane.logs.reader import Log
from tests.conftest import Workspace
from tests.fakes.provider import FakeProvider
from tests.manual.log_tools import traffic

CHAT, RESPONSES = set(traffic.build_chat_requests(0)), set(traffic.build_responses_requests(0))
TEXT = {"plain", "turns", "streamed"}
WITH_TOOLS = {"tool call", "streamed tool call", "tool result", "tool unused"}
# Langfuse records no `tool_choice` for a chat, so nothing can tell such a call from a free one.
UNFORCED = CHAT - {"forced tool"}
# For each tool: the kinds of request that the app makes, and those that it logs whole.
TOOLS = {
    "otel-events": (CHAT, TEXT),
    "otel-events-console": (CHAT, TEXT),
    "otel-spans": (CHAT, TEXT),
    "otel-details": (CHAT, TEXT),
    "otel-both": (CHAT, TEXT),
    "otel-both-console": (CHAT, TEXT),
    "openinference": (CHAT | RESPONSES, (CHAT | RESPONSES) - {"image", "server history"}),
    "openinference-langchain": (CHAT, CHAT - {"image"}),
    "litellm": (CHAT | RESPONSES, (CHAT | RESPONSES) - {"image", "server history"}),
    "langfuse-openai": (UNFORCED | RESPONSES, (UNFORCED | RESPONSES) - {"image", "server history"}),
    "langfuse-langchain": (UNFORCED, TEXT | WITH_TOOLS),
}


def write_log(python, tool, kinds, workspace):
    """The requests that were answered. One more is rejected."""
    every = (traffic.build_chat_requests(n) | traffic.build_responses_requests(n) for n in traffic.PARCELS)
    requests = [request for some in every for kind, request in some.items() if kind in kinds]
    workspace.provider.answer = traffic.build_responder(workspace.provider, seed=1)
    (directory := workspace.path / "log").mkdir()
    command = [python, "-I", Path(__file__).with_name("app.py"), tool, workspace.provider.url, directory]
    sent = json.dumps([*requests, traffic.chat("Be brief.", traffic.REJECTED)])
    done = subprocess.run(command, input=sent, text=True, capture_output=True, env=workspace.env)
    assert done.returncode == 0, done.stderr
    assert len(workspace.provider.requests) == len(requests) + 1
    return requests


def check(python, tool, workspace):
    kinds, whole = TOOLS[tool]
    requests, provider = write_log(python, tool, kinds, workspace), workspace.provider
    given = [traffic.build_model_reply(request) for request in provider.requests[:-1]]

    read = [answer for _, answer in Log(workspace.path / "log").iter_answered_calls()]
    assert Counter(
        traffic.extract_content(item.text, [call.name for call in item.tool_calls]) for item in read
    ) == Counter(traffic.extract_content(item.text, [name for name, _ in item.tool_calls]) for item in given)
    assert Counter(item.prompt_tokens for item in read) == Counter(item.prompt_tokens for item in given)

    workspace.write_config({"probes": [{"id": "p", "prompt": "Hi"}]})
    for day, level in (("Friday", "pass"), ("Monday", "drift")):
        provider.answer = traffic.build_responder(provider, seed=2, day=day)
        report = workspace.run_json("replay", "log", "--limit", len(requests))
        assert report["level"] == level, report
        assert len(report["probes"]) == len(whole) * len(traffic.PARCELS), report
    print(f"{tool}: read {len(read)} of {len(requests)}, compared {len(report['probes'])}: PASS, then DRIFT")
    for note in report["notes"][1:]:
        print(f"  {note}")


def check_without_text(python, tool, workspace):
    write_log(python, tool, TEXT, workspace)
    done = workspace.run("traffic", "log", "log", "--embedder", "hashing")
    assert done.returncode == 3 and "CAPTURE_MESSAGE_CONTENT" in done.stderr, done.stderr
    print(f"{tool}: refused, naming the setting")


def main():
    checks = dict.fromkeys(TOOLS, check) | {"otel-no-text": check_without_text}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", type=Path, help="of an environment that has requirements.txt installed")
    parser.add_argument("--tool", choices=checks, nargs="+", default=list(checks))
    arguments = parser.parse_args()
    for tool in arguments.tool:
        with FakeProvider() as provider, TemporaryDirectory() as directory:
            checks[tool](arguments.python.absolute(), tool, Workspace(Path(directory, "project"), provider))


if __name__ == "__main__":
    main()
