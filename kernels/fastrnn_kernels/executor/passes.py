"""Builds a chain's two passes. A recurrence is one launch, which it may share with others, as its plan says.

The forward pass takes the chain's operands. It returns the results, and with `save` what the chain saves. The backward
pass takes the operands, what was saved, and the results' gradients. It returns the operands' gradients.

A kernel may compute the projections that *feed* its recurrences, as a wavefront does above its first layer, and a
forward loop for a narrow x. All other projections are GEMMs.
"""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..arguments import RowMasks
from ..compiler import liveness
from ..compiler.frontend.aten.idling import without_idle_rows
from ..compiler.program import Chain, Name, Projection, Recurrence
from ..engines.engine import DirectionArgs, Gradients, Launch, Plan
from ..planning.chains import ChainPlan
from ..runtime.padding import aligned
from ..runtime.prepared import Part, PassBuilder, Ref, Refs
from . import general, projections
from .frame import Frame
from .weight_gradients import matrix_gradient, param_gradients, partner_of


def forward(builder: PassBuilder, chain: Chain, plan: ChainPlan, B: int, save: bool) -> Refs:
    frame = Frame(builder, chain, plan, B, chain.operands)
    values = frame.values
    for _, launch, members in _launches(frame, backward=False):
        fed = _fed(chain, launch, members)
        for stage in members:
            for projection in _projections_of(chain, stage):
                if projection not in fed:
                    projections.forward(frame, projection, save)
                elif launch.spec.projection:
                    if save and projection.result in chain.saved:
                        values[projection.result] = frame.zero_padding(projection.result, frame.new(projection.result))
                elif not launch.spec.config.projects_input:
                    values[projection.result] = frame.new(projection.result)
            _add_results(frame, stage, launch, save)
        args = [_direction_args(frame, stage, values, stage.first_states, stage.last_states) for stage in members]
        feeds = [(values[each.x], builder.call(aligned, values[each.weight]), each.K) for each in fed]
        if launch.spec.projection:
            feeds = [(builder.call_once(aligned, x), weight, K) for x, weight, K in feeds]
        launch.spec.engine.build_forward(builder, launch, B, args, save, feeds)
    for projection in chain.projections.values():
        if projection.result in chain.results:
            projections.forward(frame, projection, save)
    for each in chain.general:
        general.forward(frame, each, save)
    return [values[name] for name in chain.results + chain.saved * save]


def backward(
    builder: PassBuilder, chain: Chain, plan: ChainPlan, B: int, needed: Sequence[bool], in_place: bool
) -> Refs:
    """With `in_place`, the gradients overwrite what was saved."""
    frame = Frame(builder, chain, plan, B, chain.operands + chain.saved)
    arriving = zip(chain.results, builder.inputs[-len(chain.results) :], strict=True)
    frame.gradients = {name: gradient for name, gradient in arriving if gradient is not None}
    between = {stage.x for stage in chain.projections.values()}.difference(chain.operands)
    used, wanted = between.union(frame.gradients), between.union(itertools.compress(chain.operands, needed))
    for projection in chain.projections.values():
        if projection.result in chain.results:
            projections.backward(frame, projection, wanted, liveness.Window(), reverse=False)
    for each in chain.general:
        general.backward(frame, each, used, wanted)
    for own, launch, members in reversed(list(_launches(frame, backward=True))):
        fed = _fed(chain, launch, members)
        found = _run_backward(frame, own, launch, members, wanted, in_place)
        for stage, gradients in zip(members, found, strict=True):
            _add_weight_gradients(frame, own, stage, gradients, used, wanted)
            for n, (name, place) in enumerate(zip(stage.inputs, stage.cell.input_gradients, strict=True)):
                frame.add_gradient(name, None if place is None else gradients.sequences[place])
                if name in chain.projections:
                    projection = chain.projections[name]
                    left = wanted - {projection.x} if projection in fed else wanted
                    window = liveness.live_steps(stage, used, "input", n)
                    projections.backward(frame, projection, left, window, stage.reverse)
    return [frame.gradients[name] if need else None for name, need in zip(chain.operands, needed, strict=True)]


def _launches(frame: Frame, backward: bool) -> Iterator[tuple[Plan, Launch, list[Recurrence]]]:
    remaining = frame.chain.recurrences
    while remaining:
        plan = frame.plan.plans[-len(remaining)]
        launch = plan.backward if backward else plan.forward
        count = launch.spec.config.layers + launch.bidirectional
        yield plan, launch, remaining[:count]
        remaining = remaining[count:]


def _projections_of(chain: Chain, stage: Recurrence) -> list[Projection]:
    return [chain.projections[name] for name in stage.inputs if name in chain.projections]


def _fed(chain: Chain, launch: Launch, members: Sequence[Recurrence]) -> list[Projection]:
    config = launch.spec.config
    stages = members if config.projects_input or launch.spec.projection else members[1 : config.layers]
    return [chain.projections[stage.inputs[0]] for stage in stages]


def _add_results(frame: Frame, stage: Recurrence, launch: Launch, save: bool) -> None:
    """Allocates what the forward loop writes. Without `save`, the operands of two steps may take turns."""
    for name in (*stage.outputs, *stage.last_states):
        if name not in frame.values:
            frame.values[name] = frame.new(name)
    is_read = launch.spec.config.reads_operands and not launch.spec.config.projects_input
    operands = [each.sequence for each in stage.cell.products if is_read]
    for n in stage.cell.saved_sequences if save else operands:
        if (name := stage.sequences[n]) not in frame.values and n >= len(stage.inputs):
            two_steps = not save and not launch.spec.config.keeps_every_operand
            frame.values[name] = frame.zero_padding(name, frame.new(name, two_steps))


def _run_backward(
    frame: Frame, plan: Plan, launch: Launch, members: Sequence[Recurrence], wanted: Collection[Name], in_place: bool
) -> list[Gradients]:
    builder, d, fed = frame.builder, frame.gradients, _fed(frame.chain, launch, members)
    d |= {each.x: frame.new(each.x) for each in fed}
    if fed:  # all layers of a wavefront must have the same tensors
        for names in [members[-1].outputs, *zip(*(stage.last_states for stage in members), strict=True)]:
            if names is members[-1].outputs or not d.keys().isdisjoint(names):
                d |= {
                    name: builder.call(Tensor.zero_, frame.new(name)) for name in dict.fromkeys(names) if name not in d
                }
    for names in zip(*(stage.first_states for stage in members), strict=True):
        if any(name in wanted for name in names):
            d |= {name: frame.new(name) for name in dict.fromkeys(names) if name not in d}
    args = [_direction_args(frame, stage, d, stage.last_states, stage.first_states) for stage in members]
    gradients = [_new_gradients(frame, stage, in_place) for stage in members]
    upper = gradients[len(members) - len(fed) :]
    feeds = [
        (own.sequences[0], builder.call(aligned, frame.values[each.weight]), each.K)
        for own, each in zip(upper, fed, strict=True)
    ]
    order = -1 if fed else 1  # a wavefront starts at the top layer
    plan.engine.build_backward(builder, launch, frame.B, args[::order], gradients[::order], feeds[::order])
    return gradients


def _new_gradients(frame: Frame, stage: Recurrence, in_place: bool) -> Gradients:
    sequences: list[Ref | None] = [None] * len(stage.sequences)
    for n in stage.cell.gradient_sequences:
        name = stage.sequences[n]
        sequences[n] = (in_place and frame.values.get(name)) or frame.zero_padding(name, frame.new(name))
    width = stage.cell.sums_width
    return Gradients(sequences, frame.builder.empty((frame.B, width), torch.float32) if width else None)


def _add_weight_gradients(
    frame: Frame, plan: Plan, stage: Recurrence, gradients: Gradients, used: Collection[Name], wanted: set[Name]
) -> None:
    """A projection's weight that gets its gradient along with a matrix is no longer `wanted` afterwards."""
    d_params = [frame.new(name) if name in wanted else None for name in stage.params]
    param_gradients(frame.builder, plan.problem, gradients.sums, d_params, frame.B)
    for name, gradient in zip(stage.params, d_params, strict=True):
        frame.add_gradient(name, gradient)
    for name, product in zip(stage.matrices, stage.cell.products, strict=True):
        if name in wanted:
            window = liveness.live_steps(stage, used, "matmul", product.index)
            sequence, start, stop = product.gradient
            d_gates, operand = gradients.sequences[sequence], frame.values[stage.sequences[product.sequence]]
            if stage.idles:
                own = frame.builder.call(Tensor.narrow, d_gates, 2, start, stop - start)
                operand = frame.builder.call(without_idle_rows, own, operand)
            d_gates, operand, rows = frame.within(window, stage.reverse, d_gates, operand)
            partner = partner_of(frame.chain, stage, product, used)
            partner = partner if partner and partner.weight in wanted else None
            frame.add_gradient(name, matrix_gradient(frame, stage, product, d_gates, operand, rows, partner))
            if partner and partner.weight in frame.gradients:
                wanted.remove(partner.weight)


def _direction_args(
    frame: Frame, stage: Recurrence, tensors: dict[Name, Any], entering: Sequence[Name], leaving: Sequence[Name]
) -> DirectionArgs:
    """`tensors` has the outputs and the states, or in the backward pass their gradients."""
    cell, specs, values = stage.cell, frame.chain.specs, frame.values_of

    def own_columns(name: Name, width: int) -> Ref | Part | None:
        whole, start = tensors.get(name), stage.reverse * width
        if whole is None or cell.signature.directions == 1:
            return whole
        return Part(whole, 2, start, width, start * specs[name].dtype.itemsize)

    def own_row(name: Name, width: int) -> Ref | Part | None:
        whole, offset = tensors.get(name), stage.index * frame.B * width * specs[name].dtype.itemsize
        return Part(whole, 0, stage.index, 1, offset) if whole is not None and stage.stacked else whole

    outputs = [own_columns(name, slot.width) for name, slot in zip(stage.outputs, cell.outputs.items, strict=True)]
    states_in, states_out = (
        [own_row(name, slot.width) for name, slot in zip(names, cell.states.items, strict=True)]
        for names in (entering, leaving)
    )
    masks, weights = RowMasks(*values([stage.lengths, stage.resets])), (values(stage.params), values(stage.matrices))
    return DirectionArgs(int(stage.reverse), values(stage.sequences), outputs, *weights, masks, states_in, states_out)
