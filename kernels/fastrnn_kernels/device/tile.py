"""A program's tile of BB batch rows and BH units, and how it is loaded and stored.

A program owns the same units of every value, so it owns nothing of a value that is too narrow to reach them. With
several heads, each value is cut into that many equal parts, and units are counted within a head.

Sequences are [T, B, width]. Offsets of whole rows are int64, and those inside a tile int32. Units past a value's width
and rows past B load as zero and are never stored. A tensor that is None also loads as zero and is never stored. A table
of slots says where each value lies (see compiler/backend/layout.py).

A mask is combined with a scalar condition by `tl.where`, because Triton 3.9's interpreter makes an int32 of their `&`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from .._compat.triton import jit, tl


class Tile(NamedTuple):
    first_row: Any  # int64
    B: Any
    rows: Any  # [BB, 1], counted from first_row
    head: Any  # a number, or [1, BH] if the program spans all heads
    units: Any  # [1, BH]
    row_mask: Any  # [BB, 1]
    zero: Any  # [BB, BH] fp32


@jit
def arange(N: tl.constexpr, DIM: tl.constexpr, S: tl.constexpr):
    """0 to N - 1 along one dimension of a tile. An engine that chooses its own layouts replaces this function."""
    return tl.expand_dims(tl.arange(0, N), 1 - DIM)


@jit
def own_head(S: tl.constexpr):
    if S.shape.heads == 1:
        return 0
    else:
        return tl.program_id(0) // S.shape.tiles


@jit
def own_tile(S: tl.constexpr):
    """The program's place among those of its head."""
    if S.shape.heads == 1:
        return tl.program_id(0)
    else:
        return tl.program_id(0) % S.shape.tiles


@jit
def make_tile(group, B, S: tl.constexpr):
    """This program's tile in one group of batch rows."""
    rows, columns = S.engine.arange(S.shape.BB, 0, S), S.engine.arange(S.shape.BH, 1, S)
    if S.shape.head_span == 0:
        head, units = own_head(S), own_tile(S) * S.shape.BH + columns
    else:
        head = columns // S.shape.head_span
        units = tl.where(head < S.shape.heads, columns % S.shape.head_span, S.shape.head_span)
    zero = (0 * rows + 0 * units).to(tl.float32)
    return Tile(tl.cast(group, tl.int64) * S.shape.BB, B, rows, head, units, rows < B - group * S.shape.BB, zero)


@jit
def time_of(step, T, reverse):
    """The time index of a step. A step outside the sequence gives the nearest index, so it is safe to prefetch."""
    step = tl.minimum(tl.maximum(step, 0), T - 1)
    return tl.where(reverse != 0, T - 1 - step, step)


@jit
def first_row_at(sequence, t, tile, ROW_WIDTH: tl.constexpr):
    return sequence + (_unsigned(t) * _unsigned(tile.B) + tile.first_row) * ROW_WIDTH


@jit
def _unsigned(number):
    """As int64. The product of two such numbers takes one instruction, where signed ones take four."""
    return tl.cast(tl.cast(number, tl.uint32), tl.int64)


@jit
def locate(sequence, t, tile, ROW_WIDTH: tl.constexpr, WIDTH: tl.constexpr, S: tl.constexpr):
    """The pointers to this tile of a value that starts each row, and the mask of those that exist."""
    if WIDTH == 0:
        return first_row_at(sequence, t, tile, ROW_WIDTH) + tile.rows * ROW_WIDTH, tile.row_mask
    else:
        HEAD_WIDTH: tl.constexpr = WIDTH // S.shape.heads
        columns, exists = tile.head * HEAD_WIDTH + tile.units, tile.units < HEAD_WIDTH
        if ROW_WIDTH == 0:
            return sequence + columns, exists
        else:
            offsets = tile.rows * ROW_WIDTH + columns
            return first_row_at(sequence, t, tile, ROW_WIDTH) + offsets, tile.row_mask & exists


@jit
def load(sequence, t, tile, ROW_WIDTH: tl.constexpr, WIDTH: tl.constexpr, S: tl.constexpr):
    """Loads in the tensor's own dtype, because a conversion here would make an early load wait for its data."""
    pointers, mask = locate(sequence, t, tile, ROW_WIDTH, WIDTH, S)
    return tl.load(pointers, mask, 0)


@jit
def store(sequence, t, value, tile, ROW_WIDTH: tl.constexpr, WIDTH: tl.constexpr, S: tl.constexpr):
    pointers, mask = locate(sequence, t, tile, ROW_WIDTH, WIDTH, S)
    if WIDTH == 0:  # every program of a group holds the same column
        mask = tl.where(tl.program_id(0) == 0, mask, False)
    if S.engine.infers_layouts:
        # Triton 3.6 can fail ("operand does not dominate this use") if it converts the layout of a value for a store,
        # and an earlier operation reads that value too. This gives the store a value of its own.
        value = tl.where(mask, value, 0.0)
    tl.store(pointers, value, mask)


@jit
def load_column(sequence, t, tile):
    """Loads [BB, 1] from a [T, B] tensor."""
    if sequence is None:
        return 0 * tile.rows
    else:
        return tl.load(first_row_at(sequence, t, tile, 1) + tile.rows, tile.row_mask, 0)


@jit
def load_slots(tensors, t, tile, SLOTS: tl.constexpr, S: tl.constexpr):
    values = ()
    for n in tl.static_range(len(SLOTS.items)):
        if tensors[SLOTS.items[n].tensor] is None:
            values += (tile.zero,)
        else:
            first = tensors[SLOTS.items[n].tensor] + SLOTS.items[n].column
            values += (load(first, t, tile, SLOTS.items[n].row_width, SLOTS.items[n].width, S),)
    return values


@jit
def store_slots(tensors, t, values, tile, SLOTS: tl.constexpr, S: tl.constexpr):
    for n in tl.static_range(len(SLOTS.items)):
        if tensors[SLOTS.items[n].tensor] is not None:
            first = tensors[SLOTS.items[n].tensor] + SLOTS.items[n].column
            store(first, t, values[n], tile, SLOTS.items[n].row_width, SLOTS.items[n].width, S)


@jit
def prefetch_slots(tensors, t, tile, SLOTS: tl.constexpr, S: tl.constexpr):
    for n in tl.static_range(len(SLOTS.items)):
        if tensors[SLOTS.items[n].tensor] is not None and SLOTS.items[n].width > 0:
            first = tensors[SLOTS.items[n].tensor] + SLOTS.items[n].column
            pointers, mask = locate(first, t, tile, SLOTS.items[n].row_width, SLOTS.items[n].width, S)
            prefetch_l2(pointers, mask & _asks(tile.units, first.dtype.element_ty, S), S)


@jit
def _asks(units, dtype: tl.constexpr, S: tl.constexpr):
    """One request serves a cache line. But a program cannot leave its part of it to another that may fall behind."""
    if S.shape.tiles == 1 or S.config.needs_sync:
        return units % (1024 // max(8, dtype.primitive_bitwidth)) == 0
    else:
        return units % S.config.run == 0


@jit
def prefetch_l2(pointers, mask, S: tl.constexpr):
    """Prefetches what a later step will load. Otherwise that step's polls would queue behind a load from DRAM."""
    PTX: tl.constexpr = "@$2 prefetch.global.L2 [$1]; mov.b32 $0, 0;"
    if S.config.prefetch_steps > 0:
        tl.inline_asm_elementwise(PTX, "=r,l,b", [pointers, mask], tl.int32, is_pure=False, pack=1)


@jit
def to_fp32(values):
    return [value.to(tl.float32) for value in values]


@jit
def masked(mask, values):
    """Gives zero where the mask is false, even if the value there is NaN."""
    return [tl.where(mask, value, 0.0) for value in values]


@jit
def selected(mask, values, otherwise):
    chosen = ()
    for n in tl.static_range(len(values)):
        chosen += (tl.where(mask, values[n], otherwise[n]),)
    return chosen
