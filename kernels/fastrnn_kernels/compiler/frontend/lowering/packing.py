"""Lays out a draft's tensors: it merges gates into few products, and blocks into few inputs and parameters."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

import torch

from ... import ir
from ...ir import Node
from ..aten import graph
from ..aten.graph import Kind, Value
from ..aten.linear import linear, transposed
from ..aten.rewriting import on_device
from . import draft
from .gather import gather, position
from .indexing import Index, Selection
from .lower import Lowered

MAX_GATES = 8
Spec = TypeVar("Spec")


class Matrix(NamedTuple):
    """A weight whose gates may come from several tensors. The executor stacks the pieces."""

    pieces: tuple[Value, ...]
    gates: tuple[int, ...]  # how many each piece has


class PackedStep(NamedTuple):
    """A step, and the value that each of its tensors holds."""

    step: ir.Step
    inputs: list[Value]
    params: list[Value]
    weights: list[Matrix]
    projected: dict[int, Matrix]  # the weight of each input that is a projection


def pack(lowered: Lowered, device: torch.device, dtype: torch.dtype) -> PackedStep:
    nodes = draft.all_nodes(lowered.nodes)
    inputs: list[tuple[ir.Input, Value]] = []
    params: list[tuple[ir.Param, Value]] = []
    weights: list[tuple[ir.Weight, Matrix]] = []
    projected: dict[int, Matrix] = {}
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

    for gates in _groups(nodes, "projection", _gemm_of, lambda node: node.attr.weight):
        operand, _, product_dtype = gates[0].attr
        matrix, x = _matrix(gates), graph.cast(gather([operand], 1), product_dtype)
        if x.kind == Kind.FIXED:
            add_tensor(gates, _loadable(_fixed_product(x, matrix), device, dtype), batched=True)
        else:
            projected[len(inputs)] = matrix
            add_tensor(gates, linear(x, matrix.pieces, product_dtype), batched=True)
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
            matrix, merged = _matrix(gates), gates[0].attr.heads // heads
            pieces = tuple(_with_fewer_heads(piece, weight, merged) for piece in matrix.pieces)
            weights.append((weight, matrix._replace(pieces=pieces)))

    roots, count = _placed(lowered, places), sum(map(len, lowered.state_parts))
    step = ir.Step(_specs(inputs), _specs(params), _specs(weights), roots[:count], roots[count:])
    return PackedStep(step, [x for _, x in inputs], [x for _, x in params], [x for _, x in weights], projected)


def _matrix(gates: Sequence[Node]) -> Matrix:
    runs = [list(run) for _, run in itertools.groupby([gate.attr.weight for gate in gates], lambda rows: rows.value)]
    return Matrix(tuple(gather(run, 0) for run in runs), tuple(map(len, runs)))


def _fixed_product(x: Value, matrix: Matrix) -> Value:
    """An operand that is the same at every step, such as a context in a `cat` with the state, is multiplied once."""
    (weight,) = matrix.pieces
    factors = x, transposed(graph.cast(weight, x.dtype))
    return graph.derive(torch.ops.aten.mm.default, factors, (x.shape[0], weight.shape[0]))


def _specs(pairs: Sequence[tuple[Spec, object]]) -> tuple[Spec, ...]:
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


def _gemm_of(projection: Node) -> Hashable:
    """Projections for which this is equal are the gates of one GEMM. Only that of a sequence can stack weights."""
    operand, weight, dtype = projection.attr
    return operand, dtype, projection.width, weight.value if operand.value.kind == Kind.FIXED else None


def _matmul_of(product: Node) -> Hashable:
    """Products for which this is equal are the gates of one matmul."""
    return product.args, product.width, product.attr.heads


def _common_heads(nodes: Sequence[Node]) -> int:
    """All weights of a step have the same heads, and every width is a multiple of that number."""
    heads = [node.attr.heads for node in nodes if node.op == "product"]
    return math.gcd(*heads, *(node.width for node in nodes)) if heads else 1


def _with_fewer_heads(matrix: Value, weight: ir.Weight, merged: int) -> Value:
    """Gates of `weight`, from a matrix in which each of its heads is `merged` heads. The new blocks are zeros."""
    if merged == 1:
        return matrix
    columns, head_width = matrix.shape[1], weight.width // weight.heads
    blocks = graph.reshape(matrix, (matrix.shape[0] // head_width, merged, head_width // merged, columns))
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


def _loadable(value: Value, device: torch.device, dtype: torch.dtype) -> Value:
    value = on_device(value, device)
    widest = torch.promote_types(dtype, torch.float32)
    return (
        value
        if value.dtype in (torch.bool, torch.float16, torch.bfloat16, torch.float32)
        else graph.cast(value, widest)
    )
