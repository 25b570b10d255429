"""How one layer feeds the next within a launch, when a stack of layers runs as a wavefront (see wavefront.py).

The grid's third axis selects the layer, counted in the order in which the pass goes through them. The steps are taken
in *chunks*. Each program reports when it has finished a chunk. Before the next layer's programs start that chunk, they
wait for those reports, and do cuBLAS's work for their own tiles: forward `wx = y W`, and backward `dy = d_wx W`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._compat.triton import async_load, commit_loads, constexpr_function, gl, gluon_jit, mma_v2, tl, wait_for_loads
from ...device.matmul import round_to_tf32
from ...device.scaling import exponent
from .layouts import arange_2d, blocked, shared_layout
from .mma import opaque_zero


class ChunkRows(NamedTuple):
    first_row: Any  # among a sequence's T * B rows
    steps: Any
    B: Any
    rows_left: Any  # how many batch rows there are from this group's first on
    # Each index adds it, or the compiler would keep the indices in registers during the steps. It is a known multiple
    # of 64, so that the copies stay aligned.
    zero: Any


@gluon_jit
def report(steps_done, T, workspace, S: gl.constexpr):
    """Called after each step's stores."""
    is_last_layer = gl.program_id(2) == S.config.layers - 1
    if ((steps_done & (_chunk_steps(T, S) - 1) == 0) | (steps_done == T)) & ~is_last_layer:
        tl.debug_barrier()  # orders every thread's stores before the one thread's release
        own = _reports(gl.program_id(2), workspace, S) + gl.program_id(0)
        tl.atomic_xchg(own, steps_done, sem="release", scope="gpu")


@gluon_jit
def feed(step, T, target, tile, workspace, S: gl.constexpr):
    """Called before a step's values are loaded from `target`. At the start of a chunk, it fills that chunk."""
    if (step & (_chunk_steps(T, S) - 1) == 0) & (step < T) & (gl.program_id(2) > 0):
        steps = gl.minimum(_chunk_steps(T, S), T - step)
        _await_reports(step + steps, workspace, S)
        first = T - step - steps if S.config.feed.is_backward else step
        first_row, rows_left = tl.cast(first, gl.int64) * tile.B + tile.first_row, tile.B - tile.first_row
        chunk = ChunkRows(first_row, steps, tile.B, rows_left.to(gl.int32), opaque_zero() * 64)
        _store(_multiply(chunk, workspace, S), target, chunk, S)
        tl.debug_barrier()  # each thread loads what other threads stored


@gluon_jit
def _chunk_steps(T, S: gl.constexpr):
    """A power of two near the best length, given that a chunk costs four steps' time and each layer lags by a chunk."""
    # The best length is sqrt(4 T / (layers - 1)). A factor of sqrt(2) makes rounding down give the nearest power.
    best = exponent(tl.sqrt(8.0 * T / (S.config.layers - 1))).to(gl.float32, bitcast=True).to(gl.int32)
    return gl.minimum(gl.maximum(best, 4), S.config.feed.rows // S.shape.BB)


@gluon_jit
def _reports(layer, workspace, S: gl.constexpr):
    """How many steps each program of this group has finished in that layer."""
    return workspace.reports + (layer * gl.num_programs(1) + gl.program_id(1)) * S.shape.programs


@gluon_jit
def _await_reports(steps, workspace, S: gl.constexpr):
    """Each thread waits for one program. A wait traps after `max_spins` polls."""
    gl.static_assert(S.shape.programs <= 32 * S.shape.warps)
    programs = gl.minimum(
        arange_2d(32 * S.shape.warps, 1, blocked(1024, S.shape.warps, S.shape.warps)), S.shape.programs - 1
    )
    pointers = _reports(gl.program_id(2) - 1, workspace, S) + programs
    gl.inline_asm_elementwise(_await_ptx(S), "=&r,l,r", [pointers, 0 * programs + steps], gl.int32, False, 1)
    tl.debug_barrier()


@gluon_jit
def _multiply(chunk, workspace, S: gl.constexpr):
    """Multiplies the chunk's rows by this tile's weights. Both come slice by slice, through rings of buffers."""
    dtype: gl.constexpr = workspace.feed_rows.dtype.element_ty
    ROWS: gl.constexpr = S.config.feed.rows
    COLUMNS: gl.constexpr = S.config.feed.columns
    BK: gl.constexpr = S.config.feed.BK
    RING: gl.constexpr = S.config.feed.buffers
    rows = gl.allocate_shared_memory(dtype, [RING, ROWS, BK], shared_layout([ROWS, BK], dtype, S))
    if S.config.feed.is_backward:
        weights = gl.allocate_shared_memory(dtype, [RING, BK, COLUMNS], shared_layout([BK, COLUMNS], dtype, S))
    else:
        weights = gl.allocate_shared_memory(dtype, [RING, COLUMNS, BK], shared_layout([COLUMNS, BK], dtype, S))
    for n in gl.static_range(RING - 1):
        _load_slice(n, rows, weights, chunk, workspace, S)
    product = gl.zeros((ROWS, COLUMNS), gl.float32, _product_layout(S))
    for n in range(S.config.feed.slices):
        wait_for_loads(RING - 2)
        tl.debug_barrier()  # every thread's copies have arrived, and every warp has finished the slice before
        _load_slice(n + RING - 1, rows, weights, chunk, workspace, S)
        right = weights.index(n % RING) if S.config.feed.is_backward else weights.index(n % RING).permute((1, 0))
        left, right = rows.index(n % RING).load(_factor_layout(0, dtype, S)), right.load(_factor_layout(1, dtype, S))
        product = mma_v2(round_to_tf32(left, S), round_to_tf32(right, S), product)
    wait_for_loads(0)
    return product


@gluon_jit
def _load_slice(n, rows, weights, chunk, workspace, S: gl.constexpr):
    """Whatever does not exist arrives as zeros."""
    K: gl.constexpr = S.config.feed.K
    BK: gl.constexpr = S.config.feed.BK
    LAYOUT: gl.constexpr = _copy_layout(BK, rows.dtype, S)
    offsets, exists = _rows_of(chunk, LAYOUT, S)
    buffer, k = n % S.config.feed.buffers + chunk.zero, n * BK + chunk.zero + arange_2d(BK, 1, LAYOUT)
    async_load(rows.index(buffer), workspace.feed_rows + offsets * K + k, exists & (k < K), cache_modifier=".cg")
    if S.config.feed.is_backward:
        ACROSS: gl.constexpr = _copy_layout(S.config.feed.columns, rows.dtype, S)
        k = n * BK + chunk.zero + arange_2d(BK, 0, ACROSS)
        columns, exists = _columns_of(chunk, 1, ACROSS, S)
        pointers = workspace.feed_weights + (k * S.config.feed.N + columns)
    else:
        columns, exists = _columns_of(chunk, 0, LAYOUT, S)
        pointers = workspace.feed_weights + (columns * K + k)
    async_load(weights.index(buffer), pointers, exists & (k < K), cache_modifier=".cg")
    commit_loads()


@gluon_jit
def _store(product, target, chunk, S: gl.constexpr):
    rows, row_exists = _rows_of(chunk, _product_layout(S), S)
    columns, exists = _columns_of(chunk, 1, _product_layout(S), S)
    pointers = target + rows * (S.config.feed.G * S.config.feed.N) + columns
    gl.store(pointers, product.to(target.dtype.element_ty), row_exists & exists)


@gluon_jit
def _rows_of(chunk, LAYOUT: gl.constexpr, S: gl.constexpr):
    """Where the chunk's rows lie among a sequence's T * B rows, and which of them exist."""
    rows = chunk.zero + arange_2d(S.config.feed.rows, 0, LAYOUT)
    step, row = rows // S.shape.BB, rows % S.shape.BB
    return chunk.first_row + (step * chunk.B + row), (step < chunk.steps) & (row < chunk.rows_left)


@gluon_jit
def _columns_of(chunk, DIM: gl.constexpr, LAYOUT: gl.constexpr, S: gl.constexpr):
    """Where the product's columns lie in a row of the target, and which of them exist."""
    n = chunk.zero + arange_2d(S.config.feed.columns, DIM, LAYOUT)
    gate, unit = n // S.shape.BH, gl.program_id(0) * S.shape.BH + n % S.shape.BH
    return gate * S.config.feed.N + unit, (gate < S.config.feed.G) & (unit < S.config.feed.N)


@constexpr_function
def _product_layout(S):
    tall = int(S.config.feed.rows) // 16
    return gl.NVMMADistributedLayout([2, 0], [tall, int(S.shape.warps) // tall], [16, 8])


@constexpr_function
def _factor_layout(side, dtype, S):
    return gl.DotOperandLayout(side, _product_layout(S), 32 // dtype.primitive_bitwidth)


@constexpr_function
def _copy_layout(columns, dtype, S):
    run = 128 // dtype.primitive_bitwidth
    return blocked(columns // run, int(S.shape.warps), 1, run)


@constexpr_function
def _await_ptx(S):
    return (
        "{ .reg .pred p; .reg .b32 n; mov.b32 n, 0;\n"
        f"AGAIN: add.u32 n, n, 1; setp.gt.u32 p, n, {int(S.config.max_spins)}; @p trap;\n"
        "ld.acquire.gpu.global.b32 $0, [$1]; setp.lt.s32 p, $0, $2; vote.sync.any.pred p, p, -1; @p bra.uni AGAIN; }"
    )
