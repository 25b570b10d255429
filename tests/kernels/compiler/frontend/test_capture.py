"""A capture is reused for as long as it holds, and not a call longer."""

import copy
import functools
import gc
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import fastrnn_kernels as fk
from fastrnn_kernels import _compat
from fastrnn_kernels.compiler.frontend import capture
from fastrnn_kernels.compiler.frontend.capture import eager
from tests.kernels.cells import BoxcarSpike, SigmoidSpike
from tests.kernels.helpers import assert_close
from tests.kernels.scan_helpers import interpreted_ir, run_scan

GAIN = 1.0


def squash(x, sharpness=1.0):
    return torch.tanh(sharpness * x)


class Config:
    damping = 1.0


class Scaled(torch.autograd.Function):
    scale = 1.0

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * Scaled.scale


class Cell(nn.Module):
    offset = 0.0

    def __init__(self):
        super().__init__()
        self.input, self.recurrent, self.activation = nn.Linear(3, 4), nn.Linear(4, 4), nn.Tanh()
        self.register_buffer("decay", torch.rand(4))
        self.plain, self.leak, self.repeats, self.options = torch.rand(4).double(), 0.5, 1, {"scale": [1.0]}
        self.alpha, self.spike = np.exp(-0.1), BoxcarSpike.apply
        self.double()

    def forward(self, x, h):
        for _ in range(self.repeats):
            h = self.activation(self.input(x) + self.recurrent(h)) * self.decay + self.leak * h + self.offset
        h = squash(h * self.alpha + self.spike(h)) * self.plain * self.options["scale"][0] * GAIN
        return self.finish(Scaled.apply(h) * Config.damping)

    def finish(self, h):
        return h if self.training else -h


class Ramp(BoxcarSpike):
    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


def arguments(T=3, B=2):
    return torch.randn(T, B, 3, dtype=torch.float64), torch.randn(B, 4, dtype=torch.float64)


def assert_is_current(cell, xs, state, **options):
    results = run_scan(cell, xs, state, **options)
    assert_close(results, run_scan(cell, xs, state, engine="torch", **options), 1e-12)
    return results


CHANGES = {
    "a parameter, in place": lambda cell, patch: cell.recurrent.weight.data.mul_(2),
    "a parameter, replaced": lambda cell, patch: setattr(cell.input, "bias", nn.Parameter(torch.randn(4).double())),
    "a parameter, removed": lambda cell, patch: setattr(cell.input, "bias", None),
    "a parameter's data, with another shape": lambda cell, patch: setattr(
        cell.input.bias, "data", torch.ones(1).double()
    ),
    "a parameter, thawed": lambda cell, patch: cell.recurrent.bias.requires_grad_(),
    "a buffer": lambda cell, patch: setattr(cell, "decay", torch.rand(2, 1).double()),
    "a plain tensor": lambda cell, patch: cell.plain.neg_(),
    "a float": lambda cell, patch: setattr(cell, "leak", 0.25),
    "a NumPy float": lambda cell, patch: setattr(cell, "alpha", np.exp(-0.5)),
    "an int": lambda cell, patch: setattr(cell, "repeats", 2),
    "a list in a dict": lambda cell, patch: cell.options["scale"].insert(0, 3.0),
    "a class attribute": lambda cell, patch: patch.setattr(Cell, "offset", 0.5),
    "an attribute of a class of settings": lambda cell, patch: patch.setattr(Config, "damping", 0.5),
    "an attribute of an autograd.Function": lambda cell, patch: patch.setattr(Scaled, "scale", 0.5),
    "a backward method": lambda cell, patch: patch.setattr(Scaled, "backward", staticmethod(lambda ctx, grad: -grad)),
    "a method": lambda cell, patch: patch.setattr(Cell, "finish", lambda self, h: 2 * h),
    "a reloaded forward": lambda cell, patch: patch.setattr(Cell.forward, "__code__", (lambda _, x, h: -h).__code__),
    "a global": lambda cell, patch: patch.setitem(globals(), "GAIN", 2.0),
    "a default argument": lambda cell, patch: patch.setattr(squash, "__defaults__", (2.0,)),
    "the training flag": lambda cell, patch: cell.eval(),
    "a submodule": lambda cell, patch: setattr(cell, "activation", nn.Sigmoid()),
    "an autograd.Function": lambda cell, patch: setattr(cell, "spike", Ramp.apply),
    "a hook": lambda cell, patch: cell.recurrent.register_forward_hook(lambda module, args, y: 2 * y),
    "a hook on the cell": lambda cell, patch: cell.register_forward_pre_hook(lambda module, args: (-args[0], args[1])),
    "a parametrization": lambda cell, patch: parametrizations.weight_norm(cell.recurrent),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_next_call_sees(change, monkeypatch):
    cell, (xs, state) = Cell(), arguments()
    cell.recurrent.bias.requires_grad_(False)
    for _ in range(3):  # Dynamo takes short cuts once a guard has held
        before = assert_is_current(cell, xs, state)
    CHANGES[change](cell, monkeypatch)
    after = assert_is_current(cell, xs, state)
    assert after.keys() != before.keys() or not torch.allclose(after["d_state0"], before["d_state0"])


def test_a_thawed_parameter_gets_the_gradient_of_an_autograd_function():
    threshold = torch.zeros(4, dtype=torch.float64)

    def cell(x, h):
        return h * SigmoidSpike.apply(threshold + 0.1, 2.0) + x[:, :1]

    assert_is_current(cell, *arguments())
    assert assert_is_current(cell, *arguments(), captured=threshold.requires_grad_())["d_captured0"].all()


def test_a_call_with_gradients_does_not_reuse_one_without(steps_run):
    cell, (xs, state) = Cell(), arguments()
    expected = fk.scan(cell, xs, state, engine="torch")
    for mode in torch.inference_mode, torch.no_grad:
        with mode():
            torch.testing.assert_close(fk.scan(cell, xs, state, engine="triton"), expected)
    assert_is_current(cell, xs, state)


@pytest.mark.filterwarnings("ignore:Anomaly")
def test_a_cell_is_captured_while_anomalies_are_detected():
    with torch.autograd.detect_anomaly():
        assert_is_current(Cell(), *arguments(B=3))


def test_another_length_stride_or_copy_of_the_cell_captures_nothing(steps_run):
    cell = nn.GRUCell(3, 4).double()
    assert_is_current(cell, *arguments())
    for T in 1, 2, 7:
        assert_is_current(cell, *arguments(T), reverse=True, resets=torch.rand(T, 2) < 0.5)
    xs, state = arguments()
    assert_is_current(cell, xs.transpose(0, 1).contiguous().transpose(0, 1), state[:1].expand(2, 4))
    assert_is_current(copy.deepcopy(cell), xs, state)
    assert_is_current(nn.GRUCell(3, 4).double(), xs, state)
    assert len(steps_run) == 7 and len(set(steps_run)) == 1


@pytest.mark.parametrize("form", ["closure", "partial", "method"])
def test_a_callable_that_is_made_anew_at_each_call_is_captured_once(form, steps_run):
    def step(x, h, context):
        return torch.tanh(h * context + x[:, :1])

    class Decoder:
        def __init__(self, context):
            self.context = context

        def step(self, x, h):
            return step(x, h, self.context)

    forms = {
        "closure": lambda context: lambda x, h: step(x, h, context),
        "partial": lambda context: functools.partial(step, context=context),
        "method": lambda context: Decoder(context).step,
    }
    for _ in range(3):
        context = torch.randn(2, 4, dtype=torch.float64, requires_grad=True)
        assert assert_is_current(forms[form](context), *arguments(), captured=context)["d_captured0"].all()
    assert len(set(steps_run)) == 1


def test_a_number_that_keeps_changing_ends_in_the_loop_with_advice(monkeypatch, steps_run):
    monkeypatch.setattr(eager, "MAX_VARIANTS", 2)
    xs, state = arguments()

    def leaky(leak):
        return lambda x, h: leak * h + x[:, :1]

    for leak in 0.1, 0.2:
        assert_is_current(leaky(leak), xs, state)
    with pytest.warns(UserWarning, match="make that a tensor"):
        results = run_scan(leaky(0.3), xs, state, engine="auto")
    assert_close(results, run_scan(leaky(0.3), xs, state, engine="torch"), 0)
    with warnings.catch_warnings(action="error"):
        run_scan(leaky(0.1), xs, state, engine="auto")
    assert len(steps_run) == 3


def test_each_cell_of_a_class_may_have_numbers_of_its_own(monkeypatch):
    monkeypatch.setattr(eager, "MAX_VARIANTS", 1)
    for leak in 0.11, 0.12:
        cell = Cell()
        cell.leak = leak
        assert_is_current(cell, *arguments())


def test_a_capture_keeps_no_tensor_of_the_cell_alive():
    cell = Cell()
    fk.scan(cell, *arguments(B=5), engine="triton")
    weight = weakref.ref(cell.recurrent.weight)
    del cell
    gc.collect()
    assert weight() is None


def test_this_torch_has_all_that_a_capture_needs_and_one_that_lacks_a_name_runs_the_loop(monkeypatch):
    assert not _compat.dynamo.capture_missing()
    assert [name for name in _compat.dynamo.DYNAMO_SETTINGS if not hasattr(torch._dynamo.config, name)] == []
    monkeypatch.delattr(torch._dynamo, "run")
    monkeypatch.setattr(capture, "MISSING", _compat.dynamo.capture_missing())
    layer, (xs, state) = fk.Scan(Cell()), arguments()
    assert "needs torch._dynamo.run" in fk.explain(layer, xs, state).reason
    torch.testing.assert_close(layer(xs, state), fk.scan(layer.cell, xs, state, engine="torch"))


def test_a_capture_outlasts_a_reset_of_the_compiler():
    cell = Cell()
    assert_is_current(cell, *arguments())
    torch.compiler.reset()
    assert_is_current(cell, *arguments())


def test_each_shape_and_dtype_of_the_rows_gets_its_own_capture():
    def cell(x, h):
        return x + h * (len(h) + x.shape[1] + h.element_size())

    for B, H, dtype in (2, 3, torch.float32), (4, 3, torch.float32), (4, 5, torch.float32), (4, 5, torch.float64):
        xs, h = torch.randn(2, B, H, dtype=dtype), torch.randn(B, H, dtype=dtype)
        with interpreted_ir():
            torch.testing.assert_close(fk.scan(cell, xs, h, engine="triton"), fk.scan(cell, xs, h, engine="torch"))
