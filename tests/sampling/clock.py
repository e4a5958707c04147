"""Simulated time for calls over real HTTP, independent of the HTTP client and of the machine's load.

The provider is served inside the event loop of the code under test, so an idle loop means that both sides
wait for a timer, and the clock can jump to it. Blocking clients and endless response bodies are unsupported.
"""

import asyncio
import io
import re
import selectors
import time
from contextlib import suppress
from types import SimpleNamespace

# Real time for the kernel to deliver loopback traffic before the clock jumps.
LOOPBACK_DELAY_S = 0.001
CONTENT_LENGTH = re.compile(rb"(?i)\r\ncontent-length: *(\d+)")


def simulate_time(monkeypatch, provider):
    """Return the clock. Its `now` is the value of `time.monotonic()`, which a test may advance."""
    clock = SimpleNamespace(now=1000.0)
    response_delays_s = []

    class JumpingSelector(selectors.DefaultSelector):
        def select(self, timeout=None):
            if not timeout:
                return super().select(timeout)
            if not (events := super().select(LOOPBACK_DELAY_S)):
                clock.now += timeout
            return events

    class SimulatedLoop(asyncio.SelectorEventLoop):
        def __init__(self):
            super().__init__(JumpingSelector())
            self.server = self.run_until_complete(asyncio.start_server(serve, sock=provider.socket.dup()))

        def run_in_executor(self, executor, function, *arguments):
            """Run `function` in this thread, since the clock would jump while another thread worked."""

            async def call():
                return function(*arguments)

            return self.create_task(call())

        def close(self):
            self.server.close()
            super().close()

    async def serve(reader, writer):
        with suppress(ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError):
            while await serve_request(reader, writer):
                pass
        writer.close()

    async def serve_request(reader, writer):
        """Return True if the connection stays open."""
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(match[1]) if (match := CONTENT_LENGTH.search(head)) else 0)
        handler = object.__new__(provider.RequestHandlerClass)
        handler.server, handler.rfile, handler.wfile = provider, io.BytesIO(head + body), io.BytesIO()
        response_delays_s.clear()
        handler.handle_one_request()
        provider.in_flight += 1
        try:
            # The read returns early only if the client disconnects.
            await asyncio.wait_for(reader.read(1), sum(response_delays_s))
        except TimeoutError:
            writer.write(handler.wfile.getvalue())
            return not handler.close_connection
        finally:
            provider.in_flight -= 1
        return False

    provider.shutdown()
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    monkeypatch.setattr(asyncio.events, "new_event_loop", SimulatedLoop)
    provider_time = SimpleNamespace(monotonic=time.monotonic, sleep=response_delays_s.append)
    monkeypatch.setattr("tests.fakes.provider.time", provider_time)
    return clock
