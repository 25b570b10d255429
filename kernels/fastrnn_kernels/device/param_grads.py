"""Sums the gradients of the biases and gains over the batch, after the backward loop has summed them over time.

torch would take three operations to sum, cast and split them, which cost the host more than one launch does.
"""

from __future__ import annotations

from .._compat import jit, tl
from .tile import load, make_tile, own_units


@jit(do_not_specialize=["B"])
def sum_over_batch(args, B, S: tl.constexpr):
    """The grid's second axis goes along a row's H-wide blocks."""
    sums, totals = args[0][0][0], args[0][1]
    block = tl.program_id(1)
    rows = make_tile(0, B, S).zero
    for group in range(tl.cdiv(B, S.shape.BB)):
        rows += load(sums + block * S.shape.H, 0, make_tile(group, B, S), S.cell.param_blocks * S.shape.H)
    total, gates = tl.sum(rows, 0, keep_dims=True), (2 + S.cell.norm_rh) * S.shape.G
    _store_block(totals.bias_ih, total, block, S.shape.G, S)
    _store_block(totals.bias_hh, total, block - S.shape.G, S.shape.G, S)
    _store_block(totals.gain_hh, total, block - 2 * S.shape.G, S.shape.G, S)
    _store_block(totals.gain_c, total, block - gates, 1, S)
    _store_block(totals.bias_c, total, block - gates - 1, 1, S)


@jit
def _store_block(vector, total, block, BLOCKS: tl.constexpr, S: tl.constexpr):
    """Stores the total as this block of the vector, if the vector has such a block."""
    if vector is not None:
        units = own_units(S)
        tl.store(
            vector + block * S.shape.H + units,
            total,
            tl.where((block >= 0) & (block < BLOCKS), units < S.shape.H, False),
        )
