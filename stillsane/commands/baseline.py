"""`baseline`: writes the next version for each probe that has all its samples and passes validation."""

import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from stillsane.commands.baseline_sampling import (
    BaselineDraft,
    describe_resumption,
    discard_finished_samples,
    fetch_missing_samples,
    resume_drafts,
)
from stillsane.commands.baseline_validation import validate_baselines
from stillsane.commands.sampling_session import SamplingSession, open_sampling_session
from stillsane.config.project import ProbeTarget, Project
from stillsane.config.request import build_request_snapshot
from stillsane.config.schema.probe import MAX_SAMPLES
from stillsane.config.secrets import Secrets
from stillsane.core.errors import StillsaneError, to_stillsane_error
from stillsane.core.formatting import format_count, format_list
from stillsane.core.policy import build_error_result, finish_report
from stillsane.core.progress import Progress
from stillsane.core.report import MODEL_PROBE, ProbeResult, Problem, Report
from stillsane.core.sample import Sample
from stillsane.detection.engine import compare_samples
from stillsane.detection.features import TIMEOUT_SUFFIX, CheckViolation, FeatureTable, audit_baseline
from stillsane.detection.results import DetectionInput
from stillsane.detection.sensitivity import list_expectations, select_typical_sample
from stillsane.render.escaping import to_single_line
from stillsane.render.expectations import select_expectations
from stillsane.render.findings import FIX_TIMEOUT, Results, build_results, format_question, to_answer
from stillsane.signals.defects import find_defects
from stillsane.signals.parsing import AnswerParser
from stillsane.store.baseline_lookup import BaselineLookup, build_stale_problem, look_up_baseline
from stillsane.store.baselines import (
    META,
    SAMPLES,
    BaselineStore,
    Capture,
    CorruptBaselineError,
    open_baseline_store,
)
from stillsane.store.history import ProbeTargetKey
from stillsane.store.partial_baselines import PartialBaselineStore
from stillsane.verification.capture import CapturedReference, capture_reference
from stillsane.verification.plan import ModelCheckPlan, load_reference, plan_model_checks

MAX_EXAMPLE_CHARS = 300
_FIX_BY_SIGNAL = {
    "empty_answer": "raise `max_tokens` or correct `response_path`",
    "response_complete": "raise `max_tokens`",
}


@dataclass(frozen=True)
class BaselineOptions:
    probes: Sequence[str] = ()
    targets: Sequence[str] = ()
    extend: bool = False
    accept_failing_checks: bool = False
    max_calls: int | None = None
    max_cost_usd: float | None = None
    # Capture only the model references, and approve no answers.
    model_only: bool = False
    # If not empty, only these pairs of probe and target are captured.
    keys: Collection[ProbeTargetKey] = ()
    # Discard the samples of an unfinished run, instead of resuming it.
    restart: bool = False


@dataclass(frozen=True)
class BaselineResult:
    # Compares each new baseline with the previous version, if there is one.
    report: Report
    # The new files to commit. No existing file is changed or deleted.
    written_paths: list[Path]


def run_baseline(
    project: Project, secrets: Secrets, options: BaselineOptions, progress: Progress | None = None
) -> BaselineResult:
    selected_pairs = project.select_pairs(options.probes, options.targets)
    pairs = [
        pair for pair in selected_pairs if not options.model_only and pair.key in (options.keys or [pair.key])
    ]
    plans = _plan_references(project, options, selected_pairs, pairs)
    secrets.require_variables(
        [*(pair.target for pair in pairs), *(plan.target for plan in plans if plan.required)]
    )
    started_at = datetime.now(UTC)
    store = open_baseline_store(project)
    drafts = [_create_draft(store, pair, secrets, extend=options.extend) for pair in pairs]
    # Fails now, before any call is paid for, if the state directory is not writable.
    _save_captures(store, [])
    sampled_drafts = [draft for draft in drafts if not draft.error]
    partial_store = PartialBaselineStore(project, secrets, (draft.pair for draft in sampled_drafts))
    if options.restart:
        partial_store.discard_samples(draft.pair for draft in sampled_drafts)
    resume_drafts(sampled_drafts, partial_store)

    with open_sampling_session(
        project, secrets, options.max_calls, options.max_cost_usd, progress
    ) as session:
        for draft in sampled_drafts:
            if options.extend and draft.lookup.baseline:
                session.sampler.match_baseline_timing(draft.pair, draft.lookup.baseline.samples)
        fetch_missing_samples(sampled_drafts, session, partial_store)
        approved_drafts = _validate_drafts(sampled_drafts, session, options.accept_failing_checks)
        captures = [_build_capture(draft, started_at, extend=options.extend) for draft in approved_drafts]
        versions = _save_captures(store, captures)
        discard_finished_samples(sampled_drafts, partial_store)
        # After the probes, which have priority under a quota or a budget.
        skipped_targets = {pair.target.name for pair in pairs} - {capture.target for capture in captures}
        references = [
            capture_reference(plan, project, secrets, session.sampler, started_at, extend=options.extend)
            for plan in plans
            if plan.target.name not in skipped_targets
        ]
        comparison = _compare_with_previous(approved_drafts, session, project)

    for reference in references:
        # A model check beside probes has no result of its own, so the target's first probe carries the quote.
        first = next((draft for draft in drafts if draft.pair.target.name == reference.target.name), None)
        if first and reference.quoted_note:
            first.quoted_notes = [*first.quoted_notes, reference.quoted_note]

    approved_samples = {(capture.probe, capture.target): capture.samples for capture in captures}
    compared_results = {(result.probe, result.target): result for result in comparison.probes}
    directories = [
        store.get_directory(capture.probe, capture.target, version)
        for capture, version in zip(captures, versions, strict=True)
    ]
    reference_paths = [reference.path for reference in references if reference.path]
    report = finish_report(
        [_build_result(draft, compared_results, approved_samples) for draft in drafts]
        + [reference.result for reference in references if reference.result],
        comparison.suite,
        command="baseline",
        started_at=started_at,
        config=project.path,
        notes=[
            *_describe_written_files(drafts, directories, reference_paths),
            *describe_resumption(sampled_drafts, partial_store),
            *(reference.note for reference in references if reference.note),
            *_describe_missing_fingerprints(approved_drafts, references),
            *comparison.notes,
        ],
        **session.get_usage_fields(),
    )
    baseline_paths = [directory / name for directory in directories for name in (META, SAMPLES)]
    return BaselineResult(report, baseline_paths + reference_paths)


def _describe_missing_fingerprints(
    drafts: Sequence[BaselineDraft], references: Sequence[CapturedReference]
) -> list[str]:
    """Return a note for each target whose `escalate_fingerprint` has no fingerprint to act on."""
    fingerprints = [(draft.pair.target, sample.fingerprint) for draft in drafts for sample in draft.samples]
    fingerprints += [
        (reference.target, digest.fingerprint) for reference in references for digest in reference.digests
    ]
    escalated_names = {target.name for target, _ in fingerprints if target.escalate_fingerprint}
    return [
        f"`escalate_fingerprint` has no effect on {name}: none of its responses has a fingerprint."
        for name in sorted(escalated_names - {target.name for target, value in fingerprints if value})
    ]


def _plan_references(
    project: Project,
    options: BaselineOptions,
    selected_pairs: Sequence[ProbeTarget],
    captured_pairs: Sequence[ProbeTarget],
) -> list[ModelCheckPlan]:
    """Return the plans that get a new reference. Capturing only some probes replaces no reference."""
    probed_targets = {pair.target.name for pair in selected_pairs}
    candidates = plan_model_checks(project, options.targets, probed_targets, some_probes=bool(options.probes))
    if options.model_only and not candidates:
        raise StillsaneError(
            "None of the chosen targets has its model verified.",
            "`--model-only` needs a model API whose `verify_model` is not turned off.",
        )
    plans = []
    for plan in candidates:
        name = plan.target.name
        try:
            plan = load_reference(plan, project)
        except CorruptBaselineError:
            if options.extend:
                raise
        is_requested = (MODEL_PROBE, name) in options.keys if options.keys else options.model_only
        is_missing = not plan.reference and any(pair.target.name == name for pair in captured_pairs)
        if is_requested or is_missing or not (options.probes or options.keys):
            plans.append(replace(plan, required=plan.required or is_requested))
    return plans


def _create_draft(
    store: BaselineStore, pair: ProbeTarget, secrets: Secrets, *, extend: bool
) -> BaselineDraft:
    if pair.probe.load_error:
        return BaselineDraft(BaselineLookup(pair), error=pair.probe.load_error)
    try:
        lookup = look_up_baseline(store, pair, secrets)
    except CorruptBaselineError as error:
        if extend:
            raise
        note = f"The old baseline could not be compared. {error.problem}"
        return BaselineDraft(BaselineLookup(pair), [note])
    draft = BaselineDraft(lookup)
    extended_count = len(lookup.baseline.samples if lookup.baseline else ()) + pair.probe.baseline_samples
    if extend and lookup.edits:
        alternative = "undo the edit. `--extend` cannot mix the answers to two requests"
        draft.error = build_stale_problem(lookup.edits, alternative)
    elif extend and extended_count > MAX_SAMPLES:
        draft.error = Problem(
            problem=f"Extending would give {extended_count:,} answers, past the limit of {MAX_SAMPLES:,}.",
            fix="Recapture it without `--extend`.",
        )
    return draft


def _validate_drafts(
    drafts: Sequence[BaselineDraft], session: SamplingSession, accept_failing_checks: bool
) -> list[BaselineDraft]:
    """Return the drafts to write, and set `error` on those that fail validation."""
    # This run's samples go first, since stored ones have no `reply_shape` for the messages.
    answers = [(draft.pair, draft.batch.samples + draft.resumed_samples) for draft in drafts]
    validations = validate_baselines(answers, accept_failing_checks=accept_failing_checks)
    for draft, validation in zip(drafts, validations, strict=True):
        if not (draft.error or draft.is_already_written):
            draft.notes += validation.notes
            draft.quoted_notes = validation.quoted_notes
            draft.error = validation.error or _find_check_violation(draft, session, accept_failing_checks)
    return [draft for draft in drafts if not (draft.error or draft.is_already_written)]


def _find_check_violation(
    draft: BaselineDraft, session: SamplingSession, accept_failing_checks: bool
) -> Problem | None:
    """Return the first check violation that rejects `draft`. Tolerated ones are added to its notes."""
    session.cache_vectors(draft.pair, draft.samples)
    draft.notes += _iter_quality_warnings(draft.samples)
    if not draft.pair.probe.checks:
        return None
    for violation in audit_baseline(FeatureTable(draft.pair.probe, draft.samples, session.embed)):
        if violation.hard or (2 * violation.failed > violation.total and not accept_failing_checks):
            return _build_violation_problem(violation)
        draft.notes.append(f"{_describe_violation(violation)} That rate now counts as normal.")
    return None


def _iter_quality_warnings(samples: Sequence[Sample]) -> Iterator[str]:
    defect_counts = Counter(
        signal for answer in map(AnswerParser().parse, samples) for signal, _ in find_defects(answer)
    )
    if 2 * max(defect_counts.values(), default=0) > len(samples):
        signal, count = defect_counts.most_common(1)[0]
        fix = _FIX_BY_SIGNAL.get(signal.name, "fix the prompt or the target")
        yield (
            f"{count} of {len(samples)} answers {signal.summary_template}, and that now counts as normal. "
            f"If it is not, {fix}, and recapture."
        )
    id_counts = Counter(sample.reply_id for sample in samples if sample.reply_id)
    duplicate_count = max(id_counts.values(), default=0)
    if 2 * duplicate_count > len(samples) and duplicate_count > 2:
        yield (
            f"{duplicate_count} of {len(samples)} replies have the same completion id, so they probably come "
            "from a cache, which would hide a change. Turn it off for stillsane's calls, and recapture."
        )


def _describe_violation(violation: CheckViolation) -> str:
    verb = "timed out" if violation.check.endswith(TIMEOUT_SUFFIX) else "fails"
    label = violation.check.removesuffix(TIMEOUT_SUFFIX)
    return f"The check {label} {verb} on {violation.failed} of {violation.total} answers."


def _build_violation_problem(violation: CheckViolation) -> Problem:
    example = to_answer(violation.example)
    alternative = (
        "It is a hard rule, so every later violation would be DRIFT."
        if violation.hard
        else "To accept this as normal, remove the check, or add `--accept-failing-checks` (in the Action, "
        "`accept-failing-checks: true`)."
    )
    quote = to_single_line(" ".join([*example.tool_calls, example.text]), MAX_EXAMPLE_CHARS)
    return Problem(
        problem=_describe_violation(violation),
        fix=f"{FIX_TIMEOUT}."
        if violation.check.endswith(TIMEOUT_SUFFIX)
        else f"Fix the prompt or the check. {alternative}",
        quote=quote or "(an empty answer)",
    )


def _compare_with_previous(
    drafts: Sequence[BaselineDraft], session: SamplingSession, project: Project
) -> Results:
    subjects, current_samples = [], []
    for draft in drafts:
        if previous := draft.lookup.baseline:
            estimator = session.sampler.get_cost_estimator(draft.pair.target)
            subjects.append(
                DetectionInput(
                    draft.pair.probe, draft.pair.target, estimator.reprice_samples(previous.samples)
                )
            )
            current_samples.append(estimator.reprice_samples(draft.samples))
    try:
        return build_results(
            compare_samples(subjects, current_samples, project.config.thresholds, session.embed)
        )
    except StillsaneError as error:
        return Results([], [], [f"The new baseline could not be compared with the old one. {error}"])


def _build_capture(draft: BaselineDraft, captured_at: datetime, *, extend: bool) -> Capture:
    retained = draft.lookup.baseline.samples if extend and draft.lookup.baseline else ()
    capture_index = max((sample.capture_index + 1 for sample in retained), default=0)
    samples = [*retained, *(replace(sample, capture_index=capture_index) for sample in draft.samples)]
    return Capture(*draft.pair.key, build_request_snapshot(draft.pair), samples, captured_at)


def _save_captures(store: BaselineStore, captures: Sequence[Capture]) -> list[int]:
    try:
        return store.save(captures)
    except OSError as error:
        cause = to_stillsane_error(error)
        raise StillsaneError(f"No baseline was written. {cause.problem}", cause.fix) from error


def _build_result(
    draft: BaselineDraft,
    compared_results: Mapping[ProbeTargetKey, ProbeResult],
    approved_samples: Mapping[ProbeTargetKey, Sequence[Sample]],
) -> ProbeResult:
    key = draft.pair.key
    if draft.error:
        return draft.lookup.annotate_result(build_error_result(key, draft.error, notes=draft.notes))
    uncompared_result = ProbeResult(probe=key[0], target=key[1], level="pass", samples=len(draft.samples))
    result = draft.lookup.annotate_result(compared_results.get(key, uncompared_result))
    update: dict[str, object] = {
        "notes": [*result.notes, *draft.notes],
        "quoted_notes": [*result.quoted_notes, *draft.quoted_notes],
    }
    if samples := approved_samples.get(key):
        # As one capture: with no current answers, there is no nearest capture to select.
        table = FeatureTable(draft.pair.probe, [replace(sample, capture_index=0) for sample in samples], None)
        update |= {
            "question": format_question(draft.pair.probe),
            "expectations": select_expectations(list_expectations(table)),
            "typical_answer": to_answer(select_typical_sample(table)),
        }
    return result.model_copy(update=update)


def _describe_written_files(
    drafts: Sequence[BaselineDraft], directories: Sequence[Path], reference_paths: Sequence[Path]
) -> list[str]:
    notes = []
    if directories or reference_paths:
        # The path to commit, so it includes the references.
        path = Path(os.path.commonpath([*directories, *reference_paths]))
        path = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
        noun = "baseline" if directories else "model reference"
        notes.append(f"Wrote {format_count(len(directories or reference_paths), noun)} to {path}.")
    if names := [" on ".join(draft.pair.key) for draft in drafts if draft.is_already_written]:
        notes.append(f"Already written by the unfinished run: {format_list(names, limit=10)}.")
    if names := [" on ".join(draft.pair.key) for draft in drafts if draft.error]:
        notes.append(f"Not written: {format_list(names, limit=10)}. Any earlier baseline stays as it was.")
    return notes
