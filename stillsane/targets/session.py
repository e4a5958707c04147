"""A target's shared endpoint, and the session that sends one attempt's requests and parses its responses."""

import re
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from typing import Any

from stillsane.config.schema.target import WebTarget
from stillsane.config.secrets import Secrets
from stillsane.core.errors import CallError, Cause, StillsaneError
from stillsane.core.json_values import (
    MAX_RESPONSE_BYTES,
    MAX_STREAM_BYTES,
    check_size,
    parse_json_or_text,
    to_text,
)
from stillsane.core.sample import Sample
from stillsane.http.auth import Auth, AwsAuth, TokenAuth, build_oauth_grants, load_google_grants
from stillsane.http.client import BufferedResponse, HttpClient, StreamingResponse
from stillsane.http.request import Request, get_origin, is_loopback_url
from stillsane.http.tls import create_target_context
from stillsane.redaction.secrets import build_redactor
from stillsane.targets.base import Adapter, ModelApi
from stillsane.targets.client import Stopwatch
from stillsane.targets.headers import (
    CACHE_BYPASS_HEADERS,
    CACHE_ENABLE_HEADER,
    raise_if_cached,
    read_gateway_headers,
)
from stillsane.targets.http_errors import ContentBlockedError, classify_http_error
from stillsane.targets.redaction import redact_session_tokens
from stillsane.targets.response_builder import SampleBuilder
from stillsane.targets.streaming import STREAM_DECODERS, StreamEvent, detect_body_format, get_declared_format
from stillsane.targets.templates import Placeholders

_HTML_START = re.compile(rb"\s*<(!doctype html|html|head|body|title|h1)", re.IGNORECASE)
_NON_COMMENT_LINE = re.compile(r"^[^:\r\n]", re.MULTILINE)
_HTML_MARKUP = re.compile(r"<(script|style)\b.*?(</\1>|\Z)|<[^<>]*>", re.DOTALL | re.IGNORECASE)

# A token may expire while its request is in flight, and so may its replacement.
_MAX_TOKEN_RENEWALS = 2
_FIX_NO_KEY = "Add `api_key_env` or `oauth` to the target, or check the credentials in its `headers`."


class ResponseParser:
    def __init__(self, adapter: Adapter, status: int, headers: Mapping[str, str], *, keep_raw: bool) -> None:
        self._adapter = adapter
        self._status = status
        self._headers = headers
        self._content_type = headers.get("content-type", "").lower()
        self._keep_raw = keep_raw
        self._builder = SampleBuilder()
        self._select_format(get_declared_format(headers, adapter.framing) if self._is_success else None)
        self._has_events = False
        self._blocked: ContentBlockedError | None = None
        self._size = 0
        self._body = bytearray()
        if self._is_success:
            raise_if_cached(headers)
            read_gateway_headers(headers, self._builder)

    @property
    def has_output(self) -> bool:
        """True once the first token of a streamed answer has arrived."""
        is_text_stream = "json" not in self._content_type and "content-length" not in self._headers
        return self._builder.has_output if self._decoder else is_text_stream

    def consume(self, chunk: bytes) -> None:
        self._size += len(chunk)
        check_size(self._size, MAX_STREAM_BYTES if self._has_events else MAX_RESPONSE_BYTES)
        if not self._has_events or (self._keep_raw and self._size <= MAX_RESPONSE_BYTES):
            self._body += chunk
        if self._decoder:
            self._read_events(self._decoder.consume(chunk))

    def build_sample(self, encoding: str) -> Sample:
        text = self._body.decode("utf-8-sig" if encoding == "utf-8" else encoding, "replace")
        try:
            self._finish_response(text)
        except ContentBlockedError as blocked:
            self._blocked = blocked
        except CallError as error:
            error.fix = self._adapter.suggest_fix(error) or error.fix
            raise
        if self._blocked:
            self._blocked.apply_to(self._builder)
        self._builder.set_fields(raw=text if self._keep_raw else None)
        return self._adapter.amend_sample(self._builder.build_sample())

    @property
    def _is_success(self) -> bool:
        return 200 <= self._status < 300

    def _select_format(self, stream_format: str | None) -> None:
        self._format = stream_format
        self._decoder = STREAM_DECODERS[stream_format]() if stream_format else None
        self._reader = self._adapter.create_reader(self._builder, stream_format)

    def _read_events(self, events: list[StreamEvent]) -> None:
        for event in events:
            self._has_events = True
            try:
                self._reader.read_event(event)
            except ContentBlockedError as blocked:
                self._blocked = blocked

    def _finish_response(self, text: str) -> None:
        is_html = "html" in self._content_type and _HTML_START.match(self._body)
        if is_html:
            text = _HTML_MARKUP.sub(" ", text)
        if not self._is_success:
            raise classify_http_error(self._status, self._headers, parse_json_or_text(text))
        if is_html:
            raise CallError(
                Cause.TRANSIENT,
                "The response is an HTML page, not an answer.",
                "Check the target's `base_url` and `path`, and look for a login page or a proxy.",
                quote=text,
            )
        if self._decoder:
            self._read_events(self._decoder.close())
        if not self._has_events:
            self._read_undeclared_stream(text)
        if self._blocked:
            return
        # Without events, the server sent a whole response, an error, or a stream of plain text.
        has_only_comments = "event-stream" in self._content_type and not _NON_COMMENT_LINE.search(text)
        if self._has_events or has_only_comments or self._format == "aws":
            self._reader.finish_stream()
        else:
            self._reader.read_body(text)

    def _read_undeclared_stream(self, text: str) -> None:
        stream_format = detect_body_format(text)
        # JSON lines that are served as plain text may be the model's own output.
        if stream_format and (stream_format != "ndjson" or "json" in self._content_type):
            self._select_format(stream_format)
            assert self._decoder
            self._read_events(self._decoder.consume(text.encode(errors="replace")) + self._decoder.close())


class Endpoint:
    def __init__(self, target: WebTarget, base_url: str, api: ModelApi | None, secrets: Secrets) -> None:
        self.origin = get_origin(base_url)
        self.client = HttpClient(base_url, create_target_context(target, secrets))
        self.headers = dict(CACHE_BYPASS_HEADERS)
        self.auth: Auth | None = None
        # Whether the server has accepted the credentials in this run.
        self.is_authenticated = False
        key_variable = target.api_key_env

        if target.oauth:
            fix = "Check the client's id and secret, `token_url` and `scope` under `oauth`."
            grants = build_oauth_grants(target.oauth, secrets)
            self.auth = TokenAuth(grants, fix, self.client, secrets, target.timeout_s)
        elif api and not key_variable and "authorization" not in map(str.lower, target.headers):
            if api.default_key_variable and secrets.get_optional(api.default_key_variable):
                key_variable = api.default_key_variable
            else:
                self.auth = self._create_cloud_auth(target, api, secrets)

        self.has_key = bool(key_variable)
        if key_variable:
            name = (target.api_key_header or (api.key_header if api else "authorization")).lower()
            default_prefix = "Bearer" if name == "authorization" else ""
            prefix = default_prefix if target.api_key_prefix is None else target.api_key_prefix
            # YAML drops the space after an unquoted `Bearer`.
            self.headers[name] = prefix + " " * prefix[-1:].isalnum() + secrets.get_required(key_variable)

    async def log_in(self) -> None:
        """Fetch a token ahead of the request, so that it does not count towards the latency."""
        if isinstance(self.auth, TokenAuth):
            await self.auth.ensure_token()

    @asynccontextmanager
    async def send(self, request: Request) -> AsyncIterator[StreamingResponse]:
        auth = self.auth if get_origin(request.url) == self.origin else None
        for renewals_left in range(_MAX_TOKEN_RENEWALS, -1, -1):
            authorized = await auth.authorize(request) if auth else request
            async with self.client.send(authorized) as response:
                if not (response.status == 401 and renewals_left and auth and auth.invalidate(authorized)):
                    yield response
                    return

    def _create_cloud_auth(self, target: WebTarget, api: ModelApi, secrets: Secrets) -> Auth | None:
        is_loopback = is_loopback_url(api.base_url)
        if api.auth_scheme == "aws" and (secrets.get_optional("AWS_ACCESS_KEY_ID") or not is_loopback):
            if not api.region:
                problem = f"Target `{target.name}` needs an AWS region to sign its requests for."
                raise StillsaneError(problem, "Set its `region`, or the variable AWS_REGION.")
            return AwsAuth(api.region, secrets)
        # The config does not name these credentials, so only Google's hosts receive them.
        is_trusted = self.origin.endswith(".googleapis.com") or is_loopback
        if api.auth_scheme == "google" and is_trusted and (grants := load_google_grants(secrets)):
            fix = "Check the account in GOOGLE_APPLICATION_CREDENTIALS, and what it may access."
            return TokenAuth(grants, fix, self.client, secrets, target.timeout_s)
        return None


class Session:
    """One request, whose response is the answer."""

    def __init__(
        self, target: WebTarget, endpoint: Endpoint, adapter: Adapter, placeholders: Placeholders
    ) -> None:
        self._target = target
        self._endpoint = endpoint
        self._adapter = adapter
        self._placeholders = placeholders
        self._cookies: dict[str, str] = {}
        self._has_sample = False
        self.needs_teardown = False

    async def run_teardown(self) -> list[str]:
        """Return a note for each step that failed."""
        return []

    async def fetch_sample(self, stopwatch: Stopwatch) -> Sample:
        await self._endpoint.log_in()
        try:
            sample = await self._send_probe(stopwatch)
        except CallError as error:
            raise self._redact_error(self._annotate_auth_error(error)) from None
        self._endpoint.is_authenticated = self._has_sample = True
        if not (values := self._list_session_values()):
            return sample
        return redact_session_tokens(sample, values, self._target, self._placeholders.probe)

    async def fetch_response(self) -> BufferedResponse:
        """Send only the main request, and return its response unparsed, whatever the status."""
        async with self._send(self._adapter.build_request(self._placeholders.probe)) as response:
            return await response.read_all()

    async def _send_probe(self, stopwatch: Stopwatch) -> Sample:
        try:
            return await self._send_probe_once(stopwatch)
        except CallError as error:
            if not self._adapter.adapt_to_error(error):
                raise
        return await self._send_probe_once(stopwatch)

    async def _send_probe_once(self, stopwatch: Stopwatch) -> Sample:
        request = self._adapter.build_request(self._placeholders.probe)
        stopwatch.restart()
        async with self._send(request) as response:
            return await self._read_sample(response, stopwatch)

    def _send(
        self, request: Request, step_headers: Mapping[str, str] | None = None
    ) -> AbstractAsyncContextManager[StreamingResponse]:
        return self._endpoint.send(replace(request, headers=self._build_headers(request, step_headers or {})))

    def _build_headers(self, request: Request, step_headers: Mapping[str, str]) -> dict[str, str]:
        """The target's headers and the session's cookies are sent only to the target's own origin."""
        target_headers: dict[str, str] = {}
        if get_origin(request.url) == self._endpoint.origin:
            target_headers = self._endpoint.headers | self._placeholders.fill_headers(self._target.headers)
            if self._cookies:
                cookies = [target_headers.get("cookie"), *map("=".join, self._cookies.items())]
                target_headers["cookie"] = "; ".join(filter(None, cookies))
        headers = request.headers | target_headers | self._placeholders.fill_headers(step_headers)
        headers.pop(CACHE_ENABLE_HEADER, None)
        return headers

    async def _read_sample(
        self, response: StreamingResponse, stopwatch: Stopwatch, body_buffer: bytearray | None = None
    ) -> Sample:
        stopwatch.response_headers = response.headers
        parser = ResponseParser(
            self._adapter, response.status, response.headers, keep_raw=self._target.store_raw
        )
        async for chunk in response.iter_chunks():
            parser.consume(chunk)
            stopwatch.mark_bytes(has_token=parser.has_output)
            if body_buffer is not None:
                body_buffer += chunk
        return parser.build_sample(response.encoding)

    def _list_session_values(self) -> list[tuple[str, str]]:
        saved = [(name, to_text(value)) for name, value in self._placeholders.saved.items()]
        return [*saved, *self._cookies.items()]

    def _redact_error(self, error: CallError) -> CallError:
        redact = build_redactor(value for _, value in self._list_session_values())
        return copy_error(error, problem=redact(error.problem), quote=error.quote and redact(error.quote))

    def _annotate_auth_error(self, error: CallError) -> CallError:
        if error.status not in (401, 403) or error.cause is not Cause.DENIED:
            return error
        if not (fix := self._get_auth_fix()):
            return error if self._endpoint.has_key else copy_error(error, fix=_FIX_NO_KEY)
        # Credentials that worked earlier may just have expired, and a retry logs in again.
        has_expired = error.status == 401 and self._endpoint.is_authenticated
        return copy_error(error, cause=Cause.TRANSIENT if has_expired else Cause.DENIED, fix=fix)

    def _get_auth_fix(self) -> str | None:
        return self._endpoint.auth.fix if self._endpoint.auth else None


def copy_error(error: CallError, **changes: Any) -> CallError:
    """Concurrent samples share a failed login's error, so it is never changed in place."""
    attributes = vars(error) | changes
    copy = CallError(attributes["cause"], attributes["problem"], attributes["fix"])
    vars(copy).update(attributes)
    return copy
