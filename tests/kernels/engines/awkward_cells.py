"""Cells whose structure strains the engines, beside some of those that people run."""

import torch
from torch import nn
from torch.nn import functional

from tests.kernels.cells import CELLS, NAS, Case, pair


class HeadsWithNorms(nn.Module):
    """Three heads, a norm across them before the product and after it, and a gate that is one number for each row."""

    def __init__(self, I, H):
        super().__init__()
        self.input = nn.Linear(I, 3 * H)
        self.recurrent = nn.Parameter(torch.randn(3, H, H) / (2 * H**0.5))

    def forward(self, x, h):
        heads = functional.layer_norm(h, h.shape[1:]).unflatten(1, (3, -1))
        total = self.input(x) + torch.einsum("bnk,njk->bnj", heads, self.recurrent).flatten(1)
        return h + x[:, :1].sigmoid() * (functional.rms_norm(total, total.shape[1:]).tanh() - h)


class Bottleneck(nn.Module):
    """Three dependent products through five units, which most programs own none of. Past the width, h log h is NaN."""

    def __init__(self, I, H):
        super().__init__()
        self.input, self.down, self.across, self.up = nn.Linear(I, H), nn.Linear(H, 5), nn.Linear(5, 5), nn.Linear(5, H)

    def forward(self, x, h):
        code = self.across(self.down(h * h.abs().log()).tanh()).tanh()
        return (self.up(code) + self.input(x)).sigmoid()


NAMES = ("slstm", "predictor", "ctrnn", "cfc_backbone", "reset_first_gru", "cornn", "projected_lstm", "ealstm")
AWKWARD = {name: CELLS[name] for name in NAMES}
AWKWARD["heads_with_norms"] = Case(HeadsWithNorms, lambda normal, I, H: normal(3 * H))
# With a ReLU, one rounding across zero can triple a gradient's error in bf16, so a ratio of errors would be luck.
AWKWARD["nas"] = Case(lambda I, H: NAS(I, H, functional.softplus), pair)
AWKWARD["bottleneck"] = Case(Bottleneck)
WITHOUT_RESETS = ("bottleneck",)  # whose loop is NaN for a state of zeros
