"""HTTPS_PROXY, NO_PROXY and SSL_CERT_FILE. Every proxy and server is on loopback."""

import os
import select
import socket
import ssl
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trustme

from stillsane.http.client import find_proxy
from tests.fakes.provider import FakeProvider

PROBES = [{"id": "p", "prompt": "Hi", "baseline_samples": 5}]


@pytest.fixture(autouse=True)
def clear_proxy_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


class Tunnel(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.server.connect_requests.add(
            (self.path, self.headers["proxy-authorization"], self.headers["authorization"])
        )
        with socket.create_connection(self.server.upstream_address) as upstream:
            self.send_response(200)
            self.end_headers()
            other = {upstream: self.connection, self.connection: upstream}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(65_536):
                other[ready].sendall(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def proxy(workspace):
    """The only way to https://app.invalid, whose certificate a private authority signed."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("app.invalid").configure_cert(context)
    authority.cert_pem.write_to_path(workspace.path / "ca.pem")
    app = FakeProvider()
    app.socket = context.wrap_socket(app.socket, server_side=True)
    target = workspace.build_target(base_url="https://app.invalid/v1", api_key_env="KEY", retries=0)
    workspace.write_config({"targets": [target], "probes": PROBES})
    with app, ThreadingHTTPServer(("127.0.0.1", 0), Tunnel) as server:
        server.connect_requests, server.upstream_address = set(), app.server_address
        workspace.env |= {"KEY": "key-12345", "HTTPS_PROXY": f"ann:p%40ss@127.0.0.1:{server.server_port}"}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_https_proxy_tunnels_with_password_and_trusts_ssl_cert_file(workspace, proxy):
    assert workspace.run_json("baseline", env={"SSL_CERT_FILE": "ca.pem"})["exit_code"] == 0
    assert proxy.connect_requests == {("app.invalid:443", f"Basic {b64encode(b'ann:p@ss').decode()}", None)}


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, "through the proxy: its certificate is not trusted"),
        (
            {"SSL_CERT_FILE": "gone.pem", "SSL_CERT_DIR": "."},
            "SSL_CERT_FILE names cannot be used: No such file",
        ),
    ],
)
def test_untrusted_or_missing_roots_are_named_in_error(workspace, proxy, env, expected):
    assert expected in workspace.run_json("baseline", env=env)["probes"][0]["error"]["problem"]


@pytest.mark.parametrize("variable", ["http_proxy", "ALL_PROXY"])
def test_proxy_is_bypassed_for_loopback(collect, provider, monkeypatch, variable):
    monkeypatch.setenv(variable, provider.origin)
    collect(PROBES, base_url="http://app.invalid/v1")
    collect(PROBES)
    paths = [request.path for request in provider.requests]
    assert paths == ["http://app.invalid/v1/chat/completions", "/v1/chat/completions"]


@pytest.mark.parametrize(
    ("variable", "url", "problem"),
    [
        ("ALL_PROXY", "socks5h://ann:hunter2@127.0.0.1:1", "a SOCKS proxy, which stillsane cannot use"),
        ("HTTPS_PROXY", "socks5://127.0.0.1:1", "a SOCKS proxy, which stillsane cannot use"),
        ("HTTPS_PROXY", "http://ann:hunter2@127.0.0.1:port", "an invalid URL"),
    ],
)
def test_unusable_proxy_is_refused_by_variable_name(collect, monkeypatch, variable, url, problem):
    monkeypatch.setenv(variable, url)
    (batch,) = collect(PROBES, base_url="https://app.invalid/v1")
    assert batch.error.problem == f"{variable} names {problem}."
    assert "Set HTTPS_PROXY to an HTTP proxy" in batch.error.fix


@pytest.mark.parametrize(
    ("no_proxy", "origin", "is_direct"),
    [
        ("other.invalid, app.invalid", "https://app.invalid", True),
        (".invalid", "https://app.invalid:8443", True),
        ("app.invalid:443", "https://app.invalid", True),
        ("2001:db8::1", "https://[2001:db8::1]", True),
        ("*", "https://app.invalid", True),
        ("app.invalid:8443", "https://app.invalid", False),
        ("pp.invalid", "https://app.invalid", False),
    ],
)
def test_find_proxy_with_no_proxy_bypasses_listed_hosts(monkeypatch, no_proxy, origin, is_direct):
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:1")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert (find_proxy(origin) is None) == is_direct
