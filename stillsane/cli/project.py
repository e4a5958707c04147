"""Resolves the config, probe and state options into a command's arguments."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from stillsane.cli import output
from stillsane.cli.options import DEFAULT_CONFIG, Scope, StoredScope
from stillsane.core.errors import StillsaneError
from stillsane.store.layout import BASELINES, is_state_dir, list_stored_paths, validate_output_paths

if TYPE_CHECKING:
    from stillsane.commands.history import Selection
    from stillsane.config.project import Project
    from stillsane.config.secrets import Secrets


def open_project(
    config: Path, outputs: Sequence[Path] = (), *, needs_probes: bool = True
) -> tuple[Project, Secrets]:
    """Load the project, redact its secrets from later output, and reject `outputs` that are its files."""
    from stillsane.config.loader import load_project
    from stillsane.config.secrets import Secrets

    validate_output_paths(outputs, [config])
    project = load_project(config, needs_probes=needs_probes)
    inputs = [*project.named_files, *list_stored_paths(project.state_dir)]
    # A variable in `history_dir` may be unset for a command that does not use history.
    with suppress(StillsaneError):
        inputs += list_stored_paths(project.history_dir)
    validate_output_paths(outputs, inputs)
    secrets = Secrets(project.config, os.environ)
    output.set_redactor(secrets.redact_secrets)
    return project, secrets


def open_scope(
    scope: Scope, outputs: Sequence[Path] = ()
) -> tuple[Project, Secrets, Sequence[str], Sequence[str]]:
    """Also return the selected probe ids and target names. An empty sequence selects all."""
    project, secrets = open_project(scope.config, outputs)
    return (
        project,
        secrets,
        project.select_probe_ids(scope.probes or (), scope.tags or ()),
        scope.targets or (),
    )


def open_state(
    config: Path, state_dir: Path | None, outputs: Sequence[Path] = ()
) -> tuple[Path, Project | None]:
    """Return the history directory, and the project unless a downloaded copy has no config."""
    if state_dir is not None and not is_state_dir(state_dir):
        raise StillsaneError(
            f"{state_dir} is not a state directory.",
            "Name the directory that holds history.sqlite or baselines/.",
        )
    directory = state_dir or next(filter(is_state_dir, (Path(".stillsane"), Path())), None)
    project = None
    if directory is None or config != DEFAULT_CONFIG or config.exists():
        project, _ = open_project(config, outputs)
        directory = state_dir or project.history_dir
    validate_output_paths(outputs, list_stored_paths(directory))
    return directory, project


def open_stored(stored: StoredScope, outputs: Sequence[Path] = ()) -> tuple[Selection, Project | None]:
    """History may hold probes that the config has dropped, so only tags are looked up in the config."""
    from stillsane.commands.history import Selection

    directory, project = open_state(stored.config, stored.state_dir, outputs)
    probes: Sequence[str] = stored.probes or ()
    if stored.tags:
        if project is None:
            raise StillsaneError(
                "`--tag` needs the config, which holds the tags.", "Give it with `--config`."
            )
        probes = project.select_probe_ids(probes, stored.tags)
    has_own_baselines = stored.state_dir and (directory / BASELINES).is_dir()
    baselines_dir = project.state_dir if project and not has_own_baselines else None
    has_probes = bool(stored.state_dir or not project or project.config.probes)
    return Selection(
        directory, stored.label, probes, stored.targets or (), baselines_dir, has_probes
    ), project
