"""The stepwise engine: for each step, cuBLAS makes the product and one launch does the rest. It serves any size.

The host runs the loop (see launch.py). `link.products` [B, G*H] takes q to the kernel, and dq from it.
"""

from __future__ import annotations

from .._triton import jit, tl
from .engine import Engine
from .tile import load_blocks, store_blocks


@jit
def hold(weight_hh, link, S: tl.constexpr):
    return weight_hh


@jit
def multiply(_, h, hs, link, turn, tile, S: tl.constexpr):
    return load_blocks(link.products, 0, tile, S.G, S.G * S.H, S)


@jit
def send(_, dq, link, turn, tile, S: tl.constexpr):
    store_blocks(link.products, 0, dq, tile, S.G * S.H, S)


@jit
def receive(_, link, turn, tile, S: tl.constexpr):
    """Nothing yet: cuBLAS adds the product to the dh that this launch leaves."""
    return 0.0


STEPWISE = Engine(
    name="stepwise", one_step=True, hold=hold, multiply=multiply, hold_transposed=hold, send=send, receive=receive
)
