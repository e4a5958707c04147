"""Fields that OpenAI's APIs have in common: tool choice, usage, citations and logprobs."""

from stillsane.config.schema.probe import TOOL_MODES, Probe
from stillsane.core.json_values import get_amount, get_count, get_first_count, get_objects, get_text
from stillsane.targets.response_builder import SampleBuilder

OPENAI_URL = "https://api.openai.com/v1"

_CACHED_TOKEN_PATHS = (
    "prompt_tokens_details.cached_tokens",
    "input_tokens_details.cached_tokens",
    "prompt_cache_hit_tokens",
    "num_cached_tokens",
    "cached_tokens",
)
_REASONING_TOKEN_PATHS = (
    "completion_tokens_details.reasoning_tokens",
    "output_tokens_details.reasoning_tokens",
    "reasoning_tokens",
)
_TICKS_PER_USD = 1e10


def build_tool_choice(probe: Probe, name_fields: dict[str, object]) -> object:
    """`name_fields` identifies the required tool in the API's own format."""
    if not (probe.tools and probe.tool_choice):
        return None
    return probe.tool_choice if probe.tool_choice in TOOL_MODES else {"type": "function", **name_fields}


def read_usage(usage: object, builder: SampleBuilder) -> None:
    if not usage:
        return
    prompt = get_first_count(usage, "prompt_tokens", "input_tokens")
    completion = get_first_count(usage, "completion_tokens", "output_tokens")
    cached, reasoning = (
        get_first_count(usage, *_CACHED_TOKEN_PATHS),
        get_first_count(usage, *_REASONING_TOKEN_PATHS),
    )
    total = get_count(usage, "total_tokens")

    # Some servers bill for tokens that are in `total_tokens` but in neither of the two counts.
    unlisted = total - prompt - completion if total and prompt is not None and completion is not None else 0
    if prompt is not None and unlisted > 0 and unlisted == cached != reasoning:
        prompt += unlisted
    elif completion is not None and unlisted > 0:
        completion, reasoning = completion + unlisted, reasoning or unlisted
    elif completion is not None and reasoning and reasoning > completion and not total:
        completion += reasoning
    builder.set_fields(
        prompt_tokens=prompt,
        cached_prompt_tokens=cached,
        completion_tokens=completion,
        reasoning_tokens=reasoning,
        cost_usd=_get_cost_usd(usage),
    )


def read_citations(message: object, builder: SampleBuilder) -> None:
    for annotation in get_objects(message, "annotations.*"):
        builder.add_citation(get_text(annotation, "url_citation.url", "url", "filename", "file_id"))


def read_logprobs(tokens: list[dict[str, object]], builder: SampleBuilder) -> None:
    for token in tokens:
        choices = [token, *get_objects(token, "top_logprobs.*")]
        builder.add_token([(choice.get("token"), choice.get("logprob")) for choice in choices])


def _get_cost_usd(usage: object) -> float | None:
    if (ticks := get_amount(usage, "cost_in_usd_ticks")) is not None:
        return ticks / _TICKS_PER_USD
    cost = get_amount(usage, "cost.total_cost", "cost", "estimated_cost")
    # With the user's own key, OpenRouter's `cost` is only its fee.
    if cost is not None and get_text(usage, "is_byok") == "true":
        return cost + (get_amount(usage, "cost_details.upstream_inference_cost") or 0)
    return cost
