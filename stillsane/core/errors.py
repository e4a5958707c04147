"""User-facing errors and the exit codes."""

from enum import Enum, auto

EXIT_PASS = 0
EXIT_DRIFT = 1
EXIT_WARN = 2
EXIT_ERROR = 3

# Large, because a quote is truncated for display only after it has been redacted.
MAX_QUOTE_CHARS = 20_000


class StillsaneError(Exception):
    """An error that the user can fix. It is shown without a traceback, and exits with `EXIT_ERROR`.

    Every error with a problem and a fix derives from it. A report holds one as a `Problem`.
    """

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem} {fix}")
        self.problem = problem
        self.fix = fix


def to_stillsane_error(error: Exception) -> StillsaneError:
    if isinstance(error, StillsaneError):
        return error
    if isinstance(error, OSError) and error.strerror:
        location = f"{error.filename}: " if error.filename else ""
        return StillsaneError(
            f"{location}{error.strerror}.", "Check the path, its permissions and the free space on the disk."
        )
    return StillsaneError(
        f"Internal error: {type(error).__name__}: {error}",
        "This is a bug in stillsane. Set STILLSANE_TRACEBACK=1 for details to report.",
    )


class Cause(Enum):
    """Why a call to a target returned no answer."""

    UNREACHABLE = auto()
    TIMEOUT = auto()
    THROTTLED = auto()
    TRANSIENT = auto()
    # The response was truncated.
    INCOMPLETE = auto()
    CACHED = auto()
    # The same request would fail in the same way.
    REJECTED = auto()
    # Every request to this target would fail in the same way.
    DENIED = auto()
    # The provider's daily quota or credit is exhausted.
    QUOTA = auto()
    # The call was never made, because it would have exceeded `--max-calls` or `--max-cost`.
    BUDGET = auto()

    @property
    def retryable(self) -> bool:
        return self not in (Cause.REJECTED, Cause.DENIED, Cause.QUOTA, Cause.BUDGET)


class CallError(StillsaneError):
    def __init__(
        self,
        cause: Cause,
        problem: str,
        fix: str,
        *,
        quote: str | None = None,
        wait_s: float | None = None,
        status: int | None = None,
    ) -> None:
        super().__init__(problem, fix)
        self.cause = cause
        self.quote = quote[:MAX_QUOTE_CHARS] if quote else None
        self.wait_s = wait_s
        # The HTTP status, or the equivalent status of an error in the response body.
        self.status = status


def build_truncation_error(quote: str | None = None) -> CallError:
    return CallError(
        Cause.INCOMPLETE,
        "The response was truncated before the end of the answer.",
        "Look for a crash in the server's log, or a proxy that closes long responses.",
        quote=quote,
    )


def build_size_error(limit: str) -> CallError:
    return CallError(
        Cause.REJECTED,
        f"The response is larger than the limit of {limit}.",
        "Check the target's `base_url`, or ask for a shorter answer.",
    )


def build_format_error(description: str, quote: str) -> CallError:
    return CallError(
        Cause.TRANSIENT,
        f"The response {description}.",
        "Check that the target's `type` and `base_url` match the API.",
        quote=quote,
    )
