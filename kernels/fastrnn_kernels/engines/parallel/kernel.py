"""Either pass of a recurrence as one launch, which reads each value once.

Time is cut into *chunks*, and the columns into *strips*. A program takes one *block*, a chunk of a strip, after
another. Its tile has BB *lanes*, each of which owns `lane_steps` consecutive steps of the chunk. It:

1. loads all those steps into registers, and sums up each lane's as a map;
2. predicts the states that enter each lane, from the maps of the earlier lanes and blocks;
3. lets each lane take its steps from there, with the cell's own arithmetic, and store the results.

If a prediction is not finite, the block waits for the one before it, and finds those states by taking its steps in
order. So only the step itself ever gives an infinity or a NaN. It does the same where an affine step is unstable, and
where the first states are a fixed point, at which later unstable steps must still find them.

A block reads and writes only its own steps and columns, so gradients may overwrite saved values.
"""

from __future__ import annotations

from ..._compat.triton import INTERPRETED, gluon_jit, jit, tl
from ...device import affine_maps
from ...device.sums import add_terms
from ...device.tile import load_column, load_slots, masked, selected, store_slots, to_fp32
from . import layouts, lookback, steps
from .blocks import make_block, row_tile, row_tile_where, step_tile


@(jit if INTERPRETED else gluon_jit)(do_not_specialize=["T", "B", "dt"])
def parallel_pass(directions, T, B, dt, BACKWARD: tl.constexpr, SAVE: tl.constexpr, S: tl.constexpr):
    """`directions` holds the tensors of one: the sequences, outputs, parameters, masks, states in and out, gradients,
    sums and the board. The sums are [chunks, B, sums_width], and get each chunk's share of the parameters' gradients.
    """
    args = directions[0]
    _, _, param_tensors, _, states_in, _, _, _, workspace = args
    board = workspace[0]
    ticket = lookback.take_ticket(board)
    blocks = tl.cdiv(B * S.cell.width, S.shape.BH) * tl.cdiv(T, S.config.chunk_steps)
    while ticket < blocks:
        block = make_block(ticket, T, B, dt, layouts.FOR_STEPS, S)
        scanned = make_block(ticket, T, B, dt, layouts.FOR_SCANS, S)
        loaded = ()
        for n in tl.static_range(S.config.lane_steps):
            loaded += (steps.load(args, block, block.lanes * S.config.lane_steps + n, BACKWARD, S),)
        params = load_slots(param_tensors, 0, row_tile(block), S.cell.params, S)
        first_states = to_fp32(load_slots(states_in, 0, row_tile(scanned), S.cell.states, S))
        # Without this branch, ptxas would compute between the loads, and issue some only once others have arrived.
        upcoming = ticket + tl.num_programs(1) // 2
        if upcoming < blocks:
            steps.prefetch(args, make_block(upcoming, T, B, dt, layouts.FOR_PREFETCHES, S), BACKWARD, S)

        lane_maps = layouts.for_scans(_lane_maps(loaded, params, block, BACKWARD, S), S)
        prefixes = tl.associative_scan(lane_maps, 0, S.cell.compose)
        lookback.post_map(board, scanned, prefixes, S)
        entering = lookback.predict_states(board, scanned, first_states, S)
        leaving = affine_maps.apply(prefixes, entering)
        if _are_sound(to_fp32(leaving), affine_maps.keeps(prefixes, first_states)):
            lookback.post_states(board, scanned, leaving, S)
            rotated = to_fp32(selected(scanned.lanes == S.shape.BB - 1, entering, leaving))
            before = (block.lanes + (S.shape.BB - 1)) % S.shape.BB + 0 * block.columns
            states = [tl.gather(state, before, 0) for state in rotated]
        else:
            states = _in_order(loaded, board, states_in, block, params, BACKWARD, S)
        ticket = lookback.take_ticket(board)
        _finish_block(args, loaded, states, params, block, BACKWARD, SAVE, S)


@jit
def _lane_maps(loaded, params, block, BACKWARD: tl.constexpr, S: tl.constexpr):
    """The gains are what the linear part makes of each unit vector, and the offsets what the steps make of zero."""
    K: tl.constexpr = len(S.cell.states.items)
    identity, lane_maps = affine_maps.identity(block.zero, K), ()
    for c in tl.static_range(K):
        gains = affine_maps.column(identity, c, K)
        for n in tl.static_range(len(loaded)):
            gains = steps.take_linear(loaded[n], gains, params, block, BACKWARD, S)
        lane_maps += affine_maps.bounded(gains)
    if S.cell.linear_step is not None:  # The gradients of other steps often grow for a while.
        lane_maps = affine_maps.stable(lane_maps, K)
    offsets = to_fp32(affine_maps.column(identity, K, K))
    for n in tl.static_range(len(loaded)):
        offsets = steps.take(loaded[n], offsets, params, block, BACKWARD, S)[0]
    for i in tl.static_range(K):
        lane_maps += (offsets[i].to(tl.float64),)
    has_successor = step_tile(block, (block.lanes + 1) * S.config.lane_steps).row_mask
    return selected(has_successor, lane_maps, identity)


@jit
def _are_sound(predictions, is_at_rest):
    total = is_at_rest.to(tl.float32)
    for n in tl.static_range(len(predictions)):
        total += predictions[n] * 0
    return tl.sum(tl.sum(total, 0), 0) == 0


@jit
def _in_order(loaded, board, states_in, block, params, BACKWARD: tl.constexpr, S: tl.constexpr):
    """Each lane in turn hands on its states. Posts the block's last ones, and returns those that enter each lane."""
    first_states = to_fp32(load_slots(states_in, 0, row_tile(block), S.cell.states, S))
    states = lookback.await_states(board, block, first_states, S)
    entering = states
    for lane in range(S.shape.BB):
        entering = selected(block.lanes == lane, states, entering)
        for n in tl.static_range(len(loaded)):
            states = steps.take(loaded[n], states, params, block, BACKWARD, S)[0]
        states = [tl.gather(state, lane + block.zero.to(tl.int32), 0) for state in states]
    lookback.post_states(board, block, masked(block.rows < block.B, states), S)
    return entering


@jit
def _finish_block(args, loaded, states, params, block, BACKWARD: tl.constexpr, SAVE: tl.constexpr, S: tl.constexpr):
    """Each lane takes its steps, and stores their results."""
    sequences, outputs, _, masks, _, states_out, gradients, sums, _ = args
    totals = ()
    for _n in tl.static_range(len(S.cell.early_sums.items)):
        totals += (block.zero,)
    for n in tl.static_range(len(loaded)):
        t, tile = block.t, step_tile(block, block.lanes * S.config.lane_steps + n)
        new_states, results, extras = steps.take(loaded[n], states, params, block, BACKWARD, S)
        states = selected(tile.row_mask, new_states, states)
        if BACKWARD:
            store_slots(gradients, t, results, tile, S.cell.early_gradients, S)
            totals = add_terms(totals, masked(tile.row_mask, extras), tile, S.cell.early_sums, S)
        else:
            store_slots(outputs, t, results, tile, S.cell.outputs, S)
            if SAVE:
                store_slots(sequences, t, extras, tile, S.cell.stored, S)
    store_slots(states_out, 0, states, row_tile_where(block, _has_last_step(masks, block, S)), S.cell.states, S)
    if BACKWARD:
        _store_shares(sums, totals, block, S)


@jit
def _store_shares(sums, totals, block, S: tl.constexpr):
    shares = [tl.sum(total, 0)[None, :] for total in totals]
    store_slots(sums, block.chunk, shares, row_tile_where(block, block.lanes == 0), S.cell.early_sums, S)


@jit
def _has_last_step(masks, block, S: tl.constexpr):
    """The lane that takes a row's last step stores its last states, so that they have the bits of its last output."""
    last_step = block.T - 1
    if masks.lengths is not None:
        length = tl.minimum(tl.maximum(load_column(masks.lengths, 0, row_tile(block)), 1), block.T)
        last_step = tl.where(block.dt > 0, length - 1, last_step)
    return block.chunk * S.shape.BB + block.lanes == last_step // S.config.lane_steps
