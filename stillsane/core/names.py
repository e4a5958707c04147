"""Matches names against a glob, and suggests corrections for misspelt names."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from fnmatch import fnmatchcase
from unicodedata import normalize

MAX_LISTED_NAMES = 20


def match_names(pattern: str, known: Collection[str]) -> list[str]:
    """An exact match takes precedence, so a name that contains `*` or `[` can be selected."""
    pattern = normalize("NFC", pattern)
    return [pattern] if pattern in known else [name for name in known if fnmatchcase(name, pattern)]


def find_closest_name(name: str, known: Iterable[str], *, cutoff: float = 0.6) -> str | None:
    folded = {candidate.casefold(): candidate for candidate in known}
    matches = get_close_matches(name.casefold(), folded, n=1, cutoff=cutoff)
    return folded[matches[0]] if matches else None


def suggest_name(name: str, known: Iterable[str]) -> str:
    """Return an error's fix for an unknown `name`: the closest known name, or a list of them."""
    names = list(known)
    if not names:
        return "There is none to choose from."
    if match := find_closest_name(name, names):
        return f"Did you mean `{match}`?"
    more = ", ..." if len(names) > MAX_LISTED_NAMES else "."
    return f"Use one of: {', '.join(names[:MAX_LISTED_NAMES])}{more}"
