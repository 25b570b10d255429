"""Turns a complex state into its real and imaginary parts, since the kernels carry only real numbers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from ..aliasing import viewed
from . import graph
from .graph import Graph, Kind, Value
from .rewriting import with_operands

aten = torch.ops.aten


def split_complex_states(step: Graph) -> Graph | None:
    """The same step, with two states in the place of each complex one.

    It is None unless there are such states, all in single precision, and the step only adds and multiplies them.
    """
    pairs = zip(step.states, step.new_states, strict=True)
    kinds = {(state.dtype, new.dtype, state.shape == new.shape) for state, new in pairs if state.dtype.is_complex}
    if kinds != {(torch.complex64, torch.complex64, True)}:
        return None
    parts: dict[Value, list[Value]] = {}
    copies: dict[Value, Value] = {}

    def set_parts(value: Value, own: list[Value]) -> None:
        parts[value], copies[value] = own, graph.derive(aten.complex.default, tuple(own), value.shape, value.dtype)

    def parts_of(given: Any) -> list[Any]:
        if not isinstance(given, Value):
            return [given.real, given.imag]
        if given not in parts:
            parts[given] = _take_apart(copies.get(given, given))
        return parts[given]

    for state in step.states:
        if state.dtype.is_complex:
            like = replace(state, dtype=torch.float32)
            set_parts(state, [graph.argument(like, state.kind, state.differentiable) for _ in range(2)])
    states = [part for state in step.states for part in parts.get(state, [state])]

    in_loop = set(graph.ancestors(step.new_states))
    for value in graph.ancestors([*step.outputs, *step.new_states], step.states):
        copies[value] = with_operands(value, lambda operand: copies.get(operand, operand))
        is_plain = value.name in ("add", "sub", "mul") and len(value.args) == 2 and not value.kwargs
        if is_plain and value.kind == Kind.RECURRENT and value.dtype == torch.complex64 and value in in_loop:
            set_parts(value, _arithmetic(value, *map(parts_of, value.args)))
        elif value.op == "narrow" and value.args[0].name == "view_as_real" and value.args[1] == len(value.shape) - 1:
            whole = value.args[0].args[0]  # of which this is `.real` or `.imag`
            if whole.kind == Kind.RECURRENT and whole.dtype == torch.complex64 and whole in parts:
                copies[value] = graph.reshape(parts[whole][value.args[2]], value.shape)

    new_states = [
        x for new in step.new_states for x in (parts_of(new) if new.dtype.is_complex else [copies.get(new, new)])
    ]
    if any(value.dtype.is_complex and value.kind == Kind.RECURRENT for value in graph.ancestors(new_states)):
        return None
    return step._replace(states=states, outputs=[copies.get(y, y) for y in step.outputs], new_states=new_states)


def _arithmetic(value: Value, left: list[Any], right: list[Any]) -> list[Value]:
    def apply(name: str, *args: Any) -> Value:
        result = graph.derive(getattr(aten, name).Tensor, args, value.shape, torch.float32, value.device)
        result.line = value.line
        return result

    (a, b), (c, d) = left, right
    if value.name != "mul":
        return [apply(value.name, a, c), apply(value.name, b, d)]
    return [apply("sub", apply("mul", a, c), apply("mul", b, d)), apply("add", apply("mul", a, d), apply("mul", b, c))]


def _take_apart(value: Value) -> list[Value]:
    """A real value is made complex first, as in torch. So it has a gradient whichever part the loss reads.

    Two parts of one real tensor have that anyway, and so are taken as they are.
    """
    if value.name == "complex" and len({viewed(part) for part in value.args}) == 1:
        return [graph.expand(part, value.shape) for part in value.args]
    resolved = graph.derive(aten.resolve_conj.default, (graph.cast(value, torch.complex64),), value.shape)
    both = graph.derive(aten.view_as_real.default, (resolved,), (*value.shape, 2), torch.float32)
    return [graph.reshape(graph.narrow(both, len(value.shape), n, 1), value.shape) for n in range(2)]
