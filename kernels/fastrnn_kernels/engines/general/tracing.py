"""Traces the two passes of a general step. Each becomes a function of four groups of tensors:

    function(*read, *written, *fixed, *carried) -> the next step's `carried`

The first two groups are one step's rows of sequences. The function fills the `written` ones in place.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ... import _compat
from ...compiler.frontend.aten import graph
from ...compiler.frontend.aten.graph import Kind, Value
from ...compiler.frontend.aten.schedule import Call
from ...compiler.frontend.general import Convolution, GeneralStep, Product
from .convolutions import as_gemm, is_better_as_gemm


class StepFunction(NamedTuple):
    module: fx.GraphModule
    groups: tuple[list[Value], ...]  # a value like each of the tensors

    @property
    def device(self) -> torch.device:
        return next(value.device for group in self.groups for value in group)

    def examples(self) -> list[Tensor]:
        """A sequence's example is its second row, so that Inductor assumes only the alignment that every row has."""
        read, written, fixed, carried = self.groups
        return [*(empty(value, 2)[1] for value in (*read, *written)), *map(empty, (*fixed, *carried))]

    def drop_unread(self, values: Collection[Value]) -> None:
        """Takes those of these values out of its arguments that it does not read."""
        placeholders = iter(self.module.graph.find_nodes(op="placeholder"))
        for group in self.groups:
            for value, node in zip(list(group), placeholders, strict=False):
                if value in values and not node.users:
                    group.remove(value)
                    self.module.graph.erase_node(node)
        self.module.recompile()


def empty(like: Value, *steps: int) -> Tensor:
    return torch.empty((*steps, *like.shape), dtype=like.dtype, device=like.device)


class StepPasses:
    """The passes of a step, of which the `trained` arguments need gradients."""

    def __init__(self, step: GeneralStep, trained: Collection[Value]) -> None:
        self.step = step
        self.d_inputs = [value for value in step.inputs if value in trained]
        in_cudnn = {
            each.weight for each in step.convolutions if each.result in step.idling or not is_better_as_gemm(each)
        }
        self.gemms: dict[Value, Call] = {
            each.result: functools.partial(as_gemm, each) for each in step.convolutions if each.weight not in in_cudnn
        }
        self.d_params = [value for value in step.params if value in trained and value not in in_cudnn]
        self.d_states = [value for value in step.states if value in trained]
        # The weights of these get their gradients after the loop.
        self.products: list[Product | Convolution] = [each for each in step.products if each.matrix in trained]
        self.products += [each for each in step.convolutions if each.weight in trained and each.weight in in_cudnn]
        # The backward pass is first offered everything, to see what it reads.
        self.inputs, self.saved, self.fixed = list(step.inputs), [*step.states, *step.costly], step.fixed
        self._backwards: dict[Any, StepFunction] = {}
        read: set[Value] = set()
        if trained:
            outputs = [index for index, output in enumerate(step.outputs) if output.differentiable]
            whole = self.backward(outputs, self.d_states)
            whole.drop_unread([*self.inputs, *self.saved, *self.fixed])
            read = {value for group in whole.groups for value in group}
        self.inputs, self.saved, self.fixed = (
            [value for value in group if value in read] for group in (self.inputs, self.saved, self.fixed)
        )

    def forward(self, save: bool) -> StepFunction:
        """It writes the outputs, and then what is saved. It carries the states.

        A state is saved by the step that makes it, whose kernel has it at hand. The next would need one to copy it.
        """
        step, made_as = self.step, dict(zip(self.step.states, self.step.new_states, strict=True))
        written = [*step.outputs, *(made_as.get(value, value) for value in self.saved * save)]

        def function(inputs: Any, rows: Any, fixed: Any, states: Any) -> list[Tensor]:
            tensors = step.evaluate(dict(zip(step.arguments, [*inputs, *fixed, *states], strict=True)), {}, self.gemms)
            for row, value in zip(rows, written, strict=True):
                row.copy_(tensors[value])
            return [tensors[value] for value in step.new_states]

        return _trace(function, list(step.inputs), written, step.fixed, step.states)

    def backward(self, used_outputs: Sequence[int], live_states: Collection[Value]) -> StepFunction:
        """The gradient of those outputs, and of the new values of those states.

        It reads `inputs`, `saved` and the outputs' gradients. It writes the gradients of `d_inputs`, and for each of
        `products` its gradient and its operand. It carries the gradients of `d_states`, and the sums for `d_params`.
        """
        key = tuple(used_outputs), tuple(state for state in self.d_states if state in live_states)
        if key not in self._backwards:
            self._backwards[key] = self._trace_backward(*key)
        return self._backwards[key]

    def _trace_backward(self, used_outputs: Sequence[int], live_states: Collection[Value]) -> StepFunction:
        step, outputs = self.step, [self.step.outputs[index] for index in used_outputs]
        new_states = dict(zip(step.states, step.new_states, strict=True))
        sources = [*self.d_inputs, *self.d_states, *self.d_params, *(each.result for each in self.products)]
        written = [*self.d_inputs, *(value for each in self.products for value in each[:2])]
        wide = [_like(value, torch.promote_types(value.dtype, torch.float32)) for value in self.d_params]

        def function(read: Any, rows: Any, fixed: Any, carried: Any) -> list[Tensor]:
            given = dict(zip([*self.inputs, *self.saved], read, strict=False)) | dict(
                zip(self.fixed, fixed, strict=True)
            )
            # An argument that is not given feeds only what is saved, so the tracer's clean-up drops it again.
            arguments = {x: given.pop(x) if x in given else empty(x) for x in step.arguments}
            arriving = [*zip(outputs, read[len(read) - len(outputs) :], strict=True)]
            arriving += [(new_states[x], d) for x, d in zip(self.d_states, carried, strict=False) if x in live_states]
            with torch.enable_grad():
                leaves = {x: tensor.detach().requires_grad_(x.differentiable) for x, tensor in arguments.items()}
                tensors = step.evaluate(leaves, given, self.gemms)
                found = _gradients([(tensors[y], d) for y, d in arriving], {x: tensors[x] for x in sources})
            contents = [found[x] for x in self.d_inputs]
            for result, operand, _ in self.products:
                contents += [found[result], None if found[result] is None else tensors[operand].detach()]
            for row, content in zip(rows, contents, strict=True):
                row.copy_(torch.zeros_like(row) if content is None else content)
            d_states = [torch.zeros_like(tensors[x]) if found[x] is None else found[x] for x in self.d_states]
            sums = zip(self.d_params, carried[len(d_states) :], strict=True)
            return [*d_states, *(total if found[x] is None else total + found[x] for x, total in sums)]

        read = [*self.inputs, *self.saved, *(_like(y, y.dtype) for y in outputs)]
        carried = [*(_like(x, x.dtype) for x in self.d_states), *wide]
        return _trace(function, read, [_like(x, x.dtype) for x in written], self.fixed, carried)


def _like(value: Value, dtype: torch.dtype) -> Value:
    like = graph.argument(value, Kind.FIXED)
    like.dtype = dtype
    return like


def _gradients(arriving: list[tuple[Tensor, Tensor]], sources: dict[Value, Tensor]) -> dict[Value, Any]:
    found: dict[Value, Any] = dict.fromkeys(sources)
    wanted = {value: tensor for value, tensor in sources.items() if tensor.requires_grad}
    if (used := [(y, d) for y, d in arriving if y.requires_grad]) and wanted:
        ys, ds = zip(*used, strict=True)
        found.update(zip(wanted, torch.autograd.grad(ys, list(wanted.values()), ds, allow_unused=True), strict=True))
    return found


def _trace(function: Callable[..., list[Tensor]], *groups: list[Value]) -> StepFunction:
    def flat(*tensors: Tensor) -> list[Tensor]:
        remaining = iter(tensors)
        results = function(*([next(remaining) for _ in group] for group in groups))
        # The next step's tensors must be laid out like the first's, and share no memory with them.
        return [result.detach().clone(memory_format=torch.contiguous_format) for result in results]

    untraced: Any = None
    return StepFunction(_compat.inductor.trace(flat, StepFunction(untraced, groups).examples), tuple(map(list, groups)))
