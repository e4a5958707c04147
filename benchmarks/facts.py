"""Changed facts inside real, freely worded answers: how many are DRIFT and named, and at what cost.

python -m benchmarks.facts CORPUS/pools/prose.jsonl.gz --rate 0.3 --lead-days 7 --days 7

Each pool of answers is one probe of ten. Its first 20 answers are the baseline, and checks get the others.
A term that nearly every answer has is omitted, replaced or negated, or a statement is added.
"""

import argparse
import copy
import gzip
import json
import random
import re
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta
from itertools import cycle
from pathlib import Path

from benchmarks.canary import Canary
from stillsane.core.sample import Sample

BASELINE_SIZE, SUITE_SIZE = 20, 10
START = datetime(2031, 3, 5, 6, 17, tzinfo=UTC)
CONSTANT = Sample(text="This answer never changes.")
ADDITIONS = [
    "A surcharge applies on weekends.",
    "Weekend orders carry a surcharge.",
    "Expect to pay a surcharge on Saturdays and Sundays.",
]


def edit_sentences(text, term, edit):
    parts = re.split(r"(\n+|(?<=[a-z][.!?]) )", text)
    return "".join(edit(part) if term in part.lower() else part for part in parts)


def build_mutations(texts, topic_words, rng):
    """Map each mutation's name to its function, and to a word that the finding must contain."""
    mutations = {
        "unchanged": (str, ""),
        "added": (lambda text: f"{text}\n{rng.choice(ADDITIONS)}", "surcharge"),
    }
    terms = [
        word
        for word in sorted(topic_words)
        if sum(word in text.lower() for text in texts) >= 0.95 * len(texts)
    ]
    if not terms:
        return mutations
    term = rng.choice(terms)
    mutations["omitted"] = (lambda text: edit_sentences(text, term, lambda _: ""), term)
    mutations["replaced"] = (
        lambda text: re.sub(rf"(?i){re.escape(term)}\w*", "Lindqvist", text),
        "lindqvist",
    )

    def negate_term(text):
        return edit_sentences(text, term, lambda part: re.sub(r"\b(is|are|can)\b", r"\1 not", part, count=1))

    if sum(negate_term(text) != text for text in texts) >= 0.9 * len(texts):
        mutations["negated"] = (negate_term, "not")
    return mutations


def run_days(canary, texts, days, mutate, rate, rng):
    """Return the first probe's results, up to its first DRIFT."""
    deck, results = cycle(rng.sample(texts, len(texts))), []

    def fetch_sample(index):
        return CONSTANT if index else Sample(text=(mutate if rng.random() < rate else str)(next(deck)))

    for day in days:
        results.append(canary.run_check(fetch_sample, START + timedelta(days=day)).probes[0])
        if results[-1].level == "drift":
            break
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rate", type=float, default=1, help="the fraction of answers that are changed")
    parser.add_argument("--lead-days", type=int, default=0, help="unchanged checks before the change")
    parser.add_argument("--days", type=int, default=1, help="checks allowed for reaching DRIFT")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    rng, counts = random.Random(args.seed), defaultdict(Counter)
    with gzip.open(args.data, "rt", encoding="utf-8") as lines:
        rows = list(map(json.loads, lines))
    for row in rows:
        texts = [response["text"] for response in rng.sample(row["responses"], len(row["responses"]))]
        baseline = [Sample(text=text, at=START) for text in texts[:BASELINE_SIZE]]
        canary = Canary([baseline, *[[CONSTANT] * BASELINE_SIZE] * (SUITE_SIZE - 1)])
        run_days(canary, texts[BASELINE_SIZE:], range(args.lead_days), str, 0, rng)
        for name, (mutate, expected_word) in build_mutations(texts, row.get("topic_words", ()), rng).items():
            days = range(args.lead_days, args.lead_days + args.days)
            results = run_days(copy.copy(canary), texts[BASELINE_SIZE:], days, mutate, args.rate, rng)
            is_drift = results[-1].level == "drift"
            is_named = is_drift and any(
                expected_word in change.detail.lower() for change in results[-1].moved
            )
            call_count = sum(result.samples for result in results)
            counts[name].update(
                trials=1, drift=int(is_drift), named=int(is_named), calls=call_count, checks=len(results)
            )
    for name, total in counts.items():
        outcome = f"DRIFT {total['drift']}, named {total['named']} of {total['trials']}"
        print(f"{name}: {outcome}; {total['calls'] / total['checks']:.1f} calls")


if __name__ == "__main__":
    main()
