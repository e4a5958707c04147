"""Selects the targets whose model is verified, with the reference and the tests for each."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

from stillsane.config.project import Project, format_command, has_model_check, is_sent_to
from stillsane.config.request import build_request_snapshot, diff_requests
from stillsane.config.schema.target import ModelTarget
from stillsane.config.secrets import Secrets
from stillsane.core.formatting import format_count, format_list
from stillsane.core.hashing import compute_digest
from stillsane.core.report import Edit, Problem
from stillsane.redaction.secrets import redact_request
from stillsane.store.baselines import open_baseline_store
from stillsane.verification.capabilities import build_probe_target
from stillsane.verification.reference import Reference, ReferenceStore
from stillsane.verification.statistics import ChangeTest, build_answer_tests, build_identity_tests


@dataclass(frozen=True)
class ModelCheckPlan:
    target: ModelTarget
    has_no_probes: bool
    # True if the check was requested explicitly, so that a failure to run it is an error.
    required: bool
    # None if there is no reference, or if `edits` have made it stale.
    reference: Reference | None = None
    edits: list[Edit] = field(default_factory=list)
    version: int | None = None

    def build_tests(self) -> list[ChangeTest]:
        if not (reference := self.reference):
            return []
        tests = build_answer_tests(reference) if reference.affordable_calls else []
        if self.has_no_probes:
            # If the answers are verified, a new fingerprint alone indicates another host of the same model.
            include_fingerprint = self.target.watch_fingerprint and (
                self.target.escalate_fingerprint or not tests
            )
            tests += build_identity_tests(reference.digests, include_fingerprint=include_fingerprint)
        return tests

    @property
    def daily_calls(self) -> int:
        return max(self.reference.affordable_calls, 1) if self.reference and self.build_tests() else 0

    def format_capture_command(self, project: Project, flags: str = "") -> str:
        target = self.target.name if len(project.config.targets) > 1 else None
        return format_command(f"baseline --model-only {flags}".strip(), project.path, target=target)

    def build_missing_reference_error(self, project: Project) -> Problem:
        fields = format_list([f"`{edit.field}`" for edit in self.edits])
        stale_message = f"Its reference is stale: {fields} changed since it was captured."
        command = self.format_capture_command(project)
        return Problem(
            problem=stale_message if self.edits else "It has no reference yet.",
            fix=f"Capture one with {command}, which approves no answers, and commit it.",
        )


def plan_model_checks(
    project: Project, names: Sequence[str], probed: Collection[str], *, some_probes: bool = False
) -> list[ModelCheckPlan]:
    """`probed` names the targets that this run sends probes to. `some_probes` is True with `--probe`."""
    config = project.config
    # Without an app in the config, a model target that has no probes is more likely kept for `compare`.
    has_app = any(not isinstance(target, ModelTarget) for target in config.targets)
    plans = []
    for target in filter(has_model_check, project.select_targets(names)):
        assert isinstance(target, ModelTarget)
        has_no_probes = not any(is_sent_to(probe, target) for probe in config.probes)
        required = has_no_probes and bool(
            names or not config.probes or "verify_model" in target.model_fields_set
        )
        if target.name in probed or (has_no_probes and not some_probes and (required or has_app)):
            plans.append(ModelCheckPlan(target, has_no_probes, required))
    return plans


def load_reference(plan: ModelCheckPlan, project: Project) -> ModelCheckPlan:
    store, name = ReferenceStore(project.state_dir), plan.target.name
    if not store.find_latest_version(name):
        renames = open_baseline_store(project).renames.items()
        name = next((previous_key[1] for key, previous_key in renames if key[1] == name), name)
    if not (version := store.find_latest_version(name)):
        return plan
    reference = store.load(name, version)
    edits = diff_requests(reference.request, build_settings_snapshot(plan.target))
    return replace(plan, reference=None if edits else reference, edits=edits, version=version)


def build_settings_snapshot(target: ModelTarget) -> dict[str, Any]:
    """Omit `max_tokens`, which the model check overrides."""
    request = redact_request(build_request_snapshot(build_probe_target(target)))
    return {key: value for key, value in request.items() if key != "max_tokens"}


def hash_host(target: ModelTarget, secrets: Secrets) -> str:
    return compute_digest(urlsplit(secrets.expand_variables(target.base_url or "")).hostname)


def list_evidence(tests: Iterable[ChangeTest]) -> list[str]:
    labels = dict.fromkeys(test.label for test in tests if test.compares_answers)
    return list(labels) or ["what it reports about itself"]


def describe_references(project: Project, names: Sequence[str] = ()) -> list[str]:
    """Describe the evidence and the cost of each target's model check."""
    probed = {pair.target.name for pair in project.select_pairs(targets=names)}
    plans = plan_model_checks(project, names, probed)
    return [describe_model_check(load_reference(plan, project), project) for plan in plans]


def describe_model_check(plan: ModelCheckPlan, project: Project) -> str:
    subject = f"The model behind {plan.target.name}"
    if not (reference := plan.reference):
        error = plan.build_missing_reference_error(project)
        return f"{subject} is not verified. {error.problem} {error.fix}"
    if not (tests := plan.build_tests()):
        return (
            f"{subject} cannot be verified, and no calls are spent on it: {_describe_gap_reason(reference)}."
        )
    tokens = plan.daily_calls * reference.tokens_per_call
    cost = format_count(plan.daily_calls, "call") + (f" and about {tokens:,} tokens" if tokens else "")
    sentences = [f"{subject} is verified by {' and '.join(list_evidence(tests))}, for {cost} a check."]
    if reference.options.short_answers and not _describe_gap_reason(reference):
        sentences.append("That is weak evidence: it can miss another model, and usually misses quantisation.")
    elif reference.options.logprobs and reference.is_date_dependent:
        sentences.append(
            "It may be told today's date, which shifts its logprobs, so only a large change will show."
        )
    return " ".join([*sentences, *describe_coverage_gap(plan)])


def describe_coverage_gap(plan: ModelCheckPlan) -> list[str]:
    """Return a note if neither probes nor the reference compare the target's answers."""
    if not (plan.has_no_probes and plan.reference and (reason := _describe_gap_reason(plan.reference))):
        return []
    return [f"A change that it does not report would go unseen: {reason}. Add a probe to watch its answers."]


def _describe_gap_reason(reference: Reference) -> str | None:
    if not reference.affordable_calls:
        return (
            f"its short calls take about {reference.tokens_per_call:,} tokens each, "
            f"and a check's budget is {reference.token_budget:,}"
        )
    if build_answer_tests(reference):
        return None
    if reference.options.short_answers:
        return "it has no logprobs, and gives the same answer to every prompt"
    return "its reference has neither logprobs nor answers that repeat, so capture a new one"
