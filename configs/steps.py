"""The steps of real models, for the preset `steps`, which loads this file as a plugin. The LRU is in linear.py.

No step draws random numbers: noise comes in with the input. What is constant over a sequence, such as an encoder's
memory, is a parameter, so that it gets a gradient. steps.toml has each model's usual T, B, I and H.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, softplus

import fastrnn_bench as fb

Tensors = tuple[Tensor, ...]


def random_parameter(*shape: int, scale: float = 1.0) -> nn.Parameter:
    return nn.Parameter(scale * torch.randn(shape))


def zero_states(batch: int, *widths: int) -> Tensors:
    return tuple(torch.zeros(batch, width) for width in widths)


def rare_flags(*shape: int) -> Tensor:
    return (torch.rand(shape) < 0.05).float()


def gumbel_noise(*shape: int) -> Tensor:
    return -torch.log(-torch.log(torch.rand(shape).clamp(1e-6, 1 - 1e-6)))


class Spike(torch.autograd.Function):
    """A step function, with the slope of an arctangent as its surrogate gradient."""

    @staticmethod
    def forward(ctx: Any, v: Tensor) -> Tensor:
        ctx.save_for_backward(v)
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (v,) = ctx.saved_tensors
        return grad / (1 + (math.pi * v) ** 2)


def leaky_integrate_and_fire(current: Tensor, v: Tensor, decay: float = 0.95) -> tuple[Tensor, Tensor]:
    v = decay * v + current - (v > 1).to(v.dtype)
    return Spike.apply(v - 1), v


class SpikingMLP(nn.Module):
    """Three feed-forward spiking layers, all stepped in one loop over time."""

    def __init__(self, input_size: int, hidden_size: int, classes: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(input_size, hidden_size), nn.Linear(hidden_size, hidden_size)
        self.third = nn.Linear(hidden_size, classes)

    def forward(self, x: Tensor, potentials: Tensors) -> tuple[Tensors, Tensors]:
        spikes, v1 = leaky_integrate_and_fire(self.first(x), potentials[0])
        spikes, v2 = leaky_integrate_and_fire(self.second(spikes), potentials[1])
        spikes, v3 = leaky_integrate_and_fire(self.third(spikes), potentials[2])
        return (spikes, v3), (v1, v2, v3)


@fb.register_scan("snn_3layer")
def snn_3layer(T: int, B: int, I: int, H: int, classes: int = 10) -> Any:
    return SpikingMLP(I, H, classes), 3 * torch.rand(T, B, I), zero_states(B, H, H, classes)


class RecurrentSpiking(nn.Module):
    """A recurrent spiking layer with a synaptic current, and a leaky read-out."""

    def __init__(self, input_size: int, hidden_size: int, classes: int) -> None:
        super().__init__()
        self.input, self.recurrent = nn.Linear(input_size, hidden_size), nn.Linear(hidden_size, hidden_size, bias=False)
        self.read_out = nn.Linear(hidden_size, classes)

    def forward(self, x: Tensor, state: Tensors) -> tuple[Tensor, Tensors]:
        spikes, current, v, out = state
        current = 0.8 * current + self.input(x) + self.recurrent(spikes)
        spikes, v = leaky_integrate_and_fire(current, v, decay=0.9)
        out = 0.9 * out + self.read_out(spikes)
        return out, (spikes, current, v, out)


@fb.register_scan("snn_recurrent")
def snn_recurrent(T: int, B: int, I: int, H: int, classes: int = 20) -> Any:
    return RecurrentSpiking(I, H, classes), 2 * rare_flags(T, B, I), zero_states(B, H, H, H, classes)


class StackedLSTMCells(nn.Module):
    def __init__(self, *sizes: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(map(nn.LSTMCell, sizes, sizes[1:]))

    def forward(self, x: Tensor, state: Tensors) -> tuple[Tensor, Tensors]:
        new_state = []
        for index, layer in enumerate(self.layers):
            x, c = layer(x, (state[2 * index], state[2 * index + 1]))
            new_state += [x, c]
        return x, tuple(new_state)


@fb.register_scan("stacked_lstmcells")
def stacked_lstmcells(T: int, B: int, I: int, H: int) -> Any:
    return StackedLSTMCells(I, H, H, H), torch.randn(T, B, I), zero_states(B, *[H] * 6)


class MaskedLSTM(nn.Module):
    """A PPO agent's LSTM, whose state is cleared where an episode is done."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.lstm = nn.LSTMCell(input_size, hidden_size)

    def forward(self, x: Tensors, state: Tensors) -> tuple[Tensor, Tensors]:
        (features, done), (h, c) = x, state
        keep = 1 - done[:, None]
        h, c = self.lstm(features, (keep * h, keep * c))
        return h, (h, c)


@fb.register_scan("ppo_lstm")
def ppo_lstm(T: int, B: int, I: int, H: int) -> Any:
    return MaskedLSTM(I, H), (torch.randn(T, B, I), rare_flags(T, B)), zero_states(B, H, H)


class DeepARSampler(nn.Module):
    """Two LSTM layers that feed back a Gaussian draw."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.first, self.second = nn.LSTMCell(input_size + 1, hidden_size), nn.LSTMCell(hidden_size, hidden_size)
        self.mean, self.scale = nn.Linear(hidden_size, 1), nn.Linear(hidden_size, 1)

    def forward(self, x: Tensors, state: Tensors) -> tuple[Tensor, Tensors]:
        (covariates, noise), (y, h1, c1, h2, c2) = x, state
        h1, c1 = self.first(torch.cat([y, covariates], -1), (h1, c1))
        h2, c2 = self.second(h1, (h2, c2))
        y = self.mean(h2) + softplus(self.scale(h2)) * noise
        return y, (y, h1, c1, h2, c2)


@fb.register_scan("deepar_sampler")
def deepar_sampler(T: int, B: int, I: int, H: int) -> Any:
    return DeepARSampler(I, H), (torch.randn(T, B, I), torch.randn(T, B, 1)), zero_states(B, 1, H, H, H, H)


class WaveRNNSampler(nn.Module):
    """Two residual GRUs, an MLP, and a draw of one level of the signal, which is fed back."""

    def __init__(self, input_size: int, H: int, levels: int) -> None:
        super().__init__()
        self.levels, self.input = levels, nn.Linear(input_size + 1, H)
        self.first, self.second = nn.GRUCell(H, H), nn.GRUCell(H, H)
        self.head = nn.Sequential(nn.Linear(H, H), nn.ReLU(), nn.Linear(H, H), nn.ReLU(), nn.Linear(H, levels))

    def forward(self, x: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        (features, noise), (y, h1, h2) = x, state
        u = self.input(torch.cat([y, features], -1))
        h1 = self.first(u, h1)
        u = u + h1
        h2 = self.second(u, h2)
        logits = self.head(u + h2)
        y = (logits + noise).argmax(-1, keepdim=True).to(u.dtype) * (2 / (self.levels - 1)) - 1
        return (y, logits), (y, h1, h2)


@fb.register_scan("wavernn_sampler")
def wavernn_sampler(T: int, B: int, I: int, H: int, levels: int = 256) -> Any:
    return WaveRNNSampler(I, H, levels), (torch.randn(T, B, I), gumbel_noise(T, B, levels)), zero_states(B, 1, H, H)


def normalised_linear(input_size: int, output_size: int) -> nn.Module:
    return nn.Sequential(nn.Linear(input_size, output_size, bias=False), nn.LayerNorm(output_size, eps=1e-3))


class RSSM(nn.Module):
    """Dreamer's world model. A subclass draws the latent z from the posterior's statistics."""

    actions = 6

    def __init__(self, embedding_size: int, H: int, latent_size: int, statistics_size: int) -> None:
        super().__init__()
        self.first_h = random_parameter(H, scale=0.1)
        self.input = nn.Sequential(normalised_linear(latent_size + self.actions, H), nn.SiLU())
        self.gates = normalised_linear(2 * H, 3 * H)
        self.posterior = nn.Sequential(
            normalised_linear(H + embedding_size, H), nn.SiLU(), nn.Linear(H, statistics_size)
        )

    def forward(self, x: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        (embedding, action, is_first, noise), (h, z) = x, state
        h = torch.lerp(h, self.first_h.tanh().expand_as(h), is_first)
        u = self.input(torch.cat([z, action], -1) * (1 - is_first))
        reset, candidate, update = self.gates(torch.cat([h, u], -1)).chunk(3, -1)
        h = torch.lerp(h, (reset.sigmoid() * candidate).tanh(), (update - 1).sigmoid())
        statistics = self.posterior(torch.cat([h, embedding], -1))
        z = self.draw(statistics, noise)
        return (h, z, statistics), (h, z)


class CategoricalRSSM(RSSM):
    """Its latent is groups of one-hot draws, with straight-through gradients."""

    def __init__(self, embedding_size: int, hidden_size: int, groups: int, classes: int) -> None:
        super().__init__(embedding_size, hidden_size, groups * classes, groups * classes)
        self.groups, self.classes = groups, classes
        self.register_buffer("indices", torch.arange(classes))

    def draw(self, logits: Tensor, noise: Tensor) -> Tensor:
        p = 0.99 * logits.view(-1, self.groups, self.classes).softmax(-1) + 0.01 / self.classes
        choice = (p.log() + noise).argmax(-1, keepdim=True)
        return ((choice == self.indices).to(p.dtype) + p - p.detach()).flatten(1)


class GaussianRSSM(RSSM):
    def draw(self, statistics: Tensor, noise: Tensor) -> Tensor:
        mean, spread = statistics.chunk(2, -1)
        return mean + (softplus(spread) + 0.1) * noise


def rssm_inputs(T: int, B: int, I: int, noise: Tensor) -> Tensors:
    return torch.randn(T, B, I), torch.randn(T, B, RSSM.actions), rare_flags(T, B, 1), noise


@fb.register_scan("rssm_categorical")
def rssm_categorical(T: int, B: int, I: int, H: int, groups: int = 32, classes: int = 32) -> Any:
    xs = rssm_inputs(T, B, I, gumbel_noise(T, B, groups, classes))
    return CategoricalRSSM(I, H, groups, classes), xs, zero_states(B, H, groups * classes)


@fb.register_scan("rssm_gaussian")
def rssm_gaussian(T: int, B: int, I: int, H: int, latent: int = 32) -> Any:
    xs = rssm_inputs(T, B, I, torch.randn(T, B, latent))
    return GaussianRSSM(I, H, latent, 2 * latent), xs, zero_states(B, H, latent)


class AttentionDecoder(nn.Module):
    """A GRU with additive attention over a padded source."""

    def __init__(self, B: int, input_size: int, H: int, source_len: int) -> None:
        super().__init__()
        self.query, self.score, self.gru = nn.Linear(H, H), nn.Linear(H, 1, bias=False), nn.GRUCell(input_size + H, H)
        self.keys, self.memory = random_parameter(B, source_len, H), random_parameter(B, source_len, H)
        lengths = torch.randint(source_len // 2, source_len + 1, (B, 1))
        self.register_buffer("padding", torch.arange(source_len) >= lengths)

    def forward(self, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.score(torch.tanh(self.query(h)[:, None] + self.keys)).squeeze(-1)
        weights = scores.masked_fill(self.padding, -math.inf).softmax(-1)
        context = torch.bmm(weights[:, None], self.memory).squeeze(1)
        h = self.gru(torch.cat([x, context], -1), h)
        return h, h


@fb.register_scan("attention_decoder")
def attention_decoder(T: int, B: int, I: int, H: int, source_len: int = 50) -> Any:
    return AttentionDecoder(B, I, H, source_len), torch.randn(T, B, I), torch.zeros(B, H)


class CRFForward(nn.Module):
    """The forward algorithm of a linear-chain CRF."""

    def __init__(self, tags: int) -> None:
        super().__init__()
        self.transitions = random_parameter(tags, tags, scale=0.1)

    def forward(self, emission: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
        alpha = (alpha[:, :, None] + self.transitions).logsumexp(1) + emission
        return alpha, alpha


@fb.register_scan("crf_forward")
def crf_forward(T: int, B: int, I: int, tags: int) -> Any:
    return CRFForward(tags), torch.randn(T, B, tags), torch.zeros(B, tags)


class CRFForwardAsProduct(CRFForward):
    """The same numbers, from a normalised product."""

    def forward(self, emission: Tensor, state: Tensors) -> tuple[Tensor, Tensors]:
        p, log_scale = state
        top = emission.amax(-1, keepdim=True).detach()
        p = (p @ self.transitions.exp()) * (emission - top).exp()
        total = p.sum(-1, keepdim=True)
        p, log_scale = p / total, log_scale + total.log() + top
        return p.log() + log_scale, (p, log_scale)


@fb.register_scan("crf_forward_as_product")
def crf_forward_as_product(T: int, B: int, I: int, tags: int) -> Any:
    return CRFForwardAsProduct(tags), torch.randn(T, B, tags), (torch.ones(B, tags), torch.zeros(B, 1))


class ConvLSTM(nn.Module):
    def __init__(self, input_channels: int, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(input_channels + channels, 4 * channels, 3, padding=1)

    def forward(self, x: Tensor, state: Tensors) -> tuple[Tensor, Tensors]:
        h, c = state
        i, f, g, o = self.conv(torch.cat([x, h], 1)).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return h, (h, c)


@fb.register_scan("convlstm")
def convlstm(T: int, B: int, I: int, H: int, side: int = 16) -> Any:
    state = torch.zeros(B, H, side, side), torch.zeros(B, H, side, side)
    return ConvLSTM(I, H), torch.randn(T, B, I, side, side), state


class GatedDeltaRule(nn.Module):
    """Linear attention whose state is a matrix for each head."""

    heads = 4

    def __init__(self, input_size: int, head_size: int) -> None:
        super().__init__()
        self.head_size = head_size
        self.qkv, self.gates = nn.Linear(input_size, 3 * self.heads * head_size), nn.Linear(input_size, 2 * self.heads)

    def forward(self, x: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = self.qkv(x).view(-1, 3, self.heads, self.head_size).unbind(1)
        k = normalize(k, dim=-1)
        rate, decay = self.gates(x).sigmoid().view(-1, 2, self.heads, 1).unbind(1)
        memory = decay[..., None] * memory
        miss = v - torch.einsum("bnk,bnkv->bnv", k, memory)
        memory = memory + k[..., None] * (rate * miss)[..., None, :]
        return torch.einsum("bnk,bnkv->bnv", q, memory).flatten(1), memory


@fb.register_scan("delta_rule")
def delta_rule(T: int, B: int, I: int, H: int) -> Any:
    head_size, rest = divmod(H, GatedDeltaRule.heads)
    if rest:
        raise NotImplementedError(f"needs a hidden size that its {GatedDeltaRule.heads} heads divide")
    return GatedDeltaRule(I, head_size), torch.randn(T, B, I), torch.zeros(B, GatedDeltaRule.heads, *[head_size] * 2)


class LiquidTimeConstant(nn.Module):
    """A cell with a sigmoid for each synapse, and several steps of a solver for each input."""

    solver_steps = 6

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.sensory = random_parameter(4, input_size, hidden_size)
        self.recurrent = random_parameter(4, hidden_size, hidden_size)
        self.neurons = random_parameter(3, hidden_size)  # capacitance, leak and resting potential

    @staticmethod
    def conduct(v: Tensor, synapses: Tensor) -> tuple[Tensor, Tensor]:
        """Each neuron's current and conductance. A synapse has a weight, slope, midpoint and reversal potential."""
        conductance = softplus(synapses[0]) * torch.sigmoid(synapses[1] * (v[:, :, None] - synapses[2]))
        return (conductance * synapses[3]).sum(1), conductance.sum(1)

    def forward(self, x: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        drive, load = self.conduct(x, self.sensory)
        capacitance, leak = softplus(self.neurons[0]) * self.solver_steps, softplus(self.neurons[1])
        for _ in range(self.solver_steps):
            current, conductance = self.conduct(v, self.recurrent)
            v = (capacitance * v + leak * self.neurons[2] + drive + current) / (capacitance + leak + load + conductance)
        return v, v


@fb.register_scan("ltc")
def ltc(T: int, B: int, I: int, H: int) -> Any:
    return LiquidTimeConstant(I, H), torch.randn(T, B, I), torch.zeros(B, H)


class NeuralODE(nn.Module):
    """One step of the classic Runge-Kutta method, on a field that is an MLP."""

    def __init__(self, size: int, H: int) -> None:
        super().__init__()
        self.field = nn.Sequential(nn.Linear(size, H), nn.Tanh(), nn.Linear(H, H), nn.Tanh(), nn.Linear(H, size))

    def forward(self, dt: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        k1 = self.field(y)
        k2 = self.field(y + dt / 2 * k1)
        k3 = self.field(y + dt / 2 * k2)
        k4 = self.field(y + dt * k3)
        y = y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return y, y


@fb.register_scan("rk4_node")
def rk4_node(T: int, B: int, I: int, H: int) -> Any:
    return NeuralODE(I, H), torch.full((T, B, 1), 0.05), torch.randn(B, I)


class HBV(nn.Module):
    """A rainfall-runoff model of snow, soil and two reservoirs. Each basin is an ensemble of several members."""

    def __init__(self, basins: int, members: int) -> None:
        super().__init__()
        self.logits = random_parameter(6, basins, members)

    def forward(self, x: Tensor, state: Tensors) -> tuple[Tensor, Tensors]:
        rain, temperature, demand = x[:, 0:1], x[:, 1:2], x[:, 2:3]
        snow, soil, upper, lower = state
        p = self.logits.sigmoid()
        capacity, is_cold = 50 + 500 * p[0], (temperature < 0).to(x.dtype)
        snow = snow + rain * is_cold
        melt = torch.minimum((5 * p[1] * temperature).clamp(min=0), snow)
        water = rain * (1 - is_cold) + melt
        recharge = water * ((soil / capacity) ** (1 + 4 * p[2])).clamp(0, 1)
        soil = soil + water - recharge
        soil = (soil - demand * (soil / capacity).clamp(0, 1)).clamp(min=1e-5)
        upper = upper + recharge
        seepage = torch.minimum(upper, 5 * p[3])
        fast, slow = 0.5 * p[4] * (upper - seepage), 0.1 * p[5] * (lower + seepage)
        return (fast + slow).mean(-1), (snow - melt, soil, upper - seepage - fast, lower + seepage - slow)


@fb.register_scan("hbv")
def hbv(T: int, B: int, I: int, members: int) -> Any:
    weather = torch.stack([10 * torch.rand(T, B), 8 * torch.randn(T, B) + 4, 3 * torch.rand(T, B)], -1)
    return HBV(B, members), weather, tuple(torch.full((B, members), level) for level in (1.0, 100.0, 5.0, 5.0))
