"""Multiplies a program's weights by a few batch rows on the tensor cores.

Both operands have 16 bits. fp16 has TF32's 10-bit mantissa, so TF32 operands become fp16 too, and take half the room.
To make up for the range that fp16 lacks, they are scaled by a power of two: one for the program's weights, and one for
each batch row at each step. A number that is at least 2^-28 of the largest in its group is then exact. Sums are fp32.

Up to 8 batch rows, each warp multiplies by itself (mma). With more, four warps work together (wgmma), which is no
slower for 16 rows than for 8, and reads the batch rows only once.
"""

from __future__ import annotations

from ..._compat import (
    constexpr_function,
    fence_async_shared,
    gl,
    gluon_jit,
    mma_v2,
    tl,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from ...device.matmul import gather_weights
from .layouts import arange_2d, operand_layout, product_layout, shared_layout, weight_load_layout


@gluon_jit
def weight_scales(matrix, P: gl.constexpr):
    """The power of two that this program's weights are scaled by, and its inverse."""
    if P.shape.precision == "tf32":
        WIDTH: gl.constexpr = 2048 * P.shape.warps // P.slices.weight_rows  # 64 registers
        LAYOUT: gl.constexpr = weight_load_layout(WIDTH, gl.float32, P)
        rows, columns = arange_2d(P.slices.weight_rows, 0, LAYOUT), arange_2d(WIDTH, 1, LAYOUT)
        exponents = 0 * rows + 0 * columns
        for start in range(0, P.product.K, WIDTH):
            exponents = gl.maximum(exponents, _exponent(gather_weights(matrix, rows, start + columns, P)))
        return _scales(gl.max(gl.max(exponents, 1), 0))
    else:
        return 1.0, 1.0


@gluon_jit
def to_mma_dtype(x, scale, P: gl.constexpr):
    if P.shape.precision == "tf32":
        x = (x * scale).to(gl.float16)
    return x


@gluon_jit
def place_weights(part, IN_REGISTERS: gl.constexpr, P: gl.constexpr):
    """Puts a slice of the weights where it stays: in registers, or else in shared memory."""
    if IN_REGISTERS:
        kept = gl.convert_layout(part, operand_layout(0, P))
    else:
        kept = _shared(part.shape[0], part.shape[1], part.dtype, P)
        kept.store(part)
    tl.debug_barrier()  # without it, the compiler puts barriers for the conversion's scratch memory into the loop
    return kept


@gluon_jit
def new_operand(WIDTH: gl.constexpr, weights, weight_scale, P: gl.constexpr):
    """The shared memory that holds the batch rows for the tensor cores, and the two factors that undo the scaling.

    It is a plain tuple, because Triton 3.6 forgets the field names of a tuple that is nested in another.
    """
    row_scales = gl.allocate_shared_memory(gl.float32, [P.shape.BB], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return _shared(P.shape.BB, WIDTH, weights[0].dtype, P), row_scales, weight_scale


@gluon_jit
def store_operand(operand, rows, P: gl.constexpr):
    """Fills the operand's first columns."""
    shared_rows, row_scales, _ = operand
    if P.shape.precision == "tf32":
        scale, inverse = _scales(gl.max(_exponent(rows), 1))
        row_scales.store(inverse)
        rows = to_mma_dtype(rows, gl.expand_dims(scale, 1), P)
    shared_rows.slice(0, rows.shape[1], 1).store(rows.to(shared_rows.dtype))
    if P.config.uses_wgmma:
        fence_async_shared()  # the threads' stores come before the tensor cores' reads


@gluon_jit
def mma(weights, operand, FIRST: gl.constexpr, LAST: gl.constexpr, P: gl.constexpr):
    """Multiplies slices FIRST to LAST of the weights, side by side, by the operand's first columns."""
    shared_rows, row_scales, weight_scale = operand
    zero = gl.zeros((gl.constexpr(weights[FIRST].shape[0]), P.shape.BB), gl.float32, product_layout(P))
    sums = (zero,)
    if not P.config.uses_wgmma:  # each mma would wait for the one before, so up to four accumulators alternate
        for _ in gl.static_range(1, min(4, LAST - FIRST)):
            sums += (zero,)
    for i in gl.static_range(FIRST, LAST):
        rows = shared_rows.slice(_columns_before(weights.type, FIRST, i), weights[i].shape[1], 1).permute((1, 0))
        if P.config.uses_wgmma:
            total = warpgroup_mma(weights[i], rows, sums[0], use_acc=i > FIRST, is_async=True)
        elif P.slices.starts[i] < P.slices.in_registers:
            total = mma_v2(weights[i], rows.load(operand_layout(1, P)), sums[0])
        else:
            total = mma_v2(weights[i].load(operand_layout(0, P)), rows.load(operand_layout(1, P)), sums[0])
        latest = (total,)
        sums = sums[1:] + latest
    product = warpgroup_mma_wait(0, deps=[sums[0]]) if P.config.uses_wgmma else sums[0]
    for i in gl.static_range(1, len(sums)):
        product += sums[i]
    if P.shape.precision == "tf32":
        product = product * weight_scale * gl.expand_dims(row_scales.load(gl.SliceLayout(0, product_layout(P))), 0)
    return product


@constexpr_function
def _columns_before(slices_type, first, index):
    return sum(int(each.shape[1]) for each in slices_type.types[first:index])


@gluon_jit
def _shared(ROWS: gl.constexpr, COLUMNS: gl.constexpr, dtype: gl.constexpr, P: gl.constexpr):
    return gl.allocate_shared_memory(dtype, [ROWS, COLUMNS], shared_layout([ROWS, COLUMNS], dtype, P))


@gluon_jit
def _exponent(x):
    """An fp32 number's exponent bits, left in their place."""
    return x.to(gl.int32, bitcast=True) & 0x7F800000


@gluon_jit
def _scales(exponent):
    """The power of two that brings a number with these exponent bits to between 2^14 and 2^15, and its inverse."""
    inverse = gl.maximum(exponent - (14 << 23), 1 << 23)
    return ((254 << 23) - inverse).to(gl.float32, bitcast=True), inverse.to(gl.float32, bitcast=True)
