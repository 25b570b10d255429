"""A program's tile of BB batch rows and BH hidden units, and how it is loaded and stored.

Sequences are [T, B, width]. Offsets of whole rows are int64, and those inside a tile int32. Units past H and rows past
B load as zero and are never stored. A tensor that is None also loads as zero and is never stored.

A mask is combined with a scalar condition by `tl.where`, because Triton 3.9's interpreter makes an int32 of their `&`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from .._compat import jit, tl


class Tile(NamedTuple):
    first_row: Any  # int64
    B: Any
    rows: Any  # [BB, 1], counted from first_row
    units: Any  # [1, BH]
    row_mask: Any  # [BB, 1]
    mask: Any  # [BB, BH]
    zero: Any  # [BB, BH] fp32


@jit
def arange(N: tl.constexpr, DIM: tl.constexpr, S: tl.constexpr):
    """0 to N - 1 along one dimension of a tile. An engine that chooses its own layouts replaces this function."""
    return tl.expand_dims(tl.arange(0, N), 1 - DIM)


@jit
def own_units(S: tl.constexpr):
    return tl.program_id(0) * S.shape.BH + S.engine.arange(S.shape.BH, 1, S)


@jit
def make_tile(group, B, S: tl.constexpr):
    """This program's tile in one group of batch rows."""
    rows, units = S.engine.arange(S.shape.BB, 0, S), own_units(S)
    row_mask = rows < B - group * S.shape.BB
    zero = (0 * rows + 0 * units).to(tl.float32)
    return Tile(tl.cast(group, tl.int64) * S.shape.BB, B, rows, units, row_mask, row_mask & (units < S.shape.H), zero)


@jit
def time_of(step, T, reverse):
    """The time index of a step. A step outside the sequence gives the nearest index, so it is safe to prefetch."""
    step = tl.minimum(tl.maximum(step, 0), T - 1)
    return tl.where(reverse != 0, T - 1 - step, step)


@jit
def first_row_at(sequence, t, tile, WIDTH: tl.constexpr):
    return sequence + (tl.cast(t, tl.int64) * tile.B + tile.first_row) * WIDTH


@jit
def tile_at(sequence, t, tile, WIDTH: tl.constexpr):
    return first_row_at(sequence, t, tile, WIDTH) + (tile.rows * WIDTH + tile.units)


@jit
def load(sequence, t, tile, WIDTH: tl.constexpr):
    """Loads in the tensor's own dtype, because a conversion here would make an early load wait for its data."""
    if sequence is None:
        return tile.zero
    else:
        return tl.load(tile_at(sequence, t, tile, WIDTH), tile.mask, 0)


@jit
def store(sequence, t, value, tile, WIDTH: tl.constexpr):
    if sequence is not None:
        tl.store(tile_at(sequence, t, tile, WIDTH), value, tile.mask)


@jit
def load_blocks(sequence, t, tile, N: tl.constexpr, WIDTH: tl.constexpr, S: tl.constexpr):
    """Loads this tile from each of the first N blocks of a row. A block is H wide, and holds one gate, for example."""
    blocks = ()
    for n in tl.static_range(N):
        blocks += (load(sequence + n * S.shape.H, t, tile, WIDTH),)
    return blocks


@jit
def store_blocks(sequence, t, blocks, tile, WIDTH: tl.constexpr, S: tl.constexpr):
    if sequence is not None:
        for n in tl.static_range(len(blocks)):
            store(sequence + n * S.shape.H, t, blocks[n], tile, WIDTH)


@jit
def prefetch_l2(sequence, t, tile, N: tl.constexpr, WIDTH: tl.constexpr, S: tl.constexpr):
    """Prefetches what `load_blocks` will read. Otherwise a step's polls would queue behind a load from DRAM."""
    PTX: tl.constexpr = "@$2 prefetch.global.L2 [$1]; mov.b32 $0, 0;"
    if sequence is not None and S.config.prefetch_steps > 0:
        for n in tl.static_range(N):
            pointers = tile_at(sequence + n * S.shape.H, t, tile, WIDTH)
            tl.inline_asm_elementwise(PTX, "=r,l,b", [pointers, tile.mask], tl.int32, is_pure=False, pack=1)


@jit
def load_column(sequence, t, tile):
    """Loads [BB, 1] from a [T, B] tensor."""
    if sequence is None:
        return 0 * tile.rows
    else:
        return tl.load(first_row_at(sequence, t, tile, 1) + tile.rows, tile.row_mask, 0)


@jit
def store_column(sequence, t, value, tile):
    """Every program of a group holds the same column, so only the first one stores it."""
    if sequence is not None:
        mask = tl.where(tl.program_id(0) == 0, tile.row_mask, False)
        tl.store(first_row_at(sequence, t, tile, 1) + tile.rows, value, mask)


@jit
def load_vector(vector, N: tl.constexpr, S: tl.constexpr):
    """Loads this program's [1, BH] part of each of a parameter's N blocks, in fp32."""
    units = own_units(S)
    blocks = ()
    for n in tl.static_range(N):
        if vector is None:
            blocks += ((0 * units).to(tl.float32),)
        else:
            blocks += (tl.load(vector + n * S.shape.H + units, units < S.shape.H, 0).to(tl.float32),)
    return blocks


@jit
def add_blocks(a, b):
    sums = ()
    for n in tl.static_range(len(a)):
        sums += (a[n].to(tl.float32) + b[n],)
    return sums


@jit
def multiply_blocks(a, b):
    products = ()
    for n in tl.static_range(len(a)):
        products += (a[n].to(tl.float32) * b[n],)
    return products


@jit
def mask_blocks(mask, blocks):
    """Gives zero where the mask is false, even if the value there is NaN."""
    return [tl.where(mask, block, 0.0) for block in blocks]
