"""Keeps a NaN at an idle step out of every gradient.

An operator is *idle* at a step from which no used result depends on it, as the last input of a delay line is. The loop
skips its gradient there. We compute all steps, or all rows, at once, and so give it a gradient of zero, which an
infinite slope or a NaN among its operands would turn into NaN. `reach.idling` finds the operators that may be idle.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .... import _compat
from . import graph, rows
from .graph import Kind, Value
from .schedule import Call

# The gradients of these do not depend on their operands' numbers.
LINEAR = {*graph.VIEWS, "argument", "cat", "cast", "getitem", "add", "sub", "rsub", "neg", "sum", "mean", "where"}
LINEAR |= {"masked_fill", "embedding", "index", "index_select", "gather", "flip", "roll"}


class _Operator(NamedTuple):
    compute: Callable[[Sequence[Tensor]], Any]
    axes: int  # the leading ones, along which it keeps the *units* apart: steps, rows or elements
    has_axes: list[bool]  # for each operand


def needs_guard(value: Value) -> bool:
    return value.name not in LINEAR and not getattr(value.op, "is_view", False)


def keeps_rows_apart(value: Value) -> bool:
    varying = [operand.shape for operand in value.operands if operand.kind != Kind.FIXED]
    if not value.shape or any(x[:1] != value.shape[:1] for x in varying):
        return False
    if value.backward is not None:
        steps = graph.ancestors(value.backward.gradients, [value.backward.cotangent, *value.operands])
        is_pointwise = all(graph.is_pointwise(x) or x.op in ("full", "cast", "detach") for x in steps)
        return is_pointwise and set(varying) == {value.shape}
    if len(set(map(len, varying + [value.shape] * graph.is_pointwise(value)))) > 1:
        return False
    return value.name in ("bmm", "baddbmm") or not rows.may_mix_rows(value, value.shape[0])


def guarded(value: Value, call: Call, axes: int, varying: Sequence[Value]) -> Call:
    """The call, whose gradient leaves out each unit at which only zeros arrive. The `varying` operands have units."""
    operands = list(dict.fromkeys(value.operands))

    def run(tensors: dict[Any, Any], T: int) -> Any:
        def compute(given: Sequence[Tensor]) -> Any:
            return call(dict(zip(operands, given, strict=True)), T)

        operator = _Operator(compute, axes, [operand in varying for operand in operands])
        return _Guarded.apply(operator, *[tensors[operand] for operand in operands])

    return run


def guarded_by_element(value: Value, call: Call) -> Call:
    """Likewise for a pointwise operator in one step. Inductor fuses this guard, since it reduces nothing."""
    operands = list(dict.fromkeys(value.operands))
    guard = guarded(value, call, len(value.shape), operands)

    def run(tensors: dict[Any, Any], T: int) -> Any:
        # With axes, a scalar would count for more in dtype promotion.
        cast = {x: tensors[x] if x.shape or x.dtype == torch.bool else tensors[x].to(value.dtype) for x in operands}
        return guard({x: tensor.expand(value.shape) for x, tensor in cast.items()}, T)

    return run


def without_idle_rows(d: Tensor, operand: Tensor) -> Tensor:
    """A product's operand for its weight's gradient, with zeros in each row of each step whose `d` is all zeros."""
    return _where(_is_live([d], 2), operand, 0)


class _Guarded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: _Operator, *operands: Tensor) -> Any:
        ctx.operator, result = operator, operator.compute(operands)
        ctx.save_for_backward(*operands)
        ctx.set_materialize_grads(False)
        return result if isinstance(result, Tensor) else tuple(result)

    @staticmethod
    def backward(ctx: Any, *arriving: Tensor | None) -> tuple[Tensor | None, ...]:
        (compute, axes, has_axes), needed = ctx.operator, ctx.needs_input_grad[1:]
        given, operands = [d for d in arriving if d is not None], ctx.saved_tensors
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        # A second derivative must see how the gradient depends on those zeros.
        if torch.is_grad_enabled() or any(map(_compat.autograd.is_batched, given)):
            return None, *_gradients(compute, operands, needed, arriving)
        live = _is_live(given, axes)
        if any(need and not own for need, own in zip(needed, has_axes, strict=True)):
            # That gradient is a sum over the units, so an idle one computes on the operands of a live one.
            first = live.flatten().int().argmax()[None]
            operands = [
                _where(live, x, x.reshape(-1, *x.shape[axes:]).index_select(0, first)[0]) if own else x
                for x, own in zip(operands, has_axes, strict=True)
            ]
        found = zip(_gradients(compute, operands, needed, arriving), has_axes, strict=True)
        return None, *[d if d is None else _where(live if own else live.any(), d, 0) for d, own in found]


def _gradients(
    compute: Callable[..., Any], operands: Sequence[Tensor], needed: Sequence[bool], arriving: Sequence[Tensor | None]
) -> list[Tensor | None]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        own = [
            x.view_as(x) if create_graph else x.detach().requires_grad_(need)
            for x, need in zip(operands, needed, strict=True)
        ]
        result = compute(own)
    pairs = zip([result] if isinstance(result, Tensor) else result, arriving, strict=True)
    ys, ds = zip(*[(y, d) for y, d in pairs if d is not None], strict=True)
    wanted = [x for x, need in zip(own, needed, strict=True) if need]
    found = iter(torch.autograd.grad(ys, wanted, ds, create_graph=create_graph, allow_unused=True))
    return [next(found) if need else None for need in needed]


def _is_live(arriving: Sequence[Tensor], axes: int) -> Tensor:
    each = [d[..., None].flatten(axes).any(-1) for d in arriving]
    return each[0] if len(each) == 1 else torch.stack(each).any(0)


def _where(live: Tensor, chosen: Tensor, otherwise: Any) -> Tensor:
    return torch.where(live[(..., *[None] * (chosen.dim() - live.dim()))], chosen, otherwise)
