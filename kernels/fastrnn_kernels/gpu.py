"""The GPU that a call runs on."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

_NOTHING = nullcontext()


class Gpu(NamedTuple):
    """What the planner knows of one."""

    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most that one program can have
    l2_bytes: int


@functools.cache
def describe(device: torch.device) -> Gpu:
    found: Any = torch.cuda.get_device_properties(device)
    capability = 10 * found.major + found.minor
    return Gpu(capability, found.multi_processor_count, found.shared_memory_per_block_optin, found.L2_cache_size)


def selected(tensor: torch.Tensor) -> AbstractContextManager[Any]:
    """Makes the tensor's GPU the current one. It nearly always is, and then this costs next to nothing."""
    index = tensor.get_device()
    return _NOTHING if index < 0 or index == torch._C._cuda_getDevice() else torch.cuda.device(index)
