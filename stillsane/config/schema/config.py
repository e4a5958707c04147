"""The top-level config models. Field descriptions also generate the editor schema and the docs' tables."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from stillsane.config.document import ConfigValueError
from stillsane.config.schema import fields
from stillsane.config.schema.base import ConfigModel
from stillsane.config.schema.fields import accept_single_item
from stillsane.config.schema.probe import Probe
from stillsane.config.schema.target import Target, add_default_type
from stillsane.redaction.patterns import VARIABLE


def _validate_apprise_url(url: str) -> str:
    """The error never quotes the URL, which contains a password."""
    if not VARIABLE.match(url) and "://" not in url:
        raise ConfigValueError(
            "The Apprise URL has no scheme.", "Write it as `service://...`, or as `${NAME}`."
        )
    return url


AppriseUrl = Annotated[fields.Template, AfterValidator(_validate_apprise_url)]


class Thresholds(ConfigModel):
    false_alarm_rate: float = Field(
        default=0.01, ge=1e-6, lt=1, description="Chance that a run of the whole suite ends in a false DRIFT"
    )
    warn_k: float = Field(default=3, gt=0, description="A band's edge, in robust standard deviations")
    drift_k: float = Field(
        default=6, gt=0, description="How far cost must move to be DRIFT, in the same unit"
    )


class Alerts(ConfigModel):
    webhook: fields.Url | None = Field(
        default=None, description="Receives each alert as JSON. Takes `${VAR}`"
    )
    slack_webhook: fields.Url | None = Field(
        default=None, description="A Slack incoming webhook. Takes `${VAR}`"
    )
    notify: Annotated[list[AppriseUrl], accept_single_item(str)] = Field(
        default=[],
        description="Apprise URLs: Teams, PagerDuty, Discord, mail and more. Each takes `${VAR}`",
    )
    fail_on_warn: bool = Field(default=False, description="Exit 1, not 2, on a warning")
    realert_every: fields.Seconds | None = Field(
        default=None, description="Remind of an open incident this often, such as `24h` or `7d`"
    )
    max_alerts: int | None = Field(
        default=None, ge=1, description="The maximum number of alerts for one incident"
    )
    excerpts: bool = Field(default=False, description="Put model text in alerts")


class Judge(ConfigModel):
    base_url: fields.Url = Field(description="An OpenAI-compatible endpoint. Takes `${VAR}`")
    model: fields.Setting = Field(description="The model that explains a finding")
    api_key_env: fields.VariableName | None = Field(
        default=None, description="The variable that holds its key"
    )
    can_downgrade: bool = Field(default=False, description="Let it lower a finding on content to WARN")


class Config(ConfigModel):
    targets: Annotated[
        list[Annotated[Target, BeforeValidator(add_default_type)]],
        Field(min_length=1),
        accept_single_item(Target),
    ] = Field(description="The endpoints to watch")
    probes: Annotated[list[Probe], accept_single_item(Probe)] = Field(
        default=[], description="The requests to send them"
    )
    probes_file: fields.Setting | None = Field(default=None, description="More probes, as CSV, YAML or JSON")
    alerts: Alerts = Field(default_factory=Alerts, description="Where alerts are sent, and how often")
    judge: Judge | None = Field(default=None, description="A model that explains findings in a sentence")
    thresholds: Thresholds = Field(
        default_factory=Thresholds, description="The false alarm rate, and the width of numeric bands"
    )
    embedder: fields.Embedder = Field(
        default="minilm", description="`minilm`, `hashing` for offline use, or a fastembed model name"
    )
    state_dir: fields.Setting = Field(
        default=".stillsane", description="Where baselines and history are kept"
    )
    history_dir: fields.Template | None = Field(
        default=None, description="Where history and runs go, if not `state_dir`. Takes `${VAR}`"
    )
    redact: Annotated[list[fields.Pattern], accept_single_item(str)] = Field(
        default=[], description="Regular expressions to redact from answers before they are stored or shown"
    )

    @classmethod
    def build_unknown_key_error(cls, key: str) -> ConfigValueError:
        if key in ("description", "prompts", "providers", "tests"):
            fix = "If this is a promptfoo config, convert it with `stillsane init --from-promptfoo`."
            return ConfigValueError(
                f"Unknown key `{key}`.", f"{super().build_unknown_key_error(key).fix} {fix}", key
            )
        return super().build_unknown_key_error(key)

    @classmethod
    def expand_shorthand(cls, raw_value: Any) -> Any:
        """Keys that start with `x-` hold anchors, and `$schema` is for editors."""
        if not isinstance(raw_value, dict):
            return raw_value
        return {key: value for key, value in raw_value.items() if not key.startswith(("x-", "$schema"))}


# The forms that `aliases` normalises before validation, each identified by a required key.
_ALTERNATIVE_SHAPES = {
    "Tool": ("function", "type", "input_schema"),
    "ScriptedCall": ("function", "type", "input"),
    "Turn": ("user", "assistant", "tool"),
}


def build_editor_schema() -> dict[str, Any]:
    schema = Config.model_json_schema()
    sections = schema["$defs"]
    schema["patternProperties"] = {r"^(x-|\$schema$)": {}}
    sections["Probe"]["properties"]["samples"] = sections["Probe"]["properties"]["baseline_samples"]
    sections["Turn"]["properties"]["content"] = {"description": "What was said, or the tool's result"}
    sections["ScriptedCall"]["properties"]["arguments"]["type"] = ["object", "string"]
    for name in ("HttpTarget", "CommandTarget", "ClaudeCodeTarget"):
        sections[name]["required"].append("type")
    for name, keys in _ALTERNATIVE_SHAPES.items():
        sections[name] = {"anyOf": [sections[name], *({"required": [key]} for key in keys)]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "stillsane.yaml"}
