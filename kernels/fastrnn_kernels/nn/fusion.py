"""Turns a recorded step into the programs that run it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import _compat
from ..compiler.frontend.aten.graph import Graph
from ..compiler.frontend.program import Program
from ..compiler.frontend.refusal import Refusal
from ..ops import steps
from .route import obstacle
from .scan_call import ScanCall


class Fusion:
    """A recorded step, with its program for each kind of call. Both methods may raise a `Refusal`."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._programs: dict[bool, Program | tuple[str, str]] = {}

    def program(self, call: ScanCall) -> Program:
        ragged = call.lengths is not None
        if ragged not in self._programs:
            try:
                self._programs[ragged] = self._compile(ragged)
            except Refusal as refusal:
                self._programs[ragged] = refusal.reason, refusal.line
        found = self._programs[ragged]
        if not isinstance(found, Program):
            raise Refusal(*found)
        return found

    def run(self, captured: Sequence[Any], call: ScanCall) -> tuple[list[Tensor], list[Tensor]]:
        """The leaves of the outputs, and those of the last state."""
        return self.program(call).run(steps.run_steps, captured, *call)

    def _compile(self, ragged: bool) -> Program:
        with _compat.dynamo.without_dispatch_modes():
            program = Program(self._graph, ragged)
        if cause := obstacle(program.device, program.dtype):
            raise Refusal(cause)
        backend, reason = steps.explain_steps(program.step, program.B, program.dtype, program.device)
        if backend is None:
            raise Refusal(reason)
        return program
