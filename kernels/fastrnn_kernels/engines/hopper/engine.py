"""The host's side of the Hopper engine: its configurations, their times, their shared memory and their workspace."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _compat
from ...arguments import LayerConfig
from ...device.spec import CellSpec, Config, Recurrence, Shape, Spec
from ...device.sync import Workspace
from ...planning.gpu import Gpu
from ...sizes import KB, cdiv, next_power_of_2, power_of_2_slices, round_up, slice_starts
from ..cooperative import Candidates, CooperativeEngine, partials_size, stats_size
from ..engine import DirectionArgs, Launch
from . import matmul as device

REGISTER_WEIGHTS = 64 * KB  # this many 16-bit weights fill half of a multiprocessor's registers


class Chunk(NamedTuple):
    """Units of h that a program polls for at once, and the range of the weights' slices that multiply them."""

    start: int
    width: int
    first: int
    last: int


@dataclass(frozen=True, kw_only=True)
class HopperConfig(Config):
    BK: int  # the greatest width of a slice
    K_padded: int  # the number of the weights' columns
    in_registers: int  # how many of those columns stay in registers
    widths: tuple[int, ...]  # the columns are cut into slices whose widths are powers of two
    starts: tuple[int, ...]
    chunks: tuple[Chunk, ...]
    uses_wgmma: bool
    warps_per_tile_row: int
    warps_per_polled_row: int


class Hopper(CooperativeEngine):
    name = "hopper"
    weights_location = "stay in registers and shared memory"
    compiler = staticmethod(_compat.gluon_jit)

    load_weights = device.load_weights
    publish = device.publish
    matmul = device.matmul
    load_weights_bwd = device.load_weights_bwd
    start_matmul_bwd = device.start_matmul_bwd
    finish_matmul_bwd = device.finish_matmul_bwd
    arange = device.arange
    all_gather_stats = device.all_gather_stats

    def missing(self, gpu: Gpu | None) -> str:
        return _compat.GLUON_MISSING if gpu is not None and gpu.capability == 90 else ""

    def candidates(self, recurrence: Recurrence, gpu: Gpu, backward: bool) -> Candidates:
        if gpu.capability != 90 or recurrence.precision == "fp32":
            return
        gates, H = recurrence.gates_padded, recurrence.H
        # One program for all of H needs no exchange. At H 128 it takes 0.7 + 0.6 against 0.8 + 0.7, and with norms
        # 1.7 + 1.6 against 3.4 + 3.4.
        whole = max(64, next_power_of_2(H))
        if gates * whole * whole <= REGISTER_WEIGHTS:
            warps, BK = min(8, whole // 16), 64 // gates if backward else 64
            for BB in 1, 2, 4, 8:
                S = self.spec(recurrence, BB, whole, warps, BK=BK, in_registers=whole)
                yield S, _time_without_exchange(S)
        tiles = [(rows, BB) for rows in (64, 128) for BB in (1, 2, 4, 8)] + [(128, 16), (128, 32)]
        for rows, BB in tiles + [(256, 8)] * (gates > 1):
            # A thread keeps its share of BB * H values in registers while it polls. At H 512, 32 batch rows take
            # 2.8 + 6.6, where two waves of 16 take 3.7 + 5.3.
            if BB * H <= (8 if BB == 32 and backward else 20) * KB and H > rows // gates:
                warps, in_registers = min(8, rows // 16), min(512, REGISTER_WEIGHTS // rows)
                BK = 32 * warps if backward or BB > 8 else 64  # backward, 32 units for each warp give 16-byte stores
                S = self.spec(recurrence, BB, rows // gates, warps, BK=BK, in_registers=in_registers)
                yield S, _time_with_exchange(S, in_registers, backward)

    def configure(self, shape: Shape, cell: CellSpec, **choices: int) -> HopperConfig:
        BK, needs_sync, is_tf32 = choices["BK"], shape.tiles > 1, shape.precision == "tf32"
        K_padded = round_up(shape.H, min(BK, 16 * shape.warps))  # a slice of dh needs 16 units for each warp
        in_registers = min(choices["in_registers"], K_padded)
        widths = power_of_2_slices(0, in_registers, BK) + power_of_2_slices(in_registers, K_padded, BK)
        # Spare warps share a row. But TF32's scale and a norm each reduce over a whole row, which a single warp does
        # without a barrier.
        spare = max(1, shape.warps // shape.BB)
        warps_per_polled_row = 1 if is_tf32 else spare
        whole = (Chunk(0, shape.BH, 0, len(widths)),)
        return HopperConfig(
            needs_sync=needs_sync,
            keeps_every_h=needs_sync,
            rounds_to_tf32=is_tf32,
            BK=BK,
            K_padded=K_padded,
            in_registers=in_registers,
            widths=widths,
            starts=slice_starts(widths),
            chunks=_chunks(shape, widths, warps_per_polled_row) if needs_sync else whole,
            uses_wgmma=shape.BB > 8,
            warps_per_tile_row=1 if (is_tf32 or cell.norm_rh) and shape.BH <= 64 else spare,
            warps_per_polled_row=warps_per_polled_row,
        )

    def shared_bytes(self, S: Spec, backward: bool) -> int:
        shape, config, rows = S.shape, S.config, S.shape.weight_rows
        operand = shape.BB * (rows if backward else config.chunks[0].width) * 2
        product = shape.BB * rows * 4  # on its way between layouts
        steady = rows * (config.K_padded - config.in_registers) * 2 + operand + product + 2 * KB
        return int(max(steady, rows * config.BK * 2))  # a slice for the registers passes through shared memory first

    def workspace(self, planned: Launch, like: Tensor, backward: bool) -> Workspace:
        """The buffers start as zeros, which no step's phase bit matches (see polling.py)."""
        partials = partials_size(planned) if backward and planned.spec.config.needs_sync else 0
        sizes = stats_size(planned), partials
        return Workspace(None, *(like.new_zeros(size, dtype=torch.float32) if size else None for size in sizes))

    def run_forward(
        self, planned: Launch, config: LayerConfig, T: int, B: int, directions: Sequence[DirectionArgs], save: bool
    ) -> None:
        if planned.spec.config.needs_sync:
            for direction in directions:
                direction.saved.h.view(torch.int32).fill_(-1)  # the sentinel (see polling.py)
        super().run_forward(planned, config, T, B, directions, save)


def _chunks(shape: Shape, widths: tuple[int, ...], warps_per_row: int) -> tuple[Chunk, ...]:
    """Beside its weights, a thread has registers for 8 loads of 16 bytes. A program is fastest with 8192 values."""
    loads = 8 * 32 * warps_per_row // cdiv(shape.BB, shape.warps)
    widest = min(loads * (4 if shape.precision == "tf32" else 8), 8192 // shape.BB)
    starts, end, chunks = slice_starts(widths), sum(widths), []
    for start in range(0, end, widest):
        first, last = (bisect.bisect_left(starts, unit) for unit in (start, start + widest))
        chunks.append(Chunk(start, min(widest, next_power_of_2(end - start)), first, last))
    return tuple(chunks)


def _time_without_exchange(S: Spec) -> float:
    """At H 128, a step took 0.7, 0.7, 1.1 and 1.7 with 1, 2, 4 and 8 batch rows. An Elman cell of H 36 took 0.3."""
    shape = S.shape
    weights = shape.weight_rows * shape.BH / REGISTER_WEIGHTS
    extras = 0.25 * (shape.precision == "tf32") + 0.5 * (S.cell.norm_rh + S.cell.norm_c)
    return 0.3 * weights + 0.33 * _units_per_thread(shape) + 0.01 * shape.BB + extras


def _time_with_exchange(S: Spec, in_registers: int, backward: bool) -> float:
    """A least-squares fit to 240 launches from H 128 to 2048, which is a tenth off on average.

    Some of them, by weight rows x batch rows:

    | H    | 64 x 4    | 128 x 2   | 128 x 8   | 128 x 16  |
    | 200  | 0.9 + 1.0 | 1.0 + 1.0 | 1.1 + 1.2 | 1.6 + 1.8 |
    | 512  | 1.1 + 1.6 | 1.2 + 1.3 | 1.5 + 1.9 | 1.8 + 2.6 |
    | 1024 | 1.8 + 2.7 | 2.2 + 2.4 | 2.5 + 3.2 | 3.2 + 5.2 |
    """
    shape = S.shape
    H, is_tf32 = shape.H, shape.precision == "tf32"
    weights, shared = (shape.weight_rows * columns / REGISTER_WEIGHTS for columns in (H, max(0, H - in_registers)))
    exchanged, units = shape.BB * H / 4096, _units_per_thread(shape)
    norms = 1.3 * (S.cell.norm_rh + S.cell.norm_c)
    if backward:
        time = 0.15 + 0.41 * weights + 0.31 * shared + 0.62 * exchanged + 0.43 * units + shape.tiles / 70
        return time + 0.23 * is_tf32 + norms
    return 0.49 + 0.38 * weights + 0.48 * shared + 0.33 * exchanged + 0.32 * units + H / 1280 * is_tf32 + norms


def _units_per_thread(shape: Shape) -> float:
    """A unit with one gate counts as a quarter."""
    return max(1, shape.BB * shape.weight_rows / (4 * 32 * shape.warps))


HOPPER = Hopper()
