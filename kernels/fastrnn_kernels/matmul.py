"""A linear map's three matrix products, with the use of TF32 as an argument.

nn.LSTM follows cuDNN's TF32 switch, which is on by default, and torch.mm follows another, which is off. Flipping
that one around a call would race with other threads. So this file calls the cuBLAS that torch has loaded, on
torch's own handle for the current thread and stream, and names the precision in the call.

All tensors are contiguous and on the current device. A weight is [N, K]. `rows` are [..., K], and their results
`d` or `out` are [..., N]. Either may be wider, and the padding of an operand is zeros. Sums are in fp32, and `out` may
be fp32 too.
"""

import ctypes
import functools

import torch
from torch import Tensor
from torch.nn import functional

from . import recorder
from .engines.spec import GRAIN, padded

LEAST_PADDED_WORK = 1 << 28  # multiplications: what a slow kernel wastes on fewer, some 5 us, the copies would cost
LEAST_PADDED_ROWS = 512  # with fewer, copying the weight takes about as long as multiplying by it
LEAST_PADDED_USES = 384  # likewise for the rows, if each is multiplied by fewer of the weight's

# From cublas_api.h and library_types.h.
_DATA_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}
_COMPUTE_FP32, _COMPUTE_TF32 = 68, 77
_REDUCE_IN_FP32 = 16
_DEFAULT_ALGORITHM = -1

_Address = ctypes.c_void_p  # every other argument is a C int. Declaring them would double the cost of a call
_ZERO, _ONE = ctypes.byref(ctypes.c_float(0)), ctypes.byref(ctypes.c_float(1))


def linear(rows: Tensor, weight: Tensor, out: Tensor, tf32: bool) -> Tensor:
    """out = rows @ weight.T"""
    (N, K), M = weight.shape, out.numel() // out.shape[-1]
    if _pads(M, N, K, out):
        N, K = out.shape[-1], padded(K, GRAIN)
        rows, weight = widened(rows, K), widened(weight, K, N)
    return _product(rows, False, weight, True, out, M, N, K, tf32, False)


def rows_gradient(d: Tensor, weight: Tensor, out: Tensor, tf32: bool, add: bool = False) -> Tensor:
    """out = d @ weight, or with `add`, out += d @ weight"""
    (N, K), M = weight.shape, d.numel() // d.shape[-1]
    if not _pads(M, N, K, d):
        return _product(d, False, weight, False, out, M, K, N, tf32, add)
    weight = widened(weight, padded(K, GRAIN), d.shape[-1])
    if not K % GRAIN:
        return rows_gradient(d, weight, out, tf32, add)
    return _trimmed(rows_gradient(d, weight, out.new_empty(M, padded(K, GRAIN)), tf32), out.view(M, K), add)


def weight_gradient(d: Tensor, rows: Tensor, out: Tensor, tf32: bool, add: bool = False) -> Tensor:
    """out = d.T @ rows, or with `add`, out += d.T @ rows"""
    (N, K), M = out.shape, d.numel() // d.shape[-1]
    if not _pads(M, N, K, d):
        return _product(d, True, rows, False, out, N, K, M, tf32, add)
    wide = out.new_empty(d.shape[-1], padded(K, GRAIN))
    return _trimmed(weight_gradient(d, widened(rows, padded(K, GRAIN)), wide, tf32), out, add)


def _pads(M: int, N: int, K: int, results: Tensor) -> bool:
    """Whether copies that are padded with zeros will repay their launches. The results must have room already.

    On an H100, 12801 x 651 by 651 x 1947 took 331 us in fp16, and 62 once padded. Aligned strides alone gain nothing.
    """
    large = M >= LEAST_PADDED_ROWS and M * N * K >= LEAST_PADDED_WORK and (N >= LEAST_PADDED_USES or not K % GRAIN)
    return bool(N % GRAIN or K % GRAIN) and large and not results.shape[-1] % GRAIN


def widened(matrix: Tensor, columns: int, rows: int = 0) -> Tensor:
    """With zeros added, where it has fewer columns or rows than this."""
    more = max(0, columns - matrix.shape[-1]), max(0, rows - matrix.shape[0])
    return functional.pad(matrix, (0, more[0], 0, more[1])) if any(more) else matrix


def _trimmed(wide: Tensor, out: Tensor, add: bool) -> Tensor:
    corner = wide[: out.shape[0], : out.shape[1]]
    return out.add_(corner) if add else out.copy_(corner)


def _product(
    a: Tensor, a_transposed: bool, b: Tensor, b_transposed: bool, out: Tensor,
    M: int, N: int, K: int, tf32: bool, add: bool,
) -> Tensor:  # fmt: skip
    """[M, K] by [K, N]. Each tensor's rows may be wider than that."""
    a_stride, b_stride, out_stride = a.shape[-1], b.shape[-1], out.shape[-1]
    if not a.is_cuda:  # under Triton's interpreter
        a = a.as_strided((M, K), (1, a_stride) if a_transposed else (a_stride, 1))
        b = b.as_strided((K, N), (1, b_stride) if b_transposed else (b_stride, 1))
        _trimmed(a.float() @ b.float(), out.as_strided((M, N), (out_stride, 1)), add)
        return out
    kind, compute = _DATA_TYPES[a.dtype], _COMPUTE_TF32 if tf32 else _COMPUTE_FP32
    # cuBLAS is column-major: it gets b.T @ a.T.
    recorder.call(
        _gemm, b_transposed, a_transposed, N, M, K, b.data_ptr(), b_stride, a.data_ptr(), a_stride, kind,
        _ONE if add else _ZERO, out.data_ptr(), out_stride, _DATA_TYPES[out.dtype], compute,
    )  # fmt: skip
    return out


def _gemm(
    a_transposed: bool, b_transposed: bool, M: int, N: int, K: int, a: int, a_stride: int, b: int, b_stride: int,
    kind: int, beta: object, out: int, out_stride: int, out_kind: int, compute: int,
) -> None:  # fmt: skip
    """out = a @ b + beta * out, column-major. torch sets the handle's mode anew whenever it takes the handle."""
    cublas, handle = _cublas(), _Address(torch._C._cuda_getCurrentBlasHandle())
    status = cublas.cublasSetMathMode(handle, _REDUCE_IN_FP32) or cublas.cublasGemmEx(
        handle, a_transposed, b_transposed, M, N, K, _ONE, _Address(a), kind, a_stride, _Address(b), kind, b_stride,
        beta, _Address(out), out_kind, out_stride, compute, _DEFAULT_ALGORITHM,
    )  # fmt: skip
    if status:
        dtype = next(dtype for dtype, code in _DATA_TYPES.items() if code == kind)
        raise RuntimeError(f"cuBLAS failed with status {status} on a {N} x {K} by {K} x {M} product in {dtype}")


@functools.cache
def _cublas() -> ctypes.CDLL:
    return ctypes.CDLL(f"libcublas.so.{str(torch.version.cuda).split('.')[0]}")


def _missing() -> str:
    if torch.version.cuda is None:
        return "the kernels need an NVIDIA GPU"
    try:
        _cublas()
    except OSError as error:
        return f"torch's cuBLAS cannot be opened ({error})"
    return ""


MISSING = _missing()  # why these cannot run on this torch's GPUs; empty if it can
