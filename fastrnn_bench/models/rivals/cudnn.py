"""An LSTM, GRU or Elman RNN in one of cuDNN's algorithms."""

from typing import Any

import torch
from torch import Tensor

from fastrnn_bench.models.definition import ModelDef, Unsupported
from fastrnn_bench.models.problem import Problem, sequence_model, weights_by_layer
from fastrnn_bench.models.rivals.cudnn_api import Rnn


def cudnn_model(problem: Problem, cell: str, algorithm: str) -> ModelDef:
    rnn = Rnn(problem, cell, algorithm)
    weights = problem.own_layout(_flat_weights(rnn, problem))

    def forward(x: Tensor, state: Any) -> tuple[Tensor, Any]:
        if torch.is_autocast_enabled(x.device.type):
            raise Unsupported("cuDNN's C API has no autocast")
        h0, c0 = state if cell == "lstm" else (state, None)
        if torch.is_grad_enabled():
            y, h, c = _Training.apply(rnn, weights, x, h0, c0)
        else:
            y, h, c, _ = rnn.forward(weights, x, h0, c0, training=False)
        return y, (h, c) if cell == "lstm" else h

    return sequence_model(problem, forward, [weights])


def _flat_weights(rnn: Rnn, problem: Problem) -> Tensor:
    """cuDNN numbers a layer's matrices: the input's gates in torch's order, the state's, and then the projection."""
    blank, H = rnn.new_weights(), problem.hidden_size
    pieces: dict[int, Tensor] = {}  # by offset
    for layer, w in enumerate(weights_by_layer(problem)):
        matrices: list[tuple[Tensor, ...]] = []
        for source in "ih", "hh":
            matrices += zip(w[f"weight_{source}"].split(H), w[f"bias_{source}"].split(H), strict=True)
        if problem.proj_size:
            matrices.append((w["weight_hr"],))
        for number, tensors in enumerate(matrices):
            pieces.update(zip(rnn.offsets(blank, layer, number), tensors, strict=False))
    parts, end = [], 0
    for offset, piece in sorted(pieces.items()):
        parts += [blank[end:offset], piece.flatten()]
        end = offset + piece.numel()
    return torch.cat([*parts, blank[end:]])


class _Training(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rnn: Rnn, weights: Tensor, x: Tensor, h0: Tensor, c0: Tensor | None) -> tuple[Any, ...]:
        y, h, c, reserve = rnn.forward(weights, x, h0, c0, training=True)
        ctx.rnn = rnn
        ctx.set_materialize_grads(False)  # cuDNN takes a null pointer for a final state's gradient of zero
        ctx.save_for_backward(weights, x, h0, c0, y, reserve)
        return y, h, c

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
        saved = ctx.saved_tensors
        dy, dh, dc = (None if gradient is None else gradient.contiguous() for gradient in gradients)
        return None, *ctx.rnn.backward(saved, torch.zeros_like(saved[4]) if dy is None else dy, dh, dc)
