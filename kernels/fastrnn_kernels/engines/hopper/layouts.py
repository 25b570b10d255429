"""Which thread holds which element."""

from __future__ import annotations

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def along(N: gl.constexpr, DIM: gl.constexpr, LAYOUT: gl.constexpr):
    return gl.expand_dims(gl.arange(0, N, layout=gl.SliceLayout(1 - DIM, LAYOUT)), 1 - DIM)


@gluon.constexpr_function
def blocked(columns, warps, warps_across, run=1):
    """Threads go along a row, `run` elements each, and so do up to `warps_across` warps. The rest take further rows."""
    across = min(columns, 32)
    wide = min(warps_across, columns // across)
    return gl.BlockedLayout([1, run], [32 // across, across], [warps // wide, wide], [1, 0])


@gluon.constexpr_function
def tile_layout(S, run=1):
    return blocked(int(S.BH), int(S.warps), int(S.warps_to_a_tile_row), run)


@gluon.constexpr_function
def reading_layout(columns, dtype, S):
    """For the weights in global memory: up to 16 bytes a thread, as far as their rows are aligned."""
    run = math.gcd(int(S.H), 128 // dtype.primitive_bitwidth)
    return blocked(columns // run, int(S.warps), 1, run)


@gluon.constexpr_function
def product_layout(S):
    """A warp has 16 rows, then the next warp; a thread has 2 batch columns of rows g and g + 8."""
    version, shape = (3, [16, int(S.BB), 16]) if S.warpgroups else (2, [16, 8])
    return gl.NVMMADistributedLayout(version=[version, 0], warps_per_cta=[int(S.warps), 1], instr_shape=shape)


@gluon.constexpr_function
def operand_layout(side, S):
    return gl.DotOperandLayout(side, product_layout(S), 2)


@gluon.constexpr_function
def shared_layout(shape, dtype, S):
    if S.warpgroups:
        return gl.NVMMASharedLayout.get_default_for(shape, dtype)
    return gl.SwizzledSharedLayout(8, 1, 8, [1, 0])


@gluon.constexpr_function
def run_of(units, S):
    """How many neighbouring units of a part of dh one thread sends: 4, for one store of 16 bytes, or else 2."""
    return min(4, units // (8 * int(S.warps)))


@gluon.constexpr_function
def posting_layout(units, S):
    """[BB, units] in the very registers that `product_layout` has them in, once `to_posting_order` has renamed them."""
    BB, run = int(S.BB), run_of(units, S)
    warp, program = 8 * run, 8 * run * int(S.warps)

    def across(start, end):
        return [[0, 1 << bit] for bit in range(start.bit_length() - 1, end.bit_length() - 1)]

    registers = across(1, run) + [[row, 0] for row in (1, 8, 16) if row < BB] + across(program, units)
    lanes = [[row if row < BB else 0, 0] for row in (2, 4)] + across(run, warp)
    return gl.DistributedLinearLayout(registers, lanes, across(warp, program), [], [BB, units])


@gluon.jit
def to_product_order(weights, S: gl.constexpr):
    """[rows, units] -> [units, rows], with the units shuffled so that each thread's products are of neighbours."""
    ROWS: gl.constexpr = weights.shape[0]
    UNITS: gl.constexpr = weights.shape[1]
    RUN: gl.constexpr = run_of(UNITS, S)
    weights = gl.reshape(weights, (ROWS, UNITS // (8 * RUN * S.warps), S.warps, 8, RUN // 2, 2))
    return gl.reshape(gl.permute(weights, (1, 4, 2, 5, 3, 0)), (UNITS, ROWS))


@gluon.jit
def to_posting_order(product, S: gl.constexpr):
    """[units, BB] -> [BB, units], undoing `to_product_order`. No value moves between threads."""
    UNITS: gl.constexpr = product.shape[0]
    RUN: gl.constexpr = run_of(UNITS, S)
    product = gl.reshape(product, (UNITS // (8 * RUN * S.warps), RUN // 2, S.warps, 2, 8, S.BB))
    product = gl.reshape(gl.permute(product, (5, 0, 2, 4, 1, 3)), (S.BB, UNITS))
    return gl.convert_layout(product, posting_layout(UNITS, S))
