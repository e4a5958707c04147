"""The first step of a check: tests whether each target still serves the model of its reference.

The state that this keeps in history holds numbers and hashes, and no model output.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime
from itertools import groupby
from typing import Self

from pydantic import BaseModel, Field, ValidationError

from stillsane.attribution.causes import NEW_HOST, SAME_REQUEST, attribute
from stillsane.config.project import Project
from stillsane.config.secrets import Secrets
from stillsane.core.errors import Cause, StillsaneError
from stillsane.core.policy import build_error_result, build_problem
from stillsane.core.report import (
    MODEL_PROBE,
    ModelCheck,
    Origin,
    ProbeResult,
    Problem,
    SignalChange,
    SuiteFinding,
)
from stillsane.render.sentences import build_model_change, build_rejection_change, describe_daily_variation
from stillsane.sampling.sampler import Sampler
from stillsane.store.baseline_lookup import BaselineLookup
from stillsane.store.recorder import Recorder
from stillsane.verification.capabilities import ModelClient, build_probe_target
from stillsane.verification.plan import ModelCheckPlan, describe_coverage_gap, hash_host, list_evidence
from stillsane.verification.reference import Reference, RequestOptions, ResponseDigest, StoredModel
from stillsane.verification.statistics import (
    FingerprintTest,
    LogprobsTest,
    ModelVerdict,
    TextTest,
    run_sequential_test,
)

MAX_TRANSITIONS = 200
# An endpoint varies daily after this many distinct outputs on different dates, at most a week apart.
MIN_VARIATION_COUNT = 3
MAX_DAYS_BETWEEN_VARIATIONS = 7
# A fingerprint rotates once it has changed twice, as in A, B, A or in A, B, C.
MIN_ROTATION_LENGTH = 3


def build_state_key(target: str) -> str:
    return f"model:{target}"


class RunRef(BaseModel):
    run_id: str
    at: datetime
    commit: str | None = None


class ModelTransition(BaseModel):
    """The model started to differ from its reference, or matched it again."""

    at: datetime
    changed: bool


class DailyVariation(StoredModel):
    """Detects output that differs on every date. It only adds a note, and never changes a verdict."""

    count: int = 0
    last_date: date | None = Field(default=None, alias="last_on")
    # Only outliers: with the other responses, a partial rollout would differ on every date.
    last_outliers: list[ResponseDigest] = Field(default=[], alias="last")
    # Release 0.2 set this when it recognised daily variation.
    daily_distance: float | None = Field(default=None, alias="daily_gap")

    @property
    def is_recognised(self) -> bool:
        return self.count >= MIN_VARIATION_COUNT or self.daily_distance is not None

    def is_recent(self, today: date) -> bool:
        return self.last_date is not None and (today - self.last_date).days <= MAX_DAYS_BETWEEN_VARIATIONS

    def record_verdict(self, verdict: ModelVerdict, today: date) -> None:
        test = next(iter(verdict.changed_tests), None)
        if today == self.last_date or not isinstance(test, LogprobsTest | TextTest):
            return
        outliers = test.find_outliers(verdict.current)
        outcomes = [
            test.is_outlier(digest, [peer for peer in self.last_outliers if peer.prompt == digest.prompt])
            for digest in outliers
        ]
        differs_again = self.is_recent(today) and outcomes.count(True) > outcomes.count(False)
        self.count = self.count + 1 if differs_again else 1
        self.last_date, self.last_outliers = today, outliers


class ModelCheckState(StoredModel):
    # Identifies the reference. When it changes, every field except `transitions` is reset.
    reference_id: str = Field(default="", alias="reference")
    transitions: list[ModelTransition] = Field(default=[], alias="switches")
    prompt_index: int = Field(default=0, alias="next_prompt")
    last_clean: RunRef | None = None
    changed_since: RunRef | None = None
    variation: DailyVariation = Field(default_factory=DailyVariation, alias="moves")
    # The first values that the fingerprint took, without consecutive repeats.
    fingerprints: tuple[str, ...] = ()

    @classmethod
    def from_json(cls, json_text: str | None) -> Self:
        with suppress(ValidationError):
            return cls.model_validate_json(json_text or "{}")
        return cls()

    @classmethod
    def load_for_reference(cls, json_text: str | None, reference_id: str) -> Self:
        state = cls.from_json(json_text)
        if state.reference_id == reference_id:
            return state
        return cls(reference_id=reference_id, transitions=state.transitions)

    @property
    def has_rotating_fingerprint(self) -> bool:
        return len(self.fingerprints) >= MIN_ROTATION_LENGTH

    def record_fingerprints(
        self, reference: Sequence[ResponseDigest], current: Sequence[ResponseDigest]
    ) -> None:
        values = self.fingerprints or [digest.fingerprint for digest in reference]
        changes = groupby(value for value in (*values, *(digest.fingerprint for digest in current)) if value)
        self.fingerprints = tuple(value for value, _ in changes)[:MIN_ROTATION_LENGTH]

    def select_prompts(self, prompts: Sequence[str], round_size: int, today: date) -> list[str]:
        """Advance through `prompts`, except after a recent change, so that dates stay comparable."""
        if not self.variation.is_recent(today):
            self.prompt_index = (self.prompt_index + round_size) % len(prompts)
        return [*prompts[self.prompt_index :], *prompts[: self.prompt_index]]

    def record_run(self, run: RunRef, *, changed: bool) -> Origin | None:
        """Return the onset of the change, or None if the model is unchanged."""
        if changed != bool(self.transitions and self.transitions[-1].changed):
            self.transitions.append(ModelTransition(at=run.at.replace(microsecond=0), changed=changed))
            del self.transitions[:-MAX_TRANSITIONS]
        if not changed:
            self.last_clean, self.changed_since = run, None
            return None
        since = self.changed_since = self.changed_since or run
        origin = Origin(since=since.at, since_run_id=since.run_id, first_bad_commit=since.commit)
        if self.last_clean:
            origin.last_clean, origin.last_clean_commit = self.last_clean.at, self.last_clean.commit
        return origin


class ModelVerifier:
    """Accumulates the model checks' parts of a report."""

    def __init__(self, project: Project, secrets: Secrets, recorder: Recorder, run: RunRef) -> None:
        self._project, self._secrets, self._recorder, self._run = project, secrets, recorder, run
        self.models: list[ModelCheck] = []
        self.suite: list[SuiteFinding] = []
        self.notes: list[str] = []
        # For targets without probes, so that they have a series in history, incidents and `status`.
        self.lookups: list[BaselineLookup] = []
        self.results: list[ProbeResult] = []

    @property
    def changed(self) -> set[str]:
        return {check.target for check in self.models if check.changed}

    def verify(self, plan: ModelCheckPlan, sampler: Sampler, spare_calls: int | None) -> None:
        if not (reference := plan.reference):
            self._report_unverified(plan, plan.build_missing_reference_error(self._project))
            return
        try:
            self._secrets.require_variables([plan.target])
        except StillsaneError as error:
            self._report_unverified(plan, build_problem(error))
            return
        name, today = plan.target.name, self._run.at.date()
        check = ModelCheck(target=name, new_host=hash_host(plan.target, self._secrets) != reference.host)
        self.models.append(check)
        if not (tests := plan.build_tests()) and not plan.has_no_probes:
            return

        state = ModelCheckState.load_for_reference(
            self._recorder.load_state(build_state_key(name)), f"v{plan.version} {reference.captured_at}"
        )
        max_calls = None if spare_calls is None else spare_calls - sampler.usage.calls
        client, options, round_size = (
            ModelClient(sampler, plan.target, max_calls),
            reference.options,
            plan.daily_calls,
        )

        def fetch_digests(prompts: list[str]) -> list[ResponseDigest]:
            return [
                ResponseDigest.from_sample(*response, options) for response in client.send(options, prompts)
            ]

        prompts = state.select_prompts(reference.prompts, round_size, today)
        verdict = run_sequential_test(tests, prompts, round_size, fetch_digests)
        state.record_fingerprints(reference.digests, verdict.current)
        if state.has_rotating_fingerprint:
            verdict = replace(
                verdict, tests=[test for test in tests if not isinstance(test, FingerprintTest)]
            )
        change = _build_change(plan, verdict) if verdict.current else _detect_rejection(reference, client)
        check.calls = client.call_count
        check.tokens = sum(digest.total_tokens for digest in verdict.current) or None
        if not (change or verdict.is_conclusive):
            problem = f"Its {len(verdict.current)} responses have none of the fields in its reference."
            fix = f"Capture a new reference with {plan.format_capture_command(self._project)}."
            self._report_unverified(plan, client.error or Problem(problem=problem, fix=fix))
            return

        state.variation.record_verdict(verdict, today)
        if change and state.variation.is_recognised:
            command = plan.format_capture_command(self._project, "--extend")
            self.notes.append(describe_daily_variation(name, command))
        if not change and (
            labels := [test.label for test in verdict.tests if test not in verdict.measured_tests]
        ):
            self.notes.append(
                f"The model behind {name} no longer gives {' or '.join(labels)} to verify it by."
            )
        check.changed, check.evidence = change is not None, list_evidence(verdict.measured_tests or tests)
        # Short answers miss small changes, so they cannot rule out the model as the cause of an app's drift.
        check.compares_answers = not options.short_answers and any(
            test.compares_answers for test in verdict.measured_tests
        )
        origin = state.record_run(self._run, changed=check.changed)
        self._recorder.save_state(build_state_key(name), state.model_dump_json(exclude_defaults=True))
        if origin and check.new_host:
            origin = attribute(origin, "config", [NEW_HOST])
        elif origin:
            origin = attribute(origin, "endpoint", [SAME_REQUEST])
        self._report_verdict(plan, len(verdict.current), change, origin)

    def _report_verdict(
        self, plan: ModelCheckPlan, sample_count: int, change: SignalChange | None, origin: Origin | None
    ) -> None:
        name = plan.target.name
        if plan.has_no_probes:
            result = ProbeResult(
                probe=MODEL_PROBE,
                target=name,
                level=change.level if change else "pass",
                samples=sample_count,
                moved=[change] if change else [],
                origin=origin,
                notes=describe_coverage_gap(plan),
                settled=not change,
            )
            self._add_result(plan, result)
        elif change:
            self.suite.append(
                SuiteFinding(target=name, level="warn", moved=[change], probes=[], origin=origin)
            )

    def _report_unverified(self, plan: ModelCheckPlan, error: Problem) -> None:
        name = plan.target.name
        if plan.required:
            self._add_result(plan, build_error_result((MODEL_PROBE, name), error, edits=plan.edits))
        else:
            self.notes.append(f"The model behind {name} was not verified. {error.problem} {error.fix}")

    def _add_result(self, plan: ModelCheckPlan, result: ProbeResult) -> None:
        self.lookups.append(BaselineLookup(build_probe_target(plan.target)))
        self.results.append(result.model_copy(update={"baseline_version": plan.version}))


def _build_change(plan: ModelCheckPlan, verdict: ModelVerdict) -> SignalChange | None:
    if not (tests := verdict.changed_tests):
        return None
    logprobs_test = next((test for test in verdict.measured_tests if isinstance(test, LogprobsTest)), None)
    # Shifted logprobs imply that the other tests of the answers differ too.
    if logprobs_test in tests:
        tests = [test for test in tests if test is logprobs_test or not test.compares_answers]
    evidence = [(test.kind, test.collect_evidence(verdict.current)) for test in tests]
    has_only_text = all(isinstance(test, TextTest) for test in tests)
    if has_only_text and logprobs_test and not logprobs_test.find_outliers(verdict.current):
        evidence.append(("sampling_default", {}))
    is_escalated = plan.target.escalate_fingerprint and any(
        isinstance(test, FingerprintTest) for test in tests
    )
    return build_model_change(evidence, "drift" if is_escalated else "warn")


def _detect_rejection(reference: Reference, client: ModelClient) -> SignalChange | None:
    """Return a change if the endpoint rejected every request, but accepts one without the extra options."""
    options, error = reference.options, client.error
    names = [
        *["logprobs"] * options.logprobs,
        *["seed"] * bool(options.seed),
        *["temperature"] * options.greedy,
    ]
    names += options.reasoning_fields
    if not (names and error and client.failure_causes == {Cause.REJECTED}):
        return None
    is_accepted = client.send(RequestOptions(max_tokens=options.max_tokens), reference.prompts[:1])
    return build_rejection_change(names, error.quote) if is_accepted else None
