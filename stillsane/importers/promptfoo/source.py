"""Loads a promptfoo project's files and Nunjucks templates, and records what cannot be converted."""

import glob
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeGuard

from jinja2 import Environment, TemplateSyntaxError, nodes

from stillsane.config.document import MAX_FILE_BYTES, read_text
from stillsane.config.probe_sources import read_json_objects
from stillsane.config.schema.base import ConfigModel, validate_document
from stillsane.config.schema.fields import to_json_value
from stillsane.config.yaml import read_yaml
from stillsane.core.errors import StillsaneError
from stillsane.core.json_values import MAX_DEPTH

CODE_SUFFIXES = (".js", ".cjs", ".mjs", ".ts", ".cts", ".mts", ".py", ".rb", ".go", ".sh")
DATA_SUFFIXES = (".yaml", ".yml", ".json", ".jsonl")
_FILE_SCHEME = "file://"

# Added to the output size for each step, so that the size limit also stops nested empty loops.
_STEP_OVERHEAD_BYTES = 100

type Lookup = Callable[[str], Any]


class UnsupportedError(Exception):
    """A part of the promptfoo config has no equivalent. The message is the reason."""


class Source:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.omissions: Counter[str] = Counter()
        # Variable names in the prompts, used to locate the header row of a CSV file.
        self.variables: set[str] = set()
        self._texts: dict[Path, str] = {}
        self.config = self.read_data(path)

    def record_omission(self, subject: str, reason: str) -> None:
        self.omissions[f"{subject}: {reason}"] += 1

    @contextmanager
    def skip_unsupported(self, subject: str) -> Iterator[None]:
        """Record an error in the block as an omission of `subject`, and continue."""
        try:
            yield
        except UnsupportedError as reason:
            self.record_omission(subject, str(reason))
        except StillsaneError as error:
            self.record_omission(subject, error.problem)

    def resolve_paths(self, reference: str) -> list[Path]:
        location = reference.removeprefix(_FILE_SCHEME)
        if "://" in location:
            raise UnsupportedError(f"it is stored at {location.split('://')[0]}://, and nothing is fetched.")
        if is_code(location):
            raise UnsupportedError(f"{location} is code, which is not run.")
        directory = self.path.parent
        names = [location] if os.path.isfile(directory / location) else []  # noqa: PTH113 (never raises)
        names = names or sorted(glob.glob(location, root_dir=directory, recursive=True))  # noqa: PTH207
        if not (paths := [directory / name for name in names if (directory / name).is_file()]):
            raise UnsupportedError(f"there is no file {location}.")
        return paths

    def read_file(self, path: Path) -> str:
        if is_code(path.name):
            raise UnsupportedError(f"{path.name} is code, which is not run.")
        if path not in self._texts:
            self._texts[path] = read_text(path)
        return self._texts[path]

    def read_data(self, path: Path) -> Any:
        if path.suffix.lower() == ".jsonl":
            return [to_json_value(value) for _, value in read_json_objects(path)]
        if path.suffix.lower() not in DATA_SUFFIXES:
            raise UnsupportedError(f"{path.name} is not YAML or JSON.")
        return to_json_value(read_yaml(path))

    def resolve_reference(self, value: Any, depth: int = 0) -> Any:
        """Resolve a `file://` or `$ref` value. Return any other value unchanged."""
        if depth > MAX_DEPTH:
            raise UnsupportedError(f"its references are circular, or nest more than {MAX_DEPTH} levels deep.")
        if is_file_reference(value):
            path = self.resolve_paths(value)[0]
            return (
                self.resolve_reference(self.read_data(path), depth + 1)
                if path.suffix.lower() in DATA_SUFFIXES
                else self.read_file(path).strip()
            )
        if isinstance(value, dict) and isinstance(value.get("$ref"), str) and len(value) == 1:
            name, _, pointer = value["$ref"].partition("#")
            node = self.read_data(self.resolve_paths(name)[0]) if name else self.config
            for step in filter(None, pointer.split("/")):
                steps = dict(enumerate(node)) if isinstance(node, list) else to_dict(node)
                if (node := steps.get(step, steps.get(int(step)) if step.isdecimal() else None)) is None:
                    raise UnsupportedError(f"`$ref: {value['$ref']}` does not resolve.")
            return self.resolve_reference(node, depth + 1)
        return value


def validate_settings(section: type[ConfigModel], settings: dict[str, Any]) -> Any:
    """Validate `settings` as `section`, so that the generated config always loads."""
    try:
        return validate_document(section, settings, Path())
    except StillsaneError as error:
        raise UnsupportedError(getattr(error, "cause", error.problem)) from None


def is_file_reference(value: Any) -> TypeGuard[str]:
    return isinstance(value, str) and value.startswith(_FILE_SCHEME)


def is_code(name: str) -> bool:
    """A function name may follow, as in `prompts.py:greet`."""
    return name.endswith(CODE_SUFFIXES) or name.rpartition(":")[0].endswith(CODE_SUFFIXES)


def to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def to_dict(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else {}


def to_js_string(value: Any) -> str:
    """Apply JavaScript's `String()`, except that a mapping becomes JSON."""
    if isinstance(value, list):
        return ",".join(map(to_js_string, value))
    return value if isinstance(value, str) else "" if value is None else _dump_json(value)


def _dump_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


_FILTERS: dict[str, Callable[..., Any]] = {
    "dump": _dump_json,
    "load": lambda value: json.loads(value) if isinstance(value, str) else value,
    "safe": lambda value: value,
    "length": lambda value: len(value or ()),
    "trim": lambda value: to_js_string(value).strip(),
    "lower": lambda value: to_js_string(value).lower(),
    "upper": lambda value: to_js_string(value).upper(),
    "default": lambda value, fallback: fallback if value is None else value,
    "join": lambda value, separator="": to_js_string(separator).join(map(to_js_string, to_list(value))),
}


def render_template(value: Any, lookup: Lookup) -> Any:
    """Render every string in `value`, recursively."""
    if isinstance(value, Mapping):
        return {key: render_template(item, lookup) for key, item in value.items()}
    if isinstance(value, list):
        return [render_template(item, lookup) for item in value]
    if not isinstance(value, str) or not any(mark in value for mark in ("{{", "{%", "{#")):
        return value
    parts, size = [], 0
    for part in _render_nodes(_parse_template(value), lookup):
        parts.append(part)
        size += len(part) + _STEP_OVERHEAD_BYTES
        _check_output_size(size)
    return "".join(parts)


def _check_output_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise UnsupportedError(f"its template's output exceeds {MAX_FILE_BYTES:,} characters.")


@lru_cache(maxsize=256)
def _parse_template(template: str) -> list[nodes.Node]:
    try:
        return Environment(keep_trailing_newline=True).parse(template).body
    except TemplateSyntaxError, RecursionError:
        raise UnsupportedError("its template has a syntax error.") from None


def _render_nodes(body: Sequence[nodes.Node], lookup: Lookup) -> Iterator[str]:
    yield ""
    for node in body:
        match node:
            case nodes.Output():
                yield from (to_js_string(_evaluate_expression(part, lookup)) for part in node.nodes)
            case nodes.If():
                matching_bodies = (
                    branch.body
                    for branch in (node, *node.elif_)
                    if _is_truthy(_evaluate_expression(branch.test, lookup))
                )
                yield from _render_nodes(next(matching_bodies, node.else_), lookup)
            case nodes.For(test=None, else_=[]):
                for scope in _iter_loop_scopes(node, _evaluate_expression(node.iter, lookup)):
                    yield from _render_nodes(node.body, _extend_lookup(scope, lookup))
            case _:
                raise UnsupportedError(
                    "its template has a `{% %}` tag other than `if` and `for`, which is not run."
                )


def _iter_loop_scopes(loop: nodes.For, iterable: Any) -> Iterator[dict[str, Any]]:
    names = [name.name for name in loop.target.find_all(nodes.Name)]
    items = [list(pair) for pair in iterable.items()] if isinstance(iterable, dict) else to_list(iterable)
    for index, item in enumerate(items):
        loop_state = {
            "index": index + 1,
            "index0": index,
            "first": not index,
            "last": index == len(items) - 1,
        }
        bindings = {loop.target.name: item} if isinstance(loop.target, nodes.Name) else {}
        yield {"loop": loop_state, **bindings, **dict(zip(names, to_list(item), strict=False))}


def _extend_lookup(scope: dict[str, Any], lookup: Lookup) -> Lookup:
    return lambda name: scope[name] if name in scope else lookup(name)


def _is_truthy(value: Any) -> bool:
    """In JavaScript, an empty list or mapping is truthy."""
    return bool(value) or isinstance(value, list | dict)


def _evaluate_expression(node: nodes.Node, lookup: Lookup) -> Any:
    match node:
        case nodes.TemplateData(data=constant) | nodes.Const(value=constant):
            return constant
        case nodes.Getattr(node=nodes.Name(name="env"), attr=name):
            return lookup(f"env.{name}")
        case nodes.Name(name=name):
            return lookup(name)
        case (
            nodes.Getattr(node=operand, attr=step) | nodes.Getitem(node=operand, arg=nodes.Const(value=step))
        ):
            container = _evaluate_expression(operand, lookup)
            if isinstance(container, list):
                container = dict([("length", len(container)), *enumerate(container)])
            return to_dict(container).get(step)
        case nodes.Not(node=inner):
            return not _is_truthy(_evaluate_expression(inner, lookup))
        case nodes.And(left=left, right=right) | nodes.Or(left=left, right=right):
            first = _evaluate_expression(left, lookup)
            return (
                _evaluate_expression(right, lookup)
                if _is_truthy(first) == isinstance(node, nodes.And)
                else first
            )
        case nodes.Compare(expr=left, ops=[nodes.Operand(op="eq" | "ne" as test, expr=right)]):
            return (
                to_js_string(_evaluate_expression(left, lookup))
                == to_js_string(_evaluate_expression(right, lookup))
            ) == (test == "eq")
        case nodes.Filter(node=nodes.Node() as operand, name=name, args=arguments) if name in _FILTERS:
            try:
                result = _FILTERS[name](
                    *(_evaluate_expression(argument, lookup) for argument in (operand, *arguments))
                )
            except TypeError, ValueError:
                raise UnsupportedError(
                    f"the filter `{name}` in its template cannot take its value."
                ) from None
            _check_output_size(len(result) if isinstance(result, str) else 0)
            return result
    raise UnsupportedError("its template has a call, arithmetic or a filter that is not run.")
