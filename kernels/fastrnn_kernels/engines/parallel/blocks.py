"""Where a block lies. A pass counts its steps from 0, in the order in which it takes them."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._compat.triton import jit, tl
from ...device.tile import Tile
from . import layouts


class Block(NamedTuple):
    """A chunk of steps in a strip of BH columns. The columns are the units of all batch rows, one row after another."""

    chunk: Any
    strip: Any
    strips: Any
    t: Any  # the time of the chunk's first step
    dt: Any  # 1 if the pass goes up in time, and otherwise -1
    steps_left: Any  # from that step to the end of the pass
    lanes: Any  # [BB, 1]: 0 to BB - 1
    columns: Any  # [1, BH]: 0 to BH - 1
    rows: Any  # [BB, BH] or [BB, 1]: the batch row of each column
    units: Any  # [1, BH]
    zero: Any  # [BB, BH] fp32
    T: Any
    B: Any


@jit
def make_block(ticket, T, B, dt, PURPOSE: tl.constexpr, S: tl.constexpr):
    """PURPOSE chooses one of the layouts."""
    if PURPOSE == layouts.FOR_PREFETCHES:
        lanes = layouts.arange(S.config.chunk_steps, 0, PURPOSE, S)
        columns = layouts.arange(S.shape.BH // layouts.SECTOR, 1, PURPOSE, S) * layouts.SECTOR
    else:
        lanes, columns = layouts.arange(S.shape.BB, 0, PURPOSE, S), layouts.arange(S.shape.BH, 1, PURPOSE, S)
    strips = tl.cdiv(B * S.cell.width, S.shape.BH)
    chunk, strip = ticket // strips, ticket % strips
    if S.cell.width % S.shape.BH == 0:  # the strip lies in one row, so a lane loads each mask only once
        rows = strip * S.shape.BH // S.cell.width + 0 * lanes
    else:
        rows = (strip * S.shape.BH + columns) // S.cell.width + 0 * lanes
    units, zero = (strip * S.shape.BH + columns) % S.cell.width, (0 * lanes + 0 * columns).to(tl.float32)
    first = chunk * S.config.chunk_steps
    t = tl.where(dt > 0, first, T - 1 - first)
    return Block(chunk, strip, strips, t, dt, T - first, lanes, columns, rows, units, zero, T, B)


@jit
def row_tile(block):
    """The block's part of a tensor without a time axis, in every lane."""
    return _tile(block, block.rows, block.rows < block.B)


@jit
def row_tile_where(block, mask):
    return _tile(block, block.rows, (block.rows < block.B) & mask)


@jit
def step_tile(block, steps):
    """Each lane takes one of the chunk's `steps`. The tile's rows count from the block's `t`."""
    exists = (block.rows < block.B) & (steps < block.steps_left)
    return _tile(block, steps * (block.dt * block.B) + block.rows, exists)


@jit
def _tile(block, rows, mask):
    return Tile(tl.cast(0, tl.int64), block.B, rows, 0, block.units, mask, block.zero)
