"""Turns a recorded step into the programs that run it."""

import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from .. import _compat, executor
from ..compiler.frontend.aten.graph import Graph, reached_by_gradients
from ..compiler.frontend.cutting import CutStep, GeneralLoop, cut_step
from ..compiler.frontend.program import CallKind, scan_program
from ..compiler.frontend.refusal import Refusal
from ..compiler.program import Program
from ..engines.general import GeneralEngine
from ..executor.function import is_differentiated
from ..planning.chains import Plans
from . import route
from .scan_call import ScanCall


class Fusion:
    """A recorded step, with its program for each kind of call. Each method may raise a `Refusal`."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._captures_trained = any(value.differentiable for value in graph.captured)
        # A state that no gradient reaches may come from a graph that has been freed.
        reached = reached_by_gradients([*graph.outputs, *graph.new_states])
        self._cut_off = [index for index, state in enumerate(graph.states) if state not in reached]
        self._steps: dict[tuple[bool, str], CutStep | tuple[str, str]] = {}
        self._programs: dict[Any, Program] = {}
        self._engines: list[GeneralEngine] = []
        self._owners: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def program(self, call: ScanCall) -> Program:
        trained_inputs = tuple([x.requires_grad and torch.is_grad_enabled() for x in call.sequences])
        kind = trained_inputs, self._is_trained(call), call.resets is not None, bool(call.reverse)
        key = kind, call.lengths is not None, call.engine
        if key not in self._programs:
            with _compat.dynamo.without_dispatch_modes():
                step = self._cut(call.lengths is not None, call.engine)
                self._programs[key] = scan_program(step, CallKind(*kind), self._make_engine)
        return self._programs[key]

    def route(self, call: ScanCall) -> tuple[route.Route, Plans | None]:
        first = call.sequences[0]  # Each recurrence knows its own batch.
        return route.plan_route(self.program(call), first.shape[0], 1, first, self._is_trained(call))

    def run(self, captured: Sequence[Any], call: ScanCall) -> tuple[list[Tensor], list[Tensor]]:
        """The leaves of the outputs, and those of the last state."""
        chosen, plans = self.route(call)
        route.record(chosen)
        if self._engines and plans is not None:
            self._release_with(captured)
        # A state may change its dtype in the first step, as under autocast.
        pairs = zip(call.states, self._graph.states, strict=True)
        states = [state if state.dtype is value.dtype else state.to(value.dtype) for state, value in pairs]
        if call.lengths is None:  # with which an empty sequence hands its first state on
            for index in self._cut_off:
                states[index] = states[index].detach()
        arguments = [
            *call.sequences,
            *states,
            *(x for x in captured if isinstance(x, Tensor)),
            call.lengths,
            call.resets,
        ]
        program, device = self.program(call), call.sequences[0].device.type
        # The graph already holds autocast's casts.
        with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
            results = executor.run(program, plans, arguments, call.sequences[0].shape[0])
        return results[: len(self._graph.outputs)], results[len(self._graph.outputs) :]

    def _is_trained(self, call: ScanCall) -> bool:
        return self._captures_trained or is_differentiated([*call.sequences, *call.states])

    def _cut(self, ragged: bool, engine: str) -> CutStep:
        key = ragged, engine
        if key not in self._steps:
            try:
                self._steps[key] = cut_step(self._graph, ragged, route.obstacle, engine)
            except Refusal as refusal:
                self._steps[key] = refusal.reason, refusal.line
        step = self._steps[key]
        if not isinstance(step, CutStep):
            raise Refusal(*step)
        obstacles = [obstacle for each in step.loops if isinstance(each, GeneralLoop) for obstacle in each.obstacles]
        if obstacles and engine == "triton":
            raise Refusal("; ".join([*map(str, obstacles[:-1]), obstacles[-1].reason]), obstacles[-1].line)
        return step

    def _make_engine(self, *arguments: Any) -> GeneralEngine:
        self._engines.append(GeneralEngine(*arguments))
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
