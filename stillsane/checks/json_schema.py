"""Checking the schema that a `json_schema` check gives, so that it cannot fail in the middle of a run."""

import json
from collections.abc import Callable, Iterator
from functools import cache
from typing import TYPE_CHECKING, Any

from stillsane.config.document import ConfigValueError
from stillsane.core.regex import search_pattern

if TYPE_CHECKING:
    from referencing import Resource
    from referencing._core import Resolver


def check_json_schema(schema: dict[str, Any]) -> dict[str, Any]:
    _check(json.dumps(schema))
    return schema


@cache
def _check(text: str) -> None:
    """Cached by text, because a large suite gives many probes one schema."""
    from jsonschema import SchemaError
    from jsonschema.validators import validator_for
    from referencing import Registry, Resource
    from referencing.jsonschema import DRAFT202012

    schema = json.loads(text)
    if not isinstance(schema.get("$schema", ""), str):
        raise ConfigValueError("`$schema` must be a URL.", "Remove it.", "$schema")
    try:
        validator_for(schema).check_schema(schema)
    except SchemaError as error:
        raise ConfigValueError(
            f"This is not a valid JSON Schema: {error.message}.", "Correct that part.", *error.absolute_path
        ) from None
    root = Resource.from_contents(schema, default_specification=DRAFT202012)
    for reference in _broken_references(root, Registry().resolver_with_root(root)):
        raise ConfigValueError(
            f"The reference `{reference}` leads to nothing inside this schema, and none is ever fetched.",
            "Put the definition under `$defs`, and refer to `#/$defs/NAME`.",
        )
    try:
        validator_for(schema)(schema, registry=Registry()).is_valid({})
    except RecursionError:
        raise ConfigValueError(
            "The schema's references go round in a circle.", "Remove one of them."
        ) from None


def _broken_references(resource: Resource[Any], resolver: Resolver[Any]) -> Iterator[str]:
    from referencing.exceptions import Unresolvable

    keywords = resource.contents if isinstance(resource.contents, dict) else {}
    for reference in (keywords[name] for name in ("$ref", "$dynamicRef") if name in keywords):
        try:
            resolver.lookup(reference)
        except Unresolvable, ValueError:
            yield reference
    for part in resource.subresources():
        yield from _broken_references(part, resolver.in_subresource(part))


def build_schema_validator(schema: dict[str, Any]) -> Callable[[Any], bool]:
    """Return a function that tests a JSON value. It raises TimeoutError if a `pattern` times out."""
    from jsonschema import ValidationError, validators
    from referencing import Registry

    def validate_pattern(_: object, pattern: str, value: object, __: object) -> Iterator[ValidationError]:
        if isinstance(value, str) and not search_pattern(pattern, value):
            yield ValidationError(pattern)

    draft = validators.extend(validators.validator_for(schema), {"pattern": validate_pattern})  # type: ignore[no-untyped-call]
    # With an empty registry, a `$ref` is never fetched.
    validator = draft(schema, registry=Registry())
    return lambda value: bool(validator.is_valid(value))
