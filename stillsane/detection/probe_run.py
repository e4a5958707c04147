"""One probe in one run: its samples so far, and the tests on them."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from datetime import date
from functools import cached_property

from stillsane.config.schema.config import Thresholds
from stillsane.core.sample import Sample
from stillsane.detection.expectations import ExpectationTests
from stillsane.detection.features import FeatureTable, count_bits
from stillsane.detection.metrics import MetricTest, build_metric_tests
from stillsane.detection.results import DetectionInput
from stillsane.detection.state import DetectorState
from stillsane.detection.table_store import TableStore
from stillsane.detection.wording import WordingTest
from stillsane.signals.metadata import IDENTITY_SIGNALS, count_identities
from stillsane.signals.signal import Feature
from stillsane.signals.text import list_embedded_texts
from stillsane.stats.distances import Embed, Floats
from stillsane.stats.proportions import Proportion

# Receives the texts of a baseline as they are embedded, so that their vectors can be stored.
type CacheVectors = Callable[[Sequence[str]], None]


class ProbeRun:
    # Set by `add_samples`, for the latest stage.
    expectations: ExpectationTests
    wording: WordingTest

    def __init__(
        self,
        subject: DetectionInput,
        stage_sizes: tuple[int, ...],
        thresholds: Thresholds,
        embed: Embed | None,
        store: TableStore | None = None,
        cache_vectors: CacheVectors | None = None,
    ) -> None:
        self.subject, self.stage_sizes = subject, stage_sizes
        self._thresholds, self._embed, self._store = thresholds, embed, store
        self._cache_vectors = cache_vectors
        self.state = DetectorState.model_validate(subject.state)
        self.samples: list[Sample] = []
        self.metrics: list[MetricTest] = []
        self.target_stage = 0
        # The target returned fewer samples than were requested.
        self.is_cut_short = False
        self.has_open_expectation = any(counts.is_open for counts in self.state.expectations.values())
        has_open_defect = any(
            counts.is_open and counts.window_count for counts in self.state.defects.values()
        )
        self.has_open_finding = (
            self.has_open_expectation
            or has_open_defect
            or self.state.needs_final_stage
            or subject.has_open_incident
        )
        # Nobody is alerted about a muted probe, so confirming its finding is not worth any calls.
        self._max_stage = 0 if subject.is_muted and self.has_open_finding else len(stage_sizes) - 1
        self._novelty_scores: dict[int, Floats] = {}

    @cached_property
    def table(self) -> FeatureTable:
        subject = self.subject
        table = FeatureTable(
            subject.probe,
            subject.baseline,
            self._embed,
            has_many_prompts=subject.has_many_prompts,
            store=self._store,
            target_name=subject.target.name,
        )
        if self._embed and self._cache_vectors:
            self._cache_vectors(list_embedded_texts(table.answers, table.options))
        return table

    @cached_property
    def baseline_identities(self) -> dict[str, list[Counter[str]]]:
        """For each signal of identity, the counts of its values in each capture that reported any."""
        captures: dict[int, list[Sample]] = defaultdict(list)
        for sample in self.subject.baseline:
            captures[sample.capture_index].append(sample)
        return {
            signal.name: [
                counts
                for samples in captures.values()
                if (counts := count_identities(samples, signal))
                and not signal.is_ignored(self.subject.probe.ignore)
            ]
            for signal in IDENTITY_SIGNALS
        }

    @property
    def stage(self) -> int:
        """The last stage that it has completed, or -1."""
        return bisect_right(self.stage_sizes, len(self.samples)) - 1

    @property
    def requested_count(self) -> int:
        return 0 if self.is_cut_short else max(self.stage_sizes[self.target_stage] - len(self.samples), 0)

    @property
    def is_complete(self) -> bool:
        """Whether it has had its final stage, or can get no more samples."""
        return self.is_cut_short or len(self.samples) >= self.stage_sizes[-1]

    @property
    def can_advance(self) -> bool:
        return not self.is_cut_short and self.stage < self._max_stage

    @property
    def today(self) -> date | None:
        return self.samples[0].at.date() if self.samples and self.samples[0].at else None

    @property
    def is_new_date(self) -> bool:
        return self.today is None or self.today != self.state.last_date

    @property
    def passing(self) -> Proportion:
        return count_bits(~self.table.failure_mask, self.table.current_mask)

    @property
    def is_below_min_pass_rate(self) -> bool:
        min_pass_rate = self.subject.probe.min_pass_rate
        return min_pass_rate is not None and self.passing.rate < min_pass_rate - 1e-9

    def advance_to_stage(self, stage: int) -> None:
        self.target_stage = max(self.target_stage, min(stage, self._max_stage))

    def add_samples(self, samples: Sequence[Sample]) -> None:
        self.is_cut_short = len(samples) < self.requested_count
        self.samples += samples
        if not samples:
            return
        self.table.add_samples(samples)
        self.expectations = ExpectationTests(self.table, self.state, self.today)
        self.wording = WordingTest(self.table, len(self.samples)).run()
        self._novelty_scores[len(self.samples)] = self.wording.novelty_scores
        ignored_signals = self.table.options.ignored_signals
        self.metrics = list(
            build_metric_tests(self.subject.baseline, self.samples, ignored_signals, self._thresholds.warn_k)
        )

    def get_novelty_scores(self, stage: int) -> Floats:
        size = self.stage_sizes[stage]
        if size not in self._novelty_scores:
            self._novelty_scores[size] = WordingTest(self.table, size).run().novelty_scores
        return self._novelty_scores[size]

    def list_current_defects(self) -> list[Feature]:
        return [
            feature for feature, mask in self.table.defect_masks.items() if mask > self.table.baseline_mask
        ]

    def select_examples(
        self, violation_mask: int = 0, quotes: tuple[str | None, str | None] = (None, None)
    ) -> tuple[Sample, Sample]:
        """Return a baseline sample and a current one. Each contains its side's quote, if there is one."""
        baseline_index, current_index = self.wording.select_examples(violation_mask)
        return (
            _find_quoted(self.subject.baseline, quotes[0], self.table.get_sample(baseline_index)),
            _find_quoted(self.samples, quotes[1], self.table.get_sample(current_index)),
        )


def _find_quoted(samples: Sequence[Sample], quote: str | None, preferred: Sample) -> Sample:
    return next((sample for sample in (preferred, *samples) if (quote or "") in sample.text), preferred)
