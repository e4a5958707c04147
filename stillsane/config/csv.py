"""Reads CSV as spreadsheets export it, with any separator, title rows or empty rows, and probes from it."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

from stillsane.checks.checks import Check
from stillsane.config.document import ConfigError, detect_paste_error, read_text
from stillsane.config.schema.base import list_keys
from stillsane.config.schema.probe import Probe, find_key_for_synonym
from stillsane.config.yaml import parse_yaml
from stillsane.core.errors import StillsaneError
from stillsane.core.names import suggest_name
from stillsane.redaction.patterns import format_key

MAX_ROWS = 100_000

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
# U+001F occurs in no file, so it parses a single-column table whose cells contain the other separators.
_SEPARATORS = "\x1f,;\t|"
_MAX_HEADER_ROW = 50
_FORMULA_ERROR = re.compile(r"#(N/A|NAME\?|REF!|VALUE!|DIV/0!|NUM!|NULL!|ERROR!|SPILL!)")


class Row(NamedTuple):
    path: Path
    # The spreadsheet's row number, which differs from `line` after a multi-line cell.
    number: int
    line: int
    cells: list[str]

    def __str__(self) -> str:
        return f"{self.path}, row {self.number}" + f" (line {self.line})" * (self.line != self.number)

    def build_error(self, problem: str, fix: str) -> ConfigError:
        return ConfigError(self.path, self.line, problem, fix, where=str(self))


@dataclass(frozen=True)
class Table:
    header: Row
    # Each row is padded to the header's length.
    rows: list[Row]

    @property
    def columns(self) -> list[str]:
        return [normalize_column_name(name) for name in self.header.cells]


def normalize_column_name(name: str) -> str:
    """`Max length`, `max-length` and `max_length` are one column."""
    return re.sub(r"[\s_-]+", "_", normalize("NFKC", name).casefold().strip())


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv", *_WORKBOOK_SUFFIXES)


def read_table(path: Path, expected: Collection[str]) -> Table:
    """Choose the separator and header row that match the most `expected` columns."""
    if path.suffix.lower() in _WORKBOOK_SUFFIXES:
        raise StillsaneError(f"{path} is a workbook, not a CSV file.", "Save it as `CSV UTF-8`.")
    text = read_text(path, save_as="UTF-8. In Excel, choose `CSV UTF-8`")
    if text.startswith("```") and (paste_error := detect_paste_error(path, text, 1)):
        raise paste_error
    # Excel reads this line and does not show it.
    first_line = 2 if re.match(r'"?sep=."?\n', text) else 1
    text = text.split("\n", first_line - 1)[-1]

    def score_header(candidate: tuple[str, Row]) -> tuple[int, int, int]:
        cells = candidate[1].cells
        return (
            len({*map(normalize_column_name, cells)}.intersection(expected)),
            -candidate[1].line,
            len(cells),
        )

    candidates = []
    for separator in _SEPARATORS:
        with suppress(ConfigError):
            for row in islice(_iter_rows(path, text, separator, first_line), _MAX_HEADER_ROW):
                candidates.append((separator, row))
    separator, header = max(candidates, key=score_header, default=(",", None))
    rows = [
        row for row in _iter_rows(path, text, separator, first_line) if not header or row.line > header.line
    ]
    if not header or not rows:
        raise ConfigError(path, 1, "The table has no rows.", "Give it a header, and a row for each probe.")
    return Table(header, [_align_with_header(row, header) for row in rows if row.cells != header.cells])


def check_cell(row: Row, column: str, cell: str) -> str:
    if _FORMULA_ERROR.fullmatch(cell):
        fix = "Correct the formula. Start a text that begins with =, + or - with an apostrophe."
        raise row.build_error(f"`{column}` contains the spreadsheet error {cell}.", fix)
    return cell


def _iter_rows(path: Path, text: str, separator: str, first_line: int) -> Iterator[Row]:
    """Yield the non-empty rows."""
    if '" ' in text:
        # `skipinitialspace` skips spaces before a quoted cell, but not after it.
        text = re.sub(rf'((?<![^\n{separator}]) *+"(?:[^"]|"")*+") *', r"\1", text)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    row = Row(path, 1, first_line, [])
    row_count = 0
    try:
        for cells in reader:
            row.cells.extend(map(str.strip, cells))
            if any(row.cells):
                if (row_count := row_count + 1) > MAX_ROWS + 1:
                    raise row.build_error(f"The table exceeds the limit of {MAX_ROWS:,} rows.", "Split it.")
                yield row
            row = Row(path, row.number + 1, first_line + reader.line_num, [])
    except csv.Error as error:
        if "field limit" in str(error):
            problem = f"A cell has more than {csv.field_size_limit():,} characters, or an open quote."
            raise row.build_error(problem, "Close the quote, or move the text to a `prompt_file`.") from None
        fix = 'Put the whole cell in quotes, and double each quote inside it: "Say ""hello"" twice".'
        raise row.build_error("A quote is not closed, or text follows its end.", fix) from None


def _align_with_header(row: Row, header: Row) -> Row:
    columns = list(zip_longest(header.cells, row.cells, fillvalue=""))
    for position, (name, cell) in enumerate(columns, start=1):
        if cell and not name:
            fix = "Put quotes around a cell that holds the separator, or name the column in the header."
            raise row.build_error(f"Cell {position} is in a column that has no header.", fix)
    return row._replace(cells=[cell for _, cell in columns[: len(header.cells)]])


_COMMENT_PREFIXES = ("#", "x_")
_YAML_COLUMNS = {"turns", "tools", "response_format", "checks", "json_schema", "max_tool_calls"}
_NAME_COLUMNS = {"tags", "targets", "ignore", "has_keys", "calls_tool", "never_calls_tool", "calls_in_order"}
_PHRASE_COLUMNS = {"contains", "not_contains", "icontains", "not_icontains", "attachments", "ignore_patterns"}
_DECIMAL_COLUMNS = {"semantic_similarity", "semantic_distance"}


def read_probe_table(path: Path) -> Iterator[tuple[Row, dict[str, Any]]]:
    """Yield each row and its raw probe. A column is a key or a check, and an empty cell is unset."""
    known = [key for key in (*list_keys(Probe), *list_keys(Check)) if key != "for_each"]
    table = read_table(path, known)
    _check_columns(table, known)
    known_columns = [(index, key) for index, key in enumerate(table.columns) if key in known]
    for row in table.rows:
        probe: dict[str, Any] = {}
        checks = []
        for index, key in known_columns:
            if not row.cells[index]:
                continue
            value = _parse_cell(row, key, check_cell(row, key, row.cells[index]))
            if key == "checks":
                checks += value if isinstance(value, list) else [value]
            elif key in list_keys(Check):
                checks.append({key: value})
            else:
                probe[key] = value
        if "id" not in probe:
            raise row.build_error("The `id` cell is empty.", "Give the probe a name, or remove the row.")
        yield row, probe | {"checks": checks}


def _check_columns(table: Table, known: list[str]) -> None:
    header, seen = table.header, set()
    for name, key in zip(header.cells, table.columns, strict=True):
        if key and key not in known and not key.startswith(_COMMENT_PREFIXES):
            fix = (
                f"{suggest_name(find_key_for_synonym(key) or key, known)} "
                "To keep a column of notes, start its name with `#`."
            )
            raise header.build_error(f"Unknown column `{format_key(name)}`.", fix)
        if key in seen and key in list_keys(Probe):
            raise header.build_error(f"There are two columns named `{key}`.", "Remove one.")
        seen.add(key)
    if "id" not in seen:
        raise header.build_error("There is no `id` column.", "Add one, with a name for each probe.")


def _parse_cell(row: Row, key: str, cell: str) -> Any:
    if key in _YAML_COLUMNS:
        try:
            return parse_yaml(cell, row.path)
        except ConfigError as error:
            raise row.build_error(f"`{key}`: {error.cause}", error.fix) from None
    if key in _NAME_COLUMNS | _PHRASE_COLUMNS and cell.startswith('["'):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    if key in _NAME_COLUMNS:
        return [name for name in re.split(r"[,;\n]", cell) if name.strip()]
    if key == "valid_json":
        return cell.lower()
    return cell.lower().replace(",", ".") if key in _DECIMAL_COLUMNS else cell
