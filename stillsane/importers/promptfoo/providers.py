"""Converts promptfoo's providers to targets. A literal credential is never copied."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from stillsane.config.schema.fields import to_json_value
from stillsane.config.schema.target import TARGET_TYPES, Target
from stillsane.config.yaml import parse_yaml
from stillsane.core.errors import StillsaneError
from stillsane.importers.promptfoo.source import (
    Source,
    UnsupportedError,
    is_code,
    render_template,
    to_dict,
    to_js_string,
    to_list,
    validate_settings,
)
from stillsane.redaction.patterns import VARIABLE, find_credentials, is_secret_header
from stillsane.redaction.secrets import redact_body, redact_url

_COMPATIBLE = "openai_compatible"
# By provider id prefix: the target type, the base URL, and promptfoo's default API key variable.
_VENDORS: dict[str, tuple[str, str | None, str | None]] = {
    "openai": (_COMPATIBLE, "https://api.openai.com/v1", "OPENAI_API_KEY"),
    "anthropic": ("anthropic", None, "ANTHROPIC_API_KEY"),
    "google": ("gemini", None, "GOOGLE_API_KEY"),
    "vertex": ("gemini", None, None),
    "bedrock": ("bedrock", None, None),
    "azure": (_COMPATIBLE, None, "AZURE_API_KEY"),
    "azureopenai": (_COMPATIBLE, None, "AZURE_OPENAI_API_KEY"),
    "cerebras": (_COMPATIBLE, "https://api.cerebras.ai/v1", "CEREBRAS_API_KEY"),
    "cohere": (_COMPATIBLE, "https://api.cohere.ai/compatibility/v1", "COHERE_API_KEY"),
    "deepseek": (_COMPATIBLE, "https://api.deepseek.com/v1", "DEEPSEEK_API_KEY"),
    "fireworks": (_COMPATIBLE, "https://api.fireworks.ai/inference/v1", "FIREWORKS_API_KEY"),
    "groq": (_COMPATIBLE, "https://api.groq.com/openai/v1", "GROQ_API_KEY"),
    "litellm": (_COMPATIBLE, "http://localhost:4000", "LITELLM_API_KEY"),
    "localai": (_COMPATIBLE, "http://localhost:8080/v1", None),
    "mistral": (_COMPATIBLE, "https://api.mistral.ai/v1", "MISTRAL_API_KEY"),
    "ollama": (_COMPATIBLE, "http://localhost:11434/v1", None),
    "openrouter": (_COMPATIBLE, "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
    "perplexity": (_COMPATIBLE, "https://api.perplexity.ai", "PERPLEXITY_API_KEY"),
    "togetherai": (_COMPATIBLE, "https://api.together.xyz/v1", "TOGETHER_API_KEY"),
    "xai": (_COMPATIBLE, "https://api.x.ai/v1", "XAI_API_KEY"),
}
# By the id segment between vendor and model: the target type that it selects, if any.
_MODES = {
    **dict.fromkeys(("chat", "messages", "converse", "completion")),
    "responses": "openai_responses",
    "embedding": "openai_embeddings",
    "embeddings": "openai_embeddings",
}
_UNSUPPORTED_PRODUCTS = re.compile(
    r"(assistants?|agents?|image|video|realtime|live|moderation|transcription|tts|speech|decisions|agents-api|codex|kb|voice|chatkit|codex-[\w-]+"
    r"|foundry-agent|claude-agent-sdk|claude-code)(:|$)"
)
_RESPONSES_ONLY_MODEL = re.compile(
    r"(gpt-5[.\d]*|o\d)-(pro|codex)|o\d(-mini)?-deep-research|computer-use-|gpt-daybreak-|gpt-rosalind-research"
)
_VERTEX_HOSTS = {
    "global": "aiplatform.googleapis.com",
    "us": "aiplatform.us.rep.googleapis.com",
    "eu": "aiplatform.eu.rep.googleapis.com",
}
_MAX_TOKENS_KEYS = (
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "maxOutputTokens",
    "maxTokens",
    "num_predict",
)
_PASSTHROUGH_KEYS = {
    _COMPATIBLE: (
        "top_p",
        "seed",
        "stop",
        "frequency_penalty",
        "presence_penalty",
        "reasoning_effort",
        "verbosity",
    ),
    "openai_responses": ("top_p", "reasoning", "instructions"),
    "anthropic": ("top_p", "top_k", "stop_sequences", "thinking"),
    "gemini": ("generationConfig", "safetySettings"),
}
# promptfoo has these on the provider or the prompt, and stillsane on the probe.
PROBE_KEYS = ("tools", "tool_choice", "response_format")
_JSON_PATH = re.compile(r"json\??((\??\.[A-Za-z_]\w*|\[\d+\])+);?")


@dataclass(frozen=True)
class Provider:
    raw_target: dict[str, Any]
    target: Target
    # The label and the id, by which a test selects this provider.
    names: tuple[str, ...]
    config: dict[str, Any]
    # Patterns that select this provider's prompts. Empty selects all.
    prompts: list[Any]
    has_transform: bool


def iter_providers(source: Source, constants: Mapping[str, Any]) -> Iterator[Provider]:
    used_names: set[str] = set()
    for raw_value in to_list(source.config.get("providers") or source.config.get("targets")):
        with source.skip_unsupported("A provider"):
            for entry in map(_normalize_entry, to_list(source.resolve_reference(raw_value))):
                with source.skip_unsupported(f"Provider `{redact_url(entry['id'])}`"):
                    yield _convert_provider(source, entry, constants, used_names)


def _normalize_entry(raw_value: Any) -> dict[str, Any]:
    if not isinstance(raw_value, dict):
        return {"id": to_js_string(raw_value)}
    if "id" not in raw_value and len(raw_value) == 1:
        [(name, settings)] = raw_value.items()
        return {**to_dict(settings), "id": name}
    return {**raw_value, "id": to_js_string(raw_value.get("id"))}


def _convert_provider(
    source: Source, entry: dict[str, Any], constants: Mapping[str, Any], used_names: set[str]
) -> Provider:
    provider_id, config = entry["id"], to_dict(source.resolve_reference(entry.get("config")))
    unused = {key: value for key, value in config.items() if key not in (*PROBE_KEYS, "functions")}
    if not provider_id:
        raise UnsupportedError("it has no `id`.")
    if provider_id.startswith(("exec:", "python:", "package:")) or is_code(
        provider_id.removeprefix("file://")
    ):
        raise UnsupportedError("it is code, which is not run. A target of type `command` can call it.")
    is_app = re.fullmatch(r"https?(://.*)?|\{\{.*", provider_id)
    settings = (
        _build_http_settings(provider_id, unused, constants)
        if is_app
        else _build_model_settings(provider_id, unused)
    )
    if headers := to_dict(unused.pop("headers", None)):
        settings["headers"] = {name: _convert_header(name, value) for name, value in headers.items()}

    stem = to_js_string(entry.get("label")).strip() or settings.get("model") or "app"
    name = next(name for number in count(1) if (name := stem + f"-{number}" * (number > 1)) not in used_names)
    raw_target = {"name": name, **{key: value for key, value in settings.items() if value not in (None, {})}}
    target = validate_settings(TARGET_TYPES[raw_target["type"]], raw_target)
    used_names.add(name)
    for key in unused:
        source.record_omission(f"`{key}` of provider `{name}`", "no setting matches it.")
    return Provider(
        raw_target, target, (name, provider_id), config, to_list(entry.get("prompts")), "transform" in entry
    )


def _build_model_settings(provider_id: str, config: dict[str, Any]) -> dict[str, Any]:
    """Remove each converted key from `config`."""
    vendor, _, model = provider_id.partition(":")
    if vendor not in _VENDORS or _UNSUPPORTED_PRODUCTS.match(model):
        raise UnsupportedError("no type of target matches it.")
    target_type, base_url, variable = _VENDORS[vendor]
    mode, _, rest = model.partition(":")
    if vendor == "openai" and mode not in _MODES:
        mode, rest = _select_openai_mode(mode), model
    if mode in _MODES:
        if (vendor, mode) == ("openai", "completion") or (_MODES[mode] and target_type != _COMPATIBLE):
            raise UnsupportedError("no type of target matches it.")
        target_type, model = _MODES[mode] or target_type, rest
    if not (model := _convert_variables(model or config.pop("model", ""))):
        raise UnsupportedError("it names no model.")

    is_azure = vendor.startswith("azure")
    url = config.pop("apiBaseUrl", None)
    if host := config.pop("apiHost", None):
        url = url or f"https://{to_js_string(host).removeprefix('https://')}" + "/v1" * (not is_azure)
    if is_azure:
        url = f"{to_js_string(url or 'https://{{env.AZURE_API_HOST}}').rstrip('/')}/openai/v1"
        config.pop("apiVersion", None)
    region = config.pop("region", None) if vendor in ("bedrock", "vertex") else None
    if vendor == "vertex":
        if not model.startswith(("gemini", "claude")):
            raise UnsupportedError("no type of target matches it.")
        target_type = "anthropic" if model.startswith("claude") else target_type
        region = region or "us-central1"
        project = config.pop("projectId", "{{env.GOOGLE_CLOUD_PROJECT}}")
        host = _VERTEX_HOSTS.get(to_js_string(region), f"{region}-aiplatform.googleapis.com")
        url = f"https://{host}/v1/projects/{project}/locations/{region}"
    from_environment = VARIABLE.fullmatch(_convert_variables(to_js_string(config.pop("apiKey", None))))
    # promptfoo sends no other limit to the Responses API.
    limit_keys = ["max_output_tokens"] if target_type == "openai_responses" else _MAX_TOKENS_KEYS
    limits = [config.pop(key) for key in limit_keys if key in config]
    passthrough = {key: config.pop(key) for key in _PASSTHROUGH_KEYS.get(target_type, ()) if key in config}
    if target_type == "openai_responses":
        if effort := config.pop("reasoning_effort", None):
            passthrough["reasoning"] = {"effort": effort} | to_dict(passthrough.get("reasoning"))
        if verbosity := config.pop("verbosity", None):
            passthrough["text"] = {"verbosity": verbosity}
    return {
        "type": target_type,
        "base_url": _convert_url(url) if url else base_url,
        "model": model,
        "region": (region or "us-east-1") if target_type == "bedrock" else None,
        "api_key_env": config.pop("apiKeyEnvar", from_environment[1] if from_environment else variable),
        "api_key_header": "api-key" if is_azure else None,
        "temperature": config.pop("temperature", None),
        "max_tokens": next(iter(limits), None),
        "extra_body": _replace_credentials(passthrough | to_dict(config.pop("passthrough", None))),
    }


def _select_openai_mode(model: str) -> str:
    """Return the key of `_MODES` that promptfoo uses for a bare `openai:MODEL` id."""
    version = re.match(r"gpt-(?!35\b)(\d{1,9})(?:\.(\d{1,9}))?(?:-|$)", model)
    if (version and (int(version[1]), int(version[2] or 0)) >= (5, 6)) or _RESPONSES_ONLY_MODEL.match(model):
        return "responses"
    if model.startswith("text-embedding-"):
        return "embedding"
    return "completion" if model.startswith(("gpt-3.5-turbo-instruct", "babbage-", "davinci-")) else "chat"


def _build_http_settings(
    provider_id: str, config: dict[str, Any], constants: Mapping[str, Any]
) -> dict[str, Any]:
    """Remove each converted key from `config`."""
    if config.get("request") or config.get("transformRequest"):
        raise UnsupportedError("it sets `request` or `transformRequest`, which are not supported.")
    url = _convert_url(config.pop("url", provider_id))
    if parameters := to_dict(config.pop("queryParams", None)):
        query = "&".join(f"{name}={to_js_string(value)}" for name, value in parameters.items())
        url = _convert_url(url + "?&"["?" in url] + query)
    body = config.pop("body", None)
    if isinstance(body, str) and body.lstrip().startswith("{"):
        with suppress(StillsaneError):
            body = to_json_value(parse_yaml(body, Path()))
    parser = next((key for key in ("transformResponse", "responseParser") if key in config), "")
    if path := _JSON_PATH.fullmatch(to_js_string(config.get(parser)).strip()):
        del config[parser]
    return {
        "type": "http",
        "base_url": url,
        "method": config.pop("method", None),
        "body": _replace_credentials(_convert_variables(body, constants)),
        "response_path": path and path[1].replace("?", "").removeprefix("."),
    }


def _convert_variables(value: Any, constants: Mapping[str, Any] = {"prompt": "{{prompt}}"}) -> Any:
    def get_variable(name: str) -> Any:
        if name.startswith("env."):
            return f"${{{name[4:]}}}"
        if name not in constants:
            raise UnsupportedError(f"it uses the variable `{name}`, and a target is sent only the prompt.")
        return constants[name]

    return render_template(value, get_variable)


def _convert_url(raw_value: Any) -> str:
    url = _convert_variables(to_js_string(raw_value))
    if redact_url(url) != url:
        raise UnsupportedError(
            "its URL contains a credential. Write `{{env.NAME}}` there, and convert it again."
        )
    return str(url)


def _convert_header(name: str, raw_value: Any) -> str:
    value = str(_convert_variables(to_js_string(raw_value)))
    if VARIABLE.search(value) or not (is_secret_header(name, value) or find_credentials(value)):
        return value
    scheme = re.match(r"(Bearer|Basic) |", value, re.IGNORECASE)
    return f"{scheme and scheme[0]}${{{_build_variable_name(name)}}}"


def _replace_credentials(body: Any, redacted: Any = None, name: str = "") -> Any:
    redacted = redact_body(body) if redacted is None else redacted
    if isinstance(body, dict):
        return {key: _replace_credentials(value, redacted[key], key) for key, value in body.items()}
    if isinstance(body, list):
        return [
            _replace_credentials(item, redacted_item, name)
            for item, redacted_item in zip(body, redacted, strict=True)
        ]
    return f"${{{_build_variable_name(name)}}}" if redacted != body and not VARIABLE.search(body) else body


def _build_variable_name(name: str) -> str:
    return "APP_" + re.sub(r"[^A-Z0-9]+", "_", name.upper())
