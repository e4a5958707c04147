"""Sends the requests that verify a model, and detects by trial which options an endpoint supports."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import date, timedelta
from typing import Any

from stillsane.config.project import ProbeTarget
from stillsane.config.schema.probe import Probe
from stillsane.config.schema.target import ModelTarget
from stillsane.core.errors import Cause
from stillsane.core.report import MODEL_PROBE, Problem
from stillsane.core.sample import Sample
from stillsane.sampling.sampler import Sampler
from stillsane.targets.base import VerificationOptions, get_adapter_class
from stillsane.verification.reference import RequestOptions

# Each prompt with its response. A failed call has no entry.
type Responses = list[tuple[str, Sample]]
type Send = Callable[[RequestOptions, Sequence[str]], Responses]

# Short, so that they are cheap, and open-ended, so that many tokens are likely at each position.
PROMPTS = (
    "Invent a proverb.",
    "Describe a strange fruit.",
    "Begin a ghost story.",
    "List six random nouns.",
    "Write a line about rain.",
    "Make up a village's motto.",
    "Describe an imaginary bird.",
    "Suggest names for a boat.",
    "Begin a letter to a tree.",
    "List some odd hobbies.",
    "Invent a soup.",
    "Describe a dream.",
    "Write a verse about rust.",
    "Make up a riddle.",
    "List unusual colours.",
    "Begin a fable.",
)
# Each has several likely answers, and models differ in which they prefer.
SHORT_ANSWER_PROMPTS = (
    "Name a random animal. One word.",
    "Name a random colour. One word.",
    "Name a random city. One word.",
    "Name a random fruit. One word.",
    "Pick a number from 1 to 100. Digits only.",
    "Pick a first name. One word.",
    "Name a random job. One word.",
    "Give a random adjective. One word.",
)
# Some chat templates include the date, which shifts the logprobs every day.
DATE_QUESTION = "Today's date, as YYYY-MM-DD?"
ALL_PROMPTS = frozenset({*PROMPTS, *SHORT_ANSWER_PROMPTS, DATE_QUESTION})

TRIAL_PROMPTS = PROMPTS[:4]
# For a model whose reasoning cannot be disabled.
REASONING_MAX_TOKENS = 512

# The keys of `extra_body` that apply only to probes. The others stay, since they may select the host.
_PROBE_ONLY_FIELDS = {
    *("tools", "tool_choice", "parallel_tool_calls", "toolConfig"),
    *("response_format", "responseMimeType", "responseSchema", "responseJsonSchema"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens"),
    *("n", "candidateCount", "stream", "stream_options"),
}


class ModelClient:
    """Sends one target's requests through the run's sampler, so they count against its limits."""

    def __init__(self, sampler: Sampler, target: ModelTarget, max_calls: int | None = None) -> None:
        self._sampler, self._target, self._max_calls = sampler, target, max_calls
        self.call_count = 0
        self.error: Problem | None = None
        self.failure_causes: set[Cause] = set()

    @property
    def is_interrupted(self) -> bool:
        """True after a failure, such as a rate limit, that is unrelated to the request's options."""
        return bool(self.failure_causes - {Cause.REJECTED, Cause.TRANSIENT})

    def send(self, options: RequestOptions, prompts: Sequence[str]) -> Responses:
        if self.is_interrupted:
            return []
        if self._max_calls is not None and len(prompts) > self._max_calls - self.call_count:
            prompts = prompts[: max(self._max_calls - self.call_count, 0)]
            self.error = Problem(
                problem=f"The model check needs more than its budget of {self._max_calls} calls.",
                fix="Raise --max-calls.",
            )
        target, counts = apply_options(self._target, options), Counter(prompts)
        previous_calls = self._sampler.usage.calls
        batches = self._sampler.collect(
            [(build_probe_target(target, prompt), count) for prompt, count in counts.items()]
        )
        self.call_count += self._sampler.usage.calls - previous_calls
        responses: Responses = []
        for prompt, batch in zip(counts, batches, strict=True):
            self.error = batch.error or self.error
            self.failure_causes |= {batch.cause} if batch.cause else set()
            responses += ((prompt, sample) for sample in batch.samples)
        return responses


def build_probe_target(target: ModelTarget, prompt: str = "") -> ProbeTarget:
    """Return the placeholder probe that represents the model check in the sampler and in history."""
    return ProbeTarget(Probe.model_construct(id=MODEL_PROBE, prompt=prompt), target)


def get_api_options(target: ModelTarget) -> VerificationOptions:
    return get_adapter_class(target.type).verification


def apply_options(target: ModelTarget, options: RequestOptions) -> ModelTarget:
    api = get_api_options(target)

    def remove_excluded(body: dict[str, Any]) -> dict[str, Any]:
        excluded = _PROBE_ONLY_FIELDS.union(api.excluded_fields)
        return {key: value for key, value in body.items() if key not in excluded}

    body = remove_excluded(target.extra_body)
    fields = options.reasoning_fields | (api.logprobs_fields if options.logprobs else {})
    fields |= {} if options.seed is None else {"seed": options.seed}
    if api.options_key:
        fields = {api.options_key: remove_excluded(body.get(api.options_key) or {}) | fields}
    update = {
        "max_tokens": options.max_tokens,
        "stream": False,
        "store_raw": False,
        "extra_body": body | fields,
    }
    return target.model_copy(update=update | ({"temperature": 0} if options.greedy else {}))


def count_max_detection_calls(target: ModelTarget) -> int:
    """Return an upper bound: three passes over the reasoning fields, five over `TRIAL_PROMPTS`."""
    return 3 * (1 + len(get_api_options(target).minimal_reasoning)) + 5 * len(TRIAL_PROMPTS)


def detect_options(target: ModelTarget, seed: int, today: date, send: Send) -> tuple[RequestOptions, bool]:
    """Return the most sensitive options that work, and whether the model may know `today`."""
    api = get_api_options(target)
    candidates = [RequestOptions(reasoning_fields=fields) for fields in ({}, *api.minimal_reasoning)]
    base = _detect_logprobs(candidates, send) if api.logprobs_fields else None
    if not (base := base or _detect_direct_answers(candidates, send)):
        return _select_least_reasoning(candidates, send), False

    # A seed has no effect at temperature 0.
    updates: list[dict[str, Any]] = [{"seed": seed}] if api.accepts_seed and target.temperature != 0 else []
    # Near-ties make some answers vary. With logprobs, dropping the seed would only hide a changed default.
    min_repeated = len(TRIAL_PROMPTS) // 2 if base.logprobs else len(TRIAL_PROMPTS) - 1
    options, is_repeatable, prompts = base, False, TRIAL_PROMPTS * 2
    for update in (*updates, {"greedy": True}):
        candidate = base.model_copy(update=update)
        # One call first, since a rejection would apply to all of them.
        if not is_repeatable and (responses := send(candidate, prompts[:1])):
            options = candidate
            is_repeatable = _count_repeated_answers(responses + send(options, prompts[1:])) >= min_repeated
    if base.logprobs:
        return options, _detect_date_knowledge(options, today, send)
    if is_repeatable and not _detect_date_knowledge(options, today, send):
        return options, False
    return base.model_copy(update={"short_answers": True}), False


def _send_once(options: RequestOptions, prompt: str, send: Send) -> Sample | None:
    return next((sample for _, sample in send(options, [prompt])), None)


def _is_direct_answer(sample: Sample) -> bool:
    return bool(sample.text.strip()) and not sample.reasoning_tokens


def _detect_logprobs(candidates: Sequence[RequestOptions], send: Send) -> RequestOptions | None:
    """Prefer the logprobs of an answer. Those of reasoning tokens are the fallback."""
    fallback = None
    for candidate in candidates:
        options = candidate.model_copy(update={"logprobs": True})
        if sample := _send_once(options, PROMPTS[0], send):
            if _is_direct_answer(sample):
                # An endpoint that mixes hosts may return logprobs from only some of them.
                responses = [] if sample.logprobs else send(options, TRIAL_PROMPTS[1:])
                has_logprobs = sample.logprobs or any(response.logprobs for _, response in responses)
                return options if has_logprobs else fallback
            fallback = fallback or (options if sample.logprobs else None)
    return fallback


def _detect_direct_answers(candidates: Sequence[RequestOptions], send: Send) -> RequestOptions | None:
    for options in candidates:
        if (sample := _send_once(options, PROMPTS[0], send)) and _is_direct_answer(sample):
            return options
    return None


def _select_least_reasoning(candidates: Sequence[RequestOptions], send: Send) -> RequestOptions:
    """For a model that always reasons: raise `max_tokens`, and select the options that use the fewest."""
    update = {"max_tokens": REASONING_MAX_TOKENS, "short_answers": True}

    def measure_cost(options: RequestOptions) -> tuple[bool, bool, int]:
        sample = _send_once(options, SHORT_ANSWER_PROMPTS[0], send)
        return (False, not sample.text.strip(), sample.completion_tokens or 0) if sample else (True, True, 0)

    return min((candidate.model_copy(update=update) for candidate in candidates), key=measure_cost)


def _count_repeated_answers(responses: Responses) -> int:
    """Count the distinct non-empty answers that every response to their prompt repeated."""
    groups = ([sample.text for key, sample in responses if key == prompt] for prompt in TRIAL_PROMPTS)
    return len({texts[0].strip() for texts in groups if len(texts) > 1 and len(set(texts)) == 1} - {""})


def _detect_date_knowledge(options: RequestOptions, today: date, send: Send) -> bool:
    """An empty answer is inconclusive. The server's date may differ from `today` by one day."""
    sample = _send_once(options, DATE_QUESTION, send)
    if not (sample and sample.text.strip()):
        return True
    numbers = set(map(int, re.findall(r"[0-9]{1,4}", sample.text)))
    return any({day.year, day.day} <= numbers for day in (today + timedelta(offset) for offset in (-1, 0, 1)))
