"""FlashRNN's LSTM, in its Triton backend. Its CUDA backends do not build with CUDA 13."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from fastrnn_bench import _compat
from fastrnn_bench.models.building import skipped_on
from fastrnn_bench.models.definition import NO_PROJECTION, ModelDef, Unsupported
from fastrnn_bench.models.loops.stack import Stack
from fastrnn_bench.models.problem import Problem, sequence_model, weights_by_layer

HIDDEN_SIZES = (16, 32, 64)  # one program holds a whole head, and an LSTM is one head


def flashrnn_model(problem: Problem) -> ModelDef:
    """FlashRNN's fused Triton kernel, which takes up to 64 units."""
    H = problem.hidden_size
    if problem.proj_size:
        raise Unsupported(NO_PROJECTION)
    if H not in HIDDEN_SIZES:
        raise Unsupported("FlashRNN's Triton kernel takes 16, 32 or 64 units")
    import triton
    from flashrnn import flashrnn

    def layer(x: Tensor, h: Tensor, c: Tensor, w_ih: Tensor, R: Tensor, bias: Tensor) -> Any:
        wx = linear(x, w_ih).unflatten(2, (4, 1, H)).transpose(0, 1)  # [B, T, gates, heads, H]
        if wx.dtype == torch.float32 and not _compat.allows_tf32():
            raise Unsupported("FlashRNN's Triton kernel computes fp32 in TF32")
        initial = torch.stack([h, c])[:, :, None, None]  # [states, B, 1, heads, H]
        dtype = str(wx.dtype).removeprefix("torch.")
        states, final = flashrnn(wx, R, bias, initial, function="lstm", backend="triton_fused", dtype=dtype)
        return states[0, :, :, 0].transpose(0, 1), *final[:, :, 0, 0]

    weights = [
        [
            w["weight_ih"],
            problem.own_layout(w["weight_hh"].view(4, 1, H, H)),
            problem.own_layout((w["bias_ih"] + w["bias_hh"]).view(4, 1, H)),
        ]
        for w in weights_by_layer(problem)
    ]
    stack = Stack([layer] * len(weights), problem.bidirectional, problem.dropout)
    model = sequence_model(problem, lambda x, state: stack(x, state, weights), [w for own in weights for w in own])
    # FlashRNN 1.0.8 uses block pointers, which Triton 3.9 lacks, and its backward pass does not compile in 16 bits.
    return skipped_on(triton.CompilationError, f"FlashRNN does not compile in Triton {triton.__version__}", model)
