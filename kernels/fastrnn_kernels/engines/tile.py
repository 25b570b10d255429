"""A program's tile: BH hidden units of BB batch rows, and how it is read and written.

Sequences are [T, B, width]. Offsets of whole rows are int64, and those inside a tile int32. Units past H and rows
past B read as zero and are never written. A tensor that is None reads as zero too, and is never written.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from .._triton import jit, tl


class Tile(NamedTuple):
    first_row: Any  # int64
    B: Any
    rows: Any  # [BB, 1], counted from first_row
    units: Any  # [1, BH]
    in_batch: Any  # [BB, 1]
    inside: Any  # [BB, BH]
    zero: Any  # [BB, BH] fp32


@jit
def axis(N: tl.constexpr, DIM: tl.constexpr, S: tl.constexpr):
    """Everything on a tile starts from its engine's axes, so that an engine can choose the layout."""
    return tl.expand_dims(tl.arange(0, N), 1 - DIM)


@jit
def own_units(S: tl.constexpr):
    return tl.program_id(0) * S.BH + S.engine.axis(S.BH, 1, S)


@jit
def locate(group, B, S: tl.constexpr):
    rows, units = S.engine.axis(S.BB, 0, S), own_units(S)
    in_batch = rows < B - group * S.BB
    zero = (0 * rows + 0 * units).to(tl.float32)
    return Tile(tl.cast(group, tl.int64) * S.BB, B, rows, units, in_batch, in_batch & (units < S.H), zero)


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
    """In the tensor's own dtype: a conversion here would make a prefetch wait for its data."""
    if sequence is None:
        return tile.zero
    else:
        return tl.load(tile_at(sequence, t, tile, WIDTH), tile.inside, 0)


@jit
def store(sequence, t, value, tile, WIDTH: tl.constexpr):
    if sequence is not None:
        tl.store(tile_at(sequence, t, tile, WIDTH), value, tile.inside)


@jit
def load_blocks(sequence, t, tile, N: tl.constexpr, WIDTH: tl.constexpr, S: tl.constexpr):
    """This tile of each of the first N H-wide blocks of a row: one per gate, say."""
    blocks = ()
    for n in tl.static_range(N):
        blocks += (load(sequence + n * S.H, t, tile, WIDTH),)
    return blocks


@jit
def store_blocks(sequence, t, blocks, tile, WIDTH: tl.constexpr, S: tl.constexpr):
    if sequence is not None:
        for n in tl.static_range(len(blocks)):
            store(sequence + n * S.H, t, blocks[n], tile, WIDTH)


@jit
def warm(sequence, t, tile, N: tl.constexpr, WIDTH: tl.constexpr, S: tl.constexpr):
    """Asks the L2 cache for what `load_blocks` will read. A step's polls would queue behind a load from memory."""
    PTX: tl.constexpr = "@$2 prefetch.global.L2 [$1]; mov.b32 $0, 0;"
    if sequence is not None and S.warms:
        for n in tl.static_range(N):
            pointers = tile_at(sequence + n * S.H, t, tile, WIDTH)
            tl.inline_asm_elementwise(PTX, "=r,l,b", [pointers, tile.inside], tl.int32, is_pure=False, pack=1)


@jit
def load_rows(sequence, t, tile):
    """[BB, 1] from a [T, B] tensor."""
    if sequence is None:
        return 0 * tile.rows
    else:
        return tl.load(first_row_at(sequence, t, tile, 1) + tile.rows, tile.in_batch, 0)


@jit
def store_rows(sequence, t, value, tile):
    """Every tile of a group holds the same value; the first one writes it."""
    if sequence is not None:
        tl.store(first_row_at(sequence, t, tile, 1) + tile.rows, value, tile.in_batch & (tl.program_id(0) == 0))


@jit
def load_vector(vector, N: tl.constexpr, S: tl.constexpr):
    """This program's [1, BH] part of each of a parameter's N blocks, in fp32."""
    units = own_units(S)
    blocks = ()
    for n in tl.static_range(N):
        if vector is None:
            blocks += ((0 * units).to(tl.float32),)
        else:
            blocks += (tl.load(vector + n * S.H + units, units < S.H, 0).to(tl.float32),)
    return blocks


@jit
def plus(a, b):
    """Gate by gate, in fp32."""
    sums = ()
    for n in tl.static_range(len(a)):
        sums += (a[n].to(tl.float32) + b[n],)
    return sums


@jit
def times(a, b):
    """Gate by gate, in fp32."""
    products = ()
    for n in tl.static_range(len(a)):
        products += (a[n].to(tl.float32) * b[n],)
    return products


@jit
def only(condition, blocks):
    """Zero where the condition fails, even if the value there is NaN."""
    return [tl.where(condition, block, 0.0) for block in blocks]
