import os
from dataclasses import replace
from pathlib import Path

from fastrnn_bench.measure.planning.task import Task
from fastrnn_bench.models.case import Case
from fastrnn_bench.results.stats import Outcome

ROOT = Path(__file__).parents[2]
FAULTY = str(Path(__file__).with_name("faulty_models.py"))
TINY = ("--seq-len", "4", "--batch", "3", "--input-size", "5", "--hidden-size", "6")
UNINSTALLED = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "kernels")])}


def task(model, phase="train", launch="eager", **changes):
    case = Case(
        seq_len=4, batch=3, input_size=5, hidden_size=6, layers=1, bidirectional=False, precision="fp32", seed=0
    )
    return Task(model=model, case=replace(case, **changes), launch=launch, phase=phase, warmup=1, nloops=2, timeout=60)


def timed(*times_ms, backend="cudnn"):
    return Outcome(status="ok", backend=backend, times_ms=times_ms, rel_error=3e-4, peak_mem_mb=150.5, setup_s=0.5)
