"""Times `check` beside another canary's and an earlier release's, on recorded answers.

    python -m benchmarks.peer_speed CORPUS --peer EXECUTABLE --release EXECUTABLE

The programs are interleaved, and each figure is the minimum over the runs, which minimises the effect
of other load on the machine. The user's cache is warm from the second run on. A ratio above 1 means
that this checkout is faster.
"""

import argparse
import json
import random
import shutil
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from string import ascii_lowercase
from tempfile import TemporaryDirectory

from benchmarks.corpus import DEEP_POOL, Case, load_cases
from benchmarks.timing import STILLSANE, Timing, time_command
from tests.fakes.provider import FakeProvider, Reply

OURS = "this checkout"


@dataclass(frozen=True)
class Workload:
    title: str
    probes: int
    repeats: int
    # The options that name the programs to compare with.
    compared_with: tuple[str, ...] = ("peer", "release")
    delay_s: float = 0
    drifts: bool = False
    embedder: str = "hashing"


WORKLOADS = {
    "10": Workload("10 probes", 10, repeats=15),
    "200": Workload("200 probes", 200, repeats=5),
    "slow": Workload("200 probes, 300 ms a call", 200, repeats=2, delay_s=0.3),
    "minilm": Workload(
        "the same with MiniLM", 200, repeats=2, compared_with=(), delay_s=0.3, embedder="minilm"
    ),
    "2000": Workload("2,000 probes", 2000, repeats=2, compared_with=("release",)),
    "drift": Workload("2,000 probes, all drifting", 2000, repeats=1, compared_with=("release",), drifts=True),
}


class Replayer(FakeProvider):
    """Answers the prompt `N` from the Nth case."""

    def __init__(self, cases: Sequence[Case]) -> None:
        super().__init__(self._build_reply)
        self.cases, self.delay_s, self.drifts, self.calls = cases, 0.0, False, 0
        self.requests = deque(maxlen=1)
        self._rng = random.Random()

    def _build_reply(self, prompt: str) -> Reply:
        self.calls += 1
        case = self.cases[int(prompt)]
        sample = self._rng.choice(case.after if self.drifts else case.before)
        # One made-up word, so that no answer is in any cache already.
        text = f"{sample.text} {''.join(self._rng.choices(ascii_lowercase, k=6))}"
        return Reply(text, completion_tokens=sample.completion_tokens, delay_s=self.delay_s)


def measure(work: Workload, programs: Mapping[str, Sequence[str]], cases: list[Case]) -> None:
    with Replayer(random.Random(0).choices(cases, k=work.probes)) as provider, TemporaryDirectory() as root:
        config = {
            "targets": [{"name": "t", "type": "openai_compatible", "base_url": provider.url, "model": "m"}],
            "probes": [{"id": f"p{index}", "prompt": str(index)} for index in range(work.probes)],
            "embedder": work.embedder,
        }
        for name, program in programs.items():
            Path(root, name).mkdir()
            Path(root, name, "stillsane.yaml").write_text(json.dumps(config))
            captured = time_command("baseline", Path(root, name), program)
            assert captured.exit_code == 0, captured.output
        provider.delay_s, provider.drifts = work.delay_s, work.drifts
        timings: dict[str, list[Timing]] = {name: [] for name in programs}
        calls = dict.fromkeys(programs, 0)
        for _ in range(work.repeats):
            for name, program in programs.items():
                provider.calls = 0
                with TemporaryDirectory() as copy:
                    shutil.copytree(Path(root, name), copy, dirs_exist_ok=True)
                    timing = time_command("check --json", Path(copy), program)
                assert timing.exit_code in ((1,) if work.drifts else (0, 1, 2)), timing.output[-2000:]
                timings[name].append(timing)
                calls[name] += provider.calls
    our_cpu_s, our_wall_s = get_minimum_times(timings[OURS])
    for name, runs in timings.items():
        cpu_s, wall_s = get_minimum_times(runs)
        figures = f"{calls[name] / work.repeats:7.0f}{cpu_s:8.2f}{wall_s:8.2f}"
        memory = f"{max(run.memory_mb for run in runs):6.0f}"
        ratios = "" if name == OURS else f"{cpu_s / our_cpu_s:11.2f}{wall_s / our_wall_s:12.2f}"
        print(f"{work.title:28}{name:14}{figures}{memory}{ratios}", flush=True)


def get_minimum_times(runs: Sequence[Timing]) -> tuple[float, float]:
    return min(run.cpu_s for run in runs), min(run.wall_s for run in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--peer", help="the other canary's executable, by its absolute path")
    parser.add_argument("--release", help="an earlier release's executable, by its absolute path")
    parser.add_argument("--work", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, help="the number of runs of each program")
    arguments = parser.parse_args()
    cases = [case for case in load_cases(arguments.corpus) if len(case.before) >= DEEP_POOL]
    print(f"{'':42}  calls   CPU s  wall s    MB  CPU ratio  wall ratio")
    for work in (WORKLOADS[name] for name in arguments.work):
        others = {name: (path,) for name in work.compared_with if (path := vars(arguments)[name])}
        work_to_run = replace(work, repeats=arguments.repeats or work.repeats)
        measure(work_to_run, {OURS: STILLSANE} | others, cases)


if __name__ == "__main__":
    main()
