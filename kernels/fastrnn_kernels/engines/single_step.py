"""The engine for inference on a sequence of one step: both matmuls and the cell in one launch.

With no second step there is nothing to keep on the chip and nothing to exchange. Such a call is launch-bound, so what
counts is that there is only one launch.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from torch import Tensor

from .._compat.triton import INTERPRETED, jit, tl
from ..arguments import Weights, contiguous
from ..compiler.backend import Product
from ..device.matmul import dot, round_to_tf32
from ..device.spec import Config, Problem, Shape, Spec
from ..device.tile import first_row_at, load_column, load_slots, make_tile, masked, store_slots, to_fp32
from ..runtime import prepared
from ..runtime.launch import launch
from ..runtime.prepared import PassBuilder, Ref
from ..sizes import MB, cdiv
from .engine import MAX_GRID_ROWS, Engine

# Each group of batch rows reads all the weights. Up to this many bytes in all, the GPU finishes before the host does:
# in tf32, 32 MiB took 20 µs.
MAX_BYTES_READ = 64 * MB
_USED = Weights._fields.index("gain_ih")  # only the matrices and the biases, because this engine has no norms


@jit(do_not_specialize=["B", "layer"])
def single_step(directions, B, layer, I: tl.constexpr, S: tl.constexpr):
    """The states are [layers, B, H]. Above the first layer, x is the new h of all layers. Only the last has a y."""
    x, weight_ih, weight_hh, resets = directions[0][0]
    outputs, biases, states_in, states_out = directions[0][1:]
    H: tl.constexpr = S.cell.width
    tile = make_tile(tl.program_id(1), B, S)
    keeps_state = tile.row_mask & (load_column(resets, 0, tile) == 0)
    wx = _linear(first_row_at(x, tl.maximum(layer - 1, 0), tile, I), tile.row_mask, weight_ih, I, tile, S)
    rh = [tile.zero for _ in wx]
    if states_in[0] is not None:
        rh = _linear(first_row_at(states_in[0], layer, tile, H), keeps_state, weight_hh, H, tile, S)
    states = masked(keeps_state, to_fp32(load_slots(states_in, layer, tile, S.cell.states, S)))
    params = load_slots(biases, 0, tile, S.cell.params, S)
    states, ys, _ = S.cell.step(wx, (rh,), states, params, tile, None, S)
    store_slots(states_out, layer, states, tile, S.cell.states, S)
    store_slots(outputs, 0, ys, tile, S.cell.outputs, S)


@jit
def _linear(rows, row_mask, weight, K: tl.constexpr, tile, S: tl.constexpr):
    """Multiplies [BB, K] by this tile's rows of a [G*H, K] weight, and returns a tile for each gate."""
    BK: tl.constexpr = 128 if S.shape.precision == "fp16" or S.shape.precision == "bf16" else 64
    totals = ()
    for _ in tl.static_range(S.products[0].product.G):
        totals += (tile.zero,)
    for first in tl.range(0, K, BK, num_stages=3):
        k = first + tl.arange(0, BK)
        left = round_to_tf32(tl.load(rows + tile.rows * K + k[None, :], row_mask & (k[None, :] < K), 0.0), S)
        sums = ()
        for gate in tl.static_range(S.products[0].product.G):
            pointers = weight + (gate * S.cell.width + tile.units) * K + k[:, None]
            right = round_to_tf32(tl.load(pointers, (tile.units < S.cell.width) & (k[:, None] < K), 0.0), S)
            sums += (dot(left, right, totals[gate], S),)
        totals = sums
    return totals


class SingleStep(Engine):
    """It has no loop over time, and so none of the loops' jit functions."""

    name = "single"

    def configure(self, shape: Shape, products: Sequence[Product], **choices: int) -> tuple[Config, list[None]]:
        return Config(rounds_to_tf32=shape.precision == "tf32" and not INTERPRETED), [None]


SINGLE_STEP = SingleStep()


@functools.lru_cache(maxsize=4096)
def plan_step(problem: Problem, B: int, I: int) -> Spec | None:
    """The spec for one step of a built-in cell, if the engine can run it and is the faster way."""
    cell = problem.cell
    if len(cell.products) != 1 or cell.gathers or problem.directions == 2 or len(cell.outputs.items) > 1:
        return None
    S = SINGLE_STEP.spec(problem, 16, 16, 4)
    groups, weights = cdiv(B, S.shape.BB), problem.weight_bytes * (1 + max(1, I / cell.width))
    return S if groups * weights <= MAX_BYTES_READ and groups <= MAX_GRID_ROWS else None


def run_step(
    S: Spec, x: Tensor, states: Sequence[Tensor], layers: Sequence[Weights], resets: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    """Launches once for each layer, and returns y and the new states. An empty `states` means zeros."""
    given = [x, *[*states, None, None][:2], resets]
    for weights in layers:
        given += weights[:_USED]
    y, *new_states = prepared.run(_build_step, (S, x.shape[1:]), contiguous(given), 1)
    return y, new_states


def _build_step(builder: PassBuilder, S: Spec, row_shape: tuple[int, int]) -> list[Ref]:
    (x, h0, c0, resets, *rest), (B, I), H, dtype = builder.inputs, row_shape, S.cell.width, S.cell.signature.dtype
    layers = [rest[start : start + _USED] for start in range(0, len(rest), _USED)]
    y = builder.empty((1, B, H), dtype)
    states = [builder.empty((len(layers), B, H), dtype) for _ in S.cell.states.items]
    grid = S.shape.tiles, cdiv(B, S.shape.BB), 1
    for index, (weight_ih, weight_hh, *biases) in enumerate(layers):
        own = states[0] if index else x, weight_ih, weight_hh, resets
        args = own, (y if index == len(layers) - 1 else None,), biases, (h0, c0), states
        launch(builder, single_step, grid, (args,), (B, index), (H if index else I,), S)
    return [y, *states]
