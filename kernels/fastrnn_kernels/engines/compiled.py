"""Launching a kernel with little work for the host.

Triton takes longer to find a compiled kernel than to launch it, and asks the driver about each tensor that it is given.
So this remembers each kernel, and passes bare addresses, unless a profiler has hooked into Triton's launches.
"""

from typing import Any

import torch

from .._triton import launches_are_watched
from .spec import Spec

# One direction's tensors, some of them None. None is bare: Triton 3.6 mistypes a tuple of both tensors and tuples.
Side = tuple[tuple[Any, ...], ...]

_kernels: dict[tuple[Any, ...], Any] = {}


def start(
    function: Any,
    grid: tuple[int, int, int],
    sides: tuple[Side, ...],
    numbers: tuple[float, ...],
    constants: tuple[int, ...],
    S: Spec,
) -> None:
    """Launches `function(sides, *numbers, *constants, S)`, on the device of the first part's last tensor.

    Which kernel Triton picks depends on the device, the constants, and which tensors are absent or off the 16-byte
    grid. So the dtypes must follow from `S`, and the function be specialised to none of its numbers.
    """
    device = sides[0][0][-1].get_device()
    addresses: list[Any] = []
    key = [id(function), device, S, constants]
    for side in sides:
        parts = [tuple([t if t is None else t.data_ptr() for t in part]) for part in side]
        key += [address and address & 15 > 0 for part in parts for address in part]
        addresses.append(tuple(parts))
    kernel = _kernels.get(tuple(key))
    if kernel is None or launches_are_watched():  # the interpreter compiles nothing, and so always comes here
        options = {"num_warps": S.warps, "launch_cooperative_grid": S.meets}
        _kernels[tuple(key)] = function[grid](sides, *numbers, *constants, S.constants, **options)
    else:
        where = torch._C._cuda_getCurrentRawStream(device), kernel.function, kernel.packed_metadata
        kernel.run(*grid, *where, None, None, None, tuple(addresses), *numbers, *constants, S.constants)
