"""Computes the origin of each finding: its onset, and its cause with the evidence.

If several causes are possible, the origin suggests a test that distinguishes them.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

from stillsane.attribution.onset import BEHAVIOUR_KINDS, Onset, find_onset
from stillsane.config.schema.target import ModelTarget
from stillsane.core.findings import list_finding_keys, list_findings
from stillsane.core.formatting import format_list, format_timestamp
from stillsane.core.report import CauseComponent, Origin, ProbeResult, Report, SignalChange, SuiteFinding
from stillsane.core.sample import PROMPT_TOKEN_TOLERANCE, Sample
from stillsane.core.target_types import MODEL_TYPES
from stillsane.detection.features import FeatureTable, audit_baseline
from stillsane.store.baseline_lookup import BaselineLookup
from stillsane.store.history import ProbeTargetKey, RunMetadata, compute_sources_digest
from stillsane.store.recorder import SamplesByKey, SeriesReader

SAME_REQUEST = "the request is identical to the baseline's, so the change is behind that endpoint"
NEW_HOST = "a variable in `base_url` now leads to another host than it did at the baseline"

_MAX_IGNORED_NOVEL_RATE = 0.1
_IDENTITY_LABELS = {
    "model_id": "the reported model",
    "gateway": "the gateway's route",
    "fingerprint": "the fingerprint",
}
_ADD_CONTROL = "To settle it next time, add the model API that the app calls as a second target."
_CHECK_SETTINGS = "To settle it, see whether a setting of the app, or a gateway's fallback, chose that model."
_TRY_OLD_COMMIT = "To settle it, deploy the last clean commit and check again."
_RESTORE_DATA = "To settle it, restore the data or the tool, and check again."
# As in `gpt-4o-2024-08-06`, `claude-haiku-4-5@20251001`, `gemini-2.0-flash-001` and `llama3:latest`.
_SNAPSHOT_SUFFIX = re.compile(r"[-@:](\d{4}-\d\d-\d\d|\d{3,8}|latest)(-v\d+(:\d+)?)?$")

# One probe's baseline samples and current samples.
type SamplePair = tuple[Sequence[Sample], Sequence[Sample]]

# The origins of open findings, by probe and baseline version. They persist if history is lost.
type KnownOrigins = Mapping[tuple[ProbeTargetKey, int | None], Origin]


@dataclass(frozen=True)
class ControlTarget:
    """A model API in the same config, which shows the model's behaviour without the app."""

    target: str
    model: str | None
    # None if the control target has no finding.
    changed_since: datetime | None


class _Attribution(NamedTuple):
    side: CauseComponent
    reason: str | None = None
    would_settle: str | None = None


class AttributionEvidence:
    """The metadata changes between the last clean run and the first run with the finding."""

    def __init__(
        self,
        onset: Onset,
        lookup: BaselineLookup,
        changes: Sequence[SignalChange],
        sample_pairs: Sequence[SamplePair],
        controls: Sequence[ControlTarget],
        *,
        has_new_host: bool,
    ) -> None:
        """`changes` are those of the current run. `sample_pairs` covers every probe of the finding."""
        assert lookup.baseline
        self.onset, self.pair, self.baseline = onset, lookup.pair, lookup.baseline
        self.sample_pairs, self.has_new_host = sample_pairs, has_new_host
        self.changes = [change for change in changes if change.level != "pass"]
        self.kinds = {change.kind for change in self.changes}
        clean = onset.last_clean
        self.before = clean.metadata if clean else RunMetadata.from_samples(self.baseline.samples)
        self.after = onset.since.metadata
        self.onset_signals = onset.since.alarming_signals
        if onset.since is onset.alarms[-1]:
            self.onset_signals |= {change.signal for change in self.changes}
        # An identity that had already changed in the last clean run does not explain the finding.
        clean_changes = clean.moved if clean else ()
        self.earlier_identity = [
            change.signal for change in clean_changes if change.signal in _IDENTITY_LABELS
        ]
        self.changed_identity = [
            signal
            for signal in _IDENTITY_LABELS
            if signal in self.onset_signals
            and (signal not in self.earlier_identity or len(set(self.get_values(signal))) > 1)
        ]
        # If the app reports its model, only that model is a control.
        self.controls = [
            control for control in controls if _can_be_same_model(control.model, self.before.model_id)
        ]

    def get_values(self, signal: str) -> tuple[str | None, str | None]:
        return getattr(self.before, signal), getattr(self.after, signal)

    @cached_property
    def prompt_token_change(self) -> str | None:
        before, after = self.before.prompt_tokens, self.after.prompt_tokens
        counts = [
            sample.prompt_tokens for sample in self.baseline.samples if sample.prompt_tokens is not None
        ]
        if not (before and after and counts):
            return None
        tolerance = max(max(counts) - min(counts), PROMPT_TOKEN_TOLERANCE)
        return (
            f"the prompt went from {before:,} to {after:,} tokens"
            if abs(after - before) > tolerance
            else None
        )

    @cached_property
    def data_change(self) -> str | None:
        if "failed_tool" in self.onset_signals | {change.signal for change in self.changes}:
            return "a tool that the agent called failed"
        baseline_digests = set(map(compute_sources_digest, self.baseline.samples))
        before, current = self.before.sources_digest, self.onset.alarms[-1].metadata.sources_digest
        is_replaced = len(baseline_digests) == 1 and before and current and before != current
        if "sources" in self.onset_signals or is_replaced:
            return "the retrieved sources changed"
        return _describe_novel_retrievals(self.sample_pairs) if self.kinds & BEHAVIOUR_KINDS else None


def _describe_novel_retrievals(sample_pairs: Sequence[SamplePair]) -> str | None:
    """Count the samples with a source set that their baseline lacks. Return None if chance explains them.

    The fraction of baseline samples with a unique set estimates the chance rate (Good-Turing).
    The count must exceed twice the expected count.
    """
    novel_count, sample_count, expected_count = 0, 0, 0.0
    for baseline_samples, samples in sample_pairs:
        counts = Counter(filter(None, map(compute_sources_digest, baseline_samples)))
        if counts:
            digests = filter(None, map(compute_sources_digest, samples))
            novel_count += sum(digest not in counts for digest in digests)
            sample_count += len(samples)
            expected_count += len(samples) * list(counts.values()).count(1) / counts.total()
    if novel_count <= max(2 * expected_count, _MAX_IGNORED_NOVEL_RATE * sample_count, 1):
        return None
    return f"{novel_count:,} of {sample_count:,} answers have other sources than any in the baseline"


def list_control_targets(
    report: Report, origins: Sequence[Origin | None], lookups: Sequence[BaselineLookup]
) -> list[ControlTarget]:
    """Return the model APIs whose answers were compared. `origins` parallels `list_findings(report)`."""
    targets = {lookup.pair.target.name: lookup.pair.target for lookup in lookups}
    measured = {check.target for check in report.models if check.changed or check.compares_answers}
    measured |= {
        result.target
        for result in report.probes
        if not result.is_model_check and not result.edits and result.level != "error"
    }
    onsets = [
        (finding.target, origin.since)
        for finding, origin in zip(list_findings(report), origins, strict=True)
        if origin
        and origin.side == "endpoint"
        and any(change.kind != "latency" and change.level != "pass" for change in finding.moved)
    ]
    return [
        ControlTarget(
            name, target.model, min((at for changed, at in onsets if changed == name), default=None)
        )
        for name, target in targets.items()
        if isinstance(target, ModelTarget) and name in measured and MODEL_TYPES[target.type].generates_text
    ]


def attribute_cause(origin: Origin, evidence: AttributionEvidence) -> Origin:
    is_model = isinstance(evidence.pair.target, ModelTarget)
    side, reason, would_settle = _attribute_new_check(evidence) or (
        _attribute_model_change(evidence) if is_model else _attribute_app_change(evidence)
    )
    facts = [
        *_describe_changed_identity(evidence),
        evidence.data_change,
        evidence.prompt_token_change,
        reason,
    ]
    if side not in ("endpoint", "config"):
        facts += [_describe_commits(evidence.onset), *_describe_unchanged_identity(evidence)]
    return attribute(origin, side, [*filter(None, facts), *_describe_timing(evidence)], would_settle)


def attribute_edit(report: Report, lookup: BaselineLookup) -> Origin:
    """Return the origin of a finding on a probe whose request differs from its baseline's."""
    assert report.started_at and report.run_id
    origin = Origin(since=report.started_at, since_run_id=report.run_id)
    edited = f"{format_list([f'`{edit.field}`' for edit in lookup.edits])} changed since the baseline"
    if any(check.changed and check.target == lookup.pair.target.name for check in report.models):
        would_settle = "To tell the two apart, run the check without the edit."
        return attribute(origin, "unknown", [edited, "the model changed too"], would_settle)
    return attribute(origin, "config", [edited])


def attribute(
    origin: Origin, side: CauseComponent, evidence: list[str], would_settle: str | None = None
) -> Origin:
    """Return a copy of `origin` with its cause set."""
    cause = "provider" if side == "endpoint" else "unknown" if side == "unknown" else "your_side"
    return origin.model_copy(
        update={"cause": cause, "side": side, "evidence": evidence, "would_settle": would_settle}
    )


def _attribute_new_check(evidence: AttributionEvidence) -> _Attribution | None:
    """A baseline that fails a hard check is never saved, so such a check was added after the capture."""
    if evidence.kinds == {"contract"} and evidence.pair.probe.checks:
        for violation in audit_baseline(FeatureTable(evidence.pair.probe, evidence.baseline.samples, None)):
            if violation.hard:
                reason = f"the check {violation.check} fails on the baseline's own answers too"
                return _Attribution("config", reason)
    return None


def _attribute_model_change(evidence: AttributionEvidence) -> _Attribution:
    """stillsane builds the whole request to a model API, so no app code can be the cause."""
    if evidence.has_new_host:
        return _Attribution("config", NEW_HOST)
    if evidence.kinds == {"latency"}:
        would_settle = "To rule out your network, run the check from another machine."
        return _Attribution("endpoint", "the request is identical, and only its speed changed", would_settle)
    return _Attribution("endpoint", SAME_REQUEST)


def _attribute_app_change(evidence: AttributionEvidence) -> _Attribution:
    onset, controls, identity = evidence.onset, evidence.controls, evidence.changed_identity
    last_clean_at = onset.last_clean.at if onset.last_clean else evidence.baseline.captured_at
    for control in controls:
        if control.changed_since and last_clean_at < control.changed_since <= onset.since.at:
            reason = f"the model behind {control.target}, called without the app, changed at the same time"
            if evidence.data_change:
                return _Attribution("unknown", reason, _RESTORE_DATA)
            return _Attribution("endpoint", reason)
    if evidence.data_change and not identity:
        return _Attribution("data")
    # A new route or fingerprint for the same model can affect the app and not the control.
    is_rerouted = identity and "model_id" not in identity
    if controls and not is_rerouted and not any(control.changed_since for control in controls):
        names = format_list([control.target for control in controls])
        reason = f"the model behind {names}, called without the app, is unchanged"
        return _Attribution("code" if onset.has_new_commits else "app", reason)
    return _attribute_without_control(evidence)


def _attribute_without_control(evidence: AttributionEvidence) -> _Attribution:
    has_new_commits, identity = evidence.onset.has_new_commits, evidence.changed_identity
    would_settle = _TRY_OLD_COMMIT if has_new_commits or evidence.controls else _ADD_CONTROL
    if identity:
        # A commit can select another model, but cannot change the fingerprint of the same model.
        if evidence.data_change or (has_new_commits and identity != ["fingerprint"]):
            return _Attribution("unknown", would_settle=would_settle)
        if not _can_be_same_model(*evidence.get_values("model_id")):
            return _Attribution("unknown", would_settle=_CHECK_SETTINGS)
        return _Attribution("endpoint")
    # New commits alone are weak evidence: they are frequent, and a model can change under the same id.
    is_code = has_new_commits and evidence.prompt_token_change
    return _Attribution("code" if is_code else "unknown", would_settle=would_settle)


def _can_be_same_model(*model_ids: str | None) -> bool:
    """Return True if the ids differ at most in a gateway prefix and a snapshot suffix."""
    return len({_SNAPSHOT_SUFFIX.sub("", name.lower().rpartition("/")[2]) for name in model_ids if name}) <= 1


def _describe_changed_identity(evidence: AttributionEvidence) -> Iterator[str]:
    for signal in evidence.changed_identity:
        before, after = evidence.get_values(signal)
        baseline_values = {getattr(sample, signal) for sample in evidence.baseline.samples}
        # If the baseline has several values, a run's mode does not identify the new one.
        is_replaced = before != after and len(baseline_values) == 1
        extent = f"from {before} to {after}" if is_replaced else "for some answers"
        yield f"{_IDENTITY_LABELS[signal]} changed {extent}"


def _describe_unchanged_identity(evidence: AttributionEvidence) -> Iterator[str]:
    if evidence.changed_identity or evidence.data_change or evidence.controls:
        return
    for signal in evidence.earlier_identity:
        yield f"{_IDENTITY_LABELS[signal]} had already changed by the last clean run"
    before, after = evidence.get_values("model_id")
    if not after:
        yield "the target reports no model, so a swap by the provider cannot be ruled out"
    elif before == after and not evidence.earlier_identity:
        yield f"the reported model is still {after}, though a model can change under its name"


def _describe_commits(onset: Onset) -> str | None:
    if onset.has_new_commits is None:
        return None
    if onset.has_new_commits and onset.last_clean:
        commit_range = f"{onset.last_clean.commit:.7}..{onset.since.commit:.7}"
        return f"commits landed after the last clean run ({commit_range})"
    return "no commit landed between the last clean run and the first bad one"


def _describe_timing(evidence: AttributionEvidence) -> Iterator[str]:
    alarms, since = evidence.onset.alarms, evidence.onset.since
    if alarms[0] is not since:
        yield f"the first warning was on {format_timestamp(alarms[0].at)}"
    # Two changes can start in different runs. The attribution applies to the first.
    for noun, kinds in (("identity", {"identity"}), ("the answers", BEHAVIOUR_KINDS)):
        records = [
            record
            for record in alarms
            if any(change.kind in kinds and change.level != "pass" for change in record.moved)
        ]
        if records and records[-1] is alarms[-1] and records[0].at > since.at:
            timestamp = format_timestamp(records[0].at)
            yield f"a change in {noun} came later, on {timestamp}, and may have another cause"
    if not evidence.onset.last_clean:
        timestamp = format_timestamp(evidence.baseline.captured_at)
        yield f"with no clean run on record, it may date from any time after the baseline of {timestamp}"


def find_origins(
    report: Report,
    lookups: Sequence[BaselineLookup],
    samples: SamplesByKey,
    repository_url: str | None,
    known_origins: KnownOrigins,
    read_series: SeriesReader,
) -> list[Origin | None]:
    """Return one item for each of `list_findings(report)`. An origin that a finding already has is kept."""
    findings = list_findings(report)
    origins = [finding.origin for finding in findings]
    lookups_by_key = {lookup.pair.key: lookup for lookup in lookups if lookup.baseline}
    baselines = {lookup.pair.key: lookup.baseline for lookup in lookups if lookup.baseline}
    pending = [
        (index, finding, lookup)
        for index, finding in enumerate(findings)
        if not finding.origin
        and any(change.level != "pass" for change in finding.moved)
        and (lookup := _select_lookup(finding, lookups_by_key))
    ]
    redirected_targets = {check.target for check in report.models if check.new_host}
    # Model APIs first, because their origins are evidence about the apps.
    for is_model_pass in (True, False):
        controls = list_control_targets(report, origins, lookups)
        for index, finding, lookup in pending:
            if isinstance(lookup.pair.target, ModelTarget) != is_model_pass:
                continue
            if lookup.edits:
                origins[index] = attribute_edit(report, lookup)
                continue
            key = lookup.pair.key
            suite_changes = [
                change
                for other in report.suite
                if other is not finding and other.target == finding.target and key[0] in other.probes
                for change in other.moved
            ]
            sample_pairs = [
                (baselines[probe_key].samples, samples.get(probe_key, ()))
                for probe_key in list_finding_keys(finding, report)
                if probe_key in baselines
            ]
            onset = find_onset(read_series(key), is_suite_finding=isinstance(finding, SuiteFinding))
            evidence = AttributionEvidence(
                onset,
                lookup,
                [*finding.moved, *suite_changes],
                sample_pairs,
                controls,
                has_new_host=finding.target in redirected_targets,
            )
            origins[index] = attribute_cause(onset.to_origin(repository_url), evidence)
    return [_select_origin(*pair, known_origins) for pair in zip(findings, origins, strict=True)]


def _select_lookup(
    finding: ProbeResult | SuiteFinding, lookups: Mapping[ProbeTargetKey, BaselineLookup]
) -> BaselineLookup | None:
    """Return the lookup of the probe that represents `finding`."""
    probes = finding.probes if isinstance(finding, SuiteFinding) else [finding.probe]
    if probes:
        return lookups.get((probes[0], finding.target))
    return next((lookup for key, lookup in lookups.items() if key[1] == finding.target), None)


def _select_origin(
    finding: ProbeResult | SuiteFinding, origin: Origin | None, known_origins: KnownOrigins
) -> Origin | None:
    """Prefer an earlier known origin if history has no clean run, as after the loss of a cache."""
    if isinstance(finding, SuiteFinding) or origin is None or origin.last_clean:
        return origin
    known_origin = known_origins.get(((finding.probe, finding.target), finding.baseline_version))
    return known_origin if known_origin and known_origin.since < origin.since else origin
