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
    if S.config.tile_in_place:
        return _in_place_layout(S)
    run = int(S.config.run)
    return blocked(int(S.shape.BH) // run, int(S.shape.warps), int(S.config.warps_per_tile_row), run * gates)


@constexpr_function
def _in_place_layout(S, divisions=2):
    """`partials_layout`, in which the lanes that hold the same values have divided them, up to so many times."""
    whole, bits = partials_layout(int(S.shape.BH), S), _divided_bits(S)[:divisions]
    spare = iter(bits)
    lanes = [basis if any(basis) else next(spare, basis) for basis in whole.lane_bases]
    registers = [basis for basis in whole.reg_bases if basis not in bits]
    return gl.DistributedLinearLayout(registers, lanes, whole.warp_bases, [], whole.shape)


@constexpr_function
def _divided_bits(S):
    whole = partials_layout(int(S.shape.BH), S)
    return whole.reg_bases[::-1][: whole.lane_bases.count([0, 0])]


@constexpr_function
def _division_strides(S):
    return tuple(row * int(S.shape.BH) + unit for row, unit in _divided_bits(S))


@gluon_jit
def to_tile(values, S: gl.constexpr):
    """Gives [BB, BH] of a product the tile's layout. In place, each lane only selects its own values."""
    if S.config.tile_in_place:
        STRIDES: gl.constexpr = _division_strides(S)
        for n in gl.static_range(len(STRIDES)):
            values = _divide(values, STRIDES[n], _in_place_layout(S, n + 1))
    return gl.convert_layout(values, tile_layout(S), assert_trivial=S.config.tile_in_place)


@gluon_jit
def _divide(values, STRIDE: gl.constexpr, LAYOUT: gl.constexpr):
    """Of two lanes that hold the same pairs of values, STRIDE apart, one keeps the first and the other the second."""
    SHAPE: gl.constexpr = [values.numel // (2 * STRIDE), 2, STRIDE]
    places = arange_2d(values.shape[0], 0, LAYOUT) * values.shape[1] + arange_2d(values.shape[1], 1, LAYOUT)
    is_first = gl.reshape(places & STRIDE == 0, SHAPE)
    first, second = [
        gl.expand_dims(gl.convert_layout(half, gl.SliceLayout(1, is_first.type.layout), assert_trivial=True), 1)
        for half in gl.split(gl.permute(gl.reshape(values, SHAPE), (0, 2, 1)))
    ]
    return gl.reshape(gl.where(is_first, first, second), values.shape)


@constexpr_function
def all_warps_layout(S):
    """[BB, warps]: a thread has every warp's number for each of its rows of a tile that is in place."""
    tile, warps = tile_layout(S), int(S.shape.warps)
    registers = across(1, warps) + [basis for basis in tile.reg_bases if basis[0]]
    lanes, others = ([[row, 0] for row, _ in bases] for bases in (tile.lane_bases, tile.warp_bases))
    return gl.DistributedLinearLayout(registers, lanes, others, [], [int(S.shape.BB), warps])


@constexpr_function
def weight_load_layout(columns, dtype, P):
    """Each thread loads up to 16 bytes of the weights at once, as far as their rows are aligned."""
    run = math.gcd(int(P.product.K), 128 // dtype.primitive_bitwidth)
    return blocked(columns // run, int(P.shape.warps), 1, run)


@constexpr_function
def product_layout(P):
    """The accumulator: each warp has 16 weight rows, and each thread has 2 batch columns of rows g and g + 8."""
    version, shape = (3, [16, int(P.shape.BB), 16]) if P.config.uses_wgmma else (2, [16, 8])
    return gl.NVMMADistributedLayout(version=[version, 0], warps_per_cta=[int(P.shape.warps), 1], instr_shape=shape)


@constexpr_function
def operand_layout(side, P):
    return gl.DotOperandLayout(side, product_layout(P), 32 // int(P.config.factor_bits))


@constexpr_function
def shared_layout(shape, dtype, S):
    if S.config.uses_wgmma:
        return gl.NVMMASharedLayout.get_default_for(shape, dtype)
    return swizzled(shape, dtype)


@constexpr_function
def swizzled(shape, dtype):
    run = 128 // dtype.primitive_bitwidth
    rows_per_line = max(1, 8 * run // int(shape[-1]))  # shared memory's banks span 128 bytes
    return gl.SwizzledSharedLayout(run, rows_per_line, 8 // rows_per_line, list(reversed(range(len(shape)))))


@constexpr_function
def gates_buffer_layout(dtype, P):
    """The shared memory between a product and its tile, without bank conflicts on either side.

    A warp stores 32 bytes of every second row at once. A thread loads up to 32 bytes, in halves.
    """
    half = 128 // dtype.primitive_bitwidth
    columns = [[0, column + half * (column == 8 * half)] for _, column in across(1, int(P.slices.weight_rows))]
    return gl.SharedLinearLayout(columns + [[row, half * (row & 6)] for row, _ in down(1, int(P.shape.BB))])


@constexpr_function
def store_width(units, S):
    """How many neighbouring units of a partial sum each thread stores at once: 4, which is 16 bytes, or else 2."""
    return min(4, units // (8 * int(S.shape.warps)))


@constexpr_function
def partials_layout(units, S):
    return results_layout(units, store_width(units, S), S)


@constexpr_function
def results_layout(units, run, S):
    """The layout of [BB, units] that keeps every value in the register where `product_layout` left it."""
    BB = int(S.shape.BB)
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
    TALL: gl.constexpr = 16 * P.shape.warps  # the rows that all warps multiply at once
    if P.slices.is_split:
        return rows % 16 * (P.slices.weight_rows // 16) + rows // 16
    else:
        within = rows // TALL * 2 + rows // 8 % 2
        return (rows % TALL // 16 * 8 + rows % 8) * (2 * P.slices.weight_rows // TALL) + within


@gluon_jit
def to_forward_order(product, P: gl.constexpr):
    """Transposes [weight_rows, BB], and undoes the permutation of `forward_rows`. No value moves between threads."""
    product = gl.reshape(product, (P.slices.weight_rows // (16 * P.shape.warps), P.shape.warps, 2, 8, P.shape.BB))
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
