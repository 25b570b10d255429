"""The engine that works in parallel over time gives the loop's results, also where a product of gains is useless."""

import math
import random

import pytest
import torch
from torch import nn

import fastrnn_kernels as fk
from fastrnn_kernels._compat.triton import INTERPRETED
from fastrnn_kernels.engines.parallel import kernel
from tests.kernels.engines import affine_cells
from tests.kernels.engines.affine_cells import AFFINE, NOT_AFFINE, Cell, draw_arguments
from tests.kernels.helpers import DTYPES, assert_close, assert_right, build, inputs_for
from tests.kernels.scan_helpers import assert_as_accurate_as_the_loop, ragged, run_scan

slow = pytest.mark.slow
# Past the end of the first window, and within a chunk.
T = 35 if INTERPRETED else 9001


@pytest.fixture(autouse=True)
def parallel(force_engine):
    force_engine("parallel")


@pytest.fixture
def only_predictions(monkeypatch):
    """Steps that are taken in order would hide a prediction that is wrongly NaN. Only the interpreter can tell."""
    if INTERPRETED:
        monkeypatch.setattr(kernel, "_in_order", lambda *args: pytest.fail("a block took its steps in order"))


def assert_is_the_loop(*arguments, **options):
    assert_close(run_scan(*arguments, **options), run_scan(*arguments, engine="torch", **options), 2e-5)


def options_of(kind, T, B, device):
    """Resets are rare enough for states to cross chunks."""
    masks = ragged(T, B, device) | {"resets": torch.rand(T, B, device=device) < 2 / T}
    return (masks if "masks" in kind else {}) | {"reverse": "reverse" in kind}


@pytest.mark.parametrize(
    ("step", "kind", "H"),
    [
        (affine_cells.min_gru, "masks", 5),
        pytest.param(affine_cells.bare, "reverse", 7, marks=slow),
        pytest.param(affine_cells.spelled_out, "", 1, marks=slow),
        pytest.param(affine_cells.rotation, "masks reverse", 5, marks=slow),
        pytest.param(affine_cells.three_in_a_ring, "", 2, marks=slow),
        pytest.param(affine_cells.detached, "", 5, marks=slow),
        pytest.param(affine_cells.adapting, "masks", 5, marks=slow),
    ],
)
def test_a_cell_is_its_loop(step, kind, H, device, only_predictions):
    arguments = Cell(step, H).to(device), *draw_arguments(step, T, 3, H, device)
    assert_is_the_loop(*arguments, **options_of(kind, T, 3, device))


class RandomAffineCell(nn.Module):
    """A random graph of the operators that keep a value affine in the states. No gain is above 1."""

    def __init__(self, seed, H):
        super().__init__()
        rng = random.Random(seed)
        self.states, self.p = rng.randint(1, 2), nn.Parameter(torch.randn(H))
        self.instructions = [
            (rng.choice(AFFINE_MIXES), count - 1, rng.randrange(count)) for count in range(self.states, self.states + 4)
        ]

    def forward(self, inputs, states):
        values = list(states)
        for function, a, b in self.instructions:
            values.append(function(values[a], values[b], *inputs, self.p))
        return values[-2].tanh() * values[-1], [0.9 * value + inputs[0] for value in values[-self.states :]]


AFFINE_MIXES = [
    lambda a, b, x, column, p: torch.lerp(a, b, x.sigmoid()),
    lambda a, b, x, column, p: (a - b) / 2 + p,
    lambda a, b, x, column, p: x - a / (1 + p.exp()),
    lambda a, b, x, column, p: torch.where(column > 0, a, -b),
    lambda a, b, x, column, p: torch.where(x > 1, p, a),
    lambda a, b, x, column, p: torch.addcmul(x, column.cos(), a),
    lambda a, b, x, column, p: a * (x > -1) * p.tanh() - x * p,
]


@slow
@pytest.mark.parametrize("seed", range(3 if INTERPRETED else 12))
def test_a_random_affine_cell_is_its_loop(seed, device, only_predictions):
    B, H = 3, 5
    cell, column = RandomAffineCell(seed, H).to(device), torch.randn(T, B, 1, device=device)
    xs, states = torch.randn(T, B, H, device=device), list(torch.randn(cell.states, B, H, device=device))

    def scan(cell, xs, states, **options):  # a column's gradient would be a sum over the row
        return fk.scan(cell, (xs, column), states, **options)

    assert_is_the_loop(cell, xs, states, scan=scan, **options_of(["", "masks", "reverse"][seed % 3], T, B, device))


@slow
def test_a_module_with_two_directions(device, only_predictions):
    module = build("indrnn", 3, 5, device, bidirectional=True)
    assert_right(module, *inputs_for(module, 11 if INTERPRETED else 700, 2))


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, d):
        return d.clamp(-1, 1)


@pytest.mark.parametrize(
    ("step", "passes"),
    [
        (lambda x, h: x - h / x, 2),
        (lambda x, h: h * h + x, 1),
        (lambda x, h: x / h, 1),
        (lambda x, h: torch.where(h > 0, h, x), 1),
        (lambda x, h: torch.where(h != h, 0, h) + x, 1),
        (lambda x, h: Clipped.apply(h).tanh() + x, 0),
        (lambda x, h: h - h.mean(1, keepdim=True) + x, 0),
    ],
)
def test_only_what_is_affine_is_parallel(step, passes, device, force_engine):
    force_engine("parallel", "diagonal")
    xs, h = torch.ones((), device=device, requires_grad=True).expand(10**5, 2, 3), torch.ones(2, 3, device=device)
    assert (fk.explain(fk.Scan(step), xs, h).backend == "triton-parallel") == (passes > 0)
    with torch.no_grad():
        assert (fk.explain(fk.Scan(step), xs, h).backend == "triton-parallel") == (passes == 2)


def linear(x, h):
    return x[0] * h + x[1]


def zero_times_an_overflow(a, b, h):
    a[:], b[:-2], h[:] = 1e30, 0, 0
    a[-2:] = 1


def an_unstable_fixed_point(a, b, h):
    a[:], b[:], h[:] = 31, -30, 1
    a[0], b[0] = 0, 1


def a_short_burst_at_a_fixed_point(a, b, h):
    a[:], b[:], h[:] = 1, 0, 1
    a[0], b[0] = 0, 1
    a[8:10], b[8:10] = 2.0**20 + 1, -(2.0**20)
    a[11], b[11] = 0, 1


def a_tiny_state_that_grows(a, b, h):
    a[:8], b[:8], h[:] = 2.0**24, 0, 2.0**-100


def a_huge_state_that_shrinks(a, b, h):
    a[:8], b[:], h[:] = 2.0**-24, 0, 2.0**100
    a[8:] = 1


def a_nan_and_an_infinity(a, b, h):
    b[3, 0, 0], b[4, 1, 1], h[0, 2] = math.nan, math.inf, -math.inf


@pytest.mark.parametrize(
    "prepare",
    [
        zero_times_an_overflow,
        *(
            pytest.param(prepare, marks=slow)
            for prepare in (
                an_unstable_fixed_point,
                a_short_burst_at_a_fixed_point,
                a_tiny_state_that_grows,
                a_huge_state_that_shrinks,
                a_nan_and_an_infinity,
            )
        ),
    ],
)
def test_extreme_values_go_as_in_the_loop(prepare, device):
    a, b, h = 0.5 + torch.rand(T, 2, 3, device=device) / 2, *torch.randn(2, T, 2, 3, device=device)
    prepare(a, b, h[0])
    resets = torch.zeros(T, 2, dtype=torch.bool, device=device)
    resets[T // 2, 0] = prepare is a_nan_and_an_infinity
    ours, loop = (fk.scan(linear, (a, b), h[0], resets=resets, engine=engine) for engine in ("triton", "torch"))
    assert loop[0].isfinite().all() or prepare is a_nan_and_an_infinity
    torch.testing.assert_close(ours, loop, rtol=1e-5, atol=1e-5 * bool(b.any()), equal_nan=True)


@slow
@pytest.mark.parametrize(
    ("start", "early", "late"), [(0.3, 1.7, 1.7), (0.3, 1.01, -1.1), (0.3, 0.7, 1.7), (5.0, 0, 1.7)]
)
def test_a_state_stays_at_a_fixed_point(start, early, late, device):
    a, h = late + torch.rand(T, 2, 3, device=device) / 200, torch.full((2, 3), start, device=device)
    a[: T // 2 if early else 1] = early
    ys, _ = fk.scan(lambda a, h: a * (h - 0.3) + 0.3, a, h, engine="triton")
    assert torch.equal(ys, torch.full_like(ys, 0.3))


@slow
def test_two_states_stay_at_a_saddle(device):
    def step(x, state):
        u, v = state
        return 0.4 * (v - 0.7) + 0.3, x * (u - 0.3) + 0.7

    xs, state = 3 + torch.rand(T, 2, 3, device=device), [torch.full((2, 3), x, device=device) for x in (0.3, 0.7)]
    ys, _ = fk.scan(step, xs, state, engine="triton")
    assert torch.equal(ys, torch.full_like(ys, 0.3))


@slow
def test_a_gradient_stays_at_a_fixed_point(device):
    a, b = torch.full((T, 2, 3), 1.7, device=device), torch.zeros(T, 2, 3, device=device, requires_grad=True)
    dy = 1 - a
    dy[-1] = 1
    ys, _ = fk.scan(linear, (a, b), torch.zeros(2, 3, device=device), engine="triton")
    assert torch.equal(torch.autograd.grad(ys, b, dy)[0], torch.ones_like(b))


@slow
def test_a_zero_gradient_survives_gains_that_overflow(device):
    """The gradients overwrite the projection, which the steps in order must have read by then."""
    layer, xs = nn.Linear(2, 3).to(device), torch.randn(T, 2, 2, device=device)
    xs[2:] *= 1e30

    def step(x, h):
        return layer(x) * h

    def gradients(engine):
        h = torch.zeros(2, 3, device=device, requires_grad=True)
        return torch.autograd.grad(fk.scan(step, xs, h, engine=engine)[0][:2].sum(), [h, layer.weight])

    torch.testing.assert_close(gradients("triton"), gradients("torch"))


@slow
def test_the_last_state_has_the_bits_of_the_last_output(device):
    lengths = torch.tensor([T, 8, T // 2], device=device)
    xs, h = draw_arguments(affine_cells.bare, T, 3, 5, device)
    ys, last = fk.scan(Cell(affine_cells.bare, 5), xs, h, lengths=lengths, engine="triton")
    assert torch.equal(last, ys[lengths - 1, torch.arange(3)])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("step", "precision"),
    [(step, "fp32") for step in (*AFFINE, *NOT_AFFINE)]
    + [(affine_cells.min_gru, "fp16"), (affine_cells.oscillator, "bf16")],
)
def test_it_is_as_accurate_as_the_loop(step, precision):
    T, B, H, dtype = 1100, 7, 43, DTYPES[precision]
    calls = [(*draw_arguments(step, T, B, H, "cuda", dtype), options_of("masks reverse", T, B, "cuda")) for _ in "ab"]
    assert_as_accurate_as_the_loop(Cell(step, H).to("cuda", dtype), calls, precision)


@pytest.mark.gpu
def test_a_constant_gain_near_1_is_as_accurate_as_in_the_loop():
    rate = 1e-4 * (1 + torch.rand(64, device="cuda"))
    xs, h = 1 + torch.randn(T, 2, 64, device="cuda"), torch.randn(2, 64, device="cuda")
    assert_as_accurate_as_the_loop(lambda x, h: h + rate.to(h) * (x - h), [(xs, h, {})], "fp32")


@pytest.mark.gpu
@pytest.mark.parametrize(("T", "B", "H"), [(20_000, 2, 40), (700, 50, 96)])
def test_1000_repeats_give_the_same_bits(T, B, H):
    cell, (xs, h) = Cell(affine_cells.moving_average, H).cuda(), draw_arguments(None, T, B, H, "cuda")
    leaves = [xs[1].requires_grad_(), h.requires_grad_(), cell.p]

    def results():
        ys, last = fk.scan(cell, xs, h, engine="triton")
        return ys, last, *torch.autograd.grad(ys, leaves, xs[0])

    first = results()
    assert all(all(map(torch.equal, results(), first)) for _ in range(1000))
