"""What the two autograd Functions share: that of the built-in layers, and that of a scan's step.

Tracers (torch.compile, make_fx, FakeTensorMode) see each pass as one custom operator, so nothing depends on T. Eager
calls skip the operators, which would cost the host more than the launches themselves.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat

Tensors = Sequence[Tensor | None]

_PLAIN_TENSORS = Tensor, torch.nn.Parameter


def is_traced(x: Tensor) -> bool:
    """Whether the call must go through the custom operators, because x may have no data or a tracer may be watching."""
    return torch.compiler.is_compiling() or type(x) not in _PLAIN_TENSORS or _compat.autograd.may_be_in_dispatch_mode()


def is_differentiated(tensors: Tensors) -> bool:
    """Forward-mode differentiation counts too, so that the Function raises rather than dropping the tangent."""
    return _compat.autograd.may_carry_tangents() or (
        torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
    )


def needs_loop(d_outputs: Tensors) -> bool:
    """Whether a backward pass is itself differentiated or batched, which the kernels cannot be."""
    if torch.compiler.is_compiling():
        return False
    return torch.is_grad_enabled() or any(d is not None and _compat.autograd.is_batched(d) for d in d_outputs)


def gradients_by_loop(
    loop: Callable[[list[Any]], Tensors], inputs: Tensors, needed: Sequence[bool], d_outputs: Tensors
) -> list[Tensor | None]:
    """Runs the forward pass again as a loop in torch, and lets autograd differentiate that."""
    create_graph, device = torch.is_grad_enabled(), next(x for x in inputs if x is not None).device
    with torch.enable_grad(), torch.autocast(device.type, enabled=False):
        # With views, an input that is given twice or depends on another still gets only its own partial derivative.
        views: list[Any] = [
            x.view_as(x) if need and x is not None else x for x, need in zip(inputs, needed, strict=True)
        ]
        pairs = zip(loop(views), d_outputs, strict=True)
        used = [(y, d) for y, d in pairs if y is not None and d is not None and y.requires_grad]
        if not used:
            return [None] * len(inputs)
        wanted = [view for view, need in zip(views, needed, strict=True) if need]
        ys, ds = zip(*used, strict=True)
        found = iter(torch.autograd.grad(ys, wanted, ds, create_graph=create_graph, allow_unused=True))
    return [next(found) if need else None for need in needed]


def with_placeholders(tensors: Tensors, like: Tensor) -> list[Tensor]:
    """An operator cannot return None in a list, so a scalar stands for it."""
    return [like.new_empty(()) if tensor is None else tensor for tensor in tensors]


def without_placeholders(tensors: Sequence[Tensor]) -> list[Tensor | None]:
    return [tensor if tensor.dim() else None for tensor in tensors]
