"""The statistics against SciPy, and against plain enumeration."""

from itertools import combinations, product

import numpy as np
import pytest
from scipy import spatial, stats

from stillsane.config.schema.config import Thresholds
from stillsane.config.schema.probe import Probe
from stillsane.config.schema.target import ModelTarget
from stillsane.core.sample import Sample
from stillsane.detection.defect_rates import build_defect_tests
from stillsane.detection.features import FeatureTable, is_check
from stillsane.detection.metrics import summarize_values
from stillsane.detection.probe_run import ProbeRun
from stillsane.detection.results import DetectionInput
from stillsane.detection.stages import AlphaAllocation
from stillsane.detection.wording import WordingTest
from stillsane.embedding.embedder import open_embedder
from stillsane.stats.distances import compute_cosine_distances, compute_dice_distances
from stillsane.stats.permutation import (
    PermutationTest,
    apply_benjamini_hochberg,
    build_initial_splits,
    compute_pooled_p_value,
)
from stillsane.stats.proportions import (
    INTERVAL_Z,
    Proportion,
    compute_fisher_p_value,
    compute_point_probability,
    compute_wilson_interval,
)
from stillsane.stats.two_sample import (
    build_energy_statistic,
    build_mixture_statistic,
    build_novelty_statistic,
    compute_likelihood_ratios,
    compute_rank_sum_p_value,
    compute_separation,
)
from tests.detection.simulation import SimulationContext, make_policy, make_topic_endpoints
from tests.embedding.test_embedder import needs_minilm

BASELINE_SIZE, CURRENT_SIZE = 7, 3
OBSERVED = np.array([[0] * BASELINE_SIZE + [1] * CURRENT_SIZE], np.float32)


@pytest.fixture(params=range(5))
def rng(request):
    return np.random.default_rng(request.param)


def build_sum_statistic(values):
    return lambda splits: splits @ values


def compute_distances(values):
    return np.abs(values[:, None] - values).astype(np.float32)


def test_energy_statistic_matches_scipy(rng):
    values = rng.normal(size=BASELINE_SIZE + CURRENT_SIZE)
    expected = stats.energy_distance(values[:BASELINE_SIZE], values[BASELINE_SIZE:]) ** 2
    assert build_energy_statistic(compute_distances(values), CURRENT_SIZE)(OBSERVED)[0] == pytest.approx(
        expected, rel=1e-4
    )


@pytest.mark.parametrize("current_size", [1, 2, 3])
def test_mixture_statistic_averages_ratios_of_distinct_features(rng, current_size):
    membership = rng.random((BASELINE_SIZE + current_size, 60)) < rng.random(60)
    ratios, splits = (
        compute_likelihood_ratios(BASELINE_SIZE, current_size),
        build_initial_splits(BASELINE_SIZE, current_size),
    )
    columns = np.unique(membership, axis=1).T
    expected = [
        np.mean([ratios[column.sum(), column[split > 0].sum()] for column in columns]) for split in splits
    ]
    assert build_mixture_statistic(membership, current_size)(splits) == pytest.approx(
        np.log(expected), abs=1e-5
    )


def test_novelty_statistic_sums_nearest_baseline_distances(rng):
    distances = compute_distances(rng.normal(size=BASELINE_SIZE + CURRENT_SIZE))
    expected = distances[BASELINE_SIZE:, :BASELINE_SIZE].min(axis=1).sum()
    assert build_novelty_statistic(distances, CURRENT_SIZE)(OBSERVED)[0] == pytest.approx(expected, rel=1e-4)


def test_permutation_test_enumerated_with_ties_matches_scipy(rng):
    values = rng.integers(4, size=BASELINE_SIZE + CURRENT_SIZE).astype(np.float32)
    sides = values[BASELINE_SIZE:], values[:BASELINE_SIZE]
    expected = stats.permutation_test(sides, lambda new, _: new.sum(), alternative="greater").pvalue
    assert PermutationTest(
        [(build_sum_statistic(values), 1)], build_initial_splits(BASELINE_SIZE, CURRENT_SIZE), []
    ).p_value == pytest.approx(expected)


def test_permutation_test_sampled_refines_until_decisive():
    features = np.array([1] * 3 + [0] * 17 + [1] * 13 + [0] * 7, np.float32)
    exact = stats.fisher_exact([[13, 7], [3, 17]], alternative="greater").pvalue
    test = PermutationTest([(build_sum_statistic(features), 1)], build_initial_splits(20, 20), ["seed"])
    assert test.is_significant(3 * exact)
    assert not test.is_significant(exact / 3)
    assert test.p_value == pytest.approx(exact, rel=0.6)


@pytest.mark.parametrize("seed", range(3))
def test_wording_test_over_all_splits_is_exact(seed):
    context = SimulationContext(seed)
    samples = [
        Sample(text=make_policy(days=context.choice([14, 30]))(context))
        for _ in range(BASELINE_SIZE + CURRENT_SIZE)
    ]
    p_values = np.array(
        [
            WordingTest(
                FeatureTable(
                    Probe(id="p"), [sample for index, sample in enumerate(samples) if index not in new], None
                ).add_samples([samples[index] for index in new]),
                CURRENT_SIZE,
            )
            .run()
            .p_value
            for new in combinations(range(BASELINE_SIZE + CURRENT_SIZE), CURRENT_SIZE)
        ]
    )
    for level in (0.01, 0.05, 0.2, 0.5):
        assert level - 0.05 <= np.mean(p_values <= level) <= level + 1 / len(p_values)


@pytest.fixture
def embed(request, tmp_path, monkeypatch):
    monkeypatch.setattr("stillsane.core.cache.user_cache_path", lambda _: tmp_path)
    with open_embedder(request.param) as embedder:
        yield embedder.for_detection


@pytest.mark.parametrize("embed", ["hashing", pytest.param("minilm", marks=needs_minilm)], indirect=True)
def test_similarity_check_and_wording_test_over_all_splits_are_valid(embed):
    context = SimulationContext(1)
    samples = [
        Sample(text=make_topic_endpoints(8)[context.randrange(4)](context))
        for _ in range(BASELINE_SIZE + CURRENT_SIZE)
    ]
    probe = Probe(id="p", checks=[{"semantic_similarity": 0.7}])
    check_p_values, wording_p_values = [], []
    for new in combinations(range(BASELINE_SIZE + CURRENT_SIZE), CURRENT_SIZE):
        baseline = [item for index, item in enumerate(samples) if index not in new]
        run = ProbeRun(
            DetectionInput(probe, ModelTarget(name="prod"), baseline), (CURRENT_SIZE,), Thresholds(), embed
        )
        run.add_samples([samples[index] for index in new])
        tests = build_defect_tests([run], AlphaAllocation(Thresholds(), 1))
        check_p_values.append(min((test.test.p_value for test in tests if is_check(test.feature)), default=1))
        wording_p_values.append(run.wording.p_value)
    for p_values, level in product((check_p_values, wording_p_values), (0.01, 0.05, 0.2, 0.5)):
        assert min(p_values) < 0.5
        assert np.mean(np.array(p_values) <= level) <= level + 1 / len(p_values)


def test_fisher_p_value_with_strata_matches_enumeration():
    strata = [(1, 5, 2, 3), (0, 4, 1, 2), (2, 3, 0, 2)]
    shuffles = [
        [
            sum(row < baseline_hits + current_hits for row in rows)
            for rows in combinations(range(old + new), new)
        ]
        for baseline_hits, old, current_hits, new in strata
    ]
    tables = [(Proportion(*stratum[:2]), Proportion(*stratum[2:])) for stratum in strata]
    assert compute_fisher_p_value(tables) == pytest.approx(
        np.mean([sum(item) >= 3 for item in product(*shuffles)])
    )


def test_rank_sum_p_value_matches_scipy(rng):
    before, now = rng.integers(9, size=20).astype(float), rng.integers(3, 12, size=12).astype(float)
    expected = stats.mannwhitneyu(now, before, alternative="greater", method="asymptotic").pvalue
    assert compute_rank_sum_p_value(before, now) == pytest.approx(expected, rel=1e-3)


def test_pooled_p_value_matches_enumeration(rng):
    scores = [rng.exponential(size=6).astype(np.float32) for _ in range(4)]
    expected = np.mean([sum(item) >= sum(row[0] for row in scores) - 1e-5 for item in product(*scores)])
    assert compute_pooled_p_value(scores, 1e-4, rng) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("total", [0, 2, 8, 10])
def test_point_probability_and_likelihood_ratios_match_scipy(total):
    probabilities = np.array(
        [
            compute_point_probability(
                Proportion(total - count, BASELINE_SIZE), Proportion(count, CURRENT_SIZE)
            )
            for count in range(min(CURRENT_SIZE, total) + 1)
        ]
    )
    assert probabilities == pytest.approx(
        stats.hypergeom(BASELINE_SIZE + CURRENT_SIZE, total, CURRENT_SIZE).pmf(
            range(min(CURRENT_SIZE, total) + 1)
        )
    )
    counts = np.flatnonzero(probabilities)
    free = stats.betabinom(CURRENT_SIZE, 0.5, 0.5).pmf(counts) * stats.betabinom(BASELINE_SIZE, 0.5, 0.5).pmf(
        total - counts
    )
    assert compute_likelihood_ratios(BASELINE_SIZE, CURRENT_SIZE)[total, counts] == pytest.approx(
        free / free.sum() / probabilities[counts]
    )


class FixedTest(float):
    def is_significant(self, threshold):
        return self <= threshold


def test_benjamini_hochberg_matches_scipy(rng):
    p_values = rng.random(30) ** 6
    expected = p_values[stats.false_discovery_control(p_values) <= 0.01]
    assert apply_benjamini_hochberg([*map(FixedTest, p_values)], 0.01 / 30) == list(expected)


def test_wilson_interval_matches_scipy():
    expected = stats.binomtest(3, 20).proportion_ci(1 - 2 * stats.norm.sf(INTERVAL_Z), "wilson")
    assert compute_wilson_interval(Proportion(3, 20)) == pytest.approx(tuple(expected))


def test_distances_match_scipy(rng):
    vectors, sets = rng.normal(size=(5, 8)).astype(np.float32), rng.random((5, 20)) < 0.5
    cosine, dice = (
        spatial.distance.cdist(vectors, vectors, "cosine"),
        spatial.distance.cdist(sets, sets, "dice"),
    )
    assert compute_cosine_distances(vectors) == pytest.approx(cosine, abs=1e-5)
    assert compute_dice_distances(sets, sets.sum(axis=1)) == pytest.approx(dice, abs=1e-5)


def test_separation_of_labels_equals_total_variation():
    labels = np.array([1] * 16 + [0] * 4 + [1] * 6 + [0] * 14)
    assert compute_separation(compute_distances(labels), 20) == pytest.approx(0.8 - 0.3)


def test_summarize_values_spread_uses_mad_then_quartiles_then_floor(rng):
    values = rng.normal(10, 1, size=20)
    reading = summarize_values("n", values, values + 5, 3, 0.1)
    assert reading.z == pytest.approx(5 / stats.median_abs_deviation(values, scale="normal"), rel=1e-4)
    bimodal = np.array([10.0] * 12 + [14.0] * 8)
    assert summarize_values("n", bimodal, bimodal, 3, 0.1).band.high == pytest.approx(10 + 3 * 4 / 1.349)
    assert summarize_values("n", bimodal[:12], bimodal, 3, 0.1).band.floored
