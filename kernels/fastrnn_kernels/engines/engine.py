"""What an engine gives the loops over time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._triton import jit
from . import exchange, tile


@dataclass(frozen=True, eq=False, kw_only=True)
class Engine:
    """How a program comes by the recurrent product of its tile. The loops call these jit functions.

    Forward:
        weights = hold(weight_hh, link, S)                        once
        publish(pointers, h, mask, link, due, S)                  the tile of h that the next step reads
        q = multiply(weights, h, hs, link, turn, tile, S)         `hs` points at the group's published rows
    Backward:
        weights = hold_transposed(weight_hh, link, S)             once
        sent = send(weights, dq, link, turn, tile, S)
        dh = receive(sent, link, turn, tile, S)
    Both:
        axis(N, DIM, S)                                           0..N - 1 along one of a tile's two dimensions
        pool(a, b, link, turn, POOL, S)                           two values per row, from every tile of the group

    `turn` counts the steps that the program has made in this launch.
    """

    name: str
    exchanges: bool = False  # the tiles of a group read each other's results, so all must be running at once
    polls: bool = False  # readers watch the data itself rather than a counter, so the host first marks it as unwritten
    one_step: bool = False  # the host runs the loop, and launches each step
    compiler: Callable[..., Any] = jit
    hold: Any
    publish: Any = exchange.publish
    multiply: Any
    hold_transposed: Any
    send: Any
    receive: Any
    axis: Any = tile.axis
    pool: Any = exchange.pool
