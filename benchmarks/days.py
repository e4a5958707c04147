"""False alarms on hosted models' real days, and whether a sibling model is caught at once.

python -m benchmarks.days CORPUS/days/reasoning.jsonl.gz

Each day in turn is the baseline, and each of the following days a check that keeps its history.
"""

import argparse
import gzip
import json
import random
from collections import Counter, defaultdict
from datetime import datetime
from itertools import permutations
from pathlib import Path

from benchmarks.canary import Canary, count_calls_per_probe, get_level
from stillsane.core.sample import Sample
from stillsane.embedding.embedder import open_embedder


def load_days(path, answers):
    """By endpoint, the days on which every prompt has enough answers. A day is a list of pools."""
    prompts = defaultdict(list)
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        for row in map(json.loads, lines):
            prompts[row["endpoint"]].append(row["days"])
    return {
        endpoint: [
            [_build_pool(day, row[day], answers) for row in rows]
            for day in sorted(rows[0])
            if all(len(row.get(day, ())) >= answers for row in rows)
        ]
        for endpoint, rows in prompts.items()
    }


def _build_pool(day, recorded, answers):
    at = datetime.fromisoformat(f"{day}T06:17Z")
    return [Sample(**{**answer, "at": at}) for answer in random.Random(day).sample(recorded, answers)]


def replay_days(days, embed):
    """Yield the results of each day after the first, which is the baseline."""
    canary = Canary(days[0], embed, max_check_samples=len(days[0][0]))
    for pools in days[1:]:
        iterators = list(map(iter, pools))
        yield canary.run_check(lambda index, iterators=iterators: next(iterators[index]), pools[0][0].at)


def print_findings(results):
    for finding in (*results.probes, *results.suite):
        if finding.level != "pass":
            print(f"  {finding.level} {getattr(finding, 'probe', 'all')}: {finding.moved[0].detail[:200]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--answers", type=int, default=12, help="recorded for each prompt and day")
    parser.add_argument("--only", default="")
    parser.add_argument("--every", type=int, default=1, help="start a new baseline every so many days")
    parser.add_argument("--span", type=int, default=20, help="days of checks after each baseline")
    parser.add_argument("--embedder", default="hashing")
    parser.add_argument("-v", action="store_true")
    args = parser.parse_args()

    recorded = {name: days for name, days in load_days(args.data, args.answers).items() if args.only in name}
    with open_embedder(args.embedder) as embedder:
        embed = embedder.for_detection
        for endpoint, days in recorded.items():
            starts = range(0, len(days) - 1, args.every)
            runs = [
                run for start in starts for run in replay_days(days[start : start + 1 + args.span], embed)
            ]
            for run in runs if args.v else ():
                print_findings(run)
            levels, calls = Counter(map(get_level, runs)), sum(map(count_calls_per_probe, runs)) / len(runs)
            alarms = f"DRIFT {levels['drift']}, WARN {levels['warn']} of {len(runs)}"
            print(f"{endpoint}: {alarms}; {calls:.2f} calls")
        for before, after in permutations(recorded, 2):
            if before.split("/")[0] == after.split("/")[0]:
                [verdicts] = replay_days([recorded[before][0], recorded[after][-1]], embed)
                print(f"{before} to {after}: {get_level(verdicts).upper()}")


if __name__ == "__main__":
    main()
