"""A sequence of one step, for inference: both products and the cell in one launch.

With no second step there is nothing to keep on the chip and nothing to exchange. The launch costs more than its work,
so what counts is that there is only one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import replay
from .._triton import jit, tl
from ..layer import Masks, Weights, contiguous
from . import compiled
from .dot import dot, rounded
from .engine import Engine
from .loops import States
from .spec import Spec, cdiv
from .step import Parameters, advance, load_parameters
from .tile import first_row_at, load, load_rows, locate, store

_USED = Weights._fields.index("gain_ih")  # the matrices and biases: a single step has no norm


@jit(do_not_specialize=["B", "layer"])
def single_step(sides, zoneout, B, layer, I: tl.constexpr, S: tl.constexpr):
    """The states are [layers, B, H]. Above the first layer, x is the new h of all layers. Only the last has a y."""
    x, y, weight_ih, weight_hh = sides[0][0]
    vectors, masks, states = sides[0][1:]
    tile = locate(tl.program_id(1), B, S)
    carried = tile.in_batch & (load_rows(masks.resets, 0, tile) == 0)
    p = _product(first_row_at(x, tl.maximum(layer - 1, 0), tile, I), tile.in_batch, weight_ih, I, tile, S)
    q = [tile.zero for _ in p]
    if states.h_in is not None:
        q = _product(first_row_at(states.h_in, layer, tile, S.H), carried, weight_hh, S.H, tile, S)
    h = tl.where(carried, load(states.h_in, layer, tile, S.H).to(tl.float32), 0.0)
    c = tl.where(carried, load(states.c_in, layer, tile, S.H).to(tl.float32), 0.0)
    h, c, _ = advance(p, q, h, c, None, load_parameters(vectors, S), masks, None, zoneout, None, 0, tile, S)
    store(states.h_out, layer, h, tile, S.H)
    store(states.c_out, layer, c, tile, S.H)
    store(y, 0, h, tile, S.H)


@jit
def _product(rows, present, weight, K: tl.constexpr, tile, S: tl.constexpr):
    """[BB, K] times the tile's rows of a [G*H, K] weight -> a tile for each gate."""
    totals = ()
    for _ in tl.static_range(S.G):
        totals += (tile.zero,)
    for first in tl.range(0, K, S.BK, num_stages=S.stages):
        k = first + tl.arange(0, S.BK)
        left = rounded(tl.load(rows + tile.rows * K + k[None, :], present & (k[None, :] < K), 0.0), S)
        sums = ()
        for gate in tl.static_range(S.G):
            pointers = weight + (gate * S.H + tile.units) * K + k[:, None]
            right = rounded(tl.load(pointers, (tile.units < S.H) & (k[:, None] < K), 0.0), S)
            sums += (dot(left, right, totals[gate], S),)
        totals = sums
    return totals


SINGLE = Engine(name="single", hold=None, multiply=None, hold_transposed=None, send=None, receive=None)  # no loop


def run_step(
    S: Spec, zoneout: float, x: Tensor, states: Sequence[Tensor], layers: Sequence[Weights], resets: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    """One launch for each layer -> y, and the new states. No `states` means zeros."""
    h0, c0 = [*states, None, None][:2]
    given = [x, h0, c0, resets]
    for weights in layers:
        given += weights[:_USED]
    y, h, c = replay.run(_step, (S, zoneout), contiguous(given))
    return y, [h] if c is None else [h, c]


def _step(S: Spec, zoneout: float, tensors: list[Any]) -> list[Tensor | None]:
    x, h0, c0, resets = tensors[:4]
    B, layers = x.shape[1], [Weights(*tensors[start : start + _USED]) for start in range(4, len(tensors), _USED)]
    y, h = x.new_empty(1, B, S.H), x.new_empty(len(layers), B, S.H)
    c = torch.empty_like(h) if S.cell.has_memory else None
    ends, grid = States(h0, c0, h, c), (S.tiles, cdiv(B, S.BB), 1)
    for index, weights in enumerate(layers):
        own = h if index else x, y if index == len(layers) - 1 else None, weights.weight_ih, weights.weight_hh
        side = own, Parameters.of(weights), Masks(None, resets), ends
        compiled.start(single_step, grid, (side,), (zoneout, B, index), (weights.weight_ih.shape[1],), S)
    return [y, h, c]
