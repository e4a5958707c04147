"""`check`: today's answers against the baseline."""

import hashlib
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from stillsane.attribution.causes import KnownOrigins, find_origins
from stillsane.attribution.git import get_head_commit, get_repository_url
from stillsane.commands.costs import reprice_baselines
from stillsane.commands.sampling_session import open_sampling_session
from stillsane.commands.unmatched_paths import find_unseen_tool_calls
from stillsane.config.project import ProbeTarget, Project
from stillsane.config.secrets import Secrets
from stillsane.core.cache import TABLE_CACHE, DiskCache
from stillsane.core.errors import StillsaneError
from stillsane.core.policy import build_error_report, finish_report
from stillsane.core.progress import Progress
from stillsane.core.report import Report
from stillsane.detection.results import DetectionInput
from stillsane.detection.table_store import TableStore
from stillsane.store.baseline_lookup import look_up_baselines, merge_results
from stillsane.store.history import ProbeTargetKey
from stillsane.store.recorder import Recorder, generate_run_id
from stillsane.verification.plan import load_reference, plan_model_checks
from stillsane.verification.verify import ModelVerifier, RunRef

# The code that a cached table depends on. An install from git changes it without changing `__version__`.
_TABLE_PACKAGES = ("core", "detection", "embedding", "signals", "stats")
_TABLE_LIBRARIES = ("numpy", "py-rust-stemmers", "regex", "sentencex")


@dataclass(frozen=True)
class CheckOptions:
    probes: Sequence[str] = ()
    targets: Sequence[str] = ()
    label: str | None = None
    against_stale: bool = False
    fail_on: Collection[str] = ()
    max_calls: int | None = None
    max_cost_usd: float | None = None
    commit: str | None = None
    repository_url: str | None = None
    # Without it, history is read and not written.
    record: bool = True
    # The probes with an open incident, which are sampled until it is confirmed or shown to be over.
    open_incident_keys: Collection[ProbeTargetKey] = ()
    known_origins: KnownOrigins = field(default_factory=dict)


def check_and_alert(
    project: Project,
    secrets: Secrets,
    options: CheckOptions,
    warn: Callable[[str], None],
    progress: Progress | None = None,
) -> Report:
    """The check of the command line and the Python API. The Action tracks its incidents itself."""
    directory = project.path.parent
    options = replace(
        options, commit=get_head_commit(directory), repository_url=get_repository_url(directory)
    )
    if not project.config.alerts.model_fields_set:
        return run_check(project, secrets, options, progress)
    # Imported late, since most runs need neither it nor the channels' libraries.
    from stillsane.alerts.dispatch import dispatch_alerts, load_open_keys

    def send_alerts(report: Report) -> None:
        for warning in dispatch_alerts(project, secrets, report) if options.record else ():
            warn(warning)

    options = replace(options, open_incident_keys=load_open_keys(project, options.label))
    try:
        report = run_check(project, secrets, options, progress)
    except Exception as error:
        # A run that fails must still alert, or an outage would go unnoticed.
        send_alerts(build_error_report(error, label=options.label, indicative=options.against_stale))
        raise
    send_alerts(report)
    return report


def run_check(
    project: Project, secrets: Secrets, options: CheckOptions, progress: Progress | None = None
) -> Report:
    """Records the run, and sends no alert. Raises only when no probe could be tried."""
    pairs = project.select_pairs(options.probes, options.targets)
    started_at = datetime.now(UTC)
    run: dict[str, Any] = {
        "run_id": generate_run_id(started_at),
        "started_at": started_at,
        "label": options.label or None,
        "commit": options.commit,
        "indicative": options.against_stale,
        "config": project.path,
        "partial": bool(options.probes or options.targets),
    }
    recorder = Recorder(
        project.history_dir, options.label, records=options.record and not options.against_stale
    )
    try:
        return _check_pairs(project, secrets, pairs, options, progress, recorder, run)
    except StillsaneError as error:
        recorder.save_failed_run(build_error_report(error, **run), [pair.key for pair in pairs])
        raise


def _check_pairs(
    project: Project,
    secrets: Secrets,
    pairs: Sequence[ProbeTarget],
    options: CheckOptions,
    progress: Progress | None,
    recorder: Recorder,
    run: Mapping[str, Any],
) -> Report:
    secrets.require_variables(pair.target for pair in pairs)
    lookups = look_up_baselines(project, secrets, pairs, allow_stale=options.against_stale)
    usable = [lookup for lookup in lookups if not lookup.error]
    states, today = recorder.load_detector_states(usable), run["started_at"].date()
    probed_targets = {lookup.pair.target.name for lookup in usable}
    plans = plan_model_checks(project, options.targets, probed_targets, some_probes=bool(options.probes))
    secrets.require_variables(plan.target for plan in plans if plan.required)
    plans = [load_reference(plan, project) for plan in plans]
    run_ref = RunRef(run_id=run["run_id"], at=run["started_at"], commit=options.commit)
    models = ModelVerifier(project, secrets, recorder, run_ref)
    first_stage_calls = sum(lookup.pair.probe.check_samples for lookup in usable)
    spare_calls = None if options.max_calls is None else options.max_calls - first_stage_calls
    with open_sampling_session(
        project, secrets, options.max_calls, options.max_cost_usd, progress
    ) as session:
        for plan in plans:
            models.verify(plan, session.sampler, spare_calls)
        price_notes = reprice_baselines(usable, session.sampler)
        subjects = [
            DetectionInput(
                lookup.pair.probe,
                lookup.pair.target,
                lookup.baseline.samples if lookup.baseline else (),
                states.get(lookup.pair.key, {}),
                has_open_incident=lookup.pair.key in options.open_incident_keys,
                is_muted=bool(lookup.pair.probe.get_mute_end(today)),
                has_model_changed=lookup.pair.target.name in models.changed,
            )
            for lookup in usable
        ]
        with closing(DiskCache(TABLE_CACHE)) as cache:
            store = TableStore(cache, _compute_code_version(project.config.embedder))
            verdicts = session.detect_drift(subjects, store=store)

    answers = {key: batch.samples for key, batch in session.batches.items() if batch.samples}
    validations = find_unseen_tool_calls(
        [(lookup.pair, answers.get(lookup.pair.key, ())) for lookup in usable],
        [subject.baseline for subject in subjects],
    )
    results = [
        result.model_copy(update={"notes": result.notes + validation.notes})
        if (validation := validations.get((result.probe, result.target)))
        else result
        for result in verdicts.probes
    ]
    errors = {key: validation.error for key, validation in validations.items() if validation.error}
    report = finish_report(
        merge_results(lookups, results) + models.results,
        models.suite + verdicts.suite,
        session.build_policy_context(pairs, today, unseen_tool_calls=errors),
        models=models.models,
        notes=verdicts.notes + models.notes + price_notes,
        fail_on=options.fail_on,
        fail_on_warn=project.config.alerts.fail_on_warn,
        **run,
        **session.get_usage_fields(),
    )
    lookups = lookups + models.lookups
    origin_finder = partial(
        find_origins, report, lookups, answers, options.repository_url, options.known_origins
    )
    recorder.save_run(report, lookups, answers, origin_finder)
    return report


def _compute_code_version(embedder_name: str) -> bytes:
    # The metadata holds the version, and is slow to parse.
    libraries = [distribution(name).read_text("METADATA") for name in _TABLE_LIBRARIES]
    digest = hashlib.sha256(repr([embedder_name, sys.version, *libraries]).encode())
    for package in _TABLE_PACKAGES:
        for path in sorted((Path(__file__).parents[1] / package).glob("*.*")):
            if path.suffix in (".py", ".json"):
                digest.update(path.read_bytes())
    return digest.digest()
