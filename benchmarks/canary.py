"""Runs the detection engine in this process, one check after another, with its state carried over."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime

from stillsane.config.schema.config import Thresholds
from stillsane.config.schema.probe import Probe
from stillsane.config.schema.target import ModelTarget
from stillsane.core.report import Level, select_worst_level
from stillsane.core.sample import Sample
from stillsane.detection.engine import detect_drift
from stillsane.detection.results import DetectionInput
from stillsane.render.findings import Results, build_results
from stillsane.stats.distances import Embed

TARGET = ModelTarget(name="recorded")


class Canary:
    def __init__(
        self, baselines: Sequence[Sequence[Sample]], embed: Embed | None = None, **probe_keys
    ) -> None:
        self.inputs = [
            DetectionInput(Probe(id=f"p{index}", **probe_keys), TARGET, baseline)
            for index, baseline in enumerate(baselines)
        ]
        self.embed = embed

    def run_check(self, fetch_sample: Callable[[int], Sample], now: datetime) -> Results:
        """`fetch_sample` takes a probe's index."""

        def fetch_samples(counts):
            return {
                index: [replace(fetch_sample(index), at=now) for _ in range(count)]
                for index, count in counts.items()
            }

        results = build_results(detect_drift(self.inputs, fetch_samples, Thresholds(), self.embed))
        self.inputs = [
            replace(item, state=result.memory)
            for item, result in zip(self.inputs, results.probes, strict=True)
        ]
        return results


def get_level(results: Results) -> Level:
    return select_worst_level(finding.level for finding in (*results.probes, *results.suite))


def count_calls_per_probe(results: Results) -> float:
    return sum(result.samples for result in results.probes) / len(results.probes)
