"""docs/config.md and the editor schema say what the models do."""

import json
import re
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from stillsane.config import document
from stillsane.config import yaml as yaml_file
from stillsane.config.schema import config as models
from stillsane.config.schema import probe as probes
from stillsane.config.schema import target as targets
from stillsane.config.schema.base import ConfigModel, list_keys
from stillsane.config.schema.config import build_editor_schema
from stillsane.config.schema.fields import to_json_value
from stillsane.core import regex as patterns
from stillsane.core.json_values import MAX_DEPTH
from tests.config.examples import build_config

DOCS = Path(__file__).parents[2] / "docs"
# The examples under "Many probes" need CSV files, and test_probe_sources.py loads them.
PAGE = "\n".join(
    (DOCS / f"{name}.md").read_text(encoding="utf-8").partition("\n## Many probes\n")[0]
    for name in ("config", "probes", "security")
)
SECTIONS = [
    section
    for module in (models, targets, probes)
    for section in vars(module).values()
    if isinstance(section, type)
    and issubclass(section, ConfigModel)
    and section.__module__ == module.__name__
    if section is not probes.ScriptedCall
]


def format_table(section):
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, field in section.model_fields.items():
        if key in list_keys(section) and not any(key in list_keys(base) for base in section.__bases__):
            rows.append(f"| `{key}` | {format_default(field)} | {field.description} |")
    return "\n".join(rows) + "\n"


def format_default(field):
    if field.is_required():
        return "required"
    if field.default_factory or field.default in (None, "", [], {}):
        return ""
    return "`" + json.dumps(field.default).strip('"') + "`"


@pytest.mark.parametrize("section", SECTIONS)
def test_docs_table_matches_its_model(section):
    assert f"\n{format_table(section)}\n" in PAGE, f"docs/config.md should have:\n{format_table(section)}"


def test_docs_limits_match_constants():
    stated = [
        f"{document.MAX_FILE_BYTES // 10**6} MB",
        f"{MAX_DEPTH} levels",
        f"{yaml_file.MAX_VALUES:,} values",
        f"{yaml_file.MAX_CHARACTERS:,} characters",
        f"{patterns.PATTERN_TIMEOUT_S:g} s",
        f"| {patterns.MAX_REPEATS:,}",
        f"| {probes.MAX_SAMPLES:,}",
    ]
    assert [text for text in stated if text not in PAGE] == []


def list_schema_errors(path):
    validator = Draft202012Validator(build_editor_schema())
    return [error.message for error in validator.iter_errors(to_json_value(yaml_file.read_yaml(path)))]


@pytest.mark.parametrize("example", re.findall(r"```yaml\n(.*?)```", PAGE, re.S), ids=lambda text: text[:30])
def test_docs_example_loads_and_fits_editor_schema(load, example):
    some_targets, some_probes = build_config().split("probes:")
    example += "" if re.search("^targets:", example, re.M) else some_targets
    example += "" if re.search("^probes", example, re.M) else "probes:" + some_probes
    project = load(example, {"prompts/support.txt": "Be brief."})
    assert project.select_pairs()
    assert list_schema_errors(project.path) == []


@pytest.mark.parametrize(
    "text",
    [
        build_config("temprature: 0"),
        build_config("response_path: a"),
        build_config(probe="checks: [valid_jsn]"),
    ],
)
def test_editor_schema_unknown_key_is_invalid(tmp_path, text):
    (path := tmp_path / "stillsane.yaml").write_text(text)
    assert list_schema_errors(path)
