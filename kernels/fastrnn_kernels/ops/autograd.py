"""The kernels as one differentiable function, for one layer or a stack of them.

Tracers (torch.compile, make_fx, FakeTensorMode) see each pass as one custom operator, so nothing depends on T. Eager
calls skip the operators, which would cost the host more than the launches themselves.

Both ways take their tensors as one flat list. The `inputs` are x, h0 and c0, and then each direction's weights and
masks. The `results` are y, h and c, followed by what is saved for the backward pass: the y of each layer but the last,
and each direction's `Saved` and `InputNorm`.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from ..arguments import Direction, LayerConfig, Masks, Weights, contiguous
from ..device.step import Saved
from ..engines.engine import Plan
from ..runtime import replay
from ..runtime.launch import device_of
from . import layer, stack

Tensors = Sequence[Tensor | None]

_WEIGHTS, _SAVED = len(Weights._fields), len(Saved._fields)
_GIVEN, _KEPT = _WEIGHTS + len(Masks._fields), _SAVED + len(layer.InputNorm._fields)  # for each direction
_NO_MASKS = Masks()
_PLAIN_TENSORS = Tensor, torch.nn.Parameter


def is_traced(x: Tensor) -> bool:
    """Whether the call must go through the custom operators, because x may have no data or a tracer may be watching."""
    return torch.compiler.is_compiling() or type(x) not in _PLAIN_TENSORS or _compat.may_be_in_dispatch_mode()


def run_layers(
    plan: Plan | None,
    config: LayerConfig,
    x: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    directions: Sequence[Direction],
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Computes what `reference.run_layer` does, for as many layers as there are `directions` for.

    A traced call has no `plan`, because each operator makes its own when it runs.
    """
    inputs = contiguous(_flat((x, h0, c0), directions))
    if torch.compiler.is_compiling():  # which refuses a Function that is given one tensor twice, as h0 and c0, say
        plan, inputs = None, [tensor if tensor is None else tensor.view_as(tensor) for tensor in inputs]
    # A tangent asks for no gradient, but must reach the Function to be refused rather than dropped.
    differentiated = _compat.may_carry_tangents() or (
        torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs)
    )
    if not differentiated:
        y, h, c = _forward(plan, config, inputs, False)
    else:
        y, h, c = FusedLayers.apply(plan, config, *inputs)
    return y, h, c


class FusedLayers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan | None, config: LayerConfig, *inputs: Tensor | None) -> tuple[Tensor | None, ...]:
        results = _forward(plan, config, inputs, True)
        ctx.plan, ctx.config = plan, config
        ctx.save_for_backward(
            inputs[0], None, None, *inputs[3:], *results[3:]
        )  # the initial states are among the results
        if plan is not None:
            ctx.set_materialize_grads(False)
        return tuple(results[:3])

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, needed = [*ctx.saved_tensors, *d_outputs], ctx.needs_input_grad[2:]
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise RuntimeError(
                "The fused kernels have no second derivative, which create_graph=True asks for. "
                'Build the module with engine="torch".'
            )
        if is_traced(saved[0]):
            return None, None, *_without_placeholders(_backward_op(saved, *ctx.config, list(needed)))
        _compat.release_saved_tensors(ctx)  # unless the graph is retained, only `saved` holds them now
        saved = contiguous(saved)  # a hook may give back a saved tensor with other strides
        in_place = not _compat.graph_is_retained()
        return None, None, *_run(_backward_pass, ctx.plan, ctx.config, saved, needed, in_place)


def _forward(plan: Plan | None, config: LayerConfig, inputs: Tensors, save: bool) -> Sequence[Any]:
    if plan is None:
        return _without_placeholders(_forward_op(inputs, *config, save))
    return _run(_forward_pass, plan, config, list(inputs), save)


def _run(
    function: Callable[..., list[Any]], plan: Plan | None, config: LayerConfig, tensors: list[Any], *settings: Hashable
) -> list[Any]:
    """`tensors` starts with the inputs."""
    plan = plan or layer.plan_layer(config, tensors[0], Weights(*tensors[3 : 3 + _WEIGHTS]))
    if plan.engine.one_launch:  # any other recording would grow with T
        return replay.run(function, (plan, config, *settings), tensors)
    with device_of(tensors[0]):
        return function(plan, config, *settings, tensors)


def _forward_pass(plan: Plan, config: LayerConfig, save: bool, inputs: list[Any]) -> list[Tensor | None]:
    x, h0, c0 = inputs[:3]
    outputs, (between, kept) = stack.forward(plan, config, x, h0, c0, _directions(inputs), save)
    return _flat([*outputs, *between], kept)


def _backward_pass(
    plan: Plan, config: LayerConfig, needed: Sequence[bool], in_place: bool, tensors: list[Any]
) -> list[Tensor | None]:
    """`tensors` is the inputs, what was saved, and the outputs' gradients. It is emptied, to free what was saved."""
    x, directions, d_outputs = tensors[0], _directions(tensors[: len(needed)]), tensors[-3:]
    saved = _saved(tensors[len(needed) : -3], len(directions))
    tensors.clear()
    needs = stack.Inputs(needed[0], needed[1], needed[2], [own.weights for own in _directions(needed)])
    found = stack.backward(plan, config, d_outputs, x, directions, saved, needs, in_place)
    return _flat(found[:3], [(weights, _NO_MASKS) for weights in found.weights])


def _flat(first: Tensors, pairs: Iterable[tuple[Tensors, Tensors]]) -> list[Tensor | None]:
    flat = list(first)
    for one, other in pairs:
        flat += [*one, *other]
    return flat


def _directions(inputs: Sequence[Any]) -> list[Direction]:
    return [
        Direction(Weights(*inputs[start : start + _WEIGHTS]), Masks(*inputs[start + _WEIGHTS : start + _GIVEN]))
        for start in range(3, len(inputs), _GIVEN)
    ]


def _saved(tensors: list[Any], directions: int) -> stack.SavedStack:
    first = len(tensors) - directions * _KEPT
    kept = [
        (Saved(*tensors[start : start + _SAVED]), layer.InputNorm(*tensors[start + _SAVED : start + _KEPT]))
        for start in range(first, len(tensors), _KEPT)
    ]
    return stack.SavedStack(tensors[:first], kept)


_CONFIG = "str cell, int directions, bool carries_norm, float eps, float zoneout"


@torch.library.custom_op(
    "fastrnn_kernels::forward", mutates_args=(), schema=f"(Tensor?[] inputs, {_CONFIG}, bool save) -> Tensor[]"
)
def _forward_op(inputs: Sequence[Any], *settings: Any) -> list[Tensor]:
    config, save = LayerConfig(*settings[:-1]), settings[-1]
    return _with_placeholders(_run(_forward_pass, None, config, list(inputs), save), inputs[0])


@_forward_op.register_fake
def _(inputs: Sequence[Any], *settings: Any) -> list[Tensor]:
    x, config, save = inputs[0], LayerConfig(*settings[:-1]), settings[-1]
    outputs, (between, kept) = stack.fake_outputs(config, x, _directions(inputs))
    return _with_placeholders(_flat([*outputs, *between], kept) if save else outputs, x)


@torch.library.custom_op(
    "fastrnn_kernels::backward", mutates_args=(), schema=f"(Tensor?[] saved, {_CONFIG}, bool[] needed) -> Tensor[]"
)
def _backward_op(saved: Sequence[Any], *settings: Any) -> list[Tensor]:
    config, needed = LayerConfig(*settings[:-1]), tuple(settings[-1])
    return _with_placeholders(_run(_backward_pass, None, config, contiguous(saved), needed, False), saved[0])


@_backward_op.register_fake
def _(saved: Sequence[Any], *settings: Any) -> list[Tensor]:
    x, needed = saved[0], settings[-1]
    directions = _directions(saved[: len(needed)])
    state = x.new_empty(len(directions), x.shape[1], directions[0].weights.weight_hh.shape[-1])
    likes = [x, state, state, *saved[3 : len(needed)]]
    gradients = [x.new_empty(like.shape) if need else None for like, need in zip(likes, needed, strict=True)]
    return _with_placeholders(gradients, x)


def _with_placeholders(tensors: Tensors, like: Tensor) -> list[Tensor]:
    """An operator cannot return None in a list, so a scalar stands for it."""
    return [like.new_empty(()) if tensor is None else tensor for tensor in tensors]


def _without_placeholders(tensors: Sequence[Tensor]) -> list[Tensor | None]:
    return [tensor if tensor.dim() else None for tensor in tensors]
