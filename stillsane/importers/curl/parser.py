"""Parses a curl command into the HTTP request that it would send."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from email import message_from_string
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote

from stillsane.config.document import read_text
from stillsane.core.errors import StillsaneError
from stillsane.core.json_values import exceeds_depth
from stillsane.importers.curl.shell import Command, Word, split_script

MAX_COMMAND_BYTES = 200_000
# Below the depth limit of a config, in which the body is nested further.
_MAX_BODY_DEPTH = 32
FORM_TYPE = "application/x-www-form-urlencoded"
MULTIPART_TYPE = "multipart/form-data"

type Notify = Callable[[str], None]

_SHORT_OPTIONS = {
    "H": "header",
    "A": "user-agent",
    "b": "cookie",
    "e": "referer",
    "u": "user",
    "E": "cert",
    "X": "request",
    "d": "data",
    "F": "form",
    "G": "get",
    "k": "insecure",
    "c": "cookie-jar",
    "D": "dump-header",
    "m": "max-time",
    "o": "output",
    "w": "write-out",
}
_IGNORED_SHORT_FLAGS = "sSLvifgNOq#046"
_DATA_OPTIONS = ("data", "data-ascii", "data-binary", "data-raw", "data-urlencode", "json")
_FORM_OPTIONS = ("form", "form-string")
_HEADER_OPTIONS = {"cookie": "Cookie", "referer": "Referer", "user-agent": "User-Agent"}
_TLS_KEYS = {"cacert": "ca_cert", "cert": "client_cert", "key": "client_key"}
# These options, and the ignored flags, do not change the request.
_IGNORED_VALUE_OPTIONS = (
    r"output|write-out|dump-header|cookie-jar|max-(time|redirs)|connect-timeout|retry(-delay)?"
)
_IGNORED_FLAGS = (
    r"silent|show-(error|headers)|location(-trusted)?|verbose|include|fail(-with-body)?|globoff|compressed"
    r"|no-(buffer|progress-meter)|progress-bar|http[123][\w.-]*|tlsv1[.\d]*|ipv[46]|basic|path-as-is|ssl-no-revoke|%"
)
_VALUE_OPTIONS = {
    *_DATA_OPTIONS,
    *_FORM_OPTIONS,
    *_HEADER_OPTIONS,
    *_TLS_KEYS,
    *("header", "oauth2-bearer", "request", "url", "url-query", "user"),
}
_PROGRAM = re.compile(r"(.*[/\\])?curl(\.exe)?", re.IGNORECASE)
_ASSIGNMENT = re.compile(r"(?:\$\{)?([A-Za-z_]\w*)\}? ?= ?(.+)", re.DOTALL | re.ASCII)
_LOOPBACK_HOST = re.compile(r"(localhost|127\.|0\.0\.0\.0|\[::1\])")


@dataclass
class CurlRequest:
    url: str = field(default="", repr=False)
    method: str = ""
    # By lower-case name.
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    # A JSON value, the fields of a form, or plain text. An uploaded file is a Path.
    body: Any = field(default=None, repr=False)
    # As `user:password`.
    login: str = field(default="", repr=False)
    # Target keys for the certificate options.
    tls_files: dict[str, str] = field(default_factory=dict)
    # The shell variables that the command references, and those that the script assigns before it.
    variables: set[str] = field(default_factory=set)
    assignments: dict[str, str] = field(default_factory=dict, repr=False)


def parse_curl(text: str, notify: Notify) -> CurlRequest:
    """`notify` is called before any file is read, and for anything in `text` that is not applied."""
    script = split_script(text)
    request = CurlRequest(variables=script.variables)
    commands = [command for command in script.commands if command.words]
    curl_commands = [command for command in commands if _find_program(command) is not None]
    if not curl_commands:
        is_cmdlet = re.search(r"Invoke-(WebRequest|RestMethod)", text, re.IGNORECASE)
        problem = "The input is a PowerShell web request" if is_cmdlet else "The input has no `curl` command"
        raise StillsaneError(f"{problem}.", 'In the browser\'s network panel, choose "Copy as cURL".')
    command, *others = curl_commands
    for other in others:
        if any(name in (*_DATA_OPTIONS, *_FORM_OPTIONS) for name, _ in _iter_options(other)):
            raise StillsaneError(
                f"The input has a second curl command, on line {other.words[0].line}.",
                "Keep only the request that sends the prompt.",
            )
    for earlier in commands[: commands.index(command)]:
        statement = " ".join(word.text for word in earlier.words if word.text not in ("export", "set", "$"))
        if assignment := _ASSIGNMENT.fullmatch(statement):
            request.assignments[assignment[1]] = assignment[2]
    if commands[-1] is not command:
        notify("The commands after the curl command were ignored.")
    _apply_options(command, request, notify)
    return request


def _find_program(command: Command) -> int | None:
    """Return the index of `curl`, which may follow a copied prompt such as `$` or `PS C:\\>`."""
    for index, word in enumerate(command.words[:3]):
        if _PROGRAM.fullmatch(word.text) and (
            index == 0 or command.words[index - 1].text.endswith((*"$>%",))
        ):
            return index
    return None


def _iter_options(command: Command) -> Iterator[tuple[str, Word]]:
    """Yield each long option name with its value. A positional argument is a `url`."""
    words = iter(command.words[(_find_program(command) or 0) + 1 :])
    for word in words:
        if redirection := re.fullmatch(r"[12]?>>?(.*)", word.text):
            redirection[1] or next(words, None)
            continue
        if not word.text.startswith("-"):
            yield "url", word
            continue
        for name, attached in _split_option(word):
            if name in _VALUE_OPTIONS or re.fullmatch(_IGNORED_VALUE_OPTIONS, name):
                if (value := Word(attached, word.line) if attached else next(words, None)) is None:
                    raise StillsaneError(
                        f"`--{name}` on line {word.line} has no value.", "Copy the whole command."
                    )
                yield name, value
            elif name in ("get", "insecure"):
                yield name, word
            elif not re.fullmatch(_IGNORED_FLAGS, name):
                raise _build_option_error(f"--{name}", word.line)


def _split_option(word: Word) -> Iterator[tuple[str, str]]:
    """Split `--name=value`, or a cluster such as `-sXPOST`, into long names and attached values."""
    if word.text.startswith("--"):
        name, _, value = word.text[2:].partition("=")
        yield name, value
        return
    for index, letter in enumerate(word.text[1:], start=2):
        if letter in "Gk":
            yield _SHORT_OPTIONS[letter], ""
        elif letter in _SHORT_OPTIONS:
            yield _SHORT_OPTIONS[letter], word.text[index:]
            return
        elif letter not in _IGNORED_SHORT_FLAGS:
            raise _build_option_error(f"-{letter}", word.line)


def _build_option_error(option: str, line: int) -> StillsaneError:
    name = f"`{option}`" if re.fullmatch(r"--?[a-zA-Z][a-z.\d-]{0,19}", option) else "An option"
    return StillsaneError(
        f"{name} on line {line} of the curl command is not supported.",
        "Remove it, or run `stillsane init` and write the target by hand.",
    )


def _apply_options(command: Command, request: CurlRequest, notify: Notify) -> None:
    def read_data(reference: str) -> str:
        if reference != "-":
            notify(f"Reading {reference}, which the curl command names.")
            if len(content := read_text(Path(reference))) > MAX_COMMAND_BYTES:
                problem = (
                    f"{reference} is larger than the limit of {MAX_COMMAND_BYTES // 1000} kB for a body."
                )
                raise StillsaneError(problem, "Use a shorter request.")
            return content
        if command.heredoc is None:
            raise StillsaneError("The curl command reads its body from a pipe.", "Put the body after `-d`.")
        return command.heredoc

    data: list[str] = []
    query: list[str] = []
    form: list[tuple[str, Any]] = []
    is_get = False
    for name, (value, line) in _iter_options(command):
        if name == "url":
            if request.url:
                raise StillsaneError(
                    f"Line {line} of the curl command has an argument that belongs to no option.",
                    "Check the quotes there. The command may have only one URL.",
                )
            request.url = value.strip()
        elif name == "header":
            _add_header(request.headers, value, line)
        elif name in _HEADER_OPTIONS:
            if name == "cookie" and "=" not in value and "${" not in value:
                raise StillsaneError(f"`--cookie` on line {line} names a file.", "Write `-b 'NAME=VALUE'`.")
            _add_header(request.headers, f"{_HEADER_OPTIONS[name]}: {value}", line)
        elif name == "oauth2-bearer":
            request.headers["authorization"] = f"Bearer {value}"
        elif name in ("data-urlencode", "url-query"):
            (query if name == "url-query" else data).append(_encode_field(value, read_data))
        elif name in _DATA_OPTIONS:
            data.append(read_data(value[1:]) if value.startswith("@") and name != "data-raw" else value)
            if name == "json":
                request.headers.setdefault("content-type", "application/json")
        elif name in _FORM_OPTIONS:
            key, _, content = value.partition("=")
            form.append((key, _parse_form_value(content, read_data, notify) if name == "form" else content))
        elif name in _TLS_KEYS:
            # `--cert` takes `FILE:PASSWORD`. A drive letter's colon is the second character.
            if ":" in value[2:]:
                raise StillsaneError(f"`--{name}` on line {line} has a password.", "Use an unencrypted key.")
            notify(f"Reading {value}, which the curl command names.")
            request.tls_files[_TLS_KEYS[name]] = value
        elif name == "request":
            request.method = value.upper()
        elif name == "user":
            request.login = value
        elif name == "insecure":
            notify("`--insecure` was ignored. For a private certificate authority, add `--cacert FILE`.")
        is_get |= name == "get"

    if is_get:
        query, data = query + data, []
    request.url = _complete_url(request.url, query)
    request.method = request.method or ("POST" if data or form else "GET")
    if form:
        request.headers["content-type"], request.body = MULTIPART_TYPE, _build_form(form)
    elif any(data):
        request.body = _parse_body("&".join(data), request.headers)


def _add_header(headers: dict[str, str], header: str, line: int) -> None:
    name, separator, value = (part.strip() for part in header.partition(":"))
    # `Name;` sends an empty header, `Name:` removes one, and `:authority` is an HTTP/2 pseudo-header.
    if (separator and not (name and value)) or (not separator and name.endswith(";")):
        return
    if not separator:
        raise StillsaneError(f"The header on line {line} has no colon.", "Write it as `-H 'Name: value'`.")
    name = name.lower()
    joiner = "; " if name == "cookie" else ", "
    headers[name] = value if headers.get(name, value) == value else headers[name] + joiner + value


def _encode_field(argument: str, read_data: Callable[[str], str]) -> str:
    """Apply `--data-urlencode` to `content`, `name=content` or `name@file`."""
    name, separator, content = argument.partition("=" if "=" in argument else "@")
    if not separator:
        name, content = "", name
    # `$`, `{` and `}` are not encoded, so that a `${NAME}` reference is preserved.
    encoded = quote(read_data(content) if separator == "@" else content, safe="${}")
    return f"{name}={encoded}" if name else encoded


def _parse_form_value(content: str, read_data: Callable[[str], str], notify: Notify) -> str | Path:
    """Apply `--form` to `text`, `"text"`, `@file` or `<file`, each with an optional `;type=`."""
    prefix = content[:1] if content.startswith(("@", "<")) else ""
    quoted = re.match(r'"((?:[^"\\]|\\.)*+)"(;|\Z)', content[len(prefix) :], re.DOTALL)
    unquoted = re.split(r";\s*(?:type|filename)=", content[len(prefix) :])[0]
    value = re.sub(r'\\(["\\])', r"\1", quoted[1]) if quoted else unquoted
    if prefix == "@":
        notify(f"Reading {value}, which the curl command names.")
        return Path(value)
    return read_data(value) if prefix else value


def _complete_url(url: str, query: list[str]) -> str:
    if not url:
        raise StillsaneError("The curl command has no URL.", "Copy the whole command.")
    url = url.partition("#")[0]
    if "://" not in url and not url.startswith(("${", "{{")):
        # Unlike curl, default to TLS, so that credentials do not cross a network in clear text.
        url = ("http://" if _LOOPBACK_HOST.match(url) else "https://") + url
    return url + ("&" if "?" in url else "?") + "&".join(query) if query else url


def _parse_body(text: str, headers: dict[str, str]) -> Any:
    """Decode `text`, and set the content type that it is sent with."""
    content_type = headers.get("content-type", "")
    is_json_type = "json" in content_type.lower()
    if is_json_type or re.match(r'\s*(\{\s*"|\[)', text):
        try:
            body = json.loads(text, strict=False)
        except (ValueError, RecursionError) as error:
            if is_json_type or not content_type:
                is_syntax = isinstance(error, json.JSONDecodeError)
                raise StillsaneError(
                    f"The body of the curl command is not valid JSON: {error if is_syntax else 'too large'}.",
                    "Check its quotes and commas, and that the whole command was copied.",
                ) from None
        else:
            if exceeds_depth(body, _MAX_BODY_DEPTH):
                raise StillsaneError(
                    f"The body nests more than {_MAX_BODY_DEPTH} levels deep.", "Flatten it."
                )
            # Servers that document JSON under curl's default form type ignore the type.
            headers["content-type"] = "application/json" if content_type in ("", FORM_TYPE) else content_type
            return body
    if MULTIPART_TYPE in content_type.lower():
        headers["content-type"] = MULTIPART_TYPE
        return _build_form(list(_iter_multipart_fields(text, content_type)))
    if FORM_TYPE in (content_type.lower() or FORM_TYPE) and re.match(r"[^\s=&]+=", text):
        headers["content-type"] = FORM_TYPE
        return _build_form(parse_qsl(text.rstrip("\n"), keep_blank_values=True))
    headers["content-type"] = "text/plain" if FORM_TYPE in (content_type or FORM_TYPE) else content_type
    return text


def _iter_multipart_fields(text: str, content_type: str) -> Iterator[tuple[str, str]]:
    message = message_from_string(f"Content-Type: {content_type}\n\n{text}")
    for part in list(message.walk())[1:]:
        if part.get_filename():
            raise StillsaneError(
                "The body has a file upload, whose content a browser does not copy.",
                "Replace the body with `-F 'NAME=@FILE'` and one `-F 'NAME=VALUE'` for each other field.",
            )
        yield str(part.get_param("name", header="content-disposition")), str(part.get_payload())


def _build_form(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(form := dict(fields)) < len(fields):
        raise StillsaneError(
            "The form in the curl command repeats a field name, which a target's `body` cannot do.",
            "Keep one value for each field.",
        )
    return form
