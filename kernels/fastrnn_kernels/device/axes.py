"""Operators across the axes of a tile, for the kernels of the rows engine."""

from __future__ import annotations

from .._compat.triton import INTERPRETED, jit, tl
from .math import mul

_INTERPRETED = tl and tl.constexpr(INTERPRETED)


@jit
def load_staged(pointers, mask, RUN: tl.constexpr):
    """A load that Triton can keep in flight, which takes 4 bytes for each thread. One gets RUN neighbouring elements.

    If those are less, each element is taken out of the aligned word that holds it. Left as a plain load, the one bf16
    number of a delta rule's step doubled its time.
    """
    dtype: tl.constexpr = pointers.dtype.element_ty
    if RUN * dtype.primitive_bitwidth >= 32:
        return tl.load(pointers, mask, None if mask is None else 0)
    else:
        addresses = pointers.to(tl.int64)
        words = tl.load((addresses & -4).to(tl.pointer_type(tl.int32)), mask, None if mask is None else 0)
        bits = words >> (8 * (addresses.to(tl.int32) & 3))
        return bits.to(tl.int16).to(dtype, bitcast=True) if dtype.primitive_bitwidth == 16 else (bits & 255).to(dtype)


@jit
def maximum(x, DIM: tl.constexpr):
    """Unlike `tl.max`, it is NaN if any element is. The interpreter is quick only with Triton's own reductions."""
    if _INTERPRETED:
        return tl.max(x, DIM) + tl.sum(tl.where(x != x, x, 0.0), DIM)
    else:
        return tl.reduce(x, DIM, _larger)


@jit
def _larger(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@jit
def select(x, DIM: tl.constexpr, INDEX: tl.constexpr):
    """x at one index of a dim. It sums bits, which keeps the sign of a zero."""
    bits = x.to(tl.int32, bitcast=True) if x.dtype == tl.float32 else x
    is_selected = tl.arange(0, x.shape[DIM]) == INDEX
    for _ in tl.static_range(DIM + 1, len(x.shape)):
        is_selected = tl.expand_dims(is_selected, -1)
    return tl.sum(tl.where(is_selected, bits, 0), DIM).to(x.dtype, bitcast=True)


@jit
def vector_product(x, matrix):
    """[K] times [K, N]."""
    return tl.sum(x[:, None] * matrix, 0)


@jit
def product(x, matrix):
    """[M, K] times [K, N]. From 16 rows on, Triton would turn a plain `*` into a `tl.dot`, which spills."""
    x, matrix = x[:, :, None], matrix[None, :, :]
    return tl.sum(x * matrix if x.shape[0] < 16 else mul(x, matrix), 1)
