"""A forward product whose sum is *split* among the warps, in place of its weight rows.

Each warp polls its own range of the operand straight into the registers that an mma takes, and has its own scale for
each batch row. The warps' sums then meet in shared memory. That moves less through it than if every warp read a wide
operand, and serves a product with too few rows to give each warp its own, such as an LSTM's projection.

A slice is polled at once. Its weights are *bands* of 16 rows, each [warps, 16, terms], in one or two pieces (mma.py).
"""

from __future__ import annotations

from ..._compat.triton import constexpr_function, gl, gluon_jit, mma_v2, tl
from ...device.matmul import join_all, split_gates
from ...device.scaling import exponent, scales
from ...device.sync import issue_loads
from .layouts import across, down, swizzled, tile_layout, to_tile
from .mma import TYPICAL_INVERSE, join_pieces, to_pieces
from .polling import await_written, operand_pointers, peek
from .weights import forward_block, forward_inverses, scale_of


@gluon_jit
def load_split_weights(matrix, P: gl.constexpr):
    """The slices, and the inverses of their scales."""
    inverses, slices = forward_inverses(matrix, P), ()
    for i in gl.static_range(len(P.slices.widths)):
        bands = ()
        for row in gl.static_range(0, P.slices.weight_rows, 16):
            bands += (_load_band(matrix, inverses, row, P.slices.starts[i], P.slices.widths[i], P),)
        slices += (bands,)
    if P.config.scales:
        LAYOUT: gl.constexpr = gl.SliceLayout(0, tile_layout(P, P.slices.gates_padded))
        by_band = gl.reshape(inverses.load(LAYOUT), (P.slices.weight_rows // 16, 16))
        inverses = gl.convert_layout(gl.reshape(gl.permute(by_band, (1, 0)), (P.slices.weight_rows,)), LAYOUT)
    return slices, (inverses,)


@gluon_jit
def split_matmul(loaded, published, tile, P: gl.constexpr):
    """Returns a tile for each gate. Each slice of the operand loads while the one before is multiplied."""
    slices, inverses = loaded
    tl.debug_barrier()  # or the warps would wait for each other twice, before and after they store their sums
    sums = (gl.zeros((P.shape.warps, 16, P.shape.BB), gl.float32, _sums_layout(P)),) * len(slices[0])
    pointers, peeked = _pointers(published, 0, tile, P), ()
    for i in gl.static_range(len(slices)):
        pieces, row_inverses = _to_operand(await_written(pointers, peeked, P), P)
        if i + 1 < len(slices):
            pointers = _pointers(published, i + 1, tile, P)
            peeked = peek(pointers)
            issue_loads()
        for band in gl.static_range(len(sums)):
            latest = (_add_product(sums[0], slices[i][band], pieces, row_inverses, P),)
            sums = sums[1:] + latest
    joined = join_all([gl.permute(each, (0, 2, 1)) for each in sums])  # which undoes the permutation of `forward_rows`
    joined = gl.reshape(joined, (P.shape.warps, P.shape.BB, P.slices.weight_rows))
    gates = gl.sum(gl.convert_layout(joined, _all_warps_layout(P)), 0)
    gates = gl.convert_layout(gates, tile_layout(P, P.slices.gates_padded), assert_trivial=True)
    if P.config.scales:
        gates *= (inverses[0] * (1 / TYPICAL_INVERSE))[None, :]
    return [to_tile(gate, P) for gate in split_gates(gates, P)]


@gluon_jit
def _load_band(matrix, inverses, ROW: gl.constexpr, START: gl.constexpr, WIDTH: gl.constexpr, P: gl.constexpr):
    block = forward_block(matrix, ROW, 16, START, WIDTH, P)
    pieces = to_pieces(block, scale_of(block, inverses.slice(ROW, 16)) if P.config.scales else 1.0, P)
    IN_REGISTERS: gl.constexpr = START + WIDTH * (ROW + 16) // P.slices.weight_rows <= P.slices.in_registers
    return [_place(_by_warp(piece, P), IN_REGISTERS, P) for piece in pieces]


@gluon_jit
def _place(piece, IN_REGISTERS: gl.constexpr, P: gl.constexpr):
    kept = gl.allocate_shared_memory(piece.dtype, piece.shape, swizzled(piece.shape, piece.dtype), piece)
    if IN_REGISTERS:
        kept = kept.load(gl.DotOperandLayout(0, _sums_layout(P), 2))
    tl.debug_barrier()  # as in weights.py
    return kept


@gluon_jit
def _pointers(published, SLICE: gl.constexpr, tile, P: gl.constexpr):
    WIDTH: gl.constexpr = P.slices.widths[SLICE]
    LAYOUT: gl.constexpr = _polled_layout(WIDTH * published.dtype.element_ty.primitive_bitwidth // 128, P)
    return operand_pointers(published, P.slices.starts[SLICE], WIDTH, LAYOUT, tile, P)


@gluon_jit
def _by_warp(rows, P: gl.constexpr):
    """Makes [warps, R, terms] of [R, width]. It orders the terms so that those of a thread's 16 bytes suit an mma."""
    R: gl.constexpr = rows.shape[0]
    TERMS: gl.constexpr = rows.shape[1] // P.shape.warps
    PAIRS: gl.constexpr = 2 if P.config.scales else 4
    rows = gl.reshape(rows, (R, P.shape.warps, TERMS // (8 * PAIRS), 4, PAIRS, 2))
    return gl.reshape(gl.permute(rows, (1, 0, 2, 4, 3, 5)), (P.shape.warps, R, TERMS))


@gluon_jit
def _to_operand(rows, P: gl.constexpr):
    """Its pieces, and the inverses of its scales, which are as in `add_scaled` (see mma.py)."""
    SUMS: gl.constexpr = _sums_layout(P)
    rows = gl.permute(_by_warp(rows, P), (0, 2, 1))
    rows = gl.convert_layout(rows, gl.DotOperandLayout(1, SUMS, 2), assert_trivial=True)
    if P.config.scales:
        scale, inverse = scales(gl.max(exponent(rows), 1))
        inverse = gl.convert_layout(inverse * TYPICAL_INVERSE, gl.SliceLayout(1, SUMS))
        return to_pieces(rows, gl.expand_dims(scale, 1), P), gl.expand_dims(inverse, 1)
    else:
        return (rows,), 1.0


@gluon_jit
def _add_product(total, band, pieces, row_inverses, P: gl.constexpr):
    weights = [_in_registers(piece, P) for piece in band]
    if P.config.scales:
        zero = gl.zeros_like(total)
        part = mma_v2(weights[0], pieces[0], zero)
        if P.config.pieces == 2:
            part = join_pieces(part, mma_v2(weights[0], pieces[1], mma_v2(weights[1], pieces[0], zero)))
        return total + part * row_inverses
    else:
        return mma_v2(weights[0], pieces[0], total)


@gluon_jit
def _in_registers(piece, P: gl.constexpr):
    if _is_shared(piece.type):
        return piece.load(gl.DotOperandLayout(0, _sums_layout(P), 2))
    else:
        return piece


@constexpr_function
def _is_shared(value_type):
    return isinstance(value_type, gl.shared_memory_descriptor_type)


@constexpr_function
def _sums_layout(P):
    return gl.NVMMADistributedLayout(version=[2, 0], warps_per_cta=[int(P.shape.warps), 1, 1], instr_shape=[1, 16, 8])


@constexpr_function
def _polled_layout(pointers, P):
    """For so many pointers in each batch row. As in an mma, four lanes share a row."""
    BB, own = int(P.shape.BB), pointers // int(P.shape.warps)
    lanes = across(1, 4) + [[row if row < BB else 0, 0] for row in (1, 2, 4)]
    return gl.DistributedLinearLayout(across(4, own) + down(8, BB), lanes, across(own, pointers), [], [BB, pointers])


@constexpr_function
def _all_warps_layout(P):
    """[warps, BB, weight_rows], in which a thread has every warp's sum for its part of the tile."""
    tile = tile_layout(P, int(P.slices.gates_padded))
    sizes = [int(P.shape.warps), *tile.size_per_thread], [1, *tile.threads_per_warp], [1, *tile.warps_per_cta]
    return gl.BlockedLayout(*sizes, [2, 1, 0])
