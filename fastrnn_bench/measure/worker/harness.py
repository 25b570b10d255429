"""Wraps a `ModelDef` so that the parts of an iteration can be called one by one, at the case's precision."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrnn_bench.models.definition import ModelDef
from fastrnn_bench.models.precision import Precision
from fastrnn_bench.models.problem import Problem
from fastrnn_bench.models.tensors import tensors_in


class Gradients(NamedTuple):
    inputs: list[Tensor | None]  # for each of the problem's inputs that requires a gradient
    params: list[Tensor | None]


class ModelHarness:
    def __init__(self, definition: ModelDef, problem: Problem, precision: Precision | None, autograd: bool) -> None:
        self.device = problem.device
        self.has_backward = definition.backward is not None
        self.params = list(definition.params)  # a creator may pass a generator
        self.definition = definition
        self._forward = precision.wrap(definition.forward, self.device) if precision else definition.forward
        self._autograd = autograd
        self._inputs = [tensor for tensor in tensors_in(problem.inputs) if tensor.requires_grad]
        own_inputs = (tensor for tensor in tensors_in(definition.inputs) if tensor.is_leaf)
        self._weights, self._relaid = list(problem.weights.values()), problem.relaid
        self.leaves = {*self._inputs, *self.params, *own_inputs, *(leaf for _, leaf in self._relaid)}
        self.has_own_layout = bool(self._relaid)

    def forward(self) -> Any:
        with torch.set_grad_enabled(self._autograd):
            return self._forward(*self.definition.inputs)

    def backward_setup(self, result: Any) -> Sequence[Any]:
        return result if self.definition.backward_setup is None else self.definition.backward_setup(result)

    def backward(self, args: Sequence[Any]) -> None:
        assert self.definition.backward is not None, "callers check has_backward"
        self.definition.backward(*args)

    def gradients(self) -> Gradients:
        if self.has_own_layout:
            return Gradients(*(list(map(self._in_problems_layout, group)) for group in (self._inputs, self._weights)))
        return Gradients([tensor.grad for tensor in self._inputs], [param.grad for param in self.params])

    def _in_problems_layout(self, original: Tensor) -> Tensor | None:
        """The gradient that reached a tensor of the problem, directly and through the leaves that were made of it."""
        parts = [original.grad]
        for source, leaf in self._relaid:
            if leaf.grad is not None:
                parts += torch.autograd.grad(source, original, leaf.grad, retain_graph=True, allow_unused=True)
        found = [part for part in parts if part is not None]
        return sum(found[1:], found[0]) if found else None

    def clear_gradients(self) -> None:
        for leaf in self.leaves:
            leaf.grad = None

    def iterate(self, backward: bool) -> Any:
        """Runs one untimed iteration, and returns the result of its forward pass."""
        self.clear_gradients()
        result = self.forward()
        if backward:
            self.backward(self.backward_setup(result))
        return result
