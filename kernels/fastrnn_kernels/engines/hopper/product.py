"""A program's weights times a few batch rows, on the tensor cores.

Both operands have 16 bits. fp16 has TF32's 10-bit mantissa, so TF32 operands become fp16 too, and take half the room.
For the range that fp16 lacks, they are scaled by a power of two: one for the program's weights, and one for each batch
row at each step. Whatever lies within 2^28 of its largest neighbour is then exact. Sums are fp32.

Up to 8 batch rows, each warp multiplies by itself (mma). For more, four work as one (wgmma), which is no slower for 16
rows than for 8, and reads the batch rows only once.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from ..._triton import tl
from ..dot import gather_weights
from .layouts import along, operand_layout, product_layout, reading_layout, shared_layout


class Stage(NamedTuple):
    """Where the batch rows wait to be multiplied, and what undoes the scaling."""

    rows: Any  # [BB, width] in shared memory
    row_scales: Any  # [BB] in shared memory
    weight_scale: Any


@gluon.jit
def weight_scales(weight_hh, S: gl.constexpr):
    """What to multiply this program's weights by, and its inverse."""
    if S.precision == "tf32":
        WIDTH: gl.constexpr = 2048 * S.warps // (S.lanes * S.BH)  # 64 registers
        LAYOUT: gl.constexpr = reading_layout(WIDTH, gl.float32, S)
        rows, columns = along(S.lanes * S.BH, 0, LAYOUT), along(WIDTH, 1, LAYOUT)
        exponents = 0 * rows + 0 * columns
        for start in range(0, S.H, WIDTH):
            exponents = gl.maximum(exponents, _exponent(gather_weights(weight_hh, rows, start + columns, S)))
        return _scales(gl.max(gl.max(exponents, 1), 0))
    else:
        return 1.0, 1.0


@gluon.jit
def narrowed(x, scale, S: gl.constexpr):
    if S.precision == "tf32":
        x = (x * scale).to(gl.float16)
    return x


@gluon.jit
def keep(part, IN_REGISTERS: gl.constexpr, S: gl.constexpr):
    """Puts a slice of the weights where it stays: in registers, or else in shared memory."""
    if IN_REGISTERS:
        kept = gl.convert_layout(part, operand_layout(0, S))
    else:
        kept = _shared(part.shape[0], part.shape[1], part.dtype, S)
        kept.store(part)
    tl.debug_barrier()  # or the compiler would order the conversions' scratch memory anew at every step
    return kept


@gluon.jit
def new_stage(WIDTH: gl.constexpr, weights, weight_scale, S: gl.constexpr):
    row_scales = gl.allocate_shared_memory(gl.float32, [S.BB], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Stage(_shared(S.BB, WIDTH, weights[0].dtype, S), row_scales, weight_scale)


@gluon.jit
def put(stage, rows, S: gl.constexpr):
    """Fills the stage's first columns."""
    if S.precision == "tf32":
        scale, inverse = _scales(gl.max(_exponent(rows), 1))
        stage.row_scales.store(inverse)
        rows = narrowed(rows, gl.expand_dims(scale, 1), S)
    stage.rows.slice(0, rows.shape[1], 1).store(rows.to(stage.rows.dtype))
    if S.warpgroups:
        fence_async_shared()  # the threads' stores come before the tensor cores' reads


@gluon.jit
def contract(weights, stage, FIRST: gl.constexpr, LAST: gl.constexpr, S: gl.constexpr):
    """Slices FIRST to LAST of the weights, side by side, times the stage's first columns -> [the slices' rows, BB]."""
    zero = gl.zeros((gl.constexpr(weights[FIRST].shape[0]), S.BB), gl.float32, product_layout(S))
    sums = (zero,)
    if not S.warpgroups:  # each mma would wait for the one before, so four sums take turns
        for _ in gl.static_range(1, min(4, LAST - FIRST)):
            sums += (zero,)
    for i in gl.static_range(FIRST, LAST):
        rows = stage.rows.slice(_columns_before(weights.type, FIRST, i), weights[i].shape[1], 1).permute((1, 0))
        if S.warpgroups:
            total = warpgroup_mma(weights[i], rows, sums[0], use_acc=i > FIRST, is_async=True)
        elif S.starts[i] < S.in_registers:
            total = mma_v2(weights[i], rows.load(operand_layout(1, S)), sums[0])
        else:
            total = mma_v2(weights[i].load(operand_layout(0, S)), rows.load(operand_layout(1, S)), sums[0])
        latest = (total,)
        sums = sums[1:] + latest
    product = warpgroup_mma_wait(0, deps=[sums[0]]) if S.warpgroups else sums[0]
    for i in gl.static_range(1, len(sums)):
        product += sums[i]
    if S.precision == "tf32":
        row_scales = stage.row_scales.load(gl.SliceLayout(0, product_layout(S)))
        product = product * stage.weight_scale * gl.expand_dims(row_scales, 0)
    return product


@gluon.constexpr_function
def _columns_before(slices_type, first, index):
    return sum(int(each.shape[1]) for each in slices_type.types[first:index])


@gluon.jit
def _shared(ROWS: gl.constexpr, COLUMNS: gl.constexpr, dtype: gl.constexpr, S: gl.constexpr):
    return gl.allocate_shared_memory(dtype, [ROWS, COLUMNS], shared_layout([ROWS, COLUMNS], dtype, S))


@gluon.jit
def _exponent(x):
    """An fp32 number's exponent bits, left in their place."""
    return x.to(gl.int32, bitcast=True) & 0x7F800000


@gluon.jit
def _scales(exponent):
    """The power of two that brings a number with these exponent bits to between 2^14 and 2^15, and its inverse."""
    inverse = gl.maximum(exponent - (14 << 23), 1 << 23)
    return ((254 << 23) - inverse).to(gl.float32, bitcast=True), inverse.to(gl.float32, bitcast=True)
