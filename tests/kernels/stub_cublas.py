"""Stand-ins for cuBLAS and cuBLASLt."""

import ctypes
from types import SimpleNamespace

import torch

from tests.kernels.stub_driver import STREAM


class StubCublas:
    """Computes fp32 GEMMs in the CPU's memory, as cuBLAS's manual defines them, and records the handle's settings."""

    def __init__(self):
        self.workspace, self.math_mode, self.calls = None, None, []
        self.transposed = []  # the shapes

    def cublasSetMathMode(self, handle, mode):
        self.math_mode = mode
        return 0

    def cublasSetWorkspace_v2(self, handle, address, size):
        self.workspace = address.value, size.value
        return 0

    def cublasSetStream_v2(self, handle, stream):
        assert stream.value == STREAM
        self.workspace = None
        return 0

    def cublasSgeam(self, handle, a_transposed, b_transposed, m, n, alpha, a, lda, beta, b, ldb, c, ldc):
        assert a_transposed and not beta._obj.value
        _column_major(c, m, n, ldc)[:] = alpha._obj.value * _column_major(a, n, m, lda).T
        self.transposed.append((m, n))
        return 0

    def cublasGemmEx(self, handle, a_transposed, b_transposed, m, n, k, alpha, *rest):
        a, _, lda, b, _, ldb, beta, c, _, ldc, compute, _ = rest
        a = _column_major(a, k, m, lda).T if a_transposed else _column_major(a, m, k, lda)
        b = _column_major(b, n, k, ldb).T if b_transposed else _column_major(b, k, n, ldb)
        c = _column_major(c, m, n, ldc)
        if 0 < k % 32 < k // 32:  # the fault of runtime/split_k.py, with a program for each block
            a, b = a[:, : k - k % 32], b[: k - k % 32]
        c[:] = alpha._obj.value * a @ b + (beta._obj.value * c if beta._obj.value else 0)
        self.calls.append(SimpleNamespace(compute=compute, math_mode=self.math_mode, workspace=self.workspace))
        return 0

    def cublasGemmStridedBatchedEx(self, *args):
        *head, a, kind, lda, a_step, b, _, ldb, b_step, beta, c, _, ldc, c_step, count, compute, algorithm = args
        for n in range(count):
            own = [ctypes.c_void_p(x.value + 4 * n * step.value) for x, step in ((a, a_step), (b, b_step), (c, c_step))]
            self.cublasGemmEx(*head, own[0], kind, lda, own[1], kind, ldb, beta, own[2], kind, ldc, compute, algorithm)
        return 0


class StubCublasLt:
    """Computes fp16 GEMMs in the CPU's memory. Each choice of a kernel gives a new one, which needs a workspace."""

    def __init__(self):
        self.objects, self.chosen, self.kernels_run, self.check_status = [], [], [], 0

    def _create(self, made, *args):
        self.objects.append(dict(enumerate(getattr(arg, "value", arg) for arg in args)))
        made._obj.value = len(self.objects)
        return 0

    def _set(self, target, name, value, size):
        self._at(target)[name] = value._obj.value
        return 0

    def _at(self, pointer):
        return self.objects[getattr(pointer, "_as_parameter_", pointer).value - 1]

    cublasLtMatmulDescCreate = cublasLtMatrixLayoutCreate = cublasLtMatmulPreferenceCreate = _create
    cublasLtMatmulDescSetAttribute = cublasLtMatmulPreferenceSetAttribute = _set

    def cublasLtMatrixLayoutDestroy(self, layout):
        self._at(layout).clear()

    def cublasLtMatmulAlgoGetHeuristic(self, handle, operation, a, b, c, d, preference, wanted, kernel, count):
        k = self._at(a)[1 if self._at(operation)[3] else 2]
        self.chosen.append((self._at(d)[2], self._at(d)[1], k))
        kernel._obj.algorithm[0], kernel._obj.workspace_bytes, count._obj.value = len(self.chosen), 256, 1
        return 0

    def cublasLtMatmulAlgoCheck(self, *args):
        return self.check_status

    def cublasLtMatmul(self, handle, operation, alpha, *rest):
        a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout, kernel, workspace, size, stream = rest
        assert workspace.value and size.value == 256 and stream.value == STREAM
        a, b, c, d = (
            _column_major(address, *list(self._at(layout).values())[1:], torch.float16)
            for address, layout in ((a, a_layout), (b, b_layout), (c, c_layout), (d, d_layout))
        )
        a, b = a.T if self._at(operation)[3] else a, b.T if self._at(operation)[4] else b
        d[:] = alpha._obj.value * a.float() @ b.float() + (beta._obj.value * c if beta._obj.value else 0)
        self.kernels_run.append(kernel._obj.algorithm[0])
        return 0


def _column_major(address, rows, columns, stride, dtype=torch.float32):
    memory = (ctypes.c_byte * (((columns - 1) * stride + rows) * dtype.itemsize)).from_address(address.value)
    return torch.frombuffer(memory, dtype=dtype).as_strided((rows, columns), (1, stride))
