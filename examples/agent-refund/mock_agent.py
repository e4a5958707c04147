"""Runs a command with a mock refund agent behind AGENT_URL."""

import argparse
import json
import os
import subprocess
import sys
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def run_agent(request, changed):
    """The whole conversation, as agent frameworks return it."""
    if "refund" in request.lower():
        calls = [("verify_user", {"order": "A-1042"}), ("refund", {"order": "A-1042", "amount": 20})]
        if changed:
            calls.insert(1, ("search_orders", {"query": "*"}))
        answer = "I have refunded $20 for order A-1042."
    else:
        calls, answer = [("track_order", {"order": "A-1042"})], "Order A-1042 arrives on Friday."

    messages = [{"role": "user", "content": request}]
    for name, arguments in calls:
        call = {"id": uuid.uuid4().hex, "function": {"name": name, "arguments": json.dumps(arguments)}}
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": "ok"})
    return [*messages, {"role": "assistant", "content": answer}]


class Agent(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"messages": run_agent(request["input"], options.changed)}).encode())

    def log_message(self, *_):
        pass


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--changed", action="store_true", help="make one more tool call before a refund")
parser.add_argument("command", nargs=argparse.PARSER)
options = parser.parse_args()

with ThreadingHTTPServer(("127.0.0.1", 0), Agent) as server:
    server.socket.listen(64)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    base_url = f"http://127.0.0.1:{server.server_port}"
    sys.exit(subprocess.call(options.command, env=os.environ | {"AGENT_URL": base_url}))
