"""The models of a target and of the requests around its main one: `oauth`, `setup`, `poll`, `teardown`.

Field descriptions also generate the editor schema and the docs' tables.
"""

import re
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from stillsane.config.document import ConfigValueError, is_null
from stillsane.config.schema import aliases, fields
from stillsane.config.schema.base import ConfigModel, list_keys
from stillsane.config.schema.fields import (
    BUILT_IN_PLACEHOLDERS,
    JsonObject,
    JsonPath,
    Name,
    Names,
    accept_single_item,
    check_braces,
    check_placeholders,
    find_placeholders,
    iter_strings,
    parse_json_body,
    parse_placeholder,
)
from stillsane.core.names import suggest_name
from stillsane.core.target_types import DEFAULT_MODEL_TYPE, MODEL_TYPES, ModelTypeName
from stillsane.redaction.patterns import VARIABLE, format_key

_SHELL_OPERATOR = re.compile(r"\|\|?|&&|<|[12]?>>?(&[12]|/dev/null)?")
# Unknown keys that get advice on authentication.
_AUTH_KEY_SYNONYMS = (
    "auth",
    "authentication",
    "authorization",
    "login",
    "credentials",
    "bearer",
    "token",
    "oauth2",
)


def _validate_saved_name(name: str) -> str:
    if name in BUILT_IN_PLACEHOLDERS or not re.fullmatch(r"\w[\w-]*", name):
        fix = "Use letters, digits and `_`, and no name that is built in, such as `prompt` or `uuid`."
        raise ConfigValueError(f"A value cannot be saved as `{name}`.", fix)
    return name


def _convert_header_to_path(raw_value: Any) -> Any:
    is_header = isinstance(raw_value, dict) and raw_value.keys() == {"header"}
    return f"header:{raw_value['header']}" if is_header else raw_value


def _join_scopes(raw_value: Any) -> Any:
    return " ".join(map(str, raw_value)) if isinstance(raw_value, list) else raw_value


Method = Annotated[Literal["GET", "POST", "PUT", "PATCH", "DELETE"], BeforeValidator(aliases.to_upper_case)]
Headers = dict[fields.HeaderName, fields.HeaderValue]
Saves = dict[
    Annotated[str, AfterValidator(_validate_saved_name)],
    Annotated[
        fields.JsonPath, BeforeValidator(_convert_header_to_path, json_schema_input_type=str | dict[str, str])
    ],
]
Condition = dict[fields.JsonPath, fields.Json]


class OAuth(ConfigModel):
    token_url: fields.Url = Field(description="Where tokens are issued. Takes `${VAR}`")
    client_id_env: fields.VariableName = Field(description="The variable that holds the client's id")
    client_secret_env: fields.VariableName = Field(description="The variable that holds its secret")
    scope: Annotated[
        fields.Template, BeforeValidator(_join_scopes, json_schema_input_type=str | list[str])
    ] = Field(default="", description="The scopes to ask for")
    audience: fields.Template = Field(default="", description="The API that the token is for, as Auth0 needs")


class Step(ConfigModel):
    method: Method = Field(default="POST", description="The HTTP method")
    path: fields.Template = Field(default="", description="Added to `base_url`, unless it is a full URL")
    headers: Headers = Field(default={}, description="Added to the target's headers")
    body: fields.Body = Field(default=None, description="What to send")
    save: Saves = Field(default={}, description="Names for values in the response, each with its path")

    @classmethod
    def expand_shorthand(cls, raw_value: Any) -> Any:
        return parse_json_body(raw_value)


class Poll(Step):
    method: Method = Field(default="GET", description="The HTTP method")
    until: Condition = Field(default={}, description="Paths, each with the value that means done")
    fail: Condition = Field(default={}, description="Paths, each with the value that means failed")
    every: fields.Seconds | None = Field(
        default=None, ge=0.01, description="The wait between polls. Unset, it grows from 0.1 s to 5 s"
    )

    @model_validator(mode="after")
    def _reject_save(self) -> Self:
        if self.save:
            raise ConfigValueError(
                "`save` is not allowed under `poll`.",
                "Its last response is the answer: use `response_path`.",
                "save",
            )
        return self


class BaseTarget(ConfigModel):
    name: Name = Field(description="Names the target in reports and in `--target`")
    model: fields.Setting | None = Field(default=None, description="The model to ask for")
    timeout_s: fields.Seconds = Field(default=60, gt=0, description="Seconds allowed for one answer")
    retries: int = Field(default=2, ge=0, le=20, description="Further attempts after a failed call")
    retry_backoff_s: fields.Seconds = Field(default=1, description="Seconds before the first retry")
    concurrency: int | None = Field(
        default=None, ge=1, description="The maximum concurrent calls. Unset, it adapts"
    )
    requests_per_minute: float | None = Field(
        default=None,
        ge=0.1,
        allow_inf_nan=False,
        description="Spaces calls evenly, to stay under a quota",
    )
    watch_fingerprint: bool = Field(
        default=True,
        description="Warn when a steady `system_fingerprint` is replaced, unless it has changed twice, "
        "which shows that it rotates",
    )
    escalate_fingerprint: bool = Field(default=False, description="Make that warning a DRIFT")
    store_raw: bool = Field(default=False, description="Keep each whole response beside the answer")
    candidate: bool = Field(default=False, description="Leave it out of `baseline` and `check` unless named")
    # File and line, for errors that are found after loading.
    source_location: SkipJsonSchema[str] = Field(default="", exclude=True)
    # Relative paths are resolved against this.
    config_directory: SkipJsonSchema[Path] = Field(default=Path(), exclude=True)

    @classmethod
    def build_unknown_key_error(cls, key: str) -> ConfigValueError:
        types = [name for name, section in TARGET_TYPES.items() if key in list_keys(section)]
        if types:
            problem = f"`{key}` does not apply to a target of this type."
            return ConfigValueError(problem, f"Remove it, or set `type` to {' or '.join(types)}.", key)
        if key.lower() in _AUTH_KEY_SYNONYMS:
            fix = (
                "A key goes in `api_key_env`, client credentials in `oauth`, and a login request in `setup`."
            )
            return ConfigValueError(f"Unknown key `{key}`.", fix, key)
        if key in aliases.MODEL_PARAMETERS and "extra_body" in list_keys(cls):
            return ConfigValueError(f"Unknown key `{key}`.", "Put it under `extra_body`.", key)
        return super().build_unknown_key_error(key)


class WebTarget(BaseTarget):
    base_url: fields.Url | None = Field(default=None, description="Where the endpoint is. Takes `${VAR}`")
    api_key_env: fields.VariableName | None = Field(
        default=None, description="The variable that holds the key"
    )
    api_key_header: fields.HeaderName | None = Field(
        default=None, description="The header that carries the key, if not the API's usual one"
    )
    api_key_prefix: fields.KeyPrefix | None = Field(
        default=None, description="Text before the key in that header"
    )
    headers: Headers = Field(default={}, description="More request headers. Values take `${VAR}`")
    oauth: OAuth | None = Field(default=None, description="Log in with OAuth client credentials")
    client_cert: fields.Template | None = Field(
        default=None, description="For mutual TLS: a PEM file, or `${VAR}` that holds its path or its text"
    )
    client_key: fields.Template | None = Field(
        default=None, description="Its private key, likewise, unless it is in the same file"
    )
    ca_cert: fields.Template | None = Field(
        default=None, description="The private authority that signed the server's certificate, likewise"
    )

    @model_validator(mode="after")
    def _check_authentication(self) -> Self:
        if self.client_key and not self.client_cert:
            raise ConfigValueError("`client_key` needs `client_cert`.", "Add the certificate.", "client_key")
        uses_authorization_header = "authorization" in map(str.lower, self.headers) or (
            self.api_key_env and (self.api_key_header or "authorization").lower() == "authorization"
        )
        if self.oauth and uses_authorization_header:
            fix = "Keep one of them, or send the key in another header with `api_key_header`."
            raise ConfigValueError(
                "`oauth` and a key would both fill the Authorization header.", fix, "oauth"
            )
        return self


class ModelTarget(WebTarget):
    type: ModelTypeName = Field(default=DEFAULT_MODEL_TYPE, description="The API's wire format")
    temperature: float | None = Field(default=None, ge=0, description="Sent only when set")
    max_tokens: int | None = Field(default=None, ge=1, description="The maximum tokens in an answer")
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] | None = Field(
        default=None, description="`openai_compatible` only: the name that `max_tokens` is sent under"
    )
    anthropic_version: Name | None = Field(default=None, description="`anthropic` only: the API version")
    region: fields.Template | None = Field(
        default=None, description="`bedrock` only: the AWS region, if not `AWS_REGION`"
    )
    stream: bool = Field(default=False, description="Stream the answer, and time its first token")
    extra_body: JsonObject = Field(default={}, description="More fields for the request body")
    verify_model: bool = Field(
        default=True, description="Make a few short calls that tell whether the model is the same"
    )

    @model_validator(mode="after")
    def _check_type_keys(self) -> Self:
        for name, model_type in MODEL_TYPES.items():
            for key in model_type.own_keys if name != self.type else ():
                if getattr(self, key) is not None:
                    raise ConfigValueError(
                        f"`{key}` applies only to a target of type {name}.", "Remove it.", key
                    )
        if self.model is None and self.type != DEFAULT_MODEL_TYPE:
            raise ConfigValueError(f"A target of type {self.type} needs `model`.", "Add it.")
        for key in MODEL_TYPES[self.type].unsupported_keys:
            if getattr(self, key) != ModelTarget.model_fields[key].default:
                raise ConfigValueError(
                    f"`{key}` does not apply to a target of type {self.type}.", "Remove it.", key
                )
        check_placeholders(self.base_url, (), "base_url")
        check_placeholders(self.headers, ["uuid"], "headers")
        # Matches only whole values, since a chat template has braces of its own.
        if any(parse_placeholder(text) or VARIABLE.fullmatch(text) for text in iter_strings(self.extra_body)):
            fix = "Write the value itself, or use `type: http`, whose `body` is a template."
            raise ConfigValueError(
                "Nothing fills a placeholder or a variable in `extra_body`.", fix, "extra_body"
            )
        return self


class ReplyPaths(ConfigModel):
    """Paths to the parts of an answer in an app's JSON."""

    response_path: JsonPath | None = Field(default=None, description="Path to the answer in a JSON response")
    tool_calls_path: JsonPath | None = Field(default=None, description="Path to the tool calls")
    sources_path: JsonPath | None = Field(default=None, description="Path to the retrieved sources")
    model_path: JsonPath | None = Field(default=None, description="Path to the id of the model that answered")
    prompt_tokens_path: JsonPath | None = Field(
        default=None, description="Path to the count of prompt tokens"
    )
    completion_tokens_path: JsonPath | None = Field(
        default=None, description="Path to the count of answer tokens"
    )
    cost_path: JsonPath | None = Field(default=None, description="Path to the call's cost in US dollars")


class HttpTarget(WebTarget, ReplyPaths):
    type: Literal["http"] = Field(default="http", description="Your own app, over HTTP")
    path: fields.Template = Field(default="", description="Added to `base_url`. Takes `${VAR}`")
    method: Method = Field(default="POST", description="The HTTP method")
    body: fields.Body = Field(default=None, description="The request, with placeholders such as `{{prompt}}`")
    stream: Annotated[
        Literal["sse", "ndjson", "vercel", "ag-ui"] | None, BeforeValidator(aliases.convert_off_to_none)
    ] = Field(default=None, description="The stream format: `sse`, `ndjson`, `vercel` or `ag-ui`")
    setup: Annotated[list[Step], accept_single_item(Step)] = Field(
        default=[], description="Requests to make before each sample"
    )
    save: Saves = Field(default={}, description="Names for values in the response, each with its path")
    poll: Poll | None = Field(default=None, description="The request to repeat until the answer is ready")
    teardown: Annotated[list[Step], accept_single_item(Step)] = Field(
        default=[], description="Requests to make after each sample, even a failed one"
    )

    @classmethod
    def expand_shorthand(cls, raw_value: Any) -> Any:
        return parse_json_body(raw_value)

    @property
    def placeholders(self) -> list[str]:
        """The placeholders of every request up to the answer, which excludes `teardown`."""
        steps: list[Step | HttpTarget] = [self, *self.setup, *([self.poll] if self.poll else [])]
        return find_placeholders([self.base_url, *([step.path, step.body] for step in steps)])

    @property
    def is_run_input(self) -> bool:
        """True if the request is AG-UI's `RunAgentInput`, which `body` only extends."""
        is_mapping = isinstance(self.body, dict | None)
        return self.stream == "ag-ui" and is_mapping and "prompt" not in self.placeholders

    @property
    def sends_turns_separately(self) -> bool:
        """True if the app stores the conversation, so that each user turn repeats the main request."""
        is_prompt_in_setup = "prompt" in find_placeholders([[step.path, step.body] for step in self.setup])
        return not (self.is_run_input or is_prompt_in_setup or "turns" in self.placeholders)

    @model_validator(mode="after")
    def _check_templates(self) -> Self:
        if self.base_url is None:
            raise ConfigValueError("A target of type http needs `base_url`.", "Add your app's URL.")
        check_placeholders(self.base_url, BUILT_IN_PLACEHOLDERS, "base_url")
        steps_in_order: list[tuple[Step | HttpTarget, tuple[str | int, ...]]] = [
            *((step, ("setup", index)) for index, step in enumerate(self.setup)),
            (self, ()),
            *([(self.poll, ("poll",))] if self.poll else []),
            *((step, ("teardown", index)) for index, step in enumerate(self.teardown)),
        ]
        saved: list[str] = []
        for step, at in steps_in_order:
            check_placeholders(step.path, [*BUILT_IN_PLACEHOLDERS, *saved], *at, "path")
            check_braces(step.path, [*BUILT_IN_PLACEHOLDERS, *saved], *at, "path")
            # The main request can pass what it saves on to the conversation's next turn.
            available = [*saved, *self.save] if step is self and self.sends_turns_separately else saved
            check_placeholders(step.body, [*BUILT_IN_PLACEHOLDERS, *available], *at, "body")
            check_placeholders(step.headers, ["uuid", "attachment.media_type", *available], *at, "headers")
            saved += step.save
        return self


def _split_command(raw_value: Any) -> Any:
    if not isinstance(raw_value, str):
        return raw_value
    try:
        arguments = shlex.split(raw_value)
    except ValueError:
        raise ConfigValueError(
            "`command` has an unclosed quotation mark.", "Write it as a list of arguments."
        ) from None
    if operator := next(filter(_SHELL_OPERATOR.fullmatch, arguments), None):
        fix = "Put the line in a script, or write `command: [sh, -c, 'THE LINE']`."
        raise ConfigValueError(f"`command` runs with no shell, so `{operator}` would be an argument.", fix)
    return arguments


class CommandTarget(BaseTarget, ReplyPaths):
    type: Literal["command"] = Field(default="command", description="Any program. Not in the Action")
    command: Annotated[
        list[fields.Text],
        Field(min_length=1),
        BeforeValidator(_split_command, json_schema_input_type=list[Any] | str),
    ] = Field(description="The program and its arguments, run in the config's directory with no shell")

    @model_validator(mode="after")
    def _reject_placeholders(self) -> Self:
        if set(find_placeholders(self.command)) & set(BUILT_IN_PLACEHOLDERS) or any(
            map(VARIABLE.fullmatch, self.command)
        ):
            fix = "The program gets the probe as JSON on its standard input, and inherits the environment."
            raise ConfigValueError("Nothing fills a placeholder or a variable in `command`.", fix, "command")
        return self


class ClaudeCodeTarget(BaseTarget):
    type: Literal["claude_code"] = Field(default="claude_code", description="The Claude Code command line")
    claude_command: fields.Setting = Field(default="claude", description="The program to run")
    allowed_tools: Names = Field(default=[], description="The only tools that it may use")


TARGET_TYPES: dict[str, type[BaseTarget]] = {
    name: section
    for section in (ModelTarget, HttpTarget, CommandTarget, ClaudeCodeTarget)
    for name in get_args(section.__annotations__["type"])
}


def add_default_type(raw_value: Any) -> Any:
    if not isinstance(raw_value, dict):
        return raw_value
    name = DEFAULT_MODEL_TYPE if is_null(raw_value.get("type")) else str(raw_value["type"])
    if name not in TARGET_TYPES:
        raise ConfigValueError(
            f"Unknown target type `{format_key(name)}`.", suggest_name(name, TARGET_TYPES), "type"
        )
    return {**raw_value, "type": name}


Target = Annotated[ModelTarget | HttpTarget | CommandTarget | ClaudeCodeTarget, Field(discriminator="type")]
