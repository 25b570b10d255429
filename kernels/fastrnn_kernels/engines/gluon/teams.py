"""Halves the backward exchange of a wide layer, whose partial sums would take most of a step to cross the L2 cache.

Two programs form a *team*, in a cluster of their own, and swap their gate gradients (mailbox.py). Each multiplies both
by the weights for half of the operand's units. So a team sends as many partial sums as one program would. An H200 holds
only 30 clusters of four, which is too few for a layer that fills it.
"""

from __future__ import annotations

from ..._compat.triton import gl, gluon_jit
from ...device.tile import own_tile
from .layouts import arange_2d, tile_layout
from .mailbox import await_mail, mailbox_of, read, send


@gluon_jit
def with_mate(own, sync_step, P: gl.constexpr):
    """Interleaves the columns of this program's gate gradients with its mate's."""
    LAYOUT: gl.constexpr = tile_layout(P, P.slices.gates_padded)
    SIZE: gl.constexpr = own.dtype.primitive_bitwidth // 8
    RUN: gl.constexpr = min(16 // SIZE, P.config.run * P.slices.gates_padded)
    own, mailbox = gl.convert_layout(own, LAYOUT), mailbox_of(sync_step, P)
    offsets = SIZE * (arange_2d(P.shape.BB, 0, LAYOUT) * own.shape[1] + arange_2d(own.shape[1], 1, LAYOUT))
    send(mailbox, 1 - own_tile(P) % 2, offsets, own, True, RUN, P)
    await_mail(mailbox, sync_step, P)
    both = gl.join(own, read(mailbox, 0, offsets, own.dtype, RUN, P))
    return gl.reshape(both, (P.shape.BB, P.slices.weight_rows))
