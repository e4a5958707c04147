"""Finds the dates and times in a text, in any locale, with every way that each can be read."""

import json
import re
import string
from collections.abc import Iterable, Iterator, Mapping
from datetime import date
from functools import cache, lru_cache
from importlib.resources import files
from itertools import product, repeat
from typing import NamedTuple

from stillsane.signals.tokenizer import UNSPACED

DAY_S = 86_400
# A shorter name of a weekday or month is an ordinary word in some language, unless a number is beside it.
MIN_STANDALONE_NAME_LENGTH = 5
# A date that is farther from today does not follow the clock.
MAX_YEARS_FROM_TODAY = 10

_EPOCH = date(1970, 1, 1).toordinal()
_CLOCK = r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,]\d+)?)?"
_ORDINAL = r"(?:\.|º|°|er|st|nd|rd|th|e)?"
_YEAR = r"(?:[,.]?[ -](?:de |del )?(?P<year>\d{4}|(?<=-)\d\d))?"
# While the forms are matched, the names of months are written as runs of @, and of weekdays as runs of &.
_MONTH, _WEEKDAY = r"(?<!@)(?P<month_name>@++)\.?", r"(?<!&)(?P<weekday_name>&++)"
# The form, and its pattern. Earlier ones win where two overlap. Parts `a`, `b` and `c` come in any order.
_FORMS = [
    ("timestamp", rf"(?P<year>\d{{4}})-(?P<month>\d\d)-(?P<day>\d\d)[T ]{_CLOCK}Z?"),
    (
        "timestamp",
        r"(?P<year>20\d\d)(?P<month>\d\d)(?P<day>\d\d)[T_-]?(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d)?Z?",
    ),
    ("timestamp", r"(?P<epoch>[12]\d{9})(?:\d{3}){0,3}(?:\.\d+)?"),
    ("week", r"(?:(?P<year>20\d\d)-W|KW ?)(?P<week>\d\d?)"),
    ("clock", r"(?P<hour>\d\d?)(?:h|[時时点시] ?|\.(?=\d\d Uhr))(?P<minute>\d\d?)"),
    ("day", r"(?P<a>\d{1,4})(?:[-/.]|[.年년] ?)(?P<b>\d\d?)(?:[-/.]|[.月월] ?)(?P<c>\d{1,4})"),
    ("day", r"(?P<year>20\d\d)(?P<month>[01]\d)(?P<day>[0-3]\d)"),
    ("day", r"(?P<a>\d\d)(?P<b>[0-3]\d)(?P<c>\d\d|20\d\d)(?![.,]\d)"),
    ("day", r"(?P<month>\d\d?)[月월] ?(?P<day>\d\d?)"),
    ("day", r"(?P<day>\d\d?) tháng (?P<month>\d\d?)(?:(?: năm|,) (?P<year>\d{4}))?"),
    ("day", rf"(?P<year>\d{{4}})\.? {_MONTH} (?P<day>\d\d?)"),
    ("day", rf"(?P<day>\d\d?){_ORDINAL}[ -]?(?:of |de |d')?{_MONTH}{_YEAR}"),
    ("day", rf"{_MONTH}[ -]+(?:the )?(?P<day>\d\d?)(?:st|nd|rd|th)?{_YEAR}"),
    ("day", r"(?P<a>\d\d?)(?:/(?P<b>\d\d?)|\.(?P<c>\d\d?)\.)"),
    ("clock", rf"{_CLOCK}(?: ?(?P<half>[AaPp])\.?[Mm])?"),
    ("hour", r"(?P<hour>\d\d?) ?(?:(?P<half>[AaPp])\.?[Mm]|Uhr|o'clock|[時点시])"),
    ("day", rf"(?:(?<=& )|(?<=&, )|(?<=& the )|(?<=&, the )|(?<=&, den ))(?P<day>\d\d?){_ORDINAL}"),
    ("day", r"(?<=the )(?P<day>\d\d?)(?:st|nd|rd|th)(?! [a-z])"),
    ("month", rf"{_MONTH}(?: (?:de )?(?P<year>\d{{4}}))?"),
    ("year", r"(?<![\d.,$])(?P<year>20[2-9]\d)(?![.,]\d)"),
    ("weekday", _WEEKDAY),
]
_NUMERIC_HINT = re.compile(
    r"\d(?:[-/:年月년월]\s?\d|\.\s?\d\d?\.|\d{5}|[a-z]{2}\b| tháng"
    r"|h\d|[時时点시]| ?(?:[AaPp]\.?[Mm]|Uhr|o'c))|20[2-9]\d|KW"
)
# Every index at which one of `_FORMS` can start. Trying only these is ten times as fast as searching.
_FORM_START = re.compile(r"[\d@&K](?<![0-9A-Za-z][0-9K])(?<!@@|&&)(?:(?<!K)|(?=W))")
_LETTERS = re.compile(rf"(?:[^\W\d_{UNSPACED}]|[\u0900-\u0dff])+")
_ASCII_SEPARATORS = (string.punctuation + string.digits + string.whitespace).encode()
_ASCII_SEPARATORS_TO_SPACES = bytes.maketrans(_ASCII_SEPARATORS, b" " * len(_ASCII_SEPARATORS))
_OTHER_SEPARATORS = "،。\xa0\u202f«»“”„’—–"
_NEXT_NAME = re.compile(rf"[,.]{{0,2}} (?:\d\d?\.? )?({_LETTERS.pattern})")
_ABBREVIATED = re.compile(r"[.-]| \d{4}")
_BEFORE_A_NUMBER = re.compile(r"[,.]{0,2}[ -]{0,2}(?:the |den |de )?\d")
_AFTER_A_NUMBER = re.compile(rf"\d{_ORDINAL}[ -]?(?:of |de |d')?\Z")
# The weekdays of Chinese and Japanese, which no space sets apart.
_UNSPACED_NAME = re.compile(
    r"(?:星期|周|週)[一二三四五六日天]|[月火水木金土日]曜日|[월화수목금토일]요일|(?<=[(\uff08])[月火水木金土日](?=[)\uff09])"
)


class DateMatch(NamedTuple):
    start: int
    text: str
    form: str
    # Since 1970. More than one where the writing is ambiguous, as in 01/02/2027.
    values_s: tuple[int, ...]


class _Name(NamedTuple):
    months: list[int]
    weekdays: list[int]


@lru_cache(maxsize=64)
def find_dates(text: str, today: date) -> list[DateMatch]:
    names = sorted(_find_names(text))
    if not names and not _NUMERIC_HINT.search(text):
        return []
    escaped, chunks, position = text.replace("@", "\0").replace("&", "\0"), [], 0
    for start, end, placeholder in names:
        # A Chinese weekday between spaces is found twice.
        if start >= position:
            chunks += [escaped[position:start], placeholder * (end - start)]
            position = end
    unmatched = "".join(chunks) + escaped[position:]
    matches, starts = [], [match.start() for match in _FORM_START.finditer(unmatched)]
    for form, pattern in _compile_patterns():
        masked_chunks, position, previous_end = [], 0, 0
        for match in filter(None, map(pattern.match, repeat(unmatched), starts)):
            if match.start() < previous_end:
                continue
            previous_end = match.end()
            parts = {key: text[slice(*match.span(key))] for key, part in match.groupdict().items() if part}
            if values := tuple(_parse_values_s(form, parts, today)):
                matches.append(DateMatch(match.start(), text[slice(*match.span())], form, values))
                masked_chunks += [unmatched[position : match.start()], "\0" * len(match[0])]
                position = match.end()
        unmatched = "".join(masked_chunks) + unmatched[position:]
    return sorted(matches)


def _find_names(text: str) -> Iterator[tuple[int, int, str]]:
    """Yield the span of each month or weekday name, with its placeholder character."""
    calendar_names = _load_names()
    # Turkish İ is the one letter whose lower-case form is longer.
    words = f" {text.replace('İ', 'i').lower()} "
    # `str.translate` is far slower on text that is not ASCII.
    words = words.encode(errors="replace").translate(_ASCII_SEPARATORS_TO_SPACES).decode()
    if not text.isascii():
        yield from ((*match.span(), "&") for match in _UNSPACED_NAME.finditer(text))
        for separator in _OTHER_SEPARATORS:
            words = words.replace(separator, " ")
    for start, end in _find_spans(words, calendar_names.keys() & words.split(" ")):
        word, name = text[start:end], calendar_names[words[start + 1 : end + 1]]
        if len(word) == 1 and text[start - 1 : start].isdigit():
            # Korean 월 is Monday by itself, and "month" after a number.
            continue
        after_number = _AFTER_A_NUMBER.search(text, max(start - 8, 0), start)
        # `Fri Mar 7`, and `mar. 7 mars`, whose first word is also a month.
        precedes_date = (next_name := _NEXT_NAME.match(text, end)) and next_name[1].lower() in calendar_names
        is_next_to_date = after_number or precedes_date or _BEFORE_A_NUMBER.match(text, end)
        is_marked = (
            word != word.lower() or not word.isascii() or precedes_date or _ABBREVIATED.match(text, end)
        )
        if len(word) >= MIN_STANDALONE_NAME_LENGTH or (is_next_to_date and (is_marked or len(word) > 3)):
            is_month = name.months and not (name.weekdays and precedes_date and not after_number)
            yield start, end, "@" if is_month else "&"


def _find_spans(padded: str, words: Iterable[str]) -> Iterator[tuple[int, int]]:
    for word in words:
        start = -1
        while (start := padded.find(f" {word} ", start + 1)) >= 0:
            yield start, start + len(word)


def _parse_values_s(form: str, parts: Mapping[str, str], today: date) -> Iterator[int]:
    def get_number(name: str) -> int:
        return int(parts.get(name, 0))

    hour = get_number("hour")
    if half := parts.get("half"):
        hour = hour % 12 + 12 * (half in "Pp")
    seconds = get_number("epoch") + hour * 3600 + get_number("minute") * 60 + get_number("second")
    if form == "weekday":
        # 1970 began on a Thursday.
        yield from ((weekday - 3) * DAY_S for weekday in _look_up_name(parts["weekday_name"]).weekdays)
    elif form in ("clock", "hour") or "epoch" in parts:
        yield seconds
    elif form == "week":
        first = date.fromisocalendar(int(parts.get("year", today.year)), 1, today.isoweekday())
        yield (first.toordinal() + 7 * (get_number("week") - 1) - _EPOCH) * DAY_S
    else:
        for year, month, day in _list_calendar_dates(form, parts, today):
            # Two digits are a year only if it is near: 1.2.3 is a version.
            year += 2000 * (abs(year + 2000 - today.year) <= 1)
            if 1 <= month <= 12 and 1 <= day <= 31 and abs(year - today.year) <= MAX_YEARS_FROM_TODAY:
                yield (date(year, month, 1).toordinal() + day - 1 - _EPOCH) * DAY_S + seconds


def _list_calendar_dates(form: str, parts: Mapping[str, str], today: date) -> list[tuple[int, int, int]]:
    """Year, month and day. A part that is left out may be any that is near today's."""
    years = [int(parts["year"])] if "year" in parts else [today.year - 1, today.year, today.year + 1]
    match [int(parts[key]) for key in "abc" if key in parts]:
        case [a, b, c]:
            return [(a, b, c), (c, b, a), (c, a, b)]
        case [a, b]:
            return [(year, *order) for year in years for order in ((a, b), (b, a))]
    day = int(parts.get("day", today.day))
    if "month_name" in parts:
        months = _look_up_name(parts["month_name"]).months
    elif "month" in parts or form == "year":
        months = [int(parts.get("month", today.month))]
    else:
        near = (divmod(today.year * 12 + today.month - 1 + step, 12) for step in (-1, 0, 1))
        return [(year, month + 1, day) for year, month in near]
    return list(product(years, months, [day]))


def _look_up_name(word: str) -> _Name:
    return _load_names().get(word.replace("İ", "i").lower(), _Name([], []))


@cache
def _compile_patterns() -> list[tuple[str, re.Pattern[str]]]:
    return [(form, re.compile(rf"(?<![0-9A-Za-z]){pattern}(?![0-9A-Za-z])")) for form, pattern in _FORMS]


@cache
def _load_names() -> dict[str, _Name]:
    table = json.loads(files(__package__).joinpath("calendar_names.json").read_bytes())
    names: dict[str, _Name] = {}
    for kind, first in (("months", 1), ("weekdays", 0)):
        for value, spellings in enumerate(table[kind], first):
            for spelling in spellings.split():
                getattr(names.setdefault(spelling, _Name([], [])), kind).append(value)
    return names
