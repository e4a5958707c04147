"""The AG-UI protocol: the input that starts a run, and the events that come back."""

from typing import Any

from stillsane.config.document import Attachment
from stillsane.core.errors import CallError, Cause
from stillsane.core.json_values import get_count, get_objects, get_text, parse_json_or_text
from stillsane.targets.app.readers import AppReader
from stillsane.targets.app.trajectories import find_tool_error, read_trajectory
from stillsane.targets.base import Json, encode_base64, is_pdf
from stillsane.targets.streaming import StreamEvent
from stillsane.targets.templates import Placeholders

_CAMEL_CASE_KEYS = {"tool_calls": "toolCalls", "tool_call_id": "toolCallId"}


class AgUiPlaceholders(Placeholders):
    def build_turns(self) -> list[Json]:
        return [
            {"id": f"{self.uuid}-{index}"}
            | {_CAMEL_CASE_KEYS.get(key, key): value for key, value in turn.items()}
            for index, turn in enumerate(super().build_turns())
        ]

    def build_run_input(self) -> Json:
        probe, messages = self.probe, self.build_turns()
        if probe.system:
            messages.insert(0, {"id": f"{self.uuid}-system", "role": "system", "content": probe.system})
        text = [{"type": "text", "text": probe.prompt}] if probe.prompt else []
        if content := [*map(_build_file_part, probe.files), *text] if probe.files else probe.prompt:
            messages.append({"id": f"{self.uuid}-prompt", "role": "user", "content": content})
        empty: Json = {"state": {}, "tools": [], "context": [], "forwardedProps": {}}
        return {"threadId": self.uuid, "runId": self.uuid, "messages": messages, **empty}


class AgUiReader(AppReader):
    may_repeat_answer = False
    _message_id = _call_id = _role = ""
    _snapshot: list[Json] | None = None
    _is_new_message = False
    # The message id, call id and content of the latest tool result.
    _result = ("", "", "")

    def read_body(self, text: str) -> None:
        super().read_body(text)
        fix = "Check the target's `path`, or remove `stream`."
        raise CallError(Cause.REJECTED, "The response is not a stream of AG-UI events.", fix, quote=text)

    def _read_protocol_event(self, event: StreamEvent, document: dict[str, Any]) -> None:
        self._has_match = self._expects_finish = True
        kind = get_text(document, "type")
        if kind.startswith("TEXT_MESSAGE_") and not self.target.response_path:
            self._read_message(document)
        elif kind.startswith("TOOL_CALL_") and not self.target.tool_calls_path:
            self._read_call(kind, document)
        elif kind == "MESSAGES_SNAPSHOT":
            self._snapshot = get_objects(document, "messages.*")
        elif kind == "REASONING_ENCRYPTED_VALUE":
            self._read_outcome(document)
        elif kind == "RUN_FINISHED":
            self._read_run_finished(document)

    def _read_message(self, event: Json) -> None:
        message_id = get_text(event, "messageId") or self._message_id
        if message_id != self._message_id:
            self._message_id, self._role, self._is_new_message = message_id, get_text(event, "role"), True
        if (delta := get_text(event, "delta")) and self._role in ("", "assistant"):
            self.builder.add_text("\n\n" + delta if self._is_new_message and self.builder.chunks else delta)
            self._is_new_message = False

    def _read_call(self, kind: str, event: Json) -> None:
        # `toolCallId` is required only in the first chunk of a call.
        self._call_id = get_text(event, "toolCallId") or self._call_id
        if kind == "TOOL_CALL_RESULT":
            self._result = get_text(event, "messageId"), self._call_id, get_text(event, "content")
            if error := find_tool_error(event):
                self.builder.fail_call(self._call_id, error)
        elif kind != "TOOL_CALL_END":
            self.builder.add_call(get_text(event, "toolCallName"), get_text(event, "delta"), self._call_id)

    def _read_outcome(self, event: Json) -> None:
        """A result has no field for failure, so pydantic-ai reports it in the next event."""
        message_id, call_id, content = self._result
        outcome = get_text(parse_json_or_text(get_text(event, "encryptedValue")), "pydantic_ai.outcome")
        error = find_tool_error({"outcome": outcome, "content": content})
        if error and get_text(event, "entityId") == message_id:
            self.builder.fail_call(call_id, error)

    def _read_run_finished(self, event: Json) -> None:
        builder = self.builder
        if not builder.has_output and self._snapshot:
            # A non-streaming agent sends a snapshot. Its answer follows the last user message.
            user_indexes = [index for index, item in enumerate(self._snapshot) if item.get("role") == "user"]
            new_messages = self._snapshot[max(user_indexes, default=-1) + 1 :]
            read_trajectory(new_messages, builder)
            texts = (get_text(item, "content") for item in new_messages if item.get("role") == "assistant")
            builder.add_text("\n\n".join(filter(None, texts)))
        if not builder.chunks and not self.target.response_path:
            builder.add_text(get_text(event, "result"))
        usage = get_objects(event, "usage.*")
        for name, key in (("prompt_tokens", "inputTokens"), ("completion_tokens", "outputTokens")):
            builder.set_fields(**{name: sum(get_count(item, key) or 0 for item in usage) or None})
        builder.set_fields(model_id=get_text(usage, "0.model"))
        builder.set_finish("cancelled" if get_text(event, "outcome.type") == "cancelled" else "stop")


def _build_file_part(file: Attachment) -> Json:
    source = {"type": "data", "value": encode_base64(file), "mimeType": file.media_type}
    return {"type": "document" if is_pdf(file) else "image", "source": source}
