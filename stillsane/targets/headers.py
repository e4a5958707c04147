"""Parses response headers: a gateway's cache status, route and cost, and a server's rate limits."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from stillsane.core.errors import CallError, Cause
from stillsane.core.json_values import get_amount
from stillsane.targets.response_builder import SampleBuilder

# Sent to every target, since a URL does not reveal whether a gateway serves it.
CACHE_BYPASS_HEADERS = {
    "cache-control": "no-cache, no-store",
    "x-openrouter-cache": "false",
    "cf-aig-skip-cache": "true",
    "x-portkey-cache-force-refresh": "true",
}
# Helicone caches only when asked to, so this header is never sent.
CACHE_ENABLE_HEADER = "helicone-cache-enabled"

_CACHE_STATUS_HEADERS = (
    "x-openrouter-cache-status",
    "cf-aig-cache-status",
    "x-portkey-cache-status",
    "helicone-cache",
    "cf-cache-status",
    "x-cache",
)
# As in `HIT from edge`, `MISS, HIT`, `TCP_MEM_HIT` and `SEMANTIC HIT`. What follows `from` is a host's name.
_HIT = re.compile(r"(^|,)\s*(\w+_|semantic |refresh)?hit\b", re.IGNORECASE)

# `{}` is `remaining` or `reset`.
_HEADER_TEMPLATES = (
    # OpenAI and Groq. The reset is a duration, such as `1m26.4s`.
    "x-ratelimit-{}-requests",
    "x-ratelimit-{}-tokens",
    # Anthropic. The reset is an RFC 3339 time.
    "anthropic-ratelimit-requests-{}",
    "anthropic-ratelimit-tokens-{}",
    # Web frameworks and API gateways. The reset is a Unix time or a number of seconds.
    "x-ratelimit-{}",
    "ratelimit-{}",
)
_NUMBER = re.compile(r"\d{1,14}(\.\d+)?")
_DURATION_PART = re.compile(r"(\d{1,9}(?:\.\d{1,12})?)(ms|h|m|s)")
_SECONDS_BY_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_MIN_UNIX_TIME_S = 1e9


def raise_if_cached(headers: Mapping[str, str]) -> None:
    hits = [name for name in _CACHE_STATUS_HEADERS if _HIT.search(headers.get(name, ""))]
    if headers.get("x-litellm-cache-key"):
        hits.append("x-litellm-cache-key")
    if hits:
        raise CallError(
            Cause.CACHED,
            f"A gateway returned a cached response (header `{hits[0]}`) despite the no-cache headers.",
            "A cached response is not a new sample: turn the gateway's response cache off for this key.",
        )


def read_gateway_headers(headers: Mapping[str, str], builder: SampleBuilder) -> None:
    """LiteLLM rewrites `model` to the alias that was requested, so only its headers name the real one."""
    builder.add_route("model", headers.get("x-litellm-model-name"))
    builder.add_route("deployment", headers.get("x-litellm-model-id"))
    if (fallbacks := headers.get("x-litellm-attempted-fallbacks")) != "0":
        builder.add_route("fallbacks", fallbacks)
    # Zero means unknown: a stream's headers are sent before its cost is known.
    builder.set_fields(cost_usd=get_amount(headers.get("x-litellm-response-cost"), "$") or None)


class RateLimit(NamedTuple):
    remaining: float
    reset_s: float
    # False if it counts requests.
    counts_tokens: bool


def parse_rate_limits(headers: Mapping[str, str]) -> Iterator[RateLimit]:
    """Yield each limit that has a valid remainder and reset. Header names must be in lower case."""
    for template in _HEADER_TEMPLATES:
        if reset := headers.get(template.format("reset")):
            remaining = get_amount(headers.get(template.format("remaining")), "$")
            reset_s = _parse_reset(reset.strip())
            if remaining is not None and reset_s is not None:
                yield RateLimit(remaining, max(reset_s, 0), "tokens" in template)


def _parse_reset(value: str) -> float | None:
    """Return the seconds from now until the reset."""
    if _NUMBER.fullmatch(value):
        number = float(value)
        if number < _MIN_UNIX_TIME_S:
            return number
        return (number / 1000 if number >= 1000 * _MIN_UNIX_TIME_S else number) - time.time()
    if value and not _DURATION_PART.sub("", value):
        return sum(float(amount) * _SECONDS_BY_UNIT[unit] for amount, unit in _DURATION_PART.findall(value))
    with suppress(ValueError, OverflowError, OSError):
        return datetime.fromisoformat(value).timestamp() - time.time()
    return None
