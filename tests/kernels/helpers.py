"""Builds modules, runs them forward and backward, and holds the results against fp64."""

import copy
import os
import subprocess
import sys
from functools import partial
from unittest import mock

import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import fastrnn_kernels as fk
from fastrnn_kernels.cells.compiled import layer_cell
from fastrnn_kernels.cells.setup import setup_of
from fastrnn_kernels.spec import Problem

MODULES = {
    "lstm": fk.LSTM,
    "gru": fk.GRU,
    "tanh": fk.RNN,
    "relu": partial(fk.RNN, nonlinearity="relu"),
    "ln_lstm": fk.LayerNormLSTM,
    "ln_lstm_output": partial(fk.LayerNormLSTM, cell_norm="output"),
    "ln_lstm_bare": partial(fk.LayerNormLSTM, cell_norm=None),
    "ln_gru": fk.LayerNormGRU,
    "indrnn": fk.IndRNN,
    "ln_indrnn": fk.LayerNormIndRNN,
}
DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
EPSILONS = {"fp32": 2.0**-23, "tf32": 2.0**-10, "fp16": 2.0**-10, "bf16": 2.0**-7}
# ReLU's gradient jumps at zero. A correct run that rounds one pre-activation to the other side is this far off.
RELU_GRADIENT_FLOORS = {"fp32": 5e-4, "tf32": 1.5e-2, "fp16": 1.5e-2, "bf16": 4e-2}


def build(name, I, H, device, precision="fp32", recurrent_gain=0.1, **options):
    """At a recurrent gain of 1 a layer-norm cell is chaotic, and no long run stays near fp64."""
    if precision == "tf32":
        torch.backends.cudnn.rnn.fp32_precision = torch.backends.cuda.matmul.fp32_precision = "tf32"
    module = MODULES[name](I, H, device=device, dtype=DTYPES[precision], **{"engine": "triton"} | options)
    with torch.no_grad():
        for key, parameter in module.named_parameters():
            if key.startswith(("gain", "bias_c")):
                parameter += 0.2 * torch.randn_like(parameter)
            if key.startswith("gain_hh"):
                parameter *= recurrent_gain
    return module


def problem_of(name, H, precision, directions=1):
    setup = setup_of(MODULES[name](1, H, bidirectional=directions == 2, device="meta"))
    return Problem(layer_cell(setup.config, H, 0, setup.kinds, DTYPES[precision]).cell, precision)


def run_python(program, *args, **environment):
    """Runs a program in a new process that can import what this one can."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    command = [sys.executable, "-c", program, *args]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment)


def inputs_for(module, T, B):
    """x, and the first states as a list."""
    like = module.weight_ih_l0
    shape = (B, T) if module.batch_first else (T, B)
    count = module.num_layers * (1 + module.bidirectional)
    widths = [module.proj_size or module.hidden_size] + [module.hidden_size] * (module.mode == "LSTM")
    states = [like.new_empty(count, B, width).normal_() for width in widths]
    return like.new_empty(*shape, module.input_size).normal_(), states


def twin(module, engine="torch", dtype=None):
    other = copy.deepcopy(module).to(dtype=dtype)
    other.engine = engine
    return other


def as_state(states):
    return (tuple(states) if len(states) == 2 else states[0]) if states else None


def flat(result):
    y, last = result
    last = last if isinstance(last, tuple) else (last,)
    return dict(zip("yhc", (y.data if isinstance(y, PackedSequence) else y, *last), strict=False))


def run(module, x, states=(), uses="yhc", packed=None, scale=1.0, **call):
    """The outputs, and every gradient of a seeded random loss on the outputs in `uses`, by name."""
    dtype = next(module.parameters()).dtype
    x, *states = (tensor.detach().to(dtype).requires_grad_() for tensor in (x, *states))
    given = x if packed is None else pack_padded_sequence(x, packed, module.batch_first, enforce_sorted=False)
    torch.manual_seed(1)
    outputs = flat(module(given, as_state(states), **call))
    used = [outputs[name] for name in uses if name in outputs]
    # Exact in every dtype.
    incoming = [(torch.randn(out.shape, device=out.device).bfloat16().double() * scale).to(out) for out in used]
    leaves = {"x": x, **dict(zip(["h0", "c0"], states, strict=False))}
    leaves |= {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
    gradients = torch.autograd.grad(used, list(leaves.values()), incoming, materialize_grads=True)
    named = {f"d_{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return {name: tensor.detach() for name, tensor in (outputs | named).items()}


def error(tensor, exact):
    tensor, exact = (x.to(torch.promote_types(x.dtype, torch.float64)) for x in (tensor, exact))
    return ((tensor - exact).norm() / exact.norm().clamp_min(1e-300)).item()


def assert_close(results, expected, tolerance):
    assert results.keys() == expected.keys()
    for name, exact in expected.items():
        assert results[name].shape == exact.shape, name
        assert error(results[name], exact) <= tolerance, f"{name}: off by {error(results[name], exact):.1e}"


def assert_right(module, *args, tolerance=2e-5, **kwargs):
    """Within a fixed tolerance of fp64: for fp32, at sizes too small for a ratio of errors to be steady."""
    assert_close(run(module, *args, **kwargs), run(twin(module, dtype=torch.float64), *args, **kwargs), tolerance)


def assert_as_accurate_as_torch(module, precision, *args, loop_dtype=None, **kwargs):
    """Within twice the error of the reference loop, and one rounding, since the loop can be exact by luck."""
    with mock.patch("torch.nn.functional.dropout", _dropout_for_any_dtype):
        runs = module, twin(module, dtype=loop_dtype), twin(module, dtype=torch.float64)
        ours, plain, exact = (run(each, *args, **kwargs) for each in runs)
    faults = []
    for name, truth in exact.items():
        allowed = 2 * error(plain[name], truth) + EPSILONS[precision]
        if module.mode == "RNN_RELU" and name.startswith("d_"):
            allowed = max(allowed, RELU_GRADIENT_FLOORS[precision])
        assert ours[name].dtype == DTYPES[precision] and ours[name].shape == truth.shape
        if not error(ours[name], truth) <= allowed:
            faults.append(f"{name}: off by {error(ours[name], truth):.1e}, torch by {error(plain[name], truth):.1e}")
    assert not faults, "; ".join(faults)


def output_and_gradient(module, dtype, *args, dy):
    """The output and the last argument's gradient: the module's in fp32, or else its twin's."""
    args = [arg.detach().to(dtype) for arg in args]
    given = args[-1].requires_grad_()
    y = (module if dtype == torch.float32 else twin(module, dtype=dtype))(*args)[0]
    return y.detach(), torch.autograd.grad(y, given, dy.to(dtype))[0]


def assert_each_number_has_tf32_precision(module, *args, dy):
    results = (output_and_gradient(module, dtype, *args, dy=dy) for dtype in (torch.float32, torch.float64))
    for ours, truth in zip(*results, strict=True):
        assert (ours / truth - 1).abs().max() < 2**-9


def _dropout_for_any_dtype(x, rate):
    """On a GPU, torch's own draws another mask in fp64 from the same seed."""
    return x * (torch.rand(x.shape, device=x.device) >= rate) / (1 - rate)
