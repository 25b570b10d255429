"""Makes the IR with axes from a step of primitives.

A view costs nothing. That of an argument changes where a load reads, and that of any other value only records which
axes the node has, and in which order. A node gains and orders its axes when an operator needs it to.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ... import ir
from ...ir import Axes, Node
from ..advice import with_advice
from ..aten.graph import Value
from ..lowering import pointwise, rounding
from ..lowering.indexing import strides_of
from ..lowering.pointwise import Term
from ..refusal import Refusal
from .integers import is_integer, lower_integers
from .rewrite import to_primitives
from .unification import find_axes

if TYPE_CHECKING:
    from ..general import GeneralStep


class Load(NamedTuple):
    """Elements of one of the step's contiguous arguments. No two of them are the same."""

    argument: Value
    offset: int
    axes: Axes
    strides: tuple[int, ...]


class Product(NamedTuple):
    """A `matmul` node. Its operand has the axes (*rows, *summed), its result (*rows, *columns).

    The matrix is [columns, summed]. For a look-up it is [any, columns], the operand has the indices, and nothing is
    summed. A row at `padding` gets no gradient.
    """

    matrix: Value
    rows: Axes
    summed: Axes
    columns: Axes
    padding: int = -1

    @property
    def is_lookup(self) -> bool:
        return not self.summed


class StepWithAxes(NamedTuple):
    step: ir.Step
    inputs: list[Load]
    params: list[Load]
    products: list[Product]
    states: list[Axes]
    outputs: list[Axes]
    independent: set[ir.Axis]  # a slice along such an axis can run by itself, for all steps


class _Viewed(NamedTuple):
    """A value, as a node or as elements of an argument.

    `places` has an entry for each of the value's axes: the node's dim or the argument's stride, or None if the value is
    the same along that axis.
    """

    source: Node | Value
    places: tuple[int | None, ...]
    offset: int = 0


def lower(step: GeneralStep, precisions: Collection[torch.dtype]) -> StepWithAxes:
    """A cast to one of `precisions` is left out, since the kernels compute in fp32. Raises a `Refusal`."""
    new, arguments = to_primitives(step)
    states, new_states, outputs = ([new[x] for x in group] for group in (step.states, step.new_states, step.outputs))
    values = ir.topological_order([*states, *new_states, *outputs], reads=_reads)
    lowering = _Lowering(find_axes(values, zip(states, new_states, strict=True)), step, arguments, precisions)
    for value in values:
        try:
            lowering.viewed[value] = lowering.lower(value)
        except Refusal as refusal:
            raise Refusal(with_advice(refusal.reason), value.line) from None

    def result(value: Value) -> Node:
        node = lowering.whole(value)
        return node if value.differentiable else _detached(node)

    results = tuple(map(result, new_states)), tuple(map(result, outputs))
    inputs, params = (list(lowering.loads[op]) for op in ("input", "param"))
    tensors = (ir.Input(0),) * len(inputs), (ir.Param(0),) * len(params), (ir.Weight(0, 0, 1),) * len(lowering.products)
    shapes = list(map(lowering.axes, states)), list(map(lowering.axes, outputs))
    return StepWithAxes(ir.Step(*tensors, *results), inputs, params, lowering.products, *shapes, lowering.independent)


def _reads(value: Value) -> list[Value]:
    """What the value needs in either pass."""
    gradients = (value.backward.cotangent, *value.backward.gradients) if value.backward else ()
    return [*value.operands, *gradients]


class _Lowering:
    def __init__(
        self,
        dims: dict[Value, list[Axes]],
        step: GeneralStep,
        arguments: dict[Value, Value],
        precisions: Collection[Any],
    ) -> None:
        self.dims, self.step, self.precisions = dims, step, precisions
        self.arguments = arguments
        self.viewed: dict[Value, _Viewed] = {}
        self.loads: dict[str, dict[Load, int]] = {"input": {}, "param": {}}
        self.products: list[Product] = []
        self.independent = {axis for own in dims.values() for axes in own for axis in axes}

    def axes(self, value: Value) -> Axes:
        return tuple(axis for axes in self.dims[value] for axis in axes)

    def by_dim(self, value: Value) -> list[tuple[int | None, ...]]:
        """The value's `places`, for each of its dims."""
        places = iter(self.viewed[value].places)
        return [tuple(next(places) for _ in axes) for axes in self.dims[value]]

    def positions(self, value: Value, dims: Iterable[int]) -> tuple[int, ...]:
        """Where the axes of those dims are among the value's."""
        starts = [sum(map(len, self.dims[value][:dim])) for dim in range(len(value.shape) + 1)]
        return tuple(position for dim in dims for position in range(starts[dim], starts[dim + 1]))

    def lower(self, value: Value) -> _Viewed:
        axes = self.axes(value)
        match value.op:
            case "argument":
                argument = self.arguments[value]
                if argument not in self.step.states:
                    return _Viewed(argument, contiguous_strides(axes))
                return self.of(value, Node("state", (), self.step.states.index(argument), 0, _is_bool(value)))
            case "full":
                return _Viewed(_constant(value.args[0], value.dtype), (None,) * len(axes))
            case "arange":
                return self.of(value, self.arange(axes))
            case "cotangent":
                return self.of(value, Node("cotangent"))
            case "reshape":
                return self.viewed[value.args[0]]
            case "permute":
                places = self.by_dim(value.args[0])
                return self.viewed[value.args[0]]._replace(places=_joined(places[dim] for dim in value.args[1]))
            case "expand":
                return self.broadcast(value.args[0], value)
            case "narrow":
                return self.narrow(value)
            case "cat":
                return self.of(value, self.cat(value))
            case "sum_over" | "max_over":
                along = ir.Along(self.axes(value.args[0]), self.positions(*value.args))
                self.independent -= {along.axes[dim] for dim in along.dims}
                node = self.whole(value.args[0])
                return self.of(value, Node(value.op.removesuffix("_over"), (node,), along) if along.dims else node)
            case "checked":
                return self.of(value, Node("index", (self.whole(value.args[0]),), value.args[1]))
            case "matmul" | "lookup":
                return self.of(value, self.product(value))
            case "custom":
                return self.of(value, self.custom(value))
            case "cast" if self.is_free_cast(value):
                return self.viewed[value.args[0]]
        return self.pointwise(value)

    def of(self, value: Value, node: Node) -> _Viewed:
        """For a node that has all of the value's axes."""
        return _Viewed(node, tuple(range(len(self.axes(value)))))

    def broadcast(self, operand: Value, value: Value) -> _Viewed:
        """The operand in the value's shape."""
        own, extra = self.by_dim(operand), len(value.shape) - len(operand.shape)
        places = [
            own[dim - extra] if dim >= extra and own[dim - extra] else (None,) * len(axes)
            for dim, axes in enumerate(self.dims[value])
        ]
        return self.viewed[operand]._replace(places=_joined(places))

    def whole(self, value: Value) -> Node:
        return self.node(self.viewed[value], self.axes(value))

    def node(self, viewed: _Viewed, axes: Axes) -> Node:
        """A node with exactly these axes."""
        self.independent -= {axis for axis in axes if axes.count(axis) > 1}
        own = tuple(axis for axis, place in zip(axes, viewed.places, strict=True) if place is not None)
        places = tuple(place for place in viewed.places if place is not None)
        if isinstance(node := viewed.source, Value):
            node = self.load(Load(node, viewed.offset, own, places))
        elif list(places) != sorted(places):
            before = tuple(own[places.index(dim)] for dim in range(len(own)))
            node = Node("permute", (node,), ir.Permute(before, places), 0, node.is_bool)
        new = tuple(dim for dim, place in enumerate(viewed.places) if place is None)
        return Node("expand", (node,), ir.Along(axes, new), 0, node.is_bool) if new else node

    def load(self, load: Load) -> Node:
        op = "input" if load.argument in self.step.inputs else "param"
        index = self.loads[op].setdefault(load, len(self.loads[op]))
        return Node(op, (), (index, 0), 0, _is_bool(load.argument))

    def arange(self, axes: Axes) -> Node:
        """It counts through the axes as through one."""
        self.independent -= set(axes)
        total = Node("integer", attr=0)
        for dim, (axis, stride) in enumerate(zip(axes, contiguous_strides(axes), strict=True)):
            term = Node("int_mul", (Node("arange", attr=axis), Node("integer", attr=stride)))
            places = tuple(0 if n == dim else None for n in range(len(axes)))
            total = Node("int_add", (total, self.node(_Viewed(term, places), axes)))
        return total

    def is_free_cast(self, cast: Value) -> bool:
        source, target = cast.args[0].dtype, cast.dtype
        if not (source.is_floating_point and target.is_floating_point):
            return target == torch.int64 and is_integer(cast.args[0])
        if target not in self.precisions and torch.promote_types(source, target) != target:
            raise Refusal(f"the kernels do not round to {target} within a step")
        return True

    def pointwise(self, value: Value) -> _Viewed:
        """The result has only the axes that an operand has."""
        call = value.args[0] if value.op == "getitem" else value
        if value.op == "getitem" and value.args[1]:
            raise Refusal(f"the kernels have only the first result of {call.name}")
        operands = {operand: self.broadcast(operand, value) for operand in call.operands}
        has = [any(x.places[n] is not None for x in operands.values()) for n in range(len(self.axes(value)))]
        axes = tuple(axis for axis, is_had in zip(self.axes(value), has, strict=True) if is_had)

        def node_of(operand: Value) -> Node:
            viewed = operands[operand]
            if isinstance(viewed.source, Node) and viewed.source.op in ("constant", "integer"):
                return viewed.source
            kept = tuple(place for place, is_had in zip(viewed.places, has, strict=True) if is_had)
            return self.node(viewed._replace(places=kept), axes)

        dims = iter(range(len(axes)))
        return _Viewed(_pointwise(call, node_of), tuple(next(dims) if is_had else None for is_had in has))

    def narrow(self, value: Value) -> _Viewed:
        x, dim, start, step = value.args
        viewed, places, target = self.viewed[x], self.by_dim(x), self.dims[value][dim]
        own, unit = places[dim], places[dim][-1] if places[dim] else None
        if all(place is None for place in own):
            places[dim] = (None,) * len(target)
            return viewed._replace(places=_joined(places))
        is_evenly_spaced = unit and own == tuple(unit * stride for stride in contiguous_strides(self.dims[x][dim]))
        if unit and isinstance(viewed.source, Value) and is_evenly_spaced and step > 0:
            places[dim] = tuple(unit * step * stride for stride in contiguous_strides(target))
            return _Viewed(viewed.source, _joined(places), viewed.offset + start * unit)
        return self.of(value, self.window(self.whole(x), x, value, dim, start, step, scatters=False))

    def window(self, node: Node, x: Value, value: Value, dim: int, start: int, step: int, scatters: bool) -> Node:
        source, dims = self.dims[x][dim], self.dims[value]
        self.independent -= {*source, *dims[dim]}
        window = ir.Window(_joined(dims[:dim]), source, dims[dim], _joined(dims[dim + 1 :]), start, step, scatters)
        return Node("window", (node,), window, 0, node.is_bool)

    def cat(self, value: Value) -> Node:
        (parts, dim), axes, start, joined = value.args, self.axes(value), 0, None
        along = self.positions(value, [dim])
        places = tuple(along.index(n) if n in along else None for n in range(len(axes)))
        position = self.node(_Viewed(self.arange(self.dims[value][dim]), places), axes)
        for part in parts:
            node = self.window(_converted(self.whole(part), part, value), part, value, dim, start, 1, scatters=True)
            is_reached = ir.pointwise("ge", position, Node("integer", attr=start))
            joined = ir.pointwise("where", is_reached, node, joined) if joined else node
            start += part.shape[dim]
        assert joined is not None
        return joined

    def product(self, value: Value) -> Node:
        """The matrix's gradient is a sum over whole rows, so only their axes stay independent."""
        operand, matrix, *padding = value.args
        (rows, columns), summed = self.dims[value], () if padding else self.dims[operand][1]
        self.independent &= set(rows) - {*summed, *columns}
        self.products.append(Product(self.arguments[matrix], rows, summed, columns, *padding))
        node = _detached(self.whole(operand)) if padding else self.whole(operand)
        return Node("item", (Node("matmul", (node,), len(self.products) - 1),), 0)

    def custom(self, value: Value) -> Node:
        """A gradient that is not linear must see the whole of the one that arrives, and not one slice's share."""
        assert value.backward is not None
        (result, inputs, _), (cotangent, gradients) = value.args, value.backward
        if not value.kwargs.get("is_linear"):
            self.independent &= set(self.axes(value))
        attr = ir.CustomGradient(self.whole(cotangent), tuple(map(self.whole, gradients)))
        return Node("custom", tuple(map(self.whole, (result, *inputs))), attr)


def contiguous_strides(axes: Sequence[ir.Axis]) -> tuple[int, ...]:
    return strides_of([axis.size for axis in axes])


def _joined(runs: Iterable[Iterable[Any]]) -> tuple[Any, ...]:
    return tuple(item for run in runs for item in run)


def _is_bool(value: Value) -> bool:
    return value.dtype == torch.bool


def _detached(node: Node) -> Node:
    return Node("detach", (node,), None, 0, node.is_bool)


def _constant(number: Any, dtype: torch.dtype) -> Node:
    if dtype.is_floating_point or dtype == torch.bool:
        return ir.constant(bool(number) if dtype == torch.bool else float(rounding.rounded(number, dtype)))
    return Node("integer", attr=int(number))


def _converted(node: Node, source: Value, target: Value) -> Node:
    """The node of the source, as a boolean, an integer or a floating-point number if the target is one."""
    if is_integer(target):
        return node if is_integer(source) else Node("to_int", (node,))
    number = ir.pointwise("to_float", node) if is_integer(source) else node
    return (pointwise.as_bool if _is_bool(target) else pointwise.as_float)(Term(number))


def _pointwise(value: Value, node_of: Any) -> Node:
    numbers = [x for x in value.args if not isinstance(x, Value)]
    has_floats = any(x.dtype.is_floating_point for x in value.operands) or any(type(x) is float for x in numbers)
    compares_integers = value.name in rounding.MIRRORED and any(map(is_integer, value.operands)) and not has_floats
    if compares_integers or is_integer(value):
        return lower_integers(value, node_of)

    def number_of(operand: Value) -> Node:
        node: Node = node_of(operand)
        return ir.pointwise("to_float", node) if is_integer(operand) else node

    if dtype := rounding.narrow_dtype(value):
        if any(x.dtype not in (dtype, torch.bool) and x.op != "full" for x in value.operands):
            raise Refusal(f"the kernels do not round to {dtype} within a step")
        return rounding.lower_rounding(
            value, dtype, lambda x: _constant(x.args[0], dtype) if x.op == "full" else number_of(x)
        )
    return pointwise.lower_pointwise(value, number_of)
