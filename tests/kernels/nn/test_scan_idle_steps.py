"""What no used result depends on adds nothing to a gradient, even where that is only some steps of some rows."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import fastrnn_kernels as fk
from fastrnn_kernels.nn import scan_capture
from fastrnn_kernels.planning.scans import Bids
from tests.kernels.cells import SigmoidSpike

T, B, H = 4, 3, 4


class Weights(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step
        self.W, self.V, self.gain = (torch.nn.Parameter(torch.randn(size) / 2) for size in [(H, H), (H, H), H])

    def forward(self, x, state):
        return self.step(self, x, *state)


def late(term):
    """The output is the state that enters, so it never depends on the last input."""
    return lambda p, x, h, g: (h * p.gain, ((h @ p.W + term(p, x, h)).tanh(), g))


def behind(p, x, h, g):
    """The second recurrence reads the first through a map, and shows what it has read a step later."""
    h = ((h + x) @ p.W + x @ p.V).tanh()
    return g * p.gain, (h, (g + (h * p.gain).softmax(1)).tanh())


def root(p, x, h, g):
    h = (h @ p.W + x + g).tanh()
    return h, (h, (h * p.gain * x[:, :1]).abs().sqrt())


# Each step, with the first feature of each row's last input.
STEPS = {
    "infinite slope": (root, 0),
    "layer norm": (late(lambda p, x, h: F.layer_norm(x @ p.V, [H], p.gain)), math.nan),
    "behind": (behind, math.nan),
    "projection": (late(lambda p, x, h: x @ p.V), math.nan),
    "operand": (late(lambda p, x, h: (h * x) @ p.V), math.nan),
    "softmax": (late(lambda p, x, h: (x * p.gain).softmax(1)), math.nan),
    "perceptron": (late(lambda p, x, h: (x @ p.V).tanh() @ p.V), math.inf),
    "convolution": (late(lambda p, x, h: F.conv1d(x[..., None], p.V[..., None])[..., 0]), math.nan),
    "norm of the state": (late(lambda p, x, h: F.layer_norm(h + x, [H], p.gain)), math.nan),
    "surrogate": (late(lambda p, x, h: SigmoidSpike.apply(x * p.gain, 2.0) @ p.V), math.nan),
}
QUICK = list(STEPS)[:2]


def each_row_by_itself(cell, xs, state, lengths):
    ys = []
    for b, length in enumerate(lengths):
        own = [x[b : b + 1] for x in state]
        for x in xs[:length, b : b + 1]:
            y, own = cell(x, own)
            ys.append(y)
    return torch.cat(ys)


@pytest.mark.parametrize("lengths", [None, [T, 1, 3]], ids=["whole", "ragged"])
@pytest.mark.parametrize("engine", ["auto", "graph", pytest.param("rows", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in STEPS])
def test_each_row_s_last_step_spoils_no_gradient(name, engine, lengths, device, monkeypatch):
    if engine == "rows":
        monkeypatch.setattr(Bids, "of_cell", lambda bids, own: math.inf)
        monkeypatch.setattr(scan_capture, "_fusions", {})
        engine = "auto"
    step, feature = STEPS[name]
    cell, (xs, *state) = Weights(step).to(device), torch.randn(T + 2, B, H, device=device).split([T, 1, 1])
    xs, state = xs.clone(), [x[0].clone().requires_grad_() for x in state]
    xs[[length - 1 for length in lengths or [T] * B], range(B), 0] = feature
    leaves = [*cell.parameters(), xs.requires_grad_(), *state]
    ours = fk.scan(cell, xs, tuple(state), lengths=lengths, engine=engine)[0]
    exact = each_row_by_itself(cell, xs, state, lengths or [T] * B)
    gradients = [torch.autograd.grad(ys.square().sum(), leaves, materialize_grads=True) for ys in (ours, exact)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    "singular",
    [torch.sqrt, lambda z: z**0.3, lambda z: (1 - z.tanh()).acos(), lambda z: z.view(1, -1, 2).sqrt().view_as(z)],
    ids=["sqrt", "pow", "acos", "other axes"],
)
def test_an_infinite_slope_at_a_short_row_s_end_spoils_no_gradient_of_the_python_loop(singular, reverse):
    def step(p, x, h, g):
        h = (h @ p.W + x + g).tanh()
        return h, (h, singular((h * p.gain).square() * x[:, :1].square()))

    cell, lengths, xs = Weights(step).double(), [T, 1, 3], torch.randn(T, B, H, dtype=torch.float64)
    state = [torch.randn(B, H, dtype=torch.float64) for _ in "hg"]
    xs[[0 if reverse else length - 1 for length in lengths], range(B), 0] = 0
    leaves = [cell.W, cell.gain, xs.requires_grad_()]
    ours = fk.scan(cell, xs, state, lengths=lengths, reverse=reverse, engine="torch")[0]
    in_order = torch.stack([xs[:, b].flip(0).roll(length, 0) for b, length in enumerate(lengths)], 1) if reverse else xs
    exact = each_row_by_itself(cell, in_order, state, lengths)
    torch.testing.assert_close(*[torch.autograd.grad(ys.square().sum(), leaves) for ys in (ours, exact)])


@pytest.mark.parametrize("shape", [(2,), (4,), (1, 2)], ids=str)
@pytest.mark.parametrize("lengths", [[2, 1], [1, 1]], ids=str)
def test_the_python_loop_takes_no_part_of_a_parameter_for_an_idle_row(lengths, shape):
    """A sum over the rows that one of them has spoilt must not pass for zero."""

    def cell(x, state):
        h, g = state
        return (h := (h + g).tanh()), (h, (-scale / x).exp())

    scale, xs = torch.ones(shape, requires_grad=True), torch.ones(3, 2, shape[-1])
    xs[0, 1, -1], state = 0, [torch.zeros_like(xs[0])] * 2
    ours = fk.scan(cell, xs, state, lengths=lengths, engine="torch")[0]
    exact = each_row_by_itself(cell, xs, state, lengths) + 0 * scale
    found, wanted = (torch.autograd.grad(ys.sum(), scale)[0] for ys in (ours, exact))
    torch.testing.assert_close(found.where(found.isfinite() | (lengths == [1, 1]), wanted), wanted)


def test_the_python_loop_hides_no_nan_of_a_row_that_runs():
    table, tokens = torch.ones(2, 3, requires_grad=True), torch.ones(1, 2, dtype=torch.long)
    ys, _ = fk.scan(lambda x, h: h + F.embedding(x, table), tokens, torch.ones(2, 3), lengths=[1, 0], engine="torch")
    assert torch.autograd.grad(ys, table, torch.full_like(ys, math.nan))[0][1].isnan().all()


def test_the_python_loop_leaves_another_thread_s_nodes_alone():
    leaves = [torch.zeros(2, 3, requires_grad=True) for _ in range(2)]
    for _ in range(100):  # A new thread numbers its nodes from 0.
        h, captured = (x.sqrt() for x in leaves)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(fk.scan, lambda x, h: h + captured, torch.ones(1, 2, 3), h, [1, 0], engine="torch")
    assert all(d[1].isnan().all() for d in torch.autograd.grad(call.result()[0].sum(), leaves))


def test_a_second_derivative_sees_through_gradients_that_are_zero(device):
    cell, found = Weights(STEPS["layer norm"][0]).to(device), []
    xs, state = torch.randn(T, B, H, device=device, requires_grad=True), (torch.randn(B, H, device=device),) * 2
    for engine in "graph", "torch":
        ys, _ = fk.scan(cell, xs, state, engine=engine)
        zeros = torch.zeros_like(ys, requires_grad=True)
        (slope,) = torch.autograd.grad(ys, xs, zeros, create_graph=True)
        found += torch.autograd.grad(slope, zeros, xs.detach())
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


DELAYS = {
    "map between": lambda p, x, h, g: (g * 1, ((h @ p.W + x).tanh(), (h @ p.V).softmax(1))),
    "shift register": lambda p, x, h, g: (h[:, :2] * 1, (torch.cat([h[:, 2:], x[:, :2] * p.gain[:2]], 1), g)),
}


@pytest.mark.parametrize("name", DELAYS)
def test_with_lengths_a_delayed_result_gives_none_or_zeros_as_the_loop_does(name, device):
    cell, found = Weights(DELAYS[name]).to(device), []
    state = tuple(torch.randn(B, H, device=device, requires_grad=True) for _ in range(2))
    for steps in 1, 2:
        xs = torch.randn(steps, B, H, device=device, requires_grad=True)
        for engine in "auto", "torch":
            ys, _ = fk.scan(cell, xs, state, lengths=[steps, 1, 0], engine=engine)
            found.append(torch.autograd.grad(ys.sum(), [*cell.parameters(), xs, *state], allow_unused=True))
        torch.testing.assert_close(*found[-2:], rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_under_torch_compile(device):
    torch.compiler.reset()
    cell = Weights(STEPS["layer norm"][0]).to(device)
    compiled = torch.compile(lambda xs, state: fk.scan(cell, xs, state, engine="graph")[0], backend="aot_eager")
    for steps in 3, 4:
        xs, state = torch.randn(steps, B, H, device=device), tuple(torch.randn(B, H, device=device) for _ in range(2))
        xs[-1] = math.inf
        results = compiled(xs, state), fk.scan(cell, xs, state, engine="torch")[0]
        torch.testing.assert_close(*[torch.autograd.grad(ys.sum(), [cell.V, cell.gain]) for ys in results])
