"""The recurrences of the preset `linear`, which loads this file as a plugin, and the rivals that can run them.

Each is h = a * h + b, unit by unit, except the delta rule, whose state is a matrix. A rival gets its inputs and output
gradient in its own layout, outside the timed call, and returns views in ours.
"""

import importlib
import importlib.util
import math
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, logsigmoid, normalize

import fastrnn_bench as fb


def by_chunks(a: Tensor, b: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    """The reference, in about 2 √T steps. It runs all chunks of time from zero, and then joins them."""
    T = len(b)
    length = max(size for size in range(1, math.isqrt(T) + 1) if T % size == 0)
    a_steps, b_steps = (values.unflatten(0, (-1, length)).unbind(1) for values in (a.expand_as(b), b))
    gains, sums = [a_steps[0]], [b_steps[0]]
    for a_t, b_t in zip(a_steps[1:], b_steps[1:], strict=True):
        gains.append(a_t * gains[-1])
        sums.append(a_t * sums[-1] + b_t)
    entering = []
    for gain, total in zip(gains[-1], sums[-1], strict=True):
        entering.append(h)
        h = gain * h + total
    return (torch.stack(gains, 1) * torch.stack(entering)[:, None] + torch.stack(sums, 1)).flatten(0, 1), h


class LinearScan(nn.Module):
    def forward(self, x: tuple[Tensor, Tensor], h: Tensor) -> Tensor:
        a, b = x
        return a * h + b

    def whole_sequence(self, xs: tuple[Tensor, Tensor], h: Tensor) -> tuple[Tensor, Tensor]:
        return by_chunks(*xs, h)


@fb.register_scan("linear_scan", reference=LinearScan.whole_sequence)
def linear_scan(T: int, B: int, I: int, H: int) -> Any:
    return LinearScan(), (0.8 + 0.2 * torch.rand(T, B, H), torch.randn(T, B, H)), torch.zeros(B, H)


class MinGRU(nn.Module):
    """A GRU whose gate and candidate depend only on the input."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.gate, self.candidate = (nn.Linear(input_size, hidden_size, bias=False) for _ in range(2))

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        z = self.gate(x).sigmoid()
        return (1 - z) * h + z * self.candidate(x)

    def whole_sequence(self, xs: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        z = self.gate(xs).sigmoid()
        return by_chunks(1 - z, z * self.candidate(xs), h)


@fb.register_scan("min_gru", reference=MinGRU.whole_sequence)
def min_gru(T: int, B: int, I: int, H: int) -> Any:
    return MinGRU(I, H), torch.randn(T, B, I), torch.zeros(B, H)


def lru_pole(log_decay: Tensor, angle: Tensor) -> Tensor:
    return torch.complex(-log_decay.exp(), angle).exp()


class LRU(nn.Module):
    """The linear recurrent unit, whose state is complex."""

    def __init__(self, input_size: int, modes: int) -> None:
        super().__init__()
        self.log_decay, self.angle = nn.Parameter(torch.randn(modes) - 3), nn.Parameter(torch.randn(modes))
        self.input, self.output = nn.Linear(input_size, 2 * modes), nn.Linear(2 * modes, input_size)

    def forward(self, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        h = lru_pole(self.log_decay, self.angle) * h + torch.complex(*self.input(x).chunk(2, -1))
        return self.output(torch.cat([h.real, h.imag], -1)), h

    def whole_sequence(self, xs: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        hs, h = by_chunks(lru_pole(self.log_decay, self.angle), torch.complex(*self.input(xs).chunk(2, -1)), h)
        return self.output(torch.cat([hs.real, hs.imag], -1)), h


@fb.register_scan("lru_complex", reference=LRU.whole_sequence)
def lru_complex(T: int, B: int, I: int, H: int) -> Any:
    return LRU(I, H), torch.randn(T, B, I), torch.zeros(B, H, dtype=torch.complex64)


def delta_step(x: tuple[Tensor, ...], memory: Tensor) -> tuple[Tensor, Tensor]:
    """The bare delta rule. flash-linear-attention's recurrent kernel has no backward pass for the gated one."""
    q, k, v, rate = x
    miss = v - torch.einsum("bnk,bnkv->bnv", k, memory)
    memory = memory + k[..., None] * (rate[..., None] * miss)[..., None, :]
    return torch.einsum("bnk,bnkv->bnv", q, memory), memory


@fb.register_scan("delta_scan")
def delta_scan(T: int, B: int, I: int, H: int, heads: int = 4) -> Any:
    size, rest = divmod(H, heads)
    if rest:
        raise NotImplementedError(f"needs a hidden size that its {heads} heads divide")
    q, k, v = (torch.randn(T, B, heads, size) for _ in range(3))
    return delta_step, (q, normalize(k, dim=-1), v, torch.rand(T, B, heads)), torch.zeros(B, heads, size, size)


def rival_kernel(problem: fb.Problem, module: str, name: str) -> Callable[..., Any]:
    package = module.partition(".")[0]
    if importlib.util.find_spec(package) is None:
        raise NotImplementedError(f"needs {package}: install this package with its extra, [rivals]")
    if problem.device.type != "cuda":
        raise NotImplementedError("needs a GPU")
    # flash-linear-attention would store its tuning by the width alone, and use it at every length and batch.
    os.environ.setdefault("FLA_CACHE_RESULTS", "0")
    return getattr(importlib.import_module(module), name)


def rival_model(problem: fb.Problem, forward: Callable[..., Any], xs: list[Tensor], axes: tuple[int, ...]) -> Any:
    """`forward` takes the tensors `xs`, and returns the outputs, all with the first three axes in the order `axes`."""
    first = 0, 1, 2
    inputs = [problem.own_layout(x.movedim(axes, first).contiguous()) for x in xs]
    grad_output = problem.grad_output.movedim(axes, first).contiguous().movedim(first, axes)

    def in_our_layout(*inputs: Tensor) -> tuple[Tensor, Tensor]:
        ys, h = forward(*inputs)
        return ys.movedim(first, axes), h

    return fb.ModelDef(
        inputs=inputs,
        params=problem.weights.values(),
        forward=in_our_layout,
        backward_setup=lambda result: (result[0], grad_output),
        backward=torch.autograd.backward,
    )


# accelerated-scan takes [B, D, T], and starts from a zero state.
TIME_LAST = (1, 2, 0)


@fb.register("linear_scan_accelerated", group="linear_scan")
def linear_scan_accelerated(problem: fb.Problem) -> fb.ModelDef:
    """accelerated-scan's Triton kernel."""
    scan = rival_kernel(problem, "accelerated_scan.scalar", "scan")

    def forward(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        hs = scan(a, b)
        return hs, hs[..., -1]

    return rival_model(problem, forward, problem.inputs[0], TIME_LAST)


def time_last_linear(weight: Tensor, x: Tensor) -> Tensor:
    return torch.bmm(weight.expand(len(x), -1, -1), x)


@fb.register("min_gru_accelerated", group="min_gru")
def min_gru_accelerated(problem: fb.Problem) -> fb.ModelDef:
    """accelerated-scan's Triton kernel, after the gates in eager torch."""
    scan, w = rival_kernel(problem, "accelerated_scan.scalar", "scan"), problem.weights

    def forward(x: Tensor) -> tuple[Tensor, Tensor]:
        z = time_last_linear(w["gate.weight"], x).sigmoid()
        hs = scan(1 - z, z * time_last_linear(w["candidate.weight"], x))
        return hs, hs[..., -1]

    return rival_model(problem, forward, [problem.inputs[0]], TIME_LAST)


@fb.register("lru_complex_accelerated", group="lru_complex")
def lru_complex_accelerated(problem: fb.Problem) -> fb.ModelDef:
    """accelerated-scan's complex Triton kernel, between the projections in eager torch."""
    scan, w = rival_kernel(problem, "accelerated_scan.complex", "scan"), problem.weights

    def project(name: str, x: Tensor) -> Tensor:
        return time_last_linear(w[f"{name}.weight"], x) + w[f"{name}.bias"][:, None]

    def forward(x: Tensor) -> tuple[Tensor, Tensor]:
        b = torch.complex(*project("input", x).chunk(2, 1)).contiguous()
        hs = scan(lru_pole(w["log_decay"], w["angle"])[:, None].expand_as(b).contiguous(), b)
        return project("output", torch.cat([hs.real, hs.imag], 1)), hs[..., -1]

    return rival_model(problem, forward, [problem.inputs[0]], TIME_LAST)


# flash-linear-attention takes [B, T, D], and the logarithm of a. Without an initial state it starts from zero.
BATCH_FIRST = (1, 0, 2)


def linear_scan_fla(problem: fb.Problem, kernel: str) -> fb.ModelDef:
    hgrn, (a, b) = rival_kernel(problem, "fla.ops.hgrn", kernel), problem.inputs[0]
    return rival_model(problem, partial(hgrn, output_final_state=True), [b, a.log()], BATCH_FIRST)


def min_gru_fla(problem: fb.Problem, kernel: str) -> fb.ModelDef:
    hgrn, w = rival_kernel(problem, "fla.ops.hgrn", kernel), problem.weights

    def forward(x: Tensor) -> tuple[Tensor, Tensor]:
        gate = linear(x, w["gate.weight"])
        return hgrn(gate.sigmoid() * linear(x, w["candidate.weight"]), logsigmoid(-gate), output_final_state=True)

    return rival_model(problem, forward, [problem.inputs[0]], BATCH_FIRST)


def delta_scan_fla(problem: fb.Problem, kernel: str) -> fb.ModelDef:
    rule = rival_kernel(problem, "fla.ops.delta_rule", kernel)
    if kernel.startswith("chunk") and problem.dtype == torch.float32:
        raise NotImplementedError("its chunked kernels are for fp16 and bf16")
    return rival_model(problem, partial(rule, scale=1.0, output_final_state=True), problem.inputs[0], BATCH_FIRST)


for group, create, rule in (
    ("linear_scan", linear_scan_fla, "hgrn"),
    ("min_gru", min_gru_fla, "hgrn"),
    ("delta_scan", delta_scan_fla, "delta_rule"),
):
    for suffix, kernel in ("recurrent", f"fused_recurrent_{rule}"), ("chunk", f"chunk_{rule}"):
        creator = partial(create, kernel=kernel)
        creator.__doc__ = f"flash-linear-attention's {kernel}."
        fb.register(f"{group}_fla_{suffix}", group=group)(creator)
