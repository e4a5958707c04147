"""Tests the model id, route and fingerprint that a target reports, as rates over all its probes."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

from stillsane.core.report import Level
from stillsane.core.sample import Sample
from stillsane.detection.probe_run import ProbeRun
from stillsane.detection.rate_tests import MIN_EFFECTS, MIN_RATE_INCREASE
from stillsane.detection.results import Finding, IdentityEvidence
from stillsane.detection.state import hash_text
from stillsane.signals.metadata import FINGERPRINT, IDENTITY_SIGNALS, count_identities
from stillsane.signals.signal import Signal
from stillsane.stats.proportions import Proportion, compute_fisher_p_value, compute_min_increase

# The test is repeated after each stage, for each of the three signals.
TEST_REPEAT_COUNT = 12
# A fingerprint that has changed this many times between runs rotates among hosts.
ROTATION_CHANGE_COUNT = 2


class IdentityCounts(NamedTuple):
    run: ProbeRun
    baseline: Counter[str]
    current: Counter[str]
    captures: Collection[Counter[str]]


class IdentityChange(NamedTuple):
    finding: Finding
    runs: list[ProbeRun]
    is_inconclusive: bool


def find_identity_changes(runs: Sequence[ProbeRun], alpha: float) -> Iterator[IdentityChange]:
    """`runs` are the probes of one target."""
    target = runs[0].subject.target
    for signal in IDENTITY_SIGNALS:
        counts, level = list(_count_identities(runs, signal)), signal.max_level
        if signal is FINGERPRINT and counts:
            # Where fingerprints rotate among hosts, a new one is no evidence.
            is_rotating = any(len(side) > 1 for item in counts for side in item.captures) or (
                len(set().union(*(item.baseline for item in counts)))
                > len({sample.capture_index for run in runs for sample in run.subject.baseline})
            )
            is_rotating |= any(len(list_fingerprint_changes(run)) >= ROTATION_CHANGE_COUNT for run in runs)
            if is_rotating or not target.watch_fingerprint:
                continue
            level = "drift" if target.escalate_fingerprint else level
        yield from _test_identity(signal, counts, level, alpha / TEST_REPEAT_COUNT)


def list_fingerprint_changes(run: ProbeRun) -> list[str]:
    """Return the state's `fingerprint_changes`, with this run's if all its answers have a new fingerprint."""
    changes = run.state.fingerprint_changes
    baseline, current = (
        set(map(hash_text, {sample.fingerprint for sample in side if sample.fingerprint}))
        for side in (run.subject.baseline, run.samples)
    )
    previous = set(changes[-1:]) or baseline
    is_changed = baseline and len(current) == 1 and current.isdisjoint(previous)
    return [*changes, *current][:ROTATION_CHANGE_COUNT] if is_changed else changes


def has_identity(samples: Iterable[Sample]) -> bool:
    return any(getattr(sample, signal.name) for sample in samples for signal in IDENTITY_SIGNALS)


def _count_identities(runs: Sequence[ProbeRun], signal: Signal) -> Iterator[IdentityCounts]:
    for run in runs:
        captures = run.baseline_identities[signal.name]
        if captures and (current := count_identities(run.samples, signal)):
            yield IdentityCounts(run, reduce(add, captures), current, captures)


def _test_identity(
    signal: Signal, counts: list[IdentityCounts], level: Level, alpha: float
) -> Iterator[IdentityChange]:
    # Behind a router, a rare model is known from any probe that reached it, and only the overall mix counts.
    routed = [item for item in counts if len(item.baseline) > 1]
    known_values = {value for item in routed for value in item.baseline}
    new_values = [item.current.keys() - known_values - item.baseline.keys() for item in counts]
    carriers = [item for item, values in zip(counts, new_values, strict=True) if values]
    new_count = sum(
        item.current[value] for item, values in zip(counts, new_values, strict=True) for value in values
    )
    min_fraction = 0.5 if signal is FINGERPRINT else MIN_EFFECTS["value"].in_one_run
    if carriers and new_count >= min_fraction * sum(item.current.total() for item in carriers):
        # A small baseline cannot make even the total replacement of a constant value significant.
        is_replaced = all(
            item.run.is_complete and len(item.baseline) == len(item.current) == 1 for item in carriers
        )
        yield _build_change(
            signal, level, carriers, not is_replaced and _compute_p_value(counts, new_values) > alpha
        )
        return
    values = sorted({value for item in routed for value in item.current})
    for value in values:
        if _has_rate_increased(routed, value):
            yield _build_change(
                signal, level, routed, _compute_p_value(routed, [{value}] * len(routed)) > alpha / len(values)
            )
            return


def _has_rate_increased(counts: list[IdentityCounts], value: str) -> bool:
    baseline_size = sum(item.baseline.total() for item in counts)
    current = Proportion(
        sum(item.current[value] for item in counts), sum(item.current.total() for item in counts)
    )
    # Weighted by today's samples, since probes may be routed differently and sampled unequally.
    expected_count = sum(
        max(capture[value] / capture.total() for capture in item.captures) * item.current.total()
        for item in counts
    )
    return (
        compute_min_increase(
            Proportion(round(baseline_size * expected_count / current.size), baseline_size), current
        )
        >= MIN_RATE_INCREASE
    )


def _compute_p_value(counts: list[IdentityCounts], selected_values: Sequence[set[str]]) -> float:
    def count_values(side: Counter[str], values: set[str]) -> Proportion:
        return Proportion(sum(side[value] for value in values), side.total())

    pairs = zip(counts, selected_values, strict=True)
    return compute_fisher_p_value(
        (count_values(item.baseline, values), count_values(item.current, values)) for item, values in pairs
    )


def _build_change(
    signal: Signal, level: Level, counts: list[IdentityCounts], is_inconclusive: bool
) -> IdentityChange:
    baseline, current = (
        sum((item.baseline for item in counts), Counter[str]()),
        sum((item.current for item in counts), Counter[str]()),
    )
    finding = Finding(signal, "pass" if is_inconclusive else level, IdentityEvidence(baseline, current))
    return IdentityChange(finding, [item.run for item in counts], is_inconclusive)
