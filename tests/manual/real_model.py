"""Checks that the Action detects a real change: llama.cpp serves one model, then another under its name."""

import argparse
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from tempfile import TemporaryDirectory

import httpx
import yaml

from stillsane.embedding.model import DEFAULT_MODEL, MODEL_DIR_VARIABLE, Model, get_model_dir
from tests.fakes.github_runner import FakeRunner, run_as_subprocess

ALIAS = "assistant"
PROMPTS = {
    "sentiment": "Is this review positive or negative? Answer in one word. Review: The lamp broke at once.",
    "invoice": "Extract the total as JSON from: Invoice 2041, twelve desk lamps, total $1,240.50.",
    "returns": "Our returns window is 30 days. A customer asks: can I return this after 45 days?",
    "capital": "What is the capital of Australia?",
}


def build_config(port):
    target = {"name": "local", "base_url": f"http://127.0.0.1:{port}/v1", "model": ALIAS}
    return {
        "targets": [target | {"temperature": 0.7, "max_tokens": 16, "timeout_s": 300}],
        "probes": [{"id": name, "prompt": prompt} for name, prompt in PROMPTS.items()],
    }


@contextmanager
def serve_model(server, model, port, *flags):
    command = [server, "-m", model, "--alias", ALIAS, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(
        [*command, "-np", "4", "-c", "2048", "-t", "1", *flags], stderr=subprocess.DEVNULL
    ) as process:
        try:
            while not is_up(port):
                assert process.poll() is None, f"{server} could not serve {model}"
                time.sleep(0.5)
            yield
        finally:
            process.terminate()


def is_up(port):
    with suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{port}/health").is_success
    return False


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--before", required=True, help="a GGUF file, such as SmolLM2-135M-Instruct")
    parser.add_argument("--after", required=True, help="another, such as SmolLM2-360M-Instruct")
    parser.add_argument("--server", default="llama-server")
    arguments, port = parser.parse_args(), find_free_port()

    with TemporaryDirectory() as directory, FakeRunner(directory, run_as_subprocess) as runner:
        # As in the image, the embedding model is there before the run.
        Model(DEFAULT_MODEL)
        runner.env = {MODEL_DIR_VARIABLE: str(get_model_dir())}
        runner.repository.push({"stillsane.yaml": yaml.safe_dump(build_config(port))})

        def run(expected_level, **inputs):
            job = runner.dispatch(**inputs)
            print(job.log)
            assert job.outputs["level"] == expected_level
            return job

        with serve_model(arguments.server, arguments.before, port):
            run("pass", command="baseline")
            runner.github.merge(runner.github.pulls[0])
            run("pass")
        assert runner.github.issues == []
        with serve_model(arguments.server, arguments.after, port):
            job = run("drift")
        [issue] = runner.github.issues
        assert (job.exit_code, "DRIFT" in job.summary) == (1, True)
        print(f"Issue {issue['number']}: {issue['title']}\n\n{issue['body']}")


if __name__ == "__main__":
    main()
