"""Clusters the statements that a baseline repeats in varying words, and matches answers against them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np

from stillsane.core.hashing import hash_text
from stillsane.signals.signal import MIN_SUPPORT
from stillsane.signals.tokenizer import Statement
from stillsane.stats.distances import Floats

# The cosine similarity of their terms at which two statements may be wordings of one.
MIN_SIMILARITY = 0.3
# A statement with more terms that its nearest wording lacks is a new wording, and not an edit.
MAX_EDITED_TERMS = 3
# Bounds the similarity matrix. The statements with the most frequent terms are indexed.
MAX_STATEMENTS = 1000


class StatementMatch(NamedTuple):
    cluster_id: str
    statement: Statement
    # The most similar wording in the baseline.
    nearest: Statement
    # One of its terms is negated that never was in the cluster, or the reverse.
    is_reversed: bool
    # A term of `nearest` gave way to one that no baseline answer has.
    is_altered: bool
    # It has a term that no wording of the statement has, or has with that polarity.
    is_new_wording: bool
    # Those of the cluster's constant terms and numbers that it has.
    expected_tokens: frozenset[str]


@dataclass
class _Cluster:
    id: str
    typical_text: str
    members: list[Statement]
    # For each member, a bit for each baseline answer that contains it.
    masks: list[int]
    constant_tokens: frozenset[str]
    # The same masks for each term, by whether it is negated.
    term_masks: dict[tuple[str, bool], int] = field(default_factory=dict)


class StatementIndex:
    """A cluster has one statement from nearly every baseline answer."""

    def __init__(self, baseline: Sequence[Sequence[Statement]]) -> None:
        masks: dict[Statement, int] = {}
        for index, statements in enumerate(baseline):
            for statement in statements:
                masks[statement] = masks.get(statement, 0) | 1 << index
        frequencies = Counter(
            chain.from_iterable(statement.terms for statements in baseline for statement in statements)
        )
        recurring_terms = sorted(term for term, count in frequencies.items() if count > 1)
        self._columns = {term: column for column, term in enumerate(recurring_terms)}
        # No term weighs more than one that every answer has once. The last weight is for all other terms.
        counts = np.array([*map(frequencies.__getitem__, recurring_terms), 0])
        self._weights = np.minimum(1 / (1 + counts / max(len(baseline), 1)), 0.5)

        def rank_statement(statement: Statement) -> float:
            return -sum(min(frequencies[term], len(baseline)) for term in statement.terms) / len(
                statement.terms
            )

        indexed = sorted((statement for statement in masks if statement.terms), key=rank_statement)[
            :MAX_STATEMENTS
        ]
        vectors = self._vectorize(indexed)
        groups = _cluster_statements(vectors, [masks[statement] for statement in indexed], len(baseline))
        self._clusters = [_build_cluster([indexed[row] for row in rows], masks) for rows in groups]
        self._vectors = vectors[list(chain.from_iterable(groups))]
        self._offsets = np.cumsum([0, *map(len, groups)])
        # For each member: the index of the only baseline answer that contains it, or -1.
        self._sole_answers = np.array(
            [
                mask.bit_length() - 1 if mask.bit_count() == 1 else -1
                for cluster in self._clusters
                for mask in cluster.masks
            ]
        )
        # Each cluster's most frequent wording.
        self.texts = {cluster.id: cluster.typical_text for cluster in self._clusters}

    def match_statements(
        self, statements: Sequence[Statement], new_terms: set[str], index: int | None
    ) -> Iterator[StatementMatch]:
        """Yield the most similar of `statements` for each cluster, ignoring baseline answer `index`."""
        if not statements or not self._clusters:
            return
        similarities = self._vectorize(statements) @ self._vectors.T
        if index is not None:
            similarities[:, self._sole_answers == index] = 0
        rows, scores = similarities.argmax(axis=0).tolist(), similarities.max(axis=0).tolist()
        others = ~0 if index is None else ~(1 << index)
        for cluster, start in zip(self._clusters, self._offsets.tolist(), strict=False):
            column = max(range(start, start + len(cluster.members)), key=scores.__getitem__)
            if scores[column] >= MIN_SIMILARITY:
                yield _build_match(
                    cluster, statements[rows[column]], cluster.members[column - start], new_terms, others
                )

    def _vectorize(self, statements: Sequence[Statement]) -> Floats:
        """Return unit vectors over all terms, without the columns of terms that occur once."""
        terms = [statement.terms for statement in statements]
        rows = np.arange(len(terms)).repeat(list(map(len, terms)))
        columns = np.fromiter(map(self._columns.get, chain.from_iterable(terms), repeat(-1)), np.intp)
        weights = self._weights[columns]
        vectors = np.zeros((len(terms), len(self._weights)), np.float32)
        vectors[rows, columns] = weights / np.sqrt(np.bincount(rows, weights * weights))[rows]
        return vectors[:, :-1]


def _cluster_statements(vectors: Floats, masks: list[int], answer_count: int) -> list[list[int]]:
    """Join the most similar statements first, but never two that occur in the same answer."""
    similarities = np.triu(vectors @ vectors.T, 1).round(4)
    firsts, seconds = np.nonzero(similarities >= MIN_SIMILARITY)
    order = np.argsort(-similarities[firsts, seconds], kind="stable")
    roots, groups = list(range(len(masks))), {row: [row] for row in range(len(masks))}
    masks = masks.copy()

    def join_groups(first: int, second: int) -> None:
        for row in groups[second]:
            roots[row] = first
        groups[first] += groups.pop(second)
        masks[first] |= masks[second]

    for first, second in zip(firsts[order].tolist(), seconds[order].tolist(), strict=True):
        if not masks[roots[first]] & masks[roots[second]]:
            join_groups(roots[first], roots[second])
    # Wordings that share no term are alternatives if every answer has exactly one of them.
    everything = (1 << answer_count) - 1
    recurring = sorted(
        (root for root in groups if masks[root].bit_count() > 2), key=lambda root: -masks[root].bit_count()
    )
    for root in recurring:
        covered, alternatives = masks[root], []
        for other in recurring if root in groups else ():
            if other in groups and not covered & masks[other]:
                covered |= masks[other]
                alternatives.append(other)
        for other in alternatives if covered == everything else ():
            join_groups(root, other)
    return [
        sorted(rows) for root, rows in groups.items() if masks[root].bit_count() >= MIN_SUPPORT * answer_count
    ]


def _build_cluster(statements: list[Statement], masks: dict[Statement, int]) -> _Cluster:
    token_counts: Counter[str] = Counter()
    for statement in statements:
        token_counts.update(dict.fromkeys(list_tokens(statement), masks[statement].bit_count()))
    answer_count = sum(masks[statement].bit_count() for statement in statements)
    constant_tokens = frozenset(
        token for token, count in token_counts.items() if count >= MIN_SUPPORT * answer_count
    )

    def rank_member(statement: Statement) -> tuple[int, float]:
        tokens = list_tokens(statement)
        return -masks[statement].bit_count(), -sum(map(token_counts.__getitem__, tokens)) / len(tokens)

    typical = min(statements, key=rank_member)
    cluster = _Cluster(
        hash_text(typical.text),
        typical.text,
        statements,
        [masks[item] for item in statements],
        constant_tokens,
    )
    for statement in statements:
        for term in statement.terms:
            key = term, term in statement.negated_terms
            cluster.term_masks[key] = cluster.term_masks.get(key, 0) | masks[statement]
    return cluster


def _build_match(
    cluster: _Cluster, statement: Statement, nearest: Statement, new_terms: set[str], others: int
) -> StatementMatch:
    def has_occurred(term: str, is_negated: bool) -> bool:
        return bool(cluster.term_masks.get((term, is_negated), 0) & others)

    polarities = [(term, term in statement.negated_terms) for term in statement.terms]
    has_flipped_term = any(
        has_occurred(term, not is_negated) and not has_occurred(term, is_negated)
        for term, is_negated in polarities
    )
    # A second negation reverses a statement that already had one.
    has_extra_negation = statement.terms == nearest.terms and all(
        member.negation_count != statement.negation_count for member in cluster.members
    )
    is_edit = len(statement.terms - nearest.terms) <= MAX_EDITED_TERMS
    return StatementMatch(
        cluster.id,
        statement,
        nearest,
        is_reversed=is_edit and (has_flipped_term or has_extra_negation),
        is_altered=is_edit
        and not (nearest.terms <= statement.terms or new_terms.isdisjoint(statement.terms)),
        is_new_wording=not all(has_occurred(*polarity) for polarity in polarities),
        expected_tokens=cluster.constant_tokens & list_tokens(statement),
    )


def list_tokens(statement: Statement) -> frozenset[str]:
    return statement.terms.union(f"{quantity.value:.15g}" for quantity in statement.quantities)
