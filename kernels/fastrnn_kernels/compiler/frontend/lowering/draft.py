"""A step in the IR's nodes, before its tensors are laid out. Four kinds of node name parts of the graph's values:

| `op`       | `args`  | `attr`         | Value                                                            |
|------------|---------|----------------|------------------------------------------------------------------|
| state      |         | (index, units) | Some units of one of the cell's states                           |
| load       |         | `Selection`    | Elements of a value that torch computes before the loop          |
| projection |         | `Projection`   | One gate of a product that torch can compute before the loop     |
| product    | operand | `Product`      | One gate of a product in the loop                                |
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ...ir import CustomGradient, Node, topological_order
from .indexing import Selection


class Projection(NamedTuple):
    operand: Selection
    weight: Selection  # a row for each unit of the result
    dtype: torch.dtype


class Product(NamedTuple):
    weight: Selection
    heads: int
    dtype: torch.dtype


def reads(node: Node) -> list[Node]:
    """The node's arguments, and the gradients of a `custom` node."""
    gradients = node.attr.gradients if node.op == "custom" else ()
    return [*node.args, *(gradient for gradient in gradients if gradient is not None)]


def all_nodes(roots: Iterable[Node]) -> list[Node]:
    """Every node that the roots need in either pass, each after those that it reads."""
    return topological_order(roots, reads=reads)


def rewrite(roots: Sequence[Node], rule: Callable[[Node, Node], Node]) -> list[Node]:
    """Replaces each node by `rule(the node, the node with its arguments replaced)`, and merges equal nodes."""
    new: dict[Node, Node] = {}
    for node in all_nodes(roots):
        new[node] = rule(node, _with_reads(node, new))
    return merge_equal([new[root] for root in roots])


def merge_equal(roots: Sequence[Node]) -> list[Node]:
    new: dict[Node, Node] = {}
    known: dict[Any, Node] = {}
    for node in all_nodes(roots):
        rebuilt = _with_reads(node, new)
        attr = repr(node.attr) if node.op == "constant" else id(node) if node.op == "cotangent" else rebuilt.attr
        new[node] = known.setdefault((node.op, rebuilt.args, attr, node.width), rebuilt)
    return [new[root] for root in roots]


def _with_reads(node: Node, new: dict[Node, Node]) -> Node:
    attr = node.attr
    if node.op == "custom":
        attr = CustomGradient(attr.cotangent, tuple(new.get(gradient) for gradient in attr.gradients))
    return replace(node, args=tuple(new[arg] for arg in node.args), attr=attr) if node.args else node
