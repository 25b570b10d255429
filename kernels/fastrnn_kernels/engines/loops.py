"""The loops over time, forward and backward, for every cell and engine.

Program (tile, row) of the grid alone writes BH hidden units of a group of BB batch rows, and keeps their state in
registers, in fp32. Groups are independent; a row of the grid takes one after another if there are more than fit.
A launch runs steps `first` to `last`: all of them, but for the stepwise engine. Step s is time s, or T - 1 - s.

`sides` holds the tensors of one direction, or of both if they run TOGETHER. Then the grid's third axis says which is
the program's, and the second goes in reverse. Neither reads anything that the other writes.

Each step has one meeting for the recurrent product (see exchange.py), and one more for each norm. What the others
wait for is stored first. While that is on its way, a program stores the rest, and fetches and prepares
the steps to come.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from .._triton import jit, tl
from .dot import rounded
from .step import advance, is_active, load_parameters, recall, record, replay, retreat, warm_tape
from .tile import (
    first_row_at,
    load,
    load_blocks,
    load_rows,
    locate,
    only,
    plus,
    store,
    store_blocks,
    tile_at,
    time_of,
    warm,
)


class States(NamedTuple):
    """[B, H] each: what enters the launch's first step and what leaves its last. Backward, their gradients."""

    h_in: Any
    c_in: Any
    h_out: Any
    c_out: Any


class Gradients(NamedTuple):
    p: Any  # [T, B, width]. It may be the tape's own p, and q the tape's q
    q: Any  # [T, B, width], of the bare product; None if it is the same as p's
    sums: Any  # [B, sums*H] fp32, over time


@functools.cache
def kernel(loop: Callable[..., None], compiler: Callable[..., Any]) -> Any:
    """One of the two loops as a Triton or a Gluon kernel. It is specialised to no length or batch size."""
    return compiler(loop, do_not_specialize=["T", "B", "first", "last", "reverse"])


def forward_loop(
    sides, eps, zoneout, T, B, first, last, reverse, TOGETHER: tl.constexpr, TAPED: tl.constexpr, S: tl.constexpr
):
    side = sides[0]
    if TOGETHER:
        reverse = tl.program_id(2)
        if reverse == 1:
            side = sides[1]
    y, weight_hh = side[0]
    vectors, masks, states, tape, link = side[1:]
    weights = S.engine.hold(weight_hh, link, S)
    own = load_parameters(vectors, S)
    turn = 0
    for group in range(tl.program_id(1), tl.cdiv(B, S.BB), tl.num_programs(1)):
        tile = locate(group, B, S)
        lengths = load_rows(masks.lengths, 0, tile)
        h, c = load(states.h_in, 0, tile, S.H).to(tl.float32), load(states.c_in, 0, tile, S.H).to(tl.float32)
        t = time_of(first, T, reverse)
        reset = load_rows(masks.resets, t, tile)
        h, c, shown = _enter(h, c, reset, masks, lengths, first < T, t, tile, S)
        _publish(shown, tape, link, _slot(first, t, TAPED, S), first < T, tile, S)
        p, renewed, reset = _fetch_forward(tape, masks, first, T, reverse, tile, S)
        for s in tl.range(first, last, num_stages=1):
            t, t_next = time_of(s, T, reverse), time_of(s + 1, T, reverse)
            hs = first_row_at(tape.h, _slot(s, t, TAPED, S), tile, S.HP)
            ahead = _fetch_forward(tape, masks, s + 1, T, reverse, tile, S)
            q = S.engine.multiply(weights, shown, hs, link, turn, tile, S)
            h_new, c_new, taped = advance(p, q, h, c, renewed, own, masks, eps, zoneout, link, turn, tile, S)
            active = is_active(masks, lengths, t, tile)
            h, c = tl.where(active, h_new, h), tl.where(active, c_new, c)
            h, c, shown = _enter(h, c, reset, masks, lengths, s + 1 < T, t_next, tile, S)
            _publish(shown, tape, link, _slot(s + 1, t_next, TAPED, S), s + 1 < T, tile, S)
            store(y, t, tl.where(active, h_new, 0.0), tile, S.y_width)
            if TAPED:
                record(tape, t, taped, tile, S)
            _warm_forward(tape, masks, time_of(s + S.lookahead, T, reverse), tile, S)
            p, renewed, reset = ahead
            turn += 1
        store(states.h_out, 0, h, tile, S.H)
        store(states.c_out, 0, c, tile, S.H)


@jit
def _fetch_forward(tape, masks, s, T, reverse, tile, S: tl.constexpr):
    """What step s reads. It ends by making the state for step s + 1, so the resets are that step's."""
    t = time_of(s, T, reverse)
    reset = load_rows(masks.resets, time_of(s + 1, T, reverse), tile)
    return load_blocks(tape.p, t, tile, S.G, S.p_width, S), load(masks.renewed, t, tile, S.H), reset


@jit
def _warm_forward(tape, masks, t, tile, S: tl.constexpr):
    warm(tape.p, t, tile, S.G, S.p_width, S)
    warm(masks.renewed, t, tile, 1, S.H, S)
    if S.polls:  # the marks of a long sequence have left the cache
        warm(tape.h, t, tile, 1, S.HP, S)


@jit
def _enter(h, c, reset, masks, lengths, due, t, tile, S: tl.constexpr):
    """The state that enters the step at time t, if one is `due`, and its h as the recurrent product takes it."""
    active = is_active(masks, lengths, t, tile)
    if masks.resets is not None:
        zeroed = reset & active & due
        h, c = tl.where(zeroed, 0.0, h), tl.where(zeroed, 0.0, c)
    return h, c, rounded(tl.where(active & (tile.units < S.H), h, 0.0), S)


@jit
def _slot(s, t, TAPED: tl.constexpr, S: tl.constexpr):
    """Where in the tape the h for step s goes. Without a tape two slots take turns, unless readers poll for marks."""
    return t if TAPED or S.polls else s & 1


@jit
def _publish(h, tape, link, slot, due, tile, S: tl.constexpr):
    S.engine.publish(tile_at(tape.h, slot, tile, S.HP), h, tile.in_batch & (tile.units < S.HP) & due, link, due, S)


def backward_loop(sides, zoneout, T, B, first, last, reverse, TOGETHER: tl.constexpr, S: tl.constexpr):
    side = sides[0]
    if TOGETHER:
        reverse = tl.program_id(2)
        if reverse == 1:
            side = sides[1]
    dy, weight_hh = side[0]
    vectors, masks, states, tape, gradients, link = side[1:]
    weights = S.engine.hold_transposed(weight_hh, link, S)
    own = load_parameters(vectors, S)
    turn = 0
    for group in range(tl.program_id(1), tl.cdiv(B, S.BB), tl.num_programs(1)):
        tile = locate(group, B, S)
        lengths = load_rows(masks.lengths, 0, tile)
        dh, dc = load(states.h_in, 0, tile, S.H).to(tl.float32), load(states.c_in, 0, tile, S.H).to(tl.float32)
        sums = only(first > 0, load_blocks(gradients.sums, 0, tile, S.sums, S.sums * S.H, S)[S.twins :])
        taped, d_output, renewed, reset = _fetch_backward(dy, masks, tape, time_of(T - 1 - first, T, reverse), tile, S)
        replayed = replay(taped, own, tile, S)
        ahead = _fetch_backward(dy, masks, tape, time_of(T - 2 - first, T, reverse), tile, S)
        # Told that there is one step, the compiler drops what it would do for the next.
        for s in tl.range(first, first + 1 if S.engine.one_step else last, num_stages=1):
            t = time_of(T - 1 - s, T, reverse)
            active = is_active(masks, lengths, t, tile)
            dp, dq, dh_old, dc_old, terms = retreat(
                taped, replayed, dh + d_output, dc, renewed, active, own, masks, zoneout, link, turn, tile, S
            )
            flows = reset == 0  # no gradient passes a reset
            dh = tl.where(active, tl.where(flows, dh_old, 0.0), dh)
            dc = tl.where(active, tl.where(flows, dc_old, 0.0), dc)
            sent = S.engine.send(weights, only(flows, dq), link, turn, tile, S)
            store_blocks(gradients.p, t, dp, tile, S.p_width, S)
            store_blocks(gradients.q, t, dq, tile, S.p_width, S)
            sums = plus(sums, terms)
            taped, d_output, renewed, reset = ahead
            replayed = replay(taped, own, tile, S)
            ahead = _fetch_backward(dy, masks, tape, time_of(T - 3 - s, T, reverse), tile, S)
            _warm_backward(dy, masks, tape, time_of(T - 2 - s - S.lookahead, T, reverse), tile, S)
            dh += S.engine.receive(sent, link, turn, tile, S)
            turn += 1
        store(states.h_out, 0, dh, tile, S.H)
        store(states.c_out, 0, dc, tile, S.H)
        store_blocks(gradients.sums, 0, sums[: S.twins] + sums, tile, S.sums * S.H, S)


@jit
def _fetch_backward(dy, masks, tape, t, tile, S: tl.constexpr):
    taped = recall(tape, t, tile, S)
    return taped, load(dy, t, tile, S.y_width), load(masks.renewed, t, tile, S.H), load_rows(masks.resets, t, tile)


@jit
def _warm_backward(dy, masks, tape, t, tile, S: tl.constexpr):
    warm_tape(tape, t, tile, S)
    warm(dy, t, tile, 1, S.y_width, S)
    warm(masks.renewed, t, tile, 1, S.H, S)
