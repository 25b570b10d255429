"""A scan's front end ends here: a step that has been cut into recurrences becomes a `Program`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _compat
from ..backend import Signature, compile_cell
from ..program import GeneralRecurrence, Name, Packed, Program, Projection, Recurrence, Tensors
from . import aliasing, padding
from .aten import graph
from .aten.graph import Kind, Value
from .cutting import CutStep, GeneralLoop, KernelLoop
from .distribution import PRODUCTS
from .general import GeneralStep
from .lowering.gather import join_parts, take_part
from .lowering.packing import Matrix
from .stages import Stages


class CallKind(NamedTuple):
    """What a program depends on, besides the step."""

    trained_inputs: tuple[bool, ...]
    is_trained: bool  # any argument needs a gradient
    has_resets: bool
    reverse: bool


# Makes the engine of a general step, given the arguments that need gradients and whether it runs in reverse.
MakeEngine = Callable[[GeneralLoop, GeneralStep, Collection[Value], bool], Any]


def scan_program(step: CutStep, call: CallKind, make_engine: MakeEngine) -> Program:
    """It takes the sequences, the first states, the captured tensors, the lengths and the resets.

    It returns the outputs, and then the last states.
    """
    return _Builder(step, call, make_engine).build()


class _Builder:
    def __init__(self, step: CutStep, call: CallKind, make_engine: MakeEngine) -> None:
        self.step, self.call, self.make_engine = step, call, make_engine
        self.first_states = [graph.argument(state, Kind.FIXED, state.differentiable) for state in step.graph.states]
        arguments = [*step.graph.inputs, *self.first_states, *step.graph.captured]
        frozen = {x for x, is_trained in zip(step.graph.inputs, call.trained_inputs, strict=True) if not is_trained}
        self.stages = Stages(step, arguments, frozen, call.is_trained)
        self.finished: set[Value] = set()  # what a kernel writes is contiguous, and no view
        self.stand_ins = [stand_in for each in step.loops for stand_in in each.loop.stored.values()]
        # A recurrence gives zeros past a length. A map must not see those, and what it makes has to be masked again.
        needed = graph.ancestors(step.outputs, self.stand_ins)
        only_copies = all(x.kind != Kind.FIXED and x.op in (*graph.VIEWS, "cast", "cat") for x in needed)
        self.masks = step.ragged and not (
            only_copies and len(step.loops) == 1 and isinstance(step.loops[0], KernelLoop)
        )

    def build(self) -> Program:
        stages, reverse, last_states = self.stages, self.call.reverse, dict[int, Value]()
        if self.masks:
            stages.add_map("padding", lambda tensors, T: padding.Padding(tensors["lengths"], T, reverse), [])
        for each in self.step.loops:
            add: Any = self.add_kernel_loop if isinstance(each, KernelLoop) else self.add_general_loop
            sequences, states = add(each, [self.first_states[index] for index in each.loop.indices])
            last_states |= zip(each.loop.indices, states, strict=True)
            for stand_in, sequence in zip(each.loop.stored.values(), sequences, strict=True):
                stages.stand_for(stand_in, sequence, fills=self.masks)
        outputs, states = self.step.outputs, [last_states[index] for index in range(len(last_states))]
        stages.compute([*outputs, *states])

        readers = [value for value in stages.computed if value.op not in (*graph.VIEWS, "detach")]
        read = [*stages.read, *(operand for value in readers for operand in value.operands)]
        pairs = zip(outputs, aliasing.outputs_to_copy(outputs, self.stand_ins, read), strict=True)
        results = [
            self.add_result(value, functools.partial(_output, value, self.masks, copies), self.masks or copies, n)
            for n, (value, copies) in enumerate(pairs)
        ]
        for value in states:
            results.append(self.add_result(value, functools.partial(_last_state, value), False, len(results)))

        sharing = aliasing.sharing_gradients(stages.computed, outputs)
        own = [aliasing.with_own_gradient(x) for x in stages.arguments if x in sharing and x.differentiable]
        arguments = [*stages.arguments, "lengths", "resets"]
        return Program(arguments, own + stages.in_order(), results, stages.unread, follows_cudnn=False)

    def add_result(self, value: Value, finish: Callable[[Tensors, int], Tensor], is_changed: bool, n: int) -> Name:
        return value if value in self.finished and not is_changed else self.stages.add_map(("result", n), finish)

    def add_kernel_loop(self, own: KernelLoop, first_states: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        """Returns its outputs and its last states."""
        (loop, lowered, packed, dtype), stages = own, self.stages
        pairs = zip(first_states, lowered.state_parts, strict=True)
        first_parts = [take_part(state, units) for state, parts in pairs for units in parts]
        output_parts, outputs = _loop_results(list(loop.stored), lowered.output_parts, Kind.SEQUENCE)
        last_parts, last_states = _loop_results(loop.states, lowered.state_parts, Kind.FIXED)

        trained, groups = stages.trained([*packed.inputs, *packed.params]), (packed.inputs, packed.params)
        dtypes = [tuple(x.dtype for x in group) for group in (*groups, first_parts, last_parts, output_parts)]
        needs = [tuple(x in trained for x in group) for group in groups]
        signature = Signature(dtype, *dtypes, *needs)._replace(projected=tuple(packed.projected))  # type: ignore[arg-type]
        cell = compile_cell(packed.step, signature)

        inputs, projections = list[Name](), []
        idles = any(value.name in PRODUCTS for value in stages.idling_in(loop))
        for index, value in enumerate(packed.inputs):
            if matrix := packed.projected.get(index):
                x = value.args[0]
                operand = stages.projected(x, is_read=not trained.isdisjoint(matrix.pieces))
                # A chain hands a gradient to each of its recurrences, even to one whose output is detached.
                weight = self.matrix(matrix, value.dtype, is_read=x in trained or stages.follows_a_recurrence(operand))
                sizes = value.shape[1], x.shape[1]
                projections.append(Projection(value, operand, weight, *sizes, value.dtype, idles=idles))
            inputs.append(value if matrix else stages.operand(value, is_read=index in cell.saved_sequences))
        recurrence = Recurrence(
            step=packed.step,
            cell=cell,
            inputs=tuple(inputs),
            params=tuple(stages.operand(x, is_read=index in cell.read_params) for index, x in enumerate(packed.params)),
            matrices=tuple(self.matrix(matrix, dtype, is_read=True) for matrix in packed.weights),
            first_states=tuple(stages.operand(state, is_read=False) for state in first_parts),
            lengths="lengths" if self.step.ragged else None,
            resets="resets" if self.call.has_resets else None,
            reverse=self.call.reverse,
            outputs=tuple(output_parts),
            last_states=tuple(last_parts),
            batch=loop.states[0].shape[0],
            idles=idles,
        )
        stages.add_recurrence([*projections, recurrence], [*output_parts, *last_parts])
        self.finished.update(last_parts)
        self.finished.update(x for x, y in zip(loop.stored.values(), outputs, strict=True) if y in output_parts)
        return outputs, last_states

    def matrix(self, matrix: Matrix, dtype: torch.dtype, is_read: bool) -> Name:
        if len(matrix.pieces) == 1 and matrix.pieces[0].dtype == dtype:
            return self.stages.operand(matrix.pieces[0], is_read)
        return Packed(tuple(self.stages.operand(piece, is_read=False) for piece in matrix.pieces), matrix.gates, dtype)

    def add_general_loop(self, own: GeneralLoop, first_states: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        stages = self.stages
        step = GeneralStep(own.loop, self.step.ragged, self.call.has_resets, stages.idling_in(own.loop))
        sources = {**step.inputs, **step.params, **step.matrices, **dict(zip(step.states, first_states, strict=True))}
        trained_sources = stages.trained(source for source in sources.values() if isinstance(source, Value))
        trained = {argument for argument, source in sources.items() if source in trained_sources}
        engine = self.make_engine(own, step, trained, self.call.reverse)

        names = dict[Value, Name]()
        for argument, source in sources.items():
            names[argument] = stages.operand(source, argument in engine.reads) if isinstance(source, Value) else source
        if self.step.ragged:
            stages.add_map("active", lambda tensors, T: tensors["padding"].active, [])
            for filler, state in zip(step.fillers, first_states, strict=True):
                names[filler] = stages.add_map(filler, functools.partial(_filler, state), [])
        outputs = [graph.argument(value, Kind.SEQUENCE, value.differentiable) for value in step.outputs]
        last_states = [graph.argument(value, Kind.FIXED, value.differentiable) for value in step.new_states]
        operands = [names[argument] for argument in step.arguments]
        recurrence = GeneralRecurrence(step, engine, operands, outputs, last_states, own.obstacles or engine.reason)
        stages.add_recurrence([recurrence], [*outputs, *last_states])
        return outputs, last_states


def _filler(state: Value, tensors: Tensors, T: int) -> Tensor:
    return tensors["padding"].first_state(tensors[state], tensors["resets"])


def _output(value: Value, masks: bool, copies: bool, tensors: Tensors, T: int) -> Tensor:
    """As the loop's results are, it is contiguous and no view."""
    y: Tensor = tensors[value].expand(T, *value.shape) if value.kind == Kind.FIXED else tensors[value]
    if masks:
        return padding.zero(y, tensors["padding"].active).contiguous()
    if copies or value.kind == Kind.FIXED:
        return y.clone(memory_format=torch.contiguous_format)
    return _compat.autograd.not_a_view(y.contiguous())


def _last_state(value: Value, tensors: Tensors, T: int) -> Tensor:
    return _compat.autograd.not_a_view(tensors[value].contiguous())


def _loop_results(
    values: Sequence[Value], parts: Sequence[Sequence[tuple[int, ...]]], kind: Kind
) -> tuple[list[Value], list[Value]]:
    """The tensors that the loop returns for these values, one for each part, and the values as made from them."""
    returned, joined = [], []
    for value, units in zip(values, parts, strict=True):
        dtype = value.dtype if value.dtype.is_floating_point else torch.float32
        pieces = [Value("argument", (), (value.shape[0], len(part)), dtype, value.device, kind) for part in units]
        returned += pieces
        joined.append(graph.cast(graph.reshape(join_parts(pieces, units), value.shape), value.dtype))
    return returned, joined
