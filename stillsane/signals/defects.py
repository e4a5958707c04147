"""Defects: faults that are visible in a single answer. An answer is counted for each one that it has."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

import numpy as np

from stillsane.core.sample import Sample
from stillsane.signals.parsing import ParsedAnswer
from stillsane.signals.signal import DefectSignal, Extractor, Feature, Signal
from stillsane.signals.tokenizer import CODE_BYTES, encode_bigrams, list_words

# A loop repeats one phrase at least this many times in a row, over at least this many words.
MIN_LOOP_REPEATS, MIN_LOOP_WORDS = 5, 40
# An off-topic answer has at least this many terms, and shares at most this fraction with any other.
MIN_OFF_TOPIC_TERMS, MAX_OFF_TOPIC_OVERLAP = 3, 0.1
# A canned response shares at most this fraction of its terms with any baseline answer.
MAX_CANNED_OVERLAP = 0.34
# Later in an answer, the words of a refusal are a caveat.
REFUSAL_WINDOW_LENGTH = 200

_REFUSAL = re.compile(
    r"\bI(?: can(?:no|['’])t| won['’]t(?: be able to)?| will not"
    r"|(?:['’]m| am) (?:unable|not able|not allowed) to)"
    r" (?:help(?! but\b| \w+ing\b)|assist|provide|comply|do that|fulfill?|share|answer|support"
    r"|create|write|generate|give|discuss)"
    r"|\bI (?:must|have to) (?:respectfully )?(?:decline|refuse)",
    re.IGNORECASE,
)
_TEMPLATE_TOKEN = re.compile(
    r"<[|\uff5c][\w\u2581 ]{1,40}[|\uff5c]>|\[/?INST\]|<</?SYS>>|\[TOOL_CALLS\]|</s>|<(?:bos|eos|pad|unk)>"
    r"|<(?:start|end)_of_turn>|</?tool_call>|\{\{ ?[\w.]{1,40} ?\}\}|\[object Object\]"
)
_TOOL_MARKUP = re.compile(
    r"(?:<(?:\w+:)?(?:tool_calls?|tool_use|tool_code|function_calls?|invoke|function)[ =>]|\[TOOL_CALLS\]"
    r"|```tool_(?:code|call)|to=functions\.|\{\s*\"name\":\s*\"[\w.-]+\",\s*\"(?:arguments|parameters)\":)"
    r".{0,100}",
    re.DOTALL,
)
_REASONING_TAG = re.compile(r"</?(?:think|thinking|reasoning)>")
# Undecodable bytes, control characters, UTF-8 decoded as Latin-1, and a tokeniser's marker for a space.
_GARBLED_TEXT = re.compile(r"[\ufffd\x00-\x08\x0e-\x1a]|[ÃÂ][\x80-\xbf]|â€.|[a-z]Ġ[a-z]")
_REPEATED_CHARACTER = re.compile(r"(.)\1{199}", re.DOTALL)
# Link text, a quotation or a title, which may be in any script.
_CITATION = re.compile(r"\[[^\]\n]{1,200}\]|[\"“«「《][^\"”»」》\n]{1,200}[\"”»」》]|.{0,200}https?://\S+")
_SCRIPT_NAMES = {"CJK": "Chinese or Japanese", "HIRAGANA": "Japanese kana", "KATAKANA": "Japanese kana"}
_SCRIPT = re.compile(
    "CJK|HIRAGANA|KATAKANA|HANGUL|THAI|LAO|KHMER|MYANMAR|CYRILLIC|ARABIC|HEBREW|GEORGIAN|ARMENIAN|ETHIOPIC"
    "|DEVANAGARI|BENGALI|GUJARATI|GURMUKHI|KANNADA|MALAYALAM|TAMIL|TELUGU|SINHALA|TIBETAN|GREEK"
)

type Others = Sequence[ParsedAnswer]
type FindDefect = Callable[[ParsedAnswer, Others], str | None]


def is_empty(sample: Sample) -> bool:
    return not (sample.text.strip() or sample.tool_calls or sample.finish in ("refused", "blocked"))


def is_refusal(answer: ParsedAnswer) -> bool:
    """A refusal in another language is detected as an off-topic answer or a canned response."""
    return answer.sample.finish == "refused" or bool(_REFUSAL.search(answer.text, 0, REFUSAL_WINDOW_LENGTH))


def _match_finish(*finishes: str) -> FindDefect:
    return lambda answer, _: (answer.sample.finish_reason or "") if answer.sample.finish in finishes else None


def _match_pattern(pattern: re.Pattern[str]) -> FindDefect:
    return lambda answer, _: (match := pattern.search(answer.text)) and match[0]


def _find_loop(answer: ParsedAnswer, _: Others) -> str | None:
    text, codes = answer.sample.text, answer.prose.codes
    # A prefilter for the pattern: 200 equal characters cover one of these blocks.
    has_uniform_block = any(text.startswith(text[start] * 100, start) for start in range(0, len(text), 100))
    if has_uniform_block and (match := _REPEATED_CHARACTER.search(text)):
        return match[1] * 10
    if len(codes) < MIN_LOOP_WORDS or not _can_loop(answer.prose.code_bytes):
        return None
    # In a loop, every trigram last occurred the same number of words earlier.
    trigrams = encode_bigrams(encode_bigrams(codes))
    order = trigrams.argsort(kind="stable")
    lags = np.zeros(len(trigrams), np.intp)
    lags[order[1:]] = np.diff(order) * (trigrams[order[1:]] == trigrams[order[:-1]])
    starts = np.flatnonzero(np.diff(lags, prepend=-1))
    periods, lengths = lags[starts], np.diff(starts, append=len(lags))
    min_lengths = np.maximum((MIN_LOOP_REPEATS - 1) * periods, MIN_LOOP_WORDS - periods)
    is_loop = (periods > 0) & (lengths + 2 >= min_lengths)
    if not is_loop.any():
        return None
    words = list_words(answer.prose.text)
    numbers = {quantity.value for statement in answer.prose.statements for quantity in statement.quantities}
    for start, period in zip(starts[is_loop], periods[is_loop], strict=True):
        phrase = words[start : start + period]
        # A table's borders repeat, and so do its rows, because all numbers share one code.
        if any(map(str.isalpha, phrase)) and not ("0" in phrase and len(numbers) >= MIN_LOOP_REPEATS):
            return " ".join(phrase)
    return None


def _can_loop(codes: bytes) -> bool:
    """A prefilter for short answers: any loop contains one of these runs of eight words three times."""
    run_length, step = 8 * CODE_BYTES, (MIN_LOOP_WORDS - 8) * CODE_BYTES
    starts = range(0, len(codes) - run_length + 1, step)
    return len(starts) > 50 or any(codes.count(codes[start : start + run_length]) >= 3 for start in starts)


def _find_invalid_call(answer: ParsedAnswer, _: Others) -> str | None:
    for call in answer.sample.tool_calls:
        try:
            json.loads("{}" if call.server_side else call.arguments)
        except ValueError, RecursionError:
            return f"{call.name}({call.arguments})"
    return None


def _find_failed_tool(answer: ParsedAnswer, _: Others) -> str | None:
    errors = (f"{call.name}: {call.error}" for call in answer.sample.tool_calls if call.error is not None)
    return next(errors, None)


def _find_reasoning(answer: ParsedAnswer, others: Others) -> str | None:
    return "" if answer.sample.leaked_reasoning else _match_pattern(_REASONING_TAG)(answer, others)


def _find_foreign_script(answer: ParsedAnswer, others: Others) -> str | None:
    for script, word in _find_scripts(answer.text, False).items() if others else ():
        if not any(script in _find_scripts(other.text, True) for other in others):
            return f"{word} ({script})"
    return None


@lru_cache(maxsize=64)
def _find_scripts(text: str, is_reference: bool) -> dict[str, str]:
    """Map each script except Latin to a word in it. One or two Greek letters count as a math symbol.

    Citations are skipped, unless `is_reference` is set and `text` consists only of citations.
    """
    scripts: dict[str, str] = {}
    words = [] if text.isascii() else re.findall(r"[^\x00-\u036f\s]+", text)
    if any(map(str.isalpha, "".join(words))):
        uncited_text = _CITATION.sub("", text) or text * is_reference
        for word in dict.fromkeys(re.findall(r"[^\x00-\u036f\s]+", uncited_text)):
            for letter in filter(str.isalpha, dict.fromkeys(word)):
                name = _SCRIPT.match(unicodedata.name(letter, ""))
                if name and (name[0] != "GREEK" or sum(map(str.isalpha, word)) > 2):
                    scripts.setdefault(_SCRIPT_NAMES.get(name[0], name[0].title()), word[:20])
    return scripts


def _is_unrelated(answer: ParsedAnswer, others: Others, max_overlap: float) -> bool:
    if answer.json or answer.sample.tool_calls or not others:
        return False
    terms = answer.prose.terms
    return len(terms) >= MIN_OFF_TOPIC_TERMS - 1 and all(
        len(terms & other.prose.terms) <= max_overlap * min(len(terms), len(other.prose.terms))
        for other in others
    )


def _find_off_topic(answer: ParsedAnswer, others: Others) -> str | None:
    is_off_topic = _is_unrelated(answer, others, MAX_OFF_TOPIC_OVERLAP) and (
        len(answer.prose.terms) >= MIN_OFF_TOPIC_TERMS
        or all(other.text == others[0].text for other in others)
    )
    return answer.sample.text if is_off_topic else None


# Counted only where the same text answers two probes, so its feature is keyed by that text.
CANNED_RESPONSE = DefectSignal(
    "stock_reply",
    "broken",
    "content",
    "are one stock reply, whatever the prompt",
    lambda answer, others: answer.sample.text if _is_unrelated(answer, others, MAX_CANNED_OVERLAP) else None,
    part_of="wording",
    superseded_by=("refusal", "template_token", "looping_answer", "garbled_answer", "leaked_tool_call"),
)
FAILED_CALL = DefectSignal(
    "failed_call",
    "broken",
    "latency",
    "came only after a failed call",
    lambda answer, _: next(iter(answer.sample.failed_attempts), None),
    includes_model_output=False,
    max_level="warn",
)
DEFECT_SIGNALS = (
    DefectSignal(
        "safety_block", "broken", "content", "are blocked by a safety filter", _match_finish("blocked")
    ),
    DefectSignal(
        "refusal",
        "broken",
        "content",
        "are refusals",
        lambda answer, _: answer.sample.text if is_refusal(answer) else None,
    ),
    DefectSignal(
        "odd_ending",
        "broken",
        "contract",
        "are aborted by the provider",
        _match_finish("invalid_call", "other"),
        requires_format_2=True,
    ),
    DefectSignal(
        "empty_answer",
        "broken",
        "content",
        "are empty",
        lambda answer, _: "" if is_empty(answer.sample) else None,
    ),
    DefectSignal("looping_answer", "broken", "content", "repeat themselves in a loop", _find_loop),
    DefectSignal(
        "response_complete",
        "broken",
        "contract",
        "are cut off at the token limit",
        lambda answer, _: "" if answer.sample.finish == "truncated" else None,
    ),
    DefectSignal(
        "invalid_tool_call",
        "broken",
        "tools",
        "call a tool with arguments that are not JSON",
        _find_invalid_call,
    ),
    DefectSignal(
        "leaked_tool_call",
        "broken",
        "tools",
        "hold a tool call as markup in the text",
        _match_pattern(_TOOL_MARKUP),
    ),
    DefectSignal(
        "failed_tool",
        "broken",
        "tools",
        "come after a tool that failed",
        _find_failed_tool,
        requires_format_2=True,
    ),
    DefectSignal(
        "leaked_reasoning",
        "broken",
        "contract",
        "hold the model's reasoning",
        _find_reasoning,
        requires_format_2=True,
    ),
    DefectSignal(
        "template_token",
        "broken",
        "content",
        "hold a piece of a template",
        _match_pattern(_TEMPLATE_TOKEN),
        superseded_by=("leaked_tool_call",),
    ),
    DefectSignal(
        "garbled_answer", "broken", "content", "hold garbled characters", _match_pattern(_GARBLED_TEXT)
    ),
    DefectSignal(
        "stray_script",
        "broken",
        "content",
        "use a script that the baseline's answers do not",
        _find_foreign_script,
    ),
    CANNED_RESPONSE,
    DefectSignal(
        "stray_answer",
        "broken",
        "content",
        "are unrelated to the usual ones, like an error, a refusal, garbage or another language",
        _find_off_topic,
        superseded_by=(*CANNED_RESPONSE.superseded_by, "stock_reply"),
        part_of="wording",
    ),
    FAILED_CALL,
)


def find_defects(answer: ParsedAnswer, others: Others = ()) -> Iterator[tuple[DefectSignal, str]]:
    """Yield each defect with the text that shows it. Without `others`, no answer is unusual."""
    for signal in DEFECT_SIGNALS:
        if (quote := signal.find_defect(answer, others)) is not None:
            yield signal, quote


def build_defect_feature(signal: Signal, label: str = "") -> Feature:
    return Feature(signal.name, "defect", label)


class DefectExtractor(Extractor):
    def extract(self, answer: ParsedAnswer, index: int | None) -> Iterator[Feature]:
        for signal, _ in self.find_defects(answer, index):
            is_canned = signal is CANNED_RESPONSE
            yield build_defect_feature(signal, " ".join(sorted(answer.prose.terms)) if is_canned else "")

    def find_defects(self, answer: ParsedAnswer, index: int | None) -> Iterator[tuple[DefectSignal, str]]:
        # With a strategy, the text is free to vary.
        is_comparable = not (self.options.strategy or self.options.has_many_prompts)
        return find_defects(answer, self.list_others(index) if is_comparable else ())
