"""Records which of a probe's answers have which features."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, Self

from stillsane.checks.checks import build_rules, is_hard_rule, list_distance_limits
from stillsane.config.schema.probe import Probe
from stillsane.core.packed_samples import measure_size
from stillsane.core.sample import SAMPLE_JSON, Sample
from stillsane.detection.table_store import TableStore, deserialize_object, serialize_object
from stillsane.signals.extraction import Extraction
from stillsane.signals.parsing import ParsedAnswer, mask_ignored
from stillsane.signals.registry import SIGNALS, build_parse_options
from stillsane.signals.signal import Extractor, Feature, Signal
from stillsane.signals.text import compute_semantic_distances
from stillsane.signals.tokenizer import build_ngram_matrix, tokenize_text
from stillsane.stats.distances import Embed, compute_dice_distances
from stillsane.stats.proportions import Proportion

TIMEOUT_SUFFIX = " (its pattern timed out)"
# The fixed memory of a parsed answer, as an equivalent number of characters.
_ANSWER_OVERHEAD = 200


class FeatureTable:
    """Bit `index` of a mask stands for `answers[index]`. The baseline's answers come first.

    `store` may unload `extraction`, which is most of its memory, so callers must not retain its parts.
    """

    def __init__(
        self,
        probe: Probe,
        baseline: Sequence[Sample],
        embed: Embed | None,
        *,
        has_many_prompts: bool = False,
        store: TableStore | None = None,
        target_name: str = "",
    ) -> None:
        self.probe, self.embed, self.baseline_size = probe, embed, len(baseline)
        self.options = build_parse_options(
            probe.strategy, probe.ignore, probe.ignore_patterns, has_many_prompts=has_many_prompts
        )
        self._has_format_1 = any(sample.from_format_1 for sample in baseline)
        self._baseline, self.current_samples = baseline, list[Sample]()
        self._size = sum(map(_measure_size, baseline))
        self._rules = build_rules(probe.checks)
        # By label, the name of each declared check.
        self.checks = {rule.label: rule.name for rule in self._rules}
        self.checks |= {label: name for name, label, _ in list_distance_limits(probe.checks)}

        self._store, self._target_name = store or TableStore(), target_name
        self._serialized: bytes | None = None
        self._extraction: Extraction | None = self._extract_baseline()
        # The answers that have content to compare, and those that fail a check.
        self.content_mask, self.failure_mask = self._extraction.content_mask, 0
        self.defect_masks: dict[Feature, int] = defaultdict(int)
        self.baseline_mask = (1 << len(baseline)) - 1
        capture_masks: dict[int, int] = defaultdict(int)
        for index, sample in enumerate(baseline):
            capture_masks[sample.capture_index] |= 1 << index
            self._record_defects(self._extraction, index)
        self.capture_masks = list(capture_masks.values())
        self._store.record_use(self, self._size)

    @property
    def extraction(self) -> Extraction:
        if self._extraction is None:
            self._store.record_use(self, self._size)
            assert self._serialized
            samples = [*map(self._prepare_sample, self._baseline), *self.current_samples]
            if self._store.cache:
                self._extraction = self._extract_baseline()
                self._extraction.restore_added_answers(self._deserialize(self._serialized, samples))
            else:
                self._extraction = self._deserialize_extraction(self._serialized, samples)
        return self._extraction

    @property
    def answers(self) -> list[ParsedAnswer]:
        return self.extraction.answers

    @property
    def masks(self) -> dict[Feature, int]:
        return self.extraction.masks

    @property
    def extractors(self) -> dict[type, Extractor]:
        return self.extraction.extractors

    @property
    def current_answers(self) -> list[ParsedAnswer]:
        return self.answers[self.baseline_size :]

    @property
    def current_mask(self) -> int:
        return (1 << len(self.current_samples)) - 1 << self.baseline_size

    def get_sample(self, index: int) -> Sample:
        """Unlike `answers`, this does not load the extraction."""
        if index < self.baseline_size:
            return self._prepare_sample(self._baseline[index])
        return self.current_samples[index - self.baseline_size]

    def add_samples(self, samples: Sequence[Sample]) -> Self:
        extraction, self._serialized = self.extraction, None
        for sample in map(self._prepare_sample, samples):
            extraction.add_sample(sample)
            self.current_samples.append(sample)
            self._size += _measure_size(sample)
            self._record_defects(extraction, len(extraction.answers) - 1)
        self.content_mask = extraction.content_mask
        self._store.record_use(self, self._size)
        return self

    def unload_extraction(self) -> None:
        if (extraction := self._extraction) and not self._serialized:
            # The cache has the baseline's part, which is most of it.
            part = extraction.get_added_answers(self.baseline_size) if self._store.cache else extraction
            self._serialized = self._serialize(part, extraction)
        self._extraction = None

    def count_baseline(self, mask: int, known_mask: int) -> Proportion:
        """Count at the highest rate that any capture had, since every capture was approved."""
        if len(self.capture_masks) == 1:
            return count_bits(mask, known_mask & self.baseline_mask)
        size = (known_mask & self.baseline_mask).bit_count()
        rates = (count_bits(mask, known_mask & capture_mask).rate for capture_mask in self.capture_masks)
        return Proportion(round(size * max(rates, default=0)), size)

    def count_defect(self, feature: Feature) -> tuple[Proportion, Proportion]:
        """Return how many baseline answers and current answers have a defect or fail a check."""
        mask = self.defect_masks.get(feature, 0)
        known_mask, signal = self.baseline_mask, get_signal(feature)
        if self._has_format_1:
            known_mask = sum(
                signal.is_recorded(sample) << index for index, sample in enumerate(self._baseline)
            )
        return self.count_baseline(mask, known_mask), count_bits(mask, self.current_mask)

    def count_comparisons(
        self, feature: Feature, rate: float, *, is_gain: bool, is_expectation: bool = True
    ) -> tuple[int, int]:
        """Return how many features could show such a change by chance: in its family, and in all like it.

        Those are the ones that the baseline violates at about `rate`, the rate over both sides. Features
        that always occur together count once.
        """
        spectra = self.extraction.spectra
        count = max(round(rate * self.baseline_size), 1)
        # Neighbouring counts are included, since the baseline estimates each feature's rate only roughly.
        counts = range(count - count // 4, count + count // 4 + 1)
        families = ((feature.signal, feature.feature_class, is_gain), feature.feature_class == "value")
        # Unless `is_expectation` is set, `feature` varies in the baseline and `spectra` already counts it.
        own_count, total_count = (
            max(is_expectation + sum(map(spectra[family].__getitem__, counts)), 1) for family in families
        )
        return own_count, total_count

    def _extract_baseline(self) -> Extraction:
        store, baseline = self._store, list(map(self._prepare_sample, self._baseline))
        if not store.cache:
            return Extraction(baseline, self.options, self.embed)
        # One entry for each probe, so that a new baseline overwrites the text of the old one.
        key = repr((self.probe.id, self._target_name, self.probe.prompt)).encode()
        options = self.options._replace(ignored_signals=frozenset())
        content = [repr((options, sorted(self.options.ignored_signals))).encode()]
        for sample in baseline:
            # pydantic would leave a UTF-8 copy attached to each text.
            content += [sample.text.encode(), SAMPLE_JSON.dump_json(sample, exclude={"text"})]
        digest = store.compute_digest(content)
        if data := store.load_entry(key, digest):
            # Unpickling invalid data can raise any exception.
            with suppress(Exception):
                return self._deserialize_extraction(data, baseline)
        extraction = Extraction(baseline, self.options, self.embed)
        store.save_entry(key, digest, data := self._serialize(extraction, extraction))
        # The copy lacks the intermediate results, which are most of the memory.
        return self._deserialize_extraction(data, baseline)

    def _serialize(self, part: object, extraction: Extraction) -> bytes:
        return serialize_object(part, [self.options, *(answer.sample for answer in extraction.answers)])

    def _deserialize(self, data: bytes, samples: Sequence[Sample]) -> Any:
        return deserialize_object(data, [self.options, *samples])

    def _deserialize_extraction(self, data: bytes, samples: Sequence[Sample]) -> Extraction:
        extraction: Extraction = self._deserialize(data, samples)
        extraction.set_embed(self.embed)
        return extraction

    def _prepare_sample(self, sample: Sample) -> Sample:
        if sample.tool_calls and self._has_format_1:
            # Format 1 did not record the tools that a provider runs itself.
            client_calls = tuple(call for call in sample.tool_calls if not call.server_side)
            sample = replace(sample, tool_calls=client_calls)
        if sample.sources and (patterns := self.options.ignore_patterns):
            sample = replace(sample, sources=tuple(mask_ignored(list(sample.sources), patterns)))
        return sample

    def _record_defects(self, extraction: Extraction, index: int) -> None:
        """Checks are never cached: a pattern may time out in one run and not in the next."""
        for feature in extraction.defects[index]:
            self.defect_masks[feature] |= 1 << index
        for name, label in self._list_failed_checks(extraction, index) if self.checks else ():
            self.defect_masks[Feature(name, "defect", label, "check")] |= 1 << index
            self.failure_mask |= 1 << index

    def _list_failed_checks(self, extraction: Extraction, index: int) -> Iterator[tuple[str, str]]:
        answer = extraction.answers[index]
        for rule in self._rules:
            if not (passed := rule.evaluate(answer.sample)):
                yield rule.name, rule.label + TIMEOUT_SUFFIX * (passed is None)
        limits = list(list_distance_limits(self.probe.checks))
        if limits and (others := extraction.defect_extractor.list_others(index)):
            # The limit applies to the whole text, including any JSON.
            answers = [item._replace(prose=tokenize_text(item.text)) for item in (answer, *others)]
            distances = compute_semantic_distances(answers, self.embed)
            if distances is None:
                distances = compute_dice_distances(*build_ngram_matrix([item.prose for item in answers]))
            yield from ((name, label) for name, label, limit in limits if distances[0, 1:].min() > limit)


def _measure_size(sample: Sample) -> int:
    return _ANSWER_OVERHEAD + measure_size(sample)


def count_bits(mask: int, known_mask: int) -> Proportion:
    return Proportion((mask & known_mask).bit_count(), known_mask.bit_count())


def list_indexes(mask: int) -> list[int]:
    return [index for index in range(mask.bit_length()) if mask >> index & 1]


def is_check(feature: Feature) -> bool:
    return feature.feature_class == "defect" and feature.value == "check"


def get_signal(feature: Feature) -> Signal:
    if is_check(feature):
        template = f"fail the check {feature.subject}"
        return Signal(feature.signal, "broken", "contract", template, includes_model_output=False)
    return SIGNALS[feature.signal]


class CheckViolation(NamedTuple):
    check: str
    hard: bool
    failed: int
    total: int
    example: Sample


def audit_baseline(table: FeatureTable) -> list[CheckViolation]:
    """Return the checks that some of the baseline's answers fail."""
    return [
        CheckViolation(
            feature.subject,
            is_hard_rule(feature.signal),
            *count_bits(mask, table.baseline_mask),
            table.get_sample(list_indexes(mask)[0]),
        )
        for feature, mask in table.defect_masks.items()
        if is_check(feature) and mask & table.baseline_mask
    ]
