"""A loaded config: selects its pairs of a probe and a target, and validates that each pair is compatible."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from stillsane.config import DEFAULT_CONFIG_NAME
from stillsane.config.document import ConfigValueError
from stillsane.config.schema.config import Config
from stillsane.config.schema.probe import Probe, Turn
from stillsane.config.schema.target import HttpTarget, ModelTarget, Target
from stillsane.core.errors import StillsaneError
from stillsane.core.formatting import format_list
from stillsane.core.names import match_names, suggest_name
from stillsane.core.target_types import MODEL_TYPES

_MODEL_ONLY_PARTS = ("tools", "tool_choice", "response_format")
_UNSUPPORTED = {
    "http": _MODEL_ONLY_PARTS,
    "claude_code": ("turns", "attachments", *_MODEL_ONLY_PARTS),
    **{name: model_type.unsupported_probe_parts for name, model_type in MODEL_TYPES.items()},
}
_FIX_OTHER_TARGETS = "send the probe elsewhere with `targets`."


@dataclass(frozen=True)
class ProbeTarget:
    probe: Probe
    target: Target

    @property
    def key(self) -> tuple[str, str]:
        return self.probe.id, self.target.name


@dataclass(frozen=True)
class Project:
    config: Config
    path: Path
    state_dir: Path
    probe_locations: Mapping[str, tuple[Path, int]] = field(default_factory=dict)
    # CSV files, prompt files and attachments.
    named_files: Sequence[Path] = ()
    find_history_dir: Callable[[], Path] | None = None

    @cached_property
    def history_dir(self) -> Path:
        """Resolved lazily, so that a command without history does not require its variables."""
        return self.find_history_dir() if self.find_history_dir else self.state_dir

    def select_pairs(self, probes: Sequence[str] = (), targets: Sequence[str] = ()) -> list[ProbeTarget]:
        """Return the pairs in config order. The result is empty only if a target has a model check."""
        selected_targets = self.select_targets(targets)
        pairs = [
            ProbeTarget(probe, target)
            for probe in self._select_probes(probes)
            for target in selected_targets
            if is_sent_to(probe, target)
        ]
        if not pairs and (probes or not any(map(has_model_check, selected_targets))):
            names = format_list([f"`{target.name}`" for target in selected_targets])
            raise StillsaneError(
                f"None of the selected probes is sent to {names}.",
                f"See each probe's `targets` in {self.path}.",
            )
        return pairs

    def select_probe_ids(self, patterns: Sequence[str] = (), tags: Sequence[str] = ()) -> tuple[str, ...]:
        """Return the matching ids. Without `patterns` and `tags`, return (), which means all probes."""
        return tuple(probe.id for probe in self._select_probes(patterns, tags)) if patterns or tags else ()

    def _select_probes(self, patterns: Sequence[str], tags: Sequence[str] = ()) -> list[Probe]:
        """Return the probes that match a pattern and have a tag. An empty filter is ignored."""
        probes = self.config.probes
        if patterns:
            ids = self._match_names("probe", patterns, [probe.id for probe in probes])
            probes = [probe for probe in probes if probe.id in ids]
        if tags:
            known_tags = sorted({tag for probe in self.config.probes for tag in probe.tags})
            if not known_tags:
                raise StillsaneError(f"No probe in {self.path} has a tag.", "Give some of them `tags`.")
            selected = self._match_names("tag", tags, known_tags)
            if not (probes := [probe for probe in probes if selected.intersection(probe.tags)]):
                raise StillsaneError(
                    f"None of the selected probes has a tag in `{', '.join(tags)}`.",
                    "Select by id or by tag.",
                )
        return probes

    def select_targets(self, names: Sequence[str] = ()) -> list[Target]:
        """Without `names`, return every target that is not a candidate."""
        targets = self.config.targets
        if names:
            selected = self._match_names("target", names, [target.name for target in targets])
            return [target for target in targets if target.name in selected]
        if watched := [target for target in targets if not target.candidate]:
            return watched
        fix = "Name one with `--target`, or remove `candidate` from the one to watch."
        raise StillsaneError(f"Every target in {self.path} is a candidate.", fix)

    def get_target(self, name: str) -> Target:
        return self.select_targets([name])[0]

    def get_location(self, probe_id: str) -> tuple[Path, int]:
        return self.probe_locations.get(probe_id, (self.path, 1))

    def _match_names(self, kind: str, selected: Sequence[str], names: list[str]) -> set[str]:
        known = set(names)
        matched: set[str] = set()
        # Commas separate names, as in the Action, unless the whole argument matches.
        parts = (
            part
            for argument in selected
            for part in ([argument] if match_names(argument, known) else argument.split(","))
        )
        for pattern in map(str.strip, parts):
            if not (matches := match_names(pattern, known)):
                raise StillsaneError(f"{self.path} has no {kind} `{pattern}`.", suggest_name(pattern, names))
            matched.update(matches)
        return matched


def has_model_check(target: Target) -> bool:
    return isinstance(target, ModelTarget) and target.verify_model and MODEL_TYPES[target.type].generates_text


def is_sent_to(probe: Probe, target: Target) -> bool:
    return probe.targets is None or target.name in probe.targets


MAX_NAMED_PROBES = 30


def format_command(
    arguments: str, config: Path | None, *, target: str | None = None, probes: Sequence[str] = ()
) -> str:
    """Return a shell command in backticks. `arguments` follow `stillsane`."""
    parts = ["stillsane", *arguments.split()]
    if config and config.is_absolute() and config.is_relative_to(Path.cwd()):
        config = config.relative_to(Path.cwd())
    if config and config != Path(DEFAULT_CONFIG_NAME):
        parts += ["-c", str(config)]
    if target:
        parts += ["--target", target]
    if len(probes) > MAX_NAMED_PROBES:
        return f"`{shlex.join(parts)}`, with `--probe` or `--tag` to choose among the probes"
    return f"`{shlex.join([*parts, *(part for probe in probes for part in ('--probe', probe))])}`"


def check_sendable(probe: Probe, targets: Sequence[Target]) -> None:
    names = [target.name for target in targets]
    for name in probe.targets or ():
        if name not in names:
            raise ConfigValueError(f"There is no target `{name}`.", suggest_name(name, names), "targets")
    if not (probe.prompt.strip() or probe.attachments or (probe.turns and probe.turns[-1].role == "tool")):
        raise ConfigValueError(f"Probe `{probe.id}` has no prompt.", "Give it `prompt` or `prompt_file`.")
    _check_tool_results(probe.turns)
    for target in targets:
        if is_sent_to(probe, target):
            _check_parts(probe, target)


def _check_tool_results(turns: Sequence[Turn]) -> None:
    unanswered: list[str | None] = []
    for index, turn in enumerate(turns):
        unanswered += [call.id for call in turn.tool_calls]
        if turn.role != "tool":
            continue
        if not unanswered or (turn.tool_call_id and turn.tool_call_id not in unanswered):
            fix = "Put an `assistant` turn with that call under `tool_calls` before it."
            raise ConfigValueError(
                "This `tool` turn matches no unanswered item of `tool_calls`.", fix, "turns", index
            )
        unanswered.remove(turn.tool_call_id or unanswered[0])


def has_tool_checks(probe: Probe) -> bool:
    return any(check.list_named_tools() for check in probe.checks)


def _check_parts(probe: Probe, target: Target) -> None:
    for part in _UNSUPPORTED.get(target.type, ()):
        if getattr(probe, part):
            problem = f"`{part}` does not apply to target `{target.name}`, of type {target.type}."
            raise ConfigValueError(problem, f"Remove it, or {_FIX_OTHER_TARGETS}", part)
    if isinstance(target, HttpTarget):
        _check_placeholders_cover_probe(probe, target)
    if has_tool_checks(probe) and not _has_visible_tool_calls(target):
        fix = "Remove the check" if target.type == "claude_code" else "Set the target's `tool_calls_path`"
        problem = f"Probe `{probe.id}` checks tool calls, which cannot be seen on target `{target.name}`."
        raise ConfigValueError(problem, f"{fix}, or {_FIX_OTHER_TARGETS}", "checks")


def _has_visible_tool_calls(target: Target) -> bool:
    has_own_events = isinstance(target, HttpTarget) and target.stream in ("vercel", "ag-ui")
    return isinstance(target, ModelTarget) or has_own_events or bool(getattr(target, "tool_calls_path", None))


def _check_user_turns(turns: Sequence[Turn], target: HttpTarget) -> None:
    for index, turn in enumerate(turns):
        if turn.role != "user":
            raise ConfigValueError(
                f"Target `{target.name}` cannot be sent a turn with `role: {turn.role}`. Its `body` has no "
                "`{{turns}}`, so each user turn is a request, and the app writes its own responses.",
                f'Remove this turn, put "{{{{turns}}}}" in the `body`, or {_FIX_OTHER_TARGETS}',
                "turns",
                index,
            )


def _check_placeholders_cover_probe(probe: Probe, target: HttpTarget) -> None:
    placeholders = set(target.placeholders)
    if target.is_run_input:
        return
    if target.body is None:
        placeholders.add("prompt")
    if target.sends_turns_separately:
        _check_user_turns(probe.turns, target)
        placeholders.add("turns")
    if len(probe.attachments) == 1 and placeholders & {"attachment", "attachment.data_url"}:
        placeholders.add("attachments")
    for part in ("prompt", "system", "turns", "attachments"):
        if getattr(probe, part) and part not in placeholders:
            problem = f"Target `{target.name}` would never be sent this probe's `{part}`."
            fix = f'Put "{{{{{part}}}}}" in its `body`'
            if part == "attachments":
                fix += " (with the header `Content-Type: multipart/form-data`, that field is an upload)"
            raise ConfigValueError(problem, f"{fix}, or {_FIX_OTHER_TARGETS}", part)
