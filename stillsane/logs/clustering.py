"""Clusters prompts by embedding distance, in time linear in the number of prompts.

Embedding every prompt of a large log is too slow. The model embeds at most `MAX_ANCHORS` prompts, sampled by
frequency. Every other prompt is assigned to the nearest anchor by lexical (hashed n-gram) distance.
"""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stillsane.embedding.hashing import compute_hashed_vectors
from stillsane.stats.distances import Embed, Floats

MAX_ANCHORS = 2000
# About 15 seconds of MiniLM on one core.
MAX_ANCHOR_BYTES = 400_000
# Above this lexical distance, two prompts are unrelated.
MAX_LEXICAL_DISTANCE = 0.5
_LEXICAL_BATCH_SIZE = 1000
_EMBEDDING_BATCH_SIZE = 100

type Indexes = NDArray[np.intp]


class PromptKind(NamedTuple):
    """Prompts are clustered only within one `app`, because the system prompt changes the answer."""

    app: str
    prompt_key: str


@dataclass(frozen=True)
class Cluster:
    centre: PromptKind
    request_count: int


def cluster_prompts(
    counts: Mapping[PromptKind, int], embed: Embed, merge_distance: float, on_progress: Callable[[int], None]
) -> list[Cluster]:
    """Partition the requests into clusters, largest first. `on_progress` gets the number of kinds done."""
    anchors, rest = _split_anchors(counts)
    embeddings = []
    for start in range(0, len(anchors), _EMBEDDING_BATCH_SIZE):
        on_progress(start)
        embeddings.append(embed([kind.prompt_key for kind in anchors[start : start + _EMBEDDING_BATCH_SIZE]]))
    vectors = np.concatenate(embeddings)
    apps = {app: code for code, app in enumerate(dict.fromkeys(kind.app for kind in anchors))}
    app_codes = np.array([apps[kind.app] for kind in anchors])
    weights = np.array([counts[kind] for kind in anchors])
    is_near = (1 - vectors @ vectors.T <= merge_distance + 1e-6) & (app_codes[:, None] == app_codes)
    centres = _assign_centres(is_near, weights)

    totals = np.bincount(centres, weights, len(anchors))
    lexical_vectors = compute_hashed_vectors([kind.prompt_key for kind in anchors])
    radii = _compute_radii(lexical_vectors, centres, merge_distance)
    singletons = []
    for start in range(0, len(rest), _LEXICAL_BATCH_SIZE):
        on_progress(len(anchors) + start)
        batch = rest[start : start + _LEXICAL_BATCH_SIZE]
        distances = 1 - compute_hashed_vectors([kind.prompt_key for kind in batch]) @ lexical_vectors.T
        distances[np.array([apps.get(kind.app, -1) for kind in batch])[:, None] != app_codes] = np.inf
        for kind, anchor, distance in zip(
            batch, distances.argmin(axis=1), distances.min(axis=1), strict=True
        ):
            if distance <= radii[anchor]:
                totals[centres[anchor]] += counts[kind]
            else:
                singletons.append(Cluster(kind, counts[kind]))
    merged = [Cluster(anchors[centre], int(totals[centre])) for centre in np.unique(centres)]
    return sorted(merged + singletons, key=lambda item: -item.request_count)


def _split_anchors(counts: Mapping[PromptKind, int]) -> tuple[list[PromptKind], list[PromptKind]]:
    """Return (anchors, rest) by priority sampling, weighted by each prompt's count."""

    def compute_priority(kind: PromptKind) -> tuple[float, PromptKind]:
        random_value = zlib.crc32("\0".join(kind).encode("utf-8", "surrogatepass")) + 1
        return random_value / counts[kind], kind

    kinds = sorted(counts, key=compute_priority)
    sizes = np.cumsum([len(kind.prompt_key.encode("utf-8", "surrogatepass")) for kind in kinds[:MAX_ANCHORS]])
    anchor_count = int((sizes <= MAX_ANCHOR_BYTES).sum())
    return kinds[:anchor_count], kinds[anchor_count:]


def _assign_centres(is_near: NDArray[np.bool_], weights: Indexes) -> Indexes:
    """Return each anchor's centre index, by greedy cover on request count. Clusters do not chain."""
    np.fill_diagonal(is_near, val=True)
    centres = np.full(len(is_near), -1)
    neighbour_weights = is_near @ weights
    while (is_unassigned := centres < 0).any():
        # Ties go to the prompt with the highest count of its own.
        centre = int(np.where(is_unassigned, neighbour_weights + weights / (weights.max() + 1), -1).argmax())
        is_member = is_near[centre] & is_unassigned
        centres[is_member] = centre
        neighbour_weights -= is_near[:, is_member] @ weights[is_member]
    return centres


def _compute_radii(lexical_vectors: Floats, centres: Indexes, merge_distance: float) -> Floats:
    """Return each anchor's maximum lexical distance: its cluster's largest nearest-neighbour distance."""
    distances = np.where(centres[:, None] == centres, 1 - lexical_vectors @ lexical_vectors.T, np.inf)
    np.fill_diagonal(distances, np.inf)
    nearest_distances = distances.min(axis=1)
    radii = np.full(len(centres), min(merge_distance, MAX_LEXICAL_DISTANCE), np.float32)
    np.maximum.at(radii, centres, np.where(nearest_distances <= MAX_LEXICAL_DISTANCE, nearest_distances, 0))
    return radii[centres]
