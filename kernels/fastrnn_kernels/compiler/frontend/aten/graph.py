"""One step of a cell as a graph of immutable values, each with the shape that it has in a single step.

A value's `op` is an ATen operator, or one of these few, to which all of ATen's views, copies and factories are reduced:

| `op`      | `args`                | Value                                                            |
|-----------|-----------------------|------------------------------------------------------------------|
| argument  |                       | A tensor that is given from outside                              |
| full      | number                | That number everywhere                                           |
| tensor    | nested list           | Those numbers                                                    |
| draw      | method, *arguments    | Random numbers, as that in-place method of a tensor draws them   |
| reshape   | value                 |                                                                  |
| narrow    | value, dim, start, step |                                                                |
| permute   | value, dims           |                                                                  |
| expand    | value                 |                                                                  |
| cat       | values, dim           |                                                                  |
| cast      | value                 | In another dtype, or on another device                           |
| detach    | value                 |                                                                  |
| getitem   | value, index          | One result of an operator that has several                       |
| linear    | x, weight, bias       |                                                                  |
| custom    | value, inputs, saved  | The result of an autograd.Function, whose `backward` is given    |
| cotangent |                       | The gradient that arrives at a `custom` value                    |
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import IntEnum
from functools import reduce
from typing import Any, NamedTuple

import torch

from ...ir import topological_order
from .. import trees

Row = tuple[tuple[int, ...], torch.dtype, torch.device]  # the shape, dtype and device of one step's input or state

VIEWS = ("reshape", "narrow", "permute", "expand")

current_line = ContextVar("current_line", default="")  # of the user's source, for the values that are being made


class Kind(IntEnum):
    """What a value depends on. That of an operator's result is the largest of its arguments' kinds."""

    FIXED = 0  # parameters and captured tensors, so it is the same at every step
    SEQUENCE = 1  # the input or random numbers too, so all steps can be computed at once
    RECURRENT = 2  # the state too


class Backward(NamedTuple):
    """The gradient of each input of a `custom` value, computed from the cotangent and the value's `saved`."""

    cotangent: Value
    gradients: tuple[Value, ...]


@dataclass(eq=False, repr=False)
class Value:
    op: Any
    args: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    kind: Kind
    differentiable: bool = False
    kwargs: dict[str, Any] = field(default_factory=dict)
    backward: Backward | None = None
    line: str = field(default_factory=current_line.get)
    serial: int = field(default_factory=itertools.count().__next__)  # larger than that of any of its operands

    @property
    def name(self) -> str:
        return self.op if isinstance(self.op, str) else self.op.__name__.partition(".")[0]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def operands(self) -> list[Value]:
        return values_in((self.args, self.kwargs))

    def __repr__(self) -> str:
        return f"{self.name}{list(self.shape)}"


class Graph(NamedTuple):
    """The arguments are a step's inputs, its states, and the other tensors that the cell reads."""

    inputs: list[Value]
    states: list[Value]
    captured: list[Value]
    outputs: list[Value]
    new_states: list[Value]
    read_by_backward: frozenset[Value] = frozenset()  # the operands in the backward of each autograd.Function
    checks: tuple[tuple[Value, str], ...] = ()  # the `info` of each call of torch.linalg that may raise, and its name


def has_gradient(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def values_in(tree: Any) -> list[Value]:
    return [leaf for leaf in trees.leaves(tree) if isinstance(leaf, Value)]


def is_pointwise(value: Value) -> bool:
    """Whether ATen says so of the value's operator."""
    return torch.Tag.pointwise in getattr(value.op, "tags", ())


def ancestors(results: Iterable[Value], known: Iterable[Value] = ()) -> list[Value]:
    """The results and all that they depend on, each after its operands. The search stops before `known` values."""
    found = topological_order(results, set(known), reads=lambda value: value.operands)
    return sorted(found, key=lambda value: value.serial)


def descendants(sources: Iterable[Value], results: Iterable[Value]) -> set[Value]:
    """The sources, and all values on a way from them to the results."""
    found = set(sources)
    for value in ancestors(results):
        if not found.isdisjoint(value.operands):
            found.add(value)
    return found


def reached_by_gradients(results: Iterable[Value]) -> set[Value]:
    """The values to which a gradient can flow from the results."""
    found = {value for value in results if value.differentiable}
    for value in reversed(ancestors(found)):
        if value in found:
            found.update(operand for operand in value.operands if operand.differentiable)
    return found


def argument(like: torch.Tensor | Value, kind: Kind, differentiable: bool = False) -> Value:
    return Value("argument", (), tuple(like.shape), like.dtype, like.device, kind, differentiable)


def derive(
    op: Any,
    args: tuple[Any, ...],
    shape: Sequence[int],
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    kwargs: dict[str, Any] | None = None,
) -> Value:
    """The result of an operator. Its dtype and device are those of its first operand, unless they are given."""
    operands = values_in((args, kwargs))
    dtype, device = dtype or operands[0].dtype, device or operands[0].device
    kind = max((operand.kind for operand in operands), default=Kind.FIXED)
    differentiable = has_gradient(dtype) and any(x.differentiable for x in operands)
    return Value(op, args, tuple(shape), dtype, device, kind, differentiable, kwargs or {})


def full(number: float, like: torch.Tensor | Value) -> Value:
    return derive("full", (number,), like.shape, like.dtype, like.device)


def reshape(value: Value, shape: Sequence[int]) -> Value:
    value = value.args[0] if value.op == "reshape" else value
    return value if value.shape == tuple(shape) else derive("reshape", (value,), shape)


def narrow(value: Value, dim: int, start: int, length: int, step: int = 1) -> Value:
    shape = (*value.shape[:dim], length, *value.shape[dim + 1 :])
    return value if shape == value.shape and step > 0 else derive("narrow", (value, dim, start, step), shape)


def permute(value: Value, dims: Sequence[int]) -> Value:
    shape = [value.shape[dim] for dim in dims]
    return value if list(dims) == sorted(dims) else derive("permute", (value, tuple(dims)), shape)


def expand(value: Value, shape: Sequence[int]) -> Value:
    return value if value.shape == tuple(shape) else derive("expand", (value,), shape)


def cat(values: Sequence[Value], dim: int) -> Value:
    parts = [value for value in values if value.numel] or [values[0]]
    if len(parts) == 1:
        return parts[0]
    dtype = reduce(torch.promote_types, [part.dtype for part in parts])
    shape = (*parts[0].shape[:dim], sum(part.shape[dim] for part in parts), *parts[0].shape[dim + 1 :])
    return derive("cat", (tuple(parts), dim), shape, dtype)


def cast(value: Value, dtype: torch.dtype, device: torch.device | None = None) -> Value:
    unchanged = dtype == value.dtype and device in (None, value.device)
    return value if unchanged else derive("cast", (value,), value.shape, dtype, device)


def detach(value: Value) -> Value:
    if not value.differentiable:
        return value
    detached = derive("detach", (value,), value.shape)
    detached.differentiable = False
    return detached
