"""A request for several samples of one probe, and its results so far."""

from collections import Counter
from dataclasses import dataclass, field

from stillsane.config.project import ProbeTarget
from stillsane.core.errors import CallError, Cause
from stillsane.core.sample import Sample


@dataclass(eq=False)
class SampleRequest:
    pair: ProbeTarget
    requested_count: int
    # Keyed by sample index, which is the scheduling order.
    samples: dict[int, Sample] = field(default_factory=dict)
    # By sample index: the target's call count when an attempt failed, and the failure's label.
    failed_attempts: dict[int, list[tuple[int, str]]] = field(default_factory=dict)
    # Indexes of the samples that were fetched while no other call was in flight.
    isolated_indexes: set[int] = field(default_factory=set)
    # Samples that failed after all their retries.
    failed_count: int = 0
    error: CallError | None = None
    is_abandoned: bool = False
    notes: list[str] = field(default_factory=list)
    # Failed attempts, retried or not.
    failure_counts: Counter[Cause] = field(default_factory=Counter)


# One sample to fetch: its request and its index.
type Call = tuple[SampleRequest, int]
