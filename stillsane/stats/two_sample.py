"""Two-sample statistics. Those for the permutation test are evaluated on many splits at once.

A split is a row with 0 for each baseline sample and 1 for each current sample. A larger value of any
statistic means that the two groups differ more.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from math import lgamma

import numpy as np
from numpy.typing import NDArray

from stillsane.stats.distances import Floats

type Statistic = Callable[[Floats], Floats]

# Bounds the work on long answers. The features with the largest possible likelihood ratio are used.
MAX_FEATURES = 512
# Bounds the search for a sample's nearest baseline neighbour.
MAX_NEIGHBOURS = 12
# Closeness falls by a factor of e over this many ranks.
RANK_SCALE = 3
MAD_TO_SIGMA, IQR_TO_SIGMA = 1.4826, 1 / 1.349


def compute_median(values: Iterable[float]) -> float:
    """Several times as fast as `numpy.median` on a few dozen values."""
    ordered = sorted(values)
    return float(ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2


def estimate_spread(values: Sequence[float]) -> float:
    """Estimate the standard deviation from the median absolute deviation or, if that is 0, the IQR."""
    centre, ordered = compute_median(values), sorted(values)
    deviation = compute_median([abs(value - centre) for value in values])
    return MAD_TO_SIGMA * deviation or IQR_TO_SIGMA * (
        ordered[len(ordered) * 3 // 4] - ordered[len(ordered) // 4]
    )


def compute_rank_sum_p_value(lower: Sequence[float], higher: Sequence[float]) -> float:
    """Return the p-value of the one-sided Mann-Whitney test that `higher` holds the larger values."""
    from scipy.special import ndtr

    _, inverse, tie_counts = np.unique([*higher, *lower], return_inverse=True, return_counts=True)
    centred_ranks = (tie_counts.cumsum() - tie_counts / 2)[inverse] - len(inverse) / 2
    variance = len(higher) * len(lower) * centred_ranks.var(ddof=1) / len(inverse)
    # The normal approximation, with a continuity correction.
    return float(ndtr((0.5 - centred_ranks[: len(higher)].sum()) / variance**0.5)) if variance else 1


def build_energy_statistic(distances: Floats, current_size: int) -> Statistic:
    """Energy distance: twice the mean distance between the groups, minus the mean within each."""
    baseline_weight, current_weight = 1 / (len(distances) - current_size), 1 / current_size
    scale, row_sums = baseline_weight + current_weight, distances.sum(axis=1)
    return _build_quadratic_statistic(
        -(scale**2) * distances,
        2 * scale * baseline_weight * row_sums,
        -(baseline_weight**2) * float(row_sums.sum()),
    )


def _build_quadratic_statistic(quadratic: Floats, linear: Floats, constant: float) -> Statistic:
    """Modifies `quadratic`: a split's values equal their squares, so `linear` joins its diagonal."""
    quadratic.flat[:: len(quadratic) + 1] += linear
    return lambda splits: np.vecdot(splits @ quadratic, splits) + constant


def compute_rank_distances(distances: Floats) -> Floats:
    """Replace distances with a function of neighbour ranks, so that dense and sparse clusters weigh alike."""
    row_indexes = np.arange(size := len(distances))[:, None]
    # One sort ranks every row. Ties get their mean rank.
    keys = np.rint(distances * 1e5).astype(np.int64) + (row_indexes << 32)
    ordered = np.sort(keys, axis=None)
    doubled_ranks = ordered.searchsorted(keys, "left") + ordered.searchsorted(keys, "right")
    ranks = doubled_ranks / 2 - size * row_indexes
    closeness = np.exp((1 - ranks) / RANK_SCALE).astype(np.float32)
    rank_distances: Floats = 1 - (closeness + closeness.T) / 2
    np.fill_diagonal(rank_distances, 0)
    return rank_distances


def build_novelty_statistic(distances: Floats, current_size: int) -> Statistic:
    """The sum of the distances from each current sample to its nearest baseline sample.

    Unlike energy distance, it responds to a few outliers, and not to new frequencies of familiar samples.
    """
    to_others = distances.copy()
    np.fill_diagonal(to_others, np.inf)
    neighbours = to_others.argsort(kind="stable")[:, : min(MAX_NEIGHBOURS, current_size)].copy()
    increments = to_others[np.arange(len(distances))[:, None], neighbours]
    increments[:, 1:] -= increments[:, :-1]

    def compute_novelty(splits: Floats) -> Floats:
        # A current sample skips each neighbour that is also current.
        unresolved = splits
        total: Floats = splits @ increments[:, 0]
        for rank in range(1, neighbours.shape[1]):
            unresolved = unresolved * splits[:, neighbours[:, rank - 1]]
            total += unresolved @ increments[:, rank]
        return total

    return compute_novelty


def compute_separation(distances: Floats, baseline_size: int) -> float:
    """Return how well a nearest-group classifier separates the groups, from 0 to 1.

    Each pair of one baseline and one current sample is held out in turn. For categorical samples, the
    result is the total variation distance.
    """
    size, current_size = baseline_size, len(distances) - baseline_size
    to_baseline = distances[:, :size].sum(axis=1, dtype=float)
    to_current = distances[:, size:].sum(axis=1, dtype=float)
    between = distances[:size, size:]
    margins = (to_baseline[size:] - between - to_baseline[:size, None]) / max(size - 1, 1)
    margins += (to_current[:size, None] - between - to_current[size:]) / max(current_size - 1, 1)
    return max(float((np.sign(margins) * (np.abs(margins) > 1e-5)).mean()), 0)


def build_mixture_statistic(membership: NDArray[np.bool_], current_size: int) -> Statistic:
    """The log of the mean likelihood ratio over binary features, so that one changed feature suffices."""
    ratios = compute_likelihood_ratios(len(membership) - current_size, current_size)
    # Features with equal columns count once. The sums of the weights are exact, and serve as hashes.
    hashes, totals = _create_row_weights(len(membership)) @ membership
    selected, totals = np.unique(hashes, return_index=True)[1], totals.astype(np.intp)
    if len(selected) > MAX_FEATURES:
        selected = selected[(-ratios.max(axis=1)[totals[selected]]).argsort(kind="stable")[:MAX_FEATURES]]
    columns, totals = membership[:, selected], totals[selected]

    if current_size == 2:
        # Most tests end at this size, where a ratio is a quadratic in the count of 0, 1 or 2.
        in_none, in_one, in_both = ratios[totals].T / len(totals)
        pairs = (columns * ((in_both + in_none) / 2 - in_one)) @ columns.T
        compute_mean = _build_quadratic_statistic(
            pairs, columns @ (2 * in_one - (in_both + 3 * in_none) / 2), in_none.sum()
        )
    else:
        offsets, weights = (
            (totals * (current_size + 1)).astype(np.float32),
            np.full(len(totals), 1 / len(totals)),
        )

        def compute_mean(splits: Floats) -> Floats:
            cells = splits @ columns.astype(np.float32)
            cells += offsets
            return np.asarray(ratios.take(cells.astype(np.intp)) @ weights)

    return lambda splits: np.log(compute_mean(splits)).astype(np.float32)


@lru_cache(maxsize=32)
def _create_row_weights(row_count: int) -> NDArray[np.float64]:
    """Return a row of pseudo-random integers whose sum fits a float's mantissa, and a row of ones."""
    modulus = 2**52 // row_count
    return np.array(
        [[pow(7, 99 + row, 2**61 - 1) % modulus for row in range(row_count)], [1] * row_count], float
    )


@lru_cache(maxsize=32)
def compute_likelihood_ratios(baseline_size: int, current_size: int) -> NDArray[np.float64]:
    """Return the Bayes factor of two rates against one, indexed by a feature's total and current counts.

    Both likelihoods are conditional on the total. The rates have Jeffreys' prior.
    """
    current_counts = np.arange(current_size + 1)
    baseline_counts = np.arange(baseline_size + current_size + 1)[:, None] - current_counts
    is_possible = (baseline_counts >= 0) & (baseline_counts <= baseline_size)
    baseline_counts = baseline_counts.clip(0, baseline_size)

    def compute_log_likelihoods(prior: float) -> NDArray[np.float64]:
        joint = _compute_log_weights(baseline_size, prior)[baseline_counts]
        joint = np.where(is_possible, joint + _compute_log_weights(current_size, prior), -1e9)
        return np.asarray(joint - np.logaddexp.reduce(joint, axis=1, keepdims=True))

    log_ratios = compute_log_likelihoods(0.5) - compute_log_likelihoods(0)
    return np.asarray(np.exp(np.where(is_possible, log_ratios, 0).clip(max=600)))


@lru_cache(maxsize=256)
def _compute_log_weights(size: int, prior: float) -> NDArray[np.float64]:
    """For each count, the log of a beta-binomial weight, or of the binomial coefficient if `prior` is 0."""

    def compute_log_gammas(offset: float) -> NDArray[np.float64]:
        logs = np.array([lgamma(count + offset) for count in range(size + 1)])
        return logs + logs[::-1]

    return (compute_log_gammas(prior) if prior else 0) - compute_log_gammas(1)
