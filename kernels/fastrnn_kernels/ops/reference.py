"""The reference: layers as loops in plain torch, for every device, dtype and order of derivative."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import cells
from ..arguments import Direction, LayerConfig, Masks, Outputs, Weights


def run_layers(
    config: LayerConfig, x: Tensor, h0: Tensor | None, c0: Tensor | None, directions: Sequence[Direction]
) -> Outputs:
    """Takes x [T, B, I] and the states [L*D, B, width] of L layers of D directions, or None for zeros."""
    outputs, lasts = [x], []
    for first in range(0, len(directions), config.directions):
        results = []
        for index in range(first, first + config.directions):
            states = _first_states(config, outputs[0], h0, c0, index, directions[index].weights)
            results.append(_run_direction(config, outputs[0], states, *directions[index], reverse=index > first))
        outputs = [_side_by_side([own[n] for own, _ in results]) for n in range(len(results[0][0]))]
        lasts += [last for _, last in results]
    return Outputs.of(outputs, [torch.stack([last[n] for last in lasts]) for n in range(len(lasts[0]))])


def _first_states(
    config: LayerConfig, x: Tensor, h0: Tensor | None, c0: Tensor | None, index: int, weights: Weights
) -> tuple[Tensor, ...]:
    cell, B = cells.CELLS[config.cell], x.shape[1]
    h = x.new_zeros(B, weights.weight_hh.shape[-1]) if h0 is None else h0[index]
    if cell.states == 1:
        return (h,)
    return h, x.new_zeros(B, weights.weight_hh.shape[0] // cell.gates) if c0 is None else c0[index]


def _run_direction(
    config: LayerConfig, x: Tensor, states: tuple[Tensor, ...], weights: Weights, masks: Masks, reverse: bool
) -> tuple[list[Tensor], tuple[Tensor, ...]]:
    T, count = x.shape[0], len(states) if config.outputs_every_state else 1
    wxs = cells.project(x, weights.weight_ih, weights.gain_ih, weights.bias_ih, config.eps).unbind()
    rows = []
    for t in reversed(range(T)) if reverse else range(T):
        entering = states
        if masks.resets is not None:
            entering = tuple([state.masked_fill(masks.resets[t, :, None], 0) for state in states])
        new = cells.step(
            wxs[t], entering, weights, None if masks.zoneout_mask is None else masks.zoneout_mask[t], config
        )
        if masks.lengths is None:
            states = new
            rows.append(new[:count])
        else:
            active = (t < masks.lengths)[:, None]
            states = tuple([torch.where(active, new[n], states[n]) for n in range(len(new))])
            rows.append(tuple([torch.where(active, state, 0) for state in new[:count]]))
    rows = rows[::-1] if reverse else rows
    return [torch.stack([row[n] for row in rows]) for n in range(count)], states


def _side_by_side(halves: Sequence[Tensor]) -> Tensor:
    return halves[0] if len(halves) == 1 else torch.cat(list(halves), -1)
