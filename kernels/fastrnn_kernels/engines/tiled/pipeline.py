"""Multiplies a group's operand by a program's weights, slice by slice.

Asynchronous copies bring the operand from the L2 cache into a ring of buffers, `ahead` slices before the tensor cores
need them. The first `resident` slices of the weights stay in shared memory. The others come the same way, from a packed
copy in `workspace.weights`.

Both factors have 16 bits. In TF32 they are scaled fp16, as in engines/gluon/mma.py. Only x and its weights,
where the loop projects x, keep their 32 bits.
"""

from __future__ import annotations

from ..._compat.triton import (
    async_load,
    commit_loads,
    fence_async_shared,
    gl,
    gluon_jit,
    mma_v2,
    tl,
    wait_for_loads,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from ...device.matmul import round_to_tf32
from ..gluon.layouts import arange_2d
from ..gluon.mma import opaque_zero
from ..gluon.scaling import exponent, scales
from .layouts import copy_layout, factor_layout, product_layout, shared_layout, to_product_order


@gluon_jit
def keep_weights(load_slice: gl.constexpr, matrix, workspace, P: gl.constexpr):
    """`load_slice(matrix, n, P)` gives [parts * BH, BK]. Returns the shared memory, and the inverse of the scale."""
    dtype: gl.constexpr = gl.float16 if P.config.scales else matrix.dtype.element_ty
    scale, inverse = _weight_scales(load_slice, matrix, P)
    weights = gl.allocate_shared_memory(
        dtype, [P.slices.weight_buffers, P.slices.weight_rows, P.config.BK], shared_layout(P)
    )
    for n in range(P.slices.count):
        block = load_slice(matrix, n, P)
        block = to_product_order((block * scale).to(dtype) if P.config.scales else block, P)
        weights.index(gl.minimum(n, P.slices.resident)).store(block)
        if P.slices.resident < P.slices.count:  # noqa: SIM102 (only this condition is known at compile time)
            if n >= P.slices.resident:
                gl.store(_packed(workspace, n, P), weights.index(P.slices.resident).load(copy_layout(P)))
    tl.debug_barrier()
    return weights, inverse


@gluon_jit
def start_multiplying(weights, workspace, P: gl.constexpr):
    """Starts the copies that need not wait for the operand."""
    zero = opaque_zero()
    for n in gl.static_range(P.slices.resident, min(P.slices.resident + P.slices.ahead, P.slices.count)):
        _load_weights(weights, n, zero, workspace, P)


@gluon_jit
def multiply(weights, operand, ROW_WIDTH: gl.constexpr, height, width, workspace, P: gl.constexpr):
    """The operand counts as zero outside its `height` and `width`."""
    BK: gl.constexpr = P.config.BK
    ring = gl.allocate_shared_memory(weights.dtype, [P.slices.operand_buffers, P.shape.BB, BK], shared_layout(P))
    rows, columns = arange_2d(P.shape.BB, 0, copy_layout(P)), arange_2d(BK, 1, copy_layout(P))
    source = operand + (rows * ROW_WIDTH + columns), rows < height, columns, width
    for n in gl.static_range(P.slices.ahead):
        _load_operand(ring, n, source, P)
        commit_loads()
    product = gl.zeros((P.shape.BB, P.slices.weight_rows), gl.float32, product_layout(P))
    if P.slices.unrolls:
        zero = opaque_zero()
        for n in gl.static_range(P.slices.count):
            product = _multiply_slice(n, zero, product, ring, source, weights, workspace, P)
    else:
        for n in range(P.slices.count):
            product = _multiply_slice(n, 0, product, ring, source, weights, workspace, P)
    if P.config.uses_wgmma:
        product = warpgroup_mma_wait(0, deps=[product])
        # The compiler reuses the ring's memory from here on, and a slower warp's wgmma may still be reading it.
        tl.debug_barrier()
    return product


@gluon_jit
def _multiply_slice(n, zero, product, ring, source, weights, workspace, P: gl.constexpr):
    """`zero` keeps an unrolled loop's addresses from being computed once for all steps, and spilled."""
    AHEAD: gl.constexpr = P.slices.ahead
    wait_for_loads(AHEAD - 1)
    tl.debug_barrier()  # every thread's copies have arrived
    left, right = (
        ring.index(n % P.slices.operand_buffers + zero),
        weights.index(_weight_buffer(n, P) + zero).permute((1, 0)),
    )
    if P.config.factor_bits == 32:  # the tensor cores would truncate, so the operand is rounded in registers
        fence_async_shared()
        left = round_to_tf32(left.load(factor_layout(0, P)), P)
        product = warpgroup_mma_wait(0, deps=[warpgroup_mma(left, right, product, is_async=True)])
    elif P.config.uses_wgmma:
        fence_async_shared()  # the threads' copies come before the tensor cores' reads
        product = warpgroup_mma_wait(1, deps=[warpgroup_mma(left, right, product, is_async=True)])
    else:
        product = mma_v2(left.load(factor_layout(0, P)), right.load(factor_layout(1, P)), product)
    if AHEAD < P.slices.count:
        tl.debug_barrier()  # every warp has finished with the slice before this one
        if n + AHEAD < P.slices.count:
            _load_operand(ring, n + AHEAD, source, P)
            if P.slices.resident + AHEAD < P.slices.count:  # noqa: SIM102
                if n >= P.slices.resident:
                    _load_weights(weights, n + AHEAD, zero, workspace, P)
    commit_loads()
    return product


@gluon_jit
def _load_operand(ring, n, source, P: gl.constexpr):
    pointers, row_mask, columns, width = source
    buffer, start = ring.index(n % P.slices.operand_buffers), n * P.config.BK
    async_load(buffer, pointers + start, row_mask & (columns < width - start), cache_modifier=P.config.cache_modifier)


@gluon_jit
def _load_weights(weights, n, zero, workspace, P: gl.constexpr):
    async_load(weights.index(_weight_buffer(n, P) + zero), _packed(workspace, n + zero, P), cache_modifier=".cg")


@gluon_jit
def _weight_buffer(n, P: gl.constexpr):
    RESIDENT: gl.constexpr = P.slices.resident
    if RESIDENT == P.slices.count:
        return n
    else:
        return gl.minimum(n, RESIDENT) + gl.maximum(n - RESIDENT, 0) % (P.slices.weight_buffers - RESIDENT)


@gluon_jit
def _packed(workspace, n, P: gl.constexpr):
    """Programs that own the same units write the same values here, and each reads only what it has itself written."""
    ROWS: gl.constexpr = P.slices.weight_rows
    BK: gl.constexpr = P.config.BK
    copy = workspace.weights + (gl.program_id(0) * P.shape.products + P.product.index) * P.config.packed_size
    offsets = arange_2d(ROWS, 0, copy_layout(P)) * BK + arange_2d(BK, 1, copy_layout(P))
    return copy + (n - P.slices.resident) * ROWS * BK + offsets


@gluon_jit
def _weight_scales(load_slice: gl.constexpr, matrix, P: gl.constexpr):
    if P.config.scales:
        exponents = exponent(load_slice(matrix, 0, P))
        for n in range(1, P.slices.count):
            exponents = gl.maximum(exponents, exponent(load_slice(matrix, n, P)))
        return scales(gl.max(gl.max(exponents, 1), 0))
    else:
        return 1.0, 1.0
