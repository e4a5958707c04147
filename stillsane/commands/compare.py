"""`compare`: a live trial of a candidate target against the current one's baseline. Writes nothing."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from stillsane.commands.costs import build_cost_column
from stillsane.commands.sampling_session import open_sampling_session
from stillsane.config.document import ConfigValueError
from stillsane.config.project import ProbeTarget, Project, check_sendable
from stillsane.config.schema.target import Target
from stillsane.config.secrets import Secrets
from stillsane.core.errors import StillsaneError
from stillsane.core.policy import apply_policy, finish_report
from stillsane.core.progress import Progress
from stillsane.core.report import FailureRateComparison, Problem, Report, SignalChange, SuiteFinding
from stillsane.detection.failure_rates import compare_failure_rates
from stillsane.detection.features import FeatureTable
from stillsane.detection.results import DetectionInput
from stillsane.render.upgrade import build_upgrade
from stillsane.store.baseline_lookup import look_up_baselines, merge_results


@dataclass(frozen=True)
class CompareOptions:
    # Unset, the config's one watched target and its one candidate.
    current: str | None = None
    candidate: str | None = None
    probes: Sequence[str] = ()
    fail_on: Collection[str] = ()
    max_calls: int | None = None
    max_cost_usd: float | None = None


def run_compare(
    project: Project, secrets: Secrets, options: CompareOptions, progress: Progress | None = None
) -> Report:
    started_at = datetime.now(UTC)
    current, candidate = select_targets(project, options)
    if not (pairs := project.select_pairs(options.probes, [current.name])):
        raise StillsaneError(f"No probe is sent to `{current.name}`.", "Add probes, and capture a baseline.")
    secrets.require_variables([candidate])
    lookups = look_up_baselines(project, secrets, pairs)
    if current.candidate and not candidate.candidate and not any(lookup.baseline for lookup in lookups):
        raise StillsaneError(
            f"`{current.name}` is a candidate, and has no baseline to compare with.",
            f"Name the current target first: `{candidate.name}`, and then `{current.name}`.",
        )
    for lookup in lookups:
        lookup.error = lookup.error or _find_send_error(lookup.pair, candidate)
    # The decision is made once, so every probe is sampled in full. That also makes the costs more precise.
    subjects = [
        DetectionInput(lookup.pair.probe, candidate, lookup.baseline.samples, force_final_stage=True)
        for lookup in lookups
        if lookup.baseline and not lookup.error
    ]
    with open_sampling_session(
        project, secrets, options.max_calls, options.max_cost_usd, progress
    ) as session:
        verdicts = session.detect_drift(subjects, is_same_model=False)
        answered = [
            (subject, samples)
            for subject in subjects
            if (samples := session.batches[subject.probe.id, candidate.name].samples)
        ]
        comparisons = compare_failure_rates(
            [
                FeatureTable(subject.probe, subject.baseline, session.embed).add_samples(samples)
                for subject, samples in answered
                if not subject.probe.get_mute_end(started_at.date())
            ]
        )

    sides = [
        build_cost_column(f"{current.name} (baseline)", [subject.baseline for subject, _ in answered]),
        build_cost_column(candidate.name, [samples for _, samples in answered]),
    ]
    unchecked_probes = {pair.probe.id for pair in pairs if not pair.probe.checks}
    context = session.build_policy_context(
        [*pairs, *(ProbeTarget(pair.probe, candidate) for pair in pairs)],
        started_at.date(),
        unchecked_probes=unchecked_probes,
    )
    results, suite = (
        apply_policy(merge_results(lookups, verdicts.probes), context),
        apply_policy(verdicts.suite, context),
    )
    if all(result.level == "pass" for result in results) and all(item.level == "pass" for item in suite):
        suite += [
            _build_rate_warning(candidate, rates) for rates in comparisons if rates.direction == "worse"
        ]
    report = finish_report(
        results,
        suite,
        command="compare",
        config=project.path,
        started_at=started_at,
        sides=sides if answered else [],
        notes=verdicts.notes,
        fail_on=options.fail_on,
        fail_on_warn=project.config.alerts.fail_on_warn,
        **session.get_usage_fields(),
    )
    report.upgrade = build_upgrade(report, current.name, candidate.name, comparisons, unchecked_probes)
    return report


def _build_rate_warning(candidate: Target, rates: FailureRateComparison) -> SuiteFinding:
    """For an increase that is too small for a daily alarm, but relevant to the decision."""
    summary = f"More answers {rates.what}"
    detail = (
        f"{summary}: {rates.now:,} of {rates.now_total:,}, after {rates.before:,} of {rates.before_total:,}"
    )
    change = SignalChange(
        signal="failure_rate",
        kind="contract",
        level="warn",
        question="broken",
        summary=summary,
        detail=detail,
        unquoted_detail=detail,
    )
    return SuiteFinding(target=candidate.name, level="warn", moved=[change], probes=rates.probes)


def select_targets(project: Project, options: CompareOptions) -> tuple[Target, Target]:
    """A lone name is the candidate if the config marks it so, and otherwise the current target."""
    named = [project.get_target(name) for name in (options.current, options.candidate) if name]
    if len(named) == 2:
        return named[0], named[1]
    is_candidate = bool(options.candidate) or any(target.candidate for target in named)
    others = [target for target in project.config.targets if target not in named]
    currents = named if named and not is_candidate else [item for item in others if not item.candidate]
    candidates = named if is_candidate else [item for item in others if item.candidate]
    if len(currents) != 1 or len(candidates) != 1:
        names = ", ".join(target.name for target in project.config.targets)
        raise StillsaneError(
            f"It is not clear which two targets to compare. {project.path} has: {names}.",
            "Add the one to try as a target with `candidate: true`, or name the current one and then it.",
        )
    return currents[0], candidates[0]


def _find_send_error(pair: ProbeTarget, candidate: Target) -> Problem | None:
    # A candidate is usually left out of a probe's `targets`, so loading the config has not tried this.
    try:
        check_sendable(pair.probe.model_copy(update={"targets": None}), [candidate])
    except ConfigValueError as error:
        return Problem.from_error(error)
    return None
