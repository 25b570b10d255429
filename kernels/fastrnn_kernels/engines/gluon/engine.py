"""The host's side of the Gluon engine: its configurations, their shared memory and their workspace.

Times are as in times.py.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _compat
from ...compiler.backend import Product
from ...device.sync import Workspace
from ...gpu import Gpu
from ...runtime.prepared import PassBuilder
from ...sizes import KB, MMA_ALIGN, cdiv, next_power_of_2, power_of_2_slices, round_up, slice_starts
from ...spec import Config, Problem, ProductSpec, Shape, Slices, Spec, values_moved
from ..cooperative import Candidates, CooperativeEngine, buffer_sizes, gate_rows, partials_size, stats_size
from ..engine import DirectionArgs, Feeds, Launch
from . import feeding, layouts, projecting, times
from . import matmul as device
from .mailbox import place_mailboxes
from .slicing import FP32_PRECISIONS, WARP_ROWS, piece_count, row_slices, split_slices, staged_weights

WARP_WEIGHTS = 8192  # this many 16-bit weights fill half of a warp's registers
MAX_PROJECTED_BYTES = 512  # of a row of x. On an H200, inference took a quarter less time at 128, and no less at 768


@dataclass(frozen=True, kw_only=True)
class Feed:
    """In a wavefront, the matmul by which K columns of one layer give the next layer G blocks of N (see feeding.py)."""

    is_backward: bool
    K: int
    G: int
    N: int
    rows: int  # of a chunk, at most
    columns: int  # that one program computes
    BK: int
    slices: int
    buffers: int  # how many slices of each factor fit in shared memory


@dataclass(frozen=True, kw_only=True)
class InputSlices(Slices):
    """How the features of x are cut, where the forward loop projects it (see projecting.py)."""

    widths: tuple[int, ...]
    starts: tuple[int, ...]
    is_split: bool


@dataclass(frozen=True, kw_only=True)
class GluonConfig(Config):
    pieces: int  # how many numbers stand for each (see mma.py)
    uses_wgmma: bool
    hides_descriptors: bool  # see `opaque_zero` in mma.py; the backward pass has few descriptors, and is faster without
    warps_per_tile_row: int
    warps_per_polled_row: int
    tile_in_place: bool = False  # each of its values belongs to a thread whose product gives it (see layouts.py)
    feed: Feed | None


class Gluon(CooperativeEngine):
    name = "gluon"
    is_for_hopper = False
    weights_location = "stay in registers and shared memory"
    compiler = staticmethod(_compat.triton.gluon_jit)
    infers_layouts = False

    load_weights = device.load_weights
    publish = device.publish
    share = device.share
    matmul = device.matmul
    load_weights_bwd = device.load_weights_bwd
    start_matmul_bwd = device.start_matmul_bwd
    finish_matmul_bwd = device.finish_matmul_bwd
    arange = device.arange
    all_gather_stats = device.all_gather_stats
    feed = feeding.feed
    report = feeding.report
    load_input_weights = projecting.load_input_weights
    first_projection = projecting.first_projection
    start_projection = projecting.start_projection
    finish_projection = projecting.finish_projection
    threads = layouts.threads

    def candidates(self, problem: Problem, gpu: Gpu, backward: bool) -> Candidates:
        if (gpu.capability == 90) != self.is_for_hopper:
            return
        products, gates, width = problem.cell.products, problem.gates_padded, problem.head_width
        yield from self._without_exchange(problem, backward)
        tiles = [(rows, BB) for rows in (64, 128) for BB in (1, 2, 4, 8)]
        if self.is_for_hopper and problem.precision != "fp32":
            tiles += [(128, 16), (128, 32)]
        for rows, BB in tiles + [(256, 8)] * (gates > 1):
            polled = BB * max(product.K for product in products)
            if polled > _most_polled(BB, problem.precision, backward) or not MMA_ALIGN <= rows // gates < width:
                continue
            sizes = BB, rows // gates, min(8, rows // WARP_ROWS)
            teams = (1, 2) if backward and gpu.clusters and rows == 128 and _can_team(problem, BB) else (1,)
            choices = [{"team": team} for team in teams]
            choices += [{"splits_all": True}] * (not backward and rows <= 128 and BB <= 8)
            for S in (self.spec(problem, *sizes, backward=backward, **each) for each in choices):
                yield S, times.through_l2(S, backward)

    def _without_exchange(self, problem: Problem, backward: bool) -> Candidates:
        """One program for a whole head. With norms at H 128, it takes 1.7 + 1.6 where several take 3.4 + 3.4.

        Its step is mostly latency, so two programs on one multiprocessor hide much of each other's.
        """
        cell, pieces, units = problem.cell, piece_count(problem.precision), max(64, next_power_of_2(problem.head_width))
        warps = min(8, units // WARP_ROWS)
        if not _fit(cell.products, units, warps, pieces):
            return
        specs = [self.spec(problem, BB, units, warps, backward=backward) for BB in (1, 2, 4, 8)]
        is_light = _fit(cell.products, units, warps, 4 * pieces) and values_moved(cell, backward) <= 4
        if not cell.gathers and (warps == 4 or is_light):  # eight warps have only half of the registers
            specs.append(self.spec(problem, 8, units, warps, backward=backward, programs_per_multiprocessor=2))
        yield from ((S, times.without_exchange(S, backward)) for S in specs)

    @functools.cache  # noqa: B019 (engines live as long as the process)
    def spec(self, problem: Problem, BB: int, BH: int, warps: int, head_span: int = 0, **choices: int) -> Spec:
        most = max((problem.cell.products[n].N for stage in problem.cell.backward_stages for n in stage), default=0)
        return super().spec(problem, BB, BH, warps, head_span, **choices, most_results=most)

    def configure(self, shape: Shape, products: Sequence[Product], **choices: int) -> tuple[Config, list[Slices]]:
        backward, layers = bool(choices["backward"]), choices.get("layers", 1)
        sharing = choices.get("programs_per_multiprocessor", 1)
        factor_bits = 32 if _holds_tf32(shape, products) else 16
        scales = shape.precision in FP32_PRECISIONS and factor_bits == 16
        uses_wgmma = shape.BB > (16 if backward else 8)
        threads = _spread(shape, scales, backward)
        # wgmma's batch rows need registers of their own. A product with more gates makes better use of the others.
        room = WARP_WEIGHTS * shape.warps * ({16: 3, 32: 2}[shape.BB] if uses_wgmma else 4) // 4
        if scales and shape.team > 1:  # a mate's fp32 gradients need the registers
            room //= 2
        slices: list[Any] = [None] * len(products)
        for product in sorted(products, key=lambda product: -product.G):
            has_few_rows = gate_rows(shape, product)["weight_rows"] < WARP_ROWS * shape.warps
            if not backward and (has_few_rows or choices.get("splits_all")):
                own = split_slices(shape, product, room)
            else:
                own = row_slices(shape, product, room, threads.warps_per_polled_row, backward, choices["most_results"])
            slices[product.index] = own
            room -= own.in_registers * own.weight_rows * piece_count(shape.precision)
        if shape.team > 1:
            mailboxes = place_mailboxes([shape.BB * each.weight_rows // 2 * (4 if scales else 2) for each in slices])
            slices = [replace(each, mailbox=mailbox) for each, mailbox in zip(slices, mailboxes, strict=True)]
        config = GluonConfig(
            needs_sync=shape.needs_sync,
            cluster=shape.team,
            reserved_bytes=slices[-1].mailbox.from_end if shape.team > 1 else 0,
            keeps_every_operand=shape.tiles > 1,
            reads_operands=shape.tiles > 1,
            factor_bits=factor_bits,
            rounds_to_tf32=shape.precision == "tf32",
            is_for_hopper=self.is_for_hopper,
            scales=scales,
            pieces=piece_count(shape.precision),
            uses_wgmma=uses_wgmma,
            hides_descriptors=uses_wgmma and not backward,
            poll_delay=(250 if backward else 130) if self.is_for_hopper and _is_early(shape) else 0,
            layers=layers,
            programs_per_multiprocessor=sharing,
            max_registers=128 if sharing * shape.warps > 8 else 0,
            feed=feed_of(shape, products[0], backward, choices["feed_buffers"]) if layers > 1 else None,
            **threads._asdict(),
            **buffer_sizes(shape, slices),
        )
        return config, slices

    def with_projection(self, S: Spec, problem: Problem, product: Product, gpu: Gpu) -> Spec | None:
        """It takes wgmma, and an exchange to hide behind. Without one, 128 features made inference a third slower."""
        shape, rows = S.shape, gate_rows(S.shape, product)
        suits_wgmma = self.is_for_hopper and shape.BB >= 8 and rows["weight_rows"] >= WARP_ROWS * shape.warps
        if not suits_wgmma or shape.tiles == 1 or shape.precision == "fp32":
            return None
        # A program reads W from shared memory at each step, which a step of 16 batch rows hides best.
        row_bytes, most = product.K * problem.element_size, (96 if shape.BB == 16 else 64) * KB
        if row_bytes > MAX_PROJECTED_BYTES or row_bytes * rows["weight_rows"] > most:
            return None
        widths = power_of_2_slices(0, round_up(product.K, MMA_ALIGN), 64)
        slices = InputSlices(**rows, is_split=False, K_padded=sum(widths), widths=widths, starts=slice_starts(widths))
        S = replace(S, projection=ProductSpec(product, slices, shape, self, S.config))
        return S if self.shared_bytes(S, backward=False) <= gpu.shared_bytes else None

    def shared_bytes(self, S: Spec, backward: bool) -> int:
        BB, piece, all_slices = S.shape.BB, S.config.factor_bits // 8, [P.slices for P in S.products]
        size = piece * S.config.pieces
        weights = sum(each.weight_rows * (each.K_padded - each.in_registers) * size for each in all_slices)
        staged = [each for each in all_slices if not each.is_split]
        operands = sum(BB * (each.weight_rows if backward else each.segments[0].width) * size for each in staged)
        outputs = sum(max(each.K_padded, S.shape.BH) if backward else each.weight_rows for each in all_slices)
        beside = 4 * outputs * S.config.scales + S.config.reserved_bytes
        # On its way between layouts.
        result = max(BB * each.weight_rows * 4 * (S.shape.warps if each.is_split else 1) for each in all_slices)
        if feed := S.config.feed:
            result = max(result, feed.buffers * (feed.rows + feed.columns) * feed.BK * S.cell.signature.dtype.itemsize)
        if P := S.projection:
            weights += (P.slices.weight_rows + BB) * P.slices.K_padded * S.cell.signature.dtype.itemsize
        # A slice for the registers passes through shared memory first, beside the weights of the products before it.
        first, *later = [staged_weights(each) * piece for each in all_slices]
        return int(max(weights + operands + max([result, *later]) + 2 * KB, first + KB) + beside)

    def workspace(self, planned: Launch, like: Tensor, backward: bool) -> Workspace:
        """The buffers start as zeros, which no step's phase bit matches (see polling.py)."""
        partials = partials_size(planned) if backward and planned.spec.shape.tiles > 1 else 0
        sizes = stats_size(planned), partials
        return Workspace(None, *(like.new_zeros(size, dtype=torch.float32) if size else None for size in sizes))

    def build_forward(
        self,
        builder: PassBuilder,
        planned: Launch,
        B: int,
        directions: Sequence[DirectionArgs],
        save: bool,
        feeds: Feeds = (),
    ) -> None:
        if planned.spec.config.keeps_every_operand:
            for direction in directions:
                for product in planned.spec.cell.products:
                    words = builder.call(Tensor.view, direction.sequences[product.sequence], torch.int32)
                    builder.call(Tensor.fill_, words, -1)  # the sentinel (see polling.py)
        super().build_forward(builder, planned, B, directions, save, feeds)


class Hopper(Gluon):
    name = "hopper"
    is_for_hopper = True


class _Spread(NamedTuple):
    """The fields of `GluonConfig` that spread a row over threads."""

    run: int
    tile_in_place: bool
    warps_per_tile_row: int
    warps_per_polled_row: int


def _spread(shape: Shape, scales: bool, backward: bool) -> _Spread:
    """Spare warps share a row. But an fp32 operand's scale and a row's statistics each reduce over a whole row, which a
    single warp does without a barrier.

    A tile in place saves a trip through shared memory, but each of its loads and stores touches up to four rows. With
    a warp for each row, that costs more than it saves, except forward without scales.
    """
    spare = max(1, shape.warps // shape.BB)
    run, polling = 2 if backward and _in_pairs(shape.BB, shape.gathers) else 1, 1 if scales else spare
    if shape.tiles > 1 or shape.gathers:
        return _Spread(run, False, 1 if (scales or shape.gathers) and shape.BH <= 64 else spare, polling)
    if shape.BB == shape.warps == 8 and (backward or scales):
        return _Spread(shape.BH // 32, False, 1, 1)
    return _Spread(1, True, 1, 1)


def _holds_tf32(shape: Shape, products: Sequence[Product]) -> bool:
    """Whether one program's registers hold all weights in 32 bits. TF32 then needs no scales."""
    return shape.precision == "tf32" and shape.tiles == 1 and _fit(products, shape.BH, shape.warps, pieces=2)


def _fit(products: Sequence[Product], units: int, warps: int, pieces: int) -> bool:
    """Whether these warps have the registers for a whole head's weights, at 16 bits a piece."""
    return sum(next_power_of_2(product.G) for product in products) * units * units * pieces <= WARP_WEIGHTS * warps


def _is_early(shape: Shape) -> bool:
    """Whether a first poll would come before the others' stores, and cost a trip to the L2 cache for nothing.

    At H 512, a delay saved 8% of a step. Where a thread has more units to work on in between, it only cost time.
    """
    return shape.BB == 8 and shape.BB * shape.BH == 32 * shape.warps and shape.tiles > 8 and shape.team == 1


def _can_team(problem: Problem, BB: int) -> bool:
    """No two threads may hold the same unit, and each must have whole words to send."""
    gates = [product.G for product in problem.cell.products]
    return (
        problem.precision != "fp32"
        and BB in (8, 16)
        and max(gates) <= 4
        and (min(gates) > 1 or _in_pairs(BB, problem.cell.gathers))
    )


def _in_pairs(BB: int, gathers: int) -> bool:
    """Whether a thread has two neighbouring units in the backward pass, which halves the loads that poll."""
    return BB > 8 and not gathers


def _most_polled(BB: int, precision: str, backward: bool) -> int:
    """The limit on BB * H, since a thread keeps its share of those values in registers while it polls.

    At H 392 in fp16, 32 batch rows take 3.3 forward on an H200, and two waves of 16 take 3.8. In TF32 they are about
    level. Backward they take 4.3 against 4.6, but at H 512, 6.6 against 5.1.
    """
    if BB < 32:
        return 20 * 1024
    return (14 if backward else 8 if precision in FP32_PRECISIONS else 16) * 1024


def feed_of(shape: Shape, recurrent: Product, backward: bool, buffers: int) -> Feed:
    """Above the first layer, the input's weights have the shape of the recurrent ones."""
    G, N, K = (1, recurrent.K, recurrent.G * recurrent.N) if backward else (recurrent.G, recurrent.N, recurrent.K)
    is_tf32 = shape.precision == "tf32"
    BK = (256 if backward or (is_tf32 and buffers > 3) else 128) // (4 if is_tf32 else 2)
    rows, columns = 32 if shape.BB == 1 else 64, next_power_of_2(G) * shape.BH
    return Feed(
        is_backward=backward, K=K, G=G, N=N, rows=rows, columns=columns, BK=BK, slices=cdiv(K, BK), buffers=buffers
    )


GLUON, HOPPER = Gluon(), Hopper()
