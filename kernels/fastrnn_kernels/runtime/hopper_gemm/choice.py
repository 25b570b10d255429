"""Says from how many rows on each of our GEMMs beats cuBLAS, and adds it to a pass for those."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import gpu
from ..._compat.triton import INTERPRETED
from ...sizes import MB, cdiv
from ..cublas import MAX_SIZE, uses_tensor_cores
from ..padding import aligned
from ..prepared import PassBuilder, Ref
from . import launches

# Work is in multiplications, and times are an H200's.
MIN_WORK = 1 << 32  # below this, a weight's gradient gains less than the host loses in launching it
MIN_ROWS = 4096
MIN_NARROW_BYTES = 96 * MB  # of d. Beside less, the 16 MiB or more of partial sums would raise the peak memory

# A scaled GEMM must first convert one factor. A result or an input's gradient took 15 to 18% less time than cuBLAS's
# with 32768 rows and a weight of 4096 x 1024, and no less with 8192 rows and 3072 x 768, or with 12000 and 4096 x 512.
MIN_SCALED_WORK = 1 << 35
MIN_SCALED_WIDTH = 768

MAX_NARROW_RESULTS = 1535  # the N up to which gemm.py makes no transposed copy for cuBLAS
MAX_NARROW_WEIGHT = 1 << 20  # elements. A narrow map keeps one of these two limits in TF32, and both in 16 bits
MIN_NARROW_FILL = 0.4  # of the tiles, in TF32. At 0.29 they took 14% longer than cuBLAS, and at 0.61, 27% less

USUAL_STEPS = 1024  # a kernel that so many steps would need is compiled along with the loops
DONE = -1  # the number of rows that is left for cuBLAS once one of our GEMMs has run

Gemm = Callable[..., None]  # a function of launches.py


def is_available(device: int) -> bool:
    return device >= 0 and not INTERPRETED and gpu.describe(torch.device("cuda", device)).capability == 90


class _View(NamedTuple):
    """How a tensor is seen as a matrix."""

    columns: int
    stride: int = 0  # between its rows, or 0 for the size of the tensor's last axis
    rows: int = 0  # or 0 for M

    def of(self, tensor: Tensor, M: int) -> Tensor:
        return tensor.as_strided((self.rows or M, self.columns), (self.stride or tensor.shape[-1], 1))


class OwnGemms:
    """For a weight [N, K] and B rows a step. The methods are like `Linear`'s, and return the M left for cuBLAS."""

    def __init__(
        self, N: int, K: int, results_stride: int, B: int, dtype: torch.dtype, precision: str, device: int
    ) -> None:
        self._N, self._K, self._dtype, self.usual_rows = N, K, dtype, USUAL_STEPS * B
        self._results, self._rows, self._weight = _View(N, results_stride), _View(K), _View(K, K, N)
        vector = 16 // dtype.itemsize
        is_served = uses_tensor_cores(dtype, precision)
        is_served = is_served and B * N * K > 0 and not results_stride % vector and is_available(device)
        can_scale = is_served and dtype == torch.float32
        self._scales_products = can_scale and min(N, K) >= MIN_SCALED_WIDTH and not (N % vector or K % vector)
        sizes_suit = N <= MAX_NARROW_RESULTS, N * K <= MAX_NARROW_WEIGHT
        self.is_narrow = is_served and not K % vector and (any(sizes_suit) if can_scale else all(sizes_suit))

    def forward(self, builder: PassBuilder, rows: Ref, weight: Ref, out: Ref, M: Ref | int) -> Ref | int:
        views = self._rows, self._weight, self._results
        return self._add_product(builder, launches.scaled_result, views, (rows, weight), out, M)

    def input_gradient(self, builder: PassBuilder, d: Ref, weight: Ref, out: Ref, M: Ref | int) -> Ref | int:
        views = self._results, self._weight, _View(self._K, self._K)
        return self._add_product(builder, launches.scaled_input_gradient, views, (d, weight), out, M)

    def weight_gradients(
        self, builder: PassBuilder, d: Ref, maps: Sequence[tuple["OwnGemms", Ref]], out: Ref, M: Ref | int
    ) -> tuple[Ref | int, list[Ref | None]]:
        """The maps are this one and, if both are narrow, maybe another. Each comes with its `rows`.

        It also returns the other's gradient, which is None at an M that is left for cuBLAS.
        """
        gemms, factors = zip(*maps, strict=True)
        widths = [each._K for each in gemms]
        if not (self.is_narrow and self._narrow_pays(widths)):
            return M, [None for _ in widths[1:]]
        views = self._results, *(each._rows for each in gemms), *(each._weight for each in gemms)
        row_bytes = self._N * self._dtype.itemsize
        least = max(MIN_ROWS, cdiv(MIN_WORK, self._N * sum(widths)), cdiv(MIN_NARROW_BYTES, row_bytes))
        others: list[Any] = [builder.call(_new_if_taken, out, K, M, least) for K in widths[1:]]
        gemm = launches.narrow_weight_gradients
        return self._add(builder, gemm, views, (d, *factors), (out, *others), M, least), others

    def _narrow_pays(self, widths: Sequence[int]) -> bool:
        """In 16 bits, the only gain is that of reading d once for two weights."""
        tiles, is_pair = math.prod(launches.narrow_tiles(self._N, widths, self._dtype)), len(widths) > 1
        if self._dtype != torch.float32:
            return is_pair
        return (is_pair and tiles == 1) or self._N * sum(widths) >= MIN_NARROW_FILL * tiles * 256 * 128

    def _add_product(
        self, builder: PassBuilder, gemm: Gemm, views: Sequence[_View], factors: tuple[Ref, Ref], out: Ref, M: Ref | int
    ) -> Ref | int:
        if not self._scales_products:
            return M
        least = max(MIN_ROWS, cdiv(MIN_SCALED_WORK, self._N * self._K))
        return self._add(builder, gemm, views, factors, (out,), M, least)

    def _add(
        self, builder: PassBuilder, gemm: Gemm, views: Sequence[_View], factors: tuple[Ref, ...],
        outs: tuple[Ref, ...], M: Ref | int, least: int,
    ) -> Ref:  # fmt: skip
        if least <= self.usual_rows:
            builder.warm_ups.append(functools.partial(_compile, gemm, views, self.usual_rows, self._dtype))
        builder.call(_run, gemm, views, factors, outs, M, least)
        return builder.call_once(_rows_left, M, least)  # two directions then share their padded copies


def _is_taken(M: int, least: int) -> bool:
    return least <= M <= MAX_SIZE


def _run(
    gemm: Gemm,
    views: Sequence[_View],
    factors: Sequence[Tensor],
    outs: Sequence[Tensor],
    M: int,
    least: int,
) -> None:
    if _is_taken(M, least):
        # Only a caller's tensor can be misaligned. It is contiguous, so its copy has the same strides.
        gemm(*[view.of(tensor, M) for view, tensor in zip(views, (*map(aligned, factors), *outs), strict=True)])


def _new_if_taken(like: Tensor, K: int, M: int, least: int) -> Tensor | None:
    return like.new_empty(len(like), K) if _is_taken(M, least) else None


def _rows_left(M: int, least: int) -> int:
    return DONE if _is_taken(M, least) else M


def _compile(gemm: Gemm, views: Sequence[_View], M: int, dtype: torch.dtype) -> None:
    shapes = [(view.rows or M, view.stride or view.columns) for view in views]
    gemm(
        *[view.of(torch.empty(shape, dtype=dtype, device="meta"), M) for view, shape in zip(views, shapes, strict=True)]
    )
