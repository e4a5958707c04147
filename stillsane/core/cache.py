"""Key-value stores in the user's cache directory. Any error is a cache miss, which costs only time."""

import sqlite3
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

# Increment the number whenever the same model would give a text a different vector.
VECTOR_CACHE = "vectors-2.sqlite"
TABLE_CACHE = "tables.sqlite"
MAX_CACHE_BYTES = 128 * 2**20

# An overwritten value is zeroed. The checksums detect a torn write, so nothing needs fsync.
_SETUP = """
PRAGMA secure_delete = ON;
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS entries (key BLOB UNIQUE, checksum INTEGER, value BLOB);
"""
_COUNT_USED_BYTES = """
SELECT (page_count - freelist_count) * page_size
FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""
_DELETE_OLDEST = """
DELETE FROM entries WHERE rowid IN
    (SELECT rowid FROM entries ORDER BY rowid LIMIT 1 + (SELECT count(*) FROM entries) / 10)
"""


def get_cache_path(name: str) -> Path:
    return user_cache_path("stillsane") / name


class DiskCache:
    """Evicts the oldest entries past `max_bytes`. Reading never modifies the file."""

    def __init__(self, name: str, max_bytes: int = MAX_CACHE_BYTES) -> None:
        self._path, self._max_bytes = get_cache_path(name), max_bytes
        self._database: sqlite3.Connection | None = None
        self._is_unavailable = False

    def load(self, key: bytes) -> bytes | None:
        with self._suppress_errors():
            query = "SELECT checksum, value FROM entries WHERE key = ?"
            match self._connect().execute(query, [key]).fetchone():
                case checksum, bytes(value) if checksum == _compute_checksum(key, value):
                    return value
        return None

    def save(self, entries: Mapping[bytes, bytes]) -> None:
        rows = ((key, _compute_checksum(key, value), value) for key, value in entries.items())
        with self._suppress_errors(), self._connect() as database:
            database.executemany("REPLACE INTO entries VALUES (?, ?, ?)", rows)
            while database.execute(_COUNT_USED_BYTES).fetchone()[0] > self._max_bytes:
                if not database.execute(_DELETE_OLDEST).rowcount:
                    break

    def close(self) -> None:
        if self._database:
            self._database.close()
            self._database = None

    def _connect(self) -> sqlite3.Connection:
        if self._is_unavailable:
            raise sqlite3.OperationalError(f"{self._path} is unavailable")
        if not self._database:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            if not self._path.exists():
                self._path.touch(0o600)
            self._database = sqlite3.connect(self._path, timeout=2, check_same_thread=False)
            self._database.executescript(_SETUP)
        return self._database

    @contextmanager
    def _suppress_errors(self) -> Iterator[None]:
        """Delete a corrupt file. After any other error, such as a lock timeout, stop using the file."""
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            self.close()
            self._is_unavailable = True
            corruption_codes = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
            if getattr(error, "sqlite_errorcode", None) in corruption_codes:
                with suppress(OSError):
                    self._path.unlink()
                    self._is_unavailable = False


def _compute_checksum(key: bytes, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(key))
