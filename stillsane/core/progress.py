"""The progress callback and log forwarding from a command to the CLI or the Action."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Called with the completed and the total step counts. The total grows when a command finds more work.
type Progress = Callable[[int, int], None]


@contextmanager
def forward_log_messages(write: Callable[[str], None]) -> Iterator[None]:
    """Pass the package's log messages, such as a pause for a rate limit, to `write`."""

    class ForwardingHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            write(record.getMessage())

    logger, handler = logging.getLogger("stillsane"), ForwardingHandler()
    previous_level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
