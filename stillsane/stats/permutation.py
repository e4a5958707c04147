"""A two-sample permutation test that combines several statistics."""

import zlib
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from hashlib import shake_128
from itertools import combinations
from math import ceil, comb

import numpy as np

from stillsane.stats.distances import Floats
from stillsane.stats.two_sample import Statistic

# Up to this many splits are enumerated. With more, this many are drawn at first.
INITIAL_DRAW_COUNT = 400
CHUNK_SIZE = 2000
# Scores that differ by less are tied, which raises the p-value.
TIE_TOLERANCE = 1e-3
# The weight of a statistic's z-score, which orders splits that share the most extreme rank.
Z_WEIGHT = 0.1


class PermutationTest:
    """Scores a split by the log of the weighted harmonic mean of its p-values, one for each statistic.

    The observed split is first in every array and is scored like the others, so the test is exact.
    """

    def __init__(
        self, statistics: Sequence[tuple[Statistic, float]], splits: Floats, seed_texts: Sequence[str]
    ) -> None:
        """`seed_texts` seed the draws beyond `splits`, which few tests need."""
        # Thousands of tests may be alive at once, so the statistics' values are not retained.
        self._statistics, self._seed_texts = statistics, seed_texts
        self._observed, self._is_exhaustive = splits[:1], len(splits) <= INITIAL_DRAW_COUNT
        self._update_p_value(self._compute_values(splits))

    @cached_property
    def _rng(self) -> np.random.Generator:
        return create_generator(self._seed_texts)

    def is_significant(self, alpha: float) -> bool:
        """Draw more splits until `p_value` is precise enough for `alpha`, or is clearly above it."""
        required_count, chunks = compute_draw_count(alpha), list[Floats]()
        while not self._is_exhaustive and self._draw_count < required_count:
            if self.p_value > 3 * alpha + 10 / self._draw_count:
                break
            chunks = chunks or [self._compute_values(self._observed)]
            # Whole chunks, so that a slightly lower alpha needs no new draws.
            while (len(chunks) - 1) * CHUNK_SIZE < min(8 * self._draw_count, required_count):
                splits = self._rng.permuted(self._observed.repeat(CHUNK_SIZE, axis=0), axis=1)
                chunks.append(self._compute_values(splits))
            self._update_p_value(np.hstack(chunks))
        return self.p_value <= alpha

    def _update_p_value(self, values: Floats) -> None:
        centred = values - values.sum(axis=1, keepdims=True) / values.shape[1]
        deviations = np.sqrt(np.vecdot(centred, centred) / values.shape[1])
        # The lower bound keeps rounding error in a constant statistic from becoming evidence.
        z_scores = centred / np.maximum(deviations, 1e-3)[:, None]
        negative_logs = np.array([compute_negative_log_p(row) for row in z_scores])
        weights = np.array([weight for _, weight in self._statistics])
        totals = weights @ np.exp(negative_logs + Z_WEIGHT * np.minimum(z_scores, 500), dtype=float)
        self._draw_count = values.shape[1]
        self.p_value = compute_tail_fraction(np.asarray(np.log(totals), np.float32))

    def _compute_values(self, splits: Floats) -> Floats:
        return np.array([statistic(splits) for statistic, _ in self._statistics], np.float32)


def create_generator(texts: Iterable[str]) -> np.random.Generator:
    """Seed a generator from `texts`, so that the same answers always get the same verdict."""
    return np.random.default_rng(zlib.crc32("\0".join(texts).encode()))


@lru_cache(maxsize=32)
def build_initial_splits(baseline_size: int, current_size: int) -> Floats:
    """Return the observed split, followed by all the others or by a fixed sample of them. Read-only."""
    size = baseline_size + current_size
    if comb(size, current_size) <= INITIAL_DRAW_COUNT:
        rows = list(combinations(reversed(range(size)), current_size))
        splits = np.zeros((len(rows), size), np.float32)
        np.put_along_axis(splits, np.array(rows), 1, axis=1)
    else:
        observed = np.repeat(np.array([0, 1], np.float32), [baseline_size, current_size])
        splits = np.tile(observed, (1 + INITIAL_DRAW_COUNT, 1))
        # SHAKE gives fixed pseudo-random keys, without the slow import of `numpy.random`.
        keys = np.frombuffer(shake_128().digest(4 * INITIAL_DRAW_COUNT * size), "<u4").reshape(-1, size)
        splits[1:] = observed[keys.argsort(kind="stable")]
    splits.flags.writeable = False
    return splits


def compute_draw_count(alpha: float) -> int:
    """Return enough draws for ten splits in the rejection region, or for two if `alpha` is tiny."""
    return ceil(max(min(10 / alpha, 20_000), 2 / alpha))


def compute_tail_fraction(scores: Floats) -> float:
    """Return the fraction of `scores` that are at least the first."""
    return int(np.count_nonzero(scores >= scores[0] - TIE_TOLERANCE)) / len(scores)


def compute_negative_log_p(scores: Floats) -> Floats:
    """Return -log(p) for each split, which puts all statistics and probes on one scale."""
    order = scores.argsort()
    ordered, negative_logs = scores[order], np.empty_like(scores)
    negative_logs[order] = _list_negative_logs(len(scores))[ordered.searchsorted(ordered - TIE_TOLERANCE)]
    return negative_logs


def compute_pooled_p_value(scores: Sequence[Floats], alpha: float, rng: np.random.Generator) -> float:
    """Test the sum of several observed scores, by drawing one split from each array of `scores`."""
    draw_count = compute_draw_count(alpha)
    sums = np.zeros(1 + draw_count, np.float32)
    for stratum in scores:
        sums[1:] += stratum[rng.integers(len(stratum), size=draw_count)] - stratum[0]
    return compute_tail_fraction(sums)


def apply_benjamini_hochberg(tests: Sequence[PermutationTest], alpha: float) -> list[PermutationTest]:
    """Return the tests that the step-up rule rejects, where `alpha` is the level for a single rejection.

    Unlike SciPy's, it needs no precise p-values: each test draws only enough splits for the current level.
    """
    retained = list(tests)
    while True:
        rejected = [test for test in retained if test.is_significant(alpha * len(retained))]
        if len(rejected) == len(retained):
            return retained
        retained = rejected


@lru_cache(maxsize=8)
def _list_negative_logs(split_count: int) -> Floats:
    """Return -log(p) for each number of splits with a lower score."""
    return np.log(split_count / np.arange(split_count, 0, -1)).astype(np.float32)
