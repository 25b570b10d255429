"""Multiplies a program's weights by a few batch rows on the tensor cores.

Both operands have 16 bits. fp16 has TF32's 10-bit mantissa, so TF32 operands become fp16 too, and take half the room.
To make up for the range that fp16 lacks, they are scaled by a power of two: one for the program's weights, and one for
each batch row at each step. A number that is at least 2^-28 of the largest in its group is then exact. Sums are fp32.

In strict fp32, each scaled number is two fp16 pieces: its rounded value, and 2^11 times what the rounding left out.
Three products of the pieces then give fp32's accuracy.

Up to 8 batch rows, each warp multiplies by itself (mma). With more, four warps work together (wgmma), which is no
slower for 16 rows than for 8, and reads the batch rows only once.
"""

from __future__ import annotations

from ..._compat.triton import (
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
from .scaling import exponent, scales


@gluon_jit
def weight_scales(matrix, P: gl.constexpr):
    """The power of two that this program's weights are scaled by, and its inverse."""
    if P.config.scales:
        WIDTH: gl.constexpr = 2048 * P.shape.warps // P.slices.weight_rows  # 64 registers
        LAYOUT: gl.constexpr = weight_load_layout(WIDTH, gl.float32, P)
        rows, columns = arange_2d(P.slices.weight_rows, 0, LAYOUT), arange_2d(WIDTH, 1, LAYOUT)
        exponents = 0 * rows + 0 * columns
        for start in range(0, P.product.K, WIDTH):
            exponents = gl.maximum(exponents, exponent(gather_weights(matrix, rows, start + columns, P)))
        return scales(gl.max(gl.max(exponents, 1), 0))
    else:
        return 1.0, 1.0


@gluon_jit
def to_pieces(x, scale, P: gl.constexpr):
    """The one or two 16-bit tensors that stand for x."""
    if not P.config.scales:
        return (x,)
    elif P.config.pieces == 1:
        return ((x * scale).to(gl.float16),)
    else:
        high = (x * scale).to(gl.float16)
        return high, ((x * scale - high.to(gl.float32)) * 2048.0).to(gl.float16)


@gluon_jit
def place_weights(piece, IN_REGISTERS: gl.constexpr, P: gl.constexpr):
    """Puts a piece of a slice of the weights where it stays: in registers, or else in shared memory."""
    if IN_REGISTERS:
        kept = gl.convert_layout(piece, operand_layout(0, P))
    else:
        kept = _shared(piece.shape[0], piece.shape[1], piece.dtype, P)
        kept.store(piece)
    tl.debug_barrier()  # without it, the compiler puts barriers for the conversion's scratch memory into the loop
    return kept


@gluon_jit
def new_operand(WIDTH: gl.constexpr, weights, weight_scale, P: gl.constexpr):
    """The shared memory that holds the batch rows for the tensor cores, and the two factors that undo the scaling.

    It is a plain tuple, because Triton 3.6 forgets the field names of a tuple that is nested in another.
    """
    row_scales = gl.allocate_shared_memory(gl.float32, [P.shape.BB], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    dtype: gl.constexpr = weights[0][0].dtype
    LAYOUT: gl.constexpr = shared_layout([P.shape.BB, WIDTH], dtype, P)
    buffers = [
        gl.allocate_shared_memory(dtype, [1, P.shape.BB, WIDTH], LAYOUT) for _ in weights[0]
    ]  # see `opaque_zero`
    return buffers, row_scales, weight_scale


@gluon_jit
def store_operand(operand, rows, P: gl.constexpr):
    """Fills the operand's first columns."""
    buffers, row_scales, _ = operand
    if P.config.scales:
        scale, inverse = scales(gl.max(exponent(rows), 1))
        row_scales.store(inverse)
        pieces = to_pieces(rows, gl.expand_dims(scale, 1), P)
    else:
        pieces = (rows.to(buffers[0].dtype),)
    for n in gl.static_range(P.config.pieces):
        buffers[n].index(0).slice(0, rows.shape[1], 1).store(pieces[n])
    if P.config.uses_wgmma:
        fence_async_shared()  # the threads' stores come before the tensor cores' reads


@gluon_jit
def mma(weights, operand, FIRST: gl.constexpr, LAST: gl.constexpr, P: gl.constexpr):
    """Multiplies slices FIRST to LAST of the weights, side by side, by the operand's first columns."""
    buffers, row_scales, weight_scale = operand
    zero = gl.zeros((gl.constexpr(weights[FIRST][0].shape[0]), P.shape.BB), gl.float32, product_layout(P))
    if P.config.pieces == 2:
        product = _mma_two_pieces(weights, [buffer.index(0) for buffer in buffers], zero, FIRST, LAST, P)
    else:
        buffer = buffers[0].index(opaque_zero() if P.config.hides_descriptors else 0)
        product = _mma_one_piece(weights, buffer, zero, FIRST, LAST, P)
    if P.config.scales:
        product = product * weight_scale * gl.expand_dims(row_scales.load(gl.SliceLayout(0, product_layout(P))), 0)
    return product


@gluon_jit
def _mma_one_piece(weights, buffer, zero, FIRST: gl.constexpr, LAST: gl.constexpr, P: gl.constexpr):
    sums = (zero,)
    if not P.config.uses_wgmma:  # each mma would wait for the one before, so up to four accumulators alternate
        for _ in gl.static_range(1, min(4, LAST - FIRST)):
            sums += (zero,)
    for i in gl.static_range(FIRST, LAST):
        rows = buffer.slice(_columns_before(weights.type, FIRST, i), weights[i][0].shape[1], 1).permute((1, 0))
        if P.config.uses_wgmma:
            total = warpgroup_mma(weights[i][0], rows, sums[0], use_acc=i > FIRST, is_async=True)
        else:
            total = mma_v2(_in_registers(weights[i][0], i, P), rows.load(operand_layout(1, P)), sums[0])
        latest = (total,)
        sums = sums[1:] + latest
    product = warpgroup_mma_wait(0, deps=[sums[0]]) if P.config.uses_wgmma else sums[0]
    for i in gl.static_range(1, len(sums)):
        product += sums[i]
    return product


@gluon_jit
def _mma_two_pieces(weights, buffers, zero, FIRST: gl.constexpr, LAST: gl.constexpr, P: gl.constexpr):
    """The tensor cores round their sums towards zero. Over 256 columns, that bias is three times fp32's own error.

    So the product of the high pieces starts from zero in each slice, and ordinary additions join the slices.
    """
    large, small, other_small = zero, zero, zero
    for i in gl.static_range(FIRST, LAST):
        high, low = [
            buffer.slice(_columns_before(weights.type, FIRST, i), weights[i][0].shape[1], 1)
            .permute((1, 0))
            .load(operand_layout(1, P))
            for buffer in buffers
        ]
        high_weights = _in_registers(weights[i][0], i, P)
        large += mma_v2(high_weights, high, zero)
        small = mma_v2(high_weights, low, small)
        other_small = mma_v2(_in_registers(weights[i][1], i, P), high, other_small)
    # The low piece of an infinity is NaN.
    return gl.where(exponent(large) == 0x7F800000, large, large + (small + other_small) * (1 / 2048))


@gluon_jit
def opaque_zero():
    """A zero that the compiler must take to change at every step.

    As the index of a buffer, it keeps ptxas 13 from computing wgmma's descriptors for all slices before the loop over
    time, and spilling registers to hold them. At H 1024 and 16 batch rows, that made a forward step 5.7 µs, not 3.5.
    """
    PTX: gl.constexpr = "{ .reg .b32 t; mov.u32 t, %tid.z; shfl.sync.idx.b32 $0, t, 0, 31, -1; }"
    return gl.inline_asm_elementwise(PTX, "=r", [], gl.int32, False, 1)


@gluon_jit
def _in_registers(piece, SLICE: gl.constexpr, P: gl.constexpr):
    if P.slices.starts[SLICE] < P.slices.in_registers:
        return piece
    else:
        return piece.load(operand_layout(0, P))


@constexpr_function
def _columns_before(slices_type, first, index):
    return sum(int(pieces.types[0].shape[1]) for pieces in slices_type.types[first:index])


@gluon_jit
def _shared(ROWS: gl.constexpr, COLUMNS: gl.constexpr, dtype: gl.constexpr, P: gl.constexpr):
    return gl.allocate_shared_memory(dtype, [ROWS, COLUMNS], shared_layout([ROWS, COLUMNS], dtype, P))
