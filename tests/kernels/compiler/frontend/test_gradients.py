"""A gradient that is not that of the step's operators is kept, whatever code defines it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable
from torch.compiler import allow_in_graph

import fastrnn_kernels as fk
from tests.kernels.helpers import assert_close
from tests.kernels.scan_helpers import assert_is_the_loop, train


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, grad):
        return grad / (1 + ctx.saved_tensors[0].abs()) ** 2


class FixedSlope(Spike):
    @staticmethod
    def backward(ctx, grad):
        with torch.no_grad():
            slope = ctx.saved_tensors[0].cos()
        return grad * slope * ctx.saved_tensors[0].sigmoid()


class FixedGradient(Spike):
    @staticmethod
    @torch.no_grad()
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


class Once(Spike):
    backward = staticmethod(once_differentiable(lambda ctx, grad: grad * ctx.saved_tensors[0].cos()))


class SavesResult(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(result := v.tanh())
        return result

    @staticmethod
    def backward(ctx, grad):
        (result,) = ctx.saved_tensors
        with torch.no_grad():
            slope = result.cos()
        return grad * slope * result


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        return v

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Recursive(Reversed):
    @staticmethod
    def backward(ctx, grad):
        return -Recursive.apply(grad)


class Difference(torch.autograd.Function):
    @staticmethod
    def forward(a, scale, b):
        return scale * (a - b)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return grad, None, 3 * grad


class Both(Reversed):
    @staticmethod
    def forward(ctx, v):
        return v.sin(), v.cos()

    @staticmethod
    def backward(ctx, first, second):
        return first - second


library = torch.library.Library("fastrnn_tests", "DEF")
library.define("composite(Tensor v) -> Tensor")
library.impl("composite", Spike.apply, "CompositeImplicitAutograd")


def custom_op(name):
    @torch.library.custom_op(f"fastrnn_tests::{name}", mutates_args=())
    def op(v: torch.Tensor) -> torch.Tensor:
        return (v > 0).to(v.dtype)

    op.register_fake(torch.empty_like)
    op.register_autograd(Spike.backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
    return op


opaque, by_device = custom_op("opaque"), custom_op("by_device")
library.impl("by_device", Spike.apply, "AutogradCPU")  # as SpikingJelly's neurons are written


def hooked(register):
    def function(v):
        v = 2 * v
        if v.requires_grad:
            register(v)
        return v

    return allow_in_graph(function)


FUSED = {
    "allow_in_graph": allow_in_graph(lambda v: Spike.apply(v)),
    "read inside": allow_in_graph(lambda v: 2 * Spike.apply(Reversed.apply(v))[:, :]),
    "nonstrict_trace": torch._dynamo.nonstrict_trace(lambda v: Spike.apply(v)),
    "composite": torch.ops.fastrnn_tests.composite,
    "by device": by_device,
    "related inputs": allow_in_graph(lambda v: Difference.apply(v, 0.5, v.sin())),
    "once": Once.apply,
    "once, hidden": allow_in_graph(lambda v: Once.apply(v)),
}
REFUSED = {
    "custom_op": (opaque, "not one of torch's own"),
    "hook": (hooked(lambda v: v.register_hook(lambda grad: grad.clamp(-99, 99))), "register_hook"),
    "node's hook": (hooked(lambda v: v.grad_fn.register_prehook(lambda grads: grads)), "register_hook"),
    "retain_grad": (hooked(torch.Tensor.retain_grad), "retain_grad"),
    "detach_": (hooked(torch.Tensor.detach_), "detach_"),
    "two outputs": (allow_in_graph(lambda v: sum(Both.apply(v))), "several outputs"),
    "recursive": (allow_in_graph(lambda v: Recursive.apply(v)), "applies another"),
}


def gradients(function, engine, order=1, wrap=lambda scan: scan):
    torch.manual_seed(0)
    xs, gain = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(3, 2, 4), 4])

    def scan(xs):
        return fk.scan(lambda x, v: (gain * v + x - function(v + x)).sin(), xs, xs[0].cos(), engine=engine)[0]

    found = torch.autograd.grad(wrap(scan)(xs).sum(), [xs, gain], create_graph=order == 2)
    return found if order == 1 else torch.autograd.grad(found[0].square().sum(), [xs, gain])


@pytest.mark.parametrize("name", FUSED)
def test_a_function_that_dynamo_does_not_enter_is_fused(name):
    torch.testing.assert_close(gradients(FUSED[name], "triton"), gradients(FUSED[name], "torch"))


@pytest.mark.parametrize("name", ["allow_in_graph", "composite", "nonstrict_trace", "once"])
def test_it_is_fused_under_torch_compile(name):
    torch.compiler.reset()
    found = gradients(FUSED[name], "triton", wrap=torch.compile(backend="aot_eager", fullgraph=True))
    torch.testing.assert_close(found, gradients(FUSED[name], "torch"))


@pytest.mark.parametrize("name", REFUSED)
def test_a_gradient_that_cannot_be_recorded_is_refused(name):
    function, reason = REFUSED[name]
    with pytest.raises(RuntimeError, match=f"cannot serve this call: [^/]*{reason}"):
        gradients(function, "triton")


@pytest.mark.parametrize("is_hidden", [False, True])
@pytest.mark.parametrize("function", [Spike, FixedSlope, FixedGradient, SavesResult])
def test_a_second_derivative_leaves_out_what_is_under_no_grad(function, is_hidden):
    apply = allow_in_graph(lambda v: function.apply(v)) if is_hidden else function.apply
    torch.testing.assert_close(gradients(apply, "triton", order=2), gradients(apply, "torch", order=2))


def with_backward(backward):
    class Function(Spike):
        @staticmethod
        def backward(ctx, grad):
            return backward(grad, ctx.saved_tensors[0])

    return Function.apply


LIMIT = torch.tensor(0.5, dtype=torch.float64)
KEEPING_ZERO = {
    "clamp": lambda grad, v: grad.clamp(-0.5, 0.5),
    "clamp to a tensor": lambda grad, v: grad.clamp(-LIMIT, LIMIT),
    "clip by a mask": lambda grad, v: torch.where(grad > 0.5, 0.5, grad).masked_fill(v > 1, 0),
    "clip the norm": lambda grad, v: grad / grad.norm(dim=1, keepdim=True).clamp(min=1),
    "sign": lambda grad, v: grad.sign() * v + F.hardtanh(grad),
}
ADDING = {
    "penalty": lambda grad, v: grad + 0.1 * v,
    "rare penalty": lambda grad, v: torch.where(v > 99, v, grad),
    "floor": lambda grad, v: grad.clamp(min=0.1),
    "ignores the gradient": lambda grad, v: v.cos(),
}


@pytest.mark.parametrize("name", KEEPING_ZERO)
def test_a_backward_that_keeps_a_zero_gradient_zero_is_fused(name):
    function = with_backward(KEEPING_ZERO[name])

    def cell(x, v):
        return 2 * v, function(v + x) + v.sin()

    given = torch.randn(3, 2, 4).double(), torch.randn(2, 4).double()
    engine = "graph" if name == "clip the norm" else "triton"
    assert_close(train(cell, *given, engine=engine), train(cell, *given, engine="torch"), 1e-11)


@pytest.mark.parametrize("name", ADDING)
def test_a_backward_that_would_act_at_unused_steps_is_refused(name):
    with pytest.raises(RuntimeError, match=r"cannot serve this call: [^/]*the one that arrives is zero"):
        gradients(with_backward(ADDING[name]), "triton")


@pytest.mark.parametrize("read", [lambda scale: scale, lambda scale: scale.exp()], ids=["as it is", "computed"])
def test_a_tensor_that_a_backward_reads_may_change_only_before_the_forward_pass(read):
    scale = torch.ones(4).double()
    function = with_backward(lambda grad, v: grad * read(scale))
    xs, state = torch.randn(3, 2, 4).double().requires_grad_(), torch.randn(2, 4).double()

    def cell(x, v):
        return function(v + x) + v.sin()

    for _ in range(2):
        assert_is_the_loop(cell, xs, state)
        ys, _ = fk.scan(cell, xs, state, engine="triton")
        scale.neg_()
        with pytest.raises(RuntimeError, match=r"autograd\.Function in the cell reads a tensor that was modified"):
            ys.sum().backward()


def test_a_sparse_gradient_stays_sparse_and_has_the_loop_s_rows():
    embedding = nn.Embedding(6, 4, sparse=True).double()
    tokens, state = torch.arange(6).view(3, 2), torch.randn(2, 4).double()

    def gradient(cell, engine):
        ys, _ = fk.scan(cell, tokens, state, engine=engine)
        return torch.autograd.grad(ys.sum(), embedding.weight)[0].coalesce()

    def plain(token, h):
        return (embedding(token) + h).tanh()

    torch.testing.assert_close(gradient(plain, "triton"), gradient(plain, "torch"))
    for cell in (lambda token, h: plain(h.argmax(1), h)), (lambda token, h: (2 * h, plain(token, h))):
        with pytest.warns(UserWarning, match="as a Python loop: embedding .* sparse gradient"):
            torch.testing.assert_close(gradient(cell, "auto"), gradient(cell, "torch"))


def test_closures_of_one_code_behind_allow_in_graph_are_told_apart():
    for function in [allow_in_graph(lambda v, kind=kind: kind.apply(v)) for kind in (Spike, Reversed)]:
        torch.testing.assert_close(gradients(function, "triton"), gradients(function, "torch"))


@pytest.mark.parametrize("options", [{}, {"v_reset": None, "detach_reset": True}])
def test_spikingjelly_s_neuron_is_fused(options):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    neuron = pytest.importorskip("spikingjelly.activation_based.neuron").LIFNode(**options)
    linear, found = nn.Linear(4, 4, device=device), []
    xs, v = 4 * torch.randn(5, 2, 4, device=device), torch.zeros(2, 4, device=device)
    for engine in "triton", "torch":
        (spikes,), _ = fk.scan(lambda x, v: neuron.functional_forward((linear(x),), v), xs, (v,), engine=engine)
        found.append((spikes, torch.autograd.grad(spikes.sum(), linear.weight)[0]))
    torch.testing.assert_close(*found)
    assert found[0][1].all()


@pytest.mark.parametrize("reverse", [False, True])
def test_the_loop_takes_no_gradient_from_padded_steps(reverse):
    def cell(x, v):
        return v - rate * x * v.sqrt()

    rate, lengths = torch.ones(1, requires_grad=True), [1, 2, 0]
    xs, first = torch.tensor([[2.0, 0.1, 0], [0, 0.1, 0], [0, 0, 0]])[..., None], torch.tensor([[1.0], [2], [-1]])
    ys, last = fk.scan(cell, xs, first, lengths, reverse=reverse, engine="torch")
    alone = [fk.scan(cell, xs[: lengths[b], b, None], first[b, None], reverse=reverse, engine="torch") for b in (0, 1)]
    losses = ys.sum() + last.sum(), sum(y.sum() + v.sum() for y, v in alone)
    torch.testing.assert_close(*(torch.autograd.grad(loss, rate) for loss in losses))


@pytest.mark.parametrize("kept_in", ["dict", "class", "closure"])
def test_a_backward_s_setting_may_change_only_between_calls(kept_in):
    config, scale = {"scale": 1.5, "step": 0}, 1.5

    class Reverse(torch.autograd.Function):
        factor = 1.5

        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return -gradient * config["scale"] * Reverse.factor * scale

    def assign(value):
        nonlocal scale
        config["step"] += 1
        config["scale"], Reverse.factor, scale = (
            float(value) if kept_in == x else 1.0 for x in ("dict", "class", "closure")
        )

    def loss():
        return fk.scan(lambda x, h: x + Reverse.apply(h), torch.ones(1, 1, 4), h0, engine="triton")[1].sum()

    h0 = torch.ones(1, 4, requires_grad=True)
    assign(2)
    first, second = loss(), loss()
    assign(2)
    assert (torch.autograd.grad(first, h0)[0] == -2).all()
    assign(3)
    with pytest.raises(RuntimeError, match="a variable that was assigned after the forward pass"):
        second.backward()
    assert (torch.autograd.grad(loss(), h0)[0] == -3).all()
