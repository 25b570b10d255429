"""Cells that people run in Python loops, each written as its users write it. None knows of fastrnn_kernels."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
import torchrecurrent
from torch import nn


class SLSTM(nn.Module):
    """xLSTM's, with a block-diagonal recurrent matrix."""

    def __init__(self, I, H, heads=4, product="einsum"):
        super().__init__()
        self.heads, self.product = heads, product
        self.input = nn.Linear(I, 4 * H)
        self.recurrent = nn.Parameter(torch.randn(heads, H // heads, 4, H // heads) / math.sqrt(H))

    def forward(self, x, state):
        h, c, n, m = state
        B = len(h)
        if self.product == "einsum":
            rh = torch.einsum("bnk,nkgj->bgnj", h.view(B, self.heads, -1), self.recurrent)
        elif self.product == "matmul":
            rh = h.view(B, self.heads, 1, -1).matmul(self.recurrent.flatten(2)[None])
            rh = rh.view(B, self.heads, 4, -1).transpose(1, 2)
        else:
            rh = torch.bmm(h.view(B, self.heads, -1).transpose(0, 1), self.recurrent.flatten(2))
            rh = rh.view(self.heads, B, 4, -1).permute(1, 2, 0, 3)
        i, f, z, o = (self.input(x).view(B, 4, -1) + rh.reshape(B, 4, -1)).unbind(1)
        log_f = m + F.logsigmoid(f)
        m = torch.max(i, log_f)
        i, f = torch.exp(i - m), torch.exp(log_f - m)
        c, n = f * c + i * torch.tanh(z), f * n + i
        return torch.sigmoid(o) * c / n, c, n, m


class Peephole(nn.Module):
    def __init__(self, I, H):
        super().__init__()
        self.linear = nn.Linear(I + H, 4 * H)
        self.peep = nn.Parameter(torch.randn(3, H) / 2)

    def forward(self, x, state):
        h, c = state
        i, f, g, o = self.linear(torch.cat([x, h], -1)).chunk(4, -1)
        c = (f + self.peep[0] * c).sigmoid() * c + (i + self.peep[1] * c).sigmoid() * g.tanh()
        return (o + self.peep[2] * c).sigmoid() * c.tanh(), c


class Predictor(nn.Module):
    """The LSTM of an RNN-T's predictor, with a layer norm of the sum and one of the cell state."""

    def __init__(self, I, H):
        super().__init__()
        self.x2g, self.p2g = nn.Linear(I, 4 * H, bias=False), nn.Linear(H, 4 * H, bias=False)
        self.g_norm, self.c_norm = nn.LayerNorm(4 * H, eps=1e-3), nn.LayerNorm(H, eps=1e-3)

    def forward(self, x, state):
        h, c = state
        i, f, g, o = self.g_norm(self.x2g(x) + self.p2g(h)).chunk(4, 1)
        c = self.c_norm(f.sigmoid() * c + i.sigmoid() * g.tanh())
        return o.sigmoid() * c.tanh(), c


class LiGRU(nn.Module):
    """`mask` is a dropout mask [B, H] that stays the same over time. With `norm`, this is the SLiGRU."""

    def __init__(self, I, H, norm=False):
        super().__init__()
        self.w, self.u = nn.Linear(I, 2 * H, bias=False), nn.Linear(H, 2 * H, bias=False)
        self.norm = nn.LayerNorm(2 * H, elementwise_affine=False) if norm else nn.Identity()
        self.register_buffer("masks", F.dropout(torch.ones(256, H), 0.5))

    def forward(self, x, h):
        a, z = (self.w(x) + self.norm(self.u(h))).chunk(2, 1)
        z = torch.sigmoid(z)
        return z * h + (1 - z) * (F.relu(a) * self.masks[: h.shape[0]])


class EALSTM(nn.Module):
    """The input gate depends on static features alone, of which there is a row for each sequence."""

    def __init__(self, I, H):
        super().__init__()
        self.static, self.input_gate = nn.Parameter(torch.randn(256, 5)), nn.Linear(5, H)
        self.weight_ih = nn.Parameter(torch.randn(I, 3 * H) / math.sqrt(I))
        self.weight_hh = nn.Parameter(torch.randn(H, 3 * H) / math.sqrt(H))
        self.bias = nn.Parameter(torch.randn(3 * H))

    def forward(self, x, state):
        h, c = state
        i = torch.sigmoid(self.input_gate(self.static[: len(x)]))
        f, o, g = (torch.addmm(self.bias, h, self.weight_hh) + torch.mm(x, self.weight_ih)).chunk(3, 1)
        c = torch.sigmoid(f) * c + i * torch.tanh(g)
        return torch.sigmoid(o) * torch.tanh(c), c


class CTRNN(nn.Module):
    """Each unit is excitatory or inhibitory, and none connects to itself."""

    def __init__(self, I, H):
        super().__init__()
        self.alpha = 0.2
        self.input = nn.Linear(I, H)
        self.weight = nn.Parameter(torch.randn(H, H) / H)
        self.register_buffer("mask", (1 - torch.eye(H)) * torch.where(torch.arange(H) < 0.8 * H, 1, -1))

    def forward(self, x, v):
        v = (1 - self.alpha) * v + self.alpha * (self.input(x) + F.linear(v.relu(), self.weight.abs() * self.mask))
        return v.relu(), v


class BoxcarSpike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.gt(0).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        grad = grad.clone()
        grad[x <= -0.5] = 0
        grad[x > 0.5] = 0
        return grad


class SigmoidSpike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.save_for_backward(x)
        ctx.slope = slope
        spikes = torch.zeros_like(x)
        spikes[x > 0] = 1.0
        return spikes

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad / (ctx.slope * torch.abs(x) + 1.0) ** 2, None


class AdaptiveLIF(nn.Module):
    def __init__(self, I, H, spike=BoxcarSpike.apply):
        super().__init__()
        self.spike, self.threshold = spike, 0.25
        self.input, self.recurrent = nn.Linear(I, H), nn.Linear(H, H, bias=False)
        self.alpha, self.beta, self.a, self.b = (nn.Parameter(torch.rand(H)) for _ in range(4))

    def forward(self, x, state):
        s, u, w = state
        alpha, beta = torch.clamp(self.alpha, 0.1, 0.9), torch.clamp(self.beta, 0.1, 0.9)
        weight = self.recurrent.weight.clone().fill_diagonal_(0)
        w = beta * w + self.a * u + self.b * s
        u = alpha * (u - s.detach()) + (1 - alpha) * (self.input(x) + torch.matmul(s, weight) - w)
        return self.spike(u - self.threshold), u, w


class CfC(nn.Module):
    """The input comes with the time since the last one, [B]. `backbone` is the width of a first stage."""

    def __init__(self, I, H, backbone=0):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(I + H, backbone), nn.SiLU()) if backbone else nn.Identity()
        self.ff1, self.ff2, self.time_a, self.time_b = (nn.Linear(backbone or I + H, H) for _ in range(4))

    def forward(self, inputs, h):
        x, elapsed = inputs
        x = self.backbone(torch.cat([x, h], 1))
        k = torch.sigmoid(self.time_a(x) * elapsed.unsqueeze(1) + self.time_b(x))
        return torch.tanh(self.ff1(x)) * (1.0 - k) + k * torch.tanh(self.ff2(x))


class MinGRU(nn.Module):
    def __init__(self, I, H):
        super().__init__()
        self.linear = nn.Linear(I, 2 * H)

    def forward(self, x, h):
        candidate, gate = self.linear(x).chunk(2, -1)
        candidate = torch.where(candidate >= 0, candidate + 0.5, candidate.sigmoid())
        return torch.lerp(h.to(gate.dtype), candidate, gate.sigmoid())


class SRU(nn.Module):
    """The raw input, of width H, takes a highway to the output."""

    def __init__(self, I, H):
        super().__init__()
        self.linear = nn.Linear(H, 3 * H)
        self.v = nn.Parameter(torch.randn(2, H))

    def forward(self, x, c):
        u = self.linear(x).view(len(x), -1, 3)
        f, r = torch.sigmoid(u[..., 1] + self.v[0] * c), torch.sigmoid(u[..., 2] + self.v[1] * c)
        c = f * c + (1 - f) * u[..., 0]
        return r * c + (1 - r) * x, c


class QRNN(nn.Module):
    """A convolution of width 2, so the last input is a state."""

    def __init__(self, I, H):
        super().__init__()
        self.linear = nn.Linear(2 * I, 3 * H)

    def forward(self, x, state):
        c, previous = state
        gates = self.linear(torch.cat([previous, x], 1))
        H = c.shape[1]
        z, (f, o) = gates[:, :H].tanh(), gates[:, H:].sigmoid().split(H, 1)
        c = f * c + (1 - f) * z
        return o * c, (c, x)


class RGLRU(nn.Module):
    def __init__(self, I, H):
        super().__init__()
        self.recurrence_gate, self.input_gate = nn.Linear(H, H), nn.Linear(H, H)
        self.decay = nn.Parameter(torch.randn(H))

    def forward(self, x, h):
        log_a = -8 * F.softplus(self.decay) * torch.sigmoid(self.recurrence_gate(x))
        return log_a.exp() * h + torch.sqrt(1 - torch.exp(2 * log_a)) * (torch.sigmoid(self.input_gate(x)) * x)


class ResetFirstGRU(nn.Module):
    """Keras's and ONNX's GRU, with a Linear for each gate."""

    def __init__(self, I, H):
        super().__init__()
        self.reset, self.update, self.candidate = (nn.Linear(I + H, H) for _ in range(3))

    def forward(self, x, h):
        both = torch.cat([x, h], 1)
        r, z = torch.sigmoid(self.reset(both)), torch.sigmoid(self.update(both))
        return z * h + (1 - z) * torch.tanh(self.candidate(torch.cat([x, r * h], 1)))


class CoRNN(nn.Module):
    def __init__(self, I, H):
        super().__init__()
        self.dt, self.gamma, self.epsilon = 0.1, 2.7, 4.7
        self.i2h = nn.Linear(I + 2 * H, H)

    def forward(self, x, state):
        h, z = state["h"], state["z"]
        z = z + self.dt * (torch.tanh(self.i2h(torch.cat((x, z, h), 1))) - self.gamma * h - self.epsilon * z)
        return {"h": h + self.dt * z, "z": z}


class ProjectedLSTM(nn.Module):
    def __init__(self, I, H):
        super().__init__()
        self.ih, self.hh, self.project = nn.Linear(I, 4 * H), nn.Linear(H // 2, 4 * H), nn.Linear(H, H // 2, bias=False)

    def forward(self, x, state):
        h, c = state
        i, f, g, o = (self.ih(x) + self.hh(h)).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return self.project(o.sigmoid() * c.tanh()), c


class NAS(nn.Module):
    def __init__(self, I, H, rectify=F.relu):
        super().__init__()
        self.rectify = rectify
        self.ih, self.hh = nn.Linear(I, 8 * H), nn.Linear(H, 8 * H, bias=False)

    def forward(self, x, state):
        h, c = state
        p, q = self.ih(x).chunk(8, 1), self.hh(h).chunk(8, 1)
        activations = [
            torch.sigmoid,
            self.rectify,
            torch.sigmoid,
            self.rectify,
            torch.tanh,
            torch.sigmoid,
            torch.tanh,
            torch.sigmoid,
        ]
        a = [f(p[k] * q[k] if k == 3 else p[k] + q[k]) for k, f in enumerate(activations)]
        c = torch.tanh(torch.tanh(a[0] * a[1]) + c) * torch.tanh(a[2] + a[3])
        return torch.tanh(c * torch.tanh(torch.tanh(a[4] * a[5]) + torch.sigmoid(a[6] + a[7]))), c


class Agent(nn.Module):
    """PPO's: an encoder, an nn.LSTMCell whose state ends with the episode, and two heads."""

    def __init__(self, I, H):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(I, 6), nn.Tanh())
        self.lstm, self.actor, self.critic = nn.LSTMCell(6, H), nn.Linear(H, 3), nn.Linear(H, 1)

    def forward(self, step, state):
        alive = (1.0 - step["done"]).view(-1, 1)
        h, c = self.lstm(self.encoder(step["observation"]), (alive * state[0], alive * state[1]))
        return (self.actor(h).log_softmax(-1), self.critic(h).squeeze(1)), (h, c)


class Case(NamedTuple):
    """`build(I, H)` makes the cell. The other two make its arguments from `normal(*shape)`, which adds leading axes."""

    build: Callable
    state: Callable = lambda normal, I, H: normal(H)
    input: Callable = lambda normal, I, H: normal(I)


def pair(normal, I, H):
    return normal(H), normal(H)


def _slstm_state(normal, I, H):
    return normal(H), normal(H), normal(H).abs() + 1, normal(H)


def _lif_state(normal, I, H):
    return (normal(H) > 0).float(), normal(H), normal(H)


def _with_last_input(normal, I, H):
    return normal(H), normal(I)


def _timed(normal, I, H):
    return normal(I), normal().abs()


def _wide(normal, I, H):
    return normal(H)


def _fast_sigmoid_spike(x):
    return SigmoidSpike.apply(x, 5.0)


CELLS = {
    "slstm": Case(SLSTM, _slstm_state),
    "slstm_bmm": Case(partial(SLSTM, product="bmm"), _slstm_state),
    "slstm_matmul": Case(partial(SLSTM, product="matmul"), _slstm_state),
    "peephole": Case(Peephole, pair),
    "predictor": Case(Predictor, pair),
    "ligru": Case(LiGRU),
    "sligru": Case(partial(LiGRU, norm=True)),
    "ealstm": Case(EALSTM, pair),
    "ctrnn": Case(CTRNN),
    "lif_boxcar": Case(AdaptiveLIF, _lif_state),
    "lif_fast_sigmoid": Case(partial(AdaptiveLIF, spike=_fast_sigmoid_spike), _lif_state),
    "cfc": Case(CfC, input=_timed),
    "cfc_backbone": Case(partial(CfC, backbone=24), input=_timed),
    "mingru": Case(MinGRU),
    "sru": Case(SRU, input=_wide),
    "qrnn": Case(QRNN, _with_last_input),
    "rglru": Case(RGLRU, input=_wide),
    "reset_first_gru": Case(ResetFirstGRU),
    "cornn": Case(CoRNN, lambda normal, I, H: {"h": normal(H), "z": normal(H)}),
    "projected_lstm": Case(ProjectedLSTM, lambda normal, I, H: (normal(H // 2), normal(H))),
    "nas": Case(NAS, pair),
    "ppo": Case(Agent, pair, lambda normal, I, H: {"observation": normal(I), "done": (normal() > 0.5).float()}),
    "nn.LSTMCell": Case(nn.LSTMCell, pair),
    "nn.GRUCell": Case(nn.GRUCell),
    "nn.RNNCell": Case(nn.RNNCell),
}


def _torchrecurrent_case(name):
    build = getattr(torchrecurrent, name)
    if name == "IntersectionRNNCell":
        return Case(lambda I, H: build(H, H), input=_wide)
    if name in ("TGRUCell", "TLSTMCell"):
        return Case(build, _with_last_input)
    return Case(build, pair) if build(4, 4).uses_double_state() else Case(build)


TORCHRECURRENT = {name: _torchrecurrent_case(name) for name in torchrecurrent.__all__ if name.endswith("Cell")}
