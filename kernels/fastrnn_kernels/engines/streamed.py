"""The streamed engine: one launch, like the persistent engine, but each step reads the weights from the L2 cache.

A program first copies its weights to `workspace.weights`: slice by slice, padded, rounded, and in the order that the
tensor cores take them. The loop over the slices then needs no mask and no conversion, so Triton can pipeline it.
"""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from .._compat import INTERPRETED, jit, tl
from ..device.matmul import (
    dot,
    join_gates,
    load_h_slice,
    load_weight_slice,
    packed_slice_at,
    reduce_partial_dh,
    send_partial_dh,
    split_gates,
)
from ..device.spec import CellSpec, Config, Recurrence, Shape, Spec
from ..device.sync import Workspace, arrive, wait
from ..planning.gpu import Gpu
from ..sizes import KB, round_up
from .cooperative import Candidates, CooperativeEngine, barrier_workspace, would_exhaust_tensor_memory
from .engine import Launch


@jit
def _pack(weight_hh, workspace, TRANSPOSE: tl.constexpr, S: tl.constexpr):
    for start in range(0, S.config.K_padded, S.config.BK):
        part = load_weight_slice(weight_hh, start, S.config.BK, S)
        if TRANSPOSE:
            tl.store(packed_slice_at(workspace, start, S.config.BK, S.shape.weight_rows, S), tl.trans(part))
        else:
            tl.store(packed_slice_at(workspace, start, S.shape.weight_rows, S.config.BK, S), part)
    tl.debug_barrier()  # each thread loads what other threads stored


@jit
def load_weights(weight_hh, workspace, S: tl.constexpr):
    _pack(weight_hh, workspace, False, S)
    return weight_hh


@jit
def matmul(_, h, published, workspace, sync_step, tile, S: tl.constexpr):
    wait(workspace, 0, sync_step, S)
    product = tl.zeros((S.shape.weight_rows, S.shape.BB), tl.float32)
    for start in tl.range(0, S.config.K_padded, S.config.BK, num_stages=S.config.stages):
        weights = tl.load(packed_slice_at(workspace, start, S.shape.weight_rows, S.config.BK, S))
        product = dot(weights, load_h_slice(published, start, S.config.BK, tile, S), product, S)
    return split_gates(tl.trans(product), S)


@jit
def load_weights_bwd(weight_hh, workspace, S: tl.constexpr):
    _pack(weight_hh, workspace, True, S)
    return weight_hh


@jit
def start_matmul_bwd(_, d_rh, workspace, sync_step, tile, S: tl.constexpr):
    d = tl.trans(join_gates(d_rh, workspace.weights.dtype.element_ty, tile, S))
    for start in tl.range(0, S.config.K_padded, S.config.BK, num_stages=S.config.stages):
        weights = tl.load(packed_slice_at(workspace, start, S.config.BK, S.shape.weight_rows, S))
        send_partial_dh(dot(weights, d, None, S), start, workspace, sync_step, S)
    arrive(workspace, 0, True, S)


@dataclass(frozen=True, kw_only=True)
class StreamedConfig(Config):
    K_padded: int  # the number of the weights' columns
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
    finish_matmul_bwd = reduce_partial_dh

    def candidates(self, recurrence: Recurrence, gpu: Gpu, backward: bool) -> Candidates:
        # An H100's cache is two halves of 25 MiB, each of which keeps its own copy of what it reads.
        if recurrence.weight_bytes > 0.4 * gpu.l2_bytes:
            return
        H, size = recurrence.H, recurrence.element_size
        avoids = would_exhaust_tensor_memory(recurrence, gpu)
        # At H 1024 in tf32, 64 weight rows and 32 batch rows took 8.8 + 19.7, and 128 and 16 took 12.7 + 16.0.
        for rows, BB in (64, 16), (64, 32), (128, 16), (128, 32):
            kilobytes = rows * H * size / KB
            time = 1 + kilobytes / 55 + BB * H / 2400 if backward else 3 + kilobytes / 45 + BB / 100
            for slice_bytes in 256, 128:  # the first wins if it fits: 5.5 + 10.8 against 5.9 + 15.7 at H 1536
                BH = rows // recurrence.gates_padded
                yield (
                    self.spec(recurrence, BB, BH, rows // 16, BK=slice_bytes // size, avoids_tensor_memory=avoids),
                    time,
                )

    def configure(self, shape: Shape, cell: CellSpec, **choices: int) -> StreamedConfig:
        return StreamedConfig(
            needs_sync=shape.tiles > 1,
            rounds_to_tf32=shape.precision == "tf32" and not INTERPRETED,
            avoids_tensor_memory=bool(choices.get("avoids_tensor_memory")),
            K_padded=round_up(shape.H, choices["BK"]),
            BK=choices["BK"],
        )

    def shared_bytes(self, S: Spec, backward: bool) -> int:
        shape, config = S.shape, S.config
        size = 2 if shape.precision in ("fp16", "bf16") else 4
        buffers = config.stages + (shape.precision == "fp32")  # strict fp32 splits one slice into two TF32 numbers
        operand = shape.BB * (shape.weight_rows if backward else config.BK)
        product = shape.BB * shape.weight_rows * 4  # on its way between layouts
        return int((shape.weight_rows * config.BK + operand) * size * buffers + product + 8 * KB)

    def workspace(self, planned: Launch, like: Tensor, backward: bool) -> Workspace:
        return barrier_workspace(planned, like, backward, packs_weights=True)


STREAMED = Streamed()
