"""`register_cell`: the group that it makes, and the check of its models against the cell's own loop in fp64."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import fastrnn_bench as fb
from fastrnn_bench.measure.planning.config import presets
from fastrnn_bench.models import registry
from fastrnn_bench.models.definition import Unsupported
from fastrnn_bench.models.plugins import load_plugins
from fastrnn_bench.report.scoreboard import boards
from tests.bench.helpers import TINY, UNINSTALLED, measure

PRESET_CELLS = "slstm", "peephole", "reset_first_gru", "sum_norm_lstm", "ctrnn", "adaptive_lif", "mingru"
SPIKING_SIZES = {"seq_len": 60, "batch": 16, "input_size": 32, "hidden_size": 64}


@pytest.fixture
def preset_cells():
    load_plugins([str(presets()["cells"].with_suffix(".py"))])


class Leaky(nn.Module):
    def __init__(self, input_size, hidden_size):
        super().__init__()
        self.linear, self.leak = nn.Linear(input_size + hidden_size, hidden_size), 0.5
        self.register_buffer("scale", torch.rand(hidden_size))

    def forward(self, x, h):
        return self.leak * h + self.scale * torch.tanh(self.linear(torch.cat([x, h], 1)))


def register_variant(group, change):
    """Registers the group's Python loop as the model `variant`, after `change` has been applied to its cell."""

    @fb.register("variant", group=group)
    def variant(problem):
        definition = registry.models()[f"{group}_py"].create(problem=problem)
        change(definition.forward.cell)
        return definition


def test_one_decorator_gives_a_checked_group_with_its_fastest_loop_as_baseline(in_process, cheap_compile):
    assert fb.register_cell("leaky")(Leaky) is Leaky
    sizes = {"seq_len": 4, "batch": 3, "input_size": 5, "hidden_size": 6}
    rows = fb.run(group="leaky", device="cpu", phase="train", rounds=1, nloops=2, **sizes).set_index("model")
    assert list(rows.index) == ["leaky_py", "leaky_jit", "leaky_compile", "leaky_triton"]
    assert set(rows["baseline"]) == {rows["median_ms"].idxmin()} and "GPU" in rows.loc["leaky_triton", "message"]
    timed = rows.loc[["leaky_py", "leaky_compile"]]
    assert timed["speedup"].notna().all() and timed["rel_error"].between(1e-9, 1e-6).all()


@pytest.mark.parametrize(
    "model",  # TorchScript cannot compile the autograd.Function of adaptive_lif on every torch
    [f"{cell}_py" for cell in PRESET_CELLS] + [f"{cell}_jit" for cell in PRESET_CELLS if cell != "adaptive_lif"],
)
def test_every_cell_of_the_preset_passes_its_check(model, preset_cells):
    outcome = measure(model, hidden_size=8)
    assert (outcome.status, outcome.message) == ("ok", "") and outcome.rel_error < 1e-5


def test_a_model_that_computes_another_cell_is_wrong():
    fb.register_cell("leaky")(Leaky)
    register_variant("leaky", lambda cell: setattr(cell, "leak", 0.501))
    assert measure("leaky_py").status == "ok" and measure("variant").status == "wrong"


def test_a_spike_that_rounding_flips_is_not_a_fault(preset_cells):
    """The variant keeps its state in fp32, as the kernels do, so it fires at other steps than the loop in bf16."""
    outputs = []

    def in_fp32(cell):
        cell.float()
        cell.register_forward_pre_hook(lambda _, args: (args[0].float(), tuple(part.float() for part in args[1])))
        cell.register_forward_hook(lambda *call: outputs.append(call[2][0]))

    register_variant("adaptive_lif", in_fp32)
    for model in "variant", "adaptive_lif_py":
        outcome = measure(model, precision="bf16", **SPIKING_SIZES)
        assert (outcome.status, outcome.message) == ("ok", "") and outcome.rel_error < 0.05
    assert 0.01 < torch.stack(outputs).mean() < 0.5


@pytest.mark.parametrize("fault", ["threshold", "surrogate", "silence"])
def test_a_spiking_model_with_a_real_fault_is_wrong(fault, preset_cells):
    def break_spikes(cell):
        def hook(module, args, state):
            s, u, w = state
            faulty = {
                "threshold": s + ((u > 1.2).to(s.dtype) - s).detach(),
                "surrogate": s.detach() + 2 * (s - s.detach()),
                "silence": s - s.detach(),
            }
            return faulty[fault], u, w

        cell.register_forward_hook(hook)

    register_variant("adaptive_lif", break_spikes)
    assert measure("variant", precision="bf16", **SPIKING_SIZES).status == "wrong"


def test_a_cell_with_dropout_is_checked_in_eval_mode():
    class Dropped(Leaky):
        def forward(self, x, h):
            return super().forward(nn.functional.dropout(x, 0.5, self.training), h)

    fb.register_cell("dropped")(Dropped)
    outcome = measure("dropped_py")
    assert outcome.status == "ok" and outcome.rel_error < 1e-6


def test_torch_s_own_cell_is_skipped_only_where_it_cannot_be_scripted():
    class Unscriptable(nn.LSTMCell):
        def forward(self, *args):
            return super().forward(*args)

    fb.register_cell("unscriptable", states=2)(Unscriptable)
    assert measure("unscriptable_py").status == "ok"
    with pytest.raises(Unsupported, match="TorchScript cannot compile the cell"):
        measure("unscriptable_jit")


def test_the_wrong_number_of_states_is_named():
    class TwoStates(Leaky):
        def forward(self, x, state):
            return state[0], state[1]

    fb.register_cell("three", states=3)(TwoStates)
    with pytest.raises(ValueError, match=r"with states=3.*It returned \(\[3, 6\], \[3, 6\]\)"):
        measure("three_py")


@pytest.mark.parametrize(
    ("register", "cause"),
    [
        (lambda: fb.register_cell(Leaky), "must be the cell's name"),
        (lambda: fb.register_cell("a,b"), "no commas"),
        (lambda: fb.register_cell("mine", states=0), "states must be"),
        (lambda: fb.register_cell("lstm")(Leaky), "already a group named 'lstm'"),
        (lambda: fb.register_cell("vl")(Leaky), "already a model named 'vl_py'"),
        (lambda: fb.register_cell("mine")(Leaky(2, 2)), "not an instance of Leaky"),
        (lambda: fb.register_cell("mine")(lambda hidden_size: None), r"\(input_size, hidden_size\)"),
    ],
)
def test_a_bad_registration_is_named_and_adds_nothing(register, cause):
    before = dict(registry.models())
    with pytest.raises(ValueError, match=cause):
        register()
    assert registry.models() == before


def test_a_cell_from_a_script_reaches_the_workers():
    class Local(Leaky):
        pass

    for _ in range(2):  # as when a notebook's cell runs again
        fb.register_cell("local")(Local)
    rows = fb.run(models="local_py", device="cpu", phase="train", rounds=1, seq_len=2, hidden_size=4, nloops=1)
    assert list(rows["status"]) == ["ok"]


@pytest.mark.slow
def test_the_scoreboard_of_cells_holds_the_fused_models_against_the_loops(bench, in_process, cheap_compile):
    sizes = *TINY[:-1], 8
    bench("--config", "cells", "--device", "cpu", "--precision", "fp32", *sizes, "--nloops", 1, "--out", "run")
    rows = fb.load_results("run")
    assert set(rows.loc[~rows["model"].str.endswith("_triton"), "status"]) == {"ok"}
    (board,) = boards(rows.assign(speedup=2.0))
    assert set(board.rows["model"]) == {f"{cell}_triton" for cell in PRESET_CELLS}
    assert board.title.startswith("Speed-up of *_triton over ")


@pytest.mark.slow
def test_verify_checks_the_fused_cell_and_another_that_falls_back(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\n"
        "import fastrnn_bench as fb\n"
        "fb.register_cell('plain')(torch.nn.GRUCell)\n"
        "@fb.register_cell('sorted')\n"
        "class Sorted(torch.nn.GRUCell):\n"
        "    def forward(self, x, h):\n"
        "        return super().forward(x, h).sort(1).values\n"
    )
    options = "--plugin", "mine.py", "--models", "plain_triton,sorted_triton", "--device", "cpu", *TINY
    command = [sys.executable, "-m", "fastrnn_bench", "verify", *options]
    environment = UNINSTALLED | {"TRITON_INTERPRET": "1", "COLUMNS": "300"}
    finished = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "plain_triton (triton-" in finished.stdout and "sorted_triton (cuda-graph" in finished.stdout
