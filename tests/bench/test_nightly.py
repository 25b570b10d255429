"""`bench nightly`, and the script that calls it."""

import errno
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import pytest

import fastrnn_bench as fb
from fastrnn_bench.measure.manager import session
from fastrnn_bench.measure.manager.process import Worker
from fastrnn_bench.measure.messages import Reply
from fastrnn_bench.repository import git
from tests.bench.helpers import ROOT, TINY, UNINSTALLED, names_in, timed
from tests.bench.results.regression.nights import describe, rivals, write_night


@pytest.fixture
def night(bench, no_gpu, monkeypatch):
    """Runs a night on which every row takes that long. It draws no plots, which are slow."""
    monkeypatch.setattr("fastrnn_bench.report.plots.save_plots", lambda *_: [])
    clock = (datetime(2030, 1, day, tzinfo=UTC) for day in range(1, 32))  # real nights could start within one second
    monkeypatch.setattr(session, "datetime", SimpleNamespace(now=lambda zone: next(clock)))

    def run(*options, ms=1.0, mb=100.0):
        monkeypatch.setattr(Worker, "run", lambda *_: Reply(replace(timed(ms, ms), peak_mem_mb=mb)))
        return bench("nightly", *TINY, "--models", "cudnn", "--phase", "inference", "--rounds", "1", *options)

    return run


def summary():
    return Path("nightly/summary.md").read_text()


def nights(history="nightly/history"):
    return list(fb.load_results(history).sort_values("timestamp")["median_ms"])


def test_a_slower_night_is_confirmed_kept_and_reported_until_it_is_accepted(night):
    first = night()
    assert first.status == 0 and "no history yet" in summary()
    assert [*dict.fromkeys(line.split()[0] for line in first.stderr.splitlines())] == ["Measuring", "Round", "Judging"]
    assert night(ms=2.0).status == 1 and "| slower | cudnn |" in summary()
    assert "2 runs on" in Path("nightly/report.html").read_text()
    kept = {file.name for file in Path("nightly/history").glob("*/*")}
    assert kept == {"results.csv", "run.json", "confirmations.csv"}
    assert night("--accept", "on purpose", "--only", "cudnn", ms=2.0).status == 0
    assert night(ms=2.0).status == 0
    assert nights() == [1, 2, 2, 2]


def test_memory_has_its_own_threshold(night):
    night()
    assert night("--memory-threshold", "50%", mb=120.0).status == 0
    assert night("--threshold", "50%", "--memory-threshold", "5%", mb=140.0).status == 1
    assert "| more memory | cudnn |" in summary()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--only cudnn", "--only needs --accept"),
        ("--accept why --only colour=red", "colour"),
        ("--rules absent.toml", "cannot read absent.toml"),
        ("--models cudn", "Did you mean 'cudnn'?"),
        ("--branch bench-history", "git: "),
        ("--history nightly", "where unfinished runs stay too"),
    ],
)
def test_a_mistake_stops_it_before_measuring_and_replaces_the_last_verdict(night, options, message):
    Path("nightly").mkdir()
    Path("nightly/summary.md").write_text("PASS")
    Path("nightly/report.html").touch()
    finished = night(*options.split())
    assert finished.status == 2 and message in finished.stderr
    assert summary().startswith("## ERROR") and message in summary() and "PASS" not in summary()
    assert names_in("nightly") == ["summary.md"]


@pytest.mark.parametrize("launch", ["graph", "eager"])
def test_a_job_that_lost_its_gpu_does_not_time_the_cpu(night, launch):
    earlier = write_night("nightly/history/earlier", 0, rivals(), launch=launch, device_name="H100")
    if launch == "eager":
        describe(earlier, 0, options={"device": "cuda:0"})
    assert night().status == 3 and "no GPU was found" in summary()
    assert names_in("nightly/history") == ["earlier"]
    assert night("--device", "cpu").status == 3 and "CANNOT JUDGE" in summary()  # the first night on a new device
    assert len(names_in("nightly/history")) == 2


def test_a_full_disk_leaves_the_history_whole_and_leads_the_summary(night, monkeypatch):
    def copy_half(source, target):
        Path(target).write_bytes(Path(source).read_bytes()[:100])
        assert nights() == [1]  # so a kill at this moment does no harm either
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    night()
    monkeypatch.setattr(shutil, "copyfile", copy_half)
    finished = night()
    assert finished.status == 2 and "No space left" in finished.stderr
    assert len(names_in("nightly/history")) == 1
    assert summary().startswith("## ERROR: cannot write") and "PASS: nothing got worse" in summary()


def test_a_night_whose_gate_raises_is_still_pushed_and_reported(night, clone):
    finished = night("--branch", "times", "--accept", "why", "--only", "jit")
    assert finished.status == 2 and "nothing was accepted" in finished.stderr
    assert "results.csv" in git("-C", "../origin", "ls-tree", "-r", "times")
    assert Path("nightly/report.html").exists()


def test_a_night_that_cannot_be_pushed_goes_with_the_next(night, clone):
    hook = Path("../origin/hooks/pre-receive")
    hook.write_text("#!/bin/sh\nexit 1\n")
    hook.chmod(0o755)
    assert night("--branch", "times").status == 2 and summary().startswith("## ERROR: git")
    hook.unlink()
    assert night("--branch", "times").status == 0
    assert git("-C", "../origin", "ls-tree", "-r", "times").count("results.csv") == 2


@pytest.mark.slow
def test_the_script_passes_a_first_night_and_keeps_and_reports_a_failing_one():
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
