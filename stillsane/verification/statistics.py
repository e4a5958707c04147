"""Tests of whether responses differ from a reference. Each estimates its noise from the reference."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from math import exp, sqrt
from statistics import fmean, median
from typing import Any

import numpy as np

from stillsane.core.sample import PROMPT_TOKEN_TOLERANCE
from stillsane.stats.permutation import build_initial_splits, compute_pooled_p_value
from stillsane.verification.reference import STORED_WORD_COUNT, Reference, ResponseDigest

type Digests = Sequence[ResponseDigest]

# The p-values at which extra rounds are fetched.
OUTLIER_CONTINUE_P_VALUE = 0.05
DISTRIBUTION_CONTINUE_P_VALUE = 0.2
CHANGE_P_VALUE = 0.001
MAX_EXTRA_ROUNDS = 6
# Fewer outliers could come from a rare host that the reference did not sample.
MIN_OUTLIER_COUNT = 4
# A test is dropped if it marks more of the reference itself as outliers.
MAX_BACKGROUND_RATE = 0.5
# From this many captures, noise is measured between captures, so it includes approved daily variation.
MIN_CAPTURES_FOR_VARIATION = 3

# Above the distance that server load causes, and below that of an 8-bit key cache.
MIN_LOGPROB_THRESHOLD = 0.01
# Above the distance that another date in the chat template causes.
MIN_DATED_LOGPROB_THRESHOLD = 0.2
NOISE_QUANTILE = 0.85
NOISE_MULTIPLIER = 2


def compute_nearest_distance(digest: ResponseDigest, peers: Digests) -> float | None:
    """Return the mean absolute logprob difference to the nearest peer, since an endpoint may mix hosts."""
    distances = (
        fmean([abs(left - right) for left, right in _align_logprobs(digest, peer)] or [0])
        for peer in peers
        if digest.logprobs and peer.logprobs
    )
    return min(distances, default=None)


def _align_logprobs(first: ResponseDigest, second: ResponseDigest) -> Iterator[tuple[float, float]]:
    """Yield each top token's two logprobs, up to the first position at which the sampled tokens differ."""

    def get_upper_bound(token: str, top: dict[str, float], other_top: dict[str, float]) -> float:
        # A token that is absent from `top` is no more likely than its last entry.
        return top[token] if token in top else min([other_top[token], *top.values()])

    for (sampled, top), (other_sampled, other_top) in zip(first.logprobs, second.logprobs, strict=False):
        for token in top | other_top:
            yield get_upper_bound(token, top, other_top), get_upper_bound(token, other_top, top)
        if sampled != other_sampled:
            return


def _group_by_prompt(digests: Digests) -> defaultdict[str, list[ResponseDigest]]:
    groups = defaultdict(list)
    for digest in digests:
        groups[digest.prompt].append(digest)
    return groups


class ChangeTest(ABC):
    # The key of this test's sentence in `render.sentences._MODEL_TEMPLATES`.
    kind: str
    # The name in reports.
    label: str
    # False for a test of the fields that the endpoint reports about itself.
    compares_answers = True

    def __init__(self, reference: Digests) -> None:
        self.peers = _group_by_prompt(reference)

    @property
    def has_distinct_answers(self) -> bool:
        """False if most prompts get one response, such as a refusal, which does not depend on the model."""
        return 2 * len({digest.text_hash for group in self.peers.values() for digest in group}) > len(
            self.peers
        )

    @abstractmethod
    def is_usable(self) -> bool: ...

    @abstractmethod
    def count_measured(self, current: Digests) -> int: ...

    @abstractmethod
    def is_changed(self, current: Digests) -> bool: ...

    @abstractmethod
    def needs_more_samples(self, current: Digests, round_size: int) -> bool: ...

    @abstractmethod
    def collect_evidence(self, current: Digests) -> dict[str, Any]:
        """Return the values for the sentence of `kind`."""


class OutlierTest(ChangeTest):
    """Classifies each response separately, so that it detects a change in a fraction of the calls."""

    min_background_rate = 0.005

    @abstractmethod
    def is_outlier(self, digest: ResponseDigest, peers: Digests) -> bool | None:
        """Return None if `digest` or `peers` lacks the measured field."""

    @cached_property
    def held_out(self) -> list[tuple[ResponseDigest, Digests]]:
        """Each reference response with the peers that it is compared with to estimate noise."""
        captures = {digest.capture_index for group in self.peers.values() for digest in group}
        is_by_capture = len(captures) >= MIN_CAPTURES_FOR_VARIATION

        def is_peer(digest: ResponseDigest, other: ResponseDigest) -> bool:
            return other is not digest and (other.capture_index != digest.capture_index) == is_by_capture

        groups = self.peers.values()
        return [
            (digest, [peer for peer in group if is_peer(digest, peer)])
            for group in groups
            for digest in group
        ]

    @cached_property
    def background_rate(self) -> float:
        """An upper bound, since one outlier in the reference may be its only sample of a second host."""
        counts = Counter(self.is_outlier(digest, peers) for digest, peers in self.held_out)
        if not (total := counts[True] + counts[False]):
            return 1
        upper_count = counts[True] and counts[True] + 3 * sqrt(counts[True]) + 3
        return min(1, max(self.min_background_rate, upper_count / total))

    def is_usable(self) -> bool:
        return self.background_rate <= MAX_BACKGROUND_RATE

    def find_outliers(self, current: Digests) -> list[ResponseDigest]:
        return [digest for digest in current if self.is_outlier(digest, self.peers[digest.prompt])]

    def classify_responses(self, current: Digests) -> list[bool]:
        outcomes = (self.is_outlier(digest, self.peers[digest.prompt]) for digest in current)
        return [outcome for outcome in outcomes if outcome is not None]

    def count_measured(self, current: Digests) -> int:
        return len(self.classify_responses(current))

    def compute_p_value(self, current: Digests) -> float:
        if not any(outcomes := self.classify_responses(current)):
            return 1
        from scipy.special import bdtrc

        return float(bdtrc(sum(outcomes) - 1, len(outcomes), self.background_rate))

    def is_changed(self, current: Digests) -> bool:
        outlier_count = sum(self.classify_responses(current))
        return outlier_count >= MIN_OUTLIER_COUNT and self.compute_p_value(current) <= CHANGE_P_VALUE

    def needs_more_samples(self, current: Digests, round_size: int) -> bool:
        first_round = current[:round_size]
        are_all_outliers = set(self.classify_responses(first_round)) == {True}
        return are_all_outliers or self.compute_p_value(first_round) <= OUTLIER_CONTINUE_P_VALUE

    def collect_evidence(self, current: Digests) -> dict[str, Any]:
        outcomes = self.classify_responses(current)
        return {"count": sum(outcomes), "total": len(outcomes), "label": self.label}


class LogprobsTest(OutlierTest):
    kind = label = "logprobs"

    def __init__(self, reference: Digests, min_threshold: float) -> None:
        super().__init__(reference)
        # All pairs: hosted logprobs take a few discrete values, so the nearest peer is often identical.
        distances = (
            compute_nearest_distance(digest, [peer]) for digest, peers in self.held_out for peer in peers
        )
        ordered = sorted(distance for distance in distances if distance is not None) or [0]
        self.threshold = max(min_threshold, NOISE_MULTIPLIER * ordered[int(len(ordered) * NOISE_QUANTILE)])
        if self.threshold > MIN_LOGPROB_THRESHOLD:
            # One capture underestimates the tails of a noisy endpoint.
            self.min_background_rate = 0.05

    def is_outlier(self, digest: ResponseDigest, peers: Digests) -> bool | None:
        distance = compute_nearest_distance(digest, peers)
        return None if distance is None else distance > self.threshold

    def collect_evidence(self, current: Digests) -> dict[str, Any]:
        outliers = self.find_outliers(current)
        distance = median(
            compute_nearest_distance(digest, self.peers[digest.prompt]) or 0 for digest in outliers
        )
        return super().collect_evidence(current) | {"distance": distance, "threshold": self.threshold}


class MissingLogprobsTest(OutlierTest):
    kind, label = "missing_logprobs", "logprobs"
    min_background_rate = 0.1

    def is_outlier(self, digest: ResponseDigest, peers: Digests) -> bool:
        return not digest.logprobs


class TextTest(OutlierTest):
    kind = "text"

    def __init__(self, reference: Digests, *, is_seeded: bool) -> None:
        super().__init__(reference)
        self.label = "seeded answers" if is_seeded else "answers at temperature 0"
        # At temperature 0, hosted models start up to a quarter of their answers differently on another day.
        self.min_background_rate = 0.1 if is_seeded else 0.25

    def is_usable(self) -> bool:
        return self.has_distinct_answers and super().is_usable()

    def is_outlier(self, digest: ResponseDigest, peers: Digests) -> bool | None:
        return all(digest.text_hash != peer.text_hash for peer in peers) if peers else None

    def classify_responses(self, current: Digests) -> list[bool]:
        """Return one outcome for each prompt, because a near-tie resolves the same way all day."""
        groups = _group_by_prompt(current).items()
        return [
            len(self.find_outliers(group)) == len(group) for prompt, group in groups if self.peers[prompt]
        ]

    def needs_more_samples(self, current: Digests, round_size: int) -> bool:
        return len(current) < len(self.peers) and super().needs_more_samples(current, round_size)


class PromptTokensTest(OutlierTest):
    kind, label, compares_answers = "prompt_tokens", "prompt tokens", False

    def is_outlier(self, digest: ResponseDigest, peers: Digests) -> bool | None:
        counts = [peer.prompt_tokens for peer in peers if peer.prompt_tokens]
        if not (digest.prompt_tokens and counts):
            return None
        return min(abs(digest.prompt_tokens - count) for count in counts) > PROMPT_TOKEN_TOLERANCE

    def collect_evidence(self, current: Digests) -> dict[str, Any]:
        outlier = self.find_outliers(current)[0]
        baseline = max(peer.prompt_tokens or 0 for peer in self.peers[outlier.prompt])
        return super().collect_evidence(current) | {"baseline": baseline, "current": outlier.prompt_tokens}


class ReasoningTest(OutlierTest):
    kind, label, compares_answers = "reasoning", "reasoning tokens", False
    min_background_rate = 0.1

    def is_outlier(self, digest: ResponseDigest, peers: Digests) -> bool | None:
        return all(digest.has_reasoning != peer.has_reasoning for peer in peers) if peers else None

    def collect_evidence(self, current: Digests) -> dict[str, Any]:
        direction = "began" if self.find_outliers(current)[0].has_reasoning else "stopped"
        return super().collect_evidence(current) | {"direction": direction}


class ReportedFieldTest(OutlierTest):
    """Tests a field whose value does not depend on the prompt."""

    kind, compares_answers = "reported_field", False

    def __init__(self, reference: Digests, field: str, label: str) -> None:
        super().__init__(reference)
        self.field, self.label = field, label
        self.values = Counter(value for digest in reference if (value := getattr(digest, field)))

    def is_outlier(self, digest: ResponseDigest, peers: Digests) -> bool | None:
        value = getattr(digest, self.field)
        own_count = any(digest is peer for peer in self.peers[digest.prompt])
        return self.values[value] <= own_count if value and self.values else None

    def collect_evidence(self, current: Digests) -> dict[str, Any]:
        baseline, value = (
            self.values.most_common(1)[0][0],
            getattr(self.find_outliers(current)[0], self.field),
        )
        return super().collect_evidence(current) | {"baseline": baseline, "current": value}


class FingerprintTest(ReportedFieldTest):
    """Detects a constant fingerprint that was replaced, and not one that was joined by another."""

    min_background_rate = MAX_BACKGROUND_RATE

    def __init__(self, reference: Digests) -> None:
        super().__init__(reference, "fingerprint", "the fingerprint")

    def is_usable(self) -> bool:
        return len(self.values) == 1 and super().is_usable()


class DistributionTest(ChangeTest):
    """A permutation test of the energy distance, stratified by prompt, for responses that vary by call."""

    # The smallest mean energy distance, above its expected value under permutation, that is a change.
    min_effect: float
    alpha = CHANGE_P_VALUE

    @abstractmethod
    def compute_distance(self, first: ResponseDigest, second: ResponseDigest) -> float: ...

    def is_measurable(self, digest: ResponseDigest) -> bool:
        return True

    def compute_effect(self, current: Digests) -> tuple[float, float]:
        """Return the effect size and its p-value."""
        rng, scores = np.random.default_rng(0), []
        for prompt, group in _group_by_prompt(list(filter(self.is_measurable, current))).items():
            if peers := list(filter(self.is_measurable, self.peers[prompt])):
                pooled = [*peers, *group]
                distances = np.array(
                    [[self.compute_distance(row, column) for column in pooled] for row in pooled]
                )
                splits = build_initial_splits(len(peers), len(group))
                weights = splits / len(group) - (1 - splits) / len(peers)
                scores.append(-((weights @ distances) * weights).sum(axis=1))
        effect = fmean([stratum[0] - stratum.mean() for stratum in scores] or [0])
        return effect, compute_pooled_p_value(scores, self.alpha, rng)

    def count_measured(self, current: Digests) -> int:
        return sum(map(self.is_measurable, current))

    def is_changed(self, current: Digests) -> bool:
        effect, p_value = self.compute_effect(current)
        return effect >= self.min_effect and p_value <= self.alpha

    def needs_more_samples(self, current: Digests, round_size: int) -> bool:
        effect, p_value = self.compute_effect(current)
        return effect >= self.min_effect / 2 and p_value <= DISTRIBUTION_CONTINUE_P_VALUE

    def collect_evidence(self, current: Digests) -> dict[str, Any]:
        effect, _ = self.compute_effect(current)
        return {"total": self.count_measured(current), "distance": effect, "threshold": self.min_effect}


class ShortAnswerTest(DistributionTest):
    kind, label = "short_answers", "the distribution of short answers"
    min_effect = 0.1
    # Sampling noise alone can exceed `min_effect`, so `alpha` is Bonferroni-corrected for the rounds.
    alpha = CHANGE_P_VALUE / (1 + MAX_EXTRA_ROUNDS)

    def is_usable(self) -> bool:
        return self.has_distinct_answers and min(map(len, self.peers.values())) > 2

    def compute_distance(self, first: ResponseDigest, second: ResponseDigest) -> float:
        """Return the fraction of the prefixes of the first words that differ."""
        lengths = range(1, STORED_WORD_COUNT + 1)
        return fmean([first.word_hashes[:length] != second.word_hashes[:length] for length in lengths])


class ProbabilityShiftTest(DistributionTest):
    """For noisy logprobs: detects a shift of the whole distribution that is too small to make outliers."""

    kind, label = "probability_shift", "logprobs"
    min_effect = 0.08

    def is_usable(self) -> bool:
        return True

    def is_measurable(self, digest: ResponseDigest) -> bool:
        return bool(digest.logprobs)

    def compute_distance(self, first: ResponseDigest, second: ResponseDigest) -> float:
        """Return the total variation distance of the first token, which has the same context in both."""
        first, second = (
            digest.model_copy(update={"logprobs": digest.logprobs[:1]}) for digest in (first, second)
        )
        return sum(abs(exp(left) - exp(right)) for left, right in _align_logprobs(first, second)) / 2


def build_answer_tests(reference: Reference) -> list[ChangeTest]:
    digests, is_dated = reference.digests, reference.is_date_dependent
    if reference.options.short_answers:
        return _select_usable([ShortAnswerTest(digests)])
    logprobs_test = LogprobsTest(digests, MIN_DATED_LOGPROB_THRESHOLD if is_dated else MIN_LOGPROB_THRESHOLD)
    tests: list[ChangeTest] = (
        [logprobs_test, MissingLogprobsTest(digests)] if logprobs_test.is_usable() else []
    )
    if not is_dated:
        if tests and logprobs_test.threshold > MIN_LOGPROB_THRESHOLD:
            tests.append(ProbabilityShiftTest(digests))
        tests.append(TextTest(digests, is_seeded=reference.options.seed is not None))
    return _select_usable(tests)


def build_identity_tests(digests: Digests, *, include_fingerprint: bool) -> list[ChangeTest]:
    """Return the tests of reported fields. Only a target without probes needs them."""
    tests: list[ChangeTest] = [
        ReportedFieldTest(digests, "model_id", "the reported model"),
        PromptTokensTest(digests),
    ]
    if include_fingerprint:
        tests.append(FingerprintTest(digests))
    if any(digest.has_reasoning for digest in digests):
        tests.append(ReasoningTest(digests))
    return _select_usable(tests)


def _select_usable(tests: Iterable[ChangeTest]) -> list[ChangeTest]:
    return [test for test in tests if test.is_usable()]


@dataclass(frozen=True)
class ModelVerdict:
    tests: Sequence[ChangeTest]
    current: Digests
    # Most calls of the last round failed.
    is_incomplete: bool

    @cached_property
    def measured_tests(self) -> list[ChangeTest]:
        return [test for test in self.tests if test.count_measured(self.current)]

    @cached_property
    def changed_tests(self) -> list[ChangeTest]:
        return [test for test in self.tests if test.is_changed(self.current)]

    @property
    def is_conclusive(self) -> bool:
        return bool(self.changed_tests or (self.measured_tests and not self.is_incomplete))


def run_sequential_test(
    tests: Sequence[ChangeTest],
    prompts: Sequence[str],
    round_size: int,
    fetch: Callable[[list[str]], Digests],
) -> ModelVerdict:
    """Fetch rounds of `round_size` responses until a test finds a change or none needs more samples."""
    prompt_cycle, current = cycle(prompts), list[ResponseDigest]()
    for _ in range(1 + MAX_EXTRA_ROUNDS):
        digests = fetch(list(islice(prompt_cycle, round_size)))
        current += digests
        verdict = ModelVerdict(tests, current, is_incomplete=2 * len(digests) < round_size)
        if verdict.changed_tests or not digests:
            break
        if not any(test.needs_more_samples(current, round_size) for test in tests):
            break
    return verdict
