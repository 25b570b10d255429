"""Lowers the recurrent part of a graph to a draft, by asking each value for the elements that a result needs.

A request passes through views and pointwise operators, until it reaches a state, a product or a tensor that torch
computes beforehand. Asking for one gate thus gives that gate's node, however the gates were split. A request that
covers unlike parts raises `Split`, and whoever made it asks for each part in turn.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import NamedTuple, TypeVar

import torch

from ... import ir
from ...ir import Node
from ..aten import graph
from ..aten.graph import Graph, Kind, Value
from ..refusal import Refusal
from . import draft, indexing, pointwise, reductions, rounding
from .indexing import Index, Offsets, Partition, Selection, Split
from .pointwise import FLOATS, Term
from .products import PRODUCTS, factors

Part = TypeVar("Part")


class Lowered(NamedTuple):
    """`nodes` has the parts of all new states, and then those of all outputs. Each part is a list of units."""

    nodes: list[Node]
    state_parts: list[list[Offsets]]
    output_parts: list[list[Offsets]]


def lower(step: Graph, outputs: Sequence[Value], precisions: Iterable[torch.dtype]) -> Lowered:
    """A cast to one of `precisions` is left out, since the kernels compute in fp32 whatever the cell's dtype."""
    lowering = _Lowering(step, frozenset(precisions))
    try:
        while True:  # until a round has learnt nothing new about where tensors are cut, and which are computed anyway
            before = lowering.progress()
            lowered = lowering.run(outputs)
            if lowering.progress() == before:
                return lowered._replace(nodes=reductions.recognise_moments(draft.merge_equal(lowered.nodes)))
    except RecursionError:
        raise Refusal("the step is a chain of too many operators") from None


class _Lowering:
    def __init__(self, step: Graph, precisions: frozenset[torch.dtype]) -> None:
        self.step, self.precisions = step, precisions
        self.B = step.states[0].shape[0]
        # The kernels would round anything wider, such as a time stamp in float64, before they compute with it.
        self.exact_floats = precisions | {torch.float16, torch.bfloat16, torch.float32}
        self.partitions: dict[Value, Partition] = defaultdict(Partition)
        self.computed: set[Value] = set()  # by torch before the loop, so there is no use in computing them again
        self.nodes: dict[Selection, Node] = {}

    def progress(self) -> tuple[int, int]:
        return sum(partition.cuts for partition in self.partitions.values()), len(self.computed)

    def run(self, outputs: Sequence[Value]) -> Lowered:
        self.nodes = {}
        states = [self.results(*pair) for pair in zip(self.step.new_states, self.step.states, strict=True)]
        results = [*states, *(self.results(output) for output in outputs)]
        parts = [[units for units, _ in result] for result in results]
        return Lowered([node for result in results for _, node in result], parts[: len(states)], parts[len(states) :])

    def results(self, value: Value, state: Value | None = None) -> list[tuple[Offsets, Node]]:
        """The parts of an output, or of the new value of a state, which must be cut where the state is."""
        if value.shape[:1] != (self.B,) or not value.numel:
            raise Refusal(f"{value.name} gives a tensor that is empty or does not start with the batch")

        def lower_part(index: Index) -> Node:
            if state is not None:
                self.partitions[state].claim(index.units)
            return self.block(value, index)

        return _in_parts(indexing.whole(self.B, value.numel // self.B), lower_part)

    def block(self, value: Value, index: Index) -> Node:
        """As `node`, but never a boolean or a column."""
        node = pointwise.as_float(Term(self.node(value, index)))
        return node if node.width else Node("broadcast", (node,), None, len(index.units))

    def node(self, value: Value, index: Index) -> Node:
        selection = self.resolve(value, index)
        if selection not in self.nodes:
            self.nodes[selection] = self.lower(*selection)
        return self.nodes[selection]

    def operand(self, value: Value, index: Index, operand: Value) -> Node:
        return self.node(operand, indexing.broadcast(index, value.shape, operand.shape))

    def rounded_operand(self, value: Value, index: Index, dtype: torch.dtype, operand: Value) -> Node:
        """A fixed tensor of another dtype, such as a threshold without axes, is cast before the loop."""
        source, at = self.resolve(operand, indexing.broadcast(index, value.shape, operand.shape))
        if source.kind != Kind.FIXED or source.dtype in (dtype, torch.bool):
            return self.operand(value, index, operand)
        if source.op == "full":
            return ir.constant(rounding.rounded(source.args[0], dtype))
        return self.load(graph.cast(source, dtype), at)

    def resolve(self, value: Value, index: Index, product_dtype: torch.dtype | None = None) -> Selection:
        """The same elements, in the value that they were viewed or copied from."""
        while True:
            if value.op in graph.VIEWS:
                value, index = indexing.through_view(value, index)
            elif value.op == "cat" and value.kind == Kind.RECURRENT:
                value, index = indexing.through_cat(value, index)
            elif _is_float_cast(value) and (not self.rounds(value) or value.dtype == product_dtype):
                value = value.args[0]
            else:
                return Selection(value, index)

    def rounds(self, cast: Value) -> bool:
        """Whether the cast rounds to a dtype that the cell does not otherwise work in, and so is meant to round."""
        return cast.dtype not in self.precisions and torch.promote_types(cast.args[0].dtype, cast.dtype) != cast.dtype

    def lower(self, value: Value, index: Index) -> Node:
        if value.op == "full" and not value.dtype.is_complex:
            number = (
                rounding.rounded(value.args[0], value.dtype) if value.dtype.is_floating_point else int(value.args[0])
            )
            return ir.constant(bool(value.args[0]) if value.dtype == torch.bool else float(number))
        if self.is_loaded(value, index):
            return self.load(value, index)
        if _is_float_cast(value):
            raise Refusal(f"the kernels do not round to {value.dtype} within a step")
        if pointwise.has_rule(value):
            if dtype := rounding.narrow_dtype(value):
                return rounding.lower_rounding(value, dtype, partial(self.rounded_operand, value, index, dtype))
            return pointwise.lower_pointwise(value, lambda operand: self.operand(value, index, operand))
        if value.op in ("argument", "custom") or value.name in PRODUCTS:
            return self.partitioned(value, index)
        if value.op == "getitem" and value.args[0].name == "native_layer_norm" and value.args[1] == 0:
            return self.layer_norm(value.args[0], index)
        if reduction := reductions.reduction_of(value):
            return self.reduce(value, reduction, index)
        raise Refusal(f"{value.name} is not among the operators on rows of units")

    def is_loaded(self, value: Value, index: Index) -> bool:
        """Pointwise work on a sequence stays in the kernels, which saves a pass over it. Products are lowered too, but
        only to be merged with each other into projections."""
        if value.kind == Kind.RECURRENT:
            return False
        if value.kind == Kind.FIXED or value in self.computed or _is_float_cast(value):
            return True
        if value.name in ("mm", "addmm"):
            is_plain = (
                value.args[-1].kind == Kind.FIXED and value.args[-2].kind == Kind.SEQUENCE and value.args[-1].numel
            )
            rows, units = (indexing.coordinates(offsets, value.shape) for offsets in index)
            is_gate = not any(rows[1]) and len(set(units[0])) == 1 and not index.repeats_one_unit
            return not (is_plain and is_gate and value.dtype in self.exact_floats)
        is_exact = all(x.dtype in (*self.exact_floats, torch.bool) and x.device == value.device for x in value.operands)
        return not (pointwise.has_rule(value) and is_exact) or _compares_with_rounded(value)

    def load(self, value: Value, index: Index) -> Node:
        if value.dtype.is_complex:
            raise Refusal("the kernels have no complex numbers")
        self.needs(value)
        is_column = index.repeats_one_unit and (value.kind != Kind.FIXED or any(index.rows))
        selection = Selection(value, index.take([0]) if is_column else index)
        return Node("load", (), selection, 0 if is_column else len(index.units), value.dtype == torch.bool)

    def needs(self, value: Value) -> None:
        self.computed.update(x for x in graph.ancestors([value], self.computed) if x.kind == Kind.SEQUENCE and x.args)

    def partitioned(self, value: Value, index: Index) -> Node:
        """The nodes of a state, a product or an autograd.Function must not overlap."""
        if index.repeats_one_unit:
            return Node("row_sum", (self.block(value, index.take([0])),))
        self.partitions[value].claim(index.units)
        if value.name in PRODUCTS:
            return self.product(value, index)
        return self.state(value, index) if value.op == "argument" else self.custom(value, index)

    def state(self, value: Value, index: Index) -> Node:
        width = value.numel // self.B
        if index.rows != indexing.whole(self.B, width).rows or max(index.units) >= width:
            raise Refusal("the cell mixes the rows of the batch")
        if list(index.units) != sorted(set(index.units)):
            raise Refusal("the cell reorders or repeats the units of its state")
        return Node("state", (), (self.step.states.index(value), index.units), len(index.units))

    def product(self, value: Value, index: Index) -> Node:
        if value.dtype not in FLOATS or not value.args[-1].numel:
            raise Refusal(f"{value.name} is empty, or not of floating-point numbers")
        operand, weight, heads, head_of = factors(value, index)
        width, head_size = len(index.units), len(weight.at.units)

        def lower_part(part: Index) -> Node:
            """The product over some of the operand's units, such as one part of a concatenation."""
            positions = [position_of[unit] for unit in part.units]
            columns = [position for position in positions if position < head_size]
            if positions != [head * head_size + column for head in range(heads) for column in columns]:
                raise _ByHead
            matrix = self.resolve(weight.value, weight.at.take(columns), value.dtype)
            source = self.resolve(operand.value, part, value.dtype)
            if heads == 1 and source.value.kind != Kind.RECURRENT:
                self.needs(source.value)
                return Node("projection", (), draft.Projection(source, matrix, value.dtype), width)
            return Node("product", (self.block(*source),), draft.Product(matrix, heads, value.dtype), width)

        position_of = {unit: position for position, unit in enumerate(operand.at.units)}
        try:
            total = reduce(Term.__add__, [Term(node) for _, node in _in_parts(operand.at, lower_part)])
        except _ByHead:
            raise Split(head_of) from None
        total = total * value.kwargs.get("alpha", 1)
        if len(value.args) == 3 and (beta := value.kwargs.get("beta", 1)):
            total = total + Term(self.operand(value, index, value.args[0])) * beta
        return total.node

    def row(self, value: Value, starts: Index, dims: Sequence[int]) -> list[Node]:
        """The blocks of the row that starts at one element and runs along those axes."""
        if len(set(starts.units)) > 1:
            raise Split(starts.units)
        strides = indexing.strides_of(value.shape)
        offsets = indexing.grid([value.shape[dim] for dim in dims], [strides[dim] for dim in dims])
        row = Index(starts.rows, tuple(starts.units[0] + offset for offset in offsets))
        return [node for _, node in _in_parts(row, lambda part: self.block(value, part))]

    def reduce(self, value: Value, reduction: reductions.Reduction, index: Index) -> Node:
        operand, dims = reduction.operand, reduction.dims
        kept = [dim for dim in range(len(operand.shape)) if dim not in dims]
        strides = indexing.strides_of(operand.shape)
        starts = indexing.restride(index, tuple(operand.shape[dim] for dim in kept), [strides[dim] for dim in kept])
        count = math.prod(operand.shape[dim] for dim in dims)
        if len(set(starts.rows)) < self.B or not count:
            raise Refusal(f"{reduction.statistic} mixes the rows of the batch, or is over nothing")
        if count == 1 and reduction.statistic in ("sum", "mean"):
            return pointwise.as_float(Term(self.node(operand, starts)))
        return reductions.reduce_row(reduction, self.row(operand, starts, dims), count).node

    def layer_norm(self, call: Value, index: Index) -> Node:
        x, shape, weight, bias, eps = call.args
        dims = range(len(x.shape) - len(shape), len(x.shape))
        strides = [0 if dim in dims else stride for dim, stride in enumerate(indexing.strides_of(x.shape))]
        blocks = self.row(x, indexing.restride(index, x.shape, strides), dims)
        result = reductions.normalise(self.node(x, index), blocks, eps)
        result = result if weight is None else result * Term(self.operand(x, index, weight))
        return (result if bias is None else result + Term(self.operand(x, index, bias))).node

    def custom(self, value: Value, index: Index) -> Node:
        assert value.backward is not None
        result, inputs, _ = value.args
        if len(set(index.units)) < len(index.units):
            raise Refusal("the cell repeats the units of an autograd.Function's result")
        cotangent = Node("cotangent", width=len(index.units))
        self.nodes[Selection(value.backward.cotangent, index)] = cotangent
        args, gradients = [self.block(result, index)], []
        for given, gradient in zip(inputs, value.backward.gradients, strict=True):
            gradient = _before_summing(gradient, value.shape)
            args.append(self.block(given, indexing.broadcast(index, value.shape, given.shape)))
            gradients.append(self.block(gradient, index))
        for node in draft.all_nodes(gradients):
            if node.op in ("product", "row_sum", "moments") and cotangent in draft.all_nodes([node]):
                raise Refusal("the backward of an autograd.Function mixes units")
        return Node("custom", tuple(args), ir.CustomGradient(cotangent, tuple(gradients)), len(index.units))


class _ByHead(Exception):
    """The heads of a product differ in how their operands are made."""


def _in_parts(index: Index, lower_part: Callable[[Index], Part]) -> list[tuple[Offsets, Part]]:
    try:
        return [(index.units, lower_part(index))]
    except Split as split:
        groups = split.groups
    return [part for positions in groups for part in _in_parts(index.take(positions), lower_part)]


def _is_float_cast(value: Value) -> bool:
    if value.op != "cast":
        return False
    source = value.args[0]
    return value.dtype in FLOATS and source.dtype in FLOATS and value.device == source.device


def _compares_with_rounded(value: Value) -> bool:
    """Whether torch may round one of the tensors to the 16-bit dtype of another, before it compares them."""
    dtypes = {x.dtype for x in value.operands}
    return value.dtype == torch.bool and len(dtypes) > 1 and not dtypes.isdisjoint(rounding.NARROW)


def _before_summing(gradient: Value, shape: Offsets) -> Value:
    """The gradient of an input that was broadcast to that shape, as it was before it was summed to the input's."""
    padded = (1,) * (len(shape) - len(gradient.shape)) + gradient.shape
    if len(padded) == len(shape) and all(size in (1, full) for size, full in zip(padded, shape, strict=True)):
        if padded == shape:
            return gradient
        source = gradient
        while source.op in ("reshape", "cast"):
            source = source.args[0]
        if source.name == "neg":
            summand = _before_summing(graph.reshape(source.args[0], gradient.shape), shape)
            return graph.derive(source.op, (summand,), shape)
        total = reductions.reduction_of(source)
        if total and total.statistic == "sum" and total.operand.shape == shape:
            summed = tuple(1 if dim in total.dims else size for dim, size in enumerate(shape))
            if summed == padded:
                return total.operand
    raise Refusal("an autograd.Function of the state is not pointwise")
