"""Captures a cell, records and checks its step, and keeps the fusion for later calls.

The capture is imported only when it is needed, since it imports Dynamo.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import fx

from .. import _compat
from ..compiler.frontend import trees
from ..compiler.frontend.aten.graph import Graph, Row, ancestors
from ..compiler.frontend.aten.replay import record
from ..compiler.frontend.attributes import Assigns, WithSlots
from ..compiler.frontend.refusal import Refusal, remembered
from ..compiler.program import Program
from .backward_reads import refuse_assignments_before_backward
from .fusion import Fusion
from .scan_call import Results, ScanCall
from .split_fusion import fusions_of

if TYPE_CHECKING:
    from ..compiler.frontend.capture import StepModule


class Fused(NamedTuple):
    """A cell as it is for one call."""

    recording: Recording
    program: Program
    call: ScanCall  # whose states are the caller's, and then those in the cell's attributes
    captured: list[Any]  # the tensors that the cell reads
    output_nesting: Any
    unlike_steps: int  # the first ones, for which the capture does not hold
    assigning: WithSlots | None = None

    def run(self) -> Results:
        outputs, leaves = self.recording.fusion_for(self.call).run(self.program, self.captured, self.call)
        if self.recording.backward_reads:
            refuse_assignments_before_backward(self.recording.backward_reads, [*outputs, *leaves])
        if self.assigning is not None:
            self.assigning.write(leaves)
            leaves = leaves[: self.assigning.own]
        return trees.nest(self.output_nesting, iter(outputs)), leaves

    def run_rest(self, rest: ScanCall) -> Results:
        """Runs the steps that follow the unlike ones."""
        return self._replace(program=self.recording.fusion_for(rest).program(rest), call=rest).run()


@dataclass(eq=False)
class Recording:
    graph: Graph
    fusions: tuple[Fusion, Fusion]  # for calls without and with masks
    draws: bool  # random numbers
    backward_reads: Sequence[Any] = ()  # which the check finds
    checks: dict[Hashable, Any] = field(default_factory=dict)  # that one's result, and the unlike steps by `_traits`

    def fusion_for(self, call: ScanCall) -> Fusion:
        return self.fusions[call.lengths is not None or call.resets is not None]


# For each captured step, and each variant of a call that its guards do not tell apart: its fusion, or why it has none.
_fusions: weakref.WeakKeyDictionary[fx.GraphModule, dict[Any, Recording | Refusal]]
_fusions = weakref.WeakKeyDictionary()


def fuse_cell(cell: Callable[..., Any], nesting: Any, call: ScanCall, retry: bool) -> Fused:
    """Raises a `Refusal`."""
    capture = capture_package()
    undo: list[Callable[[], None]] = []
    try:
        if not call.is_dense:
            raise Refusal("an input or a state is a sparse or nested tensor")
        found, captured, output_nesting = capture.capture(cell, nesting, *rows_of(call), retry, undo)
        recording = record_step(found.step, captured, None)
        program = recording.fusion_for(call).program(call)
        unlike = recording.checks.get(traits := _traits(call))
        if not isinstance(unlike, int):
            if unlike is None and call.sequences[0].is_cuda and torch.cuda.is_current_stream_capturing():
                raise Refusal("a cell's first call checks its capture, which cannot be done in a CUDA graph")
            checks, arguments = recording.checks, (recording.graph, call.sequences, call.states, captured)
            recording.backward_reads = remembered(checks, "capture", capture.check, cell, nesting, found, *arguments)
            unlike = remembered(checks, traits, capture.count_unlike_steps, cell, nesting, *arguments)
        return Fused(recording, program, call, captured, output_nesting, unlike)
    except Refusal as refusal:
        for step in undo:
            step()
        cell = cell.cell if isinstance(cell, WithSlots) else cell
        if not refusal.line and (code := getattr(getattr(cell, "forward", cell), "__code__", None)):
            refusal.line = f"{code.co_filename}:{code.co_firstlineno} (the cell's definition)"
        raise


@contextmanager
def rehearsed(cell: Callable[..., Any], nesting: Any, call: ScanCall) -> Iterator[Results]:
    """Yields zeros like a step's results, and has such zeros in the cell's attributes meanwhile. Raises a `Refusal`."""
    capture = capture_package()
    if capture.MISSING:
        raise Refusal(capture.MISSING)
    with suppress(Assigns):
        capture.capture(cell, nesting, *rows_of(call), False, [])
    with capture.rehearsed(
        cell, nesting, [*(x.new_empty(x.shape[1:]) for x in call.sequences), *call.states]
    ) as results:
        yield results


def rows_of(call: ScanCall) -> tuple[tuple[Row, ...], tuple[Row, ...]]:
    inputs = tuple([(x.shape[1:], x.dtype, x.device) for x in call.sequences])
    return inputs, tuple([(x.shape, x.dtype, x.device) for x in call.states])


def _traits(call: ScanCall) -> Hashable:
    """What a cell can ask of its arguments, and the capture's guards do not cover. repeated_scan.py checks it too."""
    ids = list(map(id, call.states))
    return (
        *[(x.requires_grad, x.is_contiguous() or x[0].is_contiguous()) for x in call.sequences],
        *[(type(x), x.requires_grad, x.is_leaf, x.is_contiguous(), ids.index(id(x))) for x in call.states],
    )


@functools.cache
def capture_package() -> Any:
    """An import statement would cost every call a microsecond or two."""
    from ..compiler.frontend import capture

    return capture


def record_step(step: StepModule, captured: Sequence[Any], variant: Any) -> Recording:
    return remembered(_fusions.setdefault(step.module, {}), variant, _record, step, captured)


def recording_of(step: StepModule) -> Any:
    """What `record_step` has kept for an eager call: a `Recording`, a `Refusal`, or None."""
    return _fusions.get(step.module, {}).get(None)


def _record(step: StepModule, captured: Sequence[Any]) -> Recording:
    with _compat.dynamo.compile_lock(), _compat.dynamo.without_dispatch_modes():
        graph = record(step.module, step.inputs, step.states, captured)
        draws = any(value.op == "draw" for value in ancestors([*graph.outputs, *graph.new_states]))
        return Recording(graph, fusions_of(graph), draws)
