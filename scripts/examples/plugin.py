"""An example plugin with two models: a cell of your own, and your own implementation of one of torch's cells.

bench --plugin scripts/examples/plugin.py --models my_peephole,cudnn
bench --plugin scripts/examples/plugin.py --models my_gru,gru_cudnn,gru_triton
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

import fastrnn_bench as fb
from fastrnn_bench import factory

State = tuple[Tensor, Tensor]


class PeepholeCell(nn.Module):
    """An LSTM cell whose three gates also see the cell state c. torch has no such cell."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.linear = nn.Linear(input_size + hidden_size, 4 * hidden_size)
        self.peepholes = nn.Parameter(0.1 * torch.randn(3, hidden_size))

    def forward(self, x: Tensor, state: State) -> State:
        h, c = state
        i, f, g, o = self.linear(torch.cat([x, h], dim=1)).chunk(4, dim=1)
        peep_i, peep_f, peep_o = self.peepholes
        c = torch.sigmoid(f + peep_f * c) * c + torch.sigmoid(i + peep_i * c) * torch.tanh(g)
        return torch.sigmoid(o + peep_o * c) * torch.tanh(c), c


# The benchmark has no fp64 reference for a new cell. So this creator takes the sizes and makes its own tensors, and
# its rows are shown as unchecked. It does not take numLayers, so rows with more than one layer are skipped.
@fb.register("my_peephole", group="lstm")
def my_peephole(seqLength: int, miniBatch: int, inputSize: int, hiddenSize: int, device: str) -> fb.ModelDef:
    """A peephole LSTM in a Python loop."""
    cell = PeepholeCell(inputSize, hiddenSize).to(device)
    x = torch.randn(seqLength, miniBatch, inputSize, device=device, requires_grad=True)
    h0, c0 = torch.zeros(2, miniBatch, hiddenSize, device=device)

    def forward(x: Tensor, state: State) -> tuple[Tensor, State]:
        y = []
        for x_t in x:
            state = cell(x_t, state)
            y.append(state[0])
        return torch.stack(y), state

    return fb.ModelDef(
        inputs=[x, (h0, c0)],
        params=cell.parameters(),
        forward=forward,
        backward_setup=factory.lstm_backward_setup,
        backward=factory.simple_backward,
    )


# This creator takes `problem`, so it gets the same tensors as the other GRUs and is checked against fp64.
@fb.register("my_gru", group="gru")
def my_gru(problem: fb.Problem) -> fb.ModelDef:
    """torch's GRU in a Python loop."""
    if problem.layers > 1 or problem.bidirectional:
        raise NotImplementedError("has one layer and one direction")  # its rows are skipped, with this message
    w_ih, w_hh, b_ih, b_hh = problem.weights.values()

    def forward(x: Tensor, h0: Tensor) -> tuple[Tensor, Tensor]:
        h, y = h0[0], []
        for wx in linear(x, w_ih, b_ih):
            wx_r, wx_z, wx_n = wx.chunk(3, dim=1)
            rh_r, rh_z, rh_n = linear(h, w_hh, b_hh).chunk(3, dim=1)
            n = torch.tanh(wx_n + torch.sigmoid(wx_r + rh_r) * rh_n)
            h = n + torch.sigmoid(wx_z + rh_z) * (h - n)
            y.append(h)
        return torch.stack(y), h[None]

    return fb.ModelDef(
        inputs=problem.inputs,
        params=problem.weights.values(),
        forward=forward,
        backward_setup=lambda result: (result[0], problem.grad_output),
        backward=torch.autograd.backward,
    )
