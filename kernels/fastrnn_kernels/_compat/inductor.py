"""Private names for tracing a function and compiling it with Inductor. Each is imported when first needed."""

import copy
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor, fx

from .lookup import find

# Inductor then keeps torch's arithmetic, rewrites no operators, and times nothing that could change a result.
OPTIONS = {
    "emulate_precision_casts": True,
    "eager_numerics.division_rounding": True,
    "eager_numerics.disable_ftz": True,
    "pattern_matcher": False,
    "shape_padding": False,
    "layout_optimization": False,  # which would transpose a convolution's weight at every step
    "deterministic": True,
    "triton.autotune_pointwise": False,
    "triton.cudagraphs": False,
}

Examples = Callable[[], list[Tensor]]
Result = TypeVar("Result")

_lock = threading.Lock()  # neither the tracer nor Inductor can serve two threads at once


def start_compilers() -> None:
    """Inductor compiles one kernel after another until its processes have started, which takes some seconds."""
    from torch._inductor import async_compile

    find(async_compile, "maybe_warm_pool", lambda: None)()


def trace(function: Callable[..., Any], examples: Examples) -> fx.GraphModule:
    """The function's ATen operators, without those that it does not need. It may change its arguments in place."""
    from torch.fx.experimental.proxy_tensor import make_fx

    def run() -> fx.GraphModule:
        with torch.autograd.set_multithreading_enabled(False):
            module = make_fx(function, tracing_mode="fake")(*examples())
        # Only without mutations inside is it safe to drop the nodes that nothing reads.
        module = make_fx(torch.func.functionalize(module), tracing_mode="fake")(*examples())
        module.graph.eliminate_dead_code()
        module.recompile()
        return module

    return _isolated(run)


def compile(module: fx.GraphModule, examples: Examples) -> Callable[..., Any]:
    """If Inductor fails on the module, a warning says so, and the module runs as it is."""
    from torch import _inductor
    from torch._inductor import config, exc

    options = {name: value for name, value in OPTIONS.items() if find(config, name) is not None}

    def run() -> Any:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # such as its advice to turn TF32 on
            return _inductor.compile(fx.GraphModule(module, copy.deepcopy(module.graph)), examples(), options)  # type: ignore[arg-type]

    try:
        compiled: Callable[..., Any] = _isolated(run)
    except exc.InductorError as error:
        warnings.warn(f"Inductor cannot compile a step, so its operators run one by one: {error}", stacklevel=2)
        return module
    return compiled


def _isolated(function: Callable[[], Result]) -> Result:
    """A new thread is in none of the caller's modes, such as a backward pass, a custom operator or another trace."""
    device = torch.cuda.current_device() if torch.cuda.is_initialized() else -1

    def run() -> Result:
        with torch.cuda.device(device), torch.no_grad():
            return function()

    with _lock, ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()
