"""The nightly scripts."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import fastrnn_bench as fb
from tests.bench.helpers import ROOT, TINY, UNINSTALLED


@pytest.mark.slow
def test_the_first_night_passes_and_a_failing_night_is_kept_and_reported():
    def night(model):
        options = [*TINY, "--device", "cpu", "--models", model, "--phase", "inference", "--rounds", "1"]
        environment = UNINSTALLED | {
            "NIGHTLY_PYTHON": sys.executable,
            "NIGHTLY_OUT": "a night",
            "NIGHTLY_CONFIG": "small",
        }
        status = subprocess.run([ROOT / "scripts/nightly.sh", *options], env=environment, check=False).returncode
        return status, Path("a night/summary.md").read_text()

    status, summary = night("cudnn")
    assert status == 0 and "no history yet" in summary
    status, summary = night("py")
    assert status == 1 and "| vanished | cudnn |" in summary
    assert "2 runs on" in Path("a night/report.html").read_text()
    status, summary = night("mistyped")
    assert status == 2 and "ERROR" in summary
    assert list(fb.load_results("a night/history")["model"]) == ["cudnn", "py"]


def test_the_history_branch_starts_empty_grows_and_is_never_mistaken_for_empty():
    identity = {f"GIT_{role}_{field}": "test" for role in ("AUTHOR", "COMMITTER") for field in ("NAME", "EMAIL")}
    environment = os.environ | identity | {"GIT_CONFIG_GLOBAL": os.devnull}

    def run(*command):
        return subprocess.run(command, cwd="clone", env=environment, check=False).returncode

    history = ROOT / "scripts/history.sh"
    Path("clone").mkdir()
    assert run("git", "init", "--bare", "../origin") == run("git", "clone", "../origin", ".") == 0
    for name in ("first", "second"):  # neither sees the other's file
        assert run(history, "fetch", f"../{name}") == 0
        Path(name, name).touch()
    assert (
        run(history, "push", "../first") == run(history, "push", "../second") == run(history, "fetch", "../third") == 0
    )
    assert sorted(path.name for path in Path("third").iterdir()) == [".git", "first", "second"]

    assert run(history, "push", ".") == 2
    Path("origin").rename("unreachable")
    assert run(history, "fetch", "../fourth") != 0
