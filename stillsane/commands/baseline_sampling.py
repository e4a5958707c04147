"""Fetches the samples of `baseline`, resuming from those that an unfinished run stored."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from stillsane.commands.sampling_session import SamplingSession
from stillsane.config.project import ProbeTarget
from stillsane.config.schema.config import Thresholds
from stillsane.core.errors import Cause
from stillsane.core.formatting import format_count, format_timestamp
from stillsane.core.report import Problem
from stillsane.core.sample import Sample
from stillsane.detection.engine import compare_samples
from stillsane.detection.results import DetectionInput
from stillsane.sampling.latency_isolation import drop_latency
from stillsane.sampling.sampler import Batch
from stillsane.store.baseline_lookup import BaselineLookup
from stillsane.store.partial_baselines import MAX_AGE, PartialBaselineStore

_logger = logging.getLogger(__name__)

# A later run is expected to get past these, even if this run received no answer.
_RESUMABLE_CAUSES = (Cause.QUOTA, Cause.THROTTLED, Cause.BUDGET)


@dataclass
class BaselineDraft:
    """The new baseline of one probe and target, until it is written or rejected."""

    lookup: BaselineLookup
    notes: list[str] = field(default_factory=list)
    # Notes that quote the target, which are left out where excerpts are off.
    quoted_notes: Sequence[str] = ()
    error: Problem | None = None
    resumed_samples: list[Sample] = field(default_factory=list)
    batch: Batch = field(default_factory=lambda: Batch([]))
    # The unfinished run that is being resumed already wrote this baseline.
    is_already_written: bool = False

    @property
    def pair(self) -> ProbeTarget:
        return self.lookup.pair

    @property
    def samples(self) -> list[Sample]:
        return self.resumed_samples + self.batch.samples

    @property
    def missing_count(self) -> int:
        return self.pair.probe.baseline_samples - len(self.resumed_samples) - len(self.batch.samples)


def resume_drafts(drafts: Sequence[BaselineDraft], store: PartialBaselineStore) -> None:
    """Give each draft its stored samples, and discard those that a later baseline has superseded."""
    for draft in drafts:
        samples = store.get_samples(draft.pair)[: draft.pair.probe.baseline_samples]
        timestamps = {sample.at for sample in samples if sample.at}
        baseline = draft.lookup.baseline
        if baseline and timestamps and timestamps <= {sample.at for sample in baseline.samples}:
            draft.is_already_written = len(samples) == draft.pair.probe.baseline_samples
            draft.resumed_samples = samples if draft.is_already_written else []
        elif timestamps and not (baseline and baseline.captured_at > max(timestamps)):
            draft.resumed_samples = samples
    if all(draft.is_already_written for draft in drafts):
        # Nothing is left to resume, so this is a request for a recapture.
        for draft in drafts:
            draft.is_already_written, draft.resumed_samples = False, []
    store.discard_samples(draft.pair for draft in drafts if not draft.resumed_samples)


def fetch_missing_samples(
    drafts: Sequence[BaselineDraft], session: SamplingSession, store: PartialBaselineStore
) -> None:
    """Store each sample as it arrives. A draft that stays incomplete gets an `error`."""
    session.sampler.listeners.append(store.append_sample)
    try:
        _fetch_batches(drafts, session)
    except KeyboardInterrupt:
        if store.appended_count:
            answers = format_count(store.appended_count, "new answer")
            _logger.info("Kept %s. Run `baseline` again to resume.", answers)
        raise
    if outdated_drafts := _find_outdated_drafts(drafts):
        store.discard_samples(draft.pair for draft in outdated_drafts)
        for draft in outdated_drafts:
            draft.notes.append("The answers of an unfinished run differ from today's, and were discarded.")
            draft.resumed_samples = []
            for sample in draft.batch.samples:
                store.append_sample(draft.pair, sample)
        _fetch_batches(outdated_drafts, session)
    for draft in drafts:
        draft.notes += draft.batch.notes
        if any(sample.latency_s is None for sample in draft.batch.samples):
            # The server is load-sensitive, and stored samples were timed under load.
            draft.resumed_samples = list(map(drop_latency, draft.resumed_samples))
        if draft.missing_count:
            draft.error = _build_incomplete_problem(draft)


def discard_finished_samples(drafts: Sequence[BaselineDraft], store: PartialBaselineStore) -> None:
    """Retain incomplete drafts and, while the run is worth resuming, the written ones.

    A probe that always fails must not make later runs skip the others, so it does not count.
    """
    is_resumable = any(
        draft.missing_count and (draft.batch.samples or draft.batch.cause in _RESUMABLE_CAUSES)
        for draft in drafts
    )
    store.discard_samples(
        draft.pair for draft in drafts if not draft.missing_count and (draft.error or not is_resumable)
    )


def describe_resumption(drafts: Sequence[BaselineDraft], store: PartialBaselineStore) -> list[str]:
    """Return notes on the samples that this run reused, and on those that it leaves for the next."""
    notes = []
    if timestamps := [sample.at for draft in drafts for sample in draft.resumed_samples if sample.at]:
        notes.append(
            f"Reused {format_count(len(timestamps), 'answer')} of an unfinished `baseline` from "
            f"{format_timestamp(min(timestamps))}."
        )
    incomplete_drafts = [draft for draft in drafts if draft.missing_count]
    if stored_count := sum(len(store.get_samples(draft.pair)) for draft in incomplete_drafts):
        missing_count = sum(draft.missing_count for draft in incomplete_drafts)
        notes.append(
            f"Kept {format_count(stored_count, 'answer')} outside git for {MAX_AGE.days} days. "
            f"Run `baseline` again, and it asks only for the {missing_count:,} still missing."
        )
    return notes


def _fetch_batches(drafts: Sequence[BaselineDraft], session: SamplingSession) -> None:
    incomplete_drafts = [draft for draft in drafts if draft.missing_count]
    batches = session.fetch_batches([(draft.pair, draft.missing_count) for draft in incomplete_drafts])
    for draft, batch in zip(incomplete_drafts, batches, strict=True):
        batch.samples = draft.batch.samples + batch.samples
        draft.batch = batch


def _find_outdated_drafts(drafts: Sequence[BaselineDraft]) -> list[BaselineDraft]:
    """Return the drafts whose resumed samples predate a change. A baseline must not approve both versions."""
    resumed_drafts = [draft for draft in drafts if draft.resumed_samples and not draft.is_already_written]
    splits = [(draft.pair, sides) for draft in resumed_drafts for sides in _list_run_splits(draft)]
    result = compare_samples(
        [DetectionInput(pair.probe, pair.target, reference) for pair, (_, reference) in splits],
        [samples for _, (samples, _) in splits],
        Thresholds(),
        None,
    )
    changed_targets = {verdict.target for verdict in result.targets if verdict.level == "drift"}
    changed_keys = {draft.pair.key for draft in resumed_drafts if _has_model_changed(draft)}
    for (pair, _), verdict in zip(splits, result.probes, strict=True):
        levels = {finding.level for finding in verdict.findings if finding.signal.category != "spend"}
        if "drift" in levels:
            # Other probes of the target may have too few new samples to show the change.
            changed_targets.add(pair.target.name)
        elif "warn" in levels:
            changed_keys.add(pair.key)
    return [
        draft
        for draft in resumed_drafts
        if draft.pair.key in changed_keys or draft.pair.target.name in changed_targets
    ]


def _list_run_splits(draft: BaselineDraft) -> list[list[list[Sample]]]:
    """Split the samples where this run began, and where an earlier resumed run most likely did.

    The shorter side of each split comes first.
    """
    samples = draft.samples
    timestamps = [sample.at.timestamp() if sample.at else 0 for sample in draft.resumed_samples]
    gaps = [(end - start, index) for index, (start, end) in enumerate(pairwise(timestamps), 1)]
    indexes = {len(timestamps), max(gaps, default=(0, 0))[1]} - {0, len(samples)}
    return [sorted([samples[:index], samples[index:]], key=len) for index in sorted(indexes)]


def _has_model_changed(draft: BaselineDraft) -> bool:
    stored_ids, fetched_ids = (
        {sample.model_id for sample in samples if sample.model_id}
        for samples in (draft.resumed_samples, draft.batch.samples)
    )
    return bool(stored_ids and fetched_ids) and stored_ids.isdisjoint(fetched_ids)


def _build_incomplete_problem(draft: BaselineDraft) -> Problem:
    requested_count = draft.pair.probe.baseline_samples
    if draft.samples:
        draft.notes.append(f"{draft.missing_count} of {requested_count} answers are missing.")
    problem = draft.batch.error
    assert problem
    if draft.batch.cause is not Cause.QUOTA:
        return problem
    fix = f"{problem.fix} To need fewer calls, lower `baseline_samples` (now {requested_count})."
    return problem.model_copy(update={"fix": fix})
