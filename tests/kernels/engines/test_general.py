"""The general engine runs any step that can be traced. Under the interpreter, its steps run as they were traced."""

import gc
import math
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastrnn_kernels as fk
from fastrnn_kernels import _compat
from fastrnn_kernels.compiler.frontend import trees
from fastrnn_kernels.engines.general import convolutions, walk
from tests.kernels.cells import CELLS, SigmoidSpike
from tests.kernels.helpers import assert_close
from tests.kernels.scan_helpers import (
    assert_as_accurate_as_the_loop,
    build_case,
    ragged,
    run_exact,
    run_scan,
    train,
    under_autocast,
)

B, H = 3, 6


class Written(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.linear, self.gru, self.conv = nn.Linear(2 * H, H), nn.GRUCell(H, H), nn.Conv1d(4, 2, 3, padding=1)
        self.W, self.memory = nn.Parameter(torch.randn(H, H) / 2), nn.Parameter(torch.randn(B, 4, H))
        self.pole = nn.Parameter(torch.randn(H))

    def forward(self, x, state):
        return self.function(self, x, state)


def attention(p, x, h):
    weights = (p.memory @ (h @ p.W)[:, :, None]).softmax(1)
    return p.gru(p.linear(torch.cat([x, (weights * p.memory).sum(1)], 1)), h)


def delta_rule(p, x, S):
    key = F.normalize(x @ p.W)
    S = 0.9 * S + key[:, :, None] * (x - torch.einsum("bk,bkv->bv", key, S))[:, None]
    return torch.einsum("bk,bkv->bv", x, S) @ p.W, S


def viterbi(p, x, scores):
    best, pointers = (scores[:, :, None] + p.W).max(1)
    return pointers, best + x


def sampler(p, x, state):
    h, token = state
    h = p.gru(x + p.W[token], h)
    logits = h @ p.W
    return logits, (h, logits.argmax(1))


def complex_sine(p, x, h):
    h = torch.polar(p.pole.sigmoid(), p.pole) * (h / 4).sin() + torch.complex(x, x @ p.W)
    return h.real, h


def down_and_up(p, x, h):
    """One weight serves a strided convolution, a transposed one in groups, and a plain product."""
    weight = p.W.view(2, 2, 3, 3) / 3
    small = F.conv2d(h + x.view(B, 2, 3, 1), weight, stride=2, padding=1).tanh()
    return F.conv_transpose2d(small, weight, stride=2, padding=1, groups=2)[:, 1:3] * weight[0] + h / 2


def rows(*shape):
    return lambda: torch.randn(B, *shape) / 2


STEPS = {
    "attention": (attention, rows(H)),
    "crf": (lambda p, x, alpha: (alpha[:, :, None] + p.W).logsumexp(1) + x, rows(H)),
    "delta rule": (delta_rule, rows(H, H)),
    "viterbi": (viterbi, rows(H)),
    "sampler": (sampler, lambda: (rows(H)(), torch.zeros(B, dtype=torch.int64))),
    "convolution": (lambda p, x, h: p.conv(torch.cat([x.view(B, 2, 3), h], 1)).tanh(), rows(2, 3)),
    "down and up": (down_and_up, rows(2, 3, 3)),
    "batch norm": (lambda p, x, h: F.batch_norm(h @ p.W + x, None, None, training=True, eps=0.1), rows(H)),
    "surrogate": (lambda p, x, h: SigmoidSpike.apply(h.roll(1, 1) - p.pole, 2.0) * x + h / 2, rows(H)),
    "one weight twice": (lambda p, x, h: ((h @ p.W).softmax(1) @ p.W + x).tanh(), rows(H)),
    "solve": (lambda p, x, h: torch.linalg.solve_ex(h.diag_embed().exp() + p.W / 9, x)[0].tanh(), rows(H)),
}


def case(name, device, T=5):
    step, state = STEPS[name]
    moved = trees.map_leaves(lambda x: x.to(device), (torch.randn(T, B, H), state()))
    return Written(step).to(device), *moved


def assert_trains_as_the_loop(*arguments, engine="graph", **options):
    assert_close(train(*arguments, engine=engine, **options), run_exact(*arguments, train, **options), 3e-5)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("masked", [False, True], ids=["plain", "ragged and reversed"])
@pytest.mark.parametrize("name", STEPS)
def test_a_step_is_its_loop(name, masked, device):
    cell, xs, state = case(name, device)
    options = {"reverse": True, **ragged(5, B, device)} if masked else {}
    with fk.record_routes() as routes:
        assert_trains_as_the_loop(cell, xs, state, **options)
    assert routes[0].backend == "cuda-graph"
    assert_trains_as_the_loop(cell, xs, state, **options)  # on a GPU, the first call captures and the second replays


def test_a_complex_state(device):
    arguments = Written(complex_sine).to(device), torch.randn(5, B, H, device=device)
    arguments += (torch.randn(B, H, dtype=torch.complex64, device=device),)
    for _ in range(2):
        assert_close(train(*arguments, engine="graph"), train(*arguments, engine="torch"), 3e-5)


@pytest.mark.parametrize("name", ["nn.LSTMCell", "lif_boxcar"])
def test_it_can_be_forced_on_any_cell(name, device):
    arguments = build_case(CELLS[name], device=device, dtype=torch.float32)
    assert fk.explain(fk.Scan(arguments[0], engine="graph"), *arguments[1:]).backend == "cuda-graph"
    assert_trains_as_the_loop(*arguments, engine="graph")


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("T", [1, 2, 13])
def test_what_the_loss_leaves_out_adds_nothing_in_any_block_of_steps(T, reverse, device, monkeypatch):
    """The last input is NaN, and reaches only the last state. The second output has an infinite slope."""
    monkeypatch.setattr("fastrnn_kernels.sizes.MIN_BLOCK_BYTES", 0)
    cell = Written(lambda p, x, h: ((h * p.pole, (h - h).sqrt()), ((h * x) @ p.W).softmax(1))).to(device)
    xs, state = torch.randn(T, B, H, device=device), torch.randn(B, H, device=device)
    xs[0 if reverse else -1] = math.nan

    def gradients(engine):
        (ys, _), _ = fk.scan(cell, xs, state, reverse=reverse, engine=engine)
        return torch.autograd.grad(ys.square().sum(), [cell.W, cell.pole], allow_unused=True)

    torch.testing.assert_close(gradients("graph"), gradients("torch"))


@pytest.fixture
def functions(monkeypatch):
    """The list gets each step function that is made."""
    made, initialise = [], walk.Walk.__init__
    monkeypatch.setattr(walk.Walk, "__init__", lambda *a, **k: made.append(a[1]) or initialise(*a, **k))
    return made


def test_the_backward_pass_loads_a_result_that_its_own_gradient_reads(functions, device):
    cell = Written(lambda p, x, alpha: (alpha[:, :, None] * p.W).logsumexp(1) + x).to(device)
    run_scan(cell, *case("crf", device)[1:], engine="graph")
    assert ["logsumexp" in function.module.code for function in functions] == [True, False]


def test_a_convolution_saves_one_sum_and_takes_its_weight_s_gradient_after_the_loop(functions, device):
    cell = Written(lambda p, x, h: p.conv(torch.cat([x.view(B, 2, 3), h], 1)).sin()).to(device)
    run_scan(cell, *case("convolution", device)[1:], engine="graph")
    forward, backward = functions
    assert [value.name for value in forward.groups[1]] == ["sin", "sin", "add"]
    (node,) = backward.module.graph.find_nodes(op="call_function", target=torch.ops.aten.convolution_backward.default)
    assert node.args[-1][:2] == [True, False]


def test_a_convolution_that_widens_the_input_stays_beside_that_of_the_state(functions, device):
    def step(p, x, h):
        return (F.conv1d(x[:, None, :3], p.conv.weight[:, :1], padding=1) + p.conv(torch.cat([h, -h], 1))).tanh()

    assert_trains_as_the_loop(Written(step).to(device), *case("convolution", device)[1:])
    assert functions[0].module.code.count("aten.convolution.default(") == 2


class Gated(nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x, h):
        gate, candidate = F.interpolate(self.conv(torch.cat([x, h], 1)), h.shape[2:]).chunk(2, 1)
        return gate.sigmoid() * candidate.tanh() + h / 2


@pytest.mark.parametrize(
    ("conv", "sizes"),
    [
        (lambda: nn.Conv2d(3, 4, 3, padding=1), (3, 4)),
        (lambda: nn.Conv2d(3, 4, (2, 3), stride=(2, 1), padding=(0, 3), dilation=(1, 2), bias=False), (5, 3)),
        (lambda: nn.Conv1d(3, 4, 3, stride=2, padding=2, dilation=2), (6,)),
    ],
    ids=["plain", "strided and dilated", "one axis"],
)
def test_a_convolution_is_a_gemm_only_in_strict_fp32(conv, sizes, functions, device, monkeypatch):
    monkeypatch.setattr(convolutions, "MIN_CHANNELS", 0)
    arguments = Gated(conv()).to(device), *(torch.randn(*x, *sizes, device=device) for x in [(3, B, 1), (B, 2)])
    assert_close(run_scan(*arguments, engine="graph"), run_exact(*arguments), 3e-5)
    assert functions and not any("convolution" in function.module.code for function in functions)
    torch.backends.cuda.matmul.allow_tf32 = True
    assert_close(run_scan(*arguments, engine="graph"), run_exact(*arguments), 3e-5)
    assert "convolution" in functions[-1].module.code


def test_autocast(device):
    calls = [(*case("attention", device)[1:], {}) for _ in range(6)]
    autocast = under_autocast(torch.bfloat16)

    def scan(*arguments, engine):
        return autocast(*arguments, engine="graph" if engine == "triton" else engine)

    assert_as_accurate_as_the_loop(case("attention", device)[0], calls, "bf16", scan)


def test_second_derivatives_and_checkpointing(device):
    cell, xs, state = case("attention", device)

    def penalty(engine):
        ys, _ = checkpoint(fk.Scan(cell, engine=engine), xs.requires_grad_(), state, use_reentrant=False)
        (first,) = torch.autograd.grad(ys.square().sum(), xs, create_graph=True)
        return torch.autograd.grad(first.square().sum() + ys.sum(), [cell.W, cell.memory])

    torch.testing.assert_close(penalty("graph"), penalty("torch"), rtol=1e-4, atol=1e-5)


def test_torch_compile_makes_one_graph_for_every_length(device):
    torch.compiler.reset()
    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    cell, compiled = case("attention", device)[0], torch.compile(fk.scan, fullgraph=True, backend=counter)
    for T in 2, 3, 4:
        arguments = cell, *case("attention", device, T)[1:]
        assert_close(run_scan(*arguments, scan=compiled, engine="graph"), run_exact(*arguments), 3e-5)
    assert counter.frame_count == 2


def test_dropout_is_drawn_for_each_step_and_kept_for_the_backward_pass(device):
    xs = torch.ones(20, B, 32, device=device, requires_grad=True)
    ys, _ = fk.scan(lambda x, h: F.dropout(x + 0 * h.roll(1, 1)), xs, xs[0].detach(), engine="graph")
    assert len(ys.detach().flatten(1).unique(dim=0)) == 20
    torch.testing.assert_close(torch.autograd.grad(ys.sum(), xs)[0], ys)


@pytest.fixture
def replaying(device, monkeypatch):
    """The list gets the length of each graph that is captured. On a CPU, a graph is a function of its buffers."""
    captured, capture, initialise = [], walk._Graphs._capture, walk.Walk.__init__

    def capture_on_cpu(graphs, own, steps):
        sequences = [buffer[:steps] for buffer in (*graphs.read, *graphs.written)]
        buffers = graphs.fixed, graphs.carried
        return SimpleNamespace(replay=lambda: walk._copy(buffers[1], own.launch(steps, sequences, *buffers)))

    if device == "cpu":
        capture = capture_on_cpu
        monkeypatch.setattr(
            walk.Walk, "__init__", lambda *a, **k: initialise(*a, **k) or setattr(a[0], "_replays", True)
        )
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: None)
    monkeypatch.setattr(walk._Graphs, "_capture", lambda *args: captured.append(args[-1]) or capture(*args))
    return captured


@pytest.mark.parametrize("reverse", [False, True])
def test_graphs_serve_any_length_and_new_weights_and_calls_that_overlap(reverse, replaying, device):
    cell = Written(lambda p, x, h: ((h @ p.W + p.pole).softmax(1) + x).tanh()).to(device)
    assert_trains_as_the_loop(cell, *case("crf", device, 2)[1:], reverse=reverse)
    count = len(replaying)
    assert replaying[:5] == [16, 8, 4, 2, 1]
    cell.W.data.mul_(2)
    calls = [[x.requires_grad_() for x in case("crf", device, T)[1:]] for T in (37, 1, 16)]

    def gradients(engine):
        results = [fk.scan(cell, *call, reverse=reverse, engine=engine) for call in calls]
        loss = sum(ys.sin().sum() + last.sum() for ys, last in results)
        return results, torch.autograd.grad(loss, [cell.W, cell.pole])

    torch.testing.assert_close(gradients("graph"), gradients("torch"), rtol=1e-4, atol=1e-4)
    assert len(replaying) == count


def test_the_buffers_are_bounded_and_are_freed_with_the_cell(replaying, device, monkeypatch):
    walk._staged.clear()
    cell, *arguments = build_case(CELLS["nn.RNNCell"], H=7, device=device, dtype=torch.float32)
    run_scan(cell, *arguments, engine="graph")
    assert len(walk._staged) == 2
    del cell
    gc.collect()
    assert not walk._staged
    monkeypatch.setattr(walk, "MAX_STAGING_BYTES", 0)
    run_scan(*build_case(CELLS["nn.RNNCell"], H=7, device=device, dtype=torch.float32), engine="graph")
    assert len(walk._staged) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["attention", "viterbi"])
def test_inductor_compiles_both_passes_on_a_cpu(name, device, monkeypatch):
    initialise = walk.Walk.__init__

    def compiling(own, function, reverse, compiles):
        initialise(own, function, reverse, compiles)
        own._step = _compat.inductor.compile(function.module, function.examples)
        assert own._step is not function.module

    monkeypatch.setattr(walk.Walk, "__init__", compiling)
    arguments = case(name, device)
    assert_close(run_scan(*arguments, engine="graph"), run_exact(*arguments), 3e-5)


@pytest.mark.gpu
def test_it_runs_inside_the_user_s_graph_and_on_two_streams_without_waiting():
    cell, xs, state = case("attention", "cuda", 37)

    def step():
        ys, _ = fk.scan(cell, xs, state, engine="graph")
        return [ys.detach(), *torch.autograd.grad(ys.square().sum(), [cell.W, cell.memory])]

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph):
        replayed = step()
    xs.mul_(0.9), cell.W.data.mul_(0.9)
    graph.replay()
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = []
        for stream in [side, None] * 3:
            with torch.cuda.stream(stream) if stream else nullcontext():
                results.append(step())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    torch.testing.assert_close(results, [replayed] * 6)


@pytest.mark.gpu
def test_what_is_exact_in_torch_stays_exact():
    def cell(x, h):
        v = x + h
        return (v / v, v * v - v.abs() * v.abs(), (v.abs() * 1e-40).sqrt(), v.half().float()), h / 2

    xs, state = torch.rand(2, B, 64, device="cuda") - 0.5, torch.zeros(B, 64, device="cuda")
    torch.testing.assert_close(*(fk.scan(cell, xs, state, engine=name) for name in ("graph", "torch")), rtol=0, atol=0)
