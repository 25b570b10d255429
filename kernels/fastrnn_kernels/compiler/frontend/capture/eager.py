"""Captures a cell outside torch.compile. Dynamo's guards decide at every call whether the capture still holds.

The graph is never run. What the backend returns in its place hands back the tensors that the graph would have read, so
each call gets the cell's parameters, buffers and captured tensors as they are now.
"""

from __future__ import annotations

import functools
import inspect
import random
import re
import sys
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from enum import Enum
from itertools import islice
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from .... import _compat
from ..aten.graph import Row
from ..aten.replay import users_line
from ..attributes import Assigns, kind_of, slots_of
from ..refusal import Refusal
from .markers import StepModule, cut, trace_step
from .watches import Watch

# The captures of one cell at one set of shapes. A Python number that changes at every call would never stop.
MAX_VARIANTS = 32
# Dynamo replaces NumPy's functions with torch's. These mean the same in both, for all values.
PLAIN_NUMPY = frozenset(
    """add sub subtract mul multiply truediv divide neg negative pos abs absolute pow power square sqrt exp exp2 expm1
    log log2 log10 log1p sin cos tan tanh floor ceil minimum maximum clip lt le gt ge eq ne getitem array asarray
    float32 float64 ones zeros full eye arange linspace reshape transpose copy astype sum mean""".split()  # noqa: SIM905
)
# The rows, which have chosen the tracer, and the front end's own functions. They are many of a small cell's guards.
NEEDS_NO_GUARD = re.compile(
    r"L\['(inputs|states)'\]|G\['trace_step'\]|G\['torch'\]\.compiler\.is_dynamo_compiling"
    r"|G\['__import_fastrnn_kernels_dot_compiler_(?!.*PYTREE_NODES)"
)

_traced_cell: ContextVar[Any] = ContextVar("traced_cell")


class Captured(NamedTuple):
    step: StepModule
    traced_code: frozenset[CodeType]  # of the functions that Dynamo has entered, and whose reads it guards
    watch: Watch  # on what it does not guard. The check sets it


Found = tuple[Captured, list[Any], Any]


def capture(
    cell: Callable[..., Any],
    nesting: Any,
    inputs: tuple[Row, ...],
    states: tuple[Row, ...],
    retry: bool,
    undo: list[Callable[[], None]],
) -> Found:
    """The step, the values that it captures, and how its outputs are nested. An unchanged cell gives the same module.

    A failed trace leaves no guards, so a cell that looks as it did then is traced again only if `retry` is set.
    A function that Dynamo does not enter runs, and may draw. A trace adds to `undo` what takes those draws back.
    """
    if torch.is_inference_mode_enabled():  # in which Dynamo's guard of a NumPy number fails
        return _compat.autograd.outside_inference_mode(capture, cell, nesting, inputs, states, retry, undo)
    if _compat.dynamo.has_global_module_hooks():
        raise Refusal("a hook is registered for all modules, and Dynamo has no guard for such hooks")
    tracer = _tracer(kind_of(cell), inputs, states)
    found = tracer.look_up(cell, nesting, inputs, states)
    if found is None or not found[0][0].watch.holds():
        undo.append(functools.partial(random.setstate, random.getstate()))
        if numpy := sys.modules.get("numpy.random"):
            undo.append(functools.partial(numpy.set_state, numpy.get_state(legacy=False)))
        with _compat.dynamo.compile_lock():
            if found is not None:
                tracer.forget()
            found = tracer.trace(cell, nesting, inputs, states, retry)
    return _unpacked(found)


def finder(cell: Callable[..., Any], inputs: tuple[Row, ...], states: tuple[Row, ...]) -> Callable[..., Found | None]:
    """`capture` for any cell of this kind and a nesting. It gives None where that would trace or refuse."""
    tracer = _tracer(kind_of(cell), inputs, states)

    def find(cell: Callable[..., Any], nesting: Any) -> Found | None:
        if torch.is_inference_mode_enabled():
            return _compat.autograd.outside_inference_mode(find, cell, nesting)
        try:
            found = not _compat.dynamo.has_global_module_hooks() and tracer.look_up(cell, nesting, inputs, states)
        except Refusal:
            return None
        return _unpacked(found) if found and found[0][0].watch.holds() else None

    return find


def _unpacked(found: Any) -> Found:
    (captured, arguments), output_nesting = found
    return captured, list(map(arguments.__getitem__, captured.step.captured)), output_nesting


def _call_cell(cell: Callable[..., Any], nesting: Any, inputs: Any, states: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return None
    results, output_nesting = trace_step(cell, nesting, inputs, states)
    return results[0], output_nesting


def _backend(traced: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    _compat.dynamo.drop_guards(NEEDS_NO_GUARD)
    reason, line, assigned = _compat.dynamo.side_effect(), "", _compat.dynamo.assignments()
    slots = slots_of(_traced_cell.get(), assigned) if assigned else []
    if slots is None:
        name = next(key for thing, key in assigned if slots_of(_traced_cell.get(), [(thing, key)]) is None)
        reason = "changes a container that outlives the step" if name is None else f"assigns to `{name}`"
    if any(isinstance(example, (torch.SymInt, torch.SymFloat)) for example in examples):
        reason = reason or "reads a tensor that is marked as dynamic"
    for node in traced.graph.nodes:
        if not reason and (name := _compat.dynamo.numpy_function(node)) and name not in PLAIN_NUMPY:
            reason = f"calls NumPy's `{name}`, which Dynamo only imitates"
            line = users_line(node.meta.get("stack_trace") or "")

    def refuse(*arguments: Any) -> Any:
        raise Refusal(f"the cell {reason}", line) if reason else Assigns(slots or ())

    if reason or slots:
        return refuse
    captured = Captured(cut(traced), _compat.dynamo.traced_code(), Watch())
    return lambda *arguments: [(captured, arguments)]


class _Tracer:
    """Dynamo keeps its captures on a code object and tries them in turn, so each tracer has a copy of its own."""

    def __init__(self) -> None:
        self._failures: dict[Hashable, dict[Hashable, tuple[str, str]]] = {}  # by a cell's identity and its numbers
        self._captures: Counter[Hashable] = Counter()
        with _compat.dynamo.compile_lock():
            self.forget()

    def forget(self) -> None:
        function = FunctionType(_call_cell.__code__.replace(), globals())
        self.look_up = _compat.dynamo.without_tracing(function)
        self._compiled = _compat.dynamo.compile_step(function, _backend)

    def trace(self, cell: Callable[..., Any], nesting: Any, inputs: Any, states: Any, retry: bool) -> Any:
        numbers: list[Any] = []
        identity = _identity(cell, numbers)
        failures, variant = self._failures.get(identity, {}), tuple(numbers)
        if not retry and (variant in failures or len(failures) >= MAX_VARIANTS):
            raise Refusal(*failures.get(variant) or next(reversed(failures.values())))
        if self._captures[identity] >= MAX_VARIANTS:
            raise Refusal(
                f"the cell has changed {MAX_VARIANTS} times between calls. "
                "If a Python number that it reads keeps changing, make that a tensor"
            )
        token = _traced_cell.set(cell)
        try:
            with _compat.dynamo.dynamo_settings(), _compat.modules.capturing_a_step():
                found = self._compiled(cell, nesting, inputs, states)
        except _compat.dynamo.dynamo_error() as error:
            self._failures.setdefault(identity, {})[variant] = _explain(error)
            raise Refusal(*_explain(error)) from error
        finally:
            _traced_cell.reset(token)
        if found is None:
            raise Refusal("Dynamo, which captures the cell, is switched off")
        failures.pop(variant, None)
        self._captures[identity] += 1
        return found


@functools.lru_cache(maxsize=1024)
def _tracer(kind: Hashable, inputs: tuple[Row, ...], states: tuple[Row, ...]) -> _Tracer:
    return _Tracer()


def _identity(part: Any, numbers: list[Any], depth: int = 4) -> Any:
    """Equal for the closures, partials and bound methods that a caller makes anew at each call, if they hold the same
    kinds of things. The numbers that they hold, which may never repeat, go into `numbers`."""
    if isinstance(part, (int, float)) and not isinstance(part, bool):
        numbers.append(repr(part))
        return float
    if isinstance(part, Tensor):
        numbers.append(part.shape)
        return part.dtype, part.device
    if isinstance(part, (bool, str, type, Enum)) or inspect.ismodule(part):
        return part
    own: Any = type(part)
    parts: Iterable[Any] = getattr(part, "__dict__", {}).values()
    if isinstance(part, nn.Module):
        own, parts = weakref.ref(part), [*part.children(), *(x for x in parts if not isinstance(x, (dict, set)))]
    elif inspect.isfunction(part):
        closure = [x.cell_contents for x in part.__closure__ or () if _is_bound(x)]
        own, parts = part.__code__, [*closure, part.__defaults__, part.__kwdefaults__]
    elif inspect.ismethod(part):
        parts = part.__func__, part.__self__
    elif inspect.isroutine(part):
        own = part.__name__
    elif isinstance(part, functools.partial):
        parts = part.func, part.args, part.keywords
    elif isinstance(part, (tuple, list, dict)):
        parts = part.values() if isinstance(part, dict) else part
    return own, *[_identity(x, numbers, depth - 1) for x in islice(parts, 16) if depth > 0]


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
