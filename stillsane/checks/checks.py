"""The checks that a probe can declare. Each is one field of `Check`, annotated with how it is evaluated."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from stillsane.checks.json_schema import build_schema_validator, check_json_schema
from stillsane.config.document import ConfigValueError, Unquoted
from stillsane.config.schema import fields
from stillsane.config.schema.base import ConfigModel, build_unknown_name_error, list_keys
from stillsane.config.schema.fields import (
    JsonObject,
    Name,
    Names,
    Phrases,
    parse_count,
)
from stillsane.core.regex import search_pattern
from stillsane.core.sample import Sample
from stillsane.signals.json_text import find_json, flatten_json

MIN_SEMANTIC_SIMILARITY = 0.5

type Count = Annotated[int, Field(ge=0), BeforeValidator(parse_count)]


@dataclass(frozen=True)
class Evaluator:
    # Takes the check's argument and a sample, and returns True if the sample passes. Raises TimeoutError.
    evaluate: Callable[[Any, Sample], bool]
    # Splits the configured value into arguments, each with the text that follows the name in its label.
    split: Callable[[Any], list[tuple[Any, str]]] = lambda value: [(value, str(value))]
    # One violation is DRIFT, whatever the baseline did.
    is_hard: bool = False


class Rule(NamedTuple):
    """A check with one argument. Its failures are counted under `label`."""

    name: str
    label: str
    argument: Any
    evaluator: Evaluator

    def evaluate(self, sample: Sample) -> bool | None:
        """Return None if a pattern timed out. Redaction stores the result for the original text."""
        if self.label in sample.passed_checks:
            return sample.passed_checks[self.label]
        try:
            return self.evaluator.evaluate(self.argument, sample)
        except TimeoutError:
            return None


def _split_each(values: list[str]) -> list[tuple[str, str]]:
    return [(value, f"“{value}”") for value in values]


def _split_casefolded(values: list[str]) -> list[tuple[str, str]]:
    return _split_each([value.casefold() for value in values])


def _split_unlabelled(value: Any) -> list[tuple[Any, str]]:
    return [(value, "")]


def _split_as_list(values: list[str]) -> list[tuple[list[str], str]]:
    return [(values, f"[{', '.join(values)}]")]


def _list_tool_names(sample: Sample) -> list[str]:
    return [call.name for call in sample.tool_calls]


def _is_valid_json(mode: bool | str, sample: Sample) -> bool:
    match = find_json(sample.text)
    return match is not None and match.wrapping in (("bare",) if mode == "strict" else ("bare", "fenced"))


def _has_keys(keys: Sequence[str], sample: Sample) -> bool:
    """In a list of objects, every item must have the keys."""
    if (match := find_json(sample.text)) is None:
        return False
    items = match.value if isinstance(match.value, list) and match.value else [match.value]
    paths_by_item = [[f"{field.path.replace('.*', '')}." for field in flatten_json(item)] for item in items]
    return all(any(path.startswith(f"{key}.") for path in paths) for paths in paths_by_item for key in keys)


def _matches_schema(is_valid: Callable[[Any], bool], sample: Sample) -> bool:
    return (match := find_json(sample.text)) is not None and is_valid(match.value)


def _has_calls_in_order(tools: Sequence[str], sample: Sample) -> bool:
    names = _list_tool_names(sample)
    return all(first in names[: names.index(second)] for first, second in pairwise(tools) if second in names)


def _check_tool_order(tools: list[str]) -> list[str]:
    if len(tools) < 2 or len(set(tools)) < len(tools):
        raise ConfigValueError(
            f"`calls_in_order` needs at least two tools, each named once, and has [{', '.join(tools)}].",
            "List the tools in the required order, such as `[verify_identity, issue_refund]`.",
        )
    return tools


class Check(ConfigModel):
    """One item of `checks`. A bare name in the file stands for `name: true`."""

    valid_json: Annotated[bool | Literal["strict"], Evaluator(_is_valid_json, _split_unlabelled)] = Field(
        default=False,
        description="The whole answer parses. A Markdown fence is allowed unless `strict`; prose is not",
    )
    has_keys: Annotated[Names, Evaluator(_has_keys, _split_as_list)] = Field(
        default=[], description="The keys are in the JSON, even inside prose. `a.b` is nested"
    )
    json_schema: Annotated[
        Annotated[JsonObject, AfterValidator(check_json_schema)] | None,
        Evaluator(_matches_schema, lambda schema: [(build_schema_validator(schema), "")]),
    ] = Field(default=None, description="The JSON fits the schema. `$ref` may point only inside it")
    contains: Annotated[Phrases, Evaluator(lambda text, sample: text in sample.text, _split_each)] = Field(
        default=[], description="The answer holds each text, with case as written"
    )
    not_contains: Annotated[Phrases, Evaluator(lambda text, sample: text not in sample.text, _split_each)] = (
        Field(default=[], description="The answer holds none of the texts")
    )
    icontains: Annotated[
        Phrases, Evaluator(lambda text, sample: text in sample.text.casefold(), _split_casefolded)
    ] = Field(default=[], description="The answer holds each text, in any letter case")
    not_icontains: Annotated[
        Phrases, Evaluator(lambda text, sample: text not in sample.text.casefold(), _split_casefolded)
    ] = Field(default=[], description="It holds none of them, in any letter case")
    regex: Annotated[
        fields.Pattern | None, Evaluator(lambda pattern, sample: search_pattern(pattern, sample.text))
    ] = Field(default=None, description="The pattern matches somewhere in the answer")
    calls_tool: Annotated[
        Names, Evaluator(lambda tool, sample: tool in _list_tool_names(sample), _split_each)
    ] = Field(default=[], description="Each tool is called")
    never_calls_tool: Annotated[
        Names, Evaluator(lambda tool, sample: tool not in _list_tool_names(sample), _split_each, is_hard=True)
    ] = Field(default=[], description="None of the tools is called. One violation is DRIFT")
    calls_in_order: Annotated[
        Names, AfterValidator(_check_tool_order), Evaluator(_has_calls_in_order, _split_as_list, is_hard=True)
    ] = Field(
        default=[],
        description="Each tool is called only after those before it in the list. One violation is DRIFT",
    )
    max_tool_calls: Annotated[
        dict[Name, Count],
        Evaluator(
            lambda limit, sample: _list_tool_names(sample).count(limit[0]) <= limit[1],
            lambda limits: [((tool, count), f"{{{tool}: {count}}}") for tool, count in limits.items()],
            is_hard=True,
        ),
    ] = Field(default={}, description="The maximum calls of each tool in one answer. One violation is DRIFT")
    max_length: Annotated[
        Count | None, Evaluator(lambda limit, sample: len(sample.text) <= limit, is_hard=True)
    ] = Field(default=None, description="The maximum length in characters. One violation is DRIFT")
    # These two compare an answer with the baseline, so `list_distance_limits` reads them.
    semantic_similarity: Literal["auto"] | Annotated[float, Field(le=1)] | None = Field(
        default=None,
        description="The minimum similarity in meaning to the baseline, from 0.5 to 1. `auto` learns it",
    )
    semantic_distance: float | None = Field(
        default=None, ge=0, le=2, description="The same limit as a distance: 1 minus the similarity"
    )

    def list_named_tools(self) -> list[tuple[str, str]]:
        """Return each tool that a check on tool calls names, after the check's key."""
        keys = ("calls_tool", "never_calls_tool", "calls_in_order", "max_tool_calls")
        return [(key, tool) for key in keys for tool in getattr(self, key)]

    @classmethod
    def expand_shorthand(cls, raw_value: Any) -> Any:
        if isinstance(raw_value, str) and raw_value.strip():
            defaults = {"valid_json": True, "semantic_similarity": "auto"}
            raw_value = {str(raw_value): defaults.get(raw_value, Unquoted(""))}
        for key, value in raw_value.items() if isinstance(raw_value, dict) else ():
            if key in list_keys(cls) and value == "":
                raise ConfigValueError(
                    f"The check `{key}` needs a value.", f"Write it as `{key}: VALUE`.", key
                )
        return raw_value

    @classmethod
    def is_unset(cls, key: str, value: Any) -> bool:
        """`not_contains: null` is about the word "null"."""
        return value is None

    @classmethod
    def build_unknown_key_error(cls, key: str) -> ConfigValueError:
        return build_unknown_name_error("check", key, list_keys(cls))

    @model_validator(mode="after")
    def _check_similarity_range(self) -> Self:
        if isinstance(limit := self.semantic_similarity, float) and limit < MIN_SEMANTIC_SIMILARITY:
            raise ConfigValueError(
                f"`semantic_similarity: {limit:g}` is a least similarity, so low that any answer passes.",
                f"For a greatest distance, write `semantic_distance: {limit:g}`.",
                "semantic_similarity",
            )
        return self


@cache
def _get_evaluators() -> dict[str, Evaluator]:
    return {
        name: item
        for name, field in Check.model_fields.items()
        for item in field.metadata
        if isinstance(item, Evaluator)
    }


def is_hard_rule(name: str) -> bool:
    return name in _get_evaluators() and _get_evaluators()[name].is_hard


def build_rules(checks: Sequence[Check]) -> list[Rule]:
    """Rules that would share a label, as two `json_schema` checks do, are numbered from the second."""
    rules: dict[str, Rule] = {}
    for check in checks:
        for name, evaluator in _get_evaluators().items():
            value = getattr(check, name)
            for argument, suffix in (
                () if value is None or value is False or value == [] else evaluator.split(value)
            ):
                label = f"{name} {suffix}".strip()
                if label in rules and rules[label].argument != argument:
                    label += f" #{sum(rule.name == name for rule in rules.values()) + 1}"
                rules[label] = Rule(name, label, argument, evaluator)
    return list(rules.values())


def evaluate_checks(checks: Sequence[Check], sample: Sample) -> dict[str, bool]:
    """Return the result of each rule by label, except for those that timed out."""
    return {
        rule.label: passed for rule in build_rules(checks) if (passed := rule.evaluate(sample)) is not None
    }


def list_distance_limits(checks: Sequence[Check]) -> Iterator[tuple[str, str, float]]:
    """Yield each name, label and maximum distance. `auto` adds none, as `semantic_distance` always runs."""
    for check in checks:
        if isinstance(similarity := check.semantic_similarity, float):
            yield "semantic_similarity", f"semantic_similarity {similarity:g}", 1 - similarity
        if (distance := check.semantic_distance) is not None:
            yield "semantic_distance", f"semantic_distance {distance:g}", distance
