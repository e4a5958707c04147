"""Changes to a real server: llama.cpp, restarted with other weights, cache, temperature or template.

Each trial has its own reference and seed. For comparison, the Hamming-kernel MMD test runs on plain answers
to the same prompts, with ten times the tokens of a clean check.
"""

import argparse
import json
import random
import subprocess
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import numpy as np

from benchmarks.mmd import ALPHA, compute_mmd_by_split, compute_pooled_p_value
from stillsane.commands.baseline import BaselineOptions, run_baseline
from stillsane.commands.check import CheckOptions, run_check
from stillsane.config.loader import load_project
from stillsane.config.secrets import Secrets
from stillsane.core.report import Report
from stillsane.core.sample import Sample
from stillsane.sampling.sampler import Sampler
from stillsane.verification.capabilities import PROMPTS, ModelClient
from stillsane.verification.reference import DAILY_CALLS, ReferenceStore, RequestOptions
from tests.manual.real_model import find_free_port, serve_model

# The model's own template, without the line break that ends each turn.
TEMPLATE = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>{% endfor %}"
    "<|im_start|>assistant\n"
)
DEFAULT_FLAGS = ("-np", "8", "--temp", "0.7")
MMD_PROMPTS = PROMPTS[:DAILY_CALLS]
MMD_REPEATS = 10
PARTS = ("restarts", "changes", "rollout", "mmd")


class Gateway(ThreadingHTTPServer):
    """One URL for the project, in front of whichever servers are running."""

    request_queue_size, daemon_threads = 64, True

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), GatewayHandler)
        self.weights_by_port: dict[int, float] = {}
        self.client, self.rng = httpx.Client(timeout=3600, trust_env=False), random.Random(0)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def send_request(self, body: dict[str, Any]) -> httpx.Response:
        [port] = self.rng.choices(list(self.weights_by_port), list(self.weights_by_port.values()))
        return self.client.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=body)

    @contextmanager
    def start_server(self, server: str, model: Path, *flags: str) -> Iterator[int]:
        with serve_model(server, model, port := find_free_port(), *DEFAULT_FLAGS, *flags):
            self.weights_by_port = {port: 1}
            yield port


class GatewayHandler(BaseHTTPRequestHandler):
    server: Gateway

    def do_POST(self) -> None:
        response = self.server.send_request(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        self.send_response(response.status_code)
        self.send_header("content-length", str(len(response.content)))
        self.end_headers()
        self.wfile.write(response.content)

    def log_message(self, *_: object) -> None:
        pass


class Trial:
    """A project with one target and no probes."""

    def __init__(self, directory: Path, gateway: Gateway) -> None:
        directory.mkdir(exist_ok=True)
        target = {"name": "local", "base_url": "${GATEWAY}", "timeout_s": 3600}
        (directory / "stillsane.yaml").write_text(json.dumps({"targets": [target]}))
        self.project = load_project(directory / "stillsane.yaml")
        self.secrets = Secrets(self.project.config, {"GATEWAY": f"http://127.0.0.1:{gateway.server_port}/v1"})
        if not ReferenceStore(self.project.state_dir).find_latest_version("local"):
            report = run_baseline(self.project, self.secrets, BaselineOptions()).report
            assert report.level == "pass", report

    def run_check(self, label: str) -> Report:
        """Each `label` has its own history."""
        report = run_check(self.project, self.secrets, CheckOptions(label=label))
        assert report.level != "error", report
        return report

    def find_first_warning(self, label: str, max_checks: int) -> int | None:
        numbers = range(1, max_checks + 1)
        return next((number for number in numbers if self.run_check(label).level == "warn"), None)

    def fetch_plain_answers(self, repeats: int) -> list[list[Sample]]:
        with Sampler(self.secrets) as sampler:
            client = ModelClient(sampler, self.project.config.targets[0])
            responses = client.send(RequestOptions(), MMD_PROMPTS * repeats)
        return [[sample for key, sample in responses if key == prompt] for prompt in MMD_PROMPTS]


@contextmanager
def generate_load(port: int, concurrency: int) -> Iterator[None]:
    stop_event = threading.Event()

    def send_requests() -> None:
        while not stop_event.is_set():
            messages = [{"role": "user", "content": f"Tell me about the number {random.randrange(10**6)}."}]
            body = {"messages": messages, "max_tokens": random.randint(5, 40)}
            httpx.post(
                f"http://127.0.0.1:{port}/v1/chat/completions", json=body, timeout=3600, trust_env=False
            )

    threads = [threading.Thread(target=send_requests) for _ in range(concurrency)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop_event.set()
        for thread in threads:
            thread.join()


def write_quantized_model(server: str, model: Path, output_path: Path, quantization: str) -> Path:
    command = [Path(server).with_name("llama-quantize"), model, output_path, quantization, "1"]
    subprocess.run(command, check=True, capture_output=True)
    return output_path


def format_detections(first_warnings: list[int | None]) -> str:
    counts = Counter(filter(None, first_warnings))
    by_check = "".join(f", {count} on check {number}" for number, count in sorted(counts.items()))
    return f"{counts.total()} of {len(first_warnings)} trials warn{by_check}"


def format_clean_checks(reports: list[Report]) -> Iterator[str]:
    yield f"restarts: {sum(report.level == 'warn' for report in reports)} warnings in {len(reports)} checks"
    for calls, count in sorted(Counter(report.calls for report in reports).items()):
        tokens = max(report.models[0].tokens or 0 for report in reports if report.calls == calls)
        yield f"  {count} of them took {calls} calls, and at most {tokens} tokens"


class Benchmark:
    def __init__(self, options: argparse.Namespace, directory: Path) -> None:
        self.options, self.gateway = options, Gateway()
        self.eight_bit = write_quantized_model(
            options.server, options.model, directory / "8-bit.gguf", "Q8_0"
        )
        self.changed_servers = {
            "8-bit weights": (self.eight_bit,),
            "an 8-bit key cache": (options.model, "--cache-type-k", "q8_0"),
            "a default temperature of 0.9": (options.model, "--temp", "0.9"),
            "another chat template": (options.model, "--jinja", "--chat-template", TEMPLATE),
        }
        with self.start_server(options.model):
            self.trials = [Trial(directory / str(index), self.gateway) for index in range(options.trials)]

    def start_server(self, model: Path, *flags: str) -> Any:
        return self.gateway.start_server(self.options.server, model, *flags)

    def measure_restarts(self) -> Iterator[str]:
        reports = []
        for slot_count, load in ((8, 3), (3, 1)):
            with (
                self.start_server(self.options.model, "-np", str(slot_count)) as port,
                generate_load(port, load),
            ):
                reports += [trial.run_check("restarts") for trial in self.trials]
        yield from format_clean_checks(reports)

    def measure_changes(self) -> Iterator[str]:
        for name, arguments in self.changed_servers.items():
            with self.start_server(*arguments):
                warnings = [trial.find_first_warning(name.replace(" ", "-"), 2) for trial in self.trials]
            yield f"{name}: {format_detections(warnings)}"

    def measure_rollout(self) -> Iterator[str]:
        with self.start_server(self.options.model) as port, self.start_server(self.eight_bit) as other_port:
            self.gateway.weights_by_port = {port: 9, other_port: 1}
            warnings = [trial.find_first_warning("rollout", 7) for trial in self.trials[: self.options.weeks]]
        yield f"a tenth of calls reach 8-bit weights: {format_detections(warnings)}"

    def measure_mmd(self) -> Iterator[str]:
        trial, rng = self.trials[0], np.random.default_rng(0)
        with self.start_server(self.options.model):
            baseline = trial.fetch_plain_answers(2 * MMD_REPEATS)

        def is_significant() -> bool:
            pairs = zip(baseline, trial.fetch_plain_answers(MMD_REPEATS), strict=True)
            scores = [
                compute_mmd_by_split(reference + current, len(current), rng) for reference, current in pairs
            ]
            return compute_pooled_p_value(scores, rng) <= ALPHA

        for name, arguments in self.changed_servers.items():
            with self.start_server(*arguments):
                detection_count = sum(is_significant() for _ in range(self.options.mmd_checks))
            yield f"MMD, {name}: {detection_count} of {self.options.mmd_checks} checks"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", type=Path, required=True, help="SmolLM2-135M-Instruct, as an unquantised GGUF"
    )
    parser.add_argument("--server", default="llama-server", help="with llama-quantize in the same directory")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--directory", type=Path, help="keeps the references for the next run")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--weeks", type=int, default=10)
    parser.add_argument("--mmd-checks", type=int, default=4)
    options = parser.parse_args()
    random.seed(0)
    with TemporaryDirectory() as temporary_directory:
        (directory := options.directory or Path(temporary_directory)).mkdir(exist_ok=True)
        benchmark = Benchmark(options, directory)
        for part in options.only:
            for line in getattr(benchmark, f"measure_{part}")():
                print(line, flush=True)


if __name__ == "__main__":
    main()
