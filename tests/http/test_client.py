"""Redirects, connection reuse, encodings and errors, against servers on loopback."""

import gzip
import json
import socket
from base64 import b64decode

import pytest

from stillsane.core.errors import CallError
from stillsane.http.client import post_json
from tests.fakes.provider import Handler, Reply

PROBES = [{"id": "p", "prompt": "Hi"}]
COMPRESSED_BODY = gzip.compress(json.dumps({"choices": [{"message": {"content": "Hello"}}]}).encode())


@pytest.fixture
def connections(provider):
    """The client address of each connection that the provider accepts."""
    addresses = []
    provider.verify_request = lambda _, address: addresses.append(address) or True
    return addresses


def test_redirect_within_origin_is_followed(collect, provider):
    replies = iter([Reply(status=307, headers={"location": "/v2/chat/completions"}), "Hello"])
    provider.answer = lambda prompt: next(replies)
    assert collect(PROBES)[0].samples[0].text == "Hello"
    assert provider.requests[1].path == "/v2/chat/completions"


@pytest.mark.parametrize(("status", "request_count"), [(302, 1), (307, 4)], ids=["drops body", "loop"])
def test_redirect_that_drops_body_or_loops_is_an_error(attempt, provider, status, request_count):
    assert "redirect" in attempt(Reply(status=status, headers={"location": "/v2"})).error.problem
    assert len(provider.requests) == request_count


def test_compressed_responses_reuse_one_connection(collect, provider, connections):
    provider.answer = lambda prompt: Reply(body=(COMPRESSED_BODY,), headers={"content-encoding": "gzip"})
    assert [sample.text for sample in collect(PROBES, 3, concurrency=1)[0].samples] == ["Hello"] * 3
    assert len(connections) == 1


@pytest.mark.parametrize(
    ("body", "expected"), [(COMPRESSED_BODY[:-10], "truncated"), (b"plain", "Content-Encoding")]
)
def test_compressed_response_when_damaged_is_an_error(attempt, body, expected):
    assert expected in attempt(Reply(body=body, headers={"content-encoding": "gzip"})).error.problem


def test_reused_connection_when_closed_is_replaced_without_retry(collect, provider):
    class OneResponseHandler(Handler):
        def handle(self):
            self.handle_one_request()
            # Disconnect only after the next request has begun to arrive.
            self.rfile.readline()

    provider.RequestHandlerClass = OneResponseHandler
    (batch,) = collect(PROBES, 3, concurrency=1, retries=0)
    assert [sample.failed_attempts for sample in batch.samples] == [()] * 3


def test_configured_content_length_is_replaced(read, provider):
    read(Reply(body="OK"), type="http", headers={"Content-Length": "3"})
    assert provider.requests[0].body == {"prompt": "Hi"}


@pytest.fixture
def send_saved_header(collect, provider):
    def send_saved_header(value):
        provider.answer = lambda prompt: Reply(body={"user": value})
        setup = [{"path": "/login", "save": {"user": "user"}}]
        return collect(PROBES, type="http", setup=setup, headers={"X-User": "{{user}}"})[0]

    return send_saved_header


def test_header_with_non_ascii_value_is_sent_as_utf8(send_saved_header, provider):
    send_saved_header("Jürgen")
    assert provider.requests[1].headers["x-user"].encode("latin-1").decode() == "Jürgen"


def test_header_with_line_break_is_refused_without_its_value(send_saved_header, provider):
    error = send_saved_header("first\r\nsecond: line").error
    assert (error.problem, error.quote) == ("The URL or a header is not valid HTTP.", None)
    assert len(provider.requests) == 1


def test_refused_connection_error_names_only_origin(collect):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{unused.getsockname()[1]}"
        error = collect(PROBES, base_url=f"http://ann:password@{host}/private")[0].error
    assert error.problem == f"Could not connect to http://{host}: connection refused."


def test_password_in_url_is_sent_as_basic_auth(collect, provider):
    collect(PROBES, base_url=provider.url.replace("//", "//ann:p%40ss@"))
    assert b64decode(provider.requests[0].headers["authorization"].removeprefix("Basic ")) == b"ann:p@ss"


def test_post_json_returns_any_status_and_never_names_url(provider):
    provider.answer = lambda prompt: Reply(status=410, body="gone")
    response = post_json(f"{provider.origin}/hook", {"text": "Hi"}, timeout_s=30)
    assert (response.status, provider.requests[0].body) == (410, {"text": "Hi"})

    provider.answer = lambda prompt: Reply(delay_s=5)
    with pytest.raises(CallError) as raised:
        post_json(f"{provider.origin}/hook", {}, timeout_s=0.05)
    assert "hook" not in str(raised.value)
