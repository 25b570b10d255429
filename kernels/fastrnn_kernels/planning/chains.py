"""Plans a program. Each cell gets the planner's choice, unless a way that also takes its projections is faster."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..compiler.program import Chain, Program
from ..engines.engine import Plan
from ..engines.gluon.wavefront import LAYER_OVERHEAD, plan_wavefront
from ..engines.single_step import plan_step
from ..gpu import Gpu
from ..runtime import small_gemm
from ..spec import Problem
from . import planner
from .projecting import with_projection


class Conditions(NamedTuple):
    """What a plan depends on, besides the program."""

    T: int
    B: int
    gpu: Gpu | None
    precisions: tuple[str, ...]  # for each of the program's dtypes
    is_trained: bool


@dataclass(frozen=True, eq=False)
class ChainPlan:
    """Equal plans are one object, by which a prepared pass is looked up."""

    plans: tuple[Plan, ...]  # for each of the chain's recurrences
    precisions: tuple[str, ...]  # and for each of the program's dtypes
    small_batch: int  # the greatest batch whose GEMMs count as small (see small_gemm.py), or 0 if T * B is too great


class Plans(dict[Chain, ChainPlan]):
    """The plans of a program's chains. They are new until the executor has run them."""

    def __init__(self, program: Program, now: Conditions) -> None:
        super().__init__({chain: plan_chain(chain, now) for chain in program.chains})
        self.conditions, self.are_new = now, True


_chain_plan = functools.lru_cache(maxsize=4096)(ChainPlan)


def conditions(owner: Program | Chain, T: int, B: int, like: Tensor, is_trained: bool) -> Conditions:
    """`like` is one of the call's tensors."""
    on_gpu, of_matmul = like.is_cuda, not owner.follows_cudnn
    precisions = tuple([planner.precision(dtype, on_gpu, of_matmul) for dtype in owner.dtypes])
    return Conditions(T, B, planner.gpu_for(like.device), precisions, is_trained)


def plan_chain(chain: Chain, now: Conditions) -> ChainPlan:
    B = chain.batch or now.B
    small_batch = B if now.T * B <= small_gemm.MAX_ROWS else 0
    return _chain_plan(_plan_recurrences(chain, now, B), now.precisions, small_batch)


def _plan_recurrences(chain: Chain, now: Conditions, B: int) -> tuple[Plan, ...]:
    T, precisions = now.T, dict(zip(chain.dtypes, now.precisions, strict=True))
    plans = [planner.plan_for(Problem(cell, precisions[cell.signature.dtype]), T, B, now.gpu) for cell in chain.cells]
    if not now.is_trained:
        plans = [plan.untrained or plan for plan in plans]
    if len(plans) == 1 and (widths := _input_widths(chain)):
        if shared := _for_all_layers(chain, plans[0], widths, T, B, now.is_trained):
            return (shared,) * len(widths)
        if _owns_projections(chain):
            return tuple([with_projection(plans[0], width) for width in widths])
    return tuple([plans[chain.cells.index(stage.cell)] for stage in chain.recurrences])


def _for_all_layers(chain: Chain, plan: Plan, widths: tuple[int, ...], T: int, B: int, is_trained: bool) -> Plan | None:
    """The plan of a single step or of a wavefront, where one of them suits."""
    if T == 1 and not is_trained:
        single = plan_step(plan.problem, B, max(widths)) if chain.recurrences[0].lengths is None else None
        if single and single.time(T) < plan.time(T) + LAYER_OVERHEAD:
            return single
        # One step through the loops took 1.1 times cuDNN's time, and up to 3.4 on the GPU. In training it wins.
        return plan._replace(loses_to_cudnn=True)
    wavefront = plan_wavefront(plan, B, len(widths)) if _is_stack(chain) else None
    return wavefront.plan if wavefront and wavefront.suits(T, is_trained) else None


@functools.lru_cache(maxsize=4096)
def _input_widths(chain: Chain) -> tuple[int, ...]:
    """The width of each recurrence's x, if its first input is a plain projection in the cell's dtype, or none."""
    firsts = [chain.projections.get(stage.inputs[0]) if stage.inputs else None for stage in chain.recurrences]
    plain = [each for each in firsts if each and each.gain is None and each.dtype == chain.cells[0].signature.dtype]
    return tuple(each.K for each in plain) if len(plain) == len(firsts) else ()


@functools.lru_cache(maxsize=4096)
def _owns_projections(chain: Chain) -> bool:
    """Whether each recurrence is the only reader of its projection, which has no bias, and takes an unpadded x."""
    read = [name for stage in chain.stages for name in stage.operands]
    own = [chain.projections[stage.inputs[0]] for stage in chain.recurrences]
    is_plain = all(
        read.count(each.result) == 1 and each.bias is None and not chain.specs[each.x].padding for each in own
    )
    # Two directions may share a launch, which has one width.
    pairs = zip(own[::2], own[1::2], strict=False) if chain.cells[0].signature.directions == 2 else ()
    return is_plain and all(ahead.K == back.K for ahead, back in pairs)


@functools.lru_cache(maxsize=4096)
def _is_stack(chain: Chain) -> bool:
    """Whether there are several plain layers, each of which projects the only output of the one before."""
    cell, (first, *upper) = chain.cells[0], chain.recurrences
    if not upper or not cell.products or cell.gathers or cell.heads > 1 or cell.signature.projected != (0,):
        return False
    product, projections = cell.products[0], [chain.projections[stage.inputs[0]] for stage in upper]
    pairs = zip([first, *upper], projections, strict=False)
    is_alike = cell.signature.outputs == (cell.signature.dtype,) and cell.input_gradients[0] == 0
    size = product.G * product.N, product.K
    return is_alike and all(below.outputs == (above.x,) and (above.N, above.K) == size for below, above in pairs)
