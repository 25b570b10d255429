"""However a step is written, it is fused and gives what its loop gives."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastrnn_kernels as fk
from fastrnn_kernels.compiler.frontend.aten import graph
from fastrnn_kernels.compiler.frontend.aten.linear import linear
from tests.kernels.cells import SigmoidSpike
from tests.kernels.helpers import assert_close
from tests.kernels.scan_helpers import assert_is_the_loop, nodes_of, ragged, run_scan

H = 6


class Written(nn.Module):
    """A cell whose step is `function(self, x, h)`, with some parameters to choose from."""

    def __init__(self, function, B):
        super().__init__()
        self.function = function
        shapes = {
            "W": (2 * H, H),
            "R": (2 * H, H),
            "b": (2 * H,),
            "v": (H,),
            "s": (),
            "rows": (B, H),
            "heads": (2, 3, 3),
        }
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.randn(shape) / 2))
        self.norm, self.groups, self.embedding = nn.BatchNorm1d(H).eval(), nn.GroupNorm(2, H), nn.Embedding(2, H)
        self.norm.running_mean.normal_()

    def forward(self, x, h):
        return self.function(self, x, h)


def gated(z, candidate, h):
    return z.sigmoid() * h + candidate.tanh()


def gates(p, x, h):
    return F.linear(x, p.W, p.b) + F.linear(h, p.R)


def in_place(p, x, h):
    both = gates(p, x, h)
    both[:, :H].sigmoid_()
    new = torch.empty_like(h)
    new.copy_(both[:, H:]).mul_(0.5)
    new += both[:, :H] * h
    return new


def without_grad(p, x, h):
    with torch.no_grad():
        scale = h.abs() + p.v
    return scale * h.tanh() + x


def by_hand_norm(p, x, h):
    q = h @ p.R[:H]
    centred = q - q.mean(-1, keepdim=True)
    return (centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-3).sqrt() + x).tanh()


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(x, scale):
        return (x * scale).round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs, output)

    @staticmethod
    def backward(ctx, grad):
        x, scale, output = ctx.saved_tensors
        return grad * scale * output.cos(), (grad * x).sum(0)


# One cell: each must become one input and one product of two gates.
SAME_CELL = {
    "chunk": lambda p, x, h: gated(*gates(p, x, h).chunk(2, 1), h),
    "slices": lambda p, x, h: gated((g := gates(p, x, h))[:, :H], g[..., -H:], h),
    "unbind": lambda p, x, h: gated(*gates(p, x, h).view(-1, 2, H).unbind(1), h),
    "interleaved": lambda p, x, h: gated((g := gates(p, x, h))[:, 1::2], g[:, ::2], h),
    "cat": lambda p, x, h: gated(*F.linear(torch.cat([h, x], 1), torch.cat([p.R, p.W], 1), p.b).split(H, 1), h),
    "each gate": lambda p, x, h: gated(x @ p.W[:H].T + h @ p.R[:H].T, x @ p.W[H:].T + h @ p.R[H:].T, h),
    "addmm": lambda p, x, h: gated(*torch.addmm(torch.addmm(p.b, x, p.W.T), h, p.R.T, alpha=0.5).chunk(2, 1), h),
    "einsum": lambda p, x, h: gated(*(torch.einsum("bk,gjk->gbj", h, p.R.view(2, H, H)) + x), h),
    "transposed": lambda p, x, h: gated(*(p.R @ h.T + p.W @ x.T).T.chunk(2, 1), h),
    "stacked": lambda p, x, h: gated(*(h @ p.R.view(2, H, H) + x), h),
    "activation first": lambda p, x, h: gated(*gates(p, x, h).tanh().chunk(2, 1), h),
    "glu": lambda p, x, h: F.glu(gates(p, x, h)),
    "in place": in_place,
}

OTHER_CELLS = {
    "scalar": lambda p, x, h: p.s.sigmoid() * h + p.s * x,
    "row parameters": lambda p, x, h: p.rows * h + p.rows[:, :1] * x,
    "input columns": lambda p, x, h: h * x[:, :1] + torch.where(x[:, 1:2] > 0, h, x),
    "state column": lambda p, x, h: h[:, :1].tanh() * x + h,
    "no input": lambda p, x, h: (h @ p.R[:H]).tanh(),
    "no state": lambda p, x, h: x * p.v,
    "unchanged state": lambda p, x, h: (h * x, h),
    "constant state": lambda p, x, h: (h * x, torch.ones_like(h)),
    "halves": lambda p, x, h: torch.cat([h[:, 3:] * x[:, :3], h[:, :3].tanh()], 1),
    "unequal parts": lambda p, x, h: torch.cat([h[:, :2] * p.s, (h @ p.R[:4].T).tanh()], 1) + x,
    "heads": lambda p, x, h: torch.einsum("bnk,nkj->bnj", h.view(-1, 2, 3), p.heads).flatten(1).tanh() + x,
    "heads, then dense": lambda p, x, h: (h.view(-1, 2, 1, 3) @ p.heads).flatten(1).tanh() @ p.R[:H] + x,
    "shared head": lambda p, x, h: (h.view(-1, 2, 3) @ p.heads[0]).flatten(1).tanh() + x,
    "low rank": lambda p, x, h: (h @ p.R[:1].T @ p.W[:1] + x).tanh(),
    "vector product": lambda p, x, h: (h @ p.v).sigmoid()[:, None] * h + x,
    "three stages": lambda p, x, h: (((h @ p.R.T).tanh() @ p.W).relu() @ p.R[:H] + x).tanh(),
    "nine gates": lambda p, x, h: sum((h @ p.R[:H].roll(k, 0)).sin() for k in range(9)) / 9 + x,
    "computed weight": lambda p, x, h: (h @ torch.matrix_exp(p.R[:H] - p.R[:H].T) + x).tanh(),
    "layer norm": lambda p, x, h: F.layer_norm(h * x, [H], p.v, p.b[:H]),
    "norm of each gate": lambda p, x, h: gated(*F.layer_norm(gates(p, x, h).view(-1, 2, H), [H]).unbind(1), h),
    "rms norm": lambda p, x, h: F.rms_norm(h + x, [H], p.v, 1e-5),
    "norm by hand": by_hand_norm,
    "std": lambda p, x, h: (h - h.mean(1, keepdim=True)) / h.std(1, keepdim=True) + x,
    "normalize": lambda p, x, h: F.normalize(h + x),
    "group norm": lambda p, x, h: p.groups(h + x),
    "batch norm in eval": lambda p, x, h: p.norm(h + x).tanh(),
    "batch norm of the input": lambda p, x, h: h.tanh() + F.batch_norm(x[:, None], None, None, training=True)[:, 0],
    "softmax of the input": lambda p, x, h: h * x.softmax(1) + x.cumsum(1) + x.sort(1).values,
    "embedding": lambda p, x, h: h.tanh() + p.embedding((x[:, 0] > 0).long()),
    "convolution of the input": lambda p, x, h: h * F.conv1d(x[:, None], p.heads[:1, :1], padding=1)[:, 0],
    "read-outs": lambda p, x, h: ((F.linear(h, p.W).softmax(1), h.sum(1), h.argmax(1), h > 0, x), h.tanh() + x),
    "read-out by heads": lambda p, x, h: (torch.einsum("bnk,nkj->bnj", h.view(-1, 2, 3), p.heads).softmax(2), h + x),
    "reshaped output": lambda p, x, h: ({"a": h.view(-1, 2, 3), "b": torch.cat([h, x], 1)}, h.tanh() + x),
    "detach": lambda p, x, h: h.detach() * h.tanh() + x.detach() * p.v.detach() + x,
    "no_grad": without_grad,
    "straight through": lambda p, x, h: ((h > 0).to(h.dtype) - h.sigmoid()).detach() + h.sigmoid() + x,
    "function with a parameter": lambda p, x, h: Scaled.apply(h + x, p.v),
    "function of the input": lambda p, x, h: h * SigmoidSpike.apply(x, 2.0),
    "function of a weight": lambda p, x, h: (h @ SigmoidSpike.apply(p.R[:H], 2.0) + x).tanh(),
    "function in a read-out": lambda p, x, h: (SigmoidSpike.apply(F.linear(h, p.W), 2.0), h.tanh() + x),
    "literal tensor": lambda p, x, h: h * torch.tensor(0.5) + x * torch.tensor([1.0, 2, 3, 4, 5, 6]),
}


def of_cat(p, *pieces):
    """One product of the pieces, side by side."""
    operand = torch.cat(pieces, 1)
    return F.linear(operand, torch.cat([p.R, p.W, p.R.flip(0)], 1)[:, : operand.shape[1]], p.b)


# A product in the loop, a part of whose operand is the same at every step.
WITH_CONTEXT = {
    "input, state and context": lambda p, x, h: gated(*of_cat(p, x, h, p.rows).chunk(2, 1), h),
    "context and state": lambda p, x, h: gated(*of_cat(p, p.rows, h).chunk(2, 1), h) + x,
    "column of ones": lambda p, x, h: of_cat(p, x, h, h.new_ones(len(h), 1))[:, :H].tanh(),
    "shared by the rows": lambda p, x, h: of_cat(p, h, p.v.expand_as(h), x)[:, H:].tanh(),
    "state as the addend": lambda p, x, h: (torch.addmm(h, p.rows, p.R[:H]) * x).tanh(),
    "a weight for each gate": lambda p, x, h: (
        ((both := torch.cat([h, p.rows], 1)) @ p.W).sin(),
        (both @ p.R + x).tanh() * (both @ p.W.flip(0)).sigmoid(),
    ),
}


def assert_fuses(function, B):
    cell, xs, state = Written(function, B).double(), torch.randn(3, B, H).double(), torch.randn(B, H).double()
    assert_is_the_loop(cell, xs, state)
    assert_is_the_loop(cell, xs, state, reverse=True, lengths=ragged(3, B, "cpu")["lengths"])


@pytest.mark.parametrize("name", SAME_CELL)
def test_the_product_and_its_gates_are_found(name, steps_run):
    assert_fuses(SAME_CELL[name], B=H)  # where no size tells the batch from the units
    step = steps_run[0]
    assert [tuple(weight) for weight in step.weights] == [(H, H, 2, 1)] and len(step.inputs) == 1


@pytest.mark.parametrize("B", [2, pytest.param(1, marks=pytest.mark.slow), pytest.param(H, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", OTHER_CELLS)
def test_a_step_is_its_loop(name, B):
    assert_fuses(OTHER_CELLS[name], B)


@pytest.mark.parametrize("name", WITH_CONTEXT)
def test_a_part_of_an_operand_may_be_the_same_at_every_step(name):
    assert_fuses(WITH_CONTEXT[name], B=2)


def test_a_projection_takes_only_a_sequence():
    x, weight = (graph.argument(torch.empty(2, 2), graph.Kind.FIXED) for _ in range(2))
    with pytest.raises(ValueError, match="multiplies a sequence"):
        linear(x, (weight,), x.dtype)


@pytest.mark.parametrize("joined", [False, True], ids=["alone", "among the gates"])
def test_a_projection_to_one_unit_is_a_column_and_keeps_the_heads(joined, steps_run):
    def function(p, x, h):
        if joined:
            rate, drive = F.linear(x, p.W[: H + 1], p.b[: H + 1]).split([1, H], 1)
        else:
            rate, drive = F.linear(x, p.W[:1], p.b[:1]), x
        return h + rate.sigmoid() * (torch.einsum("bnk,nkj->bnj", h.view(-1, 2, 3), p.heads).flatten(1) + drive).tanh()

    assert_fuses(function, B=2)
    step = steps_run[0]
    assert sorted(x.width for x in step.inputs) == [0, H] and step.weights[0].heads == 2


def test_a_norm_that_is_written_out_takes_one_reduction(steps_run):
    assert_fuses(by_hand_norm, B=2)
    assert [node.op for node in nodes_of(steps_run[0]) if node.op in ("moments", "row_sum")] == ["moments"]


@pytest.mark.parametrize("place", ["state", "input", "read-out"])
def test_a_second_derivative_follows_what_a_function_saved(place):
    def function(p, x, h):
        if place == "read-out":
            return Scaled.apply(h @ p.R[:H], p.v), h.tanh() + x
        return Scaled.apply(h + x, p.v) if place == "state" else h.tanh() * Scaled.apply(x, p.v).cumsum(1)

    cell, xs, state = Written(function, 2).double(), torch.randn(3, 2, H).double(), torch.randn(2, H).double()
    results, leaves = [], [xs.requires_grad_(), cell.v]
    for engine in "triton", "torch":
        loss = fk.scan(cell, xs, state, engine=engine)[0].square().sum()
        penalty = sum(gradient.square().sum() for gradient in torch.autograd.grad(loss, leaves, create_graph=True))
        results.append(torch.autograd.grad(penalty, leaves))
    torch.testing.assert_close(*results)


def test_a_state_may_have_several_axes_or_none():
    def cell(x, state):
        grid, count = state
        return (grid * x.view(-1, 2, 3)).tanh() + count[:, None, None], count * 0.5 + grid.sum((1, 2))

    state = torch.randn(4, 2, 3).double(), torch.randn(4).double()
    assert_is_the_loop(cell, torch.randn(3, 4, H).double(), state, **ragged(3, 4, "cpu"))


def test_a_first_state_of_booleans_becomes_what_the_cell_returns():
    def cell(x, state):
        u, spiked = state
        return u * 0.5 + x * spiked, (u > 0).to(u.dtype)

    assert_is_the_loop(cell, torch.randn(3, 2, H).double(), (torch.randn(2, H).double(), torch.randn(2, H) > 0))


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell"])
@pytest.mark.parametrize("bias", [True, False])
def test_the_fused_operators_that_torch_s_cells_call_on_a_gpu(name, bias, monkeypatch):
    """These have no CPU kernel, but a capture runs none. Only torch 2.11 lacks their shapes too."""
    stock = getattr(nn, name)(5, H, bias).double()
    operator = getattr(torch.ops.aten, f"_thnn_fused_{name.removesuffix('Cell').lower()}_cell")
    if not torch._C._dispatch_has_kernel_for_dispatch_key(operator.default.name(), "Meta"):
        pytest.skip("this torch finds the operator's shapes by running it on a GPU")
    for check in "check", "count_unlike_steps":  # which would run one
        monkeypatch.setattr(f"fastrnn_kernels.compiler.frontend.capture.{check}", lambda *_: 0)

    def cell(x, state):
        h, carried = state if name == "LSTMCell" else (state, state)
        results = operator(x @ stock.weight_ih.T, h @ stock.weight_hh.T, carried, stock.bias_ih, stock.bias_hh)
        return results[:2] if name == "LSTMCell" else results[0]

    xs, state = torch.randn(3, 2, 5).double(), torch.randn(2, H).double()
    arguments = xs, (state, state.cos()) if name == "LSTMCell" else state
    captured = list(stock.parameters())
    expected = run_scan(lambda x, state: stock(x, state), *arguments, engine="torch", captured=captured)
    assert_close(run_scan(cell, *arguments, captured=captured), expected, 1e-12)


@pytest.mark.parametrize(
    "drop", [lambda x: F.dropout(x, 0.25), lambda x: torch.native_dropout(x, 0.25, True)[0]], ids=["cpu", "gpu"]
)
def test_dropout_draws_a_mask_for_each_step_and_keeps_it_for_backward(drop):
    xs = torch.ones(50, 8, 16, requires_grad=True)
    ys, _ = fk.scan(lambda x, h: drop(x + 0 * h), xs, torch.zeros(8, 16), engine="triton")
    assert ys.unique().tolist() == pytest.approx([0, 4 / 3]) and ys.mean().item() == pytest.approx(1, abs=0.03)
    assert len(ys.detach().flatten(1).unique(dim=0)) == 50
    torch.testing.assert_close(torch.autograd.grad(ys.sum(), xs)[0], ys)


def test_noise_is_drawn_anew_for_each_step_and_call():
    def cell(x, h):
        return 0 * h + x * torch.randn_like(h)

    first, second = (fk.scan(cell, torch.ones(50, 8, 16), torch.zeros(8, 16), engine="triton")[0] for _ in range(2))
    assert torch.stack([first, second]).unique().numel() > 12700 and first.std().item() == pytest.approx(1, abs=0.03)
