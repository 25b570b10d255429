"""The stepwise engine: at each step, cuBLAS computes the products and a launch does the rest. It runs any size.

The host runs the loop over time. `workspace.partials` carries each product's gates to the kernel, and their gradient
back. If a product needs a value from within the step, a dry run of the step comes first, and stores only that value.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._compat import jit, tl
from ..compiler.backend import Product
from ..device.loops import backward_loop, forward_loop
from ..device.spec import Config, Recurrence, Shape, Spec
from ..device.sync import Workspace
from ..device.tile import first_row_at, load, store
from ..planning.gpu import Gpu
from ..runtime import gemm
from ..sizes import GEMM_ALIGN, MB, round_up
from .engine import DirectionArgs, Engine, Gradients, Launch, Plan, kernel_args


@jit
def load_weights(matrix, workspace, P: tl.constexpr):
    return matrix


@jit
def publish(pointers, operand, mask, workspace, is_awaited, P: tl.constexpr):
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
        time = 0.0
        for product in recurrence.cell.products:
            gates = product.G * product.heads * product.N
            work = B * gates * product.heads * product.K / gpu.multiprocessors / 1e6
            is_fast = recurrence.element_size == 2 and not (product.K % GEMM_ALIGN or product.N % GEMM_ALIGN)
            launches, time_per_work = (15, 1.4) if is_fast else (28, 4.6)
            # Many rows of few units are memory-bound: the gates cross DRAM about ten times, at an H100's 3 TB/s.
            traffic = 10 * B * round_up(gates, GEMM_ALIGN) * recurrence.element_size / 3e6
            time += launches * (1 if recurrence.directions == 1 else 0.75) + max(time_per_work * work, traffic)
        return time or math.inf  # a cell without products has its own engine

    def configure(self, shape: Shape, products: Sequence[Product], **choices: int) -> tuple[Config, list[None]]:
        """Here `partials_size` is the room for one batch row."""
        widths = [max(each.G * each.heads * each.N, each.row_width) for each in products]
        size = round_up(max(widths, default=0), GEMM_ALIGN)
        return Config(steps_per_launch=1, prefetch_steps=0, partials_size=size), [None] * len(products)

    def run_forward(self, planned: Launch, T: int, B: int, directions: Sequence[DirectionArgs], save: bool) -> None:
        (direction,), S = directions, planned.spec
        running, matrices = _running_states(direction, B, S), _dense_matrices(direction, S)
        partials, gates = _buffer(running[0], B, S, [len(matrix) for matrix in matrices])
        args = [kernel_args(direction._replace(states_in=running, states_out=running), Workspace(partials=partials))]

        def run_steps(first: int, last: int, dry_run: bool = False) -> None:
            self.launch_loop(forward_loop, planned, args, (T, B, first, last, direction.reverse), dry_run, save)

        run_steps(0, 0)  # only publishes the first operands
        for step in range(T):
            index = step % 2 if not save else T - 1 - step if direction.reverse else step
            for number, stage in enumerate(S.cell.forward_stages):
                if number:
                    run_steps(step, step + 1, dry_run=True)
                for n in stage:
                    operand = direction.sequences[S.cell.products[n].sequence][index]
                    gemm.linear(operand, matrices[n], gates[n], S.shape.precision == "tf32")
            run_steps(step, step + 1)
        _copy_states(running, direction.states_out)

    def run_backward(
        self, planned: Launch, T: int, B: int, directions: Sequence[DirectionArgs], gradients: Sequence[Gradients]
    ) -> None:
        (direction,), S, tf32 = directions, planned.spec, planned.spec.shape.precision == "tf32"
        running, matrices = _running_states(direction, B, S), _dense_matrices(direction, S)
        products, stages = S.cell.products, S.cell.backward_stages
        added = [products[n] for stage in stages for n in stage if products[n].state >= 0]
        awaited = list(filter(None, ([n for n in stage if products[n].state < 0] for stage in stages)))
        like = running[0].new_empty(0, dtype=S.cell.signature.dtype)
        partials, d_gates = _buffer(like, B, S, [len(matrix) for matrix in matrices])
        results, d_operands = _buffer(running[0], B * bool(awaited), S, [matrix.shape[1] for matrix in matrices])
        workspace = Workspace(partials=partials, d_operands=results)
        own = direction._replace(states_in=running, states_out=running)
        args = [kernel_args(own, gradients[0].sequences, (gradients[0].sums,), workspace)]
        for step in range(T):
            numbers = T, B, step, step + 1, direction.reverse
            for stage in awaited:
                self.launch_loop(backward_loop, planned, args, numbers, True)
                for n in stage:
                    gemm.input_gradient(d_gates[n], matrices[n], d_operands[n], tf32)
            self.launch_loop(backward_loop, planned, args, numbers, False)
            for product in added:
                gemm.input_gradient(d_gates[product.index], matrices[product.index], running[product.state], tf32, True)
        _copy_states(running, direction.states_out)


def _running_states(direction: DirectionArgs, B: int, S: Spec) -> list[Tensor]:
    """fp32 copies of the entering states, which each launch updates in place."""
    like = next(x for x in (*direction.matrices, *direction.states_in, *direction.sequences) if x is not None)
    running = [like.new_empty(B, slot.width, dtype=torch.float32) for slot in S.cell.states.items]
    for copy, state in zip(running, direction.states_in, strict=True):
        if state is None:
            copy.zero_()
        else:
            copy.copy_(state.view_as(copy))
    return running


def _copy_states(running: Sequence[Tensor], targets: Sequence[Tensor | None]) -> None:
    for source, target in zip(running, targets, strict=True):
        if target is not None:
            target.copy_(source)


def _dense_matrices(direction: DirectionArgs, S: Spec) -> list[Tensor]:
    """cuBLAS gets block-diagonal weights with their zeros written out, and with columns as in the operand."""
    matrices = list(direction.matrices)
    for product in S.cell.products:
        if product.heads > 1:
            blocks = matrices[product.index]
            dense = matrices[product.index] = blocks.new_zeros(len(blocks), product.row_width)
            diagonal = gemm.diagonal_blocks(dense, product.G, product.heads, product.K)
            diagonal.copy_(blocks.view_as(diagonal))
    return matrices


def _buffer(like: Tensor, B: int, S: Spec, widths: Sequence[int]) -> tuple[Tensor | None, list[Tensor]]:
    """One buffer for all products, or None if it would be empty, and each product's part as [B, width]."""
    whole = like.new_empty(len(widths), B * S.config.partials_size)
    parts = [part[: B * width].view(B, width) for part, width in zip(whole, widths, strict=True)]
    return whole if whole.numel() else None, parts


STEPWISE = Stepwise()
