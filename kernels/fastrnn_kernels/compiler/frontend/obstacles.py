"""Lists all that keeps a recurrence from our kernels, since the lowering stops at the first obstacle."""

from __future__ import annotations

from collections.abc import Sequence

from .aten import graph
from .aten.graph import Kind, Value
from .lowering import pointwise, reductions
from .lowering.products import PRODUCTS
from .refusal import Refusal

# What a user can do about a reason that holds these words. The first that matches applies.
ADVICE = {
    "mixes the rows": "Keep each row of the batch to itself, as layer norm does",
    "neither matrix": "The kernels multiply only by a weight that all rows and steps share",
    "matrix for each": "The kernels multiply only by a weight that all rows and steps share",
    "rounding_mode": "Divide, and then call floor or trunc",
    "a state is of": "Carry it as real floating-point numbers",
    "do not round": "Leave the cast out",
    "cannot run inside": "Apply it only to the input or to an output, or write it with pointwise operators and sums",
}


def all_obstacles(new_states: Sequence[Value], first: Sequence[Refusal]) -> list[Refusal]:
    """The lowering's own refusals, and one for each further operator that it has no rule for. Each has its advice."""
    found = {(refusal.reason, refusal.line): None for refusal in first}
    for value in graph.ancestors(new_states) if first else ():
        if value.kind == Kind.RECURRENT and (reason := _lacks_rule(value)):
            found[reason, value.line] = None
    return [Refusal(_with_advice(reason), line) for reason, line in found]


def _lacks_rule(value: Value) -> str:
    if value.name in PRODUCTS:
        is_fixed = any(factor.kind == Kind.FIXED for factor in value.args[-2:])
        return "" if is_fixed else f"neither matrix of {value.name} is the same at every step"
    is_known = value.name in (*graph.VIEWS, "argument", "cat", "cast", "custom", "getitem", "native_layer_norm")
    return "" if is_known or pointwise.has_rule(value) or reductions.reduction_of(value) else no_rule(value)


def no_rule(value: Value) -> str:
    name = (value.args[0] if value.op == "getitem" else value).name
    if name == "cast":
        name = f"cast to {value.dtype}"
    elif value.kwargs.get("rounding_mode"):
        name = f"{name} with a rounding_mode"
    elif value.dtype.is_complex:
        name = f"complex {name}"
    if value.dtype in pointwise.COUNTS and name in pointwise.COUNTING:
        return f"{name} mixes the state with integers that may be too large for fp32"
    return f"{name} of a value that depends on the state cannot run inside the kernels"


def _with_advice(reason: str) -> str:
    return next((f"{reason} ({advice})" for words, advice in ADVICE.items() if words in reason), reason)
