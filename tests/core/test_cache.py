import sqlite3
from contextlib import closing

import pytest

from stillsane.core.cache import DiskCache, get_cache_path

MAX_BYTES = 200_000


@pytest.fixture
def cache():
    with closing(DiskCache("test.sqlite", MAX_BYTES)) as cache:
        yield cache


def test_save_past_size_limit_evicts_oldest(cache):
    for number in range(100):
        cache.save({b"%d" % number: bytes(10_000)})
    assert (cache.load(b"0"), cache.load(b"99")) == (None, bytes(10_000))
    assert get_cache_path("test.sqlite").stat().st_size < 1.2 * MAX_BYTES


def test_save_existing_key_erases_old_value(cache):
    cache.save({b"key": b"old text" * 2000})
    cache.save({b"key": b"new text"})
    assert cache.load(b"key") == b"new text"
    assert b"old text" not in get_cache_path("test.sqlite").read_bytes()


def test_load_altered_value_is_miss(cache):
    cache.save({b"key": b"value"})
    with closing(sqlite3.connect(get_cache_path("test.sqlite"))) as database, database:
        database.execute("UPDATE entries SET value = ?", [b"walue"])
    assert cache.load(b"key") is None


def test_load_corrupt_file_replaces_it(cache):
    cache.save({b"key": b"value"})
    cache.close()
    get_cache_path("test.sqlite").write_bytes(b"not a database" * 100)
    assert cache.load(b"key") is None
    cache.save({b"key": b"value"})
    assert cache.load(b"key") == b"value"
