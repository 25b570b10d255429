"""The tiled engine's device functions. engines/engine.py says when the loops call each of them.

Backward, the programs all-gather the gates' gradients. With G gates, those are G times as wide as the forward operand.
So neighbouring programs can form a *team*: each member reads only its share of the gradients, and computes a partial
sum for the units of the whole team. The members then reduce-scatter those sums, by polling.

In TF32, the programs first agree on a scale for each batch row, and then exchange fp16.
"""

from __future__ import annotations

from ..._compat.triton import gl, gluon_jit
from ...device.matmul import load_weights_at
from ...device.sync import arrive, buffer_index, wait
from ...device.tile import first_row_at, own_tile
from ..gluon.layouts import arange_2d, weight_load_layout
from ..gluon.polling import await_sum, store_relaxed, with_phase
from ..gluon.scaling import exponent, scales
from .layouts import polling_layout, thread_order, tile_layout, to_tiles
from .pipeline import keep_weights, multiply, start_multiplying


@gluon_jit
def arange(N: gl.constexpr, DIM: gl.constexpr, S: gl.constexpr):
    return arange_2d(N, DIM, tile_layout(S))


@gluon_jit
def load_weights(matrix, workspace, P: gl.constexpr):
    return keep_weights(_load_slice, matrix, workspace, P)


@gluon_jit
def publish(pointers, operand, mask, workspace, sync_step, is_awaited, P: gl.constexpr):
    if P.config.scales:
        if is_awaited:
            _share((operand,), P.product.K_aligned, workspace, sync_step, P)
        gl.store(pointers, operand, mask)
    else:
        gl.store(pointers, operand, mask)
        arrive(workspace, is_awaited, P)


@gluon_jit
def matmul(loaded, operand, published, workspace, sync_step, tile, P: gl.constexpr):
    WIDTH: gl.constexpr = P.product.K_aligned
    if P.config.scales:
        rows = _shared_rows(workspace, sync_step, P)
        parts = _product(loaded, rows, P.config.shared_width, P.shape.BB, WIDTH, workspace, sync_step, P)
    else:
        height = (tile.B - tile.first_row).to(gl.int32)
        parts = _product(loaded, published, P.product.row_width, height, WIDTH, workspace, sync_step, P)
    return parts[: P.product.G]


@gluon_jit
def load_weights_bwd(matrix, workspace, P: gl.constexpr):
    return keep_weights(_load_slice_bwd, matrix, workspace, P)


@gluon_jit
def start_matmul_bwd(loaded, d_gates, workspace, sync_step, tile, P: gl.constexpr):
    _share(d_gates, P.slices.N_aligned, workspace, sync_step, P)
    return loaded


@gluon_jit
def finish_matmul_bwd(loaded, workspace, sync_step, tile, P: gl.constexpr):
    first = own_tile(P) % P.shape.team * P.slices.K_padded
    rows, width = _shared_rows(workspace, sync_step, P) + first, P.product.G * P.slices.N_aligned - first
    parts = _product(loaded, rows, P.config.shared_width, P.shape.BB, width, workspace, sync_step, P)
    if P.shape.team == 1:
        return parts[0]
    else:
        return _reduce_scatter(parts, workspace, sync_step, P)


@gluon_jit
def load_input_weights(workspace, P: gl.constexpr):
    return keep_weights(_load_slice, workspace.feed_weights, workspace, P)[0]


@gluon_jit
def first_projection(weights, workspace, t, t_next, tile, P: gl.constexpr):
    return finish_projection(weights, 0, workspace, t, tile, P)


@gluon_jit
def start_projection(weights, workspace, t_after_next, tile, P: gl.constexpr):
    """There is nothing to start: all the weights are resident, and the recurrent product has no registers to spare."""
    return 0


@gluon_jit
def finish_projection(weights, pending, workspace, t_next, tile, P: gl.constexpr):
    I: gl.constexpr = P.product.K
    x, height = first_row_at(workspace.feed_rows, t_next, tile, I), (tile.B - tile.first_row).to(gl.int32)
    parts = to_tiles(multiply(weights, x, I, height, I, workspace, P), P)
    return [part.to(weights.dtype) for part in parts[: P.product.G]]


@gluon_jit
def _product(loaded, operand, ROW_WIDTH: gl.constexpr, height, width, workspace, sync_step, P: gl.constexpr):
    """Waits for the operand, multiplies it, and returns a tile for each part."""
    weights, weight_inverse = loaded
    start_multiplying(weights, workspace, P)
    wait(workspace, sync_step, P)
    if P.config.scales:
        inverses = gl.load(_scales_buffer(workspace, sync_step, P) + arange(P.shape.BB, 0, P), cache_modifier=".cg")
    parts = to_tiles(multiply(weights, operand, ROW_WIDTH, height, width, workspace, P), P)
    if P.config.scales:
        parts = [part * weight_inverse * inverses for part in parts]
    return parts


@gluon_jit
def _share(blocks, WIDTH: gl.constexpr, workspace, sync_step, P: gl.constexpr):
    """Stores this tile of each block for the group, with the blocks side by side, and arrives at the barrier."""
    if P.config.scales:
        scale = _agree_on_scales(blocks, workspace, sync_step, P)
        blocks = [block * scale for block in blocks]
    rows, units = arange(P.shape.BB, 0, P), own_tile(P) * P.shape.BH + arange(P.shape.BH, 1, P)
    pointers = _shared_rows(workspace, sync_step, P) + (rows * P.config.shared_width + units)
    for n in gl.static_range(len(blocks)):
        gl.store(pointers + n * WIDTH, blocks[n].to(pointers.dtype.element_ty), units < WIDTH)
    arrive(workspace, True, P)


@gluon_jit
def _agree_on_scales(blocks, workspace, sync_step, P: gl.constexpr):
    """All-gathers each row's largest exponent, and returns the rows' scales. Program 0 stores their inverses."""
    BB: gl.constexpr = P.shape.BB
    LAYOUT: gl.constexpr = polling_layout(P)
    largest = exponent(blocks[0])
    for n in gl.static_range(1, len(blocks)):
        largest = gl.maximum(largest, exponent(blocks[n]))
    largest = gl.convert_layout(gl.max(largest, 1), gl.SliceLayout(1, LAYOUT))[:, None].to(gl.float32, bitcast=True)
    inverses = _scales_buffer(workspace, sync_step, P) + arange_2d(BB, 0, LAYOUT)
    DUPLICATES: gl.constexpr = LAYOUT.threads_per_warp[1] - 1  # the threads that share a row hold the same exponent
    store_relaxed(inverses + (own_tile(P) + 1) * BB, with_phase(largest, sync_step), 1, 1, DUPLICATES)
    senders = gl.minimum(arange_2d(P.config.polled_tiles, 1, LAYOUT), P.shape.tiles - 1)
    everyone = await_sum(inverses + (senders + 1) * BB, 1, 1, 1, sync_step, P)  # a sum of one term is the word itself
    scale, inverse = scales(gl.max(exponent(everyone), 1))
    gl.store(inverses, inverse[:, None], own_tile(P) == 0)
    return gl.convert_layout(scale, gl.SliceLayout(1, tile_layout(P)))[:, None]


@gluon_jit
def _reduce_scatter(parts, workspace, sync_step, P: gl.constexpr):
    """Part n is for the member n places on. The buffer is [receiver, n - 1, BB * BH].

    The group's barrier keeps one step from overtaking another, so one buffer is enough, and its phase flips each step.
    """
    TEAM: gl.constexpr = P.shape.team
    SIZE: gl.constexpr = P.shape.BB * P.shape.BH
    RUN: gl.constexpr = min(4, P.config.run)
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
    """The rows are the team's units of the operand, and the columns come from this member's share of the gates."""
    BK: gl.constexpr = P.config.BK
    LAYOUT: gl.constexpr = weight_load_layout(P.slices.weight_rows, matrix.dtype.element_ty, P)
    k = own_tile(P) % P.shape.team * P.slices.K_padded + n * BK + arange_2d(BK, 0, LAYOUT)
    rows = arange_2d(P.slices.weight_rows, 1, LAYOUT)
    units = _team_mate(rows // P.shape.BH, P) * P.shape.BH + rows % P.shape.BH
    return gl.permute(load_weights_at(matrix, k // P.slices.N_aligned, k % P.slices.N_aligned, units, P), (1, 0))


@gluon_jit
def _shared_rows(workspace, sync_step, P: gl.constexpr):
    """This step's [BB, shared_width], for one product within this head."""
    return workspace.shared_rows + buffer_index(sync_step, P) * (P.shape.BB * P.config.shared_width)


@gluon_jit
def _scales_buffer(workspace, sync_step, P: gl.constexpr):
    """This step's [1 + tiles, BB]: the inverses of the scales, and then each program's largest exponents."""
    return workspace.scales + buffer_index(sync_step, P) * ((1 + P.shape.tiles) * P.shape.BB)
