"""The stepwise engine: at each step, cuBLAS computes the matmul and one launch does the rest. It runs any size.

The host runs the loop over time. `workspace.partials` [B, G*H] carries rh to the kernel, and its gradient back.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._compat import jit, tl
from ..arguments import LayerConfig
from ..device.loops import Gradients, States, backward_loop, forward_loop
from ..device.spec import CellSpec, Config, Recurrence, Shape, Spec
from ..device.sync import Workspace, publish_unsynchronized
from ..device.tile import load_blocks, store_blocks
from ..planning.gpu import Gpu
from ..runtime import gemm
from ..sizes import GEMM_ALIGN, MB
from .engine import DirectionArgs, Engine, Launch, Plan, kernel_args


@jit
def load_weights(weight_hh, workspace, S: tl.constexpr):
    return weight_hh


@jit
def matmul(_, h, published, workspace, sync_step, tile, S: tl.constexpr):
    return load_blocks(workspace.partials, 0, tile, S.shape.G, S.shape.G * S.shape.H, S)


@jit
def start_matmul_bwd(_, d_rh, workspace, sync_step, tile, S: tl.constexpr):
    store_blocks(workspace.partials, 0, d_rh, tile, S.shape.G * S.shape.H, S)


@jit
def finish_matmul_bwd(_, workspace, sync_step, tile, S: tl.constexpr):
    """After the launch, cuBLAS adds the product to the dh that the launch leaves."""
    return 0.0


class Stepwise(Engine):
    name = "stepwise"
    one_launch = False

    load_weights = load_weights_bwd = load_weights
    publish = publish_unsynchronized
    matmul = matmul
    start_matmul_bwd = start_matmul_bwd
    finish_matmul_bwd = finish_matmul_bwd

    def plan(self, recurrence: Recurrence, B: int, gpu: Gpu | None) -> Plan:
        size = f"{recurrence.weight_bytes / MB:.3g} MiB of recurrent weights at batch {B}"
        reason = f"{size} are too much for one launch, so each step is launched by itself"
        time = math.inf if gpu is None else self.microseconds(recurrence, B, gpu)
        plan = self.independent_plan(self.row_spec(recurrence, 512), recurrence, B, time, reason)
        return plan._replace(loses_to_cudnn=True)

    def microseconds(self, recurrence: Recurrence, B: int, gpu: Gpu) -> float:
        """The time of both passes for one step of one direction, here or in cuDNN, which also calls cuBLAS each step.

        At B x H of 64 x 512, 64 x 1024, 256 x 1024 and 128 x 2048, cuDNN took 15, 18, 26 and 39 in bf16, and 29, 43, 62
        and 106 in tf32. Unaligned sizes are as slow as tf32. cuDNN partly overlaps the launches of two directions.
        """
        work = B * recurrence.cell.gates * recurrence.H**2 / gpu.multiprocessors / 1e6
        is_fast = recurrence.element_size == 2 and not recurrence.H % GEMM_ALIGN
        launches, time_per_work = (15, 1.4) if is_fast else (28, 4.6)
        # Many rows of few units are memory-bound: the gates cross DRAM about ten times, at an H100's 3 TB/s.
        traffic = 10 * B * recurrence.gates_width * recurrence.element_size / 3e6
        return launches * (1 if recurrence.directions == 1 else 0.75) + max(time_per_work * work, traffic)

    def configure(self, shape: Shape, cell: CellSpec, **choices: int) -> Config:
        return Config(steps_per_launch=1, prefetch_steps=0)

    def run_forward(
        self, planned: Launch, config: LayerConfig, T: int, B: int, directions: Sequence[DirectionArgs], save: bool
    ) -> None:
        (direction,), shape = directions, planned.spec.shape
        published, carried = direction.saved.h, _carried_states(direction, B, planned.spec)
        rh = published.new_empty(B, shape.G * shape.H, dtype=torch.float32)
        args = [kernel_args(direction._replace(states=carried), Workspace(partials=rh))]

        def run_steps(first: int, last: int) -> None:
            numbers = config.eps, config.zoneout, T, B, first, last, direction.reverse
            self.launch_loop(forward_loop, planned, args, numbers, save)

        run_steps(0, 0)  # only publishes the initial h
        for step in range(T):
            slot = step % 2 if not save else T - 1 - step if direction.reverse else step
            gemm.linear(published[slot], direction.weights.weight_hh, rh, shape.precision == "tf32")
            run_steps(step, step + 1)
        _copy_states(carried, direction.states)

    def run_backward(
        self,
        planned: Launch,
        config: LayerConfig,
        T: int,
        B: int,
        directions: Sequence[DirectionArgs],
        gradients: Sequence[Gradients],
    ) -> None:
        (direction,), shape = directions, planned.spec.shape
        carried, d_rh = _carried_states(direction, B, planned.spec), direction.saved.wx.new_empty(B, shape.G * shape.H)
        args = [kernel_args(direction._replace(states=carried), gradients[0], Workspace(partials=d_rh))]
        for step in range(T):
            self.launch_loop(backward_loop, planned, args, (config.zoneout, T, B, step, step + 1, direction.reverse))
            gemm.input_gradient(d_rh, direction.weights.weight_hh, carried.h_out, shape.precision == "tf32", add=True)
        _copy_states(carried, direction.states)


def _carried_states(direction: DirectionArgs, B: int, S: Spec) -> States:
    """fp32 copies of the entering states, which each launch updates in place."""

    def copied(state: Tensor | None) -> Tensor:
        carried = direction.saved.h.new_empty(B, S.shape.H, dtype=torch.float32)
        return carried.zero_() if state is None else carried.copy_(state[0])

    h, c = copied(direction.states.h_in), copied(direction.states.c_in) if S.cell.has_c else None
    return States(h, c, h, c)


def _copy_states(carried: States, states: States) -> None:
    for source, target in (carried.h_out, states.h_out), (carried.c_out, states.c_out):
        if target is not None:
            target.copy_(source)


STEPWISE = Stepwise()
