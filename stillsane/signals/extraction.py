"""Runs every extractor on a probe's answers."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from stillsane.core.sample import Sample
from stillsane.signals.defects import DefectExtractor, is_empty
from stillsane.signals.parsing import AnswerParser, ParsedAnswer, ParseOptions
from stillsane.signals.registry import SIGNALS
from stillsane.signals.signal import CategoricalSignal, Extractor, Feature
from stillsane.stats.distances import Embed


class AddedAnswers(NamedTuple):
    """What the samples after the baseline changed in an `Extraction`."""

    parser: AnswerParser
    answers: list[ParsedAnswer]
    defects: list[list[Feature]]
    masks: dict[Feature, int]
    content_mask: int


class Extraction:
    """Bit `index` of a mask stands for `answers[index]`. The baseline's answers come first.

    It depends on nothing but the samples, `options` and the embedder, so it can be cached.
    """

    def __init__(self, baseline: Sequence[Sample], options: ParseOptions, embed: Embed | None) -> None:
        self._options, self._parser = options, AnswerParser(options)
        baseline_answers = list(map(self._parser.parse, baseline))
        self.defect_extractor = DefectExtractor(baseline_answers, options, embed)
        extractor_types = dict.fromkeys(
            signal.extractor
            for signal in SIGNALS.values()
            if isinstance(signal, CategoricalSignal) and signal.name not in options.ignored_signals
        )
        self.extractors: dict[type, Extractor] = {
            cls: cls(baseline_answers, options, embed) for cls in extractor_types
        }
        self.answers: list[ParsedAnswer] = []
        # For each answer.
        self.defects: list[list[Feature]] = []
        self.masks: dict[Feature, int] = defaultdict(int)
        # The answers that have content to compare.
        self.content_mask = 0
        for index, answer in enumerate(baseline_answers):
            self._add_answer(answer, index)
        self.spectra = _count_patterns(self.masks, (1 << len(baseline)) - 1)

    def set_embed(self, embed: Embed | None) -> None:
        """Call it after unpickling, which omits the embedder."""
        for extractor in (self.defect_extractor, *self.extractors.values()):
            extractor.embed = embed

    def add_sample(self, sample: Sample) -> None:
        self._add_answer(answer := self._parser.parse(sample), None)
        answer.prose.discard_statements()

    def get_added_answers(self, baseline_size: int) -> AddedAnswers:
        masks = {feature: mask for feature, mask in self.masks.items() if mask >> baseline_size}
        answers, defects = self.answers[baseline_size:], self.defects[baseline_size:]
        return AddedAnswers(self._parser, answers, defects, masks, self.content_mask)

    def restore_added_answers(self, added: AddedAnswers) -> None:
        """`added` must come from an extraction of the same baseline."""
        self._parser, self.content_mask = added.parser, added.content_mask
        self.answers += added.answers
        self.defects += added.defects
        self.masks.update(added.masks)

    def _add_answer(self, answer: ParsedAnswer, baseline_index: int | None) -> None:
        bit, ignored, masks = 1 << len(self.answers), self._options.ignored_signals, self.masks
        self.answers.append(answer)
        defects = self.defect_extractor.extract(answer, baseline_index)
        self.defects.append([feature for feature in defects if feature.signal not in ignored])
        # An empty or blocked answer is counted once, as a defect.
        has_content = not is_empty(answer.sample) and answer.sample.finish != "blocked"
        if has_content or self._options.strategy == "refusal":
            self.content_mask |= bit
            for extractor in self.extractors.values():
                for feature in extractor.extract(answer, baseline_index):
                    if feature.signal not in ignored:
                        masks[feature] |= bit


def _count_patterns(masks: dict[Feature, int], baseline_mask: int) -> dict[object, Counter[int]]:
    """For each family, return how many distinct patterns of violations in the baseline have each count."""
    patterns: dict[object, set[int]] = defaultdict(set)
    for (signal, feature_class, _, _), mask in masks.items():
        if mask != baseline_mask:
            for is_gain, pattern in ((True, mask), (False, mask ^ baseline_mask)):
                patterns[signal, feature_class, is_gain].add(pattern)
                # A term that appears is screened only by whether every answer has it.
                if not (is_gain and feature_class in ("term", "style")):
                    patterns[feature_class == "value"].add(pattern)
    return defaultdict(
        Counter, {family: Counter(map(int.bit_count, group)) for family, group in patterns.items()}
    )
