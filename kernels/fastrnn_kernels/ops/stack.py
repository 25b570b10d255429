"""Builds the forward and backward passes of several layers that feed each other directly.

Taken together, they cost the host one trip through autograd, and their states need no splitting or joining. States are
[L*D, B, width], for L layers of D directions. Lists with an entry for each direction are in that order too.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..arguments import Direction, LayerConfig, Outputs, Weights
from ..cells.compiled import layer_cell
from ..compiler.backend import Cell
from ..runtime.prepared import Part, PassBuilder, Ref, Refs
from . import layer, wavefront
from .layer import Kept, Layer, States


class SavedStack(NamedTuple):
    """What the forward pass saves for the backward pass."""

    between: list[Any]  # the y of each layer but the last
    kept: list[Kept]


class Inputs(NamedTuple):
    """For each tensor that can have a gradient: whether it needs one, or that gradient."""

    x: Any
    h0: Any
    c0: Any
    weights: Sequence[Any]  # a `Weights` for each direction


def forward(
    builder: PassBuilder, first: Layer, x: Ref, first_states: Refs, directions: Sequence[Direction], save: bool
) -> tuple[Outputs, SavedStack]:
    last = _new_states(builder, first, len(directions), (True, True))
    states, saved = _by_direction(first, first_states, last, len(directions)), SavedStack([], [])
    if first.plan.forward.spec.config.layers > 1:
        ys, kept = wavefront.forward(builder, first, x, states, directions, save)
        return Outputs.of(ys[-1:], last), SavedStack(ys[:-1] if save else [], kept)
    outputs: list[Any] = [x]
    for each, own in _layers(first, directions):
        if save and own.start:
            saved.between.append(outputs[0])
        outputs, kept = layer.forward(builder, each, outputs[0], states[own], directions[own], save)
        saved.kept.extend(kept)
    return Outputs.of(outputs, last), saved


def backward(
    builder: PassBuilder,
    first: Layer,
    d_outputs: Refs,
    x: Ref,
    directions: Sequence[Direction],
    saved: SavedStack,
    needed: Inputs,
    in_place: bool,
) -> Inputs:
    """Takes the gradients of the `Outputs`, or None for zeros. Returns those that are `needed`, and None for the rest.

    With `in_place`, the gradients overwrite the saved tensors.
    """
    dy, d_cs, *d_last = d_outputs
    d_first = _new_states(builder, first, len(directions), (needed.h0, needed.c0))
    states, d_weights = _by_direction(first, d_last, d_first, len(directions)), list[Weights]()
    layers, xs, (dh0, dc0) = _layers(first, directions), [x, *saved.between], [*d_first, None][:2]
    if first.plan.backward.spec.config.layers > 1:
        stacked = [each for each, _ in layers], dy, xs, states, directions, saved.kept
        dx, d_weights = wavefront.backward(builder, *stacked, needed.x, needed.weights, in_place)
        return Inputs(dx, dh0, dc0, d_weights)
    for (each, own), below in reversed(list(zip(layers, xs, strict=True))):
        arriving, needs_dx = (dy, d_cs)[: len(first.plan.problem.cell.outputs.items)], own.start > 0 or needed.x
        given = arriving, below, states[own], directions[own], saved.kept[own]
        # The gradient of this layer's input is the next one's dy, and in the end x's.
        dy, d_weights[:0] = layer.backward(builder, each, *given, needs_dx, needed.weights[own], in_place)
        d_cs = None
    return Inputs(dy, dh0, dc0, d_weights)


def fake_outputs(config: LayerConfig, x: Tensor, directions: Sequence[Direction]) -> tuple[Outputs, SavedStack]:
    """Tensors like those of the forward pass. Their shapes depend on neither the plan nor the TF32 switch."""
    cell = layer_cell(config, directions[0].weights, x.dtype).cell
    outputs = [x.new_empty(*x.shape[:2], slot.row_width) for slot in cell.outputs.items]
    between = [x.new_empty(outputs[0].shape) for _ in range(len(directions) // config.directions - 1)]
    kept = [layer.fake_kept(cell, x, direction.weights) for direction in directions]
    return Outputs.of(outputs, fake_states(cell, x, len(directions))), SavedStack(between, kept)


def fake_states(cell: Cell, x: Tensor, count: int) -> list[Tensor]:
    return [x.new_empty(count, x.shape[1], slot.width) for slot in cell.states.items]


def _new_states(builder: PassBuilder, first: Layer, count: int, needed: Sequence[bool]) -> list[Any]:
    cell = first.plan.problem.cell
    pairs = zip(cell.states.items, needed, strict=False)
    return [builder.empty((count, first.B, slot.width), cell.signature.dtype) if need else None for slot, need in pairs]


def _layers(first: Layer, directions: Sequence[Direction]) -> list[tuple[Layer, slice]]:
    """Each layer, and which of the directions are its own."""
    upper, count = first._replace(I=first.plan.problem.cell.outputs.items[0].row_width), first.config.directions
    return [(upper if start else first, slice(start, start + count)) for start in range(0, len(directions), count)]


def _by_direction(first: Layer, entering: Refs, leaving: Refs, count: int) -> list[States]:
    """`leaving` has an entry for each of the cell's states, and `entering` has one for h and one for c."""
    cell = first.plan.problem.cell
    sizes = [first.B * slot.width * cell.signature.dtype.itemsize for slot in cell.states.items]

    def own(states: Sequence[Any], n: int) -> Refs:
        return [state and Part(state, 0, n, 1, n * size) for state, size in zip(states, sizes, strict=False)]

    return [States(own(entering, n), own(leaving, n)) for n in range(count)]
