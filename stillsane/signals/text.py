"""Signals of a text as a whole: its label, layout, links, length, meaning and wording."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain

import numpy as np

from stillsane.signals.defects import is_refusal
from stillsane.signals.parsing import ParsedAnswer, ParseOptions
from stillsane.signals.signal import (
    MIN_SUPPORT,
    CategoricalSignal,
    DistanceSignal,
    Extractor,
    Feature,
    Signal,
)
from stillsane.signals.tokenizer import CODE_BYTES, LINK, Quantity, list_words, split_words
from stillsane.signals.values import FieldExtractor, FieldKey
from stillsane.stats.distances import Embed, Floats, compute_cosine_distances

OPENING_WORD_COUNT = 8
# Shorter answers count as this long, so that they do not differ by a large ratio.
MIN_LENGTH = 20
# The cosine distance to the nearest baseline answer at which an answer means something else.
MIN_SEMANTIC_DISTANCE = 0.45

# In a label, even case and punctuation can break the code that reads it.
_LABEL = re.compile(r"(?!-?0?[.,]\d+\Z)(?:\S{1,40}|(?=.{1,40}\Z)\S+(?: \S+){1,2}(?<![.!?]))")
# The strategies that reduce an answer to one value.
_REDUCERS: dict[str, Callable[[ParsedAnswer], str]] = {
    "exact": lambda answer: (
        f"“{answer.text}”" + " in a code fence" * bool(answer.json and answer.json.wrapping == "fenced")
    ),
    "lenient": lambda answer: (
        f"“{' '.join(word for word in split_words(answer.text.casefold()) if word[-1].isalnum())}”"
    ),
    "first_line": lambda answer: "“{}”".format(answer.text.partition("\n")[0]),
    "refusal": lambda answer: (
        "a refusal" if is_refusal(answer) or answer.sample.finish == "blocked" else "no refusal"
    ),
}
# Each has a substring that a match requires, which is faster to search for than the pattern.
_LAYOUTS = {
    "a code fence": ("```", r"^\s*```"),
    "indented lines": ("\n", r"^[ \t]{2,}[^\s*•\d-]|^\t"),
    "a table": ("|", r"^\|.*\|$"),
    "HTML or XML tags": ("</", r"</\w+>"),
    **{
        f"columns separated by {name}": (sign, rf"\A(?:(?=.*{sign}(?<=\S{sign})\S).*(?:\n|\Z))+\Z")
        for name, sign in {"semicolons": ";", "tabs": "\t"}.items()
    },
    "columns separated by commas": (",", r"\A(?:(?=.*,(?:(?<=[^\s\d],)\S|(?<=\S,)[^\s\d])).*(?:\n|\Z))+\Z"),
    "a list of lines": ("\n", r"\A(?:[^\n]{1,80}(?<![.!?:])(?:\n|\Z)){3,}\Z"),
    "missing spaces or line breaks": (
        "",
        r"[.!?:](?<=[a-z*]{2}.)(?:[A-Z][a-z]|[-#]+ |\d\. )|\d(?<=[a-z]{2}\d)\d* ",
    ),
}
_FORMATS = {
    "a heading": ("#", r"^#{1,6} "),
    "a bulleted list": ("\n", r"^[-*•] "),
    "a numbered list": ("\n", r"^\d{1,3}[.)] "),
    "bold text": ("**", r"\*\*\w"),
    "LaTeX": ("\\", r"\\[(\[]"),
    "several paragraphs": ("\n\n", r"\n\n"),
    "a closing question": ("?", r"\?\Z"),
}
# Embeddings do not distinguish values reliably, but they do respond to today's ids and dates.
_VALUE = re.compile(r"(?<![\w-])(?=[\w-]*\d)[\w-]+", re.ASCII)
# Not before a list item, whose depth is only style.
_INDENT = re.compile(r"^(?:\t+| {2,}+)(?![*•\d-])", re.MULTILINE)
_STRUCTURE = ("json_shape", "json_items", "tool_names")


class LabelExtractor(Extractor):
    def learn(self) -> None:
        # A chatty model answers only "Yes." more often on some days than on others.
        label_count = sum(map(_is_label, self.baseline))
        self._is_classifier = label_count >= MIN_SUPPORT * len(self.baseline)

    def extract(self, answer: ParsedAnswer, index: int | None) -> Iterator[Feature]:
        if reduce_answer := _REDUCERS.get(self.options.strategy or ""):
            yield Feature("answer_distribution", "value", reduce_answer(answer))
        elif not self.options.strategy and _is_label(answer):
            yield Feature(
                "answer_distribution", "value" if self._is_classifier else "style", f"“{answer.text}”"
            )


class LayoutExtractor(Extractor):
    def learn(self) -> None:
        self._last_words = {_get_last_word(answer) for answer in self.baseline}
        punctuated_count = sum(not answer.text[-1:].isalnum() for answer in self.baseline)
        self._ends_in_punctuation = punctuated_count >= MIN_SUPPORT * len(self.baseline)
        # Where the text is constant, one line's indentation may be all that changes.
        self._is_constant = len({answer.text for answer in self.baseline}) == 1

    def extract(self, answer: ParsedAnswer, index: int | None) -> Iterator[Feature]:
        if self.options.strategy or answer.json or not answer.text:
            return
        text = answer.sample.text.replace("\r\n", "\n").strip()
        names = match_patterns(_LAYOUTS, text)
        names += ["only capital letters"] * text.isupper() + ["no capital letters"] * text.islower()
        if self._is_constant and answer.text == self.baseline[0].text:
            names += [
                f"line {len(text[: match.end()].splitlines())} indented by {len(match[0])}"
                for match in _INDENT.finditer(text)
            ]
        yield from (Feature("answer_layout", "style", name) for name in names)
        if LINK.search(text):
            yield Feature("cited_links", "fact", "any link")
            yield from (
                Feature("cited_links", "term", f"the link {link}") for link in LINK.findall(answer.text)
            )
        if text[-1].isalnum() and self._is_cut_short(_get_last_word(answer)):
            yield Feature("cut_ending", "style", "a last word or sentence that is cut short")

    def _is_cut_short(self, last_word: str) -> bool:
        """Return True if the baseline ends in punctuation, or in a longer word with this beginning."""
        return self._ends_in_punctuation or (
            last_word not in self._last_words and any(word.startswith(last_word) for word in self._last_words)
        )


class QuantityExtractor(FieldExtractor):
    """The length of prose, and the numbers in it that vary. `StatementExtractor` compares constant ones."""

    compares_constants = False

    def read_values(self, answer: ParsedAnswer) -> Iterator[tuple[FieldKey, float]]:
        if self.options.strategy:
            return
        yield (
            FieldKey("length_chars", "the length in characters", "style", True),
            max(len(answer.prose.text), MIN_LENGTH),
        )
        values: dict[str, list[float]] = {}
        for value, previous_word, next_word in filter(
            _is_quantity, chain.from_iterable(statement.quantities for statement in answer.prose.statements)
        ):
            values.setdefault(f"the number after “{previous_word}”", []).append(value)
            values.setdefault(f"the number before “{next_word}”", []).append(value)
        # A context that occurs twice in one answer does not identify a number.
        yield from (
            (FieldKey("prose_numbers", name, "style"), numbers[0])
            for name, numbers in values.items()
            if len(numbers) == 1
        )


class MeaningExtractor(Extractor):
    def extract(self, answer: ParsedAnswer, index: int | None) -> Iterator[Feature]:
        if self.embed and not self.options.strategy and (others := self.list_others(index)):
            if any(other.prose.text == answer.prose.text for other in others):
                return
            vectors = self.embed([mask_values(item.prose.text) for item in (answer, *others)])
            if 1 - (vectors[1:] @ vectors[0]).max() >= MIN_SEMANTIC_DISTANCE:
                yield Feature("semantic_distance", "value", "a meaning unlike every baseline answer's")


@lru_cache(maxsize=64)
def mask_values(text: str) -> str:
    """Return the form in which `text` is embedded."""
    return _VALUE.sub("0", text)


def list_embedded_texts(answers: Iterable[ParsedAnswer], options: ParseOptions) -> list[str]:
    if options.strategy or SEMANTIC_DISTANCE.name in options.ignored_signals:
        return []
    return [mask_values(answer.prose.text) for answer in answers]


def match_patterns(patterns: dict[str, tuple[str, str]], text: str) -> list[str]:
    return [
        name
        for name, (substring, pattern) in patterns.items()
        if substring in text and re.search(pattern, text, re.MULTILINE)
    ]


def list_formats(answer: ParsedAnswer) -> list[str]:
    return match_patterns(_FORMATS, answer.prose.text)


def compute_semantic_distances(answers: Sequence[ParsedAnswer], embed: Embed | None) -> Floats | None:
    if not embed:
        return None
    return compute_cosine_distances(embed([mask_values(answer.prose.text) for answer in answers]))


def _compute_opening_distances(answers: Sequence[ParsedAnswer], _: Embed | None) -> Floats:
    """The fraction of the first few words that come after the first difference."""
    size = OPENING_WORD_COUNT * CODE_BYTES
    padded = b"".join([answer.prose.code_bytes[:size].ljust(size, b"\xff") for answer in answers])
    words = np.frombuffer(padded, np.uint32).reshape(len(answers), -1).T.copy()
    has_diverged = np.logical_or.accumulate(words[:, :, None] != words[:, None])
    return np.asarray(has_diverged.sum(axis=0, dtype=np.float32) / OPENING_WORD_COUNT)


def _is_label(answer: ParsedAnswer) -> bool:
    return not answer.json and bool(_LABEL.fullmatch(answer.text))


def _is_quantity(quantity: Quantity) -> bool:
    """Five digits after a word or a comma are a postcode or an id more often than an amount."""
    is_in_phrase = quantity.previous_word.isalpha() or quantity.previous_word == ","
    return not (10_000 <= quantity.value < 100_000 and quantity.value % 100 and is_in_phrase)


def _get_last_word(answer: ParsedAnswer) -> str:
    return next((word for word in reversed(list_words(answer.text[-60:])) if word[0].isalnum()), "")


SEMANTIC_DISTANCE = CategoricalSignal(
    "semantic_distance",
    "substance",
    "content",
    "The answers mean something else",
    MeaningExtractor,
    includes_model_output=False,
    superseded_by=(*_STRUCTURE, "answer_distribution", "key_words", "words", "prose_statements"),
)
LENGTH = CategoricalSignal(
    "length_chars",
    "substance",
    "content",
    "The answers are {ratio} as long",
    QuantityExtractor,
    includes_model_output=False,
    superseded_by=(*_STRUCTURE, "json_values"),
)
TEXT_SIGNALS = (
    CategoricalSignal(
        "cut_ending",
        "substance",
        "content",
        "The answers lose their last characters",
        LayoutExtractor,
        includes_model_output=False,
        superseded_by=(*_STRUCTURE, "answer_distribution"),
        part_of="format",
    ),
    CategoricalSignal(
        "answer_distribution",
        "substance",
        "content",
        "The answer is a different one",
        LabelExtractor,
        0.25,
        superseded_by=_STRUCTURE,
    ),
    CategoricalSignal(
        "cited_links",
        "substance",
        "content",
        "The answers cite other links",
        LayoutExtractor,
        superseded_by=_STRUCTURE,
        part_of="sources",
    ),
    CategoricalSignal(
        "prose_numbers",
        "substance",
        "content",
        "A number in the answers changed",
        QuantityExtractor,
        part_of="key_words",
    ),
    CategoricalSignal(
        "answer_layout",
        "substance",
        "content",
        "The answers are laid out differently, which may break code that reads them",
        LayoutExtractor,
        includes_model_output=False,
        superseded_by=_STRUCTURE,
        part_of="format",
    ),
)
WORDING = Signal("wording", "wording", "content", "The answers are worded differently")
OPENING = DistanceSignal(
    "opening",
    "wording",
    "content",
    "The answers begin differently",
    _compute_opening_distances,
    includes_model_output=False,
)
# These two detect nothing. They are more specific summaries of a change of wording.
VARIETY = Signal("variety", "wording", "content", "The answers vary more", includes_model_output=False)
FORMAT = Signal(
    "format", "wording", "content", "The answers are formatted differently", includes_model_output=False
)
