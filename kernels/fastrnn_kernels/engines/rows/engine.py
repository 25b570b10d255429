"""The two passes of a recurrence in the rows engine.

A state that is much larger than a step's inputs and outputs, such as a matrix, would fill the memory if every step's
were saved. So the steps fall into *segments*, counted from the last. Only the last segment's values are saved. Each
other has a checkpoint of the states that enter it, from which the backward pass runs it again.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compiler.frontend.aten.graph import Value
from ...compiler.frontend.axes import StepWithAxes
from ...compiler.frontend.general import GeneralStep
from ...compiler.frontend.refusal import Refusal
from ...compiler.program import TensorSpec
from ...gpu import Gpu
from ...sizes import MB, steps_in_block
from .finishing import Finisher
from .kernels import backward_kernel, forward_kernel
from .launching import Kernel
from .memory import Buffer, Memory
from .passes import Passes, numel
from .tiling import choose_tiling

MAX_NODES = 1500  # in both passes together, without those that resets add
SEGMENT_BYTES, MIN_SEGMENT = 256 * MB, 16
LARGE_STATE = 4  # times the inputs and outputs of a step
ALL_STEPS = 2**31
OWN_PRODUCTS = 1.8  # how much longer than estimated a small GRU took, whose row programs hold its matrices
GRAPH_PRODUCT_TIME = 30  # microseconds in both passes, for each product of a step in the general engine


class Saved(NamedTuple):
    """The size along time of what is saved. It is a value, because a traced graph's key holds its `repr`."""

    segment: int
    is_checkpoint: bool

    def __call__(self, T: Any) -> Any:
        return (T - 1) // self.segment if self.is_checkpoint else torch.sym_min(T, self.segment)


def estimate(step: GeneralStep, lowered: StepWithAxes, gpu: Gpu | None, precision: str) -> float:
    """The microseconds of a step if all is trained. Raises a `Refusal` if the engine could not run that."""
    trained = {argument for argument in step.arguments if argument.differentiable}
    passes = Passes(step, lowered, trained)
    if (count := len(passes.forward) + len(passes.backward)) > MAX_NODES:
        raise Refusal(f"the step and its gradient have {count} operators, whose kernels would take minutes to compile")
    tiling = choose_tiling(passes, gpu, precision)
    if tiling.room and tiling.microseconds > GRAPH_PRODUCT_TIME * len(lowered.products):
        raise Refusal("the batch is so large that cuBLAS is faster with the step's weights")
    if not tiling.room and any(not product.is_lookup for product in lowered.products):
        return OWN_PRODUCTS * tiling.microseconds
    return tiling.microseconds


class RowsEngine:
    """Runs one step over time. The `trained` arguments need gradients."""

    backend = "triton-rows"

    def __init__(
        self,
        step: GeneralStep,
        trained: Collection[Value],
        reverse: bool,
        lowered: StepWithAxes,
        gpu: Gpu | None,
        precision: str,
    ) -> None:
        self.step, self.reverse = step, reverse
        self.passes = passes = Passes(step, lowered, trained)
        self.tiling = choose_tiling(passes, gpu, precision)
        self.memory = memory = Memory(passes, self.tiling)
        self.microseconds = self.tiling.microseconds
        self.reason = f"each of {self.tiling.programs} programs owns a part of the step that needs no other"
        self._forward = Kernel(forward_kernel(memory, reverse), self.tiling)
        if programs := self._forward.source.product_programs:
            self.reason = f"{self.tiling.programs} programs own the rows, and {programs} product programs the weights"
        self._backward = functools.cache(self._backward_kernel)
        self._finisher = Finisher(memory)
        self._transposed = [
            x for x, name in memory.names.items() if f"transposed_{name}" in self._forward.source.tensors
        ]

        saved_bytes = _bytes(memory.saves)
        streamed_bytes = 4 * sum(map(numel, [*passes.lowered.outputs, *(x.axes for x in passes.lowered.inputs)]))
        is_large = saved_bytes > LARGE_STATE * streamed_bytes and not memory.factors
        self._segment = max(MIN_SEGMENT, SEGMENT_BYTES // saved_bytes) if is_large else ALL_STEPS
        steps: Any = Saved(self._segment, False) if is_large else "T"
        self.saves: dict[Any, TensorSpec] = {
            name: TensorSpec((steps, *shape), dtype) for name, (shape, dtype) in memory.saves.items()
        }
        for state in step.states if is_large else ():
            steps = Saved(self._segment, True)
            self.saves["checkpoints", state] = TensorSpec((steps, *state.shape), passes.computed_in(state.dtype))
        read = {*self._backward((), False).source.tensors, *self._forward.source.tensors * is_large} if trained else ()
        self.reads = {x for x, name in memory.names.items() if name in read and x not in step.states}
        self.reads.update(self._transposed if is_large and trained else ())

    @property
    def source(self) -> str:
        backward = [self._backward(tuple(range(len(self.step.outputs))), False)] if self.passes.trained else []
        return "\n\n".join(kernel.source.text for kernel in [self._forward, *backward])

    def warm_up(self, used: tuple[int, ...], live: Sequence[frozenset[int]]) -> None:
        """Compiles the forward kernel, and any backward one for the gradients of those outputs."""
        step, memory = self.step, self.memory
        dtypes = {prefix + name: x.dtype for x, name in memory.names.items() for prefix in ("", "d_", "transposed_")}
        dtypes |= {name: buffer.dtype for name, buffer in (memory.saves | memory.scratch | memory.partials).items()}
        for n, y in enumerate(step.outputs):
            dtypes[f"output_{n}"] = dtypes[f"d_output_{n}"] = y.dtype
        for n, state in enumerate(step.states):
            dtypes[f"state_{n}"] = dtypes[f"last_state_{n}"] = self.passes.computed_in(state.dtype)
        self._forward.warm_up(dtypes)
        if self.passes.trained:
            self._backward(used, self._finisher.reach(used, tuple(live)).has_idle_operators).warm_up(dtypes)

    def forward(self, T: int, arguments: Mapping[Value, Tensor], save: bool) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs followed by what is saved, and the last states."""
        step, device = self.step, self.step.device
        tensors = self._named(arguments, runs_forward=True)
        outputs = self._add_outputs(tensors, T)
        states = [arguments[state].to(self.passes.computed_in(state.dtype)) for state in step.states]
        saved = {
            name: torch.empty(spec.at(T, 0) if save else (0,), dtype=spec.dtype, device=device)
            for name, spec in self.saves.items()
        }
        tensors |= saved
        segments = self._segments(T) if save else [(0, T)]
        for n, (start, count) in enumerate(segments):
            is_last = start + count == T
            for state, tensor in () if is_last else zip(step.states, states, strict=True):
                saved["checkpoints", state][n] = tensor
            states = self._run_forward(tensors, states, T, start, count, writes=True, saves=save and is_last)
        last_states = [tensor.to(state.dtype) for tensor, state in zip(states, step.states, strict=True)]
        return [*outputs, *(saved.values() if save else ())], last_states

    def backward(
        self, T: int, given: Mapping[Any, Any], d_results: Sequence[Any], live: Sequence[frozenset[int]], precision: str
    ) -> dict[Value, Tensor]:
        """The gradients of the trained arguments. `given` has the arguments that this pass reads, and what was saved.

        `live` has the states that a gradient reaches at each step from the last. Its last entry serves all the rest.
        """
        step, memory, segments = self.step, self.memory, self._segments(T)
        d_outputs, d_last = d_results[: len(step.outputs)], d_results[len(step.outputs) :]
        used = tuple(index for index, d in enumerate(d_outputs) if d is not None)
        reach = self._finisher.reach(used, tuple(live))
        kernel = self._backward(used, reach.has_idle_operators)
        tensors = self._named(given, runs_forward=len(segments) > 1) | {name: given[name] for name in memory.saves}
        tensors |= {f"d_output_{index}": d_outputs[index] for index in used}
        tensors |= self._finisher.start(T, d_last)
        block = steps_in_block(T, _bytes(memory.scratch)) if memory.scratch else T
        tensors |= self._empty(memory.scratch, block)
        found: dict[Value, Tensor] = {}
        for n, (start, count) in reversed(list(enumerate(segments))):
            if n == len(segments) - 2:  # What was saved must stay as it is, for another backward pass.
                tensors |= self._empty(memory.saves, min(self._segment, start + count))
                self._add_outputs(tensors, 0)
            if start + count < T:
                states = [given["checkpoints", state][n] for state in step.states]
                self._run_forward(tensors, states, T, start, count, writes=False, saves=True)
            for end in range(count, 0, -block):
                steps = min(block, end)
                kernel(tensors, self._time(T, start + end - 1), end - 1, steps)
                self._finisher.add_matrices(found, tensors, slice(end - steps, end), reach, precision)
        return self._finisher.finish(found, tensors, T)

    def _backward_kernel(self, used: tuple[int, ...], is_guarded: bool) -> Kernel:
        gradients = self.passes.guarded() if is_guarded else self.passes.gradients
        return Kernel(backward_kernel(self.memory, self.reverse, gradients, used), self.tiling)

    def _segments(self, T: int) -> list[tuple[int, int]]:
        """The first step of each, and how many it has."""
        return [(max(0, end - self._segment), min(end, self._segment)) for end in range(T, 0, -self._segment)][::-1]

    def _time(self, T: int, step: int) -> int:
        return T - 1 - step if self.reverse else step

    def _named(self, arguments: Mapping[Value, Tensor], runs_forward: bool) -> dict[Any, Tensor]:
        names = self.memory.names
        transposed = {f"transposed_{names[x]}": arguments[x].t().contiguous() for x in self._transposed * runs_forward}
        return {name: arguments[x] for x, name in names.items()} | transposed

    def _empty(self, buffers: Mapping[str, Buffer], steps: int) -> dict[str, Tensor]:
        device = self.step.device
        return {
            name: torch.empty((steps, *shape), dtype=dtype, device=device) for name, (shape, dtype) in buffers.items()
        }

    def _add_outputs(self, tensors: dict[str, Tensor], T: int) -> list[Tensor]:
        outputs = self._empty({f"output_{n}": Buffer(y.shape, y.dtype) for n, y in enumerate(self.step.outputs)}, T)
        tensors |= outputs
        return list(outputs.values())

    def _run_forward(
        self,
        tensors: dict[str, Tensor],
        states: Sequence[Tensor],
        T: int,
        start: int,
        count: int,
        writes: bool,
        saves: bool,
    ) -> list[Tensor]:
        """Returns the states after those steps."""
        last_states = list(map(torch.empty_like, states))
        for n, (first, last) in enumerate(zip(states, last_states, strict=True)):
            tensors[f"state_{n}"], tensors[f"last_state_{n}"] = first, last
        self._forward(tensors, self._time(T, start), 0, count, int(writes), int(saves))
        return last_states


def _bytes(buffers: Mapping[str, Buffer]) -> int:
    return sum(torch.Size(shape).numel() * dtype.itemsize for shape, dtype in buffers.values())
