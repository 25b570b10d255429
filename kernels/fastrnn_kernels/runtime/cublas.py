"""A GEMM through the cuBLAS that torch has loaded, with the use of TF32 as an argument.

nn.LSTM follows cuDNN's TF32 switch, which is on by default, and torch.mm follows another, which is off. Flipping that
one around a call would race with other threads. So this module calls cuBLAS itself, on torch's handle for the current
thread and stream, and names the precision in the call.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from ..sizes import MB
from . import cublas_lt
from .cublas_lt import COMPUTE_FP32, DATA_TYPES, ONE, ZERO
from .split_k import tail_at_risk

# From cublas_api.h.
_COMPUTE_TF32 = 77
_REDUCE_IN_FP32 = 16
_DEFAULT_ALGORITHM = -1
MAX_SIZE = 2**31 - 1

_Address = ctypes.c_void_p  # the other arguments are C ints. Declaring their types would double the cost of a call

# gemm(handle, a, a_transposed, a_stride, b, b_transposed, b_stride, out, out_stride, M, N, K, add) multiplies [M, K] by
# [K, N] into `out`, or adds the product to it. Each stride is the distance between the rows of its tensor.
Gemm = Callable[[Any, Tensor, bool, int, Tensor, bool, int, Tensor, int, int, int, int, bool], None]


def take_handle() -> Any:
    """torch's handle for this thread and stream. It serves until torch takes it back, which resets its math mode."""
    handle = _Address(torch.cuda.current_blas_handle())
    if status := _library().cublasSetMathMode(handle, _REDUCE_IN_FP32):
        raise RuntimeError(f"cuBLAS failed with status {status} to set its math mode")
    return handle


def prepare_gemm(dtype: torch.dtype, out_dtype: torch.dtype, tf32: bool, device: int) -> Gemm:
    """The GEMM for factors of `dtype`. The device must be the current one when it runs."""
    kind, out_kind, compute = DATA_TYPES[dtype], DATA_TYPES[out_dtype], _COMPUTE_TF32 if tf32 else COMPUTE_FP32
    cublas, allocate, itemsize = _library(), _compat.cuda.allocator(device, may_skip_dispatcher=True), dtype.itemsize

    def multiply(
        handle: Any, a: int, a_transposed: bool, a_stride: int, b: int, b_transposed: bool, b_stride: int,
        out: int, out_stride: int, M: int, N: int, K: int, add: bool,
    ) -> int:  # fmt: skip
        """One call of cuBLAS, on addresses. It returns the status."""
        if itemsize == 2 and not (a | b | out) % cublas_lt.ALIGNMENT:
            layout = a_transposed, a_stride, b_transposed, b_stride, out_stride
            if matmul := cublas_lt.find(cublas_lt.Operands(device, handle.value, dtype, out_dtype, *layout), M, N, K):
                return matmul.run(a, b, out, add)
        status, size = 0, 0 if _compat.cuda.BLAS_HANDLE_HAS_WORKSPACE else _workspace_bytes(M, N, K)
        if size:  # without a workspace, cuBLAS allocates memory of its own, which adds nodes to a captured graph
            workspace = allocate((size,), (1,), torch.uint8)
            status = cublas.cublasSetWorkspace_v2(handle, _Address(workspace.data_ptr()), ctypes.c_size_t(size))
        # cuBLAS is column-major, so it computes b.T @ a.T.
        status = status or cublas.cublasGemmEx(
            handle, b_transposed, a_transposed, N, M, K, ONE, _Address(b), kind, b_stride, _Address(a), kind, a_stride,
            ONE if add else ZERO, _Address(out), out_kind, out_stride, compute, _DEFAULT_ALGORITHM,
        )  # fmt: skip
        if size:  # setting the stream, even to the same one, gives the handle its default workspace back
            status = cublas.cublasSetStream_v2(handle, _Address(_compat.cuda.current_stream(device))) or status
        return status

    def gemm(
        handle: Any, a: Tensor, a_transposed: bool, a_stride: int, b: Tensor, b_transposed: bool, b_stride: int,
        out: Tensor, out_stride: int, M: int, N: int, K: int, add: bool,
    ) -> None:  # fmt: skip
        if M > MAX_SIZE or N > MAX_SIZE or K > MAX_SIZE:
            raise ValueError(
                f"cuBLAS takes sizes below 2**31, but this call needs a {M} x {K} by {K} x {N} matmul. "
                "Split the sequence or the batch, so that T * B is smaller."
            )
        tail = tail_at_risk(M, N, K, itemsize)
        for first, count in ((K - tail, tail), (0, K - tail)) if tail else ((0, K),):
            a_first = a.data_ptr() + first * itemsize * (a_stride if a_transposed else 1)
            b_first = b.data_ptr() + first * itemsize * (1 if b_transposed else b_stride)
            if status := multiply(
                handle, a_first, a_transposed, a_stride, b_first, b_transposed, b_stride,
                out.data_ptr(), out_stride, M, N, count, add,
            ):  # fmt: skip
                raise RuntimeError(f"cuBLAS failed with status {status} on a {M} x {K} by {K} x {N} matmul in {dtype}")
            add = True

    return gemm


def prefers_transposed(device: int) -> bool:
    """Whether the GPU's TF32 GEMMs are faster with factors that are contiguous along the sum."""
    return torch.cuda.get_device_capability(device) == (9, 0)


def transposed(handle: Any, matrix: Tensor, rows: int, columns: int, stride: int) -> Tensor:
    """A contiguous copy of the transpose of an fp32 [rows, columns]. torch's own copy takes three times as long."""
    out = matrix.new_empty(columns, rows)
    source, target = _Address(matrix.data_ptr()), _Address(out.data_ptr())
    status = _library().cublasSgeam(
        handle, True, False, rows, columns, ONE, source, stride, ZERO, target, rows, target, rows
    )
    if status:
        raise RuntimeError(f"cuBLAS failed with status {status} to transpose a {rows} x {columns} matrix")
    return out


def _workspace_bytes(M: int, N: int, K: int) -> int:
    """cuBLAS asks for at least 4 MiB, and for 32 on Hopper. It uses the rest for the partial results of split-K."""
    size = 8 * 4 * M * N if K > M or K > N else 0
    return 4 * MB if size < 4 * MB else min(size, 32 * MB)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(f"libcublas.so.{str(torch.version.cuda).split('.')[0]}")


def _missing() -> str:
    if torch.version.cuda is None:
        return "the kernels need an NVIDIA GPU"
    try:
        _library()
    except OSError as error:
        return f"torch's cuBLAS cannot be opened ({error})"
    return ""


MISSING = _missing()  # why this torch cannot run the GEMMs on a GPU; empty if it can
