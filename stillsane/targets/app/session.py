"""One attempt at one sample from an app: setup, the main request, polling and teardown."""

import asyncio
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from stillsane.config.schema.fields import PLACEHOLDER, find_placeholders, is_http_url
from stillsane.config.schema.target import HttpTarget, Poll, Step
from stillsane.core.errors import CallError, Cause
from stillsane.core.json_values import MAX_RESPONSE_BYTES, check_size, parse_json_or_text, to_text
from stillsane.core.sample import Sample
from stillsane.http.client import BufferedResponse, StreamingResponse
from stillsane.http.request import Request, get_origin, resolve_url
from stillsane.http.retry import parse_retry_after
from stillsane.signals.defects import find_defects, is_empty
from stillsane.signals.parsing import AnswerParser
from stillsane.targets.app import job_status
from stillsane.targets.app.adapter import HttpApp
from stillsane.targets.base import encode_json, join_url
from stillsane.targets.client import Stopwatch
from stillsane.targets.http_errors import ContentBlockedError, classify_http_error
from stillsane.targets.session import Endpoint, ResponseParser, Session, copy_error

MAX_TEARDOWN_S = 10
# A job continues when a poll fails, so this many consecutive failures are tolerated.
_MAX_POLL_FAILURES = 3
_MIN_POLL_DELAY_S = 0.1
_MAX_POLL_DELAY_S = 5.0
# The minimum latency change that detection reports, in seconds.
_LATENCY_RESOLUTION_S = 0.2
_PLACEHOLDER_IN_HOST = re.compile(r"\w+://[^/?]*\{\{")

# These do not end a conversation. A refusal may be the right response to a turn, and `_merge_samples`
# carries the others into the final sample.
_NON_FATAL_DEFECTS = ("refusal", "failed_tool", "invalid_tool_call", "leaked_reasoning", "failed_call")


class AppSession(Session):
    def __init__(self, app: HttpApp, endpoint: Endpoint) -> None:
        super().__init__(app.target, endpoint, app, app.placeholders)
        self._app = app
        # The base for relative URLs in a response.
        self._last_url = app.base_url
        # Cookies are redacted from the answer, so the main response's are kept only for a later request.
        self._keeps_main_cookies = bool(app.target.teardown)
        # Why `save` failed on the main response. It matters only if a later request needs the value.
        self._save_error: CallError | None = None

    async def run_teardown(self) -> list[str]:
        """Return a note for each `teardown` request that did not succeed."""
        notes = []
        for number, step in enumerate(self._app.target.teardown, 1):
            subject = f"Request {number} of `teardown`"
            if not self._placeholders.can_fill([step.path, step.headers, step.body]):
                if self._has_sample:
                    notes.append(f"{subject} was left out: `save` found nothing for it.")
                continue
            try:
                async with asyncio.timeout(min(self._target.timeout_s, MAX_TEARDOWN_S)):
                    await self._run_step(step)
            except TimeoutError:
                notes.append(f"{subject} timed out, so a session may be left behind.")
            except CallError as error:
                problem = self._redact_error(error).problem
                notes.append(f"{subject} failed, so a session may be left behind. {problem}")
        return notes

    async def _send_probe(self, stopwatch: Stopwatch) -> Sample:
        self.needs_teardown = bool(self._app.target.teardown)
        for number, step in enumerate(self._app.target.setup, 1):
            stopwatch.pending_request = f"request {number} of `setup`"
            with add_error_prefix(f"Request {number} of `setup` failed."):
                await self._run_step(step)
        send = self._fetch_pages if _is_mcp_list(self._app.target) else self._send_prompt
        return await send(stopwatch)

    async def _fetch_pages(self, stopwatch: Stopwatch) -> Sample:
        """Follow the `nextCursor` of an MCP list, and return all pages as one answer."""
        request = self._app.build_request(self._placeholders.probe)
        body, pages, total_size = self._placeholders.fill(self._app.target.body), [], 0
        stopwatch.restart()
        while True:
            cursor, body_buffer = None, bytearray()
            async with self._send(request) as response:
                self._update_state(request, response)
                sample = await self._read_sample(response, stopwatch, body_buffer)
            pages.append(parse_json_or_text(sample.text))
            check_size(total_size := total_size + len(body_buffer), MAX_RESPONSE_BYTES)
            with suppress(CallError):
                document = response.to_buffered(bytes(body_buffer)).document
                cursor = job_status.extract_saved_value("result.nextCursor", document, response.headers)
            if cursor is None:
                break
            # MCP forbids reusing a request id within a session.
            fields = {"id": f"page-{len(pages)}", "params": (body.get("params") or {}) | {"cursor": cursor}}
            request = replace(request, body=encode_json(body | fields))
        items = [item for page in pages for item in (page if isinstance(page, list) else [page])]
        return replace(sample, text=to_text(items)) if len(pages) > 1 else sample

    async def _send_prompt(self, stopwatch: Stopwatch) -> Sample:
        target = self._app.target
        request = self._app.build_request(self._placeholders.probe)
        stopwatch.restart()
        async with self._send(request) as response:
            is_job = response.status == 202 or (target.poll is not None and response.status < 300)
            if is_job or self._keeps_main_cookies:
                self._update_state(request, response)
            if not is_job:
                body_buffer = bytearray() if target.save else None
                try:
                    return await self._read_sample(response, stopwatch, body_buffer)
                finally:
                    try:
                        self._save_values(target.save, response.to_buffered(bytes(body_buffer or b"")))
                    except CallError as error:
                        self._save_error = error
            acknowledgement = await response.read_all()
        self._endpoint.is_authenticated = True
        self._save_values(target.save, acknowledgement)
        result = await self._poll_job(target.poll or Poll(), acknowledgement, stopwatch)
        parser = ResponseParser(self._app, 200, result.headers, keep_raw=target.store_raw)
        parser.consume(result.content)
        return parser.build_sample(result.encoding)

    async def _poll_job(
        self, poll: Poll, response: BufferedResponse, stopwatch: Stopwatch
    ) -> BufferedResponse:
        """Return the first response in which the job is done. `response` is its acknowledgement."""
        if poll.path:
            url = self._build_step_url(poll)
        elif location := response.headers.get("location") or response.headers.get("operation-location"):
            url = self._require_same_origin(resolve_url(self._last_url, location))
        elif poll.body is not None:
            url = self._last_url
        else:
            subject = f"The response (HTTP {response.status}, no `Location`)"
            raise job_status.build_acknowledgement_error(response.document, subject)
        request = self._app.build_step_request(url, poll.method, poll.body, poll.headers)
        failure_count = 0
        stopwatch.build_timeout_error = lambda: self._redact_error(
            job_status.build_timeout_error(poll, response.document, self._target.timeout_s)
        )
        while True:
            await asyncio.sleep(poll.every or _compute_poll_delay(response, stopwatch.elapsed_s))
            try:
                with add_error_prefix("Polling the job failed."):
                    response, failure_count = await self._send_step(request, poll.headers), 0
            except CallError as error:
                failure_count += error.cause is not Cause.THROTTLED
                if not error.cause.retryable or failure_count > _MAX_POLL_FAILURES:
                    raise
                await asyncio.sleep(error.wait_s or min(self._target.retry_backoff_s, _MAX_POLL_DELAY_S))
                continue
            if job_status.is_job_done(poll, response.status, response.document):
                return response

    async def _run_step(self, step: Step) -> None:
        request = self._app.build_step_request(
            self._build_step_url(step), step.method, step.body, step.headers
        )
        self._save_values(step.save, await self._send_step(request, step.headers))

    async def _send_step(self, request: Request, step_headers: Mapping[str, str]) -> BufferedResponse:
        async with self._send(request, step_headers) as stream:
            self._update_state(request, stream)
            response = await stream.read_all()
        if response.is_success:
            return response
        error = classify_http_error(response.status, response.headers, response.document)
        if isinstance(error, ContentBlockedError):
            problem = f"The server's content filter blocked the request (HTTP {response.status})."
            raise CallError(Cause.REJECTED, problem, "Reword its `body`.", status=response.status)
        if response.status in (404, 405):
            raise copy_error(error, fix="Check that request's `path` and `method`.")
        raise error

    def _build_headers(self, request: Request, step_headers: Mapping[str, str]) -> dict[str, str]:
        """Each request has its own encoding, so the target's Content-Type does not apply to all of them."""
        headers = super()._build_headers(request, step_headers)
        headers["content-type"] = request.headers.get("content-type", "application/json")
        if request.body is None:
            del headers["content-type"]
        return headers

    def _build_step_url(self, step: Step) -> str:
        """The config may name any origin. A value from a response may name only the target's."""
        if leading_placeholder := PLACEHOLDER.match(step.path):
            prefix = self._placeholders.fill_text(leading_placeholder[0])
            if prefix.startswith("/") or "://" in prefix:
                suffix = self._placeholders.fill_url(step.path[leading_placeholder.end() :])
                return self._require_same_origin(resolve_url(self._last_url, prefix + suffix))
        path = self._placeholders.fill_url(step.path)
        if not is_http_url(path):
            return join_url(self._app.base_url, path)
        return self._require_same_origin(path) if _PLACEHOLDER_IN_HOST.match(step.path) else path

    def _require_same_origin(self, url: str) -> str:
        if get_origin(url) != self._endpoint.origin:
            raise CallError(
                Cause.REJECTED,
                "The response points to another server. Nothing was sent there.",
                "Save the job's id in place of its URL, and write the URL out in `path`.",
                quote=f"It points to {get_origin(url)}.",
            )
        return url

    def _update_state(self, request: Request, response: StreamingResponse) -> None:
        if get_origin(request.url) == self._endpoint.origin:
            self._last_url = request.url
            self._cookies |= response.cookies

    def _save_values(self, paths: Mapping[str, str], response: BufferedResponse) -> None:
        """Save every value that is present before raising for a missing one, since teardown may need them."""
        last_error = None
        for name, path in paths.items():
            try:
                value = job_status.extract_saved_value(path, response.document, response.headers)
                self._placeholders.saved[name] = value
            except CallError as error:
                last_error = error
        if last_error:
            raise last_error

    def _get_auth_fix(self) -> str | None:
        if self._app.target.setup and not (self._endpoint.auth or self._endpoint.has_key):
            return (
                "Check the login in `setup`, and the header that passes its token on. If `setup` does not "
                "log in, add `api_key_env` or `oauth`."
            )
        return super()._get_auth_fix()


def _is_mcp_list(target: HttpTarget) -> bool:
    body = target.body if isinstance(target.body, dict) and not (target.save or target.poll) else {}
    return "jsonrpc" in body and str(body.get("method")).endswith("/list")


def _compute_poll_delay(response: BufferedResponse, elapsed_s: float) -> float:
    """Without Retry-After, keep the latency's error within 10% or `_LATENCY_RESOLUTION_S`."""
    default_delay_s = max(elapsed_s / 10, min(elapsed_s, _LATENCY_RESOLUTION_S))
    delay_s = parse_retry_after(response.headers) or default_delay_s
    return max(_MIN_POLL_DELAY_S, min(delay_s, _MAX_POLL_DELAY_S))


@contextmanager
def add_error_prefix(prefix: str) -> Iterator[None]:
    try:
        yield
    except CallError as error:
        raise copy_error(error, problem=f"{prefix} {error.problem}") from None


class ConversationSession(AppSession):
    def __init__(self, app: HttpApp, endpoint: Endpoint, notes: list[str]) -> None:
        super().__init__(app, endpoint)
        self._notes = notes
        self._keeps_main_cookies = True

    async def _send_prompt(self, stopwatch: Stopwatch) -> Sample:
        probe = self._placeholders.probe
        ignored_signals = (*probe.ignore, *_NON_FATAL_DEFECTS)
        earlier_samples: list[Sample] = []
        for number, turn in enumerate(probe.turns, 1):
            stopwatch.pending_request = f"turn {number} of `turns`"
            with add_error_prefix(f"Turn {number} of `turns` failed."):
                sample = await self._send_turn(turn.content)
                defects = (signal for signal, _ in find_defects(AnswerParser().parse(sample)))
                if defect := next(
                    (signal for signal in defects if not signal.is_ignored(ignored_signals)), None
                ):
                    self._notes.append(
                        f"A response to turn {number} of `turns` was broken ({defect.name}). "
                        "It counts as the answer, and `prompt` was not sent after it."
                    )
                    return _merge_samples(earlier_samples, replace(sample, broken_turn=number))
                self._require_session_id()
            earlier_samples.append(sample)
        return _merge_samples(earlier_samples, await super()._send_prompt(stopwatch))

    async def _send_turn(self, content: str) -> Sample:
        """Send `content` in place of the prompt, without the attachments and outside the latency."""
        probe = self._placeholders.probe
        self._placeholders.probe = probe.model_copy(update={"prompt": content, "files": ()})
        try:
            return await super()._send_prompt(Stopwatch())
        finally:
            self._placeholders.probe = probe

    def _require_session_id(self) -> None:
        """Without a session id, the app would answer the prompt as the start of a new conversation."""
        target, saved = self._app.target, self._placeholders.saved
        if self._save_error and not self._placeholders.can_fill([target.body, target.headers]):
            raise self._save_error
        names = find_placeholders([target.base_url, target.path, target.body, target.headers])
        if not (target.setup or self._cookies or saved.keys() & names):
            raise CallError(
                Cause.REJECTED,
                "Nothing links it to the next request: there is no cookie, and no session id is sent.",
                'Send "{{uuid}}" or a value from `save` as the id. If the app takes the whole conversation '
                'in one request, put "{{turns}}" in `body`.',
            )


def _merge_samples(earlier_samples: Sequence[Sample], last: Sample) -> Sample:
    """Return `last` with the tool calls and the cost of the whole conversation."""
    samples = [*earlier_samples, last]
    costs = [sample.cost_usd for sample in samples if sample.cost_usd is not None]
    return replace(
        last,
        # Earlier calls would keep an empty answer from counting as empty.
        tool_calls=() if is_empty(last) else tuple(call for sample in samples for call in sample.tool_calls),
        cost_usd=sum(costs) if costs else None,
        leaked_reasoning=any(sample.leaked_reasoning for sample in samples),
        unfound_paths=tuple(
            key for key in last.unfound_paths if all(key in sample.unfound_paths for sample in samples)
        ),
    )
