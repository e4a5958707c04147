"""The sentences that every renderer and every alert share. They return untrusted plain text."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from stillsane.core.findings import exclude_muted, list_findings
from stillsane.core.formatting import (
    format_count,
    format_dollars,
    format_list,
    format_number,
    format_sentence,
    format_timestamp,
)
from stillsane.core.report import (
    Band,
    Level,
    Origin,
    ProbeResult,
    Report,
    SignalChange,
    SuiteFinding,
    select_worst_level,
)

_SPARKS: dict[Level, str] = {"pass": "▁", "warn": "▄", "drift": "█", "error": "×"}
_CAUSES = {"provider": "Likely the provider", "your_side": "Likely your side", "unknown": "Cause unknown"}
_SIDES = {
    "endpoint": "The provider or gateway",
    "config": "Your config",
    "code": "Likely your app's code",
    "data": "Your app's data or tools",
    "app": "Likely your app, not its model",
}
_MODEL_STATES = {"pass": "is unchanged", "error": "could not be verified"}
_LOG_VERDICTS = {"traffic": "the later traffic {} the earlier", "replay": "the target {} the log"}
_LOG_VERBS = {"pass": "shows no drift from", "drift": "differs from"}
_MODEL_SUMMARY = "The model changed"
_OUTLIERS = "{count} of {total} short calls show that "
# By the `kind` of the test. No value contains model output.
_MODEL_TEMPLATES = {
    "logprobs": _OUTLIERS + "its token probabilities moved: the logprobs are off by {distance:.2g}, "
    "where an unchanged model stays under {threshold:.2g}",
    "probability_shift": "{total} short calls show that its token probabilities moved: their distribution "
    "is off by {distance:.2g}, where noise stays under {threshold:.2g}",
    "short_answers": "{total} short calls show that it prefers other answers: their distribution "
    "is off by {distance:.2g}, where an unchanged model stays under {threshold:.2g}",
    "missing_logprobs": _OUTLIERS + "it no longer returns logprobs",
    "text": "{count} of its {total} {label} are no longer the same",
    "sampling_default": "its logprobs held, so a sampling default such as the temperature changed",
    "prompt_tokens": _OUTLIERS + "the same prompt went from {baseline:,} to {current:,} tokens",
    "reasoning": _OUTLIERS + "reasoning {direction}",
    "reported_field": _OUTLIERS + "{label} changed from {baseline} to {current}",
    "rejection": "it now rejects the request with {fields} that it accepted at the baseline",
}


class RunUsage(Protocol):
    calls: int
    cost_usd: float | None
    cost_known_calls: int
    cost_estimated: bool


def get_uncapped_level(finding: ProbeResult | SuiteFinding) -> Level:
    return finding.uncapped_level or finding.level


def has_change(report: Report) -> bool:
    return any(change.level != "pass" for finding in list_findings(report) for change in finding.moved)


def get_unit(report: Report) -> str:
    """Return the noun for an item of `report.probes`."""
    return "request" if report.command == "replay" else "probe"


def format_headline(report: Report) -> str:
    return f"{report.level.upper()}: {format_verdict(report)}"


def format_verdict(report: Report) -> str:
    """Return the headline without its level prefix."""
    if report.upgrade:
        return report.upgrade.headline
    if not report.probes and not report.suite:
        return "nothing could be measured" if report.error else "nothing to compare"
    if report.command == "baseline":
        return "; ".join(_list_capture_clauses(report))
    if report.command in _LOG_VERDICTS and (report.level == "pass" or has_change(report)):
        return _LOG_VERDICTS[report.command].format(_LOG_VERBS.get(report.level, "may differ from"))
    unmuted = exclude_muted(report)
    probes = [probe for probe in unmuted.probes if not probe.is_model_check]
    clauses = [*_list_probe_clauses(probes, get_unit(report)), *_list_suite_clauses(unmuted)]
    if probes and not clauses:
        clauses = [f"no drift in {format_count(len(probes), 'probe')}"]
    clauses += [
        f"the model behind {result.target} {_MODEL_STATES.get(get_uncapped_level(result), 'changed')}"
        for result in report.probes
        if result.is_model_check
    ]
    if muted := len(report.probes) - len(unmuted.probes):
        clauses.append(f"{muted:,} muted")
    sentence = "; ".join(clauses)
    if not report.indicative:
        return sentence
    uncapped = select_worst_level(map(get_uncapped_level, list_findings(report)))
    would_be = "" if uncapped == report.level else f", would be {uncapped.upper()}"
    return f"{sentence} (indicative{would_be})"


def _list_probe_clauses(probes: Sequence[ProbeResult], noun: str) -> list[str]:
    levels = Counter(map(get_uncapped_level, probes))
    outcomes: dict[Level, str] = {
        "drift": "changed",
        "error": "could not be measured",
        "warn": "flagged for a look",
    }
    clauses: list[str] = []
    for level, outcome in outcomes.items():
        if levels[level]:
            out_of = "" if clauses else f" of {format_count(len(probes), noun)}"
            clauses.append(f"{levels[level]:,}{out_of} {outcome}")
    return clauses


def _list_capture_clauses(report: Report) -> list[str]:
    levels = Counter(probe.level for probe in report.probes)
    outcomes: dict[Level, str] = {
        "drift": "changed from the old one",
        "warn": "may have changed",
        "error": "not written",
    }
    return [
        f"captured {format_count(len(report.probes) - levels['error'], 'baseline')}",
        *(f"{levels[level]:,} {outcome}" for level, outcome in outcomes.items() if levels[level]),
        *_list_suite_clauses(report),
    ]


def is_model_finding(finding: SuiteFinding) -> bool:
    return all(change.kind == "identity" for change in finding.moved)


def _list_suite_clauses(report: Report) -> list[str]:
    clauses = []
    for finding in report.suite:
        target, level = finding.target, get_uncapped_level(finding)
        if level == "pass":
            continue
        if not is_model_finding(finding):
            clauses.append(
                f"{target} {'changed' if level == 'drift' else 'may have changed'} across its probes"
            )
            continue
        others = (other for other in list_findings(report) if other.target == target and other is not finding)
        has_same_answers = all(
            other.level != "error" and all(map(_is_outside_answers, other.moved)) for other in others
        )
        clauses.append(
            f"the model behind {target} changed" + ", and your probes answer as before" * has_same_answers
        )
    return list(dict.fromkeys(clauses))


def _is_outside_answers(change: SignalChange) -> bool:
    return change.level == "pass" or change.kind in ("identity", "cost", "latency")


def format_onset(origin: Origin) -> str:
    last_clean = f" (last clean run {format_timestamp(origin.last_clean)})" if origin.last_clean else ""
    return format_timestamp(origin.since) + last_clean


def format_cause(origin: Origin) -> str:
    side = _SIDES.get(origin.side, _CAUSES[origin.cause])
    return " ".join(map(format_sentence, filter(None, [side, *origin.evidence, origin.would_settle])))


def format_verification(report: Report) -> str:
    """Return a sentence with the call and token counts of `report.models`, or an empty string."""
    checks = [check for check in report.models if check.calls and check.changed is not None]
    if not checks:
        return ""
    evidence = " and ".join(dict.fromkeys(kind for check in checks for kind in check.evidence))
    targets = format_list([check.target for check in checks], limit=3)
    tokens = sum(check.tokens or 0 for check in checks)
    return (
        f"Verifying the model behind {targets} by {evidence} took "
        f"{sum(check.calls for check in checks):,} of them{f', and {tokens:,} tokens' if tokens else ''}."
    )


def format_cost_sentence(report: Report) -> str:
    return f"{format_usage(report)}." if report.calls else "No calls made."


def format_usage(run: RunUsage) -> str:
    calls = format_count(run.calls, "call")
    if run.cost_usd is None:
        return f"{calls}, cost unknown"
    cost = format_dollars(run.cost_usd, estimated=run.cost_estimated)
    if run.cost_known_calls < run.calls:
        return f"{calls}, {cost} for the {run.cost_known_calls:,} with a known cost"
    return f"{calls}, {cost}"


def format_measurement(change: SignalChange) -> str:
    """Return text such as `length_chars: z +19.8, band 48 to 56 (floor), observed 131`."""
    parts = []
    if change.z is not None:
        parts.append(f"z {change.z:+.1f}")
    if change.band:
        parts.append(f"band {format_band(change.band)}")
    if change.observed is not None:
        parts.append(f"observed {format_number(change.observed)}")
    return f"{change.signal}: {', '.join(parts)}" if parts else change.signal


def format_band(band: Band) -> str:
    return f"{format_number(band.low)} to {format_number(band.high)}{' (floor)' if band.floored else ''}"


def format_sparkline(levels: Sequence[Level]) -> str:
    return "".join(_SPARKS[level] for level in levels)


def format_recent_runs(levels: Sequence[Level]) -> str:
    counts = ", ".join(f"{levels.count(level)} {level}" for level in _SPARKS if level in levels)
    return f"{format_sparkline(levels)} ({counts}; newest last)"


def build_model_change(
    evidence: Iterable[tuple[str, Mapping[str, Any]]], level: Level = "warn"
) -> SignalChange:
    """`evidence` holds the kind and the values of each test that found the change."""
    clauses = "; ".join(_MODEL_TEMPLATES[kind].format_map(values) for kind, values in evidence)
    detail = f"{_MODEL_SUMMARY}: {clauses}"
    return SignalChange(
        signal="model_behaviour",
        kind="identity",
        level=level,
        question="model",
        summary=_MODEL_SUMMARY,
        detail=detail,
        headline=format_sentence(_MODEL_SUMMARY),
        evidence=format_sentence(clauses),
        unquoted_detail=detail,
    )


def build_rejection_change(field_names: Sequence[str], quote: str | None) -> SignalChange:
    change = build_model_change(
        [("rejection", {"fields": format_list([f"`{name}`" for name in field_names])})]
    )
    if not quote:
        return change
    return change.model_copy(
        update={"detail": f'{change.detail} ("{quote}")', "evidence": f'{change.evidence} It said "{quote}".'}
    )


def describe_daily_variation(target: str, extend_command: str) -> str:
    return (
        f"The model behind {target} has differed in a new way on three or more dates. "
        f"If that is normal for it, approve the variation with {extend_command} on two different days, "
        "or set `verify_model: false`."
    )
