"""(recurrence, batch, GPU) -> the engine and tiles of each pass, and why. Rules only: nothing is timed at run time.

The engines are tried from the fastest down, and the first that beats launching step by step serves. tilings.py has
their times.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from . import gpu as gpus
from . import tilings
from ._triton import INTERPRETED
from .engines.diagonal import DIAGONAL
from .engines.engine import Engine
from .engines.launch import Launch
from .engines.persistent import PERSISTENT
from .engines.single import SINGLE
from .engines.spec import ALIGNMENT, Recurrence, Spec, Tiling, cdiv, padded, power_of_two
from .engines.stepwise import STEPWISE
from .engines.streamed import STREAMED
from .gpu import Gpu
from .tilings import Candidates

MB = 1 << 20
MOST_GRID_ROWS = 65535
MOST_ELEMENTS = 1 << 20  # in one Triton tensor

# Where cuDNN cannot serve, one launch may be this much slower on the GPU than the stepwise engine, whose own launches
# come from Python.
ONE_LAUNCH_ALLOWANCE = 1.5

# Each group of a single step's batch rows reads all the weights. Up to here the GPU is done before the host: in tf32,
# 32 MiB took 20 us.
MOST_SINGLE_STEP_BYTES = 64 * MB

ONE_LAUNCH = [
    (tilings.hopper_tilings, "stay in registers and shared memory"),
    (tilings.persistent_tilings, "stay in shared memory"),
    (tilings.streamed_tilings, "are read from the L2 cache at each step"),
]


class Plan(NamedTuple):
    forward: Launch
    backward: Launch
    recurrence: Recurrence
    reason: str
    loses_to_cudnn: bool = False

    @property
    def backend(self) -> str:
        return f"triton-{self.forward.spec.engine.name}"


def precision(dtype: torch.dtype, on_gpu: bool) -> str:
    """TF32 exactly when nn.LSTM would use it."""
    if dtype != torch.float32:
        return "fp16" if dtype == torch.float16 else "bf16"
    if not on_gpu:
        return "fp32"
    # torch.backends.cudnn.rnn.fp32_precision, or else cuda.matmul's, read without those slow properties
    operation = "rnn" if torch._C._get_cudnn_enabled() else "matmul"
    return "tf32" if torch._C._get_fp32_precision_getter("cuda", operation) == "tf32" else "fp32"


def plan(recurrence: Recurrence, B: int, device: torch.device) -> Plan:
    return plan_for(recurrence, B, None if INTERPRETED else gpus.describe(device))


@functools.lru_cache(maxsize=4096)
def plan_for(recurrence: Recurrence, B: int, gpu: Gpu | None) -> Plan:
    """No `gpu` means Triton's interpreter."""
    if recurrence.cell.diagonal:
        return _without_waiting(recurrence, B, _pointwise(recurrence, DIAGONAL, 128), "no unit reads another")
    if gpu is None:
        reason = "Triton's interpreter runs programs one after another, so none may wait for another"
        tiling = Tiling(engine=PERSISTENT, BB=16, BH=max(ALIGNMENT, power_of_two(recurrence.H)), warps=4)
        fits = recurrence.lanes * tiling.BH**2 <= MOST_ELEMENTS
        return _without_waiting(recurrence, B, tiling if fits else _pointwise(recurrence, STEPWISE, 512), reason)
    weights = f"{recurrence.weight_bytes / MB:.3g} MiB of recurrent weights"
    stepwise = tilings.stepwise_time(recurrence, B, gpu)
    best, least = None, ONE_LAUNCH_ALLOWANCE * stepwise
    for candidates, where in ONE_LAUNCH:
        (forward, there), (backward, back) = (_fastest(recurrence, B, gpu, candidates, way) for way in (False, True))
        if forward and backward and there + back < least:
            least = there + back
            best = Plan(forward, backward, recurrence, f"{weights} {where}, {_share(forward, gpu)}", least > stepwise)
            if not best.loses_to_cudnn:
                break
    reason = f"{weights} at batch {B} are too much for one launch, so each step is launched by itself"
    return best or _without_waiting(recurrence, B, _pointwise(recurrence, STEPWISE, 512), reason)


@functools.lru_cache(maxsize=4096)
def single_step(recurrence: Recurrence, B: int, I: int) -> Spec | None:
    """The kernel that makes a layer's one step in one launch, if it can serve and is the faster way."""
    if recurrence.cell.diagonal or recurrence.norms_q or recurrence.norms_c or recurrence.directions == 2:
        return None
    tiling = Tiling(engine=SINGLE, BB=16, BH=16, warps=4, BK=256 // recurrence.element_size)
    groups, weights = cdiv(B, tiling.BB), recurrence.weight_bytes * (1 + max(1, I / recurrence.H))
    serves = groups * weights <= MOST_SINGLE_STEP_BYTES and groups <= MOST_GRID_ROWS
    return _spec(recurrence, tiling) if serves else None


def _fastest(
    recurrence: Recurrence, B: int, gpu: Gpu, candidates: Callable[[Recurrence, Gpu, bool], Candidates], backward: bool
) -> tuple[Launch | None, float]:
    """One pass, and its time for a step of one direction. Groups that do not all fit at once run in waves.

    It counts on one program per multiprocessor, which every kernel that compiles can have.
    """
    best, least = None, math.inf
    for tiling, time in candidates(recurrence, gpu, backward):
        S = _spec(recurrence, tiling)
        if tilings.shared_bytes(S, backward) > gpu.shared_bytes:
            continue
        # Two directions in one launch have half the GPU each. Streamed, they would have half its cache too.
        for at_once in range(1, 2 if S.engine is STREAMED else recurrence.directions + 1):
            groups, room = cdiv(B, S.BB), gpu.multiprocessors // (S.tiles * at_once)
            if room and (each := time * (cdiv(groups, room) / at_once)) < least:
                best, least = Launch(S, min(groups, room), at_once == 2), each
    return best, least


def _share(launch: Launch, gpu: Gpu) -> str:
    S = launch.spec
    share = f"forward in {S.tiles} x {launch.grid_rows} programs of {S.BH} units and {S.BB} batch rows"
    share += ", for both directions at once" * launch.together
    missing = gpu.capability == 90 and not S.engine.polls and tilings.gluon_missing()
    return f"{share}; {missing}" if missing else share


def _pointwise(recurrence: Recurrence, engine: Engine, most_units: int) -> Tiling:
    """One batch row a program: all of it, if it has a norm to take."""
    whole = max(32, power_of_two(padded(recurrence.H)))
    BH = whole if recurrence.norms_q else min(whole, most_units)
    return Tiling(engine=engine, BB=1, BH=BH, warps=min(max(BH // 128, 4), 16, BH // 32))


def _without_waiting(recurrence: Recurrence, B: int, tiling: Tiling, reason: str) -> Plan:
    together = recurrence.directions == 2 and not tiling.engine.one_step
    launch = Launch(_spec(recurrence, tiling), min(cdiv(B, tiling.BB), MOST_GRID_ROWS), together)
    return Plan(launch, launch, recurrence, reason, loses_to_cudnn=tiling.engine.one_step)


_spec = functools.cache(Spec)  # Triton finds a compiled kernel fastest by its arguments' identity
