"""Times a clean `check` by suite size and answer length, with a cold and then a warm cache.

    python -m benchmarks.scale_speed CORPUS --probes 10 200 --characters 200 20000

An answer is recorded answers to several prompts, joined and cut to length. The endpoint has no delay.
"""

import argparse
import json
import random
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from string import ascii_lowercase
from tempfile import TemporaryDirectory

from benchmarks.corpus import DEEP_POOL, Case, load_cases
from benchmarks.timing import STILLSANE, Timing, time_command
from stillsane.embedding.model import MODEL_DIR_VARIABLE, get_model_dir
from tests.fakes.github_runner import ROOT, FakeRunner
from tests.fakes.provider import FakeProvider

INTERFACES = ("cli", "python", "action", "release")
PYTHON_API = (sys.executable, "-c", "import stillsane; exit(stillsane.check().exit_code)")
ACTION = (sys.executable, "-P", str(ROOT / "entrypoint.py"))


class JoiningProvider(FakeProvider):
    def __init__(self, cases: Sequence[Case], length: int) -> None:
        super().__init__(self._build_answer)
        self._cases, self._length, self._rng, self.call_count = cases, length, random.Random(0), 0
        self.requests = deque(maxlen=1)

    def _build_answer(self, prompt: str) -> str:
        self.call_count += 1
        # One made-up word, so that no answer is in any cache already.
        text, case_rng = "".join(self._rng.choices(ascii_lowercase, k=6)), random.Random(prompt)
        while len(text) < self._length:
            text += "\n\n" + self._rng.choice(case_rng.choice(self._cases).before).text
        return text[: self._length]


def time_program(command: str, program: Sequence[str], project: Path, cache: Path) -> Timing:
    variables = {"XDG_CACHE_HOME": str(cache), MODEL_DIR_VARIABLE: str(get_model_dir())}
    return time_command(command, project, program, variables)


def capture_baseline(config: dict, program: Sequence[str], project: Path) -> None:
    """Baselines do not depend on the embedder, so the fastest is used."""
    project.mkdir()
    (project / "stillsane.yaml").write_text(json.dumps(config | {"embedder": "hashing"}))
    captured = time_program("baseline", program, project, project / "cache")
    assert captured.exit_code == 0, captured.output


def time_checks(command: str, program: Sequence[str], project: Path) -> Iterator[Timing]:
    with TemporaryDirectory() as cache:
        for _ in range(2):
            (project / ".stillsane/history.sqlite").unlink(missing_ok=True)
            yield time_program(command, program, project, Path(cache))


def time_action_checks(project: Path) -> Iterator[Timing]:
    with TemporaryDirectory() as directory, FakeRunner(directory) as runner:
        paths = [project / "stillsane.yaml", *project.glob(".stillsane/baselines/**/*.json*")]
        runner.repository.push({str(path.relative_to(project)): path.read_text() for path in paths})
        for _ in range(2):
            runner.cache.entries[:] = [entry for entry in runner.cache.entries if "history" not in entry.key]
            job = runner.prepare()
            variables = {
                "PYTHONPATH": str(ROOT),
                "XDG_CACHE_HOME": f"{job.environ['HOME']}/.cache",
                MODEL_DIR_VARIABLE: str(get_model_dir()),
            }
            yield time_command("", job.workspace, ACTION, job.environ | variables)


def measure_suite(cases: Sequence[Case], probe_count: int, length: int, options: argparse.Namespace) -> None:
    with JoiningProvider(cases, length) as provider, TemporaryDirectory() as directory:
        config = {
            "targets": [{"name": "t", "base_url": provider.url, "model": "m"}],
            "probes": [{"id": f"p{index}", "prompt": str(index)} for index in range(probe_count)],
        }
        timers = {
            "cli": partial(time_checks, "check", STILLSANE),
            "python": partial(time_checks, "", PYTHON_API),
            "action": time_action_checks,
            "release": partial(time_checks, "check", (options.release,)),
        }
        for interface in options.interfaces:
            is_release = interface == "release"
            project = Path(directory, "release" if is_release else "checkout")
            if not project.exists():
                capture_baseline(config, (options.release,) if is_release else STILLSANE, project)
                (project / "stillsane.yaml").write_text(json.dumps(config | {"embedder": options.embedder}))
            provider.call_count = 0
            for cache, timing in zip(("cold", "warm"), timers[interface](project), strict=True):
                assert timing.exit_code in (0, 1, 2), timing.output[-2000:]
                suite = f"{probe_count:6}{length:12}  {interface:10}{cache:6}"
                figures = f"{timing.exit_code:4}{provider.call_count:7}{timing.cpu_s:8.2f}"
                print(f"{suite}{figures}{timing.memory_mb:6.0f}", flush=True)
                provider.call_count = 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--probes", type=int, nargs="+", default=[10, 200])
    parser.add_argument("--characters", type=int, nargs="+", default=[200, 20_000])
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES[:3])
    parser.add_argument("--embedder", default="minilm")
    parser.add_argument("--release", help="for the interface `release`: its executable, by absolute path")
    options = parser.parse_args()
    if "release" in options.interfaces and not options.release:
        parser.error("the interface `release` needs --release")
    cases = [case for case in load_cases(options.corpus) if len(case.before) >= DEEP_POOL]
    print("probes  characters  interface cache exit  calls   CPU s    MB")
    for probe_count, length in product(options.probes, options.characters):
        measure_suite(cases, probe_count, length, options)


if __name__ == "__main__":
    main()
