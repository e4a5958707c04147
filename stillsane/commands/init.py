"""`init`: writes the config, the state directory and the workflow."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from stillsane.config.loader import load_project, load_settings
from stillsane.config.schema.config import Config
from stillsane.config.schema.fields import check_embedder
from stillsane.config.secrets import Secrets, list_variables
from stillsane.core.errors import StillsaneError
from stillsane.core.progress import Progress
from stillsane.core.regex import compile_pattern
from stillsane.importers.starter import (
    STARTER_PATH,
    ConfigText,
    load_starter_probes,
    render_config,
    render_workflow,
)
from stillsane.store.layout import BASELINES, create_state_dir

WORKFLOW_PATH = Path(".github/workflows/stillsane.yml")

_SOURCE_OPTIONS = ("pack", "model_only", "from_curl", "from_prompt", "from_logs", "from_promptfoo")


@dataclass(frozen=True, kw_only=True)
class InitOptions:
    config: Path
    github: bool
    force: bool
    probes_only: bool
    pack: bool
    model_only: bool
    from_curl: Path | None
    prompt: str | None
    from_prompt: Path | None
    from_logs: Path | None
    from_promptfoo: Path | None
    limit: int
    merge_distance: float
    embedder: str | None
    redact: Sequence[str]
    request_path: str | None
    response_path: str | None

    def __post_init__(self) -> None:
        if len(self.source_flags) > 1:
            problem = f"{' and '.join(self.source_flags[:2])} both choose the probes."
            raise StillsaneError(problem, "Add the second with `--probes-only`.")
        if self.model_only and self.probes_only:
            raise StillsaneError("`--model-only` makes no probes to print.", "Leave out `--probes-only`.")
        if self.github and self.is_print_only:
            flag = "--from-prompt" if self.from_prompt else "--probes-only"
            raise StillsaneError(f"`{flag}` writes no workflow.", "Run `stillsane init --github` by itself.")
        if self.prompt is not None and not self.from_curl:
            raise StillsaneError("`--prompt` applies only to `--from-curl`.", "Did you mean `--from-prompt`?")
        if self.from_curl and (self.request_path or self.response_path):
            raise StillsaneError(
                "`--request-path` and `--response-path` apply only to `--from-logs`.",
                "Use `--prompt`, or edit `response_path` in the config that `--from-curl` writes.",
            )

    @property
    def source_flags(self) -> list[str]:
        """The given options that choose the probes."""
        return [f"`--{name.replace('_', '-')}`" for name in _SOURCE_OPTIONS if getattr(self, name)]

    @property
    def is_print_only(self) -> bool:
        return self.probes_only or self.from_prompt is not None


@dataclass(frozen=True)
class InitResult:
    written_paths: list[Path]
    # The variables that the config reads, which the user must now set.
    variables: list[str]
    sections: ConfigText
    has_baseline: bool


def run_init(
    options: InitOptions, environ: Mapping[str, str], progress: Progress | None, notify: Callable[[str], None]
) -> InitResult:
    """`--github` without a probe source adds the workflow to an existing config."""
    config_path = options.config
    keeps_config = options.github and config_path.exists() and not options.source_flags
    root = _find_repository_root(config_path.parent)
    if (source := options.from_promptfoo or options.from_curl) and config_path.resolve() == source.resolve():
        raise StillsaneError(f"{config_path} is the file to convert.", "Give `--config` another path.")
    if not keeps_config:
        fix = "`--force` replaces it, and `--probes-only` prints probes to paste in."
        _check_overwrite(config_path, options, fix)
    if options.github:
        _check_overwrite(root / WORKFLOW_PATH, options, "`--force` replaces it.")

    written_paths, sections = [], ConfigText("")
    if not keeps_config:
        settings = _build_settings(options)
        sections = generate_sections(options, environ, progress, notify)
        written_paths.append(_write_atomically(config_path, render_config(sections, settings)))
    project = load_project(config_path)
    if not (ignore_file := project.state_dir / ".gitignore").exists():
        written_paths.append(ignore_file)
    create_state_dir(project.state_dir)
    if options.github:
        written_paths.append(_write_atomically(root / WORKFLOW_PATH, render_workflow(project, root)))
    has_baseline = keeps_config and (project.state_dir / BASELINES).is_dir()
    return InitResult(written_paths, list_variables(project.config), sections, has_baseline)


def generate_sections(
    options: InitOptions, environ: Mapping[str, str], progress: Progress | None, notify: Callable[[str], None]
) -> ConfigText:
    """Each importer is imported on demand, to keep the start-up of the others short."""
    if options.from_curl:
        from stillsane.importers.curl.importer import import_curl

        return import_curl(
            options.from_curl,
            prompt=options.prompt,
            config_directory=options.config.parent,
            redact_patterns=options.redact,
            environ=environ,
            notify=notify,
            send=not options.probes_only,
        )
    if options.from_prompt:
        from stillsane.importers.system_prompt import generate_probes

        return generate_probes(options.from_prompt, options.config, options.limit, environ)
    if options.from_promptfoo:
        from stillsane.importers.promptfoo.suite import import_promptfoo

        return import_promptfoo(options.from_promptfoo)
    if options.from_logs is None:
        return load_starter_probes(
            "pack" if options.pack else "model-only" if options.model_only else "first-probe"
        )
    from stillsane.commands.probes_from_logs import build_probes_from_logs
    from stillsane.logs.records import RecordPaths

    settings = _build_settings(options)
    return build_probes_from_logs(
        options.from_logs,
        limit=options.limit,
        merge_distance=options.merge_distance,
        embedder=settings.embedder,
        scrub=Secrets(settings, environ).redact_text,
        paths=RecordPaths(options.request_path, options.response_path),
        progress=progress,
    )


def _build_settings(options: InitOptions) -> Config:
    """Logs are read with the `redact` patterns of an existing config, even one about to be replaced."""
    base = load_settings(options.config if options.from_logs and options.config.exists() else STARTER_PATH)
    overrides = {"embedder": options.embedder or base.embedder, "redact": [*base.redact, *options.redact]}
    settings = base.model_copy(update=overrides)
    check_embedder(settings.embedder)
    for pattern in settings.redact:
        compile_pattern(pattern)
    return settings


def _check_overwrite(path: Path, options: InitOptions, fix: str) -> None:
    if path.exists() and not options.force:
        raise StillsaneError(f"{path} already exists, so nothing was written.", fix)


def _find_repository_root(directory: Path) -> Path:
    """GitHub reads workflows only from the root. Without a repository, the working directory is the root."""
    cwd, directory = Path.cwd(), directory.resolve()
    fallback = cwd if directory.is_relative_to(cwd) else directory
    root = next((path for path in (directory, *directory.parents) if (path / ".git").exists()), fallback)
    return Path() if root == cwd else root


def _write_atomically(path: Path, text: str) -> Path:
    destination = path.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    temporary = destination.with_name(f".{destination.name}.tmp")
    try:
        temporary.write_text(text, encoding="utf-8", newline="\n")
        temporary.replace(destination)
    finally:
        temporary.unlink(missing_ok=True)
    return path
