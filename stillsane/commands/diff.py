"""Compares two stored runs or baseline versions.

It uses no embedding model and no clock, so the same input gives the same bytes on any machine.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from stillsane.commands.history import Selection, find_run
from stillsane.config.project import Project
from stillsane.config.request import diff_requests
from stillsane.config.schema.config import Thresholds
from stillsane.config.schema.probe import Probe
from stillsane.config.schema.target import ModelTarget
from stillsane.config.secrets import Secrets
from stillsane.core.errors import StillsaneError
from stillsane.core.formatting import format_list
from stillsane.core.policy import finish_report
from stillsane.core.report import Report
from stillsane.core.sample import Sample
from stillsane.detection.engine import compare_samples
from stillsane.detection.results import DetectionInput
from stillsane.render.findings import build_results
from stillsane.sampling.budget import CostEstimator
from stillsane.store.baseline_lookup import redact_baseline
from stillsane.store.baselines import Baseline, BaselineStore, open_baseline_store
from stillsane.store.history import ProbeTargetKey
from stillsane.store.queries import filter_keys
from stillsane.targets.redaction import redact_sample

_BASELINE_NAME = re.compile(r"baseline|v([0-9]{1,9})")


@dataclass(frozen=True)
class _StoredSide:
    name: str
    samples: Mapping[ProbeTargetKey, Sequence[Sample]]
    baselines: Mapping[ProbeTargetKey, Baseline] = field(default_factory=dict)


def run_diff(
    selection: Selection,
    before_name: str,
    now_name: str,
    project: Project | None,
    fail_on: Collection[str] = (),
) -> Report:
    """`project` supplies checks, `strategy` and `ignore`. A downloaded state directory comes without one."""
    before, now = _load_side(selection, before_name, project), _load_side(selection, now_name, project)
    estimator = CostEstimator()
    before, now = (
        replace(
            side, samples={key: estimator.reprice_samples(samples) for key, samples in side.samples.items()}
        )
        for side in (before, now)
    )
    all_keys = sorted({*before.samples, *now.samples})
    selected_keys = sorted(filter_keys(all_keys, selection.probes, selection.targets, source="The diff"))
    keys = [key for key in selected_keys if key in before.samples and key in now.samples]
    if not keys:
        raise StillsaneError(
            f"No probe has answers in both {before.name} and {now.name}.",
            "See `stillsane history` for the runs, and the state directory for baseline versions.",
        )

    subjects = list(_iter_subjects(keys, before, project))
    thresholds = project.config.thresholds if project else Thresholds()
    current = [now.samples[key] for key in keys]
    # A clean run stores two answers, which is too few for any test.
    verdicts = build_results(compare_samples(subjects, current, thresholds, None, reports_exact_splits=True))
    results = []
    for key, result in zip(keys, verdicts.probes, strict=True):
        if previous := before.baselines.get(key):
            latest = now.baselines.get(key)
            edits = diff_requests(previous.request, latest.request) if latest else []
            result = result.model_copy(update={"baseline_version": previous.version, "edits": edits})
        results.append(result)

    notes = [f"Before is {before.name}, and now is {now.name}.", *verdicts.notes]
    for side in (before, now):
        if absent := [
            f"{probe} on {target}" for probe, target in selected_keys if (probe, target) not in side.samples
        ]:
            notes.append(f"Left out, with no answers in {side.name}: {format_list(absent)}.")
    return finish_report(results, verdicts.suite, fail_on=fail_on, command="diff", notes=notes)


def _load_side(selection: Selection, name: str, project: Project | None) -> _StoredSide:
    # Both sides are redacted by the current rules, or an older one would differ for that alone.
    secrets = Secrets(project.config if project else None, environ={})
    if not (match := _BASELINE_NAME.fullmatch(name)):
        run = find_run(selection, name)
        redacted = {
            key: [redact_sample(sample, secrets.redact_text) for sample in samples]
            for key, samples in run.samples.items()
        }
        return _StoredSide(f"run {run.report.run_id}", redacted)
    is_own = project and selection.state_dir == project.state_dir
    store = open_baseline_store(project) if project and is_own else BaselineStore(selection.state_dir)
    versions = {key: store.list_versions(*key) for key in store.list_keys()}
    baselines = {
        key: store.load(*key, version)
        for key, stored_versions in versions.items()
        if (version := int(match[1] or stored_versions[-1])) in stored_versions
    }
    description = f"baseline {name}" if match[1] else "the latest baseline"
    if not baselines:
        known = [
            f"v{version}"
            for version in sorted({v for stored_versions in versions.values() for v in stored_versions})
        ]
        fix = f"There is {format_list(known, limit=20)}." if known else "Run `stillsane baseline` first."
        raise selection.build_no_answers_error(f"{selection.state_dir} does not hold {description}.", fix)
    baselines = {key: redact_baseline(baseline, secrets) for key, baseline in baselines.items()}
    return _StoredSide(description, {key: baseline.samples for key, baseline in baselines.items()}, baselines)


def _iter_subjects(
    keys: Sequence[ProbeTargetKey], before: _StoredSide, project: Project | None
) -> Iterator[DetectionInput]:
    probes = {probe.id: probe for probe in project.config.probes} if project else {}
    targets = {target.name: target for target in project.config.targets} if project else {}
    for probe_id, name in keys:
        # Placeholders with default settings. Nothing is sent, so they need no prompt and no URL.
        probe = probes.get(probe_id) or Probe.model_construct(id=probe_id)
        target = targets.get(name) or ModelTarget.model_construct(name=name)
        yield DetectionInput(probe, target, before.samples[probe_id, name])
