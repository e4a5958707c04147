import random
import re
from collections import Counter

import pytest
import yaml

from stillsane.commands.probes_from_logs import build_probes_from_logs
from stillsane.core.errors import StillsaneError
from stillsane.embedding.hashing import compute_hashed_vectors
from stillsane.importers.starter import generate_probe_id
from stillsane.logs import clustering
from stillsane.logs.clustering import PromptKind, cluster_prompts
from tests.logs.shapes import write_log

INVOICES = [
    {"prompt": f"Extract the total from invoice INV-{number}", "response": '{"total": 12.5, "due": null}'}
    for number in range(6)
]
PASSWORDS = [
    {"prompt": "How do I reset the password of my account?"},
    {"prompt": "how do I reset the password of my  account"},
    {"prompt": "How do I reset the password of my account??"},
]


@pytest.fixture
def find(tmp_path):
    def from_records(records, limit=20, merge_distance=0.12):
        path = write_log(tmp_path / "log.jsonl", records)
        return build_probes_from_logs(
            path, limit=limit, merge_distance=merge_distance, embedder="hashing", scrub=str
        )

    return from_records


def parse_counts(text):
    return [int(count) for count in re.findall(r"# (\d+) request", text)]


def test_probes_from_logs_orders_clusters_by_frequency_with_counts_and_checks(find):
    result = find([{"prompt": "Tell me a joke"}, *PASSWORDS, *INVOICES], limit=2)
    assert parse_counts(result.probes) == [6, 3]
    assert (
        result.notes[0] == "Found 3 kinds of prompt in 10 requests, and kept 2, covering 90% of the requests."
    )
    assert yaml.safe_load(result.probes)["probes"][0] == {
        "id": "extract_the_total_from_invoice",
        "prompt": "Extract the total from invoice INV-0",
    }
    uncommented = yaml.safe_load(result.probes.replace("    # ", "    "))
    assert uncommented["probes"][0]["checks"] == ["valid_json", {"has_keys": ["total", "due"]}]


@pytest.mark.parametrize(
    "value", ["ann.lee@mail.example", "4111 1111 1111 1111", "+44 20 7946 0958", "(212) 555-0147"]
)
def test_probes_from_logs_personal_data_is_redacted_outside_the_system_prompt(find, value):
    system, order = "Refer to help@shop.example.", "order 1799200000000 of 2027-01-05"
    result = find([{"system": system, "prompt": f"{value} is on {order}"}])
    [probe] = yaml.safe_load(result.probes)["probes"]
    assert (probe["system"], probe["prompt"]) == (system, f"[redacted] is on {order}")
    assert probe["id"].startswith("redacted_is_on")


def test_probes_from_logs_merge_distance_controls_clustering(find):
    assert parse_counts(find(PASSWORDS, merge_distance=0).probes) == [1, 1, 1]


def test_probes_from_logs_splits_by_system_prompt_but_not_by_date(find):
    systems = ["Translate it. Today is 2026-03-01.", "Translate it. Today is 2 June.", "Summarise it."]
    result = find([{"system": system, "prompt": "Good morning"} for system in systems])
    assert parse_counts(result.probes) == [2, 1]
    assert [probe["id"] for probe in yaml.safe_load(result.probes)["probes"]] == [
        "good_morning",
        "good_morning_2",
    ]


def test_probes_from_logs_unsupported_requests_are_omitted_and_named(find):
    orphan = {"messages": [{"role": "user", "content": "Go"}, {"role": "tool", "content": "done"}]}
    image = {"messages": [{"role": "user", "content": [{"type": "text", "text": "Look"}, {"type": "image"}]}]}
    result = find([orphan, orphan, image, PASSWORDS[0]], limit=1)
    assert [probe["prompt"] for probe in yaml.safe_load(result.probes)["probes"]] == [PASSWORDS[0]["prompt"]]
    assert "log.jsonl:1" in result.notes[1] and "1 request with an image" in result.notes[2]
    with pytest.raises(StillsaneError, match="1 request with an image"):
        find([image])


def test_probes_from_logs_large_log_is_fully_counted_with_bounded_embedding(monkeypatch):
    monkeypatch.setattr(clustering, "MAX_ANCHORS", 200)
    rng, embedded, progress_counts = random.Random(0), [], []

    def generate_word():
        return "".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=7))

    def embed(texts):
        embedded.extend(texts)
        return compute_hashed_vectors(texts)

    templates = {" ".join(generate_word() for _ in range(20)): size for size in (3000, 1500, 500)}
    counts = Counter(
        PromptKind("", f"{text} {generate_word()}") for text, size in templates.items() for _ in range(size)
    )
    counts.update(
        PromptKind("", f"{generate_word()} {generate_word()} {generate_word()}") for _ in range(500)
    )
    clusters = cluster_prompts(counts, embed, 0.12, progress_counts.append)
    assert [result.request_count for result in clusters] == [3000, 1500, 500] + [1] * 500
    assert len(embedded) == 200
    assert progress_counts == sorted(progress_counts) and len(progress_counts) > 5


def test_init_from_logs_writes_valid_config_and_redacts_with_warning(workspace):
    write_log(workspace.path / "log.jsonl", [*INVOICES, {"prompt": "Write to Ann Lee at ann@example.com"}])
    first_run = workspace.run("init", "--from-logs", "log.jsonl", "--embedder", "hashing")
    assert first_run.returncode == 0
    assert "personal data" in first_run.stdout + first_run.stderr
    probes = yaml.safe_load((workspace.path / "stillsane.yaml").read_text())
    assert len(probes["probes"]) == 2

    workspace.write_config({"probes": probes["probes"], "redact": [r"\S+@\S+", "Ann Lee"]})
    assert workspace.run("probes").returncode == 0
    second_run = workspace.run("init", "--from-logs", "log.jsonl", "--probes-only")
    assert yaml.safe_load(second_run.stdout)["probes"][1]["prompt"] == "Write to [redacted] at [redacted]"
    assert "ann" not in second_run.stdout.lower()


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [("Parlez franc\u0327ais", "parlez_français"), ("What’s new?", "whats_new"), ("मेरा पार्सल", "मेरा_पार्सल")],
)
def test_generate_probe_id_does_not_split_words(prompt, expected):
    assert generate_probe_id(prompt, ()) == expected
