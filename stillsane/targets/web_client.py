"""Calls a target over HTTP."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from stillsane.config.schema.fields import is_http_url
from stillsane.config.schema.probe import Probe
from stillsane.config.schema.target import HttpTarget, ModelTarget
from stillsane.config.secrets import Secrets
from stillsane.core.errors import CallError, Cause, StillsaneError
from stillsane.http.client import BufferedResponse
from stillsane.targets.base import create_model_api
from stillsane.targets.client import FetchSample
from stillsane.targets.session import Endpoint, Session
from stillsane.targets.templates import Placeholders


class WebClient:
    def __init__(self, target: ModelTarget | HttpTarget, secrets: Secrets) -> None:
        base_url = secrets.expand_variables(target.base_url or "")
        if base_url and not is_http_url(base_url):
            raise StillsaneError(
                f"The `base_url` of target `{target.name}` does not expand to an HTTP URL.",
                "It must look like https://host/path.",
            )
        # A model API states its rate limits and is built for load. An app may be one small server.
        self.concurrency = (8, 64 if isinstance(target, ModelTarget) else 32)
        self._target = target
        self._secrets = secrets
        self._api = create_model_api(target, base_url, secrets) if isinstance(target, ModelTarget) else None
        self.base_url = self._api.base_url if self._api else None
        self._endpoint = Endpoint(target, self.base_url or base_url, self._api, secrets)
        self._teardown_tasks: set[asyncio.Task[list[str]]] = set()

    @asynccontextmanager
    async def open_session(self, probe: Probe, notes: list[str]) -> AsyncIterator[FetchSample]:
        session = self._create_session(probe, notes)
        try:
            yield session.fetch_sample
        finally:
            if session.needs_teardown:
                # A separate task, which `close` awaits if the run is cancelled meanwhile.
                self._teardown_tasks.add(teardown := asyncio.create_task(session.run_teardown()))
                teardown.add_done_callback(self._teardown_tasks.discard)
                notes += await asyncio.shield(teardown)

    async def fetch_response(self, probe: Probe) -> BufferedResponse:
        """Send the main request once, and return its response unparsed, whatever the status."""
        try:
            async with asyncio.timeout(self._target.timeout_s):
                return await self._create_session(probe, []).fetch_response()
        except TimeoutError:
            problem = f"The call timed out: no complete response within {self._target.timeout_s:g} s."
            raise CallError(Cause.TIMEOUT, problem, "Find out why the server is slow.") from None

    async def close(self) -> None:
        await asyncio.gather(*self._teardown_tasks)
        await self._endpoint.client.close()

    def _create_session(self, probe: Probe, notes: list[str]) -> Session:
        target, get_variable = self._target, self._secrets.get_required
        if isinstance(target, HttpTarget):
            # Imported late, since a model API needs none of the readers for apps.
            from stillsane.targets.app.adapter import HttpApp
            from stillsane.targets.app.session import AppSession, ConversationSession

            app = HttpApp(target, probe, get_variable)
            if probe.turns and target.sends_turns_separately:
                return ConversationSession(app, self._endpoint, notes)
            return AppSession(app, self._endpoint)
        assert self._api
        return Session(target, self._endpoint, self._api, Placeholders(probe, get_variable))
