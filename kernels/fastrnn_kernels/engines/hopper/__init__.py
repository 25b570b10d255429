"""The persistent engine for Hopper (sm_90), in Gluon, where layouts are explicit.

It splits the work as dot.py describes, and is faster for three reasons. The weights stay in registers, as far as
they fit, and in shared memory beyond that (see product.py). Products go between layouts once, or straight to memory.
And programs wait for each other's data, not for a counter (see polling.py). A program that owns all H units
exchanges nothing.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..dot import gather_weights, join_gates, split_gates
from ..engine import Engine
from ..exchange import pool_rows
from .layouts import along, blocked, posting_layout, reading_layout, tile_layout, to_posting_order, to_product_order
from .polling import await_marked, await_tagged_pairs, await_tagged_sum, tagged, unmarked
from .product import contract, keep, narrowed, new_stage, put, weight_scales


@gluon.jit
def axis(N: gl.constexpr, DIM: gl.constexpr, S: gl.constexpr):
    return along(N, DIM, tile_layout(S))


@gluon.jit
def hold(weight_hh, link, S: gl.constexpr):
    scale, inverse = weight_scales(weight_hh, S)
    weights = ()
    for i in gl.static_range(len(S.widths)):
        part = _block(weight_hh, 0, S.lanes * S.BH, S.starts[i], S.widths[i], scale, S)
        weights += (keep(part, S.starts[i] < S.in_registers, S),)
    return weights, new_stage(S.pieces[0].width, weights, inverse, S)


@gluon.jit
def publish(pointers, h, mask, link, due, S: gl.constexpr):
    if S.meets:
        gl.store(pointers, unmarked(h.to(pointers.dtype.element_ty)), mask, cache_modifier=".cg")
    else:
        gl.store(pointers, h, mask)


@gluon.jit
def multiply(held, h, hs, link, turn, tile, S: gl.constexpr):
    weights, stage = held
    put(stage, _await_state(hs, 0, S.pieces[0].width, tile, S) if S.meets else h, S)
    product = contract(weights, stage, 0, S.pieces[0].last, S)
    for i in gl.static_range(1, len(S.pieces)):
        put(stage, _await_state(hs, S.pieces[i].start, S.pieces[i].width, tile, S), S)
        product += contract(weights, stage, S.pieces[i].first, S.pieces[i].last, S)
    gates = split_gates(gl.convert_layout(gl.permute(product, (1, 0)), tile_layout(S, S.lanes)), S)
    return [gl.convert_layout(gate, tile_layout(S)) for gate in gates]


@gluon.jit
def hold_transposed(weight_hh, link, S: gl.constexpr):
    """Cut by the units that a slice's product is sent to. A program that works alone cuts along the sum instead."""
    scale, inverse = weight_scales(weight_hh, S)
    weights = ()
    for i in gl.static_range(len(S.widths)):
        if S.meets:
            part = to_product_order(_block(weight_hh, 0, S.lanes * S.BH, S.starts[i], S.widths[i], scale, S), S)
        else:
            rows = _block(weight_hh, S.lanes * S.starts[i], S.lanes * S.widths[i], 0, S.BH, scale, S)
            part = gl.permute(rows, (1, 0))
        weights += (keep(part, S.starts[i] < S.in_registers, S),)
    return weights, new_stage(S.lanes * S.BH, weights, inverse, S)


@gluon.jit
def send(held, dq, link, turn, tile, S: gl.constexpr):
    weights, stage = held
    put(stage, join_gates(dq, gl.float32 if S.precision == "tf32" else stage.rows.dtype, tile, S), S)
    if S.meets:
        own = _mailboxes(link, turn, S) + gl.program_id(0) * S.BB * S.depth
        for i in gl.static_range(len(weights)):
            _post(own + S.starts[i], to_posting_order(contract(weights, stage, i, i + 1, S), S), turn, S)
    else:
        return contract(weights, stage, 0, len(weights), S)


@gluon.jit
def receive(sent, link, turn, tile, S: gl.constexpr):
    if S.meets:
        first = _mailboxes(link, turn, S) + (tile.rows * S.depth + tile.units)
        return await_tagged_sum(first, S.tiles, S.BB * S.depth, turn, S)
    else:
        return gl.convert_layout(gl.permute(sent, (1, 0)), tile_layout(S))


@gluon.jit
def pool(a, b, link, turn, POOL: gl.constexpr, S: gl.constexpr):
    rows, tiles, which = pool_rows(link, turn, POOL, S), axis(S.tiles_padded, 1, S), axis(2, 1, S)
    gl.store(rows + (2 * gl.program_id(0) + which), tagged(gl.where(which == 0, a, b), turn), cache_modifier=".cg")
    all_a, all_b = await_tagged_pairs(rows + 2 * gl.minimum(tiles, S.tiles - 1), turn, S)
    return gl.where(tiles < S.tiles, all_a, 0.0), gl.where(tiles < S.tiles, all_b, 0.0)


@gluon.jit
def _block(weight_hh, row, ROWS: gl.constexpr, column, COLUMNS: gl.constexpr, scale, S: gl.constexpr):
    LAYOUT: gl.constexpr = reading_layout(COLUMNS, weight_hh.dtype.element_ty, S)
    block = gather_weights(weight_hh, row + along(ROWS, 0, LAYOUT), column + along(COLUMNS, 1, LAYOUT), S)
    return narrowed(block, scale, S)


@gluon.jit
def _await_state(hs, START: gl.constexpr, WIDTH: gl.constexpr, tile, S: gl.constexpr):
    """Rows past B and units past HP read the last real ones again: the first are dropped, the others meet zeros."""
    STEP: gl.constexpr = 128 // hs.dtype.element_ty.primitive_bitwidth
    LAYOUT: gl.constexpr = blocked(WIDTH // STEP, S.warps, S.warps_to_a_polled_row)
    rows = gl.minimum(along(S.BB, 0, LAYOUT), (tile.B - 1 - tile.first_row).to(gl.int32))
    units = gl.minimum(START + along(WIDTH // STEP, 1, LAYOUT) * STEP, S.HP - STEP)
    return await_marked(hs + (rows * S.HP + units), S)


@gluon.jit
def _post(first, part, turn, S: gl.constexpr):
    LAYOUT: gl.constexpr = posting_layout(part.shape[1], S)
    offsets = along(S.BB, 0, LAYOUT).to(gl.int64) * S.depth + along(part.shape[1], 1, LAYOUT)
    gl.store(first + offsets, tagged(part, turn), cache_modifier=".cg")


@gluon.jit
def _mailboxes(link, turn, S: gl.constexpr):
    """This turn's [sender, BB, unit]."""
    return link.products + (gl.program_id(1) * 2 + (turn & 1)) * (S.tiles * S.BB * S.depth)


HOPPER = Engine(
    name="hopper",
    exchanges=True,
    polls=True,
    compiler=gluon.jit,
    hold=hold,
    publish=publish,
    multiply=multiply,
    hold_transposed=hold_transposed,
    send=send,
    receive=receive,
    axis=axis,
    pool=pool,
)
