"""Barriers between the programs that share a group of batch rows, in plain Triton.

Each barrier is a counter that starts at zero. There is one for the recurrent matmul and one for each norm. A program
stores its data and calls `arrive` (release). It reads the others' data only after `wait` has seen all arrivals of that
step (acquire). Every program waits between any two of its arrivals, so a count of n * tiles means that all programs
have arrived n times. Waiting spins, so all programs must be resident at once, and the launch is cooperative.

Buffers that are reused are double-buffered. Nobody writes for step n + 2 before everyone has read step n.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from .._compat import jit, tl

COUNTER_STRIDE = 32  # in int32s, so that each counter has a cache line of its own
NORMS = 2  # a step has at most two norms: that of rh and that of c


class Workspace(NamedTuple):
    """The scratch memory of a launch, with a part for each row of the grid. The engine allocates what it uses."""

    counters: Any = None  # [rows, 1 + NORMS, COUNTER_STRIDE] int32: the matmul's barrier, then each norm's
    stats: Any = None  # [rows, NORMS, 2, BB, tiles_padded, 2] fp32: the norms' partial sums
    partials: Any = None  # results of the matmul on their way between programs, in the engine's own layout
    weights: Any = None  # a copy of the weights, in the order in which the programs multiply by them


@jit
def arrive(workspace, BARRIER: tl.constexpr, counts, S: tl.constexpr):
    tl.debug_barrier()  # orders every thread's stores before the one thread's release
    if S.config.needs_sync:
        tl.atomic_add(_counter(workspace, BARRIER), tl.cast(counts, tl.int32), sem="release", scope="gpu")


@jit
def wait(workspace, BARRIER: tl.constexpr, sync_step, S: tl.constexpr):
    """Traps after `max_spins` polls, so that a lost program causes an error rather than a hang."""
    if S.config.needs_sync:
        spins = 0
        # The difference stays right when the counter wraps around.
        while (
            tl.atomic_add(_counter(workspace, BARRIER), 0, sem="acquire", scope="gpu") - (sync_step + 1) * S.shape.tiles
            < 0
        ):
            spins += 1
            if spins == S.config.max_spins:
                tl.inline_asm_elementwise("trap;", "=r", [], tl.int32, is_pure=False, pack=1)


@jit
def publish(pointers, h, mask, workspace, has_next, S: tl.constexpr):
    """Stores a tile of h for the other programs. After the last step nobody waits, so that arrival does not count."""
    tl.store(pointers, h, mask)
    arrive(workspace, 0, has_next, S)


@jit
def publish_unsynchronized(pointers, h, mask, workspace, has_next, S: tl.constexpr):
    """For engines in which no thread reads another's h during the launch."""
    tl.store(pointers, h, mask)


@jit
def all_gather_stats(a, b, workspace, sync_step, NORM: tl.constexpr, S: tl.constexpr):
    """Gathers two [BB, 1] columns from every program of the group, as [BB, tiles_padded] padded with zeros."""
    rows, tiles = stats_rows(workspace, sync_step, NORM, S), S.engine.arange(S.shape.tiles_padded, 1, S)
    tl.store(rows + 2 * tl.program_id(0), a)
    tl.store(rows + 2 * tl.program_id(0) + 1, b)
    arrive(workspace, 1 + NORM, True, S)
    wait(workspace, 1 + NORM, sync_step, S)
    pairs = (rows + 2 * tiles)[:, :, None] + tl.arange(0, 2)[None, None, :]
    return tl.split(tl.load(pairs, tiles[:, :, None] < S.shape.tiles, 0.0, cache_modifier=".cg"))


@jit
def stats_rows(workspace, sync_step, NORM: tl.constexpr, S: tl.constexpr):
    """[BB, 1] pointers to this step's statistics. Each row has a pair of numbers for each program."""
    buffer = (tl.program_id(1) * _NORMS + NORM) * 2 + (sync_step & 1)
    return workspace.stats + (buffer * S.shape.BB + S.engine.arange(S.shape.BB, 0, S)) * (2 * S.shape.tiles_padded)


@jit
def _counter(workspace, BARRIER: tl.constexpr):
    return workspace.counters + (tl.program_id(1) * (1 + _NORMS) + BARRIER) * _COUNTER_STRIDE


_NORMS, _COUNTER_STRIDE = (tl and tl.constexpr(value) for value in (NORMS, COUNTER_STRIDE))
