"""Computes `wx = x W` inside the forward loop, so that the gates do not travel to memory and back.

A program keeps the rows of W for its own units in shared memory. It multiplies them by its group's x of the next step,
while this step's h is on its way between the programs. Both factors are cut into slices along the input's features.

Unlike h, x can have features of any scale. So TF32 is not held as scaled fp16 here, and takes four bytes a number.
"""

from __future__ import annotations

import math

from ..._compat.triton import (
    constexpr_function,
    fence_async_shared,
    gl,
    gluon_jit,
    tl,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from ...device.matmul import gather_weights, round_to_tf32
from ...device.tile import first_row_at
from .layouts import arange_2d, blocked, forward_rows
from .matmul import to_gates
from .mma import opaque_zero


@gluon_jit
def load_input_weights(workspace, P: gl.constexpr):
    """For each slice, the shared memory that holds its weights, and that which will hold its part of x."""
    dtype: gl.constexpr = workspace.feed_weights.dtype.element_ty
    slices = ()
    for i in gl.static_range(len(P.slices.widths)):
        rows = forward_rows(arange_2d(P.slices.weight_rows, 0, _load_layout(i, dtype, P)), P)
        block = gather_weights(workspace.feed_weights, rows, _features(i, dtype, P), P)
        weights = _shared(P.slices.weight_rows, P.slices.widths[i], dtype)
        weights.index(0).store(round_to_tf32(block, P))
        slices += ((weights, _shared(P.shape.BB, P.slices.widths[i], dtype)),)
    return slices


@gluon_jit
def first_projection(slices, workspace, t, t_next, tile, P: gl.constexpr):
    """It leaves the second step's x in place."""
    x, next_x = _load_x(workspace, t, tile, P), _load_x(workspace, t_next, tile, P)
    _place_x(slices, x, P)
    fence_async_shared()  # the threads' stores come before the tensor cores' reads
    return finish_projection(slices, (_start(slices, P), next_x), workspace, t, tile, P)


@gluon_jit
def start_projection(slices, workspace, t_after_next, tile, P: gl.constexpr):
    """Starts to multiply the next step's x, which is in place, and to load the one after it."""
    x = _load_x(workspace, t_after_next, tile, P)
    return _start(slices, P), x


@gluon_jit
def finish_projection(slices, pending, workspace, t_next, tile, P: gl.constexpr):
    gates = _finish(slices, pending[0], P)
    _place_x(slices, pending[1], P)
    if not P.config.uses_wgmma:  # otherwise, the fence of the next recurrent product serves both
        fence_async_shared()
    return gates


@gluon_jit
def _load_x(workspace, t, tile, P: gl.constexpr):
    """The slices of the group's x at time t."""
    dtype: gl.constexpr = workspace.feed_rows.dtype.element_ty
    I: gl.constexpr = P.product.K
    first, x = first_row_at(workspace.feed_rows, t, tile, I), ()
    for i in gl.static_range(len(P.slices.widths)):
        rows, features = arange_2d(P.shape.BB, 0, _load_layout(i, dtype, P)), _features(i, dtype, P)
        x += (gl.load(first + (rows * I + features), (rows < _rows_left(tile, P)) & (features < I), 0.0),)
    return x


@gluon_jit
def _place_x(slices, x, P: gl.constexpr):
    """Puts x where the next projection reads it."""
    tl.debug_barrier()  # every warp has finished the projection before
    for i in gl.static_range(len(slices)):
        slices[i][1].index(0).store(round_to_tf32(x[i], P))


@gluon_jit
def _start(slices, P: gl.constexpr):
    total = gl.zeros((P.slices.weight_rows, P.shape.BB), gl.float32, _product_layout(slices[0][0].dtype, P))
    zero = opaque_zero()
    for i in gl.static_range(len(slices)):
        weights, x = slices[i][0].index(zero), slices[i][1].index(zero).permute((1, 0))
        total = warpgroup_mma(weights, x, total, use_acc=i > 0, is_async=True)
    return total


@gluon_jit
def _finish(slices, pending, P: gl.constexpr):
    """Returns a tile for each gate, in the dtype that a GEMM would give."""
    return to_gates(warpgroup_mma_wait(0, deps=[pending]).to(slices[0][0].dtype), P)


@gluon_jit
def _rows_left(tile, P: gl.constexpr):
    return gl.minimum((tile.B - tile.first_row).to(gl.int32), P.shape.BB)


@gluon_jit
def _features(SLICE: gl.constexpr, dtype: gl.constexpr, P: gl.constexpr):
    return P.slices.starts[SLICE] + arange_2d(P.slices.widths[SLICE], 1, _load_layout(SLICE, dtype, P))


@gluon_jit
def _shared(ROWS: gl.constexpr, COLUMNS: gl.constexpr, dtype: gl.constexpr):
    """It has a leading axis for the sake of `opaque_zero`."""
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, COLUMNS], dtype)
    return gl.allocate_shared_memory(dtype, [1, ROWS, COLUMNS], LAYOUT)


@constexpr_function
def _load_layout(index, dtype, P):
    """A thread loads up to 16 bytes at once, as far as the rows are aligned, and as leaves work for all threads."""
    columns, warps = P.slices.widths[index], int(P.shape.warps)
    share = max(1, int(P.shape.BB) * columns // (32 * warps))
    run = math.gcd(int(P.product.K), 128 // dtype.primitive_bitwidth, share)
    return blocked(columns // run, warps, 1, run)


@constexpr_function
def _product_layout(dtype, P):
    shape = [16, int(P.shape.BB), 256 // dtype.primitive_bitwidth]
    return gl.NVMMADistributedLayout([3, 0], [int(P.shape.warps), 1], shape)
