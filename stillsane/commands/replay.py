"""`replay`: logged requests through a live target, compared with the logged answers. Writes nothing."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from stillsane.commands.costs import build_cost_column, prepare_logged_sample
from stillsane.commands.sampling_session import get_batch_error, open_sampling_session
from stillsane.config.project import ProbeTarget, Project
from stillsane.config.schema.target import HttpTarget, Target
from stillsane.config.secrets import Secrets
from stillsane.core.errors import StillsaneError
from stillsane.core.formatting import format_count
from stillsane.core.policy import build_error_result, finish_report
from stillsane.core.progress import Progress
from stillsane.core.report import ProbeResult, Report
from stillsane.detection.replay import compare_across_prompts
from stillsane.detection.results import DetectionInput
from stillsane.logs.reader import Log
from stillsane.logs.records import NO_PATHS, RecordPaths
from stillsane.logs.replayability import FEWER_TOKENS_REASON, Replayable, sample_replayable
from stillsane.render.findings import build_results
from stillsane.sampling.sampler import Batch

# One logged answer shows no noise, so the target's own is measured.
SAMPLES_PER_REQUEST = 2
# With fewer, even a target that changed every answer could not be told from chance.
MIN_REQUESTS = 10
FORCED_CALL_REASON = (
    "The logged answer calls a tool, and the fresh ones do not call it. Either the target has changed, or "
    "the app forces the call with a `tool_choice` that this log does not record."
)


@dataclass(frozen=True)
class ReplayOptions:
    log: Path
    target: str | None
    limit: int
    fail_on: Collection[str] = ()
    max_calls: int | None = None
    max_cost_usd: float | None = None
    paths: RecordPaths = NO_PATHS


def run_replay(
    project: Project, secrets: Secrets, options: ReplayOptions, progress: Progress | None = None
) -> Report:
    started_at = datetime.now(UTC)
    target = _select_target(project, options.target)
    secrets.require_variables([target])
    drawn, skipped_counts, notes = _sample_requests(options, target, secrets)
    subjects = _build_subjects(drawn, target, secrets)

    with open_sampling_session(
        project, secrets, options.max_calls, options.max_cost_usd, progress
    ) as session:
        batches = session.fetch_batches(
            [(ProbeTarget(subject.probe, target), SAMPLES_PER_REQUEST) for subject in subjects]
        )
        answered, current, missing, ambiguous_results = [], [], [], []
        for logged, subject, batch in zip(drawn, subjects, batches, strict=True):
            if batch.failed:
                missing.append((subject, batch))
            elif logged.has_fewer_tokens(batch.samples[0], target):
                skipped_counts[FEWER_TOKENS_REASON] += 1
            elif logged.may_have_forced_call(batch.samples, drawn):
                ambiguous_results.append(_build_uncompared_result(subject, FORCED_CALL_REASON))
            else:
                answered.append(subject)
                current.append([logged.normalize_finish(fresh) for fresh in batch.samples])
        notes += _describe_skipped(skipped_counts)
        if len(answered) >= MIN_REQUESTS:
            verdicts = build_results(
                compare_across_prompts(answered, current, project.config.thresholds, session.embed)
            )
            results, suite = verdicts.probes + _build_failed_results(missing, len(answered)), verdicts.suite
            notes += verdicts.notes + _describe_budget(batches)
        elif missing or ambiguous_results:
            results, suite = (
                [_build_unanswered_result(subject, batch, is_error=True) for subject, batch in missing],
                [],
            )
            notes.append(f"Only {len(answered)} could be compared, and a verdict needs {MIN_REQUESTS}.")
        else:
            raise _build_too_few_error(options.log, len(answered), notes)

    sides = [
        build_cost_column("log", [subject.baseline for subject in answered]),
        build_cost_column(target.name, current),
    ]
    return finish_report(
        results + ambiguous_results,
        suite,
        command="replay",
        started_at=started_at,
        sides=sides if answered else [],
        notes=notes,
        fail_on=options.fail_on,
        fail_on_warn=project.config.alerts.fail_on_warn,
        **session.get_usage_fields(),
    )


def _select_target(project: Project, name: str | None) -> Target:
    names = [target.name for target in project.config.targets]
    if name is None and len(names) > 1:
        raise StillsaneError(f"{project.path} has several targets.", f"Add `--target`: {', '.join(names)}.")
    return project.get_target(name or names[0])


def _sample_requests(
    options: ReplayOptions, target: Target, secrets: Secrets
) -> tuple[list[Replayable], Counter[str], list[str]]:
    limit = (
        min(options.limit, options.max_calls // SAMPLES_PER_REQUEST) if options.max_calls else options.limit
    )
    if limit < MIN_REQUESTS:
        raise StillsaneError(
            f"A verdict needs {MIN_REQUESTS} requests, each sent twice.",
            f"Allow at least `--limit {MIN_REQUESTS}` "
            f"and `--max-calls {MIN_REQUESTS * SAMPLES_PER_REQUEST}`.",
        )
    log = Log(options.log, replace(options.paths, app=target if isinstance(target, HttpTarget) else None))
    window, skipped_counts = sample_replayable(log, target, limit, secrets)
    if len(window.drawn) < MIN_REQUESTS:
        raise _build_too_few_error(
            log.path, len(window.drawn), log.list_notes() + _describe_skipped(skipped_counts)
        )
    note = f"Drew {len(window.drawn):,} of {window.total:,} distinct logged requests."
    return window.drawn, skipped_counts, [note, *log.list_notes()]


def _build_subjects(drawn: Sequence[Replayable], target: Target, secrets: Secrets) -> list[DetectionInput]:
    subjects, seen = [], Counter[str]()
    for logged in drawn:
        # An array can hold many requests on one line.
        location = logged.probe.id
        seen[location] += 1
        probe = logged.probe.model_copy(
            update={"id": location + f" ({seen[location]})" * (seen[location] > 1)}
        )
        subjects.append(
            DetectionInput(probe, target, [prepare_logged_sample(logged.answer, secrets.redact_text)])
        )
    return subjects


def _build_too_few_error(log: Path, count: int, notes: list[str]) -> StillsaneError:
    return StillsaneError(
        " ".join([f"{log} holds {format_count(count, 'distinct request')} to replay.", *notes]),
        f"A verdict needs {MIN_REQUESTS} whole requests. To watch fewer, run `stillsane init --from-logs`; "
        "to compare two logs, `stillsane traffic`.",
    )


def _describe_skipped(skipped_counts: Counter[str]) -> list[str]:
    return [
        f"Passed over {format_count(count, 'request')}: {reason}" for reason, count in skipped_counts.items()
    ]


def _build_failed_results(
    missing: Sequence[tuple[DetectionInput, Batch]], answered: int
) -> list[ProbeResult]:
    failed = [(subject, batch) for subject, batch in missing if not batch.over_budget]
    return [
        _build_unanswered_result(subject, batch, is_error=len(failed) > answered) for subject, batch in failed
    ]


def _build_unanswered_result(subject: DetectionInput, batch: Batch, *, is_error: bool) -> ProbeResult:
    cause = get_batch_error(batch)
    if is_error:
        return build_error_result((subject.probe.id, subject.target.name), cause)
    return _build_uncompared_result(subject, cause.problem)


def _build_uncompared_result(subject: DetectionInput, reason: str) -> ProbeResult:
    notes = [f"Not compared. {reason}"]
    return ProbeResult(probe=subject.probe.id, target=subject.target.name, level="warn", notes=notes)


def _describe_budget(batches: Sequence[Batch]) -> list[str]:
    """An exhausted budget only makes the sample smaller, since the requests are in random order."""
    stopped = [batch for batch in batches if batch.over_budget]
    return (
        [f"{get_batch_error(stopped[0]).problem} {format_count(len(stopped), 'request')} went unmeasured."]
        if stopped
        else []
    )
