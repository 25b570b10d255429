"""Cuts a step into recurrences, and lowers each as far as it can.

A recurrence on rows of units becomes a *cell*, for which most engines bid. One on other small tensors becomes a step
with axes, for the rows engine. The general engine takes the rest.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from typing import NamedTuple, Protocol

import torch

from ..backend import unsupported
from . import axes
from .aten import graph
from .aten.graph import Graph, Kind, Value
from .distribution import GENERAL, SHARED, Loop, Rows, distribute
from .general import GeneralStep
from .lowering import draft, pointwise
from .lowering.lower import Lowered, lower
from .lowering.packing import PackedStep, pack
from .reach import refuse_sparse_gradients
from .refusal import Refusal, Refusals

MAX_NODES = 300  # of the IR in one kernel. A world model's step has 120, and an unrolled [H, H] table thousands

Obstacle = Callable[[torch.device, torch.dtype], str]  # why the kernels cannot multiply in that dtype, or ""


class KernelLoop(NamedTuple):
    loop: Loop
    lowered: Lowered
    packed: PackedStep
    dtype: torch.dtype  # of its products


class GeneralLoop(NamedTuple):
    loop: Loop
    precisions: set[torch.dtype]  # those that the step works in
    obstacles: str = ""  # to our kernels. If there are none, the rows engine runs it


class Bids(Protocol):
    def of_cell(self, own: KernelLoop) -> float: ...

    def of_rows(self, step: GeneralStep, lowered: axes.StepWithAxes) -> float:
        """Raises a `Refusal` if the step is too large."""


class CutStep(NamedTuple):
    graph: Graph
    ragged: bool
    loops: list[KernelLoop | GeneralLoop]
    outputs: list[Value]


def cut_step(step: Graph, ragged: bool, engine: str, obstacle: Obstacle, bids: Bids) -> CutStep:
    """`engine` is the argument of `scan`. Raises a `Refusal` if the step is no recurrence that an engine could take."""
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
    outbid: set[int] = set()  # the states of recurrences that can be cells, but may be faster in the rows engine
    refusals: dict[int, Refusal] = {}  # of the rows engine

    def bid_of_rows(loop: Loop) -> float:
        general = GeneralStep(loop, ragged, has_resets=False)
        return bids.of_rows(general, axes.lower(general, precisions))

    def is_outbid(own: KernelLoop) -> bool:
        is_long = len(draft.all_nodes(own.lowered.nodes)) > MAX_NODES
        if not outbid.isdisjoint(own.loop.indices) or not (bid := math.inf if is_long else bids.of_cell(own)):
            return False
        group = Rows(min(own.loop.indices))  # for which the step is distributed in another way
        loops, _ = distribute(step, groups | dict.fromkeys(own.loop.indices, group), ragged)
        try:
            return sum(bid_of_rows(loop) for loop in loops if loop.group == group) < bid
        except Refusal:
            return False

    def assign(loop: Loop) -> KernelLoop | GeneralLoop | None:
        """None if the loop's states have been moved to other groups."""
        first = min(loop.indices)
        if loop.group == GENERAL:
            causes = [refusals[index] for index in loop.indices if index in refusals]
            refusal = Refusals(causes) if causes else Refusal('engine="graph" asks for it')
            if engine == "triton":
                raise refusal
            return GeneralLoop(loop, precisions, str(refusal))
        try:
            if isinstance(loop.group, Rows):
                bid_of_rows(loop)
                return GeneralLoop(loop, precisions)
            own = _lower(loop, precisions, obstacle, MAX_NODES if engine == "auto" else math.inf)
            if not is_outbid(own):
                return own
            if len(loop.components) == 1:
                outbid.update(loop.indices)
        except Refusal as refusal:
            if isinstance(loop.group, Rows):
                refusals[first] = Refusal(refusal.reason, refusal.line)  # without its traceback
                groups.update(dict.fromkeys(loop.indices, first if first in outbid else GENERAL))
                return None
        if len(loop.components) > 1:  # each then gets its own turn
            groups.update({index: min(component) for component in loop.components for index in component})
        else:
            groups.update(dict.fromkeys(loop.indices, GENERAL if first in refusals else Rows(first)))
        return None

    while True:
        loops, outputs = distribute(step, groups, ragged)
        found = list(itertools.takewhile(lambda own: own is not None, map(assign, loops)))
        if len(found) == len(loops):
            return CutStep(step, ragged, found, outputs)  # type: ignore[arg-type]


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
