"""Compiles all kernels of a program side by side, before its first call would compile one after another.

The backward pass is not known yet, so this takes the usual one, for a loss on the outputs. Any other pass compiles its
own kernels when it runs, and so do the gradients' small GEMMs, which all layers share.
"""

from collections.abc import Collection

import torch

from .. import _compat, notice
from ..compiler.program import Chain, Name, Program, Tensors
from ..planning.chains import ChainPlan, Plans
from ..runtime.prepared import PassBuilder
from . import general, passes


def compile_ahead(program: Program, plans: Plans, arguments: Tensors) -> None:
    absent = frozenset(name for name, tensor in arguments.items() if tensor is None)
    specs = [each.spec for own in plans.values() for plan in own.plans for each in (plan.forward, plan.backward)]
    now, device = plans.conditions, next(x for x in arguments.values() if x is not None).get_device()
    variant = *specs, absent, now.is_trained, device
    if _compat.triton.INTERPRETED or variant in program.compiled:
        return
    program.compiled.add(variant)
    trained = {name for name, tensor in arguments.items() if tensor is not None and tensor.requires_grad}
    with torch.cuda.device(device), notice.compiling(), _compat.triton.side_by_side():
        for chain, plan in plans.items():
            for stage in chain.general:
                general.warm_up(stage)
            if chain.recurrences:
                _forward(chain, plan, chain.batch or now.B, device, absent, now.is_trained)
            if chain.recurrences and now.is_trained:
                _backward(chain, plan, chain.batch or now.B, device, absent, trained)


def _forward(chain: Chain, plan: ChainPlan, B: int, device: int, absent: Collection[Name], save: bool) -> None:
    builder = _builder(chain, chain.operands, absent, device)
    passes.forward(builder, chain, plan, B, save)
    for warm_up in builder.warm_ups:
        warm_up()


def _backward(
    chain: Chain, plan: ChainPlan, B: int, device: int, absent: Collection[Name], trained: Collection[Name]
) -> None:
    """Of the gradients that a pass returns, only those of the first states make a difference to its loops."""
    first_states = {name for stage in chain.recurrences for name in stage.first_states}
    last_states = {name for stage in chain.recurrences for name in stage.last_states}
    unused = last_states if not last_states.issuperset(chain.results) else ()
    unread = [chain.arguments[position] for position in chain.unread]
    builder = _builder(chain, [*chain.operands, *chain.saved, *chain.results], {*absent, *unread, *unused}, device)
    needed = [name in first_states and name in trained for name in chain.operands]
    passes.backward(builder, chain, plan, B, needed, in_place=True)
    for warm_up in builder.warm_ups:
        warm_up()


def _builder(chain: Chain, names: list[Name], absent: Collection[Name], device: int) -> PassBuilder:
    dtypes = {name: spec.dtype for name, spec in chain.specs.items()}
    for stage in chain.recurrences:
        dtypes |= {stage.lengths: torch.int64, stage.resets: torch.bool}
    builder = PassBuilder([name not in absent for name in names], device, deterministic=False)
    for name, ref in zip(names, builder.inputs, strict=True):
        if ref is not None:
            ref.dtype = dtypes[name]
    return builder
