"""One command's sampling: retains every answer, embeds it while other calls run, and reports progress."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from datetime import date
from functools import partial
from typing import Any

from stillsane.commands.judge import Opinion, fetch_opinions
from stillsane.config.project import ProbeTarget, Project
from stillsane.config.secrets import Secrets
from stillsane.core.policy import MissingAnswers, PolicyContext
from stillsane.core.progress import Progress
from stillsane.core.report import Problem
from stillsane.core.sample import Sample
from stillsane.detection.engine import detect_drift, list_texts_to_embed
from stillsane.detection.results import DetectionInput
from stillsane.detection.table_store import TableStore
from stillsane.embedding.embedder import Embedder, open_embedder
from stillsane.render.findings import Results, build_results
from stillsane.sampling.sampler import Batch, Sampler
from stillsane.store.history import ProbeTargetKey


class SamplingSession:
    def __init__(
        self,
        project: Project,
        secrets: Secrets,
        embedder: Embedder,
        limits: tuple[int | None, float | None],
        progress: Progress | None,
    ) -> None:
        self._config, self._embedder, self._progress = project.config, embedder, progress
        self._received_count = self._requested_count = 0
        self._pending_keys: set[ProbeTargetKey] = set()
        self._opinions: dict[ProbeTargetKey, Opinion] = {}
        self.embed = embedder.for_detection
        self.sampler = Sampler(
            secrets, max_calls=limits[0], max_cost_usd=limits[1], on_sample=self._on_sample
        )
        # Each probe's stages, merged into one batch.
        self.batches: dict[ProbeTargetKey, Batch] = defaultdict(lambda: Batch([]))

    def get_usage_fields(self) -> dict[str, Any]:
        """Return the calls and their cost, as fields of the report."""
        return asdict(self.sampler.usage)

    def cache_vectors(self, pair: ProbeTarget, baseline: Sequence[Sample]) -> None:
        if self.embed:
            self._embedder.prefetch(list_texts_to_embed(pair.probe, baseline), keep=True)

    def fetch_batches(self, requests: Sequence[tuple[ProbeTarget, int]]) -> list[Batch]:
        self._received_count = self._requested_count
        self._requested_count += sum(count for _, count in requests)
        self._pending_keys = {pair.key for pair, _ in requests}
        self._report_progress()
        batches = self.sampler.collect(requests)
        for (pair, _), batch in zip(requests, batches, strict=True):
            total = self.batches[pair.key]
            total.samples += batch.samples
            total.failed += batch.failed
            total.error = batch.error or total.error
            total.notes += [note for note in batch.notes if note not in total.notes]
        return batches

    def detect_drift(
        self,
        subjects: Sequence[DetectionInput],
        *,
        is_same_model: bool = True,
        store: TableStore | None = None,
    ) -> Results:
        """Sample as far as detection asks, and consult the judge. `build_policy_context` has the rest."""
        pairs = [ProbeTarget(subject.probe, subject.target) for subject in subjects]
        for pair, subject in zip(pairs, subjects, strict=True):
            self.sampler.match_baseline_timing(pair, subject.baseline)

        def fetch_samples(counts: Mapping[int, int]) -> dict[int, list[Sample]]:
            batches = self.fetch_batches([(pairs[index], count) for index, count in counts.items()])
            return {index: batch.samples for index, batch in zip(counts, batches, strict=True)}

        results = build_results(
            detect_drift(
                subjects,
                fetch_samples,
                self._config.thresholds,
                self.embed,
                is_same_model=is_same_model,
                store=store,
                cache_vectors=partial(self._embedder.prefetch, keep=True),
            )
        )
        if self._config.judge:
            self._opinions = fetch_opinions(results.probes, pairs, self._config.judge, self.sampler)
        probes = []
        for pair, result in zip(pairs, results.probes, strict=True):
            opinion = self._opinions.get(pair.key, Opinion())
            notes = [*result.notes, *self.batches[pair.key].notes, *opinion.notes]
            probes.append(result.model_copy(update={"notes": notes, "judge": opinion.explanation}))
        return results._replace(probes=probes)

    def build_policy_context(self, pairs: Iterable[ProbeTarget], today: date, **fields: Any) -> PolicyContext:
        can_downgrade = self._config.judge and self._config.judge.can_downgrade
        return PolicyContext(
            missing_answers={
                key: MissingAnswers(batch.failed, len(batch.samples), get_batch_error(batch))
                for key, batch in self.batches.items()
                if batch.failed
            },
            same_meaning_keys={
                key for key, opinion in self._opinions.items() if opinion.is_same_meaning and can_downgrade
            },
            mute_ends={pair.key: pair.probe.get_mute_end(today) for pair in pairs},
            **fields,
        )

    def _on_sample(self, pair: ProbeTarget, sample: Sample) -> None:
        # The judge's responses come through the same sampler.
        if pair.key in self._pending_keys:
            self._received_count += 1
            self._report_progress()
            if self.embed:
                self._embedder.prefetch(list_texts_to_embed(pair.probe, [sample]))

    def _report_progress(self) -> None:
        if self._progress:
            self._progress(self._received_count, self._requested_count)


@contextmanager
def open_sampling_session(
    project: Project,
    secrets: Secrets,
    max_calls: int | None,
    max_cost_usd: float | None,
    progress: Progress | None,
) -> Iterator[SamplingSession]:
    with open_embedder(project.config.embedder) as embedder:
        session = SamplingSession(project, secrets, embedder, (max_calls, max_cost_usd), progress)
        with session.sampler:
            yield session


def get_batch_error(batch: Batch) -> Problem:
    count = len(batch.samples)
    problem = f"The target gave {count} of the {count + batch.failed} fresh answers that were requested."
    return batch.error or Problem(problem=problem, fix="Run it again.")
