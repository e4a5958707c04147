"""Times each command as a whole process, on small and large suites, against an instant endpoint on loopback.

Run it as `python -m benchmarks.command_speed`.
"""

import argparse
import random
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import yaml

from benchmarks.timing import Timing, time_command
from tests.fakes.provider import FakeProvider

VOCABULARY = [f"{a}{b}{c}" for a in "bdfgklmnprst" for b in ("an", "el", "ir", "on", "ust") for c in "aeiouy"]
IN_PYTHON = "stillsane.check() in Python"
CLEAN = (
    "probes",
    "baseline",
    "check",
    IN_PYTHON,
    "check --junit a.xml --metrics a.prom",
    "diff v1 last",
    "bands",
    "calibrate",
)
CHANGED = (
    "check",
    "check --markdown --html report.html",
    "diff v1 last",
    "compare prod prod",
    "history --run last",
    "status",
    "timeline --svg timeline.svg",
    "baseline",
)


@dataclass(frozen=True)
class Suite:
    probes: int
    words: int = 40
    baseline_samples: int = 20


SUITES = {
    "small": Suite(probes=10),
    "long-answers": Suite(probes=3, words=20_000),
    "deep-baselines": Suite(probes=10, baseline_samples=200),
    "200-probes": Suite(probes=200),
    "2000-probes": Suite(probes=2000),
}


def generate_answer(prompt: str, words: int, rng: random.Random, *, changed: bool) -> str:
    """Words seeded by `prompt`, each replaced at random with probability 0.1."""
    base_words = random.Random(prompt).choices(VOCABULARY, k=words)
    text = " ".join(rng.choice(VOCABULARY) if rng.random() < 0.1 else word for word in base_words)
    return f"Sorry, that takes 14 days. {text}" if changed else text


def time_python_api(directory: Path) -> Timing:
    return time_command(
        "", directory, (sys.executable, "-c", "import stillsane; exit(stillsane.check().exit_code)")
    )


def measure(suite: Suite, embedder: str, stages: list[str], directory: Path) -> None:
    rng = random.Random(0)
    with FakeProvider() as provider:
        probes = [
            {"id": f"p{n}", "prompt": f"Question {n}", "baseline_samples": suite.baseline_samples}
            for n in range(suite.probes)
        ]
        target = {"name": "prod", "base_url": provider.url, "model": "m"}
        config = {"embedder": embedder, "targets": [target], "probes": probes}
        (directory / "stillsane.yaml").write_text(yaml.safe_dump(config))
        for stage in stages:
            changed = stage == "changed"
            provider.answer = lambda prompt, changed=changed: generate_answer(
                prompt, suite.words, rng, changed=changed
            )
            for command in CHANGED if changed else CLEAN:
                provider.requests.clear()
                run = time_python_api(directory) if command == IN_PYTHON else time_command(command, directory)
                figures = f"{run.exit_code:5}{run.wall_s:8.2f}{run.cpu_s:8.2f}{run.memory_mb:6.0f}"
                print(f"  {stage:8}{command:38}{figures}{len(provider.requests):7,}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=SUITES, nargs="+", default=list(SUITES))
    parser.add_argument("--embedder", default="hashing")
    parser.add_argument(
        "--clean-only", action="store_true", help="leave out the whole suite drifting at once"
    )
    options = parser.parse_args()
    for name in options.suite:
        print(f"{name:48} exit  wall s   CPU s    MB  calls")
        with tempfile.TemporaryDirectory() as directory:
            stages = ["clean"] if options.clean_only else ["clean", "changed"]
            measure(SUITES[name], options.embedder, stages, Path(directory))


if __name__ == "__main__":
    main()
