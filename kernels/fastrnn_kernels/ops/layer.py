"""The forward and backward passes of one layer through the kernels.

The recurrence is one launch. Whatever does not depend on an earlier step is computed for the whole sequence at once:
the input's matmul and norm, and the gradients of the input and of the weight matrices.

All tensors are contiguous and on the current device. Lists of states and weights have an entry for each direction.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arguments import Direction, LayerConfig, Weights
from ..cells import CELLS
from ..device import param_grads
from ..device.loops import Gradients, States
from ..device.spec import Recurrence
from ..device.step import Params, Saved
from ..engines.diagonal import DIAGONAL
from ..engines.engine import DirectionArgs, Launch, Plan
from ..planning import planner
from ..runtime import gemm
from ..runtime.launch import launch as launch_kernel
from ..sizes import GEMM_ALIGN, MMA_ALIGN, round_up


class InputNorm(NamedTuple):
    """What the backward pass of the input's norm needs."""

    product: Any = None  # wx before its norm
    mean: Tensor | None = None  # [T*B, 1] fp32
    rstd: Tensor | None = None


Kept = tuple[Saved, InputNorm]  # by one direction, for its backward pass
NO_NORM = InputNorm()


def describe(config: LayerConfig, weights: Weights, precision: str) -> Recurrence:
    norms = weights.gain_hh is not None, weights.gain_c is not None, config.carries_norm
    return Recurrence(
        CELLS[config.cell], weights.weight_hh.shape[-1], precision, config.directions, *norms, config.zoneout > 0
    )


def plan_layer(config: LayerConfig, x: Tensor, weights: Weights) -> Plan:
    return planner.plan(describe(config, weights, planner.precision(x.dtype, x.is_cuda)), x.shape[1], x.device)


def forward(
    plan: Plan, config: LayerConfig, x: Tensor, states: Sequence[States], directions: Sequence[Direction], save: bool
) -> tuple[Tensor, list[Kept]]:
    """Without `save`, each launch's memory is freed before the next launch allocates its own."""
    (T, B, _), recurrence, launch = x.shape, plan.recurrence, plan.forward
    y = new_output(recurrence, x)
    ys, slots = _halved(y, config), T if save or launch.spec.config.keeps_every_h else 2
    kept: list[Kept] = []
    for sharing in _by_launch(launch, config):
        args = []
        for index in sharing:
            kept.append(_project_input(config, recurrence, x, directions[index].weights, save, slots))
            args.append(DirectionArgs(index, ys[index], states[index], *directions[index], kept[-1][0]))
        plan.engine.run_forward(launch, config, T, B, args, save)
        if not save:
            kept.clear()
    return y, kept


def backward(
    plan: Plan,
    config: LayerConfig,
    dy: Tensor | None,
    x: Tensor,
    states: Sequence[States],
    directions: Sequence[Direction],
    kept: dict[int, Kept],
    needs_x: bool,
    needed: Sequence[Weights],
    in_place: bool,
) -> tuple[Tensor | None, list[Weights]]:
    """Returns the gradients of x and of the weights, where they are needed.

    Each direction is taken out of `kept` once the kernel has read it, so that its memory can be reused.
    """
    (T, B, _), recurrence, launch = x.shape, plan.recurrence, plan.backward
    dys, dx, d_weights = _halved(dy, config), None, []
    for sharing in _by_launch(launch, config):
        gradients = [_gradients(recurrence, kept[index][0], B, in_place) for index in sharing]
        args = [
            DirectionArgs(index, dys[index], states[index], *directions[index], kept[index][0]) for index in sharing
        ]
        plan.engine.run_backward(launch, config, T, B, args, gradients)
        # From here on, clearing and popping free each buffer after its last use, which lowers the peak memory.
        args.clear()
        rest = [(saved.h, norm) for saved, norm in map(kept.pop, sharing)]
        if needs_x and dx is None:
            dx = torch.empty_like(x)
        for index in sharing:
            own = directions[index].weights, needed[index]
            d_weights.append(_weight_gradients(recurrence, gradients.pop(0), *rest.pop(0), x, *own, dx, add=index > 0))
    return dx, d_weights


def new_output(recurrence: Recurrence, x: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:2], recurrence.directions * recurrence.H)


def fake_outputs(recurrence: Recurrence, x: Tensor, weights: Weights) -> Kept:
    """Tensors like those that `forward` saves for one direction."""
    T, B, _ = x.shape
    wx, norm = x.new_empty(T * B, recurrence.gates_width), NO_NORM
    if weights.gain_ih is not None:
        norm = InputNorm(torch.empty_like(wx), *(x.new_empty(T * B, 1, dtype=torch.float32) for _ in range(2)))
    return _new_saved(recurrence, wx, T, B, True, T), norm


def _by_launch(launch: Launch, config: LayerConfig) -> Sequence[Sequence[int]]:
    """The directions that each launch takes."""
    return ((0, 1),) if launch.bidirectional else ((0,), (1,))[: config.directions]


def _halved(y: Tensor | None, config: LayerConfig) -> Sequence[Tensor | None]:
    """Each direction's own columns."""
    return [y] * config.directions if y is None or config.directions == 1 else y.chunk(2, -1)


def _project_input(
    config: LayerConfig, recurrence: Recurrence, x: Tensor, weights: Weights, save: bool, slots: int
) -> Kept:
    """Computes wx, and allocates the other saved tensors."""
    T, B, _ = x.shape
    wx = gemm.linear(x, weights.weight_ih, x.new_empty(T * B, recurrence.gates_width), recurrence.precision == "tf32")
    wx, norm = _zero_padding(wx, recurrence) if save else wx, NO_NORM
    if (gain := weights.gain_ih) is not None:
        normal, mean, rstd = torch.native_layer_norm(wx[:, : len(gain)], gain.shape, gain, None, config.eps)
        wx, norm = gemm.zero_padded(normal, recurrence.gates_width), InputNorm(wx, mean, rstd) if save else NO_NORM
    return _new_saved(recurrence, wx, T, B, save, slots), norm


def _zero_padding(rows: Tensor, recurrence: Recurrence) -> Tensor:
    """Zeroes the padding, which no kernel writes. cuBLAS reads it, and so may a hook on saved tensors."""
    if (used := recurrence.cell.gates * recurrence.H) % GEMM_ALIGN:
        rows[:, used:].zero_()
    return rows


def _weight_gradients(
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
    (d_wx, d_rh, sums), tf32 = gradients, recurrence.precision == "tf32"
    d_ih = d_hh = d_gain = None
    if needed.weight_hh:
        d_hh = _recurrent_gradient(d_wx if d_rh is None else d_rh, hs, weights, recurrence)
    gain, product = weights.gain_ih, norm.product
    if gain is not None and (dx is not None or needed.weight_ih or needed.gain_ih):
        d_wx, d_gain, _ = torch.ops.aten.native_layer_norm_backward(
            d_wx[:, : len(gain)], product[:, : len(gain)], gain.shape, *norm[1:], gain, None, (True, True, False)
        )
        d_wx = gemm.zero_padded(d_wx, recurrence.gates_width)
    if dx is not None:
        gemm.input_gradient(d_wx, weights.weight_ih, dx, tf32, add)
    if needed.weight_ih:
        d_ih = gemm.weight_gradient(d_wx, x, torch.empty_like(weights.weight_ih), tf32)
    bias_ih, bias_hh, *norms = _sum_over_batch(recurrence, sums, weights, needed)
    return Weights._make([d_ih, d_hh, bias_ih, bias_hh, d_gain if needed.gain_ih else None, *norms, None])


def _new_saved(recurrence: Recurrence, wx: Tensor, T: int, B: int, save: bool, slots: int) -> Saved:
    """`slots` is the number of steps whose h is kept."""
    H = recurrence.H
    h = wx.new_empty(slots, B, round_up(H, MMA_ALIGN))
    if not save:
        return Saved(wx, h, None, None, None, None, None)
    c = wx.new_empty(T, B, H, dtype=torch.float32) if recurrence.cell.has_c else None
    rh = None if recurrence.saves_sum else _zero_padding(torch.empty_like(wx), recurrence)
    rh_rstd = wx.new_empty(T, B, dtype=torch.float32) if recurrence.norm_rh else None
    c_hat = wx.new_empty(T, B, H, dtype=torch.float32) if recurrence.norm_c else None
    c_rstd = wx.new_empty(T, B, dtype=torch.float32) if recurrence.norm_c else None
    return Saved(wx, h, c, rh, rh_rstd, c_hat, c_rstd)


def _gradients(recurrence: Recurrence, saved: Saved, B: int, in_place: bool) -> Gradients:
    sums = saved.wx.new_empty(B, recurrence.param_blocks * recurrence.H, dtype=torch.float32)
    if in_place:
        return Gradients(saved.wx, saved.rh, sums)
    d_wx, d_rh = (
        None if each is None else _zero_padding(torch.empty_like(each), recurrence) for each in (saved.wx, saved.rh)
    )
    return Gradients(d_wx, d_rh, sums)


def _recurrent_gradient(d_rh: Tensor, hs: Tensor, weights: Weights, recurrence: Recurrence) -> Tensor:
    """d_rh.T @ hs. In strict fp32, one sum over all T * B rows has 3 times a loop's error, so it is split."""
    if recurrence.cell.diagonal:
        return (d_rh[:, : recurrence.H] * hs.flatten(0, 1)[:, : recurrence.H]).sum(0)
    total = torch.empty_like(weights.weight_hh)
    if recurrence.precision != "fp32":
        return gemm.weight_gradient(d_rh, hs, total, recurrence.precision == "tf32")
    rows = max(512, len(d_rh) // 32)
    for index, pieces in enumerate(zip(d_rh.split(rows), hs.flatten(0, 1).split(rows), strict=True)):
        gemm.weight_gradient(*pieces, total, False, add=index > 0)
    return total


def _sum_over_batch(recurrence: Recurrence, sums: Tensor, weights: Weights, needed: Weights) -> Params:
    """Sums [B, param_blocks * H] into the gradients that are needed. The others are None."""
    wanted = zip(Params.of(weights), Params.of(needed), strict=True)
    totals = Params._make([torch.empty_like(like) if need else None for like, need in wanted])
    if any(total is not None for total in totals):
        S = DIAGONAL.spec(recurrence, 128, 16, 4)  # any engine whose programs are independent would do
        grid = S.shape.tiles, recurrence.param_blocks, 1
        launch_kernel(param_grads.sum_over_batch, grid, (((sums,), totals),), (sums.shape[0],), (), S)
    return totals
