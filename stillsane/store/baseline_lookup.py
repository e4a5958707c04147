"""Loads each probe's baseline and checks it against the config, before any call is made."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from stillsane.config.project import ProbeTarget, Project, format_command, is_sent_to
from stillsane.config.request import build_request_snapshot, diff_requests
from stillsane.config.schema.probe import Probe
from stillsane.config.secrets import Secrets
from stillsane.core.errors import StillsaneError
from stillsane.core.formatting import format_list
from stillsane.core.hashing import compute_digest
from stillsane.core.packed_samples import pack_samples
from stillsane.core.policy import build_error_result, build_problem
from stillsane.core.report import Edit, ProbeResult, Problem
from stillsane.redaction.masking import REDACTION_MARKER
from stillsane.redaction.secrets import redact_request
from stillsane.store.baselines import Baseline, BaselineStore, CorruptBaselineError, open_baseline_store
from stillsane.store.history import ProbeTargetKey
from stillsane.targets.redaction import redact_sample

_SKIPPED_PROBLEM = Problem(
    problem="No call was made, because another probe's baseline cannot be read.",
    fix="Repair that file, or leave its probe out with `--probe`.",
)
_REDACTED_JSON_FRAGMENT = re.compile(rf"(?:\\u?[0-9a-fA-F]{{0,3}})?{re.escape(REDACTION_MARKER)}")


@dataclass
class BaselineLookup:
    """One probe's latest baseline, and whether it can be used."""

    pair: ProbeTarget
    baseline: Baseline | None = None
    edits: list[Edit] = field(default_factory=list)
    error: Problem | None = None

    @property
    def renamed_from(self) -> ProbeTargetKey | None:
        stored_as = (self.baseline.probe, self.baseline.target) if self.baseline else None
        return stored_as if stored_as != self.pair.key else None

    @property
    def stored_keys(self) -> list[ProbeTargetKey]:
        """The keys under which history may have this probe: the current one, then any old one."""
        return list(filter(None, [self.pair.key, self.renamed_from]))

    def annotate_result(self, result: ProbeResult) -> ProbeResult:
        """Return `result` with the baseline's version, the edits and any rename."""
        version, notes = self.baseline.version if self.baseline else None, list(result.notes)
        if old := self.renamed_from:
            notes.append(f"Compared with the baseline of its old name, {old[0]} on {old[1]}.")
        return result.model_copy(update={"baseline_version": version, "edits": self.edits, "notes": notes})


def look_up_baselines(
    project: Project, secrets: Secrets, pairs: Sequence[ProbeTarget], *, allow_stale: bool = False
) -> list[BaselineLookup]:
    """A missing or stale baseline sets `error` on its own lookup. An unreadable one sets it on all."""
    store = open_baseline_store(project)
    lookups, read_error = [], None
    for pair in pairs:
        try:
            load_error = pair.probe.load_error
            lookups.append(
                BaselineLookup(pair, error=load_error)
                if load_error
                else look_up_baseline(store, pair, secrets)
            )
        except (StillsaneError, OSError) as error:
            read_error = error
            if isinstance(error, CorruptBaselineError):
                fix = f"{error.remedy}, or recapture with {_format_recapture_command(project, [pair])}."
                read_error = StillsaneError(error.problem, fix)
            lookups.append(BaselineLookup(pair, error=build_problem(read_error)))
    if read_error and allow_stale:
        # An error result would be capped at WARN, as if the probes had been measured.
        raise read_error
    _reject_missing_and_stale(project, lookups, allow_stale)
    if read_error:
        for lookup in lookups:
            lookup.error = lookup.error or _SKIPPED_PROBLEM
    return lookups


def _reject_missing_and_stale(project: Project, lookups: Sequence[BaselineLookup], allow_stale: bool) -> None:
    by_target = defaultdict(list)
    for lookup in lookups:
        if not lookup.error and (not lookup.baseline or (lookup.edits and not allow_stale)):
            by_target[lookup.pair.target.name].append(lookup)
    preview = f"see the edit's effect first with {format_command('check --against-stale', project.path)}"
    for rejected in by_target.values():
        command = _format_recapture_command(project, [lookup.pair for lookup in rejected])
        missing = Problem(
            problem="There is no baseline yet.", fix=f"Capture one with {command}, and commit it."
        )
        for lookup in rejected:
            lookup.error = build_stale_problem(lookup.edits, preview, command) if lookup.baseline else missing


def _format_recapture_command(project: Project, pairs: Sequence[ProbeTarget]) -> str:
    """Select only `pairs`, which share a target. Recapturing other probes would approve their drift."""
    config, target = project.config, pairs[0].target
    is_whole_target = len(pairs) == sum(is_sent_to(probe, target) for probe in config.probes)
    return format_command(
        "baseline",
        project.path,
        target=target.name if len(config.targets) > 1 else None,
        probes=() if is_whole_target else [pair.probe.id for pair in pairs],
    )


def merge_results(lookups: Sequence[BaselineLookup], measured: Sequence[ProbeResult]) -> list[ProbeResult]:
    """Return a result for each lookup. `measured` has those of the lookups without `error`, in order."""
    results = iter(measured)
    return [
        lookup.annotate_result(
            build_error_result(lookup.pair.key, lookup.error) if lookup.error else next(results)
        )
        for lookup in lookups
    ]


def look_up_baseline(store: BaselineStore, pair: ProbeTarget, secrets: Secrets) -> BaselineLookup:
    if (stored := store.load_latest(*pair.key)) is None:
        return BaselineLookup(pair)
    baseline = redact_baseline(stored, secrets, pair.probe)
    edits = diff_requests(baseline.request, build_request_snapshot(pair))
    if _has_obsolete_redactions(stored, secrets):
        edits.append(
            Edit(field="redact", before="hid text that it now shows", now=", ".join(secrets.patterns))
        )
    return BaselineLookup(pair, baseline, edits)


def build_stale_problem(
    edits: Sequence[Edit], alternative: str, recapture: str = "`stillsane baseline`"
) -> Problem:
    fields = format_list([f"`{edit.field}`" for edit in edits])
    return Problem(
        problem=f"The baseline is stale: {fields} changed since it was captured.",
        fix=f"Recapture with {recapture}, or {alternative}.",
    )


def redact_baseline(baseline: Baseline, secrets: Secrets, probe: Probe | None = None) -> Baseline:
    """Apply the `redact` patterns added since the capture, which would otherwise cause false drift."""
    added = [
        pattern
        for pattern in secrets.patterns
        if compute_digest(pattern) not in (baseline.redacted_with or ())
    ]
    samples = [
        redact_sample(sample, lambda text: secrets.redact_text(text, added), probe)
        for sample in baseline.samples
    ]
    return replace(baseline, request=redact_request(baseline.request), samples=pack_samples(samples))


def _has_obsolete_redactions(baseline: Baseline, secrets: Secrets) -> bool:
    """Return True if `baseline` has text redacted that the current patterns would leave visible."""
    if baseline.redacted_with is not None and {*baseline.redacted_with} <= {
        *map(compute_digest, secrets.patterns)
    }:
        return False
    redacted_texts = [
        text
        for sample in baseline.samples
        for text in (sample.text, *(call.arguments for call in sample.tool_calls), *(sample.sources or ()))
        if REDACTION_MARKER in text
    ]
    if baseline.redacted_with is not None:
        return bool(redacted_texts)
    # Format 1 redacted JSON as plain text, which could split a number or an escape sequence.
    documents = (text.strip().removeprefix("```json").strip("`") for text in redacted_texts)
    return any(not _is_json(text) and _is_json(_REDACTED_JSON_FRAGMENT.sub("1", text)) for text in documents)


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict | list)
    except ValueError, RecursionError:
        return False
