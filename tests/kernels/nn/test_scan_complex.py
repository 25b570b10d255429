"""A complex state that is only added to and multiplied runs in the kernels, as two real ones."""

import pytest
import torch
from torch import nn

import fastrnn_kernels as fk
from tests.kernels.scan_helpers import ragged, train

T, B, H = 4, 3, 6


def lru(p, x, h):
    h = torch.polar(p.pole.sigmoid(), p.pole) * h + p.pole.cos() * (x.to(h.dtype) @ p.mix)
    return (h @ p.mix).real, h


def gated(p, x, h):
    h = h * x.sigmoid() - torch.complex(x, p.pole * x)
    return h.imag * h.abs(), h


def numbers(p, x, h):
    return (h * (0.3 - 0.5j) + 1j) * p.mix[0, 0] * p.mix[1] + x


def two_states(p, x, state):
    h, level = state
    h = h * p.mix[0] + x
    return h, (0.5 * level + h.real).tanh()


class Cell(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step
        self.pole, self.mix = nn.Parameter(torch.randn(H)), nn.Parameter(torch.randn(H, H, dtype=torch.cfloat) / 2)

    def forward(self, x, state):
        return self.step(self, x, state)


@pytest.mark.parametrize(
    ("step", "masked"),
    [(lru, False), (lru, True), (gated, False), (numbers, False), (two_states, True)],
)
def test_it_trains_as_the_loop(step, masked, device):
    h = torch.randn(B, H, dtype=torch.cfloat, device=device)
    arguments = Cell(step).to(device), torch.randn(T, B, H, device=device), (h, h.real) if step is two_states else h
    options = {"reverse": True, **ragged(T, B, device)} if masked else {}
    ours, loop = (train(*arguments, engine=engine, **options) for engine in ("triton", "torch"))
    torch.testing.assert_close(ours, loop, rtol=1e-4, atol=1e-5)


def test_lazily_conjugated_arguments(device):
    xs, h = (torch.randn(shape, dtype=torch.cfloat, device=device) for shape in [(T, B, H), (B, H)])
    pole = h[0].conj() / 2
    ours, loop = (fk.scan(lambda x, h: pole * h + x, xs.conj(), h.conj(), engine=e) for e in ("triton", "torch"))
    torch.testing.assert_close(ours, loop)
