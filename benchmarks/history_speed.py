"""Times the commands that read history, as whole processes, on years of daily runs."""

import argparse
import json
import os
import random
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

from benchmarks.timing import format_medians, time_command
from stillsane.core.policy import finish_report
from stillsane.core.report import Band, Level, Measurement, ProbeResult
from stillsane.core.sample import Sample
from stillsane.store.history import History, ProbeRecord
from tests.fakes.provider import FakeProvider

SIGNALS = ("wording", "opening", "semantic_distance", "length_chars", "completion_tokens", "latency")
# Much noisier than a real suite, because each level change adds a shape to the timeline.
LEVEL_WEIGHTS: dict[Level, int] = {"pass": 97, "warn": 1, "drift": 1, "error": 1}
COMMANDS = (
    "status",
    "timeline --svg timeline.svg",
    "timeline --json",
    "history",
    "history --signals",
    "check",
)
REPEATS = 3


def fill_history(state_dir: Path, days: int, probes: int) -> None:
    """A commit every day, a new fingerprint every month and a new baseline every quarter."""
    rng, history = random.Random(0), History(state_dir)
    readings = [
        Measurement(signal=name, observed=1, baseline=1, band=Band(low=0, high=2), z=0) for name in SIGNALS
    ]
    for day in range(days):
        levels = rng.choices(list(LEVEL_WEIGHTS), list(LEVEL_WEIGHTS.values()), k=probes)
        version = 1 + day // 90
        results = [
            ProbeResult(
                probe=f"probe-{n}", target="prod", level=level, readings=readings, baseline_version=version
            )
            for n, level in enumerate(levels)
        ]
        started_at = datetime.now(UTC) - timedelta(days=days - 1 - day)
        report = finish_report(
            results, run_id=f"run-{day}", started_at=started_at, commit=rng.randbytes(20).hex()
        )
        answers = [Sample(model_id="some-model", fingerprint=f"fp_{day // 30}")]
        history.insert_run(
            report,
            {
                (result.probe, result.target): ProbeRecord.from_result(report, result, answers, f"v{version}")
                for result in results
            },
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=3 * 365)
    parser.add_argument("--probes", type=int, default=100)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, FakeProvider() as provider:
        directory = Path(name)
        config = {
            "embedder": "hashing",
            "targets": [{"name": "prod", "base_url": provider.url, "model": "m"}],
            "probes": [
                {"id": f"probe-{n}", "prompt": f"{n}", "baseline_samples": 5} for n in range(options.probes)
            ],
        }
        (directory / "stillsane.yaml").write_text(json.dumps(config))
        time_command("baseline", directory)
        print(f"{'check, with no history':30}{format_medians([time_command('check', directory)])}")
        fill_history(directory / ".stillsane", options.days, options.probes)
        print(f"{options.days} runs of {options.probes} probes, {os.cpu_count()} cores, median of {REPEATS}")
        for command in COMMANDS:
            print(f"{command:30}{format_medians([time_command(command, directory) for _ in range(REPEATS)])}")
        for path in (History(directory / ".stillsane").path, directory / "timeline.svg"):
            print(f"{path.name:30} {path.stat().st_size / 1e6:5.1f} MB")


if __name__ == "__main__":
    main()
