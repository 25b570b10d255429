"""Chooses between the kernels and the loop for a scan, and joins the compiler's front end to its back end.

The capture is imported only where the kernels can run, since it imports Dynamo.
"""

from __future__ import annotations

import functools
import operator
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx

from .. import _compat, executor
from ..compiler.frontend import trees
from ..compiler.frontend.aten.graph import Graph, Row
from ..compiler.frontend.aten.replay import record
from ..compiler.frontend.refusal import Refusal
from . import route
from .fusion import Fusion
from .scan_call import ScanCall, run_loop

if TYPE_CHECKING:
    from ..compiler.frontend.capture import StepModule

Results = tuple[Any, list[Tensor]]  # the outputs, nested as the cell nests them, and the leaves of the last state


@dataclass
class _Recording:
    graph: Graph
    fusion: Fusion
    is_checked: bool = False


# For each captured step, and each variant of a call that its guards do not tell apart: its fusion, or why it has none.
_fusions: weakref.WeakKeyDictionary[fx.GraphModule, dict[Any, _Recording | tuple[str, str]]]
_fusions = weakref.WeakKeyDictionary()


def run_scan(cell: Callable[..., Any], nesting: Any, call: ScanCall) -> Results:
    if reason := loop_reason(call):
        route.record(route.Route(route.LOOP, reason))
        return run_loop(cell, nesting, call)
    if torch.compiler.is_dynamo_compiling():
        return _run_in_graph(cell, nesting, call)
    try:
        fusion, captured, output_nesting = fuse_cell(cell, nesting, call, retry=call.engine != "auto")
    except Refusal as refusal:
        _report(refusal, call.engine)
    else:
        outputs, states = fusion.run(captured, call)
        return trees.nest(output_nesting, iter(outputs)), states
    return run_loop(cell, nesting, call)


def loop_reason(call: ScanCall) -> str:
    """Why the call runs as the loop, whatever the cell. It is empty if the cell decides."""
    if reason := route.asks_for_loop(call.engine, call.states[0].shape[0]):
        return reason
    cause = _obstacle(call.states[0])
    if cause and call.engine != "auto":
        raise route.refused(call.engine, cause)
    return cause


def fuse_cell(cell: Callable[..., Any], nesting: Any, call: ScanCall, retry: bool) -> tuple[Fusion, list[Any], Any]:
    """The cell's fusion, the tensors that the cell captures, and how its outputs are nested. Raises a `Refusal`."""
    capture = _capture()
    inputs = tuple([(x.shape[1:], x.dtype, x.device) for x in call.sequences])
    states = tuple([(x.shape, x.dtype, x.device) for x in call.states])
    undo: list[Callable[[], None]] = []
    try:
        found, captured, output_nesting = capture.capture(cell, nesting, inputs, states, retry, undo)
        recording = _fuse(found.step, captured, None, call)
        if not recording.is_checked:
            if call.states[0].is_cuda and torch.cuda.is_current_stream_capturing():
                raise Refusal("a cell's first call checks its capture, which cannot be done in a CUDA graph")
            try:
                capture.check(cell, nesting, found, recording.graph, call.sequences, call.states, captured)
            except Refusal as refusal:
                _fusions[found.step.module][None] = refusal.reason, refusal.line
                raise
            recording.is_checked = True
        return recording.fusion, captured, output_nesting
    except Refusal as refusal:
        for step in undo:
            step()
        if not refusal.line and (code := getattr(getattr(cell, "forward", cell), "__code__", None)):
            refusal.line = f"{code.co_filename}:{code.co_firstlineno} (the cell's definition)"
        raise


@functools.cache
def _capture() -> Any:
    """An import statement would cost every call a microsecond or two."""
    from ..compiler.frontend import capture

    return capture


def _obstacle(state: Tensor) -> str:
    if cause := route.obstacle(state.device):
        return cause
    if not torch.compiler.is_dynamo_compiling():
        if _compat.autograd.may_be_in_dispatch_mode():
            return "a cell cannot be captured under a TorchDispatchMode"
        if _compat.autograd.may_carry_tangents():
            return "the kernels have no forward-mode derivative"
        return _capture().MISSING
    from ..compiler.frontend import capture

    return capture.MISSING


def _fuse(step: StepModule, captured: Sequence[Any], variant: Any, call: ScanCall) -> _Recording:
    fusions = _fusions.setdefault(step.module, {})
    if variant not in fusions:
        try:
            with _compat.dynamo.compile_lock(), _compat.dynamo.without_dispatch_modes():
                graph = record(step.module, step.inputs, step.states, captured)
                fusions[variant] = _Recording(graph, Fusion(graph))
        except Refusal as refusal:
            fusions[variant] = refusal.reason, refusal.line
    found = fusions[variant]
    if not isinstance(found, _Recording):
        raise Refusal(*found)
    found.fusion.program(call)
    return found


def _report(refusal: Refusal, engine: str) -> None:
    if engine != "auto":
        raise route.refused(engine, refusal) from refusal
    route.record(route.Route(route.LOOP, str(refusal)))
    _warn_once(f"fastrnn_kernels runs this cell as a Python loop: {refusal}")


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def _run_in_graph(cell: Callable[..., Any], nesting: Any, call: ScanCall) -> Results:
    """Under torch.compile, the caller's Dynamo captures the step and guards it. `_scan_graph` gets the step's graph.

    If the cell breaks the graph, the whole scan runs outside it.
    """
    from ..compiler.frontend import capture

    sequences, states, lengths, resets, reverse, engine = call
    inputs, first_states = [_static_row(x, 1) for x in sequences], [_static_row(x, 0) for x in states]

    def traced() -> Any:
        return capture.trace_step_in_graph(cell, nesting, inputs, first_states, (sequences, states, lengths, resets))

    results, output_nesting = _compat.dynamo.call_with_graph(
        functools.partial(_scan_graph, reverse=reverse, engine=engine), traced
    )
    if results is None:
        return torch.compiler.disable(run_scan)(cell, nesting, call)
    return trees.nest(output_nesting, iter(results)), results[-len(states) :]


def _static_row(tensor: Tensor, start: int) -> Row:
    """`operator.index` has Dynamo specialise a symbolic size."""
    return tuple([operator.index(size) for size in tensor.shape[start:]]), tensor.dtype, tensor.device


def _scan_graph(traced: Callable[..., Any], reverse: bool, engine: str) -> Callable[..., Any]:
    """The function that torch.compile traces in place of a graph of `trace_step`."""
    from ..compiler.frontend import capture

    if not isinstance(traced, fx.GraphModule):  # after a graph break, it is the Python function itself
        return lambda: (None, None)
    step = capture.cut(traced)

    def scan(*arguments: Any) -> tuple[Tensor, ...]:
        passed = trees.map_leaves(lambda position: None if position is None else arguments[position], step.passed)
        call = ScanCall._make([*passed, reverse, engine])
        captured = [
            executor.specialised(arguments[i].item() if i in step.numbers else arguments[i]) for i in step.captured
        ]
        # The graph is shared by all sizes, and torch's own tracing may run it without gradients.
        specs = [(*map(int, x.shape), x.requires_grad) if isinstance(x, Tensor) else x for x in captured]
        variant = *specs, torch.is_grad_enabled()
        try:
            fusion = _fuse(step, captured, variant, call).fusion
        except Refusal as refusal:
            _report(refusal, call.engine)
            states = [state.to(dtype) for state, (_, dtype, _) in zip(call.states, step.states, strict=True)]
            outputs, states = run_loop(
                lambda x, state: step.module(*x, *state, *captured),
                trees.nesting_of((call.sequences, states)),
                call._replace(states=states),
            )
        else:
            outputs, states = fusion.run(captured, call)
        return *outputs, *states

    return scan
