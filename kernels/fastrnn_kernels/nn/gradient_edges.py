"""Gives a scan's results the loop's edges in autograd's graph, for the few steps whose program has others.

An argument gets a gradient, if only zeros, exactly when a used result reaches it. An optimiser tells zeros from None.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Run = Callable[[list[Tensor]], list[Tensor]]


def with_edges(run: Run, arguments: list[Tensor], edges: Sequence[Sequence[int]]) -> list[Tensor]:
    """`run(arguments)`, where `edges` has for each result the positions of the arguments that it reaches."""
    passes = _Passes()
    entered = [_Enter.apply(passes, position, x) if x.requires_grad else x for position, x in enumerate(arguments)]
    results = []
    for result, reached in zip(run(entered), edges, strict=True):
        trained = [position for position in reached if arguments[position].requires_grad]
        results.append(
            _Leave.apply(passes, trained, result, *[entered[n] for n in trained]) if trained else result.detach()
        )
    return results


@dataclass
class _Passes:
    reached: set[int] = field(default_factory=set)  # by the backward pass that is running
    is_differentiated: bool = False  # so a later pass may arrive through an earlier one's graph, and not by a result


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: _Passes, position: int, argument: Tensor) -> Tensor:
        ctx.passes, ctx.position, ctx.like = passes, position, (argument.shape, argument.dtype, argument.device)
        ctx.set_materialize_grads(False)
        return argument.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, None, Tensor | None]:
        if ctx.position not in ctx.passes.reached:
            return None, None, gradient if ctx.passes.is_differentiated else None
        ctx.passes.reached.remove(ctx.position)
        shape, dtype, device = ctx.like
        return None, None, torch.zeros(shape, dtype=dtype, device=device) if gradient is None else gradient


class _Leave(torch.autograd.Function):
    """It takes the arguments that it reaches, so that it requires a gradient even if the program's result does not."""

    @staticmethod
    def forward(ctx: Any, passes: _Passes, positions: list[int], result: Tensor, *reached: Tensor) -> Tensor:
        ctx.passes, ctx.positions = passes, positions
        ctx.set_materialize_grads(False)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is not None:
            ctx.passes.reached.update(ctx.positions)
            ctx.passes.is_differentiated |= torch.is_grad_enabled()
        return None, None, gradient, *[None] * len(ctx.positions)
