"""The engine for inference on a sequence of one step: both matmuls and the cell in one launch.

With no second step there is nothing to keep on the chip and nothing to exchange. Such a call is launch-bound, so what
counts is that there is only one launch.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import INTERPRETED, jit, tl
from ..arguments import Masks, Weights, contiguous
from ..device.loops import States
from ..device.matmul import dot, round_to_tf32
from ..device.spec import CellSpec, Config, Recurrence, Shape, Spec
from ..device.step import Params, load_params, step_fwd
from ..device.tile import first_row_at, load, load_column, make_tile, store
from ..runtime import replay
from ..runtime.launch import launch
from ..sizes import MB, cdiv
from .engine import MAX_GRID_ROWS, Engine

# Each group of batch rows reads all the weights. Up to this many bytes in all, the GPU finishes before the host does:
# in tf32, 32 MiB took 20 µs.
MAX_BYTES_READ = 64 * MB
_USED = Weights._fields.index("gain_ih")  # only the matrices and the biases, because this engine has no norms


@jit(do_not_specialize=["B", "layer"])
def single_step(directions, zoneout, B, layer, I: tl.constexpr, S: tl.constexpr):
    """The states are [layers, B, H]. Above the first layer, x is the new h of all layers. Only the last has a y."""
    x, y, weight_ih, weight_hh = directions[0][0]
    vectors, masks, states = directions[0][1:]
    H: tl.constexpr = S.shape.H
    tile = make_tile(tl.program_id(1), B, S)
    carried = tile.row_mask & (load_column(masks.resets, 0, tile) == 0)
    wx = _linear(first_row_at(x, tl.maximum(layer - 1, 0), tile, I), tile.row_mask, weight_ih, I, tile, S)
    rh = [tile.zero for _ in wx]
    if states.h_in is not None:
        rh = _linear(first_row_at(states.h_in, layer, tile, H), carried, weight_hh, H, tile, S)
    h = tl.where(carried, load(states.h_in, layer, tile, H).to(tl.float32), 0.0)
    c = tl.where(carried, load(states.c_in, layer, tile, H).to(tl.float32), 0.0)
    h, c, _ = step_fwd(wx, rh, h, c, None, load_params(vectors, S), masks, None, zoneout, None, 0, tile, S)
    store(states.h_out, layer, h, tile, H)
    store(states.c_out, layer, c, tile, H)
    store(y, 0, h, tile, H)


@jit
def _linear(rows, row_mask, weight, K: tl.constexpr, tile, S: tl.constexpr):
    """Multiplies [BB, K] by this tile's rows of a [G*H, K] weight, and returns a tile for each gate."""
    BK: tl.constexpr = 128 if S.shape.precision == "fp16" or S.shape.precision == "bf16" else 64
    totals = ()
    for _ in tl.static_range(S.shape.G):
        totals += (tile.zero,)
    for first in tl.range(0, K, BK, num_stages=3):
        k = first + tl.arange(0, BK)
        left = round_to_tf32(tl.load(rows + tile.rows * K + k[None, :], row_mask & (k[None, :] < K), 0.0), S)
        sums = ()
        for gate in tl.static_range(S.shape.G):
            pointers = weight + (gate * S.shape.H + tile.units) * K + k[:, None]
            right = round_to_tf32(tl.load(pointers, (tile.units < S.shape.H) & (k[:, None] < K), 0.0), S)
            sums += (dot(left, right, totals[gate], S),)
        totals = sums
    return totals


class SingleStep(Engine):
    """It has no loop over time, and so none of the loops' jit functions."""

    name = "single"

    def configure(self, shape: Shape, cell: CellSpec, **choices: int) -> Config:
        return Config(rounds_to_tf32=shape.precision == "tf32" and not INTERPRETED)


SINGLE_STEP = SingleStep()


@functools.lru_cache(maxsize=4096)
def plan_step(recurrence: Recurrence, B: int, I: int) -> Spec | None:
    """The spec for one step of this layer, if the engine can run it and is the faster way."""
    if recurrence.cell.diagonal or recurrence.norm_rh or recurrence.norm_c or recurrence.directions == 2:
        return None
    S = SINGLE_STEP.spec(recurrence, 16, 16, 4)
    groups, weights = cdiv(B, S.shape.BB), recurrence.weight_bytes * (1 + max(1, I / recurrence.H))
    return S if groups * weights <= MAX_BYTES_READ and groups <= MAX_GRID_ROWS else None


def run_step(
    S: Spec, zoneout: float, x: Tensor, states: Sequence[Tensor], layers: Sequence[Weights], resets: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    """Launches once for each layer, and returns y and the new states. An empty `states` means zeros."""
    h0, c0 = [*states, None, None][:2]
    given = [x, h0, c0, resets]
    for weights in layers:
        given += weights[:_USED]
    y, h, c = replay.run(_step, (S, zoneout), contiguous(given))
    return y, [h] if c is None else [h, c]


def _step(S: Spec, zoneout: float, tensors: list[Any]) -> list[Tensor | None]:
    x, h0, c0, resets = tensors[:4]
    B, layers = x.shape[1], [Weights(*tensors[start : start + _USED]) for start in range(4, len(tensors), _USED)]
    y, h = x.new_empty(1, B, S.shape.H), x.new_empty(len(layers), B, S.shape.H)
    c = torch.empty_like(h) if S.cell.has_c else None
    states, grid = States(h0, c0, h, c), (S.shape.tiles, cdiv(B, S.shape.BB), 1)
    for index, weights in enumerate(layers):
        own = h if index else x, y if index == len(layers) - 1 else None, weights.weight_ih, weights.weight_hh
        args = own, Params.of(weights), Masks(None, resets), states
        launch(single_step, grid, (args,), (zoneout, B, index), (weights.weight_ih.shape[1],), S)
    return [y, h, c]
