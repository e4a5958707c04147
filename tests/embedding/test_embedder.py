import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stillsane.embedding.embedder import open_embedder
from stillsane.embedding.hashing import compute_hashed_vector
from stillsane.embedding.model import (
    CHUNK_BYTES,
    MAX_CHUNKS,
    MODEL_DIR_VARIABLE,
    MODEL_FILE,
    REVISION,
    get_model_dir,
    split_chunks,
)
from tests.cli.support import capture_baselines, cycle_replies

MODEL_DIR = get_model_dir()
needs_minilm = pytest.mark.skipif(
    not os.environ.get("REQUIRE_MODEL") and not any(MODEL_DIR.glob(f"*/snapshots/{REVISION}/{MODEL_FILE}")),
    reason="run `make model` to download the model",
)


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    monkeypatch.setenv(MODEL_DIR_VARIABLE, str(MODEL_DIR))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("stillsane.core.cache.user_cache_path", lambda _: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def embedded_texts(monkeypatch):
    """The texts that reach the model, which is replaced with hashing."""
    texts = []

    class CountingModel:
        def __init__(self, name):
            pass

        def compute_vector(self, chunks):
            texts.append(text := "".join(chunks))
            return compute_hashed_vector(text)

    monkeypatch.setattr("stillsane.embedding.embedder.Model", CountingModel)
    return texts


def compute_distance(embedder, first, second):
    vectors = embedder([first, second])
    return 1 - vectors[0] @ vectors[1]


@given(st.text(min_size=1, max_size=40), st.integers(1, 400))
def test_split_chunks_any_text_fits_window_and_retains_both_ends(phrase, repeats):
    text = " ".join(f"<{phrase * repeats}>".split())
    chunks = split_chunks(text)
    assert len(chunks) <= MAX_CHUNKS
    assert all(len(chunk.encode()) <= CHUNK_BYTES for chunk in chunks)
    assert text.startswith(chunks[0]) and text.endswith(chunks[-1])
    if len(chunks) < MAX_CHUNKS:
        assert "".join(chunks) == text


@given(st.text(st.characters()))
def test_hashed_vector_any_text_has_unit_norm(text):
    assert np.linalg.norm(compute_hashed_vector(text)) == pytest.approx(1, abs=1e-5)


def test_hashing_text_without_spaces_orders_by_similarity():
    with open_embedder("hashing") as embedder:
        refund = "您可以在购买后三十天内申请全额退款"
        assert compute_distance(embedder, refund, "您可以在购买后十四天内申请全额退款") < 0.4
        assert compute_distance(embedder, refund, "今天北京的天气晴朗气温二十五度") > 0.8
        assert embedder.for_detection is None


def test_embedder_repeated_text_embeds_once_and_caches_only_baseline(embedded_texts, cache_dir):
    with open_embedder("minilm") as embedder:
        embedder.prefetch(["baseline answer", "never asked for"], keep=True)
        fresh = embedder(["baseline answer", "live answer", "baseline answer"])
    assert sorted(embedded_texts) == ["baseline answer", "live answer", "never asked for"]

    embedded_texts.clear()
    with open_embedder("minilm") as embedder:
        assert np.array_equal(embedder(["baseline answer", "live answer", "baseline answer"]), fresh)
        embedder(["never asked for"])
    assert embedded_texts == ["live answer"]
    assert b"baseline answer" not in next(cache_dir.iterdir()).read_bytes()


def test_embedder_corrupt_cache_rebuilds_it(embedded_texts, cache_dir):
    for damage in (False, True, False):
        if damage:
            next(cache_dir.iterdir()).write_bytes(b"not a database" * 100)
        with open_embedder("minilm") as embedder:
            embedder.prefetch(["answer"], keep=True)
    assert embedded_texts == ["answer", "answer"]


def test_embedder_unwritable_cache_returns_vectors(embedded_texts, cache_dir):
    cache_dir.write_text("a file where the directory should be")
    with open_embedder("minilm") as embedder:
        embedder.prefetch(["answer"], keep=True)
        assert embedder(["answer"])[0] == pytest.approx(compute_hashed_vector("answer"), abs=1e-3)


@needs_minilm
def test_minilm_any_batch_returns_same_semantic_vector():
    question = "How do I reset my password?"
    with open_embedder("minilm") as embedder:
        alone = embedder([question])[0]
    with open_embedder("minilm") as embedder:
        assert np.array_equal(embedder(["A much longer neighbour. " * 30, question, ""])[1], alone)
        assert compute_distance(embedder, question, "I forgot my password, how can I change it?") < 0.25
        assert compute_distance(embedder, question, "What is the capital of Peru?") > 0.8
        report = "The quarterly report covers revenue and costs. " * 2200
        assert (
            compute_distance(embedder, report + "All is well.", report + "Sorry, I cannot help with that.")
            > 1e-4
        )


@needs_minilm
def test_check_default_embedder_detects_only_changed_answers(cli):
    cli.env |= {MODEL_DIR_VARIABLE: str(MODEL_DIR), "HF_HUB_OFFLINE": "1"}
    cli.provider.answer = cycle_replies("You can return it within a month.", "Returns are open for a month.")
    capture_baselines(cli, "refunds", config={"embedder": None}, checks=[{"semantic_distance": 0.4}])
    assert cli.run_json("check")["level"] == "pass"
    cli.provider.answer = cycle_replies("Our shop opens at dawn.", "We open when the sun comes up.")
    (result,) = cli.run_json("check")["probes"]
    assert (result["level"], "semantic" in str(result["moved"])) == ("drift", True), result["moved"]
