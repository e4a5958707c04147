"""Runs a command with a mock support bot behind APP_URL. It retrieves documents and streams its answer."""

import argparse
import json
import os
import random
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle

OPENINGS = cycle(["", "Of course. ", "Thanks for asking. "])


def build_answer(question, changed):
    if "return" in question.lower():
        documents = ["archive/returns-2023.md", "blog/holidays.md"] if changed else ["returns.md", "faq.md"]
        return documents, "You can return any item within 30 days."
    return ["shipping.md"], "Delivery takes two to four working days."


class SupportBot(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        documents, sentence = build_answer(request["question"], options.changed)
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        self.send_event("sources", [{"source": name, "score": random.random()} for name in documents])
        for word in (next(OPENINGS) + sentence).split():
            self.send_event("token", {"text": f"{word} "})
        self.send_event("end", {"done": True})

    def send_event(self, name, data):
        self.wfile.write(f"event: {name}\ndata: {json.dumps(data)}\n\n".encode())

    def log_message(self, *_):
        pass


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--changed", action="store_true", help="retrieve outdated documents about returns")
parser.add_argument("command", nargs=argparse.PARSER)
options = parser.parse_args()

with ThreadingHTTPServer(("127.0.0.1", 0), SupportBot) as server:
    server.socket.listen(64)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    base_url = f"http://127.0.0.1:{server.server_port}"
    sys.exit(subprocess.call(options.command, env=os.environ | {"APP_URL": base_url}))
