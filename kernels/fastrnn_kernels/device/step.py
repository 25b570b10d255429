"""One step of one tile, around any cell: biases, norms, zoneout, lengths and resets, and their gradients."""

from __future__ import annotations

from typing import Any, NamedTuple

from .._compat import jit, tl
from ..arguments import Weights
from .norm import normalize, normalize_grad
from .tile import (
    add_blocks,
    load,
    load_blocks,
    load_column,
    load_vector,
    mask_blocks,
    multiply_blocks,
    prefetch_l2,
    store,
    store_blocks,
    store_column,
)


class Params(NamedTuple):
    """As a launch's argument, these are the tensors. Inside a program, they are its part of each vector."""

    bias_ih: Any
    bias_hh: Any
    gain_hh: Any
    gain_c: Any
    bias_c: Any

    @staticmethod
    def of(weights: Weights) -> Params:
        return Params(weights.bias_ih, weights.bias_hh, weights.gain_hh, weights.gain_c, weights.bias_c)


class Saved(NamedTuple):
    """What is saved for the backward pass: sequences as a launch's argument, and one step's tiles inside a program."""

    wx: Any  # [T, B, width] without its bias. If the cell saves the sum, the forward pass overwrites it
    h: Any  # [T, B, H_padded] the state that enters each step. In inference, two slots may alternate
    c: Any  # [T, B, H] fp32, likewise
    rh: Any  # [T, B, width] normalised if it has a norm, without gain or bias; None if the sum is saved
    rh_rstd: Any  # [T, B] fp32, 1 / standard deviation
    c_hat: Any  # [T, B, H] fp32, the new c normalised, without gain or bias
    c_rstd: Any  # [T, B] fp32


@jit
def load_params(vectors, S: tl.constexpr):
    return Params(
        load_vector(vectors.bias_ih, S.shape.G, S),
        load_vector(vectors.bias_hh, S.shape.G, S),
        load_vector(vectors.gain_hh, S.shape.G, S),
        load_vector(vectors.gain_c, 1, S)[0],
        load_vector(vectors.bias_c, 1, S)[0],
    )


@jit
def is_active(masks, lengths, t, tile):
    """[BB, 1]: the rows that take step t."""
    if masks.lengths is None:
        return tile.rows >= 0
    else:
        return t < lengths


@jit
def step_fwd(wx, rh, h, c, zoneout_mask, params, masks, eps, zoneout, workspace, sync_step, tile, S: tl.constexpr):
    """Returns the new h and c, and what this step saves for the backward pass."""
    rh_rstd, c_hat, c_rstd = 0.0, 0.0, 0.0
    if S.cell.norm_rh:
        rh, rh_rstd = normalize(rh, eps, workspace, sync_step, tile, 0, S)
    wx_full, rh_full = _with_biases(wx, rh, params, S)
    if S.cell.has_c:
        c_new, gates = S.cell.step_fwd(wx_full, rh_full, c)
        c_out = c_new
        if S.cell.norm_c:
            normal, c_rstd = normalize((c_new,), eps, workspace, sync_step, tile, 1, S)
            c_hat = normal[0]
            c_out = c_hat * params.gain_c + params.bias_c
            if S.cell.carries_norm:
                c_new = c_out
        h_new = S.cell.output(gates, c_out)
    else:
        h_new, gates = S.cell.step_fwd(wx_full, rh_full, h)
        c_new = c
    if masks.zoneout_mask is not None:
        h_new = tl.where(zoneout_mask, h_new, h)
    elif S.cell.zoneout_eval:
        h_new += zoneout * (h - h_new)
    return h_new, c_new, Saved(add_blocks(wx_full, rh_full), h, c, rh, rh_rstd, c_hat, c_rstd)


@jit
def recompute(step_saved, params, tile, S: tl.constexpr):
    """The part of a backward step that needs no gradient: the gates, and the slopes of the cell's output."""
    if S.cell.saves_sum:
        wx_full = [block.to(tl.float32) for block in step_saved.wx]
        rh_full = [tile.zero for block in step_saved.wx]
    else:
        wx_full, rh_full = _with_biases(step_saved.wx, step_saved.rh, params, S)
    if S.cell.has_c:
        c_out, gates = S.cell.step_fwd(wx_full, rh_full, step_saved.c)
        if S.cell.norm_c:
            c_out = step_saved.c_hat * params.gain_c + params.bias_c
        return gates, S.cell.output_slopes(gates, c_out)
    else:
        _, gates = S.cell.step_fwd(wx_full, rh_full, step_saved.h.to(tl.float32))
        return gates, (0.0, 0.0)


@jit
def step_bwd(
    step_saved,
    recomputed,
    dh,
    dc,
    zoneout_mask,
    active,
    params,
    masks,
    zoneout,
    workspace,
    sync_step,
    tile,
    S: tl.constexpr,
):
    """Takes the gradients of the new h and c, and returns those of wx, rh, the old h (apart from rh) and the old c.

    Also returns this step's terms of the parameters' gradients, in the order of `Recurrence.param_blocks`.
    """
    dh_old = tile.zero
    if masks.zoneout_mask is not None:
        dh_old, dh = tl.where(zoneout_mask, 0.0, dh), tl.where(zoneout_mask, dh, 0.0)
    elif S.cell.zoneout_eval:
        dh_old, dh = zoneout * dh, (1 - zoneout) * dh
    gates, slopes = recomputed
    c_terms = ()
    if S.cell.has_c:
        d_new, d_gate = dh * slopes[0], dh * slopes[1]
        if S.cell.carries_norm:
            d_new += dc
        if S.cell.norm_c:
            c_terms = (d_new * step_saved.c_hat, d_new)
            d_raw = normalize_grad(
                (step_saved.c_hat,), step_saved.c_rstd, (d_new * params.gain_c,), workspace, sync_step, tile, 1, S
            )
            d_new = d_raw[0]
        if not S.cell.carries_norm:
            d_new += dc
        d_wx, d_rh, dc = S.cell.step_bwd(gates, step_saved.c, d_new, d_gate)
    else:
        d_wx, d_rh, dh_direct = S.cell.step_bwd(gates, step_saved.h.to(tl.float32), dh, None)
        dh_old += dh_direct
    terms = d_rh
    if not S.cell.additive:
        terms = d_wx + d_rh
    if S.cell.norm_rh:
        terms += multiply_blocks(step_saved.rh, d_rh)
        d_rh = normalize_grad(
            step_saved.rh, step_saved.rh_rstd, multiply_blocks(d_rh, params.gain_hh), workspace, sync_step, tile, 0, S
        )
    return mask_blocks(active, d_wx), mask_blocks(active, d_rh), dh_old, dc, mask_blocks(active, terms + c_terms)


@jit
def store_saved(saved, t, step_saved, tile, S: tl.constexpr):
    """Stores one step, except for h, which was stored when it was published."""
    if S.cell.saves_sum:
        store_blocks(saved.wx, t, step_saved.wx, tile, S.shape.gates_width, S)
    store_blocks(saved.rh, t, step_saved.rh, tile, S.shape.gates_width, S)
    store(saved.c, t, step_saved.c, tile, S.shape.H)
    store_column(saved.rh_rstd, t, step_saved.rh_rstd, tile)
    store(saved.c_hat, t, step_saved.c_hat, tile, S.shape.H)
    store_column(saved.c_rstd, t, step_saved.c_rstd, tile)


@jit
def load_saved(saved, t, tile, S: tl.constexpr):
    """Loads one saved step. The compiler drops the loads that a cell has no use for."""
    wx = load_blocks(saved.wx, t, tile, S.shape.G, S.shape.gates_width, S)
    rh = wx
    if not S.cell.saves_sum:
        rh = load_blocks(saved.rh, t, tile, S.shape.G, S.shape.gates_width, S)
    return Saved(
        wx,
        load(saved.h, t, tile, S.shape.H_padded),
        load(saved.c, t, tile, S.shape.H),
        rh,
        load_column(saved.rh_rstd, t, tile),
        load(saved.c_hat, t, tile, S.shape.H),
        load_column(saved.c_rstd, t, tile),
    )


@jit
def prefetch_saved(saved, t, tile, S: tl.constexpr):
    prefetch_l2(saved.wx, t, tile, S.shape.G, S.shape.gates_width, S)
    prefetch_l2(saved.rh, t, tile, S.shape.G, S.shape.gates_width, S)
    prefetch_l2(saved.c, t, tile, 1, S.shape.H, S)
    prefetch_l2(saved.c_hat, t, tile, 1, S.shape.H, S)
    if not S.cell.additive:
        prefetch_l2(saved.h, t, tile, 1, S.shape.H_padded, S)


@jit
def _with_biases(wx, rh, params, S: tl.constexpr):
    """Applies the gain and the biases, which gives wx and rh as the cell takes them."""
    if S.cell.norm_rh:
        rh = multiply_blocks(rh, params.gain_hh)
    return add_blocks(wx, params.bias_ih), add_blocks(rh, params.bias_hh)
