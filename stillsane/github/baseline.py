"""`command: baseline`: the first capture, and every recapture."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from stillsane.alerts.identities import ProbeIdentityMap
from stillsane.commands.baseline import BaselineOptions, BaselineResult, run_baseline
from stillsane.core.errors import StillsaneError
from stillsane.github.baseline_delivery import BaselineDelivery, PendingBaselineCache
from stillsane.github.cache import CachedFile, CacheError, use_cached_vectors
from stillsane.github.client import MAX_BODY_BYTES, TRY_LATER, GitHubApiError
from stillsane.github.context import ActionContext
from stillsane.github.instructions import is_for_another_job, resolve_selectors
from stillsane.github.publishing import (
    annotate_probes,
    apply_excerpt_policy,
    publish_report,
    publish_skip,
    write_files,
)
from stillsane.github.workflows import has_stale_checkout
from stillsane.render.markdown import render_markdown
from stillsane.store.partial_baselines import PARTIAL_BASELINES

REVIEW_STEP = (
    "Read the answers in `samples.jsonl`, and merge if they are right. They become what counts as normal."
)
UNDELIVERED_NOTE = "The new baseline is in the workspace and in `state-path`, and was not committed."
CACHED_NOTE = (
    "The answers are kept for seven days. Run this again, and it delivers them without calling the model."
)


def run_baseline_step(action: ActionContext) -> int:
    inputs = action.inputs
    if is_for_another_job(action):
        return publish_skip(action.runner, "`probes` names the probes of another config or label.")
    project, secrets = action.load()
    keys = resolve_selectors(action, project, secrets)
    if keys == []:
        return publish_skip(action.runner, "None of those probes needs a new baseline any more.")
    targets = sorted({target for _, target in keys}) if keys else inputs.targets
    # Recapturing all probes of a target also recaptures its model reference.
    selects_all = not keys or set(keys) >= {key for key in ProbeIdentityMap(project) if key[1] in targets}
    options = BaselineOptions(
        probes=() if keys else action.select_probe_ids(project),
        targets=targets,
        keys=() if selects_all else set(keys or ()),
        extend=inputs.extend,
        restart=inputs.restart,
        accept_failing_checks=inputs.accept_failing_checks,
        model_only=inputs.model_only,
        max_calls=inputs.max_calls,
        max_cost_usd=inputs.max_cost,
    )
    pairs = [
        pair
        for pair in project.select_pairs(options.probes, options.targets)
        if selects_all or pair.key in options.keys
    ]
    action.reject_process_targets(pair.target for pair in pairs)
    delivery = None if inputs.deliver == "none" else BaselineDelivery(action)
    if delivery and action.event.is_rerun and has_stale_checkout(action, project):
        raise StillsaneError(
            "This re-run is on an old commit, and the config or the baselines have changed since.",
            "Start a new run with Run workflow.",
        )
    pending_cache = PendingBaselineCache(action, project, pairs, options)
    pending = pending_cache.restore() if delivery and not inputs.restart else None
    with use_cached_vectors(action, project.config.embedder), _use_cached_samples(action, project.state_dir):
        captured = pending or run_baseline(project, secrets, options)

    report = apply_excerpt_policy(action, captured.report)
    # Written first, so that the baseline can be downloaded if the commit fails.
    write_files(action, report, project.state_dir)
    steps = [UNDELIVERED_NOTE] if captured.written_paths else []
    if delivery and captured.written_paths:
        steps = [_deliver_baseline(action, delivery, replace(captured, report=report), pending_cache)]
    if pending:
        pending_cache.clear()
    if report.exit_code:
        annotate_probes(action, project, report, is_failing=True)
    publish_report(action.runner, report, steps)
    return report.exit_code


@contextmanager
def _use_cached_samples(action: ActionContext, state_dir: Path) -> Iterator[None]:
    """Restore the partial-baseline journal from the cache on entry. Save it on exit, even if cancelled."""
    if action.inputs.deliver == "none" and not action.shows_excerpts:
        # A fork's pull request can read the cache, and these answers are not meant for the repository.
        yield
        return
    path = state_dir / PARTIAL_BASELINES
    journal, is_restored = CachedFile(action, "partial-baselines-1", path), False
    with suppress(CacheError, OSError):
        is_restored = journal.restore() and path.stat().st_size > 0
    try:
        yield
    finally:
        try:
            if is_restored:
                # A cache entry cannot be deleted, so an empty one supersedes a finished journal.
                path.touch()
            journal.save()
        except (CacheError, OSError) as error:
            action.runner.warn(f"The answers of an unfinished baseline were not saved to the cache: {error}.")


def _deliver_baseline(
    action: ActionContext,
    delivery: BaselineDelivery,
    captured: BaselineResult,
    pending_cache: PendingBaselineCache,
) -> str:
    files = {
        action.to_repository_path(path): path.read_text(encoding="utf-8") for path in captured.written_paths
    }
    try:
        return delivery.deliver(
            files, render_markdown(captured.report, max_bytes=MAX_BODY_BYTES, next_steps=[REVIEW_STEP])
        )
    except BaseException as error:
        outcome = CACHED_NOTE if pending_cache.save(captured) else UNDELIVERED_NOTE
        if isinstance(error, GitHubApiError):
            raise StillsaneError(
                error.problem, f"{error.fix.removesuffix(TRY_LATER)} {outcome}".strip()
            ) from None
        action.runner.warn(outcome)
        raise
