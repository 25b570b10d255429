"""Chooses between the kernels and the loop for a scan."""

from __future__ import annotations

import functools
import operator
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from .. import _compat, executor
from ..compiler.frontend import trees
from ..compiler.frontend.aten.graph import Row
from ..compiler.frontend.attributes import Assigns
from ..compiler.frontend.refusal import Refusal
from . import repeated_scan, route
from .scan_attributes import AssigningCell, is_known_to_assign
from .scan_call import Results, ScanCall, run_loop, start_in_python
from .scan_capture import Fused, capture_package, fuse_cell, record_step, rehearsed

NO_STEPS = "there are no steps to run"


def run_scan(cell: Callable[..., Any], nesting: Any, call: ScanCall) -> Results:
    if call.sequences[0].shape[0] == 0:
        return torch.compiler.disable(_run_no_steps)(cell, nesting, call)
    if results := repeated_scan.run(cell, nesting, call):
        return results
    if reason := loop_reason(call):
        route.record(route.Route(route.LOOP, reason))
        return run_loop(cell, nesting, call)
    if torch.compiler.is_dynamo_compiling():
        return _run_in_graph(cell, nesting, call)
    if not is_known_to_assign(cell) or call.is_masked:
        try:
            fused = fuse_cell(cell, nesting, call, retry=call.engine != "auto")
        except Refusal as error:
            refusal = _final(error, call)
        else:
            repeated_scan.remember(cell, fused)
            return _run_fused(cell, nesting, fused)
        if refusal:
            _report(refusal, call.engine)
            return run_loop(cell, nesting, call)
    return _run_assigning(AssigningCell(cell, nesting), call)


def fused_or_reason(cell: Callable[..., Any], nesting: Any, call: ScanCall) -> Fused | str:
    """What `run_scan` would run. Raises what `run_scan` would."""
    if reason := NO_STEPS if call.sequences[0].shape[0] == 0 else loop_reason(call):
        return reason
    try:
        try:
            return fuse_cell(cell, nesting, call, retry=True)
        except Refusal as error:
            if refusal := _final(error, call):
                raise refusal from None
        with rehearsed(cell, nesting, call) as (_, states):
            return AssigningCell(cell, nesting).fuse(call._replace(states=states), retry=True)
    except Refusal as refusal:
        if call.engine != "auto":
            raise route.refused(call.engine, refusal) from refusal
        return str(refusal)


def _final(refusal: Refusal, call: ScanCall) -> Refusal | None:
    """The reason to run the loop, unless the cell only keeps state in attributes."""
    if not isinstance(refusal, Assigns):
        return Refusal(refusal.reason, refusal.line)  # without its traceback, which would hold the call's tensors
    if call.is_masked:
        return Refusal(f"{refusal.reason}, and lengths and resets do not act on a state in attributes", refusal.line)
    return None


def _run_fused(cell: Callable[..., Any], nesting: Any, fused: Fused) -> Results:
    if fused.unlike_steps:
        return start_in_python(cell, nesting, fused.call, fused.unlike_steps, fused.run_rest)
    return fused.run()


def _run_assigning(assigning: AssigningCell, call: ScanCall) -> Results:
    # Whether the first step runs in Python depends on earlier calls. Draws and a checkpoint's tensors must not.
    fused = None if _compat.autograd.may_hook_saved_tensors() else assigning.fuse_as_before(call)
    if fused and not fused.recording.draws:
        return fused.run()
    cell, nesting = assigning.cell, assigning.nesting
    if call.engine != "auto" and not is_known_to_assign(cell):
        fused_or_reason(cell, nesting, call)  # which raises before the first step has changed anything

    def run_rest(rest: ScanCall) -> Results:
        try:
            fused = assigning.fuse(rest, retry=call.engine != "auto")
        except Refusal as refusal:
            _report(refusal, call.engine)
            return run_loop(cell, nesting, rest)
        return _run_fused(cell, nesting, fused)

    return start_in_python(cell, nesting, call, 1, run_rest)


def _run_no_steps(cell: Callable[..., Any], nesting: Any, call: ScanCall) -> Results:
    route.record(route.Route(route.LOOP, NO_STEPS))
    try:
        with rehearsed(cell, nesting, call) as (output, _):
            return trees.map_leaves(lambda y: y.new_empty(0, *y.shape), output), call.states
    except Refusal as refusal:
        raise RuntimeError(
            f"scan: with no steps, only a trace can tell the outputs' shapes, but {refusal}"
        ) from refusal


def loop_reason(call: ScanCall) -> str:
    """Why the call runs as the loop, whatever the cell. It is empty if the cell decides."""
    first = call.sequences[0]
    if reason := route.asks_for_loop(call.engine, first.shape[1] if first.dim() > 1 else 1):
        return reason
    cause = _obstacle(first)
    if cause and call.engine != "auto":
        raise route.refused(call.engine, cause)
    return cause


def _obstacle(like: Tensor) -> str:
    if cause := route.obstacle(like.device):
        return cause
    if not torch.compiler.is_dynamo_compiling():
        if _compat.autograd.may_be_in_dispatch_mode():
            return "a cell cannot be captured under a TorchDispatchMode"
        if _compat.autograd.may_carry_tangents():
            return "the kernels have no forward-mode derivative"
        return capture_package().MISSING
    from ..compiler.frontend import capture

    return capture.MISSING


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
    last_states = results[len(results) - len(states) :]
    if all(last.dtype == first.dtype for last, first in zip(last_states, states, strict=True)):
        return trees.nest(output_nesting, iter(results)), last_states
    # The step has been captured for the dtypes that the states have later.
    return start_in_python(cell, nesting, call, 1, lambda rest: _run_in_graph(cell, nesting, rest))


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
        passed = trees.map_leaves(arguments.__getitem__, step.passed)
        call = ScanCall._make([*passed, reverse, engine])
        captured = [
            executor.specialised(arguments[i].item() if i in step.numbers else arguments[i]) for i in step.captured
        ]
        # The graph is shared by all sizes, and torch's own tracing may run it without gradients.
        specs = [(*map(int, x.shape), x.requires_grad) if isinstance(x, Tensor) else x for x in captured]
        variant = *specs, torch.is_grad_enabled()
        try:
            fusion = record_step(step, captured, variant).fusion_for(call)
            program = fusion.program(call)
        except Refusal as refusal:
            _report(refusal, call.engine)
            states = [state.to(dtype) for state, (_, dtype, _) in zip(call.states, step.states, strict=True)]

            def cell(x: Any, state: Any = None) -> Any:
                results = step.module(*x, *state or (), *captured)
                return results[0] if state is None else results

            outputs, states = run_loop(
                cell, trees.nesting_of((call.sequences, states or None)), call._replace(states=states)
            )
        else:
            outputs, states = fusion.run(program, captured, call)
        return *outputs, *states

    return scan
