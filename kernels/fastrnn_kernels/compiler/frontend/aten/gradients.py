"""Records the gradients that are not those of the step's operators, or refuses them.

The step runs under autograd, so a tensor's `grad_fn` shows an autograd.Function, whatever code has applied it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from .... import _compat
from .. import trees
from ..refusal import Refusal
from . import graph
from .graph import Backward, Kind, Value
from .recorder import Recorder
from .zeros import keeps_zero


class GradientRecorder(Recorder):
    """Records the backward of an autograd.Function when its result is first read."""

    def __init__(self) -> None:
        super().__init__()
        self._results: dict[Any, Tensor] = {}  # of each Function's node
        self._in_operator = self._in_backward = False
        self.read_by_backward: set[Value] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Autograd saves a result with `detach`, before its node is complete.
        if self._in_operator or op.namespace == "prim" or op is torch.ops.aten.detach.default:
            return super().__torch_dispatch__(op, types, args, kwargs)
        for tensor in trees.leaves((args, kwargs)):
            if isinstance(tensor, Tensor):
                with torch.overrides.enable_reentrant_dispatch(), self:
                    self.settled(tensor)
        self._in_operator = True
        try:
            return super().__torch_dispatch__(op, types, args, kwargs)
        finally:
            self._in_operator = False

    def settled(self, tensor: Tensor) -> Value | None:
        """The tensor's value, with the gradient that autograd gives it. A literal has none yet."""
        if id(tensor) not in self._aliases:
            return None
        value, node = self.value_of(tensor), tensor.grad_fn
        if node is None:
            if value.differentiable and not tensor.requires_grad and not self._in_backward:
                raise Refusal("detach_ changes in place whether a tensor has a gradient")
        elif self._in_backward and (saved := self._at(node, tensor.output_nr)) is not tensor:
            self.bind(tensor, self.settled(saved) or value)  # autograd hands out a saved tensor as a detached copy
        elif isinstance(node, BackwardCFunction) and self._results.get(node) is not tensor:
            if node in self._results:
                raise Refusal("an autograd.Function has several outputs that need a gradient")
            if self._in_backward:
                raise Refusal("the backward of an autograd.Function applies another one")
            self._results[node] = tensor
            self.bind(tensor, self._with_backward(tensor), self._aliases[id(tensor)][1].protected)
        return self.value_of(tensor)

    def refuse_what_is_unseen(self) -> None:
        """Hooks and Functions of C++ act only when the backward pass runs."""
        for tensor, _ in list(self._aliases.values()):
            if tensor.grad_fn is not None and _compat.autograd.is_hooked(tensor):
                raise Refusal("the cell calls register_hook or retain_grad")
            if tensor.grad_fn is not None and "CppNode" in tensor.grad_fn.name():
                raise Refusal("the cell applies an autograd.Function that is written in C++")

    def _at(self, node: Any, position: int) -> Tensor:
        """The first tensor that the step has made at this edge of autograd's graph."""
        for tensor, _ in list(self._aliases.values()):
            if tensor.grad_fn is node and tensor.output_nr == position:
                return tensor
        raise Refusal("an input of an autograd.Function is changed in place, or is not among the cell's arguments")

    def _with_backward(self, result: Tensor) -> Value:
        value, node = self.value_of(result), result.grad_fn
        assert node is not None
        edges = [GradientEdge(*edge) for edge in node.next_functions if edge[0] is not None]  # type: ignore[arg-type]
        inputs = [self.settled(self._at(*edge[:2])) or value for edge in edges]
        kind = max(value.kind, *(given.kind for given in inputs))
        cotangent = Value("cotangent", (), value.shape, value.dtype, value.device, kind, differentiable=True)
        was_differentiable, value.differentiable = value.differentiable, True  # where the backward reads its result
        found = self._run_backward(result, cotangent, edges)
        value.differentiable = was_differentiable
        reached = [(given, gradient) for given, gradient in zip(inputs, found, strict=True) if gradient is not None]
        gradients = tuple(gradient for _, gradient in reached)

        dependent = graph.descendants([cotangent], gradients)
        # What is made of a saved result is made in the backward pass, where a second derivative can follow it.
        computed = dependent | (graph.descendants([value], gradients) - {value})
        read = [operand for step in graph.ancestors(gradients) if step in computed for operand in step.operands]
        saved = [x for x in (*read, *gradients) if x not in computed]
        args = value, tuple(given for given, _ in reached), tuple(dict.fromkeys(saved))
        custom = graph.derive("custom", args, value.shape)
        if custom.kind == Kind.FIXED and not _is_linear(dependent, gradients):
            raise Refusal("an autograd.Function of parameters alone has a backward that is not linear in the gradient")
        for step in dependent:
            step.kind = custom.kind
        custom.backward = Backward(cotangent, gradients)
        if not keeps_zero(custom.backward):
            raise Refusal("the backward of an autograd.Function may give a gradient where the one that arrives is zero")
        made = [step for step in graph.ancestors(gradients) if step.serial > cotangent.serial]
        self.read_by_backward.update(operand for step in made for operand in step.operands)
        return custom

    def _run_backward(self, result: Tensor, cotangent: Value, edges: list[GradientEdge]) -> list[Value | None]:
        """Runs the result's node as a second derivative would, so that the parts under `no_grad` show."""
        node: Any = result.grad_fn
        found: list[Any] = []

        def intercept(gradients: Any, _: Any) -> Any:
            found.extend(x for x, edge in zip(gradients, node.next_functions, strict=True) if edge[0] is not None)
            return (None,) * len(gradients)

        # The loop has no second derivative of such a backward. Ours differentiates all of it.
        once = self.always_tracks = _compat.autograd.is_once_differentiable(_compat.autograd.backward_of(node))
        self._in_backward = True
        with (
            torch.enable_grad(),
            torch.autocast(result.device.type, enabled=False),
            torch.autograd.set_multithreading_enabled(False),
            node.register_hook(intercept),
        ):
            arriving = torch.empty(
                result.shape, dtype=result.dtype, device=result.device, requires_grad=not once
            ).clone()
            self.bind(arriving, cotangent)
            torch.autograd.grad(result, edges, arriving, allow_unused=True, create_graph=True)
            gradients = [None if tensor is None else self.settled(tensor) for tensor in found]
        self._in_backward = self.always_tracks = False
        return gradients


def _is_linear(dependent: set[Value], gradients: tuple[Value, ...]) -> bool:
    """Only then is one backward pass over the sum of all steps' gradients the same as one pass for each step."""

    def is_linear_or_zero(given: Any) -> bool:
        if isinstance(given, Value):
            return given in dependent or (given.op == "full" and given.args == (0,))
        return given == 0

    def is_linear(value: Value) -> bool:
        linear = [isinstance(given, Value) and given in dependent for given in value.args]
        if value.name in (*graph.VIEWS, "cotangent", "detach", "neg", "sum", "mean"):
            return True
        if value.name == "cast":
            return value.dtype.is_floating_point
        if value.name in ("mul", "mm"):
            return sum(linear) == 1
        if value.name == "div":
            return not linear[1] and not value.kwargs.get("rounding_mode")
        terms = {"add": value.args, "sub": value.args, "where": value.args[1:], "masked_fill": value.args[::2]}
        return value.name in terms and all(map(is_linear_or_zero, terms[value.name]))

    return all(map(is_linear, dependent)) and all(map(is_linear_or_zero, gradients))
