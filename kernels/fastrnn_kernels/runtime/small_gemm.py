"""GEMMs so small that launching them takes longer than computing them. Consecutive ones share a launch.

A call of cuBLAS costs the host about twice what a prepared launch does, and a layer's backward pass has three GEMMs.
The kernel is not specialised to any size, so all layers share a few compilations of it.
"""

# mypy: allow-untyped-defs
from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._compat.triton import jit, tl
from ..device.matmul import to_tf32
from .cublas import uses_tensor_cores
from .launch import Options, launch_with
from .prepared import PassBuilder, Ref

# At these limits, a layer's four GEMMs took an H200 up to 6 µs longer than cuBLAS's. With 128 units they took 3 less.
MAX_ROWS = 512
MAX_WIDTH = 1024  # of either side of the weight
MAX_WEIGHT = 1 << 18  # elements

PROGRAMS = 256  # for each GEMM. They take its tiles in turn

# A tile's rows and columns, and the bytes of the terms that it sums at once.
_BP, _BQ, _TERM_BYTES = (tl and tl.constexpr(each) for each in (32, 32, 256))


def takes(N: int, K: int, dtype: torch.dtype, precision: str, device: int) -> bool:
    """Whether it serves a weight [N, K] at up to MAX_ROWS rows."""
    return device >= 0 and uses_tensor_cores(dtype, precision) and max(N, K) <= MAX_WIDTH and 0 < N * K <= MAX_WEIGHT


class SmallLinear(NamedTuple):
    """It stands in for `Linear` (see gemm.py). Each stride is the distance between the rows of a tensor."""

    N: int
    K: int
    rows_stride: int
    results_stride: int
    dtype: torch.dtype

    def forward(self, builder: PassBuilder, rows: Ref, weight: Ref, out: Ref, M: Ref, add: bool) -> None:
        builder.join(_launch, _Gemm(self, "forward", (rows, weight, out), M, add))

    def input_gradient(self, builder: PassBuilder, d: Ref, weight: Ref, out: Ref, M: Ref, add: bool) -> None:
        builder.join(_launch, _Gemm(self, "input_gradient", (d, weight, out), M, add))

    def weight_gradient(self, builder: PassBuilder, d: Ref, rows: Ref, out: Ref, M: Ref, in_pieces: bool) -> None:
        """Only strict fp32 asks for pieces, and that is left to cuBLAS."""
        builder.join(_launch, _Gemm(self, "weight_gradient", (d, rows, out), M, False))


class _Gemm(NamedTuple):
    linear: SmallLinear
    kind: str
    matrices: tuple[Ref, Ref, Ref]  # the two factors, and `out`
    M: Ref
    add: bool

    def may_join(self, earlier: _Gemm) -> bool:
        """Unless it adds, its `out` is new, so that no earlier GEMM reads it."""
        is_alike = (self.M, self.linear.dtype) == (earlier.M, earlier.linear.dtype)
        return is_alike and not self.add and earlier.matrices[-1] not in self.matrices


def _launch(builder: PassBuilder, gemms: Sequence[_Gemm]) -> None:
    matrices, dtype = [each.matrices for each in gemms], gemms[0].linear.dtype
    for matrix in itertools.chain(*matrices):
        matrix.dtype = dtype
    sizes = tuple([size * dtype.itemsize for each in gemms for size in each.linear[:4]])
    constants = sizes, tuple([each.kind for each in gemms]), gemms[0].add, str(dtype)
    launch_with(builder, small_gemms, (PROGRAMS, len(gemms), 1), [matrices], (gemms[0].M,), constants, Options(warps=4))


@jit(do_not_specialize=["M"])
def small_gemms(args, M, sizes, KINDS: tl.constexpr, FIRST_ADDS: tl.constexpr, DTYPE: tl.constexpr):
    """The grid's second axis goes through the GEMMs. DTYPE only tells the compiled kernels apart.

    The sizes are in bytes, since Triton then notes which of them allow loads of 16 bytes.
    """
    ITEMSIZE: tl.constexpr = args[0][0][0].dtype.element_ty.primitive_bitwidth // 8
    for n in tl.static_range(len(KINDS)):
        if tl.program_id(1) == n:
            N, K = sizes[4 * n] // ITEMSIZE, sizes[4 * n + 1] // ITEMSIZE
            rows_stride, results_stride = sizes[4 * n + 2] // ITEMSIZE, sizes[4 * n + 3] // ITEMSIZE
            if KINDS[n] == "forward":
                _multiply(args[0][n], M, N, K, rows_stride, 1, 1, K, results_stride, FIRST_ADDS and n == 0)
            elif KINDS[n] == "input_gradient":
                _multiply(args[0][n], M, K, N, results_stride, 1, K, 1, K, FIRST_ADDS and n == 0)
            else:
                _multiply(args[0][n], N, K, M, 1, results_stride, rows_stride, 1, K, False)


@jit
def _multiply(matrices, P, Q, R, a_down, a_across, b_down, b_across, out_down, ADD: tl.constexpr):
    """[P, R] by [R, Q], given the strides."""
    a, b, out = matrices
    BR: tl.constexpr = 8 * _TERM_BYTES // a.dtype.element_ty.primitive_bitwidth
    tiles_across = (Q + _BQ - 1) // _BQ
    for tile in range(tl.program_id(0), (P + _BP - 1) // _BP * tiles_across, tl.num_programs(0)):
        rows = tile // tiles_across * _BP + tl.arange(0, _BP)[:, None]
        columns = tile % tiles_across * _BQ + tl.arange(0, _BQ)[None, :]
        total = tl.zeros((_BP, _BQ), tl.float32)
        for first in range(0, R, BR):
            across, down = first + tl.arange(0, BR)[None, :], first + tl.arange(0, BR)[:, None]
            left = tl.load(a + rows * a_down + across * a_across, (rows < P) & (across < R), 0.0)
            right = tl.load(b + down * b_down + columns * b_across, (down < R) & (columns < Q), 0.0)
            total = tl.dot(to_tf32(left, False), to_tf32(right, False), total, input_precision="tf32")
        pointers, mask = out + rows * out_down + columns, (rows < P) & (columns < Q)
        if ADD:
            total += tl.load(pointers, mask)
        tl.store(pointers, total, mask)
