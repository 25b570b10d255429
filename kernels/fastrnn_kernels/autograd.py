"""The kernels as one differentiable function, for one layer or a stack of them.

torch.compile traces `FusedLayers` and sees each pass as one opaque operator, so nothing depends on T. Eager calls
go round the operators, which would cost more host time than the launches themselves.

Both take their tensors as one flat list. The `inputs` are x, h0 and c0, and then each direction's weights and masks.
The `results` are y, h and c, and then, for a backward pass, the y of each layer but the last and each direction's
tape and norm.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import _get_current_graph_task_keep_graph

from . import fused, gpu, replay, stack
from .engines.step import Tape
from .layer import Direction, Form, Masks, Weights, contiguous
from .planner import Plan

Tensors = Sequence[Tensor | None]

_WEIGHTS, _TAPE = len(Weights._fields), len(Tape._fields)
_GIVEN, _KEPT = _WEIGHTS + len(Masks._fields), _TAPE + len(fused.InputNorm._fields)  # for each direction
_NO_MASKS = Masks()


def run_layers(
    plan: Plan | None, form: Form, x: Tensor, h0: Tensor | None, c0: Tensor | None, directions: Sequence[Direction]
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`plain.run_layer` for as many layers as there are `directions` for, through the kernels.

    Under torch.compile there is no `plan`: each operator makes its own.
    """
    inputs = contiguous(_flat((x, h0, c0), directions))
    if torch.compiler.is_compiling():  # which refuses a Function that is given one tensor twice, as h0 and c0, say
        plan, inputs = None, [tensor if tensor is None else tensor.view_as(tensor) for tensor in inputs]
    # A tangent asks for no gradient, but must reach the Function to be refused rather than dropped.
    differentiated = torch.autograd.forward_ad._current_level >= 0 or (
        torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs)
    )
    if not differentiated:
        y, h, c = _forward(plan, form, inputs, False)
    else:
        y, h, c = FusedLayers.apply(None, form, *inputs) if plan is None else _apply(plan, form, *inputs)
    return y, h, c


class FusedLayers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan | None, form: Form, *inputs: Tensor | None) -> tuple[Tensor | None, ...]:
        results = _forward(plan, form, inputs, True)
        ctx.plan, ctx.form = plan, form
        ctx.save_for_backward(inputs[0], None, None, *inputs[3:], *results[3:])  # the tape has the first states
        if plan is not None:
            ctx.set_materialize_grads(False)
        return tuple(results[:3])

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, needed = [*ctx.saved_tensors, *d_outputs], ctx.needs_input_grad[2:]
        if torch.compiler.is_compiling():
            return None, None, *_without_placeholders(_backward_op(saved, *ctx.form, list(needed)))
        if torch.is_grad_enabled():
            raise RuntimeError(
                "The fused kernels have no second derivative, which create_graph=True asks for. "
                'Build the module with engine="torch".'
            )
        ctx.maybe_clear_saved_tensors()  # unless the graph is retained, `saved` is now all that holds the tape
        saved = contiguous(saved)  # a hook may give back a saved tensor with other strides
        spends = not _get_current_graph_task_keep_graph()
        return None, None, *_run(_backward_pass, ctx.plan, ctx.form, saved, needed, spends)


# Function.apply is this, after Python that only serves torch.func's transforms. Those never come here.
_apply = super(torch.autograd.Function, FusedLayers).apply  # type: ignore[misc]


def _forward(plan: Plan | None, form: Form, inputs: Tensors, taped: bool) -> Sequence[Any]:
    if plan is None:
        return _without_placeholders(_forward_op(inputs, *form, taped))
    return _run(_forward_pass, plan, form, list(inputs), taped)


def _run(
    function: Callable[..., list[Any]], plan: Plan | None, form: Form, tensors: list[Any], *settings: Hashable
) -> list[Any]:
    """`tensors` starts with the inputs."""
    plan = plan or fused.plan_layer(form, tensors[0], Weights(*tensors[3 : 3 + _WEIGHTS]))
    if not plan.forward.spec.engine.one_step:  # whose recording would grow with T
        return replay.run(function, (plan, form, *settings), tensors)
    with gpu.selected(tensors[0]):
        return function(plan, form, *settings, tensors)


def _forward_pass(plan: Plan, form: Form, taped: bool, inputs: list[Any]) -> list[Tensor | None]:
    x, h0, c0 = inputs[:3]
    outputs, (between, kept) = stack.forward(plan, form, x, h0, c0, _directions(inputs), taped)
    return _flat([*outputs, *between], kept)


def _backward_pass(
    plan: Plan, form: Form, needed: Sequence[bool], spends: bool, tensors: list[Any]
) -> list[Tensor | None]:
    """`tensors` is the inputs, what was saved, and the outputs' gradients. It is emptied, to free the tapes."""
    x, directions, d_outputs = tensors[0], _directions(tensors[: len(needed)]), tensors[-3:]
    saved = _saved(tensors[len(needed) : -3], len(directions))
    tensors.clear()
    needs = stack.Inputs(needed[0], needed[1], needed[2], [own.weights for own in _directions(needed)])
    found = stack.backward(plan, form, d_outputs, x, directions, saved, needs, spends)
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


def _saved(tensors: list[Any], directions: int) -> stack.Saved:
    first = len(tensors) - directions * _KEPT
    kept = [
        (Tape(*tensors[start : start + _TAPE]), fused.InputNorm(*tensors[start + _TAPE : start + _KEPT]))
        for start in range(first, len(tensors), _KEPT)
    ]
    return stack.Saved(tensors[:first], kept)


_FORM = "str cell, int directions, bool carries_norm, float eps, float zoneout"


@torch.library.custom_op(
    "fastrnn_kernels::forward", mutates_args=(), schema=f"(Tensor?[] inputs, {_FORM}, bool taped) -> Tensor[]"
)
def _forward_op(inputs: Sequence[Any], *settings: Any) -> list[Tensor]:
    form, taped = Form(*settings[:-1]), settings[-1]
    return _with_placeholders(_run(_forward_pass, None, form, list(inputs), taped), inputs[0])


@_forward_op.register_fake
def _(inputs: Sequence[Any], *settings: Any) -> list[Tensor]:
    x, form, taped = inputs[0], Form(*settings[:-1]), settings[-1]
    outputs, (between, kept) = stack.unwritten(form, x, _directions(inputs))
    return _with_placeholders(_flat([*outputs, *between], kept) if taped else outputs, x)


@torch.library.custom_op(
    "fastrnn_kernels::backward", mutates_args=(), schema=f"(Tensor?[] saved, {_FORM}, bool[] needed) -> Tensor[]"
)
def _backward_op(saved: Sequence[Any], *settings: Any) -> list[Tensor]:
    form, needed = Form(*settings[:-1]), tuple(settings[-1])
    return _with_placeholders(_run(_backward_pass, None, form, contiguous(saved), needed, False), saved[0])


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
