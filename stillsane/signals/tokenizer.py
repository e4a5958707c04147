"""Splits text into statements, words and numbers, in any script."""

import re
import unicodedata
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from py_rust_stemmers import SnowballStemmer
from sentencex import segment

from stillsane.signals.lexicon import FUNCTION_WORDS, NEGATION_PATTERN, NEGATIONS

# Thai, Lao, Burmese, Khmer, kana and Han have no spaces between words, so each character is a word.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
LINK = re.compile(r"https?://[^\s<>\"')\]]*[^\s<>\"')\].,;:!?*]")
# Not `\W`, which includes the vowel signs of Indic scripts.
_SYMBOLS = (
    r"\x00-/:-@\[-^`{-\xbf\xd7\xf7\u060c\u061b\u061f\u06d4\u0964\u0965\u2000-\u2bff\u3000-\u303f"
    r"\ufe00-\ufe6f\uff00-\uff0f\uff1a-\uff20\U0001f000-\U0001faff"
)
_LETTERS = rf"[^\s{_SYMBOLS}{UNSPACED}]+"
# An id, date or amount is one word: its parts would be shared only by the answers of one day.
_WORD = re.compile(rf"(?:(?<!\w)-(?=\d))?{_LETTERS}(?:(?:(?<=\d)[.,:/](?=\d)|[-']){_LETTERS})*|\S")
_NUMBER = re.compile(
    r"(?P<sign>-?)(?:(?P<whole>[1-9]\d{0,2}(?:,\d\d\d?)*,\d{3}|\d{1,30})(?:\.(?P<part>\d{1,30}))?"
    r"|(?P<dotted>[1-9]\d{0,2}(?:\.\d{3})+|\d{1,30})(?:,(?P<comma_part>\d{1,30}))?)"
    r"(?P<unit>-[^\W\d]+|[^\W\d]{1,4})?"
)
_DIGIT = re.compile("[0-9]")
_UNSPACED_RUN = re.compile(f"[{UNSPACED}]+")
_HIRAGANA = re.compile("[\u3040-\u309f]+")
# The markers of headings, quotations and list items, with their numbers.
_LINE_PREFIX = re.compile(r"(?:[#>•*+-]+\s+|\d{1,2}[.)]\s+)*")
# Emphasis, citation marks and link targets.
_MARKUP = re.compile(rf"\*\*|__|`|\[\^?\d{{1,3}}\]|\(?{LINK.pattern}\)?")
_INNER_SENTENCE_END = re.compile(r"[.!?]\S{0,2} |[。！？।؟].")  # noqa: RUF001
_NEGATION_TERM = "¬"
_LEADING_NO = re.compile(r"^no(?:[,.!]|$)")
_CLAUSE_BOUNDARY = re.compile(r"[,;:()—、，；]|\s[-–]\s")  # noqa: RUF001
_STEMMER = SnowballStemmer("english")

MAX_CACHED_LENGTH, MAX_CACHE_SIZE = 40, 100_000
CODE_BYTES = 4
_BIGRAM_BIT, _ROW_BITS = 1 << 38, 24

type Codes = NDArray[np.uint32]


class Quantity(NamedTuple):
    """A number in prose, with the words on either side of it."""

    value: float
    previous_word: str
    next_word: str


class Statement(NamedTuple):
    """A sentence or a list item."""

    text: str
    # The stems of its words, except function words, negations and numbers.
    terms: frozenset[str]
    # Those of `terms` that share a clause with a negation.
    negated_terms: frozenset[str]
    negation_count: int
    quantities: tuple[Quantity, ...]


class TokenizedText:
    """Each part is computed on first use. Pickling omits `statements`, which is large and rarely read."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __getstate__(self) -> dict[str, object]:
        return {"text": self.text, "code_bytes": self.code_bytes, "terms": self.terms}

    def discard_statements(self) -> None:
        """Free their memory. They are computed again if a finding needs them."""
        vars(self).pop("statements", None)

    @cached_property
    def codes(self) -> Codes:
        """One checksum for each word. All numbers share one, since they are compared by value."""
        return np.frombuffer(self.code_bytes, np.uint32)

    @cached_property
    def statements(self) -> tuple[Statement, ...]:
        return tuple(chain.from_iterable(map(_split_statements, self.text.split("\n"))))

    @cached_property
    def terms(self) -> frozenset[str]:
        return frozenset().union(*(statement.terms for statement in self.statements))

    @cached_property
    def code_bytes(self) -> bytes:
        return b"".join(map(_CODES.__getitem__, self.text.lower().split()))


class _NumberWord(str):
    """A number's text, as `0` and its unit."""

    value: float


class _ChunkCache[Value](dict[str, Value]):
    """Memoises a function of the text between two spaces. Unlike `lru_cache`, it retains no long text."""

    def __init__(self, compute_value: Callable[[str], Value]) -> None:
        self._compute_value = compute_value

    def __missing__(self, chunk: str) -> Value:
        value = self._compute_value(chunk)
        if len(self) >= MAX_CACHE_SIZE:
            self.clear()
        if len(chunk) <= MAX_CACHED_LENGTH:
            self[chunk] = value
        return value


def tokenize_text(text: str) -> TokenizedText:
    return TokenizedText(text)


def split_words(text: str) -> list[str]:
    return _WORD.findall(text.replace("’", "'"))


def list_words(text: str) -> list[str]:
    """Return the words that `TokenizedText.codes` encodes."""
    return list(chain.from_iterable(map(_WORDS.__getitem__, text.lower().split())))


def find_quantities(text: str) -> tuple[Quantity, ...]:
    words = ["", *list_words(text), ""] if _DIGIT.search(text) else []
    return tuple(
        Quantity(word.value, words[index - 1 - (words[index - 1] == ":")], word[1:] or words[index + 1])
        for index, word in enumerate(words)
        if type(word) is _NumberWord
    )


def find_spelling(term: str, text: str) -> str:
    """Return the word of `text` whose stem is `term`, or `term` if there is none."""
    return _map_spellings(text).get(term, term)


@lru_cache(maxsize=2)
def _map_spellings(text: str) -> dict[str, str]:
    """Map each stem to its first word."""
    words = dict.fromkeys(split_words(text))
    return {term: word for word in reversed(words) for term in _TERMS[word.lower()]}


def encode_bigrams(codes: NDArray[np.integer]) -> NDArray[np.int64]:
    bigrams: NDArray[np.int64] = codes[:-1].astype(np.int64) * 1_000_003 + codes[1:]
    return bigrams & (_BIGRAM_BIT - 1) | _BIGRAM_BIT


def build_ngram_matrix(texts: Sequence[TokenizedText]) -> tuple[NDArray[np.bool_], NDArray[np.int64]]:
    """Return which texts contain each word and bigram that two share, and each text's distinct count."""
    parts = [text.code_bytes for text in texts]
    codes = np.frombuffer(b"".join(parts), np.uint32).astype(np.int64)
    rows = np.arange(len(texts)).repeat([len(part) // CODE_BYTES for part in parts])
    bigrams = (encode_bigrams(codes) << _ROW_BITS | rows[1:])[rows[1:] == rows[:-1]]
    keys = np.concatenate([codes << _ROW_BITS | rows, bigrams])
    keys.sort()
    keys = np.concatenate([keys[:1], keys[1:][keys[1:] != keys[:-1]]])
    ngrams, rows = keys >> _ROW_BITS, keys & ((1 << _ROW_BITS) - 1)
    equals_previous, equals_next = np.zeros((2, len(ngrams)), dtype=bool)
    equals_previous[1:] = equals_next[:-1] = ngrams[1:] == ngrams[:-1]
    # The n-grams of a single text all go to column 0, which is dropped.
    columns = (equals_next > equals_previous).cumsum()
    membership = np.zeros((columns[-1:].sum() + 1, len(texts)), dtype=bool)
    membership.ravel()[columns * (equals_next | equals_previous) * len(texts) + rows] = True
    return membership[1:].T, np.bincount(rows, minlength=len(texts))


@lru_cache(maxsize=1024)
def _split_statements(line: str) -> tuple[Statement, ...]:
    line = _LINE_PREFIX.sub("", _MARKUP.sub("", line).strip(), count=1)
    sentences = segment("en", line) if _INNER_SENTENCE_END.search(line) else [line]
    statements = map(_parse_statement, map(str.strip, sentences))
    return tuple(statement for statement in statements if any(statement[1:]))


def _parse_statement(text: str) -> Statement:
    # A leading "No," is the opposite of "Yes,", and does not negate the rest of the sentence.
    lowered, verdict_count = _LEADING_NO.subn("", text.lower().replace("of course", ""))
    terms, negated_terms = _list_terms(lowered) + ["no"] * verdict_count, set[str]()
    negation_count = terms.count(_NEGATION_TERM)
    for clause in map(_list_terms, _CLAUSE_BOUNDARY.split(lowered)) if negation_count else ():
        if _NEGATION_TERM in clause:
            negated_terms.update(term for term in clause if len(term) > 1)
    return Statement(
        text,
        frozenset(terms) - {_NEGATION_TERM},
        frozenset(negated_terms),
        negation_count,
        find_quantities(text),
    )


def _list_terms(text: str) -> list[str]:
    return list(chain.from_iterable(map(_TERMS.__getitem__, text.split())))


def _extract_terms(chunk: str) -> Iterator[str]:
    if not chunk.isascii():
        yield from [_NEGATION_TERM] * len(NEGATION_PATTERN.findall(chunk))
        chunk = NEGATION_PATTERN.sub(" ", chunk)
        for run in _UNSPACED_RUN.findall(chunk):
            bigrams = map("".join, pairwise(run)) if len(run) > 1 else run
            # Hiragana by itself is grammar.
            yield from (bigram for bigram in bigrams if not _HIRAGANA.fullmatch(bigram))
        chunk = _UNSPACED_RUN.sub(" ", chunk)
    for word in _WORDS[chunk]:
        if type(word) is _NumberWord:
            yield from [_STEMMER.stem_word(word[1:])] * (len(word) > 1)
        elif _DIGIT.search(word) or unicodedata.category(word[0]) == "Sc" or word in "<>≤≥≠":
            yield word
        elif word[0].isalpha():
            for part in word.replace("n't", "-not").replace("'", "-").split("-"):
                if part in NEGATIONS:
                    yield _NEGATION_TERM
                elif part not in FUNCTION_WORDS and (part == word or len(part) > 2):
                    yield _STEMMER.stem_word(part)


def _split_chunk(chunk: str) -> tuple[str, ...]:
    return (chunk,) if chunk.isascii() and chunk.isalpha() else tuple(map(_parse_number, split_words(chunk)))


def _parse_number(word: str) -> str:
    """Parse `1,240.50` and `1.240,50` alike, with any unit attached. Return other words unchanged."""
    if word[0] > "9" or not (match := _NUMBER.fullmatch(word)):
        return word
    whole = re.sub("[.,]", "", match["whole"] or match["dotted"])
    number = _NumberWord("0" + (match["unit"] or "").lstrip("-"))
    number.value = float(f"{match['sign']}{whole}.{match['part'] or match['comma_part'] or 0}")
    return number


_WORDS = _ChunkCache(_split_chunk)
_TERMS = _ChunkCache(lambda chunk: tuple(_extract_terms(chunk)))
# Unlike `hash`, a CRC is the same in every process.
_CODES = _ChunkCache(
    lambda chunk: b"".join([zlib.crc32(word.encode()).to_bytes(CODE_BYTES) for word in _WORDS[chunk]])
)
