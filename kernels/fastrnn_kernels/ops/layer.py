"""The forward and backward passes of one layer of a built-in cell through the kernels.

The recurrence is one launch. Whatever does not depend on an earlier step is computed for the whole sequence at once:
the input's matmul and norm, and the gradients of the input and of the weight matrices.

All tensors are contiguous and on the current device. Lists of states and weights have an entry for each direction.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arguments import Direction, LayerConfig, RowMasks, Weights
from ..cells.compiled import LayerCell, layer_cell
from ..compiler.backend import Cell
from ..device.spec import Recurrence
from ..engines.engine import DirectionArgs, Gradients, Launch, Plan
from ..planning import planner
from ..runtime import gemm
from . import buffers
from .weight_gradients import matrix_gradient, param_gradients


class InputNorm(NamedTuple):
    """What the backward pass of the input's norm needs."""

    product: Any = None  # wx before its norm
    mean: Tensor | None = None  # [T, B, 1] fp32
    rstd: Tensor | None = None


class States(NamedTuple):
    """What enters one direction's first step, and what leaves its last. Backward, their gradients."""

    entering: Sequence[Tensor | None]
    leaving: Sequence[Tensor | None]


Kept = tuple[Sequence[Any], InputNorm]  # for one direction's backward pass: its sequences except the zoneout mask
NO_NORM = InputNorm()


def describe(config: LayerConfig, weights: Weights, dtype: torch.dtype, on_gpu: bool) -> Recurrence:
    return Recurrence(layer_cell(config, weights, dtype).cell, planner.precision(dtype, on_gpu))


def plan_layer(config: LayerConfig, x: Tensor, weights: Weights) -> Plan:
    return planner.plan(describe(config, weights, x.dtype, x.is_cuda), x.shape[1], x.device)


def forward(
    plan: Plan, config: LayerConfig, x: Tensor, states: Sequence[States], directions: Sequence[Direction], save: bool
) -> tuple[list[Tensor], list[Kept]]:
    """Returns the cell's outputs. Without `save`, each launch's memory is freed before the next allocates its own."""
    (T, B, _), launch, own = x.shape, plan.forward, layer_cell(config, directions[0].weights, x.dtype)
    outputs = new_outputs(own.cell, x)
    halves, kept_steps = _halved(outputs, config), buffers.operand_steps(launch, T, save)
    kept: list[Kept] = []
    for sharing in _by_launch(launch, config):
        args = []
        for index in sharing:
            wx, norm = _project_input(plan.recurrence, config, x, directions[index].weights, save)
            kept.append(([wx, *buffers.new_sequences(own.cell, x, T, B, kept_steps, save)], norm))
            args.append(_direction_args(own, index, directions[index], kept[-1][0], halves[index], states[index]))
        plan.engine.run_forward(launch, T, B, args, save)
        if not save:
            del wx, args
            kept.clear()
    return outputs, kept


def backward(
    plan: Plan,
    config: LayerConfig,
    d_outputs: Sequence[Tensor | None],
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
    (T, B, _), launch, own = x.shape, plan.backward, layer_cell(config, directions[0].weights, x.dtype)
    halves, dx, d_weights = _halved(d_outputs, config), None, []
    for sharing in _by_launch(launch, config):
        args = [_direction_args(own, n, directions[n], kept[n][0], halves[n], states[n]) for n in sharing]
        gradients = [buffers.new_gradients(own.cell, each.sequences, x, T, B, in_place) for each in args]
        plan.engine.run_backward(launch, T, B, args, gradients)
        # From here on, clearing and popping free each buffer after its last use, which lowers the peak memory.
        operands = [[each.sequences[product.sequence] for product in own.cell.products] for each in args]
        norms = [kept.pop(index)[1] for index in sharing]
        args.clear()
        if needs_x and dx is None:
            dx = torch.empty_like(x)
        for index in sharing:
            weights, need = directions[index].weights, needed[index]
            found = _recurrent_gradients(plan.recurrence, own, gradients[0], operands.pop(0), weights, need)
            d_wx = gradients.pop(0).sequences[0]
            found |= _input_gradients(plan.recurrence, d_wx, norms.pop(0), x, weights, need, dx, add=index > 0)
            d_weights.append(Weights._make([found.get(name) for name in Weights._fields]))
            del d_wx
    return dx, d_weights


def new_outputs(cell: Cell, x: Tensor) -> list[Tensor]:
    return [x.new_empty(*x.shape[:2], slot.row_width) for slot in cell.outputs.items]


def fake_kept(cell: Cell, x: Tensor, weights: Weights) -> Kept:
    """Tensors like those that `forward` saves for one direction."""
    T, B, _ = x.shape
    wx, norm = x.new_empty(T, B, cell.buffers[0].row_width), NO_NORM
    if weights.gain_ih is not None:
        norm = InputNorm(torch.empty_like(wx), *(x.new_empty(T, B, 1, dtype=torch.float32) for _ in range(2)))
    return [wx, *buffers.new_sequences(cell, x, T, B, T, True)], norm


def _by_launch(launch: Launch, config: LayerConfig) -> Sequence[Sequence[int]]:
    """The directions that each launch takes."""
    return ((0, 1),) if launch.bidirectional else ((0,), (1,))[: config.directions]


def _halved(outputs: Sequence[Tensor | None], config: LayerConfig) -> Sequence[Sequence[Tensor | None]]:
    """Each direction's own columns of each output."""
    if config.directions == 1:
        return [outputs]
    return list(zip(*[(None, None) if y is None else y.chunk(2, -1) for y in outputs], strict=True))


def _direction_args(
    own: LayerCell, index: int, direction: Direction, kept: Sequence[Any], outputs: Sequence[Any], states: States
) -> DirectionArgs:
    weights, (lengths, resets, zoneout_mask) = direction
    sequences = kept if zoneout_mask is None else [kept[0], zoneout_mask, *kept[1:]]
    params, matrices = ([getattr(weights, name) for name in names] for names in (own.params, own.matrices))
    return DirectionArgs(index, sequences, outputs, params, matrices, RowMasks(lengths, resets), *states)


def _project_input(
    recurrence: Recurrence, config: LayerConfig, x: Tensor, weights: Weights, save: bool
) -> tuple[Tensor, InputNorm]:
    """Computes wx without its bias, which the cell adds."""
    row_width, used, _ = recurrence.cell.buffers[0]
    wx = gemm.linear(x, weights.weight_ih, x.new_empty(*x.shape[:2], row_width), recurrence.precision == "tf32")
    if save:
        buffers.zero_padding(wx, used)
    if (gain := weights.gain_ih) is None:
        return wx, NO_NORM
    normal, mean, rstd = torch.native_layer_norm(wx[..., :used], gain.shape, gain, None, config.eps)
    return gemm.zero_padded(normal, row_width), InputNorm(wx, mean, rstd) if save else NO_NORM


def _recurrent_gradients(
    recurrence: Recurrence,
    own: LayerCell,
    gradients: Gradients,
    operands: Sequence[Tensor],
    weights: Weights,
    needed: Weights,
) -> dict[str, Tensor | None]:
    """The gradients of the weights that the cell takes."""
    params, needs = ([getattr(each, name) for name in own.params] for each in (weights, needed))
    found = dict(zip(own.params, param_gradients(recurrence, gradients.sums, params, needs), strict=True))
    for name, product, operand in zip(own.matrices, own.cell.products, operands, strict=True):
        if getattr(needed, name):
            found[name] = matrix_gradient(recurrence, product, gradients, operand)
    return found


def _input_gradients(
    recurrence: Recurrence,
    d_wx: Tensor,
    norm: InputNorm,
    x: Tensor,
    weights: Weights,
    needed: Weights,
    dx: Tensor | None,
    add: bool,
) -> dict[str, Tensor | None]:
    """The gradients of the weights that make wx. This direction's share of x's gradient is put into `dx`, or added."""
    (row_width, used, _), tf32 = recurrence.cell.buffers[0], recurrence.precision == "tf32"
    gain, d_gain, d_weight = weights.gain_ih, None, None
    if gain is not None and (dx is not None or needed.weight_ih or needed.gain_ih):
        d_wx, d_gain, _ = torch.ops.aten.native_layer_norm_backward(
            d_wx[..., :used], norm.product[..., :used], gain.shape, *norm[1:], gain, None, (True, True, False)
        )
        d_wx = gemm.zero_padded(d_wx, row_width)
    if dx is not None:
        gemm.input_gradient(d_wx, weights.weight_ih, dx, tf32, add)
    if needed.weight_ih:
        d_weight = gemm.weight_gradient(d_wx, x, torch.empty_like(weights.weight_ih), tf32)
    return {"weight_ih": d_weight, "gain_ih": d_gain if needed.gain_ih else None}
