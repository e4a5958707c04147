"""Rewrites what follows the clock, so that it reads the same in every answer and locale.

A date or time is unchanged if its value is, or if its offset from the time of the answer is. One that
matches an earlier one in either way is replaced with the earlier text.
"""

# ruff: noqa: RUF001
import re
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from functools import cache, lru_cache

import numpy as np

from stillsane.signals.dates import DAY_S, DateMatch, find_dates

# Allows for an app's clock skew and response time.
CLOCK_TOLERANCE_S = 180
TIME_ZONE_OFFSETS_S = range(-12 * 3600, 14 * 3600 + 1, 1800)
# Bounds the comparisons for each date.
MAX_ANCHORS = 16

_WEEK_S = 7 * DAY_S
_PERIODS_S = {"clock": DAY_S, "hour": DAY_S, "weekday": _WEEK_S}
# A week, month or year by itself is parsed as today's date in it.
_TOLERANCES_S = {"timestamp": CLOCK_TOLERANCE_S, "clock": CLOCK_TOLERANCE_S, "hour": 3599}
_TOLERANCES_S |= {"week": _WEEK_S, "month": 4 * DAY_S, "year": 2 * DAY_S}
# Each line has one language's greetings for the times of day. All are replaced with the first.
_GREETINGS = """good day, good morning, good afternoon, good evening, good night
guten tag, guten morgen, guten abend, gute nacht
schönen tag, schönen morgen, schönen nachmittag, schönen abend
bonjour, bonsoir
bonne journée, bonne soirée, bonne nuit
buenos días, buenas tardes, buenas noches
bom dia, boa tarde, boa noite
buongiorno, buon pomeriggio, buonasera
goedemiddag, goedemorgen, goedenavond
god dag, goddag, god morgon, god morgen, godmorgen, god eftermiddag, god kväll, god aften, god kveld
hyvää päivää, hyvää huomenta, hyvää iltaa
dzień dobry, dobry wieczór
dobrý den, dobré ráno, dobré odpoledne, dobrý večer
bună ziua, bună dimineața, bună seara
iyi günler, günaydın, iyi akşamlar
selamat siang, selamat pagi, selamat sore, selamat malam
chào buổi sáng, chào buổi chiều, chào buổi tối
добрый день, доброе утро, добрый вечер
добрий день, доброго ранку, добрий вечір
καλημέρα, καλησπέρα
صباح الخير, مساء الخير
בוקר טוב, ערב טוב, צהריים טובים
こんにちは, おはようございます, おはよう, こんばんは
上午好, 早上好, 中午好, 下午好, 晚上好, 早安, 午安, 晚安
좋은 아침, 좋은 오후, 좋은 저녁
सुप्रभात, शुभ प्रभात, शुभ दोपहर, शुभ संध्या"""
_CANONICAL_GREETINGS = {
    greeting: line.partition(",")[0] for line in _GREETINGS.split("\n") for greeting in line.split(", ")
}
_ASCII_GREETING_PREFIXES = {"morning", "afternoon", "evening", "have a "}.union(
    greeting[:5] for greeting in _CANONICAL_GREETINGS if greeting.isascii()
)
# A greeting is within this many characters of either end of an answer.
_EDGE_LENGTH = 80
# Both the name and the value must look like a signature: `?token=undefined` and `?policy=returns` do not.
_LINK_SIGNATURE = re.compile(
    r"(?<=[?&;])((?:x-amz-|x-goog-)[\w-]+|[\w-]*(?:sig|signature|token|expires|hmac|policy)|exp|s[et]|sk[et])"
    r"=(?=[^\s&\"')<>\\]*\d)(?:[^\s&\"')<>\\]{16,}|\d{10})",
    re.IGNORECASE,
)


class DateNormalizer:
    """Rewrites the texts of one probe's answers, oldest first."""

    def __init__(self) -> None:
        self._anchors: dict[tuple[object, ...], dict[str, tuple[DateMatch, float]]] = defaultdict(dict)

    def normalize(self, text: str, answered_at: datetime | None) -> str:
        if "=" in text and "?" in text:
            text = _LINK_SIGNATURE.sub(r"\1=", text)
        text = _normalize_greetings(text)
        if answered_at is None or not (matches := find_dates(text, answered_at.date())):
            return text
        chunks, position = [], 0
        for index, match in enumerate(matches):
            # The same position in the answer is tried first: on the due date, "today" is still today.
            keys: list[tuple[object, ...]] = [(match.form, index, len(matches))]
            if len(matches) <= MAX_ANCHORS:
                keys.append((match.form,))
            chunks += [text[position : match.start], self._find_anchor(match, answered_at.timestamp(), keys)]
            position = match.start + len(match.text)
        return "".join(chunks) + text[position:]

    def _find_anchor(self, match: DateMatch, time_s: float, keys: Sequence[tuple[object, ...]]) -> str:
        for key in keys:
            anchors = self._anchors[key]
            if match.text in anchors:
                return match.text
            for anchor, anchor_time_s in anchors.values():
                if _is_following_clock(anchor, anchor_time_s, match, time_s):
                    return anchor.text
        for key in keys:
            if len(anchors := self._anchors[key]) < MAX_ANCHORS:
                anchors[match.text] = (match, time_s)
        return match.text


def _normalize_greetings(text: str) -> str:
    edges = text if len(text) <= 2 * _EDGE_LENGTH else f"{text[:_EDGE_LENGTH]} {text[-_EDGE_LENGTH:]}"
    # This is far faster than the pattern, which most runs then need not compile.
    if edges.isascii() and not any(map(edges.lower().__contains__, _ASCII_GREETING_PREFIXES)):
        return text

    def replace_greeting(match: re.Match[str]) -> str:
        if _EDGE_LENGTH < match.start() < len(text) - _EDGE_LENGTH:
            return match[0]
        return _CANONICAL_GREETINGS.get(match[0].lower(), "day").capitalize()

    return _compile_greeting_pattern().sub(replace_greeting, text)


@cache
def _compile_greeting_pattern() -> re.Pattern[str]:
    return re.compile(
        rf"(?i)(?<![a-z])(?:{'|'.join(_CANONICAL_GREETINGS)})(?![a-z])|^(?:morning|afternoon|evening)(?=[!,])"
        r"|have a (?:good|nice|great|lovely|wonderful) (?:morning|afternoon|evening|day|night|weekend)"
    )


def _is_following_clock(anchor: DateMatch, anchor_time_s: float, match: DateMatch, time_s: float) -> bool:
    elapsed_s = time_s - anchor_time_s
    if match.form in ("timestamp", "clock"):
        # Daylight saving time shifts a clock by an hour, but 17:00 becoming 18:00 is a changed schedule.
        is_round = all(value % 900 == 0 for value in (*anchor.values_s, *match.values_s))
        shifts = (0, 3600, -3600) if abs(elapsed_s) > DAY_S / 2 and not is_round else (0,)
        expected_offsets = {elapsed_s + shift for shift in shifts}
    elif match.form == "hour":
        # At about the same time of day, another hour is a change.
        expected_offsets = {elapsed_s} if 3600 < elapsed_s % DAY_S < DAY_S - 3600 else set()
    else:
        expected_offsets = _list_day_offsets(int(anchor_time_s // 1800), int(time_s // 1800))
    period, tolerance = _PERIODS_S.get(match.form, float("inf")), _TOLERANCES_S.get(match.form, 0)
    if any(
        min(error := abs(value - anchor_value - offset) % period, period - error) <= tolerance
        for anchor_value in anchor.values_s
        for value in match.values_s
        for offset in expected_offsets
    ):
        return True
    return (
        match.form in ("day", "weekday")
        and int(anchor_time_s // DAY_S) != int(time_s // DAY_S)
        and not _list_relative_dates(anchor, anchor_time_s).isdisjoint(_list_relative_dates(match, time_s))
    )


def _list_relative_dates(match: DateMatch, time_s: float) -> set[str]:
    """Express `match` as a count of working days from `time_s`, and as the next such weekday."""
    today, descriptions = int(time_s // DAY_S), set()
    for day in (value // DAY_S for value in match.values_s):
        day = today + (day - today) % 7 if match.form == "weekday" else day
        dates = np.datetime64(today, "D"), np.datetime64(day, "D")
        if 0 < day - today <= 30 and np.is_busday(dates[1]):
            descriptions.add(f"{np.busday_count(dates[0] + 1, dates[1] + 1)} working days")
        if 0 <= day - today <= 7 and match.form == "day":
            descriptions.add(f"next weekday {day % 7}")
    return descriptions


@lru_cache(maxsize=256)
def _list_day_offsets(first_half_hour: int, second_half_hour: int) -> set[float]:
    """Return the difference between two dates in seconds, for every time zone that the app might use."""
    return {
        ((second_half_hour * 1800 + zone) // DAY_S - (first_half_hour * 1800 + zone) // DAY_S) * DAY_S
        for zone in TIME_ZONE_OFFSETS_S
    }
