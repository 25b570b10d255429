"""The interface of an engine: device functions that the loops call, and host methods that plan and launch them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.triton import jit
from ..arguments import RowMasks
from ..compiler.backend import Product
from ..device import loops, sync, tile
from ..device.sync import Workspace
from ..gpu import Gpu
from ..runtime import launch
from ..runtime.launch import KernelArgs
from ..runtime.prepared import PassBuilder, Ref, Refs
from ..sizes import cdiv, next_power_of_2
from ..spec import Config, Problem, ProductSpec, Shape, Spec

MAX_GRID_ROWS = 65535
CALL_TIME = 5.0  # the microseconds that Python takes to start a kernel, a copy or a GEMM

# For each projection that a kernel computes itself: the sequence, the weights that multiply it, and its width.
Feeds = Sequence[tuple[Ref, Ref, int]]


class Launch(NamedTuple):
    """The plan of one pass."""

    spec: Spec
    grid_rows: int  # how many groups of batch rows run at once in each direction
    bidirectional: bool = False  # both directions share the launch


class Plan(NamedTuple):
    forward: Launch
    backward: Launch
    problem: Problem
    microseconds: float  # the estimated time of both passes, for one step of one direction
    reason: str
    fixed_microseconds: float = 0.0  # and the time that does not grow with T, such as that of loading the weights
    forward_microseconds: float = 0.0  # its share of the step, if either pass could be left to another engine
    loses_to_cudnn: bool = False
    gpu: Gpu | None = None  # what it was planned for
    untrained: "Plan | None" = None  # takes its place in a call that has no backward pass

    def time(self, T: int) -> float:
        """The estimated microseconds of both passes over T steps of one direction."""
        return self.fixed_microseconds + T * self.microseconds

    @property
    def engine(self) -> "Engine":
        """It may leave the forward pass to another."""
        engine: Engine = self.backward.spec.engine
        return engine

    @property
    def backend(self) -> str:
        return f"triton-{self.engine.name}"


class DirectionArgs(NamedTuple):
    """The tensors of one direction in one pass. A launch takes one of these, or both if it is bidirectional.

    A tensor that is None is read as zeros, or is not written. In the backward pass, the outputs and
    the states stand for their gradients.
    """

    reverse: int
    sequences: Sequence[Any]  # see compiler/backend/layout.py
    outputs: Refs  # this direction's columns
    params: Refs
    matrices: Sequence[Ref]
    masks: RowMasks
    states_in: Refs  # [B, width] each: what enters the launch's first step
    states_out: Refs


class Gradients(NamedTuple):
    """What the backward loop fills for one direction."""

    sequences: Sequence[Any]  # each may be the same memory as the saved sequence with its index
    sums: Ref | None  # [B, sums_width] fp32: the parameters' gradients, summed over time


class Engine:
    """One way to compute a step's products. The code in device/ calls these jit functions, where P is the product:

    Forward:
        weights = load_weights(matrix, workspace, P)                          once for each launch
        publish(pointers, operand, mask, workspace, sync_step, is_awaited, P)   stores this tile of the operand
        operand = share(weights, operand, workspace, sync_step, is_awaited, P)   or this, without `reads_operands`
        gates = matmul(weights, operand, published, workspace, sync_step, tile, P)   `published` points to all of it
    Forward, if S has a projection, which is then P:
        projector = load_input_weights(workspace, P)                          once for each launch
        inputs = first_projection(projector, workspace, t, t_next, tile, P)   once for each group
        pending = start_projection(projector, workspace, t_ahead, tile, P)    t_next, or the one after if it works ahead
        next_inputs = finish_projection(projector, pending, workspace, t_next, tile, P)   while h is on its way
        threads(S)                                                            each thread's index
    Backward:
        weights = load_weights_bwd(matrix, workspace, P)                      once for each launch
        pending = start_matmul_bwd(weights, d_gates, workspace, sync_step, tile, P)
        d_operand = finish_matmul_bwd(pending, workspace, sync_step, tile, P)   other work is done in between
    Both:
        arange(N, DIM, S)                                                     an index along one dimension of a tile
        prefetch_slots(tensors, t, tile, SLOTS, S)                            asks the L2 cache for a step's values
        feed(step, T, target, tile, workspace, S), report(steps_done, T, workspace, S)   only in a wavefront
        all_gather_stats(a, b, workspace, sync_step, GATHER, S)               two numbers per row from every program
        add_folded(total, term, S), unfold(total, S)                          only with `folds_sums` (device/sums.py)

    `sync_step` counts the steps that the program has made in this launch.
    """

    name: str
    one_launch = True  # a pass is a fixed number of launches, whatever T is
    compiler: Callable[..., Any] = staticmethod(jit)
    infers_layouts = True  # the compiler chooses which thread holds which element

    load_weights: Any
    publish: Any = sync.publish
    matmul: Any
    load_weights_bwd: Any
    start_matmul_bwd: Any
    finish_matmul_bwd: Any
    arange: Any = tile.arange
    prefetch_slots: Any = tile.prefetch_slots
    all_gather_stats: Any = sync.all_gather_stats

    def plan(self, problem: Problem, B: int, gpu: Gpu | None) -> Plan | None:
        """The engine's fastest plan, or None if it cannot run the cell. No `gpu` means Triton's interpreter."""
        raise NotImplementedError

    def configure(self, shape: Shape, products: Sequence[Product], **choices: int) -> tuple[Config, Sequence[Any]]:
        """The engine's config, and its `Slices` for each product, given the choices that it passed to `spec`."""
        raise NotImplementedError

    def with_projection(self, S: Spec, problem: Problem, product: Product, gpu: Gpu) -> Spec | None:
        """The forward spec S with `product`, which is x W, inside its loop. None if that is not possible or no gain."""
        return None

    def workspace(self, planned: Launch, like: Tensor, backward: bool) -> Workspace:
        """`like` stands for the weights. It has only `dtype`, `new_empty` and `new_zeros`, which return a `Ref`."""
        return Workspace()

    @functools.cache  # noqa: B019 (engines live as long as the process)
    def spec(self, problem: Problem, BB: int, BH: int, warps: int, head_span: int = 0, **choices: int) -> Spec:
        """Each spec is made once, because compiled kernels are looked up by its identity."""
        shape = Shape.of(problem, BB, BH, warps, head_span, choices.get("team", 1))
        products = problem.cell.products
        config, slices = self.configure(shape, products, **choices)
        specs = tuple(ProductSpec(*each, shape, self, config) for each in zip(products, slices, strict=True))
        return Spec(problem.cell, specs, shape, self, config)

    def build_forward(
        self,
        builder: PassBuilder,
        planned: Launch,
        B: int,
        directions: Sequence[DirectionArgs],
        save: bool,
        feeds: Feeds = (),
    ) -> None:
        """Adds the calls that fill the outputs, the last states and, with `save`, what the backward pass reads."""
        workspaces = self._workspaces(builder, planned, False, feeds)
        args = [(*each[1:], workspace) for each, workspace in zip(directions, workspaces, strict=True)]
        numbers = builder.T, B, 0, builder.T, directions[0].reverse
        self.launch_loop(builder, loops.forward_loop, planned, args, numbers, False, save)

    def build_backward(
        self,
        builder: PassBuilder,
        planned: Launch,
        B: int,
        directions: Sequence[DirectionArgs],
        gradients: Sequence[Gradients],
        feeds: Feeds = (),
    ) -> None:
        """Adds the calls that fill `gradients`, and the gradients of the first states."""
        workspaces = self._workspaces(builder, planned, True, feeds)
        args = [
            (*each[1:], own.sequences, (own.sums,), workspace)
            for each, own, workspace in zip(directions, gradients, workspaces, strict=True)
        ]
        numbers = builder.T, B, 0, builder.T, directions[0].reverse
        self.launch_loop(builder, loops.backward_loop, planned, args, numbers, False)

    def launch_loop(
        self,
        builder: PassBuilder,
        loop: Callable[..., None],
        planned: Launch,
        args: Sequence[KernelArgs],
        numbers: tuple[Ref | int, ...],
        *constants: bool,
    ) -> None:
        S, kernel = planned.spec, loops.kernel(loop, self.compiler)
        grid = S.shape.programs // S.config.cluster, planned.grid_rows, len(args)
        launch.launch(builder, kernel, grid, args, numbers, (planned.bidirectional, *constants), S)

    def row_spec(self, problem: Problem, max_units: int) -> Spec:
        """A spec with one batch row for each program. A program takes the whole row if it has to reduce it."""
        cell, span = problem.cell, max(32, next_power_of_2(problem.head_width))
        BH = next_power_of_2(cell.heads) * span if cell.gathers else min(span, max_units)
        head_span = span if cell.gathers and cell.heads > 1 else 0
        return self.spec(problem, 1, BH, min(max(BH // 128, 4), 16, BH // 32), head_span)

    def independent_plan(self, S: Spec, problem: Problem, B: int, step: float, fixed: float, reason: str) -> Plan:
        """A plan in which no program waits for another, so that the grid can have any size."""
        planned = Launch(S, min(cdiv(B, S.shape.BB), MAX_GRID_ROWS), problem.directions == 2 and self.one_launch)
        return Plan(planned, planned, problem, step, reason, fixed)

    def _workspaces(self, builder: PassBuilder, planned: Launch, backward: bool, feeds: Feeds) -> list[Workspace]:
        """One for each direction, or for each layer of a wavefront."""
        cell, count = planned.spec.cell, planned.spec.config.layers + planned.bidirectional
        like: Any = _LikeWeights(builder, cell.signature.dtype)
        own = [self.workspace(planned, like, backward) if cell.products else Workspace() for _ in range(count)]
        if not feeds:
            return own
        if planned.spec.projection:
            return [each._replace(feed_rows=x, feed_weights=w) for each, (x, w, _) in zip(own, feeds, strict=True)]
        reports = builder.zeros((count, planned.grid_rows, planned.spec.shape.programs), torch.int32)
        # The first layer never reads its feed, but all layers must have the same tensors.
        pairs = zip(own, [feeds[0], *feeds], strict=True)
        return [each._replace(reports=reports, feed_rows=rows, feed_weights=w) for each, (rows, w, _) in pairs]


class _LikeWeights(NamedTuple):
    """Has `Engine.workspace` add its allocations to a pass."""

    builder: PassBuilder
    dtype: torch.dtype

    def new_empty(self, *shape: int, dtype: torch.dtype | None = None) -> Ref:
        return self.builder.empty(shape, dtype or self.dtype)

    def new_zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Ref:
        return self.builder.zeros(shape, dtype or self.dtype)
