"""The LSTM as loops over time, in the subset of Python that TorchScript compiles.

x is [T, B, I] and a layer's h and c are [B, H]. The loops that cover every layer take states of [L, B, H].
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fastrnn_bench.models.loops.stack import Layer


def activate(gates: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    i, f, g, o = gates.chunk(4, 1)
    c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
    return torch.sigmoid(o) * torch.tanh(c), c


def cell(
    x: Tensor, h: Tensor, c: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor, b_hh: Tensor
) -> tuple[Tensor, Tensor]:
    return activate(torch.mm(x, w_ih.t()) + torch.mm(h, w_hh.t()) + b_ih + b_hh, c)


def layer_of(step: Callable[..., tuple[Tensor, Tensor]]) -> Layer:
    """The loop over `cell`, or over a compiled version of it."""

    def layer(
        x: Tensor, h: Tensor, c: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor, b_hh: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        y = []
        for x_t in x.unbind(0):
            h, c = step(x_t, h, c, w_ih, w_hh, b_ih, b_hh)
            y.append(h)
        return torch.stack(y), h, c

    return layer


layer = layer_of(cell)


def premul_layer(
    x: Tensor, h: Tensor, c: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor, b_hh: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    y = []
    for wx in torch.matmul(x, w_ih.t()).unbind(0):
        h, c = activate(wx + torch.mm(h, w_hh.t()) + b_ih + b_hh, c)
        y.append(h)
    return torch.stack(y), h, c


def premul_bias_layer(
    x: Tensor, h: Tensor, c: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor, b_hh: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    y = []
    for wx in (torch.matmul(x, w_ih.t()) + b_ih).unbind(0):
        h, c = activate(wx + torch.mm(h, w_hh.t()) + b_hh, c)
        y.append(h)
    return torch.stack(y), h, c


def all_layers(x: Tensor, h0: Tensor, c0: Tensor, weights: list[list[Tensor]]) -> tuple[Tensor, Tensor, Tensor]:
    hs, cs = list(h0.unbind(0)), list(c0.unbind(0))
    steps = list(x.unbind(0))
    for k, (w_ih, w_hh, b_ih, b_hh) in enumerate(weights):
        h, c = hs[k], cs[k]
        # Each output replaces its input. A list that started empty inside this loop would be taken for a constant by
        # TorchScript's optimiser, and grow with every call.
        for t in range(len(steps)):
            h, c = cell(steps[t], h, c, w_ih, w_hh, b_ih, b_hh)
            steps[t] = h
        hs[k], cs[k] = h, c
    return torch.stack(steps), torch.stack(hs), torch.stack(cs)


def final_state(x: Tensor, h0: Tensor, c0: Tensor, weights: list[list[Tensor]]) -> tuple[Tensor, Tensor]:
    hs, cs = list(h0.unbind(0)), list(c0.unbind(0))
    for x_t in x.unbind(0):
        below = x_t
        for k, (w_ih, w_hh, b_ih, b_hh) in enumerate(weights):
            below, c = cell(below, hs[k], cs[k], w_ih, w_hh, b_ih, b_hh)
            hs[k], cs[k] = below, c
    return torch.stack(hs), torch.stack(cs)


def zoneout_cell(
    x: Tensor, h: Tensor, c: Tensor, mask: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor, b_hh: Tensor
) -> tuple[Tensor, Tensor]:
    """`mask` is 1 where a unit takes its new h, and 0 where it keeps the old one."""
    new_h, c = cell(x, h, c, w_ih, w_hh, b_ih, b_hh)
    return h + mask * (new_h - h), c


def zoneout_layer(step: Callable[..., tuple[Tensor, Tensor]] = zoneout_cell) -> Layer:
    """The loop over `zoneout_cell`, or over a compiled version of it. Its `masks` are [T, B, H]."""

    def layer(
        x: Tensor, h: Tensor, c: Tensor, masks: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor, b_hh: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        y = []
        for x_t, mask in zip(x.unbind(0), masks.unbind(0)):  # noqa: B905 (TorchScript's zip has no `strict`)
            h, c = step(x_t, h, c, mask, w_ih, w_hh, b_ih, b_hh)
            y.append(h)
        return torch.stack(y), h, c

    return layer
