"""Signals of what a target reports beside its answer: its identity, token counts, cost and latency."""

from collections import Counter
from collections.abc import Iterable
from operator import attrgetter

from stillsane.core.sample import PROMPT_TOKEN_TOLERANCE, Sample
from stillsane.signals.signal import NumericSignal, Signal

# Few tokens are shorter, so any further completion tokens are not in the text.
MIN_BYTES_PER_TOKEN = 2


def count_identities(samples: Iterable[Sample], signal: Signal) -> Counter[str]:
    return Counter(filter(None, map(attrgetter(signal.name), samples)))


def _count_visible_tokens(sample: Sample) -> float | None:
    return sample.completion_tokens and sample.completion_tokens - (sample.reasoning_tokens or 0)


def _count_reasoning_tokens(sample: Sample) -> float | None:
    if sample.reasoning_tokens is not None or sample.completion_tokens is None:
        return sample.reasoning_tokens
    output = sample.text
    for call in sample.tool_calls:
        output += call.name + call.arguments
    return max(sample.completion_tokens - len(output.encode()) // MIN_BYTES_PER_TOKEN, 0)


def _count_prompt_tokens(sample: Sample) -> float | None:
    # The count includes whatever a provider's own tools fetched.
    return None if any(call.server_side for call in sample.tool_calls) else sample.prompt_tokens


# Each is named after a field of `Sample`.
IDENTITY_SIGNALS = (
    Signal("model_id", "model", "identity", "The reported model changed", includes_model_output=False),
    Signal("gateway", "model", "identity", "The gateway's route changed", includes_model_output=False),
    FINGERPRINT := Signal(
        "fingerprint",
        "model",
        "identity",
        "The fingerprint changed",
        includes_model_output=False,
        max_level="warn",
    ),
)
NUMERIC_SIGNALS = (
    PROMPT_TOKENS := NumericSignal(
        "prompt_tokens",
        "model",
        "identity",
        "The same request reaches the model as a {longer} prompt",
        _count_prompt_tokens,
        "{:,.0f} tokens",
        min_difference=2 * PROMPT_TOKEN_TOLERANCE,
        min_ratio=1.01,
        includes_model_output=False,
        max_level="warn",
        requires_format_2=True,
    ),
    NumericSignal(
        "reasoning_tokens",
        "model",
        "identity",
        "The model's reasoning {grew}",
        _count_reasoning_tokens,
        "{:,.0f} tokens",
        min_difference=60,
        min_ratio=3,
        includes_model_output=False,
        max_level="warn",
        part_of="completion_tokens",
        requires_format_2=True,
    ),
    # Only recorded in history. `length_chars` is what is tested.
    NumericSignal(
        "completion_tokens",
        "wording",
        "content",
        "The answers are {longer}",
        _count_visible_tokens,
        "{:,.0f} tokens",
        min_difference=3,
        min_ratio=1,
        includes_model_output=False,
        max_level="pass",
    ),
    NumericSignal(
        "cost",
        "spend",
        "cost",
        "A call costs {more}",
        attrgetter("cost_usd"),
        "${:.3g}",
        min_difference=1e-6,
        min_ratio=1.25,
        includes_model_output=False,
    ),
    *(
        NumericSignal(
            name,
            "spend",
            "latency",
            summary_template,
            attrgetter(f"{name}_s"),
            "{:.2f} s",
            min_difference=0.5,
            min_ratio=1.25,
            includes_model_output=False,
            max_level="warn",
            part_of=None if name == "latency" else "latency",
        )
        for name, summary_template in (
            ("latency", "Answers take {more} time"),
            ("first_token", "The first token takes {more} time"),
        )
    ),
)
