"""A client for GitHub's REST API. PyGithub takes 0.5 s to import, so it is imported on first use."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from time import time
from typing import TYPE_CHECKING, NamedTuple

from stillsane.core.errors import StillsaneError
from stillsane.http.retry import RetryableError, call_with_retries, parse_retry_after

if TYPE_CHECKING:
    from github import Github, GithubException
    from github.Issue import Issue
    from github.IssueComment import IssueComment
    from github.Repository import Repository


# GitHub refuses a body of more than 65,536 characters.
MAX_BODY_BYTES = 65_000
DEFAULT_AUTHOR = "github-actions[bot]"
# GitHub's documented wait for a rate limit response without `Retry-After`.
RATE_LIMIT_WAIT_S = 60
WRITE_CONTENTS = "contents: write"
TRY_LATER = "The next run tries again."
RULESET_FIX = (
    "Check the repository's rulesets and branch protection. Exclude the branches `stillsane/*`, or set "
    "`github-token` to the token of an App on the bypass list. The default token cannot be put on that list."
)


class RetryPolicy(NamedTuple):
    delays_s: tuple[float, ...]
    max_wait_s: float


# A failed alert is sent again on the next run. A baseline cost money, so delivery retries for longer.
DEFAULT_RETRY = RetryPolicy(delays_s=(1, 2, 4), max_wait_s=65)
DELIVERY_RETRY = RetryPolicy(delays_s=(1, 2, 4, 8, 16, 32, 64), max_wait_s=900)


class GitHubApiError(StillsaneError):
    def __init__(self, problem: str, fix: str, status: int | None = None) -> None:
        super().__init__(problem, fix)
        self.status = status


class GitHubClient:
    def __init__(self, base_url: str, repository: str, token: str) -> None:
        self._base_url, self._name, self._token = base_url, repository, token
        self.retry_policy = DEFAULT_RETRY

    def call[Result](self, task: str, permission: str, request: Callable[[Repository], Result]) -> Result:
        """Run `request`, retrying transient errors with backoff. Every failure raises `GitHubApiError`.

        A failed request may still have taken effect, so `request` must be idempotent.
        """
        if not (self._base_url and self._name and self._token):
            raise GitHubApiError(
                f"Could not {task}: the token, API URL or repository is not set.",
                "Set `github-token`, GITHUB_API_URL and GITHUB_REPOSITORY.",
            )

        def run_request() -> Result:
            try:
                return request(self._repository)
            except Exception as error:
                raise _classify_error(error, task, permission) from None

        return call_with_retries(
            run_request, self.retry_policy.delays_s, max_wait_s=self.retry_policy.max_wait_s
        )

    @cached_property
    def _client(self) -> Github:
        from github import Auth, Github

        # PyGithub's own retries repeat POST requests, which would create duplicate issues.
        return Github(
            base_url=self._base_url.rstrip("/"),
            auth=Auth.Token(self._token),
            retry=None,
            per_page=100,
            seconds_between_requests=None,
            seconds_between_writes=None,
        )

    @cached_property
    def _repository(self) -> Repository:
        return self._client.get_repo(self._name)

    @cached_property
    def login(self) -> str:
        """The token's login. REST returns it only for a user token; an App token needs GraphQL."""
        from github import GithubException

        try:
            return self._client.get_user().login
        except GithubException as error:
            if error.status != 403 or _get_retry_wait_s(error) is not None:
                raise
        with suppress(GithubException, KeyError, TypeError):
            _, response = self._client.requester.graphql_query("query { viewer { login } }", {})
            return f"{response['data']['viewer']['login'].removesuffix('[bot]')}[bot]"
        return DEFAULT_AUTHOR

    def is_own_post(self, post: Issue | IssueComment) -> bool:
        """Any bot author matches, so that the open issue is still found after the token changes."""
        return post.user.type == "Bot" or post.user.login == self.login

    def find_own_post[Post: (Issue, IssueComment)](self, posts: Iterable[Post], marker: str) -> Post | None:
        """Anyone can post a marker, so the author is checked too."""
        return next(
            (post for post in posts if marker in (post.body or "").splitlines() and self.is_own_post(post)),
            None,
        )


def is_timeout(error: Exception) -> bool:
    """GitHub times out after 10 s with a 5xx or, for a tree, a 422 that only its message identifies."""
    from github import GithubException
    from requests import RequestException

    if isinstance(error, GithubException):
        return error.status >= 500 or "timed out" in _extract_message(error)
    return isinstance(error, RequestException)


def _classify_error(error: Exception, task: str, permission: str) -> GitHubApiError | RetryableError:
    from github import GithubException

    if not isinstance(error, GithubException):
        outcome = "did not answer" if is_timeout(error) else "sent an unexpected response"
        api_error = GitHubApiError(f"Could not {task}: GitHub {outcome} ({type(error).__name__}).", TRY_LATER)
        return RetryableError(api_error) if is_timeout(error) else api_error
    wait_s, message = _get_retry_wait_s(error), _extract_message(error)
    if wait_s is None and error.status == 410:
        fix = "Turn on issues for the repository, or set `issue: false`."
    elif wait_s is None and error.status in (401, 403, 404):
        fix = f"Give the job `{permission}`."
    elif wait_s is None and error.status in (409, 422) and permission == WRITE_CONTENTS:
        # The message varies, and can be as vague as "Reference update failed".
        fix = RULESET_FIX
    else:
        fix = TRY_LATER
    problem = f"Could not {task}: GitHub answered {error.status} {message}".rstrip(". ") + "."
    api_error = GitHubApiError(problem, fix, error.status)
    return api_error if wait_s is None else RetryableError(api_error, wait_s)


def _get_retry_wait_s(error: GithubException) -> float | None:
    """Return the minimum wait before a retry, or None if the error is not retryable."""
    headers = {name.lower(): str(value) for name, value in (error.headers or {}).items()}
    if error.status not in (403, 429):
        return 0 if is_timeout(error) else None
    if (wait_s := parse_retry_after(headers)) is not None:
        return wait_s
    if headers.get("x-ratelimit-remaining") == "0" and headers.get("x-ratelimit-reset", "").isdigit():
        return int(headers["x-ratelimit-reset"]) + 1 - time()
    # A secondary rate limit can be a 403 with neither header, which only its message identifies.
    is_limited = error.status == 429 or "rate limit" in _extract_message(error).lower()
    return RATE_LIMIT_WAIT_S if is_limited else None


def _extract_message(error: GithubException) -> str:
    """Join `message` and `errors`, where a ruleset violation names its rule."""
    data = error.data if isinstance(error.data, dict) else {}
    details = [
        detail.get("message") if isinstance(detail, dict) else detail for detail in data.get("errors") or ()
    ]
    return " ".join(" ".join(map(str, filter(None, [data.get("message"), *details]))).split())
