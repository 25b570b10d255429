"""`bench gate --confirm` against the last good commit, and the command that a failing verdict prints."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from fastrnn_bench.repository import git
from tests.bench.helpers import ROOT, TINY, UNINSTALLED
from tests.bench.measure.commits.repositories import commit
from tests.bench.results.regression.nights import describe, rivals, write_history, write_night

GATE = "gate", "new", "--history", "history"
SLEEPER = """
import time
import torch
import fastrnn_bench as fb

@fb.register("mine", group="lstm")
def mine(seqLength):
    return fb.ModelDef([], [], lambda: (time.sleep({seconds}), torch.zeros(1))[1], None, None)
"""


def tonight(ms, **changes):
    describe(write_night("new", 500, rivals(ms), commit=git("rev-parse", "HEAD"), **changes), 500)


def printed_command(verdict):
    (line,) = (line for line in verdict.splitlines() if line.startswith("    bench bisect"))
    return shlex.split(line)[1:]


def test_slow_code_fails_and_the_printed_command_finds_its_commit(bench):
    write_history([1.0] * 8, commit=commit("Good"))
    _, slow, _ = commit("Harmless"), commit("Make it *slow*", 1.1), commit("Later", 1.1)
    tonight(1.1)
    finished = bench(*GATE, "--confirm", "--summary", "new/verdict.md")
    assert finished.status == 1 and "+10.0% against the last good commit" in finished.stdout
    assert "Round 3: 1 series to measure at the working directory" in finished.stderr
    verdict = Path("new/verdict.md").read_text()
    assert rf"| {slow[:10]} | Make it \*slow\* |" in verdict and "Harmless" in verdict and "Good" not in verdict
    assert bench(*printed_command(verdict)).stdout.endswith(f"{slow} Make it *slow*\n")


def test_a_slow_machine_is_cleared_also_when_the_night_is_judged_again(bench):
    write_history([1.0] * 8, commit=commit("Good", 1.2))  # tonight, the good commit is as slow
    commit("Harmless", 1.2)
    tonight(1.2)
    assert bench(*GATE).status == 1
    for options in ["--confirm"], []:
        finished = bench(*GATE, *options)
        assert finished.status == 0 and "1 cleared" in finished.stdout
    stored = pd.read_csv("new/comparisons.csv")
    assert stored[["model", "rounds", "old_ms", "time_decision"]].to_numpy().tolist() == [
        ["triton", 3, 1.2, "not worse"]
    ]


def test_a_regression_that_a_noisy_history_would_hide_is_caught(bench):
    write_history([1.0, 1.04, 0.96, 1.03, 0.97, 1.0] * 3, commit=commit("Good"))
    commit("Slow", 1.07)
    tonight(1.07)
    assert [bench(*GATE, *options).status for options in ([], ["--confirm"])] == [0, 1]


@pytest.mark.parametrize(
    ("then", "now", "reason"),
    [
        ({"commit": "f" * 40}, {}, "the repository lacks ffffffffff"),
        ({"commit": ""}, {}, "that night had no commit"),
        ({}, {"torch_version": "2.12.0"}, "torch changed since then"),
    ],
)
def test_without_a_comparable_commit_repeats_decide_and_the_verdict_says_why(bench, monkeypatch, then, now, reason):
    write_history([1.0] * 8, **{"commit": commit("Good", 1.2)} | then)
    commit("Harmless", 1.2)
    tonight(1.2, **now)
    repeated = []

    def measure_again(run, rows, *more):
        repeated.extend(rows["model"])
        return rows

    monkeypatch.setattr("fastrnn_bench.measure.manager.confirm.measure_again", measure_again)
    finished = bench(*GATE, "--confirm")
    assert finished.status == 1 and reason in finished.stdout and repeated == ["triton"] * 2


def test_a_regression_from_a_plugins_upgraded_dependency_is_not_cleared(bench, monkeypatch):
    good = commit("Good", 1.2)  # with tonight's packages, the good commit is as slow
    for night in range(8):
        describe(write_night(f"history/{night}", night, rivals(), commit=good), night, machine={"packages": "old"})
    describe(write_night("new", 500, rivals(1.2), commit=commit("Harmless", 1.2)), 500, machine={"packages": "new"})
    monkeypatch.setattr("fastrnn_bench.measure.manager.confirm.measure_again", lambda run, rows, *more: rows)
    finished = bench(*GATE, "--confirm")
    assert finished.status == 1 and "installed packages changed since then" in finished.stdout


@pytest.mark.slow
def test_the_nightly_job_leads_to_the_commit_that_slowed_a_users_plugin(bench):
    def change(subject, seconds):
        Path("mine.py").write_text(SLEEPER.format(seconds=seconds))
        git("add", "mine.py")
        git("commit", "--allow-empty", "--message", subject)
        return git("rev-parse", "HEAD")

    def night():
        variables = {"NIGHTLY_PYTHON": sys.executable, "NIGHTLY_OUT": "new", "NIGHTLY_CONFIG": "small"}
        options = [*TINY, "--plugin", "mine.py", "--models", "mine", "--device", "cpu", "--phase", "inference"]
        environment = {**os.environ, **variables, "PYTHONPATH": UNINSTALLED["PYTHONPATH"]}
        return subprocess.run([ROOT / "scripts/nightly.sh", *options, "--rounds", "1"], env=environment, check=False)

    change("Good", 0.02)
    assert night().returncode == 0
    slow, _ = change("Slow", 0.2), change("Later", 0.2)
    assert night().returncode == 1
    verdict = Path("new/summary.md").read_text()
    assert "against the last good commit" in verdict and list(Path("new/history").glob("*/comparisons.csv"))
    assert bench(*printed_command(verdict)).stdout.endswith(f"{slow} Slow\n")
