"""Serialises the large part of feature tables: into a cache between runs, and to bound a run's memory."""

import hashlib
import io
import pickle
import sys
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

# The tables in memory may hold this many characters of answers. One takes up to about 20 bytes.
MAX_LOADED_CHARACTERS = 4_000_000

_DIGEST_BYTES = 32


class Cache(Protocol):
    def load(self, key: bytes) -> bytes | None: ...

    def save(self, entries: dict[bytes, bytes]) -> None: ...


class Unloadable(Protocol):
    def unload_extraction(self) -> None: ...


class TableStore:
    def __init__(self, cache: Cache | None = None, version: bytes = b"") -> None:
        """`version` must change with the code and the embedder that derive a table from a baseline."""
        self.cache, self._version = cache, version
        self._sizes: dict[Unloadable, int] = {}
        self._total_size = 0

    def compute_digest(self, parts: Sequence[bytes]) -> bytes:
        digest = hashlib.sha256(self._version)
        for part in parts:
            digest.update(len(part).to_bytes(8))
            digest.update(part)
        return digest.digest()

    def load_entry(self, key: bytes, digest: bytes) -> bytes | None:
        """Return what was saved under `key`, if it was saved with `digest`."""
        entry = self.cache.load(hashlib.sha256(key).digest()) if self.cache else None
        return entry[_DIGEST_BYTES:] if entry and entry.startswith(digest) else None

    def save_entry(self, key: bytes, digest: bytes, data: bytes) -> None:
        if self.cache:
            self.cache.save({hashlib.sha256(key).digest(): digest + data})

    def record_use(self, table: Unloadable, size: int) -> None:
        """Unload other tables until this one fits.

        Each stage visits the tables in the same order, so the most recently used is needed last.
        """
        self._total_size += size - self._sizes.pop(table, 0)
        while self._sizes and self._total_size > MAX_LOADED_CHARACTERS:
            other, other_size = self._sizes.popitem()
            other.unload_extraction()
            self._total_size -= other_size
        self._sizes[table] = size


def serialize_object(value: object, shared: Sequence[object]) -> bytes:
    """Objects in `shared` are written as their index, and must be passed to `deserialize_object` again."""
    stream = io.BytesIO()
    _Pickler(stream, shared).dump(value)
    return zlib.compress(stream.getbuffer(), 1)


def deserialize_object(data: bytes, shared: Sequence[object]) -> Any:
    """Raise if `data` is damaged, or names anything but a container or a class of `stillsane.signals`."""
    return _Unpickler(data, shared).load()


class _SharedReference:
    """The name under which `_Unpickler` provides its shared objects."""


class _NamedTupleBuilder:
    """The name under which `_Unpickler` provides `tuple.__new__`, which is twice as fast as a subclass's."""


def _build_array(data: bytes, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    # `frombuffer` refuses a dtype that holds objects, unlike NumPy's own way to unpickle.
    return np.frombuffer(data, dtype).reshape(shape)


_ALLOWED_GLOBALS: dict[tuple[str, str], object] = {
    (value.__module__, value.__name__): value
    for value in (Counter, defaultdict, dict, int, list, set, _build_array)
}


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, shared: Sequence[object]) -> None:
        super().__init__(stream)
        self._shared_indexes = {id(value): index for index, value in enumerate(shared)}

    def reducer_override(self, value: Any) -> Any:
        if (index := self._shared_indexes.get(id(value))) is not None:
            return _SharedReference, (index,)
        if type(value) is np.ndarray:
            return _build_array, (value.tobytes(), value.dtype.str, value.shape)
        if isinstance(value, tuple):
            return _NamedTupleBuilder, (type(value), tuple(value))
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    """A cache may have been restored from elsewhere, so it can call nothing that has a side effect."""

    def __init__(self, data: bytes, shared: Sequence[object]) -> None:
        super().__init__(io.BytesIO(zlib.decompress(data)))
        self._shared = shared

    def find_class(self, module: str, name: str) -> object:
        if name == _SharedReference.__name__:
            return self._shared.__getitem__
        if name == _NamedTupleBuilder.__name__:
            return tuple.__new__
        if module.startswith("stillsane.signals.") and module in sys.modules:
            value = vars(sys.modules[module]).get(name)
            if isinstance(value, type) and value.__module__ == module:
                return value
        if (module, name) not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"{module}.{name} is not allowed in a cached table")
        return _ALLOWED_GLOBALS[module, name]
