"""Estimates and counts a run's calls and cost, and enforces `max_calls` and `max_cost_usd`."""

import asyncio
import math
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from itertools import groupby
from typing import TYPE_CHECKING

from stillsane.core.errors import CallError, Cause
from stillsane.core.sample import Sample
from stillsane.http.request import is_loopback_url

if TYPE_CHECKING:
    from genai_prices.types import PriceCalculation


_CLOSED_MODEL = re.compile(r"(.*/)?(gpt-(?!oss)|chatgpt|o\d|claude|gemini|grok)")
# Peak and off-peak prices switch on the hour or the half hour.
_TARIFF_INTERVAL = timedelta(minutes=30)


@dataclass(frozen=True)
class ListPriceChange:
    model: str
    # The cost of one baseline call, as stored and at the current list price.
    previous_cost_usd: float
    current_cost_usd: float


@dataclass(frozen=True)
class CostEstimator:
    """Prices all samples at `timestamp`, since some list prices depend on the time of day."""

    # For samples that name no model.
    default_model: str | None = None
    base_url: str | None = None
    timestamp: datetime = field(default_factory=lambda: datetime.now(UTC))

    def fill_cost(self, sample: Sample) -> Sample:
        """Return `sample` with an estimated cost, if it has no cost and its price is known."""
        if sample.cost_usd is not None or (cost_usd := self._estimate_cost(sample)) is None:
            return sample
        return replace(sample, cost_usd=cost_usd, cost_estimated=True)

    def reprice_samples(self, samples: Sequence[Sample]) -> list[Sample]:
        """Return `samples` with their estimates recomputed at `timestamp`. Reported costs are unchanged."""
        repriced_samples = []
        # Pricing is slow, so a group is repriced only if its first sample's estimate has changed.
        for _, group in groupby(samples, _get_tariff_key):
            first, *others = group
            if self._has_outdated_estimate(first):
                repriced_samples += [
                    self.fill_cost(replace(sample, cost_usd=None)) for sample in (first, *others)
                ]
            else:
                repriced_samples += [first, *others]
        return repriced_samples

    def find_list_price_change(self, samples: Sequence[Sample]) -> ListPriceChange | None:
        """Return a change if the latest stored estimate matches the current price at no time of day."""
        sample = next((sample for sample in reversed(samples) if sample.cost_estimated), None)
        if sample is None or not all(
            replace(self, timestamp=self.timestamp + index * _TARIFF_INTERVAL)._has_outdated_estimate(variant)
            for index in range(timedelta(days=1) // _TARIFF_INTERVAL)
            # Release 0.2 stored its estimates without the discount for cached tokens.
            for variant in (sample, replace(sample, cached_prompt_tokens=None))
        ):
            return None
        model = sample.model_id or self.default_model or ""
        return ListPriceChange(model, sample.cost_usd or 0, self._estimate_cost(sample) or 0)

    def _has_outdated_estimate(self, sample: Sample) -> bool:
        cost_usd = self._estimate_cost(sample) if sample.cost_estimated else None
        return cost_usd is not None and not math.isclose(cost_usd, sample.cost_usd or 0, rel_tol=1e-3)

    def _estimate_cost(self, sample: Sample) -> float | None:
        model = sample.model_id or self.default_model
        return estimate_cost_usd(
            model,
            sample.prompt_tokens,
            sample.completion_tokens,
            self.base_url,
            self.timestamp,
            sample.cached_prompt_tokens or 0,
        )


def estimate_cost_usd(
    model: str | None,
    prompt_tokens: int | None,
    completion_tokens: int | None,
    base_url: str | None = None,
    timestamp: datetime | None = None,
    cached_prompt_tokens: int = 0,
) -> float | None:
    """Return the list price at `timestamp` (default: now), or None if it is unknown."""
    if not model or prompt_tokens is None or completion_tokens is None:
        return None
    if (listing := _find_listing(model, base_url)) is None:
        return None

    from genai_prices import Usage

    usage = Usage(
        input_tokens=prompt_tokens,
        cache_read_tokens=min(cached_prompt_tokens, prompt_tokens),
        output_tokens=completion_tokens,
    )
    price = listing.model.calc_price(usage, listing.provider, genai_request_timestamp=timestamp)
    return float(price.total_price)


def _get_tariff_key(sample: Sample) -> tuple[object, ...]:
    interval_index = sample.at and sample.at.timestamp() // _TARIFF_INTERVAL.total_seconds()
    return sample.cost_estimated, sample.model_id, interval_index, bool(sample.cached_prompt_tokens)


@lru_cache(maxsize=256)
def _find_listing(model: str, base_url: str | None) -> PriceCalculation | None:
    """Cached, because the price table is slow to search for a model that it lacks."""
    # A self-hosted server can only proxy a closed model. Any other model runs on it, and has no price.
    is_self_hosted = base_url and (is_loopback_url(base_url) or base_url.startswith("http://"))
    if is_self_hosted and not _CLOSED_MODEL.match(model.lower()):
        return None

    from genai_prices import Usage, calc_price

    usage = Usage(input_tokens=1, output_tokens=1)
    if base_url:
        with suppress(LookupError):
            return calc_price(usage, model, provider_api_url=base_url)
    with suppress(LookupError):
        return calc_price(usage, model.rpartition("/")[2])
    return None


@dataclass
class Usage:
    # Includes failed calls and retries.
    calls: int = 0
    cost_usd: float | None = None
    cost_known_calls: int = 0
    cost_estimated: bool = False


class CallBudget:
    def __init__(self, max_calls: int | None, max_cost_usd: float | None) -> None:
        self.usage = Usage()
        self._max_calls = max_calls
        self._max_cost_usd = max_cost_usd
        self._max_call_cost_by_target: dict[str, float] = {}
        self._unpriced_targets: set[str] = set()
        self._in_flight_targets: list[str] = []
        self._call_ended = asyncio.Event()

    def can_exceed_limit(self, call_count: int) -> bool:
        exceeds_max_calls = self._max_calls is not None and self.usage.calls + call_count > self._max_calls
        return exceeds_max_calls or self._max_cost_usd is not None

    @asynccontextmanager
    async def reserve_call(self, target_name: str) -> AsyncIterator[None]:
        """Raise CallError if the call could exceed a limit."""
        while not self._can_start_call(target_name):
            self._call_ended.clear()
            await self._call_ended.wait()
        self.usage.calls += 1
        self._in_flight_targets.append(target_name)
        try:
            yield
        finally:
            self._in_flight_targets.remove(target_name)
            self._call_ended.set()

    def record_cost(self, target_name: str, sample: Sample) -> None:
        if sample.cost_usd is None:
            # A blocked answer arrives as an HTTP error without token counts, even from a priced target.
            if sample.finish not in ("blocked", "invalid_call", "other") or sample.completion_tokens:
                self._unpriced_targets.add(target_name)
            return
        max_costs = self._max_call_cost_by_target
        max_costs[target_name] = max(sample.cost_usd, max_costs.get(target_name, 0))
        self.usage.cost_usd = (self.usage.cost_usd or 0) + sample.cost_usd
        self.usage.cost_known_calls += 1
        self.usage.cost_estimated |= sample.cost_estimated

    def _can_start_call(self, target_name: str) -> bool:
        """Return False if the decision depends on the cost of calls that are still in flight."""
        if self._max_calls is not None and self.usage.calls >= self._max_calls:
            raise _build_error(f"The run reached its limit of {self._max_calls} calls.", "Raise --max-calls")
        if self._max_cost_usd is None:
            return True
        max_costs = self._max_call_cost_by_target
        if target_name not in max_costs:
            if target_name in self._unpriced_targets:
                raise _build_error(
                    f"The cost limit of ${self._max_cost_usd:g} cannot be enforced: "
                    f"target `{target_name}` reports no cost, and its price is unknown.",
                    "Use --max-calls in place of --max-cost",
                )
            if target_name in self._in_flight_targets:
                return False

        # A call's cost is known only afterwards, so assume the target's maximum so far.
        committed_usd = (self.usage.cost_usd or 0) + max_costs.get(target_name, 0)
        remaining_usd = self._max_cost_usd * (1 + 1e-9) - committed_usd
        if remaining_usd <= 0:
            problem = f"The run reached its cost limit of ${self._max_cost_usd:g}."
            raise _build_error(problem, "Raise --max-cost")
        return sum(max_costs.get(name, 0) for name in self._in_flight_targets) < remaining_usd


def _build_error(problem: str, fix: str) -> CallError:
    return CallError(Cause.BUDGET, problem, f"{fix}, or choose fewer probes with --probe.")
