"""Runs a `Program`: its maps in torch, and each chain of projections and recurrences as one autograd Function.

function.py           the Function, which saves tensors and decides which gradients exist
operators.py          runs a pass: directly, or under a tracer as a custom operator
compiling.py          compiles the kernels of all passes side by side, before the first one runs
passes.py             builds a chain's two passes, as lists of allocations, GEMMs and launches
projections.py        their projections
weight_gradients.py   the gradients of a cell's matrices and parameters
general.py            and the recurrences of the general engine
"""

from collections.abc import Sequence
from typing import Any

import torch

from ..compiler.program import Chain, Program, Tensors
from ..planning.chains import Plans
from . import compiling, function


def run(program: Program, plans: Plans | None, arguments: Sequence[Any], T: int) -> list[Any]:
    """The program's results. A traced call has no `plans`, because each operator makes its own when it runs."""
    tensors: Tensors = dict(zip(program.arguments, arguments, strict=True))
    if plans is not None and plans.are_new:
        plans.are_new = False
        compiling.compile_ahead(program, plans, tensors)
    for part in program.parts:
        if isinstance(part, Chain):
            plan = None if plans is None else plans[part]
            results = function.run_chain(part, plan, T, list(map(tensors.__getitem__, part.arguments)))
            tensors.update(zip(part.results, results, strict=True))
        else:
            tensors[part.result] = part.compute(tensors, T)
    return [tensors[name] for name in program.results]


def specialised(argument: Any) -> Any:
    """A program is made for fixed numbers, so a tracer has to guard a symbolic one."""
    if isinstance(argument, torch.SymFloat):
        return float(argument)
    return int(argument) if isinstance(argument, torch.SymInt) else argument
