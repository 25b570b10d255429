"""Runs a chain's passes. Each takes its tensors as one list, as passes.py describes.

Tracers (torch.compile, make_fx, FakeTensorMode) see each pass as one custom operator, so nothing depends on T. Eager
calls skip the operators, which would cost the host more than the launches themselves.
"""

import functools
import hashlib
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from .. import _compat
from ..compiler.program import Chain
from ..planning import chains
from ..planning.chains import ChainPlan
from ..planning.lengths import planned_steps
from ..runtime import prepared
from . import passes

_PLAIN_TENSORS = Tensor, torch.nn.Parameter

_is_given = functools.partial(operator.is_not, None)
_traced: dict[str, Chain] = {}  # an operator takes a chain by its key


def is_traced(x: Tensor) -> bool:
    """Whether the call must go through the custom operators, because x may have no data or a tracer may be watching."""
    return torch.compiler.is_compiling() or type(x) not in _PLAIN_TENSORS or _compat.autograd.may_be_in_dispatch_mode()


def contiguous(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [tensor if tensor is None else tensor.contiguous() for tensor in tensors]


def forward(chain: Chain, plan: ChainPlan | None, T: int, tensors: list[Any], save: bool) -> list[Any]:
    if plan is None:
        results: list[Tensor] = _forward(tensors, _key(chain), T, save)
        return results
    return prepared.run(passes.forward, (chain, plan, chain.rows(tensors[0]), save), tensors, T)


def backward(chain: Chain, plan: ChainPlan | None, T: int, tensors: list[Any], needed: tuple[bool, ...]) -> list[Any]:
    """`tensors` is emptied, so that the pass can free what was saved."""
    last = _last(tensors)
    if plan is None or is_traced(last):
        gradients = iter(_backward(tensors, _key(chain), T, list(needed)))
        return [next(gradients) if is_needed else None for is_needed in needed]
    settings = chain, plan, chain.rows(last), needed, not _compat.autograd.graph_is_retained()
    tensors[:], last = contiguous(tensors), None  # a hook may give back a saved tensor with other strides
    return prepared.run(passes.backward, settings, tensors, T)


def _last(tensors: Sequence[Any]) -> Any:
    """The gradient of a result."""
    return next(filter(_is_given, reversed(tensors)))


@functools.cache
def _key(chain: Chain) -> str:
    """Inductor's cache outlives the process, so the key must differ wherever the tensors that a pass returns do."""
    facts = chain.stages, chain.results, list(chain.specs.values()), [cell.digest for cell in chain.cells]
    key = f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:24]}-{len(_traced)}"
    _traced[key] = chain
    return key


def _plan(chain: Chain, T: int, like: Tensor, is_trained: bool) -> ChainPlan:
    return chains.plan_chain(chain, chains.conditions(chain, planned_steps(T), chain.rows(like), like, is_trained))


_ARGUMENTS = "Tensor?[] tensors, str chain, SymInt T"


@torch.library.custom_op("fastrnn_kernels::forward", mutates_args=(), schema=f"({_ARGUMENTS}, bool save) -> Tensor[]")
def _forward(tensors: Sequence[Any], chain: str, T: int, save: bool) -> list[Tensor]:
    own = _traced[chain]
    return forward(own, _plan(own, T, tensors[0], save), T, contiguous(tensors), save)


@torch.library.custom_op(
    "fastrnn_kernels::backward", mutates_args=(), schema=f"({_ARGUMENTS}, bool[] needed) -> Tensor[]"
)
def _backward(tensors: Sequence[Any], chain: str, T: int, needed: Sequence[bool]) -> list[Tensor]:
    """It returns only the gradients that are needed, and leaves what was saved as it is."""
    own, last = _traced[chain], _last(tensors)
    settings = own, _plan(own, T, last, True), own.rows(last), tuple(needed), False
    return [d for d in prepared.run(passes.backward, settings, contiguous(tensors), T) if d is not None]


@_forward.register_fake
def _(tensors: Sequence[Any], key: str, T: int, save: bool) -> list[Tensor]:
    chain, B = _traced[key], _traced[key].rows(tensors[0])
    specs = [chain.specs[name] for name in chain.results + chain.saved * save]
    return [tensors[0].new_empty(spec.at(T, B), dtype=spec.dtype) for spec in specs]


@_backward.register_fake
def _(tensors: Sequence[Any], key: str, T: int, needed: Sequence[bool]) -> list[Tensor]:
    chain, last = _traced[key], _last(tensors)
    specs = [chain.specs[name] for name in itertools.compress(chain.operands, needed)]
    return [last.new_empty(spec.at(T, chain.rows(last)), dtype=spec.dtype) for spec in specs]


@register_flop_formula(torch.ops.fastrnn_kernels.forward, get_raw=True)
def _(tensors: Sequence[Any], key: str, T: int, save: bool, **results: Any) -> int:
    chain = _traced[key]
    sizes = [stage.N * stage.K for stage in chain.projections.values()]
    sizes += [product.size for stage in chain.recurrences for product in stage.cell.products]
    return int(2 * T * chain.rows(tensors[0]) * sum(sizes))


@register_flop_formula(torch.ops.fastrnn_kernels.backward, get_raw=True)
def _(tensors: Sequence[Any], key: str, T: int, needed: Sequence[bool], **results: Any) -> int:
    """A product has a gradient for its weight and one for its operand."""
    chain, work = _traced[key], 0
    frozen = {name for name, need in zip(chain.operands, needed, strict=True) if not need}
    for stage in chain.projections.values():
        work += T * stage.N * stage.K * len({stage.x, stage.weight} - frozen)
    for recurrence in chain.recurrences:
        for product, matrix in zip(recurrence.cell.products, recurrence.matrices, strict=True):
            starts_frozen = product.state >= 0 and recurrence.first_states[product.state] in frozen
            work += product.size * (T - starts_frozen + T * (matrix not in frozen))
    return int(2 * chain.rows(_last(tensors)) * work)
