"""The model check's statistics, without a server."""

import random
from math import log

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from benchmarks.model_noise import CHANGED, UNCHANGED, simulate_checks
from stillsane.core.sample import Sample
from stillsane.verification.reference import RequestOptions, ResponseDigest
from stillsane.verification.statistics import LogprobsTest, ProbabilityShiftTest, compute_nearest_distance


def build_digest(*logprobs, prompt="prompt"):
    return ResponseDigest.from_sample(prompt, Sample(logprobs=logprobs), RequestOptions())


tokens = st.sampled_from(["", " ", "\ud800", "é", *"abcdef"])
positions = st.tuples(tokens, st.dictionaries(tokens, st.floats(-9999, 0), max_size=6))
digests = st.lists(positions, min_size=1, max_size=3).map(lambda logprobs: build_digest(*logprobs))


@given(digests, digests)
def test_distance_any_digests_is_symmetric_and_zero_to_self(first, second):
    assert compute_nearest_distance(first, [second]) == pytest.approx(
        compute_nearest_distance(second, [first])
    )
    assert compute_nearest_distance(first, [second, first]) == (0 if first.logprobs else None)
    assert ResponseDigest.model_validate_json(first.model_dump_json()) == first


def test_distance_different_sampled_token_ignores_later_positions_and_last_rank():
    baseline = build_digest(("a", {"a": -1.0, "b": -1.1, "c": -3.0}), ("x", {"x": -0.1}))
    current = build_digest(("b", {"a": -1.2, "b": -0.9, "d": -3.0}), ("x", {"x": -9.0}))
    assert compute_nearest_distance(current, [baseline]) == pytest.approx((0.2 + 0.2 + 0 + 0) / 4)


def test_outlier_test_p_value_is_binomial_tail():
    reference = [build_digest(("a", {"a": -1.0})) for _ in range(3)]
    current = [build_digest(("a", {"a": -2.0}))] * 3 + reference[:1] * 20
    assert LogprobsTest(reference, 0.01).compute_p_value(current) == pytest.approx(binom.sf(2, 23, 0.005))


@pytest.mark.parametrize(
    "name",
    ["noise of 0.15, and 0.05 by the day", "noise with heavy tails", "five hosts", "only short answers"],
)
def test_sequential_test_noise_in_reference_finds_no_change(name):
    verdicts = [verdict for seed in range(3) for verdict in simulate_checks(UNCHANGED[name], seed, days=5)]
    assert not any(verdict.changed_tests for verdict in verdicts)


def test_sequential_test_large_shift_under_noise_finds_change():
    endpoint = CHANGED["a shift of 0.6 under noise of 0.15"]
    assert all(simulate_checks(endpoint, seed, days=1)[0].changed_tests for seed in range(3))


def test_probability_shift_within_range_of_noise_is_change_without_outliers():
    rng = random.Random(0)

    def sample_digests(min_probability):
        draws = ((prompt, rng.uniform(min_probability, 0.9)) for prompt in "wxyz" * 12)
        return [
            build_digest(("a", {"a": log(value), "b": log(1 - value)}), prompt=prompt)
            for prompt, value in draws
        ]

    reference, unchanged, shifted = sample_digests(0.4), sample_digests(0.4), sample_digests(0.75)
    test = ProbabilityShiftTest(reference)
    assert (test.is_changed(unchanged), test.is_changed(shifted)) == (False, True)
    assert LogprobsTest(reference, 0.01).find_outliers(shifted) == []
