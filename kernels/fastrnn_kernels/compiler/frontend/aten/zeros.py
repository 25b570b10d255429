"""Proves that the backward of an autograd.Function maps a gradient of zero to zero.

Autograd does not call it at a step that no gradient reaches. A scan calls it at every step, with zeros at those.
"""

from __future__ import annotations

from typing import Any

import torch

from .... import _compat
from .. import trees
from . import graph
from .graph import Backward, Value

PRODUCTS = ("mul", "mm", "bmm", "dot", "logical_and", "bitwise_and")
# These only move the elements of their first argument, or select among them.
MOVING = (*graph.VIEWS, "detach", "flip", "roll", "index", "index_select", "gather", "amax", "amin")
# These give zero where their first argument is all zeros. So do ATen's derivatives, whose names end in "_backward".
SCALING = ("div", "copysign", "sum", "mean", "cumsum", "std", "var", "linalg_vector_norm", "renorm", "tril", "triu")


def keeps_zero(backward: Backward) -> bool:
    numbers: dict[Value, Any] = {backward.cotangent: 0}  # of the values that are then full of one number
    with _compat.dynamo.without_dispatch_modes():
        for value in graph.ancestors(backward.gradients, numbers):
            numbers[value] = _number(value, numbers)
    return all(numbers[gradient] == 0 for gradient in backward.gradients)


def _number(value: Value, numbers: dict[Value, Any]) -> Any:
    """The number that all of the value's elements are, or None if that is not known."""
    name, args = value.name, trees.map_leaves(lambda x: numbers[x] if isinstance(x, Value) else x, value.args)
    if not value.operands:
        return args[0] if name == "full" else None
    if name in PRODUCTS and 0 in args:
        return 0
    if (name in SCALING or name.endswith("_backward")) and args[0] == 0:
        return 0
    if name in MOVING or (name in ("max", "min") and len(value.operands) == 1):
        return args[0]
    if name == "cast":
        return args[0] if args[0] in (0, 1) or value.dtype.is_floating_point else None
    if name == "getitem":
        return args[0] if value.args[1] == 0 else None
    if name == "cat":
        return _common(args[0])
    if name in ("where", "masked_fill"):
        condition, chosen, otherwise = args if name == "where" else (args[1], args[2], args[0])
        return _common([chosen, otherwise]) if condition is None else chosen if condition else otherwise
    if name == "constant_pad_nd":
        return _common([args[0], args[2] if len(args) > 2 else 0])
    if name in ("addmm", "addcmul"):
        return args[0] if 0 in args[1:3] and args[0] == 0 else None
    if name == "convolution":
        return 0 if args[0] == 0 and value.args[2] is None else None
    if name == "clamp" and args[0] == 0 and _are_opposite(*value.args[1:]):
        return 0
    if (graph.is_pointwise(value) or name == "hardtanh") and all(numbers[x] is not None for x in value.operands):
        return _evaluated(value, numbers)
    return None


def _common(numbers: list[Any]) -> Any:
    return numbers[0] if len(set(numbers)) == 1 else None


def _are_opposite(low: Any = None, high: Any = None) -> bool:
    """Whether these are the bounds -limit and limit, between which zero lies."""
    return isinstance(low, Value) and low.name == "neg" and low.args[0] is high


def _evaluated(value: Value, numbers: dict[Value, Any]) -> Any:
    def tensor(x: Any) -> Any:
        return torch.tensor([numbers[x]], device="cpu").to(x.dtype) if isinstance(x, Value) else x

    args, kwargs = trees.map_leaves(tensor, (value.args, value.kwargs))
    return trees.leaves(value.op(*args, **kwargs))[0].item()
