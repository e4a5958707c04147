"""Reads the environment variables that a config names, and finds which of its values are secret.

Secrets are found by key name at any depth, so a new config key or alert channel needs no change here.
"""

import base64
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, unquote_plus

from pydantic import BaseModel

from stillsane.config.schema.config import Config
from stillsane.config.schema.fields import check_variable_name
from stillsane.config.schema.target import Target, WebTarget
from stillsane.core.errors import StillsaneError
from stillsane.core.names import find_closest_name
from stillsane.core.target_types import MODEL_TYPES
from stillsane.redaction.patterns import (
    VARIABLE,
    find_credentials,
    is_key_like,
    is_secret_field,
    is_secret_header,
    is_secret_variable,
)
from stillsane.redaction.secrets import (
    BODY_KEYS,
    Redactor,
    find_body_secrets,
    find_url_logins,
    find_url_secrets,
    is_url_field,
    iter_named_items,
)

_DOTENV_LINE = r"""(?m)^[ \t]*(?:export )?(\w+) ?= ?(?:"([^"]*)"|'([^']*)'|(\S.*?)(?: +#.*|\s*)$)"""


class MissingVariableError(StillsaneError):
    pass


class Secrets(Redactor):
    """A redactor for one config's secrets, and the only reader of the variables that it names."""

    def __init__(self, config: Config | None = None, environ: Mapping[str, str] = {}) -> None:
        super().__init__(config.redact if config else ())
        self._environ = environ
        for secret in _find_config_secrets(config, environ) if config else ():
            self.add_secret(secret)

    def get_required(self, variable: str) -> str:
        return require_variable(variable, self._environ)

    def get_optional(self, variable: str) -> str:
        """Return the value without validation, or "" if `variable` is not set."""
        return get_variable(variable, self._environ)

    def expand_variables(self, text: str) -> str:
        return expand_variables(text, self._environ)

    def require_variables(self, targets: Iterable[Target]) -> None:
        """Raise before any call is paid for if a variable of `targets` is missing or unusable."""
        for target in {target.name: target for target in targets}.values():
            try:
                self._require_target_variables(target)
            except StillsaneError as error:
                location = f"{target.source_location}: " if target.source_location else ""
                problem = f"{location}{error.problem} Target `{target.name}` needs it."
                raise type(error)(problem, error.fix) from None

    def _require_target_variables(self, target: Target) -> None:
        for setting in _iter_settings(target):
            for variable in setting.variables:
                is_header = setting.is_header or setting.keys == ("api_key_env",)
                value = require_variable(variable, self._environ, single_line=not setting.is_pem)
                if is_header and not value.isascii():
                    raise StillsaneError(
                        f"The variable {variable} is sent in a header, and has a non-ASCII character.",
                        "Set it again, without curly quotes or an ellipsis.",
                    )


def get_variable(variable: str, environ: Mapping[str, str]) -> str:
    return environ.get(variable, "").strip().removeprefix("\ufeff")


def require_variable(variable: str, environ: Mapping[str, str], *, single_line: bool = True) -> str:
    check_variable_name(variable)
    value = get_variable(variable, environ)
    if not value and _read_dotenv(Path()).get(variable):
        raise MissingVariableError(
            f"The variable {variable} is not set. It is in .env, which stillsane does not load.",
            "Run `set -a; . ./.env; set +a` first.",
        )
    if not value:
        names = (name for name in environ if get_variable(name, environ))
        closest = find_closest_name(variable, names, cutoff=0.85)
        raise MissingVariableError(
            f"The variable {variable} is {'empty' if variable in environ else 'not set'}.",
            (f"Did you mean {closest}? Otherwise run" if closest else "Run")
            + f" `export {variable}=...`, or in a workflow add it to the step's `env`.",
        )
    if single_line and not value.isprintable():
        raise StillsaneError(
            f"The variable {variable} contains a line break or a non-printable character.",
            "Set it again, with the value alone.",
        )
    return value


def expand_variables(text: str, environ: Mapping[str, str]) -> str:
    return VARIABLE.sub(lambda match: require_variable(match[1], environ), text)


def list_variables(config: Config) -> list[str]:
    """Return every variable that the targets, the judge and the alerts name."""
    sections = (*config.targets, config.judge, config.alerts)
    settings = (setting for section in sections for setting in _iter_settings(section))
    return sorted({name for setting in settings for name in setting.variables})


def _read_dotenv(directory: Path) -> dict[str, str]:
    path = directory / ".env"
    try:
        text = path.read_text("utf-8-sig", "replace") if path.is_file() else ""
    except OSError:
        return {}
    return {name: "".join(value) for name, *value in re.findall(_DOTENV_LINE, text)}


class _Setting(NamedTuple):
    """One string of a config section, and the keys that lead to it."""

    keys: tuple[str, ...]
    text: str

    @property
    def is_in_body(self) -> bool:
        return any(key in BODY_KEYS for key in self.keys)

    @property
    def is_header(self) -> bool:
        return self.keys[-2:-1] == ("headers",) and not self.is_in_body

    @property
    def is_variable_name(self) -> bool:
        return self.keys[-1].endswith("_env") and not self.is_in_body and not self.is_header

    @property
    def is_pem(self) -> bool:
        return self.keys[0] in ("client_cert", "client_key", "ca_cert")

    @property
    def variables(self) -> list[str]:
        return [self.text] if self.is_variable_name else VARIABLE.findall(self.text)


def _iter_settings(value: Any, keys: tuple[str, ...] = ()) -> Iterator[_Setting]:
    if isinstance(value, BaseModel):
        value = value.model_dump(exclude_defaults=True)
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _iter_settings(item, (*keys, key))
    elif isinstance(value, list | tuple):
        for name, item in iter_named_items(value, keys[-1]):
            yield from _iter_settings(item, keys if name == keys[-1] else (*keys, name))
    elif type(value) in (str, int):
        yield _Setting(keys, str(value))


def _find_config_secrets(config: Config, environ: Mapping[str, str]) -> Iterator[str]:
    for target in config.targets:
        if model_type := MODEL_TYPES.get(target.type):
            yield from (get_variable(name, environ) for name in model_type.credential_variables)
        if not isinstance(target, WebTarget):
            # The program inherits the environment, and may load .env from its working directory.
            yield from _find_environment_secrets(environ)
            yield from _find_environment_secrets(_read_dotenv(target.config_directory))
    for section in (*config.targets, config.judge, config.alerts):
        for setting in _iter_settings(section):
            values = {name: get_variable(name, environ) for name in setting.variables}
            yield from _find_setting_secrets(setting, values, is_alert_url=section is config.alerts)


def _find_environment_secrets(environ: Mapping[str, str]) -> Iterator[str]:
    for name, value in environ.items():
        # A variable can embed a secret, such as the password in DATABASE_URL.
        candidates = [value[start:end] for start, end in find_credentials(value)]
        if is_secret_variable(name, value) and not (value.startswith("/") and os.path.exists(value)):  # noqa: PTH110 (never raises)
            candidates.append(value)
        # Defaults such as DB_PASSWORD=password and //postgres:postgres@ are ordinary words in answers.
        for secret in candidates:
            if secret.lower() not in f"{name.lower()} password true false" and value.count(secret) == 1:
                yield secret


def _find_setting_secrets(
    setting: _Setting, values: Mapping[str, str], *, is_alert_url: bool
) -> Iterator[str]:
    """`values` are those of the variables in `setting`."""
    name, text = setting.keys[-1], VARIABLE.sub(lambda match: values[match[1]], setting.text)
    # A `setup` request may be a login, whatever its fields and variables are called.
    if setting.is_variable_name or setting.keys[0] in ("client_key", "setup"):
        yield from values.values()
    yield from (value for variable, value in values.items() if is_secret_field(variable, value))
    if is_alert_url:
        yield from (*_find_url_secrets(text, values), *_find_alert_url_secrets(text))
        # A plain word, such as a channel name, is not a secret.
        yield from (value for value in values.values() if not value.isalpha())
    elif setting.is_header:
        yield from _find_header_secrets(name, text, values)
    elif setting.is_in_body:
        for start, end in find_body_secrets(name, text):
            yield from (text[start:end], unquote_plus(text[start:end]))
    elif is_url_field(name):
        yield from _find_url_secrets(text, values)


def _find_header_secrets(name: str, text: str, values: Mapping[str, str]) -> Iterator[str]:
    if is_secret_header(name, text):
        yield from (text, *values.values(), *re.findall(r"^\S+ (\S+)$", text))
        yield from re.findall(r"=([^\s;]+)", text)
    else:
        yield from (value for value in values.values() if not value.isalpha())
        yield from filter(is_key_like, (*text.split(), *values.values()))


def _find_url_secrets(url: str, values: Mapping[str, str]) -> Iterator[str]:
    yield from find_url_secrets(url)
    for login in find_url_logins(url):
        # The Basic header that carries the login.
        user, _, password = unquote(login).partition(":")
        yield base64.b64encode(f"{user}:{password}".encode(errors="surrogateescape")).decode()
    for value in values.values():
        yield from filter(is_key_like, re.split(r"[/?&=]", value.partition("://")[2] or value))


def _find_alert_url_secrets(url: str) -> Iterator[str]:
    """Anyone who has the URL can post to it, and any part of it may be the password."""
    yield url
    after_scheme = url.partition("://")[2]
    yield from (part for part in re.findall(r"/[^?]*|(?<=\?).*", after_scheme) if len(part) >= 8)
    yield from filter(is_key_like, re.split(r"[/?&=:@]", after_scheme))
