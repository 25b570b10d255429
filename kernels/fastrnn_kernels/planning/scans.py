"""The bids for a scan's recurrence that are made before its program, because the engines take different forms of it."""

import torch

from ..compiler import ir
from ..compiler.backend import Signature, compile_cell, schedule
from ..compiler.frontend.axes import StepWithAxes
from ..compiler.frontend.cutting import KernelLoop
from ..compiler.frontend.general import GeneralStep
from ..engines.rows import estimate
from ..gpu import Gpu
from ..spec import Problem
from . import planner

MANY_NODES = 80  # an sLSTM has half as many
NODE_TIME = 0.007  # microseconds in both passes, which the estimates for a cell with products leave out
BENEFIT_OF_DOUBT = 0.8  # The estimates for a cell are fitted to far more measurements.


def conditions(device: torch.device) -> tuple[Gpu | None, str]:
    """What the rows engine plans for, and may change from call to call: the GPU's free part, and fp32's precision."""
    return planner.gpu_for(device), planner.precision(torch.float32, device.type == "cuda", of_matmul=True)


class Bids:
    """Each is the microseconds of a step in both passes, if everything is trained."""

    def of_rows(self, step: GeneralStep, lowered: StepWithAxes) -> float:
        return estimate(step, lowered, *conditions(step.device))

    def of_cell(self, own: KernelLoop) -> float:
        """It is 0 unless the rows engine may be faster: where exchanges follow one another, or a table is unrolled."""
        step, state, dtype = own.packed.step, own.loop.states[0], own.dtype
        results = [*step.new_states, *step.outputs]
        nodes, stages = len(ir.topological_order(results)), len(schedule.stages(results))
        if (stages < 2 and nodes < MANY_NODES) or (gpu := planner.gpu_for(state.device)) is None:
            return 0
        groups = step.inputs, step.params, step.new_states, step.new_states, step.outputs
        dtypes = [tuple(torch.bool if x.is_bool else dtype for x in group) for group in groups]
        needs = [tuple(not x.is_bool for x in group) for group in (step.inputs, step.params)]
        cell = compile_cell(step, Signature(dtype, *dtypes, *needs))  # type: ignore[arg-type]
        problem = Problem(cell, planner.precision(dtype, on_gpu=True, of_matmul=True))
        fastest = min(plan.microseconds for plan in planner.contenders(problem, state.shape[0], gpu))
        return BENEFIT_OF_DOUBT * (fastest + nodes * NODE_TIME * bool(cell.products))
