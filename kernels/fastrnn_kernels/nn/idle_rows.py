"""Keeps the infinite slopes of a row that has ended out of the Python loop's gradients.

By itself, such a row's last step would get no gradient for a state that nothing reads. In a batch it gets zeros, and so
do its padded steps. The cell is a black box that must run once a step, so the guards are hooks on autograd's nodes.
"""

import functools
import re
from collections.abc import Iterable, Sequence
from itertools import dropwhile
from typing import Any

import torch
from torch import Tensor

from .. import _compat

# The usual nodes whose slopes are finite wherever their operands are. To guard them would only slow the loop.
FINITE_SLOPES = re.compile(
    r"(Add|Sub|Rsub|Neg|Mul|Sum|Mean|Addmm|Mm|Bmm|Convolution|Tanh|Sigmoid|Relu|Softmax|Where|Clone|ToCopy|Cat|Stack|T"
    r"|Transpose|Permute|View|Expand|Squeeze|Unsqueeze|Select|Slice|Unbind|(Unsafe)?Split|ThnnFused\w+"
    r"|Embedding|Index(Select)?|Gather|Flip|Roll)Backward\d"
)


def guard_idle_rows(arguments: Iterable[Tensor], results: Iterable[Tensor], first_node: int, B: int) -> None:
    """Hooks the nodes between the arguments and the results, from the one with that number on.

    Each thread counts its own nodes, so an earlier one may have any number.
    """
    hook = functools.partial(_without_idle_nans, B)
    pending: list[Any] = [result.grad_fn for result in results]
    seen = {None, *(x.grad_fn for x in arguments)}
    numbers = range(first_node, _compat.autograd.next_node_number() + 1)  # all are 0 where torch shows none
    while pending:
        if (node := pending.pop()) not in seen and _compat.autograd.node_number(node) in numbers:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            if _needs_guard(type(node).__name__):
                node.register_hook(hook)


@functools.cache
def _needs_guard(name: str) -> bool:
    return name != "AccumulateGrad" and not FINITE_SLOPES.fullmatch(name)


def _without_idle_nans(B: int, leaving: Sequence[Any], arriving: Sequence[Any]) -> tuple[Any, ...] | None:
    def has_rows(d: Tensor | None) -> bool:
        return d is not None and d.layout == torch.strided and next((n for n in d.shape if n > 1), 1) % B == 0

    given = [d for d in arriving if d is not None]
    if not given or not all(map(has_rows, given)):
        return None
    is_idle = ~torch.cat([d.reshape(B, d.numel() // B) != 0 for d in given], 1).any(1, keepdim=True)

    def guarded(d: Tensor | None) -> Tensor | None:
        if d is None or d.layout != torch.strided or d.device != is_idle.device:
            return d
        if any(_keeps_rows(d, other) for other in given):
            return d.masked_fill((d.isnan().reshape(B, d.numel() // B) & is_idle).reshape(d.shape), 0)
        return d.masked_fill(d.isnan() & is_idle.all(), 0)  # A parameter's is a sum over all rows.

    return tuple(map(guarded, leaving))


def _keeps_rows(leaving: Tensor, arriving: Tensor) -> bool:
    """Whether both start with the same axis. An operand that was broadcast over the rows has fewer axes."""
    own, other = (list(dropwhile(lambda n: n == 1, d.shape)) for d in (leaving, arriving))
    return own[:1] == other[:1] and len(own) >= len(other)
