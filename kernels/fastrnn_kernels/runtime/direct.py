"""Launches a kernel from within a call of a pass, for work whose grid depends on T. launch.py serves the loops."""

import functools
from typing import Any

from torch import Tensor

from .. import _compat, notice

_kernels: dict[tuple[Any, ...], Any] = {}  # a few entries for each kernel in Triton's own cache
_relauncher = functools.lru_cache(maxsize=4096)(_compat.triton.relauncher)


def launch(
    function: Any, programs: int, args: tuple[Any, ...], constants: tuple[Any, ...] = (), warps: int = 4
) -> None:
    """`function[programs](*args, *constants)`, with less work for the host.

    The first argument is a tensor on the current device, or a meta tensor if the kernel is only to be compiled. The
    types of tensor descriptors must follow from the constants.
    """
    key = id(function), args[0].device, constants, *map(_specialisation, args)
    if (kernel := _kernels.get(key)) is not None:
        addresses = [arg.data_ptr() if isinstance(arg, Tensor) else arg for arg in args]
        _relauncher(kernel, (programs, 1, 1))(*addresses, *constants)
        return
    options = {"grid": (programs,), "warmup": args[0].is_meta, "num_warps": warps, "enable_fp_fusion": True}
    with notice.compiling():
        kernel = function.run(*args, *constants, **options)
    if not args[0].is_meta and _compat.triton.can_relaunch(kernel):
        _kernels[key] = kernel


def _specialisation(arg: Any) -> Any:
    """All that Triton's choice of a kernel may depend on."""
    if type(arg) is int:
        return arg == 1, arg % 16 == 0, arg < 2**31
    return (arg.dtype, arg.data_ptr() % 16 == 0) if isinstance(arg, Tensor) else type(arg)
