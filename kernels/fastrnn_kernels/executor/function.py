"""A chain as one differentiable function."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from ..compiler import interpreter, liveness
from ..compiler.program import Chain, Packed
from ..planning.chains import ChainPlan
from . import operators

Tensors = Sequence[Tensor | None]


def is_differentiated(tensors: Iterable[Tensor | None]) -> bool:
    """Forward-mode differentiation counts too, so that the Function raises rather than dropping the tangent."""
    return _compat.autograd.may_carry_tangents() or (
        torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
    )


def run_chain(chain: Chain, plan: ChainPlan | None, T: int, arguments: Sequence[Any]) -> Sequence[Any]:
    if is_differentiated(arguments):
        plain = operators.contiguous(arguments[: len(chain.plain)])
        results: Sequence[Tensor] = FusedChain.apply(chain, plan, T, *plain, *arguments[len(plain) :])
        return results
    operands = _operands(chain, arguments) if chain.packed else arguments
    return operators.forward(chain, plan, T, operators.contiguous(operands), False)


class FusedChain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chain: Chain, plan: ChainPlan | None, T: int, *arguments: Any) -> tuple[Tensor, ...]:
        operands = _operands(chain, arguments) if chain.packed else list(arguments)
        packed, made = operands[len(chain.plain) :], operators.forward(chain, plan, T, operands, save=True)
        results, saved = made[: len(chain.results)], made[len(chain.results) :]

        # Only `_by_loop` needs the unread arguments again, so the caller may otherwise change them in place.
        kept, ctx.unread = list(arguments), []
        for position in chain.unread:
            if (tensor := arguments[position]) is not None:
                ctx.unread.append((position, tensor, _compat.autograd.version(tensor)))
                kept[position] = None
        ctx.save_for_backward(*kept, *packed, *saved)
        ctx.chain, ctx.plan, ctx.T = chain, plan, T
        ctx.set_materialize_grads(False)
        if constant := liveness.constant_results(chain, ctx.needs_input_grad[3:], liveness.steps_of(T)):
            ctx.mark_non_differentiable(*[results[position] for position in constant])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor | None) -> tuple[Tensor | None, ...]:
        chain, used = ctx.chain, tuple([d is not None for d in d_results])
        needed = liveness.live_arguments(chain, ctx.needs_input_grad[3:], used, liveness.steps_of(ctx.T))
        if not any(needed):
            return (None,) * len(ctx.needs_input_grad)
        if _needs_loop(d_results):
            return None, None, None, *_by_loop(ctx, needed, d_results)
        plain, tensors = len(chain.plain), [*ctx.saved_tensors, *d_results]
        del tensors[plain : len(needed)]  # the packed matrices follow their pieces
        if ctx.plan is not None:
            _compat.autograd.release_saved_tensors(ctx)  # unless the graph is retained, only `tensors` holds them now
        if not chain.packed:
            return None, None, None, *operators.backward(chain, ctx.plan, ctx.T, tensors, needed)
        needed_pieces = [needed[own] for own in chain.pieces]
        gradients = operators.backward(chain, ctx.plan, ctx.T, tensors, (*needed[:plain], *map(any, needed_pieces)))
        for matrix, gradient, wanted in zip(chain.packed, gradients[plain:], needed_pieces, strict=True):
            gradients += _unpacked(matrix, gradient, wanted)
        return None, None, None, *gradients[:plain], *gradients[len(chain.operands) :]


def _operands(chain: Chain, arguments: Sequence[Any]) -> list[Any]:
    operands = list(arguments[: len(chain.plain)])
    for matrix, own in zip(chain.packed, chain.pieces, strict=True):
        pieces = arguments[own]
        stacked = pieces[0] if len(pieces) == 1 else torch.cat(list(pieces))
        operands.append(stacked.to(matrix.dtype, memory_format=torch.contiguous_format).contiguous())
    return operands


def _unpacked(matrix: Packed, gradient: Any, needed: Sequence[bool]) -> list[Tensor | None]:
    """Each piece's gradient gets memory of its own, as in the loop. Autograd casts it."""
    if len(needed) == 1 or gradient is None:
        return [gradient] * len(needed)
    rows = len(gradient) // sum(matrix.gates)
    pieces = gradient.split([rows * gates for gates in matrix.gates])
    copies = [torch.empty_like(piece) for piece in pieces]
    _compat.autograd.copy_all(copies, pieces)
    return [copy if is_needed else None for copy, is_needed in zip(copies, needed, strict=True)]


def _needs_loop(d_results: Tensors) -> bool:
    """Whether a backward pass is itself differentiated or batched, which the kernels cannot be."""
    if torch.compiler.is_compiling():
        return False
    return torch.is_grad_enabled() or any(d is not None and _compat.autograd.is_batched(d) for d in d_results)


def _by_loop(ctx: Any, needed: Sequence[bool], d_results: Tensors) -> list[Tensor | None]:
    """Runs the forward pass again as a loop in torch, and lets autograd differentiate that."""
    arguments = list(ctx.saved_tensors[: len(needed)])
    for position, tensor, version in ctx.unread:
        if _compat.autograd.version(tensor) != version:
            raise RuntimeError(
                "A second derivative or a batched gradient needs the first state and all inputs, and one of them was "
                "modified in place after the forward pass. Pass a clone of it."
            )
        arguments[position] = tensor
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # With views, an argument that is given twice or depends on another still gets only its own partial derivative.
        views = [x.view_as(x) if is_needed else x for x, is_needed in zip(arguments, needed, strict=True)]
        pairs = zip(interpreter.run_chain(ctx.chain, ctx.T, _operands(ctx.chain, views)), d_results, strict=True)
        used = [(y, d) for y, d in pairs if d is not None and y.requires_grad]
        if not used:
            return [None] * len(needed)
        ys, ds = zip(*used, strict=True)
        wanted = [view for view, is_needed in zip(views, needed, strict=True) if is_needed]
        found = iter(torch.autograd.grad(ys, wanted, ds, create_graph=create_graph, allow_unused=True))
    gradients = [next(found) if is_needed else None for is_needed in needed]
    return [gradient if gradient is None else gradient.clone() for gradient in gradients]  # some share memory
