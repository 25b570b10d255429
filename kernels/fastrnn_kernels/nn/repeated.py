"""Skips the checks and the choices of a module's call, if it is like the last one in all but T.

Those are a fifth of the host's time for a small layer. The call is still planned anew, so it sees each setting of the
GPU and of the precision.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .. import _compat, executor
from ..cells.setup import Setup
from ..compiler.program import Program
from ..planning.chains import conditions
from ..planning.lengths import planned_steps
from . import route
from .base import RecurrentBase
from .call import in_order, packed_sizes, unpack

MAX_REMEMBERED = 4096


class _Checked(NamedTuple):
    are_alike: Callable[..., bool]  # takes the input, the states and the weights
    program: Program
    is_trained: bool


_checked: dict[tuple[Any, ...], _Checked] = {}


def _key(module: RecurrentBase, setup: Setup, packed_batch: int | None, hx: Any) -> tuple[Any, ...]:
    """All that `Recurrent.forward` looks at before it plans, except the tensors and the modes that act on them."""
    return (
        id(module),
        setup,
        module.engine,
        module.batch_first,
        packed_batch,
        module.training and module.dropconnect > 0,
        len(hx) if isinstance(hx, (tuple, list)) else type(hx),
        torch.is_grad_enabled(),
        _compat.autograd.may_carry_tangents(),
        _compat.autograd.may_hook_saved_tensors(),
        _compat.autograd.is_exporting(),
        _compat.modules.is_capturing_a_step(),
    )


def _states(hx: Any) -> Any:
    return () if hx is None else hx if isinstance(hx, (tuple, list)) else (hx,)


def remember(
    module: RecurrentBase, setup: Setup, weights: list[Tensor], x: Any, hx: Any, program: Program, is_trained: bool
) -> None:
    """For a call that has passed the checks, and whose tensors the program takes as they are, or unpacked."""
    if len(_checked) >= MAX_REMEMBERED:
        _checked.clear()
    is_packed = isinstance(x, PackedSequence)
    rows, batch, axis = (x.data, packed_sizes(x)[1], 0) if is_packed else (x, None, 1 if module.batch_first else 0)
    are_alike = _compat.autograd.guard([rows, *_states(hx), *weights], free_axis=axis)
    _checked[_key(module, setup, batch, hx)] = _Checked(are_alike, program, is_trained)


def run(module: RecurrentBase, setup: Setup, weights: list[Tensor], x: Any, hx: Any) -> tuple[Any, Any] | None:
    """The call's results, or None if it must take the long way."""
    if torch.compiler.is_compiling():
        return None
    packed, T, B = None, 0, None
    if type(x) is PackedSequence:
        packed, x, (T, B) = x, x.data, packed_sizes(x)
    checked, states, batch_first = _checked.get(_key(module, setup, B, hx)), _states(hx), module.batch_first
    if checked is None or not checked.are_alike(x, *states, *weights):
        return None
    if B is None:
        x = x.transpose(0, 1) if batch_first else x
        T, B, _ = x.shape
    if T == 0:
        return None
    program, lengths = checked.program, None
    chosen, plans = route.plan_route(program, conditions(program, planned_steps(T), B, x, checked.is_trained))
    if plans is None or plans[program.chains[0]].plans[0].loses_to_cudnn:
        return None
    route.record(chosen)
    if packed:
        (x, lengths, places), states = unpack(packed, x, B), in_order(states, packed.sorted_indices)
    y, *last = executor.run(program, plans, [x, *(*states, None, None)[:2], lengths, None, *weights], T)
    if packed:
        y, last = packed._replace(data=y.flatten(0, 1).index_select(0, places)), in_order(last, packed.unsorted_indices)
    elif batch_first:
        y = y.transpose(0, 1)
    return y, tuple(last) if len(last) == 2 else last[0]
