import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from fastrnn_bench import _compat
from fastrnn_bench.measure.planning.task import Task
from fastrnn_bench.measure.worker.jobs import JobRunner
from fastrnn_bench.models import registry, requirements
from fastrnn_bench.models.case import Case
from fastrnn_bench.results.stats import Outcome

ROOT = Path(__file__).parents[2]
FAULTY = str(Path(__file__).with_name("faulty_models.py"))
TINY = ("--seq-len", "4", "--batch", "3", "--input-size", "5", "--hidden-size", "6")
UNINSTALLED = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "kernels")])}
CPU = torch.device("cpu")

# To run the tests as on a torch without TorchScript, set PYTORCH_JIT=0.
needs_torchscript = pytest.mark.skipif(not _compat.has_torchscript(), reason="needs TorchScript")


def task(model, phase="train", launch="eager", **changes):
    """A tiny task. It skips the test if the model needs TorchScript and this torch has none."""
    scripted = model in registry.models() and registry.models()[model].unavailable in requirements.TORCHSCRIPT
    if scripted and not _compat.has_torchscript():
        pytest.skip("needs TorchScript")
    case = Case(
        seq_len=4, batch=3, input_size=5, hidden_size=6, layers=1, bidirectional=False, precision="fp32", seed=0
    )
    return Task(model=model, case=replace(case, **changes), launch=launch, phase=phase, warmup=1, nloops=2, timeout=60)


def measure(*args, **changes):
    """Measures a tiny task in this process, on the CPU."""
    return JobRunner(CPU).measure(task(*args, **changes))


def build_wheel(folder):
    pytest.importorskip("hatchling")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    return next(folder.glob("*.whl"))


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def timed(*times_ms, backend="cudnn"):
    return Outcome(status="ok", backend=backend, times_ms=times_ms, rel_error=3e-4, peak_mem_mb=150.5, setup_s=0.5)
