"""ATen's pointwise operators in the IR's primitives, with torch's values and gradients at ties and infinities too.

A rule takes the arguments of the operator of its name. Where a branch of `where` could overflow, its argument is
replaced first: autograd multiplies the unused branch's derivative by zero, and zero times infinity is NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import torch

from ... import ir
from ...ir import Node
from ..aten.graph import VIEWS, Kind, Value
from ..aten.replay import isolated_autograd

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Counts of booleans are exact in floating point, under the operators that keep integers whole.
COUNTS, COUNTING = (torch.int32, torch.int64), ("cast", "add", "sub", "rsub", "mul", "neg", "abs", "where")


class Term:
    """A node with Python's operators."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def __add__(self, other: Any) -> Term:
        return apply("add", self, other)

    def __sub__(self, other: Any) -> Term:
        return apply("sub", self, other)

    def __rsub__(self, other: Any) -> Term:
        return apply("sub", other, self)

    def __mul__(self, other: Any) -> Term:
        return self if other == 1 else apply("mul", self, other)

    def __truediv__(self, other: Any) -> Term:
        return self if other == 1 else apply("div", self, other)

    def __neg__(self) -> Term:
        return apply("neg", self)

    def __lt__(self, other: Any) -> Term:
        return apply("lt", self, other)

    def __gt__(self, other: Any) -> Term:
        return apply("gt", self, other)

    def __and__(self, other: Any) -> Term:
        return apply("logical_and", self, other)

    __radd__, __rmul__ = __add__, __mul__


def as_float(operand: Any) -> Node:
    if not isinstance(operand, Term):
        return ir.constant(float(operand))
    node = operand.node
    if node.op == "constant":
        return ir.constant(float(node.attr))
    return ir.pointwise("to_float", node) if node.is_bool else node


def as_bool(operand: Any) -> Node:
    if not isinstance(operand, Term):
        return ir.constant(bool(operand))
    return operand.node if operand.node.is_bool else ir.pointwise("ne", operand.node, 0.0)


def apply(op: str, *operands: Any) -> Term:
    return Term(ir.pointwise(op, *map(as_bool if op.startswith("logical") else as_float, operands)))


def where(condition: Any, chosen: Any, otherwise: Any) -> Term:
    return Term(ir.pointwise("where", as_bool(condition), as_float(chosen), as_float(otherwise)))


def detach(x: Term) -> Term:
    return Term(Node("detach", (as_float(x),), None, x.node.width))


def root_or_zero(x: Term) -> Term:
    """The square root, with the gradient 0 at 0 that torch gives to `std` and `norm`."""
    is_zero = apply("eq", x, 0)
    return where(is_zero, 0, apply("sqrt", where(is_zero, 1, x)))


def _clamp(x: Term, low: Any = None, high: Any = None) -> Term:
    """Versions of torch differ in the gradient at a bound."""
    for bound, (whole, half, reaches) in (low, ("clamp_min", "maximum", "le")), (high, ("clamp_max", "minimum", "ge")):
        if bound is not None:
            share = _gradient_at_bound(isinstance(bound, Term))
            x = apply(whole if share == 1 else half, x, bound) if share else where(apply(reaches, x, bound), bound, x)
    return x


@cache
def _gradient_at_bound(bound_is_tensor: bool) -> float:
    with isolated_autograd(True):
        x = torch.ones((), device="cpu", requires_grad=True)
        return torch.autograd.grad(x.clamp_min(x.detach()) if bound_is_tensor else x.clamp_min(1), x)[0].item()


def _hardtanh(x: Term, low: float = -1, high: float = 1) -> Term:
    return where(apply("le", x, low), low, where(apply("ge", x, high), high, x))


def _hardsigmoid(x: Term) -> Term:
    return (where((x > -3) & (x < 3), x, detach(_hardtanh(x, -3, 3))) + 3) / 6


def _softplus(x: Term, beta: float = 1, threshold: float = 20) -> Term:
    is_linear = x * beta > threshold
    return where(is_linear, x, apply("log1p", apply("exp", where(is_linear, 0, x * beta))) / beta)


def _log_sigmoid(x: Term) -> Term:
    return apply("minimum", x, 0) - apply("log1p", apply("exp", -apply("abs", x)))


def _elu(x: Term, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Term:
    is_negative = apply("le", x, 0)
    return where(is_negative, apply("expm1", where(is_negative, x, 0) * input_scale) * (alpha * scale), x * scale)


def _gelu(x: Term, approximate: str = "none") -> Term:
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2 u), which does not cancel for a negative u.
        return x * apply("sigmoid", (x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))
    return x * 0.5 * (apply("erf", x * math.sqrt(0.5)) + 1)


def _lerp(start: Term, end: Term, weight: Any) -> Term:
    """From the nearer end, so that the weights 0 and 1 give the ends exactly."""
    from_start, from_end = start + (end - start) * weight, end - (end - start) * (1 - weight)
    if isinstance(weight, Term):
        return where(apply("abs", weight) < 0.5, from_start, from_end)
    return from_start if abs(weight) < 0.5 else from_end


def _pow(base: Any, exponent: Any) -> Term:
    if not isinstance(exponent, Term):
        if exponent in (1, 2, 3):
            return base if exponent == 1 else base * base if exponent == 2 else base * base * base
        if abs(exponent) == 0.5:
            return apply("sqrt" if exponent > 0 else "rsqrt", base)
    return apply("pow", base, exponent)


def _logaddexp(a: Term, b: Term) -> Term:
    same_infinity = apply("eq", a, b) & apply("eq", apply("abs", a), math.inf)
    return apply("maximum", a, b) + apply("log1p", apply("exp", -apply("abs", where(same_infinity, 0, a - b))))


def _div(a: Any, b: Any, rounding_mode: None = None) -> Term:
    """The IR would take a constant divisor for a Python number. So a tensor that is full of one is computed."""
    return apply("div", a, apply("maximum", b, b) if isinstance(b, Term) and b.node.op == "constant" else b)


RULES: dict[str, Callable[..., Term]] = {
    **{op: partial(apply, op) for op in ir.POINTWISE if op != "to_float"},
    **{f"bitwise_{op}": partial(apply, f"logical_{op}") for op in ("not", "and", "or", "xor")},
    "cast": lambda x: x,
    "detach": detach,
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "div": _div,
    "addcmul": lambda x, a, b, value=1: x + a * value * b,
    "addcdiv": lambda x, a, b, value=1: x + _div(a, b) * value,
    "reciprocal": lambda x: apply("div", 1, x),
    "pow": _pow,
    "lerp": _lerp,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "sgn": partial(apply, "sign"),
    "trunc": lambda x: where(x < 0, apply("ceil", x), apply("floor", x)),
    "isnan": lambda x: apply("ne", x, x),
    "isinf": lambda x: apply("eq", apply("abs", x), math.inf),
    "heaviside": lambda x, at_zero: where(apply("eq", x, 0), at_zero, x > 0),
    "logaddexp": _logaddexp,
    "softplus": _softplus,
    "log_sigmoid_forward": _log_sigmoid,
    "silu": lambda x: x * apply("sigmoid", x),
    "mish": lambda x: x * apply("tanh", _softplus(x, threshold=40)),
    "gelu": _gelu,
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "leaky_relu": lambda x, slope=0.01: where(x > 0, x, x * slope),
    "_prelu_kernel": lambda x, slope: where(x > 0, x, x * slope),
    "threshold": lambda x, threshold, value: where(apply("le", x, threshold), value, x),
    "softshrink": lambda x, width=0.5: where(apply("le", apply("abs", x), width), 0, x - apply("sign", x) * width),
    "hardtanh": _hardtanh,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
}


def has_rule(value: Value) -> bool:
    """Whether the IR can compute the value from its operands, unit by unit."""
    if value.op == "getitem":
        return value.args[1] == 0 and has_rule(value.args[0])
    if value.name not in RULES or value.kwargs.get("rounding_mode") or "decimals" in value.kwargs:
        return False
    if value.dtype in COUNTS:
        return value.name in COUNTING and _are_counts(value.operands)
    numbers = [given for given in value.args if isinstance(given, complex)]
    return value.dtype in (*FLOATS, torch.bool) and not numbers and not any(x.dtype.is_complex for x in value.operands)


def _are_counts(values: Iterable[Value]) -> bool:
    """Integers from outside the step, such as ids or time stamps, may be too large for fp32."""

    def reads(value: Value) -> list[Value]:
        return value.operands if value.dtype in COUNTS and value.kind != Kind.RECURRENT else []

    def keeps_small(value: Value) -> bool:
        if value.dtype not in COUNTS:
            return value.dtype == torch.bool
        if value.op == "full":
            return abs(value.args[0]) < 2**24
        return value.kind == Kind.RECURRENT or value.name in (*VIEWS, *COUNTING)

    return all(map(keeps_small, ir.topological_order(values, reads=reads)))


def lower_pointwise(value: Value, operand: Callable[[Value], Node]) -> Node:
    value = value.args[0] if value.op == "getitem" else value
    args = [Term(operand(given)) if isinstance(given, Value) else given for given in value.args]
    result = RULES[value.name](*args, **value.kwargs)
    return as_bool(result) if value.dtype == torch.bool else as_float(result)
