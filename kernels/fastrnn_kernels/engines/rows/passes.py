"""The two passes of a step with axes: what each computes, and what the forward one saves for the backward one."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch

from ...compiler import ir
from ...compiler.backend import saving
from ...compiler.backend.builder import Builder
from ...compiler.backend.gradient import differentiate
from ...compiler.backend.zero_gradients import ZeroGradients
from ...compiler.frontend.aten.graph import Value
from ...compiler.frontend.axes import StepWithAxes
from ...compiler.frontend.general import GeneralStep
from ...compiler.ir import Axes, Node

# The backward pass loads these, and computes all else again. A sum is small, and takes long to compute.
NOT_RECOMPUTED = ("state", "input", "item", "sum", "max")


class Type(NamedTuple):
    axes: Axes
    dtype: torch.dtype  # float32, int64 or bool

    @property
    def numel(self) -> int:
        return numel(self.axes)


class Gradients(NamedTuple):
    """What a backward step gives, by the index of the state, the load or the product."""

    states: dict[int, Node]
    inputs: dict[int, Node]
    params: dict[int, Node]
    products: dict[int, Node]

    @property
    def nodes(self) -> list[Node]:
        return [node for group in self for node in group.values()]


def numel(axes: Iterable[ir.Axis]) -> int:
    return math.prod(axis.size for axis in axes)


class Passes:
    """The `trained` arguments of the step need gradients."""

    def __init__(self, step: GeneralStep, lowered: StepWithAxes, trained: Collection[Value]) -> None:
        self.step, self.lowered, self.trained = step, lowered, trained
        of_inputs, of_params = ([load.argument in trained for load in own] for own in (lowered.inputs, lowered.params))
        graph = differentiate(lowered.step, of_inputs, of_params, keeps_zeros=False)
        self.new_states, self.outputs = graph.new_states, graph.outputs
        matmuls = {node.attr: n for n, node in enumerate(graph.matmuls)}
        deferred = [index for index in matmuls if lowered.products[index].matrix in trained]
        self.gradients = Gradients(
            {n: d for n, d in enumerate(graph.d_states) if step.states[n] in trained},
            *({n: blocks[0] for n, blocks in enumerate(group) if blocks} for group in (graph.d_inputs, graph.d_params)),
            {index: graph.d_products[matmuls[index]][0] for index in deferred},  # type: ignore[call-arg]
        )
        self.operands = {index: graph.matmuls[matmuls[index]].args[0] for index in deferred}  # for the GEMMs
        self.types: dict[Node, Type] = {}
        self._add_types([*graph.forward, *self.gradients.nodes])

        needed = saving.residuals(self.gradients.nodes)
        cut = saving.cheapest_cut(needed, lambda node: node.op in NOT_RECOMPUTED, self._cost)
        self.saved = [node for node in cut if node.op != "input"]
        self.forward = ir.topological_order([*self.new_states, *self.outputs, *self.saved, *self.operands.values()])
        self.backward = ir.topological_order(self.gradients.nodes, set(self.saved))

    def guarded(self) -> Gradients:
        """The gradients for a pass in which some of those that arrive are zeros that autograd would not have."""
        guards = ZeroGradients(Builder())
        kept = Gradients(*(dict(zip(own, guards.keep_zero([*own.values()]), strict=True)) for own in self.gradients))
        self._add_types(kept.nodes)
        return kept

    def is_exact_operand(self, node: Node) -> bool:
        """Whether the node is saved anyway, unrounded, for the gradient of a matrix."""
        products = [self.lowered.products[index] for index, operand in self.operands.items() if operand is node]
        return any(product.is_lookup or product.matrix.dtype == torch.float32 for product in products)

    @staticmethod
    def computed_in(dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if dtype.is_floating_point else dtype if dtype == torch.bool else torch.int64

    def _cost(self, node: Node) -> float:
        return self.types[node].numel * (1 if node.op == "input" or self.is_exact_operand(node) else 2)

    def _add_types(self, results: Iterable[Node]) -> None:
        for node in ir.topological_order(results, self.types):
            self.types[node] = self._type(node, [self.types[arg] for arg in node.args])

    def _type(self, node: Node, args: list[Type]) -> Type:
        lowered, attr = self.lowered, node.attr
        match node.op:
            case "state":
                return Type(lowered.states[attr], self.computed_in(self.step.states[attr].dtype))
            case "input" | "param":
                load = (lowered.inputs if node.op == "input" else lowered.params)[attr[0]]
                return Type(load.axes, self.computed_in(load.argument.dtype))
            case "d_state" | "d_output":
                return Type((lowered.states if node.op == "d_state" else lowered.outputs)[attr], torch.float32)
            case "matmul" | "matmul_grad":
                product = lowered.products[attr]
                return Type(product.rows + (product.columns if node.op == "matmul" else product.summed), torch.float32)
            case "arange" | "integer":
                return Type((attr,) * (node.op == "arange"), torch.int64)
            case "expand" | "sum" | "max":
                return Type(attr.axes if node.op == "expand" else attr.rest, args[0].dtype)
            case "permute":
                return Type(attr.inverse.axes, args[0].dtype)
            case "window":
                return Type(attr.outer + attr.target + attr.inner, args[0].dtype)
        is_integer = node.op in (*ir.INTEGER, "index") or (node.op == "where" and args[1].dtype == torch.int64)
        dtype = torch.bool if node.is_bool else torch.int64 if is_integer else torch.float32
        return Type(max((arg.axes for arg in args), key=len, default=()), dtype)
