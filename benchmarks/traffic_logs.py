"""`traffic` on recorded logs: March against June, and random halves of one log, where DRIFT is a false alarm.

The logs are from Chen, Zaharia and Zou (lchen001/LLMDrift, Apache-2.0).
"""

import argparse
import gzip
import random
import tempfile
from collections import Counter
from pathlib import Path

from stillsane.commands.traffic import TrafficOptions, run_traffic
from stillsane.config.schema.config import Thresholds
from stillsane.core.report import Report
from stillsane.embedding.embedder import Embedder, open_embedder

MARCH = {"gpt-4": "0314", "gpt-3.5-turbo": "0301"}
JUNE = "0613"
DEFAULT_LIMIT = 500


def compare(before: Path, after: Path, embedder: Embedder) -> Report:
    return run_traffic(TrafficOptions(before, after, DEFAULT_LIMIT, Thresholds()), embedder)


def split_at_random(log: Path, splits: int, embedder: Embedder) -> Counter[str]:
    lines, rng = gzip.decompress(log.read_bytes()).splitlines(), random.Random(0)
    outcomes: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as directory:
        first, second = Path(directory, "first.jsonl"), Path(directory, "second.jsonl")
        for _ in range(splits):
            rng.shuffle(lines)
            first.write_bytes(b"\n".join(lines[::2]))
            second.write_bytes(b"\n".join(lines[1::2]))
            report = compare(first, second, embedder)
            outcomes[report.level] += 1
            outcomes["mix"] += any("mix of prompts changed" in note for note in report.notes)
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--corpus", type=Path, required=True, help="the directory that holds logs/")
    parser.add_argument("--splits", type=int, default=100)
    parser.add_argument("--embedder", default="minilm")
    parser.add_argument("--model", choices=MARCH, nargs="+", default=list(MARCH))
    arguments = parser.parse_args()
    with open_embedder(arguments.embedder) as embedder:
        for model in arguments.model:
            for task in ("code", "primes"):
                logs = [
                    arguments.corpus / "logs" / f"{task}-{model}-{version}.jsonl.gz"
                    for version in (MARCH[model], JUNE)
                ]
                report = compare(*logs, embedder)
                print(f"{task}, {model}, March against June: {report.level.upper()}")
                for change in report.probes[0].moved:
                    print(f"  - {change.detail}")
                for log in logs:
                    outcomes = split_at_random(log, arguments.splits, embedder)
                    print(
                        f"  {arguments.splits} random halves of {log.name}: {outcomes['drift']} DRIFT, "
                        f"{outcomes['warn']} WARN, {outcomes['mix']} said that the mix changed",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
