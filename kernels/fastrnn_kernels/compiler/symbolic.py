"""Stand-ins for tensors, with which a built-in cell's torch function builds its step of the IR when it is called.

They know only the few operations that those cells use. The front end would give the same step, but importing Dynamo
would add seconds to a module's first call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.nn import functional

from . import ir
from .ir import Node

Result = TypeVar("Result")


def trace(function: Callable[[], Result]) -> Result:
    """Calls the function on a new thread, where no mode is active and `__torch_function__` is not switched off."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


class _StandIn:
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Row:
        rules: dict[Any, Callable[..., Row]] = {functional.linear: _linear, torch.layer_norm: _layer_norm}
        return rules[function](*args, **kwargs or {})


@dataclass(frozen=True)
class Matrix(_StandIn):
    index: int
    weight: ir.Weight


@dataclass(frozen=True)
class Row(_StandIn):
    """A tensor [B, len(blocks) * width]."""

    blocks: tuple[Node, ...]

    @staticmethod
    def load(op: str, index: int, spec: ir.Input | ir.Param) -> Row:
        return Row(tuple(Node(op, (), (index, block), spec.width, spec.is_bool) for block in range(spec.blocks)))

    @property
    def shape(self) -> tuple[int]:
        return (sum(block.width for block in self.blocks),)

    def chunk(self, chunks: int, dim: int) -> list[Row]:
        size = len(self.blocks) // chunks
        return [Row(self.blocks[start : start + size]) for start in range(0, len(self.blocks), size)]

    def __add__(self, other: Row | float) -> Row:
        return _pointwise("add", self, other)

    def __sub__(self, other: Row | float) -> Row:
        return _pointwise("sub", self, other)

    def __mul__(self, other: Row | float) -> Row:
        return _pointwise("mul", self, other)

    def sigmoid(self) -> Row:
        return _pointwise("sigmoid", self)

    def tanh(self) -> Row:
        return _pointwise("tanh", self)

    def relu(self) -> Row:
        return _pointwise("relu", self)

    def where(self, condition: Row, other: Row) -> Row:
        return _pointwise("where", condition, self, other)

    def lerp(self, end: Row, weight: float) -> Row:
        return self + (end - self) * weight


def _pointwise(op: str, *operands: Row | float) -> Row:
    count = max(len(x.blocks) for x in operands if isinstance(x, Row))
    columns = [x.blocks if isinstance(x, Row) else [x] * count for x in operands]
    return Row(tuple(ir.pointwise(op, *args) for args in zip(*columns, strict=True)))


def _linear(operand: Row, matrix: Matrix, bias: Row | None = None) -> Row:
    matmul = Node("matmul", operand.blocks, matrix.index, matrix.weight.width)
    gates = Row(tuple(Node("item", (matmul,), gate, matrix.weight.width) for gate in range(matrix.weight.gates)))
    return gates if bias is None else gates + bias


def _layer_norm(row: Row, shape: tuple[int], gain: Row, bias: Row, eps: float) -> Row:
    moments = Node("moments", row.blocks)
    mean, variance = (Node("item", (moments,), index) for index in range(2))
    rstd = ir.pointwise("rsqrt", ir.pointwise("add", variance, eps))
    normal = Row(tuple(ir.pointwise("mul", ir.pointwise("sub", block, mean), rstd) for block in row.blocks))
    return normal * gain + bias
