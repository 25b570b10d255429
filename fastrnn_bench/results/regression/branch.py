"""Keeps a history on a branch of the clone's origin, where it does not expire. Its folder is a detached worktree."""

import os
import tempfile
from pathlib import Path

from fastrnn_bench.errors import InputError
from fastrnn_bench.repository import git, try_git

_IDENTITY = ("-c", "user.name=fastrnn-bench", "-c", "user.email=fastrnn-bench@localhost")


def fetch_history(folder: Path, branch: str) -> None:
    """Checks the branch out into the folder, or updates an earlier checkout. A new branch gives an empty history."""
    if _is_checkout(folder):
        _commit(folder)  # a night that was never pushed stays
        _merge(folder, branch)
        return
    if folder.exists() and any(folder.iterdir()):
        raise InputError(
            f"{folder} is not empty, and is no checkout of the branch {branch}. Name a new folder, and move any "
            "earlier runs there once it is fetched."
        )
    here = Path()
    start = _fetch_tip(here, branch)
    if start is None:
        empty_tree = git("hash-object", "-w", "-t", "tree", os.devnull)
        start = _git(here, "commit-tree", "-m", "Start the benchmark history", empty_tree)
    # The folder appears whole or not at all. The next push would take the missing files of half a checkout as deleted.
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".fastrnn-") as scratch:
        draft = str(Path(scratch, "history"))
        _git(here, "worktree", "add", "--quiet", "--detach", draft, start)
        if folder.exists():
            folder.rmdir()
        git("worktree", "move", "--force", draft, str(folder))  # git may remember a deleted checkout at this path


def push_history(folder: Path, branch: str) -> None:
    """Commits what changed in a fetched folder, and pushes it."""
    if not _is_checkout(folder):
        raise InputError(f"{folder} was not made by bench history fetch")
    _commit(folder)
    _merge(folder, branch)  # someone may have pushed an acceptance in the meantime
    _git(folder, "push", "--quiet", "origin", f"HEAD:refs/heads/{branch}")


def _is_checkout(folder: Path) -> bool:
    if not (folder / ".git").is_file() or try_git("-C", str(folder), "symbolic-ref", "--quiet", "HEAD"):
        return False
    return not _is_code(folder, _git(folder, "rev-parse", "HEAD"))


def _is_code(folder: Path, commit: str) -> bool:
    """Whether the commit shares an ancestor with the clone's own checkout, as a history's never does."""
    clone = _git(folder, "rev-parse", "--path-format=absolute", "--git-common-dir")
    return try_git("--git-dir", clone, "merge-base", "HEAD", commit) is not None


def _fetch_tip(folder: Path, branch: str) -> str | None:
    """The branch's last commit, or None if origin has no such branch. An origin that cannot be reached raises."""
    reference = f"refs/heads/{branch}"
    if try_git("check-ref-format", reference) is None:
        raise InputError(f"{branch!r} is not a valid name for a branch")
    if not _git(folder, "ls-remote", "origin", reference):
        return None
    _git(folder, "fetch", "--quiet", "--no-tags", "origin", reference)
    tip = _git(folder, "rev-parse", "FETCH_HEAD")
    if _is_code(folder, tip):
        raise InputError(f"the branch {branch} holds the repository's code. A history needs a branch of its own.")
    return tip


def _commit(folder: Path) -> None:
    # With --force, a user's habit of ignoring *.csv loses no night. Drafts are what a kill leaves.
    _git(folder, "add", "--all", "--force", "--", ".", ":(exclude)*.draft", ":(exclude)*.draft/*")
    if _git(folder, "diff", "--cached", "--name-only"):
        _git(folder, "commit", "--quiet", "--message", "Update the benchmark history")


def _merge(folder: Path, branch: str) -> None:
    if (tip := _fetch_tip(folder, branch)) is None:
        return
    try:
        # Two first nights each start a history.
        _git(folder, "merge", "--quiet", "--ff", "--no-edit", "--allow-unrelated-histories", tip)
    except InputError as error:
        conflicts = _git(folder, "diff", "--name-only", "--diff-filter=U").splitlines()
        if not conflicts:
            raise
        _git(folder, "merge", "--abort")
        raise InputError(f"{conflicts[0]} was changed both in {folder} and on the branch {branch}") from error


def _git(folder: Path, *arguments: str) -> str:
    """Runs git there without the repository's hooks, which are for its code. A CI runner has no identity of its own."""
    known = try_git("-C", str(folder), "var", "GIT_AUTHOR_IDENT")
    return git("-C", str(folder), "-c", f"core.hooksPath={os.devnull}", *(() if known else _IDENTITY), *arguments)
