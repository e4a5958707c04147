"""Time, memory and accuracy of `init --from-logs` on logs in which every prompt is distinct.

Four in five prompts are one of twelve requests, each with its own names and details. The others are
unrelated sentences. With --corpus, a second log is made of real prompts, each with a different remark added.
"""

import argparse
import gzip
import json
import random
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import yaml

from benchmarks.timing import time_command

REQUESTS = [
    "I ordered a lamp last week and the parcel has still not arrived. Can you track the delivery for me?",
    "I forgot my password and cannot sign in to my account. Please send me a link to reset it.",
    "My credit card was charged twice for the same subscription. I would like a refund of one payment.",
    "Translate this product description into French, and keep the tone formal and the units metric.",
    "Summarise the meeting notes below in three bullet points, and list the action items with owners.",
    "Write a SQL query that finds the ten customers with the highest revenue in the last quarter.",
    "Suggest a vegetarian dinner recipe for four people that takes less than half an hour to cook.",
    "Book me a flight to Lisbon on Friday morning with an aisle seat, and a hotel near the centre.",
    "Classify the sentiment of the following customer review as positive, negative or neutral.",
    "Extract the total amount and the due date from this invoice, and answer with JSON only.",
    "The mobile app crashes whenever I open the camera after the latest update. How do I fix that?",
    "Draft a polite email to my landlord to say that the heating has been broken since Monday.",
]
UNRELATED_FRACTION = 0.2
SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]


def generate_name(number: int) -> str:
    """Letters, because prompts that differ only in digits would be merged before any clustering."""
    return "".join(
        SYLLABLES[number // len(SYLLABLES) ** position % len(SYLLABLES)] for position in range(4)
    ).title()


def generate_prompts(requests: list[str], lines: int) -> Iterator[tuple[int | None, str]]:
    """Each prompt, with the index of the request that it was made from. Frequencies follow Zipf's law."""
    rng = random.Random(0)
    words = " ".join(REQUESTS).split()
    weights = [1 / rank for rank in range(1, len(requests) + 1)]
    for number in range(lines):
        name = generate_name(number * 7919)
        if rng.random() < UNRELATED_FRACTION:
            yield None, f"{' '.join(rng.choices(words, k=14))} {name}"
        else:
            [index] = rng.choices(range(len(requests)), weights)
            yield index, f"{rng.choice(['', 'Hi. ', 'Hello, '])}{requests[index]} Thanks, {name}"


def load_corpus_prompts(corpus: Path) -> list[str]:
    prompts = []
    for name in ("noveltybench", "pareval"):
        with gzip.open(corpus / f"{name}.jsonl.gz", "rt", encoding="utf-8") as rows:
            prompts += dict.fromkeys(json.loads(row)["prompt"] for row in rows)
    return random.Random(0).sample(prompts, len(prompts))


def measure(label: str, requests: list[str], lines: int, embedder: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        expected_sizes: Counter[int | None] = Counter()
        with Path(directory, "log.jsonl").open("w") as log:
            for index, prompt in generate_prompts(requests, lines):
                expected_sizes[index] += 1
                print(json.dumps({"request": {"messages": [{"role": "user", "content": prompt}]}}), file=log)
        run = time_command(f"init --from-logs log.jsonl --probes-only --embedder {embedder}", Path(directory))
    assert run.exit_code == 0
    text = run.output

    counts = [int(count.replace(",", "")) for count in re.findall(r"(?m)^  # ([\d,]+) request", text)]
    cluster_sizes: dict[int, int] = {}
    for probe, count in zip(yaml.safe_load(text)["probes"], counts, strict=True):
        for index in (index for index, request in enumerate(requests[:10]) if request in probe["prompt"]):
            cluster_sizes.setdefault(index, count)
    errors = sorted(abs(count / expected_sizes[index] - 1) for index, count in cluster_sizes.items())
    print(
        f"{label:10}{lines:>10,}{run.wall_s:8.1f}{run.cpu_s:8.1f}{run.memory_mb:8.0f}"
        f"{len(cluster_sizes):>9} of 10{errors[len(errors) // 2]:14.1%}{errors[-1]:8.1%}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--corpus", type=Path)
    parser.add_argument("--lines", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--embedder", default="minilm")
    arguments = parser.parse_args()
    logs = {"made up": REQUESTS} | (
        {"corpus": load_corpus_prompts(arguments.corpus)} if arguments.corpus else {}
    )
    print("prompts        lines  wall s   CPU s      MB  top kinds found  count error   worst")
    for label, requests in logs.items():
        for lines in arguments.lines:
            measure(label, requests, lines, arguments.embedder)


if __name__ == "__main__":
    main()
