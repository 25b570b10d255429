"""The stepwise engine: at each step, cuBLAS computes the products and a launch does the rest. It runs any size.

The host runs the loop over time. `workspace.partials` carries each product's gates to the kernel, and their gradient
back. If a product needs a value from within the step, a dry run of the step comes first, and stores only that value.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from .._compat.triton import jit, tl
from ..compiler.backend import Product
from ..device.loops import backward_loop, forward_loop
from ..device.sync import Workspace
from ..device.tile import first_row_at, load, store
from ..gpu import Gpu
from ..runtime import gemm
from ..runtime.prepared import PassBuilder, Ref, Refs
from ..sizes import GEMM_ALIGN, MB, round_up
from ..spec import Config, Problem, Shape, Spec
from .engine import CALL_TIME, DirectionArgs, Engine, Feeds, Gradients, Launch, Plan


@jit
def load_weights(matrix, workspace, P: tl.constexpr):
    return matrix


@jit
def publish(pointers, operand, mask, workspace, sync_step, is_awaited, P: tl.constexpr):
    tl.store(pointers, operand, mask)


@jit
def matmul(_, operand, published, workspace, sync_step, tile, P: tl.constexpr):
    WIDTH: tl.constexpr = P.shape.heads * P.product.N
    gates = ()
    for gate in tl.static_range(P.product.G):
        gates += (load(_own_part(workspace.partials, tile, P) + gate * WIDTH, 0, tile, P.product.G * WIDTH, WIDTH, P),)
    return gates


@jit
def start_matmul_bwd(_, d_gates, workspace, sync_step, tile, P: tl.constexpr):
    WIDTH: tl.constexpr = P.shape.heads * P.product.N
    for gate in tl.static_range(P.product.G):
        first = _own_part(workspace.partials, tile, P) + gate * WIDTH
        store(first, 0, d_gates[gate], tile, P.product.G * WIDTH, WIDTH, P)
    return 0.0


@jit
def finish_matmul_bwd(_, workspace, sync_step, tile, P: tl.constexpr):
    """If the operand is a state, cuBLAS adds its gradient to the state's after the launch, which saves a dry run."""
    if P.product.state >= 0:
        return tile.zero
    else:
        HEAD: tl.constexpr = P.product.K if P.shape.heads == 1 else P.product.K_aligned
        first = first_row_at(_own_part(workspace.d_operands, tile, P), 0, tile, P.shape.heads * HEAD)
        offsets = (tile.rows * P.shape.heads + tile.head) * HEAD + tile.units
        return tl.load(first + offsets, tile.row_mask & (tile.units < P.product.K), 0.0)


@jit
def _own_part(buffer, tile, P: tl.constexpr):
    return buffer + tl.cast(tile.B, tl.int64) * (P.product.index * P.config.partials_size)


class Stepwise(Engine):
    name = "stepwise"
    one_launch = False

    load_weights = load_weights_bwd = load_weights
    publish = publish
    matmul = matmul
    start_matmul_bwd = start_matmul_bwd
    finish_matmul_bwd = finish_matmul_bwd

    def plan(self, problem: Problem, B: int, gpu: Gpu | None) -> Plan:
        size = f"{problem.weight_bytes / MB:.3g} MiB of recurrent weights at batch {B}"
        reason = f"{size} are too much for one launch, so each step is launched by itself"
        cell, on_gpu = problem.cell, math.inf
        if gpu:  # under graph replay, it has 0.85 of cuDNN's speed
            on_gpu = max(cudnn_time(problem, B, gpu) / 0.85, problem.streaming_time(B, gpu.multiprocessors))
        calls = len(cell.forward_stages) + max(1, len(cell.backward_stages)) + 2 * len(cell.products)
        fixed = CALL_TIME * (1 + 4 * len(cell.states.items))  # each pass copies the states in and out
        return self.independent_plan(self.row_spec(problem, 512), problem, B, on_gpu + calls * CALL_TIME, fixed, reason)

    def configure(self, shape: Shape, products: Sequence[Product], **choices: int) -> tuple[Config, list[None]]:
        """Here `partials_size` is the room for one batch row."""
        widths = [max(each.G * each.heads * each.N, each.row_width) for each in products]
        size = round_up(max(widths, default=0), GEMM_ALIGN)
        return Config(steps_per_launch=1, prefetch_steps=0, partials_size=size), [None] * len(products)

    def build_forward(
        self,
        builder: PassBuilder,
        planned: Launch,
        B: int,
        directions: Sequence[DirectionArgs],
        save: bool,
        feeds: Feeds = (),
    ) -> None:
        (direction,), S, T = directions, planned.spec, builder.T
        running, matrices = _running_states(builder, direction, B, S), _dense_matrices(builder, direction, S)
        sizes = [_dense_size(product) for product in S.cell.products]
        partials, gates = _buffer(builder, B, S, [N for N, _ in sizes], torch.float32)
        args = [(*direction._replace(states_in=running, states_out=running)[1:], Workspace(partials=partials))]

        def launch_steps(first: Ref | int, last: Ref | int, dry_run: bool = False) -> None:
            self.launch_loop(
                builder, forward_loop, planned, args, (T, B, first, last, direction.reverse), dry_run, save
            )

        launch_steps(0, 0)  # only publishes the first operands
        with builder.each_step() as step:
            after = builder.call(operator.add, step, 1)
            index = builder.call(_operand_index, step, T, direction.reverse, save)
            for number, stage in enumerate(S.cell.forward_stages):
                if number:
                    launch_steps(step, after, dry_run=True)
                for n in stage:
                    operand = builder.call(operator.getitem, direction.sequences[S.cell.products[n].sequence], index)
                    _linear(builder, sizes[n], S).forward(builder, operand, matrices[n], gates[n], B)
            launch_steps(step, after)
        _copy_states(builder, running, direction.states_out)

    def build_backward(
        self,
        builder: PassBuilder,
        planned: Launch,
        B: int,
        directions: Sequence[DirectionArgs],
        gradients: Sequence[Gradients],
        feeds: Feeds = (),
    ) -> None:
        (direction,), S = directions, planned.spec
        running, matrices = _running_states(builder, direction, B, S), _dense_matrices(builder, direction, S)
        products, stages = S.cell.products, S.cell.backward_stages
        added = [n for stage in stages for n in stage if products[n].state >= 0]
        awaited = list(filter(None, ([n for n in stage if products[n].state < 0] for stage in stages)))
        sizes = [_dense_size(product) for product in products]
        partials, d_gates = _buffer(builder, B, S, [N for N, _ in sizes], S.cell.signature.dtype)
        results, d_operands = _buffer(builder, B, S, [K for _, K in sizes] if awaited else [], torch.float32)
        own = direction._replace(states_in=running, states_out=running)
        workspace = Workspace(partials=partials, d_operands=results)
        args = [(*own[1:], gradients[0].sequences, (gradients[0].sums,), workspace)]

        def multiply(n: int, out: Ref, add: bool) -> None:
            _linear(builder, sizes[n], S).input_gradient(builder, d_gates[n], matrices[n], out, B, add)

        with builder.each_step() as step:
            numbers = builder.T, B, step, builder.call(operator.add, step, 1), direction.reverse
            for stage in awaited:
                self.launch_loop(builder, backward_loop, planned, args, numbers, True)
                for n in stage:
                    multiply(n, d_operands[n], add=False)
            self.launch_loop(builder, backward_loop, planned, args, numbers, False)
            for n in added:
                multiply(n, running[products[n].state], add=True)
        _copy_states(builder, running, direction.states_out)


def cudnn_time(problem: Problem, B: int, gpu: Gpu) -> float:
    """cuDNN's time for both passes of one step of one direction. It too calls cuBLAS at each step.

    These are its times for an LSTM. Unaligned sizes are as slow as tf32. cuDNN partly overlaps the launches of
    two directions.

    | B x H   | 64 x 512 | 64 x 1024 | 256 x 1024 | 128 x 2048 | 1024 x 1024 | 2048 x 640 |
    | 16 bits | 15       | 18        | 26         | 39         | 79          | 86         |
    | tf32    | 29       | 43        | 62         | 106        | 149         | 133        |
    """
    time = 0.0
    for product in problem.cell.products:
        gates = product.G * product.heads * product.N
        work = B * gates * product.heads * product.K / gpu.multiprocessors / 1e6
        is_fast = problem.element_size == 2 and not (product.K % GEMM_ALIGN or product.N % GEMM_ALIGN)
        launches, time_per_work = (12, 1.0) if is_fast else (26, 2.2)
        reading_weights = gates * product.heads * product.K * (1.1e-6 if is_fast else 3.8e-6)
        time += launches * (1 if problem.directions == 1 else 0.75) + max(time_per_work * work, reading_weights)
        time += B * gates / 1e5  # the pointwise part
    return time * (1.5 if problem.precision == "fp32" else 1)  # at 64 x 512, a training step is 1.46 times tf32's


def _operand_index(step: int, T: int, reverse: int, save: bool) -> int:
    """Where the step's operands lie in their sequences, as in `_operand_step` of device/loops.py."""
    return step % 2 if not save else T - 1 - step if reverse else step


def _running_states(builder: PassBuilder, direction: DirectionArgs, B: int, S: Spec) -> list[Ref]:
    """fp32 copies of the entering states, which each launch updates in place."""
    running = [builder.empty((B, slot.width), torch.float32) for slot in S.cell.states.items]
    for copy, state in zip(running, direction.states_in, strict=True):
        if state is None:
            builder.call(Tensor.zero_, copy)
        else:
            builder.call(Tensor.copy_, copy, builder.call(Tensor.view_as, state, copy))
    return running


def _copy_states(builder: PassBuilder, running: Sequence[Ref], targets: Refs) -> None:
    for source, target in zip(running, targets, strict=True):
        if target is not None:
            builder.call(Tensor.copy_, target, source)


def _dense_size(product: Product) -> tuple[int, int]:
    """cuBLAS gets block-diagonal weights with their zeros written out, and with columns as in the operand."""
    return product.G * product.heads * product.N, product.K if product.heads == 1 else product.row_width


def _dense_matrices(builder: PassBuilder, direction: DirectionArgs, S: Spec) -> list[Ref]:
    pairs = zip(S.cell.products, direction.matrices, strict=True)
    return [matrix if product.heads == 1 else builder.call(_with_zeros, matrix, product) for product, matrix in pairs]


def _with_zeros(blocks: Tensor, product: Product) -> Tensor:
    dense = blocks.new_zeros(_dense_size(product))
    diagonal = gemm.diagonal_blocks(dense, product.G, product.heads, product.K)
    diagonal.copy_(blocks.view_as(diagonal))
    return dense


def _linear(builder: PassBuilder, size: tuple[int, int], S: Spec) -> gemm.Linear:
    return gemm.Linear(builder, *size, size[0], S.cell.signature.dtype, S.shape.precision, out_dtype=torch.float32)


def _buffer(
    builder: PassBuilder, B: int, S: Spec, widths: Sequence[int], dtype: torch.dtype
) -> tuple[Ref | None, list[Ref]]:
    """One buffer for all products, or None if there are no widths, and each product's part as [B, width]."""
    size = B * S.config.partials_size
    whole = builder.empty((len(widths), size), dtype) if widths else None
    return whole, [builder.call(Tensor.as_strided, whole, (B, w), (w, 1), n * size) for n, w in enumerate(widths)]


STEPWISE = Stepwise()
