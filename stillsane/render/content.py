"""Converts a `Report` to the `Document` that the terminal, Markdown and HTML renderers format."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import get_args

from stillsane.core.findings import exclude_muted
from stillsane.core.formatting import format_count, format_list, format_sentence
from stillsane.core.report import (
    SEVERITY,
    Edit,
    Origin,
    ProbeResult,
    Problem,
    Report,
    SignalCategory,
    SignalChange,
    SuiteFinding,
    select_worst_level,
)
from stillsane.render import sentences
from stillsane.render.document import (
    MAX_SENTENCE_CHARS,
    Bands,
    Block,
    Bullet,
    Document,
    Fact,
    Section,
    TextPair,
    build_change_bullet,
)
from stillsane.render.escaping import to_single_line
from stillsane.render.expectations import build_expectations_section
from stillsane.render.next_steps import build_next_steps
from stillsane.render.upgrade import (
    build_cost_table,
    build_upgrade_sections,
    format_upgrade_step,
    select_examples,
)

_CATEGORIES = get_args(SignalCategory)
_ORIGIN_LABELS = ("Since", "Why", "Commits")
_MAX_CHANGES = 8
_MAX_NOTES = 10
_MAX_SHARED_ITEMS = 3
_MAX_SUMMARY_CHARS = 160
_INDICATIVE_NOTE = "Verdicts are indicative and capped at WARN, because this run allows stale baselines."
_EXCERPTS_OFF_NOTE = (
    "The model's own words are left out. To show them, set `excerpts: true`: "
    "on the Action for its reports, under `alerts` in the config for alerts."
)


def build_document(report: Report, *, verbose: bool = False) -> Document:
    """`verbose` adds every passing probe, every band and the test statistics."""
    if not (upgrade := report.upgrade):
        return _describe_findings(report, verbose)
    update = (
        {} if verbose else {"probes": select_examples(report.probes), "suite": select_examples(report.suite)}
    )
    details = _describe_findings(report.model_copy(update={**update, "sides": []}), verbose)
    return replace(
        details,
        sections=[*build_upgrade_sections(report, upgrade, verbose=verbose), *details.sections],
        next_steps=[format_upgrade_step(report, upgrade)],
    )


def _describe_findings(report: Report, verbose: bool) -> Document:
    identity_groups = _group_identity_changes(report.probes)
    changed, incomplete, passing = [], [], []
    for original in sorted(report.probes, key=_rank_result, reverse=True):
        result = original
        if result.target in identity_groups:
            changes = [change for change in result.moved if change.kind != "identity"]
            result = result.model_copy(update={"moved": changes})
        if (result.moved and not _has_only_background_defects(result)) or (result.edits and not result.error):
            changed.append(result)
        elif result.level == "pass":
            passing.append(result)
        elif result.error or result.notes or not original.moved:
            incomplete.append(result)

    unit = sentences.get_unit(report)
    target_sections = [
        *(_build_identity_section(target, group) for target, group in identity_groups.items()),
        *(_build_suite_section(finding, unit) for finding in report.suite),
    ]
    probe_sections = [_build_probe_section(result, report, verbose) for result in changed]
    sections = [
        *([Section("error", "The run stopped", _describe_problem(report.error))] if report.error else []),
        *(
            probe_sections + target_sections
            if _should_sort_answers_first(report)
            else target_sections + probe_sections
        ),
        *_iter_incomplete_sections(incomplete, report),
    ]
    sections.sort(key=lambda section: SEVERITY[section.level or "pass"], reverse=True)
    sections = list(_deduplicate_origins(sections))
    if passing and sections and not verbose and report.command not in ("baseline", "replay"):
        names = format_list(list(dict.fromkeys(result.probe for result in passing)))
        sections.append(Section("pass", f"{format_count(len(passing), unit)} passed: {names}"))
    if captured := [result for result in report.probes if result.expectations or result.typical_answer]:
        sections.append(build_expectations_section(captured, verbose=verbose))
    if report.sides:
        sections.append(Section(None, "Side by side", [build_cost_table(report.sides)]))
    if verbose:
        sections += [
            replace(_build_probe_section(result, report, True), collapsed=True) for result in passing
        ]
    return Document(
        report.level,
        sentences.format_verdict(report),
        sections,
        _list_notes(report, [] if verbose else passing),
        _format_footer(report),
        build_next_steps(exclude_muted(report)),
    )


def _should_sort_answers_first(report: Report) -> bool:
    """Return True if the user caused the change, so answer changes should precede identity changes."""
    return report.indicative or report.command in ("baseline", "compare", "diff")


def _deduplicate_origins(sections: Iterable[Section]) -> Iterator[Section]:
    """Replace an origin that an earlier section shows with a reference to that section."""
    titles_by_origin: dict[str, str] = {}
    for section in sections:
        origin = [
            block for block in section.blocks if isinstance(block, Fact) and block.label in _ORIGIN_LABELS
        ]
        first_title = titles_by_origin.setdefault(repr(origin), section.title)
        if origin and first_title != section.title:
            start, blocks = section.blocks.index(origin[0]), list(section.blocks)
            blocks[start : start + len(origin)] = [Fact("Since, why", f"as for {first_title}")]
            section = replace(section, blocks=blocks)
        yield section


def _rank_result(result: ProbeResult) -> tuple[int, int, float]:
    level = "pass" if result.muted_until else sentences.get_uncapped_level(result)
    ranks = (_rank_category(change) for change in result.moved if change.level != "pass")
    return SEVERITY[level], -min(ranks, default=len(_CATEGORIES)), (result.effect or 0) * (level != "pass")


def _rank_category(change: SignalChange) -> int:
    return _CATEGORIES.index(change.question or "model")


def _sort_changes(changes: Sequence[SignalChange], *, answers_first: bool = False) -> list[SignalChange]:
    """Sort by descending severity. With `answers_first`, defects and content precede other categories."""

    def rank_change(change: SignalChange) -> tuple[bool, int]:
        is_about_answers = change.level != "pass" and change.question in ("broken", "substance")
        return answers_first and is_about_answers, SEVERITY[change.level]

    return sorted(changes, key=rank_change, reverse=True)


def _has_only_background_defects(result: ProbeResult) -> bool:
    """Return True if `result` passed and all its changes are defects. It is then reported as a note."""
    return result.level == "pass" and all(change.question == "broken" for change in result.moved)


def _group_identity_changes(results: Sequence[ProbeResult]) -> dict[str, list[ProbeResult]]:
    """Return the results with an identity change by target, for targets that have more than one."""
    groups = defaultdict(list)
    for result in results:
        if any(change.kind == "identity" for change in result.moved):
            groups[result.target].append(result)
    return {target: group for target, group in groups.items() if len(group) > 1}


def _build_identity_section(target: str, results: Sequence[ProbeResult]) -> Section:
    all_changes = (change for result in results for change in result.moved if change.kind == "identity")
    changes = _sort_changes(list({(change.signal, change.detail): change for change in all_changes}.values()))
    # Prefer a result with only identity changes: any other result's origin describes its answer change.
    identity_only = (
        result
        for result in results
        if all(change.kind == "identity" or change.level == "pass" for change in result.moved)
    )
    blocks: list[Block] = [
        *_iter_bullets(changes),
        Fact("Seen on", format_list([result.probe for result in results], limit=10)),
        *_describe_origin(next(identity_only, results[0]).origin),
    ]
    level = select_worst_level(change.level for change in changes)
    return Section(level, f"{target}, for several probes", blocks, _format_summary(changes))


def _build_suite_section(finding: SuiteFinding, unit: str) -> Section:
    changes = _sort_changes(finding.moved)
    blocks: list[Block] = [
        *_iter_bullets(changes),
        *_describe_answers(finding),
        *([Fact("Moved most", format_list(finding.probes))] if finding.probes else []),
        *_describe_origin(finding.origin),
    ]
    is_model = sentences.is_model_finding(finding)
    title = f"The model behind {finding.target}" if is_model else f"{finding.target}, across its {unit}s"
    return Section(finding.level, title + _format_uncapped_level(finding), blocks, _format_summary(changes))


def _iter_incomplete_sections(results: Sequence[ProbeResult], report: Report) -> Iterator[Section]:
    """Yield one section for each target and cause, for probes that were not measured in full."""
    groups = defaultdict(list)
    for result in results:
        cause = (result.error.problem, result.error.fix) if result.error else tuple(result.notes)
        groups[result.target, result.level, cause].append(result)
    for (target, level, cause), group in groups.items():
        blocks = _describe_problem(group[0].error) if group[0].error else []
        notes = list(
            dict.fromkeys(note for result in group for note in (*result.notes, *result.quoted_notes))
        )
        blocks += [Fact("Note", note) for note in notes[:_MAX_SHARED_ITEMS]]
        blocks += _describe_edits(edit for result in group for edit in result.edits)[:_MAX_SHARED_ITEMS]
        title = _format_title(group[0], report)
        if len(group) > 1:
            title = f"{format_count(len(group), sentences.get_unit(report))} on {target}"
            blocks.append(Fact("Affected", format_list([result.probe for result in group], limit=10)))
        yield Section(level, title, blocks, "".join(cause[:1]))


def _build_probe_section(result: ProbeResult, report: Report, verbose: bool) -> Section:
    changes = _sort_changes(result.moved, answers_first=_should_sort_answers_first(report))
    blocks: list[Block] = [*_iter_bullets(changes, verbose=verbose)]
    blocks += _describe_problem(result.error) if result.error else []
    blocks += _describe_edits(result.edits)
    if result.edits and not changes and result.samples:
        blocks.append(Fact("Effect", "The edit made no measurable difference to the answers."))
    visible_changes = list(filter(_is_visible_in_answers, changes))
    is_vector = any(change.signal == "vector_angle" for change in changes)
    if not is_vector and (verbose or result.edits or visible_changes):
        is_outside_text = {change.kind == "tools" or change.signal == "sources" for change in visible_changes}
        blocks += _describe_answers(result, includes_text=bool(result.edits) or is_outside_text != {True})
    if result.judge:
        blocks.append(Fact("Judge", to_single_line(result.judge, MAX_SENTENCE_CHARS)))
    blocks += _describe_origin(result.origin)
    if len(result.recent_levels) > 1:
        blocks.append(Fact("Recent runs", sentences.format_recent_runs(result.recent_levels)))
    if verbose and result.samples and result.baseline_samples:
        blocks.append(Fact("Compared", _format_statistics(result)))
    blocks += [Fact("Note", note) for note in (*result.notes, *result.quoted_notes)]
    if verbose and result.readings:
        blocks.append(Bands(result.readings))
    return Section(
        "pass" if result.muted_until else result.level,
        _format_title(result, report),
        blocks,
        _format_summary(changes) or " ".join(result.notes[:1]),
        question=result.question,
    )


def _is_visible_in_answers(change: SignalChange) -> bool:
    """Return True if an answer diff can show `change`. For identity or latency it would show only noise."""
    return change.kind == "content" or (change.level != "pass" and change.kind not in ("identity", "latency"))


def _format_title(result: ProbeResult, report: Report) -> str:
    if report.command == "traffic":
        return result.target
    if result.is_model_check:
        return f"The model behind {result.target}{_format_uncapped_level(result)}"
    muted = result.muted_until and f" (muted until {result.muted_until}; otherwise {result.level.upper()})"
    return f"{result.probe} on {result.target}{muted or _format_uncapped_level(result)}"


def _format_uncapped_level(finding: ProbeResult | SuiteFinding) -> str:
    level = sentences.get_uncapped_level(finding)
    return "" if level == finding.level else f" (would be {level.upper()})"


def _format_summary(changes: Sequence[SignalChange]) -> str:
    summary = format_sentence(changes[0].summary or changes[0].detail) if changes else ""
    return to_single_line(summary, _MAX_SUMMARY_CHARS)


def _iter_bullets(changes: Sequence[SignalChange], *, verbose: bool = False) -> Iterator[Bullet]:
    count = len(changes) if verbose else _MAX_CHANGES
    yield from (build_change_bullet(change, verbose=verbose) for change in changes[:count])
    if omitted := changes[count:]:
        yield Bullet(f"{len(omitted):,} more moved.", format_list([change.signal for change in omitted]))


def _describe_edits(edits: Iterable[Edit]) -> list[TextPair]:
    return list(dict.fromkeys(TextPair(f"Edited {edit.field}", edit.before, edit.now) for edit in edits))


def _describe_answers(finding: ProbeResult | SuiteFinding, *, includes_text: bool = True) -> Iterator[Block]:
    """Yield the baseline and current examples. If `includes_text` is False, omit the answer text diff."""
    before, now = finding.before, finding.now
    if before is None or now is None:
        return
    marked = None if before.marked is None or now.marked is None else (before.marked, now.marked)
    is_quoted_whole = any((change.before, change.now) == (before.text, now.text) for change in finding.moved)
    for label, baseline_text, current_text in (
        ("Answer", before.text, now.text),
        ("Tool calls", "\n".join(before.tool_calls), "\n".join(now.tool_calls)),
        ("Sources", "\n".join(before.sources or ()), "\n".join(now.sources or ())),
    ):
        if baseline_text == current_text:
            if current_text:
                yield Fact(label, f"as before: {to_single_line(current_text, _MAX_SUMMARY_CHARS)}")
        elif label != "Answer":
            yield TextPair(label, baseline_text, current_text, is_list=label == "Sources")
        elif includes_text and not is_quoted_whole:
            yield TextPair("Typical answer", baseline_text, current_text, marked=marked)


def _describe_origin(origin: Origin | None) -> Iterator[Fact]:
    if origin:
        yield Fact("Since", sentences.format_onset(origin))
        yield Fact("Why", sentences.format_cause(origin))
        if url := origin.compare_url:
            yield Fact("Commits", url, is_link=url.startswith(("https://", "http://")))


def _describe_problem(error: Problem) -> list[Block]:
    quote = [Fact("Reply", to_single_line(error.quote, MAX_SENTENCE_CHARS))] if error.quote else []
    return [Fact("Problem", error.problem), *quote, Fact("Fix", error.fix)]


def _format_statistics(result: ProbeResult) -> str:
    version = "" if result.baseline_version is None else f" in baseline v{result.baseline_version}"
    text = f"{format_count(result.samples, 'answer')} against {result.baseline_samples:,}{version}"
    if result.p_value is not None:
        text += f"; p = {result.p_value:.2g}"
    if result.effect is not None:
        text += f"; about {result.effect:.0%} of answers changed"
    return text


def _list_notes(report: Report, omitted_results: Sequence[ProbeResult]) -> list[str]:
    """Return the run's notes, then each distinct note of the results that have no section."""
    probes_by_note = defaultdict(list)
    for result in omitted_results:
        details = (f"{change.detail}. That is too little to fail the run." for change in result.moved)
        for note in (*details, *result.notes, *result.quoted_notes):
            probes_by_note[note].append(result.probe)
    probe_notes = [f"{format_list(names, limit=3)}: {note}" for note, names in probes_by_note.items()]
    if (omitted_count := len(probe_notes) - _MAX_NOTES) > 0:
        probe_notes[_MAX_NOTES:] = [f"{format_count(omitted_count, 'more note')} in the JSON report."]
    has_hidden_text = not report.excerpts and (report.level != "pass" or report.command == "baseline")
    return [
        *([_INDICATIVE_NOTE] if report.indicative and report.level != "pass" else []),
        *(to_single_line(note, MAX_SENTENCE_CHARS) for note in (*dict.fromkeys(report.notes), *probe_notes)),
        *([_EXCERPTS_OFF_NOTE] if has_hidden_text else []),
    ]


def _format_footer(report: Report) -> str:
    fields = {"run": report.run_id, "label": report.label, "commit": report.commit and report.commit[:7]}
    run = ", ".join(f"{name} {value}" for name, value in fields.items() if value)
    usage = (
        [sentences.format_cost_sentence(report), sentences.format_verification(report)]
        if report.calls
        else []
    )
    return " ".join(filter(None, [*usage, run and format_sentence(run)]))
