"""Sums and moments of rows that are spread across programs. Each is an all-gather of two numbers for each row.

GATHER numbers the all-gathers of a step, since each has its own buffer.
"""

from __future__ import annotations

from .._compat.triton import jit, tl
from .tile import own_tile


@jit
def tile_sum(value, WIDTH: tl.constexpr, tile, S: tl.constexpr):
    """[BB, 1]: the sum over this program's units."""
    return tl.sum(tl.where(tile.row_mask & (tile.units < WIDTH // S.shape.heads), value, 0.0), 1, keep_dims=True)


@jit
def row_sums(a, b, GATHER: tl.constexpr, tile, at, S: tl.constexpr):
    """Takes two results of `tile_sum`, and adds up each over all programs."""
    if S.shape.programs == 1:
        return a, b
    else:
        all_a, all_b = S.engine.all_gather_stats(a, b, at.workspace, at.sync_step, GATHER, S)
        return tl.sum(all_a, 1, keep_dims=True), tl.sum(all_b, 1, keep_dims=True)


@jit
def moments(blocks, WIDTH: tl.constexpr, EXACT: tl.constexpr, GATHER: tl.constexpr, tile, at, S: tl.constexpr):
    """The mean and the variance of a row that consists of these blocks.

    This is the parallel variance of Chan et al.: each program publishes its sum and its centred sum of squares. Unlike
    raw squares, those do not cancel when the mean is large, and one all-gather is enough.
    """
    N: tl.constexpr = len(blocks)
    COUNT: tl.constexpr = 1.0 * N * WIDTH
    total = tile_sum(_sum(blocks), WIDTH, tile, S)
    if S.shape.programs == 1:
        own_mean = _divide(total, COUNT, EXACT)
    else:
        own_mean = _divide(total, tl.maximum(_count(own_tile(S), N, WIDTH, S), 1.0), EXACT)
    squares = tile_sum(_sum([(block - own_mean) * (block - own_mean) for block in blocks]), WIDTH, tile, S)
    if S.shape.programs == 1:
        return own_mean, _divide(squares, COUNT, EXACT)
    else:
        totals, all_squares = S.engine.all_gather_stats(total, squares, at.workspace, at.sync_step, GATHER, S)
        programs = S.engine.arange(S.shape.programs_padded, 1, S)
        counts = tl.where(programs < S.shape.programs, _count(programs % S.shape.tiles, N, WIDTH, S), 0.0)
        mean = _divide(tl.sum(totals, 1, keep_dims=True), COUNT, EXACT)
        offsets = _divide(totals, tl.maximum(counts, 1.0), EXACT) - mean
        return mean, _divide(tl.sum(all_squares + counts * offsets * offsets, 1, keep_dims=True), COUNT, EXACT)


@jit
def _divide(a, b, EXACT: tl.constexpr):
    return tl.div_rn(a, b) if EXACT else a / b


@jit
def _sum(blocks):
    total = blocks[0]
    for n in tl.static_range(1, len(blocks)):
        total += blocks[n]
    return total


@jit
def _count(index, N: tl.constexpr, WIDTH: tl.constexpr, S: tl.constexpr):
    """How many of a row's values the tile with this index in its head holds."""
    return (N * tl.minimum(tl.maximum(WIDTH // S.shape.heads - index * S.shape.BH, 0), S.shape.BH)).to(tl.float32)
