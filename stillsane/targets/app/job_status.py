"""Reads the responses that precede an answer: job acknowledgements, poll results and values to save.

An acknowledgement must never be taken for the answer, because it would pass every check.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from stillsane.config.schema.target import Poll
from stillsane.core.errors import CallError, Cause
from stillsane.core.json_values import get_text, get_value, parse_json_or_text, to_text
from stillsane.targets.app.paths import format_shape, format_shapes
from stillsane.targets.streaming import ServerSentEvents

FIX_POLL = "Keep the job's id with `save`, and wait for its result with `poll`."

_HEADER_PREFIX = re.compile(r"^headers?[.:]\s*", re.IGNORECASE)
_A2A_STATUS_PATHS = ("result.task.status.state", "result.status.state")
_STATUS_PATHS = ("status.state", "status", "state", "data.status", *_A2A_STATUS_PATHS)
_REASON_PATHS = (
    *("error.message", "error", "last_error.message", "reason", "detail", "message"),
    *("result.task.status.message.parts.text", "result.status.message.parts.text"),
)
_FAILED_STATUS = re.compile(
    r"(task.state.)?(fail(ed|ure)|error(ed)?|cancell?ed|rejected|expired|timed.?out)", re.IGNORECASE
)
_PENDING_STATUS = re.compile(
    r"(task.state.)?(queued|enqueued|pending|accepted|submitted|scheduled|not.?started|start(ed|ing)|running"
    r"|processing|working|in.?progress|in.?queue)",
    re.IGNORECASE,
)
_JOB_KEY = re.compile(
    r"(job|task|run|execution|operation|event)(_?id)?|(status|poll)_?(url|uri)", re.IGNORECASE
)
# A `response_path` with such an ending selects a field of the acknowledgement itself, not an answer.
_METADATA_PATH = re.compile(r"(status|state|message|detail|id|url|^\$?)$", re.IGNORECASE)
# What webhooks return before they do the work: `{"ok": true}`, or n8n's "Workflow was started".
_WEBHOOK_KEYS = {"ok", "success", "status", "message", "received", "accepted"}
_WEBHOOK_VALUE = re.compile(r"true|20[0-2]|ok|success|(.* )?(accepted|received|queued|started)\.?", re.I)
_ID = re.compile(r"(?=.*\d)[\w:/.?=+-]{8,}", re.ASCII)


def extract_saved_value(path: str, document: Any, headers: Mapping[str, str]) -> Any:
    """Return the value at `path` in the body, in any event of a stream, or in a header."""
    documents = [document]
    if isinstance(document, str) and "event-stream" in headers.get("content-type", ""):
        stream = ServerSentEvents()
        documents = [
            parse_json_or_text(event.data) for event in stream.consume(document.encode()) + stream.close()
        ]
    candidates = [
        *(get_value(item, path) for item in documents),
        headers.get(_HEADER_PREFIX.sub("", path).lower()),
    ]
    if (value := next((item for item in candidates if item not in (None, "")), None)) is None:
        raise CallError(
            Cause.REJECTED,
            f"`save` matches no value at `{path}` in the response.",
            "Correct the path. For a header, write `header:Name`.",
            quote=f"Its shape is {format_shapes(documents)}.",
        )
    return value.strip() if isinstance(value, str) else value


def is_job_done(poll: Poll, http_status: int, document: Any) -> bool:
    """Raise CallError if the job has failed."""
    if poll.until and all(_matches_condition(document, *condition) for condition in poll.until.items()):
        return True
    status = _get_status(document, *poll.until)
    matches_fail = any(_matches_condition(document, *condition) for condition in poll.fail.items())
    if matches_fail or _FAILED_STATUS.fullmatch(status):
        raise _build_job_error(status, document)
    return not (poll.until or http_status in (202, 204) or _is_pending(document))


def raise_if_job_acknowledgement(document: Any, path: str | None, *, has_answer: bool) -> None:
    """An answer may describe a pending order, so `document` must name a job, and `path` select no answer."""
    if not (status := _get_status(document)):
        return
    lacks_answer = not has_answer or _METADATA_PATH.search(path or "")
    is_a2a = "jsonrpc" in document and get_text(document, *_A2A_STATUS_PATHS)
    if is_a2a or (lacks_answer and any(map(_JOB_KEY.fullmatch, document))):
        if _FAILED_STATUS.fullmatch(status):
            raise _build_job_error(status, document)
        if _is_pending(document):
            raise build_acknowledgement_error(document)


def are_job_acknowledgements(texts: Sequence[str]) -> bool:
    """Return True if every text is a distinct id, alone or with a pending status."""
    return len(set(texts)) == len(texts) and all(_is_bare_id(parse_json_or_text(text)) for text in texts)


def is_acknowledgement(text: str) -> bool:
    """Return True if `text` only confirms that a webhook received the request."""
    document = parse_json_or_text(text)
    if not isinstance(document, dict) or not document or not document.keys() <= _WEBHOOK_KEYS:
        return False
    return all(
        len(value) <= 30 and _WEBHOOK_VALUE.fullmatch(value) for value in map(to_text, document.values())
    )


def build_acknowledgement_error(document: Any, subject: str = "The response") -> CallError:
    problem = f"{subject} is a job acknowledgement, not an answer."
    return CallError(Cause.REJECTED, problem, FIX_POLL, quote=f"Its shape is {format_shape(document)}.")


def build_timeout_error(poll: Poll, document: Any, timeout_s: float) -> CallError:
    problem = f"The job did not finish within {timeout_s:g} s."
    fix = "Raise the target's `timeout_s`, or find out why the job is stuck."
    details = [f"Its last status: {status}."] if (status := _get_status(document, *poll.until)) else []
    if missing_paths := [path for path in poll.until if get_value(document, path) is None]:
        problem += f" Its last response has no `{missing_paths[0]}`."
        details.append(f"Its shape is {format_shape(document)}.")
    if poll.until and not _is_pending(document):
        fix += " If it did finish, correct `until`."
    return CallError(Cause.REJECTED, problem, fix, quote=" ".join(details))


def _build_job_error(status: str, document: Any) -> CallError:
    quote = ": ".join(filter(None, [status, get_text(document, *_REASON_PATHS)]))
    return CallError(Cause.TRANSIENT, "The job failed.", "Look in the app's log.", quote=quote)


def _get_status(document: Any, *configured_paths: str) -> str:
    default_paths = _STATUS_PATHS if isinstance(document, dict) else ()
    return get_text(document, *configured_paths) or get_text(document, *default_paths)


def _is_pending(document: Any) -> bool:
    return bool(_PENDING_STATUS.fullmatch(_get_status(document)))


def _matches_condition(document: Any, path: str, expected: Any) -> bool:
    """A list in `expected` matches any of its items, and `*` matches any value."""
    actual = get_text(document, path).lower()
    choices = [to_text(choice).lower() for choice in (expected if isinstance(expected, list) else [expected])]
    return actual in choices or ("*" in choices and bool(actual))


def _is_bare_id(document: Any) -> bool:
    if not isinstance(document, dict):
        return isinstance(document, str) and len(document) >= 16 and bool(_ID.fullmatch(document))
    has_id = any(key.lower().endswith("id") or _JOB_KEY.fullmatch(key) for key in document)
    other_field_count = sum(
        not (key.lower().endswith(("id", "url", "_at")) or _JOB_KEY.fullmatch(key) or value in (None, True))
        for key, value in document.items()
    )
    return has_id and other_field_count <= 2 * _is_pending(document)
