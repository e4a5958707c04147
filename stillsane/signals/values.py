"""Turns the values at fixed positions into features: equality for constants, and a range for the rest."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from stillsane.core.report import Level
from stillsane.signals.parsing import ParsedAnswer
from stillsane.signals.signal import Evidence, Extractor, Feature, FeatureChange, FeatureClass
from stillsane.stats.two_sample import compute_median

# The relative changes of a number that are WARN and DRIFT.
MIN_WARN_CHANGE, MIN_DRIFT_CHANGE = 0.05, 0.15
# The same for a length: three times as long, or a third.
MIN_LENGTH_CHANGE = 2.0
# Integers with at most this many distinct values are labels, such as star ratings.
MAX_LABEL_COUNT = 4

RANGE_VALUES = ("above range", "below range", "above quartile", "below quartile")
# A name is no proof, so these apply only to numbers that also vary within the baseline.
_TIMING_NAME = re.compile(r"(?i:\b|_)(?:ms|millis\w*|secs?|seconds|took|elapsed|latency)(?:\b|_)|[a-z]Ms\b")
_ID_NAME = re.compile(r"(?:\b|_)(?:ids?|number|no|seq|sequence|nonce)$|[a-z]Ids?$")


class FieldKey(NamedTuple):
    """A position in an answer that holds a value."""

    signal: str
    name: str
    feature_class: FeatureClass = "value"
    # Its values are lengths, which count only when they change by `MIN_LENGTH_CHANGE`.
    is_length: bool = False


class _Range(NamedTuple):
    low: float
    lower_quartile: float
    median: float
    upper_quartile: float
    high: float


class FieldExtractor(Extractor):
    """Subclasses implement `read_values`."""

    # Whether a number that is constant in the baseline is compared for equality.
    compares_constants = True

    def read_values(self, answer: ParsedAnswer) -> Iterable[tuple[FieldKey, str | float]]:
        """A field may have several values. The empty string records only that the field exists."""
        raise NotImplementedError

    def format_ignore_hint(self, field_key: FieldKey) -> tuple[str, str] | None:
        return None

    def learn(self) -> None:
        texts: dict[FieldKey, Counter[str]] = defaultdict(Counter)
        numbers: dict[FieldKey, list[float]] = defaultdict(list)
        for texts_by_field, number_by_field in self._baseline_values:
            for field_key, values in texts_by_field.items():
                texts[field_key].update(values)
            for field_key, number in number_by_field.items():
                numbers[field_key].append(number)
        # Most values here occur once, as ids do, so a new value is no evidence.
        self._open_fields = {
            field_key
            for field_key, counts in texts.items()
            if 4 * list(counts.values()).count(1) > counts.total() > 1
        }
        # None for a field whose numbers are labels.
        self._ranges: dict[FieldKey, _Range | None] = {}
        for field_key, observed in numbers.items():
            frequencies = Counter(observed)
            is_integer = not any(number % 1 for number in frequencies)
            is_label = len(frequencies) == 1 or (
                is_integer and len(frequencies) <= MAX_LABEL_COUNT and min(frequencies.values()) > 1
            )
            is_id = is_integer and len(frequencies) == len(observed) > 1 and _ID_NAME.search(field_key.name)
            if 2 * len(observed) < len(self.baseline) or is_id:
                continue
            if not is_label or field_key.is_length:
                ordered, quarter = sorted(observed), (len(observed) - 1) // 4
                self._ranges[field_key] = _Range(
                    ordered[0], ordered[quarter], compute_median(ordered), ordered[-1 - quarter], ordered[-1]
                )
            elif self.compares_constants:
                self._ranges[field_key] = None
        self._field_keys = {(field_key.signal, field_key.name): field_key for field_key in self._ranges}

    def extract(self, answer: ParsedAnswer, index: int | None) -> Iterator[Feature]:
        texts, numbers = self._group_values(answer) if index is None else self._baseline_values[index]
        for field_key, values in texts.items():
            feature_class = "style" if field_key in self._open_fields else field_key.feature_class
            for value in values:
                yield Feature(field_key.signal, feature_class, field_key.name, value)
        for field_key in numbers.keys() & self._ranges.keys():
            number, bounds = numbers[field_key], self._ranges[field_key]
            if bounds is None:
                yield Feature(field_key.signal, field_key.feature_class, field_key.name, f"{number:.15g}")
            elif _compute_relative_change(bounds.median, number) >= _get_min_changes(field_key)[0]:
                is_above, margin = number > bounds.median, (bounds.high - bounds.low) / 4
                if not bounds.low - margin <= number <= bounds.high + margin:
                    yield Feature(
                        field_key.signal, field_key.feature_class, field_key.name, RANGE_VALUES[not is_above]
                    )
                if (
                    field_key.feature_class == "value"
                    and not bounds.lower_quartile <= number <= bounds.upper_quartile
                ):
                    yield Feature(field_key.signal, "value", field_key.name, RANGE_VALUES[2 + (not is_above)])

    def explain(
        self, changes: Sequence[FeatureChange], current: Sequence[ParsedAnswer]
    ) -> Iterator[Evidence]:
        numeric_changes: dict[FieldKey, list[FeatureChange]] = defaultdict(list)
        other_changes = []
        for change in changes:
            field_key = self._field_keys.get((change.feature.signal, change.feature.subject))
            if field_key and re.fullmatch(r"-?\d[\d.e+-]*|(?:above|below) \w+", change.feature.value):
                numeric_changes[field_key].append(change)
            else:
                other_changes.append(change)
        for evidence in super().explain(other_changes, current):
            signal, _, name, _ = evidence.changes[0].feature
            yield replace(evidence, ignore_hint=self.format_ignore_hint(FieldKey(signal, name)))
        numbers = [self._group_values(answer)[1] for answer in current] if numeric_changes else []
        # One number can occupy several fields, such as a path and a location.
        distinct: dict[object, Evidence] = {}
        for field_key, field_changes in numeric_changes.items():
            for evidence in self._explain_number(
                field_key, field_changes, [row.get(field_key) for row in numbers]
            ):
                key = field_key.signal, evidence.medians, evidence.changes[0].mask
                if key not in distinct or evidence.max_level == "warn":
                    distinct[key] = evidence
        yield from distinct.values()

    def format_label(self, feature: Feature) -> str:
        return f"{feature.subject} = {feature.value}" if feature.value else feature.subject

    def describe_expectations(self, features: Sequence[Feature]) -> Iterator[tuple[str, str]]:
        yield from super().describe_expectations(
            [feature for feature in features if not feature.subject.startswith("the largest ")]
        )
        for field_key, bounds in self._ranges.items():
            if bounds and not field_key.is_length and not field_key.name.startswith("the largest "):
                yield field_key.signal, f"{field_key.name} from {bounds.low:,.4g} to {bounds.high:,.4g}"

    @cached_property
    def _baseline_values(self) -> list[tuple[dict[FieldKey, set[str]], dict[FieldKey, float]]]:
        return [self._group_values(answer) for answer in self.baseline]

    def _group_values(self, answer: ParsedAnswer) -> tuple[dict[FieldKey, set[str]], dict[FieldKey, float]]:
        """Return each field's texts, and the mean of its numbers."""
        texts: dict[FieldKey, set[str]] = defaultdict(set)
        numbers: dict[FieldKey, list[float]] = defaultdict(list)
        for field_key, value in self.read_values(answer):
            if isinstance(value, str):
                texts[field_key].add(value)
            else:
                numbers[field_key].append(value)
        means = {field_key: sum(sorted(values)) / len(values) for field_key, values in numbers.items()}
        # The mean over a list also varies with the list's size, which the maximum does less.
        return texts, means | {
            field_key._replace(name=f"the largest {field_key.name}"): max(values)
            for field_key, values in numbers.items()
            if "*" in field_key.name and not field_key.is_length
        }

    def _explain_number(
        self, field_key: FieldKey, changes: list[FeatureChange], current: Sequence[float | None]
    ) -> Iterator[Evidence]:
        baseline = [numbers[field_key] for _, numbers in self._baseline_values if field_key in numbers]
        change = max(changes, key=lambda change: change.is_gain)
        changed = [
            number
            for index, number in enumerate(current, len(self.baseline))
            if number is not None and bool(change.mask >> index & 1) == change.is_gain
        ]
        is_label = self._ranges[field_key] is None
        # If the field itself is gone, another signal reports that.
        if not changed or not (is_label or change.is_gain):
            return
        before, after = compute_median(baseline), compute_median(changed)
        level: Level = "drift"
        if before != after and (len(set(baseline)) > 1 or is_measurement(before, after) or not is_label):
            is_timing = not is_label and _TIMING_NAME.search(field_key.name)
            is_small = _compute_relative_change(before, after) < _get_min_changes(field_key)[1]
            level = "warn" if is_small or is_timing else "drift"
        yield Evidence(
            "presence" if before == after else "range",
            [change, *(other for other in changes if other is not change)],
            [self.format_label(change.feature)] if before == after else [field_key.name],
            medians=(before, after),
            max_level=level,
            ignore_hint=self.format_ignore_hint(field_key),
        )


def is_measurement(*numbers: float) -> bool:
    """Return True for a score or a measured value, whose last digit, unlike an amount's, matters little."""
    fractions = [number for number in numbers if number % 1]
    return bool(fractions) and (
        all(abs(number) <= 1 for number in numbers) or any(round(number, 2) != number for number in fractions)
    )


def is_small_change(before: float, after: float) -> bool:
    return _compute_relative_change(before, after) < MIN_DRIFT_CHANGE


def _get_min_changes(field_key: FieldKey) -> tuple[float, float]:
    return (MIN_LENGTH_CHANGE,) * 2 if field_key.is_length else (MIN_WARN_CHANGE, MIN_DRIFT_CHANGE)


def _compute_relative_change(before: float, after: float) -> float:
    """Halving is as large a change as doubling."""
    return abs(after - before) / max(min(abs(before), abs(after)), 1e-12)
