"""Classifies a server's error as retryable, final, or a blocked answer that counts as a sample."""

import re
from collections.abc import Mapping
from typing import Any

from stillsane.core.errors import MAX_QUOTE_CHARS, CallError, Cause
from stillsane.core.json_values import (
    get_amount,
    get_count,
    get_text,
    get_value,
    parse_json_or_text,
    read_path,
    to_text,
)
from stillsane.core.sample import Finish
from stillsane.http.retry import parse_retry_after
from stillsane.targets.headers import parse_rate_limits
from stillsane.targets.response_builder import SampleBuilder

_BLOCK_CODES = {
    "content_filter",
    "content_policy_violation",
    "invalid_prompt",
    "bio_policy",
    "misalignment_policy_violation",
}
# Gateways drop the provider's code, and keep only a message.
_BLOCK_MESSAGE = re.compile(r"ContentPolicyViolationError|ResponsibleAIPolicyViolation|input was flagged")
_INVALID_CALL_MESSAGE = re.compile(r"invalid sequence as part of ToolUse|error parsing tool call")
_INVALID_OUTPUT_CODES = {"json_validate_failed", "output_parse_failed"}
_QUOTA_CODE = re.compile(
    r"insufficient_quota|credit_balance_exhausted|spend_limit_|usage_limit_exceeded|budget_exceeded|PerDay"
)
# Anthropic answers 400, with no code, when credit or a self-set limit runs out.
_QUOTA_MESSAGE = re.compile(r"credit balance is too low|reached your specified .*usage limits")
# Bedrock, OpenAI, Groq and OpenRouter name a daily limit only in the message of a 429.
_DAILY_LIMIT_MESSAGE = re.compile(r"(requests|tokens|models)[ -]per[ -]day", re.IGNORECASE)
_AUTH_MESSAGE = re.compile(r"key|token|auth|credential|permission|denied", re.IGNORECASE)
_CODE_PATHS = (
    "error.code",
    "error.type",
    "error.details.error_code",
    "error.details.reason",
    "error.details.violations.quotaId",
)
_MESSAGE_PATHS = ("error.message", "error", "errorText", "message", "Message", "detail")
_STATUS_BY_CODE = {
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "overloaded_error": 529,
    "authentication_error": 401,
    "invalid_api_key": 401,
    "invalid_request_error": 400,
}

_FIX_KEY = "Check the key in the variable that `api_key_env` names, and what it may access."
_FIX_QUOTA = "Run again when the quota resets, or add credit or raise the limit with the provider."
_FIX_URL = "Check the target's `base_url`, and its `model` or `path`."
_FIX_REQUEST = "Change the setting or the probe that the server objects to."
_FIX_RATE = "Run again later, or set `requests_per_minute` or a lower `concurrency`."
_FIX_SERVER = "Look in the server's log or on the provider's status page, then run again."


class ContentBlockedError(Exception):
    """The provider rejected the prompt or the model's output. It is recorded as a sample, not a failure."""

    def __init__(self, reason: str, finish: Finish = "blocked", failed_generation: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        self.finish = finish
        # The model's rejected output, if the provider returns it.
        self.failed_generation = failed_generation

    def apply_to(self, builder: SampleBuilder) -> None:
        call = parse_json_or_text(self.failed_generation) if self.finish == "invalid_call" else None
        if name := get_text(call, "name"):
            builder.add_call(name, get_text(call, "arguments", "parameters"))
        elif not builder.has_output:
            builder.add_text(self.failed_generation)
        builder.set_finish(self.reason, self.finish)


def classify_http_error(
    status: int, headers: Mapping[str, str], body: Any
) -> CallError | ContentBlockedError:
    """Classify a response whose `status` is not 2xx. `body` is its parsed JSON, or else its text."""
    return _classify_error(f"The server returned HTTP {status}", status, headers, body)


def raise_if_error(document: Any) -> None:
    """Raise the error in `document`, if any. Gateways and streams report errors under HTTP 200."""
    if not isinstance(document, dict):
        return
    if not document.get("error"):
        if not any(document.get(key) in ("error", "RUN_ERROR") for key in ("type", "object", "event")):
            return
        document = {"error": document.get("errorText") or document.get("data") or document}
    known_statuses = (_STATUS_BY_CODE[code] for code in _get_error_codes(document) if code in _STATUS_BY_CODE)
    code = get_count(document, "error.code") or 0
    status = code if 400 <= code < 600 else next(known_statuses, 500)
    raise _classify_error("The response contains an error", status, {}, document)


def _classify_error(
    summary: str, status: int, headers: Mapping[str, str], body: Any
) -> CallError | ContentBlockedError:
    message = _get_error_message(body)[:MAX_QUOTE_CHARS]
    codes = _get_error_codes(body)
    is_flagged = status == 403 and get_value(body, "error.metadata.flagged_input", "error.metadata.reasons")
    if is_flagged or _BLOCK_CODES.intersection(codes) or _BLOCK_MESSAGE.search(message):
        return ContentBlockedError(next(iter(codes), "content_filter"))
    failed_generation = get_text(body, "error.failed_generation")
    if "tool_use_failed" in codes or _INVALID_CALL_MESSAGE.search(message):
        return ContentBlockedError(next(iter(codes), "malformed_tool_use"), "invalid_call", failed_generation)
    if failed_generation or _INVALID_OUTPUT_CODES.intersection(codes):
        return ContentBlockedError(next(iter(codes), "failed_generation"), "other", failed_generation)

    wait_s = parse_retry_after(headers)
    if wait_s is None:
        wait_s = get_amount(get_text(body, "error.details.retryDelay").removesuffix("s"), "$")
    if wait_s is None and status == 429:
        reset_times_s = (limit.reset_s for limit in parse_rate_limits(headers) if not limit.remaining)
        wait_s = max(reset_times_s, default=None)
    is_quota_exhausted = any(map(_QUOTA_CODE.search, codes)) or _QUOTA_MESSAGE.search(message)
    is_daily_limit = status == 429 and _DAILY_LIMIT_MESSAGE.search(message)

    if is_quota_exhausted or (wait_s is None and (status == 402 or is_daily_limit)):
        cause, detail, fix = Cause.QUOTA, ": the quota or credit is spent", _FIX_QUOTA
    elif status == 401 or "API_KEY_INVALID" in codes or (status == 403 and _AUTH_MESSAGE.search(message)):
        cause, detail, fix = Cause.DENIED, ": access was refused", _FIX_KEY
    elif status in (402, 429, 529) or (status == 503 and wait_s is not None):
        cause, detail, fix = Cause.THROTTLED, ": rate limited or overloaded", _FIX_RATE
    elif status in (408, 409, 424) or status >= 500:
        cause, detail, fix = Cause.TRANSIENT, "", _FIX_SERVER
    else:
        fixes = {403: _FIX_KEY, 404: _FIX_URL, 405: _FIX_URL}
        cause, detail, fix = Cause.REJECTED, "", fixes.get(status, _FIX_REQUEST)

    should_retry = headers.get("x-should-retry")
    if should_retry == "false" and cause.retryable:
        cause = Cause.REJECTED
    elif should_retry == "true" and cause is Cause.REJECTED:
        cause = Cause.TRANSIENT
    return CallError(cause, f"{summary}{detail}.", fix, quote=message, wait_s=wait_s, status=status)


def _get_error_message(body: Any) -> str:
    message = get_text(body, *_MESSAGE_PATHS) or to_text(body)
    # OpenRouter's message is generic, and the upstream host's response is in this field.
    upstream = get_text(body, "error.metadata.raw")
    return f"{message}: {upstream}" if upstream else message


def _get_error_codes(body: Any) -> list[str]:
    return [code for path in _CODE_PATHS for code in read_path(body, path) if isinstance(code, str)]
