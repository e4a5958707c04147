"""Neither the cache nor unloading a table may change a result."""

import pickle
import zlib

import numpy as np
import pytest

from stillsane.config.schema.probe import Probe
from stillsane.core.cache import TABLE_CACHE
from stillsane.core.sample import Sample
from stillsane.detection.features import FeatureTable
from stillsane.detection.table_store import TableStore, deserialize_object
from stillsane.embedding.hashing import compute_hashed_vectors
from stillsane.signals.extraction import Extraction
from tests.cli.support import capture_baselines, cycle_replies
from tests.detection.simulation import Canary, make_agent, make_constant, make_invoice, make_policy

BASELINE = [Sample(text=f"Refunds take {days} days. Keep the receipt.") for days in (30, 31, 32)]


class MemoryCache:
    def __init__(self, damage=bytes):
        self.entries, self.save_count, self.damage = {}, 0, damage

    def load(self, key):
        return self.damage(self.entries[key]) if key in self.entries else None

    def save(self, entries):
        self.entries |= entries
        self.save_count += 1


def run_checks(store):
    endpoints = [
        make_policy(),
        make_invoice(vector=[0.5, -0.5] * 4),
        make_agent(("refund", {"amount": 5})),
        lambda context: f"Today is {context.now:%B %d}. It costs {context.gauss(50, 3):.2f} euros.",
    ]
    changed = [
        make_policy(14, "cannot"),
        make_invoice(total=20),
        make_agent(("cancel", {})),
        make_constant("I can't help you."),
    ]
    canary = Canary(endpoints, 0, embed=compute_hashed_vectors, store=store, checks=[{"not_contains": "14"}])
    return [canary.check(), canary.check(*changed), canary.check()]


@pytest.fixture(scope="module")
def expected_results():
    results = run_checks(None)
    assert [{probe.level for probe in run.probes} for run in results[:2]] == [{"pass"}, {"drift"}]
    return results


def test_detect_drift_warm_cache_returns_same_results(expected_results):
    cache = MemoryCache()
    assert run_checks(TableStore(cache)) == expected_results
    assert cache.save_count == len(cache.entries) == 4


@pytest.mark.parametrize("cache", [None, MemoryCache()])
def test_detect_drift_unloaded_tables_returns_same_results(expected_results, monkeypatch, cache):
    monkeypatch.setattr("stillsane.detection.table_store.MAX_LOADED_CHARACTERS", 0)
    assert run_checks(TableStore(cache)) == expected_results


@pytest.mark.parametrize(
    "damage",
    [lambda entry: entry[:-9], lambda entry: entry[:32] + zlib.compress(pickle.dumps([]))],
    ids=["truncated", "another type"],
)
def test_detect_drift_damaged_cache_returns_same_results(expected_results, damage):
    assert run_checks(TableStore(MemoryCache(damage))) == expected_results


@pytest.mark.parametrize(
    ("settings", "baseline", "version", "save_count"),
    [
        ({}, BASELINE, b"1", 1),
        ({}, BASELINE, b"2", 2),
        ({}, BASELINE[1:], b"1", 2),
        ({"strategy": "exact"}, BASELINE, b"1", 2),
        ({"ignore": ["words"]}, BASELINE, b"1", 2),
        ({"ignore_patterns": [r"\d+"]}, BASELINE, b"1", 2),
    ],
)
def test_feature_table_changed_input_overwrites_entry(settings, baseline, version, save_count):
    cache = MemoryCache()
    FeatureTable(Probe(id="p"), BASELINE, None, store=TableStore(cache, b"1"))
    FeatureTable(Probe(id="p", **settings), baseline, None, store=TableStore(cache, version))
    assert (cache.save_count, len(cache.entries)) == (save_count, 1)


def test_cache_entry_holds_no_setting_or_current_answer():
    cache = MemoryCache()
    probe = Probe(id="p", prompt="private", checks=[{"contains": "private"}], ignore_patterns=["private"])
    table = FeatureTable(probe, BASELINE, None, store=TableStore(cache))
    table.add_samples([Sample(text="A confidential answer.")]).unload_extraction()
    [(key, entry)] = cache.entries.items()
    content = key + zlib.decompress(entry[32:])
    assert (b"receipt" in content, b"private" in content, b"confidential" in content) == (True, False, False)


@pytest.mark.parametrize(
    "data",
    [
        pickle.dumps(print),
        pickle.dumps(np.zeros(1)),
        pickle.dumps(FeatureTable),
        pickle.dumps(Extraction.add_sample),
        b"cstillsane.signals.dates\nfiles\n.",
        b"cstillsane.signals.dates\ndate\n.",
    ],
)
def test_deserialize_object_unlisted_global_raises(data):
    with pytest.raises(pickle.UnpicklingError, match="not allowed"):
        deserialize_object(zlib.compress(data), [])


def test_check_any_cache_state_reports_same_finding(cli):
    cli.provider.answer = cycle_replies("Refunds take 30 days.")
    capture_baselines(cli, "refunds")
    cli.provider.answer = cycle_replies("Refunds take 14 days.")

    def run_check():
        (cli.state / "history.sqlite").unlink(missing_ok=True)
        [result] = cli.run_json("check")["probes"]
        return result["level"], result["moved"]

    expected = run_check()
    [path] = cli.path.parent.glob(f"home/**/{TABLE_CACHE}")
    content = path.read_bytes()
    assert (run_check(), path.read_bytes(), expected[0]) == (expected, content, "drift")
    path.write_bytes(content[: len(content) // 2])
    assert run_check() == expected
    path.unlink()
    path.mkdir()
    assert run_check() == expected
