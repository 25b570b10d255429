"""Captures a cell outside torch.compile. Dynamo's guards decide at every call whether the capture still holds.

The graph is never run. What the backend returns in its place hands back the tensors that the graph would have read, so
each call gets the cell's parameters, buffers and captured tensors as they are now.
"""

from __future__ import annotations

import functools
import inspect
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from types import CellType, FunctionType
from typing import Any

import torch
from torch import fx, nn

from .... import _compat
from ..aten.graph import Row
from ..aten.replay import users_line
from ..refusal import Refusal
from .markers import StepModule, cut, trace_step

# The captures of one cell at one set of shapes. A Python number that changes at every call would never stop.
MAX_VARIANTS = 32


def capture(
    cell: Callable[..., Any], nesting: Any, inputs: tuple[Row, ...], states: tuple[Row, ...], retry: bool
) -> tuple[StepModule, list[Any], Any]:
    """The step, the values that it captures, and how its outputs are nested. An unchanged cell gives the same module.

    A failed trace leaves no guards, so a cell that failed once is traced again only if `retry` is set.
    """
    if torch.is_inference_mode_enabled():  # in which Dynamo's guard of a NumPy number fails
        with torch.inference_mode(False), torch.no_grad():
            return capture(cell, nesting, inputs, states, retry)
    if _compat.dynamo.has_global_module_hooks():
        raise Refusal("a hook is registered for all modules, and Dynamo has no guard for such hooks")
    kind: Any = getattr(cell, "__code__", type(cell))
    tracer = _tracer(kind, inputs, states)
    found = tracer.look_up(cell, nesting, inputs, states) or tracer.trace(cell, nesting, inputs, states, retry)
    (step, arguments), output_nesting = found
    return step, [arguments[position] for position in step.captured], output_nesting


def _call_cell(cell: Callable[..., Any], nesting: Any, inputs: Any, states: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return None
    results, output_nesting = trace_step(cell, nesting, inputs, states)
    return results[0], output_nesting


def _backend(traced: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    effect = _compat.dynamo.side_effect()
    is_symbolic = any(isinstance(example, (torch.SymInt, torch.SymFloat)) for example in examples)

    def refuse(*arguments: Any) -> Any:  # Raising here also keeps Dynamo from replaying the side effect.
        raise Refusal(f"the cell {effect or 'reads a tensor that is marked as dynamic'}")

    if effect or is_symbolic:
        return refuse
    step = cut(traced)
    return lambda *arguments: [(step, arguments)]


class _Tracer:
    """Dynamo keeps its captures on a code object and tries them in turn, so each tracer has a copy of its own."""

    def __init__(self) -> None:
        function = FunctionType(_call_cell.__code__.replace(), globals())
        self.look_up = _compat.dynamo.without_tracing(function)
        self._compiled = torch.compile(function, backend=_backend, fullgraph=True, dynamic=False)
        self._failures: dict[Hashable, tuple[str, str]] = {}
        self._captures: Counter[Hashable] = Counter()

    def trace(self, cell: Callable[..., Any], nesting: Any, inputs: Any, states: Any, retry: bool) -> Any:
        identity = _identity(cell)
        if identity in self._failures and not retry:
            raise Refusal(*self._failures[identity])
        if self._captures[identity] >= MAX_VARIANTS:
            raise Refusal(
                f"the cell has changed {MAX_VARIANTS} times between calls. "
                "If a Python number that it reads keeps changing, make that a tensor"
            )
        try:
            with _compat.dynamo.dynamo_settings():
                found = self._compiled(cell, nesting, inputs, states)
        except _compat.dynamo.dynamo_error() as error:
            self._failures[identity] = _explain(error)
            raise Refusal(*self._failures[identity]) from error
        if found is None:
            raise Refusal("Dynamo, which captures the cell, is switched off")
        self._failures.pop(identity, None)
        self._captures[identity] += 1
        return found


@functools.lru_cache(maxsize=1024)
def _tracer(kind: Hashable, inputs: tuple[Row, ...], states: tuple[Row, ...]) -> _Tracer:
    return _Tracer()


def _identity(cell: Any) -> Any:
    """Equal for the closures, partials and bound methods that a caller makes anew at each call."""
    if isinstance(cell, nn.Module):
        return weakref.ref(cell), cell.training
    if inspect.ismethod(cell):
        return _identity(cell.__func__), _identity(cell.__self__)
    if isinstance(cell, functools.partial):
        code, parts = _identity(cell.func), [*cell.args, *cell.keywords.values()]
    elif inspect.isfunction(cell):
        code, parts = cell.__code__, [x.cell_contents for x in cell.__closure__ or () if _is_bound(x)]
    else:
        return type(cell)
    modules = [_identity(part) for part in parts if isinstance(part, nn.Module)]
    return code, *modules, *(part for part in parts if isinstance(part, (bool, str)))


def _is_bound(variable: CellType) -> bool:
    return variable != CellType()


def _explain(error: Exception) -> tuple[str, str]:
    """The reason for a refusal, and the user's line."""
    lines = [line.strip() for line in str(error).partition("from user code:")[0].splitlines() if line.strip()]
    raised = [line.partition("raised exception ")[2] for line in lines if "context: raised exception " in line]
    details = [line.removeprefix("Explanation: ") for line in lines if line.startswith("Explanation: ")]
    summary = f"it raises {raised[0]}" if raised else ": ".join([*lines[:1], *details[:1]])
    stack = "".join(traceback.format_list(getattr(error, "real_stack", None) or []))
    return f"Dynamo cannot trace the cell ({summary})", users_line(stack)
