"""Cuts a step into recurrences, and gives each to our kernels if they can take it, or else to the general engine."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from typing import NamedTuple

import torch

from ..backend import unsupported
from .aten import graph
from .aten.graph import Graph, Kind, Value
from .distribution import GENERAL, SHARED, Loop, distribute
from .lowering import draft, pointwise
from .lowering.lower import Lowered, lower
from .lowering.packing import PackedStep, pack
from .obstacles import all_obstacles
from .reach import refuse_sparse_gradients
from .refusal import Refusal

MAX_NODES = 300  # of the IR in one kernel. A world model's step has 120, and an unrolled [H, H] table thousands

Obstacle = Callable[[torch.device, torch.dtype], str]  # why the kernels cannot multiply in that dtype, or ""


class KernelLoop(NamedTuple):
    loop: Loop
    lowered: Lowered
    packed: PackedStep
    dtype: torch.dtype  # of its products


class GeneralLoop(NamedTuple):
    loop: Loop
    obstacles: list[Refusal]  # to our kernels


class CutStep(NamedTuple):
    graph: Graph
    ragged: bool
    loops: list[KernelLoop | GeneralLoop]
    outputs: list[Value]


def cut_step(step: Graph, ragged: bool, obstacle: Obstacle, engine: str) -> CutStep:
    """`engine` is the argument of `scan`. Raises a `Refusal` if the step is no recurrence that either could take."""
    if not step.states:
        return CutStep(step, ragged, [], step.outputs)
    refuse_sparse_gradients(step)
    for state, new in zip(step.states, step.new_states, strict=True):
        if (new.shape, new.dtype, new.device) != (state.shape, state.dtype, state.device):
            before, after = (f"{list(x.shape)} of {x.dtype} on {x.device}" for x in (state, new))
            raise Refusal(f"a state enters the step as {before}, and leaves it as {after}", new.line)
    device, precisions = step.states[0].device, {value.dtype for value in step.states}
    if torch.is_autocast_enabled(device.type):
        precisions |= {torch.get_autocast_dtype(device.type), torch.float32}

    groups: dict[int, Hashable] = dict.fromkeys(range(len(step.states)), GENERAL if engine == "graph" else SHARED)
    refusals: dict[int, Refusal] = {}
    while True:
        loops, outputs = distribute(step, groups, ragged)
        found: list[KernelLoop | GeneralLoop] = []
        for loop in loops:
            if loop.group == GENERAL:
                first = [refusals[index] for index in loop.indices if index in refusals]
                found.append(GeneralLoop(loop, all_obstacles(loop.new_states, first)))
                continue
            try:
                found.append(_lower(loop, precisions, obstacle, MAX_NODES if engine == "auto" else math.inf))
            except Refusal as refusal:
                if len(loop.components) == 1:
                    groups |= dict.fromkeys(loop.indices, GENERAL)
                    refusals[loop.indices[0]] = Refusal(refusal.reason, refusal.line)  # without its traceback
                else:  # the kernels may still take some of them, each by itself
                    groups |= {index: min(component) for component in loop.components for index in component}
                break
        else:
            return CutStep(step, ragged, found, outputs)


def _lower(loop: Loop, precisions: set[torch.dtype], obstacle: Obstacle, max_nodes: float) -> KernelLoop:
    for state, new in zip(loop.states, loop.new_states, strict=True):
        if state.dtype not in pointwise.FLOATS:
            raise Refusal(
                f"a state is of {state.dtype}, and the kernels carry only real floating-point numbers", new.line
            )
        if not state.shape or not state.numel:
            raise Refusal("a state has no batch of rows", new.line)
    step, device = Graph([], loop.states, [], list(loop.stored), loop.new_states), loop.states[0].device
    lowered = lower(step, step.outputs, precisions)
    nodes = draft.all_nodes(lowered.nodes)
    if len(nodes) > max_nodes:
        raise Refusal(f"the step unrolls into {len(nodes)} operators, whose kernels would take minutes to compile")
    dtype = _product_dtype(step, [node.attr.dtype for node in nodes if node.op == "product"])
    packed = pack(lowered, device, dtype)
    if cause := obstacle(device, dtype) or unsupported(packed.step):
        raise Refusal(cause)
    return KernelLoop(loop, lowered, packed, dtype)


def _product_dtype(step: Graph, products: Sequence[torch.dtype]) -> torch.dtype:
    """The widest among the products, or else the states. One float64 value in the loop makes it float64."""
    in_loop = [value for value in graph.ancestors([*step.new_states, *step.outputs]) if value.kind == Kind.RECURRENT]
    if any(value.dtype == torch.float64 for value in (*in_loop, *step.states)):
        return torch.float64
    return reduce(torch.promote_types, products or [state.dtype for state in step.states])
