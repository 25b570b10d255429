"""The reference: one layer as a loop in plain torch, for every device, dtype and order of derivative."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ..arguments import Direction, LayerConfig, Masks, Weights
from ..cells import CELLS


def run_layer(
    config: LayerConfig, x: Tensor, h0: Tensor | None, c0: Tensor | None, directions: Sequence[Direction]
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Takes x [T, B, I] and the states [D, B, H] of D directions, or None for zeros. Returns y and the last states."""
    results = [_run_direction(config, index, x, h0, c0, *direction) for index, direction in enumerate(directions)]
    ys, hs, cs = zip(*results, strict=True)
    y = ys[0] if len(ys) == 1 else torch.cat(ys, -1)
    return y, torch.stack(hs), torch.stack(cs) if CELLS[config.cell].has_c else None


def _run_direction(
    config: LayerConfig, direction: int, x: Tensor, h0: Tensor | None, c0: Tensor | None, weights: Weights, masks: Masks
) -> tuple[Tensor, Tensor, Tensor]:
    cell = CELLS[config.cell]
    T, B, _ = x.shape
    h = x.new_zeros(B, weights.weight_hh.shape[-1]) if h0 is None else h0[direction]
    c = x.new_zeros(B, weights.weight_hh.shape[0] // cell.gates) if c0 is None else c0[direction]
    wxs = _project(x, weights.weight_ih, weights.gain_ih, weights.bias_ih, config.eps).unbind()
    ys = []
    for t in reversed(range(T)) if direction else range(T):
        h_old, c_old = h, c
        if masks.resets is not None:
            h_old, c_old = (state.masked_fill(masks.resets[t, :, None], 0) for state in (h, c))
        h_new, c_new = _step(config, wxs[t], h_old, c_old, weights)
        if masks.zoneout_mask is not None:
            h_new = torch.where(masks.zoneout_mask[t], h_new, h_old)
        elif config.zoneout:
            h_new = torch.lerp(h_new, h_old, config.zoneout)
        if masks.lengths is None:
            h, c = h_new, c_new
            ys.append(h)
        else:
            active = (t < masks.lengths)[:, None]
            h, c = torch.where(active, h_new, h), torch.where(active, c_new, c)
            ys.append(torch.where(active, h_new, 0))
    return torch.stack(ys[::-1] if direction else ys), h, c


def _step(config: LayerConfig, wx: Tensor, h: Tensor, c: Tensor, weights: Weights) -> tuple[Tensor, Tensor]:
    cell = CELLS[config.cell]
    rh = _project(h, weights.weight_hh, weights.gain_hh, weights.bias_hh, config.eps)
    new, gates = cell.plain_step(wx.chunk(cell.gates, -1), rh.chunk(cell.gates, -1), c if cell.has_c else h)
    if cell.plain_output is None:
        return new, c
    c_out = new
    if weights.gain_c is not None:
        c_out = functional.layer_norm(new, new.shape[-1:], weights.gain_c, weights.bias_c, config.eps)
    h = cell.plain_output(gates, c_out)
    if weights.weight_hr is not None:
        h = functional.linear(h, weights.weight_hr)
    return h, c_out if config.carries_norm else new


def _project(v: Tensor, weight: Tensor, gain: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """Computes wx or rh: the matmul, its norm if it has one, and then the bias."""
    if weight.dim() == 1:
        return v * weight if bias is None else torch.addcmul(bias, v, weight)
    if gain is None:
        return functional.linear(v, weight, bias)
    return functional.layer_norm(functional.linear(v, weight), gain.shape, gain, bias, eps)
