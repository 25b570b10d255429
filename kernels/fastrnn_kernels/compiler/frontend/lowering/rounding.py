"""Torch rounds a number to the 16-bit dtype that it is compared with or stored in. A marker such as -999 needs that.

The kernels compute in fp32, so a marker may reach a comparison rounded, from a tensor, or as it is, from arithmetic. A
comparison with a number that has to be rounded therefore takes every value that rounds alike as equal to it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from ...ir import Node
from ..aten.graph import Value
from .pointwise import RULES, Term, apply, as_bool, as_float

NARROW = (torch.float16, torch.bfloat16)
MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
SELECTING = ("where", "masked_fill", "clamp", "clamp_min", "clamp_max", "maximum", "minimum", "threshold")


def rounded(number: float, dtype: torch.dtype) -> float:
    return torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item() if dtype in NARROW else number


def narrow_dtype(value: Value) -> torch.dtype | None:
    """The 16-bit dtype to which the operator rounds its arguments, if it compares them or selects among them."""
    if value.name not in (*MIRRORED, *SELECTING):
        return None
    dtypes = {x.dtype for x in value.operands if x.shape and x.dtype.is_floating_point}  # which decide the promotion
    return dtypes.pop() if len(dtypes) == 1 and dtypes <= {*NARROW} else None


def lower_rounding(value: Value, dtype: torch.dtype, operand: Callable[[Value], Node]) -> Node:
    """As `lower_pointwise`, for a value that has a `narrow_dtype`."""
    if value.name in MIRRORED:
        for name, (x, other) in (value.name, value.args), (MIRRORED[value.name], value.args[::-1]):
            number = other.args[0] if isinstance(other, Value) and other.op == "full" else other
            if isinstance(x, Value) and not isinstance(number, Value) and rounded(number, dtype) != number:
                return _compare(name, Term(operand(x)), *_rounding_alike(number, dtype)).node

    def argument(given: Any) -> Any:
        if not isinstance(given, Value):
            return given if given is None else rounded(given, dtype)
        return Term(operand(given))

    args = [*map(argument, value.args)]
    if value.name == "threshold" and value.device.type == "cpu":  # where torch compares in fp32
        args[1] = value.args[1]
    result = RULES[value.name](*args, **value.kwargs)
    return as_bool(result) if value.dtype == torch.bool else as_float(result)


def _compare(name: str, x: Term, lowest: float, highest: float) -> Term:
    if name not in ("eq", "ne"):
        return apply(name, x, lowest if name in ("lt", "ge") else highest)
    is_equal = apply("ge", x, lowest) & apply("le", x, highest)
    return is_equal if name == "eq" else apply("logical_not", is_equal)


def _rounding_alike(number: float, dtype: torch.dtype) -> list[float]:
    """The lowest and the highest fp32 number that round as this one does."""
    centre = torch.tensor(rounded(number, dtype), dtype=dtype, device="cpu")
    neighbours = centre.nextafter(centre.new_tensor([-math.inf, math.inf]))
    ties = ((centre.double() + neighbours.double()) / 2).float()
    return ties.where(ties.to(dtype) == centre, ties.nextafter(centre.float())).tolist()
