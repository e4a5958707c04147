"""Signals of what prose says: its statements, terms, numbers and negations."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from math import sqrt

from stillsane.signals.parsing import ParsedAnswer
from stillsane.signals.signal import (
    CategoricalSignal,
    Evidence,
    Extractor,
    Feature,
    FeatureChange,
)
from stillsane.signals.statement_assessment import (
    ADDED,
    ALTERED,
    NEGATED,
    NUMBERS,
    REVERSED,
    STATEMENTS,
    SWAPPED,
    TERMS,
    StatementAssessor,
    is_swap,
)
from stillsane.signals.statement_index import MIN_SIMILARITY, StatementIndex, list_tokens
from stillsane.signals.tokenizer import Statement, find_spelling

# A statement is new if at least two of its terms, and this fraction of them, are not in the baseline.
MIN_NEW_TERM_FRACTION = 0.5
# A smaller baseline often shows only some of a statement's usual wordings.
MIN_BASELINE_SIZE_FOR_WORDINGS = 10
# Bound the work of finding quotes.
MAX_EXPLAINED_CHANGES, MAX_QUOTE_CANDIDATES = 40, 6


# Counts a new statement whose wording varies too much for any one term to be significant.
ANY_NEW_STATEMENT = Feature(STATEMENTS, "fact", "", ADDED)
_NEW_WORDING = "+new wording"

type Occurrence = tuple[ParsedAnswer, Statement]


class StatementExtractor(Extractor):
    def learn(self) -> None:
        self._term_masks: dict[str, int] = {}
        for index, answer in enumerate(self.baseline):
            for term in answer.prose.terms:
                self._term_masks[term] = self._term_masks.get(term, 0) | 1 << index
        is_comparable = not (self.options.strategy or self.options.has_many_prompts)
        self._index = StatementIndex([answer.prose.statements for answer in self.baseline if is_comparable])

    def extract(self, answer: ParsedAnswer, index: int | None) -> Iterator[Feature]:
        if not self.options.strategy:
            yield from (Feature(TERMS, "term", term) for term in answer.prose.terms)
            yield from (feature for feature, _ in self._locate_features(answer, index))

    def explain(
        self, changes: Sequence[FeatureChange], current: Sequence[ParsedAnswer]
    ) -> Iterator[Evidence]:
        """Return one finding for each statement that `changes` occur in."""
        answers, assessor = [*self.baseline, *current], StatementAssessor(self.baseline, current)
        groups: list[tuple[Evidence, set[str]]] = []
        ordered = sorted(
            changes,
            key=lambda change: (
                change.feature.value != REVERSED,
                -round(change.effect, 1),
                change.feature.value != NEGATED,
                not change.feature.subject,
            ),
        )
        for change in ordered[:MAX_EXPLAINED_CHANGES]:
            occurrences, opposite = self._find_occurrences(change, answers)
            texts = [statement.text for _, statement in occurrences]
            label = _format_label(change.feature, texts[0])
            for position, (evidence, known_texts) in enumerate(groups):
                if 2 * sum(text in known_texts for text in texts) >= len(texts):
                    merged = replace(
                        evidence, changes=[*evidence.changes, change], labels=[*evidence.labels, label]
                    )
                    groups[position] = merged, known_texts.union(texts)
                    break
            else:
                pairs = self._match_cluster(change, opposite) or _find_counterparts(occurrences, opposite)
                if change.feature.value == ADDED:
                    pairs = [pair for pair in pairs if _compute_similarity(*pair) > MIN_NEW_TERM_FRACTION]
                quotes = max(pairs, key=lambda pair: _score_pair(pair, assessor.tokens), default=None)
                evidence = _build_evidence(change, label, quotes or (_select_typical(occurrences), None))
                groups.append((evidence, {*texts, *(counterpart.text for _, counterpart in pairs)}))
        return (assessor.assess(*group) for group in groups)

    def describe_expectations(self, features: Sequence[Feature]) -> Iterator[tuple[str, str]]:
        stated = [
            self._index.texts[feature.subject] for feature in features if feature[::3] == (STATEMENTS, "")
        ]
        yield from ((STATEMENTS, f"“{text}”") for text in stated)
        text = "\n".join(answer.prose.text for answer in self.baseline[:3])
        for feature in features:
            if feature.signal != STATEMENTS and not feature.value:
                label = _format_label(feature, text)
                if not any(label[1:-1].lower() in statement.lower() for statement in stated):
                    yield feature.signal, label

    def _locate_features(
        self, answer: ParsedAnswer, index: int | None
    ) -> Iterator[tuple[Feature, Statement]]:
        """Yield every feature except plain terms, with the statement that has it."""
        others = ~0 if index is None else ~(1 << index)
        unseen_terms = {term for term in answer.prose.terms if not self._term_masks.get(term, 0) & others}
        for statement in answer.prose.statements:
            for quantity in statement.quantities:
                yield Feature(NUMBERS, "term", f"{quantity.value:.15g}"), statement
            yield from (
                (Feature(TERMS, "fact", term, NEGATED), statement) for term in statement.negated_terms
            )
            new_terms = statement.terms & unseen_terms
            if len(new_terms) >= max(2, MIN_NEW_TERM_FRACTION * len(statement.terms)):
                yield ANY_NEW_STATEMENT, statement
                yield from ((Feature(STATEMENTS, "fact", term, ADDED), statement) for term in new_terms)
        for match in self._index.match_statements(answer.prose.statements, unseen_terms, index):
            statement, nearest = match.statement, match.nearest
            flags = {
                "": True,
                REVERSED: match.is_reversed,
                ALTERED: match.is_altered,
                SWAPPED: statement.terms == nearest.terms and is_swap(nearest.text, statement.text),
            }
            for flag in filter(flags.__getitem__, flags):
                yield Feature(STATEMENTS, "fact", match.cluster_id, flag), statement
            # A reversal that is worded in several ways shows in no single flag, but in nearly every answer.
            if match.is_new_wording and len(self.baseline) >= MIN_BASELINE_SIZE_FOR_WORDINGS:
                yield Feature(STATEMENTS, "style", match.cluster_id, _NEW_WORDING), statement
            for token in match.expected_tokens:
                yield Feature(STATEMENTS, "term", match.cluster_id, token), statement

    def _match_cluster(
        self, change: FeatureChange, violating: Sequence[ParsedAnswer]
    ) -> list[tuple[Statement, Statement]]:
        """If a statement lost a token but is still made, return its wordings before and now."""
        signal, feature_class, cluster_id, _ = change.feature
        if (signal, feature_class) != (STATEMENTS, "term") or change.is_gain:
            return []
        pairs = [
            (match.nearest, match.statement)
            for answer in violating
            for match in self._index.match_statements(answer.prose.statements, set(), None)
            if match.cluster_id == cluster_id
        ]
        return pairs if 2 * len(pairs) > len(violating) else []

    def _find_occurrences(
        self, change: FeatureChange, answers: Sequence[ParsedAnswer]
    ) -> tuple[list[Occurrence], list[ParsedAnswer]]:
        """Return the statements with the feature on one side, and the answers without it on the other."""
        feature, occurrences, opposite = change.feature, [], []
        for index, answer in enumerate(answers):
            is_current, has_feature = index >= len(self.baseline), bool(change.mask >> index & 1)
            if has_feature and is_current == change.is_gain:
                if feature.signal == TERMS and not feature.value:
                    statements = [item for item in answer.prose.statements if feature.subject in item.terms]
                else:
                    located = self._locate_features(answer, None if is_current else index)
                    statements = [statement for other, statement in located if other == feature]
                occurrences += [(answer, statement) for statement in statements]
            elif not has_feature and is_current != change.is_gain:
                opposite.append(answer)
            if len(occurrences) > MAX_EXPLAINED_CHANGES and len(opposite) > MAX_QUOTE_CANDIDATES:
                break
        return occurrences, opposite


def _score_pair(pair: tuple[Statement, Statement], baseline_tokens: frozenset[str]) -> float:
    """Prefer similar statements, of which one has a term or number that the baseline lacks."""
    has_new_token = any(not list_tokens(statement) <= baseline_tokens for statement in pair)
    return _compute_similarity(*pair) + has_new_token / 2


def _build_evidence(
    change: FeatureChange, label: str, quotes: tuple[Statement, Statement | None]
) -> Evidence:
    """`quotes` starts with the statement that has the feature."""
    statement, counterpart = quotes
    texts = (counterpart.text if counterpart else None, statement.text)
    evidence = Evidence("added", [change], [label], texts if change.is_gain else texts[::-1])
    if change.feature.value in (REVERSED, SWAPPED):
        return replace(evidence, form="reversed" if change.feature.value == REVERSED else "swapped")
    if not counterpart:
        return evidence if change.is_gain else replace(evidence, form="lost")
    is_reversed = (
        change.feature.value == NEGATED
        and change.feature.subject in counterpart.terms - counterpart.negated_terms
    )
    return replace(evidence, form="reversed" if is_reversed else "altered")


def _find_counterparts(
    occurrences: Sequence[Occurrence], opposite: Sequence[ParsedAnswer]
) -> list[tuple[Statement, Statement]]:
    """Pair statements with their mutual best match in the opposite answers. Return [] if few have one."""
    step = 1 + len(occurrences) // MAX_QUOTE_CANDIDATES
    candidates = list(product(occurrences[::step], opposite[:MAX_QUOTE_CANDIDATES]))
    pairs = []
    for (answer, statement), other in candidates:
        counterpart = _find_nearest(statement, other.prose.statements)
        if counterpart and _find_nearest(counterpart, answer.prose.statements) == statement:
            pairs += [(statement, counterpart)] * (counterpart.text != statement.text)
    return pairs if 4 * len(pairs) >= len(candidates) else []


def _find_nearest(statement: Statement, candidates: Sequence[Statement]) -> Statement | None:
    nearest = max(candidates, key=lambda candidate: _compute_similarity(statement, candidate), default=None)
    # Two answers of one statement each correspond, whatever their words.
    is_match = nearest and (len(candidates) == 1 or _compute_similarity(statement, nearest) >= MIN_SIMILARITY)
    return nearest if is_match else None


def _compute_similarity(first: Statement, second: Statement) -> float:
    if not (first.terms or second.terms):
        return float(len(first.quantities) == len(second.quantities))
    return len(first.terms & second.terms) / sqrt(len(first.terms) * len(second.terms) or 1)


def _select_typical(occurrences: Sequence[Occurrence]) -> Statement:
    statements = [statement for _, statement in occurrences[:MAX_EXPLAINED_CHANGES]]
    return max(
        statements,
        key=lambda first: (
            min(len(first.terms), 4) * sum(_compute_similarity(first, second) for second in statements)
        ),
    )


def _format_label(feature: Feature, text: str) -> str:
    """Return the term or number that `feature` is about, quoted, or "" if it is about a whole statement."""
    is_about_subject = feature.signal != STATEMENTS or feature.value == ADDED
    token = feature.subject if is_about_subject else feature.value
    return (
        f"“{find_spelling(token, text)}”" if token and "+" not in token and feature.value != NEGATED else ""
    )


_STRUCTURE = (
    "json_shape",
    "json_items",
    "tool_names",
    "tool_arguments",
    "answer_distribution",
    "prose_numbers",
)
STATEMENT_SIGNALS = (
    CategoricalSignal(
        STATEMENTS,
        "substance",
        "content",
        "A statement changed",
        StatementExtractor,
        superseded_by=_STRUCTURE,
        part_of=TERMS,
    ),
    CategoricalSignal(
        NUMBERS,
        "substance",
        "content",
        "A number in the answers changed",
        StatementExtractor,
        0.25,
        superseded_by=_STRUCTURE,
    ),
    CategoricalSignal(
        TERMS, "substance", "content", "A word came or went", StatementExtractor, superseded_by=_STRUCTURE
    ),
)
