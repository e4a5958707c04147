"""OAuth, Google's accounts and AWS signatures, against servers on loopback."""

import itertools
import json
import re
from base64 import b64decode
from urllib.parse import parse_qsl

import pytest
import trustme

from stillsane.core.errors import StillsaneError
from tests.fakes.provider import Reply

PROBES = [{"id": name, "prompt": name} for name in "abc"]
ENV = {"ID": "canary", "SECRET": "s3cret+/=value"}
OAUTH = {
    "token_url": "${PROVIDER_URL}/token",
    "client_id_env": "ID",
    "client_secret_env": "SECRET",
    "scope": ["a", "b"],
}


def parse_form(request):
    return dict(parse_qsl(request.content.decode()))


def generate_tokens(**fields):
    return ({"access_token": f"token-{number}", **fields} for number in itertools.count(1))


def filter_requests(provider, end):
    return [request for request in provider.requests if request.path.endswith(end)]


def test_oauth_token_is_shared_by_samples_and_redacted(collect, routes, provider):
    routes["POST /token"] = generate_tokens(expires_in=3600)
    routes["POST /chat/*"] = lambda request: Reply(request.headers["authorization"])
    batches = collect(PROBES, 4, oauth=OAUTH, env=ENV)
    (grant,) = filter_requests(provider, "/token")
    assert parse_form(grant) == {"grant_type": "client_credentials", "scope": "a b"}
    assert b64decode(grant.headers["authorization"].removeprefix("Basic ")) == b"canary:s3cret%2B%2F%3Dvalue"
    assert provider.requests[-1].headers["authorization"] == "Bearer token-1"
    assert {sample.text for batch in batches for sample in batch.samples} == {"Bearer [redacted]"}


def test_oauth_token_near_expiry_is_renewed(collect, routes, provider, simulated_time):
    routes["POST /token"] = generate_tokens(expires_in="0.01")
    routes["POST /chat/*"] = Reply(delay_s=0.02)
    collect(PROBES, concurrency=1, oauth=OAUTH, env=ENV)
    assert (
        len({request.headers["authorization"] for request in filter_requests(provider, "completions")}) == 3
    )


def test_oauth_token_after_401_is_renewed_once_without_retry(collect, routes, provider):
    routes["POST /token"] = generate_tokens()
    routes["POST /chat/*"] = lambda request: Reply(
        status=401 if "token-1" in request.headers["authorization"] else 200
    )
    batches = collect(PROBES, 2, retries=0, oauth=OAUTH, env=ENV)
    assert [sample.failed_attempts for batch in batches for sample in batch.samples] == [()] * 6
    assert len(filter_requests(provider, "/token")) == 2


def test_oauth_secret_when_basic_is_rejected_is_sent_in_form(collect, routes):
    def create_token(request):
        is_known = parse_form(request).get("client_secret") == ENV["SECRET"]
        return (
            {"access_token": "token-1"} if is_known else Reply(status=401, body={"error": "invalid_client"})
        )

    routes |= {"POST /token": create_token, "POST /chat/*": Reply()}
    assert collect(PROBES, oauth=OAUTH, env=ENV)[0].samples


@pytest.mark.parametrize(
    ("token", "expected"),
    [
        (
            Reply(status=401, body={"error": "invalid_client", "error_description": "Expired"}),
            "HTTP 401. invalid_client: Expired",
        ),
        (Reply(body="<html>"), "without an `access_token`"),
        (Reply(delay_s=5), "gave no response within 0.9 s"),
        (Reply("Down", status=503), "failed with HTTP 503"),
        ({"access_token": "token-1"}, "HTTP 401"),
    ],
)
def test_failed_login_stops_target_after_few_calls(
    collect, routes, provider, simulated_time, token, expected
):
    routes |= {"POST /token": token, "POST /chat/*": Reply("No", status=401)}
    batches = collect(PROBES, 20, timeout_s=1, concurrency=1, oauth=OAUTH, env=ENV)
    assert all(expected in f"{batch.error.problem} {batch.error.quote}" for batch in batches)
    assert "api_key_env" not in batches[0].error.fix
    assert len(provider.requests) <= 6


def test_google_service_account_sends_signed_assertion(collect, routes, provider, tmp_path):
    import jwt
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    key = trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.bytes()
    token_url, email = f"{provider.url}/token", "canary@example.com"
    account = {
        "type": "service_account",
        "client_email": email,
        "private_key": key.decode(),
        "token_uri": token_url,
    }
    (file := tmp_path / "account.json").write_text(json.dumps(account))
    routes |= {"POST /token": generate_tokens(), "POST /projects/*": Reply()}
    vertex = {"type": "gemini", "base_url": "${PROVIDER_URL}/projects/p/locations/global"}
    assert collect(PROBES[:1], env={"GOOGLE_APPLICATION_CREDENTIALS": str(file)}, **vertex)[0].samples
    grant, question = provider.requests
    public_key = jwt.Key.load(load_pem_private_key(key, None).public_key(), "RS256")
    claims = jwt.decode(
        parse_form(grant)["assertion"], public_key, ["RS256"], audience=token_url, issuer=email
    )
    assert claims["scope"] == "https://www.googleapis.com/auth/cloud-platform"
    assert question.headers["authorization"] == "Bearer token-1"

    file.write_text(json.dumps({"type": "external_account", "credential_source": {"url": token_url}}))
    with pytest.raises(StillsaneError, match="api_key_env"):
        collect(PROBES, env={"GOOGLE_APPLICATION_CREDENTIALS": str(file)}, **vertex)


AWS = {
    "AWS_ACCESS_KEY_ID": "AKIDEXAMPLE",
    "AWS_SECRET_ACCESS_KEY": "secret/key+1",
    "AWS_SESSION_TOKEN": "session-1",
}


@pytest.mark.parametrize(
    "model", ["us.amazon.nova-lite-v1:0", "arn:aws:bedrock:eu-west-1:1:inference-profile/a.b:0"]
)
def test_bedrock_signature_matches_botocore(collect, provider, model):
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    probes = [{"id": "p", "prompt": "Grüße"}]
    assert collect(probes, type="bedrock", model=model, env=AWS | {"AWS_REGION": "eu-west-1"})[0].samples
    (received,) = provider.requests
    names, signature = re.search(
        r"SignedHeaders=(.*), Signature=(.*)", received.headers["authorization"]
    ).groups()
    assert names == "content-type;host;x-amz-date;x-amz-security-token"
    assert "%3A0/converse" in received.path

    headers = {name: received.headers[name] for name in names.split(";")}
    request = AWSRequest("POST", provider.origin + received.path, headers, received.content)
    request.context["timestamp"] = received.headers["x-amz-date"]
    signer = SigV4Auth(Credentials(*AWS.values()), "bedrock", "eu-west-1")
    assert (
        signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
        == signature
    )


def test_bedrock_api_key_takes_precedence_over_signature(collect, provider):
    collect(PROBES[:1], type="bedrock", env=AWS | {"AWS_BEARER_TOKEN_BEDROCK": "key-12345"})
    assert provider.requests[0].headers["authorization"] == "Bearer key-12345"


def test_failed_login_leaves_other_targets_reported(cli, routes):
    routes |= {"POST /token": Reply("invalid_client", status=401), "POST /chat/*": Reply("Hello")}
    cli.write_config(
        {"targets": [cli.build_target("locked", oauth=OAUTH), cli.build_target()], "probes": PROBES[:1]}
    )
    locked, other = cli.run_json("baseline", env=ENV)["probes"]
    assert "The login at" in locked["error"]["problem"]
    assert (other["target"], other["level"]) == ("prod", "pass")
