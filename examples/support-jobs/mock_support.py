"""Runs a command with a mock support app behind APP_URL, and its login in CLIENT_ID and CLIENT_SECRET."""

import argparse
import base64
import json
import os
import secrets
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LOGIN = {"CLIENT_ID": "canary", "CLIENT_SECRET": secrets.token_hex()}
TOKEN = secrets.token_hex()
threads, jobs = set(), {}


def build_answer(question):
    if "return" in question:
        return f"You can return it within {14 if options.changed else 30} days of delivery."
    return "Shipping costs $5, and is free for orders over $50."


def handle_request(method, path, authorization, content):
    """Return the response's status and JSON body."""
    basic = base64.b64encode(":".join(LOGIN.values()).encode()).decode()
    match method, path.strip("/").split("/"):
        case "POST", ["token"] if authorization == f"Basic {basic}":
            return 200, {"access_token": TOKEN, "expires_in": 3600}
        case _ if authorization != f"Bearer {TOKEN}":
            return 401, {"error": "Log in first."}
        case "POST", ["threads"]:
            threads.add(thread := secrets.token_hex(8))
            return 201, {"id": thread}
        case "POST", ["threads", thread, "messages"] if thread in threads:
            jobs[job := secrets.token_hex(8)] = (
                time.monotonic() + 0.15,
                build_answer(json.loads(content)["text"]),
            )
            return 202, {"job_id": job, "status": "queued"}
        case "GET", ["jobs", job] if job in jobs:
            ready_at, text = jobs[job]
            is_ready = time.monotonic() > ready_at
            return 200, {"status": "done", "result": {"text": text}} if is_ready else {"status": "running"}
        case "DELETE", ["threads", thread] if thread in threads:
            threads.remove(thread)
            return 200, {}
    return 404, {"error": "Not found."}


class Support(BaseHTTPRequestHandler):
    def do_POST(self):
        content = self.rfile.read(int(self.headers.get("content-length", 0)))
        status, response = handle_request(self.command, self.path, self.headers["authorization"], content)
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(response).encode())

    do_GET = do_DELETE = do_POST

    def log_message(self, *_):
        pass


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--changed", action="store_true", help="give a shorter time for returns")
parser.add_argument("command", nargs=argparse.PARSER)
options = parser.parse_args()

with ThreadingHTTPServer(("127.0.0.1", 0), Support) as server:
    server.socket.listen(64)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    base_url = f"http://127.0.0.1:{server.server_port}"
    sys.exit(subprocess.call(options.command, env=os.environ | LOGIN | {"APP_URL": base_url}))
