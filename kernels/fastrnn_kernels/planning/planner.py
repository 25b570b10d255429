"""Chooses the engine and the tiles for a recurrence, a batch size and a GPU. Nothing is timed at run time.

Each engine offers its best plan, with an estimate of its time, and the planner takes the fastest. The engines in plain
Triton have rougher estimates, so they are asked only while no plan beats launching step by step.
"""

import functools
import os

import torch

from .. import gpu as gpus
from .._compat.triton import INTERPRETED
from ..device.spec import Problem
from ..engines.diagonal import DIAGONAL
from ..engines.engine import Engine, Plan
from ..engines.gluon import GLUON, HOPPER
from ..engines.persistent import PERSISTENT
from ..engines.stepwise import STEPWISE
from ..engines.streamed import STREAMED
from ..engines.tiled import TILED
from ..gpu import Gpu

ONE_LAUNCH_ENGINES: list[Engine] = [DIAGONAL, HOPPER, GLUON, TILED, PERSISTENT, STREAMED]

# Where cuDNN cannot run a call, a single launch may take this much more GPU time than the stepwise engine, because that
# engine's launches come from Python.
ONE_LAUNCH_ALLOWANCE = 1.5


def precision(dtype: torch.dtype, on_gpu: bool, of_matmul: bool = False) -> str:
    """fp32 tensors use TF32 exactly when nn.LSTM would, or with `of_matmul`, when torch.matmul would."""
    if dtype != torch.float32:
        return "fp16" if dtype == torch.float16 else "bf16"
    if not on_gpu or os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return "fp32"
    follows_cudnn = torch.backends.cudnn.enabled and not of_matmul
    switch = torch.backends.cudnn.rnn if follows_cudnn else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return "tf32" if switch.fp32_precision == "tf32" else "fp32"


def plan(problem: Problem, B: int, device: torch.device) -> Plan:
    return plan_for(problem, B, None if INTERPRETED else gpus.available(device))


@functools.lru_cache(maxsize=4096)
def plan_for(problem: Problem, B: int, gpu: Gpu | None) -> Plan:
    """A `gpu` of None means Triton's interpreter."""
    best = step_by_step = STEPWISE.plan(problem, B, gpu)
    limit, notes = ONE_LAUNCH_ALLOWANCE * step_by_step.microseconds, []
    for engine in ONE_LAUNCH_ENGINES:
        if engine in (PERSISTENT, STREAMED) and not best.loses_to_cudnn:
            break
        if missing := engine.missing(gpu):
            notes.append(missing)
        elif (offer := engine.plan(problem, B, gpu)) and offer.microseconds < limit:
            limit = offer.microseconds
            best = offer._replace(loses_to_cudnn=limit > step_by_step.microseconds)
    return best._replace(reason="; ".join([best.reason, *notes]), gpu=gpu)
