import subprocess
import sys
from pathlib import Path

from fastrnn_bench.measure.planning.config import load_config
from fastrnn_bench.measure.planning.options import Options
from fastrnn_bench.measure.planning.plan import make_plan
from tests.bench.helpers import ROOT


def test_random_shapes_follow_their_seed_and_make_a_plan():
    command = [sys.executable, ROOT / "scripts/random_shapes.py", "--seed"]
    first, again, other = (subprocess.check_output([*command, seed], text=True) for seed in "112")
    assert first == again and first.splitlines()[1:] != other.splitlines()[1:]
    Path("shapes.toml").write_text(first)
    ours = [
        task for task in make_plan(Options.of(device="cpu"), load_config("shapes.toml")).tasks if "triton" in task.model
    ]
    assert {task.model for task in ours} == {"triton", "gru_triton", "rnn_tanh_triton"}
    assert {(task.case.layers, task.case.bidirectional) for task in ours} >= {(1, False), (3, True)}


def test_large_batches_with_aligned_widths_span_their_range_and_fit_in_memory():
    command = [sys.executable, ROOT / "scripts/random_shapes.py", "--large-batches", "--aligned", "--count", "100"]
    Path("shapes.toml").write_text(subprocess.check_output(command, text=True))
    cases = {task.case for task in make_plan(Options.of(device="cpu"), load_config("shapes.toml")).tasks}
    batches = sorted(case.batch for case in cases)
    assert 128 <= batches[0] < 256 and 2048 < batches[-1] <= 4096
    assert all(width % 8 == 0 and 64 <= width <= 1024 for c in cases for width in (c.input_size, c.hidden_size))
    assert all(16 <= case.seq_len <= 2**26 / (case.batch * case.hidden_size) for case in cases)
