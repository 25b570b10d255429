"""Plans and launches the parallel passes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...compiler.backend import Cell, Product
from ...gpu import Gpu
from ...runtime import launch
from ...runtime.prepared import PassBuilder, Ref
from ...sizes import cdiv
from ...spec import Config, Problem, Shape, Spec
from ..diagonal import DIAGONAL, arithmetic_time
from ..engine import CALL_TIME, DirectionArgs, Engine, Feeds, Gradients, Launch, Plan
from . import lookback
from .kernel import parallel_pass

MAX_STATES = 4
WARPS = 4
# Lanes, columns, and steps of a lane, from the fastest tiling to the one that needs the fewest registers.
TILINGS = (16, 32, 8), (16, 16, 8), (8, 16, 8), (8, 16, 4), (8, 16, 2)
# The registers that a thread's values may take, with two programs on a multiprocessor and with three. Addresses and
# temporaries take the rest. A kernel that spills is up to twice as slow.
REGISTERS_FOR_TWO, REGISTERS_FOR_THREE = 160, 120
PASS_TIME = 5 * CALL_TIME  # more than the diagonal engine's: the board, the shares, and one block from start to end
FAST_FP64 = 80, 90, 100


@dataclass(frozen=True, kw_only=True)
class ParallelConfig(Config):
    lane_steps: int
    chunk_steps: int


class Parallel(Engine):
    name = "parallel"
    infers_layouts = False

    def plan(self, problem: Problem, B: int, gpu: Gpu | None) -> Plan | None:
        cell, serial = problem.cell, DIAGONAL.plan(problem, B, gpu)
        if serial is None or not _can_run(cell, B):
            return None
        backward, step = self._launch(problem, gpu, backward=True), _step_time(problem, B, gpu) if gpu else 0.0
        if cell.linear_step:
            forward, fixed = self._launch(problem, gpu, backward=False), serial.fixed_microseconds + 2 * PASS_TIME
            return Plan(forward, backward, problem, step, "the step is affine in its states", fixed)
        step, fixed = (step + serial.microseconds) / 2, serial.fixed_microseconds + PASS_TIME
        reason = "the step has no matrix product, so its backward pass is parallel over time"
        return Plan(serial.forward, backward, problem, step, reason, fixed, untrained=serial)

    def _launch(self, problem: Problem, gpu: Gpu | None, backward: bool) -> Launch:
        if gpu is None:  # small, so that a short sequence has several windows
            return Launch(self.spec(problem, 4, 16, 1, lane_steps=2), 1)
        needs = {tiling: _registers(problem.cell, backward, *tiling) for tiling in TILINGS}
        lanes, columns, lane_steps = tiling = next((x for x in TILINGS if needs[x] <= REGISTERS_FOR_TWO), TILINGS[-1])
        resident, limit = (3, 168) if needs[tiling] <= REGISTERS_FOR_THREE else (2, 255)
        S = self.spec(problem, lanes, columns, WARPS, lane_steps=lane_steps, max_registers=limit)
        return Launch(S, resident * gpu.multiprocessors)

    def configure(self, shape: Shape, products: Sequence[Product], **choices: int) -> tuple[Config, list[None]]:
        steps, limit = choices["lane_steps"], choices.get("max_registers", 0)
        return ParallelConfig(lane_steps=steps, chunk_steps=shape.BB * steps, max_registers=limit), []

    def build_forward(
        self,
        builder: PassBuilder,
        planned: Launch,
        B: int,
        directions: Sequence[DirectionArgs],
        save: bool,
        feeds: Feeds = (),
    ) -> None:
        (args,) = directions
        _add_launch(builder, planned, B, args, Gradients((), None), backward=False, save=save)

    def build_backward(
        self,
        builder: PassBuilder,
        planned: Launch,
        B: int,
        directions: Sequence[DirectionArgs],
        gradients: Sequence[Gradients],
        feeds: Feeds = (),
    ) -> None:
        (args,), ((sequences, sums),), S = directions, gradients, planned.spec
        shares = sums and builder.empty((_chunks(builder, S), B, S.cell.sums_width), torch.float32)
        _add_launch(builder, planned, B, args, Gradients(sequences, shares), backward=True, save=False)
        if sums:
            builder.call(_add_up, shares, sums)


def _can_run(cell: Cell, B: int) -> bool:
    """Offsets within a chunk are int32."""
    widths = [slot.width for slot in cell.states.items]
    row_width = max([cell.width * cell.signature.directions, *(buffer.row_width for buffer in cell.buffers)])
    fits = B * row_width * max(lanes * (steps + 1) for lanes, _, steps in TILINGS) < 2**31
    return fits and cell.linear_gradient is not None and len(widths) <= MAX_STATES and set(widths) == {cell.width}


def _registers(cell: Cell, backward: bool, lanes: int, columns: int, lane_steps: int) -> int:
    """For each of its columns, a thread holds a lane's steps, the parameters, and two maps."""
    K, values = len(cell.states.items), len(cell.inputs.items)
    if backward:
        values = max(len(cell.saved.items), cell.residuals) + len(cell.outputs.items)
    return lanes * columns // (32 * WARPS) * (lane_steps * values + len(cell.params.items) + 4 * K * (K + 1))


def _step_time(problem: Problem, B: int, gpu: Gpu) -> float:
    """Few warps take each step twice, and compose maps of K states. The factors are fitted on an H200."""
    cell, K = problem.cell, len(problem.cell.states.items)
    operators = 8 * (cell.operators + 3 * K * K * (K + 1)) * (1 if gpu.capability in FAST_FP64 else 3)
    return max(0.9 * problem.streaming_time(B, gpu.multiprocessors), arithmetic_time(operators, B * cell.width, gpu))


def _add_launch(
    builder: PassBuilder, planned: Launch, B: int, own: DirectionArgs, gradients: Gradients, backward: bool, save: bool
) -> None:
    S, K = planned.spec, len(planned.spec.cell.states.items)
    chunk_words = cdiv(B * S.cell.width, S.shape.BH) * S.shape.BH * K * (K + 2)
    words = builder.call(lambda chunks: lookback.HEADER + chunks * chunk_words, _chunks(builder, S))
    board = builder.call(Tensor.fill_, builder.empty((words,), torch.int64), lookback.EMPTY)
    tensors = own.sequences, own.outputs, own.params, own.masks, own.states_in, own.states_out
    args = *tensors, gradients.sequences, (gradients.sums,), (board,)
    numbers = builder.T, B, 1 if own.reverse == backward else -1
    # To device/tile.py, the grid's first axis counts the programs that share a column.
    launch.launch(builder, parallel_pass, (1, planned.grid_rows, 1), [args], numbers, (backward, save), S)


def _chunks(builder: PassBuilder, S: Spec) -> Ref:
    return builder.call_once(cdiv, builder.T, S.config.chunk_steps)


def _add_up(shares: Tensor, sums: Tensor) -> None:
    torch.sum(shares, 0, out=sums)


PARALLEL = Parallel()
