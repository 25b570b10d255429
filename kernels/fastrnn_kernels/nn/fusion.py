"""Turns a recorded step into the programs that run it."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from .. import _compat, executor
from ..compiler.frontend.aten.graph import Graph
from ..compiler.frontend.program import LoweredStep
from ..compiler.frontend.refusal import Refusal
from ..compiler.program import Program
from ..executor.function import is_differentiated
from ..planning.chains import Plans
from . import route
from .scan_call import ScanCall


class Fusion:
    """A recorded step, with its program for each kind of call. Each method may raise a `Refusal`."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._captures_trained = any(value.differentiable for value in graph.captured)
        self._lowered: dict[bool, LoweredStep | tuple[str, str]] = {}
        self._programs: dict[Any, Program] = {}

    def program(self, call: ScanCall) -> Program:
        trained_inputs = tuple([x.requires_grad and torch.is_grad_enabled() for x in call.sequences])
        settings, ragged = (trained_inputs, self._is_trained(call), bool(call.reverse)), call.lengths is not None
        if (settings, ragged) not in self._programs:
            with _compat.dynamo.without_dispatch_modes():
                self._programs[settings, ragged] = self._lower(ragged).program(*settings)
        return self._programs[settings, ragged]

    def route(self, call: ScanCall) -> tuple[route.Route, Plans | None]:
        T, B = call.sequences[0].shape[:2]
        return route.plan_route(self.program(call), T, B, call.sequences[0], self._is_trained(call))

    def run(self, captured: Sequence[Any], call: ScanCall) -> tuple[list[Tensor], list[Tensor]]:
        """The leaves of the outputs, and those of the last state."""
        chosen, plans = self.route(call)
        route.record(chosen)
        # A state may change its dtype in the first step, as under autocast.
        states = [state.to(value.dtype) for state, value in zip(call.states, self._graph.states, strict=True)]
        arguments = [
            *call.sequences,
            *states,
            *(x for x in captured if isinstance(x, Tensor)),
            call.lengths,
            call.resets,
        ]
        program, device = self.program(call), states[0].device.type
        # The graph already holds autocast's casts.
        with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
            results = executor.run(program, plans, arguments, call.sequences[0].shape[0])
        return results[: -len(states)], results[-len(states) :]

    def _is_trained(self, call: ScanCall) -> bool:
        return self._captures_trained or is_differentiated([*call.sequences, *call.states])

    def _lower(self, ragged: bool) -> LoweredStep:
        if ragged not in self._lowered:
            try:
                step = LoweredStep(self._graph, ragged)
                if cause := route.obstacle(step.device, step.dtype):
                    raise Refusal(cause)
                self._lowered[ragged] = step
            except Refusal as refusal:
                self._lowered[ragged] = refusal.reason, refusal.line
        found = self._lowered[ragged]
        if not isinstance(found, LoweredStep):
            raise Refusal(*found)
        return found
