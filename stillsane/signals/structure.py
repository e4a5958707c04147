"""Signals of the structured parts of an answer: JSON, tool calls, sources and embeddings."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from stillsane.signals.json_text import Field, Vector, list_item_names, to_canonical_json
from stillsane.signals.parsing import ParsedAnswer, is_free_text
from stillsane.signals.signal import CategoricalSignal, Evidence, Extractor, Feature, FeatureChange
from stillsane.signals.tokenizer import find_quantities, list_words
from stillsane.signals.values import FieldExtractor, FieldKey

# Hosted embeddings of one text differ by a cosine distance of up to about 0.001 from call to call.
MIN_VECTOR_DISTANCE = 0.01
# A longer string of digits is an id, and so is one with a leading zero.
MAX_NUMBER_LENGTH = 12

_TYPE_NAMES: dict[type, str] = {
    str: "a string",
    int: "a number",
    float: "a number",
    bool: "a boolean",
    type(None): "null",
    list: "a list",
    dict: "an empty object",
    Vector: "a vector",
}
_WRAPPINGS = {"fenced": "JSON in a code fence", "prose": "JSON wrapped in prose"}
_ITEM_NAME = re.compile(r"\[.+?\]")

type Values = Iterator[tuple[FieldKey, str | float]]


class JsonExtractor(FieldExtractor):
    def read_values(self, answer: ParsedAnswer) -> Values:
        strategy = self.options.strategy
        if strategy not in (None, "json", "shape"):
            return
        if not answer.json:
            yield FieldKey("json_shape", "no JSON"), ""
            return
        if answer.json.wrapping != "bare":
            yield FieldKey("json_shape", _WRAPPINGS[answer.json.wrapping]), ""
        for field in answer.json_fields:
            yield _build_type_slot("json_shape", field), ""
            if strategy != "shape":
                # Free text is compared as prose, unless it describes a named item, such as a tool.
                yield from _read_field("json_values", field, strategy == "json" or "[" in field.location)
                yield from _read_items(field)

    def explain(
        self, changes: Sequence[FeatureChange], current: Sequence[ParsedAnswer]
    ) -> Iterator[Evidence]:
        """A list's new size comes first, since it accounts for the items that came or went."""
        yield from sorted(
            super().explain(changes, current), key=lambda item: not item.labels[0].startswith("the size of ")
        )

    def format_ignore_hint(self, field_key: FieldKey) -> tuple[str, str] | None:
        path = _ITEM_NAME.sub(".*", field_key.name.removeprefix("the size of ").removeprefix("the largest "))
        return ("ignore", f"$.{path}") if field_key.signal == "json_values" else None

    def format_label(self, feature: Feature) -> str:
        if feature.signal == "json_items":
            return f"the item {feature.value} in {feature.subject}"
        return super().format_label(feature)


class ToolExtractor(FieldExtractor):
    def read_values(self, answer: ParsedAnswer) -> Values:
        names = [call.name for call in answer.sample.tool_calls]
        for name, count in Counter(names).items():
            yield FieldKey("tool_names", f"a call to {name}"), ""
            for min_count in range(2, count + 1):
                yield FieldKey("tool_count", f"{min_count} or more calls to {name}"), ""
        last_indexes = {name: index for index, name in enumerate(names)}
        for first in last_indexes:
            first_index = names.index(first)
            for second, last_index in last_indexes.items():
                if first != second and first_index < last_index:
                    yield FieldKey("tool_order", f"{first} before {second}"), ""
        for field in answer.call_fields:
            if field.value != {} or "." in field.path:
                yield _build_type_slot("tool_argument_shape", field), ""
                # A tool acts on every word of its arguments.
                yield from _read_field("tool_arguments", field, True)

    def format_ignore_hint(self, field_key: FieldKey) -> tuple[str, str] | None:
        argument = _ITEM_NAME.sub(".*", field_key.name).partition(".")[2]
        return ("ignore", f"$.{argument}") if field_key.signal == "tool_arguments" and argument else None


class SourceExtractor(FieldExtractor):
    def learn(self) -> None:
        # Format 1 did not record a model's citations.
        self._is_recorded = not any(
            answer.sample.from_format_1 and answer.sample.sources is None for answer in self.baseline
        )
        super().learn()

    def read_values(self, answer: ParsedAnswer) -> Values:
        if self._is_recorded:
            yield from ((FieldKey("sources", "the source"), source) for source in answer.sample.sources or ())
            if not answer.sample.sources:
                yield FieldKey("sources", "no sources"), ""

    def format_label(self, feature: Feature) -> str:
        return f"the source “{feature.value}”" if feature.value else feature.subject

    def format_ignore_hint(self, field_key: FieldKey) -> tuple[str, str] | None:
        return "sources_path", ""


class VectorExtractor(Extractor):
    def learn(self) -> None:
        self._vectors = list(map(_read_vectors, self.baseline))

    def extract(self, answer: ParsedAnswer, index: int | None) -> Iterator[Feature]:
        for location, vector in _read_vectors(answer).items() if self.options.strategy != "shape" else ():
            yield Feature("vector_angle", "value", f"{len(vector):,} dimensions")
            others = [
                vectors[location]
                for other_index, vectors in enumerate(self._vectors)
                if other_index != index and len(vectors.get(location, ())) == len(vector)
            ]
            if others and 1 - (np.array(others) @ vector).max() >= MIN_VECTOR_DISTANCE:
                yield Feature("vector_angle", "value", "a vector in another direction")


def _read_vectors(answer: ParsedAnswer) -> dict[str, np.ndarray]:
    fields = (field for field in answer.json_fields + answer.call_fields if isinstance(field.value, Vector))
    return {field.location: np.array(field.value) / np.linalg.norm(field.value) for field in fields}


def _build_type_slot(signal: str, field: Field) -> FieldKey:
    return FieldKey(signal, f"{field.path or 'the JSON'} as {_TYPE_NAMES[type(field.value)]}")


def _read_items(field: Field) -> Values:
    names = list_item_names(field.value) if isinstance(field.value, list) else []
    yield from ((FieldKey("json_items", field.path or "the list"), name) for name in names)
    for number, name in enumerate(names, 1):
        yield FieldKey("json_order", f"item {number} of {field.path or 'the list'}"), name


def _read_field(signal: str, field: Field, includes_free_text: bool) -> Values:
    """Yield the field's value at its path and, inside a list, also at its exact location."""
    value, path = field.value, field.path or "the JSON"
    if isinstance(value, list):
        yield FieldKey(signal, f"the size of {path}"), len(value)
        return
    if isinstance(value, str):
        # The constant keeps short strings from differing by a large ratio.
        yield FieldKey(signal, f"the length of {path}", is_length=True), max(len(value), 10)
    if isinstance(value, Vector) or (is_free_text(value) and not includes_free_text):
        return
    number = _parse_number(value)
    if number is not None and isinstance(value, str):
        yield FieldKey(signal, f"the unit of {path}"), to_canonical_json(" ".join(list_words(value)))
    for name in {path, field.location or path}:
        yield FieldKey(signal, name), to_canonical_json(value) if number is None else number


def _parse_number(value: object) -> float | None:
    """Also accepts a number that is written as text, such as "12.50", "$1,200" or "5 kg"."""
    if isinstance(value, str) and len(value) <= MAX_NUMBER_LENGTH and not re.match(r"0\d|\d{5}", value):
        quantities = find_quantities(value)
        return quantities[0].value if len(quantities) == 1 and len(list_words(value)) <= 2 else None
    is_number = isinstance(value, int | float) and type(value) is not bool and abs(value) < 1e15
    return value if is_number else None  # type: ignore[return-value]


STRUCTURE_SIGNALS = (
    CategoricalSignal("tool_names", "substance", "tools", "Other tools are called", ToolExtractor, 1),
    CategoricalSignal(
        "tool_count",
        "substance",
        "tools",
        "The number of tool calls changed",
        ToolExtractor,
        superseded_by=("tool_names",),
    ),
    CategoricalSignal(
        "tool_order",
        "substance",
        "tools",
        "Tools are called in another order",
        ToolExtractor,
        superseded_by=("tool_names", "tool_count"),
    ),
    CategoricalSignal(
        "tool_argument_shape",
        "substance",
        "tools",
        "A tool gets other kinds of argument",
        ToolExtractor,
        superseded_by=("tool_names",),
    ),
    CategoricalSignal(
        "tool_arguments",
        "substance",
        "tools",
        "A tool is called with other values",
        ToolExtractor,
        1,
        superseded_by=("tool_names", "tool_count", "tool_argument_shape"),
    ),
    CategoricalSignal(
        "json_items", "substance", "contract", "A list has other items", JsonExtractor, part_of="json_values"
    ),
    CategoricalSignal(
        "json_shape",
        "substance",
        "contract",
        "The JSON has another shape",
        JsonExtractor,
        1,
        superseded_by=("json_items",),
    ),
    CategoricalSignal(
        "json_values",
        "substance",
        "contract",
        "A value in the JSON changed",
        JsonExtractor,
        1,
        superseded_by=("json_shape", "json_items"),
    ),
    CategoricalSignal(
        "json_order",
        "substance",
        "contract",
        "A list has the same items in another order",
        JsonExtractor,
        max_level="warn",
        superseded_by=("json_shape", "json_items"),
        part_of="json_values",
    ),
    CategoricalSignal(
        "vector_angle",
        "substance",
        "contract",
        "The embeddings changed, so they no longer match an index built before. "
        "Pin the old model, or embed every document again",
        VectorExtractor,
        includes_model_output=False,
    ),
    CategoricalSignal("sources", "substance", "content", "Other sources are retrieved", SourceExtractor, 1),
)
