"""Tests whether a probe's answers are worded differently, with one permutation test over whole answers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from stillsane.core.report import Level, Measurement
from stillsane.detection.features import FeatureTable, list_indexes
from stillsane.detection.metrics import summarize_values
from stillsane.detection.results import ExpectationEvidence, Finding, MetricEvidence, WordingEvidence
from stillsane.signals.parsing import ParsedAnswer
from stillsane.signals.registry import SIGNALS
from stillsane.signals.signal import (
    CategoricalSignal,
    DistanceSignal,
    Evidence,
    Feature,
    FeatureChange,
    Signal,
)
from stillsane.signals.text import (
    FORMAT,
    LENGTH,
    SEMANTIC_DISTANCE,
    VARIETY,
    WORDING,
    compute_semantic_distances,
    list_formats,
)
from stillsane.signals.tokenizer import build_ngram_matrix, find_spelling
from stillsane.signals.values import RANGE_VALUES
from stillsane.stats import two_sample
from stillsane.stats.distances import Floats, compute_dice_distances
from stillsane.stats.permutation import PermutationTest, build_initial_splits
from stillsane.stats.proportions import Proportion
from stillsane.stats.two_sample import compute_median

# The weight of the two statistics on whole answers. Every other has 1.
MAIN_WEIGHT = 3
# An answer within this distance of a baseline answer is a paraphrase of it.
PARAPHRASE_DISTANCE = 0.5
# Real endpoints shift their wording from day to day. A change is reported if the sides have the first
# separation. With corroboration, or if they are no paraphrases of each other, the second is enough.
CLEAR_SEPARATION, MIN_SEPARATION = 0.85, 0.25
# Keeps one unusual answer from a constant probe from getting a large novelty score.
MIN_NOVELTY_VARIANCE = 0.01
# A length or an overlap that changed by this ratio summarises a change better than any word does.
NOTABLE_RATIO = 1.3


class WordingTest:
    _ngrams: NDArray[np.bool_] | None

    def __init__(self, table: FeatureTable, current_size: int) -> None:
        """Compare the baseline with the first `current_size` current answers."""
        self._table, self._current_size = table, current_size
        self._measure(list(range(table.baseline_size + current_size)))
        if len(table.capture_masks) > 1:
            self._measure(self._select_nearest_captures())
        self.permutation_test: PermutationTest | None = None
        # For each split, with the observed one first. The test across probes adds these up.
        self.novelty_scores = np.zeros(1, np.float32)

    @property
    def _answers(self) -> list[ParsedAnswer]:
        return list(map(self._table.answers.__getitem__, self._rows))

    def run(self) -> WordingTest:
        size, distances = self._current_size, self.distances
        if distances.any():
            statistics = [
                (two_sample.build_novelty_statistic(distances, size), 1),
                (
                    two_sample.build_energy_statistic(two_sample.compute_rank_distances(distances), size),
                    MAIN_WEIGHT,
                ),
                *(
                    (
                        two_sample.build_energy_statistic(matrix, size),
                        MAIN_WEIGHT if name == WORDING.name else 1,
                    )
                    for name, matrix in self._text_distances.items()
                ),
            ]
            if self._ngrams is not None and self._ngrams.size:
                statistics.append((two_sample.build_mixture_statistic(self._ngrams, size), 1))
            splits = build_initial_splits(self._baseline_size, size)
            texts = [sample.text for sample in self._table.current_samples[:size]]
            self.permutation_test = PermutationTest(statistics, splits, texts)
            self.novelty_scores = self._compute_novelty_scores(splits)
        # For long answers, this is most of the test's memory.
        self._ngrams = None
        return self

    @property
    def p_value(self) -> float:
        return self.permutation_test.p_value if self.permutation_test else 1

    @cached_property
    def separation(self) -> float:
        return two_sample.compute_separation(self.distances, self._baseline_size)

    @property
    def is_clear(self) -> bool:
        mean_distance = self.distances[self._baseline_size :, : self._baseline_size].mean()
        return self.separation >= (
            MIN_SEPARATION if mean_distance >= PARAPHRASE_DISTANCE else CLEAR_SEPARATION
        )

    def list_readings(self, warn_k: float) -> Iterator[Measurement]:
        """Yield the values that history records for every run."""
        size, options = self._baseline_size, self._table.options
        if not options.strategy and LENGTH.name not in options.ignored_signals:
            yield summarize_values(LENGTH.name, self._lengths[:size], self._lengths[size:], warn_k)
        for name, matrix in self._text_distances.items():
            sums = matrix[:, :size].sum(axis=1, dtype=float)
            yield summarize_values(
                name, (sums[:size] / max(size - 1, 1)).tolist(), (sums[size:] / size).tolist(), warn_k
            )

    def select_examples(self, violation_mask: int = 0) -> tuple[int, int]:
        """Return the table indexes of a baseline answer and of a current answer that show the change."""
        size, distances = self._baseline_size, self.distances
        margins = distances[:, :size].mean(axis=1) - distances[:, size:].mean(axis=1)
        margins += [10 * (violation_mask >> row & 1) for row in self._rows]
        current = size + int(margins[size:].argmax())
        # The nearest of the answers that are typical of the baseline, so that the marked difference is small.
        typical = np.flatnonzero(margins[:size] <= compute_median(margins[:size].tolist()))
        return self._rows[typical[distances[current, typical].argmin()]], self._rows[current]

    def build_finding(self, level: Level, warn_k: float) -> Finding:
        """Report the change under the most specific signal that fits."""
        size, ignored = self._baseline_size, self._table.options.ignored_signals
        for reading in self.list_readings(warn_k):
            low, high = sorted([reading.baseline, reading.observed])
            if reading.signal == LENGTH.name and high >= NOTABLE_RATIO * low and abs(reading.z) >= 1:
                return Finding(
                    Signal(
                        LENGTH.name,
                        "wording",
                        "content",
                        LENGTH.summary_template,
                        includes_model_output=False,
                    ),
                    level,
                    MetricEvidence(reading),
                )
        before, after = (
            _compute_overlap(part) for part in (self.distances[:size, :size], self.distances[size:, size:])
        )
        if before > NOTABLE_RATIO * after and VARIETY.name not in ignored:
            return Finding(VARIETY, level, WordingEvidence(self.separation, (before, after)))
        text = "\n".join(answer.prose.text for answer in self._answers)
        for signal, rows, format_label in (
            (FORMAT, [list_formats(answer) for answer in self._answers], str),
            (
                WORDING,
                [answer.prose.terms for answer in self._answers],
                lambda term: f"“{find_spelling(term, text)}”",
            ),
        ):
            if signal.name not in ignored and (changes := self._list_large_changes(signal, rows, level)):
                evidence = Evidence(
                    "presence", changes, [format_label(change.feature.subject) for change in changes]
                )
                return Finding(signal, level, ExpectationEvidence(evidence, Proportion(), False))
        return Finding(WORDING, level, WordingEvidence(self.separation))

    def _measure(self, rows: list[int]) -> None:
        table, ignored = self._table, self._table.options.ignored_signals
        self._rows = rows
        answers = self._answers
        self._lengths = [len(answer.prose.text) for answer in answers]
        self._baseline_size = len(rows) - self._current_size
        self._text_distances: dict[str, Floats] = {}
        self._ngrams = None
        self.distances: Floats = np.zeros((len(rows),) * 2, np.float32)
        if not table.options.strategy and len({answer.prose.text for answer in answers}) > 1:
            ngrams, ngram_counts = build_ngram_matrix([answer.prose for answer in answers])
            self._ngrams = None if "words" in ignored else ngrams
            matrices = {
                SEMANTIC_DISTANCE.name: None
                if SEMANTIC_DISTANCE.name in ignored
                else compute_semantic_distances(answers, table.embed),
                **{
                    signal.name: signal.compute_distances(answers, table.embed)
                    for signal in _DISTANCE_SIGNALS
                },
                WORDING.name: compute_dice_distances(ngrams, ngram_counts),
            }
            self._text_distances = {
                name: matrix
                for name, matrix in matrices.items()
                if matrix is not None and name not in ignored
            }
            self.distances += self._text_distances.get(WORDING.name, 0)
        self._fact_distances = list(self._compute_fact_distances())
        for weight, matrix in self._fact_distances:
            self.distances += weight * matrix

    def _compute_fact_distances(self) -> Iterator[tuple[float, Floats]]:
        row_mask = sum(1 << row for row in self._rows)
        masks: dict[str, list[int]] = defaultdict(list)
        for (name, _, _, value), mask in self._table.masks.items():
            # What one answer has, such as a new id, is left out. So is a range, which the baseline defines.
            if name in _DISTANCE_WEIGHTS and (mask & row_mask).bit_count() > 1 and value not in RANGE_VALUES:
                masks[name].append(mask & row_mask)
        byte_count = row_mask.bit_length() // 8 + 1
        for name, columns in masks.items():
            if any(mask != row_mask & self._table.content_mask for mask in columns):
                packed = np.frombuffer(
                    b"".join(mask.to_bytes(byte_count, "little") for mask in columns), np.uint8
                )
                membership = (
                    np.unpackbits(packed.reshape(-1, byte_count), axis=1, bitorder="little")[:, self._rows].T
                    > 0
                )
                # The square root makes one changed field among many count.
                yield (
                    _DISTANCE_WEIGHTS[name],
                    np.sqrt(compute_dice_distances(membership, membership.sum(axis=1))),
                )

    def _select_nearest_captures(self) -> list[int]:
        """Thin a baseline of several captures to the mix of them that the current answers resemble most."""
        size = self._baseline_size
        # Facts decide which capture an answer resembles, and phrasing only breaks ties.
        distances = self.distances / 4 + sum(matrix for _, matrix in self._fact_distances)
        captures = list(map(list_indexes, self._table.capture_masks))
        nearest_distances = np.array([distances[size:, rows].min(axis=1) for rows in captures])
        is_nearest = nearest_distances <= nearest_distances.min(axis=0) + 1e-5
        weights = list(zip(captures, (is_nearest / is_nearest.sum(axis=0)).mean(axis=1), strict=True))
        total = min(len(rows) / weight for rows, weight in weights if weight)
        return [row for rows, weight in weights for row in rows[: int(np.ceil(total * weight))]] + self._rows[
            size:
        ]

    def _compute_novelty_scores(self, splits: Floats) -> Floats:
        """Return how far each split's current answers are from being paraphrases, in standard deviations."""
        excess = np.maximum(self.distances - PARAPHRASE_DISTANCE, 0)
        for _, matrix in self._fact_distances:
            # If at least half of the pairs in `matrix` have equal values, any difference counts in full.
            if 2 * np.count_nonzero(matrix) <= matrix.size:
                excess += matrix
        excess[[not self._table.content_mask >> row & 1 for row in self._rows]] = 0
        if not excess.any():
            return np.zeros(1, np.float32)
        sums = two_sample.build_novelty_statistic(excess, self._current_size)(splits)
        sums -= sums.sum() / len(sums)
        sums /= np.sqrt(sums @ sums / len(sums) + MIN_NOVELTY_VARIANCE)
        return sums.clip(-4, 4)

    def _list_large_changes(
        self, signal: Signal, rows: Sequence[Sequence[str] | frozenset[str]], level: Level
    ) -> list[FeatureChange]:
        """Return the items of `rows` that appeared or disappeared in at least half of the answers."""
        size, changes = self._baseline_size, []
        for item in sorted(set().union(*rows)):
            baseline, current = (
                Proportion(sum(item in row for row in side), len(side)) for side in (rows[:size], rows[size:])
            )
            change = FeatureChange(
                Feature(signal.name, "style", item), current.rate > baseline.rate, level, baseline, current, 0
            )
            changes += [change] * (change.effect >= 0.5)
        return sorted(changes, key=lambda change: -change.effect)


_DISTANCE_SIGNALS = [signal for signal in SIGNALS.values() if isinstance(signal, DistanceSignal)]
_DISTANCE_WEIGHTS = {
    name: signal.distance_weight
    for name, signal in SIGNALS.items()
    if isinstance(signal, CategoricalSignal) and signal.distance_weight
}


def _compute_overlap(distances: Floats) -> float:
    return max(1 - float(distances.sum()) / max(len(distances) * (len(distances) - 1), 1), 0)
