"""Estimated costs, which must not change a verdict when only the list price or the time of day does."""

import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from stillsane.core.sample import Sample
from stillsane.sampling.budget import CostEstimator
from tests.cli.support import capture_baselines
from tests.fakes.provider import Reply

OFF_PEAK, PEAK = datetime(2027, 1, 4, 15, tzinfo=UTC), datetime(2027, 1, 5, 7, tzinfo=UTC)


@pytest.fixture
def capture_priced_app(cli):
    """Capture a baseline of an app that names its model, and return the response body for a test to edit."""

    def capture_priced_app(model):
        body = {"text": "OK", "model": model, "input": 100_000, "output": 1000}
        cli.provider.answer = lambda prompt: Reply(body=body)
        paths = {"model_path": "model", "prompt_tokens_path": "input", "completion_tokens_path": "output"}
        target = cli.build_target(type="http", body={"prompt": "{{prompt}}"}, response_path="text", **paths)
        capture_baselines(cli, "a", config={"targets": [target]})
        return body

    return capture_priced_app


def test_check_peak_hour_price_is_no_finding(cli, capture_priced_app, time_machine):
    time_machine.move_to(OFF_PEAK)
    body = capture_priced_app("deepseek-flash")
    off_peak_report = cli.run_json("check")
    time_machine.move_to(PEAK)

    report = cli.run_json("check")

    assert report["cost_usd"] == pytest.approx(2 * off_peak_report["cost_usd"])
    assert (report["level"], report["notes"]) == ("pass", [])
    assert cli.run_json("diff", "baseline", "last")["level"] == "pass"
    body["input"] *= 5
    assert "cost" in {finding["kind"] for finding in cli.run_json("check")["probes"][0]["moved"]}


def test_baseline_recapture_at_peak_hour_shows_no_change(cli, capture_priced_app, time_machine):
    time_machine.move_to(OFF_PEAK)
    capture_priced_app("deepseek-flash")
    time_machine.move_to(PEAK)
    assert cli.run_json("baseline")["probes"][0]["moved"] == []
    assert cli.run_json("diff", "v1", "v2")["level"] == "pass"


def test_check_new_list_price_is_named_in_a_note(cli, capture_priced_app, time_machine):
    time_machine.move_to(datetime(2025, 9, 1, 20, tzinfo=UTC))
    capture_priced_app("deepseek-chat")
    time_machine.move_to(datetime(2025, 9, 10, 20, tzinfo=UTC))
    report = cli.run_json("check")
    assert report["level"] == "pass"
    assert report["notes"][0].startswith("The list price of deepseek-chat on prod has changed")
    assert "at $0.014, and would now be $0.058" in report["notes"][0]


def test_reprice_samples_reported_cost_is_unchanged():
    sample = Sample(model_id="deepseek-flash", prompt_tokens=10, completion_tokens=10, cost_usd=5)
    assert CostEstimator().reprice_samples([sample]) == [sample]


def test_check_self_hosted_model_does_not_load_the_price_table(cli):
    cli.provider.answer = lambda prompt: Reply("OK", model="llama-3", prompt_tokens=10, completion_tokens=5)
    capture_baselines(cli, "a")
    code = "import sys, stillsane; print(stillsane.check().level, 'genai_prices' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=cli.path, env=cli.env, text=True)
    assert output == "pass False\n"


def build_cached_reply(cached_tokens):
    usage = {
        "prompt_tokens": 10_000,
        "completion_tokens": 5,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }
    choice = {"message": {"content": "OK"}, "finish_reason": "stop"}
    return Reply(body={"model": "gpt-5.4-mini", "choices": [choice], "usage": usage})


@pytest.mark.parametrize(("miss_count", "level"), [(2, "pass"), (100, "warn")])
def test_check_prompt_cache_misses_without_reported_cost_warn_only_if_persistent(cli, miss_count, level):
    cli.provider.answer = lambda prompt: build_cached_reply(9000)
    capture_baselines(cli, "a")
    cached_counts = iter([0] * miss_count)
    cli.provider.answer = lambda prompt: build_cached_reply(next(cached_counts, 9000))
    result = cli.run_json("check")["probes"][0]
    assert result["level"] == level
    assert ("prompt cache no longer hits" in str(result["moved"])) == (level == "warn")


def test_reprice_samples_estimate_without_cache_discount_is_no_list_price_change():
    estimator = CostEstimator()
    uncached = estimator.fill_cost(Sample(model_id="gpt-5.4-mini", prompt_tokens=10_000, completion_tokens=5))
    stored = [uncached, replace(uncached, cached_prompt_tokens=9000)]
    first, second = estimator.reprice_samples(stored)
    assert second.cost_usd < first.cost_usd / 2
    assert estimator.find_list_price_change(stored) is None
