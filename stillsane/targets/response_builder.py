"""Builds a sample from a whole response or from the chunks of a stream."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from stillsane.core.errors import CallError, Cause, build_size_error
from stillsane.core.json_values import MAX_DEPTH, check_size, to_text
from stillsane.core.sample import Finish, Sample, ToolCall

_REASONS_BY_FINISH: dict[Finish, str] = {
    "complete": "stop stopped stop_sequence stop_word end end_turn end_of_turn end_of_text eos eos_token "
    "complete completed done finish finished normal ok success tool_use tool_call tool_calls function_call",
    "truncated": "length model_length max_tokens max_output_tokens max_messages repetition continuation "
    "model_context_window_exceeded reasoning_deadline_exceeded token_limit incomplete error_max_turns",
    "refused": "refusal",
    "blocked": "content_filter content_filtered guardrail_intervened safety sensitive recitation blocklist "
    "prohibited_content spii model_armor escalation image_safety image_prohibited_content image_recitation",
    "invalid_call": "malformed_function_call malformed_tool_use unexpected_tool_call too_many_tool_calls",
}
_FINISH_BY_REASON = {word: finish for finish, words in _REASONS_BY_FINISH.items() for word in words.split()}
_SERVER_FAILURE_REASONS = {
    "error",
    "network_error",
    "insufficient_system_resource",
    "abort",
    "failed",
    "cancelled",
    "queued",
    "in_progress",
    "malformed_response",
    "missing_thought_signature",
    "pup_limited_disabled",
}

_PATH_STEP = re.compile(r"""\[(\d{1,9})\]|\[(['"])([^\[\]]*)\2\]|\.([^.\[]+)""")


def parse_finish_reason(reason: str) -> Finish | None:
    """Return None if `reason` is empty. Raises CallError if it reports a server failure."""
    word = reason.strip().lower().replace("-", "_")
    if word in _SERVER_FAILURE_REASONS:
        raise CallError(
            Cause.TRANSIENT,
            f"The server aborted the answer (finish reason `{word}`).",
            "Look in the server's log or on the provider's status page.",
        )
    return None if word in ("", "null", "none") else _FINISH_BY_REASON.get(word, "other")


@dataclass
class PartialCall:
    name: str = ""
    # The arguments come as fragments of JSON text, as an object, or as chunks of values keyed by path.
    fragments: list[str] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=dict)
    chunks_by_path: dict[str, list[Any]] = field(default_factory=dict)
    error: str | None = None
    server_side: bool = False

    def build_tool_call(self) -> ToolCall:
        for path, chunks in self.chunks_by_path.items():
            is_text = all(isinstance(chunk, str) for chunk in chunks)
            _set_path_value(self.fields, path, join_chunks(chunks) if is_text else chunks[-1])
        arguments = join_chunks(self.fragments) or to_text(self.fields)
        return ToolCall(name=self.name, arguments=arguments, error=self.error, server_side=self.server_side)


def join_chunks(chunks: list[str]) -> str:
    """JavaScript servers split an emoji's two surrogates between events. A UTF-16 round trip joins them."""
    return "".join(chunks).encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")


def _set_path_value(fields: dict[str, Any], path: str, value: object) -> None:
    """Set `value` at a `path` such as `$.stops[0].city`. List items must arrive in order."""
    steps = [
        int(index) if index else quoted or name
        for index, _, quoted, name in _PATH_STEP.findall(path)[:MAX_DEPTH]
    ]
    node: Any = fields
    for step, next_step in zip_longest(steps, steps[1:]):
        child = value if next_step is None else [] if isinstance(next_step, int) else {}
        if isinstance(node, dict):
            node = node.setdefault(str(step), child)
        elif isinstance(node, list) and isinstance(step, int):
            if step >= len(node):
                node.append(child)
            node = node[min(step, len(node) - 1)]


_OPENING_TAG = re.compile(r"\s*<(think|thinking|reasoning)>")
# Some chat templates write the opening tag themselves, so the model sends only the closing one.
_LONE_CLOSING_TAG = re.compile(r"^</think>$", re.MULTILINE)
_REASONING_TAG = re.compile(r"</?(think|thinking|reasoning)>")


def split_reasoning(text: str) -> tuple[str, bool]:
    """Return the answer, and whether non-empty reasoning preceded it."""
    answer = _strip_reasoning(text)
    return answer, bool(_REASONING_TAG.sub("", text[: len(text) - len(answer)]).strip())


def _strip_reasoning(text: str) -> str:
    start = 0
    while opening := _OPENING_TAG.match(text, start):
        closing = f"</{opening[1]}>"
        end = text.find(closing, opening.end())
        if end < 0:
            return ""
        start = end + len(closing)
    if not start and (lone := _LONE_CLOSING_TAG.search(text)) and "<think>" not in text[: lone.start()]:
        start = lone.end()
    return text[start:].lstrip() if start else text


_MAX_ITEMS = 10_000
_MAX_REASON_CHARS = 80


class SampleBuilder:
    def __init__(self) -> None:
        self.chunks: list[str] = []
        self.calls: dict[str, PartialCall] = {}
        self.sources: list[str] | None = None
        # None until the server reports a finish reason.
        self.finish: Finish | None = None
        self.refused = False
        self.has_output = False
        # An adapter's state between the events of one stream.
        self.stream_state: dict[str, Any] = {}
        self._calls_by_id: dict[str, PartialCall] = {}
        self._cited_sources: set[str] = set()
        self._tokens: list[tuple[str, dict[str, float]]] = []
        self._reason: str | None = None
        self._sample_fields: dict[str, Any] = {}
        self._route: list[str] = []
        self._size = 0

    def add_text(self, text: str) -> None:
        if text:
            self.has_output = True
            self.chunks.append(self._count_size(text))

    def add_content(self, content: Any) -> None:
        """Add a string, or the text and refusal parts from a list of typed parts."""
        for part in content if isinstance(content, list) else [content]:
            if not isinstance(part, dict):
                self.add_text(to_text(part))
            elif part.get("type") == "refusal":
                self.add_refusal(to_text(part.get("refusal")))
            elif part.get("type") in (None, "text", "output_text"):
                self.add_text(to_text(part.get("text")))

    def add_refusal(self, text: str) -> None:
        self.refused = self.refused or bool(text)
        self.add_text(text)

    def add_call(
        self,
        name: str,
        arguments: str,
        key: str | None = None,
        *,
        call_id: str = "",
        server_side: bool = False,
    ) -> PartialCall:
        """Fragments with the same key belong to one call. Its result refers to it by `call_id`."""
        call = self.calls.setdefault(f"#{len(self.calls)}" if key is None else key, PartialCall())
        call.server_side |= server_side
        if call_id:
            self._calls_by_id[call_id] = call
        self.has_output = True
        call.name = call.name or self._count_size(name)
        if arguments:
            call.fragments.append(self._count_size(arguments))
        return call

    def add_argument(self, path: str, value: object, call: PartialCall | None = None) -> None:
        """Set the argument at `path`, or extend it if it is a string. `call` defaults to the latest."""
        self._count_size(path + to_text(value))
        (call or next(reversed(self.calls.values()))).chunks_by_path.setdefault(path, []).append(value)

    def fail_call(self, call_id: str, error: str) -> None:
        """Record a tool error on the call whose id or key is `call_id`."""
        if call := self._calls_by_id.get(call_id) or self.calls.get(call_id):
            call.error = self._count_size(error) or "error"

    def add_source(self, source: str) -> None:
        self.sources = self.sources or []
        self.sources.append(self._count_size(source))

    def add_citation(self, source: str) -> None:
        """Add `source` unless it was already cited."""
        if source and source not in self._cited_sources:
            self._cited_sources.add(source)
            self.add_source(source)

    def add_token(self, choices: Sequence[tuple[object, object]]) -> None:
        """`choices` has `(token, logprob)` for the sampled token, and then for the top alternatives."""
        # Partial UTF-8 tokens can have the same text. The first, which is the most probable, wins.
        logprobs = {
            to_text(token): float(logprob)
            for token, logprob in reversed(choices)
            if isinstance(logprob, int | float) and -1e38 < logprob < 1
        }
        self._tokens.append((to_text(choices[0][0]), logprobs))

    def add_route(self, name: str, value: str | None) -> None:
        if value and (hop := f"{name}={value}") not in self._route:
            self._route.append(self._count_size(hop))

    def set_fields(self, **sample_fields: object) -> None:
        """Set fields of the sample. None and "" do not overwrite an earlier value."""
        self._sample_fields.update(
            {name: value for name, value in sample_fields.items() if value not in (None, "")}
        )

    def set_finish(self, reason: str, finish: Finish | None = None) -> None:
        """Pass `finish` if it cannot be derived from `reason`."""
        finish = finish or parse_finish_reason(reason)
        if finish and self.finish in (None, "complete"):
            self.finish = finish
            self._reason = None if finish == "complete" else reason[:_MAX_REASON_CHARS] or None

    def build_sample(self) -> Sample:
        text, had_reasoning = split_reasoning(join_chunks(self.chunks))
        return Sample(
            text=text,
            leaked_reasoning=had_reasoning,
            tool_calls=tuple(call.build_tool_call() for call in self.calls.values()),
            sources=None if self.sources is None else tuple(self.sources),
            finish="refused" if self.refused else self.finish or "complete",
            finish_reason=self._reason,
            logprobs=tuple(self._tokens) or None,
            gateway=", ".join(self._route) or None,
            **self._sample_fields,
        )

    def _count_size(self, text: str) -> str:
        self._size += len(text)
        check_size(self._size)
        if max(len(self.calls), len(self.sources or ()), len(self._route)) > _MAX_ITEMS:
            raise build_size_error(f"{_MAX_ITEMS:,} tool calls or sources")
        return text
