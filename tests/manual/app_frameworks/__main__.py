"""Takes real Gradio and AI SDK apps from a curl command to a baseline, PASS and DRIFT."""

import argparse
import os
import subprocess
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

from tests.conftest import Workspace
from tests.fakes.provider import FakeProvider
from tests.importers.curl import app_shapes
from tests.importers.curl.app_shapes import Shape, build_command

DIRECTORY = Path(__file__).parent
NO_TELEMETRY = {"GRADIO_ANALYTICS_ENABLED": "False", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


@contextmanager
def start_server(*command):
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | NO_TELEMETRY
    ) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


def list_shapes(gradio_origin, node_origin):
    """Yield the name, shape and origin of each case."""
    endpoints = httpx.get(f"{gradio_origin}/gradio_api/info").json()["named_endpoints"]
    yield "gradio-api-page", Shape(endpoints["/chat"]["code_snippets"]["bash"]), gradio_origin
    yield (
        "gradio-data",
        Shape(build_command("/gradio_api/call/chat", {"data": ["Any returns?"]})),
        gradio_origin,
    )
    browser = Shape(app_shapes.BROWSER_COMMAND, app_shapes.BROWSER_VARIABLES, "Tool calls: get_policy")
    yield "ai-sdk-ui-stream", browser, node_origin
    text_command = browser.command.replace("/api/chat", "/api/text")
    yield "ai-sdk-text-stream", replace(browser, command=text_command, preview=""), node_origin


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter that has requirements.txt installed")
    arguments = parser.parse_args()
    with TemporaryDirectory() as directory, FakeProvider() as provider:
        answer_path = Path(directory, "answer.txt")

        def set_days(days):
            answer_path.write_text(app_shapes.ANSWER.format(days=days))

        with (
            start_server(arguments.python, DIRECTORY / "gradio_app.py", answer_path) as gradio_origin,
            start_server("node", DIRECTORY / "ai_sdk_app.js", answer_path) as node_origin,
        ):
            for name, shape, origin in list_shapes(gradio_origin, node_origin):
                app_shapes.run_journey(Workspace(Path(directory, name), provider), shape, origin, set_days)
                print(f"{name}: baseline, PASS and DRIFT, with no edit", flush=True)


if __name__ == "__main__":
    main()
