"""The host's side of the cluster engine. It is the Gluon engine with a group's programs in one thread-block cluster.

They exchange through each other's shared memory, in about half of the time that the L2 cache takes. But a cluster has
at most 16 programs, and the GPU has room for fewer programs in clusters than alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ...compiler.backend import Product
from ...device.sync import Workspace
from ...gpu import Gpu
from ...sizes import cdiv, power_of_2_slices, round_up, slice_starts
from ...spec import Config, Problem, Shape, Slices, Spec, values_moved
from ..cooperative import Candidates, gate_rows
from ..engine import Launch
from . import cluster_matmul as device
from . import times
from .engine import WARP_WEIGHTS, GluonConfig, Hopper, feed_of
from .mailbox import Mailbox, place_mailboxes
from .slicing import FP32_PRECISIONS, WARP_ROWS, GluonSlices, Segment


@dataclass(frozen=True, kw_only=True)
class ClusterSlices(GluonSlices):
    scales_start: int


class Cluster(Hopper):
    name = "cluster"

    load_weights = device.load_weights
    share = device.share
    matmul = device.matmul
    start_matmul_bwd = device.start_matmul_bwd
    finish_matmul_bwd = device.finish_matmul_bwd

    def candidates(self, problem: Problem, gpu: Gpu, backward: bool) -> Candidates:
        cell, width = problem.cell, problem.head_width
        if problem.precision == "fp32" or cell.gathers or cell.heads > 1:
            return
        for rows, warps in (128, 4), (128, 8), (256, 8):
            BH = rows // problem.gates_padded
            if not 32 <= BH < width or not gpu.room(cdiv(width, BH)):
                continue
            for BB in 1, 2, 4, 8, 16:
                S = self.spec(problem, BB, BH, warps, backward=backward)
                if _has_registers(S, backward):
                    yield S, times.in_cluster(S, backward)

    def configure(self, shape: Shape, products: Sequence[Product], **choices: int) -> tuple[Config, list[Slices]]:
        backward, layers = bool(choices["backward"]), choices.get("layers", 1)
        room, units = WARP_WEIGHTS * shape.warps, shape.tiles * shape.BH
        row_bytes = 4 * units if backward else 2 * units + 4 * shape.tiles * (shape.precision in FP32_PRECISIONS)
        mailboxes = list(place_mailboxes(shape.BB * row_bytes for _ in products))
        by_index: dict[int, Slices] = {}
        for product in sorted(products, key=lambda product: -product.G):
            own = by_index[product.index] = _slices(shape, product, room, mailboxes[product.index], backward)
            room -= own.in_registers * own.weight_rows
        config = GluonConfig(
            needs_sync=layers > 1,
            cluster=shape.programs,
            reserved_bytes=mailboxes[-1].from_end,
            rounds_to_tf32=shape.precision == "tf32",
            is_for_hopper=True,
            run=shape.BH // 32,
            scales=shape.precision in FP32_PRECISIONS,
            pieces=1,
            uses_wgmma=False,
            hides_descriptors=False,
            warps_per_tile_row=1,
            warps_per_polled_row=1,
            reads_operands=False,
            layers=layers,
            feed=feed_of(shape, products[0], backward, choices["feed_buffers"]) if layers > 1 else None,
        )
        return config, [by_index[product.index] for product in products]

    def workspace(self, planned: Launch, like: Tensor, backward: bool) -> Workspace:
        return Workspace()


def _has_registers(S: Spec, backward: bool) -> bool:
    """Whether a thread can hold its units. Four of them, or only four warps, pay only with all weights in registers."""
    shape, holds_weights = S.shape, all(P.slices.in_registers == P.slices.K_padded for P in S.products)
    units = shape.BB * shape.BH / (32 * shape.warps)
    if units <= 2:
        return holds_weights or shape.warps == 8
    is_light = len(S.products) == 1 and values_moved(S.cell, backward) <= 12  # an LSTM moves 10
    return units <= 4 and holds_weights and is_light


def _slices(shape: Shape, product: Product, room: int, mailbox: Mailbox, backward: bool) -> ClusterSlices:
    """`room` is the number of weights that may stay in registers."""
    units, rows = shape.tiles * shape.BH, gate_rows(shape, product, 1 if backward else WARP_ROWS * shape.warps)
    if backward:
        granule, BK = WARP_ROWS * shape.warps, 32 * shape.warps
        K_padded = round_up(units, granule)
    else:
        granule, BK = 32, min(64, shape.BH)
        K_padded = round_up(product.K, granule)
    in_registers = min(room // rows["weight_rows"] // granule * granule, K_padded)
    if not backward and in_registers < K_padded:  # a slice has one sender
        in_registers = in_registers // BK * BK
    widths = power_of_2_slices(0, in_registers, BK) + power_of_2_slices(in_registers, K_padded, BK)
    return ClusterSlices(
        **rows,
        K_padded=K_padded,
        BK=BK,
        in_registers=in_registers,
        is_split=False,
        widths=widths,
        starts=slice_starts(widths),
        segments=(Segment(0, 0, 0, len(widths)),),
        mailbox=mailbox,
        scales_start=2 * shape.BB * units,
    )


CLUSTER = Cluster()
