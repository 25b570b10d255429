"""One step of one tile, around any cell: biases, norms, zoneout, lengths and resets, and their gradients."""

from __future__ import annotations

from typing import Any, NamedTuple

from .._triton import jit, tl
from ..layer import Weights
from .norm import normalize, normalize_grad
from .tile import load, load_blocks, load_rows, load_vector, only, plus, store, store_blocks, store_rows, times, warm


class Parameters(NamedTuple):
    """In a launch, the tensors. In a program, its part of each vector."""

    bias_ih: Any
    bias_hh: Any
    gain_hh: Any
    gain_c: Any
    bias_c: Any

    @staticmethod
    def of(weights: Weights) -> Parameters:
        return Parameters(weights.bias_ih, weights.bias_hh, weights.gain_hh, weights.gain_c, weights.bias_c)


class Tape(NamedTuple):
    """What the forward pass leaves for the backward one. In a launch, sequences; in a program, one step's tiles."""

    p: Any  # [T, B, width] the input's share, without its bias. If merged, the forward pass makes it the whole sum
    h: Any  # [T, B, HP] the state that enters each step. For inference, two slots that take turns
    c: Any  # [T, B, H] fp32, likewise
    q: Any  # [T, B, width] the state's share, normalised if it has a norm, without gain or bias; None if merged
    q_scale: Any  # [T, B] fp32, 1 / deviation
    c_normal: Any  # [T, B, H] fp32, the new c normalised, without gain or bias
    c_scale: Any  # [T, B] fp32


@jit
def load_parameters(vectors, S: tl.constexpr):
    return Parameters(
        load_vector(vectors.bias_ih, S.G, S),
        load_vector(vectors.bias_hh, S.G, S),
        load_vector(vectors.gain_hh, S.G, S),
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
def advance(p, q, h, c, renewed, own, masks, eps, zoneout, link, turn, tile, S: tl.constexpr):
    """-> the new h and c, and this step's tape."""
    q_scale, c_normal, c_scale = 0.0, 0.0, 0.0
    if S.norms_q:
        q, q_scale = normalize(q, eps, link, turn, tile, 0, S)
    p_full, q_full = _shares(p, q, own, S)
    if S.cell.has_memory:
        c_new, gates = S.cell.step(p_full, q_full, c)
        shown = c_new
        if S.norms_c:
            normal, c_scale = normalize((c_new,), eps, link, turn, tile, 1, S)
            c_normal = normal[0]
            shown = c_normal * own.gain_c + own.bias_c
            if S.carries_norm:
                c_new = shown
        h_new = S.cell.output(gates, shown)
    else:
        h_new, gates = S.cell.step(p_full, q_full, h)
        c_new = c
    if masks.renewed is not None:
        h_new = tl.where(renewed, h_new, h)
    elif S.blends:
        h_new += zoneout * (h - h_new)
    return h_new, c_new, Tape(plus(p_full, q_full), h, c, q, q_scale, c_normal, c_scale)


@jit
def replay(taped, own, tile, S: tl.constexpr):
    """All of a backward step that needs no gradient yet: the gates again, and the slopes of the cell's output."""
    if S.merged:
        p_full = [block.to(tl.float32) for block in taped.p]
        q_full = [tile.zero for block in taped.p]
    else:
        p_full, q_full = _shares(taped.p, taped.q, own, S)
    if S.cell.has_memory:
        shown, gates = S.cell.step(p_full, q_full, taped.c)
        if S.norms_c:
            shown = taped.c_normal * own.gain_c + own.bias_c
        return gates, S.cell.output_slopes(gates, shown)
    else:
        _, gates = S.cell.step(p_full, q_full, taped.h.to(tl.float32))
        return gates, (0.0, 0.0)


@jit
def retreat(taped, replayed, dh, dc, renewed, active, own, masks, zoneout, link, turn, tile, S: tl.constexpr):
    """The gradients of the new h and c -> those of p, q, the old h (not through q) and the old c.

    Also returns this step's terms of the sums over time, in the order of `Recurrence.sums`.
    """
    dh_old = tile.zero
    if masks.renewed is not None:
        dh_old, dh = tl.where(renewed, 0.0, dh), tl.where(renewed, dh, 0.0)
    elif S.blends:
        dh_old, dh = zoneout * dh, (1 - zoneout) * dh
    gates, slopes = replayed
    c_terms = ()
    if S.cell.has_memory:
        d_new, d_gate = dh * slopes[0], dh * slopes[1]
        if S.carries_norm:
            d_new += dc
        if S.norms_c:
            c_terms = (d_new * taped.c_normal, d_new)
            d_raw = normalize_grad((taped.c_normal,), taped.c_scale, (d_new * own.gain_c,), link, turn, tile, 1, S)
            d_new = d_raw[0]
        if not S.carries_norm:
            d_new += dc
        dp, dq, dc = S.cell.step_grad(gates, taped.c, d_new, d_gate)
    else:
        dp, dq, dh_direct = S.cell.step_grad(gates, taped.h.to(tl.float32), dh, None)
        dh_old += dh_direct
    terms = dq
    if not S.cell.additive:
        terms = dp + dq
    if S.norms_q:
        terms += times(taped.q, dq)
        dq = normalize_grad(taped.q, taped.q_scale, times(dq, own.gain_hh), link, turn, tile, 0, S)
    return only(active, dp), only(active, dq), dh_old, dc, only(active, terms + c_terms)


@jit
def record(tape, t, taped, tile, S: tl.constexpr):
    """Writes one step of the tape, but for h, which was written when the programs exchanged it."""
    if S.merged:
        store_blocks(tape.p, t, taped.p, tile, S.p_width, S)
    store_blocks(tape.q, t, taped.q, tile, S.p_width, S)
    store(tape.c, t, taped.c, tile, S.H)
    store_rows(tape.q_scale, t, taped.q_scale, tile)
    store(tape.c_normal, t, taped.c_normal, tile, S.H)
    store_rows(tape.c_scale, t, taped.c_scale, tile)


@jit
def recall(tape, t, tile, S: tl.constexpr):
    """Reads one step of the tape. The compiler drops the loads that a cell has no use for."""
    p = load_blocks(tape.p, t, tile, S.G, S.p_width, S)
    q = p
    if not S.merged:
        q = load_blocks(tape.q, t, tile, S.G, S.p_width, S)
    return Tape(
        p,
        load(tape.h, t, tile, S.HP),
        load(tape.c, t, tile, S.H),
        q,
        load_rows(tape.q_scale, t, tile),
        load(tape.c_normal, t, tile, S.H),
        load_rows(tape.c_scale, t, tile),
    )


@jit
def warm_tape(tape, t, tile, S: tl.constexpr):
    warm(tape.p, t, tile, S.G, S.p_width, S)
    warm(tape.q, t, tile, S.G, S.p_width, S)
    warm(tape.c, t, tile, 1, S.H, S)
    warm(tape.c_normal, t, tile, 1, S.H, S)
    if not S.cell.additive:
        warm(tape.h, t, tile, 1, S.HP, S)


@jit
def _shares(p, q, own, S: tl.constexpr):
    """The two shares of the pre-activations as the cell takes them."""
    if S.norms_q:
        q = times(q, own.gain_hh)
    return plus(p, own.bias_ih), plus(q, own.bias_hh)
