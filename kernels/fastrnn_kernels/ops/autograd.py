"""The kernels as one differentiable function, for one built-in layer or a stack of them.

Each pass takes its tensors as one flat list. The `inputs` are x, h0 and c0, and then each direction's weights and
masks. The `results` are the `Outputs`, followed by what is saved for the backward pass: the y of each layer but the
last, and each direction's sequences and `InputNorm`.
"""

from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from ..arguments import Direction, LayerConfig, Masks, Outputs, Weights, contiguous
from ..cells.compiled import layer_cell
from ..engines.engine import Plan
from ..runtime import prepared
from ..runtime.prepared import Build, PassBuilder, Refs
from . import boundary, layer, reference, stack
from .boundary import Tensors, with_placeholders, without_placeholders

_WEIGHTS, _OUTPUTS, _NORM = len(Weights._fields), len(Outputs._fields), len(layer.InputNorm._fields)
_GIVEN = _WEIGHTS + len(Masks._fields)  # for each direction
_NO_MASKS = Masks()


def run_layers(
    plan: Plan | None,
    config: LayerConfig,
    x: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    directions: Sequence[Direction],
) -> Outputs:
    """Computes what `reference.run_layers` does. A traced call has no `plan`, because each operator makes its own."""
    inputs = contiguous(_flat((x, h0, c0), directions))
    if torch.compiler.is_compiling():  # which refuses a Function that is given one tensor twice, as h0 and c0, say
        plan, inputs = None, [tensor if tensor is None else tensor.view_as(tensor) for tensor in inputs]
    if boundary.is_differentiated(inputs):
        return Outputs(*FusedLayers.apply(plan, config, *inputs))
    return Outputs(*_forward(plan, config, inputs, False))


class FusedLayers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan | None, config: LayerConfig, *inputs: Tensor | None) -> tuple[Tensor | None, ...]:
        results = _forward(plan, config, inputs, True)
        ctx.plan, ctx.config = plan, config
        ctx.save_for_backward(inputs[0], None, None, *inputs[3:], *results[_OUTPUTS:])
        if not torch.compiler.is_compiling():
            # Only the reference loop needs the first states again, so the caller may otherwise change them in place.
            ctx.first_states = [(state, state is not None and _compat.autograd.version(state)) for state in inputs[1:3]]
        if plan is not None:
            ctx.set_materialize_grads(False)
        return tuple(results[:_OUTPUTS])

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        saved: list[Any] = [*ctx.saved_tensors, *d_outputs]
        needed = ctx.needs_input_grad[2:]
        if boundary.needs_loop(d_outputs):
            inputs = [saved[0], *_unchanged(ctx.first_states), *saved[3 : len(needed)]]
            return None, None, *boundary.gradients_by_loop(partial(_loop, ctx.config), inputs, needed, d_outputs)
        if boundary.is_traced(saved[0]):
            return None, None, *without_placeholders(_backward_op(saved, *ctx.config, list(needed)))
        _compat.autograd.release_saved_tensors(ctx)  # unless the graph is retained, only `saved` holds them now
        saved = contiguous(saved)  # a hook may give back a saved tensor with other strides
        in_place = not _compat.autograd.graph_is_retained()
        plan = ctx.plan or _planned(ctx.config, saved[: len(needed)], True)
        return None, None, *_run(_build_backward, plan, ctx.config, saved, needed, in_place)


def _unchanged(first_states: Sequence[tuple[Tensor | None, int]]) -> list[Tensor | None]:
    if any(state is not None and _compat.autograd.version(state) != version for state, version in first_states):
        raise RuntimeError(
            "A second derivative or a batched gradient needs the first state, which was modified in place after the "
            "forward pass. Pass a clone of it."
        )
    return [state for state, _ in first_states]


def _loop(config: LayerConfig, inputs: list[Any]) -> Outputs:
    return reference.run_layers(config, inputs[0], inputs[1], inputs[2], _directions(inputs))


def _forward(plan: Plan | None, config: LayerConfig, inputs: Tensors, save: bool) -> Sequence[Any]:
    if plan is None:
        return without_placeholders(_forward_op(inputs, *config, save))
    return _run(_build_forward, plan, config, list(inputs), save)


def _planned(config: LayerConfig, inputs: Sequence[Any], save: bool) -> Plan:
    directions = _directions(inputs)
    x, weights, layers = inputs[0], directions[0].weights, len(directions) // config.directions
    return layer.plan_stack(layer.plan_layer(config, x, weights), config, weights, x.shape[0], x.shape[1], layers, save)


def _run(build: Build, plan: Plan, config: LayerConfig, tensors: list[Any], *settings: Hashable) -> list[Any]:
    """`tensors` starts with the inputs. It is emptied, so that the backward pass can free what was saved."""
    T, B, I = tensors[0].shape
    return prepared.run(build, (plan, config, B, I, *settings), tensors, T)


def _build_forward(builder: PassBuilder, plan: Plan, config: LayerConfig, B: int, I: int, save: bool) -> Refs:
    inputs, first = builder.inputs, layer.Layer(plan, config, B, I)
    outputs, (between, kept) = stack.forward(builder, first, inputs[0], inputs[1:3], _directions(inputs), save)
    return _flat([*outputs, *between], kept)


def _build_backward(
    builder: PassBuilder, plan: Plan, config: LayerConfig, B: int, I: int, needed: Sequence[bool], in_place: bool
) -> Refs:
    """The pass takes the inputs, what was saved, and the outputs' gradients."""
    given, first = builder.inputs, layer.Layer(plan, config, B, I)
    directions = _directions(given[: len(needed)])
    saved = _saved(given[len(needed) : -_OUTPUTS], len(directions), len(directions) // config.directions)
    needs = stack.Inputs(needed[0], needed[1], needed[2], [own.weights for own in _directions(needed)])
    found = stack.backward(builder, first, given[-_OUTPUTS:], given[0], directions, saved, needs, in_place)
    return _flat(found[:3], [(weights, _NO_MASKS) for weights in found.weights])


def _flat(first: Sequence[Any], pairs: Iterable[tuple[Sequence[Any], Sequence[Any]]]) -> list[Any]:
    flat = list(first)
    for one, other in pairs:
        flat += [*one, *other]
    return flat


def _directions(inputs: Sequence[Any]) -> list[Direction]:
    return [
        Direction(Weights(*inputs[start : start + _WEIGHTS]), Masks(*inputs[start + _WEIGHTS : start + _GIVEN]))
        for start in range(3, len(inputs), _GIVEN)
    ]


def _saved(tensors: list[Any], directions: int, layers: int) -> stack.SavedStack:
    between, rest = tensors[: layers - 1], tensors[layers - 1 :]
    size = len(rest) // directions
    parts = [rest[start : start + size] for start in range(0, len(rest), size)]
    return stack.SavedStack(between, [(part[:-_NORM], layer.InputNorm(*part[-_NORM:])) for part in parts])


_CONFIG = (
    "str cell, int directions, bool carries_norm, float eps, float zoneout, bool has_zoneout_mask, "
    "bool outputs_every_state"
)


@torch.library.custom_op(
    "fastrnn_kernels::forward", mutates_args=(), schema=f"(Tensor?[] inputs, {_CONFIG}, bool save) -> Tensor[]"
)
def _forward_op(inputs: Sequence[Any], *settings: Any) -> list[Tensor]:
    config, save = LayerConfig(*settings[:-1]), settings[-1]
    plan = _planned(config, inputs, save)
    return with_placeholders(_run(_build_forward, plan, config, list(inputs), save), inputs[0])


@_forward_op.register_fake
def _(inputs: Sequence[Any], *settings: Any) -> list[Tensor]:
    x, config, save = inputs[0], LayerConfig(*settings[:-1]), settings[-1]
    outputs, (between, kept) = stack.fake_outputs(config, x, _directions(inputs))
    return with_placeholders(_flat([*outputs, *between], kept) if save else outputs, x)


@torch.library.custom_op(
    "fastrnn_kernels::backward", mutates_args=(), schema=f"(Tensor?[] saved, {_CONFIG}, bool[] needed) -> Tensor[]"
)
def _backward_op(saved: Sequence[Any], *settings: Any) -> list[Tensor]:
    config, needed = LayerConfig(*settings[:-1]), tuple(settings[-1])
    plan = _planned(config, saved[: len(needed)], True)
    return with_placeholders(_run(_build_backward, plan, config, contiguous(saved), needed, False), saved[0])


@_backward_op.register_fake
def _(saved: Sequence[Any], *settings: Any) -> list[Tensor]:
    x, config, needed = saved[0], LayerConfig(*settings[:-1]), settings[-1]
    directions = _directions(saved[: len(needed)])
    states = stack.fake_states(layer_cell(config, directions[0].weights, x.dtype).cell, x, len(directions))
    likes = [x, states[0], states[-1], *saved[3 : len(needed)]]
    gradients = [x.new_empty(like.shape) if need else None for like, need in zip(likes, needed, strict=True)]
    return with_placeholders(gradients, x)
