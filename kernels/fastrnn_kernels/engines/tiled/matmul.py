"""The tiled engine's device functions. engines/engine.py says when the loops call each of them.

Backward, the programs all-gather the gates' gradients. With G gates, those are G times as wide as the forward operand.
So neighbouring programs can form a *team*: each member reads only its share of the gradients, and computes a partial
sum for the units of the whole team. The members then reduce-scatter those sums, by polling.
"""

from __future__ import annotations

from ..._compat.triton import gl, gluon_jit
from ...device.matmul import load_weights_at, round_to_tf32
from ...device.sync import buffer_index
from ...device.tile import first_row_at, own_tile, prefetch_l2
from ..gluon.layouts import arange_2d, blocked, weight_load_layout
from ..gluon.polling import await_sum, store_relaxed, with_phase
from .gathering import gathered_product, send
from .layouts import runs_layout, thread_order, tile_layout, to_factor, to_tiles
from .pipeline import keep_weights, multiply, start_loading


@gluon_jit
def arange(N: gl.constexpr, DIM: gl.constexpr, S: gl.constexpr):
    return arange_2d(N, DIM, tile_layout(S))


@gluon_jit
def load_weights(matrix, workspace, P: gl.constexpr):
    return keep_weights(_load_slice, matrix, workspace, P)


@gluon_jit
def share(loaded, operand, workspace, sync_step, is_awaited, P: gl.constexpr):
    if is_awaited:
        send((operand,), workspace, sync_step, P)
    return operand


@gluon_jit
def matmul(loaded, operand, published, workspace, sync_step, tile, P: gl.constexpr):
    return gathered_product(loaded, 0, workspace, sync_step, P)[: P.product.G]


@gluon_jit
def load_weights_bwd(matrix, workspace, P: gl.constexpr):
    return keep_weights(_load_slice_bwd, matrix, workspace, P)


@gluon_jit
def start_matmul_bwd(loaded, d_gates, workspace, sync_step, tile, P: gl.constexpr):
    send(d_gates, workspace, sync_step, P)
    return loaded


@gluon_jit
def finish_matmul_bwd(loaded, workspace, sync_step, tile, P: gl.constexpr):
    parts = gathered_product(loaded, own_tile(P) % P.shape.team, workspace, sync_step, P)
    if P.shape.team == 1:
        return parts[0]
    else:
        return _reduce_scatter(parts, workspace, sync_step, P)


@gluon_jit
def load_input_weights(workspace, P: gl.constexpr):
    return keep_weights(_load_slice, workspace.feed_weights, workspace, P)[0]


@gluon_jit
def first_projection(weights, workspace, t, t_next, tile, P: gl.constexpr):
    return finish_projection(weights, (), workspace, t, tile, P)


@gluon_jit
def start_projection(weights, workspace, t_next, tile, P: gl.constexpr):
    """x arrives during the step's arithmetic. In TF32, that has no registers to spare."""
    if P.config.factor_bits == 16:
        return start_loading(_load_x, _x_source(workspace, t_next, tile, P), P)
    else:
        return ()


@gluon_jit
def finish_projection(weights, started, workspace, t_next, tile, P: gl.constexpr):
    product = multiply(weights, started, _load_x, _x_source(workspace, t_next, tile, P), _x_to_left, (), workspace, P)
    return [part.to(weights.dtype) for part in to_tiles(product, P)[: P.product.G]]


@gluon_jit
def prefetch_slots(tensors, t, tile, SLOTS: gl.constexpr, S: gl.constexpr):
    for n in gl.static_range(len(SLOTS.items)):
        if tensors[SLOTS.items[n].tensor] is not None and SLOTS.items[n].width > 0:
            first = tensors[SLOTS.items[n].tensor] + SLOTS.items[n].column
            _prefetch(first, t, tile, SLOTS.items[n].row_width, SLOTS.items[n].width, S)


@gluon_jit
def _prefetch(sequence, t, tile, ROW_WIDTH: gl.constexpr, WIDTH: gl.constexpr, S: gl.constexpr):
    """A request costs the same for a cache line as for a tile's part of it. So the programs share out the lines."""
    LINE: gl.constexpr = 1024 // sequence.dtype.element_ty.primitive_bitwidth
    LINES: gl.constexpr = (WIDTH + LINE - 1) // LINE  # in each row
    SHARE: gl.constexpr = (16 * LINES + S.shape.programs - 1) // S.shape.programs  # of each warp
    LAYOUT: gl.constexpr = blocked(32, S.shape.warps, 1)
    for start in gl.static_range(0, SHARE, 32):
        own = start + arange_2d(32, 1, LAYOUT)
        line = gl.program_id(0) * SHARE + own
        rows = 16 * arange_2d(S.shape.warps, 0, LAYOUT) + line // LINES
        exists = (own < SHARE) & (line < 16 * LINES) & (rows < (tile.B - tile.first_row).to(gl.int32))
        prefetch_l2(first_row_at(sequence, t, tile, ROW_WIDTH) + (rows * ROW_WIDTH + line % LINES * LINE), exists, S)


@gluon_jit
def _x_source(workspace, t, tile, P: gl.constexpr):
    """The rows past B repeat the last one."""
    LAYOUT: gl.constexpr = runs_layout(P.config.BK, P.config.run, P)
    rows = gl.minimum(arange_2d(P.shape.BB, 0, LAYOUT), (tile.B - tile.first_row).to(gl.int32) - 1)
    columns = arange_2d(P.config.BK, 1, LAYOUT)
    return first_row_at(workspace.feed_rows, t, tile, P.product.K) + rows * P.product.K + columns, columns


@gluon_jit
def _load_x(source, n: gl.constexpr, P: gl.constexpr):
    pointers, columns = source
    START: gl.constexpr = n * P.config.BK
    if START + P.config.BK <= P.product.K:
        return gl.load(pointers + START)
    else:
        return gl.load(pointers + START, columns < P.product.K - START, 0.0)


@gluon_jit
def _x_to_left(x, _, n: gl.constexpr, P: gl.constexpr):
    return to_factor(round_to_tf32(x, P), P)


@gluon_jit
def _reduce_scatter(parts, workspace, sync_step, P: gl.constexpr):
    """Part n is for the member n places on. The buffer is [receiver, n - 1, BB * BH].

    The barrier keeps one step from overtaking another, so one buffer is enough, and its phase flips each step.
    """
    TEAM: gl.constexpr = P.shape.team
    SIZE: gl.constexpr = P.shape.BB * P.shape.BH
    RUN: gl.constexpr = 4
    places = workspace.partials + buffer_index(0, P) // 2 * P.config.partials_size
    places += thread_order(arange(P.shape.BB, 0, P), arange(P.shape.BH, 1, P), RUN, P)
    for n in gl.static_range(1, TEAM):
        first = (_team_mate(n, P) * (TEAM - 1) + n - 1) * SIZE
        store_relaxed(places + first, with_phase(parts[n], 2 * sync_step), 1, RUN, 0)
    return parts[0] + await_sum(places + own_tile(P) * (TEAM - 1) * SIZE, TEAM - 1, SIZE, RUN, 2 * sync_step, P)


@gluon_jit
def _team_mate(n, P: gl.constexpr):
    return own_tile(P) // P.shape.team * P.shape.team + (own_tile(P) + n) % P.shape.team


@gluon_jit
def _load_slice(matrix, n, P: gl.constexpr):
    BK: gl.constexpr = P.config.BK
    LAYOUT: gl.constexpr = weight_load_layout(BK, matrix.dtype.element_ty, P)
    rows, columns = arange_2d(P.slices.weight_rows, 0, LAYOUT), n * BK + arange_2d(BK, 1, LAYOUT)
    return load_weights_at(matrix, rows // P.shape.BH, own_tile(P) * P.shape.BH + rows % P.shape.BH, columns, P)


@gluon_jit
def _load_slice_bwd(matrix, n, P: gl.constexpr):
    """The rows are the team's units of the operand, and the columns come from this member's share of the blocks."""
    BK: gl.constexpr = P.config.BK
    LAYOUT: gl.constexpr = weight_load_layout(P.slices.weight_rows, matrix.dtype.element_ty, P)
    k = own_tile(P) % P.shape.team * P.slices.K_padded + n * BK + arange_2d(BK, 0, LAYOUT)
    rows = arange_2d(P.slices.weight_rows, 1, LAYOUT)
    units = _team_mate(rows // P.shape.BH, P) * P.shape.BH + rows % P.shape.BH
    sender, gate = k // P.shape.BH // P.product.G, k // P.shape.BH % P.product.G
    return gl.permute(load_weights_at(matrix, gate, sender * P.shape.BH + k % P.shape.BH, units, P), (1, 0))
