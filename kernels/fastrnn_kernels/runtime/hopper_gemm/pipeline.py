"""Rings of buffers in shared memory, through which some warps of a program feed the others.

A ring is (buffers, full, empty), with a barrier of each kind for each slot. `full` completes when the slot has been
written, and `empty` when all readers are done with it. `count` says how many slots a warp has gone through.

A barrier does not wait for a warp's loads from shared memory, and the copy engine can overtake them. So a reader
releases a slot only after it has used the values.
"""

# mypy: allow-untyped-defs
from __future__ import annotations

from ..._compat.hopper import mbarrier
from ..._compat.triton import gl, gluon_jit


@gluon_jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for n in gl.static_range(COUNT):
        mbarrier.init(made.index(n), count=ARRIVALS)
    return made


@gluon_jit
def new_ring(buffers, SLOTS: gl.constexpr, READERS: gl.constexpr):
    return buffers, _barriers(SLOTS, 1), _barriers(SLOTS, READERS)


@gluon_jit
def claim(ring, count):
    """Waits until the next slot can be written. Returns it, and its `full` barrier."""
    _, full, empty = ring
    slot = count % full.shape[0]
    mbarrier.wait(empty.index(slot), (count // full.shape[0] & 1) ^ 1)
    return slot, full.index(slot)


@gluon_jit
def receive(ring, count):
    """Waits until the next slot can be read, and returns it."""
    full = ring[1]
    mbarrier.wait(full.index(count % full.shape[0]), count // full.shape[0] & 1)
    return count % full.shape[0]


@gluon_jit
def release(ring, count):
    mbarrier.arrive(ring[2].index(count % ring[2].shape[0]))


@gluon_jit
def share(total, parts, part):
    """The start and the size of one of nearly equal parts."""
    size, rest = total // parts, total % parts
    return part * size + gl.minimum(part, rest), size + (part < rest)
