"""The registry of model target types. It holds only data, so that loading a config imports no adapter."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal


@dataclass(frozen=True)
class ModelType:
    # `module:Class`, relative to `stillsane.targets.providers`.
    adapter: str
    # Target keys that apply to this type only.
    own_keys: tuple[str, ...] = ()
    unsupported_keys: tuple[str, ...] = ()
    unsupported_probe_parts: tuple[str, ...] = ()
    generates_text: bool = True
    # Environment variables that are read as credentials although no config names them.
    credential_variables: tuple[str, ...] = ()


DEFAULT_MODEL_TYPE = "openai_compatible"

MODEL_TYPES = {
    "openai_compatible": ModelType("openai_chat:OpenAiChat", own_keys=("max_tokens_field",)),
    "openai_responses": ModelType("openai_responses:OpenAiResponses"),
    "anthropic": ModelType("anthropic:Anthropic", own_keys=("anthropic_version",)),
    "gemini": ModelType("gemini:Gemini"),
    "bedrock": ModelType(
        "bedrock:Bedrock",
        own_keys=("region",),
        credential_variables=(
            "AWS_ACCESS_KEY_ID",
            "AWS_SECRET_ACCESS_KEY",
            "AWS_SESSION_TOKEN",
            "AWS_BEARER_TOKEN_BEDROCK",
        ),
    ),
    "openai_embeddings": ModelType(
        "openai_embeddings:OpenAiEmbeddings",
        unsupported_keys=("stream", "temperature", "max_tokens"),
        unsupported_probe_parts=("system", "turns", "attachments", "tools", "tool_choice", "response_format"),
        generates_text=False,
    ),
}

if TYPE_CHECKING:
    ModelTypeName = str
else:
    ModelTypeName = Literal[*MODEL_TYPES]
