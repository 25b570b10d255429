"""`bench bisect` and `bench compare --commits`."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fastrnn_bench.repository import git
from tests.bench.helpers import UNINSTALLED
from tests.bench.measure.commits.repositories import commit
from tests.bench.measure.manager.test_run import is_running, wait_until

BROKEN = "raise ImportError('half a rename')"


@pytest.mark.parametrize(
    ("place", "change"),
    [(1, {"ms": 1.1}), (7, {"ms": 1.1}), (4, {"peak_mem_mb": 150.0}), (3, {"ms": None, "status": "wrong"})],
    ids=["first", "last", "memory", "wrong"],
)
def test_the_first_bad_commit_is_printed_last_and_the_checkout_is_left_alone(bench, place, change):
    commits = [commit(f"Change {number}", **change if number >= place else {}) for number in range(8)]
    Path("fastrnn_bench.py").write_text("unfinished work")
    finished = bench("bisect", commits[0], "main")
    assert (finished.status, finished.stdout.splitlines()[-1]) == (0, f"{commits[place]} Change {place}")
    assert git("status", "--short", "--branch").split("\n") == ["## main", " M fastrnn_bench.py"]


def test_commits_that_cannot_run_are_skipped_unless_they_hide_the_answer(bench):
    good, _, _, before = commit("Good"), commit("A", action=BROKEN), commit("B", action="exit()"), commit("C")
    slow = commit("Slow", 1.2)
    finished = bench("bisect", good, slow)
    assert finished.status == 0 and finished.stdout.endswith(f"{slow} Slow\n")
    assert "skipped (cannot run: its process ended)" in finished.stdout

    git("reset", "--hard", before)
    hidden, last = commit("Hidden", 1.2, action=BROKEN), commit("Last", 1.2)
    finished = bench("bisect", before, last)
    assert finished.status == 3 and set(finished.stdout.splitlines()[-2:]) == {f"{hidden} Hidden", f"{last} Last"}


def test_a_bad_end_that_cannot_run_leads_to_the_commit_that_broke_it(bench):
    commits = [commit(f"Change {number}", action=BROKEN if number > 1 else "pass") for number in range(4)]
    assert bench("bisect", commits[0], "HEAD").stdout.endswith(f"{commits[2]} Change 2\n")


def test_a_regression_is_found_inside_a_merged_branch(bench):
    good = commit("Good")
    git("switch", "--create", "side")
    _, slow, _ = commit("Before"), commit("Slow", 1.2), commit("After", 1.2)
    git("switch", "main")
    commit("Meanwhile")
    git("merge", "side", "--message", "Merge")
    assert bench("bisect", good, "main").stdout.endswith(f"{slow} Slow\n")


def test_a_difference_within_the_noise_names_no_commit(bench):
    scatter = (
        "run.rounds = getattr(run, 'rounds', 0) + 1; shutil.copytree('stored', out, dirs_exist_ok=True); "
        "text = open('stored/results.csv').read().replace(',1.07,', (',0.8,', ',1.43,')[run.rounds % 2]); "
        "return print(text, file=open(out + '/results.csv', 'w'))"
    )
    good, _ = commit("Good"), commit("Noisy", 1.07, action=scatter)
    finished = bench("bisect", good, "HEAD")
    assert finished.status == 3 and "within the noise" in finished.stdout and "after 20 rounds" in finished.stdout


def test_bad_input_is_refused_with_its_cause(bench):
    old, new = commit("Old", action=BROKEN), commit("New")
    for arguments, cause in [
        (("bisect", old, "mian"), "no commit 'mian'"),
        (("bisect", new, old), "not an ancestor"),
        (("bisect", old, new), "Old cannot run: ImportError: half a rename"),
        (("compare", "--commits", old, new), "Old cannot run"),
        (("compare", "stored", "stored", "--models", "py"), "need --commits"),
    ]:
        finished = bench(*arguments)
        assert finished.status == 2 and cause in finished.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "cancelled"])
def test_an_interrupted_search_leaves_no_process_and_no_worktree(stop, tmp_path):
    pid = tmp_path / "pid"
    hang = f"import os, time; print(os.getpid(), file=open({str(pid)!r}, 'w'), flush=True); time.sleep(600)"
    good, _, bad = commit("Good"), commit("Hangs", action=hang), commit("Slow", 1.2)
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "fastrnn_bench", "bisect", good, bad],
        env={**os.environ, "PYTHONPATH": UNINSTALLED["PYTHONPATH"]},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    ) as search:
        wait_until(lambda: (pid.exists() and pid.read_text()) or search.poll() is not None)
        search.send_signal(stop)
        said = search.communicate(timeout=60)[1].splitlines()
        assert [line for line in said if line and not line.startswith("Round ")] == ["Error: interrupted"]
    assert search.returncode == 130 and not is_running(pid.read_text().strip())


def test_two_commits_are_compared_in_alternating_rounds(bench, tmp_path):
    log = tmp_path / "log"
    for name, ms in ("old", 1.0), ("new", 1.3):
        commit(f"The {name} one", ms, action=f"print({name!r}, options['models'], file=open({str(log)!r}, 'a'))")
    finished = bench("compare", "--commits", "HEAD~", "HEAD", "--models", "triton", "--summary", tmp_path / "out.md")
    assert finished.status == 0 and "The new one" in finished.stdout
    assert (
        "| triton | train | eager | 1.00 | 1.30 | +30.0% | 100 | 100 | +0.0% | slower |"
        in (tmp_path / "out.md").read_text()
    )
    assert log.read_text().splitlines() == [f"{name} ['triton']" for name in ("old", "new", "new", "old", "old", "new")]
