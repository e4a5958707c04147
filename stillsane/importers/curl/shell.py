"""Splits a bash, cmd or PowerShell script into commands and words. Nothing is executed or expanded.

A variable reference stays in its word as `${NAME}`. Errors give a line number and never quote the script,
which may contain credentials.
"""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from stillsane.core.errors import StillsaneError

# Prefix of the variable that stands for the output of a `$(...)`, followed by a sequence number.
SUBSTITUTION_VARIABLE = "COMMAND_OUTPUT_"

_NAME = r"[A-Za-z_][A-Za-z0-9_]*+"
_SUBSTITUTION = r"\$\((?:[^()]|\([^()]*+\))*+\)"
_POSIX_EXPANSION = rf"\$(?P<variable>{_NAME}|\{{{_NAME}\}})|(?P<substitution>{_SUBSTITUTION}|`[^`\n]++`)"
_POWERSHELL_EXPANSION = (
    rf"\$(?P<variable>(?i:env:)?{_NAME}|\{{(?i:env:)?{_NAME}\}})|(?P<substitution>{_SUBSTITUTION})"
)
# Upper case and at least three characters, so that percent-encoding such as `%C3%A9` is not a variable.
_CMD_EXPANSION = r"%(?P<variable>[A-Z_][A-Z0-9_]{2,}+)%"
_ANSI_C_ESCAPE = re.compile(
    r"((?:\\(?:x[0-9a-fA-F]{1,2}|[0-3]?[0-7]{1,2}))++)|\\(u[0-9a-fA-F]{1,4}|U[0-9a-fA-F]{1,8})|\\(.)",
    re.DOTALL,
)
_CONTROL_ESCAPES = {"a": "\a", "b": "\b", "e": "\x1b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}
_HEREDOC = re.compile(r"<<-?[ \t]*(['\"]?)(\w+)\1([^\n]*)\n(.*?)^[ \t]*\2[ \t]*$", re.DOTALL | re.MULTILINE)
# After any simple quoted arguments: one in `^"`, or as older browsers write it, in `"` with carets inside.
_CARET_QUOTING = re.compile(r"""(?:[^'"]|"[^"\\]*+")*?(?<!\S)(?:\^"|"\^[{\[]|"[^"\s^]*+\^[&%])""")
_TYPOGRAPHIC_STARTS = "\u2018\u2019\u201c\u201d\u2013\u2014"


class Word(NamedTuple):
    text: str
    line: int


@dataclass
class Command:
    words: list[Word] = field(default_factory=list)
    heredoc: str | None = None


@dataclass
class Script:
    commands: list[Command] = field(default_factory=lambda: [Command()])
    # Names that the shell would expand. Any other `${NAME}` in a word is literal text.
    variables: set[str] = field(default_factory=set)


class _Dialect(NamedTuple):
    continuation: str
    # Matches one fragment of a word. The name of the matching group selects its decoder.
    fragment: re.Pattern[str]
    # Matches the escapes and expansions inside double quotes.
    inside_quotes: re.Pattern[str]


def _build_dialect(continuation: str, fragment: str, inside_quotes: str) -> _Dialect:
    # An `&` or `;` inside a word is literal, because URLs are often unquoted.
    unquoted = r"(?P<literal>[\w./:-]++|[&;](?=[\w%])|[^\s'\"&;|])"
    return _Dialect(
        continuation, re.compile(f"{fragment}|{unquoted}", re.DOTALL), re.compile(inside_quotes, re.DOTALL)
    )


_POSIX = _build_dialect(
    r"\\",
    rf"""\$'(?P<ansi_c>(?:[^'\\]|\\.)*+)'|'(?P<raw>[^']*+)'|\\(?P<escaped>.)|{_POSIX_EXPANSION}"""
    rf"""|"(?P<quoted>(?:{_SUBSTITUTION}|[^"\\]|\\.)*+)\"""",
    rf"""\\(?P<escaped>["\\$`!])|(?P<skipped>\\\n)|{_POSIX_EXPANSION}""",
)
_POWERSHELL = _build_dialect(
    "`",
    rf"""'(?P<verbatim>(?:[^']|'')*+)'|"(?P<quoted>(?:[^"`]|`.|"")*+)"|`(?P<escaped>.)|{_POWERSHELL_EXPANSION}""",
    rf"""`(?P<control>[abefnrtv])|(?:`|"(?="))(?P<escaped>.)|{_POWERSHELL_EXPANSION}""",
)
_CMD = _build_dialect(
    r"\^",
    rf""""(?P<quoted>(?:[^"\\]|\\.|"")*+)"|(?:\^|\\(?="))(?P<escaped>.)|(?P<raw>')|{_CMD_EXPANSION}""",
    # The C runtime halves a run of backslashes only before a quote.
    rf"""(?P<backslashes>\\++(?:"|\Z)?)|"(?P<escaped>")|(?P<skipped>\^\n)|{_CMD_EXPANSION}""",
)
# A browser's "Copy as cURL (cmd)" after caret removal. Browsers double every backslash.
_BROWSER_CMD = _build_dialect(r"\^", r'"(?P<quoted>(?:[^"\\]|\\.)*+)"', r"\\(?P<escaped>.)")


def split_script(text: str) -> Script:
    dialect = _detect_dialect(text)
    if dialect is _BROWSER_CMD:
        text = re.sub(r"\^(?:\n\n|(?=[ \t]*\n)()|(.))", _decode_caret, text)
    return _Tokenizer(dialect).split(text)


def _decode_caret(match: re.Match[str]) -> str:
    """A line continuation is kept, so that line numbers stay correct."""
    return match[2] or ("^" if match[1] == "" else "\n")


def _detect_dialect(text: str) -> _Dialect:
    """Decide by the syntax outside quoted strings, since a prompt may contain any character."""
    if _CARET_QUOTING.match(text):
        return _BROWSER_CMD
    syntax = re.sub(r"""\$'(?:[^'\\]|\\.)*+'|'[^']*+'|"(?:[^"\\]|\\.)*+\"""", lambda match: match[0][0], text)
    if continuation := re.search(r"(?<![`\S])([\\`^])[ \t]*$", syntax, re.MULTILINE):
        return {"\\": _POSIX, "`": _POWERSHELL, "^": _CMD}[continuation[1]]
    if "'" in syntax:
        return _POWERSHELL if re.search(r"curl\.exe", syntax, re.IGNORECASE) else _POSIX
    if re.search(r'\$env:|"\{\\?`"', text, re.IGNORECASE):
        return _POWERSHELL
    return _CMD if re.search(rf'"\{{\s*""|{_CMD_EXPANSION}|curl\.exe', text) and "$" not in syntax else _POSIX


class _Tokenizer:
    def __init__(self, dialect: _Dialect) -> None:
        self._dialect = dialect
        self._script = Script()
        self._decoders: dict[str, Callable[[str], str]] = {
            "ansi_c": _decode_ansi_c,
            "backslashes": _decode_backslashes,
            "control": _CONTROL_ESCAPES.__getitem__,
            "quoted": self._decode_double_quoted,
            "skipped": lambda _: "",
            "substitution": lambda _: self._add_variable(
                f"{SUBSTITUTION_VARIABLE}{len(self._script.variables) + 1}"
            ),
            "variable": lambda name: self._add_variable(name.strip("{}").rpartition(":")[2]),
            "verbatim": lambda text: text.replace("''", "'"),
        }

    def split(self, text: str) -> Script:
        # Also skipped: comments, Markdown fences, and a line break before an option whose continuation
        # character was lost.
        blank = re.compile(
            rf"{self._dialect.continuation}(?:[ \t]*\n|(?=\s|\Z))|[^\S\n]++|\n(?=[^\S\n]*+-)|(?:#|```)[^\n]*+"
        )
        boundary = re.compile(rf"{self._dialect.continuation}\n(?=\s|-)|\Z")
        separator = re.compile(r"[\n;|&]++")
        position, line = 0, 1
        while (start := position) < len(text):
            command = self._script.commands[-1]
            if match := blank.match(text, position):
                position = match.end()
            elif match := separator.match(text, position):
                self._script.commands.append(Command())
                position = match.end()
            elif text.startswith("<<", position):
                if command.heredoc is not None or not (match := _HEREDOC.match(text, position)):
                    raise StillsaneError(
                        f"The `<<` on line {line} of the curl command starts no complete heredoc.",
                        "Copy the whole command, or put the body after `-d`.",
                    )
                command.heredoc = match[4] if match[1] else self._decode_double_quoted(match[4])
                # The rest of the heredoc's first line belongs to the command.
                text = text[:start] + match[3] + "\n" * match[0].count("\n") + text[match.end() :]
            else:
                fragments = []
                while not boundary.match(text, position) and (
                    match := self._dialect.fragment.match(text, position)
                ):
                    fragments.append("" if match[0] == "\\\n" else self._decode(match))
                    position = match.end()
                _check_word(text[start], text[position : position + 1], line)
                command.words.append(Word(self._unescape_native("".join(fragments)), line))
            line += text.count("\n", start, position)
        return self._script

    def _decode(self, match: re.Match[str]) -> str:
        assert match.lastgroup
        return self._decoders.get(match.lastgroup, str)(match[match.lastgroup])

    def _decode_double_quoted(self, text: str) -> str:
        return self._dialect.inside_quotes.sub(self._decode, text)

    def _add_variable(self, name: str) -> str:
        self._script.variables.add(name)
        return f"${{{name}}}"

    def _unescape_native(self, word: str) -> str:
        """PowerShell before 7.3 needs `\\"` for each quote in an argument. Later versions need no escape."""
        if self._dialect is _POWERSHELL and not re.search(r'(?<!\\)"', word):
            return re.sub(r'\\++"', lambda match: _decode_backslashes(match[0]), word)
        return word


def _check_word(first_character: str, next_character: str, line: int) -> None:
    if first_character in _TYPOGRAPHIC_STARTS:
        raise StillsaneError(
            f"Line {line} of the curl command has a typographic quote or dash ({first_character}).",
            "Replace it with the ASCII character, or copy the command again as plain text.",
        )
    if next_character in ("'", '"'):
        raise StillsaneError(
            f"The quote ({next_character}) on line {line} of the curl command is not closed.",
            "Copy the whole command. In bash, an apostrophe inside single quotes is written '\\''.",
        )


def _decode_backslashes(text: str) -> str:
    count = text.count("\\")
    return "\\" * (count // 2) + '"' if text.endswith('"') else text


def _decode_ansi_c(text: str) -> str:
    """Decode the inside of `$'...'`. Firefox writes a character outside the BMP as two `\\u` surrogates."""
    decoded = _ANSI_C_ESCAPE.sub(_decode_ansi_c_escape, text)
    return decoded.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _decode_ansi_c_escape(match: re.Match[str]) -> str:
    byte_run, code_point, character = match.groups()
    if character:
        return character if character in "\\'\"?" else _CONTROL_ESCAPES.get(character, match[0])
    if code_point:
        return chr(min(int(code_point[1:], 16), sys.maxunicode))
    data = bytes(int(code[1:], 16) if code[0] == "x" else int(code, 8) for code in byte_run.split("\\")[1:])
    try:
        return data.decode()
    except UnicodeDecodeError:
        # In bash these are bytes of UTF-8, but Firefox writes code points up to 255 in this way.
        return data.decode("latin-1")
