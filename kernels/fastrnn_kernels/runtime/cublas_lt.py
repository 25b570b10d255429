"""GEMMs in 16 bits that share one choice of kernel among similar numbers of rows.

cuBLAS takes about 0.15 ms to choose a 16-bit kernel for a size that it has not seen, and each new T brings three such
sizes. cuBLASLt lets the caller name the kernel. So it is asked once for the number of rows rounded up, and its answer
serves every number that rounds to the same. The choice depends on the sizes alone, never on the earlier calls.
"""

import ctypes
import functools
import weakref
from ctypes import byref, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any, NamedTuple

import torch

from .. import _compat
from ..sizes import MB, coarse

# From cublasLt.h and library_types.h.
DATA_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}
COMPUTE_FP32 = 68
_TRANSPOSE_A, _TRANSPOSE_B = 3, 4
_MAX_WORKSPACE, _REDUCTION_SCHEMES, _ALIGNMENTS = 1, 3, (5, 6, 7, 8)
_REDUCE_IN_FP32 = 2
_UNSUITABLE = 7, 15  # the statuses for a kernel that does not match the sizes, and for one that is not supported

ALIGNMENT = 16  # bytes, of all three matrices
MAX_WORK = 1 << 35  # multiplications. Larger GEMMs keep the GPU busy while cuBLAS chooses, and gain from an exact fit
WORKSPACE_BYTES = 32 * MB  # the most that a kernel may ask for
ZERO, ONE = byref(ctypes.c_float(0)), byref(ctypes.c_float(1))


class Operands(NamedTuple):
    """All that a choice of kernel depends on, except the sizes. A stride is the distance between a tensor's rows."""

    device: int
    handle: int  # torch's for this thread, since a cuBLAS handle is also one of cuBLASLt
    dtype: torch.dtype
    out_dtype: torch.dtype
    a_transposed: bool
    a_stride: int
    b_transposed: bool
    b_stride: int
    out_stride: int


class _Kernel(ctypes.Structure):
    """cublasLtMatmulHeuristicResult_t, whose first field is the cublasLtMatmulAlgo_t."""

    _fields_ = (("algorithm", c_uint64 * 8), ("workspace_bytes", c_size_t), ("rest", c_int * 6))


class _Layout:
    """The descriptor of a row-major matrix, which cuBLAS sees transposed. ctypes passes it as its address."""

    def __init__(self, dtype: torch.dtype, rows: int, columns: int, stride: int) -> None:
        sizes = c_uint64(columns), c_uint64(rows), c_int64(stride)
        self._as_parameter_ = _create("MatrixLayout", DATA_TYPES[dtype], *sizes)
        weakref.finalize(self, _library().cublasLtMatrixLayoutDestroy, self._as_parameter_)


_layout = functools.lru_cache(maxsize=4096)(_Layout)  # a layer's GEMMs share their matrices' sizes
_allocator = functools.cache(_compat.cuda.allocator)


class Matmul:
    """The descriptors of [M, K] by [K, N]. cuBLAS is column-major, so it computes b.T @ a.T."""

    def __init__(self, operands: Operands, M: int, N: int, K: int) -> None:
        device, handle, dtype, out_dtype, a_transposed, a_stride, b_transposed, b_stride, out_stride = operands
        self._device, self._handle, self._kernel = device, c_void_p(handle), _Kernel()
        self._operation = _operation(a_transposed, b_transposed)
        self._a = _layout(dtype, *((K, M) if a_transposed else (M, K)), a_stride)
        self._b = _layout(dtype, *((N, K) if b_transposed else (K, N)), b_stride)
        self._out = _layout(out_dtype, M, N, out_stride)

    def choose_kernel(self) -> _Kernel | None:
        count = c_int()
        found = self._ask(
            _library().cublasLtMatmulAlgoGetHeuristic, _preference(), 1, byref(self._kernel), byref(count)
        )
        return self._kernel if found and count.value else None

    def adopt(self, kernel: _Kernel) -> bool:
        """Whether a kernel that was chosen for other sizes can compute this matmul. If so, `run` will use it."""
        fits = self._ask(_library().cublasLtMatmulAlgoCheck, byref(kernel), byref(self._kernel))
        self._kernel.algorithm = kernel.algorithm
        self._kernel.workspace_bytes = max(self._kernel.workspace_bytes, kernel.workspace_bytes)
        return fits

    def run(self, a: int, b: int, out: int, add: bool) -> int:
        """Takes the matrices' addresses, and returns cuBLAS's status."""
        size, result = self._kernel.workspace_bytes, c_void_p(out)
        workspace = new_workspace(size, self._device) if size else None
        status: int = _library().cublasLtMatmul(
            self._handle, self._operation, ONE, c_void_p(b), self._b, c_void_p(a), self._a, ONE if add else ZERO,
            result, self._out, result, self._out, byref(self._kernel),
            None if workspace is None else c_void_p(workspace.data_ptr()), c_size_t(size),
            c_void_p(_compat.cuda.current_stream(self._device)),
        )  # fmt: skip
        return status

    def _ask(self, function: Any, *args: Any) -> bool:
        status = function(self._handle, self._operation, self._b, self._a, self._out, self._out, *args)
        if status not in _UNSUITABLE:
            _check(status, "find a kernel")
        return not status


def find(operands: Operands, M: int, N: int, K: int) -> Matmul | None:
    """None where cuBLAS should choose for the true size itself. In a weight's gradient, the rows are K."""
    if not 0 < M * N * K < MAX_WORK:
        return None
    kernel = _kernel(operands, *((M, N, coarse(K)) if operands.a_transposed else (coarse(M), N, K)))
    matmul = Matmul(operands, M, N, K)
    return matmul if kernel is not None and matmul.adopt(kernel) else None


def new_workspace(size: int, device: int) -> torch.Tensor:
    return _allocator(device, True)((size,), (1,), torch.uint8)


@functools.lru_cache(maxsize=4096)
def _kernel(operands: Operands, M: int, N: int, K: int) -> _Kernel | None:
    return Matmul(operands, M, N, K).choose_kernel()


@functools.cache
def _operation(a_transposed: bool, b_transposed: bool) -> c_void_p:
    operation = _create("MatmulDesc", COMPUTE_FP32, DATA_TYPES[torch.float32])
    _set("MatmulDesc", operation, {_TRANSPOSE_A: c_int(b_transposed), _TRANSPOSE_B: c_int(a_transposed)})
    return operation


@functools.cache
def _preference() -> c_void_p:
    preference, alignments = _create("MatmulPreference"), dict.fromkeys(_ALIGNMENTS, c_int(ALIGNMENT))
    limits = {_MAX_WORKSPACE: c_uint64(WORKSPACE_BYTES), _REDUCTION_SCHEMES: c_int(_REDUCE_IN_FP32)}
    _set("MatmulPreference", preference, {**limits, **alignments})
    return preference


def _create(kind: str, *args: Any) -> c_void_p:
    made = c_void_p()
    _check(getattr(_library(), f"cublasLt{kind}Create")(byref(made), *args), f"create a {kind}")
    return made


def _set(kind: str, target: c_void_p, attributes: dict[int, Any]) -> None:
    set_attribute = getattr(_library(), f"cublasLt{kind}SetAttribute")
    for name, value in attributes.items():
        _check(set_attribute(target, name, byref(value), c_size_t(ctypes.sizeof(value))), f"set up a {kind}")


def _check(status: int, action: str) -> None:
    if status:
        raise RuntimeError(f"cuBLASLt failed with status {status} to {action}")


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(f"libcublasLt.so.{str(torch.version.cuda).split('.')[0]}")
