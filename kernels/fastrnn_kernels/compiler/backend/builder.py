"""Makes nodes so that two which compute the same value are the same object, and simplifies them on the way."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from functools import reduce
from typing import Any

from .. import ir
from ..ir import Node


class Builder:
    def __init__(self, is_users: bool = True) -> None:
        self._is_users = is_users
        self._nodes: dict[Hashable, Node] = {}

    def node(self, op: str, args: Sequence[Node] = (), attr: Any = None, width: int = 0, is_bool: bool = False) -> Node:
        identity = repr(attr) if op == "constant" else attr  # 0.0 equals -0.0, and NaN equals nothing
        key = op, tuple(args), identity, width, is_bool
        return self._nodes.setdefault(key, Node(op, tuple(args), attr, width, is_bool))

    def apply(self, op: str, *operands: Node | float) -> Node:
        """One of `ir.POINTWISE`."""
        args = [x if isinstance(x, Node) else self.node("constant", attr=float(x)) for x in operands]
        if op == "pow" and args[1].op == "constant" and (power := self._power(args[0], args[1].attr)):
            return power
        if op == "mul" and _is_one(args[0]):
            return args[1]
        if op in ("mul", "div") and _is_one(args[1]):
            return args[0]
        if op == "add" and all(arg.op == "add" and arg.args[1].op == "param" for arg in args):
            (a, bias), (b, other_bias) = args[0].args, args[1].args
            # Two biases become one, which takes half the registers and is added once before the loop.
            # That changes the order of a sum, which a user's cell can rely on only where no product is in it.
            if not self._is_users or _is_gate(a) or _is_gate(b):
                return self.apply("add", self.apply("add", a, self.apply("add", bias, other_bias)), b)
        made = ir.pointwise(op, *args)
        return self.node(op, args, None, made.width, made.is_bool)

    def add(self, terms: Iterable[Node]) -> Node:
        return reduce(lambda total, term: self.apply("add", total, term), terms)

    def broadcast(self, column: Node, width: int) -> Node:
        return self.node("broadcast", (column,), None, width, column.is_bool) if width else column

    def zero(self, width: int) -> Node:
        return self.broadcast(self.node("constant", attr=0.0), width)

    def row_sum(self, blocks: Sequence[Node]) -> Node:
        """Blocks of one width are added first, so that a program reduces each width once."""
        widths = dict.fromkeys(block.width for block in blocks)
        return self.node("row_sum", [self.add(block for block in blocks if block.width == width) for width in widths])

    def moments(self, blocks: Sequence[Node]) -> tuple[Node, Node]:
        """The mean and the variance."""
        both = self.node("moments", blocks)
        return self.node("item", (both,), 0), self.node("item", (both,), 1)

    def copy(self, roots: Iterable[Node], copies: dict[Node, Any], values_only: bool = False) -> list[Node]:
        """Rebuilds a graph, and adds to `copies` what became of each node. Those already there are not rebuilt.

        With `values_only`, it drops the nodes that affect only the gradient.
        """
        roots = list(roots)
        for old in ir.topological_order(roots, copies):
            args = [copies[arg] for arg in old.args]
            if old.op in ir.POINTWISE:
                copies[old] = self.apply(old.op, *args)
            elif old.op == "row_sum":
                copies[old] = self.row_sum(args)
            elif old.op in ("detach", "custom") and values_only:
                copies[old] = args[0]
            else:
                copies[old] = self.node(old.op, args, old.attr, old.width, old.is_bool)
        return [copies[root] for root in roots]

    def _power(self, base: Node, exponent: float) -> Node | None:
        """The exponents for which torch also uses a cheaper operation."""
        if exponent in (0.5, -0.5):
            return self.apply("sqrt" if exponent > 0 else "rsqrt", base)
        if exponent in (1, 2, 3, 4):
            return reduce(lambda product, _: self.apply("mul", product, base), range(int(exponent) - 1), base)
        if exponent in (-1, -2):
            return self.apply("div", 1, self.apply("pow", base, -exponent))
        return None


def _is_gate(node: Node) -> bool:
    return node.op == "item" and node.args[0].op == "matmul"


def _is_one(node: Node) -> bool:
    return node.op == "constant" and node.attr == 1
