"""Makes the costs of two sets of samples comparable, and summarises them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import is_not
from statistics import fmean, median

from stillsane.core.formatting import format_dollars
from stillsane.core.packed_samples import pack_samples
from stillsane.core.report import CostColumn
from stillsane.core.sample import Sample
from stillsane.sampling.budget import CostEstimator, ListPriceChange
from stillsane.sampling.sampler import Sampler
from stillsane.store.baseline_lookup import BaselineLookup
from stillsane.targets.redaction import redact_sample


def reprice_baselines(lookups: Sequence[BaselineLookup], sampler: Sampler) -> list[str]:
    """Give each lookup's baseline this run's list prices. Return a note for each changed list price."""
    changes: dict[tuple[str, str], ListPriceChange] = {}
    for lookup in lookups:
        if baseline := lookup.baseline:
            estimator = sampler.get_cost_estimator(lookup.pair.target)
            if change := estimator.find_list_price_change(baseline.samples):
                changes.setdefault((lookup.pair.target.name, change.model), change)
            samples = estimator.reprice_samples(baseline.samples)
            if any(map(is_not, samples, baseline.samples, strict=True)):
                lookup.baseline = replace(baseline, samples=pack_samples(samples))
    return [
        f"The list price of {change.model} on {target_name} has changed: a baseline call was estimated at "
        f"{format_dollars(change.previous_cost_usd)}, and would now be "
        f"{format_dollars(change.current_cost_usd)}. Costs are compared at today's price."
        for (target_name, _), change in changes.items()
    ]


def prepare_logged_sample(sample: Sample, redact: Callable[[str], str]) -> Sample:
    """Estimate the cost of a logged sample and redact it, as the sampler does to a live one."""
    return redact_sample(CostEstimator().fill_cost(sample), redact)


def build_cost_column(name: str, groups: Sequence[Sequence[Sample]]) -> CostColumn:
    """Each group holds one probe's samples. Groups have equal weight, whatever their size."""

    def compute_average(field: str, average: Callable[[list[float]], float]) -> float | None:
        group_values = (
            [value for sample in group if (value := getattr(sample, field)) is not None] for group in groups
        )
        averages = [average(values) for values in group_values if values]
        return average(averages) if averages else None

    samples = [sample for group in groups for sample in group]
    model_counts = Counter(sample.model_id for sample in samples if sample.model_id)
    return CostColumn(
        name=name,
        samples=len(samples),
        model_ids=[model for model, _ in model_counts.most_common()],
        latency_s=compute_average("latency_s", median),
        completion_tokens=compute_average("completion_tokens", fmean),
        cost_per_call_usd=compute_average("cost_usd", fmean),
        cost_estimated=any(sample.cost_estimated for sample in samples),
    )
