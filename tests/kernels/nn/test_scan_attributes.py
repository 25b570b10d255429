"""A cell that keeps state in attributes leaves them as its loop would, or runs as that loop and says why."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import fastrnn_kernels as fk
from fastrnn_kernels.nn import scan_attributes
from tests.kernels.scan_helpers import assert_leaves_what_the_loop_does, attributes, python_loop

pytestmark = pytest.mark.filterwarnings("error:fastrnn_kernels runs")
T, B, H = 4, 3, 4


class Leaky(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(H, H)
        self.reset()

    def reset(self):
        self.v = self.other = None

    def forward(self, x):
        self.v = self.linear(x) if self.v is None else (self.v / 2 + self.linear(x)).tanh()
        return self.v


class Caching(Leaky):
    """Only the first step assigns `other`."""

    def forward(self, x):
        if self.other is None:
            self.other = self.linear.bias.exp()
        return super().forward(x * self.other)


class Averaging(Leaky):
    """Only the first step leaves one tensor in both."""

    def forward(self, x):
        v = super().forward(x)
        self.other = v if self.other is None else 0.9 * self.other + 0.1 * v
        return v


class Delaying(Leaky):
    def forward(self, x):
        before, self.other = self.other, x
        return super().forward(x if before is None else before)


class Truncating(Leaky):
    def forward(self, x):
        self.v = None if self.v is None else self.v.detach()
        self.other = super().forward(x).square()
        return self.other


@pytest.mark.parametrize(
    "build", [Caching, Averaging, *(pytest.param(x, marks=pytest.mark.slow) for x in (Leaky, Delaying, Truncating))]
)
def test_the_attributes_are_the_loops(build, fused):
    net = build().to(**fused)
    assert_leaves_what_the_loop_does(net, copy.deepcopy(net), torch.randn(T, B, H, **fused), build.reset)


@pytest.mark.parametrize(("steps", "reverse"), [(1, False), (T, True)])
def test_a_function_of_modules_with_a_state_of_its_own(steps, reverse, fused):
    def cell_of(net):
        return lambda x, h: (net(x) + h, h.cos())

    ours, xs, h = Leaky().to(**fused), torch.randn(steps, B, H, **fused), torch.randn(B, H, **fused)
    theirs = copy.deepcopy(ours)
    for _ in range(2):
        ys, last = python_loop(cell_of(theirs), xs.flip(0) if reverse else xs, h)
        expected = (ys.flip(0) if reverse else ys, last), attributes(theirs)
        results = fk.scan(cell_of(ours), xs, h, reverse=reverse, engine="triton")
        torch.testing.assert_close((results, attributes(ours)), expected, rtol=1e-4, atol=1e-5)


def test_an_attribute_from_a_freed_graph_is_no_obstacle_if_the_step_cuts_it_off(fused):
    net, xs = Truncating().to(**fused), torch.randn(T, B, H, **fused)
    for _ in range(2):
        fk.scan(net, xs, engine="triton")[0].sum().backward()
    assert net.v.requires_grad and net.other.requires_grad


def test_explain_and_a_call_without_steps_change_nothing(fused):
    net, xs = Averaging().to(**fused), torch.randn(T, B, H, **fused)
    assert fk.explain(fk.Scan(net), xs).backend.startswith("triton")
    assert fk.scan(net, xs[:0])[0].shape == (0, B, H)
    assert net.v is None and net.other is None


@pytest.mark.parametrize(("dropout", "reentrant"), [(0.5, True), (0.0, False)])
def test_a_checkpoint_repeats_the_first_call_as_it_was(dropout, reentrant, fused, monkeypatch):
    def run(xs):
        net[1].v = torch.zeros_like(xs[0])
        return fk.scan(net, xs, engine="triton")[0]

    monkeypatch.setattr(scan_attributes, "_layouts", {})
    net, xs = nn.Sequential(nn.Dropout(dropout), Leaky()).to(**fused), torch.randn(T, B, H, **fused, requires_grad=True)
    results = []
    for call in lambda xs: checkpoint(run, xs, use_reentrant=reentrant), run:
        torch.manual_seed(0)
        xs.grad, ys = None, call(xs)
        ys.sum().backward()
        results.append((ys, xs.grad))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_a_weight_that_a_hook_assigns_follows_the_optimiser(fused):
    cell = prune.l1_unstructured(nn.GRUCell(H, H).to(**fused), "weight_hh", 0.3)
    xs, h = torch.randn(T, B, H, **fused), torch.randn(B, H, **fused)
    for _ in range(2):
        results = []
        for engine in "auto", "torch":
            ys, _ = fk.scan(cell, xs, h, engine=engine)
            results.append((ys, cell.weight_hh, *torch.autograd.grad(ys.sum(), cell.weight_hh_orig)))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
        cell.weight_hh_orig.data -= 0.1 * results[0][2]


class Counting(Leaky):
    def forward(self, x):
        self.other = (self.other or 0) + 1
        return super().forward(x) * self.other


class Growing(Leaky):
    def forward(self, x):
        self.other = x if self.other is None else torch.cat([self.other, x])
        return super().forward(x)


@pytest.mark.parametrize(
    ("build", "options", "reason"),
    [
        (Counting, {}, "assigns to `other` at every step, which holds no tensor"),
        (Growing, {}, "enters the step as"),
        (Leaky, {"lengths": [T, 1, 2]}, "lengths and resets do not act on a state in attributes"),
    ],
)
def test_what_cannot_be_fused_runs_each_step_once(build, options, reason, fused):
    ours, xs = build().to(**fused), torch.randn(T, B, H, **fused)
    theirs = copy.deepcopy(ours)
    with pytest.raises(RuntimeError, match=reason):
        fk.scan(ours, xs, engine="triton", **options)
    assert ours.v is None and ours.other is None
    with pytest.warns(UserWarning, match=reason):
        ys, _ = fk.scan(ours, xs, **options)
    expected = fk.scan(theirs, xs, engine="torch", **options)[0], attributes(theirs)
    torch.testing.assert_close((ys, attributes(ours)), expected, rtol=0, atol=0)


def test_an_attribute_that_a_cell_only_later_assigns_is_noticed(fused):
    class Switched(Leaky):
        keeps = False

        def forward(self, x):
            if self.keeps:
                self.other = 2 * x
            return super().forward(x)

    net, xs = Switched().to(**fused), torch.randn(T, B, H, **fused)
    fk.scan(net, xs, engine="triton")
    net.keeps = True
    fk.scan(net, xs, engine="triton")
    assert torch.equal(net.other, 2 * xs[-1])
