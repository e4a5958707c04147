"""A baseline method: the Hamming-kernel MMD test of Model Equality Testing (Gao, Liang and Guestrin).

It takes `check_samples` answers per probe and keeps no history. The 1% budget is split as ours is, between
the paper's test, which sums over prompts, and the same test on each prompt, so that it can name one.
"""

from itertools import combinations
from math import comb

import numpy as np

from benchmarks.scenarios import Run, Suite
from stillsane.detection.stages import POOLED_ALPHA_FRACTION

ALPHA = 0.01
# Answers are compared position by position, as Unicode characters, padded or cut to this length.
LENGTH = 1000
DRAWS = 20_000


class MmdSuite(Suite):
    def run_check(self) -> Run:
        rng = np.random.default_rng(self.rng.getrandbits(32))
        current_size = self.settings.check_samples
        nulls = [
            compute_mmd_by_split(dealer.baseline + dealer.draw_samples(current_size), current_size, rng)
            for dealer in self.dealers
        ]
        drifted = [
            np.mean(null >= null[0] - 1e-9) <= ALPHA * (1 - POOLED_ALPHA_FRACTION) / len(nulls)
            for null in nulls
        ]
        alarm = compute_pooled_p_value(nulls, rng) <= ALPHA * POOLED_ALPHA_FRACTION or any(drifted)
        return Run("drift" if alarm else "pass", drifted, current_size)


def compute_pooled_p_value(nulls: list[np.ndarray], rng: np.random.Generator) -> float:
    """The paper's test, which sums over prompts."""
    pooled = sum(rng.choice(null, DRAWS) - null[0] for null in nulls)
    return float(1 + np.sum(pooled >= -1e-9)) / (1 + DRAWS)


def compute_mmd_by_split(samples, current_size: int, rng: np.random.Generator) -> np.ndarray:
    """The observed split first."""
    size, baseline_size = len(samples), len(samples) - current_size
    characters = (
        np.array([sample.text[:LENGTH] for sample in samples], f"U{LENGTH}").view(np.uint32).reshape(size, -1)
    )
    kernel = (characters[:, None] == characters).mean(axis=2)
    np.fill_diagonal(kernel, 0)
    observed = np.arange(size) >= baseline_size
    if comb(size, current_size) <= DRAWS:
        splits = np.zeros((comb(size, current_size), size))
        np.put_along_axis(
            splits, np.array(list(combinations(reversed(range(size)), current_size))), 1, axis=1
        )
    else:
        splits = np.vstack([observed, rng.permuted(np.tile(observed, (DRAWS, 1)), axis=1)]).astype(float)
    complement = 1 - splits
    within_current, across = ((splits @ kernel * side).sum(axis=1) for side in (splits, complement))
    within_baseline = (complement @ kernel * complement).sum(axis=1)
    return (
        within_current / max(current_size * (current_size - 1), 1)
        + within_baseline / (baseline_size * (baseline_size - 1))
        - 2 * across / (baseline_size * current_size)
    )
