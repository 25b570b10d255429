"""The tensors of a pass that is being built. A `Ref` stands for each of them, and for T."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..compiler.liveness import Window
from ..compiler.program import Chain, Name
from ..planning.chains import ChainPlan
from ..runtime import gemm, small_gemm
from ..runtime.prepared import PassBuilder, Ref


class Frame:
    """`values` and `gradients` have the tensors so far by name. One that is absent or None counts as zeros."""

    def __init__(self, builder: PassBuilder, chain: Chain, plan: ChainPlan, B: int, given: Iterable[Name]) -> None:
        self.builder, self.chain, self.plan, self.B = builder, chain, plan, B
        self.values: dict[Name, Any] = dict(zip(given, builder.inputs, strict=False))
        self.gradients: dict[Name, Any] = {}

    def precision(self, dtype: torch.dtype) -> str:
        return self.plan.precisions[self.chain.dtypes.index(dtype)]

    def linear(
        self, N: int, K: int, rows: Name, width: int, stride: int, dtype: torch.dtype
    ) -> gemm.Linear | small_gemm.SmallLinear:
        """The GEMMs of a weight [N, K] and the sequence `rows`, whose results have this width and stride."""
        precision = self.precision(dtype)
        if self.B <= self.plan.small_batch and small_gemm.takes(N, K, dtype, precision, self.builder.device):
            return small_gemm.SmallLinear(N, K, self.chain.specs[rows].at(1, 1)[-1], stride, dtype)
        return gemm.Linear(self.builder, N, K, width, dtype, precision, B=self.B, results_stride=stride)

    def values_of(self, names: Iterable[Name]) -> list[Any]:
        return [self.values.get(name) for name in names]

    def new(self, name: Name, two_steps: bool = False) -> Ref:
        """An empty tensor of the shape that this name has. With `two_steps`, a sequence has only two."""
        spec = self.chain.specs[name]
        return self.builder.empty(spec.at(2 if two_steps else self.builder.T, self.B), spec.dtype)

    def zero_padding(self, name: Name, tensor: Ref) -> Ref:
        """Zeroes the columns that no kernel writes. cuBLAS reads them, and so may a hook on saved tensors."""
        if padding := self.chain.specs[name].padding:
            self.builder.call(Tensor.zero_, self.builder.call(Tensor.narrow, tensor, 2, -padding, padding))
        return tensor

    def add_gradient(self, name: Name, gradient: Ref | None) -> None:
        if name in self.gradients and gradient is not None:
            self.builder.call(Tensor.add_, self.gradients[name], gradient)
        elif gradient is not None:
            self.gradients[name] = gradient

    def within(self, window: Window, reverse: bool, d: Ref, rows: Ref) -> list[Ref]:
        """The two factors of a weight's gradient at the window's steps, and their number of rows."""
        if window == Window():
            return [d, rows, self.builder.rows(self.B)]
        return self.builder.call_and_unpack(3, _within, window, reverse, d, rows)


def _within(window: Window, reverse: bool, d: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, int]:
    T, B = d.shape[:2]
    count = min(T, window.stop or T) - window.start
    if count <= 0:  # a graph that was traced for any T may get a shorter sequence. Then d is all zeros
        return d, rows, T * B
    first = window.start if reverse else T - window.start - count
    return d[first : first + count], rows[first : first + count], count * B
