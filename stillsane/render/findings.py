"""Writes the sentences of detection's findings, and builds the report's results from them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from math import sqrt
from typing import Any, NamedTuple

from sentencex import segment

from stillsane.config.schema.probe import Probe
from stillsane.core.formatting import format_sentence, truncate_text
from stillsane.core.report import Answer, ProbeResult, SignalChange, SuiteFinding
from stillsane.core.sample import Sample
from stillsane.detection import results
from stillsane.detection.features import TIMEOUT_SUFFIX, FeatureTable
from stillsane.detection.rate_tests import MIN_VIOLATION_DATES
from stillsane.detection.results import DetectionInput, DetectionResult, Finding, ProbeVerdict, TargetVerdict
from stillsane.signals.signal import Evidence, FeatureChange, NumericSignal, Signal
from stillsane.signals.statements import ANY_NEW_STATEMENT
from stillsane.signals.tokenizer import tokenize_text
from stillsane.stats.proportions import Proportion, sum_proportions

MAX_LABELS = 3
MAX_LABEL_LENGTH, MAX_QUOTE_LENGTH = 100, 240
# A sentence of an answer is marked if the cosine similarity of its terms to a quote's is at least this.
MIN_MARK_SIMILARITY = 0.4
FIX_TIMEOUT = "Simplify the pattern: nested repetition, as in `(a+)+`, can take exponential time"

_STATEMENT_SUMMARIES = {
    "lost": "A statement is missing",
    "added": "A new statement appears",
    "reversed": "A statement was reversed",
    "altered": "A statement was altered",
    "swapped": "Two words of a statement are the other way round",
}


class Results(NamedTuple):
    probes: list[ProbeResult]
    suite: list[SuiteFinding]
    notes: list[str]


class _FindingText(NamedTuple):
    summary: str
    evidence: str
    # The part of `evidence` that contains no model output.
    counts: str = ""
    # Additional `SignalChange` fields. They override the defaults for `headline` and `evidence`.
    fields: dict[str, Any] = {}  # noqa: RUF012
    advice: str = ""


class _Context(NamedTuple):
    """The detection inputs and example samples of a finding."""

    subjects: Sequence[DetectionInput]
    # A baseline sample and a current one that show the change.
    examples: tuple[Sample, Sample] | None

    @property
    def is_extended(self) -> bool:
        """Whether a baseline has several captures. Detection then tests against the highest rate of any."""
        return any(sample.capture_index for subject in self.subjects for sample in subject.baseline[-1:])


def build_results(detection: DetectionResult) -> Results:
    notes = [
        f"{name} reports no model id, so a model swap can only show in its answers."
        for name in detection.anonymous_targets
    ]
    broken_checks: dict[tuple[str, str], list[str]] = {}
    for verdict in detection.targets:
        for probe_id in verdict.probe_ids:
            broken_checks.setdefault((probe_id, verdict.target), []).extend(
                _list_broken_checks(verdict.findings)
            )
    probes = [
        _build_probe_result(
            verdict, broken_checks.get((verdict.subject.probe.id, verdict.subject.target.name), [])
        )
        for verdict in detection.probes
    ]
    subjects = [verdict.subject for verdict in detection.probes if verdict.sample_count]
    return Results(probes, [_build_suite_finding(verdict, subjects) for verdict in detection.targets], notes)


def to_answer(sample: Sample) -> Answer:
    calls = [f"{call.name}({call.arguments})" for call in sample.tool_calls]
    return Answer(
        text=sample.text, tool_calls=calls, sources=None if sample.sources is None else [*sample.sources]
    )


def format_question(probe: Probe) -> str | None:
    """Return the probe's last user message on one line."""
    messages = (turn.content for turn in reversed(probe.turns) if turn.role == "user")
    return truncate_text(" ".join((probe.prompt or next(messages, "")).split()), MAX_LABEL_LENGTH) or None


def _build_change(finding: Finding, context: _Context) -> SignalChange:
    signal, text = finding.signal, _describe_finding(finding, context)
    public_evidence = text.counts if signal.includes_model_output else text.evidence
    lines = {"headline": format_sentence(text.summary), "evidence": format_sentence(text.evidence)}
    return SignalChange(
        **lines | text.fields | {"signal": signal.name},
        kind=signal.kind,
        question=signal.category,
        level=finding.level,
        summary=text.summary,
        detail=". ".join(filter(None, [f"{text.summary}: {text.evidence}", text.advice])),
        advice=text.advice or None,
        unquoted_detail=f"{text.summary}: {public_evidence}".removesuffix(": "),
    )


def _build_findings(findings: Sequence[Finding], context: _Context) -> dict[str, Any]:
    """Return the fields `moved`, `before` and `now`, which probe results and suite findings share."""
    changes_by_subject: dict[object, SignalChange] = {}
    for change in (_build_change(finding, context) for finding in findings):
        # Deduplicate changes that quote the same pair of statements.
        subject = (change.before, change.now) if change.before and change.now else len(changes_by_subject)
        changes_by_subject.setdefault(subject, change)
    changes = list(changes_by_subject.values())
    if not context.examples:
        return {"moved": changes}
    answers = list(map(to_answer, context.examples))
    if quotes := [(change.before, change.now) for change in changes if change.before or change.now]:
        for answer, side_quotes in zip(answers, zip(*quotes, strict=True), strict=True):
            answer.marked = _find_sentences(answer.text, list(filter(None, side_quotes)))
    return {"moved": changes, "before": answers[0], "now": answers[1]}


def _find_sentences(text: str, quotes: Sequence[str]) -> list[str]:
    """Return the sentence of `text` that is most similar to each quote, which may be worded differently."""
    sentences = [part.strip() for line in text.splitlines() if quotes for part in segment("en", line)]
    terms = {sentence: _list_terms(sentence) for sentence in sentences}
    matches = []
    for quote_terms in map(_list_terms, quotes):
        similarities = {
            sentence: len(quote_terms & own_terms) / sqrt(len(quote_terms) * len(own_terms) or 1)
            for sentence, own_terms in terms.items()
        }
        if max(similarities.values(), default=0) >= MIN_MARK_SIMILARITY:
            matches.append(max(similarities, key=similarities.__getitem__))
    return matches


def _list_terms(text: str) -> set[str | float]:
    tokenized = tokenize_text(text)
    return {*tokenized.terms, *(number.value for item in tokenized.statements for number in item.quantities)}


def _build_probe_result(verdict: ProbeVerdict, broken_checks: list[str]) -> ProbeResult:
    probe, baseline_size = verdict.subject.probe, len(verdict.subject.baseline)
    notes = {
        "too_few_samples": f"With {baseline_size} baseline answers, the samples are too few for a change in "
        "this probe's answers to reach DRIFT by itself.",
        "inconclusive": "These few answers cannot tell that from chance, so it is no warning.",
        "uncorroborated_wording": "Wording by itself is a warning. It becomes DRIFT if other probes or the "
        f"model change too, or if the answers use other terms for {MIN_VIOLATION_DATES} days.",
    }
    return ProbeResult(
        probe=probe.id,
        target=verdict.subject.target.name,
        question=format_question(probe),
        level=verdict.level,
        **_build_findings(verdict.findings, _Context([verdict.subject], verdict.examples)),
        broken_checks=list(dict.fromkeys([*_list_broken_checks(verdict.findings), *broken_checks])),
        notes=[notes[note] for note in verdict.notes],
        baseline_samples=baseline_size,
        samples=verdict.sample_count,
        p_value=verdict.p_value,
        drift_p_value=verdict.alpha,
        effect=verdict.effect,
        settled=verdict.is_confirmed_unchanged,
        readings=list(verdict.readings),
        memory=verdict.state,
    )


def _build_suite_finding(verdict: TargetVerdict, subjects: Sequence[DetectionInput]) -> SuiteFinding:
    context = _Context([item for item in subjects if item.target.name == verdict.target], verdict.examples)
    return SuiteFinding(
        target=verdict.target,
        level=verdict.level,
        probes=list(verdict.probe_ids),
        p_value=verdict.p_value,
        **_build_findings(verdict.findings, context),
    )


def _list_broken_checks(findings: Sequence[Finding]) -> list[str]:
    return [
        evidence.check
        for _, level, evidence in findings
        if level == "drift" and isinstance(evidence, results.RateEvidence) and evidence.check
    ]


def _describe_finding(finding: Finding, context: _Context) -> _FindingText:
    signal, summary = finding.signal, finding.signal.summary_template
    match finding.evidence:
        case results.RateEvidence() as evidence:
            return _describe_defect(finding, evidence, context)
        case results.ExpectationEvidence(evidence, recent, is_volatile):
            if context.is_extended:
                evidence = _restore_baseline_counts(evidence, len(context.subjects[0].baseline))
            is_unspecific = evidence.changes[0].feature == ANY_NEW_STATEMENT
            lead = "this or another new statement" if is_unspecific else "also"
            text = _describe_expectation(signal, evidence, _format_recent(recent, lead))
            return text._replace(advice=_format_ignore_advice(evidence, context) if is_volatile else "")
        case results.MetricEvidence() as evidence:
            return _describe_metric(signal, evidence)
        case results.IdentityEvidence(baseline, current):
            identities = _format_identities(Counter(baseline), Counter(current))
            return _FindingText(summary, identities, fields=_join_lines(summary, identities))
        case results.WordingEvidence(separation, overlaps):
            counts = f"about {separation:.0%} of the answers can be told from the baseline's"
            if overlaps:
                counts = (
                    f"two answers shared {overlaps[0]:.0%} of their phrasing before, {overlaps[1]:.0%} now"
                )
            return _FindingText(summary, counts, counts)
        case results.PooledEvidence(probes):
            counts = f"{_format_proportion(probes)} probes have more such answers than chance gives"
            return _FindingText(
                "Some answers are unlike any in the baseline, as when a change reaches part of the traffic",
                counts,
                counts,
            )
        case results.ReplayEvidence(outliers, expected_count):
            counts = (
                f"for {_format_proportion(outliers)} requests, two fresh answers are more like each other "
                f"than like the logged one, where chance gives about {expected_count:.0f}"
            )
            return _FindingText("The target answers differently from the log", counts, counts)
        case results.PassRateEvidence(passing, min_pass_rate):
            return _FindingText(
                summary, f"{_format_proportion(passing)} pass, and `min_pass_rate` is {min_pass_rate:g}"
            )


def _join_lines(summary: str, evidence: str) -> dict[str, Any]:
    """Return `headline` and `evidence`. `evidence` is not capitalised, since it may start with a name."""
    return {"headline": f"{summary}:", "evidence": f"{evidence}."}


def _describe_defect(finding: Finding, evidence: results.RateEvidence, context: _Context) -> _FindingText:
    rate, reference = evidence.current.rate, evidence.reference
    quantifier = (
        "All" if rate == 1 else f"{rate:.0%} of" if finding.level != "pass" and rate >= 0.01 else "Some"
    )
    summary, advice = f"{quantifier} answers {finding.signal.summary_template}", ""
    if evidence.check and evidence.check.endswith(TIMEOUT_SUFFIX):
        check = evidence.check.removesuffix(TIMEOUT_SUFFIX)
        summary = f"The check {check} timed out on {quantifier.lower()} answers"
        advice = FIX_TIMEOUT
    before = f"{_format_proportion(reference)} in the baseline{' and since' * evidence.includes_history}"
    if context.is_extended and reference.hits:
        total = _count_baseline_defects(finding.signal, evidence.check, context.subjects)
        before = f"{_format_proportion(total)} in the baseline"
        before += f", whose worst capture allows {reference.rate:.0%}" * (reference.rate > total.rate)
    counts = f"{_format_proportion(evidence.current)} now, against {before}"
    quote = f", such as “{truncate_text(evidence.quote, MAX_LABEL_LENGTH)}”" if evidence.quote else ""
    recent = _format_recent(evidence.recent)
    fields = {"observed": rate, "baseline": reference.rate}
    return _FindingText(summary, counts + quote + recent, counts + recent, fields, advice)


def _count_baseline_defects(
    signal: Signal, check: str | None, subjects: Sequence[DetectionInput]
) -> Proportion:
    tables = (FeatureTable(subject.probe, subject.baseline, None) for subject in subjects)
    return sum_proportions(
        Proportion(
            sum(
                mask.bit_count()
                for feature, mask in table.defect_masks.items()
                if feature.signal == signal.name and check in (None, feature.subject)
            ),
            table.baseline_size,
        )
        for table in tables
        if not check or check.removesuffix(TIMEOUT_SUFFIX) in table.checks
    )


def _restore_baseline_counts(evidence: Evidence, baseline_size: int) -> Evidence:
    """Replace each change's `baseline`, which is scaled to one capture's rate, with the count over all."""
    changes = []
    for change in evidence.changes:
        hits, size = (change.mask % (1 << baseline_size)).bit_count(), change.baseline.size
        changes.append(change._replace(baseline=Proportion(min(hits, size), size)) if change.mask else change)
    return replace(evidence, changes=changes)


def _describe_expectation(signal: Signal, evidence: Evidence, recent: str) -> _FindingText:
    """`recent` is the clause on earlier runs, or empty."""
    change = evidence.changes[0]
    violations = change.current if change.is_gain else change.current.invert()
    fields: dict[str, Any] = {"observed": change.current.rate, "baseline": change.baseline.rate}
    counts = f"in {_format_proportion(violations)} answers"
    if evidence.form == "presence":
        summary, detail = _select_summary(signal, change), _format_changes(evidence) + recent
        fields |= _join_lines(summary, detail)
        if signal.name == "tool_order":
            fields |= {"headline": f"{_format_order(evidence)}{recent}.", "evidence": None}
        return _FindingText(summary, detail, f"seen {_format_counts(change)}{recent}", fields)
    if evidence.form == "range":
        assert evidence.medians
        before, after = evidence.medians
        summary = signal.summary_template.format(ratio=_format_ratio(after, before))
        if evidence.labels[0].startswith("the size of "):
            summary = f"A list {'shrank' if after < before else 'grew'}"
        detail = f"{evidence.labels[0]} was typically {before:,.7g} before, {after:,.7g} now"
        detail += f" {counts}" * (violations.rate < 1) + recent
        fields |= _join_lines(summary, detail)
        fields |= {"observed": after, "baseline": before, "quotes_numbers": signal.includes_model_output}
        return _FindingText(summary, detail, f"it left its usual range {counts}{recent}", fields)
    quotes = [quote and truncate_text(quote, MAX_QUOTE_LENGTH) for quote in evidence.quotes]
    parts = [
        counts,
        *(f"{side} “{quote}”" for side, quote in zip(("before", "now"), quotes, strict=True) if quote),
    ]
    has_number = any(item.feature.signal == "key_words" for item in evidence.changes)
    is_altered = evidence.form == "altered"
    summary = (
        "A number in a statement changed"
        if has_number and is_altered
        else _STATEMENT_SUMMARIES[evidence.form]
    )
    terms = _format_changes(evidence)
    fields |= {
        "headline": f"{summary}, {counts}{recent}.",
        # In two sentences that are worded differently, the terms show which difference matters.
        "evidence": f"{terms}." if terms and is_altered else None,
        "before": quotes[0],
        "now": quotes[1],
    }
    return _FindingText(summary, "; ".join(filter(None, [*parts, terms])) + recent, counts + recent, fields)


def _format_order(evidence: Evidence) -> str:
    """Describe the first order that was lost or, if none was, the first new one."""
    change = min(evidence.changes, key=lambda change: change.is_gain)
    first, _, second = change.feature.subject.partition(" before ")
    return (
        f"{first} {'now' if change.is_gain else 'no longer'} comes before {second}: "
        f"{_format_proportion(change.baseline)} before, {_format_proportion(change.current)} now"
    )


def _select_summary(signal: Signal, change: FeatureChange) -> str:
    if change.feature.subject == "any link":
        return "Answers now cite links" if change.is_gain else "Answers no longer cite links"
    return signal.summary_template


def _describe_metric(signal: Signal, evidence: results.MetricEvidence) -> _FindingText:
    measurement, has_risen = evidence.reading, evidence.reading.observed > evidence.reading.baseline
    is_switch = not (measurement.observed and measurement.baseline)
    summary = signal.summary_template.format(
        longer="longer" if has_risen else "shorter",
        more="more" if has_risen else "less",
        grew=(("shrank", "grew"), ("stopped", "began"))[is_switch][has_risen],
        ratio=_format_ratio(measurement.observed, measurement.baseline),
    )
    unit_format = signal.unit_format if isinstance(signal, NumericSignal) else "{:,.0f} characters"
    baseline, observed = unit_format.format(measurement.baseline), unit_format.format(measurement.observed)
    detail = f"typically {baseline} before, {observed} now"
    return _FindingText(
        summary + ", because the prompt cache no longer hits" * evidence.is_cache_miss,
        detail,
        fields=dict(measurement),
    )


def _format_changes(evidence: Evidence) -> str:
    """List what appeared and then what disappeared. Labels with equal counts share a clause."""
    changes = {
        (label, change.is_gain): change
        for label, change in reversed(list(zip(evidence.labels, evidence.changes, strict=True)))
        if label
    }
    ordered = [
        key
        for key in dict.fromkeys(
            zip(evidence.labels, (change.is_gain for change in evidence.changes), strict=True)
        )
        if key[0]
    ]
    clauses: list[str] = []
    for is_gain in (True, False):
        keys = [key for key in ordered if key[1] == is_gain][:MAX_LABELS]
        for _, group in groupby(keys, lambda key: (changes[key].baseline, changes[key].current)):
            members = list(group)
            change, labels = (
                changes[members[0]],
                ", ".join(truncate_text(label, MAX_LABEL_LENGTH) for label, _ in members),
            )
            clauses.append(
                f"{labels} in {change.baseline.hits}, {change.current.hits} now"
                if clauses
                else f"{labels} {_format_counts(change)}"
            )
    return "; ".join(clauses)


def _format_counts(change: FeatureChange) -> str:
    return (
        f"in {_format_proportion(change.baseline)} baseline answers, {_format_proportion(change.current)} now"
    )


def _format_proportion(proportion: Proportion) -> str:
    return f"{proportion.hits:,} of {proportion.size:,}"


def _format_recent(recent: Proportion, lead: str = "also") -> str:
    return f"; {lead} in {_format_proportion(recent)} in the last runs" if recent.hits else ""


def _format_ignore_advice(evidence: Evidence, context: _Context) -> str:
    match evidence.ignore_hint:
        case None:
            return ""
        case ("sources_path", _):
            if path := context.examples and context.examples[1].stable_sources_path:
                return f"The sources keep getting new ids. Set `sources_path: '{path}'`, and recapture"
            return "The sources keep getting new ids. Point `sources_path` at a title or a URL"
        case (key, value):
            quoted_value = "'" + value.replace("'", "''") + "'"
            setting = f"{key}: [{quoted_value}]"
            return f"It keeps changing. If that is expected, add `{setting}` to the probe"


def _format_ratio(after: float, before: float) -> str:
    if after < before:
        return f"{after / before:.0%}"
    return f"{after / before:,.1f} times".replace(".0 ", " ") if after < 1e6 * before else "many times"


def _format_identities(baseline: Counter[str], current: Counter[str]) -> str:
    def format_values(values: Counter[str], total: int) -> str:
        names = [
            value if count == total else f"{value} ({count / total:.0%})"
            for value, count in values.most_common(MAX_LABELS)
        ]
        return ", ".join(names + ["others"] * (len(values) > MAX_LABELS))

    new_values = Counter({value: count for value, count in current.items() if value not in baseline})
    if new_values and len(new_values) < len(current):
        known_values = format_values(current - new_values, current.total())
        return f"{format_values(new_values, current.total())} is new, beside {known_values}"
    return f"from {format_values(baseline, baseline.total())} to {format_values(current, current.total())}"
