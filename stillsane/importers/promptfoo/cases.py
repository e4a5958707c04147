"""Converts promptfoo's test cases to probes, and their assertions to checks."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from stillsane.checks.checks import Check
from stillsane.config.csv import is_table, normalize_column_name, read_table
from stillsane.config.schema.fields import to_json_value
from stillsane.config.yaml import parse_yaml
from stillsane.core.errors import StillsaneError
from stillsane.importers.promptfoo.source import (
    DATA_SUFFIXES,
    Lookup,
    Source,
    UnsupportedError,
    is_code,
    is_file_reference,
    render_template,
    to_dict,
    to_js_string,
    to_list,
    validate_settings,
)

_MAX_REFERENCE_DEPTH = 4
_PROMPT_REFERENCE = re.compile(r"(file|portkey|langfuse|helicone)://.*|\S+\.(txt|md|j2|csv|jsonl?|ya?ml)")
_PROMPT_SEPARATOR = re.compile(r"^[ \t]*---[ \t]*$", re.MULTILINE)


@dataclass(frozen=True)
class Case:
    source: Source
    # With `defaultTest` merged in.
    test: dict[str, Any]
    variables: dict[str, Any]

    @property
    def options(self) -> dict[str, Any]:
        return to_dict(self.test.get("options"))

    @property
    def title(self) -> str:
        """The test's description, or else the values of its non-default variables."""
        values = (value for name, value in self.variables.items() if name in self.test["own_vars"])
        return to_js_string(self.test.get("description")) or " ".join(
            to_js_string(value)[:200] for value in values
        )

    def get_variable(self, name: str, depth: int = 0) -> Any:
        if name.startswith("env."):
            raise UnsupportedError(f"it reads the variable {name[4:]} of the environment.")
        if name == "_conversation":
            raise UnsupportedError("it needs the answers to earlier tests.")
        if name not in self.variables:
            self.source.record_omission(
                f"The variable `{name}`", "a test does not set it, so it is empty there."
            )
        value = self.variables.get(name)
        if is_file_reference(value):
            path = self.source.resolve_paths(value)[0]
            is_yaml = path.suffix.lower() in (".yaml", ".yml")
            value = self.source.read_data(path) if is_yaml else self.source.read_file(path).strip()
        if not isinstance(value, str):
            return value
        if value.startswith("package:"):
            raise UnsupportedError(f"its variable `{name}` comes from code, which is not run.")
        value = value.removesuffix("\n")
        if "{{" not in value or depth == _MAX_REFERENCE_DEPTH:
            return value
        # A value may reference another variable. Braces around any other name stay literal.
        return render_template(
            value,
            lambda other: (
                self.get_variable(other, depth + 1) if other in self.variables else f"{{{{{other}}}}}"
            ),
        )


def iter_cases(source: Source) -> Iterator[Case]:
    config = source.config
    default: dict[str, Any] = {}
    with source.skip_unsupported("`defaultTest`"):
        default = to_dict(source.resolve_reference(config.get("defaultTest")))
    has_no_tests = not config.get("tests") and not config.get("scenarios")
    for test in _load_tests(source, [{}] if has_no_tests else config.get("tests")):
        yield from _expand_test(source, default, test)
    for raw_value in to_list(config.get("scenarios")):
        with source.skip_unsupported("A scenario"):
            for scenario in map(to_dict, to_list(source.resolve_reference(raw_value))):
                shared, tests = (
                    list(_load_tests(source, scenario.get(key) or [{}])) for key in ("config", "tests")
                )
                for data, test in product(shared, tests):
                    yield from _expand_test(source, default, data, test)


def _load_tests(source: Source, raw_value: Any) -> Iterator[dict[str, Any]]:
    for item in to_list(raw_value):
        reference = item.get("path") if isinstance(item, dict) else item
        with source.skip_unsupported("Tests"):
            if not isinstance(reference, str):
                yield from map(to_dict, to_list(source.resolve_reference(item)))
                continue
            for path in source.resolve_paths(reference):
                yield from (
                    _read_csv_tests(source, path)
                    if is_table(path)
                    else map(to_dict, to_list(source.read_data(path)))
                )


def _read_csv_tests(source: Source, path: Path) -> Iterator[dict[str, Any]]:
    variables_by_column = {normalize_column_name(name): name for name in source.variables}
    table = read_table(path, [*variables_by_column, normalize_column_name("__expected")])
    names = [
        name.lower()
        if name.startswith("__")
        else name
        if name in source.variables
        else variables_by_column.get(key, name)
        for name, key in zip(table.header.cells, table.columns, strict=True)
    ]
    for row in table.rows:
        cells = dict(zip(names, row.cells, strict=True))
        yield {
            "description": cells.get("__description"),
            "vars": {name: cell for name, cell in cells.items() if not name.startswith("__")},
            "options": {key: cells[f"__{key}"] for key in ("prefix", "suffix") if f"__{key}" in cells},
            "assert": [
                parse_expected_cell(cell)
                for name, cell in cells.items()
                if name.startswith("__expected") and cell
            ],
        }


def _expand_test(source: Source, *layers: dict[str, Any]) -> Iterator[Case]:
    """Each layer overrides those before it, and adds to their assertions."""
    with source.skip_unsupported("A test"):
        variables = [_load_variables(source, layer.get("vars")) for layer in layers]
        test = {key: value for layer in layers for key, value in layer.items()}
        options = {key: value for layer in layers for key, value in to_dict(layer.get("options")).items()}
        assertion_layers = layers[1:] if options.get("disableDefaultAsserts") else layers
        test |= {
            "options": options,
            "assert": [assertion for layer in assertion_layers for assertion in to_list(layer.get("assert"))],
            "own_vars": {name for layer_variables in variables[1:] for name in layer_variables},
        }
        if options.get("transformVars"):
            raise UnsupportedError("its variables pass through `transformVars`, which is not run.")
        if test.get("provider"):
            raise UnsupportedError("it has a `provider` of its own.")
        merged = {name: value for layer_variables in variables for name, value in layer_variables.items()}
        is_expanded = not options.get("disableVarExpansion")
        for values in product(
            *(_list_variable_values(source, value) if is_expanded else [value] for value in merged.values())
        ):
            yield Case(source, test, dict(zip(merged, values, strict=True)))


def _load_variables(source: Source, raw_value: Any) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for part in to_list(raw_value):
        is_path = isinstance(part, str) and part.endswith(DATA_SUFFIXES)
        merged |= to_dict(
            source.read_data(source.resolve_paths(part)[0]) if is_path else source.resolve_reference(part)
        )
    return merged


def _list_variable_values(source: Source, value: Any) -> list[Any]:
    if is_file_reference(value) and "*" in value:
        return [f"file://{path.resolve()}" for path in source.resolve_paths(value)]
    return value if isinstance(value, list) and value and isinstance(value[0], str) else [value]


@dataclass(frozen=True)
class Prompt:
    # A string, or a list of chat messages.
    template: Any
    # The label and the id, by which a provider or a test selects this prompt.
    names: tuple[str, ...] = ()
    config: dict[str, Any] = field(default_factory=dict)

    def build_request(self, case: Case) -> dict[str, Any]:
        """Return a probe's `system`, `turns` and `prompt`."""
        template = self.template
        if isinstance(template, str):
            template = (
                to_js_string(case.options.get("prefix")) + template + to_js_string(case.options.get("suffix"))
            )
            template = _parse_messages(template) or template
        rendered = render_template(template, case.get_variable)
        if isinstance(rendered, str) and rendered.lstrip().startswith("- role:"):
            rendered = to_json_value(parse_yaml(rendered, case.source.path))
        if isinstance(rendered, str):
            return (
                _convert_messages(messages)
                if (messages := _parse_messages(rendered))
                else {"prompt": rendered}
            )
        return _convert_messages(rendered)


def iter_prompts(source: Source) -> Iterator[Prompt]:
    entries = source.config.get("prompts") or ["{{prompt}}"]
    if isinstance(entries, dict):
        entries = [{"id": path, "label": label} for path, label in entries.items()]
    for item in to_list(entries):
        entry = item if isinstance(item, dict) else {"raw": item}
        text = entry.get("raw") or entry.get("id")
        names = tuple(to_js_string(entry[key]) for key in ("label", "id") if entry.get(key))
        config = to_dict(entry.get("config"))
        with source.skip_unsupported("A prompt"):
            if not isinstance(text, str) or text.startswith("exec:"):
                raise UnsupportedError("it is neither text nor a file of text.")
            if not _PROMPT_REFERENCE.fullmatch(text) and not (is_code(text) and len(text.split()) == 1):
                yield Prompt(text, names, config)
                continue
            for path in source.resolve_paths(text):
                for template in _read_templates(source, path):
                    yield Prompt(template, (*names, text), config)


def _read_templates(source: Source, path: Path) -> list[Any]:
    if path.suffix.lower() == ".csv":
        table = read_table(path, ["prompt"])
        if "prompt" in table.columns:
            return [row.cells[table.columns.index("prompt")] for row in table.rows]
        return [row.cells[0] for row in (table.header, *table.rows)]
    text = source.read_file(path)
    if path.suffix.lower() == ".txt":
        return [part.strip() for part in _PROMPT_SEPARATOR.split(text) if part.strip()]
    if path.suffix.lower() == ".jsonl":
        return [line for line in text.split("\n") if line.strip()]
    if path.suffix.lower() in DATA_SUFFIXES:
        # A template may be YAML or JSON only after rendering.
        with suppress(StillsaneError):
            if _is_message_list(messages := source.read_data(path)):
                return [
                    [
                        {**message, "content": source.resolve_reference(message.get("content"))}
                        for message in messages
                    ]
                ]
    return [text]


def _parse_messages(text: str) -> list[Any] | None:
    with suppress(ValueError, RecursionError):
        if _is_message_list(parsed := json.loads(text)):
            return list(parsed)
    return None


def _is_message_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all("role" in to_dict(message) for message in value)


def _convert_messages(messages: Any) -> dict[str, Any]:
    system, turns = [], []
    for message in map(to_dict, to_list(messages)):
        role, text = message.get("role"), _extract_text(message.get("content", message.get("parts")))
        if role in ("system", "developer"):
            system.append(text)
        else:
            calls = {key: message[key] for key in ("tool_calls", "tool_call_id") if message.get(key)}
            turns.append({"role": "assistant" if role == "model" else role, "content": text, **calls})
    if turns and turns[-1]["role"] == "assistant":
        raise UnsupportedError("its last message has the role `assistant`.")
    prompt = turns.pop()["content"] if turns and turns[-1]["role"] == "user" else ""
    parts = {"system": "\n\n".join(system), "turns": turns, "prompt": prompt}
    return {key: part for key, part in parts.items() if part}


def _extract_text(content: Any) -> str:
    if not isinstance(content, list):
        return to_js_string(content)
    if not all(isinstance(part, str) or "text" in to_dict(part) for part in content):
        raise UnsupportedError("it holds an image or a file. Add that probe by hand, with `attachments`.")
    return "\n".join(part if isinstance(part, str) else to_js_string(part["text"]) for part in content)


def _parse_phrases(value: Any) -> list[str]:
    if isinstance(value, str):
        value = next(csv.reader([value.replace("\n", " ")], skipinitialspace=True), [])
        return [phrase.strip() for phrase in value if phrase.strip()]
    return [to_js_string(item) for item in to_list(value)]


def _escape_regex(value: Any) -> str:
    return re.sub(r"[\\.^$*+?{}\[\]|()]", r"\\\g<0>", to_js_string(value))


def _build_alternation(value: Any) -> str:
    return "|".join(map(_escape_regex, _parse_phrases(value)))


def _build_equality_checks(value: Any) -> list[Any]:
    if isinstance(value, dict | list):
        return [{"valid_json": "strict"}, {"json_schema": {"const": value}}]
    return [{"regex": rf"\A{_escape_regex(value)}\Z"}]


_CONVERTERS: dict[str, Callable[[Any], list[Any]]] = {
    "contains": lambda value: [{"contains": to_js_string(value)}],
    "icontains": lambda value: [{"icontains": to_js_string(value)}],
    "not-contains": lambda value: [{"not_contains": to_js_string(value)}],
    "not-icontains": lambda value: [{"not_icontains": to_js_string(value)}],
    "contains-all": lambda value: [{"contains": _parse_phrases(value)}],
    "icontains-all": lambda value: [{"icontains": _parse_phrases(value)}],
    "contains-any": lambda value: [{"regex": _build_alternation(value)}],
    "icontains-any": lambda value: [{"regex": f"(?i){_build_alternation(value)}"}],
    "not-contains-any": lambda value: [{"not_contains": _parse_phrases(value)}],
    "not-icontains-any": lambda value: [{"not_icontains": _parse_phrases(value)}],
    "equals": _build_equality_checks,
    "not-equals": lambda value: [{"regex": rf"\A(?!{_escape_regex(value)}\Z)"}],
    "starts-with": lambda value: [{"regex": rf"\A{_escape_regex(value)}"}],
    "not-starts-with": lambda value: [{"regex": rf"\A(?!{_escape_regex(value)})"}],
    "regex": lambda value: [{"regex": to_js_string(value)}],
    "not-regex": lambda value: [{"regex": rf"\A(?![\s\S]*?(?:{to_js_string(value)}))"}],
    "is-json": lambda schema: [{"valid_json": "strict"}, *([{"json_schema": schema}] if schema else [])],
    "contains-json": lambda schema: [{"json_schema": schema or {"type": ["object", "array"]}}],
    "trajectory:tool-used": lambda value: [{"calls_tool": value}],
    "not-trajectory:tool-used": lambda value: [{"never_calls_tool": value}],
}
# In a CSV cell, anything that does not start with a type is the exact answer.
_UNSUPPORTED_TYPES = r"""
    javascript|fn|eval|python|ruby|webhook|grade|pi|g-eval|bleu|gleu|meteor|rouge-n|levenshtein|similar|cost
    |latency|classifier|factuality|moderation|guardrails|finish-reason|word-count|tool-call-f1|skill-used
    |perplexity(?:-score)?|trajectory|\w+-(?:rubric|relevance)|(?:is|contains|context|model-graded|trace)-[\w-]+
"""
_CELL_ASSERTION = re.compile(
    rf"((?:not-)?(?:{'|'.join(_CONVERTERS)}|{_UNSUPPORTED_TYPES}))(?:\([\d.]+\))?(?::(.*))?", re.S | re.X
)


def parse_expected_cell(cell: str) -> dict[str, Any]:
    """Parse an `__expected` cell of a CSV file."""
    if match := _CELL_ASSERTION.fullmatch(cell):
        return {"type": match[1], "value": match[2] and match[2].strip()}
    return {"type": "equals", "value": cell}


def convert_assertions(
    source: Source, assertions: Any, lookup: Lookup, *, is_nested: bool = False
) -> Iterator[Any]:
    for entry in to_list(assertions):
        with source.skip_unsupported(f"Assertion `{to_dict(entry).get('type', 'from a reference')}`"):
            for assertion in map(to_dict, to_list(source.resolve_reference(entry))):
                if assertion.get("type") == "assert-set" and "threshold" not in assertion and not is_nested:
                    yield from convert_assertions(source, assertion.get("assert"), lookup, is_nested=True)
                    continue
                with source.skip_unsupported(f"Assertion `{assertion.get('type')}`"):
                    yield from _convert_assertion(source, assertion, lookup)


def _convert_assertion(source: Source, assertion: dict[str, Any], lookup: Lookup) -> list[Any]:
    assertion_type = to_js_string(assertion.get("type"))
    if assertion_type not in _CONVERTERS:
        raise UnsupportedError("no check matches it.")
    if assertion.get("transform"):
        raise UnsupportedError("it judges the output of a `transform`, which is not run.")
    if assertion.get("weight") == 0:
        raise UnsupportedError("its weight is 0, so it always passes.")
    value = render_template(source.resolve_reference(assertion.get("value")), lookup)
    if assertion_type.endswith("-json"):
        value = to_json_value(parse_yaml(value, source.path)) if isinstance(value, str) else value
    elif value is None or value == [] or (isinstance(value, dict) and assertion_type != "equals"):
        raise UnsupportedError("its `value` is missing, an empty list or a mapping.")
    checks = _CONVERTERS[assertion_type](value)
    for check in checks:
        validate_settings(Check, check)
    return checks
