"""The rows engine runs steps on small tensors of any rank, with the loop's results and gradients."""

import math
import random
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastrnn_kernels as fk
from fastrnn_kernels.compiler.frontend import cutting
from fastrnn_kernels.engines.rows import engine, launching, tiling
from fastrnn_kernels.engines.rows.passes import numel
from fastrnn_kernels.nn import fusion, scan_capture
from fastrnn_kernels.planning.scans import Bids
from tests.kernels.cells import SigmoidSpike
from tests.kernels.engines.random_steps import RandomStep
from tests.kernels.helpers import assert_close
from tests.kernels.scan_helpers import (
    assert_as_accurate_as_the_loop,
    assert_is_the_loop,
    converted,
    ragged,
    run_exact,
    run_scan,
    train,
    under_autocast,
)
from tests.kernels.stub_driver import GPUS, pretend

B, H, WIDE = 3, 6, 35

pytestmark = pytest.mark.filterwarnings(
    "ignore::RuntimeWarning"
)  # NumPy's, of what the interpreter computes in padding


class Written(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.gru, self.up, self.down = nn.GRUCell(H, H), nn.Linear(H, 5 * WIDE), nn.Linear(5 * WIDE, H)
        self.words, self.table = nn.Embedding(H, H, padding_idx=1), nn.Parameter(torch.randn(5 * WIDE, H))
        self.W, self.memory = nn.Parameter(torch.randn(H, H) / 2), nn.Parameter(torch.randn(B, 4, H))
        self.gain = nn.Parameter(torch.randn(H))

    def forward(self, x, state):
        return self.function(self, x, state)


class Clipped(torch.autograd.Function):
    """Its gradient is not linear, and reads across units."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / grad.norm(dim=-1, keepdim=True).clamp(min=1)


class Aligned(torch.autograd.Function):
    """Its gradient goes back through a matrix of its own, and neither matrix gets one."""

    @staticmethod
    def forward(ctx, x, matrix, feedback):
        ctx.save_for_backward(feedback)
        return x @ matrix

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.saved_tensors[0], None, None


def many_exponentials(p, x, h):
    """The generated names of `exp2` and of the 21st `exp` must differ."""
    factor = (h * x).exp2()
    for rate in range(1, 23):
        h = h + (-rate * h * h).exp() / 20
    return (factor * h).softmax(1)


def attention(p, x, h):
    weights = (p.memory @ (h @ p.W)[:, :, None]).softmax(1)
    return p.gru(x + (weights * p.memory).sum(1), h)


def delta_rule(p, x, S):
    key, value = F.normalize(x.view(B, 2, 3), dim=-1), (x @ p.table.T)[:, :10].view(B, 2, 5)
    S = 0.9 * S + key[..., None] * (value - torch.einsum("bnk,bnkv->bnv", key, S))[..., None, :]
    return torch.einsum("bnk,bnkv->bnv", x.view(B, 2, 3), S).flatten(1), S


def mlstm(p, x, state):
    C, n, m = state
    key, value = x[:, :3], x @ p.W
    top = torch.maximum(m + x[:, 3:4], x[:, 4:5])
    forget, write = (m + x[:, 3:4] - top).exp(), (x[:, 4:5] - top).exp()
    C, n = forget[..., None] * C + (write * key)[..., None] * value[:, None], forget * n + write * key
    return (x[:, None, 1:4] @ C)[:, 0] / (n * x[:, 1:4]).sum(1, keepdim=True).abs().clamp(min=1), (C, n, top)


def kalman(p, x, state):
    mean, P = state
    A = p.W[:3, :3]
    mean, P = mean @ A.T, A @ P @ A.T + torch.eye(3, device=x.device) * p.gain[:3].exp()
    gain = P[:, :, 0] / (P[:, 0, 0, None] + 1)
    mean, P = mean + gain * (x[:, :1] - mean[:, :1]), P - gain[:, :, None] * P[:, None, 0]
    return (mean, P.diagonal(0, 1, 2)), (mean, (P + P.mT) / 2)


def linear_systems(p, x, P):
    C, y = p.W[:2, :3], x[:, :2]
    S = C @ P @ C.T + torch.linalg.inv(p.W[2:4] @ p.W[2:4].T)
    factor = torch.linalg.cholesky(S)
    gain = torch.linalg.solve(S, P @ C.T, left=False) + torch.cholesky_solve(C @ P, factor).mT
    white = torch.linalg.solve_triangular(factor, y[..., None], upper=False)
    mixed = torch.linalg.solve(P / 9 + p.W[:3, :3].softmax(1) + torch.eye(3, device=x.device).flip(0), x[:, 3:]).tanh()
    return white, P - gain @ C @ P / 2 + (white.mT @ white + mixed[:, None] * mixed[..., None]) * P / 9


def viterbi(p, x, scores):
    best, pointers = (scores[:, :, None] + p.W).max(1)
    return pointers, best + x


def sampler(p, x, state):
    h, token = state
    h = p.gru(x + p.W[token] + p.words(token), h)
    logits = h @ p.W
    return logits, (h, torch.where(x[:, 0] > 1, token, logits.argmax(1)))


def straight_through(p, x, h):
    groups = p.up(h + x).view(B, 5, WIDE).softmax(-1)
    picked = F.one_hot(groups.argmax(-1), WIDE) + groups - groups.detach()
    return p.down(picked.flatten(1)) + p.table[groups.flatten(1).argmin(1) - 5 * WIDE]


def flag(p, x, state):
    h, done, count = state
    done = done | ((h + x).amax(1) > 1.5) | (h < -1).all(1)
    return h, (torch.where(done[:, None], h, h.softmax(1) + x), done, count + (h > 0).sum(1) * 2 - done.long())


def rows(*shape):
    return lambda: torch.randn(B, *shape) / 2


def tokens():
    return torch.randint(H, (B,))


STEPS = {
    "crf": (lambda p, x, alpha: (alpha[:, :, None] + p.W).logsumexp(1) + x, rows(H)),
    "delta rule": (delta_rule, rows(2, 3, 5)),
    "attention": (attention, rows(H)),
    "mlstm": (mlstm, lambda: (rows(3, H)(), rows(3)(), rows(1)())),
    "kalman": (kalman, lambda: (rows(3)(), torch.eye(3).repeat(B, 1, 1))),
    "viterbi": (viterbi, rows(H)),
    "sampler": (sampler, lambda: (rows(H)(), tokens())),
    "straight through": (straight_through, rows(H)),
    "flag": (flag, lambda: (rows(H)(), torch.zeros(B, dtype=torch.bool), tokens() + 2**40)),
    "one weight twice": (lambda p, x, h: p.down(p.up(p.down(p.up(h).softmax(1)) + x).tanh()), rows(H)),
    "surrogate": (lambda p, x, h: SigmoidSpike.apply(h.roll(1, 1) - p.gain, 2.0) * x + h / 2, rows(H)),
    "clipped": (lambda p, x, S: Clipped.apply(S.amax(1))[:, None] * x[..., None] + S / 2, rows(H, 2)),
    "linear systems": (linear_systems, lambda: torch.eye(3).repeat(B, 1, 1)),
    "feedback alignment": (lambda p, x, h: (Aligned.apply(h, p.W, p.table[:H]) + x).softmax(1), rows(H)),
    "many exponentials": (many_exponentials, rows(H)),
    "one system for all rows": (lambda p, x, h: torch.linalg.solve(p.W @ p.W.T + 1, h, left=False).tanh() + x, rows(H)),
    "overlapping": (lambda p, x, h: (h * x[:, :4] + x[:, 1:5] * p.gain[2:] - p.gain[:4]).softmax(1), rows(4)),
}
QUICK = ["crf", "delta rule", "sampler", "straight through"]

# Each takes a tensor [B, 2, 3, 5], and gives one that broadcasts against it.
OPERATORS = {
    "log_softmax": lambda h: h.log_softmax(2),
    "logsumexp over two": lambda h: h.logsumexp((1, 3), keepdim=True),
    "ties of amax": lambda h: h.clamp(max=0.1).amax((2, 3), keepdim=True) + h.relu().amin(1, keepdim=True),
    "ties of min": lambda h: h.abs().clamp(min=0.5).min(3, keepdim=True).values,
    "argmax of everything": lambda h: h.argmax() / 90 + h.argmin(2, keepdim=True) * h,
    "any": lambda h: (h > 1).any(3, keepdim=True) * h,
    "statistics": lambda h: h.std(1, keepdim=True) + h.norm(1, 2, keepdim=True) + h.mean(0),
    "var_mean": lambda h: torch.sub(*torch.var_mean(h, (2, 3), keepdim=True)),
    "layer norm": lambda h: F.layer_norm(h, (3, 5)) + F.group_norm(h.flatten(1, 2), 2).view_as(h),
    "transpose": lambda h: (h @ h.mT @ h).tanh() + h.permute(0, 3, 1, 2).reshape(B, 5, 6).sum(2)[:, None, None],
    "slices": lambda h: torch.cat([h[..., 3:], h[..., 1:2], h[..., :4:2]], 3) + h[:, 1:, 2:],
    "slices of several axes": lambda h: h.flatten(1).roll(7, 1).flip(1).view_as(h) * h.sum(3, keepdim=True),
    "rows of the batch": lambda h: h.roll(1, 0) + h[-1],
    "pad": lambda h: F.pad(h, (2, -2, -1, 1), value=0.5),
    "cumsum": lambda h: h.cumsum(2) + (h > 0).cumsum(3),
    "triangles": lambda h: h.tril(1) - h.triu() + h[..., 0].diag_embed().sum(3, keepdim=True),
    "gather": lambda h: h.gather(3, h[..., :2].argmax(3, keepdim=True).expand_as(h)),
    "index_select": lambda h: h.index_select(2, h[0, 0, :, :3].argmax(0)),
    "scatter": lambda h: h.scatter(2, h.argmin(2, keepdim=True), 0.5),
    "cast": lambda h: (3 * h).long().maximum(h.argmax(3, keepdim=True) - 2) + h,
    "max of everything": lambda h: h.clamp(max=0.5).max() - h.min(),
    "scalars": lambda h: h.mean().sum(0) + h.amax().softmax(-1) + h.mean().norm(2, -1),
    "sum of booleans": lambda h: (h > 0).sum(3, True, dtype=torch.bool) * h,
    "integers": lambda h: (4 * h).long().clamp(-5, 4) // 3 * ((4 * h).long() % 3 - 1).abs() * h,
    "cosine": lambda h: F.cosine_similarity(h, h[:, :, :1].tanh(), 3, eps=1.5)[..., None],
    "powers": lambda h: 2**h + h**0,
    "one of each row": lambda h: h[torch.arange(B, device=h.device), h[:, :, 0, 0].argmax(1) - 1][:, None],
    "vectors": lambda h: torch.cross(h, h * h, 2) + torch.addr(h[0, 0], h[1, 0, :, 0], h[2, 1, 0])[:, :3].trace(),
    "full factor": lambda h: torch.cholesky_solve(h, h[..., :3].sigmoid() + torch.eye(3, device=h.device), upper=True),
    "booleans": lambda h: torch.stack([h[..., 0] > 0] * 2 + [h[..., 1] > 0] * 3, 3).mT.contiguous().mT * h,
}


@pytest.fixture(autouse=True)
def winning_every_bid(monkeypatch):
    """At these sizes, some steps could also be unrolled into cells."""
    monkeypatch.setattr(scan_capture, "_fusions", {})
    monkeypatch.setattr(Bids, "of_cell", lambda bids, own: math.inf)


def case(name, device, T=4):
    step, state = STEPS[name]
    return Written(step).to(device), *converted((torch.randn(T, B, H), state()), device, torch.float32)


def assert_runs_as_the_loop(*arguments, **options):
    with fk.record_routes() as routes:
        assert_is_the_loop(*arguments, **options)
    assert "triton-rows" in [part.backend for part in routes[0].parts]


@pytest.fixture
def any_tiling(monkeypatch):
    """The planner's choice is then any that fits."""
    rng = random.Random(torch.initial_seed())
    monkeypatch.setattr(tiling.Work, "microseconds", lambda work, own, sms: rng.random() + (own.warps > 4))


def marked(names, quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", marked(STEPS, QUICK))
def test_a_step_is_its_loop(name, device, poisoned_memory):
    assert_runs_as_the_loop(*case(name, device))


@pytest.mark.parametrize("name", marked(STEPS, ["viterbi"]))
def test_with_lengths_and_resets_in_reverse_and_cut_anyhow(name, device, any_tiling):
    assert_runs_as_the_loop(*case(name, device), reverse=True, **ragged(4, B, device))


@pytest.mark.parametrize("name", marked(OPERATORS, ["slices"]))
def test_an_operator_has_torch_s_value_and_gradient(name, device, any_tiling):
    operator = OPERATORS[name]
    xs, state = torch.randn(3, B, 2, 3, 5, device=device), torch.randn(B, 2, 3, 5, device=device)
    assert_runs_as_the_loop(lambda x, h: operator(h + x) / 4 + h.softmax(-1).detach(), xs, state)


@pytest.mark.slow
def test_nan_and_infinity_go_where_torch_s_do(device):
    def cell(x, h):
        v = x + h
        return (v.logsumexp(1), v.softmax(1), v.amax(1), *v.min(1), v.argmax(1)), v.amin(1, keepdim=True).sign() * h

    inf, nan = math.inf, math.nan
    xs = torch.tensor([[[1, inf, 2], [-inf] * 3, [-inf, 0, 0], [3, nan, nan], [inf, inf, -inf]]], device=device)
    results = [run_scan(cell, xs, torch.zeros_like(xs[0]), name) for name in ("triton", "torch")]
    torch.testing.assert_close(*results, equal_nan=True)


@pytest.mark.parametrize("reverse", marked([False, True], [True]))
def test_a_large_state_is_saved_only_now_and_then(reverse, device, monkeypatch):
    monkeypatch.setattr(engine, "SEGMENT_BYTES", 0)
    monkeypatch.setattr(engine, "MIN_SEGMENT", 3)
    xs, state, sizes = torch.randn(8, 2, 12, device=device), torch.randn(2, 12, 12, device=device), []

    def cell(x, S):
        S = (S + x[:, None]).softmax(2)
        return S.amax(1), S

    assert_runs_as_the_loop(cell, xs, state, reverse=reverse)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        fk.scan(cell, xs.requires_grad_(), state, reverse=reverse)
    assert sum(sizes) < 7 * state.numel()
    compiled = torch.compile(fk.scan, fullgraph=True, backend="aot_eager", dynamic=True)
    assert_close(run_scan(cell, xs, state, scan=compiled), run_exact(cell, xs, state), 3e-5)


@pytest.mark.slow
def test_a_segment_runs_again_with_a_matrix_that_no_gradient_passes(device, monkeypatch):
    for name, value in ("SEGMENT_BYTES", 0), ("MIN_SEGMENT", 2), ("LARGE_STATE", 0):
        monkeypatch.setattr(engine, name, value)
    cell = Written(lambda p, x, h: (p.down(p.up(h).detach()) + x * h).softmax(1)).to(device).requires_grad_(False)
    assert_runs_as_the_loop(cell, *case("crf", device)[1:])


@pytest.mark.parametrize("T", marked([1, 2, 13], [13]))
def test_what_the_loss_leaves_out_adds_nothing_in_any_block_of_steps(T, device, monkeypatch):
    """The last input is NaN, and reaches only the last state. The second output has an infinite slope."""
    monkeypatch.setattr("fastrnn_kernels.sizes.MIN_BLOCK_BYTES", 0)
    cell = Written(lambda p, x, h: ((h * p.gain, (h - h).sqrt()), p.down(p.up(h * x).softmax(1)))).to(device)
    xs, state = torch.randn(T, B, H, device=device), torch.randn(B, H, device=device)
    xs[-1] = math.nan

    def gradients(name):
        (ys, _), _ = fk.scan(cell, xs, state, engine=name)
        return torch.autograd.grad(ys.square().sum(), [cell.up.weight, cell.down.bias, cell.gain], allow_unused=True)

    torch.testing.assert_close(gradients("triton"), gradients("torch"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["attention", "one weight twice"])
def test_autocast(name, device):
    calls = [(*case(name, device)[1:], {}) for _ in range(6)]
    dtype = torch.bfloat16 if device == "cuda" else torch.float16
    precision = "bf16" if device == "cuda" else "fp16"
    assert_as_accurate_as_the_loop(case(name, device)[0], calls, precision, under_autocast(dtype))


def scaled_by_narrow_inputs(x, S):
    rate, is_kept, count, key = x
    return (S * rate[:, None, None]).softmax(1) + is_kept[..., None] * count[:, None] * key[..., None]


def narrow_inputs(device):
    """Each starts at an odd element, so that its words also hold other tensors' bytes."""
    shapes = {torch.float16: [], torch.bool: [3], torch.int8: [3], torch.bfloat16: [3]}
    flat = [torch.randint(-1, 2, (5 * B * math.prod(shape) + 1,)).to(device, dtype) for dtype, shape in shapes.items()]
    return [x[1:].view(5, B, *shape) for x, shape in zip(flat, shapes.values(), strict=True)]


def test_inputs_of_one_and_two_bytes_are_read_from_their_words(device):
    xs, state = narrow_inputs(device), torch.randn(B, 3, 3, device=device)
    torch.testing.assert_close(*[fk.scan(scaled_by_narrow_inputs, xs, state, engine=x) for x in ("triton", "torch")])


@pytest.mark.slow
def test_no_narrow_input_is_waited_for_within_its_step(uninterpreted, monkeypatch):
    pretend(GPUS["H100"], "fp32", monkeypatch)
    kernels, compile_and_launch = [], launching.compile_and_launch
    monkeypatch.setattr(launching, "compile_and_launch", lambda *args: kernels.append(compile_and_launch(*args)))
    fk.scan(scaled_by_narrow_inputs, narrow_inputs("cpu"), torch.randn(B, 3, 3), engine="triton")
    loop = kernels[0].asm["ttgir"].partition("scf.for")[2]
    assert "async_copy" in loop and "tt.load" not in loop


@pytest.mark.parametrize("name", marked(["triton", "graph"], ["triton"]))
def test_a_singular_matrix_raises_as_in_the_loop_and_a_zero_on_the_diagonal_does_not(name, device):
    xs = torch.tensor([[0.0, 2], [1, 0]], device=device).repeat(3, B, 1, 1)
    layer, state = fk.Scan(lambda x, P: torch.linalg.inv(P @ x), engine=name), torch.eye(2).repeat(B, 1, 1).to(device)
    assert torch.equal(layer(xs, state)[0], fk.scan(layer.cell, xs, state, engine="torch")[0])
    xs[2, 1] = 0
    layer(xs, state, lengths=[3, 2, 3])
    with pytest.raises(torch.linalg.LinAlgError, match=r"linalg\.inv"):
        layer(xs, state)


def selective_scan(p, x, h):
    rate, key = F.softplus(x[:, :, 0]), x[:, 0]
    h = (-rate[..., None] * p.gain.exp()).exp() * h + (rate * x[:, :, 1])[..., None] @ key[:, None]
    return h @ x[:, 1, :, None], h


def stabilised_attention(p, x, state):
    S, m = state
    top = torch.maximum(m - 1, x[:, :1, :1])
    S = (m - 1 - top).exp() * S + (x[:, :1, :1] - top).exp() * (x[:, :, :1] @ x[:, :1])
    return S @ x[:, 1, :, None], (S, top)


@pytest.mark.parametrize("step", marked([selective_scan, stabilised_attention], [stabilised_attention]))
def test_an_affine_matrix_state_and_its_outer_products_stay_out_of_memory(step, device, monkeypatch):
    monkeypatch.setattr(Bids, "of_cell", lambda bids, own: 0)
    monkeypatch.setattr(cutting, "MANY_ELEMENTS", 0)
    monkeypatch.setattr(cutting, "SPARED_MEMORY", 1)
    cell, xs, S = (
        Written(step).to(device),
        torch.randn(3, B, 20, H, device=device),
        torch.randn(B, 20, H, device=device),
    )
    state = S if step is selective_scan else (S, S[:, :1, :1])
    with mock.patch.object(fusion, "RowsEngine", wraps=engine.RowsEngine) as made:
        assert_runs_as_the_loop(cell, xs, state)
    steps = [call.args[0] for call in made.call_args_list]
    loads = [load for call in made.call_args_list for load in call.args[3].inputs]
    assert max(y.numel for step in steps for y in step.outputs) < S.numel()
    assert max(numel(load.axes) for load in loads) < S.numel()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
def test_a_random_step_is_its_loop(seed, device, any_tiling, poisoned_memory):
    torch.manual_seed(seed)
    cell = RandomStep(seed).to(device)
    print(cell.text)
    xs, state = converted(cell.arguments(T=3), device, torch.float32)
    options = ragged(3, *cell.batch, device) if cell.batch and seed % 2 else {}
    ours, exact = train(cell, xs, state, **options), run_exact(cell, xs, state, train, **options)
    torch.testing.assert_close(ours, exact, rtol=1e-4, atol=1e-4, check_dtype=False)


def test_a_transform_of_a_parameter_that_is_written_again_is_loaded_once(device):
    def cell(x, h):
        for power in 2, 2, 3:
            h = (h[:, :, None] * W.softmax(0) ** power).amax(1) + x
        return h

    W, xs = torch.randn(H, H, device=device, requires_grad=True), torch.randn(2, B, H, device=device)
    source = fk.Scan(cell).triton_source(xs, xs[0])
    assert "param_1" in source and "param_2" not in source


def test_resets_do_not_make_a_step_too_long_once_the_engine_has_taken_it(device, monkeypatch):
    cell, xs, state = case("crf", device)
    with mock.patch.object(engine, "choose_tiling", wraps=tiling.choose_tiling) as chosen:
        fk.explain(fk.Scan(cell), xs, state)
    passes = chosen.call_args_list[0].args[0]
    monkeypatch.setattr(engine, "MAX_NODES", len(passes.forward) + len(passes.backward))
    resets = torch.zeros(xs.shape[:2], dtype=torch.bool, device=device)
    assert fk.explain(fk.Scan(cell), xs.requires_grad_(), state, resets=resets).backend == "triton-rows"


def test_a_row_that_no_multiprocessor_holds_goes_to_the_general_engine(device):
    layer = fk.Scan(lambda x, h: (h[:, :, None] * x[:, None]).logsumexp((1, 2))[:, None] * h)
    route = fk.explain(layer, torch.randn(2, B, 400, device=device), torch.randn(B, 400, device=device))
    assert route.backend == "cuda-graph" and "a multiprocessor holds" in route.reason


@pytest.mark.gpu
def test_an_index_out_of_range_raises():
    """As after torch's own check, the process cannot use the GPU again."""
    code = f"""
from {__name__} import *
cell, xs, (h, token) = case("sampler", "cuda")
print(fk.scan(cell, xs, (h, token), engine="triton")[0].isfinite().all().item())
print(fk.scan(cell, xs, (h, token + H), engine="triton")[0].sum().item())
"""
    finished = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert finished.returncode and finished.stdout.startswith("True") and "index out of range" in finished.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "name"), list(zip(GPUS, [*QUICK, "kalman", "flag"], strict=True)))
def test_the_kernels_compile_for_every_architecture(gpu, name, uninterpreted, monkeypatch):
    cell, xs, state = case(name, "cpu")
    driver = pretend(GPUS[gpu], "fp32", monkeypatch)
    run_scan(cell, xs, state)
    assert {"forward", "backward"} <= {launch.function for launch in driver.launches}


@pytest.mark.slow
def test_a_short_slice_is_placed_in_a_long_row_by_more_warps_than_it_needs(uninterpreted, monkeypatch):
    """Triton 3.6 aborts on the plain gather."""

    def cell(x, h):
        return torch.cat([h[:, 1:3], x[:, :1], h, x.repeat(1, 8)], 1).flip(1).softmax(1)[:, 3:9]

    monkeypatch.setattr(tiling.Work, "microseconds", lambda work, own, sms: abs(own.warps - 8) + own.programs)
    driver = pretend(GPUS["H100"], "fp32", monkeypatch)
    run_scan(cell, torch.randn(2, 2, H), torch.randn(2, H))
    assert [launch.metadata.num_warps for launch in driver.launches] == [8, 8]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["delta rule", "straight through", "crf"])
def test_a_thousand_repeats_give_the_same_bits(name):
    arguments = case(name, "cuda", 9)
    first = run_scan(*arguments)
    for _ in range(1000):
        assert all(map(torch.equal, first.values(), run_scan(*arguments).values()))
