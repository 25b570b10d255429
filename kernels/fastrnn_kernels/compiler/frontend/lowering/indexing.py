"""Tracks which elements of a tensor a value of the IR stands for.

Element (b, j) of such a value is the tensor's element number `rows[b] + units[j]`, counted as if the tensor were
contiguous. Every view and every broadcast maps one such sum to another. So no pass guesses from a size which axis is
the batch, and no way of writing a split into gates or heads needs a pattern of its own.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple

from ..aten.graph import Value
from ..refusal import Refusal

Offsets = tuple[int, ...]
MAX_PARTS = 32


class Index(NamedTuple):
    rows: Offsets
    units: Offsets

    @property
    def repeats_one_unit(self) -> bool:
        """Whether this is a column that has been broadcast."""
        return len(set(self.units)) == 1 < len(self.units)

    def take(self, positions: Sequence[int]) -> Index:
        return Index(self.rows, tuple(self.units[position] for position in positions))


class Selection(NamedTuple):
    """A matrix of some of a value's elements."""

    value: Value
    at: Index


class Split(Exception):
    """The units that were asked for are not one value of the IR. Those with equal labels may be."""

    def __init__(self, labels: Sequence[Hashable]) -> None:
        groups: dict[Hashable, list[int]] = {}
        for position, label in enumerate(labels):
            groups.setdefault(label, []).append(position)
        if len(groups) > MAX_PARTS:
            raise Refusal(f"the units of a tensor are computed in more than {MAX_PARTS} different ways")
        self.groups = list(groups.values())


class Partition:
    """Cuts a tensor's units into parts such that whatever is asked for is exactly one part."""

    def __init__(self) -> None:
        self._part_of: dict[int, frozenset[int]] = {}
        self.cuts = 0

    def claim(self, units: Offsets) -> None:
        """Cuts any part that the units cover only in part, and raises `Split` if they cover several."""
        wanted = frozenset(units)
        for part in {self._part_of.get(unit) for unit in wanted}:
            if part is None:
                self._assign(wanted.difference(self._part_of))
            elif not part <= wanted:
                self._assign(part & wanted)
                self._assign(part - wanted)
                self.cuts += 1
        if self.cuts > MAX_PARTS:
            raise Refusal("the cell shifts the units of a tensor against each other")
        if self._part_of[units[0]] != wanted:
            raise Split([id(self._part_of[unit]) for unit in units])

    def _assign(self, part: frozenset[int]) -> None:
        self._part_of.update(dict.fromkeys(part, part))


def whole(B: int, width: int) -> Index:
    return Index(tuple(range(0, B * width, width)), tuple(range(width)))


def strides_of(shape: Sequence[int]) -> Offsets:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def grid(shape: Sequence[int], strides: Sequence[int]) -> Offsets:
    """The offset of every element of a strided block."""
    offsets = [0]
    for size, stride in zip(shape, strides, strict=True):
        offsets = [offset + step * stride for offset in offsets for step in range(size)]
    return tuple(offsets)


@lru_cache(maxsize=256)
def coordinates(offsets: Offsets, shape: Offsets) -> tuple[Offsets, ...]:
    """For each axis, the coordinate of each offset."""
    axes = zip(shape, strides_of(shape), strict=True)
    return tuple(tuple(offset // stride % size for offset in offsets) for size, stride in axes)


def restride(index: Index, shape: Offsets, strides: Sequence[int], start: int = 0) -> Index:
    """Where the elements of a tensor of that shape lie in another, of which it is a view with those strides."""
    rows, units = coordinates(index.rows, shape), coordinates(index.units, shape)
    if any(max(row) + max(unit) >= size for row, unit, size in zip(rows, units, shape, strict=True)):
        raise Refusal("a view mixes the rows of the batch")
    return Index(_dot(rows, strides, 0, len(index.rows)), _dot(units, strides, start, len(index.units)))


def _dot(axes: Sequence[Offsets], strides: Sequence[int], start: int, count: int) -> Offsets:
    offsets = [start] * count
    for axis, stride in zip(axes, strides, strict=True):
        if stride:
            offsets = [offset + coordinate * stride for offset, coordinate in zip(offsets, axis, strict=True)]
    return tuple(offsets)


def broadcast(index: Index, shape: Offsets, operand_shape: Offsets) -> Index:
    if math.prod(shape) == math.prod(operand_shape):
        return index
    padded = (1,) * (len(shape) - len(operand_shape)) + operand_shape
    return restride(
        index, shape, [stride * (size > 1) for size, stride in zip(padded, strides_of(padded), strict=True)]
    )


def through_view(value: Value, index: Index) -> Selection:
    base = value.args[0]
    strides = list(strides_of(base.shape))
    if value.op == "expand":
        index = broadcast(index, value.shape, base.shape)
    elif value.op == "permute":
        index = restride(index, value.shape, [strides[dim] for dim in value.args[1]])
    elif value.op == "narrow":
        _, dim, start, step = value.args
        first = start * strides[dim]
        strides[dim] *= step
        index = restride(index, value.shape, strides, first)
    return Selection(base, index)


def through_cat(value: Value, index: Index) -> Selection:
    parts, dim = value.args
    owners = [number for number, part in enumerate(parts) for _ in range(part.shape[dim])]
    positions = coordinates(index.units, value.shape)[dim]
    labels = [owners[position] for position in positions]
    if len(set(labels)) > 1:
        raise Split(labels)
    last = max(positions) + max(coordinates(index.rows, value.shape)[dim])
    if last >= len(owners) or owners[last] != labels[0]:
        raise Refusal("cat mixes the rows of the batch")
    part = parts[labels[0]]
    strides = strides_of(part.shape)
    return Selection(part, restride(index, value.shape, strides, -owners.index(labels[0]) * strides[dim]))
