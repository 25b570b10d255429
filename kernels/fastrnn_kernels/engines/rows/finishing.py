"""The host's part of the gradients: it makes the tensors that the backward kernel fills, and adds up what they hold."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compiler import ir, liveness
from ...compiler.frontend.aten.graph import Value
from ...compiler.frontend.aten.idling import without_idle_rows
from ...compiler.frontend.axes import Load
from ...compiler.frontend.axes.lower import contiguous_strides
from ...runtime import gemm
from .memory import Memory, Place, overlap
from .passes import numel


class Reach(NamedTuple):
    """Whether an operator, and whether a product, may get a gradient of zero where autograd would give it none."""

    has_idle_operators: bool
    has_idle_products: bool


class _Gradient(NamedTuple):
    """How the gradient of an input or a parameter is put together."""

    loads: dict[int, Load]
    is_covered: bool  # each element is in exactly one load
    overlaps: bool


class Finisher:
    def __init__(self, memory: Memory) -> None:
        self.memory, self.step, lowered = memory, memory.passes.step, memory.passes.lowered
        self.reach = functools.cache(self._reach)
        self._gradients: dict[Value, _Gradient] = {}
        for x in memory.passes.trained:
            every = lowered.inputs if x in self.step.inputs else lowered.params
            if loads := {n: load for n, load in enumerate(every) if load.argument is x}:
                overlaps, count = overlap(list(loads.values())), sum(numel(load.axes) for load in loads.values())
                self._gradients[x] = _Gradient(loads, count == x.numel and not overlaps, overlaps)
        self._direct = {place.tensor for place in memory.d_inputs.values() if not place.is_partial}

    def start(self, T: int, d_last: Sequence[Tensor | None]) -> dict[str, Tensor]:
        """The tensors that the kernel adds to or fills. A last state's gradient goes to its first replica."""
        memory, device = self.memory, self.step.device
        tensors = {"carried": torch.zeros(memory.carried_size, dtype=torch.float32, device=device)}
        for n, place in memory.d_states.items():
            if (d := d_last[n]) is not None:
                tensors["carried"].narrow(0, place.offset, d.numel()).view(d.shape).copy_(d)
        for name, (shape, dtype) in memory.partials.items():
            tensors[name] = torch.empty((T, *shape), dtype=dtype, device=device)
        for x in self._gradients:
            if (name := f"d_{memory.names[x]}") in self._direct:
                tensors[name] = self._new_gradient(x, T)
        return tensors

    def add_matrices(
        self, found: dict[Value, Tensor], tensors: Any, slots: slice, reach: Reach, precision: str
    ) -> None:
        """Adds the terms of the steps in these slots."""
        count = slots.stop - slots.start
        for matrix, padding, operands, gradients, _ in self.memory.factors:
            d, operand = tensors[gradients][:count], tensors[operands][slots]
            if padding is not None:
                arguments = d.flatten(0, 1).float(), operand.flatten(), matrix.shape[0], padding, False
                term = torch.ops.aten.embedding_dense_backward(*arguments)
            else:
                operand = without_idle_rows(d, operand) if reach.has_idle_products else operand
                term = gemm.weight_gradient(d, operand, torch.float32, precision)
            found[matrix] = found[matrix].add_(term) if matrix in found else term

    def finish(self, found: dict[Value, Tensor], tensors: Mapping[str, Tensor], T: int) -> dict[Value, Tensor]:
        """`found` has the gradients that `add_matrices` has made."""
        memory, step = self.memory, self.step
        for n, place in memory.d_states.items():
            found[step.states[n]] = self._total(tensors["carried"], place).view(step.states[n].shape)
        for x, (loads, is_covered, overlaps) in self._gradients.items():
            steps, places = ((T,), memory.d_inputs) if x in step.inputs else ((), memory.d_params)
            totals = {
                loads[n]: self._total(tensors[places[n].tensor], places[n]) for n in loads if places[n].is_partial
            }
            gradient = tensors.get(f"d_{memory.names[x]}")
            if gradient is None and is_covered and len(loads) == 1 and _is_in_order(*loads.values()):
                gradient = totals.popitem()[1].view((*steps, *x.shape))
            gradient = self._new_gradient(x, *steps) if gradient is None else gradient
            for load, total in totals.items():
                sizes, strides = (*steps, *(axis.size for axis in load.axes)), (*[x.numel] * len(steps), *load.strides)
                (Tensor.add_ if overlaps else Tensor.copy_)(
                    gradient.as_strided(sizes, strides, load.offset), total.view(sizes)
                )
            found[x] = found[x].add_(gradient) if x in found else gradient
        for x in memory.passes.trained:
            if x not in found:
                found[x] = torch.zeros((*[T] * (x in step.inputs), *x.shape), dtype=x.dtype, device=step.device)
        return {x: gradient.to(x.dtype) for x, gradient in found.items()}

    def _new_gradient(self, x: Value, *steps: int) -> Tensor:
        _, is_covered, overlaps = self._gradients[x]
        make = torch.empty if is_covered else torch.zeros
        return make((*steps, *x.shape), dtype=torch.float32 if overlaps else x.dtype, device=self.step.device)

    def _total(self, tensor: Tensor, place: Place) -> Tensor:
        """The sum of the partial gradients, in memory of its own."""
        if not place.clock:
            sizes = self.memory.tiling.replicas(place.axes), numel(place.axes)
            tensor = tensor.as_strided(sizes, (sizes[1], 1), place.offset)
        return tensor.sum(-2)

    def _reach(self, used: tuple[int, ...], live: tuple[frozenset[int], ...]) -> Reach:
        step, lowered = self.step, self.memory.passes.lowered.step

        def reached(outputs: Any, states: Any) -> set[ir.Node]:
            return liveness.reached_nodes(
                [*(lowered.outputs[n] for n in outputs), *(lowered.new_states[n] for n in states)]
            )

        everything = reached(range(len(step.outputs)), self.memory.d_states)
        idle = {node.op for states in live for node in everything - reached(used, states)}
        return Reach(
            bool(step.idling or idle & {*ir.POINTWISE, "custom", "matmul"}), bool(step.idling or "matmul" in idle)
        )


def _is_in_order(load: Load) -> bool:
    return load.strides == contiguous_strides(load.axes)
