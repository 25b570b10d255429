"""The streamed engine: one launch in plain Triton, in which each step reads the weights from the L2 cache.

It serves strict fp32 at sizes that the Gluon engine cannot hold, and is what Triton's interpreter runs.

A program first copies its weights to `workspace.weights`: slice by slice, padded, rounded, and in the order that the
tensor cores take them. The loop over the slices then needs no mask and no conversion, so Triton can pipeline it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._compat.triton import jit, tl
from ..compiler.backend import Product
from ..device.matmul import (
    dot,
    join_gates,
    load_operand_slice,
    load_weight_slice,
    packed_slice_at,
    reduce_partial_sums,
    send_partial_sums,
    split_gates,
)
from ..device.sync import COUNTER_STRIDE, Workspace, arrive, wait
from ..gpu import Gpu
from ..sizes import KB, MMA_ALIGN, next_power_of_2, round_up
from ..spec import Config, Problem, Shape, Slices, Spec
from .cooperative import Candidates, CooperativeEngine, buffer_sizes, gate_rows, partials_size, stats_size
from .engine import Launch, Plan

MAX_TENSOR_ELEMENTS = 1 << 20  # Triton's limit


@jit
def _pack(matrix, workspace, TRANSPOSE: tl.constexpr, P: tl.constexpr):
    for start in range(0, P.slices.K_padded, P.slices.BK):
        part = load_weight_slice(matrix, start, P.slices.BK, P)
        if TRANSPOSE:
            tl.store(packed_slice_at(workspace, start, P.slices.BK, P.slices.weight_rows, P), tl.trans(part))
        else:
            tl.store(packed_slice_at(workspace, start, P.slices.weight_rows, P.slices.BK, P), part)
    tl.debug_barrier()  # each thread loads what other threads stored


@jit
def load_weights(matrix, workspace, P: tl.constexpr):
    _pack(matrix, workspace, False, P)
    return matrix


@jit
def matmul(_, operand, published, workspace, sync_step, tile, P: tl.constexpr):
    wait(workspace, sync_step, P)
    product = tl.zeros((P.slices.weight_rows, P.shape.BB), tl.float32)
    for start in tl.range(0, P.slices.K_padded, P.slices.BK, num_stages=P.slices.stages):
        weights = tl.load(packed_slice_at(workspace, start, P.slices.weight_rows, P.slices.BK, P))
        product = dot(weights, load_operand_slice(published, start, P.slices.BK, tile, P), product, P)
    return split_gates(tl.trans(product), P)


@jit
def load_weights_bwd(matrix, workspace, P: tl.constexpr):
    _pack(matrix, workspace, True, P)
    return matrix


@jit
def start_matmul_bwd(_, d_gates, workspace, sync_step, tile, P: tl.constexpr):
    d = tl.trans(join_gates(d_gates, workspace.weights.dtype.element_ty, tile, P))
    for start in tl.range(0, P.slices.K_padded, P.slices.BK, num_stages=P.slices.stages):
        weights = tl.load(packed_slice_at(workspace, start, P.slices.BK, P.slices.weight_rows, P))
        send_partial_sums(dot(weights, d, None, P), start, workspace, sync_step, P)
    arrive(workspace, True, P)
    return 0.0


@dataclass(frozen=True, kw_only=True)
class StreamedSlices(Slices):
    BK: int  # the width of a slice
    stages: int = 3  # how many slices are in flight


class Streamed(CooperativeEngine):
    name = "streamed"
    weights_location = "are read from the L2 cache at each step"
    max_directions = 1  # two would have only half of the cache each

    load_weights = load_weights
    matmul = matmul
    load_weights_bwd = load_weights_bwd
    start_matmul_bwd = start_matmul_bwd
    finish_matmul_bwd = reduce_partial_sums

    def plan(self, problem: Problem, B: int, gpu: Gpu | None) -> Plan | None:
        if gpu is not None or not problem.cell.products:
            return super().plan(problem, B, gpu)
        width = next_power_of_2(problem.head_width)
        S = self.spec(problem, 16, width, 4, BK=width)
        if problem.gates_padded * width**2 > MAX_TENSOR_ELEMENTS or S.config.needs_sync:
            return None
        reason = "Triton's interpreter runs programs one after another, so none may wait for another"
        return self.independent_plan(S, problem, B, 0, 0, reason)

    def candidates(self, problem: Problem, gpu: Gpu, backward: bool) -> Candidates:
        # An H100's cache is two halves of 25 MiB, each of which keeps its own copy of what it reads.
        if problem.weight_bytes > 0.4 * gpu.l2_bytes:
            return
        size, avoids = problem.element_size, _would_exhaust_tensor_memory(problem, gpu)
        # The tensor cores round their sums towards zero. In strict fp32, Triton starts each slice's sum from zero, and
        # slices of at most 64 columns keep that bias below fp32's own error.
        for rows, BB in (64, 16), (64, 32), (128, 16), (128, 32):
            if (BH := rows // problem.gates_padded) >= MMA_ALIGN:
                for slice_bytes in 256, 128:  # the first wins if it fits: 5.5 + 10.8 against 5.9 + 15.7 at H 1536
                    S = self.spec(problem, BB, BH, rows // 16, BK=slice_bytes // size, avoids_tensor_memory=avoids)
                    yield S, _time(S, size, backward)

    def configure(self, shape: Shape, products: Sequence[Product], **choices: int) -> tuple[Config, list[Slices]]:
        BK = choices["BK"]
        slices: list[Slices] = [
            StreamedSlices(**gate_rows(shape, product), K_padded=round_up(product.K, BK), BK=BK) for product in products
        ]
        config = Config(
            needs_sync=shape.needs_sync,
            rounds_to_tf32=shape.precision == "tf32",
            avoids_tensor_memory=bool(choices.get("avoids_tensor_memory")),
            **buffer_sizes(shape, slices),
        )
        return config, slices

    def shared_bytes(self, S: Spec, backward: bool) -> int:
        """The products take turns, so the largest counts."""
        shape, slices = S.shape, max((P.slices for P in S.products), key=lambda slices: slices.weight_rows)
        size = 2 if shape.precision in ("fp16", "bf16") else 4
        buffers = slices.stages + (shape.precision == "fp32")  # strict fp32 splits one slice into two TF32 numbers
        operand = shape.BB * (slices.weight_rows if backward else slices.BK)
        product = shape.BB * slices.weight_rows * 4  # on its way between layouts
        return int((slices.weight_rows * slices.BK + operand) * size * buffers + product + 8 * KB)

    def workspace(self, planned: Launch, like: Tensor, backward: bool) -> Workspace:
        shape, config = planned.spec.shape, planned.spec.config
        counters, stats = planned.grid_rows * shape.barriers * COUNTER_STRIDE, stats_size(planned)
        return Workspace(
            like.new_zeros(counters, dtype=torch.int32) if config.needs_sync else None,
            like.new_empty(stats, dtype=torch.float32) if stats else None,
            like.new_empty(partials_size(planned), dtype=torch.float32) if backward else None,
            like.new_empty(shape.programs * shape.products * config.packed_size),
        )


def _would_exhaust_tensor_memory(problem: Problem, gpu: Gpu) -> bool:
    """On sm_100, strict fp32 would put the weights into tensor memory, and take up to all 512 of its columns.

    A second program on the same multiprocessor would then wait for that memory, while the first waits for it.
    """
    return problem.precision == "fp32" and 100 <= gpu.capability < 120


def _time(S: Spec, element_size: int, backward: bool) -> float:
    """At H 1024 in tf32, 64 weight rows and 32 batch rows took 8.8 + 19.7, and 128 and 16 took 12.7 + 16.0.

    A narrow product is no faster backward than forward, since it waits at the same barrier.
    The terms for strict fp32's three matmuls, for a thread's further units and for all-gathers are not fitted.
    """
    shape, products = S.shape, 0.0
    for P in S.products:
        kilobytes = P.slices.weight_rows * P.product.K * element_size / KB
        forward = 3 + kilobytes / 45 + shape.BB / 100
        products += max(forward, 1 + kilobytes / 55 + shape.BB * P.product.K / 2400) if backward else forward
    units_per_thread = shape.BB * shape.BH / (32 * shape.warps)
    return products * (1.5 if shape.precision == "fp32" else 1) + 0.33 * (units_per_thread - 1) + 2 * shape.gathers


STREAMED = Streamed()
