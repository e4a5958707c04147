"""Pairwise distance matrices."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float32]
# Maps texts to one unit vector each.
type Embed = Callable[[Sequence[str]], Floats]


def compute_dice_distances(membership: NDArray[np.bool_], set_sizes: NDArray[np.int64]) -> Floats:
    """`membership` has a row for each set. `set_sizes` also counts members that have no column."""
    members = membership.astype(np.float32)
    totals = (set_sizes + set_sizes[:, None]).astype(np.float32)
    distances = np.asarray((totals - 2 * members @ members.T) / np.maximum(totals, 1), np.float32)
    np.fill_diagonal(distances, 0)
    return distances


def compute_cosine_distances(vectors: Floats) -> Floats:
    products = vectors @ vectors.T
    norms = np.sqrt(products.diagonal())
    is_zero = norms == 0
    norms[is_zero] = 1
    distances: Floats = 1 - products / norms / norms[:, None]
    # Rounding error must not distinguish equal vectors.
    distances[(distances < 1e-5) | (is_zero & is_zero[:, None])] = 0
    return distances
