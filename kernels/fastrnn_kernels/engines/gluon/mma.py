"""Multiplies a program's weights by a few batch rows on the tensor cores.

fp16 has TF32's 10-bit mantissa. So TF32 factors become fp16, and take half the room, unless the weights are so few that
one program's registers hold them as they are. To make up for the range that fp16 lacks, they are scaled by a power of
two: one for each output's weights, and one for each batch row at each step. A number that is at least 2^-28 of the
largest in its group is then exact. Sums are fp32.

In strict fp32, each scaled number is two fp16 pieces: its rounded value, and 2^11 times what the rounding left out.
Three products of the pieces then give fp32's accuracy.

Each warp can multiply by itself (mma), which takes 400 clocks for 64K weights and 8 batch rows. Four warps together
(wgmma) take 1100 for 16 rows and 1300 for 32, but read the batch rows only once.
"""

from __future__ import annotations

from ..._compat.triton import (
    constexpr_function,
    fence_async_shared,
    gl,
    gluon_jit,
    mma_v2,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from ...device.matmul import round_to_tf32
from ...device.scaling import exponent, scales
from .layouts import all_warps_layout, operand_layout, product_layout, shared_layout

TYPICAL_INVERSE = gl and gl.constexpr(2.0**-18)  # of a weight's scale (see `add_scaled`)


@gluon_jit
def to_pieces(x, scale, P: gl.constexpr):
    """The one or two tensors that stand for x."""
    if not P.config.scales:
        return (round_to_tf32(x, P),)
    elif P.config.pieces == 1:
        return ((x * scale).to(gl.float16),)
    else:
        high = (x * scale).to(gl.float16)
        return high, ((x * scale - high.to(gl.float32)) * 2048.0).to(gl.float16)


@gluon_jit
def new_scales(COUNT: gl.constexpr):
    return gl.allocate_shared_memory(gl.float32, [COUNT], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon_jit
def new_operand(WIDTH: gl.constexpr, weights, weight_inverses, P: gl.constexpr):
    """The shared memory that holds the batch rows for the tensor cores, and the two factors that undo the scaling.

    It is a plain tuple, because Triton 3.6 forgets the field names of a tuple that is nested in another.
    """
    dtype: gl.constexpr = weights[0][0].dtype
    LAYOUT: gl.constexpr = shared_layout([P.shape.BB, WIDTH], dtype, P)
    SHAPE: gl.constexpr = [1, P.shape.BB, WIDTH]  # see `opaque_zero`
    buffers = [gl.allocate_shared_memory(dtype, SHAPE, LAYOUT) for _ in weights[0]]
    return buffers, new_scales(P.shape.BB), weight_inverses


@gluon_jit
def store_operand(operand, rows, P: gl.constexpr):
    """Fills the operand's first columns."""
    buffers, row_inverses, _ = operand
    if P.config.scales:
        scale, inverse = scales(_largest_exponents(rows, P))
        row_inverses.store(inverse)
        pieces = to_pieces(rows, gl.expand_dims(scale, 1), P)
    else:
        pieces = (rows.to(buffers[0].dtype),)
    for n in gl.static_range(P.config.pieces):
        buffers[n].index(0).slice(0, rows.shape[1], 1).store(pieces[n])
    if P.config.uses_wgmma:
        fence_async_shared()  # the threads' stores come before the tensor cores' reads


@gluon_jit
def _largest_exponents(rows, P: gl.constexpr):
    """Of each row. Triton's own reduction across warps would take more barriers."""
    if P.config.tile_in_place:
        WARPS: gl.constexpr = P.shape.warps
        by_warp = gl.max(gl.reshape(exponent(rows), (P.shape.BB, WARPS, rows.shape[1] // WARPS)), 2)
        largest = gl.max(gl.convert_layout(by_warp, all_warps_layout(P)), 1)
        return gl.convert_layout(largest, gl.SliceLayout(1, rows.type.layout), assert_trivial=True)
    else:
        return gl.max(exponent(rows), 1)


@gluon_jit
def mma(weights, operand, FIRST: gl.constexpr, LAST: gl.constexpr, P: gl.constexpr):
    """Multiplies slices FIRST to LAST of the weights, side by side, by the operand's first columns."""
    buffers, row_inverses, weight_inverses = operand
    zero = new_sum(gl.constexpr(weights[FIRST][0].shape[-2]), P)
    if P.config.pieces == 2:
        product = _mma_two_pieces(weights, [buffer.index(0) for buffer in buffers], zero, FIRST, LAST, P)
    else:
        product = _mma_one_piece(weights, buffers[0], zero, FIRST, LAST, P)
    if P.config.scales:
        own = weight_inverses[FIRST % len(weight_inverses)]  # either each slice has its own, or all share them
        product = product * _per_output(own, P) * row_inverses.load(gl.SliceLayout(0, product_layout(P)))[None, :]
    return of_batch_rows(product, P)


@gluon_jit
def new_sum(OUTPUTS: gl.constexpr, P: gl.constexpr):
    """It has at least two columns. With one, Triton copies each result to the register beside it after every mma."""
    return gl.zeros((OUTPUTS, max(2, P.shape.BB)), gl.float32, product_layout(P))


@gluon_jit
def add_product(total, left, right):
    right, _ = gl.broadcast(right, gl.full((right.shape[0], total.shape[1]), 0, right.dtype, right.type.layout))
    return mma_v2(left, right, total, "tf32")


@gluon_jit
def of_batch_rows(total, P: gl.constexpr):
    """Drops the column that `new_sum` may have added."""
    if P.shape.BB == 1:
        return gl.convert_layout(gl.split(total)[0], gl.SliceLayout(1, product_layout(P)))[:, None]
    else:
        return total


@gluon_jit
def add_scaled(total, part, row_inverses):
    """Adds the product of a part of the operand that has a scale of its own. `unscaled` gives the sum's true value.

    Only the rows' inverses could make a sum overflow, so a typical weight's inverse stands in for the true ones.
    """
    return total + part * (row_inverses * TYPICAL_INVERSE)[None, :]


@gluon_jit
def unscaled(total, weight_inverses, P: gl.constexpr):
    return total * (_per_output(weight_inverses[0], P) * (1 / TYPICAL_INVERSE))


@gluon_jit
def _per_output(inverses, P: gl.constexpr):
    return inverses.load(gl.SliceLayout(1, product_layout(P)))[:, None]


@gluon_jit
def _mma_one_piece(weights, buffer, zero, FIRST: gl.constexpr, LAST: gl.constexpr, P: gl.constexpr):
    index = opaque_zero() if P.config.hides_descriptors else 0
    buffer, sums = buffer.index(index), (zero,) * accumulators(zero.shape[0], LAST - FIRST, P)
    for i in gl.static_range(FIRST, LAST):
        rows = buffer.slice(_columns_before(weights.type, FIRST, i), weights[i][0].shape[-1], 1).permute((1, 0))
        if P.config.uses_wgmma:
            left = weights[i][0] if P.slices.starts[i] < P.slices.in_registers else weights[i][0].index(index)
            total = warpgroup_mma(left, rows, sums[0], use_acc=i > FIRST, is_async=True)
        else:
            total = add_product(sums[0], in_registers(weights[i][0], i, P), rows.load(operand_layout(1, P)))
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
            buffer.slice(_columns_before(weights.type, FIRST, i), weights[i][0].shape[-1], 1)
            .permute((1, 0))
            .load(operand_layout(1, P))
            for buffer in buffers
        ]
        high_weights = in_registers(weights[i][0], i, P)
        large += add_product(zero, high_weights, high)
        small = add_product(small, high_weights, low)
        other_small = add_product(other_small, in_registers(weights[i][1], i, P), high)
    return join_pieces(large, small + other_small)


@gluon_jit
def join_pieces(large, small):
    """Adds the products with a low piece to that of the high ones. The low piece of an infinity is NaN."""
    return gl.where(exponent(large) == 0x7F800000, large, large + small * (1 / 2048))


@gluon_jit
def opaque_zero():
    """A zero that the compiler must take to change at every step.

    As the index of a buffer, it keeps ptxas 13 from computing wgmma's descriptors for all slices before the loop over
    time, and spilling registers to hold them. At H 1024 and 16 batch rows, that made a forward step 5.7 µs, not 3.5.
    """
    PTX: gl.constexpr = "{ .reg .b32 t; mov.u32 t, %tid.z; shfl.sync.idx.b32 $0, t, 0, 31, -1; }"
    return gl.inline_asm_elementwise(PTX, "=r", [], gl.int32, False, 1)


@gluon_jit
def in_registers(piece, SLICE: gl.constexpr, P: gl.constexpr):
    if P.slices.starts[SLICE] < P.slices.in_registers:
        return piece
    else:
        return piece.index(0).load(operand_layout(0, P))


@constexpr_function
def accumulators(rows, slices, P):
    """How many take turns. An mma waits for the one before on the same registers, so a warp needs four in flight."""
    tiles = rows // (16 * int(P.shape.warps)) * max(1, int(P.shape.BB) // 8)
    return 1 if P.config.uses_wgmma else min(slices, max(1, 4 // max(1, tiles)))


@constexpr_function
def _columns_before(slices_type, first, index):
    return sum(int(pieces.types[0].shape[-1]) for pieces in slices_type.types[first:index])
