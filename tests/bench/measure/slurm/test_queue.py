"""What reaches Slurm's commands. Shell scripts stand in for them."""

import os
import sys
from pathlib import Path

import pytest

from fastrnn_bench.measure.slurm.queue import Queue
from tests.bench.helpers import TINY

pytest.importorskip("submitit")


def install_slurm(**scripts):
    """Each command saves its environment in NAME.env."""
    scripts = {"sinfo": "echo 'gpu gpu:8'", "srun": "", "squeue": "echo 7", "scancel": ""} | scripts
    for name, script in scripts.items():
        Path(name).write_text(f"#!/bin/sh\nexport -p > {name}.env\n{script}\n")
        Path(name).chmod(0o755)


def test_our_options_win_over_the_environment_and_the_users_own_choices_stay(monkeypatch, tmp_path):
    conflicting = {
        "sbatch": ["SBATCH_PARTITION", "SBATCH_JOB_NAME", "SBATCH_GRES", "SBATCH_GPUS_PER_NODE", "SBATCH_WAIT"],
        "sinfo": ["SINFO_PARTITION"],
        "squeue": ["SQUEUE_STATES", "SQUEUE_PARTITION"],
        "scancel": ["SCANCEL_STATE"],
    }
    kept = ["SBATCH_ACCOUNT", "SBATCH_TIMELIMIT", "SBATCH_CONSTRAINT", "SBATCH_MEM_PER_NODE", "SLURM_CONF"]
    for name in (*kept, *(name for names in conflicting.values() for name in names)):
        monkeypatch.setenv(name, "other")
    monkeypatch.setenv("PATH", str(tmp_path))
    install_slurm(sbatch="echo Submitted batch job 7")
    before = dict(os.environ)

    queue = Queue("gpu")
    assert queue.submit("name", tmp_path / "logs", gpu=True, work=print) == "7"
    assert queue.unfinished(["7", "8"]) == {"7"}
    queue.cancel(["7"])

    assert "#SBATCH --partition=gpu" in Path("logs/7_submission.sh").read_text()
    for command, names in conflicting.items():
        seen = Path(f"{command}.env").read_text()
        assert [name for name in (*names, *kept) if f" {name}=" in seen] == kept
    assert dict(os.environ) == before


def test_what_slurm_lacks_is_named_before_any_work(bench, monkeypatch, tmp_path):
    def refusal(partition, *more):
        finished = bench(*TINY, "--models", "py", "--out", "run", "--slurm", partition, *more)
        assert finished.status == 2
        return finished.stderr

    monkeypatch.setenv("PATH", str(tmp_path))
    assert "no sbatch" in refusal("gpu")
    install_slurm(sbatch="echo no account >&2; exit 1")
    assert "Did you mean 'gpu'?" in refusal("gpus")
    assert "started with --slurm" in refusal("gpu", "--resume")
    assert not Path("run").exists()
    assert "Slurm refused a job: no account" in refusal("gpu")
    monkeypatch.setitem(sys.modules, "submitit", None)
    assert "needs submitit" in refusal("gpu")
