"""Builds the forward and backward passes of one layer of a built-in cell through the kernels.

The recurrence is one launch. Whatever does not depend on an earlier step is computed for the whole sequence at once:
the input's matmul and norm, and the gradients of the input and of the weight matrices.

While a pass is built, a `Ref` stands for each tensor, also in `Weights` and `Masks`. Lists of states and weights have
an entry for each direction.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arguments import Direction, LayerConfig, RowMasks, Weights
from ..cells.compiled import LayerCell, layer_cell, with_names
from ..compiler.backend import Cell
from ..device.spec import Problem
from ..engines.engine import DirectionArgs, Gradients, Launch, Plan
from ..engines.gluon import plan_wavefront
from ..planning import planner
from ..runtime import gemm
from ..runtime.prepared import Part, PassBuilder, Ref, Refs
from . import buffers
from .weight_gradients import matrix_gradient, param_gradients


class Layer(NamedTuple):
    """The settings and sizes of a layer."""

    plan: Plan
    config: LayerConfig
    B: int
    I: int


class InputNorm(NamedTuple):
    """What the backward pass of the input's norm needs."""

    product: Any = None  # wx before its norm
    mean: Any = None  # [T, B, 1] fp32
    rstd: Any = None


class States(NamedTuple):
    """What enters one direction's first step, and what leaves its last. Backward, their gradients."""

    entering: Refs
    leaving: Refs


Kept = tuple[Sequence[Any], InputNorm]  # for one direction's backward pass: its sequences except the zoneout mask
NO_NORM = InputNorm()


def describe(config: LayerConfig, weights: Weights, dtype: torch.dtype, on_gpu: bool) -> Problem:
    return Problem(layer_cell(config, weights, dtype).cell, planner.precision(dtype, on_gpu))


def plan_layer(config: LayerConfig, x: Tensor, weights: Weights) -> Plan:
    return planner.plan(describe(config, weights, x.dtype, x.is_cuda), x.shape[0], x.shape[1], x.device)


def plan_stack(plan: Plan, config: LayerConfig, weights: Weights, T: int, B: int, layers: int, save: bool) -> Plan:
    """The plan of a wavefront, if that is faster than running `plan` for each layer in turn."""
    if layers == 1 or weights.gain_ih is not None or config.outputs_every_state:
        return plan
    wavefront = plan_wavefront(plan, B, layers)
    return wavefront.plan if wavefront and wavefront.suits(T, save) else plan


def forward(
    builder: PassBuilder, layer: Layer, x: Ref, states: Sequence[States], directions: Sequence[Direction], save: bool
) -> tuple[list[Ref], list[Kept]]:
    """Returns the cell's outputs, and what the backward pass needs if `save` is set."""
    (plan, config, B, _), cell = layer, layer.plan.problem.cell
    own, kept = with_names(cell, config, directions[0].weights), list[Kept]()
    outputs = [builder.sequence(B, slot.row_width, cell.signature.dtype) for slot in cell.outputs.items]
    halves = _halved(cell, outputs, config)
    for sharing in _by_launch(plan.forward, config):
        for n in sharing:
            wx, norm = project_input(builder, layer, x, directions[n].weights, save)
            kept.append(([wx, *buffers.new_sequences(builder, plan.forward, B, save)], norm))
        args = [direction_args(own, n, directions[n], kept[n][0], halves[n], states[n]) for n in sharing]
        plan.engine.build_forward(builder, plan.forward, B, args, save)
    return outputs, kept if save else []


def backward(
    builder: PassBuilder,
    layer: Layer,
    d_outputs: Refs,
    x: Ref,
    states: Sequence[States],
    directions: Sequence[Direction],
    kept: Sequence[Kept],
    needs_x: bool,
    needed: Sequence[Weights],
    in_place: bool,
) -> tuple[Ref | None, list[Weights]]:
    """Returns the gradients of x and of the weights, where they are needed."""
    (plan, config, B, I), cell = layer, layer.plan.problem.cell
    own, halves = with_names(cell, config, directions[0].weights), _halved(cell, d_outputs, config)
    dx, d_weights = None, []
    for sharing in _by_launch(plan.backward, config):
        args = [direction_args(own, n, directions[n], kept[n][0], halves[n], states[n]) for n in sharing]
        gradients = [buffers.new_gradients(builder, cell, each.sequences, B, in_place) for each in args]
        plan.engine.build_backward(builder, plan.backward, B, args, gradients)
        if needs_x and dx is None:
            dx = builder.sequence(B, I, cell.signature.dtype)
        for n, each, filled in zip(sharing, args, gradients, strict=True):
            found = recurrent_gradients(builder, layer, own, each, filled, needed[n])
            d_wx, norm = filled.sequences[0], kept[n][1]
            found |= input_gradients(builder, layer, d_wx, norm, x, directions[n].weights, needed[n], dx, add=n > 0)
            d_weights.append(Weights._make([found.get(name) for name in Weights._fields]))
    return dx, d_weights


def fake_kept(cell: Cell, x: Tensor, weights: Weights) -> Kept:
    """Tensors like those that the forward pass saves for one direction."""
    T, B, _ = x.shape
    wx, norm = x.new_empty(T, B, cell.buffers[0].row_width), NO_NORM
    if weights.gain_ih is not None:
        norm = InputNorm(torch.empty_like(wx), *(x.new_empty(T, B, 1, dtype=torch.float32) for _ in range(2)))
    return [wx, *buffers.fake_sequences(cell, x, T, B)], norm


def _by_launch(launch: Launch, config: LayerConfig) -> Sequence[Sequence[int]]:
    """The directions that each launch takes."""
    return ((0, 1),) if launch.bidirectional else ((0,), (1,))[: config.directions]


def _halved(cell: Cell, outputs: Sequence[Any], config: LayerConfig) -> Sequence[Refs]:
    """Each direction's own columns of each output."""
    if config.directions == 1:
        return [outputs]
    pairs, size = list(zip(outputs, cell.outputs.items, strict=True)), cell.signature.dtype.itemsize
    return [[y and Part(y, 2, n * slot.width, slot.width, n * slot.width * size) for y, slot in pairs] for n in (0, 1)]


def direction_args(
    own: LayerCell, index: int, direction: Direction, kept: Sequence[Any], outputs: Refs, states: States
) -> DirectionArgs:
    weights, (lengths, resets, zoneout_mask) = direction
    sequences = kept if zoneout_mask is None else [kept[0], zoneout_mask, *kept[1:]]
    params, matrices = ([getattr(weights, name) for name in names] for names in (own.params, own.matrices))
    return DirectionArgs(index, sequences, outputs, params, matrices, RowMasks(lengths, resets), *states)


def _input_map(builder: PassBuilder, layer: Layer) -> gemm.Linear:
    row_width, used, dtype = layer.plan.problem.cell.buffers[0]
    return gemm.Linear(builder, used, layer.I, row_width, dtype, layer.plan.problem.precision)


def project_input(builder: PassBuilder, layer: Layer, x: Ref, weights: Any, save: bool) -> tuple[Ref, InputNorm]:
    """Computes wx without its bias, which the cell adds."""
    buffer = layer.plan.problem.cell.buffers[0]
    wx = builder.sequence(layer.B, buffer.row_width, buffer.dtype)
    _input_map(builder, layer).forward(builder, x, weights.weight_ih, wx, builder.rows(layer.B))
    if save:
        buffers.zero_padding(builder, wx, buffer)
    if weights.gain_ih is None:
        return wx, NO_NORM
    args = buffers.without_padding(builder, wx, buffer), (buffer.used,), weights.gain_ih, None, layer.config.eps
    normal, mean, rstd = builder.call_and_unpack(3, torch.native_layer_norm, *args)
    return buffers.with_padding(builder, normal, buffer), InputNorm(wx, mean, rstd)


def recurrent_gradients(
    builder: PassBuilder, layer: Layer, own: LayerCell, args: DirectionArgs, gradients: Gradients, needed: Weights
) -> dict[str, Ref | None]:
    """The gradients of the weights that the cell takes."""
    problem, needs = layer.plan.problem, [getattr(needed, name) for name in own.params]
    d_params = param_gradients(builder, problem, gradients.sums, needs, layer.B)
    found = dict(zip(own.params, d_params, strict=True))
    for name, product in zip(own.matrices, own.cell.products, strict=True):
        if getattr(needed, name):
            operand = args.sequences[product.sequence]
            found[name] = matrix_gradient(builder, problem, product, gradients, operand, layer.B)
    return found


def input_gradients(
    builder: PassBuilder,
    layer: Layer,
    d_wx: Ref,
    norm: InputNorm,
    x: Ref,
    weights: Any,
    needed: Weights,
    dx: Ref | None,
    add: bool,
) -> dict[str, Ref | None]:
    """The gradients of the weights that make wx. This direction's share of x's gradient is put into `dx`, or added."""
    buffer, linear = layer.plan.problem.cell.buffers[0], _input_map(builder, layer)
    gain, d_gain, d_weight = weights.gain_ih, None, None
    if gain is not None and (dx is not None or needed.weight_ih or needed.gain_ih):
        d_normal, product = (buffers.without_padding(builder, each, buffer) for each in (d_wx, norm.product))
        args = d_normal, product, (buffer.used,), norm.mean, norm.rstd, gain, None, (True, True, False)
        d_product, d_gain, _ = builder.call_and_unpack(3, torch.ops.aten.native_layer_norm_backward.default, *args)
        d_wx = buffers.with_padding(builder, d_product, buffer)
    if dx is not None:
        linear.input_gradient(builder, d_wx, weights.weight_ih, dx, builder.rows(layer.B), add)
    if needed.weight_ih:
        d_weight = builder.empty((buffer.used, layer.I), buffer.dtype)
        linear.weight_gradient(builder, d_wx, x, d_weight, builder.rows(layer.B), in_pieces=False)
    return {"weight_ih": d_weight, "gain_ih": d_gain if needed.gain_ih else None}
