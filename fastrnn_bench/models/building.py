"""Helpers for the creators in families/, which turn a module or a loop into a `ModelDef`."""

import itertools
import sys
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastrnn_bench import _compat
from fastrnn_bench.errors import one_line
from fastrnn_bench.models.definition import NO_PROJECTION, ModelDef, Unsupported
from fastrnn_bench.models.loops.stack import Layer, Stack
from fastrnn_bench.models.problem import Problem, sequence_model, weights_by_layer


def module_model(problem: Problem, module_class: Callable[..., nn.Module], **options: Any) -> ModelDef:
    """Builds a module that has torch.nn's arguments and state_dict, and loads the problem's weights into it."""
    if problem.proj_size:
        options["proj_size"] = problem.proj_size
    module = module_class(
        problem.input_size,
        problem.hidden_size,
        num_layers=problem.layers,
        dropout=problem.dropout,
        bidirectional=problem.bidirectional,
        device=problem.device,
        dtype=problem.dtype,
        **options,
    )
    module.load_state_dict(problem.weights)  # copies in place, so cuDNN's flattened layout survives
    return sequence_model(problem, module, [module.get_parameter(name) for name in problem.weights])


def fused_model(problem: Problem, class_name: str, **options: Any) -> ModelDef:
    """The module of that name from fastrnn_kernels."""
    import fastrnn_kernels  # imports triton, which only these models should have to wait for

    return module_model(problem, getattr(fastrnn_kernels, class_name), zoneout=problem.zoneout, **options)


def loop_model(problem: Problem, make_layer: Callable[[], Layer], named: bool = False) -> ModelDef:
    """Stacks a loop for each layer and direction. A loop takes its weights as arguments, or with `named` as a dict."""
    if problem.proj_size:
        raise Unsupported(NO_PROJECTION)
    weights: list[Any] = [[layer] if named else layer.values() for layer in weights_by_layer(problem)]
    stack = Stack([make_layer() for _ in weights], problem.bidirectional, problem.dropout)
    return sequence_model(problem, lambda x, state: stack(x, state, weights), problem.weights.values())


def zoneout_model(problem: Problem, make_layer: Callable[[], Layer]) -> ModelDef:
    """`loop_model` for an LSTM loop that takes a zoneout mask. Every call draws new masks, as the reference does."""

    def with_mask(layer: Layer, reverse: bool, x: Tensor, h: Tensor, c: Tensor, *weights: Tensor) -> Any:
        mask = x.new_empty((len(x), *h.shape), dtype=torch.bool).bernoulli_(1 - problem.zoneout).to(h.dtype)
        return layer(x, h, c, mask.flip(0) if reverse else mask, *weights)  # in reverse, x arrives flipped too

    is_reverse = itertools.cycle([False, problem.bidirectional])
    return loop_model(problem, lambda: partial(with_mask, make_layer(), next(is_reverse)))


def without_vendor_libraries(definition: ModelDef) -> ModelDef:
    """The same model with cuDNN and oneDNN switched off while it runs."""

    def forward(*inputs: Any) -> Any:
        cudnn: Any = torch.backends.cudnn
        mkldnn: Any = torch.backends.mkldnn
        before = cudnn.enabled, mkldnn.enabled
        cudnn.enabled = mkldnn.enabled = False  # their `flags` context managers would reset the TF32 switches too
        try:
            return definition.forward(*inputs)
        finally:
            cudnn.enabled, mkldnn.enabled = before

    return definition._replace(forward=forward)


def script(function: Any) -> Callable[..., Any]:
    """`function` in TorchScript, with an executor of its own.

    torch caches a scripted function, and its executor stays specialised to the shapes and the grad mode that it saw
    first. Scripting a copy gives every case a fresh executor.
    """
    copy = types.FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    copy.__annotations__ = function.__annotations__
    return _compat.jit_script(copy)


def compiled(function: Callable[..., Any], fullgraph: bool = True) -> Callable[..., Any]:
    """`function` under torch.compile, for fixed shapes. With `fullgraph`, it raises at any graph break."""
    # Each case compiles the same code again, and past these limits torch would run it uncompiled. Resetting the
    # compiler instead would undo the compilation of the models that the worker is keeping.
    torch.compiler.config.recompile_limit = torch.compiler.config.accumulated_recompile_limit = sys.maxsize
    return torch.compile(function, fullgraph=fullgraph, dynamic=False)


def skipped_on(compile_error: type[Exception], reason: str, model: ModelDef) -> ModelDef:
    """A rival whose passes compile at their first calls. A pass that does not compile is skipped, with the cause."""

    def call(function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except compile_error as error:
            raise Unsupported(f"{reason}: {one_line(error)}") from error

    return model._replace(
        forward=partial(call, model.forward), backward=model.backward and partial(call, model.backward)
    )
