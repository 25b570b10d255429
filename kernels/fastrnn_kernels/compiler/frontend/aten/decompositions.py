"""ATen operators that are recorded as simpler ones. Most are one device's way to do what another does in parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..refusal import Refusal
from .sampling import SAMPLERS


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def lstm_cell(wx: Tensor, rh: Tensor, c: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None) -> Any:
    gates = _biased(wx, b_ih) + _biased(rh, b_hh)
    i, f, g, o = gates.chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c, torch.empty_like(gates)


def gru_cell(wx: Tensor, rh: Tensor, h: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None) -> Any:
    (x_r, x_z, x_n), (h_r, h_z, h_n) = _biased(wx, b_ih).chunk(3, 1), _biased(rh, b_hh).chunk(3, 1)
    n = (x_n + (x_r + h_r).sigmoid() * h_n).tanh()
    return n + (x_z + h_z).sigmoid() * (h - n), h.new_empty(h.shape[0], 5 * h.shape[1])


def _dropout(x: Tensor, p: float, train: bool | None) -> Any:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return x * kept * (0.0 if p == 1 else 1 / (1 - p)), kept


def _per_channel(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    shape = [-1] + [1] * (x.dim() - 2)
    scaled = x if weight is None else x * weight.reshape(shape)
    return scaled if bias is None else scaled + bias.reshape(shape)


def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float
) -> Any:
    if training and mean is not None:
        raise Refusal("batch_norm updates its running statistics at every step")
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    if training:
        variance, mean = torch.var_mean(wide, [0, *range(2, x.dim())], correction=0)
    normalised = _per_channel(_per_channel(wide, None, -mean), (variance + eps).rsqrt(), None)
    return _per_channel(normalised, weight, bias).to(x.dtype), x.new_empty(0), x.new_empty(0)


def _cudnn_batch_norm(x: Tensor, *args: Any) -> Any:
    return *_batch_norm(x, *args), x.new_empty(0, dtype=torch.uint8)


def _group_norm(x: Tensor, weight: Any, bias: Any, B: int, channels: int, area: int, groups: int, eps: float) -> Any:
    size = channels * area // groups
    normalised = torch.layer_norm(x.reshape(B, groups, size), [size], eps=eps).reshape(x.shape)
    return _per_channel(normalised, weight, bias).to(x.dtype), x.new_empty(B, groups), x.new_empty(B, groups)


def _rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Any:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    rstd = ((wide * wide).mean(list(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return (wide * rstd if weight is None else wide * rstd * weight).to(x.dtype), rstd


def _glu(x: Tensor, dim: int = -1) -> Tensor:
    value, gate = x.chunk(2, dim)
    return value * gate.sigmoid()


def _repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    shape = [1] * (len(repeats) - x.dim()) + list(x.shape)
    pairs = list(zip(repeats, shape, strict=True))
    spaced = x.reshape([n for size in shape for n in (1, size)])
    return spaced.expand([n for pair in pairs for n in pair]).clone().reshape([count * size for count, size in pairs])


def _masked_assignment(x: Tensor, indices: Sequence[Any], value: Tensor, accumulate: bool = False) -> Tensor:
    mask = indices[0]
    if len(indices) != 1 or mask is None or mask.dtype != torch.bool or value.numel() != 1 or accumulate:
        raise Refusal("index_put assigns something other than one number under a mask")
    return x.copy_(torch.where(mask.reshape(*mask.shape, *[1] * (x.dim() - mask.dim())), value.reshape(()), x))


def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """torch clamps each norm in place, where autograd does not see it."""

    def unit(x: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(x, 2, dim, keepdim=True)
        return x / torch.where(norm < eps, norm - norm.detach() + eps, norm)

    dtype = torch.result_type(x1, x2)
    if torch.is_autocast_enabled(x1.device.type) and x1.is_cuda:
        dtype = torch.promote_types(dtype, torch.float32)
    x1, x2 = torch.broadcast_tensors(x1.to(dtype), x2.to(dtype))
    return (unit(x1) * unit(x2)).sum(dim)


# Functions that are replaced before torch takes them apart.
FUNCTIONS: dict[Any, Callable[..., Any]] = {torch.cosine_similarity: _cosine_similarity}

DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    **SAMPLERS,
    "_thnn_fused_lstm_cell": lstm_cell,
    "_thnn_fused_gru_cell": gru_cell,
    "native_dropout": _dropout,
    "native_batch_norm": _batch_norm,
    "cudnn_batch_norm": _cudnn_batch_norm,
    "native_group_norm": _group_norm,
    "_fused_rms_norm": _rms_norm,
    "glu": _glu,
    "repeat": _repeat,
    "index_put_": _masked_assignment,
    "stack": lambda tensors, dim=0: torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim),
    "mv": lambda matrix, vector: torch.mm(matrix, vector.unsqueeze(1)).squeeze(1),
}
