"""Loads a program's weights, and puts them where they stay: in registers, or else in shared memory.

A *slice* is [outputs, terms], the left operand of an mma, in one or two pieces (mma.py). Scaled weights get a
scale for each output, so that a gate or a unit keeps its precision however small it is beside the others.
"""

from __future__ import annotations

from ..._compat.triton import gl, gluon_jit, tl
from ...device.matmul import gather_weights
from ...device.scaling import exponent, reciprocal, scales
from .layouts import arange_2d, forward_rows, operand_layout, shared_layout, to_product_order, weight_load_layout
from .mma import new_scales, to_pieces


@gluon_jit
def forward_weights(matrix, P: gl.constexpr):
    """The slices, which are ranges of the operand's units, and the inverses of their scales."""
    inverses, slices = forward_inverses(matrix, P), ()
    for i in gl.static_range(len(P.slices.widths)):
        block = forward_block(matrix, 0, P.slices.weight_rows, P.slices.starts[i], P.slices.widths[i], P)
        slices += (_keep(block, inverses, i, P),)
    return slices, (inverses,)


@gluon_jit
def backward_weights(matrix, P: gl.constexpr):
    """Each slice gives the gradient of a range of the operand's units, to be sent to the programs that own them.

    A program that owns all units sends nothing. Its slices are ranges of the gates, and their products are added up.
    """
    GATES: gl.constexpr = P.slices.gates_padded
    slices, inverses = (), ()
    if P.shape.tiles == 1:
        inverses = (_backward_inverses(matrix, 0, P.shape.BH, P),)
    for i in gl.static_range(len(P.slices.widths)):
        if P.shape.tiles == 1:
            block = _backward_block(matrix, GATES * P.slices.starts[i], GATES * P.slices.widths[i], 0, P.shape.BH, P)
        else:
            inverses += (_backward_inverses(matrix, P.slices.starts[i], P.slices.widths[i], P),)
            block = _backward_block(matrix, 0, P.slices.weight_rows, P.slices.starts[i], P.slices.widths[i], P)
        slices += (_keep(to_product_order(block, P), inverses[len(inverses) - 1], i, P),)
    return slices, inverses


@gluon_jit
def forward_block(matrix, row, ROWS: gl.constexpr, column, COLUMNS: gl.constexpr, P: gl.constexpr):
    LAYOUT: gl.constexpr = weight_load_layout(COLUMNS, matrix.dtype.element_ty, P)
    rows = forward_rows(row + arange_2d(ROWS, 0, LAYOUT), P)
    return gather_weights(matrix, rows, column + arange_2d(COLUMNS, 1, LAYOUT), P)


@gluon_jit
def _backward_block(matrix, row, ROWS: gl.constexpr, column, COLUMNS: gl.constexpr, P: gl.constexpr):
    LAYOUT: gl.constexpr = weight_load_layout(COLUMNS, matrix.dtype.element_ty, P)
    return gather_weights(matrix, row + arange_2d(ROWS, 0, LAYOUT), column + arange_2d(COLUMNS, 1, LAYOUT), P)


@gluon_jit
def forward_inverses(matrix, P: gl.constexpr):
    WIDTH: gl.constexpr = 2048 * P.shape.warps // P.slices.weight_rows  # 64 registers
    if not P.config.scales:
        return 1.0
    else:
        exponents = exponent(forward_block(matrix, 0, P.slices.weight_rows, 0, WIDTH, P))
        for start in range(WIDTH, P.product.K, WIDTH):
            exponents = gl.maximum(exponents, exponent(forward_block(matrix, 0, P.slices.weight_rows, start, WIDTH, P)))
        return _shared_inverses(exponents)


@gluon_jit
def _backward_inverses(matrix, column, COLUMNS: gl.constexpr, P: gl.constexpr):
    HEIGHT: gl.constexpr = min(P.slices.weight_rows, 2048 * P.shape.warps // COLUMNS)
    if not P.config.scales:
        return 1.0
    else:
        exponents = exponent(_backward_block(matrix, 0, HEIGHT, column, COLUMNS, P))
        for start in range(HEIGHT, P.slices.weight_rows, HEIGHT):
            exponents = gl.maximum(exponents, exponent(_backward_block(matrix, start, HEIGHT, column, COLUMNS, P)))
        return _shared_inverses(to_product_order(exponents, P))


@gluon_jit
def _shared_inverses(exponents):
    inverses = new_scales(exponents.shape[0])
    inverses.store(scales(gl.max(exponents, 1))[1])
    tl.debug_barrier()  # the compiler would put it after the weights' next loads, which then all need registers at once
    return inverses


@gluon_jit
def scale_of(block, inverses):
    return gl.expand_dims(reciprocal(inverses.load(gl.max(block, 1).type.layout)), 1)


@gluon_jit
def _keep(block, inverses, SLICE: gl.constexpr, P: gl.constexpr):
    scale = scale_of(block, inverses) if P.config.scales else 1.0
    return [_place(piece, P.slices.starts[SLICE] < P.slices.in_registers, P) for piece in to_pieces(block, scale, P)]


@gluon_jit
def _place(piece, IN_REGISTERS: gl.constexpr, P: gl.constexpr):
    """A conversion of the layout leaves the registers in an order that wgmma must copy them out of at each step."""
    if IN_REGISTERS and not P.config.hides_descriptors:
        kept = gl.convert_layout(piece, operand_layout(0, P))
    else:
        SHAPE: gl.constexpr = [1, piece.shape[0], piece.shape[1]]  # see `opaque_zero`
        kept = gl.allocate_shared_memory(piece.dtype, SHAPE, shared_layout(piece.shape, piece.dtype, P))
        kept.index(0).store(piece)
        if IN_REGISTERS:
            kept = kept.index(0).load(operand_layout(0, P))
    tl.debug_barrier()  # without it, the compiler puts barriers for the conversion's scratch memory into the loop
    return kept
