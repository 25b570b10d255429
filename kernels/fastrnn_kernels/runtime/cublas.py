"""A GEMM through the cuBLAS that torch has loaded, with the use of TF32 as an argument.

nn.LSTM follows cuDNN's TF32 switch, which is on by default, and torch.mm follows another, which is off. Flipping that
one around a call would race with other threads. So this module calls cuBLAS itself, on torch's handle for the current
thread and stream, and names the precision in the call.
"""

import ctypes
import functools

import torch
from torch import Tensor

from .. import _compat
from ..sizes import MB
from . import recorder

# From cublas_api.h and library_types.h.
_DATA_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}
_COMPUTE_FP32, _COMPUTE_TF32 = 68, 77
_REDUCE_IN_FP32 = 16
_DEFAULT_ALGORITHM = -1
_MAX_SIZE = 2**31 - 1

_Address = ctypes.c_void_p  # the other arguments are C ints. Declaring their types would double the cost of a call
_ZERO, _ONE = ctypes.byref(ctypes.c_float(0)), ctypes.byref(ctypes.c_float(1))


def gemm(
    a: Tensor, a_transposed: bool, b: Tensor, b_transposed: bool, out: Tensor,
    M: int, N: int, K: int, tf32: bool, add: bool,
) -> None:  # fmt: skip
    """Multiplies [M, K] by [K, N] into `out`, or adds the product to it. Each tensor's rows may be wider than that."""
    if max(M, N, K) > _MAX_SIZE:
        raise ValueError(
            f"cuBLAS takes sizes below 2**31, but this call needs a {M} x {K} by {K} x {N} matmul. "
            "Split the sequence or the batch, so that T * B is smaller."
        )
    workspace_bytes = 0 if _compat.BLAS_HANDLE_HAS_WORKSPACE else _workspace_bytes(M, N, K)
    workspace = out.new_empty(workspace_bytes, dtype=torch.uint8) if workspace_bytes else None
    # cuBLAS is column-major, so it computes b.T @ a.T.
    recorder.call(
        _gemm_ex, b_transposed, a_transposed, N, M, K, b.data_ptr(), b.shape[-1], a.data_ptr(), row_stride(a),
        _DATA_TYPES[a.dtype], _ONE if add else _ZERO, out.data_ptr(), out.shape[-1], _DATA_TYPES[out.dtype],
        _COMPUTE_TF32 if tf32 else _COMPUTE_FP32, 0 if workspace is None else workspace.data_ptr(), workspace_bytes,
    )  # fmt: skip


def row_stride(rows: Tensor) -> int:
    """A contiguous tensor may have any stride along an axis of size 1."""
    return rows.shape[-1] if rows.is_contiguous() else rows.stride(-2)


def _workspace_bytes(M: int, N: int, K: int) -> int:
    """cuBLAS asks for at least 4 MiB, and for 32 on Hopper. It uses the rest for the partial results of split-K."""
    return min(max(4 * MB, 8 * 4 * M * N), 32 * MB) if K > min(M, N) else 4 * MB


def _gemm_ex(
    a_transposed: bool, b_transposed: bool, M: int, N: int, K: int, a: int, a_stride: int, b: int, b_stride: int,
    kind: int, beta: object, out: int, out_stride: int, out_kind: int, compute: int,
    workspace: int, workspace_bytes: int,
) -> None:  # fmt: skip
    """out = a @ b + beta * out, column-major. torch sets the handle's math mode again whenever it takes the handle."""
    cublas, handle = _library(), _Address(torch.cuda.current_blas_handle())
    status = cublas.cublasSetMathMode(handle, _REDUCE_IN_FP32)
    if workspace:  # without one, cuBLAS allocates memory of its own, which adds nodes to a captured graph
        status = status or cublas.cublasSetWorkspace_v2(handle, _Address(workspace), ctypes.c_size_t(workspace_bytes))
    status = status or cublas.cublasGemmEx(
        handle, a_transposed, b_transposed, M, N, K, _ONE, _Address(a), kind, a_stride, _Address(b), kind, b_stride,
        beta, _Address(out), out_kind, out_stride, compute, _DEFAULT_ALGORITHM,
    )  # fmt: skip
    if workspace:  # setting the stream, even to the same one, gives the handle its default workspace back
        stream = _Address(_compat.current_stream(torch.cuda.current_device()))
        status = cublas.cublasSetStream_v2(handle, stream) or status
    if status:
        dtype = next(dtype for dtype, code in _DATA_TYPES.items() if code == kind)
        raise RuntimeError(f"cuBLAS failed with status {status} on a {N} x {K} by {K} x {M} matmul in {dtype}")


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
