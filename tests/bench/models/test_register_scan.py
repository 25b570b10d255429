"""`register_scan`, its check of steps with jumps, and the presets that use it."""

import pytest
import torch
from torch import nn

import fastrnn_bench as fb
from fastrnn_bench.measure.checks.reference import Reference
from fastrnn_bench.measure.planning.config import load_config
from fastrnn_bench.measure.planning.options import Options
from fastrnn_bench.measure.planning.plan import make_plan
from fastrnn_bench.measure.worker.jobs import JobRunner
from fastrnn_bench.models import registry
from fastrnn_bench.models.definition import Unsupported
from fastrnn_bench.models.own.scans import MAX_LOOP_STEPS
from fastrnn_bench.models.plugins import load_plugins
from tests.bench.helpers import CPU, measure, task
from tests.bench.models.test_register_cell import register_variant

STEPS = list(load_config("steps").cases)


@pytest.fixture
def presets():
    load_plugins(load_config("steps").options.plugin)


class Counting(nn.Module):
    """Its inputs, states and outputs are nested, and of several types. It returns its states in another order."""

    def __init__(self, size):
        super().__init__()
        self.embed, self.turn = nn.Embedding(7, size), nn.Parameter(torch.randn(size, dtype=torch.complex64) / 2)

    def forward(self, x, state):
        z = self.turn * state["z"] + self.embed(x["word"]) * x["more"][0]
        return (z.abs(), {"count": state["count"]}), {"count": state["count"] + 1, "z": z}


def register_counting():
    @fb.register_scan("counting")
    def counting(T, B, I, H):
        xs = {"word": torch.randint(7, (T, B)), "more": [torch.randn(T, B, 1)]}
        z = torch.randn(B, H, dtype=torch.complex64, requires_grad=True)
        return Counting(H), xs, {"z": z, "count": torch.zeros(B, dtype=torch.int64)}


def test_a_step_with_any_inputs_and_states_is_checked(cheap_compile):
    register_counting()
    for model in "counting_py", "counting_compile", "counting_triton":
        outcome = measure(model, "step")
        assert (outcome.status, outcome.message) == ("ok", "") and 0 < outcome.rel_error < 1e-5
    assert JobRunner(CPU).verify(task("counting_py")).status == "ok"
    register_variant("counting", lambda cell: cell.turn.register_hook(torch.conj_physical))
    assert measure("variant").message.startswith("gradient of turn is off")
    with pytest.raises(Unsupported, match="complex"):
        measure("counting_py", precision="bf16")


def test_a_function_from_a_script_reaches_the_workers():
    fb.register_scan("summing")(lambda T, B, I, H: (torch.add, torch.randn(T, B, H), torch.zeros(B, H)))
    rows = fb.run(models="summing_py", device="cpu", phase="train", rounds=1, seq_len=2, hidden_size=4, nloops=1)
    assert list(rows["status"]) == ["ok"]


@pytest.mark.parametrize(
    ("built", "cause"),
    [
        ((torch.add, torch.zeros(4, 3)), r"must return \(cell, xs, state\)"),
        ((torch.add, torch.zeros(3, 4), torch.zeros(4)), r"tensors of 4 steps, not \[3, 4\]"),
        ((torch.add, torch.zeros(4, 3, 2), torch.zeros(2)), r"its new state, \[2\].*It returned \[3, 2\]"),
    ],
)
def test_a_bad_function_is_named(built, cause):
    fb.register_scan("mine")(lambda *sizes: built)
    with pytest.raises((TypeError, ValueError), match=cause):
        measure("mine_py")


@pytest.mark.parametrize("group", [*STEPS, "linear_scan", "min_gru", "delta_scan"])
def test_every_step_of_the_presets_passes_its_check(group, presets):
    outcome = measure(f"{group}_py", hidden_size=8, seq_len=6)
    assert (outcome.status, outcome.message) == ("ok", "") and outcome.rel_error < 3e-5


@pytest.mark.parametrize("preset", ["steps", "linear"])
def test_every_case_of_a_preset_has_our_row_and_each_loop_that_can_run(preset):
    plan = make_plan(Options.of(device="cpu"), load_config(preset))
    for options in plan.cases.values():
        group = registry.models()[options.models[0]].group
        ways = ["compile", "triton"] + ["py", "scan"] * (max(options.seq_len) <= MAX_LOOP_STEPS)
        assert {f"{group}_{way}" for way in ways} <= set(options.models)
    assert len(STEPS) == 17


def test_a_long_loop_is_skipped_and_so_is_a_rival_that_cannot_run(presets):
    for model in "linear_scan_py", "linear_scan_compile", "linear_scan_triton":
        with pytest.raises(Unsupported, match="more than 10,000 steps"):
            measure(model, seq_len=MAX_LOOP_STEPS + 1)
    with pytest.raises(Unsupported, match=r"\[rivals\]|needs a GPU"):
        measure("linear_scan_accelerated")


class Deciding(nn.Module):
    """A hidden choice is fed back. In row 0 it is a tie but for rounding, which `bias` decides."""

    def __init__(self, choose):
        super().__init__()
        self.choose, self.bias, self.gain, self.linear = choose, 1e-7, 1.0, nn.Linear(2, 2)

    def forward(self, x, h):
        scores = x + torch.tensor([self.bias, 0.0])
        return torch.tanh(self.gain * self.linear(h) + self.choose(scores).to(h.dtype)[:, None])


@pytest.mark.parametrize(
    "choose", [lambda s: s.argmax(1), lambda s: s.min(dim=1).indices, lambda s: s[:, 0] > s[:, 1]], ids="amc"
)
@pytest.mark.parametrize(
    ("attribute", "value", "status"), [("bias", -1e-7, "ok"), ("bias", 1.0, "wrong"), ("gain", 1.001, "wrong")]
)
def test_a_flip_by_rounding_passes_and_a_fault_does_not(choose, attribute, value, status):
    @fb.register_scan("deciding")
    def deciding(T, B, I, H):
        xs = torch.randn(T, B, 2)
        xs[2, 0] = 0.25
        return Deciding(choose), xs, torch.zeros(B, 2)

    register_variant("deciding", lambda cell: setattr(cell, attribute, value))
    problem = Reference(registry.models()["variant"].workload, task("variant").case, CPU).problem()
    assert problem.decided.T.tolist() == [[True, True, False, False], [True] * 4, [True] * 4]
    own, other = (registry.models()[name].create(problem=problem) for name in ("deciding_py", "variant"))
    assert not torch.equal(own.forward(*own.inputs)[1], other.forward(*other.inputs)[1])
    assert measure("variant").status == status
