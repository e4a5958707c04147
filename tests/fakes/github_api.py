"""As much of GitHub's REST API as the Action uses, with its permissions and limits."""

from fnmatch import fnmatch
from urllib.parse import urlencode

from tests.fakes.github_git import BareRepository
from tests.fakes.github_server import HttpError, LoopbackServer

REPOSITORY = "acme/shop"
TOKEN = "ghs_workflow_token"
BOT = {"login": "github-actions[bot]", "type": "Bot"}
FORBIDDEN = {"message": "Resource not accessible by integration"}


def build_user(login):
    return {"login": login, "type": "User"}


class FakeGitHub(LoopbackServer):
    def __init__(self, directory):
        super().__init__()
        self.repository = BareRepository(directory)
        self.api = f"{self.url}/repos/{REPOSITORY}"
        self.private = True
        self.author = BOT
        self.writable = {"contents", "issues", "pull-requests"}
        self.allows_pull_requests = True
        self.readable = {"actions", "issues"}
        # Branch patterns whose rules restrict updates, block force pushes, or restrict creation.
        self.protected, self.unforceable, self.uncreatable = set(), set(), set()
        # A tree of more files times out.
        self.max_tree_files = float("inf")
        self.runs = []
        self.labels = set()
        # Issues and pull requests share their numbers, and the listing of issues.
        self.items = []
        self.comments = []

        self.add_route("GET", "/user", self._get_user)
        self.add_route(
            "POST", "/graphql", lambda _: (200, {"data": {"viewer": {"login": self.author["login"]}}})
        )
        for method, path, permission, handler in [
            ("GET", "", None, self._get_repository),
            ("POST", "/labels", "issues", self._create_label),
            ("GET", "/issues", None, self._list_issues),
            ("POST", "/issues", "issues", self._create_issue),
            ("GET", r"/(?:issues|pulls)/(\d+)", None, lambda _, number: (200, self.get_item(number))),
            ("PATCH", r"/issues/(\d+)", "issues", self._update_item),
            ("GET", r"/issues/(\d+)/comments", None, self._list_comments),
            ("POST", r"/issues/(\d+)/comments", None, self._create_comment),
            ("PATCH", r"/issues/comments/(\d+)", "pull-requests", self._update_comment),
            ("GET", "/pulls", None, self._list_pulls),
            ("POST", "/pulls", "pull-requests", self._create_pull),
            ("PATCH", r"/pulls/(\d+)", "pull-requests", self._update_item),
            ("GET", "/git/ref/heads/(.+)", None, lambda _, branch: (200, self._get_ref(branch))),
            ("POST", "/git/refs", "contents", self._create_ref),
            ("PATCH", "/git/refs/heads/(.+)", "contents", self._move_ref),
            ("GET", "/git/commits/(.+)", None, lambda _, sha: (200, self._get_commit(sha))),
            ("POST", "/git/commits", "contents", self._create_commit),
            ("GET", r"/compare/(\w+)\.\.\.(\w+)", None, self._compare),
            ("GET", "/actions/workflows/([^/]+)", None, self._get_workflow),
            ("GET", "/actions/workflows/([^/]+)/runs", None, self._list_runs),
            ("POST", "/git/trees", "contents", self._create_tree),
        ]:
            self.add_route(method, f"/repos/{REPOSITORY}{path}", self._require_token(permission, handler))

    @property
    def issues(self):
        return [item for item in self.items if "pull_request" not in item]

    @property
    def pulls(self):
        return [item for item in self.items if "pull_request" in item]

    def get_item(self, number):
        return self.items[int(number) - 1]

    def list_comments(self, item):
        return [comment["body"] for comment in self.comments if comment["issue_url"] == item["issue_url"]]

    def add_issue(self, title, body, user, labels=()):
        number = len(self.items) + 1
        url = f"{self.api}/issues/{number}"
        self.items.append(
            {
                "number": number,
                "url": url,
                "issue_url": url,
                "html_url": f"https://github.com/{REPOSITORY}/issues/{number}",
                "state": "open",
                "title": title,
                "body": body,
                "user": user,
                "labels": [{"name": name} for name in labels],
            }
        )
        return self.items[-1]

    def add_pull(self, head, base="main", title="A change", body="", user=None):
        pull = self.add_issue(title, body, user or build_user("author"))
        pull.update(
            url=f"{self.api}/pulls/{pull['number']}",
            html_url=f"https://github.com/{REPOSITORY}/pull/{pull['number']}",
            pull_request={"url": f"{self.api}/pulls/{pull['number']}"},
            head={"ref": head, "sha": self.repository.get_head(head)},
            base={"ref": base},
            mergeable=True,
        )
        return pull

    def add_comment(self, item, body, user):
        url = f"{self.api}/issues/comments/{len(self.comments) + 1}"
        self.comments.append({"url": url, "issue_url": item["issue_url"], "body": body, "user": user})
        return self.comments[-1]

    def merge(self, pull):
        self.repository.merge(pull["head"]["ref"], into=pull["base"]["ref"])
        pull["state"] = "closed"

    def _require_token(self, permission, handler):
        def handle(request, *groups):
            if request.headers.get("Authorization", "").split()[-1:] != [TOKEN]:
                raise HttpError(401, {"message": "Bad credentials"})
            self._require(permission)
            if len((request.json or {}).get("body", "")) > 65_536:
                raise HttpError(422, {"message": "Validation Failed: body is too long"})
            return handler(request, *groups)

        return handle

    def _require(self, permission):
        if permission and permission not in self.writable:
            raise HttpError(403, FORBIDDEN)

    def _require_reading(self, permission):
        if permission not in self.readable:
            raise HttpError(403, FORBIDDEN)

    def _check_rule(self, patterns, branch, rule):
        if any(fnmatch(branch, pattern) for pattern in patterns):
            raise HttpError(422, {"message": f"Repository rule violations found\n\n{rule}\n\n"})

    def _get_workflow(self, _, file):
        self._require_reading("actions")
        return 200, {"url": f"{self.api}/actions/workflows/{file}", "path": f".github/workflows/{file}"}

    def _list_runs(self, request, file):
        expected = (f".github/workflows/{file}", request.query["event"])
        status, runs, *link = self._get_page(
            request, [r for r in self.runs[::-1] if (r["path"], r["event"]) == expected]
        )
        return status, {"total_count": len(runs), "workflow_runs": runs}, *link

    def _compare(self, _, base, head):
        names = self.repository.run_git("diff", "--name-only", f"{base}...{head}").splitlines()
        return 200, {"commits": [], "files": [{"filename": name} for name in names[:300]]}

    def _get_page(self, request, items):
        size, page = int(request.query.get("per_page", 30)), int(request.query.get("page", 1))
        next_url = f"{self.url}{request.path}?{urlencode({**request.query, 'page': page + 1})}"
        link = [("Link", f'<{next_url}>; rel="next"')] if page * size < len(items) else []
        return 200, items[(page - 1) * size : page * size], *link

    def _get_user(self, _):
        return (403, FORBIDDEN) if self.author["type"] == "Bot" else (200, self.author)

    def _get_repository(self, _):
        return 200, {
            "url": self.api,
            "full_name": REPOSITORY,
            "private": self.private,
            "default_branch": "main",
        }

    def _create_label(self, request):
        if request.json["name"] in self.labels:
            raise HttpError(422, {"message": "Validation Failed", "errors": [{"code": "already_exists"}]})
        self.labels.add(request.json["name"])
        return 201, request.json

    def _list_issues(self, request):
        self._require_reading("issues")
        query = request.query
        items = [
            item
            for item in reversed(self.items)
            if query.get("state", "open") in ("all", item["state"])
            and query.get("creator") in (None, item["user"]["login"])
            and ("labels" not in query or {"name": query["labels"]} in item["labels"])
        ]
        return self._get_page(request, items)

    def _create_issue(self, request):
        labels = self.labels.intersection(request.json.get("labels", ()))
        return 201, self.add_issue(request.json["title"], request.json["body"], self.author, labels)

    def _update_item(self, request, number):
        self.get_item(number).update(request.json)
        return 200, self.get_item(number)

    def _list_comments(self, request, number):
        url = self.get_item(number)["issue_url"]
        return self._get_page(request, [comment for comment in self.comments if comment["issue_url"] == url])

    def _create_comment(self, request, number):
        self._require("pull-requests" if "pull_request" in self.get_item(number) else "issues")
        return 201, self.add_comment(self.get_item(number), request.json["body"], self.author)

    def _update_comment(self, request, number):
        self.comments[int(number) - 1].update(request.json)
        return 200, self.comments[int(number) - 1]

    def _list_pulls(self, request):
        owner = REPOSITORY.split("/")[0]
        items = [
            pull
            for pull in reversed(self.pulls)
            if request.query.get("state", "open") in ("all", pull["state"])
            and request.query["head"] == f"{owner}:{pull['head']['ref']}"
        ]
        return self._get_page(request, items)

    def _create_pull(self, request):
        if not self.allows_pull_requests:
            raise HttpError(
                403, {"message": "GitHub Actions is not permitted to create or approve pull requests."}
            )
        if any(p["state"] == "open" and p["head"]["ref"] == request.json["head"] for p in self.pulls):
            raise HttpError(422, {"message": "Validation Failed: a pull request already exists"})
        return 201, self.add_pull(**request.json, user=self.author)

    def _get_ref(self, branch):
        if not (sha := self.repository.get_head(branch)):
            raise HttpError(404, {"message": "Not Found"})
        url = f"{self.api}/git/refs/heads/{branch}"
        return {"ref": f"refs/heads/{branch}", "url": url, "object": {"type": "commit", "sha": sha}}

    def _create_ref(self, request):
        branch = request.json["ref"].removeprefix("refs/heads/")
        if self.repository.get_head(branch):
            raise HttpError(422, {"message": "Reference already exists"})
        self._check_rule(self.uncreatable, branch, "Cannot create ref due to creations being restricted.")
        self.repository.move(branch, request.json["sha"])
        return 201, self._get_ref(branch)

    def _move_ref(self, request, branch):
        sha, head = request.json["sha"], self._get_ref(branch)["object"]["sha"]
        self._check_rule(self.protected, branch, "Changes must be made through a pull request.")
        if self.repository.run_git("merge-base", head, sha) != head:
            if not request.json.get("force"):
                raise HttpError(422, {"message": "Update is not a fast forward"})
            self._check_rule(self.unforceable, branch, "Cannot force-push to this branch")
        self.repository.move(branch, sha)
        for pull in self.pulls:
            if pull["state"] == "open" and pull["head"]["ref"] == branch:
                pull["head"]["sha"] = sha
        return 200, self._get_ref(branch)

    def _get_tree(self, sha):
        return {"sha": sha, "url": f"{self.api}/git/trees/{sha}"}

    def _get_commit(self, sha):
        tree = self._get_tree(self.repository.run_git("rev-parse", f"{sha}^{{tree}}"))
        return {"sha": sha, "url": f"{self.api}/git/commits/{sha}", "tree": tree}

    def _create_commit(self, request):
        return 201, self._get_commit(self.repository.write_commit(**request.json))

    def _create_tree(self, request):
        files = {entry["path"]: entry["content"] for entry in request.json["tree"]}
        if len(files) > self.max_tree_files:
            raise HttpError(422, {"message": "Sorry, your request timed out."})
        return 201, self._get_tree(self.repository.write_tree(files, request.json.get("base_tree")))
