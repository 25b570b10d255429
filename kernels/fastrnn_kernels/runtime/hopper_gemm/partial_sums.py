"""Adds up the results of a GEMM whose sum was split among several programs."""

# mypy: allow-untyped-defs
from __future__ import annotations

from ..._compat.triton import jit, tl


@jit(do_not_specialize=["splits", "height", "K", "second_K", "start"])
def sum_splits(partial, out, second, splits, height, width, K, second_K, start):
    """Sums [splits, height, width] in a fixed order. `out` gets the first K columns, and `second` some from `start`."""
    row, pieces = tl.program_id(0) // tl.cdiv(width, 128), tl.cdiv(width, 128)
    columns, total = tl.program_id(0) % pieces * 128 + tl.arange(0, 128), tl.zeros([4, 128], tl.float32)
    for first in tl.range(0, splits, 4, loop_unroll_factor=4):
        own = first + tl.arange(0, 4)[:, None].to(tl.int64)
        total += tl.load(partial + (own * height + row) * width + columns, (own < splits) & (columns < width), 0.0)
    sums, row = tl.sum(total, 0), row.to(tl.int64)
    tl.store(out + row * K + columns, sums, columns < K)
    tl.store(second + row * second_K + columns - start, sums, (columns >= start) & (columns < start + second_K))
