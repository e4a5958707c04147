"""Tests and confidence intervals for counts.

Screening uses the closed form in `compute_point_probability`, and SciPy is imported only when a verdict
needs a tail probability. `scipy.stats` would take twice the time and memory that `scipy.special` does.
"""

from collections import Counter
from collections.abc import Iterable, Sequence, Set
from functools import lru_cache, reduce
from itertools import chain
from math import comb, fsum, hypot, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# The half-width of the confidence intervals, in standard errors.
INTERVAL_Z = 2.5


class Proportion(NamedTuple):
    hits: int = 0
    size: int = 0

    @property
    def rate(self) -> float:
        return self.hits / self.size if self.size else 0

    def add(self, hits: int, size: int) -> Proportion:
        return Proportion(self.hits + hits, self.size + size)

    def invert(self) -> Proportion:
        return Proportion(self.size - self.hits, self.size)


def sum_proportions(proportions: Iterable[Proportion]) -> Proportion:
    hits = size = 0
    for proportion in proportions:
        hits += proportion.hits
        size += proportion.size
    return Proportion(hits, size)


@lru_cache(maxsize=4096)
def compute_point_probability(reference: Proportion, current: Proportion) -> float:
    """Return the probability of exactly this 2x2 table, which is a lower bound of Fisher's p-value."""
    tables = comb(reference.size + current.size, reference.hits + current.hits)
    return comb(reference.size, reference.hits) * comb(current.size, current.hits) / tables


def compute_fisher_p_value(strata: Iterable[tuple[Proportion, Proportion]]) -> float:
    """Return the one-sided p-value of a stratified exact test that the second proportion is the higher."""
    tables = [(reference, current) for reference, current in strata if reference.hits + current.hits]
    if not any(reference.hits for reference, _ in tables):
        # No table is more extreme, so the tail has one term.
        return float(np.prod([compute_point_probability(*table) for table in tables]))
    distribution = reduce(np.convolve, (_compute_hypergeometric_pmf(*table) for table in tables))
    return min(float(distribution[sum(current.hits for _, current in tables) :].sum()), 1)


@lru_cache(maxsize=4096)
def _compute_hypergeometric_pmf(reference: Proportion, current: Proportion) -> NDArray[np.float64]:
    from scipy.special import gammaln

    def compute_log_comb(size: int, count: int | NDArray[np.int64]) -> NDArray[np.float64]:
        return np.asarray(gammaln(size + 1) - gammaln(count + 1) - gammaln(size - count + 1))

    hits, size = reference.add(*current)
    counts = np.arange(min(hits, current.size) + 1)
    log_tables = compute_log_comb(current.size, counts) + compute_log_comb(reference.size, hits - counts)
    return np.exp(log_tables - compute_log_comb(size, hits))


def compute_dispersion(first: Sequence[Set[str]], second: Sequence[Set[str]]) -> float:
    """Return the mean squared z-score of each item's difference in rate, which is about 1 by chance."""
    first_counts, second_counts = (Counter(chain.from_iterable(side)) for side in (first, second))
    size, scale = len(first) + len(second), 1 / len(first) + 1 / len(second)
    squares = [
        (first_counts[item] / len(first) - second_counts[item] / len(second)) ** 2
        / (count / size * (1 - count / size) * scale)
        for item, count in (first_counts + second_counts).items()
        if 2 <= count <= size - 2
    ]
    return fsum(squares) / len(squares) if squares else 0


def compute_min_p_value(baseline_size: int, current_size: int) -> float:
    """Return the smallest p-value of a two-sample permutation test. Equal sizes give two extreme splits."""
    return (1 + (baseline_size == current_size)) / comb(baseline_size + current_size, current_size)


def compute_min_increase(reference: Proportion, current: Proportion) -> float:
    """Return the lower end of Newcombe's interval for `current.rate - reference.rate`."""
    reference_high, current_low = compute_wilson_interval(reference)[1], compute_wilson_interval(current)[0]
    return current.rate - reference.rate - hypot(current.rate - current_low, reference_high - reference.rate)


def compute_wilson_interval(proportion: Proportion) -> tuple[float, float]:
    rate, shrinkage = proportion.rate, INTERVAL_Z**2 / proportion.size
    centre, half_width = rate + shrinkage / 2, sqrt(shrinkage * rate * (1 - rate) + shrinkage**2 / 4)
    return (centre - half_width) / (1 + shrinkage), (centre + half_width) / (1 + shrinkage)
