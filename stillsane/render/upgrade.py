"""The summary of `compare`: whether the candidate can replace the current target, and why."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Literal

from stillsane.config.project import format_command
from stillsane.core.findings import exclude_muted, list_finding_keys, list_findings
from stillsane.core.formatting import format_count, format_dollars, format_list, format_number
from stillsane.core.report import (
    CostColumn,
    FailureRateComparison,
    ProbeResult,
    Report,
    SignalCategory,
    SignalChange,
    SuiteFinding,
    Upgrade,
)
from stillsane.render.document import Block, Bullet, Fact, Section, Table, build_change_bullet
from stillsane.render.escaping import to_single_line

_MAX_BULLETS = 6
_MAX_LINE_CHARS = 200
_USAGE_PHRASES = {"cost": "costs more", "latency": "is slower"}


def build_upgrade(
    report: Report,
    current: str,
    candidate: str,
    comparisons: list[FailureRateComparison],
    unchecked_probes: Collection[str],
) -> Upgrade:
    """`unchecked_probes` declare no checks, so a wording change in one of them requires review."""
    report = exclude_muted(report)
    total = format_count(len(report.probes), "probe")
    directions = {comparison.direction for comparison in comparisons}
    incomplete_count = sum(map(_is_incomplete, report.probes))
    answer: Literal["safe", "review", "unsafe", "unknown"] = "review"
    if broken := _find_keys(report, "broken", lambda change: change.level == "drift"):
        answer, headline = "unsafe", f"is worse than {current}: answers break on {len(broken):,} of {total}"
    elif changed := _find_keys(report, "substance"):
        headline = f"differs from {current} in what it says or does on {len(changed):,} of {total}"
    elif "worse" in directions or _find_keys(report, "broken"):
        headline = f"may be worse than {current}: more of its answers fail"
    elif reworded := [key for key in _find_keys(report, "wording") if key[0] in unchecked_probes]:
        headline = f"breaks nothing, but is reworded on {len(reworded):,} of {total}, which have no checks"
    elif incomplete_count or not report.probes:
        answer, headline = (
            "unknown",
            f"was not fully compared with {current} on {incomplete_count:,} of {total}",
        )
    elif "better" in directions:
        answer, headline = (
            "safe",
            f"is better than {current}: fewer answers fail, and none says something else",
        )
    else:
        answer, headline = "safe", f"is no worse than {current} on {total}"
    kinds = {change.kind for item in list_findings(report) for change in item.moved if change.level != "pass"}
    if phrases := [phrase for kind, phrase in _USAGE_PHRASES.items() if kind in kinds]:
        headline += "; it " + " and ".join(phrases)
    if incomplete_count and answer != "unknown":
        headline += f"; {incomplete_count:,} could not be measured in full"
    headline = f"{candidate} {headline}"
    return Upgrade(
        current=current, candidate=candidate, answer=answer, headline=headline, tallies=comparisons
    )


def build_upgrade_sections(report: Report, upgrade: Upgrade, *, verbose: bool) -> list[Section]:
    """Return the non-empty sections, with content changes first and wording changes last."""

    def list_rates(direction: str) -> list[Block]:
        return [_build_rate_bullet(item, upgrade) for item in upgrade.tallies if item.direction == direction]

    blocks_by_title: dict[str, list[Block]] = {
        "Facts and tool calls that changed": [*_iter_change_bullets(report, "substance")],
        "Worse": list_rates("worse"),
        "Better": list_rates("better"),
        "Too close to call": list_rates("unsure"),
        "Cost and speed": [build_cost_table(report.sides)] if report.sides else [],
        "Wording": [*_iter_change_bullets(report, "wording")],
    }
    for blocks in blocks_by_title.values():
        if not verbose and (omitted_count := len(blocks) - _MAX_BULLETS) > 0:
            blocks[_MAX_BULLETS:] = [Bullet(f"{omitted_count:,} more.", "-v shows them all.")]
    return [Section(None, title, blocks) for title, blocks in blocks_by_title.items() if blocks]


def select_examples[Finding: (ProbeResult, SuiteFinding)](findings: Sequence[Finding]) -> list[Finding]:
    """Return the incomplete findings, and for each signal with a severe change the first that shows it."""
    examples = []
    seen_signals: set[str] = set()
    for finding in findings:
        changes = list(filter(_is_severe, finding.moved))
        signals = {change.signal for change in changes}
        if (signals - seen_signals and not getattr(finding, "muted_until", None)) or _is_incomplete(finding):
            examples.append(finding.model_copy(update={"moved": changes}))
            seen_signals |= signals
    return examples


def format_upgrade_step(report: Report, upgrade: Upgrade) -> str:
    switch = (
        f"give {upgrade.current} the settings of {upgrade.candidate}, "
        f"and run {format_command('baseline', report.config)}"
    )
    return {
        "safe": f"To switch, {switch}",
        "review": f"Read the changes above. If they are fine, {switch}",
        "unsafe": f"Stay on {upgrade.current}, or fix what broke and compare again.",
        "unknown": "Fix what could not be measured, and compare again.",
    }[upgrade.answer]


def _needs_review(change: SignalChange) -> bool:
    """Return True if `change` is above PASS, or quotes a changed statement at any level."""
    return change.level != "pass" or bool(change.before or change.now)


def _find_keys(
    report: Report, category: SignalCategory, predicate: Callable[[SignalChange], bool] = _needs_review
) -> set[tuple[str, str]]:
    return {
        key
        for finding in list_findings(report)
        if any(change.question == category and predicate(change) for change in finding.moved)
        for key in list_finding_keys(finding, report)
    }


def _is_severe(change: SignalChange) -> bool:
    return change.level == "drift" or (change.level == "warn" and change.question in ("broken", "substance"))


def _is_incomplete(finding: ProbeResult | SuiteFinding) -> bool:
    """Return True for ERROR, or for a level above PASS that no signal explains, as with failed calls."""
    return finding.level == "error" or (
        finding.level != "pass" and all(change.level == "pass" for change in finding.moved)
    )


def _build_rate_bullet(rates: FailureRateComparison, upgrade: Upgrade) -> Bullet:
    return Bullet(
        to_single_line(f"Answers that {rates.what}", _MAX_LINE_CHARS),
        f"{rates.before:,} of {rates.before_total:,} on {upgrade.current}, "
        f"{rates.now:,} of {rates.now_total:,} on {upgrade.candidate}: {format_list(rates.probes, limit=3)}.",
    )


def _iter_change_bullets(report: Report, category: SignalCategory) -> Iterator[Bullet]:
    """Yield one bullet per distinct change in `category`: statements first, then by ascending probe count."""
    report = exclude_muted(report)
    probes: dict[tuple[str | None, str | None, str | None], list[str]] = defaultdict(list)
    examples: dict[tuple[str | None, str | None, str | None], SignalChange] = {}
    for finding in list_findings(report):
        for change in finding.moved:
            if change.question == category and _needs_review(change):
                key = (change.summary, change.before, change.now)
                probes[key] += [probe for probe, _ in list_finding_keys(finding, report)]
                examples.setdefault(key, change)
    for key in sorted(probes, key=lambda key: (not any(key[1:]), len(probes[key]))):
        names, bullet = list(dict.fromkeys(probes[key])), build_change_bullet(examples[key])
        others = [Fact("also in", format_list(names[1:], limit=3))] if names[1:] else []
        prefix = f"{names[0]}: " if names else ""
        yield replace(bullet, sentence=prefix + bullet.sentence, quotes=[*bullet.quotes, *others])


def build_cost_table(columns: Sequence[CostColumn]) -> Table:
    """A metric that is None in every column gets no row."""

    def build_row(
        name: str, values: list[float | None], format_value: Callable[[float, CostColumn], str]
    ) -> list[str]:
        if all(value is None for value in values):
            return []
        cells = [
            "unknown" if value is None else format_value(value, column)
            for value, column in zip(values, columns, strict=True)
        ]
        return [name, *cells, _format_percent_change(values[0], values[-1])]

    models = [format_list(column.model_ids, limit=2) for column in columns]
    rows = [
        ["model", *(names or "not reported" for names in models), ""] if any(models) else [],
        ["answers", *(f"{column.samples:,}" for column in columns), ""],
        build_row(
            "latency", [column.latency_s for column in columns], lambda value, _: f"{format_number(value)} s"
        ),
        build_row(
            "output tokens",
            [column.completion_tokens for column in columns],
            lambda value, _: format_number(value),
        ),
        build_row(
            "cost per call",
            [column.cost_per_call_usd for column in columns],
            lambda value, column: format_dollars(value, estimated=column.cost_estimated),
        ),
    ]
    return Table(["", *(column.name for column in columns), "change"], list(filter(None, rows)))


def _format_percent_change(baseline: float | None, current: float | None) -> str:
    if not baseline or current is None:
        return ""
    percent = round(100 * (current / baseline - 1))
    return f"{percent:+,}%" if percent else "none"
