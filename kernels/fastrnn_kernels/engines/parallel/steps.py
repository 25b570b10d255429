"""One step of either pass, in every lane. In the backward pass, states and outputs stand for their gradients.

Past its length, a row is not *active*, and keeps its states. Past the end of the sequence or the batch, a step computes
on zeros, and whoever takes it must drop its results.
"""

from __future__ import annotations

from ..._compat.triton import jit, tl
from ...device.tile import load_column, load_slots, masked, prefetch_slots, selected
from .blocks import row_tile, step_tile


@jit
def load(args, block, steps, BACKWARD: tl.constexpr, S: tl.constexpr):
    """Returns where the step is active, where no reset precedes it, its inputs or saved values, and any `d_outputs`."""
    sequences, outputs, _, masks, _, _, _, _, _ = args
    t, tile, times = block.t, step_tile(block, steps), block.t + block.dt * steps
    active = block.lanes >= 0 if masks.lengths is None else times < load_column(masks.lengths, 0, row_tile(block))
    flows = load_column(masks.resets, t, tile) == 0
    if BACKWARD:
        saved = load_slots(sequences, t, tile, S.cell.saved, S)
        return active, flows, saved, load_slots(outputs, t, tile, S.cell.outputs, S)
    else:
        return active, flows, load_slots(sequences, t, tile, S.cell.inputs, S), ()


@jit
def prefetch(args, block, BACKWARD: tl.constexpr, S: tl.constexpr):
    """All steps of a block that has a lane for each."""
    sequences, outputs, t, tile = args[0], args[1], block.t, step_tile(block, block.lanes)
    if BACKWARD:
        prefetch_slots(sequences, t, tile, S.cell.saved, S)
        prefetch_slots(outputs, t, tile, S.cell.outputs, S)
    else:
        prefetch_slots(sequences, t, tile, S.cell.inputs, S)


@jit
def take(loaded, states, params, block, BACKWARD: tl.constexpr, S: tl.constexpr):
    """Returns the new states, and then the outputs and the stored values, or the gradients and the terms."""
    active, flows, values, d_outputs = loaded
    tile = row_tile(block)
    if BACKWARD:
        residuals = S.cell.recompute(values, params, tile)
        carried, gradients, terms = S.cell.gradient(residuals, d_outputs, states, params, tile, 0, S)
        d_states = S.cell.finish(carried, params, tile, 0, S)[0]  # without exchanges, nothing else is late
        return selected(active, masked(flows, d_states), states), masked(active, gradients), masked(active, terms)
    else:
        new_states, ys, stored = S.cell.step(values, (), masked(flows, states), params, tile, 0, S)
        return selected(active, new_states, states), masked(active, ys), stored


@jit
def take_linear(loaded, states, params, block, BACKWARD: tl.constexpr, S: tl.constexpr):
    """The linear part of `take`, on states in fp64."""
    active, flows, values, _ = loaded
    tile = row_tile(block)
    if BACKWARD:
        new_states = masked(flows, S.cell.linear_gradient(S.cell.recompute(values, params, tile), states, params, tile))
    else:
        new_states = S.cell.linear_step(values, masked(flows, states), params, tile)
    return selected(active, new_states, states)
