"""Turns a recorded step into the programs that run it."""

import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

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
from ..executor.operators import is_traced
from ..gpu import Gpu
from ..planning import planner
from ..planning.chains import Conditions, Plans
from ..planning.lengths import planned_steps
from ..planning.scans import Bids, conditions
from . import route
from .backward_reads import refuse_changes_before_backward
from .gradient_edges import with_edges
from .scan_call import ScanCall

Run = Callable[[Sequence[Any], ScanCall], tuple[list[Tensor], list[Tensor]]]  # `Fusion.run` for one program


class _MadeFor(NamedTuple):
    step: CutStep
    conditions: tuple[Gpu | None, str]
    planned_with: tuple[Gpu | None, tuple[str, ...], bool]  # the last fields of its plans' `Conditions`


class Fusion:
    """A recorded step, with its program for each kind of call. Each method may raise a `Refusal`."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._dtypes = [state.dtype for state in graph.states]
        self._captures_trained = any(value.differentiable for value in graph.captured)
        # A state that no gradient reaches may come from a graph that has been freed.
        reached = reached_by_gradients([*graph.outputs, *graph.new_states])
        self._cut_off = [n for n, state in enumerate(graph.states, len(graph.inputs)) if state not in reached]
        read_by_backward = set(map(viewed, graph.read_by_backward))
        self._watched = [index for index, value in enumerate(graph.captured) if value in read_by_backward]
        self._reaches = Reach(graph), Reach(graph, ragged=True)
        self._edges: dict[tuple[Program, int], list[list[int]] | None] = {}
        self._steps: dict[Any, CutStep | Refusal] = {}
        self._programs: dict[Any, Program] = {}
        self._made_for: dict[Program, _MadeFor] = {}
        self._engines: list[GeneralEngine] = []
        self._owners: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def program(self, call: ScanCall) -> Program:
        sequences, _, lengths, resets, reverse, engine = call
        is_recorded, now = torch.is_grad_enabled(), conditions(sequences[0].device)
        trained_inputs = tuple([is_recorded and x.requires_grad for x in sequences])
        is_trained = self._captures_trained or is_differentiated([*sequences, *call.states])
        kind = trained_inputs, is_trained, resets is not None, bool(reverse)
        if (program := self._programs.get(key := (kind, lengths is not None, engine, now))) is None:
            with _compat.dynamo.without_dispatch_modes():
                step = self._cut(lengths is not None, engine, now)
                program = scan_program(step, CallKind(*kind), self._make_engine)
            precisions = tuple([now[1] if x == torch.float32 else planner.precision(x, True) for x in program.dtypes])
            self._made_for[program] = _MadeFor(step, now, (now[0], precisions, is_trained))
            self._programs[key] = program
        return program

    def conditions_of(self, program: Program) -> tuple[Gpu | None, str]:
        return self._made_for[program].conditions

    def route(self, program: Program, call: ScanCall) -> tuple[route.Route, Plans | None]:
        first, B = call.sequences[0], 1  # Each recurrence knows its own batch.
        if is_traced(first):
            return route.plan_route(program, None)
        now = Conditions(planned_steps(first.shape[0]), B, *self._made_for[program].planned_with)
        return route.plan_route(program, now)

    def run(self, program: Program, captured: Sequence[Any], call: ScanCall) -> tuple[list[Tensor], list[Tensor]]:
        """The leaves of the outputs, and those of the last state. The program is the call's."""
        chosen, plans = self.route(program, call)
        route.record(chosen)
        if self._engines and plans is not None:
            self._release_with(captured)
        states, graph, first = call.states, self._graph, call.sequences[0]
        # The first step may do nothing but cast a state, as under autocast.
        if [state.dtype for state in states] != self._dtypes:
            states = list(map(Tensor.to, states, self._dtypes))
        if len(tensors := captured) > len(graph.captured):
            tensors = [x for x in captured if isinstance(x, Tensor)]
        arguments, T = [*call.sequences, *states, *tensors], first.shape[0]
        if not torch.is_grad_enabled():
            results = _run_program(program, plans, call, T, arguments)
        else:
            for position in self._cut_off if call.lengths is None else ():  # An empty row hands its first state on.
                arguments[position] = arguments[position].detach()
            # A tracer makes its own edges.
            if plans is not None and (edges := self._edges_at(program, T)):
                results = with_edges(functools.partial(_run_program, program, plans, call, T), arguments, edges)
            else:
                results = _run_program(program, plans, call, T, arguments)
            if self._watched and plans is not None:
                refuse_changes_before_backward([tensors[index] for index in self._watched], results)
        outputs = results[: len(graph.outputs)]
        return checked(outputs, graph) if graph.checks else outputs, results[len(outputs) :]

    def runner(self, program: Program, call: ScanCall) -> Run:
        """`run` for calls like this one in all but T. Inference usually needs nothing besides the program."""
        first, count, planned_with = call.sequences[0], len(self._graph.outputs), self._made_for[program].planned_with
        has_mode = torch.is_grad_enabled() or torch.is_autocast_enabled(first.device.type)
        if has_mode or self._engines or self._graph.checks or [state.dtype for state in call.states] != self._dtypes:
            return functools.partial(self.run, program)

        def run(captured: Sequence[Any], call: ScanCall) -> tuple[list[Tensor], list[Tensor]]:
            sequences, states, lengths, resets, _, _ = call
            T = sequences[0].shape[0]
            chosen, plans = route.plan_route(program, Conditions(planned_steps(T), 1, *planned_with))
            route.record(chosen)
            results = executor.run(program, plans, [*sequences, *states, *captured, lengths, resets], T)
            return results[:count], results[count:]

        return run

    def _edges_at(self, program: Program, T: int) -> list[list[int]] | None:
        step = self._made_for[program].step
        if (key := (program, T := self._reaches[step.ragged].shortest_like(T))) not in self._edges:
            self._edges[key] = self._find_edges(step, T)
        return self._edges[key]

    def _find_edges(self, step: CutStep, T: int) -> list[list[int]] | None:
        """The positions of the arguments that each result reaches, unless the program's own edges are surely those."""
        reach, graph = self._reaches[step.ragged], self._graph
        reached = [reach.arguments(result, T) for result in reach.results]
        loops = [each for each in step.loops if isinstance(each, KernelLoop)]
        splits_a_state = any(len(parts) > 1 for each in loops for parts in each.lowered.state_parts)
        if not splits_a_state and reached == [reach.arguments(result, None) for result in reach.results]:
            return None
        arguments = [*graph.inputs, *graph.states, *graph.captured]
        return [[position for position, value in enumerate(arguments) if value in own] for own in reached]

    def _cut(self, ragged: bool, engine: str, now: Any) -> CutStep:
        key = ragged, engine, now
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


def _run_program(program: Program, plans: Plans | None, call: ScanCall, T: int, arguments: list[Any]) -> list[Tensor]:
    given, device = [*arguments, call.lengths, call.resets], "cuda" if arguments[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return executor.run(program, plans, given, T)
    with torch.autocast(device, enabled=False):  # the graph already holds autocast's casts
        return executor.run(program, plans, given, T)


def _release(engines: Sequence[GeneralEngine]) -> None:
    for engine in engines:
        engine.release()
