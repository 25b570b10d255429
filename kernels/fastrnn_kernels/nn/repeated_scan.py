"""Skips the choices of a scan, if it is like an earlier one in all but T.

The capture's guards are still checked, and the call is planned anew. So it sees each change to the cell, and each
setting of the GPU and of the precision.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from .. import _compat
from ..compiler.frontend.attributes import kind_of
from ..compiler.program import Program
from ..planning.scans import conditions
from .repeated import MAX_REMEMBERED
from .scan_call import Results, ScanCall
from .scan_capture import Fused, Recording, capture_package, recording_of, rows_of, traits_of

MAX_ALIKE = 8  # calls with one key, which differ in their dtypes, devices or other shapes


class _Checked(NamedTuple):
    are_alike: Callable[..., bool]  # takes the sequences and the states
    find_capture: Callable[..., Any]  # takes the cell and the nesting
    programs: dict[tuple[Recording, Hashable], Program]  # by the conditions


_checked: dict[Hashable, list[_Checked]] = {}


def _key(cell: Callable[..., Any], call: ScanCall) -> Hashable:
    """All that `run_scan` looks at besides the capture, except the tensors and the modes that act on them."""
    sequences, states, lengths, resets, reverse, engine = call
    return (
        kind_of(cell),
        states[0].shape if states else sequences[0].shape[1:],
        traits_of(call),
        lengths is None,
        resets is None,
        bool(reverse),
        engine,
        torch.is_grad_enabled(),
        _compat.autograd.may_carry_tangents(),
        _compat.autograd.is_exporting(),
    )


def _find(key: Hashable, call: ScanCall) -> _Checked | None:
    for checked in _checked.get(key, ()):
        if checked.are_alike(*call.sequences, *call.states):
            return checked
    return None


def remember(cell: Callable[..., Any], fused: Fused) -> None:
    """For a call whose capture holds from its first step."""
    if len(_checked) >= MAX_REMEMBERED:
        _checked.clear()
    call, key = fused.call, _key(cell, fused.call)
    if (checked := _find(key, call)) is None:
        are_alike = _compat.autograd.guard([*call.sequences, *call.states], 0, len(call.sequences))
        checked = _Checked(are_alike, capture_package().finder(cell, *rows_of(call)), {})
        _checked[key] = [checked, *_checked.get(key, ())][:MAX_ALIKE]
    checked.programs[fused.recording, fused.recording.fusion_for(call).conditions_of(fused.program)] = fused.program


def run(cell: Callable[..., Any], nesting: Any, call: ScanCall) -> Results | None:
    """The call's results, or None if it must take the long way."""
    if torch.compiler.is_compiling() or (checked := _find(_key(cell, call), call)) is None:
        return None
    if (found := checked.find_capture(cell, nesting)) is None:
        return None
    capture, captured, output_nesting = found
    recording = recording_of(capture.step)
    program = checked.programs.get((recording, conditions(call.sequences[0].device)))
    return None if program is None else Fused(recording, program, call, captured, output_nesting, 0).run()
