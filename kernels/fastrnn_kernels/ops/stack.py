"""The forward and backward passes of several layers that feed each other directly.

Taken together, they cost the host one trip through autograd, and their states need no splitting or joining. States are
[L*D, B, H], for L layers of D directions. Lists with an entry for each direction are in that order too.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arguments import Direction, LayerConfig, Weights
from ..device.loops import States
from ..device.spec import Recurrence
from ..engines.engine import Plan
from . import layer
from .layer import Kept


class Outputs(NamedTuple):
    y: Tensor  # [T, B, D*H]
    h: Tensor
    c: Tensor | None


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
    h, c = _last_states(plan.recurrence, x, len(directions))
    states, saved = _by_direction(States(h0, c0, h, c), len(directions)), SavedStack([], [])
    for own in _layers(config, directions):
        if save and own.start:
            saved.between.append(x)
        x, kept = layer.forward(plan, config, x, states[own], directions[own], save)
        saved.kept.extend(kept)
    return Outputs(x, h, c), saved


def backward(
    plan: Plan,
    config: LayerConfig,
    d_outputs: Sequence[Tensor | None],
    x: Tensor,
    directions: Sequence[Direction],
    saved: SavedStack,
    needed: Inputs,
    in_place: bool,
) -> Inputs:
    """Takes the gradients of y, h and c, or None for zeros. Returns those that are `needed`, and None for the rest.

    `saved` is emptied on the way, so that its memory can be reused. With `in_place`, the gradients overwrite the
    saved tensors.
    """
    (dy, dh, dc), count = d_outputs, len(directions)
    dh0, dc0 = (x.new_empty(count, x.shape[1], plan.recurrence.H) if need else None for need in (needed.h0, needed.c0))
    states, d_weights = _by_direction(States(dh, dc, dh0, dc0), count), list[Weights]()
    for own in reversed(_layers(config, directions)):
        below, needs_dx = (saved.between.pop(), True) if own.start else (x, needed.x)
        kept = dict(enumerate(saved.kept[own]))
        del saved.kept[own]
        # The gradient of this layer's input is the next one's dy, and in the end x's.
        dy, d_weights[:0] = layer.backward(
            plan, config, dy, below, states[own], directions[own], kept, needs_dx, needed.weights[own], in_place
        )
    return Inputs(dy, dh0, dc0, d_weights)


def fake_outputs(config: LayerConfig, x: Tensor, directions: Sequence[Direction]) -> tuple[Outputs, SavedStack]:
    """Tensors like those of `forward`. Their shapes depend on neither the plan nor the TF32 switch."""
    recurrence = layer.describe(config, directions[0].weights, "fp32")
    *between, y = (layer.new_output(recurrence, x) for _ in _layers(config, directions))
    kept = [layer.fake_outputs(recurrence, x, direction.weights) for direction in directions]
    return Outputs(y, *_last_states(recurrence, x, len(directions))), SavedStack(between, kept)


def _layers(config: LayerConfig, directions: Sequence[Direction]) -> list[slice]:
    return [slice(first, first + config.directions) for first in range(0, len(directions), config.directions)]


def _last_states(recurrence: Recurrence, x: Tensor, count: int) -> tuple[Tensor, Tensor | None]:
    h = x.new_empty(count, x.shape[1], recurrence.H)
    return h, torch.empty_like(h) if recurrence.cell.has_c else None


def _by_direction(states: States, count: int) -> list[States]:
    if count == 1:
        return [states]
    parts = [[None] * count if state is None else state.chunk(count) for state in states]
    return [States(*own) for own in zip(*parts, strict=True)]
