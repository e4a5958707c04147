"""Credentials that are computed for each request: a renewed token, or a signature.

They come only from the config and the environment. No cloud metadata endpoint is ever queried.
"""

import asyncio
import json
import math
import time
from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol
from urllib.parse import quote_plus, urlencode

from stillsane.config.schema.target import OAuth
from stillsane.config.secrets import Secrets
from stillsane.core.errors import CallError, Cause, StillsaneError
from stillsane.core.json_values import get_amount, get_text
from stillsane.http.client import BufferedResponse, HttpClient
from stillsane.http.request import Request, get_origin
from stillsane.http.retry import parse_retry_after

MAX_LOGIN_S = 20
_GOOGLE_CREDENTIALS_VARIABLE = "GOOGLE_APPLICATION_CREDENTIALS"
_GOOGLE_TOKEN_URL = "https://oauth2.googleapis.com/token"
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_ASSERTION_LIFETIME_S = 3600
_FORM_HEADERS = {"content-type": "application/x-www-form-urlencoded", "accept": "application/json"}

# Returns alternative token requests, to try in order.
type GrantFactory = Callable[[], Sequence[Request]]


class Auth(Protocol):
    # The advice to show when the server rejects these credentials.
    fix: str

    async def authorize(self, request: Request) -> Request: ...

    def invalidate(self, rejected_request: Request) -> bool:
        """Discard the credentials of `rejected_request`. Return True if new ones may succeed."""


class TokenAuth:
    """A bearer token that all samples of a target share."""

    def __init__(
        self, build_grants: GrantFactory, fix: str, client: HttpClient, secrets: Secrets, timeout_s: float
    ) -> None:
        self.fix = fix
        self._build_grants = build_grants
        self._client = client
        self._secrets = secrets
        # Shorter than the sample's timeout, so that the error names the login.
        self._timeout_s = min(0.9 * timeout_s, MAX_LOGIN_S)
        self._header = ""
        self._refresh_time = -math.inf
        self._fetch_task: asyncio.Task[CallError | None] | None = None
        self._accepted_grant_index = 0

    async def ensure_token(self) -> None:
        if time.monotonic() >= self._refresh_time:
            if not self._fetch_task or self._fetch_task.done():
                self._fetch_task = asyncio.create_task(self._fetch_token())
            if error := await asyncio.shield(self._fetch_task):
                raise error

    async def authorize(self, request: Request) -> Request:
        await self.ensure_token()
        return replace(request, headers=request.headers | {"authorization": self._header})

    def invalidate(self, rejected_request: Request) -> bool:
        if rejected_request.headers["authorization"] == self._header:
            self._refresh_time = -math.inf
        return True

    async def _fetch_token(self) -> CallError | None:
        """Return the error instead of raising it, since every waiter may have been cancelled."""
        grants, start_time = self._build_grants()[self._accepted_grant_index :], time.monotonic()
        subject = f"The login at {get_origin(grants[0].url)}"
        try:
            async with asyncio.timeout(self._timeout_s):
                response = await self._send_grants(grants)
            token = get_text(response.document, "access_token")
        except TimeoutError:
            problem = f"{subject} gave no response within {self._timeout_s:g} s."
            return CallError(
                Cause.DENIED, problem, "Check that the token URL is correct and reachable from this host."
            )
        except CallError as error:
            return CallError(error.cause, f"The login failed. {error.problem}", error.fix)
        if not response.is_success or not token:
            return self._build_login_error(subject, response)
        self._secrets.add_secret(token)
        self._header = f"Bearer {token}"
        lifetime_s = get_amount(response.document, "expires_in") or math.inf
        self._refresh_time = start_time + max(0.9 * lifetime_s, lifetime_s - 60)
        return None

    async def _send_grants(self, grants: Sequence[Request]) -> BufferedResponse:
        for index, grant in enumerate(grants):  # noqa: B007
            async with self._client.send(grant) as stream:
                response = await stream.read_all()
            if response.status not in (400, 401, 403, 422):
                break
        self._accepted_grant_index += index if response.is_success else 0
        return response

    def _build_login_error(self, subject: str, response: BufferedResponse) -> CallError:
        if response.is_success:
            return CallError(
                Cause.DENIED, f"{subject} returned a response without an `access_token`.", self.fix
            )
        is_transient = response.status in (408, 429) or response.status >= 500
        details = (
            get_text(response.document, key) for key in ("error", "error_description", "message", "detail")
        )
        return CallError(
            Cause.UNREACHABLE if is_transient else Cause.DENIED,
            f"{subject} failed with HTTP {response.status}.",
            "Look in the login server's log, then run again." if is_transient else self.fix,
            quote=": ".join(filter(None, details)),
            wait_s=parse_retry_after(response.headers),
            status=response.status,
        )


def _build_grant(url: str, form: Mapping[str, str], **headers: str) -> Request:
    body = urlencode({name: value for name, value in form.items() if value})
    return Request(url, body.encode(), headers=_FORM_HEADERS | headers)


def build_oauth_grants(oauth: OAuth, secrets: Secrets) -> GrantFactory:
    """Send the secret in a Basic header, as RFC 6749 specifies, then in the form, as some servers require."""
    client_id, secret = map(secrets.get_required, (oauth.client_id_env, oauth.client_secret_env))
    url, scope, audience = map(secrets.expand_variables, (oauth.token_url, oauth.scope, oauth.audience))
    form = {"grant_type": "client_credentials", "scope": scope, "audience": audience}
    basic_credentials = b64encode(f"{quote_plus(client_id)}:{quote_plus(secret)}".encode()).decode()
    secrets.add_secret(basic_credentials)
    return lambda: [
        _build_grant(url, form, authorization=f"Basic {basic_credentials}"),
        _build_grant(url, form | {"client_id": client_id, "client_secret": secret}),
    ]


def load_google_grants(secrets: Secrets) -> GrantFactory | None:
    """Load a service account key or gcloud's user login. Other credential types would name further URLs."""
    if not (path := secrets.get_optional(_GOOGLE_CREDENTIALS_VARIABLE)):
        return None
    import jwt

    def build_grants() -> list[Request]:
        url = account.get("token_uri", _GOOGLE_TOKEN_URL)
        if account["type"] != "service_account":
            form = {key: account[key] for key in ("refresh_token", "client_id", "client_secret")}
            return [_build_grant(url, {"grant_type": "refresh_token"} | form)]
        email, issued_at = account["client_email"], int(time.time())
        claims = {"iss": email, "sub": email, "aud": url, "scope": _GOOGLE_SCOPE}
        claims |= {"iat": issued_at, "exp": issued_at + _ASSERTION_LIFETIME_S}
        assertion = jwt.encode(claims, jwt.Key.load(account["private_key"], "RS256"), "RS256")
        grant_type = "urn:ietf:params:oauth:grant-type:jwt-bearer"
        return [_build_grant(url, {"grant_type": grant_type, "assertion": assertion})]

    try:
        account = json.loads(Path(path).read_bytes())
        build_grants()
    except OSError, ValueError, TypeError, LookupError, AttributeError, jwt.PyJWTError:
        raise StillsaneError(
            f"{_GOOGLE_CREDENTIALS_VARIABLE} does not name a readable file with a service account's key or "
            "gcloud's login.",
            "Name such a file, or put an access token in a variable and name that in `api_key_env`.",
        ) from None
    for key in ("refresh_token", "client_secret"):
        secrets.add_secret(str(account.get(key, "")))
    return build_grants


class AwsAuth:
    fix = "Check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN, and what they may invoke."

    def __init__(self, region: str, secrets: Secrets) -> None:
        from botocore.auth import SigV4Auth
        from botocore.credentials import Credentials

        keys = map(secrets.get_required, ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"))
        credentials = Credentials(*keys, secrets.get_optional("AWS_SESSION_TOKEN") or None)
        self._signer = SigV4Auth(credentials, "bedrock", region)

    async def authorize(self, request: Request) -> Request:
        from botocore.awsrequest import AWSRequest

        # A proxy may rewrite other headers, so only those that AWS requires are signed.
        aws_headers = {name: value for name, value in request.headers.items() if name.startswith("x-amz")}
        signed = AWSRequest(
            request.method, request.url, {"content-type": "application/json"} | aws_headers, request.body
        )
        self._signer.add_auth(signed)
        signed_headers = {name.lower(): value for name, value in signed.headers.items()}
        return replace(request, headers=request.headers | signed_headers)

    def invalidate(self, rejected_request: Request) -> bool:
        return False
