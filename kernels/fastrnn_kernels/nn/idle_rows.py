"""Keeps the infinite slopes of a row that has ended out of the Python loop's gradients.

By itself, such a row's last step would get no gradient for a state that nothing reads. In a batch it gets zeros, and so
do its padded steps. The cell is a black box that must run once a step, so the guards are hooks on autograd's nodes.
"""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat

# The usual nodes whose slopes are finite wherever their operands are. To guard them would only slow the loop.
FINITE_SLOPES = re.compile(
    r"(Add|Sub|Rsub|Neg|Mul|Sum|Mean|Addmm|Mm|Bmm|Convolution|Tanh|Sigmoid|Relu|Softmax|Where|Clone|ToCopy|Cat|Stack|T"
    r"|Transpose|Permute|View|Expand|Squeeze|Unsqueeze|Select|Slice|Unbind|(Unsafe)?Split|ThnnFused\w+)Backward\d"
)


def guard_idle_rows(results: Iterable[Tensor], first_node: int, B: int) -> None:
    """Hooks the nodes that lead to the results, from the one with that number on."""
    hook = functools.partial(_without_idle_nans, B)
    pending: list[Any] = [result.grad_fn for result in results]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen and _compat.autograd.node_number(node) >= first_node:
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

    def guarded(d: Tensor) -> Tensor:
        return d.masked_fill((d.isnan().reshape(B, d.numel() // B) & is_idle).reshape(d.shape), 0)

    return tuple(guarded(d) if has_rows(d) else d for d in leaving)
