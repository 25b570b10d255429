"""Finds whether a step, or its gradient, is affine in its states, and if so its linear part.

An affine step is `new states = gains @ states + offsets` at each unit, where neither depends on a state. Its linear
part is the same graph without the terms that no state reaches. The gradient of any step is affine in the gradients of
its states, unless an autograd.Function says otherwise.
"""

from __future__ import annotations

from collections.abc import Sequence

from .. import ir
from ..ir import Node
from .zero_gradients import GUARD


def linear_part(results: Sequence[Node], variable: str) -> tuple[Node, ...] | None:
    """`variable` is "state" or "d_state". It is None unless the results are affine in those, unit by unit."""
    linear: dict[Node, Node | None] = {}  # for each node that a state reaches. None says that it is not affine
    for node in ir.topological_order(results):
        if node.op == variable:
            linear[node] = node
        elif node.op == "where" and node.attr == GUARD:  # it replaces only a NaN, and a gain may be NaN
            if node.args[2] in linear:
                linear[node] = linear[node.args[2]]
        elif reached := [linear[arg] for arg in node.args if arg in linear]:
            linear[node] = _of_operator(node, [linear.get(arg) for arg in node.args]) if all(reached) else None
    parts = [linear.get(result, ir.constant(0)) for result in results]
    return tuple(filter(None, parts)) if all(parts) else None


def _of_operator(node: Node, parts: Sequence[Node | None]) -> Node | None:
    """`parts` has the linear part of each argument, or None for one that no state reaches."""
    match node.op, *parts:
        case ("add" | "sub", Node() as left, Node() as right):
            return ir.pointwise(node.op, left, right)
        case ("add" | "sub", Node() as part, None) | ("add", None, Node() as part):
            return part
        case ("sub", None, Node() as part) | ("neg", Node() as part):
            return ir.pointwise("neg", part)
        case ("mul" | "div", Node() as part, None):
            return ir.pointwise(node.op, part, node.args[1])
        case ("mul", None, Node() as part):
            return ir.pointwise("mul", part, node.args[0])
        case ("where", None, _, _):
            return ir.pointwise("where", node.args[0], parts[1] or 0, parts[2] or 0)
    return None
