"""Commits new baselines through the API, so that the checkout needs neither git nor credentials."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from io import BytesIO
from itertools import accumulate
from time import sleep
from typing import TYPE_CHECKING
from urllib.parse import quote

from pydantic import BaseModel

from stillsane.commands.baseline import BaselineOptions, BaselineResult
from stillsane.config.project import ProbeTarget, Project
from stillsane.config.request import build_request_snapshot
from stillsane.core.errors import StillsaneError
from stillsane.core.hashing import compute_digest
from stillsane.core.report import Report
from stillsane.github.cache import Cache, CacheError
from stillsane.github.client import DELIVERY_RETRY, WRITE_CONTENTS, GitHubApiError, GitHubClient, is_timeout
from stillsane.github.context import ActionContext
from stillsane.store.baselines import open_baseline_store
from stillsane.store.layout import BASELINES

if TYPE_CHECKING:
    from github.GitRef import GitRef
    from github.GitTree import GitTree
    from github.PullRequest import PullRequest
    from github.Repository import Repository

EARLIER_CAPTURES = "This branch also holds earlier captures. This description's edit history compares those."
UNREVIEWED = " The branch also holds earlier captures. If you do not want them, delete it and run this again."
# Matrix jobs commit concurrently. All but one must rebuild their commit on the new head.
MAX_CONFLICT_RETRIES = 8
# One blob per file would exceed the limit of 80 writes a minute, so contents are inlined in trees.
FILES_PER_TREE = 100
BYTES_PER_TREE = 1_000_000
# GitHub's recommended pause between consecutive writes.
WRITE_PAUSE_S = 1.0
REUSED_NOTE = "These answers are from an earlier run that could not deliver them. This run made no call."


class BaselineDelivery:
    """Constructed before any model call, so that a missing permission or branch costs nothing."""

    def __init__(self, action: ActionContext) -> None:
        if action.event.branch is None:
            raise StillsaneError(
                f"Committing a baseline needs a branch, and this run is on `{action.event.ref}`.",
                "Start it with `workflow_dispatch` on a branch, or set `deliver: none`.",
            )
        self._action, self._api, self._base = action, action.api, action.event.branch
        self._branch = f"stillsane/baseline-{compute_digest((action.series.id, self._base))}"
        self._title = f"Update the stillsane baseline{action.series.suffix}"
        self._api.retry_policy = DELIVERY_RETRY
        verify_write_access(self._api)
        self._base_sha = action.event.commit or self._get_base_ref().object.sha

    def deliver(self, files: Mapping[str, str], description: str) -> str:
        """Return the outcome and the user's next step, in Markdown."""
        if self._action.inputs.deliver == "commit":
            try:
                return (
                    f"Committed as {self._action.event.repository_url}/commit/{self._commit_to_base(files)}"
                )
            except GitHubApiError as error:
                self._action.runner.warn(f"{error.problem} The baseline goes to a pull request instead.")
        is_appended = self._commit_to_branch(files)
        try:
            url = self._open_pull_request(
                f"{description}\n{EARLIER_CAPTURES}" if is_appended else description
            )
        except GitHubApiError as error:
            link = (
                f"{self._action.event.repository_url}/compare/{quote(self._base)}...{self._branch}?expand=1"
            )
            self._action.runner.warn(
                f"{error.problem} The baseline is safe on a branch: open its pull request at {link} . "
                "Next time it opens by itself if the job has `pull-requests: write`, and Settings > Actions "
                "allows GitHub Actions to create pull requests."
            )
            step = f"[Open the pull request]({link}) and merge it."
            return step + UNREVIEWED * is_appended
        self._action.runner.set_output("pull-request-url", url)
        self._action.runner.annotate("notice", f"The new baseline is in {url}")
        return f"Review and merge [the pull request]({url})."

    def _get_base_ref(self) -> GitRef:
        task = f"read the branch {self._base}"
        return self._api.call(
            task, WRITE_CONTENTS, lambda repository: repository.get_git_ref(f"heads/{self._base}")
        )

    def _commit_to_base(self, files: Mapping[str, str], retries_left: int = MAX_CONFLICT_RETRIES) -> str:
        ref = self._get_base_ref()
        parent_sha = ref.object.sha
        sha = commit_files(self._api, parent_sha, files, self._title)
        try:
            self._api.call(f"commit to {self._base}", WRITE_CONTENTS, lambda _: ref.edit(sha))
        except GitHubApiError:
            # A concurrent push and a ruleset violation have the same status. Only the push changes the head.
            if not retries_left or self._get_base_ref().object.sha == parent_sha:
                raise
            return self._commit_to_base(files, retries_left - 1)
        return sha

    def _commit_to_branch(self, files: Mapping[str, str]) -> bool:
        """Append to the branch if it awaits review, and return True. Otherwise reset it to the base."""
        task = "push the baseline's branch"
        ref = self._api.call(task, WRITE_CONTENTS, lambda repository: find_branch(repository, self._branch))
        pending = ref.object.sha if ref and self._is_awaiting_review(ref.object.sha) else None
        sha = commit_files(self._api, pending or self._base_sha, files, self._title)
        if ref:
            try:
                self._api.call(task, WRITE_CONTENTS, lambda _: ref.edit(sha, force=pending is None))
                return pending is not None
            except GitHubApiError:
                # Rulesets often forbid forced pushes, or all pushes, and still allow a new branch.
                self._branch += f"-{sha[:7]}"

        def create(repository: Repository) -> GitRef:
            existing = find_branch(repository, self._branch)
            if existing and existing.object.sha == sha:
                return existing
            return repository.create_git_ref(f"refs/heads/{self._branch}", sha)

        self._api.call(task, WRITE_CONTENTS, create)
        return pending is not None

    def _is_awaiting_review(self, sha: str) -> bool:
        """False if the pull request for `sha` was merged or closed, or has a merge conflict."""

        def is_closed_or_conflicted(repository: Repository) -> bool:
            pulls = (pull for pull in self._list_pulls(repository, "all") if pull.head.sha == sha)
            return any(pull.state != "open" or pull.mergeable is False for pull in pulls)

        try:
            return not self._api.call("list pull requests", "pull-requests: write", is_closed_or_conflicted)
        except GitHubApiError:
            return True

    def _open_pull_request(self, description: str) -> str:
        def create_or_update(repository: Repository) -> str:
            if pull := next(iter(self._list_pulls(repository, "open")), None):
                pull.edit(body=description)
            else:
                pull = repository.create_pull(self._base, self._branch, title=self._title, body=description)
            return pull.html_url

        return self._api.call("open the pull request", "pull-requests: write", create_or_update)

    def _list_pulls(self, repository: Repository, state: str) -> list[PullRequest]:
        owner = self._action.event.repository.partition("/")[0]
        return list(repository.get_pulls(state=state, head=f"{owner}:{self._branch}"))


def find_branch(repository: Repository, branch: str) -> GitRef | None:
    from github import UnknownObjectException

    try:
        return repository.get_git_ref(f"heads/{branch}")
    except UnknownObjectException:
        return None


def verify_write_access(api: GitHubClient) -> None:
    """The API does not expose a token's permissions, so create a dangling tree as a test write."""
    api.call("write to the repository", WRITE_CONTENTS, _TreeBuilder({"stillsane": "\n"}, None).send)


def commit_files(api: GitHubClient, parent_sha: str, files: Mapping[str, str], message: str) -> str:
    """Return the new commit's SHA, or `parent_sha` if `files` change nothing."""
    task = "commit the baseline"
    parent = api.call(task, WRITE_CONTENTS, lambda repository: repository.get_git_commit(parent_sha))
    builder = _TreeBuilder(files, parent.tree)
    tree = api.call(task, WRITE_CONTENTS, builder.send)
    while builder.unsent:
        sleep(WRITE_PAUSE_S)
        tree = api.call(task, WRITE_CONTENTS, builder.send)
    if tree.sha == parent.tree.sha:
        return parent_sha
    return api.call(
        task, WRITE_CONTENTS, lambda repository: repository.create_git_commit(message, tree, [parent]).sha
    )


class _TreeBuilder:
    def __init__(self, files: Mapping[str, str], base: GitTree | None) -> None:
        self.unsent = list(files)
        self._files, self._tree, self._batch_size = files, base, FILES_PER_TREE

    def send(self, repository: Repository) -> GitTree:
        """Add the next batch of files to the tree. A timeout halves the batch size."""
        from github import InputGitTreeElement
        from github.GithubObject import NotSet

        sizes = accumulate(
            len(json.dumps([path, self._files[path]])) for path in self.unsent[: self._batch_size]
        )
        batch = self.unsent[: max(sum(size <= BYTES_PER_TREE for size in sizes), 1)]
        entries = [InputGitTreeElement(path, "100644", "blob", content=self._files[path]) for path in batch]
        try:
            self._tree = repository.create_git_tree(entries, base_tree=self._tree or NotSet)
        except Exception as error:
            if is_timeout(error):
                self._batch_size = max(len(batch) // 2, 1)
            raise
        del self.unsent[: len(batch)]
        return self._tree


class _PendingBaseline(BaseModel):
    report: Report
    # Keyed by path relative to the baselines directory.
    files: dict[str, str]


class PendingBaselineCache:
    """Caches a baseline that could not be committed, for the next run with the same requests and options."""

    def __init__(
        self, action: ActionContext, project: Project, pairs: Sequence[ProbeTarget], options: BaselineOptions
    ) -> None:
        store = open_baseline_store(project)
        requests = [
            (
                pair.key,
                build_request_snapshot(pair),
                pair.probe.baseline_samples,
                store.list_versions(*pair.key),
            )
            for pair in pairs
        ]
        settings = [options.targets, options.extend, options.accept_failing_checks, options.model_only]
        capture_digest = compute_digest([requests, settings, project.config.redact])
        self._prefix = f"stillsane-baseline-{action.series.id}-{capture_digest}-"
        self._cache, self._directory = Cache(action.environ), (project.state_dir / BASELINES).resolve()

    def restore(self) -> BaselineResult | None:
        try:
            if not self._cache.restore(self._prefix, content := BytesIO()):
                return None
            pending = _PendingBaseline.model_validate_json(content.getvalue())
        except CacheError, OSError, ValueError:
            return None
        files = {(self._directory / name).resolve(): text for name, text in pending.files.items()}
        if not all(path.is_relative_to(self._directory) for path in files):
            return None
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8", newline="\n")
        pending.report.notes = list(dict.fromkeys([REUSED_NOTE, *pending.report.notes]))
        return BaselineResult(pending.report, list(files))

    def save(self, captured: BaselineResult) -> bool:
        """Return False if the cache write failed."""
        files = {
            path.resolve().relative_to(self._directory).as_posix(): path.read_text(encoding="utf-8")
            for path in captured.written_paths
        }
        return self._save(_PendingBaseline(report=captured.report, files=files).model_dump_json())

    def clear(self) -> None:
        """A cache entry cannot be deleted, so shadow it with an empty one."""
        self._save("")

    def _save(self, text: str) -> bool:
        with suppress(CacheError, OSError):
            self._cache.save(self._prefix, BytesIO(text.encode()))
            return True
        return False
