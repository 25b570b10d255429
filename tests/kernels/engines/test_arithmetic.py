"""A user's cell has torch's arithmetic to the last bit, and a gradient that arrives as zero never becomes NaN."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

import fastrnn_kernels as fk
from fastrnn_kernels.runtime import launch
from tests.kernels.stub_driver import GPUS, pretend

B, H = 8, 96

# Each takes a in [-1, 1], and whole numbers n from 1 to 100.
EXACT = {
    "quotient": lambda a, n: a / n,
    "quotient of equals": lambda a, n: a / a,
    "quotient by a huge number": lambda a, n: a * 1e38 / (n * 3e36),
    "quotient by a Python number": lambda a, n: n / 49,
    "quotient by a Python fraction": lambda a, n: n / 0.3,
    "quotient by a tenth": lambda a, n: a / 0.1,
    "quotient by a full tensor": lambda a, n: n / torch.full_like(n, 49),
    "reciprocal": lambda a, n: 3 / a,
    "reciprocal of a denormal": lambda a, n: (n * 1e-40).reciprocal(),
    "root of a square": lambda a, n: (n * n).sqrt(),
    "logarithm of a power of 2": lambda a, n: (n - 140).exp2().log2(),
    "whole power": lambda a, n: (2**n).log2().round() + 0 * a,
    "floor of a denormal": lambda a, n: (a * 1e-40).floor() + (a * 1e-40).ceil() * 2,
    "round": lambda a, n: (n / 2).round(),
    "difference of products": lambda a, n: a * a - a.abs() * a.abs(),
    "sum of products": lambda a, n: a * n + (-a) * n,
    "straight through": lambda a, n: a.tanh() - a.tanh().detach(),
    "mean": lambda a, n: n.mean(1, keepdim=True) + 0 * a,
    "variance of equals": lambda a, n: (0 * a + 49).var(1, keepdim=True) + 0 * a,
}
# These come from libdevice, whose version may differ from torch's by a rounding.
CLOSE = {
    "root of a denormal": lambda a, n: (n * 1e-42).sqrt(),
    "inverse root of a denormal": lambda a, n: (n * 1e-42).rsqrt(),
    "logarithm of a denormal": lambda a, n: (n * 1e-42).log(),
    "log10": lambda a, n: n.log10(),
    "exp near overflow": lambda a, n: (88 + a).exp(),
    "exp near underflow": lambda a, n: (a - 86).exp(),
    "sinh near overflow": lambda a, n: (88.4 + a).sinh(),
    "cosh near overflow": lambda a, n: (88.4 + a).cosh(),
    "sine of a large number": lambda a, n: (a * 1e9).sin(),
    "cosine of a large number": lambda a, n: (a * 1e20).cos(),
    "tangent": lambda a, n: (a * 100).tan(),
    "large power": lambda a, n: (1.5 + a / 2) ** n,
    "power of a negative number": lambda a, n: (-1.1 - a.abs()) ** n,
    "logarithm of a denormal sigmoid": lambda a, n: (a / 2 - 88).sigmoid().log(),
}


def results_of(functions, device, engine):
    """Each function makes a state of its own, so that it has to run inside the loop."""

    def cell(x, states):
        return [(f(a, n), n) for f, (a, n) in zip(functions.values(), states, strict=True)]

    torch.manual_seed(0)
    pair = torch.rand(B, H, device=device) * 2 - 1, torch.randint(1, 101, (B, H), device=device).float()
    states = [tuple(side.clone() for side in pair) for _ in functions]
    _, last = fk.scan(cell, pair[0][None], states, engine=engine)
    return {name: result for name, (result, _) in zip(functions, last, strict=True)}


@pytest.mark.parametrize(("functions", "tolerance"), [(EXACT, 0), (CLOSE, 3e-7)], ids=["exact", "close"])
def test_the_arithmetic_is_torch_s(functions, tolerance, device):
    ours, loop = (results_of(functions, device, engine) for engine in ("triton", "torch"))
    assert [name for name in loop if not torch.allclose(ours[name], loop[name], tolerance, 0)] == []


def test_nothing_in_the_machine_code_is_approximate_or_flushed(uninterpreted, monkeypatch):
    """Only a GPU can show these differences in a result."""

    def cell(x, h):
        return (F.linear(h, weight) * h - x).abs().sqrt().floor() / h

    pretend(GPUS["H100"], "fp16", monkeypatch)
    weight = torch.zeros(16, 16)
    fk.scan(cell, torch.zeros(1, 1, 16), torch.zeros(1, 16), engine="triton")
    (kernel,) = launch._kernels.values()
    instructions = set(re.findall(r"\b(?:fma|div|sqrt|cvt\.rmi)[\w.]*\.f32\b", kernel.asm["ptx"]))
    assert instructions == {"div.rn.f32", "sqrt.rn.f32", "cvt.rmi.f32.f32"}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_power_is_within_one_rounding_everywhere(device):
    sizes = torch.tensor([0, 1e-45, 3e-40, 0.5, 1 - 2**-24, 1, 1 + 2**-23, 2, 2.5, 3, 49, 2**24 + 2, 3e38, math.inf])
    special = torch.cartesian_prod(*[torch.cat([sizes, -sizes, torch.tensor([math.nan, 0.1, 7, -7])])] * 2)
    base = (torch.randn(3072) * 10 ** (torch.rand(3072) * 6 - 5)).exp()
    exponent = (torch.rand(3072) * 200 - 110) / base.log()  # from results that underflow to those that overflow
    base, exponent = torch.cat([special, torch.stack([base, exponent], 1)]).T.reshape(2, 1, -1).to(device)
    ours = fk.scan(lambda x, h: h**x, exponent[None], base, engine="triton")[1]
    exact = (base.double() ** exponent.double()).float()
    torch.testing.assert_close(ours, exact, rtol=2**-23, atol=1.5e-45, equal_nan=True)
    assert (ours != exact).logical_and(exact == exact).float().mean() < 0.02
    assert torch.equal(ours.signbit()[exact == 0], exact.signbit()[exact == 0])


def test_a_long_chain_of_counts_fuses(device):
    """Each level reads the one before twice, so a walk that forgets where it has been would never end."""

    def cell(x, h):
        level = (x > 0).long()
        for n in range(50):
            level = torch.where(x > n / 25, level + 1, level)
        return 0.5 * h + level

    arguments = cell, torch.randn(2, 2, 4, device=device), torch.zeros(2, 4, device=device)
    torch.testing.assert_close(fk.scan(*arguments, engine="triton"), fk.scan(*arguments, engine="torch"))


def assert_has_the_loop_s_gradients(cell, xs, state, leaves, loss, has_nan=False):
    ours, loop = (
        torch.autograd.grad(loss(*fk.scan(cell, xs, state, engine=engine)), leaves) for engine in ("triton", "torch")
    )
    assert any(gradient.isnan().any() for gradient in loop) == has_nan
    torch.testing.assert_close(ours, loop, rtol=1e-4, atol=1e-5, equal_nan=True)


@pytest.fixture
def draw(device):
    return lambda *shape: torch.randn(shape, device=device).requires_grad_()


def test_the_gradient_of_an_entropy_does_not_overflow_at_a_denormal(draw):
    state = (draw(2, 4).abs() * 1e-41).detach().requires_grad_()
    assert_has_the_loop_s_gradients(lambda x, p: p * p.log(), draw(1, 2, 4), state, [state], lambda ys, p: p.sum())


@pytest.mark.parametrize(
    "spoil",
    [
        lambda h, weight: (h * 0).sqrt(),
        lambda h, weight: h * math.nan,
        lambda h, weight: ((h @ weight.detach()) * 0).sqrt(),
        lambda h, weight: h / (h * 0).sum(1, keepdim=True),
        lambda h, weight: F.layer_norm(h * 0, [4], eps=0),
    ],
    ids=["infinite slope", "NaN", "product", "sum", "norm"],
)
def test_a_state_that_the_loss_leaves_out_adds_nothing(spoil, draw):
    def cell(x, state):
        h = (x + state[0] @ weight).tanh() * gain
        return h, (h, state[1] * 0.5 + spoil(h, weight))

    xs, state, weight, gain = draw(2, 2, 4), (draw(2, 4), draw(2, 4)), draw(4, 4), draw(4)
    assert_has_the_loop_s_gradients(cell, xs, state, [xs, state[0], weight, gain], lambda ys, last: ys.sum())


def test_a_state_that_is_left_out_only_at_the_last_step_adds_nothing_there(draw):
    xs, gain = draw(3, 2, 4).detach().abs(), draw(4).detach().abs().requires_grad_()
    xs[-1] = 0

    def cell(x, h):
        return 2 * h, (gain * x * h.sigmoid()).sqrt()

    assert_has_the_loop_s_gradients(cell, xs, draw(2, 4), [gain], lambda ys, last: ys.sum())


def test_the_loop_s_own_nan_stays(draw):
    state = draw(2, 4)

    def cell(x, h):
        return torch.where(h > 0, h.sqrt(), 0)

    assert_has_the_loop_s_gradients(cell, draw(1, 2, 4), state, [state], lambda ys, h: h.sum(), has_nan=True)


def test_a_16_bit_layer_s_tanh_is_as_good_as_its_rounding(device):
    """A result may round the other way only where the true one is all but halfway. A GPU takes every fp16 number."""
    x = torch.arange(0, 1 << 16, 1 if device == "cuda" else 64, device=device).short().view(torch.half).view(1, -1, 128)
    module = fk.IndRNN(128, 128, bias=False, device=device, dtype=torch.float16, engine="triton")
    module.weight_ih_l0.data = torch.eye(128, device=device, dtype=torch.float16)
    x = x.nan_to_num()  # the identity's zeros would spread them over the row
    with torch.no_grad():
        y, exact = module(x)[0].double(), x.double().tanh()
    assert ((y - exact).abs() <= (exact.half() - exact).abs() + 1e-4 * exact.abs()).all()
