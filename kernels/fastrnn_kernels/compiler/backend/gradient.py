"""Reverse-mode differentiation of a step, by torch's rules.

It adds three operators to the IR. `d_output` and `d_state` are the gradients that arrive for an output and for a new
state. `matmul_grad` takes the gradients of a product's gates, and gives that of its operand.

A backward step is bound by the chain of operations that need an arriving gradient. So each rule multiplies that
gradient once, by a factor that is computed from the forward values alone. It divides only where that factor would
be a reciprocal that can overflow, as in the gradient of p log p at a tiny p.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .. import ir
from ..ir import Node
from .builder import Builder
from .zero_gradients import ZeroGradients

Blocks = tuple[Node, ...]


class Graph(NamedTuple):
    """A step and its gradient. It has no `detach` or `custom` nodes, and equal values are one node."""

    new_states: Blocks
    outputs: Blocks
    matmuls: Blocks  # one for each weight
    d_states: Blocks
    d_inputs: tuple[Blocks, ...]  # empty for an input that needs no gradient, and likewise for the parameters
    d_params: tuple[Blocks, ...]  # this step's terms of the sums over time
    d_products: tuple[Blocks, ...]
    multiplied_states: tuple[int | None, ...]  # for each product, the state that is its operand, if one is
    is_users: bool  # see `Signature`

    @property
    def forward(self) -> list[Node]:
        return [*self.new_states, *self.outputs, *self.matmuls]

    @property
    def backward(self) -> list[Node]:
        groups = self.d_states, *self.d_inputs, *self.d_params, *self.d_products
        return [node for blocks in groups for node in blocks]


def differentiate(
    step: ir.Step,
    input_needs_grad: Sequence[bool],
    param_needs_grad: Sequence[bool],
    is_users: bool = True,
    keeps_zeros: bool = True,
) -> Graph:
    """With `keeps_zeros`, a user's step gets the guards of zero_gradients.py."""
    needs_grad = {"input": input_needs_grad, "param": param_needs_grad}
    tape = _Tape(step, needs_grad, Builder(is_users))
    build, plain, zeros = tape.build, dict[Node, Any](), ZeroGradients(tape.build)

    def finished(nodes: Sequence[Node]) -> Blocks:
        values = build.copy(nodes, plain, values_only=True)
        return tuple(zeros.keep_zero(values) if is_users and keeps_zeros else values)

    def of_tensors(op: str, tensors: Sequence[ir.Input | ir.Param]) -> tuple[Blocks, ...]:
        return tuple(
            finished([tape.of(op, (), (index, block), tensor.width) for block in range(tensor.blocks * needed)])
            for index, (tensor, needed) in enumerate(zip(tensors, needs_grad[op], strict=True))
        )

    matmuls = sorted((node for node in tape.order if node.op == "matmul"), key=lambda node: node.attr)
    return Graph(
        new_states=finished(tape.new_states),
        outputs=finished(tape.outputs),
        matmuls=finished(matmuls),
        d_states=finished([tape.of("state", (), index, new.width) for index, new in enumerate(tape.new_states)]),
        d_inputs=of_tensors("input", step.inputs),
        d_params=of_tensors("param", step.params),
        d_products=tuple(finished(tape.of_gates(matmul)) for matmul in matmuls),
        multiplied_states=tuple(node.args[0].attr if node.args[0].op == "state" else None for node in matmuls),
        is_users=is_users,
    )


class _Tape:
    """Goes backwards through a step, and keeps the gradient of each node."""

    def __init__(self, step: ir.Step, needs_grad: dict[str, Sequence[bool]], build: Builder) -> None:
        self.build, self._weights, self._copies = build, step.weights, dict[Node, Any]()
        self.new_states = self.build.copy(step.new_states, self._copies)
        self.outputs = self.build.copy(step.outputs, self._copies)
        self.order = ir.topological_order([*self.new_states, *self.outputs])
        self._gradients: dict[Node, Node] = {}
        self._factors: dict[Node, tuple[Node, Node]] = {}
        differentiable = _differentiable(self.order, needs_grad)

        terms: dict[Node, list[Node]] = defaultdict(list)
        for op, results in ("d_state", self.new_states), ("d_output", self.outputs):
            for index, result in enumerate(results):
                terms[result].append(self.build.node(op, (), index, result.width))
        for node in reversed(self.order):
            if node in differentiable:
                if terms[node]:
                    self._gradients[node] = self._total(node, terms[node])
                for arg, term in self._terms(node):
                    terms[arg].append(term)

    def of(self, op: str, args: Blocks, attr: Any, width: int) -> Node:
        """The gradient of a node, which is zero if none reaches it."""
        return self._gradients.get(self.build.node(op, args, attr, width)) or self.build.zero(width)

    def of_gates(self, matmul: Node) -> Blocks:
        weight = self._weights[matmul.attr]
        return tuple(self.of("item", (matmul,), gate, weight.width) for gate in range(weight.gates))

    def _total(self, node: Node, terms: list[Node]) -> Node:
        """A column that was broadcast gets the sum over the row."""
        wide = [term for term in terms if term.width != node.width]
        same = [term for term in terms if term.width == node.width]
        return self.build.add([*same, self.build.row_sum(wide)] if wide else same)

    def _terms(self, node: Node) -> Iterator[tuple[Node, Node]]:
        """What the node adds to the gradients of its arguments."""
        build, gradient = self.build, self._gradients.get(node)
        if node.op == "matmul":
            gates, (operand,) = self.of_gates(node), node.args
            if any(gate is not build.zero(gate.width) for gate in gates):
                yield operand, build.node("matmul_grad", gates, node.attr, operand.width)
        elif node.op == "moments":
            yield from self._moments_terms(node)
        elif gradient is None:
            return
        elif node.op == "row_sum":
            yield from ((block, build.broadcast(gradient, block.width)) for block in node.args)
        elif node.op == "broadcast":
            yield node.args[0], gradient
        elif node.op in ("sum", "expand"):
            yield node.args[0], build.node("expand" if node.op == "sum" else "sum", (gradient,), node.attr)
        elif node.op in ("permute", "window"):
            back = node.attr.inverse if node.op == "permute" else node.attr.transposed
            yield node.args[0], build.node(node.op, (gradient,), back)
        elif node.op == "custom":
            cotangent, gradients = node.attr
            copies = self._copies | {cotangent: gradient}
            for arg, result in zip(node.args[1:], gradients, strict=True):
                if result is not None:
                    (term,) = build.copy([result], copies)
                    yield arg, term if term.width else build.broadcast(term, arg.width)
        elif node.op in ir.POINTWISE:
            yield from zip(node.args[node.op == "where" :], self._pointwise_terms(node, gradient), strict=False)

    def _moments_terms(self, moments: Node) -> Iterator[tuple[Node, Node]]:
        f, (mean, variance) = self.build.apply, self.build.moments(moments.args)
        count = sum(block.width for block in moments.args)
        for block in moments.args:
            if d_mean := self._gradients.get(mean):
                yield block, self.build.broadcast(f("mul", d_mean, 1 / count), block.width)
            if d_variance := self._gradients.get(variance):
                yield block, f("mul", f("mul", d_variance, 2 / count), f("sub", block, mean))

    def _pointwise_terms(self, y: Node, g: Node) -> list[Node]:
        """One term for each argument that is not boolean, or none at all for a step function."""
        f, x, other = self.build.apply, y.args[0], y.args[-1]
        match y.op:
            case "add":
                return [g, g]
            case "sub":
                return [g, f("neg", g)]
            case "neg":
                return [f("neg", g)]
            case "mul":
                return [self._times(g, other), self._times(g, x)]
            case "div":
                return [f("div", g, other), self._times(g, f("neg", f("div", y, other)))]
            case "log":
                return [f("div", g, x)]
            case "log2" | "log10":
                return [f("div", g, f("mul", x, math.log(2 if y.op == "log2" else 10)))]
            case "sigmoid":
                return [self._times_slope(g, f("mul", y, f("sub", 1, y)))]
            case "tanh":
                return [self._times_slope(g, f("sub", 1, f("mul", y, y)))]
            case "relu":
                return [f("where", f("le", y, 0), 0, g)]
            case "where":
                return [f("where", x, g, 0), f("where", x, 0, g)]
            case "maximum" | "minimum":
                shared = self._times(g, f("where", f("eq", x, other), 0.5, 1))
                loses = "lt" if y.op == "maximum" else "gt"
                return [f("where", f(loses, x, other), 0, shared), f("where", f(loses, other, x), 0, shared)]
            case "clamp_min":
                return [f("where", f("ge", x, other), g, 0), f("where", f("lt", x, other), g, 0)]
            case "clamp_max":
                return [f("where", f("le", x, other), g, 0), f("where", f("gt", x, other), g, 0)]
            case "pow":
                lower = other.attr - 1 if other.op == "constant" else f("sub", other, 1)
                by_base = f("where", f("eq", other, 0), 0, f("mul", other, f("pow", x, lower)))
                is_flat = f("logical_and", f("eq", x, 0), f("ge", other, 0))
                return [self._times(g, by_base), self._times(g, f("where", is_flat, 0, f("mul", y, f("log", x))))]
            case "sign" | "floor" | "ceil" | "round" | "to_float":
                return []
        return [self._times(g, self._slope(y))]

    def _slope(self, y: Node) -> Node:
        f, (x,) = self.build.apply, y.args
        slopes = {
            "abs": lambda: f("sign", x),
            "exp": lambda: y,
            "exp2": lambda: f("mul", y, math.log(2)),
            "expm1": lambda: f("add", y, 1),
            "log1p": lambda: f("div", 1, f("add", x, 1)),
            "sqrt": lambda: f("div", 0.5, y),
            "rsqrt": lambda: f("mul", f("pow", y, 3), -0.5),
            "sin": lambda: f("cos", x),
            "cos": lambda: f("neg", f("sin", x)),
            "tan": lambda: f("add", f("mul", y, y), 1),
            "sinh": lambda: f("cosh", x),
            "cosh": lambda: f("sinh", x),
            "atan": lambda: f("div", 1, f("add", f("mul", x, x), 1)),
            "erf": lambda: f("mul", f("exp", f("neg", f("mul", x, x))), 2 / math.sqrt(math.pi)),
        }
        return slopes[y.op]()

    def _times(self, gradient: Node, factor: Node) -> Node:
        product = self.build.apply("mul", gradient, factor)
        self._factors[product] = gradient, factor
        return product

    def _times_slope(self, gradient: Node, slope: Node) -> Node:
        """Turns (g * a) * slope into g * (a * slope). The slope is at most 1, so that cannot overflow."""
        if gradient in self._factors:
            gradient, factor = self._factors[gradient]
            slope = self.build.apply("mul", factor, slope)
        return self._times(gradient, slope)


def _differentiable(order: Sequence[Node], needs_grad: dict[str, Sequence[bool]]) -> set[Node]:
    found: set[Node] = set()
    for node in order:
        if node.op in needs_grad:
            varies = needs_grad[node.op][node.attr[0]]
        else:
            args = node.args[1:] if node.op == "custom" else node.args
            varies = node.op in ("state", "matmul") or any(arg in found for arg in args)
        if varies and not node.is_bool and node.op != "detach":
            found.add(node)
    return found
