"""Decides whether a significant change in prose is a change of fact, or only of phrasing."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain

from stillsane.signals.lexicon import COURTESY_PATTERN
from stillsane.signals.parsing import ParsedAnswer
from stillsane.signals.signal import (
    MIN_SUPPORT,
    Evidence,
    FeatureChange,
)
from stillsane.signals.statement_index import list_tokens
from stillsane.signals.tokenizer import find_spelling, split_words, tokenize_text
from stillsane.signals.values import is_measurement, is_small_change
from stillsane.stats.proportions import compute_dispersion

# Answers are reworded, and not changed in one statement, if they lost this fraction of their usual terms.
MIN_REWORDED_FRACTION = 0.45
# Real endpoints shift their phrasing daily, so a change in a smaller fraction of the answers than the first
# must be confined to one statement. Below the second, it must also be a change of fact.
MIN_UNCONFINED_EFFECT, MIN_TOTAL_EFFECT = 0.95, 0.85
# Synonyms come and go, so a statement with varying new terms counts only in this fraction of the answers.
MIN_ALTERED_EFFECT = 0.7
# It is confined if the mean squared z-score of all other terms, which is 1 by chance, is at most this.
MAX_DISPERSION = 1.4
# A greeting or sign-off has at most this many terms.
MAX_COURTESY_TERMS = 4

STATEMENTS, TERMS, NUMBERS = "prose_statements", "words", "key_words"
ADDED, NEGATED, REVERSED, ALTERED, SWAPPED = "+added", "+negated", "+reversed", "+altered", "+swapped"


class StatementAssessor:
    def __init__(self, baseline: Sequence[ParsedAnswer], current: Sequence[ParsedAnswer]) -> None:
        self.baseline, self._current = baseline, current
        statements = chain.from_iterable(answer.prose.statements for answer in baseline)
        # The baseline's terms and numbers.
        self.tokens = frozenset().union(*map(list_tokens, statements))
        self._term_counts = Counter(chain.from_iterable(answer.prose.terms for answer in baseline))

    def assess(self, evidence: Evidence, texts: set[str]) -> Evidence:
        """Return `evidence` with its maximum level. `texts` are the statements that it occurs in."""
        if not self._is_substantial(evidence, texts, self._current):
            return replace(evidence, max_level="pass")
        return self._cap_level(evidence, texts, is_reworded=self._is_reworded(self._current))

    def _is_substantial(self, evidence: Evidence, texts: set[str], current: Sequence[ParsedAnswer]) -> bool:
        """Return False for a change that the daily shifts of a real endpoint's phrasing also produce."""
        # A negation that comes or goes with other words reverses nothing.
        changes = [
            change
            for change in evidence.changes
            if change.feature.value != NEGATED or evidence.form == "reversed"
        ]
        effect = max((change.effect for change in changes), default=0)
        is_reversal = evidence.form == "reversed" and _is_negation_only(*evidence.quotes)
        min_effect = MIN_TOTAL_EFFECT if is_reversal else MIN_UNCONFINED_EFFECT
        if effect >= min_effect - 1e-9 or any(change.is_open for change in changes):
            return True
        if effect < MIN_TOTAL_EFFECT - 1e-9 and not any(
            self._is_change_of_fact(change, evidence, current) for change in changes
        ):
            return False
        changed_terms = tokenize_text("\n".join(texts)).terms
        sides = ([answer.prose.terms - changed_terms for answer in side] for side in (self.baseline, current))
        return compute_dispersion(*sides) <= MAX_DISPERSION

    def _is_change_of_fact(
        self, change: FeatureChange, evidence: Evidence, current: Sequence[ParsedAnswer]
    ) -> bool:
        """Return True if a statement came, went or was reversed, a name went, or a term was replaced."""
        signal, _, subject, value = change.feature
        term = value if signal == STATEMENTS else subject
        if evidence.form in ("reversed", "swapped"):
            return evidence.form == "swapped" or _is_negation_only(*evidence.quotes)
        violating = [
            answer
            for index, answer in enumerate(current, len(self.baseline))
            if bool(change.mask >> index & 1) == change.is_gain
        ]
        if not change.is_gain and (self._is_name(term) or self._is_replaced(term, violating)):
            return True
        if self._is_reworded(violating):
            return False
        if change.is_gain:
            return evidence.form == "added" or (value == ALTERED and change.effect >= MIN_ALTERED_EFFECT)
        # A line that ends in a colon introduces a statement, and makes none.
        is_whole_statement = not term and not (evidence.quotes[0] or "").endswith(":")
        return evidence.form == "lost" and (is_whole_statement or len(set(filter(None, evidence.labels))) > 1)

    def _is_replaced(self, token: str, violating: Sequence[ParsedAnswer]) -> bool:
        """Return True if most of `violating` have one new token between the words that surround `token`."""
        contexts = {
            context for answer in self.baseline for other, context in _list_contexts(answer) if other == token
        }
        counts = Counter(
            other
            for answer in violating
            for other in {other for other, context in _list_contexts(answer) if context in contexts}
            - self.tokens
        )
        return max(counts.values(), default=0) >= max(2, len(violating) / 2)

    def _is_name(self, term: str) -> bool:
        """Return True if the baseline nearly always capitalises `term`, also inside a sentence."""
        statements = (
            statement
            for answer in self.baseline
            for statement in answer.prose.statements
            if term in statement.terms
        )
        spellings = [(find_spelling(term, statement.text), statement.text) for statement in statements]
        is_capitalised = [word[0].isupper() for word, _ in spellings]
        return sum(is_capitalised) >= MIN_SUPPORT * len(spellings) and any(
            not text.startswith(word) for word, text in spellings
        )

    def _is_reworded(self, current: Sequence[ParsedAnswer]) -> bool:
        counts = Counter(chain.from_iterable(answer.prose.terms for answer in current))
        rates = {term: count / len(self.baseline) for term, count in self._term_counts.items()}
        # A term's absence means something only if it was expected at least twice.
        expected_terms = [term for term, rate in rates.items() if rate * len(current) >= 2]
        lost_terms = [term for term in expected_terms if counts[term] / len(current) <= rates[term] / 4]
        lost_weight, total_weight = (
            sum(map(rates.__getitem__, terms)) for terms in (lost_terms, expected_terms)
        )
        return lost_weight >= max(3, MIN_REWORDED_FRACTION * total_weight)

    def _cap_level(self, evidence: Evidence, texts: set[str], *, is_reworded: bool) -> Evidence:
        """Cap the level of a change that alters no fact, and suggest a pattern for a value that varies."""
        before, after = evidence.quotes
        features = [change.feature for change in evidence.changes]
        hint = _build_ignore_hint(before, after) if before and after else None
        evidence = replace(evidence, ignore_hint=hint)
        has_number = any(feature.signal == NUMBERS for feature in features)
        if evidence.form in ("reversed", "swapped"):
            return evidence
        if before and after and _is_small_number_change(before, after):
            return replace(evidence, max_level="warn")
        if not ((before and after) or has_number) and 2 * sum(map(_is_courtesy, texts)) > len(texts):
            return replace(evidence, max_level="warn", may_be_rewording=True)
        has_name = any(feature.signal == TERMS and self._is_name(feature.subject) for feature in features)
        # One more word in a statement that kept all its own is more often emphasis than a new fact.
        has_term = any(feature.signal == TERMS for feature in features)
        if (
            before
            and after
            and has_term
            and not (has_number or has_name)
            and _is_one_word_longer(before, after)
        ):
            return replace(evidence, max_level="warn")
        return replace(evidence, may_be_rewording=is_reworded and not (has_number or has_name))


def _list_differences(before: str, after: str) -> list[tuple[str, str]] | None:
    """Return the pairs of words that differ, or None if the word counts do."""
    before_words, after_words = split_words(before), split_words(after)
    if len(before_words) != len(after_words):
        return None
    return [
        pair for pair in zip(before_words, after_words, strict=True) if pair[0].lower() != pair[1].lower()
    ]


def is_swap(before: str, after: str) -> bool:
    """Return True if exactly two words changed positions, as in "Ann pays Bob", other than in a list."""
    differences = _list_differences(before, after) if before != after else None
    if not differences or len(differences) != 2 or differences[0] != differences[1][::-1]:
        return False
    first, second = map(re.escape, differences[0])
    return not re.search(rf"{first}(?:,| and| or| is| are)+ {second}", before)


def _is_small_number_change(before: str, after: str) -> bool:
    """Return True if only percentages or measurements differ, each by little."""
    differences = _list_differences(before, after)
    try:
        pairs = [(float(first), float(second)) for first, second in differences or ()]
    except ValueError:
        return False
    return bool(pairs) and all(
        is_small_change(*pair) and (is_measurement(*pair) or re.search(rf"{pair[0]:g}0* ?%", before))
        for pair in pairs
    )


def _is_negation_only(before: str | None, after: str | None) -> bool:
    """Return True if two statements differ in a negation, and in at most one other word."""
    sides = [tokenize_text(text or "").statements for text in (before, after)]
    before_tokens, after_tokens = (frozenset().union(*map(list_tokens, side)) for side in sides)
    negation_counts = {sum(statement.negation_count for statement in side) for side in sides}
    return len(negation_counts) > 1 and len(before_tokens ^ after_tokens) <= 2


def _is_one_word_longer(before: str, after: str) -> bool:
    before_terms, after_terms = tokenize_text(before).terms, tokenize_text(after).terms
    return before_terms < after_terms and len(after_terms - before_terms) == 1


def _list_contexts(answer: ParsedAnswer) -> Iterator[tuple[str, tuple[str, str]]]:
    """Yield each term and number, with the words before and after it."""
    for statement in answer.prose.statements:
        words = ["", *split_words(statement.text.lower()), ""]
        for previous_word, word, next_word in zip(words, words[1:], words[2:], strict=False):
            for token in _tokenize_word(word):
                yield token, (previous_word, next_word)


@lru_cache(maxsize=4096)
def _tokenize_word(word: str) -> frozenset[str]:
    return frozenset().union(*map(list_tokens, tokenize_text(word).statements))


def _is_courtesy(text: str) -> bool:
    return bool(COURTESY_PATTERN.search(text)) and len(tokenize_text(text).terms) <= MAX_COURTESY_TERMS


def _build_ignore_hint(before: str, after: str) -> tuple[str, str] | None:
    """Build a pattern for the one word that differs, anchored by the words next to it."""
    before_words, after_words = before.split(), after.split()
    if len(before_words) != len(after_words):
        return None
    indexes = [index for index, word in enumerate(before_words) if word != after_words[index]]
    if len(indexes) != 1:
        return None
    [index] = indexes
    words = [re.escape(word.rstrip(".,!?")) for word in before_words]
    is_integer = words[index].isdigit()
    context = (
        slice(index, index + 3)
        if is_integer and index + 1 < len(words)
        else slice(max(index - 2, 0), index + 1)
    )
    words[index] = r"\d+" if is_integer else r"\S+"
    return "ignore_patterns", " ".join(words[context] if index or is_integer else words[:3])
