"""The two loops over time, forward and backward, for every cell and engine. docs/internals.md has a diagram.

A *product* is a matmul inside the step, such as h R, and its *operand* is the factor that changes, such as h. Programs
*publish* their parts of an operand by storing them where the others wait. A *unit* is one index of the hidden axis.

The grid is (programs, groups, directions). Each program alone writes BH units of a group of BB batch rows, and keeps
their states in registers, in fp32. Groups are independent. If they do not all fit on the GPU at once, each program
takes several, one after another.

A launch runs the steps in range(first, last), which is all of them except in the stepwise engine. The forward loop
takes time upwards, or downwards if `reverse` is set, and the backward loop goes the opposite way. In a BIDIRECTIONAL
launch, `directions` holds the tensors of both directions, the grid's third axis selects one, and the second runs in
reverse. In a wavefront, `directions` holds the tensors of each layer instead (see engines/gluon/feeding.py).

If S has a `projection`, the forward loop does not load its inputs. The engine computes them from x, one step ahead.

A DRY_RUN stores only the products' inputs, so that cuBLAS can multiply them before the step runs for real.

A step is bound by the latency of the exchanges between programs. So a program first stores what the others wait for.
While that is on its way, it stores everything else, and loads and prepares the steps to come.

S (../spec.py) holds the compile-time settings. `S.cell` has the cell's generated functions, which
compiler/backend/codegen.py describes, and tables of *slots*, which say in which tensor and at which offset each value
lies. The tensors in `sequences` are the step's inputs, the operands, and the buffers for saved values. The backward
loop loads the table `saved`. The table `stored` is the part of it that is not in memory anyway.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .._compat.triton import constexpr_function, jit, tl
from .exchange import StepContext, matmul, operand_at, publish
from .sums import add_terms, load_sums, store_sums
from .sync import issue_loads
from .tile import (
    first_row_at,
    load_column,
    load_slots,
    make_tile,
    masked,
    prefetch_l2,
    selected,
    store,
    store_slots,
    time_of,
    to_fp32,
)


@functools.cache
def kernel(loop: Callable[..., None], compiler: Callable[..., Any]) -> Any:
    """One of the two loops as a Triton or a Gluon kernel. It is specialised to no length or batch size."""
    return compiler(loop, do_not_specialize=["T", "B", "first", "last", "reverse"])


def forward_loop(
    directions,
    T,
    B,
    first,
    last,
    reverse,
    BIDIRECTIONAL: tl.constexpr,
    DRY_RUN: tl.constexpr,
    SAVE_FOR_BACKWARD: tl.constexpr,
    S: tl.constexpr,
):
    args = directions[0]
    for n in tl.static_range(1, 2 if BIDIRECTIONAL else S.config.layers):
        if tl.program_id(2) == n:
            args = directions[n]
    if BIDIRECTIONAL:
        reverse = tl.program_id(2)
    sequences, outputs, param_tensors, matrices, masks, states_in, states_out, workspace = args
    weights = ()
    for n in tl.static_range(S.shape.products):
        weights += (S.engine.load_weights(matrices[n], workspace, S.products[n]),)
    if S.projection is not None:
        projector = S.engine.load_input_weights(workspace, S.projection)
    shared_params, sync_step = load_slots(param_tensors, 0, make_tile(0, B, S), S.cell.params, S), 0
    for group in range(tl.program_id(1), tl.cdiv(B, S.shape.BB), tl.num_programs(1)):
        tile = make_tile(group, B, S)
        lengths = load_column(masks.lengths, 0, tile)
        params = load_slots(param_tensors, 0, tile, S.cell.params, S) if S.cell.has_row_params else shared_params
        states = to_fp32(load_slots(states_in, 0, tile, S.cell.states, S))
        t = time_of(first, T, reverse)
        _feed(0, T, sequences[0], tile, workspace, S)
        inputs, reset = _load_forward(sequences, masks, first, T, reverse, tile, S)
        if S.projection is not None:
            t_second = time_of(first + 1, T, reverse)
            inputs = S.engine.first_projection(projector, workspace, t, t_second, tile, S.projection)
        operand_step, active = _operand_step(first, t, SAVE_FOR_BACKWARD, S), _is_active(masks, lengths, t, tile)
        # Only the backward pass reads the last field, `flows`.
        at = StepContext(weights, sequences, workspace, sync_step, operand_step, active, active)
        first_reset = load_column(masks.resets, t, tile)
        states, operands = _begin_step(inputs, states, params, first_reset, masks, first < T, tile, at, S)
        for s in tl.range(first, last, num_stages=1):
            t, t_next = time_of(s, T, reverse), time_of(s + 1, T, reverse)
            _feed(s + 1, T, sequences[0], tile, workspace, S)
            if S.config.works_ahead:
                next_inputs, next_reset = _load_forward(sequences, masks, s + 1, T, reverse, tile, S)
            operand_step, active = _operand_step(s, t, SAVE_FOR_BACKWARD, S), _is_active(masks, lengths, t, tile)
            at = StepContext(weights, sequences, workspace, sync_step, operand_step, active, active)
            products = ()
            for n in tl.static_range(len(S.cell.forward_stages[0])):
                products += (matmul(operands[n], tile, at, S.products[S.cell.forward_stages[0][n]]),)
            if S.projection is not None:
                t_ahead = time_of(s + (2 if S.config.works_ahead else 1), T, reverse)
                pending = S.engine.start_projection(projector, workspace, t_ahead, tile, S.projection)
            if not S.config.works_ahead:
                # Without `loads_ahead`, the compiler keeps only the next step's loads that its operands need.
                next_inputs, next_reset = _load_forward(sequences, masks, s + 1, T, reverse, tile, S)
                if not S.config.loads_ahead and S.projection is None:
                    inputs = load_slots(sequences, t, tile, S.cell.inputs, S)
                issue_loads()
            new_states, ys, stored = S.cell.step(inputs, products, states, params, tile, at, S)
            if not DRY_RUN:
                operand_step = _operand_step(s + 1, t_next, SAVE_FOR_BACKWARD, S)
                takes_next = _is_active(masks, lengths, t_next, tile)
                at = StepContext(weights, sequences, workspace, sync_step + 1, operand_step, takes_next, takes_next)
                states = selected(active, new_states, states)
                states, operands = _begin_step(next_inputs, states, params, reset, masks, s + 1 < T, tile, at, S)
                store_slots(outputs, t, masked(active, ys), tile, S.cell.outputs, S)
                if SAVE_FOR_BACKWARD:
                    if S.projection is not None:
                        _save_inputs(sequences, t, inputs, tile, S)
                    store_slots(sequences, t, stored, tile, S.cell.stored, S)
                _prefetch_forward(sequences, workspace, time_of(s + S.config.prefetch_steps, T, reverse), tile, S)
            if S.projection is not None:
                next_inputs = S.engine.finish_projection(projector, pending, workspace, t_next, tile, S.projection)
            _report(s + 1, T, workspace, S)
            inputs, reset = next_inputs, next_reset
            sync_step += 1
        if not DRY_RUN:
            store_slots(states_out, 0, states, tile, S.cell.states, S)


@jit
def _feed(step, T, target, tile, workspace, S: tl.constexpr):
    if S.config.layers > 1:
        S.engine.feed(step, T, target, tile, workspace, S)


@jit
def _report(steps_done, T, workspace, S: tl.constexpr):
    if S.config.layers > 1:
        S.engine.report(steps_done, T, workspace, S)


@jit
def _is_active(masks, lengths, t, tile):
    """[BB, 1]: the rows that take step t."""
    if masks.lengths is None:
        return tile.rows >= 0
    else:
        return t < lengths


@jit
def _load_forward(sequences, masks, s, T, reverse, tile, S: tl.constexpr):
    """Loads the inputs of step s, and the resets of step s + 1, which are applied at the end of step s."""
    reset = load_column(masks.resets, time_of(s + 1, T, reverse), tile)
    if S.projection is not None:  # the inputs come later, and the first operands do not read them
        return (tile.zero,) * len(S.cell.inputs.items), reset
    else:
        return load_slots(sequences, time_of(s, T, reverse), tile, S.cell.inputs, S), reset


@jit
def _prefetch_x(x, t, tile, S: tl.constexpr):
    """A group's rows are neighbours in memory. Each thread of each of its programs asks for one cache line of them."""
    I: tl.constexpr = S.projection.product.K
    LINE: tl.constexpr = 1024 // x.dtype.element_ty.primitive_bitwidth
    offsets = LINE * (S.engine.threads(S) * S.shape.programs + tl.program_id(0))
    rows = tl.minimum((tile.B - tile.first_row).to(tl.int32), S.shape.BB)
    prefetch_l2(first_row_at(x, t, tile, I) + offsets, offsets < rows * I, S)


@jit
def _save_inputs(sequences, t, inputs, tile, S: tl.constexpr):
    """Leaves the inputs where a GEMM would have, unless a stored value takes their place."""
    for n in tl.static_range(len(inputs)):
        if sequences[0] is not None and _keeps_its_place(n, S.cell.inputs, S.cell.stored):
            first = sequences[0] + S.cell.inputs.items[n].column
            store(first, t, inputs[n], tile, S.cell.inputs.items[n].row_width, S.cell.inputs.items[n].width, S)


@constexpr_function
def _keeps_its_place(n, inputs, stored):
    return inputs.items[n] not in stored.items


@jit
def _prefetch_forward(sequences, workspace, t, tile, S: tl.constexpr):
    if S.projection is not None:
        _prefetch_x(workspace.feed_rows, t, tile, S)
    else:
        S.engine.prefetch_slots(sequences, t, tile, S.cell.inputs, S)
    # The host has filled the operands with a sentinel. In a long sequence, those lines have since left the L2 cache.
    if S.config.keeps_every_operand:
        for n in tl.static_range(S.shape.products):
            pointers, mask = operand_at(sequences, t, tile, S.products[n])
            prefetch_l2(pointers, mask, S)


@jit
def _begin_step(inputs, states, params, reset, masks, is_awaited, tile, at, S: tl.constexpr):
    """Applies a step's resets to the states, and publishes its first operands. No step past the end is awaited."""
    if masks.resets is not None:
        states = masked(tl.where(is_awaited, reset & at.active, False) == 0, states)
    values, operands = S.cell.first_operands(inputs, states, params, tile), ()
    for n in tl.static_range(len(S.cell.forward_stages[0])):
        operands += (publish(values[n], is_awaited, tile, at, S.products[S.cell.forward_stages[0][n]]),)
    return states, operands


@jit
def _operand_step(s, t, SAVE_FOR_BACKWARD: tl.constexpr, S: tl.constexpr):
    """The time index at which step s publishes. If earlier operands need not be kept, two indices alternate."""
    return t if SAVE_FOR_BACKWARD or S.config.keeps_every_operand else s & 1


def backward_loop(
    directions, T, B, first, last, reverse, BIDIRECTIONAL: tl.constexpr, DRY_RUN: tl.constexpr, S: tl.constexpr
):
    """`outputs` holds dy, `states_in` the gradients of the last states, and `states_out` gets those of the first.

    The cell's `gradient` starts the step's last exchange, and `finish` waits for it. `carried` is what the one hands to
    the other. *Early* gradients are known before that wait, and *late* ones after it. `terms` are a step's share of the
    parameters' gradients, which add up in `sums`. `residuals` are the forward values that the gradient reads, and
    `ahead` is what has been loaded for the next step.
    """
    args = directions[0]
    for n in tl.static_range(1, 2 if BIDIRECTIONAL else S.config.layers):
        if tl.program_id(2) == n:
            args = directions[n]
    if BIDIRECTIONAL:
        reverse = tl.program_id(2)
    sequences, outputs, param_tensors, matrices, masks, states_in, states_out, gradients, sums, workspace = args
    weights = ()
    for n in tl.static_range(S.shape.products):
        weights += (S.engine.load_weights_bwd(matrices[n], workspace, S.products[n]),)
    shared_params, sync_step = load_slots(param_tensors, 0, make_tile(0, B, S), S.cell.params, S), 0
    for group in range(tl.program_id(1), tl.cdiv(B, S.shape.BB), tl.num_programs(1)):
        tile = make_tile(group, B, S)
        lengths = load_column(masks.lengths, 0, tile)
        params = load_slots(param_tensors, 0, tile, S.cell.params, S) if S.cell.has_row_params else shared_params
        d_states = to_fp32(load_slots(states_in, 0, tile, S.cell.states, S))
        early_sums = load_sums(sums, first > 0, tile, S.cell.early_sums, S)
        late_sums = load_sums(sums, first > 0, tile, S.cell.late_sums, S)
        _feed(0, T, outputs[0], tile, workspace, S)
        saved, d_outputs, reset = _load_backward(sequences, outputs, masks, T - 1 - first, T, reverse, tile, S)
        residuals = S.cell.recompute(saved, params, tile)
        ahead = _load_backward(sequences, outputs, masks, T - 2 - first, T, reverse, tile, S)
        # If the compiler knows that there is one step, it drops the work for the next.
        for s in tl.range(first, first + 1 if S.config.steps_per_launch == 1 else last, num_stages=1):
            t = time_of(T - 1 - s, T, reverse)
            if not S.config.works_ahead:
                if S.config.loads_ahead:
                    ahead = _load_backward(sequences, outputs, masks, T - 2 - s, T, reverse, tile, S)
                else:
                    saved, d_outputs, reset = _load_backward(sequences, outputs, masks, T - 1 - s, T, reverse, tile, S)
                issue_loads()
                residuals = S.cell.recompute(saved, params, tile)
            active, flows = _is_active(masks, lengths, t, tile), reset == 0  # no gradient passes a reset
            at = StepContext(weights, sequences, workspace, sync_step, t, active, flows)
            carried, early, terms = S.cell.gradient(residuals, d_outputs, d_states, params, tile, at, S)
            if not DRY_RUN:
                store_slots(gradients, t, masked(active, early), tile, S.cell.early_gradients, S)
            early_sums = add_terms(early_sums, masked(active, terms), tile, S.cell.early_sums, S)
            _feed(s + 2, T, outputs[0], tile, workspace, S)
            if S.config.works_ahead:
                saved, d_outputs, reset = ahead
                residuals = S.cell.recompute(saved, params, tile)
                ahead = _load_backward(sequences, outputs, masks, T - 3 - s, T, reverse, tile, S)
            elif S.config.loads_ahead:
                saved, d_outputs, reset = ahead
            t_ahead = time_of(T - s - (2 if S.config.works_ahead else 1) - S.config.prefetch_steps, T, reverse)
            S.engine.prefetch_slots(sequences, t_ahead, tile, S.cell.saved, S)
            S.engine.prefetch_slots(outputs, t_ahead, tile, S.cell.outputs, S)
            d_old_states, late, late_terms = S.cell.finish(carried, params, tile, at, S)
            d_states = selected(active, masked(flows, d_old_states), d_states)
            if not DRY_RUN:
                store_slots(gradients, t, masked(active, late), tile, S.cell.late_gradients, S)
            late_sums = add_terms(late_sums, masked(active, late_terms), tile, S.cell.late_sums, S)
            _report(s + 1, T, workspace, S)
            sync_step += 1
        if not DRY_RUN:
            store_slots(states_out, 0, d_states, tile, S.cell.states, S)
            store_sums(sums, early_sums, tile, S.cell.early_sums, S)
            store_sums(sums, late_sums, tile, S.cell.late_sums, S)


@jit
def _load_backward(sequences, d_outputs, masks, step, T, reverse, tile, S: tl.constexpr):
    t = time_of(step, T, reverse)
    saved = load_slots(sequences, t, tile, S.cell.saved, S)
    return saved, load_slots(d_outputs, t, tile, S.cell.outputs, S), load_column(masks.resets, t, tile)
