"""The two passes of a recurrence in the general engine."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _compat
from ...compiler.frontend.aten.graph import Value
from ...compiler.frontend.aten.idling import without_idle_rows
from ...compiler.frontend.general import Convolution, GeneralStep, Product
from ...compiler.program import TensorSpec
from ...runtime import gemm
from ...sizes import steps_in_block
from .tracing import StepPasses, empty
from .walk import Walk

Tensors = Mapping[Value, Any]

# The length of a state's saved sequence, which has the first state and what each step has made of it.
_with_first = functools.partial(operator.add, 1)


class GeneralEngine:
    """Runs one step over time. The `trained` arguments of the step need gradients."""

    backend, microseconds, source = "cuda-graph", math.inf, ""

    def __init__(self, step: GeneralStep, trained: Collection[Value], reverse: bool) -> None:
        if step.device.type == "cuda":
            _compat.inductor.start_compilers()
        self.step, self.passes, self.reverse = step, StepPasses(step, trained), reverse
        self.reads = {*self.passes.inputs, *self.passes.fixed}
        self.saves = {
            value: TensorSpec((_with_first if value in step.states else "T", *value.shape), value.dtype)
            for value in self.passes.saved
        }
        self._walks: dict[Any, Walk] = {}
        self._fed = functools.cache(self._fed_states)

    def warm_up(self, used: tuple[int, ...], live: Sequence[frozenset[int]]) -> None:
        """Inductor serves one thread at a time, so each pass compiles when it first runs."""

    def forward(self, T: int, arguments: Tensors, save: bool) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs followed by what is saved, and the last states."""
        step = self.step
        if save not in self._walks:
            self._walks[save] = Walk(self.passes.forward(save), self.reverse, compiles=True)
        outputs = [empty(value, T) for value in step.outputs]
        saved = {x: empty(x, _with_first(T) if x in step.states else T) for x in self.passes.saved * save}
        written = [*outputs, *(_end(sequence, T, last=not self.reverse) for sequence in saved.values())]
        for state in saved.keys() & step.states:
            saved[state][-1 if self.reverse else 0].copy_(arguments[state])
        read, fixed, states = ([arguments[x] for x in group] for group in (step.inputs, step.fixed, step.states))
        return [*outputs, *saved.values()], self._walks[save].run(T, read, written, fixed, states)

    def backward(
        self, T: int, given: Tensors, d_results: Sequence[Any], live: Sequence[frozenset[int]], precision: str
    ) -> dict[Value, Tensor]:
        """The gradients of the trained arguments. `given` has the arguments that this pass reads, and what was saved.

        `live` has the states that a gradient reaches at each step from the last. Its last entry serves all the rest.
        """
        passes, d_outputs = self.passes, d_results[: len(self.step.outputs)]
        used = tuple(index for index, d in enumerate(d_outputs) if d is not None)
        saved = [_end(given[x], T, last=self.reverse) for x in passes.saved]
        read = [*(given[x] for x in passes.inputs), *saved, *(d_outputs[index] for index in used)]
        fixed, d_last = (
            [given[x] for x in passes.fixed],
            dict(zip(self.step.states, d_results[len(d_outputs) :], strict=True)),
        )
        carried = [empty(x).zero_() if d_last[x] is None else d_last[x] for x in passes.d_states]
        carried += [torch.zeros(x.shape, dtype=_wide(x), device=x.device) for x in passes.d_params]
        found = {x: empty(x, T) for x in passes.d_inputs}
        sums: dict[Value, Tensor] = {}

        factors = [value for product in passes.products for value in product[:2]]
        step_bytes = max(1, sum(value.numel * value.dtype.itemsize for value in factors))
        uses = Counter(weight for _, _, weight in passes.products)
        sums_bytes = sum(weight.numel * _wide(weight).itemsize for weight in uses)
        block = steps_in_block(T, step_bytes, room=sums_bytes)  # a single block needs no sums over the blocks
        buffers = [empty(value, block) for value in factors]
        fed = [self._fed(used, states) for states in live]
        for done in range(0, T, block):
            count = min(block, T - done)
            sequences = [self._steps(x, done, count) for x in (*read, *(found[x] for x in passes.d_inputs))]
            sequences += [buffer[:count] for buffer in buffers]
            for first, steps, states in _runs(fed, done, count):
                own = [self._steps(x, first, steps) for x in sequences]
                walk = self._backward_walk(used, states, is_steady=states == fed[-1])
                carried = walk.run(steps, own[: len(read)], own[len(read) :], fixed, carried)
            for n, product in enumerate(passes.products):
                (result, _, weight), d, operand = product, buffers[2 * n][:count], buffers[2 * n + 1][:count]
                operand = without_idle_rows(d, operand) if result in self.step.idling else operand
                dtype = weight.dtype if block == T and uses[weight] == 1 else _wide(weight)
                term = _weight_gradient(product, d, operand, dtype, precision)
                sums[weight] = sums[weight].add_(term) if weight in sums else term
        found |= zip([*passes.d_states, *passes.d_params], carried, strict=True)
        return {value: gradient.to(value.dtype) for value, gradient in (found | sums).items()}

    def release(self) -> None:
        """Frees the CUDA graphs and their buffers, which the next call would make again."""
        for walk in list(self._walks.values()):
            walk.release()

    def _steps(self, sequence: Tensor, done: int, count: int) -> Tensor:
        """The `count` steps that the backward pass takes after it has taken `done`."""
        return sequence.narrow(0, done if self.reverse else len(sequence) - done - count, count)

    def _fed_states(self, used: tuple[int, ...], live: frozenset[int]) -> frozenset[Value]:
        """A state may as well be given a gradient of zero, if a gradient reaches its new value anyway."""
        step = self.step
        reached = step.reached([*(step.outputs[n] for n in used), *(step.new_states[n] for n in live)])
        return frozenset(state for state, new in zip(step.states, step.new_states, strict=True) if new in reached)

    def _backward_walk(self, used: tuple[int, ...], states: frozenset[Value], is_steady: bool) -> Walk:
        key = used, states, is_steady
        if key not in self._walks:
            self._walks[key] = Walk(self.passes.backward(used, states), not self.reverse, compiles=is_steady)
        return self._walks[key]


def _weight_gradient(
    product: Product | Convolution, d: Tensor, operand: Tensor, dtype: torch.dtype, precision: str
) -> Tensor:
    """The sum over a block of steps, given the sequences of the result's gradient and of the operand."""
    if isinstance(product, Product):
        return gemm.weight_gradient(d, operand, dtype, precision)
    tensors, settings = (d.flatten(0, 1), operand.flatten(0, 1), empty(product.weight)), product.result.args[3:]
    gradient: Tensor = torch.ops.aten.convolution_backward(*tensors, None, *settings, (False, True, False))[1]
    return gradient.to(dtype).contiguous()


def _runs(fed: Sequence[Any], done: int, count: int) -> list[tuple[int, int, Any]]:
    """Cuts a block into runs of like steps. Each has its first step within the block, its length, and its entry."""
    listed = [fed[step] for step in range(done, min(done + count, len(fed)))]
    runs, first = [], 0
    for entry, group in itertools.groupby([*listed, *[fed[-1]] * (count - len(listed))]):
        runs.append((first, steps := len(list(group)), entry))
        first += steps
    return runs


def _end(sequence: Tensor, T: int, last: bool) -> Tensor:
    """Its first or last T rows."""
    return sequence.narrow(0, -T if last else 0, T)


def _wide(value: Value) -> torch.dtype:
    return torch.promote_types(value.dtype, torch.float32)
