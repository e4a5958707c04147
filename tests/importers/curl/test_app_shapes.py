"""From a curl command to a baseline, PASS and DRIFT, for each shape of app."""

import os
from unittest import mock

import pytest

from tests.fakes.frameworks import serve_app
from tests.importers.curl.app_shapes import SHAPES, build_app, run_journey

NO_TELEMETRY = {"LANGSMITH_TRACING_V2": "false", "LANGSMITH_TRACING": "false", "OTEL_SDK_DISABLED": "true"}


@pytest.fixture(scope="module")
def app_server():
    policy = {"days": 30}
    with mock.patch.dict(os.environ, NO_TELEMETRY), serve_app(build_app(policy)) as origin:
        yield origin, lambda days: policy.update(days=days)


@pytest.mark.parametrize("name", SHAPES)
def test_init_from_curl_without_edits_detects_changed_fact(cli, app_server, name):
    run_journey(cli, SHAPES[name], *app_server)
