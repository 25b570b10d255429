"""Launches a kernel with little work for the host.

Triton takes longer to look up a compiled kernel than to launch it, and asks the driver about each tensor that it gets.
So this module remembers each compiled kernel, and passes it bare addresses.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch

from .. import _compat
from ..device.spec import Spec
from . import recorder

# One direction's tensors, some of them None, in groups. Triton 3.6 mistypes a tuple that holds both tensors and tuples.
KernelArgs = tuple[tuple[Any, ...], ...]

_kernels: dict[tuple[Any, ...], Any] = {}
_NO_CHANGE = nullcontext()


def launch(
    function: Any,
    grid: tuple[int, int, int],
    directions: tuple[KernelArgs, ...],
    numbers: tuple[float, ...],
    constants: tuple[int, ...],
    S: Spec,
) -> None:
    """Launches `function(directions, *numbers, *constants, S)` on the current device.

    Which kernel Triton picks depends on the device, on the constants, and on which tensors are absent or not aligned to
    16 bytes. So the dtypes must follow from `S`, and the function must not be specialised to any of its numbers.
    """
    addresses: list[Any] = []
    device = next(t for group in directions[0] for t in group if t is not None).get_device()
    key = [id(function), device, S, constants]
    for args in directions:
        groups = [tuple([t if t is None else t.data_ptr() for t in group]) for group in args]
        key += [address and address & 15 > 0 for group in groups for address in group]
        addresses.append(tuple(groups))
    kernel: Any = _kernels.get(tuple(key))
    rest = *numbers, *constants, S.constants
    if _compat.can_relaunch(kernel):
        recorder.call(kernel[grid], tuple(addresses), *rest)
    else:  # the interpreter compiles nothing, so it always comes here
        options = {"num_warps": S.shape.warps, "launch_cooperative_grid": S.config.needs_sync, "enable_fp_fusion": True}
        _kernels[tuple(key)] = recorder.call(partial(function[grid], **options), directions, *rest)


def device_of(tensor: torch.Tensor) -> AbstractContextManager[Any]:
    """Makes the tensor's GPU the current one. It nearly always is already, and then this costs next to nothing."""
    index = tensor.get_device()
    return _NO_CHANGE if index < 0 or index == torch.cuda.current_device() else torch.cuda.device(index)
