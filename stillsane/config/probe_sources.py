"""Loads probes from `probes`, `probes_file` and `for_each`, with their files and source locations."""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stillsane.config.csv import (
    Row,
    check_cell,
    is_table,
    normalize_column_name,
    read_probe_table,
    read_table,
)
from stillsane.config.document import (
    Attachment,
    ConfigError,
    ConfigValueError,
    PathSegment,
    Unquoted,
    detect_media_type,
    detect_paste_error,
    find_line,
    is_null,
    read_bytes,
    read_text,
)
from stillsane.config.schema.base import validate_document
from stillsane.config.schema.fields import to_json_value
from stillsane.config.schema.probe import Probe
from stillsane.config.yaml import MAX_CHARACTERS, read_yaml
from stillsane.core.errors import StillsaneError
from stillsane.core.json_values import MAX_DEPTH
from stillsane.core.names import suggest_name
from stillsane.core.report import Problem
from stillsane.redaction.patterns import format_key

_LFS_POINTER = b"version https://git-lfs"

MAX_PROBES = 100_000

_BETWEEN_OBJECTS = re.compile(r"(?:[\s,\]\[]+|(?:#|//).*)*+")


def read_attachment(path: Path) -> Attachment:
    data = read_bytes(path)
    if media_type := detect_media_type(data):
        return Attachment(path.name, media_type, data, hashlib.sha256(data).hexdigest())
    if data.startswith(_LFS_POINTER):
        fix = "Run `git lfs pull`, or give actions/checkout `lfs: true`."
        raise ConfigValueError(f"{path} is a Git LFS pointer, not the file itself.", fix, "attachments")
    fix = "Convert it to one of them. Text belongs in `prompt` or `prompt_file`."
    raise ConfigValueError(f"{path} is not a PNG, JPEG, GIF, WebP or PDF file.", fix, "attachments")


FIX_OUTSIDE_WORKSPACE = "Use a path inside the repository, outside .git, and no link that leads out of it."


class FileResolver:
    """Resolves paths relative to the config's directory, optionally confined to a root."""

    def __init__(self, directory: Path, confine_to: Path | None) -> None:
        self._directory = directory
        self._root = confine_to and confine_to.resolve()
        self._texts: dict[str, str] = {}
        self._attachments: dict[str, Attachment] = {}
        self.resolved_files: list[Path] = []

    def is_allowed(self, path: Path) -> bool:
        """.git is excluded because a checkout may store its token there."""
        if self._root is None:
            return True
        real_path = Path(os.path.realpath(path))
        return real_path.is_relative_to(self._root) and ".git" not in real_path.relative_to(self._root).parts

    def resolve_directory(self, key: str, raw_path: str) -> Path:
        path = self._resolve_path(key, raw_path)
        if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
            raise ConfigValueError(f"`{key}` is {path}, which is a file.", "Name a directory.", key)
        return path

    def resolve_file(self, key: str, raw_path: str) -> Path:
        path = self._resolve_path(key, raw_path)
        if not os.path.isfile(path):  # noqa: PTH113
            if "://" in raw_path:
                fix = "Save the file beside the config, and give its path."
                raise ConfigValueError(f"`{key}` is a URL, and stillsane fetches no files.", fix, key)
            fix = "Give a path that is relative to the config's directory."
            raise ConfigValueError(f"`{key}` is {path}, and there is no such file.", fix, key)
        self.resolved_files.append(path)
        return path

    def load_probe_files(self, probe: Probe, location: object, fill: Callable[[str], str] = str) -> Probe:
        """Read the prompt files and attachments. An unusable attachment sets this probe's `load_error`."""
        updates: dict[str, Any] = {}
        for part, raw_path in (("prompt", probe.prompt_file), ("system", probe.system_file)):
            key = f"{part}_file"
            if raw_path is not None and getattr(probe, part):
                raise ConfigValueError(f"`{part}` and `{key}` are both set.", "Keep one of them.", key)
            if raw_path is not None:
                updates[part] = fill(self._load_text(key, raw_path))
        for raw_path in probe.attachments:
            self._resolve_path("attachments", raw_path)
        try:
            updates |= (
                {"files": tuple(map(self._load_attachment, probe.attachments))} if probe.attachments else {}
            )
        except StillsaneError as error:
            updates["load_error"] = Problem(problem=f"{location}: {error.problem}", fix=error.fix)
        return probe.model_copy(update=updates) if updates else probe

    def _load_attachment(self, raw_path: str) -> Attachment:
        if raw_path not in self._attachments:
            self._attachments[raw_path] = read_attachment(self.resolve_file("attachments", raw_path))
        return self._attachments[raw_path]

    def _load_text(self, key: str, raw_path: str) -> str:
        if raw_path not in self._texts:
            path = self.resolve_file(key, raw_path)
            if media_type := detect_media_type(read_bytes(path)):
                raise ConfigValueError(
                    f"{path} is not text, but {media_type}.", "Put it under `attachments`.", key
                )
            # Editors add or remove the trailing newline, which must not make a baseline stale.
            self._texts[raw_path] = read_text(path).rstrip("\n")
        if not self._texts[raw_path].strip():
            raise ConfigValueError(
                f"`{key}` is {raw_path}, which is empty.", "Fill it in, or remove the key.", key
            )
        return self._texts[raw_path]

    def _resolve_path(self, key: str, raw_path: str) -> Path:
        path = self._directory / os.path.expanduser(raw_path.replace("\\", "/"))  # noqa: PTH111 (never raises)
        if not self.is_allowed(path):
            raise ConfigValueError(f"`{key}` leads outside the workspace.", FIX_OUTSIDE_WORKSPACE, key)
        return path


def read_json_objects(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each object of a JSON Lines file or a JSON array, with its first line. Comments are skipped."""
    text = read_text(path)
    line, line_offset, end = 1, 0, 0

    def reject_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(mapping := dict(pairs)) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise ConfigError(path, line, f"`{format_key(key)}` is set twice.", "Remove one.")
        return mapping

    decoder = json.JSONDecoder(object_pairs_hook=reject_duplicates, parse_int=Unquoted, parse_float=Unquoted)
    while (separator := _BETWEEN_OBJECTS.match(text, end)) and separator.end() < len(text):
        line, line_offset = line + text.count("\n", line_offset, separator.end()), separator.end()
        try:
            value, end = decoder.raw_decode(text, separator.end())
        except json.JSONDecodeError as error:
            problem = f"Invalid JSON: {error.msg.removesuffix(' at').lower()}."
            fix = "Write one complete object on each line, in double quotes, with no comma before a `}`."
            raise detect_paste_error(path, text, line) or ConfigError(path, line, problem, fix) from None
        except RecursionError:
            problem = f"Values are nested more than {MAX_DEPTH} deep."
            raise ConfigError(path, line, problem, "Flatten them.") from None
        yield line, value


# Excludes quotes, so that JSON in a prompt is not taken for a placeholder.
_PLACEHOLDER = re.compile(r'\{\{([^{}"\n]+)\}\}')
_OMITTED = object()


@dataclass
class TemplateRow:
    """One row of `for_each`, keyed by normalised column name."""

    values: Mapping[str, Any]
    # None if the row is written inline, and not in a CSV file.
    row: Row | None = None
    character_count: int = 0

    def fill_probe(self, raw_value: dict[str, Any]) -> Any:
        for column in _iter_columns(raw_value.get("id")):
            if not self._get_text(column).strip():
                raise ConfigValueError(
                    f"`{column}` is empty, and the id needs it.", "Fill it in, or remove the row.", "id"
                )
        prompt_columns = list(
            _iter_columns([raw_value.get(key) for key in ("prompt", "system", "turns", "attachments")])
        )
        if prompt_columns and not any(self._get_text(column).strip() for column in prompt_columns):
            raise ConfigValueError(
                f"`{prompt_columns[0]}` is empty, so the probe has no input.",
                "Fill it in, or remove the row.",
            )
        return self._fill_value({key: value for key, value in raw_value.items() if key != "for_each"})

    def fill_text(self, template: str) -> str:
        """Substitute in a single pass, so that braces in a cell are not expanded."""

        def get_replacement(match: re.Match[str]) -> str:
            return self._count_characters(self._get_text(match[1]))

        filled, count = _PLACEHOLDER.subn(get_replacement, template)
        self.character_count += len(template) if count else 0
        return filled

    def _fill_value(self, raw_value: Any, depth: int = 0) -> Any:
        """Omit a value that is one empty cell, and a list or mapping that has only such values."""
        if isinstance(raw_value, str):
            if whole := _PLACEHOLDER.fullmatch(raw_value):
                self._count_characters(self._get_text(whole[1]))
                return _OMITTED if (value := self._get_value(whole[1])) in ("", None) else value
            return self.fill_text(raw_value) if "{{" in raw_value else raw_value
        if not raw_value or not isinstance(raw_value, dict | list) or depth > MAX_DEPTH:
            return raw_value
        if isinstance(raw_value, list):
            items = (self._fill_value(item, depth + 1) for item in raw_value)
            return [item for item in items if item is not _OMITTED] or _OMITTED
        pairs = ((key, self._fill_value(item, depth + 1)) for key, item in raw_value.items())
        return {key: item for key, item in pairs if item is not _OMITTED} or _OMITTED

    def _get_value(self, column: str) -> Any:
        if (key := normalize_column_name(column)) not in self.values:
            problem = f"There is no column `{format_key(column.strip())}`."
            raise ConfigValueError(problem, suggest_name(key, self.values))
        return check_cell(self.row, key, self.values[key]) if self.row else self.values[key]

    def _get_text(self, column: str) -> str:
        value = self._get_value(column)
        return value if isinstance(value, str) else json.dumps(to_json_value(value), ensure_ascii=False)

    def _count_characters(self, text: str) -> str:
        self.character_count += len(text)
        return text


def _check_id_template(raw_value: dict[str, Any]) -> None:
    """Row numbers cannot serve as ids: sorting the table would assign each baseline to another prompt."""
    if not any(_iter_columns(raw_value.get("id"))):
        fix = 'Put a column with unique values in `id`, such as `id: "faq-{{name}}"`.'
        raise ConfigValueError("With `for_each`, every row would have the same id.", fix, "id")


def _iter_columns(raw_value: Any, depth: int = 0) -> Iterator[str]:
    if isinstance(raw_value, str):
        yield from map(normalize_column_name, _PLACEHOLDER.findall(raw_value))
    elif isinstance(raw_value, dict | list) and depth <= MAX_DEPTH:
        for item in raw_value.values() if isinstance(raw_value, dict) else raw_value:
            yield from _iter_columns(item, depth + 1)


def _read_template_rows(path: Path, raw_value: dict[str, Any]) -> Iterator[TemplateRow]:
    """Columns that the probe does not reference are ignored."""
    used_columns = dict.fromkeys(_iter_columns(raw_value))
    table = read_table(path, used_columns)
    columns = table.columns
    for column in used_columns:
        if column not in columns:
            problem = f"There is no column `{format_key(column)}`, which the probe uses."
            raise table.header.build_error(problem, suggest_name(column, filter(None, columns)))
        if columns.count(column) > 1:
            raise table.header.build_error(f"There are two columns named `{column}`.", "Rename one of them.")
    for row in table.rows:
        yield TemplateRow({key: cell for key, cell in zip(columns, row.cells, strict=True) if key}, row)


def _parse_template_rows(rows: Any) -> list[TemplateRow]:
    if not isinstance(rows, list) or not rows or not all(isinstance(row, dict) for row in rows):
        fix = "Name a CSV file, or write each row like `- {city: Oslo, country: Norway}`."
        raise ConfigValueError("`for_each` is neither a file nor a list of mappings.", fix, "for_each")
    template_rows = [
        TemplateRow({normalize_column_name(key): value for key, value in row.items()}) for row in rows
    ]
    for index, (template_row, row) in enumerate(zip(template_rows, rows, strict=True)):
        if len(template_row.values) < len(row):
            raise ConfigValueError(
                "Two keys of this row differ only in case or separators.", "Rename one.", "for_each", index
            )
    return template_rows


@dataclass(frozen=True)
class Source:
    """The location of a value in a file."""

    path: Path
    document: Any = None
    first_line: int = 1
    # If set, errors show this instead of the path and line.
    row: str = ""

    def __str__(self) -> str:
        return self.row or f"{self.path}, line {self.first_line}"

    def find_line(self, *at: PathSegment) -> int:
        return find_line(self.document, at, self.first_line)

    @contextmanager
    def locate_errors(self) -> Iterator[None]:
        try:
            yield
        except ConfigValueError as error:
            line = self.find_line(*error.at)
            raise ConfigError(self.path, line, error.problem, error.fix, where=self.row) from None

    def validate_probe(self, raw_value: Any) -> Probe:
        try:
            return validate_document(Probe, raw_value, self.path, self.first_line)
        except ConfigError as error:
            line = self.first_line if self.row else error.line
            raise ConfigError(self.path, line, error.cause, error.fix, where=self.row) from None


def load_probes(
    root: Source, inline_probes: list[Any], probes_file: str | None, files: FileResolver
) -> Iterator[tuple[Probe, Source]]:
    character_count = 0
    for count, (raw_value, source, template_row) in enumerate(
        _expand_for_each(root, inline_probes, probes_file, files), start=1
    ):
        with source.locate_errors():
            if template_row:
                probe = files.load_probe_files(
                    source.validate_probe(template_row.fill_probe(raw_value)), source, template_row.fill_text
                )
                character_count += template_row.character_count
            else:
                probe = files.load_probe_files(source.validate_probe(raw_value), source)
            if count > MAX_PROBES or character_count > MAX_CHARACTERS:
                limits = f"{MAX_PROBES:,} probes or {MAX_CHARACTERS:,} characters"
                raise ConfigValueError(
                    f"The suite exceeds the limit of {limits}.", "Split it into several configs."
                )
        yield probe, source


def _expand_for_each(
    root: Source, inline_probes: list[Any], probes_file: str | None, files: FileResolver
) -> Iterator[tuple[Any, Source, TemplateRow | None]]:
    for raw_value, source in _iter_raw_probes(root, inline_probes, probes_file, files):
        if not isinstance(raw_value, dict) or is_null(rows := raw_value.get("for_each")):
            yield raw_value, source, None
            continue
        with source.locate_errors():
            _check_id_template(raw_value)
            template_rows = (
                _read_template_rows(files.resolve_file("for_each", rows), raw_value)
                if isinstance(rows, str)
                else _parse_template_rows(rows)
            )
        for index, template_row in enumerate(template_rows):
            if row := template_row.row:
                at = Source(row.path, None, row.line, str(row))
            else:
                line = source.find_line("for_each", index)
                at = Source(source.path, None, line, f"{source.path}, line {line}, row {index + 1}")
            yield raw_value, replace(at, row=f"{at} (for the probe in {source})"), template_row


def _iter_raw_probes(
    root: Source, inline_probes: list[Any], probes_file: str | None, files: FileResolver
) -> Iterator[tuple[Any, Source]]:
    for index, raw_value in enumerate(inline_probes):
        yield raw_value, Source(root.path, raw_value, root.find_line("probes", index))
    if probes_file is None:
        return
    with root.locate_errors():
        path = files.resolve_file("probes_file", probes_file)
    if is_table(path):
        for row, raw_value in read_probe_table(path):
            yield raw_value, Source(path, None, row.line, str(row))
        return
    line = 0
    for line, raw_value in _read_probe_list(path):
        yield raw_value, Source(path, raw_value, line)
    # A failed export leaves an empty file, and the suite would pass without its probes.
    if not line:
        raise ConfigError(
            path, 1, "`probes_file` contains no probes.", "Export it again, or remove `probes_file`."
        )


def _read_probe_list(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each probe of a YAML or JSON file with its line. The list may be under a `probes` key."""
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    for line, document in [(1, read_yaml(path))] if is_yaml else read_json_objects(path):
        if isinstance(document, dict) and [key for key in document if not key.startswith("x-")] == ["probes"]:
            document = document["probes"]
        if isinstance(document, list):
            yield from ((find_line(document, [index], line), item) for index, item in enumerate(document))
        elif not is_null(document):
            yield line, document
