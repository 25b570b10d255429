"""Writes a convolution as a GEMM of its weight and the patches of its operand (im2col).

In strict fp32, cuDNN has no tensor cores, and turns to FFTs and to Winograd's algorithm. At a ConvLSTM's sizes, those
were slower than GEMMs, took workspaces larger than all that is saved, and gave a weight's gradient ten times the error.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...compiler.frontend.general import Convolution
from ...runtime.split_k import tail_at_risk
from ...sizes import MB

MIN_CHANNELS = 128  # of the result. With fewer, the patches take about as long to write and read as to multiply
MAX_PATCH_BYTES = 64 * MB


def is_better_as_gemm(convolution: Convolution) -> bool:
    """A cell is captured again when matmul's precision changes, so the GEMM never rounds more than cuDNN would."""
    result, _, weight = convolution
    is_transposed, _, groups = result.args[6:]
    switches: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn.conv]  # type: ignore[attr-defined]
    if (
        result.dtype != torch.float32
        or is_transposed
        or groups > 1
        or any(x.fp32_precision == "tf32" for x in switches)
    ):
        return False
    N, K = weight.shape[0], math.prod(weight.shape[1:])
    if N < MIN_CHANNELS or not 0 < 4 * K * (positions := result.numel // N) <= MAX_PATCH_BYTES:
        return False
    return not any(tail_at_risk(*sizes, 4) for sizes in [(N, positions, K), (K, positions, N), (N, K, positions)])


def as_gemm(convolution: Convolution, tensors: dict[Any, Any], T: int) -> Tensor:
    """The positions are the last axis of both the patches and the product, as they are of the operand."""
    x, weight, bias, *settings = convolution.result.args[:6]
    (B, N, *sizes), kernel = convolution.result.shape, weight.shape[2:]
    strides, paddings, dilations = (list(each) * (len(sizes) // len(each)) for each in settings)
    patches = functional.pad(tensors[x], [side for padding in reversed(paddings) for side in (padding, padding)])
    for axis, window in enumerate(zip(kernel, strides, dilations, strict=True), start=2):
        patches = _Windows.apply(patches, axis, *window)
    axes = list(range(patches.dim()))
    patches = patches.permute(1, *axes[-len(sizes) :], 0, *axes[2 : -len(sizes)]).reshape(-1, B * math.prod(sizes))
    product: Tensor = tensors[weight].flatten(1) @ patches
    if bias is not None:
        product = product + tensors[bias][:, None]
    return product.view(N, B, *sizes).transpose(0, 1).contiguous()


class _Windows(torch.autograd.Function):
    """`unfold` with a dilation. Inductor would compile that operator's own gradient to atomic additions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: int, size: int, stride: int, dilation: int) -> Tensor:
        ctx.settings = x.shape, axis, stride, dilation
        return x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]

    @staticmethod
    def backward(ctx: Any, d: Tensor) -> tuple[Any, ...]:
        shape, axis, stride, dilation = ctx.settings
        span = (d.shape[axis] - 1) * stride + 1
        terms = [
            torch.ops.aten.slice_backward(term, shape, axis, n * dilation, n * dilation + span, stride)
            for n, term in enumerate(d.unbind(-1))
        ]
        return sum(terms[1:], terms[0]), None, None, None, None
