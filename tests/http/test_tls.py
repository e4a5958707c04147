"""Private CAs and mutual TLS, against servers on loopback."""

import ssl
import subprocess
from types import SimpleNamespace

import pytest
import trustme

from stillsane.core.errors import Cause, StillsaneError
from tests.fakes.provider import FakeProvider

PROBES = [{"id": name, "prompt": name} for name in "abc"]


@pytest.fixture
def openssl_server_url(workspace):
    """A server whose CA, in ca.pem, comes from plain `openssl req -x509` and so has no keyUsage."""
    new_key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    (workspace.path / "names.cnf").write_text("subjectAltName=IP:127.0.0.1")
    for arguments in (
        f"req -x509 {new_key} -subj /CN=CA -keyout ca.key -out ca.pem",
        f"req {new_key} -subj /CN=app -keyout app.key -out app.csr",
        "x509 -req -in app.csr -CA ca.pem -CAkey ca.key -set_serial 1 -extfile names.cnf -out app.pem",
    ):
        subprocess.run(["openssl", *arguments.split()], cwd=workspace.path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(workspace.path / "app.pem", workspace.path / "app.key")
    server = FakeProvider()
    server.socket = context.wrap_socket(server.socket, server_side=True)
    with server:
        yield server.url.replace("http:", "https:")


@pytest.mark.parametrize("has_bundle", [True, False], ids=["OpenSSL bundle", "truststore"])
def test_plain_openssl_ca_is_trusted_only_when_named(collect, openssl_server_url, monkeypatch, has_bundle):
    monkeypatch.setattr(
        ssl, "get_default_verify_paths", lambda: SimpleNamespace(cafile=has_bundle, capath=None)
    )
    for variable in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.delenv(variable, raising=False)
    assert collect(PROBES, base_url=openssl_server_url, ca_cert="ca.pem")[0].samples
    assert "`ca_cert`" in collect(PROBES, base_url=openssl_server_url)[0].error.fix


def test_plain_openssl_ca_in_ssl_cert_file_is_trusted(workspace, openssl_server_url):
    workspace.write_config(
        {"targets": [workspace.build_target(base_url=openssl_server_url)], "probes": PROBES[:1]}
    )
    assert workspace.run_json("baseline", env={"SSL_CERT_FILE": "ca.pem"})["exit_code"] == 0


def test_host_name_mismatch_with_trusted_ca_is_refused(collect, openssl_server_url):
    url = openssl_server_url.replace("127.0.0.1", "localhost")
    error = collect(PROBES, base_url=url, ca_cert="ca.pem")[0].error
    assert "Hostname mismatch" in error.problem
    assert "`ca_cert`" not in error.fix


@pytest.fixture
def collect_with_mtls(collect, workspace):
    """Sample a server that requires a client certificate. The PEM files are in the workspace."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    client = authority.issue_cert("canary.example.com")
    authority.cert_pem.write_to_path(workspace.path / "ca.pem")
    client.cert_chain_pems[0].write_to_path(workspace.path / "cert.pem")
    client.private_key_pem.write_to_path(workspace.path / "key.pem")
    trustme.CA().issue_cert("a.example.com").private_key_and_cert_chain_pem.write_to_path(
        workspace.path / "other.pem"
    )
    server = FakeProvider()
    server.socket = context.wrap_socket(server.socket, server_side=True)
    with server:
        url = server.url.replace("http:", "https:")
        yield lambda **settings: collect(PROBES, 2, **{"base_url": url, "ca_cert": "ca.pem"} | settings)[0]


def test_client_key_from_file_or_variable_is_accepted(collect_with_mtls, workspace):
    key = (workspace.path / "key.pem").read_text()
    assert collect_with_mtls(client_cert="cert.pem", client_key="key.pem").samples
    assert collect_with_mtls(client_cert="cert.pem", client_key="${KEY}", env={"KEY": key}).samples


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ({}, "`client_cert`"),
        ({"client_cert": "other.pem"}, "`client_cert`"),
        ({"ca_cert": None}, "`ca_cert`"),
    ],
)
def test_failed_handshake_names_certificate_setting(collect_with_mtls, settings, fix):
    assert fix in collect_with_mtls(**settings).error.fix
    assert collect_with_mtls(limits={"max_calls": 3}, concurrency=1, **settings).cause is Cause.DENIED


@pytest.mark.parametrize(
    ("key", "expected"), [("gone.pem", "no such file"), ("other.pem", "KEY_VALUES_MISMATCH")]
)
def test_unusable_client_key_is_refused_before_any_call(collect_with_mtls, key, expected):
    with pytest.raises(StillsaneError, match=expected):
        collect_with_mtls(client_cert="cert.pem", client_key=key)


def test_intermediate_ca_in_ca_cert_is_trusted(collect, workspace):
    intermediate, context = trustme.CA().create_child_ca(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    intermediate.issue_cert("127.0.0.1").configure_cert(context)
    intermediate.cert_pem.write_to_path(workspace.path / "ca.pem")
    server = FakeProvider()
    server.socket = context.wrap_socket(server.socket, server_side=True)
    with server:
        assert collect(PROBES, base_url=server.url.replace("http:", "https:"), ca_cert="ca.pem")[0].samples
