"""Computes values of the graph in torch, for all steps at once, under torch's autograd.

The tensor of a value that changes from step to step has a leading axis T. Each operator still acts on one step at a
time: the common ones by a rule for that axis, and all others through `torch.vmap`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .. import trees
from . import graph
from .graph import Kind, Value

Tensors = dict[Any, Any]
Call = Callable[[Tensors, int], Any]


class Schedule:
    """The calls that give the results from the known values."""

    def __init__(self, results: Iterable[Value], known: Iterable[Value]) -> None:
        self.results = list(results)
        self.calls = {value: for_all_steps(value) for value in graph.ancestors(self.results, known)}

    def run(self, tensors: Tensors, T: int) -> list[Tensor]:
        """Adds every tensor that it computes to `tensors`."""
        for value, call in self.calls.items():
            tensors[value] = call(tensors, T)
        return [tensors[value] for value in self.results]


def _varies(value: Any) -> bool:
    return isinstance(value, Value) and value.kind != Kind.FIXED


def for_all_steps(value: Value) -> Call:
    """The call that computes the value from its operands' tensors and T."""
    op, args, shape, varies = value.op, value.args, value.shape, _varies(value)
    dtype, device = value.dtype, value.device
    match op:
        case "full":
            return lambda tensors, T: torch.full(shape, args[0], dtype=dtype, device=device)
        case "tensor":
            return lambda tensors, T: torch.tensor(args[0], dtype=dtype, device=device)
        case "draw":
            return lambda tensors, T: getattr(torch.empty(T, *shape, dtype=dtype, device=device), args[0])(*args[1:])
        case "reshape":
            return lambda tensors, T: tensors[args[0]].reshape((T, *shape) if varies else shape)
        case "narrow":
            _, dim, start, step = args
            where = (*[slice(None)] * (dim + varies), slice(start, start + shape[dim] * step, step))
            return lambda tensors, T: tensors[args[0]][where]
        case "permute":
            dims = (0, *(dim + 1 for dim in args[1])) if varies else args[1]
            return lambda tensors, T: tensors[args[0]].permute(dims)
        case "expand":
            return lambda tensors, T: _aligned(args[0], len(shape), tensors).expand((T, *shape) if varies else shape)
        case "cat":
            return lambda tensors, T: _cat(value, tensors, T)
        case "cast":
            return lambda tensors, T: tensors[args[0]].to(device, dtype)
        case "detach":
            return lambda tensors, T: tensors[args[0]].detach()
        case "getitem":
            return lambda tensors, T: tensors[args[0]][args[1]]
        case "custom":
            return _custom(value)
    return _aten_call(value)


def _aten_call(value: Value) -> Call:
    op, args, name, rank = value.op, value.args, value.name, len(value.shape)
    varying = [operand for operand in value.operands if _varies(operand)]

    positions = [position for position, given in enumerate(args) if isinstance(given, Value)]
    is_flat = len(positions) == len(value.operands)

    def apply(lookup: Callable[[Value], Any]) -> Any:
        if is_flat:  # which is several times quicker
            flat = list(args)
            for position in positions:
                flat[position] = lookup(args[position])
            return op(*flat, **value.kwargs)
        given = trees.map_leaves(lambda leaf: lookup(leaf) if isinstance(leaf, Value) else leaf, (args, value.kwargs))
        return op(*given[0], **given[1])

    leading_axes_are_free = {"embedding": args[1:2], "native_layer_norm": args[:1]}
    if not varying or tuple(varying) == leading_axes_are_free.get(name):
        return lambda tensors, T: apply(tensors.__getitem__)
    # A tensor without axes counts for less in dtype promotion, which the axis T would change.
    if graph.is_pointwise(value) and all(operand.shape for operand in varying):
        return lambda tensors, T: apply(lambda operand: _aligned(operand, rank, tensors))

    def mapped(tensors: Tensors, T: int) -> Any:
        def one_step(*rows: Tensor) -> Any:
            return apply((tensors | dict(zip(varying, rows, strict=True))).__getitem__)

        # A tensor without axes may be on the CPU, but not once it has the axis T.
        return torch.vmap(one_step)(*[tensors[x] if x.shape else tensors[x].to(value.device) for x in varying])

    return mapped


def _aligned(value: Value, rank: int, tensors: Tensors) -> Tensor:
    """The value's tensor, ready to broadcast against those of values that have `rank` axes."""
    missing = rank - len(value.shape)
    return tensors[value][(slice(None), *[None] * missing)] if missing and _varies(value) else tensors[value]


def _over_steps(value: Value, tensors: Tensors, T: int) -> Tensor:
    return tensors[value] if _varies(value) else tensors[value].expand(T, *value.shape)


def _cat(value: Value, tensors: Tensors, T: int) -> Tensor:
    parts, dim = value.args
    if _varies(value):
        return torch.cat([_over_steps(part, tensors, T) for part in parts], dim + 1)
    return torch.cat([tensors[part] for part in parts], dim)


def _custom(value: Value) -> Call:
    result, inputs, saved = value.args
    assert value.backward is not None
    cotangent, gradients = value.backward
    schedule = Schedule(gradients, [cotangent, *saved])

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, T: int, given: Tensor, *tensors: Tensor) -> Tensor:
            ctx.T, output = T, given.clone()
            pairs = zip(saved, tensors[len(inputs) :], strict=True)
            ctx.save_for_backward(*(output if x is result and x.kind == value.kind else tensor for x, tensor in pairs))
            return output

        @staticmethod
        def backward(ctx: Any, arriving: Tensor) -> Any:
            tensors = {cotangent: arriving, **dict(zip(saved, ctx.saved_tensors, strict=True))}
            schedule.run(tensors, ctx.T)
            found = [_over_steps(x, tensors, ctx.T) if _varies(value) else tensors[x] for x in gradients]
            return None, None, *found, *[None] * len(saved)

    def call(tensors: Tensors, T: int) -> Tensor:
        given = _over_steps(result, tensors, T) if _varies(value) else tensors[result]
        return Custom.apply(T, given, *[tensors[operand] for operand in (*inputs, *saved)])

    return call
