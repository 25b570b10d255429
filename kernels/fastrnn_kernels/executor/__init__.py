"""Runs a `Program`: its maps in torch, and each chain of projections and recurrences as one autograd Function.

function.py           the Function, which saves tensors and decides which gradients exist
operators.py          runs a pass: directly, or under a tracer as a custom operator
compiling.py          compiles the kernels of all passes side by side, before the first one runs
passes.py             builds a chain's two passes, as lists of allocations, GEMMs and launches
projections.py        their projections
weight_gradients.py   the gradients of a cell's matrices and parameters
general.py            and the recurrences of the general engine
"""

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch

from ..compiler.program import Chain, Program, Tensors
from ..planning.chains import Plans
from . import compiling, function


def run(program: Program, plans: Plans | None, arguments: Sequence[Any], T: int) -> list[Any]:
    """The program's results. A traced call has no `plans`, because each operator makes its own when it runs."""
    if plans is not None and plans.are_new:
        plans.are_new = False
        compiling.compile_ahead(program, plans, dict(zip(program.arguments, arguments, strict=True)))
    if plans is not None and (only := _as_one_chain(program)):
        chain, take_arguments, take_results = only
        return list(take_results(function.run_chain(chain, plans[chain], T, take_arguments(arguments))))
    tensors: Tensors = dict(zip(program.arguments, arguments, strict=True))
    for part in program.parts:
        if isinstance(part, Chain):
            plan = None if plans is None else plans[part]
            results = function.run_chain(part, plan, T, list(map(tensors.__getitem__, part.arguments)))
            tensors.update(zip(part.results, results, strict=True))
        else:
            tensors[part.result] = part.compute(tensors, T)
    return list(map(tensors.__getitem__, program.results))


@functools.lru_cache(maxsize=4096)
def _as_one_chain(program: Program) -> tuple[Chain, Callable[..., Any], Callable[..., Any]] | None:
    """The usual program needs no names. Its only chain's arguments and results are its own, in another order."""
    if len(program.chains) != 1 or min(len(program.chains[0].arguments), len(program.results)) < 2:  # for itemgetter
        return None
    (chain,), places = program.chains, {name: n for n, name in enumerate(program.arguments)}
    for part in program.parts:
        if isinstance(part, Chain):
            arguments, places = [places[name] for name in part.arguments], {x: n for n, x in enumerate(part.results)}
        elif part.renames in places:
            places[part.result] = places[part.renames]
        else:
            return None
    if not places.keys() >= set(program.results):
        return None
    return chain, itemgetter(*arguments), itemgetter(*map(places.__getitem__, program.results))


def specialised(argument: Any) -> Any:
    """A program is made for fixed numbers, so a tracer has to guard a symbolic one."""
    if isinstance(argument, torch.SymFloat):
        return float(argument)
    return int(argument) if isinstance(argument, torch.SymInt) else argument
