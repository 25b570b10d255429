"""A recurrence for the general engine: its step as ordinary torch calls, with its masks written out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from . import axes
from .aten import graph
from .aten.graph import Kind, Value
from .aten.idling import guarded, guarded_by_element, keeps_rows_apart, needs_guard
from .aten.linear import transposed
from .aten.rewriting import CommonValues, on_device, with_operands
from .aten.schedule import Call, Schedule
from .distribution import Loop, Rows
from .reach import reached_from
from .refusal import Refusal

aten = torch.ops.aten
# The backward pass computes these again, like all pointwise work, which Inductor fuses with their gradients.
RECOMPUTED = (*graph.VIEWS, "cat", "cast", "detach", "custom", "full", "native_layer_norm", "_softmax", "_log_softmax")
_EXACT_IN_KERNELS = (torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.bool)


class Product(NamedTuple):
    """`result` is operand @ matrix.T, perhaps with an addend. The matrix's gradient is a GEMM after the loop."""

    result: Value
    operand: Value
    matrix: Value


class Convolution(NamedTuple):
    """The weight is a parameter that only convolutions read. Its gradient is one convolution after the loop."""

    result: Value
    operand: Value
    weight: Value


class GeneralStep:
    """Its values stand for one step's tensors. `inputs`, `params` and `matrices` map its arguments to the values that
    are computed before the loop. An input that maps to a name is a mask: "resets", or "active" within the lengths.

    `fillers` are the parameters that take the states' places in a padded row, as in the loop. `idling` has the
    loop's values that may be idle where the engine cannot know it, and `self.idling` has their copies.
    """

    def __init__(self, loop: Loop, ragged: bool, has_resets: bool, idling: Collection[Value] = ()) -> None:
        self.inputs: dict[Value, Value | str] = {}
        self.params: dict[Value, Value] = {}
        self.matrices: dict[Value, Value] = {}
        self.products: list[Product] = []
        self.convolutions: list[Convolution] = []
        self.device = loop.states[0].device
        self.states = [graph.argument(state, Kind.FIXED, state.differentiable) for state in loop.states]
        self.fillers = [graph.argument(state, Kind.FIXED) for state in loop.states if ragged]
        self._copies: dict[Value, Value] = {}
        self._common = CommonValues()
        values = graph.ancestors([*loop.stored, *loop.new_states], loop.states)
        recurrent = [x for x in values if x.kind == Kind.RECURRENT]
        sequences = [x for x in values if x.kind == Kind.SEQUENCE and x.device == self.device]
        self._spread = _spread_in_registers(sequences) if isinstance(loop.group, Rows) else _broadcast(sequences)
        self._convolves = any(map(_has_fixed_filters, recurrent))

        entering = self.states
        if has_resets:
            resets = self._mask("resets")
            entering = [_where(resets, graph.full(0, state), state) for state in entering]
        if ragged:
            active = self._mask("active")
            entering = [_where(active, state, filler) for state, filler in zip(entering, self.fillers, strict=True)]
        self._copies |= zip(loop.states, entering, strict=True)
        for value in recurrent:
            self._copies[value] = self._compute(value)
        self.outputs = [self._copy(value) for value in loop.stored]
        self.new_states = [self._copy(value) for value in loop.new_states]
        if ragged:
            self.outputs = [_where(active, y, graph.full(0, y)) for y in self.outputs]
            self.new_states = [_where(active, new, old) for new, old in zip(self.new_states, self.states, strict=True)]
        self.fixed = [*self.params, *self.fillers, *self.matrices]
        self.arguments = [*self.inputs, *self.fixed, *self.states]
        self.results = [*self.outputs, *self.new_states]
        self.schedule = Schedule(self.results, self.arguments)
        self.idling = {self._copies[value]: value for value in idling if value in self._copies}
        self._guard(ragged)

    @property
    def costly(self) -> list[Value]:
        """The values that the backward pass should load, and not compute again.

        Where one of them is only added to something, the sum is among them too. It then takes the place of both terms.
        """
        wholes = {value.args[0] for value in self.schedule.calls if value.op == "getitem"}
        origins = {value: value.args[0] if value.op == "getitem" else value for value in self.schedule.calls}
        cheap = {value for value in origins.values() if value.name in RECOMPUTED or graph.is_pointwise(value)}
        costly = dict.fromkeys(
            value for value, origin in origins.items() if value not in wholes and origin not in cheap
        )
        readers = Counter([*self.results, *(operand for value in origins for operand in value.operands)])
        for value in origins:
            terms = value.operands if value.name in ("add", "sub") else []
            if any(x in costly and readers[x] == 1 and (x.shape, x.dtype) == (value.shape, value.dtype) for x in terms):
                costly[value] = None
        return list(costly)

    def evaluate(
        self, arguments: Mapping[Value, Tensor], saved: Mapping[Value, Tensor], calls: dict[Value, Call] | None = None
    ) -> dict[Value, Any]:
        """Every value's tensor. One that is `saved` is taken from there, but has the gradient of its operator.

        `calls` take the places of some in the schedule.
        """
        tensors: dict[Value, Any] = dict(arguments)
        replaced: list[tuple[Tensor, Tensor]] = []

        def loaded(kept: Tensor) -> Tensor:
            """Some operators keep their own result for their gradient, as logsumexp does."""
            return next((given for computed, given in replaced if _is_same(computed, kept)), kept)

        with saved_tensors_hooks(Tensor.detach, loaded) if saved else nullcontext():
            for value, call in (self.schedule.calls | (calls or {})).items():
                tensors[value] = call(tensors, 1)
                if value in saved:
                    replaced.append((tensors[value], saved[value]))
                    tensors[value] = _Loaded.apply(*replaced[-1])
        return tensors

    def reached(self, results: Collection[Value]) -> set[Value]:
        return reached_from(results, {})

    def _guard(self, ragged: bool) -> None:
        """The gradient of a product's weight is taken after the loop, and is guarded there."""
        calls, products = self.schedule.calls, {each[0] for each in (*self.products, *self.convolutions)}
        for copy, value in self.idling.items():
            if copy not in calls or copy in products or not needs_guard(value):
                continue
            if graph.is_pointwise(value):
                calls[copy] = guarded_by_element(copy, calls[copy])
            else:
                varying = [self._copies[operand] for operand in value.operands if operand.kind != Kind.FIXED]
                calls[copy] = guarded(copy, calls[copy], int(ragged and keeps_rows_apart(value)), varying)

    def _compute(self, value: Value) -> Value:
        if value.device != self.device:
            raise Refusal(f"{value.name} moves a value that depends on the state to {value.device}", value.line)
        if _has_fixed_filters(value):
            return self._convolution(value)
        if value.name not in ("mm", "addmm") or value.kwargs or value.args[-1].kind != Kind.FIXED:
            return with_operands(value, self._copy)
        *addend, operand, weight = value.args
        if not (operand.numel and weight.numel and weight.dtype.is_floating_point):
            return with_operands(value, self._copy)
        source = self._common.first_like(transposed(weight))
        matrix = next((known for known, given in self.matrices.items() if given is source), None)
        matrix = matrix or self._argument(source, self.matrices)
        args = *map(self._copy, addend), self._copy(operand), transposed(matrix)
        self.products.append(Product(graph.derive(value.op, args, value.shape), args[-2], matrix))
        return self.products[-1].result

    def _convolution(self, value: Value) -> Value:
        operand, source, bias, *settings = value.args
        known = (each.weight for each in self.convolutions if self.params[each.weight] is source)
        weight = next(known, None) or self._argument(source, self.params)
        args = self._copy(operand), weight, bias and self._copy(bias), *settings
        self.convolutions.append(Convolution(graph.derive(value.op, args, value.shape), args[0], weight))
        return self.convolutions[-1].result

    def _copy(self, value: Value) -> Value:
        """A view is taken inside the step, where it is free. So is a sequence that is spread from smaller ones.

        A step that convolves its state also takes in a convolution that widens a sequence, as to a ConvLSTM's gates.
        """
        value = self._common.first_like(value) if value.kind == Kind.FIXED else value
        if value not in self._copies:
            if value.op in (*graph.VIEWS, "full") or value in self._spread:
                self._copies[value] = with_operands(value, self._copy)
            elif self._convolves and _widens(value) and value.device == self.device:
                self._copies[value] = self._convolution(value)
            else:
                self._copies[value] = self._argument(value, self.params if value.kind == Kind.FIXED else self.inputs)
        return self._copies[value]

    def _argument(self, value: Value, table: Any) -> Value:
        source = on_device(value, self.device)
        argument = graph.argument(source, Kind.FIXED, value.differentiable)
        table[argument] = source
        return argument

    def _mask(self, name: str) -> Value:
        mask = Value("argument", (), self.states[0].shape[:1], torch.bool, self.device, Kind.FIXED)
        self.inputs[mask] = name
        return mask


def _broadcast(sequences: Sequence[Value]) -> set[Value]:
    return {x for x in sequences if graph.is_pointwise(x) and all(operand.numel < x.numel for operand in x.operands)}


def _spread_in_registers(sequences: Sequence[Value]) -> set[Value]:
    """The rows engine also takes in outer products, and pointwise work on what it has spread, such as exp(dt * A)."""
    found: set[Value] = set()
    for value in sequences:
        is_outer_product = value.name in ("mm", "bmm") and value.args[0].shape[-1] == 1
        is_free = value.op in graph.VIEWS or (value.op == "cast" and value.dtype == torch.float32)
        is_cheap = (is_free or is_outer_product or graph.is_pointwise(value)) and axes.has_rule(value)
        are_small = all(x.kind == Kind.FIXED or x.numel < value.numel or x in found for x in value.operands)
        if is_cheap and are_small and all(x.dtype in _EXACT_IN_KERNELS for x in value.operands):
            found.add(value)
    return found


def _where(mask: Value, chosen: Value, otherwise: Value) -> Value:
    if chosen.shape[:1] != mask.shape:
        raise Refusal("with lengths or resets, each state and output must start with the batch", chosen.line)
    aligned = graph.reshape(mask, (*mask.shape, *[1] * (len(chosen.shape) - 1)))
    return graph.derive(aten.where.self, (aligned, chosen, otherwise), chosen.shape, chosen.dtype)


def _has_fixed_filters(value: Value) -> bool:
    return value.name == "convolution" and value.args[1].kind == Kind.FIXED and value.dtype.is_floating_point


def _widens(value: Value) -> bool:
    return value.kind == Kind.SEQUENCE and _has_fixed_filters(value) and value.args[0].numel < value.numel


def _is_same(a: Tensor, b: Tensor) -> bool:
    places = [(x.shape, x.stride(), x.storage_offset(), x.dtype) for x in (a, b)]
    return a.untyped_storage() is b.untyped_storage() and places[0] == places[1]


class _Loaded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, computed: Tensor, saved: Tensor) -> Tensor:
        return saved.view_as(saved)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Sequence[Tensor | None]:
        return gradient, None
