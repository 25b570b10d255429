"""Finds the steps in which the cell does something else than in its capture.

The capture sees plain contiguous tensors that need a gradient, and a state in the dtype that the later steps have. A
cell can tell the call's own tensors from those: by their dtype, identity or strides, by `requires_grad`, or by the
order of a dict. So the cell runs on both, and the two runs must call the same functions, whatever the values are.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .... import _compat
from .. import trees
from ..aten.graph import Graph
from ..refusal import Refusal
from .check import SameDraws, StandIns, isolated_from_the_call, refusing_errors, stand_ins_for

MAX_STEPS = 8


def count_unlike_steps(
    cell: Callable[..., Any],
    nesting: Any,
    step: Graph,
    sequences: Sequence[Tensor],
    states: Sequence[Tensor],
    captured: Sequence[Any],
) -> int:
    """How many steps must run in Python before the capture holds. Raises a `Refusal` if it never does."""
    tensors, unlike, returned = [x for x in captured if isinstance(x, Tensor)], 0, None
    steps = min(len(states) + 1, MAX_STEPS)  # in which a dtype or a gradient can pass from each state to the next
    with isolated_from_the_call(), SameDraws():
        stand_ins = stand_ins_for(tensors, step.captured)
        for t in range(steps):
            given, values = [*(x[0] for x in sequences), *states], [*step.inputs, *step.states]
            cast = [x.to(value.dtype) for x, value in zip(given, values, strict=True)]
            plain = [x.clone(memory_format=torch.contiguous_format) for x in stand_ins_for(cast, values)]
            # One tensor may be given twice.
            names = [next(n for n, y in enumerate([*tensors, *given]) if y is x) for x in [*tensors, *given]]
            with refusing_errors("the cell"):
                with _Expressions([*stand_ins, *plain], names) as expected, StandIns(tensors, stand_ins):
                    wanted = trees.take_step(cell, nesting, plain, None)[:2]
                with _Expressions([*stand_ins, *given], names) as found, StandIns(tensors, stand_ins):
                    output, states, returned = trees.take_step(cell, nesting, given, returned)
            if trees.map_leaves(found.of, (output, states)) != trees.map_leaves(expected.of, wanted):
                unlike = t + 1
    if unlike == steps:
        raise Refusal(
            "what the cell does depends on its arguments' strides, identity, `requires_grad` or order of keys"
        )
    return unlike


class _Expressions(torch.overrides.TorchFunctionMode):
    """Gives each tensor the hash of the expression that has made it."""

    def __init__(self, arguments: Sequence[Tensor], names: Sequence[int]) -> None:
        super().__init__()
        self._made = {id(x): (x, name) for x, name in zip(arguments, names, strict=True)}
        self._written: dict[Any, int] = {}  # the last write to each storage

    def of(self, x: Any, cast_to: torch.dtype | None = None) -> Hashable:
        if not isinstance(x, Tensor):
            return repr(x) if isinstance(x, (int, float, complex, str, slice, torch.dtype)) else None
        is_cast = (
            cast_to and cast_to.is_floating_point and x.is_floating_point() and cast_to.itemsize < x.dtype.itemsize
        )
        written = None if _compat.autograd.is_batched(x) else self._written.get(x.untyped_storage())
        return self._made.get(id(x), (x, None))[1], written, cast_to if is_cast else x.dtype

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = trees.leaves((args, kwargs))
        versions = [(x, _compat.autograd.version(x)) for x in operands if isinstance(x, Tensor)]
        result = function(*args, **kwargs or {})
        changed = [x for x, version in versions if _compat.autograd.version(x) != version]
        if not changed and any(result is x for x, _ in versions):
            result = result[...]  # `contiguous` and `to` make a new tensor in only one of the runs
        results = [x for x in trees.leaves(result) if isinstance(x, Tensor)]
        # A result that is narrower than an operand comes from a cast of it, as under autocast.
        dtype = results[0].dtype if results and not changed else None
        expression = hash((function, *(self.of(x, dtype) for x in operands)))
        self._made |= {id(x): (x, hash((expression, n))) for n, x in enumerate(results)}
        self._written |= {x.untyped_storage(): expression for x in changed if not _compat.autograd.is_batched(x)}
        return result
