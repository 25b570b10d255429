"""The route of a call, and the rules for it that the modules and `scan` share. An exception never changes a route."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch

from .. import _compat, gpu
from ..compiler.program import Program
from ..planning.chains import Conditions, Plans
from ..runtime import cublas

LOOP, BUILTIN, CUDNN = "torch-loop", "torch", "cudnn"
MODULE_ENGINES = "auto", "torch", "triton"
SCAN_ENGINES = *MODULE_ENGINES, "graph"


class _Verdict(NamedTuple):
    backend: str
    reason: str


class Route(_Verdict):
    """`backend` starts with "triton" exactly when our kernels run every recurrence. It is that of the slowest part."""

    parts: tuple["Route", ...] = ()  # one for each recurrence, unless torch runs the call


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
    if not torch.compiler.is_dynamo_compiling():
        for routes in _recordings.get():
            if not _compat.modules.is_capturing_a_step():
                routes.append(route)


def check_engine(engine: str, options: tuple[str, ...] = MODULE_ENGINES) -> None:
    if engine not in options:
        raise ValueError(f"engine must be one of {', '.join(map(repr, options))}, got {engine!r}")


def asks_for_loop(engine: str, B: int) -> str:
    """Why the call runs as the loop, even where the kernels could run it. It is empty if it does not."""
    if engine == "torch":
        return 'engine="torch" asks for the loop'
    return "an empty batch leaves nothing to launch" if B == 0 else ""


def refused(engine: str, cause: object) -> RuntimeError:
    return RuntimeError(f'engine="{engine}" cannot serve this call: {cause}. engine="auto" would run it another way.')


def obstacle(device: torch.device, dtype: torch.dtype = torch.float32) -> str:
    """Why the kernels cannot run here and now. It is empty if they can."""
    find_lasting = _lasting_obstacle if torch.compiler.is_dynamo_compiling() else _cached_obstacle
    if cause := find_lasting(device, dtype):
        return cause
    if is_transformed():
        return "the kernels do not run under torch.func's transforms"
    if _compat.autograd.is_exporting() or _compat.autograd.is_jit_tracing():
        return "an exported or traced program could not differentiate the kernels"
    return ""


def _lasting_obstacle(device: torch.device, dtype: torch.dtype) -> str:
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
    return _compat.triton.cannot_compile() if on_gpu and not torch.compiler.is_dynamo_compiling() else ""


_cached_obstacle = functools.cache(_lasting_obstacle)


def plan_route(program: Program, now: Conditions | None) -> tuple[Route, Plans | None]:
    """The route through the kernels, and its plans. A traced call has no conditions yet."""
    return (TRACED, None) if now is None else _planned(program, now)


@functools.lru_cache(maxsize=4096)
def _planned(program: Program, now: Conditions) -> tuple[Route, Plans]:
    plans, timed = Plans(program, now), []
    for chain, own in plans.items():
        timed += [(each.engine.microseconds, Route(each.engine.backend, each.reason)) for each in chain.general]
        for stage in chain.recurrences:
            plan = own.plans[chain.recurrences.index(stage)]
            timed.append((plan.microseconds, Route(plan.backend, plan.reason)))
    if not timed:
        return Route(BUILTIN, "the step has no recurrence, so each of its operators runs once for all steps"), plans
    route = Route(*max(timed, key=lambda pair: pair[0])[1])
    route.parts = tuple(part for _, part in timed)
    return route, plans


def capability(device: torch.device) -> int:
    if torch.compiler.is_compiling():  # which warns of every cached function that it meets
        return 10 * torch.cuda.get_device_capability(device)[0]
    return gpu.describe(device).capability


def is_transformed() -> bool:
    return not torch.compiler.is_compiling() and _compat.autograd.func_transforms_are_active()
