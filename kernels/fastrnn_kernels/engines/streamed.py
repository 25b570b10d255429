"""The streamed engine: one launch, like the persistent engine, but each step reads the weights from the L2 cache.

A program first copies its weights to `workspace.weights`: slice by slice, padded, rounded, and in the order that the
tensor cores take them. The loop over the slices then needs no mask and no conversion, so Triton can pipeline it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from .._compat.triton import INTERPRETED, jit, tl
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
from ..device.spec import Config, Problem, Shape, Slices, Spec
from ..device.sync import Workspace, arrive, wait
from ..gpu import Gpu
from ..sizes import KB, MMA_ALIGN, round_up
from .cooperative import (
    Candidates,
    CooperativeEngine,
    barrier_workspace,
    buffer_sizes,
    gate_rows,
    time_in_plain_triton,
    would_exhaust_tensor_memory,
)
from .engine import Launch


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

    def candidates(self, problem: Problem, gpu: Gpu, backward: bool) -> Candidates:
        # An H100's cache is two halves of 25 MiB, each of which keeps its own copy of what it reads.
        if problem.weight_bytes > 0.4 * gpu.l2_bytes:
            return
        size, avoids = problem.element_size, would_exhaust_tensor_memory(problem, gpu)
        for rows, BB in (64, 16), (64, 32), (128, 16), (128, 32):
            if (BH := rows // problem.gates_padded) >= MMA_ALIGN:
                for slice_bytes in 256, 128:  # the first wins if it fits: 5.5 + 10.8 against 5.9 + 15.7 at H 1536
                    S = self.spec(problem, BB, BH, rows // 16, BK=slice_bytes // size, avoids_tensor_memory=avoids)
                    times = [_time(P.slices.weight_rows, P.product.K, BB, size, backward) for P in S.products]
                    yield S, time_in_plain_triton(S, sum(times))

    def configure(self, shape: Shape, products: Sequence[Product], **choices: int) -> tuple[Config, list[Slices]]:
        BK = choices["BK"]
        slices: list[Slices] = [
            StreamedSlices(**gate_rows(shape, product), K_padded=round_up(product.K, BK), BK=BK) for product in products
        ]
        config = Config(
            needs_sync=shape.needs_sync,
            rounds_to_tf32=shape.precision == "tf32" and not INTERPRETED,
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
        return barrier_workspace(planned, like, backward, packs_weights=True)


def _time(rows: int, K: int, BB: int, element_size: int, backward: bool) -> float:
    """At H 1024 in tf32, 64 weight rows and 32 batch rows took 8.8 + 19.7, and 128 and 16 took 12.7 + 16.0."""
    kilobytes = rows * K * element_size / KB
    return 1 + kilobytes / 55 + BB * K / 2400 if backward else 3 + kilobytes / 45 + BB / 100


STREAMED = Streamed()
