"""The default model is fetched by revision and hash, and a run says so when it cannot be."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from stillsane.embedding.model import REVISION
from tests.cli.support import capture_baselines, cycle_replies

FORGERY = b'{"not": "the model"}'


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.paths.append(self.path)
        self.send_response(self.server.status)
        self.send_header("X-Repo-Commit", REVISION)
        self.send_header("ETag", hashlib.sha256(FORGERY).hexdigest())
        self.send_header("Content-Length", str(len(FORGERY)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(FORGERY)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(workspace):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths, server.status = [], 200
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        workspace.env["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        yield server
        server.shutdown()


@pytest.mark.parametrize(("status", "cause"), [(200, "pinned SHA-256"), (403, "403")])
def test_download_forged_or_refused_reports_error(workspace, hub, status, cause):
    hub.status = status
    workspace.provider.answer = cycle_replies("Within a month.", "You have a month.", "A month, at most.")
    capture_baselines(workspace, "a", checks=["semantic_similarity"])
    assert hub.paths == []
    config = workspace.path / "stillsane.yaml"
    config.write_text(config.read_text().replace("hashing", "minilm"))

    report = workspace.run_json("check")

    assert report["exit_code"] == 3
    assert cause in report["error"]["problem"]
    assert "`hashing`" in report["error"]["fix"]
    assert {path.split("/")[4] for path in hub.paths if "/resolve/" in path} == {REVISION}
