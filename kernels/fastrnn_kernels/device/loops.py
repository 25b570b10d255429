"""The two loops over time, forward and backward, for every cell and engine.

The grid is (tiles, groups, directions). Each program alone writes BH hidden units of a group of BB batch rows, and
keeps their states in registers, in fp32. Groups are independent. If they do not all fit on the GPU at once, each row
of the grid takes several, one after another.

A launch runs steps `first` to `last`, which is all of them except in the stepwise engine. Step s has the time index s,
or T - 1 - s in reverse. In a BIDIRECTIONAL launch, `directions` holds the tensors of both, the grid's third axis says
which are the program's, and the second direction runs in reverse. Neither reads anything that the other writes.

At each step, the programs of a group exchange h for the recurrent matmul, and exchange statistics for each norm. A step
is bound by the latency of those exchanges. So a program first stores what the others wait for. While that is on its
way, it stores everything else, and loads and prepares the steps to come.

wx is the input's matmul, which cuBLAS has computed for all steps beforehand, and rh is the recurrent matmul.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from .._compat import jit, tl
from .matmul import round_to_tf32
from .step import is_active, load_params, load_saved, prefetch_saved, recompute, step_bwd, step_fwd, store_saved
from .tile import (
    add_blocks,
    first_row_at,
    load,
    load_blocks,
    load_column,
    make_tile,
    mask_blocks,
    prefetch_l2,
    store,
    store_blocks,
    tile_at,
    time_of,
)


class States(NamedTuple):
    """[B, H] each: what enters the launch's first step and what leaves its last. Backward, their gradients."""

    h_in: Any
    c_in: Any
    h_out: Any
    c_out: Any


class Gradients(NamedTuple):
    wx: Any  # [T, B, width]. It may be the same memory as the saved wx, and likewise for rh
    rh: Any  # [T, B, width], of the matmul before its norm; None if it equals the gradient of wx
    param_grads: Any  # [B, param_blocks*H] fp32: the parameters' gradients, summed over time


@functools.cache
def kernel(loop: Callable[..., None], compiler: Callable[..., Any]) -> Any:
    """One of the two loops as a Triton or a Gluon kernel. It is specialised to no length or batch size."""
    return compiler(loop, do_not_specialize=["T", "B", "first", "last", "reverse"])


def forward_loop(
    directions,
    eps,
    zoneout,
    T,
    B,
    first,
    last,
    reverse,
    BIDIRECTIONAL: tl.constexpr,
    SAVE_FOR_BACKWARD: tl.constexpr,
    S: tl.constexpr,
):
    args = directions[0]
    if BIDIRECTIONAL:
        reverse = tl.program_id(2)
        if reverse == 1:
            args = directions[1]
    y, weight_hh = args[0]
    vectors, masks, states, saved, workspace = args[1:]
    weights = S.engine.load_weights(weight_hh, workspace, S)
    params = load_params(vectors, S)
    sync_step = 0
    for group in range(tl.program_id(1), tl.cdiv(B, S.shape.BB), tl.num_programs(1)):
        tile = make_tile(group, B, S)
        lengths = load_column(masks.lengths, 0, tile)
        h, c = (
            load(states.h_in, 0, tile, S.shape.H).to(tl.float32),
            load(states.c_in, 0, tile, S.shape.H).to(tl.float32),
        )
        t = time_of(first, T, reverse)
        reset = load_column(masks.resets, t, tile)
        h, c, operand = _begin_step(h, c, reset, masks, lengths, first < T, t, tile, S)
        _publish(operand, saved, workspace, _slot(first, t, SAVE_FOR_BACKWARD, S), first < T, tile, S)
        wx, zoneout_mask, reset = _load_forward(saved, masks, first, T, reverse, tile, S)
        for s in tl.range(first, last, num_stages=1):
            t, t_next = time_of(s, T, reverse), time_of(s + 1, T, reverse)
            published = first_row_at(saved.h, _slot(s, t, SAVE_FOR_BACKWARD, S), tile, S.shape.H_padded)
            ahead = _load_forward(saved, masks, s + 1, T, reverse, tile, S)
            rh = S.engine.matmul(weights, operand, published, workspace, sync_step, tile, S)
            h_new, c_new, step_saved = step_fwd(
                wx, rh, h, c, zoneout_mask, params, masks, eps, zoneout, workspace, sync_step, tile, S
            )
            active = is_active(masks, lengths, t, tile)
            h, c = tl.where(active, h_new, h), tl.where(active, c_new, c)
            h, c, operand = _begin_step(h, c, reset, masks, lengths, s + 1 < T, t_next, tile, S)
            _publish(operand, saved, workspace, _slot(s + 1, t_next, SAVE_FOR_BACKWARD, S), s + 1 < T, tile, S)
            store(y, t, tl.where(active, h_new, 0.0), tile, S.shape.y_width)
            if SAVE_FOR_BACKWARD:
                store_saved(saved, t, step_saved, tile, S)
            _prefetch_forward(saved, masks, time_of(s + S.config.prefetch_steps, T, reverse), tile, S)
            wx, zoneout_mask, reset = ahead
            sync_step += 1
        store(states.h_out, 0, h, tile, S.shape.H)
        store(states.c_out, 0, c, tile, S.shape.H)


@jit
def _load_forward(saved, masks, s, T, reverse, tile, S: tl.constexpr):
    """Loads what step s reads. It ends by making the states for step s + 1, so the resets are that step's."""
    t = time_of(s, T, reverse)
    reset = load_column(masks.resets, time_of(s + 1, T, reverse), tile)
    return (
        load_blocks(saved.wx, t, tile, S.shape.G, S.shape.gates_width, S),
        load(masks.zoneout_mask, t, tile, S.shape.H),
        reset,
    )


@jit
def _prefetch_forward(saved, masks, t, tile, S: tl.constexpr):
    prefetch_l2(saved.wx, t, tile, S.shape.G, S.shape.gates_width, S)
    prefetch_l2(masks.zoneout_mask, t, tile, 1, S.shape.H, S)
    if S.config.keeps_every_h:  # in a long sequence, the host's fill has left the cache
        prefetch_l2(saved.h, t, tile, 1, S.shape.H_padded, S)


@jit
def _begin_step(h, c, reset, masks, lengths, has_next, t, tile, S: tl.constexpr):
    """Applies the resets of time t to the states. Also returns h as the recurrent matmul takes it."""
    active = is_active(masks, lengths, t, tile)
    if masks.resets is not None:
        zeroed = tl.where(has_next, reset & active, False)
        h, c = tl.where(zeroed, 0.0, h), tl.where(zeroed, 0.0, c)
    return h, c, round_to_tf32(tl.where(active & (tile.units < S.shape.H), h, 0.0), S)


@jit
def _slot(s, t, SAVE_FOR_BACKWARD: tl.constexpr, S: tl.constexpr):
    """Where the h for step s is published. If the earlier ones need not be kept, two slots alternate."""
    return t if SAVE_FOR_BACKWARD or S.config.keeps_every_h else s & 1


@jit
def _publish(h, saved, workspace, slot, has_next, tile, S: tl.constexpr):
    S.engine.publish(
        tile_at(saved.h, slot, tile, S.shape.H_padded),
        h,
        tl.where(has_next, tile.row_mask & (tile.units < S.shape.H_padded), False),
        workspace,
        has_next,
        S,
    )


def backward_loop(directions, zoneout, T, B, first, last, reverse, BIDIRECTIONAL: tl.constexpr, S: tl.constexpr):
    args = directions[0]
    if BIDIRECTIONAL:
        reverse = tl.program_id(2)
        if reverse == 1:
            args = directions[1]
    dy, weight_hh = args[0]
    vectors, masks, states, saved, gradients, workspace = args[1:]
    weights = S.engine.load_weights_bwd(weight_hh, workspace, S)
    params = load_params(vectors, S)
    sync_step = 0
    for group in range(tl.program_id(1), tl.cdiv(B, S.shape.BB), tl.num_programs(1)):
        tile = make_tile(group, B, S)
        lengths = load_column(masks.lengths, 0, tile)
        dh, dc = (
            load(states.h_in, 0, tile, S.shape.H).to(tl.float32),
            load(states.c_in, 0, tile, S.shape.H).to(tl.float32),
        )
        param_grads = mask_blocks(
            first > 0,
            load_blocks(gradients.param_grads, 0, tile, S.cell.param_blocks, S.cell.param_blocks * S.shape.H, S)[
                S.cell.shared_bias_grads :
            ],
        )
        step_saved, d_output, zoneout_mask, reset = _load_backward(
            dy, masks, saved, time_of(T - 1 - first, T, reverse), tile, S
        )
        recomputed = recompute(step_saved, params, tile, S)
        ahead = _load_backward(dy, masks, saved, time_of(T - 2 - first, T, reverse), tile, S)
        # If the compiler knows that there is one step, it drops the work for the next.
        for s in tl.range(first, first + 1 if S.config.steps_per_launch == 1 else last, num_stages=1):
            t = time_of(T - 1 - s, T, reverse)
            active = is_active(masks, lengths, t, tile)
            d_wx, d_rh, dh_old, dc_old, terms = step_bwd(
                step_saved,
                recomputed,
                dh + d_output,
                dc,
                zoneout_mask,
                active,
                params,
                masks,
                zoneout,
                workspace,
                sync_step,
                tile,
                S,
            )
            flows = reset == 0  # no gradient passes a reset
            dh = tl.where(active, tl.where(flows, dh_old, 0.0), dh)
            dc = tl.where(active, tl.where(flows, dc_old, 0.0), dc)
            pending = S.engine.start_matmul_bwd(weights, mask_blocks(flows, d_rh), workspace, sync_step, tile, S)
            store_blocks(gradients.wx, t, d_wx, tile, S.shape.gates_width, S)
            store_blocks(gradients.rh, t, d_rh, tile, S.shape.gates_width, S)
            param_grads = add_blocks(param_grads, terms)
            step_saved, d_output, zoneout_mask, reset = ahead
            recomputed = recompute(step_saved, params, tile, S)
            ahead = _load_backward(dy, masks, saved, time_of(T - 3 - s, T, reverse), tile, S)
            _prefetch_backward(dy, masks, saved, time_of(T - 2 - s - S.config.prefetch_steps, T, reverse), tile, S)
            dh += S.engine.finish_matmul_bwd(pending, workspace, sync_step, tile, S)
            sync_step += 1
        store(states.h_out, 0, dh, tile, S.shape.H)
        store(states.c_out, 0, dc, tile, S.shape.H)
        store_blocks(
            gradients.param_grads,
            0,
            param_grads[: S.cell.shared_bias_grads] + param_grads,
            tile,
            S.cell.param_blocks * S.shape.H,
            S,
        )


@jit
def _load_backward(dy, masks, saved, t, tile, S: tl.constexpr):
    step_saved = load_saved(saved, t, tile, S)
    return (
        step_saved,
        load(dy, t, tile, S.shape.y_width),
        load(masks.zoneout_mask, t, tile, S.shape.H),
        load_column(masks.resets, t, tile),
    )


@jit
def _prefetch_backward(dy, masks, saved, t, tile, S: tl.constexpr):
    prefetch_saved(saved, t, tile, S)
    prefetch_l2(dy, t, tile, 1, S.shape.y_width, S)
    prefetch_l2(masks.zoneout_mask, t, tile, 1, S.shape.H, S)
