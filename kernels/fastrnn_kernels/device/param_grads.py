"""Sums the parameters' gradients over the batch, after the backward loop has summed them over time.

torch would take three operations to sum, cast and split them, which cost the host more than one launch does.
"""

from __future__ import annotations

from .._compat.triton import jit, tl


@jit(do_not_specialize=["B"])
def sum_over_batch(args, B, S: tl.constexpr):
    """The grid's second axis goes through the cell's `totals`. A gradient that is None is not stored."""
    sums, gradients = args[0][0][0], args[0][1]
    source, width = 0, 0
    for n in tl.static_range(len(S.cell.totals)):
        source = tl.where(tl.program_id(1) == n, S.cell.totals[n].source, source)
        width = tl.where(tl.program_id(1) == n, S.cell.totals[n].width, width)
    units = tl.program_id(0) * S.shape.BH + tl.arange(0, S.shape.BH)
    partial = tl.zeros((S.shape.BB, S.shape.BH), tl.float32)
    for first in range(0, B, S.shape.BB):
        rows = first + tl.arange(0, S.shape.BB)[:, None]
        pointers = sums + rows.to(tl.int64) * S.cell.sums_width + (source + units[None, :])
        partial += tl.load(pointers, (rows < B) & (units[None, :] < width), 0.0)
    total = tl.sum(partial, 0)
    for n in tl.static_range(len(S.cell.totals)):
        if gradients[S.cell.totals[n].param] is not None:
            mask = tl.where(tl.program_id(1) == n, units < width, False)
            tl.store(gradients[S.cell.totals[n].param] + S.cell.totals[n].column + units, total, mask)
