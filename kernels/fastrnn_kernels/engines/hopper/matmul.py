"""The Hopper engine's device functions. engines/engine.py says when the loops call each of them."""

from __future__ import annotations

from ..._compat import gl, gluon_jit
from ...device.matmul import gather_weights, join_gates, split_gates
from ...device.sync import stats_rows
from .layouts import (
    arange_2d,
    blocked,
    partials_duplicates,
    partials_layout,
    store_width,
    tile_duplicates,
    tile_layout,
    to_partials_order,
    to_product_order,
    weight_load_layout,
)
from .mma import mma, new_operand, place_weights, store_operand, to_mma_dtype, weight_scales
from .polling import avoid_sentinel, await_pairs, await_sum, await_written, store_relaxed, with_phase


@gluon_jit
def arange(N: gl.constexpr, DIM: gl.constexpr, S: gl.constexpr):
    return arange_2d(N, DIM, tile_layout(S))


@gluon_jit
def load_weights(weight_hh, workspace, S: gl.constexpr):
    scale, inverse = weight_scales(weight_hh, S)
    weights = ()
    for i in gl.static_range(len(S.config.widths)):
        part = _load_weight_block(weight_hh, 0, S.shape.weight_rows, S.config.starts[i], S.config.widths[i], scale, S)
        weights += (place_weights(part, S.config.starts[i] < S.config.in_registers, S),)
    return weights, new_operand(S.config.chunks[0].width, weights, inverse, S)


@gluon_jit
def publish(pointers, h, mask, workspace, has_next, S: gl.constexpr):
    if S.config.needs_sync:
        values = avoid_sentinel(h.to(pointers.dtype.element_ty))
        store_relaxed(pointers, values, mask, 1, tile_duplicates(S.shape.BH, S))
    else:
        gl.store(pointers, h, mask)


@gluon_jit
def matmul(loaded, h, published, workspace, sync_step, tile, S: gl.constexpr):
    weights, operand = loaded
    store_operand(operand, _await_h(published, 0, S.config.chunks[0].width, tile, S) if S.config.needs_sync else h, S)
    product = mma(weights, operand, 0, S.config.chunks[0].last, S)
    for i in gl.static_range(1, len(S.config.chunks)):
        store_operand(operand, _await_h(published, S.config.chunks[i].start, S.config.chunks[i].width, tile, S), S)
        product += mma(weights, operand, S.config.chunks[i].first, S.config.chunks[i].last, S)
    gates = split_gates(gl.convert_layout(gl.permute(product, (1, 0)), tile_layout(S, S.shape.gates_padded)), S)
    return [gl.convert_layout(gate, tile_layout(S)) for gate in gates]


@gluon_jit
def load_weights_bwd(weight_hh, workspace, S: gl.constexpr):
    """The slices are cut by the units whose dh they give. A program that owns all units cuts the sum instead."""
    scale, inverse = weight_scales(weight_hh, S)
    weights = ()
    for i in gl.static_range(len(S.config.widths)):
        if S.config.needs_sync:
            part = to_product_order(
                _load_weight_block(weight_hh, 0, S.shape.weight_rows, S.config.starts[i], S.config.widths[i], scale, S),
                S,
            )
        else:
            rows = _load_weight_block(
                weight_hh,
                S.shape.gates_padded * S.config.starts[i],
                S.shape.gates_padded * S.config.widths[i],
                0,
                S.shape.BH,
                scale,
                S,
            )
            part = gl.permute(rows, (1, 0))
        weights += (place_weights(part, S.config.starts[i] < S.config.in_registers, S),)
    return weights, new_operand(S.shape.weight_rows, weights, inverse, S)


@gluon_jit
def start_matmul_bwd(loaded, d_rh, workspace, sync_step, tile, S: gl.constexpr):
    weights, operand = loaded
    store_operand(
        operand, join_gates(d_rh, gl.float32 if S.shape.precision == "tf32" else operand.rows.dtype, tile, S), S
    )
    if S.config.needs_sync:
        own = _partial_dh(workspace, sync_step, S) + gl.program_id(0) * S.shape.BB * S.config.K_padded
        for i in gl.static_range(len(weights)):
            _send_partial_dh(
                own + S.config.starts[i], to_partials_order(mma(weights, operand, i, i + 1, S), S), sync_step, S
            )
    else:
        return mma(weights, operand, 0, len(weights), S)


@gluon_jit
def finish_matmul_bwd(pending, workspace, sync_step, tile, S: gl.constexpr):
    if S.config.needs_sync:
        first = _partial_dh(workspace, sync_step, S) + (tile.rows * S.config.K_padded + tile.units)
        return await_sum(first, S.shape.tiles, S.shape.BB * S.config.K_padded, sync_step, S)
    else:
        return gl.convert_layout(gl.permute(pending, (1, 0)), tile_layout(S))


@gluon_jit
def all_gather_stats(a, b, workspace, sync_step, NORM: gl.constexpr, S: gl.constexpr):
    rows, tiles, which = stats_rows(workspace, sync_step, NORM, S), arange(S.shape.tiles_padded, 1, S), arange(2, 1, S)
    pair = with_phase(gl.where(which == 0, a, b), sync_step)
    store_relaxed(rows + (2 * gl.program_id(0) + which), pair, 1, 1, tile_duplicates(2, S))
    all_a, all_b = await_pairs(rows + 2 * gl.minimum(tiles, S.shape.tiles - 1), sync_step, S)
    return gl.where(tiles < S.shape.tiles, all_a, 0.0), gl.where(tiles < S.shape.tiles, all_b, 0.0)


@gluon_jit
def _load_weight_block(weight_hh, row, ROWS: gl.constexpr, column, COLUMNS: gl.constexpr, scale, S: gl.constexpr):
    LAYOUT: gl.constexpr = weight_load_layout(COLUMNS, weight_hh.dtype.element_ty, S)
    block = gather_weights(weight_hh, row + arange_2d(ROWS, 0, LAYOUT), column + arange_2d(COLUMNS, 1, LAYOUT), S)
    return to_mma_dtype(block, scale, S)


@gluon_jit
def _await_h(published, START: gl.constexpr, WIDTH: gl.constexpr, tile, S: gl.constexpr):
    """Rows and units past the end repeat the last real ones. Such rows are dropped, and such units meet zeros."""
    STEP: gl.constexpr = 128 // published.dtype.element_ty.primitive_bitwidth
    LAYOUT: gl.constexpr = blocked(WIDTH // STEP, S.shape.warps, S.config.warps_per_polled_row)
    rows = gl.minimum(arange_2d(S.shape.BB, 0, LAYOUT), (tile.B - 1 - tile.first_row).to(gl.int32))
    units = gl.minimum(START + arange_2d(WIDTH // STEP, 1, LAYOUT) * STEP, S.shape.H_padded - STEP)
    return await_written(published + (rows * S.shape.H_padded + units), S)


@gluon_jit
def _send_partial_dh(first, part, sync_step, S: gl.constexpr):
    LAYOUT: gl.constexpr = partials_layout(part.shape[1], S)
    offsets = arange_2d(S.shape.BB, 0, LAYOUT).to(gl.int64) * S.config.K_padded + arange_2d(part.shape[1], 1, LAYOUT)
    values = with_phase(part, sync_step)
    store_relaxed(first + offsets, values, 1, store_width(part.shape[1], S), partials_duplicates(S))


@gluon_jit
def _partial_dh(workspace, sync_step, S: gl.constexpr):
    """This step's buffer, which is [sender, BB, unit]."""
    return workspace.partials + (gl.program_id(1) * 2 + (sync_step & 1)) * (
        S.shape.tiles * S.shape.BB * S.config.K_padded
    )
