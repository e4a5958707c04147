"""Builds the "Next" section of a report, and the commands that recapture baselines."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from stillsane.config.project import format_command
from stillsane.core.findings import list_findings
from stillsane.core.report import MODEL_PROBE, Report
from stillsane.render.sentences import get_uncapped_level, has_change

# Up to this many probes are listed with `--probe` even if they are all of the target's probes.
_MAX_REDUNDANT_PROBES = 3

_STEP_ON_CHANGE = {
    "baseline": "The new baseline behaves differently from the old one. Commit it only if that is intended.",
    "replay": "The target answers differently from the log. Read the answers above before you switch to it.",
    "traffic": "Look for a deploy or a model change between the two windows.",
}


@dataclass(frozen=True)
class RecapturePlan:
    """The baselines and model references to replace. Replacing any other would approve its drift."""

    probes_by_target: dict[str, list[str]] = field(default_factory=dict)
    model_targets: list[str] = field(default_factory=list)


def plan_recapture(keys: Iterable[tuple[str, str]]) -> RecapturePlan:
    """Group (probe, target) `keys` by target. A `MODEL_PROBE` key selects the target's model reference."""
    plan = RecapturePlan()
    for probe, target in keys:
        if probe == MODEL_PROBE:
            plan.model_targets.append(target)
        else:
            plan.probes_by_target.setdefault(target, []).append(probe)
    return plan


def format_recapture_commands(
    plan: RecapturePlan,
    config: Path | None,
    *,
    all_keys: Collection[tuple[str, str]] = (),
    accept_failing_checks: bool = False,
) -> str:
    """Return one command per target. With the config's `all_keys`, redundant options are omitted."""
    has_one_target = len({target for _, target in all_keys}) == 1
    subcommand = "baseline --accept-failing-checks" if accept_failing_checks else "baseline"
    commands = []
    for target, probes in plan.probes_by_target.items():
        is_whole_target = len(probes) == sum(name == target for _, name in all_keys)
        listed_probes = () if is_whole_target and len(probes) > _MAX_REDUNDANT_PROBES else probes
        commands.append(
            format_command(
                subcommand, config, target=None if has_one_target else target, probes=listed_probes
            )
        )
    commands += [
        format_command("baseline --model-only", config, target=None if has_one_target else target)
        for target in plan.model_targets
    ]
    return " and ".join(commands)


def build_next_steps(report: Report) -> list[str]:
    """Errors get no step, because each carries its own `fix`."""
    is_changed = has_change(report)
    if report.command != "check":
        return [_STEP_ON_CHANGE[report.command]] if is_changed and report.command in _STEP_ON_CHANGE else []
    if edited := [
        (result.probe, result.target) for result in report.probes if result.edits and not result.error
    ]:
        command = _format_commands(report, edited)
        return [f"If the edit does what you meant, recapture and commit the baseline: {command}"]
    if not is_changed:
        return []
    steps = []
    if report.answers_kept and not report.indicative:
        steps.append(f"Read every answer: {format_command(f'history --run {report.run_id}', report.config)}")
    model_targets = _find_targets_with_new_model(report)
    if drifted := _find_drifted_keys(report):
        steps.append("If the change is unwanted, pin the model or revert the deploy, then check again.")
        steps.append(f"If it is fine, make it the new baseline: {_format_commands(report, drifted)}")
    elif not model_targets:
        check = format_command("check", report.config)
        steps.append(f"A warning is not yet drift. See whether the next {check} repeats it.")
    return steps + [
        f"If the new model is fine, accept it: {_format_commands(report, [(MODEL_PROBE, target)])}"
        for target in model_targets
    ]


def _find_targets_with_new_model(report: Report) -> list[str]:
    targets = (
        finding.target
        for finding in list_findings(report)
        for change in finding.moved
        if change.level != "pass" and change.signal == "model_behaviour"
    )
    return list(dict.fromkeys(targets))


def _find_drifted_keys(report: Report) -> list[tuple[str, str]]:
    """A suite-level DRIFT selects every probe of its target."""
    targets = {
        finding.target
        for finding in report.suite
        if get_uncapped_level(finding) == "drift" and finding.probes
    }
    return [
        (result.probe, result.target)
        for result in report.probes
        if not result.is_model_check and (get_uncapped_level(result) == "drift" or result.target in targets)
    ]


def _format_commands(report: Report, keys: Iterable[tuple[str, str]]) -> str:
    all_keys = [] if report.partial else [(result.probe, result.target) for result in report.probes]
    return format_recapture_commands(plan_recapture(keys), report.config, all_keys=all_keys)
