"""Keeps long answers compressed in memory, since a run reads only one probe's baseline at a time."""

import pickle
import zlib
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from stillsane.core.sample import Sample

# Shorter samples take little memory, and unpacking them would take most of the time that reading does.
MIN_PACKED_CHARACTERS = 100_000


def pack_samples(samples: Sequence[Sample]) -> Sequence[Sample]:
    """Return an equal sequence, which is compressed if the samples are long."""
    return _PackedSamples(samples) if sum(map(measure_size, samples)) >= MIN_PACKED_CHARACTERS else samples


def measure_size(sample: Sample) -> int:
    return len(sample.text) + sum([len(call.arguments) for call in sample.tool_calls])


class _PackedSamples(Sequence[Sample]):
    def __init__(self, samples: Sequence[Sample]) -> None:
        self._data, self._count = zlib.compress(pickle.dumps(list(samples)), 1), len(samples)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return _unpack_samples(self._data)[index]

    def __iter__(self) -> Iterator[Sample]:
        return iter(_unpack_samples(self._data))


@lru_cache(maxsize=2)
def _unpack_samples(data: bytes) -> list[Sample]:
    return list(pickle.loads(zlib.decompress(data)))
