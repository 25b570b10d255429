"""Python that Dynamo misreads or does not guard gives the loop's result, and a capture leaves no trace."""

import functools
import gc
import logging
import os
import random
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.compiler import allow_in_graph, is_compiling
from torch.nn import functional as F

import fastrnn_kernels as fk
from fastrnn_kernels.compiler.frontend import capture
from tests.kernels.helpers import run_python

pytestmark = pytest.mark.filterwarnings("ignore:fastrnn_kernels runs", "ignore:Dynamo")

GAIN, TABLE, CALLS = 0.5, np.array([1.2, 0.3, 1.4, 8.0]), []
settings = types.ModuleType("settings")
hidden_gain = allow_in_graph(lambda v: v * GAIN)
cached_gain = functools.lru_cache(lambda: GAIN)
hidden_cache = allow_in_graph(lambda v: v * cached_gain())
constant_gain = torch.compiler.assume_constant_result(lambda: GAIN)


def arguments():
    return torch.randn(3, 2, 4, dtype=torch.float64), torch.zeros(2, 4, dtype=torch.float64)


def assert_is_the_loop(cell, engine="triton"):
    given = arguments()
    torch.testing.assert_close(fk.scan(cell, *given, engine=engine), fk.scan(cell, *given, engine="torch"))


class Base(nn.Module):
    leak, gains = 0.5, [0.5]

    def __init__(self, read):
        super().__init__()
        self.read, self.leaks, self.table = read, ([0.5],), np.ones(4)

    def forward(self, x, h):
        return x + self.read(self, h)

    def halve(self, h):
        return h / 2

    @classmethod
    def third(cls, h):
        return h / 3


class Cell(Base):
    pass


def set_gain(cell, patch):
    patch.setitem(globals(), "GAIN", 0.1)


def set_variable(cell, patch):
    patch.setenv("FASTRNN_TEST_SIGN", "-")


CHANGES = {
    "getenv": (lambda self, h: -h if os.getenv("FASTRNN_TEST_SIGN") == "-" else h, set_variable),
    "environ": (lambda self, h: -h if "FASTRNN_TEST_SIGN" in os.environ else h, set_variable),
    "allow_in_graph": (lambda self, h: hidden_gain(h), set_gain),
    "hidden cache": (lambda self, h: hidden_cache(h), lambda *given: (set_gain(*given), cached_gain.cache_clear())),
    "assume_constant_result": (lambda self, h: h * constant_gain(), set_gain),
    "list in a tuple": (lambda self, h: h * self.leaks[0][0], lambda cell, _: cell.leaks[0].insert(0, 0.1)),
    "NumPy array": (lambda self, h: h * torch.from_numpy(np.exp(-self.table)), lambda cell, _: cell.table.fill(2)),
    "new override": (lambda self, h: self.halve(h), lambda _, patch: patch.setattr(Cell, "halve", lambda _, h: -h)),
    "new class attribute": (lambda self, h: h * self.leak, lambda _, patch: patch.setattr(Cell, "leak", 0.1)),
    "list on a class": (lambda self, h: h * Base.gains[0], lambda *_: Base.gains.insert(0, Base.gains[0] / 2)),
    "class method": (
        lambda self, h: self.third(h),
        lambda _, patch: patch.setattr(Base, "third", classmethod(lambda _, h: -h)),
    ),
    "new module attribute": (
        lambda self, h: h * getattr(settings, "leak", 0.5),
        lambda _, patch: patch.setattr(settings, "leak", 0.1, raising=False),
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_that_dynamo_does_not_guard_is_seen(name, monkeypatch):
    read, change = CHANGES[name]
    cell = Cell(read)
    assert_is_the_loop(cell)
    change(cell, monkeypatch)
    assert_is_the_loop(cell)


def test_a_change_is_seen_after_the_collector_has_frozen_the_cell():
    gain = 0.5
    scale = allow_in_graph(lambda h: h * gain)
    gc.freeze()
    try:
        for gain in 0.5, 0.1:  # noqa: B007
            assert_is_the_loop(lambda x, h: x + scale(h))
    finally:
        gc.unfreeze()


@functools.cache
def cached_mask():
    return torch.rand(2, 4)


def counting(h):
    if not is_compiling():
        CALLS.append(1)
    return h


class Schedule:
    gain = 0.5

    @torch.compiler.assume_constant_result
    def now(self):
        return self.gain


schedule = Schedule()
clock = allow_in_graph(lambda h: h * (time.time() > 0))
python_noise = allow_in_graph(lambda h: h * random.random())
REFUSED = {
    "cache": (lambda h: h * cached_mask(), "cache"),
    "np.fix": (lambda h: h * torch.from_numpy(np.fix(TABLE)), "NumPy's `(fix|round)"),
    "np.cbrt": (lambda h: h * torch.from_numpy(np.cbrt(TABLE)), "NumPy's `cbrt"),
    "np.random": (lambda h: h * torch.from_numpy(np.random.randn(4)), "NumPy's `randn"),
    "time": (lambda h: h * (time.time() > 0), "time"),
    "hidden time": (clock, "uses `time`"),
    "hidden random": (python_noise, "uses `[rR]andom`"),
    "hidden attribute": (lambda h: h * schedule.now(), "uses `Schedule`"),
    "hidden effect": (counting, "changes an object"),
    "value": (lambda h: h * (0.5 if is_compiling() else 0.501), r"differs from the cell in output 0 \[2, 4\], by"),
    "dtype": (lambda h: h if is_compiling() else h.cdouble(), "should be .* of torch.complex128"),
    "gradient": (lambda h: h if is_compiling() else 2 * h - h.detach(), "differs .* the gradient of state 0"),
    "None": (lambda h: 0 * h if is_compiling() else 0 * h.detach(), "gradient of state 0 .* should be None"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_misreading_is_refused(name):
    read, reason = REFUSED[name]
    before = random.getstate()
    with pytest.raises(RuntimeError, match=f"cannot serve this call: [^/]*{reason}"):
        fk.scan(lambda x, h: x + read(h), *arguments(), engine="triton")
    assert random.getstate() == before and not cached_mask.cache_info().currsize


def test_the_check_touches_no_generator_hook_or_gradient(monkeypatch):
    linear, hooked = nn.Linear(4, 4).double(), []
    gain = linear.bias.sigmoid()
    gain.retain_grad()
    for tensor in linear.weight, gain:
        tensor.register_hook(hooked.append)
    layer = fk.Scan(lambda x, h: F.dropout(linear(h), 0.5) * gain + torch.randn_like(x) * x.sigmoid().bernoulli())
    given, checks, check = arguments(), [], capture.check
    monkeypatch.setattr(capture, "check", lambda *call: checks.append(call) or check(*call))
    before = torch.get_rng_state()
    for _ in range(2):
        assert fk.explain(layer, *given).backend != "torch-loop"
    assert len(checks) == 1 and torch.equal(torch.get_rng_state(), before)
    assert not hooked and linear.weight.grad is None and gain.grad is None
    gain.sum().backward()


def test_a_cell_that_is_made_in_inference_mode_is_checked():
    with torch.inference_mode():
        linear = nn.Linear(4, 4).double()
        assert_is_the_loop(lambda x, h: x + F.linear(h, F.dropout(linear.weight, training=False)))


def test_the_check_takes_nan_for_nan():
    xs, state = arguments()
    xs[0, 0, 0] = torch.nan
    assert fk.scan(lambda x, h: (x + h).log(), xs, state, engine="triton")[0].isnan().any()


@pytest.mark.parametrize("wrap", [lambda scan: scan, torch.compile(backend="eager")], ids=["eager", "compiled"])
def test_an_embedding_bag_of_the_input_runs(wrap):
    bag, xs, state = nn.EmbeddingBag(5, 4), torch.randint(5, (3, 2, 6)), torch.zeros(2, 4)
    found = []
    for scan in wrap(fk.scan), functools.partial(fk.scan, engine="torch"):
        ys, _ = scan(lambda x, h: (bag(x) + h).tanh(), xs, state)
        found.append((ys, torch.autograd.grad(ys.sum(), bag.weight)))
    torch.testing.assert_close(*found)


def branch(h):
    return h if h.sum() > 0 else -h


@pytest.mark.parametrize(("bad", "good"), [(branch, torch.tanh), (0, 1), ([branch], [F.relu])])
def test_a_closure_that_cannot_be_traced_leaves_its_siblings_fused(bad, good, steps_run):
    def make(choice):
        def cell(x, h):
            function = (branch, torch.sin)[choice] if isinstance(choice, int) else choice
            return x + (function[0] if isinstance(function, list) else function)(h)

        return cell

    assert_is_the_loop(make(bad), "auto")
    assert not steps_run
    assert_is_the_loop(make(good), "auto")
    assert steps_run


def test_first_calls_in_four_threads_leave_nothing_patched():
    def settings_now():
        variables = torch._dynamo.variables
        classes = variables.UserMethodVariable, variables.AutogradFunctionVariable, variables.higher_order_ops
        is_off = logging.getLogger("torch._subclasses.fake_tensor").disabled
        return [dict(vars(x)) for x in classes], is_off, torch._dynamo.config.recompile_limit

    def scan(B):
        return fk.scan(cell, torch.ones(3, B, 4), torch.zeros(B, 4), engine="triton")[1][0]

    cell = nn.GRUCell(4, 4)
    expected, before = scan(11), settings_now()
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(scan, [12, 12, 13, 14])), [expected] * 4)
    assert settings_now() == before


@pytest.mark.slow
def test_a_process_s_first_scan_leaves_torch_as_it_was():
    program = """
import torch, torch._dynamo, pytest, fastrnn_kernels as fk
from tests.kernels.scan_helpers import interpreted_ir
Normal = torch.distributions.Normal
settings = lambda: (torch.fx.Tracer.trace, torch.optim.Adam.step, torch._dynamo.config.get_config_copy())
before = settings()
with interpreted_ir():
    fk.scan(lambda x, h: Normal(h, x).rsample(), torch.ones(3, 2, 4), torch.zeros(2, 4), engine="triton")
assert settings() == before
pytest.raises(ValueError, Normal, 0.0, -1.0)
"""
    finished = run_python(program)
    assert finished.returncode == 0, finished.stderr
