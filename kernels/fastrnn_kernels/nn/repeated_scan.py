"""Skips the choices of a scan, if it is like an earlier one in all but T.

The capture's guards are still checked, and the call is planned anew. So it sees each change to the cell, and each
setting of the GPU and of the precision.
"""

from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _compat
from ..compiler.frontend import trees
from ..compiler.frontend.attributes import kind_of
from ..executor.operators import is_traced
from ..planning.scans import conditions
from .fusion import Run
from .repeated import MAX_REMEMBERED
from .scan_call import Results, ScanCall
from .scan_capture import Fused, capture_package, recording_of, rows_of

MAX_ALIKE = 8  # calls with one key, which differ in their dtypes, devices or other shapes

_is_leaf = attrgetter("is_leaf")


class _Checked(NamedTuple):
    are_alike: Callable[..., bool]  # takes the sequences and the states
    find_capture: Callable[..., Any]  # takes the cell and the nesting
    device: torch.device
    runs: dict[Hashable, Run]  # by the capture's recording and the conditions


_checked: dict[Hashable, list[_Checked]] = {}


def _key(cell: Callable[..., Any], call: ScanCall) -> Hashable:
    """All that `run_scan` looks at besides the capture, except what the guard on the tensors sees."""
    sequences, states, lengths, resets, reverse, engine = call
    return (
        kind_of(cell),
        states[0].shape if states else None,
        lengths is None,
        resets is None,
        not reverse,
        engine,
        torch.is_grad_enabled(),
        _compat.autograd.may_carry_tangents(),
        _compat.autograd.is_exporting(),
        len(states),  # the flags below do not show where the sequences end
        *[x.is_contiguous() or x[0].is_contiguous() for x in sequences],
        *map(Tensor.is_contiguous, states),
        *map(_is_leaf, states),
    )


def _find(key: Hashable, call: ScanCall) -> _Checked | None:
    for checked in _checked.get(key, ()):
        if checked.are_alike(*call.sequences, *call.states):
            return checked
    return None


def remember(cell: Callable[..., Any], fused: Fused) -> None:
    if fused.unlike_steps or fused.recording.backward_reads or is_traced(fused.call.sequences[0]):
        return
    if len(_checked) >= MAX_REMEMBERED:
        _checked.clear()
    call, key = fused.call, _key(cell, fused.call)
    if (checked := _find(key, call)) is None:
        are_alike = _compat.autograd.guard([*call.sequences, *call.states], 0, len(call.sequences))
        checked = _Checked(are_alike, capture_package().finder(cell, *rows_of(call)), call.sequences[0].device, {})
        _checked[key] = [checked, *_checked.get(key, ())][:MAX_ALIKE]
    fusion = fused.recording.fusion_for(call)
    checked.runs[fused.recording, fusion.conditions_of(fused.program)] = fusion.runner(fused.program, call)


def run(cell: Callable[..., Any], nesting: Any, call: ScanCall) -> Results | None:
    """The call's results, or None if it must take the long way."""
    if is_traced(call.sequences[0]) or not call.is_dense:  # which have no key
        return None
    if (checked := _find(_key(cell, call), call)) is None:
        return None
    if (found := checked.find_capture(cell, nesting)) is None:
        return None
    capture, captured, output_nesting = found
    if (run_fusion := checked.runs.get((recording_of(capture.step), conditions(checked.device)))) is None:
        return None
    outputs, states = run_fusion(captured, call)
    return trees.nest(output_nesting, iter(outputs)), states
