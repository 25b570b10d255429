"""Writes a tile's loads, stores and operators in Triton.

A tile has a dim for each axis of which a program has more than one element. The padding of an axis holds anything, NaN
too, so every operator that reads along an axis masks it.
"""

from __future__ import annotations

import math
from collections import ChainMap, Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ...compiler import ir
from ...compiler.backend.codegen import literal, pointwise_expression
from ...compiler.frontend.axes.lower import contiguous_strides
from ...compiler.ir import Axes, Axis, Node
from .memory import Memory, Place
from .passes import numel

_INTEGER = {"to_int": "{0}.to(tl.int64)", "int_add": "{0} + {1}", "int_sub": "{0} - {1}", "int_mul": "{0} * {1}"}
_INTEGER |= {"int_mod": "({0} % {1} + {1}) % {1}", "int_div": "{0} // {1}"}  # Triton rounds towards zero
_CONVERSIONS = {torch.float32: "{}.to(tl.float32)", torch.int64: "{}.to(tl.int64)", torch.bool: "{} != 0"}


class Source:
    """The body of one kernel. A value gets its line when it is first asked for."""

    def __init__(self, memory: Memory) -> None:
        self.memory, self.tiling, self.types = memory, memory.tiling, memory.passes.types
        self.lines: list[str] = []
        self.indent = "    "
        self.names: dict[Node, str] = {}
        self.streamed: dict[Node, Place] = {}  # each is loaded where it is first needed
        self.tensors: dict[str, None] = {}  # the kernel's arguments, as they are first used
        self.matrices: dict[tuple[str, int], str] = {}  # the tile for each matmul and matmul_grad
        self._counts: Counter[str] = Counter()
        later = 1
        for axis in reversed(self.tiling.blocks):
            self.add(f"block_{axis.group} = tl.program_id(0) // {later} % {self.tiling.count(axis)}")
            later *= self.tiling.count(axis)

    def add(self, line: str) -> None:
        self.lines.append(self.indent + line)

    def assign(self, stem: str, expression: str) -> str:
        stem += "_" * stem[-1].isdigit()  # or else the first exp2 and the 21st exp would both be exp20
        self._counts[stem] += 1
        self.add(f"{(name := f'{stem}{self._counts[stem] - 1}')} = {expression}")
        return name

    def shape(self, axes: Iterable[Axis]) -> list[int]:
        return [extent for extent in map(self.tiling.extent, axes) if extent > 1]

    def index(self, axes: Axes, position: int) -> str:
        """The positions along one of the axes, in a shape that broadcasts against their tile."""
        axis, extent = axes[position], self.tiling.extent(axes[position])
        if extent == 1:
            return f"block_{axis.group}"
        index = f"tl.arange(0, {extent})" + self._subscript(axes, [n for n in range(len(axes)) if n != position])
        return f"(block_{axis.group} * {extent} + {index})" if axis in self.tiling.blocks else index

    def inside(self, axes: Axes, positions: Iterable[int] | None = None) -> list[str]:
        """The conditions that an element is no padding along those axes, or along any."""
        positions = range(len(axes)) if positions is None else positions
        padded = [n for n in positions if axes[n].size % self.tiling.extent(axes[n])]
        return [f"({self.index(axes, n)} < {axes[n].size})" for n in padded]

    def load(self, place: Place, dtype: torch.dtype | None, only_first_replica: bool = False, clock: str = "") -> str:
        """`only_first_replica` gives the other replicas zeros."""
        mask = self.inside(place.axes) + self._is_first_replica(place.axes) * only_first_replica
        pointers = self._pointers(place, clock)
        loaded = _load(pointers, mask)
        if place in self.streamed.values():
            loaded = f"axes.load_staged({pointers}, {' & '.join(mask) or None}, {self._run(place)})"
        return self.converted(loaded, dtype) if dtype else loaded

    def converted(self, loaded: str, dtype: torch.dtype) -> str:
        return _CONVERSIONS[dtype].format(loaded)

    def store(self, place: Place, value: str, condition: str = "") -> None:
        mask = self.inside(place.axes) + self._is_first_replica(place.axes) * (not place.is_partial)
        mask += [self._is(condition, 1, place.axes)] * bool(condition)
        self.add(f"tl.store({self._pointers(place)}, {value}{', mask=' * bool(mask)}{' & '.join(mask)})")

    def value(self, result: Node) -> str:
        for node in ir.topological_order([result], ChainMap[Node, Any](self.names, self.streamed)):
            if node.op != "constant" or node is result:
                self.names[node] = self.assign(node.op, self._expression(node))
        if result not in self.names:
            loaded = self.load(self.streamed[result], self.types[result].dtype, result.op == "d_output")
            self.names[result] = self.assign("loaded", loaded)
        return self.names[result]

    def tile(self, node: Node, axes: Axes) -> str:
        """A number is repeated to fill the tile."""
        name, shape = self.value(node), self.shape(axes)
        if self.shape(self.types[node].axes) == shape:
            return name
        return self._is(f"tl.where({name}, 1, 0)", 1, axes) if node.is_bool else f"tl.broadcast_to({name}, {shape})"

    def _subscript(self, axes: Axes, new: Sequence[int]) -> str:
        """What gives a tile that lacks the `new` ones of the axes a dim of size 1 for each."""
        entries = ["None" if n in new else ":" for n, axis in enumerate(axes) if self.tiling.extent(axis) > 1]
        return f"[{', '.join(entries)}]" if {"None", ":"} == set(entries) else ""

    def _run(self, place: Place) -> int:
        """How many neighbouring elements, up to 4, each thread is sure to load together."""
        if 1 not in place.strides:
            return 1
        axis, others = place.axes[place.strides.index(1)], [stride for stride in place.strides if stride != 1]
        each_thread = max(1, self.tiling.elements(place.axes) // (32 * self.tiling.warps))
        return math.gcd(4, each_thread, self.tiling.extent(axis), axis.size, place.offset, place.row_stride, *others)

    def _is_first_replica(self, axes: Axes) -> list[str]:
        return [self._is(f"block_{axis.group}", 0, axes) for axis in self.tiling.lacking(axes)]

    def _is(self, variable: str, number: int, axes: Axes) -> str:
        """Triton's interpreter mistypes a single boolean that is broadcast, so this compares a whole tile."""
        return f"(tl.full({self.shape(axes)}, {variable}, tl.int32) == {number})"

    def _pointers(self, place: Place, clock: str = "") -> str:
        self.tensors[place.tensor] = None
        terms, stride = [place.tensor, *[str(place.offset)] * bool(place.offset)], numel(place.axes)
        if place.clock:
            terms.append(f"{clock}{place.clock} * {place.row_stride}")
        for axis in self.tiling.lacking(place.axes) if place.is_partial else ():
            terms.append(f"block_{axis.group}.to(tl.int64) * {stride}")
            stride *= self.tiling.count(axis)
        terms += [f"{self.index(place.axes, n)} * {step}".removesuffix(" * 1") for n, step in enumerate(place.strides)]
        return " + ".join(terms)

    def _masked(self, tile: str, axes: Axes, positions: Iterable[int], padding: str = "0") -> str:
        inside = self.inside(axes, positions)
        return f"tl.where({' & '.join(inside)}, {tile}, {padding})" if inside else tile

    def _expression(self, node: Node) -> str:
        attr = node.attr
        match node.op:
            case "constant":
                return f"tl.full((), {attr}, tl.int1)" if node.is_bool else f"tl.full((), {literal(attr)}, tl.float32)"
            case "integer":
                return f"tl.full((), {attr}, tl.int64)"
            case "arange":
                return f"{self.index((attr,), 0)}.to(tl.int64)"
            case "item":
                return self.value(node.args[0])
            case "pow" | "logical_and" | "logical_or" | "logical_xor":  # They combine booleans. See `_is`.
                return pointwise_expression(node, lambda arg: self.tile(arg, self.types[node].axes))
            case "index":
                return self._checked(node)
            case "expand":
                if not self.shape(attr.rest):
                    return self.tile(node.args[0], attr.axes)
                tile, shape = self.tile(node.args[0], attr.rest), self.shape(attr.axes)
                is_same = shape == self.shape(attr.rest)
                return tile if is_same else f"tl.broadcast_to({tile}{self._subscript(attr.axes, attr.dims)}, {shape})"
            case "sum" | "max":
                return self._reduction(node)
            case "permute":
                kept = [n for n, axis in enumerate(attr.axes) if self.tiling.extent(axis) > 1]
                tile, dims = self.tile(node.args[0], attr.axes), [kept.index(n) for n in attr.dims if n in kept]
                return tile if dims == sorted(dims) else f"tl.permute({tile}, {dims})"
            case "window":
                return self._window(node)
            case "matmul" | "matmul_grad":
                return (
                    self._lookup(node) if self.memory.passes.lowered.products[attr].is_lookup else self._product(node)
                )
        if node.op in _INTEGER:
            return _INTEGER[node.op].format(*map(self.value, node.args))
        axes = self.types[node].axes
        if node.op in ("div", "sqrt"):  # which are many times slower for a whole warp if the padding is zero or NaN
            return pointwise_expression(node, lambda x: self._masked(self.value(x), axes, range(len(axes)), "1.0"))
        return pointwise_expression(node, self.value)

    def _reduction(self, node: Node) -> str:
        axes, dims = node.attr
        function, padding = ("tl.sum", "0") if node.op == "sum" else ("axes.maximum", 'float("-inf")')
        tile = self._masked(self.tile(node.args[0], axes), axes, dims, padding)
        for position in reversed(dims):
            if self.tiling.extent(axes[position]) > 1:
                tile = f"{function}({tile}, {len(self.shape(axes[:position]))})"
        return tile

    def _checked(self, node: Node) -> str:
        index, axes = self.value(node.args[0]), self.types[node].axes
        masked = self.assign("masked", self._masked(index, axes, range(len(axes))))
        self.add(f'tl.device_assert(({masked} >= 0) & ({masked} < {node.attr}), "index out of range")')
        return index

    def _window(self, node: Node) -> str:
        """The source's axes become one dim, from which a gather takes the target's."""
        outer, source, target, inner, start, step, scatters = node.attr
        before, after, extent = self.shape(outer), self.shape(inner), self.tiling.elements(target)
        dim = len(before)

        def along(size: int) -> str:
            return f"tl.reshape(tl.arange(0, {size}), {[*[1] * dim, size, *[1] * len(after)]})"

        def flat(axes: Axes) -> list[int]:
            return [*before, self.tiling.elements(axes), *after]

        number = self.assign("number", self._renumbered(along(extent), target, unpads=True))
        if scatters:
            distance = self.assign("distance", f"({number} - {start}) * {1 if step > 0 else -1}")
            wanted, is_hit = f"{distance} // {abs(step)}", f"({distance} >= 0) & ({distance} % {abs(step)} == 0)"
        else:
            wanted, is_hit = f"{start} + {step} * {number}", f"({start} + {step} * {number} >= 0)"
        is_hit = self.assign("is_hit", f"{is_hit} & ({wanted} < {numel(source)})")
        index = self.assign("taken", self._renumbered(f"tl.where({is_hit}, {wanted}, 0)", source, unpads=False))
        tile = self.tile(node.args[0], outer + source + inner) + ".to(tl.int32)" * node.is_bool
        tile = f"tl.reshape({tile}, {flat(source)})" if self.shape(outer + source + inner) else tile
        if not source:
            taken = f"tl.broadcast_to({tile}, {flat(target)})"
        elif target and step == 1 and (aligned := self._aligned_window(node, tile)):
            taken = aligned
        elif target:
            # Triton's compiler can abort on a gather that gives more elements than it is given. So they are repeated.
            if (repeats := extent // (given := self.tiling.elements(source))) > 1:
                repeated = f"tl.broadcast_to(tl.expand_dims({tile}, {dim}), {[*before, repeats, given, *after]})"
                tile = f"tl.reshape({repeated}, {flat(target)})"
            taken = f"tl.gather({tile}, tl.broadcast_to({index}, {flat(target)}), {dim})"
        else:
            is_taken = f"{is_hit} & ({along(self.tiling.elements(source))} == {index})"
            return f"tl.sum(tl.where({is_taken}, {tile}, 0), {dim})" + " != 0" * node.is_bool
        return (
            f"tl.reshape(tl.where({is_hit}, {taken}, 0), {self.shape(outer + target + inner)})" + " != 0" * node.is_bool
        )

    def _aligned_window(self, node: Node, tile: str) -> str:
        """One of equal blocks, such as a gate, is taken or placed without a gather, and usually within each thread."""
        outer, source, target, inner, start, _, scatters = node.attr
        part, whole = map(self.tiling.elements, (source, target) if scatters else (target, source))
        if start % part or whole < part or self._has_gaps(source) or self._has_gaps(target):
            return ""
        before, after = self.shape(outer), self.shape(inner)
        blocks = [*before, whole // part, part, *after]
        if scatters:
            repeated = f"tl.broadcast_to(tl.expand_dims({tile}, {len(before)}), {blocks})"
            return f"tl.reshape({repeated}, {[*before, whole, *after]})"
        return f"axes.select(tl.reshape({tile}, {blocks}), {len(before)}, {start // part})"

    def _has_gaps(self, axes: Axes) -> bool:
        return any(self.tiling.extent(axis) != axis.size for axis in axes[1:])

    def _renumbered(self, number: str, axes: Axes, unpads: bool) -> str:
        """Turns a count through the axes' elements into one that also counts their padding, or the other way."""
        if not self._has_gaps(axes):
            return number
        padded = [Axis(self.tiling.extent(axis), -1) for axis in axes]
        old, new = (padded, axes) if unpads else (axes, padded)
        digits = zip(old, contiguous_strides(old), contiguous_strides(new), strict=True)
        return " + ".join(f"{number} // {stride} % {axis.size} * {to}" for axis, stride, to in digits)

    def _product(self, node: Node) -> str:
        _, rows, summed, columns, _ = self.memory.passes.lowered.products[node.attr]
        summed, columns = (summed, columns) if node.op == "matmul" else (columns, summed)
        M, K, axes = self.tiling.elements(rows), self.tiling.elements(summed), rows + summed
        operand = self._masked(self.tile(node.args[0], axes), axes, range(len(rows), len(axes)))
        matrix = self.matrices[node.op, node.attr]
        if M == 1:
            product = f"axes.vector_product(tl.reshape({operand}, [{K}]), {matrix})"
        else:
            product = f"axes.product(tl.reshape({operand}, [{M}, {K}]), {matrix})"
        return f"tl.reshape({product}, {self.shape(rows + columns)})"

    def _lookup(self, node: Node) -> str:
        table, rows, _, columns, _ = self.memory.passes.lowered.products[node.attr]
        axes, added = rows + columns, range(len(rows), len(rows + columns))
        index = self.tile(node.args[0], rows) + self._subscript(axes, added)
        row = self.assign("row", f"tl.minimum(tl.maximum({index}, 0), {table.shape[0] - 1})")  # even in the padding
        start = f"{self.memory.names[table]} + {row} * {table.shape[1]}"
        terms = [f"{self.index(axes, n)} * {step}" for n, step in zip(added, contiguous_strides(columns), strict=True)]
        self.tensors[self.memory.names[table]] = None
        return self.converted(_load(" + ".join([start, *terms]), self.inside(axes, added)), torch.float32)


def _load(pointers: str, mask: Sequence[str]) -> str:
    return f"tl.load({pointers}, mask={' & '.join(mask)}, other=0)" if mask else f"tl.load({pointers})"
