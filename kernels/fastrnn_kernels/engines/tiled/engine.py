"""The host's side of the tiled engine: its tilings, their times, their shared memory and their workspace.

Times are microseconds for one step of one wave on an H100.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _compat
from ...compiler.backend import Product
from ...device.sync import COUNTER_STRIDE, Workspace
from ...gpu import Gpu
from ...sizes import KB, MMA_ALIGN, cdiv, next_power_of_2, round_up
from ...spec import Config, Problem, ProductSpec, Shape, Slices, Spec, values_moved
from ..cooperative import Candidates, CooperativeEngine, stats_size
from ..engine import Launch
from ..gluon.layouts import threads
from . import layouts
from . import matmul as device

SCRATCH_BYTES = 2 * KB  # the shared memory that the compiler needs for barriers and reductions
MAX_UNROLLED_SLICES = 32


class Tiling(NamedTuple):
    BB: int
    BH: int
    warps: int
    BK: int  # the width of a slice
    programs_per_multiprocessor: int = 1  # with two, one computes while the other waits


TILINGS = (
    Tiling(64, 16, 4, 128),
    Tiling(64, 32, 4, 128),
    Tiling(128, 16, 8, 64),
    Tiling(128, 32, 8, 64),
    Tiling(64, 64, 8, 128),
    Tiling(64, 16, 4, 64, 2),
    Tiling(64, 32, 4, 64, 2),
)


@dataclass(frozen=True, kw_only=True)
class TiledSlices(Slices):
    """`gates_padded` counts the product's parts. Backward, `K_padded` is one member's share of the sum."""

    count: int  # of slices
    ahead: int  # how many are on their way at once
    resident: int  # how many slices of the weights stay in shared memory
    operand_buffers: int
    weight_buffers: int
    N_aligned: int  # the width of each gate's gradient in the exchange
    unrolls: bool


@dataclass(frozen=True, kw_only=True)
class TiledConfig(Config):
    BK: int
    scales: bool  # fp32 factors are scaled into the range of fp16
    uses_wgmma: bool
    warps_across: int  # how many warps share a batch row
    shared_width: int  # of a row of `Workspace.shared_rows`
    polled_tiles: int  # `Shape.tiles`, rounded up to a power of two
    factor_bits: int = 16
    cache_modifier: str = ".cg"  # of the operand's copies. This one takes only copies of 16 bytes


class Tiled(CooperativeEngine):
    name = "tiled"
    weights_location = "stay in shared memory as far as they fit"
    compiler = staticmethod(_compat.triton.gluon_jit)
    infers_layouts = False

    load_weights = device.load_weights
    publish = device.publish
    matmul = device.matmul
    load_weights_bwd = device.load_weights_bwd
    start_matmul_bwd = device.start_matmul_bwd
    finish_matmul_bwd = device.finish_matmul_bwd
    arange = device.arange
    load_input_weights = device.load_input_weights
    first_projection = device.first_projection
    start_projection = device.start_projection
    finish_projection = device.finish_projection
    threads = threads
    add_folded = layouts.add_folded
    unfold = layouts.unfold

    def candidates(self, problem: Problem, gpu: Gpu, backward: bool) -> Candidates:
        if problem.precision == "fp32":
            return
        for tiling in TILINGS:
            share = _share(gpu, tiling.programs_per_multiprocessor)
            for team in (1, 2, 4) if backward else (1,):
                if not _suits(tiling, team, problem, gpu, backward):
                    continue
                choices = tiling._asdict() | {"uses_wgmma": gpu.capability == 90, "shared_bytes": share}
                S = self.spec(problem, **choices, team=team, backward=backward)
                # An H100's cache is two halves, each of which keeps its own copy of what it reads.
                is_cached = 2 * S.shape.programs * sum(map(_streamed_weights, _all_slices(S))) <= 0.6 * gpu.l2_bytes
                if is_cached and self.shared_bytes(S, backward) <= share:
                    yield S, _time(S, backward)

    def configure(self, shape: Shape, products: Sequence[Product], **choices: int) -> tuple[Config, list[Slices]]:
        BK, backward, scales = choices["BK"], bool(choices["backward"]), shape.precision == "tf32"
        widths = [each.G * round_up(each.N, MMA_ALIGN) if backward else each.K for each in products]
        counts = [cdiv(width, shape.team * BK) for width in widths]
        # More than 3 slices in flight gain nothing. Where room is short, it is better spent on the weights.
        buffers = choices.get("buffers", 4 if choices["shared_bytes"] > 128 * KB or backward else 3)
        room = (choices["shared_bytes"] - SCRATCH_BYTES) // (2 * BK) - min(buffers, max(counts)) * shape.BB
        slices: list[TiledSlices] = []
        for product, count in zip(products, counts, strict=True):
            parts = shape.team if backward else next_power_of_2(product.G)
            slices.append(_slices(shape, product, parts, count, BK, buffers, room // (len(products) - len(slices))))
            room -= slices[-1].weight_buffers * slices[-1].weight_rows
        warps_across = 16 * shape.warps // shape.BB
        config = TiledConfig(
            needs_sync=shape.needs_sync,
            rounds_to_tf32=scales,
            partials_size=shape.tiles * (shape.team - 1) * shape.BB * shape.BH,
            packed_size=max(map(_streamed_weights, slices)),
            prefetch_steps=1 if backward else 2,
            works_ahead=False,
            folds_sums=True,
            run=min(4 if scales else 8, shape.BH // (4 * warps_across)),
            programs_per_multiprocessor=choices["programs_per_multiprocessor"],
            BK=BK,
            scales=scales,
            uses_wgmma=bool(choices["uses_wgmma"]),
            warps_across=warps_across,
            shared_width=round_up(max(widths), 64),
            polled_tiles=max(4, next_power_of_2(shape.tiles)),
        )
        return config, [*slices]

    def with_projection(self, S: Spec, problem: Problem, product: Product, gpu: Gpu) -> Spec | None:
        """All weights must stay in shared memory, and x's rows must suit copies of at least 4 bytes.

        x can have features of any scale. So in TF32 it is not held as fp16, and a slice has half as many columns.
        """
        shape, BK, size = S.shape, S.config.BK, problem.element_size
        # Every program of a group reads all of x. With only 16 units each, that took 3% longer than the GEMM.
        if not S.config.uses_wgmma or product.K * size % 4 or shape.BH < 32:
            return None
        tiling = Tiling(shape.BB, shape.BH, shape.warps, BK, S.config.programs_per_multiprocessor)
        count, parts = cdiv(product.K * size, 2 * BK), next_power_of_2(product.G)
        share, rows = _share(gpu, tiling.programs_per_multiprocessor), count * parts * shape.BH
        choices = tiling._asdict() | {"uses_wgmma": True, "shared_bytes": share - 2 * rows * BK}
        modifier = ".ca" if product.K * size % 16 else ".cg"
        for buffers in 4, 3:
            S = self.spec(problem, **choices, backward=False, buffers=buffers)
            config = replace(S.config, scales=False, BK=2 * BK // size, factor_bits=8 * size, cache_modifier=modifier)
            slices = _slices(shape, product, parts, count, BK, buffers, rows)
            S = replace(S, projection=ProductSpec(product, slices, shape, self, config))
            if not S.config.packed_size and self.shared_bytes(S, backward=False) <= share:
                return S
        return None

    def shared_bytes(self, S: Spec, backward: bool) -> int:
        """The weights of all products stay, and each product in turn needs a ring for its operand."""
        weights = sum(each.weight_buffers * each.weight_rows for each in _all_slices(S))
        ring = max(each.operand_buffers for each in _all_slices(S)) * S.shape.BB
        return int(2 * (weights + ring) * S.config.BK + SCRATCH_BYTES)

    def workspace(self, planned: Launch, like: Tensor, backward: bool) -> Workspace:
        """What is polled starts as zeros, which no step's phase bit matches."""
        shape, config = planned.spec.shape, planned.spec.config
        exchanges, factor_dtype = planned.grid_rows * shape.heads * shape.products, like.dtype
        if config.scales:
            factor_dtype = torch.float16

        def allocate(new: Callable[..., Tensor], size: int, dtype: torch.dtype = torch.float32) -> Tensor | None:
            return new(size, dtype=dtype) if size else None

        counters = planned.grid_rows * shape.barriers * COUNTER_STRIDE * config.needs_sync
        shared_rows = exchanges * 2 * shape.BB * config.shared_width * (backward or config.scales)
        return Workspace(
            counters=allocate(like.new_zeros, counters, torch.int32),
            stats=allocate(like.new_empty, stats_size(planned)),
            partials=allocate(like.new_zeros, exchanges * config.partials_size),
            weights=allocate(like.new_empty, shape.programs * shape.products * config.packed_size, factor_dtype),
            shared_rows=allocate(like.new_empty, shared_rows, factor_dtype),
            scales=allocate(like.new_zeros, exchanges * 2 * (1 + shape.tiles) * shape.BB * config.scales),
        )


def _share(gpu: Gpu, programs: int) -> int:
    """The shared memory of each of a multiprocessor's programs. The driver takes 1 KB of each."""
    return (gpu.shared_bytes + KB) // programs - KB


def _suits(tiling: Tiling, team: int, problem: Problem, gpu: Gpu, backward: bool) -> bool:
    """Whether the GPU has the instructions and the room for a tiling, and a thread has the registers."""
    if 16 * tiling.warps > tiling.BB and gpu.capability != 90:  # warps that share a batch row need wgmma
        return False
    if tiling.programs_per_multiprocessor > 1 and gpu.has_reserved:
        return False
    units = tiling.BB * tiling.BH // (32 * tiling.warps)
    accumulators, limit = (units * team, 32) if backward else (units * problem.gates_padded, 64)
    is_light = values_moved(problem.cell, backward) <= 12 and not problem.cell.gathers  # an LSTM moves 10
    return accumulators <= limit and (units <= 8 or is_light)


def _slices(shape: Shape, product: Product, parts: int, count: int, BK: int, buffers: int, room: int) -> TiledSlices:
    """`room` is the number of rows, each BK wide, that the weights may take in shared memory."""
    buffers = min(buffers, count)
    weight_buffers = min(count, max(buffers, room // (parts * shape.BH)))
    return TiledSlices(
        gate_bits=parts.bit_length() - 1,
        gates_padded=parts,
        weight_rows=parts * shape.BH,
        K_padded=count * BK,
        count=count,
        ahead=count if count == buffers else buffers - 1,
        resident=count if weight_buffers == count else weight_buffers - buffers,
        operand_buffers=buffers,
        weight_buffers=weight_buffers,
        N_aligned=round_up(product.N, MMA_ALIGN),
        unrolls=shape.team > 1 and count <= MAX_UNROLLED_SLICES,  # it saves a team a tenth, and the others nothing
    )


def _time(S: Spec, backward: bool) -> float:
    """A fit to launches from H 192 to 2048 that fill the GPU, which is a tenth off on average.

    Some of them, for an LSTM in fp16, by batch rows x units:

    | H    | 64 x 16   | 128 x 16  | 128 x 32    |
    | 640  | 3.9 + 4.9 | 6.7 + 7.8 | 9.6 + 11.4  |
    | 1024 | 5.1 + 6.2 | 7.9 + 9.8 | 13.0 + 17.2 |
    """
    shape, config = S.shape, S.config
    latency, per_megabyte, per_million_products, agreeing = (1.1, 12.4, 0.29, 2.4) if backward else (1.5, 6, 0.36, 1.35)
    elements, waiting = shape.BB * shape.BH, 2.0 * shape.gathers
    working = elements * (
        values_moved(S.cell, backward) * (4 if config.scales else 2) / 18700 + (shape.team - 1) / 3600
    )
    for each in _all_slices(S):
        waiting += latency + agreeing * config.scales
        working += per_megabyte * 2 * (each.K_padded * shape.BB + _streamed_weights(each)) / 2**20
        products = shape.BB * each.weight_rows * each.K_padded / 2**20
        working += per_million_products * products * (1 if config.uses_wgmma else 2)
    sharing: int = config.programs_per_multiprocessor
    return float(waiting + sharing * working - 0.5 * (sharing - 1))


def _all_slices(S: Spec) -> list[TiledSlices]:
    return [P.slices for P in (*S.products, S.projection) if P]


def _streamed_weights(slices: TiledSlices) -> int:
    """How many of a program's weights come from the L2 cache at each step."""
    return (slices.count - slices.resident) * slices.weight_rows * slices.K_padded // slices.count


TILED = Tiled()
