"""One step of each built-in cell. `wx` is the input's matmul, with its norm and bias. Gates are in torch's order."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..arguments import LayerConfig, Weights

States = tuple[Tensor, ...]


def lstm(wx: Tensor, states: States, weights: Weights, config: LayerConfig) -> States:
    h, c = states
    i, f, g, o = (wx + _recurrent(h, weights, config)).chunk(4, -1)
    c = c_out = f.sigmoid() * c + i.sigmoid() * g.tanh()
    if weights.gain_c is not None:
        c_out = torch.layer_norm(c, weights.gain_c.shape, weights.gain_c, weights.bias_c, config.eps)
    h = o.sigmoid() * c_out.tanh()
    if weights.weight_hr is not None:
        h = functional.linear(h, weights.weight_hr)
    return h, c_out if config.carries_norm else c


def gru(wx: Tensor, states: States, weights: Weights, config: LayerConfig) -> States:
    """The reset gate scales the state's share of n, its bias included."""
    (h,) = states
    (wx_r, wx_z, wx_n), (rh_r, rh_z, rh_n) = wx.chunk(3, -1), _recurrent(h, weights, config).chunk(3, -1)
    r, z = (wx_r + rh_r).sigmoid(), (wx_z + rh_z).sigmoid()
    n = (wx_n + r * rh_n).tanh()
    return (n + z * (h - n),)


def elman_tanh(wx: Tensor, states: States, weights: Weights, config: LayerConfig) -> States:
    return ((wx + _recurrent(states[0], weights, config)).tanh(),)


def elman_relu(wx: Tensor, states: States, weights: Weights, config: LayerConfig) -> States:
    return ((wx + _recurrent(states[0], weights, config)).relu(),)


def indrnn(wx: Tensor, states: States, weights: Weights, config: LayerConfig) -> States:
    rh = states[0] * weights.weight_hh
    return ((wx + (rh if weights.bias_hh is None else rh + weights.bias_hh)).tanh(),)


class BuiltinCell(NamedTuple):
    function: Callable[[Tensor, States, Weights, LayerConfig], States]
    gates: int
    states: int = 1
    diagonal: bool = False  # the recurrent weight is a vector


CELLS = {
    "lstm": BuiltinCell(lstm, gates=4, states=2),
    "gru": BuiltinCell(gru, gates=3),
    "tanh": BuiltinCell(elman_tanh, gates=1),
    "relu": BuiltinCell(elman_relu, gates=1),
    "indrnn": BuiltinCell(indrnn, gates=1, diagonal=True),
}


def step(wx: Tensor, states: States, weights: Weights, zoneout_mask: Tensor | None, config: LayerConfig) -> States:
    """The new states of the configured cell, with zoneout on h."""
    h, *rest = CELLS[config.cell].function(wx, states, weights, config)
    if zoneout_mask is not None:
        h = h.where(zoneout_mask, states[0])
    elif config.zoneout:
        h = h.lerp(states[0], config.zoneout)
    return h, *rest


def project(v: Tensor, weight: Tensor, gain: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """A matmul, its norm if it has one, and then the bias."""
    if gain is None:
        return functional.linear(v, weight, bias)
    return torch.layer_norm(functional.linear(v, weight), gain.shape, gain, bias, eps)


def _recurrent(h: Tensor, weights: Weights, config: LayerConfig) -> Tensor:
    return project(h, weights.weight_hh, weights.gain_hh, weights.bias_hh, config.eps)
