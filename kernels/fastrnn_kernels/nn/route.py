"""Chooses the backend of a module's call or a scan. That is decided by rule, so an exception never changes it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _compat, gpu
from ..compiler.program import Program
from ..executor.operators import is_traced
from ..planning.chains import Plans, plan_program
from ..runtime import cublas

LOOP, BUILTIN, CUDNN = "torch-loop", "torch", "cudnn"
ENGINE_OPTIONS = ("auto", "torch", "triton")


class Route(NamedTuple):
    """`backend` starts with "triton" exactly when our kernels run the recurrence."""

    backend: str
    reason: str


TRACED = Route("triton", "a traced or compiled graph plans each launch when it runs")

_recordings: ContextVar[tuple[list[Route], ...]] = ContextVar("recordings", default=())


@contextmanager
def record_routes() -> Iterator[list[Route]]:
    """Yields a list that gets the route of each call that this thread makes in the block, outside torch.compile."""
    routes: list[Route] = []
    token = _recordings.set((*_recordings.get(), routes))
    try:
        yield routes
    finally:
        _recordings.reset(token)


def record(route: Route) -> None:
    if not torch.compiler.is_compiling():
        for routes in _recordings.get():
            routes.append(route)


def check_engine(engine: str) -> None:
    if engine not in ENGINE_OPTIONS:
        raise ValueError(f"engine must be one of {', '.join(map(repr, ENGINE_OPTIONS))}, got {engine!r}")


def asks_for_loop(engine: str, B: int) -> str:
    """Why the call runs as the loop, even where the kernels could run it. It is empty if it does not."""
    check_engine(engine)
    if engine == "torch":
        return 'engine="torch" asks for the loop'
    return "an empty batch leaves nothing to launch" if B == 0 else ""


def refused(cause: object) -> RuntimeError:
    return RuntimeError(f'engine="triton" cannot serve this call: {cause}. engine="auto" would use torch.')


def obstacle(device: torch.device, dtype: torch.dtype) -> str:
    """Why the kernels cannot run here and now. It is empty if they can."""
    on_gpu = device.type == "cuda"
    if not on_gpu and not (device.type == "cpu" and _compat.triton.INTERPRETED):
        return f"the tensors are on the {device.type} device, and the kernels need a GPU"
    if _compat.triton.TRITON_MISSING:
        return _compat.triton.TRITON_MISSING
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"the kernels have no {dtype}"
    if on_gpu and cublas.MISSING:
        return cublas.MISSING
    if on_gpu and capability(device) < 80:
        return "the kernels need compute capability 8.0 or later"
    if is_transformed():
        return "the kernels do not run under torch.func's transforms"
    if _compat.autograd.is_exporting() or _compat.autograd.is_jit_tracing():
        return "an exported or traced program could not differentiate the kernels"
    return ""


def plan_route(program: Program, T: int, B: int, like: Tensor, is_trained: bool) -> tuple[Route, Plans | None]:
    """The route through the kernels, and its plans. `like` is one of the call's tensors."""
    if is_traced(like):
        return TRACED, None
    plans = plan_program(program, T, B, like.device, is_trained)
    slowest = max([plan for own in plans.values() for plan in own.plans], key=lambda plan: plan.microseconds)
    return Route(slowest.backend, slowest.reason), plans


def capability(device: torch.device) -> int:
    if torch.compiler.is_compiling():  # which warns of every cached function that it meets
        return 10 * torch.cuda.get_device_capability(device)[0]
    return gpu.describe(device).capability


def is_transformed() -> bool:
    return not torch.compiler.is_compiling() and _compat.autograd.func_transforms_are_active()
