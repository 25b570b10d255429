"""A scan that skips the choices does what it would have done with them."""

from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import fastrnn_kernels as fk
from fastrnn_kernels import _compat, executor
from fastrnn_kernels.nn import repeated_scan, scan_route
from fastrnn_kernels.planning import planner

pytestmark = pytest.mark.filterwarnings("ignore:fastrnn_kernels runs this cell")
slow = pytest.mark.slow


class Leaky(nn.Module):
    rate = 0.5

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(3))

    def forward(self, x, state):
        h, c = state
        return self.rate * h + self.gain * x, c + h


def argument(name, change):
    return lambda case: case.arguments.update({name: change(case.arguments.get(name))})


def within(make):
    return lambda case: case.stack.enter_context(make(case.arguments["xs"].device.type))


def hook(*args):
    return None


WITH_ONE_CAPTURE = {
    "loop": argument("engine", lambda _: "torch"),
    "no engine": argument("engine", lambda _: "fast"),
    "reverse": argument("reverse", lambda _: True),
    "lengths": argument("lengths", lambda _: [2, 1]),
    "resets": argument("resets", lambda _: torch.ones(3, 2, dtype=torch.bool)),
    "no steps": argument("xs", lambda xs: xs[:0]),
    "trained input": argument("xs", lambda xs: xs.clone().requires_grad_()),
    "one state twice": argument("state", lambda state: state[:1] * 2),
    "weight": lambda case: setattr(case.cell, "gain", nn.Parameter(2 * case.cell.gain.detach())),
    "global hook": within(lambda device: nn.modules.module.register_module_forward_hook(hook)),
    "tangents": within(lambda device: forward_ad.dual_level()),
    "dispatch mode": within(lambda device: FlopCounterMode(display=False)),
    "export": within(lambda device: mock.patch.object(_compat.autograd, "is_exporting", lambda: True)),
    "precision": within(lambda device: mock.patch.object(planner, "precision", lambda *args, **options: "tf32")),
}
WITH_ANOTHER = {
    "attribute": lambda case: setattr(case.cell, "rate", 0.25),
    "class": within(lambda device: mock.patch.object(Leaky, "rate", 0.125)),
    "hook": lambda case: case.cell.register_forward_hook(lambda cell, args, state: (-state[0], state[1])),
    "frozen": lambda case: case.cell.requires_grad_(False),
    "dtype": argument("xs", torch.Tensor.half),
    "width": argument("xs", lambda xs: xs[..., :1].clone()),
    "state's shape": argument("state", lambda state: (state[0], state[1].repeat(2, 1, 1))),
    "list": argument("state", list),
    "grad mode": within(lambda device: torch.set_grad_enabled(not torch.is_grad_enabled())),
    "inference_mode": within(lambda device: torch.inference_mode()),
    "autocast": within(torch.autocast),
}
CHANGES = WITH_ONE_CAPTURE | WITH_ANOTHER


def outcome(case):
    """The route, and the error or what the executor is given."""
    with mock.patch.object(executor, "run", side_effect=StopIteration) as run, fk.record_routes() as routes:
        try:
            fk.scan(case.cell, **case.arguments)
        except StopIteration:
            program, plans, tensors, T = run.call_args.args
            return routes, program, plans.conditions, T, [x if x is None else (x.dtype, x.tolist()) for x in tensors]
        except (RuntimeError, TypeError, ValueError) as error:
            return routes, repr(error)
    return routes


def without_choices():
    return mock.patch.object(scan_route, "loop_reason", side_effect=AssertionError)


@pytest.mark.parametrize("change", [*WITH_ONE_CAPTURE, *(pytest.param(name, marks=slow) for name in WITH_ANOTHER)])
@pytest.mark.parametrize("trains", [False, pytest.param(True, marks=slow)], ids=["inference", "training"])
def test_a_change_between_two_calls_is_seen(change, trains, device):
    xs, (h, c) = torch.randn(3, 2, 3, device=device), torch.randn(2, 2, 3, device=device)
    with torch.set_grad_enabled(trains), ExitStack() as stack:
        case = SimpleNamespace(cell=Leaky().to(device), arguments={"xs": xs, "state": (h, c)}, stack=stack)
        before = outcome(case)
        with without_choices():
            assert outcome(case) == before
        CHANGES[change](case)
        second, third = outcome(case), outcome(case)
        repeated_scan._checked.clear()
        assert second == third == outcome(case)


@pytest.mark.parametrize("mode", [torch.enable_grad, pytest.param(torch.inference_mode, marks=slow)])
def test_a_new_length_and_another_cell_skip_the_choices(mode, device):
    xs, state = torch.randn(2, 3, 3, device=device), (torch.randn(2, 3, device=device),) * 2
    first, second = (fk.Scan(Leaky(), batch_first=True).to(device) for _ in range(2))
    shorter = xs[:, :2].contiguous()
    with mode():
        first(shorter, state)
        with without_choices():
            results = second(xs, state)
        assert torch.is_grad_enabled() == (mode is torch.enable_grad)
        second.engine = "torch"
        torch.testing.assert_close(results, second(xs, state))


def test_a_cell_that_asks_about_its_first_states_is_checked_for_each_answer(device):
    def cell(x, state):
        h, c = state
        return h + x * (1 + (h is c) + 2 * (not h.is_contiguous())), c + x

    xs, (h, c) = torch.randn(3, 2, 2, device=device), torch.randn(2, 2, 2, device=device)
    with torch.no_grad():
        for state in [(h, c), (h, h), (h.t(), c)] * 2:
            torch.testing.assert_close(fk.scan(cell, xs, state), fk.scan(cell, xs, state, engine="torch"))


@pytest.mark.parametrize("has_input", [True, False])
def test_a_step_that_is_one_recurrence_goes_straight_to_its_chain(has_input, device):
    def cell(x, h):
        return (h if x is None else h * x).tanh()

    arguments = cell, torch.randn(2, 2, 3, device=device) if has_input else None, torch.randn(2, 3, device=device)
    with mock.patch.object(executor, "run", wraps=executor.run) as run:
        torch.testing.assert_close(*[fk.scan(*arguments, steps=2, engine=name) for name in ("triton", "torch")])
    assert executor._as_one_chain(run.call_args.args[0]) or not has_input


def test_a_cell_that_is_refused_does_not_take_the_way_of_one_like_it(device):
    def cell_with(function):
        return lambda x, h: function(h + x)

    xs, h = torch.rand(2, 2, 3, device=device), torch.rand((), device=device).expand(2, 3)
    with fk.record_routes() as routes:
        for function in [torch.tanh, torch.poisson] * 2:
            fk.scan(cell_with(function), xs, h)
    assert [route.backend == "torch-loop" for route in routes] == [False, True] * 2


def test_a_tracer_with_symbolic_sizes_gets_the_loop(device):
    def run(xs, h):
        return fk.scan(torch.add, xs, h)[0]

    xs, h = torch.randn(2, 3, device=device), torch.randn(3, device=device)
    torch.testing.assert_close(make_fx(run, tracing_mode="symbolic")(xs, h)(xs, h), h + xs.cumsum(0))


@pytest.mark.filterwarnings("ignore:Sparse", "ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("engine", ["auto", "torch"])
@pytest.mark.parametrize("form", ["input", "coo", "csr", "nested"])
def test_a_sparse_or_nested_argument_gets_the_loop(form, engine, device):
    def cell(x, state):
        return x @ state[1], state

    xs, h = torch.randn(2, 3, 3, device=device), torch.randn(3, 3, device=device)
    makers = {"coo": torch.Tensor.to_sparse, "csr": torch.Tensor.to_sparse_csr, "nested": torch.nested.as_nested_tensor}
    arguments = (xs.to_sparse(), (h, h)) if form == "input" else (xs, (makers[form](h), h))
    with fk.record_routes() as routes:
        torch.testing.assert_close(fk.scan(cell, *arguments, engine=engine)[0], xs @ h)
    assert [route.backend for route in routes] == ["torch-loop"]


@slow
def test_three_sequences_and_a_state_are_not_taken_for_one_and_two(device):
    def three(x, h):
        return (h := (x[0] * h + x[1] * x[2]).tanh()), h

    def two(x, state):
        return (h := (x + state[0] * state[1]).tanh()), (h, state[0])

    x, h = torch.randn(3, 2, 4, device=device), torch.randn(2, 4, device=device)
    for cell, xs, state in [(three, (x, 2 * x, 3 * x), h), (two, x, (h, 2 * h))]:
        fused, plain = (fk.scan(partial(cell), xs, state, engine=engine) for engine in ("triton", "torch"))
        torch.testing.assert_close(fused, plain)
