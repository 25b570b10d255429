"""Which tensors of a scan need copies, so that they share memory no more than the loop's do.

The loop stacks its outputs and sums its gradients over the steps, which gives each of them memory of its own.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from torch import Tensor

from ..program import Map, Tensors
from .aten import graph
from .aten.graph import Graph, Value

PRODUCTS = ("mul", "div", "mm", "addmm", "bmm", "baddbmm")
# These keep none of their own result for the backward pass.
FORGETFUL = (*PRODUCTS, "linear", "add", "sub", "cat", "cast")
# These compute each operand's gradient anew. Any other operator may hand on the tensor that it got, or views of it.
COMPUTING = ("mul", "div", "mm", "bmm", "linear", "narrow", "convolution", "native_layer_norm", "sigmoid", "tanh")


def viewed(value: Value) -> Value:
    """The value whose memory this one may share."""
    while value.op in (*graph.VIEWS, "detach"):
        value = value.args[0]
    return value


def saved_by_loop(step: Graph, trained: Collection[Value]) -> set[Value]:
    """Values that the loop surely keeps for its backward pass, so that the caller may not overwrite them either."""
    products = [value for value in graph.ancestors([*step.outputs, *step.new_states]) if value.name in PRODUCTS]
    factors = [value.operands[-2:] for value in products if len(value.operands) > 1]
    return {viewed(one) for pair in factors for one, other in (pair, pair[::-1]) if other in trained}


def outputs_to_copy(outputs: Sequence[Value], stored: Collection[Value], read: Iterable[Value]) -> list[bool]:
    """Whether a change to each output could reach an argument, another output, or what a backward pass reads."""
    taken, to_copy = set(map(viewed, read)), []
    for value in map(viewed, outputs):
        to_copy.append(value in taken or not (value in stored or value.name in FORGETFUL))
        taken.add(value)
    return to_copy


def sharing_gradients(computed: Sequence[Value], outputs: Iterable[Value]) -> set[Value]:
    """The values whose gradient may be memory that another gradient, or the caller, has too."""
    sharing = set(outputs)
    for value in reversed(computed):
        operands = {operand for operand in value.operands if operand.differentiable}
        if value.name not in COMPUTING and (value in sharing or len(operands) > 1):
            sharing |= operands
    return sharing


def with_own_gradient(argument: Value) -> Map:
    """Puts a view in the argument's place, through which it gets a copy of the gradient."""

    def compute(tensors: Tensors, T: int) -> Tensor:
        view = tensors[argument].view_as(tensors[argument])
        if view.requires_grad:
            view.register_hook(lambda gradient: gradient if gradient is None else gradient.clone())
        return view

    return Map(argument, compute)
