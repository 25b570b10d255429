"""A step is cut into its recurrences, and what lies between them runs for all steps at once."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastrnn_kernels as fk
from fastrnn_kernels import executor
from tests.kernels.cells import SigmoidSpike
from tests.kernels.helpers import assert_close
from tests.kernels.scan_helpers import ragged, train

T, B, H = 4, 3, 6


class Layers(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.a, self.b, self.joint = nn.GRUCell(H, H), nn.GRUCell(H, H), nn.Linear(2 * H, H)
        self.linear, self.conv = nn.Linear(H, H), nn.Conv1d(2, 2, 3, padding=1)

    def forward(self, x, state):
        return self.function(self, x, *state)


def leaky(current, v):
    return 0.9 * v + current - SigmoidSpike.apply(v - 1, 2.0)


def spiking(between):
    def step(p, x, v, w):
        v = leaky(x, v)
        w = leaky(between(p, SigmoidSpike.apply(v, 2.0)), w)
        return w, (v, w)

    return step


def with_counter(p, x, h, count):
    return p.a(x * (count + 1).log().to(x.dtype), h), count + 1


# Each step, with the number of recurrences in each of its chains. A general one counts as a half.
STEPS = {
    "stack": (lambda p, x, h, g: ((g := p.b(h := p.a(x, h), g)), (h, g)), [2]),
    "stack that shows both layers": (lambda p, x, h, g: (h := p.a(x, h), p.b(h, g)), [1, 1]),
    "stack with a residual": (lambda p, x, h, g: ((g := p.b(h := p.a(x, h), g) + h), (h, g)), [1, 1]),
    "stack a step behind": (lambda p, x, h, g: ((g := p.b(h, g)), (p.a(x, h), g)), [2]),
    "joined operands": (lambda p, x, h, g: ((g := p.joint(torch.cat([h := p.a(x, h), g], 1)).tanh()), (h, g)), [2]),
    "feedback": (lambda p, x, h, g: (h := p.a(x + g, h), p.b(h, g)), [1]),
    "side by side": (lambda p, x, h, g: (p.a(x, h), p.b(x, g)), [1]),
    "pointwise between": (spiking(lambda p, s: 2 * s), [1]),
    "dense between": (spiking(lambda p, s: p.linear(s)), [2]),
    "convolution between": (spiking(lambda p, s: p.conv(s.view(B, 2, 3)).flatten(1)), [1, 1]),
    "softmax between": (spiking(lambda p, s: SigmoidSpike.apply(p.linear(s).softmax(1), 2.0)), [1, 1]),
    "only one part is general": (lambda p, x, h, g: (h := p.a(x, h), (g + h).softmax(1)), [1, 0.5]),
    "counter": (with_counter, [0.5, 1]),
}


@pytest.fixture
def chains(monkeypatch):
    found, run = [], executor.run

    def watched(program, *args):
        found[:] = filter(None, [len(chain.recurrences) + len(chain.general) / 2 for chain in program.chains])
        return run(program, *args)

    monkeypatch.setattr(executor, "run", watched)
    return found


def arguments(function, second=None):
    state = torch.randn(B, H).double(), torch.randn(B, H).double() if second is None else second
    return Layers(function).double(), torch.randn(T, B, H).double(), state


def assert_trains_as_the_loop(*given, **options):
    assert_close(train(*given, engine="auto", **options), train(*given, engine="torch", **options), 1e-11)


@pytest.mark.parametrize("name", STEPS)
def test_a_step_is_cut_where_a_costly_operator_lies_on_no_cycle(name, chains):
    function, expected = STEPS[name]
    given = arguments(function, torch.zeros(B, 1, dtype=torch.int64) if name == "counter" else None)
    assert_trains_as_the_loop(*given)
    assert chains == expected
    assert_trains_as_the_loop(*given, reverse=True, **ragged(T, B, "cpu"))


def test_what_mixes_rows_between_two_layers_stays_in_one_loop_only_with_lengths(chains):
    given = arguments(spiking(lambda p, s: F.batch_norm(p.linear(s), None, None, training=True, eps=0.1) * 2))
    given[0].linear.bias = None  # whose gradient would be zero
    assert_trains_as_the_loop(*given)
    assert chains == [1, 1]
    assert_trains_as_the_loop(*given, lengths=[4, 2, 0])
    assert chains == [0.5]


def test_a_random_number_that_two_recurrences_read_is_drawn_once():
    def step(p, x, h, g):
        noise = torch.rand_like(x)
        h = 0 * h + noise
        g = 0 * g + 0 * p.linear(h) + noise
        return (h, g), (h, g)

    (first, second), _ = fk.scan(*arguments(step), engine="triton")
    assert torch.equal(first, second) and len(first.unique()) == T * B * H
