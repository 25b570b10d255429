"""The RNN calls of cuDNN's C API. Unlike torch, they let the caller choose the algorithm."""

import ctypes
from ctypes import byref, c_float, c_int, c_size_t, c_ulonglong, c_void_p
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fastrnn_bench import _compat
from fastrnn_bench.models.definition import Unsupported
from fastrnn_bench.models.problem import Problem

# The values of cuDNN's enums.
ALGORITHMS = {"standard": 0, "persist_static": 1, "persist_dynamic": 2, "persist_static_small_h": 3}
_CELLS = {"rnn_relu": 0, "rnn_tanh": 1, "lstm": 2, "gru": 3}
_DATA_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 9}
_DEFAULT_MATH, _TENSOR_OP_MATH, _FMA_MATH = 0, 1, 3  # in fp32, the first allows TF32 and the last forbids it
_DOUBLE_BIAS, _LINEAR_INPUT, _SEQ_MAJOR_PACKED, _ADD_GRADIENTS, _NO_FLAGS = 2, 0, 1, 0, 0
_NOT_SUPPORTED = range(3000, 4000)


class Rnn:
    """An RNN at one sequence length. Its weights are one flat tensor."""

    def __init__(self, problem: Problem, cell: str, algorithm: str) -> None:
        T, B, I, H, L = problem.seq_len, problem.batch, problem.input_size, problem.hidden_size, problem.layers
        D, P, kind = 1 + problem.bidirectional, problem.proj_size or H, _DATA_TYPES[problem.dtype]
        math = _TENSOR_OP_MATH if problem.dtype.itemsize < 4 else _DEFAULT_MATH if _compat.allows_tf32() else _FMA_MATH
        self._rnn = _rnn_descriptor(algorithm, cell, kind, math, B, D, sizes=(I, H, P, L))
        self._algorithm, self._dtype, self._y_shape = algorithm, problem.dtype, (T, B, D * P)
        self._lengths = torch.full((B,), T, dtype=torch.int32, device=problem.device)
        self._x, self._y = (_sequence_descriptor(kind, T, B, width) for width in (I, D * P))
        self._h, self._c = (_state_descriptor(kind, L * D, B, width) for width in (P, H))
        self._weight_bytes = c_size_t()
        self._call("GetRNNWeightSpaceSize", byref(self._weight_bytes))
        self._space_bytes = {training: self._space_sizes(training) for training in (False, True)}

    def new_weights(self) -> Tensor:
        return self._lengths.new_zeros(self._weight_bytes.value // self._dtype.itemsize, dtype=self._dtype)

    def offsets(self, weights: Tensor, layer: int, matrix: int) -> list[int]:
        """Where a matrix starts in `weights`, and then its bias if it has one. `layer` counts each direction."""
        addresses = c_void_p(), c_void_p()
        outputs = [part for address in addresses for part in (_scratch_descriptor(), byref(address))]
        self._call("GetRNNWeightParams", layer, self._weight_bytes, weights, matrix, *outputs)
        return [(address.value - weights.data_ptr()) // weights.itemsize for address in addresses if address.value]

    def forward(self, weights: Tensor, x: Tensor, h0: Tensor, c0: Tensor | None, training: bool) -> tuple[Any, ...]:
        """Returns y, h, c and the reserve space, which `backward` needs."""
        y, h, c = x.new_empty(self._y_shape), torch.empty_like(h0), _like(c0)
        work, reserve = map(self._new_space, self._space_bytes[training])
        _use_current_stream()
        tensors = self._x, x, self._y, y, self._h, h0, h, self._c, c0, c, self._weight_bytes, weights
        self._call("RNNForward", int(training), self._lengths, *tensors, *_sized(work), *_sized(reserve))
        return y, h, c, reserve

    def backward(self, saved: tuple[Any, ...], dy: Tensor, dh: Tensor | None, dc: Tensor | None) -> tuple[Any, ...]:
        """`saved` is weights, x, h0, c0, y and the reserve space. Returns the gradients of the first four."""
        weights, x, h0, c0, y, reserve = saved
        dweights, dx, dh0, dc0 = torch.zeros_like(weights), torch.empty_like(x), torch.empty_like(h0), _like(c0)
        spaces = *_sized(self._new_space(self._space_bytes[True][0])), *_sized(reserve)
        _use_current_stream()
        tensors = self._y, y, dy, self._x, dx, self._h, h0, dh, dh0, self._c, c0, dc, dc0, self._weight_bytes, weights
        self._call("RNNBackwardData_v8", self._lengths, *tensors, *spaces)
        operands = self._x, x, self._h, h0, self._y, y, self._weight_bytes, dweights
        self._call("RNNBackwardWeights_v8", _ADD_GRADIENTS, self._lengths, *operands, *spaces)
        return dweights, dx, dh0, dc0

    def _space_sizes(self, training: bool) -> tuple[int, int]:
        work, reserve = c_size_t(), c_size_t()
        self._call("GetRNNTempSpaceSizes", int(training), self._x, byref(work), byref(reserve))
        return work.value, reserve.value

    def _new_space(self, size: int) -> Tensor:
        return self._lengths.new_empty(size, dtype=torch.uint8)

    def _call(self, name: str, *args: Any) -> None:
        _call(name, _handle(), self._rnn, *args, algorithm=self._algorithm)


@cache
def _library() -> Any:
    return ctypes.CDLL("libcudnn.so.9")  # the one that torch has loaded


def _call(name: str, *args: Any, algorithm: str = "standard") -> None:
    """A persistent algorithm refuses a case with any kind of status, such as a failed launch."""
    pointers = (c_void_p(arg.data_ptr()) if isinstance(arg, Tensor) else arg for arg in args)
    if status := getattr(_library(), f"cudnn{name}")(*pointers):
        is_refusal = status in _NOT_SUPPORTED or algorithm != "standard"
        raise (Unsupported if is_refusal else RuntimeError)(f"cudnn{name} returned status {status}")


def _create(kind: str) -> c_void_p:
    _call(f"Create{kind}", byref(created := c_void_p()))
    return created


# Descriptors are small, and are kept for the life of the process.


@cache
def _handle() -> c_void_p:
    return _create("")


@cache
def _scratch_descriptor() -> c_void_p:
    return _create("TensorDescriptor")


@cache
def _rnn_descriptor(
    algorithm: str, cell: str, kind: int, math: int, B: int, D: int, sizes: tuple[int, ...]
) -> c_void_p:
    """`sizes` are the widths of x, c and h, and the number of layers."""
    dropout, rnn = _create("DropoutDescriptor"), _create("RNNDescriptor")
    _call("SetDropoutDescriptor", dropout, _handle(), c_float(0), None, c_size_t(0), c_ulonglong(0))
    modes = ALGORITHMS[algorithm], _CELLS[cell], _DOUBLE_BIAS, D - 1, _LINEAR_INPUT
    types = kind, _DATA_TYPES[torch.float32], math
    _call("SetRNNDescriptor_v8", rnn, *modes, *types, *sizes, dropout, _NO_FLAGS, algorithm=algorithm)
    if algorithm == "persist_dynamic":
        _call("BuildRNNDynamic", _handle(), rnn, B, algorithm=algorithm)  # compiles its kernels
    return rnn


@cache
def _sequence_descriptor(kind: int, T: int, B: int, width: int) -> c_void_p:
    descriptor = _create("RNNDataDescriptor")
    _call("SetRNNDataDescriptor", descriptor, kind, _SEQ_MAJOR_PACKED, T, B, width, (c_int * B)(*[T] * B), None)
    return descriptor


@cache
def _state_descriptor(kind: int, layers: int, B: int, width: int) -> c_void_p:
    descriptor = _create("TensorDescriptor")
    _call("SetTensorNdDescriptor", descriptor, kind, 3, (c_int * 3)(layers, B, width), (c_int * 3)(B * width, width, 1))
    return descriptor


def _use_current_stream() -> None:
    _call("SetStream", _handle(), c_void_p(torch.cuda.current_stream().cuda_stream))


def _sized(space: Tensor) -> tuple[c_size_t, Tensor]:
    return c_size_t(space.numel()), space


def _like(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else torch.empty_like(tensor)
