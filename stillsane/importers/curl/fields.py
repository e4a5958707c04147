"""Classifies a request's values as the prompt, per-request ids or credentials, and substitutes variables."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any

from stillsane.config.schema.fields import PLACEHOLDER
from stillsane.config.secrets import MissingVariableError, get_variable
from stillsane.core.errors import StillsaneError
from stillsane.importers.curl.parser import CurlRequest
from stillsane.importers.curl.shell import SUBSTITUTION_VARIABLE
from stillsane.redaction.masking import REDACTION_MARKER
from stillsane.redaction.patterns import (
    VARIABLE,
    format_key,
    is_key_like,
    is_random,
    is_secret_field,
    match_secret_name,
)
from stillsane.redaction.secrets import Redactor
from stillsane.render.escaping import to_single_line

# Placeholders that API docs and Postman use for a credential, such as `<your key>`.
_EXAMPLE_VALUE = re.compile(
    r"<[^<>]*>|\{\{?[\w .-]*\}?\}|\[[\w .-]*\]|(?i:([a-z]+[-_])?your[-_ ].*)|.*(\.\.\.|…|•|\*{3}|x{6}|X{6}).*"
    r"|([A-Z]+_)*(KEY|TOKEN|SECRET|PASSWORD)"
)
# Docs often put a reference inside single quotes, where a shell would not expand it.
_QUOTED_REFERENCE = re.compile(r"\$([A-Z][A-Z_]+)|\$\{([A-Z][A-Z_]+)\}")

type Location = tuple[str | int, ...]

MAX_CANDIDATES = 8

# All of these match a name in snake case.
CONVERSATION_ID = re.compile(r"(.*_)?(chat|conversation|conv|thread|session)_?(id|uuid|hash)")
REQUEST_ID = re.compile(
    r"(.*_)?((message|msg|request|req|run|trace|correlation)_?(id|uuid)|idempotency_key|nonce)"
)
_RESOURCE_ID = re.compile(r"(.*_)?(u?u?ids?|model|version|hash|sha|name|slug|url|user)")
_PASSWORD = re.compile(r"(.*_)?(pass|passw(or)?d|passcode|passphrase|pwd|pin|otp|secret)")
_CREDENTIAL_GROUP = re.compile(r"auth(entication|orization)?|credentials?|secrets|cookies|api_keys")
_PROMPT = re.compile(r"(.*_)?(prompt|question|query|message|msg|utterance|ask)|q|(chat|user)_input")
_GENERIC_TEXT = re.compile(r"(.*_)?(inputs?|text|content|parts|data|value|body)")
_NOT_PROMPT = re.compile(r"(.*_)?(system|instructions?|history|negative|template|tools|role|type)(_.*)?")
# A UUID is excluded: without a credential's name, it identifies a resource.
_OPAQUE_WORD = re.compile(r"(?![0-9a-f]{8}(-[0-9a-f]{4}){3}-)[\w+/=.~-]{,4096}", re.ASCII | re.IGNORECASE)
_GRAPHQL = re.compile(r"\s*(query|mutation|subscription)\b[^{]*\{")
_USER_ROLES = ("user", "human")


@dataclass(frozen=True)
class Variable:
    # Where the value is in the command, such as "the `x-api-key` header".
    source: str
    # None if the command has only an example value, so that the environment must supply it.
    value: str | None = field(default=None, repr=False)


class VariableTable:
    """The values that were taken out of a request, by variable name."""

    def __init__(self, request: CurlRequest, prefix: str) -> None:
        self.variables: dict[str, Variable] = {}
        self._prefix = prefix
        self._shell_variables = request.variables
        self._assignments = request.assignments
        self._redactor = Redactor()

    def extract(self, name: str, value: str, source: str, *, is_credential: bool = True) -> str:
        """Return the `${NAME}` that replaces `value`. Equal values share one variable."""
        if not value or (VARIABLE.fullmatch(value) and not self.remove_references(value)):
            return value
        if is_credential and (reference := _QUOTED_REFERENCE.fullmatch(value)):
            return f"${{{reference[1] or reference[2]}}}"
        for existing_name, variable in self.variables.items():
            if variable.value == value:
                return f"${{{existing_name}}}"
        suffix = "VALUE" if is_key_like(name) else to_snake_case(name).removeprefix("x_").upper() or "VALUE"
        stem = f"{self._prefix}_{suffix.removeprefix(f'{self._prefix}_')}"
        names = (stem + f"_{number}" * (number > 1) for number in count(1))
        name = next(name for name in names if name not in {*self.variables, *self._shell_variables})
        is_example = len(value) < 200 and (_EXAMPLE_VALUE if is_credential else PLACEHOLDER).fullmatch(value)
        self.variables[name] = Variable(source, None if is_example else value)
        if is_credential and not is_example:
            for secret in (value, *filter(is_random, re.findall(r"=([^\s;&]+)", value))):
                self._redactor.add_secret(secret)
        return f"${{{name}}}"

    def remove_references(self, text: str) -> str:
        """Return the part of `text` that the shell would not expand."""
        return VARIABLE.sub(lambda match: "" if match[1] in self._shell_variables else match[0], text)

    def expand_references(self, text: str, environ: Mapping[str, str]) -> str:
        def expand(match: re.Match[str]) -> str:
            return self.resolve(match[1], environ) if match[1] in self._shell_variables else match[0]

        return VARIABLE.sub(expand, text)

    def resolve(self, name: str, environ: Mapping[str, str]) -> str:
        """Return the value in the command, or else the one in `environ`."""
        variable = self.variables.get(name)
        if variable and variable.value is not None:
            return self.expand_references(variable.value, environ)
        assigned = self._assignments.get(name, "")
        is_literal = assigned == self.remove_references(assigned) and not _EXAMPLE_VALUE.fullmatch(assigned)
        if not (value := (is_literal and assigned) or get_variable(name, environ)):
            raise MissingVariableError(
                f"The variable {name} is not set, so nothing was sent. It stands for {self.describe(name)}.",
                f"Run `export {name}=...` with the real value, and then this command again.",
            )
        return value

    def describe(self, name: str) -> str:
        if name.startswith(SUBSTITUTION_VARIABLE):
            return "the output of a `$(...)` in the curl command, which is not run"
        return self.variables[name].source if name in self.variables else f"`${name}` in the curl command"

    def redact(self, text: str) -> str:
        """Also redact extracted values that are too short for Redactor, where they are a whole word."""
        text = self.redact_secrets(text)
        for variable in self.variables.values():
            if variable.value:
                text = re.sub(rf"(?<!\w){re.escape(variable.value)}(?!\w)", REDACTION_MARKER, text)
        return text

    def redact_secrets(self, text: str) -> str:
        """Redact text that is sent, where a short value such as `1` or `en` is probably not a secret."""
        return self._redactor.redact_text(text)


def to_snake_case(name: str) -> str:
    return "_".join(re.findall(r"[A-Z]+\d*(?![a-z])|[A-Z]?[a-z\d]+", name)).lower()


@dataclass(frozen=True)
class Field:
    """A scalar in a request document, whose top-level keys are `path`, `query` and `body`."""

    location: Location
    value: Any
    # The location of the enclosing chat message, if there is one.
    message_location: Location | None = None
    # True in any message but a final one from the user.
    is_history: bool = False

    @cached_property
    def keys(self) -> list[str]:
        return [to_snake_case(key) for key in self.location[1:] if isinstance(key, str)]

    @property
    def name(self) -> str:
        return self.keys[-1] if self.keys else ""

    @property
    def label(self) -> str:
        section, *steps = self.location
        steps = steps[1:] if section == "query" else steps
        return ".".join(format_key(str(step)) for step in (section, *steps))

    @property
    def is_prose(self) -> bool:
        return isinstance(self.value, str) and (len(self.value.split()) > 1 or not self.value.isascii())

    @property
    def is_fresh_id(self) -> bool:
        """Whether a client generates the value for each request. The id of a stored resource must stay."""
        if not isinstance(self.value, str) or not self.value or self.is_history or self.is_prose:
            return False
        if self.name in ("id", "uuid"):
            is_own = self.location[:-1] in (("body",), self.message_location) or self.keys == [
                "message",
                "id",
            ]
            return is_own and (is_random(self.value) or bool(re.fullmatch(r"[\w-]{16}", self.value)))
        return bool(CONVERSATION_ID.fullmatch(self.name) or REQUEST_ID.fullmatch(self.name))

    @property
    def is_credential(self) -> bool:
        if _PASSWORD.fullmatch(self.name) and type(self.value) in (str, int):
            return True
        if not isinstance(self.value, str):
            return False
        is_opaque = _OPAQUE_WORD.fullmatch(self.value) and is_key_like(self.value)
        return bool(
            is_secret_field(self.name, self.value)
            or (self.location[0] == "query" and match_secret_name(self.name))
            or any(map(_CREDENTIAL_GROUP.fullmatch, self.keys))
            or (is_opaque and not _RESOURCE_ID.fullmatch(self.name))
        )


def iter_fields(
    node: Any, location: Location = (), message_location: Location | None = None, *, is_history: bool = False
) -> Iterator[Field]:
    if not isinstance(node, dict | list):
        yield Field(location, node, message_location, is_history)
        return
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        role = _get_role(child) if location and location != ("query",) else None
        is_earlier = isinstance(node, list) and key < len(node) - 1
        yield from iter_fields(
            child,
            (*location, key),
            message_location or ((*location, key) if role else None),
            is_history=is_history or bool(role and (is_earlier or role not in _USER_ROLES)),
        )


def _get_role(node: Any) -> str | None:
    """LangChain's messages have `type` in place of `role`."""
    match node:
        case {"role": str(role)} | {"type": "human" | "ai" | "system" as role}:
            return role.lower() if node.keys() & {"content", "parts", "text"} else None
    return None


def find_prompt(fields: Sequence[Field], prompt: str | None, redact: Callable[[str], str]) -> list[Field]:
    """Return the fields that carry the prompt, or with `prompt`, those that equal or else contain it."""
    texts = [
        field
        for field in fields
        if isinstance(field.value, str) and field.value.strip() and not field.is_credential
        if field.location[0] != "path" or field.is_prose or field.value == prompt
    ]
    candidates = [
        field
        for field in texts
        if not (field.is_history or field.is_fresh_id or _GRAPHQL.match(field.value))
        and not any(map(_NOT_PROMPT.fullmatch, field.keys))
    ]
    candidates.sort(key=_rank_prompt, reverse=True)
    if prompt:
        matches = (
            [field for field in candidates if field.value == prompt]
            or [field for field in texts if field.value == prompt]
            or [field for field in texts if prompt in field.value]
        )
        if matches:
            return matches
        problem = "The text of `--prompt` is not in the request."
    elif not candidates:
        problem = "The request has no text that could be the prompt."
    else:
        best = candidates[0]
        if len({field.value for field in candidates if _rank_prompt(field) == _rank_prompt(best)}) == 1:
            # Some clients send the prompt twice, as in `content` and `parts`.
            return [
                field
                for field in candidates
                if field.value == best.value and (field is best or _rank_name(field))
            ]
        problem = "More than one text in the request could be the prompt."
    lines = [
        f"  {field.label}: {to_single_line(redact(field.value), 80)}"
        for field in (candidates or texts)[:MAX_CANDIDATES]
    ]
    if not lines:
        raise StillsaneError(problem, "Copy the request that your app sends when a user submits a message.")
    raise StillsaneError("\n".join([f"{problem} Candidates:", *lines]), "Name it with `--prompt 'TEXT'`.")


def _rank_name(field: Field) -> int:
    is_text = bool(_GENERIC_TEXT.fullmatch(field.name))
    return 2 if _PROMPT.fullmatch(field.name) or (is_text and field.message_location) else int(is_text)


def _rank_prompt(field: Field) -> tuple[bool, int, bool]:
    return field.is_prose and _rank_name(field) > 0, _rank_name(field), field.is_prose
