"""Applies the rules of primitives.py to a whole step, and lists every operator that is left without one."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from .. import trees
from ..advice import with_advice
from ..aten import graph
from ..aten.graph import Backward, Value
from ..lowering import pointwise, reductions
from ..refusal import Refusal, Refusals
from . import integers, linalg, primitives

if TYPE_CHECKING:
    from ..general import GeneralStep

STRUCTURAL = (*graph.VIEWS, "argument", "full", "cat", "cast", "detach", "custom", "cotangent")


def to_primitives(step: GeneralStep) -> tuple[dict[Value, Value], dict[Value, Value]]:
    """What stands for each value of the step, and for which of its arguments each new one stands. Raises `Refusals`."""
    for value in graph.ancestors([*step.states, *step.results]):
        if value.dtype.is_complex or value.dtype == torch.float64:
            raise Refusal(with_advice(f"the kernels have no {value.dtype}"), value.line)
    rewriter = _Rewriter()
    for argument in step.arguments:
        role = "input" if argument in step.inputs else "matrix" if argument in step.matrices else "param"
        source = step.params.get(argument)
        is_arange = source is not None and source.op is torch.ops.aten.arange.default
        kwargs = {"role": "state" if argument in step.states else role, "is_arange": is_arange}
        rewriter.new[argument] = replace(argument, kwargs=kwargs)
        rewriter.arguments[rewriter.new[argument]] = argument
    rewriter.rewrite(step.results)
    if rewriter.refusals:
        raise Refusals(rewriter.refusals)
    return rewriter.new, rewriter.arguments


def has_rule(value: Value) -> bool:
    """Whether the value's operator is known, at least in its usual forms, and is not unrolled."""
    is_known = value.name in (*STRUCTURAL, "getitem", *primitives.RULES) or reductions.reduction_of(value)
    return bool(is_known or _is_pointwise(value)) and value.dtype != torch.float64 and not value.dtype.is_complex


class _Rewriter:
    def __init__(self) -> None:
        self.new: dict[Value, Any] = {}
        self.arguments: dict[Value, Value] = {}
        self.refusals: list[Refusal] = []

    def rewrite(self, results: Iterable[Value]) -> None:
        for value in graph.ancestors(results, self.new):
            token = graph.current_line.set(value.line)
            try:
                self.new[value] = self._rewritten(value)
            except Refusal as refusal:
                self.refusals.append(Refusal(with_advice(refusal.reason), value.line))
                self.new[value] = graph.argument(value, value.kind)  # so that the search goes on
            finally:
                graph.current_line.reset(token)

    def _operand(self, value: Any) -> Any:
        """Each use of an input gets its own copy, and so its own axes. Keys and values are often slices of one input,
        and a sum over a key's axis must not keep that of the values from being cut."""
        if not isinstance(value, Value):
            return value
        if value.op in graph.VIEWS and (source := self._operand(value.args[0])) is not value.args[0]:
            return replace(value, args=(source, *value.args[1:]))
        if value.kwargs.get("role") != "input":
            return value
        self.arguments[copy := replace(value)] = self.arguments[value]
        return copy

    def _rewritten(self, value: Value) -> Any:
        if not value.numel:
            raise Refusal(f"{value.name} gives an empty tensor")
        args, kwargs = trees.map_leaves(
            lambda x: self._operand(self.new[x]) if isinstance(x, Value) else x, (value.args, value.kwargs)
        )
        if value.op == "getitem" and isinstance(args[0], tuple):
            if (item := args[0][args[1]]) is None:
                raise Refusal(_no_rule(value.args[0]))
            return _like(item, value)
        copy = graph.derive(value.op, args, value.shape, value.dtype, value.device, kwargs)
        if value.op == "narrow":
            return primitives.narrow(args[0], args[1], args[2], value.shape[args[1]], args[3])
        if value.backward is not None:
            self.rewrite([value.backward.cotangent, *value.backward.gradients])
            gradients = tuple(self.new[gradient] for gradient in value.backward.gradients)
            copy.backward = Backward(self.new[value.backward.cotangent], gradients)
        copy.differentiable = value.differentiable
        if value.name in ("var_mean", "std_mean"):
            items = (graph.derive("getitem", (copy, n), value.shape) for n in range(2))
            return tuple(primitives.statistic(reductions.reduction_of(item), value.dtype) for item in items)  # type: ignore[arg-type]
        if value.op != "getitem" and (reduction := reductions.reduction_of(copy)):
            return _like(primitives.statistic(reduction, value.dtype), value)
        if rule := primitives.RULES.get(value.name) or linalg.RULES.get(value.name):
            result = rule(*args, **kwargs)
            return result if isinstance(result, tuple) else _like(result, value)
        if value.op in (*STRUCTURAL, "getitem") or _is_pointwise(copy):
            return copy
        raise Refusal(_no_rule(value))


def _like(result: Value, value: Value) -> Value:
    """A rule may leave dims of size 1 in or out, and give another dtype. Its small integers stay in int64."""
    result = graph.reshape(result, value.shape)
    return result if value.dtype == torch.int32 and value.op == "getitem" else graph.cast(result, value.dtype)


def _is_pointwise(value: Value) -> bool:
    if value.dtype.is_floating_point or value.dtype == torch.bool:
        return pointwise.has_rule(value)
    return integers.has_rule(value)


def _no_rule(value: Value) -> str:
    name = value.name
    if value.kwargs.get("rounding_mode"):
        name = f"{name} with a rounding_mode"
    elif name in pointwise.RULES:
        name = f"{name} in {value.dtype}"
    return f"{name} of a value that depends on the state cannot run inside the kernels"
