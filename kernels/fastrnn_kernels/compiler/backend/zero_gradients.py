"""Keeps a gradient that arrives as zero from becoming NaN on its way.

Autograd skips a result that the loss leaves out. The kernels give it a gradient of zero, which is the same unless a
slope on its way is infinite or NaN, as that of a logged entropy may be.

A term's *roots* are the arriving gradients that reach it unit by unit. What comes out of an exchange is a new root.
Where all roots of a term are zero, a NaN in it becomes zero. That happens as late as possible: where the term joins one
with other roots, enters an exchange, or leaves the step. A zero that arises within the step is no root, so the NaN that
torch gives for `where(mask, sqrt(x), 0)` stays.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

from .. import ir
from ..ir import Node
from .builder import Builder
from .schedule import EXCHANGES

GUARD = "guard"  # the `attr` of a `where` that turns such a NaN into zero


class _Term(NamedTuple):
    value: Node
    roots: tuple[Node, ...]  # none for a value of the forward pass
    is_safe: bool  # it cannot be NaN where all its roots are zero


class ZeroGradients:
    def __init__(self, build: Builder) -> None:
        self._build, self._terms = build, dict[Node, _Term]()

    def keep_zero(self, results: Sequence[Node]) -> list[Node]:
        for node in ir.topological_order(results, self._terms):
            self._terms[node] = self._rebuilt(node, [self._terms[arg] for arg in node.args])
        return [self._safe(self._terms[result]).value for result in results]

    def _rebuilt(self, node: Node, args: list[_Term]) -> _Term:
        if node.op in ("d_state", "d_output"):
            return _Term(node, (node,), True)
        roots = tuple(dict.fromkeys(root for arg in args for root in arg.roots))
        if not roots and all(arg.value is old for arg, old in zip(args, node.args, strict=True)):
            return _Term(node, (), _is_finite(node))
        is_exchange = node.op in (*EXCHANGES, *ir.ACROSS_AXES)
        args = [self._safe(arg) if is_exchange or len(arg.roots) < len(roots) else arg for arg in args]
        value = self._build.node(node.op, [arg.value for arg in args], node.attr, node.width, node.is_bool)
        if is_exchange:
            return _Term(value, () if node.op == "moments" else (value,), True)  # moments are a pair, and no gradient
        if node.op == "div":
            return _Term(
                value, roots, args[0].is_safe and node.args[1].op == "constant" and abs(node.args[1].attr) >= 1
            )
        is_linear = node.op in ("add", "sub", "neg", "mul", "where", "broadcast")
        return _Term(value, roots, node.is_bool or (is_linear and all(arg.is_safe for arg in args)))

    def _safe(self, term: _Term) -> _Term:
        if term.is_safe or not term.roots:
            return term
        f = self._build.apply
        all_zero = reduce(partial(f, "logical_and"), [f("eq", root, 0) for root in term.roots])
        is_spurious = f("logical_and", all_zero, f("ne", term.value, term.value))
        plain = f("where", is_spurious, 0, term.value)
        return _Term(self._build.node("where", plain.args, GUARD, plain.width), term.roots, True)


def _is_finite(node: Node) -> bool:
    return node.is_bool or node.op == "to_float" or (node.op == "constant" and math.isfinite(node.attr))
