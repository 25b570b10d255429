"""A step that the kernels cannot take runs in the general engine or as its loop, and the reason names the cause."""

import copy
import random
import re
import warnings

import pytest
import torch
from torch import nn

import fastrnn_kernels as fk
from tests.kernels.helpers import assert_close
from tests.kernels.scan_helpers import run_scan

B, H = 3, 4
W = torch.linspace(-1, 1, H * H, dtype=torch.float64).view(H, H)


class Centred(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad - grad.mean(1, keepdim=True)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.1, 0.1)


def branching(x, h):
    return h + x if h.sum() > 0 else h - x


# A cell cannot hold these, and must not take them for something that it can.
NO_CELLS = {
    "softmax": lambda x, h: (h + x).softmax(1),
    "roll": lambda x, h: h.roll(1, 1) + x,
    "batch mean": lambda x, h: h - h.mean(0) + x,
    "sum of everything": lambda x, h: h / h.sum() + x,
    "first row": lambda x, h: h[:1] + x,
    "product of rows": lambda x, h: W[:B, :B] @ h + x,
    "matrix from the input": lambda x, h: (h[:, None] @ (x[:, :, None] * W))[:, 0],
    "rounding": lambda x, h: h.half().double() + x,
    "integers": lambda x, h: (3 * h).long() + x,
    "backward across units": lambda x, h: Centred.apply(h) + x,
    "lookup": lambda x, h: W[h.argmax(1)] + x,
}
GENERAL = {
    "sort": (lambda x, h: (h + x).sort(1).values, "sort of a value that depends on the state"),
    "rounding": (lambda x, h: h.half().float() + x, "do not round to torch.float16"),
    "small integers": (lambda x, h: (3 * h).to(torch.int8) + x, "cast to torch.int8"),
    "two indices": (lambda x, h: h[x[0, :B].argsort(), h.argmax(1)][:, None] + x, "only one tensor.*Use gather"),
    "floor division": (lambda x, h: torch.div(h, 0.3, rounding_mode="floor") + x, "div with a rounding_mode .*Divide"),
}
REFUSED = {
    "sampling": (lambda x, h: torch.poisson(h.abs()) + x, "poisson draws random numbers"),
    "changed state": (lambda x, h: h.mul_(0.5) + x, "changes its state in place"),
    "data in a shape": (lambda x, h: h + x[x > 0].sum(), "data|Dynamo"),
    "data in Python": (lambda x, h: h * max(x[0, 0].item(), 0) + x, "data|item"),
    "printing": (lambda x, h: print(end="") or h + x, "print"),
    "branch on data": (branching, "Dynamo cannot trace the cell .*ranching"),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", NO_CELLS)
def test_what_reads_across_units_or_rows_is_no_cell(name, steps_run):
    arguments = NO_CELLS[name], torch.randn(2, B, H, dtype=torch.float64), torch.randn(B, H, dtype=torch.float64)
    assert_close(run_scan(*arguments, engine="auto"), run_scan(*arguments, engine="torch"), 1e-12)
    assert not steps_run


@pytest.mark.parametrize("name", GENERAL)
def test_the_general_engine_takes_what_the_kernels_refuse_for_a_named_cause_and_line(name):
    cell, reason = GENERAL[name]
    xs, state = torch.randn(2, B, H), torch.randn(B, H)
    line = re.escape(f"{__file__}:{cell.__code__.co_firstlineno} ")
    with pytest.raises(RuntimeError, match=f"({reason}).*, at {line}"):
        fk.scan(cell, xs, state, engine="triton")
    route = fk.explain(fk.Scan(cell), xs, state)
    assert route.backend == "cuda-graph" and re.search(f"({reason}).*, at {line}", route.reason)


def test_explain_names_each_recurrence_and_every_obstacle():
    def cell(x, state):
        h = (state[0] + x).tanh()
        g = state[1].sort(1).values
        g = g.softmax(1).lgamma()
        return h, g.cumprod(1) + h

    state = torch.randn(2, B, H).unbind()
    route = fk.explain(fk.Scan(cell), torch.randn(2, B, H), state)
    assert [part.backend.partition("-")[0] for part in route.parts] == ["triton", "cuda"] and route == route.parts[1]
    lines = dict(re.findall(r"(\w+) of a value.*?\.py:(\d+)", route.reason))
    first = cell.__code__.co_firstlineno
    assert lines == {"sort": str(first + 2), "lgamma": str(first + 3), "cumprod": str(first + 4)}


@pytest.mark.slow
def test_a_step_that_would_take_minutes_to_compile_goes_to_the_general_engine_unless_the_kernels_are_asked_for(
    monkeypatch,
):
    def cell(x, h):
        return h + (h[:, :, None] * x[:, None] + h[:, None]).sin().cos().exp().log1p().tanh().sum(1) / 50

    xs, state = torch.randn(2, B, 30), torch.randn(B, 30)
    monkeypatch.setattr("fastrnn_kernels.engines.rows.engine.MAX_NODES", 10)
    assert "minutes to compile" in fk.explain(fk.Scan(cell), xs, state).reason
    assert fk.explain(fk.Scan(cell, engine="triton"), xs, state).backend.startswith("triton")


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_cause_and_the_line(name, steps_run):
    cell, reason = REFUSED[name]
    xs, state = torch.randn(2, B, H, dtype=torch.float64), torch.randn(B, H, dtype=torch.float64)
    line = re.escape(f"{__file__}:{cell.__code__.co_firstlineno + (cell is branching)} ")
    with pytest.raises(RuntimeError, match=f"({reason}).*, at {line}"):
        fk.scan(cell, xs, state, engine="triton")
    route = fk.explain(fk.Scan(cell), xs, state)
    assert route.backend == "torch-loop" and re.search(f"({reason}).*, at {line}", route.reason)

    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            results = []
            for engine in "auto", "torch":
                torch.manual_seed(0)
                results.append(fk.scan(cell, xs, state.clone(), engine=engine))
            torch.testing.assert_close(*results, rtol=0, atol=0)
    assert [route.reason in str(warning.message) for warning in caught] == [True]
    assert not steps_run


class Counting(nn.RNNCell):
    calls = 0

    def forward(self, x, h):
        self.calls += 1
        return super().forward(x, h)


class Logging(nn.RNNCell):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.log = []

    def forward(self, x, h):
        self.log.append(h.detach())
        return super().forward(x, h)


class Normalising(nn.RNNCell):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.norm = nn.BatchNorm1d(H)

    def forward(self, x, h):
        return super().forward(self.norm(x), h)


@pytest.mark.parametrize(
    ("build", "reason", "effects"),
    [
        (Counting, "assigns to `calls`", lambda cell: cell.calls),
        (Logging, "changes a container", lambda cell: len(cell.log)),
        (Normalising, "changes a parameter, buffer or captured tensor", lambda cell: cell.norm.num_batches_tracked),
    ],
)
def test_a_side_effect_happens_once_for_each_step(build, reason, effects):
    cell, xs, state = build(H, H), torch.randn(5, B, H), torch.randn(B, H)
    twin = copy.deepcopy(cell)
    with pytest.warns(UserWarning, match=f"{reason}.*, at {re.escape(__file__)}"):
        results = run_scan(cell, xs, state, engine="auto")
    assert_close(results, run_scan(twin, xs, state, engine="torch"), 0)
    assert effects(cell) == 5


@pytest.mark.filterwarnings("ignore:fastrnn_kernels runs")
def test_a_hook_on_a_gradient_acts_at_every_step():
    """Some versions of Dynamo make the hook an autograd.Function, which is fused."""

    def cell(x, h):
        h = 2 * h + x
        h.register_hook(lambda grad: grad.clamp(-1, 1))
        return h

    xs, state = torch.randn(3, B, H), torch.randn(B, H)
    assert_close(run_scan(cell, xs, state, engine="auto"), run_scan(cell, xs, state, engine="torch"), 1e-6)


@pytest.mark.parametrize(
    ("cell", "reason"),
    [
        (lambda x, h: h * random.random() + x, "random"),
        (lambda x, h: torch.cat([h, x], 1), r"enters the step as \[3, 4\] .* leaves it as \[3, 8\]"),
    ],
)
def test_what_would_differ_from_the_loop_is_refused(cell, reason):
    with pytest.raises(RuntimeError, match=f"cannot serve this call: .*{reason}"):
        fk.scan(cell, torch.randn(2, B, H).double(), torch.randn(B, H).double(), engine="triton")


def test_a_backward_that_is_not_linear_is_not_run_once_for_all_steps():
    weight = W.clone().requires_grad_()
    with pytest.raises(RuntimeError, match="not linear"):
        fk.scan(lambda x, h: h @ Clipped.apply(weight) + x, torch.randn(2, B, H).double(), W[:B], engine="triton")


def test_a_state_of_integers_is_no_cell():
    layer, state = fk.Scan(lambda x, state: (state[0] + x, state[1] + 1)), (torch.randn(B, H), torch.zeros(B, 1).long())
    assert "triton-rows" in [part.backend for part in fk.explain(layer, torch.randn(2, B, H), state).parts]


def test_a_read_out_that_mixes_rows_stays_in_the_loop_only_with_lengths():
    def cell(x, h):
        h = torch.tanh(h + x)
        return h - h.mean(0), h

    xs, state = torch.randn(2, B, H), torch.randn(B, H)
    assert_close(run_scan(cell, xs, state), run_scan(cell, xs, state, engine="torch"), 1e-6)
    assert fk.explain(fk.Scan(cell), xs, state, lengths=[2, 1, 1]).backend == "triton-rows"


@pytest.mark.filterwarnings("ignore:fastrnn_kernels runs")
@pytest.mark.parametrize("engine", ["auto", "triton"])
def test_a_mistake_in_the_cell_is_named(engine, caplog):
    xs, state = torch.randn(2, B, 5), torch.randn(B, H)
    with pytest.raises(RuntimeError, match=r"size of tensor|broadcast"):
        fk.scan(lambda x, h: h + x, xs, state, engine=engine)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
    with pytest.raises((TypeError, RuntimeError), match=r"returned \(Tensor, Tensor, Tensor\)"):
        fk.scan(lambda x, h: (h, h, h), xs, state, engine=engine)
