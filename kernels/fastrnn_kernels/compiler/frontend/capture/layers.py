"""The operators behind nn.LSTM, nn.GRU and nn.RNN, written out for one step. Dynamo traces these in their place."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..aten.decompositions import gru_cell, lstm_cell


def _layers(
    mode: str,
    x: Tensor,
    states: Any,
    weights: Any,
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    time = 1 if batch_first else 0
    if not isinstance(has_biases, bool) or x.shape[time] != 1:  # the operator's other form takes a packed sequence
        raise NotImplementedError("a step may call nn.LSTM, nn.GRU or nn.RNN only on a sequence of one step")
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64 and (x.is_cuda or mode == "lstm"):
        dtype = torch.get_autocast_dtype(x.device.type)  # as in cuDNN and oneDNN, which the check then confirms
        states, weights = [state.to(dtype) for state in states], [weight.to(dtype) for weight in weights]
    directions = 2 if bidirectional else 1
    count, x, results = len(weights) // (layers * directions), x.squeeze(time), []
    for first in range(0, layers * directions, directions):
        if first and dropout:
            x = functional.dropout(x, dropout, train)
        for index in range(first, first + directions):
            own = weights[index * count : (index + 1) * count]
            results.append(_cell(mode, x, [state[index] for state in states], own, has_biases))
        x = torch.cat([result[0] for result in results[first:]], 1)
    return x.unsqueeze(time), *[torch.stack([result[n] for result in results]) for n in range(len(states))]


def _cell(mode: str, x: Tensor, states: list[Tensor], weights: Any, has_biases: bool) -> list[Tensor]:
    wx = functional.linear(x, weights[0], weights[2] if has_biases else None)
    rh = functional.linear(states[0], weights[1], weights[3] if has_biases else None)
    if mode == "lstm":
        h, c, _ = lstm_cell(wx, rh, states[1])
        return [functional.linear(h, weights[-1]) if len(weights) % 2 else h, c]
    if mode == "gru":
        return [gru_cell(wx, rh, states[0])[0]]
    return [(wx + rh).tanh() if mode == "tanh" else (wx + rh).relu()]


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    torch.lstm: lambda x, states, *rest: _layers("lstm", x, states, *rest),
    torch.gru: lambda x, h, *rest: _layers("gru", x, [h], *rest),
    torch.rnn_tanh: lambda x, h, *rest: _layers("tanh", x, [h], *rest),
    torch.rnn_relu: lambda x, h, *rest: _layers("relu", x, [h], *rest),
}
