"""Applies every change of level after detection, and derives a report's level and exit code."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any, NamedTuple, get_args

from stillsane.core.errors import (
    EXIT_DRIFT,
    EXIT_ERROR,
    EXIT_PASS,
    EXIT_WARN,
    StillsaneError,
    to_stillsane_error,
)
from stillsane.core.findings import exclude_muted, list_finding_keys, list_findings
from stillsane.core.names import suggest_name
from stillsane.core.report import (
    Kind,
    ProbeResult,
    Problem,
    Report,
    SignalChange,
    SuiteFinding,
    select_worst_level,
)

FAIL_ON_CHOICES = (*get_args(Kind), "drift", "warn", "error", "stale", "none")

ProbeOrSuite = ProbeResult | SuiteFinding
type _Key = tuple[str, str]


class MissingAnswers(NamedTuple):
    missing_count: int
    received_count: int
    cause: Problem


@dataclass(frozen=True)
class PolicyContext:
    """What a command knows and detection does not. Keys are (probe, target)."""

    missing_answers: Mapping[_Key, MissingAnswers] = field(default_factory=dict)
    # The results whose meaning a judge with `can_downgrade` found unchanged.
    same_meaning_keys: Collection[_Key] = ()
    # Where `tool_calls_path` has stopped matching, although the probe has checks on tools.
    unseen_tool_calls: Mapping[_Key, Problem] = field(default_factory=dict)
    # Set by `compare` only: the ids of the probes that declare no checks.
    unchecked_probes: Collection[str] | None = None
    # Set by `traffic` if the two windows have different prompts.
    has_other_prompts: bool = False
    mute_ends: Mapping[_Key, date | None] = field(default_factory=dict)
    # Set by `--against-stale`.
    is_indicative: bool = False


def apply_edits(finding: ProbeOrSuite, context: PolicyContext) -> ProbeOrSuite:
    """In the preview of an edit, omit what the edit itself implies and what chance explains."""
    if not (context.is_indicative and isinstance(finding, ProbeResult) and finding.edits and finding.moved):
        return finding
    is_model_edited = any(edit.field == "model" for edit in finding.edits)
    changes = [
        change
        for change in finding.moved
        if (change.level != "pass" or change.before or change.now)
        and not (change.signal == "prompt_tokens" or (change.kind == "identity" and is_model_edited))
    ]
    return _update(finding, moved=changes, level=select_worst_level(change.level for change in changes))


def apply_missing_answers(finding: ProbeOrSuite, context: PolicyContext) -> ProbeOrSuite:
    """Missing answers never hide a drift that the others show, and never leave a probe at PASS."""
    if not (isinstance(finding, ProbeResult) and (counts := context.missing_answers.get(_get_key(finding)))):
        return finding
    missing_count, received_count, cause = counts
    note = f"{missing_count} of {missing_count + received_count} answers are missing."
    if received_count < missing_count:
        notes = finding.notes + [note] * bool(received_count)
        return _update(
            finding,
            level=select_worst_level([finding.level, "error"]),
            settled=False,
            notes=notes,
            error=cause,
        )
    notes = [*finding.notes, f"{note} {cause.problem}"]
    return _update(finding, level=select_worst_level([finding.level, "warn"]), settled=False, notes=notes)


def apply_judge_opinion(finding: ProbeOrSuite, context: PolicyContext) -> ProbeOrSuite:
    """An answer can prompt-inject the judge, so it may only lower DRIFT to WARN, and only for content."""
    if (
        isinstance(finding, ProbeResult)
        and _get_key(finding) in context.same_meaning_keys
        and finding.level == "drift"
        and all(change.kind == "content" or change.level == "pass" for change in finding.moved)
    ):
        notes = [*finding.notes, "The judge found the meaning unchanged, and lowered DRIFT to WARN."]
        return _cap_at_warn(_update(finding, notes=notes), lambda _: True)
    return finding


def apply_unseen_tool_calls(finding: ProbeOrSuite, context: PolicyContext) -> ProbeOrSuite:
    """A check that cannot see tool calls must not pass."""
    if isinstance(finding, ProbeResult) and (error := context.unseen_tool_calls.get(_get_key(finding))):
        return _update(
            finding, level=select_worst_level([finding.level, "error"]), settled=False, error=error
        )
    return finding


def apply_candidate_tolerance(finding: ProbeOrSuite, context: PolicyContext) -> ProbeOrSuite:
    """Another model has its own price, and its own wording, which only checks can show to be harmless."""
    if (unchecked := context.unchecked_probes) is None:
        return finding
    probes = [finding.probe] if isinstance(finding, ProbeResult) else finding.probes or unchecked
    categories = ("spend",) if any(probe in unchecked for probe in probes) else ("spend", "wording")
    return _cap_at_warn(finding, lambda change: change.question in categories)


def apply_prompt_mix_cap(finding: ProbeOrSuite, context: PolicyContext) -> ProbeOrSuite:
    """Other prompts explain other answers. They do not explain another model."""
    if not context.has_other_prompts:
        return finding
    return _cap_at_warn(finding, lambda change: change.kind != "identity")


def apply_muting(finding: ProbeOrSuite, context: PolicyContext) -> ProbeOrSuite:
    """A muted result keeps its level, and `exclude_muted` leaves it out of the report's."""
    if isinstance(finding, ProbeResult) and (mute_end := context.mute_ends.get(_get_key(finding))):
        return _update(finding, muted_until=mute_end)
    return finding


def apply_indicative_cap(finding: ProbeOrSuite, context: PolicyContext) -> ProbeOrSuite:
    if not context.is_indicative:
        return finding
    level = "pass" if finding.level == "pass" else "warn"
    return _update(_cap_at_warn(finding, lambda _: True), level=level, uncapped_level=finding.level)


# In the order of application. Nothing else changes a level after detection.
POLICY = (
    apply_edits,
    apply_missing_answers,
    apply_judge_opinion,
    apply_unseen_tool_calls,
    apply_candidate_tolerance,
    apply_prompt_mix_cap,
    apply_muting,
    apply_indicative_cap,
)


def apply_policy[Finding: (ProbeResult, SuiteFinding)](
    findings: Iterable[Finding], context: PolicyContext
) -> list[Finding]:
    results: list[Any] = list(findings)
    for apply_rule in POLICY:
        results = [apply_rule(finding, context) for finding in results]
    return results


def parse_fail_on(values: Iterable[str] | None) -> tuple[str, ...]:
    """Each value may hold several choices, separated by commas or spaces."""
    choices = tuple(dict.fromkeys(re.findall(r"[^,\s]+", " ".join(values or ()).lower())))
    for choice in choices:
        if choice not in FAIL_ON_CHOICES:
            raise StillsaneError(
                f"`fail-on` has no choice `{choice}`.", suggest_name(choice, FAIL_ON_CHOICES)
            )
    if "none" in choices and len(choices) > 1:
        raise StillsaneError("`fail-on` combines `none` with other choices.", "Keep one or the other.")
    return choices


def finish_report(
    probes: list[ProbeResult],
    suite: Iterable[SuiteFinding] = (),
    context: PolicyContext | None = None,
    *,
    fail_on: Collection[str] = (),
    fail_on_warn: bool = False,
    **fields: Any,
) -> Report:
    """`fields` are the Report's own. With `indicative`, every verdict is capped at WARN."""
    context = replace(context or PolicyContext(), is_indicative=fields.get("indicative", False))
    probes, suite = apply_policy(probes, context), apply_policy(suite, context)
    report = Report(level="pass", exit_code=EXIT_PASS, probes=probes, suite=suite, **fields)
    report.level = select_worst_level(finding.level for finding in list_findings(exclude_muted(report)))
    report.exit_code = select_exit_code(report, fail_on, fail_on_warn=fail_on_warn)
    return report


def build_error_report(error: Exception, **fields: Any) -> Report:
    """Return the report of a run that raised `error`."""
    return Report(level="error", exit_code=EXIT_ERROR, error=build_problem(error), **fields)


def build_problem(error: Exception) -> Problem:
    return Problem.from_error(to_stillsane_error(error))


def build_error_result(key: tuple[str, str], error: Problem, **fields: Any) -> ProbeResult:
    return ProbeResult(probe=key[0], target=key[1], level="error", error=error, **fields)


def select_exit_code(
    report: Report, fail_on: Collection[str], *, fail_on_warn: bool = False, is_action_step: bool = False
) -> int:
    """The exit code of a command or, with `is_action_step`, of the Action's step.

    A step has no warning state: it exits with 0 unless `fail_on` selects a finding.
    """
    report = exclude_muted(report)
    is_strict = fail_on_warn and "none" not in fail_on
    if is_action_step:
        if not _matches_report(report, {*fail_on, "warn"} if is_strict else fail_on, exempt_edited=True):
            return EXIT_PASS
        return EXIT_ERROR if report.level == "error" else EXIT_DRIFT
    if report.command == "diff":
        return EXIT_DRIFT if _matches_report(report, fail_on) else EXIT_PASS
    has_error = any(result.level == "error" for result in report.probes)
    if report.command == "baseline":
        return EXIT_ERROR if has_error else EXIT_PASS
    if report.indicative:
        is_selected = _matches_report(report, fail_on)
    else:
        measured = (finding for finding in list_findings(report) if finding.level != "error")
        is_selected = any(_matches_finding(finding, fail_on or ["drift"]) for finding in measured)
    if is_selected:
        return EXIT_DRIFT
    if has_error:
        return EXIT_ERROR
    if report.level == "pass" or "none" in fail_on:
        return EXIT_PASS
    return EXIT_DRIFT if is_strict else EXIT_WARN


def _matches_report(report: Report, fail_on: Collection[str], *, exempt_edited: bool = False) -> bool:
    """Whether `fail_on` selects any finding, by its uncapped level.

    With `exempt_edited`, an edited or new probe matches only on `stale`, a call error or a failed check,
    because its answers are expected to change.
    """
    if report.error:
        return "error" in fail_on
    edited = {(result.probe, result.target) for result in report.probes if _is_edited(report, result)}
    if edited and "stale" in fail_on:
        return True
    return any(
        _is_broken(finding, fail_on)
        if exempt_edited and edited.intersection(list_finding_keys(finding, report))
        else _matches_finding(finding, fail_on)
        for finding in list_findings(report)
    )


def _is_edited(report: Report, result: ProbeResult) -> bool:
    return report.indicative and (bool(result.edits) or result.baseline_version is None)


def _is_broken(finding: ProbeOrSuite, fail_on: Collection[str]) -> bool:
    """A new probe errors only because it has no baseline, so it never matches."""
    if isinstance(finding, SuiteFinding) or finding.baseline_version is None:
        return False
    if finding.error and "error" in fail_on:
        return True
    return bool(finding.broken_checks) and any(choice in fail_on for choice in ("drift", "warn", "contract"))


def _matches_finding(finding: ProbeOrSuite, fail_on: Collection[str]) -> bool:
    level = finding.uncapped_level or finding.level
    return (
        level in fail_on
        or (level == "drift" and "warn" in fail_on)
        or any(change.kind in fail_on and change.level != "pass" for change in finding.moved)
    )


def _get_key(result: ProbeResult) -> _Key:
    return result.probe, result.target


def _update(finding: ProbeOrSuite, **fields: Any) -> ProbeOrSuite:
    return finding.model_copy(update=fields)


def _cap_at_warn(finding: ProbeOrSuite, predicate: Callable[[SignalChange], bool]) -> ProbeOrSuite:
    """Lower each DRIFT change that matches `predicate`, and the finding too if no DRIFT change is left."""
    changes = [
        change.model_copy(update={"level": "warn"})
        if change.level == "drift" and predicate(change)
        else change
        for change in finding.moved
    ]
    level = finding.level
    if level == "drift" and all(change.level != "drift" for change in changes):
        level = "error" if getattr(finding, "error", None) else "warn"
    return _update(finding, moved=changes, level=level)
