"""Draws from distributions whose parameters are tensors, each as a function of noise that depends on nothing.

That noise can be drawn for all steps before the loop. A sampler returns NotImplemented for what is such noise already.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..refusal import Refusal

# Marsaglia and Tsang's method accepts over 95% of its proposals, so all of these fail less than once in 2**53 draws.
GAMMA_PROPOSALS = 13


def _noise(like: Tensor, *shape: int) -> Tensor:
    """An empty tensor for a draw, in at least fp32."""
    return like.new_empty(shape, dtype=torch.promote_types(like.dtype, torch.float32))


def _with_zero_gradient(drawn: Tensor, noise: Tensor, *parameters: Any) -> Tensor:
    """torch gives a parameter of these draws a gradient of zero, and not None."""
    for parameter in parameters:
        if isinstance(parameter, Tensor) and parameter.requires_grad:
            drawn = torch.where(noise < torch.inf, drawn, parameter.to(drawn.dtype))
    return drawn


def _bernoulli(x: Tensor, p: Tensor | float | None = None, *, generator: Any = None) -> Tensor:
    uniform = torch.empty_like(x, dtype=torch.float32).uniform_(generator=generator)
    return _with_zero_gradient((uniform < (x if p is None else p)).to(x.dtype), uniform, x, p)


def _bernoulli_in_place(x: Tensor, p: Tensor | float = 0.5, *, generator: Any = None) -> Any:
    return x.copy_(_bernoulli(x, p, generator=generator)) if isinstance(p, Tensor) else NotImplemented


def _normal(mean: Any, std: Any = 1.0, size: Any = None, *, generator: Any = None, **options: Any) -> Tensor:
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    if "out" in options or any(x.is_complex() for x in tensors):
        raise Refusal("normal is given `out` or complex numbers")
    if not tensors:
        return torch.empty(size, **options).normal_(mean, std, generator=generator)
    noise = tensors[0].new_empty(torch.broadcast_shapes(*[x.shape for x in tensors])).normal_(generator=generator)
    centre, scale = (x.detach() if isinstance(x, Tensor) else x for x in (mean, std))
    return _with_zero_gradient((noise * scale + centre).to(noise.dtype), noise, mean, std)


def _multinomial(weights: Tensor, count: int, replacement: bool = False, *, generator: Any = None) -> Tensor:
    """Of exponential clocks that run at these rates, each rings first with its share of the probability."""
    *rows, categories = weights.shape
    waits = _noise(weights, *rows, count if replacement else 1, categories).exponential_(generator=generator)
    speeds = weights.detach().unsqueeze(-2) / waits.clamp(min=torch.finfo(waits.dtype).tiny)
    return speeds.argmax(-1) if replacement or count == 1 else speeds.squeeze(-2).topk(count).indices


def _gamma(concentration: Tensor, generator: Any = None) -> Tensor:
    """Marsaglia and Tsang's rejection method, which takes the first accepted one of a fixed number of proposals."""
    if concentration.requires_grad and torch.is_grad_enabled():
        raise Refusal("a draw from a gamma distribution needs a gradient for its concentration (Use sample())")
    shape = concentration.shape
    # The normal and the uniform numbers of each proposal, and one uniform number for a concentration below 1.
    normal = _noise(concentration, *shape, GAMMA_PROPOSALS).normal_(generator=generator)
    uniform = 1 - _noise(concentration, *shape, GAMMA_PROPOSALS + 1).uniform_(generator=generator)
    alpha = concentration.detach().to(normal.dtype)
    d = (torch.where(alpha < 1, alpha + 1, alpha) - 1 / 3).unsqueeze(-1)
    cube = (1 + normal * (9 * d).rsqrt()) ** 3
    accepted = (cube > 0) & (uniform[..., 1:].log() < normal * normal / 2 + d * (1 - cube + cube.log()))
    first = accepted.to(normal.dtype).argmax(-1, keepdim=True)
    drawn = (d * cube.gather(-1, first)).squeeze(-1)
    drawn = torch.where(alpha < 1, drawn * uniform[..., 0] ** alpha.reciprocal(), drawn)
    return drawn.to(concentration.dtype).clamp(min=torch.finfo(concentration.dtype).tiny)


def _randint(*args: Any, generator: Any = None, **options: Any) -> Tensor:
    *bounds, size = args
    if "out" in options:
        raise Refusal("randint is given `out`")
    options.setdefault("dtype", torch.int64)
    return torch.empty(size, **options).random_(*[0, *bounds][-2:], generator=generator)


SAMPLERS: dict[str, Callable[..., Any]] = {
    "bernoulli": _bernoulli,
    "bernoulli_": _bernoulli_in_place,
    "normal": _normal,
    "multinomial": _multinomial,
    "_standard_gamma": _gamma,
    "randint": _randint,
}
