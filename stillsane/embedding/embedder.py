"""The embedders that a config can name."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from threading import Lock
from typing import Self

import numpy as np
from numpy.typing import NDArray

from stillsane.core.cache import VECTOR_CACHE, DiskCache
from stillsane.core.errors import StillsaneError
from stillsane.embedding.hashing import compute_hashed_vectors
from stillsane.embedding.model import Model, split_chunks
from stillsane.stats.distances import Embed

MAX_THREADS = 8


class Embedder(ABC):
    name: str

    @abstractmethod
    def __call__(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Return one unit row for each text."""

    @abstractmethod
    def prefetch(self, texts: Iterable[str], *, keep: bool = False) -> None:
        """Start embedding `texts` in the background. With `keep`, also cache their vectors on disk."""

    @property
    @abstractmethod
    def for_detection(self) -> Embed | None: ...

    @abstractmethod
    def unload_model(self) -> None:
        """Wait for the prefetched texts, and free the model. Their vectors stay available."""

    @abstractmethod
    def close(self, *, finish: bool) -> None:
        """With `finish`, wait for the vectors that are to be cached."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.close(finish=error_type is None)


def open_embedder(name: str) -> Embedder:
    return HashingEmbedder() if name == HashingEmbedder.name else ModelEmbedder(name)


class HashingEmbedder(Embedder):
    name = "hashing"

    def __call__(self, texts: Sequence[str]) -> NDArray[np.float32]:
        return compute_hashed_vectors(texts)

    def prefetch(self, texts: Iterable[str], *, keep: bool = False) -> None:
        """Hashing is faster than a cache."""

    @property
    def for_detection(self) -> None:
        """Character trigrams add nothing to the word signals."""

    def unload_model(self) -> None:
        """There is no model."""

    def close(self, *, finish: bool) -> None:
        """There is no resource to release."""


class ModelEmbedder(Embedder):
    """Embeds each distinct text once, on background threads. The first uncached text loads the model."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._cache = DiskCache(VECTOR_CACHE)
        # Keyed by digest, so that no text is retained. A vector is stored as float16.
        self._vectors: dict[bytes, bytes] = {}
        self._futures: dict[bytes, Future[bytes]] = {}
        self._keys_to_save: set[bytes] = set()
        self._executor = ThreadPoolExecutor(min(os.process_cpu_count() or 1, MAX_THREADS), "embedder")
        self._model: Future[Model] | None = None
        self._lock = Lock()

    def __call__(self, texts: Sequence[str]) -> NDArray[np.float32]:
        vectors = (self._vectors.get(key) or self._futures[key].result() for key in self._submit_texts(texts))
        rows = np.array([np.frombuffer(vector, np.float16) for vector in vectors], np.float32)
        return np.asarray(rows / np.linalg.norm(rows, axis=-1, keepdims=True), np.float32)

    def prefetch(self, texts: Iterable[str], *, keep: bool = False) -> None:
        keys = self._submit_texts(texts)
        if keep:
            self._keys_to_save.update(key for key in keys if key in self._futures)

    @property
    def for_detection(self) -> Embed:
        return self

    def unload_model(self) -> None:
        wait(self._futures.values())
        self._model = None

    def close(self, *, finish: bool) -> None:
        entries = {}
        try:
            for key in self._keys_to_save:
                if finish or self._futures[key].done():
                    entries[key] = self._futures[key].result()
        except StillsaneError:
            pass  # The model did not load. Any caller that needed a vector has received this error.
        finally:
            self._executor.shutdown(wait=False, cancel_futures=True)
            self._model = None
            if entries:
                self._cache.save(entries)
            self._cache.close()

    def _submit_texts(self, texts: Iterable[str]) -> list[bytes]:
        """Return the key of each text, after loading its vector or scheduling its computation."""
        keys = []
        with self._lock:
            for text in texts:
                key = hashlib.sha256(f"{self.name}\0{text}".encode("utf-8", "surrogatepass")).digest()
                keys.append(key)
                if key in self._vectors or key in self._futures:
                    continue
                if vector := self._cache.load(key):
                    self._vectors[key] = vector
                else:
                    self._model = self._model or self._executor.submit(Model, self.name)
                    # The queue holds only the chunks, which are a small part of a long text.
                    chunks = split_chunks(text)
                    self._futures[key] = self._executor.submit(_compute_stored_vector, self._model, chunks)
        return keys


def _compute_stored_vector(model: Future[Model], chunks: Sequence[str]) -> bytes:
    # Rounded even if it is not cached: an exact test would detect any difference between the two sides.
    return model.result().compute_vector(chunks).astype(np.float16).tobytes()
