"""Compiles the user's regular expressions with the `regex` library, which supports a timeout."""

import re
from functools import cache
from math import prod
from typing import TYPE_CHECKING

from stillsane.core.errors import StillsaneError

if TYPE_CHECKING:
    import regex

PATTERN_TIMEOUT_S = 1.0
MAX_REPEATS = 100_000

_COUNT = re.compile(r"(\)?)\{([0-9]{1,20})[,}]")


@cache
def compile_pattern(pattern: str) -> regex.Pattern[str]:
    import regex

    if "\b" in pattern:
        raise StillsaneError(
            r"In double quotes, `\b` is a backspace.", r"Use single quotes, or in JSON write `\\b`."
        )
    if _estimate_max_repeats(pattern) > MAX_REPEATS:
        raise StillsaneError(
            f"The pattern's counts multiply to more than {MAX_REPEATS:,}.", "Use `+` or smaller counts."
        )
    try:
        return regex.compile(pattern)
    except (regex.error, RecursionError, ValueError, KeyError) as error:
        raise StillsaneError(
            f"The pattern is not a valid regular expression: {error}.",
            "Put a backslash before a bracket, `*`, `+` or `?` that is meant literally.",
        ) from None


def _estimate_max_repeats(pattern: str) -> int:
    """Return an upper bound. The compiler unrolls counted repeats, and has no timeout."""
    counts = [(bool(group), int(count)) for group, count in _COUNT.findall(pattern)]
    group_product = prod(count or 1 for is_group, count in counts if is_group)
    return group_product * max(1, sum(count for is_group, count in counts if not is_group))


def search_pattern(pattern: str, text: str) -> bool:
    """Raise TimeoutError after `PATTERN_TIMEOUT_S`."""
    return compile_pattern(pattern).search(text, timeout=PATTERN_TIMEOUT_S) is not None
