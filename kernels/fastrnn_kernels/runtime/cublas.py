"""A GEMM through the cuBLAS that torch has loaded, with the use of TF32 as an argument.

nn.LSTM follows cuDNN's TF32 switch, which is on by default, and torch.mm follows another, which is off. Flipping that
one around a call would race with other threads. So this module calls cuBLAS itself, on torch's handle for the current
thread and stream, and names the precision in the call.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from ..sizes import MB
from . import cublas_lt
from .cublas_lt import COMPUTE_FP32, DATA_TYPES, ONE, ZERO, Operands
from .split_k import tail_at_risk

# From cublas_api.h.
_COMPUTE_TF32 = 77
_REDUCE_IN_FP32 = 16
_DEFAULT_ALGORITHM = -1
MAX_SIZE = 2**31 - 1

_Address = ctypes.c_void_p  # the other arguments are C ints. Declaring their types would double the cost of a call
_this_thread = threading.local()

# gemm(handle, a, a_transposed, a_stride, b, b_transposed, b_stride, out, out_stride, M, N, K, add) multiplies [M, K] by
# [K, N] into `out`, or adds the product to it. Each stride is the distance between the rows of its tensor.
Gemm = Callable[[Any, Tensor, bool, int, Tensor, bool, int, Tensor, int, int, int, int, bool], None]


def take_handle() -> int:
    """torch's handle for this thread and stream. It serves until torch takes it back, which resets its math mode."""
    handle = _compat.cuda.current_blas_handle()
    if status := _library().cublasSetMathMode(_Address(handle), _REDUCE_IN_FP32):
        raise RuntimeError(f"cuBLAS failed with status {status} to set its math mode")
    return handle


def lasting_handle(device: int) -> int:
    """A handle for GEMMs in 16 bits. cuBLASLt reads none of its settings, but taking it gives the thread a context."""
    handles: dict[Any, int] = vars(_this_thread)
    if device not in handles:
        handles[device] = take_handle()
    return handles[device]


def prepare_gemm(dtype: torch.dtype, out_dtype: torch.dtype, tf32: bool, device: int) -> Gemm:
    """The GEMM for factors of `dtype`. The device must be the current one when it runs."""

    def gemm(
        handle: int, a: Tensor, a_transposed: bool, a_stride: int, b: Tensor, b_transposed: bool, b_stride: int,
        out: Tensor, out_stride: int, M: int, N: int, K: int, add: bool,
    ) -> None:  # fmt: skip
        a_start, b_start, out_start = a.data_ptr(), b.data_ptr(), out.data_ptr()
        operands = device, handle, dtype, out_dtype, a_transposed, a_stride, b_transposed, b_stride, out_stride
        is_aligned = not (a_start | b_start | out_start) % cublas_lt.ALIGNMENT
        for multiply, a_offset, b_offset in _calls(operands, tf32, is_aligned, M, N, K):
            if status := multiply(a_start + a_offset, b_start + b_offset, out_start, add):
                raise RuntimeError(f"cuBLAS failed with status {status} on a {M} x {K} by {K} x {N} matmul in {dtype}")
            add = True

    return gemm


@functools.lru_cache(maxsize=4096)
def _calls(fields: tuple[Any, ...], tf32: bool, is_aligned: bool, M: int, N: int, K: int) -> list[tuple[Any, int, int]]:
    """The calls of cuBLAS that make up a GEMM, each with the bytes by which it starts into `a` and `b`."""
    if max(M, N, K) > MAX_SIZE:
        raise ValueError(
            f"cuBLAS takes sizes below 2**31, but this call needs a {M} x {K} by {K} x {N} matmul. "
            "Split the sequence or the batch, so that T * B is smaller."
        )
    operands, calls = Operands(*fields), []
    itemsize = operands.dtype.itemsize
    a_step = itemsize * (operands.a_stride if operands.a_transposed else 1)
    b_step = itemsize * (1 if operands.b_transposed else operands.b_stride)
    tail = tail_at_risk(M, N, K, itemsize)
    for first, count in ((K - tail, tail), (0, K - tail)) if tail else ((0, K),):
        matmul = cublas_lt.find(operands, M, N, count) if itemsize == 2 and is_aligned else None
        multiply = matmul.run if matmul else functools.partial(_multiply, operands, tf32, M, N, count)
        calls.append((multiply, first * a_step, first * b_step))
    return calls


def sums_over_pieces(handle: int, a: Tensor, a_stride: int, b: Tensor, out: Tensor, size: int, add: bool) -> None:
    """a.T @ b over each piece of `size` rows of two fp32 matrices, in one launch.

    `out` is [pieces, M, N], and `size` must be whole blocks (split_k.py).
    """
    (pieces, M, N), fp32 = out.shape, torch.float32
    operands = Operands(out.get_device(), handle, fp32, fp32, True, a_stride, False, b.shape[-1], N)
    if status := _multiply(operands, False, M, N, size, a.data_ptr(), b.data_ptr(), out.data_ptr(), add, pieces):
        raise RuntimeError(f"cuBLAS failed with status {status} on {pieces} matmuls of {M} x {size} by {size} x {N}")


def _multiply(
    operands: Operands, tf32: bool, M: int, N: int, K: int, a: int, b: int, out: int, add: bool, pieces: int = 0
) -> int:
    """One call of cuBLAS, on addresses, in which it chooses the kernel. It returns the status."""
    device, address, dtype, out_dtype, a_transposed, a_stride, b_transposed, b_stride, out_stride = operands
    cublas, handle, kind = _library(), _Address(take_handle() if dtype.itemsize == 2 else address), DATA_TYPES[dtype]
    status, size = 0, 0 if _compat.cuda.BLAS_HANDLE_HAS_WORKSPACE else _workspace_bytes(M, N, K)
    if size:  # without a workspace, cuBLAS allocates memory of its own, which adds nodes to a captured graph
        workspace = cublas_lt.new_workspace(size, device)
        status = cublas.cublasSetWorkspace_v2(handle, _Address(workspace.data_ptr()), ctypes.c_size_t(size))
    # cuBLAS is column-major, so it computes b.T @ a.T.
    first = handle, b_transposed, a_transposed, N, M, K, ONE, _Address(b), kind, b_stride
    second = _Address(a), kind, a_stride
    result = ONE if add else ZERO, _Address(out), DATA_TYPES[out_dtype], out_stride
    how = _COMPUTE_TF32 if tf32 else COMPUTE_FP32, _DEFAULT_ALGORITHM
    if pieces:
        b_step, a_step, out_step = map(ctypes.c_longlong, (K * b_stride, K * a_stride, M * N))
        arguments = *first, b_step, *second, a_step, *result, out_step, pieces, *how
        status = status or cublas.cublasGemmStridedBatchedEx(*arguments)
    else:
        status = status or cublas.cublasGemmEx(*first, *second, *result, *how)
    if size:  # setting the stream, even to the same one, gives the handle its default workspace back
        status = cublas.cublasSetStream_v2(handle, _Address(_compat.cuda.current_stream(device))) or status
    return status


def uses_tensor_cores(dtype: torch.dtype, precision: str) -> bool:
    return dtype in (torch.float16, torch.bfloat16) or (dtype, precision) == (torch.float32, "tf32")


def prefers_transposed(device: int) -> bool:
    """Whether the GPU's TF32 GEMMs are faster with factors that are contiguous along the sum."""
    return torch.cuda.get_device_capability(device) == (9, 0)


def transposed(handle: int, matrix: Tensor, rows: int, columns: int, stride: int) -> Tensor:
    """A contiguous copy of the transpose of an fp32 [rows, columns]. torch's own copy takes three times as long."""
    out = matrix.new_empty(columns, rows)
    source, target = _Address(matrix.data_ptr()), _Address(out.data_ptr())
    status = _library().cublasSgeam(
        _Address(handle), True, False, rows, columns, ONE, source, stride, ZERO, target, rows, target, rows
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
