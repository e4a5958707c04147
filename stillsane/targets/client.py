"""The interface between the sampler and a target."""

import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Protocol

from stillsane.config.schema.probe import Probe
from stillsane.core.errors import CallError
from stillsane.core.sample import Sample


@dataclass
class Stopwatch:
    start_time: float = field(default_factory=lambda: time.monotonic())
    has_bytes: bool = False
    first_token_s: float | None = None
    # Of the last response, for pacing by rate-limit headers.
    response_headers: Mapping[str, str] = field(default_factory=dict)
    # For a timeout's error: the request in flight, or a builder that reports the job's last status.
    pending_request: str | None = None
    build_timeout_error: Callable[[], CallError] | None = None

    def restart(self) -> None:
        """Exclude the login, `setup` and earlier turns from the latency. The timeout still includes them."""
        self.start_time, self.pending_request = time.monotonic(), None

    @property
    def elapsed_s(self) -> float:
        return round(time.monotonic() - self.start_time, 4)

    def mark_bytes(self, *, has_token: bool) -> None:
        self.has_bytes = True
        if has_token and self.first_token_s is None:
            self.first_token_s = self.elapsed_s


# Raises CallError.
type FetchSample = Callable[[Stopwatch], Awaitable[Sample]]


class TargetClient(Protocol):
    # The initial and the maximum concurrency.
    concurrency: tuple[int, int]
    # For looking up prices. None where the provider is unknown.
    base_url: str | None

    def open_session(self, probe: Probe, notes: list[str]) -> AbstractAsyncContextManager[FetchSample]:
        """Start one attempt. Exiting runs teardown outside the timeout, and appends failures to `notes`."""

    async def close(self) -> None: ...
