"""A history on a branch."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fastrnn_bench.repository import git
from tests.bench.helpers import ROOT, UNINSTALLED, names_in

pytestmark = pytest.mark.usefixtures("clone")


def pushed(branch="bench-history"):
    return git("-C", "../origin", "ls-tree", "-r", "--name-only", branch).splitlines()


@pytest.fixture
def history(bench):
    def run(action, folder, *files):
        for name in files:
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_text(folder)
        finished = bench("history", action, folder)
        assert finished.status == 0, finished.stderr

    return run


def test_the_branch_starts_empty_and_keeps_what_two_checkouts_add(history):
    history("fetch", "../first")
    history("fetch", "../second")
    history("push", "../first", "a")
    history("push", "../second", "b")
    history("fetch", "../third")
    assert names_in("../third") == [".git", "a", "b"]

    Path("../third/a").unlink()  # as one undoes an acceptance
    history("push", "../third")
    assert pushed() == ["b"]


def test_fetching_again_keeps_a_night_that_was_never_pushed(history):
    history("fetch", "../first")
    history("fetch", "../second")
    history("push", "../second", "theirs")
    history("fetch", "../first", "unpushed")
    assert names_in("../first") == [".git", "theirs", "unpushed"]


def test_a_deleted_or_emptied_checkout_is_fetched_again(history):
    history("fetch", "nightly/history")
    history("push", "nightly/history", "a")
    for emptied in False, True:
        shutil.rmtree("nightly")
        if emptied:
            Path("nightly/history").mkdir(parents=True)
        history("fetch", "nightly/history")
        history("push", "nightly/history")
        assert pushed() == ["a"] and names_in("nightly") == ["history"]


def test_hooks_and_ignored_names_lose_no_night_and_drafts_stay_out(history):
    Path(".git/info/exclude").write_text("*.csv\n")
    for name in "pre-commit", "pre-push", "post-checkout":
        Path(".git/hooks", name).write_text("#!/bin/sh\nexit 1\n")
        Path(".git/hooks", name).chmod(0o755)
    history("fetch", "../history")
    history("push", "../history", "night/results.csv", ".killed.draft/results.csv", "accepted/.a.csv.draft")
    assert pushed() == ["night/results.csv"]


def test_a_conflict_is_named_and_changes_neither_side(history, bench):
    history("fetch", "../first")
    history("fetch", "../second")
    history("push", "../first", "a")
    Path("../second/a").write_text("mine")
    finished = bench("history", "push", "../second")
    assert finished.status == 2 and "a was changed both in ../second and on the branch" in finished.stderr
    assert (Path("../second/a").read_text(), git("-C", "../origin", "show", "bench-history:a")) == ("mine", "../first")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("push .", "was not made by bench history fetch"),
        ("push ../code", "was not made by bench history fetch"),
        ("fetch ../code", "is not empty"),
        ("fetch ../history --branch main", "holds the repository's code"),
        ("fetch ../history --branch a:b", "not a valid name"),
    ],
)
def test_code_is_never_taken_for_a_history(bench, arguments, message):
    git("worktree", "add", "--detach", "../code")
    before = git("ls-remote", "origin")
    finished = bench("history", *arguments.split())
    assert finished.status == 2 and message in finished.stderr
    assert git("ls-remote", "origin") == before


def test_an_origin_that_cannot_be_reached_is_no_first_night(bench):
    Path("../origin").rename("../unreachable")
    assert bench("history", "fetch", "../history").status == 2
    assert not Path("../history").exists()


def test_the_script_fetches_and_pushes():
    environment = UNINSTALLED | {"NIGHTLY_PYTHON": sys.executable}
    subprocess.run([ROOT / "scripts/history.sh", "fetch", "../history"], env=environment, check=True)
    Path("../history/a").touch()
    subprocess.run([ROOT / "scripts/history.sh", "push", "../history"], env=environment, check=True)
    assert pushed() == ["a"]
