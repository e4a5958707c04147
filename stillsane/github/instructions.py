"""Builds next steps that can be followed on GitHub, and resolves the probe selectors that they use.

A selector is a value of the `probes` input that is not a probe id: `drift:ID`, `stale:ID` or `model:TARGET`.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal
from urllib.parse import quote

from stillsane.alerts.identities import ProbeIdentityMap
from stillsane.alerts.incidents import Incident, apply_renames
from stillsane.alerts.messages import format_keys
from stillsane.checks.checks import is_hard_rule
from stillsane.config.project import Project
from stillsane.config.secrets import Secrets
from stillsane.core.findings import exclude_muted, list_findings
from stillsane.core.formatting import format_list
from stillsane.core.hashing import compute_digest
from stillsane.core.report import MODEL_PROBE, Report
from stillsane.github.context import ActionContext
from stillsane.github.issues import Issues, parse_incident
from stillsane.github.workflows import Workflow, find_workflows
from stillsane.render.markdown import escape
from stillsane.render.next_steps import format_recapture_commands, plan_recapture
from stillsane.store.baseline_lookup import look_up_baselines
from stillsane.store.history import ProbeTargetKey
from stillsane.store.layout import BASELINES
from stillsane.verification.plan import load_reference, plan_model_checks

SelectorKind = Literal["drift", "stale"]

_SERIES_SELECTOR = re.compile(r"(drift|stale):([0-9a-f]{12})")

UNWANTED_CHANGE_STEP = (
    "If the change is unwanted, pin the model or revert the deploy. "
    "Two runs that are back to normal end the finding. To put it off, give the probe a `mute_until` date."
)
MAX_LISTED_IDS = 10

# Safe in a code span, a shell and the `probes` input.
_SAFE_NAME = re.compile(r"[\w.][\w./-]{0,99}")


def format_series_selector(kind: SelectorKind, action: ActionContext) -> str:
    return f"{kind}:{action.series.id}"


def format_model_selector(target: str) -> str:
    return f"model:{target}"


def is_for_another_job(action: ActionContext) -> bool:
    matches = filter(None, map(_SERIES_SELECTOR.fullmatch, action.inputs.probes))
    return any(match[2] != action.series.id for match in matches)


def resolve_selectors(
    action: ActionContext, project: Project, secrets: Secrets
) -> list[ProbeTargetKey] | None:
    """Return None if `probes` has no selector."""
    models = {format_model_selector(target.name): target.name for target in project.config.targets}
    probe_ids = {probe.id for probe in project.config.probes}
    keys, ids = [], []
    for value in action.inputs.probes:
        if value in probe_ids:
            ids.append(value)
        elif value in models:
            keys.append((MODEL_PROBE, models[value]))
        elif value == format_series_selector("stale", action):
            keys += list_stale_keys(action, project, secrets, probes=())
        elif value == format_series_selector("drift", action):
            keys += _list_issue_keys(action, ProbeIdentityMap(project))
        else:
            ids.append(value)
    if len(ids) == len(action.inputs.probes):
        return None
    pairs = (
        project.select_pairs(project.select_probe_ids(ids, action.inputs.tags), action.inputs.targets)
        if ids
        else []
    )
    return [*keys, *(pair.key for pair in pairs)]


def _list_issue_keys(action: ActionContext, identities: ProbeIdentityMap) -> list[ProbeTargetKey]:
    issues = Issues(action, identities)
    issues.look_up(by_author=True)
    incident = parse_incident(issue.body) if (issue := issues.by_kind.get("drift")) else Incident()
    apply_renames(incident, identities)
    return list_keys_to_accept(incident, identities)


def list_keys_to_accept(incident: Incident, identities: ProbeIdentityMap) -> list[ProbeTargetKey]:
    """A suite finding lists only the most affected probes, so select every probe of its target."""
    findings = incident.unmuted
    suite_targets = {
        key[1] for key in identities if (finding := findings.get(compute_digest(key))) and finding.pooled
    }
    return [
        key
        for key in identities
        if (compute_digest(key) in findings or key[1] in suite_targets) and not identities.get_mute_end(key)
    ]


def list_stale_keys(
    action: ActionContext, project: Project, secrets: Secrets, probes: tuple[str, ...]
) -> list[ProbeTargetKey]:
    """Return the keys of new and edited probes. Needs no secret and makes no call."""
    lookups = look_up_baselines(
        project, secrets, project.select_pairs(probes, action.inputs.targets), allow_stale=True
    )
    return [lookup.pair.key for lookup in lookups if lookup.edits or not lookup.baseline]


def build_action_steps(action: ActionContext, project: Project | None, report: Report) -> list[str]:
    if project is None:
        return []
    report = exclude_muted(report)
    if stale := [
        (result.probe, result.target)
        for result in report.probes
        if result.edits or not result.baseline_version
    ]:
        return [format_stale_step(action, project, stale)]
    levels = {finding.uncapped_level or finding.level for finding in list_findings(report)}
    if "drift" in levels and report.indicative:
        return ["No probe was edited. If the default branch drifts too, this change is not the cause."]
    if "drift" in levels:
        suite_targets = {finding.target for finding in report.suite if finding.level == "drift"}
        keys = [
            (result.probe, result.target)
            for result in report.probes
            if result.level == "drift" or result.target in suite_targets
        ]
        selector_kind: SelectorKind | None = (
            "drift" if action.is_default_branch and action.inputs.issue else None
        )
        return [UNWANTED_CHANGE_STEP, _format_accept_step(action, project, keys, selector_kind, report)]
    if _list_changed_models(report) and not report.indicative:
        # No probe is stale, so the selector only picks this job of a matrix.
        return [_format_accept_step(action, project, [], "stale", report)]
    if "warn" in levels:
        return ["A warning is not yet drift. See whether the next run repeats it."]
    return (
        [] if report.indicative or report.level != "pass" else _build_reference_steps(action, project, report)
    )


def _build_reference_steps(action: ActionContext, project: Project, report: Report) -> list[str]:
    """The report's own note gives a CLI command, which needs a local install."""
    probed = {result.target for result in report.probes}
    plans = plan_model_checks(project, action.inputs.targets, probed, some_probes=True)
    verified = {model.target for model in report.models}
    unverified = (load_reference(plan, project) for plan in plans if plan.target.name not in verified)
    if not (names := [plan.target.name for plan in unverified if not plan.reference]):
        return []
    instructions = _format_recapture_instructions(
        action, project, [(MODEL_PROBE, name) for name in names], "stale"
    )
    return [f"To verify the model behind {escape(format_list(names))} from now on, {instructions}"]


def format_stale_step(action: ActionContext, project: Project, keys: Sequence[ProbeTargetKey]) -> str:
    event, names = action.event, escape(format_keys(keys))
    # "Run workflow" appears only once the workflow is on the default branch, and cannot reach a fork.
    is_first = not any((project.state_dir / BASELINES).glob("*/*/v*"))
    if event.is_pull_request and (is_first or not event.head_branch):
        instructions = _format_recapture_instructions(action, project, keys, "stale")
        return f"After the merge, capture a baseline for {names}: {instructions}"
    instructions = _format_recapture_instructions(action, project, keys, "stale", branch=event.head_branch)
    return f"Capture a new baseline for {names}, or scheduled checks cannot measure it: {instructions}"


def build_drift_steps(
    action: ActionContext, project: Project, identities: ProbeIdentityMap, incident: Incident, report: Report
) -> list[str]:
    if not (keys := list_keys_to_accept(incident, identities)):
        return []
    return [UNWANTED_CHANGE_STEP, _format_accept_step(action, project, keys, "drift", report)]


def _format_accept_step(
    action: ActionContext,
    project: Project,
    keys: Sequence[ProbeTargetKey],
    selector_kind: SelectorKind | None,
    report: Report,
) -> str:
    """Also recapture each changed model's reference, or its warning would repeat on every run."""
    models, probes = _list_changed_models(report), [key for key in keys if key[0] != MODEL_PROBE]
    models = list(dict.fromkeys([*models, *(target for probe, target in keys if probe == MODEL_PROBE)]))
    changes = [f"the change in {format_keys(probes)}"] if probes else []
    changes += [f"the new model behind {format_list(models)}"] if models else []
    selected_keys = [*probes, *((MODEL_PROBE, target) for target in models)]
    instructions = _format_recapture_instructions(action, project, selected_keys, selector_kind, report)
    return f"**To accept {escape(' and '.join(changes))},** and nothing else, {instructions}"


def _list_changed_models(report: Report) -> list[str]:
    return [model.target for model in report.models if model.changed]


def _format_recapture_instructions(
    action: ActionContext,
    project: Project,
    keys: Sequence[ProbeTargetKey],
    selector_kind: SelectorKind | None,
    report: Report | None = None,
    branch: str | None = None,
) -> str:
    """Return instructions that recapture exactly `keys`: a workflow dispatch, or else a CLI command."""
    selected_keys = set(keys)
    results = (
        [result for result in report.probes if (result.probe, result.target) in selected_keys]
        if report
        else []
    )
    failing_checks = list(dict.fromkeys(check for result in results for check in result.broken_checks))
    workflow = next(
        (
            candidate
            for candidate in find_workflows(action)
            if candidate.captures_on_request and "probes" in candidate.fields
        ),
        None,
    )
    probes = _format_probes_input(action, project, keys, selector_kind, workflow) if workflow else None
    if workflow is None or probes is None:
        return _format_cli_instructions(action, keys, accept_failing_checks=bool(failing_checks))

    input_values = {"command": "baseline", "probes": probes}
    input_values |= {"accept-failing-checks": "true"} if failing_checks else {}
    fields = {workflow.fields[name]: value for name, value in input_values.items() if name in workflow.fields}
    branch = branch or (None if action.is_default_branch else action.event.branch)
    url = f"{action.event.repository_url}/actions/workflows/{quote(workflow.file)}"
    settings = ", ".join(f"`{name}` to `{value}`" for name, value in fields.items())
    text = f"open [the workflow]({url}), press **Run workflow**"
    text += f" for the branch {escape(branch)}, and set {settings}." if branch else f", and set {settings}."
    text += " Then merge the pull request that it opens."
    can_accept = "accept-failing-checks" in workflow.fields
    if blocking_checks := [
        check for check in failing_checks if not can_accept or is_hard_rule(check.split()[0])
    ]:
        names = escape(format_list(blocking_checks))
        text += f" Before all this, relax or remove the checks that now fail: {names}."
    if not all(map(_SAFE_NAME.fullmatch, [workflow.file, branch or "main"])):
        return text
    words = ["gh workflow run", workflow.file, "--repo", action.event.repository_url.partition("://")[2]]
    words += ["--ref", branch] if branch else []
    words += [f"-f {name}={value}" for name, value in fields.items()]
    # GitHub adds a copy button to a code fence. The indent nests it in the list item.
    return f"{text} This starts the same run:\n  ```sh\n  {' '.join(words)}\n  ```"


def _format_probes_input(
    action: ActionContext,
    project: Project,
    keys: Sequence[ProbeTargetKey],
    selector_kind: SelectorKind | None,
    workflow: Workflow,
) -> str | None:
    """Return the simplest `probes` input that selects exactly `keys`."""
    models = [target for probe, target in keys if probe == MODEL_PROBE]
    probes = [key for key in keys if key[0] != MODEL_PROBE]
    if not all(map(_SAFE_NAME.fullmatch, models)):
        return None
    # In a shared workflow, only a series selector excludes the other jobs.
    ids = None if workflow.is_shared else _find_exact_ids(project, probes)
    if ids is None and selector_kind:
        ids = [format_series_selector(selector_kind, action)]
    return None if ids is None else ",".join([*ids, *map(format_model_selector, models)])


def _find_exact_ids(project: Project, keys: Sequence[ProbeTargetKey]) -> list[str] | None:
    """Return probe ids that select exactly `keys`, or None if there are none."""
    ids = list(dict.fromkeys(probe for probe, _ in keys))
    if len(ids) > MAX_LISTED_IDS or not all(map(_SAFE_NAME.fullmatch, ids)):
        return None
    expected_keys = set(keys)
    matched_keys = {
        key for key in ProbeIdentityMap(project) if key[0] in ids and not project.get_target(key[1]).candidate
    }
    return ids if matched_keys == expected_keys else None


def _format_cli_instructions(
    action: ActionContext, keys: Sequence[ProbeTargetKey], *, accept_failing_checks: bool
) -> str:
    config, probes = action.series.config, [key for key in keys if key[0] != MODEL_PROBE]
    if not all(
        map(_SAFE_NAME.fullmatch, [config, *(target for _, target in keys), *(probe for probe, _ in probes)])
    ):
        return "run `stillsane baseline` with `--probe` and `--target` for each, and commit the result."
    commands = format_recapture_commands(
        plan_recapture(keys), Path(config), accept_failing_checks=accept_failing_checks
    )
    return f"run {commands}, and commit the result."
