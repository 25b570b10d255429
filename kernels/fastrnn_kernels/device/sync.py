"""Barriers between the programs that share a group of batch rows, in plain Triton.

Each barrier is a counter that starts at zero. Each product has one in each head, and each all-gather of row statistics
has one for all heads. A program stores its data and arrives (release). It reads the others' data only after it has
seen all arrivals of that step (acquire). Every program waits between any two of its arrivals, so a count of n times
their number means that all have arrived n times. Waiting spins, so all programs must be resident at once, and the
launch is cooperative.

Buffers that are reused are double-buffered. Nobody writes for step n + 2 before everyone has read step n.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from .._compat.triton import jit, tl
from .tile import own_head

COUNTER_STRIDE = 32  # in int32s, so that each counter has a cache line of its own


class Workspace(NamedTuple):
    """The scratch memory of a launch, with a part for each row of the grid. The engine allocates what it uses."""

    counters: Any = None  # [rows, heads * products + gathers, COUNTER_STRIDE] int32
    stats: Any = None  # [rows, gathers, 2, BB, programs_padded, 2] fp32
    partials: Any = None  # results of the matmuls on their way between programs, in the engine's own layout
    weights: Any = None  # a copy of the weights, in the order in which the programs multiply by them
    d_operands: Any = None  # in the stepwise engine, what cuBLAS gives in the backward pass
    shared_rows: Any = None  # in the tiled engine, 16-bit operands on their way between programs
    scales: Any = None  # and in TF32, the square roots of their inverse scales
    reports: Any = None  # in a wavefront, [layers, rows, programs] int32: the steps that each program has finished
    feed_rows: Any = None  # the sequence that feeds this layer, in a wavefront or for a projection in the loop
    feed_weights: Any = None  # and the weights that multiply it


@jit
def arrive(workspace, is_awaited, P: tl.constexpr):
    """Arrives at a product's barrier."""
    tl.debug_barrier()  # orders every thread's stores before the one thread's release
    if P.shape.tiles > 1:
        tl.atomic_add(_product_counter(workspace, P), tl.cast(is_awaited, tl.int32), sem="release", scope="gpu")


@jit
def wait(workspace, sync_step, P: tl.constexpr):
    """Waits at a product's barrier."""
    if P.shape.tiles > 1:
        _wait_for(_product_counter(workspace, P), (sync_step + 1) * P.shape.tiles, P)


@jit
def publish(pointers, operand, mask, workspace, sync_step, is_awaited, P: tl.constexpr):
    """After the last step nobody waits for the next operand, so that arrival does not count."""
    tl.store(pointers, operand, mask)
    arrive(workspace, is_awaited, P)


@jit
def issue_loads():
    """Keeps the loads above this line together and above it. ptxas would move each one down to its first use.

    It moves no load past a barrier, and no arithmetic up past a branch. This one is never taken.
    """
    PTX: tl.constexpr = "{ .reg .pred p; bar.warp.sync -1; mov.u32 $0, %nctaid.z; setp.gt.u32 p, $0, 999; @p trap; }"
    tl.inline_asm_elementwise(PTX, "=r", [], tl.int32, is_pure=False, pack=1)


@jit
def all_gather_stats(a, b, workspace, sync_step, GATHER: tl.constexpr, S: tl.constexpr):
    """Gathers two [BB, 1] columns from every program of the group, as [BB, programs_padded] padded with zeros."""
    tl.static_assert(S.config.needs_sync, "programs that do not synchronise must own whole rows to reduce them")
    rows, programs = stats_rows(workspace, sync_step, GATHER, S), S.engine.arange(S.shape.programs_padded, 1, S)
    tl.store(rows + 2 * tl.program_id(0), a)
    tl.store(rows + 2 * tl.program_id(0) + 1, b)
    counter = _counter(workspace, S.shape.heads * S.shape.products + GATHER, S)
    tl.debug_barrier()  # as in `arrive`
    tl.atomic_add(counter, 1, sem="release", scope="gpu")
    _wait_for(counter, (sync_step + 1) * S.shape.programs, S)
    pairs, exists = rows + 2 * programs, programs < S.shape.programs
    return tl.load(pairs, exists, 0.0, cache_modifier=".cg"), tl.load(pairs + 1, exists, 0.0, cache_modifier=".cg")


@jit
def stats_rows(workspace, sync_step, GATHER: tl.constexpr, S: tl.constexpr):
    """[BB, 1] pointers to this step's statistics. Each row has a pair of numbers for each program."""
    buffer = (tl.program_id(1) * S.shape.gathers + GATHER) * 2 + (sync_step & 1)
    rows = buffer * S.shape.BB + S.engine.arange(S.shape.BB, 0, S)
    return workspace.stats + rows * (2 * S.shape.programs_padded)


@jit
def partials_buffer(workspace, sync_step, P: tl.constexpr):
    """This step's buffer for the partial sums of a product's gradient, within this head."""
    return workspace.partials + buffer_index(sync_step, P) * P.config.partials_size


@jit
def buffer_index(sync_step, P: tl.constexpr):
    """Each row of the grid has two buffers for each product in each head, and the steps alternate between them."""
    return ((tl.program_id(1) * P.shape.heads + own_head(P)) * P.shape.products + P.product.index) * 2 + (sync_step & 1)


@jit
def _wait_for(counter, arrivals, S: tl.constexpr):
    """Traps after `max_spins` polls, so that a lost program causes an error rather than a hang."""
    spins = 0
    # The difference stays right when the counter wraps around.
    while tl.atomic_add(counter, 0, sem="acquire", scope="gpu") - arrivals < 0:
        spins += 1
        if spins == S.config.max_spins:
            tl.inline_asm_elementwise("trap;", "=r", [], tl.int32, is_pure=False, pack=1)


@jit
def _product_counter(workspace, P: tl.constexpr):
    return _counter(workspace, own_head(P) * P.shape.products + P.product.index, P)


@jit
def _counter(workspace, barrier, S: tl.constexpr):
    return workspace.counters + (tl.program_id(1) * S.shape.barriers + barrier) * _COUNTER_STRIDE


_COUNTER_STRIDE = tl and tl.constexpr(COUNTER_STRIDE)
