"""The kernels and buffers that make up each GEMM. With meta tensors, these functions only compile.

All matrices have contiguous rows. Those that the copy engine moves must be aligned to 16 bytes, row by row: `d`, the
factors of narrow gradients, and `rows` and `out` of a result or an input's gradient.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import gpu
from ..._compat.hopper import TensorDescriptor
from ..._compat.triton import gl
from ...sizes import cdiv, round_up
from .. import direct
from . import narrow, partial_sums, scaled, scaling

MAX_WAVES = 4
WAVE_COST = 16  # starting a tile, and storing and summing its results, take as long as so many blocks


def scaled_result(rows: Tensor, weight: Tensor, out: Tensor) -> None:
    """out = rows @ weight.T"""
    _multiply_scaled(rows, weight.T, out)


def scaled_input_gradient(d: Tensor, weight: Tensor, out: Tensor) -> None:
    """out = d @ weight"""
    _multiply_scaled(d, weight, out)


def narrow_weight_gradients(d: Tensor, *matrices: Tensor) -> None:
    """out = d.T @ rows, given one or two matrices of rows and then their outs."""
    factors, outs = matrices[: len(matrices) // 2], matrices[len(matrices) // 2 :]
    (M, N), box = d.shape, 128 // d.element_size()
    tile_rows, tile_columns = narrow_tiles(N, [factor.shape[1] for factor in factors], d.dtype)
    tiles, x_boxes = tile_rows * tile_columns, cdiv(factors[0].shape[1], box)
    splits = _splits(tiles, cdiv(M, box), _multiprocessors(d))
    partial = d.new_empty(splits, N, tile_columns * 128, dtype=torch.float32)
    x, h = (_described(factor, box, box) for factor in (factors[0], factors[-1]))
    args = partial, _described(d, box, 128), x, h, M, N, x_boxes, tile_columns
    direct.launch(narrow.weight_gradients, splits * tiles, args, (str(d.dtype),))
    _sum_splits(partial, outs, x_boxes * box)


def narrow_tiles(N: int, widths: Sequence[int], dtype: torch.dtype) -> tuple[int, int]:
    """The rows and columns of tiles that cover the gradients of weights with these widths."""
    return cdiv(N, 256), cdiv(sum(round_up(K, 128 // dtype.itemsize) for K in widths), 128)


def _multiply_scaled(a: Tensor, b: Tensor, out: Tensor) -> None:
    (P, R), Q, programs = a.shape, b.shape[1], _multiprocessors(a)
    tile_width = _tile_width(Q)
    tile_columns, piece_width = cdiv(Q, tile_width), tile_width & -tile_width
    copy = a.new_empty(R, round_up(Q, 64), dtype=torch.float16)
    floors, inverses = a.new_zeros(2, tile_columns * tile_width)
    proven = a.new_empty(2 * cdiv(P, 128) * tile_columns, dtype=torch.int8)

    args: tuple[Any, ...] = b, copy, floors, inverses, R, Q, *b.stride(), copy.shape[1]
    direct.launch(scaling.convert, cdiv(R, 128) * cdiv(Q, 64), args)
    factors = _described(a, 64, 64), _described(copy, 64, piece_width)
    args = floors, inverses, proven, *factors, _described(out, 64, 32), P, R, Q
    direct.launch(scaled.multiply, programs, args, (tile_width,))
    args = a, b, out, proven, P, R, Q, tile_columns, tile_width, a.stride(0), *b.stride(), out.stride(0)
    direct.launch(scaling.redo, 2 * programs, args)


def _sum_splits(partial: Tensor, outs: tuple[Tensor, ...], second_start: int) -> None:
    first, second = outs[0], outs[-1]
    args = partial, first, second, *partial.shape, first.shape[1], second.shape[1] * (len(outs) - 1), second_start
    direct.launch(partial_sums.sum_splits, len(first) * cdiv(partial.shape[2], 128), args, warps=1)


def _tile_width(Q: int) -> int:
    """A tile takes as long as its columns and 128 more, which stand for converting `a`."""
    return min(256, 192, key=lambda width: cdiv(Q, width) * (width + 128))


def _splits(tiles: int, blocks: int, programs: int) -> int:
    """Into how many parts the sum is cut, so that the tiles come near to whole waves of programs."""
    choices = [min(blocks, max(1, waves * programs // tiles)) for waves in range(1, MAX_WAVES + 1)]
    return min(choices, key=lambda splits: cdiv(splits * tiles, programs) * (cdiv(blocks, splits) + WAVE_COST))


def _multiprocessors(tensor: Tensor) -> int:
    return gpu.describe(
        torch.device("cuda", torch.cuda.current_device()) if tensor.is_meta else tensor.device
    ).multiprocessors


def _described(matrix: Tensor, *block: int) -> Any:
    return TensorDescriptor.from_tensor(matrix, list(block), _layout(matrix.element_size()))


@functools.cache
def _layout(element_size: int) -> Any:
    return gl.NVMMASharedLayout(128, 8 * element_size)
