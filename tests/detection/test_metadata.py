"""Model identity, cost and latency."""

from collections import Counter

import pytest

from stillsane.core.sample import Sample
from tests.detection.simulation import Canary, add_fields, get_level, join_details

SEEDS = range(20)


def make_endpoints(**fields):
    return [add_fields(lambda context: "OK", **fields)] * 5


def collect_levels(before, after, runs=1, **options):
    """Return the levels of the last run, over all seeds."""
    canaries = [Canary(make_endpoints(**before), seed, **options) for seed in SEEDS]
    return {
        [get_level(canary.check(*make_endpoints(**after))) for _ in range(runs)][-1] for canary in canaries
    }


def make_router(big_rate):
    return {"model_id": lambda context: "big" if context.random() < big_rate else "small"}


def make_noisy_field(name, typical):
    return {name: lambda context: typical * context.uniform(0.95, 1.05)}


ROTATING = {"fingerprint": lambda context: f"fp_{context.randrange(60)}"}


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({"model_id": "a"}, {"model_id": "b"}, "drift"),
        ({"gateway": "a"}, {"gateway": "b"}, "drift"),
        (make_router(0.7), make_router(0.7), "pass"),
        (make_router(0.97), make_router(0.97), "pass"),
        (make_router(0.9), make_router(0), "drift"),
        (make_router(0.7), {"model_id": "new"}, "drift"),
        (ROTATING, ROTATING, "pass"),
        ({"fingerprint": "fp_1"}, {"fingerprint": "fp_2"}, "warn"),
        (make_noisy_field("cost_usd", 0.01), make_noisy_field("cost_usd", 0.011), "pass"),
        (make_noisy_field("cost_usd", 0.01), make_noisy_field("cost_usd", 0.0135), "warn"),
        (make_noisy_field("cost_usd", 0.01), make_noisy_field("cost_usd", 0.02), "drift"),
        (make_noisy_field("cost_usd", 0.01), make_noisy_field("cost_usd", 0.002), "pass"),
    ],
)
def test_check_identity_or_cost_change_has_expected_level(before, after, expected):
    assert collect_levels(before, after) == {expected}


@pytest.mark.parametrize(
    ("target", "expected"),
    [({"escalate_fingerprint": True}, "drift"), ({"watch_fingerprint": False}, "pass")],
)
def test_check_fingerprint_setting_decides_level(target, expected):
    assert collect_levels({"fingerprint": "fp_1"}, {"fingerprint": "fp_2"}, target=target) == {expected}


@pytest.mark.parametrize(
    ("before_s", "after_s", "runs", "expected"),
    [(1, 2, 1, "pass"), (1, 2, 2, "warn"), (1, 50, 3, "warn"), (0.004, 0.04, 3, "pass"), (2, 1, 2, "pass")],
)
@pytest.mark.parametrize("field", ["latency_s", "first_token_s"])
def test_check_higher_latency_warns_from_second_run(field, before_s, after_s, runs, expected):
    assert collect_levels(make_noisy_field(field, before_s), make_noisy_field(field, after_s), runs) == {
        expected
    }


def test_check_new_model_and_lower_cost_reports_both_values():
    canary = Canary(make_endpoints(model_id="a", cost_usd=0.01), 0)
    text = join_details(canary.check(*make_endpoints(model_id="b", cost_usd=0.002)))
    assert "from a to b" in text
    assert "$0.01 before, $0.002 now" in text


def test_check_target_without_identity_adds_note():
    assert "no model id" in Canary(make_endpoints(), 0).check().notes[0]


def make_cached_endpoint(price, cold_call_count):
    """The first `cold_call_count` calls of each run miss the prompt cache, and cost six times `price`."""
    call_counts = Counter()

    def generate_answer(context):
        call_counts[context.now] += 1
        is_cold = call_counts[context.now] <= cold_call_count
        cached_tokens, cost = (0, 6 * price) if is_cold else (3800, price)
        return Sample(text="OK", prompt_tokens=4000, cached_prompt_tokens=cached_tokens, cost_usd=cost)

    return generate_answer


@pytest.mark.parametrize(
    ("price", "cold_call_count", "expected_level", "is_cache_named"),
    [(0.002, 1, "pass", False), (0.002, 99, "warn", True), (0.02, 1, "drift", False)],
    ids=["cold first call", "cache never hits", "tenfold price"],
)
def test_check_higher_cost_names_cache_or_price(price, cold_call_count, expected_level, is_cache_named):
    results = Canary([make_cached_endpoint(0.002, 1)], 0).check(make_cached_endpoint(price, cold_call_count))
    assert get_level(results) == expected_level
    assert ("prompt cache no longer hits" in join_details(results)) == is_cache_named


def test_check_fingerprint_rotating_between_dates_stops_warning():
    canary = Canary(make_endpoints(fingerprint=lambda context: f"fp_{context.now.toordinal() % 3}"), 0)
    assert [get_level(canary.check()) for _ in range(6)] == ["warn"] + ["pass"] * 5


def test_check_fingerprint_replaced_once_keeps_warning():
    canary = Canary(make_endpoints(fingerprint="fp_1"), 0)
    assert [get_level(canary.check(*make_endpoints(fingerprint="fp_2"))) for _ in range(4)] == ["warn"] * 4
