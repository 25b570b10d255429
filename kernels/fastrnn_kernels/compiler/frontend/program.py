"""A captured step as a program for a whole sequence: the loop over an `ir.Step`, between two runs of torch calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from . import padding
from .aten import graph
from .aten.graph import Graph, Kind, Value
from .aten.readouts import values_to_store
from .aten.schedule import Schedule
from .lowering import draft, pointwise
from .lowering.biases import fold_biases
from .lowering.gather import join_parts, take_part
from .lowering.lower import lower
from .lowering.packing import pack
from .refusal import Refusal


class Program:
    """It holds no tensor, and serves any T. Only a `ragged` one takes lengths. Making one may raise a `Refusal`."""

    def __init__(self, step: Graph, ragged: bool) -> None:
        _check_states(step)
        self.B, self.device = step.states[0].shape[0], step.states[0].device
        self.autocast = torch.is_autocast_enabled(self.device.type)
        precisions = {value.dtype for value in step.states}
        if self.autocast:
            precisions |= {torch.get_autocast_dtype(self.device.type), torch.float32}

        stored = values_to_store(step, pointwise.has_rule, ragged)
        lowered = lower(step, stored, precisions)
        lowered = lowered._replace(nodes=fold_biases(lowered.nodes))
        products = [node.attr.dtype for node in draft.all_nodes(lowered.nodes) if node.op == "product"]
        self.dtype = _product_dtype(step, stored, products)
        packed = pack(lowered, self.device, self.dtype)
        self.step = packed.step

        # Before the loop, torch computes the kernels' tensors from the call's arguments.
        first_states = [graph.argument(state, Kind.FIXED) for state in step.states]
        self._first_dtypes = [state.dtype for state in step.states]
        first_parts = [
            take_part(state, units)
            for state, parts in zip(first_states, lowered.state_parts, strict=True)
            for units in parts
        ]
        self._arguments = [*step.inputs, *first_states, *step.captured]
        self._without_gradient = _without_gradient(step, self._arguments, ragged)
        self._loop_arguments = packed.inputs, packed.params, packed.weights, first_parts
        self._before = Schedule([value for group in self._loop_arguments for value in group], self._arguments)

        # After it, torch joins the parts that the kernels return, and computes the read-outs.
        self._output_parts, outputs = _loop_results(stored, lowered.output_parts, Kind.RECURRENT)
        self._state_parts, last_states = _loop_results(step.states, lowered.state_parts, Kind.FIXED)
        self._output_dtypes = [part.dtype for part in self._output_parts]
        self._state_dtypes = [part.dtype for part in self._state_parts]
        self._join = Schedule([*outputs, *last_states], [*self._output_parts, *self._state_parts])
        self._stored = stored
        self._after = Schedule(step.outputs, [*self._arguments, *self._before.calls, *stored])

        # The kernels give zeros past a length. Any output that is more than a copy of theirs has to be masked again.
        needed = graph.ancestors(step.outputs, stored)
        self._has_readouts = any(x.kind != Kind.RECURRENT or x.op not in (*graph.VIEWS, "cast", "cat") for x in needed)
        self._shared = _shared_outputs(step.outputs, self._arguments + list(self._before.calls))

    def run(
        self,
        run_steps: Callable[..., tuple[Sequence[Tensor], Sequence[Tensor]]],
        captured: Sequence[Any],
        sequences: Sequence[Tensor],
        states: Sequence[Tensor],
        lengths: Tensor | None,
        resets: Tensor | None,
        reverse: bool,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs and the last states. `run_steps` is the back end's function, or the interpreter's."""
        T = sequences[0].shape[0]
        captured = [x for x in captured if isinstance(x, Tensor)]
        # A state may change its dtype in the first step, as under autocast.
        states = [state.to(dtype) for state, dtype in zip(states, self._first_dtypes, strict=True)]
        tensors = dict(zip(self._arguments, (*sequences, *states, *captured), strict=True))
        tensors |= {value: tensors[value].detach() for value in self._without_gradient}
        # The graph already holds autocast's casts.
        with torch.autocast(self.device.type, enabled=False) if self.autocast else nullcontext():
            self._before.run(tensors, T)
            output_parts, state_parts = run_steps(
                self.step,
                *[[tensors[value] for value in group] for group in self._loop_arguments],
                T=T,
                dtype=self.dtype,
                lengths=lengths,
                resets=resets,
                reverse=reverse,
                output_dtypes=self._output_dtypes,
                state_dtypes=self._state_dtypes,
            )
            tensors.update(zip((*self._output_parts, *self._state_parts), (*output_parts, *state_parts), strict=True))
            joined = self._join.run(tensors, T)
            stored, last_states = joined[: len(self._stored)], joined[len(self._stored) :]
            active = padding.active_steps(lengths, T) if lengths is not None and self._has_readouts else None
            tensors.update(zip(self._stored, stored if active is None else padding.fill(stored, active), strict=True))
            outputs = self._after.run(tensors, T)
        for position, value in enumerate(self._after.results):
            if value.kind == Kind.FIXED:
                outputs[position] = outputs[position].expand(T, *value.shape)
            if not value.differentiable and outputs[position].requires_grad:
                outputs[position] = outputs[position].detach()
        # As the loop's stacked outputs are, each is contiguous and shares no memory with an argument or another output.
        if active is not None:
            return [padding.zero(y, active).contiguous() for y in outputs], last_states
        return [
            y.clone(memory_format=torch.contiguous_format) if is_shared else y.contiguous()
            for y, is_shared in zip(outputs, self._shared, strict=True)
        ], last_states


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


def _without_gradient(step: Graph, arguments: Sequence[Value], ragged: bool) -> list[Value]:
    """The arguments whose gradient is None in the loop. The kernels would give zeros, on which an optimiser acts."""
    kept_states = step.states if ragged else []
    reached = graph.reached_by_gradients([*step.outputs, *step.new_states, *kept_states])
    pairs = zip([*step.inputs, *step.states, *step.captured], arguments, strict=True)
    return [argument for value, argument in pairs if value.differentiable and value not in reached]


def _shared_outputs(outputs: Sequence[Value], earlier: Sequence[Value]) -> list[bool]:
    """For each output, whether it is a view of a tensor from before the loop, or of what an earlier output views."""
    taken, shared = set(earlier), []
    for value in outputs:
        while value.op in (*graph.VIEWS, "detach"):
            value = value.args[0]
        shared.append(value in taken)
        taken.add(value)
    return shared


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
