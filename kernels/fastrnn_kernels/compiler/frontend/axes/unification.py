"""Finds the axes of a step's values, so that each reshape only groups the same axes in another way.

Every dim starts as an axis of its own. Dims that an operator runs along side by side are joined, and an axis is split
in two where a reshape, or another dim that it meets, has a boundary inside it. A dim of size 1 has no axis.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from ... import ir
from ..aten.graph import Value
from ..refusal import Refusal


class _Axis:
    """A member of a union-find structure. A root that has been split has its outer and its inner part."""

    def __init__(self, size: int) -> None:
        self.size, self.parent, self.parts = size, self, list[_Axis]()

    def leaves(self) -> list[_Axis]:
        root = self
        while root.parent is not root:
            root.parent = root.parent.parent
            root = root.parent
        return [leaf for part in root.parts for leaf in part.leaves()] if root.parts else [root] * (root.size > 1)


def find_axes(values: Sequence[Value], alike: Iterable[tuple[Value, Value]]) -> dict[Value, list[ir.Axes]]:
    """The axes of each dim of each value. Pairs that are `alike` get the same."""
    dims = {value: [_Axis(size) for size in value.shape] for value in values}
    for value in values:
        for own, other in _side_by_side(value, dims):
            _join(own, other, value)
    for value, twin in alike:
        _join(dims[value], dims[twin], twin)
    groups: dict[_Axis, int] = {}

    def finished(axis: _Axis) -> ir.Axes:
        return tuple(ir.Axis(leaf.size, groups.setdefault(leaf, len(groups))) for leaf in axis.leaves())

    return {value: list(map(finished, own)) for value, own in dims.items()}


def _side_by_side(value: Value, dims: dict[Value, list[_Axis]]) -> Iterable[tuple[list[_Axis], list[_Axis]]]:
    """Pairs of runs of dims that count through the same elements."""
    own, operands = dims[value], [dims[operand] for operand in value.operands]
    if value.op == "reshape":
        yield own, operands[0]
    elif value.op == "permute":
        yield own, [operands[0][dim] for dim in value.args[1]]
    elif value.op == "matmul":
        (rows, summed), (columns, also_summed) = operands
        yield [*own, summed], [rows, columns, also_summed]
    elif value.op == "lookup":
        yield own, [operands[0][0], operands[1][1]]
    elif value.backward is not None:
        result, inputs, _ = value.args
        yield from ((own, dims[other]) for other in (result, value.backward.cotangent))
        yield from ((dims[x], dims[d]) for x, d in zip(inputs, value.backward.gradients, strict=True))
    else:
        moved = value.args[1] - len(own) if value.op in ("narrow", "cat") else None
        for operand, dim in itertools.product(operands, range(-len(own), 0)):
            if dim != moved and dim >= -len(operand) and operand[dim].size == own[dim].size:
                yield [own[dim]], [operand[dim]]


def _join(first: list[_Axis], second: list[_Axis], value: Value) -> None:
    """Works inwards from the end, and looks the axes up again after each change, which may have split them."""
    while first := [leaf for axis in first for leaf in axis.leaves()]:
        second = [leaf for axis in second for leaf in axis.leaves()]
        small, large = sorted([first[-1], second[-1]], key=lambda axis: axis.size)
        if small.size == large.size:
            first.pop().parent = second.pop()
        elif large.size % small.size == 0:
            large.parts = [_Axis(large.size // small.size), _Axis(small.size)]
        else:
            raise Refusal(f"a dim is viewed as rows of {small.size} and also as rows of {large.size}", value.line)
