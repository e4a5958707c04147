import gzip
import json
import random

import pytest

from stillsane.commands.traffic import TrafficOptions, run_traffic
from stillsane.config.schema.config import Thresholds
from stillsane.embedding.embedder import open_embedder
from tests.logs.shapes import write_log

PRODUCTS = ["kettle", "lamp", "chair", "phone", "jacket", "tent", "camera", "bicycle", "blanket", "printer"]


def build_refund_call(rng, days=30):
    product = rng.choice(PRODUCTS)
    opening = rng.choice(["Sure.", "Of course.", "Happy to help."])
    return (
        f"Can I return the {product} from order {rng.randrange(10**6)}?",
        f"{opening} Return the {product} within {days} days.",
    )


def build_code_call(rng):
    name = "_".join(rng.sample(PRODUCTS, 2))
    return (
        f"Write a Python function called {name}",
        f"```python\ndef {name}(items):\n    return sorted(items)\n```",
    )


def generate_calls(seed, *kinds, count=200, **fields):
    rng = random.Random(seed)
    pairs = (rng.choice(kinds)(rng) for _ in range(count))
    return [{"prompt": prompt, "response": answer, **fields} for prompt, answer in pairs]


def build_shorter_refund_call(rng):
    return build_refund_call(rng, days=14)


@pytest.fixture
def traffic(tmp_path):
    def compare(before, after, limit=100):
        paths = write_log(tmp_path / "before.jsonl", before), write_log(tmp_path / "after.jsonl", after)
        return run_traffic(TrafficOptions(*paths, limit, Thresholds()), open_embedder("hashing"))

    return compare


def get_changes(report):
    return {item.signal: item for item in report.probes[0].moved if item.level != "pass"}


def has_mix_note(report):
    return any("The mix of prompts changed" in note for note in report.notes)


@pytest.mark.parametrize("seed", range(5))
def test_traffic_identical_windows_pass(traffic, seed):
    report = traffic(
        generate_calls(seed, build_refund_call, build_code_call),
        generate_calls(seed + 100, build_refund_call, build_code_call),
    )
    assert "empty_answer" not in [item.signal for item in report.probes[0].moved]
    assert (report.level, has_mix_note(report)) == ("pass", False)


def test_traffic_new_prompt_mix_with_same_answers_passes_with_note(traffic):
    report = traffic(
        generate_calls(1, *[build_refund_call] * 6, build_code_call),
        generate_calls(2, build_refund_call, *[build_code_call] * 6),
    )
    assert (report.level, has_mix_note(report)) == ("pass", True)


def test_traffic_changed_answers_under_new_prompt_mix_are_detected(traffic):
    report = traffic(
        generate_calls(1, build_refund_call),
        generate_calls(2, build_shorter_refund_call, *[build_code_call] * 3),
    )
    assert (report.level, has_mix_note(report)) == ("drift", True)
    [change] = report.probes[0].moved
    assert (change.signal, change.before[-15:], change.now[-15:]) == (
        "key_words",
        "within 30 days.",
        "within 14 days.",
    )


def test_traffic_without_common_prompts_only_warns(traffic):
    report = traffic(generate_calls(1, build_refund_call), generate_calls(2, build_code_call))
    assert (report.level, report.exit_code, has_mix_note(report)) == ("warn", 2, True)


def test_traffic_new_model_with_any_prompt_mix_is_drift(traffic):
    report = traffic(
        generate_calls(1, build_refund_call, model="old"), generate_calls(2, build_code_call, model="new")
    )
    assert (report.level, get_changes(report)["model_id"].level) == ("drift", "drift")


def test_traffic_large_windows_are_sampled_with_paired_prompts(traffic):
    before = generate_calls(1, build_refund_call, count=2000)
    after = [{**call, "response": f"{call['prompt']} No."} for call in reversed(before)]
    report = traffic([{**call, "response": f"{call['prompt']} Yes."} for call in before], after, limit=30)
    [result] = report.probes
    assert (report.level, result.samples) == ("drift", 30)
    assert result.before.text.removesuffix("Yes.") == result.now.text.removesuffix("No.")


@pytest.mark.parametrize(
    ("signal", "choice"),
    [
        ("refusal", {"message": {"content": "I'm sorry, but I can't help with that."}}),
        ("safety_block", {"message": {"content": ""}, "finish_reason": "content_filter"}),
    ],
)
def test_traffic_more_refusals_or_blocks_are_drift(traffic, signal, choice):
    after = generate_calls(2, build_refund_call)
    for call in after[::5]:
        call["response"] = {"choices": [choice]}
    assert (
        get_changes(traffic(generate_calls(1, build_refund_call), after, limit=200))[signal].level == "drift"
    )


def test_traffic_higher_latency_warns_and_higher_cost_drifts(traffic):
    before = generate_calls(1, build_refund_call, latency_ms=800, cost_usd=0.001)
    assert (
        traffic(before, generate_calls(2, build_refund_call, latency_ms=4000, cost_usd=0.001)).level == "warn"
    )
    assert (
        get_changes(traffic(before, generate_calls(2, build_refund_call, latency_ms=800, cost_usd=0.004)))[
            "cost"
        ].level
        == "drift"
    )


@pytest.mark.parametrize(
    ("factor", "levels"), [(1, {}), (1.1, {}), (2, {"cost": "drift", "latency": "warn"})]
)
def test_traffic_doubling_under_high_cost_and_latency_variance_is_detected(traffic, factor, levels):
    def generate_window(seed, scale):
        rng = random.Random(seed)
        sizes = (scale * rng.lognormvariate(0, 0.8) for _ in range(400))
        return [
            call | {"latency_s": 2 * size, "cost_usd": size / 1000}
            for call, size in zip(generate_calls(seed, build_refund_call, count=400), sizes, strict=True)
        ]

    report = traffic(generate_window(1, 1), generate_window(2, factor), limit=400)
    assert {signal: item.level for signal, item in get_changes(report).items()} == levels


def test_traffic_edited_system_prompt_is_reported(traffic):
    report = traffic(
        generate_calls(1, build_refund_call, system="Allow a month."),
        generate_calls(2, build_shorter_refund_call, system="Be strict."),
    )
    assert report.level == "drift"
    assert "The system prompt is new in 100 of the 100 later requests." in report.notes


def test_traffic_without_config_reads_every_log_format(workspace):
    before, after = (
        generate_calls(1, build_refund_call, count=40),
        generate_calls(2, build_shorter_refund_call, count=40),
    )
    write_log(workspace.path / "before.jsonl", before)
    lines = write_log(workspace.path / "after.jsonl", after).read_bytes()
    (workspace.path / "folder").mkdir()
    (workspace.path / "folder" / "1.json").write_text(json.dumps(after[:9], indent=1), "utf-8-sig")
    truncated_log = b"\n".join([*lines.splitlines()[9:], b'{"prompt": "Can I'])
    (workspace.path / "folder" / "2.jsonl.gz").write_bytes(gzip.compress(truncated_log))

    clean, mixed = (
        workspace.run_json("traffic", "before.jsonl", name, "--embedder", "hashing")
        for name in ("after.jsonl", "folder")
    )
    assert (clean["level"], clean["exit_code"], clean["calls"]) == ("drift", 1, 0)
    assert mixed["probes"][0]["moved"] == clean["probes"][0]["moved"]
    assert "folder: skipped 1 line truncated or not JSON (at 2.jsonl.gz:32)." in mixed["notes"]
    assert not workspace.state.exists()


def test_traffic_with_config_applies_redact(cli):
    cli.write_config({"probes": [{"id": "p", "prompt": "Hi"}], "redact": [r"\S+@\S+"]})
    write_log(cli.path / "before.jsonl", generate_calls(1, build_refund_call, count=20))
    write_log(
        cli.path / "after.jsonl",
        generate_calls(1, build_refund_call, count=20, response="Write to ann@example.com"),
    )
    process = cli.run("traffic", "before.jsonl", "after.jsonl")
    assert process.returncode == 1
    assert "[redacted]" in process.stdout and "ann@" not in process.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nowhere.jsonl"], "There is no log at nowhere.jsonl"),
        (["short.jsonl"], "holds only 3 answers"),
        (["prompts.jsonl"], "holds no answer"),
        (["log.jsonl", "--embedder", "minilm"], "could not be downloaded"),
        (["log.jsonl", "--embedder", "minlm"], "Did you mean `minilm`?"),
    ],
)
def test_traffic_unmeasurable_input_exits_3_with_cause(workspace, arguments, cause):
    write_log(workspace.path / "log.jsonl", generate_calls(1, build_refund_call, count=20))
    write_log(workspace.path / "short.jsonl", generate_calls(1, build_refund_call, count=3))
    write_log(workspace.path / "prompts.jsonl", generate_calls(1, build_refund_call, count=20, response=None))
    process = workspace.run("traffic", "log.jsonl", *arguments, env={"HF_HUB_OFFLINE": "1"})
    assert (process.returncode, process.stdout) == (3, "")
    assert process.stderr.startswith("Error: ") and cause in process.stderr
