"""The modules' reference: their layers as loops in plain torch, for every device, dtype and order of derivative."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .. import cells
from ..arguments import LayerConfig, RowMasks, Weights
from ..cells.setup import Setup


def run_layers(
    setup: Setup,
    x: Tensor,
    first_states: Sequence[Tensor],
    masks: RowMasks,
    weights: Sequence[Tensor],
    zoneout_masks: Sequence[Tensor],
) -> list[Tensor]:
    """Computes what `cells.stack.stack_program` does. No `first_states` means zeros."""
    config, directions, results = setup.config, setup.by_direction(weights), []
    first_states = first_states or [x.new_zeros(len(directions), x.shape[1], width) for width in setup.state_widths]
    for first in range(0, len(directions), config.directions):
        if first and setup.dropout:
            x = functional.dropout(x.contiguous(), setup.dropout)
        halves = []
        for index in range(first, first + config.directions):
            states = tuple([state[index] for state in first_states])
            mask = zoneout_masks[index] if zoneout_masks else None
            sequences, states = _run_direction(config, x, states, masks, directions[index], mask, index > first)
            halves.append(sequences[0])
            results.append(sequences if config.outputs_every_state else states)
        x = halves[0] if len(halves) == 1 else torch.cat(halves, -1)
    return [x, *(torch.stack([result[n] for result in results]) for n in range(len(results[0])))]


def _run_direction(
    config: LayerConfig,
    x: Tensor,
    states: tuple[Tensor, ...],
    masks: RowMasks,
    weights: Weights,
    zoneout_mask: Tensor | None,
    reverse: bool,
) -> tuple[Sequence[Tensor], tuple[Tensor, ...]]:
    T, count = x.shape[0], len(states) if config.outputs_every_state else 1
    wxs = cells.project(x, weights.weight_ih, weights.gain_ih, weights.bias_ih, config.eps).unbind()
    rows = []
    for t in reversed(range(T)) if reverse else range(T):
        entering = states
        if masks.resets is not None:
            entering = tuple([state.masked_fill(masks.resets[t, :, None], 0) for state in states])
        new = cells.step(wxs[t], entering, weights, None if zoneout_mask is None else zoneout_mask[t], config)
        if masks.lengths is None:
            states = new
            rows.append(new[:count])
        else:
            active = (t < masks.lengths)[:, None]
            states = tuple([torch.where(active, new[n], states[n]) for n in range(len(new))])
            rows.append(tuple([torch.where(active, state, 0) for state in new[:count]]))
    rows = rows[::-1] if reverse else rows
    return [torch.stack([row[n] for row in rows]) for n in range(count)], states
