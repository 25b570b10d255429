"""Copies values of the graph, with other operands."""

from __future__ import annotations

from collections.abc import Callable

import torch

from .. import trees
from . import graph
from .graph import Backward, Kind, Value


def with_operands(value: Value, replace: Callable[[Value], Value]) -> Value:
    """The same operator on the replaced operands. It is the value itself if none of them changes."""
    new = {operand: replace(operand) for operand in value.operands}
    if all(replaced is operand for operand, replaced in new.items()):
        return value
    args, kwargs = trees.map_leaves(lambda x: new[x] if isinstance(x, Value) else x, (value.args, value.kwargs))
    kind = max(operand.kind for operand in new.values())
    copy = Value(value.op, args, value.shape, value.dtype, value.device, kind, value.differentiable, kwargs)
    copy.line = value.line
    if value.backward is not None:
        old, gradients = value.backward
        cotangent = new[old] = Value(old.op, (), old.shape, old.dtype, old.device, kind, old.differentiable)
        for step in graph.ancestors(gradients, list(new)):
            new[step] = with_operands(step, new.__getitem__)
        copy.backward = Backward(cotangent, tuple(new[gradient] for gradient in gradients))
    return copy


class CommonValues:
    """Finds common subexpressions, such as a transform of a parameter that each stage of a solver writes again."""

    def __init__(self) -> None:
        self._first: dict[Value, Value] = {}
        self._by_form: dict[str, Value] = {}

    def first_like(self, value: Value) -> Value:
        """The first value that it has seen which is computed in the same way."""
        for own in graph.ancestors([value], self._first):
            if own.op in ("argument", "draw", "custom"):
                self._first[own] = own
                continue
            given = trees.map_leaves(
                lambda x: f"#{id(self._first[x])}" if isinstance(x, Value) else x, (own.args, own.kwargs)
            )
            form = repr((own.op, given, own.shape, own.dtype, own.device, own.differentiable))
            self._first[own] = self._by_form.setdefault(form, own)
        return self._first[value]


def on_device(value: Value, device: torch.device) -> Value:
    """Torch lets a tensor without axes be on the CPU. Adding it to zeros moves it without waiting for the GPU."""
    if value.kind != Kind.FIXED or value.device == device:
        return graph.cast(value, value.dtype, device)
    scalar = value
    while scalar.op in graph.VIEWS:
        scalar = scalar.args[0]
    if scalar.numel != 1:  # such as a tensor of indices
        return graph.cast(value, value.dtype, device)
    zeros = graph.derive("full", (0,), value.shape, value.dtype, device)
    return graph.derive(torch.ops.aten.add.Tensor, (zeros, graph.reshape(scalar, ())), value.shape)


def split_product(value: Value, is_early: Callable[[Value], bool]) -> Value:
    """Turns the product of cat([early, late]) and a weight into a sum of two, of which the first can leave the loop.

    That applies to a linear map, and to a convolution unless the first term would be larger than its operand, and so
    stay in the loop. Any other value is returned as it is.
    """
    if value.name in ("mm", "addmm") and not value.kwargs:
        *bias, operand, weight = value.args
        weight_axis = 0
    elif value.name == "convolution" and not value.args[6] and value.args[8] == 1:  # neither transposed nor in groups
        operand, weight, *bias = value.args[:3]
        weight_axis = 1
    else:
        return value
    joined = operand.args[0] if operand.op == "cast" else operand
    if joined.op != "cat" or joined.args[1] != 1 or weight.kind != Kind.FIXED:
        return value
    parts = joined.args[0]
    if len({is_early(part) for part in parts}) == 1 or any(x and x.kind == Kind.RECURRENT for x in bias):
        return value
    if value.name == "convolution" and sum(part.numel for part in parts if is_early(part)) < value.numel:
        return value
    starts = [sum(part.shape[1] for part in parts[:n]) for n in range(len(parts))]

    def factors(early: bool) -> tuple[Value, Value]:
        own = [(part, start) for part, start in zip(parts, starts, strict=True) if is_early(part) == early]
        slices = [graph.narrow(weight, weight_axis, start, part.shape[1]) for part, start in own]
        left = graph.cast(graph.cat([part for part, _ in own], 1), operand.dtype, operand.device)
        return left, graph.cat(slices, weight_axis)

    token = graph.current_line.set(value.line)
    if value.name == "convolution":
        early = graph.derive(value.op, (*factors(True), *value.args[2:]), value.shape)
        late = graph.derive(value.op, (*factors(False), None, *value.args[3:]), value.shape)
    else:
        early = graph.derive(value.op, (*bias, *factors(True)), value.shape)
        late = graph.derive(torch.ops.aten.mm.default, factors(False), value.shape)
    total = graph.derive(torch.ops.aten.add.Tensor, (early, late), value.shape)
    graph.current_line.reset(token)
    return total
