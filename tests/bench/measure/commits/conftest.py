import os
import subprocess
from pathlib import Path

import pytest

from tests.bench.measure.commits.repositories import git


@pytest.fixture(autouse=True)
def repository(isolated, monkeypatch):
    """The working directory is a new repository. Afterwards, no worktree or temporary file may be left."""
    for role in "AUTHOR", "COMMITTER":
        monkeypatch.setenv(f"GIT_{role}_NAME", "test")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "test")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    scratch = Path("scratch").resolve()
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    subprocess.run(["git", "init", "--quiet", "--initial-branch", "main", "project"], check=True)
    monkeypatch.chdir("project")
    Path(".git/info/exclude").write_text("/history\n/new\n")
    yield
    assert len(git("worktree", "list").splitlines()) == 1
    assert not list(scratch.glob("fastrnn-*"))
