"""Launching a kernel with little work for the host.

Triton takes longer to find a compiled kernel than to launch it, and asks the driver about each tensor that it is given.
So this remembers each kernel, and passes bare addresses, unless a profiler has hooked into Triton's launches.
"""

from functools import partial
from typing import Any

import torch

from .. import recorder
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
    kernel, rest = _kernels.get(tuple(key)), (*numbers, *constants, S.constants)
    if kernel is None or launches_are_watched():  # the interpreter compiles nothing, and so always comes here
        through_triton = partial(function[grid], num_warps=S.warps, launch_cooperative_grid=S.meets)
        _kernels[tuple(key)] = recorder.call(through_triton, sides, *rest)
    else:
        recorder.call(_launch, kernel, grid, device, tuple(addresses), rest)


def _launch(kernel: Any, grid: tuple[int, int, int], device: int, addresses: Any, rest: tuple[Any, ...]) -> None:
    stream = torch._C._cuda_getCurrentRawStream(device)
    kernel.run(*grid, stream, kernel.function, kernel.packed_metadata, None, None, None, addresses, *rest)
