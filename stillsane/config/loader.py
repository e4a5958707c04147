"""Reads a config and the files that it names into a Project."""

import os
from copy import copy
from pathlib import Path
from typing import Any

from stillsane.config.document import ConfigError, ConfigValueError
from stillsane.config.probe_sources import FIX_OUTSIDE_WORKSPACE, FileResolver, Source, load_probes
from stillsane.config.project import Project, check_sendable, has_model_check
from stillsane.config.schema.base import validate_document
from stillsane.config.schema.config import Config
from stillsane.config.schema.probe import Probe
from stillsane.config.schema.target import ModelTarget
from stillsane.config.secrets import expand_variables
from stillsane.config.yaml import read_yaml
from stillsane.core.errors import StillsaneError
from stillsane.core.target_types import DEFAULT_MODEL_TYPE


def load_project(path: Path, *, confine_to: Path | None = None, needs_probes: bool = True) -> Project:
    """With `confine_to`, neither the config nor any path in it may resolve outside that directory."""
    files = FileResolver(path.parent, confine_to)
    if not files.is_allowed(path):
        raise StillsaneError(f"The config {path} is outside the workspace.", FIX_OUTSIDE_WORKSPACE)
    document = _read_config(path)
    config, inline_probes = _validate_settings(document, path)
    root = Source(path, document)
    with root.locate_errors():
        _check_targets(config)
        state_dir = files.resolve_directory("state_dir", config.state_dir)

    def find_history_dir() -> Path:
        if not config.history_dir:
            return state_dir
        with root.locate_errors():
            return files.resolve_directory("history_dir", expand_variables(config.history_dir, os.environ))

    probes: list[Probe] = []
    sources: dict[str, Source] = {}
    for probe, source in load_probes(root, inline_probes, config.probes_file, files):
        with source.locate_errors():
            if probe.id in sources:
                problem = f"The id `{probe.id}` is already used in {sources[probe.id]}."
                raise ConfigValueError(problem, "Rename one of them.", "id")
            check_sendable(probe, config.targets)
        probes.append(probe)
        sources[probe.id] = source
    if needs_probes and not probes and not any(map(has_model_check, config.targets)):
        fix = "Add one under `probes`, with an `id` and a `prompt`."
        raise ConfigError(path, root.find_line("probes"), "There are no probes.", fix)
    targets = [
        target.model_copy(
            update={
                "source_location": f"{path}, line {root.find_line('targets', index, 'api_key_env')}",
                "config_directory": path.parent,
            }
        )
        for index, target in enumerate(config.targets)
    ]
    config = config.model_copy(update={"probes": probes, "targets": targets})
    locations = {name: (source.path, source.first_line) for name, source in sources.items()}
    return Project(config, path, state_dir, locations, files.resolved_files, find_history_dir)


def load_settings(path: Path) -> Config:
    """Load the config without its probes, of which it may have none yet."""
    return _validate_settings(_read_config(path), path)[0]


def _validate_settings(document: Any, path: Path) -> tuple[Config, list[Any]]:
    """Validate all but the probes, and return those raw: one with `for_each` is valid only once expanded."""
    # Build Probe's core schema first, so that Config reuses it.
    Probe.model_rebuild()
    raw_probes = document.get("probes") if isinstance(document, dict) else None
    inline_probes = raw_probes if isinstance(raw_probes, list) else [raw_probes]
    if not all(isinstance(probe, dict) for probe in inline_probes):
        return validate_document(Config, document, path), []
    rest = copy(document)
    del rest["probes"]
    return validate_document(Config, rest, path), inline_probes


def _read_config(path: Path) -> Any:
    if not os.path.lexists(path):
        yml_path = path.parent / f"{path.stem}.yml"
        fix = f"Did you mean {yml_path}?" if yml_path.is_file() else "Run `stillsane init`, or give its path."
        raise StillsaneError(f"There is no config at {path}.", fix)
    if (document := read_yaml(path)) is None:
        raise ConfigError(path, 1, "The config is empty.", "Run `stillsane init --force` for a starter.")
    return document


def _check_targets(config: Config) -> None:
    names: set[str] = set()
    for index, target in enumerate(config.targets):
        if target.name in names:
            problem = f"Two targets are named `{target.name}`."
            raise ConfigValueError(problem, "Rename one of them.", "targets", index, "name")
        names.add(target.name)
        # With a default URL, omitting `base_url` would send another provider's key to OpenAI.
        if isinstance(target, ModelTarget) and target.type == DEFAULT_MODEL_TYPE and target.base_url is None:
            problem = f"Target `{target.name}` has no `base_url`."
            raise ConfigValueError(
                problem, "Add it. OpenAI's own is https://api.openai.com/v1.", "targets", index
            )
