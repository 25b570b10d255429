"""The engine for inference on a sequence of one step: both matmuls and the cell in one launch.

With no second step there is nothing to keep on the chip and nothing to exchange. Such a call is launch-bound, so what
counts is that there is only one launch.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from .._compat.triton import jit, tl
from ..compiler.backend import Product
from ..device.matmul import dot, round_to_tf32
from ..device.tile import first_row_at, load_column, load_slots, make_tile, masked, store_slots, to_fp32
from ..runtime.launch import launch
from ..runtime.prepared import PassBuilder
from ..sizes import MB, cdiv
from ..spec import Config, Problem, Shape
from .engine import MAX_GRID_ROWS, DirectionArgs, Engine, Feeds, Launch, Plan

BYTES_PER_MICROSECOND = 1.6 * MB  # each group of batch rows reads all the weights. In tf32, 32 MiB took 20 µs


@jit(do_not_specialize=["B"])
def single_step(directions, B, I: tl.constexpr, S: tl.constexpr):
    x, weight_ih, weight_hh, resets = directions[0][0]
    outputs, biases, states_in, states_out = directions[0][1:]
    H: tl.constexpr = S.cell.width
    tile = make_tile(tl.program_id(1), B, S)
    keeps_state = tile.row_mask & (load_column(resets, 0, tile) == 0)
    wx = _linear(first_row_at(x, 0, tile, I), tile.row_mask, weight_ih, I, tile, S)
    rh = [tile.zero for _ in wx]
    if states_in[0] is not None:
        rh = _linear(first_row_at(states_in[0], 0, tile, H), keeps_state, weight_hh, H, tile, S)
    states = masked(keeps_state, to_fp32(load_slots(states_in, 0, tile, S.cell.states, S)))
    params = load_slots(biases, 0, tile, S.cell.params, S)
    states, ys, _ = S.cell.step(wx, (rh,), states, params, tile, None, S)
    store_slots(states_out, 0, states, tile, S.cell.states, S)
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
        return Config(rounds_to_tf32=shape.precision == "tf32", projects_input=True), [None]

    def build_forward(
        self,
        builder: PassBuilder,
        planned: Launch,
        B: int,
        directions: Sequence[DirectionArgs],
        save: bool,
        feeds: Feeds = (),
    ) -> None:
        (own,), ((x, weight_ih, I),), S = directions, feeds, planned.spec
        args = (x, weight_ih, own.matrices[0], own.masks.resets), own.outputs, own.params, own.states_in, own.states_out
        launch(builder, single_step, (S.shape.tiles, planned.grid_rows, 1), (args,), (B,), (I,), S)


SINGLE_STEP = SingleStep()


@functools.lru_cache(maxsize=4096)
def plan_step(problem: Problem, B: int, I: int) -> Plan | None:
    """The bid for one step whose x has I features, if the cell multiplies its first state, and has a gate of x's
    projection for each gate of that product."""
    cell, H = problem.cell, problem.cell.width
    if len(cell.products) != 1 or cell.gathers or problem.directions == 2 or len(cell.signature.inputs) != 1:
        return None
    product, inputs = cell.products[0], [(slot.column, slot.width) for slot in cell.inputs.items]
    is_square = (product.state, product.N, product.K) == (0, H, H) and cell.signature.first_states[
        0
    ] == cell.signature.dtype
    S = SINGLE_STEP.spec(problem, 16, 16, 4)
    groups = cdiv(B, S.shape.BB)
    if not is_square or inputs != [(gate * H, H) for gate in range(product.G)] or groups > MAX_GRID_ROWS:
        return None
    time = groups * problem.weight_bytes * (1 + I / H) / BYTES_PER_MICROSECOND
    return SINGLE_STEP.independent_plan(S, problem, B, time, 0, "one step without gradients takes one launch a layer")
