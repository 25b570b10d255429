"""Builds the passes of a stack whose layers all run in one launch. They save what those of stack.py save.

The kernels compute the input's matmul, and its gradient, for every layer but the first.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..arguments import Direction, Weights
from ..cells.compiled import with_names
from ..runtime.prepared import Part, PassBuilder, Ref, Refs
from . import buffers, layer
from .layer import NO_NORM, Kept, Layer, States


def forward(
    builder: PassBuilder, first: Layer, x: Ref, states: Sequence[States], directions: Sequence[Direction], save: bool
) -> tuple[list[Any], list[Kept]]:
    """Returns each layer's y, and what the backward pass needs if `save` is set."""
    (plan, config, B, _), cell = first, first.plan.problem.cell
    own, ys = with_names(cell, config, directions[0].weights), [_new_y(builder, first) for _ in directions]
    kept, args = list[Kept](), []
    for n, direction in enumerate(directions):
        if n:
            wx = builder.sequence(B, cell.buffers[0].row_width, cell.buffers[0].dtype)
        else:
            wx, _ = layer.project_input(builder, first, x, direction.weights, save)
        kept.append(([wx, *buffers.new_sequences(builder, plan.forward, B, save)], NO_NORM))
        args.append(layer.direction_args(own, 0, direction, kept[n][0], [ys[n]], states[n]))
    feeds = [(ys[n - 1], _aligned_weight(builder, directions[n])) for n in range(1, len(directions))]
    plan.engine.build_forward(builder, plan.forward, B, args, save, feeds)
    return ys, kept if save else []


def backward(
    builder: PassBuilder,
    layers: Sequence[Layer],
    dy: Ref | Part | None,
    xs: Sequence[Ref],
    states: Sequence[States],
    directions: Sequence[Direction],
    kept: Sequence[Kept],
    needs_x: bool,
    needed: Sequence[Weights],
    in_place: bool,
) -> tuple[Ref | None, list[Weights]]:
    """`xs` has each layer's input. Returns the gradients of the first, and of the weights, where they are needed."""
    (plan, config, B, I), cell, count = layers[0], layers[0].plan.problem.cell, len(layers)
    own = with_names(cell, config, directions[0].weights)
    # All layers of a launch must have the same tensors, so a missing dy becomes zeros.
    dys: Refs = [
        *(_new_y(builder, layers[0]) for _ in range(count - 1)),
        dy or builder.call(Tensor.zero_, _new_y(builder, layers[0])),
    ]
    args = [layer.direction_args(own, 0, directions[n], kept[n][0], [dys[n]], states[n]) for n in range(count)]
    gradients = [buffers.new_gradients(builder, cell, each.sequences, B, in_place) for each in args]
    feeds = [(gradients[n].sequences[0], _aligned_weight(builder, directions[n])) for n in range(1, count)]
    plan.engine.build_backward(builder, plan.backward, B, args[::-1], gradients[::-1], feeds[::-1])
    dx, d_weights = builder.sequence(B, I, cell.signature.dtype) if needs_x else None, list[Weights]()
    for n in reversed(range(count)):
        weights, d_wx, own_dx = directions[n].weights, gradients[n].sequences[0], None if n else dx
        found = layer.recurrent_gradients(builder, layers[n], own, args[n], gradients[n], needed[n])
        found |= layer.input_gradients(builder, layers[n], d_wx, NO_NORM, xs[n], weights, needed[n], own_dx, add=False)
        d_weights.insert(0, Weights._make([found.get(name) for name in Weights._fields]))
    return dx, d_weights


def _new_y(builder: PassBuilder, each: Layer) -> Ref:
    cell = each.plan.problem.cell
    return builder.sequence(each.B, cell.outputs.items[0].row_width, cell.signature.dtype)


def _aligned_weight(builder: PassBuilder, direction: Direction) -> Ref:
    """The kernels copy 16 bytes at a time, and a weight may start anywhere in a flat buffer."""
    return builder.call(lambda w: w.clone() if w.data_ptr() % 16 else w, direction.weights.weight_ih)
