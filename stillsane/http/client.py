"""The httpx client for targets, logins and webhooks, with the limits on redirects and response size."""

import asyncio
import errno
import json
import os
import re
import socket
import ssl
import time
import zlib
from base64 import b64encode
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import quote, urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx

from stillsane import __version__
from stillsane.config.schema.fields import is_http_url
from stillsane.core.errors import CallError, Cause, build_truncation_error
from stillsane.core.json_values import check_size, parse_json_or_text
from stillsane.http.request import Request, get_origin, is_loopback_url, resolve_url
from stillsane.http.tls import get_default_context

CONNECT_TIMEOUT_S = 5
_MAX_REDIRECTS = 3
# A reused connection that closes later than this has received the request, which is not sent again.
_STALE_CONNECTION_WINDOW_S = 1
# After this many disconnects without any response, a TLS server is taken to reject the client.
_MAX_DISCONNECTS = 3
_MAX_DECOMPRESSED_CHUNK_BYTES = 65_536
_LIMITS = httpx.Limits(keepalive_expiry=15)
_DEFAULT_HEADERS = {"user-agent": f"stillsane/{__version__}", "accept": "*/*", "accept-encoding": "gzip"}
_URL_SAFE_CHARACTERS = "!$%&'()*+,/:;=?@[]"
_CHARSET = re.compile(r"""charset=["']?([\w-]+)""")
_DISCONNECT_ERRORS = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError)
_CLIENT_REJECTED_ALERT = re.compile(r"ALERT_(CERTIFICATE_\w+|BAD_CERTIFICATE|UNKNOWN_CA|HANDSHAKE_FAILURE)")
# OpenSSL's verify codes for: not yet valid, expired, host name mismatch, IP address mismatch.
_INVALID_CERTIFICATE_CODES = (9, 10, 62, 64)
_FIX_URL = "Check the URL, and that the server is up and reachable from this host."
_FIX_CA = "If a private CA signed it, name that CA's certificate in `ca_cert` or SSL_CERT_FILE."
_FIX_CERTIFICATE = "Use a host name that the certificate lists, or have the certificate reissued."
_FIX_CLIENT_CERT = "If it needs mutual TLS, set `client_cert` and `client_key` to a pair that it accepts."


@dataclass(frozen=True)
class BufferedResponse:
    status: int
    headers: Mapping[str, str]
    content: bytes
    encoding: str

    @cached_property
    def document(self) -> Any:
        """The body as JSON, or as text if it is not JSON."""
        return parse_json_or_text(self.content.decode(self.encoding, "replace").removeprefix("\ufeff"))

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300


class StreamingResponse:
    def __init__(self, response: httpx.Response) -> None:
        self._response = response
        self.status = response.status_code
        # Names are lower case, and repeated headers are joined with commas.
        self.headers = dict(response.headers.items())
        self.encoding = "utf-8"
        if charset := _CHARSET.search(self.headers.get("content-type", "").lower()):
            with suppress(LookupError, UnicodeError):
                b"a".decode(charset[1], "replace")
                self.encoding = charset[1]

    @property
    def cookies(self) -> dict[str, str]:
        pairs = (
            line.partition(";")[0].partition("=") for line in self._response.headers.get_list("set-cookie")
        )
        return {name.strip(): value.strip() for name, _, value in pairs}

    async def iter_chunks(self) -> AsyncIterator[bytes]:
        """Yield the decompressed body. httpx's own decoder puts no bound on the size of a chunk."""
        is_compressed = self.headers.get("content-encoding", "identity").lower() != "identity"
        decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32) if is_compressed else None
        # Reads past the end of the compressed data, because only a finished response frees its connection.
        async for chunk in self._response.aiter_raw():
            if decompressor is None:
                yield chunk
                continue
            if decompressor.eof:
                return
            while not decompressor.eof and (
                data := decompressor.decompress(chunk, _MAX_DECOMPRESSED_CHUNK_BYTES)
            ):
                yield data
                chunk = decompressor.unconsumed_tail
        if decompressor and not decompressor.eof:
            raise build_truncation_error()

    async def read_all(self) -> BufferedResponse:
        content = bytearray()
        async for chunk in self.iter_chunks():
            content += chunk
            check_size(len(content))
        return self.to_buffered(bytes(content))

    def to_buffered(self, content: bytes) -> BufferedResponse:
        return BufferedResponse(self.status, self.headers, content, self.encoding)


@dataclass
class _Host:
    origin: str
    proxy: httpx.Proxy | None
    ssl_context: ssl.SSLContext
    idle_transports: list[httpx.AsyncHTTPTransport] = field(default_factory=list)
    # The transports whose last request got a response, so that their next may reuse its connection.
    used_transports: set[httpx.AsyncHTTPTransport] = field(default_factory=set)
    has_responded: bool = False
    disconnect_count: int = 0


class HttpClient:
    """Gives each concurrent request its own httpx transport.

    One shared pool scans all its connections on every request, at four times the CPU. `httpx.AsyncClient`
    would add a cookie jar that leaks between samples, and would log URLs that may hold secrets.
    """

    def __init__(
        self, url: str, ssl_context: ssl.SSLContext | None = None, *, redact_host: bool = False
    ) -> None:
        self._ssl_context = ssl_context
        self._redact_host = redact_host
        self._hosts: dict[str, _Host] = {}
        self._transports: list[httpx.AsyncHTTPTransport] = []
        # Load the roots and the transport's modules now, outside the first call's latency.
        with suppress(CallError):
            host = self._get_host(url)
            host.idle_transports.append(self._create_transport(host))

    @asynccontextmanager
    async def send(self, request: Request) -> AsyncIterator[StreamingResponse]:
        """Raise CallError if no response arrives or its body breaks off. The caller sets the deadline."""
        host = self._get_host(request.url)
        transport = host.idle_transports.pop() if host.idle_transports else self._create_transport(host)
        try:
            response = await _send_with_reconnect(host, transport, request)
            host.has_responded = True
            try:
                yield StreamingResponse(response)
            finally:
                await response.aclose()
        except (httpx.TransportError, ssl.SSLError) as error:
            raise _convert_error(error, host, "the server" if self._redact_host else host.origin) from None
        except zlib.error:
            problem = "The response's Content-Encoding cannot be decoded."
            raise CallError(Cause.REJECTED, problem, "Have the server send gzip or no compression.") from None
        finally:
            host.idle_transports.append(transport)

    async def close(self) -> None:
        for transport in self._transports:
            await transport.aclose()

    def _get_host(self, url: str) -> _Host:
        origin = get_origin(url)
        if origin not in self._hosts:
            self._hosts[origin] = _Host(
                origin, find_proxy(origin), select_ssl_context(origin, self._ssl_context)
            )
        return self._hosts[origin]

    def _create_transport(self, host: _Host) -> httpx.AsyncHTTPTransport:
        self._transports.append(httpx.AsyncHTTPTransport(host.ssl_context, proxy=host.proxy, limits=_LIMITS))
        return self._transports[-1]


def post_json(
    url: str, payload: Any, *, timeout_s: float, headers: Mapping[str, str] | None = None
) -> BufferedResponse:
    """Post once, without reading the response's body. A CallError from here never names the URL."""

    async def send_post() -> BufferedResponse:
        client = HttpClient(url, redact_host=True)
        request = Request(url, json.dumps(payload).encode(), headers=dict(headers or {}))
        try:
            async with asyncio.timeout(timeout_s), client.send(request) as response:
                return response.to_buffered(b"")
        except TimeoutError:
            raise CallError(Cause.TIMEOUT, f"No response within {timeout_s:g} s.", "Check the URL.") from None
        finally:
            await client.close()

    return asyncio.run(send_post())


def select_ssl_context(origin: str, custom_context: ssl.SSLContext | None = None) -> ssl.SSLContext:
    """httpx needs a context even for plain HTTP, which gets one without the slow loading of roots."""
    if not origin.startswith("https:"):
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return custom_context or get_default_context()


def find_proxy(origin: str) -> httpx.Proxy | None:
    """Return the environment's proxy. An unusable one raises CallError: bypassing it may be forbidden."""
    # A proxy cannot reach this machine's loopback interface.
    if not is_http_url(origin) or is_loopback_url(origin):
        return None
    proxies, parts = getproxies(), urlsplit(origin)
    scheme = parts.scheme if proxies.get(parts.scheme) else "all"
    port = parts.port or (443 if parts.scheme == "https" else 80)
    if not (url := proxies.get(scheme)) or proxy_bypass(f"{parts.hostname}:{port}"):
        return None
    url = url if "://" in url else f"http://{url}"
    if is_http_url(url):
        with suppress(httpx.InvalidURL, ValueError):
            return httpx.Proxy(
                url, ssl_context=get_default_context() if url[:6].lower() == "https:" else None
            )
    # The value is never quoted, because it may hold a password.
    is_socks = url.lower().startswith("socks")
    description = "a SOCKS proxy, which stillsane cannot use" if is_socks else "an invalid URL"
    raise CallError(
        Cause.DENIED,
        f"{scheme.upper()}_PROXY names {description}.",
        f"Set {parts.scheme.upper()}_PROXY to an HTTP proxy, http://host:port, or put the host in NO_PROXY.",
    )


async def _send_with_reconnect(
    host: _Host, transport: httpx.AsyncHTTPTransport, request: Request
) -> httpx.Response:
    """Resend once if the server closed a keep-alive connection, as llama.cpp does after each stream."""
    is_reused, start_time = transport in host.used_transports, time.monotonic()
    host.used_transports.discard(transport)
    try:
        response = await _send_with_redirects(host, transport, request)
    except _DISCONNECT_ERRORS:
        if not is_reused or time.monotonic() - start_time > _STALE_CONNECTION_WINDOW_S:
            raise
        response = await _send_with_redirects(host, transport, request)
    host.used_transports.add(transport)
    return response


async def _send_with_redirects(
    host: _Host, transport: httpx.AsyncHTTPTransport, request: Request
) -> httpx.Response:
    """Follow only redirects that keep the origin, the method and the body."""
    url = request.url
    for _ in range(_MAX_REDIRECTS + 1):
        try:
            response = await _send_once(transport, _build_httpx_request(request, url))
        except (ValueError, httpx.InvalidURL, httpx.LocalProtocolError, httpx.UnsupportedProtocol) as error:
            if isinstance(error, ssl.SSLError):
                raise
            # The error's own message repeats the URL or the header, which may be a secret.
            raise CallError(
                Cause.DENIED,
                "The URL or a header is not valid HTTP.",
                "The URL must start with http:// or https://, and no header may hold a line break.",
            ) from None
        if not 300 <= response.status_code < 400:
            return response
        await response.aclose()
        url = resolve_url(url, response.headers.get("location", ""))
        keeps_body = response.status_code in (307, 308) or request.method == "GET"
        if not keeps_body or get_origin(url) != host.origin:
            break
    raise CallError(
        Cause.REJECTED,
        f"The server returned a redirect (HTTP {response.status_code}), which was not followed.",
        "If you trust that server, put the final URL in the config.",
        quote=f"It points to {get_origin(url)}.",
    )


async def _send_once(transport: httpx.AsyncHTTPTransport, request: httpx.Request) -> httpx.Response:
    """httpcore leaves the socket open if it is cancelled during the TLS handshake, so close it here."""
    tcp_streams = []

    async def record_tcp_stream(event: str, info: Mapping[str, Any]) -> None:
        if event == "connection.connect_tcp.complete":
            tcp_streams.append(info["return_value"])

    if request.url.scheme == "https":
        request.extensions["trace"] = record_tcp_stream
    try:
        return await transport.handle_async_request(request)
    except asyncio.CancelledError:
        for stream in tcp_streams:
            await stream.aclose()
        raise


def _build_httpx_request(request: Request, url: str) -> httpx.Request:
    parsed_url, url_headers = _parse_url(url)
    content_type = {"content-type": "application/json"} if request.body is not None else {}
    headers = _DEFAULT_HEADERS | content_type | request.headers | url_headers
    # httpx computes the length, and h11 fails on a configured one that differs.
    headers.pop("content-length", None)
    return httpx.Request(
        request.method,
        parsed_url,
        headers=[(name.encode(), value.encode()) for name, value in headers.items()],
        content=request.body,
        extensions={"timeout": {"connect": CONNECT_TIMEOUT_S}},
    )


@lru_cache(maxsize=64)
def _parse_url(url: str) -> tuple[httpx.URL, dict[str, str]]:
    """Return the URL, and its userinfo as a Basic header. Escapes are kept, since a signature covers them."""
    parts = urlsplit(url)
    target = parts.path + (f"?{parts.query}" if parts.query else "")
    escaped_target = quote(target, safe=_URL_SAFE_CHARACTERS, errors="replace")
    parsed_url = httpx.URL(f"{parts.scheme}://{parts.netloc}{escaped_target}")
    if not (parsed_url.username or parsed_url.password):
        return parsed_url, {}
    credentials = b64encode(f"{parsed_url.username}:{parsed_url.password}".encode()).decode()
    return parsed_url, {"authorization": f"Basic {credentials}"}


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = (
            error.exceptions[0] if isinstance(error, ExceptionGroup) else error.__cause__ or error.__context__
        )


def _convert_error(error: Exception, host: _Host, host_label: str) -> CallError:
    """Describe `error` without its own message, which may repeat the whole URL."""
    cause, fix = Cause.UNREACHABLE, _FIX_URL
    # anyio wraps the system's error in an OSError without an errno. truststore's SSLError has none either.
    os_errors = (
        inner
        for inner in _iter_causes(error)
        if isinstance(inner, OSError) and (inner.errno or isinstance(inner, ssl.SSLError))
    )
    match error, os_error := next(os_errors, None):
        case _, ssl.SSLError() if alert := _CLIENT_REJECTED_ALERT.search(str(os_error)):
            reason = f"it refused the TLS handshake ({alert[1].lower().replace('_', ' ')})"
            cause, fix = Cause.DENIED, _FIX_CLIENT_CERT
        case _, ssl.SSLCertVerificationError(verify_code=code, verify_message=message):
            reason = f"its certificate is not trusted ({message})"
            cause, fix = Cause.DENIED, _FIX_CERTIFICATE if code in _INVALID_CERTIFICATE_CODES else _FIX_CA
        case httpx.ConnectTimeout(), _:
            reason = f"no connection within {CONNECT_TIMEOUT_S} s"
        case httpx.ProxyError(), _:
            reason = f"the proxy answered HTTP {str(error)[:3]}"
        case httpx.ConnectError(), ssl.SSLError():
            reason = f"TLS failed ({getattr(os_error, 'reason', None) or 'the connection was closed'})"
        case httpx.ConnectError(), socket.gaierror():
            reason = "its host name does not resolve"
        case httpx.ConnectError(), _:
            reason = os.strerror((os_error and os_error.errno) or errno.ECONNREFUSED).lower()
        case _ if host.origin.startswith("https:") and not host.has_responded:
            # Many servers send no TLS alert when they reject a client.
            reason, fix = "it disconnected, as it would if it needed a client certificate", _FIX_CLIENT_CERT
            host.disconnect_count += 1
            cause = Cause.DENIED if host.disconnect_count >= _MAX_DISCONNECTS else cause
        case _:
            return build_truncation_error("The connection was closed.")
    route = " through the proxy" if host.proxy else ""
    return CallError(cause, f"Could not connect to {host_label}{route}: {reason}.", fix)
