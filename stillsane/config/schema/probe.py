"""The probe models. Field descriptions also generate the editor schema and the docs' tables."""

from datetime import date
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from stillsane.checks.checks import Check
from stillsane.config.document import Attachment, ConfigValueError
from stillsane.config.schema import aliases, fields
from stillsane.config.schema.base import ConfigModel, list_keys
from stillsane.config.schema.fields import (
    JsonObject,
    Name,
    Names,
    Text,
    accept_single_item,
    parse_date,
    parse_fraction,
)
from stillsane.core.names import suggest_name
from stillsane.core.report import Problem

Strategy = Literal["exact", "lenient", "json", "shape", "first_line", "refusal"]

MAX_SAMPLES = 1_000
TOOL_MODES = ("auto", "none", "required")
# Maps a probe key to the synonyms for which an unknown-key error suggests it.
_KEY_SYNONYMS = {
    "attachments": ("file", "files", "image", "images", "pdf", "document", "documents"),
    "checks": ("assert", "assertions", "expect", "expected"),
    "id": ("name",),
    "mute_until": ("mute", "muted", "skip", "disabled"),
    "prompt": ("question", "input", "query"),
    "turns": ("messages", "history"),
}


def find_key_for_synonym(guess: str) -> str | None:
    return next((key for key, guesses in _KEY_SYNONYMS.items() if guess in guesses), None)


class ScriptedCall(ConfigModel):
    name: Name = Field(description="The tool that was called")
    arguments: JsonObject = Field(default={}, description="Its arguments")
    id: Name | None = Field(default=None, description="What a `tool` turn's `tool_call_id` refers to")

    @classmethod
    def expand_shorthand(cls, raw_value: Any) -> Any:
        return aliases.normalize_tool_call(raw_value)


class Turn(ConfigModel):
    """Scripted history. A `tool` turn answers the earliest unanswered call, unless it names one."""

    role: Literal["user", "assistant", "tool"] = Field(description="`user`, `assistant` or `tool`")
    content: Text = Field(default="", description="What was said, or the tool's result")
    tool_calls: Annotated[list[ScriptedCall], accept_single_item(ScriptedCall)] = Field(
        default=[],
        description="An `assistant` turn's calls, each with `name`, `arguments` and an optional `id`",
    )
    tool_call_id: Name | None = Field(
        default=None, description="The call that a `tool` turn answers, if not the earliest unanswered one"
    )

    @classmethod
    def expand_shorthand(cls, raw_value: Any) -> Any:
        return aliases.normalize_turn(raw_value)

    @model_validator(mode="after")
    def _check_role_keys(self) -> Self:
        for key, only in (("tool_calls", "assistant"), ("tool_call_id", "tool")):
            if getattr(self, key) and self.role != only:
                raise ConfigValueError(
                    f"`{key}` belongs on a turn with `role: {only}`.", "Move or remove it.", key
                )
        return self


class Tool(ConfigModel):
    name: Name = Field(description="The tool's name")
    description: Text | None = Field(default=None, description="What the model is told about it")
    parameters: JsonObject | None = Field(default=None, description="JSON Schema of its arguments")
    strict: bool | None = Field(default=None, description="Ask the API to enforce that schema")

    @classmethod
    def expand_shorthand(cls, raw_value: Any) -> Any:
        return aliases.normalize_tool(raw_value)


class Probe(ConfigModel):
    """A loaded probe: files are read into `prompt`, `system` and `files`, and `for_each` is expanded."""

    id: Name = Field(description="Names the probe in reports and in `--probe`")
    prompt: Text = Field(default="", description="The user's message to answer")
    system: Text | None = Field(default=None, description="The system prompt")
    prompt_file: fields.Setting | None = Field(default=None, description="A file that holds `prompt`")
    system_file: fields.Setting | None = Field(default=None, description="A file that holds `system`")
    attachments: Annotated[list[fields.Setting], accept_single_item(str)] = Field(
        default=[], description="Image or PDF files to send with `prompt`"
    )
    files: SkipJsonSchema[tuple[Attachment, ...]] = Field(default=(), exclude=True)
    # Set if an attachment could not be loaded. It fails only this probe.
    load_error: SkipJsonSchema[Problem | None] = Field(default=None, exclude=True)
    turns: Annotated[list[Turn], accept_single_item(Turn)] = Field(
        default=[], description="The conversation before `prompt`"
    )
    tools: Annotated[list[Tool], accept_single_item(Tool)] = Field(
        default=[], description="Tools offered to the model"
    )
    tool_choice: (
        Annotated[
            Name, BeforeValidator(aliases.normalize_tool_choice, json_schema_input_type=JsonObject | str)
        ]
        | None
    ) = Field(default=None, description="`auto`, `none`, `required`, or the tool that must be called")
    response_format: (
        Annotated[
            JsonObject,
            BeforeValidator(aliases.normalize_response_format, json_schema_input_type=JsonObject | str),
        ]
        | None
    ) = Field(default=None, description="Structured output, in OpenAI's shape. Each target translates it")
    targets: Annotated[Names, Field(min_length=1)] | None = Field(
        default=None, description="The targets to ask. Unset, all of them"
    )
    tags: Names = Field(default=[], description="Labels to choose probes by, with `--tag`")
    for_each: fields.Setting | list[JsonObject] | None = Field(
        default=None, description="A CSV file or a list of mappings. Each row makes one probe"
    )
    baseline_samples: int = Field(
        default=20,
        ge=2,
        le=MAX_SAMPLES,
        validation_alias=AliasChoices("baseline_samples", "samples"),
        description="Answers in a baseline. Also spelt `samples`",
    )
    check_samples: int = Field(
        default=2, ge=1, le=MAX_SAMPLES, description="Answers that `check` asks for first"
    )
    max_check_samples: int | None = Field(
        default=None,
        ge=1,
        le=MAX_SAMPLES,
        description="The maximum answers that `check` asks for. Unset, enough for a verdict",
    )
    checks: Annotated[
        list[Check], accept_single_item(Check | Literal["valid_json", "semantic_similarity"])
    ] = Field(default=[], description="What every answer should satisfy")
    min_pass_rate: (
        Annotated[
            float,
            Field(gt=0, le=1),
            BeforeValidator(parse_fraction, json_schema_input_type=float | str),
        ]
        | None
    ) = Field(default=None, description="The fraction of answers that must pass its checks")
    mute_until: Annotated[date, BeforeValidator(parse_date)] | None = Field(
        default=None,
        description="A date. Until then the probe is measured, but fails nothing and alerts nobody",
    )
    strategy: Strategy | None = Field(
        default=None,
        description="What counts as the same answer. Unset, wording, facts and JSON are all compared",
    )
    ignore: Annotated[list[fields.Ignored], fields.split_at_commas] = Field(
        default=[], description="Signals, or paths into JSON answers, to leave out"
    )
    ignore_patterns: Annotated[list[fields.Pattern], accept_single_item(str)] = Field(
        default=[], description="Regular expressions. What they match in an answer is not compared"
    )

    def get_mute_end(self, today: date) -> date | None:
        """Return `mute_until`, or None if the mute has expired. The end date is exclusive."""
        return self.mute_until if self.mute_until and today < self.mute_until else None

    @classmethod
    def build_unknown_key_error(cls, key: str) -> ConfigValueError:
        if key in list_keys(Check):
            return ConfigValueError(f"`{key}` is a check.", "Put it in the list under `checks`.", key)
        if key in ("model", "temperature", "max_tokens"):
            return ConfigValueError(f"`{key}` is not set on a probe.", "Set it on the target.", key)
        if meant := find_key_for_synonym(key):
            return ConfigValueError(f"Unknown key `{key}`.", f"Did you mean `{meant}`?", key)
        return super().build_unknown_key_error(key)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.max_check_samples is not None and self.max_check_samples < self.check_samples:
            problem = f"`max_check_samples` is below `check_samples`, which is {self.check_samples}."
            raise ConfigValueError(problem, "Raise it, or lower `check_samples`.", "max_check_samples")
        if self.min_pass_rate is not None and not self.checks:
            problem = "`min_pass_rate` is set, and the probe has no `checks` to pass."
            raise ConfigValueError(problem, "Add a check, or remove the key.", "min_pass_rate")
        if self.tool_choice == "required" and not self.tools:
            raise ConfigValueError(
                "`tool_choice: required` needs `tools`.", "Add them, or remove it.", "tool_choice"
            )
        choices = [*TOOL_MODES, *(tool.name for tool in self.tools)]
        if self.tool_choice and self.tool_choice not in choices:
            problem = f"`tool_choice` is `{self.tool_choice}`, which is not one of the probe's `tools`."
            raise ConfigValueError(problem, suggest_name(self.tool_choice, choices), "tool_choice")
        return self
