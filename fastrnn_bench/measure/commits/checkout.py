"""Checks a commit out into a temporary worktree, and makes paths and imports resolve there."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fastrnn_bench.repository import git, try_git

_SOURCE_FOLDERS = (".", "src", "kernels")  # where a repository keeps its packages; the last is this project's


@dataclass(frozen=True)
class Checkout:
    root: Path
    folder: Path  # the counterpart of the working directory

    def portable(self, path: str) -> str:
        """A relative path stays relative if it leads to this checkout, so that it means each commit's own file."""
        target = Path(os.path.normpath(self.folder / path))
        return path if target.is_relative_to(self.root) else str(target)

    def python_path(self) -> str:
        """This process's import path, with this checkout's sources in place of those of the user's.

        They come first, so that a copy of the same package in site-packages is not measured instead.
        """
        entries, users_root = [self.root / name for name in _SOURCE_FOLDERS], working_checkout().root
        for entry in (Path(entry).resolve() for entry in sys.path):
            is_source = entry.is_relative_to(users_root) and git("ls-files", "--", str(entry))  # .venv is not tracked
            entries.append(self.root / entry.relative_to(users_root) if is_source else entry)
        return os.pathsep.join(map(str, entries))


def working_checkout() -> Checkout:
    return Checkout(Path(git("rev-parse", "--show-toplevel")).resolve(), Path.cwd().resolve())


@contextmanager
def temporary_checkout(commit: str) -> Iterator[Checkout]:
    users = working_checkout()
    with tempfile.TemporaryDirectory(prefix="fastrnn-commit-") as scratch:
        root = Path(scratch).resolve() / "checkout"
        try:
            git("-c", f"core.hooksPath={os.devnull}", "worktree", "add", "--quiet", "--detach", str(root), commit)
            folder = root / users.folder.relative_to(users.root)
            folder.mkdir(parents=True, exist_ok=True)
            yield Checkout(root, folder)
        finally:
            try_git("worktree", "remove", "--force", "--force", str(root))  # twice, for one that was interrupted
