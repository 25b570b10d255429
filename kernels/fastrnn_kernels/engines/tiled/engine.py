"""The host's side of the tiled engine: its tilings, their times, their shared memory and their workspace.

Times are microseconds for one step of one wave on an H200.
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
from ...sizes import KB, cdiv, next_power_of_2, round_up
from ...spec import Config, Problem, ProductSpec, Shape, Slices, Spec, values_moved
from ..cooperative import Candidates, CooperativeEngine, stats_size
from ..engine import Launch
from ..gluon.layouts import threads
from . import layouts
from . import matmul as device

SCRATCH_BYTES = 2 * KB  # the shared memory that the compiler needs for barriers and reductions
SCALES_BYTES = KB  # the room for the scales of a product's weights, up to the next aligned address
SLICE_BYTES = 128  # of each row
RING = 4  # how many buffers the weights that do not stay pass through


class Tiling(NamedTuple):
    BB: int
    BH: int
    programs_per_multiprocessor: int = 1  # with two, one computes while the other waits


TILINGS = (
    Tiling(64, 16),
    Tiling(64, 32),
    Tiling(64, 64),
    Tiling(128, 16),
    Tiling(128, 32),
    Tiling(128, 64),
    Tiling(64, 16, 2),
)


@dataclass(frozen=True, kw_only=True)
class TiledSlices(Slices):
    """`gates_padded` counts the product's parts. Backward, `K_padded` is one member's share of the sum."""

    count: int  # of slices
    ahead: int  # how many of the operand's are on their way at once
    resident: int  # how many slices of the weights stay in shared memory
    weight_buffers: int
    batch: int  # how many the launch begins by loading at once
    width: int  # of the whole operand


@dataclass(frozen=True, kw_only=True)
class TiledConfig(Config):
    BK: int  # the width of a slice
    uses_wgmma: bool
    takes_turns: bool  # see pipeline.py
    shared_width: int  # the room for a batch row in `Workspace.shared_rows`
    roots_width: int  # and for each member's share of it in `Workspace.scales`


class Tiled(CooperativeEngine):
    name = "tiled"
    weights_location = "stay in shared memory as far as they fit"
    compiler = staticmethod(_compat.triton.gluon_jit)
    infers_layouts = False

    load_weights = device.load_weights
    share = device.share
    matmul = device.matmul
    load_weights_bwd = device.load_weights_bwd
    start_matmul_bwd = device.start_matmul_bwd
    finish_matmul_bwd = device.finish_matmul_bwd
    arange = device.arange
    prefetch_slots = device.prefetch_slots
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
                choices |= {"loads_ahead": _has_room_to_load_ahead(tiling, problem, backward)}
                S = self.spec(problem, **choices, warps=tiling.BB // 16, team=team, backward=backward)
                # An H100's cache is two halves, each of which keeps its own copy of what it reads.
                is_cached = 2 * S.shape.programs * sum(map(_streamed_weights, _all_slices(S))) <= 0.6 * gpu.l2_bytes
                if is_cached and self.shared_bytes(S, backward) <= share:
                    yield S, _time(S, backward)

    def configure(self, shape: Shape, products: Sequence[Product], **choices: int) -> tuple[Config, list[Slices]]:
        BK, backward, scales = SLICE_BYTES // 2, bool(choices["backward"]), shape.precision == "tf32"
        room = (choices["shared_bytes"] - SCRATCH_BYTES - scales * len(products) * SCALES_BYTES) // SLICE_BYTES
        slices: list[TiledSlices] = []
        for product in products:
            width = product.G * round_up(product.N, shape.BH) if backward else round_up(product.K, shape.BH)
            parts = shape.team if backward else next_power_of_2(product.G)
            slices.append(_slices(shape, width, parts, BK, room // (len(products) - len(slices))))
            room -= slices[-1].weight_buffers * slices[-1].weight_rows
        packed_size, loads_ahead = max(map(_streamed_weights, slices)), bool(choices["loads_ahead"])
        config = TiledConfig(
            needs_sync=shape.needs_sync,
            rounds_to_tf32=scales,
            is_for_hopper=bool(choices["uses_wgmma"]),
            partials_size=shape.tiles * (shape.team - 1) * shape.BB * shape.BH,
            packed_size=packed_size,
            prefetch_steps=1 + loads_ahead,
            works_ahead=False,
            loads_ahead=loads_ahead,
            reads_operands=False,
            folds_sums=True,
            run=min(4 if scales else 8, shape.BH // 4),
            programs_per_multiprocessor=choices["programs_per_multiprocessor"],
            max_registers=255,  # with no stated limit, ptxas saves registers by delaying loads
            BK=BK,
            scales=scales,
            uses_wgmma=bool(choices["uses_wgmma"]),
            takes_turns=shape.warps == 8 and not packed_size and not shape.gathers,  # those have barriers for all warps
            shared_width=shape.tiles * shape.BH * (max(each.G for each in products) if backward else 1),
            roots_width=round_up(max(each.count for each in slices), 4) * BK // shape.BH,
        )
        return config, [*slices]

    def with_projection(self, S: Spec, problem: Problem, product: Product, gpu: Gpu) -> Spec | None:
        """All weights must stay in shared memory, and x's rows must suit loads of at least 4 bytes.

        x can have features of any scale. So in TF32 it is not held as fp16, and a slice has half as many columns.
        """
        shape, size = S.shape, problem.element_size
        # Every program of a group reads all of x. With only 16 units each, that took 3% longer than the GEMM.
        if not S.config.uses_wgmma or product.K * size % 4 or shape.BH < 32:
            return None
        # With three gates and 256 features in TF32, inference took 8% less time, and training the same.
        if product.K > (256 if product.G > 2 else 512 // size):
            return None
        config = replace(S.config, scales=False, takes_turns=False, BK=SLICE_BYTES // size, factor_bits=8 * size)
        slices = _slices(shape, product.K, next_power_of_2(product.G), config.BK, gpu.shared_bytes)
        products = S.products
        if size == 4:  # the projection's result takes twice the registers, all through the recurrent product
            products = tuple(replace(P, slices=replace(P.slices, ahead=min(2, P.slices.ahead))) for P in products)
        projection = ProductSpec(product, slices, shape, self, config)
        S = replace(S, products=products, projection=projection, config=replace(S.config, prefetch_steps=2))
        fits = self.shared_bytes(S, backward=False) <= _share(gpu, config.programs_per_multiprocessor)
        return S if fits and not config.packed_size else None

    def shared_bytes(self, S: Spec, backward: bool) -> int:
        rows: int = sum(each.weight_buffers * each.weight_rows for each in _all_slices(S))
        return rows * SLICE_BYTES + bool(S.config.scales) * len(S.products) * SCALES_BYTES + SCRATCH_BYTES

    def workspace(self, planned: Launch, like: Tensor, backward: bool) -> Workspace:
        """What is polled starts as zeros, which no step's phase bit matches. So do the roots that nobody stores."""
        shape, config = planned.spec.shape, planned.spec.config
        exchanges, factor_dtype = planned.grid_rows * shape.heads * shape.products, like.dtype
        if config.scales:
            factor_dtype = torch.float16

        def allocate(new: Callable[..., Tensor], size: int, dtype: torch.dtype = torch.float32) -> Tensor | None:
            return new(size, dtype=dtype) if size else None

        counters = (planned.grid_rows * shape.barriers + exchanges * shape.warps) * COUNTER_STRIDE * config.needs_sync
        rows = exchanges * 2 * shape.BB
        return Workspace(
            counters=allocate(like.new_zeros, counters, torch.int32),
            stats=allocate(like.new_empty, stats_size(planned)),
            partials=allocate(like.new_zeros, exchanges * config.partials_size),
            weights=allocate(like.new_empty, shape.programs * shape.products * config.packed_size, factor_dtype),
            shared_rows=allocate(like.new_empty, rows * config.shared_width, factor_dtype),
            scales=allocate(like.new_zeros, rows * shape.team * config.roots_width * config.scales, torch.bfloat16),
        )


def _share(gpu: Gpu, programs: int) -> int:
    """The shared memory of each of a multiprocessor's programs. The driver takes 1 KB of each."""
    return (gpu.shared_bytes + KB) // programs - KB


def _suits(tiling: Tiling, team: int, problem: Problem, gpu: Gpu, backward: bool) -> bool:
    """Whether the GPU has the room for a tiling, and a thread has the registers."""
    # Two warpgroups that take turns share one copy of the weights, which is better. Only a norm keeps them from that.
    if tiling.programs_per_multiprocessor > 1 and (gpu.has_reserved or not problem.cell.gathers):
        return False
    units = tiling.BH // 2  # of each thread
    accumulators, limit = (units * team, 32) if backward else (units * problem.gates_padded, 64)
    is_light = units * values_moved(problem.cell, backward) <= 192 and not problem.cell.gathers  # an LSTM moves 10
    return accumulators <= limit and (units <= 8 or is_light)


def _has_room_to_load_ahead(tiling: Tiling, problem: Problem, backward: bool) -> bool:
    """Whether a thread has the registers to hold what it has loaded for a step all through the product before it."""
    cell = problem.cell
    tables = (cell.saved, cell.outputs) if backward else (cell.inputs,)
    limit = 32 if backward and problem.precision == "tf32" else 48
    return tiling.BH // 2 * sum(len(table.items) for table in tables) <= limit


def _slices(shape: Shape, width: int, parts: int, BK: int, room: int) -> TiledSlices:
    """`room` is the number of rows, each a slice wide, that the weights may take in shared memory."""
    count, rows = cdiv(width, shape.team * BK), parts * shape.BH
    weight_buffers = min(count, max(RING, room // rows))
    return TiledSlices(
        gate_bits=parts.bit_length() - 1,
        gates_padded=parts,
        weight_rows=rows,
        K_padded=count * BK,
        count=count,
        ahead=min(count, 4 if rows <= 64 else 3),  # a warp can wait for only four groups of loads one by one
        resident=count if weight_buffers == count else weight_buffers - RING,
        weight_buffers=weight_buffers,
        batch=min(count, 4, max(1, shape.BB * 2 // rows)),  # up to 64 registers
        width=width,
    )


def _time(S: Spec, backward: bool) -> float:
    """A fit to 43 launches from H 192 to 2048, which is 5% off on average.

    Some of them, for an LSTM with H 1024 in training:

    | Batch rows x units | fp16      | TF32      |
    | 64 x 16            | 3.7 + 4.9 | 5.0 + 6.6 |
    | 128 x 16           | 5.1 + 6.8 | 6.8 + 9.2 |
    """
    shape, config, all_slices = S.shape, S.config, _all_slices(S)
    waiting = 1.5 * len(all_slices) - 0.58 + 1.24 * (shape.team > 1) + 2.0 * shape.gathers
    per_value = 0.93 + 0.55 * config.scales + 0.33 * (S.cell.width % 16 > 0)  # unaligned rows take more requests
    working = per_value * values_moved(S.cell, backward) * shape.BH / 160  # of one warpgroup
    for each in all_slices:
        multiplying = (0.77 if config.uses_wgmma else 2.34) * each.weight_rows / 64
        working += (1.27 + 0.9 * config.scales + multiplying) * each.K_padded / 1024
        waiting += 2 * _streamed_weights(each) / (64 * KB)
    warpgroups = shape.BB // 64 * config.programs_per_multiprocessor
    overlap = not shape.gathers or config.programs_per_multiprocessor > 1
    return float(waiting + working * (1.5 if warpgroups > 1 and overlap else warpgroups))


def _all_slices(S: Spec) -> list[TiledSlices]:
    return [P.slices for P in (*S.products, S.projection) if P]


def _streamed_weights(slices: TiledSlices) -> int:
    """How many of a program's weights come from the L2 cache at each step."""
    return (slices.count - slices.resident) * slices.weight_rows * slices.K_padded // slices.count


TILED = Tiled()
