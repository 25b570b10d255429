"""The cells of the preset `cells`, which loads this file as a plugin. cuDNN has none of them.

Each is ordinary PyTorch, as its users write it. The type annotations let TorchScript compile it.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import fastrnn_bench as fb


@fb.register_cell("slstm", states=4)
class SLSTM(nn.Module):
    """xLSTM's sLSTM: exponential gates with a normaliser n and a stabiliser m, and a recurrent matrix for each head."""

    def __init__(self, input_size: int, hidden_size: int, heads: int = 4) -> None:
        super().__init__()
        if hidden_size % heads:
            raise NotImplementedError(f"needs a hidden size that its {heads} heads divide")
        self.heads, head_size = heads, hidden_size // heads
        self.input = nn.Linear(input_size, 4 * hidden_size)
        self.recurrent = nn.Parameter(torch.empty(4, heads, head_size, head_size))
        nn.init.uniform_(self.recurrent, -(head_size**-0.5), head_size**-0.5)

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        h, c, n, m = state
        rh = torch.einsum("bnd,gnde->bgne", h.unflatten(1, (self.heads, -1)), self.recurrent)
        log_i, f, z, o = (self.input(x) + rh.flatten(1)).chunk(4, 1)
        log_f = m + functional.logsigmoid(f)
        m = torch.maximum(log_i, log_f)
        i, f = torch.exp(log_i - m), torch.exp(log_f - m)
        c, n = f * c + i * torch.tanh(z), f * n + i
        return torch.sigmoid(o) * c / n, c, n, m


@fb.register_cell("peephole", states=2)
class PeepholeLSTM(nn.Module):
    """An LSTM whose three gates also see the cell state, as in ONNX."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.linear = nn.Linear(input_size + hidden_size, 4 * hidden_size)
        self.peep = nn.Parameter(0.1 * torch.randn(3, hidden_size))

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        h, c = state
        i, f, g, o = self.linear(torch.cat([x, h], 1)).chunk(4, 1)
        c = torch.sigmoid(f + self.peep[0] * c) * c + torch.sigmoid(i + self.peep[1] * c) * torch.tanh(g)
        return torch.sigmoid(o + self.peep[2] * c) * torch.tanh(c), c


@fb.register_cell("reset_first_gru")
class ResetFirstGRU(nn.Module):
    """A GRU that resets h before the candidate's matmul, as ONNX's does. So a step has two dependent matmuls."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.input = nn.Linear(input_size, 3 * hidden_size)
        self.gates = nn.Linear(hidden_size, 2 * hidden_size, bias=False)
        self.candidate = nn.Linear(hidden_size, hidden_size, bias=False)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        wx_r, wx_z, wx_n = self.input(x).chunk(3, 1)
        rh_r, rh_z = self.gates(h).chunk(2, 1)
        r, z = torch.sigmoid(wx_r + rh_r), torch.sigmoid(wx_z + rh_z)
        return z * h + (1 - z) * torch.tanh(wx_n + self.candidate(r * h))


@fb.register_cell("sum_norm_lstm", states=2)
class SumNormLSTM(nn.Module):
    """An LSTM that normalises the sum of its two projections, and its cell state, as torchaudio's RNN-T does."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.input = nn.Linear(input_size, 4 * hidden_size, bias=False)
        self.recurrent = nn.Linear(hidden_size, 4 * hidden_size, bias=False)
        self.gate_norm, self.cell_norm = nn.LayerNorm(4 * hidden_size), nn.LayerNorm(hidden_size)

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        h, c = state
        i, f, g, o = self.gate_norm(self.input(x) + self.recurrent(h)).chunk(4, 1)
        c = self.cell_norm(torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g))
        return torch.sigmoid(o) * torch.tanh(c), c


@fb.register_cell("ctrnn")
class CTRNN(nn.Module):
    """A continuous-time rate network under Dale's law: four units in five excite the others, and the fifth inhibits."""

    signs: Tensor

    def __init__(self, input_size: int, hidden_size: int, alpha: float = 0.2) -> None:
        super().__init__()
        self.alpha = alpha  # the time step over the time constant
        self.input = nn.Linear(input_size, hidden_size)
        self.recurrent = nn.Parameter(0.5 * hidden_size**-0.5 * torch.randn(hidden_size, hidden_size))
        # Inhibition is four times as strong, which balances the network. No unit connects to itself.
        signs = torch.where(torch.arange(hidden_size) % 5 == 0, -4.0, 1.0)
        self.register_buffer("signs", signs[:, None] * (1 - torch.eye(hidden_size)))

    def forward(self, x: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        drive = self.input(x) + torch.relu(v) @ (self.recurrent.abs() * self.signs)
        v = (1 - self.alpha) * v + self.alpha * drive
        return torch.relu(v), v


class Spike(torch.autograd.Function):
    """A step function, with the gradient of an arctangent in place of its own."""

    @staticmethod
    def forward(ctx: Any, excess: Tensor) -> Tensor:
        ctx.save_for_backward(excess)
        return (excess > 0).to(excess.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (excess,) = ctx.saved_tensors
        return grad / (1 + (math.pi * excess) ** 2)


@fb.register_cell("adaptive_lif", states=3)
class AdaptiveLIF(nn.Module):
    """Recurrent leaky integrate-and-fire neurons, with spikes s, a potential u and an adaptation current w."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.input = nn.Linear(input_size, hidden_size)
        nn.init.normal_(self.input.weight, std=4 * input_size**-0.5)  # strong enough to make the neurons fire
        self.recurrent = nn.Linear(hidden_size, hidden_size, bias=False)
        self.alpha = nn.Parameter(torch.empty(hidden_size).uniform_(0.82, 0.95))  # the decay of u
        self.beta = nn.Parameter(torch.empty(hidden_size).uniform_(0.9, 0.97))  # the decay of w
        self.a = nn.Parameter(torch.empty(hidden_size).uniform_(0, 0.2))  # how u drives w
        self.b = nn.Parameter(torch.empty(hidden_size).uniform_(0, 0.5))  # how a spike drives w

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        s, u, w = state
        w = self.beta * w + self.a * u + self.b * s
        u = self.alpha * (u - s.detach()) + (1 - self.alpha) * (self.input(x) + self.recurrent(s) - w)
        return Spike.apply(u - 1), u, w


@fb.register_cell("mingru")
class MinGRU(nn.Module):
    """A GRU whose gate and candidate see only the input, so that there is no recurrent matmul."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.input = nn.Linear(input_size, 2 * hidden_size)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        z, candidate = self.input(x).chunk(2, 1)
        return h + torch.sigmoid(z) * (candidate - h)
