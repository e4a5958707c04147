"""Formats numbers, times and lists as plain text. Nothing here escapes its input."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime

ELLIPSIS = "…"

_SECONDS_BY_UNIT = {"day": 86_400, "hour": 3_600, "minute": 60, "second": 1}


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(items: Sequence[str], limit: int = 5) -> str:
    """Join the first `limit` items with commas, and count the others."""
    suffix = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + suffix


def format_number(value: float, digits: int = 3) -> str:
    """Round to `digits` significant figures, but keep every integer digit and never use an exponent."""
    if value == 0 or not math.isfinite(value):
        return f"{value + 0:g}"
    decimals = max(digits - 1 - math.floor(math.log10(abs(value))), 0)
    text = f"{value:,.{min(decimals, 12)}f}"
    return text.rstrip("0").rstrip(".") if decimals else text


def format_dollars(amount: float, *, estimated: bool = False) -> str:
    text = f"${amount:,.2f}" if amount >= 0.1 or amount == 0 else f"${format_number(amount, digits=2)}"
    return f"{text} (estimate)" if estimated else text


def format_timestamp(timestamp: datetime) -> str:
    return f"{timestamp.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def format_duration(seconds: float) -> str:
    """Use the largest unit of which `seconds` holds at least two."""
    unit = next((unit for unit, size in _SECONDS_BY_UNIT.items() if seconds >= 2 * size), "second")
    return format_count(round(max(seconds, 0) / _SECONDS_BY_UNIT[unit]), unit)


def format_sentence(clause: str) -> str:
    """Capitalise `clause`, and add a full stop unless it ends in punctuation."""
    return clause[:1].upper() + clause[1:] + ("" if clause.endswith((".", "?", "!")) else ".")


def truncate_text(text: str, max_length: int) -> str:
    """Return at most `max_length` characters. A truncated result ends in an ellipsis."""
    return text if len(text) <= max_length else text[: max_length - 1] + ELLIPSIS


def escape_surrogates(text: str) -> str:
    """JSON allows lone surrogates, which UTF-8 cannot encode."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
