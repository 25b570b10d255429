"""Adds a projection to a pass: its GEMMs, and its bias or norm."""

from collections.abc import Collection

import torch
from torch import Tensor

from ..compiler.frontend.aten.idling import without_idle_rows
from ..compiler.liveness import Window
from ..compiler.program import Name, Projection
from ..runtime import gemm, small_gemm
from ..runtime.padding import zero_padded
from ..runtime.prepared import Ref
from .frame import Frame


def forward(frame: Frame, stage: Projection, save: bool) -> None:
    builder, result = frame.builder, frame.new(stage.result)
    x, weight, bias, gain = frame.values_of(stage.operands)
    if bias is not None:
        builder.call(Tensor.copy_, result, bias)
    linear_of(frame, stage).forward(builder, x, weight, result, builder.rows(frame.B), add=bias is not None)
    if save:
        frame.zero_padding(stage.result, result)
    if gain is not None:
        args = _without_padding(frame, stage, result), (stage.N,), gain, None, stage.eps
        normal, mean, rstd = builder.call_and_unpack(3, torch.native_layer_norm, *args)
        frame.values.update(zip(stage.statistics, (result, mean, rstd), strict=True))
        result = _with_padding(frame, stage, normal)
    frame.values[stage.result] = result


def backward(frame: Frame, stage: Projection, wanted: Collection[Name], window: Window, reverse: bool) -> None:
    """Adds the gradients that are `wanted`. The result's own gradient is zero outside the window."""
    builder, d, linear = frame.builder, frame.gradients.get(stage.result), linear_of(frame, stage)
    if d is None or not any(name in wanted for name in stage.operands):
        return
    x, weight, _, gain = frame.values_of(stage.operands)
    if stage.dtype.is_complex:
        x, weight = (each and builder.call(Tensor.conj, each) for each in (x, weight))
    if gain is not None:
        product, mean, rstd = frame.values_of(stage.statistics)
        d, product = (_without_padding(frame, stage, each) for each in (d, product))
        args = d, product, (stage.N,), mean, rstd, gain, None, (True, True, False)
        d, d_gain, _ = builder.call_and_unpack(3, torch.ops.aten.native_layer_norm_backward.default, *args)
        d = _with_padding(frame, stage, d)
        frame.add_gradient(stage.gain, d_gain)
    if stage.bias in wanted:
        frame.add_gradient(stage.bias, builder.call(Tensor.sum, d, (0, 1)))
    if stage.weight in wanted:  # first, so that x can be freed before its gradient is made
        if stage.idles:
            x = builder.call(without_idle_rows, _without_padding(frame, stage, d), x)
        d_weight, (d_within, x, rows) = frame.new(stage.weight), frame.within(window, reverse, d, x)
        linear.weight_gradient(builder, d_within, x, d_weight, rows, in_pieces=False)
        frame.add_gradient(stage.weight, d_weight)
    if stage.x in wanted:
        adds = stage.x in frame.gradients
        if not adds:
            frame.gradients[stage.x] = frame.new(stage.x)
        linear.input_gradient(builder, d, weight, frame.gradients[stage.x], builder.rows(frame.B), adds)


def linear_of(frame: Frame, stage: Projection) -> gemm.Linear | small_gemm.SmallLinear:
    row_width = stage.N + frame.chain.specs[stage.result].padding
    return frame.linear(stage.N, stage.K, stage.x, row_width, row_width, stage.dtype)


def _without_padding(frame: Frame, stage: Projection, sequence: Ref) -> Ref:
    padding = frame.chain.specs[stage.result].padding
    return frame.builder.call(Tensor.narrow, sequence, 2, 0, stage.N) if padding else sequence


def _with_padding(frame: Frame, stage: Projection, sequence: Ref) -> Ref:
    padding = frame.chain.specs[stage.result].padding
    return frame.builder.call(zero_padded, sequence, stage.N + padding) if padding else sequence
