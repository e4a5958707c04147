"""False alarms, changes caught and calls paid, on recorded answers.

python -m benchmarks.detection CORPUS unchanged:500 one:600 week:200
"""

import argparse
import random
from collections import defaultdict
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.corpus import load_cases
from benchmarks.mmd import MmdSuite
from benchmarks.scenarios import Cluster, Scenarios, Settings, Suite
from stillsane.config.schema.probe import Probe
from stillsane.detection.engine import list_texts_to_embed

BOOTSTRAP_DRAWS = 2000


def summarize_clusters(clusters: list[Cluster]) -> dict[str, str]:
    """Each measure's mean, with a 95% interval from resampling whole baselines."""
    by_measure = defaultdict(list)
    for cluster in clusters:
        for measure, values in cluster.items():
            if values:
                by_measure[measure].append((sum(values), len(values)))
    summary = {}
    for measure, pairs in by_measure.items():
        sums, counts = np.array(pairs, float).T
        picks = np.random.default_rng(0).integers(len(sums), size=(BOOTSTRAP_DRAWS, len(sums)))
        low, high = np.quantile(sums[picks].sum(axis=1) / counts[picks].sum(axis=1), [0.025, 0.975])
        # Resampling sees no doubt in a count of zero, so the rule of three stands in.
        high = high or 3 / len(sums)
        form = "{:.2f}" if measure == "calls" else "{:.2%}"
        mean, low, high = (form.format(value) for value in (sums.sum() / counts.sum(), low, high))
        summary[measure] = f"{mean} ({low} to {high}) of {counts.sum():.0f}"
    return summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("scenarios", nargs="+", metavar="SCENARIO:BASELINES")
    parser.add_argument("--half", choices=["tuning", "reporting", "both"], default="reporting")
    parser.add_argument("--method", choices=["stillsane", "mmd"], default="stillsane")
    parser.add_argument("--embedder", default="hashing")
    parser.add_argument("--probes", type=int, default=10)
    parser.add_argument("--baseline-samples", type=int, default=20)
    parser.add_argument("--check-samples", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    cases = [case for case in load_cases(args.corpus) if args.half in (case.half, "both")]
    with ExitStack() as stack:
        embed = None
        if args.embedder != "hashing":
            from stillsane.embedding.embedder import open_embedder

            embedder = stack.enter_context(open_embedder(args.embedder))
            for case in cases:
                embedder.prefetch(list_texts_to_embed(Probe(id="probe"), case.before + case.after), keep=True)
            embed = embedder.for_detection
        settings = Settings(args.probes, args.baseline_samples, args.check_samples, embed)
        for name, count in (scenario.split(":") for scenario in args.scenarios):
            canary = MmdSuite if args.method == "mmd" else Suite
            scenario = getattr(
                Scenarios(cases, settings, random.Random(args.seed), canary), f"run_{name.replace('-', '_')}"
            )
            for measure, figure in summarize_clusters(list(islice(scenario(), int(count)))).items():
                print(f"{name:12}{measure:36}{figure}", flush=True)


if __name__ == "__main__":
    main()
