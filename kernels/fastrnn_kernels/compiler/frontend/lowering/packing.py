"""Lays out a draft's tensors: it merges gates into few products, and blocks into few inputs and parameters."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from typing import NamedTuple, TypeVar

import torch

from ... import ir
from ...ir import Node
from ..aten import graph
from ..aten.graph import Kind, Value
from . import draft
from .biases import gemm_of
from .gather import gather, position
from .indexing import Index, Selection
from .lower import Lowered

MAX_GATES = 8
Spec = TypeVar("Spec")


class Packed(NamedTuple):
    """A step, and the value that each of its tensors holds."""

    step: ir.Step
    inputs: list[Value]
    params: list[Value]
    weights: list[Value]


def pack(lowered: Lowered, device: torch.device, dtype: torch.dtype) -> Packed:
    nodes = draft.all_nodes(lowered.nodes)
    inputs: list[tuple[ir.Input, Value]] = []
    params: list[tuple[ir.Param, Value]] = []
    weights: list[tuple[ir.Weight, Value]] = []
    places: dict[Node, tuple[str, int, int]] = {}

    def add_tensor(blocks: list[Node], value: Value, batched: bool) -> None:
        width, is_bool = blocks[0].width, blocks[0].is_bool
        is_input = value.kind != Kind.FIXED
        op, number = ("input", len(inputs)) if is_input else ("param", len(params))
        places.update({node: (op, number, block) for block, node in enumerate(blocks)})
        if is_input:
            inputs.append((ir.Input(width, len(blocks), is_bool), value))
        else:
            params.append((ir.Param(width, len(blocks), batched, is_bool), value))

    for gates in _groups(nodes, "projection", gemm_of, lambda node: node.attr.weight):
        add_tensor(gates, _projected([gate.attr for gate in gates]), batched=True)
    for blocks in _groups(nodes, "load", _tensor_of, lambda node: node.attr):
        value, index = blocks[0].attr
        batched = value.kind != Kind.FIXED or any(index.rows)
        selections = [block.attr for block in blocks]
        tensor = gather(selections, 1) if batched else _vector(selections)
        add_tensor(blocks, _loadable(tensor, device, dtype), batched)
    heads = _common_heads(nodes)
    for group in _groups(nodes, "product", _matmul_of, lambda node: node.attr.weight):
        for first in range(0, len(group), MAX_GATES):
            gates = group[first : first + MAX_GATES]
            places.update({node: ("matmul", len(weights), gate) for gate, node in enumerate(gates)})
            weight = ir.Weight(gates[0].args[0].width, gates[0].width, len(gates), heads)
            matrix = gather([gate.attr.weight for gate in gates], 0)
            weights.append((weight, _with_fewer_heads(matrix, weight, gates[0].attr.heads // heads)))

    roots, count = _placed(lowered, places), sum(map(len, lowered.state_parts))
    step = ir.Step(_specs(inputs), _specs(params), _specs(weights), roots[:count], roots[count:])
    return Packed(step, *([value for _, value in pairs] for pairs in (inputs, params, weights)))


def _specs(pairs: Sequence[tuple[Spec, Value]]) -> tuple[Spec, ...]:
    return tuple(spec for spec, _ in pairs)


def _placed(lowered: Lowered, places: dict[Node, tuple[str, int, int]]) -> tuple[Node, ...]:
    """The draft's results in the IR, given the op, the tensor and the block of each leaf and product."""
    states = [(state, units) for state, parts in enumerate(lowered.state_parts) for units in parts]

    def rule(old: Node, node: Node) -> Node:
        if old.op == "state":
            return Node("state", (), states.index(old.attr), old.width)
        if old not in places:
            return node
        op, number, block = places[old]
        if op == "matmul":
            return Node("item", (Node(op, node.args, number, old.width),), block, old.width)
        return Node(op, (), (number, block), old.width, old.is_bool)

    return tuple(draft.rewrite(lowered.nodes, rule))


def _matmul_of(product: Node) -> Hashable:
    """Products for which this is equal are the gates of one matmul."""
    return product.args, product.width, product.attr.heads


def _common_heads(nodes: Sequence[Node]) -> int:
    """All weights of a step have the same heads, and every width is a multiple of that number."""
    heads = [node.attr.heads for node in nodes if node.op == "product"]
    return math.gcd(*heads, *(node.width for node in nodes)) if heads else 1


def _with_fewer_heads(matrix: Value, weight: ir.Weight, merged: int) -> Value:
    """The matrix of `weight`, from one in which each of its heads is `merged` heads. The new blocks are zeros."""
    if merged == 1:
        return matrix
    columns = matrix.shape[1]
    blocks = graph.reshape(
        matrix, (weight.gates * weight.heads, merged, weight.width // weight.heads // merged, columns)
    )
    own = [graph.narrow(blocks, 1, head, 1) for head in range(merged)]
    rows = [
        graph.derive(torch.ops.aten.constant_pad_nd.default, (block, pads), (*block.shape[:3], merged * columns))
        for head, block in enumerate(own)
        for pads in [(head * columns, (merged - 1 - head) * columns)]
    ]
    return graph.reshape(graph.cat(rows, 1), (matrix.shape[0], merged * columns))


def _groups(
    nodes: Sequence[Node], op: str, key: Callable[[Node], Hashable], source: Callable[[Node], Selection]
) -> list[list[Node]]:
    groups: dict[Hashable, list[Node]] = {}
    for node in nodes:
        if node.op == op:
            groups.setdefault(key(node), []).append(node)
    return [sorted(group, key=lambda node: position(source(node))) for group in groups.values()]


def _tensor_of(load: Node) -> Hashable:
    """Loads for which this is equal are the blocks of one tensor. A column is always a tensor of its own."""
    return (load.attr.value, load.attr.at.rows, load.width) if load.width else load


def _vector(selections: Sequence[Selection]) -> Value:
    """The elements that all rows of the batch share."""
    matrix = gather([Selection(value, Index(index.rows[:1], index.units)) for value, index in selections], 1)
    return graph.reshape(matrix, (matrix.numel,))


def _projected(gates: Sequence[draft.Projection]) -> Value:
    dtype = gates[0].dtype
    x = graph.cast(gather([gates[0].operand], 1), dtype)
    weight = graph.cast(gather([gate.weight for gate in gates], 0), dtype)
    biases = [_vector(layer) for layer in zip(*(gate.biases for gate in gates), strict=True)]
    bias = graph.cast(reduce(_add, biases), dtype) if biases else None
    return graph.derive("linear", (x, weight, bias), (x.shape[0], weight.shape[0]))


def _add(first: Value, second: Value) -> Value:
    return graph.derive(torch.ops.aten.add.Tensor, (first, second), first.shape)


def _loadable(value: Value, device: torch.device, dtype: torch.dtype) -> Value:
    """Torch lets a tensor without axes be on the CPU. Adding it to zeros moves it without waiting for the GPU."""
    if value.kind != Kind.FIXED:
        value = graph.cast(value, value.dtype, device)
    elif value.device != device:
        scalar = value
        while scalar.op in graph.VIEWS:
            scalar = scalar.args[0]
        zeros = graph.derive("full", (0,), value.shape, value.dtype, device)
        value = _add(zeros, graph.reshape(scalar, ()))
    widest = torch.promote_types(dtype, torch.float32)
    return (
        value
        if value.dtype in (torch.bool, torch.float16, torch.bfloat16, torch.float32)
        else graph.cast(value, widest)
    )
