"""Decides whether a forward loop takes over its input's GEMM, so that the gates do not travel to memory and back.

That saves the same traffic whatever x's width is, and the work that it adds to a step grows with the width. So each
engine has a limit on it.
"""

import functools
from dataclasses import replace

from ..compiler.backend import Cell
from ..engines.engine import Plan
from ..gpu import Gpu
from ..spec import Problem, Spec


@functools.lru_cache(maxsize=4096)
def with_projection(plan: Plan, I: int) -> Plan:
    """The plan with the projection of I features inside its forward loop, or else as it is."""
    S = _spec(plan.forward.spec, plan.problem, I, plan.gpu) if plan.gpu and I and _suits(plan.problem.cell) else None
    if S is None:
        return plan
    return plan._replace(forward=plan.forward._replace(spec=S), reason=f"{plan.reason}. The loop projects x itself")


@functools.cache
def _spec(S: Spec, problem: Problem, I: int, gpu: Gpu) -> Spec | None:
    """Each spec is made once, because compiled kernels are looked up by its identity."""
    found: Spec | None = S.engine.with_projection(S, problem, replace(S.cell.products[0], K=I), gpu)
    return found


def _suits(cell: Cell) -> bool:
    """Whether the cell's inputs are like the gates of its only product.

    That product's operand must be a state, because it is published before the step's inputs are there.
    """
    if len(cell.products) != 1 or cell.gathers or cell.heads > 1:
        return False
    product, inputs = cell.products[0], [(slot.tensor, slot.column, slot.width) for slot in cell.inputs.items]
    return product.state >= 0 and inputs == [(0, gate * product.N, product.N) for gate in range(product.G)]
