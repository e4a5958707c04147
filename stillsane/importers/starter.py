"""Renders the YAML that `init` and `probes` write: the config, its probes and the workflow."""

import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from textwrap import indent
from typing import Any
from unicodedata import normalize

import regex

from stillsane.config import DEFAULT_CONFIG_NAME
from stillsane.config.project import Project
from stillsane.config.schema.config import Config
from stillsane.config.secrets import list_variables
from stillsane.config.yaml import dump_yaml
from stillsane.core.formatting import escape_surrogates
from stillsane.core.sample import Sample
from stillsane.signals.json_text import find_json

_TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")
STARTER_PATH = _TEMPLATE_DIRECTORY / "starter.yaml"

_MAX_ID_WORDS = 5
_MAX_ID_CHARS = 40
_MAX_SUGGESTED_KEYS = 8


@dataclass(frozen=True)
class ConfigText:
    """Sections of a config as YAML, with the messages to show for them."""

    probes: str
    notes: Sequence[str] = ()
    # None selects the starter's example target.
    targets: str | None = None
    # Lines that show the result of a test request.
    preview: Sequence[str] = ()
    # For each variable: which value to set it to.
    variable_sources: Mapping[str, str] = field(default_factory=dict)


def format_section(key: str, items: Sequence[Mapping[str, Any]]) -> str:
    return f"{key}:\n" + "\n".join(indent_yaml(dump_yaml([item])) for item in items)


def indent_yaml(text: str) -> str:
    return indent(text, "  ", lambda line: line != "\n")


def load_starter_probes(name: str) -> ConfigText:
    return ConfigText(_read_template(f"{name}.yaml"))


def render_config(sections: ConfigText, settings: Config) -> str:
    overrides = settings.model_dump(include={"embedder", "redact"}, exclude_defaults=True)
    extra = dump_yaml(overrides) + "\n" if overrides else ""
    head = _read_template(STARTER_PATH.name)
    if sections.targets:
        head = _replace_once(head, r"^targets:\n(  .*\n)+", sections.targets)
    if "\nalerts:" in sections.probes:
        head = _replace_once(head, r"^# alerts:\n(#.*\n)+\n", "")
    return head + extra + sections.probes


def render_workflow(project: Project, root: Path) -> str:
    """Render the workflow with the project's files as triggers and its variables as secrets."""

    def to_relative_path(path: Path) -> str:
        return Path(os.path.relpath(path, root)).as_posix()

    config_path = to_relative_path(project.path)
    trigger_paths = [
        config_path,
        *map(to_relative_path, project.named_files),
        f"{to_relative_path(project.state_dir)}/**",
    ]
    paths = "".join(f"      - {_quote_scalar(path)}\n" for path in trigger_paths)
    config_input = (
        "" if config_path == DEFAULT_CONFIG_NAME else f"          config: {_quote_scalar(config_path)}\n"
    )
    secrets = "".join(
        f"          {name}: ${{{{ secrets.{name} }}}}\n" for name in list_variables(project.config)
    )

    text = _read_template("workflow.yml")
    text = _replace_once(text, r"^      - stillsane\.yaml\n      - \.stillsane/\*\*\n", paths)
    text = _replace_once(text, r"^(?=          command: \$)", config_input)
    return _replace_once(
        text, r"^        env:\n          PROVIDER_API_KEY: .*\n", secrets and f"        env:\n{secrets}"
    )


def _read_template(name: str) -> str:
    return (_TEMPLATE_DIRECTORY / name).read_text(encoding="utf-8")


def _replace_once(text: str, pattern: str, replacement: str) -> str:
    text, count = re.subn(pattern, lambda _: replacement, text, flags=re.MULTILINE)
    assert count == 1, f"The template has {count} matches of {pattern}, expected 1"
    return text


def _quote_scalar(text: str) -> str:
    return text if re.fullmatch(r"[\w.][\w./*-]*", text) else json.dumps(text, ensure_ascii=False)


def format_probe_yaml(fields: dict[str, Any], comments: list[str], checks: list[Any]) -> str:
    """Return one item of `probes`, with the checks commented out."""
    lines = [*(f"# {comment}\n" for comment in comments), dump_yaml([fields])]
    if checks:
        lines.append(indent(dump_yaml({"checks": checks}, flow=None), "  # "))
    return indent_yaml("".join(lines))


def sanitize_strings(value: Any, redact: Callable[[str], str]) -> Any:
    """Redact every string in `value`, and escape lone surrogates so that it encodes as UTF-8."""
    if isinstance(value, dict):
        return {
            sanitize_strings(key, redact): sanitize_strings(child, redact) for key, child in value.items()
        }
    if isinstance(value, list):
        return [sanitize_strings(child, redact) for child in value]
    return escape_surrogates(redact(value)) if isinstance(value, str) else value


def generate_probe_id(prompt: str, existing_ids: Collection[str]) -> str:
    """Ids appear in every report, so words that look like emails, URLs or numbers are excluded."""
    text = regex.sub("['’]", "", normalize("NFC", prompt[:1000].casefold()))
    safe_words = (word for word in text.split() if not regex.search(r"[\d@/]", word))
    # `\p{M}` retains the combining vowels of Indic scripts and Thai.
    words = regex.findall(r"\p{L}[\p{L}\p{M}]*", " ".join(safe_words))
    stem = "_".join(words[:_MAX_ID_WORDS])[:_MAX_ID_CHARS].rstrip("_") or "probe"
    return next(
        name for number in count(1) if (name := stem + f"_{number}" * (number > 1)) not in existing_ids
    )


def iter_suggested_checks(answer: Sample | None) -> Iterator[Any]:
    """Yield checks that the logged answer passes."""
    parsed = find_json(answer.text) if answer else None
    if parsed and parsed.wrapping != "prose" and isinstance(parsed.value, dict | list):
        yield "valid_json"
        if isinstance(parsed.value, dict) and parsed.value:
            yield {"has_keys": list(parsed.value)[:_MAX_SUGGESTED_KEYS]}
    elif answer and answer.tool_calls:
        yield {"calls_tool": list(dict.fromkeys(call.name for call in answer.tool_calls))}
    else:
        yield {"semantic_similarity": "auto"}
