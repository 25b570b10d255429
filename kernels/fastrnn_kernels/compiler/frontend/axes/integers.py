"""ATen's pointwise operators on integers in the IR's primitives. The kernels compute all integers in int64."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from ... import ir
from ...ir import Node
from ..aten.graph import Value
from ..refusal import Refusal

DIVISIONS = ("remainder", "floor_divide", "div")


def is_integer(value: Value) -> bool:
    return not value.dtype.is_floating_point and value.dtype != torch.bool


def _apply(op: str, *args: Node) -> Node:
    return Node(f"int_{op}", args)


def _negated(x: Node) -> Node:
    return _apply("sub", Node("integer", attr=0), x)


def _clamp(x: Node, low: Node | None = None, high: Node | None = None) -> Node:
    for bound, is_within in (low, "gt"), (high, "lt"):
        x = x if bound is None else ir.pointwise("where", ir.pointwise(is_within, x, bound), x, bound)
    return x


def _floor_divide(x: Node, divisor: Node) -> Node:
    return _apply("div", _apply("sub", x, _apply("mod", x, divisor)), divisor)


RULES: dict[str, Callable[..., Node]] = {
    **{op: partial(_apply, op) for op in ("add", "sub", "mul")},
    "rsub": lambda a, b: _apply("sub", b, a),
    "neg": _negated,
    "abs": lambda x: _clamp(x, _negated(x)),
    **dict.fromkeys(["clamp", "clamp_min", "maximum"], _clamp),
    **dict.fromkeys(["clamp_max", "minimum"], lambda x, high: _clamp(x, None, high)),
    "remainder": partial(_apply, "mod"),
    **dict.fromkeys(["floor_divide", "div"], _floor_divide),
}


def has_rule(value: Value) -> bool:
    """For a value of integers. Arithmetic in a narrower dtype would have to wrap around."""
    if value.name in ("where", "masked_fill"):
        return value.name == "where" or value.dtype == torch.int64
    if value.dtype != torch.int64 or value.name not in RULES:
        return False
    if value.name in DIVISIONS:
        divisor = value.args[1]
        return type(divisor) is int and divisor > 0 and value.kwargs.get("rounding_mode", "floor") == "floor"
    return not value.kwargs and not (value.name in ("add", "sub", "rsub") and len(value.args) > 2)


def lower_integers(value: Value, node_of: Callable[[Value], Node]) -> Node:
    """For a value that `has_rule`, a cast to integers, or a comparison of them."""

    def integer(x: Value | int) -> Node:
        if not isinstance(x, Value):
            return Node("integer", attr=int(x))
        return node_of(x) if is_integer(x) else Node("to_int", (node_of(x),))

    if value.op == "cast":
        if value.dtype != torch.int64:
            raise Refusal(f"a cast to {value.dtype} cannot run inside the kernels")
        return integer(value.args[0])
    if value.name in ("where", "masked_fill"):
        mask, *choices = value.args if value.name == "where" else (value.args[1], value.args[2], value.args[0])
        return ir.pointwise("where", node_of(mask), *map(integer, choices))
    if value.dtype == torch.bool:
        return ir.pointwise(value.name, *map(integer, value.args))
    return RULES[value.name](*(x if x is None else integer(x) for x in value.args))
