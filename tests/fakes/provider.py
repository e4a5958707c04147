"""A model provider on loopback. It speaks each API at its usual path, streamed or not."""

import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from stillsane.verification.capabilities import ALL_PROMPTS
from tests.fakes.provider_formats import Reply, get_encoders, get_stream_content_type

__all__ = ["FakeProvider", "Reply"]


class Request(dict):
    """The JSON body, with the rest of the request as attributes. Header names are in lower case."""

    def __init__(self, method, path, headers, content):
        self.method, self.path, self.content = method, path, content
        self.headers = {name.lower(): value for name, value in headers.items()}
        self.at = time.monotonic()
        self.body = None
        with suppress(ValueError):
            self.body = json.loads(content)
        super().__init__(self.body if isinstance(self.body, dict) else {})

    @property
    def prompt(self):
        turns = self.get("messages") or self.get("input") or self.get("contents") or self.get("prompt", "")
        if not isinstance(turns, list) or not isinstance(turns[-1], dict):
            return turns
        content = turns[-1].get("content") or turns[-1].get("parts", "")
        return content if isinstance(content, str) else content[-1].get("text", "")

    @property
    def verifies_model(self):
        return isinstance(self.prompt, str) and self.prompt in ALL_PROMPTS


class FakeProvider(ThreadingHTTPServer):
    """Set `answer` to a function from the prompt to a string or a `Reply`. Calls to it never overlap."""

    request_queue_size = 256
    daemon_threads = True

    def __init__(self, answer=lambda prompt: "OK"):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answer = answer
        self.requests = []
        # The calls that verify a model are kept apart from the probes. `verify` takes the whole request.
        self.verify = lambda request: "OK"
        self.verifications = []
        self.origin = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.origin}/v1"
        self.lock = threading.Lock()
        self.in_flight = 0
        self.most_in_flight = 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self):
        server = self.server
        content = self.rfile.read(int(self.headers.get("content-length", 0)))
        request = Request(self.command, self.path, self.headers, content)
        with server.lock:
            if request.verifies_model:
                server.verifications.append(request)
                reply = server.verify(request)
            else:
                server.requests.append(request)
                reply = server.answer(request.prompt)
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        reply = Reply(reply) if isinstance(reply, str) else reply
        time.sleep(reply.delay_s)
        with server.lock:
            server.in_flight -= 1
        self.send(reply, *encode_body(reply, request))

    do_GET = do_PUT = do_DELETE = do_POST

    def send(self, reply, content_type, body):
        self.send_response(reply.status)
        length = (
            {"content-length": len(body)} if isinstance(body, bytes) else {"transfer-encoding": "chunked"}
        )
        for name, value in {"content-type": content_type, **length, **reply.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if isinstance(body, bytes):
            self.wfile.write(body)
        else:
            for chunk in body:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            self.wfile.write(b"" if reply.hang_up else b"0\r\n\r\n")
        self.close_connection = reply.hang_up

    def log_message(self, *_):
        pass


def encode_body(reply, request):
    """The content type, and either bytes or an iterable of chunks."""
    if isinstance(reply.body, dict | list):
        return "application/json", json.dumps(reply.body).encode()
    if isinstance(reply.body, str):
        return "text/plain", reply.body.encode()
    if reply.body is not None:
        return "application/json", reply.body
    if reply.status >= 300:
        return "application/json", json.dumps({"error": {"message": reply.text}}).encode()
    whole, events = get_encoders(request.path)
    if content_type := get_stream_content_type(request.path, request):
        return content_type, list(events(reply))[: reply.cut_after]
    return "application/json", json.dumps(whole(reply)).encode()
