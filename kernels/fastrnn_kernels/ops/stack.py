"""The forward and backward passes of several layers that feed each other directly.

Taken together, they cost the host one trip through autograd, and their states need no splitting or joining. States are
[L*D, B, width], for L layers of D directions. Lists with an entry for each direction are in that order too.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..arguments import Direction, LayerConfig, Outputs, Weights
from ..cells.compiled import layer_cell
from ..compiler.backend import Cell
from ..engines.engine import Plan
from . import layer
from .layer import Kept, States


class SavedStack(NamedTuple):
    """What the forward pass saves for the backward pass."""

    between: list[Tensor]  # the y of each layer but the last
    kept: list[Kept]


class Inputs(NamedTuple):
    """For each tensor that can have a gradient: whether it needs one, or that gradient."""

    x: Any
    h0: Any
    c0: Any
    weights: Sequence[Any]  # a `Weights` for each direction


def forward(
    plan: Plan,
    config: LayerConfig,
    x: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    directions: Sequence[Direction],
    save: bool,
) -> tuple[Outputs, SavedStack]:
    last = new_states(plan.recurrence.cell, x, len(directions))
    states, saved = _by_direction((h0, c0), last, len(directions)), SavedStack([], [])
    outputs = [x]
    for own in _layers(config, directions):
        if save and own.start:
            saved.between.append(outputs[0])
        outputs, kept = layer.forward(plan, config, outputs[0], states[own], directions[own], save)
        saved.kept.extend(kept)
    return Outputs.of(outputs, last), saved


def backward(
    plan: Plan,
    config: LayerConfig,
    d_outputs: Outputs,
    x: Tensor,
    directions: Sequence[Direction],
    saved: SavedStack,
    needed: Inputs,
    in_place: bool,
) -> Inputs:
    """Takes the outputs' gradients, or None for zeros. Returns those that are `needed`, and None for the rest.

    `saved` is emptied on the way, so that its memory can be reused. With `in_place`, the gradients overwrite the
    saved tensors.
    """
    cell, count = plan.recurrence.cell, len(directions)
    d_first = new_states(cell, x, count, (needed.h0, needed.c0))
    states, d_weights = _by_direction((d_outputs.h, d_outputs.c), d_first, count), list[Weights]()
    dy: Any = d_outputs.y
    d_cs = d_outputs.cs
    for own in reversed(_layers(config, directions)):
        below, needs_dx = (saved.between.pop(), True) if own.start else (x, needed.x)
        kept, arriving = dict(enumerate(saved.kept[own])), (dy, d_cs)[: len(cell.outputs.items)]
        del saved.kept[own]
        # The gradient of this layer's input is the next one's dy, and in the end x's.
        dy, d_weights[:0] = layer.backward(
            plan, config, arriving, below, states[own], directions[own], kept, needs_dx, needed.weights[own], in_place
        )
        d_cs = None
    dh0, dc0 = [*d_first, None][:2]
    return Inputs(dy, dh0, dc0, d_weights)


def fake_outputs(config: LayerConfig, x: Tensor, directions: Sequence[Direction]) -> tuple[Outputs, SavedStack]:
    """Tensors like those of `forward`. Their shapes depend on neither the plan nor the TF32 switch."""
    cell = layer_cell(config, directions[0].weights, x.dtype).cell
    *between, outputs = (layer.new_outputs(cell, x) for _ in _layers(config, directions))
    kept = [layer.fake_kept(cell, x, direction.weights) for direction in directions]
    return Outputs.of(outputs, new_states(cell, x, len(directions))), SavedStack([y for y, *_ in between], kept)


def new_states(cell: Cell, x: Tensor, count: int, needed: Sequence[bool] = (True, True)) -> list[Any]:
    pairs = zip(cell.states.items, needed, strict=False)
    return [x.new_empty(count, x.shape[1], slot.width) if need else None for slot, need in pairs]


def _layers(config: LayerConfig, directions: Sequence[Direction]) -> list[slice]:
    return [slice(first, first + config.directions) for first in range(0, len(directions), config.directions)]


def _by_direction(entering: Sequence[Tensor | None], leaving: Sequence[Tensor | None], count: int) -> list[States]:
    """`leaving` has an entry for each of the cell's states, and `entering` has one for h and one for c."""
    size = len(leaving)
    if count == 1:
        return [States(entering[:size], leaving)]
    parts = [[None] * count if state is None else state.chunk(count) for state in (*entering[:size], *leaving)]
    return [States(own[:size], own[size:]) for own in zip(*parts, strict=True)]
