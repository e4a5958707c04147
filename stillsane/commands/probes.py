"""`probes`: estimates the calls and cost of a suite without sending a request."""

import json
from collections.abc import Sequence
from statistics import fmean
from typing import Literal

from pydantic import BaseModel

from stillsane.alerts.dispatch import validate_recipient_urls
from stillsane.config.project import ProbeTarget, Project
from stillsane.config.request import build_request_snapshot, diff_requests
from stillsane.config.schema.target import ModelTarget
from stillsane.config.secrets import Secrets
from stillsane.core.errors import StillsaneError
from stillsane.core.formatting import format_count, format_dollars, format_list, format_number
from stillsane.core.report import MODEL_PROBE, SCHEMA_VERSION, Report
from stillsane.detection.stages import estimate_call_count, plan_stage_sizes
from stillsane.render.document import Document, Fact, Section, Table
from stillsane.render.sentences import format_cost_sentence
from stillsane.sampling.budget import estimate_cost_usd
from stillsane.store.baselines import Baseline, open_baseline_store
from stillsane.verification.capabilities import PROMPTS, apply_options, build_probe_target
from stillsane.verification.capture import count_max_capture_calls
from stillsane.verification.plan import (
    ModelCheckPlan,
    describe_model_check,
    load_reference,
    plan_model_checks,
)
from stillsane.verification.reference import DAILY_CALLS, RequestOptions
from stillsane.verification.statistics import MAX_EXTRA_ROUNDS

# Assumed until a baseline has real token counts.
CHARACTERS_PER_TOKEN = 4
ASSUMED_ANSWER_TOKENS = 300

Run = Literal["baseline", "typical", "worst"]
_RUN_LABELS: dict[Run, str] = {"baseline": "baseline", "typical": "typical run", "worst": "worst run"}


class PlannedProbe(BaseModel):
    probe: str
    target: str
    baseline_version: int | None
    stale: bool
    calls: dict[Run, float]
    cost_per_call_usd: float | None
    cost_source: Literal["baseline", "assumed"] | None


class Total(BaseModel):
    calls: int
    cost_usd: float | None
    cost_known_calls: int
    cost_estimated: bool = True


class Plan(BaseModel):
    schema_version: int = SCHEMA_VERSION
    probes: list[PlannedProbe]
    # The calls that verify each target's model.
    models: list[PlannedProbe] = []
    totals: dict[Run, Total]
    notes: list[str]


def plan_suite(project: Project, secrets: Secrets, probes: Sequence[str], targets: Sequence[str]) -> Plan:
    pairs = project.select_pairs(probes, targets)
    secrets.require_variables(pair.target for pair in pairs)
    if load_error := next((pair.probe.load_error for pair in pairs if pair.probe.load_error), None):
        raise StillsaneError(load_error.problem, load_error.fix)
    store = open_baseline_store(project)
    entries = [
        _plan_probe(pair, store.load_latest(*pair.key), len(pairs), project, secrets) for pair in pairs
    ]
    probed_targets = {pair.target.name for pair in pairs}
    selected_plans = plan_model_checks(project, targets, probed_targets, some_probes=bool(probes))
    secrets.require_variables(model_plan.target for model_plan in selected_plans if model_plan.required)
    model_plans = [load_reference(model_plan, project) for model_plan in selected_plans]
    models = [_plan_verification(model_plan, secrets) for model_plan in model_plans]
    notes = _list_unset_variable_notes(project, secrets)
    notes += [describe_model_check(model_plan, project) for model_plan in model_plans if model_plan.version]
    if any(probe.cost_source == "assumed" for probe in entries):
        notes.append(
            f"Without a baseline, costs are list prices for answers of {ASSUMED_ANSWER_TOKENS} tokens, "
            "or `max_tokens` if that is lower."
        )
    totals = {run: _compute_total([*entries, *models], run) for run in _RUN_LABELS}
    return Plan(probes=entries, models=models, totals=totals, notes=notes)


def _plan_verification(model_plan: ModelCheckPlan, secrets: Secrets) -> PlannedProbe:
    """Without a reference, the endpoint's capabilities are unknown, so assume the maximum calls."""
    reference = model_plan.reference
    daily_calls = model_plan.daily_calls if reference else DAILY_CALLS
    costs = [
        digest.cost_usd for digest in (reference.digests if reference else ()) if digest.cost_usd is not None
    ]
    capped_target = apply_options(model_plan.target, RequestOptions())
    cost = (
        fmean(costs) if costs else _estimate_call_cost(build_probe_target(capped_target, PROMPTS[0]), secrets)
    )
    return PlannedProbe(
        probe=MODEL_PROBE,
        target=model_plan.target.name,
        baseline_version=model_plan.version,
        stale=bool(model_plan.edits),
        calls={
            "baseline": count_max_capture_calls(model_plan.target),
            "typical": daily_calls,
            "worst": daily_calls * (1 + MAX_EXTRA_ROUNDS),
        },
        cost_per_call_usd=cost,
        cost_source=None if cost is None else "baseline" if costs else "assumed",
    )


def _plan_probe(
    pair: ProbeTarget, baseline: Baseline | None, suite_size: int, project: Project, secrets: Secrets
) -> PlannedProbe:
    stale = baseline is not None and bool(diff_requests(baseline.request, build_request_snapshot(pair)))
    samples = baseline.samples if baseline and not stale else ()
    baseline_size = len(samples) or pair.probe.baseline_samples
    stage_sizes = plan_stage_sizes(pair.probe, baseline_size, suite_size, project.config.thresholds)
    costs = [sample.cost_usd for sample in samples if sample.cost_usd is not None]
    cost = fmean(costs) if costs else _estimate_call_cost(pair, secrets)
    return PlannedProbe(
        probe=pair.probe.id,
        target=pair.target.name,
        baseline_version=baseline.version if baseline else None,
        stale=stale,
        calls={
            "baseline": pair.probe.baseline_samples,
            "typical": round(estimate_call_count(stage_sizes), 2),
            "worst": stage_sizes[-1],
        },
        cost_per_call_usd=cost,
        cost_source=None if cost is None else "baseline" if costs else "assumed",
    )


def _estimate_call_cost(pair: ProbeTarget, secrets: Secrets) -> float | None:
    if not isinstance(target := pair.target, ModelTarget):
        return None
    request = pair.probe.model_dump(include={"prompt", "system", "turns", "tools"}, exclude_defaults=True)
    prompt_tokens = len(json.dumps(request)) // CHARACTERS_PER_TOKEN
    answer_tokens = min(target.max_tokens or ASSUMED_ANSWER_TOKENS, ASSUMED_ANSWER_TOKENS)
    return estimate_cost_usd(
        target.model, prompt_tokens, answer_tokens, secrets.expand_variables(target.base_url or "")
    )


def _compute_total(entries: Sequence[PlannedProbe], run: Run) -> Total:
    priced = [
        (entry.calls[run], entry.cost_per_call_usd)
        for entry in entries
        if entry.cost_per_call_usd is not None
    ]
    return Total(
        calls=round(sum(entry.calls[run] for entry in entries)),
        cost_usd=sum(calls * cost for calls, cost in priced) if priced else None,
        cost_known_calls=round(sum(calls for calls, _ in priced)),
    )


def _list_unset_variable_notes(project: Project, secrets: Secrets) -> list[str]:
    """Check the variables of alerts and the judge, which `check` needs only when it has a finding."""
    notes = []
    try:
        validate_recipient_urls(project.config.alerts, secrets)
    except StillsaneError as error:
        notes.append(str(error))
    if judge := project.config.judge:
        try:
            secrets.expand_variables(
                judge.base_url + (f"${{{judge.api_key_env}}}" if judge.api_key_env else "")
            )
        except StillsaneError as error:
            notes.append(f"The judge cannot be reached from here. {error}")
    return notes


def _format_total(total: Total) -> str:
    return format_cost_sentence(Report(level="pass", exit_code=0, **total.model_dump()))


def describe_plan(plan: Plan) -> Document:
    rows = [
        [
            entry.probe,
            entry.target,
            f"v{entry.baseline_version}{', stale' * entry.stale}" if entry.baseline_version else "none",
            *(format_number(entry.calls[run], digits=2) for run in _RUN_LABELS),
            "unknown" if entry.cost_per_call_usd is None else format_dollars(entry.cost_per_call_usd),
        ]
        for entry in (*plan.probes, *plan.models)
    ]
    table = Table(["probe", "target", "captured", *_RUN_LABELS, "cost per call"], rows)
    totals = [Fact(_RUN_LABELS[run], _format_total(total)) for run, total in plan.totals.items()]
    uncaptured = list(
        dict.fromkeys(entry.probe for entry in plan.probes if entry.stale or not entry.baseline_version)
    )
    steps = [f"Run `stillsane baseline` to capture {format_list(uncaptured)}."] if uncaptured else []
    if not steps and (
        unverified := [entry.target for entry in plan.models if entry.stale or not entry.baseline_version]
    ):
        steps = [
            f"Run `stillsane baseline --model-only` to verify the model behind {format_list(unverified)}."
        ]
    probes = format_count(len({entry.probe for entry in plan.probes}), "probe")
    return Document(
        level=None,
        title=f"The config and its keys are in order: {probes if plan.probes else 'no probes'}",
        sections=[Section(None, "Calls", [table]), Section(None, "In all", totals)],
        notes=plan.notes,
        next_steps=steps,
        footer="Nothing was sent. In a typical run nothing has changed; in the worst, every probe has.",
    )
