"""Captures the reference that a target's model is verified against."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from stillsane.config.project import Project
from stillsane.config.schema.target import ModelTarget
from stillsane.config.secrets import Secrets
from stillsane.core.errors import StillsaneError, to_stillsane_error
from stillsane.core.policy import build_error_result
from stillsane.core.report import MODEL_PROBE, ProbeResult, Problem
from stillsane.sampling.sampler import Sampler
from stillsane.verification.capabilities import (
    PROMPTS,
    SHORT_ANSWER_PROMPTS,
    ModelClient,
    count_max_detection_calls,
    detect_options,
)
from stillsane.verification.plan import (
    ModelCheckPlan,
    build_settings_snapshot,
    describe_model_check,
    hash_host,
    load_reference,
)
from stillsane.verification.reference import Reference, ReferenceStore, RequestOptions, ResponseDigest

# Below 1, because an endpoint that mixes hosts may reject the options at some of them.
MIN_RESPONSE_FRACTION = 0.6
PROMPT_REPEATS = 3
SHORT_ANSWER_REPEATS = 12


@dataclass(frozen=True)
class CapturedReference:
    target: ModelTarget
    path: Path | None = None
    note: str | None = None
    # Set if the plan is `required`.
    result: ProbeResult | None = None
    digests: Sequence[ResponseDigest] = ()
    # The server's own explanation of a failure, which is omitted where excerpts are off.
    quoted_note: str | None = None


class CaptureError(StillsaneError):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.problem, problem.fix)
        self.quote = problem.quote


def capture_reference(
    plan: ModelCheckPlan, project: Project, secrets: Secrets, sampler: Sampler, at: datetime, *, extend: bool
) -> CapturedReference:
    """Return an error instead of raising it, so that the probes' baselines are still reported."""
    name = plan.target.name
    try:
        secrets.require_variables([plan.target])
        client = ModelClient(sampler, plan.target)
        if extend and plan.reference:
            reference = _extend_reference(plan.reference, client)
        else:
            reference = _create_reference(plan, secrets, client, at)
        path = ReferenceStore(project.state_dir).save(name, reference)
    except (StillsaneError, OSError) as error:
        failure = to_stillsane_error(error)
        problem = Problem(problem=failure.problem, fix=failure.fix, quote=getattr(error, "quote", None))
        if plan.required:
            return CapturedReference(plan.target, result=build_error_result((MODEL_PROBE, name), problem))
        note = f"No reference was captured for the model behind {name}. {failure}"
        quoted_note = problem.quote and f'The model check was answered with: "{problem.quote}"'
        return CapturedReference(plan.target, note=note, quoted_note=quoted_note)
    result = ProbeResult(probe=MODEL_PROBE, target=name, level="pass", samples=len(reference.digests))
    note = describe_model_check(load_reference(plan, project), project)
    return CapturedReference(plan.target, path, note, result if plan.required else None, reference.digests)


def count_max_capture_calls(target: ModelTarget) -> int:
    sample_count = max(len(PROMPTS) * PROMPT_REPEATS, len(SHORT_ANSWER_PROMPTS) * SHORT_ANSWER_REPEATS)
    return count_max_detection_calls(target) + sample_count


def _create_reference(plan: ModelCheckPlan, secrets: Secrets, client: ModelClient, at: datetime) -> Reference:
    # Each reference gets a random seed, so that a change that one seed misses is not missed for all users.
    options, may_know_date = detect_options(plan.target, random.randrange(1, 2**31), at.date(), client.send)
    prompts, repeats = (
        (SHORT_ANSWER_PROMPTS, SHORT_ANSWER_REPEATS) if options.short_answers else (PROMPTS, PROMPT_REPEATS)
    )
    # The first eight responses show the cost, the reported fields, and whether answers depend on the prompt.
    reference = Reference(
        captured_at=at.replace(microsecond=0),
        request=build_settings_snapshot(plan.target),
        host=hash_host(plan.target, secrets),
        options=options,
        may_know_date=may_know_date,
        digests=_collect_digests(client, options, prompts[:4] * 2),
    )
    is_constant = not options.logprobs and len({digest.text_hash for digest in reference.digests}) == 1
    if reference.affordable_calls and not is_constant:
        remaining_prompts = prompts[:4] * (repeats - 2) + prompts[4:] * repeats
        reference.digests.extend(_collect_digests(client, options, remaining_prompts))
    if plan.has_no_probes and not replace(plan, reference=reference).build_tests():
        problem = (
            "It reports no model or token count, and neither its logprobs nor its answers can verify it."
        )
        raise StillsaneError(problem, "Add a probe, so that its answers are compared.")
    return reference


def _extend_reference(reference: Reference, client: ModelClient) -> Reference:
    repeats = SHORT_ANSWER_REPEATS if reference.options.short_answers and reference.affordable_calls else 2
    update = {"capture_index": 1 + max(digest.capture_index for digest in reference.digests)}
    digests = _collect_digests(client, reference.options, reference.prompts * repeats)
    digests = [*reference.digests, *(digest.model_copy(update=update) for digest in digests)]
    return reference.model_copy(update={"digests": digests})


def _collect_digests(
    client: ModelClient, options: RequestOptions, prompts: Sequence[str]
) -> list[ResponseDigest]:
    responses = client.send(options, prompts)
    if client.is_interrupted or len(responses) < MIN_RESPONSE_FRACTION * len(prompts):
        problem = f"The target answered {len(responses)} of {len(prompts)} calls."
        raise CaptureError(client.error or Problem(problem=problem, fix="Run the command again."))
    # A cache returns one response for each prompt, including its id.
    ids = [sample.reply_id for _, sample in responses if sample.reply_id]
    if 1 < len(set(ids)) <= len(set(prompts)) < len(ids):
        raise StillsaneError(
            f"Its responses come from a cache, which would hide a change: "
            f"{len(ids)} of them have {len(set(ids))} distinct ids.",
            "Turn the gateway's cache off for stillsane's key.",
        )
    return [ResponseDigest.from_sample(prompt, sample, options) for prompt, sample in responses]
