"""Copies a matrix into a larger one or a smaller one. On a GPU, torch takes three times as long for that."""

# mypy: allow-untyped-defs
from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from .._compat.triton import jit, tl
from ..sizes import cdiv
from . import direct
from .cublas_lt import DATA_TYPES

BLOCK = 2048  # elements of the target, for each program


def zero_padded(matrix: Tensor, columns: int, rows: int = 0) -> Tensor:
    """Pads the matrix, or the rows of a sequence, with zeros, if it has fewer columns or rows than this."""
    more = max(0, columns - matrix.shape[-1]), max(0, rows - matrix.shape[0])
    if not any(more):
        return matrix
    if not _suits(matrix):
        return functional.pad(matrix, (0, more[0], 0, more[1]))
    padded = matrix.new_empty(matrix.shape[0] + more[1], *matrix.shape[1:-1], matrix.shape[-1] + more[0])
    _copy(matrix, padded, False)
    return padded


def trim(wide: Tensor, out: Tensor, add: bool) -> None:
    """Copies the corner of a matrix that fits into `out`, or adds it."""
    if wide.dtype == out.dtype and _suits(wide) and _suits(out):
        _copy(wide, out, add)
    else:
        (out.add_ if add else out.copy_)(wide[: out.shape[0], : out.shape[1]])


def aligned(tensor: Tensor) -> Tensor:
    """A kernel copies 16 bytes at a time, and a caller's tensor may start anywhere in a flat buffer."""
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def compile_ahead(K: int, K_aligned: int, dtype: torch.dtype) -> None:
    source, target = (torch.empty(1, width, dtype=dtype, device="meta") for width in (K, K_aligned))
    _copy(source, target, False)


def _suits(matrix: Tensor) -> bool:
    """The kernel counts in 32 bits, and padding makes a row at most eight times as long."""
    is_served = (matrix.is_cuda or matrix.is_meta) and matrix.dtype in DATA_TYPES
    return is_served and matrix.is_contiguous() and 0 < matrix.numel() < 2**27


def _copy(source: Tensor, target: Tensor, add: bool) -> None:
    widths, size = (source.shape[-1], target.shape[-1]), target.numel()
    vector = math.gcd(*widths, 16 // source.element_size())
    args = source, target, source.numel() // vector, size // vector, widths[0] // vector, widths[1] // vector, int(add)
    direct.launch(_copy_corner, cdiv(size, BLOCK), args, (vector, BLOCK))


@jit(do_not_specialize=["source_size", "size", "source_width", "width", "add"])
def _copy_corner(
    source, target, source_size, size, source_width, width, add, VECTOR: tl.constexpr, BLOCK: tl.constexpr
):
    """Sizes and widths count vectors."""
    own = tl.program_id(0) * (BLOCK // VECTOR) + tl.arange(0, BLOCK // VECTOR)[:, None]
    within, column = tl.arange(0, VECTOR)[None, :], own % width
    given = own // width * source_width + column
    values = tl.load(source + given * VECTOR + within, (column < source_width) & (given < source_size), 0.0)
    if add:
        values += tl.load(target + own * VECTOR + within, own < size)
    tl.store(target + own * VECTOR + within, values, own < size)
