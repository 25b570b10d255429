"""Cells without a product. Each takes a pair of sequences of the states' width, and has a parameter `p` of it too."""

import torch
from torch import nn


def bare(p, x, h):
    return x[0].sigmoid() * h + x[1]


def moving_average(p, x, h):
    return torch.lerp(h, x[1], p.sigmoid() / 20)


def min_gru(p, x, h):
    z = x[0].sigmoid()
    return (1 - z) * h + z * (x[1] + p)


def spelled_out(p, x, h):
    h = torch.where(x[0] > 1, x[1], -(p - h / (1 + x[0].exp())) - 0.3 * h)
    return (h * x[1]).tanh(), h


def rotation(p, x, h):
    h = torch.polar(0.9 + 0.1 * p.sigmoid(), p) * h + torch.complex(*x)
    return h.real, h


def oscillator(p, x, state):
    position, speed = state
    speed = 0.9 * speed - 0.2 * x[0].sigmoid() * position + x[1]
    position = position + p.sigmoid() * speed
    return position, (position, speed)


def three_in_a_ring(p, x, state):
    a, b, c = state
    return a - c, (x[0].tanh() * c + x[1], 0.5 * (a + b), p.tanh() * b)


def detached(p, x, h):
    """Its gradient has other gains than the step."""
    return 0.5 * h + 0.4 * x[0].tanh() * h.detach() + x[1]


def saturating(p, x, h):
    return (p.tanh() * h + x[0]).tanh() * x[1].sigmoid()


def adapting(p, x, state):
    level, threshold = state
    fired = (level - threshold).sigmoid()
    return fired, (0.8 * level * (1 - fired) + x[0], 0.9 * threshold + 0.1 * p * fired * x[1])


AFFINE = bare, moving_average, min_gru, spelled_out, rotation, oscillator, three_in_a_ring, detached
NOT_AFFINE = saturating, adapting
STATES = {oscillator: 2, three_in_a_ring: 3, adapting: 2}


class Cell(nn.Module):
    def __init__(self, step, H):
        super().__init__()
        self.step, self.p = step, nn.Parameter(torch.randn(H))

    def forward(self, x, state):
        return self.step(self.p, x, state)


def draw_arguments(step, T, B, H, device, dtype=torch.float32):
    def draw(*shape):
        return torch.randn(shape, device=device, dtype=dtype)

    state = tuple(draw(B, H) for _ in range(STATES[step])) if step in STATES else draw(B, H)
    return (draw(T, B, H), draw(T, B, H)), torch.complex(state, draw(B, H)) if step is rotation else state
