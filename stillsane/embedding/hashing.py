"""Vectors of hashed character trigrams, which need no model, network or word boundaries."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_BITS = 9
DIMENSIONS = 1 << _BITS
# Odd 64-bit multipliers, one for each character of a trigram. Their top bits pick the dimension.
_FIRST, _SECOND, _THIRD = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93], np.uint64)


def compute_hashed_vectors(texts: Sequence[str]) -> NDArray[np.float32]:
    return np.array([compute_hashed_vector(text) for text in texts], np.float32).reshape(-1, DIMENSIONS)


def compute_hashed_vector(text: str) -> NDArray[np.float32]:
    """Signed counts of the text's character trigrams, so that collisions cancel on average."""
    padded = f"  {' '.join(text.casefold().split())} "
    codes = np.frombuffer(padded.encode("utf-32-le", "surrogatepass"), np.uint32).astype(np.uint64)
    hashes = codes[:-2] * _FIRST ^ codes[1:-1] * _SECOND ^ codes[2:] * _THIRD
    counts = np.bincount((hashes >> (63 - _BITS)).astype(np.intp), minlength=2 * DIMENSIONS)
    # Square roots limit the weight of a repeated phrase.
    roots = np.sqrt(counts, dtype=np.float32)
    vector = roots[:DIMENSIONS] - roots[DIMENSIONS:]
    if not vector.any():  # Every trigram cancelled another.
        vector = roots[:DIMENSIONS]
    return np.asarray(vector / np.sqrt(vector @ vector), np.float32)
