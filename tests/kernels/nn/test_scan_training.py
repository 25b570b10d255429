"""What a training loop does around a scan: it accumulates, leaves results out, refills buffers and changes results."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastrnn_kernels as fk
from fastrnn_kernels._compat.triton import INTERPRETED
from fastrnn_kernels.runtime import gemm
from tests.kernels.cells import CELLS, TORCHRECURRENT
from tests.kernels.helpers import assert_close
from tests.kernels.scan_helpers import (
    assert_as_accurate_as_the_loop,
    assert_is_the_loop,
    build_case,
    draw_arguments,
    ragged,
    train,
    under_autocast,
)

T, B, H = 3, 2, 4
CASES = CELLS | TORCHRECURRENT


class Written(nn.Module):
    """A cell whose step is `function(self, x, state)`, with four matrices and two vectors to choose from."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.W, self.V, self.R, self.Q = (nn.Parameter(torch.randn(H, H) / 2) for _ in range(4))
        self.a, self.b = (nn.Parameter(torch.randn(H)) for _ in range(2))

    def forward(self, x, state):
        return self.function(self, x, state)


def arguments(device, steps=T):
    return torch.randn(steps, B, H, device=device), torch.randn(B, H, device=device)


def both(run):
    """Holds `run(engine)` of the kernels against that of the loop. NaN equals nothing."""
    results = []
    for engine in "triton", "torch":
        torch.manual_seed(0)
        results.append(run(engine))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


SHARING = {
    "two biases": lambda p, x, h: (F.linear(x, p.W, p.a) + F.linear(h, p.R, p.b)).tanh(),
    "sum of weights": lambda p, x, h: (x @ (p.W.t() + p.V.t()) + h @ (p.R - (-p.Q))).tanh(),
    "sum of vectors": lambda p, x, h: h * (p.a.view(1, H) + p.b.view(1, H)) + x,
    "gate by gate": lambda p, x, h: (F.linear(x, p.W) + F.linear(h, p.R)).sigmoid() * (F.linear(x, p.V) + h @ p.Q),
    "stacked by the cell": lambda p, x, h: F.glu(F.linear(h, torch.cat([p.R, p.Q]))) + x,
    "one weight twice": lambda p, x, h: F.linear(F.linear(h, p.R).tanh(), p.R) + F.linear(x, p.R) + x,
    "read-out": lambda p, x, h: (h @ (p.W.t() + p.V.t()), h.tanh() + x),
}


@pytest.mark.parametrize("name", SHARING)
def test_no_two_gradients_share_memory(name, device):
    assert_is_the_loop(Written(SHARING[name]).to(device), *arguments(device))


def test_inputs_that_are_summed_or_passed_through_get_gradients_of_their_own(fused):
    def cell(x, h):
        return (x[2].t(), x[3].t()), h.tanh() + (x[0].t() + x[1].t()).cumsum(1)

    xs = [torch.randn(T, H, H, **fused, requires_grad=True) for _ in range(4)]
    (first, second), last = fk.scan(cell, xs, torch.zeros(H, H, **fused), engine="triton")
    gradients = torch.autograd.grad(((first + second) * last).sum(), xs)
    assert len({gradient.untyped_storage().data_ptr() for gradient in gradients}) == 4


@pytest.mark.parametrize("steps", [1, 2, 3, 12])
@pytest.mark.parametrize("seed", range(3))
def test_a_gradient_is_none_until_the_steps_reach_it(steps, seed, fused):
    """Each state feeds the next a step later. Q's gate shares a product with R's, and feeds only the last state."""

    def step(p, x, state):
        first, second, _ = state
        return second * p.b, ((x @ p.W + first @ p.R).tanh(), first * p.a, (first @ p.Q + x @ p.V).sin())

    state = [torch.randn(B, H, **fused) for _ in range(3)]
    assert_is_the_loop(Written(step).to(**fused), torch.randn(steps, B, H, **fused), state, seed=seed)


@pytest.mark.parametrize("trained", ["xs", "first", "second", "gain"])
@pytest.mark.parametrize("steps", [1, 2])
def test_a_result_requires_a_gradient_only_if_the_loop_s_does(trained, steps, fused):
    given = {"xs": (steps, B, H), "first": (B, H), "second": (B, H), "gain": (H,)}
    xs, first, second, gain = (
        torch.ones(shape, **fused, requires_grad=name == trained) for name, shape in given.items()
    )

    def cell(x, state):
        return (state[1] * 2, state[0] * gain), (state[0] + x, state[0].detach() * gain)

    def flags(engine):
        ys, last = fk.scan(cell, xs, (first, second), engine=engine)
        return [result.requires_grad for result in (*ys, *last)]

    assert flags("triton") == flags("torch")


@pytest.mark.parametrize("reverse", [False, True])
def test_a_last_step_that_no_output_sees_adds_nothing_to_a_weight_s_gradient(reverse, device):
    def run(engine):
        cell = Written(lambda p, x, h: (h, (x @ p.W + (h * x) @ p.R).tanh())).to(device)
        xs, state = arguments(device)
        xs[0 if reverse else -1] = torch.nan
        ys, _ = fk.scan(cell, xs.requires_grad_(), state, reverse=reverse, engine=engine)
        return torch.autograd.grad(ys.sum(), [xs, cell.W, cell.R])

    both(run)


@pytest.mark.parametrize("cut", [torch.detach, lambda h: (h > 0).float()], ids=["detach", "threshold"])
@pytest.mark.parametrize("frozen", ["", "WR", "V"])
def test_a_layer_above_one_without_a_gradient_trains(cut, frozen, device):
    def step(p, x, state):
        h = cut((F.linear(x, p.W) + F.linear(state[0], p.R)).tanh())
        g = (F.linear(h, p.V) + F.linear(state[1], p.Q)).tanh()
        return g, (h, g)

    def gradients(engine):
        cell, (xs, h) = Written(step).to(device), arguments(device)
        for name in frozen:
            getattr(cell, name).requires_grad_(False)
        fk.scan(cell, xs, (h, h), engine=engine)[0].sum().backward()
        return {name: parameter.grad for name, parameter in cell.named_parameters()}

    both(gradients)


def test_the_caller_may_refill_whatever_the_loop_does_not_save(device):
    def run(engine):
        linear, context = nn.Linear(2 * H, H, device=device), torch.randn(B, H, device=device)
        (xs, state), drive, options = arguments(device), arguments(device)[0], ragged(T, B, device)

        def cell(x, state):
            return linear(torch.cat([x[0], state[0]], 1)).tanh() * state[1], (0.5 * state[1] + x[1] + context).sin()

        ys, _ = fk.scan(cell, (xs, drive), (state, state.clone().requires_grad_()), engine=engine)
        masked, _ = fk.scan(cell, (xs, drive), (state, state), engine=engine, **options)
        for buffer in xs, state, drive, context, linear.bias.data, *options.values():
            buffer.fill_(1)
        return torch.autograd.grad((ys + masked).sum(), list(linear.parameters()))

    both(run)


@pytest.mark.parametrize(
    "step",
    [
        lambda p, x, h: ((new := (h + x).tanh(), new @ p.W), new),
        lambda p, x, h: (((h @ p.W).softmax(1), (x @ p.V).exp()), h * (x @ p.V).exp().cumsum(1)),
        lambda p, x, h: ((h.view(B, 2, 2), (h @ p.W).view(B, 2, 2)), h * p.a + x),
    ],
    ids=["read by a read-out", "saved by their operators", "reshaped"],
)
def test_outputs_may_be_changed_in_place_and_detached(step, device):
    def run(engine):
        cell = Written(step).to(device)
        ys, _ = fk.scan(cell, *arguments(device), engine=engine)
        gradient = torch.autograd.grad(sum(y.mul_(2).sum() for y in ys), cell.W)
        return gradient, [y.detach_() for y in ys]

    both(run)


def test_a_last_state_of_several_axes_may_be_detached_in_place(fused):
    xs = torch.randn(T, B, 2, 2, **fused, requires_grad=True)
    assert not fk.scan(lambda x, v: 0.9 * v + x, xs, xs[0].detach(), engine="triton")[1].detach_().requires_grad


@pytest.mark.parametrize("place", ["input", "state"])
def test_autocast_keeps_an_fp32_addend_beside_a_linear_map(place, device):
    linear, rest = nn.Linear(H, H, bias=False, device=device), torch.full((H,), -65.0, device=device)
    (xs, state), scan = arguments(device, 1), under_autocast(torch.bfloat16)

    def cell(x, v):
        return 0.5 * v + rest + linear(x if place == "input" else v)

    ours, loop = (scan(cell, xs, state, engine=engine)[0] + 65 for engine in ("triton", "torch"))
    torch.testing.assert_close(ours, loop, rtol=0, atol=0.02)


LINEAR_MAPS = {
    "linear": lambda x, p: F.linear(x, p.W, p.a),
    "addmm with alpha": lambda x, p: torch.addmm(x[:, :1], x, p.W.t(), alpha=0.5, beta=2),
    "from the left": lambda x, p: (p.W @ x.t()).t(),
    "einsum": lambda x, p: torch.einsum("bi,oi->bo", x, p.W),
    "addmv": lambda x, p: torch.addmv(x[:, 0], x, p.W[0])[:, None] * x,
    "float64": lambda x, p: (x.double() @ p.W.double()).float(),
    "complex": lambda x, p: (torch.fft.fft(x) @ torch.fft.fft(p.W).t()).imag,
}


@pytest.mark.parametrize("name", LINEAR_MAPS)
@pytest.mark.parametrize("place", ["before", "after"])
def test_every_linear_map_of_a_sequence_goes_through_our_gemms(name, place, device, monkeypatch):
    """Only they keep a weight's gradient, which is a long sum, clear of cuBLAS's fault."""
    sums, weight_gradient, linear_map = [], gemm.Linear._weight_gradient, LINEAR_MAPS[name]
    monkeypatch.setattr(gemm.Linear, "_weight_gradient", lambda *args: sums.append(args[6]) or weight_gradient(*args))

    def step(p, x, h):
        if place == "before":
            return h.tanh() + linear_map(x, p).softmax(1)
        return linear_map(h, p).softmax(1), h.tanh() + x

    cell, (xs, state) = Written(step).to(device), arguments(device)
    assert_close(train(cell, xs, state), train(cell, xs, state, engine="torch"), 1e-4)
    assert sums and set(sums) == {T * B}


@pytest.mark.parametrize("name", ["nn.LSTMCell", "peephole"])
def test_a_compiled_scan_of_any_length_has_no_matmul_of_torch_s(name, device):
    graphs = []

    def compiler(graph, examples):
        graphs.append(graph.code)
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    torch.compiler.reset()
    backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=compiler)
    cell, xs, state = build_case(CELLS[name], device=device, dtype=torch.float32)
    assert_is_the_loop(cell, xs, state, scan=torch.compile(fk.scan, fullgraph=True, dynamic=True, backend=backend))
    assert len(graphs) == 2 and not any("mm." in code for code in graphs)


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in CELLS)) for name in CASES])
def test_a_ragged_batch_under_autocast_trains_as_the_loop_does(name, fused):
    if INTERPRETED:
        pytest.skip("the IR's interpreter runs it, or a GPU")
    sizes = 4, 8, 12, 16, fused["device"], torch.float32
    cell, *_ = build_case(CASES[name], *sizes)
    calls = [(*draw_arguments(CASES[name], *sizes), ragged(4, 8, fused["device"])) for _ in range(6)]
    assert_as_accurate_as_the_loop(cell, calls, "fp16", under_autocast(torch.float16))


def test_a_scan_of_an_lstm_cell_gets_the_plan_and_the_gemms_of_an_lstm(device, monkeypatch):
    def gemms_of(call):
        sizes, gemm_for = [], gemm._gemm_for

        def watched(*args):
            handle, multiply = gemm_for(*args)
            return handle, lambda *args: sizes.append((args[2], args[5], *args[9:12])) or multiply(*args)

        with monkeypatch.context() as patch, fk.record_routes() as routes:
            patch.setattr(gemm, "_gemm_for", watched)
            call()[0].sum().backward()
        return routes, sizes

    xs, state = torch.randn(T, B, 5, device=device, requires_grad=True), (torch.zeros(B, 80, device=device),) * 2
    scanned = gemms_of(lambda: fk.scan(nn.LSTMCell(5, 80, device=device), xs, state))
    assert scanned == gemms_of(lambda: fk.LSTM(5, 80, device=device)(xs))
    assert len(scanned[0]) == 1 and len(scanned[1]) == 4
