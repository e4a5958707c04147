"""A real bare repository, for the fake GitHub to keep commits in."""

import os
import subprocess
import tempfile
from pathlib import Path

GIT_ENVIRONMENT = {
    "PATH": os.environ["PATH"],
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_SYSTEM": os.devnull,
    "GIT_AUTHOR_NAME": "test",
    "GIT_AUTHOR_EMAIL": "test@example.com",
    "GIT_COMMITTER_NAME": "test",
    "GIT_COMMITTER_EMAIL": "test@example.com",
}


def run_git(directory, *arguments, stdin="", check=True, **environment):
    done = subprocess.run(
        ["git", "-C", directory, *arguments],
        input=stdin.encode(),
        capture_output=True,
        check=check,
        env=GIT_ENVIRONMENT | environment,
    )
    return done.stdout.decode().strip()


class BareRepository:
    def __init__(self, directory):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True)
        self.run_git("init", "--bare", "--initial-branch=main")

    def run_git(self, *arguments, **options):
        return run_git(self.directory, *arguments, **options)

    def get_head(self, branch):
        return self.run_git("rev-parse", "--verify", "--quiet", f"refs/heads/{branch}", check=False) or None

    def list_files(self, branch):
        return self.run_git("ls-tree", "-r", "--name-only", branch).splitlines()

    def write_tree(self, files, base=None):
        with tempfile.TemporaryDirectory() as scratch:
            index = {"GIT_INDEX_FILE": f"{scratch}/index", "GIT_WORK_TREE": f"{scratch}/tree"}
            Path(scratch, "tree").mkdir()
            for name, text in files.items():
                (path := Path(scratch, "tree", name)).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(text.encode())
            self.run_git("read-tree", base or "--empty", **index)
            self.run_git("add", "--force", "--ignore-removal", ".", **index)
            return self.run_git("write-tree", **index)

    def write_commit(self, tree, parents, message):
        return self.run_git("commit-tree", tree, *(f"-p{parent}" for parent in parents), stdin=message)

    def move(self, branch, sha):
        self.run_git("update-ref", f"refs/heads/{branch}", sha)

    def push(self, files, branch="main"):
        """Commit files to a branch, which starts from main if it is new."""
        parent = self.get_head(branch) or self.get_head("main")
        sha = self.write_commit(self.write_tree(files, parent), [parent] if parent else [], "Edit")
        self.move(branch, sha)
        return sha

    def merge(self, branch, into):
        tree = self.run_git("merge-tree", "--write-tree", into, branch)
        self.move(into, self.write_commit(tree, [self.get_head(into), self.get_head(branch)], "Merge"))
