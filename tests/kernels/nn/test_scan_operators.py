"""Each pointwise operator keeps torch's meaning at ties, kinks, infinities and NaN, and so do random cells of them."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastrnn_kernels as fk
from fastrnn_kernels._compat.triton import INTERPRETED
from fastrnn_kernels.compiler.frontend import trees
from tests.kernels.cells import SigmoidSpike
from tests.kernels.scan_helpers import assert_as_accurate_as_the_loop, assert_is_the_loop, ragged, under_autocast

NUMBERS = [0, 1e-6, -1e-6, 0.5, -0.5, 1, -1, 2.5, 3, -3, 6, 21, -21, 200, -200, math.inf, -math.inf, math.nan]
UNARY = (
    "neg abs sign sgn floor ceil round trunc exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal square sin cos "
    "tan sinh cosh atan erf sigmoid tanh isnan isinf logical_not"
)
ACTIVATIONS = (
    "relu relu6 leaky_relu elu selu celu gelu silu mish softplus softsign softshrink logsigmoid hardtanh hardsigmoid "
    "hardswish"
)
BINARY = "add sub mul div pow maximum minimum logaddexp eq ne lt le gt ge logical_and logical_or logical_xor"
OPERATORS = {
    **{name: lambda a, b, name=name: getattr(torch, name)(a) for name in UNARY.split()},
    **{name: lambda a, b, name=name: getattr(F, name)(a) for name in ACTIVATIONS.split()},
    **{name: getattr(torch, name) for name in BINARY.split()},
    "clamp": lambda a, b: a.clamp(-1, 3),
    "clamp to a tensor": lambda a, b: a.clamp(min=b),
    "clamp between tensors": lambda a, b: a.clamp(b - 2, b),
    "cube": lambda a, b: a**3,
    "root": lambda a, b: a**0.5,
    "power": lambda a, b: a**-2,
    "power of a number": lambda a, b: 1.5**a,
    "lerp": lambda a, b: a.lerp(b, 0.75),
    "lerp by a tensor": lambda a, b: torch.lerp(torch.ones_like(a), a, b),
    "addcmul": lambda a, b: a.addcmul(a, b, value=2),
    "addcdiv": lambda a, b: a.addcdiv(a, b, value=2),
    "rsub": lambda a, b: torch.rsub(a, b, alpha=2),
    "where": lambda a, b: torch.where((a > 0) & ~(b > 0) | (a == b), a, b),
    "masked_fill": lambda a, b: a.masked_fill(b < 0, 2.0),
    "sum of booleans": lambda a, b: ((a > 0) + (b > 0)) * 2 - (a > 1).long(),
    "threshold": lambda a, b: F.threshold(a, 0.5, -2.0),
    "sharp softplus": lambda a, b: F.softplus(a, 2, 5),
    "tanh gelu": lambda a, b: F.gelu(a, approximate="tanh"),
    "heaviside": lambda a, b: torch.heaviside(a.detach(), b.detach()),
}
GROUPS = [list(OPERATORS)[first::10] for first in range(10)]


@pytest.mark.parametrize(
    "names", [pytest.param(names, marks=[pytest.mark.slow] * INTERPRETED) for names in GROUPS], ids=" ".join
)
def test_operators_agree_with_torch_at_special_numbers(names, fused):
    """Each operator has two states of its own. Gradients are compared where the arguments and the result are finite."""
    functions = [OPERATORS[name] for name in names]
    pair = torch.tensor(list(itertools.product(NUMBERS, repeat=2)), **fused).T.reshape(2, 2, -1)

    def cell(x, states):
        return [(f(a, b).to(a.dtype), b) for f, (a, b) in zip(functions, states, strict=True)]

    def run(engine):
        states = [tuple(side.clone().requires_grad_() for side in pair) for _ in names]
        results = torch.stack([a for a, _ in fk.scan(cell, pair[:1], states, engine=engine)[1]])
        gradients = torch.autograd.grad(results.sum(), trees.leaves(states), materialize_grads=True)
        return zip(results, torch.stack(gradients).split(2), strict=True)

    faults = []
    for name, (ours, our_gradients), (exact, gradients) in zip(names, run("triton"), run("torch"), strict=True):
        wrong = ~torch.isclose(ours, exact, 1e-5, 1e-7, equal_nan=True)
        wrong &= ~torch.isclose(ours.double(), OPERATORS[name](*pair.double()).double(), 1e-5, 1e-7)  # torch rounds too
        faults += [f"{name}{pair[:, wrong].T.tolist()[:4]}"] * bool(wrong.any())
        wrong = ~torch.isclose(our_gradients, gradients, 1e-5, 1e-6, equal_nan=True).all(0)
        wrong &= pair.isfinite().all(0) & exact.isfinite()
        faults += [f"the gradient of {name}{pair[:, wrong].T.tolist()[:4]}"] * bool(wrong.any())
    assert not faults, faults


class RandomCell(nn.Module):
    """A random graph. Each instruction reads earlier values and adds some, all of them bounded."""

    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        heads = rng.choice([1, 1, 2, 3])
        choices = [heads * size for size in rng.sample([2, 3, 5, 7, 17], 2)]
        self.B, self.input_width = rng.choice([1, 2, 3, 5]), rng.choice(choices)
        self.state_widths = [rng.choice(choices) for _ in range(rng.randint(1, 4))]
        self.tensors, self.instructions = nn.ParameterList(), []
        widths = [self.input_width, *self.state_widths]

        def recent(width=None):
            return rng.choice([i for i, other in enumerate(widths) if width in (None, other)][-4:])

        for _ in range(rng.randint(3, 9)):
            a = recent()
            width, new_width, gates = widths[a], rng.choice(choices), rng.randint(1, 4)
            b = rng.choice([i for i, other in enumerate(widths) if other == width])
            joined = rng.randrange(len(widths))
            function, b, shape, added = rng.choice(
                [
                    (rng.choice(MIXES), b, rng.choice([(), (width,), (self.B, width), (self.B, 1)]), [width]),
                    (rng.choice(MIXES), b, (width,), [width]),
                    (rng.choice(NORMS), b, (width,), [width]),
                    (dense, joined, (gates, new_width, width + widths[joined]), [new_width] * gates),
                    (rng.choice(SPELLINGS), b, (6, new_width, width), [new_width]),
                    (block_diagonal, b, (gates, heads, new_width // heads, width // heads), [new_width] * gates),
                ]
            )
            self.instructions.append((function, a, b))
            tensor = torch.randn(shape) / (shape[-1] ** 0.5 if len(shape) > 2 else 1)
            if function in SPELLINGS:
                tensor = nn.ParameterList(part.clone() for part in (*tensor[:3], *tensor[3:, :, 0]))
            self.tensors.append(tensor)
            widths += added
        self.new_states = [recent(width) for width in self.state_widths]
        self.outputs = [len(widths) - 1, rng.randrange(len(widths))]

    def forward(self, inputs, states):
        x, column = inputs
        values = [x, *states]
        for (function, a, b), tensor in zip(self.instructions, self.tensors, strict=True):
            values += function(values[a], values[b], tensor, column)
        new_states = [values[i].tanh() - 0.5 * old for i, old in zip(self.new_states, states, strict=True)]
        return {f"y{i}": values[i] for i in self.outputs}, new_states


def dense(a, b, weight, column):
    return list(F.linear(torch.cat([a, b], 1), weight.flatten(0, 1)).tanh().chunk(len(weight), 1))


def block_diagonal(a, b, weight, column):
    return list(torch.einsum("bnk,gnjk->gbnj", a.view(len(a), weight.shape[1], -1), weight).flatten(2).unbind())


# Each takes three matrices and three biases of its own, in a form that the front end rewrites.
SPELLINGS = [
    lambda a, b, p, column: [(F.linear(a, p[0], p[3]) + F.linear(b, p[1], p[4])).tanh()],
    lambda a, b, p, column: [(a @ (p[0].t() + p[1].t()) + (p[3] + p[4])).tanh()],
    lambda a, b, p, column: [F.linear(a, p[0], p[3]).sigmoid() * F.linear(a, p[1], p[4]).tanh() + p[5]],
    lambda a, b, p, column: [F.linear(torch.cat([a, b], 1), torch.cat([p[0], p[1] - p[2]], 1), p[3] - p[4]).tanh()],
    lambda a, b, p, column: [
        F.linear(torch.cat([a, p[2][:1].expand_as(a), b], 1), torch.cat([p[0], p[1], p[2]], 1)).tanh()
    ],
    lambda a, b, p, column: [torch.addmm(p[3], a, torch.stack([p[0], p[1]]).sum(0).T, alpha=0.5).tanh()],
    lambda a, b, p, column: [(torch.einsum("bi,oi->bo", a, p[0]) + (p[3] - 65) + p[4] + 65).tanh()],
]
MIXES = [
    lambda a, b, p, column: [a.sigmoid() * b + p],
    lambda a, b, p, column: [torch.lerp(a.to(p.dtype), b.to(p.dtype), p.sigmoid())],
    lambda a, b, p, column: [torch.maximum(a, b * p)],
    lambda a, b, p, column: [torch.where(column > 0, a, b.sin() * p)],
    lambda a, b, p, column: [F.softplus(a + p) * column],
    lambda a, b, p, column: [a.detach() * b.tanh() + F.logsigmoid(p)],
    lambda a, b, p, column: [(a * a + 0.5).sqrt() / (b.abs() + 1) * p],
    lambda a, b, p, column: [SigmoidSpike.apply(a - p, 2.0) * b],
    lambda a, b, p, column: [F.gelu(a).clamp(-0.1, 0.9) - b * p],
]
NORMS = [
    lambda a, b, p, column: [F.layer_norm(a + b, p.shape, p, eps=0.1)],
    lambda a, b, p, column: [F.rms_norm(a, p.shape, p, eps=0.1) * b.tanh()],
    lambda a, b, p, column: [b * (a * p).mean(1, keepdim=True).tanh()],
    lambda a, b, p, column: list(F.layer_norm(torch.cat([a, b * p], 1), [2 * len(p)], eps=0.1).chunk(2, 1))[:1],
]


QUICK_SEEDS = 3 if INTERPRETED or torch.cuda.is_available() else 16  # the kernels take seconds for each


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= QUICK_SEEDS)) for n in range(4 * QUICK_SEEDS)]
)
@pytest.mark.parametrize("autocast", [False, True], ids=["plain", "autocast"])
def test_a_random_cell_is_its_loop(seed, autocast, fused):
    fused = fused | {"dtype": torch.float32} if autocast else fused
    cell = RandomCell(seed).to(**fused)
    T, B = 3, cell.B
    options = (ragged(T, B, fused["device"]) if seed % 2 else {}) | {"reverse": seed % 3 == 0}

    def draw():
        xs = torch.randn(T, B, cell.input_width, **fused), torch.randn(T, B, 1, **fused)
        return xs, [torch.randn(B, width, **fused) for width in cell.state_widths]

    if autocast:
        calls = [(*draw(), options) for _ in range(2 if INTERPRETED else 12)]
        assert_as_accurate_as_the_loop(cell, calls, "fp16", under_autocast(torch.float16))
    else:
        assert_is_the_loop(cell, *draw(), **options)
