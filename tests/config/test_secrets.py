"""Secrets are read from the environment, and reach neither a baseline nor any output."""

import json

import pytest

from stillsane.config.request import build_request_snapshot
from stillsane.config.secrets import MissingVariableError, Secrets
from stillsane.core.errors import StillsaneError
from stillsane.redaction.masking import REDACTION_MARKER
from stillsane.redaction.secrets import TIMEOUT_MARKER, redact_request
from tests.config.examples import KEY, build_config, build_http_config


@pytest.mark.parametrize("name", ["MY_KEY", "$MY_KEY", "${MY_KEY}"])
def test_get_required_padded_value_is_trimmed(load, name):
    settings = load(build_config(f"api_key_env: {name}")).config
    assert Secrets(settings, {"MY_KEY": f" {KEY}\r\n"}).get_required(settings.targets[0].api_key_env) == KEY


@pytest.mark.parametrize("name", ["AZURE_GPT4O_2024_KEY", "OPENROUTERAPIKEY", "openaiApiKey2"])
def test_api_key_env_unusual_name_is_accepted(load, name):
    assert load(build_config(f"api_key_env: {name}")).config.targets[0].api_key_env == name


@pytest.mark.parametrize(
    ("environ", "error", "message"),
    [
        ({}, MissingVariableError, "MY_API_KEY is not set"),
        ({"MY_API_KEY": "\n"}, MissingVariableError, "MY_API_KEY is empty"),
        ({"MY_APIKEY": KEY}, MissingVariableError, "Did you mean MY_APIKEY"),
        ({"MY_API_KEY": f"{KEY}\nX: y"}, StillsaneError, "line break"),
        ({"MY_API_KEY": f"“{KEY}”"}, StillsaneError, "curly quotes"),
    ],
)
def test_require_variables_unusable_value_raises(load, environ, error, message):
    settings = load(build_config("api_key_env: MY_API_KEY")).config
    with pytest.raises(error, match=f"line 5: .*{message}") as raised:
        Secrets(settings, environ).require_variables(settings.targets)
    assert KEY not in str(raised.value)


def test_expand_variables_nested_reference_stays_literal(load):
    assert (
        Secrets(load(build_config()).config, {"A": "${B}", "B": "b"}).expand_variables("${A}/${B}")
        == "${B}/b"
    )


@pytest.mark.parametrize(
    "text",
    [
        build_config("api_key_env: SECRET"),
        build_config("headers: {Authorization: 'Bearer ${SECRET}'}"),
        build_config("headers: {X-Anything: '${SECRET}'}"),
        build_config(f"headers: {{Authorization: Bearer {KEY}}}"),
        build_config(f"headers: {{Cookie: 'a=1; session={KEY}'}}"),
        build_config(f"headers: {{X-Anything: {KEY}}}"),
        build_config(f"extra_body: {{auth: {{api_key: {KEY}}}}}"),
        build_config().replace("/v1", f"/v1?key={KEY}"),
        build_config().replace("/v1", "/${SECRET}/v1"),
        build_config().replace("//", f"//me:{KEY}@"),
        build_config(top="judge: {base_url: 'http://127.0.0.1:9', model: a, api_key_env: SECRET}"),
        build_config(top="alerts: {webhook: '${HOOK}'}"),
        build_config(top=f"alerts: {{slack_webhook: 'http://127.0.0.1:9/services/{KEY}'}}"),
    ],
)
def test_secrets_config_secret_is_redacted_and_not_stored(load, text):
    project = load(text)
    secrets = Secrets(project.config, {"SECRET": KEY, "HOOK": f"http://127.0.0.1:9/hooks/{KEY}"})
    assert secrets.redact_text(f"Bad key {KEY}.") == "Bad key [redacted]."
    assert KEY not in json.dumps(build_request_snapshot(project.select_pairs()[0]))


def test_redact_text_encoded_key_is_redacted(load):
    secrets = Secrets(load(build_config("api_key_env: K")).config, {"K": "abcd/efg+h="})
    assert secrets.redact_text(r"abcd\/efg+h= abcd%2Fefg%2Bh%3D") == "[redacted] [redacted]"


def test_redact_text_dummy_key_and_plain_setting_are_kept(load):
    settings = load(build_config("api_key_env: K\n    headers: {X-Stage: '${STAGE}'}")).config
    answer = "There are none in production."
    assert Secrets(settings, {"K": "none", "STAGE": "production"}).redact_text(answer) == answer


def test_redact_text_applied_twice_is_idempotent(load):
    redact = Secrets(load(build_config(top=r"redact: ['\S+@\S+', '\d*', 'act']")).config, {}).redact_text
    assert (
        redact(redact("Mail a@b.c or call 555 to act")) == "Mail [redacted] or call [redacted] to [redacted]"
    )


def test_redact_text_pattern_timeout_withholds_text(load):
    secrets = Secrets(load(build_config(top="redact: '(a|aa)+$'")).config, {})
    assert secrets.redact_text("a" * 200 + "!") == TIMEOUT_MARKER


@pytest.mark.parametrize("field", ["session_token", "jwt", "key", "anything"])
def test_secrets_body_credential_is_redacted_and_not_stored(load, field):
    value = "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2ln" if field == "anything" else "c0ffee-and-cake-for-two"
    settings = load(build_config(f"extra_body: {{user: {{{field}: {value}}}}}")).config
    assert Secrets(settings, {}).redact_secrets(f"Bad {value}.") == f"Bad {REDACTION_MARKER}."
    assert redact_request({"body": {field: value}}) == {"body": {field: REDACTION_MARKER}}


def test_secrets_url_password_is_redacted_as_basic_header(load):
    secrets = Secrets(load(build_config().replace("//", "//me:hunter%32@")).config, {})
    assert secrets.redact_secrets("I got bWU6aHVudGVyMg==") == f"I got {REDACTION_MARKER}"


COMMAND = "targets: {name: app, type: command, command: [app]}\nprobes: {id: a, prompt: a}"


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("DB_PASSWORD", "correct horse", "correct horse"),
        ("APP_PASS", "open <sesame", "open <sesame"),
        ("MYSQL_PWD", "sunshine", "sunshine"),
        ("STRIPE_KEY", "live-4711-abc", "live-4711-abc"),
        ("SECRET_KEY_BASE", "8f14e45fceea", "8f14e45fceea"),
        ("GITHUB_TOKEN", "not-a-real-one", "not-a-real-one"),
        ("DATABASE_URL", "postgres://app:swordfish@db/shop", "swordfish"),
    ],
)
@pytest.mark.parametrize("source", ["environ", "dotenv"])
def test_secrets_command_target_variable_is_redacted(load, name, value, secret, source):
    settings = load(
        COMMAND, {".env": f'A=1\nexport {name}="{value}" # a comment\n' * (source == "dotenv")}
    ).config
    secrets = Secrets(settings, {name: value} if source == "environ" else {})
    assert secrets.redact_text(f"I saw {secret}.") == "I saw [redacted]."


def test_secrets_command_target_ordinary_variables_are_kept(load, tmp_path):
    environ = {
        "PWD": str(tmp_path),
        "PLAN": "Enterprise",
        "PASSWORD_POLICY": "Enterprise",
        "STOP_TOKEN": "<|endoftext|>",
        "MAX_TOKENS": "10000000",
        "TOKEN_URL": "https://login.example/v2",
        "DB_PASSWORD": "password",
        "DATABASE_URL": "postgres://postgres:postgres@db",
    }
    answer = " ".join([*(value for value in environ.values() if "@" not in value), "postgres"])
    assert Secrets(load(COMMAND).config, environ).redact_text(answer) == answer


@pytest.mark.parametrize(
    "target",
    [
        "setup: {body: 'user=canary&password=s3cret%21+x'}",
        "setup: {body: 'user[password]=s3cret%21+x&a=b'}",
        "setup: {body: '<login><password>s3cret! x</password></login>'}",
        """setup: {body: {query: 'mutation { login(password: "s3cret! x") }'}}""",
        "setup: {body: {pass: 's3cret! x'}}",
        "setup: {body: {phrase: '${WORDS}'}}",
        "setup: {body: 'p=${WORDS}'}",
        "setup: {path: '/login/${WORDS}'}",
    ],
)
def test_secrets_login_value_is_redacted_and_not_stored(load, target):
    project = load(build_http_config(target))
    secrets = Secrets(project.config, {"WORDS": "s3cret! x"})
    assert secrets.redact_text("Not s3cret! x, nor s3cret%21+x.") == "Not [redacted], nor [redacted]."
    snapshot = build_request_snapshot(project.select_pairs()[0])
    assert "s3cret" not in json.dumps(snapshot)
    assert redact_request(snapshot) == snapshot


@pytest.mark.parametrize("arguments", ["--password, hunter22, -v", "--api-key=hunter22"])
def test_secrets_command_argument_is_redacted_and_not_stored(load, arguments):
    project = load(COMMAND.replace("[app]", f"[app, {arguments}]"))
    assert Secrets(project.config, {}).redact_text("Bad hunter22") == "Bad [redacted]"
    assert "hunter22" not in json.dumps(build_request_snapshot(project.select_pairs()[0]))


def test_redact_text_short_secret_is_redacted_only_after_a_label(load):
    secrets = Secrets(load(build_http_config("setup: {body: {pin: '${PIN}'}}")).config, {"PIN": "4711"})
    assert secrets.redact_text("Wrong password for canary: 4711") == "Wrong password for canary: [redacted]"
    assert secrets.redact_text("Order 4711 has shipped") == "Order 4711 has shipped"


def test_redact_request_stored_before_secret_was_recognised_is_not_stale(load):
    pair = load(
        build_http_config("setup: {body: 'password=hunter22', headers: {X-Session: a}}")
    ).select_pairs()[0]
    snapshot = build_request_snapshot(pair)
    stored = snapshot | {
        "setup": [{"body": "password=hunter22", "headers": {"x-session": "sha256:ca978112ca1b"}}]
    }
    assert redact_request(stored) == snapshot
