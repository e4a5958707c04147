"""A routed HTTP server on loopback, with failure injection."""

import json
import re
import threading
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: Message
    body: bytes
    status: int | None = None

    @property
    def json(self):
        return json.loads(self.body) if self.body else None


@dataclass
class InjectedFailure:
    pattern: str
    status: int
    body: object
    times: float
    is_applied: bool
    headers: dict


class HttpError(Exception):
    """Raised by a route with a status and a body."""


class LoopbackServer:
    def __init__(self):
        self.requests = []
        self.failures = []
        self._routes = []
        self._lock = threading.Lock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.respond = self._handle_request
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def add_route(self, method, path, handler):
        self._routes.append((method, re.compile(path), handler))

    def fail(self, pattern, status, body=None, *, times=float("inf"), is_applied=False, headers=()):
        """Fail requests whose `METHOD /path` matches. With `is_applied`, the request still takes effect."""
        body = body or {"message": "Trouble"}
        self.failures.append(InjectedFailure(pattern, status, body, times, is_applied, dict(headers)))

    def _handle_request(self, request):
        with self._lock:
            self.requests.append(request)
            line = f"{request.method} {request.path}"
            failure = next((f for f in self.failures if f.times > 0 and re.search(f.pattern, line)), None)
            if failure is None or failure.is_applied:
                response = self._dispatch(request)
            if failure:
                failure.times -= 1
                response = failure.status, failure.body, *failure.headers.items()
            request.status = response[0]
            return response

    def _dispatch(self, request):
        for method, path, handler in self._routes:
            if method == request.method and (match := path.fullmatch(request.path)):
                try:
                    return handler(request, *match.groups())
                except HttpError as refusal:
                    return refusal.args
        return 404, {"message": "Not Found"}


class _Handler(BaseHTTPRequestHandler):
    def _serve(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while self.headers.get("Transfer-Encoding") == "chunked" and (size := int(self.rfile.readline(), 16)):
            body += self.rfile.read(size + len(b"\r\n"))[:size]
        request = Request(self.command, unquote(url.path), dict(parse_qsl(url.query)), self.headers, body)
        status, response, *headers = self.server.respond(request)
        content = response if isinstance(response, bytes) else json.dumps(response).encode()
        self.send_response(status)
        for name, value in headers:
            self.send_header(name, value)
        if not isinstance(response, bytes):
            self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_PATCH = _serve

    def log_message(self, *_):
        pass


class FakeWebhook(LoopbackServer):
    def __init__(self):
        super().__init__()
        self.add_route("POST", "/hooks/.*", lambda request: (200, b"ok"))

    def list_payloads(self, name):
        return [r.json for r in self.requests if r.status == 200 and r.path.startswith(f"/hooks/{name}")]
