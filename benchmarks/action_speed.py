"""Times the Action against the fake GitHub: `python -m benchmarks.action_speed [--embedder minilm]`.

The provider answers at once, so this is the Action's own overhead. CPU is that of the Action's process.
"""

import argparse
import random
import resource
import time
from tempfile import TemporaryDirectory

import yaml

from stillsane.embedding.model import MODEL_DIR_VARIABLE, get_model_dir
from tests.fakes.github_runner import FakeRunner, run_as_subprocess
from tests.fakes.provider import FakeProvider

OPENINGS = ("Sure.", "Of course.", "Happy to help.", "Good question.")


def build_responder(policy):
    rng = random.Random(0)
    return lambda prompt: f"{rng.choice(OPENINGS)} For {prompt}, {policy}"


def get_children_cpu_s():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(runner, provider, probes, label, **inputs):
    job = runner.prepare("workflow_dispatch", **inputs)
    for server in (provider, runner.github):
        server.requests.clear()
    cpu_s, wall_s = get_children_cpu_s(), time.monotonic()
    runner.finish(job)
    cpu_s, wall_s = get_children_cpu_s() - cpu_s, time.monotonic() - wall_s
    issue_characters = max((len(issue["body"]) for issue in runner.github.issues), default=0)
    cells = [f"{probes:,}", label, job.outputs["level"], f"{cpu_s:.1f}", f"{wall_s:.1f}"]
    counts = [
        len(provider.requests),
        len(runner.github.requests),
        len(job.summary.encode()),
        issue_characters,
    ]
    print("|", " | ".join([*cells, *(f"{count:,}" for count in counts)]), "|", flush=True)


def run_benchmark(probes, embedder):
    baseline_responder = build_responder("you can return it within 30 days.")
    with (
        TemporaryDirectory() as directory,
        FakeRunner(directory, run_as_subprocess) as runner,
        FakeProvider(baseline_responder) as provider,
    ):
        config = {
            "targets": [{"name": "prod", "base_url": provider.url, "model": "m"}],
            "probes": [{"id": f"probe-{n}", "prompt": f"order {n}"} for n in range(probes)],
            "embedder": embedder,
        }
        runner.env = {MODEL_DIR_VARIABLE: str(get_model_dir())}
        runner.repository.push({"stillsane.yaml": yaml.safe_dump(config)})
        measure(runner, provider, probes, "baseline", command="baseline", deliver="commit")
        for state, answer in (
            ("clean", baseline_responder),
            ("all drifting", build_responder("all sales are final.")),
        ):
            provider.answer = answer
            runner.cache.entries.clear()
            for cache in ("cold", "warm"):
                measure(runner, provider, probes, f"{state}, {cache} cache")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--probes", type=int, nargs="+", default=[10, 1_000])
    parser.add_argument("--embedder", default="hashing")
    arguments = parser.parse_args()
    print(
        "| Probes | Run | Level | CPU s | Wall s | Calls | API requests | Summary bytes | Issue characters |"
    )
    print("|---" * 9 + "|")
    for probes in arguments.probes:
        run_benchmark(probes, arguments.embedder)


if __name__ == "__main__":
    main()
