"""The host's side of the loops: their scratch memory and their launches."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import matmul
from ..layer import Form, Masks, Weights
from . import compiled
from .compiled import Side
from .exchange import Link
from .loops import Gradients, States, backward_loop, forward_loop, kernel
from .spec import Spec
from .step import Parameters, Tape


class Launch(NamedTuple):
    """One pass, as planned: the kernel to compile, and how many groups of batch rows run at once in a direction."""

    spec: Spec
    grid_rows: int
    together: bool = False  # both directions share one launch


class Walk(NamedTuple):
    """One direction's way through a pass. A launch takes one of these, or both if they run together."""

    reverse: int
    y: Tensor | None  # its own columns of the layer's output. Backward, of that output's gradient
    states: States
    weights: Weights
    masks: Masks
    tape: Tape


def run_forward(launch: Launch, form: Form, T: int, B: int, walks: Sequence[Walk], taped: bool) -> None:
    """Fills y, the states that leave, and the tape if `taped`."""
    S, walk = launch.spec, walks[0]

    def run(sides: list[Side], first: int, last: int) -> None:
        numbers = form.eps, form.zoneout, T, B, first, last, walk.reverse
        _start(forward_loop, launch, sides, numbers, taped)

    if not S.engine.one_step:
        if S.polls:
            for each in walks:
                each.tape.h.view(torch.int32).fill_(-1)
        return run([_side(each, _link(launch, each.tape.h, 0)) for each in walks], 0, T)
    hs, carried = walk.tape.h, _carry(walk, B, S)
    products = hs.new_empty(B, S.G * S.H, dtype=torch.float32)
    sides = [_side(walk._replace(states=carried), Link(products=products))]
    run(sides, 0, 0)  # only writes the first h
    for s in range(T):
        slot = s % 2 if not taped else T - 1 - s if walk.reverse else s
        matmul.linear(hs[slot], walk.weights.weight_hh, products, S.precision == "tf32")
        run(sides, s, s + 1)
    _deliver(carried, walk.states)


def run_backward(
    launch: Launch, form: Form, T: int, B: int, walks: Sequence[Walk], gradients: Sequence[Gradients]
) -> None:
    """Fills the gradients, and those of the states that entered the forward pass."""
    S, walk = launch.spec, walks[0]

    def run(sides: list[Side], first: int, last: int) -> None:
        numbers = form.zoneout, T, B, first, last, walk.reverse
        _start(backward_loop, launch, sides, numbers)

    if not S.engine.one_step:
        pairs = zip(walks, gradients, strict=True)
        return run([_side(each, own, _link(launch, own.p, S.mailboxes)) for each, own in pairs], 0, T)
    carried, products = _carry(walk, B, S), walk.tape.p.new_empty(B, S.G * S.H)
    sides = [_side(walk._replace(states=carried), gradients[0], Link(products=products))]
    for s in range(T):
        run(sides, s, s + 1)
        matmul.rows_gradient(products, walk.weights.weight_hh, carried.h_out, S.precision == "tf32", add=True)
    _deliver(carried, walk.states)


def _side(walk: Walk, *more: tuple[Any, ...]) -> Side:
    _, y, states, weights, masks, tape = walk
    return (y, weights.weight_hh), Parameters.of(weights), masks, states, tape, *more


def _start(
    loop: Callable[..., None], launch: Launch, sides: list[Side], numbers: tuple[float, ...], *constants: bool
) -> None:
    S, grid = launch.spec, (launch.spec.tiles, launch.grid_rows, len(sides))
    compiled.start(kernel(loop, S.engine.compiler), grid, tuple(sides), numbers, (launch.together, *constants), S)


def _link(launch: Launch, like: Tensor, mailboxes: int) -> Link:
    S, rows, _ = launch
    pools = S.pools * 2 * S.BB * S.tiles_padded * 2 if S.meets and (S.norms_q or S.norms_c) else 0
    counters = (1 + S.pools) * S.counter_stride if S.meets and not S.polls else 0
    allocate = like.new_zeros if S.polls else like.new_empty
    return Link(
        like.new_zeros(rows * counters, dtype=torch.int32) if counters else None,
        allocate(rows * pools, dtype=torch.float32) if pools else None,
        allocate(rows * mailboxes, dtype=torch.float32) if mailboxes else None,
        like.new_empty(S.tiles * S.lanes * S.BH * S.depth) if S.copies_weights else None,
    )


def _carry(walk: Walk, B: int, S: Spec) -> States:
    """fp32 copies of the entering states, which each launch of the stepwise engine updates in place."""

    def copied(state: Tensor | None) -> Tensor:
        carried = walk.tape.h.new_empty(B, S.H, dtype=torch.float32)
        return carried.zero_() if state is None else carried.copy_(state[0])

    h, c = copied(walk.states.h_in), copied(walk.states.c_in) if S.cell.has_memory else None
    return States(h, c, h, c)


def _deliver(carried: States, states: States) -> None:
    for source, target in (carried.h_out, states.h_out), (carried.c_out, states.c_out):
        if target is not None:
            target.copy_(source)
