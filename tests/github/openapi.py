"""Checks recorded requests against @octokit/openapi, GitHub's own description of its REST API."""

import json
import re
from pathlib import Path

import pytest
from openapi_schema_validator import OAS30Validator

ORACLES = Path(__file__).parent / "oracles"


def require_package(package):
    if not (directory := ORACLES / "node_modules" / package).is_dir():
        pytest.skip(f"needs `npm install` in {ORACLES}")
    return directory


def check_against_description(requests, server="api.github.com"):
    """Raises on a path, parameter or field that GitHub does not describe. Returns the operations seen."""
    description = json.loads((require_package("@octokit/openapi") / f"generated/{server}.json").read_bytes())
    # Literal segments first; only a ref may hold slashes.
    patterns = {
        template: re.compile(re.sub(r"{[\w-]+}", "[^/]+", template.replace("{ref}", ".+")))
        for template in sorted(description["paths"], key=lambda template: template.count("{"))
    }

    def resolve_ref(node):
        return (
            description["components"]["parameters"][node["$ref"].rpartition("/")[2]]
            if "$ref" in node
            else node
        )

    def validate(value, schema):
        OAS30Validator({**schema, "components": description["components"]}).validate(value)

    seen = set()
    for request in (request for request in requests if request.path != "/graphql"):
        template = next(template for template, pattern in patterns.items() if pattern.fullmatch(request.path))
        operation = description["paths"][template][request.method.lower()]
        seen.add(operation["operationId"])
        parameters = {
            parameter["name"]: parameter["schema"]
            for parameter in map(resolve_ref, operation.get("parameters", ()))
        }
        for name, value in request.query.items():
            validate(int(value) if value.isdigit() else value, parameters[name])
        if request.body:
            schema = operation["requestBody"]["content"]["application/json"]["schema"]
            validate(request.json, {**schema, "additionalProperties": False})
    return seen
