"""Lays out a draft's tensors: it merges gates into few products, and blocks into few inputs and parameters."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import reduce
from typing import NamedTuple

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
from .pointwise import FLOATS

MAX_GATES = 8


class Packed(NamedTuple):
    """A step, and the value that each of its tensors holds."""

    step: ir.Step
    inputs: list[Value]
    params: list[Value]
    weights: list[Value]


def pack(lowered: Lowered, device: torch.device) -> Packed:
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
        add_tensor(blocks, _loadable(gather(selections, 1) if batched else _vector(selections), device), batched)
    for group in _groups(
        nodes, "product", lambda node: (node.args, node.width, node.attr.heads), lambda x: x.attr.weight
    ):
        for first in range(0, len(group), MAX_GATES):
            gates = group[first : first + MAX_GATES]
            places.update({node: ("matmul", len(weights), gate) for gate, node in enumerate(gates)})
            weight = ir.Weight(gates[0].args[0].width, gates[0].width, len(gates), gates[0].attr.heads)
            weights.append((weight, gather([gate.attr.weight for gate in gates], 0)))

    step = finish(lowered, places, *([spec for spec, _ in pairs] for pairs in (inputs, params, weights)))
    return Packed(step, *([value for _, value in pairs] for pairs in (inputs, params, weights)))


def finish(lowered: Lowered, places: dict[Node, tuple[str, int, int]], *tensors: Iterable[Hashable]) -> ir.Step:
    """The step, given its inputs, params and weights, and for each leaf or product its op, tensor and block."""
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

    nodes = tuple(draft.rewrite(lowered.nodes, rule))
    return ir.Step(*map(tuple, tensors), nodes[: len(states)], nodes[len(states) :])  # type: ignore[call-arg, arg-type]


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


def _loadable(value: Value, device: torch.device) -> Value:
    """Torch lets a tensor without axes be on the CPU. Adding it to zeros moves it without waiting for the GPU."""
    if value.device != device:
        scalar = value
        while scalar.op in graph.VIEWS:
            scalar = scalar.args[0]
        zeros = graph.derive("full", (0,), value.shape, value.dtype, device)
        value = _add(zeros, graph.reshape(scalar, ()))
    return value if value.dtype in (*FLOATS, torch.bool) else graph.cast(value, torch.float32)
