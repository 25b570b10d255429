"""Turns a recorded step into the programs that run it."""

import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat, executor
from ..compiler.frontend import axes
from ..compiler.frontend.aliasing import viewed
from ..compiler.frontend.aten.checks import checked
from ..compiler.frontend.aten.graph import Graph, Value, reached_by_gradients
from ..compiler.frontend.cutting import CutStep, GeneralLoop, KernelLoop, cut_step
from ..compiler.frontend.general import GeneralStep
from ..compiler.frontend.program import CallKind, scan_program
from ..compiler.frontend.reach import Reach
from ..compiler.frontend.refusal import Refusal, remembered
from ..compiler.program import Program
from ..engines.general import GeneralEngine
from ..engines.rows import RowsEngine
from ..executor.function import is_differentiated
from ..planning.chains import Plans
from ..planning.scans import Bids, conditions
from . import route
from .backward_reads import refuse_changes_before_backward
from .gradient_edges import with_edges
from .scan_call import ScanCall


class Fusion:
    """A recorded step, with its program for each kind of call. Each method may raise a `Refusal`."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._gpu = next((state.device for state in graph.states if state.device.type == "cuda"), None)
        self._captures_trained = any(value.differentiable for value in graph.captured)
        # A state that no gradient reaches may come from a graph that has been freed.
        reached = reached_by_gradients([*graph.outputs, *graph.new_states])
        self._cut_off = [index for index, state in enumerate(graph.states) if state not in reached]
        read_by_backward = set(map(viewed, graph.read_by_backward))
        self._watched = [index for index, value in enumerate(graph.captured) if value in read_by_backward]
        self._reaches = Reach(graph), Reach(graph, ragged=True)
        self._edges: dict[tuple[bool, str, int], list[list[int]] | None] = {}
        self._steps: dict[Any, CutStep | Refusal] = {}
        self._programs: dict[Any, Program] = {}
        self._engines: list[GeneralEngine] = []
        self._owners: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def program(self, call: ScanCall) -> Program:
        trained_inputs = tuple([x.requires_grad and torch.is_grad_enabled() for x in call.sequences])
        kind = trained_inputs, self._is_trained(call), call.resets is not None, bool(call.reverse)
        key = kind, call.lengths is not None, call.engine, self._conditions()
        if key not in self._programs:
            with _compat.dynamo.without_dispatch_modes():
                step = self._cut(call.lengths is not None, call.engine)
                self._programs[key] = scan_program(step, CallKind(*kind), self._make_engine)
        return self._programs[key]

    def route(self, program: Program, call: ScanCall) -> tuple[route.Route, Plans | None]:
        first = call.sequences[0]  # Each recurrence knows its own batch.
        return route.plan_route(program, first.shape[0], 1, first, self._is_trained(call))

    def run(self, program: Program, captured: Sequence[Any], call: ScanCall) -> tuple[list[Tensor], list[Tensor]]:
        """The leaves of the outputs, and those of the last state. The program is the call's."""
        chosen, plans = self.route(program, call)
        route.record(chosen)
        if self._engines and plans is not None:
            self._release_with(captured)
        # The first step may do nothing but cast a state, as under autocast.
        pairs = zip(call.states, self._graph.states, strict=True)
        states = [state if state.dtype is value.dtype else state.to(value.dtype) for state, value in pairs]
        if call.lengths is None:  # with which an empty sequence hands its first state on
            for index in self._cut_off:
                states[index] = states[index].detach()
        tensors = [x for x in captured if isinstance(x, Tensor)]
        first = call.sequences[0]
        T, device = first.shape[0], "cuda" if first.is_cuda else "cpu"

        def run_program(arguments: list[Tensor]) -> list[Tensor]:
            given = [*arguments, call.lengths, call.resets]
            if not torch.is_autocast_enabled(device):
                return executor.run(program, plans, given, T)
            with torch.autocast(device, enabled=False):  # the graph already holds autocast's casts
                return executor.run(program, plans, given, T)

        # A tracer makes its own edges.
        arguments, is_recorded = [*call.sequences, *states, *tensors], plans is not None and torch.is_grad_enabled()
        edges = self._edges_at(call.lengths is not None, call.engine, T) if is_recorded else None
        results = with_edges(run_program, arguments, edges) if edges else run_program(arguments)
        if self._watched and is_recorded:
            refuse_changes_before_backward([tensors[index] for index in self._watched], results)
        outputs = results[: len(self._graph.outputs)]
        return checked(outputs, self._graph) if self._graph.checks else outputs, results[len(outputs) :]

    def _edges_at(self, ragged: bool, engine: str, T: int) -> list[list[int]] | None:
        key = ragged, engine, self._reaches[ragged].shortest_like(T)
        if key not in self._edges:
            self._edges[key] = self._find_edges(*key)
        return self._edges[key]

    def _find_edges(self, ragged: bool, engine: str, T: int) -> list[list[int]] | None:
        """The positions of the arguments that each result reaches, unless the program's own edges are surely those."""
        reach, graph = self._reaches[ragged], self._graph
        reached = [reach.arguments(result, T) for result in reach.results]
        loops = [each for each in self._cut(ragged, engine).loops if isinstance(each, KernelLoop)]
        splits_a_state = any(len(parts) > 1 for each in loops for parts in each.lowered.state_parts)
        if not splits_a_state and reached == [reach.arguments(result, None) for result in reach.results]:
            return None
        arguments = [*graph.inputs, *graph.states, *graph.captured]
        return [[position for position, value in enumerate(arguments) if value in own] for own in reached]

    def _is_trained(self, call: ScanCall) -> bool:
        return self._captures_trained or is_differentiated([*call.sequences, *call.states])

    def _conditions(self) -> Any:
        return self._gpu and conditions(self._gpu)

    def _cut(self, ragged: bool, engine: str) -> CutStep:
        key = ragged, engine, self._conditions()
        return remembered(self._steps, key, cut_step, self._graph, ragged, engine, route.obstacle, Bids())

    def _make_engine(self, own: GeneralLoop, step: GeneralStep, trained: Collection[Value], reverse: bool) -> Any:
        if not own.obstacles:
            return RowsEngine(step, trained, reverse, axes.lower(step, own.precisions), *conditions(step.device))
        self._engines.append(GeneralEngine(step, trained, reverse))
        return self._engines[-1]

    def _release_with(self, captured: Sequence[Any]) -> None:
        """The general engine's buffers are freed with the cell, for which one of its parameters stands."""
        owner = next((x for x in captured if isinstance(x, torch.nn.Parameter)), None)
        if owner is not None and id(owner) not in self._owners:
            self._owners[id(owner)] = owner
            weakref.finalize(owner, _release, self._engines).atexit = False


def _release(engines: Sequence[GeneralEngine]) -> None:
    for engine in engines:
        engine.release()
