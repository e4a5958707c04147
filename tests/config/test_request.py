"""Only an edit that shapes the answer makes a baseline stale."""

import json

import pytest

from stillsane.config.request import build_request_snapshot, diff_requests
from tests.config.examples import build_config, build_http_config


@pytest.fixture
def list_edits(load):
    def list_edits(before, now):
        stored = json.loads(
            json.dumps(build_request_snapshot(load(before).select_pairs()[0]), sort_keys=True)
        )
        differences = diff_requests(stored, build_request_snapshot(load(now).select_pairs()[0]))
        return [(edit.field, edit.before, edit.now) for edit in differences]

    return list_edits


@pytest.mark.parametrize(
    ("before", "now", "edit"),
    [
        (build_config(), build_config().replace("hello", "goodbye"), ("prompt", "Say hello", "Say goodbye")),
        (build_config(), build_config().replace("small", "large"), ("model", "small", "large")),
        (build_config(), build_config(probe="system: Be brief"), ("system", "", "Be brief")),
        (build_config(), build_config(probe="tools: pay"), ("tools", "", '[{"name": "pay"}]')),
        (build_config("temperature: 0"), build_config(), ("temperature", "0.0", "")),
        (
            build_config("extra_body: {a: 1}"),
            build_config("extra_body: {a: true}"),
            ("extra_body.a", "1", "true"),
        ),
        (
            build_config("extra_body: {a: 1}"),
            build_config("extra_body: {a: '1'}"),
            ("extra_body.a", "1", '"1"'),
        ),
        (build_http_config("path: /${A}"), build_http_config("path: /${B}"), ("path", "/${A}", "/${B}")),
        (build_http_config(), build_http_config("response_path: text"), ("response_path", "", "text")),
    ],
)
def test_diff_requests_edited_field_is_named(list_edits, before, now, edit):
    assert list_edits(before, now) == [edit]


def test_diff_requests_session_ignores_credentials_and_timing(list_edits):
    def build_app_config(password, every, more=""):
        setup = f"setup: [{{path: /login, headers: {{X-Key: {password}}}, body: {{password: {password}}}}}]"
        return build_http_config(f"{setup}\n    poll: {{path: /job, every: {every}}}\n    {more}")

    login = "oauth: {token_url: 'https://id.example.com', client_id_env: A, client_secret_env: B}"
    rest = f"teardown: [{{path: /logout}}]\n    client_cert: a.pem\n    candidate: false\n    {login}"
    assert list_edits(build_app_config("hunter2", "1s"), build_app_config("rotated", "200ms", rest)) == []
    [(field, *values)] = list_edits(
        build_app_config("hunter2", "1s"), build_app_config("hunter2", "1s").replace("/login", "/enter")
    )
    assert field == "setup"
    assert "hunter2" not in str(values)


def test_diff_requests_literal_header_is_hashed(list_edits):
    [(field, before, now)] = list_edits(
        build_config("headers: {X-Tenant: acme}"), build_config("headers: {X-Tenant: other}")
    )
    assert field == "headers.x-tenant"
    assert before.startswith("sha256:") and now.startswith("sha256:")


@pytest.mark.parametrize(
    "now",
    [
        build_config(probe="samples: 50\n    checks: valid_json\n    strategy: exact\n    ignore: latency"),
        build_config(
            "timeout_s: 5\n    retries: 0\n    concurrency: 1\n    stream: true\n    store_raw: true"
        ),
        build_config("verify_model: false"),
        build_config("api_key_env: OTHER_KEY\n    headers: {Authorization: Bearer rotated}"),
        build_config("type: openai_compatible\n    extra_body: {}", top="embedder: hashing"),
    ],
)
def test_diff_requests_other_edits_return_nothing(list_edits, now):
    assert list_edits(build_config(), now) == []
