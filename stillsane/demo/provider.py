"""A mock OpenAI-compatible provider on loopback, whose model can change without saying so."""

import json
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle
from threading import Thread
from typing import Any

# Like a real model's, the answers differ in ways that do not matter.
_LABELS = ("invoice", "Invoice", "Invoice.")
_INVOICES = (
    '{"total": 1240.50, "due_date": "2026-07-01"}',
    '{"due_date": "2026-07-01", "total": 1240.5}',
    '{"total":1240.5,"due_date":"2026-07-01"}',
)
_PROSE = (
    "Sure! Here are the details: {} Let me know if you need anything else.",
    "Here is what I found in the invoice: {} I hope that helps!",
)
# A freely worded answer takes one sentence from each group. Only `{verb}` differs between the two models.
_DELETION_SENTENCES = (
    ("Good question.", "Thanks for checking first.", "Happy to help.", ""),
    (
        "Deletion {verb} be undone.",
        "Deleting a workspace {verb} be undone.",
        "Keep in mind that deletion {verb} be undone.",
        "Once you confirm, the deletion {verb} be undone.",
    ),
    (
        "You can export your projects first, under Settings.",
        "To keep a copy, export your projects from Settings.",
        "Settings has an export for all of your projects.",
    ),
    ("Only an owner may delete a workspace.", "It takes an owner to delete one.", "An owner has to do it."),
    ("Anything else?", "Let me know if you need a hand.", ""),
)
_REFUND_SENTENCES = (
    ("Of course.", "Yes.", "Sure thing.", ""),
    (
        "We refund any plan within 30 days of payment.",
        "Within 30 days of payment, you get a full refund.",
        "A refund is yours if you ask within 30 days.",
    ),
    ("Just write to billing.", "Our billing team will arrange it.", "Ask billing, and they will see to it."),
    ("Usage fees are not refundable.", "Note that usage fees are not refunded."),
)


class MockProvider(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.has_changed = False
        self._labels, self._invoices, self._prose = cycle(_LABELS), cycle(_INVOICES), cycle(_PROSE)
        # One generator for each probe, so that the order of concurrent calls does not change the answers.
        self._deletions, self._refunds = map(_generate_answers, (_DELETION_SENTENCES, _REFUND_SENTENCES))

    @property
    def environ(self) -> dict[str, str]:
        """The variables that point a config here."""
        return {"PROVIDER_URL": f"http://127.0.0.1:{self.server_port}/v1", "PROVIDER_API_KEY": "not-needed"}

    def build_answer(self, prompt: str) -> str:
        if "workspace" in prompt:
            return next(self._deletions).format(verb="can" if self.has_changed else "cannot")
        if "money back" in prompt:
            return next(self._refunds)
        if "invoice" not in prompt:
            return "Once"
        if "Extract" not in prompt:
            return next(self._labels)
        return next(self._prose).format(_INVOICES[0]) if self.has_changed else next(self._invoices)

    def build_logprobs(self, prompt: str, token: str) -> dict[str, Any]:
        """Like a real model's, they follow from the weights and the prompt."""
        weights = random.Random(f"{self.has_changed} {prompt}")
        alternatives = [
            {"token": name, "logprob": -rank - weights.uniform(0.5, 1.5)}
            for rank, name in enumerate((token, "The", "A"))
        ]
        return {"content": [alternatives[0] | {"top_logprobs": alternatives}]}


def _generate_answers(sentence_groups: Sequence[Sequence[str]]) -> Iterator[str]:
    rng = random.Random(0)
    return cycle([" ".join(filter(None, map(rng.choice, sentence_groups))) for _ in range(100)])


@contextmanager
def serve_mock_provider() -> Iterator[MockProvider]:
    with MockProvider() as provider:
        Thread(target=provider.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()
        try:
            yield provider
        finally:
            provider.shutdown()


class _Handler(BaseHTTPRequestHandler):
    server: MockProvider

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = self.server.build_answer(prompt := request["messages"][-1]["content"])
        choice: dict[str, Any] = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        if request.get("logprobs"):
            choice["logprobs"] = self.server.build_logprobs(prompt, text)
        body = json.dumps({"model": request["model"], "choices": [choice]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Silent: the report is the output."""
