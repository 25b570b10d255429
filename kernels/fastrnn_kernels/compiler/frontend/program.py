"""A captured step as a `Program`: one recurrence, with the maps and projections that come before and after it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ... import _compat
from ..backend import Cell, Signature, compile_cell, unsupported
from ..program import Map, Name, Packed, Program, Projection, Recurrence, Tensors
from . import aliasing, padding
from .aten import graph
from .aten.graph import Graph, Kind, Value
from .aten.linear import as_linear
from .aten.readouts import values_to_store
from .aten.schedule import for_all_steps
from .lowering import draft, pointwise
from .lowering.gather import join_parts, take_part
from .lowering.lower import lower
from .lowering.packing import Matrix, pack
from .refusal import Refusal


class LoweredStep:
    """A step, cut into what the kernels compute and what torch does. Making one may raise a `Refusal`."""

    def __init__(self, step: Graph, ragged: bool) -> None:
        _check_states(step)
        self.graph, self.ragged, self.device = step, ragged, step.states[0].device
        precisions = {value.dtype for value in step.states}
        if torch.is_autocast_enabled(self.device.type):
            precisions |= {torch.get_autocast_dtype(self.device.type), torch.float32}
        self.stored = values_to_store(step, pointwise.has_rule, ragged)
        self.lowered = lower(step, self.stored, precisions)
        products = [node.attr.dtype for node in draft.all_nodes(self.lowered.nodes) if node.op == "product"]
        self.dtype = _product_dtype(step, self.stored, products)
        self.packed = pack(self.lowered, self.device, self.dtype)
        if cause := unsupported(self.packed.step):
            raise Refusal(cause)

    def program(self, trained_inputs: Sequence[bool], is_trained: bool, reverse: bool) -> Program:
        """It takes the sequences, the first states, the captured tensors, the lengths and the resets.

        It returns the outputs, and then the last states. `is_trained` says whether any argument needs a gradient.
        """
        return _ProgramBuilder(self, trained_inputs, is_trained).build(reverse)


class _ProgramBuilder:
    def __init__(self, step: LoweredStep, trained_inputs: Sequence[bool], is_trained: bool) -> None:
        self.step, self.graph, self.is_trained = step, step.graph, is_trained
        self.first_states = [graph.argument(state, Kind.FIXED, state.differentiable) for state in self.graph.states]
        self.arguments = [*self.graph.inputs, *self.first_states, *self.graph.captured]
        self.frozen = {x for x, is_needed in zip(self.graph.inputs, trained_inputs, strict=True) if not is_needed}
        self.stages: list[Any] = []
        self.known: set[Value] = set(self.arguments)
        self.computed: list[Value] = []  # by maps, and by projections that do not feed the recurrence
        self.read: list[Value] = []  # by the recurrence and its projections
        self.unread: set[Name] = set()
        self.saved_by_loop = aliasing.saved_by_loop(
            self.graph, self.trained([*self.graph.outputs, *self.graph.new_states])
        )

    def build(self, reverse: bool) -> Program:
        step = self.step
        output_parts, outputs = _loop_results(step.stored, step.lowered.output_parts, Kind.RECURRENT)
        state_parts, last_states = _loop_results(self.graph.states, step.lowered.state_parts, Kind.FIXED)
        self.add_recurrence(output_parts, state_parts, reverse)
        self.compute([*outputs, *last_states])
        results = self.add_outputs(outputs) + [self.add_last_state(state) for state in last_states]
        sharing = aliasing.sharing_gradients(self.computed, self.graph.outputs)
        own = [
            Map(value, lambda tensors, T, value=value: aliasing.with_own_gradient(tensors[value]))  # type: ignore[misc]
            for value in self.arguments
            if value in sharing and value.differentiable
        ]
        arguments = [*self.arguments, "lengths", "resets"]
        return Program(arguments, own + self.stages, results, self.unread, follows_cudnn=False)

    def trained(self, values: Iterable[Value]) -> set[Value]:
        """Those of the values and their ancestors that need a gradient in this call."""
        found: set[Value] = set()
        for value in graph.ancestors(values) if self.is_trained else ():
            is_reached = value not in self.frozen if value.op == "argument" else not found.isdisjoint(value.operands)
            if value.differentiable and is_reached:
                found.add(value)
        return found

    def compute(self, results: Iterable[Value]) -> None:
        """Adds the stages that give these values."""
        for value in graph.ancestors(results, self.known):
            if value in self.known:
                continue
            if value.op == "linear":
                x, (weight,), bias = value.args
                self.unread.add(bias)
                self.stages.append(Projection(value, x, weight, value.shape[1], x.shape[1], value.dtype, bias))
            elif same := as_linear(value):
                self.compute([same])
                self.stages.append(Map(value, lambda tensors, T, same=same: tensors[same]))  # type: ignore[misc]
            else:
                self.stages.append(Map(value, for_all_steps(value)))
            self.known.add(value)
            self.computed.append(value)

    def operand(self, value: Value, is_read: bool) -> Name:
        """A tensor for the recurrence or its projections. `is_read` says whether their backward pass reads it.

        Before that pass, the caller may overwrite any argument that the loop would not have saved.
        """
        self.compute([value])
        self.read.append(value)
        source = aliasing.viewed(value)
        if not self.is_trained or source not in self.arguments or source in self.saved_by_loop:
            return value
        name = "copy" if is_read else "unread", value
        if is_read:
            self.stages.append(
                Map(name, lambda tensors, T: tensors[value].clone(memory_format=torch.contiguous_format))
            )
        else:
            self.stages.append(Map(name, lambda tensors, T: tensors[value]))
            self.unread.add(name)
        return name

    def matrix(self, matrix: Matrix, dtype: torch.dtype, is_read: bool) -> Name:
        if len(matrix.pieces) == 1 and matrix.pieces[0].dtype == dtype:
            return self.operand(matrix.pieces[0], is_read)
        return Packed(tuple(self.operand(piece, is_read=False) for piece in matrix.pieces), matrix.gates, dtype)

    def add_recurrence(self, outputs: Sequence[Value], last_states: Sequence[Value], reverse: bool) -> None:
        packed, parts = self.step.packed, zip(self.first_states, self.step.lowered.state_parts, strict=True)
        first_states = [take_part(state, units) for state, own in parts for units in own]
        trained = self.trained([*packed.inputs, *packed.params])
        cell = self.compile(trained, first_states, outputs, last_states)
        inputs, projections = list[Name](), []
        for index, value in enumerate(packed.inputs):
            if matrix := packed.projected.get(index):
                x = value.args[0]
                operand = self.operand(x, is_read=not trained.isdisjoint(matrix.pieces))
                weight = self.matrix(matrix, value.dtype, is_read=x in trained)
                projections.append(Projection(value, operand, weight, value.shape[1], x.shape[1], value.dtype))
            inputs.append(value if matrix else self.operand(value, is_read=index in cell.saved_sequences))
        recurrence = Recurrence(
            step=packed.step,
            cell=cell,
            inputs=tuple(inputs),
            params=tuple(self.operand(x, is_read=index in cell.read_params) for index, x in enumerate(packed.params)),
            matrices=tuple(self.matrix(matrix, self.step.dtype, is_read=True) for matrix in packed.weights),
            first_states=tuple(self.operand(state, is_read=False) for state in first_states),
            lengths="lengths" if self.step.ragged else None,
            resets="resets",
            reverse=reverse,
            outputs=tuple(outputs),
            last_states=tuple(last_states),
        )
        self.stages += [*projections, recurrence]
        self.known.update(outputs, last_states)

    def compile(
        self, trained: set[Value], first_states: Sequence[Value], outputs: Sequence[Value], last_states: Sequence[Value]
    ) -> Cell:
        packed = self.step.packed
        groups = packed.inputs, packed.params, first_states, last_states, outputs
        inputs, params, firsts, lasts, results = (tuple(value.dtype for value in group) for group in groups)
        needs = [tuple(value in trained for value in group) for group in (packed.inputs, packed.params)]
        signature = Signature(self.step.dtype, inputs, params, firsts, lasts, results, needs[0], needs[1])
        return compile_cell(packed.step, signature._replace(projected=tuple(packed.projected)))

    def add_outputs(self, joined: Sequence[Value]) -> list[Name]:
        """`joined` has the stored values as the kernels give them. The read-outs follow from those."""
        stored, outputs = self.step.stored, self.graph.outputs
        # The kernels give zeros past a length. Any output that is more than a copy of theirs has to be masked again.
        needed = graph.ancestors(outputs, stored)
        has_readouts = any(x.kind != Kind.RECURRENT or x.op not in (*graph.VIEWS, "cast", "cat") for x in needed)
        masks = self.step.ragged and has_readouts
        if masks:
            self.stages.append(Map("active", lambda tensors, T: padding.active_steps(tensors["lengths"], T)))
        for value, given in zip(stored, joined, strict=True):
            self.stages.append(Map(value, lambda tensors, T, given=given: _filled(tensors, given, masks)))  # type: ignore[misc]
        self.known.update(stored)
        self.compute(outputs)
        readers = [value for value in self.computed if value.op not in (*graph.VIEWS, "detach")]
        read = [*self.read, *(operand for value in readers for operand in value.operands)]
        to_copy = aliasing.outputs_to_copy(outputs, stored, read)
        return [self.add_output(value, masks, copies) for value, copies in zip(outputs, to_copy, strict=True)]

    def add_output(self, value: Value, masks: bool, copies: bool) -> Name:
        def finish(tensors: Tensors, T: int) -> Tensor:
            y = tensors[value].expand(T, *value.shape) if value.kind == Kind.FIXED else tensors[value]
            if masks:
                return padding.zero(y, tensors["active"]).contiguous()
            return _own(y, copies or value.kind == Kind.FIXED)

        self.stages.append(Map(("result", len(self.stages)), finish))
        return self.stages[-1].result

    def add_last_state(self, value: Value) -> Name:
        self.stages.append(Map(("result", len(self.stages)), lambda tensors, T: _own(tensors[value], copies=False)))
        return self.stages[-1].result


def _filled(tensors: Tensors, stored: Value, masks: bool) -> Tensor:
    return padding.fill([tensors[stored]], tensors["active"])[0] if masks else tensors[stored]


def _own(tensor: Tensor, copies: bool) -> Tensor:
    """As the loop's results are, it is contiguous and no view."""
    if copies:
        return tensor.clone(memory_format=torch.contiguous_format)
    return _compat.autograd.not_a_view(tensor.contiguous())


def _check_states(step: Graph) -> None:
    for state, new in zip(step.states, step.new_states, strict=True):
        if state.dtype not in pointwise.FLOATS:
            raise Refusal(f"a state is of {state.dtype}, and the kernels carry only floating-point numbers", new.line)
        if (new.shape, new.dtype, new.device) != (state.shape, state.dtype, state.device):
            before, after = (f"{list(x.shape)} of {x.dtype} on {x.device}" for x in (state, new))
            raise Refusal(f"a state enters the step as {before}, and leaves it as {after}", new.line)


def _product_dtype(step: Graph, stored: Sequence[Value], products: Sequence[torch.dtype]) -> torch.dtype:
    """The widest among the products, or else the states. One float64 value in the loop makes it float64."""
    in_loop = [value for value in graph.ancestors([*step.new_states, *stored]) if value.kind == Kind.RECURRENT]
    if any(value.dtype == torch.float64 for value in (*in_loop, *step.states)):
        return torch.float64
    return reduce(torch.promote_types, products or [state.dtype for state in step.states])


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
