"""Chooses the engine and the tiles for a recurrence, its sizes and a GPU. Nothing is timed at run time.

Each engine bids with its best plan and an estimate of that plan's time. The least estimate wins. The cooperative
engines save the same values, so among them it wins for each pass by itself.
"""

import functools
import math

import torch

from .. import _compat
from .. import gpu as gpus
from .._compat.triton import INTERPRETED
from ..engines.diagonal import DIAGONAL
from ..engines.engine import Engine, Plan
from ..engines.gluon import CLUSTER, GLUON, HOPPER
from ..engines.parallel import PARALLEL
from ..engines.stepwise import STEPWISE, cudnn_time
from ..engines.streamed import STREAMED
from ..engines.tiled import TILED
from ..gpu import Gpu
from ..spec import Problem

ENGINES: list[Engine] = [DIAGONAL, PARALLEL, CLUSTER, HOPPER, GLUON, TILED, STREAMED, STEPWISE]


def precision(dtype: torch.dtype, on_gpu: bool, of_matmul: bool = False) -> str:
    """fp32 tensors use TF32 exactly when nn.LSTM would, or with `of_matmul`, when torch.matmul would."""
    if dtype != torch.float32:
        return "fp16" if dtype == torch.float16 else "bf16"
    if not on_gpu or _compat.environment.get("NVIDIA_TF32_OVERRIDE") == "0":
        return "fp32"
    operator = "matmul" if of_matmul or not torch.backends.cudnn.enabled else "rnn"
    return "tf32" if _compat.cuda.fp32_precision("cuda", operator) == "tf32" else "fp32"


def gpu_for(device: torch.device) -> Gpu | None:
    """What a launch may use now. None means Triton's interpreter."""
    return None if INTERPRETED else gpus.available(device)


def plan_for(problem: Problem, T: int, B: int, gpu: Gpu | None) -> Plan:
    plans = contenders(problem, B, gpu)
    return plans[0] if len(plans) == 1 else min(plans, key=lambda plan: plan.time(T))


@functools.lru_cache(maxsize=4096)
def contenders(problem: Problem, B: int, gpu: Gpu | None) -> tuple[Plan, ...]:
    """The bid with the fastest step, and any bid that beats it on a short sequence."""
    bids = [bid for engine in ENGINES if (bid := engine.plan(problem, B, gpu))]
    if separable := [bid for bid in bids if bid.forward_microseconds]:
        bids = [_best_passes(separable), *(bid for bid in bids if bid not in separable)]
    fastest = min(bids, key=lambda bid: bid.microseconds)
    # cuDNN has a fixed time of its own, so only the steps are compared.
    cudnn = cudnn_time(problem, B, gpu) if gpu and problem.cell.products else math.inf
    return tuple(
        _judged(bid, bid.microseconds >= cudnn, gpu) for bid in bids if bid is fastest or bid.time(1) < fastest.time(1)
    )


def _best_passes(bids: list[Plan]) -> Plan:
    forward = min(bids, key=lambda bid: bid.forward_microseconds)
    backward = min(bids, key=lambda bid: bid.microseconds - bid.forward_microseconds)
    if forward is backward:
        return forward
    time = forward.forward_microseconds + backward.microseconds - backward.forward_microseconds
    reason = f"{forward.reason}, which are those of {forward.backend}"
    return backward._replace(forward=forward.forward, microseconds=time, reason=reason, untrained=forward)


def _judged(bid: Plan, loses_to_cudnn: bool, gpu: Gpu | None) -> Plan:
    untrained = bid.untrained and _judged(bid.untrained, loses_to_cudnn, gpu)
    return bid._replace(loses_to_cudnn=loses_to_cudnn, gpu=gpu, untrained=untrained)
