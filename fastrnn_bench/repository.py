"""Asks git about the working directory's repository."""

import subprocess
from typing import NamedTuple

from fastrnn_bench.errors import InputError


class Commit(NamedTuple):
    hash: str
    subject: str

    def __str__(self) -> str:
        return f"{short_hash(self.hash)} {self.subject}"


def short_hash(commit: str) -> str:
    return commit[:10]


def git(*arguments: str) -> str:
    """The command's output, without its last line break. If it fails, InputError carries git's own message."""
    try:
        finished = subprocess.run(["git", *arguments], capture_output=True, text=True, errors="replace", check=False)
    except FileNotFoundError:
        raise InputError("git is not installed") from None
    if finished.returncode:
        raise InputError(f"git: {finished.stderr.strip()}")
    return finished.stdout.removesuffix("\n")


def try_git(*arguments: str) -> str | None:
    """The command's output, or None if it fails, as it does outside a repository."""
    try:
        return git(*arguments)
    except InputError:
        return None


def find_commit(revision: str) -> Commit | None:
    """The commit that a hash, a branch or a tag names, if the repository has it."""
    found = try_git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
    return _log("--max-count=1", found)[0] if found else None


def require_commit(revision: str) -> Commit:
    git("rev-parse", "--git-dir")  # outside a repository, this says so
    if (commit := find_commit(revision)) is None:
        raise InputError(f"this repository has no commit {revision!r}. A shallow clone needs git fetch --unshallow.")
    return commit


def commits_between(old: str, new: str) -> list[Commit]:
    """The commits that `new` has and `old` lacks, the newest first. It is empty if the repository lacks either."""
    ends = [commit.hash for commit in map(find_commit, (old, new)) if commit]
    return _log("..".join(ends)) if len(ends) == 2 else []


def _log(*arguments: str) -> list[Commit]:
    lines = git("rev-list", "--no-commit-header", "--format=%H %s", *arguments, "--").split("\n")
    return [Commit(*line.split(" ", 1)) for line in lines if line]
