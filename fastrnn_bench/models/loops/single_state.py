"""The cells whose only state is h, as loops that TorchScript can compile.

Each loop projects the input of all steps with one matmul. `w` holds a layer's weights by name, `wx` is one step's
input projection, and `rh` is its recurrent projection.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastrnn_bench.models.loops.layernorm import norm
from fastrnn_bench.models.loops.stack import Layer, Wrap


class Loop(NamedTuple):
    project: Callable[..., Tensor]  # (x, w) -> wx of every step
    step: Callable[..., Tensor]  # (wx, h, w) -> the next h

    def layer(self, wrap: Wrap = lambda step: step) -> Layer:
        project, step = self.project, wrap(self.step)  # TorchScript can call a closure's variables, but not fields

        def layer(x: Tensor, h: Tensor, w: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
            y = []
            for wx in project(x, w).unbind(0):
                h = step(wx, h, w)
                y.append(h)
            return torch.stack(y), h

        return layer


def _project_input(x: Tensor, w: dict[str, Tensor]) -> Tensor:
    return torch.matmul(x, w["weight_ih"].t()) + w["bias_ih"]


def _project_and_normalise_input(x: Tensor, w: dict[str, Tensor]) -> Tensor:
    return norm(torch.matmul(x, w["weight_ih"].t()), w["gain_ih"], w["bias_ih"])


def _project_state(h: Tensor, w: dict[str, Tensor]) -> Tensor:
    return torch.mm(h, w["weight_hh"].t()) + w["bias_hh"]


def _gru_gates(wx: Tensor, rh: Tensor, h: Tensor) -> Tensor:
    wx_r, wx_z, wx_n = wx.chunk(3, 1)
    rh_r, rh_z, rh_n = rh.chunk(3, 1)
    n = torch.tanh(wx_n + torch.sigmoid(wx_r + rh_r) * rh_n)
    return n + torch.sigmoid(wx_z + rh_z) * (h - n)


def _gru_step(wx: Tensor, h: Tensor, w: dict[str, Tensor]) -> Tensor:
    return _gru_gates(wx, _project_state(h, w), h)


def _layernorm_gru_step(wx: Tensor, h: Tensor, w: dict[str, Tensor]) -> Tensor:
    return _gru_gates(wx, norm(torch.mm(h, w["weight_hh"].t()), w["gain_hh"], w["bias_hh"]), h)


def _tanh_step(wx: Tensor, h: Tensor, w: dict[str, Tensor]) -> Tensor:
    return torch.tanh(wx + _project_state(h, w))


def _relu_step(wx: Tensor, h: Tensor, w: dict[str, Tensor]) -> Tensor:
    return torch.relu(wx + _project_state(h, w))


def _indrnn_step(wx: Tensor, h: Tensor, w: dict[str, Tensor]) -> Tensor:
    return torch.tanh(wx + h * w["weight_hh"] + w["bias_hh"])


gru = Loop(_project_input, _gru_step)
layernorm_gru = Loop(_project_and_normalise_input, _layernorm_gru_step)
rnn_tanh = Loop(_project_input, _tanh_step)
rnn_relu = Loop(_project_input, _relu_step)
indrnn = Loop(_project_input, _indrnn_step)
layernorm_indrnn = Loop(_project_and_normalise_input, _indrnn_step)
