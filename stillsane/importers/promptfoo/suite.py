"""Converts a promptfoo config: one probe for each prompt and case, sent to the compatible providers."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import Any

from stillsane.config.project import check_sendable
from stillsane.config.schema.probe import Probe
from stillsane.config.yaml import MAX_CHARACTERS
from stillsane.core.errors import StillsaneError
from stillsane.core.formatting import format_count
from stillsane.importers.promptfoo.cases import Case, Prompt, convert_assertions, iter_cases, iter_prompts
from stillsane.importers.promptfoo.providers import PROBE_KEYS, Provider, iter_providers
from stillsane.importers.promptfoo.source import (
    DATA_SUFFIXES,
    Source,
    is_file_reference,
    to_js_string,
    to_list,
    validate_settings,
)
from stillsane.importers.starter import ConfigText, format_section, generate_probe_id
from stillsane.render.escaping import to_single_line

MAX_COMBINATIONS = 20_000
_MAX_LISTED_OMISSIONS = 40

_CONVERTED_KEYS = (
    "prompts",
    "providers",
    "targets",
    "tests",
    "defaultTest",
    "scenarios",
    "assertionTemplates",
)
_IRRELEVANT_KEYS = (
    "description",
    "outputPath",
    "sharing",
    "evaluateOptions",
    "tags",
    "metadata",
    "$schema",
)


@dataclass(frozen=True)
class ConvertedProbe:
    """A probe without an id, and the values that its id is generated from."""

    title: str
    # None if the config has only one prompt.
    prompt_number: int | None
    probe: dict[str, Any]


@dataclass(frozen=True)
class Suite:
    targets: list[dict[str, Any]]
    probes: list[ConvertedProbe]
    # Counts by message.
    omissions: dict[str, int]


def import_promptfoo(path: Path) -> ConfigText:
    suite = read_promptfoo(path)
    omissions = [
        f"  - {to_single_line(message, 300)}" + f" ({count:,} times)" * (count > 1)
        for message, count in suite.omissions.items()
    ]
    if (unlisted_count := len(omissions) - _MAX_LISTED_OMISSIONS) > 0:
        omissions[_MAX_LISTED_OMISSIONS:] = [f"  - and {unlisted_count:,} more"]
    if not suite.probes:
        problem = "\n".join(["No test could become a probe, so nothing was written.", *omissions])
        raise StillsaneError(problem, "Run `stillsane init`, and write the probes that you need by hand.")

    probes = list(_assign_ids(suite.probes))
    check_count = sum(len(probe.get("checks", ())) for probe in probes)
    notes = [
        f"Imported {format_count(len(suite.targets), 'target')}, {format_count(len(probes), 'probe')} "
        f"and {format_count(check_count, 'check')}.",
        *(["Left out:", *omissions] if omissions else []),
    ]
    if not suite.targets:
        notes.append("No provider became a target, so the config has an example for you to replace.")
    if len(suite.targets) > 1:
        notes.append("Each target is checked every day. Give those that you do not run `candidate: true`.")
    targets = format_section("targets", suite.targets) if suite.targets else None
    return ConfigText(format_section("probes", probes), notes, targets)


def _assign_ids(probes: Sequence[ConvertedProbe]) -> Iterator[dict[str, Any]]:
    stem_counts: Counter[str] = Counter()
    for converted in probes:
        has_title = any(map(str.isalpha, converted.title))
        stem = generate_probe_id(converted.title if has_title else converted.probe.get("prompt", ""), ())
        stem += f"-p{converted.prompt_number}" if converted.prompt_number else ""
        stem_counts[stem] += 1
        yield {"id": stem + f".{stem_counts[stem]}" * (stem_counts[stem] > 1), **converted.probe}


def read_promptfoo(path: Path) -> Suite:
    if path.is_dir():
        path = next(
            (file for suffix in DATA_SUFFIXES if (file := path / f"promptfooconfig{suffix}").is_file()), path
        )
    if path.suffix.lower() not in DATA_SUFFIXES:
        fix = "Name a promptfooconfig.yaml or .json. A config in JavaScript is code, which is not run."
        raise StillsaneError(f"{path} is not a promptfoo config in YAML or JSON.", fix)
    source = Source(path)
    if not isinstance(source.config, dict) or not source.config.keys() & {"prompts", "tests", "providers"}:
        raise StillsaneError(f"{path} has no `prompts`, `providers` or `tests`.", "Name a promptfoo config.")
    for key in source.config:
        if key not in (*_CONVERTED_KEYS, *_IRRELEVANT_KEYS):
            source.record_omission(f"`{key}`", "no setting matches it.")

    prompts = list(iter_prompts(source))
    source.variables = {
        name for prompt in prompts for name in re.findall(r"\{\{\W*(\w+)", str(prompt.template))
    }
    cases = list(islice(iter_cases(source), MAX_COMBINATIONS + 1))
    if len(cases) * len(prompts) > MAX_COMBINATIONS:
        raise _build_size_error(path)
    providers = list(iter_providers(source, _find_constants(prompts, cases)))
    probes = _build_probes(path, prompts, cases, providers)
    return Suite([provider.raw_target for provider in providers], probes, dict(source.omissions))


def _build_size_error(path: Path) -> StillsaneError:
    return StillsaneError(
        f"{path} exceeds the limit of {MAX_COMBINATIONS:,} probes or {MAX_CHARACTERS:,} characters.",
        "Convert a copy with the tests that are worth a call every day.",
    )


def _find_constants(prompts: Sequence[Prompt], cases: Sequence[Case]) -> dict[str, Any]:
    """Return the variables that an HTTP provider may use: constants, and one that is the whole prompt."""
    first = cases[0].variables if cases else {}
    constants = {
        name: value
        for name, value in first.items()
        if not is_file_reference(value) and all(case.variables.get(name) == value for case in cases)
    }
    prompt_variable = (
        re.fullmatch(r"\s*\{\{\s*(\w+)\s*\}\}\s*", to_js_string(prompts[0].template))
        if len(prompts) == 1
        else None
    )
    return constants | dict.fromkeys(
        ["prompt", *([prompt_variable[1]] if prompt_variable else [])], "{{prompt}}"
    )


def _build_probes(
    path: Path, prompts: Sequence[Prompt], cases: Sequence[Case], providers: Sequence[Provider]
) -> list[ConvertedProbe]:
    """Tests that differ only in their assertions are merged into one probe."""
    by_request: dict[str, ConvertedProbe] = {}
    characters = 0
    for case in cases:
        checks = _build_checks(case, providers)
        for number, prompt in enumerate(prompts, start=1):
            probes = []
            with case.source.skip_unsupported("A test"):
                probes = list(_iter_case_probes(case, prompt, providers))
            for probe in probes:
                request = json.dumps(probe, sort_keys=True)
                if (characters := characters + len(request)) > MAX_CHARACTERS:
                    raise _build_size_error(path)
                converted = ConvertedProbe(case.title, number if len(prompts) > 1 else None, probe)
                _add_checks(case.source, by_request.setdefault(request, converted).probe, checks)
    return list(by_request.values())


def _add_checks(source: Source, probe: dict[str, Any], checks: list[Any]) -> None:
    for check in checks:
        if "tools" in probe and check.keys() & {"valid_json", "json_schema"}:
            source.record_omission(
                "A JSON assertion on tool calls", "checks read only the text. Use `calls_tool`."
            )
        elif check not in probe.setdefault("checks", []):
            probe["checks"].append(check)


def _build_checks(case: Case, providers: Sequence[Provider]) -> list[Any]:
    is_transformed = case.options.get("transform") or case.options.get("postprocess")
    if case.test["assert"] and (is_transformed or any(provider.has_transform for provider in providers)):
        case.source.record_omission(
            "A test's assertions", "they judge the output of a `transform`, which is not run."
        )
        return []
    return list(convert_assertions(case.source, case.test["assert"], case.get_variable))


def _iter_case_probes(case: Case, prompt: Prompt, providers: Sequence[Provider]) -> Iterator[dict[str, Any]]:
    """Yield one probe for each distinct set of PROBE_KEYS values among the providers."""
    source = case.source
    if not _is_selected(prompt.names, case.test.get("prompts")):
        return
    request = prompt.build_request(case)
    for key in prompt.config.keys() - PROBE_KEYS:
        source.record_omission(f"`{key}` of a prompt", "set it on the target.")
    if not providers:
        check_sendable(validate_settings(Probe, {"id": "probe", **request}), [])
        yield request
    groups: dict[str, tuple[dict[str, Any], list[str]]] = {}
    for provider in providers:
        if _is_selected(prompt.names, provider.prompts) and _is_selected(
            provider.names, case.test.get("providers")
        ):
            with source.skip_unsupported(f"A test on `{provider.target.name}`"):
                config = provider.config | prompt.config | case.options
                extras = {key: _resolve_setting(source, config[key]) for key in PROBE_KEYS if config.get(key)}
                if functions := config.get("functions"):
                    extras["tools"] = _resolve_setting(source, functions)
                check_sendable(
                    validate_settings(Probe, {"id": "probe", **request, **extras}), [provider.target]
                )
                groups.setdefault(json.dumps(extras), (extras, []))[1].append(provider.target.name)
    for extras, names in groups.values():
        yield {**request, **extras, **({"targets": names} if len(names) < len(providers) else {})}


def _resolve_setting(source: Source, value: Any) -> Any:
    """Resolve references where promptfoo does: in a list of tools, and in a format's schema."""
    value = source.resolve_reference(value)
    if isinstance(value, list):
        return [element for item in value for element in to_list(source.resolve_reference(item))]
    if isinstance(value, dict):
        nested = ("json_schema", "schema")
        return {key: _resolve_setting(source, item) if key in nested else item for key, item in value.items()}
    return value


def _is_selected(names: Sequence[str], patterns: Any) -> bool:
    globs = [to_js_string(pattern) for pattern in to_list(patterns)]
    return not globs or any(
        fnmatchcase(name, pattern) or name.startswith(f"{pattern}:") for name in names for pattern in globs
    )
