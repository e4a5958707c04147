"""Reads a folder of recorded answers, and deals them out as an endpoint would."""

import gzip
import json
import random
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from stillsane.core.sample import Sample

# Answers needed to deal a baseline and a whole unchanged check with no overlap.
DEEP_POOL = 44
SHALLOW_POOL = 18


@dataclass(frozen=True)
class Case:
    """One prompt's answers before and after one real change."""

    change: str
    half: str
    before: list[Sample]
    after: list[Sample]


def load_cases(corpus: Path) -> list[Case]:
    """Prompts alternate between the `tuning` and `reporting` halves, whatever the model or change."""
    pools: dict[tuple[str, str], dict[str, list[Sample]]] = defaultdict(dict)
    changes = json.loads((corpus / "changes.json").read_text())
    for name in sorted({change["set"] for change in changes}):
        with gzip.open(corpus / f"{name}.jsonl.gz", "rt", encoding="utf-8") as lines:
            for row in map(json.loads, lines):
                pools[row["set"], row["model"]][row["prompt_id"]] = [
                    _build_sample(response) for response in row["responses"]
                ]
    cases, halves = [], {}
    for change in changes:
        before, after = (pools[change["set"], change[side]] for side in ("before", "after"))
        for prompt in sorted(before.keys() & after.keys()):
            if min(len(before[prompt]), len(after[prompt])) >= SHALLOW_POOL:
                half = halves.setdefault((change["set"], prompt), ("tuning", "reporting")[len(halves) % 2])
                cases.append(Case(change["name"], half, before[prompt], after[prompt]))
    return cases


def _build_sample(response: dict) -> Sample:
    finish = "truncated" if response.get("finish_reason") == "length" else "complete"
    return Sample(text=response["text"], finish=finish, completion_tokens=response.get("completion_tokens"))


class Dealer:
    """Deals a baseline, and then each run's answers afresh from what the baseline was not dealt."""

    def __init__(self, case: Case, baseline_size: int, rng: random.Random) -> None:
        shuffled = rng.sample(case.before, len(case.before))
        self.baseline = shuffled[:baseline_size]
        self._pools = {False: shuffled[baseline_size:], True: case.after}
        self._rng = rng
        self.start_run(0)

    def start_run(self, changed_share: float) -> None:
        self._changed_share = changed_share
        self._decks: dict[bool, list[Sample]] = {False: [], True: []}

    def draw_samples(self, count: int) -> list[Sample]:
        return [self._draw_sample(self._rng.random() < self._changed_share) for _ in range(count)]

    def _draw_sample(self, changed: bool) -> Sample:
        if not self._decks[changed]:
            self._decks[changed] = self._rng.sample(self._pools[changed], len(self._pools[changed]))
        return self._decks[changed].pop()
