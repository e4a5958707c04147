"""One answer from a target, in the same shape whatever the wire format."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, GetPydanticSchema, TypeAdapter
from pydantic.dataclasses import dataclass
from pydantic_core import core_schema

from stillsane.core.formatting import escape_surrogates

# `invalid_call`: the provider rejected a malformed tool call. `other`: an unrecognised finish reason.
Finish = Literal["complete", "truncated", "refused", "blocked", "invalid_call", "other"]

# A date in a hidden prompt changes `prompt_tokens` by up to this many.
PROMPT_TOKEN_TOLERANCE = 2


def _escape_if_text(value: object) -> object:
    return escape_surrogates(value) if isinstance(value, str) else value


# pydantic's JSON parser admits no lone surrogate, so stored samples load without a call into Python.
_TEXT_SCHEMA = core_schema.json_or_python_schema(
    core_schema.str_schema(),
    core_schema.no_info_before_validator_function(_escape_if_text, core_schema.str_schema()),
)
Text = Annotated[str, GetPydanticSchema(lambda *_: _TEXT_SCHEMA)]


class ToolCall(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    name: Text
    # JSON text as sent, because models do send arguments that do not parse.
    arguments: Text = "{}"
    # The tool's error message, for an agent that runs its own tools.
    error: Text | None = None
    # Anything but a plain function call, such as the provider's web search. Format 1 recorded none of these.
    server_side: bool = False


# Not a BaseModel: with slots it takes a third of the memory, and a large run holds 80,000 samples.
@dataclass(
    frozen=True, slots=True, kw_only=True, config=ConfigDict(validate_by_name=True, serialize_by_alias=True)
)
class Sample:
    """`None` always means that the target did not report it."""

    text: Text = ""
    tool_calls: tuple[ToolCall, ...] = ()
    sources: tuple[Text, ...] | None = None
    finish: Finish = "complete"
    # The provider's raw finish reason, if `finish` is not `complete`.
    finish_reason: Text | None = None
    # True if the answer contained inline reasoning, which was removed from `text`.
    leaked_reasoning: bool = False
    # Check results by label, evaluated on the unredacted answer. Set only if redaction changed it.
    passed_checks: dict[str, bool] = Field(default_factory=dict)

    model_id: Text | None = None
    fingerprint: Text | None = None
    # The route in a gateway's headers, such as the model behind an alias.
    gateway: Text | None = None

    prompt_tokens: int | None = None
    # Of `prompt_tokens`, those that the provider read from its cache.
    cached_prompt_tokens: int | None = None
    completion_tokens: int | None = None
    # Of `completion_tokens`, those spent on hidden reasoning.
    reasoning_tokens: int | None = None
    cost_usd: float | None = None
    cost_estimated: bool = False
    latency_s: float | None = None
    first_token_s: float | None = None
    attempts: int = 1
    # A label for each earlier attempt's error, such as `HTTP 500`.
    failed_attempts: tuple[str, ...] = ()
    at: datetime | None = None
    # In a baseline: 0 for the first capture, and one more for each `baseline --extend`.
    capture_index: int = Field(default=0, validation_alias="sitting", serialization_alias="sitting")
    # Format 1 stored fewer fields, so a default value in such a sample means unknown.
    from_format_1: bool = False
    # For an app: the `*_path` keys that matched nothing.
    unfound_paths: tuple[str, ...] = ()
    raw: Text | None = None

    # Never stored.
    # The response's structure, set with `unfound_paths` to help correct them.
    reply_shape: Text | None = Field(default=None, exclude=True)
    # For an app: a `sources_path` that selects the sources' titles or URLs, if the response has them.
    stable_sources_path: Text | None = Field(default=None, exclude=True)
    # The cookies and saved values that the answer contains unredacted.
    session_values: tuple[Text, ...] = Field(default=(), exclude=True)
    # Set if this is the defective response to an earlier turn: that turn's number.
    broken_turn: int | None = Field(default=None, exclude=True)
    reply_id: Text | None = Field(default=None, exclude=True)
    # For each token of the answer: the token, and the top logprobs at its position.
    logprobs: tuple[tuple[Text, dict[Text, float]], ...] | None = Field(default=None, exclude=True)


SAMPLE_JSON = TypeAdapter(Sample)


def serialize_sample(sample: Sample) -> dict[str, Any]:
    """Return the stored fields of `sample`, without defaults."""
    return dict(SAMPLE_JSON.dump_python(sample, mode="json", exclude_defaults=True))
