"""Layer norm over rows that are spread across programs. A row is a tuple of tiles, one per gate."""

from __future__ import annotations

from .._compat import jit, tl


@jit
def normalize(blocks, eps, workspace, sync_step, tile, NORM: tl.constexpr, S: tl.constexpr):
    """Returns the normalised blocks, and 1 / standard deviation.

    This is the parallel variance of Chan et al.: each program publishes its sum and its centred sum of squares. Unlike
    raw squares, those do not cancel when the mean is large, and one all-gather is enough.
    """
    N: tl.constexpr = len(blocks)
    total = _row_sum(blocks, tile)
    own_mean = total / _count(tl.program_id(0), N, S)
    squares = _row_sum([(block - own_mean) * (block - own_mean) for block in blocks], tile)
    totals, all_squares = _all_gather(total, squares, workspace, sync_step, NORM, S)
    counts = _count(S.engine.arange(S.shape.tiles_padded, 1, S), N, S)
    mean = tl.sum(totals, 1, keep_dims=True) / (N * S.shape.H)
    offsets = totals / tl.maximum(counts, 1.0) - mean
    variance = tl.sum(all_squares + counts * offsets * offsets, 1, keep_dims=True) / (N * S.shape.H)
    rstd = tl.rsqrt(variance + eps)
    return [(block - mean) * rstd for block in blocks], rstd


@jit
def normalize_grad(x_hat, rstd, d_hat, workspace, sync_step, tile, NORM: tl.constexpr, S: tl.constexpr):
    """Takes the results of `normalize` and their gradient, and returns the gradient of its input."""
    N: tl.constexpr = len(x_hat)
    aligned = ()
    for n in tl.static_range(N):
        aligned += (d_hat[n] * x_hat[n],)
    shifts, stretches = _all_gather(_row_sum(d_hat, tile), _row_sum(aligned, tile), workspace, sync_step, NORM, S)
    shift = tl.sum(shifts, 1, keep_dims=True) / (N * S.shape.H)
    stretch = tl.sum(stretches, 1, keep_dims=True) / (N * S.shape.H)
    d = ()
    for n in tl.static_range(N):
        d += ((d_hat[n] - shift - x_hat[n] * stretch) * rstd,)
    return d


@jit
def _all_gather(a, b, workspace, sync_step, NORM: tl.constexpr, S: tl.constexpr):
    if S.config.needs_sync:
        return S.engine.all_gather_stats(a, b, workspace, sync_step, NORM, S)
    else:
        tl.static_assert(S.shape.tiles == 1, "programs that do not synchronise must own whole rows to normalise them")
        return a, b


@jit
def _row_sum(blocks, tile):
    total = blocks[0]
    for n in tl.static_range(1, len(blocks)):
        total += blocks[n]
    return tl.sum(tl.where(tile.mask, total, 0.0), 1, keep_dims=True)


@jit
def _count(index, N: tl.constexpr, S: tl.constexpr):
    """How many of a row's values the tile with this index holds."""
    return (N * tl.minimum(tl.maximum(S.shape.H - index * S.shape.BH, 0), S.shape.BH)).to(tl.float32)
