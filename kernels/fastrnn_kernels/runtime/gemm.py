"""The three GEMMs of a linear map: its result and its two gradients. Unaligned sizes are padded where that pays.

A weight is [N, K], `rows` are [..., K], and their results `d` or `out` are [..., N]. The last two may be wider than
that, and the padding of an operand is zeros. All are contiguous, except that the rows of `d` may lie further apart
than their width. Sums are in fp32, and `out` may be fp32 too. M is the number of rows, which may depend on T.

cuBLAS computes them, unless hopper_gemm/ has a faster kernel for that M.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..sizes import GEMM_ALIGN, MB, cdiv, round_up
from . import cublas, prepared
from .hopper_gemm import DONE, OwnGemms
from .padding import compile_ahead, trim, zero_padded
from .prepared import PassBuilder, Ref
from .split_k import BLOCK_BYTES, tail_at_risk

MIN_PADDED_WORK = 1 << 28  # multiplications. Below this, padding costs more (about 5 µs) than the faster GEMM saves
MIN_PADDED_ROWS = 512  # with fewer rows, copying the weight takes about as long as multiplying by it
MIN_PADDED_USES = 384  # likewise for copying the rows, if the weight has fewer rows than this

# Hopper's fastest TF32 instruction needs both factors to be contiguous along the sum. In each gradient, a transposed
# copy of the smaller factor provides that for one more of them. With 6400 rows and a weight of 4096 x 1024, it brings
# the weight's gradient from 208 us to 134.
MIN_TRANSPOSED_WORK = 1 << 32
MIN_TRANSPOSED_ROWS = 4096  # that the copy of a weight is multiplied by
MIN_TRANSPOSED_USES = 1536  # likewise, rows of the weight, for a copy of the rows

# A weight's gradient in strict fp32 is summed over about this many pieces of its rows, or all that fit at once.
PIECES, MAX_PIECES, MIN_PIECE = 32, 256, 128
MAX_PARTIAL_BYTES = 16 * MB  # and they take at most half as much as the results' gradient
WHOLE_BLOCK = BLOCK_BYTES[-1] // 4


class Linear:
    """The sizes of a linear map. Each public method adds one of its GEMMs to a pass."""

    def __init__(
        self,
        builder: PassBuilder,
        N: int,
        K: int,
        results_width: int,
        dtype: torch.dtype,
        precision: str,
        *,
        B: int = 0,
        results_stride: int = 0,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        """`B` says that the rows are a sequence, with so many at each step."""
        self._N, self._K, self._K_aligned = N, K, round_up(K, 16 // dtype.itemsize)
        self._width, self._stride, self._dtype = results_width, results_stride or results_width, dtype
        self._padded_from = _rows_worth_padding(N, K, self._K_aligned, results_width)
        is_fast_tf32 = precision == "tf32" and builder.device >= 0 and cublas.prefers_transposed(builder.device)
        self._transposed_from = cdiv(MIN_TRANSPOSED_WORK, N * K) if is_fast_tf32 and K else math.inf
        self.own = OwnGemms(N, K, self._stride, B, dtype, precision, builder.device)
        self._handle, self._gemm = _gemm_for(builder, dtype, out_dtype or dtype, precision == "tf32")

    def forward(self, builder: PassBuilder, rows: Ref, weight: Ref, out: Ref, M: Ref | int, add: bool = False) -> None:
        """out = rows @ weight.T, or with `add`, out += rows @ weight.T"""
        M = M if add else self.own.forward(builder, rows, weight, out, M)
        builder.call(self._forward, self._handle, self._padded(builder, rows, M), weight, out, M, add)

    def input_gradient(self, builder: PassBuilder, d: Ref, weight: Ref, out: Ref, M: Ref | int, add: bool) -> None:
        """out = d @ weight, or with `add`, out += d @ weight"""
        M = M if add else self.own.input_gradient(builder, d, weight, out, M)
        builder.call(self._input_gradient, self._handle, d, weight, out, M, add)

    def weight_gradient(
        self, builder: PassBuilder, d: Ref, rows: Ref, out: Ref, M: Ref | int, in_pieces: bool,
        partners: Sequence[tuple["Linear", Ref]] = (),
    ) -> list[Ref]:  # fmt: skip
        """out = d.T @ rows. With `in_pieces`, it is summed over many ranges of rows, for a smaller error.

        A narrow map can have a narrow partner whose results have the same gradient, with its own `rows`. This returns
        the partner's gradient. If cuBLAS makes it, it is allocated only once this map's `rows` can have been freed.
        """
        maps = [(linear.own, own_rows) for linear, own_rows in [(self, rows), *partners]]
        M, made = self.own.weight_gradients(builder, d, maps, out, M)
        self._leave_to_cublas(builder, d, rows, out, M, in_pieces)
        gradients = []
        for (linear, own_rows), gradient in zip(partners, made, strict=True):
            gradients.append(builder.call(_or_new, gradient, out, linear._K))
            linear._leave_to_cublas(builder, d, own_rows, gradients[-1], M, in_pieces)
        return gradients

    def _leave_to_cublas(
        self, builder: PassBuilder, d: Ref, rows: Ref, out: Ref, M: Ref | int, in_pieces: bool
    ) -> None:
        rows = self._padded(builder, rows, M)
        if in_pieces:
            builder.call(self._weight_gradient_in_pieces, self._handle, d, rows, out, M)
        else:
            builder.call(self._weight_gradient, self._handle, d, rows, self._transposed(builder, rows, M), out, M)

    def _padded(self, builder: PassBuilder, rows: Ref, M: Ref | int) -> Ref:
        """The copy is a call of its own, so that two directions share it, and the original can be freed early."""
        if self._padded_from == math.inf or self._K_aligned == self._K:
            return rows
        if self._padded_from <= self.own.usual_rows and self._dtype in cublas.DATA_TYPES and builder.device >= 0:
            builder.warm_ups.append(functools.partial(compile_ahead, self._K, self._K_aligned, self._dtype))
        return builder.call_once(_padded_if_long, rows, M, self._padded_from, self._K_aligned)

    def _transposed(self, builder: PassBuilder, rows: Ref, M: Ref | int) -> Ref | None:
        """Two directions share this copy too."""
        if self._transposed_from == math.inf or self._N < MIN_TRANSPOSED_USES:
            return None
        return builder.call_once(_transposed_if_long, self._handle, rows, M, self._transposed_from)

    def _forward(self, handle: Any, rows: Tensor, weight: Tensor, out: Tensor, M: int, add: bool) -> None:
        if M == DONE:
            return
        N, K = self._N, self._K
        if M >= self._padded_from:
            N, K = self._width, self._K_aligned
            weight = zero_padded(weight, K, N)
        self._gemm(handle, rows, False, rows.shape[-1], weight, True, K, out, self._stride, M, N, K, add)

    def _input_gradient(self, handle: Any, d: Tensor, weight: Tensor, out: Tensor, M: int, add: bool) -> None:
        if M == DONE:
            return
        N, K = self._N, self._K
        if M >= self._padded_from:
            N, K = self._width, self._K_aligned
            weight = zero_padded(weight, K, N)
        factor = weight, False, K
        if M >= max(self._transposed_from, MIN_TRANSPOSED_ROWS):
            factor = cublas.transposed(handle, weight, N, K, K), True, N
        if K == self._K:
            self._gemm(handle, d, False, self._stride, *factor, out, K, M, K, N, add)
        else:
            wide = out.new_empty(M, K)
            self._gemm(handle, d, False, self._stride, *factor, wide, K, M, K, N, False)
            trim(wide, out.view(M, self._K), add)

    def _weight_gradient(
        self, handle: Any, d: Tensor, rows: Tensor, transposed: Tensor | None, out: Tensor, M: int, add: bool = False
    ) -> None:
        if M == DONE:
            return
        N, K = (self._N, self._K) if M < self._padded_from else (self._width, self._K_aligned)
        factor = (rows, False, rows.shape[-1]) if transposed is None else (transposed, True, M)
        if M < self._padded_from:
            self._gemm(handle, d, True, self._stride, *factor, out, K, N, K, M, add)
        else:
            wide = out.new_empty(N, K)
            self._gemm(handle, d, True, self._stride, *factor, wide, K, N, K, M, False)
            trim(wide, out, add)

    def _weight_gradient_in_pieces(self, handle: Any, d: Tensor, rows: Tensor, out: Tensor, M: int) -> None:
        """A small result leaves most of the GPU idle, so several pieces are multiplied at once."""
        d, rows, N, K = d.flatten(0, -2), rows.flatten(0, -2), self._N, self._K
        at_once = min(MAX_PIECES, M // MIN_PIECE, min(MAX_PARTIAL_BYTES // 4, M * N // 2) // max(N * K, 1))
        if at_once < 4 or handle is None:
            size = max(512, M // PIECES)
            for start in range(0, M, size):
                piece = slice(start, start + size)
                self._weight_gradient(handle, d[piece], rows[piece], None, out, min(size, M - start), add=start > 0)
            return
        rounds = min(cdiv(PIECES, at_once), M // (at_once * MIN_PIECE))
        size = M // (rounds * at_once) // WHOLE_BLOCK * WHOLE_BLOCK
        partial, done = out.new_empty(at_once, N, K), 0
        while pieces := min(at_once, (M - done) // size):
            cublas.sums_over_pieces(handle, d[done:], self._stride, rows[done:], partial[:pieces], size, add=done > 0)
            done += pieces * size
        torch.sum(partial, 0, out=out)
        if done < M:
            self._weight_gradient(handle, d[done:], rows[done:], None, out, M - done, add=True)


def weight_gradient(d: Tensor, rows: Tensor, out_dtype: torch.dtype, precision: str) -> Tensor:
    """d.T @ rows for two contiguous sequences, as a pass of its own."""
    settings = *d.shape[1:], rows.shape[2], d.dtype, out_dtype, precision if d.dtype == torch.float32 else ""
    gradient: Tensor = prepared.run(_build_weight_gradient, settings, [d, rows], len(d))[0]
    return gradient


def _build_weight_gradient(
    builder: PassBuilder, B: int, N: int, K: int, dtype: torch.dtype, out_dtype: torch.dtype, precision: str
) -> list[Ref]:
    (d, rows), out = builder.inputs, builder.empty((N, K), out_dtype)
    linear = Linear(builder, N, K, N, dtype, precision, B=B, out_dtype=out_dtype)
    linear.weight_gradient(builder, d, rows, out, builder.rows(B), in_pieces=precision == "fp32")
    return [out]


def _rows_worth_padding(N: int, K: int, K_aligned: int, results_width: int) -> float:
    """The M from which zero-padded copies save more time than they take. The results must already have room.

    On an H100, 12801 x 651 by 651 x 1947 took 331 us in fp16, and 62 once padded. Aligned strides alone gain nothing.
    """
    gains = (N % GEMM_ALIGN or K_aligned > K) and (N >= MIN_PADDED_USES or K_aligned == K)
    if not gains or not K or results_width % GEMM_ALIGN:
        return math.inf
    return max(MIN_PADDED_ROWS, cdiv(MIN_PADDED_WORK, N * K))


def _or_new(gradient: Tensor | None, like: Tensor, K: int) -> Tensor:
    return like.new_empty(len(like), K) if gradient is None else gradient


def _padded_if_long(rows: Tensor, M: int, padded_from: int, K_aligned: int) -> Tensor:
    return rows if M < padded_from else zero_padded(rows, K_aligned)


def _transposed_if_long(handle: Any, rows: Tensor, M: int, transposed_from: int) -> Tensor | None:
    """The copy's rows have M numbers, and gain nothing unless they are aligned to 16 bytes."""
    pays = transposed_from <= M <= cublas.MAX_SIZE and not M % 4
    return cublas.transposed(handle, rows, M, rows.shape[-1], rows.shape[-1]) if pays else None


def diagonal_blocks(dense: Tensor, gates: int, heads: int, K: int) -> Tensor:
    """The view [gates, heads, N, K] of a block-diagonal weight that has its zeros, and K or more columns a head."""
    blocks = dense.view(gates, heads, -1, heads, dense.shape[1] // heads).diagonal(dim1=1, dim2=3)
    return blocks.permute(0, 3, 1, 2)[..., :K]


def _gemm_for(builder: PassBuilder, dtype: torch.dtype, out_dtype: torch.dtype, tf32: bool) -> tuple[Any, cublas.Gemm]:
    """A handle and a GEMM. A pass takes the handle only once, so it must not call any of torch's own matmuls."""
    if builder.device < 0 or dtype not in cublas.DATA_TYPES:
        return None, _gemm_in_torch
    gemm = cublas.prepare_gemm(dtype, out_dtype, tf32, builder.device)
    if dtype.itemsize == 2:
        return builder.call_once(cublas.lasting_handle, builder.device), gemm
    return builder.call_once(cublas.take_handle), gemm


def _gemm_in_torch(
    handle: None, a: Tensor, a_transposed: bool, a_stride: int, b: Tensor, b_transposed: bool, b_stride: int,
    out: Tensor, out_stride: int, M: int, N: int, K: int, add: bool,
) -> None:  # fmt: skip
    """For the CPU, for float64 and for complex numbers."""
    a = a.as_strided((M, K), (1, a_stride) if a_transposed else (a_stride, 1))
    b = b.as_strided((K, N), (1, b_stride) if b_transposed else (b_stride, 1))
    wide, end = torch.promote_types(a.dtype, torch.float32), K - tail_at_risk(M, N, K, a.element_size())
    a, b = a.to(wide), b.to(wide)
    with torch.autocast(a.device.type, enabled=False):
        total = a @ b if end == K else torch.addmm(a[:, end:] @ b[end:], a[:, :end], b[:end])
    trim(total, out.as_strided((M, N), (out_stride, 1)), add)
