"""The Gluon engine's device functions. engines/engine.py says when the loops call each of them."""

from __future__ import annotations

from ..._compat.triton import gl, gluon_jit, tl
from ...device.matmul import join_gates, split_gates
from ...device.sync import issue_loads, partials_buffer, stats_rows
from ...device.tile import own_tile
from .layouts import (
    arange_2d,
    blocked,
    gates_buffer_layout,
    partials_duplicates,
    partials_layout,
    results_layout,
    store_width,
    tile_duplicates,
    tile_layout,
    to_forward_order,
    to_partials_order,
    to_tile,
)
from .mailbox import open_mailboxes
from .mma import mma, new_operand, store_operand
from .polling import (
    avoid_sentinel,
    await_pairs,
    await_sum,
    await_written,
    operand_pointers,
    peek,
    store_relaxed,
    with_phase,
)
from .split import load_split_weights, split_matmul
from .teams import with_mate
from .weights import backward_weights, forward_weights


@gluon_jit
def arange(N: gl.constexpr, DIM: gl.constexpr, S: gl.constexpr):
    return arange_2d(N, DIM, tile_layout(S))


@gluon_jit
def load_weights(matrix, workspace, P: gl.constexpr):
    if P.slices.is_split:
        return load_split_weights(matrix, P)
    else:
        weights, inverses = forward_weights(matrix, P)
        return weights, new_operand(P.slices.segments[0].width, weights, inverses, P)


@gluon_jit
def publish(pointers, values, mask, workspace, sync_step, is_awaited, P: gl.constexpr):
    values = avoid_sentinel(values.to(pointers.dtype.element_ty))
    store_relaxed(pointers, values, mask, 1, tile_duplicates(P.shape.BH, P))


@gluon_jit
def share(loaded, values, workspace, sync_step, is_awaited, P: gl.constexpr):
    """A program that owns all units multiplies at once, so that the step's stores overlap the tensor cores' work."""
    weights, operand = loaded
    store_operand(operand, values, P)
    return to_gates(mma(weights, operand, 0, len(weights), P), P)


@gluon_jit
def matmul(loaded, shared, published, workspace, sync_step, tile, P: gl.constexpr):
    if P.slices.is_split:
        return split_matmul(loaded, published, tile, P)
    elif P.shape.tiles > 1:
        weights, operand = loaded
        return to_gates(_gather_and_multiply(weights, operand, published, tile, P), P)
    else:
        return shared


@gluon_jit
def to_gates(product, P: gl.constexpr):
    """Makes a tile for each gate of [weight_rows, BB]."""
    gates = to_forward_order(product, P)
    if P.shape.BB == 16:  # Triton would convert eight rows at a time, with two barriers each
        buffer = gl.allocate_shared_memory(gates.dtype, gates.shape, gates_buffer_layout(gates.dtype, P), gates)
        gates = buffer.load(tile_layout(P, P.slices.gates_padded))
    elif P.config.tile_in_place:  # Triton 3.6 cannot split the product's own layout for one batch row
        gates = gl.convert_layout(gates, results_layout(gates.shape[1], gates.shape[1] // (8 * P.shape.warps), P))
    else:
        gates = gl.convert_layout(gates, tile_layout(P, P.slices.gates_padded))
    return [to_tile(gate, P) for gate in split_gates(gates, P)]


@gluon_jit
def load_weights_bwd(matrix, workspace, P: gl.constexpr):
    weights, inverses = backward_weights(matrix, P)
    if P.config.cluster > 1:
        open_mailboxes(P)
    return weights, new_operand(P.slices.weight_rows, weights, inverses, P)


@gluon_jit
def start_matmul_bwd(loaded, d_gates, workspace, sync_step, tile, P: gl.constexpr):
    weights, operand = loaded
    joined = join_gates(d_gates, gl.float32 if P.config.scales else weights[0][0].dtype, tile, P)
    store_operand(operand, with_mate(joined, sync_step, P) if P.shape.team > 1 else joined, P)
    if P.shape.tiles > 1:
        # The buffer is [team, BB, member, unit], where a program without a team is its only member.
        place = own_tile(P) // P.shape.team * P.shape.BB * P.shape.team + own_tile(P) % P.shape.team
        own = partials_buffer(workspace, sync_step, P) + place * P.slices.K_padded
        for i in gl.static_range(len(weights)):
            part = to_partials_order(mma(weights, operand, i, i + 1, P), P)
            _send_partial_sums(own, P.slices.starts[i], part, sync_step, P)
        issue_loads()  # or ptxas would move the work on the next step's loads up, and delay these stores
        return 0.0
    else:
        # ptxas would move the work on the next step's loads up to here. With four warps, nothing hides their latency.
        if P.shape.warps == 4:
            tl.debug_barrier()
            issue_loads()
        return mma(weights, operand, 0, len(weights), P)


@gluon_jit
def finish_matmul_bwd(pending, workspace, sync_step, tile, P: gl.constexpr):
    if P.shape.tiles > 1:
        # A program that owns none of the operand's units still waits, or it could get two steps ahead of the others.
        WIDTH: gl.constexpr = P.shape.team * P.slices.K_padded
        units = gl.minimum(tile.units, WIDTH - P.config.run)
        first = partials_buffer(workspace, sync_step, P) + (tile.rows * WIDTH + units)
        return await_sum(
            first, P.slices.senders // P.shape.team, P.shape.BB * WIDTH, min(4, P.config.run), sync_step, P
        )
    else:
        return to_tile(to_partials_order(pending, P), P)


@gluon_jit
def all_gather_stats(a, b, workspace, sync_step, GATHER: gl.constexpr, S: gl.constexpr):
    rows = stats_rows(workspace, sync_step, GATHER, S)
    programs, which = arange(S.shape.programs_padded, 1, S), arange(2, 1, S)
    pair = with_phase(gl.where(which == 0, a, b), sync_step)
    store_relaxed(rows + (2 * gl.program_id(0) + which), pair, 1, 1, tile_duplicates(2, S))
    all_a, all_b = await_pairs(rows + 2 * gl.minimum(programs, S.shape.programs - 1), sync_step, S)
    return gl.where(programs < S.shape.programs, all_a, 0.0), gl.where(programs < S.shape.programs, all_b, 0.0)


@gluon_jit
def _gather_and_multiply(weights, operand, published, tile, P: gl.constexpr):
    """Once the first segment is there, the others mostly are too. So each loads while the one before is multiplied."""
    SEGMENTS: gl.constexpr = len(P.slices.segments)
    pointers, peeked = _segment_pointers(published, 0, tile, P), ()
    for i in gl.static_range(SEGMENTS):
        store_operand(operand, await_written(pointers, peeked, P), P)
        if i + 1 < SEGMENTS:
            pointers = _segment_pointers(published, i + 1, tile, P)
            # Without the barriers, ptxas moves the loads above wgmma's fence, which waits for them, or below wgmma.
            tl.debug_barrier()
            peeked = peek(pointers)
            tl.debug_barrier()
        part = mma(weights, operand, P.slices.segments[i].first, P.slices.segments[i].last, P)
        if i == 0:
            product = part
        else:
            product += part
    return product


@gluon_jit
def _segment_pointers(published, SEGMENT: gl.constexpr, tile, P: gl.constexpr):
    WIDTH: gl.constexpr = P.slices.segments[SEGMENT].width
    RUN: gl.constexpr = 128 // published.dtype.element_ty.primitive_bitwidth
    LAYOUT: gl.constexpr = blocked(WIDTH // RUN, P.shape.warps, P.config.warps_per_polled_row)
    return operand_pointers(published, P.slices.segments[SEGMENT].start, WIDTH, LAYOUT, tile, P)


@gluon_jit
def _send_partial_sums(own, START: gl.constexpr, part, sync_step, P: gl.constexpr):
    """The last slice may reach past the units of the last program, and nobody waits for those."""
    LAYOUT: gl.constexpr = partials_layout(part.shape[1], P)
    units, values = arange_2d(part.shape[1], 1, LAYOUT), with_phase(part, sync_step)
    offsets = arange_2d(P.shape.BB, 0, LAYOUT).to(gl.int64) * (P.shape.team * P.slices.K_padded) + units
    OWNED: gl.constexpr = P.shape.tiles * P.shape.BH - START
    mask = units < OWNED if part.shape[1] > OWNED else 1
    if P.slices.senders < P.shape.tiles:
        mask &= own_tile(P) < P.slices.senders
    store_relaxed(own + START + offsets, values, mask, store_width(part.shape[1], P), partials_duplicates(P))
