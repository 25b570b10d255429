"""The layouts, which say which thread holds which element."""

from __future__ import annotations

import math

from ..._compat.triton import constexpr_function, gl, gluon_jit


@gluon_jit
def arange_2d(N: gl.constexpr, DIM: gl.constexpr, LAYOUT: gl.constexpr):
    return gl.expand_dims(gl.arange(0, N, layout=gl.SliceLayout(1 - DIM, LAYOUT)), 1 - DIM)


@constexpr_function
def blocked(columns, warps, warps_across, run=1):
    """Spreads a row over threads, `run` elements each, and over up to `warps_across` warps. The rest take more rows."""
    across = min(columns, 32)
    wide = min(warps_across, columns // across)
    return gl.BlockedLayout([1, run], [32 // across, across], [warps // wide, wide], [1, 0])


@gluon_jit
def threads(S: gl.constexpr):
    """Each thread's index within its program."""
    return arange_2d(32 * S.shape.warps, 1, blocked(1024, S.shape.warps, S.shape.warps))


@constexpr_function
def across(start, end):
    """The bases of a linear layout that step through the columns by start, 2 * start, and so on up to `end`."""
    return [[0, 1 << bit] for bit in range(start.bit_length() - 1, end.bit_length() - 1)]


@constexpr_function
def down(start, end):
    """The same for the rows."""
    return [basis[::-1] for basis in across(start, end)]


@constexpr_function
def tile_layout(S, gates=1):
    run = int(S.config.run)
    return blocked(int(S.shape.BH) // run, int(S.shape.warps), int(S.config.warps_per_tile_row), run * gates)


@constexpr_function
def weight_load_layout(columns, dtype, P):
    """Each thread loads up to 16 bytes of the weights at once, as far as their rows are aligned."""
    run = math.gcd(int(P.product.K), 128 // dtype.primitive_bitwidth)
    return blocked(columns // run, int(P.shape.warps), 1, run)


@constexpr_function
def product_layout(P):
    """The accumulator: each warp has 16 weight rows, and each thread has 2 batch columns of rows g and g + 8."""
    sharing = int(P.slices.warps_per_row)
    version, shape = (3, [16, int(P.shape.BB) // sharing, 16]) if P.config.uses_wgmma else (2, [16, 8])
    warps = [int(P.shape.warps) // sharing, sharing]
    return gl.NVMMADistributedLayout(version=[version, 0], warps_per_cta=warps, instr_shape=shape)


@constexpr_function
def operand_layout(side, P):
    return gl.DotOperandLayout(side, product_layout(P), 2)


@constexpr_function
def shared_layout(shape, dtype, S):
    if S.config.uses_wgmma:
        return gl.NVMMASharedLayout.get_default_for(shape, dtype)
    rows_per_line = max(1, 64 // int(shape[1]))  # shared memory's banks span 128 bytes
    return gl.SwizzledSharedLayout(8, rows_per_line, 8 // rows_per_line, [1, 0])


@constexpr_function
def store_width(units, S):
    """How many neighbouring units of a partial sum each thread stores at once: 4, which is 16 bytes, or else 2."""
    return min(4, units // (8 * int(S.shape.warps)))


@constexpr_function
def partials_layout(units, S):
    """The layout of [BB, units] that keeps every value in the register where `product_layout` left it."""
    BB, run = int(S.shape.BB), store_width(units, S)
    warp, program = 8 * run, 8 * run * int(S.shape.warps)
    registers = across(1, run) + [[row, 0] for row in (1, 8, 16) if row < BB] + across(program, units)
    lanes = [[row if row < BB else 0, 0] for row in (2, 4)] + across(run, warp)
    return gl.DistributedLinearLayout(registers, lanes, across(warp, program), [], [BB, units])


@constexpr_function
def tile_duplicates(columns, S):
    """The bits of the thread index that select nothing in a [BB, columns] tile, because it has too few elements."""
    threads_per_row = int(S.shape.warps) * 32 // _rows_at_once(tile_layout(S))
    return -threads_per_row * int(S.shape.BB) & 1023 | threads_per_row - min(columns, threads_per_row)


@constexpr_function
def _rows_at_once(layout):
    return layout.threads_per_warp[0] * layout.warps_per_cta[0]


@constexpr_function
def partials_duplicates(S):
    """The same for `partials_layout`, in which the two lowest bits select batch rows 2 and 4."""
    return sum(bit for bit in (1, 2) if 2 * bit >= int(S.shape.BB))


@gluon_jit
def forward_rows(rows, P: gl.constexpr):
    """The row of the weights that each row of a forward product takes. A thread then holds neighbouring ones."""
    TALL: gl.constexpr = 16 * P.shape.warps // P.slices.warps_per_row  # the rows that all warps multiply at once
    return (rows % TALL // 16 * 8 + rows % 8) * (2 * P.slices.weight_rows // TALL) + rows // TALL * 2 + rows // 8 % 2


@gluon_jit
def to_forward_order(product, P: gl.constexpr):
    """Transposes [weight_rows, BB], and undoes the permutation of `forward_rows`. No value moves between threads."""
    WARPS: gl.constexpr = P.shape.warps // P.slices.warps_per_row
    product = gl.reshape(product, (P.slices.weight_rows // (16 * WARPS), WARPS, 2, 8, P.shape.BB))
    return gl.reshape(gl.permute(product, (4, 1, 3, 0, 2)), (P.shape.BB, P.slices.weight_rows))


@gluon_jit
def to_product_order(weights, S: gl.constexpr):
    """Transposes [rows, units], and permutes the units so that each thread's results belong to neighbouring units."""
    ROWS: gl.constexpr = weights.shape[0]
    UNITS: gl.constexpr = weights.shape[1]
    RUN: gl.constexpr = store_width(UNITS, S)
    weights = gl.reshape(weights, (ROWS, UNITS // (8 * RUN * S.shape.warps), S.shape.warps, 8, RUN // 2, 2))
    return gl.reshape(gl.permute(weights, (1, 4, 2, 5, 3, 0)), (UNITS, ROWS))


@gluon_jit
def to_partials_order(product, S: gl.constexpr):
    """Transposes [units, BB], and undoes the permutation of `to_product_order`. No value moves between threads."""
    UNITS: gl.constexpr = product.shape[0]
    RUN: gl.constexpr = store_width(UNITS, S)
    product = gl.reshape(product, (UNITS // (8 * RUN * S.shape.warps), RUN // 2, S.shape.warps, 2, 8, S.shape.BB))
    product = gl.reshape(gl.permute(product, (5, 0, 2, 4, 1, 3)), (S.shape.BB, UNITS))
    return gl.convert_layout(product, partials_layout(UNITS, S))
