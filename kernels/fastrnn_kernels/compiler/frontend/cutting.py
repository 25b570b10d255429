"""Cuts a step into recurrences, and lowers each as far as it can.

A recurrence on rows of units becomes a *cell*, for which most engines bid. One on other small tensors becomes a step
with axes, for the rows engine. The general engine takes the rest.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from typing import NamedTuple, Protocol

import torch

from ..backend import supports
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
# A cell with matrices as states gives way to the rows engine if it would read and write this many elements in a step,
# and so be bound by memory, and this many times as many as the rows engine.
MANY_ELEMENTS, SPARED_MEMORY = 2**16, 4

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
    return _Cutter(step, ragged, engine, obstacle, bids).cut()


class _Cutter:
    """A state's group says what its loop is meant to become. Whenever a group changes, the step is distributed again.

    All states start in one group, as a cell. If that fails, each component gets a group of its own, then one for the
    rows engine, and last that of the general engine.
    """

    def __init__(self, step: Graph, ragged: bool, engine: str, obstacle: Obstacle, bids: Bids) -> None:
        self.step, self.ragged, self.engine, self.obstacle, self.bids = step, ragged, engine, obstacle, bids
        self.device, self.precisions = step.states[0].device, {value.dtype for value in step.states}
        if torch.is_autocast_enabled(self.device.type):
            self.precisions |= {torch.get_autocast_dtype(self.device.type), torch.float32}
        first_group = GENERAL if engine == "graph" else SHARED
        self.groups: dict[int, Hashable] = dict.fromkeys(range(len(step.states)), first_group)
        self.outbid: set[int] = set()  # the states whose cell has lost to the rows engine, and can return if that fails
        self.refusals: dict[int, Refusal] = {}  # of the rows engine, by a loop's first state

    def cut(self) -> CutStep:
        while True:
            loops, outputs = distribute(self.step, self.groups, self.ragged)
            found: list[KernelLoop | GeneralLoop] = []
            for loop in loops:
                take = self.as_rows if isinstance(loop.group, Rows) else self.as_cell
                if (own := self.as_general(loop) if loop.group == GENERAL else take(loop)) is None:
                    break
                found.append(own)
            else:
                return CutStep(self.step, self.ragged, found, outputs)

    def as_cell(self, loop: Loop) -> KernelLoop | None:
        """None if the loop's states have been moved to other groups."""
        own, first = self.lowered_cell(loop), min(loop.indices)
        if own and not self.is_outbid(own):
            return own
        if len(loop.components) > 1:
            self.groups |= {index: min(component) for component in loop.components for index in component}
        else:
            self.groups |= dict.fromkeys(loop.indices, GENERAL if first in self.refusals else Rows(first))
            self.outbid.update(loop.indices if own else ())
        return None

    def as_rows(self, loop: Loop) -> GeneralLoop | None:
        try:
            self.bid_of_rows(loop)
        except Refusal as refusal:
            first = min(loop.indices)
            self.refusals[first] = Refusal(refusal.reason, refusal.line)  # without its traceback
            self.groups |= dict.fromkeys(loop.indices, first if first in self.outbid else GENERAL)
            return None
        return GeneralLoop(loop, self.precisions)

    def as_general(self, loop: Loop) -> GeneralLoop:
        causes = [self.refusals[index] for index in loop.indices if index in self.refusals]
        if self.engine == "triton":
            raise Refusals(causes)
        return GeneralLoop(loop, self.precisions, str(Refusals(causes)) if causes else 'engine="graph" asks for it')

    def lowered_cell(self, loop: Loop) -> KernelLoop | None:
        """Why a loop is no cell is of no use to the user, since the rows engine takes more operators."""
        if not all(state.dtype in pointwise.FLOATS and state.shape and state.numel for state in loop.states):
            return None
        step = Graph([], loop.states, [], list(loop.stored), loop.new_states)
        try:
            lowered = lower(step, step.outputs, self.precisions)
            nodes = draft.all_nodes(lowered.nodes)
            if len(nodes) > MAX_NODES and self.engine == "auto":
                return None
            dtype = _product_dtype(step, [node.attr.dtype for node in nodes if node.op == "product"])
            packed = pack(lowered, self.device, dtype)
        except Refusal:
            return None
        is_supported = not self.obstacle(self.device, dtype) and supports(packed.step)
        return KernelLoop(loop, lowered, packed, dtype) if is_supported else None

    def bid_of_rows(self, loop: Loop) -> float:
        general = GeneralStep(loop, self.ragged, has_resets=False)
        return self.bids.of_rows(general, axes.lower(general, self.precisions))

    def is_outbid(self, own: KernelLoop) -> bool:
        indices, is_long = own.loop.indices, len(draft.all_nodes(own.lowered.nodes)) > MAX_NODES
        if not self.outbid.isdisjoint(indices):
            return False
        bid = math.inf if is_long else self.bids.of_cell(own)
        has_matrices = not own.packed.weights and any(len(state.shape) > 2 for state in own.loop.states)
        if not bid and not has_matrices:
            return False
        group = Rows(min(indices))  # for which the step is distributed in another way
        loops, _ = distribute(self.step, self.groups | dict.fromkeys(indices, group), self.ragged)
        rivals = [loop for loop in loops if loop.group == group]
        try:
            if has_matrices and self.spare_memory(rivals, own):
                bid = math.inf
            return bid > 0 and sum(map(self.bid_of_rows, rivals)) < bid
        except Refusal:
            return False

    def spare_memory(self, rivals: Sequence[Loop], own: KernelLoop) -> bool:
        """A cell would read an outer product and write a matrix at each step, where they read and write vectors."""
        steps = [GeneralStep(loop, self.ragged, has_resets=False) for loop in rivals]
        streamed = sum(x.numel for step in steps for x in (*step.inputs, *step.outputs))
        return max(MANY_ELEMENTS, SPARED_MEMORY * streamed) <= sum(
            x.numel for x in (*own.packed.inputs, *own.loop.stored)
        )


def _product_dtype(step: Graph, products: Sequence[torch.dtype]) -> torch.dtype:
    """The widest among the products, or else the states. One float64 value in the loop makes it float64."""
    in_loop = [value for value in graph.ancestors([*step.new_states, *step.outputs]) if value.kind == Kind.RECURRENT]
    if any(value.dtype == torch.float64 for value in (*in_loop, *step.states)):
        return torch.float64
    return reduce(torch.promote_types, products or [state.dtype for state in step.states])
