"""Plans a stack of equal layers as one launch, where a single layer would leave most of the GPU idle.

All layers are resident at once, and each runs a few steps behind the one that feeds it. feeding.py has the device's
side. Times are microseconds on an H100.
"""

import functools
import math
from typing import NamedTuple

from ...gpu import Gpu
from ...sizes import GEMM_ALIGN, KB, MB, cdiv
from ...spec import Spec
from ..engine import Launch, Plan
from .cluster import CLUSTER
from .engine import GLUON, HOPPER, Gluon

MAX_LAYERS = 8  # a kernel takes the tensors of all layers as arguments, and is compiled for their number
LENGTHS = 32, 64, 128, 256, 512, 1024, 2048, 4096  # at which the two ways are compared
LAYER_OVERHEAD = 30  # the launches and GEMMs of a layer that runs alone
MIN_GAIN = 1.15
MAX_EXTRA_BYTES = 1024 * MB  # in inference, where layers that run in turn would hold only one layer's sequences


class Wavefront(NamedTuple):
    plan: Plan
    min_steps: int  # outside these lengths, a wavefront gains too little
    max_steps: float
    max_inference_steps: int

    def suits(self, T: int, is_trained: bool) -> bool:
        return self.min_steps <= T <= self.max_steps and (is_trained or T <= self.max_inference_steps)


@functools.lru_cache(maxsize=4096)
def plan_wavefront(plan: Plan, B: int, layers: int) -> Wavefront | None:
    """`plan` is that of a single layer, whose input has no norm."""
    engine, problem, gpu = plan.engine, plan.problem, plan.gpu
    if not isinstance(engine, Gluon) or gpu is None or layers > MAX_LAYERS or not _can_feed(plan):
        return None
    passes = [_fastest(plan, B, layers, gpu, backward) for backward in (False, True)]
    if not passes[0] or not passes[1]:
        return None
    (forward, forward_time), (backward, backward_time) = passes[0], passes[1]

    def together(T: int) -> float:
        return _pass_time(forward.spec, forward_time, T, layers) + _pass_time(backward.spec, backward_time, T, layers)

    gaining = [T for T in LENGTHS if MIN_GAIN * together(T) <= layers * (T * plan.microseconds + LAYER_OVERHEAD)]
    if not gaining:
        return None
    shortest, longest, shape = gaining[0], gaining[-1], forward.spec.shape
    reason = (
        f"{layers} layers run at once, each forward in {shape.programs} x {forward.grid_rows} programs of "
        f"{shape.BH} units and {shape.BB} batch rows, whose recurrent weights {engine.weights_location}"
    )
    stacked = Plan(forward, backward, problem, together(longest) / (longest * layers), reason)
    max_steps = math.inf if longest == LENGTHS[-1] else longest
    extra_bytes = (layers - 1) * B * _inference_bytes(forward.spec)
    return Wavefront(stacked, shortest, max_steps, MAX_EXTRA_BYTES // extra_bytes)


def _inference_bytes(S: Spec) -> int:
    """What a layer holds for one batch row of one step: wx, y, and the operands that it keeps."""
    cell = S.cell
    operands = sum(product.row_width for product in cell.products) if S.config.keeps_every_operand else 0
    return (cell.buffers[0].row_width + cell.outputs.items[0].row_width + operands) * cell.signature.dtype.itemsize


def _can_feed(plan: Plan) -> bool:
    """The copies take 16 bytes at a time, and the matmul has no strict fp32."""
    problem, product = plan.problem, plan.problem.cell.products[0]
    is_aligned = not (product.N % GEMM_ALIGN or product.K % GEMM_ALIGN)
    is_dense = problem.cell.buffers[0].row_width == product.G * product.N
    return is_aligned and is_dense and problem.directions == 1 and problem.precision != "fp32"


def _fastest(plan: Plan, B: int, layers: int, gpu: Gpu, backward: bool) -> tuple[Launch, float] | None:
    """The best launch for one pass, and the time of its step without the feeding."""
    uses_clusters, offers = CLUSTER in (plan.forward.spec.engine, plan.backward.spec.engine), []
    engines = [CLUSTER, HOPPER] if uses_clusters else [HOPPER, GLUON]  # there may not be a cluster for every layer
    for alone, step_time in (each for engine in engines for each in engine.candidates(plan.problem, gpu, backward)):
        engine, shape, groups = alone.engine, alone.shape, cdiv(B, alone.shape.BB)
        fits = layers * groups * shape.programs <= gpu.room(alone.config.cluster)
        splits = all(P.slices.is_split for P in alone.products)  # which takes the shared memory that the feed needs
        if shape.BB > 8 or shape.tiles == 1 or shape.team > 1 or splits or not fits:
            continue
        for buffers in 6, 4, 3:
            choices = {"backward": backward, "layers": layers, "feed_buffers": buffers}
            S = engine.spec(plan.problem, shape.BB, shape.BH, shape.warps, **choices)
            if S.config.feed.columns <= 128 and engine.shared_bytes(S, backward) <= gpu.shared_bytes:
                offers.append((Launch(S, groups), step_time))
                break
    return min(offers, key=lambda offer: _pass_time(offer[0].spec, offer[1], LENGTHS[2], layers), default=None)


def _pass_time(S: Spec, step_time: float, T: int, layers: int) -> float:
    feed, size = S.config.feed, S.cell.signature.dtype.itemsize
    # The best length of a chunk. feeding.py takes the power of two that is nearest to it.
    steps = min(math.sqrt(4 * T / (layers - 1)), feed.rows // S.shape.BB)
    chunk_time = steps * step_time + 2 + (feed.rows + feed.columns) * feed.K * size / (45 * KB)
    return float((T / steps + layers - 1) * chunk_time)
