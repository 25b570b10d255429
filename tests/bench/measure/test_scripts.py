"""The scripts behind the figures that `bench` alone does not give."""

import csv
import subprocess
import sys

import pytest

from tests.bench.helpers import ROOT, UNINSTALLED
from tests.kernels.helpers import run_python

SCRIPTS = ROOT / "scripts"
CONFIG = """
models = ["gru_cudnn", "gru_triton"]
precision = ["tf32"]
case = [
    {name = "tiny", seq_len = 16, batch = 2, input_size = 3, hidden_size = 4},
    {name = "apart", precision = "fp32"},
]
"""
PLAN_WITH_THE_PLUGIN = """
import runpy, sys, torch, triton
from fastrnn_kernels import gpu
from fastrnn_kernels.planning import planner
from tests.kernels.helpers import problem_of
runpy.run_path(sys.argv[1])
plan = planner.plan_for(problem_of("lstm", 512, "bf16"), 100, 64, gpu.describe(torch.device("cuda", 0)))
print(triton.knobs.runtime.override_arch, plan.backend)
"""


@pytest.mark.slow
def test_new_lengths_times_each_case_of_the_mean(tmp_path):
    (tmp_path / "tiny.toml").write_text(CONFIG)
    command = [sys.executable, SCRIPTS / "new_lengths.py", "--config", tmp_path / "tiny.toml", "--device", "cpu"]
    output = subprocess.check_output(command, text=True, env=UNINSTALLED)
    _, (case, precision, *times) = csv.reader(output.splitlines())
    assert (case, precision) == ("tiny", "tf32") and [float(time) > 0 for time in times] == [True] * 4


@pytest.mark.slow
def test_host_time_times_each_case_in_each_precision():
    command = [sys.executable, SCRIPTS / "host_time.py", "--device", "cpu", "--rounds", "1", "--calls", "1"]
    rows = list(csv.DictReader(subprocess.check_output(command, text=True, env=UNINSTALLED).splitlines()))
    assert len({(row["case"], row["pass"], row["precision"]) for row in rows}) == 14
    for row in rows:
        assert float(row["ratio"]) == pytest.approx(float(row["us"]) / float(row["torch_us"]), abs=0.02)


@pytest.mark.slow
def test_the_sm80_plugin_selects_ampere_s_code():
    finished = run_python(PLAN_WITH_THE_PLUGIN, str(SCRIPTS / "sm80/as_rtx_4090.py"))
    assert finished.stdout.split() == ["sm80", "triton-gluon"], finished.stderr
