"""Layers that feed each other with nothing in between, forward and backward, below autograd.

Taken together they cost the host one trip through autograd, and their states need no splitting or joining. States
are [L*D, B, H], for L layers of D directions. Lists with an entry for each direction are in that order too.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import fused
from .engines.loops import States
from .engines.spec import Recurrence
from .fused import Kept
from .layer import Direction, Form, Weights
from .planner import Plan


class Outputs(NamedTuple):
    y: Tensor  # [T, B, D*H]
    h: Tensor
    c: Tensor | None


class Saved(NamedTuple):
    """What a taped forward pass leaves for the backward one."""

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
    form: Form,
    x: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    directions: Sequence[Direction],
    taped: bool,
) -> tuple[Outputs, Saved]:
    h, c = _last_states(plan.recurrence, x, len(directions))
    states, saved = _by_direction(States(h0, c0, h, c), len(directions)), Saved([], [])
    for own in _layers(form, directions):
        if taped and own.start:
            saved.between.append(x)
        x, kept = fused.forward(plan, form, x, states[own], directions[own], taped)
        saved.kept.extend(kept)
    return Outputs(x, h, c), saved


def backward(
    plan: Plan,
    form: Form,
    d_outputs: Sequence[Tensor | None],
    x: Tensor,
    directions: Sequence[Direction],
    saved: Saved,
    needed: Inputs,
    spends: bool,
) -> Inputs:
    """The gradients of y, h and c, zero where None -> those that are `needed`, and None for the rest.

    `saved` is emptied on the way, so that its memory can serve again. If this pass `spends` the tapes, it writes the
    gradients over them.
    """
    (dy, dh, dc), count = d_outputs, len(directions)
    dh0, dc0 = (x.new_empty(count, x.shape[1], plan.recurrence.H) if need else None for need in (needed.h0, needed.c0))
    states, d_weights = _by_direction(States(dh, dc, dh0, dc0), count), list[Weights]()
    for own in reversed(_layers(form, directions)):
        below, needs_dx = (saved.between.pop(), True) if own.start else (x, needed.x)
        kept = dict(enumerate(saved.kept[own]))
        del saved.kept[own]
        # The gradient of this layer's input is the next one's dy, and in the end x's.
        dy, d_weights[:0] = fused.backward(
            plan, form, dy, below, states[own], directions[own], kept, needs_dx, needed.weights[own], spends
        )
    return Inputs(dy, dh0, dc0, d_weights)


def unwritten(form: Form, x: Tensor, directions: Sequence[Direction]) -> tuple[Outputs, Saved]:
    """Tensors like those of a taped `forward`, whose shapes depend on neither the plan nor the TF32 switch."""
    recurrence = fused.describe(form, directions[0].weights, "fp32")
    *between, y = (fused.new_output(recurrence, x) for _ in _layers(form, directions))
    kept = [fused.unwritten(recurrence, x, direction.weights) for direction in directions]
    return Outputs(y, *_last_states(recurrence, x, len(directions))), Saved(between, kept)


def _layers(form: Form, directions: Sequence[Direction]) -> list[slice]:
    return [slice(first, first + form.directions) for first in range(0, len(directions), form.directions)]


def _last_states(recurrence: Recurrence, x: Tensor, count: int) -> tuple[Tensor, Tensor | None]:
    h = x.new_empty(count, x.shape[1], recurrence.H)
    return h, torch.empty_like(h) if recurrence.cell.has_memory else None


def _by_direction(states: States, count: int) -> list[States]:
    if count == 1:
        return [states]
    parts = [[None] * count if state is None else state.chunk(count) for state in states]
    return [States(*own) for own in zip(*parts, strict=True)]
