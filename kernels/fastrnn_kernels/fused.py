"""One layer through the kernels, forward and backward.

The recurrence is one launch. What involves no earlier step (the input's product and norm, and the gradients of the
input and the weight matrices) is done for the whole sequence at once.

All tensors are contiguous, and on the current device. Sequences of states and weights have an entry for each of the
layer's directions.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import matmul, planner
from .cells import CELLS
from .engines.launch import Launch, Walk, run_backward, run_forward
from .engines.loops import Gradients, States
from .engines.spec import GRAIN, Recurrence, padded
from .engines.step import Tape
from .engines.sums import sum_over_batch
from .layer import Direction, Form, Weights
from .planner import Plan


class InputNorm(NamedTuple):
    """What the backward pass of the input's norm needs."""

    product: Any = None  # like the tape's p
    mean: Tensor | None = None  # [T*B, 1] fp32
    scale: Tensor | None = None


Kept = tuple[Tape, InputNorm]  # by one direction, for its backward pass
NO_NORM = InputNorm()


def describe(form: Form, weights: Weights, precision: str) -> Recurrence:
    norms = weights.gain_hh is not None, weights.gain_c is not None, form.carries_norm
    return Recurrence(
        CELLS[form.cell], weights.weight_hh.shape[-1], precision, form.directions, *norms, form.zoneout > 0
    )


def plan_layer(form: Form, x: Tensor, weights: Weights) -> Plan:
    return planner.plan(describe(form, weights, planner.precision(x.dtype, x.is_cuda)), x.shape[1], x.device)


def forward(
    plan: Plan, form: Form, x: Tensor, states: Sequence[States], directions: Sequence[Direction], taped: bool
) -> tuple[Tensor, list[Kept]]:
    """If not `taped`, nothing is kept, and one launch's scratch memory is free again before the next's is taken."""
    (T, B, _), recurrence, launch = x.shape, plan.recurrence, plan.forward
    y = new_output(recurrence, x)
    ys, slots = _halved(y, form), T if taped or launch.spec.polls else 2
    kept: list[Kept] = []
    for sharing in _by_launch(launch, form):
        walks = []
        for index in sharing:
            kept.append(_begin(form, recurrence, x, directions[index].weights, taped, slots))
            walks.append(Walk(index, ys[index], states[index], *directions[index], kept[-1][0]))
        run_forward(launch, form, T, B, walks, taped)
        if not taped:
            kept.clear()
    return y, kept


def backward(
    plan: Plan,
    form: Form,
    dy: Tensor | None,
    x: Tensor,
    states: Sequence[States],
    directions: Sequence[Direction],
    kept: dict[int, Kept],
    needs_x: bool,
    needed: Sequence[Weights],
    spends: bool,
) -> tuple[Tensor | None, list[Weights]]:
    """-> the gradients of x and of the weights, where they are needed.

    Each direction is taken out of `kept` once the kernel has read its tape, so that its memory can serve again.
    """
    (T, B, _), recurrence, launch = x.shape, plan.recurrence, plan.backward
    dys, dx, d_weights = _halved(dy, form), None, []
    for sharing in _by_launch(launch, form):
        gradients = [_gradients(recurrence, kept[index][0], B, spends) for index in sharing]
        walks = [Walk(index, dys[index], states[index], *directions[index], kept[index][0]) for index in sharing]
        run_backward(launch, form, T, B, walks, gradients)
        # From here on, clearing and popping free each buffer once it has served. That sets the peak memory.
        walks.clear()
        rest = [(tape.h, norm) for tape, norm in map(kept.pop, sharing)]
        if needs_x and dx is None:
            dx = torch.empty_like(x)
        for index in sharing:
            own = directions[index].weights, needed[index]
            d_weights.append(_products(recurrence, gradients.pop(0), *rest.pop(0), x, *own, dx, add=index > 0))
    return dx, d_weights


def new_output(recurrence: Recurrence, x: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:2], recurrence.directions * recurrence.H)


def unwritten(recurrence: Recurrence, x: Tensor, weights: Weights) -> Kept:
    """Tensors like those that a taped `forward` keeps for one direction."""
    T, B, _ = x.shape
    p, norm = x.new_empty(T * B, recurrence.width), NO_NORM
    if weights.gain_ih is not None:
        norm = InputNorm(torch.empty_like(p), *(x.new_empty(T * B, 1, dtype=torch.float32) for _ in range(2)))
    return _tape(recurrence, p, T, B, True, T), norm


def _by_launch(launch: Launch, form: Form) -> Sequence[Sequence[int]]:
    """The directions that each launch takes."""
    return ((0, 1),) if launch.together else ((0,), (1,))[: form.directions]


def _halved(y: Tensor | None, form: Form) -> Sequence[Tensor | None]:
    """Each direction's own columns."""
    return [y] * form.directions if y is None or form.directions == 1 else y.chunk(2, -1)


def _begin(form: Form, recurrence: Recurrence, x: Tensor, weights: Weights, taped: bool, slots: int) -> Kept:
    """A tape that holds the input's share of the pre-activations, and room for the rest."""
    T, B, _ = x.shape
    p = matmul.linear(x, weights.weight_ih, x.new_empty(T * B, recurrence.width), recurrence.precision == "tf32")
    p, norm = _cleared(p, recurrence) if taped else p, NO_NORM
    if (gain := weights.gain_ih) is not None:
        normal, mean, scale = torch.native_layer_norm(p[:, : len(gain)], gain.shape, gain, None, form.eps)
        p, norm = matmul.widened(normal, recurrence.width), InputNorm(p, mean, scale) if taped else NO_NORM
    return _tape(recurrence, p, T, B, taped, slots), norm


def _cleared(rows: Tensor, recurrence: Recurrence) -> Tensor:
    """Zeroes the padding, which no kernel writes. cuBLAS reads it in the gradients, and a hook may in the tape."""
    if (used := recurrence.cell.gates * recurrence.H) % GRAIN:
        rows[:, used:].zero_()
    return rows


def _products(
    recurrence: Recurrence,
    gradients: Gradients,
    hs: Tensor,
    norm: InputNorm,
    x: Tensor,
    weights: Weights,
    needed: Weights,
    dx: Tensor | None,
    add: bool,
) -> Weights:
    """The gradients of one direction's weights. Its share of x's gradient is put into `dx`, or added to it."""
    (dp, dq, sums), tf32 = gradients, recurrence.precision == "tf32"
    d_ih = d_hh = d_gain = None
    if needed.weight_hh:
        d_hh = _recurrent_gradient(dp if dq is None else dq, hs, weights, recurrence)
    gain, product = weights.gain_ih, norm.product
    if gain is not None and (dx is not None or needed.weight_ih or needed.gain_ih):
        dp, d_gain, _ = torch.ops.aten.native_layer_norm_backward(
            dp[:, : len(gain)], product[:, : len(gain)], gain.shape, *norm[1:], gain, None, (True, True, False)
        )
        dp = matmul.widened(dp, recurrence.width)
    if dx is not None:
        matmul.rows_gradient(dp, weights.weight_ih, dx, tf32, add)
    if needed.weight_ih:
        d_ih = matmul.weight_gradient(dp, x, torch.empty_like(weights.weight_ih), tf32)
    bias_ih, bias_hh, *norms = sum_over_batch(recurrence, sums, weights, needed)
    return Weights._make([d_ih, d_hh, bias_ih, bias_hh, d_gain if needed.gain_ih else None, *norms, None])


def _tape(recurrence: Recurrence, p: Tensor, T: int, B: int, taped: bool, slots: int) -> Tape:
    """`slots` is the number of steps whose h the tape has room for."""
    H = recurrence.H
    h = p.new_empty(slots, B, padded(H))
    if not taped:
        return Tape(p, h, None, None, None, None, None)
    c = p.new_empty(T, B, H, dtype=torch.float32) if recurrence.cell.has_memory else None
    q = None if recurrence.merged else _cleared(torch.empty_like(p), recurrence)
    q_scale = p.new_empty(T, B, dtype=torch.float32) if recurrence.norms_q else None
    c_normal = p.new_empty(T, B, H, dtype=torch.float32) if recurrence.norms_c else None
    c_scale = p.new_empty(T, B, dtype=torch.float32) if recurrence.norms_c else None
    return Tape(p, h, c, q, q_scale, c_normal, c_scale)


def _gradients(recurrence: Recurrence, tape: Tape, B: int, spends: bool) -> Gradients:
    sums = tape.p.new_empty(B, recurrence.sums * recurrence.H, dtype=torch.float32)
    if spends:
        return Gradients(tape.p, tape.q, sums)
    dp, dq = (None if taped is None else _cleared(torch.empty_like(taped), recurrence) for taped in (tape.p, tape.q))
    return Gradients(dp, dq, sums)


def _recurrent_gradient(dq: Tensor, hs: Tensor, weights: Weights, recurrence: Recurrence) -> Tensor:
    """dq.T @ hs. In strict fp32 one sum over all T * B rows has 3 times the error of a loop, so it goes in pieces."""
    if recurrence.cell.diagonal:
        return (dq[:, : recurrence.H] * hs.flatten(0, 1)[:, : recurrence.H]).sum(0)
    total = torch.empty_like(weights.weight_hh)
    if recurrence.precision != "fp32":
        return matmul.weight_gradient(dq, hs, total, recurrence.precision == "tf32")
    rows = max(512, len(dq) // 32)
    for index, pieces in enumerate(zip(dq.split(rows), hs.flatten(0, 1).split(rows), strict=True)):
        matmul.weight_gradient(*pieces, total, False, add=index > 0)
    return total
