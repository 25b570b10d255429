"""The layer-norm LSTMs as loops that TorchScript can compile. As in fastrnns, each step does both matmuls."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fastrnn_bench.models.loops.stack import Layer, Wrap

Norm = Callable[[Tensor, Tensor, Tensor], Tensor]


def norm(v: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    return torch.layer_norm(v, [v.size(-1)], gain, bias, 1e-5)


def decomposed_norm(v: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    """A layer norm written in basic operators. As in fastrnns, it has no eps."""
    return (v - v.mean(-1, keepdim=True)) / v.std(-1, unbiased=False, keepdim=True) * gain + bias


def lstm_layer(cell_norm: str | None, normalise: Norm = norm, wrap: Wrap = lambda step: step) -> Layer:
    """`cell_norm` means the same as for fastrnn_kernels.LayerNormLSTM."""

    # Each of these returns the c that h is computed from, and the c that is carried to the next step.
    def carried(c: Tensor, w: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        c_out = normalise(c, w["gain_c"], w["bias_c"])
        return c_out, c_out

    def output(c: Tensor, w: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        return normalise(c, w["gain_c"], w["bias_c"]), c

    def unnormalised(c: Tensor, w: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        return c, c

    apply_cell_norm = {"carried": carried, "output": output, None: unnormalised}[cell_norm]

    def cell(x: Tensor, h: Tensor, c: Tensor, w: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        wx = normalise(torch.mm(x, w["weight_ih"].t()), w["gain_ih"], w["bias_ih"])
        rh = normalise(torch.mm(h, w["weight_hh"].t()), w["gain_hh"], w["bias_hh"])
        i, f, g, o = (wx + rh).chunk(4, 1)
        c_out, c = apply_cell_norm(torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g), w)
        return torch.sigmoid(o) * torch.tanh(c_out), c

    step = wrap(cell)

    def layer(x: Tensor, h: Tensor, c: Tensor, w: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        y = []
        for x_t in x.unbind(0):
            h, c = step(x_t, h, c, w)
            y.append(h)
        return torch.stack(y), h, c

    return layer


class NormCost(nn.Module):
    """The three norms of each step of a layer-norm LSTM, without the LSTM."""

    def __init__(self, state: Tensor) -> None:
        """`state` has the shape, dtype and device of the c that `forward` will get: [layers and directions, B, H]."""
        super().__init__()
        H = state.shape[-1]
        self.gates = state.repeat(1, 1, 4).detach()
        self.norms = nn.ModuleList(nn.LayerNorm(n * H, device=state.device, dtype=state.dtype) for n in (4, 4, 1))

    def forward(self, c: Tensor, steps: int) -> Tensor:
        input_norm, state_norm, cell_norm = self.norms
        for _ in range(steps):
            input_norm(self.gates)
            state_norm(self.gates)
            c = cell_norm(c)
        return c
