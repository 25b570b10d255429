"""Private and version-dependent names of Triton and Gluon."""

import ast
import functools
import os
import shutil
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from .lookup import find


def _undecorated(function: Any = None, **options: Any) -> Any:
    """Stands in for a jit decorator that is missing. The kernels then stay plain functions that nobody calls."""
    return function or _undecorated


_ABSENT: Any = None

try:
    import triton
    import triton.language as tl
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2
    from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait
    from triton.language.extra.cuda import libdevice
except ImportError as error:
    TRITON_MISSING, INTERPRETED = f"Triton cannot be imported ({error})", False
    jit = gluon_jit = constexpr_function = _undecorated
    tl = gl = libdevice = mma_v2 = fence_async_shared = warpgroup_mma = warpgroup_mma_wait = None
    async_load = commit_loads = wait_for_loads = _ABSENT
else:
    TRITON_MISSING = ""
    INTERPRETED = bool(find(triton, "knobs.runtime.interpret", os.environ.get("TRITON_INTERPRET") == "1"))
    jit, gluon_jit, constexpr_function = triton.jit, gluon.jit, gluon.constexpr_function
    async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared  # its name in 3.6
    commit_loads, wait_for_loads = async_copy.commit_group, async_copy.wait_group
    # Triton 3.9 holds Gluon's layout classes from C++ for good, and through them its bindings, which nanobind then
    # reports as leaks at exit. Python empties a module at exit only if it is still alive, so this keeps them alive.
    gl.BlockedLayout.modules_to_empty_at_exit = [
        module for name, module in list(sys.modules.items()) if name.startswith(gluon.__name__)
    ]


class _InterpretedLibdevice:
    """Triton's interpreter cannot call libdevice. It stands for the CPU, so torch's functions for the CPU serve."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(torch, "round" if name == "rint" else name)

        def call(*tensors: Any) -> Any:
            result: Any = sum(tensors)  # a new tensor of the right shape
            result.handle.data[...] = function(*(torch.tensor(x.handle.data, device="cpu") for x in tensors)).numpy()
            return result

        return call


if INTERPRETED:
    libdevice = _InterpretedLibdevice()


def can_relaunch(kernel: Any) -> bool:
    """Whether a launch's result can be launched again as `kernel[grid](...)`, which skips Triton's cache lookup."""
    return hasattr(type(kernel), "__getitem__")


def register_usage(kernel: Any) -> tuple[int, int]:
    """A thread's registers, and its bytes of local memory. The interpreter's kernels have none."""
    if not can_relaunch(kernel):
        return 0, 0
    kernel[1, 1, 1]  # loads it, and launches nothing
    return kernel.n_regs, 4 * kernel.n_spills


def in_clusters(kernel: Any, size: int, more_shared_bytes: int) -> Any:
    """Has a kernel launch a cluster of `size` programs for each place in its grid. It must not be loaded yet.

    Triton's own `num_ctas` would spread each tensor over the cluster. So only the launcher is told.
    """
    if size == 1:
        return kernel
    kernel = kernel if can_relaunch(kernel) else kernel.result()  # it may still be compiling
    warps, programs, shared_bytes = kernel.packed_metadata
    if programs == 1:
        shared_bytes += -shared_bytes % 128 + more_shared_bytes
        kernel.metadata = kernel.metadata._replace(shared=shared_bytes)
        kernel[1, 1, 1]  # loads it, with that much shared memory
        # Asking how many clusters fit is Triton's only way to allow a kernel any size from 9 to 15.
        triton.runtime.driver.active.utils.cuOccupancyMaxActiveClusters(kernel.function, shared_bytes, size)
        kernel.packed_metadata = warps, size, shared_bytes
    return kernel


@functools.cache
def cannot_compile() -> str:
    """Why Triton cannot build its launcher, which is a C extension in every version. It is empty if it can."""
    if TRITON_MISSING or INTERPRETED or find(triton, "knobs.build.impl"):
        return TRITON_MISSING
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton needs a C compiler, and finds none. Install gcc, or name a compiler in CC"
    # Triton takes the system's headers in place of those of Debian's scheme, which are under /usr/local.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    folders = [sysconfig.get_path("include", scheme), *os.environ.get("CPATH", "").split(os.pathsep)]
    folders += os.environ.get("C_INCLUDE_PATH", "").split(os.pathsep)
    if not any(Path(folder, "Python.h").is_file() for folder in folders):
        return f"Triton needs Python.h, which is not in {folders[0]}. Install Python's headers, such as python3-dev"
    return ""


_launch_knobs = None if TRITON_MISSING else find(triton, "knobs.runtime")
# The order of a launcher's arguments is private, and is known to be the same from Triton 3.6 to 3.9.
_KNOWS_LAUNCHER = _launch_knobs is not None and triton.__version__.startswith(("3.6.", "3.7.", "3.8.", "3.9."))


def relauncher(kernel: Any, grid: tuple[int, int, int]) -> Callable[..., None]:
    """`kernel[grid]` for the current device. It skips most of Triton's Python.

    Profilers set hooks on Triton's launches. While there is one, a launch goes the public way, which calls it.
    """
    public: Callable[..., None] = kernel[grid]
    run, function, metadata = (getattr(kernel, name, None) for name in ("run", "function", "packed_metadata"))
    if not _KNOWS_LAUNCHER or run is None or function is None or metadata is None:
        return public
    knobs: Any = _launch_knobs
    driver, (x, y, z) = triton.runtime.driver.active, grid
    device, stream_of = driver.get_current_device(), driver.get_current_stream
    launch_in_c, settings = _launcher_in_c(run, metadata)

    def launch(*args: Any) -> None:
        enter, leave = knobs.launch_enter_hook, knobs.launch_exit_hook
        if getattr(enter, "calls", enter) or getattr(leave, "calls", leave):
            public(*args)
        elif launch_in_c:
            launch_in_c(x, y, z, stream_of(device), function, *settings, args)
        else:
            run(x, y, z, stream_of(device), function, metadata, None, None, None, *args)

    return launch


def _launcher_in_c(run: Any, metadata: Any) -> tuple[Any, tuple[Any, ...]]:
    """What Triton 3.9's launcher calls for a kernel without scratch memory, and the arguments that never change."""
    extras = (getattr(run, name, True) for name in ("global_scratch_size", "profile_scratch_size", "gsan_enabled"))
    if not triton.__version__.startswith("3.9.") or any(extras):
        return None, ()
    flags, hooks_and_scratch = (run.launch_cooperative_grid, run.launch_pdl), (None,) * 5
    return run.launch, (*flags, metadata, *hooks_and_scratch, run.arg_annotations, run.kernel_signature)


def stand_in(dtype: torch.dtype | None, address: int = 0) -> Any:
    """All that a kernel's warm-up asks of a tensor."""
    return SimpleNamespace(dtype=dtype, data_ptr=lambda: address)


@contextmanager
def side_by_side() -> Iterator[None]:
    """A kernel's warm-up in this block only starts its compilation in a thread, and the block's end waits for all.

    Most of the compiler runs without the GIL. A kernel that fails to compile raises when it is launched.
    """
    with (
        without_slp_vectorizer(),
        mock.patch.object(ast, "parse", _parse_alone),
        ThreadPoolExecutor() as threads,
        triton.AsyncCompileMode(threads, ignore_errors=True),
    ):
        yield


_parse, _parse_lock = ast.parse, threading.RLock()


def _parse_alone(*args: Any, **options: Any) -> Any:
    """Python 3.11 counts the depth of a syntax tree for all threads together. If a finalizer hands the GIL to another
    thread that parses, it raises "AST constructor recursion depth mismatch"."""
    with _parse_lock:
        return _parse(*args, **options)


_llvm = None if TRITON_MISSING else find(triton, "_C.libtriton.llvm")
_llvm_lock = threading.RLock()


@contextmanager
def without_slp_vectorizer() -> Iterator[None]:
    """Triton compiles without LLVM's SLP vectorizer in this block, if it has the switch, as it always does for sm_80.

    In Triton 3.9, that pass fails an assertion on the code of some cells, which aborts the process.
    """
    llvm: Any = _llvm
    if "disable_slp_vectorizer" not in (find(llvm, "optimize_module.__doc__") or ""):
        yield
        return
    with _llvm_lock:
        optimize = llvm.optimize_module

        @functools.wraps(optimize)
        def optimize_without(*args: Any, **options: Any) -> Any:
            return optimize(*args, **options | {"disable_slp_vectorizer": True})

        with mock.patch.object(llvm, "optimize_module", optimize_without):
            yield
