"""The interface of an engine: device functions that the loops call, and host methods that plan and launch them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._compat import jit
from ..arguments import LayerConfig, Masks, Weights
from ..device import loops, sync, tile
from ..device.loops import Gradients, States
from ..device.spec import CellSpec, Config, Recurrence, Shape, Spec
from ..device.step import Params, Saved
from ..device.sync import Workspace
from ..planning.gpu import Gpu
from ..runtime import launch
from ..runtime.launch import KernelArgs
from ..sizes import MMA_ALIGN, cdiv, next_power_of_2, round_up

MAX_GRID_ROWS = 65535


class Launch(NamedTuple):
    """The plan of one pass."""

    spec: Spec
    grid_rows: int  # how many groups of batch rows run at once in each direction
    bidirectional: bool = False  # both directions share the launch


class Plan(NamedTuple):
    forward: Launch
    backward: Launch
    recurrence: Recurrence
    microseconds: float  # the estimated time of both passes, for one step of one direction
    reason: str
    loses_to_cudnn: bool = False

    @property
    def engine(self) -> "Engine":
        engine: Engine = self.forward.spec.engine
        return engine

    @property
    def backend(self) -> str:
        return f"triton-{self.engine.name}"


class DirectionArgs(NamedTuple):
    """The tensors of one direction in one pass. A launch takes one of these, or both if it is bidirectional."""

    reverse: int
    y: Tensor | None  # this direction's columns of the layer's output, or backward, of that output's gradient
    states: States
    weights: Weights
    masks: Masks
    saved: Saved


class Engine:
    """One way to compute the recurrent matmul. The loops in device/loops.py call these jit functions:

    Forward:
        weights = load_weights(weight_hh, workspace, S)                       once for each launch
        publish(pointers, h, mask, workspace, has_next, S)                    stores the tile of h for the next step
        rh = matmul(weights, h, published, workspace, sync_step, tile, S)     `published` points to the group's h
    Backward:
        weights = load_weights_bwd(weight_hh, workspace, S)                   once for each launch
        pending = start_matmul_bwd(weights, d_rh, workspace, sync_step, tile, S)
        dh = finish_matmul_bwd(pending, workspace, sync_step, tile, S)        the loop does other work in between
    Both:
        arange(N, DIM, S)                                                     an index along one dimension of a tile
        all_gather_stats(a, b, workspace, sync_step, NORM, S)                 two numbers per row from every program

    `sync_step` counts the steps that the program has made in this launch.
    """

    name: str
    one_launch = True  # a pass is a fixed number of launches, whatever T is
    compiler: Callable[..., Any] = staticmethod(jit)

    load_weights: Any
    publish: Any = sync.publish
    matmul: Any
    load_weights_bwd: Any
    start_matmul_bwd: Any
    finish_matmul_bwd: Any
    arange: Any = tile.arange
    all_gather_stats: Any = sync.all_gather_stats

    def missing(self, gpu: Gpu | None) -> str:
        """What this installation lacks, if the engine would otherwise suit the GPU."""
        return ""

    def plan(self, recurrence: Recurrence, B: int, gpu: Gpu | None) -> Plan | None:
        """The engine's fastest plan, or None if it cannot run the layer. No `gpu` means Triton's interpreter."""
        raise NotImplementedError

    def configure(self, shape: Shape, cell: CellSpec, **choices: int) -> Config:
        """Derives the engine's config from the shape and from the choices that it passed to `spec`."""
        raise NotImplementedError

    def workspace(self, planned: Launch, like: Tensor, backward: bool) -> Workspace:
        return Workspace()

    @functools.cache  # noqa: B019 (engines live as long as the process)
    def spec(self, recurrence: Recurrence, BB: int, BH: int, warps: int, **choices: int) -> Spec:
        """Each spec is made once, because compiled kernels are looked up by its identity."""
        shape, cell = Shape.of(recurrence, BB, BH, warps), CellSpec.of(recurrence)
        return Spec(cell, shape, self, self.configure(shape, cell, **choices))

    def run_forward(
        self, planned: Launch, config: LayerConfig, T: int, B: int, directions: Sequence[DirectionArgs], save: bool
    ) -> None:
        """Fills y, the last states and, if `save` is set, the tensors that are saved for the backward pass."""
        args = [kernel_args(each, self.workspace(planned, each.saved.h, False)) for each in directions]
        numbers = config.eps, config.zoneout, T, B, 0, T, directions[0].reverse
        self.launch_loop(loops.forward_loop, planned, args, numbers, save)

    def run_backward(
        self,
        planned: Launch,
        config: LayerConfig,
        T: int,
        B: int,
        directions: Sequence[DirectionArgs],
        gradients: Sequence[Gradients],
    ) -> None:
        """Fills `gradients`, and the gradients of the initial states."""
        pairs = zip(directions, gradients, strict=True)
        args = [kernel_args(each, own, self.workspace(planned, own.wx, True)) for each, own in pairs]
        self.launch_loop(loops.backward_loop, planned, args, (config.zoneout, T, B, 0, T, directions[0].reverse))

    def launch_loop(
        self,
        loop: Callable[..., None],
        planned: Launch,
        args: list[KernelArgs],
        numbers: tuple[float, ...],
        *constants: bool,
    ) -> None:
        S, kernel = planned.spec, loops.kernel(loop, self.compiler)
        grid = S.shape.tiles, planned.grid_rows, len(args)
        launch.launch(kernel, grid, tuple(args), numbers, (planned.bidirectional, *constants), S)

    def row_spec(self, recurrence: Recurrence, max_units: int) -> Spec:
        """A spec with one batch row for each program. A program takes the whole row if it has to normalise it."""
        whole = max(32, next_power_of_2(round_up(recurrence.H, MMA_ALIGN)))
        BH = whole if recurrence.norm_rh else min(whole, max_units)
        return self.spec(recurrence, 1, BH, min(max(BH // 128, 4), 16, BH // 32))

    def independent_plan(self, S: Spec, recurrence: Recurrence, B: int, microseconds: float, reason: str) -> Plan:
        """A plan in which no program waits for another, so that the grid can have any size."""
        planned = Launch(S, min(cdiv(B, S.shape.BB), MAX_GRID_ROWS), recurrence.directions == 2 and self.one_launch)
        return Plan(planned, planned, recurrence, microseconds, reason)


def kernel_args(direction: DirectionArgs, *more: tuple[Any, ...]) -> KernelArgs:
    _, y, states, weights, masks, saved = direction
    return (y, weights.weight_hh), Params.of(weights), masks, states, saved, *more
